"""Fleets of different shapes, with their sites in sync, and the activity between two cycles."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from app.domain.times import DAY
from app.domain.user_hash import encode_user_hash
from app.sandbox.environment import SYNC_ACTION_IDS, Sandbox
from app.sandbox.fake_server import Record
from app.sandbox.fleet import Trawl
from app.sandbox.site import FakeSite
from benchmark.harness import SITE_NAMES, BenchmarkHarness, open_harness

MANUFACTURERS = {"edgetech": "EdgeTech", "rmwhub": "RMWHub"}
_OLDEST_LIVE_DAYS = 10


@dataclass(frozen=True)
class Workload:
    """Counts are for each source, as multiples of its live sets."""

    site_count: int = 3
    trap_count: int = 2  # in each of the hub's sets
    two_unit_fraction: float = 0.3  # EdgeTech sets that have a unit at each end
    hauled_ratio: float = 11
    max_hauled_count: int = 55_000  # the sandbox holds all history in memory
    change_record_count: int = 1  # change records for each unit
    stale_ratio: float = 0  # deployed years ago, and as many again that are unusable
    bulk_haul_fraction: float = 0  # in each timed cycle, in place of ten hauls and ten deploys
    hub_filters_status: bool = True


WORKLOADS = {
    "usual": Workload(),
    "live-only": Workload(hauled_ratio=0),
    "50-traps": Workload(trap_count=50, hauled_ratio=1),
    "two-unit-lines": Workload(two_unit_fraction=1, hauled_ratio=1),
    "long-histories": Workload(change_record_count=100, two_unit_fraction=0, hauled_ratio=0),
    "10-sites": Workload(site_count=10, hauled_ratio=1),
    "stale-records": Workload(stale_ratio=10, hauled_ratio=1),
    "half-hauled": Workload(bulk_haul_fraction=0.5, hauled_ratio=1),
    "no-status-filter": Workload(hub_filters_status=False),
}


@dataclass(frozen=True)
class BenchmarkCase:
    """The parameters of one benchmark run."""

    size: int
    workload: Workload
    repeats: int


@contextmanager
def open_populated_harness(
    workload: Workload, live_count: int, slugs: Sequence[str], pending_upload_count: int = 0
) -> Iterator[BenchmarkHarness]:
    """Yield a harness with the gear of the sources `slugs`.

    The hub has the uploads of all EdgeTech sets, except `pending_upload_count` live ones.
    """
    extra_site_count = workload.site_count - len(SITE_NAMES)
    site_names = [*SITE_NAMES, *(f"Pilot {index}" for index in range(extra_site_count))]
    with open_harness(site_names) as harness:
        sandbox = harness.sandbox
        sandbox.hub.filters_status = workload.hub_filters_status
        sandbox.tracker.max_change_records = workload.change_record_count
        for slug in slugs:
            _populate_source(sandbox, workload, MANUFACTURERS[slug], live_count)
            if workload.bulk_haul_fraction:
                # The hauls share one timestamp, so the circuit breaker would block them.
                sandbox.configs[slug][SYNC_ACTION_IDS[slug]]["brake_sets"] = live_count
        if "rmwhub" in slugs:
            _populate_hub_uploads(sandbox, pending_upload_count)
        harness.warm_up()
        yield harness


def simulate_activity(sandbox: Sandbox, workload: Workload, slug: str) -> None:
    fleet = sandbox.fleet
    now = sandbox.now()
    trawls = [trawl for trawl in fleet.deployed_trawls if trawl.manufacturer == MANUFACTURERS[slug]]
    haul_count = int(len(trawls) * workload.bulk_haul_fraction) or 10
    for trawl in trawls[:haul_count]:
        fleet.haul_trawl(trawl, max(now - 120, trawl.deployed + 1))
        if not workload.bulk_haul_fraction:
            deploy_trawl(sandbox, workload, trawl.manufacturer, now - 60)
    if slug == "edgetech":
        sandbox.tracker.dump_override = sandbox.tracker.build_dump()


def deploy_trawl(sandbox: Sandbox, workload: Workload, manufacturer: str, at: float) -> Trawl:
    """An EdgeTech trawl always gets new units, so the dump has a row for every past deploy."""
    fleet, tracker = sandbox.fleet, sandbox.tracker
    at = int(at)
    if manufacturer == "RMWHub":
        return fleet.deploy_trawl(manufacturer, at, workload.trap_count)
    start, end = positions = fleet.generate_positions(2)
    count = 2 if fleet.random.random() < workload.two_unit_fraction else 1
    units = [tracker.add_unit(f"{len(tracker.rows):010X}") for _ in range(count)]
    if count == 2:
        tracker.deploy_line(units[0], units[1], at, start, end, reported=at)
    else:
        tracker.deploy_unit(units[0], at, start, end, reported=at)
    fleet.deployed_trawls.append(Trawl(manufacturer, positions, at, units=units))
    return fleet.deployed_trawls[-1]


def insert_trawl(
    sandbox: Sandbox, trawl: Trawl, sites: Sequence[FakeSite], hauled: float | None = None
) -> None:
    """Insert `trawl` as an earlier run would have. An EdgeTech trawl gets new IDs in each call."""
    if trawl.record:
        set_id = trawl.record["set_id"]
        device_ids = mfr_ids = [trap["trap_id"] for trap in trawl.record["traps"]]
    else:
        set_id = sandbox.fleet.generate_id()
        mfr_ids = [
            f"{unit['serialNumber']}_{encode_user_hash(unit['userId'])}" for unit in trawl.units
        ]
        if len(mfr_ids) == 1:
            mfr_ids = [f"{mfr_ids[0]}_A", f"{mfr_ids[0]}_B"]
        device_ids = [sandbox.fleet.generate_id() for _ in mfr_ids]
    for site in sites:
        site.store.insert_set(
            trawl.manufacturer,
            zip(device_ids, mfr_ids, trawl.positions, strict=True),
            trawl.deployed,
            hauled,
            set_id,
        )


def generate_change_records(sandbox: Sandbox, count: int) -> list[Record]:
    """Return `count` deploy and haul records, newest first, that predate all live gear."""
    tracker = sandbox.tracker
    position = sandbox.fleet.generate_positions(1)[0]
    unit = tracker.add_unit("scratch")
    tracker.rows.pop()
    records: list[Record] = []
    for days in range(count // 2 + 1, 0, -1):
        at = int(sandbox.now()) - (_OLDEST_LIVE_DAYS + days) * DAY
        tracker.deploy_unit(unit, at, position, reported=at)
        records.append(unit["changeRecords"][0])
        tracker.retrieve_unit(unit, at + 3600, position, at + 3600)
        records.append(unit["changeRecords"][0])
    return records[::-1][:count]


def _populate_source(
    sandbox: Sandbox, workload: Workload, manufacturer: str, live_count: int
) -> None:
    fleet = sandbox.fleet

    def pick_past_time(min_days_ago: float, max_days_ago: float) -> int:
        return int(sandbox.now() - fleet.random.uniform(min_days_ago, max_days_ago) * DAY)

    for _ in range(min(round(live_count * workload.hauled_ratio), workload.max_hauled_count)):
        trawl = deploy_trawl(sandbox, workload, manufacturer, pick_past_time(88.5, 89))
        hauled = pick_past_time(1, 88)
        fleet.haul_trawl(trawl, hauled)
        insert_trawl(sandbox, trawl, sandbox.sites, hauled)
    for _ in range(round(live_count * workload.stale_ratio)):
        deploy_trawl(sandbox, workload, manufacturer, pick_past_time(100, 900))
        _corrupt_record(deploy_trawl(sandbox, workload, manufacturer, pick_past_time(1, 80)))
        del fleet.deployed_trawls[-2:]
    history = generate_change_records(sandbox, workload.change_record_count - 1)
    for _ in range(live_count):
        trawl = deploy_trawl(
            sandbox, workload, manufacturer, pick_past_time(0.1, _OLDEST_LIVE_DAYS)
        )
        insert_trawl(sandbox, trawl, sandbox.sites)
        for unit in trawl.units:
            unit["changeRecords"] += history


def _corrupt_record(trawl: Trawl) -> None:
    if trawl.record:
        trawl.record["traps"][0]["trap_id"] = "e_not-a-uuid"
    for unit in trawl.units:
        unit["currentState"]["lastUpdated"] = "unknown"


def _populate_hub_uploads(sandbox: Sandbox, pending_upload_count: int) -> None:
    edgetech_sets = [
        subject
        for subject in sandbox.sites[0].store.sets.values()
        if subject.manufacturer == "EdgeTech"
    ]
    for subject in edgetech_sets[: len(edgetech_sets) - pending_upload_count]:
        status = "deployed" if subject.is_live else "retrieved"
        traps = [
            {
                "trap_id": device_id,
                "status": status,
                "latitude": link.position[0],
                "longitude": link.position[1],
            }
            for device_id, link in subject.links.items()
            if link.position
        ]
        sandbox.hub.store_upload({"set_id": subject.id, "traps": traps}, subject.saved_at)
