"""A run's result as a response, and as the activity log's Complete event.

These hold no position and no secret. Each class's name, and each `name=`, is part of the API.
"""

from collections.abc import Sequence
from copy import replace
from typing import Literal, get_args

from msgspec import UNSET, Struct, UnsetType, field
from msgspec.structs import asdict

from app.domain.issues import Issue
from app.domain.model import Change
from app.domain.reasons import UnverifiedReason
from app.domain.times import format_iso
from app.monitoring.formatting import format_approve_command
from app.reconcile.request import ActionRole
from app.reconcile.results import CheckResult, RunResult, TargetResult
from app.reports.audit import AuditReport, build_audit
from app.reports.distances import compute_move_metres

_MAX_FINDINGS = 500


class Skipped(Struct, frozen=True):
    """Why there was no run."""

    reason: str = field(name="skipped")


class Window(Struct, frozen=True):
    """The sync window. Gear last updated before `start` is not created."""

    start: str
    end: str


class ReportedStep(Struct, frozen=True, gc=False):
    """A change that was applied, would be applied in a dry run, or is blocked."""

    change_type: Literal["deploy", "move", "haul", "close"] = field(name="step")
    set_id: str
    serials: list[str]
    reason: str
    reason_code: str
    move_metres: float | UnsetType = field(name="metres", default=UNSET)
    unverified_reason: str | UnsetType = UNSET
    unverified_reason_code: str | UnsetType = UNSET


class ReportedProblem(Struct, frozen=True):
    """A skipped record or a warning. `where` is empty for an issue of the source."""

    name: str
    serials: list[str]
    reason: str
    reason_code: str
    target_names: list[str] = field(name="where")


class TargetSummary(Struct, frozen=True, kw_only=True):
    """The counts of one target in a run."""

    name: str
    deployed: int
    moved: int
    hauled: int
    closed: int
    unchanged: int
    outside_window_count: int = field(name="held_back")
    skipped_count: int = field(name="set_aside")
    blocked_count: int = field(name="held")
    orphaned_count: int = field(name="ghosts")
    pending_count: int = field(name="left")
    initial_live_count: int = field(name="live_before")
    is_interrupted: bool = field(name="interrupted")
    error: str | None
    skip_reason: str | None = field(name="passed_over")
    notes: list[str]


class TargetReport(TargetSummary, frozen=True, kw_only=True):
    """The counts and changes of one target in a run."""

    changes: list[ReportedStep] = field(name="steps")
    blocked_changes: list[ReportedStep] = field(name="held_steps")


class SyncSummary(Struct, frozen=True, kw_only=True):
    """The counts of a sync."""

    connection: str
    integration_id: str
    is_dry_run: bool = field(name="dry_run")
    window: Window | None
    observations_downloaded: int | UnsetType = UNSET
    sets_updated: int | UnsetType = UNSET
    destinations: Sequence[TargetSummary]
    upload: TargetSummary | None
    issue_count: int = field(name="problems")
    blocked_checksum: str | None
    error: str | None


class SyncReport(SyncSummary, frozen=True, kw_only=True):
    """A sync. In the response to a trigger, each list has at most 1,000 items."""

    destinations: Sequence[TargetReport]
    upload: TargetReport | None
    skipped_records: list[ReportedProblem] = field(name="set_aside")
    warnings: list[ReportedProblem]
    approve_command: str | None
    relayed: list[SyncReport] | UnsetType = UNSET

    @property
    def targets(self) -> list[TargetReport]:
        return [*self.destinations, self.upload] if self.upload else list(self.destinations)


class CheckReport(Struct, frozen=True):
    """One credential, URL or permission that was checked."""

    name: str
    is_ok: bool = field(name="ok")
    is_attempted: bool = field(name="attempted")
    error: str | None
    url: str | None
    note: str | None


class AuthReport(Struct, frozen=True):
    """A credential check. `valid_credentials` is null if no check failed, but one could not run."""

    valid_credentials: bool | None
    error: str | None
    checks: list[CheckReport]


type RunResponse = SyncReport | AuthReport | AuditReport | Skipped

RUN_RESPONSE_TYPES = get_args(RunResponse.__value__)


def build_run_response(result: RunResult, limit: int | None) -> RunResponse:
    """Return the response to a trigger of any action. `limit` caps each list of a sync."""
    if result.skip_reason:
        return Skipped(result.skip_reason)
    if result.role is ActionRole.AUTH:
        return build_auth_report(result)
    if result.role is ActionRole.AUDIT:
        return build_audit(result).build_report(_MAX_FINDINGS)
    return build_sync_report(result, limit)


def build_completion_summary(result: RunResult) -> SyncSummary | AuthReport:
    if result.role is ActionRole.AUTH:
        return build_auth_report(result)
    return _build_sync_summary(result)


def build_sync_report(result: RunResult, limit: int | None = None) -> SyncReport:
    """`limit` caps each list."""
    skipped_records = [issue for issue in result.issues if issue.is_skipped_record]
    warnings = [issue for issue in result.issues if not issue.is_skipped_record]
    relayed = [build_sync_report(relay, limit) for relay in result.relay_results]
    approve_command = None
    if result.blocked_checksum:
        approve_command = format_approve_command(
            result.request.connection_id, result.blocked_checksum
        )

    summary_fields = asdict(_build_sync_summary(result))
    summary_fields["destinations"] = [_build_target_report(site, limit) for site in result.sites]
    summary_fields["upload"] = result.upload and _build_target_report(result.upload, limit)
    return SyncReport(
        **summary_fields,
        skipped_records=list(map(build_issue_report, skipped_records[:limit])),
        warnings=list(map(build_issue_report, warnings[:limit])),
        approve_command=approve_command,
        relayed=relayed or UNSET,
    )


def build_auth_report(result: RunResult) -> AuthReport:
    checks = list(result.checks)
    if result.combined_error:
        checks.append(CheckResult("Connection", str(result.combined_error)))
    failures = [check for check in checks if check.error]

    valid_credentials: bool | None = not failures
    if failures and not any(check.is_attempted for check in failures):
        valid_credentials = None
    messages = dict.fromkeys(check.error for check in checks if check.error)
    reports = [
        CheckReport(
            check.name, not check.error, check.is_attempted, check.error, check.url, check.note
        )
        for check in checks
    ]
    return AuthReport(valid_credentials, " ".join(messages) or None, reports)


def build_issue_report(issue: Issue) -> ReportedProblem:
    return ReportedProblem(
        issue.name, list(issue.serials), issue.message, issue.code.value, list(issue.target_names)
    )


def _build_sync_summary(result: RunResult) -> SyncSummary:
    error = result.combined_error
    return SyncSummary(
        connection=result.connection_name,
        integration_id=result.request.connection_id,
        is_dry_run=result.request.is_dry_run,
        window=Window(*map(format_iso, result.window)) if result.window else None,
        observations_downloaded=result.totals.get("observations_downloaded", UNSET),
        sets_updated=result.totals.get("sets_updated", UNSET),
        destinations=list(map(_build_target_summary, result.sites)),
        upload=_build_target_summary(result.upload) if result.upload else None,
        issue_count=len(result.issues),
        blocked_checksum=result.blocked_checksum,
        error=str(error) if error else None,
    )


def _build_target_summary(target: TargetResult) -> TargetSummary:
    counts = target.counts
    return TargetSummary(
        name=target.name,
        deployed=counts["deployed"],
        moved=counts["moved"],
        hauled=counts["hauled"],
        closed=counts["closed"],
        unchanged=counts["unchanged"],
        outside_window_count=counts["held_back"],
        skipped_count=counts["set_aside"],
        blocked_count=target.blocked_set_count,
        orphaned_count=len(target.orphaned_sets),
        pending_count=target.pending_write_count,
        initial_live_count=target.initial_live_count,
        is_interrupted=target.is_interrupted,
        error=target.error_message,
        skip_reason=target.skip_reason,
        notes=list(target.notes),
    )


def _build_target_report(target: TargetResult, limit: int | None) -> TargetReport:
    return TargetReport(
        **asdict(_build_target_summary(target)),
        changes=list(map(_build_change_report, target.effective_changes[:limit])),
        blocked_changes=list(map(_build_blocked_change_report, target.blocked_changes[:limit])),
    )


def _build_change_report(change: Change) -> ReportedStep:
    return ReportedStep(
        change_type=change.change_type.value,  # type: ignore[arg-type]  # a write, never a skip
        set_id=change.gear.id,
        serials=list(change.serials),
        reason=change.reason_text,
        reason_code=change.reason.value,
        move_metres=compute_move_metres(change) or UNSET,
    )


def _build_blocked_change_report(change: Change) -> ReportedStep:
    reason = change.unverified_reason or UnverifiedReason.DEPENDENT
    return replace(
        _build_change_report(change),
        unverified_reason=reason.description,
        unverified_reason_code=reason.value,
    )
