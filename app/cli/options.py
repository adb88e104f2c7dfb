"""The options that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

ConfigOption = Annotated[
    Path | None,
    typer.Option(
        "--config", metavar="FILE", envvar="GEARSYNC_CONFIG", help="A TOML file of connections."
    ),
]
IntegrationsOption = Annotated[
    list[str] | None,
    typer.Option(
        "--integration", metavar="ID", help="A connection in the Gundi portal. Repeatable."
    ),
]
ConnectionOption = Annotated[
    str | None, typer.Option("--connection", metavar="NAME", help="Only this connection.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]
UrlOption = Annotated[
    str | None,
    typer.Option("--url", metavar="URL", help="Call the service at this URL, with API_TOKEN."),
]
YesOption = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask for confirmation.")]
HostOption = Annotated[str, typer.Option(help="The address to listen on.")]


def create_typer() -> typer.Typer:
    """Return the `cli` of a command's module. With several commands, it is a group."""
    return typer.Typer(add_completion=False, rich_markup_mode=None)
