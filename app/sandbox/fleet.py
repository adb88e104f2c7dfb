"""A seeded simulation of gear in the Gulf of Maine. It is the ground truth for every check."""

import math
import random
import uuid
from dataclasses import dataclass, field

from app.sandbox.fake_server import DAY, Position, Record
from app.sandbox.hub import FakeHub
from app.sandbox.tracker import FakeTracker

# Each is over _SPREAD_DEGREES from land.
_FISHING_GROUNDS = (
    (42.40, -70.35),
    (42.90, -70.15),
    (43.35, -69.60),
    (43.60, -68.80),
    (43.90, -68.00),
    (44.15, -67.45),
)
_SPREAD_DEGREES = 0.17


@dataclass
class Trawl:
    """Deployed gear, with its source's records."""

    manufacturer: str
    positions: list[Position]
    deployed: float
    record: Record = field(default_factory=dict)  # on the hub
    units: list[Record] = field(default_factory=list)  # in Trap Tracker


class Fleet:
    """Deploys, moves and hauls gear, and reports each event to the hub or to Trap Tracker."""

    def __init__(self, hub: FakeHub, tracker: FakeTracker, seed: int) -> None:
        self._hub = hub
        self._tracker = tracker
        self._now = hub.now
        self.random = random.Random(seed)
        self.deployed_trawls: list[Trawl] = []
        self._spare_units: list[Record] = []

    def populate(self, trawl_count: int) -> None:
        """Deploy `trawl_count` trawls over the last ten days, alternating between the sources."""
        for index in range(trawl_count):
            manufacturer = "EdgeTech" if index % 2 else "RMWHub"
            self.deploy_trawl(manufacturer, self._now() - self.random.uniform(0.1, 10) * DAY)

    def simulate_activity(self, event_count: int) -> None:
        """Each event moves a trawl, or hauls one and deploys another."""
        for _ in range(min(event_count, len(self.deployed_trawls))):
            trawl = self.random.choice(self.deployed_trawls)
            if self._now() - trawl.deployed < 120 or self.random.random() < 0.25:
                self.move_trawl(trawl)
            else:
                self.haul_trawl(trawl, self._now() - 20)
                self.deploy_trawl(trawl.manufacturer, self._now() - 10)

    def deploy_trawl(self, manufacturer: str, at: float, trap_count: int | None = None) -> Trawl:
        at = int(at)
        max_trap_count = 3 if manufacturer == "RMWHub" else 2
        trap_count = trap_count or self.random.choice((1, 2, 2, 2, max_trap_count))
        positions = self.generate_positions(trap_count)
        trawl = Trawl(manufacturer, positions, at)
        if manufacturer == "RMWHub":
            trap_ids = [self.generate_id() for _ in positions]
            set_id = self.generate_id()
            trawl.record = self._hub.deploy_set(positions, at, at, trap_ids, set_id=set_id)
        elif trap_count == 2 and self.random.random() < 0.3:
            first = self._acquire_unit()
            last = self._acquire_unit()
            trawl.units = [first, last]
            self._tracker.deploy_line(first, last, at, positions[0], positions[1], reported=at)
        else:
            trawl.units = [self._acquire_unit()]
            end = positions[1] if trap_count > 1 else None
            self._tracker.deploy_unit(trawl.units[0], at, positions[0], end, reported=at)
        self.deployed_trawls.append(trawl)
        return trawl

    def move_trawl(self, trawl: Trawl) -> None:
        heading = self.random.uniform(0, math.tau)
        trawl.positions[0] = _offset_position(trawl.positions[0], heading, 0.001)
        latitude, longitude = trawl.positions[0]
        if trawl.record:
            trawl.record["traps"][0].update(latitude=latitude, longitude=longitude)
            self._hub.publish_set(trawl.record)
        else:
            self._tracker.update_unit(trawl.units[0], latDeg=latitude, lonDeg=longitude)

    def haul_trawl(self, trawl: Trawl, at: float) -> None:
        # By identity and from the end: list.remove compares fields, which is slow in a large fleet.
        for index in reversed(range(len(self.deployed_trawls))):
            if self.deployed_trawls[index] is trawl:
                del self.deployed_trawls[index]
                break
        if trawl.record:
            self._hub.retrieve_set(trawl.record, int(at), at)
        for unit in trawl.units:
            self._spare_units.append(
                self._tracker.retrieve_unit(unit, int(at), trawl.positions[0], at)
            )

    def generate_positions(self, count: int) -> list[Position]:
        """Return positions along a trawl, a few hundred metres apart."""
        latitude, longitude = self.random.choice(_FISHING_GROUNDS)
        first = (
            latitude + self.random.uniform(-_SPREAD_DEGREES, _SPREAD_DEGREES),
            longitude + self.random.uniform(-_SPREAD_DEGREES, _SPREAD_DEGREES),
        )
        heading = self.random.uniform(0, math.tau)
        return [_offset_position(first, heading, 0.004 * index) for index in range(count)]

    def generate_id(self) -> str:
        return str(uuid.UUID(int=self.random.getrandbits(128), version=4))

    def _acquire_unit(self) -> Record:
        if self._spare_units:
            return self._spare_units.pop()
        return self._tracker.add_unit(f"{self.random.getrandbits(40):010X}")


def _offset_position(position: Position, heading: float, degrees: float) -> Position:
    latitude = position[0] + degrees * math.cos(heading)
    longitude = position[1] + degrees * math.sin(heading)
    return round(latitude, 7), round(longitude, 7)
