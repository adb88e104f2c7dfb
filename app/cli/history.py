"""The history command: past writes, and what the charts showed at a position and time."""

from collections import defaultdict
from collections.abc import Sequence
from copy import replace
from pathlib import Path
from typing import Annotated

import typer

from app.actions.operations.history import HISTORY, MAX_HTTP_ENTRIES, HistoryRequest
from app.cli.files import require_writable, write_private_file
from app.cli.options import (
    ConfigOption,
    ConnectionOption,
    IntegrationsOption,
    JsonOption,
    UrlOption,
    create_typer,
)
from app.cli.output import EXIT_OK, format_display_time, format_set_label, print_json, print_text
from app.cli.session import CliSession
from app.domain.positions import Position, compute_distance_metres, format_position
from app.domain.trawl import find_endpoints
from app.reports.chart_reconstruction import ChartedSet
from app.reports.distances import format_distance
from app.reports.history import History, Write
from app.reports.history_csv import encode_csv

_MAX_PRINTED_ROWS = 200

cli = create_typer()


@cli.command()
def run_history_command(
    name: Annotated[
        str, typer.Argument(metavar="[SET]", help="A set ID, a serial or a device ID.")
    ] = "",
    since: Annotated[str, typer.Option(metavar="TIME", help="Writes from this time on.")] = "",
    until: Annotated[str, typer.Option(metavar="TIME", help="Writes up to this time.")] = "",
    near: Annotated[str, typer.Option(metavar="LAT,LON", help="Gear near this position.")] = "",
    within: Annotated[
        str, typer.Option(metavar="NM", help="The radius; 1 nautical mile by default.")
    ] = "",
    at: Annotated[
        str, typer.Option(metavar="TIME", help="What was charted at this time, or on this day.")
    ] = "",
    csv_path: Annotated[
        Path | None, typer.Option("--csv", metavar="FILE", help="Write a row for each write.")
    ] = None,
    url: UrlOption = None,
    config: ConfigOption = None,
    integration: IntegrationsOption = None,
    connection: ConnectionOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show past writes, or what was charted at a position.

    A time may be "2026-06-01 14:00", "tuesday" or "3 days ago", and is UTC unless it names a zone.
    A position may be 43.5,-69.25 or "43 30.0 N 69 15.0 W".
    """
    session = CliSession(config, integration, connection, as_json, url)
    request = HistoryRequest(
        name=name,
        since=since,
        until=until,
        near=near,
        within=within,
        at=at,
        integration_ids=tuple(session.selected_keys),
    )
    session.run_and_exit(run_history, request, csv_path, require_connections=False)


async def run_history(
    session: CliSession, request: HistoryRequest, csv_path: Path | None = None
) -> int:
    if csv_path:
        require_writable(csv_path)
    is_export = csv_path is not None or session.as_json
    if not is_export:
        request = replace(request, limit=_MAX_PRINTED_ROWS)
    elif session.url is not None:
        request = replace(request, limit=MAX_HTTP_ENTRIES)
    history = await session.call(HISTORY, request)

    if csv_path:
        write_private_file(csv_path, encode_csv(history.entries))
    if session.as_json:
        print_json(history)
    else:
        _print_history(history, include_writes=not csv_path)
        if not history.begins and session.url is None:
            description = session.runner.store.description
            print_text(f"It was read from {description}. --url queries a running service.")

    if csv_path:
        print_text(f"Writes: {len(history.entries):,}. Saved to {csv_path}", stderr=session.as_json)
    if history.more and is_export:
        warning = f"Warning: --url returns only the newest {MAX_HTTP_ENTRIES:,}. Narrow the query."
        print_text(warning, "yellow", stderr=True)
    return EXIT_OK


def _print_history(history: History, include_writes: bool) -> None:
    print_text(history.headline, "bold")
    for warning in history.warnings:
        print_text(f"Warning: {warning}", "yellow")

    charted = history.charted or []
    for charted_set in charted[:_MAX_PRINTED_ROWS]:
        _print_charted_set(charted_set)
    if len(charted) >= _MAX_PRINTED_ROWS:
        print_text(f"Only the first {_MAX_PRINTED_ROWS} are shown; --json lists all.", indent=2)
    if not include_writes:
        return

    if history.entries:
        print_text()
        _print_writes(history.entries)
    if history.more and len(history.entries) == _MAX_PRINTED_ROWS:
        print_text(f"\nThese are the newest {_MAX_PRINTED_ROWS} writes. --csv and --json list all.")
    if history.begins:
        print_text(f"\nThe journal begins at {format_display_time(history.begins)}.")


def _print_charted_set(charted: ChartedSet) -> None:
    print_text(format_set_label(charted.set_id, charted.serials), indent=2)
    summary = f"{charted.manufacturer or 'Unknown'} gear on {', '.join(charted.destinations)}"
    if charted.distance_nm is not None:
        summary += f", {charted.distance_nm:.2f} NM away"
    times = [
        f"{label} {format_display_time(time)}"
        for label, time in (("since", charted.since), ("until", charted.until))
        if time
    ]
    position = f"at {_format_endpoints(charted.positions)}"
    for line in filter(None, (summary, position, ", ".join(times), charted.caveat)):
        print_text(line, indent=4)


def _print_writes(writes: Sequence[Write]) -> None:
    """A write that went to several targets in the same minute is printed once."""
    groups: dict[tuple[str, ...], list[Write]] = defaultdict(list)
    for write in writes:
        minute = write.at[:16]
        key = (minute, write.set_id, _format_title(write), write.reason, *_list_details(write))
        groups[key].append(write)

    for group in groups.values():
        first = group[0]
        destinations = ", ".join(dict.fromkeys(write.destination for write in group))
        print_text(f"{format_display_time(first.at)}  {_format_title(first)}", "bold")
        print_text(format_set_label(first.set_id, first.serials), indent=2)
        for line in (f"{destinations}: {first.reason}", *_list_details(first)):
            print_text(line, indent=4)


def _format_title(write: Write) -> str:
    if write.rejection:
        return f"{write.change_type} (REJECTED)"
    if not write.confirmed:
        return f"{write.change_type} (UNCONFIRMED: it may or may not have been applied)"
    return write.change_type


def _list_details(write: Write) -> list[str]:
    lines = []
    if write.before and write.before != write.after:
        lines.append(f"was at {_format_endpoints(write.before)}")
    if write.after:
        is_accepted = write.confirmed and not write.rejection
        lines.append(f"{'now' if is_accepted else 'sent'} at {_format_endpoints(write.after)}")
    if metres := _compute_move_metres(write.before, write.after):
        lines.append(f"moved by {format_distance(metres)}")
    if write.distance_nm is not None:
        lines.append(f"{write.distance_nm:.2f} NM from --near")
    event_time = format_display_time(write.event_at)
    lines.append(f"dated {event_time}; by {write.connection} ({write.trigger})")
    if write.note:
        lines.append(f"the operator's reason: {write.note}")
    if write.rejection:
        lines.append(f"rejected: {write.rejection}")
    return lines


def _compute_move_metres(before: Sequence[Position], after: Sequence[Position]) -> float:
    """An entry does not pair its positions, so each is matched to the nearest."""
    if len(before) != len(after):
        return 0
    distances = [min(compute_distance_metres(old, new) for new in after) for old in before]
    return round(max(distances, default=0), 2)


def _format_endpoints(positions: Sequence[Position]) -> str:
    return " to ".join(dict.fromkeys(map(format_position, find_endpoints(positions))))
