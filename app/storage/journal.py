"""Writes the journal: every accepted write, and the first rejected or unconfirmed one of a change.

Entries wait in a bounded, process-wide buffer, which is flushed concurrently with the run. They
are stored as lines of JSON, so that corruption costs one line and not a page. A page's summary has
a checksum of each set ID, serial and device ID on it, so that a lookup skips most pages.
"""

import json
import logging
import uuid
import zlib
from collections import deque
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from typing import NamedTuple

import anyio
import msgspec

from app.domain.model import ChangeType
from app.domain.positions import Position
from app.domain.resolver import list_lookup_keys
from app.domain.times import HOUR
from app.errors import StateUnavailableError, SyncError
from app.storage.base import MAX_PAGE_RECORDS, LogBatch, Store
from app.storage.journal_coverage import JOURNAL_LOG_NAME, MAX_ENTRIES, CoverageStore, Gap, GapCause
from app.storage.typed_store import Timestamp, TypedStore, compute_fingerprint
from app.transport.concurrency import capture_error, unwrap_exception_group
from app.transport.deadline import Clock

logger = logging.getLogger(__name__)

MAX_BUFFERED_ENTRIES = 20_000
_MAX_FAILED_WRITES_PER_TARGET = 50_000
_FLUSH_INTERVAL_SECONDS = 1
_FINAL_FLUSH_TIMEOUT_SECONDS = 2
_MAINTENANCE_INTERVAL_SECONDS = HOUR

type _FailedWrites = dict[str, str]
"""The fingerprints of one target's failed writes that have an entry, by set and change type."""


class JournalEntry(msgspec.Struct, frozen=True, kw_only=True, array_like=True, gc=False):
    """One write to one target. It is stored as an array, so a new field goes last."""

    at: Timestamp
    connection: str
    connection_id: str
    destination: str
    set_id: str
    serials: list[str]
    change_type: str
    reason: str
    event_at: Timestamp
    before: list[Position]  # of the whole set on the target; empty if it was not live
    after: list[Position]
    trigger: str  # who or what requested the run
    note: str | None = None  # an operator's reason
    rejection: str | None = None  # why the target rejected the write
    reason_code: str = ""
    confirmed: bool = True  # false if the write got no response or a 5xx, and may have been applied
    manufacturer: str = ""
    device_ids: list[str] = []  # the site's and the manufacturer's IDs of the devices
    deployed_at: Timestamp | None = None  # the earliest deploy time of the devices in `before`

    @property
    def is_accepted(self) -> bool:
        return self.confirmed and self.rejection is None


class _PreparedBatch(NamedTuple):
    """A batch that is retried unchanged, so that the log can recognize a repeat."""

    entry_count: int
    log_batch: LogBatch | None
    failed_writes_by_target: dict[str, _FailedWrites]


class Journal:
    """The journal writer of one process, for all connections."""

    def __init__(
        self,
        store: Store,
        clock: Clock,
        max_entries: int = MAX_ENTRIES,
        max_buffered_entries: int = MAX_BUFFERED_ENTRIES,
    ) -> None:
        self._log = store.open_log(JOURNAL_LOG_NAME)
        self._store_description = store.description
        self._coverage = CoverageStore(store)
        self._failed_writes = TypedStore(store, "refusals")
        self._clock = clock
        self._max_entries = max_entries
        self._max_buffered_entries = max_buffered_entries

        self._flush_lock = anyio.Lock()
        self._buffer = deque[JournalEntry]()
        self._prepared_batch: _PreparedBatch | None = None
        self._unsaved_gap: Gap | None = None
        self._closed_recorder_ids: list[str] = []
        self._maintenance_times: dict[str, int] = {}  # by connection ID

    @asynccontextmanager
    async def open_recorder(self) -> AsyncIterator[JournalRecorder]:
        """Flush every second from the first write, and on any kind of exit.

        A recorder that sees no write never uses the store.
        """
        with unwrap_exception_group():
            async with anyio.create_task_group() as tasks:
                is_closed = anyio.Event()
                flush_scope = anyio.CancelScope(shield=True)

                def start_flushing() -> None:
                    tasks.start_soon(self._flush_until_closed, recorder, is_closed, flush_scope)

                recorder = JournalRecorder(self._buffer_entry, start_flushing)
                try:
                    yield recorder
                finally:
                    flush_scope.deadline = anyio.current_time() + _FINAL_FLUSH_TIMEOUT_SECONDS
                    is_closed.set()

    async def finish_run(self, connection_id: str, started_at: int) -> None:
        """Call after each run that is no dry run. Never raises.

        It uses the store only if earlier entries are still buffered, and once an hour to record
        the connection's start and to trim.
        """
        now = self._clock.now()
        elapsed_seconds = abs(now - self._maintenance_times.get(connection_id, 0))
        with anyio.move_on_after(_FINAL_FLUSH_TIMEOUT_SECONDS), suppress(SyncError):
            if self._closed_recorder_ids:
                await self.flush()
            if elapsed_seconds >= _MAINTENANCE_INTERVAL_SECONDS:
                await self._coverage.record_start(connection_id, started_at)
                await self._coverage.trim_journal(now, self._max_entries)
                self._maintenance_times[connection_id] = now

    async def close(self) -> None:
        """Make a last attempt to save buffered entries, before the process exits. Never raises."""
        with anyio.move_on_after(_FINAL_FLUSH_TIMEOUT_SECONDS, shield=True):
            await capture_error(self.flush())
        if unsaved_count := self._count_unsaved_entries():
            logger.warning("Exiting with %d journal entries that were not saved.", unsaved_count)

    async def flush(self) -> None:
        """Save what was buffered before the call. A failed call can be repeated."""
        async with self._flush_lock:
            recorder_ids = self._closed_recorder_ids.copy()
            await self._save_prepared_batch()
            remaining_count = len(self._buffer)
            while remaining_count > 0 and self._buffer:
                self._prepared_batch = await self._prepare_batch()
                remaining_count -= self._prepared_batch.entry_count
                await self._save_prepared_batch()

            while gap := self._unsaved_gap:
                await self._coverage.save_gap(compute_fingerprint(gap), gap)
                if self._unsaved_gap is gap:
                    self._unsaved_gap = None
            for recorder_id in recorder_ids:
                await self._coverage.delete_gap(recorder_id)
                self._closed_recorder_ids.remove(recorder_id)

    async def _flush_until_closed(
        self, recorder: JournalRecorder, is_closed: anyio.Event, flush_scope: anyio.CancelScope
    ) -> None:
        """Keep a gap in the store that is deleted only when all the run's entries are saved."""
        recorder_id = uuid.uuid4().hex
        opened_at = self._clock.now()
        failure: SyncError | None = StateUnavailableError(
            f"The write to the state store ({self._store_description}) timed out after "
            f"{_FINAL_FLUSH_TIMEOUT_SECONDS} s. Check STATE_DIR or REDIS_URL."
        )
        with flush_scope:
            try:
                while not is_closed.is_set():
                    gap = Gap(opened_at, self._clock.now(), GapCause.UNFINISHED_RUN)
                    await capture_error(self._coverage.save_gap(recorder_id, gap))
                    await capture_error(self.flush())
                    with anyio.move_on_after(_FLUSH_INTERVAL_SECONDS):
                        await is_closed.wait()
            finally:
                self._closed_recorder_ids.append(recorder_id)
            failure = await capture_error(self.flush())

        unsaved_count = self._count_unsaved_entries()
        if failure and unsaved_count:
            recorder.error_message = (
                f"Saving {unsaved_count:,} journal entries failed. They are buffered for this "
                f"process's next run, and are lost if it exits first. {failure}"
            )

    def _count_unsaved_entries(self) -> int:
        prepared_count = self._prepared_batch.entry_count if self._prepared_batch else 0
        return prepared_count + len(self._buffer)

    def _buffer_entry(self, entry: JournalEntry) -> None:
        self._buffer.append(entry)
        if len(self._buffer) <= self._max_buffered_entries:
            return
        times = [self._buffer.popleft().at]
        if self._unsaved_gap:
            times += self._unsaved_gap.first, self._unsaved_gap.last
        else:
            logger.warning(
                "The journal buffer is full (%d entries). Dropping the oldest entries.",
                self._max_buffered_entries,
            )
        self._unsaved_gap = Gap(min(times), max(times), GapCause.LOST_BUFFER)

    async def _prepare_batch(self) -> _PreparedBatch:
        """Take up to a page of the oldest entries from the buffer, without repeated failures."""
        stored: dict[str, _FailedWrites] = {}
        updated: dict[str, _FailedWrites] = {}
        for target_key in set(map(_build_target_key, self._buffer)):
            stored[target_key] = await self._failed_writes.load(target_key, dict[str, str]) or {}
            updated[target_key] = stored[target_key].copy()

        # Nothing is awaited below, so a cancellation cannot lose the entries that are taken.
        entries = []
        entry_count = 0
        while self._buffer and entry_count < MAX_PAGE_RECORDS:
            failed_writes = updated.get(_build_target_key(self._buffer[0]))
            if failed_writes is None:  # it was buffered during the loads
                break
            entry = self._buffer.popleft()
            entry_count += 1
            if not _is_repeated_failure(entry, failed_writes):
                entries.append(entry)
            _update_failed_writes(entry, failed_writes)

        changed = {key: writes for key, writes in updated.items() if writes != stored[key]}
        return _PreparedBatch(entry_count, build_log_batch(entries) if entries else None, changed)

    async def _save_prepared_batch(self) -> None:
        batch = self._prepared_batch
        if batch is None:
            return
        is_new_page = batch.log_batch is not None and await self._log.append(batch.log_batch)
        self._prepared_batch = None

        # The entries are saved. A failure from here on costs a repeated rejection or a late trim.
        with suppress(StateUnavailableError):
            for target_key, failed_writes in batch.failed_writes_by_target.items():
                await self._failed_writes.save(target_key, failed_writes)
            if is_new_page:
                await self._coverage.trim_journal(self._clock.now(), self._max_entries)


class JournalRecorder:
    """Takes the entries of one target in one run. After it closes, check `error_message`."""

    def __init__(
        self, buffer_entry: Callable[[JournalEntry], None], start_flushing: Callable[[], None]
    ) -> None:
        self.error_message: str | None = None
        self._buffer_entry = buffer_entry
        self._start_flushing = start_flushing
        self._has_begun = False

    def begin_writes(self) -> None:
        """Call before sending a write, so that a crash while it is in flight leaves a gap."""
        if not self._has_begun:
            self._has_begun = True
            self._start_flushing()

    def add_entry(self, entry: JournalEntry) -> None:
        self.begin_writes()
        self._buffer_entry(entry)


def compute_key_checksum(lookup_key: str) -> bytes:
    return zlib.crc32(lookup_key.encode(errors="replace")).to_bytes(4)


def build_log_batch(entries: Sequence[JournalEntry]) -> LogBatch:
    lookup_keys: set[str] = set()
    for entry in entries:
        lookup_keys |= list_lookup_keys(entry.set_id, entry.serials, entry.device_ids)
    # The random prefix distinguishes this batch from another with the same sets.
    summary = uuid.uuid4().bytes[:8] + b"".join(map(compute_key_checksum, lookup_keys))
    # The line break comes first, so that a truncated page cannot corrupt the next append.
    body = b"".join(b"\n" + encode_entry(entry) for entry in entries)
    times = [entry.at for entry in entries]
    return LogBatch(len(entries), min(times), max(times), summary, body)


def encode_entry(entry: JournalEntry) -> bytes:
    try:
        return msgspec.json.encode(entry)
    except UnicodeEncodeError:  # a command-line argument that is not UTF-8
        text = json.dumps(msgspec.structs.astuple(entry), ensure_ascii=False)
        return text.encode(errors="replace")


def _build_target_key(entry: JournalEntry) -> str:
    return f"{entry.connection_id} {entry.destination}"


def _build_failure_key(set_id: str, change_type: str, *, is_rejection: bool) -> str:
    return f"{set_id} {change_type}" if is_rejection else f"{set_id} {change_type} unconfirmed"


def _get_entry_failure_key(entry: JournalEntry) -> str:
    is_rejection = entry.rejection is not None
    return _build_failure_key(entry.set_id, entry.change_type, is_rejection=is_rejection)


def _is_repeated_failure(entry: JournalEntry, failed_writes: _FailedWrites) -> bool:
    if entry.is_accepted:
        return False
    key = _get_entry_failure_key(entry)
    return failed_writes.get(key) == compute_fingerprint(entry.after)


def _update_failed_writes(entry: JournalEntry, failed_writes: _FailedWrites) -> None:
    if not entry.is_accepted:
        key = _get_entry_failure_key(entry)
        failed_writes[key] = compute_fingerprint(entry.after)
        if len(failed_writes) > _MAX_FAILED_WRITES_PER_TARGET:
            del failed_writes[next(iter(failed_writes))]
    elif failed_writes:
        failed_writes.pop(
            _build_failure_key(entry.set_id, entry.change_type, is_rejection=True), None
        )
        # An unconfirmed write that was applied is never resent, so any later write ends it.
        for change_type in ChangeType:
            key = _build_failure_key(entry.set_id, change_type, is_rejection=False)
            failed_writes.pop(key, None)
