"""What the parts of one run share: its request, connection, time limit, clients and state."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from anyio.abc import TaskGroup
from msgspec import Raw

from app.cache.listing import ListOptions
from app.domain.routing import Routing
from app.domain.times import DAY, HOUR
from app.reconcile.connection import Connection
from app.reconcile.incremental import PlanCheckpoints
from app.reconcile.overrides import RunOverrides
from app.reconcile.request import RunRequest
from app.settings import Settings
from app.storage.base import CONNECTION_GROUP_PREFIX, Store
from app.storage.lease import Lease
from app.storage.typed_store import TypedStore
from app.transport.deadline import Deadline
from app.transport.http import HttpClientPool, ServiceLimits, UpstreamClient

MIN_SYNC_WINDOW_SECONDS = 90 * DAY


@dataclass(frozen=True)
class RunContext:
    """One run of one connection, after its admission."""

    request: RunRequest
    connection: Connection
    config: Mapping[str, Any] = field(repr=False)  # the sync's settings, with any overrides
    credentials: Mapping[str, Any] = field(repr=False)  # the settings of the auth action
    window_start: int
    list_options: ListOptions
    deadline: Deadline
    task_group: TaskGroup  # for reads that several targets share; cancelled when the run ends
    settings: Settings
    http_pool: HttpClientPool
    store: Store
    checkpoints: PlanCheckpoints
    shadow_state: dict[str, Any]  # where shadow runs save state, so that it misleads no real run
    send_observations: Callable[[list[Raw]], Awaitable[None]]
    overrides: RunOverrides
    routing: Routing = field(default_factory=Routing, repr=False)  # set before a sync begins

    @property
    def now(self) -> int:
        return self.deadline.clock.now()

    def create_upstream_client(
        self, limits: ServiceLimits, name: str, base_url: str
    ) -> UpstreamClient:
        return UpstreamClient(self.http_pool, self.deadline, limits, name, base_url)

    def is_lookup_due(self, last_lookup_time: int | None) -> bool:
        """A lookup that finds nothing is expensive, so scheduled runs repeat it only hourly."""
        if last_lookup_time is None or not self.request.is_scheduled_sync:
            return True
        return not 0 <= self.now - last_lookup_time < HOUR

    def get_lease_name(self, key: str) -> str:
        """Shadow runs have their own leases, so that they never make a real run skip a target."""
        suffix = ":shadow" if self.request.is_dry_run else ""
        return f"{self.connection.id}:{key}{suffix}"

    def create_lease(self, key: str) -> Lease:
        return Lease(None if self.request.is_preview else self.store, self.get_lease_name(key))

    async def load_state[T](self, name: str, value_type: type[T]) -> T | None:
        """Return the value that an earlier run of this connection saved as `name`."""
        if self._is_shadow_run and name in self.shadow_state:
            value: T = self.shadow_state[name]
            return value
        return await open_connection_store(self.store, self.connection.id).load(name, value_type)

    async def save_state(self, name: str, value: object, lease: Lease | None = None) -> None:
        """Raises if `lease` is given and has been lost. A preview saves nothing."""
        if lease:
            lease.raise_if_lost()
        if self._is_shadow_run:
            self.shadow_state[name] = value
        elif not self.request.is_dry_run:
            self.shadow_state.pop(name, None)
            await open_connection_store(self.store, self.connection.id).save(name, value)

    @property
    def _is_shadow_run(self) -> bool:
        return self.request.is_dry_run and not self.request.is_preview


def open_connection_store(store: Store, connection_id: str) -> TypedStore:
    return TypedStore(store, CONNECTION_GROUP_PREFIX + connection_id)
