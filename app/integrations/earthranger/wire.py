"""A site's responses, and their conversion to gear. A row that cannot be decoded fails alone."""

from typing import Any

from msgspec import Raw, Struct

from app.domain.ids import sanitize_label
from app.domain.model import Device, GearSet
from app.domain.positions import parse_position
from app.domain.times import parse_timestamp_or_none
from app.transport.decoding import RawRecords, decode_record

_UNKNOWN_MANUFACTURER = "unknown"


class SitePage(Struct):
    """One page of a list, with its rows not yet decoded."""

    count: int
    results: RawRecords
    next: str | None = None  # only says that there is more: a proxy may put any host in it


class SitePageEnvelope(Struct):
    data: SitePage


class SiteSetEnvelope(Struct):
    """A set that was fetched by ID. The known server sends it without this envelope."""

    data: Raw = Raw()


class DeviceConflictResponse(Struct):
    """The rejection of a device that is live in a newer set."""

    device_id: str = ""
    newer_gearset_id: str = ""


class SiteSourceRecord(Struct):
    """A device, which EarthRanger calls a source."""

    id: str
    manufacturer_id: str
    provider: str


class _SiteLocation(Struct, gc=False):
    latitude: Any = None
    longitude: Any = None


class _SiteDevice(Struct, gc=False):
    device_id: str
    mfr_device_id: str | None = None
    location: _SiteLocation | None = None
    last_deployed: Any = None
    last_updated: Any = None


class SiteRowHeader(Struct, gc=False):
    """The part of a row that can often be decoded when the rest cannot."""

    id: str
    manufacturer: Any = None


class _SiteRow(SiteRowHeader, kw_only=True, gc=False):
    status: str
    devices: list[_SiteDevice]
    display_id: str | None = None
    last_updated: Any = None


def decode_set(raw: bytes | Raw) -> GearSet | None:
    """Return None if the row has no ID, and an invalid set if the rest is unreadable."""
    row = decode_row(raw)
    return None if row is None else convert_row(row)


def decode_row(raw: bytes | Raw) -> SiteRowHeader | None:
    return decode_record(raw, _SiteRow) or decode_record(raw, SiteRowHeader)


def convert_row(row: SiteRowHeader) -> GearSet:
    manufacturer = row.manufacturer if isinstance(row.manufacturer, str) else _UNKNOWN_MANUFACTURER
    if isinstance(row, _SiteRow):
        status = row.status.strip().lower()
        if status in ("deployed", "hauled"):
            return GearSet(
                row.id.strip().lower(),
                manufacturer,
                status == "deployed",
                parse_timestamp_or_none(row.last_updated) or 0,
                tuple([_convert_device(device) for device in row.devices]),
                row.display_id,
            )
    set_id = sanitize_label(row.id, "?").lower()
    return build_invalid_set(set_id, "the site's record is unreadable", manufacturer)


def build_invalid_set(
    set_id: str, validation_error: str, manufacturer: str = _UNKNOWN_MANUFACTURER
) -> GearSet:
    return GearSet(set_id, manufacturer, is_live=True, updated=0, validation_error=validation_error)


def _convert_device(device: _SiteDevice) -> Device:
    location = device.location
    return Device(
        device.device_id.strip().lower(),
        device.mfr_device_id,
        parse_position(location.latitude, location.longitude) if location else None,
        parse_timestamp_or_none(device.last_deployed),
        parse_timestamp_or_none(device.last_updated),
    )
