"""Time the service and the commands against the sandbox, and check each result."""

import argparse
from collections.abc import Sequence
from itertools import pairwise

from benchmark.harness import Timing
from benchmark.registry import BENCHMARKS
from benchmark.workloads import WORKLOADS, BenchmarkCase

_COLUMNS = f"  {'':<44}{'seconds':>9}{'CPU s':>9}{'peak MB':>9}{'sites read s':>14}"
_MIN_CPU_SECONDS = 0.3  # less than this is mostly noise
_TOLERANCE = 1.5


def main() -> None:
    options = _parse_options()
    names = list(BENCHMARKS) if "all" in options.parts else options.parts
    requested_workloads = options.shape or ["usual"]
    if "all" in requested_workloads:
        requested_workloads = list(WORKLOADS)
    for name in names:
        benchmark = BENCHMARKS[name]
        workload_names = requested_workloads if benchmark.accepts_workload else ["usual"]
        sizes = sorted(set(options.size or benchmark.sizes))
        for workload_name in workload_names:
            timings = {
                size: _run_benchmark(name, workload_name, size, options.repeats) for size in sizes
            }
            for small, large in pairwise(sizes):
                _print_growth(large / small, timings[small], timings[large])


def _parse_options() -> argparse.Namespace:
    listing = []
    for name, benchmark in BENCHMARKS.items():
        sizes = " and ".join(f"{size:,}" for size in benchmark.sizes)
        listing.append(f"  {name:<18}{benchmark.description}")
        listing.append(f"  {'':<18}size: {sizes} {benchmark.unit}")
    parser = argparse.ArgumentParser(
        "scripts/benchmark",
        description=__doc__,
        epilog="\n".join(["parts:", *listing]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "parts", nargs="*", metavar="PART", default=["features"], help="or all (default: features)"
    )
    parser.add_argument(
        "--size",
        "--live",
        type=_parse_positive_int,
        action="append",
        help="repeatable (default: the part's own)",
    )
    parser.add_argument(
        "--shape",
        choices=[*WORKLOADS, "all"],
        action="append",
        help="the workload, for features, hub-cycle and edgetech-cycle",
    )
    parser.add_argument(
        "--repeats",
        type=_parse_positive_int,
        default=3,
        help="the number of cycles to take the median of (default: 3)",
    )
    options = parser.parse_args()
    options.parts = [name.strip().lower() for name in options.parts]
    for name in options.parts:
        if name not in (*BENCHMARKS, "all"):
            parser.error(f"there is no part {name!r}. Choose from: {', '.join(BENCHMARKS)}, all")
        min_size = max(
            benchmark.min_size for key, benchmark in BENCHMARKS.items() if name in (key, "all")
        )
        if min(options.size or [min_size]) < min_size:
            parser.error(f"{name} needs a size of at least {min_size:,}")
    return options


def _parse_positive_int(text: str) -> int:
    digits = text.strip().replace(",", "")
    if not digits.isdecimal() or int(digits) == 0:
        raise argparse.ArgumentTypeError("must be a positive integer")
    return int(digits)


def _run_benchmark(name: str, workload_name: str, size: int, repeats: int) -> list[Timing]:
    benchmark = BENCHMARKS[name]
    heading = f"\n{name}: {size:,} {benchmark.unit}"
    if benchmark.accepts_workload:
        heading += f", {workload_name}"
    print(heading, flush=True)
    timings: list[Timing] = []
    for timing in benchmark.run(BenchmarkCase(size, WORKLOADS[workload_name], repeats)):
        if not timings:
            print(_COLUMNS)
        timings.append(timing)
        cells = (
            _format_cell(timing.cpu_seconds, 9, 2)
            + _format_cell(timing.peak_megabytes, 9, 0)
            + _format_cell(timing.site_seconds, 14, 1)
        )
        print(f"  {timing.label:<44}{timing.seconds:9.2f}{cells}".rstrip(), flush=True)
    return timings


def _format_cell(value: float | None, width: int, decimals: int) -> str:
    return " " * width if value is None else f"{value:{width}.{decimals}f}"


def _print_growth(factor: float, small: Sequence[Timing], large: Sequence[Timing]) -> None:
    """Compare CPU time, because wall time includes the sandbox's work and latency."""
    if small:
        print(f"\n  At {factor:.3g} times the size:")
    for before, after in zip(small, large, strict=True):
        if not before.cpu_seconds or not after.cpu_seconds:
            continue
        if not before.peak_megabytes or not after.peak_megabytes:
            continue
        cpu_growth = after.cpu_seconds / before.cpu_seconds
        memory_growth = after.peak_megabytes / before.peak_megabytes
        line = f"  {after.label:<44}CPU x{cpu_growth:<6.1f}memory x{memory_growth:.1f}"
        if cpu_growth > _TOLERANCE * factor and after.cpu_seconds > _MIN_CPU_SECONDS:
            line += "  GROWS FASTER THAN ITS INPUT"
        print(line)


if __name__ == "__main__":
    main()
