"""Keeps the cache of a site or a source current without listing everything in every run.

A small fleet is listed in full. For a large one, each run requests the changes and rescans part of
the live sets, so that all are checked about hourly. The changes request can miss a change, such as
a back-dated report. For an hour after one is found, rescans are five times as large.
"""

import math
import time
from collections.abc import Awaitable, Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import batched

import anyio

from app.cache.lister import RescanProgress, SetLister
from app.cache.listing import (
    POLL_OVERLAP_SECONDS,
    FullListReason,
    ListMode,
    ListOptions,
    ListPolicy,
    ListStatus,
)
from app.cache.live_sets import CacheUpdate, LiveSetCache, Rotation
from app.cache.progress import ListProgress
from app.domain.times import HOUR, MINUTE
from app.errors import InvalidResponseError, RunAbortedError, SyncError, UnavailableError
from app.transport.concurrency import gather_pair
from app.transport.deadline import Deadline
from app.transport.limiter import background_reads

_POLL_INTERVAL_SECONDS = 3 * MINUTE
_ROTATION_SECONDS = HOUR
_ESCALATION_FACTOR = 5
_RESCAN_TIME_FRACTION = 0.25
_FETCH_COST_IN_ROWS = 20  # fetching one set costs a service about as much as listing this many
_MAX_FETCH_BATCH_SIZE = 1000
_MAX_COUNT_ATTEMPTS = 8  # on a busy site, most counts race with a write
_HAUL_RETENTION_SECONDS = 2 * HOUR

_INCREMENTAL_POLICIES = (ListPolicy.SCHEDULED, ListPolicy.RELAY, ListPolicy.QUERY)
_READ_ONLY_POLICIES = (ListPolicy.QUERY, ListPolicy.PREVIEW, ListPolicy.SEARCH)


class CachePoller:
    """One run's reads of one service. Only pollers write to a cache."""

    def __init__(
        self, cache: LiveSetCache, lister: SetLister, deadline: Deadline, options: ListOptions
    ) -> None:
        self.list_status: ListStatus | None = None
        self.errors: list[SyncError] = []  # of the rescan; the cache is still fit to plan from
        self._cache = cache
        self._lister = lister
        self._deadline = deadline
        self._policy = options.policy
        self._threshold = options.full_list_threshold
        self._poll_lock = anyio.Lock()
        self._fallback_lock = anyio.Lock()  # for the larger reads that a run's targets may trigger
        self._server_polled_at: int | None = None  # when this run's last successful poll began
        self._monotonic_polled_at = -math.inf
        self._changes_since = 0
        self._read_ids: set[str] = set()
        self._has_read_all = False
        self._has_found_missed_change = False
        self._can_escalate = False
        self._base_rescan_size = 0
        self._rescan_seconds_left = deadline.timeout_seconds * _RESCAN_TIME_FRACTION

    @property
    def missed_change_sample(self) -> int | None:
        """How many sets this run has read, if it found a missed change and did not read all."""
        if self._has_found_missed_change and not self._has_read_all:
            return len(self._read_ids)
        return None

    def is_read(self, set_id: str) -> bool:
        """Return whether this run has read the cached set `set_id`."""
        return self._has_read_all or set_id in self._read_ids

    async def poll(self) -> None:
        """Update the cache. After the first success, only the changes are requested."""
        cache = self._cache
        requested_at = time.monotonic()
        async with self._deadline.limit_wait(self._lister.name), self._poll_lock:
            if self._monotonic_polled_at >= requested_at:  # by another target, while this waited
                return
            if self._policy is ListPolicy.QUERY:
                async with cache.query_lock:
                    if cache.monotonic_polled_at < requested_at:
                        await self._run_poll()
            elif cache.polled_at is None and self._policy is not ListPolicy.DAILY:
                async with cache.first_list_lock:  # the runs that wait then need no full list
                    await self._run_poll()
            else:
                await self._run_poll()

    async def refresh_sets(self, set_ids: Collection[str]) -> None:
        """Read the cached `set_ids` for which `is_read` is false, or a batch of them."""
        unread_ids = [
            set_id for set_id in set_ids if set_id in self._cache and not self.is_read(set_id)
        ]
        if not unread_ids:
            return
        if self._is_full_list_cheaper(unread_ids) and not self._cache.is_full_list_slow:
            await self.refresh_all_sets(FullListReason.MANY_WRITES)
            return
        # A bounded batch lets the run write before it reads more.
        update = await self._fetch_sets(unread_ids[:_MAX_FETCH_BATCH_SIZE])
        await self._check_for_missed_changes(update)

    async def refresh_all_sets(self, reason: FullListReason) -> None:
        """List the service in full, unless this run already has."""
        async with self._deadline.limit_wait(self._lister.name), self._fallback_lock:
            if not self._has_read_all:
                await self._list_in_full(reason)

    async def run_read(self, read: Callable[[CacheUpdate], Awaitable[None]]) -> None:
        """Run a further read, such as a history lookup, and cache the live sets that it returns."""
        with self._open_update() as update:
            await read(update)
        await self._check_for_missed_changes(update)

    async def report_missed_change(self) -> None:
        """Enlarge the rescans for an hour, starting with this run's."""
        self._cache.missed_change_at = self._now
        self._has_found_missed_change = True
        async with self._deadline.limit_wait(self._lister.name), self._fallback_lock:
            if self._can_escalate and not self._has_read_all:
                self._can_escalate = False
                await self._extend_rescan()

    @property
    def _now(self) -> int:
        return self._deadline.clock.now()

    def _select_priority(self, is_background: bool) -> AbstractContextManager[None]:
        if is_background or self._policy in _READ_ONLY_POLICIES:
            return background_reads()
        return nullcontext()

    @contextmanager
    def _open_update(
        self, is_full_list: bool = False, changes_since: int | None = None
    ) -> Iterator[CacheUpdate]:
        with (
            self._select_priority(is_background=False),
            CacheUpdate(self._cache, is_full_list, changes_since) as update,
        ):
            yield update
        if not is_full_list:
            self._mark_read(update.seen_ids)

    def _mark_read(self, set_ids: Collection[str]) -> None:
        self._read_ids.update(set_ids)
        if self._cache.rotation:
            self._cache.rotation.unlisted_ids.difference_update(set_ids)

    async def _run_poll(self) -> None:
        cache = self._cache
        started_at = self._now
        monotonic_started_at = time.monotonic()
        if self._server_polled_at is not None:
            self._can_escalate = False
            self._changes_since = min(self._server_polled_at, started_at) - POLL_OVERLAP_SECONDS
            await self._list_changes(self._changes_since)
        else:
            last_poll_time = cache.server_polled_at if self._is_cache_current() else started_at
            self._changes_since = min(last_poll_time, started_at) - POLL_OVERLAP_SECONDS
            with self._select_priority(is_background=self._policy is ListPolicy.DAILY):
                if reason := self._get_full_list_reason():
                    await self._list_in_full(reason)
                else:
                    await self._sync_incrementally()

        self._server_polled_at = started_at - self._lister.clock_lag_seconds
        self._monotonic_polled_at = monotonic_started_at
        if monotonic_started_at > cache.monotonic_polled_at:
            cache.polled_at = started_at
            cache.server_polled_at = self._server_polled_at
            cache.monotonic_polled_at = monotonic_started_at
        cache.hauled_at = {
            set_id: removed_at
            for set_id, removed_at in cache.hauled_at.items()
            if started_at - removed_at < _HAUL_RETENTION_SECONDS
        }

    def _is_cache_current(self) -> bool:
        """After a whole rotation's time a rescan would read everything, and could not resume."""
        polled_at = self._cache.polled_at
        return polled_at is not None and self._now - polled_at < _ROTATION_SECONDS

    def _get_full_list_reason(self) -> FullListReason | None:
        if self._cache.polled_at is None:
            return FullListReason.NOT_CACHED
        if len(self._cache) <= self._threshold:
            return FullListReason.SMALL_FLEET
        if self._policy not in _INCREMENTAL_POLICIES:
            return FullListReason.REQUESTED
        if not self._is_cache_current():
            return FullListReason.CACHE_EXPIRED
        return self._lister.full_list_reason

    def _is_full_list_cheaper(self, set_ids: Collection[str]) -> bool:
        return len(set_ids) * _FETCH_COST_IN_ROWS > len(self._cache)

    async def _list_changes(self, since: int) -> CacheUpdate:
        with self._open_update() as update:
            await self._lister.list_changed_sets(since, update)
            update.remove_absent_sets((), self._now)
        return update

    async def _fetch_sets(self, set_ids: Collection[str]) -> CacheUpdate:
        with self._open_update() as update:
            await self._lister.fetch_sets_by_id(set_ids, update)
            update.remove_absent_sets(set_ids, self._now)
        self._mark_read(set_ids)
        return update

    # Full lists

    async def _list_in_full(self, reason: FullListReason) -> None:
        cache = self._cache
        # A relay and a scheduled run fill the same cache, so either may finish the other's list.
        list_key = ListPolicy.SCHEDULED if self._policy is ListPolicy.RELAY else self._policy
        try:
            while True:
                with cache.suspended_lists.resume(list_key, self._now) as progress:
                    if not progress.is_resumed:
                        await self._start_full_list(progress)
                        break
                    if await self._resume_full_list(progress):
                        break
        finally:
            cache.retain_suspended_preview()
        cache.is_full_list_slow = progress.is_resumed
        cache.listed_since = max(cache.listed_since, progress.started_at)
        cache.rescanned_at = self._now
        cache.rotation = None
        self.list_status = ListStatus(ListMode.FULL, reason)

    async def _start_full_list(self, progress: ListProgress) -> None:
        cache = self._cache
        lister = self._lister
        detects_missed_changes = (
            self._is_cache_current()
            and len(cache) > self._threshold
            and self._policy is not ListPolicy.PREVIEW
        )
        needs_changes = detects_missed_changes or lister.needs_changes_with_full_list
        changes_since = self._changes_since if needs_changes else None

        with self._open_update(is_full_list=True, changes_since=changes_since) as update:
            progress.listed_ids = update.seen_ids
            if changes_since is None:
                is_complete = await lister.list_all_sets(update, progress)
            else:
                is_complete, _ = await gather_pair(
                    lister.list_all_sets(update, progress),
                    lister.list_changed_sets(changes_since, update),
                )
            await self._remove_unlisted_sets(update, progress, is_complete, detects_missed_changes)

        if lister.needs_changes_with_full_list and len(cache) > self._threshold:
            # A set that was updated during a long list may have left the part not yet read.
            await self._list_changes(progress.started_at - lister.clock_lag_seconds - MINUTE)
        self._has_read_all = True
        if detects_missed_changes and await self._confirm_missed_change(update):
            cache.missed_change_at = self._now

    async def _resume_full_list(self, progress: ListProgress) -> bool:
        """Returns False if the result is incomplete, as rows moved onto the pages already read."""
        with self._open_update(is_full_list=True) as update:
            try:
                is_complete = await self._lister.list_all_sets(update, progress)
            finally:
                progress.listed_ids |= update.seen_ids
            await self._remove_unlisted_sets(update, progress, is_complete, fetches_first=True)
        self._mark_read(update.seen_ids)

        lag_seconds = self._lister.clock_lag_seconds
        self._changes_since = progress.started_at - lag_seconds - POLL_OVERLAP_SECONDS
        await self._list_changes(self._changes_since)
        for _ in range(_MAX_COUNT_ATTEMPTS):
            cursor = self._cache.cursor
            if await self._lister.count_live_sets() in (None, len(self._cache)):
                return True
            await self._list_changes(self._changes_since)
            if self._cache.cursor == cursor:  # so the count did not race with a write
                break
        return False

    async def _remove_unlisted_sets(
        self, update: CacheUpdate, progress: ListProgress, is_complete: bool, fetches_first: bool
    ) -> None:
        absent_ids = []
        if is_complete:
            absent_ids = update.select_absent_ids(self._cache.keys() - progress.listed_ids)
        if fetches_first and not self._is_full_list_cheaper(absent_ids):
            # On a busy service, a row can move from an unread page to one already read.
            await self._lister.fetch_sets_by_id(absent_ids, update)
        update.remove_absent_sets(absent_ids, self._now)

    # Incremental sync

    async def _sync_incrementally(self) -> None:
        self.list_status = ListStatus(ListMode.INCREMENTAL)
        if self._policy is not ListPolicy.SCHEDULED:
            await self._list_changes(self._changes_since)
            return

        cache = self._cache
        elapsed_seconds = max(_POLL_INTERVAL_SECONDS, self._now - cache.rescanned_at)
        due_count = math.ceil(len(cache) * elapsed_seconds / _ROTATION_SECONDS)
        size = self._base_rescan_size = max(self._threshold, due_count)
        missed_at = cache.missed_change_at
        if missed_at is not None and 0 <= self._now - missed_at < HOUR:
            size *= _ESCALATION_FACTOR
        else:
            self._can_escalate = True

        rescan = RescanProgress()
        with self._open_update(changes_since=self._changes_since) as update:
            await gather_pair(
                self._lister.list_changed_sets(self._changes_since, update),
                self._rescan_sets(size, update, rescan),
            )
            update.remove_absent_sets(rescan.expected_ids, self._now)

        if rescan.live_set_count is not None and rescan.live_set_count <= self._threshold:
            await self._list_in_full(FullListReason.SMALL_FLEET)
            return
        has_rows = update.seen_ids or update.changed_ids
        if not self.errors and not (rescan.covered_fraction and has_rows):
            message = (
                f"The rescan of {self._lister.name} read no sets, so a missed change cannot be "
                "found. The next run retries."
            )
            self.errors.append(InvalidResponseError(message))
        await self._check_for_missed_changes(update, rescan.live_set_count)
        if await self._finish_rotation():
            await self.report_missed_change()

    @contextmanager
    def _limit_rescan(self) -> Iterator[None]:
        """Stop when the run's time for rescans is used up, and keep a failure for the result."""
        started_at = time.monotonic()
        try:
            with anyio.move_on_after(self._rescan_seconds_left):
                yield
        except RunAbortedError:
            raise
        except SyncError as error:
            self.errors.append(UnavailableError(f"The rescan of the live sets failed: {error}"))
            self._rescan_seconds_left = 0
        self._rescan_seconds_left -= time.monotonic() - started_at

    async def _rescan_sets(self, size: int, update: CacheUpdate, rescan: RescanProgress) -> None:
        cache = self._cache
        size = min(size, len(cache))
        if cache.rotation is None:
            cache.rotation = Rotation(self._now, set(cache))
        rotation = cache.rotation
        with self._limit_rescan():
            await self._lister.rescan_sets(size, update, rescan)
        rotation.covered_fraction += rescan.covered_fraction
        if rescan.covered_fraction:
            cache.rescanned_at = self._now

    async def _extend_rescan(self) -> None:
        cache = self._cache
        if self._rescan_seconds_left <= 0 or not cache:
            return
        size = self._base_rescan_size * _ESCALATION_FACTOR
        if size < len(cache):
            size -= self._base_rescan_size
        cache.rotation = None  # a deleted set may have been listed earlier in the current one
        rescan = RescanProgress()
        with self._open_update() as update:
            await self._rescan_sets(size, update, rescan)
            update.remove_absent_sets(rescan.expected_ids, self._now)
        await self._confirm_missed_change(update)  # restores the sets that raced with the rescan
        await self._finish_rotation()

    async def _finish_rotation(self) -> bool:
        """Fetch the sets that a whole rotation did not list. Returns whether any had changed."""
        cache = self._cache
        rotation = cache.rotation
        if rotation is None or round(rotation.covered_fraction, 6) < 1:
            return False
        has_missed_change = False
        with self._limit_rescan():
            unlisted_ids = [set_id for set_id in rotation.unlisted_ids if set_id in cache]
            for set_ids in batched(unlisted_ids, _MAX_FETCH_BATCH_SIZE, strict=False):
                update = await self._fetch_sets(set_ids)
                has_missed_change |= await self._confirm_missed_change(update)
            cache.listed_since = max(cache.listed_since, rotation.started_at)
            cache.rotation = None
        return has_missed_change

    # Missed changes

    async def _check_for_missed_changes(
        self, update: CacheUpdate, live_set_count: int | None = None
    ) -> None:
        # A search fetches sets without a list, so its cache has nothing to compare them with.
        if self._has_read_all or self.list_status is None:
            return
        if await self._confirm_missed_change(update, live_set_count):
            await self.report_missed_change()

    async def _confirm_missed_change(
        self, update: CacheUpdate, live_set_count: int | None = None
    ) -> bool:
        """A difference may only have raced with the changes request, so that is sent again."""
        cache = self._cache
        unexplained_ids = update.unexplained_ids
        is_count_wrong = live_set_count not in (None, len(cache))
        if not unexplained_ids and not is_count_wrong:
            return False

        cursor = cache.cursor
        if is_count_wrong:
            live_set_count = await self._lister.count_live_sets()
        changes = await self._list_changes(self._changes_since)
        if unexplained_ids - changes.changed_ids:
            return True
        return is_count_wrong and cache.cursor == cursor and live_set_count != len(cache)
