"""Searches of the hub that outlast a run, or that meet many sets with one update time."""

import json

import pytest

from app.errors import RunAbortedError
from app.reconcile.request import ActionRole
from app.sandbox.fake_server import format_timestamp
from tests.support.harness import DAY, HOUR, MINUTE


@pytest.fixture(autouse=True)
def disable_upload(harness):
    harness.get_config()["upload"] = False


def deploy_hub_set(harness, time):
    return harness.hub.publish_set(
        harness.hub.deploy_set(harness.generate_positions(1), time), time
    )


def insert_history(harness, count):
    """Hauled sets of the last days, 10 minutes apart."""
    for index in range(count):
        haul_time = harness.get_time_ago(DAY + index * 10 * MINUTE)
        record = deploy_hub_set(harness, haul_time - HOUR)
        harness.hub.publish_set(harness.hub.retrieve_set(record, haul_time), haul_time)


async def abort_daily_sync_after_first_history_page(harness):
    history_starts = []

    def abort_at_second_page(request):
        body = json.loads(request.content)
        is_history = "search_hub" in request.url.path and "status" not in body
        if is_history and body["start_datetime_utc"] < format_timestamp(harness.get_time_ago(HOUR)):
            history_starts.append(body["start_datetime_utc"])
            if len(history_starts) > 1:
                raise RunAbortedError("The run reached its time limit.")
        return False

    harness.hub.inject_fault(abort_at_second_page)
    result = await harness.execute_run(role=ActionRole.DAILY)
    assert "time limit" in str(result.combined_error)
    harness.hub.clear_faults()
    harness.hub.rows_served = 0


async def create_set_with_backdated_haul(harness):
    """The haul is on the first page of the history."""
    record = deploy_hub_set(harness, harness.get_time_ago(60 * DAY))
    await harness.run_sync()
    insert_history(harness, 1500)
    before_haul = harness.hub.take_snapshot()
    haul_time = harness.get_time_ago(50 * DAY)
    harness.hub.publish_set(harness.hub.retrieve_set(record, haul_time), haul_time)
    return record, before_haul


async def test_daily_sync_resumes_history_and_applies_haul_from_first_part(harness):
    record, _ = await create_set_with_backdated_haul(harness)
    await abort_daily_sync_after_first_history_page(harness)

    await harness.run_daily_sync()

    assert not harness.get_site_set(record).is_live
    assert harness.hub.rows_served < 1000


async def test_haul_withdrawn_before_history_resumes_is_not_applied(harness):
    record, before_haul = await create_set_with_backdated_haul(harness)
    await abort_daily_sync_after_first_history_page(harness)
    harness.hub.serve_snapshot(before_haul)

    await harness.run_daily_sync()

    assert harness.get_site_set(record).is_live


@pytest.mark.parametrize("tie_age_seconds", [MINUTE, DAY])
async def test_sets_with_one_update_time_are_read_once_per_run(harness, tie_age_seconds):
    tie_size = 2100
    for trawl in harness.create_synced_trawls(tie_size):
        harness.hub.publish_set(trawl.record, harness.get_time_ago(tie_age_seconds))
    await harness.run_sync()
    harness.advance_clock(3 * MINUTE)
    harness.hub.rows_served = 0

    await harness.run_sync()

    assert harness.hub.rows_served == tie_size
