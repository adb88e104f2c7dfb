"""The conditions that real runs, pauses and silences lead to."""

from dataclasses import replace

import anyio
import pytest
from redis import Redis

from app.actions.connections_file import FileDirectory
from app.actions.runner import Runner
from app.errors import PortalIntegrationNotFoundError, UnavailableError
from app.monitoring.record_updates import RunAssessment
from app.reconcile.request import SyncRequest
from app.reconcile.results import RunResult, TargetResult
from tests.conftest import parametrize_sources, use_edgetech_source
from tests.monitoring.helpers import (
    get_codes,
    get_commands,
    get_connection,
    get_portal_integration,
    get_status,
    get_target,
    is_fresh,
    run_watchdog,
)
from tests.support.harness import DAY, HOUR, MINUTE, START_TIME, build_settings, wait_until

UNKNOWN_ID = "0b0e7c1e-5d0a-4c57-9d6b-3f1f4f0a9c11"


def build_run(age_seconds, **finish_ages):
    """Return a run that got the leases of some of eight sites. A negative age is a failure."""
    targets = []
    for name in "abcdefgh":
        age = finish_ages.get(name)
        if age is None:
            targets.append(TargetResult(name, is_lease_unavailable=True))
            continue
        errors = [UnavailableError("Down.")] if age < 0 else []
        finished_at = START_TIME - abs(age)
        targets.append(
            TargetResult(name, has_snapshot=True, finished_at=finished_at, errors=errors)
        )
    request = SyncRequest("rmwhub", is_scheduled=True)
    started_at = START_TIME - age_seconds
    return RunAssessment(RunResult(request, "rmwhub", started_at, "rmwhub", targets=targets))


def remove_from_portal(harness):
    async def raise_not_found(connection_id, deadline):
        raise PortalIntegrationNotFoundError("The portal has no such integration.")

    harness.get_connection = raise_not_found


def serve_file(harness, text):
    """Replace the harness's portal by a served file of connections, and return its path."""
    path = harness.directory / "gearsync.toml"
    path.write_text(text)
    harness.runner = Runner(replace(harness.services, directory=FileDirectory(path)))
    harness.runner.monitor.start_serving()
    return path


async def get_codes_by_id(harness):
    return {
        connection.id: connection.condition_codes
        for connection in (await get_status(harness)).connections
    }


async def test_slow_run_does_not_overwrite_a_later_one(harness):
    await harness.runner.monitor.record_run(build_run(100, a=90))
    await harness.runner.monitor.record_run(build_run(280, a=-270, b=-10))

    assert (await get_target(harness, "a")).seconds_since_success == 90
    assert (await get_target(harness, "a")).error is None
    assert (await get_target(harness, "b")).error == "Down."


async def test_concurrent_runs_each_record_their_own_target(harness):
    async with harness.start_replica() as replica, anyio.create_task_group() as tasks:
        for process, name in zip([harness, replica] * 4, "abcdefgh", strict=True):
            tasks.start_soon(process.runner.monitor.record_run, build_run(20, **{name: 10}))

    targets = (await get_connection(harness)).destinations
    assert [target.seconds_since_success for target in targets] == [10] * 8


@parametrize_sources
async def test_target_goes_stale_when_no_run_comes(harness):
    harness.deploy_trawls(3)
    await harness.run_sync()

    harness.advance_clock(899)
    assert await is_fresh(harness)
    assert (await get_target(harness)).live_count == 3
    harness.advance_clock(1)
    assert not await is_fresh(harness)
    assert get_commands(await get_target(harness)) == {
        "silent": f"gearsync sync --connection {harness.kind}"
    }


async def test_failed_first_run_is_not_fresh(harness):
    harness.hub.inject_fault()
    await harness.run_failing_sync()

    assert not await is_fresh(harness)


async def test_connection_whose_runs_are_killed_goes_stale(harness):
    harness.hub.hang_requests()
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(harness.execute_run)
        await wait_until(lambda: harness.hub.requests)
        tasks.cancel_scope.cancel()
    harness.advance_clock(900)

    assert await get_codes(harness) == {"stale"}


async def test_success_in_the_future_counts_from_when_it_is_noticed(harness):
    harness.advance_clock(700 * DAY)
    await harness.run_sync()
    harness.advance_clock(-700 * DAY)

    assert await is_fresh(harness)
    await harness.start()
    harness.advance_clock(900)
    assert not await is_fresh(harness)


async def test_record_of_a_silent_connection_never_expires(harness, redis_server):
    await harness.start(redis_url=f"redis://127.0.0.1:{redis_server.port}")
    await harness.run_sync()
    harness.advance_clock(500 * DAY)
    await run_watchdog(harness)

    assert "stale" in await get_codes(harness)
    with Redis("127.0.0.1", redis_server.port) as client:
        assert [client.ttl(key) for key in client.keys("*status")] == [-1]


async def test_dry_runs_go_stale_and_the_count_restarts_after_them(harness):
    harness.get_config()["dry_run"] = True
    await harness.run_sync()
    harness.advance_clock(2 * DAY)
    await harness.run_sync()
    assert await get_codes(harness) == {"stale"}
    assert list(get_commands(await get_target(harness))) == ["dry_run"]

    harness.get_config()["dry_run"] = False
    harness.advance_clock(5 * MINUTE)
    await run_watchdog(harness)
    assert await get_codes(harness) == set()
    harness.advance_clock(900)
    assert await get_codes(harness) == {"stale"}


async def test_shadow_service_on_the_same_store_hides_no_outage(harness):
    await harness.run_sync()
    harness.site.inject_fault()
    async with harness.start_replica() as shadow:
        await shadow.start(dry_run=True)
        for _ in range(5):
            await shadow.execute_run()
            harness.advance_clock(3 * MINUTE)
            await harness.run_failing_sync()

    assert await get_codes(harness) == {"stale"}


@use_edgetech_source
async def test_resumed_connection_is_monitored_afresh_without_a_trigger(harness):
    await harness.run_sync()
    harness.get_config()["run_on_schedule"] = False
    await harness.execute_run()
    harness.advance_clock(DAY)
    assert await is_fresh(harness)
    assert (await get_target(harness)).state == "paused"

    harness.get_config()["run_on_schedule"] = True
    await run_watchdog(harness)
    assert await get_codes(harness) == set()
    harness.advance_clock(900)
    assert await get_codes(harness) == {"stale"}


async def test_disabled_connection_is_paused_without_a_trigger(harness):
    await harness.run_sync()
    get_portal_integration(harness)["enabled"] = False
    harness.advance_clock(8 * MINUTE)
    await run_watchdog(harness)

    assert (await get_connection(harness)).paused


async def test_deleted_integration_gains_no_condition_and_is_forgotten(harness):
    await harness.run_sync()
    remove_from_portal(harness)
    harness.advance_clock(8 * MINUTE)
    await run_watchdog(harness)
    harness.advance_clock(8 * MINUTE)
    assert await get_codes(harness) == set()

    await run_watchdog(harness)
    assert (await get_status(harness)).connections == []


async def test_connection_removed_from_the_file_keeps_its_conditions_for_a_while(harness):
    text = harness.sandbox.render_connections_file()
    path = serve_file(harness, text)
    for _ in range(2):
        await run_watchdog(harness)
        harness.advance_clock(HOUR)
    await run_watchdog(harness)

    path.write_text(text.replace('name = "edgetech"', 'name = "tracker"'))
    harness.advance_clock(MINUTE)
    await run_watchdog(harness)
    assert (await get_codes_by_id(harness))["edgetech"] == {"stale"}

    harness.advance_clock(15 * MINUTE)
    await run_watchdog(harness)
    assert list(await get_codes_by_id(harness)) == ["rmwhub", "tracker"]


async def test_hidden_integration_that_is_still_triggered_goes_stale(harness):
    await harness.run_sync()
    remove_from_portal(harness)
    for _ in range(12):
        harness.advance_clock(3 * MINUTE)
        await harness.run_failing_sync()

    assert await get_codes(harness) == {"stale"}


async def test_monitored_integration_goes_stale_though_never_triggered(harness):
    await harness.start(monitored_integrations=f' "{UNKNOWN_ID.upper()}", ')
    harness.runner.monitor.start_serving()
    for _ in range(4):
        await run_watchdog(harness)
        harness.advance_clock(HOUR)

    assert await get_codes_by_id(harness) == {UNKNOWN_ID: {"stale"}}


def test_monitored_integrations_rejects_a_name(tmp_path):
    with pytest.raises(ValueError, match="entry 2 is not a UUID"):
        build_settings({"MONITORED_INTEGRATIONS": f"{UNKNOWN_ID},edgetech"}, tmp_path)


async def test_served_file_shows_each_invalid_and_untriggered_connection(harness):
    text = harness.sandbox.render_connections_file()
    path = serve_file(harness, text.replace("client_id", "clientid"))
    await run_watchdog(harness)
    assert await get_codes_by_id(harness) == {
        "edgetech": {"configuration_invalid"},
        "rmwhub": set(),
    }

    path.write_text(text)
    harness.advance_clock(900)
    await run_watchdog(harness)
    assert await get_codes_by_id(harness) == {"edgetech": {"stale"}, "rmwhub": {"stale"}}


async def test_unparsable_file_invalidates_and_keeps_its_connections(harness):
    path = serve_file(harness, harness.sandbox.render_connections_file())
    await run_watchdog(harness)
    path.write_text("[[connection")
    for _ in range(3):
        harness.advance_clock(HOUR)
        await run_watchdog(harness)

    expected = {"configuration_invalid", "stale"}
    assert await get_codes_by_id(harness) == {"edgetech": expected, "rmwhub": expected}


async def test_invalid_routing_is_a_condition_until_it_is_corrected(harness):
    harness.get_config()["download_to"] = ["Buoy Pord"]
    await harness.run_failing_sync()
    assert await get_codes(harness) == {"configuration_invalid"}

    harness.get_config()["download_to"] = ["Buoy Prod"]
    await harness.run_sync()
    assert await get_codes(harness) == set()


async def test_full_store_is_unavailable_until_it_accepts_writes(harness, redis_server):
    await harness.start(redis_url=f"redis://127.0.0.1:{redis_server.port}")
    await harness.run_sync()
    with Redis("127.0.0.1", redis_server.port) as client:
        client.config_set("maxmemory", 1)
        await harness.run_failing_sync()
        assert await get_codes(harness) == {"store_unavailable"}
        assert not await is_fresh(harness)

        client.config_set("maxmemory", 0)
    await run_watchdog(harness)
    assert await is_fresh(harness)


async def test_concurrent_freshness_checks_share_store_reads(harness, redis_server):
    await harness.start(redis_url=f"redis://127.0.0.1:{redis_server.port}")
    await harness.run_sync()
    with Redis("127.0.0.1", redis_server.port) as client:
        client.config_resetstat()
        results = await anyio.amap(is_fresh, [harness] * 200)
        read_count = client.info("commandstats")["cmdstat_hgetall"]["calls"]

    assert all(results)
    assert read_count <= 2


async def test_orphans_stay_listed_through_an_outage_until_they_are_hauled(harness):
    record = await harness.create_synced_set()
    harness.hub.delete_set(record)
    await harness.run_sync()
    harness.site.inject_fault()
    await harness.run_failing_sync()
    target = await get_target(harness)
    assert [orphaned_set.set_id for orphaned_set in target.orphaned_sets] == [record["set_id"]]
    assert get_commands(target)["ghosts"] == "gearsync haul --connection rmwhub --ghosts"

    harness.site.clear_faults()
    await harness.haul_manually(record["set_id"])
    target = await get_target(harness)
    assert target.orphaned_count == 0
    assert target.live_count == 0
    assert target.error


async def test_failed_daily_sync_is_retried_hourly_and_becomes_overdue(harness):
    def count_daily_failures():
        events = harness.get_events("Failed")
        return sum(event["action_id"] != "pull_observations" for event in events)

    await harness.run_sync()
    harness.hub.inject_fault("search_own")
    harness.advance_clock(25 * HOUR - 1)
    await harness.run_sync()
    assert count_daily_failures() == 0

    harness.advance_clock(1)
    async with harness.start_replica() as replica:
        await harness.execute_run()
        await replica.execute_run()
    assert count_daily_failures() == 1

    harness.advance_clock(HOUR)
    await harness.execute_run()
    assert count_daily_failures() == 2
    assert "daily_sync_overdue" in await get_codes(harness)

    harness.hub.clear_faults()
    harness.advance_clock(HOUR)
    await harness.run_sync()
    assert await get_codes(harness) == set()


async def test_daily_sync_hours_do_not_count_during_a_pause(harness):
    await harness.run_sync()
    harness.get_config()["run_on_schedule"] = False
    await harness.execute_run()
    harness.advance_clock(9 * DAY)
    harness.get_config()["run_on_schedule"] = True
    await harness.run_sync()

    assert await get_codes(harness) == set()
    assert {event["action_id"] for event in harness.get_events("Started")} == {"pull_observations"}


async def test_lag_histogram_leaves_out_the_first_fill(harness):
    harness.deploy_trawls(3)
    await harness.run_sync()
    harness.advance_clock(3 * MINUTE)
    harness.hub.deploy_set(harness.generate_positions(1), *[harness.get_time_ago(MINUTE)] * 2)
    await harness.run_sync()

    registry = harness.runner.metrics.registry
    labels = {"id": "rmwhub", "connection": "rmwhub", "destination": "Buoy Prod"}
    assert registry.get_sample_value("gearsync_chart_lag_seconds_count", labels) == 1
    assert registry.get_sample_value("gearsync_chart_lag_seconds_sum", labels) == MINUTE


async def test_log_has_fields_for_the_connection_the_target_and_the_code(harness, caplog):
    caplog.set_level("INFO")
    record = await harness.create_synced_set()
    harness.hub.delete_set(record)
    await harness.run_sync()
    harness.advance_clock(HOUR)
    await run_watchdog(harness)

    entries = [getattr(entry, "fields", {}) for entry in caplog.records]
    logged = {
        (entry["connection"], entry["destination"], entry["code"])
        for entry in entries
        if "code" in entry
    }
    assert ("rmwhub", "Buoy Prod", "missing_at_source") in logged
    assert ("rmwhub", "Buoy Prod", "stale") in logged
