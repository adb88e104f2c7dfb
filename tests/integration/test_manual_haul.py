"""A manual haul requires a complete search that finds no record, and changes no other set."""

import json

import pytest

from app.sandbox.fake_server import format_timestamp
from tests.conftest import parametrize_sources
from tests.support.harness import DAY, HOUR, MINUTE


def insert_orphaned_set(harness):
    return harness.site.store.insert_set(
        harness.manufacturer, [harness.build_device()], harness.get_time_ago(3 * DAY)
    )


@parametrize_sources
async def test_manual_haul_applies_no_other_planned_change(harness):
    hauled, moved = harness.create_synced_trawls(2)
    orphaned_set = insert_orphaned_set(harness)
    insert_orphaned_set(harness)
    harness.fleet.haul_trawl(hauled, harness.get_time_ago(HOUR))
    harness.fleet.move_trawl(moved)
    harness.deploy_trawls()
    harness.site.store.insert_set("SMELTS", [harness.build_device()], harness.get_time_ago(HOUR))
    result = await harness.haul_manually(orphaned_set.id)
    assert result["error"] is None
    assert [post["set_id"] for post in harness.site.posts] == [orphaned_set.id]
    assert not orphaned_set.is_live
    assert not harness.hub.uploads


@parametrize_sources
async def test_manual_haul_skips_set_that_source_reports_deployed(harness):
    (trawl,) = harness.create_synced_trawls(1)
    harness.fleet.move_trawl(trawl)
    await harness.haul_manually(harness.find_trawl_set(trawl).id)
    assert not harness.site.posts


@parametrize_sources
async def test_manual_haul_writes_nothing_when_source_is_unreadable(harness):
    orphaned_set = insert_orphaned_set(harness)
    harness.source.inject_fault()
    result = await harness.haul_manually(orphaned_set.id)
    assert result["error"]
    assert orphaned_set.is_live


async def test_orphaned_set_stays_when_history_lookup_fails(harness):
    orphaned_set = insert_orphaned_set(harness)
    last_month = format_timestamp(harness.get_time_ago(30 * DAY))

    def is_history_lookup(request):
        search = json.loads(request.content)
        return (
            "search_hub" in request.url.path
            and "status" not in search
            and last_month > search["start_datetime_utc"]
        )

    harness.hub.inject_fault(is_history_lookup)
    result = await harness.haul_manually(orphaned_set.id)
    assert result["error"]
    assert orphaned_set.is_live
    harness.hub.clear_faults()
    result = await harness.haul_manually(orphaned_set.id)
    assert result["error"] is None
    assert not orphaned_set.is_live


async def test_orphaned_set_stays_when_history_lookup_is_incomplete(harness):
    orphaned_set = insert_orphaned_set(harness)
    for _ in range(16001):
        harness.hub.publish_set(
            {"set_id": "x", "traps": [{"status": "retrieved"}]}, harness.get_time_ago(DAY)
        )
    result = await harness.haul_manually(orphaned_set.id)
    assert "no set was hauled" in result["error"]
    assert orphaned_set.is_live


@pytest.mark.parametrize("is_down", [True, False])
async def test_upload_is_hauled_on_hub_only_if_absent_from_every_site(harness, is_down):
    second_site = harness.sandbox.add_site("Pilot")
    site_set = second_site.store.insert_set(
        "SMELTS", [harness.build_device()], harness.get_time_ago(DAY)
    )
    await harness.run_sync()
    harness.advance_clock(3 * MINUTE)
    second_site.store.delete_set(site_set)
    if is_down:
        second_site.inject_fault()
    await harness.haul_manually(site_set.id)
    expected_status = "deployed" if is_down else "retrieved"
    assert harness.hub.own_sets[site_set.id]["traps"][0]["status"] == expected_status
