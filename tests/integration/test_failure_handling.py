"""A failure is never reported as success or as paused, and auxiliary failures stop no sync."""

import logging
import sqlite3
from contextlib import closing

import pytest

from app.sandbox.environment import SYNC_ACTION_IDS
from app.sandbox.fake_server import build_json_response
from app.sandbox.service_process import ServiceProcess
from tests.conftest import parametrize_sources, use_edgetech_source
from tests.support.harness import DAY, HOUR, MINUTE, get_issue_names, wait_until


def execute_store_sql(harness, sql):
    path = harness.directory / "state" / "state.sqlite3"
    with closing(sqlite3.connect(path, isolation_level=None)) as connection:
        connection.executescript(sql)


@pytest.fixture
def trigger_run(sandbox, tmp_path):
    """Return a function that triggers the hub connection through a real service and the portal."""
    sandbox.fleet.populate(4)
    with ServiceProcess(tmp_path, sandbox.build_environment()) as service:
        yield lambda: service.push_trigger(
            sandbox.integration_ids["rmwhub"], SYNC_ACTION_IDS["rmwhub"]
        )


def get_errors(sandbox):
    return [
        event["payload"]
        for event in sandbox.pubsub.events
        if event["event_type"] == "IntegrationActionFailed"
    ]


@pytest.mark.parametrize(
    "removed", ["the integration", "its route", "its destinations", "every usable site"]
)
def test_connection_with_removed_configuration_is_failed_not_paused(sandbox, trigger_run, removed):
    portal = sandbox.portal
    key = sandbox.integration_ids["rmwhub"]
    assert trigger_run()["error"] is None
    if removed == "the integration":
        del portal.integrations[key]
    elif removed == "its route":
        del portal.destinations[key]
    elif removed == "its destinations":
        portal.destinations[key] = []
    else:
        for site in sandbox.site_ids:
            portal.integrations[site]["enabled"] = False
    for failure_count in (1, 2):
        result = trigger_run()
        assert result["error"]
        assert "skipped" not in result
        assert len(get_errors(sandbox)) == failure_count


def test_connection_that_never_had_a_site_is_skipped(sandbox, trigger_run):
    sandbox.portal.destinations[sandbox.integration_ids["rmwhub"]] = []
    assert trigger_run()["skipped"]
    assert not sandbox.pubsub.events


def test_both_site_type_names_sync_and_other_types_are_reported(sandbox, trigger_run):
    for key, kind in zip(sandbox.site_ids, ("earthranger", "smart_connect"), strict=True):
        sandbox.portal.integrations[key]["type"] = {"value": kind}
    synced_site, unsupported_site = trigger_run()["destinations"]
    assert synced_site["deployed"] == 2
    assert "EarthRanger" in unsupported_site["passed_over"]
    assert not sandbox.sites[1].requests


@use_edgetech_source
@pytest.mark.parametrize("status", [429, 500, 503])
async def test_authentication_outage_is_not_a_rejection(harness, status):
    harness.tracker.access_token = "revoked"
    harness.tracker.inject_fault(
        "oauth", lambda _: build_json_response(status, {"error": "access_denied"})
    )
    error = await harness.run_failing_sync()
    assert str(status) in error
    assert "token_json" not in error
    harness.tracker.clear_faults()
    await harness.create_synced_unit()


@use_edgetech_source
@pytest.mark.parametrize(("status", "refresh_count"), [(401, 1), (403, 0), (500, 0)])
async def test_only_401_causes_one_token_refresh(harness, status, refresh_count):
    harness.tracker.inject_fault("database-dump", status)
    await harness.run_failing_sync()
    assert harness.tracker.refresh_count == refresh_count


@parametrize_sources
async def test_corrupt_state_file_is_renamed_and_run_continues(harness):
    harness.deploy_trawls()
    await harness.run_sync()
    await harness.close()
    (harness.directory / "state" / "state.sqlite3").write_bytes(b"no database" * 1000)
    await harness.start()
    harness.deploy_trawls()
    await harness.run_sync()
    assert harness.get_live_positions() == harness.get_deployed_positions()
    assert list((harness.directory / "state").glob("*damaged*"))


@pytest.mark.parametrize(
    "value", ["x'00ff'", "'[]'", "'null'", """'{"format": 1}'""", "substr(value, 1, 20)"]
)
async def test_corrupt_stored_values_are_repaired(harness, value):
    harness.tracker.access_token = "revoked"
    harness.fleet.populate(6)
    await harness.run_sync("rmwhub")
    await harness.run_sync("edgetech")
    await harness.close()
    execute_store_sql(harness, f"UPDATE entries SET value = {value}")
    await harness.start()
    harness.fleet.simulate_activity(4)
    await harness.run_sync("edgetech")
    await harness.run_sync("rmwhub")
    assert not harness.sandbox.find_mismatches()
    assert await harness.is_converged()


async def test_clock_rollback_blocks_no_run_and_misses_no_haul(harness):
    (trawl,) = harness.create_synced_trawls(1, age_seconds=3 * DAY)
    await harness.run_sync()
    harness.advance_clock(-DAY)
    harness.fleet.haul_trawl(trawl, harness.get_time_ago(MINUTE))
    await harness.run_sync()
    assert not harness.site.list_live_sets()


async def test_observations_survive_a_failed_save(harness):
    harness.get_config()["send_observations"] = True
    await harness.run_sync()
    harness.deploy_trawls(3)

    def simulate_full_disk(request):
        execute_store_sql(
            harness,
            "CREATE TRIGGER IF NOT EXISTS full BEFORE INSERT ON entries "
            "BEGIN SELECT RAISE(FAIL, 'disk full'); END",
        )
        return harness.site.handle(request, "api/v1.0/gear/")

    harness.site.inject_fault("POST", simulate_full_disk)
    assert "disk full" in await harness.run_failing_sync()
    assert harness.get_live_positions() == harness.get_deployed_positions()
    execute_store_sql(harness, "DROP TRIGGER full")
    await harness.run_sync()
    assert sum(map(len, harness.sandbox.portal.observations)) == 6


@parametrize_sources
async def test_run_interrupted_by_shutdown_warns_and_next_run_resumes(harness):
    harness.deploy_trawls(100)
    harness.site.hang_requests("POST")
    async with harness.run_in_background():
        await wait_until(lambda: harness.site.stalled_count)
        harness.runner.stop()
    (warning,) = harness.get_events("CustomLog")
    assert warning["level"] == logging.WARNING
    assert "shutdown" in str(warning)
    assert not harness.get_events("Failed")
    assert len(harness.site.list_live_sets()) < 100
    await harness.start()
    await harness.run_sync()
    assert harness.get_live_positions() == harness.get_deployed_positions()


@parametrize_sources
async def test_multiple_failures_are_aggregated_into_one_error(harness):
    harness.sandbox.add_site("Pilot").inject_fault("GET", 401)
    harness.deploy_trawls(5)
    harness.site.inject_fault("POST")
    error = await harness.run_failing_sync()
    assert "Buoy Prod" in error
    assert "Pilot" in error
    assert len(harness.get_events("Started")) == 1
    assert not harness.get_events("Complete")
    assert not [
        event for event in harness.get_events("CustomLog") if event["level"] >= logging.ERROR
    ]


async def test_event_is_retried_after_http_500(harness):
    harness.sandbox.pubsub.inject_fault(response=500, times=1)
    harness.hub.deploy_set(harness.generate_positions(1), harness.get_time_ago(HOUR), set_id="junk")
    await harness.run_sync()
    assert len(harness.get_events("Started")) == 1
    assert len(harness.get_events("Complete")) == 1
    log_events = harness.get_events("CustomLog")
    assert [get_issue_names(event["data"]["set_aside"]) for event in log_events] == [["junk"]]


async def test_activity_feed_timeout_does_not_fail_run(harness):
    harness.sandbox.pubsub.hang_requests()
    harness.deploy_trawls()
    await harness.run_sync()
    assert harness.get_live_positions() == harness.get_deployed_positions()
