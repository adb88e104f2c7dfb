"""Causes of missing gear: the sync window, invalid times, truncated pages, invalid records."""

import uuid

import msgspec
import pytest

from app.reconcile.context import open_connection_store
from app.sandbox.fake_server import format_timestamp
from app.storage.typed_store import compute_fingerprint
from tests.conftest import parametrize_sources, use_edgetech_source
from tests.support.harness import (
    DAY,
    HOUR,
    MINUTE,
    generate_id,
    get_issue_names,
    get_link_start_times,
    get_trap_positions,
)

PLACEHOLDER = "00000000-0000-0000-0000-000000000000"


def report_deployed(harness, deployed, updated):
    if harness.kind == "rmwhub":
        return harness.hub.deploy_set(harness.generate_positions(1), deployed, updated)
    return harness.tracker.deploy_unit(
        harness.create_unit(), deployed, *harness.generate_positions(1), reported=updated
    )


def revert_haul(harness, trawl, updated_at):
    if trawl.record:
        for trap in trawl.record["traps"]:
            trap.update(status="deployed", retrieved_datetime_utc=None)
        harness.hub.publish_set(trawl.record, updated_at)
    elif len(trawl.units) == 2:
        harness.tracker.deploy_line(
            *trawl.units, trawl.deployed, *trawl.positions, reported=updated_at
        )
    else:
        harness.tracker.deploy_unit(
            trawl.units[0], trawl.deployed, *trawl.positions, reported=updated_at
        )


def get_page_sizes(harness):
    return [search["max_sets"] for search in harness.get_hub_searches() if "status" in search]


@parametrize_sources
@pytest.mark.parametrize(
    ("deployed", "updated", "live_count"), [(89, 200, 1), (200, 89, 1), (91, 91, 0)]
)
async def test_sync_window_uses_later_of_deploy_and_update_time(
    harness, deployed, updated, live_count
):
    report_deployed(
        harness, harness.get_time_ago(deployed * DAY), harness.get_time_ago(updated * DAY)
    )
    (site,) = (await harness.run_sync())["destinations"]
    assert len(harness.site.list_live_sets()) == live_count
    assert site["held_back"] == 1 - live_count


@parametrize_sources
@pytest.mark.parametrize(("days_later", "live_count"), [(89, 1), (91, 0)])
async def test_old_set_is_restored_if_this_connection_hauled_it_within_90_days(
    harness, days_later, live_count
):
    (trawl,) = harness.create_synced_trawls(1, age_seconds=200 * DAY)
    hauled_at = harness.get_time_ago(150 * DAY)
    harness.fleet.haul_trawl(trawl, hauled_at)
    await harness.run_sync()
    assert not harness.site.list_live_sets()
    harness.advance_clock(days_later * DAY)
    await harness.start()
    revert_haul(harness, trawl, hauled_at + HOUR)
    await harness.run_sync()
    assert len(harness.site.list_live_sets()) == live_count


@parametrize_sources
@pytest.mark.parametrize(("site_name", "live_count"), [("Pilot", 1), ("Pilot dev", 0)])
async def test_old_set_on_one_site_propagates_unless_site_is_dev(harness, site_name, live_count):
    harness.create_synced_trawls(
        1, age_seconds=200 * DAY, sites=[harness.sandbox.add_site(site_name)]
    )
    await harness.run_sync()
    await harness.run_sync()
    assert len(harness.site.list_live_sets()) == live_count
    assert await harness.is_converged()


async def test_old_set_hauled_externally_is_not_restored_from_another_site(harness):
    harness.sandbox.add_site("Pilot")
    (trawl,) = harness.create_synced_trawls(1, age_seconds=200 * DAY)
    harness.site.store.haul_set(harness.find_trawl_set(trawl), harness.get_time_ago(150 * DAY))
    assert await harness.is_converged()
    assert not harness.site.list_live_sets()


async def test_upload_uses_same_sync_window(harness):
    recent, old = (
        harness.site.store.insert_set(
            "SMELTS", [harness.build_device()], harness.get_time_ago(days * DAY)
        )
        for days in (89, 91)
    )
    recent.posted_update = old.posted_update = harness.get_time_ago(200 * DAY)
    await harness.run_sync()
    assert list(harness.hub.own_sets) == [recent.id]


@parametrize_sources
@pytest.mark.parametrize("placeholder", [0, 946684799])
async def test_deploy_time_before_2000_is_treated_as_missing(harness, placeholder):
    report_deployed(harness, placeholder, harness.get_time_ago(HOUR))
    await harness.run_sync()
    (site_set,) = harness.site.list_live_sets()
    assert get_link_start_times(site_set) == {harness.get_time_ago(HOUR)}
    assert await harness.is_converged()


async def test_haul_time_before_2000_falls_back_to_update_time(harness):
    record = harness.hub.retrieve_set(
        await harness.create_synced_set(), 0, harness.get_time_ago(MINUTE)
    )
    await harness.run_sync()
    assert harness.get_site_set(record).hauled_at == harness.get_time_ago(MINUTE)


@pytest.mark.parametrize("missing", [None, "", "1970-01-01T00:00:00Z"])
async def test_missing_update_time_falls_back_to_latest_trap_time(harness, missing):
    recent, old = (
        harness.hub.deploy_set(harness.generate_positions(2), harness.get_time_ago(days * DAY))
        for days in (2, 200)
    )
    recent["traps"][1]["deploy_datetime_utc"] = format_timestamp(harness.get_time_ago(DAY))
    recent["when_updated_utc"] = old["when_updated_utc"] = missing
    await harness.run_sync()
    assert [(post["set_id"], post["last_updated"]) for post in harness.site.posts] == [
        (recent["set_id"], format_timestamp(harness.get_time_ago(DAY)))
    ]


async def test_missing_trap_haul_time_falls_back_to_latest_in_set(harness):
    record = await harness.create_synced_set(3)
    harness.hub.retrieve_set(record, harness.get_time_ago(HOUR), trap_count=2)
    harness.hub.retrieve_set(record, harness.get_time_ago(2 * HOUR), trap_count=1)
    await harness.run_sync()
    hauled = {
        device["device_id"]: device["recorded_at"] for device in harness.site.posts[-1]["devices"]
    }
    assert [hauled[trap["trap_id"]] for trap in record["traps"]] == [
        format_timestamp(harness.get_time_ago(n * HOUR)) for n in (2, 1, 1)
    ]


async def test_early_haul_time_is_clamped_after_latest_deploy(harness):
    record = harness.hub.deploy_set(harness.generate_positions(2), harness.get_time_ago(5 * HOUR))
    record["traps"][1]["deploy_datetime_utc"] = format_timestamp(harness.get_time_ago(3 * HOUR))
    await harness.run_sync()
    harness.hub.retrieve_set(record, harness.get_time_ago(4 * HOUR))
    await harness.run_sync()
    assert {device["recorded_at"] for device in harness.site.posts[-1]["devices"]} == {
        format_timestamp(harness.get_time_ago(3 * HOUR - 1))
    }


@parametrize_sources
async def test_haul_time_is_never_clamped_into_future(harness):
    (trawl,) = harness.create_synced_trawls(1, age_seconds=0)
    site_set = harness.find_trawl_set(trawl)
    harness.fleet.haul_trawl(trawl, harness.get_time_ago(0))
    await harness.run_sync()
    assert site_set.hauled_at == harness.get_time_ago(0)


@use_edgetech_source
async def test_unit_with_clock_skew_syncs_immediately_and_is_not_rewritten(harness):
    report_deployed(harness, harness.get_time_ago(-HOUR), harness.get_time_ago(-HOUR))
    await harness.run_sync()
    assert get_link_start_times(*harness.site.list_live_sets()) == {harness.get_time_ago(5)}
    harness.advance_clock(30 * MINUTE)
    assert await harness.is_converged()


@pytest.mark.parametrize("page_limit", [100, 200, 250])
@pytest.mark.parametrize("is_start_inclusive", [True, False])
async def test_hub_page_limit_omits_no_set(harness, page_limit, is_start_inclusive):
    harness.hub.max_page_size = page_limit
    harness.hub.is_start_inclusive = is_start_inclusive
    for number in range(450):
        harness.hub.deploy_set(
            harness.generate_positions(1),
            harness.get_time_ago(DAY),
            harness.get_time_ago(DAY - number // 3),
        )
    result = await harness.run_sync(dry_run=True)
    assert result["destinations"][0]["deployed"] == 450
    assert not result["warnings"]


async def test_hub_page_limit_omits_no_haul(harness):
    harness.hub.max_page_size = 100
    for number, trawl in enumerate(harness.create_synced_trawls(150)):
        harness.fleet.haul_trawl(trawl, harness.get_time_ago(10 * MINUTE - number))
    await harness.run_sync()
    assert not harness.site.list_live_sets()


async def test_truncated_page_with_one_timestamp_is_reported_and_skipped(harness):
    harness.hub.max_page_size = 100
    harness.deploy_trawls(150, age_seconds=DAY)
    harness.deploy_trawls(20, age_seconds=HOUR)
    result = await harness.run_sync(dry_run=True)
    assert result["destinations"][0]["deployed"] == 120
    assert get_issue_names(result["warnings"]) == ["RMW Hub"]


@pytest.mark.parametrize("order", ["newest first", "arrival"])
async def test_truncated_unordered_pages_are_reported_and_cause_no_haul(harness, order):
    harness.hub.max_page_size = 200
    harness.hub.order = order
    harness.create_synced_trawls(250)
    result = await harness.run_sync()
    assert "RMW Hub" in get_issue_names(result["warnings"])
    assert not harness.site.posts


async def test_backdated_set_after_full_ascending_page_is_found(harness):
    harness.hub.order = "arrival"
    for number in range(1000):
        harness.hub.deploy_set(
            harness.generate_positions(1),
            harness.get_time_ago(DAY),
            harness.get_time_ago(DAY - number),
        )
    harness.deploy_trawls(age_seconds=2 * DAY)
    result = await harness.run_sync(dry_run=True)
    assert result["destinations"][0]["deployed"] == 1001


async def test_failed_page_size_is_not_retried_for_one_day(harness):
    harness.hub.timeout_row_threshold = 1000
    harness.create_synced_trawls(1500)
    for elapsed_seconds, oversized_page_count in ((0, 1), (23 * HOUR, 0), (2 * HOUR, 1)):
        harness.advance_clock(elapsed_seconds)
        harness.deploy_trawls()
        harness.hub.requests.clear()
        await harness.run_sync(scheduled=False)
        assert sum(size > 1000 for size in get_page_sizes(harness)) == oversized_page_count
        assert harness.get_live_positions() == harness.get_deployed_positions()


async def test_oversized_timestamp_tie_in_live_sets_is_error_and_partial_read_applies(harness):
    for _ in range(16000):
        harness.hub.publish_set(
            {"set_id": "x", "traps": [{"status": "deployed"}]}, harness.get_time_ago(DAY)
        )
    harness.create_synced_trawls(1, age_seconds=DAY)  # No page reaches this set.
    harness.deploy_trawls(age_seconds=2 * DAY)
    harness.deploy_trawls(age_seconds=HOUR)
    result = await harness.get_run_response()
    assert "one update time" in result["error"]
    assert harness.get_live_positions() == harness.get_deployed_positions()
    assert not [warning for warning in result["warnings"] if "missing" in warning["reason"]]


async def test_oversized_timestamp_tie_in_hauled_sets_is_warning(harness):
    (trawl,) = harness.create_synced_trawls(1)
    for _ in range(16001):
        harness.hub.publish_set(
            {"set_id": "x", "traps": [{"status": "retrieved"}]}, harness.get_time_ago(5 * MINUTE)
        )
    harness.fleet.haul_trawl(trawl, harness.get_time_ago(MINUTE))
    result = await harness.run_sync()
    assert "RMW Hub" in get_issue_names(result["warnings"])
    assert not harness.site.list_live_sets()


async def test_hub_that_cannot_be_paginated_is_an_error(harness):
    harness.hub.order = "newest first"
    for number in range(16001):
        harness.hub.publish_set(
            {"set_id": "x", "traps": [{"status": "deployed"}]}, harness.get_time_ago(DAY + number)
        )
    assert "RMW Hub" in await harness.run_failing_sync()


async def test_placeholder_trap_ids_get_distinct_derived_ids(harness):
    ids = [PLACEHOLDER, PLACEHOLDER, f"{PLACEHOLDER[:-1]}7"]
    first, second = (
        harness.hub.deploy_set(
            harness.generate_positions(3), harness.get_time_ago(hours * HOUR), trap_ids=ids
        )
        for hours in (2, 1)
    )
    result = await harness.run_sync()
    assert not result["problems"]
    assert harness.get_live_positions() == sorted(map(get_trap_positions, (first, second)))
    sources = harness.site.store.sources
    assert [(uuid.UUID(key).version, source.mfr_id) for key, source in sources.items()] == [
        (5, key) for key in sources
    ]
    await harness.delete_state()
    assert await harness.is_converged()
    harness.hub.retrieve_set(first, harness.get_time_ago(MINUTE))
    await harness.run_sync()
    assert harness.get_live_positions() == [get_trap_positions(second)]


async def test_record_with_placeholder_set_id_is_skipped(harness):
    record = harness.hub.deploy_set(
        harness.generate_positions(1), harness.get_time_ago(HOUR), set_id=f"{PLACEHOLDER[:-1]}7"
    )
    result = await harness.run_sync()
    assert get_issue_names(result["set_aside"]) == [record["set_id"]]
    assert not harness.site.posts


async def test_page_of_sets_with_long_paths_is_read(harness):
    path = msgspec.Raw(
        msgspec.json.encode({"type": "LineString", "coordinates": [[-70.1234, 42.5678]] * 10_000})
    )
    for number in range(400):  # 76 MB in all
        harness.hub.deploy_set(
            harness.generate_positions(1),
            harness.get_time_ago(DAY),
            harness.get_time_ago(DAY + number),
            trawl_path=path,
        )
    result = await harness.run_sync(dry_run=True)
    assert result["destinations"][0]["deployed"] == 400


@use_edgetech_source
async def test_serial_live_in_two_accounts_syncs_twice_and_is_reported(harness):
    for user, position in (("one user", (43.0, -69.0)), ("another", (43.1, -69.1))):
        harness.tracker.deploy_unit(
            harness.create_unit("AA01", user), harness.get_time_ago(HOUR), position
        )
    result = await harness.run_sync()
    assert get_issue_names(result["warnings"]) == ["AA01"]
    assert len(harness.site.list_live_sets()) == 2


@use_edgetech_source
@pytest.mark.parametrize(
    ("days", "recovered", "expected_names"),
    [(1, False, ["AA01"]), (1, True, []), (91, False, [])],
    ids=str,
)
async def test_recent_unit_with_position_and_deploy_time_but_no_flag_is_reported(
    harness, days, recovered, expected_names
):
    deployed_at = harness.get_time_ago(days * DAY)
    recovered_at = format_timestamp(harness.get_time_ago(HOUR)) if recovered else None
    harness.tracker.deploy_unit(
        harness.create_unit("AA01"),
        deployed_at,
        (43.0, -69.0),
        reported=deployed_at,
        isDeployed=None,
        dateRecovered=recovered_at,
    )
    result = await harness.run_sync()
    assert get_issue_names(result["set_aside"]) == expected_names
    assert not harness.site.posts


@pytest.mark.parametrize("update", ["an edit", "a haul with no time"])
async def test_late_update_without_deploy_time_does_not_supersede_other_set(harness, update):
    earlier = harness.hub.deploy_set(
        harness.generate_positions(1), harness.get_time_ago(DAY), harness.get_time_ago(DAY)
    )
    (trap,) = earlier["traps"]
    trap.update(deploy_datetime_utc=None, surface_datetime_utc=None)
    await harness.run_sync()
    later = harness.hub.deploy_set(
        harness.generate_positions(1),
        harness.get_time_ago(HOUR),
        harness.get_time_ago(HOUR),
        trap_ids=[trap["trap_id"]],
    )
    if update == "a haul with no time":
        await harness.run_sync()
        trap["status"] = "retrieved"
    harness.hub.publish_set(earlier)
    for run in (harness.run_sync, harness.run_daily_sync):
        await run()
        assert harness.get_live_positions() == [get_trap_positions(later)]


async def test_haul_record_eviction_keeps_entry_needed_by_old_set(harness):
    harness.create_synced_trawls(1, age_seconds=92 * DAY)
    await harness.run_sync()
    deploy_and_haul_times = (harness.get_time_ago(94 * DAY), harness.get_time_ago(88 * DAY))
    haul_records = {generate_id(): deploy_and_haul_times for _ in range(10_000)}
    store = open_connection_store(harness.store, "rmwhub")
    name = f"hauls:{compute_fingerprint(harness.sandbox.get_site_url(harness.site))}"
    await store.save(name, haul_records)
    harness.hub.report_all_hauled()
    await harness.run_sync()
    assert not harness.site.list_live_sets()
    assert await store.load(name, dict[str, tuple[int, int]]) != haul_records
    harness.hub.serve_current()
    harness.advance_clock(3 * MINUTE)
    await harness.run_sync()
    assert harness.get_live_positions() == harness.get_deployed_positions()
