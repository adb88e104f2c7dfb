"""Every trigger goes through here: one `RunRequest` in, and one `RunResult` out.

The runner reads the connection, decides whether the run goes ahead, and has `Sync` reconcile its
targets. It then publishes the result to the status, the alerts and the activity log.
"""

import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from copy import replace
from dataclasses import dataclass
from functools import partial
from typing import cast

import anyio

from app.actions import admission
from app.actions.checks import NO_SITE_MESSAGE, check_connection
from app.actions.coalescing import TriggerCoalescer
from app.actions.connection_catalog import ConnectionCatalog
from app.actions.connection_settings import ConnectionSettingsSource
from app.actions.findings_store import FindingsStore
from app.actions.relay import UploadRelay, subscribe_to_sites
from app.actions.result_publisher import ResultPublisher
from app.actions.run_factory import RunFactory
from app.actions.services import Services
from app.actions.sync import Sync, build_excluded_site_results
from app.domain.issues import Issue, IssueCode
from app.domain.model import SetsById
from app.errors import (
    ChecksumMismatchError,
    ConfigurationError,
    NotFoundError,
    PortalIntegrationNotFoundError,
    ShutdownError,
    StateUnavailableError,
    SyncError,
)
from app.gundi.activity import ActivityLog
from app.integrations.base import IntegrationType, SyncHandler
from app.integrations.configs import AuditConfig, SyncConfig
from app.integrations.earthranger.site import Site
from app.integrations.registry import get_integration_type
from app.monitoring.monitor import Monitor
from app.reconcile.blocked import ApprovedChanges
from app.reconcile.connection import Connection
from app.reconcile.context import RunContext
from app.reconcile.request import (
    ActionRole,
    ActionTrigger,
    Approval,
    CredentialCheckRequest,
    DryRunRequest,
    RunRequest,
    SiteQueryRequest,
    SyncRequest,
    UploadRequest,
)
from app.reconcile.results import CheckResult, RunResult, SiteSets, TargetResult
from app.reconcile.routing import resolve_routing
from app.reports.orphan_serials import OrphanSerialCache
from app.storage.journal import Journal
from app.storage.journal_reader import JournalReader
from app.storage.migrations import migrate_store
from app.storage.overrides import OverrideStore
from app.transport.concurrency import capture_error, map_concurrently
from app.transport.deadline import Deadline


@dataclass(frozen=True)
class _Execution:
    """What lasts from a trigger until its result is published."""

    deadline: Deadline
    activity: ActivityLog
    relay: UploadRelay
    on_read_start: Callable[[], None]


class Runner:
    """Runs actions for one process."""

    def __init__(self, services: Services) -> None:
        self.settings = services.settings
        self.clock = services.clock
        self.store = services.store
        self.metrics = services.http_pool.metrics
        self.override_store = OverrideStore(services.store)
        self.journal_reader = JournalReader(services.store)
        self.journal = Journal(services.store, services.clock)
        self._settings_source = ConnectionSettingsSource(
            services.directory, services.settings, services.clock
        )
        self.monitor = Monitor(
            services.settings,
            services.store,
            services.http_pool,
            self._settings_source,
            services.clock,
        )
        self.status_store = self.monitor.status_store
        self.connections = ConnectionCatalog(services.directory, self.status_store, services.clock)
        self.findings_store = FindingsStore(services.store, services.clock)
        self._result_publisher = ResultPublisher(
            self.monitor,
            self.findings_store,
            services.store,
            self.metrics,
            services.clock,
        )
        self._directory = services.directory
        self._event_publisher = services.publisher
        self._run_factory = RunFactory(services)
        self._orphan_serials = OrphanSerialCache(self.journal_reader)
        self._coalescer = TriggerCoalescer()
        self._deadlines: set[Deadline] = set()
        self._is_stopping = False
        self._is_store_migrated = False

    async def execute(self, request: RunRequest, timeout_seconds: float | None = None) -> RunResult:
        """Never raises: every error is in the result."""
        if not self._coalescer.try_add(request):
            skip_reason = "coalesced with a run that is about to start"
            return RunResult(request, request.connection_id, skip_reason=skip_reason)

        started_at = time.monotonic()
        is_quiet = request.is_quiet or request.draft is not None
        async with (
            self._open_deadline(timeout_seconds) as deadline,
            anyio.create_task_group() as task_group,
        ):
            execution = _Execution(
                deadline,
                ActivityLog(None if is_quiet else self._event_publisher, task_group),
                UploadRelay(task_group, self.execute),
                on_read_start=partial(self._coalescer.discard, request),
            )
            try:
                result = await self._resolve_and_run(request, execution)
            finally:
                self._coalescer.discard(request)
            run = await self._result_publisher.assess_run(result)
            is_daily_sync_due = await capture_error(
                self._result_publisher.publish_run(run, execution.activity)
            )
        result = run.result
        self._result_publisher.record_metrics(result, time.monotonic() - started_at)

        if is_daily_sync_due is True and deadline.remaining_seconds > 0:
            daily_sync = SyncRequest(
                result.request.connection_id, is_scheduled=True, role=ActionRole.DAILY
            )
            await self.execute(daily_sync, deadline.remaining_seconds)
        return replace(result, relay_results=execution.relay.results)

    async def fetch_site_sets(
        self,
        connection_id: str,
        read_sets: Callable[[Site], Awaitable[SetsById]],
        timeout_seconds: float,
    ) -> list[SiteSets]:
        """Call `read_sets` on each of the connection's sites. A failed site has an `error`."""
        request = SiteQueryRequest(connection_id)
        async with self._open_read_run(request, timeout_seconds) as (run, integration):

            async def fetch_sets(site: Site) -> SiteSets:
                sets = await capture_error(read_sets(site))
                empty = SiteSets(run.connection.id, site.name, integration.manufacturer, sets={})
                if isinstance(sets, SyncError):
                    return replace(empty, error=str(sets))
                return replace(empty, sets=sets)

            return await map_concurrently(fetch_sets, self._run_factory.open_sites(run))

    @asynccontextmanager
    async def open_handler(
        self, request: DryRunRequest
    ) -> AsyncIterator[tuple[RunContext, SyncHandler]]:
        """Yield a connection's source and targets, unread, for a caller that runs its own reads."""
        async with self._open_read_run(request, None) as (run, integration):
            yield run, self._run_factory.build_handler(run, integration)

    def stop(self) -> None:
        """Make every run end soon, with its state saved and its leases released."""
        self._is_stopping = True
        for deadline in self._deadlines:
            deadline.shut_down()

    async def _resolve_and_run(self, request: RunRequest, execution: _Execution) -> RunResult:
        action_id = request.action_id if isinstance(request, ActionTrigger) else ""
        now = self.clock.now()
        result = RunResult(request, request.connection_id, now, action_id=action_id)

        connection = request.draft or await capture_error(
            self._directory.get_connection(request.connection_id, execution.deadline)
        )
        if isinstance(connection, SyncError):
            return _build_failure_result(result, connection)
        try:
            result = _add_connection_details(result, connection)
        except NotFoundError as error:
            return _build_failure_result(result, error)

        outcome = await capture_error(self._run_action(result, connection, execution))
        return _build_failure_result(result, outcome) if isinstance(outcome, SyncError) else outcome

    async def _run_action(
        self, result: RunResult, connection: Connection, execution: _Execution
    ) -> RunResult:
        request = result.request
        integration = get_integration_type(connection.type)
        configs = admission.build_run_configs(connection, integration, request)
        pause_reason = None
        if request.is_scheduled:
            pause_reason = await self._get_pause_reason(connection, integration, configs)
        if pause_reason:
            if request.role is ActionRole.SYNC:
                settings = self._settings_source.read_settings(connection)
                await self.monitor.record_pause(connection.id, settings)
            return replace(result, skip_reason=pause_reason)

        open_run = partial(
            self._run_factory.open_run,
            connection=connection,
            configs=configs,
            deadline=execution.deadline,
        )
        if isinstance(request, CredentialCheckRequest):
            execution.activity.bind_action(connection.id, result.action_id).log_start()
            async with open_run(request) as run:
                checks = await check_connection(run, integration, self._run_factory.open_sites(run))
                return replace(result, checks=checks)
        if not connection.sites:
            await self._record_start(request, connection)
            targets = build_excluded_site_results(connection)
            return replace(result, targets=targets, errors=[ConfigurationError(NO_SITE_MESSAGE)])

        if self.settings.dry_run or SyncConfig.parse_config(configs.sync).dry_run:
            if isinstance(request, UploadRequest):
                return replace(result, skip_reason="the connection is set to dry runs")
            if isinstance(request, SyncRequest) and request.approval:
                raise ConfigurationError("Nothing was approved: dry_run or DRY_RUN is on.")
            request = admission.convert_to_dry_run(request)
        await self._record_start(request, connection)
        approved = ApprovedChanges()
        if isinstance(request, SyncRequest) and request.approval:
            approved = await self._review_approval(request, request.approval, execution.deadline)
        if request.role is ActionRole.AUDIT:
            long_soak_days = AuditConfig.parse_config(configs.audit).long_soak_days
            pause_reason = admission.get_pause_reason(connection, integration, configs)
            result = replace(result, long_soak_days=long_soak_days, pause_reason=pause_reason)

        async with open_run(request) as run:
            result = replace(result, request=request, window=(run.window_start, result.started_at))
            return await self._run_sync(run, integration, approved, result, execution)

    async def _run_sync(
        self,
        run: RunContext,
        integration: IntegrationType,
        approved: ApprovedChanges,
        result: RunResult,
        execution: _Execution,
    ) -> RunResult:
        request = run.request
        if not self._is_store_migrated:
            with suppress(StateUnavailableError):  # the next run retries
                await migrate_store(run.store, run.now)
                self._is_store_migrated = True
        config_model = integration.get_action(ActionRole.SYNC).config_model
        sync_config = cast(SyncConfig, config_model.parse_config(run.config))
        routing, routing_error = await resolve_routing(sync_config.build_routing_settings(), run)
        run = replace(run, routing=routing)
        with suppress(StateUnavailableError):  # each target reports this when it takes its lease
            await run.overrides.load()  # a damaged override must stop the upload too
        handler = self._run_factory.build_handler(run, integration)
        if isinstance(request, UploadRequest) and not (integration.has_upload and handler.targets):
            return replace(result, skip_reason="the connection does not upload")

        sync = Sync(run, handler, self.journal, sync_config.brake_sets, approved)
        execution.on_read_start()
        if await sync.try_acquire_leases():
            execution.activity.bind_action(run.connection.id, result.action_id).log_start()

        async def on_target_done(target: TargetResult) -> None:
            if target.is_site and target.applied_changes and not integration.has_upload:
                await execution.relay.trigger_uploads(run, target.url)
            if not target.is_site and not request.is_dry_run:
                await subscribe_to_sites(run, handler.upload_site_urls)

        result = await sync.reconcile_targets(replace(result, routing=routing), on_target_done)
        if not request.is_dry_run:
            await self.journal.finish_run(run.connection.id, result.started_at)
        # An operator can still haul and explain sets while the routing is invalid.
        if routing_error and not (request.haul_set_ids or request.search):
            result = replace(result, errors=[routing_error, *result.errors])
        return await self._orphan_serials.add_serials(result)

    async def _review_approval(
        self, request: SyncRequest, approval: Approval, deadline: Deadline
    ) -> ApprovedChanges:
        """Read everything again, and return the blocked changes if they match `approval`."""
        preview_request = DryRunRequest(
            request.connection_id, config_overrides=request.config_overrides, is_quiet=True
        )
        preview = await self.execute(preview_request, deadline.remaining_seconds)
        error = preview.combined_error
        if error and not any(target.blocked_changes for target in preview.targets):
            raise error
        if preview.blocked_checksum != approval.checksum.strip().lower():
            current = preview.blocked_checksum
            state = f"the blocked changes now have the checksum {current}"
            raise ChecksumMismatchError(
                f"Nothing was approved or written: {state if current else 'nothing is blocked'}. "
                "Review the changes with `gearsync sync --dry-run`."
            )
        identities = {change.identity for change in preview.blocked.changes}
        return ApprovedChanges(identities, approval.reason)

    async def _get_pause_reason(
        self, connection: Connection, integration: IntegrationType, configs: admission.RunConfigs
    ) -> str | None:
        """A connection that has lost its sites is not paused: it has failed."""
        pause_reason = admission.get_pause_reason(connection, integration, configs)
        if pause_reason or connection.sites or await self.monitor.has_had_site(connection.id):
            return pause_reason
        return "the connection has no site yet"

    async def _record_start(self, request: RunRequest, connection: Connection) -> None:
        if request.is_preview:
            return
        with suppress(ConfigurationError):  # config_overrides may stand in for an invalid setting
            settings = self._settings_source.read_settings(connection)
            await self.monitor.record_start(connection.id, settings)

    @asynccontextmanager
    async def _open_read_run(
        self, request: RunRequest, timeout_seconds: float | None
    ) -> AsyncIterator[tuple[RunContext, IntegrationType]]:
        """Open a run that only reads, and whose result is not published."""
        async with self._open_deadline(timeout_seconds) as deadline:
            connection = await self._directory.get_connection(request.connection_id, deadline)
            integration = get_integration_type(connection.type)
            configs = admission.build_run_configs(connection, integration, request)
            async with self._run_factory.open_run(request, connection, configs, deadline) as run:
                yield run, integration

    @asynccontextmanager
    async def _open_deadline(self, timeout_seconds: float | None) -> AsyncIterator[Deadline]:
        if timeout_seconds is None:
            timeout_seconds = self.settings.max_action_execution_time
        deadline = Deadline(timeout_seconds, self.clock)
        if self._is_stopping:
            deadline.shut_down()
        self._deadlines.add(deadline)
        try:
            yield deadline
        finally:
            self._deadlines.remove(deadline)


def _add_connection_details(result: RunResult, connection: Connection) -> RunResult:
    """Raises NotFoundError for an unknown integration type or action."""
    integration = get_integration_type(connection.type)
    request = replace(result.request, connection_id=connection.id)
    if isinstance(request, ActionTrigger):
        request = admission.resolve_trigger(request, integration.get_action(request.action_id).role)
    return replace(
        result,
        request=request,
        connection_name=connection.name,
        type=integration.slug,
        action_id=integration.get_action(request.role).id,
        role=request.role,
        manufacturer=integration.manufacturer,
        source_name=integration.source_name,
    )


def _build_failure_result(result: RunResult, error: SyncError) -> RunResult:
    """Return the result of a run that could not begin, or that failed outside its targets."""
    request = result.request
    if result.role is ActionRole.AUTH or isinstance(request, CredentialCheckRequest):
        return replace(
            result, role=ActionRole.AUTH, checks=[CheckResult("Configuration", str(error))]
        )
    if not request.is_scheduled:
        return replace(result, errors=[error])

    if isinstance(error, ShutdownError):
        return replace(result, warnings=[Issue(IssueCode.INTERRUPTED, result.connection_name)])
    # The portal goes on triggering actions that are no longer registered.
    is_missing_in_portal = isinstance(error, PortalIntegrationNotFoundError)
    is_obsolete_trigger = isinstance(request, UploadRequest) or not is_missing_in_portal
    if isinstance(error, NotFoundError) and is_obsolete_trigger:
        return replace(result, skip_reason=str(error))
    return replace(result, errors=[error])
