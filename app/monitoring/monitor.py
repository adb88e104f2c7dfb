"""The runner's interface to monitoring. Nothing here fails a run, and each wait is limited."""

from collections.abc import Collection
from contextlib import suppress
from copy import replace

import anyio

from app.domain.times import HOUR
from app.errors import StateUnavailableError
from app.monitoring.alerts import AlertSender
from app.monitoring.assessment import assess_run
from app.monitoring.findings import summarize_targets
from app.monitoring.inventory import Inventory, SettingsSource
from app.monitoring.positions import PositionChecker
from app.monitoring.record_updates import (
    ConnectionSettings,
    RunAssessment,
    apply_run,
    create_record,
)
from app.monitoring.records import ConnectionRecord
from app.monitoring.status_store import StatusStore
from app.monitoring.watchdog import Watchdog
from app.reconcile.request import SyncRequest
from app.reconcile.results import RunResult, WriteOutcome
from app.settings import Settings
from app.storage.base import Store
from app.transport.deadline import Clock
from app.transport.http import HttpClientPool

# With a hanging store or a hanging alert service, those that apply add up to under 5 s.
_BEFORE_RUN_TIMEOUT_SECONDS = 0.5
_ASSESSMENT_TIMEOUT_SECONDS = 1.5
_AFTER_RUN_TIMEOUT_SECONDS = 3.8
_FAILED_STORE_AFTER_RUN_TIMEOUT_SECONDS = 2.6
_FAILED_STORE_WRITE_TIMEOUT_SECONDS = 0.5  # leaves time for the alert that reports it
_MAX_CHECK_INTERVAL_SECONDS = 30
_CHECKS_PER_STALE_PERIOD = 5
_DAILY_SYNC_RETRY_AFTER_SECONDS = 25 * HOUR


class Monitor:
    """Records runs, and runs the watchdog."""

    def __init__(
        self,
        settings: Settings,
        store: Store,
        http_pool: HttpClientPool,
        source: SettingsSource,
        clock: Clock,
    ) -> None:
        self.status_store = StatusStore(store, settings.stale_after_seconds, clock)
        self._settings = settings
        self._store = store
        self._file_path = source.file_path
        self._metrics = http_pool.metrics
        self._clock = clock
        self._inventory = Inventory(self.status_store, source, clock)
        self._position_checker = PositionChecker(self.status_store)
        alert_sender = AlertSender(settings, store, http_pool, self.status_store, clock)
        self.watchdog = Watchdog(self.status_store, self._inventory, alert_sender, clock)

    def start_serving(self, integration_ids: Collection[str] = ()) -> None:
        self._inventory.start_serving(integration_ids)

    async def run_forever(self, integration_ids: Collection[str]) -> None:
        """Monitor the served connections between runs, until cancelled."""
        self.start_serving(integration_ids)
        interval: float = _MAX_CHECK_INTERVAL_SECONDS
        if limit := self._settings.stale_after_seconds:
            interval = min(interval, max(1, limit / _CHECKS_PER_STALE_PERIOD))
        while True:
            await self.watchdog.check_between_runs()
            await anyio.sleep(interval)

    async def record_start(self, connection_id: str, settings: ConnectionSettings) -> None:
        """Start monitoring before the run, which may be killed before it records anything."""
        with anyio.move_on_after(_BEFORE_RUN_TIMEOUT_SECONDS), suppress(StateUnavailableError):
            await self._inventory.record_settings(connection_id, settings, create=True)

    async def record_pause(self, connection_id: str, settings: ConnectionSettings) -> None:
        """Record a scheduled run that was skipped. A connection that never ran stays unknown."""
        deadline = anyio.current_time() + _AFTER_RUN_TIMEOUT_SECONDS
        with anyio.CancelScope(deadline=deadline), suppress(StateUnavailableError):
            await self._inventory.record_settings(connection_id, settings, create=False)
        await self.watchdog.check_after_run(deadline)

    async def has_had_site(self, connection_id: str) -> bool:
        record = await self.status_store.load_record(connection_id)
        return bool(record and (record.has_had_site or record.targets))

    async def assess_run(self, result: RunResult) -> RunAssessment:
        """If the store fails, the conditions that depend on it keep their recorded state."""
        run = RunAssessment(result)
        with self.status_store.limit_wait(_ASSESSMENT_TIMEOUT_SECONDS):
            run = await assess_run(result, self._store)
        return replace(run, findings=await anyio.to_thread.run_sync(summarize_targets, run.result))

    async def record_run(self, run: RunAssessment) -> bool:
        """Store `run`, and send the alerts and the heartbeat.

        Return whether the caller must now run the connection's daily sync.
        """
        result = run.result
        connection_id = result.request.connection_id
        total_seconds = write_seconds = _AFTER_RUN_TIMEOUT_SECONDS
        if self.status_store.has_failure:
            total_seconds = _FAILED_STORE_AFTER_RUN_TIMEOUT_SECONDS
            write_seconds = _FAILED_STORE_WRITE_TIMEOUT_SECONDS
        deadline = anyio.current_time() + total_seconds
        is_retry_claimed = False

        def update_record(record: ConnectionRecord | None) -> ConnectionRecord:
            nonlocal is_retry_claimed
            now = self._clock.now()
            record = record or create_record(result.connection_name, self._file_path, now)
            record = apply_run(record, run, now)
            is_retry_claimed = _is_daily_retry_due(record, result, now)
            if is_retry_claimed:
                record = replace(record, daily_sync=replace(record.daily_sync, last_retry=now))
            return record

        record = None
        with self.status_store.limit_wait(write_seconds):
            record = await self.status_store.update_record(connection_id, update_record)

        if record:
            self._observe_lag(record, result)
        if record and self._settings.alert_urls:  # only the digest reports positions
            with anyio.CancelScope(deadline=deadline), suppress(StateUnavailableError):
                await self._position_checker.check_positions_if_due(record, result)
        await self.watchdog.check_after_run(deadline)
        return record is not None and is_retry_claimed

    def _observe_lag(self, record: ConnectionRecord, result: RunResult) -> None:
        """Leave out first fills: changes that the source made before the target was monitored."""
        for target in result.targets:
            if not target.applied_changes or target.name not in record.targets:
                continue
            monitored_since = record.targets[target.name].monitored_since or 0
            labels = result.request.connection_id, result.connection_name, target.name
            histogram = self._metrics.lag_seconds.labels(*labels)
            for write in target.writes:
                changed_at = write.change.gear.updated
                if write.outcome is WriteOutcome.ACCEPTED and changed_at >= monitored_since:
                    histogram.observe(max(0, write.written_at - changed_at))


def _is_daily_retry_due(record: ConnectionRecord, result: RunResult, now: int) -> bool:
    request, daily_sync = result.request, record.daily_sync
    if not (isinstance(request, SyncRequest) and request.is_scheduled_sync and result.targets):
        return False
    waiting_since = daily_sync.awaiting_success_since
    if waiting_since is None or now - waiting_since < _DAILY_SYNC_RETRY_AFTER_SECONDS:
        return False
    return abs(now - (daily_sync.last_retry or 0)) >= HOUR
