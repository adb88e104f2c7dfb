"""The circuit breaker of one run, and the store of its latch."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from copy import replace
from dataclasses import dataclass
from typing import Any, NamedTuple

import anyio

from app.domain.blocked_changes import (
    BlockedChanges,
    ChangeIdentity,
    build_blocked_change,
    get_change_identity,
)
from app.domain.circuit_breaker import (
    count_unverified_sets,
    exceeds_threshold,
    mark_shared_haul_times,
    select_blocked_changes,
)
from app.domain.model import Change, ChangeType
from app.domain.ordering import group_dependent_changes
from app.domain.reasons import STABLE_REASONS, UnverifiedReason
from app.reconcile.plan import Plan
from app.reconcile.queries import FetchSets, collect_history_ids
from app.reconcile.request import RunRequest
from app.reconcile.target import Target
from app.storage.base import Store
from app.storage.locking import hold_lock
from app.storage.typed_store import TypedStore

_LOCK_TTL_SECONDS = 5
_OTHER_PLANS_TIMEOUT_SECONDS = 2

type _Update = Callable[[BlockedChanges], BlockedChanges]


class BlockedChangeStore:
    """The blocked changes of one connection, which all replicas share. They never expire."""

    def __init__(self, store: Store, connection_id: str) -> None:
        self._store = store
        self._values = TypedStore(store, "blocked")
        self._connection_id = connection_id

    async def load(self) -> BlockedChanges:
        return await self._values.load(self._connection_id, BlockedChanges) or BlockedChanges()

    async def update(self, update: _Update) -> BlockedChanges:
        """Each target has its own lease, so the record that they share needs a lock."""
        async with hold_lock(self._store, f"blocked:{self._connection_id}", _LOCK_TTL_SECONDS):
            blocked = update(await self.load())
            await self._values.save(self._connection_id, blocked, expires=False)
        return blocked


@dataclass(frozen=True)
class ApprovedChanges:
    """The blocked changes that an operator has reviewed, and the operator's reason."""

    identities: Collection[ChangeIdentity] = frozenset()
    reason: str = ""


class _MarkedChanges(NamedTuple):
    """A plan's changes, with the `unverified_reason` that the whole run and the latch give them."""

    changes: list[Change]
    latched_ids: set[str]
    unverified_count: int  # of sets, in the whole run


class CircuitBreaker:
    """Filters the plans of all targets of one run. A dry run latches only in memory."""

    def __init__(
        self,
        store: BlockedChangeStore,
        request: RunRequest,
        targets: Sequence[Target[Any]],
        threshold: int,
        approved: ApprovedChanges,
    ) -> None:
        self.blocked = BlockedChanges()  # as last loaded or saved
        self._store = store
        self._request = request
        self._targets = targets
        self._threshold = threshold
        self._approved = approved
        self._is_loaded = False
        self._load_lock = anyio.Lock()
        self._planned = {target.name: anyio.Event() for target in targets if target.is_site}
        self._is_contended = False
        self._checked_ids: dict[str, set[str]] = defaultdict(set)  # by regional site
        self._fetched_targets: set[str] = set()

    def mark_planned(self, target: Target[Any]) -> None:
        """Record that `target` has latched what it blocks, or has failed."""
        if target.is_site:
            self._planned[target.name].set()

    def mark_contended(self, target: Target[Any]) -> None:
        """Record that another run holds or wants the lease, so two runs plan the sites."""
        self._is_contended |= target.is_site

    async def filter_plan(
        self, target: Target[Any], plan: Plan, sent: Sequence[Change], has_lease: bool
    ) -> Plan:
        """Move the blocked changes out of `plan.changes`. `sent` are the run's earlier writes."""
        if self._request.haul_set_ids:
            return plan  # an operator's decision is evidence enough
        await self._load_latch()

        # A set is released when the source agrees with the target. A stale cache must not fake it.
        latched_ids = self.blocked.get_set_ids(target.url)
        if latched_ids and target.name not in self._fetched_targets and not self._request.search:
            self._fetched_targets.add(target.name)
            plan = replace(plan, queries=plan.queries | {FetchSets(latched_ids)})
        if plan.blocking_queries:
            # Verified changes may be sent ahead of the queries, and a latched deploy must not be.
            return replace(plan, changes=self._mark_latched_changes(plan.changes)[0])

        may_release = has_lease or self._request.is_preview
        filtered = await self._latch_plan(target, plan, sent, may_release)
        if not collect_history_ids(plan.queries):
            self.mark_planned(target)
        if (
            target.is_regional
            and may_release
            and await self._wait_for_other_sites(target, filtered)
        ):
            await self._load_latch()
            filtered = await self._latch_plan(target, plan, sent, may_release)
        return filtered

    def select_safe_changes(self, plan: Plan, sent: Sequence[Change]) -> list[Change]:
        """Return the changes that pass whatever the count of unverified changes turns out to be."""
        changes, _, _ = self._mark_changes(plan, sent)
        groups = group_dependent_changes(changes)
        return [
            change
            for group in groups
            if not any(member.unverified_reason for member in group)
            for change in group
        ]

    async def release_hauled_sets(self, target_url: str, applied: Sequence[Change]) -> None:
        """Release the sets that an operator has hauled."""
        await self._load_latch()
        hauled_ids = {change.gear.id for change in applied if change.change_type is ChangeType.HAUL}
        await self._update_latch(lambda blocked: blocked.remove_sets(target_url, hauled_ids))

    async def deactivate_other_targets(self, target_urls: Collection[str]) -> None:
        """Stop reporting the changes of targets that the connection no longer has."""
        await self._load_latch()
        await self._update_latch(lambda blocked: blocked.deactivate_other_targets(target_urls))

    async def _wait_for_other_sites(self, target: Target[Any], plan: Plan) -> bool:
        """Wait until they can have latched the devices of `plan`. Returns False if none is new."""
        checked_ids = self._checked_ids[target.name]
        set_ids = {change.gear.id for change in plan.changes if not change.is_verified}
        if set_ids <= checked_ids or len(self._planned) == 1:
            return False
        checked_ids |= set_ids
        with anyio.move_on_after(_OTHER_PLANS_TIMEOUT_SECONDS):
            for name, planned in self._planned.items():
                if name != target.name:
                    await planned.wait()
            if self._is_contended:  # nothing signals the other run's plans
                await anyio.sleep_forever()
        return True

    def _mark_changes(self, plan: Plan, sent: Sequence[Change]) -> _MarkedChanges:
        # A plan repeats a change whose write failed or is in flight, which must not count twice.
        planned_ids = {change.gear.id for change in plan.changes}
        earlier = [change for change in sent if change.gear.id not in planned_ids]
        run_changes = mark_shared_haul_times([*earlier, *plan.changes])
        changes, latched_ids = self._mark_latched_changes(run_changes[len(earlier) :])
        return _MarkedChanges(changes, latched_ids, count_unverified_sets([*run_changes, *changes]))

    def _mark_latched_changes(self, changes: Sequence[Change]) -> tuple[list[Change], set[str]]:
        """Return `changes` with the latch's reasons, and the set IDs of the latched ones."""
        marked = list(changes)
        latched = self.blocked.find_latched_changes(changes)
        for index, reason in latched.items():
            marked[index] = replace(changes[index], unverified_reason=reason)
        return marked, {changes[index].gear.id for index in latched}

    def _count_blocked_sets(self, target: Target[Any], plan: Plan, latched_ids: set[str]) -> int:
        """A set whose record is absent or skipped is still blocked. An overridden set is not."""
        stored_ids = self.blocked.get_set_ids(target.url)
        undecided_ids = stored_ids & _select_undecided_ids(target, plan, stored_ids)
        overridden_ids = {
            change.gear.id for change in (*plan.changes, *plan.skips) if change.override_id
        }
        blocked_ids = latched_ids | (undecided_ids - overridden_ids)
        target_urls = {other.url for other in self._targets}
        return self.blocked.count_sets(target.url, blocked_ids, target_urls)

    async def _latch_plan(
        self, target: Target[Any], plan: Plan, sent: Sequence[Change], may_release: bool
    ) -> Plan:
        changes, latched_ids, unverified_count = self._mark_changes(plan, sent)
        fleet_size = min(plan.live_set_count, plan.missed_change_sample or plan.live_set_count)
        is_tripped = exceeds_threshold(unverified_count, fleet_size, self._threshold)
        is_released = False
        if latched_ids and self._threshold > self.blocked.max_threshold:
            marked_plan = replace(plan, changes=changes)
            is_released = self._threshold >= self._count_blocked_sets(
                target, marked_plan, latched_ids
            )

        def is_approved(change: Change) -> bool:
            return get_change_identity(change, target.url) in self._approved.identities

        def is_blocked(change: Change) -> bool:
            if change.unverified_reason is None or is_approved(change):
                return False
            return is_tripped or (change.gear.id in latched_ids and not is_released)

        def add_release_note(change: Change) -> Change:
            if self._approved.identities and is_approved(change):
                return replace(change, note=f"approved: {self._approved.reason}")
            if change.unverified_reason and change.gear.id in latched_ids:
                return replace(change, note=f"released by brake_sets={self._threshold}")
            return change

        allowed, blocked = select_blocked_changes(changes, is_blocked)
        allowed = list(map(add_release_note, allowed))

        # The history may show that these are only the first of many, so they wait for the lookup.
        lookup_count = len(collect_history_ids(plan.queries)) if target.is_site else 0
        may_trip = exceeds_threshold(unverified_count + lookup_count, fleet_size, self._threshold)
        if lookup_count and may_trip:
            allowed, _ = select_blocked_changes(allowed, _is_unverified_and_unreleased)

        plan = replace(plan, changes=allowed, blocked=blocked)
        if self._request.search:
            return plan
        threshold = self._threshold if is_tripped else self.blocked.max_threshold
        return await self._update_entries(target, plan, threshold, may_release)

    async def _update_entries(
        self, target: Target[Any], plan: Plan, threshold: int, may_release: bool
    ) -> Plan:
        """Store what `plan` blocks. The result asks for the lease if a release needs it."""
        entries = [
            build_blocked_change(change, target.url, target.name, threshold)
            for change in plan.blocked
        ]
        latched_ids = self.blocked.get_set_ids(target.url)
        undecided_ids = _select_undecided_ids(target, plan, latched_ids)

        def build_update(unchecked_ids: Collection[str]) -> _Update:
            return lambda blocked: blocked.replace_target(
                target.url, entries, undecided_ids, unchecked_ids
            )

        full_update = build_update(collect_history_ids(plan.queries))
        if may_release:
            await self._update_latch(full_update)
            return plan
        # Another replica may have blocked a change since a read that was made without the lease.
        await self._update_latch(build_update(latched_ids))
        needs_lease = full_update(self.blocked) != self.blocked
        return replace(plan, has_unsaved_state=plan.has_unsaved_state or needs_lease)

    async def _load_latch(self) -> None:
        async with self._load_lock:
            if not (self._is_loaded and self._request.is_dry_run):
                self.blocked = await self._store.load()
                self._is_loaded = True

    async def _update_latch(self, update: _Update) -> None:
        async with self._load_lock:
            updated = update(self.blocked)
            if updated != self.blocked and not self._request.is_dry_run:
                updated = await self._store.update(update)
            self.blocked = updated


def _is_unverified_and_unreleased(change: Change) -> bool:
    return change.unverified_reason is not None and change.note is None


def _select_undecided_ids(target: Target[Any], plan: Plan, latched_ids: frozenset[str]) -> set[str]:
    """Return the sets of which `plan` shows neither that the source agrees, nor a release."""
    undecided_ids = {skip.gear.id for skip in plan.skips if skip.reason not in STABLE_REASONS}
    undecided_ids.update(change.gear.id for change in plan.changes if change.is_override)

    # The planner keeps the site's state for a device that a report omits, which is no agreement.
    agreeing_ids = set(latched_ids - undecided_ids)
    for change in (*plan.blocked, *plan.changes):
        if change.change_type is not ChangeType.MOVE or change.unverified_reason:
            agreeing_ids.discard(change.gear.id)
    return undecided_ids.union(key for key in agreeing_ids if target.is_partly_reported(key))


def describe_blocked_changes(blocked: Sequence[Change]) -> str:
    """Return a phrase such as "42 unverified hauls", which counts sets."""
    change_types = {
        change.change_type
        for change in blocked
        if change.unverified_reason is not UnverifiedReason.DEPENDENT
    }
    nouns = []
    if change_types & {ChangeType.HAUL, ChangeType.CLOSE}:
        nouns.append("hauls")
    if ChangeType.DEPLOY in change_types:
        nouns.append("deploys")
    if ChangeType.MOVE in change_types:
        nouns.append("moves")
    set_count = len({change.gear.id for change in blocked})
    return f"{set_count:,} unverified {' and '.join(nouns)}"
