"""The known connections: all those of a connections file, or those of the portal that have run."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from app.actions.connections_file import FileDirectory
from app.domain.ids import is_portal_id
from app.errors import ConfigurationError, NotFoundError
from app.integrations.registry import get_integration_type
from app.monitoring.records import ConnectionRecord
from app.monitoring.status_store import StatusStore
from app.reconcile.connection import Connection, ConnectionDirectory
from app.transport.deadline import Clock, Deadline

_FETCH_TIMEOUT_SECONDS = 10


class InactiveConnection(NamedTuple):
    id: str
    name: str
    pause_reason: str


class ConnectionCatalog:
    """Selects the connections that an operation applies to."""

    def __init__(
        self, directory: ConnectionDirectory, status_store: StatusStore, clock: Clock
    ) -> None:
        self._directory = directory
        self._file = directory if isinstance(directory, FileDirectory) else None
        self._status_store = status_store
        self._clock = clock

    async def fetch_connection(self, connection_id: str) -> Connection:
        return await fetch_connection(self._directory, connection_id, self._clock)

    async def select_ids(self, names: Sequence[str]) -> list[str]:
        """Return the IDs of the connections in `names`, or of all active ones if it is empty."""
        if self._file:
            return select_file_connection_ids(self._file, names)
        if names:
            connection_ids = [await self._resolve_portal_id(name) for name in names]
            return list(dict.fromkeys(connection_ids))
        connection_ids = await self.list_active_ids()
        if not connection_ids:
            raise ConfigurationError(
                "No run of an active connection is recorded. "
                "Name a connection with --integration ID."
            )
        return connection_ids

    async def list_active_ids(self) -> list[str]:
        """Return the file's enabled connections, or the portal's that are not paused or removed."""
        if self._file:
            return _list_enabled_ids(self._file)
        records = await self._load_portal_records()
        return [
            connection_id
            for connection_id, record in records.items()
            if not record.is_paused and not record.removed_at
        ]

    async def list_inactive_connections(self) -> list[InactiveConnection]:
        """Return the file's disabled connections, or the portal's paused ones."""
        if self._file:
            return [
                InactiveConnection(connection.id, connection.name, "the connection is disabled")
                for connection in self._file.list_connections()
                if not connection.is_enabled
            ]
        records = await self._load_portal_records()
        return [
            InactiveConnection(connection_id, record.name, "the connection is paused")
            for connection_id, record in records.items()
            if record.is_paused
        ]

    async def select_names(self, keys: Collection[str]) -> dict[str, str]:
        """Return names by ID, inactive connections included. Empty `keys` select all."""
        if self._file:
            names_by_id = {name: name for name in self._file.list_names()}
        else:
            records = await self._load_portal_records()
            names_by_id = {key: key for key in keys if is_portal_id(key)}
            names_by_id |= {key: record.name for key, record in records.items()}
        return {
            connection_id: name
            for connection_id, name in names_by_id.items()
            if not keys or connection_id in keys or name.lower() in keys
        }

    async def _resolve_portal_id(self, name: str) -> str:
        key = name.strip().lower()
        if is_portal_id(key):
            return key
        records = await self._load_portal_records()
        matching_ids = [
            connection_id for connection_id, record in records.items() if record.name.lower() == key
        ]
        if len(matching_ids) > 1:
            raise ConfigurationError(
                f"Several connections are named {name!r}. Give one ID: {', '.join(matching_ids)}."
            )
        if not matching_ids:
            raise NotFoundError(
                f"{name!r} is neither a portal ID nor the name of a connection that has run."
            )
        return matching_ids[0]

    async def _load_portal_records(self) -> dict[str, ConnectionRecord]:
        records = await self._status_store.load_records(self._clock.now())
        return {key: record for key, record in records.items() if is_portal_id(key)}


async def fetch_connection(
    directory: ConnectionDirectory, connection_id: str, clock: Clock
) -> Connection:
    """Load a connection outside a run, which would supply its own deadline."""
    return await directory.get_connection(connection_id, Deadline(_FETCH_TIMEOUT_SECONDS, clock))


def select_file_connection_ids(directory: FileDirectory, names: Sequence[str]) -> list[str]:
    if names:
        return list(dict.fromkeys(directory.load_connection(name).id for name in names))
    connection_ids = _list_enabled_ids(directory)
    if not connection_ids:
        raise ConfigurationError(
            f"Every connection in {directory.path} is disabled. Name one with --connection."
        )
    return connection_ids


def _list_enabled_ids(directory: FileDirectory) -> list[str]:
    enabled = [connection for connection in directory.list_connections() if connection.is_enabled]
    # Uploaders go last, so that one pass takes the other connections' gear to the hub.
    enabled.sort(key=lambda connection: get_integration_type(connection.type).has_upload)
    return [connection.id for connection in enabled]
