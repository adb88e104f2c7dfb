"""How a connection's settings and the result of a run change its record. All of it is pure."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache

from msgspec import Struct
from msgspec.structs import fields, replace

from app.domain.blocked_changes import BlockedChange, BlockedChanges
from app.domain.times import format_iso
from app.errors import (
    ChangesBlockedError,
    CredentialsRejectedError,
    InvalidRoutingError,
    NotConvergingError,
    SourceDataMissingError,
    SyncError,
)
from app.monitoring.findings import TargetRunSummary
from app.monitoring.records import (
    BLOCKED_COUNT,
    MAX_LISTED_SETS,
    ORPHANED_COUNT,
    SKIPPED_COUNT,
    Clearing,
    ConnectionRecord,
    Failure,
    HealthRecord,
    MissingSourceData,
    NamedSet,
    TargetRecord,
)
from app.reconcile.request import ActionRole, UploadRequest
from app.reconcile.results import RunResult, TargetResult, summarize_errors
from app.storage.typed_store import Timestamp

_MAX_MANUAL_HAULS = 50
_MAX_CLOCK_SKEW_SECONDS = 2

# A run with only these errors has succeeded: each has a condition of its own.
_DATA_ERRORS = (ChangesBlockedError, NotConvergingError, SourceDataMissingError)


@dataclass(frozen=True)
class ConnectionSettings:
    """What monitoring needs of a connection's saved configuration."""

    name: str
    type: str
    crontab: str | None
    is_idle: bool  # disabled, unconfigured, or with run_on_schedule off
    has_sites: bool
    is_dry_run: bool
    has_daily_sync: bool


@dataclass(frozen=True)
class RunAssessment:
    """A run's result, with the errors that monitoring has added, and what else it has derived."""

    result: RunResult
    findings: Mapping[str, TargetRunSummary] = field(default_factory=dict)  # by target name
    blocked: BlockedChanges | None = None  # None if the run does not show them
    is_source_data_checked: bool = False
    missing_source_data: MissingSourceData | None = None


def create_record(name: str, file_path: str, now: int) -> ConnectionRecord:
    return ConnectionRecord(name=name, file_path=file_path, monitored_since=now, last_triggered=now)


def apply_settings(
    record: ConnectionRecord, settings: ConnectionSettings, now: int, stale_after_seconds: int
) -> ConnectionRecord:
    has_had_site = record.has_had_site or bool(record.targets) or settings.has_sites
    is_paused = settings.is_idle or not has_had_site

    # A shadow service that shares the store alternates with the real one, and must not keep
    # restarting the count of its staleness.
    dry_run_seconds = now - (record.dry_run_since or record.awaiting_success_since or now)
    has_left_dry_runs = (
        record.is_dry_run and not settings.is_dry_run and dry_run_seconds >= stale_after_seconds / 2
    )
    if (record.is_paused and not is_paused) or has_left_dry_runs:
        record = _restart_monitoring(record, now)

    return replace(
        record,
        name=settings.name,
        type=settings.type,
        crontab=settings.crontab,
        is_paused=is_paused,
        is_dry_run=settings.is_dry_run,
        dry_run_since=(record.dry_run_since or now) if settings.is_dry_run else None,
        has_had_site=has_had_site,
        removed_at=None,
        parse_failure=None,
        daily_sync=replace(record.daily_sync, is_enabled=settings.has_daily_sync),
    )


def apply_parse_error(record: ConnectionRecord, error: SyncError, now: int) -> ConnectionRecord:
    if record.is_paused:  # it is no longer known to be paused
        record = _restart_monitoring(record, now)
    failure = _update_failure(record.parse_failure, [error], now)
    return replace(record, parse_failure=failure, removed_at=None)


def apply_run(record: ConnectionRecord, run: RunAssessment, now: int) -> ConnectionRecord:
    """Runs overlap, each with the targets whose lease it got, so `run` may predate `record`."""
    result = run.result
    if result.request.haul_set_ids:
        record = _apply_manual_hauls(record, result, now)
        return _apply_blocked_changes(record, run, now)

    is_relay = isinstance(result.request, UploadRequest)
    is_superseded = result.started_at < record.last_attempt_started_at <= now
    if not is_relay and not is_superseded:
        record = _update_connection(record, result, now)

    targets = dict(record.targets)
    for target in result.targets:
        if target.is_included and (target.name in targets or is_relay):
            previous = targets.get(target.name, TargetRecord())
            targets[target.name] = _update_target(previous, target, run, now)
    record = replace(record, targets=targets)

    if not is_relay and not result.request.is_dry_run:
        record = _update_daily_sync(record, result, now)
    if run.is_source_data_checked and not is_superseded:
        record = _update_missing_source_data(record, run)
    return _apply_blocked_changes(record, run, now)


def clamp_future_times[S: Struct](record: S, now: int) -> S:
    """Return `record` with each time that a wrong clock put in the future set to `now`."""
    changes: dict[str, object] = {}
    for name, is_time in _list_fields(type(record)):
        value = getattr(record, name)
        if is_time and value is not None and value > now + _MAX_CLOCK_SKEW_SECONDS:
            changes[name] = now
        elif isinstance(value, Struct):
            changes[name] = clamp_future_times(value, now)
    if isinstance(record, ConnectionRecord):
        changes["targets"] = {
            name: clamp_future_times(target, now) for name, target in record.targets.items()
        }
    return replace(record, **changes)


@cache
def _list_fields(record_type: type[Struct]) -> list[tuple[str, bool]]:
    """Return each field's name, and whether it is a time."""
    time_types = (Timestamp, Timestamp | None)
    return [
        (record_field.name, record_field.type in time_types) for record_field in fields(record_type)
    ]


def _restart_monitoring(record: ConnectionRecord, now: int) -> ConnectionRecord:
    return replace(
        record,
        is_paused=False,
        monitored_since=now,
        targets={
            name: replace(target, monitored_since=now) for name, target in record.targets.items()
        },
        daily_sync=replace(record.daily_sync, scheduled_since=None),
    )


def _update_connection(record: ConnectionRecord, result: RunResult, now: int) -> ConnectionRecord:
    if record.is_paused and result.request.is_scheduled_sync:  # it was not skipped
        record = _restart_monitoring(record, now)
    record = replace(record, last_triggered=now, removed_at=None)
    record = _update_target_names(record, result, now)

    if not any(target.is_included for target in result.targets) and not result.errors:
        return record
    if result.errors and not result.targets:
        targets = {
            name: _record_unread_target(target, result, now)
            for name, target in record.targets.items()
        }
        record = replace(record, targets=targets)

    error = result.combined_error
    record = _record_attempt(
        record,
        started_at=result.started_at,
        finished_at=now,
        errors=result.all_errors,
        message=str(error) if error else None,
        is_successful=_is_run_successful(result),
    )
    record = _record_credentials(record, result.errors, now, is_verified=bool(result.type))
    routing_errors = [
        routing_error
        for routing_error in result.all_errors
        if isinstance(routing_error, InvalidRoutingError)
    ]
    if routing_errors or result.targets:
        failure = _update_failure(record.routing_failure, routing_errors, now)
        record = replace(record, routing_failure=failure)
    return record


def _update_target_names(record: ConnectionRecord, result: RunResult, now: int) -> ConnectionRecord:
    """Add the targets that are new, and forget those that are removed or disabled."""
    if not result.targets:
        return record
    names = [target.name for target in result.targets if not target.exclusion_reason]
    if result.request.config_overrides:  # they may leave a target out of this one run
        names += record.targets
    # A connection's first targets inherit the time for which it has already had no success.
    monitored_since = now if record.targets else record.awaiting_success_since or now
    new_target = TargetRecord(monitored_since=monitored_since)

    live_counts = record.disabled_site_live_counts | {
        name: target.live_count or 0 for name, target in record.targets.items()
    }
    return replace(
        record,
        targets={name: record.targets.get(name, new_target) for name in names},
        disabled_site_live_counts={
            target.name: live_counts[target.name]
            for target in result.targets
            if target.exclusion_reason and live_counts.get(target.name)
        },
    )


def _record_unread_target(record: TargetRecord, result: RunResult, now: int) -> TargetRecord:
    """Record a run that failed before it knew its targets."""
    record = _record_attempt(
        record,
        started_at=result.started_at,
        finished_at=now,
        errors=list(result.errors),
        message=summarize_errors(result.errors),
        is_successful=False,
    )
    return replace(record, is_waiting_for_site=False)


def _update_target(
    record: TargetRecord, target: TargetResult, run: RunAssessment, now: int
) -> TargetRecord:
    result = run.result
    finished_at = target.finished_at or now
    recorded_at = record.last_attempt or 0
    is_older = (finished_at, result.started_at) < (recorded_at, record.last_attempt_started_at)
    if is_older and recorded_at <= now:  # unless the clock was set back
        return record

    shared_errors = result.errors if target.is_site else ()
    errors = [*target.errors, *shared_errors]
    record = _record_attempt(
        record,
        started_at=result.started_at,
        finished_at=finished_at,
        errors=errors,
        message=target.error_message or summarize_errors(shared_errors) or None,
        is_successful=_is_target_finished(target) and _has_only_data_errors(errors),
    )
    is_waiting_for_site = not target.is_site and target.has_source_failed
    own_errors = () if is_waiting_for_site else target.errors
    record = _record_credentials(record, own_errors, now, is_verified=target.has_snapshot)
    record = replace(record, is_waiting_for_site=is_waiting_for_site)

    findings = run.findings.get(target.name)
    if findings is None:
        kept_keys = (BLOCKED_COUNT, ORPHANED_COUNT, SKIPPED_COUNT)
        return replace(
            record, counts=target.counts | {key: record.get_count(key) for key in kept_keys}
        )
    if target.name in result.rewritten_set_ids:
        set_ids = list(result.rewritten_set_ids[target.name][:MAX_LISTED_SETS])
        since = (record.rewritten_since or now) if set_ids else None
        record = replace(record, rewritten_set_ids=set_ids, rewritten_since=since)
    return replace(
        record,
        counts=findings.counts | {BLOCKED_COUNT: record.get_count(BLOCKED_COUNT)},
        live_count=findings.live_count,
        list_summary=findings.list_summary,
        orphaned_sets=findings.orphaned_sets,
        skipped_sets=findings.skipped_sets,
        skipped_hauled_count=findings.skipped_hauled_count,
    )


def _record_attempt[H: HealthRecord](
    record: H,
    *,
    started_at: int,
    finished_at: int,
    errors: list[SyncError],
    message: str | None,
    is_successful: bool,
) -> H:
    return replace(
        record,
        last_attempt=finished_at,
        last_attempt_started_at=started_at,
        last_success=finished_at if is_successful else record.last_success,
        failing_since=(record.failing_since or finished_at) if errors else None,
        monitored_since=record.monitored_since or record.awaiting_success_since or finished_at,
        error=message,
        has_only_data_errors=bool(errors) and _has_only_data_errors(errors),
    )


def _record_credentials[H: HealthRecord](
    record: H, errors: Iterable[SyncError], now: int, is_verified: bool
) -> H:
    """A rejection lasts until the credentials are seen to work, whatever else fails meanwhile."""
    rejections = [error for error in errors if isinstance(error, CredentialsRejectedError)]
    if not rejections and not is_verified:
        return record
    failure = _update_failure(record.credentials_failure, rejections, now)
    return replace(record, has_rejected_credentials=bool(failure), credentials_failure=failure)


def _update_failure(
    previous: Failure | None, errors: Iterable[SyncError], now: int
) -> Failure | None:
    message = summarize_errors(list(errors))
    if not message:
        return None
    return Failure(previous.since if previous else now, message)


def _has_only_data_errors(errors: Iterable[SyncError]) -> bool:
    return all(isinstance(error, _DATA_ERRORS) for error in errors)


def _is_target_finished(target: TargetResult) -> bool:
    return target.has_snapshot and not target.is_dry_run and not target.is_interrupted


def _is_run_successful(result: RunResult) -> bool:
    included = [target for target in result.targets if target.is_included]
    is_finished = bool(included) and all(map(_is_target_finished, included))
    return is_finished and _has_only_data_errors(result.all_errors)


def _update_daily_sync(record: ConnectionRecord, result: RunResult, now: int) -> ConnectionRecord:
    daily_sync = record.daily_sync
    if result.request.is_scheduled and daily_sync.scheduled_since is None:
        daily_sync = replace(daily_sync, scheduled_since=result.started_at)
    if result.role is ActionRole.DAILY:
        if _is_run_successful(result):
            daily_sync = replace(daily_sync, last_success=now, error=None)
        elif result.combined_error:
            daily_sync = replace(daily_sync, error=str(result.combined_error))
    return replace(record, daily_sync=daily_sync)


def _update_missing_source_data(record: ConnectionRecord, run: RunAssessment) -> ConnectionRecord:
    previous, current = record.missing_source_data, run.missing_source_data
    if previous and current:
        current = replace(current, since=previous.since)
    elif previous:
        # Only a site that had the missing sets can show that they are back.
        site_names = set(previous.site_names) & record.targets.keys()
        if site_names and site_names.isdisjoint(run.findings):
            return record
    return replace(record, missing_source_data=current)


def _apply_blocked_changes(
    record: ConnectionRecord, run: RunAssessment, now: int
) -> ConnectionRecord:
    blocked = run.blocked
    if blocked is None:
        return record
    active_changes = blocked.changes
    targets = dict(record.targets)
    for name, target in record.targets.items():
        changes = [change for change in active_changes if change.target_name == name]
        if not changes and target.blocked_since is None and name not in run.findings:
            continue  # what 1.1.0 blocked is not latched until a run reads the target
        changes_by_set = {change.set_id: change for change in changes}
        listed_changes = list(changes_by_set.values())[:MAX_LISTED_SETS]
        reasons = (change.unverified_reason.description for change in changes)
        targets[name] = replace(
            target,
            counts=target.counts | {BLOCKED_COUNT: len(changes_by_set)},
            blocked_sets=list(map(_summarize_blocked_change, listed_changes)),
            blocked_since=(target.blocked_since or now) if changes else None,
            blocked_counts_by_type=dict(Counter(change.change_type.value for change in changes)),
            blocked_counts_by_reason=dict(Counter(reasons)),
        )
    return replace(record, targets=targets, blocked_checksum=blocked.checksum)


def _summarize_blocked_change(change: BlockedChange) -> NamedSet:
    return NamedSet(
        change.set_id,
        change.unverified_reason.description,
        change.set_id,
        list(change.serials),
        change.change_type,
        reason_code=change.unverified_reason,
    )


def _apply_manual_hauls(record: ConnectionRecord, result: RunResult, now: int) -> ConnectionRecord:
    """An operator's haul says nothing about the other sets, so it is no successful run."""
    manual_hauls, targets = list(record.manual_hauls), dict(record.targets)
    for target in result.targets:
        written_ids = {change.gear.id for change in target.applied_changes}
        hauled_ids = written_ids & result.request.haul_set_ids
        manual_hauls += [Clearing(key, target.name, format_iso(now)) for key in sorted(hauled_ids)]
        if target.name in targets:
            targets[target.name] = _remove_sets(targets[target.name], hauled_ids)
    return replace(record, manual_hauls=manual_hauls[-_MAX_MANUAL_HAULS:], targets=targets)


def _remove_sets(record: TargetRecord, set_ids: set[str]) -> TargetRecord:
    """The next run corrects the counts for any sets that were too many to be listed."""
    orphaned_sets = [summary for summary in record.orphaned_sets if summary.set_id not in set_ids]
    skipped_sets = [summary for summary in record.skipped_sets if summary.set_id not in set_ids]
    hauled_orphan_count = len(record.orphaned_sets) - len(orphaned_sets)
    hauled_skipped_count = len(record.skipped_sets) - len(skipped_sets)
    counts: dict[str, int] = {
        ORPHANED_COUNT: record.get_count(ORPHANED_COUNT) - hauled_orphan_count,
        SKIPPED_COUNT: record.get_count(SKIPPED_COUNT) - hauled_skipped_count,
    }
    return replace(
        record,
        orphaned_sets=orphaned_sets,
        skipped_sets=skipped_sets,
        counts=record.counts | counts,
        live_count=record.live_count and max(0, record.live_count - len(set_ids)),
    )
