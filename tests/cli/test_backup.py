"""gearsync backup and gearsync restore."""

import json

from tests.support.cli_output import get_output_text


def read_history_entries(run_cli, **variables):
    return json.loads(run_cli("history", "--json", **variables).stdout)["entries"]


def test_restore_moves_the_journal_to_redis_only_when_confirmed(run_cli, sandbox, redis_server):
    redis = {"REDIS_URL": f"redis://127.0.0.1:{redis_server.port}"}
    sandbox.fleet.populate(2)
    run_cli("sync", "--yes")
    assert run_cli("backup", "state.backup").returncode == 0

    assert run_cli("restore", "state.backup", stdin_text="n\n", **redis).returncode == 2
    assert read_history_entries(run_cli, **redis) == []

    assert run_cli("restore", "state.backup", stdin_text="y\n", **redis).returncode == 0
    entries = read_history_entries(run_cli, **redis)
    assert len(entries) == sandbox.write_count
    assert entries == read_history_entries(run_cli)


def test_backup_of_an_unused_store_fails(run_cli):
    result = run_cli("backup", "state.backup")

    assert result.returncode == 2
    assert "No connection is recorded" in get_output_text(result)


def test_restore_of_a_missing_file_names_it(run_cli):
    result = run_cli("restore", "missing.backup", "--yes")

    assert result.returncode == 2
    assert "missing.backup: No such file" in get_output_text(result)
