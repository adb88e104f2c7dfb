"""False reports, routing, overrides and approvals in any order.

The invariant: deployed gear leaves a site only by a source's verified report, by an unverified one
below the circuit breaker's threshold, or by an operator's explicit decision about that gear.
"""

from dataclasses import dataclass

from hypothesis import strategies as st
from hypothesis.stateful import initialize, precondition, rule

from app.actions.operations.override import (
    CreateOverrideRequest,
    DeleteOverrideRequest,
    create_override,
    delete_override,
)
from app.domain.overrides import OverrideMode
from app.errors import ChecksumMismatchError, NotFoundError, OverrideConflictError
from app.reconcile.request import Approval
from app.storage.overrides import OverrideStore
from tests.integration.model.machine import ReplicatedMachine, run_model
from tests.support.harness import DAY, HOUR, MINUTE
from tests.support.source_gear import SourceGear

THRESHOLD = 2
FLEET_SIZE = 7
REGIONAL_SITE = "Buoy South"
SOUTHERN_AREA = "-71,42,-66,43.25"  # holds the first three sets

indexes = st.integers(0, FLEET_SIZE - 1)
index_sets = st.sets(indexes, min_size=1, max_size=5)


@dataclass(eq=False)
class TrackedGear:
    source: SourceGear
    deploy_time: int
    is_deployed: bool = True
    is_falsely_hauled: bool = False  # with no haul time, so the report is unverified
    is_excluded: bool = False
    is_latched: bool = False  # a run blocked its haul, and nothing has released that since

    @property
    def has_unverified_haul(self):
        return self.is_deployed and (self.is_falsely_hauled or self.is_excluded)


class ControlsMachine(ReplicatedMachine):
    def __init__(self):
        super().__init__(("Buoy Prod", REGIONAL_SITE))
        self.fleet = []
        self.reviewed_checksum = None
        self.reviewed_gear = set()

    @initialize(kind=st.sampled_from(["rmwhub", "edgetech"]), threshold=st.sampled_from([1, 1000]))
    def deploy_fleet(self, kind, threshold):
        self.harness.kind = self.other_replica.kind = kind
        self.restart_replicas(threshold)
        self.harness.get_config()["brake_sets"] = THRESHOLD
        for index in range(FLEET_SIZE):
            latitude = 43 + index / 10
            source = SourceGear(self.harness, [(latitude, -69.5), (latitude, -69.51)])
            self.fleet.append(TrackedGear(source, self.harness.get_time_ago(5 * HOUR)))
        self.run_sync()

    def get_live_gear(self, site):
        live_positions = self.harness.get_live_positions(site)
        return {gear for gear in self.fleet if sorted(gear.source.positions) in live_positions}

    def get_overridden_gear(self, mode):
        store = OverrideStore(self.harness.store)
        overrides = self.run_async(store.list_active(self.harness.clock.time))
        positions = [
            sorted(override.gear.positions) for override in overrides if override.mode is mode
        ]
        return {gear for gear in self.fleet if sorted(gear.source.positions) in positions}

    # The source

    @rule(chosen=index_sets)
    def report_false_hauls(self, chosen):
        for gear in (self.fleet[index] for index in chosen):
            if gear.is_deployed:
                gear.source.haul_without_time()
                gear.is_falsely_hauled = True

    @rule(chosen=index_sets)
    def correct_false_hauls(self, chosen):
        for gear in (self.fleet[index] for index in chosen):
            if gear.is_falsely_hauled:
                gear.source.undo_haul(gear.deploy_time)
                gear.is_falsely_hauled = False

    @rule(index=indexes)
    def haul_gear(self, index):
        gear = self.fleet[index]
        if gear.is_deployed:
            gear.source.haul()
            gear.is_deployed = gear.is_falsely_hauled = False

    # The operator

    @rule(chosen=st.sets(indexes, max_size=4))
    def set_exclusions(self, chosen):
        for index, gear in enumerate(self.fleet):
            gear.is_excluded = index in chosen
        serials = [gear.source.serial for gear in self.fleet if gear.is_excluded]
        self.harness.get_config()["exclude"] = serials

    @rule(has_area=st.booleans())
    def set_site_area(self, has_area):
        areas = [{"site": REGIONAL_SITE, "area": SOUTHERN_AREA}] if has_area else []
        self.harness.get_config()["site_areas"] = areas

    @rule(index=indexes, mode=st.sampled_from(OverrideMode))
    def override_gear(self, index, mode):
        request = CreateOverrideRequest(
            connection_id=self.harness.sandbox.integration_ids[self.harness.kind],
            set_name=self.fleet[index].source.serial,
            mode=mode,
            reason="confirmed by phone",
        )
        try:
            self.run_async(create_override(self.harness.runner, request, "operator"))
        except OverrideConflictError, NotFoundError:
            return

    @rule(index=indexes)
    def remove_override(self, index):
        request = DeleteOverrideRequest(set_id=self.fleet[index].source.serial)
        try:
            self.run_async(delete_override(self.harness.runner, request, "operator"))
        except NotFoundError:
            return

    @rule()
    def review_blocked_changes(self):
        result = self.run_async(self.harness.execute_run(scheduled=False, dry_run=True))
        self.reviewed_checksum = result.blocked_checksum
        self.reviewed_gear = self.select_blocked_gear(result)

    @precondition(lambda self: self.reviewed_checksum)
    @rule()
    def approve_reviewed_changes(self):
        write_count = self.harness.sandbox.write_count
        approval = Approval(self.reviewed_checksum, "season closed")
        result = self.run_and_check(self.reviewed_gear, scheduled=False, approval=approval)
        if isinstance(result.combined_error, ChecksumMismatchError):
            assert self.harness.sandbox.write_count == write_count

    # Runs

    @rule(seconds=st.sampled_from([3 * MINUTE, 2 * HOUR, 8 * DAY]))
    def advance_clock(self, seconds):
        self.harness.advance_clock(seconds)

    @rule()
    def restart_replica(self):
        self.run_async(self.harness.start())

    @rule(repeat_count=st.integers(1, 2))
    def run_sync(self, repeat_count=1):
        for _ in range(repeat_count):
            self.run_and_check(set())

    def select_blocked_gear(self, result):
        serials = {serial for change in result.blocked.changes for serial in change.serials}
        return {gear for gear in self.fleet if gear.source.serial in serials}

    def run_and_check(self, approved_gear, **options):
        live_before = {site: self.get_live_gear(site) for site in self.harness.sites}
        hidden_gear = self.get_overridden_gear(OverrideMode.HIDE)
        result = self.run_async(self.harness.execute_run(**options))
        assert "unexpected" not in str(result.combined_error)
        if not result.targets:
            return result

        kept_gear = self.get_overridden_gear(OverrideMode.KEEP)
        for site, before in live_before.items():
            removed = before - self.get_live_gear(site)
            assert not removed & kept_gear
            undecided = {gear for gear in removed - hidden_gear - approved_gear if gear.is_deployed}
            assert all(gear.has_unverified_haul for gear in undecided)
            assert not any(gear.is_latched for gear in undecided)
            assert len(undecided) <= THRESHOLD

        blocked_gear = self.select_blocked_gear(result)
        live_gear = set().union(*map(self.get_live_gear, self.harness.sites))
        for gear in self.fleet:
            is_still_latched = gear.is_latched and gear.has_unverified_haul and gear in live_gear
            gear.is_latched = gear in blocked_gear or is_still_latched
        return result

    @rule()
    def check_convergence(self):
        if not self.fleet:
            return
        self.correct_false_hauls(range(FLEET_SIZE))
        self.set_exclusions(())
        self.set_site_area(has_area=False)
        for index in range(FLEET_SIZE):
            self.remove_override(index)

        result = self.run_and_check(set())

        assert result.combined_error is None
        deployed_gear = {gear for gear in self.fleet if gear.is_deployed}
        for site in self.harness.sites:
            assert self.get_live_gear(site) == deployed_gear
            assert len(site.list_live_sets()) == len(deployed_gear)


def test_deployed_gear_leaves_a_site_only_by_evidence_or_decision():
    run_model(ControlsMachine, default_example_count=40)
