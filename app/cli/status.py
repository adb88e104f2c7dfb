"""The status command: one screen with each connection's conditions and next steps."""

from collections import defaultdict
from collections.abc import Sequence
from copy import replace

from app.actions.operations.status import GET_STATUS, StatusRequest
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
    EXIT_OK,
    format_display_time,
    format_set_label,
    print_json,
    print_text,
)
from app.cli.session import CliSession
from app.domain.times import DAY, HOUR, MINUTE
from app.monitoring.advice import Advice, AdviceKind
from app.monitoring.conditions import NOT_FRESH_CODES, ConditionCode
from app.monitoring.records import NamedSet
from app.monitoring.status import ConditionStatus, ConnectionStatus, Status, TargetStatus

_MAX_LISTED_SETS = 3

cli = create_typer()


@cli.command()
def run_status_command(
    url: UrlOption = None,
    config: ConfigOption = None,
    integration: IntegrationsOption = None,
    connection: ConnectionOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show each connection's conditions, and what to do next.

    It exits with 0 only if a successful run is recorded and no condition is active.
    """
    CliSession(config, integration, connection, as_json, url).run_and_exit(
        run_status, require_connections=False
    )


async def run_status(session: CliSession) -> int:
    status = await session.call(GET_STATUS, StatusRequest())
    keys = session.connection_ids or session.selected_keys
    selected = [
        connection
        for connection in status.connections
        if not keys or _get_keys(connection) & set(keys)
    ]
    unknown_keys = [
        key for key in keys if not any(key in _get_keys(connection) for connection in selected)
    ]

    codes = {condition.code for condition in status.conditions}
    codes.update(*(connection.condition_codes for connection in selected))
    has_success = not unknown_keys and any(connection.last_success for connection in selected)

    if session.as_json:
        is_fresh = has_success and codes.isdisjoint(NOT_FRESH_CODES)
        print_json(replace(status, fresh=is_fresh, connections=selected))
    else:
        _print_status(session, replace(status, connections=selected), codes, has_success)
    if unknown_keys or not selected:
        _print_no_runs_message(session, unknown_keys)
    return EXIT_OK if has_success and not codes else EXIT_DIFFERENCES


def _get_keys(connection: ConnectionStatus) -> set[str]:
    return {connection.id, connection.name.lower()}


def _print_no_runs_message(session: CliSession, keys: Sequence[str]) -> None:
    subject = f" of {', '.join(keys)}" if keys else ""
    if session.url is not None:
        text = f"The service has recorded no run{subject}."
    else:
        text = (
            f"No run{subject} is recorded in {session.runner.store.description}. "
            "If the service keeps its state elsewhere, set its STATE_DIR or REDIS_URL here too, "
            "or query it with --url."
        )
    print_text(text, "red", stderr=session.as_json)


def _print_status(
    session: CliSession, status: Status, codes: set[ConditionCode], has_success: bool
) -> None:
    targets = [target for connection in status.connections for target in connection.destinations]
    name_width = max((len(target.name) for target in targets), default=0)
    for connection in status.connections:
        _print_connection(session, connection, name_width)
    if not status.connections:
        _print_conditions(status.conditions)

    time = format_display_time(status.at)
    if codes:
        print_text(f"Active at {time}: {', '.join(sorted(codes))}.", "red")
    elif has_success and any(target.error for target in targets):
        print_text(f"No condition is active yet at {time}, but runs are failing.", "yellow")
    elif has_success:
        print_text(f"No condition is active at {time}.", "green")
    elif status.connections:
        print_text(f"No successful run is recorded at {time}.", "red")


def _print_connection(session: CliSession, connection: ConnectionStatus, name_width: int) -> None:
    print_text(f"{connection.name} (dry runs)" if connection.dry_run else connection.name, "bold")
    if not connection.destinations:
        print_text(connection.error or "No site has been synced yet.", indent=2)
    for target in connection.destinations:
        _print_target_line(target, name_width)
    _print_conditions(connection.conditions)
    _print_target_details(connection.destinations)

    for override in connection.overrides:
        label = format_set_label(override.set_id, override.serials)
        print_text(f"Override: {override.mode} {label}", indent=2)
        until = format_display_time(override.until)
        print_text(f"by {override.created_by}, until {until}: {override.reason}", indent=4)

    advice_by_kind: dict[AdviceKind, Advice] = {}
    for advice_list in (connection.advice, *(target.advice for target in connection.destinations)):
        for advice in advice_list:
            advice_by_kind.setdefault(advice.kind, advice)
    for advice in advice_by_kind.values():
        print_text(f"Next: {advice.text}", indent=2)
        if advice.command:
            session.suggest_command(advice.command)
    print_text()


def _print_conditions(conditions: Sequence[ConditionStatus]) -> None:
    for heading, message in map(_format_condition, conditions):
        print_text(heading, "red", indent=2)
        print_text(message, indent=4)


def _format_condition(condition: ConditionStatus) -> tuple[str, str]:
    return f"{condition.code} since {format_display_time(condition.since)}", condition.message


def _print_target_line(target: TargetStatus, name_width: int) -> None:
    if target.state == "stale":
        state, colour = "STALE", "red"
    elif target.state == "paused":
        state, colour = "paused", "yellow"
    elif target.error or target.conditions:
        state, colour = "failing", "yellow"
    else:
        state, colour = "fresh", "green"

    seconds = target.seconds_since_success
    summary = "never synced" if seconds is None else f"synced {_format_duration(seconds)} ago"
    if target.live_count is not None:
        summary += f", {target.live_count:,} live"
    print_text(f"{target.name:{name_width}}  {state:7}  {summary}", colour, indent=2)


def _print_target_details(targets: Sequence[TargetStatus]) -> None:
    """Print once each paragraph that several targets share."""
    names_by_paragraph: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for target in targets:
        for paragraph in filter(None, _list_paragraphs(target)):
            names_by_paragraph[paragraph].append(target.name)
    for (heading, *lines), names in names_by_paragraph.items():
        if len(names) < len(targets):
            heading = f"{', '.join(names)}: {heading}"
        print_text(heading, indent=2)
        for line in lines:
            print_text(line, indent=4)


def _list_paragraphs(target: TargetStatus) -> list[tuple[str, ...]]:
    paragraphs: list[tuple[str, ...]] = list(map(_format_condition, target.conditions))
    is_failing = any(advice.kind is AdviceKind.FAILING for advice in target.advice)
    if target.failing_since and target.error and is_failing and target.state != "stale":
        since = format_display_time(target.failing_since)
        paragraphs.append((f"failing since {since}", target.error))
    paragraphs += [
        _format_sets("blocked sets", target.blocked_sets, target.blocked_count),
        _format_sets("skipped records", target.skipped_sets, target.skipped_count),
        _format_sets("orphaned sets", target.orphaned_sets, target.orphaned_count),
    ]
    if summary := target.list_summary:
        mode = "synced incrementally" if summary.is_incremental else "listed in full"
        paragraphs.append((f"{mode}, as {summary.reason}",))
    return paragraphs


def _format_sets(label: str, sets: Sequence[NamedSet], count: int) -> tuple[str, ...]:
    if not count:
        return ()
    lines = [f"{label}: {count:,}"]
    for summary in sorted(sets, key=lambda summary: summary.name)[:_MAX_LISTED_SETS]:
        reason = summary.reason
        if summary.change_type:
            reason = f"{summary.change_type}, {reason}"
        lines.append(f"{format_set_label(summary.name, summary.serials)}: {reason}")
    if count > _MAX_LISTED_SETS:
        lines.append(f"... and {count - _MAX_LISTED_SETS:,} more")
    return tuple(lines)


def _format_duration(seconds: int) -> str:
    for unit_seconds, unit_name in ((DAY, "days"), (HOUR, "h"), (MINUTE, "min")):
        if seconds >= 2 * unit_seconds:
            return f"{seconds // unit_seconds} {unit_name}"
    return f"{seconds} s"
