"""The serve command."""

import socket
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from datetime import UTC, datetime
from typing import Annotated

import anyio
import typer
import uvicorn
from cronsim import CronSim

from app.actions import admission
from app.actions.connections_file import FileDirectory
from app.actions.scheduler import iter_crontabs, load_scheduled_connections
from app.actions.services import Services, open_services
from app.api.application import create_app
from app.api.auth import validate_startup_settings
from app.cli.options import ConfigOption, HostOption, IntegrationsOption, create_typer
from app.cli.output import print_text
from app.errors import SyncError
from app.integrations.configs import ScheduledActionConfig
from app.integrations.registry import get_integration_type
from app.logs import configure_logging
from app.reconcile.connection import Connection
from app.reconcile.request import SyncRequest
from app.settings import load_settings
from app.storage.factory import require_supported_store

cli = create_typer()


@cli.command()
def run_serve_command(
    config: ConfigOption = None,
    integration: IntegrationsOption = None,
    host: HostOption = "127.0.0.1",
    port: Annotated[int, typer.Option(envvar="PORT", min=0, max=65535)] = 8080,
) -> None:
    """Run the service.

    With --config or --integration it keeps their schedules itself.
    """
    integrations = integration or []
    settings = load_settings()
    validate_startup_settings(settings)
    anyio.run(require_supported_store, settings)
    directory = FileDirectory(config) if config and not integrations else None
    if directory:
        directory.list_connections()  # an invalid file fails the start, rather than every run
    is_ipv6 = ":" in host
    family = socket.AF_INET6 if is_ipv6 else socket.AF_INET
    with socket.create_server((host, port), family=family) as probe:
        port = probe.getsockname()[1]

    @asynccontextmanager
    async def open_serving_services() -> AsyncIterator[Services]:
        async with (
            open_services(settings, directory) as services,
            anyio.create_task_group() as tasks,
        ):
            # In the background, so that a slow portal does not delay the start.
            tasks.start_soon(_print_schedules, services, integrations)
            yield services
            tasks.cancel_scope.cancel()

    configure_logging(settings.log_level)
    url_host = f"[{host}]" if is_ipv6 else host
    print_text(f"The console is at http://{url_host}:{port}/console")
    uvicorn.run(
        create_app(open_serving_services, integrations),
        host=host,
        port=port,
        log_config=None,
        timeout_graceful_shutdown=9,
    )


async def _print_schedules(services: Services, integrations: Sequence[str]) -> None:
    connections = await load_scheduled_connections(
        services.directory, services.clock, integrations, {}
    )
    for connection in connections.values():
        try:
            _print_schedule(connection, services.settings.dry_run)
        except SyncError as error:
            print_text(f"{connection.name} cannot be synced: {error}", "red")
    for key in integrations:
        if key not in connections:
            print_text(
                f"{key} could not be read from the portal. It is synced once it can be.", "red"
            )
    if connections or integrations:
        return
    if services.settings.gundi_api_base_url:
        print_text("It keeps no schedule of its own, and syncs when the Gundi portal triggers it.")
    else:
        print_text(
            "There is nothing to sync. "
            "Give --config FILE, or set GUNDI_API_BASE_URL for the portal.",
            "yellow",
        )


def _print_schedule(connection: Connection, forces_dry_run: bool) -> None:
    integration = get_integration_type(connection.type)
    configs = admission.build_run_configs(connection, integration, SyncRequest(connection.id))
    pause_reason = admission.get_pause_reason(connection, integration, configs)
    if pause_reason:
        print_text(f"{connection.name} is not synced, as {pause_reason}.", "yellow")
        return
    sites = ", ".join(site.name for site in connection.sites) or "no site yet"
    is_dry_run = forces_dry_run or ScheduledActionConfig.parse_config(configs.sync).dry_run
    suffix = " (dry runs: nothing is written)" if is_dry_run else ""
    print_text(f"{connection.name} syncs {integration.source_name} with {sites}{suffix}", "bold")
    for action, crontab in iter_crontabs(connection):
        run_times = CronSim(crontab, datetime.now(UTC))
        schedule = run_times.explain().lower()
        next_time = next(run_times)
        print_text(f"{action.name}: {schedule}; next at {next_time:%Y-%m-%d %H:%M} UTC", indent=2)
