"""The check command."""

from typing import Annotated

import typer

from app.actions.operations.check import CHECK, CheckArguments, CheckResponse, ConnectionCheck
from app.cli.options import (
    ConfigOption,
    ConnectionOption,
    IntegrationsOption,
    JsonOption,
    UrlOption,
    create_typer,
)
from app.cli.output import EXIT_FAILURE, EXIT_OK, print_json, print_text
from app.cli.session import CliSession
from app.monitoring.formatting import format_set_count

cli = create_typer()


@cli.command()
def run_check_command(
    alerts: Annotated[
        bool, typer.Option("--alerts", help="Also send a test alert and a heartbeat.")
    ] = False,
    url: UrlOption = None,
    config: ConfigOption = None,
    integration: IntegrationsOption = None,
    connection: ConnectionOption = None,
    as_json: JsonOption = False,
) -> None:
    """Test every credential and URL, and the state store.

    It also counts the live sets at the source and on each site. It writes no gear.
    """
    session = CliSession(config, integration, connection, as_json, url)
    arguments = CheckArguments(
        integration_ids=tuple(session.selected_keys),
        alerts=alerts,
        alerts_only=url is None and not session.connection_ids,
    )
    session.run_and_exit(_run_check, arguments, require_connections=not alerts)


async def _run_check(session: CliSession, arguments: CheckArguments) -> int:
    response = await session.call(CHECK, arguments)
    if session.as_json:
        print_json(response)
    else:
        _print_response(response)
    are_connections_valid = all(report.valid_credentials for report in response.connections)
    are_alerts_delivered = all(alert.is_ok for alert in response.alerts)
    return EXIT_OK if are_connections_valid and are_alerts_delivered else EXIT_FAILURE


def _print_response(response: CheckResponse) -> None:
    for report in response.connections:
        _print_connection(report)
    if response.alerts:
        print_text("Test alerts", "bold")
        for alert in response.alerts:
            _print_check("ok" if alert.is_ok else "FAILED", alert.name, alert.error)
        print_text()
    for warning in response.warnings:
        print_text(f"Warning: {warning}", "yellow")


def _print_connection(report: ConnectionCheck) -> None:
    print_text(report.connection, "bold")
    for check in report.checks:
        if check.is_ok:
            outcome = "ok"
        elif check.is_attempted:
            outcome = "FAILED"
        else:
            outcome = "not run"
        _print_check(outcome, check.name, check.url, check.error, check.note)
    if report.live_sets:
        print_text("This connection's live sets:", indent=2)
    for live_sets in report.live_sets:
        print_text(f"{live_sets.name}: {live_sets.count:,}", indent=4)
    if report.upload_sites is not None:
        print_text(f"Sites that upload: {', '.join(report.upload_sites) or 'none'}.", indent=2)
    if report.routing:
        print_text("Routing:", indent=2)
    for match in report.routing:
        summary = f"{match.setting} {match.entry!r} matches {format_set_count(match.set_count)}"
        print_text(summary, None if match.set_count else "yellow", indent=4)
        for set_id in match.set_ids:
            print_text(set_id, indent=6)
    print_text()


def _print_check(outcome: str, name: str, *details: str | None) -> None:
    print_text(f"{outcome:7} {name}", "green" if outcome == "ok" else "red", indent=2)
    for detail in filter(None, details):
        print_text(detail, indent=10)
