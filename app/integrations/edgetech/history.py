"""Parses recoveries from a unit's change records. A redeploy removes them from currentState."""

import re
from typing import Any

from msgspec import Raw, Struct

from app.domain import times
from app.domain.positions import Position, parse_position
from app.integrations.edgetech.wire import UnitChangeRecord, UnitFieldChange
from app.transport.decoding import decode_record

_HAUL_PATTERN = re.compile(rb'"dateRecovered"|false')
_HAUL_FIELDS = ("dateRecovered", "recoveredLatDeg", "recoveredLonDeg", "isDeployed", "dateDeployed")
_NO_CHANGE = UnitFieldChange()
_NULL = Raw(b"null")


class Recovery(Struct, frozen=True, gc=False, array_like=True):
    """One haul of a unit."""

    recovered_at: int
    position: Position | None
    is_dated: bool = True  # False when only the time of the report is known
    deployed: int | None = None  # the deploy time that this recovery removed from the unit's state


def parse_recoveries(history: Raw) -> list[Recovery]:
    if len(history) <= len("[]") or not _HAUL_PATTERN.search(history):
        return []
    return [
        recovery
        for raw in decode_record(history, list[Raw]) or []
        for recovery in _parse_record_recoveries(raw)
    ]


def _parse_record_recoveries(raw: Raw) -> list[Recovery]:
    record = decode_record(raw, UnitChangeRecord) if _HAUL_PATTERN.search(raw) else None
    if record is None:
        return []
    changes = {change.key: change for change in record.changes or () if change.key in _HAUL_FIELDS}
    date, latitude, longitude, flag, deploy_date = (
        changes.get(key) or _NO_CHANGE for key in _HAUL_FIELDS
    )
    deployed = times.parse_timestamp_or_none(_decode_value(deploy_date.old_value))
    recoveries = []
    new_values = date.new_value, latitude.new_value, longitude.new_value
    # History is short, so a haul may survive only in the change that overwrote it.
    old_values = date.old_value, latitude.old_value, longitude.old_value
    for raw_date, raw_latitude, raw_longitude in (new_values, old_values):
        recovered_at = times.parse_timestamp_or_none(_decode_value(raw_date))
        if recovered_at:
            position = parse_position(_decode_value(raw_latitude), _decode_value(raw_longitude))
            recoveries.append(Recovery(recovered_at, position, deployed=deployed))
    if recoveries:
        return recoveries

    is_haul = _decode_value(flag.old_value) is True and _decode_value(flag.new_value) is False
    reported_at = times.parse_timestamp_or_none(record.timestamp)
    if is_haul and reported_at:
        return [Recovery(reported_at, None, is_dated=False, deployed=deployed)]
    return []


def _decode_value(raw: Raw) -> Any:
    return decode_record(raw, object) if len(raw) and raw != _NULL else None
