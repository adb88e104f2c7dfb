"""The check operation: test each credential, then plan a sync and summarize what it reads."""

from collections.abc import Sequence
from copy import replace
from functools import partial

from msgspec import Struct, field
from msgspec.structs import asdict

from app.actions.configuration_warnings import list_configuration_warnings
from app.actions.operations.base import Operation, OperationRequest
from app.actions.operations.sync import get_run_error
from app.actions.runner import Runner
from app.domain.reasons import Reason
from app.errors import SyncError
from app.integrations.registry import get_integration_type
from app.monitoring.channels import send_test_alerts
from app.monitoring.source_data import detect_missing_source_data
from app.reconcile.connection import Connection
from app.reconcile.request import CredentialCheckRequest, DryRunRequest
from app.reconcile.results import CheckResult, RunResult
from app.reports.routing import RoutingMatch, list_routing_matches
from app.reports.run_report import AuthReport, build_auth_report
from app.storage.base import Store
from app.transport.concurrency import capture_error, map_concurrently


class CheckArguments(OperationRequest, frozen=True):
    """`alerts` also sends a test alert and a heartbeat; `alerts_only` checks no connection."""

    integration_ids: tuple[str, ...] = ()
    alerts: bool = False
    alerts_only: bool = False


class LiveCount(Struct, frozen=True):
    """The connection's live sets at its source or on a target."""

    name: str
    count: int


class ConnectionCheck(AuthReport, frozen=True):
    """The checks of one connection. Its counts are empty if a credential failed."""

    connection: str
    live_sets: Sequence[LiveCount] = ()
    upload_sites: list[str] | None = None  # null for a type that has no upload
    routing: Sequence[RoutingMatch] = ()


class AlertCheck(Struct, frozen=True):
    """The delivery of one test alert or heartbeat."""

    name: str
    is_ok: bool = field(name="ok")
    error: str | None


class CheckResponse(Struct, frozen=True):
    """The checks of each connection, warnings about the configuration, and the test alerts."""

    connections: list[ConnectionCheck]
    warnings: list[str]
    alerts: list[AlertCheck]


async def check_connections(
    runner: Runner, arguments: CheckArguments, caller: str
) -> CheckResponse:
    """Test every credential, URL and permission, and count the live sets. It writes no gear."""
    settings = runner.settings
    connection_ids = []
    if not arguments.alerts_only:
        connection_ids = await runner.connections.select_ids(arguments.integration_ids)
    deliveries = []
    if arguments.alerts or arguments.alerts_only:
        deliveries = await send_test_alerts(settings)

    outcomes = await map_concurrently(partial(_check_connection, runner), connection_ids)
    connections = [connection for _, connection in outcomes if connection]
    return CheckResponse(
        connections=[report for report, _ in outcomes],
        warnings=list_configuration_warnings(connections, settings),
        alerts=[
            AlertCheck(delivery.name, not delivery.error, delivery.error) for delivery in deliveries
        ],
    )


async def _check_connection(
    runner: Runner, connection_id: str
) -> tuple[ConnectionCheck, Connection | None]:
    """Return the report, and the connection unless it cannot be read."""
    result = await runner.execute(
        CredentialCheckRequest(connection_id, checks_permissions=True, is_quiet=True)
    )
    connection = None
    if result.type:
        outcome = await capture_error(runner.connections.fetch_connection(connection_id))
        connection = None if isinstance(outcome, SyncError) else outcome

    report = _build_report(result)
    if not report.valid_credentials:
        return report, connection

    preview = await runner.execute(DryRunRequest(connection_id, is_quiet=True))
    source_check = await _check_source_data(preview, runner.store)
    report = replace(
        _build_report(replace(result, checks=[*result.checks, source_check])),
        live_sets=_count_live_sets(preview),
        routing=list_routing_matches(preview),
    )
    if get_integration_type(result.type).has_upload and preview.targets:
        names = [site.name for site in preview.sites if site.url in preview.upload_site_urls]
        report = replace(report, upload_sites=names)
    return report, connection


def _build_report(result: RunResult) -> ConnectionCheck:
    return ConnectionCheck(**asdict(build_auth_report(result)), connection=result.connection_name)


async def _check_source_data(preview: RunResult, store: Store) -> CheckResult:
    """A valid key may still see none of the gear, as after a change of account."""
    name = "Source data"
    if error := get_run_error(preview):
        return CheckResult(name, str(error))
    missing = await detect_missing_source_data(preview, store)
    return CheckResult(name, missing.message if missing else None)


def _count_live_sets(preview: RunResult) -> list[LiveCount]:
    counts = []
    if any(site.has_snapshot for site in preview.sites):
        source_count = sum(
            gear.is_live and gear.cause is not Reason.OWN_UPLOAD
            for gear in preview.iter_desired_sets()
        )
        counts.append(LiveCount(preview.source_name, source_count))
    for target in preview.targets:
        if target.has_snapshot:
            name = target.name if target.is_site else f"{target.name} (uploads)"
            counts.append(LiveCount(name, target.initial_live_count))
    return counts


CHECK = Operation(
    method="POST",
    path="/v1/check",
    request_type=CheckArguments,
    response_type=CheckResponse,
    run=check_connections,
    is_read_only=True,
)
