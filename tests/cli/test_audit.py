"""gearsync audit, run as a process against the sandbox."""

import json
import subprocess
import sys

from app.sandbox.service_process import build_isolated_environment
from tests.support.cli_output import get_output_text


def edit_first_connection(tmp_path, setting):
    """Add `setting` to the first connection of the file, and return the connection's name."""
    path = tmp_path / "sandbox.toml"
    head, name_line, tail = path.read_text().partition('name = "')
    name, _, tail = tail.partition('"\n')
    path.write_text(f'{head}{name_line}{name}"\n{setting}\n{tail}')
    return name


def test_output_fits_80_columns_with_serials_distances_and_remedies(run_cli, sandbox):
    sandbox.fleet.populate(6)
    run_cli("sync")
    moved = next(trawl for trawl in sandbox.fleet.deployed_trawls if trawl.units)
    sandbox.fleet.move_trawl(moved)
    orphaned_id = sandbox.insert_orphaned_set()

    completed = run_cli("audit")

    assert completed.returncode == 1
    assert max(map(len, completed.stdout.splitlines())) <= 80
    assert moved.units[0]["serialNumber"] in completed.stdout
    assert " m away" in completed.stdout
    assert f"gearsync haul {orphaned_id} --connection rmwhub" in completed.stdout


def test_disabled_site_is_reported_first_and_fails_the_audit(run_cli, sandbox):
    sandbox.portal.integrations[sandbox.site_ids[1]]["enabled"] = False
    arguments = "audit", "--integration", sandbox.integration_ids["rmwhub"]

    completed = run_cli(*arguments)
    (report,) = json.loads(run_cli(*arguments, "--json").stdout)["connections"]

    assert completed.returncode == 2
    assert completed.stdout.startswith("Buoy Staging was not read")
    assert "differences: 0" not in completed.stdout
    assert report["unread"] == [{"name": "Buoy Staging", "reason": "it is disabled"}]


def test_disabled_connection_is_named_as_not_compared(run_cli, tmp_path):
    name = edit_first_connection(tmp_path, "enabled = false")

    output = get_output_text(run_cli("audit"))
    report = json.loads(run_cli("audit", "--json").stdout)["connections"][-1]

    assert f"{name}: nothing was compared" in output
    assert "the connection is disabled" in output
    assert report["connection"] == name
    assert report["paused"] == "the connection is disabled"
    assert report["complete"] is False


def test_paused_connection_is_audited_and_named_as_paused(run_cli, tmp_path):
    name = edit_first_connection(tmp_path, "run_on_schedule = false")

    reports = json.loads(run_cli("audit", "--json").stdout)["connections"]

    (report,) = [report for report in reports if report["paused"]]
    assert report["connection"] == name
    assert report["paused"] == "run_on_schedule is off"
    assert report["complete"] is True


def test_page_is_written_when_stdout_is_closed(sandbox, tmp_path):
    sandbox.fleet.populate(4)
    (tmp_path / "sandbox.toml").write_text(sandbox.render_connections_file())
    arguments = ["audit", "--config", "sandbox.toml", "--html", "audit.html"]
    environment = build_isolated_environment(tmp_path, sandbox.build_environment())

    with subprocess.Popen(
        [sys.executable, "-m", "app.cli", *arguments],
        env=environment,
        cwd=tmp_path,
        stdout=subprocess.PIPE,
    ) as process:
        process.stdout.close()

    assert (tmp_path / "audit.html").read_text("utf-8").endswith("</html>\n")
