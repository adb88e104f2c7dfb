"""The dump's rows as units. A unit is a serial in one user's account."""

import math
from collections.abc import Iterable
from functools import cached_property

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from app.domain import times
from app.domain.ids import MAX_TEXT_LENGTH, sanitize_label, sanitize_optional_text
from app.domain.positions import Position, parse_position
from app.domain.user_hash import encode_user_hash
from app.integrations.edgetech.history import Recovery, parse_recoveries
from app.integrations.edgetech.wire import DumpRow, UnitDetails, UnitState
from app.transport.decoding import decode_record, encode_notes

_BOOLEAN_STRINGS = {"true": True, "false": False}


class Unit(Struct, frozen=True, gc=False, array_like=True, omit_defaults=True):
    """One parsed row of the dump."""

    key: str  # serial_hash; empty for a row that names no unit
    serial: str
    user: str
    updated: float
    is_deleted: bool = False
    is_deployed: bool | None = None
    deployed: int | None = None
    recoveries: tuple[Recovery, ...] = ()
    position: Position | None = None
    has_end: bool = False
    end_position: Position | None = None
    is_in_line: bool = False
    start_unit: str | None = None
    end_unit: str | None = None
    notes: bytes | None = None
    validation_error: str | None = None
    # It has a deploy time and a position, but no isDeployed and no recovery.
    is_missing_deployed_flag: bool = False
    is_invalid_and_undeployed: bool = False  # an invalid row that says it is hauled or deleted
    padded_serial: str | None = None  # the raw serial, if it has leading or trailing spaces

    @property
    def is_in_water(self) -> bool:
        return bool(self.is_deployed) and not self.is_deleted

    @property
    def is_paired(self) -> bool:
        """Whether its row is flagged as part of a line, or names a partner."""
        return bool(self.is_in_line or self.start_unit or self.end_unit)

    @property
    def latest_time(self) -> float:
        return max(
            self.updated,
            self.deployed or 0,
            *(recovery.recovered_at for recovery in self.recoveries),
        )


def get_unit_index_keys(unit: Unit) -> set[str]:
    """Return the serials of `unit` and its partner, in upper case like a set's index keys."""
    return {serial.upper() for serial in (unit.serial, unit.start_unit, unit.end_unit) if serial}


class UnitIndex:
    """Units by key. Of several rows for one unit, the newest is used."""

    def __init__(self, rows: Iterable[Unit]) -> None:
        newest: dict[tuple[str, str | None], Unit] = {}
        for row in rows:
            other = newest.setdefault((row.key, row.padded_serial), row)
            if other is not row and _get_recency_key(row) > _get_recency_key(other):
                newest[row.key, row.padded_serial] = row

        # Padding in a serial is ignored, but a deployed row outranks one with other padding:
        # deleting a mistyped row must not haul the correct one.
        self.by_key: dict[str, Unit] = {}
        for unit in newest.values():
            other = self.by_key.setdefault(unit.key, unit)
            if other is unit:
                continue
            rank = unit.is_in_water, _get_recency_key(unit)
            other_rank = other.is_in_water, _get_recency_key(other)
            if rank > other_rank:
                self.by_key[unit.key] = unit

    def find_unit(self, key: str) -> Unit | None:
        """Serials are typed by hand, so padding is ignored, and so is case if it is unambiguous."""
        if key in self.by_key:
            return self.by_key[key]
        serial, _, user_hash = key.rpartition("_")
        unit = self.by_key.get(f"{serial.strip()}_{user_hash}")
        return unit or self._by_normalized_key.get(_normalize_key(key))

    def find_partner(self, unit: Unit, serial: str | None) -> Unit | None:
        return self.find_unit(f"{serial}_{encode_user_hash(unit.user)}") if serial else None

    @cached_property
    def _by_normalized_key(self) -> dict[str, Unit | None]:
        """An ambiguous key maps to None."""
        units: dict[str, Unit | None] = {}
        for unit in self.by_key.values():
            key = _normalize_key(unit.key)
            units[key] = None if key in units else unit
        return units


def _get_recency_key(unit: Unit) -> tuple[float, bool, bytes]:
    """The content breaks ties, so that the result does not depend on row order."""
    return unit.updated, unit.is_in_water, msgspec.msgpack.encode(unit)


def _normalize_key(key: str) -> str:
    serial, _, user_hash = key.rpartition("_")
    return f"{serial.strip().upper()}_{user_hash}"


def parse_row(raw: Raw) -> Unit:
    """An invalid row is returned with its `validation_error`."""
    row = decode_record(raw, DumpRow) or DumpRow()
    state = decode_record(row.current_state, UnitState) or UnitState()
    unit = _build_unit(row, state)
    if unit.validation_error and (state.is_deleted is True or state.is_deployed is False):
        return replace(unit, is_invalid_and_undeployed=True)
    return unit


def _build_unit(row: DumpRow, state: UnitState) -> Unit:
    serial = sanitize_optional_text(row.serial_number)
    user = sanitize_optional_text(row.user_id)
    if serial is None or user is None:
        name = sanitize_label(row.serial_number, "(no serial)")
        return Unit(
            "", name, "", 0, validation_error="its serial or its user is missing or unreadable"
        )
    padded = None if serial == row.serial_number else row.serial_number
    # A row with no time may be the newest, so it outranks any other.
    unit = Unit(f"{serial}_{encode_user_hash(user)}", serial, user, math.inf, padded_serial=padded)
    try:
        updated = times.parse_fractional_timestamp(state.last_updated, earliest=0)
    except ValueError:
        updated = None
    if updated is None:
        return replace(
            unit, validation_error="its state or its lastUpdated is missing or unreadable"
        )
    if len(unit.key) + len("_A") > MAX_TEXT_LENGTH:
        return replace(unit, updated=updated, validation_error="its serial is too long for a site")
    try:
        return _apply_state(unit, updated, state, row)
    except ValueError:
        return replace(
            unit,
            updated=updated,
            validation_error="its isDeleted, isDeployed or dateDeployed is unreadable",
        )


def _apply_state(unit: Unit, updated: float, state: UnitState, row: DumpRow) -> Unit:
    is_deleted = bool(_parse_boolean(state.is_deleted))
    is_deployed = _parse_boolean(state.is_deployed)
    recoveries = _collect_recoveries(state, row.change_records)
    unit = replace(
        unit, updated=updated, is_deleted=is_deleted, is_deployed=is_deployed, recoveries=recoveries
    )
    if is_deleted or is_deployed is False:
        return unit

    position = parse_position(state.lat_deg, state.lon_deg)
    if is_deployed is None:
        deployed = times.parse_timestamp_or_none(state.date_deployed)
        is_recovered = any(recovery.recovered_at > (deployed or 0) for recovery in recoveries)
        if deployed and position and not is_recovered:
            return replace(unit, deployed=deployed, is_missing_deployed_flag=True)
        return unit

    start_unit = sanitize_optional_text(state.start_unit)
    end_unit = sanitize_optional_text(state.end_unit)
    line_flag = str(state.is_two_unit_line).strip().lower()
    details = decode_record(row.current_state, UnitDetails) or UnitDetails()
    return replace(
        unit,
        deployed=times.parse_timestamp(state.date_deployed),
        position=position,
        has_end=state.end_lat_deg is not None or state.end_lon_deg is not None,
        end_position=parse_position(state.end_lat_deg, state.end_lon_deg),
        is_in_line=_BOOLEAN_STRINGS.get(line_flag, bool(start_unit or end_unit)),
        start_unit=start_unit,
        end_unit=end_unit,
        notes=encode_notes(msgspec.to_builtins(details)),
    )


def _collect_recoveries(state: UnitState, history: Raw) -> tuple[Recovery, ...]:
    latest: tuple[Recovery, ...] = ()
    if recovered_at := times.parse_timestamp_or_none(state.date_recovered):
        position = parse_position(state.recovered_lat_deg, state.recovered_lon_deg)
        latest = (Recovery(recovered_at, position),)
    earlier = parse_recoveries(history)
    if not earlier:
        return latest
    return tuple(dict.fromkeys([*latest, *earlier]))


def _parse_boolean(value: object) -> bool | None:
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str) and value.strip().lower() in _BOOLEAN_STRINGS:
        return _BOOLEAN_STRINGS[value.strip().lower()]
    raise ValueError("not a boolean")
