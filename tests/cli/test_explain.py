"""gearsync explain, run as a process against the sandbox."""

import json

from tests.support.cli_output import get_output_text, parse_suggested_command
from tests.support.harness import DAY


def test_serial_resolves_to_set_that_is_then_hauled(run_cli, sandbox):
    trawl = sandbox.fleet.deploy_trawl("EdgeTech", sandbox.now() - DAY, trap_count=1)
    run_cli("sync")
    (subject,) = sandbox.sites[0].list_live_sets()
    sandbox.fleet.haul_trawl(trawl, sandbox.now() - 60)

    before = run_cli("explain", trawl.units[0]["serialNumber"].lower(), "--json")
    run_cli("sync")
    after = run_cli("explain", subject.id, "--json", "--connection=edgetech")

    explanation = json.loads(before.stdout)["connections"][0]
    assert before.returncode == 1
    assert explanation["source"][0]["status"] == "hauled"
    assert explanation["destinations"][0]["next"] == [
        {
            "step": "haul",
            "set_id": subject.id,
            "reason": "reported as hauled",
            "reason_code": "retrieved",
            "code": "retrieved",
            "unverified_reason": None,
            "metres": None,
        }
    ]
    (explanation,) = json.loads(after.stdout)["connections"]
    assert after.returncode == 0
    assert explanation["destinations"][0]["holds"][0]["status"] == "hauled"


def test_move_is_printed_with_its_distance_manufacturer_and_vessel(run_cli, sandbox):
    record = sandbox.hub.deploy_set([(43.0, -69.0)], sandbox.now() - DAY, vessel_id="Miss Molly")
    run_cli("sync")
    record["traps"][0].update(latitude=43.001, manufacturer="Ashored")
    sandbox.hub.publish_set(record)

    output = get_output_text(run_cli("explain", record["set_id"]))

    assert "manufacturer Ashored, vessel Miss Molly" in output
    assert "a position has changed, by 111 m" in output
    assert "a position has changed, by 111 m" in get_output_text(run_cli("sync", "--dry-run"))


def test_blocked_set_suggests_an_approval_that_works(run_cli, sandbox):
    trawls = [sandbox.fleet.deploy_trawl("RMWHub", sandbox.now() - DAY) for _ in range(12)]
    run_cli("sync")
    for trawl in trawls:
        sandbox.hub.retrieve_set(trawl.record, trawls[0].deployed + 60)
    run_cli("sync")

    completed = run_cli("explain", trawls[0].record["set_id"])

    assert completed.returncode == 1
    assert "The circuit breaker blocks the change to haul it" in get_output_text(completed)
    assert "next run" not in get_output_text(completed)
    assert run_cli(*parse_suggested_command(completed, "approve"), stdin_text="y\n").returncode == 0
    assert not sandbox.sites[0].list_live_sets()


def test_set_outside_sync_window_suggests_a_backfill_that_works(run_cli, sandbox):
    trawl = sandbox.fleet.deploy_trawl("RMWHub", sandbox.now() - 200 * DAY)
    run_cli("sync")

    completed = run_cli("explain", trawl.record["set_id"])

    assert completed.returncode == 1
    assert "before the sync window" in get_output_text(completed)
    assert run_cli(*parse_suggested_command(completed, "sync")).returncode == 0
    assert not sandbox.find_mismatches()


def test_failing_site_is_reported_with_the_state_of_the_others(run_cli, sandbox):
    trawl = sandbox.fleet.deploy_trawl("RMWHub", sandbox.now() - DAY)
    run_cli("sync")
    sandbox.sites[1].inject_fault(response=401)

    completed = run_cli("explain", trawl.record["set_id"])

    assert completed.returncode == 2
    assert "in sync" in get_output_text(completed)
    assert "Buoy Staging" in completed.stderr
    assert "401" in completed.stderr
