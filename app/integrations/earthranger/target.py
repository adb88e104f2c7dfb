"""A site as the target of one source.

`run_queries` updates two caches, the site's and the source's. `take_snapshots` selects the records
that changed or were out of sync, `build_plan` compares them, and `apply_changes` sends the writes.
A source that needs further queries subclasses `SiteTarget`.
"""

import time
from collections.abc import AsyncGenerator, Iterable, Iterator, Sequence
from copy import replace
from typing import Any

from app.cache.indexed_cache import IndexedCache, iter_linked_batches
from app.domain.change_builders import compute_resulting_set
from app.domain.ids import is_same_manufacturer
from app.domain.issues import Issue, IssueCode
from app.domain.model import Change, ChangeType, GearSet, SetsById, get_link_keys
from app.domain.ordering import UnappliedChanges, group_dependent_changes
from app.domain.overrides import find_counterpart
from app.domain.planner import PlanOptions
from app.domain.routing import Routing, SiteRoute
from app.errors import RecordRejectedError, SyncError
from app.integrations.earthranger.client import SITE_LIMITS
from app.integrations.earthranger.planning import SiteRouting, SiteSnapshot, build_site_plan
from app.integrations.earthranger.site import Site, is_test_site
from app.integrations.earthranger.sync_window import SyncWindowExemptions
from app.integrations.earthranger.writer import SiteWriter
from app.reconcile.context import RunContext
from app.reconcile.incremental import CachesByLabel, PlanCheckpoints, PlanTracker
from app.reconcile.plan import Plan
from app.reconcile.queries import FetchChanges, Query, WaitForSites, collect_unread_ids
from app.reconcile.results import TargetResult, WriteOutcome, WriteResult
from app.reconcile.send_guard import SendGuard
from app.reconcile.source import DesiredState, LinkedRecords, Source
from app.storage.lease import Lease
from app.transport.concurrency import capture_error, gather_all, gather_pair


class SiteTarget:
    """One site's part in one run. It implements `Target[SiteSnapshot]`."""

    is_site = True
    # Above the site's request limit, so that a write that waits for its retry delays no other.
    max_concurrency = 4 * SITE_LIMITS.max_concurrency

    def __init__(self, run: RunContext, site: Site, sites: Sequence[Site], source: Source) -> None:
        self.name = site.name
        self.url = site.url
        self._run = run
        self._site = site
        self._other_sites = [other for other in sites if other is not site]
        self._source = source
        self._exemptions = SyncWindowExemptions(run, site, sites, self._get_identity_keys)
        self._written_sets = IndexedCache(GearSet, get_link_keys)  # until a read shows the write
        self._write_times: dict[str, float] = {}  # on the monotonic clock
        self._unapplied = UnappliedChanges()
        self._routing = SiteRouting(
            site.url,
            run.routing.get_route(site.url),
            run.routing.exclude,
            self._exemptions.was_hauled_here,
            _select_other_routes(site, sites, run.routing),
        )
        self._tracker = PlanTracker(
            PlanCheckpoints() if run.request.is_preview else run.checkpoints,
            run.get_lease_name(site.url),
            source.cache,
            is_resumed=run.request.is_scheduled_sync,
            settings=(self._routing.route, self._routing.other_routes, run.routing.exclude_entries),
        )
        site.search_source = source

    @property
    def site(self) -> Site:
        return self._site

    @property
    def is_regional(self) -> bool:
        return self._routing.route.is_restricted

    async def run_queries(self, queries: frozenset[Query]) -> None:
        for query in queries:
            if isinstance(query, FetchChanges):
                await self._fetch_changes(query.started_after)
                await self._skip_matching_sets()
            elif isinstance(query, WaitForSites):
                await self._exemptions.wait_for_other_sites()
        if set_ids := collect_unread_ids(queries):
            await gather_pair(self._site.fetch_sets(set_ids), self._source.refresh_sets(set_ids))
        await self._run.overrides.end_by_source(self._source)

    def take_snapshots(self) -> Iterator[SiteSnapshot]:
        override_cache = self._run.overrides.cache
        override_links = override_cache.link_index
        caches: list[IndexedCache[Any]] = [override_links, self._site.cache, self._written_sets]
        caches += self._source.caches
        options = self._build_plan_options()
        for override_ids, listed, written, *records in iter_linked_batches(
            self._begin_pass(), caches
        ):
            self._tracker.discard_record_skips(records[0])
            current = listed | written
            desired = self._build_desired_state(records, current)
            self._tracker.discard_override_skips(override_ids)
            overrides = [override_cache.active[override_id] for override_id in override_ids]
            overridden_sets = [
                override.site_copies.get(self.url, override.gear) for override in overrides
            ]
            yield SiteSnapshot(
                desired=desired,
                current=self._add_related_sets(current, [*desired.sets, *overridden_sets]),
                routing=self._routing,
                overrides=overrides,
                ended_overrides=list(override_cache.ended.values()),
                options=options,
                is_read=self._is_read,
                has_unread_sites=self._exemptions.has_unread_sites,
                includes_stable_skips=bool(self._run.request.search),
            )

    def build_plan(self, snapshot: SiteSnapshot) -> Plan:
        return build_site_plan(snapshot)

    def record_plan(self, plan: Plan) -> Plan:
        return replace(
            self._tracker.finish_pass(plan, self._written_sets),
            live_set_count=self._site.cache.count_manufacturer_sets(self._source.manufacturer),
            missed_change_sample=self._source.missed_change_sample,
        )

    def is_partly_reported(self, set_id: str) -> bool:
        current = self._site.cache.get(set_id)
        if current is None or set_id in self._written_sets:
            return False
        reports = self._source.find_linked_sets({set_id, *get_link_keys(current)})
        reported_devices = [
            device for gear in reports if gear.is_live for device in gear.devices if device.position
        ]
        return any(
            device.position and not find_counterpart(device, reported_devices)
            for device in current.devices
        )

    async def prepare_changes(self, changes: Sequence[Change], lease: Lease) -> list[list[Change]]:
        hauled_sets = [change.gear for change in changes if change.change_type is ChangeType.HAUL]
        await self._exemptions.record_hauls(hauled_sets, lease)
        return group_dependent_changes(changes)

    async def apply_changes(
        self, group: Sequence[Change], lease: Lease
    ) -> AsyncGenerator[WriteResult]:
        for change in group:
            if self._unapplied.is_blocking(change):
                self._unapplied.add(change)
                continue
            guard = SendGuard(lease)
            writer = SiteWriter(
                self._site.client,
                self._site.cache,
                self._source.manufacturer,
                guard.before_send,
                self._run.deadline.clock.now,
            )
            error = await capture_error(writer.write_change(change))
            for extra_change in writer.extra_changes:
                yield self._record_write(extra_change, None, guard)
            yield self._record_write(change, error, guard)

    async def save_state(self, lease: Lease) -> None:
        """A plain site stores nothing after its writes."""

    def add_result_details(self, result: TargetResult) -> TargetResult:
        site = self._site
        source = self._source
        if not (site.has_been_read and source.has_been_read):
            return replace(result, has_source_failed=source.has_failed)

        warnings = [*result.warnings, *source.warnings]
        if site.lister.has_rows_without_id:
            warnings.append(Issue(IssueCode.ROWS_WITHOUT_ID, "(no id)", target_names=(self.name,)))
        return replace(
            result,
            current_sets=site.known_sets if self._run.request.search else site.cache,
            list_status=site.list_status,
            source_list_status=source.list_status,
            warnings=warnings,
            errors=[*source.errors, *site.errors, *result.errors],
        )

    def _get_identity_keys(self, gear: GearSet) -> Iterable[str]:
        """Return what makes two sets the same gear."""
        return (gear.id,)

    def _build_desired_state(self, records: LinkedRecords, current: SetsById) -> DesiredState:
        return self._source.build_desired_state(records, current)

    def _build_plan_options(self) -> PlanOptions:
        return PlanOptions(
            manufacturer=self._source.manufacturer,
            now=self._run.now,
            window_start=self._run.window_start,
            haul_set_ids=self._run.request.haul_set_ids,
            is_recently_hauled=self._exemptions.is_recently_hauled,
            is_live_elsewhere=self._exemptions.is_live_elsewhere,
        )

    async def _fetch_changes(self, started_after: float) -> None:
        await gather_all(
            self._source.poll(started_after),
            self._site.poll(started_after),
            self._exemptions.load_hauls(),
            self._run.overrides.load(started_after),
        )
        # The cache now shows what the site made of each write that ended before the read began.
        for set_id, write_time in list(self._write_times.items()):
            if write_time < started_after:
                self._written_sets.remove_record(set_id)
                del self._write_times[set_id]

    def _is_read(self, set_id: str) -> bool:
        return self._site.is_read(set_id) and self._source.is_read(set_id)

    def _begin_pass(self) -> list[str]:
        """Return the keys of the records to plan."""
        if search := self._run.request.search:
            found_keys = self._site.cache.search_keys(search)
            for gear in self._source.search_sets(search):
                found_keys += (gear.id, *get_link_keys(gear))
            return found_keys

        other_sites = {other.url: other.cache for other in self._other_sites}
        keys = self._tracker.begin_pass(self._tracked_caches, other_sites, self._run.window_start)
        return [*keys, *self._source.get_always_planned_keys()]

    @property
    def _tracked_caches(self) -> CachesByLabel:
        return {
            "source": self._source.cache,
            "site": self._site.cache,
            "overrides": self._run.overrides.cache.link_index,
        }

    async def _skip_matching_sets(self) -> None:
        """Spare a full plan the sets that the site has exactly as the source does."""
        run = self._run
        # An exclusion also hauls sets that are in sync.
        if run.request.search or run.routing.exclude_entries:
            return
        if self._tracker.can_resume(self._tracked_caches):
            return
        cursors = {label: cache.cursor for label, cache in self._tracked_caches.items()}
        cursors["source"], keys = await self._source.find_unmatched_keys(self._site.cache.values())
        keys += (*self._written_sets, *self._site.non_live_sets)
        keys += (*run.request.haul_set_ids, *run.overrides.cache.active)
        self._tracker.start_from(cursors, keys)

    def _add_related_sets(
        self, current: dict[str, GearSet], desired: Sequence[GearSet]
    ) -> SetsById:
        """Add the sets with a desired set's ID, and other manufacturers' that hold a device."""
        cache = self._site.cache
        non_live_sets = self._site.non_live_sets
        for gear in desired:
            if gear.id in non_live_sets and gear.id not in self._written_sets:
                current[gear.id] = non_live_sets[gear.id]
            elif gear.id not in current and gear.id in cache:
                current[gear.id] = cache[gear.id]
            for device in gear.devices:
                for set_id in cache.get_keys_by_link(device.id):
                    if set_id in current:
                        continue
                    holder = cache[set_id]
                    if not is_same_manufacturer(holder.manufacturer, self._source.manufacturer):
                        current[set_id] = holder
        return current

    def _record_write(
        self, change: Change, error: SyncError | None, guard: SendGuard
    ) -> WriteResult:
        before = self._written_sets.get(change.gear.id, change.current)
        after = compute_resulting_set(change, before)
        result = WriteResult(change, WriteOutcome.ACCEPTED, self._run.now, before, after)
        if error is None:
            self._written_sets.put_record(after.id, after)
            self._write_times[after.id] = time.monotonic()
            return result

        self._unapplied.add(change)
        if isinstance(error, RecordRejectedError):
            return replace(result, outcome=WriteOutcome.SKIPPED, rejection=str(error))
        outcome = guard.classify_error(error)
        rejection = str(error) if outcome is WriteOutcome.REJECTED else None
        return replace(result, outcome=outcome, rejection=rejection, error=error)


def _select_other_routes(
    site: Site, sites: Sequence[Site], routing: Routing
) -> list[SiteRoute] | None:
    """Return the other production sites' routes, if `site` reports the sets that no site gets."""
    production_sites = [other for other in sites if not is_test_site(other.name)] or sites
    routes = [routing.get_route(other.url) for other in production_sites]
    has_valid_routing = bool(routing.routes_by_url)
    may_omit_sets = has_valid_routing and all(route.is_restricted for route in routes)
    return routes[1:] if may_omit_sets and site is production_sites[0] else None
