"""Finds sets by what a person types: a set ID, a serial, a device ID, a vessel or an account.

Letter case, hyphens, braces and surrounding spaces are ignored. So are the `edgetech_` prefix and
the `_A` or `_B` suffix of a device ID, which differ between sites.
"""

import re
from collections.abc import Iterable, Sequence

from app.domain.ids import EDGETECH, extract_serial, get_unit_key, parse_uuid
from app.domain.model import GearSet, get_hardware_ids, get_serials
from app.errors import ConfigurationError, NotFoundError

_MAX_LISTED_CANDIDATES = 5


class AmbiguousSetError(ConfigurationError):
    """The text matches several deployments, where one is required."""


def normalize_name(name: str) -> str:
    """Return the lookup key of an ID or a serial. The journal stores checksums of these keys."""
    return name.strip().strip("{}").lower().replace("-", "")


def list_device_ids(gear: GearSet) -> list[str]:
    """Return the site's and the manufacturer's IDs of the set's devices."""
    device_ids = (name for device in gear.devices for name in (device.id, device.mfr_id) if name)
    return list(dict.fromkeys(device_ids))


def list_lookup_keys(set_id: str, serials: Iterable[str], device_ids: Sequence[str]) -> set[str]:
    """Return the keys under which to index a set, for `SetQuery.lookup_keys` to find it."""
    unit_keys = map(get_unit_key, device_ids)
    return set(map(normalize_name, (set_id, *serials, *device_ids, *unit_keys)))


class SetQuery:
    """The text that a person typed to name a set."""

    def __init__(self, text: str) -> None:
        self.text = text.strip()
        uuid = parse_uuid(self.text)
        self._key = uuid.hex if uuid else normalize_name(self.text)
        if not self._key:
            raise ConfigurationError("The set is blank. Give a set ID, a serial or a device ID.")
        self._unit_key = normalize_name(get_unit_key(self.text))

        # A source's records contain the serial, but not the device ID that a site shows for it.
        serial = extract_serial(EDGETECH, self.text) or self.text
        self._serial_key = normalize_name(serial)
        # A cache search ignores only the case of ASCII letters.
        ascii_parts = re.findall(r"[!-~][ -~]*", serial.lower())
        self.search_text = str(uuid) if uuid else max(ascii_parts, key=len, default=serial)

    @property
    def lookup_keys(self) -> set[str]:
        """Every match is indexed under one of these keys; `matches_names` confirms it."""
        return {self._key, self._unit_key, self._serial_key}

    def matches_names(self, set_id: str, serials: Sequence[str], device_ids: Sequence[str]) -> bool:
        """Match a record of a set. One without `device_ids` is matched by the device's serial."""
        if self._key in map(normalize_name, (set_id, *serials, *device_ids)):
            return True
        if not device_ids:
            return self._serial_key in map(normalize_name, serials)
        return self._unit_key in map(normalize_name, map(get_unit_key, device_ids))

    def matches_set_id(self, gear: GearSet) -> bool:
        return self._key in (normalize_name(gear.id), normalize_name(gear.display_id or ""))

    def matches(self, gear: GearSet) -> bool:
        """Match the set's ID or display ID, one of its serials, or one of its device IDs."""
        if self.matches_set_id(gear):
            return True
        return self.matches_names(gear.id, get_serials(gear), list_device_ids(gear))

    def matches_owner(self, gear: GearSet) -> bool:
        """Match the set's vessel ID, account or manufacturer."""
        names = gear.vessel, gear.owner, gear.reported_manufacturer, gear.manufacturer
        return self._key in map(normalize_name, filter(None, names))


def resolve_deployment(text: str, sets: Iterable[GearSet]) -> list[GearSet]:
    """Return the one deployment that `text` names, once for each set ID that it has in `sets`.

    A set ID selects that set. A serial or a device ID selects the live deployment, or the latest
    if none is live. Raises NotFoundError or AmbiguousSetError.
    """
    query = SetQuery(text)
    matches = [gear for gear in sets if gear.id and query.matches(gear)]
    if not matches:
        raise NotFoundError(f"No set has the ID, serial or device ID {query.text!r}.")

    candidates = list(filter(query.matches_set_id, matches)) or matches
    live_candidates = [gear for gear in candidates if gear.is_live]
    if not live_candidates:
        return [max(candidates, key=lambda gear: gear.latest_time)]

    sets_by_id: dict[str, GearSet] = {}
    for gear in live_candidates:
        sets_by_id.setdefault(gear.id, gear)
    first, *others = sets_by_id.values()
    hardware_ids = get_hardware_ids(first)
    if any(hardware_ids.isdisjoint(get_hardware_ids(gear)) for gear in others):
        listed_ids = ", ".join(sorted(sets_by_id)[:_MAX_LISTED_CANDIDATES])
        raise AmbiguousSetError(
            f"{query.text!r} matches {len(sets_by_id):,} live sets, including {listed_ids}. "
            "Give one set ID."
        )
    return [first, *others]
