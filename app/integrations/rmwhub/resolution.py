"""Resolves the hub's conflicting records into one desired state per set. Nothing here does I/O.

The hub can hold several copies of a set, and one trap in several sets. The newest copy is used. A
trap belongs to the set that was deployed last, which implies that the other sets were hauled.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from app.domain.model import GearSet
from app.domain.reasons import Reason
from app.storage.typed_store import compute_fingerprint


class InferredHaul(Struct, array_like=True, frozen=True):
    """The haul of a set that the hub shows as live. It is stored, to outlast its evidence."""

    version: str  # of the live record; an update withdraws the haul
    hauled: int
    successor: str | None  # the set that took one of its traps, or None if a newer copy is hauled
    trap: str | None = None
    is_dated: bool = False  # whether the hub itself gave the time
    copy_updated: int = 0  # the hauled copy's update time


class _TrapClaim(NamedTuple):
    """A set's claim on a trap; the greatest wins.

    Claims are ordered by the set's values, so that two sets cannot each supersede the other.
    """

    deployed: int
    is_live: bool
    updated: int
    set_id: str
    trap_deployed: int


def resolve_sets(
    live_sets: Mapping[str, GearSet],
    hauled_sets: Mapping[str, GearSet],
    previous_hauls: Mapping[str, InferredHaul],
    is_own_upload: Callable[[str], bool],
    now: int,
    get_current_deploy_time: Callable[[str], int | None] = lambda set_id: None,
) -> tuple[list[GearSet], dict[str, InferredHaul]]:
    """Return the desired state of each set, and the hauls that are inferred for `live_sets`."""
    desired_sets = dict(hauled_sets)
    inferred_hauls: dict[str, InferredHaul] = {}
    for gear in live_sets.values():
        hauled_copy = hauled_sets.get(gear.id)
        previous_haul = previous_hauls.get(gear.id)
        if hauled_copy and hauled_copy.updated >= gear.updated:
            if not hauled_copy.validation_error:
                inferred_hauls[gear.id] = InferredHaul(
                    version=_compute_version(gear),
                    hauled=hauled_copy.hauled or hauled_copy.updated,
                    successor=None,
                    is_dated=hauled_copy.has_reported_haul_time,
                    copy_updated=hauled_copy.updated,
                )
        elif is_own_upload(gear.display_id or gear.id):
            desired_sets[gear.id] = replace(gear, cause=Reason.OWN_UPLOAD, warning=None)
        elif previous_haul and previous_haul.version == _compute_version(gear):
            inferred_hauls[gear.id] = previous_haul
            desired_sets[gear.id] = _apply_inferred_haul(gear, previous_haul)
        else:
            desired_sets[gear.id] = gear

    superseded_sets = _find_superseded_sets(desired_sets, get_current_deploy_time, now)
    for set_id, (redeployed_at, successor_id, trap_id) in superseded_sets.items():
        gear = desired_sets[set_id]
        haul = InferredHaul(_compute_version(gear), redeployed_at - 1, successor_id, trap_id)
        inferred_hauls[set_id] = haul
        desired_sets[set_id] = _apply_inferred_haul(gear, haul)
    return list(desired_sets.values()), inferred_hauls


def is_contradicted(gear: GearSet, successors: list[GearSet]) -> bool:
    """Return whether no copy of the successor has a trap of `gear`, as after an ID is corrected."""
    if not successors or any(copy.validation_error for copy in successors):
        return False
    traps = {device.id for device in gear.devices}
    return not any(device.id in traps for copy in successors for device in copy.devices)


def is_possible_successor(hauled: GearSet, live: GearSet, now: int) -> bool:
    """Return whether `hauled`, which shares a trap with `live`, could have superseded it."""
    return live.deployed is None or live.deployed > now or (hauled.deployed or 0) >= live.deployed


def is_newer(gear: GearSet, other: GearSet) -> bool:
    return gear != other and _get_recency_key(gear) > _get_recency_key(other)


def _get_recency_key(gear: GearSet) -> tuple[int, bool, int, str]:
    """The content breaks ties, so that the result does not depend on record order."""
    return gear.updated, not gear.validation_error, gear.deployed or 0, _compute_version(gear)


def _compute_version(gear: GearSet) -> str:
    # An edit must not make a set that has no deploy time look newly deployed.
    updated = gear.updated if gear.deployed or gear.validation_error else None
    return compute_fingerprint(
        updated, [(device.id, device.position, device.deployed) for device in gear.devices]
    )


def _apply_inferred_haul(gear: GearSet, haul: InferredHaul) -> GearSet:
    return replace(
        gear,
        is_live=False,
        validation_error=None,
        warning=None,
        hauled=haul.hauled,
        has_reported_haul_time=haul.is_dated,
        lost_device=haul.trap,
        cause=Reason.SUPERSEDED if haul.successor else Reason.RETRIEVED,
    )


def _find_superseded_sets(
    desired_sets: Mapping[str, GearSet],
    get_current_deploy_time: Callable[[str], int | None],
    now: int,
) -> dict[str, tuple[int, str, str]]:
    """Return (redeploy time, successor ID, trap ID) for each live set that lost a trap."""
    claims_by_trap: dict[str, list[_TrapClaim]] = defaultdict(list)
    for gear in desired_sets.values():
        if gear.cause is Reason.OWN_UPLOAD:
            continue
        # An edit or a late haul report must not make a set with no deploy time the newest.
        deployed = gear.deployed or get_current_deploy_time(gear.id)
        if not deployed:
            deployed = gear.updated if gear.is_live else 0
        for trap in gear.devices:
            trap_deployed = trap.deployed or deployed
            claim = _TrapClaim(deployed, gear.is_live, gear.updated, gear.id, trap_deployed)
            claims_by_trap[trap.id].append(claim)

    superseded_sets: dict[str, tuple[int, str, str]] = {}
    for trap_id, claims in claims_by_trap.items():
        if len(claims) == 1:
            continue
        for claim, successor in _find_successors(sorted(claims), now):
            redeploy = successor.trap_deployed, successor.set_id, trap_id
            earliest_redeploy = superseded_sets.get(claim.set_id, redeploy)
            superseded_sets[claim.set_id] = min(redeploy, earliest_redeploy)
    return superseded_sets


def _find_successors(claims: list[_TrapClaim], now: int) -> Iterator[tuple[_TrapClaim, _TrapClaim]]:
    """Yield each live claim that is superseded, with its successor. `claims` must be sorted."""
    credible_claims = [claim for claim in claims if claim.deployed <= claim.updated]
    credible_deploys = [claim.deployed for claim in credible_claims]
    # Never decreases: a claim that is skipped for one claim is skipped for all greater claims.
    next_index = 0
    for index, claim in enumerate(claims):
        if not claim.is_live:
            continue
        candidates = claims[index + 1 : index + 2]
        if claim.deployed <= claim.updated:
            next_index = max(next_index, index + 1)
            while next_index < len(claims) and _is_later_by_clock_skew(
                claims[next_index], claim, now
            ):
                next_index += 1
            candidates = claims[next_index : next_index + 1]
        if claim.deployed > now:
            first_after = bisect_right(credible_deploys, claim.updated)
            candidates += credible_claims[first_after : first_after + 1]
        if candidates:
            yield claim, min(candidates)


def _is_later_by_clock_skew(claim: _TrapClaim, other: _TrapClaim, now: int) -> bool:
    """Return whether `claim` is hauled or future-dated, and last updated before `other` began."""
    return (not claim.is_live or claim.deployed > now) and claim.updated < other.deployed
