"""What a new override is bound to: a deployment, its copies on the sites, and its reports."""

from collections.abc import Mapping, Sequence
from copy import replace
from typing import NamedTuple

from app.domain.model import Device, GearSet, get_hardware_ids
from app.domain.overrides import find_counterpart, has_all_devices, is_same_deployment
from app.domain.planner import is_outdated
from app.domain.positions import Position


class Binding(NamedTuple):
    """The fields of an `Override` that describe gear."""

    gear: GearSet
    site_copies: dict[str, GearSet]
    overruled_reports: tuple[GearSet, ...]


def bind_deployment(
    gear: GearSet,
    sets_by_site_url: Mapping[str, Sequence[GearSet]],
    reports: Sequence[GearSet],
    now: int,
) -> Binding:
    """Bind to the deployment `gear`. The other arguments may include unrelated sets."""
    site_copies = {}
    for site_url, sets in sets_by_site_url.items():
        copies = [copy for copy in sets if _is_site_copy(copy, gear)]
        if copies:
            best_copy = max(copies, key=lambda copy: (copy.is_live, copy.updated))
            site_copies[site_url] = _remove_details(best_copy)

    overruled_reports = tuple(
        _remove_details(report) for report in reports if _is_report_of(report, gear, now)
    )
    reported_devices = [device for report in overruled_reports for device in report.devices]
    devices = tuple(_complete_device(device, reported_devices, now) for device in gear.devices)
    return Binding(replace(_remove_details(gear), devices=devices), site_copies, overruled_reports)


def restore_positions(
    gear: GearSet, positions: Sequence[Position], device_ids: Sequence[str]
) -> GearSet | None:
    """Return `gear` at the `positions` of a journal entry, or None if they cannot be paired.

    An entry lists positions in the order of its `device_ids`. Entries of version 1.1 have none.
    """
    devices = list(gear.devices)
    if device_ids:
        devices = [device for device in devices if device.id in device_ids]
        devices.sort(key=lambda device: device_ids.index(device.id))
    if not positions or len(devices) != len(positions):
        return None
    restored = [
        replace(device, position=position)
        for device, position in zip(devices, positions, strict=True)
    ]
    return replace(gear, devices=tuple(restored))


def _is_site_copy(copy: GearSet, gear: GearSet) -> bool:
    if copy.id == gear.id:
        return True
    has_same_devices = has_all_devices(copy, gear) and has_all_devices(gear, copy)
    return has_same_devices and is_same_deployment(copy, gear)


def _is_report_of(report: GearSet, gear: GearSet, now: int) -> bool:
    if report.validation_error or is_outdated(report.latest_time, gear.deployed, now):
        return False
    if report.id == gear.id:
        return True
    if report.id and not report.is_live:
        return is_same_deployment(report, gear)  # otherwise it is an earlier use of the devices
    return not get_hardware_ids(report).isdisjoint(get_hardware_ids(gear))


def _complete_device(device: Device, reported_devices: Sequence[Device], now: int) -> Device:
    """Add what a site does not show: the serial, and a deploy time that is in the future."""
    reported = find_counterpart(device, reported_devices)
    if reported is None:
        return replace(device, notes=None)
    deployed = device.deployed
    if deployed is None or (reported.deployed or 0) > now:
        deployed = reported.deployed
    return replace(device, deployed=deployed, serial=reported.serial, notes=None)


def _remove_details(gear: GearSet) -> GearSet:
    """Keep the owner and the source's additional data out of the store."""
    devices = tuple(replace(device, notes=None) for device in gear.devices)
    return GearSet(gear.id, gear.manufacturer, gear.is_live, gear.updated, devices, gear.display_id)
