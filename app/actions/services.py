"""The long-lived clients that all runs share. The service or a command opens them at start-up."""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

import httpx

from app.cache.listing import DEFAULT_FULL_LIST_THRESHOLD
from app.gundi.activity import EventPublisher
from app.gundi.connections import PortalDirectory
from app.gundi.portal import PortalClient
from app.reconcile.connection import ConnectionDirectory
from app.settings import Settings
from app.storage.base import Store
from app.storage.factory import open_store
from app.transport.deadline import Clock
from app.transport.http import HttpClientPool
from app.transport.metrics import Metrics


@dataclass(frozen=True)
class Services:
    """The resources that one process keeps open."""

    settings: Settings
    clock: Clock
    http_pool: HttpClientPool
    store: Store
    portal: PortalClient
    directory: ConnectionDirectory
    publisher: EventPublisher | None  # None without Gundi, when events only reach the log
    full_list_threshold: int = DEFAULT_FULL_LIST_THRESHOLD


@asynccontextmanager
async def open_services(
    settings: Settings,
    directory: ConnectionDirectory | None = None,
    clock: Clock | None = None,
    transport: httpx.AsyncBaseTransport | None = None,
) -> AsyncIterator[Services]:
    """Connections come from the portal unless a directory is given."""
    clock = clock or Clock()
    http_pool = HttpClientPool(Metrics(), transport)
    store = open_store(settings)
    portal = PortalClient(settings)
    publisher = None if directory else EventPublisher(settings, http_pool, clock)
    async with AsyncExitStack() as stack:
        for close in (http_pool.close, store.close, portal.aclose):
            stack.push_async_callback(close)
        yield Services(
            settings,
            clock,
            http_pool,
            store,
            portal,
            directory or PortalDirectory(portal),
            publisher,
        )
