"""The sandbox command."""

import shlex
import signal
import threading
from pathlib import Path
from typing import Annotated

import typer

from app.cli.options import HostOption, create_typer
from app.cli.output import print_command, print_text, print_unwrapped
from app.errors import ConfigurationError
from app.sandbox.environment import Sandbox
from app.sandbox.server import SandboxServer

_FAULT_DESCRIPTIONS = {
    "ghost": "an orphaned set",
    "missing": "a site loses a trawl",
    "outage": "a site is down",
    "hang": "a site never responds",
    "ineffective": "a site ignores writes",
    "flip": "the hub trips the breaker",
    "empty": "the hub returns no sets",
}
_CONFIG_HEADER = "# Written by gearsync sandbox. None of these credentials is real.\n\n"

cli = create_typer()


@cli.command()
def run_sandbox_command(
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write its connections to this new file.")
    ] = None,
    host: HostOption = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535)] = 8900,
    sets: Annotated[int, typer.Option(min=1, max=200_000, help="How many sets are deployed.")] = 60,
    fish_every: Annotated[
        float,
        typer.Option(
            min=0, metavar="SECONDS", help="The interval between fleet events; 0 for none."
        ),
    ] = 20,
    seed: Annotated[int, typer.Option(help="Another seed gives another fleet.")] = 1,
) -> None:
    """Serve a fake server for every external service."""
    server = SandboxServer(host, port)
    stop_event = threading.Event()
    sandbox = server.sandbox = Sandbox(server.url, seed=seed)
    connections = _CONFIG_HEADER + sandbox.render_connections_file()
    if config and config.exists() and config.read_bytes() != connections.encode():
        raise ConfigurationError(
            f"{config} exists, and has other content. Give --config a new file."
        )
    sandbox.fleet.populate(sets)
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda *_: stop_event.set())
    with server.run_in_thread():
        if config:
            config.write_bytes(connections.encode())
        print_text(f"The sandbox is at {server.url}, with {sets:,} deployed sets. Ctrl-C stops it.")
        _print_usage(sandbox, config)
        while not stop_event.wait(fish_every or None):
            server.call_in_server_thread(lambda: sandbox.fleet.simulate_activity(2))


def _print_usage(sandbox: Sandbox, config: Path | None) -> None:
    url = sandbox.url
    portal_variables = sandbox.build_environment()
    service_variables = {
        "API_TOKEN": "sandbox",
        "ALERT_URLS": f"{url.replace('http', 'json', 1)}/inbox/alerts",
        "HEARTBEAT_URL": f"{url}/inbox/heartbeat",
    }
    if config:
        variables = {
            "GEARSYNC_CONFIG": str(config.resolve()),
            "EDGETECH_TOKEN_URL": portal_variables["EDGETECH_TOKEN_URL"],
        }
    else:
        variables = portal_variables
    integration_options = " ".join(
        f"--integration {key}" for key in reversed(sandbox.integration_ids.values())
    )
    options = "" if config else integration_options

    print_text("\nIn another terminal:", "bold")
    print_unwrapped("    export STATE_DIR=$(mktemp -d)")
    for name, value in (variables | service_variables).items():
        print_unwrapped(f"    export {name}={shlex.quote(value)}")
    print_command(f"gearsync sync --yes {options}")
    print_command("gearsync status")
    if config:
        print_text("Without --config, it says how to use its portal in place of a file.")
    else:
        print_text(
            "With --config FILE, it writes its connections to a file, which needs no portal."
        )

    print_text("\nFor the console:", "bold")
    print_command(f"gearsync serve {options}")
    print_text("Then open http://127.0.0.1:8080/console and give it the token: sandbox")

    print_text("\nTo inject a fault:", "bold")
    for fault, description in _FAULT_DESCRIPTIONS.items():
        print_unwrapped(f"    curl -X POST {url}/plant/{fault:12}# {description}")
    print_text("The same with -X DELETE ends any of the last three. To see the alerts:")
    print_command(f"curl {url}/inbox")
