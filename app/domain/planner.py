"""Compare the desired state with a site's current state, and decide the change for each set.

`plan_changes` decides each set alone. `device_transfer` then resolves devices that pass between
sets, and `circuit_breaker` marks changes that lack evidence. Sets that share no device can be
planned separately, with the same result.
"""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from app.domain.change_builders import (
    build_close,
    build_deploy_or_move,
    build_haul,
    build_inferred_haul,
)
from app.domain.circuit_breaker import mark_unverified_changes
from app.domain.device_transfer import resolve_device_transfers
from app.domain.ids import is_same_manufacturer
from app.domain.model import (
    Change,
    ChangeType,
    Device,
    GearSet,
    SetsById,
    build_skip,
    match_devices,
)
from app.domain.positions import is_same_position
from app.domain.reasons import Reason
from app.domain.times import CLOCK_MARGIN_SECONDS, MINUTE


@dataclass(frozen=True)
class PlanOptions:
    """What a plan depends on besides the sets."""

    manufacturer: str
    now: int
    window_start: int
    haul_set_ids: Container[str] = ()  # to be hauled on an operator's decision
    # Exemptions from the sync window: this connection hauled it, or another of its sites has it.
    is_recently_hauled: Callable[[GearSet], bool] = lambda desired: False
    is_live_elsewhere: Callable[[GearSet], bool] = lambda desired: False
    # Whether history that has not been read yet may show a desired set as superseded.
    is_possibly_stale: Callable[[GearSet], bool] = lambda desired: False


def plan_changes(
    desired_sets: Sequence[GearSet], current_sets: SetsById, options: PlanOptions
) -> list[Change]:
    """Return changes for each desired set and each live set, in an order that is safe to apply."""
    missing_ids = {
        gear.id
        for gear in current_sets.values()
        if gear.is_live and is_same_manufacturer(gear.manufacturer, options.manufacturer)
    }
    changes: list[Change] = []
    for desired in desired_sets:
        missing_ids.discard(desired.id)
        changes += _plan_set(desired, current_sets.get(desired.id), options)
    for set_id in sorted(missing_ids):
        current = current_sets[set_id]
        changes.append(_build_skip_or_manual_haul(Reason.MISSING_AT_SOURCE, current, options))

    ordered_changes = resolve_device_transfers(changes, current_sets, options.now)
    return mark_unverified_changes(ordered_changes, desired_sets)


def is_outdated(latest_time: int, current_deploy_time: int | None, now: int) -> bool:
    """Return whether a report whose times end at `latest_time` is an old copy of the source."""
    return latest_time < min(current_deploy_time or 0, now) - MINUTE


def _plan_set(desired: GearSet, current: GearSet | None, options: PlanOptions) -> list[Change]:
    if current and current.validation_error:
        return [build_skip(Reason.INVALID_RECORD, current, current)]
    if current and not is_same_manufacturer(current.manufacturer, options.manufacturer):
        # EarthRanger does not check who owns a set, so a write would relabel it.
        return [build_skip(Reason.OTHER_MANUFACTURER, current, current)]
    if desired.validation_error:
        return [build_skip(Reason.INVALID_RECORD, desired, current)]
    if current and desired.cause is Reason.OUTDATED:
        return [_build_skip_or_manual_haul(Reason.OUTDATED, current, options)]

    changes = _diff_set(desired, current, options)
    if current is None or not changes[0].is_write or desired.cause is Reason.OVERRIDE_KEEP:
        return changes
    if is_outdated(desired.latest_time, current.deployed, options.now):
        return [_build_skip_or_manual_haul(Reason.OUTDATED, current, options)]
    if changes[0].reason is Reason.REACTIVATED and options.is_possibly_stale(desired):
        return [build_skip(Reason.POSSIBLY_STALE, desired, current)]
    return changes


def _diff_set(desired: GearSet, current: GearSet | None, options: PlanOptions) -> list[Change]:
    if desired.is_live and desired.cause is Reason.OWN_UPLOAD:
        return [build_skip(Reason.OWN_UPLOAD, desired, current)]
    if current is None or not current.is_live:
        return [_plan_creation(desired, current, options)]
    if desired.is_live:
        return _diff_live_set(desired, current, options.now)
    return [build_haul(current, desired, options.now)]


def _plan_creation(desired: GearSet, current: GearSet | None, options: PlanOptions) -> Change:
    """Decide about a set that is not live on the site. `current` is its hauled copy, if any."""
    if desired.cause is Reason.EXCLUDED:
        return build_skip(Reason.EXCLUDED_NOT_DEPLOYED, desired, current)
    if not desired.is_live:
        return build_skip(Reason.NOT_DEPLOYED, desired, current)
    if desired.cause is Reason.ROUTED_OUT:
        return build_skip(Reason.ROUTED_OUT, desired, current)
    if _is_outside_sync_window(desired, current, options):
        return build_skip(Reason.OUTSIDE_SYNC_WINDOW, desired, current)
    if not desired.positions:
        return build_skip(Reason.NO_POSITION, desired, current)
    reason = Reason.REACTIVATED if current else Reason.NEW
    return build_deploy_or_move(ChangeType.DEPLOY, reason, desired, current, options.now)


def _is_outside_sync_window(
    desired: GearSet, current: GearSet | None, options: PlanOptions
) -> bool:
    """Sources keep rows that have said "deployed" for years, so old gear needs other evidence."""
    if desired.latest_time >= options.window_start:
        return False
    if desired.cause is Reason.REDEPLOYED or options.is_recently_hauled(desired):
        return False
    return current is not None or not options.is_live_elsewhere(desired)


def _diff_live_set(desired: GearSet, current: GearSet, now: int) -> list[Change]:
    matches = match_devices(desired.devices, current.devices)
    matched_ids = {match.id for match in matches if match}
    removed_devices = [
        replace(device, updated=desired.updated)
        for device in current.devices
        if device.id not in matched_ids
    ]
    move_reason = _get_move_reason(desired.devices, matches, now)
    if not move_reason and not removed_devices:
        return [build_skip(Reason.IN_SYNC, current, current)]
    if not move_reason and not matched_ids:
        # Closing every device would haul the set, and no haul has been reported.
        return [build_skip(Reason.NO_POSITION, desired, current)]

    changes = []
    if move_reason:
        changes.append(build_deploy_or_move(ChangeType.MOVE, move_reason, desired, current, now))
    if removed_devices:
        changes.append(build_close(current, removed_devices, Reason.DEVICE_REMOVED, now, desired))
    return changes


def _get_move_reason(
    devices: tuple[Device, ...], matches: list[Device | None], now: int
) -> Reason | None:
    for device, match in zip(devices, matches, strict=True):
        if match is None:
            if device.position:
                return Reason.DEVICES_CHANGED
            continue
        if device.position and not is_same_position(device.position, match.position):
            return Reason.MOVED
        if match.position and match.deployed and match.deployed < (device.deployed or 0) <= now:
            return Reason.DEPLOYED_LATER
    return None


def _build_skip_or_manual_haul(reason: Reason, current: GearSet, options: PlanOptions) -> Change:
    """A set with no usable report stays on the site, unless an operator hauls it."""
    if current.validation_error:
        return build_skip(Reason.INVALID_RECORD, current, current)
    if current.is_live and current.id in options.haul_set_ids:
        haul_time = options.now - CLOCK_MARGIN_SECONDS
        return build_inferred_haul(current, haul_time, Reason.MANUAL_HAUL, options.now)
    return build_skip(reason, current, current)
