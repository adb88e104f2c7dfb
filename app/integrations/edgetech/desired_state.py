"""Derives one site's desired state from the dump. Nothing here does I/O.

Trap Tracker has units and no sets. Each live set on the site is therefore evaluated by its units:
it is hauled, or it continues as one of the dump's lines. A line that continues no set is new.
"""

from collections.abc import Iterator, Mapping

from msgspec import Struct
from msgspec.structs import replace

from app.domain.ids import EDGETECH, get_unit_key, is_far_end, is_same_manufacturer
from app.domain.issues import MISSING_FLAG_MESSAGE
from app.domain.model import Device, GearSet, SetsById
from app.domain.planner import is_outdated
from app.domain.positions import is_same_position
from app.domain.reasons import Reason
from app.domain.times import MINUTE
from app.integrations.edgetech.history import Recovery
from app.integrations.edgetech.lines import Line, build_gear_set, build_lines_by_unit
from app.integrations.edgetech.units import Unit, UnitIndex


class _SetMember(Struct, frozen=True, gc=False):
    """A device of a current set, with its unit from the dump."""

    device: Device
    current_deploy_time: int  # 0 if the site has none
    is_far_end: bool
    unit: Unit | None  # None if it is absent from the dump
    line: Line | None  # None unless the unit is deployed

    @property
    def is_hauled(self) -> bool:
        if not self.unit or self.unit.validation_error or self.line:
            return False
        return self.unit.is_deleted or self.unit.is_deployed is False or bool(self.recoveries)

    @property
    def redeploy_time(self) -> int | None:
        """The unit's deploy time, if it is over a minute later than the site's."""
        if not self.unit or not self.unit.deployed or not self.current_deploy_time:
            return None
        if self.unit.deployed <= self.current_deploy_time + MINUTE:
            return None
        return self.unit.deployed

    @property
    def recoveries(self) -> list[Recovery]:
        """The unit's recoveries after the site's deploy time."""
        if not self.unit:
            return []
        return [
            recovery
            for recovery in self.unit.recoveries
            if recovery.recovered_at > self.current_deploy_time
        ]


def build_desired_sets(
    units: UnitIndex, current_sets: SetsById, known_ids: Mapping[str, str], now: int
) -> Iterator[GearSet]:
    """Yield the desired state of each current set that has a unit in the dump, then new sets."""
    live_sets = [
        gear
        for gear in current_sets.values()
        if gear.is_live
        and not gear.validation_error
        and is_same_manufacturer(gear.manufacturer, EDGETECH)
    ]
    live_sets.sort(key=lambda gear: (gear.deployed or 0, gear.updated, gear.id), reverse=True)
    outdated_keys_by_set = _find_outdated_units(live_sets, units, now)
    if outdated_keys_by_set:
        outdated_keys = set().union(*outdated_keys_by_set.values())
        units = UnitIndex(unit for unit in units.by_key.values() if unit.key not in outdated_keys)
    lines = build_lines_by_unit(units)

    set_id_by_line: dict[str, str] = {}  # the newest current set that continues as each line
    hauled_ids: set[str] = set()
    released_members: dict[str, _SetMember] = {}  # of the hauled sets, by unit key
    for current in live_sets:
        members = _build_members(current, units, lines)
        hauled_set = _build_hauled_set(current, members, now)
        if hauled_set:
            hauled_ids.add(current.id)
            for member in members:
                if member.unit and not member.is_far_end:
                    released_members[member.unit.key] = member
            yield hauled_set
            continue

        line = next((member.line for member in members if member.line), None)
        newest_id = set_id_by_line.setdefault(line.id, current.id) if line else current.id
        if current.id in outdated_keys_by_set:
            yield replace(current, cause=Reason.OUTDATED)
        elif newest_id != current.id:
            error = f"it duplicates the newer set {newest_id}"
            yield replace(current, display_id=None, validation_error=error)
        elif line:
            yield _build_continued_set(current, members, line, known_ids)
        elif unit_error := _find_unit_error(members):
            yield replace(current, display_id=None, validation_error=unit_error)

    for key, line in lines.items():
        is_start_unit = key == line.units[0].key
        if is_start_unit and line.id not in set_id_by_line and line.id not in hauled_ids:
            yield _build_new_set(line, released_members, known_ids)


def _build_members(
    current: GearSet, units: UnitIndex, lines: Mapping[str, Line]
) -> list[_SetMember]:
    members = []
    for device in current.devices:
        mfr_id = device.mfr_id or ""
        deploy_time = device.deployed or 0
        key = get_unit_key(mfr_id)
        unit = units.find_unit(key)
        if unit and unit.key != key and not unit.is_in_water and unit.updated < deploy_time:
            unit = None  # an older row with a similar serial is not about this set
        line = lines.get(unit.key) if unit else None
        members.append(_SetMember(device, deploy_time, is_far_end(mfr_id), unit, line))
    return members


def _find_outdated_units(
    live_sets: list[GearSet], units: UnitIndex, now: int
) -> dict[str, set[str]]:
    """Return, by set ID, the keys of units whose rows predate the set and contradict it.

    The caller treats these units as absent from the dump.
    """
    keys_by_set: dict[str, set[str]] = {}
    for current in live_sets:
        members = _build_members(current, units, {})
        for member in members:
            unit = member.unit
            if not unit or unit.updated >= member.current_deploy_time or unit.validation_error:
                continue
            predates_set = is_outdated(int(unit.latest_time), member.current_deploy_time, now)
            if predates_set and not _is_unit_in_sync(unit, members):
                keys_by_set.setdefault(current.id, set()).add(unit.key)
    return keys_by_set


def _is_unit_in_sync(unit: Unit, members: list[_SetMember]) -> bool:
    """Return whether `unit` is deployed with the positions and the partner that the site has."""
    if not unit.is_in_water:
        return False
    current_partners = {
        member.unit.serial.upper() for member in members if member.unit and member.unit is not unit
    }
    desired_partners = {serial.upper() for serial in (unit.start_unit, unit.end_unit) if serial}
    if current_partners and (not unit.is_in_line or desired_partners - current_partners):
        return False
    for member in members:
        position = unit.end_position if member.is_far_end else unit.position
        if member.unit is unit and not is_same_position(member.device.position, position):
            return False
    return True


def _build_hauled_set(current: GearSet, members: list[_SetMember], now: int) -> GearSet | None:
    """Return `current` as hauled, or None if the dump does not end it."""
    hauled_units = [member.unit for member in members if member.unit and member.is_hauled]
    cause: Reason | None
    if hauled_units:
        cause = Reason.DELETED if hauled_units[0].is_deleted else Reason.RETRIEVED
    else:
        cause = _get_replacement_reason(current, members, now)
    if cause is None:
        return None

    dated_recoveries = [
        recovery for member in members for recovery in member.recoveries if recovery.is_dated
    ]
    if dated_recoveries:
        first_recovery = min(
            dated_recoveries,
            key=lambda recovery: (recovery.recovered_at, recovery.position is None),
        )
        hauled_at = first_recovery.recovered_at
        position = first_recovery.position
    else:
        hauled_at = _estimate_haul_time(members, hauled_units)
        position = None

    devices = tuple(
        replace(device, position=position, updated=hauled_at, deployed=None)
        for device in current.devices
    )
    updated = max(
        int(member.unit.latest_time)
        for member in members
        if member.unit and not member.unit.validation_error
    )
    return GearSet(
        current.id,
        EDGETECH,
        is_live=False,
        updated=updated,
        devices=devices,
        hauled=hauled_at,
        has_reported_haul_time=bool(dated_recoveries),
        cause=cause,
    )


def _estimate_haul_time(members: list[_SetMember], hauled_units: list[Unit]) -> int:
    redeploy_times = [member.redeploy_time for member in members if member.redeploy_time]
    if redeploy_times:
        return min(redeploy_times) - 1
    if hauled_units:
        return int(min(unit.updated for unit in hauled_units))
    return int(max(member.unit.updated for member in members if member.unit and member.line))


def _get_replacement_reason(current: GearSet, members: list[_SetMember], now: int) -> Reason | None:
    """Return why the deployed units no longer belong to `current`, or None if they still do."""
    lines = [member.line for member in members if member.line]
    # A line's ID is derived from its units and their deploy times, so a match proves identity.
    if not lines or any(line.id == current.id for line in lines):
        return None

    is_partner_absent = len(lines) < len(members)
    for member in members:
        if not member.line or not member.current_deploy_time:
            continue
        if _is_redeployed(member, is_partner_absent, now):
            return Reason.REDEPLOYED

    deployed_keys = {member.unit.key for member in members if member.unit and member.line}
    if any({unit.key for unit in line.units} != deployed_keys for line in lines):
        return Reason.PAIRING_CHANGED
    # The remaining unit's own row states that it has left the line.
    if is_partner_absent and not all(unit.is_in_line for line in lines for unit in line.units):
        return Reason.PAIRING_CHANGED
    return None


def _is_redeployed(member: _SetMember, is_partner_absent: bool, now: int) -> bool:
    redeploy_time = member.redeploy_time
    if not is_partner_absent:
        return bool(redeploy_time or member.recoveries)
    # Without the partner the line's ID cannot match the set's, so a future deploy time (clock
    # skew) and a recovery after the deploy time (a retracted haul) must not count.
    if redeploy_time and redeploy_time <= now:
        return True
    deploy_time = now
    if member.unit and member.unit.deployed:
        deploy_time = min(member.unit.deployed, now)
    return any(recovery.recovered_at <= deploy_time for recovery in member.recoveries)


def _build_continued_set(
    current: GearSet, members: list[_SetMember], line: Line, known_ids: Mapping[str, str]
) -> GearSet:
    """Return `line` with the set and device IDs of `current`, which another runner may have set."""
    current_devices = {
        (member.unit.key, member.is_far_end): member.device for member in members if member.unit
    }
    gear = build_gear_set(line, known_ids, current_devices)
    absent_devices = [member.device for member in members if not member.line]
    if gear.id == current.id and not absent_devices:
        return gear
    deploy_times = {member.device.id: member.current_deploy_time for member in members}
    devices = [_clamp_deploy_time(device, deploy_times.get(device.id)) for device in gear.devices]
    return replace(gear, id=current.id, devices=(*devices, *absent_devices))


def _clamp_deploy_time(device: Device, current_deploy_time: int | None) -> Device:
    """Keep the site's deploy time if the dump's is later, but not enough to be a redeploy."""
    if current_deploy_time and (device.deployed or 0) > current_deploy_time:
        return replace(device, deployed=current_deploy_time)
    return device


def _find_unit_error(members: list[_SetMember]) -> str | None:
    """Return the error of the first invalid unit. A unit that is absent from the dump has none."""
    for member in members:
        unit = member.unit
        if unit and (unit.validation_error or unit.is_missing_deployed_flag):
            return f"unit {unit.serial}: {unit.validation_error or MISSING_FLAG_MESSAGE}"
    return None


def _build_new_set(
    line: Line, released_members: dict[str, _SetMember], known_ids: Mapping[str, str]
) -> GearSet:
    gear = build_gear_set(line, known_ids, {})
    if not any(unit.key in released_members for unit in line.units):
        return gear
    devices = tuple(
        _preserve_position(device, released_members.get(get_unit_key(device.mfr_id or "")))
        for device in gear.devices
    )
    return replace(gear, devices=devices, cause=Reason.REDEPLOYED)


def _preserve_position(device: Device, previous: _SetMember | None) -> Device:
    """Keep the site's position for a unit that stayed deployed and has none in the dump."""
    if device.position or not previous or previous.redeploy_time:
        return device
    if is_far_end(device.mfr_id):
        return device
    return replace(device, position=previous.device.position)
