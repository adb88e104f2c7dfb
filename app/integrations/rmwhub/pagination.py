"""Complete searches of a hub that has no page token, no count and no stated order.

A request can set only the page size and the earliest update time. Nothing marks a response as
truncated, and whether that time is inclusive is unknown. So a search must prove from the pages
themselves that it has seen everything.
"""

import math
from collections.abc import Callable
from copy import replace
from dataclasses import dataclass
from itertools import batched, pairwise

import anyio
from msgspec import Raw

from app.cache.listing import POLL_OVERLAP_SECONDS
from app.cache.progress import Coverage, Interval
from app.domain.times import DAY
from app.errors import InvalidResponseError, ResponseTooLargeError, UnavailableError
from app.integrations.rmwhub.client import HUB_NAME, HubClient, SearchPath
from app.reconcile.context import RunContext
from app.transport.concurrency import SingleFlight, map_concurrently

DEFAULT_PAGE_SIZE = 1000
MAX_PAGE_SIZE = 16_000
MAX_TIMESTAMP = 2**40
_MIN_SERVER_PAGE_LIMIT = 100  # a shorter page is taken to be the last
_MIN_SIZE_TO_SKIP_AHEAD = 4000
_MAX_CONCURRENT_PAGE_SIZE = 8000  # each such page in flight takes about 7 MB
_MAX_SINGLE_ROUND_PAGE_SIZE = 2500
_ESTIMATE_MARGIN_FACTOR = 1.25
_ROWS_PER_CHECKPOINT = 1000
_SEND_DELAY_SECONDS = 0.003  # lets a waiting request use the freed slot before a page is processed

type RecordHandler = Callable[[Raw], tuple[str, int | None]]
"""Stores what it needs of a record, and returns the record's ID and its update time."""


@dataclass(frozen=True)
class _Search:
    """What stays the same from page to page."""

    handle_record: RecordHandler
    live_only: bool
    page_size: int
    grow_page_size: bool
    coverage: Coverage


@dataclass(frozen=True)
class _Page:
    start: int
    requested_size: int
    row_count: int
    set_ids: set[str]
    min_timestamp: int
    max_timestamp: int
    is_ascending: bool

    @property
    def is_full(self) -> bool:
        return self.row_count >= self.requested_size

    @property
    def has_progress(self) -> bool:
        return self.is_ascending and self.min_timestamp < self.max_timestamp

    @property
    def can_advance(self) -> bool:
        """Whether a page that starts a second before its last time starts later than it did."""
        return self.has_progress and self.max_timestamp - 1 > self.start

    def is_past(self, until: int | None) -> bool:
        if until is None or self.max_timestamp <= until:
            return False
        return self.has_progress or not self.is_full

    def estimate_pages_until(self, end: int) -> float:
        """Return how many more such pages reach `end`. Requires `has_progress`."""
        return (end - self.max_timestamp) / (self.max_timestamp - self.min_timestamp)


class HubPaginator:
    """One run's searches of one path, and what they showed about the hub."""

    def __init__(self, run: RunContext, client: HubClient, path: SearchPath) -> None:
        self.warnings: set[str] = set()
        self.is_oldest_first = True
        self.has_skipped_sets = False  # whether a tie was stepped over
        self.has_skipped_live_sets = False
        self._run = run
        self._client = client
        self._path = path
        self._max_page_size: int | None = None
        self._page_limit_key = f"largest-page:{client.account_fingerprint}"
        self._in_flight_count = 0  # pages that are being requested or processed
        self._prefetches: dict[tuple[int, int, bool], SingleFlight[list[Raw]]] = {}

    async def prefetch_first_page(self, since: int) -> None:
        """Request now the first page of a later `read_pages(since=since)` with default options."""
        await self._get_max_page_size()  # or the live list would load it, and lose its slot
        start = _get_first_start(since)
        prefetch = SingleFlight(
            self._run.task_group,
            lambda: self._client.search_sets(self._path, start, DEFAULT_PAGE_SIZE),
        )
        prefetch.start()
        self._prefetches[start, DEFAULT_PAGE_SIZE, False] = prefetch

    async def read_pages(
        self,
        handle_record: RecordHandler,
        since: int = 0,
        until: int | None = None,
        *,
        live_only: bool = False,
        page_size: int = DEFAULT_PAGE_SIZE,
        grow_page_size: bool = False,
        coverage: Coverage | None = None,
    ) -> None:
        """Pass `handle_record` every set updated from `since` on. It may stop after `until`.

        With `grow_page_size`, a full page is requested again, larger, since pages that look
        ascending can omit a back-dated set. Times in `coverage` are skipped, and it is extended.
        """
        if page_size > DEFAULT_PAGE_SIZE:
            page_size = min(page_size, await self._get_max_page_size())
        coverage = coverage or Coverage()
        search = _Search(handle_record, live_only, page_size, grow_page_size, coverage)

        async def read_gap(gap: Interval) -> None:
            start, end = gap
            await self._read_range(search, start, None if end == MAX_TIMESTAMP else end - 1)

        end = MAX_TIMESTAMP if until is None else max(since, until) + 1
        await map_concurrently(read_gap, coverage.get_gaps(since, end))

    async def _read_range(self, search: _Search, since: int, until: int | None) -> None:
        # Without `until`, the latest minutes are read last: a set that is updated moves there.
        end = self._run.now - POLL_OVERLAP_SECONDS if until is None else until
        max_row_count = 0
        previous_ids: set[str] = set()
        page = await self._fetch_page(search, _get_first_start(since), search.page_size)
        while True:
            if page.is_ascending:
                search.coverage.add_interval(since, page.max_timestamp)
            larger_size = await self._get_larger_page_size(search, page, until, end)
            if larger_size:
                page = await self._fetch_page(search, page.start, larger_size, fallback=page)
                continue
            if not page.is_full and not self._may_be_capped(page, max_row_count, previous_ids):
                break
            if page.is_past(until):
                break

            start = self._get_next_start(page, search.live_only)
            if search.grow_page_size:
                search = replace(search, page_size=page.requested_size)
            page_size = min(search.page_size, self._max_page_size or MAX_PAGE_SIZE)
            if page.is_full and page.can_advance:
                remaining_rows = page.estimate_pages_until(end) * page.row_count
                range_count, range_page_size = await self._plan_split(
                    remaining_rows, page, page_size
                )
                if range_count > 1:
                    bounded_search = replace(
                        search, page_size=range_page_size, grow_page_size=False
                    )
                    await self._read_split_range(bounded_search, start + 1, end, range_count)
                    if until is not None:
                        break
                    start = end - 1
                elif until is not None and not search.grow_page_size:
                    # A request has no upper time bound, so a whole page would run far past `until`.
                    page_size = min(page_size, _add_estimate_margin(remaining_rows))
            max_row_count = max(max_row_count, page.row_count)
            previous_ids = page.set_ids
            page = await self._fetch_page(search, start, page_size)
        search.coverage.add_interval(since, MAX_TIMESTAMP if until is None else until + 1)

    async def _plan_split(self, row_count: float, page: _Page, page_size: int) -> tuple[int, int]:
        """Return the range count and the page size with which to read about `row_count` rows."""
        slot_count = self._client.get_search_capacity(self._path) - self._in_flight_count
        page_count = math.floor(row_count / page.row_count)
        is_idle = self._in_flight_count == 0
        if is_idle and slot_count < page_count and page_size >= DEFAULT_PAGE_SIZE:
            # Slightly larger pages may finish in one round of requests.
            max_page_size = await self._get_max_page_size()
            single_round_size = _add_estimate_margin(row_count / slot_count)
            if single_round_size <= min(_MAX_SINGLE_ROUND_PAGE_SIZE, max_page_size):
                return slot_count, single_round_size
        # One range more than there are slots keeps them busy while a page is processed.
        return min(slot_count + 1, page_count), min(page_size, _MAX_CONCURRENT_PAGE_SIZE)

    async def _read_split_range(
        self, search: _Search, since: int, until: int, range_count: int
    ) -> None:
        step = (until - since) / range_count
        bounds = [since + round(step * index) for index in range(range_count + 1)]
        await map_concurrently(lambda pair: self._read_range(search, *pair), pairwise(bounds))

    async def _get_larger_page_size(
        self, search: _Search, page: _Page, until: int | None, end: int
    ) -> int | None:
        """Return the size at which to request `page` again, or None to go on."""
        if not page.is_full:
            return None
        if not search.grow_page_size and (page.can_advance or page.is_past(until)):
            return None
        max_page_size = await self._get_max_page_size()
        if page.requested_size >= max_page_size:
            return None
        is_large = page.requested_size >= _MIN_SIZE_TO_SKIP_AHEAD and page.can_advance
        if is_large and page.estimate_pages_until(end) * page.row_count > max_page_size:
            return max_page_size  # the sizes in between would evidently be full too
        return min(max(2 * page.requested_size, _MIN_SERVER_PAGE_LIMIT), max_page_size)

    def _may_be_capped(self, page: _Page, max_row_count: int, previous_ids: set[str]) -> bool:
        """Return whether the hub may have truncated `page`, which is not full."""
        if page.row_count < max(_MIN_SERVER_PAGE_LIMIT, min(max_row_count, page.requested_size)):
            return False
        is_tie = page.min_timestamp == page.max_timestamp
        is_round_count = page.row_count % _MIN_SERVER_PAGE_LIMIT == 0
        if is_tie or (is_round_count and not page.is_ascending):
            self.warnings.add(
                f"it returned {page.row_count:,} sets when more were requested; "
                "if it caps its responses, some sets were not read"
            )
        return is_tie or not page.set_ids <= previous_ids

    def _get_next_start(self, page: _Page, live_only: bool) -> int:
        if page.is_full and not page.is_ascending:
            raise InvalidResponseError(
                f"{HUB_NAME} has over {page.row_count:,} matching sets and does not return them "
                "oldest first, so it cannot be paginated. Nothing was planned from it. "
                "Tell the hub's operators."
            )
        is_tie = page.min_timestamp == page.max_timestamp
        if not is_tie and page.max_timestamp - 1 > page.start:
            return page.max_timestamp - 1
        if page.max_timestamp < page.start:
            raise InvalidResponseError(
                f"{HUB_NAME} ignores start_datetime_utc, so it cannot be paginated. "
                "Tell the hub's operators."
            )
        if page.is_full:
            self.has_skipped_sets = True
            self.has_skipped_live_sets |= live_only
            self.warnings.add(
                f"over {page.row_count:,} of its sets share one update time, "
                "so some of those were not read"
            )
        if not is_tie and page.max_timestamp > page.start:
            return page.max_timestamp
        return page.max_timestamp + 1

    async def _get_max_page_size(self) -> int:
        """A page size that failed is not requested again for a day."""
        if self._max_page_size is None:
            stored = await self._run.load_state(self._page_limit_key, tuple[int, int])
            max_page_size, failed_at = stored or (MAX_PAGE_SIZE, 0)
            is_recent = 0 <= self._run.now - failed_at < DAY
            self._max_page_size = max_page_size if is_recent else MAX_PAGE_SIZE
        return self._max_page_size

    async def _fetch_page(
        self, search: _Search, start: int, size: int, fallback: _Page | None = None
    ) -> _Page:
        """If the hub fails at `size`, return `fallback`, or else a smaller page."""
        self._in_flight_count += 1
        try:
            rows = await self._fetch_rows(start, size, search.live_only)
        except UnavailableError as error:
            # Sets with long paths can make a page of any size too large.
            is_too_large = isinstance(error, ResponseTooLargeError) and size > 1
            if size <= DEFAULT_PAGE_SIZE and not is_too_large:
                raise
        else:
            return await self._read_rows(search, start, size, rows)
        finally:
            self._in_flight_count -= 1

        # The limit is lowered only after a smaller page has worked, so that an outage sets none.
        smaller_size = min(size // 2, DEFAULT_PAGE_SIZE)
        page = fallback or await self._fetch_page(search, start, smaller_size)
        max_page_size = max(size // 2, page.requested_size)
        self._max_page_size = min(max_page_size, await self._get_max_page_size())
        if size > DEFAULT_PAGE_SIZE:
            limit = max(max_page_size, DEFAULT_PAGE_SIZE), self._run.now
            await self._run.save_state(self._page_limit_key, limit)
        return page

    async def _read_rows(self, search: _Search, start: int, size: int, rows: list[Raw]) -> _Page:
        if len(rows) >= DEFAULT_PAGE_SIZE and self._in_flight_count > 1:
            await anyio.sleep(_SEND_DELAY_SECONDS)
        records: list[tuple[str, int | None]] = []
        for batch in batched(rows, _ROWS_PER_CHECKPOINT, strict=False):
            records += map(search.handle_record, batch)
            await self._run.deadline.checkpoint()
        timestamps = [timestamp for _, timestamp in records if timestamp is not None] or [start]
        is_ascending = timestamps == sorted(timestamps)
        self.is_oldest_first &= is_ascending
        set_ids = {set_id for set_id, _ in records}
        return _Page(
            start, size, len(rows), set_ids, min(timestamps), max(timestamps), is_ascending
        )

    async def _fetch_rows(self, start: int, size: int, live_only: bool) -> list[Raw]:
        if prefetch := self._prefetches.pop((start, size, live_only), None):
            return await prefetch.get_result()
        return await self._client.search_sets(
            self._path, start, size, live_only, retry=size <= DEFAULT_PAGE_SIZE
        )


def _add_estimate_margin(row_count: float) -> int:
    return _MIN_SERVER_PAGE_LIMIT + math.ceil(row_count * _ESTIMATE_MARGIN_FACTOR)


def _get_first_start(since: int) -> int:
    """Start a second early, in case the hub's time filter is exclusive."""
    return max(0, since - 1)
