"""Loading and saving ledgers: the connection's own, and those of its peers.

A peer is another connection with the same hub and API key. `search_own` returns its uploads too.
"""

from collections.abc import Awaitable, Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import anyio

from app.domain.times import DAY, MINUTE
from app.errors import RunAbortedError, SyncError
from app.integrations.rmwhub.client import HubClient
from app.integrations.rmwhub.pagination import HubPaginator
from app.integrations.rmwhub.upload_import import HubImport
from app.integrations.rmwhub.upload_ledger import (
    PackedSets,
    UploadedSets,
    UploadLedger,
    UploadState,
)
from app.reconcile.context import RunContext, open_connection_store
from app.storage.lease import Lease
from app.storage.restore_id import load_restore_id
from app.storage.typed_store import TypedStore
from app.transport.concurrency import SingleFlight
from app.transport.limiter import background_reads

_STATE_NAME = "upload"
_BASE_NAME = "ledger"
_FILTER_TIMEOUT_SECONDS = 3  # so that a hanging search_own cannot keep gear off the sites
_MAX_SUSPENDED_IMPORT_AGE_SECONDS = 2 * DAY
_PEER_TTL_SECONDS = 7 * DAY  # after which a connection that has not run counts as removed


class _StateLoader(Protocol):
    def __call__[T](self, name: str, value_type: type[T], /) -> Awaitable[T | None]: ...


class UploadFilter(NamedTuple):
    """Tests by set ID whether a set was uploaded with this API key."""

    is_upload: Callable[[str], bool]
    is_complete: bool  # False if the hub may hold uploads for which `is_upload` is False


@dataclass
class LedgerCache:
    """What a process keeps of one connection's ledgers between runs."""

    # By connection ID, the revision and the contents of the stored base segment.
    bases: dict[str, tuple[str, PackedSets]] = field(default_factory=dict)
    last_seen: UploadedSets | None = None  # as this process last loaded or saved the ledger
    suspended_import: HubImport | None = None
    # From the hub, while no current ledger is stored. The only key is the store's restore ID.
    earlier_upload_ids: dict[str | None, set[str]] = field(default_factory=dict)


class UploadStateStore:
    """One run's access to the ledgers."""

    def __init__(
        self, run: RunContext, client: HubClient, share_with: list[str], cache: LedgerCache
    ) -> None:
        self.has_imported = False
        self._run = run
        self._client = client
        self._share_with = share_with
        self._cache = cache
        self._uploaders = TypedStore(run.store, f"uploaders:{client.account_fingerprint}")
        self._import_flight = SingleFlight(run.task_group, self._import_all_sets)
        self._unsaved_import: HubImport | None = None
        self._saved_revision: str | None = None
        self._save_lock = anyio.Lock()
        self._registered_at = 0

    async def has_current_ledger(self) -> bool:
        """Return whether `load_ledger` needs no import from the hub."""
        ledger = await self._load_own_ledger()
        return ledger is not None and not await self._is_restored(ledger)

    async def import_from_hub(self) -> None:
        """Every `load_ledger` until the next `save_ledger` then has the hub's copies."""
        if not self.has_imported:
            self.has_imported = True
            self._unsaved_import = await self._import_flight.get_result()

    async def load_ledger(self) -> tuple[UploadLedger, set[str]]:
        """Return the ledger, and the IDs of the sets that other processes have changed in it."""
        request = self._run.request
        ledger = await self._load_own_ledger()
        if ledger is None or await self._is_restored(ledger):
            self._unsaved_import = await self._import_flight.get_result()
            self.has_imported = True

        changed_ids: set[str] = set()
        if ledger is None:
            self._saved_revision = None
            ledger = UploadLedger(self.create_state(), PackedSets())
        else:
            self._saved_revision = ledger.state.revision
            stored_sets = ledger.take_snapshot()
            if self._cache.last_seen is not None:
                changed_ids = stored_sets.get_changed_ids(self._cache.last_seen)
            self._cache.last_seen = stored_sets

        if self._unsaved_import:
            self._unsaved_import.apply_to_ledger(ledger)
        elif request.is_dry_run and not request.is_preview:
            await self._import_recent_sets(ledger)
        if ledger.state.share_with != self._share_with:
            ledger.state.share_with = self._share_with
            ledger.state.unconfirmed_ids |= ledger.take_snapshot().get_live_ids()
        return ledger, changed_ids

    def create_state(self) -> UploadState:
        return UploadState(self._client.account_fingerprint, self._share_with)

    async def save_ledger(self, ledger: UploadLedger, lease: Lease) -> None:
        run = self._run
        async with self._save_lock:
            # The base goes first: the earlier state is still valid on top of it.
            while (revision := ledger.state.revision) != self._saved_revision:
                base = ledger.base
                await run.save_state(_BASE_NAME, base, lease)
                self._cache.bases[run.connection.id] = revision, base
                self._saved_revision = revision
            self._cache.last_seen = ledger.take_snapshot()
            await run.save_state(_STATE_NAME, ledger.state, lease)
        self._unsaved_import = None

        if not run.request.is_dry_run and not 0 <= run.now - self._registered_at < DAY:
            self._registered_at = run.now
            await self._uploaders.save(run.connection.id, run.now)

    async def load_peer_ledgers(self) -> list[UploadLedger]:
        run = self._run
        registration_times = await self._uploaders.load_all(int)
        self._registered_at = registration_times.pop(run.connection.id, 0)
        ledgers = []
        for connection_id, registered_at in registration_times.items():
            if run.now - registered_at < _PEER_TTL_SECONDS:
                peer_store = open_connection_store(run.store, connection_id)
                if ledger := await self._load_stored_ledger(connection_id, peer_store.load):
                    ledgers.append(ledger)
        return ledgers

    async def load_upload_filter(self, allow_hub_query: bool) -> UploadFilter:
        predicates: list[Callable[[str], bool]] = []
        is_complete = False
        if own_ledger := await self._load_own_ledger():
            ledgers = [own_ledger, *await self.load_peer_ledgers()]
            predicates += [ledger.is_upload for ledger in ledgers]
            is_complete = not await self._is_restored(own_ledger)

        # A connection that does not upload stores no ledger, but may have uploaded before. A
        # restored ledger lacks the uploads since its backup.
        if not is_complete:
            upload_ids = await self._load_earlier_upload_ids(allow_hub_query)
            if upload_ids is not None:
                predicates.append(upload_ids.__contains__)
                is_complete = True

        if len(predicates) == 1:
            return UploadFilter(predicates[0], is_complete)
        return UploadFilter(
            lambda set_id: any(is_upload(set_id) for is_upload in predicates), is_complete
        )

    async def _load_earlier_upload_ids(self, allow_hub_query: bool) -> set[str] | None:
        restore_id = await load_restore_id(self._run.store)
        if restore_id not in self._cache.earlier_upload_ids and allow_hub_query:
            timeout = min(_FILTER_TIMEOUT_SECONDS, self._run.deadline.remaining_seconds / 10)
            with anyio.move_on_after(timeout), suppress(SyncError):
                hub_import = await self._import_flight.get_result()
                self._cache.earlier_upload_ids = {hub_import.restore_id: set(hub_import.sets.live)}
        return self._cache.earlier_upload_ids.get(restore_id)

    async def _is_restored(self, ledger: UploadLedger) -> bool:
        """Return whether the store was restored since the last import into `ledger` began.

        That includes a ledger that a run loaded before the restore and saved after it.
        """
        return ledger.state.restore_id != await load_restore_id(self._run.store)

    async def _load_own_ledger(self) -> UploadLedger | None:
        return await self._load_stored_ledger(self._run.connection.id, self._run.load_state)

    async def _load_stored_ledger(
        self, connection_id: str, load_state: _StateLoader
    ) -> UploadLedger | None:
        state = await load_state(_STATE_NAME, UploadState)
        if state is None or state.account != self._client.account_fingerprint:
            return None
        revision, base = self._cache.bases.get(connection_id, (None, None))
        if base is None or revision != state.revision:
            base = await load_state(_BASE_NAME, PackedSets)
            if base is None:
                return None
            self._cache.bases[connection_id] = state.revision, base
        return UploadLedger(state, base)

    async def _import_all_sets(self) -> HubImport:
        run = self._run
        restore_id = await load_restore_id(run.store)
        hub_import = self._cache.suspended_import
        self._cache.suspended_import = None
        if hub_import and hub_import.restore_id != restore_id:
            hub_import = None
        age_seconds = run.now - hub_import.started_at if hub_import else 0
        if hub_import is None or not 0 <= age_seconds < _MAX_SUSPENDED_IMPORT_AGE_SECONDS:
            ledger = await self._load_own_ledger()
            baseline = ledger.take_snapshot() if ledger else UploadedSets()
            hub_import = HubImport(run.now, baseline, restore_id)
        try:
            with background_reads() if run.request.includes_history else nullcontext():
                await hub_import.list_all_sets(run, self._create_paginator())
        except RunAbortedError, anyio.get_cancelled_exc_class():
            if hub_import.sets.live or hub_import.sets.hauled:
                hub_import.is_resumed = True
                self._cache.suspended_import = hub_import
            raise
        await hub_import.retain_matching_entries(run)
        return hub_import

    async def _import_recent_sets(self, ledger: UploadLedger) -> None:
        """During shadow runs another runner uploads, and only the hub knows what it has sent."""
        now = self._run.now
        since = max(ledger.state.read_at.values(), default=now) - MINUTE
        hub_import = HubImport(now, UploadedSets())
        await hub_import.list_changed_sets(self._create_paginator(), since)
        for gear in UploadedSets(hub_import.sets).values():
            ledger.put_set(gear)

    def _create_paginator(self) -> HubPaginator:
        return HubPaginator(self._run, self._client, "search_own/")
