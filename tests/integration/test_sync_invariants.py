"""Invariants of incremental sync, replicas and monitoring, at the fake servers and the journal."""

import pytest

from app.actions.operations.history import HistoryRequest, query_history
from app.sandbox.fake_server import build_json_response
from tests.support.harness import DAY, HOUR, MINUTE, get_trap_positions


async def run_history_query(harness, **filters):
    return (await query_history(harness.runner, HistoryRequest(**filters), "test")).entries


async def test_heartbeat_stops_while_one_of_two_connections_is_stale(harness):
    await harness.start(heartbeat_url=f"{harness.sandbox.url}/inbox/heartbeat")
    await harness.run_sync("edgetech")
    await harness.run_sync("rmwhub")
    harness.tracker.inject_fault()
    harness.advance_clock(HOUR)

    await harness.run_failing_sync("edgetech")
    await harness.run_sync("rmwhub")

    assert harness.sandbox.alert_receiver.heartbeat_count == 2

    harness.tracker.clear_faults()
    await harness.run_sync("edgetech")

    assert harness.sandbox.alert_receiver.heartbeat_count == 3


async def test_history_since_returns_later_entries_of_page_that_starts_earlier(harness):
    await harness.create_synced_set()
    harness.advance_clock(10 * MINUTE)
    later_set = await harness.create_synced_set()

    entries = await run_history_query(harness, since="5 minutes ago")

    assert [entry.set_id for entry in entries] == [later_set["set_id"]]


async def test_repeated_rejection_is_journaled_again_after_successful_write(harness):
    record = await harness.create_synced_set(trap_count=1)
    original_latitude = record["traps"][0]["latitude"]

    async def move_and_sync(latitude):
        harness.advance_clock(3 * MINUTE)
        record["traps"][0]["latitude"] = latitude
        harness.hub.publish_set(record)
        await harness.execute_run()

    for latitude_offset, is_rejected in [(0.001, True), (0.002, False), (0.001, True)]:
        if is_rejected:
            harness.site.inject_fault(
                "POST", lambda _: build_json_response(400, {"devices": ["Invalid location"]})
            )
        await move_and_sync(original_latitude + latitude_offset)
        harness.site.clear_faults()

    entries = await run_history_query(harness, name=record["set_id"])

    moves = [entry for entry in entries if entry.change_type == "move"]
    assert [entry.rejection is not None for entry in moves] == [True, False, True]


@pytest.fixture
async def incremental_fleet(harness):
    """Return synced trawls that are numerous enough for incremental sync."""
    harness.full_list_threshold = 20
    await harness.start()
    trawls = harness.create_synced_trawls(200)
    await harness.run_sync()
    return trawls


async def test_incremental_sync_reads_hub_haul_that_is_backdated_14_minutes(
    harness, incremental_fleet
):
    record = incremental_fleet[100].record
    harness.hub.retrieve_set(
        record, harness.get_time_ago(14 * MINUTE), updated_at=harness.get_time_ago(14 * MINUTE)
    )
    harness.advance_clock(3 * MINUTE)

    await harness.run_sync()

    assert not harness.get_site_set(record).is_live


async def test_incremental_sync_reads_site_move_that_is_backdated_14_minutes(harness):
    harness.full_list_threshold = 20
    await harness.start()
    site_sets = [
        harness.site.store.insert_set(
            "EdgeTech", [harness.build_device()], harness.get_time_ago(DAY)
        )
        for _ in range(200)
    ]
    site_sets.sort(key=lambda site_set: site_set.display_id)
    moved_set = site_sets[100]  # outside the first rescan
    await harness.run_sync()
    harness.advance_clock(-14 * MINUTE)
    harness.site.store.edit_link(moved_set, (43.0, -69.0))
    harness.site.store.save_set(moved_set)
    harness.advance_clock(17 * MINUTE)

    await harness.run_sync()

    assert get_trap_positions(harness.hub.own_sets[moved_set.id]) == [(43.0, -69.0)]


async def test_set_omitted_from_incomplete_hub_list_is_still_reconciled(harness):
    record = await harness.create_synced_set()
    earlier_record = harness.hub.deploy_set(
        harness.generate_positions(1),
        harness.get_time_ago(DAY),
        updated_at=harness.get_time_ago(DAY),
    )
    harness.hub.timeout_row_threshold = 1000
    harness.hub.delete_set(record)
    # More unusable sets than fit in a page share the set's update time, so no page reaches the set.
    for _ in range(1000):
        harness.hub.deploy_set(
            [(0, 0)], harness.get_time_ago(5 * HOUR), updated_at=harness.get_time_ago(5 * HOUR)
        )
    harness.hub.publish_set(record, updated_at=harness.get_time_ago(5 * HOUR))
    harness.site.store.delete_set(harness.get_site_set(record))
    harness.advance_clock(3 * MINUTE)

    result = await harness.get_run_response()

    assert "more live sets with one update time than it will list" in result["error"]
    assert harness.get_live_positions() == sorted(
        [get_trap_positions(record), get_trap_positions(earlier_record)]
    )


async def test_every_change_is_applied_when_more_arrive_than_the_change_log_holds(
    harness, incremental_fleet
):
    harness.advance_clock(3 * MINUTE)
    await harness.run_sync()
    harness.advance_clock(3 * MINUTE)
    harness.deploy_trawls(1100, age_seconds=MINUTE)

    await harness.run_sync()

    assert harness.get_live_positions() == harness.get_deployed_positions()


async def test_replica_continues_from_upload_records_saved_by_another_replica(harness):
    await harness.run_sync()
    async with harness.start_replica() as replica:
        await replica.run_sync()
        site_set = harness.site.store.insert_set(
            "EdgeTech", [harness.build_device()], harness.get_time_ago(HOUR)
        )
        await harness.run_sync()

        await replica.run_sync()

        assert harness.hub.write_count == 1

        harness.advance_clock(3 * MINUTE)
        harness.site.store.haul_set(site_set, harness.get_time_ago(MINUTE))
        await replica.run_sync()

    assert harness.hub.own_sets[site_set.id]["traps"][0]["status"] == "retrieved"
