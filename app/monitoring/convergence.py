"""Detects sets whose accepted writes do not last, because they are ignored or reverted."""

from collections import defaultdict

from msgspec import Struct

from app.domain.model import Change, ChangeType
from app.reconcile.context import open_connection_store
from app.reconcile.results import RunResult, TargetResult
from app.storage.base import Store
from app.storage.typed_store import compute_fingerprint

_STATE_NAME = "streaks"
_HISTORY_LENGTH = 4


class _WriteHistory(Struct, array_like=True, gc=False):
    fingerprints: list[str]  # of a set's accepted writes in consecutive runs, the oldest first

    @property
    def is_repeating(self) -> bool:
        match self.fingerprints:
            case [*_, first, second, third] if first == second == third:
                return True
            case [first, second, third, fourth]:
                return (first, second) == (third, fourth)
        return False


async def track_rewritten_sets(result: RunResult, store: Store) -> dict[str, list[str]]:
    """Add the writes of `result` to the stored histories.

    Return the IDs of the sets that do not converge, for each target that the run could read.
    """
    state_store = open_connection_store(store, result.request.connection_id)
    stored = await state_store.load(_STATE_NAME, dict[str, dict[str, _WriteHistory]]) or {}

    histories_by_target = {}
    rewritten_ids = {}
    for target in result.targets:
        histories = stored.get(target.name, {})
        if target.has_snapshot:
            histories = _extend_histories(histories, target)
            rewritten_ids[target.name] = sorted(
                set_id for set_id, history in histories.items() if history.is_repeating
            )
        if histories:
            histories_by_target[target.name] = histories

    if histories_by_target != stored:
        await state_store.save(_STATE_NAME, histories_by_target)
    return rewritten_ids


def _extend_histories(
    histories: dict[str, _WriteHistory], target: TargetResult
) -> dict[str, _WriteHistory]:
    """A set that needs no write has converged. One whose write failed keeps its history."""
    needed_ids = {change.gear.id for change in target.planned_changes}
    extended = {set_id: histories[set_id] for set_id in needed_ids & histories.keys()}

    writes_by_set: dict[str, list[object]] = defaultdict(list)
    for change in target.applied_changes:
        writes_by_set[change.gear.id].append(_describe_write(change))
    for set_id, writes in writes_by_set.items():
        earlier = histories[set_id].fingerprints if set_id in histories else []
        fingerprints = [*earlier, compute_fingerprint(writes)]
        extended[set_id] = _WriteHistory(fingerprints[-_HISTORY_LENGTH:])
    return extended


def _describe_write(change: Change) -> object:
    """Return what makes two writes the same. Update and haul times may come from the clock."""
    if change.change_type is ChangeType.HAUL:
        return change.change_type, change.override_id, change.current and change.current.deployed
    positions = [(device.id, device.position) for device in change.gear.devices]
    deploy_time = change.desired and change.desired.deployed
    return change.change_type, change.override_id, deploy_time, positions
