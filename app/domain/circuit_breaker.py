"""The circuit breaker's decisions: which changes lack evidence, and which of them are blocked.

`mark_unverified_changes` judges each change of a batch. A few unverified changes are ordinary, so
`select_blocked_changes` blocks them only when a run has many, or when an earlier run blocked them.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from copy import replace

from app.domain.model import (
    Change,
    ChangeType,
    Device,
    GearSet,
    get_hardware_ids,
    get_unit_id,
    match_devices,
)
from app.domain.ordering import UnappliedChanges
from app.domain.positions import METRES_PER_NAUTICAL_MILE, compute_distance_metres
from app.domain.reasons import Reason, UnverifiedReason

DEFAULT_BREAKER_THRESHOLD = 10
_MAX_UNVERIFIED_FLEET_FRACTION = 0.02
_MAX_HAULS_PER_SECOND = 10

type _SetsByHardwareId = dict[str, list[GearSet]]


def mark_unverified_changes(changes: list[Change], desired_sets: Sequence[GearSet]) -> list[Change]:
    """Return `changes` with `unverified_reason` or `uncorroborated_haul_time` set where due."""
    holders: _SetsByHardwareId = defaultdict(list)
    if any(change.change_type in (ChangeType.HAUL, ChangeType.CLOSE) for change in changes):
        for gear in desired_sets:
            for hardware_id in get_hardware_ids(gear):
                holders[hardware_id].append(gear)
    return [_mark_change(change, holders) if change.is_write else change for change in changes]


def mark_shared_haul_times(changes: Sequence[Change]) -> list[Change]:
    """Mark the hauls whose only evidence is a time that too many of `changes` share."""
    haul_counts = Counter(map(_get_reported_haul_time, changes))
    marked = []
    for change in changes:
        haul_time = change.uncorroborated_haul_time
        if haul_time is not None and haul_counts[haul_time] > _MAX_HAULS_PER_SECOND:
            change = replace(change, unverified_reason=UnverifiedReason.SHARED_HAUL_TIME)
        marked.append(change)
    return marked


def count_unverified_sets(changes: Sequence[Change]) -> int:
    return len({change.gear.id for change in changes if change.unverified_reason})


def exceeds_threshold(unverified_count: int, fleet_size: int, threshold: int) -> bool:
    return unverified_count > max(threshold, _MAX_UNVERIFIED_FLEET_FRACTION * fleet_size)


def select_blocked_changes(
    changes: Sequence[Change], is_blocked: Callable[[Change], bool]
) -> tuple[list[Change], list[Change]]:
    """Split `changes` into those to apply, and those that are blocked or depend on one that is."""
    allowed: list[Change] = []
    blocked: list[Change] = []
    unapplied = UnappliedChanges()
    retained_hardware_ids: set[str] = set()
    for change in changes:
        if not is_blocked(change):
            # A site hauls the whole of a set when another set takes one of its devices.
            would_displace = change.is_deploy_or_move and not retained_hardware_ids.isdisjoint(
                get_hardware_ids(change.gear)
            )
            if not would_displace and not unapplied.is_blocking(change):
                allowed.append(change)
                continue
            change = replace(change, unverified_reason=UnverifiedReason.DEPENDENT)

        blocked.append(change)
        unapplied.add(change)
        if change.change_type is ChangeType.HAUL:
            retained_hardware_ids |= get_hardware_ids(change.gear)
    return allowed, blocked


def _mark_change(change: Change, holders: _SetsByHardwareId) -> Change:
    is_operator_decision = change.reason is Reason.MANUAL_HAUL or change.is_override
    if is_operator_decision or change.change_type is ChangeType.DEPLOY:
        return change
    if change.reason is Reason.EXCLUDED:
        return replace(change, unverified_reason=UnverifiedReason.EXCLUDED)
    if change.change_type is ChangeType.MOVE:
        if (
            change.desired
            and change.current
            and is_far_move(change.desired.devices, change.current.devices)
        ):
            return replace(change, unverified_reason=UnverifiedReason.FAR_MOVE)
        return change
    if _is_corroborated(change, holders):
        return change

    haul_time = _get_reported_haul_time(change)
    if haul_time and haul_time > _get_deploy_time(change.current):
        return replace(change, uncorroborated_haul_time=haul_time)
    return replace(change, unverified_reason=UnverifiedReason.NO_HAUL_TIME)


def _get_deploy_time(gear: GearSet | None) -> int:
    return (gear.deployed or 0) if gear else 0


def _get_reported_haul_time(change: Change) -> int | None:
    """Return the time that the source itself gives for a haul."""
    desired = change.desired
    if change.change_type is ChangeType.HAUL and desired and desired.has_reported_haul_time:
        return desired.hauled
    return None


def is_far_move(devices: tuple[Device, ...], current_devices: tuple[Device, ...]) -> bool:
    """Return whether a device moves over a nautical mile with no later deploy time."""
    matches = match_devices(devices, current_devices)
    for device, current in zip(devices, matches, strict=True):
        if not (current and current.position and device.position):
            continue
        is_redeployed = (device.deployed or 0) > (current.deployed or 0)
        distance = compute_distance_metres(device.position, current.position)
        if distance > METRES_PER_NAUTICAL_MILE and not is_redeployed:
            return True
    return False


def _is_corroborated(change: Change, holders: _SetsByHardwareId) -> bool:
    """Return whether other sets show that the devices of a haul or a closing left the water."""
    current_deploy_time = _get_deploy_time(change.current)
    desired_deploy_time = _get_deploy_time(change.desired)
    if change.change_type is ChangeType.CLOSE and desired_deploy_time > current_deploy_time:
        return True
    if change.desired and change.desired.lost_device in get_hardware_ids(change.gear):
        return True

    def get_other_holders(device: Device) -> list[GearSet]:
        sets = [*holders.get(device.id, ()), *holders.get(get_unit_id(device), ())]
        return [gear for gear in sets if gear.id != change.gear.id]

    # A future deploy time is written as now, so with a fast clock the site's time alone would make
    # the same boat's earlier sets look later.
    deploy_time = max(current_deploy_time, desired_deploy_time)
    holders_by_device = [get_other_holders(device) for device in change.gear.devices]
    if any(_get_deploy_time(gear) > deploy_time for sets in holders_by_device for gear in sets):
        return True
    return all(any(gear.is_live for gear in sets) for sets in holders_by_device)
