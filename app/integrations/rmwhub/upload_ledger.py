"""The ledger: what the hub last accepted from a connection, so that only differences are sent.

It may hold very many sets, so they are packed, in two segments. The base is seldom written, and
each process caches it. The recent entries are stored with the rest of the state, in every run.
"""

import uuid
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import override

import msgspec
from msgspec import Struct, field

from app.domain.model import Device, GearSet
from app.domain.positions import Position

_COMPACTION_RATIO = 0.05  # of recent entries to live base entries

type PackedEntry = tuple[bool, bytes]
"""Whether the set is live, and its encoded `_Entry`."""


class _Entry(Struct, array_like=True, gc=False, omit_defaults=True):
    manufacturer: str
    updated: int
    site: str | None  # None if it was imported from the hub
    traps: list[tuple[str, Position | None, int | None, str | None]]  # ID, ..., deploy time, serial
    display_id: str | None = None


_decode_entry = msgspec.msgpack.Decoder(_Entry).decode


class PackedSets(Struct):
    """One segment. A set is in at most one of the two dicts."""

    live: dict[str, bytes] = field(default_factory=dict)
    hauled: dict[str, bytes] = field(default_factory=dict)

    def __contains__(self, set_id: object) -> bool:
        return set_id in self.live or set_id in self.hauled

    def list_ids(self) -> list[str]:
        return [*self.live, *self.hauled]

    def copy(self) -> PackedSets:
        return PackedSets(self.live.copy(), self.hauled.copy())

    def get_entry(self, set_id: str) -> PackedEntry | None:
        if packed := self.live.get(set_id):
            return True, packed
        if packed := self.hauled.get(set_id):
            return False, packed
        return None

    def put_entry(self, set_id: str, entry: PackedEntry | None) -> None:
        """An `entry` of None removes the set."""
        self.live.pop(set_id, None)
        self.hauled.pop(set_id, None)
        if entry is not None:
            is_live, packed = entry
            entries = self.live if is_live else self.hauled
            entries[set_id] = packed

    def get_set(self, set_id: str) -> GearSet | None:
        packed_entry = self.get_entry(set_id)
        if packed_entry is None:
            return None
        is_live, packed = packed_entry
        entry = _decode_entry(packed)
        devices = [
            Device(trap_id, None, position, deployed, serial=serial)
            for trap_id, position, deployed, serial in entry.traps
        ]
        return GearSet(
            set_id,
            entry.manufacturer,
            is_live,
            entry.updated,
            tuple(devices),
            entry.display_id,
            site=entry.site,
        )

    def put_set(self, gear: GearSet) -> None:
        traps = [(trap.id, trap.position, trap.deployed, trap.serial) for trap in gear.devices]
        entry = _Entry(gear.manufacturer, gear.updated, gear.site, traps, gear.display_id)
        self.put_entry(gear.id, (gear.is_live, msgspec.msgpack.encode(entry)))

    def get_differing_ids(self, other: PackedSets) -> set[str]:
        if self is other:
            return set()
        differences = self.live.items() ^ other.live.items()
        differences |= self.hauled.items() ^ other.hauled.items()
        return {set_id for set_id, _ in differences}


class UploadedSets(Mapping[str, GearSet]):
    """An immutable view of a ledger's sets."""

    def __init__(self, base: PackedSets | None = None, recent: PackedSets | None = None) -> None:
        self._base = PackedSets() if base is None else base
        self._recent = PackedSets() if recent is None else recent.copy()

    @override
    def __getitem__(self, set_id: str) -> GearSet:
        gear = self._recent.get_set(set_id) or self._base.get_set(set_id)
        if gear is None:
            raise KeyError(set_id)
        return gear

    @override
    def __contains__(self, set_id: object) -> bool:
        return set_id in self._recent or set_id in self._base

    @override
    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys(self._base.list_ids() + self._recent.list_ids()))

    @override
    def __len__(self) -> int:
        added_count = sum(set_id not in self._base for set_id in self._recent.list_ids())
        return len(self._base.live) + len(self._base.hauled) + added_count

    def get_entry(self, set_id: str) -> PackedEntry | None:
        return self._recent.get_entry(set_id) or self._base.get_entry(set_id)

    def is_live(self, set_id: str) -> bool:
        if set_id in self._recent:
            return set_id in self._recent.live
        return set_id in self._base.live

    def get_live_ids(self) -> set[str]:
        return (self._base.live.keys() - self._recent.hauled.keys()) | self._recent.live.keys()

    def count_live_sets(self) -> int:
        base_live = self._base.live
        deployed_count = sum(set_id not in base_live for set_id in self._recent.live)
        hauled_count = sum(set_id in base_live for set_id in self._recent.hauled)
        return len(base_live) + deployed_count - hauled_count

    def get_changed_ids(self, earlier: UploadedSets) -> set[str]:
        """Return the IDs of the sets that were added, changed or removed since `earlier`."""
        set_ids = self._base.get_differing_ids(earlier._base)
        set_ids |= self._recent.get_differing_ids(earlier._recent)
        return {key for key in set_ids if self.get_entry(key) != earlier.get_entry(key)}

    def search_ids(self, text: str) -> set[str]:
        """Return the IDs of the sets whose entries contain `text`, ignoring ASCII case."""
        needle = text.encode().lower()
        segments = (self._base.live, self._base.hauled, self._recent.live, self._recent.hauled)
        return {
            set_id
            for entries in segments
            for set_id, packed in entries.items()
            if needle in packed.lower()
        }


class UploadState(Struct):
    """What is stored after every upload."""

    account: str = field(name="scope")
    share_with: list[str]
    # By site URL, the time until which all its hauls have been planned.
    read_at: dict[str, int] = field(default_factory=dict)
    # Sets that are to be sent or were sent, and are not known to be accepted.
    unconfirmed_ids: set[str] = field(default_factory=set, name="owed")
    # Sets of a batch that got HTTP 5xx. One of them may be the cause, so they are sent singly.
    isolated_ids: set[str] = field(default_factory=set, name="suspect")
    # When the sites were last searched without a result for each orphaned set.
    lookup_times: dict[str, int] = field(default_factory=dict, name="sought")
    # Rejected sets, and whether the hub has accepted any set since it first rejected each.
    rejections: dict[str, bool] = field(default_factory=dict, name="refused")
    recent: PackedSets = field(default_factory=PackedSets)
    revision: str = ""  # of the base segment
    site_urls: dict[str, str] = field(default_factory=dict)  # by every name that a site has had
    restore_id: str | None = None  # the store's, when the last import from the hub began


class UploadLedger:
    """One run's mutable copy of the stored state. A base segment is replaced, never changed."""

    def __init__(self, state: UploadState, base: PackedSets) -> None:
        self.state = state
        self.base = base

    def take_snapshot(self) -> UploadedSets:
        return UploadedSets(self.base, self.state.recent)

    def get_set(self, set_id: str) -> GearSet | None:
        return self.state.recent.get_set(set_id) or self.base.get_set(set_id)

    def is_upload(self, set_id: str) -> bool:
        """Return whether the hub may have `set_id` from this ledger's connection."""
        state = self.state
        return set_id in self.base or set_id in state.recent or set_id in state.unconfirmed_ids

    def put_set(self, gear: GearSet) -> None:
        self.state.recent.put_set(gear)
        self.state.unconfirmed_ids.discard(gear.id)

    def remove_sets(self, set_ids: Collection[str]) -> None:
        if set_ids:
            base = self._merge_segments()
            for set_id in set_ids:
                base.put_entry(set_id, None)
            self.replace_base(base)

    def compact(self, is_haul_needed: Callable[[str], bool] | None) -> None:
        """Merge many recent entries into the base. Without `is_haul_needed`, all hauls are kept."""
        recent = self.state.recent
        if len(recent.live) + len(recent.hauled) <= _COMPACTION_RATIO * (len(self.base.live) + 1):
            return
        base = self._merge_segments()
        if is_haul_needed:
            base.hauled = {key: entry for key, entry in base.hauled.items() if is_haul_needed(key)}
        self.replace_base(base)

    def replace_base(self, base: PackedSets) -> None:
        """`base` takes the place of both segments."""
        self.base = base
        self.state.recent = PackedSets()
        self.state.revision = uuid.uuid4().hex

    def _merge_segments(self) -> PackedSets:
        merged = self.base.copy()
        recent = self.state.recent
        for set_id in recent.list_ids():
            merged.put_entry(set_id, recent.get_entry(set_id))
        return merged
