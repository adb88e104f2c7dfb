"""Devices that pass from one set to another.

A site allows a device in only one live set, and enforces that by hauling the whole of the older
set. So a set may take a device only after the set that holds it has released it.
"""

from collections import defaultdict
from enum import IntEnum, auto
from typing import NamedTuple

from msgspec.structs import replace

from app.domain.change_builders import build_close, build_inferred_haul
from app.domain.ids import is_same_manufacturer
from app.domain.model import Change, ChangeType, Device, GearSet, SetsById, build_skip, get_mfr_key
from app.domain.reasons import Reason

type _ClaimsBySetId = dict[str, list[_DeviceClaim]]
type _ChangesBySetId = dict[str, list[Change]]


class _DeviceClaim(NamedTuple):
    """A device of a desired set that is live in another set on the site."""

    desired_device: Device
    current_set: GearSet
    current_device: Device
    is_shared: bool  # the site already has it in both sets


class _Phase(IntEnum):
    """A set gains its new devices before it releases any, so that it is never left empty."""

    HAUL = auto()
    DEPLOY_OR_MOVE = auto()
    RELEASE = auto()
    CLAIM = auto()
    OTHER = auto()


def resolve_device_transfers(
    changes: list[Change], current_sets: SetsById, now: int
) -> list[Change]:
    """Release claimed devices, skip impossible claims, and return the changes in order."""
    claims = _find_device_claims(changes, current_sets)
    changes_by_set_id: _ChangesBySetId = defaultdict(list)
    for change in changes:
        changes_by_set_id[change.gear.id].append(change)

    # Two rounds, because a skipped set no longer releases the devices that it would have.
    for _ in range(2 if claims else 0):
        for set_id, reason in _find_claim_conflicts(claims, changes_by_set_id).items():
            change = changes_by_set_id[set_id][0]
            if change.is_write:
                changes_by_set_id[set_id] = [build_skip(reason, change.gear, change.current)]
            del claims[set_id]

    claims_by_holder_id: _ClaimsBySetId = defaultdict(list)
    for set_id, set_claims in claims.items():
        set_changes = changes_by_set_id[set_id]
        set_changes[0] = _apply_site_device_ids(set_changes[0], set_claims)
        for claim in set_claims:
            claims_by_holder_id[claim.current_set.id].append(claim)
    for set_id, holder_claims in claims_by_holder_id.items():
        changes_by_set_id[set_id] = _release_devices(changes_by_set_id[set_id], holder_claims, now)

    resolved = [change for set_changes in changes_by_set_id.values() for change in set_changes]
    return sorted(resolved, key=lambda change: _get_phase(change, change.gear.id in claims))


def _find_device_claims(changes: list[Change], current_sets: SetsById) -> _ClaimsBySetId:
    """A set that is routed to other sites still takes its devices from the sets on this one."""
    claimants = [
        change
        for change in changes
        if change.is_deploy_or_move or change.reason is Reason.ROUTED_OUT
    ]
    if not claimants:
        return {}

    holders = _index_live_devices(current_sets, claimants[0].gear.manufacturer)
    claims: _ClaimsBySetId = {}
    for change in claimants:
        own_device_ids = set()
        if change.current and change.current.is_live:
            own_device_ids = {device.id for device in change.current.devices}
        for device in change.gear.devices:
            device_holders = holders.get(device.id, {}) | holders.get(get_mfr_key(device), {})
            device_holders.pop(change.gear.id, None)
            for holder_id, current_device in device_holders.items():
                is_shared = device.id in own_device_ids
                claim = _DeviceClaim(device, current_sets[holder_id], current_device, is_shared)
                claims.setdefault(change.gear.id, []).append(claim)
    return claims


def _index_live_devices(current_sets: SetsById, manufacturer: str) -> dict[str, dict[str, Device]]:
    """Map each device ID and manufacturer's device ID to its live copies, by set ID."""
    holders: dict[str, dict[str, Device]] = defaultdict(dict)
    for gear in current_sets.values():
        if not gear.is_live:
            continue
        for device in gear.devices:
            holders[device.id][gear.id] = device
            # A site also finds a device by mfr_device_id, and then ignores the posted device_id.
            if is_same_manufacturer(gear.manufacturer, manufacturer):
                holders[get_mfr_key(device)][gear.id] = device
    return holders


def _find_claim_conflicts(
    claims: _ClaimsBySetId, changes_by_set_id: _ChangesBySetId
) -> dict[str, Reason]:
    """Return why each set that cannot have all of its devices is skipped."""
    released_devices = {
        (change.gear.id, device.id)
        for set_changes in changes_by_set_id.values()
        for change in set_changes
        if change.change_type in (ChangeType.HAUL, ChangeType.CLOSE)
        for device in change.gear.devices
    }
    conflicts = {}
    for set_id, set_claims in claims.items():
        manufacturer = changes_by_set_id[set_id][0].gear.manufacturer
        for desired_device, holder, current_device, is_shared in set_claims:
            is_later = (desired_device.deployed or 0) > (current_device.deployed or 0)
            is_released = (holder.id, current_device.id) in released_devices
            if not is_same_manufacturer(holder.manufacturer, manufacturer):
                conflicts[set_id] = Reason.DEVICE_OF_OTHER_MANUFACTURER
            elif not (is_later or is_shared or is_released):
                conflicts.setdefault(set_id, Reason.DEVICE_IN_NEWER_SET)
    return conflicts


def _apply_site_device_ids(change: Change, claims: list[_DeviceClaim]) -> Change:
    site_ids = {
        claim.desired_device.id: claim.current_device.id for claim in claims if not claim.is_shared
    }
    devices = tuple(
        replace(device, id=site_ids.get(device.id, device.id)) for device in change.gear.devices
    )
    return replace(change, gear=replace(change.gear, devices=devices))


def _release_devices(changes: list[Change], claims: list[_DeviceClaim], now: int) -> list[Change]:
    """Return one holder's `changes`, amended to release the devices of `claims` first."""
    if any(change.change_type is ChangeType.HAUL for change in changes):
        return changes
    holder = claims[0].current_set
    claimed_devices = {}
    for claim in claims:
        release_time = (claim.desired_device.deployed or now) - 1
        device = claim.current_device
        claimed_devices[device.id] = replace(device, updated=release_time)

    if any(change.reason is Reason.MISSING_AT_SOURCE for change in changes):
        haul_time = min(device.updated or now for device in claimed_devices.values())
        return [build_inferred_haul(holder, haul_time, Reason.SUPERSEDED, now)]

    amended = [build_close(holder, list(claimed_devices.values()), Reason.DEVICE_TRANSFERRED, now)]
    for change in changes:
        if change.change_type is not ChangeType.CLOSE:
            amended.append(change)
            continue
        unclaimed = tuple(
            device for device in change.gear.devices if device.id not in claimed_devices
        )
        if unclaimed:
            amended.append(replace(change, gear=replace(change.gear, devices=unclaimed)))
    return amended


def _get_phase(change: Change, is_claimant: bool) -> _Phase:
    if change.change_type is ChangeType.HAUL:
        return _Phase.HAUL
    if change.is_deploy_or_move:
        return _Phase.CLAIM if is_claimant else _Phase.DEPLOY_OR_MOVE
    if change.reason is Reason.DEVICE_TRANSFERRED:
        return _Phase.RELEASE
    return _Phase.OTHER
