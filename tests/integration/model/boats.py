"""The model's boats, which deploy, move and haul gear and report it to either source."""

from dataclasses import dataclass, field

from hypothesis import strategies as st
from hypothesis.stateful import rule

from app.sandbox.fake_server import format_timestamp
from tests.integration.model.machine import ReplicatedMachine
from tests.support.harness import DAY, MINUTE, generate_id

# A boat's reports carry its own clock: one is two days slow, and one is ten minutes fast.
CLOCK_ERRORS = (0, -2 * DAY, 10 * MINUTE)
BOATS = range(len(CLOCK_ERRORS))

boats = st.sampled_from(BOATS)
choices = st.integers(0, 5)
flags = st.booleans()


@dataclass(eq=False)
class Trawl:
    manufacturer: str
    positions: list
    boat: int = 0
    at: int = 0
    record: dict = None
    units: list = field(default_factory=list)
    was_hauled: bool = False  # and that was undone, but the upload of the haul may be pending
    was_reported_hauled: bool = False  # at a time after its deploy, and that was undone
    has_hauled_partner: bool = False  # it is the unit of a line that stayed deployed
    supersedes_earlier_set: bool = False  # its traps are the only report of that set's haul
    has_transferred_trap: bool = False  # so without its own record, the later set reports its haul

    def __post_init__(self):
        self.past_positions = set(self.positions)


class BoatMachine(ReplicatedMachine):
    def __init__(self, site_names):
        super().__init__(site_names)
        self.hub = self.harness.hub
        self.tracker = self.harness.tracker
        self.deployed_trawls = []
        self.superseding_trawls = []
        self.last_hauled = {}
        self.spare_traps = {boat: [] for boat in BOATS}
        self.units = {boat: [self.harness.create_unit() for _ in range(4)] for boat in BOATS}
        self.last_event_times = dict.fromkeys(BOATS, 0)

    def get_next_boat_time(self, boat):
        """Different boats report in the same second, but one boat's events are in order."""
        if self.last_event_times[boat] == self.harness.clock.time:
            self.harness.advance_clock(2)
        self.last_event_times[boat] = self.harness.clock.time
        return self.harness.clock.time + CLOCK_ERRORS[boat]

    def get_update_time(self, at, is_back_dated):
        """Return the boat's time, or None for the hub's. The fast boat always uses the same."""
        if at > self.harness.clock.time:
            return None if self.hub.timestamps_uploads else at
        return at if is_back_dated else None

    def pick_trawl(self, manufacturer, choice, boat=None):
        candidates = [
            trawl
            for trawl in self.deployed_trawls
            if trawl.manufacturer == manufacturer and boat in (None, trawl.boat)
        ]
        return candidates[choice % len(candidates)] if candidates else None

    def relocate_trap(self, trawl, index):
        trawl.positions[index] = self.harness.generate_positions(1)[0]
        trawl.past_positions.add(trawl.positions[index])
        return trawl.positions[index]

    # Boats that report to the hub

    @rule(boat=boats, traps=st.integers(1, 3), is_back_dated=flags)
    def deploy_hub_set(self, boat, traps, is_back_dated, trap_ids=None):
        at = self.get_next_boat_time(boat)
        positions = self.harness.generate_positions(traps)
        if trap_ids is None:
            trap_ids = self.spare_traps[boat][:traps]
            self.spare_traps[boat] = self.spare_traps[boat][traps:]
        self.last_hauled.pop(("RMWHub", boat), None)
        self.deployed_trawls.append(
            Trawl(
                "RMWHub",
                positions,
                boat,
                at,
                self.hub.deploy_set(
                    positions, at, self.get_update_time(at, is_back_dated), trap_ids
                ),
            )
        )

    @rule(choice=choices, is_back_dated=flags)
    def move_hub_set(self, choice, is_back_dated):
        if trawl := self.pick_trawl("RMWHub", choice):
            latitude, longitude = self.relocate_trap(trawl, -1)
            trawl.record["traps"][-1].update(latitude=latitude, longitude=longitude)
            self.hub.publish_set(
                trawl.record,
                self.get_update_time(self.get_next_boat_time(trawl.boat), is_back_dated),
            )

    @rule(choice=choices, is_partial=flags, is_back_dated=flags)
    def haul_hub_set(self, choice, is_partial, is_back_dated):
        if trawl := self.pick_trawl("RMWHub", choice):
            at = self.get_next_boat_time(trawl.boat)
            self.hub.retrieve_set(
                trawl.record,
                at,
                self.get_update_time(at, is_back_dated),
                trap_count=1 if is_partial else None,
            )
            self.deployed_trawls.remove(trawl)
            self.spare_traps[trawl.boat] += [trap["trap_id"] for trap in trawl.record["traps"]]
            self.last_hauled["RMWHub", trawl.boat] = trawl

    @rule(boat=boats, is_new_deployment=flags, is_back_dated=flags)
    def reactivate_hub_set(self, boat, is_new_deployment, is_back_dated):
        if trawl := self.last_hauled.pop(("RMWHub", boat), None):
            at = self.get_next_boat_time(boat)
            for index, trap in enumerate(trawl.record["traps"]):
                self.spare_traps[boat].remove(trap["trap_id"])
                trap.update(status="deployed", retrieved_datetime_utc=None)
                if is_new_deployment:
                    latitude, longitude = self.relocate_trap(trawl, index)
                    trap.update(
                        latitude=latitude,
                        longitude=longitude,
                        deploy_datetime_utc=format_timestamp(at),
                    )
            self.hub.publish_set(trawl.record, self.get_update_time(at, is_back_dated))
            trawl.was_reported_hauled |= not is_new_deployment
            self.deployed_trawls.append(trawl)

    @rule(choice=choices, is_back_dated=flags)
    def reuse_hub_trap_without_haul(self, choice, is_back_dated):
        if trawl := self.pick_trawl("RMWHub", choice):
            self.deployed_trawls.remove(trawl)
            self.deploy_hub_set(trawl.boat, 2, is_back_dated, [trawl.record["traps"][0]["trap_id"]])
            self.deployed_trawls[-1].supersedes_earlier_set = True
            self.superseding_trawls.append(self.deployed_trawls[-1])

    @rule(choice=choices, is_reused=flags, is_back_dated=flags)
    def swap_hub_trap(self, choice, is_reused, is_back_dated):
        if (trawl := self.pick_trawl("RMWHub", choice)) and not trawl.supersedes_earlier_set:
            at = self.get_next_boat_time(trawl.boat)
            trap = trawl.record["traps"][-1]
            removed_trap_id = trap["trap_id"]
            latitude, longitude = self.relocate_trap(trawl, -1)
            trap.update(
                trap_id=generate_id(),
                latitude=latitude,
                longitude=longitude,
                deploy_datetime_utc=format_timestamp(at),
            )
            self.hub.publish_set(trawl.record, self.get_update_time(at, is_back_dated))
            if is_reused:
                trawl.has_transferred_trap = True
                self.deploy_hub_set(trawl.boat, 1, is_back_dated, [removed_trap_id])

    # Boats that report to Trap Tracker

    @rule(boat=boats, shape=st.integers(0, 2))
    def deploy_units(self, boat, shape):
        """One end, both ends, or a line of two units, which may have had other partners before."""
        if len(self.units[boat]) < 2:
            return
        units = [self.units[boat].pop(), *([self.units[boat].pop(0)] if shape == 2 else [])]
        self.last_hauled.pop(("EdgeTech", boat), None)
        self.report_deployed(
            Trawl(
                "EdgeTech",
                self.harness.generate_positions(min(2, shape + 1)),
                boat,
                self.get_next_boat_time(boat),
                units=units,
            )
        )

    def report_deployed(self, trawl):
        if len(trawl.units) == 2:
            self.tracker.deploy_line(*trawl.units, trawl.at, *trawl.positions)
        else:
            self.tracker.deploy_unit(trawl.units[0], trawl.at, *trawl.positions)
        self.deployed_trawls.append(trawl)

    @rule(choice=choices, sets_update_time=flags)
    def move_unit(self, choice, sets_update_time):
        if trawl := self.pick_trawl("EdgeTech", choice):
            latitude, longitude = self.relocate_trap(trawl, 0)
            trawl.units[0]["currentState"].update(latDeg=latitude, lonDeg=longitude)
            if sets_update_time:
                self.tracker.update_unit(trawl.units[0])

    @rule(choice=choices, is_partial=flags, reported=flags)
    def haul_units(self, choice, is_partial, reported):
        if not (trawl := self.pick_trawl("EdgeTech", choice)):
            return
        self.deployed_trawls.remove(trawl)
        hauled = trawl.units[:1] if is_partial else trawl.units
        at = self.get_next_boat_time(trawl.boat)
        if not reported and len(trawl.units) == 1:
            # An immediate redeploy, with no report of the haul.
            self.harness.advance_clock(2 * MINUTE)
            at = self.get_next_boat_time(trawl.boat)
            self.report_deployed(
                Trawl(
                    "EdgeTech",
                    self.harness.generate_positions(2),
                    trawl.boat,
                    at,
                    units=trawl.units,
                )
            )
            return
        for unit in hauled:
            self.tracker.retrieve_unit(unit, at, self.harness.generate_positions(1)[0])
        self.units[trawl.boat] += hauled
        if remaining_units := trawl.units[len(hauled) :]:
            self.deployed_trawls.append(
                Trawl(
                    "EdgeTech",
                    trawl.positions[1:],
                    trawl.boat,
                    trawl.at,
                    units=remaining_units,
                    has_hauled_partner=True,
                )
            )
        else:
            self.last_hauled["EdgeTech", trawl.boat] = trawl

    @rule(boat=boats)
    def undo_unit_haul(self, boat):
        if trawl := self.last_hauled.pop(("EdgeTech", boat), None):
            self.units[boat] = [
                unit
                for unit in self.units[boat]
                if not any(unit is trawl_unit for trawl_unit in trawl.units)
            ]
            trawl.was_hauled = trawl.was_reported_hauled = True
            self.report_deployed(trawl)
