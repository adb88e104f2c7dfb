"""The audit operation."""

from collections.abc import Sequence
from copy import replace

import anyio
from msgspec import Struct

from app.actions.operations.base import Operation, OperationRequest
from app.actions.runner import Runner
from app.reconcile.request import ActionRole, DryRunRequest
from app.reconcile.results import RunResult
from app.reports.audit import Audit, build_audit, combine_audits
from app.reports.findings import strip_finding, strip_set
from app.transport.concurrency import map_concurrently


class AuditRequest(OperationRequest, frozen=True, kw_only=True):
    """`include_live_sets` also returns the sets that have no finding, for a map."""

    integration_ids: tuple[str, ...] = ()  # empty means all
    include_live_sets: bool = False


class AuditResponse(Struct, frozen=True):
    """A connection that is paused and was not audited has only its name and `pause_reason`."""

    audits: list[Audit]


async def audit_connections(runner: Runner, request: AuditRequest, caller: str) -> AuditResponse:
    """Compare the sources, the sites and the hub, changing nothing. The response has positions."""
    connection_ids = await runner.connections.select_ids(request.integration_ids)
    results = await map_concurrently(
        runner.execute,
        [
            DryRunRequest(connection_id, role=ActionRole.AUDIT, is_quiet=True)
            for connection_id in connection_ids
        ],
    )
    audits = await anyio.to_thread.run_sync(_build_audits, results, request.include_live_sets)

    if not request.integration_ids:
        # Name the connections that "all" leaves out, so that they are not taken to be in sync.
        now = runner.clock.now()
        audits += [
            Audit(connection.id, connection.name, now, pause_reason=connection.pause_reason)
            for connection in await runner.connections.list_inactive_connections()
        ]
    return AuditResponse(audits)


def _build_audits(results: Sequence[RunResult], include_live_sets: bool) -> list[Audit]:
    audits = []
    for audit in combine_audits(list(map(build_audit, results))):
        findings = list(map(strip_finding, audit.findings))
        unchecked_sets = [
            replace(unchecked, gear=strip_set(unchecked.gear)) for unchecked in audit.unchecked_sets
        ]
        live_sets = list(map(strip_set, audit.live_sets)) if include_live_sets else []
        audits.append(
            replace(
                audit,
                findings=findings,
                live_sets=live_sets,
                unchecked_sets=unchecked_sets,
                omitted_set_count=len(audit.live_sets) - len(live_sets),
            )
        )
    return audits


AUDIT = Operation(
    method="POST",
    path="/v1/audit",
    request_type=AuditRequest,
    response_type=AuditResponse,
    run=audit_connections,
    is_read_only=True,
)
