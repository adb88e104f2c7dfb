"""One site's gear for the hub: other manufacturers' live sets, and their hauls.

Each read lists the last hour's hauls at most. Older ones are history, which may take several runs,
and so is read after the live gear is uploaded.
"""

from collections.abc import Callable, Collection, Hashable, Mapping
from copy import replace
from itertools import batched

from app.cache.indexed_cache import IndexedCache
from app.cache.listing import POLL_OVERLAP_SECONDS
from app.domain.ids import RMWHUB, is_same_manufacturer
from app.domain.model import GearSet, get_link_keys
from app.domain.times import MINUTE
from app.errors import SyncError
from app.integrations.earthranger.site import Site
from app.reconcile.context import RunContext
from app.transport.concurrency import gather_pair
from app.transport.deadline import SETS_PER_CHECKPOINT

_MAX_RECENT_HAUL_AGE_SECONDS = 55 * MINUTE


class UploadSiteReader:
    """One run's reads of one site, for the upload."""

    def __init__(self, run: RunContext, site: Site) -> None:
        self.site = site
        self.hauled_sets = IndexedCache(GearSet, get_link_keys)
        self.listed_at = 0  # when the latest list of recent hauls began
        self.history_start: int | None = None  # if hauls since then have yet to be listed
        self.history_error: SyncError | None = None
        self._run = run
        self._has_listed_history = False
        self._has_relisted = False
        self._searched_ids: set[str] = set()

    @property
    def has_uploadable_sets(self) -> bool:
        """Whether any live set is not the hub's own."""
        return len(self.site.cache) > self.site.cache.count_manufacturer_sets(RMWHUB)

    def get_copy(self, set_id: str) -> GearSet | None:
        """Return the site's set, unless it is the hub's own gear."""
        if self._is_forbidden_haul(set_id):
            gear = self.hauled_sets.get(set_id)
        else:
            gear = self.site.get_set(set_id) or self.hauled_sets.get(set_id)
        if gear is None or is_same_manufacturer(gear.manufacturer, RMWHUB):
            return None
        return replace(gear, site=self.site.name)

    def is_read(self, set_id: str) -> bool:
        if set_id in self.hauled_sets and set_id not in self.site.cache:
            return True
        return self.site.is_read(set_id)

    def has_unlisted_haul(self, set_id: str) -> bool:
        """Return whether the site has `set_id` hauled, and only its history can show the set."""
        if not self._is_forbidden_haul(set_id):
            return False
        return set_id not in self.hauled_sets and set_id not in self._searched_ids

    def can_relist(self, set_id: str) -> bool:
        """Return whether only a full list, which this run has yet to make, can refresh `set_id`."""
        is_forbidden = set_id in self.site.forbidden_ids
        return is_forbidden and set_id in self.site.cache and not self._has_relisted

    async def fetch_changes(self, started_after: float, last_read_time: int) -> None:
        """`last_read_time` is the time until which earlier runs have planned the site's hauls."""
        run = self._run
        if run.request.search:
            await self.site.poll(started_after)
            return

        started_at = run.now
        unread_start = min(last_read_time, started_at) - POLL_OVERLAP_SECONDS
        recent_start = max(unread_start, started_at - _MAX_RECENT_HAUL_AGE_SECONDS)
        await gather_pair(
            self.site.poll(started_after),
            self._list_hauls(recent_start, lambda _: True),
        )
        self.listed_at = started_at

        self.history_start = None
        if not self._has_listed_history:
            if run.request.includes_history:
                self.history_start = run.window_start
            elif unread_start < recent_start:
                self.history_start = max(unread_start, run.window_start)

    async def fetch_sets(self, set_ids: Collection[str]) -> None:
        await self.site.fetch_sets({set_id for set_id in set_ids if not self.is_read(set_id)})

    async def relist_sets(self) -> None:
        await self.site.relist_sets()
        self._has_relisted = True

    async def list_history(self, is_relevant: Callable[[GearSet], bool]) -> None:
        """List the hauls since `history_start`, and keep those that satisfy `is_relevant`."""

        def should_keep(gear: GearSet) -> bool:
            return is_relevant(replace(gear, site=self.site.name))

        await self._list_hauls(self.history_start, should_keep, self._build_resume_key("history"))
        self._has_listed_history = True
        self.history_start = None

    async def search_sets(self, earliest_times: Mapping[str, int]) -> None:
        """Find sets by ID or, after a 403, among the hauls since their `earliest_times`."""
        await self.fetch_sets(earliest_times)
        set_ids = set(filter(self.has_unlisted_haul, earliest_times))
        if not set_ids:
            return
        since = min(earliest_times[set_id] for set_id in set_ids) - POLL_OVERLAP_SECONDS
        await self._list_hauls(
            since, lambda gear: gear.id in set_ids, self._build_resume_key(frozenset(set_ids))
        )
        self._searched_ids |= set_ids

    def _is_forbidden_haul(self, set_id: str) -> bool:
        # A site returns 404 for an ID that it lacks, and 403 for a set outside the token's groups.
        return set_id in self.site.forbidden_ids and set_id not in self.site.cache

    def _build_resume_key(self, purpose: Hashable) -> Hashable:
        request = self._run.request
        return self._run.connection.id, request.role, request.is_dry_run, purpose

    async def _list_hauls(
        self, since: int | None, predicate: Callable[[GearSet], bool], resume_key: Hashable = None
    ) -> None:
        hauled_sets = await self.site.lister.list_hauled_sets(
            since, predicate, resume_key, excluded_manufacturer=RMWHUB
        )
        for batch in batched(hauled_sets.values(), SETS_PER_CHECKPOINT, strict=False):
            for gear in batch:
                self.hauled_sets.put_record(gear.id, gear)
            await self._run.deadline.checkpoint()
