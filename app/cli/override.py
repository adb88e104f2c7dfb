"""`gearsync override`: overrule the source for one set."""

from typing import Annotated

import typer

from app.actions.operations.override import (
    CREATE_OVERRIDE,
    DELETE_OVERRIDE,
    LIST_OVERRIDES,
    CreateOverrideRequest,
    DeleteOverrideRequest,
    ListOverridesRequest,
)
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
    EXIT_OK,
    format_display_time,
    format_set_label,
    print_json,
    print_text,
)
from app.cli.session import CliSession
from app.domain.overrides import OverrideMode, OverrideView

cli = create_typer()

SetArgument = Annotated[
    str, typer.Argument(metavar="SET", help="A set ID, a serial or a device ID.")
]
_MODE_SUMMARIES = {
    OverrideMode.HIDE: "Treat a set as hauled, although its source reports it as deployed.",
    OverrideMode.KEEP: "Treat a set as deployed at its last live positions, even if it was hauled.",
}


@cli.callback(no_args_is_help=True)
def _declare_group() -> None:
    """Overrule the source for one deployment, on all of a connection's sites."""


def _add_create_command(mode: OverrideMode) -> None:
    @cli.command(mode.value, help=_MODE_SUMMARIES[mode])
    def run_create_command(
        set_name: SetArgument,
        reason: Annotated[str, typer.Option(metavar="TEXT", help="Why, for the journal.")],
        until: Annotated[
            str | None,
            typer.Option(
                metavar="TIME",
                help="When it ends, such as monday or '3 days'. Default 7 days, at most 30.",
            ),
        ] = None,
        yes: YesOption = False,
        config: ConfigOption = None,
        integration: IntegrationsOption = None,
        connection: ConnectionOption = None,
        url: UrlOption = None,
        as_json: JsonOption = False,
    ) -> None:
        session = CliSession(config, integration, connection, as_json, url)
        request = CreateOverrideRequest(
            connection_id=session.get_single_key("override"),
            set_name=set_name,
            mode=mode,
            reason=reason,
            until=until,
        )
        session.run_and_exit(_run_create, request, yes)


for _mode in OverrideMode:
    _add_create_command(_mode)


@cli.command("list")
def run_list_command(
    config: ConfigOption = None,
    integration: IntegrationsOption = None,
    connection: ConnectionOption = None,
    url: UrlOption = None,
    as_json: JsonOption = False,
) -> None:
    """List the active overrides."""
    session = CliSession(config, integration, connection, as_json, url)
    request = ListOverridesRequest(connection_id=session.get_single_key("override"))
    session.run_and_exit(_run_list, request, require_connections=False)


@cli.command("delete")
def run_delete_command(
    set_name: SetArgument,
    yes: YesOption = False,
    config: ConfigOption = None,
    integration: IntegrationsOption = None,
    connection: ConnectionOption = None,
    url: UrlOption = None,
    as_json: JsonOption = False,
) -> None:
    """Delete a set's override, so that the next run applies the source's state."""
    session = CliSession(config, integration, connection, as_json, url)
    request = DeleteOverrideRequest(
        set_id=set_name, connection_id=session.get_single_key("override")
    )
    session.run_and_exit(_run_delete, request, yes, require_connections=False)


async def _run_create(
    session: CliSession, request: CreateOverrideRequest, skip_confirmation: bool
) -> int:
    await session.prepare_write("override", skip_confirmation)
    override = await session.call(CREATE_OVERRIDE, request)
    if session.as_json:
        print_json(override)
    else:
        _print_override(override)
        print_text("The next run applies it. To apply it now, run:")
        session.suggest_command("gearsync sync")
    return EXIT_OK


async def _run_list(session: CliSession, request: ListOverridesRequest) -> int:
    response = await session.call(LIST_OVERRIDES, request)
    if session.as_json:
        print_json(response)
        return EXIT_OK
    for override in response.overrides:
        _print_override(override)
    if not response.overrides:
        print_text("No override is active.")
    return EXIT_OK


async def _run_delete(
    session: CliSession, request: DeleteOverrideRequest, skip_confirmation: bool
) -> int:
    await session.prepare_write("override", skip_confirmation)
    await session.call(DELETE_OVERRIDE, request)
    if session.as_json:
        print_json({"deleted": request.set_id})
    else:
        print_text("Deleted the override. The next run applies the source's state.")
    return EXIT_OK


def _print_override(override: OverrideView) -> None:
    print_text(f"{override.mode}  {format_set_label(override.set_id, override.serials)}", "bold")
    print_text(f"{override.connection_id}, until {format_display_time(override.until)}", indent=2)
    print_text(f"{override.created_by}: {override.reason}", indent=2)
