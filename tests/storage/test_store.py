"""The contract of both stores, and the state that is kept in them."""

import asyncio
import json
import shutil
import sqlite3
import stat
import subprocess
import time
from pathlib import Path

import msgspec
import pytest

from app.errors import ConfigurationError, StateUnavailableError
from app.storage.base import MAX_PAGE_RECORDS, LogBatch
from app.storage.factory import open_store
from app.storage.redis import RedisStore
from app.storage.sqlite import SqliteStore, load_recreation_time
from app.storage.typed_store import TypedStore
from tests.conftest import find_free_port, is_listening, require_executable, wait_until
from tests.support.harness import DAY, HOUR, build_settings, get_issue_names

FORMAT_1 = Path(__file__).with_name("state-format-1.json")


@pytest.fixture(params=["sqlite", "redis"])
def port(request):
    return request.param == "redis" and request.getfixturevalue("redis_server").port


@pytest.fixture
async def replicas(port, tmp_path):
    stores = [RedisStore("127.0.0.1", port, 0) if port else SqliteStore(tmp_path) for _ in range(2)]
    yield stores
    for store in stores:
        await store.close()


async def test_values_are_shared_and_namespaced_by_group(replicas):
    first, second = replicas
    for group, name, value in (
        ("a", "x", b"old"),
        ("a", "x", b"\0new"),
        ("a", "é'", b""),
        ("b", "x", b"b"),
    ):
        await first.put(group, name, value)
    assert await second.items("a") == {"x": b"\0new", "é'": b""}
    await first.delete("a", "x")
    assert [await second.get(group, "x") for group in "abc"] == [None, b"b", None]


async def test_lock_has_one_holder_until_it_is_released(replicas):
    locks = [store.create_lock("run", 30) for store in replicas * 3]
    acquired = await asyncio.gather(*(lock.acquire() for lock in locks))
    assert sum(acquired) == 1
    holder = locks[acquired.index(True)]
    contender = locks[acquired.index(False)]
    await contender.release()
    assert not await contender.renew()
    assert await holder.renew()
    assert await replicas[0].create_lock("another", 30).acquire()
    await holder.release()
    assert await contender.acquire()


async def test_open_waits_for_concurrent_database_initialization(tmp_path):
    second = sqlite3.connect(tmp_path / "state.sqlite3", isolation_level=None)
    second.execute("BEGIN IMMEDIATE")
    asyncio.get_running_loop().call_later(0.2, second.close)
    store = SqliteStore(tmp_path)
    await store.put("a", "x", b"kept")
    assert await store.get("a", "x") == b"kept"
    await store.close()


async def test_expired_lock_is_reacquired_and_previous_holder_cannot_modify_it(replicas):
    old = replicas[0].create_lock("run", 0.1)
    new = replicas[1].create_lock("run", 30)
    assert await old.acquire()
    await asyncio.sleep(0.2)
    assert await new.acquire()
    assert not await old.renew()
    await old.release()
    assert await new.renew()


async def test_corrupt_value_reads_as_none_and_newer_format_is_rejected(replicas):
    store = replicas[0]
    typed_store = TypedStore(replicas[0], "group")
    await store.put("group", "damaged", b"\xc1")
    await store.put("group", "newer", msgspec.msgpack.encode((2, 7)))
    assert await typed_store.load("damaged", int) is None
    with pytest.raises(StateUnavailableError, match="newer gearsync"):
        await typed_store.load("newer", int)


@pytest.mark.parametrize(
    "corrupt_value",
    [b"", b"\x92\x7f\x07", b"\x92\x01\xa1\xff", b"\x92\x01" + b"\x91" * 100_000],
    ids=range(4),
)
async def test_corrupt_value_is_repaired_on_save(replicas, corrupt_value):
    typed_store = TypedStore(replicas[0], "group")
    await replicas[0].put("group", "name", corrupt_value)
    assert await typed_store.load("name", str) is None
    assert await typed_store.load_all(str) == {}
    await typed_store.save("name", "valid")
    assert await typed_store.load("name", str) == "valid"


async def test_log_is_shared_in_pages_and_append_is_idempotent(replicas):
    first, second = (store.open_log("name") for store in replicas)
    batches = [
        LogBatch(1, 10, 20, b"\0a", b"\xff\0"),
        LogBatch(MAX_PAGE_RECORDS, 5, 30, b"b", b"B"),
        LogBatch(MAX_PAGE_RECORDS, 5, 30, b"b", b"B"),
        LogBatch(1, 40, 40, b"c", b"C"),
        LogBatch(1, 2 * DAY, 2 * DAY, b"d", b"D"),
    ]
    assert [await first.append(batch) for batch in batches] == [True, False, False, True, True]
    pages = await second.list_pages()
    assert [page[1:] for page in pages] == [
        (MAX_PAGE_RECORDS + 1, 5, 30),
        (1, 40, 40),
        (1, 2 * DAY, 2 * DAY),
    ]
    assert await second.read_summaries(pages) == [b"\0ab", b"c", b"d"]
    await first.delete_pages(pages[1:2])
    await first.append(LogBatch(1, 2 * DAY, 2 * DAY, b"e", b"E"))
    assert await second.read_bodies(pages) == [b"\xff\0B", b"", b"DE"]
    assert await replicas[0].open_log("another").list_pages() == []


async def test_store_check_passes_and_leaves_no_data(replicas, port):
    store = replicas[0]
    await store.check_health()
    if port:
        assert await store.redis.keys() == []
    else:
        assert [
            await store.execute_query(f"SELECT * FROM {table}")
            for table in ("entries", "locks", "pages")
        ] == [[]] * 3


async def test_expiry_can_be_removed_from_value(replicas, port):
    async def has_expiry():
        if port:
            return await store.redis.ttl("gearsync:login") > 0
        return await store.execute_query("SELECT expires FROM entries") != [(None,)]

    store = replicas[0]
    await TypedStore(store, "login").save("tokens", 1)
    assert await has_expiry()
    await TypedStore(store, "login").save("tokens", 2, expires=False)
    assert not await has_expiry()
    assert await TypedStore(replicas[1], "login").load("tokens", int) == 2


async def test_lock_with_far_future_expiry_still_expires(replicas, port):
    store = replicas[0]
    assert await store.create_lock("run", 0.1).acquire()
    if port:
        await store.redis.set("gearsync:lease:run", "crashed", ex=DAY)
    else:
        await store.execute_query("UPDATE locks SET expires = ?", time.time() + DAY)
    lock = replicas[1].create_lock("run", 0.1)
    async with asyncio.timeout(30):
        while not await lock.acquire():  # noqa: ASYNC110
            await asyncio.sleep(0.05)
    assert not await store.create_lock("run", 30).renew()


async def test_redis_keys_of_wrong_type_are_repaired(redis_server):
    store = RedisStore("127.0.0.1", redis_server.port)
    await store.redis.mset(
        dict.fromkeys(["gearsync:read", "gearsync:written", "gearsync:log:name:bodies"], "junk")
    )
    await store.put("written", "name", b"valid")
    assert await store.items("read") == {}
    assert await store.get("written", "name") == b"valid"
    assert await store.open_log("name").append(LogBatch(1, 0, 0, b"a", b"A"))
    await store.close()


async def test_sqlite_values_of_the_wrong_type_read_as_none(tmp_path):
    store = SqliteStore(tmp_path)
    await store.execute_query(
        "INSERT INTO entries (grp, name, value) VALUES ('g', 'a', NULL), ('g', 'b', 1.5)"
    )
    await store.execute_query(
        "INSERT INTO entries (grp, name, value) "
        "VALUES ('g', CAST(x'ff' AS TEXT), CAST(x'ff' AS TEXT))"
    )
    assert await TypedStore(store, "g").load_all(int) == {}
    assert await TypedStore(store, "g").load("a", int) is None
    await store.close()


@pytest.mark.parametrize("offset", [0, 44, 110, 4096], ids=["magic", "header", "schema", "table"])
async def test_corrupt_database_file_is_renamed_and_recreated(tmp_path, offset, caplog):
    store = SqliteStore(tmp_path)
    file = tmp_path / "state.sqlite3"
    await store.put("group", "name", b"old")
    assert await load_recreation_time(store) is None
    await store.close()
    damaged = file.read_bytes()[:offset].ljust(file.stat().st_size, b"\xa5")
    file.write_bytes(damaged)
    assert await store.get("group", "name") is None
    assert await load_recreation_time(store) is not None
    await store.check_health()
    assert damaged in [path.read_bytes() for path in tmp_path.glob("*.damaged-*")]
    assert "was damaged" in caplog.text
    await store.close()


async def test_process_reopens_recreated_database_file(tmp_path):
    running = SqliteStore(tmp_path / "state")
    restarted = SqliteStore(tmp_path / "state")
    await running.put("group", "name", b"old")
    shutil.rmtree(tmp_path / "state")
    assert await restarted.create_lock("run", 30).acquire()
    assert not await running.create_lock("run", 30).acquire()
    await running.close()
    await restarted.close()


async def test_unsupported_sqlite_version_fails_check(tmp_path):
    with pytest.raises(StateUnavailableError, match=r"SQLite 3\.31\.1, .* needs 3\.35 or later"):
        await SqliteStore(tmp_path, version=(3, 31, 1)).check_health()


async def test_world_readable_file_is_made_private(tmp_path):
    sqlite3.connect(tmp_path / "state.sqlite3").close()
    (tmp_path / "state.sqlite3").chmod(0o666)
    store = SqliteStore(tmp_path)
    await store.check_health()
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()} == {0o600}
    await store.close()


@pytest.fixture
def tls_redis_port(tmp_path):
    """The port of a Redis with TLS, the certificate cert.pem and the password s3c/ret."""
    port = find_free_port()
    certificate = (
        "req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem -subj /CN=test -addext"
    )
    command = [require_executable("openssl"), *certificate.split(), "subjectAltName=IP:127.0.0.1"]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    tls = (
        f"--port 0 --tls-port {port} --tls-auth-clients no "
        "--tls-cert-file cert.pem --tls-key-file key.pem"
    )
    command = [
        require_executable("redis-server"),
        "--bind",
        "127.0.0.1",
        "--requirepass",
        "s3c/ret",
        *tls.split(),
    ]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.DEVNULL) as process:
        wait_until(lambda: is_listening(port))
        yield port
        process.kill()


async def test_redis_supports_password_and_tls_without_leaking_password(tls_redis_port, tmp_path):
    async def check_store(password, query):
        url = f"REDISS://:{password}@127.0.0.1:{tls_redis_port}/3{query}"
        store = open_store(
            build_settings({"REDIS_URL": url, "REDIS_HOST": "unused.example"}, tmp_path)
        )
        try:
            await store.check_health()
        except StateUnavailableError as error:
            return str(error)
        finally:
            await store.close()
        return store.description

    ca_query = f"?ssl_ca_certs={tmp_path}/cert.pem"
    assert await check_store("s3c%2Fret", ca_query) == f"Redis at 127.0.0.1:{tls_redis_port}"
    wrong = await check_store("s3c-wrong", ca_query)
    untrusted = await check_store("s3c%2Fret", "")
    assert "rejected the password" in wrong
    assert "not trusted" in untrusted
    assert "s3c" not in wrong + untrusted


@pytest.mark.parametrize(
    "url", ["redis://:s3c/ret@127.0.0.1", "redis://u:123#s3c@127.0.0.1", "redis://127.0.0.1?s3c=1"]
)
def test_invalid_redis_url_is_not_echoed(tmp_path, url):
    with pytest.raises(ConfigurationError, match="REDIS_URL cannot be read") as raised:
        open_store(build_settings({"REDIS_URL": url}, tmp_path))
    assert "s3c" not in str(raised.value)


async def test_sqlite_file_has_owner_only_permissions(harness):
    await harness.run_sync()
    state_directory = harness.directory / "state"
    assert {
        stat.S_IMODE(path.stat().st_mode) & 0o077
        for path in (state_directory, *state_directory.iterdir())
    } == {0}


async def test_state_size_scales_with_live_sets_not_history(harness):
    harness.get_config()["send_observations"] = True
    harness.sandbox.fleet.populate(20)
    sizes = []
    for _ in range(40):
        harness.advance_clock(10 * DAY)
        for trawl in list(harness.sandbox.fleet.deployed_trawls):
            harness.sandbox.fleet.haul_trawl(trawl, harness.get_time_ago(2 * HOUR))
            harness.sandbox.fleet.deploy_trawl(
                trawl.manufacturer, harness.get_time_ago(HOUR), trap_count=2
            )
        await harness.run_sync("edgetech")
        await harness.run_sync("rmwhub")
        sizes.append(
            (await harness.store.execute_query("SELECT sum(length(value)) FROM entries"))[0][0]
        )
    assert not harness.sandbox.find_mismatches()
    assert sizes[-1] <= 1.05 * sizes[15]


async def populate_all_state_types(harness):
    """Replay a fixed scenario that stores every type of state."""
    fleet = harness.sandbox.fleet
    harness.get_config()["send_observations"] = True
    harness.tracker.rotates_refresh_token = True
    harness.tracker.access_token = "expired"
    stale = fleet.deploy_trawl("RMWHub", harness.get_time_ago(9 * DAY), trap_count=1)
    successor = harness.hub.deploy_set(
        harness.generate_positions(1),
        harness.get_time_ago(DAY),
        trap_ids=[stale.record["traps"][0]["trap_id"]],
        set_id=fleet.generate_id(),
    )
    fleet.deploy_trawl("EdgeTech", harness.get_time_ago(DAY))
    harness.hub.deploy_set(harness.generate_positions(1), harness.get_time_ago(HOUR), set_id="junk")
    for connection_id in ("rmwhub", "edgetech"):
        await harness.run_sync(connection_id)
    harness.hub.retrieve_set(successor, harness.get_time_ago(HOUR), harness.get_time_ago(HOUR))
    harness.sandbox.portal.inject_fault("observations")
    await harness.run_failing_sync()
    harness.sandbox.portal.clear_faults()


async def test_format_1_state_loads_completely(harness):
    await populate_all_state_types(harness)
    await harness.delete_state()
    for group, name, value in json.loads(FORMAT_1.read_text()):
        await harness.store.put(group, name, bytes.fromhex(value))
    status = await harness.runner.status_store.load_records(harness.clock.now())
    assert status["edgetech"].last_success == harness.clock.now()
    assert "sensors" in status["rmwhub"].error
    harness.hub.requests.clear()
    harness.sandbox.pubsub.events.clear()
    harness.tracker.access_token = "revoked"
    writes = harness.sandbox.write_count
    harness.sandbox.fleet.move_trawl(harness.sandbox.fleet.deployed_trawls[-1])
    assert (await harness.run_sync("edgetech"))["relayed"][0][
        "sets_updated"
    ] == 1  # the rotated token and the relay
    assert get_issue_names((await harness.run_sync("rmwhub"))["set_aside"]) == ["junk"]
    assert not harness.get_events("CustomLog")
    assert harness.sandbox.write_count == writes + 2  # the stale set is not deployed again
    # The upload records were loaded.
    assert not any("search_own" in request.url.path for request in harness.hub.requests)
    assert (
        harness.sandbox.portal.observations[-1][0]["additional"]["event_type"] == "trap_retrieved"
    )
