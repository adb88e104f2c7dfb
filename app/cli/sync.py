"""The sync command."""

import sys
from typing import Annotated

import typer

from app.actions.operations.sync import SYNC, SyncArguments, SyncResponse
from app.cli.options import (
    ConfigOption,
    ConnectionOption,
    IntegrationsOption,
    JsonOption,
    UrlOption,
    YesOption,
    create_typer,
)
from app.cli.output import EXIT_DIFFERENCES, EXIT_FAILURE, EXIT_OK, print_failure, print_json
from app.cli.run_output import print_sync_report
from app.cli.session import CliSession

cli = create_typer()


@cli.command()
def run_sync_command(
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print each change and its reason; write nothing.")
    ] = False,
    since: Annotated[
        str | None, typer.Option(metavar="DATE", help="Backfill: read all history from this date.")
    ] = None,
    brake_sets: Annotated[
        int | None,
        typer.Option(metavar="N", min=0, help="The circuit breaker's threshold for this run."),
    ] = None,
    yes: YesOption = False,
    url: UrlOption = None,
    config: ConfigOption = None,
    integration: IntegrationsOption = None,
    connection: ConnectionOption = None,
    as_json: JsonOption = False,
) -> None:
    """Sync once.

    If no run is recorded in the state store, it asks before it writes.
    """
    session = CliSession(config, integration, connection, as_json, url)
    arguments = SyncArguments(tuple(session.selected_keys), dry_run, since, brake_sets)
    session.run_and_exit(_run_sync, arguments, yes)


async def _run_sync(session: CliSession, arguments: SyncArguments, skip_confirmation: bool) -> int:
    if not arguments.dry_run:
        # A connections file may have no service, and a script must be able to make its first run.
        is_scripted_file_sync = session.has_connections_file and not sys.stdin.isatty()
        await session.prepare_write("sync", skip_confirmation or is_scripted_file_sync)
    return print_sync_response(session, await session.call(SYNC, arguments))


def print_sync_response(session: CliSession, response: SyncResponse) -> int:
    """Print `response`, and return the exit code."""
    if session.as_json:
        print_json(response)
    else:
        for report in response.connections:
            print_sync_report(session, report)
    if response.detail:
        print_failure(response.detail, as_json=False)
        return EXIT_FAILURE

    for report in response.connections:
        has_changes = any(target.changes or target.blocked_changes for target in report.targets)
        if report.is_dry_run and has_changes:
            return EXIT_DIFFERENCES
    return EXIT_OK
