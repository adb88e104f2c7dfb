"""The circuit breaker's latch: the changes that runs have blocked, until they are released."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from copy import replace
from hashlib import blake2b

import msgspec
from msgspec import Struct

from app.domain.circuit_breaker import is_far_move
from app.domain.model import Change, ChangeType, Device, get_hardware_ids
from app.domain.positions import Position
from app.domain.reasons import UnverifiedReason

type ChangeIdentity = tuple[str, str, ChangeType, tuple[Position, ...]]
"""What an operator approves: the target's URL, the set ID, the change type and new positions."""


class BlockedChange(Struct, frozen=True):
    """One blocked change on one target. It is stored by field name."""

    target_url: str
    target_name: str
    set_id: str
    serials: tuple[str, ...]
    change_type: ChangeType
    unverified_reason: UnverifiedReason
    new_positions: tuple[Position, ...]
    hardware_ids: tuple[str, ...]
    haul_time: int | None
    threshold: int  # the highest brake_sets that has blocked it
    # False while no plan asks for the change, yet nothing has released it: the source's record is
    # absent or skipped, an override applies, or the target has left the connection.
    is_active: bool = True
    devices_before_move: tuple[Device, ...] = ()  # the target's, if it is a far move

    @property
    def identity(self) -> ChangeIdentity:
        return self.target_url, self.set_id, self.change_type, self.new_positions


class BlockedChanges(Struct, frozen=True):
    """The blocked changes of all targets of one connection."""

    entries: tuple[BlockedChange, ...] = ()

    @property
    def changes(self) -> list[BlockedChange]:
        return [entry for entry in self.entries if entry.is_active]

    @property
    def checksum(self) -> str | None:
        """Identifies the active changes for an approval. It does not depend on any time."""
        identities = sorted(entry.identity for entry in self.changes)
        if not identities:
            return None
        return blake2b(msgspec.json.encode(identities), digest_size=6).hexdigest()

    @property
    def max_threshold(self) -> int:
        return max((entry.threshold for entry in self.entries), default=0)

    def get_set_ids(self, target_url: str) -> frozenset[str]:
        return frozenset(entry.set_id for entry in self.entries if entry.target_url == target_url)

    def count_sets(
        self, target_url: str, latched_ids: Collection[str], target_urls: Collection[str]
    ) -> int:
        """Return the largest number of blocked sets, active or not, on one of `target_urls`.

        `latched_ids` are those that stay blocked after the latest plan for `target_url`. The other
        targets may not have been planned yet, so the devices that this plan no longer blocks do not
        count there either.
        """
        unblocked_hardware_ids = {
            hardware_id
            for entry in self.entries
            if entry.target_url == target_url and entry.set_id not in latched_ids
            for hardware_id in entry.hardware_ids
        }
        set_ids_by_url: dict[str, set[str]] = defaultdict(set, {target_url: set(latched_ids)})
        for entry in self.entries:
            is_still_blocked = unblocked_hardware_ids.isdisjoint(entry.hardware_ids)
            if is_still_blocked and entry.target_url in target_urls:
                set_ids_by_url[entry.target_url].add(entry.set_id)
        return max(map(len, set_ids_by_url.values()))

    def find_latched_changes(self, changes: Sequence[Change]) -> dict[int, UnverifiedReason]:
        """Return, by index, why each of `changes` on an entry's devices is still unverified."""
        haul_times: dict[str, set[int | None]] = defaultdict(set)
        for entry in self.entries:
            for hardware_id in entry.hardware_ids:
                haul_times[hardware_id].add(entry.haul_time)

        latched = dict.fromkeys(self._find_far_deploys(changes), UnverifiedReason.FAR_MOVE)
        for index, change in enumerate(changes):
            if change.is_verified:
                continue
            shared_ids = get_hardware_ids(change.gear) & haul_times.keys()
            if shared_ids and change.unverified_reason:
                latched[index] = change.unverified_reason
            elif any(change.uncorroborated_haul_time in haul_times[key] for key in shared_ids):
                # The time was shared when it was blocked, however few hauls share it now.
                latched[index] = UnverifiedReason.SHARED_HAUL_TIME
        return latched

    def _find_far_deploys(self, changes: Sequence[Change]) -> list[int]:
        """Return the indexes of the deploys that are a far move on a site that has blocked one."""
        origins: dict[str, list[tuple[Device, ...]]] = defaultdict(list)
        for entry in self.entries:
            if entry.devices_before_move:
                for hardware_id in entry.hardware_ids:
                    origins[hardware_id].append(entry.devices_before_move)
        if not origins:
            return []

        indexes = []
        for index, change in enumerate(changes):
            if change.change_type is not ChangeType.DEPLOY or change.is_override:
                continue
            shared_ids = get_hardware_ids(change.gear) & origins.keys()
            devices = (change.desired or change.gear).devices
            if any(is_far_move(devices, origin) for key in shared_ids for origin in origins[key]):
                indexes.append(index)
        return indexes

    def replace_target(
        self,
        target_url: str,
        blocked: Sequence[BlockedChange],
        undecided_ids: Collection[str],
        unchecked_ids: Collection[str],
    ) -> BlockedChanges:
        """Replace a target's entries by `blocked`.

        Those of `undecided_ids` stay, inactive. Those of `unchecked_ids` stay as they are.
        """
        blocked_ids = {entry.set_id for entry in blocked}
        thresholds: dict[str, int] = {}
        entries = []
        for entry in self.entries:
            if entry.target_url != target_url:
                entries.append(entry)
            elif entry.set_id in blocked_ids:
                thresholds[entry.set_id] = entry.threshold
            elif entry.set_id in unchecked_ids:
                entries.append(entry)
            elif entry.set_id in undecided_ids:
                entries.append(replace(entry, is_active=False))
        for entry in blocked:
            threshold = max(entry.threshold, thresholds.get(entry.set_id, 0))
            entries.append(replace(entry, threshold=threshold))
        entries.sort(key=lambda entry: entry.identity)
        return BlockedChanges(tuple(entries))

    def remove_sets(self, target_url: str, set_ids: Collection[str]) -> BlockedChanges:
        return BlockedChanges(
            tuple(
                entry
                for entry in self.entries
                if entry.target_url != target_url or entry.set_id not in set_ids
            )
        )

    def deactivate_other_targets(self, target_urls: Collection[str]) -> BlockedChanges:
        return BlockedChanges(
            tuple(
                entry if entry.target_url in target_urls else replace(entry, is_active=False)
                for entry in self.entries
            )
        )


def get_change_identity(change: Change, target_url: str) -> ChangeIdentity:
    new_positions = sorted(change.gear.positions) if change.is_deploy_or_move else ()
    return target_url, change.gear.id, change.change_type, tuple(new_positions)


def build_blocked_change(
    change: Change, target_url: str, target_name: str, threshold: int
) -> BlockedChange:
    *_, new_positions = get_change_identity(change, target_url)
    is_far = change.unverified_reason is UnverifiedReason.FAR_MOVE
    is_move = change.change_type is ChangeType.MOVE
    return BlockedChange(
        target_url=target_url,
        target_name=target_name,
        set_id=change.gear.id,
        serials=tuple(change.serials),
        change_type=change.change_type,
        unverified_reason=change.unverified_reason or UnverifiedReason.DEPENDENT,
        new_positions=new_positions,
        hardware_ids=tuple(sorted(get_hardware_ids(change.gear))),
        haul_time=change.uncorroborated_haul_time,
        threshold=threshold,
        devices_before_move=change.current.devices if change.current and is_far and is_move else (),
    )
