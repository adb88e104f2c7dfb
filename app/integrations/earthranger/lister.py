"""Lists a site: all live sets, the changes, a rescan, the hauled sets, and sets by ID.

Pages are numbered, so they can be read concurrently. They are no snapshot, though: a haul between
two requests moves a row onto a page that was already read. So a list is complete only when its IDs
add up to the site's count.
"""

import math
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable
from contextlib import nullcontext
from copy import replace
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Self, override

from msgspec import Raw
from xxhash import xxh3_64_intdigest

from app.cache.lister import RescanProgress
from app.cache.listing import POLL_OVERLAP_SECONDS, FullListReason
from app.cache.live_sets import CacheUpdate, LiveSetCache
from app.cache.progress import Coverage, ListProgress
from app.domain.ids import is_valid_site_id
from app.domain.model import GearSet
from app.domain.times import HOUR, format_iso
from app.errors import InvalidResponseError, SyncError
from app.integrations.earthranger import wire
from app.integrations.earthranger.client import SITE_LIMITS, BuoyClient
from app.transport.concurrency import map_concurrently, run_workers
from app.transport.deadline import Clock
from app.transport.executor import run_jobs
from app.transport.limiter import background_reads

_LIVE_QUERY = {"state": "deployed"}
_HAULED_QUERY = {"state": "hauled"}
_MIN_PAGE_SIZE = 50
_DEFAULT_PAGE_SIZE = 500
_MAX_PAGE_SIZE = 1000
_SMALL_SITE_PAGE_COUNT = 6  # which leaves slots for a run's other requests
_SMALL_SITE_GROWTH_FACTOR = 1.05
_MIN_RESCAN_PAGE_COUNT = 4
_REQUEST_COST_IN_ROWS = 50
_MAX_LIST_PASSES = 4

type RowHandler = Callable[[Raw], str | None]
"""Stores what it needs of a row, and returns the row's ID."""


class SiteSetCache(LiveSetCache):
    """A site's live sets, of every manufacturer."""

    def __init__(self) -> None:
        super().__init__()
        self.max_page_size = _MAX_PAGE_SIZE  # a site may return fewer rows than requested
        self.rescan_offset = 0.0  # where the next rescan starts, as a fraction of the list
        self.uncached_row_count = 0  # how many more live rows the last rescan's count showed
        self.unidentified_count = 0  # live rows without an ID, in the last full list
        self._counts_by_manufacturer = defaultdict[str, int](int)

    def count_manufacturer_sets(self, manufacturer: str) -> int:
        return self._counts_by_manufacturer[manufacturer.lower()]

    @override
    def copy(self) -> Self:
        other = super().copy()
        other._counts_by_manufacturer = self._counts_by_manufacturer.copy()
        return other

    @override
    def _index_record(self, key: str, record: GearSet) -> None:
        super()._index_record(key, record)
        self._counts_by_manufacturer[record.manufacturer.strip().lower()] += 1

    @override
    def _unindex_record(self, key: str, record: GearSet) -> None:
        super()._unindex_record(key, record)
        self._counts_by_manufacturer[record.manufacturer.strip().lower()] -= 1


@dataclass
class _ListPass:
    """What one pass over a list's pages returned."""

    set_ids: set[str] = field(default_factory=set)
    unidentified_count: int = 0
    reported_counts: set[int] = field(default_factory=set)

    @property
    def row_count(self) -> int:
        return len(self.set_ids) + self.unidentified_count


class SiteSetLister:
    """One run's list requests to a site, and those results that do not belong in the cache."""

    needs_changes_with_full_list = False
    full_list_reason: FullListReason | None = None

    def __init__(
        self,
        client: BuoyClient,
        cache: SiteSetCache,
        non_live_sets: dict[str, GearSet],
        clock: Clock,
    ) -> None:
        self.name = client.name
        self.non_live_sets = non_live_sets  # fetched by ID, and hauled or invalid
        self.errors: list[SyncError] = []  # of single sets
        self.has_rows_without_id = False
        self._client = client
        self._cache = cache
        self._clock = clock

    @property
    def clock_lag_seconds(self) -> int:
        return self._client.clock_lag_seconds

    async def list_all_sets(self, update: CacheUpdate, progress: ListProgress) -> bool:
        cache = self._cache
        if not progress.is_resumed:
            cache.max_page_size = _MAX_PAGE_SIZE
        expected_count = len(cache)
        if cache.polled_at is None:
            # The count costs one small request, and lets all pages be requested at once.
            expected_count = await self._count_rows(_LIVE_QUERY)
            if not expected_count:
                return True

        list_pass = await self._list_rows(
            _LIVE_QUERY, lambda raw: self._store_row(raw, update), expected_count, progress
        )
        if progress.is_resumed:
            cache.unidentified_count = max(cache.unidentified_count, list_pass.unidentified_count)
        else:
            cache.unidentified_count = list_pass.unidentified_count
        cache.uncached_row_count = 0
        return True

    async def list_changed_sets(self, since: int, update: CacheUpdate) -> None:
        def store_changed_row(raw: Raw) -> str | None:
            set_id = self._store_row(raw, update)
            if set_id:
                update.changed_ids.add(set_id)
            return set_id

        async def list_changed_rows(query: dict[str, str]) -> None:
            await self._list_rows(_add_time_filter(query, since), store_changed_row)

        await map_concurrently(list_changed_rows, (_LIVE_QUERY, _HAULED_QUERY))

    async def rescan_sets(self, size: int, update: CacheUpdate, progress: RescanProgress) -> None:
        """The list is cut into equal pages, so that any consecutive ones hold `size` rows."""
        cache = self._cache
        row_count = len(cache) + cache.uncached_row_count
        if size >= len(cache):
            size = row_count
        rescan_page_count = max(_MIN_RESCAN_PAGE_COUNT, math.ceil(size / cache.max_page_size))
        total_page_count = max(
            row_count * rescan_page_count // size, math.ceil(row_count / cache.max_page_size)
        )
        page_size = math.ceil(row_count / total_page_count)
        total_page_count = math.ceil(row_count / page_size)  # rounding up may have emptied some
        rescan_page_count = min(rescan_page_count, total_page_count)
        start = round(cache.rescan_offset * total_page_count, 6)
        first_index = math.floor(start)
        read_indexes = Coverage()
        reported_counts: list[int] = []

        async def read_page(index: int) -> None:
            page = await self._fetch_page(_LIVE_QUERY, page_size, index % total_page_count + 1)
            if page is not None:
                reported_counts.append(page.count)
                for raw in page.results:
                    self._store_row(raw, update)
            read_indexes.add_interval(index, index + 1)

        try:
            indexes = range(first_index, first_index + rescan_page_count)
            await run_workers(read_page, indexes, SITE_LIMITS.max_concurrency)
        finally:
            end_index = read_indexes.get_contiguous_end(first_index)
            if end_index - first_index == total_page_count:
                progress.covered_fraction = 1
            elif end_index > first_index:
                progress.covered_fraction = (end_index - start) / total_page_count
                cache.rescan_offset = end_index % total_page_count / total_page_count
        reported_count = max(reported_counts or [await self._count_rows(_LIVE_QUERY)])
        cache.uncached_row_count = max(0, reported_count - len(cache))
        progress.live_set_count = reported_count - cache.unidentified_count

    async def fetch_sets_by_id(self, set_ids: Collection[str], update: CacheUpdate) -> None:
        """A set that cannot be read fails alone, and keeps its cached row."""

        async def fetch_set(set_id: str) -> None:
            try:
                gear = await self._client.fetch_set(set_id)
            except SyncError:
                reason = "the request for this set by ID failed"
                self._store_fetched_set(wire.build_invalid_set(set_id, reason), update)
                raise
            if set_id in self._client.forbidden_ids and set_id in self._cache:
                update.mark_seen(set_id)
            elif gear:
                self._store_fetched_set(gear, update)

        valid_ids = sorted(filter(is_valid_site_id, set_ids))
        tracker = await run_jobs(fetch_set, valid_ids, 2 * SITE_LIMITS.max_concurrency)
        if tracker.is_aborted:
            raise tracker.errors[-1]
        self.errors += tracker.errors

    async def count_live_sets(self) -> int:
        return await self._count_rows(_LIVE_QUERY) - self._cache.unidentified_count

    async def fetch_uncached_sets(self, set_ids: Collection[str], update: CacheUpdate) -> None:
        """Fetch sets that are not live: by ID, unless listing all hauled sets is cheaper."""
        if len(set_ids) > SITE_LIMITS.max_concurrency**2:
            hauled_count = await self._count_rows(_HAULED_QUERY)
            if not hauled_count:
                return
            if hauled_count <= len(set_ids) * _REQUEST_COST_IN_ROWS:
                hauled_sets = await self.list_hauled_sets(None, lambda gear: gear.id in set_ids)
                self.non_live_sets |= hauled_sets
                return
        await self.fetch_sets_by_id(set_ids, update)

    async def list_hauled_sets(
        self,
        since: int | None,
        predicate: Callable[[GearSet], bool],
        resume_key: Hashable = None,
        excluded_manufacturer: str | None = None,
    ) -> dict[str, GearSet]:
        """Return the hauled sets updated since `since` that satisfy `predicate`.

        If it runs out of time, the next call with the same `resume_key` resumes it. The result may
        then include older sets. Rows of `excluded_manufacturer` are not even converted.
        """
        now = self._clock.now()
        is_history = since is None or now - since > HOUR
        with (
            background_reads() if is_history else nullcontext(),
            self._cache.suspended_histories.resume(resume_key, now) as progress,
        ):
            if not progress.is_resumed or (since or 0) < (progress.since or 0):
                progress.is_resumed = False
                progress.since = since
                progress.coverage = Coverage()

            def store_hauled_row(raw: Raw) -> str | None:
                row = wire.decode_row(raw)
                if row is None:
                    return None
                if excluded_manufacturer and row.manufacturer == excluded_manufacturer:
                    return row.id
                gear = wire.convert_row(row)
                if predicate(gear):
                    progress.hauled_sets[gear.id] = gear
                return gear.id

            query = _add_time_filter(_HAULED_QUERY, progress.since)
            expected_count = await self._count_rows(query) if is_history else 0
            await self._list_rows(query, store_hauled_row, expected_count, progress)
            if not progress.is_resumed:
                return progress.hauled_sets

            changes_since = progress.started_at - self.clock_lag_seconds - POLL_OVERLAP_SECONDS
            await self._list_rows(_add_time_filter(_HAULED_QUERY, changes_since), store_hauled_row)
            return {
                set_id: gear
                for set_id, gear in progress.hauled_sets.items()
                if set_id not in self._cache  # deployed again since an earlier run listed it
            }

    def _store_row(self, raw: Raw, update: CacheUpdate) -> str | None:
        row = wire.decode_row(raw)
        if row is None:
            return None
        set_id = row.id
        digest = xxh3_64_intdigest(raw)
        if not update.mark_seen_if_unchanged(set_id, digest):
            gear = wire.convert_row(row)
            set_id = gear.id
            if not gear.is_live:
                return set_id
            update.put_set(gear, digest)
        # This row is newer than any fetch by ID.
        self.non_live_sets.pop(set_id, None)
        self._client.forbidden_ids.discard(set_id)
        return sys.intern(set_id)

    def _store_fetched_set(self, gear: GearSet, update: CacheUpdate) -> None:
        if gear.validation_error:
            update.mark_seen(gear.id)
        if gear.validation_error or not gear.is_live:
            self.non_live_sets[gear.id] = gear
            return
        if listed := self._cache.get(gear.id):
            # Unlike the list, a fetch by ID omits the devices that have no position.
            positioned_devices = tuple(device for device in listed.devices if device.position)
            if gear == replace(listed, devices=positioned_devices):
                update.mark_seen(gear.id)
                return
        update.put_set(gear)

    async def _count_rows(self, query: dict[str, str]) -> int:
        page = await self._fetch_page(query, page_size=1, page_number=1)
        return page.count if page else 0

    async def _list_rows(
        self,
        query: dict[str, str],
        handle_row: RowHandler,
        expected_count: int = 0,
        progress: ListProgress | None = None,
    ) -> _ListPass:
        """Read again, and merge, until the rows add up. A resumed list is read only to its end."""
        coverage = progress.coverage if progress else Coverage()
        if progress and progress.is_resumed:
            offset = coverage.get_contiguous_end(0)
            return await self._read_pages(query, handle_row, expected_count, coverage, offset)

        merged = _ListPass()
        for pass_index in range(_MAX_LIST_PASSES):
            list_pass = await self._read_pages(query, handle_row, expected_count, coverage)
            if list_pass.reported_counts == {list_pass.row_count}:
                return list_pass
            merged.set_ids |= list_pass.set_ids
            merged.unidentified_count = list_pass.unidentified_count
            merged.reported_counts.add(max(list_pass.reported_counts))
            # Rows that were added meanwhile are in the next run's changes.
            if pass_index and merged.row_count >= min(merged.reported_counts):
                return merged
        raise InvalidResponseError(
            f"{self.name} listed {len(merged.set_ids)} of its {max(list_pass.reported_counts)} "
            f"sets in {_MAX_LIST_PASSES} passes, so nothing was planned for it. "
            "The next run retries."
        )

    async def _read_pages(
        self,
        query: dict[str, str],
        handle_row: RowHandler,
        expected_count: int,
        coverage: Coverage,
        offset: int = 0,
    ) -> _ListPass:
        """Read to the end of the list, from one page before the row at `offset`."""
        list_pass = _ListPass()
        page_size = min(_choose_page_size(expected_count), self._cache.max_page_size)
        is_exhausted = False

        async def read_page(number: int) -> None:
            nonlocal is_exhausted
            page = await self._fetch_page(query, page_size, number)
            previous_row_count = list_pass.row_count
            if page is not None:
                list_pass.reported_counts.add(page.count)
                for set_id in map(handle_row, page.results):
                    if set_id is None:
                        list_pass.unidentified_count += 1
                        self.has_rows_without_id = True
                    else:
                        list_pass.set_ids.add(set_id)
                served_size = min(page_size, self._cache.max_page_size)
                coverage.add_interval((number - 1) * served_size, number * served_size)
            # The count may promise rows that are not there.
            is_exhausted |= list_pass.row_count == previous_row_count

        async def read_page_range(first_number: int, last_number: int) -> None:
            numbers = takewhile(lambda _: not is_exhausted, range(first_number, last_number + 1))
            await run_workers(read_page, numbers, SITE_LIMITS.max_concurrency)

        # The responses give the count and the site's page size, which may call for further pages.
        first_number = max(1, offset // page_size)
        last_expected_number = max(first_number, math.ceil(expected_count / page_size))
        await read_page_range(first_number, last_expected_number)
        row_count = max(list_pass.reported_counts, default=0)
        last_number = math.ceil(row_count / min(page_size, self._cache.max_page_size))
        await read_page_range(last_expected_number + 1, last_number)
        return list_pass

    async def _fetch_page(
        self, query: dict[str, str], page_size: int, page_number: int
    ) -> wire.SitePage | None:
        page = await self._client.fetch_page(query, page_size, page_number)
        if page is None or page_number > 1 or not page.next:
            return page
        if 0 < len(page.results) < min(page_size, page.count):
            self._cache.max_page_size = len(page.results)
        return page


def _add_time_filter(query: dict[str, str], since: int | None) -> dict[str, str]:
    return query if since is None else query | {"updated_since": format_iso(since)}


def _choose_page_size(expected_count: int) -> int:
    """A small site is read in several concurrent pages, with room for the sets it has gained."""
    if not expected_count:
        return _DEFAULT_PAGE_SIZE
    page_size = math.ceil(_SMALL_SITE_GROWTH_FACTOR * expected_count / _SMALL_SITE_PAGE_COUNT)
    return max(_MIN_PAGE_SIZE, page_size)
