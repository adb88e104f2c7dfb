"""The entry point. A command's module is imported only when it runs, so that start-up is quick."""

import sys
from importlib import import_module
from typing import Annotated, Any, override

import typer
from typer.core import TyperCommand, TyperGroup

from app import __version__
from app.errors import SyncError

# Each command is the `cli` of the module app.cli.NAME.
COMMAND_SUMMARIES = {
    "demo": "Run the service against a simulated fleet.",
    "serve": "Run the service.",
    "sync": "Sync once.",
    "check": "Test every credential and URL, and the state store.",
    "status": "Show the health of each chart, and what to do next.",
    "audit": "Compare the sources, the sites and the hub.",
    "explain": "Explain why a set is on the chart, or is not.",
    "history": "Show past writes, or what was charted at a position.",
    "haul": "Haul sets that no source reports as deployed.",
    "approve": "Apply the changes that the circuit breaker blocks.",
    "backup": "Write the whole state store to one file.",
    "restore": "Restore the state store from a backup.",
    "override": "Hide or keep one set, whatever its source reports.",
    "login": "Sign in to EdgeTech, and print the token_json.",
    "register": "Register the integration types with the Gundi portal.",
    "sandbox": "Serve a fake server for every external service.",
}


def load_command(name: str) -> Any:
    """Import a command. Typer does not export the base class of commands and groups."""
    command = typer.main.get_command(import_module(f"app.cli.{name}").cli)
    command.name = name
    return command


class _LazyGroup(TyperGroup):
    """Lists the commands by their summaries, and loads the one that is invoked."""

    def __init__(self, **attributes: Any) -> None:
        super().__init__(**attributes)
        for name, summary in COMMAND_SUMMARIES.items():
            self.add_command(TyperCommand(name, short_help=summary))

    @override
    def resolve_command(self, ctx: Any, args: list[str]) -> tuple[str | None, Any, list[str]]:
        if args[0] in COMMAND_SUMMARIES:
            self.add_command(load_command(args[0]))
        return super().resolve_command(ctx, args)


cli = typer.Typer(
    cls=_LazyGroup,
    no_args_is_help=True,
    context_settings={"help_option_names": ["-h", "--help"]},
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    help="Sync charts of ropeless gear. Exit codes: 0 success, 1 differences found, 2 failure.",
)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(__version__)
        raise typer.Exit


@cli.callback()
def _declare_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


def main(arguments: list[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        cli(arguments, prog_name="gearsync")
    except Exception as error:
        from app.cli.output import EXIT_FAILURE, print_failure

        print_failure(_describe_error(error), as_json="--json" in arguments)
        sys.exit(EXIT_FAILURE)


def _describe_error(error: Exception) -> str:
    from app.logs import report_unexpected_error

    if isinstance(error, SyncError | ChildProcessError):
        return str(error)
    if not isinstance(error, OSError) or not error.strerror:
        return report_unexpected_error(error)
    if error.filename:
        return f"{error.filename}: {error.strerror}."
    return f"{error.strerror}."
