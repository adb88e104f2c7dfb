"""Groups deployed units into sets: a two-unit line, a single unit, or half of a line."""

from collections.abc import Mapping

from msgspec import Struct

from app.domain.ids import EDGETECH, derive_uuid
from app.domain.model import Device, GearSet
from app.domain.positions import Position
from app.integrations.edgetech.units import Unit, UnitIndex


class Line(Struct, frozen=True, gc=False):
    """The units of one set, with the start unit first."""

    id: str
    units: tuple[Unit, ...]


def build_lines_by_unit(units: UnitIndex) -> dict[str, Line]:
    """Return the line of each deployed unit, by unit key."""
    lines: dict[str, Line] = {}
    deployed_units = [unit for unit in units.by_key.values() if unit.is_in_water]
    start_units = [unit for unit in deployed_units if unit.end_unit]
    for start in sorted(start_units, key=lambda unit: unit.key):
        end = units.find_partner(start, start.end_unit)
        if not end or end is start or start.key in lines or end.key in lines:
            continue
        if _is_matching_end_unit(end, start, units):
            lines[start.key] = lines[end.key] = _build_line(start, end)
    for unit in deployed_units:
        if unit.key not in lines:
            lines[unit.key] = _build_line(unit)
    return lines


def _is_matching_end_unit(end: Unit, start: Unit, units: UnitIndex) -> bool:
    if not end.is_in_water:
        return False
    if end.start_unit or end.end_unit:
        return start in (
            units.find_partner(end, end.start_unit),
            units.find_partner(end, end.end_unit),
        )
    return end.is_in_line


def _build_line(*units: Unit) -> Line:
    """The ID is derived, so a retry is idempotent and every site and the hub use the same ID."""
    parts = sorted(f"{unit.key}@{unit.deployed or ''}" for unit in units)
    return Line(derive_uuid("edgetech/set/" + "+".join(parts)), units)


def derive_device_id(mfr_id: str) -> str:
    return derive_uuid(f"edgetech/device/{mfr_id}")


def list_unit_ends(unit: Unit, is_alone: bool) -> list[tuple[bool, str, Position | None]]:
    """Return whether it is the far end, the mfr ID and the position of each device of `unit`."""
    if unit.is_in_line or not is_alone:
        return [(False, unit.key, unit.position)]
    ends = [(False, f"{unit.key}_A", unit.position)]
    if unit.has_end:
        ends.append((True, f"{unit.key}_B", unit.end_position))
    return ends


def build_gear_set(
    line: Line, known_ids: Mapping[str, str], current_devices: Mapping[tuple[str, bool], Device]
) -> GearSet:
    """Return `line` as a live set, in which each device keeps the IDs that the site has for it.

    `known_ids` maps an mfr ID to a device ID. `current_devices` is keyed by (unit key, is_far_end).
    """
    devices = []
    for unit in line.units:
        for is_far_end, mfr_id, position in list_unit_ends(unit, is_alone=len(line.units) == 1):
            current = current_devices.get((unit.key, is_far_end))
            if current:
                device_id = current.id
                site_mfr_id = current.mfr_id
            else:
                device_id = known_ids.get(mfr_id) or derive_device_id(mfr_id)
                site_mfr_id = mfr_id
            device = Device(
                device_id,
                site_mfr_id,
                position,
                unit.deployed,
                int(unit.updated),
                unit.serial,
                notes=unit.notes,
            )
            devices.append(device)
    updated = int(max(unit.updated for unit in line.units))
    return GearSet(line.id, EDGETECH, True, updated, tuple(devices), owner=line.units[0].user)
