"""The `upload_exclude` and `upload` settings, and one deployment under several IDs."""

import pytest

from app.domain.reasons import Reason
from app.reconcile.request import ActionRole
from app.sandbox.fake_server import format_timestamp
from tests.support.harness import DAY, HOUR, MINUTE, USER_ID, get_trap_positions
from tests.support.uploads import get_live_upload_ids, insert_set


async def run_audit(harness):
    return await harness.execute_run(role=ActionRole.AUDIT, scheduled=False)


@pytest.mark.parametrize("entry", ["ashored", "unit-7"])
async def test_excluded_set_is_withdrawn_once_at_the_hub_position(harness, entry):
    subject = insert_set(harness, None, "Ashored", [harness.build_device("UNIT-7")])
    other = insert_set(harness)
    await harness.run_sync()
    uploaded_positions = subject.positions
    harness.site.store.edit_link(subject, (43.0, -69.0))
    harness.get_config()["upload_exclude"] = [entry]

    await harness.run_sync()
    await harness.run_daily_sync()
    await harness.delete_state()
    await harness.run_sync()

    record = harness.hub.own_sets[subject.id]
    assert get_live_upload_ids(harness.hub) == {other.id}
    assert get_trap_positions(record) == uploaded_positions
    assert record["traps"][0]["retrieved_datetime_utc"] == format_timestamp(harness.get_time_ago(0))
    assert len(harness.hub.uploads) == 3
    assert subject.is_live


async def test_excluded_user_has_neither_live_sets_nor_hauls_uploaded(harness):
    harness.get_config()["upload_exclude"] = [USER_ID]
    unit, _ = await harness.create_synced_unit()
    await harness.run_sync()
    harness.tracker.retrieve_unit(unit, harness.get_time_ago(HOUR))

    await harness.run_sync("edgetech")
    await harness.run_daily_sync()

    assert not harness.hub.uploads


async def test_mass_withdrawal_is_blocked_until_released(harness):
    for _ in range(11):
        insert_set(harness)
    await harness.run_sync()
    harness.get_config()["upload_exclude"] = ["EdgeTech"]

    assert "Blocked 11 unverified hauls on RMW Hub" in await harness.run_failing_sync()
    assert len(get_live_upload_ids(harness.hub)) == 11

    await harness.run_sync(scheduled=False, overrides={"brake_sets": 11})

    assert get_live_upload_ids(harness.hub) == set()


async def test_excluded_set_whose_upload_got_no_response_is_withdrawn(harness):
    subject = insert_set(harness)
    harness.hub.drop_next_response("upload", times=4)
    await harness.run_failing_sync()
    harness.get_config()["upload_exclude"] = ["EdgeTech"]

    await harness.run_sync()

    assert harness.hub.own_sets[subject.id]["traps"][0]["status"] == "retrieved"


async def test_excluded_set_that_never_reached_the_hub_is_not_sent(harness):
    insert_set(harness)
    harness.hub.inject_fault("upload")
    await harness.run_failing_sync()
    harness.hub.clear_faults()
    harness.get_config()["upload_exclude"] = ["EdgeTech"]

    await harness.run_sync()

    assert harness.hub.own_sets == {}


async def test_audit_and_haul_see_live_uploads_while_upload_is_false(harness):
    hauled = insert_set(harness, age_seconds=DAY)
    live = insert_set(harness)
    await harness.run_sync()
    harness.get_config()["upload"] = False
    harness.site.store.haul_set(hauled, harness.get_time_ago(MINUTE))
    insert_set(harness)
    await harness.run_sync()

    upload = (await run_audit(harness)).upload

    assert {skip.gear.id: skip.reason for skip in upload.skips} == {
        hauled.id: Reason.HAUL_NOT_UPLOADED,
        live.id: Reason.UPLOAD_DISABLED,
    }
    assert [skip.gear.id for skip in upload.orphaned_sets] == [hauled.id]
    assert upload.planned_changes == []

    await harness.haul_manually(hauled.id)
    assert get_live_upload_ids(harness.hub) == {live.id}

    await harness.haul_manually(live.id)
    assert get_live_upload_ids(harness.hub) == set()


def insert_deployment(harness, site):
    """Each call gives the same deployment new set and device IDs."""
    device = harness.build_device("AA01_hash_A")
    return insert_set(harness, site, devices=[device], age_seconds=DAY)


async def test_deployment_on_two_sites_is_uploaded_under_the_first_sites_id(harness):
    second_site = harness.sandbox.add_site("Pilot")
    insert_deployment(harness, second_site)
    first = insert_deployment(harness, harness.site)

    await harness.run_sync()
    await harness.delete_state()
    await harness.run_sync()
    await harness.run_daily_sync()

    assert [record["set_id"] for record in harness.hub.uploads] == [first.id]


async def test_sets_that_one_site_lists_as_live_are_both_uploaded(harness):
    first = insert_deployment(harness, harness.site)
    await harness.run_sync()
    second = insert_deployment(harness, harness.site)

    await harness.run_sync()

    assert get_live_upload_ids(harness.hub) == {first.id, second.id}


async def test_recreated_set_is_uploaded_only_after_its_orphan_is_hauled(harness):
    orphan = insert_deployment(harness, harness.site)
    await harness.run_sync()
    harness.site.store.delete_set(orphan)
    recreated = insert_deployment(harness, harness.site)

    await harness.run_sync()
    assert get_live_upload_ids(harness.hub) == {orphan.id}

    await harness.haul_manually(orphan.id)
    await harness.run_sync()
    assert get_live_upload_ids(harness.hub) == {recreated.id}
