"""Boats, faults, partial reads and the runs of two replicas, in any order."""

from hypothesis import strategies as st
from hypothesis.stateful import initialize, precondition, rule

from app.cache.listing import DEFAULT_FULL_LIST_THRESHOLD
from app.reconcile.request import ActionRole
from app.sandbox.fake_server import build_json_response, parse_timestamp
from tests.integration.model.boats import CLOCK_ERRORS, BoatMachine, choices, flags
from tests.integration.model.machine import run_model
from tests.support.harness import DAY, HOUR, MINUTE, generate_id, get_trap_positions

kinds = st.sampled_from(["rmwhub", "edgetech"])
orders = st.sampled_from(["oldest first", "newest first", "arrival"])


class SyncMachine(BoatMachine):
    def __init__(self):
        super().__init__(("North", "South", "East"))
        self.foreign_sets = {}
        self.claimed_foreign_sets = []
        self.snapshots = None
        self.has_served_wrong_data = False
        self.is_incremental = False

    @initialize(
        hub_options=st.tuples(*[flags] * 4),
        order=orders,
        history=st.sampled_from([0, 1, 4]),
        is_incremental=flags,
    )
    def configure_upstreams(self, hub_options, order, history, is_incremental):
        self.is_incremental = is_incremental
        self.restart_replicas(2 if is_incremental else DEFAULT_FULL_LIST_THRESHOLD)
        hub = self.hub
        hub.is_start_inclusive, hub.filters_status, hub.echoes_uploads, hub.timestamps_uploads = (
            hub_options
        )
        hub.order = order
        self.tracker.max_change_records = history
        for site in self.harness.sites:
            site.max_page_size = 3
            self.insert_foreign_set(site)
        for boat in range(len(CLOCK_ERRORS)):
            self.deploy_hub_set(boat, 2, False)
            self.deploy_units(boat, boat)
        self.run_both_connections()

    def insert_foreign_set(self, site):
        subject = site.store.insert_set(
            "SMELTS", [self.harness.build_device()], self.harness.get_time_ago(HOUR)
        )
        self.foreign_sets[subject.id] = subject
        return subject

    # Faults

    @rule(
        server_index=st.integers(0, 4),
        when=st.sampled_from(["", "GET", "POST"]),
        response=st.sampled_from([500, 503, None]),
        times=st.sampled_from([1, 4, 9, 99]),
        after_handling=flags,
    )
    def inject_outage_or_dropped_responses(
        self, server_index, when, response, times, after_handling
    ):
        [*self.harness.sites, self.hub, self.tracker][server_index].inject_fault(
            when, response, times, after_handling
        )

    @rule(server_index=st.integers(0, 2), is_insert=flags)
    def shift_pages(self, server_index, is_insert):
        site = self.harness.sites[server_index]
        first = self.insert_foreign_set(site)
        first.display_id = "!"

        def shift_rows(request):
            if is_insert:
                self.insert_foreign_set(site).display_id = "!"
            else:
                site.store.haul_set(first, self.harness.clock.time)
            return site.handle(request, "api/v1.0/gear/")

        site.inject_fault("state=deployed&page_size=500&page=2", shift_rows, times=1)

    @rule(manufacturer=st.sampled_from(["RMWHub", "EdgeTech"]), choice=choices)
    def omit_set_for_one_run(self, manufacturer, choice):
        if not (trawl := self.pick_trawl(manufacturer, choice)) or trawl.has_transferred_trap:
            return
        if trawl.supersedes_earlier_set and CLOCK_ERRORS[trawl.boat] > 0:
            return  # the site has a clamped deploy time, so only its record shows that it is later
        rows = list(self.tracker.rows)
        self.tracker.rows[:] = [row for row in rows if not any(row is unit for unit in trawl.units)]
        if trawl.record:
            self.hub.delete_set(trawl.record)
        self.run_both_connections()
        self.tracker.rows[:] = rows
        if trawl.record:
            self.hub.publish_set(trawl.record, parse_timestamp(trawl.record["when_updated_utc"]))

    @rule()
    def snapshot_sources(self):
        self.snapshots = {
            "rmwhub": self.hub.take_snapshot(),
            "edgetech": self.tracker.take_snapshot(),
        }
        # Makes even the fast boat's times in it over a minute older than what follows.
        self.harness.advance_clock(15 * MINUTE)

    @precondition(lambda self: self.snapshots)
    @rule(kind=kinds)
    def serve_snapshot_for_one_run(self, kind):
        """Two cases are undetectable by their times.

        The source dates the slow boat's old reports after its later events. And a unit whose
        partner was hauled keeps its deploy time, so the snapshot restores it as part of the line.
        """
        self.get_source(kind).serve_snapshot(self.snapshots[kind])
        self.run_with_incorrect_source(
            kind, lambda trawl: CLOCK_ERRORS[trawl.boat] < 0 or trawl.has_hauled_partner
        )

    @rule(kind=kinds)
    def report_all_hauled_for_one_run(self, kind):
        """The fast boat's earlier hauls may be dated after the site's deploy time of its gear."""
        self.harness.get_config(kind)["brake_sets"] = 0  # this fleet is smaller than the default
        self.get_source(kind).report_all_hauled()
        self.run_with_incorrect_source(kind, lambda trawl: CLOCK_ERRORS[trawl.boat] > 0)
        del self.harness.get_config(kind)["brake_sets"]

    @rule(cap=st.integers(1, 3))
    def truncate_hub_pages_for_one_run(self, cap):
        """search_own is spared: after a loss of state, nothing else identifies our uploads."""

        def truncate_response(request):
            response = self.hub.handle(request, "api/search_hub/").json()
            return build_json_response(200, {**response, "sets": response["sets"][:cap]})

        self.hub.inject_fault("search_hub", truncate_response)
        self.run_with_incorrect_source(
            "rmwhub", lambda trawl: trawl.supersedes_earlier_set and CLOCK_ERRORS[trawl.boat] > 0
        )
        self.hub.faults.pop()

    @precondition(lambda self: self.hub.order == "oldest first" and not self.hub.max_page_size)
    @rule()
    def cap_hub_pages_behind_stale_sets(self):
        self.hub.max_page_size = 100
        for number in range(110):
            self.hub.deploy_set(
                self.harness.generate_positions(1),
                at := self.harness.get_time_ago(400 * DAY + number),
                at,
            )

    def get_source(self, kind):
        return self.hub if kind == "rmwhub" else self.tracker

    def run_with_incorrect_source(self, kind, is_undetectable):
        """Gear stays live, unless the source shows a true haul that was undone, or a successor."""
        before = self.get_live_sets_by_trawl()
        self.run_and_check(
            kind,
            ActionRole.SYNC,
            lambda t: t.was_reported_hauled or t.has_transferred_trap or is_undetectable(t),
        )
        after = self.get_live_sets_by_trawl()
        for (target, trawl), sets in before.items():
            trawl.was_hauled |= after[target, trawl] != sets
        self.get_source(kind).serve_current()
        self.has_served_wrong_data = True

    @rule(by_set_id=flags)
    def report_other_manufacturer_gear(self, by_set_id):
        """The id of a set that was hauled long ago, or a device that is in the water."""
        set_id = generate_id()
        device = self.harness.build_device()
        times = (
            (self.harness.get_time_ago(200 * DAY), self.harness.get_time_ago(199 * DAY))
            if by_set_id
            else (self.harness.get_time_ago(HOUR), None)
        )
        for site in self.harness.sites:
            self.foreign_sets[set_id] = site.store.insert_set("SMELTS", [device], *times, set_id)
            self.claimed_foreign_sets.append((self.foreign_sets[set_id], not by_set_id))
        claimed_ids = {"set_id": set_id} if by_set_id else {"trap_ids": [device[0]]}
        self.hub.deploy_set(
            self.harness.generate_positions(1), self.harness.clock.time, **claimed_ids
        )

    @rule(server_index=st.integers(0, 3))
    def shut_down_during_run(self, server_index):
        server = [*self.harness.sites, self.hub][server_index]

        def stop_runner(request):
            self.harness.runner.stop()
            return False

        server.inject_fault(
            lambda request: (
                request.method == "POST"
                and "search" not in request.url.path
                and stop_runner(request)
            )
        )
        self.run_both_connections()
        server.faults.pop()
        self.restart(False)

    @rule(is_state_lost=flags)
    def restart(self, is_state_lost):
        if is_state_lost:
            self.run_async(self.other_replica.close())
            self.run_async(self.harness.delete_state())
            self.run_async(self.other_replica.start())
        else:
            self.run_async(self.harness.start())

    @rule(kind=kinds, site_index=st.integers(0, 2), page_number=st.integers(1, 3))
    def reach_time_limit_during_list(self, kind, site_index, page_number):
        site = self.harness.sites[site_index]
        site.hang_requests(lambda request: request.url.params.get("page") == str(page_number))
        self.run_and_check(kind, ActionRole.SYNC, lambda trawl: False, timeout_seconds=0.15)
        site.release_requests()

    @rule(seconds=st.sampled_from([3 * MINUTE, 20 * MINUTE, 2 * HOUR, DAY]))
    def advance_clock(self, seconds):
        self.harness.advance_clock(seconds)

    # Runs

    @rule(daily=flags)
    def run_both_connections(self, daily=False):
        self.run_one_connection("edgetech", ActionRole.SYNC)
        self.run_one_connection("rmwhub", ActionRole.DAILY if daily else ActionRole.SYNC)

    @rule(kind=kinds, role=st.just(ActionRole.SYNC))
    def run_one_connection(self, kind, role):
        self.run_and_check(kind, role, lambda trawl: False)

    def run_and_check(self, kind, role, may_be_hauled, **options):
        before = self.get_live_sets_by_trawl()
        result = self.run_async(self.harness.execute_run(kind, role, **options))
        assert "unexpected" not in str(result.combined_error)
        after = self.get_live_sets_by_trawl()
        assert all(len(sets) <= 1 for sets in after.values()), "a set is duplicated"
        for (target, trawl), sets in before.items():
            if sets and not may_be_hauled(trawl) and not (target == "hub" and trawl.was_hauled):
                assert after[target, trawl] == sets, "a set was hauled without a report"
        assert all(
            subject.is_live == was_live for subject, was_live in self.claimed_foreign_sets
        ), "another manufacturer's gear was taken"
        for site in self.harness.sites:
            assert not {post["set_id"] for post in site.posts} & self.foreign_sets.keys(), (
                "another manufacturer's gear was written"
            )
            assert len({(post["set_id"], post["manufacturer_name"]) for post in site.posts}) == len(
                {post["set_id"] for post in site.posts}
            )

    def get_live_sets_by_trawl(self):
        """Return the live sets of each deployed trawl, by target."""
        live_sets_by_target = {
            site.name: {site_set.id: site_set.positions for site_set in site.list_live_sets()}
            for site in self.harness.sites
        }
        live_sets_by_target["hub"] = self.get_uploaded_sets()
        return {
            (name, trawl): [
                set_id
                for set_id, positions in live_sets.items()
                if set(positions) <= trawl.past_positions
            ]
            for name, live_sets in live_sets_by_target.items()
            for trawl in self.deployed_trawls
        }

    def get_uploaded_sets(self):
        return {
            key: get_trap_positions(record)
            for key, record in self.hub.own_sets.items()
            if record["traps"][0]["status"] == "deployed"
        }

    @rule()
    def check_convergence(self):
        for server in self.harness.sandbox.fake_servers.values():
            server.clear_faults()
        # A history lookup is repeated hourly, and the rescans take an hour to cover every set.
        if self.has_served_wrong_data or self.is_incremental:
            self.harness.advance_clock(HOUR)
            self.has_served_wrong_data = False
        # Once a superseding set is hauled, only the history shows that it took the other's trap.
        self.run_both_connections(
            daily=any(trawl not in self.deployed_trawls for trawl in self.superseding_trawls)
        )
        deployed_trawls = sorted(
            (trawl.manufacturer, sorted(trawl.positions)) for trawl in self.deployed_trawls
        )
        for site in self.harness.sites:
            assert (
                sorted(
                    (site_set.manufacturer, site_set.positions)
                    for site_set in site.list_live_sets()
                    if site_set.manufacturer != "SMELTS"
                )
                == deployed_trawls
            )
        foreign_positions = [
            site_set.positions for site_set in self.foreign_sets.values() if site_set.is_live
        ]
        assert sorted(self.get_uploaded_sets().values()) == sorted(
            [positions for manufacturer, positions in deployed_trawls if manufacturer == "EdgeTech"]
            + foreign_positions
        )
        writes = self.harness.sandbox.write_count
        self.run_both_connections()
        assert self.harness.sandbox.write_count == writes, "a run with nothing changed wrote"


def test_all_systems_converge_to_deployed_gear():
    run_model(SyncMachine, default_example_count=40)
