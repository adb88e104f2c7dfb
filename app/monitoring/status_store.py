"""The stored connection records, and this process's knowledge of whether the store works."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Literal

import anyio

from app.errors import StateUnavailableError
from app.monitoring.conditions import Health, compute_stale_after_seconds, derive_health
from app.monitoring.record_updates import clamp_future_times
from app.monitoring.records import ConnectionRecord, Failure
from app.monitoring.status import Status, build_status
from app.storage.base import STATUS_GROUP, Store
from app.storage.locking import hold_lock
from app.storage.overrides import OverrideStore
from app.storage.typed_store import TypedStore
from app.transport.deadline import Clock

_LOCK_TTL_SECONDS = 3
_RECOVERY_PROBE_BYTES = 64 * 1024

type StoreAccess = Literal["read", "write"]
type RecordUpdate = Callable[[ConnectionRecord | None], ConnectionRecord | None]


class StatusStore:
    """The records of all connections that share a store. They never expire."""

    def __init__(self, store: Store, stale_after_seconds: int | None, clock: Clock) -> None:
        self._store = store
        self._records = TypedStore(store, STATUS_GROUP)
        self._stale_after_seconds = stale_after_seconds
        self._clock = clock
        # A full store can be read, so only a write ends a write failure.
        self._failures: dict[StoreAccess, Failure] = {}

        self._read_lock = anyio.Lock()
        self._read_started_at = -math.inf
        self._read_outcome: dict[str, ConnectionRecord] | StateUnavailableError = {}

    async def is_fresh(self, now: int) -> bool:
        return (await self.get_health(now)).is_fresh

    async def get_health(self, now: int) -> Health:
        """Never raises: a store that cannot be read gives no connections, and its condition."""
        records = {}
        with suppress(StateUnavailableError):
            records = await self.load_records(now)
        return self.derive_health(records, now)

    async def get_status(self, now: int) -> Status:
        health = self.derive_health(await self.load_records(now), now)
        return build_status(health, await OverrideStore(self._store).list_active(now))

    def derive_health(self, records: dict[str, ConnectionRecord], now: int) -> Health:
        failure = min(self._failures.values(), key=lambda failure: failure.since, default=None)
        return derive_health(records, now, self._stale_after_seconds, failure)

    def get_stale_after_seconds(self, record: ConnectionRecord, now: int) -> int:
        return self._stale_after_seconds or compute_stale_after_seconds(record.crontab, now)

    async def load_records(self, now: int) -> dict[str, ConnectionRecord]:
        """Return the records by connection ID. Concurrent calls share one read.

        A call that arrives during a read waits for the next one, so it sees every earlier write.
        """
        requested_at = time.monotonic()
        async with self._read_lock:
            if self._read_started_at <= requested_at:
                started_at = time.monotonic()
                try:
                    self._read_outcome = await self._read_records(now)
                except StateUnavailableError as error:
                    self._read_outcome = error
                self._read_started_at = started_at
            outcome = self._read_outcome
        if isinstance(outcome, StateUnavailableError):
            raise StateUnavailableError(str(outcome))
        return outcome

    async def load_record(self, connection_id: str) -> ConnectionRecord | None:
        with self._track_failure("read"):
            return await self._records.load(connection_id, ConnectionRecord)

    async def update_record(
        self, connection_id: str, update: RecordUpdate
    ) -> ConnectionRecord | None:
        """Apply `update` under a lock, and return its result. None stands for no record."""
        with self._track_failure("write"):
            async with hold_lock(self._store, f"status:{connection_id}", _LOCK_TTL_SECONDS):
                stored = await self._records.load(connection_id, ConnectionRecord)
                record = update(stored)
                if record is None:
                    await self._records.delete(connection_id)
                else:
                    await self._records.save(connection_id, record, expires=False)
        return record

    async def probe_write(self) -> None:
        """Find out whether the store accepts writes. A failure becomes `store_unavailable`."""
        # A full disk may still accept a small value that replaces another.
        size = _RECOVERY_PROBE_BYTES if "write" in self._failures else 1
        with suppress(StateUnavailableError), self._track_failure("write"):
            await self._store.put("status-probe", "probe", bytes(size))

    @property
    def has_failure(self) -> bool:
        return bool(self._failures)

    @contextmanager
    def limit_wait(self, timeout_seconds: float) -> Iterator[None]:
        """Leave the block if the store fails or is too slow. A timeout is `store_unavailable`."""
        with anyio.move_on_after(timeout_seconds) as scope, suppress(StateUnavailableError):
            yield
        if scope.cancelled_caught:
            description = self._store.description
            message = f"The state store ({description}) did not respond in {timeout_seconds:g} s."
            self._set_failure("write", message)

    async def _read_records(self, now: int) -> dict[str, ConnectionRecord]:
        with self._track_failure("read"):
            records = await self._records.load_all(ConnectionRecord)
        # A time in the future counts from when it is noticed, so the correction is stored.
        now = max(now, self._clock.now())
        for connection_id, record in records.items():
            clamped = clamp_future_times(record, now)
            if clamped != record:
                records[connection_id] = clamped
                with suppress(StateUnavailableError):
                    await self.update_record(connection_id, self._clamp_record)
        return dict(sorted(records.items()))

    def _clamp_record(self, record: ConnectionRecord | None) -> ConnectionRecord | None:
        return record and clamp_future_times(record, self._clock.now())

    @contextmanager
    def _track_failure(self, access: StoreAccess) -> Iterator[None]:
        try:
            yield
        except StateUnavailableError as error:
            self._set_failure(access, str(error))
            raise
        self._failures.pop(access, None)

    def _set_failure(self, access: StoreAccess, message: str) -> None:
        since = min(
            (failure.since for failure in self._failures.values()), default=self._clock.now()
        )
        self._failures[access] = Failure(since, message)
