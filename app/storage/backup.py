"""Backup and restore of the whole store, between SQLite and Redis, while the service runs.

A backup is gzip-compressed JSON lines: a header, the values, and the journal's pages. Gzip's
checksum detects a corrupt or truncated file. Locks are not included.
"""

import gzip
import os
import tempfile
import uuid
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import anyio
import msgspec
from xxhash import xxh3_128_intdigest

from app.errors import ConfigurationError, StateUnavailableError
from app.storage.base import (
    CONNECTION_GROUP_PREFIX,
    LOGIN_GROUP_PREFIX,
    STATUS_GROUP,
    Store,
    StoredValue,
)
from app.storage.journal import JournalEntry, build_log_batch, encode_entry
from app.storage.journal_coverage import (
    COVERAGE_GROUP,
    JOURNAL_LOG_NAME,
    CoverageStore,
    Gap,
    GapCause,
)
from app.storage.journal_reader import JournalReader, decode_page
from app.storage.migrations import migrate_store
from app.storage.restore_id import renew_restore_id
from app.storage.sqlite import load_recreation_time
from app.storage.typed_store import Timestamp, decode_value

BACKUP_FORMAT_VERSION = 1
_MAX_HEADER_BYTES = 4096
_DECODE_ERRORS = (gzip.BadGzipFile, EOFError, zlib.error, msgspec.DecodeError, ValueError)


class _Version(msgspec.Struct):
    """The part of the header that every format has."""

    gearsync_backup: int


class _Header(_Version):
    created_at: Timestamp


class _ValueRecord(msgspec.Struct, tag="value"):
    value: StoredValue


class _PageRecord(msgspec.Struct, tag="page"):
    body: bytes


@dataclass(frozen=True)
class Backup:
    """A backup file that was written or verified. Its journal stays on disk."""

    path: Path
    created_at: int
    values: list[StoredValue]
    entry_count: int


async def create_backup(store: Store, path: Path, now: int) -> Backup:
    """Write a file that only its owner can read. A failure leaves `path` as it was."""
    _require_replaceable(path)
    recreated_at = await load_recreation_time(store)
    values = await store.export_values()
    groups = {value.group for value in values}
    has_connection_state = any(group.startswith(CONNECTION_GROUP_PREFIX) for group in groups)
    if STATUS_GROUP not in groups and not has_connection_state:
        raise ConfigurationError(
            f"No connection is recorded in {store.description}, so no backup was written. "
            "Set STATE_DIR or REDIS_URL to the service's value."
        )
    pages = await store.open_log(JOURNAL_LOG_NAME).list_pages()

    entry_count = 0
    with tempfile.NamedTemporaryFile(
        dir=path.parent, prefix=".backup-", delete_on_close=False
    ) as file:
        with gzip.GzipFile(filename="", mode="wb", fileobj=file, compresslevel=3) as archive:
            archive.write(_encode_line(_Header(BACKUP_FORMAT_VERSION, now)))
            archive.writelines(_encode_line(_ValueRecord(value)) for value in values)
            async for bodies in JournalReader(store).read_page_bodies(pages):
                for body in bodies.values():
                    archive.write(_encode_line(_PageRecord(body)))
                    entry_count += body.count(b"\n")
        if await load_recreation_time(store) != recreated_at:
            raise StateUnavailableError(
                f"{store.description} was found damaged during the backup, so none was written."
            )
        file.flush()
        os.fsync(file.fileno())
        file.close()
        await anyio.Path(file.name).replace(path)
    return Backup(path, now, values, entry_count)


def verify_backup(path: Path) -> Backup:
    """Read the whole file. Raises ConfigurationError if it is damaged or has a newer format."""
    header = _read_header(path)
    values = []
    entry_count = 0
    for record in _iter_records(path):
        if isinstance(record, _PageRecord):
            entry_count += record.body.count(b"\n")
            continue
        try:
            decode_value(record.value.value, msgspec.Raw)
        except StateUnavailableError:
            raise _build_newer_format_error(path) from None
        values.append(record.value)
    return Backup(path, header.created_at, values, entry_count)


async def restore_backup(store: Store, backup: Backup, now: int) -> int:
    """Replace the values, and add the entries that the journal lacks. Returns their count.

    No entry is deleted, so an interrupted restore can be repeated.
    """
    current_groups = set(await store.list_groups())
    gap = Gap(min(backup.created_at, now), now, GapCause.RESTORE)
    await CoverageStore(store).save_gap(uuid.uuid4().hex, gap)
    added_count = await _merge_journal(store, backup.path)

    # EdgeTech can rotate its refresh token, which revokes the one in a backup.
    login_groups = {group for group in current_groups if group.startswith(LOGIN_GROUP_PREFIX)}
    values = [value for value in backup.values if value.group not in login_groups]
    values = renew_restore_id(values)
    replaced_groups = current_groups.union(value.group for value in values)
    await store.replace_groups(replaced_groups - login_groups - {COVERAGE_GROUP}, values)
    await migrate_store(store, now)
    return added_count


async def _merge_journal(store: Store, path: Path) -> int:
    log = store.open_log(JOURNAL_LOG_NAME)
    stored_digests: set[int] = set()
    async for bodies in JournalReader(store).read_page_bodies(await log.list_pages()):
        for body in bodies.values():
            stored_digests.update(_compute_digest(entry) for _, entry in decode_page(body))

    added_count = 0
    for record in _iter_records(path):
        if isinstance(record, _PageRecord):
            entries = [entry for _, entry in decode_page(record.body)]
            missing = [entry for entry in entries if _compute_digest(entry) not in stored_digests]
            if missing:
                await log.append(build_log_batch(missing))
                added_count += len(missing)
    return added_count


def _compute_digest(entry: JournalEntry) -> int:
    return xxh3_128_intdigest(encode_entry(entry))


def _encode_line(record: msgspec.Struct) -> bytes:
    return msgspec.json.encode(record) + b"\n"


def _require_replaceable(path: Path) -> None:
    """Protect other files, such as the store itself, from a mistyped `path`."""
    if not path.exists():
        return
    if path.is_file():
        with suppress(ConfigurationError):
            if path.stat().st_size:
                _read_header(path)
            return
    raise ConfigurationError(f"{path} exists and is not a gearsync backup. Give another file name.")


def _read_header(path: Path) -> _Header:
    try:
        with gzip.open(path) as archive:
            line = archive.readline(_MAX_HEADER_BYTES)
        if msgspec.json.decode(line, type=_Version).gearsync_backup > BACKUP_FORMAT_VERSION:
            raise _build_newer_format_error(path)
        return msgspec.json.decode(line, type=_Header)
    except _DECODE_ERRORS:
        raise _build_damaged_file_error(path) from None


def _iter_records(path: Path) -> Iterator[_ValueRecord | _PageRecord]:
    decoder = msgspec.json.Decoder(_ValueRecord | _PageRecord)
    try:
        with gzip.open(path) as archive:
            archive.readline()
            yield from map(decoder.decode, archive)
    except _DECODE_ERRORS:
        raise _build_damaged_file_error(path) from None


def _build_damaged_file_error(path: Path) -> ConfigurationError:
    return ConfigurationError(
        f"{path} is damaged, or is not a file that `gearsync backup` wrote. Nothing was restored."
    )


def _build_newer_format_error(path: Path) -> ConfigurationError:
    return ConfigurationError(
        f"{path} has a format from a newer gearsync. Nothing was restored. Upgrade gearsync first."
    )
