"""The parts of the benchmark, by the name that runs each. Two sizes show how a cost grows."""

import subprocess
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

from benchmark import controls, edge_cases, scenarios
from benchmark.harness import Timing, check_result
from benchmark.workloads import BenchmarkCase


@dataclass(frozen=True)
class Benchmark:
    """One part of the benchmark. `unit` is what its size counts."""

    run: Callable[[BenchmarkCase], Iterable[Timing]]
    description: str
    unit: str
    sizes: tuple[int, ...]
    min_size: int = 20
    accepts_workload: bool = False


def _run_standalone_module(module: str, size_option: str, case: BenchmarkCase) -> Iterable[Timing]:
    """Run a benchmark that needs no sandbox and prints its own results."""
    process = subprocess.run(
        [sys.executable, "-m", module, size_option, str(case.size)], check=False
    )
    check_result(process.returncode == 0, f"{module} failed")
    return ()


_PER_SOURCE_UNIT = "live sets of each source"

BENCHMARKS = {
    "features": Benchmark(
        scenarios.measure_features,
        "every trigger and command, with both sources at once",
        _PER_SOURCE_UNIT,
        (500,),
        accepts_workload=True,
    ),
    "hub-cycle": Benchmark(
        partial(scenarios.measure_cycle, "rmwhub"),
        "a cycle of the hub alone",
        "live sets",
        (500, 5000),
        accepts_workload=True,
    ),
    "edgetech-cycle": Benchmark(
        partial(scenarios.measure_cycle, "edgetech"),
        "a cycle of EdgeTech alone",
        "live sets",
        (500, 5000),
        accepts_workload=True,
    ),
    "hub-controls": Benchmark(
        partial(controls.measure_controls, "rmwhub"),
        "a cycle of the hub, without and with 10 areas and 100 overrides",
        "live sets",
        (5000,),
        min_size=500,
    ),
    "edgetech-controls": Benchmark(
        partial(controls.measure_controls, "edgetech"),
        "a cycle of EdgeTech, without and with 10 areas and 100 overrides",
        "live sets",
        (5000,),
        min_size=500,
    ),
    "two-unit-lines": Benchmark(
        partial(scenarios.measure_edgetech_cycle, "two-unit-lines"),
        "a unit at each end of every set",
        "lines",
        (500, 5000),
    ),
    "upload": Benchmark(
        scenarios.measure_upload,
        "a large first upload, and the cycles after it",
        _PER_SOURCE_UNIT,
        (500, 5000),
    ),
    "hidden-changes": Benchmark(
        scenarios.measure_missed_changes,
        "changes that an incremental sync misses, and the larger rescans that follow",
        "live sets",
        (2000, 8000),
        min_size=1100,
    ),
    "shadow": Benchmark(
        scenarios.measure_shadow_mode, "cycles with DRY_RUN=true", "live sets", (500, 5000)
    ),
    "explain": Benchmark(
        scenarios.measure_explain,
        "gearsync explain, beside as many hauled sets",
        _PER_SOURCE_UNIT,
        (500, 5000),
    ),
    "history": Benchmark(
        scenarios.measure_history,
        f"audit and daily sync of {scenarios.HISTORY_LIVE_SET_COUNT} sets with long history",
        "hauled sets of each source",
        (5000, 50_000),
    ),
    "long-histories": Benchmark(
        partial(scenarios.measure_edgetech_cycle, "long-histories"),
        "100 change records for each unit",
        "units",
        (1250, 5000),
    ),
    # A gzip file states its size only up to 4 GiB, so another code path rejects a larger one.
    "oversized-dump": Benchmark(
        scenarios.measure_oversized_dump,
        "a dump past the limit",
        "MiB uncompressed",
        (2100, 4200),
        min_size=2049,
    ),
    "one-trap": Benchmark(
        edge_cases.measure_reused_trap, "many live sets on one trap", "sets", (5000, 20_000)
    ),
    "shared-ids": Benchmark(
        edge_cases.measure_shared_ids, "traps of one set that share an id", "traps", (500, 2000)
    ),
    "twins": Benchmark(
        edge_cases.measure_duplicate_sets,
        "sites that hold the same gear under different ids",
        "sets",
        (1000, 4000),
    ),
    "handover": Benchmark(
        edge_cases.measure_device_transfers,
        "every set transfers a trap to the next",
        "sets",
        (500, 2000),
    ),
    "long-set": Benchmark(
        edge_cases.measure_long_set,
        "deploy, move and haul of one very long set",
        "traps",
        (500, 2000),
    ),
    "many-connections": Benchmark(
        edge_cases.measure_many_connections,
        "one file of many connections",
        "connections",
        (100, 400),
        min_size=1,
    ),
    "journal": Benchmark(
        partial(_run_standalone_module, "benchmark.journal", "--entries"),
        "history queries",
        "entries",
        (1_000_000,),
    ),
    "page": Benchmark(
        partial(_run_standalone_module, "benchmark.audit_page", "--sets"),
        "the audit page in Chromium",
        "sets",
        (100_000,),
    ),
}
