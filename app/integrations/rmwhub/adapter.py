"""One site's part in the download from the hub.

Beyond what any site does, it looks up two kinds of set in the hub's history. One is live on the
site and in none of the hub's responses: it may have a back-dated haul. The other is live on the hub
and hauled on the site: it may be a redeployment, or a stale record.
"""

from collections.abc import Sequence
from copy import replace
from typing import override

from app.domain.model import GearSet
from app.domain.planner import PlanOptions
from app.domain.reasons import Reason
from app.errors import RunAbortedError, UnavailableError
from app.integrations.earthranger.planning import SiteSnapshot
from app.integrations.earthranger.site import Site
from app.integrations.earthranger.target import SiteTarget
from app.integrations.rmwhub.client import HUB_NAME
from app.integrations.rmwhub.source import HubSource
from app.reconcile.context import RunContext
from app.reconcile.plan import Plan
from app.reconcile.queries import FetchHistory, Query, collect_history_ids
from app.storage.lease import Lease
from app.transport.concurrency import capture_error

_HISTORY_TIME_FRACTION = 0.5  # so that a hanging lookup cannot keep a redeployment off the site


class RmwHubAdapter(SiteTarget):
    """Syncs the hub's gear to one site."""

    def __init__(
        self,
        run: RunContext,
        site: Site,
        sites: Sequence[Site],
        source: HubSource,
        haul_update_times: dict[str, int],
    ) -> None:
        """`haul_update_times` outlives the run, to find again a haul that is blocked or failed."""
        super().__init__(run, site, sites, source)
        self._hub = source
        self._haul_update_times = haul_update_times
        self._looked_up_ids: set[str] = set()

    @override
    async def run_queries(self, queries: frozenset[Query]) -> None:
        await super().run_queries(queries)
        if set_ids := collect_history_ids(queries):
            await self._look_up_history(set_ids)

    @override
    def build_plan(self, snapshot: SiteSnapshot) -> Plan:
        plan = super().build_plan(snapshot)
        if not self._hub.is_complete:
            skips = [
                replace(skip, reason=Reason.SOURCE_INCOMPLETE)
                if skip.reason is Reason.MISSING_AT_SOURCE
                else skip
                for skip in plan.skips
            ]
            plan = replace(plan, skips=skips)
        if set_ids := self._select_history_lookups(snapshot, plan):
            plan = replace(plan, queries=plan.queries | {FetchHistory(set_ids)})
        return plan

    @override
    def record_plan(self, plan: Plan) -> Plan:
        if not any(isinstance(query, FetchHistory) for query in plan.queries):
            self._haul_update_times.clear()
            for change in (*plan.changes, *plan.skips):
                if hauled := self._hub.get_hauled_set(change.gear.id):
                    self._haul_update_times[hauled.id] = hauled.updated
        return super().record_plan(plan)

    @override
    async def save_state(self, lease: Lease) -> None:
        await self._hub.save_state()

    @override
    async def _fetch_changes(self, started_after: float) -> None:
        await super()._fetch_changes(started_after)
        request = self._run.request
        if request.includes_history:
            await self._hub.read_history(self._site, self._run.window_start)
            self._hub.withdraw_contradicted_hauls()
        if request.haul_set_ids and not self._hub.is_complete:
            raise UnavailableError(
                f"{HUB_NAME} could not be searched in full, so no set was hauled. Try again later."
            )

    @override
    def _build_plan_options(self) -> PlanOptions:
        return replace(super()._build_plan_options(), is_possibly_stale=self._is_possibly_stale)

    def _is_possibly_stale(self, gear: GearSet) -> bool:
        if gear.id in self._looked_up_ids:
            return False
        return self._get_history_lookup_start(gear) < self._hub.get_history_start(self._site)

    def _get_history_lookup_start(self, gear: GearSet) -> int:
        # A later set may have been reported before this one's last edit, but not before its deploy.
        deploy_times = [device.deployed for device in gear.devices if device.deployed]
        return max(min([gear.updated, *deploy_times]), self._run.window_start)

    def _is_lookup_due(self, set_id: str) -> bool:
        return self._run.is_lookup_due(self._hub.previous_lookup_times.get(set_id))

    def _select_history_lookups(self, snapshot: SiteSnapshot, plan: Plan) -> frozenset[str]:
        """Orphaned sets are looked up together, so that their hourly lookups stay one search."""
        missing_ids = {
            skip.gear.id for skip in plan.skips if skip.reason is Reason.MISSING_AT_SOURCE
        }
        stale_ids = {skip.gear.id for skip in plan.skips if skip.reason is Reason.POSSIBLY_STALE}
        if unchecked_ids := self._hub.state.unchecked_ids:
            stale_ids |= unchecked_ids.intersection(gear.id for gear in snapshot.desired.sets)
        missing_ids -= self._looked_up_ids
        stale_ids -= self._looked_up_ids
        if stale_ids or any(map(self._is_lookup_due, missing_ids)):
            return frozenset(missing_ids | stale_ids)
        return frozenset()

    async def _look_up_history(self, set_ids: frozenset[str]) -> None:
        self._looked_up_ids |= set_ids
        hub_cache = self._hub.cache
        possibly_stale = [hub_cache[set_id] for set_id in set_ids if set_id in hub_cache]
        site_sets = [self._site.get_set(set_id) for set_id in set_ids if set_id not in hub_cache]
        missing = [gear for gear in site_sets if gear]

        error = await capture_error(self._search_history(missing, possibly_stale))
        if isinstance(error, RunAbortedError):
            raise error
        if error:  # when the data is ambiguous, show the gear, and check it in a later run
            self._hub.state.unchecked_ids |= {gear.id for gear in possibly_stale}
            self._hub.has_history_lookup_failed = True

    async def _search_history(self, missing: list[GearSet], possibly_stale: list[GearSet]) -> None:
        """Search back to the sets' deploy times, then for any still missing through the window."""
        run = self._run
        hub = self._hub
        timeout_seconds = round(run.deadline.remaining_seconds * _HISTORY_TIME_FRACTION, 1)
        async with run.deadline.limit_wait(HUB_NAME, timeout_seconds):
            known_times = self._haul_update_times
            await hub.read_hauls_at(
                {known_times[gear.id] for gear in missing if gear.id in known_times}
            )
            missing = [gear for gear in missing if not hub.has_record(gear.id)]
            if not possibly_stale and not any(self._is_lookup_due(gear.id) for gear in missing):
                return

            start_times = [gear.deployed or gear.updated for gear in missing]
            start_times += map(self._get_history_lookup_start, possibly_stale)
            await hub.read_history(self._site, min(start_times))
            hub.state.unchecked_ids -= {gear.id for gear in possibly_stale}
            if not all(hub.has_record(gear.id) for gear in missing):
                await hub.read_history(self._site, run.window_start)

        for gear in missing:
            if not hub.has_record(gear.id):
                hub.state.lookup_times[gear.id] = run.now
