"""The haul command."""

from copy import replace
from datetime import datetime
from typing import Annotated

import typer

from app.actions.operations.haul import HAUL, HaulArguments, HaulResponse, PlannedHaul
from app.cli.options import (
    ConfigOption,
    ConnectionOption,
    IntegrationsOption,
    JsonOption,
    UrlOption,
    YesOption,
    create_typer,
)
from app.cli.output import (
    EXIT_DIFFERENCES,
    EXIT_FAILURE,
    EXIT_OK,
    format_set_label,
    print_failure,
    print_json,
    print_text,
    require_confirmation,
)
from app.cli.run_output import print_issues
from app.cli.session import CliSession
from app.domain.reasons import Reason
from app.domain.times import DAY
from app.monitoring.formatting import format_count, format_set_count

cli = create_typer()


@cli.command()
def run_haul_command(
    sets: Annotated[
        list[str] | None,
        typer.Argument(metavar="[SET]...", help="Set IDs, serials or device IDs."),
    ] = None,
    ghosts: Annotated[
        bool, typer.Option("--ghosts", help="Every orphaned set: one that no source reports.")
    ] = False,
    older_than: Annotated[
        float | None,
        typer.Option(metavar="DAYS", min=0, help="Only sets deployed longer ago than this."),
    ] = None,
    reason: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Why, for the journal.")
    ] = None,
    force: Annotated[
        bool,
        typer.Option("--force", help="Allow --ghosts when most of the source's data is missing."),
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="List the sets; write nothing.")
    ] = False,
    yes: YesOption = False,
    url: UrlOption = None,
    config: ConfigOption = None,
    integration: IntegrationsOption = None,
    connection: ConnectionOption = None,
    as_json: JsonOption = False,
) -> None:
    """Haul sets whose gear was retrieved.

    It lists the sets and asks first. A set that a source reports as deployed always stays.
    """
    session = CliSession(config, integration, connection, as_json, url)
    arguments = HaulArguments(
        integration_ids=tuple(session.selected_keys),
        names=tuple(sets or ()),
        selects_orphans=ghosts,
        min_age_days=older_than,
        reason=reason,
        force=force,
        dry_run=dry_run,
    )
    session.run_and_exit(_run_haul, arguments, yes)


async def _run_haul(session: CliSession, arguments: HaulArguments, skip_confirmation: bool) -> int:
    is_confirmed = skip_confirmation and not arguments.dry_run
    if is_confirmed:
        await session.prepare_write("haul", skip_confirmation)
    response = await session.call(HAUL, replace(arguments, dry_run=not is_confirmed))
    set_count = format_set_count(len(response.sets))
    if not session.as_json:
        _print_selection(response, session.now)

    if arguments.dry_run or not response.sets:
        if session.as_json:
            print_json(response)
        elif response.sets:
            print_text(f"This is a dry run: {set_count} would be hauled.")
        else:
            print_text("There is no set to haul.")
        return EXIT_DIFFERENCES if response.sets else EXIT_OK

    if not is_confirmed:
        await session.prepare_write("haul", skip_confirmation)
        require_confirmation(f"Mark {set_count} as hauled?")
        response = await session.call(HAUL, replace(arguments, checksum=response.checksum))

    if session.as_json:
        print_json(response)
    else:
        _print_haul_counts(response)
    if response.detail:
        print_failure(response.detail, as_json=False)
        return EXIT_FAILURE
    return EXIT_OK


def _print_selection(response: HaulResponse, now: int) -> None:
    print_issues("Not selected", response.excluded)
    if not response.sets:
        return
    print_text(f"To be hauled: {format_set_count(len(response.sets))}", "bold")
    for haul in response.sets:
        details = _format_age(haul, now)
        if haul.reason_code != Reason.MANUAL_HAUL:
            details += f"; {haul.reason}"
        print_text(format_set_label(haul.set_id, haul.serials), indent=2)
        print_text(f"{', '.join(haul.target_names)}: {details}", indent=4)
    print_text()


def _format_age(haul: PlannedHaul, now: int) -> str:
    if haul.deployed is None:
        return "no deploy time"
    deployed = datetime.fromisoformat(haul.deployed)
    age_days = max(0, now - int(deployed.timestamp())) // DAY
    return f"deployed {deployed.date()}, {format_count(age_days, 'day')} ago"


def _print_haul_counts(response: HaulResponse) -> None:
    for report in response.connections:
        for run in (report, *(report.relayed or ())):
            for target in run.targets:
                if target.hauled and not run.is_dry_run:
                    set_count = format_set_count(target.hauled)
                    print_text(f"Hauled {set_count} on {target.name}.", "green")
