"""A new manufacturer needs one module and one entry in INTEGRATION_TYPES.

The commands run in this process, because the entry exists only here.
"""

import json
import logging
import os
import time

import pytest

from app.actions.registration import describe_integration_type
from app.cli.main import main
from app.integrations.registry import INTEGRATION_TYPES
from app.sandbox.fake_server import FakeServer, build_json_response
from app.sandbox.service_process import build_isolated_environment
from tests.support import third_manufacturer
from tests.support.third_manufacturer import MANUFACTURER, SOURCE_NAME

HOUR = 3600
DAY = 86400


class FakeTidewrack(FakeServer):
    def __init__(self):
        super().__init__(time.time)
        self.key = "tidewrack-secret"
        self.pots = []

    def handle(self, request, path):
        if request.headers["authorization"] != f"Bearer {self.key}":
            return build_json_response(401)
        return build_json_response(200, self.pots)

    def deploy_pot(self, tag, age_seconds=5 * HOUR, trip=1):
        north = 43 + len(self.pots) / 100
        self.pots.append(
            {
                "trip": trip,
                "tag": tag,
                "north": north,
                "east": -69.5,
                "set_at": get_time_ago(age_seconds),
            }
        )
        return self.pots[-1]


def get_time_ago(seconds):
    return int(time.time()) - seconds


def get_set_id(pot):
    return third_manufacturer.derive_set_id(pot["trip"], pot["tag"])


def get_live_positions(site):
    return {site_set.id: site_set.positions for site_set in site.list_live_sets(MANUFACTURER)}


def get_expected_positions(*pots):
    return {get_set_id(pot): [(pot["north"], pot["east"])] for pot in pots}


@pytest.fixture
def tidewrack(sandbox):
    INTEGRATION_TYPES.append(third_manufacturer.TYPE)
    sandbox.fake_servers["tidewrack"] = FakeTidewrack()
    for site in sandbox.sites:
        site.groups.add(MANUFACTURER)
    yield sandbox.fake_servers["tidewrack"]
    INTEGRATION_TYPES.remove(third_manufacturer.TYPE)


@pytest.fixture
def run_command(sandbox, tidewrack, tmp_path, monkeypatch, capsys):
    """Return a function that runs a command with --json and returns its exit code and result."""
    lines = [
        sandbox.render_connections_file(),
        "[[connection]]",
        'name = "pots"',
        'type = "tidewrack"',
    ]
    lines += [f'cloud_url = "{sandbox.url}/tidewrack/"', f'cloud_key = "{tidewrack.key}"']
    for site in sandbox.sites:
        lines += [
            "[[connection.site]]",
            f'name = "{site.name}"',
            f'url = "{sandbox.get_site_url(site)}"',
        ]
        lines += [f'token = "{site.token}"']
    (tmp_path / "gearsync.toml").write_text("\n".join(lines))

    environment = build_isolated_environment(
        tmp_path, {"GEARSYNC_CONFIG": str(tmp_path / "gearsync.toml")}
    )
    for name in os.environ.keys() - environment.keys() - {"PYTEST_CURRENT_TEST"}:
        monkeypatch.delenv(name)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)

    def run(*arguments, connection="pots"):
        with pytest.raises(SystemExit) as exit_info:
            main([*arguments, "--connection", connection, "--json"])
        output = json.loads(capsys.readouterr().out)
        if "connections" in output:
            return exit_info.value.code, output["connections"][0]
        return exit_info.value.code, output

    # A command sets up logging for its whole process.
    loggers = [logging.getLogger(name) for name in ("", "httpx", "httpcore")]
    logger_states = [(logger.level, list(logger.handlers)) for logger in loggers]
    yield run
    for logger, (level, handlers) in zip(loggers, logger_states, strict=True):
        logger.setLevel(level)
        logger.handlers = handlers


def get_findings(audit):
    return {finding["name"]: finding["kind"] for finding in audit["findings"]}


def test_gear_is_deployed_moved_and_hauled_on_every_site(sandbox, tidewrack, run_command):
    unchanged, moved, hauled = (tidewrack.deploy_pot(tag) for tag in ("TW-1", "TW-2", "TW-3"))
    assert run_command("sync")[0] == 0
    assert [get_live_positions(site) for site in sandbox.sites] == [
        get_expected_positions(unchanged, moved, hauled)
    ] * 2

    moved["east"] += 0.001
    hauled["lifted_at"] = get_time_ago(2 * HOUR)
    redeployed = tidewrack.deploy_pot("TW-3", age_seconds=HOUR, trip=2)
    assert run_command("sync")[0] == 0
    for site in sandbox.sites:
        assert get_live_positions(site) == get_expected_positions(unchanged, moved, redeployed)
        assert site.store.sets[get_set_id(hauled)].hauled_at == hauled["lifted_at"]

    previous_write_count = sandbox.write_count
    assert run_command("sync")[0] == 0
    assert sandbox.write_count == previous_write_count


def test_gear_is_relayed_to_hub_in_same_run(sandbox, tidewrack, run_command):
    assert run_command("sync", connection="rmwhub")[0] == 0
    pot = tidewrack.deploy_pot("TW-1")
    _, result = run_command("sync")
    assert [relayed["connection"] for relayed in result["relayed"]] == ["rmwhub"]
    (trap,) = sandbox.hub.own_sets[get_set_id(pot)]["traps"]
    assert trap["status"] == "deployed"
    assert trap["latitude"] == pot["north"]
    assert trap["serial_number"] == "TW-1"
    assert trap["manufacturer"].lower() == MANUFACTURER.lower()

    pot["lifted_at"] = get_time_ago(HOUR)
    run_command("sync")
    (trap,) = sandbox.hub.own_sets[get_set_id(pot)]["traps"]
    assert trap["status"] == "retrieved"


def test_manufacturers_do_not_modify_each_others_gear(sandbox, tidewrack, run_command):
    sandbox.fleet.populate(4)
    pot = tidewrack.deploy_pot("TW-1")
    for connection in ("edgetech", "pots", "rmwhub"):
        assert run_command("sync", connection=connection)[0] == 0
    assert len(sandbox.sites[0].list_live_sets()) == 5
    assert get_live_positions(sandbox.sites[0]) == get_expected_positions(pot)
    for connection, in_water in (("edgetech", 2), ("pots", 1), ("rmwhub", 2)):
        exit_code, audit = run_command("audit", connection=connection)
        assert exit_code == 0
        assert audit["in_water"] == in_water
        assert audit["findings"] == []


def test_audit_reports_each_difference_without_writing(sandbox, tidewrack, run_command):
    _, moved, hauled, deleted, invalid = (
        tidewrack.deploy_pot(f"TW-{number}") for number in range(5)
    )
    soaking = tidewrack.deploy_pot("TW-5", age_seconds=40 * DAY)
    run_command("sync")
    moved["east"] += 0.001
    hauled["lifted_at"] = get_time_ago(HOUR)
    invalid["north"] = "somewhere"
    new = tidewrack.deploy_pot("TW-6")
    outside_window = tidewrack.deploy_pot("TW-7", age_seconds=100 * DAY)
    tidewrack.pots.remove(deleted)

    previous_write_count = sandbox.write_count
    exit_code, audit = run_command("audit")
    assert get_findings(audit) == {
        get_set_id(new): "missing",
        get_set_id(moved): "position",
        get_set_id(invalid): "set_aside",
        get_set_id(hauled): "hauled_at_source",
        get_set_id(deleted): "missing_at_source",
        get_set_id(outside_window): "held_back",
        get_set_id(soaking): "long_soak",
    }
    assert exit_code == 1
    assert audit["complete"] is True
    assert audit["differences"] == 5
    assert audit["in_water"] == 5
    assert sandbox.write_count == previous_write_count


@pytest.mark.parametrize("identifier_type", ["tag", "set id"])
def test_explain_supports_third_manufacturer(sandbox, tidewrack, run_command, identifier_type):
    pot = tidewrack.deploy_pot("TW-1")
    tidewrack.deploy_pot("TW-10")
    run_command("sync")
    pot["lifted_at"] = get_time_ago(HOUR)
    exit_code, explanation = run_command(
        "explain", " tw-1 " if identifier_type == "tag" else get_set_id(pot).upper()
    )
    assert exit_code == 1
    assert [
        (gear_set["set_id"], gear_set["status"], gear_set["serials"])
        for gear_set in explanation["source"]
    ] == [(get_set_id(pot), "hauled", ["TW-1"])]
    assert [destination["name"] for destination in explanation["destinations"]] == [
        site.name for site in sandbox.sites
    ]
    for destination in explanation["destinations"]:
        assert [(gear_set["set_id"], gear_set["status"]) for gear_set in destination["holds"]] == [
            (get_set_id(pot), "deployed")
        ]
        assert [(change["set_id"], change["step"]) for change in destination["next"]] == [
            (get_set_id(pot), "haul")
        ]


def test_circuit_breaker_blocks_third_manufacturer_hauls(sandbox, tidewrack, run_command):
    pots = [tidewrack.deploy_pot(f"TW-{number}") for number in range(11)]
    run_command("sync")
    hauled_at = get_time_ago(HOUR)
    for pot in pots:
        pot["lifted_at"] = hauled_at
    exit_code, result = run_command("sync")
    assert exit_code == 2
    assert "brake" in result["error"]
    assert get_live_positions(sandbox.sites[0]) == get_expected_positions(*pots)


def test_rejected_key_is_reported_by_every_command_and_causes_no_haul(
    sandbox, tidewrack, run_command
):
    pot = tidewrack.deploy_pot("TW-1")
    assert run_command("check")[0] == 0
    assert run_command("sync")[0] == 0
    tidewrack.key = "another"
    for name in ("check", "sync", "audit"):
        exit_code, result = run_command(name)
        assert exit_code == 2
        assert SOURCE_NAME in result["error"]
        assert "cloud_key" in result["error"]
        assert "tidewrack-secret" not in json.dumps(result)
    assert get_live_positions(sandbox.sites[0]) == get_expected_positions(pot)


def test_configuration_schemas_are_registered_with_portal():
    actions = {
        action["value"]: action
        for action in describe_integration_type(third_manufacturer.TYPE).actions
    }
    assert list(actions) == ["auth", "pull_pots", "audit"]
    assert {"cloud_url", "brake_sets"} <= set(actions["pull_pots"]["schema"]["properties"])
