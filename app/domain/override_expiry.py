"""Whether an override has ended. Only the source decides, so that all sites agree."""

from collections.abc import Iterable

from app.domain.model import (
    Device,
    GearSet,
    get_hardware_ids,
)
from app.domain.overrides import (
    EndReason,
    Override,
    OverrideMode,
    find_counterpart,
    is_deployed_later,
    is_same_unit,
)
from app.domain.planner import is_outdated
from app.domain.positions import METRES_PER_NAUTICAL_MILE, compute_distance_metres, is_same_position


def find_end_reason(override: Override, reports: Iterable[GearSet], now: int) -> EndReason | None:
    """Return why the source's `reports` end `override`, or None if it continues.

    A report with an empty ID is a hauled unit of a source that has no sets.
    """
    agreeing_devices: set[Device] = set()
    for report in reports:
        if report.validation_error:
            continue
        pairs = _pair_recent_devices(override, report, now)
        if not pairs and not _is_recent_without_devices(override, report, now):
            continue
        if any(is_deployed_later(device, bound) for device, bound in pairs):
            return EndReason.DEPLOYED_AGAIN
        if report.is_live and _has_additional_device(report, override.gear):
            return EndReason.DEVICE_ADDED

        if override.mode is OverrideMode.KEEP:
            if report.is_live:
                agreeing_devices |= {bound for device, bound in pairs if _is_near(device, bound)}
        elif report.is_live:
            if _has_moved(override, report, pairs):
                return EndReason.MOVED
        elif not report.id or report.id in override.set_ids:
            return EndReason.HAULED

    kept_devices = {device for device in override.gear.devices if device.position}
    if override.mode is OverrideMode.KEEP and kept_devices <= agreeing_devices:
        return EndReason.SOURCE_AGREES
    return None


def _pair_recent_devices(
    override: Override, report: GearSet, now: int
) -> list[tuple[Device, Device]]:
    """Pair the devices of `report` with the override's, omitting those from old copies."""
    pairs = []
    for device in report.devices:
        same_unit = [bound for bound in override.gear.devices if is_same_unit(device, bound)]
        if not same_unit:
            continue
        bound = find_counterpart(device, same_unit) or same_unit[0]
        overruled_times = [
            _get_update_time(overruled, overruled_device)
            for overruled in override.overruled_reports
            for overruled_device in overruled.devices
            if is_same_unit(overruled_device, device)
        ]
        is_older = _is_older(_get_update_time(report, device), overruled_times, override)
        if not is_older and not is_outdated(report.latest_time, bound.deployed, now):
            pairs.append((device, bound))
    return pairs


def _is_recent_without_devices(override: Override, report: GearSet, now: int) -> bool:
    """Return whether `report` is a recent one of the same set ID, with none of its devices."""
    shares_hardware = get_hardware_ids(report) & get_hardware_ids(override.gear)
    if shares_hardware or report.id not in override.set_ids:
        return False
    overruled_times = [overruled.updated for overruled in override.overruled_reports]
    if _is_older(report.updated, overruled_times, override):
        return False
    return not is_outdated(report.latest_time, override.gear.deployed, now)


def _is_older(update_time: int, overruled_times: list[int], override: Override) -> bool:
    # A future update time would otherwise make every later report look older.
    return update_time < min(max(overruled_times, default=0), override.created_at)


def _get_update_time(report: GearSet, device: Device) -> int:
    """Each unit of a live line has its own update time. In a hauled set it is the haul time."""
    if report.is_live and device.updated:
        return device.updated
    return report.updated


def _has_additional_device(report: GearSet, gear: GearSet) -> bool:
    """A device with no position is on no site, so it does not count."""
    return any(
        device.position and not find_counterpart(device, gear.devices) for device in report.devices
    )


def _is_near(device: Device, bound: Device) -> bool:
    if not (device.position and bound.position):
        return False
    return compute_distance_metres(device.position, bound.position) <= METRES_PER_NAUTICAL_MILE


def _has_moved(override: Override, report: GearSet, pairs: list[tuple[Device, Device]]) -> bool:
    """Compare with the overruled report, since a blocked move makes the sites' positions differ."""
    live_reports = [overruled for overruled in override.overruled_reports if overruled.is_live]
    overruled_devices = [
        device for overruled in live_reports for device in overruled.devices if device.position
    ]
    for device, bound in pairs:
        previous = find_counterpart(device, overruled_devices) or bound
        if device.position and not is_same_position(device.position, previous.position):
            return True
    # Removing a device from the set also changes its positions.
    return any(
        not find_counterpart(device, report.devices)
        for overruled in live_reports
        if overruled.id == report.id
        for device in overruled.devices
        if device.position
    )
