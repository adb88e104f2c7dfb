"""Planning one batch of the upload. Nothing here does I/O or mutates its arguments."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from app.domain.issues import Issue, IssueCode
from app.domain.model import Change, ChangeType, GearSet, build_skip, get_serials
from app.domain.reasons import STABLE_REASONS, Reason
from app.integrations.rmwhub.upload_duplicates import PlannedSet, skip_duplicates
from app.integrations.rmwhub.upload_planner import (
    SetRecord,
    UploadPlanOptions,
    build_withdrawal,
    describe_site_conflict,
    is_ledger_update,
    plan_upload,
)
from app.reconcile.plan import Plan
from app.reconcile.queries import ConfirmWrites, FetchHistory, FetchSets, Query, RelistSets

_MAX_BLOCKING_LOOKUPS = 64  # more sets than this are looked up after the plan's writes


@dataclass(frozen=True)
class UploadSnapshot:
    """Sets to plan. Additions that may be the same deployment are in the same snapshot."""

    records: Sequence[SetRecord]
    options: UploadPlanOptions
    find_similar: Callable[[GearSet], Iterable[SetRecord]]  # among the hub's sets
    is_lookup_due: Callable[[str], bool]
    can_search_history: Callable[[str], bool]  # false once every site that could tell has failed
    can_relist: Callable[[str], bool]  # whether a site's full list may refresh a stale row
    can_confirm_write: Callable[[str], bool]  # whether search_own may show an unconfirmed set
    is_enabled: bool = True
    includes_stable_skips: bool = False
    includes_conflicts: bool = False


def build_upload_plan(snapshot: UploadSnapshot) -> Plan:
    options = snapshot.options
    planned_sets: list[PlannedSet] = []
    absent_records = []  # unconfirmed, and with nothing to send
    for record in snapshot.records:
        change = plan_upload(record, options)
        if record.is_unconfirmed and (change is None or _is_excluded_skip(change)):
            absent_records.append(record)
        if change and _is_reported(change, snapshot):
            planned_sets.append((record, change))
    planned_sets, unread_ids = skip_duplicates(planned_sets, snapshot.find_similar, options)

    # A cache may be behind another replica's uploads, and a site may have a haul that it did not
    # list. So each site is asked for a set before it is sent or reported as orphaned.
    lookup_records = [record for record in absent_records if not record.copies]
    if snapshot.includes_conflicts:  # a site that does not list a live set may have it hauled
        lookup_records += filter(_has_live_copy, snapshot.records)
    for record, change in planned_sets:
        if change.is_write:
            if not record.is_read:
                unread_ids.add(record.id)
        elif _needs_lookup(record, change, options) and snapshot.is_lookup_due(record.id):
            lookup_records.append(record)
    lookup_ids = {record.id for record in lookup_records if not record.is_read}

    history_ids = {record.id for record in lookup_records if record.unlisted_sites}
    history_ids.update(
        record.id
        for record, change in planned_sets
        if record.unlisted_sites and _depends_on_sites(change)
    )
    if len(lookup_ids) > _MAX_BLOCKING_LOOKUPS:
        history_ids |= lookup_ids
    else:
        unread_ids |= lookup_ids

    changes = []
    for record, change in planned_sets:
        if record.id in history_ids:
            change = build_skip(Reason.SITE_UNAVAILABLE, change.gear, change.current)
        elif not snapshot.is_enabled:
            change = _apply_disabled_upload(change, options)
        changes.append(change)

    uncertain_ids = [
        record.id
        for record in absent_records
        if record.id not in history_ids and snapshot.can_confirm_write(record.id)
    ]
    stale_ids = [
        change.gear.id for change in changes if change.reason is Reason.UPLOADED_BY_REPLICA
    ]
    queries: set[Query] = set()
    if unread_ids:
        queries.add(FetchSets(frozenset(unread_ids)))
    if searchable_ids := frozenset(filter(snapshot.can_search_history, history_ids)):
        queries.add(FetchHistory(searchable_ids))
    if relist_ids := frozenset(filter(snapshot.can_relist, stale_ids)):
        queries.add(RelistSets(relist_ids))
    if uncertain_ids:
        queries.add(ConfirmWrites())

    return Plan(
        changes=[change for change in changes if change.is_write],
        skips=[change for change in changes if not change.is_write],
        conflicts=_find_conflicts(snapshot.records) if snapshot.includes_conflicts else (),
        queries=frozenset(queries),
        volatile_keys=[*history_ids, *uncertain_ids],
    )


def _is_reported(change: Change, snapshot: UploadSnapshot) -> bool:
    if not snapshot.is_enabled:
        return change.current is not None and change.current.is_live
    if change.is_write or change.reason not in STABLE_REASONS or snapshot.includes_stable_skips:
        return True
    updates_ledger = is_ledger_update(change) or change.reason is Reason.OTHER_CONNECTION
    return updates_ledger or change.gear.id in snapshot.options.haul_set_ids


def _has_live_copy(record: SetRecord) -> bool:
    return any(copy.is_live for copy in record.copies)


def _is_excluded_skip(change: Change) -> bool:
    return change.reason is Reason.EXCLUDED_FROM_UPLOAD and not change.is_write


def _depends_on_sites(change: Change) -> bool:
    return change.is_write and change.reason is not Reason.EXCLUDED_FROM_UPLOAD


def _needs_lookup(record: SetRecord, skip: Change, options: UploadPlanOptions) -> bool:
    """Return whether a site that responded may have a haul that would decide `skip`."""
    last_site = record.uploaded.site if record.uploaded else None
    if skip.reason is Reason.SITE_UNAVAILABLE:
        return record.is_unconfirmed or last_site not in options.unresponsive_sites
    if skip.reason is Reason.OTHER_CONNECTION:
        return last_site is not None
    return skip.reason is Reason.MISSING_ON_SITES


def _apply_disabled_upload(change: Change, options: UploadPlanOptions) -> Change:
    """With `upload` false, a live upload is only reported, unless an operator hauls it."""
    uploaded = change.current
    if uploaded is None:
        return change
    is_haul = change.change_type is ChangeType.HAUL
    is_live_on_site = change.is_deploy_or_move or change.reason is Reason.IN_SYNC
    if uploaded.id in options.haul_set_ids:
        if is_live_on_site:
            return build_withdrawal(uploaded, Reason.MANUAL_HAUL, options.now)
        return change
    if is_haul:
        return build_skip(Reason.HAUL_NOT_UPLOADED, uploaded, uploaded)
    if is_live_on_site:
        return build_skip(Reason.UPLOAD_DISABLED, uploaded, uploaded)
    return change


def _find_conflicts(records: Sequence[SetRecord]) -> list[Issue]:
    conflicts = []
    for record in records:
        if len(record.copies) > 1 and (detail := describe_site_conflict(record.copies)):
            conflict = Issue(
                IssueCode.SITE_CONFLICT,
                record.id,
                {"detail": detail},
                target_names=tuple(copy.site or "" for copy in record.copies),
                serials=tuple(get_serials(record.copies[0])),
            )
            conflicts.append(conflict)
    return conflicts
