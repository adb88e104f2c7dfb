"""Publishing a run's result: to the health records, the findings, the activity log and metrics."""

import logging
from contextlib import suppress
from copy import replace

from app.actions.activity_events import publish_activity
from app.actions.findings_store import FindingsStore
from app.errors import NotFoundError, StateUnavailableError, SyncError
from app.gundi.activity import ActivityLog
from app.monitoring.monitor import Monitor
from app.monitoring.record_updates import RunAssessment
from app.reconcile.request import ActionRole
from app.reconcile.results import RunResult
from app.storage.base import Store
from app.transport.concurrency import capture_error, gather_pair
from app.transport.deadline import Clock
from app.transport.metrics import Metrics

log = logging.getLogger(__name__)


class ResultPublisher:
    def __init__(
        self,
        monitor: Monitor,
        findings_store: FindingsStore,
        store: Store,
        metrics: Metrics,
        clock: Clock,
    ) -> None:
        self._monitor = monitor
        self._findings_store = findings_store
        self._store = store
        self._metrics = metrics
        self._clock = clock

    async def assess_run(self, result: RunResult) -> RunAssessment:
        """Add the errors that only a comparison with earlier runs shows."""
        if not _is_monitored(result):
            return RunAssessment(result)
        run = await capture_error(self._monitor.assess_run(result))
        if isinstance(run, SyncError):
            return RunAssessment(replace(result, errors=[*result.errors, run]))
        return run

    async def publish_run(self, run: RunAssessment, activity: ActivityLog) -> bool:
        """Return whether the connection's daily sync must now be retried."""
        result = run.result
        request = result.request
        if result.skip_reason:
            log.info("%s: skipped: %s", request.connection_id, result.skip_reason)
            return False
        is_unknown = not result.type and isinstance(result.combined_error, NotFoundError)
        if is_unknown and not request.is_scheduled:
            return False  # the caller's error, and no connection's
        activity.bind_action(request.connection_id, result.action_id)
        publishing = gather_pair(
            publish_activity(result, activity, self._store, self._clock.now()),
            self._record_findings(result),
        )
        if not _is_monitored(result):
            await publishing
            return False
        is_daily_sync_due, _ = await gather_pair(self._monitor.record_run(run), publishing)
        return is_daily_sync_due

    def record_metrics(self, result: RunResult, elapsed_seconds: float) -> None:
        if result.role is None or result.request.draft:
            return
        labels = result.request.connection_id, result.connection_name, result.action_id
        if result.skip_reason:
            self._metrics.runs.labels(*labels, "skipped").inc()
            return
        self._metrics.runs.labels(*labels, "failed" if result.combined_error else "complete").inc()
        self._metrics.run_seconds.labels(*labels).observe(elapsed_seconds)

    async def _record_findings(self, result: RunResult) -> None:
        with suppress(StateUnavailableError):
            await self._findings_store.record_result(result)


def _is_monitored(result: RunResult) -> bool:
    """Return whether `result` is evidence of its connection's health."""
    request = result.request
    if result.skip_reason or request.is_preview or result.role is ActionRole.AUTH:
        return False
    return result.role is not ActionRole.AUDIT and (request.is_scheduled or bool(result.targets))
