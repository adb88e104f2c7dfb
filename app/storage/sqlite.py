"""State in one SQLite file, which processes on the same machine can share.

Statements run one at a time on a worker thread. Only its owner can read the file, since it holds
tokens and positions. A corrupt file is renamed and recreated; other processes detect the new inode.
"""

import logging
import sqlite3
import stat
import threading
import time
import uuid
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, override

import anyio
from tenacity import Retrying, retry_if_exception, stop_after_delay, wait_fixed

from app.errors import StateUnavailableError
from app.storage.base import (
    MAX_PAGE_RECORDS,
    MAX_PAGE_SPAN_SECONDS,
    METADATA_GROUP,
    RETENTION_SECONDS,
    AppendLog,
    Lock,
    LogBatch,
    LogPage,
    Store,
    StoredValue,
)
from app.storage.typed_store import TypedStore, encode_value

logger = logging.getLogger(__name__)


_MIN_SQLITE_VERSION = (3, 35)  # the first with RETURNING
_BUSY_TIMEOUT_SECONDS = 5
_FILE_SUFFIXES = ("-wal", "-shm", "")
_RECREATION_TIME_KEY = "recreated-at"
_REPLACE_VALUE_SQL = "REPLACE INTO entries VALUES (?, ?, ?, ?)"
_SCHEMA = """
PRAGMA journal_mode = WAL;
CREATE TABLE IF NOT EXISTS entries (
    grp TEXT, name TEXT, expires REAL, value BLOB, PRIMARY KEY (grp, name)
);
CREATE TABLE IF NOT EXISTS locks (name TEXT PRIMARY KEY, holder TEXT, expires REAL);
CREATE TABLE IF NOT EXISTS pages (
    number INTEGER PRIMARY KEY AUTOINCREMENT,
    log TEXT, records INT, earliest INT, latest INT, summary BLOB, body BLOB
);
CREATE INDEX IF NOT EXISTS page_heads ON pages (log, number, records, earliest, latest);
"""


class SqliteStore(Store):
    """The store of one machine, in `directory`."""

    def __init__(
        self, directory: Path, version: tuple[int, ...] = sqlite3.sqlite_version_info
    ) -> None:
        self._path = directory.expanduser() / "state.sqlite3"
        self.description = f"SQLite at {self._path}"
        self._version = version
        self._thread_limiter = anyio.CapacityLimiter(1)
        # A cancelled caller leaves the limiter while its statement still runs.
        self._connection_lock = threading.Lock()
        self._db: sqlite3.Connection | None = None
        self._inode: int | None = None

    @override
    async def get(self, group: str, name: str) -> bytes | None:
        rows = await self.execute_query(
            "SELECT CAST(value AS BLOB) FROM entries WHERE grp = ? AND name = ?", group, name
        )
        return rows[0][0] if rows else None

    @override
    async def put(self, group: str, name: str, value: bytes, *, expires: bool = True) -> None:
        await self.execute_query(_REPLACE_VALUE_SQL, group, name, _get_expiry_time(expires), value)

    @override
    async def delete(self, group: str, name: str) -> None:
        await self.execute_query("DELETE FROM entries WHERE grp = ? AND name = ?", group, name)

    @override
    async def items(self, group: str) -> dict[str, bytes]:
        rows = await self.execute_query(
            "SELECT CAST(name AS BLOB), CAST(value AS BLOB) FROM entries WHERE grp = ?", group
        )
        return {
            name.decode(errors="replace"): value
            for name, value in rows
            if None not in (name, value)
        }

    @override
    async def list_groups(self) -> list[str]:
        rows = await self.execute_query("SELECT DISTINCT CAST(grp AS BLOB) FROM entries")
        return [group.decode(errors="replace") for (group,) in rows if group is not None]

    @override
    async def export_values(self) -> list[StoredValue]:
        rows = await self.execute_query(
            "SELECT CAST(grp AS BLOB), CAST(name AS BLOB), CAST(value AS BLOB), expires NOTNULL "
            "FROM entries WHERE grp NOTNULL AND name NOTNULL AND value NOTNULL"
        )
        return [
            StoredValue(
                group.decode(errors="replace"), name.decode(errors="replace"), value, bool(expires)
            )
            for group, name, value, expires in rows
        ]

    @override
    async def replace_groups(self, groups: Collection[str], values: Sequence[StoredValue]) -> None:
        rows = [
            (group, name, _get_expiry_time(expires), value)
            for group, name, value, expires in values
        ]

        def replace_rows(db: sqlite3.Connection) -> None:
            with db:
                db.execute("BEGIN IMMEDIATE")
                db.executemany("DELETE FROM entries WHERE grp = ?", [(group,) for group in groups])
                db.executemany(_REPLACE_VALUE_SQL, rows)

        await self.run_in_thread(replace_rows)

    @override
    def create_lock(self, name: str, ttl_seconds: float) -> Lock:
        return _SqliteLock(self, name, ttl_seconds)

    @override
    def open_log(self, name: str) -> AppendLog:
        return _SqliteLog(self, name)

    @override
    async def close(self) -> None:
        def close_under_lock() -> None:
            with self._connection_lock:
                self._close_connection()

        with anyio.CancelScope(shield=True):
            await anyio.to_thread.run_sync(close_under_lock, limiter=self._thread_limiter)

    async def execute_query(self, sql: str, *values: object, **named: object) -> list[Any]:
        return await self.run_in_thread(lambda db: db.execute(sql, named or values).fetchall())

    async def run_in_thread[T](self, work: Callable[[sqlite3.Connection], T]) -> T:
        return await anyio.to_thread.run_sync(
            self._run_locked, work, abandon_on_cancel=True, limiter=self._thread_limiter
        )

    def _run_locked[T](self, work: Callable[[sqlite3.Connection], T]) -> T:
        with self._connection_lock:
            try:
                return self._run_with_repair(work)
            except (sqlite3.Error, OSError) as error:
                self._close_connection()
                raise StateUnavailableError(
                    f"The state store ({self.description}) cannot be used: {error}. "
                    "Check that STATE_DIR is writable and has free space."
                ) from None

    def _run_with_repair[T](self, work: Callable[[sqlite3.Connection], T]) -> T:
        try:
            return work(self._get_connection())
        except (sqlite3.Error, UnicodeDecodeError) as error:
            if not _is_corruption_error(error):
                raise
        self._quarantine_corrupt_file()
        return work(self._get_connection())

    def _get_connection(self) -> sqlite3.Connection:
        if self._db and self._is_same_file():
            return self._db
        self._close_connection()
        self._require_version()
        self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with suppress(FileExistsError):
            self._path.touch(mode=0o600, exist_ok=False)
        self._restrict_permissions()
        self._inode = self._path.stat().st_ino
        self._db = sqlite3.connect(
            self._path, timeout=_BUSY_TIMEOUT_SECONDS, isolation_level=None, check_same_thread=False
        )
        self._db.create_function("uptime", 0, time.monotonic)
        _create_schema(self._db)
        self._db.execute("DELETE FROM entries WHERE expires < ?", (time.time(),))
        return self._db

    def _require_version(self) -> None:
        if self._version < _MIN_SQLITE_VERSION:
            actual_version = ".".join(map(str, self._version))
            required_version = ".".join(map(str, _MIN_SQLITE_VERSION))
            raise StateUnavailableError(
                f"This Python has SQLite {actual_version}, and the state store needs "
                f"{required_version} or later. Use a Python with a newer SQLite, or the Docker "
                "image, or set REDIS_URL."
            )

    def _is_same_file(self) -> bool:
        try:
            return self._path.stat().st_ino == self._inode
        except FileNotFoundError:
            return False

    def _restrict_permissions(self) -> None:
        for suffix in _FILE_SUFFIXES:
            file = Path(f"{self._path}{suffix}")
            try:
                mode = file.stat().st_mode
                if stat.S_ISREG(mode) and mode & 0o077:
                    file.chmod(mode & 0o700)
            except FileNotFoundError:
                continue
            except PermissionError:
                logger.warning(
                    "%s is readable by other users. Run chmod 600 on it as its owner.", file
                )

    def _quarantine_corrupt_file(self) -> None:
        if not self._is_same_file():  # another process has already recreated it
            self._close_connection()
            return
        timestamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        quarantine_path = f"{self._path}.damaged-{timestamp}"
        for suffix in _FILE_SUFFIXES:
            with suppress(FileNotFoundError):
                Path(f"{self._path}{suffix}").replace(f"{quarantine_path}{suffix}")
        logger.warning(
            "The state file was damaged, and was renamed to %s. The journal, overrides and "
            "blocked changes were lost. Run `gearsync restore` if you have a backup.",
            quarantine_path,
        )
        self._close_connection()
        row = (METADATA_GROUP, _RECREATION_TIME_KEY, None, encode_value(int(time.time())))
        self._get_connection().execute(_REPLACE_VALUE_SQL, row)

    def _close_connection(self) -> None:
        if self._db:
            self._db.close()
            self._db = None


async def load_recreation_time(store: Store) -> int | None:
    """Return when the store was recreated because its SQLite file was corrupt, if it was."""
    return await TypedStore(store, METADATA_GROUP).load(_RECREATION_TIME_KEY, int)


def _get_expiry_time(expires: bool) -> float | None:
    return time.time() + RETENTION_SECONDS if expires else None


def _create_schema(db: sqlite3.Connection) -> None:
    """SQLite waits for a busy file by itself, except while it switches a new one to WAL."""
    retry_while_busy = Retrying(
        retry=retry_if_exception(
            lambda error: _get_primary_error_code(error) == sqlite3.SQLITE_BUSY
        ),
        stop=stop_after_delay(_BUSY_TIMEOUT_SECONDS),
        wait=wait_fixed(0.01),
        reraise=True,
    )
    retry_while_busy(db.executescript, _SCHEMA)


def _get_primary_error_code(error: BaseException) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _is_corruption_error(error: Exception) -> bool:
    if isinstance(error, UnicodeDecodeError):  # SQLite's message quoted a damaged schema
        return True
    is_unreadable = _get_primary_error_code(error) in (
        sqlite3.SQLITE_CORRUPT,
        sqlite3.SQLITE_NOTADB,
    )
    return is_unreadable or "unsupported file format" in str(error)


class _SqliteLock:
    """Timed by the machine's monotonic clock, which processes share and nobody can set.

    That clock resets on reboot, so an expiry more than `ttl_seconds` ahead also counts as expired.
    """

    def __init__(self, store: SqliteStore, name: str, ttl_seconds: float) -> None:
        self._store = store
        self._parameters = {"name": name, "holder": uuid.uuid4().hex, "seconds": ttl_seconds}

    async def acquire(self) -> bool:
        return await self._execute_update(
            "INSERT INTO locks VALUES (:name, :holder, uptime() + :seconds) "
            "ON CONFLICT (name) DO UPDATE SET holder = :holder, expires = uptime() + :seconds "
            "WHERE expires IS NULL OR expires NOT BETWEEN uptime() AND uptime() + :seconds"
        )

    async def renew(self) -> bool:
        return await self._execute_update(
            "UPDATE locks SET expires = uptime() + :seconds "
            "WHERE name = :name AND holder = :holder AND expires > uptime()"
        )

    async def release(self) -> None:
        await self._execute_update("DELETE FROM locks WHERE name = :name AND holder = :holder")

    async def _execute_update(self, sql: str) -> bool:
        def execute_without_fsync(db: sqlite3.Connection) -> bool:
            # A lock need not survive a power failure.
            db.execute("PRAGMA synchronous = NORMAL")
            try:
                return bool(db.execute(f"{sql} RETURNING 1", self._parameters).fetchall())
            finally:
                db.execute("PRAGMA synchronous = FULL")

        return await self._store.run_in_thread(execute_without_fsync)


class _SqliteLog:
    """One row for each page."""

    _LAST_PAGE_CONDITION = "number = (SELECT max(number) FROM pages WHERE log = :log)"

    def __init__(self, store: SqliteStore, name: str) -> None:
        self._store, self._name = store, name

    async def append(self, batch: LogBatch) -> bool:
        values = {
            **batch._asdict(),
            "log": self._name,
            "max_records": MAX_PAGE_RECORDS,
            "span": MAX_PAGE_SPAN_SECONDS,
        }

        def append_to_last_or_new_page(db: sqlite3.Connection) -> bool:
            with db:
                db.execute("BEGIN IMMEDIATE")
                is_repeat = db.execute(
                    f"SELECT 1 FROM pages WHERE {self._LAST_PAGE_CONDITION} "
                    "AND instr(summary, :summary)",
                    values,
                ).fetchall()
                if is_repeat:
                    return False
                extended = db.execute(
                    "UPDATE pages SET records = records + :records, "
                    "earliest = min(earliest, :earliest), latest = max(latest, :latest), "
                    "summary = CAST(summary || :summary AS BLOB), "
                    "body = CAST(body || :body AS BLOB) "
                    f"WHERE {self._LAST_PAGE_CONDITION} AND records < :max_records "
                    "AND max(latest, :latest) - min(earliest, :earliest) <= :span",
                    values,
                )
                if extended.rowcount:
                    return False
                db.execute(
                    "INSERT INTO pages "
                    "VALUES (NULL, :log, :records, :earliest, :latest, :summary, :body)",
                    values,
                )
                return True

        return await self._store.run_in_thread(append_to_last_or_new_page)

    async def list_pages(self) -> list[LogPage]:
        rows = await self._store.execute_query(
            "SELECT number, records, earliest, latest FROM pages WHERE log = ? ORDER BY number",
            self._name,
        )
        return [LogPage(*row) for row in rows if all(isinstance(column, int) for column in row)]

    async def read_summaries(self, pages: Sequence[LogPage]) -> list[bytes]:
        return await self._read_column("summary", pages)

    async def read_bodies(self, pages: Sequence[LogPage]) -> list[bytes]:
        return await self._read_column("body", pages)

    async def delete_pages(self, pages: Sequence[LogPage]) -> None:
        await self._store.execute_query(f"DELETE FROM pages WHERE {_build_page_condition(pages)}")

    async def _read_column(self, column: str, pages: Sequence[LogPage]) -> list[bytes]:
        condition = _build_page_condition(pages)
        rows = await self._store.execute_query(
            f"SELECT number, CAST({column} AS BLOB) FROM pages WHERE {condition}"
        )
        values_by_number = dict(rows)
        return [values_by_number.get(page.number) or b"" for page in pages]


def _build_page_condition(pages: Sequence[LogPage]) -> str:
    return f"number IN ({', '.join(str(page.number) for page in pages)})"
