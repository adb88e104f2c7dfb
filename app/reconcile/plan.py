"""A plan: what one target needs, as data. Nothing here does I/O."""

from collections.abc import Sequence
from copy import replace
from dataclasses import dataclass

from app.domain.issues import Issue
from app.domain.model import Change, ChangeType, build_skip
from app.domain.ordering import group_dependent_changes
from app.reconcile.queries import FetchSets, Query, collect_unread_ids, is_deferred

_SLOW_FETCH_BATCH_SIZE = 48  # few enough that a full list is never cheaper
_MAX_SETS_FETCHED_TOGETHER = 64  # above this, the sets of deploys and moves are fetched first


@dataclass(frozen=True)
class Plan:
    changes: Sequence[Change] = ()  # the writes, in an order that is safe to apply
    blocked: Sequence[Change] = ()  # writes that the circuit breaker has taken out of `changes`
    skips: Sequence[Change] = ()  # without stable ones, unless the request names their sets
    issues: Sequence[Issue] = ()
    conflicts: Sequence[Issue] = ()  # sets of which the uploading sites have different copies
    queries: frozenset[Query] = frozenset()
    volatile_keys: Sequence[str] = ()  # records whose meaning changes with time
    live_set_count: int = 0  # of this connection's gear on the target
    missed_change_sample: int | None = None  # sets read at the source, if that hid a change
    has_unsaved_state: bool = False  # whether the target needs its lease even without a write

    @property
    def blocking_queries(self) -> frozenset[Query]:
        """The queries whose results may alter `changes`."""
        return frozenset(query for query in self.queries if not is_deferred(query))

    @property
    def deferred_queries(self) -> frozenset[Query]:
        return frozenset(filter(is_deferred, self.queries))


def merge_plans(plans: Sequence[Plan]) -> Plan:
    """Join the plans of batches that share no set and no device."""
    return Plan(
        changes=[change for plan in plans for change in plan.changes],
        skips=[skip for plan in plans for skip in plan.skips],
        issues=[issue for plan in plans for issue in plan.issues],
        conflicts=[conflict for plan in plans for conflict in plan.conflicts],
        queries=frozenset(query for plan in plans for query in plan.queries),
        volatile_keys=[key for plan in plans for key in plan.volatile_keys],
    )


def limit_to_hauls(plan: Plan, set_ids: frozenset[str]) -> Plan:
    """Keep the hauls of `set_ids`, with the changes that depend on them, and no other write."""
    changes: list[Change] = []
    skips = [skip for skip in plan.skips if skip.gear.id in set_ids]
    for group in group_dependent_changes(plan.changes):
        requested = [change for change in group if change.gear.id in set_ids]
        if any(change.change_type is ChangeType.HAUL for change in requested):
            changes += group
        else:
            skips += [build_skip(each.reason, each.gear, each.current) for each in requested]
    return replace(plan, changes=changes, skips=skips)


def is_backlog_fetch(queries: frozenset[Query]) -> bool:
    """Return whether `queries` fetch so many sets that a slow site may need over a run for them."""
    return len(collect_unread_ids(queries)) > _MAX_SETS_FETCHED_TOGETHER


def split_slow_plan(
    plan: Plan, safe_changes: Sequence[Change]
) -> tuple[list[Change], frozenset[Query]]:
    """Return the `safe_changes` whose sets have been read, and the query for the next few sets."""
    queries = plan.blocking_queries
    other_queries = frozenset(query for query in queries if not isinstance(query, FetchSets))
    if other_queries:
        return [], other_queries

    unread_ids = collect_unread_ids(queries)
    ready_changes: list[Change] = []
    ordered_ids: list[str] = []
    for group in group_dependent_changes(safe_changes):
        group_ids = [change.gear.id for change in group if change.gear.id in unread_ids]
        ordered_ids += group_ids
        if not group_ids:
            ready_changes += group
    ordered_ids = list(dict.fromkeys([*ordered_ids, *sorted(unread_ids)]))
    return ready_changes, frozenset([FetchSets(frozenset(ordered_ids[:_SLOW_FETCH_BATCH_SIZE]))])


def split_unread_plan(plan: Plan) -> tuple[list[Change], frozenset[Query]]:
    """Return the changes that need not wait for `plan.blocking_queries`, and the queries to run.

    Fetching the sets of a backlog of hauls is slow, so deploys and moves go ahead of it. Only
    verified changes do, because the circuit breaker needs the whole plan.
    """
    queries = plan.blocking_queries
    if not is_backlog_fetch(queries):
        return [], queries

    unread_ids = collect_unread_ids(queries)
    ready_changes: list[Change] = []
    urgent_ids: set[str] = set()
    for group in group_dependent_changes(plan.changes):
        has_priority = any(change.is_deploy_or_move for change in group)
        if has_priority and all(change.is_verified for change in group):
            group_ids = unread_ids.intersection(change.gear.id for change in group)
            urgent_ids |= group_ids
            if not group_ids:
                ready_changes += group

    urgent_queries: set[Query] = {query for query in queries if not isinstance(query, FetchSets)}
    if urgent_queries:  # their results may alter any change
        ready_changes = []
    if urgent_ids:
        urgent_queries.add(FetchSets(frozenset(urgent_ids)))
    return ready_changes, frozenset(urgent_queries) or queries
