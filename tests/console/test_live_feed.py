"""The stored findings and the feed that is built from them, without a browser."""

import gzip
import json

import pytest

from app.actions import findings_records, findings_store
from app.console.live_feed import ListedConnection, LiveFeed
from app.domain.times import format_iso
from app.reconcile.request import ActionRole, DryRunRequest
from app.sandbox.tracker import USER_ID
from tests.support.harness import HOUR, MINUTE, Harness, wait_until


@pytest.fixture
async def harness(tmp_path):
    harness = await Harness(tmp_path, sites=("Buoy Prod", "Buoy South")).start()
    yield harness
    await harness.close()


@pytest.fixture
def large_fleet(monkeypatch):
    monkeypatch.setattr(findings_store, "_MAX_SMALL_FLEET_SIZE", 0)


async def load_feed(harness):
    connection = ListedConnection(harness.kind, harness.kind, is_paused=False)
    feed = await LiveFeed().load_feed(harness.runner.findings_store, [connection])
    return json.loads(gzip.decompress(feed.content))


def count_kinds(feed):
    return {kind["code"]: kind["count"] for kind in feed["kinds"] if kind["count"]}


def get_read_times(feed):
    comparisons = feed["connections"][0]["comparisons"]
    return {comparison["target_name"]: comparison["read_at"] for comparison in comparisons}


def get_incomplete_reasons(feed):
    return feed["connections"][0]["incomplete_reasons"]


async def test_replica_that_has_run_nothing_has_the_same_feed(harness):
    harness.create_synced_trawls(3)
    harness.sandbox.insert_orphaned_set()
    await harness.run_sync()

    async with harness.start_replica() as replica:
        replica_feed = await load_feed(replica)

    assert count_kinds(replica_feed) == {"missing_at_source": 1, "in_water": 3}
    assert replica_feed == await load_feed(harness)


async def test_hanging_site_keeps_the_time_of_its_last_read(harness):
    await harness.create_synced_set()
    first_read_at = format_iso(harness.clock.now())
    harness.advance_clock(3 * MINUTE)
    harness.site.hang_requests()

    async with harness.run_in_background():
        await wait_until(lambda: harness.site.stalled_count)
        harness.advance_clock(3 * MINUTE)
        await harness.execute_run()
        read_times = get_read_times(await load_feed(harness))

    assert read_times["Buoy Prod"] == first_read_at


async def test_failed_site_keeps_its_findings_until_it_is_read_again(harness):
    orphan_id = harness.sandbox.insert_orphaned_set()
    await harness.run_sync()
    first_read_at = format_iso(harness.clock.now())
    harness.advance_clock(3 * MINUTE)
    harness.site.inject_fault()

    await harness.execute_run()
    feed = await load_feed(harness)
    assert count_kinds(feed) == {"missing_at_source": 1}
    assert get_read_times(feed)["Buoy Prod"] == first_read_at
    assert get_read_times(feed)["Buoy South"] == format_iso(harness.clock.now())
    assert "Buoy Prod was not read" in get_incomplete_reasons(feed)[0]

    harness.site.clear_faults()
    harness.site.store.delete_set(harness.site.store.sets[orphan_id])
    await harness.run_sync()
    feed = await load_feed(harness)
    assert count_kinds(feed) == {}
    assert get_incomplete_reasons(feed) == []


async def test_result_that_is_recorded_late_does_not_replace_a_newer_one(harness):
    harness.deploy_trawls()
    audit_result = await harness.runner.execute(DryRunRequest("rmwhub", role=ActionRole.AUDIT))
    assert count_kinds(await load_feed(harness)) == {"missing": 1}
    harness.advance_clock(MINUTE)
    await harness.run_sync()

    await harness.runner.findings_store.record_result(audit_result)

    assert count_kinds(await load_feed(harness)) == {"in_water": 1}


async def test_manual_dry_run_changes_no_finding(harness):
    await harness.create_synced_set()
    feed = await load_feed(harness)
    harness.deploy_trawls()

    await harness.runner.execute(DryRunRequest("rmwhub"))

    assert await load_feed(harness) == feed


async def test_manual_haul_removes_only_the_finding_of_its_set(harness):
    hauled_id = harness.sandbox.insert_orphaned_set()
    remaining_id = harness.sandbox.insert_orphaned_set()
    await harness.run_sync()

    await harness.haul_manually(hauled_id)

    feed = await load_feed(harness)
    assert [row[1] for row in feed["rows"]] == [remaining_id]


@pytest.mark.usefixtures("large_fleet")
async def test_large_fleet_is_stored_only_once_a_console_is_open(harness):
    harness.create_synced_trawls(3)
    await harness.run_sync()
    assert await harness.runner.findings_store.load_fleet("rmwhub") is None

    async with harness.start_replica() as replica:
        feed_before_run = await load_feed(replica)
        await harness.run_sync()
        feed_after_run = await load_feed(replica)

    assert "not listed yet" in get_incomplete_reasons(feed_before_run)[0]
    assert get_incomplete_reasons(feed_after_run) == []
    assert count_kinds(feed_after_run) == {"in_water": 3}


@pytest.mark.usefixtures("large_fleet")
async def test_fleet_that_missed_an_old_change_is_not_shown(harness):
    harness.create_synced_trawls(1)
    record = await harness.create_synced_set()
    await load_feed(harness)
    harness.advance_clock(HOUR)
    harness.hub.retrieve_set(record, harness.get_time_ago(MINUTE))
    await harness.run_sync()

    async with harness.start_replica() as replica:
        feed = await load_feed(replica)

    assert feed["rows"] == []
    assert "not listed yet" in get_incomplete_reasons(feed)[0]


@pytest.mark.usefixtures("large_fleet")
async def test_findings_beyond_the_limit_are_counted_until_the_fleet_lists_them(
    harness, monkeypatch
):
    monkeypatch.setattr(findings_records, "MAX_FINDINGS_PER_TYPE", 2)
    harness.create_synced_trawls(10)
    for _ in range(5):
        harness.sandbox.insert_orphaned_set()
    await harness.run_sync()

    async with harness.start_replica() as replica:
        truncated_feed = await load_feed(replica)
    complete_feed = await load_feed(harness)

    assert count_kinds(truncated_feed) == {"missing_at_source": 2}
    assert "3 more findings are not listed" in get_incomplete_reasons(truncated_feed)[-1]
    assert count_kinds(complete_feed) == {"missing_at_source": 5, "in_water": 10}
    assert get_incomplete_reasons(complete_feed) == []


async def test_stored_findings_contain_no_unhashed_user_id(harness):
    harness.kind = "edgetech"
    await harness.create_synced_unit()
    harness.deploy_trawls()
    await harness.runner.execute(DryRunRequest("edgetech", role=ActionRole.AUDIT))
    feed = await load_feed(harness)

    stored_values = await harness.store.items("findings:edgetech")

    assert count_kinds(feed) == {"missing": 1, "in_water": 1}
    assert USER_ID.encode() not in b"".join(stored_values.values())
