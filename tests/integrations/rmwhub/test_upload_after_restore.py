"""A restored ledger may be behind the hub, so the next upload does not rely on it."""

import pytest

from app.storage.backup import create_backup, restore_backup
from tests.support.harness import DAY, HOUR, MINUTE, get_trap_positions
from tests.support.source_gear import MAINE, SourceGear
from tests.support.uploads import get_live_upload_ids, insert_set

NEW_POSITION = (43.0, -69.0)


async def back_up_store(harness):
    return await create_backup(harness.store, harness.directory / "backup", harness.clock.now())


async def restore_store(harness, backup):
    harness.advance_clock(MINUTE)
    await restore_backup(harness.store, backup, harness.clock.now())


def is_search_own_request(request):
    return "search_own" in request.url.path


@pytest.fixture
async def relayed_gear(harness):
    """An EdgeTech set that the relay has uploaded."""
    await harness.run_sync("rmwhub")
    harness.kind = "edgetech"
    gear = SourceGear(harness, MAINE)
    await harness.run_sync()
    assert len(get_live_upload_ids(harness.hub)) == 1
    return gear


async def test_relay_uploads_a_haul_that_the_restored_ledger_already_has(harness, relayed_gear):
    deployed = harness.get_time_ago(5 * HOUR)
    relayed_gear.haul_without_time()
    await harness.run_sync()
    backup = await back_up_store(harness)
    relayed_gear.undo_haul(deployed)
    await harness.run_sync()
    assert len(get_live_upload_ids(harness.hub)) == 1

    await restore_store(harness, backup)
    relayed_gear.haul_without_time()
    await harness.run_sync()

    assert get_live_upload_ids(harness.hub) == set()


async def test_relay_uploads_a_deploy_that_the_restored_ledger_already_has(harness, relayed_gear):
    deployed = harness.get_time_ago(5 * HOUR)
    backup = await back_up_store(harness)
    relayed_gear.haul_without_time()
    await harness.run_sync()
    assert get_live_upload_ids(harness.hub) == set()

    await restore_store(harness, backup)
    relayed_gear.undo_haul(deployed)
    await harness.run_sync()

    assert len(get_live_upload_ids(harness.hub)) == 1


@pytest.mark.parametrize("age_days", [1, 200])
async def test_running_replica_corrects_the_hub_after_each_restore(harness, age_days):
    subject = insert_set(harness)
    old_position = subject.positions[0]
    await harness.run_sync()
    harness.advance_clock(age_days * DAY)
    async with harness.start_replica() as replica:
        for _ in range(2):
            await replica.run_sync()
            backup = await back_up_store(harness)
            harness.site.store.edit_link(subject, NEW_POSITION)
            await harness.run_sync()
            harness.site.store.edit_link(subject, old_position)

            await restore_store(harness, backup)
            await replica.run_sync()

            assert get_trap_positions(harness.hub.own_sets[subject.id]) == [old_position]


async def test_hub_is_listed_once_after_a_restore_and_gets_no_repeated_upload(harness):
    await harness.run_sync()
    backup = await back_up_store(harness)
    insert_set(harness)
    await harness.run_sync()
    await restore_store(harness, backup)
    await harness.run_sync()
    harness.hub.requests.clear()

    await harness.run_sync()

    assert len(harness.hub.uploads) == 1
    assert not any(map(is_search_own_request, harness.hub.requests))


async def test_upload_fails_until_the_restored_ledger_is_reconciled(harness):
    await harness.run_sync()
    await restore_store(harness, await back_up_store(harness))
    harness.hub.inject_fault(is_search_own_request)

    assert "search_own" in await harness.run_failing_sync()


@pytest.mark.parametrize(("is_in_backup", "is_hub_listable"), [(False, True), (True, False)])
async def test_own_upload_is_not_downloaded_after_a_restore(harness, is_in_backup, is_hub_listable):
    harness.hub.echoes_uploads = True
    await harness.run_sync()
    backup = await back_up_store(harness)
    subject = insert_set(harness)
    await harness.run_sync()
    if is_in_backup:
        backup = await back_up_store(harness)
    harness.site.store.delete_set(subject)
    if not is_hub_listable:
        harness.hub.inject_fault(is_search_own_request)

    await restore_store(harness, backup)
    await harness.execute_run()

    assert not harness.site.list_live_sets()
