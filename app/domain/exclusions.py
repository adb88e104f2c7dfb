"""The `exclude` and `upload_exclude` settings: matching gear, and removing it from a site."""

from collections.abc import Iterable, Sequence

from app.domain.change_builders import mark_as_hauled
from app.domain.ids import (
    EDGETECH,
    MAX_HUB_SERIAL_LENGTH,
    extract_serial,
    is_same_manufacturer,
    parse_uuid,
)
from app.domain.model import GearSet, SetsById, get_serials
from app.domain.planner import is_outdated
from app.domain.reasons import Reason
from app.domain.user_hash import extract_user_id


class ExclusionList:
    """The entries of one setting. Matching is on whole values, without case."""

    def __init__(self, entries: Iterable[str] = ()) -> None:
        self.entries = tuple(entries)
        self._entries_by_value: dict[str, str] = {}
        for entry in self.entries:
            self._entries_by_value[entry.strip().casefold()] = entry
            if uuid := parse_uuid(entry):
                self._entries_by_value[str(uuid)] = entry
                self._entries_by_value[uuid.hex] = entry

    def __bool__(self) -> bool:
        return bool(self.entries)

    def match_download(self, gear: GearSet) -> set[str]:
        """Return the entries that exclude `gear` by serials, hub set ID, vessel ID or user ID."""
        if is_same_manufacturer(gear.manufacturer, EDGETECH):
            values = _get_user_ids(gear)
        else:
            values = [gear.id, gear.display_id, gear.vessel]
        return self._match_any(values) | self._match_all(get_serials(gear))

    def match_upload(self, gear: GearSet) -> set[str]:
        """Return the entries that exclude a site's `gear` by manufacturer, serials or user ID."""
        values: list[str | None] = [gear.manufacturer]
        if is_same_manufacturer(gear.manufacturer, EDGETECH):
            values += _get_user_ids(gear)
        serials = [
            device.serial or extract_serial(gear.manufacturer, device.mfr_id or device.id)
            for device in gear.devices
        ]
        serials_on_hub = [serial[:MAX_HUB_SERIAL_LENGTH] for serial in serials]
        return self._match_any(values) | self._match_all(serials) | self._match_all(serials_on_hub)

    def matches_upload(self, gear: GearSet) -> bool:
        return bool(self.entries and self.match_upload(gear))

    def _match_any(self, values: Iterable[str | None]) -> set[str]:
        entries = (self._get_entry(value) for value in values if value)
        return set(filter(None, entries))

    def _match_all(self, values: Sequence[str]) -> set[str]:
        if all(map(self._get_entry, values)):
            return self._match_any(values)
        return set()

    def _get_entry(self, value: str) -> str | None:
        return self._entries_by_value.get(value.strip().casefold())


def _get_user_ids(gear: GearSet) -> list[str | None]:
    """A site does not return `owner`, so its sets' users are decoded from their device IDs."""
    if gear.owner:
        return [gear.owner]
    return [extract_user_id(device.mfr_id) for device in gear.devices if device.mfr_id]


def apply_exclusions(
    desired_sets: Sequence[GearSet],
    current_sets: SetsById,
    exclusions: ExclusionList,
    manufacturer: str,
    now: int,
) -> Sequence[GearSet]:
    """Return `desired_sets`, with each matching set hauled, even if the source omits it."""
    if not exclusions:
        return desired_sets

    desired_by_id = {gear.id: gear for gear in desired_sets}
    excluded_ids = {gear.id for gear in desired_sets if exclusions.match_download(gear)}
    for set_id in excluded_ids:
        excluded = desired_by_id[set_id]
        if excluded.is_live and excluded.cause is not Reason.OWN_UPLOAD:
            desired_by_id[set_id] = mark_as_hauled(excluded, Reason.EXCLUDED, now)

    for current in current_sets.values():
        if not (current.is_live and is_same_manufacturer(current.manufacturer, manufacturer)):
            continue
        desired = desired_by_id.get(current.id)
        if desired and _is_usable_haul(desired, current, now):
            continue
        # The source knows serials that the site does not, so its valid report decides.
        has_valid_report = desired is not None and not desired.validation_error
        if current.id in excluded_ids or (
            not has_valid_report and exclusions.match_download(current)
        ):
            desired_by_id[current.id] = mark_as_hauled(current, Reason.EXCLUDED, now)
    return list(desired_by_id.values())


def _is_usable_haul(desired: GearSet, current: GearSet, now: int) -> bool:
    if desired.is_live or desired.validation_error:
        return False
    return not is_outdated(desired.latest_time, current.deployed, now)
