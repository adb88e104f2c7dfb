"""Incorrect source data: stale snapshots, and implausible hauls or moves."""

import json

import pytest

from app.sandbox.fake_server import format_timestamp
from tests.conftest import parametrize_sources, use_edgetech_source
from tests.support.harness import (
    DAY,
    HOUR,
    MINUTE,
    generate_id,
    get_issue_names,
    get_trap_positions,
    wait_until,
)

NAUTICAL_MILE = 1 / 60  # in degrees of latitude


def report_redeployment(harness, trawl, deployed_at, positions, updated_at=None):
    """Report `trawl` under the same IDs, deployed at `deployed_at` and `positions`."""
    trawl.positions = positions
    trawl.deployed = deployed_at
    if trawl.record:
        for trap, (latitude, longitude) in zip(trawl.record["traps"], positions, strict=True):
            trap.update(
                status="deployed",
                latitude=latitude,
                longitude=longitude,
                retrieved_datetime_utc=None,
            )
            trap.update(
                deploy_datetime_utc=format_timestamp(deployed_at),
                surface_datetime_utc=format_timestamp(deployed_at),
            )
        harness.hub.publish_set(trawl.record, updated_at or deployed_at)
    elif len(trawl.units) == 2:
        harness.tracker.deploy_line(
            *trawl.units, deployed_at, *positions, reported=updated_at or deployed_at
        )
    else:
        harness.tracker.deploy_unit(
            trawl.units[0], deployed_at, *positions, reported=updated_at or deployed_at
        )


def report_haul_without_a_time(harness, trawl):
    harness.fleet.deployed_trawls.remove(trawl)
    if trawl.record:
        for trap in trawl.record["traps"]:
            trap["status"] = "retrieved"
        harness.hub.publish_set(trawl.record)
    for unit in trawl.units:
        harness.tracker.update_unit(unit, isDeployed=False)


def shift_positions(positions, miles):
    return [
        (round(latitude + miles * NAUTICAL_MILE, 7), longitude) for latitude, longitude in positions
    ]


async def redeploy_after_snapshot(harness, was_hauled):
    """Return a trawl, and a source snapshot from before its redeployment."""
    (trawl,) = harness.deploy_trawls(age_seconds=9 * DAY)
    if was_hauled:
        harness.fleet.haul_trawl(trawl, harness.get_time_ago(8 * DAY))
        harness.fleet.deployed_trawls.append(trawl)
    snapshot = harness.source.take_snapshot()
    report_redeployment(harness, trawl, harness.get_time_ago(HOUR), harness.generate_positions(2))
    await harness.run_sync()
    return trawl, snapshot


@parametrize_sources
@pytest.mark.parametrize("was_hauled", [True, False])
@pytest.mark.parametrize("is_state_lost", [False, True])
async def test_stale_snapshot_causes_no_haul_move_or_deploy(harness, was_hauled, is_state_lost):
    trawl, snapshot = await redeploy_after_snapshot(harness, was_hauled)
    if is_state_lost:
        await harness.delete_state()
    harness.source.serve_snapshot(snapshot)
    (issue,) = (await harness.run_sync())["set_aside"]
    assert issue["name"] == harness.find_trawl_set(trawl).id
    assert "older than the site's state" in issue["reason"]
    assert harness.get_live_positions() == harness.get_deployed_positions()
    assert harness.site.write_count == 1
    harness.source.serve_current()
    result = await harness.run_sync()
    assert not result["problems"]
    assert harness.site.write_count == 1


async def test_daily_sync_ignores_stale_snapshot(harness):
    _, snapshot = await redeploy_after_snapshot(harness, was_hauled=True)
    harness.hub.serve_snapshot(snapshot)
    await harness.run_daily_sync()
    assert harness.get_live_positions() == harness.get_deployed_positions()


@parametrize_sources
async def test_operator_can_haul_set_with_outdated_report(harness):
    trawl, snapshot = await redeploy_after_snapshot(harness, was_hauled=True)
    site_set = harness.find_trawl_set(trawl)
    harness.source.serve_snapshot(snapshot)
    result = await harness.haul_manually(site_set.id)
    assert result["error"] is None
    assert not site_set.is_live


@parametrize_sources
@pytest.mark.parametrize(("seconds", "is_applied"), [(60, True), (61, False)])
async def test_report_over_one_minute_before_current_state_is_outdated(
    harness, seconds, is_applied
):
    (trawl,) = harness.deploy_trawls(age_seconds=HOUR + seconds)
    site_set = harness.insert_trawl(trawl, harness.get_time_ago(HOUR))
    previous_positions = site_set.positions
    report_redeployment(harness, trawl, trawl.deployed, shift_positions(trawl.positions, 0.1))
    await harness.run_sync()
    assert site_set.positions == (sorted(trawl.positions) if is_applied else previous_positions)


async def test_stale_snapshot_does_not_return_trap_to_earlier_set(harness):
    earlier = await harness.create_synced_set(age_seconds=9 * DAY)
    snapshot = harness.hub.take_snapshot()
    harness.hub.retrieve_set(earlier, harness.get_time_ago(2 * HOUR))
    later = harness.hub.deploy_set(
        harness.generate_positions(2),
        harness.get_time_ago(HOUR),
        trap_ids=[trap["trap_id"] for trap in earlier["traps"]],
    )
    await harness.run_sync()
    harness.hub.serve_snapshot(snapshot)
    assert await harness.is_converged()
    assert harness.get_live_positions() == [get_trap_positions(later)]


@use_edgetech_source
async def test_each_line_unit_is_compared_with_its_own_deploy_time(harness):
    first = harness.create_unit()
    last = harness.create_unit()
    start, end = harness.generate_positions(2)
    early = harness.get_time_ago(2 * HOUR)
    late = harness.get_time_ago(HOUR)
    harness.tracker.deploy_unit(
        first, early, start, reported=early, isTwoUnitLine=True, endUnit=last["serialNumber"]
    )
    harness.tracker.deploy_unit(
        last, late, end, reported=late, isTwoUnitLine=True, startUnit=first["serialNumber"]
    )
    await harness.run_sync()
    first["currentState"]["latDeg"] += 0.001
    result = await harness.run_sync()
    assert not result["set_aside"]
    assert harness.get_live_positions() == [sorted([(start[0] + 0.001, start[1]), end])]


@use_edgetech_source
async def test_one_stale_row_does_not_haul_line_with_current_row(harness):
    _, last, site_set = await harness.create_synced_line()
    last["changeRecords"].clear()
    harness.tracker.retrieve_unit(
        last, harness.get_time_ago(9 * DAY), reported=harness.get_time_ago(9 * DAY)
    )
    result = await harness.run_sync()
    assert get_issue_names(result["set_aside"]) == [site_set.id]
    assert harness.site.list_live_sets() == [site_set]
    assert harness.site.write_count == 1


@parametrize_sources
async def test_false_mass_haul_is_blocked_until_source_recovers(harness):
    harness.create_synced_trawls(37)
    harness.source.report_all_hauled()
    for _ in range(2):
        error = await harness.run_failing_sync()
        assert "37" in error
        assert "brake_sets" in error
        assert "Buoy Prod" in error
        assert not harness.site.posts
        harness.advance_clock(3 * MINUTE)
    harness.source.serve_current()
    result = await harness.run_sync()
    assert not result["problems"]
    assert not harness.site.posts


@parametrize_sources
@pytest.mark.parametrize(("count", "blocked_count"), [(10, 0), (11, 11)])
async def test_circuit_breaker_blocks_more_than_ten_sets(harness, count, blocked_count):
    harness.create_synced_trawls(count)
    harness.source.report_all_hauled()
    result = await harness.get_run_response()
    assert len(harness.site.list_live_sets()) == blocked_count
    assert result["destinations"][0]["held"] == blocked_count
    assert bool(result["error"]) == bool(blocked_count)


@pytest.mark.parametrize(("live_count", "hauled_count"), [(550, 11), (549, 0)])
async def test_circuit_breaker_trips_only_above_two_percent_of_manufacturer_live_sets(
    harness, live_count, hauled_count
):
    harness.get_config()["upload"] = False
    for _ in range(100):
        harness.site.store.insert_set("SMELTS", [harness.build_device()], harness.get_time_ago(DAY))
    for trawl in harness.create_synced_trawls(live_count)[:11]:
        report_haul_without_a_time(harness, trawl)
    await harness.get_run_response()
    assert len(harness.site.list_live_sets("RMWHub")) == live_count - hauled_count


@parametrize_sources
async def test_other_changes_apply_while_circuit_breaker_is_tripped(harness):
    hauled, moved, *unverified = harness.create_synced_trawls(13)
    for trawl in unverified:
        report_haul_without_a_time(harness, trawl)
    harness.fleet.move_trawl(moved)
    harness.deploy_trawls()
    harness.fleet.haul_trawl(hauled, harness.get_time_ago(HOUR))
    assert "11" in await harness.run_failing_sync()
    assert harness.get_live_positions() == sorted(
        harness.get_deployed_positions() + [sorted(trawl.positions) for trawl in unverified]
    )


@parametrize_sources
@pytest.mark.parametrize("configured_by", ["setting", "override"])
async def test_higher_threshold_unblocks_changes(harness, configured_by):
    harness.create_synced_trawls(15)
    harness.source.report_all_hauled()
    for threshold, blocked_count in ((14, 15), (15, 0)):
        if configured_by == "setting":
            harness.get_config()["brake_sets"] = threshold
        await harness.get_run_response(
            scheduled=False,
            overrides={"brake_sets": threshold} if configured_by == "override" else {},
        )
        assert len(harness.site.list_live_sets()) == blocked_count


@parametrize_sources
async def test_dry_run_shows_blocked_changes(harness):
    harness.create_synced_trawls(11)
    harness.source.report_all_hauled()
    (site,) = (await harness.get_run_response(scheduled=False, dry_run=True))["destinations"]
    assert site["held"] == 11
    assert site["hauled"] == 0


@parametrize_sources
async def test_circuit_breaker_is_per_site(harness):
    small_site = harness.sandbox.add_site("Pilot")
    harness.create_synced_trawls(3)
    harness.create_synced_trawls(20, sites=[harness.site])
    harness.source.report_all_hauled()
    await harness.run_failing_sync()
    assert len(harness.site.list_live_sets()) == 23
    assert len(small_site.list_live_sets()) == 0


@parametrize_sources
@pytest.mark.parametrize(("simultaneous_count", "blocked_count"), [(10, 0), (11, 11)])
async def test_over_ten_hauls_in_one_second_are_unverified(
    harness, simultaneous_count, blocked_count
):
    for number, trawl in enumerate(harness.create_synced_trawls(30)):
        harness.fleet.haul_trawl(
            trawl, harness.get_time_ago(HOUR + (0 if number < simultaneous_count else number))
        )
    await harness.get_run_response()
    assert len(harness.site.list_live_sets()) == blocked_count


@parametrize_sources
@pytest.mark.parametrize(
    ("miles", "has_later_deploy", "is_blocked"),
    [(1.05, False, True), (0.95, False, False), (20, True, False)],
)
async def test_moves_over_one_mile_without_later_deploy_are_unverified(
    harness, miles, has_later_deploy, is_blocked
):
    trawls = harness.create_synced_trawls(11)
    previous_positions = harness.get_live_positions()
    for trawl in trawls:
        report_redeployment(
            harness,
            trawl,
            trawl.deployed + has_later_deploy * HOUR,
            shift_positions(trawl.positions, miles),
            harness.get_time_ago(0),
        )
    result = await harness.get_run_response()
    assert bool(result["error"]) == is_blocked
    assert harness.get_live_positions() == (
        previous_positions if is_blocked else harness.get_deployed_positions()
    )


@pytest.mark.parametrize(("has_later_deploy", "device_count"), [(False, 2), (True, 1)])
async def test_removed_end_devices_without_later_deploy_are_unverified(
    harness, has_later_deploy, device_count
):
    for trawl in harness.create_synced_trawls(11):
        trawl.record["traps"].pop()
        report_redeployment(
            harness,
            trawl,
            trawl.deployed + has_later_deploy * HOUR,
            trawl.positions[:1],
            harness.get_time_ago(0),
        )
    await harness.get_run_response()
    assert [len(site_set.open_links) for site_set in harness.site.list_live_sets()] == [
        device_count
    ] * 11


@use_edgetech_source
async def test_dump_missing_all_end_positions_is_blocked(harness):
    units = [
        harness.tracker.deploy_unit(
            harness.create_unit(), harness.get_time_ago(DAY), *harness.generate_positions(2)
        )
        for _ in range(11)
    ]
    await harness.run_sync()
    for unit in units:
        harness.tracker.update_unit(unit, endLatDeg=None, endLonDeg=None)
    assert "brake_sets" in await harness.run_failing_sync()
    assert harness.site.write_count == 11


@parametrize_sources
async def test_delayed_boat_reports_do_not_trip_circuit_breaker(harness):
    """A day of reports arrives in one second, and each haul has its own time."""
    for number, trawl in enumerate(harness.create_synced_trawls(40)):
        hauled_at = harness.get_time_ago(10 * HOUR - number * 10 * MINUTE)
        harness.fleet.deployed_trawls.remove(trawl)
        if trawl.record:
            harness.hub.retrieve_set(trawl.record, hauled_at)
        for unit in trawl.units:
            harness.tracker.retrieve_unit(unit, hauled_at)
        harness.fleet.deploy_trawl(harness.manufacturer, hauled_at + 5 * MINUTE)
    await harness.run_sync()
    assert harness.get_live_positions() == harness.get_deployed_positions()


@pytest.mark.parametrize("reused_trap_count", [1, 2])
async def test_redeploy_under_new_ids_without_haul_does_not_trip_circuit_breaker(
    harness, reused_trap_count
):
    redeployed_records = [
        harness.hub.deploy_set(
            harness.generate_positions(2),
            harness.get_time_ago(HOUR),
            trap_ids=[trap["trap_id"] for trap in trawl.record["traps"][:reused_trap_count]],
        )
        for trawl in harness.create_synced_trawls(30)
    ]
    await harness.run_sync()
    assert harness.get_live_positions() == sorted(map(get_trap_positions, redeployed_records))


@use_edgetech_source
async def test_unit_redeploy_without_haul_does_not_trip_circuit_breaker(harness):
    harness.tracker.max_change_records = 0
    for trawl in harness.create_synced_trawls(30):
        report_redeployment(
            harness, trawl, harness.get_time_ago(HOUR), harness.generate_positions(2)
        )
    await harness.run_sync()
    assert harness.get_live_positions() == harness.get_deployed_positions()


@use_edgetech_source
async def test_late_second_unit_report_does_not_trip_circuit_breaker(harness):
    lines = [
        (harness.create_unit(), harness.create_unit(), *harness.generate_positions(2))
        for _ in range(15)
    ]
    for first, last, start, _ in lines:
        harness.tracker.deploy_unit(
            first,
            harness.get_time_ago(HOUR),
            start,
            isTwoUnitLine=True,
            endUnit=last["serialNumber"],
        )
    await harness.run_sync()
    for first, last, _, end in lines:
        harness.tracker.deploy_unit(
            last,
            harness.get_time_ago(HOUR),
            end,
            isTwoUnitLine=True,
            startUnit=first["serialNumber"],
        )
    await harness.run_sync()
    assert harness.get_live_positions() == sorted(sorted(line[2:]) for line in lines)


async def test_device_transfers_to_later_sets_do_not_trip_circuit_breaker(harness):
    records = [trawl.record for trawl in harness.create_synced_trawls(15)]
    for previous_record in records.copy():
        records.append(
            harness.hub.deploy_set(
                harness.generate_positions(2),
                harness.get_time_ago(HOUR),
                trap_ids=[previous_record["traps"].pop()["trap_id"], generate_id()],
            )
        )
        harness.hub.publish_set(previous_record)
    await harness.run_sync()
    assert harness.get_live_positions() == sorted(map(get_trap_positions, records))


@parametrize_sources
async def test_fishery_closure_hauls_do_not_trip_circuit_breaker(harness):
    for number, trawl in enumerate(harness.create_synced_trawls(120)):
        # Four boats report times with a resolution of one minute.
        harness.fleet.haul_trawl(trawl, harness.get_time_ago(HOUR + number // 4 * MINUTE))
    await harness.run_sync()
    assert not harness.site.list_live_sets()


@parametrize_sources
async def test_backlog_after_week_long_outage_does_not_trip_circuit_breaker(harness):
    harness.deploy_trawls(60)
    await harness.run_sync()
    for _ in range(7 * 24):
        harness.advance_clock(HOUR)
        harness.fleet.simulate_activity(2)
    await harness.run_sync()
    assert harness.get_live_positions() == harness.get_deployed_positions()


@use_edgetech_source
async def test_blocked_sets_stay_live_on_hub(harness):
    harness.create_synced_trawls(11)
    await harness.run_sync("rmwhub")
    harness.tracker.report_all_hauled()
    await harness.run_failing_sync()
    await harness.run_sync("rmwhub")
    assert not harness.sandbox.find_mismatches()


@pytest.mark.parametrize("count", [1, 30])
async def test_one_incorrect_incremental_response_leaves_no_false_haul(harness, count):
    def respond_all_hauled(request):
        harness.hub.report_all_hauled()
        response = harness.hub.handle(request, "api/search_hub/")
        harness.hub.serve_current()
        return response

    harness.create_synced_trawls(count)
    await harness.run_sync()
    harness.hub.inject_fault(
        lambda request: (
            "search_hub" in request.url.path and "status" not in json.loads(request.content)
        ),
        respond_all_hauled,
        1,
    )
    await harness.execute_run()
    harness.advance_clock(HOUR)
    await harness.run_daily_sync()
    assert harness.get_live_positions() == harness.get_deployed_positions()
    assert await harness.is_converged()


async def test_haul_reverted_during_wait_for_slow_site_does_not_persist(harness):
    slow_site = harness.sandbox.add_site("Pilot")
    harness.get_config()["upload"] = False
    record = await harness.create_synced_set()
    harness.hub.report_all_hauled()
    slow_site.hang_requests()
    async with harness.run_in_background():
        await wait_until(lambda: not harness.get_site_set(record).is_live)
        harness.hub.serve_current()
        harness.advance_clock(3 * MINUTE)
        harness.start_background_run(scheduled=False)
        await wait_until(lambda: harness.get_site_set(record).is_live)
    harness.advance_clock(HOUR)
    await harness.run_sync()
    assert harness.get_live_positions() == [get_trap_positions(record)]
    assert harness.get_live_positions(slow_site) == [get_trap_positions(record)]


@pytest.mark.parametrize("skip_cause", ["an outdated haul", "another manufacturer has its trap"])
async def test_skipped_record_does_not_trigger_history_lookup_on_every_run(harness, skip_cause):
    harness.get_config()["upload"] = False
    (trawl,) = harness.deploy_trawls(age_seconds=10 * DAY)
    if skip_cause == "an outdated haul":
        harness.insert_trawl(trawl, harness.get_time_ago(5 * DAY))
        harness.fleet.haul_trawl(trawl, harness.get_time_ago(8 * DAY))
    else:
        site_set = harness.insert_trawl(trawl, trawl.deployed)
        harness.site.store.haul_set(site_set, harness.get_time_ago(DAY))
        harness.site.store.insert_set(
            "SMELTS",
            [(next(iter(site_set.links)), "theirs", (43.0, -69.0))],
            harness.get_time_ago(DAY),
        )
    for number, old in enumerate(harness.deploy_trawls(60, age_seconds=4 * DAY)):
        harness.fleet.haul_trawl(old, harness.get_time_ago(2 * HOUR + number * HOUR))
    for _ in range(3):
        harness.advance_clock(3 * MINUTE)
        harness.hub.rows_served = 0
        result = await harness.run_sync()
    assert get_issue_names(result["set_aside"]) == [trawl.record["set_id"]]
    assert harness.hub.rows_served < 60
