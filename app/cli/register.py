"""The register command."""

from contextlib import aclosing
from typing import Annotated

import anyio
import typer

from app.actions.registration import register_integration_types
from app.cli.options import JsonOption, create_typer
from app.cli.output import print_json, print_text
from app.gundi.portal import PortalClient
from app.settings import load_settings

cli = create_typer()


@cli.command()
def run_register_command(
    service_url: Annotated[
        str | None, typer.Option(metavar="URL", help="Where the portal reaches the service.")
    ] = None,
    slug: Annotated[
        str | None, typer.Option(metavar="TYPE", help="Only this type, such as rmwhub.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Register the integration types with the Gundi portal."""
    settings = load_settings()
    if slug:
        settings = settings.copy(update={"integration_type_slug": slug})

    async def register_types() -> list[str]:
        async with aclosing(PortalClient(settings)) as portal:
            return await register_integration_types(portal, settings, service_url)

    slugs = anyio.run(register_types)
    if as_json:
        print_json({"registered": slugs})
    else:
        print_text(f"Registered {' and '.join(slugs)}.")
