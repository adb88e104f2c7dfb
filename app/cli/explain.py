"""The explain command."""

from collections.abc import Sequence
from typing import Annotated

import typer

from app.actions.operations.explain import EXPLAIN, ExplainRequest
from app.cli.options import (
    ConfigOption,
    ConnectionOption,
    IntegrationsOption,
    JsonOption,
    UrlOption,
    create_typer,
)
from app.cli.output import (
    EXIT_DIFFERENCES,
    EXIT_FAILURE,
    EXIT_OK,
    format_display_time,
    format_set_label,
    print_failure,
    print_json,
    print_text,
)
from app.cli.session import CliSession
from app.domain.model import ChangeType
from app.domain.positions import format_position
from app.reports.distances import format_distance
from app.reports.explain import ConnectionExplanation, PlannedChange, SetState, TargetExplanation

_STATUS_TEXTS = {"deployed": "deployed", "hauled": "hauled", "unusable": "invalid"}

cli = create_typer()


@cli.command()
def run_explain_command(
    text: Annotated[
        str,
        typer.Argument(
            metavar="SET_OR_SERIAL",
            help="A set or device ID, a serial or part of one, a vessel, account or manufacturer.",
        ),
    ],
    url: UrlOption = None,
    config: ConfigOption = None,
    integration: IntegrationsOption = None,
    connection: ConnectionOption = None,
    as_json: JsonOption = False,
) -> None:
    """Explain why a set is on the chart, or is not."""
    CliSession(config, integration, connection, as_json, url).run_and_exit(run_explain, text)


async def run_explain(session: CliSession, text: str) -> int:
    request = ExplainRequest(text=text, integration_ids=tuple(session.selected_keys))
    response = await session.call(EXPLAIN, request)
    if session.as_json:
        print_json(response)
    else:
        for explanation in response.connections:
            _print_explanation(session, explanation)

    if response.error:
        print_failure(response.error, as_json=False)
        return EXIT_FAILURE
    has_differences = any(explanation.has_differences for explanation in response.connections)
    return EXIT_DIFFERENCES if has_differences else EXIT_OK


def _print_explanation(session: CliSession, explanation: ConnectionExplanation) -> None:
    print_text(f"Connection {explanation.connection_name}", "bold")
    if not explanation.is_upload_only:
        _print_sets(f"{explanation.source_name} reports", explanation.desired_sets, "nothing")
    for warning in explanation.warnings:
        print_text(f"Warning: {warning}", "yellow", indent=4)
    for override in explanation.overrides:
        print_text(
            f"Override: {override.mode} {override.set_id}, by {override.created_by}, until "
            f"{format_display_time(override.until)}. Reason: {override.reason}",
            "yellow",
            indent=2,
        )
    for target in explanation.targets:
        _print_target(target)
    for remedy in explanation.remedies:
        print_text(remedy.advice, indent=2)
        session.suggest_command(remedy.command)
    if explanation.omitted_count:
        text = f"{explanation.omitted_count:,} more sets match. Search by a serial or an ID."
        print_text(text, "yellow", indent=2)
    print_text()


def _print_target(target: TargetExplanation) -> None:
    _print_sets(f"{target.name} has", target.current_sets, target.error or "no live set")
    set_count = len({change.set_id for change in (*target.changes, *target.blocked_changes)})

    def describe_change(change: PlannedChange) -> str:
        verb = "leave" if change.change_type is ChangeType.SKIP else change.change_type
        text = f"{verb} {'it' if set_count == 1 else change.set_id}: {change.reason}"
        if change.distance_metres:
            text += f", by {format_distance(change.distance_metres)}"
        return text

    for change in target.changes:
        print_text(f"The next run will {describe_change(change)}.", "cyan", indent=4)
    for change in target.blocked_changes:
        text = f"The circuit breaker blocks the change to {describe_change(change)}."
        if change.unverified_reason:
            text += f" It is unverified, as {change.unverified_reason.description}."
        print_text(text, "cyan", indent=4)


def _print_sets(heading: str, states: Sequence[SetState], empty_text: str) -> None:
    print_text(f"{heading}:" if states else f"{heading}: {empty_text}", indent=2)
    for state in states:
        print_text(format_set_label(state.set_id or "", state.serials), indent=4)
        for line in _describe_set(state):
            print_text(line, indent=6)


def _describe_set(state: SetState) -> list[str]:
    status = _STATUS_TEXTS[state.status]
    lines = [f"{status}: {state.status_detail}" if state.status_detail else status]

    if state.reported_manufacturer or state.vessel or state.account:
        owners = {
            "manufacturer": state.reported_manufacturer or state.manufacturer,
            "vessel": state.vessel,
            "account": state.account,
        }
        lines.append(", ".join(f"{label} {value}" for label, value in owners.items() if value))

    times = {"deployed": state.deployed, "hauled": state.hauled, "updated": state.updated}
    lines += (f"{label} {format_display_time(time)}" for label, time in times.items() if time)
    lines += (f"at {format_position(position)}  {position}" for position in state.positions)
    return lines
