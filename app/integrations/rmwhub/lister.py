"""Lists the hub: all live sets, the changes, a rescan, the history, and single sets.

The hub can be searched only by update time. So a rescan is a time range, and a single set is
searched for at the time that it had. Live sets go into the cache. Hauled ones are kept for one run,
so that a haul that the hub withdraws is forgotten too.
"""

import math
import sys
from bisect import bisect_left
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Hashable, Iterable
from typing import Protocol, Self, override

from msgspec import Raw
from xxhash import xxh3_64_intdigest

from app.cache.indexed_cache import IndexedCache
from app.cache.lister import RescanProgress
from app.cache.listing import FullListReason
from app.cache.live_sets import CacheUpdate, LiveSetCache
from app.cache.progress import Coverage, Interval, ListProgress
from app.domain.model import GearSet, get_link_keys
from app.domain.times import HOUR
from app.integrations.rmwhub.client import HUB_LIMITS, HUB_NAME, HubClient
from app.integrations.rmwhub.pagination import (
    DEFAULT_PAGE_SIZE,
    MAX_TIMESTAMP,
    HubPaginator,
    RecordHandler,
)
from app.integrations.rmwhub.parsing import convert_hub_record, get_hauled_trap_ids, to_site_id
from app.integrations.rmwhub.resolution import is_newer
from app.integrations.rmwhub.wire import decode_hub_record, get_index_time
from app.reconcile.context import RunContext
from app.transport.concurrency import gather_pair, run_workers
from app.transport.limiter import background_reads

_MIN_RESCAN_RANGE_COUNT = 3
_MAX_RANGE_ROWS = 900  # so that a range fits in a default page
_PAGE_MARGIN_ROWS = 10  # these show that a page reaches past the end of its range
_LOOKUP_PAGE_SIZE = 20
_SEARCH_PAGE_SIZE = 400
_MAX_SINGLE_SEARCHES = 40


class HubSetCache(LiveSetCache):
    """The hub's live sets."""

    def __init__(self) -> None:
        super().__init__()
        self.index_times: dict[str, int] = {}  # the time by which the hub finds each set
        self.next_rescan_start = 0
        self.is_oldest_first = True

    @override
    def copy(self) -> Self:
        other = super().copy()
        other.index_times = self.index_times.copy()
        return other

    @override
    def _unindex_record(self, key: str, record: GearSet) -> None:
        super()._unindex_record(key, record)
        self.index_times.pop(key, None)


class HistoryFilter(Protocol):
    """Selects the hauled sets to keep, since the whole history would not fit in memory."""

    def may_be_relevant(self, set_id: str, trap_ids: Iterable[str]) -> bool:
        """Return False if `is_relevant` would, so that the record need not be converted."""

    def is_relevant(self, hauled: GearSet) -> bool: ...


class HubSetLister:
    """One run's searches of the hub, and the hauled sets that they returned."""

    name = HUB_NAME
    needs_changes_with_full_list = True

    def __init__(
        self, run: RunContext, client: HubClient, cache: HubSetCache, keep_raw: bool
    ) -> None:
        self.paginator = HubPaginator(run, client, "search_hub/")
        self.hauled_sets = IndexedCache(GearSet, get_link_keys)
        self.unread_haul_ids: set[str] = set()  # an earlier run read these, in a list resumed here
        self.history_start = run.now  # every set updated since then has been read
        # Returns the connection's start of the changes, which may precede the cache's.
        self.load_changes_start: Callable[[], Awaitable[int]] | None = None
        self._run = run
        self._client = client
        self._cache = cache
        self._keep_raw = keep_raw

    @property
    def full_list_reason(self) -> FullListReason | None:
        return None if self._cache.is_oldest_first else FullListReason.UNORDERED

    @property
    def clock_lag_seconds(self) -> int:
        return self._client.clock_lag_seconds

    async def list_all_sets(self, update: CacheUpdate, progress: ListProgress) -> bool:
        # A search writes nothing, so it can read small pages concurrently.
        is_search = bool(self._run.request.search)
        page_size = _SEARCH_PAGE_SIZE if is_search else DEFAULT_PAGE_SIZE
        while not progress.is_resumed and page_size <= len(self._cache):
            page_size *= 2  # a smaller page would be full, and so requested again
        await self.paginator.read_pages(
            self._build_record_handler(update),
            until=update.changes_since,
            live_only=True,
            page_size=page_size,
            grow_page_size=not is_search,
            coverage=progress.coverage,
        )
        self._cache.is_oldest_first = self.paginator.is_oldest_first
        return not self.paginator.has_skipped_live_sets

    async def list_changed_sets(self, since: int, update: CacheUpdate) -> None:
        handle_record = self._build_record_handler(update)

        def handle_changed_record(raw: Raw) -> tuple[str, int | None]:
            set_id, index_time = handle_record(raw)
            update.changed_ids.add(set_id)
            return set_id, index_time

        async def list_changes_since(start: int) -> None:
            page_size = self._choose_changes_page_size(start)
            await self.paginator.read_pages(handle_changed_record, start, page_size=page_size)

        earliest = since
        if self.load_changes_start:
            earliest = min(since, max(await self.load_changes_start(), self._run.window_start))
        if since - earliest <= HOUR:
            await list_changes_since(earliest)
        else:  # after an outage, the backlog may take several runs to read
            resume_key = self._run.connection.id, "changes"
            await gather_pair(
                list_changes_since(since),
                self._list_sets_resumably(resume_key, earliest, since, handle_changed_record),
            )
        self.load_changes_start = None
        self.history_start = min(self.history_start, earliest)

    async def rescan_sets(self, size: int, update: CacheUpdate, progress: RescanProgress) -> None:
        cache = self._cache
        index_times = cache.index_times.copy()
        sorted_times = sorted(index_times.values())
        time_ranges = _select_rescan_ranges(sorted_times, cache.next_rescan_start, size)
        finished_ranges: set[Interval] = set()

        async def read_range(time_range: Interval) -> None:
            start, end = time_range
            if update.changes_since is not None:  # the changes request reads the later times
                end = min(end, update.changes_since)
            if _count_times_between(sorted_times, start, end) > 0:
                await self._read_live_range(start, end, sorted_times, update)
            finished_ranges.add(time_range)

        try:
            await run_workers(read_range, time_ranges, HUB_LIMITS.max_concurrency)
        finally:
            covered = Coverage()
            for start, end in time_ranges:
                if (start, end) not in finished_ranges:
                    break
                covered.add_interval(start, end)
                cache.next_rescan_start = end % MAX_TIMESTAMP
            covered_ids = [
                set_id
                for start, end in covered.intervals
                for set_id, index_time in index_times.items()
                if start <= index_time < end
            ]
            progress.covered_fraction = len(covered_ids) / max(1, len(index_times))
            if not self.paginator.has_skipped_sets:
                progress.expected_ids = covered_ids
            cache.is_oldest_first &= self.paginator.is_oldest_first

    async def fetch_sets_by_id(self, set_ids: Collection[str], update: CacheUpdate) -> None:
        """Sets with nearby update times share a request."""
        index_times = self._cache.index_times
        requested_times = {index_times[set_id] for set_id in set_ids if set_id in index_times}
        if not requested_times:
            return
        sorted_times = sorted(index_times.values())
        time_ranges: list[Interval] = []
        for index_time in sorted(requested_times):
            start = index_time
            if time_ranges:
                previous_start, previous_end = time_ranges[-1]
                gap_rows = _count_times_between(sorted_times, previous_end, index_time)
                merged_rows = _count_times_between(sorted_times, previous_start, index_time + 1)
                if gap_rows <= _LOOKUP_PAGE_SIZE and merged_rows <= _MAX_RANGE_ROWS:
                    start, _ = time_ranges.pop()
            time_ranges.append((start, index_time + 1))

        async def read_range(time_range: Interval) -> None:
            await self._read_live_range(*time_range, sorted_times, update)

        await run_workers(read_range, time_ranges, HUB_LIMITS.max_concurrency)

    async def count_live_sets(self) -> None:
        return None

    async def prefetch_history(self) -> None:
        """Request the first page of the sync window while the live sets are being read."""
        window_start = self._run.window_start
        if self._get_history_resume_key(window_start) not in self._cache.suspended_histories:
            with background_reads():
                await self.paginator.prefetch_first_page(window_start)

    async def list_history(
        self, since: int, until: int, history_filter: HistoryFilter, update: CacheUpdate
    ) -> None:
        resume_key = self._get_history_resume_key(since)
        handle_record = self._build_record_handler(update, history_filter)
        with background_reads():
            await self._list_sets_resumably(resume_key, since, until, handle_record)

    async def list_history_at(
        self, update_times: Collection[int], history_filter: HistoryFilter, update: CacheUpdate
    ) -> None:
        """Read the sets that were updated at `update_times`, without the history in between."""
        handle_record = self._build_record_handler(update, history_filter)

        async def read_sets_at(update_time: int) -> None:
            await self.paginator.read_pages(
                handle_record, update_time, update_time, page_size=_LOOKUP_PAGE_SIZE
            )

        with background_reads():
            if len(update_times) <= _MAX_SINGLE_SEARCHES:
                await run_workers(read_sets_at, update_times, HUB_LIMITS.max_concurrency)
            else:
                await self.paginator.read_pages(handle_record, min(update_times), max(update_times))

    async def refresh_hauled_sets(
        self, set_ids: Collection[str], history_filter: HistoryFilter, update: CacheUpdate
    ) -> None:
        """Read again the oldest of `set_ids` that are in `unread_haul_ids`."""
        unread_sets = [
            self.hauled_sets[set_id] for set_id in self.unread_haul_ids.intersection(set_ids)
        ]
        update_times = sorted({gear.updated for gear in unread_sets})[:_MAX_SINGLE_SEARCHES]
        await self.list_history_at(update_times, history_filter, update)
        for gear in unread_sets:
            if gear.updated in update_times and gear.id in self.unread_haul_ids:  # withdrawn
                self.unread_haul_ids.remove(gear.id)
                self.hauled_sets.remove_record(gear.id)

    def _get_history_resume_key(self, since: int) -> Hashable:
        """A lookup's shorter first search must not discard the whole window's progress."""
        is_whole_window = since <= self._run.window_start
        return self._run.connection.id, self._run.list_options.policy, is_whole_window

    async def _list_sets_resumably(
        self, resume_key: Hashable, since: int, until: int, handle_record: RecordHandler
    ) -> None:
        with self._cache.suspended_histories.resume(resume_key, self._run.now) as progress:
            for set_id, gear in progress.hauled_sets.items():
                if set_id not in self.hauled_sets:
                    self.hauled_sets.put_record(set_id, gear)
                    self.unread_haul_ids.add(set_id)
            try:
                await self.paginator.read_pages(
                    handle_record, since, until, coverage=progress.coverage
                )
            except BaseException:
                progress.hauled_sets = dict(self.hauled_sets.items())
                raise

    async def _read_live_range(
        self, start: int, end: int, sorted_times: list[int], update: CacheUpdate
    ) -> None:
        """The cached times size the page, so that one request is enough even for a large tie."""
        page_size = _count_times_between(sorted_times, start - 1, end) + _PAGE_MARGIN_ROWS
        await self.paginator.read_pages(
            self._build_record_handler(update), start, end - 1, live_only=True, page_size=page_size
        )

    def _choose_changes_page_size(self, since: int) -> int:
        """Make room for the largest cached tie, which would otherwise be read in growing pages."""
        tie_sizes = Counter(time for time in self._cache.index_times.values() if time >= since - 1)
        max_tie_size = max(tie_sizes.values(), default=0)
        return DEFAULT_PAGE_SIZE + (max_tie_size if max_tie_size > _MAX_RANGE_ROWS else 0)

    def _build_record_handler(
        self, update: CacheUpdate, history_filter: HistoryFilter | None = None
    ) -> RecordHandler:
        index_times = self._cache.index_times

        def handle_record(raw: Raw) -> tuple[str, int | None]:
            header, record = decode_hub_record(raw)
            set_id = to_site_id(header.set_id)
            digest = xxh3_64_intdigest(raw)
            if set_id and update.mark_seen_if_unchanged(set_id, digest):
                return set_id, index_times.get(set_id)

            index_time = get_index_time(header)
            if history_filter and set_id and record:
                trap_ids = get_hauled_trap_ids(record)
                if trap_ids is not None and not history_filter.may_be_relevant(set_id, trap_ids):
                    return set_id, index_time

            gear = convert_hub_record(set_id, header, record, raw if self._keep_raw else None)
            if not gear.is_live:
                if history_filter is None or history_filter.is_relevant(gear):
                    self._store_hauled_set(gear)
            elif self._should_replace_cached_set(gear, update):
                is_stored = update.put_set(gear, digest)
                if is_stored and index_time is not None:
                    index_times[sys.intern(gear.id)] = index_time
            return gear.id, index_time

        return handle_record

    def _store_hauled_set(self, gear: GearSet) -> None:
        stored = None if gear.id in self.unread_haul_ids else self.hauled_sets.get(gear.id)
        if stored is None or is_newer(gear, stored):
            self.hauled_sets.put_record(gear.id, gear)
            self.unread_haul_ids.discard(gear.id)

    def _should_replace_cached_set(self, gear: GearSet, update: CacheUpdate) -> bool:
        cached = self._cache.get(gear.id)
        if cached is None:
            return True
        if gear.id in update.seen_ids:  # the hub has both copies
            return is_newer(gear, cached)
        return update.is_full_list or gear.updated >= cached.updated


def _count_times_between(sorted_times: list[int], start: int, end: int) -> int:
    return bisect_left(sorted_times, end) - bisect_left(sorted_times, start)


def _select_rescan_ranges(sorted_times: list[int], start: int, size: int) -> list[Interval]:
    """Return consecutive ranges from `start` that hold `size` of the times, wrapping at the end."""
    remaining_count = min(size, len(sorted_times))
    range_count = max(_MIN_RESCAN_RANGE_COUNT, math.ceil(remaining_count / _MAX_RANGE_ROWS))
    range_size = math.ceil(remaining_count / range_count)
    time_ranges = []
    while remaining_count > 0:
        if start > sorted_times[-1]:
            start = 0
        first_index = bisect_left(sorted_times, start)
        end_index = min(first_index + min(range_size, remaining_count), len(sorted_times))
        last_time = sorted_times[end_index - 1]
        is_large_tie = _count_times_between(sorted_times, last_time, last_time + 1) > range_size
        if is_large_tie and sorted_times[first_index] < last_time:
            end = last_time  # a page that ends in a tie is requested again, so a tie goes alone
        elif last_time == sorted_times[-1]:
            end = MAX_TIMESTAMP
        else:
            end = last_time + 1
        time_ranges.append((start, end))
        remaining_count -= _count_times_between(sorted_times, start, end)
        start = end
    return time_ranges
