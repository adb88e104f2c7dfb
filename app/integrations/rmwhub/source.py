"""RMW Hub as a source.

A run reads the hub once for all sites: its live sets, and all recent changes. History is read only
when a site's plan asks for it, and only the hauled sets that concern live gear are kept.
"""

from collections.abc import Collection, Iterable, Sequence
from functools import partial
from typing import override

import anyio
from msgspec import Struct, field

from app.cache.indexed_cache import ChangeCursor
from app.cache.listing import POLL_OVERLAP_SECONDS, ListStatus
from app.cache.poller import CachePoller
from app.domain.ids import RMWHUB, is_same_manufacturer
from app.domain.issues import Issue, IssueCode
from app.domain.model import GearSet, SetsById, get_serials
from app.domain.reasons import Reason
from app.domain.times import HOUR
from app.errors import InvalidResponseError, SyncError
from app.integrations.earthranger.site import Site
from app.integrations.rmwhub.client import HUB_NAME
from app.integrations.rmwhub.lister import HubSetCache, HubSetLister
from app.integrations.rmwhub.resolution import (
    InferredHaul,
    is_contradicted,
    is_possible_successor,
    resolve_sets,
)
from app.integrations.rmwhub.upload_state import UploadFilter, UploadStateStore
from app.reconcile.context import RunContext
from app.reconcile.source import DesiredState, LinkedRecords, Source, build_state_from_sets
from app.transport.concurrency import SingleFlight

_STATE_NAME = "download"


class DownloadState(Struct):
    """What is stored between runs. Losing it costs only time."""

    account: str = field(name="scope")
    read_at: int | None = None
    inferred_hauls: dict[str, InferredHaul] = field(default_factory=dict, name="verdicts")
    # When the history was last searched without a result for each orphaned set.
    lookup_times: dict[str, int] = field(default_factory=dict, name="sought")
    # Sets that were deployed again while the history could not be read.
    unchecked_ids: set[str] = field(default_factory=set, name="unproven")


class HubSource(Source):
    """One run's view of one account on the hub."""

    def __init__(
        self,
        run: RunContext,
        account: str,
        cache: HubSetCache,
        lister: HubSetLister,
        sites: Sequence[Site],
        uploads: UploadStateStore,
    ) -> None:
        super().__init__(run, RMWHUB, cache, lister.hauled_sets)
        self.state = DownloadState(account)
        self.previous_lookup_times: dict[str, int] = {}  # as earlier runs left them
        self.has_history_lookup_failed = False
        self._live_sets = cache
        self._lister = lister
        self._poller = CachePoller(cache, lister, run.deadline, run.list_options)
        self._sites = sites
        self._uploads = uploads
        # The live sets are the slowest read, so only the changes request waits for the state.
        self._state_flight = SingleFlight(run.task_group, self._load_state)
        lister.load_changes_start = self._state_flight.get_result
        self._upload_filter = UploadFilter(lambda _: False, is_complete=False)
        self._upload_filter_cursor: ChangeCursor | None = None
        self._previously_inferred_ids: set[str] = set()
        self._history_start_by_site: dict[str, int] = {}
        self._history_lock = anyio.Lock()
        self._successor_ids: set[str | None] = set()  # of the inferred hauls

    @override
    async def _update_caches(self) -> None:
        started_at = self._run.now
        if self._run.request.includes_history and not self.has_been_read:
            await self._lister.prefetch_history()
        await self._poller.poll()
        await self._state_flight.get_result()
        self.state.read_at = started_at - self._lister.clock_lag_seconds
        await self._refresh_upload_filter()

    @property
    def is_complete(self) -> bool:
        """Whether a set that was in no response is really absent."""
        return not self._lister.paginator.has_skipped_sets

    @property
    @override
    def list_status(self) -> ListStatus | None:
        return self._poller.list_status

    @property
    @override
    def missed_change_sample(self) -> int | None:
        return self._poller.missed_change_sample

    @property
    @override
    def warnings(self) -> list[Issue]:
        warnings = [
            Issue(IssueCode.INCOMPLETE_PAGE, HUB_NAME, {"detail": text})
            for text in sorted(self._lister.paginator.warnings)
        ]
        if not self._upload_filter.is_complete:
            warnings.append(Issue(IssueCode.UPLOAD_LIST_FAILED, HUB_NAME))
        if self.has_history_lookup_failed:
            warnings.append(Issue(IssueCode.HISTORY_LOOKUP_FAILED, HUB_NAME))
        return warnings

    @property
    @override
    def errors(self) -> list[SyncError]:
        errors = list(self._poller.errors)
        if self._lister.paginator.has_skipped_live_sets:
            message = (
                f"{HUB_NAME} has more live sets with one update time than it will list, so some "
                "may be missing from the sites. Tell the hub's operators."
            )
            errors.append(InvalidResponseError(message))
        return errors

    @override
    def is_read(self, set_id: str) -> bool:
        if set_id in self._lister.unread_haul_ids:
            return False
        return set_id not in self.cache or self._poller.is_read(set_id)

    @override
    async def refresh_sets(self, set_ids: Collection[str]) -> None:
        await self._poller.refresh_sets(set_ids)
        if not self._lister.unread_haul_ids.isdisjoint(set_ids):
            await self._poller.run_read(partial(self._lister.refresh_hauled_sets, set_ids, self))
        await self._refresh_upload_filter()

    @override
    def get_always_planned_keys(self) -> Iterable[str]:
        """A haul that was inferred while a site was down shows in no change."""
        state = self.state
        return [*super().get_always_planned_keys(), *state.inferred_hauls, *state.unchecked_ids]

    @override
    def build_desired_state(self, records: LinkedRecords, current_sets: SetsById) -> DesiredState:
        """Also updates `state.inferred_hauls`, which must outlast the records that showed them."""
        sets, inferred_hauls = self._resolve_sets(records)
        for set_id in records[0].keys() & self.state.inferred_hauls.keys():
            del self.state.inferred_hauls[set_id]
        self.state.inferred_hauls |= inferred_hauls

        superseded = [
            Issue(Reason.SUPERSEDED, gear.id, serials=tuple(get_serials(gear)), record_key=gear.id)
            for gear in sets
            if gear.cause is Reason.SUPERSEDED and gear.id not in self._previously_inferred_ids
        ]
        return DesiredState(sets, [*build_state_from_sets(sets).issues, *superseded])

    @override
    def describe_records(self, records: LinkedRecords) -> Iterable[GearSet]:
        sets, _ = self._resolve_sets(records)
        return sets

    def get_hauled_set(self, set_id: str) -> GearSet | None:
        return self._lister.hauled_sets.get(set_id)

    def has_record(self, set_id: str) -> bool:
        hauled = self.get_hauled_set(set_id)
        return set_id in self.cache or (hauled is not None and not hauled.validation_error)

    def get_history_start(self, site: Site) -> int:
        """Return the time since which every update that concerns `site` has been read."""
        site_start = self._history_start_by_site.get(site.name, self._run.now)
        return min(site_start, self._lister.history_start)

    async def read_hauls_at(self, update_times: Collection[int]) -> None:
        """Read again hauls that an earlier run found in the history, without all of it since."""
        await self._poller.run_read(partial(self._lister.list_history_at, update_times, self))

    async def read_history(self, site: Site, since: int) -> None:
        """One list serves every site that has been read by then."""
        async with self._run.deadline.limit_wait(HUB_NAME), self._history_lock:
            until = self.get_history_start(site)
            if since >= until:
                return
            covered_sites = [
                other
                for other in self._sites
                if other.has_been_read and self.get_history_start(other) <= until
            ]
            self._successor_ids = {haul.successor for haul in self.state.inferred_hauls.values()}
            await self._poller.run_read(partial(self._lister.list_history, since, until, self))
            if self._has_reverted_haul(since):
                await self._poller.report_missed_change()
            for other in covered_sites:
                self._history_start_by_site[other.name] = min(since, self.get_history_start(other))
        await self._refresh_upload_filter()

    def may_be_relevant(self, set_id: str, trap_ids: Iterable[str]) -> bool:
        if self._run.request.search or self._is_live_or_successor(set_id):
            return True
        return any(
            self.cache.get_keys_by_link(trap_id) or self._is_trap_on_site(trap_id)
            for trap_id in trap_ids
        )

    def is_relevant(self, hauled: GearSet) -> bool:
        """Return whether `hauled` concerns gear that is live on the hub or on a site."""
        if self._is_live_or_successor(hauled.id):
            return True
        if any(self._is_trap_on_site(trap.id) for trap in hauled.devices):
            return True
        search = self._run.request.search
        if search and search.lower() in repr(hauled).lower():
            return True
        return any(
            is_possible_successor(hauled, self.cache[set_id], self._run.now)
            for trap in hauled.devices
            for set_id in self.cache.get_keys_by_link(trap.id)
        )

    def withdraw_contradicted_hauls(self) -> None:
        """Call once the history of the whole sync window has been read."""
        for set_id, haul in list(self.state.inferred_hauls.items()):
            copies = [cache.get(haul.successor or "") for cache in self.caches]
            successors = [copy for copy in copies if copy]
            if set_id in self.cache and is_contradicted(self.cache[set_id], successors):
                del self.state.inferred_hauls[set_id]

    async def save_state(self) -> None:
        """It needs no lease, since a run that overwrites another's state costs only time."""
        state = self.state
        now = self._run.now
        if self.is_complete:
            state.inferred_hauls = {
                set_id: haul
                for set_id, haul in state.inferred_hauls.items()
                if set_id in self.cache
            }
        state.lookup_times = {
            set_id: time for set_id, time in state.lookup_times.items() if now - time < HOUR
        }
        state.unchecked_ids = {set_id for set_id in state.unchecked_ids if set_id in self.cache}
        await self._run.save_state(_STATE_NAME, state)

    async def _load_state(self) -> int:
        """Return the time from which to request the changes."""
        stored = await self._run.load_state(_STATE_NAME, DownloadState)
        if stored is not None and stored.account == self.state.account:
            self.state = stored
        self.previous_lookup_times = dict(self.state.lookup_times)
        self._previously_inferred_ids = set(self.state.inferred_hauls)
        last_read_time = self.state.read_at or self._run.now
        return last_read_time - POLL_OVERLAP_SECONDS

    async def _refresh_upload_filter(self) -> None:
        """Call after each read. An upload is recorded before it is sent, so all are known then."""
        cursor = self.cache.cursor
        if cursor == self._upload_filter_cursor:
            return
        is_first_load = self._upload_filter_cursor is None
        upload_filter = await self._uploads.load_upload_filter(allow_hub_query=is_first_load)
        if upload_filter.is_complete or not self._upload_filter.is_complete:
            self._upload_filter = upload_filter
        self._upload_filter_cursor = cursor

    def _is_own_upload(self, set_id: str) -> bool:
        if self._upload_filter.is_upload(set_id):
            return True
        return not self._upload_filter.is_complete and self._has_other_manufacturer_on_site(set_id)

    def _resolve_sets(
        self, records: LinkedRecords
    ) -> tuple[list[GearSet], dict[str, InferredHaul]]:
        live_sets, hauled_sets = records
        stored_hauls = self.state.inferred_hauls
        valid_hauls = {
            set_id: stored_hauls[set_id]
            for set_id in live_sets.keys() & stored_hauls.keys()
            if self._is_inferred_haul_valid(stored_hauls[set_id], live_sets[set_id])
        }
        return resolve_sets(
            live_sets,
            hauled_sets,
            valid_hauls,
            self._is_own_upload,
            self._run.now,
            self._get_current_deploy_time,
        )

    def _is_inferred_haul_valid(self, haul: InferredHaul, live: GearSet) -> bool:
        """A haul that rests on a hauled copy ends with a read that should have returned it."""
        if haul.successor or not self.is_complete:
            return True
        history_start = min([self._lister.history_start, *self._history_start_by_site.values()])
        return max(haul.copy_updated, live.updated) < history_start

    def _has_reverted_haul(self, history_start: int) -> bool:
        """Return whether a recently hauled set is live again, with its haul gone from the hub."""
        return any(
            set_id in self.cache and self.get_hauled_set(set_id) is None
            for set_id, haul_time in self._live_sets.hauled_at.items()
            if haul_time - POLL_OVERLAP_SECONDS >= history_start
        )

    def _get_site_copies(self, set_id: str) -> list[GearSet]:
        return [site.cache[set_id] for site in self._sites if set_id in site.cache]

    def _get_current_deploy_time(self, set_id: str) -> int | None:
        deploy_times = [gear.deployed for gear in self._get_site_copies(set_id) if gear.deployed]
        return min(deploy_times, default=None)

    def _has_other_manufacturer_on_site(self, set_id: str) -> bool:
        """The fallback test for one of this connection's uploads."""
        copies = self._get_site_copies(set_id)
        return any(not is_same_manufacturer(gear.manufacturer, RMWHUB) for gear in copies)

    def _is_trap_on_site(self, trap_id: str) -> bool:
        """Return whether only a site has `trap_id` live, as it does under a `keep` override."""
        if self.cache.get_keys_by_link(trap_id):
            return False
        return any(site.cache.get_keys_by_link(trap_id) for site in self._sites)

    def _is_live_or_successor(self, set_id: str) -> bool:
        if set_id in self.cache or set_id in self._successor_ids:
            return True
        return any(set_id in site.cache for site in self._sites)
