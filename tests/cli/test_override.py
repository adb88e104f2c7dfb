"""`gearsync override`, and routing from a connections file, run as a user would."""

import json
import subprocess
import sys

import pytest

from tests.support.source_gear import CALIFORNIA, MAINE

CALIFORNIA_RING = [[-126, 32], [-117, 32], [-117, 42], [-126, 42], [-126, 32]]


@pytest.fixture
def hub_set_id(sandbox, run_cli):
    record = sandbox.hub.deploy_set(MAINE, sandbox.now() - 3600)
    assert run_cli("sync", "--yes").returncode == 0
    return record["set_id"]


def set_area(tmp_path, site_name, area):
    path = tmp_path / "sandbox.toml"
    setting = f"site_areas = [{{site = {json.dumps(site_name)}, area = {json.dumps(area)}}}]\n"
    path.write_text(path.read_text().replace("[[connection]]\n", f"[[connection]]\n{setting}"))


def test_hide_list_and_delete(sandbox, run_cli, hub_set_id):
    site = sandbox.sites[0]

    hidden = run_cli("override", "hide", hub_set_id, "--reason", "car park", "--until", "3 days")
    assert hidden.returncode == 0
    run_cli("sync")
    assert site.list_live_sets() == []

    listed = run_cli("override", "list")
    assert hub_set_id in listed.stdout
    assert "car park" in listed.stdout

    assert run_cli("override", "delete", hub_set_id).returncode == 0
    run_cli("sync")
    assert len(site.list_live_sets()) == 1


def test_keep_of_a_deployed_set_fails_with_the_cause(run_cli, hub_set_id):
    kept = run_cli("override", "keep", hub_set_id, "--reason", "still there", "--json")

    assert kept.returncode == 2
    assert "would end at once" in json.loads(kept.stdout)["error"]


@pytest.mark.parametrize("area", ["areas/west coast.geojson", [-126, 32, -117, 42]])
def test_area_in_a_connections_file(sandbox, run_cli, tmp_path, area):
    site = sandbox.sites[0]
    (tmp_path / "areas").mkdir()
    geojson = json.dumps({"type": "Polygon", "coordinates": [CALIFORNIA_RING]})
    (tmp_path / "areas/west coast.geojson").write_text(geojson, "utf-8-sig")
    set_area(tmp_path, site.name, area)
    for positions in (MAINE, CALIFORNIA):
        sandbox.hub.deploy_set(positions, sandbox.now() - 3600)

    run_cli("sync", "--yes")
    checked = run_cli("check", "--connection", "rmwhub")

    assert [gear.positions for gear in site.list_live_sets()] == [CALIFORNIA]
    assert f"site_areas {site.name!r} matches 1 set" in checked.stdout


def test_missing_area_file_fails_the_run_but_hauls_apply(sandbox, run_cli, tmp_path):
    record = sandbox.hub.deploy_set(MAINE, sandbox.now() - 3600)
    run_cli("sync", "--yes")
    set_area(tmp_path, sandbox.sites[0].name, "missing.geojson")
    sandbox.hub.retrieve_set(record, sandbox.now() - 60)

    synced = run_cli("sync", "--json")

    assert synced.returncode == 2
    assert "missing.geojson" in synced.stdout
    assert sandbox.sites[0].list_live_sets() == []


def test_routing_without_areas_does_not_import_shapely():
    script = """
import sys
import app.actions.runner, app.actions.operations.override
from app.domain.routing import RoutingSettings, build_routing
build_routing(RoutingSettings(download_to=("A",)), [("A", "https://a.test")])
sys.exit("shapely" in sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0
