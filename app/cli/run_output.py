"""Text output of a sync's report, for `sync`, `approve`, `haul` and the demo."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from app.cli.output import format_set_label, print_omitted_count, print_table, print_text
from app.cli.session import CliSession
from app.monitoring.formatting import format_command, format_set_count
from app.reports.distances import format_distance
from app.reports.run_report import ReportedProblem, ReportedStep, SyncReport, TargetReport

_COUNT_HEADINGS = ("Deployed", "Moved", "Hauled", "Closed", "In sync", "Outside window", "Skipped")
_MAX_PRINTED_ISSUES = 50


def print_sync_report(session: CliSession, report: SyncReport) -> None:
    if report.is_dry_run:
        print_text(f"{report.connection} (dry run: nothing was written)", "bold")
        _print_changes((target.name, target.changes) for target in report.targets)
    else:
        print_text(report.connection, "bold")
    print_counts(report)
    print_issues("Skipped records", report.skipped_records)
    print_issues("Warnings", report.warnings)
    _print_blocked_changes(session, report)

    for target in report.targets:
        if target.skip_reason:
            print_text(f"{target.name} was skipped: {target.skip_reason}.")
        for note in target.notes:
            print_text(note)
    for relay in report.relayed or ():
        if relay.error:
            message = f"The relay to {relay.connection} failed: {relay.error}"
            print_text(message, "yellow", stderr=True)


def print_counts(report: SyncReport) -> None:
    """Print a row for each target, and for each upload that the run relayed."""
    rows = [
        (target.name, _list_counts(target)) for target in report.targets if not target.skip_reason
    ]
    for relay in report.relayed or ():
        if relay.upload:
            rows.append((f"{relay.upload.name} (relay)", _list_counts(relay.upload)))
    if rows:
        print_table(["Destination", *_COUNT_HEADINGS], rows)
        print_text()


def print_issues(heading: str, issues: Sequence[ReportedProblem]) -> None:
    if not issues:
        return
    print_text(f"{heading}: {len(issues):,}", "yellow")
    for issue in issues[:_MAX_PRINTED_ISSUES]:
        prefix = f"{', '.join(issue.target_names)}: " if issue.target_names else ""
        print_text(format_set_label(issue.name, issue.serials), indent=2)
        print_text(prefix + issue.reason, indent=4)
    print_omitted_count(len(issues), _MAX_PRINTED_ISSUES)
    print_text()


def _list_counts(target: TargetReport) -> list[int]:
    return [
        target.deployed,
        target.moved,
        target.hauled,
        target.closed,
        target.unchanged,
        target.outside_window_count,
        target.skipped_count,
    ]


def _print_changes(changes_by_target: Iterable[tuple[str, list[ReportedStep]]]) -> None:
    """A change that several targets share is printed once."""
    target_names: dict[tuple[str, str], list[str]] = defaultdict(list)
    for target_name, changes in changes_by_target:
        for change in changes:
            heading = f"{change.change_type:6} {format_set_label(change.set_id, change.serials)}"
            target_names[heading, _format_reason(change)].append(target_name)
    for (heading, reason), names in target_names.items():
        print_text(heading, indent=2)
        print_text(f"{', '.join(names)}: {reason}", indent=9)
    if target_names:
        print_text()


def _format_reason(change: ReportedStep) -> str:
    reason = change.reason
    if change.move_metres:
        reason += f", by {format_distance(change.move_metres)}"
    if change.unverified_reason:
        reason += f"; unverified: {change.unverified_reason}"
    return reason


def _print_blocked_changes(session: CliSession, report: SyncReport) -> None:
    targets = [target for target in report.targets if target.blocked_changes]
    if not targets or not report.approve_command:
        return
    print_text(f"Blocked by the circuit breaker, with checksum {report.blocked_checksum}", "yellow")
    for target in targets:
        live_sets = format_set_count(target.initial_live_count)
        print_text(f"{target.name}: {target.blocked_count:,} of {live_sets}", indent=2)
        counts = Counter(
            (change.change_type, change.unverified_reason) for change in target.blocked_changes
        )
        for (change_type, reason), count in counts.items():
            print_text(f"{count:,} to {change_type}: {reason}", indent=4)
    print_text()

    if report.is_dry_run:
        _print_changes((target.name, target.blocked_changes) for target in targets)
    else:
        print_text("The chart is unchanged for these sets. To list each change:")
        session.suggest_command(format_command(report.integration_id, "sync", "--dry-run"))
    if any(change.change_type == "haul" for target in targets for change in target.blocked_changes):
        print_text("If only some of the hauls are real, haul those sets:")
        session.suggest_command(format_command(report.integration_id, "haul", argument="SET"))
    print_text("If the source is right about all of them, apply them:")
    session.suggest_command(report.approve_command)
    print_text()
