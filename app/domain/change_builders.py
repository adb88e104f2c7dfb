"""Builders of each type of write, with the IDs, positions and times that a site accepts."""

from msgspec.structs import replace

from app.domain.model import Change, ChangeType, Device, GearSet, build_skip, match_devices
from app.domain.reasons import Reason
from app.domain.times import CLOCK_MARGIN_SECONDS, clamp_to_past


def build_deploy_or_move(
    change_type: ChangeType, reason: Reason, desired: GearSet, current: GearSet | None, now: int
) -> Change:
    """Build a write of the whole set. Devices that the site has keep the site's IDs."""
    devices = []
    matches = match_devices(desired.devices, current.devices if current else ())
    for device, match in zip(desired.devices, matches, strict=True):
        live_match = match if change_type is ChangeType.MOVE else None
        position = device.position or (live_match.position if live_match else None)
        if position is None:
            continue
        deployed = device.deployed or (match and match.deployed) or desired.updated
        if deployed > now and live_match and live_match.deployed:
            deployed = live_match.deployed
        site_device = match or device
        devices.append(
            replace(
                device,
                id=site_device.id,
                mfr_id=site_device.mfr_id,
                position=position,
                deployed=deployed,
                updated=max(device.updated or desired.updated, deployed),
            )
        )
    updated = max(desired.updated, *(device.updated or 0 for device in devices))
    display_id = current.display_id if current else desired.display_id
    gear = replace(desired, devices=tuple(devices), updated=updated, display_id=display_id)
    return Change(change_type, reason, gear, current, desired)


def build_haul(current: GearSet, desired: GearSet, now: int) -> Change:
    """Build a haul of the devices that are live on the site, which rejects any others."""
    if not current.devices:
        return build_skip(Reason.NO_DEVICES, current, current)
    devices = []
    matches = match_devices(current.devices, desired.devices)
    for device, match in zip(current.devices, matches, strict=True):
        haul_time = (match and match.updated) or desired.hauled or desired.updated
        position = (match.position if match else None) or device.position
        devices.append(replace(device, position=position, updated=haul_time))
    gear = replace(_apply_end_times(current, devices, now), is_live=False)
    return Change(ChangeType.HAUL, desired.cause or Reason.RETRIEVED, gear, current, desired)


def build_inferred_haul(current: GearSet, haul_time: int, reason: Reason, now: int) -> Change:
    """Build a haul that no source has reported."""
    return build_haul(current, replace(current, devices=(), hauled=haul_time, cause=reason), now)


def mark_as_hauled(gear: GearSet, cause: Reason, now: int) -> GearSet:
    """Return the desired state of `gear` when an operator's decision hauls it where it is."""
    devices = tuple(replace(device, position=None, updated=None) for device in gear.devices)
    return replace(
        gear,
        is_live=False,
        devices=devices,
        updated=now,
        hauled=now - CLOCK_MARGIN_SECONDS,
        has_reported_haul_time=False,
        cause=cause,
        validation_error=None,
        warning=None,
    )


def build_close(
    current: GearSet,
    devices: list[Device],
    reason: Reason,
    now: int,
    desired: GearSet | None = None,
) -> Change:
    """Build a write that closes `devices`. Each one's `updated` is when it left the set."""
    gear = _apply_end_times(current, devices, now)
    return Change(ChangeType.CLOSE, reason, gear, current, desired)


def _apply_end_times(current: GearSet, devices: list[Device], now: int) -> GearSet:
    # A time range that ends before it starts fails in EarthRanger's database, on every retry.
    earliest_end_time = (current.deployed or 0) + 1
    ended_devices = []
    latest_end_time = 0
    for device in devices:
        reported_time = clamp_to_past(device.updated or now, now)
        end_time = min(max(reported_time, earliest_end_time), now)
        ended_devices.append(replace(device, updated=end_time))
        latest_end_time = max(latest_end_time, end_time)
    return replace(current, devices=tuple(ended_devices), updated=latest_end_time)


def compute_resulting_set(change: Change, current: GearSet | None) -> GearSet:
    """Return the site's copy of the set after `change` is applied."""
    if change.change_type in (ChangeType.DEPLOY, ChangeType.HAUL) or current is None:
        return change.gear
    written_ids = {device.id for device in change.gear.devices}
    other_devices = tuple(device for device in current.devices if device.id not in written_ids)
    if change.change_type is ChangeType.MOVE:
        return replace(change.gear, devices=change.gear.devices + other_devices)
    return replace(current, devices=other_devices, is_live=bool(other_devices))
