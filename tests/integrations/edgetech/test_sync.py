"""Sync from Trap Tracker to the sites."""

import asyncio
import copy
import json

import pytest

from app.reconcile.request import ActionRole
from app.sandbox.fake_server import format_timestamp
from app.sandbox.tracker import LICENCE, RELEASE_CODE
from tests.conftest import use_edgetech_source
from tests.support.harness import (
    DAY,
    HOUR,
    MINUTE,
    build_mfr_id,
    get_issue_names,
    get_link_start_times,
)

pytestmark = use_edgetech_source


async def test_unit_without_end_position_is_single_and_can_add_or_remove_end(harness):
    unit = harness.tracker.deploy_unit(
        harness.create_unit(), harness.get_time_ago(HOUR), (43.0, -69.0)
    )
    await harness.run_sync()
    site_set = harness.find_unit_set(unit)
    assert harness.site.posts[0]["deployment_type"] == "single"
    harness.tracker.update_unit(unit, endLatDeg=43.1, endLonDeg=-69.1)
    await harness.run_sync()
    assert harness.get_mfr_ids(site_set) == [build_mfr_id(unit, "_A"), build_mfr_id(unit, "_B")]
    harness.tracker.update_unit(unit, endLatDeg=None, endLonDeg=None)
    await harness.run_sync()
    assert site_set.is_live
    assert site_set.positions == [(43.0, -69.0)]
    assert await harness.is_converged()


async def test_ids_are_stable_and_identical_across_sites(harness):
    other_site = harness.sandbox.add_site("Pilot")
    harness.tracker.deploy_unit(
        harness.create_unit("AA00000001"), harness.get_time_ago(HOUR), (43.0, -69.0)
    )
    await harness.run_sync()
    site_ids = [
        (site_set.id, *site_set.links)
        for site in (harness.site, other_site)
        for site_set in site.list_live_sets()
    ]
    expected_ids = ("10f6872f-cdeb-5663-a57f-0e1a6a5aa833", "94166873-80ce-508f-b7f1-a474cd6f6755")
    assert site_ids == [expected_ids] * 2


async def test_circular_pair_is_one_line_with_a_warning(harness):
    for serial, partner_serial, position in zip(
        "BA", "AB", harness.generate_positions(2), strict=True
    ):
        harness.tracker.deploy_unit(
            harness.create_unit(serial),
            harness.get_time_ago(HOUR),
            position,
            isTwoUnitLine=True,
            endUnit=partner_serial,
        )
    result = await harness.run_sync()
    assert get_issue_names(result["warnings"]) == ["A"]
    assert [
        device["mfr_device_id"][0] for post in harness.site.posts for device in post["devices"]
    ] == ["A", "B"]


async def test_partner_serial_is_normalized_before_matching(harness):
    start, end = harness.generate_positions(2)
    harness.tracker.deploy_unit(
        harness.create_unit("AA01"),
        harness.get_time_ago(HOUR),
        start,
        isTwoUnitLine=True,
        endUnit=" bb02 ",
    )
    harness.tracker.deploy_unit(
        harness.create_unit("BB02 "),
        harness.get_time_ago(HOUR - 12 * MINUTE),
        end,
        isTwoUnitLine=True,
    )
    await harness.run_sync()
    assert harness.get_live_positions() == [sorted([start, end])]
    assert await harness.is_converged()


@pytest.mark.parametrize("mistyped", ["aa01", "AA01 "])
async def test_deleting_mistyped_serial_does_not_haul_correct_serial(harness, mistyped):
    harness.tracker.deploy_unit(
        harness.create_unit("AA01"),
        harness.get_time_ago(HOUR),
        (43.0, -69.0),
        reported=harness.get_time_ago(HOUR),
    )
    harness.tracker.update_unit(harness.create_unit(mistyped), isDeleted=True)
    await harness.run_sync()
    assert len(harness.site.list_live_sets()) == 1
    assert await harness.is_converged()


async def test_absent_unit_is_not_hauled_by_old_row_with_similar_serial(harness):
    harness.tracker.update_unit(
        harness.create_unit("aa01"), harness.get_time_ago(9 * DAY), isDeleted=True
    )
    harness.tracker.deploy_unit(
        harness.create_unit("AA01"), harness.get_time_ago(HOUR), (43.0, -69.0)
    )
    await harness.run_sync()
    harness.tracker.rows.pop()
    assert await harness.is_converged()
    assert harness.site.list_live_sets()


async def test_remaining_unit_syncs_outside_sync_window_after_failed_deploy(harness):
    first, last, _ = await harness.create_synced_line()
    harness.advance_clock(100 * DAY)
    harness.tracker.retrieve_unit(last, harness.get_time_ago(HOUR))
    harness.site.inject_fault(lambda request: b'"deployed"' in request.content, times=1)
    await harness.run_failing_sync()
    await harness.run_sync()
    assert harness.get_mfr_ids(*harness.site.list_live_sets()) == [build_mfr_id(first)]
    assert await harness.is_converged()


async def test_remaining_unit_keeps_current_position_when_dump_omits_it(harness):
    first, last, _ = await harness.create_synced_line()
    position = first["currentState"].pop("latDeg"), first["currentState"]["lonDeg"]
    harness.tracker.retrieve_unit(last, harness.get_time_ago(HOUR))
    await harness.run_sync()
    assert harness.get_live_positions() == [[position]]
    assert await harness.is_converged()


async def test_unreadable_unit_is_reported_and_counted(harness):
    harness.tracker.deploy_unit(
        harness.create_unit("AA01"),
        harness.get_time_ago(HOUR),
        (43.0, -69.0),
        dateDeployed="last week",
    )
    result = await harness.run_sync()
    assert get_issue_names(result["set_aside"]) == ["AA01"]
    assert result["destinations"][0]["set_aside"] == 1


async def test_line_unit_syncs_alone_until_partner_is_reported(harness):
    first = harness.create_unit()
    last = harness.create_unit()
    start, end = harness.generate_positions(2)
    harness.tracker.deploy_unit(
        first, harness.get_time_ago(HOUR), start, isTwoUnitLine=True, endUnit=last["serialNumber"]
    )
    result = await harness.run_sync()
    assert get_issue_names(result["warnings"]) == [first["serialNumber"]]
    assert harness.get_live_positions() == [[start]]
    harness.tracker.deploy_unit(
        last, harness.get_time_ago(HOUR), end, isTwoUnitLine=True, startUnit=first["serialNumber"]
    )
    await harness.run_sync()
    assert harness.get_live_positions() == [sorted([start, end])]
    assert await harness.is_converged()


@pytest.mark.parametrize("partner_state", ["absent", "unreadable", "no flag"])
async def test_missing_partner_never_changes_synced_set(harness, partner_state):
    first, last, site_set = await harness.create_synced_line()
    if partner_state == "absent":
        harness.tracker.rows.remove(last)
    else:
        del last["currentState"]["lastUpdated" if partner_state == "unreadable" else "isDeployed"]
    assert await harness.is_converged()
    harness.tracker.update_unit(first, latDeg=43.5)
    await harness.run_sync()
    assert harness.site.list_live_sets() == [site_set]
    assert len(site_set.open_links) == 2
    assert 43.5 in dict(site_set.positions)


async def test_unit_is_keyed_by_serial_and_account_and_newest_row_wins(harness):
    unit = harness.tracker.deploy_unit(
        harness.create_unit("AA01"), harness.get_time_ago(HOUR), (43.0, -69.0)
    )
    harness.tracker.deploy_unit(
        harness.create_unit("AA01", "another user"), harness.get_time_ago(HOUR), (43.1, -69.1)
    )
    harness.tracker.rows.append(
        harness.tracker.retrieve_unit(
            copy.deepcopy(unit), harness.get_time_ago(2 * HOUR), reported=harness.get_time_ago(0.5)
        )
    )
    await harness.run_sync()
    assert harness.get_live_positions() == [[(43.0, -69.0)], [(43.1, -69.1)]]


async def test_haul_time_is_first_recovery_after_deploy_in_history(harness):
    unit, old_set = await harness.create_synced_unit()
    for hours in (9, 5):
        harness.tracker.retrieve_unit(
            unit, harness.get_time_ago(hours * HOUR), (43.0, -60.0 - hours)
        )
        harness.tracker.deploy_unit(
            unit, harness.get_time_ago((hours - 1) * HOUR), *harness.generate_positions(2)
        )
    await harness.run_sync()
    new_set = harness.find_unit_set(unit)
    assert old_set.hauled_at == harness.get_time_ago(9 * HOUR)
    assert old_set.positions == [(43.0, -69.0)] * 2
    assert new_set is not old_set
    assert new_set.links.keys() == old_set.links.keys()
    assert await harness.is_converged()


async def test_overwritten_recovery_value_provides_haul_time(harness):
    harness.tracker.max_change_records = 1
    unit, old_set = await harness.create_synced_unit()
    for hours in (9, 5):
        harness.tracker.retrieve_unit(
            unit, harness.get_time_ago(hours * HOUR), (34.0 + hours, -60.0 - hours)
        )
    await harness.run_sync()
    assert old_set.hauled_at == harness.get_time_ago(9 * HOUR)
    assert old_set.positions == [(43.0, -69.0)] * 2


async def test_redeploy_without_history_hauls_one_second_earlier_at_same_positions(harness):
    harness.tracker.max_change_records = 0
    unit, old_set = await harness.create_synced_unit()
    previous_positions = old_set.positions
    harness.tracker.deploy_unit(unit, harness.get_time_ago(HOUR), *harness.generate_positions(2))
    await harness.run_sync()
    assert old_set.hauled_at == harness.get_time_ago(HOUR + 1)
    assert old_set.positions == previous_positions
    assert len(harness.site.list_live_sets()) == 1


async def test_deploy_time_corrected_by_under_a_minute_changes_nothing(harness):
    unit, _ = await harness.create_synced_unit()
    harness.tracker.update_unit(
        unit,
        dateDeployed=format_timestamp(harness.get_time_ago(2 * DAY - MINUTE)),
        statusBatterySoC=104,
    )
    assert await harness.is_converged()


async def test_deploy_time_over_one_minute_later_creates_new_set(harness):
    unit, old_set = await harness.create_synced_unit()
    redeployed_at = harness.get_time_ago(2 * DAY - MINUTE - 1)
    harness.tracker.update_unit(unit, dateDeployed=format_timestamp(redeployed_at))
    await harness.run_sync()
    assert not old_set.is_live
    assert get_link_start_times(harness.find_unit_set(unit)) == {redeployed_at}


async def test_deploy_is_sent_regardless_of_haul_result(harness):
    unit, old_set = await harness.create_synced_unit()
    positions = harness.generate_positions(2)
    harness.tracker.deploy_unit(unit, harness.get_time_ago(HOUR), *positions)
    harness.site.inject_fault(lambda request: old_set.id.encode() in request.content)
    await harness.run_failing_sync()
    assert harness.get_live_positions() == [sorted(positions)]


async def test_deleted_unit_is_hauled_with_a_warning(harness):
    unit, site_set = await harness.create_synced_unit()
    harness.tracker.update_unit(unit, harness.get_time_ago(HOUR), isDeleted=True)
    result = await harness.run_sync()
    assert get_issue_names(result["warnings"]) == [unit["serialNumber"]]
    assert site_set.hauled_at == harness.get_time_ago(HOUR)


@pytest.mark.parametrize(("recovered", "is_live"), [(None, True), (3 * DAY, True), (HOUR, False)])
async def test_without_deployed_flag_only_later_recovery_hauls(harness, recovered, is_live):
    unit, site_set = await harness.create_synced_unit()
    harness.tracker.update_unit(
        unit,
        isDeployed=None,
        dateRecovered=recovered and format_timestamp(harness.get_time_ago(recovered)),
    )
    await harness.run_sync()
    assert site_set.is_live == is_live


async def test_empty_dump_hauls_nothing(harness):
    _, site_set = await harness.create_synced_unit()
    harness.tracker.rows.clear()
    result = await harness.run_sync()
    assert get_issue_names(result["warnings"]) == [site_set.id]
    assert site_set.is_live


async def test_sync_window_limits_creation_except_for_unit_of_hauled_set(harness):
    harness.tracker.deploy_unit(
        harness.create_unit(),
        harness.get_time_ago(400 * DAY),
        (43.0, -69.0),
        reported=harness.get_time_ago(400 * DAY),
    )
    known = harness.tracker.deploy_unit(
        harness.create_unit(),
        harness.get_time_ago(200 * DAY),
        (43.1, -69.1),
        reported=harness.get_time_ago(200 * DAY),
    )
    harness.site.store.insert_set(
        "EdgeTech", [harness.build_device(build_mfr_id(known))], harness.get_time_ago(300 * DAY)
    )
    result = await harness.run_sync()
    assert result["destinations"][0]["held_back"] == 1
    assert harness.get_live_positions() == [[(43.1, -69.1)]]


async def test_newest_duplicate_set_is_updated_and_all_duplicates_are_hauled(harness):
    unit = harness.tracker.deploy_unit(
        harness.create_unit(), harness.get_time_ago(DAY), (43.0, -69.0)
    )
    older, newer = (
        harness.site.store.insert_set(
            "EdgeTech", [harness.build_device(build_mfr_id(unit, end))], harness.get_time_ago(age)
        )
        for end, age in (("", DAY), ("_A", HOUR))
    )
    result = await harness.run_sync()
    assert get_issue_names(result["set_aside"]) == [older.id]
    assert newer.positions == [(43.0, -69.0)]
    assert older.positions != newer.positions
    harness.tracker.retrieve_unit(unit, harness.get_time_ago(MINUTE))
    await harness.run_sync()
    assert not harness.site.list_live_sets()


@pytest.mark.parametrize("can_read_sources", [True, False])
async def test_existing_site_device_keeps_its_id(harness, can_read_sources):
    unit = harness.tracker.deploy_unit(
        harness.create_unit(), harness.get_time_ago(HOUR), (43.0, -69.0)
    )
    old_set = harness.site.store.insert_set(
        "EdgeTech",
        [harness.build_device(build_mfr_id(unit, "_A"))],
        harness.get_time_ago(DAY),
        harness.get_time_ago(2 * HOUR),
    )
    if not can_read_sources:
        harness.site.inject_fault("sources", 403)
    await harness.run_sync()
    assert harness.find_unit_set(unit).links.keys() == old_set.links.keys()
    assert await harness.is_converged()
    assert (harness.site.posts[0]["devices"][0]["device_id"] in old_set.links) == can_read_sources


async def test_only_allowlisted_fields_are_sent_to_site(harness):
    unit = harness.tracker.deploy_unit(
        harness.create_unit(),
        harness.get_time_ago(HOUR),
        (43.0, -69.0),
        statusIsTilted=True,
        newSecret="s3cret",
    )
    harness.tracker.update_unit(unit, dateOfBatteryCharge="2026-01-01T00:00:00Z")
    await harness.run_sync()
    sent = json.dumps(list(harness.site.posts))
    assert not [text for text in (RELEASE_CODE, LICENCE, "s3cret", "Command") if text in sent]
    expected = {
        "modelNumber",
        "statusBatterySoC",
        "statusIsTilted",
        "dateOfBatteryCharge",
        "dateDeployed",
        "lastUpdated",
    }
    assert harness.site.posts[0]["devices"][0]["device_additional_data"].keys() == expected


async def test_rotated_token_survives_restart_until_reconfigured(harness):
    tracker = harness.tracker
    tracker.rotates_refresh_token = True
    tracker.access_token = "revoked"
    await harness.run_sync()
    await harness.start()
    await harness.run_sync()
    assert tracker.refresh_count == 1
    harness.advance_clock(DAY - MINUTE)  # shortly before expiry
    await harness.run_sync()
    assert tracker.refresh_count == 2
    tracker.refresh_token = "pasted"
    tracker.access_token = "revoked"
    harness.sandbox.configs["edgetech"]["auth"]["token_json"] = json.dumps(
        {"refresh_token": "pasted"}
    )
    await harness.run_sync()
    assert tracker.refresh_count == 3


async def test_token_refreshes_are_serialized(harness):
    harness.tracker.rotates_refresh_token = True
    harness.tracker.access_token = "revoked"
    results = await asyncio.gather(
        *(harness.get_run_response(role=ActionRole.AUTH, scheduled=False) for _ in range(4))
    )
    assert all(result["valid_credentials"] for result in results)
    assert harness.tracker.refresh_count == 1


async def test_invalid_refresh_token_error_includes_remedy(harness):
    harness.tracker.access_token = harness.tracker.refresh_token = "revoked"
    assert "token_json" in await harness.run_failing_sync()


async def test_slow_dump_is_awaited_and_poll_limit_is_reported(harness):
    harness.get_config()["num_get_retry"] = 4
    harness.tracker.required_poll_count = 3
    await harness.create_synced_unit()
    assert harness.clock.sleep_durations == [1, 1, 1]
    harness.tracker.required_poll_count = 4
    assert "num_get_retry" in await harness.run_failing_sync()


@pytest.mark.parametrize("count", [1, 3])
async def test_derived_id_hauled_by_other_manufacturer_is_not_modified(harness, count):
    harness.deploy_trawls(count)
    await harness.run_sync()
    for site_set in harness.site.list_live_sets():
        site_set.manufacturer = "RMWHub"
        harness.site.store.haul_set(site_set, harness.get_time_ago(HOUR))
    harness.advance_clock(9 * DAY)
    assert await harness.is_converged()
