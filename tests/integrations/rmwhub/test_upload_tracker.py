"""An incremental upload plans what a full list would, whatever other runs have uploaded."""

from functools import partial

import pytest

from app.reconcile.request import ActionRole
from tests.support.harness import DAY, MINUTE, get_trap_positions, is_get_set_request, wait_until
from tests.support.uploads import get_live_upload_ids, insert_set, is_hauled_history_request

FLEET_SIZE = 200
NEW_POSITION = (43.0, -69.0)


@pytest.fixture
async def subject(harness):
    """One set of an uploaded fleet, which the next rescans do not reach."""
    harness.full_list_threshold = 4
    await harness.start()
    subjects = [insert_set(harness, None, "SMELTS", age_seconds=DAY) for _ in range(FLEET_SIZE)]
    await harness.run_sync()
    await harness.run_sync()
    return max(subjects, key=lambda subject: subject.id)


async def withdraw_haul_uploaded_by_replica(harness, subject):
    """The set returns with its old times, so `updated_since` does not list it."""
    async with harness.start_replica() as replica:
        harness.site.store.haul_set(subject, harness.get_time_ago(MINUTE))
        await replica.run_sync()
    harness.site.store.delete_set(subject)
    devices = [
        (key, harness.site.store.sources[key].mfr_id, link.position)
        for key, link in subject.links.items()
    ]
    insert_set(harness, None, "SMELTS", devices, age_seconds=DAY, set_id=subject.id)


async def test_haul_uploaded_by_another_replica_is_corrected(harness, subject):
    await withdraw_haul_uploaded_by_replica(harness, subject)

    await harness.run_sync()

    assert len(get_live_upload_ids(harness.hub)) == FLEET_SIZE


def is_full_list_request(request):
    """A rescan's pages are smaller."""
    query = request.url.params
    return "updated_since" not in query and int(query.get("page_size", 0)) >= 50


async def test_failed_relist_fails_the_run_after_its_uploads_and_is_retried(harness, subject):
    await withdraw_haul_uploaded_by_replica(harness, subject)
    new_subject = insert_set(harness, None, "SMELTS", age_seconds=MINUTE)
    harness.site.inject_fault(is_full_list_request, 500)

    assert "HTTP 500" in await harness.run_failing_sync()
    assert new_subject.id in get_live_upload_ids(harness.hub)

    harness.site.clear_faults()
    await harness.run_sync()

    assert subject.id in get_live_upload_ids(harness.hub)


async def test_forbidden_stale_row_does_not_undo_another_replicas_haul(harness, subject):
    harness.site.store.haul_set(subject, harness.get_time_ago(DAY // 2))
    async with harness.start_replica() as replica:
        await replica.run_daily_sync()
    upload_count = len(harness.hub.uploads)

    await harness.run_sync()

    assert subject.id not in get_live_upload_ids(harness.hub)
    assert len(harness.hub.uploads) == upload_count


async def test_forbidden_stale_row_does_not_undo_another_replicas_upload(harness, subject):
    harness.site.inject_fault(is_get_set_request, 403)
    harness.site.store.edit_link(subject, NEW_POSITION)
    async with harness.start_replica() as replica:
        await replica.run_sync()

    assert await harness.is_converged()
    assert get_trap_positions(harness.hub.own_sets[subject.id]) == [NEW_POSITION]


async def test_forbidden_cached_row_is_uploaded(harness, subject):
    harness.site.inject_fault(is_get_set_request, 403)
    harness.get_config()["upload_exclude"] = [get_serial(harness, subject)]
    await harness.run_sync()
    assert subject.id not in get_live_upload_ids(harness.hub)

    harness.get_config()["upload_exclude"] = []
    await harness.run_sync()

    assert subject.id in get_live_upload_ids(harness.hub)


def get_serial(harness, subject):
    return harness.hub.own_sets[subject.id]["traps"][0]["serial_number"]


async def test_daily_sync_keeps_what_was_uploaded_during_its_reads(harness):
    subject = insert_set(harness, age_seconds=DAY)
    await harness.run_sync()
    old_position = subject.positions[0]

    harness.site.hang_requests(partial(is_hauled_history_request, harness))
    async with harness.run_in_background(role=ActionRole.DAILY), harness.start_replica() as replica:
        await wait_until(lambda: harness.site.stalled_count)
        harness.site.store.edit_link(subject, NEW_POSITION)
        await replica.run_sync()

    assert [get_trap_positions(record) for record in harness.hub.uploads] == [
        [old_position],
        [NEW_POSITION],
    ]

    harness.site.store.edit_link(subject, old_position)
    await harness.run_sync()

    assert get_trap_positions(harness.hub.own_sets[subject.id]) == [old_position]
