"""Opens a run's context, sites and handler, over the caches that outlive the run."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import anyio

from app.actions import admission
from app.actions.services import Services
from app.cache.expiring_map import ExpiringMap
from app.cache.listing import ListOptions
from app.gundi.sensors import SensorsClient
from app.integrations.base import Connector, IntegrationType, SyncHandler
from app.integrations.configs import SyncConfig
from app.integrations.earthranger.lister import SiteSetCache
from app.integrations.earthranger.site import Site, open_sites
from app.reconcile.connection import Connection
from app.reconcile.context import RunContext
from app.reconcile.incremental import PlanCheckpoints
from app.reconcile.overrides import OverrideCache, RunOverrides
from app.reconcile.request import RunRequest
from app.storage.overrides import OverrideStore
from app.transport.concurrency import unwrap_exception_group
from app.transport.deadline import Deadline


class RunFactory:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._connectors: dict[str, Connector] = {}  # by integration type
        self._site_caches = ExpiringMap(SiteSetCache)
        self._checkpoints = ExpiringMap(PlanCheckpoints)
        self._override_caches = ExpiringMap(OverrideCache)
        self._shadow_states = ExpiringMap(dict[str, Any])

    @asynccontextmanager
    async def open_run(
        self,
        request: RunRequest,
        connection: Connection,
        configs: admission.RunConfigs,
        deadline: Deadline,
    ) -> AsyncIterator[RunContext]:
        """Reads that no target still waits for are cancelled when the block ends."""
        services = self._services
        now = services.clock.now()
        sync_config = SyncConfig.parse_config(configs.sync)
        sensors = SensorsClient(
            services.portal, services.http_pool, services.settings, connection.id, deadline
        )
        if request.is_preview:
            override_cache = OverrideCache()
        else:
            key = connection.id, request.is_dry_run
            override_cache = self._override_caches.get_or_create(key, now)
        overrides = RunOverrides(
            override_cache,
            OverrideStore(services.store),
            connection.id,
            services.clock.now,
            request.is_dry_run,
        )
        with unwrap_exception_group():
            async with anyio.create_task_group() as task_group:
                yield RunContext(
                    request=request,
                    connection=admission.apply_site_tokens(connection, configs),
                    config=configs.sync,
                    credentials=configs.auth,
                    window_start=admission.compute_window_start(request, sync_config, now),
                    list_options=ListOptions(request.list_policy, services.full_list_threshold),
                    deadline=deadline,
                    task_group=task_group,
                    settings=services.settings,
                    http_pool=services.http_pool,
                    store=services.store,
                    checkpoints=self._checkpoints.get_or_create(connection.id, now),
                    shadow_state=self._shadow_states.get_or_create(connection.id, now),
                    send_observations=sensors.send_observations,
                    overrides=overrides,
                )
                task_group.cancel_scope.cancel()

    def open_sites(self, run: RunContext) -> list[Site]:
        return open_sites(run, self._site_caches)

    def build_handler(self, run: RunContext, integration: IntegrationType) -> SyncHandler:
        if integration.slug not in self._connectors:
            self._connectors[integration.slug] = integration.connector_factory()
        return self._connectors[integration.slug].build_handler(run, self.open_sites(run))
