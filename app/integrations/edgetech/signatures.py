"""Signatures of the dump's deployments, with which a full plan leaves out sets that are in sync."""

from collections.abc import Iterator

from app.cache.indexed_cache import IndexedCache
from app.domain.model import GearSet
from app.integrations.edgetech.lines import build_lines_by_unit, list_unit_ends
from app.integrations.edgetech.units import Unit, UnitIndex, get_unit_index_keys
from app.reconcile.signatures import DeviceState, compute_signature


def compute_set_signature(gear: GearSet) -> int:
    """A site's set may have any ID, so only its devices identify it."""
    devices = [(device.mfr_id or "", device.position, device.deployed) for device in gear.devices]
    return compute_signature("", devices)


def iter_row_signatures(rows: IndexedCache[Unit], now: int) -> Iterator[tuple[str, int | None]]:
    for key in rows.list_root_keys():
        if unit := rows.get(key):  # another run may have removed it since
            yield key, _compute_deployment_signature(unit, rows, now)


def _compute_deployment_signature(unit: Unit, rows: IndexedCache[Unit], now: int) -> int | None:
    if not unit.is_in_water:
        return None
    if unit.is_paired:
        units = _find_isolated_line(unit, rows)
    elif len(rows.get_keys_by_link(unit.serial.upper())) == 1:
        units = [unit]
    else:
        return None

    devices: list[DeviceState] = []
    for member in units:
        if member.deployed is None or member.latest_time > now:
            return None
        if any(recovery.recovered_at > member.deployed for recovery in member.recoveries):
            return None
        for _, name, position in list_unit_ends(member, is_alone=len(units) == 1):
            devices.append((name, position, member.deployed))
    return compute_signature("", devices) if devices else None


def _find_isolated_line(unit: Unit, rows: IndexedCache[Unit]) -> list[Unit]:
    """Return both units of the line of `unit`, or none if it is irregular or has other rows."""

    def find_linked_keys(member: Unit) -> set[str]:
        return {key for link in get_unit_index_keys(member) for key in rows.get_keys_by_link(link)}

    keys = find_linked_keys(unit)
    units = [rows[key] for key in keys]
    if len(units) != 2 or any(find_linked_keys(member) != keys for member in units):
        return []
    is_circular = all(member.end_unit for member in units)
    has_shared_serial = units[0].serial.upper() == units[1].serial.upper()
    if is_circular or has_shared_serial or not all(member.key for member in units):
        return []
    line = build_lines_by_unit(UnitIndex(units)).get(unit.key)
    return units if line and len(line.units) == 2 else []
