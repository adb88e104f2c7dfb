"""Times the audit file and the live console in Chromium: `python -m benchmark.audit_page`.

The run's result is synthetic, and goes through the real audit, store, service and page. Each time
is measured from the user's action until the browser has painted its effect.
"""

import argparse
import asyncio
import random
import shutil
import statistics
import tempfile
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from playwright.sync_api import Page, sync_playwright

from app.actions.findings_store import FindingsStore
from app.console.page import render_audit_page
from app.domain.model import Change, ChangeType, Device, GearSet
from app.domain.reasons import Reason
from app.reconcile.request import DryRunRequest
from app.reconcile.results import RunResult, TargetResult
from app.reports.audit import build_audit
from app.sandbox.server import SandboxServer
from app.sandbox.service_process import ServiceProcess
from app.storage.sqlite import SqliteStore
from app.transport.deadline import Clock

_MISSING_FRACTIONS = (0.01, 1)
_READ_TOKEN = "benchmark-read-token-0123456789"
_PAGE_TIMEOUT_MS = 300_000
_WAIT_FOR_PAINT_SCRIPT = (
    "() => new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)))"
)
_CLICK_SCRIPT = "(selector) => document.querySelector(selector).click()"
_SEARCH_SCRIPT = """(text) => new Promise((resolve) => {
    const rows = document.querySelector("#finding-list .rows");
    new MutationObserver(() => resolve()).observe(rows, { childList: true });
    const search = document.getElementById("search");
    search.value = text;
    search.dispatchEvent(new Event("input"));
})"""


def build_synthetic_result(
    connection_id: str, set_count: int, missing_fraction: float
) -> RunResult:
    """Return a shadow run over two-device trawls in the Gulf of Maine, some of them missing."""
    generator = random.Random(1)
    now = Clock().now()
    deployed_at = now - 3600

    def generate_id() -> str:
        return str(uuid.UUID(int=generator.getrandbits(128), version=4))

    def generate_trawl() -> GearSet:
        coast_fraction = generator.random()
        latitude = 42.3 + 1.5 * coast_fraction - 0.8 * generator.random()
        longitude = -69.9 + 2.4 * coast_fraction + 0.9 * generator.random()
        devices = []
        for offset in (0, 0.003):
            position = round(latitude + offset, 7), round(longitude + offset, 7)
            serial = f"{generator.getrandbits(40):010X}"
            devices.append(Device(generate_id(), None, position, deployed_at, serial=serial))
        return GearSet(generate_id(), "Manufacturer", True, deployed_at, tuple(devices))

    fleet = [generate_trawl() for _ in range(set_count)]
    missing_sets = fleet[: round(set_count * missing_fraction)]
    site = TargetResult(
        "Buoy Prod",
        is_dry_run=True,
        has_snapshot=True,
        initial_live_count=set_count,
        planned_changes=[Change(ChangeType.DEPLOY, Reason.NEW, gear) for gear in missing_sets],
    )
    request = DryRunRequest(connection_id, is_scheduled=True)
    return RunResult(request, "fleet", now, targets=[site], iter_desired_sets=lambda: fleet)


async def store_result(result: RunResult, state_directory: Path) -> None:
    store = SqliteStore(state_directory)
    findings_store = FindingsStore(store, Clock())
    started_at = time.process_time()
    await findings_store.record_result(result)
    recorded_at = time.process_time()
    await findings_store.save_pending_fleets()
    print(
        f"CPU: {recorded_at - started_at:.2f} s to store the run's findings, "
        f"{time.process_time() - recorded_at:.2f} s to store its fleet"
    )
    await store.close()


def open_audit_file(path: Path, page: Page) -> None:
    page.goto(path.as_uri())
    page.wait_for_selector(".marker")


def open_console(service: ServiceProcess, page: Page) -> None:
    page.goto(str(service.http.base_url.join("/console")))
    page.get_by_label("token").fill(_READ_TOKEN)
    page.keyboard.press("Enter")
    page.wait_for_selector(".marker")


def time_actions(page: Page, open_page: Callable[[Page], None]) -> Iterator[tuple[str, float]]:
    click = partial(page.evaluate, _CLICK_SCRIPT)
    search = partial(page.evaluate, _SEARCH_SCRIPT)
    actions: dict[str, Callable[[], object]] = {
        "open": partial(open_page, page),
        "filter to the last kind": partial(click, "#kinds button:last-child"),
        "filter back to all": partial(click, "#kinds button:first-child"),
        "search, nearly all match": partial(search, "a"),
        "search, few match": partial(search, "abc1"),
    }
    for label, action in actions.items():
        started_at = time.perf_counter()
        action()
        page.evaluate(_WAIT_FOR_PAINT_SCRIPT)
        yield label, time.perf_counter() - started_at


def report_timings(executable: str, open_page: Callable[[Page], None], repeat_count: int) -> None:
    durations = defaultdict(list)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable, args=["--no-proxy-server"])
        for _ in range(repeat_count):
            with browser.new_page(viewport={"width": 1400, "height": 850}) as page:
                page.set_default_timeout(_PAGE_TIMEOUT_MS)
                for label, seconds in time_actions(page, open_page):
                    durations[label].append(seconds)
    for label, samples in durations.items():
        print(f"  {label:<28}median {statistics.median(samples):5.2f} s, max {max(samples):5.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmark.audit_page", description=__doc__)
    parser.add_argument("--sets", type=int, default=100_000, help="live sets (default: 100000)")
    parser.add_argument("--repeats", type=int, default=5, help="page loads (default: 5)")
    options = parser.parse_args()
    executable = shutil.which("chromium") or shutil.which("google-chrome")
    if not executable:
        raise SystemExit("Neither chromium nor google-chrome is on PATH. Install one.")

    for missing_fraction in _MISSING_FRACTIONS:
        with tempfile.TemporaryDirectory() as name, SandboxServer().run_in_thread() as server:
            directory = Path(name)
            connection_id = server.sandbox.integration_ids["rmwhub"]
            result = build_synthetic_result(connection_id, options.sets, missing_fraction)
            print(f"\n{options.sets:,} sets, {missing_fraction:.0%} missing from the chart")

            path = directory / "audit.html"
            path.write_text(render_audit_page([build_audit(result)]), "utf-8")
            print(f"Audit file, {path.stat().st_size / 1e6:.1f} MB")
            report_timings(executable, partial(open_audit_file, path), options.repeats)

            asyncio.run(store_result(result, directory / "state"))
            variables = server.sandbox.build_environment()
            variables |= {"API_READ_TOKEN": _READ_TOKEN, "MONITORED_INTEGRATIONS": connection_id}
            with ServiceProcess(directory, variables) as service:
                print("Live console; the first load includes building the feed")
                report_timings(executable, partial(open_console, service), options.repeats)


if __name__ == "__main__":
    main()
