"""A connection's overrides during a run: loading them, and ending those that the source ends.

Like the sets, overrides are cached between runs, so that a scheduled run checks and plans only
those that changed or whose records changed.
"""

import math
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from copy import replace
from typing import Any, Protocol

import anyio

from app.cache.indexed_cache import ChangeCursor, IndexedCache
from app.domain.model import GearSet
from app.domain.override_expiry import find_end_reason
from app.domain.overrides import Override
from app.storage.overrides import DecodedOverrides, OverrideStore


class ReportSource(Protocol):
    """The part of a `Source` that decides whether an override has ended."""

    @property
    def caches(self) -> Sequence[IndexedCache[Any]]: ...

    def find_linked_sets(self, keys: Iterable[str]) -> list[GearSet]: ...

    async def refresh_sets(self, set_ids: Collection[str]) -> None: ...


class OverrideCache:
    """One connection's overrides in this process."""

    def __init__(self) -> None:
        self.active: dict[str, Override] = {}  # by override ID
        self.ended: dict[str, Override] = {}
        # The link keys of each active override, so that it is planned with all of its records.
        self.link_index = IndexedCache[list[str]](list[str], set)
        self.decoded: DecodedOverrides = {}
        self.checked_ids: set[str] = set()  # of the overrides that continued at `source_cursor`
        self.source_cursor: ChangeCursor | None = None
        self.lock = anyio.Lock()

    def update(self, overrides: Sequence[Override], now: int) -> None:
        active = {override.id: override for override in overrides if override.is_active(now)}
        for override_id in self.active.keys() - active.keys():
            self.link_index.remove_record(override_id)
        for override_id in active.keys() - self.active.keys():
            self.link_index.put_record(override_id, sorted(active[override_id].link_keys))
        self.active = active
        self.ended = {override.id: override for override in overrides if override.id not in active}
        self.checked_ids &= active.keys()

    def select_unchecked_overrides(
        self, source_caches: Sequence[IndexedCache[Any]]
    ) -> list[Override]:
        """Return the active overrides that are new, or linked to a record that has changed."""
        cache, *run_caches = source_caches
        keys = cache.get_affected_keys(self.source_cursor)
        if keys is None:
            return list(self.active.values())
        for run_cache in run_caches:
            keys.update(run_cache)
            for record in run_cache.values():
                keys.update(run_cache.get_link_keys(record))
        return [
            override
            for override in self.active.values()
            if override.id not in self.checked_ids or not keys.isdisjoint(override.link_keys)
        ]


class RunOverrides:
    """All sites of a run share one instance, so that they apply the same overrides."""

    def __init__(
        self,
        cache: OverrideCache,
        store: OverrideStore,
        connection_id: str,
        get_time: Callable[[], int],
        is_dry_run: bool,
    ) -> None:
        self.cache = cache
        self._store = store
        self._connection_id = connection_id
        self._get_time = get_time
        self._is_dry_run = is_dry_run
        self._loaded_at = -math.inf  # on the monotonic clock
        self._checked_cursors: list[ChangeCursor] = []

    async def load(self, started_after: float = 0) -> None:
        """Read the store, unless a read began after `started_after`. Raises if it is unreadable."""
        async with self.cache.lock:
            if self._loaded_at > started_after:
                return
            started_at = time.monotonic()
            overrides = await self._store.load_for_connection(
                self._connection_id, self.cache.decoded
            )
            if not self._is_dry_run:
                await self._store.delete_obsolete_overrides(overrides, self._get_time())
            self.cache.update(overrides, self._get_time())
            self._loaded_at = started_at

    async def end_by_source(self, source: ReportSource) -> None:
        """End the overrides that the source's cached records end. A dry run stores nothing."""
        cache = self.cache
        cursors = [source_cache.cursor for source_cache in source.caches]
        is_checked = cursors == self._checked_cursors and cache.checked_ids == cache.active.keys()
        if is_checked or not cache.active:
            return

        unchecked = cache.select_unchecked_overrides(source.caches)
        ending = [
            override for override in unchecked if self._apply_reports(override, source).end_reason
        ]
        # An ending is permanent, so it must not rest on a record that this run has not read.
        report_ids = {
            report.id
            for override in ending
            for report in source.find_linked_sets(override.link_keys)
        }
        if report_ids:
            await source.refresh_sets(report_ids)

        async with cache.lock:
            for override in ending:
                checked = self._apply_reports(override, source)
                if checked.end_reason and override.id in cache.active:
                    if not self._is_dry_run:
                        await self._store.end(override, checked.end_reason)
                    overrides = cache.active | cache.ended | {override.id: checked}
                    cache.update(list(overrides.values()), self._get_time())
            cache.checked_ids |= cache.active.keys() & {override.id for override in unchecked}
            cache.source_cursor = cursors[0]
        self._checked_cursors = cursors

    def _apply_reports(self, override: Override, source: ReportSource) -> Override:
        """Return `override` with the `end_reason` that the source's reports give it, if any."""
        reports = source.find_linked_sets(override.link_keys)
        return replace(override, end_reason=find_end_reason(override, reports, self._get_time()))
