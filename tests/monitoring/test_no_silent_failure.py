"""Whatever fails, a site that stays out of sync for longer than the stale limit is reported."""

import tempfile
from pathlib import Path

import anyio
from hypothesis import example, given, settings
from hypothesis import strategies as st

from app.errors import StateUnavailableError
from tests.monitoring.helpers import get_portal_integration, run_watchdog
from tests.support.harness import MINUTE, Harness

STALE_AFTER_SECONDS = 900
RUN_INTERVAL_SECONDS = 3 * MINUTE


class Simulation:
    """One connection whose fleet keeps fishing while faults come and go."""

    def __init__(self, harness):
        self.harness = harness
        self.is_triggered = True
        self.wrong_since = {}  # by the positions of a set that is missing or extra on the site
        self.site_token = harness.site.token
        self.open_store()

    def open_store(self):
        self.is_store_full = False
        put = self.harness.store.put

        async def put_unless_full(*arguments, **options):
            if self.is_store_full:
                raise StateUnavailableError("The state store is full.")
            await put(*arguments, **options)

        self.harness.store.put = put_unless_full

    async def apply_event(self, event):
        harness = self.harness
        match event:
            case "source outage":
                harness.source.inject_fault()
            case "empty source":
                harness.source.serve_nothing()
            case "site outage":
                harness.site.inject_fault()
            case "site rejects writes":
                harness.site.inject_fault("POST", response=400)
            case "site ignores writes":
                harness.site.ignores_writes = True
            case "site token revoked":
                harness.site.token = "changed"
            case "store full":
                self.is_store_full = True
            case "store lost":
                await harness.delete_state()
                self.open_store()
            case "restart":
                await harness.start()
                self.open_store()
            case "no triggers":
                self.is_triggered = False
            case "dry runs":
                harness.get_config()["dry_run"] = True
            case "disabled":
                get_portal_integration(harness)["enabled"] = False
            case "repair":
                harness.source.clear_faults()
                harness.source.serve_current()
                harness.site.clear_faults()
                harness.site.ignores_writes = False
                harness.site.token = self.site_token
                self.is_store_full = False

    async def run_interval(self):
        harness = self.harness
        harness.advance_clock(RUN_INTERVAL_SECONDS)
        harness.fleet.haul_trawl(harness.fleet.deployed_trawls[0], harness.get_time_ago(MINUTE))
        harness.deploy_trawls(age_seconds=MINUTE)
        if self.is_triggered:
            await harness.execute_run()
        await run_watchdog(harness)

    async def assert_wrong_sets_are_reported(self):
        harness = self.harness
        now = self.harness.clock.now()
        on_site = {tuple(gear.positions): gear.id for gear in harness.site.list_live_sets()}
        wrong = set(map(tuple, harness.get_deployed_positions())) ^ on_site.keys()
        self.wrong_since = {key: self.wrong_since.get(key, now) for key in wrong}
        overdue = [key for key in wrong if now - self.wrong_since[key] > STALE_AFTER_SECONDS]

        status = await harness.runner.status_store.get_status(now)
        if not status.fresh or status.connections[0].paused:
            return
        (connection,) = status.connections
        if connection.condition_codes:
            return
        target = connection.destinations[0]
        named_ids = {gear_set.set_id for gear_set in target.orphaned_sets + target.skipped_sets}
        assert {on_site[key] for key in overdue if key in on_site} <= named_ids
        assert sum(key not in on_site for key in overdue) <= target.skipped_count


EVENTS = [
    "source outage",
    "empty source",
    "site outage",
    "site rejects writes",
    "site ignores writes",
    "site token revoked",
    "store full",
    "store lost",
    "restart",
    "no triggers",
    "dry runs",
    "disabled",
    "repair",
]


@settings(max_examples=20)
@example(kind="rmwhub", phases=[("site ignores writes", 1)])
@example(kind="edgetech", phases=[("empty source", 1)])
@example(kind="rmwhub", phases=[("store full", 1)])
@example(kind="edgetech", phases=[("no triggers", 1)])
@given(
    kind=st.sampled_from(["rmwhub", "edgetech"]),
    phases=st.lists(st.tuples(st.sampled_from(EVENTS), st.integers(0, 4)), min_size=1, max_size=4),
)
def test_site_that_stays_out_of_sync_is_reported(kind, phases):
    async def simulate(directory):
        harness = await Harness(directory, kind=kind).start()
        try:
            harness.create_synced_trawls(12)
            await harness.run_sync()
            simulation = Simulation(harness)
            for event, run_count in [*phases, (None, 7)]:
                await simulation.apply_event(event)
                for _ in range(run_count):
                    await simulation.run_interval()
                    await simulation.assert_wrong_sets_are_reported()
        finally:
            await harness.close()

    with tempfile.TemporaryDirectory() as directory:
        anyio.run(simulate, Path(directory))
