"""What a run found on one target, reduced to the size that a record stores."""

from collections.abc import Iterator
from dataclasses import dataclass

from app.cache.listing import ListMode
from app.domain.ids import parse_uuid
from app.domain.issues import Issue, build_change_issue
from app.domain.model import Change
from app.domain.reasons import SKIPPED_RECORD_REASONS, Reason
from app.monitoring.records import MAX_LISTED_SETS, SKIPPED_COUNT, NamedSet, Reading
from app.reconcile.results import RunResult, TargetResult


@dataclass(frozen=True)
class SkippedRecord:
    """A record that a run skipped. `set_id` is None if it could not be read as a set."""

    issue: Issue
    set_id: str | None
    may_be_live: bool


@dataclass(frozen=True)
class TargetRunSummary:
    """The counts and the first sets of a target that a run could read."""

    counts: dict[str, int]
    live_count: int
    list_summary: Reading | None
    orphaned_sets: list[NamedSet]
    skipped_sets: list[NamedSet]
    skipped_hauled_count: int


def may_be_live(change: Change) -> bool:
    """Return whether the target has the set as deployed, or the source may."""
    if change.gear.cause is Reason.UNKNOWN_STATUS:
        return True
    return change.gear.is_live or bool(change.current and change.current.is_live)


def iter_skipped_records(target: TargetResult) -> Iterator[SkippedRecord]:
    for change in target.skips:
        if change.reason in SKIPPED_RECORD_REASONS:
            issue = build_change_issue(change, target.name)
            yield SkippedRecord(issue, change.gear.id, may_be_live(change))
    for issue in target.issues:
        if issue.is_skipped_record and issue.code not in SKIPPED_RECORD_REASONS:
            yield _build_skipped_record(issue)
    for issue in target.warnings:
        if issue.is_skipped_record and issue.code in SKIPPED_RECORD_REASONS:
            yield _build_skipped_record(issue)


def summarize_targets(result: RunResult) -> dict[str, TargetRunSummary]:
    """Return the findings of each target that the run could read, by name."""
    return {
        target.name: _summarize_target(target) for target in result.targets if target.has_snapshot
    }


def _summarize_target(target: TargetResult) -> TargetRunSummary:
    skipped = sorted(iter_skipped_records(target), key=lambda record: not record.may_be_live)
    list_summary = None
    if status := target.list_status:
        list_summary = Reading(status.mode is ListMode.INCREMENTAL, status.description)
    return TargetRunSummary(
        counts=target.counts | {SKIPPED_COUNT: len(skipped)},
        live_count=target.live_set_count,
        list_summary=list_summary,
        orphaned_sets=list(map(_summarize_orphan, target.orphaned_sets[:MAX_LISTED_SETS])),
        skipped_sets=list(map(_summarize_skipped_record, skipped[:MAX_LISTED_SETS])),
        skipped_hauled_count=sum(not record.may_be_live for record in skipped),
    )


def _build_skipped_record(issue: Issue) -> SkippedRecord:
    set_id = issue.name if parse_uuid(issue.name) else None
    return SkippedRecord(issue, set_id, issue.values.get("is_deployed") is not False)


def _summarize_orphan(change: Change) -> NamedSet:
    return NamedSet(
        change.display_name,
        change.reason_text,
        change.gear.id,
        change.serials,
        reason_code=change.reason,
    )


def _summarize_skipped_record(record: SkippedRecord) -> NamedSet:
    issue = record.issue
    set_id = record.set_id if parse_uuid(record.set_id or "") else None
    return NamedSet(issue.name, issue.message, set_id, list(issue.serials), reason_code=issue.code)
