"""Runs the real service and commands as subprocesses against a sandbox, and measures them.

CPU and memory are those of the timed process, never the sandbox's. A service's memory is its peak
since it started, which is what sizes an instance. Both are read from /proc, so they need Linux.
"""

import gc
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import httpx

from app.cli.output import EXIT_DIFFERENCES, EXIT_OK
from app.sandbox.environment import SYNC_ACTION_IDS, Sandbox
from app.sandbox.server import SandboxServer
from app.sandbox.service_process import ServiceProcess, build_isolated_environment

SITE_NAMES = ("Buoy Prod", "Buoy Staging", "Buoy Dev")
_TIMEOUT_SECONDS = 3000


@dataclass(frozen=True)
class Timing:
    """One row of the report."""

    label: str
    seconds: float
    cpu_seconds: float | None = None
    peak_megabytes: float | None = None
    site_seconds: float | None = None  # the total time that real sites would have spent on reads


class BenchmarkHarness:
    """One sandbox, and a directory for the state of the processes that run against it."""

    def __init__(self, sandbox: Sandbox, directory: Path) -> None:
        self.sandbox = sandbox
        self.directory = directory
        self.variables = {
            **sandbox.build_environment(),
            "MAX_ACTION_EXECUTION_TIME": str(_TIMEOUT_SECONDS),
        }

    @property
    def site_seconds(self) -> float:
        return sum(site.read_cost_seconds for site in self.sandbox.sites)

    def warm_up(self) -> None:
        """Build the sandbox's indexes and dump now, so that this is not included in a timing."""
        for site, live, since in product(
            self.sandbox.sites, (True, False), (None, self.sandbox.now())
        ):
            site.store.list_sets(live, since)
        self.sandbox.tracker.dump_override = self.sandbox.tracker.build_dump()
        gc.freeze()

    @contextmanager
    def start_service(self, **variables: str) -> Iterator[BenchmarkService]:
        started_at = time.perf_counter()
        with ServiceProcess(self.directory, self.variables | variables) as process:
            process.http.timeout = httpx.Timeout(_TIMEOUT_SECONDS)
            yield BenchmarkService(self, process, time.perf_counter() - started_at)

    def time_command(
        self,
        label: str,
        *arguments: str,
        slugs: Sequence[str] = (),
        allow_differences: bool = False,
    ) -> Timing:
        """Run a command on the connections `slugs`. `allow_differences` accepts that exit code."""
        command = [sys.executable, "-m", "app.cli", *arguments]
        if arguments[0] == "sync":
            command.append("--yes")
        command += [f"--integration={self.sandbox.integration_ids[slug]}" for slug in slugs]
        environment = build_isolated_environment(self.directory, self.variables)
        log_path = self.directory / "command.log"
        peak_megabytes = None
        cpu_seconds_before = _get_child_cpu_seconds()
        site_seconds_before = self.site_seconds
        started_at = time.perf_counter()
        with (
            log_path.open("wb") as output,
            subprocess.Popen(
                command, env=environment, cwd=self.directory, stdout=output, stderr=output
            ) as process,
        ):
            # Polled, because the peak that is reported when a child exits can be its parent's.
            while process.poll() is None:
                peak_megabytes = _get_peak_megabytes(process.pid) or peak_megabytes
                time.sleep(0.005)
        seconds = time.perf_counter() - started_at

        expected_codes = (EXIT_OK, EXIT_DIFFERENCES) if allow_differences else (EXIT_OK,)
        check_result(
            process.returncode in expected_codes,
            f"{label} exited with code {process.returncode}: {log_path.read_text()[-500:]}",
        )
        cpu_seconds = _get_child_cpu_seconds() - cpu_seconds_before
        site_seconds = self.site_seconds - site_seconds_before
        return Timing(label, seconds, cpu_seconds, peak_megabytes, site_seconds)

    def check_sites_in_sync(self, include_hub: bool = False) -> None:
        """Check that the sites' live sets equal the deployed fleet."""
        mismatches = [
            text
            for text in self.sandbox.find_mismatches()
            if include_hub or not text.startswith("RMW Hub")
        ]
        check_result(not mismatches, "; ".join(mismatches))


class BenchmarkService:
    """A running `gearsync serve`, triggered as Gundi triggers it."""

    def __init__(
        self, harness: BenchmarkHarness, process: ServiceProcess, startup_seconds: float
    ) -> None:
        self._harness = harness
        self._process = process
        self._pid = process.process.pid
        self.startup_timing = Timing(
            "service start",
            startup_seconds,
            _get_cpu_seconds(self._pid),
            _get_peak_megabytes(self._pid),
        )

    def time_scheduled_run(
        self, label: str, slug: str, action: str | None = None, expected_error: str | None = None
    ) -> Timing:
        integration_id = self._harness.sandbox.integration_ids[slug]
        return self._time_trigger(
            label,
            lambda: self._process.push_trigger(integration_id, action or SYNC_ACTION_IDS[slug]),
            expected_error,
        )

    def time_daily_sync(self) -> Timing:
        return self.time_scheduled_run("daily sync", "rmwhub", "pull_observations_24_hour_sync")

    def time_manual_run(self, label: str, slug: str) -> Timing:
        integration_id = self._harness.sandbox.integration_ids[slug]
        return self._time_trigger(
            label, lambda: self._process.execute_action(integration_id, SYNC_ACTION_IDS[slug]), None
        )

    @contextmanager
    def poll_health(self) -> Iterator[list[float]]:
        """Poll GET / from a subprocess. On exit, the yielded list holds the maximum latency."""
        command = [sys.executable, "-c", _HEALTH_POLLER_SCRIPT, str(self._process.http.base_url)]
        latencies: list[float] = []
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as poller:
            try:
                yield latencies
            finally:
                latencies.append(float(poller.communicate()[0]))

    def _time_trigger(
        self, label: str, trigger: Callable[[], Any], expected_error: str | None
    ) -> Timing:
        cpu_seconds_before = _get_cpu_seconds(self._pid)
        site_seconds_before = self._harness.site_seconds
        started_at = time.perf_counter()
        response = trigger()
        seconds = time.perf_counter() - started_at
        cpu_seconds_after = _get_cpu_seconds(self._pid)

        runs = [response, *response.get("relayed", ())]
        errors = [run.get("error") or run.get("skipped") for run in runs]
        error = " ".join(filter(None, errors))
        is_expected = expected_error in error if expected_error else not error
        check_result(is_expected, f"{label} ended with: {error or 'no error'}")

        cpu_seconds = None
        if cpu_seconds_before is not None and cpu_seconds_after is not None:
            cpu_seconds = cpu_seconds_after - cpu_seconds_before
        site_seconds = self._harness.site_seconds - site_seconds_before
        return Timing(label, seconds, cpu_seconds, _get_peak_megabytes(self._pid), site_seconds)


@contextmanager
def open_harness(
    sites: Sequence[str] = SITE_NAMES, latency_factor: float = 1
) -> Iterator[BenchmarkHarness]:
    """With `latency_factor` 1, a site has the latency measured on EarthRanger's own code."""
    server = SandboxServer()
    server.sandbox = Sandbox(server.url, sites)
    server.sandbox.set_latency_factor(latency_factor)
    with server.run_in_thread(), tempfile.TemporaryDirectory() as directory:
        yield BenchmarkHarness(server.sandbox, Path(directory))
    gc.unfreeze()


def compute_median_timing(timings: Sequence[Timing]) -> Timing:
    """Return the median of each time, and the maximum of the memory peaks."""

    def compute_median(values: list[float | None]) -> float | None:
        measured_values = [value for value in values if value is not None]
        return statistics.median(measured_values) if measured_values else None

    return Timing(
        timings[0].label,
        statistics.median(timing.seconds for timing in timings),
        compute_median([timing.cpu_seconds for timing in timings]),
        max(timing.peak_megabytes or 0 for timing in timings) or None,
        compute_median([timing.site_seconds for timing in timings]),
    )


def check_result(is_correct: bool, message: str) -> None:
    if not is_correct:
        raise SystemExit(f"The result is wrong, so its timing does not count: {message}")


def _get_child_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _get_cpu_seconds(pid: int) -> float | None:
    try:
        user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    except OSError:
        return None
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def _get_peak_megabytes(pid: int) -> float | None:
    try:
        return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) / 1024
    except OSError, IndexError:
        return None


_HEALTH_POLLER_SCRIPT = """
import select, sys, time, urllib.request
opener, slowest = urllib.request.build_opener(urllib.request.ProxyHandler({})), 0
while not select.select([sys.stdin], [], [], 0.05)[0]:
    started_at = time.perf_counter()
    opener.open(sys.argv[1]).read()
    slowest = max(slowest, time.perf_counter() - started_at)
print(slowest)
"""
