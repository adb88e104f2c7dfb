"""Converting a site's set to the hub's upload format, and an uploaded set back from it."""

from collections.abc import Sequence
from copy import replace

from msgspec import Raw

from app.domain.ids import (
    MAX_HUB_SERIAL_LENGTH,
    extract_serial,
    parse_uuid,
    sanitize_label,
    sanitize_optional_text,
)
from app.domain.model import Change, Device, GearSet
from app.domain.positions import parse_position
from app.domain.times import MINUTE, clamp_to_past, format_iso, parse_timestamp_or_none
from app.integrations.rmwhub.wire import decode_hub_record, get_index_time, normalize_enum_value


def build_desired_hub_set(gear: GearSet, uploaded: GearSet | None) -> GearSet:
    """Return the site's set `gear` as the hub should have it. `uploaded` is the hub's copy."""
    uploaded_traps = {trap.id: trap for trap in uploaded.devices} if uploaded else {}
    set_haul_time = None if gear.is_live else get_haul_time(gear)

    def get_order(device: Device) -> tuple[int, str]:
        """A site loses the order of a trawl's devices."""
        return _get_deploy_time(device, gear), device.mfr_id or device.id

    traps: dict[str, Device] = {}
    for device in sorted(gear.devices, key=get_order):
        position = device.position
        if position is None and device.id in uploaded_traps:
            position = uploaded_traps[device.id].position
        if position is None:
            continue
        haul_time = None if gear.is_live else _get_device_haul_time(device, gear) or set_haul_time
        serial = extract_serial(gear.manufacturer, device.mfr_id or device.id)[
            :MAX_HUB_SERIAL_LENGTH
        ]
        deployed = _get_deploy_time(device, gear)
        traps[device.id] = Device(device.id, None, position, deployed, haul_time, serial)

    if uploaded_traps and not gear.is_live:
        # A hauled set lists every device that it ever had, and a fetch by ID omits those that have
        # no position. So a haul names the traps that the hub has.
        traps = {
            trap_id: traps.get(trap_id) or replace(trap, updated=set_haul_time)
            for trap_id, trap in uploaded_traps.items()
        }
    devices = tuple(traps.values())
    return GearSet(gear.id, gear.manufacturer, gear.is_live, gear.updated, devices, site=gear.site)


def get_haul_time(gear: GearSet) -> int:
    """Return the latest haul time that a site's hauled set shows."""
    haul_times = [_get_device_haul_time(device, gear) or device.updated for device in gear.devices]
    return max(filter(None, haul_times), default=gear.updated)


def _get_deploy_time(device: Device, gear: GearSet) -> int:
    return device.deployed or device.updated or gear.updated


def _get_device_haul_time(device: Device, gear: GearSet) -> int | None:
    """Return None if its time dates from the deploy, as when another set displaced this one."""
    earliest_haul_time = _get_deploy_time(device, gear) + MINUTE
    device_time = device.updated or gear.updated
    # A site overwrites a device's time when the device is used again, but keeps the set's.
    if earliest_haul_time < gear.updated < device_time:
        return gear.updated
    return device_time if device_time > earliest_haul_time else None


def build_set_payload(change: Change, share_with: Sequence[str], now: int) -> dict[str, object]:
    gear = change.gear
    # Other clients find changes by `when_updated_utc`, so only history is back-dated.
    is_history = change.current is None and not gear.is_live
    update_time = clamp_to_past(gear.updated, now) if is_history else now
    return {
        "set_id": gear.display_id or gear.id,
        "vessel_id": "",
        "deployment_type": "trawl" if len(gear.devices) > 1 else "single",
        "traps_in_set": len(gear.devices),
        "trawl_path": None,
        "share_with": share_with or None,
        "when_updated_utc": format_iso(update_time),
        "traps": [_build_trap_payload(gear, index, now) for index in range(len(gear.devices))],
    }


def _build_trap_payload(gear: GearSet, index: int, now: int) -> dict[str, object]:
    device = gear.devices[index]
    latitude, longitude = device.position or (0, 0)  # None only in the haul of an invalid upload
    deploy_time = clamp_to_past(device.deployed or gear.updated, now)
    haul_time = clamp_to_past(device.updated or gear.updated, now)
    return {
        "trap_id": device.id,
        "sequence": index + 1,
        "latitude": latitude,
        "longitude": longitude,
        "deploy_datetime_utc": format_iso(deploy_time),
        "surface_datetime_utc": None,
        "retrieved_datetime_utc": None if gear.is_live else format_iso(haul_time),
        "status": "deployed" if gear.is_live else "retrieved",
        "accuracy": "gps",
        "release_type": "",
        "is_on_end": index == len(gear.devices) - 1,
        "manufacturer": gear.manufacturer,
        "serial_number": device.serial or "",
    }


def parse_uploaded_set(raw: Raw) -> tuple[GearSet, int | None]:
    """Return a record of `search_own` as a set, and the time by which the hub indexes it."""
    header, record = decode_hub_record(raw)
    traps = record.traps if record else []
    devices = tuple(
        Device(
            _normalize_uploaded_id(trap.trap_id),
            None,
            parse_position(trap.latitude, trap.longitude),
            parse_timestamp_or_none(trap.deploy_datetime_utc),
            serial=sanitize_optional_text(trap.serial_number),
        )
        for trap in traps
    )
    statuses = {normalize_enum_value(trap.status) for trap in traps}
    is_valid = statuses in ({"deployed"}, {"retrieved"})
    hub_id = _normalize_uploaded_id(header.set_id)
    gear = GearSet(
        hub_id.lower(),
        sanitize_label(traps[0].manufacturer if traps else None, "unknown"),
        statuses != {"retrieved"},
        parse_timestamp_or_none(header.when_updated_utc) or 0,
        devices,
        display_id=None if hub_id.islower() else hub_id,
        validation_error=None if is_valid else "the hub's copy is half retrieved or unreadable",
    )
    return gear, get_index_time(header)


def _normalize_uploaded_id(value: object) -> str:
    """An ID that is no UUID, such as the earlier runner's `e_…`, must keep its letter case."""
    text = sanitize_label(value, "(no id)")
    return text.lower() if parse_uuid(text) else text
