"""The conversion of state from earlier releases."""

from app.storage.journal import Journal
from app.storage.journal_coverage import CoverageStore
from app.storage.migrations import migrate_store
from app.storage.typed_store import TypedStore, compute_fingerprint
from tests.support.harness import DAY, START_TIME, FakeClock
from tests.support.journal import build_entry, record_entries


async def test_owed_deploys_are_merged_into_hauls(store):
    connection = TypedStore(store, "connection:maine")
    await connection.save("owed-deploys:site", {"owed"})
    await connection.save("hauls:site", {"hauled": (1, 2)})

    await migrate_store(store, START_TIME)

    assert await connection.load_all(object) == {
        "hauls:site": {"hauled": [1, 2], "owed": [0, START_TIME]}
    }


async def test_first_run_deploys_an_owed_set_outside_the_sync_window(harness):
    deployed_at = harness.get_time_ago(200 * DAY)
    owed, _ = (
        harness.hub.deploy_set(harness.generate_positions(1), deployed_at, deployed_at)
        for _ in range(2)
    )
    key = f"owed-deploys:{compute_fingerprint(harness.sandbox.get_site_url(harness.site))}"
    await TypedStore(harness.store, "connection:rmwhub").save(key, {owed["set_id"]})

    await harness.run_sync()

    assert [gear.id for gear in harness.site.list_live_sets()] == [owed["set_id"]]


async def test_existing_journal_covers_existing_connections(store):
    await TypedStore(store, "connection:maine").save("cursor", 7)
    journal = Journal(store, FakeClock())
    await record_entries(journal, build_entry(age_seconds=9 * DAY))

    await migrate_store(store, START_TIME)
    await journal.finish_run("maine", START_TIME)

    assert (await CoverageStore(store).load(START_TIME)).complete_from == START_TIME - 9 * DAY


async def test_migration_runs_once(store):
    await migrate_store(store, START_TIME)
    connection = TypedStore(store, "connection:maine")
    await connection.save("owed-deploys:site", {"owed"})

    await migrate_store(store, START_TIME)

    assert list(await connection.load_all(object)) == ["owed-deploys:site"]
