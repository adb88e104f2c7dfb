"""Keeps each connection's latest findings in the store, so that replicas and commands agree."""

from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from copy import replace
from typing import NamedTuple

import anyio

from app.actions.findings_records import (
    ConnectionFindings,
    FleetSnapshot,
    apply_manual_haul,
    apply_run,
    apply_writes,
    build_fleet_snapshot,
)
from app.reconcile.request import ActionRole, HaulRequest, UploadRequest
from app.reconcile.results import RunResult
from app.storage.base import Store
from app.storage.journal_reader import JournalReader
from app.storage.locking import hold_lock
from app.storage.typed_store import TypedStore
from app.transport.deadline import Clock

_FINDINGS_KEY = "targets"
_FLEET_KEY = "fleet"
_VIEWED_AT_KEY = "viewed_at"
_LOCK_TTL_SECONDS = 3
_VIEW_RECORD_INTERVAL_SECONDS = 60
_VIEW_EXPIRY_SECONDS = 300
_MAX_SMALL_FLEET_SIZE = 1000


class _PendingFleet(NamedTuple):
    """A run whose fleet snapshot has not been built."""

    result: RunResult
    revision: int


class FindingsStore:
    """Any method may raise StateUnavailableError.

    A run builds its fleet snapshot only while a console is open on some replica, or occasionally if
    the fleet is small. Otherwise the snapshot is pending until `save_pending_fleets` is called.
    """

    def __init__(self, store: Store, clock: Clock) -> None:
        self._store = store
        self._clock = clock
        self._console_state = TypedStore(store, "console")
        self._pending_fleets: dict[str, _PendingFleet] = {}
        self._fleet_lock = anyio.Lock()
        self._view_recorded_at = 0

    async def record_result(self, result: RunResult) -> None:
        """Record a sync, an audit, a relay or a manual haul. Every other kind of run is ignored."""
        request = result.request
        connection_id = request.connection_id
        if isinstance(request, HaulRequest):
            await self._update_findings(result, apply_manual_haul)
        if isinstance(request, UploadRequest) and result.upload and result.upload.applied_changes:
            await self._update_findings(result, apply_writes)
        if not _compares_all_sets(result):
            return

        async with self._lock_group(connection_id) as group:
            record = await group.load(_FINDINGS_KEY, ConnectionFindings) or ConnectionFindings()
            written_ids = await self._load_written_ids(result) if request.is_preview else {}
            now = self._clock.now()
            record = await anyio.to_thread.run_sync(apply_run, record, result, written_ids, now)
            await group.save(_FINDINGS_KEY, record)

        self._pending_fleets.pop(connection_id, None)
        has_snapshot = any(target.has_snapshot for target in result.targets)
        if not (has_snapshot and record.is_fleet_refresh_due):
            return
        self._pending_fleets[connection_id] = _PendingFleet(result, record.revision)
        is_small = all(target.live_set_count <= _MAX_SMALL_FLEET_SIZE for target in result.targets)
        if (is_small and not record.has_recent_fleet) or await self._is_console_open():
            await self._save_pending_fleet(connection_id)

    async def record_console_view(self) -> None:
        """Make the runs of every process save their fleet snapshots for the next few minutes."""
        now = self._clock.now()
        if abs(now - self._view_recorded_at) >= _VIEW_RECORD_INTERVAL_SECONDS:
            await self._console_state.save(_VIEWED_AT_KEY, now)
            self._view_recorded_at = now

    async def save_pending_fleets(self) -> None:
        for connection_id in list(self._pending_fleets):
            await self._save_pending_fleet(connection_id)

    async def load_findings(self, connection_id: str) -> ConnectionFindings:
        record = await self._get_group(connection_id).load(_FINDINGS_KEY, ConnectionFindings)
        return record or ConnectionFindings()

    async def load_fleet(self, connection_id: str) -> FleetSnapshot | None:
        return await self._get_group(connection_id).load(_FLEET_KEY, FleetSnapshot)

    async def _update_findings(
        self,
        result: RunResult,
        update: Callable[[ConnectionFindings, RunResult], ConnectionFindings],
    ) -> None:
        async with self._lock_group(result.request.connection_id) as group:
            record = await group.load(_FINDINGS_KEY, ConnectionFindings)
            if record and (updated := update(record, result)) != record:
                await group.save(_FINDINGS_KEY, updated)

    async def _load_written_ids(self, audit_result: RunResult) -> dict[str, set[str]]:
        """Return the IDs of the sets that were written since the audit began, by target name."""
        written_ids = defaultdict(set)
        async for batch in JournalReader(self._store).scan_entries(since=audit_result.started_at):
            for _, entry in batch.matches:
                if entry.is_accepted and entry.connection_id == audit_result.request.connection_id:
                    written_ids[entry.destination].add(entry.set_id)
        return written_ids

    async def _is_console_open(self) -> bool:
        viewed_at = await self._console_state.load(_VIEWED_AT_KEY, int)
        return viewed_at is not None and abs(self._clock.now() - viewed_at) < _VIEW_EXPIRY_SECONDS

    async def _save_pending_fleet(self, connection_id: str) -> None:
        async with self._fleet_lock:
            pending = self._pending_fleets.get(connection_id)
            if pending is None:
                return
            fleet = await anyio.to_thread.run_sync(build_fleet_snapshot, pending.result)
            read_at = pending.result.started_at
            async with self._lock_group(connection_id) as group:
                record = await group.load(_FINDINGS_KEY, ConnectionFindings)
                if record and not read_at < (record.fleet_read_at or 0) <= self._clock.now():
                    await group.save(_FLEET_KEY, fleet)
                    record = replace(record, fleet_revision=pending.revision, fleet_read_at=read_at)
                    await group.save(_FINDINGS_KEY, record)
            if self._pending_fleets.get(connection_id) is pending:
                del self._pending_fleets[connection_id]

    def _get_group(self, connection_id: str) -> TypedStore:
        # Redis expires a group as a whole, so a removed connection needs a group of its own.
        return TypedStore(self._store, f"findings:{connection_id}")

    @asynccontextmanager
    async def _lock_group(self, connection_id: str) -> AsyncIterator[TypedStore]:
        async with hold_lock(self._store, f"findings:{connection_id}", _LOCK_TTL_SECONDS):
            yield self._get_group(connection_id)


def _compares_all_sets(result: RunResult) -> bool:
    """Whether the run is an audit, or a sync that is neither partial nor a preview."""
    request = result.request
    if result.role is ActionRole.AUTH or isinstance(request, UploadRequest | HaulRequest):
        return False
    if request.search or request.haul_set_ids:
        return False
    return request.role is ActionRole.AUDIT or not request.is_preview
