"""The targets of a hub connection's run: an `RmwHubAdapter` for each site, and the upload."""

from collections.abc import Sequence
from contextlib import suppress
from copy import replace
from typing import Any, override

from app.cache.expiring_map import ExpiringMap
from app.domain.model import Change
from app.errors import LeaseUnavailableError, SyncError
from app.integrations.base import SyncHandler
from app.integrations.earthranger.site import Site
from app.integrations.rmwhub.adapter import RmwHubAdapter
from app.integrations.rmwhub.client import HubClient
from app.integrations.rmwhub.configs import RmwHubSync
from app.integrations.rmwhub.lister import HubSetCache, HubSetLister
from app.integrations.rmwhub.observations import ObservationSender, select_trap_events
from app.integrations.rmwhub.source import HubSource
from app.integrations.rmwhub.upload import HubTarget
from app.integrations.rmwhub.upload_state import LedgerCache, UploadStateStore
from app.integrations.rmwhub.upload_tracker import UploadPlanCache
from app.reconcile.context import RunContext
from app.reconcile.request import UploadRequest
from app.reconcile.results import TargetResult
from app.reconcile.target import Target
from app.transport.concurrency import collect_errors


class HubConnector:
    def __init__(self) -> None:
        self._hub_caches = ExpiringMap(HubSetCache)
        self._ledger_caches = ExpiringMap(LedgerCache)
        self._upload_plan_caches = ExpiringMap(UploadPlanCache)
        self._haul_update_times = ExpiringMap(dict[str, int])
        self._unsaved_events = ExpiringMap(list[Change])

    def build_handler(self, run: RunContext, sites: Sequence[Site]) -> SyncHandler:
        config = RmwHubSync.parse_config(run.config)
        client = HubClient(run, config.rmw_url, config.api_key.get_secret_value())
        request = run.request
        upload_key = run.connection.id, client.account_fingerprint, request.is_dry_run
        ledger_cache = self._ledger_caches.get_or_create(upload_key, run.now)
        uploads = UploadStateStore(run, client, config.share_with, ledger_cache)

        source = None
        targets: list[Target[Any]] = []
        if config.download and not isinstance(run.request, UploadRequest):
            source = self._build_source(run, client, sites, uploads, config.send_observations)
            targets += [self._build_adapter(run, site, sites, source) for site in sites]

        plan_cache = self._upload_plan_caches.get_or_create(upload_key, run.now)
        upload = HubTarget(run, client, uploads, sites, config.build_upload_settings(), plan_cache)
        # With `upload` false, the audit and `haul` still look for earlier uploads that are live.
        is_audit = request.is_preview and request.includes_history
        if config.upload or request.haul_set_ids or is_audit:
            targets.append(upload)

        observations = None
        if config.send_observations and not run.request.is_dry_run:
            unsaved_events = self._unsaved_events.get_or_create(run.connection.id, run.now)
            observations = ObservationSender(run, unsaved_events)
        return HubSyncHandler(targets, source, upload, observations)

    def _build_source(
        self,
        run: RunContext,
        client: HubClient,
        sites: Sequence[Site],
        uploads: UploadStateStore,
        keep_raw: bool,
    ) -> HubSource:
        key = client.account_fingerprint, keep_raw
        shared_cache = self._hub_caches.get_or_create(key, run.now)
        cache = shared_cache.select_for_policy(run.list_options.policy)
        lister = HubSetLister(run, client, cache, keep_raw)
        return HubSource(run, client.account_fingerprint, cache, lister, sites, uploads)

    def _build_adapter(
        self, run: RunContext, site: Site, sites: Sequence[Site], source: HubSource
    ) -> RmwHubAdapter:
        haul_update_times = self._haul_update_times.get_or_create(
            (run.connection.id, site.url), run.now
        )
        if run.request.is_preview:
            haul_update_times = haul_update_times.copy()
        return RmwHubAdapter(run, site, sites, source, haul_update_times)


class HubSyncHandler(SyncHandler):
    def __init__(
        self,
        targets: Sequence[Target[Any]],
        source: HubSource | None,
        upload: HubTarget,
        observations: ObservationSender | None,
    ) -> None:
        super().__init__(targets, source)
        self._upload = upload
        self._observations = observations

    @property
    @override
    def upload_site_urls(self) -> list[str]:
        return self._upload.site_urls

    @override
    async def finalize_target(self, result: TargetResult) -> TargetResult:
        if self._observations is None or not (result.is_site and result.has_snapshot):
            return result
        errors: list[SyncError] = []
        # If the lease is taken, another target or run is sending the stored observations.
        with collect_errors(errors), suppress(LeaseUnavailableError):
            await self._observations.send_changes(result.applied_changes)
        return replace(result, errors=[*result.errors, *errors])

    @override
    def compute_totals(self, results: Sequence[TargetResult]) -> dict[str, int]:
        downloads: list[Change] = []
        uploads: list[Change] = []
        for result in results:
            if result.is_site:
                downloads += result.effective_changes
            else:
                uploads += result.effective_changes
        events = select_trap_events(downloads)
        return {
            "observations_downloaded": sum(len(change.gear.devices) for change in events),
            "sets_updated": len(uploads),
        }
