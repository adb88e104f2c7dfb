"""An incremental run plans what a full list would, whatever other clients, faults and replicas do.

Each seed is one scenario. Two replicas take turns to sync a small fleet incrementally. A third
lists everything and writes nothing, and its plan is the expected one.
"""

import random
from contextlib import AsyncExitStack

import pytest

from app.cache.listing import ListMode, ListStatus
from app.domain.reasons import Reason
from tests.support.harness import DAY, HOUR, MINUTE

SMALL_FLEET = 8
SETS_PER_MANUFACTURER = 12
RUNS_PER_ROTATION = 5
RUN_COUNT = 40


def get_plan(target):
    return {
        (change.change_type, change.gear.id, *sorted(change.gear.positions))
        for change in target.planned_changes
    }


def get_skipped_records(target):
    skips = [
        (change.display_name, change.reason_text)
        for change in target.skips
        if change.reason is Reason.OUTSIDE_SYNC_WINDOW
    ]
    return sorted(
        skips + [(issue.name, issue.message) for issue in target.issues if issue.is_skipped_record]
    )


class RandomScenario:
    def __init__(self, harness, seed):
        self.harness = harness
        self.random = random.Random(seed)
        self.uncharted = [
            harness.create_unsyncable_trawl(manufacturer, is_invalid)
            for manufacturer in ("RMWHub", "EdgeTech")
            for is_invalid in (True, False) * 2
        ]

    def pick_trawl(self):
        return self.random.choice(
            [trawl for trawl in self.harness.fleet.deployed_trawls if trawl.record]
        )

    def pick_site_set(self):
        site = self.random.choice(self.harness.sites)
        return site.store, self.random.choice(site.list_live_sets())

    def simulate_activity(self):
        self.harness.fleet.simulate_activity(2)

    def reuse_trap_without_haul(self):
        earlier = self.pick_trawl()
        self.harness.fleet.deployed_trawls.remove(earlier)
        (later,) = self.harness.deploy_trawls(age_seconds=0)
        later.record["traps"][0]["trap_id"] = earlier.record["traps"][0]["trap_id"]

    def haul_unsyncable_record(self):
        if self.uncharted:
            trawl = self.uncharted.pop(self.random.randrange(len(self.uncharted)))
            self.harness.fleet.deployed_trawls.append(trawl)
            self.harness.fleet.haul_trawl(trawl, self.harness.get_time_ago(0))

    def haul_set_externally(self):
        store, subject = self.pick_site_set()
        store.haul_set(subject, self.harness.get_time_ago(0))

    def deploy_other_manufacturer_set(self):
        self.random.choice(self.harness.sites).store.insert_set(
            "SMELTS", [self.harness.build_device()], self.harness.get_time_ago(0)
        )

    def move_set_as_administrator(self):
        store, subject = self.pick_site_set()
        latitude, longitude = subject.positions[0]
        store.edit_link(subject, (latitude + 0.002, longitude))

    def delete_set_as_administrator(self):
        store, subject = self.pick_site_set()
        store.delete_set(subject)

    def move_trap_without_timestamp_update(self):
        self.pick_trawl().record["traps"][0]["latitude"] += 0.001

    def report_backdated_haul(self):
        trawl = self.pick_trawl()
        self.harness.fleet.haul_trawl(
            trawl, min(trawl.deployed + HOUR, self.harness.get_time_ago(0))
        )
        self.harness.deploy_trawls(age_seconds=DAY)

    def apply_random_change(self):
        self.random.choice(
            [
                self.simulate_activity,
                self.simulate_activity,
                self.reuse_trap_without_haul,
                self.haul_set_externally,
                self.deploy_other_manufacturer_set,
                self.haul_unsyncable_record,
            ]
        )()

    def apply_undetectable_change(self):
        self.random.choice(
            [
                self.move_set_as_administrator,
                self.delete_set_as_administrator,
                self.move_trap_without_timestamp_update,
                self.report_backdated_haul,
            ]
        )()

    def inject_random_fault(self):
        """Returns whether a read will fail."""
        harness = self.harness
        site = self.random.choice(self.harness.sites)
        fault = self.random.choice(
            [None] * 5 + ["site writes", "lost response", "uploads", "site reads", "hub reads"]
        )
        if fault == "site writes":
            site.inject_fault("POST")
        elif fault == "lost response":
            site.inject_fault("POST", 500, after_handling=True)
        elif fault == "uploads":
            harness.hub.inject_fault("upload")
        elif fault == "site reads":
            site.inject_fault("GET", times=self.random.randint(1, 3))
        elif fault == "hub reads":
            harness.hub.inject_fault("search_hub", times=self.random.randint(1, 3))
        return fault in ("site reads", "hub reads")


@pytest.mark.parametrize("seed", range(6))
async def test_incremental_plan_equals_full_list_plan(harness, seed):
    scenario = RandomScenario(harness, seed)
    incremental_plan_count = 0
    harness.sandbox.add_site("Pilot")
    harness.fleet.populate(2 * SETS_PER_MANUFACTURER)
    await harness.run_sync("edgetech")
    await harness.run_sync("rmwhub")
    async with AsyncExitStack() as stack:
        harness.full_list_threshold = SMALL_FLEET
        replicas = [await stack.enter_async_context(harness.start_replica()) for _ in range(2)]
        runs_until_current = dict.fromkeys(replicas, 0)
        for number in range(RUN_COUNT):
            harness.advance_clock(scenario.random.choice([3, 3, 3, 9]) * MINUTE)
            scenario.apply_random_change()
            if number == RUN_COUNT // 3:
                scenario.apply_undetectable_change()
                scenario.apply_undetectable_change()
                runs_until_current = dict.fromkeys(replicas, RUNS_PER_ROTATION)
            replica = scenario.random.choice(replicas)
            kind = scenario.random.choice(["rmwhub", "rmwhub", "edgetech"])

            full_result = await harness.execute_run(kind, scheduled=False, dry_run=True)
            has_read_fault = scenario.inject_random_fault()
            scheduled_result = await replica.execute_run(kind)
            for fake_server in harness.sandbox.fake_servers.values():
                fake_server.clear_faults()

            assert full_result.combined_error is None
            assert "unexpected" not in str(scheduled_result.combined_error)
            for target, expected in zip(scheduled_result.targets, full_result.targets, strict=True):
                if has_read_fault and target.errors:
                    continue
                # Until a rotation ends, a missed change may be unseen, but causes no wrong write.
                if runs_until_current[replica]:
                    assert get_plan(target) <= get_plan(expected)
                else:
                    assert get_plan(target) == get_plan(expected)
                    assert not target.is_site or get_skipped_records(target) == get_skipped_records(
                        expected
                    )
                    is_incremental = target.list_status == ListStatus(ListMode.INCREMENTAL)
                    incremental_plan_count += is_incremental and bool(target.planned_changes)
            if kind == "rmwhub" and not has_read_fault:
                runs_until_current[replica] = max(0, runs_until_current[replica] - 1)
    assert incremental_plan_count, "the scenario compared no incremental plan"
