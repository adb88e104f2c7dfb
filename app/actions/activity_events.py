"""A finished run's activity events: at most one warning, and then Complete or one error."""

import logging
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice

from msgspec import to_builtins

from app.domain.issues import Issue
from app.domain.times import DAY
from app.errors import StateUnavailableError
from app.gundi.activity import ActivityLog
from app.reconcile.context import open_connection_store
from app.reconcile.request import ActionRole
from app.reconcile.results import RunResult
from app.reports.run_report import build_completion_summary, build_issue_report
from app.storage.base import Store
from app.storage.typed_store import compute_fingerprint

log = logging.getLogger(__name__)

_MAX_ITEMS_PER_EVENT = 2000  # the following runs name the rest
# The times at which issues were reported. A service that only logs must not silence the portal's.
_PUBLISHED_STATE_NAME = "told"
_LOGGED_STATE_NAME = "logged"


async def publish_activity(
    result: RunResult, activity: ActivityLog, store: Store, now: int
) -> None:
    """An unchanged issue is repeated at most once a day."""
    state_store = open_connection_store(store, result.request.connection_id)
    state_name = _PUBLISHED_STATE_NAME if activity.is_publishing_enabled else _LOGGED_STATE_NAME
    is_sync = result.role in (ActionRole.SYNC, ActionRole.DAILY)
    # A command without Gundi prints its own warnings, which must not silence the service's.
    has_audience = result.request.is_scheduled or activity.has_publisher

    reported_at: dict[str, int] = {}
    new_issues: dict[str, Issue] = {}
    if is_sync and has_audience and result.issues:
        with suppress(StateUnavailableError):
            stored = await state_store.load(state_name, dict[str, int]) or {}
            reported_at = {key: time for key, time in stored.items() if abs(now - time) < DAY}
        new_issues = _select_unreported_issues(result.issues, reported_at)
    if new_issues:
        _publish_issues(activity, list(new_issues.values()))
        _log_issue_counts(result, list(new_issues.values()))
    _log_target_errors(result)
    _publish_operator_hauls(activity, result)

    if result.combined_error:
        activity.log_failure(result.combined_error)
    else:
        activity.log_completion(build_completion_summary(result))
    if await activity.flush() and new_issues:
        with suppress(StateUnavailableError):
            await state_store.save(state_name, reported_at | dict.fromkeys(new_issues, now))


def _select_unreported_issues(
    issues: Sequence[Issue], reported_at: dict[str, int]
) -> dict[str, Issue]:
    keyed = ((compute_fingerprint(issue.name, issue.message), issue) for issue in issues)
    unreported = ((key, issue) for key, issue in keyed if key not in reported_at)
    return dict(islice(unreported, _MAX_ITEMS_PER_EVENT))


def _publish_issues(activity: ActivityLog, issues: list[Issue]) -> None:
    skipped = [build_issue_report(issue) for issue in issues if issue.is_skipped_record]
    warnings = [build_issue_report(issue) for issue in issues if not issue.is_skipped_record]
    title = (
        f"Skipped records: {len(skipped)}. Warnings: {len(warnings)}. "
        f"{issues[0].name}: {issues[0].message}"
    )
    data = to_builtins({"set_aside": skipped, "warnings": warnings})
    activity.log_message(logging.WARNING, title, data)


def _log_issue_counts(result: RunResult, issues: list[Issue]) -> None:
    """Log one line for each target and issue code, with fields that a log query can filter on."""
    counts = Counter(
        (target_name, issue.code) for issue in issues for target_name in issue.target_names or [""]
    )
    for (target_name, code), count in counts.items():
        _log_with_fields(result, target_name, code, f"new issues: {count}")


def _log_target_errors(result: RunResult) -> None:
    for target in result.targets:
        for error_type in dict.fromkeys(map(type, target.errors)):
            _log_with_fields(result, target.name, error_type.__name__, "failed")


def _log_with_fields(result: RunResult, target_name: str, code: str, text: str) -> None:
    fields = {
        "integration_id": result.request.connection_id,
        "action_id": result.action_id,
        "connection": result.connection_name,
        "destination": target_name or None,
        "code": code,
    }
    subject = f"{result.connection_name}, {target_name or 'source'}"
    log.info("%s: %s: %s", subject, code, text, extra={"fields": fields})


def _publish_operator_hauls(activity: ActivityLog, result: RunResult) -> None:
    requested_ids = result.request.haul_set_ids
    for target in result.targets if requested_ids else ():
        set_ids = [
            change.gear.id for change in target.applied_changes if change.gear.id in requested_ids
        ]
        if len(set_ids) == 1:
            title = f"An operator hauled set {set_ids[0]} on {target.name}"
            activity.log_message(logging.INFO, title, {"set_id": set_ids[0]})
        elif set_ids:
            title = f"An operator hauled {len(set_ids):,} sets on {target.name}"
            activity.log_message(logging.INFO, title, {"sets": set_ids[:_MAX_ITEMS_PER_EVENT]})
