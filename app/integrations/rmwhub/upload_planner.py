"""Comparing the sites' copies of one set with the hub's. Nothing here does I/O."""

from collections.abc import Container, Sequence
from copy import replace
from dataclasses import dataclass, field

from msgspec import Struct

from app.domain.exclusions import ExclusionList
from app.domain.model import Change, ChangeType, GearSet, build_skip
from app.domain.positions import is_same_position
from app.domain.reasons import Reason, UnverifiedReason
from app.integrations.rmwhub.upload_mapping import build_desired_hub_set, get_haul_time

_OPERATOR_SITE_NAME = "(an operator)"


class SetRecord(Struct, frozen=True, gc=False):
    """All that a run knows of one set ID."""

    id: str
    copies: tuple[GearSet, ...]  # of the sites that responded, in the connection's order
    uploaded: GearSet | None  # the hub's copy
    is_unconfirmed: bool = False
    is_read: bool = True  # on every site that responded, in this run
    unlisted_sites: tuple[str, ...] = ()  # that have it hauled, and returned 403 for its ID
    is_stale: bool = False  # whether another replica uploaded it after its copies were listed
    is_claimed_by_peer: bool = False  # whether another connection with the API key uploads it


@dataclass(frozen=True)
class UploadPlanOptions:
    """What a plan depends on besides the gear."""

    now: int
    window_start: int
    site_names: Sequence[str]  # of the uploading sites, in the connection's order
    unresponsive_sites: frozenset[str] = frozenset()
    haul_set_ids: Container[str] = ()
    exclusions: ExclusionList = field(default_factory=ExclusionList)


def plan_upload(record: SetRecord, options: UploadPlanOptions) -> Change | None:
    """Return None for a set that no site has and that is not live on the hub."""
    uploaded = record.uploaded
    valid_copies = [copy for copy in record.copies if not copy.validation_error]
    gear = _select_latest_copy(valid_copies) if valid_copies else None

    is_missing = not record.copies and uploaded is not None and uploaded.is_live
    if is_missing and uploaded and record.is_claimed_by_peer:
        return build_skip(Reason.OTHER_CONNECTION, uploaded, uploaded)
    known_set = gear or uploaded
    if known_set and options.exclusions.matches_upload(known_set):
        return _plan_excluded_set(known_set, record, options)
    if gear:
        return _plan_site_set(gear, record, options)
    if record.copies:
        return build_skip(Reason.INVALID_RECORD, record.copies[0], uploaded)
    if uploaded is None or not uploaded.is_live:
        return None
    if options.unresponsive_sites:
        return build_skip(Reason.SITE_UNAVAILABLE, uploaded, uploaded)
    if record.id in options.haul_set_ids:
        return build_withdrawal(uploaded, Reason.MANUAL_HAUL, options.now)
    return build_skip(Reason.MISSING_ON_SITES, uploaded, uploaded)


def build_withdrawal(uploaded: GearSet, reason: Reason, now: int) -> Change:
    """The hub has no delete, so the set is sent as retrieved now, at the hub's positions."""
    devices = tuple(replace(device, updated=now) for device in uploaded.devices)
    hauled = replace(
        uploaded, is_live=False, updated=now, devices=devices, site=_OPERATOR_SITE_NAME
    )
    return Change(ChangeType.HAUL, reason, hauled, uploaded)


def is_ledger_update(change: Change) -> bool:
    """Return whether `change` is a set in sync whose ledger entry is to take the site's copy."""
    return change.reason in (Reason.IN_SYNC, Reason.NOT_DEPLOYED) and change.desired is not None


def describe_site_conflict(copies: Sequence[GearSet]) -> str | None:
    """Return how the sites' copies of a set differ, if they do."""
    live_copies = [copy for copy in copies if copy.is_live and not copy.validation_error]
    if not live_copies:
        return None
    first = live_copies[0]
    for copy in copies:
        if not copy.is_live:
            return f"it is live on {first.site}, and hauled on {copy.site}"
    for copy in live_copies[1:]:
        if sorted(copy.positions) != sorted(first.positions):
            return f"{first.site} and {copy.site} have it at different positions"
    return None


def _plan_site_set(gear: GearSet, record: SetRecord, options: UploadPlanOptions) -> Change:
    uploaded = record.uploaded
    is_new = uploaded is None and not record.is_unconfirmed
    if is_new and _get_last_change_time(gear) < options.window_start:
        return build_skip(Reason.OUTSIDE_SYNC_WINDOW if gear.is_live else Reason.NOT_DEPLOYED, gear)
    desired = build_desired_hub_set(gear, uploaded)
    if not desired.devices:
        reason = Reason.NO_POSITION if gear.is_live else Reason.NOT_DEPLOYED
        return build_skip(reason, gear, uploaded)
    if uploaded is None:
        if gear.is_live:
            return Change(ChangeType.DEPLOY, Reason.NEW, desired)
        return Change(ChangeType.HAUL, Reason.HISTORY, desired)

    unavailable_sites: set[str | None] = set(options.unresponsive_sites)
    unavailable_sites.update(copy.site for copy in record.copies if copy.validation_error)
    is_in_sync = _is_in_sync(desired, uploaded)
    if is_in_sync and not record.is_unconfirmed:
        reason = Reason.IN_SYNC if gear.is_live else Reason.NOT_DEPLOYED
        has_new_site = uploaded.site != gear.site and uploaded.site not in unavailable_sites
        return Change(ChangeType.SKIP, reason, desired, uploaded, desired if has_new_site else None)

    # The copy may be behind the one on the site that the set was last taken from.
    is_origin_unavailable = uploaded.site in unavailable_sites or (
        uploaded.site is None and bool(unavailable_sites)
    )
    if is_origin_unavailable and gear.updated <= uploaded.updated:
        return build_skip(Reason.SITE_UNAVAILABLE, gear, uploaded)
    if not gear.is_live:
        reason = Reason.RETRIEVED if uploaded.is_live else Reason.HUB_DIFFERS
        return Change(ChangeType.HAUL, reason, desired, uploaded)
    if record.is_stale and not is_in_sync:
        return build_skip(Reason.UPLOADED_BY_REPLICA, gear, uploaded)
    if not uploaded.is_live:
        return Change(ChangeType.DEPLOY, Reason.REACTIVATED, desired, uploaded)
    reason = Reason.UNCONFIRMED if is_in_sync else Reason.HUB_DIFFERS
    return Change(ChangeType.MOVE, reason, desired, uploaded)


def _plan_excluded_set(gear: GearSet, record: SetRecord, options: UploadPlanOptions) -> Change:
    uploaded = record.uploaded
    if uploaded is None or not (uploaded.is_live or record.is_unconfirmed):
        return build_skip(Reason.EXCLUDED_FROM_UPLOAD, gear, uploaded)
    withdrawal = build_withdrawal(uploaded, Reason.EXCLUDED_FROM_UPLOAD, options.now)
    if not gear.is_live:  # its site confirms that it is out of the water
        return withdrawal
    return replace(withdrawal, unverified_reason=UnverifiedReason.EXCLUDED)


def _select_latest_copy(copies: Sequence[GearSet]) -> GearSet:
    """The latest event wins; then the live copy, the one updated last, and the first."""
    if len(copies) == 1:
        return copies[0]

    def get_precedence(copy: GearSet) -> tuple[int, bool, int]:
        event_time = copy.deployed if copy.is_live else get_haul_time(copy)
        return event_time or 0, copy.is_live, copy.updated

    return max(copies, key=get_precedence)


def _get_last_change_time(gear: GearSet) -> int:
    if not gear.is_live:
        return gear.latest_time
    # A site keeps the last posted time of a set, even when its devices move.
    return max([gear.latest_time, *(device.updated or 0 for device in gear.devices)])


def _is_in_sync(desired: GearSet, uploaded: GearSet) -> bool:
    if desired.is_live != uploaded.is_live or len(desired.devices) != len(uploaded.devices):
        return False
    # The times of a set that was imported from the hub need not match a site's.
    compares_times = desired.is_live and uploaded.site is not None
    traps = {trap.id: trap for trap in uploaded.devices}
    for device in desired.devices:
        trap = traps.get(device.id)
        if trap is None or not is_same_position(device.position, trap.position):
            return False
        if compares_times and device.deployed != trap.deployed:
            return False
    return True
