"""sync, approve and haul: the same in this process and through --url, and safe with a new store."""

import json
import os
import pty
import subprocess
import sys

import pytest

from app.sandbox.service_process import ServiceProcess, build_isolated_environment
from tests.support.cli_output import get_output_text, parse_suggested_command
from tests.support.harness import DAY


@pytest.fixture(params=["local", "remote"])
def run_command(request, run_cli, sandbox, tmp_path):
    """Run a command on the sandbox's connections file, or on a service that serves that file."""
    if request.param == "local":
        yield run_cli
        return

    never = '\nschedule = "0 0 29 2 *"\ntype ='
    served_text = sandbox.render_connections_file().replace("\ntype =", never)
    (tmp_path / "served.toml").write_text(served_text)
    with ServiceProcess(tmp_path, sandbox.build_environment(), ["--config=served.toml"]) as service:
        token = service.http.headers["authorization"].removeprefix("Bearer ")

        def run_remotely(*arguments, **options):
            url = f"--url={service.http.base_url}"
            return run_cli(*arguments, url, API_TOKEN=token, STATE_DIR="unused", **options)

        yield run_remotely
    assert not (tmp_path / "unused").exists()


def block_hauls(run_command, sandbox):
    trawls = [sandbox.fleet.deploy_trawl("RMWHub", sandbox.now() - DAY) for _ in range(12)]
    run_command("sync")
    sandbox.hub.report_all_hauled()
    return trawls


def test_sync_and_check_report_the_same_on_either_transport(run_command, sandbox):
    sandbox.fleet.populate(6)

    dry_run = run_command("sync", "--dry-run")
    write_count = sandbox.write_count
    sync = run_command("sync", "--json")
    check = run_command("check")

    assert dry_run.returncode == 1
    assert write_count == 0
    assert sync.returncode == 0
    assert json.loads(sync.stdout)["connections"][0]["destinations"][0]["deployed"] == 3
    assert not sandbox.find_mismatches()
    assert check.returncode == 0
    assert "Trap Tracker: 3" in get_output_text(check)


def test_failed_sync_prints_what_it_applied(run_command, sandbox):
    sandbox.fleet.populate(6)
    sandbox.sites[1].inject_fault()

    process = run_command("sync", "--connection=edgetech", "--json")

    assert process.returncode == 2
    assert json.loads(process.stdout)["connections"][0]["destinations"][0]["deployed"] == 3
    assert "Buoy Staging" in " ".join(process.stderr.split())


def test_unknown_connection_is_named_in_the_error(run_command):
    process = run_command("sync", "--connection=rmwhb")

    assert process.returncode == 2
    assert "Did you mean 'rmwhub'?" in get_output_text(process)


def test_command_that_a_dry_run_prints_approves_the_blocked_changes(run_command, sandbox):
    block_hauls(run_command, sandbox)

    dry_run = run_command("sync", "--dry-run")
    *arguments, _placeholder = parse_suggested_command(dry_run, "approve")
    approval = run_command(*arguments, "season closed")

    assert "12 to haul: the source gives no haul time" in get_output_text(dry_run)
    assert approval.returncode == 0
    assert not sandbox.sites[0].list_live_sets()
    assert "approved: season closed" in run_command("history", "--json").stdout


def test_approval_of_a_changed_list_writes_nothing(run_command, sandbox):
    trawls = block_hauls(run_command, sandbox)
    report = json.loads(run_command("sync", "--json").stdout)["connections"][1]
    run_command("haul", trawls[0].record["set_id"], "--yes")
    write_count = sandbox.write_count

    process = run_command(
        "approve", report["blocked_checksum"], "--connection=rmwhub", "--reason=season closed"
    )

    assert process.returncode == 2
    assert "Nothing was approved" in get_output_text(process)
    assert sandbox.write_count == write_count


def test_approval_finds_its_connection_by_checksum(run_cli, sandbox):
    block_hauls(run_cli, sandbox)
    checksum = json.loads(run_cli("sync", "--json").stdout)["connections"][1]["blocked_checksum"]

    unknown = run_cli("approve", "0123456789ab", "--reason=season closed")
    blank_reason = run_cli("approve", checksum, "--reason= ")
    approval = run_cli("approve", f" {checksum.upper()} ", "--reason=season closed")

    assert "Nothing was approved" in get_output_text(unknown)
    assert "The reason is blank" in get_output_text(blank_reason)
    assert approval.returncode == 0
    assert not sandbox.sites[0].list_live_sets()


def test_haul_lists_asks_and_applies_on_either_transport(run_command, sandbox):
    sandbox.fleet.populate(4)
    run_command("sync")
    orphaned_id = sandbox.insert_orphaned_set()

    declined = run_command("haul", "--ghosts", stdin_text="n\n")
    confirmed = run_command("haul", "--ghosts", stdin_text="y\n")

    assert orphaned_id in declined.stdout
    assert declined.returncode == 2
    assert "Hauled 1 set on Buoy Prod." in get_output_text(confirmed)
    assert not sandbox.find_mismatches()


@pytest.mark.parametrize(("user_input", "expected_write_count"), [("", 0), ("n\n", 0), ("y\n", 2)])
def test_portal_sync_with_a_new_store_asks_first(
    run_cli, sandbox, user_input, expected_write_count
):
    sandbox.fleet.deploy_trawl("RMWHub", sandbox.now() - DAY)

    process = run_cli(
        "sync", f"--integration={sandbox.integration_ids['rmwhub']}", stdin_text=user_input
    )

    assert "No run is recorded" in get_output_text(process)
    assert sandbox.write_count == expected_write_count


def test_sync_with_a_recorded_run_does_not_ask(run_cli, sandbox):
    connection = f"--integration={sandbox.integration_ids['rmwhub']}"
    run_cli("sync", connection, "--yes")

    assert run_cli("sync", connection).returncode == 0


@pytest.mark.usefixtures("run_cli")
def test_file_sync_with_a_new_store_asks_on_a_terminal(sandbox, tmp_path):
    sandbox.fleet.populate(2)
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"n\n")

    process = subprocess.run(
        [sys.executable, "-m", "app.cli", "sync", "--config=sandbox.toml"],
        env=build_isolated_environment(tmp_path, sandbox.build_environment()),
        cwd=tmp_path,
        stdin=terminal,
        capture_output=True,
        text=True,
    )
    os.close(keyboard)
    os.close(terminal)

    assert "No run is recorded" in process.stderr
    assert sandbox.write_count == 0
