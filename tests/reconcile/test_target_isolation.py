"""A hung target delays no other: each test observes progress while the request still hangs."""

import anyio
import pytest

from tests.conftest import parametrize_sources, use_edgetech_source
from tests.support.harness import (
    DAY,
    HOUR,
    MINUTE,
    get_trap_positions,
    is_get_set_request,
    wait_until,
)

parametrize_hung_method = pytest.mark.parametrize("hung_method", ["GET", "POST"])


@pytest.fixture
def healthy_site(harness):
    """The second site. The first is the one that hangs."""
    return harness.sandbox.add_site("Pilot")


def get_uploaded_positions(harness):
    return sorted(
        get_trap_positions(record)
        for record in harness.hub.own_sets.values()
        if record["traps"][0]["status"] == "deployed"
    )


async def trigger_until(harness, condition, kind=None):
    """Trigger runs until `condition` is true.

    A target's lease is released shortly after its last write, so the first run may skip it.
    """
    for _ in range(20):
        run = harness.start_background_run(kind)
        with anyio.move_on_after(1):
            await wait_until(lambda run=run: run.done() or condition())
        if condition():
            return
        await anyio.sleep(0.05)
    raise AssertionError("condition still false after 20 scheduled runs")


@parametrize_sources
@parametrize_hung_method
async def test_hung_site_does_not_delay_current_or_later_runs_of_other_site(
    harness, healthy_site, hung_method
):
    first, *_ = harness.deploy_trawls(20)
    harness.site.hang_requests(hung_method)
    async with harness.run_in_background() as run:
        await wait_until(
            lambda: (
                harness.get_live_positions(healthy_site) == harness.get_deployed_positions()
                and harness.site.stalled_count
            )
        )
        harness.deploy_trawls()
        harness.fleet.haul_trawl(first, harness.get_time_ago(HOUR))
        await trigger_until(
            harness,
            lambda: harness.get_live_positions(healthy_site) == harness.get_deployed_positions(),
        )
        assert not run.done()
        assert not harness.site.posts
    await harness.run_sync()
    assert harness.get_live_positions() == harness.get_deployed_positions()
    assert not harness.get_events("Failed")


@parametrize_sources
async def test_other_replica_reconciles_unleased_sites(harness, healthy_site):
    harness.deploy_trawls()
    harness.site.hang_requests()
    async with harness.start_replica() as replica, harness.run_in_background():
        await wait_until(lambda: healthy_site.list_live_sets() and harness.site.stalled_count)
        harness.deploy_trawls()
        await trigger_until(
            replica,
            lambda: harness.get_live_positions(healthy_site) == harness.get_deployed_positions(),
        )
    assert harness.site.write_count == len(harness.site.list_live_sets())


@parametrize_hung_method
async def test_hung_site_does_not_delay_history_lookup(harness, healthy_site, hung_method):
    (trawl,) = harness.create_synced_trawls(1, age_seconds=3 * DAY)
    harness.fleet.haul_trawl(trawl, harness.get_time_ago(DAY))
    harness.deploy_trawls()
    harness.site.hang_requests(hung_method)
    async with harness.run_in_background() as run:
        await wait_until(
            lambda: harness.get_live_positions(healthy_site) == harness.get_deployed_positions()
        )
        site_set = harness.get_site_set(trawl.record, healthy_site)
        assert site_set.hauled_at == harness.get_time_ago(DAY)
        assert not run.done()


@parametrize_hung_method
async def test_hung_site_does_not_delay_current_or_later_uploads(
    harness, healthy_site, hung_method
):
    first = healthy_site.store.insert_set(
        "SMELTS", [harness.build_device()], harness.get_time_ago(HOUR)
    )
    harness.deploy_trawls()
    harness.site.hang_requests(hung_method)
    async with harness.run_in_background() as run:
        await wait_until(lambda: first.id in harness.hub.own_sets)
        later = healthy_site.store.insert_set(
            "SMELTS", [harness.build_device()], harness.get_time_ago(MINUTE)
        )
        await trigger_until(harness, lambda: later.id in harness.hub.own_sets)
        assert not run.done()


async def test_slow_site_is_uploaded_in_same_run(harness, healthy_site):
    late, early = (
        site.store.insert_set("SMELTS", [harness.build_device()], harness.get_time_ago(HOUR))
        for site in harness.sites
    )
    harness.site.hang_requests()
    async with harness.run_in_background() as run:
        await wait_until(lambda: early.id in harness.hub.own_sets)
    assert run.result()["error"] is None
    assert [record["set_id"] for record in harness.hub.uploads] == [early.id, late.id]


@use_edgetech_source
@parametrize_hung_method
async def test_hung_site_does_not_delay_relay(harness, healthy_site, hung_method):
    await harness.run_sync("rmwhub")
    harness.deploy_trawls(12)  # more writes than the site has slots
    harness.site.hang_requests(hung_method)
    async with harness.run_in_background() as run:
        await wait_until(
            lambda: get_uploaded_positions(harness) == harness.get_deployed_positions()
        )
        assert not run.done()


@use_edgetech_source
async def test_hung_relay_does_not_block_next_run_of_either_connection(harness):
    await harness.run_sync("rmwhub")
    harness.deploy_trawls()
    harness.hub.hang_requests("upload")
    async with harness.run_in_background() as run:
        await wait_until(lambda: harness.hub.stalled_count)
        record = harness.hub.deploy_set(harness.generate_positions(2), harness.get_time_ago(HOUR))
        await harness.run_sync("rmwhub")
        assert harness.get_site_set(record).is_live
        harness.deploy_trawls()
        async with harness.run_in_background():
            await wait_until(lambda: len(harness.site.list_live_sets("EdgeTech")) == 2)
            assert not run.done()


async def test_hung_uploads_do_not_block_download(harness):
    for _ in range(50):
        harness.site.store.insert_set(
            "SMELTS", [harness.build_device()], harness.get_time_ago(HOUR)
        )
    harness.hub.hang_requests("upload")
    async with harness.run_in_background():
        await wait_until(lambda: harness.hub.stalled_count == 3)
        harness.deploy_trawls()
        await trigger_until(harness, lambda: harness.site.list_live_sets("RMWHub"))
        assert harness.hub.stalled_count == 3


@parametrize_sources
async def test_site_timeout_is_the_only_run_error(harness, healthy_site):
    await harness.start(max_action_execution_time=1.5)
    harness.deploy_trawls()
    harness.site.hang_requests()
    error = await harness.run_failing_sync()
    assert "time limit" in error
    assert "Buoy Prod" in error
    assert "Pilot" not in error
    assert healthy_site.list_live_sets()


async def test_request_slot_wait_counts_towards_deadline(harness):
    harness.deploy_trawls(20)
    harness.site.hang_requests("POST")
    async with harness.run_in_background():
        await wait_until(lambda: harness.site.stalled_count == 8)
        result = await harness.get_run_response("edgetech", timeout_seconds=1)
        assert "time limit" in result["error"]
        assert harness.site.stalled_count == 8


@parametrize_sources
async def test_run_rereads_source_after_waiting_for_site(harness, healthy_site):
    (trawl,) = harness.deploy_trawls()
    harness.site.hang_requests("POST")
    async with harness.run_in_background():
        await wait_until(lambda: harness.site.stalled_count and healthy_site.list_live_sets())
        harness.fleet.move_trawl(trawl)
        async with harness.run_in_background(scheduled=False) as waiting_run:
            await wait_until(
                lambda: harness.get_live_positions(healthy_site) == harness.get_deployed_positions()
            )
            harness.fleet.move_trawl(trawl)
    assert waiting_run.result()["error"] is None
    assert harness.get_live_positions() == harness.get_deployed_positions()


@pytest.mark.parametrize("fault", ["hangs", "is down"])
async def test_site_lookup_failure_does_not_delay_other_site_upload(harness, healthy_site, fault):
    await harness.run_sync()
    site_sets = [
        healthy_site.store.insert_set(
            "SMELTS", [harness.build_device()], harness.get_time_ago(MINUTE)
        )
        for _ in range(20)
    ]
    expected_ids = {site_set.id for site_set in site_sets}
    if fault == "hangs":
        harness.site.hang_requests(is_get_set_request)
    else:
        harness.site.inject_fault(is_get_set_request, 503)
    async with harness.run_in_background():
        await wait_until(lambda: set(harness.hub.own_sets) == expected_ids)
        assert any(map(is_get_set_request, harness.site.requests))


async def test_hung_uploads_do_not_block_history_lookup(harness):
    (trawl,) = harness.deploy_trawls(age_seconds=DAY)
    harness.hub.hang_requests("search_own")
    async with harness.run_in_background(timeout_seconds=30) as run:
        await wait_until(harness.site.list_live_sets)
        harness.site.store.haul_set(harness.find_trawl_set(trawl), harness.get_time_ago(0))
        harness.advance_clock(3 * MINUTE)
        harness.start_background_run(timeout_seconds=30, scheduled=False)
        await wait_until(harness.site.list_live_sets)
        assert not run.done()
        assert harness.hub.stalled_count <= 3


async def test_site_failure_is_still_reported_after_upload_rereads_it(harness):
    slow_site = harness.sandbox.add_site("Pilot")
    await harness.run_sync()
    failing_trawl, _ = harness.deploy_trawls(2)
    early, last = (
        site.store.insert_set("SMELTS", [harness.build_device()], harness.get_time_ago(HOUR))
        for site in harness.sites
    )
    harness.site.inject_fault(f"gear/{failing_trawl.record['set_id']}/")
    harness.site.hang_requests("POST")
    slow_site.hang_requests()
    async with harness.run_in_background() as run:
        await wait_until(lambda: early.id in harness.hub.own_sets)
        slow_site.release_requests()
        await wait_until(lambda: last.id in harness.hub.own_sets)
    assert "Buoy Prod" in run.result()["error"]
    assert len(harness.site.list_live_sets("RMWHub")) == 1


@use_edgetech_source
async def test_run_waiting_for_slow_site_ignores_later_truncated_dump(harness, healthy_site):
    (trawl,) = harness.create_synced_trawls(1)
    harness.site.hang_requests()
    async with harness.run_in_background():
        await wait_until(
            lambda: any("dump.json" in request.url.path for request in harness.tracker.requests)
        )
        await wait_until(lambda: healthy_site.requests and not harness.tracker.in_flight)
        harness.fleet.haul_trawl(trawl, harness.get_time_ago(MINUTE))
        for number in range(5000):
            harness.create_unit(f"SPARE{number}")
        harness.tracker.dump_override = harness.tracker.build_dump()[:-50]
        results = []
        while not any("truncated" in (result.get("error") or "") for result in results):
            results.append(await harness.get_run_response())
            assert len(results) < 200
    assert harness.sandbox.write_count == 0
