"""gearsync status, from the store and from a running service."""

import json

from tests.conftest import wait_until
from tests.support.cli_output import get_output_text, parse_suggested_command


def test_status_succeeds_only_when_every_connection_has_run_and_none_is_stale(run_cli, sandbox):
    sandbox.fleet.populate(4)
    never = run_cli("status", GEARSYNC_CONFIG="")
    assert never.returncode == 1
    assert "No run is recorded in SQLite" in get_output_text(never)

    run_cli("sync", "--connection=rmwhub")
    partial = run_cli("status")
    assert partial.returncode == 1
    assert "No run of edgetech" in get_output_text(partial)
    assert run_cli("status", "--connection", " RMWHub").returncode == 0

    run_cli("sync")
    complete = run_cli("status", GEARSYNC_CONFIG="")
    assert complete.returncode == 0
    assert get_output_text(complete).count("2 live") == 5
    wait_until(lambda: run_cli("status", STALE_AFTER_SECONDS="1").returncode == 1)
    assert json.loads(run_cli("status", "--json", STALE_AFTER_SECONDS="1").stdout)["fresh"] is False


def test_status_shows_blocked_changes_and_suggests_commands_that_work(run_cli, sandbox):
    sandbox.fleet.populate(24)
    run_cli("sync")
    orphan_id = sandbox.insert_orphaned_set()
    sandbox.hub.report_all_hauled()
    run_cli("sync")

    status = run_cli("status", "--config", "sandbox.toml", GEARSYNC_CONFIG="")
    text = get_output_text(status)
    assert status.returncode == 1
    assert "Hauls: 12." in text
    assert "no haul time" in text
    assert f"orphaned sets: 1 {orphan_id}" in text
    assert len(status.stdout.splitlines()) <= 40

    for command in ("approve", "haul"):
        arguments = parse_suggested_command(status, command)
        assert run_cli(*arguments, "--yes", GEARSYNC_CONFIG="").returncode == 0
    assert "Next:" not in get_output_text(run_cli("status"))


def test_status_shows_who_overrode_a_set_and_why(run_cli, sandbox):
    record = sandbox.hub.deploy_set([(43.0, -69.0)], sandbox.now() - 3600)
    run_cli("sync")
    run_cli("override", "hide", record["set_id"], "--reason", "seen ashore", "--connection=rmwhub")

    text = get_output_text(run_cli("status"))

    assert f"Override: hide {record['set_id']}" in text
    assert "by gearsync override" in text
    assert "UTC: seen ashore" in text


def test_status_reports_a_rejected_key_only_for_the_files_connections(run_cli, sandbox, tmp_path):
    sandbox.hub.api_key = "changed"
    run_cli("sync")
    text = get_output_text(run_cli("status"))
    assert "credentials_rejected since" in text
    assert "gearsync check" in text

    edgetech_table = sandbox.render_connections_file().split("[[connection]]")[2]
    (tmp_path / "sandbox.toml").write_text(f"[[connection]]{edgetech_table}")
    status = run_cli("status")
    assert status.returncode == 0
    assert "rmwhub" not in get_output_text(status)
