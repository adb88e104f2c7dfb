"""Backup and restore, between both kinds of store."""

import gzip
import stat

import msgspec
import pytest

from app.errors import ConfigurationError
from app.storage.backup import create_backup, restore_backup, verify_backup
from app.storage.journal import Journal
from app.storage.journal_coverage import CoverageStore, Gap, GapCause
from app.storage.journal_reader import JournalReader
from app.storage.typed_store import TypedStore
from tests.support.harness import DAY, HOUR, START_TIME, FakeClock
from tests.support.journal import SET_ID, build_entry, read_entries, record_entries

RESTORE_TIME = START_TIME + HOUR


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state.backup"


async def populate_store(store):
    await TypedStore(store, "connection:maine").save("cursor", 7)
    await TypedStore(store, "any other group").save("é", b"\0\xff", expires=False)
    entries = [build_entry(age_seconds=DAY - index, note=str(index)) for index in range(600)]
    await record_entries(Journal(store, FakeClock()), *entries)


async def restore_file(store, path):
    return await restore_backup(store, verify_backup(path), RESTORE_TIME)


@pytest.mark.parametrize("is_from_redis", [False, True])
async def test_backup_moves_all_state_to_the_other_kind_of_store(
    sqlite_store, redis_store, path, is_from_redis
):
    source, target = (redis_store, sqlite_store) if is_from_redis else (sqlite_store, redis_store)
    await populate_store(source)
    await create_backup(source, path, START_TIME)

    await restore_file(target, path)

    assert set(await source.export_values()) <= set(await target.export_values())
    assert await JournalReader(target).list_set_entries(SET_ID) == await read_entries(source)


async def test_export_reports_which_values_expire(store):
    await populate_store(store)

    expires_by_group = {value.group: value.expires for value in await store.export_values()}

    assert expires_by_group == {"connection:maine": True, "any other group": False}


async def test_restore_records_a_gap_from_the_time_of_the_backup(store, path):
    await populate_store(store)
    await create_backup(store, path, START_TIME)

    await restore_file(store, path)

    coverage = await CoverageStore(store).load(RESTORE_TIME)
    assert coverage.gaps == [Gap(START_TIME, RESTORE_TIME, GapCause.RESTORE)]


async def test_restore_replaces_values_but_keeps_the_current_login_and_leases(store, path):
    await populate_store(store)
    login = TypedStore(store, "edgetech-login:abc")
    await login.save("tokens", "revoked")
    await create_backup(store, path, START_TIME)
    await login.save("tokens", "rotated")
    await TypedStore(store, "connection:maine").save("cursor", 8)
    await TypedStore(store, "overrides").save("later", 1)
    lock = store.create_lock("run", 30)
    await lock.acquire()

    await restore_file(store, path)

    assert await TypedStore(store, "connection:maine").load("cursor", int) == 7
    assert await store.items("overrides") == {}
    assert await login.load("tokens", str) == "rotated"
    assert await lock.renew()


async def test_repeated_restore_keeps_newer_entries_and_duplicates_none(
    sqlite_store, redis_store, path
):
    await populate_store(sqlite_store)
    await create_backup(sqlite_store, path, START_TIME)
    await record_entries(Journal(redis_store, FakeClock()), build_entry("haul"))

    added_counts = [await restore_file(redis_store, path) for _ in range(2)]

    assert added_counts == [600, 0]
    assert [entry.change_type for entry in await read_entries(redis_store)] == ["deploy"] * 600 + [
        "haul"
    ]


async def test_backup_is_private_and_leaves_no_temporary_file(sqlite_store, tmp_path):
    await populate_store(sqlite_store)
    path = tmp_path / "backups" / "state.backup"
    path.parent.mkdir()
    path.touch(mode=0o644)

    for _ in range(2):
        await create_backup(sqlite_store, path, START_TIME)

    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert list(path.parent.iterdir()) == [path]


async def test_store_without_a_connection_is_not_backed_up(store, path):
    with pytest.raises(ConfigurationError, match="No connection is recorded"):
        await create_backup(store, path, START_TIME)

    assert not path.exists()


async def test_backup_does_not_overwrite_another_kind_of_file(sqlite_store, tmp_path):
    await populate_store(sqlite_store)

    with pytest.raises(ConfigurationError, match="is not a gearsync backup"):
        await create_backup(sqlite_store, tmp_path / "state.sqlite3", START_TIME)


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda content: b"",
        lambda content: content[:-1],
        lambda content: content[: len(content) // 2],
        lambda content: content[:500] + bytes([content[500] ^ 1]) + content[501:],
        lambda content: b"SQLite format 3\0",
        lambda content: gzip.compress(b"{}\n"),
    ],
    ids=["empty", "last byte", "half", "one bit", "not gzip", "other gzip"],
)
async def test_damaged_file_is_rejected(sqlite_store, path, corrupt):
    await populate_store(sqlite_store)
    await create_backup(sqlite_store, path, START_TIME)
    path.write_bytes(corrupt(path.read_bytes()))

    with pytest.raises(ConfigurationError, match="is damaged"):
        verify_backup(path)


def test_newer_file_format_is_rejected(path):
    path.write_bytes(gzip.compress(b'{"gearsync_backup": 2}\n'))

    with pytest.raises(ConfigurationError, match="newer gearsync"):
        verify_backup(path)


async def test_newer_value_format_is_rejected(sqlite_store, path):
    await sqlite_store.put("connection:maine", "cursor", msgspec.msgpack.encode((2, 7)))
    await create_backup(sqlite_store, path, START_TIME)

    with pytest.raises(ConfigurationError, match="newer gearsync"):
        verify_backup(path)
