"""The sync operation."""

from collections.abc import Sequence
from typing import Annotated

from anyio import to_thread
from msgspec import Meta

from app.actions.operations.base import FallibleResponse, Operation, OperationRequest
from app.actions.runner import Runner
from app.errors import RunAbortedError, SyncError
from app.reconcile.request import DryRunRequest, SyncRequest
from app.reconcile.results import RunResult
from app.reports.run_report import SyncReport, build_sync_report
from app.reports.time_parsing import parse_backfill_start


class SyncArguments(OperationRequest, frozen=True):
    """Without `integration_ids`, every active connection. `since` is a date to backfill from."""

    integration_ids: tuple[str, ...] = ()
    dry_run: bool = False
    since: str | None = None
    brake_sets: Annotated[int, Meta(ge=0)] | None = None


class SyncResponse(FallibleResponse, frozen=True):
    """The report of each connection's run."""

    connections: list[SyncReport]


async def sync_connections(runner: Runner, arguments: SyncArguments, caller: str) -> SyncResponse:
    """Sync the connections one after another, or with `dry_run` only plan their changes."""
    since = None
    if arguments.since is not None:
        since = parse_backfill_start(arguments.since, runner.clock.now())
    config_overrides = {}
    if arguments.brake_sets is not None:
        config_overrides["brake_sets"] = arguments.brake_sets

    request_type = DryRunRequest if arguments.dry_run else SyncRequest
    results = []
    for connection_id in await runner.connections.select_ids(arguments.integration_ids):
        request = request_type(
            connection_id,
            since=since,
            caller=caller,
            config_overrides=config_overrides,
            is_quiet=arguments.dry_run,
        )
        results.append(await runner.execute(request))
    # A first sync of a large fleet lists every set, which must not block the event loop.
    return await to_thread.run_sync(build_sync_response, results)


def build_sync_response(results: Sequence[RunResult]) -> SyncResponse:
    errors = [error for result in results if (error := get_run_error(result))]
    return SyncResponse([build_sync_report(result) for result in results]).with_errors(errors)


def get_run_error(result: RunResult) -> SyncError | None:
    """A shutdown is no error of a run, but the operator who waits for that run must know of it."""
    if result.combined_error:
        return result.combined_error
    if any(target.is_interrupted for target in result.targets):
        return RunAbortedError(f"The run of {result.connection_name} was interrupted.")
    return None


SYNC = Operation(
    method="POST",
    path="/v1/sync",
    request_type=SyncArguments,
    response_type=SyncResponse,
    run=sync_connections,
    is_read_only=False,
)
