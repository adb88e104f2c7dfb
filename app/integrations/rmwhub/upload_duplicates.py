"""One deployment under several set IDs, which the hub would show as several sets.

The earlier runner gave a deployment a random ID on each site.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from copy import replace
from itertools import batched

from app.domain.model import Change, ChangeType, GearSet, build_skip
from app.domain.reasons import Reason
from app.integrations.rmwhub.upload_ledger import UploadedSets
from app.integrations.rmwhub.upload_planner import (
    SetRecord,
    UploadPlanOptions,
    is_ledger_update,
    plan_upload,
)
from app.transport.deadline import SETS_PER_CHECKPOINT, Deadline

_ADDITION_REASONS = (Reason.NEW, Reason.REACTIVATED, Reason.HISTORY)

type PlannedSet = tuple[SetRecord, Change]


class DuplicateIndex:
    """Finds ledger sets that may be the same deployment as another set.

    Concurrent runs share it, so it only grows, and each checks a result against its own ledger.
    """

    def __init__(self) -> None:
        self._ids_by_key: dict[int, tuple[str, ...]] = {}
        self._indexed_sets = UploadedSets()

    def __len__(self) -> int:
        return len(self._ids_by_key)

    async def add_sets(self, uploaded_sets: UploadedSets, deadline: Deadline) -> None:
        changed_ids = uploaded_sets.get_changed_ids(self._indexed_sets)
        for set_ids in batched(changed_ids, SETS_PER_CHECKPOINT, strict=False):
            for gear in filter(None, map(uploaded_sets.get, set_ids)):
                if None in _get_serials(gear):
                    continue  # it matches no upload, and all such sets would share one key
                entry = (gear.id,)
                for key in _compute_keys(gear):
                    known_ids = self._ids_by_key.setdefault(key, entry)
                    if gear.id not in known_ids:
                        self._ids_by_key[key] = known_ids + entry
            await deadline.checkpoint()
        self._indexed_sets = uploaded_sets

    def find_similar_ids(self, gear: GearSet) -> set[str]:
        set_ids = {id_ for key in _compute_keys(gear) for id_ in self._ids_by_key.get(key, ())}
        return set_ids - {gear.id}


def skip_duplicates(
    planned_sets: Sequence[PlannedSet],
    find_similar: Callable[[GearSet], Iterable[SetRecord]],
    options: UploadPlanOptions,
) -> tuple[list[PlannedSet], set[str]]:
    """Replace by a skip each addition that repeats a set on the hub, or an earlier site's addition.

    Also returns the IDs of the hub's sets that must be fetched from the sites to decide that.
    """
    result = [planned for planned in planned_sets if not _is_addition(planned[1])]
    additions = [planned for planned in planned_sets if _is_addition(planned[1])]
    if not additions:
        return result, set()
    ranks = {name: rank for rank, name in enumerate(options.site_names)}
    additions.sort(key=lambda planned: ranks[planned[1].gear.site or ""])

    unread_ids: set[str] = set()
    planned_by_key: dict[int, list[tuple[SetRecord, GearSet]]] = defaultdict(list)
    for record, change in result:
        # The hub's copy may lack the serials and times that the site's copy has.
        if is_ledger_update(change) or (change.is_write and change.is_verified):
            for key in _compute_keys(change.gear):
                planned_by_key[key].append((record, change.gear))

    for record, change in additions:
        keys = _compute_keys(change.gear)
        others = [planned for key in keys for planned in planned_by_key.get(key, ())]
        is_undecided = False
        for other in find_similar(change.gear):
            if other.uploaded is not None:
                others.append((other, _predict_hub_copy(other, other.uploaded, options)))
                if other.uploaded.site is None and not other.is_read:
                    unread_ids.add(other.id)
                    is_undecided = True
        if is_undecided:  # a backlog's other writes go ahead of the fetch
            result.append((record, build_skip(Reason.SITE_UNAVAILABLE, change.gear)))
            continue

        for other, original in others:
            if _is_duplicate(record, change, other, original, options):
                skip = Change(ChangeType.SKIP, Reason.DUPLICATE_DEPLOYMENT, change.gear)
                result.append((record, replace(skip, desired=original)))
                break
        else:
            result.append((record, change))
            for key in keys:
                planned_by_key[key].append((record, change.gear))
    return result, unread_ids


def _is_addition(change: Change) -> bool:
    return change.is_write and change.reason in _ADDITION_REASONS


def _compute_keys(gear: GearSet) -> tuple[int, int]:
    serials = _get_serials(gear)
    return hash((serials, gear.deployed)), hash((serials, frozenset(gear.positions)))


def _get_serials(gear: GearSet) -> frozenset[str | None]:
    return frozenset([device.serial for device in gear.devices])


def _predict_hub_copy(record: SetRecord, uploaded: GearSet, options: UploadPlanOptions) -> GearSet:
    """Return what the hub will have after this plan's move or haul of the set."""
    change = plan_upload(record, options)
    if change and change.is_write and change.is_verified and not _is_addition(change):
        return change.gear
    return uploaded


def _is_duplicate(
    record: SetRecord,
    change: Change,
    other: SetRecord,
    original: GearSet,
    options: UploadPlanOptions,
) -> bool:
    """Return whether `change` would repeat `original`, which is the hub's copy of `other`."""
    gear = change.gear
    if _get_serials(gear) != _get_serials(original):
        return False
    has_same_deploy_time = gear.deployed == original.deployed
    if has_same_deploy_time and gear.is_live and original.is_live:
        return _get_live_sites(record).isdisjoint(_get_live_sites(other))
    if change.reason is Reason.REACTIVATED:
        return False

    # Weaker evidence counts only across sites: one site's two sets are two deployments. The earlier
    # runner may have recorded another deploy time on each site, and one site may miss a haul.
    has_same_positions = set(gear.positions) == set(original.positions)
    if not (has_same_deploy_time or (has_same_positions and gear.is_live == original.is_live)):
        return False
    original_sites = {*(copy.site for copy in other.copies), *other.unlisted_sites}
    if any(copy.site in (original.site, *original_sites) for copy in record.copies):
        return False
    if original_sites:
        return True
    if original.site is None:
        return bool(options.unresponsive_sites)
    if original.is_live:
        return original.site in options.unresponsive_sites
    return original.site in options.site_names


def _get_live_sites(record: SetRecord) -> set[str | None]:
    return {copy.site for copy in record.copies if copy.is_live}
