"""The sites to RMW Hub, and the relay."""

import asyncio
import json

import pytest

from app.reconcile.request import ActionRole
from app.reconcile.results import WriteOutcome
from app.sandbox.fake_server import build_json_response, format_timestamp
from tests.support.harness import (
    DAY,
    HOUR,
    MINUTE,
    generate_id,
    get_issue_names,
    get_trap_positions,
    wait_until,
)
from tests.support.uploads import insert_set


def get_hub_status(harness, subject):
    return {trap["status"] for trap in harness.hub.own_sets[subject.id]["traps"]}


async def test_only_other_manufacturer_sets_in_sync_window_are_uploaded_once(harness):
    foreign_set = insert_set(harness)
    _ = insert_set(harness, manufacturer="rmwhub")
    insert_set(harness, age_seconds=100 * DAY)
    harness.get_config()["share_with"] = "NOAA, Maine_DMR"
    assert (await harness.run_sync())["upload"]["held_back"] == 1
    assert list(harness.hub.own_sets) == [foreign_set.id]
    assert harness.hub.own_sets[foreign_set.id]["share_with"] == ["NOAA", "Maine_DMR"]
    assert await harness.is_converged()
    await harness.run_daily_sync()
    await harness.delete_state()
    await harness.run_sync()
    assert harness.hub.write_count == 1


async def test_changed_share_with_is_applied_to_live_sets(harness):
    subject = insert_set(harness)
    await harness.run_sync()
    harness.get_config()["share_with"] = ["NOAA"]
    await harness.run_sync()
    assert harness.hub.own_sets[subject.id]["share_with"] == ["NOAA"]
    assert await harness.is_converged()


async def test_move_missed_by_updated_since_is_sent_with_upload_time(harness):
    subject = insert_set(harness, age_seconds=3 * DAY)
    await harness.run_sync()
    next(iter(subject.links.values())).position = (43.0, -69.0)
    await harness.run_sync()
    assert get_trap_positions(harness.hub.uploads[-1]) == [(43.0, -69.0)]
    assert harness.hub.uploads[-1]["when_updated_utc"] == format_timestamp(harness.get_time_ago(0))


async def test_unlisted_haul_is_fetched_and_keeps_positions(harness):
    subject = insert_set(
        harness, devices=[harness.build_device(), harness.build_device()], age_seconds=3 * DAY
    )
    await harness.run_sync()
    before = subject.positions
    harness.site.store.haul_set(subject, hauled := harness.get_time_ago(DAY))
    subject.saved_at = hauled
    for link in subject.links.values():
        link.position = None
    await harness.run_sync()
    sent = harness.hub.own_sets[subject.id]
    assert get_trap_positions(sent) == before
    assert {trap["retrieved_datetime_utc"] for trap in sent["traps"]} == {format_timestamp(hauled)}


async def test_device_reuse_does_not_change_earlier_haul_time(harness):
    first = insert_set(
        harness,
        devices=[device := harness.build_device()],
        age_seconds=3 * DAY,
        hauled=harness.get_time_ago(DAY),
    )
    insert_set(harness, devices=[device], age_seconds=HOUR)
    await harness.run_sync()
    assert harness.hub.own_sets[first.id]["traps"][0]["retrieved_datetime_utc"] == format_timestamp(
        harness.get_time_ago(DAY)
    )


async def test_set_deleted_from_site_is_reported_and_stays_on_hub(harness):
    subject = insert_set(harness)
    await harness.run_sync()
    harness.site.store.delete_set(subject)
    assert get_issue_names((await harness.run_sync())["warnings"]) == [subject.id]
    assert get_hub_status(harness, subject) == {"deployed"}
    assert (await harness.haul_manually(subject.id))["error"] is None
    assert get_hub_status(harness, subject) == {"retrieved"}


@pytest.mark.parametrize(
    ("manufacturer", "mfr_id", "serial"),
    [
        ("EdgeTech", "88_99_hash_B", "88_99"),
        ("Ashored", "3F2B8C1E-9D4A-4C7B-8E5F-6A1B2C3D4E5F", "3f2b8c1e9d4a4c7b8e5f6a1b2c3d4e5f"),
        ("SMELTS", "X_" * 30, "X_" * 16),
    ],
)
async def test_serial_numbers(harness, manufacturer, mfr_id, serial):
    harness.site.store.insert_set(manufacturer, [harness.build_device(mfr_id)], None)
    await harness.run_sync()
    assert harness.hub.uploads[0]["traps"][0]["serial_number"] == serial


async def test_live_sets_upload_before_hauled_sets_in_batches_of_five(harness):
    harness.hub.wraps_result = False
    history = [
        insert_set(harness, age_seconds=9 * DAY, hauled=harness.get_time_ago(8 * DAY))
        for _ in range(30)
    ]
    live = [insert_set(harness) for _ in range(30)]
    await harness.run_sync()
    order = [record["set_id"] for record in harness.hub.uploads]
    assert set(order[:30]) == {site_set.id for site_set in live}
    assert set(order[30:]) == {site_set.id for site_set in history}


@pytest.mark.parametrize("fault", ["failed_sets", "422", "short count"])
async def test_rejected_set_is_reported_and_retried_without_blocking_others(harness, fault):
    rejected = insert_set(harness, hauled=harness.get_time_ago(MINUTE))
    others = [insert_set(harness) for _ in range(4)]
    if fault == "failed_sets":
        harness.hub.rejected_set_ids.add(rejected.id)
    else:
        response = (
            422
            if fault == "422"
            else lambda _: build_json_response(
                200, {"result": {"trap_count": 0, "failed_sets": []}}
            )
        )
        harness.hub.inject_fault(lambda request: rejected.id.encode() in request.content, response)
    assert get_issue_names((await harness.run_sync())["set_aside"]) == [rejected.id]
    assert set(harness.hub.own_sets) == {site_set.id for site_set in others}
    harness.advance_clock(DAY)
    await harness.run_sync()
    harness.hub.rejected_set_ids.clear()
    harness.hub.clear_faults()
    await harness.run_sync()
    assert get_hub_status(harness, rejected) == {"retrieved"}
    assert await harness.is_converged()


async def test_rejected_key_stops_upload_and_download_continues(harness):
    for _ in range(100):
        insert_set(harness)
    harness.deploy_trawls()
    harness.hub.inject_fault("upload", 401)
    assert "api_key" in await harness.run_failing_sync()
    assert len(harness.site.list_live_sets("RMWHub")) == 1
    assert sum("upload" in request.url.path for request in harness.hub.requests) <= 4


@pytest.mark.parametrize(
    ("upload_from", "expected"),
    [([], ["Buoy Prod", "Pilot"]), ([" buoy  STAGING"], ["Buoy Staging"])],
)
async def test_upload_site_selection(harness, upload_from, expected):
    harness.sandbox.add_site("Buoy Staging")
    harness.sandbox.add_site("Pilot")
    site_names_by_id = {insert_set(harness, site).id: site.name for site in harness.sites}
    harness.get_config()["upload_from"] = upload_from
    await harness.run_sync()
    assert sorted(site_names_by_id[set_id] for set_id in harness.hub.own_sets) == expected


async def test_unknown_name_in_upload_from_is_an_error(harness):
    insert_set(harness)
    harness.get_config()["upload_from"] = ["Buoy Prd"]
    assert "Buoy Prd" in await harness.run_failing_sync()
    assert not harness.hub.uploads


async def test_first_site_has_precedence_during_outage_or_after_old_haul(harness):
    second = harness.sandbox.add_site("Pilot")
    device = harness.build_device()
    first = insert_set(harness, devices=[device], age_seconds=3 * DAY)
    insert_set(
        harness,
        second,
        devices=[(*device[:2], (43.0, -69.0))],
        age_seconds=3 * DAY,
        set_id=first.id,
    )
    await harness.run_sync()
    harness.site.inject_fault()
    await harness.run_failing_sync()
    assert get_trap_positions(harness.hub.own_sets[first.id]) == first.positions
    harness.site.clear_faults()
    harness.site.store.haul_set(first, harness.get_time_ago(HOUR))
    for _ in range(3):
        await harness.run_sync()
        harness.advance_clock(HOUR)
        assert get_hub_status(harness, first) == {"retrieved"}


@pytest.mark.parametrize("has_search_own", [True, False])
async def test_our_own_uploads_are_never_downloaded(harness, has_search_own):
    harness.hub.echoes_uploads = True
    insert_set(harness)
    await harness.run_sync()
    other = harness.sandbox.add_site("Buoy Staging")
    await harness.delete_state()
    if not has_search_own:
        harness.hub.inject_fault("search_own")
    await harness.execute_run()
    assert not other.posts


@pytest.mark.parametrize("role", [ActionRole.SYNC, ActionRole.DAILY])
async def test_upload_found_in_history_in_same_run_is_not_downloaded(harness, role):
    def is_history(request):
        search = json.loads(request.content)
        return (
            "search_hub" in request.url.path
            and "status" not in search
            and search["start_datetime_utc"] < yesterday
        )

    harness.hub.echoes_uploads = True
    yesterday = format_timestamp(harness.get_time_ago(DAY))
    other = harness.sandbox.add_site("Buoy Staging")
    await harness.run_sync()
    # An orphaned set, which causes a history lookup.
    insert_set(harness, other, manufacturer="RMWHub", age_seconds=3 * DAY)
    ours = insert_set(harness)
    harness.hub.hang_requests(is_history)
    harness.site.hang_requests()
    async with harness.run_in_background(role=role):
        await wait_until(lambda: harness.hub.stalled_count)
        harness.site.release_requests()
        await wait_until(lambda: ours.id in harness.hub.own_sets)
    assert not other.posts


async def test_upload_is_recorded_before_it_is_sent(harness):
    harness.hub.echoes_uploads = True
    other = harness.sandbox.add_site("Buoy Staging")
    await harness.run_sync()
    insert_set(harness)
    # The hub has the set, and the run does not know it.
    harness.hub.inject_fault("upload", 503, times=1, after_handling=True)
    harness.hub.hang_requests(
        lambda request: "upload" in request.url.path and bool(harness.hub.own_sets)
    )
    async with harness.start_replica() as replica, harness.run_in_background():
        await wait_until(lambda: harness.hub.stalled_count)
        await replica.run_sync(scheduled=False, overrides={"upload": False})
    assert not other.posts


async def test_changed_hub_url_triggers_full_upload(harness):
    subject = insert_set(harness)
    await harness.run_sync()
    harness.hub.__init__(harness.clock.now, "another key")
    harness.get_config()["api_key"] = "another key"
    await harness.run_sync()
    assert list(harness.hub.own_sets) == [subject.id]


async def test_set_is_uploaded_in_same_run_that_syncs_it(harness):
    await harness.run_sync("rmwhub")
    unit, subject = await harness.create_synced_unit()
    assert get_trap_positions(harness.hub.own_sets[subject.id]) == subject.positions
    harness.tracker.retrieve_unit(unit, harness.get_time_ago(HOUR))
    await harness.run_sync("edgetech")
    assert harness.hub.own_sets[subject.id]["traps"][0][
        "retrieved_datetime_utc"
    ] == format_timestamp(harness.get_time_ago(HOUR))
    assert harness.get_events("Complete")[-1]["integration_id"] == "rmwhub"
    assert await harness.is_converged("rmwhub")


@pytest.mark.parametrize(
    "setting", [{"run_on_schedule": False}, {"upload": False}, {"dry_run": True}]
)
async def test_idle_hub_connection_relays_nothing(harness, setting):
    await harness.run_sync("rmwhub")
    harness.get_config("rmwhub").update(setting)
    await harness.create_synced_unit()
    assert not harness.hub.uploads


async def test_failed_relay_is_the_hub_connections_error_and_not_edgetechs(harness):
    await harness.run_sync("rmwhub")
    harness.hub.inject_fault()
    await harness.create_synced_unit()
    assert [event["integration_id"] for event in harness.get_events("Failed")] == ["rmwhub"]


async def test_the_relay_waits_for_the_hub_connections_lease(harness):
    await harness.run_sync("rmwhub")
    foreign_set = insert_set(harness, manufacturer="SMELTS")
    harness.hub.hang_requests(lambda request: foreign_set.id.encode() in request.content)
    async with harness.run_in_background("rmwhub"):
        await wait_until(lambda: harness.hub.stalled_count)
        edgetech_run = asyncio.create_task(harness.create_synced_unit())
        await wait_until(lambda: harness.site.list_live_sets("EdgeTech"))
        await asyncio.wait([edgetech_run], timeout=0.3)
        assert not edgetech_run.done()
        assert not harness.hub.uploads
    _, subject = await edgetech_run
    assert [record["set_id"] for record in harness.hub.uploads] == [foreign_set.id, subject.id]


async def test_lost_upload_response_leaves_no_incorrect_position(harness):
    subject = insert_set(harness, devices=[(generate_id(), "unit", (43.0, -69.0))])
    await harness.run_sync()
    (link,) = subject.links.values()
    link.position = (43.5, -69.5)
    harness.hub.drop_next_response("upload", times=4)
    await harness.run_failing_sync()
    link.position = (43.0, -69.0)
    await harness.run_sync()
    assert get_trap_positions(harness.hub.own_sets[subject.id]) == [(43.0, -69.0)]
    assert json.loads(harness.hub.requests[-1].content)["sets"][0]["set_id"] == subject.id


@pytest.mark.parametrize(
    ("status", "outcome"),
    [(422, WriteOutcome.SKIPPED), (401, WriteOutcome.REJECTED), (500, WriteOutcome.UNCONFIRMED)],
)
async def test_failed_upload_has_its_outcome(harness, status, outcome):
    insert_set(harness)
    harness.hub.inject_fault("upload", status)

    result = await harness.execute_run()

    assert [write.outcome for write in result.upload.writes] == [outcome]
    assert not result.upload.has_source_failed


async def test_site_outage_is_not_a_failure_of_the_hub(harness):
    harness.site.inject_fault()

    result = await harness.execute_run()

    assert result.upload.has_source_failed


async def test_set_causing_hub_error_blocks_its_batch_only_once(harness):
    invalid_set, *others = [insert_set(harness) for _ in range(5)]
    harness.hub.inject_fault(lambda request: invalid_set.id.encode() in request.content)
    await harness.run_failing_sync()
    await harness.run_failing_sync()
    assert set(harness.hub.own_sets) == {site_set.id for site_set in others}


async def test_failure_without_set_id_is_not_treated_as_success(harness):
    subject = insert_set(harness)
    harness.hub.inject_fault(
        "upload", lambda _: build_json_response(200, {"trap_count": 1, "failed_sets": [0]}), times=1
    )
    assert get_issue_names((await harness.run_sync())["set_aside"]) == [subject.id]
    await harness.run_sync()
    assert subject.id in harness.hub.own_sets


async def test_second_site_uploads_own_sets_but_not_stale_copies_during_first_site_outage(harness):
    second = harness.sandbox.add_site("Pilot")
    device = harness.build_device()
    shared = insert_set(harness, devices=[device], hauled=harness.get_time_ago(MINUTE))
    own = insert_set(harness, second)
    insert_set(harness, second, devices=[device], set_id=shared.id)
    await harness.run_sync()
    harness.site.inject_fault()
    next(iter(own.links.values())).position = (43.0, -69.0)
    await harness.execute_run(role=ActionRole.DAILY)
    assert get_hub_status(harness, shared) == {"retrieved"}
    assert get_trap_positions(harness.hub.own_sets[own.id]) == [(43.0, -69.0)]


async def test_stale_duplicate_does_not_redeploy_hauled_set(harness):
    second = harness.sandbox.add_site("Pilot")
    first, _ = (
        insert_set(harness, site, devices=[harness.build_device("AA01_hash_A", (43.0, -69.0))])
        for site in (harness.site, second)
    )
    await harness.run_sync()
    harness.site.store.haul_set(first, harness.get_time_ago(MINUTE))
    await harness.run_sync()
    assert list(harness.hub.own_sets) == [first.id]
    assert get_hub_status(harness, first) == {"retrieved"}
