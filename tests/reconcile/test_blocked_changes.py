"""The circuit breaker's latch, and the ways to release it."""

import anyio
import pytest

from app.errors import ChecksumMismatchError, ConfigurationError
from app.reconcile.request import ActionRole, Approval
from tests.conftest import parametrize_sources, use_edgetech_source
from tests.integration.test_unverified_changes import report_haul_without_a_time
from tests.support.harness import DAY, HOUR, MINUTE, Harness, wait_until
from tests.support.journal import read_entries
from tests.support.results import count_blocked_sets
from tests.support.source_gear import CALIFORNIA, MAINE, SourceGear


async def block_hauls(harness, count=20, fleet_size=40):
    trawls = harness.create_synced_trawls(fleet_size)
    await harness.run_sync()
    for trawl in trawls[:count]:
        report_haul_without_a_time(harness, trawl)
    result = await harness.execute_run()
    assert count_blocked_sets(result) == count
    return trawls, result.blocked_checksum


def report_haul_time(harness, trawl, haul_time):
    if trawl.record:
        harness.hub.retrieve_set(trawl.record, haul_time, harness.clock.time)
    for unit in trawl.units:
        harness.tracker.retrieve_unit(unit, haul_time, trawl.positions[0], harness.clock.time)


async def approve(harness, checksum):
    approval = Approval(checksum, "season closed")
    return await harness.execute_run(scheduled=False, approval=approval, caller="ada")


def count_live_sets(harness):
    return len(harness.site.list_live_sets())


@parametrize_sources
async def test_remaining_changes_stay_blocked_after_others_are_verified(harness):
    trawls, _ = await block_hauls(harness)
    for index, trawl in enumerate(trawls[:18]):
        report_haul_time(harness, trawl, harness.get_time_ago(HOUR + index))
    await harness.start()

    result = await harness.execute_run()

    assert count_blocked_sets(result) == 2
    assert count_live_sets(harness) == 22


async def test_hauls_that_shared_a_time_stay_blocked_when_few_share_it(harness):
    trawls = harness.create_synced_trawls(40)
    for trawl in trawls[:12]:
        report_haul_time(harness, trawl, harness.get_time_ago(HOUR))
    await harness.execute_run()
    for index, trawl in enumerate(trawls[:9]):
        report_haul_time(harness, trawl, harness.get_time_ago(30 * MINUTE + index))

    result = await harness.execute_run()

    assert count_blocked_sets(result) == 3


@parametrize_sources
async def test_manual_haul_of_some_sets_releases_only_those(harness):
    trawls, _ = await block_hauls(harness)
    set_ids = frozenset(harness.find_trawl_set(trawl).id for trawl in trawls[:15])

    haul_result = await harness.execute_run(scheduled=False, haul_set_ids=set_ids)
    sync_result = await harness.execute_run()

    assert len(haul_result.blocked.changes) == 5
    assert sync_result.blocked_checksum == haul_result.blocked_checksum
    assert count_live_sets(harness) == 25


async def test_absent_record_releases_nothing(harness):
    trawls, _ = await block_hauls(harness)
    for trawl in trawls[:20]:
        harness.hub.delete_set(trawl.record)
    absent_result = await harness.execute_run()
    harness.hub.publish_set(trawls[0].record)

    result = await harness.execute_run()

    assert absent_result.blocked_checksum is None
    assert count_blocked_sets(result) == 1
    assert count_live_sets(harness) == 40


@parametrize_sources
async def test_latch_ends_when_the_source_agrees_with_the_site(harness):
    trawls = harness.create_synced_trawls(20)
    harness.source.report_all_hauled()
    await harness.execute_run()
    harness.source.serve_current()
    recovered_result = await harness.execute_run()
    report_haul_without_a_time(harness, trawls[0])

    await harness.run_sync()

    assert recovered_result.blocked.entries == ()
    assert count_live_sets(harness) == 19


async def test_change_blocked_on_one_site_is_blocked_on_a_site_below_the_threshold(tmp_path):
    harness = await Harness(tmp_path, ("North", "South")).start()
    trawls = harness.create_synced_trawls(20, sites=[harness.site])
    harness.insert_trawl(trawls[0], trawls[0].deployed, [harness.sites[1]])
    for trawl in trawls:
        report_haul_without_a_time(harness, trawl)
    harness.sites[1].inject_fault()
    await harness.execute_run()
    harness.sites[1].clear_faults()

    result = await harness.execute_run()
    await harness.close()

    assert [site.blocked_set_count for site in result.sites] == [20, 1]


@parametrize_sources
async def test_checksum_does_not_depend_on_time_or_process(harness):
    _, checksum = await block_hauls(harness)
    harness.advance_clock(2 * HOUR)
    await harness.start()

    result = await harness.execute_run(scheduled=False, dry_run=True)

    assert result.blocked_checksum == checksum


@parametrize_sources
async def test_approval_applies_the_blocked_changes_and_is_journaled(harness):
    _, checksum = await block_hauls(harness)

    result = await approve(harness, f" {checksum.upper()} ")

    assert result.combined_error is None
    assert result.blocked_checksum is None
    assert count_live_sets(harness) == 20
    entries = await read_entries(harness.store)
    assert {(entry.trigger, entry.note) for entry in entries} == {
        ("ada", "approved: season closed")
    }


@parametrize_sources
async def test_approval_of_an_outdated_checksum_writes_nothing(harness):
    trawls, checksum = await block_hauls(harness)
    report_haul_without_a_time(harness, trawls[20])
    harness.deploy_trawls()

    result = await approve(harness, checksum)

    assert isinstance(result.combined_error, ChecksumMismatchError)
    assert not harness.site.posts


async def test_approval_fails_when_the_source_cannot_be_read(harness):
    _, checksum = await block_hauls(harness)
    harness.hub.inject_fault()

    result = await approve(harness, checksum)

    assert "500" in str(result.combined_error)
    assert count_live_sets(harness) == 40


async def test_approval_is_rejected_for_a_connection_that_is_set_to_dry_runs(harness):
    _, checksum = await block_hauls(harness)
    harness.get_config()["dry_run"] = True

    result = await approve(harness, checksum)

    assert isinstance(result.combined_error, ConfigurationError)


@pytest.mark.parametrize(("threshold", "expected_live_count"), [(19, 40), (20, 20)])
async def test_threshold_releases_only_if_it_covers_every_blocked_set(
    harness, threshold, expected_live_count
):
    await block_hauls(harness)

    await harness.execute_run(scheduled=False, overrides={"brake_sets": threshold})

    assert count_live_sets(harness) == expected_live_count


@pytest.mark.parametrize(("threshold", "expected_live_count"), [(15, 25), (16, 20)])
async def test_threshold_releases_only_if_it_exceeds_every_one_that_blocked(
    harness, threshold, expected_live_count
):
    trawls, _ = await block_hauls(harness)
    await harness.execute_run(scheduled=False, overrides={"brake_sets": 15})
    await harness.haul_manually(*(trawl.record["set_id"] for trawl in trawls[:15]))

    await harness.execute_run(scheduled=False, overrides={"brake_sets": threshold})

    assert count_live_sets(harness) == expected_live_count


async def test_release_by_threshold_is_journaled(harness):
    await block_hauls(harness)

    await harness.execute_run(scheduled=False, overrides={"brake_sets": 20})

    assert {entry.note for entry in await read_entries(harness.store)} == {
        "released by brake_sets=20"
    }


async def test_dry_run_latches_nothing(harness):
    trawls = harness.create_synced_trawls(20)
    harness.hub.report_all_hauled()
    await harness.execute_run(dry_run=True)
    harness.hub.serve_current()
    report_haul_without_a_time(harness, trawls[0])

    await harness.run_sync()

    assert count_live_sets(harness) == 19


@use_edgetech_source
async def test_absent_unit_of_a_line_releases_nothing(harness):
    units = [harness.create_unit() for _ in range(12)]
    for unit in units:
        positions = harness.generate_positions(2)
        harness.tracker.deploy_line(
            unit, harness.create_unit(), harness.get_time_ago(DAY), *positions
        )
    await harness.run_sync()
    for unit in units:
        harness.tracker.update_unit(unit, isDeployed=False)
    await harness.execute_run()
    for unit in units:
        harness.tracker.rows.remove(unit)
    await harness.execute_run()
    harness.tracker.rows.append(units[0])

    await harness.execute_run()

    assert len(harness.find_unit_set(units[0]).positions) == 2


@parametrize_sources
async def test_invalid_position_releases_no_blocked_move(harness):
    fleet = [SourceGear(harness) for _ in range(12)]
    await harness.run_sync()
    for degrees_north in (1, 100):
        for gear in fleet:
            gear.move(degrees_north)
        await harness.execute_run()
    fleet[0].move(-100)

    await harness.execute_run()

    assert harness.get_live_positions() == [MAINE] * 12


async def test_daily_sync_releases_nothing_from_a_read_before_the_block(harness):
    trawls = harness.create_synced_trawls(12)
    async with harness.start_replica() as replica:
        earlier_requests = None
        harness.site.hang_requests(
            lambda request: earlier_requests is None or request in earlier_requests
        )
        async with replica.run_in_background(role=ActionRole.DAILY):
            await wait_until(lambda: harness.site.stalled_count and harness.get_hub_searches())
            await anyio.sleep(0.2)
            earlier_requests = list(harness.site.requests)
            for trawl in trawls:
                report_haul_without_a_time(harness, trawl)
            await harness.execute_run()
    for index, trawl in enumerate(trawls[:6]):
        report_haul_time(harness, trawl, harness.get_time_ago(HOUR + index))

    await harness.execute_run()

    assert count_live_sets(harness) == 6


@parametrize_sources
async def test_threshold_that_covers_the_remaining_sets_releases_them_on_every_site(harness):
    second_site = harness.sandbox.add_site("Pilot")
    trawls, _ = await block_hauls(harness)
    for index, trawl in enumerate(trawls[:8]):
        report_haul_time(harness, trawl, harness.get_time_ago(HOUR + index))

    await harness.execute_run(scheduled=False, overrides={"brake_sets": 15})

    assert count_live_sets(harness) == 20
    assert len(second_site.list_live_sets()) == 20


async def create_fleet_with_regional_site(harness):
    """Return 20 synced sets, and a second site whose area has 3 of them."""
    regional_site = harness.sandbox.add_site("Regional")
    harness.get_config()["site_areas"] = [{"site": "Regional", "area": "-126,32,-117,42"}]
    fleet = [SourceGear(harness, CALIFORNIA if index < 3 else MAINE) for index in range(20)]
    await harness.run_sync()
    harness.advance_clock(HOUR)
    return fleet, regional_site


async def test_hauls_that_a_regional_site_finds_in_the_history_first_are_blocked(harness):
    fleet, regional_site = await create_fleet_with_regional_site(harness)
    await harness.start()
    for gear in fleet:
        for trap in gear.record["traps"]:
            trap["status"] = "retrieved"
        harness.hub.publish_set(gear.record, harness.get_time_ago(3 * HOUR))
    harness.site.hang_requests()

    async with harness.run_in_background():
        await anyio.sleep(0.5)

    assert count_live_sets(harness) == 20
    assert len(regional_site.list_live_sets()) == 3


async def test_regional_site_waits_for_a_site_whose_lease_another_run_holds(harness):
    fleet, regional_site = await create_fleet_with_regional_site(harness)
    for gear in fleet:
        gear.haul_without_time()
    harness.site.hang_requests()
    regional_site.inject_fault()

    async with harness.run_in_background():
        await anyio.sleep(0.3)
        regional_site.clear_faults()
        harness.start_background_run()
        await anyio.sleep(0.5)

    assert len(regional_site.list_live_sets()) == 3


@parametrize_sources
@pytest.mark.parametrize(("threshold", "expected_live_count"), [(19, 20), (20, 8)])
async def test_threshold_must_cover_blocked_sets_whose_records_are_absent(
    harness, threshold, expected_live_count
):
    fleet, regional_site = await create_fleet_with_regional_site(harness)
    for gear in fleet:
        gear.haul_without_time()
    await harness.execute_run()
    for gear in fleet[12:]:
        gear.delete_record()

    await harness.execute_run(scheduled=False, overrides={"brake_sets": threshold})

    assert count_live_sets(harness) == expected_live_count
    assert len(regional_site.list_live_sets()) == (3 if threshold < 20 else 0)


async def test_threshold_need_not_cover_the_blocked_sets_of_a_removed_site(harness):
    trawls, _ = await block_hauls(harness)
    new_site = harness.sandbox.add_site("Pilot")
    for trawl in trawls[:12]:
        harness.insert_trawl(trawl, trawl.deployed, [new_site])
    for trawl in trawls[20:]:
        harness.hub.delete_set(trawl.record)
    del harness.sites[0], harness.sandbox.site_ids[0]

    result = await harness.execute_run(scheduled=False, overrides={"brake_sets": 15})

    assert count_blocked_sets(result) == 0
    assert not new_site.list_live_sets()


async def block_far_moves(harness, count=12):
    """Return sets whose moves are blocked, and a site that was added afterwards."""
    fleet = [SourceGear(harness) for _ in range(count)]
    await harness.run_sync()
    for gear in fleet:
        gear.move(1)
    assert count_blocked_sets(await harness.execute_run()) == count
    return fleet, harness.sandbox.add_site("Pilot")


@parametrize_sources
@pytest.mark.parametrize("count", [12, 150])
async def test_new_site_does_not_deploy_at_the_position_of_a_blocked_move(harness, count):
    fleet, new_site = await block_far_moves(harness, count)
    fleet[0].move(1)
    SourceGear(harness, CALIFORNIA)

    error = await harness.run_failing_sync()

    assert harness.get_live_positions(new_site) == [CALIFORNIA]
    assert f"{count} unverified deploys on Pilot" in error


@parametrize_sources
async def test_blocked_deploy_is_applied_once_the_source_corrects_or_verifies_it(harness):
    fleet, new_site = await block_far_moves(harness)
    await harness.execute_run()
    fleet[0].move(-1)
    fleet[1].redeploy(CALIFORNIA)

    result = await harness.execute_run()

    assert sorted(harness.get_live_positions(new_site)) == [CALIFORNIA, MAINE]
    assert [site.blocked_set_count for site in result.sites] == [10, 10]


@parametrize_sources
@pytest.mark.parametrize("is_approval", [True, False])
async def test_release_of_a_move_releases_its_blocked_deploy(harness, is_approval):
    fleet, new_site = await block_far_moves(harness)
    checksum = (await harness.execute_run()).blocked_checksum
    assert not new_site.list_live_sets()

    if is_approval:
        await approve(harness, checksum)
    else:
        await harness.execute_run(scheduled=False, overrides={"brake_sets": 12})

    assert harness.get_live_positions(new_site) == [sorted(gear.positions) for gear in fleet]
    assert await harness.is_converged()
