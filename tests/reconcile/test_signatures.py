"""The short cut for full plans gives the same plan as the full planner, on irregular data."""

import copy
import random

import pytest

from app.sandbox.fake_server import format_timestamp
from tests.conftest import parametrize_sources, use_edgetech_source
from tests.support.harness import DAY, HOUR, generate_id

# An exclusion may haul a set that is in sync, so with one every set goes through the planner.
WITHOUT_SHORT_CUT = {"exclude": ["matches-nothing"]}


class Mutator:
    """Makes one source record or one site set irregular at a time."""

    def __init__(self, harness, seed):
        self.harness = harness
        self.random = random.Random(seed)
        self.trawls = harness.create_synced_trawls(16)

    def apply_random_mutation(self):
        trawl = self.random.choice(self.trawls)
        other = self.random.choice(self.trawls)
        if self.random.random() < 0.3:
            self.mutate_site(trawl)
        elif trawl.record:
            self.mutate_hub_record(trawl.record, other.record)
        else:
            self.mutate_unit(self.random.choice(trawl.units), self.random.choice(other.units))

    def choose_time(self):
        seconds_ago = self.random.choice([-HOUR, HOUR, DAY - 30, 2 * DAY, 200 * DAY])
        return self.harness.get_time_ago(seconds_ago)

    def mutate_site(self, trawl):
        store = self.harness.site.store
        site_set = self.random.choice(self.harness.site.list_live_sets())
        match self.random.randrange(4):
            case 0:
                store.delete_set(site_set)
            case 1:
                store.haul_set(site_set, self.harness.clock.time)
            case 2:
                store.edit_link(site_set, self.harness.generate_positions(1)[0])
            case 3 if not trawl.record:  # a duplicate under another ID
                self.harness.insert_trawl(trawl, trawl.deployed)

    def mutate_hub_record(self, record, other_record):
        trap = self.random.choice(record["traps"])
        time_text = format_timestamp(self.choose_time())
        updates = [
            {"trap_id": other_record["traps"][0]["trap_id"]},
            {"trap_id": record["traps"][0]["trap_id"]},
            {"trap_id": generate_id()},
            {"status": "retrieved", "retrieved_datetime_utc": time_text},
            {"status": "in_water"},
            {"deploy_datetime_utc": time_text},
            {"deploy_datetime_utc": None},
            {"latitude": None},
            {"latitude": 42.5},
        ]
        trap.update(self.random.choice(updates))
        self.harness.hub.publish_set(record, self.choose_time())

    def mutate_unit(self, unit, other_unit):
        time_text = format_timestamp(self.choose_time())
        updates = [
            {"isDeployed": False},
            {"isDeployed": None},
            {"isDeployed": "unknown"},
            {"isDeleted": True},
            {"dateRecovered": time_text},
            {"dateDeployed": time_text},
            {"lastUpdated": time_text},
            {"endUnit": other_unit["serialNumber"]},
            {"startUnit": other_unit["serialNumber"]},
            {"endUnit": unit["currentState"].get("startUnit")},
            {"startUnit": None, "endUnit": None},
            {"isTwoUnitLine": self.random.random() < 0.5},
            {"endLatDeg": None, "endLonDeg": None},
            {"latDeg": 42.5},
        ]
        if self.random.random() < 0.3:  # a second row for the serial, in either account
            unit = copy.deepcopy(unit)
            unit["userId"] = self.random.choice([unit["userId"], "another-user"])
            unit["currentState"]["lastUpdated"] = time_text
            self.harness.tracker.rows.append(unit)
        unit["currentState"].update(self.random.choice(updates))


async def describe_plan(harness, config_overrides):
    result = await harness.execute_run(scheduled=False, dry_run=True, overrides=config_overrides)
    (site,) = result.sites
    assert site.has_snapshot
    changes = [
        (change.gear.id, change.change_type, change.reason, change.gear.positions)
        for change in site.changes
    ]
    return sorted(changes), sorted((issue.name, issue.message) for issue in site.issues)


@parametrize_sources
@pytest.mark.parametrize("seed", range(12))
async def test_plan_with_short_cut_equals_plan_of_every_set(harness, seed):
    mutator = Mutator(harness, seed)
    for _ in range(10):
        mutator.apply_random_mutation()

        assert await describe_plan(harness, {}) == await describe_plan(harness, WITHOUT_SHORT_CUT)


async def assert_plans_are_equal_and_not_empty(harness):
    expected = await describe_plan(harness, WITHOUT_SHORT_CUT)
    assert expected != ([], [])
    assert await describe_plan(harness, {}) == expected


async def test_trap_in_two_matching_sets_is_planned(harness):
    earlier, later = harness.deploy_trawls(age_seconds=DAY) + harness.deploy_trawls()
    later.record["traps"][0]["trap_id"] = earlier.record["traps"][0]["trap_id"]
    for trawl in (earlier, later):
        harness.insert_trawl(trawl, trawl.deployed)

    await assert_plans_are_equal_and_not_empty(harness)


@use_edgetech_source
async def test_newer_hauled_row_of_a_matching_unit_is_planned(harness):
    unit, _ = await harness.create_synced_unit()
    newer_row = copy.deepcopy(unit)
    harness.tracker.rows.append(newer_row)
    harness.tracker.retrieve_unit(newer_row, harness.get_time_ago(HOUR))

    await assert_plans_are_equal_and_not_empty(harness)


@use_edgetech_source
async def test_matching_circular_pair_is_planned(harness):
    first_unit, last_unit, _ = await harness.create_synced_line()
    last_unit["currentState"]["endUnit"] = first_unit["serialNumber"]

    await assert_plans_are_equal_and_not_empty(harness)
