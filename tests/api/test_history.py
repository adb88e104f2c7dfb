"""The history routes of a real service process."""

from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest

from app.sandbox.environment import SYNC_ACTION_IDS
from app.sandbox.service_process import ServiceProcess
from app.storage.journal_coverage import CoverageStore, GapCause
from app.storage.sqlite import SqliteStore
from tests.conftest import wait_until
from tests.support.harness import DAY, HOUR


@pytest.fixture
def service(sandbox, tmp_path):
    with ServiceProcess(tmp_path, sandbox.build_environment()) as service:
        yield service


def trigger_sync(service, sandbox):
    return service.push_trigger(sandbox.integration_ids["rmwhub"], SYNC_ACTION_IDS["rmwhub"])


def test_post_returns_the_same_entries_as_get(service, sandbox):
    record = sandbox.hub.deploy_set([(43.5, -69.25)], sandbox.now() - DAY)
    trigger_sync(service, sandbox)
    query = {"set": record["traps"][0]["trap_id"], "near": "43.5,-69.25", "within": 2, "limit": 1}

    post_response = service.http.post("/v1/history", json=query)
    get_response = service.http.get("/v1/history", params=query)
    mistyped_response = service.http.post("/v1/history", json={"nearby": "43.5,-69.25"})

    (entry,) = post_response.json()["entries"]
    assert get_response.json()["entries"] == [entry]
    assert entry["reason_code"] == "new"
    assert entry["confirmed"] is True
    assert entry["manufacturer"] == "RMWHub"
    assert post_response.headers["transfer-encoding"] == "chunked"
    assert post_response.headers["cache-control"] == "no-store"
    assert mistyped_response.status_code == 422


def test_process_killed_with_a_write_in_flight_leaves_a_gap(service, sandbox, tmp_path):
    async def load_gap_causes():
        store = SqliteStore(tmp_path / "state")
        coverage = await CoverageStore(store).load(int(sandbox.now()) + HOUR)
        await store.close()
        return {gap.cause for gap in coverage.gaps}

    trigger_sync(service, sandbox)
    causes_before = anyio.run(load_gap_causes)
    sandbox.hub.deploy_set([(43.5, -69.25)], sandbox.now() - DAY)
    for site in sandbox.sites:
        site.hang_requests("POST")
    with ThreadPoolExecutor() as pool:
        pool.submit(trigger_sync, service, sandbox)
        try:
            wait_until(lambda: anyio.run(load_gap_causes))
        finally:
            service.process.kill()
    for site in sandbox.sites:
        site.release_requests()

    assert causes_before == set()
    assert anyio.run(load_gap_causes) == {GapCause.UNFINISHED_RUN}
