"""Scheduled triggers that arrive together share one run."""

import asyncio

import pytest

from app.reconcile.request import ActionTrigger
from tests.support.harness import wait_until

SYNC_TRIGGER = {"connection_id": "rmwhub", "action_id": "pull_observations", "is_scheduled": True}


@pytest.fixture
def slow_portal(harness):
    """Makes each run wait before it has read its connection, until the event is set."""
    release = asyncio.Event()
    get_connection = harness.get_connection

    async def get_connection_slowly(connection_id, deadline):
        await release.wait()
        return await get_connection(connection_id, deadline)

    harness.get_connection = get_connection_slowly
    return release


def start_run(harness, **fields):
    return asyncio.create_task(harness.runner.execute(ActionTrigger(**SYNC_TRIGGER | fields)))


async def test_equal_trigger_is_acknowledged_before_the_pending_run_reads(harness, slow_portal):
    first_run = start_run(harness)

    second_result = await start_run(harness, connection_id=" RMWHUB")
    slow_portal.set()
    first_result = await first_run

    assert "coalesced" in second_result.skip_reason
    assert first_result.skip_reason is None


@pytest.mark.parametrize(
    "fields",
    [
        {"connection_id": "edgetech", "action_id": "pull_edgetech_observations"},
        {"action_id": "pull_observations_24_hour_sync"},
        {"config_overrides": {"dry_run": True}},
        {"is_scheduled": False},
    ],
)
async def test_different_trigger_is_not_coalesced(harness, slow_portal, fields):
    runs = [start_run(harness), start_run(harness, **fields)]
    await asyncio.sleep(0)
    slow_portal.set()

    results = await asyncio.gather(*runs)

    assert "coalesced" not in str(results[1].skip_reason)


async def test_trigger_during_a_read_makes_the_holder_read_again(harness):
    await start_run(harness)
    harness.hub.requests.clear()
    harness.site.hang_requests()
    first_run = start_run(harness)
    await wait_until(lambda: harness.site.stalled_count and harness.hub.requests)
    await asyncio.sleep(0.05)
    harness.deploy_trawls(age_seconds=60)

    await start_run(harness)
    harness.site.release_requests()
    await first_run

    assert harness.get_live_positions() == harness.get_deployed_positions()


async def test_trigger_after_a_failed_run_is_not_coalesced(harness):
    await start_run(harness, config_overrides={"typo": 1})

    result = await start_run(harness, config_overrides={"typo": 1})

    assert "not a setting" in str(result.combined_error)
