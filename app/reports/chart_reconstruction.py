"""Reconstructs what the charts showed at a past time.

The journal has nothing on a set that has not changed since it began, so the sites' own sets are
evidence too. Between two writes, the journal takes precedence.
"""

import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from copy import replace
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import msgspec

from app.domain.ids import is_same_manufacturer
from app.domain.model import GearSet, get_serials
from app.domain.positions import Position, is_same_position
from app.domain.times import MINUTE, format_iso
from app.domain.trawl import order_along_line
from app.reconcile.results import SiteSets
from app.reports.search_area import SearchArea
from app.reports.time_parsing import TimeRange
from app.storage.journal import JournalEntry
from app.storage.journal_reader import EntryMatch, EntryReference, SetFilter

_UNKNOWN_START_CAVEAT = (
    "The journal has no write that put it there, so it is not known when it was first charted."
)
_UNKNOWN_END_CAVEAT = (
    "It was changed later, at an unknown time, by a write that the journal does not confirm."
)
_SITE_UNREAD_CAVEAT = "This is from the journal alone; the target's current state was not read."
_HAULED_SET_CAVEAT = (
    "This is from the site's record of the hauled set, which has only its last positions."
)
_SITE_HAUL_TIME_CAVEAT = "The journal has no confirmed haul, so the haul time is the site's."

type _TargetSetKey = tuple[str, str]  # a target's name and a set ID


class ChartedSet(msgspec.Struct, frozen=True, kw_only=True, gc=False):
    """A set at one position. A set that moved has one of these for each position."""

    set_id: str
    serials: list[str]
    manufacturer: str | None = msgspec.field(name="maker")
    destinations: list[str]
    positions: list[Position]
    distance_nm: float | None = None
    since: str | None = None
    until: str | None = None
    caveat: str | None = None


class _Write(NamedTuple):
    reference: EntryReference
    entry: JournalEntry | None  # None saves memory where the set was not live in the time range


@dataclass(slots=True)
class _Timeline:
    """The writes to one set on one target: those in the time range, and the nearest outside it."""

    previous: _Write | None = None
    during: list[_Write] = field(default_factory=list)
    following: _Write | None = None

    def list_matches(self) -> list[EntryMatch]:
        writes = (self.previous, *self.during, self.following)
        return [(write.reference, write.entry) for write in writes if write and write.entry]


class ChartReconstructor:
    """Takes the journal's entries in any order, and then the sites' sets."""

    def __init__(
        self,
        time_range: TimeRange,
        area: SearchArea | None,
        set_filter: SetFilter | None,
        *,
        is_now: bool,
        is_covered: bool,
    ) -> None:
        self._time_range = time_range
        self._area = area
        self._set_filter = set_filter
        self._is_now = is_now
        self._is_covered = is_covered
        self._timelines = defaultdict[_TargetSetKey, _Timeline](_Timeline)
        self._site_sets: dict[_TargetSetKey, GearSet] = {}
        self._journaled_set_ids: set[str] = set()
        self._manufacturers_by_connection: dict[str, str] = {}
        self._sites_read: set[str] = set()
        self._sites_with_hauled_sets: set[str] = set()

    def is_relevant_entry(self, entry: JournalEntry) -> bool:
        """A set enters or leaves the area only by a write with a position in it."""
        return not self._area or self._area.has_bounding_box_overlap(entry.before + entry.after)

    def is_relevant_set(self, gear: GearSet) -> bool:
        if gear.id in self._journaled_set_ids:
            return True
        if self._area and not self._area.has_bounding_box_overlap(gear.positions):
            return False
        return not self._set_filter or self._set_filter.query.matches(gear)

    def add_entry(self, reference: EntryReference, entry: JournalEntry) -> None:
        if not entry.is_accepted:
            return
        # A wide area has hundreds of thousands of keys, which repeat these strings.
        set_id = sys.intern(entry.set_id)
        timeline = self._timelines[sys.intern(entry.destination), set_id]
        self._journaled_set_ids.add(set_id)
        if entry.at > self._time_range.last:
            if timeline.following is None or reference < timeline.following.reference:
                timeline.following = _Write(reference, entry if entry.before else None)
        elif entry.at > self._time_range.first:
            timeline.during.append(_Write(reference, entry))
        elif timeline.previous is None or reference > timeline.previous.reference:
            timeline.previous = _Write(reference, entry if entry.after else None)

    def add_live_sets(self, sites: Sequence[SiteSets]) -> None:
        for site in sites:
            self._manufacturers_by_connection[site.connection_id] = site.manufacturer
        self._sites_read = {site.destination for site in sites if not site.error}
        self._add_site_sets(sites)

    def add_hauled_sets(self, sites: Sequence[SiteSets]) -> None:
        """`sites` have the relevant sets that were hauled since the time range began."""
        self._sites_with_hauled_sets = {site.destination for site in sites if not site.error}
        self._add_site_sets(sites)

    def build_charted_sets(self) -> tuple[list[ChartedSet], list[EntryMatch]]:
        """Return the charted sets, nearest first, and the writes that are evidence for them."""
        merged: dict[tuple[object, ...], ChartedSet] = {}
        evidence = []
        for key in dict.fromkeys([*self._site_sets, *self._timelines]):
            timeline = self._timelines.get(key) or _Timeline()
            states = list(self._select_in_area(self._iter_states(key, timeline)))
            for state in states:
                rounded = sorted((round(lat, 6), round(lon, 6)) for lat, lon in state.positions)
                state_key = (state.set_id, *rounded)
                merged[state_key] = _merge_states(merged.get(state_key, state), state)
            if states:
                evidence += timeline.list_matches()
        charted = [
            replace(state, positions=order_along_line(state.positions)) for state in merged.values()
        ]
        charted.sort(key=lambda state: (state.distance_nm or 0, state.set_id))
        return charted, evidence

    def _add_site_sets(self, sites: Sequence[SiteSets]) -> None:
        for site in sites:
            other_sites = [
                other
                for other in sites
                if not is_same_manufacturer(other.manufacturer, site.manufacturer)
            ]
            for gear in filter(self.is_relevant_set, site.sets.values()):
                # The connection that journals this set may have another name for the site.
                is_in_other_connection = any(
                    is_same_manufacturer(other.manufacturer, gear.manufacturer)
                    and gear.id in other.sets
                    for other in other_sites
                )
                if not is_in_other_connection:
                    self._site_sets.setdefault((site.destination, gear.id), gear)

    def _select_in_area(self, states: Iterable[ChartedSet]) -> Iterator[ChartedSet]:
        for state in states:
            if not state.positions:
                continue
            if self._area is None:
                yield state
            elif (distance_nm := self._area.compute_distance_nm(state.positions)) is not None:
                yield replace(state, distance_nm=distance_nm)

    def _iter_states(self, key: _TargetSetKey, timeline: _Timeline) -> Iterator[ChartedSet]:
        site_set = self._site_sets.get(key)
        during = sorted(timeline.during, key=lambda write: write.reference)
        entries = [write and write.entry for write in (timeline.previous, *during)]
        if timeline.following:
            entries.append(timeline.following.entry)
        for start_entry, end_entry in pairwise(entries):
            yield from self._iter_states_between(start_entry, end_entry, site_set)
        if timeline.following:
            return

        last_entry = entries[-1]
        has_journaled_haul = bool(timeline.previous or during)
        if last_entry and last_entry.after:
            yield from self._iter_states_after(last_entry, site_set)
        elif site_set and (site_set.is_live or not has_journaled_haul):
            yield from self._iter_site_state(key[0], site_set)

    def _iter_states_between(
        self,
        start_entry: JournalEntry | None,
        end_entry: JournalEntry | None,
        site_set: GearSet | None,
    ) -> Iterator[ChartedSet]:
        """An entry's `before` is the previous entry's `after`, unless a write is not journaled."""
        if start_entry and end_entry and _has_same_positions(start_entry.after, end_entry.before):
            yield replace(self._build_state_after(start_entry), until=format_iso(end_entry.at))
            return
        if start_entry:
            yield replace(self._build_state_after(start_entry), caveat=_UNKNOWN_END_CAVEAT)
        if end_entry and self._was_deployed_in_time(end_entry, site_set):
            yield replace(
                self._build_state_after(end_entry),
                positions=end_entry.before,
                since=None,
                until=format_iso(end_entry.at),
                caveat=_UNKNOWN_START_CAVEAT,
            )

    def _was_deployed_in_time(self, entry: JournalEntry, site_set: GearSet | None) -> bool:
        """Return whether the set in `entry.before` was deployed by the end of the time range."""
        if entry.at <= self._time_range.last:
            return True
        deployed_at = entry.deployed_at or (site_set and site_set.first_deployed)
        if not deployed_at:  # an entry of 1.1.0, of a set that no site returned
            return self._is_covered
        return deployed_at <= self._time_range.last

    def _iter_states_after(
        self, last_entry: JournalEntry, site_set: GearSet | None
    ) -> Iterator[ChartedSet]:
        """Compare the last write, which left the set live, with what its site has now."""
        destination = last_entry.destination
        state = self._build_state_after(last_entry)
        is_written_in_range = last_entry.at >= self._time_range.first
        if destination not in self._sites_read:
            yield replace(state, caveat=_SITE_UNREAD_CAVEAT)
        elif site_set is None:
            # A set that is in neither list was hauled before the time range.
            was_hauled = destination in self._sites_with_hauled_sets and not is_written_in_range
            if not self._is_now and not was_hauled:
                yield replace(state, caveat=_UNKNOWN_END_CAVEAT)
        elif not site_set.is_live:
            hauled_at = max(_estimate_haul_time(site_set), last_entry.at)
            if hauled_at >= self._time_range.first:
                yield replace(state, until=format_iso(hauled_at), caveat=_SITE_HAUL_TIME_CAVEAT)
        elif _has_same_positions(last_entry.after, site_set.positions):
            yield replace(state, manufacturer=site_set.manufacturer)
        else:
            if not self._is_now:
                yield replace(state, caveat=_UNKNOWN_END_CAVEAT)
            yield from self._iter_site_state(destination, site_set)

    def _iter_site_state(self, destination: str, gear: GearSet) -> Iterator[ChartedSet]:
        state = ChartedSet(
            set_id=gear.id,
            serials=get_serials(gear),
            manufacturer=gear.manufacturer,
            destinations=[destination],
            positions=gear.positions,
        )
        if self._is_now:
            yield state
            return

        default_deploy_time = gear.first_deployed or gear.updated
        positions = [
            device.position
            for device in gear.devices
            if device.position and (device.deployed or default_deploy_time) <= self._time_range.last
        ]
        if gear.is_live:
            yield replace(state, positions=positions, caveat=_UNKNOWN_START_CAVEAT)
        elif (hauled_at := _estimate_haul_time(gear)) >= self._time_range.first:
            until = format_iso(hauled_at)
            yield replace(state, positions=positions, until=until, caveat=_HAULED_SET_CAVEAT)

    def _build_state_after(self, entry: JournalEntry) -> ChartedSet:
        manufacturer = entry.manufacturer or None
        # An entry of 1.1.0 has none. A connection writes only its own manufacturer's gear to sites.
        if manufacturer is None and entry.destination in self._sites_read:
            manufacturer = self._manufacturers_by_connection.get(entry.connection_id)
        return ChartedSet(
            set_id=entry.set_id,
            serials=entry.serials,
            manufacturer=manufacturer,
            destinations=[entry.destination],
            positions=entry.after,
            since=format_iso(entry.at),
        )


def _estimate_haul_time(gear: GearSet) -> int:
    """EarthRanger overwrites a device's `last_updated` when another set reuses the device."""
    device_time = max((device.updated or 0 for device in gear.devices), default=0)
    times = (gear.updated, device_time)
    times_after_deploy = [time for time in times if time > (gear.deployed or 0) + MINUTE]
    return min(times_after_deploy, default=max(times))


def _has_same_positions(first: Sequence[Position], second: Sequence[Position]) -> bool:
    if len(first) != len(second):
        return False
    return all(map(is_same_position, sorted(first), sorted(second), strict=True))


def _merge_states(first: ChartedSet, second: ChartedSet) -> ChartedSet:
    """Merge one set's state on two targets, preferring the one with better evidence."""
    best = min(
        first, second, key=lambda state: (state.caveat is not None, state.manufacturer is None)
    )
    return replace(best, destinations=sorted({*first.destinations, *second.destinations}))
