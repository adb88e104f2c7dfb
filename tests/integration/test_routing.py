"""Routing settings, through the runner to the fake sites, for both sources."""

from copy import replace
from unittest.mock import AsyncMock

import pytest

from app.errors import InvalidRoutingError
from tests.support.harness import HOUR, Harness, generate_id
from tests.support.source_gear import CALIFORNIA, MAINE, SourceGear

CALIFORNIA_BOX = "-126,32,-117,42"
MAINE_BOX = "-71,41,-66,45"
OWNER = "Shop-Bench"

use_hub_source = pytest.mark.parametrize("harness", ["rmwhub"], indirect=True)
use_edgetech_source = pytest.mark.parametrize("harness", ["edgetech"], indirect=True)


@pytest.fixture(params=["rmwhub", "edgetech"])
async def harness(request, tmp_path):
    """Two sites, listed incrementally as a large fleet's are."""
    sites = ("Buoy Prod", "Regional")
    harness = await Harness(tmp_path, sites, request.param, full_list_threshold=1).start()
    yield harness
    await harness.close()


def set_areas(harness, **areas):
    names = {"main": "Buoy Prod", "regional": "Regional"}
    harness.get_config()["site_areas"] = [
        {"site": names.get(key, key), "area": area} for key, area in areas.items()
    ]


def get_positions_by_site(harness):
    return [harness.get_live_positions(site) for site in harness.sites]


def get_issue_serials(result):
    return [serial for issue in result.issues for serial in issue.serials]


async def test_area_limits_creation_to_its_site(harness):
    set_areas(harness, regional=CALIFORNIA_BOX)
    SourceGear(harness, MAINE)
    SourceGear(harness, CALIFORNIA)

    result = await harness.execute_run()

    assert get_positions_by_site(harness) == [[CALIFORNIA, MAINE], [CALIFORNIA]]
    assert result.issues == []
    assert await harness.is_converged()


async def test_changed_area_takes_effect_in_the_next_run(harness):
    set_areas(harness, regional=CALIFORNIA_BOX)
    SourceGear(harness, MAINE)
    SourceGear(harness, CALIFORNIA)
    await harness.run_sync()
    await harness.run_sync()

    set_areas(harness, regional=MAINE_BOX)
    await harness.run_sync()

    assert get_positions_by_site(harness) == [[CALIFORNIA, MAINE]] * 2


async def test_area_never_stops_a_move_or_a_haul(harness):
    gear = SourceGear(harness, MAINE)
    await harness.run_sync()
    set_areas(harness, regional=CALIFORNIA_BOX)

    gear.move(-0.005)
    await harness.run_sync()
    assert get_positions_by_site(harness) == [[gear.positions]] * 2

    gear.haul()
    await harness.run_sync()
    assert get_positions_by_site(harness) == [[], []]


async def test_area_never_stops_the_return_of_a_deployment_hauled_there(harness):
    deployed = harness.get_time_ago(5 * HOUR)
    gear = SourceGear(harness, MAINE)
    await harness.run_sync()
    set_areas(harness, regional=CALIFORNIA_BOX)
    gear.haul()
    await harness.run_sync()
    await harness.start()

    gear.undo_haul(deployed)
    await harness.run_sync()

    assert get_positions_by_site(harness) == [[MAINE]] * 2


async def test_area_stops_a_new_deployment_of_devices_hauled_there(harness):
    set_areas(harness, regional=CALIFORNIA_BOX)
    gear = SourceGear(harness, CALIFORNIA)
    await harness.run_sync()
    gear.haul()
    await harness.run_sync()

    gear.redeploy(MAINE)
    await harness.run_sync()

    assert get_positions_by_site(harness) == [[MAINE], []]


async def test_set_that_moves_into_an_area_is_created(harness):
    set_areas(harness, regional="-71,43.6,-66,45")
    gear = SourceGear(harness, MAINE)
    await harness.run_sync()

    gear.move(0.2)
    await harness.run_sync()

    assert get_positions_by_site(harness) == [[sorted(gear.positions)]] * 2


@use_edgetech_source
async def test_unit_outside_the_area_stays_when_its_partner_is_hauled(harness):
    _, last, _ = await harness.create_synced_line()
    set_areas(harness, regional=CALIFORNIA_BOX)
    harness.tracker.retrieve_unit(last, harness.get_time_ago(10))

    await harness.run_sync()

    main_positions, regional_positions = get_positions_by_site(harness)
    assert len(main_positions) == 1
    assert regional_positions == main_positions


@use_hub_source
async def test_routed_out_set_supersedes_an_orphaned_set_with_its_traps(harness):
    set_areas(harness, regional=CALIFORNIA_BOX)
    gear = SourceGear(harness, CALIFORNIA)
    await harness.run_sync()
    gear.delete_record()
    trap_ids = [trap["trap_id"] for trap in gear.record["traps"]]
    harness.hub.deploy_set(MAINE, harness.get_time_ago(HOUR), trap_ids=trap_ids)

    await harness.run_sync(scheduled=False)

    assert get_positions_by_site(harness) == [[MAINE], []]


@use_hub_source
async def test_download_to_limits_creation_only(harness):
    gear = SourceGear(harness, MAINE)
    await harness.run_sync()
    harness.get_config()["download_to"] = [" buoy prod "]
    SourceGear(harness, CALIFORNIA)
    gear.haul()

    await harness.run_sync()

    assert get_positions_by_site(harness) == [[CALIFORNIA], []]


async def test_set_that_no_site_gets_is_a_warning_in_every_run(harness):
    set_areas(harness, main=MAINE_BOX, regional=MAINE_BOX)
    SourceGear(harness, MAINE)
    gear = SourceGear(harness, CALIFORNIA)

    first_result = await harness.execute_run()
    second_result = await harness.execute_run()

    assert get_issue_serials(first_result) == [gear.serial]
    assert get_issue_serials(second_result) == [gear.serial]


async def test_set_that_a_site_already_has_is_no_warning(harness):
    set_areas(harness, regional=MAINE_BOX)
    SourceGear(harness, CALIFORNIA)
    await harness.run_sync()
    set_areas(harness, main=MAINE_BOX, regional=MAINE_BOX)

    result = await harness.execute_run()

    assert result.issues == []


@pytest.mark.parametrize("kind", ["rmwhub", "edgetech"])
async def test_set_that_only_a_test_site_gets_is_a_warning(tmp_path, kind):
    harness = await Harness(tmp_path, ("Buoy Prod", "Buoy Staging"), kind).start()
    set_areas(harness, main=MAINE_BOX)
    gear = SourceGear(harness, CALIFORNIA)

    result = await harness.execute_run()
    await harness.close()

    assert get_issue_serials(result) == [gear.serial]


@pytest.mark.parametrize(
    "site_areas",
    [
        [{"site": "Regoinal", "area": CALIFORNIA_BOX}],
        [{"site": "Regional", "area": "-126,32,-117"}],
        [{"site": "Regional"}],
        [CALIFORNIA_BOX],
        CALIFORNIA_BOX,
    ],
)
async def test_invalid_routing_fails_the_run_and_the_last_valid_one_applies(harness, site_areas):
    set_areas(harness, regional=CALIFORNIA_BOX)
    await harness.run_sync()
    await harness.start()
    harness.get_config()["site_areas"] = site_areas
    SourceGear(harness, MAINE)
    SourceGear(harness, CALIFORNIA)

    result = await harness.execute_run()

    assert isinstance(result.combined_error, InvalidRoutingError)
    assert get_positions_by_site(harness) == [[CALIFORNIA, MAINE], [CALIFORNIA]]


async def test_last_valid_routing_matches_renamed_site_by_url(harness):
    set_areas(harness, regional=CALIFORNIA_BOX)
    await harness.run_sync()
    connection = await harness.get_connection(harness.kind, None)
    main, regional = connection.destinations
    renamed = replace(connection, destinations=(main, replace(regional, name="West Coast")))
    harness.get_connection = AsyncMock(return_value=renamed)
    SourceGear(harness, MAINE)
    SourceGear(harness, CALIFORNIA)

    await harness.run_failing_sync()

    assert get_positions_by_site(harness) == [[CALIFORNIA, MAINE], [CALIFORNIA]]


async def test_without_a_valid_routing_nothing_is_created_but_hauls_apply(harness):
    gear = SourceGear(harness, MAINE)
    await harness.run_sync()
    await harness.delete_state()
    set_areas(harness, unknown=CALIFORNIA_BOX)
    SourceGear(harness, CALIFORNIA)
    gear.haul()

    await harness.run_failing_sync()

    assert get_positions_by_site(harness) == [[], []]


async def test_config_overrides_do_not_become_the_last_valid_routing(harness):
    set_areas(harness, regional=CALIFORNIA_BOX)
    await harness.run_sync()
    await harness.run_sync(scheduled=False, overrides={"site_areas": []})
    set_areas(harness, unknown=CALIFORNIA_BOX)
    SourceGear(harness, MAINE)

    await harness.run_failing_sync()

    assert get_positions_by_site(harness) == [[MAINE], []]


@pytest.mark.parametrize("attribute", ["owner", "serial"])
async def test_excluded_gear_is_hauled_and_returns_when_the_entry_is_removed(harness, attribute):
    SourceGear(harness, MAINE)
    gear = SourceGear(harness, CALIFORNIA, owner=OWNER)
    await harness.run_sync()
    await harness.run_sync()

    harness.get_config()["exclude"] = [(OWNER if attribute == "owner" else gear.serial).swapcase()]
    await harness.run_sync()
    assert get_positions_by_site(harness) == [[MAINE]] * 2
    assert await harness.is_converged()

    harness.get_config()["exclude"] = []
    await harness.run_sync()
    assert get_positions_by_site(harness) == [[CALIFORNIA, MAINE]] * 2


async def test_excluded_gear_is_never_deployed(harness):
    harness.get_config()["exclude"] = [OWNER]
    SourceGear(harness, owner=OWNER)

    result = await harness.execute_run()

    assert harness.sandbox.write_count == 0
    assert result.issues == []


async def test_exclude_matches_whole_values_only(harness):
    gear = SourceGear(harness, owner=OWNER)
    harness.get_config()["exclude"] = [OWNER[:4], gear.serial[:-1]]

    await harness.run_sync()

    assert get_positions_by_site(harness) == [[MAINE]] * 2


@use_edgetech_source
async def test_line_is_excluded_only_if_both_serials_are_listed(harness):
    first, last, _ = await harness.create_synced_line()

    harness.get_config()["exclude"] = [first["serialNumber"]]
    assert await harness.is_converged()

    harness.get_config()["exclude"].append(last["serialNumber"])
    await harness.run_sync()
    assert get_positions_by_site(harness) == [[], []]


@use_hub_source
async def test_set_id_with_a_derived_site_id_is_excluded(harness):
    set_id = "0" + generate_id()[1:14] + "7" + generate_id()[15:]
    harness.hub.deploy_set(MAINE, harness.get_time_ago(HOUR), set_id=set_id)
    await harness.run_sync()

    harness.get_config()["exclude"] = [set_id.upper()]
    await harness.run_sync()

    assert get_positions_by_site(harness) == [[], []]


async def test_excluded_set_that_the_source_omits_is_hauled(harness):
    gear = SourceGear(harness, owner=OWNER)
    await harness.run_sync()
    gear.delete_record()
    harness.get_config()["exclude"] = [gear.record.get("set_id", OWNER)]

    await harness.run_sync(scheduled=False)

    assert get_positions_by_site(harness) == [[], []]


async def test_mass_exclusion_is_blocked_until_the_entry_is_removed(harness):
    for _ in range(11):
        SourceGear(harness, harness.generate_positions(2), owner=OWNER)
    await harness.run_sync()
    harness.get_config()["exclude"] = [OWNER]

    await harness.run_failing_sync()
    assert len(harness.site.list_live_sets()) == 11

    harness.get_config()["exclude"] = []
    assert (await harness.execute_run()).blocked_checksum is None
