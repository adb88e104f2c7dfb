"""The cache of a service's live sets, and the updates through which its pollers write to it.

No lock is held while a service is read, so several runs may update one cache at once. Where two
updates read the same set, the one that began later wins.
"""

import math
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self, cast

import anyio

from app.cache.indexed_cache import IndexedCache
from app.cache.listing import ListPolicy
from app.cache.progress import SuspendedLists
from app.domain.model import GearSet, get_link_keys
from app.domain.positions import Position

type _Signature = list[tuple[str, Position | None, int | None]] | None


@dataclass
class Rotation:
    """One pass of the rescans over all live sets."""

    started_at: int
    unlisted_ids: set[str]  # cached when it began, and in no response since
    covered_fraction: float = 0


class LiveSetCache(IndexedCache[GearSet]):
    """A service's live sets, with the state that its pollers share between runs."""

    def __init__(self) -> None:
        super().__init__(GearSet, get_link_keys)
        self.polled_at: int | None = None  # when the last successful poll began
        self.server_polled_at = 0  # the same by the server's clock, if that is behind
        self.monotonic_polled_at = -math.inf
        self.listed_since = 0  # every cached set has been listed since this time
        self.rescanned_at = 0  # when the last rescan or full list ended
        self.missed_change_at: int | None = None
        self.is_full_list_slow = False  # whether the last one took several runs
        self.hauled_at: dict[str, int] = {}  # when each recently hauled set was removed
        self.suspended_histories = SuspendedLists()
        self._reset_reads(shared_cache=None)

    def _reset_reads(self, shared_cache: LiveSetCache | None) -> None:
        """Set the state that a preview's copy does not inherit."""
        self.rotation: Rotation | None = None
        self.suspended_lists = SuspendedLists()
        self.open_updates: list[CacheUpdate] = []  # oldest first
        self.first_list_lock = anyio.Lock()
        self.query_lock = anyio.Lock()
        self._shared_cache = shared_cache
        self._suspended_preview: LiveSetCache | None = None

    def select_for_policy(self, policy: ListPolicy) -> Self:
        """Return the cache that a run lists into: this shared one, or one of its own."""
        if policy is ListPolicy.SEARCH:
            return type(self)()
        if policy is not ListPolicy.PREVIEW:
            return self
        preview = cast("Self | None", self._suspended_preview)
        self._suspended_preview = None
        if preview is None:
            preview = self.copy()  # so that unchanged records are not converted or stored again
            preview.hauled_at = {}
            preview._reset_reads(shared_cache=self)
        return preview

    def retain_suspended_preview(self) -> None:
        """If this is a preview's cache with an unfinished list, keep it for the next preview."""
        if self._shared_cache is not None and self.suspended_lists:
            self._shared_cache._suspended_preview = self


class CacheUpdate:
    """One read's effect on a cache, as a context manager. A lister passes each set through it."""

    def __init__(
        self, cache: LiveSetCache, is_full_list: bool = False, changes_since: int | None = None
    ) -> None:
        self.is_full_list = is_full_list
        self.changes_since = changes_since  # if the same read also requests the changes
        self.seen_ids: set[str] = set()  # live in any response
        self.changed_ids: set[str] = set()  # in the response to the changes request, live or hauled
        self._cache = cache
        self._removed_ids: set[str] = set()
        self._superseded_ids: set[str] = set()  # read by later updates that have ended
        self._signatures: dict[str, tuple[_Signature, _Signature]] = {}  # before and after

    def __enter__(self) -> Self:
        self._cache.open_updates.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        open_updates = self._cache.open_updates
        for earlier in open_updates[: open_updates.index(self)]:
            earlier._superseded_ids.update(self.seen_ids, self._removed_ids)
        open_updates.remove(self)

    def mark_seen(self, set_id: str) -> None:
        self.seen_ids.add(sys.intern(set_id))

    def mark_seen_if_unchanged(self, set_id: str, digest: int) -> bool:
        """Return whether the cached set came from the upstream bytes that have `digest`."""
        is_unchanged = self._cache.has_digest(set_id, digest)
        if is_unchanged:
            self.mark_seen(set_id)
        return is_unchanged

    def put_set(self, gear: GearSet, digest: int = 0) -> bool:
        """Cache a live set. Returns False if a later update has read it."""
        self.mark_seen(gear.id)
        if self._is_superseded(gear.id):
            return False
        self._record_difference(gear.id, gear)
        self._cache.put_record(gear.id, gear, digest)
        return True

    def select_absent_ids(self, expected_ids: Iterable[str]) -> list[str]:
        """Return those of `expected_ids` that neither this update nor a later one has read."""
        return [
            set_id
            for set_id in expected_ids
            if set_id not in self.seen_ids
            and set_id not in self.changed_ids
            and not self._is_superseded(set_id)
        ]

    def remove_absent_sets(self, expected_ids: Iterable[str], now: int) -> None:
        """Remove the sets that the changes show as hauled, and the absent `expected_ids`."""
        cache = self._cache
        hauled_ids = [
            set_id for set_id in self.changed_ids - self.seen_ids if not self._is_superseded(set_id)
        ]
        for set_id in self.changed_ids & self.seen_ids:
            cache.hauled_at.pop(set_id, None)
        cache.hauled_at |= {set_id: now for set_id in hauled_ids if set_id in cache}

        for set_id in hauled_ids + self.select_absent_ids(expected_ids):
            self._removed_ids.add(set_id)
            if set_id in cache:
                self._record_difference(set_id, None)
                cache.remove_record(set_id)

    @property
    def unexplained_ids(self) -> set[str]:
        """The sets that differ from the cache although the changes request did not return them."""
        differing_ids = set()
        for set_id, (before, after) in self._signatures.items():
            # The hub may keep the live copy of a set beside the hauled one.
            is_old_copy = before is None and set_id in self._cache.hauled_at
            if before != after and not is_old_copy:
                differing_ids.add(set_id)
        return differing_ids - self.changed_ids

    def _is_superseded(self, set_id: str) -> bool:
        for update in reversed(self._cache.open_updates):
            if update is self:
                break
            if set_id in update.seen_ids or set_id in update._removed_ids:
                return True
        return set_id in self._superseded_ids

    def _record_difference(self, set_id: str, gear: GearSet | None) -> None:
        if self._cache.polled_at is None:
            return
        if set_id in self._signatures:
            before, _ = self._signatures[set_id]
        else:
            before = _get_signature(self._cache.get(set_id))
        self._signatures[set_id] = before, _get_signature(gear)


def _get_signature(gear: GearSet | None) -> _Signature:
    """Update times are left out: a write to a device changes its time in all of its sets."""
    if gear is None:
        return None
    return [(device.id, device.position, device.deployed) for device in gear.devices]
