"""`not_converging` and `source_data_missing`, and the ordinary life in which they stay inactive."""

import pytest

from app.monitoring.source_data import detect_missing_source_data
from app.reconcile.request import DryRunRequest
from tests.conftest import parametrize_sources
from tests.monitoring.helpers import get_codes, get_commands, get_target, is_fresh
from tests.support.harness import DAY, HOUR, MINUTE


async def sync_new_trawls(harness, count):
    trawls = harness.create_synced_trawls(count)
    await harness.run_sync()
    return trawls


async def run_later(harness, seconds=3 * MINUTE):
    harness.advance_clock(seconds)
    return await harness.execute_run()


def delete_at_source(harness, trawls):
    for trawl in trawls:
        if trawl.record:
            harness.hub.delete_set(trawl.record)
        for unit in trawl.units:
            harness.tracker.rows.remove(unit)


@parametrize_sources
async def test_ignored_write_fails_the_third_run_across_restarts(harness):
    harness.site.ignores_writes = True
    harness.deploy_trawls()
    for _ in range(2):
        await harness.run_sync()
        await harness.start()

    error = await harness.run_failing_sync()
    assert harness.site.posts[-1]["set_id"] in error
    assert await get_codes(harness) == {"not_converging"}
    assert not await is_fresh(harness)

    harness.site.ignores_writes = False
    await run_later(harness)
    await run_later(harness)
    assert await is_fresh(harness)


async def test_outage_does_not_resolve_not_converging(harness):
    harness.site.ignores_writes = True
    harness.deploy_trawls()
    for _ in range(3):
        await run_later(harness)

    for matcher in ("POST", "GET"):
        harness.site.inject_fault(matcher)
        await run_later(harness)
        assert await get_codes(harness) == {"not_converging"}


@pytest.mark.parametrize(
    ("position_indexes", "expected"),
    [
        ([1, 2, 1, 2], {"not_converging"}),
        ([1, 2, 1, 3], set()),
        ([1, 2, 3, 4, 5], set()),
        ([1, 2, 2, 1, 2], set()),
    ],
)
async def test_moves_count_only_if_they_alternate(harness, position_indexes, expected):
    record = await harness.create_synced_set(trap_count=1)
    latitude = record["traps"][0]["latitude"]
    for index in position_indexes:
        record["traps"][0]["latitude"] = latitude + index / 10_000
        harness.hub.publish_set(record)
        await run_later(harness)

    assert await get_codes(harness) == expected


@parametrize_sources
async def test_shadow_runs_activate_neither_condition(harness):
    await sync_new_trawls(harness, 12)
    harness.get_config()["dry_run"] = True
    harness.deploy_trawls()
    for _ in range(3):
        await harness.run_sync()
    harness.source.serve_nothing()
    await harness.run_sync()

    assert await get_codes(harness) == set()


@parametrize_sources
@pytest.mark.parametrize(
    ("live_count", "missing_count", "is_active"),
    [(4, 4, False), (5, 5, True), (11, 10, False), (22, 11, False), (21, 11, True)],
)
async def test_source_data_missing_thresholds(harness, live_count, missing_count, is_active):
    trawls = await sync_new_trawls(harness, live_count)
    delete_at_source(harness, trawls[:missing_count])

    result = await run_later(harness)

    assert bool(result.combined_error) == is_active
    assert ("source_data_missing" in await get_codes(harness)) == is_active


@parametrize_sources
async def test_empty_source_stays_a_condition_until_its_data_returns(harness):
    await sync_new_trawls(harness, 12)
    harness.source.serve_nothing()
    for _ in range(4):
        await run_later(harness, 12 * HOUR)
    assert await get_codes(harness) == {"source_data_missing"}
    assert "ghosts" not in get_commands(await get_target(harness))

    harness.site.inject_fault()
    await run_later(harness)
    assert await get_codes(harness) == {"source_data_missing"}

    harness.site.clear_faults()
    harness.source.serve_current()
    await run_later(harness)
    assert await get_codes(harness) == set()


@parametrize_sources
async def test_invalid_new_gear_counts_though_no_site_has_it(harness):
    for _ in range(5):
        harness.create_unsyncable_trawl(harness.manufacturer, is_invalid=True)

    await harness.run_failing_sync()

    assert await get_codes(harness) == {"source_data_missing"}


async def test_unknown_statuses_count_until_they_are_corrected(harness):
    await harness.run_sync()
    records = [trawl.record for trawl in harness.deploy_trawls(5)]

    def publish_status(status):
        for record in records:
            record["traps"] = [trap | {"status": status} for trap in record["traps"]]
            harness.hub.publish_set(record)

    publish_status("in_water")
    for _ in range(3):  # the last of these runs does not read them again
        await run_later(harness, HOUR)
        assert await get_codes(harness) == {"source_data_missing"}

    publish_status("deployed")
    await run_later(harness)
    assert await get_codes(harness) == set()


@parametrize_sources
async def test_old_orphans_are_not_counted_when_the_season_ends(harness):
    trawls = await sync_new_trawls(harness, 30)
    delete_at_source(harness, trawls[:12])
    await run_later(harness)
    harness.advance_clock(DAY)
    for minutes, trawl in enumerate(trawls[12:], 1):
        harness.fleet.haul_trawl(trawl, harness.get_time_ago(minutes * MINUTE))

    await harness.run_sync()

    assert len(harness.site.list_live_sets()) == 12
    assert await get_codes(harness) == set()


async def test_sets_on_different_sites_are_counted_together(harness):
    harness.get_config()["upload"] = False
    second_site = harness.sandbox.add_site("Buoy Canada")
    harness.get_config()["download_to"] = ["Buoy Prod"]
    harness.create_synced_trawls(12, sites=[harness.site])
    delete_at_source(harness, harness.create_synced_trawls(12, sites=[second_site]))

    await harness.run_sync()

    assert await get_codes(harness) == set()


async def test_dry_run_shows_missing_source_data_without_recording_it(harness):
    await sync_new_trawls(harness, 6)
    harness.hub.serve_nothing()

    result = await harness.runner.execute(DryRunRequest("rmwhub"))
    missing = await detect_missing_source_data(result, harness.store)

    assert "6 of the connection's 6 live sets" in missing.message
    assert await get_codes(harness) == set()
