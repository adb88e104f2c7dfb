"""A change as the body of POST /gear/."""

from msgspec import Raw

from app.domain.model import Change, ChangeType, Device
from app.domain.times import clamp_to_past, format_iso

_DEVICE_STATUS_BY_CHANGE_TYPE = {
    ChangeType.DEPLOY: "deployed",
    ChangeType.MOVE: "deployed",
    ChangeType.HAUL: "hauled",
    ChangeType.CLOSE: "lost",
}


def build_gear_payload(change: Change, manufacturer: str, now: int) -> dict[str, object]:
    gear = change.gear
    status = _DEVICE_STATUS_BY_CHANGE_TYPE[change.change_type]

    device_count = len(gear.devices)
    if change.change_type is ChangeType.CLOSE and change.current:
        device_count = len(change.current.devices)
    deployment_type = "trawl" if device_count > 1 else "single"

    initial_deployment_date = None
    if change.change_type is ChangeType.DEPLOY:
        first_deploy_time = min(device.deployed or gear.updated for device in gear.devices)
        initial_deployment_date = _format_time(first_deploy_time, now)

    return _omit_blank_fields(
        set_id=gear.id,
        set_display_id=gear.display_id,  # if omitted, the site overwrites it with the ID
        manufacturer_name=manufacturer,
        deployment_type=gear.style or deployment_type,
        devices_in_set=len(gear.devices),
        initial_deployment_date=initial_deployment_date,
        last_updated=_format_time(gear.updated, now),  # if omitted, updated_since misses a move
        owner_id=gear.owner,
        vessel_id=gear.vessel,
        set_additional_data=Raw(gear.notes) if gear.notes else None,
        devices=[
            _build_device_payload(device, status, gear.updated, now) for device in gear.devices
        ],
    )


def _build_device_payload(
    device: Device, status: str, set_update_time: int, now: int
) -> dict[str, object]:
    updated = _format_time(device.updated or set_update_time, now)
    deployed = _format_time(device.deployed, now) if device.deployed else updated
    location = None
    if device.position:
        location = {"latitude": device.position[0], "longitude": device.position[1]}
    return _omit_blank_fields(
        device_id=device.id,
        mfr_device_id=device.mfr_id,
        device_status=status,
        last_deployed=deployed,
        last_updated=updated,
        # EarthRanger restarts a device's time range at recorded_at, so a move must repeat the
        # deploy time.
        recorded_at=deployed if status == "deployed" else updated,
        location=location,
        release_type=device.release,
        device_additional_data=Raw(device.notes) if device.notes else None,
    )


def _format_time(timestamp: int, now: int) -> str:
    return format_iso(clamp_to_past(timestamp, now))


def _omit_blank_fields(**fields: object) -> dict[str, object]:
    """A site rejects a null or blank field, even an optional one."""
    return {name: value for name, value in fields.items() if value is not None and value != ""}
