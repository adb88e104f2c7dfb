"""How the upload reads a site: its history, and sets that the token cannot fetch by ID."""

from functools import partial

import pytest

from app.reconcile.request import ActionRole
from app.sandbox.fake_server import format_timestamp
from app.storage.lease import Lease
from app.transport.deadline import Deadline
from tests.support.harness import DAY, HOUR, MINUTE, is_get_set_request, wait_until
from tests.support.uploads import get_live_upload_ids, insert_set, is_hauled_history_request


@pytest.fixture
def is_history_request(harness):
    return partial(is_hauled_history_request, harness)


def insert_old_haul(harness, site=None):
    hauled = insert_set(harness, site, age_seconds=3 * DAY, hauled=harness.get_time_ago(2 * DAY))
    harness.advance_clock(2 * HOUR)
    return hauled


@pytest.mark.parametrize("role", [ActionRole.SYNC, ActionRole.DAILY])
async def test_live_sets_are_uploaded_before_history_is_read(harness, is_history_request, role):
    hauled = insert_old_haul(harness)
    live = insert_set(harness)
    harness.site.hang_requests(is_history_request)

    async with harness.run_in_background(role=role):
        await wait_until(lambda: harness.site.stalled_count)
        assert list(harness.hub.own_sets) == [live.id]

    assert list(harness.hub.own_sets) == [live.id, hauled.id]


async def test_history_read_delays_no_scheduled_run(harness, is_history_request):
    insert_old_haul(harness)
    harness.site.hang_requests(is_history_request)

    async with harness.run_in_background():
        await wait_until(lambda: harness.site.stalled_count)
        live = insert_set(harness)
        await harness.run_sync()

        assert get_live_upload_ids(harness.hub) == {live.id}
        assert harness.site.stalled_count == 1


async def test_failed_history_read_is_repeated_by_the_next_run(harness, is_history_request):
    hauled = insert_old_haul(harness)
    live = insert_set(harness)
    harness.site.inject_fault(is_history_request)

    assert "Buoy Prod" in await harness.run_failing_sync()
    assert list(harness.hub.own_sets) == [live.id]

    harness.site.clear_faults()
    await harness.run_sync()

    assert hauled.id in harness.hub.own_sets


async def test_history_that_reaches_the_time_limit_is_resumed(harness, is_history_request):
    hauled_at = harness.get_time_ago(2 * DAY)
    for _ in range(1600):
        insert_set(harness, manufacturer="RMWHub", age_seconds=3 * DAY, hauled=hauled_at)
    hauled = insert_old_haul(harness)
    harness.site.hang_requests(
        lambda request: is_history_request(request) and request.url.params["page"] == "4"
    )
    assert "time limit" in (await harness.get_run_response(timeout_seconds=2))["error"]
    harness.site.release_requests()
    harness.site.requests.clear()

    await harness.run_sync()

    history_requests = filter(is_history_request, harness.site.requests)
    assert "2" not in {request.url.params["page"] for request in history_requests}
    assert list(harness.hub.own_sets) == [hauled.id]


async def test_import_that_reaches_the_time_limit_is_resumed(harness):
    def is_own_history_search(request):
        return "search_own" in request.url.path and b'"status"' not in request.content

    subject = insert_set(harness)
    await harness.run_sync()
    await harness.delete_state()
    harness.hub.hang_requests(is_own_history_search)
    assert "time limit" in (await harness.get_run_response(timeout_seconds=1))["error"]
    harness.hub.release_requests()
    harness.hub.requests.clear()

    await harness.run_sync()

    own_searches = [request for request in harness.hub.requests if "search_own" in request.url.path]
    assert all(map(is_own_history_search, own_searches))
    assert [record["set_id"] for record in harness.hub.uploads] == [subject.id]


async def test_history_is_read_once(harness, is_history_request):
    await harness.run_sync()
    harness.advance_clock(3 * MINUTE)
    harness.site.inject_fault(is_history_request)

    assert (await harness.get_run_response())["error"] is None


async def test_audit_finds_an_old_haul_without_reading_history(harness, is_history_request):
    subject = insert_set(harness, age_seconds=3 * DAY)
    await harness.run_sync()
    harness.site.store.haul_set(subject, harness.get_time_ago(MINUTE))
    harness.advance_clock(DAY)
    harness.site.inject_fault(is_history_request)

    result = await harness.execute_run(role=ActionRole.AUDIT, scheduled=False)

    assert result.combined_error is None
    assert [change.gear.id for change in result.upload.planned_changes] == [subject.id]


async def test_first_run_reads_search_own_without_the_lease(harness):
    subject = insert_set(harness)
    harness.hub.hang_requests("search_own")

    async with harness.run_in_background():
        await wait_until(lambda: harness.hub.stalled_count)
        lock_was_free = await try_hub_lease(harness)

    assert lock_was_free
    assert get_live_upload_ids(harness.hub) == {subject.id}


async def try_hub_lease(harness):
    lease = Lease(harness.store, f"rmwhub:{harness.get_config()['rmw_url'].rstrip('/')}")
    async with lease.hold(Deadline(5, harness.clock), 2):
        return lease.is_held


async def test_forbidden_haul_is_found_in_the_hauled_list(harness):
    subject = insert_set(harness, age_seconds=3 * DAY)
    await harness.run_sync()
    harness.site.inject_fault(is_get_set_request, 403)
    harness.site.store.haul_set(subject, hauled_at := harness.get_time_ago(DAY))
    subject.saved_at = hauled_at

    result = await harness.run_sync()

    (trap,) = harness.hub.own_sets[subject.id]["traps"]
    assert trap["retrieved_datetime_utc"] == format_timestamp(hauled_at)
    assert result["warnings"] == []


async def test_lagging_copy_is_not_uploaded_over_a_forbidden_haul(harness):
    second_site = harness.sandbox.add_site("Pilot")
    await harness.run_sync()
    device = harness.build_device()
    lagging = insert_set(harness, devices=[device], age_seconds=3 * DAY)
    hauled = insert_set(
        harness,
        second_site,
        devices=[device],
        age_seconds=3 * DAY,
        hauled=harness.get_time_ago(DAY),
        set_id=lagging.id,
    )
    hauled.saved_at = harness.get_time_ago(DAY)
    second_site.inject_fault(is_get_set_request, 403)

    await harness.run_sync()

    assert [record["traps"][0]["status"] for record in harness.hub.uploads] == ["retrieved"]


async def test_many_unlisted_hauls_delay_no_deploy(harness):
    subjects = [insert_set(harness, age_seconds=3 * DAY) for _ in range(70)]
    await harness.run_sync()
    for subject in subjects:
        harness.site.store.haul_set(subject, harness.get_time_ago(DAY))
        subject.saved_at = harness.get_time_ago(DAY)
    new = insert_set(harness)

    await harness.run_sync()

    assert harness.hub.uploads[70]["set_id"] == new.id
    assert get_live_upload_ids(harness.hub) == {new.id}
