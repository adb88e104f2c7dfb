"""The journal's entries, buffer, gaps and trimming."""

import sqlite3
from contextlib import closing

import anyio
import pytest

from app.domain.reasons import Reason
from app.storage.base import MAX_PAGE_RECORDS
from app.storage.journal import Journal
from app.storage.journal_coverage import CoverageStore, Gap, GapCause
from app.storage.journal_reader import JournalReader
from app.storage.redis import RedisStore
from tests.conftest import find_free_port
from tests.support.harness import DAY, HOUR, MINUTE, START_TIME, FakeClock
from tests.support.journal import (
    EAST_TRAWL,
    SET_ID,
    WEST_TRAWL,
    build_entry,
    read_entries,
    record_entries,
)


async def read_change_types(store):
    return [entry.change_type for entry in await read_entries(store)]


async def load_gaps(store, now=START_TIME + HOUR):
    return (await CoverageStore(store).load(now)).gaps


async def reject_writes(redis_store):
    await redis_store.redis.config_set("maxmemory", 1)


async def accept_writes(redis_store):
    await redis_store.redis.config_set("maxmemory", 0)


@pytest.mark.parametrize(
    "name",
    [SET_ID.upper(), f" {{{SET_ID}}} ", SET_ID.replace("-", ""), "88ce99AA", "88CE99aa_x7_A"],
)
async def test_entries_are_found_by_any_name_of_the_set(store, name):
    journal = Journal(store, FakeClock())
    for change_type, age_days in (("deploy", 6), ("move", 4), ("haul", 2)):
        entry = build_entry(change_type, age_days * DAY, device_ids=["88CE99aa_x7_A"])
        others = [
            build_entry(age_seconds=age_days * DAY, set_id=f"set {index}", serials=[])
            for index in range(300)
        ]
        await record_entries(journal, entry, *others)

    entries = await JournalReader(store).list_set_entries(name)

    assert [entry.change_type for entry in entries] == ["deploy", "move", "haul"]


async def test_rejection_is_recorded_once_until_the_write_changes_or_succeeds(store):
    rejected = build_entry(after=WEST_TRAWL, rejection="first")
    for entry in (
        rejected,
        rejected,
        build_entry(after=WEST_TRAWL, rejection="other site", destination="Buoy Dev"),
        build_entry(after=EAST_TRAWL, rejection="other position"),
        build_entry(after=WEST_TRAWL),
        rejected,
    ):
        await record_entries(Journal(store, FakeClock()), entry)

    rejections = [entry.rejection for entry in await read_entries(store)]

    assert rejections == ["first", "other site", "other position", None, "first"]


async def test_only_the_first_unconfirmed_write_of_a_change_is_recorded(store):
    unconfirmed = build_entry(after=WEST_TRAWL, confirmed=False)
    rejected = build_entry(after=WEST_TRAWL, rejection="no")
    haul = build_entry("haul", before=WEST_TRAWL)
    for entry in (unconfirmed, unconfirmed, rejected, unconfirmed, haul, unconfirmed):
        await record_entries(Journal(store, FakeClock()), entry)

    outcomes = [(entry.confirmed, entry.rejection) for entry in await read_entries(store)]

    assert outcomes == [(False, None), (True, "no"), (True, None), (False, None)]


@pytest.mark.parametrize(
    ("text", "expected_code"),
    [
        ("in the water, and not charted", Reason.NEW),
        ("cleared by an operator", Reason.MANUAL_HAUL),
        ("the hub holds another version", Reason.HUB_DIFFERS),
        ("a trap id is not a UUID", "unknown"),
    ],
)
async def test_entry_without_reason_code_gets_it_from_its_text(sqlite_store, text, expected_code):
    await record_entries(Journal(sqlite_store, FakeClock()), build_entry(reason=text))

    (entry,) = await read_entries(sqlite_store)

    assert entry.reason_code == expected_code


async def test_entries_are_flushed_during_the_run(sqlite_store):
    async with Journal(sqlite_store, FakeClock()).open_recorder() as recorder:
        recorder.add_entry(build_entry())
        with anyio.fail_after(30):
            while not await read_entries(sqlite_store):  # noqa: ASYNC110
                await anyio.sleep(0.01)

    assert await read_change_types(sqlite_store) == ["deploy"]


async def test_failed_run_keeps_its_entries(sqlite_store):
    async def run_and_fail():
        async with Journal(sqlite_store, FakeClock()).open_recorder() as recorder:
            recorder.add_entry(build_entry())
            raise KeyError

    with pytest.raises(KeyError):
        await run_and_fail()

    assert await read_change_types(sqlite_store) == ["deploy"]


async def test_cancelled_run_keeps_its_entries_and_leaves_no_gap(sqlite_store):
    with anyio.CancelScope() as scope:
        async with Journal(sqlite_store, FakeClock()).open_recorder() as recorder:
            recorder.add_entry(build_entry(note="not UTF-8: \udce9"))
            scope.cancel()
            await anyio.sleep_forever()

    assert await read_change_types(sqlite_store) == ["deploy"]
    assert await load_gaps(sqlite_store) == []


async def test_recorder_without_writes_does_not_open_the_store(sqlite_store, tmp_path):
    await record_entries(Journal(sqlite_store, FakeClock()))

    assert list(tmp_path.iterdir()) == []


async def test_unreachable_store_is_reported_with_the_entry_count():
    journal = Journal(RedisStore("127.0.0.1", find_free_port()), FakeClock())

    error_message = await record_entries(journal, build_entry(), build_entry())

    assert "Saving 2 journal entries failed" in error_message


async def test_entry_that_timed_out_is_saved_once(sqlite_store, tmp_path):
    journal = Journal(sqlite_store, FakeClock())
    await record_entries(journal, build_entry("deploy"))
    with closing(sqlite3.connect(tmp_path / "state.sqlite3", isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        error_message = await record_entries(journal, build_entry("haul"))

    await journal.flush()

    assert "timed out" in error_message
    assert await read_change_types(sqlite_store) == ["deploy", "haul"]
    assert await load_gaps(sqlite_store) == []


async def test_buffered_entries_are_saved_by_a_later_run_without_writes(redis_store):
    journal = Journal(redis_store, FakeClock())
    await reject_writes(redis_store)
    await record_entries(journal, build_entry("deploy"), build_entry("haul"))
    await accept_writes(redis_store)

    await journal.finish_run("maine", START_TIME)

    assert await read_change_types(redis_store) == ["deploy", "haul"]
    assert await load_gaps(redis_store) == []


async def test_buffered_entries_are_saved_when_the_journal_closes(redis_store):
    journal = Journal(redis_store, FakeClock())
    await reject_writes(redis_store)
    await record_entries(journal, build_entry())
    await accept_writes(redis_store)

    await journal.close()

    assert await read_change_types(redis_store) == ["deploy"]


async def test_full_buffer_drops_its_oldest_entries_and_records_a_gap(store):
    journal = Journal(store, FakeClock(), max_buffered_entries=2)

    await record_entries(journal, *(build_entry(age_seconds=age) for age in (40, 30, 20, 10)))

    assert [START_TIME - entry.at for entry in await read_entries(store)] == [20, 10]
    assert await load_gaps(store) == [Gap(START_TIME - 40, START_TIME - 30, GapCause.LOST_BUFFER)]


async def test_run_whose_process_exits_with_unsaved_entries_leaves_a_gap(redis_store):
    journal = Journal(redis_store, FakeClock())
    await journal.finish_run("maine", START_TIME - DAY)
    async with journal.open_recorder() as recorder:
        recorder.begin_writes()
        with anyio.fail_after(30):
            while not await load_gaps(redis_store):  # noqa: ASYNC110
                await anyio.sleep(0.01)
        gaps_while_running = await load_gaps(redis_store, now=START_TIME + 1)
        await reject_writes(redis_store)
        recorder.add_entry(build_entry())

    expected_gap = Gap(START_TIME, START_TIME + 3 * MINUTE, GapCause.UNFINISHED_RUN)
    assert gaps_while_running == []
    assert await load_gaps(redis_store) == [expected_gap]


async def test_journal_begins_at_the_first_run_of_each_connection(store):
    for connection_id, age_days in (("maine", 9), ("maine", 5), ("canada", 2)):
        await Journal(store, FakeClock()).finish_run(connection_id, START_TIME - age_days * DAY)

    coverage = await CoverageStore(store).load(START_TIME)

    assert coverage.begins_at == START_TIME - 9 * DAY
    assert coverage.complete_from == START_TIME - 2 * DAY


async def test_entry_is_trimmed_after_it_has_been_expired_for_a_day(store):
    clock = FakeClock()
    journal = Journal(store, clock)
    await record_entries(journal, build_entry("deploy", 401 * DAY))
    await record_entries(journal, build_entry("haul", 300 * DAY))
    entry_counts = []
    for elapsed_hours in (0, 23, 25):
        clock.time = START_TIME + elapsed_hours * HOUR
        await journal.finish_run("maine", START_TIME - 401 * DAY)
        entry_counts.append(len(await read_entries(store)))

    assert entry_counts == [2, 2, 1]
    assert (await CoverageStore(store).load(clock.time)).begins_at == START_TIME - 300 * DAY


async def test_repeated_clock_jumps_trim_nothing(store):
    clock = FakeClock()
    journal = Journal(store, clock)
    for offset_days in (0, 730, 0, 735, 0):
        clock.time = START_TIME + offset_days * DAY
        await record_entries(journal, build_entry(age_seconds=-offset_days * DAY))
        await journal.finish_run("maine", clock.time)

    assert len(await read_entries(store)) == 5


async def test_full_journal_drops_its_oldest_entries(store):
    journal = Journal(store, FakeClock(), max_entries=2 * MAX_PAGE_RECORDS)
    count = 5 * MAX_PAGE_RECORDS
    entries = [build_entry(age_seconds=count - index, set_id=str(index)) for index in range(count)]

    await record_entries(journal, *entries)

    indexes = [int(entry.set_id) for entry in await read_entries(store)]
    assert indexes == list(range(3 * MAX_PAGE_RECORDS, count))


async def test_truncated_page_loses_one_entry(sqlite_store):
    journal = Journal(sqlite_store, FakeClock())
    await record_entries(journal, build_entry("deploy"), build_entry("move"))
    await sqlite_store.execute_query(
        "UPDATE pages SET body = substr(body, 1, length(body) - 9) || x'ff00'"
    )

    await record_entries(journal, build_entry("haul"))

    assert await read_change_types(sqlite_store) == ["deploy", "haul"]
