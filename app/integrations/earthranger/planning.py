"""Planning one batch of a site's sets. Nothing here does I/O or mutates its arguments."""

from collections.abc import Callable, Sequence
from copy import replace
from dataclasses import dataclass

from app.domain.exclusions import ExclusionList, apply_exclusions
from app.domain.model import Change, GearSet, SetsById, get_link_keys
from app.domain.override_planning import (
    apply_overrides,
    attribute_changes,
    find_released_sets,
    select_restoring_keeps,
)
from app.domain.overrides import Override
from app.domain.planner import PlanOptions, plan_changes
from app.domain.reasons import STABLE_REASONS, Reason
from app.domain.routing import SiteRoute, apply_site_route
from app.reconcile.plan import Plan
from app.reconcile.queries import FetchSets, Query, WaitForSites
from app.reconcile.source import DesiredState

# These skips depend on whether another site has the set.
_CROSS_SITE_REASONS = (Reason.OUTSIDE_SYNC_WINDOW, Reason.UNROUTED)


@dataclass(frozen=True)
class SiteRouting:
    """The routing as it applies to one site."""

    site_url: str
    route: SiteRoute
    exclusions: ExclusionList
    was_hauled_here: Callable[[GearSet], bool]
    # Only one site reports the sets that no site gets. It has the other production sites' routes.
    other_routes: Sequence[SiteRoute] | None = None


@dataclass(frozen=True)
class SiteSnapshot:
    """Sets that share devices or units: what the source says of them, and what the site has."""

    desired: DesiredState
    current: SetsById  # as this run's writes have left them
    options: PlanOptions
    is_read: Callable[[str], bool]  # whether this run has read a set on both sides
    routing: SiteRouting
    overrides: Sequence[Override] = ()  # the active ones that are linked to these sets
    ended_overrides: Sequence[Override] = ()
    has_unread_sites: bool = False
    includes_stable_skips: bool = False


def build_site_plan(snapshot: SiteSnapshot) -> Plan:
    desired = snapshot.desired
    options = snapshot.options
    changes = []
    skips = []
    for change in _plan_controlled_changes(snapshot):
        is_requested = snapshot.includes_stable_skips or change.gear.id in options.haul_set_ids
        if change.is_write:
            changes.append(change)
        elif is_requested or change.reason not in STABLE_REASONS:
            skips.append(change)

    queries: set[Query] = set()
    # A cache may be behind another replica's writes, which a change planned from it would undo.
    if unread_ids := {change.gear.id for change in changes if not snapshot.is_read(change.gear.id)}:
        queries.add(FetchSets(frozenset(unread_ids)))
    if snapshot.has_unread_sites and any(skip.reason in _CROSS_SITE_REASONS for skip in skips):
        queries.add(WaitForSites())

    volatile_keys = list(desired.future_dated_keys)
    for gear in desired.sets:
        if gear.latest_time > options.now:
            volatile_keys += (gear.id, *get_link_keys(gear))

    return Plan(
        changes=changes,
        skips=skips,
        issues=desired.issues,
        queries=frozenset(queries),
        volatile_keys=volatile_keys,
    )


def _plan_controlled_changes(snapshot: SiteSnapshot) -> list[Change]:
    """Plan from the source's sets, after exclusions, overrides and the site's route, in order."""
    current = snapshot.current
    options = snapshot.options
    routing = snapshot.routing

    desired_sets = apply_exclusions(
        snapshot.desired.sets, current, routing.exclusions, options.manufacturer, options.now
    )
    desired_sets, overrides_by_set_id = apply_overrides(
        desired_sets, current, snapshot.overrides, routing.site_url, options.now
    )
    released_by_set_id = find_released_sets(desired_sets, snapshot.ended_overrides)
    restoring_keeps = select_restoring_keeps(released_by_set_id, current)
    desired_sets, keeps_by_set_id = apply_overrides(
        desired_sets, current, restoring_keeps, routing.site_url, options.now
    )
    overrides_by_set_id |= keeps_by_set_id

    def is_returning(gear: GearSet) -> bool:
        override = overrides_by_set_id.get(gear.id) or released_by_set_id.get(gear.id)
        if override and routing.site_url in override.site_copies:
            return True
        return routing.was_hauled_here(gear)

    def is_exempt_from_window(gear: GearSet) -> bool:
        return gear.id in released_by_set_id or options.is_recently_hauled(gear)

    desired_sets = apply_site_route(desired_sets, current, routing.route, is_returning)
    changes = plan_changes(
        desired_sets, current, replace(options, is_recently_hauled=is_exempt_from_window)
    )
    if overrides_by_set_id:
        changes = attribute_changes(changes, overrides_by_set_id)
    if routing.other_routes is not None:
        changes = [_mark_if_unrouted(change, routing.other_routes, options) for change in changes]
    return changes


def _mark_if_unrouted(
    change: Change, other_routes: Sequence[SiteRoute], options: PlanOptions
) -> Change:
    gear = change.gear
    if change.reason is not Reason.ROUTED_OUT or gear.latest_time < options.window_start:
        return change
    if any(route.accepts(gear) for route in other_routes) or options.is_live_elsewhere(gear):
        return change
    return replace(change, reason=Reason.UNROUTED)
