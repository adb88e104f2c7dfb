"""Overrides, from the operation through the runner to the fake sites, for both sources."""

from copy import deepcopy

import pytest

from app.actions.operations.override import (
    CreateOverrideRequest,
    DeleteOverrideRequest,
    ListOverridesRequest,
    create_override,
    delete_override,
    list_overrides,
)
from app.domain.overrides import OverrideMode
from app.domain.reasons import Reason
from app.domain.resolver import AmbiguousSetError
from app.domain.times import format_iso
from app.errors import ConfigurationError, NotFoundError, OverrideConflictError
from app.storage.journal_reader import JournalReader
from tests.support.harness import DAY, HOUR, MINUTE, Harness, generate_id
from tests.support.results import count_blocked_sets
from tests.support.source_gear import CALIFORNIA, MAINE, SourceGear

HIDE = OverrideMode.HIDE
KEEP = OverrideMode.KEEP


@pytest.fixture(params=["rmwhub", "edgetech"])
async def harness(request, tmp_path, monkeypatch):
    """Two sites, listed incrementally as a large fleet's are."""
    # The harness names its connections by their type, where the portal has UUIDs.
    monkeypatch.setattr("app.actions.connection_catalog.is_portal_id", lambda key: True)
    sites = ("Buoy Prod", "Bay of Fundy")
    harness = await Harness(tmp_path, sites, request.param, full_list_threshold=1).start()
    yield harness
    await harness.close()


async def create_synced_gear(harness, *arguments, **options):
    gear = SourceGear(harness, *arguments, **options)
    await harness.run_sync()
    return gear


async def create_hauled_gear(harness):
    gear = await create_synced_gear(harness)
    gear.haul()
    await harness.run_sync()
    assert await harness.is_converged()
    return gear


async def override_set(harness, mode, name, **fields):
    """Create an override, and run a sync."""
    fields = {"reason": "confirmed by phone"} | fields
    request = CreateOverrideRequest(connection_id=harness.kind, set_name=name, mode=mode, **fields)
    override = await create_override(harness.runner, request, "ana")
    await harness.run_sync()
    return override


async def remove_override(harness, name):
    await delete_override(harness.runner, DeleteOverrideRequest(set_id=name), "ana")


async def get_overrides(harness):
    return (await list_overrides(harness.runner, ListOverridesRequest(), "ana")).overrides


def get_positions_by_site(harness):
    return [harness.get_live_positions(site) for site in harness.sites]


async def test_hide_hauls_only_its_set_on_every_site(harness):
    SourceGear(harness, CALIFORNIA)
    gear = await create_synced_gear(harness)

    await override_set(harness, HIDE, gear.serial)

    assert get_positions_by_site(harness) == [[CALIFORNIA]] * 2
    assert await harness.is_converged()


async def test_hide_survives_a_restart(harness):
    gear = await create_synced_gear(harness)
    await override_set(harness, HIDE, gear.serial)

    await harness.start()

    assert await harness.is_converged()


async def test_hide_matches_devices_under_each_sites_own_id(harness):
    (trawl,) = harness.deploy_trawls()
    first_copy = harness.insert_trawl(trawl, trawl.deployed, harness.sites[:1])
    harness.insert_trawl(trawl, trawl.deployed, harness.sites[1:])
    await harness.run_sync()

    await override_set(harness, HIDE, first_copy.id)

    assert get_positions_by_site(harness) == [[], []]
    assert await harness.is_converged()


async def test_deleting_a_hide_restores_a_set_outside_the_sync_window(harness):
    gear = await create_synced_gear(harness, age_seconds=85 * DAY)
    override = await override_set(harness, HIDE, gear.serial, until="20 days")
    harness.advance_clock(10 * DAY)
    await harness.run_sync()

    await remove_override(harness, override.set_id)
    await harness.run_sync()

    assert get_positions_by_site(harness) == [[MAINE]] * 2


async def test_set_hidden_before_its_first_sync_is_deployed_after_leaving_the_window(harness):
    gear = SourceGear(harness, age_seconds=85 * DAY)
    await override_set(harness, HIDE, gear.serial)
    assert get_positions_by_site(harness) == [[], []]

    harness.advance_clock(8 * DAY)
    await harness.run_sync()

    assert get_positions_by_site(harness) == [[MAINE]] * 2


async def test_override_lasts_seven_days_by_default(harness):
    gear = await create_synced_gear(harness)

    override = await override_set(harness, HIDE, gear.serial)

    assert override.until == format_iso(harness.clock.time + 7 * DAY)


@pytest.mark.parametrize(
    ("fields", "expected_message"),
    [
        ({"until": "31 days"}, "30 days"),
        ({"until": "2020-01-01"}, "until"),
        ({"reason": "  "}, "reason"),
        ({"reason": "x" * 501}, "the limit is 500"),
    ],
)
async def test_invalid_request_is_rejected(harness, fields, expected_message):
    gear = await create_synced_gear(harness)

    with pytest.raises(ConfigurationError, match=expected_message):
        await override_set(harness, HIDE, gear.serial, **fields)


async def test_unknown_set_is_not_found(harness):
    await create_synced_gear(harness)

    with pytest.raises(NotFoundError):
        await override_set(harness, HIDE, "no-such-serial")


async def test_other_manufacturers_set_is_not_found(harness):
    other = harness.site.store.insert_set(
        "Ashored", [harness.build_device()], harness.get_time_ago(HOUR)
    )

    with pytest.raises(NotFoundError):
        await override_set(harness, HIDE, other.id)


@pytest.mark.parametrize("harness", ["edgetech"], indirect=True)
async def test_serial_in_two_accounts_is_ambiguous(harness):
    for user in ("first-user", "second-user"):
        unit = harness.create_unit("SHARED1", user)
        harness.tracker.deploy_unit(unit, harness.get_time_ago(HOUR), *MAINE)
    await harness.run_sync()

    with pytest.raises(AmbiguousSetError):
        await override_set(harness, HIDE, "SHARED1")


@pytest.mark.parametrize("mode", [HIDE, KEEP])
async def test_later_deployment_ends_an_override(harness, mode):
    gear = await (create_synced_gear(harness) if mode is HIDE else create_hauled_gear(harness))
    await override_set(harness, mode, gear.serial)

    gear.redeploy(CALIFORNIA)
    await harness.run_sync()

    assert get_positions_by_site(harness) == [[CALIFORNIA]] * 2
    assert await get_overrides(harness) == []


async def test_deployment_and_haul_between_two_runs_end_a_keep(harness):
    gear = await create_hauled_gear(harness)
    await override_set(harness, KEEP, gear.serial)

    gear.redeploy(CALIFORNIA)
    gear.haul()
    await harness.run_sync()

    assert get_positions_by_site(harness) == [[], []]


async def test_additional_device_ends_a_hide(harness):
    gear = await create_synced_gear(harness, MAINE[:1])
    await override_set(harness, HIDE, gear.serial)

    gear.add_device(MAINE[1])
    await harness.run_sync()

    assert get_positions_by_site(harness) == [[MAINE]] * 2


async def test_hide_stays_ended_when_the_position_changes_back(harness):
    gear = await create_synced_gear(harness)
    await override_set(harness, HIDE, gear.serial)
    gear.move(0.25)
    await harness.run_sync()

    gear.move(-0.25)
    await harness.run_sync()

    assert get_positions_by_site(harness) == [[MAINE]] * 2


async def test_haul_at_the_source_ends_a_hide(harness):
    gear = await create_synced_gear(harness)
    await override_set(harness, HIDE, gear.serial)

    gear.haul()
    await harness.run_sync()

    assert await get_overrides(harness) == []


async def test_dry_run_ends_no_override(harness):
    gear = await create_synced_gear(harness)
    await override_set(harness, HIDE, gear.serial)
    gear.haul()

    await harness.run_sync(scheduled=False, overrides={"dry_run": True})

    assert len(await get_overrides(harness)) == 1


async def test_old_copy_of_the_source_does_not_end_a_hide(harness):
    gear = await create_synced_gear(harness)
    snapshot = harness.source.take_snapshot()
    gear.move(0.25)
    await harness.run_sync()
    await override_set(harness, HIDE, gear.serial)

    harness.source.serve_snapshot(snapshot)
    await harness.run_sync(scheduled=False)

    assert get_positions_by_site(harness) == [[], []]
    assert len(await get_overrides(harness)) == 1


async def test_old_copy_of_the_source_does_not_end_a_keep(harness):
    gear = await create_synced_gear(harness)
    snapshot = harness.source.take_snapshot()
    gear.haul()
    await harness.run_sync()
    await override_set(harness, KEEP, gear.serial)

    harness.source.serve_snapshot(snapshot)
    await harness.run_sync(scheduled=False)

    assert len(await get_overrides(harness)) == 1


async def test_absence_from_the_source_does_not_end_a_hide(harness):
    gear = await create_synced_gear(harness)
    await override_set(harness, HIDE, gear.serial)

    gear.delete_record()
    await harness.run_sync(scheduled=False)

    assert len(await get_overrides(harness)) == 1


async def test_hide_hauls_an_orphaned_set(harness):
    gear = await create_synced_gear(harness)
    (site_set,) = harness.site.list_live_sets()
    gear.delete_record()

    await override_set(harness, HIDE, site_set.id)

    assert get_positions_by_site(harness) == [[], []]


async def test_keep_restores_a_hauled_set_at_its_last_live_positions(harness):
    gear = await create_synced_gear(harness)
    gear.move(0.005)
    await harness.run_sync()
    gear.haul()
    await harness.run_sync()

    await override_set(harness, KEEP, gear.serial)

    assert get_positions_by_site(harness) == [[gear.positions]] * 2
    assert await harness.is_converged()


async def test_keep_restores_a_set_under_each_sites_own_id(harness):
    (trawl,) = harness.deploy_trawls()
    copies = [harness.insert_trawl(trawl, trawl.deployed, [site]) for site in harness.sites]
    harness.fleet.haul_trawl(trawl, harness.get_time_ago(MINUTE))
    await harness.run_sync()

    await override_set(harness, KEEP, copies[0].id)

    assert [site.list_live_sets() for site in harness.sites] == [[copy] for copy in copies]
    assert get_positions_by_site(harness) == [[sorted(trawl.positions)]] * 2


async def test_keep_survives_a_restart_long_after_the_haul(harness):
    gear = await create_hauled_gear(harness)
    harness.advance_clock(DAY)
    await override_set(harness, KEEP, gear.serial)

    await harness.start()
    result = await harness.execute_run()

    assert get_positions_by_site(harness) == [[MAINE]] * 2
    assert result.issues == []


async def test_expired_keep_applies_the_sources_haul(harness):
    gear = await create_hauled_gear(harness)
    await override_set(harness, KEEP, gear.serial, until="3 hours")
    harness.advance_clock(2 * HOUR)
    await harness.run_sync()

    harness.advance_clock(2 * HOUR)
    await harness.run_sync()

    assert get_positions_by_site(harness) == [[], []]


async def test_keep_ends_when_the_source_has_the_set_live_again(harness):
    deployed = harness.get_time_ago(5 * HOUR)
    gear = await create_hauled_gear(harness)
    await override_set(harness, KEEP, gear.serial)

    gear.undo_haul(deployed)
    await harness.run_sync()

    assert get_positions_by_site(harness) == [[MAINE]] * 2
    assert await get_overrides(harness) == []


@pytest.mark.parametrize("harness", ["edgetech"], indirect=True)
async def test_keep_restores_a_line_with_one_hauled_unit(harness):
    first, last, _ = await harness.create_synced_line()
    expected = get_positions_by_site(harness)
    harness.advance_clock(MINUTE)
    harness.tracker.retrieve_unit(last, harness.get_time_ago(10))
    line_id = harness.find_unit_set(first).id
    await harness.run_sync()
    split_positions = get_positions_by_site(harness)

    await override_set(harness, KEEP, line_id)
    assert get_positions_by_site(harness) == expected
    assert await harness.is_converged()

    await remove_override(harness, line_id)
    await harness.run_sync()
    assert get_positions_by_site(harness) == split_positions


async def test_override_that_would_end_at_once_is_a_conflict(harness):
    live_gear = await create_synced_gear(harness, CALIFORNIA)
    hauled_gear = await create_hauled_gear(harness)

    with pytest.raises(OverrideConflictError, match="within 1 NM"):
        await override_set(harness, KEEP, live_gear.serial)
    with pytest.raises(OverrideConflictError, match="hauled"):
        await override_set(harness, HIDE, hauled_gear.serial)


async def test_hide_of_a_set_that_the_source_has_redeployed_is_a_conflict(harness):
    gear = await create_synced_gear(harness)
    (site_set,) = harness.site.list_live_sets()
    gear.redeploy(CALIFORNIA)

    with pytest.raises(OverrideConflictError, match="later deployment"):
        await override_set(harness, HIDE, site_set.id)


async def test_second_override_replaces_the_first(harness):
    gear = await create_synced_gear(harness)
    await override_set(harness, HIDE, gear.serial)

    second = await override_set(harness, HIDE, gear.serial, reason="extended", until="20 days")

    assert await get_overrides(harness) == [second]


async def test_override_changes_are_verified(harness):
    harness.get_config()["brake_sets"] = 0
    gear = await create_synced_gear(harness)

    await override_set(harness, HIDE, gear.serial)

    assert get_positions_by_site(harness) == [[], []]


@pytest.mark.parametrize("change", ["haul", "move"])
async def test_blocked_change_is_still_blocked_after_a_keep(harness, change):
    gear = await create_synced_gear(harness)
    harness.get_config()["brake_sets"] = 0
    gear.haul_without_time() if change == "haul" else gear.move(1)
    await harness.run_failing_sync()
    await override_set(harness, KEEP, gear.serial)

    await remove_override(harness, gear.serial)
    await harness.run_failing_sync()

    assert get_positions_by_site(harness) == [[MAINE]] * 2


@pytest.mark.parametrize("has_site_id", [False, True], ids=["source's ID", "site's own ID"])
async def test_blocked_move_is_still_blocked_after_a_hide(harness, has_site_id):
    trawls = harness.deploy_trawls(11)
    for trawl in trawls if has_site_id else ():
        harness.insert_trawl(trawl, trawl.deployed)
    await harness.run_sync()
    expected = get_positions_by_site(harness)
    hidden_id = harness.find_trawl_set(trawls[0]).id
    for trawl in trawls:
        trawl.positions[0] = (10.0, 120.0)
        harness.fleet.move_trawl(trawl)
    await harness.run_failing_sync()
    request = CreateOverrideRequest(
        connection_id=harness.kind, set_name=hidden_id, mode=HIDE, reason="unsure"
    )
    await create_override(harness.runner, request, "ana")
    await harness.run_failing_sync()
    await harness.run_failing_sync()

    await remove_override(harness, hidden_id)
    await harness.run_failing_sync()
    assert get_positions_by_site(harness) == expected

    result = await harness.execute_run()
    assert get_positions_by_site(harness) == expected
    assert count_blocked_sets(result) == 11


async def test_hide_reaches_a_site_that_was_down_when_it_was_created(harness):
    gear = await create_synced_gear(harness)
    token = harness.sites[1].token
    harness.sites[1].token = "revoked"
    request = CreateOverrideRequest(
        connection_id=harness.kind, set_name=gear.serial, mode=HIDE, reason="car park"
    )
    await create_override(harness.runner, request, "ana")

    harness.sites[1].token = token
    await harness.run_sync()

    assert get_positions_by_site(harness) == [[], []]


async def test_override_is_reported_in_every_incremental_run(harness):
    SourceGear(harness, CALIFORNIA)
    SourceGear(harness, harness.generate_positions(2))
    gear = await create_synced_gear(harness)
    await override_set(harness, HIDE, gear.serial)

    for _ in range(3):
        harness.advance_clock(20 * MINUTE)
        result = await harness.execute_run()
        assert [skip.reason for skip in result.sites[0].skips] == [Reason.HIDDEN]


async def test_keep_restores_a_set_deleted_on_the_site(harness):
    SourceGear(harness, CALIFORNIA)
    SourceGear(harness, CALIFORNIA)
    gear = await create_hauled_gear(harness)
    override = await override_set(harness, KEEP, gear.serial)
    harness.advance_clock(20 * MINUTE)
    await harness.run_sync()
    await harness.run_sync()

    harness.site.store.delete_set(harness.site.store.sets[override.set_id])
    await harness.run_sync()
    await harness.run_sync()

    assert MAINE in harness.get_live_positions()


async def test_replica_ends_an_override_that_it_has_already_checked(harness):
    SourceGear(harness, CALIFORNIA)
    SourceGear(harness, CALIFORNIA)
    gear = await create_synced_gear(harness)
    async with harness.start_replica() as replica:
        await replica.run_sync()
        await override_set(harness, HIDE, gear.serial)
        await replica.run_sync()

        gear.move(0.25)
        await replica.run_sync()

    assert await get_overrides(harness) == []
    assert await harness.is_converged()


async def test_journal_records_who_why_and_until(harness):
    gear = await create_synced_gear(harness)

    override = await override_set(harness, HIDE, gear.serial)

    await harness.runner.journal.flush()
    *_, entry = await JournalReader(harness.store).list_set_entries(override.set_id)
    assert entry.reason_code == "override_hide"
    assert entry.note == f"hide override by ana until {override.until}: confirmed by phone"


@pytest.mark.parametrize("harness", ["edgetech"], indirect=True)
async def test_hidden_set_propagates_to_hub(harness):
    gear = await create_synced_gear(harness)
    await harness.run_sync("rmwhub")

    await override_set(harness, HIDE, gear.serial)
    await harness.run_sync("rmwhub")

    (upload,) = harness.hub.own_sets.values()
    assert {trap["status"] for trap in upload["traps"]} == {"retrieved"}


async def test_run_writes_nothing_until_a_damaged_override_is_deleted(harness):
    gear = await create_synced_gear(harness)
    override = await override_set(harness, HIDE, gear.serial)
    (key,) = await harness.store.items("overrides")
    await harness.store.put("overrides", key, b"damaged", expires=False)
    SourceGear(harness, CALIFORNIA)

    error = await harness.run_failing_sync()

    assert f"gearsync override delete {override.set_id}" in error
    assert get_positions_by_site(harness) == [[], []]
    await remove_override(harness, override.set_id)
    await harness.run_sync()
    assert get_positions_by_site(harness) == [[CALIFORNIA, MAINE]] * 2


async def test_deleting_an_unknown_override_is_not_found(harness):
    with pytest.raises(NotFoundError):
        await remove_override(harness, "no-such-serial")


@pytest.mark.parametrize("harness", ["rmwhub"], indirect=True)
@pytest.mark.parametrize("has_new_set_id", [False, True])
async def test_keep_ends_when_its_traps_are_redeployed_and_hauled_during_an_outage(
    harness, has_new_set_id
):
    gear = await create_hauled_gear(harness)
    await override_set(harness, KEEP, gear.serial)
    if has_new_set_id:
        gear.record = deepcopy(gear.record) | {"set_id": generate_id()}
    gear.redeploy(CALIFORNIA)
    gear.haul()
    harness.advance_clock(5 * HOUR)
    await harness.start()

    await harness.run_sync()

    assert await get_overrides(harness) == []
    assert get_positions_by_site(harness) == [[], []]


async def test_deploy_haul_keep_and_its_end_in_consecutive_runs_converge(harness):
    await harness.run_sync("rmwhub")  # subscribes the upload to relays
    gear = await create_synced_gear(harness)
    gear.haul()
    await harness.run_sync()
    await override_set(harness, KEEP, gear.serial)
    await remove_override(harness, gear.serial)

    result = await harness.execute_run()

    assert result.combined_error is None
    assert not any(relay.combined_error for relay in result.relay_results)
    assert get_positions_by_site(harness) == [[], []]
