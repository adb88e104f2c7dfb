"""A site's error responses, and the validation of a gear POST that needs no stored state."""

import uuid
from dataclasses import dataclass
from datetime import tzinfo
from http import HTTPStatus

from app.sandbox.fake_server import Position, Record, parse_timestamp

_MAX_STRING_LENGTH = 100


class RejectionError(Exception):
    """An error response. `fields` are the top-level fields of its body."""

    def __init__(self, status: int, fields: Record, **status_fields: str) -> None:
        self.status = status
        self.fields = fields
        self.body = {
            **fields,
            "status": {"code": status, "message": HTTPStatus(status).phrase, **status_fields},
        }


def build_rejection(status: int, detail: str, **fields: str) -> RejectionError:
    return RejectionError(status, fields, detail=detail)


def build_validation_error(field_name: str, message: str) -> RejectionError:
    return RejectionError(400, {field_name: [message]})


def build_conflict_error() -> RejectionError:
    """Return the one response that a site gives to every database integrity error."""
    message = "The request is in conflict with existing data."
    return RejectionError(409, {"data": {"error_message": message}})


@dataclass
class PostedDevice:
    """One validated device of a gear POST."""

    id: str
    mfr_id: str
    status: str
    position: Position | None
    recorded_at: float
    last_updated: float


@dataclass
class PostedSet:
    """A validated gear POST."""

    id: str | None
    mfr_id: str | None
    display_id: str | None
    manufacturer: str
    devices: list[PostedDevice]
    has_deployment_date: bool
    last_updated: float | None
    additional_data: Record | None


def parse_gear_payload(body: Record, now: float, time_zone: tzinfo) -> PostedSet:
    """Raise RejectionError if `body` is invalid. A time with no offset is in `time_zone`."""
    check_fields(body, "manufacturer_name", "deployment_type", "devices")
    _check_choice(body, "deployment_type", "trawl", "single", "surface")
    device_count = len(body["devices"])
    if not device_count or body.get("devices_in_set", device_count) != device_count:
        raise build_validation_error(
            "devices_in_set", "Must equal the number of devices, which is at least one"
        )
    has_deployment_date = "initial_deployment_date" in body
    if has_deployment_date:
        _parse_past_timestamp(body, "initial_deployment_date", now, time_zone)
    last_updated = None
    if "last_updated" in body:
        last_updated = parse_timestamp(body["last_updated"], time_zone)
    return PostedSet(
        id=_parse_uuid(body, "set_id") if "set_id" in body else None,
        mfr_id=body.get("mfr_set_id"),
        display_id=body.get("set_display_id"),
        manufacturer=body["manufacturer_name"],
        devices=_parse_devices(body["devices"], now, time_zone),
        has_deployment_date=has_deployment_date,
        last_updated=last_updated,
        additional_data=body.get("set_additional_data"),
    )


def check_fields(record: Record, *required_fields: str) -> None:
    """Reject a missing required field, and any null, blank or overlong value."""
    for name in required_fields:
        if name not in record:
            raise build_validation_error(name, "This field is required")
    for name, value in record.items():
        if name != "location" and (value is None or value == ""):
            raise build_validation_error(name, "This field may not be null or blank")
        if isinstance(value, str) and (len(value) > _MAX_STRING_LENGTH or "\0" in value):
            raise build_validation_error(
                name, f"This field holds at most {_MAX_STRING_LENGTH} characters, and no NUL"
            )


def _parse_devices(records: list[Record], now: float, time_zone: tzinfo) -> list[PostedDevice]:
    """Field errors are reported as one object per device, which is empty for a valid device."""
    devices = []
    field_errors: list[Record] = []
    for record in records:
        try:
            devices.append(_parse_device(record, now, time_zone))
            field_errors.append({})
        except RejectionError as error:
            field_errors.append(error.fields)
    if any(field_errors):
        raise RejectionError(400, {"devices": field_errors})
    return devices


def _parse_device(record: Record, now: float, time_zone: tzinfo) -> PostedDevice:
    check_fields(record, "device_id", "device_status", "last_deployed", "last_updated")
    _check_choice(record, "device_status", "deployed", "hauled", "lost")
    _check_choice(record, "release_type", "timed", "acoustic", "galvanic")
    _check_choice(record, "positioning_type", "gps", "acoustic")
    last_deployed = _parse_past_timestamp(record, "last_deployed", now, time_zone)
    last_updated = _parse_past_timestamp(record, "last_updated", now, time_zone)
    if "recorded_at" in record:
        recorded_at = parse_timestamp(record["recorded_at"], time_zone)
    elif record["device_status"] == "hauled":
        recorded_at = last_updated
    else:
        recorded_at = last_deployed
    device_id = _parse_uuid(record, "device_id")
    return PostedDevice(
        id=device_id,
        mfr_id=record.get("mfr_device_id", device_id),
        status=record["device_status"],
        position=_parse_position(record.get("location") or {}),
        recorded_at=recorded_at,
        last_updated=last_updated,
    )


def _parse_position(location: Record) -> Position | None:
    latitude = location.get("latitude")
    longitude = location.get("longitude")
    if latitude is None or longitude is None:
        return None
    if abs(latitude) > 90 or abs(longitude) > 180:
        raise build_validation_error(
            "location", f"{latitude}, {longitude} must be between -90, -180 and 90, 180"
        )
    return latitude, longitude


def _check_choice(record: Record, name: str, *choices: str) -> None:
    if name in record and record[name] not in choices:
        raise build_validation_error(name, "Not a valid choice")


def _parse_past_timestamp(record: Record, name: str, now: float, time_zone: tzinfo) -> float:
    timestamp = parse_timestamp(record[name], time_zone)
    if timestamp > now:
        raise build_validation_error(name, "The date cannot be in the future")
    return timestamp


def _parse_uuid(record: Record, name: str) -> str:
    try:
        value = uuid.UUID(record[name])
    except ValueError:
        raise build_validation_error(name, "Must be a valid UUID") from None
    if value.variant != uuid.RFC_4122:
        raise build_validation_error(name, "UUID must be RFC 4122 variant")
    if value.version not in range(1, 6):
        raise build_validation_error(name, "Unsupported UUID version")
    return str(value)
