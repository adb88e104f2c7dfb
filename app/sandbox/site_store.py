"""A fake site's database, and the effects of a gear POST on it.

As on a real site, a set is a Subject, a device is a Source, and a Link joins them for a time range.
"""

import uuid
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial

from app.sandbox.fake_server import Position, Record, TimeSource, parse_timestamp
from app.sandbox.site_validation import (
    PostedDevice,
    PostedSet,
    RejectionError,
    build_conflict_error,
    build_rejection,
    build_validation_error,
)
from app.sandbox.sorted_index import SortedIndex

# The start of a link that was created without a range.
YEAR_ONE = parse_timestamp("0001-01-01T00:00:00Z")


@dataclass(slots=True)
class Source:
    """A device."""

    mfr_id: str | None
    provider: str
    last_updated: float


@dataclass(slots=True)
class Link:
    """A device's time range in a set. It is open while `end` is None."""

    start: float
    position: Position | None
    end: float | None = None
    version: int = 0  # of the store, when a write last opened or closed it


@dataclass(slots=True)
class Subject:
    """A set. `is_live` is a separate flag, which can disagree with the links."""

    id: str
    manufacturer: str
    display_id: str
    saved_at: float
    last_event: float = 0
    is_live: bool = False
    # A ropeless_buoy_device from before the gear API. Every POST to it gets HTTP 409.
    is_legacy_subtype: bool = False
    mfr_id: str | None = None
    posted_update: float | None = None
    additional: Record | None = None
    links: dict[str, Link] = field(default_factory=dict)

    @property
    def open_links(self) -> dict[str, Link]:
        return {device: link for device, link in self.links.items() if link.end is None}

    @property
    def visible_links(self) -> dict[str, Link]:
        return self.open_links if self.is_live else self.links

    @property
    def positions(self) -> list[Position]:
        return sorted(link.position for link in self.visible_links.values() if link.position)

    @property
    def hauled_at(self) -> float | None:
        if self.open_links:
            return None
        return max(link.end or 0 for link in self.links.values()) - 1

    @property
    def changed_at(self) -> float:
        """The time that updated_since filters on. Editing a link does not change it."""
        return max(self.saved_at, self.last_event)


class SiteStore:
    """A site's database, with the operations of other clients and of an administrator."""

    def __init__(self, now: TimeSource) -> None:
        self._now = now
        self.sets: dict[str, Subject] = {}
        self.sources: dict[str, Source] = {}
        self.device_ids_by_mfr_id: dict[str | None, list[str]] = defaultdict(list)
        # The sets that the site hauled because another set took one of their devices.
        self.displaced_set_ids: list[str] = []
        self.version = 0  # the number of writes so far
        # The version at which each provider was created. A new site has none.
        self.providers = {"rmwhub": 0, "edgetech": 0}

        # The behaviour of older servers.
        self.rejects_duplicate_events = False  # HTTP 409 for a device's repeated recorded_at
        self.rejects_unlinked_hauls = False  # HTTP 400 for a haul of a device not in the set
        self.keeps_sets_hauled = False  # HTTP 201 for a deploy, but no reactivation

        self._events: set[tuple[str, float]] = set()
        self._set_ids_by_device: dict[str, list[str]] = defaultdict(list)
        self._indexes: dict[tuple[bool, bool], SortedIndex[str]] = {}
        self._changed_since: dict[tuple[bool, float], list[tuple[str, str]]] = {}

    def list_sets(self, live: bool, since: float | None = None) -> list[tuple[str, str]]:
        """Return (display ID, set ID) pairs in the site's list order."""
        entries = self._get_index(live, by_time=since is not None).get_entries()
        if since is None:
            return entries
        # Cached, so that each page of a long history does not sort all of it.
        cache_key = live, since
        if cache_key not in self._changed_since:
            first_index = bisect_left(entries, (since,))
            self._changed_since[cache_key] = sorted(
                (self.sets[set_id].display_id, set_id) for _, set_id in entries[first_index:]
            )
        return self._changed_since[cache_key]

    def insert_set(
        self,
        manufacturer: str,
        devices: Iterable[tuple[str, str | None, Position | None]],
        deployed: float | None,
        hauled: float | None = None,
        set_id: str | None = None,
    ) -> Subject:
        """Store a set as if another client had posted it at its deploy or haul time.

        Each device is (ID, mfr ID, position). If `deployed` is None, the links start in the year 1.
        """
        set_id = set_id or str(uuid.uuid4())
        saved_at = hauled or deployed or self._now()
        subject = Subject(set_id, manufacturer, set_id, saved_at, saved_at, is_live=not hauled)
        self.sets[set_id] = subject
        link_end = hauled + 1 if hauled else None
        for device_id, mfr_id, position in devices:
            link = Link(deployed or YEAR_ONE, position, link_end)
            self._store_link(subject, device_id, mfr_id, link, saved_at)
            if self.rejects_duplicate_events:
                self._events.update((device_id, time) for time in (deployed, hauled) if time)
        self._mark_dirty(subject)
        return subject

    def add_source(self, device: str, mfr_id: str | None, provider: str) -> None:
        """Observations from Gundi can add a second Source for a device, under another provider."""
        self.sources[device] = Source(mfr_id, provider, self._now())
        self.device_ids_by_mfr_id[mfr_id].append(device)

    def haul_set(self, subject: Subject, at: float) -> None:
        """Haul `subject` as another client would."""
        for device_id, link in subject.open_links.items():
            link.end = at + 1
            self.sources[device_id].last_updated = at
        subject.last_event = at
        self.deactivate_set(subject)

    def deactivate_set(self, subject: Subject) -> None:
        """Deactivate `subject` as an administrator would: it lists as hauled, with open links."""
        subject.is_live = False
        self.save_set(subject)

    def save_set(self, subject: Subject) -> None:
        """Make a change show in updated_since."""
        subject.saved_at = self._now()
        self._mark_dirty(subject)

    def edit_link(self, subject: Subject, position: Position) -> None:
        """Move the set's first device as an administrator would, which updated_since cannot see."""
        next(iter(subject.open_links.values())).position = position

    def delete_set(self, subject: Subject) -> None:
        """Delete `subject`, which a client can detect only from a list's count."""
        del self.sets[subject.id]
        for device in subject.links:
            self._set_ids_by_device[device].remove(subject.id)
        self._mark_dirty(subject)

    def resolve_set_id(self, posted: PostedSet) -> str:
        """Return set_id, or else match by mfr_set_id, then by devices, or else generate an ID."""
        if posted.id:
            return posted.id
        for subject in self.sets.values():
            if posted.mfr_id == (subject.mfr_id or subject.id):
                return subject.id
        device_ids = {device.id for device in posted.devices}
        for subject in self.sets.values():
            if subject.is_live and device_ids <= subject.open_links.keys():
                return subject.id
        if posted.mfr_id:
            return str(uuid.uuid4())
        raise build_validation_error("set_id", "Cannot determine set_id")

    def apply_post(self, set_id: str, posted: PostedSet, read_version: int) -> None:
        """Apply `posted` or raise RejectionError.

        `read_version` is `version` when the request arrived. As in a database transaction, the
        checks do not see what concurrent requests have written since.
        """
        subject = self.sets.get(set_id) or Subject(set_id, "", "", 0)
        provider = _get_provider_key(posted.manufacturer)
        if set_id not in self.sets and not posted.has_deployment_date:
            raise build_validation_error(
                "initial_deployment_date", "This field is required when creating a new gear set"
            )
        self._check_link_states(subject, posted.devices, read_version)
        _check_range_ends(subject, posted.devices)
        conflicts = self._find_conflicting_sets(set_id, posted.devices, read_version)
        has_duplicate_event = self.rejects_duplicate_events and any(
            (device.id, device.recorded_at) in self._events for device in posted.devices
        )
        has_provider_conflict = self.providers.get(provider, 0) > read_version
        if subject.is_legacy_subtype or has_duplicate_event or has_provider_conflict:
            raise build_conflict_error()

        self.version += 1
        self.providers.setdefault(provider, self.version)
        for other, displaced_at in conflicts:
            if other.is_live:
                self.displaced_set_ids.append(other.id)
            self._close_links(other, displaced_at)
            self.deactivate_set(other)
        self._write_set(subject, posted)

    def _check_link_states(
        self, subject: Subject, devices: list[PostedDevice], read_version: int
    ) -> None:
        """Reject a haul or a loss of any device whose link is not current."""
        errors = {}
        for index, device in enumerate(devices):
            if device.status == "deployed":
                continue
            link = subject.links.get(device.id)
            if link is None:
                if self.rejects_unlinked_hauls:
                    message = f"Device {device.mfr_id} is not deployed, cannot be hauled"
                    errors[str(index)] = [message]
                continue
            is_closed = link.end is not None and link.version <= read_version
            if is_closed or link.start == YEAR_ONE or link.start > self._now():
                errors[str(index)] = [f"Device {device.mfr_id} is already hauled"]
        if errors:
            raise RejectionError(400, {"devices": errors})

    def _find_conflicting_sets(
        self, set_id: str, devices: list[PostedDevice], read_version: int
    ) -> list[tuple[Subject, float]]:
        """Return each other set in which a deployed device is open, and when it is displaced."""
        conflicts = []
        for device in devices:
            if device.status != "deployed":
                continue
            for other_id in self._set_ids_by_device.get(device.id, ()):
                other = self.sets[other_id]
                link = other.links[device.id]
                if other_id == set_id or link.end is not None or link.version > read_version:
                    continue
                latest_start = max(open_link.start for open_link in other.open_links.values())
                if latest_start >= device.recorded_at:
                    detail = f"Device {device.mfr_id} is already deployed on a newer gearset"
                    raise build_rejection(
                        400, detail, device_id=device.id, newer_gearset_id=other.id
                    )
                conflicts.append((other, device.recorded_at))
        return conflicts

    def _write_set(self, subject: Subject, posted: PostedSet) -> None:
        previous_fields = _get_saved_fields(subject)
        can_activate = subject.id not in self.sets or not self.keeps_sets_hauled
        self.sets[subject.id] = subject
        subject.manufacturer = posted.manufacturer
        subject.mfr_id = posted.mfr_id
        subject.display_id = posted.display_id or posted.mfr_id or subject.id
        if posted.additional_data is not None:
            subject.additional = (subject.additional or {}) | posted.additional_data
        for device in posted.devices:
            self._write_device(subject, device)
        for device in posted.devices:
            if device.status == "hauled":
                self._close_links(subject, device.recorded_at + 1)

        if not subject.open_links:
            subject.is_live = False
        elif can_activate and any(device.status == "deployed" for device in posted.devices):
            subject.is_live = True
        if posted.last_updated is not None:
            subject.posted_update = posted.last_updated
        if posted.last_updated is not None or _get_saved_fields(subject) != previous_fields:
            subject.saved_at = self._now()
        self._mark_dirty(subject)

    def _write_device(self, subject: Subject, device: PostedDevice) -> None:
        device_id = self._resolve_device_id(device, subject.manufacturer)
        previous = subject.links.get(device_id)
        if device.status != "deployed":
            # A device that is not in the set is deployed and hauled in one step.
            start = previous.start if previous else device.recorded_at
            link = Link(start, device.position, device.recorded_at + 1, self.version)
        elif previous and previous.end is None:
            link = Link(device.recorded_at, device.position, None, previous.version)
        else:
            link = Link(device.recorded_at, device.position, None, self.version)
        self._store_link(subject, device_id, device.mfr_id, link, device.last_updated)
        self._events.add((device_id, device.recorded_at))
        subject.last_event = max(subject.last_event, device.recorded_at)

    def _close_links(self, subject: Subject, end: float) -> None:
        for link in subject.open_links.values():
            link.end = end
            link.version = self.version

    def _resolve_device_id(self, device: PostedDevice, manufacturer: str) -> str:
        """Match by ID, then by provider and mfr ID, which silently replaces the posted ID."""
        if device.id in self.sources:
            return device.id
        provider = _get_provider_key(manufacturer)
        for device_id in self.device_ids_by_mfr_id.get(device.mfr_id, ()):
            if self.sources[device_id].provider == provider:
                return device_id
        return device.id

    def _store_link(
        self, subject: Subject, device_id: str, mfr_id: str | None, link: Link, updated: float
    ) -> None:
        if device_id not in self.sources:
            self.add_source(device_id, mfr_id, _get_provider_key(subject.manufacturer))
        if device_id not in subject.links:
            self._set_ids_by_device[device_id].append(subject.id)
        self.sources[device_id].last_updated = updated
        subject.links[device_id] = link

    def _get_index(self, live: bool, by_time: bool) -> SortedIndex[str]:
        if (live, by_time) not in self._indexes:
            self._indexes[live, by_time] = SortedIndex(
                partial(self._get_sort_key, live, by_time), self.sets
            )
        return self._indexes[live, by_time]

    def _get_sort_key(self, live: bool, by_time: bool, set_id: str) -> float | str | None:
        subject = self.sets.get(set_id)
        if subject is None or subject.is_live != live:
            return None
        return subject.changed_at if by_time else subject.display_id

    def _mark_dirty(self, subject: Subject) -> None:
        self._changed_since.clear()
        for index in self._indexes.values():
            index.mark_dirty(subject.id)


def _get_provider_key(manufacturer: str) -> str:
    return manufacturer.lower().replace(" ", "_")


def _get_saved_fields(subject: Subject) -> tuple[object, ...]:
    """Return the fields whose change saves `subject`, and so shows in updated_since."""
    return subject.is_live, subject.manufacturer, subject.display_id, subject.additional


def _check_range_ends(subject: Subject, devices: list[PostedDevice]) -> None:
    """Fail as the database does if a link would end before it starts."""
    posted_ids = {device.id for device in devices}
    unlisted_links = [link for key, link in subject.open_links.items() if key not in posted_ids]
    for device in devices:
        if device.status == "deployed":
            continue
        closing_links = [subject.links[device.id]] if device.id in subject.links else []
        if device.status == "hauled":
            closing_links += unlisted_links  # one hauled device hauls the whole set
        if any(device.recorded_at + 1 < link.start for link in closing_links):
            raise build_rejection(500, "A range cannot end before it starts")
