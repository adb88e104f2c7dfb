"""Typical fleets, small and large, with each fake server at its estimated real latency.

A cycle is a scheduled run that writes ten hauls and ten deploys to three sites.
"""

import io
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import msgspec
from isal import igzip

from app.sandbox.environment import SYNC_ACTION_IDS, Sandbox
from app.transport.http import MIB
from benchmark.harness import (
    BenchmarkHarness,
    Timing,
    check_result,
    compute_median_timing,
    open_harness,
)
from benchmark.workloads import (
    WORKLOADS,
    BenchmarkCase,
    generate_change_records,
    open_populated_harness,
    simulate_activity,
)

SOURCE_SLUGS = list(SYNC_ACTION_IDS)
HISTORY_LIVE_SET_COUNT = 500
_MAX_INITIAL_UPLOADS = 500


def measure_features(case: BenchmarkCase) -> Iterator[Timing]:
    with open_populated_harness(
        case.workload,
        case.size,
        SOURCE_SLUGS,
        pending_upload_count=min(case.size, _MAX_INITIAL_UPLOADS),
    ) as harness:
        with harness.start_service() as service:
            yield service.startup_timing
            yield service.time_scheduled_run(
                f"first rmwhub run, with up to {_MAX_INITIAL_UPLOADS} uploads", "rmwhub"
            )
            yield service.time_scheduled_run("first edgetech run", "edgetech")
            with service.poll_health() as latencies:
                for slug in SOURCE_SLUGS:
                    time_run = partial(service.time_scheduled_run, f"{slug} cycle by Pub/Sub", slug)
                    yield measure_cycles(harness, case, slug, time_run)
                    time_run = partial(service.time_manual_run, f"{slug} cycle by HTTP", slug)
                    yield measure_cycles(harness, case, slug, time_run)
                yield service.time_daily_sync()
            yield Timing("slowest GET / meanwhile", max(latencies))
        for slug in SOURCE_SLUGS:
            time_run = partial(
                harness.time_command, f"{slug} cycle by command", "sync", slugs=[slug]
            )
            yield measure_cycles(harness, case, slug, time_run)
        yield harness.time_command(
            "audit --html",
            "audit",
            "--html=audit.html",
            slugs=SOURCE_SLUGS,
            allow_differences=case.workload.stale_ratio > 0,
        )
        yield harness.time_command(
            "explain", "explain", _get_first_serial(harness.sandbox), slugs=SOURCE_SLUGS
        )
        yield harness.time_command("check", "check", slugs=SOURCE_SLUGS)
        yield compute_median_timing(
            [harness.time_command("gearsync --help", "--help") for _ in range(case.repeats)]
        )
        harness.check_sites_in_sync(include_hub=True)


def measure_cycle(slug: str, case: BenchmarkCase) -> Iterator[Timing]:
    with (
        open_populated_harness(case.workload, case.size, [slug]) as harness,
        harness.start_service() as service,
    ):
        yield service.time_scheduled_run("first run of the process", slug)
        yield measure_cycles(
            harness, case, slug, partial(service.time_scheduled_run, "cycle", slug)
        )
        yield service.time_scheduled_run("run with no changes", slug)
        harness.check_sites_in_sync()


def measure_edgetech_cycle(workload_name: str, case: BenchmarkCase) -> Iterator[Timing]:
    return measure_cycle("edgetech", replace(case, workload=WORKLOADS[workload_name]))


def measure_missed_changes(case: BenchmarkCase) -> Iterator[Timing]:
    with (
        open_populated_harness(WORKLOADS["live-only"], case.size, ["rmwhub"]) as harness,
        harness.start_service() as service,
    ):
        sandbox = harness.sandbox
        yield service.time_scheduled_run("first run of the process", "rmwhub")

        # The oldest set is in the hub's first rescan, and a deletion changes a site's count.
        oldest = min(sandbox.fleet.deployed_trawls, key=lambda trawl: trawl.deployed)
        latitude, longitude = oldest.positions[0]
        oldest.positions[0] = latitude + 0.001, longitude
        oldest.record["traps"][0]["latitude"] = oldest.positions[0][0]
        for site in sandbox.sites:
            site.store.delete_set(site.list_live_sets()[0])
        yield service.time_scheduled_run("run that finds the missed changes", "rmwhub")
        harness.check_sites_in_sync()

        time_run = partial(service.time_scheduled_run, "cycle in the hour after", "rmwhub")
        yield measure_cycles(harness, case, "rmwhub", time_run)
        harness.check_sites_in_sync()


def measure_shadow_mode(case: BenchmarkCase) -> Iterator[Timing]:
    """A dry run applies nothing, so each cycle also plans the changes of the earlier cycles."""
    for slug in SOURCE_SLUGS:
        with (
            open_populated_harness(WORKLOADS["live-only"], case.size, [slug]) as harness,
            harness.start_service(DRY_RUN="true") as service,
        ):
            yield service.time_scheduled_run(f"first {slug} run of the process", slug)
            yield measure_cycles(
                harness, case, slug, partial(service.time_scheduled_run, f"{slug} cycle", slug)
            )
            check_result(harness.sandbox.write_count == 0, "a shadow run wrote")


def measure_upload(case: BenchmarkCase) -> Iterator[Timing]:
    with (
        open_populated_harness(
            WORKLOADS["live-only"], case.size, SOURCE_SLUGS, pending_upload_count=case.size
        ) as harness,
        harness.start_service() as service,
    ):
        yield service.time_scheduled_run("first rmwhub run, which uploads them all", "rmwhub")
        harness.check_sites_in_sync(include_hub=True)
        yield service.time_scheduled_run("first edgetech run", "edgetech")
        yield measure_cycles(
            harness,
            case,
            "edgetech",
            partial(service.time_scheduled_run, "edgetech cycle, with its relay", "edgetech"),
        )
        yield measure_cycles(
            harness, case, "rmwhub", partial(service.time_scheduled_run, "rmwhub cycle", "rmwhub")
        )
        harness.check_sites_in_sync(include_hub=True)


def measure_explain(case: BenchmarkCase) -> Iterator[Timing]:
    workload = replace(case.workload, hauled_ratio=1)
    with open_populated_harness(workload, case.size, SOURCE_SLUGS) as harness:
        # Populates the state store, as a running service would have.
        harness.time_command("sync", "sync", slugs=SOURCE_SLUGS)
        sandbox = harness.sandbox
        live_id = next(
            trawl.record["set_id"] for trawl in sandbox.fleet.deployed_trawls if trawl.record
        )
        hauled_id = next(
            subject.id
            for subject in sandbox.sites[0].store.sets.values()
            if subject.manufacturer == "RMWHub" and not subject.is_live
        )
        serial = _get_first_serial(sandbox)
        for label, search_text, slugs in (
            ("a live hub set", live_id, ["rmwhub"]),
            ("a hauled hub set", hauled_id, ["rmwhub"]),
            ("an EdgeTech serial", serial, ["edgetech"]),
            ("the live set, on both connections", live_id, SOURCE_SLUGS),
            ("the serial, on both connections", serial, SOURCE_SLUGS),
        ):
            timings = [
                harness.time_command(label, "explain", search_text, slugs=slugs)
                for _ in range(case.repeats)
            ]
            yield compute_median_timing(timings)


def measure_history(case: BenchmarkCase) -> Iterator[Timing]:
    """Each timing uses a new process, so that its peak memory is independent."""
    workload = replace(
        case.workload, hauled_ratio=case.size / HISTORY_LIVE_SET_COUNT, max_hauled_count=case.size
    )
    with open_populated_harness(workload, HISTORY_LIVE_SET_COUNT, SOURCE_SLUGS) as harness:
        with harness.start_service() as service:
            yield service.time_scheduled_run("first rmwhub run, with no stored state", "rmwhub")
        with harness.start_service() as service:
            yield service.time_scheduled_run("first rmwhub run after a restart", "rmwhub")
        with harness.start_service() as service:
            yield service.time_daily_sync()
        for slug in SOURCE_SLUGS:
            yield harness.time_command(f"audit of {slug}", "audit", slugs=[slug])
        check_result(harness.sandbox.write_count == 0, "sets that were in sync were written")


def measure_oversized_dump(case: BenchmarkCase) -> Iterator[Timing]:
    with open_harness() as harness, harness.start_service() as service:
        harness.sandbox.tracker.dump_override = _build_dump(case.size * MIB, harness.sandbox)
        yield service.time_scheduled_run(
            "the run that rejects it", "edgetech", expected_error="2 GiB"
        )
        check_result(harness.sandbox.write_count == 0, "part of a rejected dump was applied")


def measure_cycles(
    harness: BenchmarkHarness, case: BenchmarkCase, slug: str, run: Callable[[], Timing]
) -> Timing:
    timings = []
    for _ in range(case.repeats):
        simulate_activity(harness.sandbox, case.workload, slug)
        timings.append(run())
    return compute_median_timing(timings)


def _get_first_serial(sandbox: Sandbox) -> str:
    trawl = next(trawl for trawl in sandbox.fleet.deployed_trawls if trawl.units)
    return str(trawl.units[0]["serialNumber"])


def _build_dump(size_bytes: int, sandbox: Sandbox) -> bytes:
    """Return a gzip dump of units with long histories, just over `size_bytes` uncompressed."""
    tracker = sandbox.tracker
    deployed = sandbox.now() - 3600
    serial_placeholder = "@" * 10
    unit = tracker.add_unit(serial_placeholder)
    tracker.deploy_unit(unit, deployed, sandbox.fleet.generate_positions(1)[0], reported=deployed)
    unit["changeRecords"] += generate_change_records(sandbox, 99)
    row_template = msgspec.json.encode(unit)
    file = io.BytesIO()
    with igzip.IGzipFile(fileobj=file, mode="wb", compresslevel=1) as stream:
        for index in range(size_bytes // len(row_template) + 1):
            stream.write(b"," if index else b"[")
            stream.write(row_template.replace(serial_placeholder.encode(), b"%010X" % index))
        stream.write(b"]")
    return file.getvalue()
