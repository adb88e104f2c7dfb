"""How a run handles writes that a site rejects."""

import json

import pytest

from app.sandbox.fake_server import build_json_response
from tests.conftest import parametrize_sources, use_edgetech_source
from tests.support.harness import (
    DAY,
    HOUR,
    MINUTE,
    build_mfr_id,
    generate_id,
    get_device_statuses,
    get_link_start_times,
    get_trap_positions,
)


def get_write_attempts(harness, set_id):
    """Return the device statuses of each POST for `set_id`, including rejected ones."""
    posts = [
        json.loads(request.content) for request in harness.site.requests if request.method == "POST"
    ]
    return [get_device_statuses(post) for post in posts if post["set_id"] == set_id]


@parametrize_sources
async def test_set_without_link_start_time_is_repaired_and_hauled(harness):
    (trawl,) = harness.deploy_trawls()
    site_set = harness.insert_trawl(trawl, deployed=None)
    harness.fleet.haul_trawl(trawl, harness.get_time_ago(HOUR))
    await harness.run_sync()
    assert site_set.hauled_at == harness.get_time_ago(HOUR)
    assert await harness.is_converged()
    assert get_write_attempts(harness, site_set.id) == [
        ["hauled"] * 2,
        ["deployed"] * 2,
        ["hauled"] * 2,
    ]


@parametrize_sources
async def test_externally_hauled_set_is_not_modified(harness):
    (trawl,) = harness.create_synced_trawls(1)
    site_set = harness.find_trawl_set(trawl)
    harness.fleet.haul_trawl(trawl, harness.get_time_ago(HOUR))

    def haul_concurrently(request):
        harness.site.store.haul_set(site_set, harness.get_time_ago(MINUTE))
        return harness.site.handle(request, "api/v1.0/gear/")

    harness.site.inject_fault("POST", haul_concurrently, times=1)
    await harness.run_sync()
    assert site_set.hauled_at == harness.get_time_ago(MINUTE)
    assert len(get_write_attempts(harness, site_set.id)) == 1


async def test_already_hauled_response_is_failure_while_set_stays_live(harness):
    (trawl,) = harness.create_synced_trawls(1)
    harness.fleet.haul_trawl(trawl, harness.get_time_ago(HOUR))
    rejection = {"devices": {"0": ["Device SN1 is already hauled"]}, "status": {"code": 400}}
    harness.site.inject_fault(
        lambda request: b'"hauled"' in request.content,
        lambda _: build_json_response(400, rejection),
    )
    result = await harness.get_run_response()
    assert result["destinations"][0]["hauled"] == 0
    assert trawl.record["set_id"] in result["error"]


async def test_deactivated_set_is_hauled_to_release_its_trap(harness):
    reused_device = harness.build_device()
    other = harness.build_device()
    deactivated_set = harness.site.store.insert_set(
        "rmwhub", [reused_device, other], harness.get_time_ago(HOUR)
    )
    deactivated_set.display_id = "Trawl 7"
    harness.site.store.deactivate_set(deactivated_set)
    record = harness.hub.deploy_set(
        harness.generate_positions(2), harness.get_time_ago(2 * HOUR), trap_ids=[reused_device[0]]
    )
    await harness.run_sync()
    assert harness.get_live_positions() == [get_trap_positions(record)]
    assert not deactivated_set.open_links
    assert deactivated_set.display_id == "Trawl 7"
    (haul,) = [post for post in harness.site.posts if post["set_id"] == deactivated_set.id]
    assert [(device["device_id"], device["device_status"]) for device in haul["devices"]] == [
        (reused_device[0], "hauled")
    ]
    assert await harness.is_converged()


@use_edgetech_source
async def test_unit_of_deactivated_set_is_redeployed(harness):
    (trawl,) = harness.create_synced_trawls(1)
    harness.site.store.deactivate_set(harness.find_trawl_set(trawl))
    await harness.run_sync()
    assert harness.get_live_positions() == harness.get_deployed_positions()
    assert await harness.is_converged()


async def test_other_manufacturer_deactivated_set_is_never_written(harness):
    harness.get_config()["upload"] = False
    reused_device = harness.build_device()
    deactivated_set = harness.site.store.insert_set(
        "SMELTS", [reused_device], harness.get_time_ago(HOUR)
    )
    harness.site.store.deactivate_set(deactivated_set)
    record = harness.hub.deploy_set(
        harness.generate_positions(2), harness.get_time_ago(2 * HOUR), trap_ids=[reused_device[0]]
    )
    result = await harness.get_run_response()
    assert record["set_id"] in f"{result['error']} {result['set_aside']}"
    assert not get_write_attempts(harness, deactivated_set.id)


@parametrize_sources
async def test_conflicting_first_writes_of_manufacturer_are_retried(harness):
    harness.site.store.providers.clear()
    harness.site.latency_factor = 0.5
    harness.deploy_trawls(8)
    await harness.run_sync()
    assert harness.get_live_positions() == harness.get_deployed_positions()
    assert harness.site.write_count > 8
    assert [get_link_start_times(site_set) for site_set in harness.site.list_live_sets()] == [
        {harness.get_time_ago(3 * HOUR)}
    ] * 8


@parametrize_sources
async def test_legacy_server_move_timestamps_increment_by_one_second(harness):
    harness.site.store.rejects_duplicate_events = True
    (trawl,) = harness.deploy_trawls()
    await harness.run_sync()
    for move_count in (1, 2, 3):
        harness.fleet.move_trawl(trawl)
        await harness.run_sync()
        assert harness.get_live_positions() == harness.get_deployed_positions()
        assert get_link_start_times(*harness.site.list_live_sets()) == {trawl.deployed + move_count}
    assert await harness.is_converged()
    assert len(harness.site.store.sets) == 1


async def test_legacy_server_timestamp_accounts_for_other_sets_of_device(harness):
    harness.site.store.rejects_duplicate_events = True
    earlier = await harness.create_synced_set(1)
    earlier["traps"][0]["latitude"] += 0.001
    await harness.run_sync()  # the trap now has events at its deploy time and a second after it
    harness.hub.retrieve_set(earlier, harness.get_time_ago(HOUR))
    corrected = harness.hub.deploy_set(
        harness.generate_positions(1),
        harness.get_time_ago(5 * HOUR),
        trap_ids=[earlier["traps"][0]["trap_id"]],
    )
    await harness.run_sync()
    assert harness.get_live_positions() == [get_trap_positions(corrected)]
    assert get_link_start_times(harness.get_site_set(corrected)) == {
        harness.get_time_ago(5 * HOUR - 2)
    }


async def test_set_id_conflicting_with_legacy_record_is_skipped_after_three_attempts(harness):
    conflicting, other = harness.create_synced_trawls(2)
    harness.find_trawl_set(conflicting).is_legacy_subtype = True
    harness.fleet.move_trawl(conflicting)
    harness.fleet.move_trawl(other)
    (issue,) = (await harness.run_sync())["set_aside"]
    assert issue["name"] == conflicting.record["set_id"]
    assert "older record type" in issue["reason"]
    assert len(get_write_attempts(harness, issue["name"])) == 3
    assert harness.find_trawl_set(other).positions == sorted(other.positions)


async def test_removed_end_is_closed_after_move_and_omitted_from_haul(harness):
    record = await harness.create_synced_set(3)
    record["traps"].pop()
    record["traps"][0]["latitude"] += 0.001
    await harness.run_sync()
    harness.hub.retrieve_set(record, harness.get_time_ago(0))
    await harness.run_sync()
    assert get_write_attempts(harness, record["set_id"])[1:] == [
        ["deployed"] * 2,
        ["lost"],
        ["hauled"] * 2,
    ]


@use_edgetech_source
async def test_duplicate_source_from_observations_is_not_used_as_device(harness):
    unit = harness.tracker.deploy_unit(
        harness.create_unit(), harness.get_time_ago(HOUR), (43.0, -69.0)
    )
    harness.site.store.add_source(generate_id(), build_mfr_id(unit, "_A"), "gundi_edgetech_1234")
    old = harness.site.store.insert_set(
        "EdgeTech",
        [harness.build_device(build_mfr_id(unit, "_A"))],
        harness.get_time_ago(DAY),
        harness.get_time_ago(2 * HOUR),
    )
    await harness.run_sync()
    assert harness.find_unit_set(unit).links.keys() == old.links.keys()


@pytest.mark.parametrize("status", [400, 500, 503])
@pytest.mark.parametrize("history_lookup", ["none", "for another set", "for the next set"])
async def test_device_transfer_is_deferred_until_previous_set_releases_trap(
    harness, status, history_lookup
):
    previous_set, hauled_long_ago = (
        trawl.record for trawl in harness.create_synced_trawls(2, age_seconds=3 * DAY)
    )
    next_set = harness.hub.deploy_set(
        harness.generate_positions(1),
        harness.get_time_ago(HOUR),
        harness.get_time_ago(HOUR),
        trap_ids=[previous_set["traps"].pop()["trap_id"]],
    )
    harness.hub.publish_set(previous_set)
    if history_lookup == "for another set":
        harness.hub.retrieve_set(
            hauled_long_ago, harness.get_time_ago(DAY), harness.get_time_ago(DAY)
        )
    if history_lookup == "for the next set":
        harness.site.store.insert_set(
            "RMWHub",
            [harness.build_device()],
            harness.get_time_ago(9 * DAY),
            harness.get_time_ago(8 * DAY),
            next_set["set_id"],
        )
    harness.site.inject_fault(lambda request: b'"lost"' in request.content, status)
    await harness.run_failing_sync()
    assert len(harness.get_site_set(previous_set).open_links) == 2
    assert not get_write_attempts(harness, next_set["set_id"])
    assert harness.get_site_set(hauled_long_ago).is_live == (history_lookup != "for another set")
    harness.site.clear_faults()
    await harness.run_sync()
    assert harness.get_site_set(previous_set).positions == get_trap_positions(previous_set)
    assert harness.get_site_set(next_set).positions == get_trap_positions(next_set)
    assert harness.get_site_set(previous_set).is_live
    assert not harness.site.store.displaced_set_ids


async def test_failed_write_is_not_resent_after_history_lookup(harness):
    moved, hauled_long_ago = harness.create_synced_trawls(2, age_seconds=3 * DAY)
    harness.fleet.move_trawl(moved)
    harness.fleet.haul_trawl(hauled_long_ago, harness.get_time_ago(DAY))
    harness.site.inject_fault(lambda request: b'"deployed"' in request.content)
    await harness.run_failing_sync()
    assert len(get_write_attempts(harness, moved.record["set_id"])) == 1
    assert not harness.find_trawl_set(hauled_long_ago).is_live
