"""A connection's sites in one run. A site is read once, for the download and the upload."""

import re
from collections import ChainMap
from collections.abc import Collection
from functools import cached_property, partial

from app.cache.expiring_map import ExpiringMap
from app.cache.listing import POLL_OVERLAP_SECONDS, FullListReason, ListStatus
from app.cache.poller import CachePoller
from app.domain.ids import parse_uuid
from app.domain.model import GearSet, SetsById, get_link_keys
from app.domain.times import HOUR
from app.errors import SyncError
from app.integrations.earthranger.client import BuoyClient
from app.integrations.earthranger.lister import SiteSetCache, SiteSetLister
from app.reconcile.connection import Destination
from app.reconcile.context import RunContext
from app.reconcile.source import Source
from app.storage.typed_store import compute_fingerprint
from app.transport.concurrency import SingleFlight, gather_pair

_MAX_SEARCH_FETCHES = 100  # a vessel or a manufacturer may match thousands of sets
_TEST_SITE_KEYWORDS = {
    *("dev", "development", "stage", "staging", "sandbox"),
    *("test", "testing", "demo", "qa", "uat"),
}


class Site:
    """One run's view of one site: its cached live sets, and the sets that the run fetched by ID."""

    def __init__(
        self, run: RunContext, destination: Destination, shared_cache: SiteSetCache
    ) -> None:
        self.name = destination.name
        self.url = destination.url
        self.cache = shared_cache.select_for_policy(run.list_options.policy)
        self.has_been_read = False
        self.non_live_sets: dict[str, GearSet] = {}  # fetched by ID, and hauled or invalid
        self.search_source: Source | None = None  # lets a search fetch its sets without a list
        self._run = run
        self._destination = destination
        self._shared_cache = shared_cache
        self._looked_up_ids: set[str] = set()  # fetched by ID while not in the cache
        self._poll_flight = SingleFlight(run.task_group, self._update_cache)

    # These are lazy because a destination without a URL or a token must fail only its own target.
    @cached_property
    def client(self) -> BuoyClient:
        return BuoyClient(self._run, self._destination)

    @cached_property
    def lister(self) -> SiteSetLister:
        return SiteSetLister(self.client, self.cache, self.non_live_sets, self._run.deadline.clock)

    @cached_property
    def _poller(self) -> CachePoller:
        return CachePoller(self.cache, self.lister, self._run.deadline, self._run.list_options)

    @property
    def list_status(self) -> ListStatus | None:
        return self._poller.list_status if self.has_been_read else None

    @property
    def errors(self) -> list[SyncError]:
        """Errors that leave the sets that were read fit to plan from."""
        return [*self.lister.errors, *self._poller.errors] if self.has_been_read else []

    @property
    def forbidden_ids(self) -> set[str]:
        """The sets whose fetch by ID got HTTP 403. `get_set` returns their cached rows, if any."""
        return self.client.forbidden_ids

    @property
    def known_sets(self) -> SetsById:
        """The live sets, and the others that were fetched by ID. Nothing is copied."""
        return ChainMap(self.non_live_sets, self.cache)  # type: ignore[arg-type]  # read-only

    def get_set(self, set_id: str) -> GearSet | None:
        return self.non_live_sets.get(set_id) or self.cache.get(set_id)

    def is_read(self, set_id: str) -> bool:
        """Return whether this run has read `set_id`, or has found that the site lacks it."""
        if set_id in self._looked_up_ids:
            return True
        return set_id in self.cache and self._poller.is_read(set_id)

    def start_poll(self, started_after: float = 0) -> None:
        self._poll_flight.start(started_after)

    async def poll(self, started_after: float = 0) -> None:
        """Wait for a read that began after `started_after`, on the monotonic clock."""
        await self._poll_flight.get_result(started_after)

    async def fetch_sets(self, set_ids: Collection[str]) -> None:
        """Read those of `set_ids` for which `is_read` is false, or a batch of them."""
        unread_ids = {set_id for set_id in set_ids if not self.is_read(set_id)}
        uncached_ids = {set_id for set_id in unread_ids if set_id not in self.cache}
        await gather_pair(
            self._poller.refresh_sets(unread_ids - uncached_ids),
            self._fetch_uncached_sets(uncached_ids),
        )
        self._looked_up_ids |= uncached_ids | (unread_ids - self.cache.keys())

    async def relist_sets(self) -> None:
        """Read the live `forbidden_ids`. Unlike a fetch by ID, a list needs no group."""
        await self._poller.refresh_all_sets(FullListReason.FORBIDDEN_SET)

    async def _fetch_uncached_sets(self, set_ids: set[str]) -> None:
        if set_ids:
            await self._poller.run_read(partial(self.lister.fetch_uncached_sets, set_ids))

    async def _update_cache(self) -> None:
        if not await self._try_fetch_searched_sets():
            await self._poller.poll()
        # A set that was hauled when it was fetched may have been deployed since.
        for set_id, gear in list(self.non_live_sets.items()):
            if set_id in self.cache and not gear.validation_error:
                del self.non_live_sets[set_id]
        self.has_been_read = True

    async def _try_fetch_searched_sets(self) -> bool:
        """A few sets cost far less than the list, which only gear under another ID needs."""
        request = self._run.request
        if not request.search or self.search_source is None:
            return False
        await self.search_source.poll()
        reports = list(self.search_source.search_sets(request.search))
        set_ids = {gear.id for gear in reports}
        if not set_ids and not request.includes_history:  # probably another source's gear
            await self.fetch_sets({request.search})
            return True
        if len(set_ids) > _MAX_SEARCH_FETCHES:
            return False
        set_ids = set_ids or {str(parse_uuid(request.search))}
        await self.fetch_sets(set_ids)
        if all(map(self.get_set, set_ids)):
            return True
        return await self._try_fetch_linked_sets(request.search, reports)

    async def _try_fetch_linked_sets(self, search: str, reports: list[GearSet]) -> bool:
        """Find gear under other IDs from the process's last list, and the changes since then."""
        shared = self._shared_cache
        if shared.polled_at is None or self._run.now - shared.polled_at >= HOUR:
            return False
        link_keys = {key for gear in reports for key in get_link_keys(gear)}
        set_ids = {set_id for key in link_keys for set_id in shared.get_keys_by_link(key)}
        set_ids.update(shared.search_keys(search))
        if len(set_ids) > _MAX_SEARCH_FETCHES:
            return False
        since = min(shared.server_polled_at, self._run.now) - POLL_OVERLAP_SECONDS
        await self._poller.run_read(partial(self.lister.list_changed_sets, since))
        await self.fetch_sets(set_ids)
        return True


def open_sites(run: RunContext, caches: ExpiringMap[SiteSetCache]) -> list[Site]:
    """Connections with the same site URL and token share one of `caches`."""
    sites = []
    for destination in run.connection.sites:
        key = destination.url, compute_fingerprint(destination.token)
        sites.append(Site(run, destination, caches.get_or_create(key, run.now)))
    return sites


def is_test_site(name: str) -> bool:
    return not _TEST_SITE_KEYWORDS.isdisjoint(re.findall(r"[a-z]+", name.lower()))
