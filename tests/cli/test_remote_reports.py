"""`audit` and `explain` print the same output with --url as they do locally."""

import json

import pytest

from app.sandbox.service_process import ServiceProcess
from app.sandbox.tracker import USER_ID
from tests.support.cli_output import get_output_text
from tests.support.harness import DAY


@pytest.fixture
def service(run_cli, sandbox, tmp_path):
    """A service with a fleet that is in sync, but for one orphaned set."""
    sandbox.fleet.populate(6)
    run_cli("sync")
    sandbox.insert_orphaned_set()
    variables = {
        **sandbox.build_environment(),
        "GEARSYNC_CONFIG": "sandbox.toml",
        "LOG_LEVEL": "DEBUG",
    }
    with ServiceProcess(tmp_path, variables) as process:
        yield process


@pytest.fixture
def run_remote(run_cli, service):
    """Run a command with --url, and without the service's store or connections."""
    token = service.http.headers["authorization"].removeprefix("Bearer ")
    variables = {"API_TOKEN": token, "GEARSYNC_CONFIG": "", "STATE_DIR": "unused"}
    return lambda *arguments: run_cli(*arguments, f"--url={service.http.base_url}", **variables)


def load_features(path):
    features = json.loads(path.read_text())["features"]
    return sorted(features, key=lambda feature: feature["properties"]["name"])


def test_remote_audit_writes_the_same_files(run_cli, run_remote, tmp_path):
    run_cli("audit", "--geojson", "local.json")

    completed = run_remote("audit", "--geojson", "remote.json", "--html", "remote.html")

    features = load_features(tmp_path / "remote.json")
    page = (tmp_path / "remote.html").read_text()
    assert completed.returncode == 1
    assert "--url" in completed.stdout  # in the remedy
    assert len(features) == 7
    assert features == load_features(tmp_path / "local.json")
    assert all(feature["properties"]["name"] in page for feature in features)


def test_remote_audit_counts_the_live_sets_that_it_does_not_send(run_remote):
    reports = json.loads(run_remote("audit", "--json").stdout)["connections"]

    assert sum(report["in_water"] for report in reports) == 6


def test_audit_response_has_no_user_id(service):
    response = service.http.post("/v1/audit", json={"include_live_sets": True})

    assert response.json()["audits"][0]["live_sets"]
    assert USER_ID not in response.text


def test_audit_response_has_the_device_ids_that_the_page_searches(service, sandbox):
    response = service.http.post("/v1/audit", json={"include_live_sets": True})

    device_ids = [key for subject in sandbox.sites[0].list_live_sets() for key in subject.links]
    assert [key for key in device_ids if key not in response.text] == []


def test_remote_explain_by_account_keeps_it_out_of_the_log(run_cli, run_remote, service, sandbox):
    unit = sandbox.tracker.add_unit("88CE99", "private-user")
    sandbox.tracker.deploy_unit(unit, sandbox.now() - 200 * DAY, (43.0, -69.0))

    completed = run_remote("explain", "private-user")

    assert completed.returncode == 1
    assert "manufacturer EdgeTech, account private-user" in get_output_text(completed)
    assert "private-user" not in service.log_path.read_text()


def test_remote_explain_of_an_unknown_name_says_so(run_remote):
    completed = run_remote("explain", "no-such-serial")

    assert completed.returncode == 2
    assert "named 'no-such-serial'" in get_output_text(completed)
