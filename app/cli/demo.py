"""The demo command."""

import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec
import typer

from app.actions.operations.history import HistoryRequest
from app.cli.audit import run_audit
from app.cli.history import run_history
from app.cli.options import create_typer
from app.cli.output import (
    EXIT_DIFFERENCES,
    EXIT_FAILURE,
    EXIT_OK,
    print_command,
    print_failure,
    print_text,
)
from app.cli.run_output import print_counts
from app.cli.session import CliSession
from app.cli.status import run_status
from app.reports.run_report import SyncReport
from app.sandbox.environment import SYNC_ACTION_IDS, Sandbox
from app.sandbox.server import SandboxServer
from app.sandbox.service_process import ServiceProcess
from app.settings import Settings


class _Cycle(NamedTuple):
    description: str
    event_count: int = 0  # of deploys, moves and hauls
    injects_faults: bool = False


_CYCLES = (
    _Cycle("The sites are empty, and 120 sets are deployed."),
    _Cycle("The boats haul, deploy and move gear.", 24),
    _Cycle("They continue, while a site drops responses and the hub returns one 502.", 24, True),
    _Cycle("Nothing has changed, so nothing should be written."),
)

cli = create_typer()


@cli.command()
def run_demo_command(
    html: Annotated[Path, typer.Option(metavar="FILE", help="Where the audit page goes.")] = Path(
        "demo-audit.html"
    ),
) -> None:
    """Run the service against a simulated fleet."""
    raise typer.Exit(run_demo(html))


def run_demo(html: Path) -> int:
    with tempfile.TemporaryDirectory() as name, SandboxServer().run_in_thread() as server:
        directory = Path(name)
        sandbox = server.sandbox
        sandbox.fleet.populate(120)
        service = ServiceProcess(directory, sandbox.build_environment())
        exit_code = EXIT_FAILURE
        try:
            with service:
                print_text(
                    f"The sandbox is at {server.url}, and the service at {service.http.base_url}.\n"
                )
                exit_code = max(
                    _run_cycle(index, sandbox, service) for index in range(len(_CYCLES))
                )
        finally:
            if exit_code == EXIT_FAILURE:
                _preserve_service_log(service)
        settings = Settings.construct(
            state_dir=directory / "state",
            edgetech_token_url=sandbox.build_environment()["EDGETECH_TOKEN_URL"],
        )
        _print_records(sandbox, CliSession(None, None, None, False, settings=settings))

        print_text(
            "For the audit to find: an orphaned set is inserted, a site loses a trawl, "
            "and the boats continue.\n",
            "bold",
        )
        sandbox.insert_orphaned_set()
        sandbox.delete_live_set()
        sandbox.fleet.simulate_activity(3)
        config = directory / "sandbox.toml"
        config.write_text(sandbox.render_connections_file())
        session = CliSession(config, None, None, False, settings=settings)
        # The remedies' commands would name a sandbox that is about to end.
        audit_exit_code = session.run_command(partial(run_audit, with_remedies=False), html, None)
    return EXIT_FAILURE if audit_exit_code == EXIT_FAILURE else exit_code


def _preserve_service_log(service: ServiceProcess) -> None:
    """Copy the log out of the demo's temporary directory, which is about to be deleted."""
    with tempfile.NamedTemporaryFile(prefix="gearsync-", suffix=".log", delete=False) as file:
        file.write(service.log_path.read_bytes())
    print_text(f"The log of the demo's service is in {file.name}", stderr=True)


def _print_records(sandbox: Sandbox, session: CliSession) -> None:
    hauled = [subject.id for subject in sandbox.sites[0].store.sets.values() if not subject.is_live]
    if hauled:
        print_text("Every write is in the journal. These are the writes of one set:", "bold")
        print_command(f"gearsync history {hauled[0]}")
        session.run_command(run_history, HistoryRequest(name=hauled[0]))
    print_text("\nThis is the status of the charts:", "bold")
    print_command("gearsync status")
    session.run_command(run_status)
    print_text()


def _run_cycle(index: int, sandbox: Sandbox, service: ServiceProcess) -> int:
    cycle = _CYCLES[index]
    print_text(f"Cycle {index + 1}. {cycle.description}", "bold")
    sandbox.fleet.simulate_activity(cycle.event_count)
    if cycle.injects_faults:
        sandbox.sites[0].drop_next_response(times=2)
        sandbox.hub.inject_fault("search_hub", 502, times=1)

    initial_write_count = sandbox.write_count
    for slug in ("edgetech", "rmwhub"):
        started_at = time.monotonic()
        response = service.push_trigger(sandbox.integration_ids[slug], SYNC_ACTION_IDS[slug])
        print_text(f"{slug}: {time.monotonic() - started_at:.2f} s")
        report = msgspec.convert(response, SyncReport)
        print_counts(report)
        if report.error:
            print_failure(report.error, as_json=False)
            return EXIT_FAILURE

    mismatches = sandbox.find_mismatches()
    expects_no_writes = index > 0 and not cycle.event_count
    if expects_no_writes and sandbox.write_count > initial_write_count:
        mismatches.append("It wrote although nothing had changed")
    if mismatches:
        print_text("; ".join(mismatches) + ".\n", "red")
        return EXIT_DIFFERENCES
    print_text("Both sites and the hub agree with the fleet.\n", "green")
    return EXIT_OK
