"""Keeps the records in line with the file of connections or the portal.

Nothing announces that a connection was added, paused, enabled, broken or removed, and no trigger
may follow. So the connections whose runs cannot be relied on to say so are looked up.
"""

from collections.abc import Collection
from contextlib import suppress
from copy import replace
from typing import Protocol

from app.domain.times import DAY
from app.errors import ConfigurationError, NotFoundError, SyncError
from app.monitoring.advice import is_trigger_overdue
from app.monitoring.conditions import ConnectionHealth, Health
from app.monitoring.record_updates import (
    ConnectionSettings,
    apply_parse_error,
    apply_settings,
    create_record,
)
from app.monitoring.records import ConnectionRecord
from app.monitoring.status_store import RecordUpdate, StatusStore
from app.transport.concurrency import capture_error, map_concurrently
from app.transport.deadline import Clock

_LOOKUPS_PER_STALE_PERIOD = 4
_FOREIGN_RECORD_TIMEOUT_SECONDS = 30 * DAY


class SettingsSource(Protocol):
    """Where this process reads connections."""

    file_path: str  # empty for the portal

    def list_connection_ids(self) -> list[str]:
        """Return the IDs in the file, or those of the portal that are monitored untriggered."""

    async def fetch_settings(self, connection_id: str) -> ConnectionSettings:
        """Raises NotFoundError for an unknown ID."""


class Inventory:
    """Decides which connections are monitored, paused, invalid or removed."""

    def __init__(self, status_store: StatusStore, source: SettingsSource, clock: Clock) -> None:
        self._status_store = status_store
        self._source = source
        self._clock = clock
        self._looked_up_at: dict[str, int] = {}
        self._found_at: dict[str, int] = {}
        # None in a command: its file is not served, and its variables may not be the service's.
        self._served_ids: Collection[str] | None = None

    def start_serving(self, integration_ids: Collection[str]) -> None:
        """Monitor the listed connections and `integration_ids`, even if they never run."""
        self._served_ids = integration_ids

    async def record_settings(
        self, connection_id: str, settings: ConnectionSettings, create: bool
    ) -> None:
        """Store `settings` if they change the record. Without `create`, a new ID is ignored."""

        def update_record(record: ConnectionRecord | None) -> ConnectionRecord | None:
            now, file_path = self._clock.now(), self._source.file_path
            if record is None and not create:
                return None
            record = record or create_record(settings.name, file_path, now)
            limit = self._status_store.get_stale_after_seconds(record, now)
            return apply_settings(replace(record, file_path=file_path), settings, now, limit)

        await self._update_record_if_changed(connection_id, update_record)

    async def refresh_records(self, health: Health) -> bool:
        """Look up the connections that are due, and return whether there were any."""
        listed_ids = self._list_served_ids()
        due_ids = [key for key in listed_ids if key not in health.connections]
        for connection in health.connections.values():
            if self._is_lookup_due(connection, health.now):
                due_ids.append(connection.id)
        self._looked_up_at |= dict.fromkeys(due_ids, health.now)
        await map_concurrently(lambda key: self._refresh_record(key, key in listed_ids), due_ids)
        return bool(due_ids)

    def _list_served_ids(self) -> set[str]:
        if self._served_ids is None:
            return set()
        listed_ids = set(self._served_ids)
        with suppress(ConfigurationError):  # the lookup of each known connection reports it
            listed_ids.update(self._source.list_connection_ids())
        return listed_ids

    def _is_lookup_due(self, connection: ConnectionHealth, now: int) -> bool:
        record = connection.record
        looked_up_at = self._looked_up_at.get(connection.id)
        interval = connection.stale_after_seconds // _LOOKUPS_PER_STALE_PERIOD
        if self._source.file_path and record.file_path == self._source.file_path:
            return looked_up_at != now  # reading a file is cheap
        if looked_up_at is not None and abs(now - looked_up_at) < interval:
            return False
        if bool(record.file_path) != bool(self._source.file_path):
            # Another service's connection, which this one cannot look up.
            return now - record.last_triggered > _FOREIGN_RECORD_TIMEOUT_SECONDS
        is_unidentified = not record.type and record.last_attempt is None
        is_inactive = record.is_paused or record.is_dry_run or is_unidentified
        return is_inactive or is_trigger_overdue(connection, now)

    async def _refresh_record(self, connection_id: str, is_listed: bool) -> None:
        outcome = await capture_error(self._source.fetch_settings(connection_id))
        if not isinstance(outcome, NotFoundError):
            self._found_at[connection_id] = self._clock.now()
        if not isinstance(outcome, SyncError):
            await self.record_settings(connection_id, outcome, create=is_listed)
            return

        def update_record(record: ConnectionRecord | None) -> ConnectionRecord | None:
            return self._apply_lookup_error(connection_id, record, outcome, is_listed)

        await self._update_record_if_changed(connection_id, update_record)

    async def _update_record_if_changed(self, connection_id: str, update: RecordUpdate) -> None:
        """Most updates change nothing, and so need no lock."""
        stored = await self._status_store.load_record(connection_id)
        if update(stored) != stored:
            await self._status_store.update_record(connection_id, update)

    def _apply_lookup_error(
        self, connection_id: str, record: ConnectionRecord | None, error: SyncError, is_listed: bool
    ) -> ConnectionRecord | None:
        now, file_path = self._clock.now(), self._source.file_path
        if record is None and not is_listed:
            return None
        record = record or create_record(connection_id, file_path, now)

        if isinstance(error, NotFoundError) and is_listed:
            return replace(record, is_paused=False, removed_at=None, error=str(error))
        if isinstance(error, NotFoundError):
            return self._mark_removed(connection_id, record, now)
        is_served_file = bool(file_path) and self._served_ids is not None
        if is_served_file and isinstance(error, ConfigurationError):
            return apply_parse_error(record, error, now)
        return record  # with no response, it is left to go stale

    def _mark_removed(
        self, connection_id: str, record: ConnectionRecord, now: int
    ) -> ConnectionRecord | None:
        limit = self._status_store.get_stale_after_seconds(record, now)
        if not self._source.file_path and now - record.last_triggered < limit / 2:
            return record  # the portal still triggers it, so those runs fail
        # It may have gone long before this lookup, as in a service that has no CPU between runs.
        last_found = max(record.last_triggered, self._found_at.get(connection_id, 0))
        removed_at = record.removed_at or last_found
        return None if now - removed_at >= limit else replace(record, removed_at=removed_at)
