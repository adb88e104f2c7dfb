"""A difference that an audit found stays in the console until a run corrects or rechecks it."""

import pytest

from app.reconcile.request import ActionRole, DryRunRequest, UploadRequest
from tests.conftest import parametrize_sources
from tests.console.test_live_feed import count_kinds, load_feed
from tests.support.harness import MINUTE

FLEET_SIZE = 600


async def run_audit(harness):
    harness.advance_clock(MINUTE)
    return await harness.runner.execute(DryRunRequest(harness.kind, role=ActionRole.AUDIT))


async def run_scheduled_sync(harness):
    harness.advance_clock(MINUTE)
    await harness.run_sync()


async def count_differences(harness):
    counts = count_kinds(await load_feed(harness))
    return {kind: count for kind, count in counts.items() if kind != "in_water"}


@pytest.fixture
async def trawls(harness):
    """A fleet that is large enough for incremental sync, after the process's first run."""
    harness.full_list_threshold = 20
    await harness.start()
    trawls = harness.create_synced_trawls(FLEET_SIZE)
    await harness.run_sync()
    return trawls


@pytest.fixture
def missed_move(trawls):
    """A move that keeps its update time, of a set that the next rescans do not reach."""
    trap = trawls[FLEET_SIZE // 2].record["traps"][0]
    trap["latitude"] += 0.001
    return trap


@pytest.fixture
async def lost_upload(harness):
    _, site_set = await harness.create_synced_unit()
    await harness.run_sync()
    harness.hub.delete_upload(site_set.id)


@pytest.mark.usefixtures("missed_move")
@pytest.mark.parametrize("audit_count", [1, 2])
async def test_incremental_sync_keeps_a_difference_that_it_did_not_read(harness, audit_count):
    for _ in range(audit_count):
        await run_audit(harness)

    await run_scheduled_sync(harness)

    assert not harness.site.posts
    assert await count_differences(harness) == {"position": 1}


@pytest.mark.usefixtures("missed_move")
async def test_sync_that_finishes_during_the_audit_does_not_discard_it(harness):
    audit_result = await run_audit(harness)
    await harness.store.replace_groups({"findings:rmwhub"}, [])
    await run_scheduled_sync(harness)

    await harness.runner.findings_store.record_result(audit_result)

    assert await count_differences(harness) == {"position": 1}


async def test_full_list_removes_a_difference_that_ended_at_the_source(harness, missed_move):
    await run_audit(harness)
    missed_move["latitude"] -= 0.001

    await harness.run_sync(scheduled=False)

    assert await count_differences(harness) == {}


@parametrize_sources
@pytest.mark.usefixtures("trawls")
async def test_incremental_sync_removes_a_difference_that_it_corrects(harness):
    harness.deploy_trawls(age_seconds=MINUTE)
    await run_audit(harness)
    assert await count_differences(harness) == {"missing": 1}

    await run_scheduled_sync(harness)

    assert await count_differences(harness) == {}


@pytest.mark.usefixtures("lost_upload")
async def test_lost_upload_is_listed_until_the_daily_sync(harness):
    await run_audit(harness)

    await run_scheduled_sync(harness)
    assert await count_differences(harness) == {"missing": 1}

    await harness.run_daily_sync()
    assert await count_differences(harness) == {}


async def test_relay_removes_a_difference_that_it_corrects(harness):
    await harness.run_sync()
    devices = [harness.build_device()]
    harness.site.store.insert_set("EdgeTech", devices, harness.get_time_ago(MINUTE), None)
    await run_audit(harness)
    assert await count_differences(harness) == {"missing": 1}

    await harness.runner.execute(UploadRequest("rmwhub"))
    await run_scheduled_sync(harness)

    assert await count_differences(harness) == {}
