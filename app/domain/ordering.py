"""Dependencies between the writes to one target."""

from collections import defaultdict
from collections.abc import Iterable

from app.domain.model import Change, ChangeType, get_hardware_ids


def group_dependent_changes(changes: Iterable[Change]) -> list[list[Change]]:
    """Group changes that share a set, a device or a unit, in order. Groups are independent."""
    parents: dict[str, str] = {}  # a union-find forest of set IDs and hardware IDs

    def find_root(key: str) -> str:
        while parents.setdefault(key, key) != key:
            parents[key] = parents[parents[key]]
            key = parents[key]
        return key

    ordered_changes = list(changes)
    for change in ordered_changes:
        for hardware_id in get_hardware_ids(change.gear):
            parents[find_root(hardware_id)] = find_root(change.gear.id)

    groups: dict[str, list[Change]] = defaultdict(list)
    for change in ordered_changes:
        groups[find_root(change.gear.id)].append(change)
    return sorted(groups.values(), key=_get_group_priority)


def _get_group_priority(group: list[Change]) -> tuple[bool, int]:
    """Gear goes on the chart before other gear comes off. Long groups first shorten the run."""
    return not any(change.is_deploy_or_move for change in group), -len(group)


class UnappliedChanges:
    """Changes that were not applied, and that make some later changes unsafe."""

    def __init__(self) -> None:
        self._unclosed_device_ids: set[str] = set()
        self._incomplete_set_ids: set[str] = set()

    def add(self, change: Change) -> None:
        """An unapplied haul blocks nothing: a deploy that displaces its set has the same effect."""
        device_ids = {device.id for device in change.gear.devices}
        if change.change_type is ChangeType.CLOSE:
            self._unclosed_device_ids |= device_ids
        elif change.change_type is ChangeType.MOVE and change.current:
            replaces_all_devices = device_ids.isdisjoint(
                device.id for device in change.current.devices
            )
            if replaces_all_devices:
                self._incomplete_set_ids.add(change.gear.id)

    def is_blocking(self, change: Change) -> bool:
        """Return whether applying `change` would now make the site haul deployed gear."""
        if change.is_deploy_or_move:
            return any(device.id in self._unclosed_device_ids for device in change.gear.devices)
        return change.change_type is ChangeType.CLOSE and change.gear.id in self._incomplete_set_ids
