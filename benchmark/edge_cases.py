"""Unusual inputs that expose superlinear work.

The fake servers have no latency here, because it would mask that work.
"""

from collections.abc import Iterator

from app.domain.times import DAY
from app.sandbox.environment import SYNC_ACTION_IDS
from app.sandbox.fake_server import format_timestamp
from benchmark.harness import SITE_NAMES, Timing, check_result, open_harness
from benchmark.workloads import BenchmarkCase, Workload, deploy_trawl, insert_trawl

_ONE_SITE = SITE_NAMES[:1]


def measure_reused_trap(case: BenchmarkCase) -> Iterator[Timing]:
    """A manufacturer that never reports a haul, and gives every set the same trap."""
    with open_harness(_ONE_SITE, latency_factor=0) as harness, harness.start_service() as service:
        sandbox, fleet = harness.sandbox, harness.sandbox.fleet
        trap_id = fleet.generate_id()
        first_deploy_time = sandbox.now() - DAY - case.size
        for index in range(case.size):
            deployed = first_deploy_time + index
            sandbox.hub.deploy_set(fleet.generate_positions(1), deployed, deployed, [trap_id])
        yield service.time_scheduled_run("first run of the process", "rmwhub")
        last = sandbox.hub.deploy_set(
            fleet.generate_positions(1), sandbox.now() - 60, trap_ids=[trap_id]
        )
        yield service.time_scheduled_run("run with one more set", "rmwhub")
        yield service.time_daily_sync()
        live_ids = [subject.id for subject in sandbox.sites[0].list_live_sets()]
        check_result(
            live_ids == [last["set_id"]],
            f"the site has {len(live_ids)} live sets, expected only the last one deployed",
        )


def measure_shared_ids(case: BenchmarkCase) -> Iterator[Timing]:
    """One set has each ID on two traps. In another, every trap has the set's ID."""
    with open_harness(_ONE_SITE, latency_factor=0) as harness, harness.start_service() as service:
        sandbox, fleet = harness.sandbox, harness.sandbox.fleet
        at = sandbox.now() - DAY
        service.time_scheduled_run("first run of the process", "rmwhub")
        trap_ids = [fleet.generate_id() for _ in range(case.size // 2)]
        set_id = fleet.generate_id()
        sandbox.hub.deploy_set(
            fleet.generate_positions(2 * len(trap_ids)), at, trap_ids=trap_ids * 2
        )
        yield service.time_scheduled_run("each id on two traps", "rmwhub")
        sandbox.hub.deploy_set(
            fleet.generate_positions(case.size), at, trap_ids=[set_id] * case.size, set_id=set_id
        )
        yield service.time_scheduled_run("the set's id on every trap", "rmwhub")
        device_counts = sorted(
            len(subject.positions) for subject in sandbox.sites[0].list_live_sets()
        )
        check_result(
            device_counts == [len(trap_ids), case.size], f"the sets have {device_counts} devices"
        )


def measure_duplicate_sets(case: BenchmarkCase) -> Iterator[Timing]:
    """Three uploading sites hold each set, each under an id of its own."""
    with (
        open_harness(["Maine", "Massachusetts", "Nova Scotia"], latency_factor=0) as harness,
        harness.start_service() as service,
    ):
        sandbox = harness.sandbox
        for index in range(case.size):
            trawl = deploy_trawl(sandbox, Workload(), "EdgeTech", sandbox.now() - DAY - index)
            for site in sandbox.sites:
                insert_trawl(sandbox, trawl, [site])
        harness.warm_up()
        yield service.time_scheduled_run("first upload", "rmwhub")
        yield service.time_scheduled_run("run with no changes", "rmwhub")
        harness.check_sites_in_sync(include_hub=True)


def measure_device_transfers(case: BenchmarkCase) -> Iterator[Timing]:
    """Each set's last trap moves to the next set, so the writes form one dependency chain."""
    with open_harness(_ONE_SITE, latency_factor=0) as harness, harness.start_service() as service:
        sandbox = harness.sandbox
        trawls = [
            deploy_trawl(sandbox, Workload(), "RMWHub", sandbox.now() - DAY - index)
            for index in range(case.size)
        ]
        for trawl in trawls:
            insert_trawl(sandbox, trawl, sandbox.sites)
        harness.warm_up()
        service.time_scheduled_run("first run of the process", "rmwhub")
        last_trap_ids = [trawl.record["traps"][1]["trap_id"] for trawl in trawls]
        for index, trawl in enumerate(trawls):
            at = sandbox.now() - 60 - index % 600
            trawl.record["traps"][1].update(
                trap_id=last_trap_ids[index - 1], deploy_datetime_utc=format_timestamp(at)
            )
            sandbox.hub.publish_set(trawl.record, at)
        yield service.time_scheduled_run("run that transfers every trap", "rmwhub")
        for index, trawl in enumerate(trawls):
            subject = sandbox.sites[0].store.sets[trawl.record["set_id"]]
            has_new_trap = last_trap_ids[index - 1] in subject.open_links
            check_result(has_new_trap, f"set {subject.id} lacks its new trap")
        harness.check_sites_in_sync()


def measure_long_set(case: BenchmarkCase) -> Iterator[Timing]:
    with open_harness(_ONE_SITE, latency_factor=0) as harness, harness.start_service() as service:
        sandbox, fleet = harness.sandbox, harness.sandbox.fleet
        service.time_scheduled_run("first run of the process", "rmwhub")
        trawl = fleet.deploy_trawl("RMWHub", sandbox.now() - 600, trap_count=case.size)

        def time_run(label: str) -> Timing:
            timing = service.time_scheduled_run(label, "rmwhub")
            harness.check_sites_in_sync()
            return timing

        yield time_run("deploy")
        fleet.move_trawl(trawl)
        yield time_run("move")
        del trawl.record["traps"][1::2], trawl.positions[1::2]
        sandbox.hub.publish_set(trawl.record)
        yield time_run("close half of its traps")
        fleet.haul_trawl(trawl, sandbox.now())
        yield time_run("haul")


def measure_many_connections(case: BenchmarkCase) -> Iterator[Timing]:
    with open_harness(_ONE_SITE, latency_factor=0) as harness:
        sandbox = harness.sandbox
        site = sandbox.sites[0]
        sandbox.fleet.deploy_trawl("RMWHub", sandbox.now() - DAY)
        config = sandbox.configs["rmwhub"][SYNC_ACTION_IDS["rmwhub"]]
        settings = "".join(f'{key} = "{value}"\n' for key, value in config.items())
        site_url = sandbox.get_site_url(site)
        sites = f'site = [{{name = "{site.name}", url = "{site_url}", token = "{site.token}"}}]\n'
        tables = [
            f'[[connection]]\nname = "hub {index}"\ntype = "rmwhub"\n{settings}{sites}'
            for index in range(case.size)
        ]
        (harness.directory / "many.toml").write_text("".join(tables))
        yield harness.time_command("sync of them all", "sync", "--config=many.toml")
        yield harness.time_command(
            "sync of one", "sync", "--config=many.toml", "--connection=hub 0"
        )
        yield harness.time_command("audit of them all", "audit", "--config=many.toml")
        harness.check_sites_in_sync()
