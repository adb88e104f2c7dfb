"""The approve command."""

from typing import Annotated

import typer

from app.actions.operations.approve import APPROVE, ApprovalArguments
from app.cli.options import (
    ConfigOption,
    ConnectionOption,
    IntegrationsOption,
    JsonOption,
    UrlOption,
    YesOption,
    create_typer,
)
from app.cli.session import CliSession
from app.cli.sync import print_sync_response

cli = create_typer()


@cli.command()
def run_approve_command(
    checksum: Annotated[
        str, typer.Argument(metavar="CHECKSUM", help="From `sync --dry-run`, `status` or an alert.")
    ],
    reason: Annotated[
        str, typer.Option(metavar="TEXT", help="Why the source is right, for the journal.")
    ],
    yes: YesOption = False,
    url: UrlOption = None,
    config: ConfigOption = None,
    integration: IntegrationsOption = None,
    connection: ConnectionOption = None,
    as_json: JsonOption = False,
) -> None:
    """Apply the changes that the circuit breaker blocks.

    It reads the source again, and writes nothing unless the changes still have CHECKSUM.
    """
    session = CliSession(config, integration, connection, as_json, url)
    integration_id = session.get_single_key("approve")
    session.run_and_exit(_run_approve, ApprovalArguments(checksum, reason, integration_id), yes)


async def _run_approve(
    session: CliSession, arguments: ApprovalArguments, skip_confirmation: bool
) -> int:
    await session.prepare_write("approve", skip_confirmation)
    return print_sync_response(session, await session.call(APPROVE, arguments))
