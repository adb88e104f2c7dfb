"""Converts the hub's records to gear, with IDs that a site accepts."""

import math
from copy import replace
from functools import lru_cache
from itertools import starmap

from msgspec import Raw

from app.domain.ids import (
    RMWHUB,
    derive_uuid,
    is_valid_site_id,
    parse_uuid,
    sanitize_label,
    sanitize_optional_text,
)
from app.domain.model import Device, GearSet
from app.domain.positions import parse_position
from app.domain.reasons import Reason
from app.domain.times import parse_timestamp, parse_timestamp_or_none
from app.integrations.rmwhub.wire import HubSet, HubSetHeader, HubTrap, normalize_enum_value
from app.transport.decoding import MAX_NOTES_BYTES, decode_record, encode_notes

_RELEASE_TYPES = ("timed", "acoustic", "galvanic")
_DEPLOYMENT_TYPES = ("single", "trawl")
_UNDATED_TIMESTAMP = 2**37  # an invalid copy that cannot be dated outranks every other
_POSITION_DIGITS = 7


class _InvalidHubRecordError(Exception):
    pass


def convert_hub_record(
    set_id: str | None, header: HubSetHeader, record: HubSet | None, raw: Raw | None = None
) -> GearSet:
    """`set_id` is `to_site_id(header.set_id)`. An unusable record gives an invalid set."""
    traps = sorted(record.traps, key=_parse_sequence) if record else []
    updated = parse_timestamp_or_none(header.when_updated_utc) or _get_latest_event_time(traps)
    try:
        gear = _build_set(set_id, record, traps, updated)
    except _InvalidHubRecordError as error:
        label = sanitize_label(header.set_id, "(no id)")
        statuses = _get_statuses(traps)
        has_only_unknown_statuses = bool(traps) and statuses.isdisjoint(("deployed", "retrieved"))
        serials = (sanitize_optional_text(trap.serial_number) for trap in traps)
        gear = GearSet(
            set_id or label.lower(),
            RMWHUB,
            is_live="deployed" in statuses,
            updated=updated or _UNDATED_TIMESTAMP,
            display_id=label,
            validation_error=str(error),
            cause=Reason.UNKNOWN_STATUS if has_only_unknown_statuses else None,
            vessel=sanitize_optional_text(record.vessel_id) if record else None,
            reported_manufacturer=_get_manufacturer(traps),
            serials=tuple(filter(None, serials)),
        )
    return gear if raw is None else replace(gear, raw=bytes(raw))


def get_hauled_trap_ids(record: HubSet) -> list[str] | None:
    """Return the trap IDs that a hauled `record` can share with another set, or None if it is live.

    The IDs that are derived from the set's own are left out.
    """
    if "retrieved" not in _get_statuses(record.traps):
        return None
    return [trap_id for trap in record.traps if (trap_id := to_site_id(trap.trap_id))]


def to_site_id(value: object) -> str | None:
    """Return a site's ID for a set or a trap, or None for a placeholder or what is no UUID."""
    if not isinstance(value, str):
        return None
    if is_valid_site_id(value):
        return value
    parsed = parse_uuid(value)
    if parsed is None or parsed.int >> 32 == 0:  # placeholders, which are not unique
        return None
    if is_valid_site_id(str(parsed)):
        return str(parsed)
    return derive_uuid(f"rmwhub/{parsed}")


def _build_set(
    set_id: str | None, record: HubSet | None, traps: list[HubTrap], updated: int | None
) -> GearSet:
    if set_id is None:
        raise _InvalidHubRecordError("its set id is not a usable UUID")
    if record is None or not traps:
        raise _InvalidHubRecordError("its list of traps is missing or unreadable")
    if updated is None:
        raise _InvalidHubRecordError("it has no readable update time, and nor have its traps")
    statuses = _get_statuses(traps)
    if "retrieved" in statuses:
        return _build_hauled_set(record, traps, set_id, updated)
    if statuses == {"deployed"}:
        return _build_live_set(record, traps, set_id, updated)
    raise _InvalidHubRecordError("a trap has an unknown status")


def _build_hauled_set(record: HubSet, traps: list[HubTrap], set_id: str, updated: int) -> GearSet:
    reported_haul_time = max(filter(None, map(_parse_haul_time, traps)), default=None)
    traps_by_id = _assign_trap_ids(traps, set_id, is_live=False)
    return GearSet(
        set_id,
        RMWHUB,
        is_live=False,
        updated=updated,
        devices=tuple(starmap(_build_hauled_device, traps_by_id.items())),
        hauled=reported_haul_time or updated,
        has_reported_haul_time=reported_haul_time is not None,
        vessel=sanitize_optional_text(record.vessel_id),
        reported_manufacturer=_get_manufacturer(traps),
    )


def _build_live_set(record: HubSet, traps: list[HubTrap], set_id: str, updated: int) -> GearSet:
    traps_by_id = _assign_trap_ids(traps, set_id, is_live=True)
    warning = None
    if dropped_count := len(traps) - len(traps_by_id):
        warning = f"it repeats a trap id; kept the lowest sequence and dropped {dropped_count}"
    display_id = None
    if record.set_id.strip().lower() != set_id:  # where the ID is derived, show the hub's
        display_id = str(parse_uuid(record.set_id))
    trawl_path = None
    if len("null") < len(record.trawl_path) <= MAX_NOTES_BYTES:
        trawl_path = decode_record(record.trawl_path, object)
    style = normalize_enum_value(record.deployment_type)
    return GearSet(
        set_id,
        RMWHUB,
        is_live=True,
        updated=updated,
        devices=tuple(starmap(_build_live_device, traps_by_id.items())),
        display_id=display_id,
        style=style if style in _DEPLOYMENT_TYPES else None,
        vessel=sanitize_optional_text(record.vessel_id),
        reported_manufacturer=_get_manufacturer(traps),
        notes=encode_notes({"trawl_path": trawl_path}) if trawl_path else None,
        warning=warning,
    )


def _get_statuses(traps: list[HubTrap]) -> set[str]:
    return {normalize_enum_value(trap.status) for trap in traps}


def _get_manufacturer(traps: list[HubTrap]) -> str | None:
    return sanitize_optional_text(traps[0].manufacturer) if traps else None


def _assign_trap_ids(traps: list[HubTrap], set_id: str, is_live: bool) -> dict[str, HubTrap]:
    """Of traps that share an ID the first is kept, unless that ID is the set's own.

    Some manufacturers give the set's ID to both ends of a trawl.
    """
    traps_by_id: dict[str, HubTrap] = {}
    ends: set[object] = set()
    for number, trap in enumerate(traps, 1):
        trap_id = to_site_id(trap.trap_id)
        if trap_id == set_id:
            if position := parse_position(trap.latitude, trap.longitude):
                ends.add(tuple(round(degrees, _POSITION_DIGITS) for degrees in position))
            else:
                ends.add(number)
            if len(ends) > 1:
                trap_id = derive_uuid(f"rmwhub/{set_id}/{len(ends)}")
        elif trap_id is None and isinstance(trap.trap_id, str) and parse_uuid(trap.trap_id):
            trap_id = derive_uuid(f"rmwhub/{set_id}/trap/{number}")
        if trap_id:
            traps_by_id.setdefault(trap_id, trap)
        elif is_live:  # an invalid ID never blocks a haul
            raise _InvalidHubRecordError("a trap id is not a usable UUID")
    return traps_by_id


def _build_live_device(trap_id: str, trap: HubTrap) -> Device:
    deploy_text = trap.deploy_datetime_utc
    try:
        # The first is memoized, and the second tells a blank time from an unreadable one.
        deployed = parse_timestamp_or_none(deploy_text) or parse_timestamp(deploy_text)
    except ValueError:
        raise _InvalidHubRecordError("a trap's deploy time is unreadable") from None
    release = normalize_enum_value(trap.release_type)
    return Device(
        trap_id,
        trap_id,
        parse_position(trap.latitude, trap.longitude),
        deployed,
        serial=sanitize_optional_text(trap.serial_number),
        release=release if release in _RELEASE_TYPES else None,
        notes=_encode_trap_notes(sanitize_optional_text(trap.accuracy), _parse_sequence(trap)),
    )


def _build_hauled_device(trap_id: str, trap: HubTrap) -> Device:
    return Device(
        trap_id,
        trap_id,
        parse_position(trap.latitude, trap.longitude),
        parse_timestamp_or_none(trap.deploy_datetime_utc),
        updated=_parse_haul_time(trap),
        serial=sanitize_optional_text(trap.serial_number),
    )


def _parse_haul_time(trap: HubTrap) -> int | None:
    if retrieved := parse_timestamp_or_none(trap.retrieved_datetime_utc):
        return retrieved
    # Many manufacturers fill the surface time with the deploy time.
    surfaced = parse_timestamp_or_none(trap.surface_datetime_utc)
    deployed = parse_timestamp_or_none(trap.deploy_datetime_utc) or 0
    return surfaced if surfaced and surfaced > deployed else None


def _get_latest_event_time(traps: list[HubTrap]) -> int | None:
    event_times = [parse_timestamp_or_none(trap.deploy_datetime_utc) for trap in traps]
    for trap in traps:
        if normalize_enum_value(trap.status) == "retrieved":
            event_times.append(_parse_haul_time(trap))
    return max(filter(None, event_times), default=None)


@lru_cache(256)
def _encode_trap_notes(accuracy: str | None, sequence: float) -> bytes | None:
    fields = {"accuracy": accuracy, "sequence": sequence if abs(sequence) < 2**31 else None}
    return encode_notes({name: value for name, value in fields.items() if value is not None})


def _parse_sequence(trap: HubTrap) -> float:
    try:
        return int(trap.sequence)
    except TypeError, ValueError:
        return math.inf
