"""Incremental planning: a plan covers only what changed since the target's last one.

The result must equal a plan of everything. So a checkpoint lists the keys that were not in sync,
which are planned again, and retains the skips of old and invalid source records. There may be far
more of those than of live sets, and their skips hold until the records change.
"""

from collections.abc import Iterable, Mapping, Sequence
from copy import replace
from dataclasses import dataclass, field
from typing import Any

from app.cache.indexed_cache import ChangeCursor, IndexedCache
from app.domain.issues import Issue
from app.domain.model import Change, get_link_keys
from app.domain.reasons import STABLE_REASONS, Reason
from app.domain.times import HOUR
from app.reconcile.plan import Plan

type CachesByLabel = Mapping[str, IndexedCache[Any]]
type SkipsByKey = dict[str, tuple[Change | Issue, ...]]

_MAX_SKIPS_PER_KEY = 10  # each further one copies the tuple


@dataclass(frozen=True)
class PlanCheckpoint:
    """Where a plan ended. It is immutable, so overlapping runs may each store theirs."""

    cursors: Mapping[str, ChangeCursor]
    pending_keys: frozenset[str]
    retained_skips: SkipsByKey = field(default_factory=dict)
    window_start: int = 0  # of the plan that last evaluated all of `retained_skips`
    settings: object = None  # whatever else the plan depended on

    def get_keys_to_plan(self, caches: CachesByLabel) -> list[str] | None:
        """Return the pending and the changed keys, or None if everything must be planned."""
        keys = list(self.pending_keys)
        for label, cache in caches.items():
            changed_keys = cache.get_changed_keys(self.cursors.get(label))
            if changed_keys is None:
                return None
            keys += changed_keys
        return list(dict.fromkeys(keys))


@dataclass
class PlanCheckpoints:
    """The latest checkpoints of one connection in this process."""

    by_target: dict[str, PlanCheckpoint] = field(default_factory=dict)
    shared_skips: SkipsByKey = field(default_factory=dict)  # mostly equal across sites; kept once


class PlanTracker:
    """Selects the keys of each planning pass for one site, and checkpoints the result."""

    def __init__(
        self,
        checkpoints: PlanCheckpoints,
        target_key: str,
        source_cache: IndexedCache[Any],
        is_resumed: bool,
        settings: object = None,
    ) -> None:
        """The first pass plans everything, unless `is_resumed` and `settings` are unchanged."""
        self._checkpoints = checkpoints
        self._target_key = target_key
        self._source_cache = source_cache
        self._settings = settings
        self._checkpoint = checkpoints.by_target.get(target_key) if is_resumed else None
        if self._checkpoint and self._checkpoint.settings != settings:
            self._checkpoint = None
        self._cursors: dict[str, ChangeCursor] = {}
        self._skips: SkipsByKey = {}
        self._window_start = 0

    def can_resume(self, caches: CachesByLabel) -> bool:
        checkpoint = self._checkpoint
        return checkpoint is not None and checkpoint.get_keys_to_plan(caches) is not None

    def start_from(self, cursors: Mapping[str, ChangeCursor], keys: Iterable[str]) -> None:
        """Declare that at `cursors` everything but `keys` was in sync."""
        self._checkpoint = PlanCheckpoint(cursors, frozenset(keys))

    def begin_pass(
        self, caches: CachesByLabel, other_sites: CachesByLabel, window_start: int
    ) -> list[str]:
        """Return the keys to plan. Sets on `other_sites` may be exempt from the sync window."""
        checkpoint = self._checkpoint
        self._cursors = {label: cache.cursor for label, cache in {**caches, **other_sites}.items()}
        self._skips = {}
        self._window_start = window_start

        keys = checkpoint.get_keys_to_plan(caches) if checkpoint else None
        if checkpoint is None or keys is None:
            return [key for cache in caches.values() for key in cache.list_root_keys()]
        if not 0 <= window_start - checkpoint.window_start < HOUR:
            return [*keys, *checkpoint.retained_skips]

        self._window_start = checkpoint.window_start
        self._skips = checkpoint.retained_skips.copy()
        if self._skips:
            for label, cache in other_sites.items():
                keys += self._select_affected_skips(cache, checkpoint.cursors.get(label))
        self._discard_skips(keys)
        return keys

    def discard_record_skips(self, records: Mapping[str, Any]) -> None:
        """Call with the source's records of each batch, since they are planned again."""
        if self._skips:
            for key, record in records.items():
                self._discard_skips((key, *self._source_cache.get_link_keys(record)))

    def discard_override_skips(self, override_ids: Iterable[str]) -> None:
        """Call with the overrides of each batch, since they are planned again."""
        self._discard_skips(override_ids)

    def finish_pass(self, plan: Plan, written_keys: Iterable[str]) -> Plan:
        """Store the checkpoint, and return `plan` with the retained skips.

        `written_keys` stay pending until the site shows the writes, as it may have ignored them.
        """
        skips = [skip for skip in plan.skips if not self._try_retain_skip(skip)]
        issues = [issue for issue in plan.issues if not self._try_retain_issue(issue)]

        pending_keys = {*plan.volatile_keys, *written_keys}
        pending_keys.update(issue.record_key for issue in issues if issue.record_key)
        for change in (*plan.changes, *skips):
            if change.reason not in STABLE_REASONS:
                pending_keys.add(change.gear.id)
                pending_keys |= get_link_keys(change.gear)

        self._checkpoint = PlanCheckpoint(
            self._cursors, frozenset(pending_keys), self._skips, self._window_start, self._settings
        )
        self._checkpoints.by_target[self._target_key] = self._checkpoint
        self._checkpoints.shared_skips = self._skips.copy()

        for retained in self._skips.values():
            for item in retained:
                if isinstance(item, Change):
                    skips.append(item)
                else:
                    issues.append(item)
        return replace(plan, skips=skips, issues=issues)

    def _select_affected_skips(
        self, cache: IndexedCache[Any], cursor: ChangeCursor | None
    ) -> Sequence[str]:
        keys = cache.get_affected_keys(cursor)
        if keys is None:
            return list(self._skips)
        return [key for key in keys if key in self._skips]

    def _discard_skips(self, keys: Iterable[str]) -> None:
        for key in keys:
            self._skips.pop(key, None)

    def _try_retain_skip(self, skip: Change) -> bool:
        if skip.override_id and skip.reason in (Reason.HIDDEN, Reason.KEPT):
            self._skips[skip.override_id] = (*self._skips.get(skip.override_id, ()), skip)
            return True
        is_valid = skip.reason in (Reason.OUTSIDE_SYNC_WINDOW, Reason.UNROUTED)
        if skip.current is not None or not (is_valid or skip.reason is Reason.INVALID_RECORD):
            return False
        if skip.gear.id in self._source_cache:
            return self._try_retain_item(skip.gear.id, skip)
        # A set that is built from several records, such as units, is found through its links.
        return is_valid and any(
            self._try_retain_item(key, skip) for key in sorted(get_link_keys(skip.gear))
        )

    def _try_retain_issue(self, issue: Issue) -> bool:
        return issue.is_skipped_record and self._try_retain_item(issue.record_key, issue)

    def _try_retain_item(self, key: str, item: Change | Issue) -> bool:
        if key not in self._source_cache and not self._source_cache.get_keys_by_link(key):
            return False  # no change to the cache would invalidate it
        items = (*self._skips.get(key, ()), item)
        if len(items) > _MAX_SKIPS_PER_KEY:
            return False
        shared_items = self._checkpoints.shared_skips.get(key)
        self._skips[key] = shared_items if shared_items == items and shared_items else items
        return True
