"""Selecting the sets of each planning pass, and building their records.

A pass covers what changed since the last one: on a site, or in the ledger, where other replicas
write too. So its plan equals a plan of everything.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import batched
from typing import NamedTuple

from app.cache.indexed_cache import ChangeCursor, IndexedCache, iter_linked_batches
from app.domain.ids import parse_uuid
from app.domain.model import GearSet
from app.domain.reasons import Reason
from app.integrations.rmwhub.upload_candidates import UploadCandidates
from app.integrations.rmwhub.upload_duplicates import DuplicateIndex
from app.integrations.rmwhub.upload_ledger import UploadedSets, UploadLedger
from app.integrations.rmwhub.upload_planner import SetRecord
from app.reconcile.context import RunContext
from app.reconcile.incremental import PlanCheckpoint
from app.reconcile.plan import Plan
from app.reconcile.queries import collect_unread_ids

_SETS_PER_BATCH = 1000
_MAX_CHECKPOINTS = 3  # a slow site makes each run plan with and without it
_MIN_INDEX_RESET_SIZE = 10_000
_INDEX_RESET_FACTOR = 4  # keys per ledger set; a current set has two

type _Checkpoints = dict[Hashable, tuple[PlanCheckpoint, UploadedSets]]


class _StaleRows(NamedTuple):
    """The sites' cached rows of a set, when another replica was found to have uploaded it."""

    found_at: int
    rows_hash: int


@dataclass
class UploadPlanCache:
    """What a process keeps of one connection's plans between runs."""

    checkpoints: _Checkpoints = field(default_factory=dict)
    duplicate_index: DuplicateIndex = field(default_factory=DuplicateIndex)
    stale_rows: dict[str, _StaleRows] = field(default_factory=dict)
    history_urls: set[str] = field(default_factory=set)
    has_listed_sites: bool = False


class UploadTracker:
    """The planning passes of one run."""

    def __init__(
        self, run: RunContext, candidates: UploadCandidates, cache: UploadPlanCache
    ) -> None:
        self.uploaded_sets = UploadedSets()  # as the current pass sees them
        self.unconfirmed_ids: frozenset[str] = frozenset()
        self._run = run
        self._candidates = candidates
        self._cache = cache
        self._checkpoints = cache.checkpoints.copy() if run.request.is_scheduled_sync else {}
        self._duplicate_index = cache.duplicate_index
        self._peers: Sequence[UploadLedger] = ()
        self._cursors: dict[str, ChangeCursor] = {}
        self._outdated_ids: set[str] = set()

    async def mark_stale_rows(self, set_ids: set[str], has_listed_sites: bool) -> None:
        """Record other replicas' uploads. With `has_listed_sites`, they follow this run's list."""
        for batch in batched(set_ids, _SETS_PER_BATCH, strict=False):
            for set_id in batch:
                self._cache.stale_rows[set_id] = _StaleRows(self._run.now, self._hash_rows(set_id))
            await self._run.deadline.checkpoint()
        if has_listed_sites:
            self._outdated_ids |= set_ids

    async def prepare_pass(self, ledger: UploadLedger, peers: Sequence[UploadLedger]) -> None:
        """Freeze the ledger for one pass, since uploads in flight go on changing it."""
        self.uploaded_sets = ledger.take_snapshot()
        self.unconfirmed_ids = frozenset(ledger.state.unconfirmed_ids)
        self._peers = peers
        max_index_size = max(_MIN_INDEX_RESET_SIZE, _INDEX_RESET_FACTOR * len(self.uploaded_sets))
        if len(self._duplicate_index) > max_index_size:
            self._duplicate_index = self._cache.duplicate_index = DuplicateIndex()
        await self._duplicate_index.add_sets(self.uploaded_sets, self._run.deadline)

    def iter_batches(self) -> Iterator[list[SetRecord]]:
        """Yield the records to plan."""
        readers = self._candidates.responsive
        self._cursors = {reader.site.url: reader.site.cache.cursor for reader in readers}
        set_ids = self._select_ids()
        if len(readers) > 1:
            yield from self._take_linked_batches(set_ids)
        for batch in batched(sorted(set_ids), _SETS_PER_BATCH, strict=False):
            yield self._build_records(batch)

    def finish_pass(self, plan: Plan) -> None:
        """Store the checkpoint. Every set that `plan` mentions is planned again."""
        pending_ids = {change.gear.id for change in (*plan.changes, *plan.skips)}
        pending_ids.update(plan.volatile_keys, (conflict.name for conflict in plan.conflicts))
        checkpoint = PlanCheckpoint(self._cursors, frozenset(pending_ids)), self.uploaded_sets
        self._checkpoints[self._checkpoint_key] = checkpoint
        if self._run.request.is_preview:
            return

        shared_checkpoints = self._cache.checkpoints
        shared_checkpoints.pop(self._checkpoint_key, None)
        shared_checkpoints[self._checkpoint_key] = checkpoint
        for key in list(shared_checkpoints)[:-_MAX_CHECKPOINTS]:
            del shared_checkpoints[key]

        waiting_reasons = (Reason.UPLOADED_BY_REPLICA, Reason.SITE_UNAVAILABLE)
        waiting_ids = {skip.gear.id for skip in plan.skips if skip.reason in waiting_reasons}
        waiting_ids |= collect_unread_ids(plan.queries)
        for set_id in self._cache.stale_rows.keys() - waiting_ids:
            del self._cache.stale_rows[set_id]

    def find_similar(self, gear: GearSet) -> list[SetRecord]:
        return self._build_records(sorted(self._duplicate_index.find_similar_ids(gear)))

    @property
    def _checkpoint_key(self) -> Hashable:
        """Everything besides the sets that a checkpoint's plan depended on."""
        candidates = self._candidates
        sites = [
            (reader.site.name, reader in candidates.responsive) for reader in candidates.readers
        ]
        return tuple(sites), self._run.routing.upload_exclude.entries

    def _select_ids(self) -> set[str]:
        readers = self._candidates.responsive
        caches = {reader.site.url: reader.site.cache for reader in readers}
        if search := self._run.request.search:
            set_ids = {search.lower(), str(parse_uuid(search))}
            set_ids.update(*(cache.search_keys(search) for cache in caches.values()))
            return set_ids | self.uploaded_sets.search_ids(search)

        set_ids = set(self.unconfirmed_ids)
        set_ids.update(*(reader.hauled_sets for reader in readers))
        if self._checkpoint_key in self._checkpoints:
            checkpoint, planned_sets = self._checkpoints[self._checkpoint_key]
            changed_keys = checkpoint.get_keys_to_plan(caches)
            if changed_keys is not None:
                return set_ids.union(changed_keys, self.uploaded_sets.get_changed_ids(planned_sets))

        site_caches = [reader.site.cache for reader in readers if reader.has_uploadable_sets]
        return set_ids.union(self.uploaded_sets.get_live_ids(), *site_caches)

    def _take_linked_batches(self, set_ids: set[str]) -> Iterator[list[SetRecord]]:
        """Remove from `set_ids` the possible additions, with the sets that share their serials."""
        readers = self._candidates.responsive
        addition_ids = []
        for batch in batched(sorted(set_ids), _SETS_PER_BATCH, strict=False):
            for set_id in batch:
                if self.uploaded_sets.is_live(set_id):
                    continue
                if any(reader.get_copy(set_id) for reader in readers):
                    addition_ids.append(set_id)
                elif set_id not in self.uploaded_sets and set_id not in self.unconfirmed_ids:
                    set_ids.remove(set_id)  # such as the hub's own gear
            yield []  # lets other tasks run

        caches: list[IndexedCache[GearSet]] = [reader.site.cache for reader in readers]
        caches += [reader.hauled_sets for reader in readers]
        for linked_sets in iter_linked_batches(addition_ids, caches):
            linked_ids = set_ids.intersection(key for sets in linked_sets for key in sets)
            set_ids -= linked_ids
            yield self._build_records(sorted(linked_ids))

    def _build_records(self, set_ids: Sequence[str]) -> list[SetRecord]:
        readers = self._candidates.responsive
        records = []
        for set_id in set_ids:
            copies = tuple(filter(None, [reader.get_copy(set_id) for reader in readers]))
            is_unconfirmed = set_id in self.unconfirmed_ids
            if not (copies or is_unconfirmed or set_id in self.uploaded_sets):
                continue
            unlisted_sites = [
                reader.site.name for reader in readers if reader.has_unlisted_haul(set_id)
            ]
            record = SetRecord(
                set_id,
                copies,
                self.uploaded_sets.get(set_id),
                is_unconfirmed,
                is_read=all(reader.is_read(set_id) for reader in readers),
                unlisted_sites=tuple(unlisted_sites),
                is_stale=self._is_stale(set_id),
                is_claimed_by_peer=not copies and self._is_claimed_by_peer(set_id),
            )
            records.append(record)
        return records

    def _is_stale(self, set_id: str) -> bool:
        """Return whether the cached rows may be older than the upload, and cannot be fetched."""
        stale_rows = self._cache.stale_rows.get(set_id)
        if stale_rows is None or stale_rows.rows_hash != self._hash_rows(set_id):
            return False
        return set_id in self._outdated_ids or any(
            set_id in site.forbidden_ids and site.cache.listed_since <= stale_rows.found_at
            for site in (reader.site for reader in self._candidates.responsive)
            if set_id in site.cache
        )

    def _hash_rows(self, set_id: str) -> int:
        return hash(tuple(reader.site.cache.get(set_id) for reader in self._candidates.readers))

    def _is_claimed_by_peer(self, set_id: str) -> bool:
        for peer in self._peers:
            if set_id in peer.state.lookup_times:
                continue  # its sites lack the set too
            gear = peer.get_set(set_id)
            if set_id in peer.state.unconfirmed_ids or (gear and gear.site is not None):
                return True
        return False
