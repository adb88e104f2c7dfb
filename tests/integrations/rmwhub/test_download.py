"""Sync from RMW Hub to the sites."""

import copy
import uuid

import pytest

from app.sandbox.fake_server import format_timestamp
from tests.support.harness import (
    DAY,
    HOUR,
    MINUTE,
    generate_id,
    get_issue_names,
    get_link_start_times,
    get_trap_positions,
)


async def test_move_preserves_deploy_time_and_display_id(harness):
    record = await harness.create_synced_set()
    harness.get_site_set(record).display_id = "Trawl 7"
    record["traps"][1]["longitude"] += 1e-7
    harness.hub.publish_set(record)
    await harness.run_sync()
    site_set = harness.get_site_set(record)
    assert site_set.positions == get_trap_positions(record)
    assert get_link_start_times(site_set) == {harness.get_time_ago(5 * HOUR)}
    assert site_set.display_id == "Trawl 7"
    assert await harness.is_converged()


async def test_one_retrieved_trap_hauls_entire_set(harness):
    record = harness.hub.retrieve_set(
        await harness.create_synced_set(3), harness.get_time_ago(HOUR), trap_count=1
    )
    record["traps"][1].update(trap_id="junk", status="lost?")
    await harness.run_sync()
    assert harness.get_site_set(record).hauled_at == harness.get_time_ago(HOUR)
    assert await harness.is_converged()


@pytest.mark.parametrize(
    ("retrieved", "surfaced", "expected"),
    [
        (HOUR, 2 * HOUR, HOUR),
        (None, 2 * HOUR, 2 * HOUR),
        (None, 5 * HOUR, MINUTE),  # a surface time that equals the deploy time is no haul time
        (20 * DAY, None, 5 * HOUR - 1),  # before the deploy
        (-HOUR, None, 5),  # in the future
    ],
)
async def test_haul_time_selection(harness, retrieved, surfaced, expected):
    record = await harness.create_synced_set(1)
    times = [
        age_seconds and format_timestamp(harness.get_time_ago(age_seconds))
        for age_seconds in (retrieved, surfaced)
    ]
    record["traps"][0].update(
        status="retrieved", retrieved_datetime_utc=times[0], surface_datetime_utc=times[1]
    )
    harness.hub.publish_set(record, harness.get_time_ago(MINUTE))
    await harness.run_sync()
    post = harness.site.posts[-1]
    assert harness.get_site_set(record).hauled_at == harness.get_time_ago(expected)
    expected_timestamp = format_timestamp(harness.get_time_ago(expected))
    assert post["last_updated"] == expected_timestamp
    assert post["devices"][0]["last_updated"] == expected_timestamp


async def test_future_deploy_syncs_immediately_and_is_corrected_later(harness):
    deployed_at = harness.get_time_ago(-10 * MINUTE)
    record = harness.hub.deploy_set(harness.generate_positions(2), deployed_at)
    await harness.run_sync()
    assert get_link_start_times(harness.get_site_set(record)) == {harness.get_time_ago(5)}
    harness.advance_clock(9 * MINUTE)
    assert await harness.is_converged()
    harness.advance_clock(2 * MINUTE)
    await harness.run_sync()
    assert get_link_start_times(harness.get_site_set(record)) == {deployed_at}
    assert await harness.is_converged()


async def test_missing_deploy_time_falls_back_to_update_time_then_current_value(harness):
    first_updated_at = harness.get_time_ago(HOUR)
    record = harness.hub.deploy_set(
        harness.generate_positions(1), harness.get_time_ago(DAY), first_updated_at
    )
    record["traps"][0]["deploy_datetime_utc"] = None
    await harness.run_sync()
    record["traps"][0]["latitude"] += 0.01
    harness.hub.publish_set(record)
    await harness.run_sync()
    assert harness.get_site_set(record).positions == get_trap_positions(record)
    assert get_link_start_times(harness.get_site_set(record)) == {first_updated_at}


async def test_value_formatting_does_not_affect_sync(harness):
    record = await harness.create_synced_set(3)
    record.update(set_id=f" {record['set_id'].upper()} ", deployment_type="TRAWL ", trawl_path="")
    spellings = ("2026-06-01 07:00:00", " 2026-06-01t07:00:00.999z", "2026-06-01T03:00:00-04:00")
    for trap, spelling in zip(record["traps"], spellings, strict=True):
        trap.update(
            trap_id=trap["trap_id"].upper().replace("-", ""),
            status=" Deployed",
            deploy_datetime_utc=spelling,
        )
        trap.update(latitude=str(trap["latitude"]), sequence=str(trap["sequence"]))
    assert await harness.is_converged()
    result = await harness.run_sync()
    assert not result["problems"]


async def test_optional_fields_are_forwarded_and_never_block_a_set(harness):
    path = {"type": "LineString", "coordinates": [[-70.1234, 42.5678], [-70.12, 42.57]]}
    valid = harness.hub.deploy_set(
        harness.generate_positions(1), harness.get_time_ago(HOUR), trawl_path=path
    )
    valid["traps"][0]["release_type"] = " Acoustic"
    malformed = harness.hub.deploy_set(
        harness.generate_positions(2),
        harness.get_time_ago(HOUR),
        trawl_path={"a": "\0"},
        vessel_id="v" * 200,
        deployment_type=7,
    )
    malformed["traps"][0].update(release_type="none", accuracy=None)
    await harness.run_sync()
    posts = {post["set_id"]: post for post in harness.site.posts}
    post = posts[valid["set_id"]]
    device = posts[valid["set_id"]]["devices"][0]
    assert post["set_additional_data"] == {"trawl_path": path}
    assert device["release_type"] == "acoustic"
    assert device["device_additional_data"] == {"accuracy": "gps", "sequence": 1}
    assert posts[malformed["set_id"]]["deployment_type"] == "trawl"
    assert "set_additional_data" not in posts[malformed["set_id"]]


@pytest.mark.parametrize(
    "invalid_fields",
    [
        {"trap_id": "e_unit1####"},
        {"status": "lost"},
        {"deploy_datetime_utc": "yesterday"},
        {"latitude": None},
        {"latitude": 420.5},
        {"latitude": -90, "longitude": -180},
        {"latitude": 0, "longitude": 0},
    ],
)
async def test_invalid_record_is_skipped_by_name_and_others_sync(harness, invalid_fields):
    invalid, valid = (
        harness.hub.deploy_set(harness.generate_positions(1), harness.get_time_ago(HOUR))
        for _ in range(2)
    )
    invalid["traps"][0].update(invalid_fields)
    result = await harness.run_sync()
    assert get_issue_names(result["set_aside"]) == [invalid["set_id"]]
    assert harness.get_live_positions() == [get_trap_positions(valid)]


async def test_invalid_id_is_replaced_by_derived_id(harness):
    version_7 = "018f4e2a-0000-7000-8000-000000000001"
    record = harness.hub.deploy_set(
        harness.generate_positions(1),
        harness.get_time_ago(HOUR),
        trap_ids=[version_7],
        set_id=version_7,
    )
    await harness.run_sync()
    (site_set,) = harness.site.list_live_sets()
    assert uuid.UUID(site_set.id).version == 5
    assert site_set.display_id == version_7
    assert await harness.is_converged()
    harness.hub.retrieve_set(record, harness.get_time_ago(MINUTE))
    await harness.run_sync()
    assert not harness.site.list_live_sets()


async def test_both_ends_sync_when_trap_ids_equal_set_id(harness):
    set_id = generate_id()
    record = harness.hub.deploy_set(
        harness.generate_positions(2),
        harness.get_time_ago(HOUR),
        trap_ids=[set_id] * 2,
        set_id=set_id,
    )
    await harness.run_sync()
    assert harness.get_live_positions() == [get_trap_positions(record)]
    assert await harness.is_converged()


async def test_repeated_trap_id_keeps_the_lowest_sequence(harness):
    positions = harness.generate_positions(3)
    record = harness.hub.deploy_set(
        positions, harness.get_time_ago(HOUR), trap_ids=[generate_id(), *[generate_id()] * 2]
    )
    record["traps"].reverse()
    result = await harness.run_sync()
    assert get_issue_names(result["warnings"]) == [record["set_id"]]
    assert harness.get_live_positions() == [sorted(positions[:2])]


async def test_device_matched_by_manufacturer_id_keeps_site_id(harness):
    record = harness.hub.deploy_set(harness.generate_positions(1), harness.get_time_ago(HOUR))
    device = harness.build_device(record["traps"][0]["trap_id"].upper())
    site_set = harness.site.store.insert_set(
        "rmwhub", [device], harness.get_time_ago(HOUR), set_id=record["set_id"]
    )
    await harness.run_sync()
    assert list(site_set.open_links) == [device[0]]
    assert site_set.positions == get_trap_positions(record)
    assert await harness.is_converged()


async def test_trap_without_position_keeps_current_position(harness):
    record = await harness.create_synced_set()
    record["traps"][1]["latitude"] += 0.01
    expected = get_trap_positions(record)
    record["traps"][0]["latitude"] = None
    await harness.run_sync()
    assert harness.get_live_positions() == [expected]


async def test_set_is_not_emptied_when_its_only_new_trap_has_no_position(harness):
    record = await harness.create_synced_set(1)
    record["traps"][0].update(trap_id=generate_id(), latitude=None)
    result = await harness.run_sync()
    assert get_issue_names(result["set_aside"]) == [record["set_id"]]
    assert harness.get_site_set(record).is_live


async def test_two_sets_can_swap_traps(harness):
    first = await harness.create_synced_set()
    second = await harness.create_synced_set()
    first["traps"][0], second["traps"][0] = second["traps"][0], first["traps"][0]
    await harness.run_sync()
    assert harness.get_live_positions() == sorted(map(get_trap_positions, (first, second)))
    assert not harness.site.store.displaced_set_ids
    assert await harness.is_converged()


@pytest.mark.parametrize(("trap_count", "failing_status"), [(1, b'"deployed"'), (2, b'"lost"')])
async def test_failed_device_transfer_never_hauls_previous_set(harness, trap_count, failing_status):
    previous_set = await harness.create_synced_set(trap_count)
    harness.hub.deploy_set(
        harness.generate_positions(1),
        harness.get_time_ago(MINUTE),
        trap_ids=[previous_set["traps"][0]["trap_id"]],
    )
    previous_set["traps"][0]["trap_id"] = generate_id()
    harness.site.inject_fault(
        lambda request: (
            previous_set["set_id"].encode() in request.content and failing_status in request.content
        )
    )
    await harness.run_failing_sync()
    assert harness.get_site_set(previous_set).is_live
    harness.site.clear_faults()
    await harness.run_sync()
    assert len(harness.site.list_live_sets()) == 2


async def test_set_superseded_by_trap_reuse_stays_hauled_on_every_site(harness):
    older = await harness.create_synced_set(age_seconds=3 * DAY)
    newer = harness.hub.deploy_set(
        harness.generate_positions(2),
        harness.get_time_ago(3 * HOUR),
        trap_ids=[older["traps"][0]["trap_id"]],
    )
    result = await harness.run_sync()
    assert get_issue_names(result["warnings"]) == [older["set_id"]]
    assert harness.get_site_set(older).hauled_at == harness.get_time_ago(3 * HOUR + 1)
    harness.hub.retrieve_set(newer, harness.get_time_ago(HOUR), harness.get_time_ago(HOUR))
    await harness.run_sync()
    new_site = harness.sandbox.add_site("Pilot")
    assert await harness.is_converged()
    assert not new_site.store.sets
    # Edited after its successor was last reported.
    harness.hub.publish_set(older, harness.get_time_ago(30 * MINUTE))
    await harness.delete_state()
    await harness.run_sync()
    assert not harness.site.list_live_sets()
    # A site that never had the set does not wait for another site's history lookup.
    await harness.run_sync()
    assert not new_site.list_live_sets()
    assert await harness.is_converged()


async def test_hauled_set_with_clock_skew_does_not_haul_successor_set(harness):
    first = harness.hub.retrieve_set(
        harness.hub.deploy_set(harness.generate_positions(1), harness.get_time_ago(-DAY)),
        harness.get_time_ago(-DAY - HOUR),
        harness.get_time_ago(10 * MINUTE),
    )
    second = harness.hub.deploy_set(
        harness.generate_positions(1),
        harness.get_time_ago(MINUTE),
        trap_ids=[first["traps"][0]["trap_id"]],
    )
    await harness.run_sync()
    assert harness.get_live_positions() == [get_trap_positions(second)]


async def test_hauled_copy_wins_timestamp_tie_on_every_run(harness):
    record = await harness.create_synced_set()
    harness.hub.retrieve_set(copy.deepcopy(record), harness.get_time_ago(MINUTE))
    harness.hub.publish_set(record)
    await harness.run_sync()
    harness.advance_clock(DAY)
    assert await harness.is_converged()
    assert not harness.site.list_live_sets()


async def test_redeployment_syncs_when_history_lookup_fails_and_is_verified_later(harness):
    record = await harness.create_synced_set(age_seconds=3 * DAY)
    harness.hub.retrieve_set(
        copy.deepcopy(record), harness.get_time_ago(DAY), harness.get_time_ago(DAY)
    )
    harness.site.store.haul_set(harness.get_site_set(record), harness.get_time_ago(DAY))
    harness.hub.inject_fault(lambda request: b"2026-05-29" in request.content)
    result = await harness.run_sync()
    assert "history" in result["warnings"][0]["reason"]
    assert harness.get_site_set(record).is_live
    harness.hub.clear_faults()
    await harness.run_sync()
    assert not harness.site.list_live_sets()


async def test_absent_set_is_never_hauled_and_gets_hourly_history_lookup(harness):
    record = await harness.create_synced_set()
    harness.hub.delete_set(record)
    result = await harness.run_sync()
    assert get_issue_names(result["warnings"]) == [record["set_id"]]
    hauled_at = harness.get_time_ago(HOUR)
    harness.hub.retrieve_set(record, hauled_at, harness.get_time_ago(20 * DAY))
    harness.hub.requests.clear()
    await harness.run_sync()
    assert len(harness.get_hub_searches()) == 2
    assert harness.get_site_set(record).is_live
    harness.advance_clock(HOUR)
    await harness.run_sync()
    assert harness.get_site_set(record).hauled_at == hauled_at


async def test_sync_window_limits_creation_but_not_moves_or_hauls(harness):
    old = harness.hub.deploy_set(
        harness.generate_positions(1),
        harness.get_time_ago(200 * DAY),
        harness.get_time_ago(200 * DAY),
    )
    result = await harness.run_sync()
    assert result["destinations"][0]["held_back"] == 1
    assert not harness.site.list_live_sets()
    await harness.run_sync(overrides={"minutes_to_sync": 201 * 24 * 60})
    old["traps"][0]["latitude"] += 0.01
    await harness.run_sync()
    assert harness.get_live_positions() == [get_trap_positions(old)]
    harness.hub.retrieve_set(old, harness.get_time_ago(150 * DAY), harness.get_time_ago(150 * DAY))
    await harness.run_sync()
    assert not harness.site.list_live_sets()


@pytest.mark.parametrize("can_read_group", [True, False])
async def test_other_manufacturer_set_or_device_is_never_modified(harness, can_read_group):
    if can_read_group:
        harness.site.inherited_groups.add("SMELTS")
    live = harness.site.store.insert_set(
        "SMELTS", [harness.build_device()], harness.get_time_ago(DAY)
    )
    hauled = [
        harness.site.store.insert_set(
            "SMELTS",
            [harness.build_device()],
            harness.get_time_ago(DAY),
            harness.get_time_ago(HOUR),
        )
        for _ in range(40)
    ]
    harness.get_config()["upload"] = False
    for site_set in (live, *hauled):
        harness.hub.deploy_set(
            harness.generate_positions(1), harness.get_time_ago(MINUTE), set_id=site_set.id
        )
    conflicting = harness.hub.deploy_set(
        harness.generate_positions(1), harness.get_time_ago(MINUTE), trap_ids=list(live.links)
    )
    result = await harness.run_sync()
    # HTTP 403 does not name a set's manufacturer, so the set is reported. The run still succeeds.
    unreadable_ids = [] if can_read_group else [site_set.id for site_set in hauled]
    expected_ids = [conflicting["set_id"], *unreadable_ids]
    assert sorted(get_issue_names(result["set_aside"])) == sorted(expected_ids)
    assert not harness.site.posts


@pytest.mark.parametrize("order", ["oldest first", "newest first", "arrival"])
@pytest.mark.parametrize("is_start_inclusive", [True, False])
async def test_pagination_finds_every_set_for_each_hub_behaviour(
    harness, order, is_start_inclusive
):
    harness.hub.order = order
    harness.hub.is_start_inclusive = is_start_inclusive
    for number in range(3300):  # with 1,200 in one second
        harness.hub.deploy_set(
            harness.generate_positions(1),
            harness.get_time_ago(DAY),
            harness.get_time_ago(DAY) + min(number, 900) + max(0, number - 2100) // 3,
        )
    result = await harness.run_sync(dry_run=True)
    assert result["destinations"][0]["deployed"] == 3300


async def test_idle_run_reads_no_history(harness):
    harness.hub.retrieve_set(
        harness.hub.deploy_set(harness.generate_positions(1), harness.get_time_ago(DAY)),
        harness.get_time_ago(HOUR),
        harness.get_time_ago(HOUR),
    )
    await harness.create_synced_set()
    harness.advance_clock(3 * MINUTE)
    harness.hub.requests.clear()
    harness.site.requests.clear()
    await harness.run_sync()
    search_filters = {
        search.get("status") or search["start_datetime_utc"]
        for search in harness.get_hub_searches()
    }
    assert search_filters == {"deployed", format_timestamp(harness.get_time_ago(18 * MINUTE + 1))}
    assert len(harness.hub.requests) == 2
    assert len(harness.site.requests) == 2


async def test_daily_sync_repairs_from_history_using_frequent_sync_settings(harness):
    harness.sandbox.configs["rmwhub"]["pull_observations_24_hour_sync"] = {
        "api_key": "a forgotten key"
    }
    older = await harness.create_synced_set(age_seconds=9 * DAY)
    newer = harness.hub.deploy_set(
        harness.generate_positions(1),
        harness.get_time_ago(5 * DAY),
        trap_ids=[older["traps"][0]["trap_id"]],
    )
    harness.hub.retrieve_set(newer, harness.get_time_ago(4 * DAY), harness.get_time_ago(4 * DAY))
    await harness.run_daily_sync()
    assert not harness.site.list_live_sets()
    assert await harness.is_converged()


async def test_observations_are_sent_once_per_trap_regardless_of_site_failures(harness):
    harness.get_config()["send_observations"] = True
    failing_site = harness.sandbox.add_site("Pilot")
    portal = harness.sandbox.portal
    harness.deploy_trawls(60)
    failing_site.inject_fault()
    portal.inject_fault("observations")
    await harness.run_failing_sync()
    failing_site.clear_faults()
    portal.clear_faults()
    await harness.run_sync()
    await harness.run_sync()
    assert [len(batch) for batch in portal.observations] == [100, 20]
    assert len(failing_site.list_live_sets()) == 60


async def test_two_sets_cannot_each_lose_a_trap_to_the_other(harness):
    first = harness.hub.deploy_set(harness.generate_positions(2), harness.get_time_ago(HOUR))
    first["traps"][1]["deploy_datetime_utc"] = format_timestamp(harness.get_time_ago(HOUR - 90))
    harness.hub.deploy_set(
        harness.generate_positions(2),
        harness.get_time_ago(HOUR - 60),
        trap_ids=[trap["trap_id"] for trap in first["traps"]],
    )
    await harness.run_sync()
    assert harness.get_live_positions() == [get_trap_positions(first)]


async def test_future_dated_set_does_not_block_successor_set(harness):
    future_dated = harness.hub.deploy_set(
        harness.generate_positions(1),
        harness.get_time_ago(-300 * DAY),
        harness.get_time_ago(4 * DAY),
    )
    await harness.run_sync()
    successor = harness.hub.deploy_set(
        harness.generate_positions(1),
        harness.get_time_ago(MINUTE),
        trap_ids=[future_dated["traps"][0]["trap_id"]],
    )
    await harness.run_sync()
    assert harness.get_live_positions() == [get_trap_positions(successor)]
    assert await harness.is_converged()


async def test_daily_sync_restores_set_superseded_by_mistyped_trap_id(harness):
    superseded = await harness.create_synced_set()
    mistyped = harness.hub.deploy_set(
        harness.generate_positions(1),
        harness.get_time_ago(HOUR),
        trap_ids=[superseded["traps"][0]["trap_id"]],
    )
    await harness.run_sync()
    mistyped["traps"][0]["trap_id"] = generate_id()
    await harness.run_daily_sync()
    assert harness.get_live_positions() == sorted(map(get_trap_positions, (superseded, mistyped)))
    assert await harness.is_converged()


async def test_superseded_set_is_restored_when_its_record_is_corrected(harness):
    superseded = await harness.create_synced_set()
    successor = harness.hub.deploy_set(
        harness.generate_positions(1),
        harness.get_time_ago(HOUR),
        trap_ids=[superseded["traps"][0]["trap_id"]],
    )
    await harness.run_sync()
    assert harness.get_live_positions() == [get_trap_positions(successor)]
    superseded["traps"][0]["trap_id"] = generate_id()
    harness.hub.publish_set(superseded)
    await harness.run_sync()
    assert harness.get_live_positions() == sorted(map(get_trap_positions, (superseded, successor)))
    assert await harness.is_converged()


async def test_possible_hub_page_limit_is_reported(harness):
    harness.hub.order = "newest first"
    for number in range(1000):
        harness.hub.deploy_set(
            harness.generate_positions(1),
            harness.get_time_ago(DAY),
            harness.get_time_ago(DAY + number),
        )
    result = await harness.run_sync(dry_run=True)
    assert "caps" in result["warnings"][0]["reason"]


@pytest.mark.parametrize("is_start_inclusive", [True, False])
async def test_long_time_range_is_split_and_concurrent_update_is_found(harness, is_start_inclusive):
    harness.hub.is_start_inclusive = is_start_inclusive
    harness.hub.latency_factor = 0.05
    harness.hub.timeout_row_threshold = 1000
    records = [
        harness.hub.deploy_set(
            harness.generate_positions(1),
            harness.get_time_ago(DAY),
            harness.get_time_ago(HOUR + 7 * number),
        )
        for number in range(12000)
    ]

    def republish_records(request):
        if len(harness.get_hub_searches()) == 8:
            for record in records[5000:7000:100]:
                harness.hub.publish_set(record)
        return False

    harness.hub.inject_fault(republish_records)
    result = await harness.run_sync(dry_run=True)
    assert result["destinations"][0]["deployed"] == 12000
    bounds = [
        search["start_datetime_utc"] for search in harness.get_hub_searches() if "status" in search
    ]
    assert bounds != sorted(bounds)
    assert len(bounds) < 18


async def test_burst_of_recent_updates_is_read_once(harness):
    for number in range(12000):
        harness.hub.deploy_set(
            harness.generate_positions(1),
            harness.get_time_ago(DAY),
            harness.get_time_ago(300 + number // 50),
        )
    result = await harness.run_sync(dry_run=True)
    assert result["destinations"][0]["deployed"] == 12000
    assert len([search for search in harness.get_hub_searches() if "status" in search]) < 16
