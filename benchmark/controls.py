"""The cost that site areas and overrides add to a scheduled run."""

import json
import math
import uuid
from collections.abc import Iterator
from functools import partial

import anyio

from app.domain.model import Device, GearSet
from app.domain.overrides import Override, OverrideMode
from app.domain.times import DAY
from app.sandbox.environment import SYNC_ACTION_IDS, Sandbox
from app.storage.overrides import OverrideStore
from app.storage.sqlite import SqliteStore
from benchmark.harness import BenchmarkHarness, Timing, check_result
from benchmark.scenarios import measure_cycles
from benchmark.workloads import WORKLOADS, BenchmarkCase, open_populated_harness

AREA_COUNT = 10
VERTEX_COUNT = 1000
OVERRIDE_COUNT = 100


def measure_controls(slug: str, case: BenchmarkCase) -> Iterator[Timing]:
    with (
        open_populated_harness(WORKLOADS["live-only"], case.size, [slug]) as harness,
        harness.start_service() as service,
    ):
        time_run = partial(service.time_scheduled_run, slug=slug)
        yield time_run("first run of the process")
        yield measure_cycles(harness, case, slug, partial(time_run, "cycle without controls"))

        _set_site_areas(harness.sandbox, slug)
        anyio.run(_hide_sets, harness, slug)
        yield time_run("run that applies the new controls")
        yield measure_cycles(harness, case, slug, partial(time_run, "cycle with controls"))

        expected_count = case.size - OVERRIDE_COUNT
        live_counts = {len(site.list_live_sets()) for site in harness.sandbox.sites}
        check_result(live_counts == {expected_count}, f"the sites have {live_counts} live sets")


def _set_site_areas(sandbox: Sandbox, slug: str) -> None:
    """Give the sites circles that each contain the whole fleet."""
    site_areas = []
    for index in range(AREA_COUNT):
        radius_degrees = 3 + index / 10
        angles = (math.tau * vertex / VERTEX_COUNT for vertex in range(VERTEX_COUNT))
        ring = [
            (-69 + radius_degrees * math.cos(angle), 43.3 + radius_degrees * math.sin(angle))
            for angle in angles
        ]
        area = json.dumps({"type": "Polygon", "coordinates": [ring]})
        site_areas.append({"site": sandbox.sites[index % len(sandbox.sites)].name, "area": area})
    sandbox.configs[slug][SYNC_ACTION_IDS[slug]]["site_areas"] = site_areas


async def _hide_sets(harness: BenchmarkHarness, slug: str) -> None:
    """Write to the store directly, since the route reads the whole source for each override."""
    sandbox = harness.sandbox
    site = sandbox.sites[0]
    now = int(sandbox.now())
    # The cycles haul the first trawls, so these stay deployed.
    hidden_positions = {
        trawl.positions[0] for trawl in sandbox.fleet.deployed_trawls[-OVERRIDE_COUNT:]
    }
    store = SqliteStore(harness.directory / "state")
    for subject in site.list_live_sets():
        if hidden_positions.isdisjoint(subject.positions):
            continue
        devices = tuple(
            Device(device_id, site.store.sources[device_id].mfr_id, link.position, int(link.start))
            for device_id, link in subject.open_links.items()
        )
        override = Override(
            id=uuid.uuid4().hex,
            connection_id=sandbox.integration_ids[slug],
            mode=OverrideMode.HIDE,
            reason="benchmark",
            created_by="benchmark",
            created_at=now,
            until=now + DAY,
            gear=GearSet(subject.id, subject.manufacturer, True, now, devices),
        )
        await OverrideStore(store).save(override)
    await store.close()
