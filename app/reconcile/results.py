"""The results of a run, as frozen values. Reports, the status and alerts are views of these."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import replace
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property

from msgspec import Struct

from app.cache.listing import ListStatus
from app.domain.blocked_changes import BlockedChanges
from app.domain.issues import Issue, IssueCode, build_change_issue
from app.domain.model import Change, ChangeType, GearSet, SetsById
from app.domain.reasons import ORPHANED_SET_REASONS, SKIPPED_RECORD_REASONS, Reason
from app.domain.routing import Routing
from app.errors import RunAbortedError, SyncError
from app.reconcile.plan import Plan
from app.reconcile.request import ActionRole, RunRequest

DEFAULT_LONG_SOAK_DAYS = 30
_MAX_QUOTED_ERRORS = 3
_ISSUE_REASONS = (
    *SKIPPED_RECORD_REASONS,
    *ORPHANED_SET_REASONS,
    Reason.SUPERSEDED,
    Reason.UNROUTED,
)
_IN_SYNC_REASONS = (Reason.IN_SYNC, Reason.OTHER_MANUFACTURER, Reason.KEPT)


class WriteOutcome(Enum):
    ACCEPTED = auto()
    SKIPPED = auto()  # rejected because of its record, which is a warning
    REJECTED = auto()  # rejected for any other cause, which is an error
    UNCONFIRMED = auto()  # no response or HTTP 5xx, so it may have been applied
    NOT_SENT = auto()


class WriteResult(Struct, frozen=True):
    """One attempt to apply a change."""

    change: Change
    outcome: WriteOutcome
    written_at: int
    before: GearSet | None  # the set on the target
    after: GearSet | None
    rejection: str | None = None  # why it is SKIPPED or REJECTED
    error: SyncError | None = None

    @property
    def is_skipped_record(self) -> bool:
        return self.outcome is WriteOutcome.SKIPPED


@dataclass(frozen=True)
class TargetResult:
    """One target's part of a run."""

    name: str
    url: str = ""
    is_site: bool = True
    is_dry_run: bool = False
    exclusion_reason: str | None = None  # why it takes part in no run, as when it is disabled
    is_lease_unavailable: bool = False  # whether this scheduled run left it to the lease's holder
    has_snapshot: bool = False  # whether it was read and planned, so that the changes are complete
    is_interrupted: bool = False  # by a shutdown, which is neither an error nor a success
    has_source_failed: bool = False
    list_status: ListStatus | None = None
    source_list_status: ListStatus | None = None
    finished_at: int = 0
    initial_live_count: int = 0
    planned_changes: Sequence[Change] = ()  # the writes that it needed, without the blocked ones
    blocked_changes: Sequence[Change] = ()
    skips: Sequence[Change] = ()
    writes: Sequence[WriteResult] = ()
    warnings: Sequence[Issue] = ()
    notes: Sequence[str] = ()  # defaults that applied, such as which sites do not upload
    conflicts: Sequence[Issue] = ()
    errors: Sequence[SyncError] = ()  # its own and its source's
    current_sets: SetsById = field(default_factory=dict, repr=False)  # a read-only view of a cache

    @property
    def is_included(self) -> bool:
        return not self.skip_reason

    @property
    def skip_reason(self) -> str | None:
        if self.is_lease_unavailable:
            return "another run holds its lease"
        return self.exclusion_reason

    @property
    def changes(self) -> list[Change]:
        return [*self.planned_changes, *self.blocked_changes, *self.skips]

    @cached_property
    def applied_changes(self) -> list[Change]:
        return [write.change for write in self.writes if write.outcome is WriteOutcome.ACCEPTED]

    @property
    def effective_changes(self) -> Sequence[Change]:
        """What was applied, or in a dry run what would be."""
        return self.planned_changes if self.is_dry_run else self.applied_changes

    @property
    def orphaned_sets(self) -> list[Change]:
        return [skip for skip in self.skips if skip.reason in ORPHANED_SET_REASONS]

    @property
    def blocked_set_count(self) -> int:
        return len({change.gear.id for change in self.blocked_changes})

    @property
    def pending_write_count(self) -> int:
        """How many writes are left for the next run."""
        skipped_count = sum(write.is_skipped_record for write in self.writes)
        return max(0, len(self.planned_changes) - len(self.effective_changes) - skipped_count)

    @property
    def live_set_count(self) -> int:
        """The connection's live sets on the target, after the writes."""
        count = self.initial_live_count
        for change in self.applied_changes:
            if change.change_type is ChangeType.DEPLOY:
                count += 1
            elif change.change_type is ChangeType.HAUL and _is_currently_live(change):
                count -= 1
        return count

    @property
    def error_message(self) -> str | None:
        if not self.errors:
            return None
        message = summarize_errors(self.errors)
        if self.pending_write_count:
            message += f" Writes left for the next run: {self.pending_write_count}."
        return message

    @cached_property
    def counts(self) -> dict[str, int]:
        """The counts under the names that reports and stored records give them."""
        type_counts = Counter(change.change_type for change in self.effective_changes)
        out_of_sync_ids = {
            change.gear.id
            for change in self.changes
            if _is_currently_live(change) and change.reason not in _IN_SYNC_REASONS
        }
        return {
            "deployed": type_counts[ChangeType.DEPLOY],
            "moved": type_counts[ChangeType.MOVE],
            "hauled": type_counts[ChangeType.HAUL],
            "closed": type_counts[ChangeType.CLOSE],
            "unchanged": max(0, self.initial_live_count - len(out_of_sync_ids)),
            "held_back": sum(skip.reason is Reason.OUTSIDE_SYNC_WINDOW for skip in self.skips),
            "set_aside": sum(issue.is_skipped_record for issue in self.issues),
            "held": self.blocked_set_count,
            "ghosts": len(self.orphaned_sets),
            "left": self.pending_write_count,
        }

    @cached_property
    def issues(self) -> list[Issue]:
        """Its warnings, and its skipped, orphaned and superseded sets."""
        issues = list(self.warnings)
        for change in (*self.skips, *self.planned_changes):
            if change.reason in _ISSUE_REASONS:
                issues.append(build_change_issue(change, self.name))
        for write in self.writes:
            if write.is_skipped_record:
                issue = Issue(
                    IssueCode.WRITE_REJECTED,
                    write.change.gear.id,
                    {"detail": write.rejection or ""},
                    is_skipped_record=True,
                    target_names=(self.name,),
                    serials=tuple(write.change.serials),
                )
                issues.append(issue)
        return issues


def merge_passes(result: TargetResult, plans: Sequence[Plan]) -> TargetResult:
    """Add to `result` the complete plans of the loop's passes.

    The last plan has the final state. A warning of an earlier one stays, since the write that it
    explains has removed its cause.
    """
    if not plans:
        return result
    *earlier_plans, last_plan = plans

    warnings = list(last_plan.issues)
    reported = {(issue.name, issue.code) for issue in warnings}
    for plan in earlier_plans:
        for issue in plan.issues:
            if not issue.is_skipped_record and (issue.name, issue.code) not in reported:
                reported.add((issue.name, issue.code))
                warnings.append(issue)

    written_ids = {change.gear.id for change in result.applied_changes}
    written_ids -= {change.gear.id for change in last_plan.changes}
    return replace(
        result,
        has_snapshot=True,
        initial_live_count=plans[0].live_set_count,
        blocked_changes=last_plan.blocked,
        skips=[skip for skip in last_plan.skips if skip.gear.id not in written_ids],
        warnings=warnings,
        conflicts=last_plan.conflicts,
    )


@dataclass(frozen=True)
class CheckResult:
    """One credential, URL or permission that was checked."""

    name: str
    error: str | None = None
    url: str | None = None
    note: str | None = None  # such as whether the hub is the production one
    is_attempted: bool = True  # if not, `error` says why


@dataclass(frozen=True)
class RunResult:
    """One run of one connection."""

    request: RunRequest  # as resolved: the connection's real ID, and a dry run if a setting says so
    connection_name: str
    started_at: int = 0
    type: str = ""  # empty if the connection could not be read
    action_id: str = ""
    role: ActionRole | None = None
    manufacturer: str = ""
    source_name: str = ""
    long_soak_days: int = DEFAULT_LONG_SOAK_DAYS
    window: tuple[int, int] | None = None
    skip_reason: str | None = None  # why there was no run
    pause_reason: str | None = None  # in an audit, why scheduled runs skip the connection
    targets: Sequence[TargetResult] = ()
    blocked: BlockedChanges = field(default_factory=BlockedChanges)  # the latch, after the run
    routing: Routing = field(default_factory=Routing, repr=False)  # as applied
    errors: Sequence[SyncError] = ()  # those of no single target
    warnings: Sequence[Issue] = ()
    checks: Sequence[CheckResult] = ()  # of an auth action
    totals: Mapping[str, int] = field(default_factory=dict)
    rewritten_set_ids: Mapping[str, Sequence[str]] = field(default_factory=dict)  # by target
    upload_site_urls: Sequence[str] = ()  # of the sites that it uploads from
    relay_results: Sequence[RunResult] = ()
    iter_desired_sets: Callable[[], Iterable[GearSet]] = field(default=tuple, repr=False)

    @property
    def sites(self) -> list[TargetResult]:
        return [target for target in self.targets if target.is_site]

    @property
    def upload(self) -> TargetResult | None:
        return next((target for target in self.targets if not target.is_site), None)

    @property
    def all_errors(self) -> list[SyncError]:
        return [*self.errors, *(error for target in self.targets for error in target.errors)]

    @property
    def all_warnings(self) -> list[Issue]:
        return [*self.warnings, *(issue for target in self.targets for issue in target.warnings)]

    @property
    def blocked_checksum(self) -> str | None:
        return self.blocked.checksum

    @cached_property
    def issues(self) -> list[Issue]:
        """Each issue once, with all the targets that have it."""
        issues: dict[tuple[str, str], Issue] = {}
        target_issues = [issue for target in self.targets for issue in target.issues]
        for issue in (*self.warnings, *target_issues):
            key = issue.name, issue.message
            first = issues.get(key, issue)
            target_names = tuple(dict.fromkeys(first.target_names + issue.target_names))
            issues[key] = replace(first, target_names=target_names)
        return list(issues.values())

    @cached_property
    def combined_error(self) -> SyncError | None:
        """All errors as one. An error that several targets share is quoted once."""
        errors = self.all_errors
        if not errors:
            return None
        messages = [summarize_errors(self.errors)] if self.errors else []
        quoted = set(map(str, self.errors))
        for target in self.targets:
            message = target.error_message
            if message is None or quoted.issuperset(map(str, target.errors)):
                continue
            names_service = target.name in message or self.source_name in message
            messages.append(message if names_service else f"{target.name}: {message}")
            quoted.update(map(str, target.errors))
        return type(errors[0])(" ".join(messages))


@dataclass(frozen=True)
class SiteSets:
    """Sets of every manufacturer on one of a connection's sites."""

    connection_id: str
    destination: str
    manufacturer: str
    sets: SetsById
    error: str | None = None  # why the site could not be read, in which case `sets` is empty


def summarize_errors(errors: Sequence[SyncError]) -> str:
    """Quote the first few distinct errors."""
    # Every interrupted wait raises its own abort, and the longest one names what it waited for.
    aborts = [str(error) for error in errors if isinstance(error, RunAbortedError)]
    messages = [max(aborts, key=len)] if aborts else []
    messages += [str(error) for error in errors if not isinstance(error, RunAbortedError)]
    messages = list(dict.fromkeys(messages))

    summary = " ".join(messages[:_MAX_QUOTED_ERRORS])
    omitted_count = len(messages) - _MAX_QUOTED_ERRORS
    if omitted_count > 0:
        summary += f" There were {omitted_count} more errors."
    return summary


def _is_currently_live(change: Change) -> bool:
    return change.current is not None and change.current.is_live
