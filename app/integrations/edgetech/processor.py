"""One site's part in an EdgeTech run. It also looks up the site's own IDs for devices."""

from collections.abc import Iterable, Sequence
from copy import replace
from typing import override

from app.domain.ids import EDGETECH, get_unit_key
from app.domain.issues import Issue, IssueCode
from app.domain.model import Change, GearSet, SetsById, get_unit_id
from app.domain.reasons import Reason
from app.errors import SyncError
from app.integrations.earthranger.planning import SiteSnapshot
from app.integrations.earthranger.site import Site
from app.integrations.earthranger.target import SiteTarget
from app.integrations.edgetech.source import TrackerSource
from app.integrations.edgetech.units import UnitIndex
from app.reconcile.context import RunContext
from app.reconcile.plan import Plan
from app.reconcile.queries import FetchDeviceIds, Query
from app.reconcile.results import TargetResult
from app.reconcile.source import DesiredState, LinkedRecords
from app.transport.concurrency import capture_error, gather_pair


class EdgeTechProcessor(SiteTarget):
    """Syncs the dump to one site."""

    def __init__(
        self, run: RunContext, site: Site, sites: Sequence[Site], source: TrackerSource
    ) -> None:
        super().__init__(run, site, sites, source)
        self._tracker_source = source
        self._device_ids: dict[str, str] = {}  # by mfr ID; empty for a device that the site lacks
        self._lookup_errors: list[SyncError] = []

    @override
    async def run_queries(self, queries: frozenset[Query]) -> None:
        id_sets = [query.mfr_ids for query in queries if isinstance(query, FetchDeviceIds)]
        mfr_ids = frozenset[str]().union(*id_sets)
        await gather_pair(super().run_queries(queries), self._fetch_device_ids(mfr_ids))

    @override
    def build_plan(self, snapshot: SiteSnapshot) -> Plan:
        plan = super().build_plan(snapshot)
        mfr_ids = _select_joining_mfr_ids(plan.changes).difference(self._device_ids)
        if not mfr_ids:
            return plan
        return replace(plan, queries=plan.queries | {FetchDeviceIds(mfr_ids)})

    @override
    def add_result_details(self, result: TargetResult) -> TargetResult:
        result = replace(result, errors=[*self._lookup_errors, *result.errors])
        return super().add_result_details(result)

    @override
    def _get_identity_keys(self, gear: GearSet) -> Iterable[str]:
        return {get_unit_id(device) for device in gear.devices}

    @override
    def _build_desired_state(self, records: LinkedRecords, current: SetsById) -> DesiredState:
        desired = self._tracker_source.build_desired_state(records, current, self._device_ids)
        deleted_sets = [gear for gear in desired.sets if gear.cause is Reason.DELETED]
        if not deleted_sets:
            return desired

        units = UnitIndex(records[0].values())
        serials = set()
        for gear in deleted_sets:
            for device in gear.devices:
                unit = units.find_unit(get_unit_key(device.mfr_id or ""))
                if unit and unit.is_deleted and unit.is_deployed:
                    serials.add(unit.serial)
        warnings = [
            Issue(IssueCode.DELETED_WHILE_DEPLOYED, serial, target_names=(self.name,))
            for serial in sorted(serials)
        ]
        return replace(desired, issues=[*desired.issues, *warnings])

    async def _fetch_device_ids(self, mfr_ids: frozenset[str]) -> None:
        if not mfr_ids:
            return
        device_ids = await capture_error(self._site.client.fetch_device_ids(mfr_ids, EDGETECH))
        self._device_ids |= dict.fromkeys(mfr_ids, "")
        if isinstance(device_ids, SyncError):  # the site then matches devices by mfr ID itself
            self._lookup_errors.append(device_ids)
        else:
            self._device_ids |= device_ids


def _select_joining_mfr_ids(changes: Sequence[Change]) -> frozenset[str]:
    """Return the mfr IDs of the devices that `changes` add to a set."""
    mfr_ids = set()
    for change in changes:
        if not change.is_deploy_or_move:
            continue
        current_ids = {device.id for device in change.current.devices} if change.current else set()
        for device in change.gear.devices:
            if device.mfr_id and device.id not in current_ids:
                mfr_ids.add(device.mfr_id)
    return frozenset(mfr_ids)
