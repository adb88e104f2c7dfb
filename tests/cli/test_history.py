"""gearsync history, from the store and from a running service."""

import csv
import json

import pytest

from app.sandbox.service_process import ServiceProcess
from tests.support.cli_output import get_output_text
from tests.support.harness import DAY


@pytest.fixture
def serial(run_cli, sandbox):
    """The serial of a set that was deployed, moved and hauled."""
    sandbox.fleet.populate(2)
    trawl = sandbox.fleet.deploy_trawl("EdgeTech", sandbox.now() - DAY, trap_count=1)
    run_cli("sync", "--yes")
    sandbox.fleet.move_trawl(trawl)
    run_cli("sync")
    sandbox.fleet.haul_trawl(trawl, sandbox.now() - 5)
    run_cli("sync")
    return trawl.units[0]["serialNumber"]


def test_writes_of_a_serial_are_printed_and_exported(run_cli, serial, tmp_path):
    result = run_cli("history", f" {serial.lower()}", GEARSYNC_CONFIG="")
    ascii_result = run_cli("history", serial, PYTHONIOENCODING="ascii")
    run_cli("history", serial, "--connection=rmwhub", "--csv", "out.csv")

    titles = [line.split()[-1] for line in result.stdout.splitlines() if line[4:5] == "-"]
    assert result.returncode == 0
    assert list(dict.fromkeys(titles)) == ["deploy", "move", "haul"]
    assert "moved by" in get_output_text(result)
    assert "gearsync sync (user" in get_output_text(result)
    assert "°" not in ascii_result.stdout

    rows = list(csv.DictReader((tmp_path / "out.csv").read_text("utf-8-sig").splitlines()))
    assert [row["step"] for row in rows] == ["deploy", "move", "haul"]
    assert {(row["destination"], row["manufacturer"]) for row in rows} == {("RMW Hub", "EdgeTech")}
    assert (tmp_path / "out.csv").stat().st_mode & 0o077 == 0


def test_position_query_includes_a_set_from_before_the_journal(run_cli, sandbox):
    record = sandbox.hub.deploy_set([(43.5, -69.26), (43.5, -69.24)], sandbox.now() - 9 * DAY)
    run_cli("sync", "--yes", STATE_DIR="earlier")
    sandbox.hub.retrieve_set(record, sandbox.now() - DAY)
    run_cli("sync", STATE_DIR="earlier")
    arguments = ["history", "--near", "43 30.1 N 69 15 W", "--within", "500 m", "--at", "3d"]

    output = get_output_text(run_cli(*arguments))
    output_without_sites = get_output_text(run_cli(*arguments, GEARSYNC_CONFIG=""))

    assert output.startswith("1 set charted")
    assert "may be incomplete" in output
    assert f"{record['set_id']} RMWHub gear on Buoy Prod, Buoy Staging, 0.10 NM away" in output
    assert "No site was read" in output_without_sites


def test_service_returns_the_same_results_and_gets_no_position_in_a_url(run_cli, sandbox, tmp_path):
    sandbox.fleet.populate(4)
    integrations = [f"--integration={key}" for key in sandbox.integration_ids.values()]
    run_cli("sync", "--yes", *integrations)
    near = "{},{}".format(*sandbox.fleet.deployed_trawls[0].positions[0])

    with ServiceProcess(tmp_path, sandbox.build_environment()) as service:
        token = service.http.headers["authorization"].removeprefix("Bearer ")
        variables = {"GEARSYNC_CONFIG": "", "STATE_DIR": "elsewhere", "API_TOKEN": token}
        url = f"--url={service.http.base_url}"
        remote = run_cli("history", "--near", near, "--json", "--csv=remote.csv", url, **variables)
    run_cli("history", "--near", near, "--csv=local.csv", *integrations)

    assert json.loads(remote.stdout)["set_count"] >= 1
    assert (tmp_path / "remote.csv").read_bytes() == (tmp_path / "local.csv").read_bytes()
    assert "POST /v1/history" in service.log_path.read_text()
