"""The hub's responses. Fields are loosely typed, since any of them may hold anything."""

from typing import Any

from msgspec import Raw, Struct

from app.domain import times
from app.transport.decoding import RawRecords, decode_record


class HubSearchResponse(Struct):
    """The response to a search, with its sets not yet decoded."""

    sets: RawRecords


class HubTrap(Struct, gc=False):
    """One trap of a set."""

    trap_id: Any = None
    sequence: Any = None
    status: Any = None
    latitude: Any = None
    longitude: Any = None
    deploy_datetime_utc: Any = None
    surface_datetime_utc: Any = None
    retrieved_datetime_utc: Any = None
    accuracy: Any = None
    release_type: Any = None
    manufacturer: Any = None
    serial_number: Any = None


class HubSetHeader(Struct, gc=False):
    """The part of a set that has its ID and update time."""

    set_id: Any = None
    when_updated_utc: Any = None


class HubSet(HubSetHeader, kw_only=True, gc=False):
    """A whole set."""

    traps: list[HubTrap]
    vessel_id: Any = None
    deployment_type: Any = None
    trawl_path: Raw = Raw()


class HubUploadResponse(Struct):
    """The response to an upload."""

    trap_count: int | None = None
    failed_sets: list[Any] | None = None
    acknowledged: bool | None = None
    result: HubUploadResponse | None = None  # the fields come with or without this wrapper


def decode_hub_record(raw: Raw) -> tuple[HubSetHeader, HubSet | None]:
    """A set's header can often be decoded when the rest of it cannot."""
    record = decode_record(raw, HubSet)
    return record or decode_record(raw, HubSetHeader) or HubSetHeader(), record


def get_index_time(header: HubSetHeader) -> int | None:
    """Return the time by which a search finds the set, even if it is a placeholder such as 1970."""
    return times.parse_timestamp_or_none(header.when_updated_utc, earliest=0)


def normalize_enum_value(value: object) -> str:
    return value.strip().lower() if isinstance(value, str) else ""
