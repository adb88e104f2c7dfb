"""The commands, each run as a process against the sandbox."""

import json
import os
import signal
import subprocess
import sys

import pytest

from app.sandbox.service_process import build_isolated_environment
from tests.conftest import wait_until
from tests.support.cli_output import get_output_text
from tests.support.harness import DAY


def test_demo_ends_in_sync_and_writes_audit_page(run_cli, tmp_path):
    process = run_cli("demo")
    assert process.returncode == 0
    assert get_output_text(process).count("agree with the fleet") == 4
    assert "reported as hauled" in get_output_text(process)
    assert "No condition is active" in get_output_text(process)
    assert "Orphaned set: 1" in get_output_text(process)
    assert "To sync now" not in get_output_text(process)
    assert str(tmp_path / "demo-audit.html") in process.stdout
    assert (tmp_path / "demo-audit.html").exists()


@pytest.mark.parametrize("through_portal", [False, True])
def test_dry_run_lists_changes_and_sync_applies_them(run_cli, sandbox, through_portal):
    sandbox.fleet.populate(6)
    source = [
        f"--integration={key}" for key in reversed(sandbox.integration_ids.values())
    ] * through_portal
    dry_run = run_cli("sync", "--dry-run", *source)
    assert dry_run.returncode == 1
    assert sandbox.write_count == 0
    set_id = sandbox.fleet.deployed_trawls[0].record["set_id"]
    assert f"{set_id} Buoy Prod, Buoy Staging: deployed, and not" in get_output_text(dry_run)
    process = run_cli("sync", "--json", "--yes", *source)
    assert process.returncode == 0
    assert [
        connection["connection"] for connection in json.loads(process.stdout)["connections"]
    ] == [
        "edgetech",
        "rmwhub",
    ]
    assert not sandbox.find_mismatches()
    assert run_cli("audit", *source).returncode == 0


def test_since_backfills_one_connection(run_cli, sandbox):
    for manufacturer in ("RMWHub", "EdgeTech"):
        sandbox.fleet.deploy_trawl(manufacturer, sandbox.now() - 200 * DAY)
    assert run_cli("sync").returncode == 0
    assert sandbox.write_count == 0
    assert run_cli("sync", "--since", "1 Jan 2020", "--connection", " RMWHUB").returncode == 0
    assert [site_set.manufacturer for site_set in sandbox.sites[0].list_live_sets()] == ["RMWHub"]


def test_operator_finds_explains_and_fixes_orphaned_and_missing_sets(run_cli, sandbox, tmp_path):
    sandbox.fleet.populate(6)
    run_cli("sync")
    orphaned_id = sandbox.insert_orphaned_set()
    missing = sandbox.delete_live_set()
    assert run_cli("audit", "--geojson", "audit.geojson").returncode == 1
    features = json.loads((tmp_path / "audit.geojson").read_text())["features"]
    kinds = {
        (feature["properties"]["name"], feature["properties"]["kind"])
        for feature in features
        if feature["geometry"]
    }
    assert {(orphaned_id, "missing_at_source"), (missing, "missing")} <= kinds
    assert len(dict(kinds)) == 7
    assert f"gearsync haul {orphaned_id}" in run_cli("explain", orphaned_id.upper()).stdout
    assert "The next run will deploy it" in get_output_text(run_cli("explain", missing))

    previous_write_count = sandbox.write_count
    assert run_cli("haul", orphaned_id, stdin_text="n\n").returncode == 2
    assert run_cli("haul", orphaned_id).returncode == 2
    assert "still reports" in get_output_text(run_cli("haul", missing, "--yes"))
    assert sandbox.write_count == previous_write_count
    assert run_cli("haul", orphaned_id, stdin_text="y\n").returncode == 0
    assert sandbox.write_count == previous_write_count + 1
    assert run_cli("sync").returncode == 0
    assert run_cli("audit").returncode == 0
    assert not sandbox.find_mismatches()


def test_upstream_text_is_escaped_in_terminal(run_cli, sandbox):
    sandbox.hub.deploy_set([(43.0, -69.0)], sandbox.now(), set_id="[/bold]\x1b[2J:smile:")
    for command in ("sync", "audit"):
        assert "[/bold]?[2J:smile:" in run_cli(command).stdout


def test_no_break_space_in_a_name_is_shown_as_a_space(run_cli, sandbox, tmp_path):
    pasted = sandbox.render_connections_file().replace("Buoy Prod", "Buoy\u00a0North")
    (tmp_path / "sandbox.toml").write_text(pasted, encoding="utf-8")
    assert "Buoy North" in run_cli("check").stdout


@pytest.mark.parametrize(
    ("arguments", "variables", "expected_text"),
    [
        (["sync", "--config", "nowhere.toml"], {}, "nowhere.toml cannot be read"),
        (["sync", "--connection", "rmwhb"], {}, "Did you mean 'rmwhub'?"),
        (["audit"], {"GEARSYNC_CONFIG": ""}, "--config FILE"),
        (["audit", "--html", "no/such/directory.html"], {}, "cannot be written"),
        (["explain", "nothing"], {}, "named 'nothing'"),
        (["haul", "AA01"], {}, "serial or device ID 'AA01'"),
        (["haul", "--ghosts", "--older-than", "nan"], {}, "a number of days"),
        (["explain", " "], {}, "The set is blank"),
        (["history", "--since", "soon"], {}, "'soon'"),
        (["history", "--near", "north"], {}, "'north'"),
        (["history", "--within", "2"], {}, "needs 'near'"),
        (["history", "--csv", "no/such/directory.csv"], {}, "cannot be written"),
        (["status", "--url", "runner.example"], {}, "--url must start with https://"),
        (["check", "--alerts"], {}, "Set ALERT_URLS"),
        (
            ["register", "--service-url", "https://runner.example", "--slug", "rmw"],
            {},
            "Use rmwhub or edgetech",
        ),
        (["check"], {"REDIS_PORT": "many"}, "REDIS_PORT"),
        (["register"], {}, "--service-url"),
        (["register", "--service-url", "https://runner.example/gear"], {}, "slash"),
    ],
)
def test_failure_exits_2_with_reason_in_text_and_json(run_cli, arguments, variables, expected_text):
    process = run_cli(*arguments, "--json", **variables)
    assert process.returncode == 2
    assert expected_text in " ".join(process.stderr.split())
    assert expected_text in json.loads(process.stdout)["error"]


def test_invalid_connection_does_not_block_other_connections(run_cli, sandbox, tmp_path):
    (tmp_path / "sandbox.toml").write_text(
        sandbox.render_connections_file().replace("sandbox-client", "${UNSET}")
    )
    assert run_cli("sync", "--connection=rmwhub").returncode == 0
    assert "UNSET" in run_cli("sync").stderr


def test_circuit_breaker_shows_in_dry_run_fails_sync_and_can_be_overridden(run_cli, sandbox):
    sandbox.fleet.populate(24)
    run_cli("sync")
    sandbox.tracker.report_all_hauled()
    serial = sandbox.fleet.deployed_trawls[1].units[0]["serialNumber"]
    dry_run = run_cli("sync", "--dry-run")
    assert dry_run.returncode == 1
    assert "Buoy Prod: 12 of 12 sets" in get_output_text(dry_run)
    assert serial in get_output_text(dry_run)
    blocked = run_cli("sync", "--brake-sets", "11")
    assert blocked.returncode == 2
    assert "gearsync approve" in get_output_text(blocked)
    assert len(sandbox.sites[0].list_live_sets()) == 24
    assert run_cli("sync", "--brake-sets", "12").returncode == 0
    assert len(sandbox.sites[0].list_live_sets()) == 12


def test_closed_stdout_does_not_abort_command(run_cli, sandbox, tmp_path):
    sandbox.fleet.populate(6)
    environment = build_isolated_environment(
        tmp_path, {**sandbox.build_environment(), "GEARSYNC_CONFIG": "sandbox.toml"}
    )
    for arguments in (["sync"], ["audit", "--html", "audit.html"]):
        read_end, write_end = os.pipe()
        os.close(read_end)
        command = [sys.executable, "-m", "app.cli", *arguments]
        process = subprocess.run(
            command, env=environment, cwd=tmp_path, stdout=write_end, stderr=subprocess.PIPE
        )
        os.close(write_end)
        assert process.returncode == 0
        assert process.stderr == b""
    assert not sandbox.find_mismatches()
    assert (tmp_path / "audit.html").exists()


@pytest.mark.parametrize("arguments", [["sync"], ["haul", "--ghosts", "--yes"], ["explain", "A1"]])
def test_interrupted_command_does_not_report_success(run_cli, sandbox, tmp_path, arguments):
    environment = build_isolated_environment(
        tmp_path, {**sandbox.build_environment(), "GEARSYNC_CONFIG": "sandbox.toml"}
    )
    sandbox.hub.hang_requests()
    command = [sys.executable, "-m", "app.cli", *arguments]
    with subprocess.Popen(
        command, env=environment, cwd=tmp_path, stderr=subprocess.PIPE, text=True
    ) as process:
        wait_until(lambda: sandbox.hub.stalled_count)
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.stderr.read()
        assert process.wait() == 2
    sandbox.hub.release_requests()
    assert run_cli("sync").returncode == 0


def test_ascii_locale_does_not_corrupt_output(run_cli, sandbox):
    sandbox.hub.deploy_set([(43.0, -69.0)], sandbox.now(), set_id="Île-à-Vache")
    ascii_only = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    process = run_cli("sync", **ascii_only)
    assert process.returncode == 0
    assert "?le-?-Vache" in get_output_text(process)
    assert "???" not in get_output_text(process)
    assert "Île-à-Vache" in run_cli("sync", "--json", **ascii_only).stdout


def test_help_and_completion(run_cli):
    assert "--older-than" in get_output_text(run_cli("haul", "-h"))
    assert "history" in get_output_text(run_cli("-h"))
    variables = {
        "_GEARSYNC_COMPLETE": "complete_bash",
        "COMP_WORDS": "gearsync sync --br",
        "COMP_CWORD": "2",
    }
    assert run_cli(**variables).stdout.split() == ["--brake-sets"]
