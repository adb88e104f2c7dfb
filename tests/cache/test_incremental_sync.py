"""Large fleets: a run requests the changes and rescans part of the live sets."""

import json
import random

import pytest

from app.cache.listing import DEFAULT_FULL_LIST_THRESHOLD, ListMode
from app.reconcile.request import ActionRole
from tests.conftest import parametrize_sources, use_edgetech_source
from tests.support.harness import DAY, HOUR, MINUTE, generate_id, get_link_start_times, wait_until

SMALL_FLEET = 100
FLEET = 300  # a tenth of the real sizes, for speed
RESCAN_ROW_RANGE = range(100, 140)
RUNS_PER_ROTATION = 4


@pytest.fixture(autouse=True)
async def enable_incremental_sync(harness):
    harness.full_list_threshold = SMALL_FLEET
    await harness.start()


@pytest.fixture
async def trawls(harness):
    """A fleet that is large enough for incremental sync, after the process's first run."""
    trawls = harness.create_synced_trawls(FLEET)
    await harness.run_sync()
    return trawls


async def run_scheduled_sync(harness, kind=None, after=3 * MINUTE, **options):
    """Returns how many rows the hub and the site served."""
    harness.advance_clock(after)
    harness.hub.rows_served = harness.site.rows_served = 0
    await harness.run_sync(kind, **options)
    return harness.hub.rows_served, harness.site.rows_served


async def run_rotation(harness):
    return [await run_scheduled_sync(harness) for _ in range(RUNS_PER_ROTATION)]


def move_without_timestamp_update(harness, trawl):
    """Its update time stays as it was."""
    latitude, longitude = trawl.positions[0]
    trawl.positions[0] = latitude + 0.001, longitude
    trawl.record["traps"][0]["latitude"] = latitude + 0.001


async def test_idle_run_rescans_one_batch_of_hub_and_site(harness, trawls):
    for from_hub, from_site in await run_rotation(harness):
        assert from_hub in RESCAN_ROW_RANGE
        assert from_site in RESCAN_ROW_RANGE
    assert not harness.site.posts


async def test_incremental_sync_starts_at_1001_live_sets(harness):
    harness.full_list_threshold = DEFAULT_FULL_LIST_THRESHOLD
    await harness.start()
    for added_count, mode in ((1000, ListMode.FULL), (1, ListMode.INCREMENTAL)):
        harness.create_synced_trawls(added_count)
        await harness.run_sync()
        (site,) = (await harness.execute_run()).sites
        assert site.list_status.mode is mode
        assert site.source_list_status.mode is mode


async def test_rescan_covers_one_twentieth_of_large_fleet(harness):
    harness.create_synced_trawls(40 * SMALL_FLEET)
    await harness.run_sync()
    assert all(
        rows in range(2 * SMALL_FLEET, 2 * SMALL_FLEET + 400)
        for rows in await run_scheduled_sync(harness)
    )


async def test_one_missed_change_in_rescan_finds_all_others_in_same_run(harness, trawls):
    for trawl in trawls[:: FLEET // 10]:
        move_without_timestamp_update(harness, trawl)
    await run_scheduled_sync(harness)
    assert harness.get_live_positions() == harness.get_deployed_positions()


@pytest.mark.parametrize("run", ["first", "manual", "daily", "audit"])
async def test_run_types_that_require_full_list(harness, trawls, run):
    if run == "first":
        await harness.start()
    role = {"daily": ActionRole.DAILY, "audit": ActionRole.AUDIT}.get(run, ActionRole.SYNC)
    assert (
        min(await run_scheduled_sync(harness, role=role, scheduled=run in ("first", "daily")))
        >= FLEET
    )


async def test_hub_without_ascending_order_always_gets_full_list(harness):
    harness.hub.order = "newest first"
    harness.create_synced_trawls(FLEET)
    await harness.run_sync()
    from_hub, from_site = await run_scheduled_sync(harness)
    assert from_hub >= FLEET
    assert from_site in RESCAN_ROW_RANGE


async def test_rescan_size_grows_with_time_since_last_read(harness, trawls):
    assert all(
        rows in range(FLEET // 2, FLEET // 2 + 40)
        for rows in await run_scheduled_sync(harness, after=30 * MINUTE)
    )


async def test_rescan_reads_sets_after_fleet_shrinks(harness, trawls):
    await run_scheduled_sync(harness)
    await run_scheduled_sync(harness)
    for trawl in trawls[: FLEET // 2]:
        harness.fleet.haul_trawl(trawl, harness.get_time_ago(trawls.index(trawl)))
    await run_scheduled_sync(harness)
    await run_scheduled_sync(harness, after=20 * MINUTE)
    for _, from_site in await run_rotation(harness):
        assert from_site >= SMALL_FLEET


async def test_connections_share_site_cache(harness, trawls):
    await harness.run_sync("edgetech")
    assert (await run_scheduled_sync(harness, "edgetech"))[1] in RESCAN_ROW_RANGE
    assert (await run_scheduled_sync(harness, "rmwhub"))[1] in RESCAN_ROW_RANGE


async def test_shadow_mode_uses_incremental_sync(harness):
    await harness.start(dry_run=True)
    harness.create_synced_trawls(FLEET)
    await harness.run_sync()
    assert all(rows in RESCAN_ROW_RANGE for rows in await run_scheduled_sync(harness))


@parametrize_sources
async def test_normal_changes_sync_in_same_run_without_full_list(harness, trawls):
    for _ in range(RUNS_PER_ROTATION):
        harness.fleet.simulate_activity(5)
        assert max(await run_scheduled_sync(harness)) < FLEET
        assert harness.get_live_positions() == harness.get_deployed_positions()


async def test_external_site_write_is_detected_in_next_run(harness, trawls):
    harness.site.store.haul_set(harness.find_trawl_set(trawls[7]), harness.get_time_ago(0))
    foreign_set = harness.site.store.insert_set(
        "SMELTS", [harness.build_device()], harness.get_time_ago(0)
    )
    assert (await run_scheduled_sync(harness))[1] < FLEET
    assert harness.find_trawl_set(trawls[7]).is_live
    assert list(harness.hub.own_sets) == [foreign_set.id]


@pytest.mark.parametrize("index", [0, FLEET // 2, FLEET - 1])
@pytest.mark.parametrize("change", ["site move", "hub move", "hub haul", "hub deploy"])
async def test_missed_change_is_found_within_one_rescan_cycle(harness, trawls, change, index):
    trawl = trawls[index]
    if change == "site move":
        harness.site.store.edit_link(harness.site.list_live_sets()[index], (43.0, -69.0))
    elif change == "hub move":
        move_without_timestamp_update(harness, trawl)
    elif change == "hub haul":
        harness.fleet.haul_trawl(trawl, trawl.deployed + HOUR)
    else:
        harness.fleet.deploy_trawl("RMWHub", trawl.deployed)
    await run_rotation(harness)
    assert harness.get_live_positions() == harness.get_deployed_positions()
    assert harness.site.write_count == 1


@parametrize_sources
async def test_deleted_site_set_is_detected_by_count_and_recreated(harness, trawls):
    harness.site.store.delete_set(harness.site.list_live_sets()[-1])
    await run_scheduled_sync(harness)
    assert harness.get_live_positions() == harness.get_deployed_positions()


async def test_missed_site_change_enlarges_rescans_for_one_hour(harness, trawls):
    harness.site.store.delete_set(harness.site.list_live_sets()[-1])
    await run_scheduled_sync(harness)
    harness.site.store.edit_link(harness.site.list_live_sets()[0], (43.0, -69.0))
    await run_scheduled_sync(harness, after=50 * MINUTE)
    assert harness.get_live_positions() == harness.get_deployed_positions()
    await run_scheduled_sync(harness, after=54 * MINUTE)
    from_hub, from_site = await run_scheduled_sync(harness)
    assert from_hub in RESCAN_ROW_RANGE
    assert from_site >= FLEET
    assert (await run_scheduled_sync(harness, after=4 * MINUTE))[1] in RESCAN_ROW_RANGE


async def test_count_race_with_external_write_causes_no_full_list(harness, trawls):
    harness.get_config()["upload"] = False

    def write_concurrently(request):
        harness.site.store.insert_set("SMELTS", [harness.build_device()], harness.get_time_ago(0))
        return False

    harness.site.inject_fault(write_concurrently)
    assert all(from_site < FLEET for _, from_site in await run_rotation(harness))


async def test_incremental_sync_resumes_from_last_successful_read(harness, trawls):
    harness.hub.inject_fault()
    harness.fleet.simulate_activity(5)
    for _ in range(7):
        harness.advance_clock(3 * MINUTE)
        await harness.run_failing_sync()
    harness.hub.clear_faults()
    assert (await run_scheduled_sync(harness))[0] < FLEET
    assert harness.get_live_positions() == harness.get_deployed_positions()


@parametrize_sources
async def test_failed_write_is_retried_without_new_source_change(harness, trawls):
    harness.fleet.move_trawl(trawls[0])
    harness.site.inject_fault("POST")
    for _ in range(2):
        await harness.run_failing_sync()
        harness.advance_clock(20 * MINUTE)
    harness.site.clear_faults()
    await run_scheduled_sync(harness)
    assert harness.get_live_positions() == harness.get_deployed_positions()


async def test_future_dated_set_is_corrected_after_its_deploy_time(harness, trawls):
    record = harness.hub.deploy_set(
        harness.generate_positions(2), due := harness.get_time_ago(-40 * MINUTE)
    )
    for _ in range(5):
        await run_scheduled_sync(harness, after=9 * MINUTE)
    assert get_link_start_times(harness.get_site_set(record)) == {due}
    assert harness.site.write_count == 2


async def test_new_set_reusing_trap_hauls_synced_set_first(harness, trawls):
    earlier = trawls[0].record
    later = harness.hub.deploy_set(
        harness.generate_positions(2),
        harness.get_time_ago(0),
        trap_ids=[earlier["traps"][0]["trap_id"]],
    )
    await run_scheduled_sync(harness)
    assert not harness.get_site_set(earlier).is_live
    assert harness.get_site_set(later).is_live
    assert not harness.site.store.displaced_set_ids


async def test_replica_with_stale_hub_cache_does_not_revert_other_replica_write(harness, trawls):
    harness.advance_clock(3 * MINUTE)
    move_without_timestamp_update(harness, trawls[FLEET // 2])
    async with harness.start_replica() as other:
        await other.run_sync()
    await run_rotation(harness)
    assert harness.get_live_positions() == harness.get_deployed_positions()
    assert harness.site.write_count == 1


@use_edgetech_source
async def test_replica_with_stale_site_cache_does_not_revert_other_replica_upload(harness):
    subjects = [
        harness.site.store.insert_set("SMELTS", [harness.build_device()], harness.get_time_ago(DAY))
        for _ in range(FLEET)
    ]
    await harness.run_sync("rmwhub")
    moved = sorted(subjects, key=lambda subject: subject.id)[FLEET // 2]
    harness.site.store.edit_link(moved, (43.0, -69.0))
    async with harness.start_replica() as other:
        await other.run_sync("rmwhub")
    for _ in range(RUNS_PER_ROTATION):
        await run_scheduled_sync(harness, "rmwhub")
    assert harness.hub.write_count == FLEET + 1
    assert harness.hub.own_sets[moved.id]["traps"][0]["latitude"] == 43.0


@parametrize_sources
async def test_circuit_breaker_blocks_incremental_sync_until_source_recovers(harness, trawls):
    harness.source.report_all_hauled()
    for _ in range(2):
        harness.advance_clock(20 * MINUTE)
        assert "brake_sets" in await harness.run_failing_sync()
    harness.source.serve_current()
    await run_scheduled_sync(harness)
    assert not harness.site.posts


@use_edgetech_source
async def test_incremental_list_growing_during_read_does_not_fail_run(harness):
    def write_concurrently(request):
        harness.site.store.insert_set("SMELTS", [harness.build_device()], harness.get_time_ago(0))
        return False

    for _ in range(1200):
        harness.site.store.insert_set(
            "SMELTS", [harness.build_device()], harness.get_time_ago(MINUTE)
        )
    await harness.run_sync()
    harness.deploy_trawls()
    harness.site.inject_fault(write_concurrently)
    await run_scheduled_sync(harness)
    assert len(harness.site.list_live_sets("EdgeTech")) == 1


@use_edgetech_source
async def test_page_shifts_are_not_counted_as_missed_changes(harness):
    def haul_one_and_set_another(request):
        if rng.random() < 0.6:
            harness.site.store.haul_set(
                rng.choice(harness.site.list_live_sets()), harness.get_time_ago(0)
            )
            insert_set(0)
        return False

    def insert_set(age):
        harness.site.store.insert_set(
            "SMELTS",
            [harness.build_device()],
            harness.get_time_ago(age),
            set_id=harness.fleet.generate_id(),
        )

    rng = random.Random(1)
    for _ in range(600):
        insert_set(DAY)
    await harness.run_sync()
    harness.site.inject_fault(haul_one_and_set_another)
    for number in range(40):
        harness.advance_clock(3 * MINUTE)
        is_scheduled = number % 10 != 5
        result = await harness.execute_run(scheduled=is_scheduled)
        assert result.combined_error is None
        assert (result.sites[0].list_status.mode is ListMode.INCREMENTAL) == is_scheduled


@parametrize_sources
async def test_concurrent_source_changes_cause_no_full_list_or_orphaned_set(harness, trawls):
    def simulate_concurrent_activity(request):
        if harness.fleet.random.random() < 0.5:
            harness.advance_clock(1)
            harness.fleet.simulate_activity(1)
        return False

    harness.source.inject_fault(simulate_concurrent_activity)
    for _ in range(15):
        harness.advance_clock(3 * MINUTE)
        (site,) = (await harness.execute_run()).sites
        assert not site.errors
        assert not site.orphaned_sets
        assert site.list_status.full_list_reason is None
    harness.source.clear_faults()
    await run_scheduled_sync(harness)
    assert harness.get_live_positions() == harness.get_deployed_positions()


async def test_incremental_sync_detects_backdated_change(harness, trawls):
    harness.hub.publish_set(trawls[5].record, harness.get_time_ago(-HOUR))
    await run_scheduled_sync(harness)
    harness.fleet.move_trawl(trawls[5])
    await run_scheduled_sync(harness)
    assert harness.get_live_positions() == harness.get_deployed_positions()


async def test_backdated_haul_reversals_are_all_found_with_the_first(harness, trawls):
    before = harness.hub.take_snapshot()
    for trawl in trawls[::20]:
        harness.hub.retrieve_set(trawl.record, trawl.deployed + HOUR)
    await run_scheduled_sync(harness)
    assert len(harness.site.list_live_sets()) == FLEET - FLEET // 20
    harness.hub.serve_snapshot(before)
    await run_scheduled_sync(harness)
    assert harness.get_live_positions() == harness.get_deployed_positions()


async def test_set_fetch_runs_concurrently_with_full_hub_list(harness):
    busy = harness.sandbox.add_site("Pilot")
    harness.get_config()["upload"] = False
    trawls = harness.create_synced_trawls(FLEET)
    await harness.run_sync()
    harness.advance_clock(3 * MINUTE)
    for site, misplaced in ((harness.site, trawls[10:11]), (busy, trawls[:60])):
        for trawl in misplaced:
            site_set = harness.get_site_set(trawl.record, site)
            latitude, longitude = trawl.positions[0]
            site.store.edit_link(site_set, (latitude + 0.001, longitude))
            site.store.save_set(site_set)
    # A search for one set.
    harness.hub.hang_requests(lambda request: json.loads(request.content)["max_sets"] <= 20)
    busy.hang_requests()
    async with harness.run_in_background() as run:
        await wait_until(lambda: harness.hub.stalled_count)
        busy.release_requests()
        await wait_until(lambda: busy.write_count == 60)
    assert run.result()["error"] is None
    assert harness.get_live_positions() == harness.get_deployed_positions()


async def get_run_counts(harness, **options):
    harness.advance_clock(3 * MINUTE)
    (site,) = (await harness.run_sync(**options))["destinations"]
    return site["held_back"], bool(site["set_aside"]), site["deployed"]


@parametrize_sources
async def test_old_and_invalid_records_are_reported_every_run_until_changed(harness):
    harness.create_synced_trawls(FLEET)
    old = harness.create_unsyncable_trawl(harness.manufacturer)
    invalid = harness.create_unsyncable_trawl(harness.manufacturer, is_invalid=True)
    for _ in range(25):  # past the hour after which they are planned again
        assert await get_run_counts(harness) == (1, True, 0)
    harness.fleet.deployed_trawls += [old, invalid]
    harness.fleet.haul_trawl(old, harness.get_time_ago(0))
    assert await get_run_counts(harness) == (0, True, 0)
    if invalid.record:
        invalid.record["traps"][0]["trap_id"] = generate_id()
    harness.fleet.haul_trawl(invalid, harness.get_time_ago(0))
    assert await get_run_counts(harness) == (0, False, 0)


@parametrize_sources
async def test_old_record_syncs_in_first_run_after_sync_window_grows(harness):
    harness.create_synced_trawls(FLEET)
    harness.create_unsyncable_trawl(harness.manufacturer)
    assert await get_run_counts(harness) == await get_run_counts(harness) == (1, False, 0)
    harness.get_config()["minutes_to_sync"] = 300 * DAY // MINUTE
    assert await get_run_counts(harness) == (0, False, 1)


@parametrize_sources
async def test_old_record_syncs_once_live_on_another_site(harness):
    harness.sandbox.add_site("Pilot")
    harness.create_synced_trawls(FLEET)
    old = harness.create_unsyncable_trawl(harness.manufacturer)
    await run_scheduled_sync(harness)
    await run_scheduled_sync(harness)
    harness.insert_trawl(old, old.deployed, harness.sites[1:])
    await run_rotation(harness)
    assert [len(site.list_live_sets()) for site in harness.sites] == [FLEET + 1] * 2
