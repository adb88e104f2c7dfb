"""The hub as a target, which gets the sites' gear of every other manufacturer.

`run_queries` reads the sites and the ledger of what the hub holds. `take_snapshots` selects the
sets that changed in either, `build_plan` compares them, and `apply_changes` uploads a batch. A set
is stored as unconfirmed before it is sent, so that neither a crash nor a lost response loses it,
and so that the download never takes it for another organisation's.
"""

import time
from collections.abc import AsyncGenerator, Iterator, Mapping, Sequence
from contextlib import aclosing
from copy import replace
from dataclasses import dataclass, field
from itertools import batched

import anyio.lowlevel

from app.domain.model import Change, GearSet
from app.domain.overrides import MAX_DURATION_SECONDS
from app.domain.reasons import STABLE_REASONS, Reason
from app.domain.times import HOUR
from app.integrations.earthranger.site import Site
from app.integrations.rmwhub.client import HUB_NAME, MAX_CONCURRENT_UPLOADS, HubClient
from app.integrations.rmwhub.upload_candidates import UploadCandidates
from app.integrations.rmwhub.upload_ledger import PackedSets, UploadLedger
from app.integrations.rmwhub.upload_planner import (
    SetRecord,
    UploadPlanOptions,
    is_ledger_update,
    plan_upload,
)
from app.integrations.rmwhub.upload_planning import UploadSnapshot, build_upload_plan
from app.integrations.rmwhub.upload_sender import UploadSender, build_batches
from app.integrations.rmwhub.upload_sources import UploadSettings, UploadSources
from app.integrations.rmwhub.upload_state import UploadStateStore
from app.integrations.rmwhub.upload_tracker import UploadPlanCache, UploadTracker
from app.reconcile.context import MIN_SYNC_WINDOW_SECONDS, RunContext
from app.reconcile.plan import Plan
from app.reconcile.queries import (
    ConfirmWrites,
    FetchAllSets,
    FetchChanges,
    FetchHistory,
    Query,
    RelistSets,
    WaitForSites,
    collect_unread_ids,
)
from app.reconcile.request import ActionRole
from app.reconcile.results import TargetResult, WriteResult
from app.storage.lease import Lease
from app.transport.deadline import SETS_PER_CHECKPOINT

_SAVE_INTERVAL_SECONDS = 5  # during a backlog; a crash repeats only the uploads since the last save


@dataclass(frozen=True)
class _Pass:
    """What one planning pass covered. Sites go on responding while it is planned and applied."""

    read_times: Mapping[str, int] = field(default_factory=dict)  # by URL, where no haul is unread
    queries: frozenset[Query] = frozenset()  # for what it did not cover
    has_all_sites: bool = False
    plan: Plan = field(default_factory=Plan)


class HubTarget:
    """The upload of one run. It implements `Target[UploadSnapshot]`."""

    name = HUB_NAME
    is_site = False
    is_regional = False
    max_concurrency = MAX_CONCURRENT_UPLOADS

    def __init__(
        self,
        run: RunContext,
        client: HubClient,
        store: UploadStateStore,
        sites: Sequence[Site],
        settings: UploadSettings,
        cache: UploadPlanCache,
    ) -> None:
        self.url = client.url
        self._run = run
        self._store = store
        self._cache = cache
        self._is_enabled = settings.is_enabled
        self._sources = UploadSources(settings, run.connection.destinations, sites)
        self._candidates = UploadCandidates(run, self._sources.sites, cache.history_urls)
        self._tracker = UploadTracker(run, self._candidates, cache)
        self._sender = UploadSender(run, client)
        self._ledger = UploadLedger(store.create_state(), PackedSets())
        self._peers: list[UploadLedger] = []
        self._pass = _Pass()
        self._has_been_read = False
        self._has_unsaved_reads = False
        self._has_unsaved_writes = False
        self._saved_at = 0.0  # on the monotonic clock

    @property
    def site_urls(self) -> list[str]:
        """The URLs of the sites whose changes it uploads."""
        if not self._is_enabled:
            return []
        return [site.url for site in self._sources.sites if site.url]

    async def run_queries(self, queries: frozenset[Query]) -> None:
        self._sources.validate()
        for query in queries:
            if isinstance(query, FetchAllSets):
                await self._fetch_changes(started_after=0)
            elif isinstance(query, FetchChanges) and not await self._is_first_list_due():
                await self._fetch_changes(query.started_after)
        if not self._has_been_read:
            return

        if set_ids := collect_unread_ids(queries):
            await self._candidates.fetch_sets(set_ids)
        if ConfirmWrites() in queries:
            await self._store.import_from_hub()
            await self._load_ledger()
        if any(isinstance(query, FetchHistory | RelistSets | WaitForSites) for query in queries):
            await self._read_slow_sites(queries)
        await self._tracker.prepare_pass(self._ledger, self._peers)

    def take_snapshots(self) -> Iterator[UploadSnapshot]:
        if not self._has_been_read:
            return
        self._pass = self._begin_pass()
        options = self._build_plan_options()
        request = self._run.request
        is_audit = request.role is ActionRole.AUDIT
        for records in self._tracker.iter_batches():
            yield UploadSnapshot(
                records,
                options,
                find_similar=self._tracker.find_similar,
                is_lookup_due=self._is_lookup_due,
                can_search_history=self._can_search_history,
                can_relist=self._can_relist,
                can_confirm_write=self._can_confirm_write,
                is_enabled=self._is_enabled,
                includes_stable_skips=bool(request.search),
                includes_conflicts=self._is_enabled and (is_audit or bool(request.search)),
            )

    def build_plan(self, snapshot: UploadSnapshot) -> Plan:
        return build_upload_plan(snapshot)

    def record_plan(self, plan: Plan) -> Plan:
        if not self._has_been_read:
            return Plan(queries=frozenset([FetchAllSets()]))
        request = self._run.request
        self._tracker.finish_pass(plan)
        self._pass = replace(self._pass, plan=plan)

        skips = [
            skip
            for skip in plan.skips
            if skip.reason not in STABLE_REASONS
            or skip.gear.id in request.haul_set_ids
            or request.search
        ]
        # Saving costs a lease and a re-read, so the daily sync saves once, after its history.
        is_save_postponed = request.includes_history and FetchHistory() in self._pass.queries
        return replace(
            plan,
            skips=skips,
            queries=plan.queries | self._pass.queries,
            live_set_count=self._tracker.uploaded_sets.count_live_sets(),
            has_unsaved_state=self._has_unsaved_reads and not is_save_postponed,
        )

    def is_partly_reported(self, set_id: str) -> bool:
        """Only a setting, never a site's report, causes a blocked upload."""
        return False

    async def prepare_changes(self, changes: Sequence[Change], lease: Lease) -> list[list[Change]]:
        state = self._ledger.state
        state.unconfirmed_ids |= {change.gear.id for change in changes}
        self._has_unsaved_writes = True
        await self._save_ledger(lease)
        return build_batches(changes, state.isolated_ids)

    async def apply_changes(
        self, group: Sequence[Change], lease: Lease
    ) -> AsyncGenerator[WriteResult]:
        async with aclosing(self._sender.send_batch(group, self._ledger, lease)) as results:
            async for result in results:
                yield result
        if time.monotonic() - self._saved_at > _SAVE_INTERVAL_SECONDS:
            await self._save_ledger(lease)

    async def save_state(self, lease: Lease) -> None:
        if not lease.is_held:
            return
        await self._apply_ledger_updates()
        self._update_pending_ids()
        self._sender.update_rejections(self._ledger.state)

        # A haul run, or one with `upload` false, does not send the other hauls that it has read.
        has_sent_hauls = self._is_enabled and not self._run.request.haul_set_ids
        state = self._ledger.state
        if has_sent_hauls:
            read_times = {url: state.read_at[url] for url in self.site_urls if url in state.read_at}
            state.read_at = read_times | dict(self._pass.read_times)
        self._compact_ledger(has_sent_hauls)
        await self._save_ledger(lease)
        self._has_unsaved_reads = False
        self._has_unsaved_writes = False

    def add_result_details(self, result: TargetResult) -> TargetResult:
        site_errors = self._candidates.errors
        site_messages = set(map(str, site_errors))
        errors = [error for error in result.errors if str(error) not in site_messages]
        errors += self._sender.build_rejection_errors(self._ledger.state)

        orphan_sites = [skip.gear.site or "" for skip in result.orphaned_sets]
        site_urls = self._ledger.state.site_urls
        errors += self._sources.build_omitted_site_errors(orphan_sites, site_urls)

        list_statuses = (reader.site.list_status for reader in self._candidates.responsive)
        return replace(
            result,
            current_sets=self._ledger.take_snapshot(),
            list_status=next(list_statuses, None),
            notes=self._sources.list_notes(),
            errors=[*errors, *site_errors],
            has_source_failed=bool(site_errors) and not errors,
        )

    async def _is_first_list_due(self) -> bool:
        """Return whether the run holds the lease, and has yet to list the sites or the hub."""
        request = self._run.request
        if self._has_been_read or request.includes_history or request.is_preview:
            return False
        return not (self._cache.has_listed_sites and await self._store.has_current_ledger())

    async def _fetch_changes(self, started_after: float) -> None:
        if not self._has_been_read:
            for site in self._sources.sites:
                site.start_poll(started_after)
            if self._run.request.includes_history:
                await self._store.import_from_hub()
        # From its first write until it saves, the run holds the lease and the latest ledger.
        if not self._has_unsaved_writes:
            await self._load_ledger()
        await self._candidates.fetch_changes(started_after, self._ledger.state.read_at)
        self._has_been_read = True
        self._has_unsaved_reads = True
        self._cache.has_listed_sites = True

    async def _load_ledger(self) -> None:
        self._ledger, changed_ids = await self._store.load_ledger()
        await self._tracker.mark_stale_rows(changed_ids, has_listed_sites=self._has_been_read)
        self._ledger.state.site_urls |= {site.name: site.url for site in self._sources.sites}
        self._peers = await self._store.load_peer_ledgers()
        self._has_unsaved_reads = True

    async def _save_ledger(self, lease: Lease) -> None:
        self._saved_at = time.monotonic()
        await self._store.save_ledger(self._ledger, lease)

    async def _read_slow_sites(self, queries: frozenset[Query]) -> None:
        history_queries = [query for query in queries if isinstance(query, FetchHistory)]
        uploaded_sets = self._tracker.uploaded_sets
        unconfirmed_ids = self._tracker.unconfirmed_ids
        options = replace(self._build_plan_options(), unresponsive_sites=frozenset())
        sites = self._sources.sites

        def is_relevant(hauled: GearSet) -> bool:
            """History is long, so only the hauls that may affect a plan are kept."""
            uploaded = uploaded_sets.get(hauled.id)
            record = SetRecord(hauled.id, (hauled,), uploaded, hauled.id in unconfirmed_ids)
            change = plan_upload(record, options)
            if change is None or change.is_write or any(hauled.id in site.cache for site in sites):
                return True
            # The hub's copy may lack the serials and times by which a duplicate is recognized.
            return len(sites) > 1 and uploaded is not None and uploaded.site is None

        earliest_times = {}
        for query in history_queries:
            for set_id in query.set_ids:
                uploaded = uploaded_sets.get(set_id)
                deployed = uploaded.deployed if uploaded else None
                earliest_times[set_id] = min(deployed or self._run.window_start, self._run.now)

        responsive_count = len(self._candidates.responsive)
        relist_queries = [query for query in queries if isinstance(query, RelistSets)]
        for relist_query in relist_queries:
            self._candidates.start_relists(relist_query.set_ids)
        self._candidates.start_history_reads(earliest_times, is_relevant)
        await self._candidates.wait_for_slow_reads(
            awaits_history=bool(history_queries or relist_queries)
        )
        if history_queries or len(self._candidates.responsive) > responsive_count:
            self._has_unsaved_reads = True

    def _begin_pass(self) -> _Pass:
        candidates = self._candidates
        queries: set[Query] = set()
        if candidates.has_late_sites:
            queries.add(WaitForSites())
        if candidates.has_unread_history and self._is_enabled:
            queries.add(FetchHistory())
        read_times = {
            reader.site.url: reader.listed_at
            for reader in candidates.responsive
            if reader.history_start is None
        }
        return _Pass(read_times, frozenset(queries), not candidates.unresponsive_names)

    def _build_plan_options(self) -> UploadPlanOptions:
        return UploadPlanOptions(
            now=self._run.now,
            window_start=self._run.window_start,
            site_names=[site.name for site in self._sources.sites],
            unresponsive_sites=self._candidates.unresponsive_names,
            haul_set_ids=self._run.request.haul_set_ids,
            exclusions=self._run.routing.upload_exclude,
        )

    def _is_lookup_due(self, set_id: str) -> bool:
        return self._run.is_lookup_due(self._ledger.state.lookup_times.get(set_id))

    def _can_search_history(self, set_id: str) -> bool:
        return any(
            reader.has_unlisted_haul(set_id) or not reader.is_read(set_id)
            for reader in self._candidates.responsive
            if not reader.history_error
        )

    def _can_relist(self, set_id: str) -> bool:
        if not self._run.request.is_scheduled_sync:
            return False  # it has listed the sites in full, or is a relay whose caller is waiting
        readers = self._candidates.responsive
        return any(reader.can_relist(set_id) for reader in readers if not reader.history_error)

    def _can_confirm_write(self, set_id: str) -> bool:
        is_rejected = set_id in self._ledger.state.rejections
        return self._pass.has_all_sites and not (self._store.has_imported or is_rejected)

    async def _apply_ledger_updates(self) -> None:
        """Store the site and the site's times of imported sets, and drop the sets of peers."""
        ledger = self._ledger
        skips = self._pass.plan.skips
        for batch in batched(filter(is_ledger_update, skips), SETS_PER_CHECKPOINT, strict=False):
            for skip in batch:
                is_unchanged = ledger.get_set(skip.gear.id) == skip.current
                if is_unchanged and skip.gear.id not in ledger.state.unconfirmed_ids:
                    ledger.put_set(skip.gear)
            await anyio.lowlevel.checkpoint()
        ledger.remove_sets([s.gear.id for s in skips if s.reason is Reason.OTHER_CONNECTION])

    def _update_pending_ids(self) -> None:
        state = self._ledger.state
        plan = self._pass.plan
        now = self._run.now
        state.lookup_times = {
            set_id: lookup_time
            for set_id, lookup_time in state.lookup_times.items()
            if now - lookup_time < HOUR
        }
        pending_ids = {*plan.volatile_keys, *(change.gear.id for change in plan.changes)}
        for skip in plan.skips:
            if skip.reason is Reason.SITE_UNAVAILABLE and not skip.gear.is_live:
                state.unconfirmed_ids.add(skip.gear.id)  # its haul will not be listed again
            elif skip.reason is Reason.MISSING_ON_SITES and self._is_lookup_due(skip.gear.id):
                state.lookup_times[skip.gear.id] = now
            if skip.reason not in (*STABLE_REASONS, Reason.DUPLICATE_DEPLOYMENT):
                pending_ids.add(skip.gear.id)
        if self._pass.has_all_sites and self._is_enabled:
            state.unconfirmed_ids &= pending_ids
        state.isolated_ids &= state.unconfirmed_ids

    def _needs_window_exemption(self, set_id: str) -> bool:
        """Return whether only its ledger entry would let a hauled set return to the hub."""
        hauled = self._ledger.get_set(set_id)
        if hauled is None or hauled.updated < self._run.now - MIN_SYNC_WINDOW_SECONDS:
            return False
        # Gear may leave the window while an override hides it.
        soak_seconds = hauled.updated - (hauled.deployed or 0)
        return soak_seconds > MIN_SYNC_WINDOW_SECONDS - MAX_DURATION_SECONDS

    def _compact_ledger(self, has_sent_hauls: bool) -> None:
        """A haul that no site lists any more cannot be planned again, so its entry is dropped."""
        readers = self._candidates.responsive
        original_ids = {
            skip.desired.id
            for skip in self._pass.plan.skips
            if skip.reason is Reason.DUPLICATE_DEPLOYMENT and skip.desired
        }

        def is_haul_needed(set_id: str) -> bool:
            is_listed = any(
                set_id in reader.site.cache or set_id in reader.hauled_sets for reader in readers
            )
            return is_listed or set_id in original_ids or self._needs_window_exemption(set_id)

        has_all_hauls = len(self._pass.read_times) == len(self._sources.sites)
        self._ledger.compact(is_haul_needed if has_sent_hauls and has_all_hauls else None)
