"""The findings that need every live set: duplicates, implausible positions and long soaks."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from copy import replace
from itertools import combinations, product

from app.domain.ids import RMWHUB, is_same_manufacturer
from app.domain.model import GearSet, get_device_serial, get_mfr_key, get_serials, get_unit_id
from app.domain.positions import Position, compute_distance_metres
from app.domain.reasons import Reason
from app.domain.resolver import normalize_name
from app.domain.times import DAY
from app.geography.plausibility import find_position_error
from app.reconcile.results import RunResult
from app.reports.findings import (
    SOURCE_LABEL,
    TARGET_LABEL,
    Finding,
    FindingType,
    SetVersion,
    strip_set,
)

_SAME_POSITION_METRES = 1
_GRID_CELL_DEGREES = 1e-4  # over _SAME_POSITION_METRES at any latitude with open water
_NEIGHBOUR_OFFSETS = tuple(product((-1, 0, 1), repeat=2))
# Two manufacturers' systems round, and may measure, one device's position differently.
_SAME_DEVICE_METRES = 100
# A serial that more sets have is a placeholder, such as "0" or "unknown".
_MAX_SETS_PER_SERIAL = 20
_IGNORED_CAUSES = (Reason.SUPERSEDED, Reason.OWN_UPLOAD)
_NOT_ON_CHART_REASONS = (Reason.OUTSIDE_SYNC_WINDOW, Reason.HIDDEN)


def audit_fleet(result: RunResult) -> tuple[list[GearSet], list[Finding]]:
    """Return the source's live sets, less excluded ones, under site IDs, and their findings."""
    exclusions = result.routing.exclude
    live_sets = []
    findings = []
    for gear in result.iter_desired_sets():
        if gear.cause is Reason.SUPERSEDED:
            detail = f"live at the source, but {gear.cause.description}"
            findings.append(_build_set_finding(FindingType.WARNING, gear, detail))
        if not gear.is_live or gear.validation_error or gear.cause in _IGNORED_CAUSES:
            continue
        if not (exclusions and exclusions.match_download(gear)):
            live_sets.append(replace(strip_set(gear), owner=gear.owner))

    site_index = _SiteIndex(result, {gear.id for gear in live_sets})
    live_sets = list(map(site_index.apply_site_id, live_sets))
    omitted_ids = {
        skip.gear.id
        for site in result.sites
        for skip in site.skips
        if skip.reason in _NOT_ON_CHART_REASONS
    }
    synced_sets = [gear for gear in live_sets if gear.id not in omitted_ids]
    window_start = result.window[0] if result.window else 0
    recent_sets = [gear for gear in synced_sets if gear.latest_time >= window_start]

    manufacturer_duplicates = list(_find_manufacturer_duplicates(synced_sets, site_index, result))
    listed_ids = {finding.name for finding in manufacturer_duplicates}
    findings += manufacturer_duplicates
    findings += site_index.shared_device_findings
    findings += _find_shared_serials(recent_sets)
    findings += _find_shared_positions(gear for gear in recent_sets if gear.id not in listed_ids)
    for gear in synced_sets:
        if error := find_position_error(gear.positions):
            findings.append(_build_set_finding(FindingType.IMPLAUSIBLE_POSITION, gear, error))
        soak_seconds = result.started_at - (gear.deployed or result.started_at)
        if soak_seconds > result.long_soak_days * DAY:
            detail = f"deployed for {soak_seconds // DAY} days"
            findings.append(_build_set_finding(FindingType.LONG_SOAK, gear, detail))
    return live_sets, findings


class _SiteIndex:
    """What the audit needs from the sites' live sets, gathered in one pass to decode each once."""

    def __init__(self, result: RunResult, desired_ids: Collection[str]) -> None:
        self.other_manufacturer_sets: dict[str, GearSet] = {}
        self.shared_device_findings: list[Finding] = []
        self._changed_ids = {change.gear.id for site in result.sites for change in site.changes}
        self._current_ids: set[str] = set()
        self._site_ids_by_units: dict[str, str] = {}

        for site in result.sites:
            holder_ids: dict[str, str] = {}
            for gear in site.current_sets.values():
                if not gear.is_live:
                    continue
                if not is_same_manufacturer(gear.manufacturer, result.manufacturer):
                    self.other_manufacturer_sets.setdefault(gear.id, gear)
                    continue
                for device in gear.devices:
                    holder_id = holder_ids.setdefault(get_mfr_key(device), gear.id)
                    if holder_id != gear.id:
                        self._add_shared_device(gear, holder_id, site.name)
                if gear.id not in desired_ids and gear.id not in self._current_ids:
                    self._add_site_id(gear)
                self._current_ids.add(gear.id)

    def apply_site_id(self, gear: GearSet) -> GearSet:
        """A set that another client created keeps that client's ID, which the source lacks."""
        if gear.id in self._current_ids or gear.id in self._changed_ids:
            return gear
        site_id = self._site_ids_by_units.get(_get_units_key(gear))
        return replace(gear, id=site_id) if site_id else gear

    def _add_site_id(self, gear: GearSet) -> None:
        units_key = _get_units_key(gear)
        # Of several sites' IDs, one with a finding wins, so the set is not also listed as in sync.
        if units_key not in self._site_ids_by_units or gear.id in self._changed_ids:
            self._site_ids_by_units[units_key] = gear.id

    def _add_shared_device(self, gear: GearSet, holder_id: str, site_name: str) -> None:
        detail = f"shares a device with set {holder_id}"
        finding = _build_set_finding(FindingType.DUPLICATE, gear, detail, is_from_site=True)
        self.shared_device_findings.append(replace(finding, target_names=(site_name,)))


def _get_units_key(gear: GearSet) -> str:
    return " ".join(sorted(set(map(get_unit_id, gear.devices))))


def _find_manufacturer_duplicates(
    own_sets: Sequence[GearSet], site_index: _SiteIndex, result: RunResult
) -> Iterator[Finding]:
    """Find one serial at one position under two manufacturers.

    Only the hub knows the serials of its sets, so only a hub connection's audit sees those.
    """
    site_sets = site_index.other_manufacturer_sets
    if not site_sets and len(set(map(_get_manufacturer, own_sets))) < 2:
        return

    devices_by_serial: dict[str, list[tuple[GearSet, Position, str]]] = defaultdict(list)
    for gear in (*own_sets, *site_sets.values()):
        for device in gear.devices:
            serial = get_device_serial(device, gear.manufacturer)
            if serial and device.position:
                devices_by_serial[normalize_name(serial)].append((gear, device.position, serial))

    details_by_pair: dict[tuple[str, str], tuple[GearSet, str]] = {}
    for devices in devices_by_serial.values():
        if not 1 < len(devices) <= _MAX_SETS_PER_SERIAL:
            continue
        # The order makes every connection's audit report the same one of the two sets.
        devices.sort(key=lambda device: (device[0].manufacturer == RMWHUB, device[0].id))
        for (original, original_position, _), (gear, position, serial) in combinations(devices, 2):
            is_own_pair = original.manufacturer == gear.manufacturer
            if original.id == gear.id or (
                is_own_pair and _get_manufacturer(original) == _get_manufacturer(gear)
            ):
                continue
            if compute_distance_metres(position, original_position) <= _SAME_DEVICE_METRES:
                detail = (
                    f"serial {serial} is at the same position in "
                    f"{_get_manufacturer(original)} set {original.id}"
                )
                details_by_pair.setdefault((gear.id, original.id), (gear, detail))

    for gear, detail in details_by_pair.values():
        is_from_site = not is_same_manufacturer(gear.manufacturer, result.manufacturer)
        yield _build_set_finding(FindingType.DUPLICATE, gear, detail, is_from_site=is_from_site)


def _get_manufacturer(gear: GearSet) -> str:
    return gear.reported_manufacturer or gear.manufacturer


def _find_shared_serials(sets: Iterable[GearSet]) -> Iterator[Finding]:
    sets_by_serial: dict[str, dict[str, GearSet]] = defaultdict(dict)
    for gear in sets:
        for device in gear.devices:
            if gear.owner and device.serial:
                sets_by_serial[device.serial.upper()][gear.owner] = gear

    for serial, sets_by_owner in sets_by_serial.items():
        if len(sets_by_owner) > 1:
            detail = f"serial {serial} is deployed in {len(sets_by_owner)} accounts"
            for gear in sets_by_owner.values():
                yield _build_set_finding(FindingType.DUPLICATE, gear, detail)


def _find_shared_positions(sets: Iterable[GearSet]) -> Iterator[Finding]:
    grid: dict[tuple[int, int], list[tuple[Position, str]]] = {}
    for gear in sets:
        position = min(gear.positions, default=None)
        if position is None:
            continue
        row, column = int(position[0] // _GRID_CELL_DEGREES), int(position[1] // _GRID_CELL_DEGREES)
        matching_ids = [
            set_id
            for row_offset, column_offset in _NEIGHBOUR_OFFSETS
            for other_position, set_id in grid.get((row + row_offset, column + column_offset), ())
            if compute_distance_metres(position, other_position) <= _SAME_POSITION_METRES
        ]
        if matching_ids:
            detail = f"at the same position as set {matching_ids[0]}"
            yield _build_set_finding(FindingType.DUPLICATE, gear, detail)
        else:
            grid.setdefault((row, column), []).append((position, gear.id))


def _build_set_finding(
    finding_type: FindingType, gear: GearSet, detail: str, *, is_from_site: bool = False
) -> Finding:
    label = TARGET_LABEL if is_from_site else SOURCE_LABEL
    version = SetVersion(label, gear, has_device_order=not is_from_site)
    return Finding(finding_type, gear.id, detail, (), tuple(get_serials(gear)), (version,))
