"""Real service processes that share a real Redis."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from app.sandbox.environment import SYNC_ACTION_IDS
from app.sandbox.service_process import ServiceProcess
from tests.conftest import wait_until


@pytest.fixture
def replicas(sandbox, redis_server, tmp_path):
    variables = {
        **sandbox.build_environment(),
        "REDIS_HOST": "127.0.0.1",
        "REDIS_PORT": str(redis_server.port),
    }
    first = ServiceProcess(tmp_path, variables)
    second = ServiceProcess(tmp_path, variables)
    with first, second:
        yield first, second


def trigger_run(sandbox, service, slug):
    return service.push_trigger(sandbox.integration_ids[slug], SYNC_ACTION_IDS[slug])


def get_errors(sandbox):
    return [
        event["payload"]["error"]
        for event in sandbox.pubsub.events
        if event["event_type"] == "IntegrationActionFailed"
    ]


def test_duplicate_and_overlapping_triggers_write_each_change_once(sandbox, replicas):
    sandbox.fleet.populate(60)
    sandbox.set_latency_factor()
    with ThreadPoolExecutor(8) as pool:
        for slug in ("edgetech", "rmwhub"):
            runs = [pool.submit(trigger_run, sandbox, service, slug) for service in replicas * 2]
            runs += [
                pool.submit(
                    service.execute_action, sandbox.integration_ids[slug], SYNC_ACTION_IDS[slug]
                )
                for service in replicas
            ]
            assert not any(run.result().get("error") for run in runs)
    assert not sandbox.find_mismatches()
    assert sandbox.write_count == 2 * 60 + 30
    statuses = [service.http.get("/v1/status").json() for service in replicas]
    assert statuses[0] == statuses[1]
    assert len(statuses[0]["connections"]) == 2


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL, signal.SIGSTOP])
def test_replica_exit_or_suspension_during_run_loses_no_changes(sandbox, replicas, signal_number):
    first, second = replicas
    site = sandbox.sites[0]
    for _ in range(300):
        sandbox.fleet.deploy_trawl("RMWHub", sandbox.now() - 3600)
    sandbox.set_latency_factor()
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(trigger_run, sandbox, first, "rmwhub")
        wait_until(lambda: site.write_count > 10)
        first.process.send_signal(signal_number)
        try:
            if signal_number == signal.SIGTERM:
                assert "shutdown" in str(run.result()["warnings"])
                assert not get_errors(sandbox)
                assert site.write_count < 300
                # The lease was released.
                assert "skipped" not in trigger_run(sandbox, second, "rmwhub")
            sandbox.set_latency_factor(0)
            result = second.execute_action(
                sandbox.integration_ids["rmwhub"], SYNC_ACTION_IDS["rmwhub"]
            )
            assert result["error"] is None
        finally:
            first.process.send_signal(signal.SIGCONT)
        if signal_number == signal.SIGSTOP:
            assert "lease" in run.result()["error"]
    assert not sandbox.find_mismatches()
    # A suspended replica still sends the writes that had passed its lease check.
    max_duplicate_writes = 8 if signal_number == signal.SIGSTOP else 0
    assert site.write_count <= 300 + max_duplicate_writes


def test_redis_outage_aborts_run_with_reason_and_no_writes(sandbox, replicas, redis_server):
    sandbox.fleet.populate(4)
    redis_server.kill()
    service = replicas[0]
    assert "REDIS_HOST" in trigger_run(sandbox, service, "rmwhub")["error"]
    assert len(get_errors(sandbox)) == 1
    assert sandbox.write_count == 0
    assert service.http.get("/v1/status").status_code == 503
    assert "gearsync_state_up 0.0" in service.http.get("/metrics").text
    severities = [
        json.loads(line)["severity"]
        for line in service.log_path.read_text().splitlines()
        if line[0] == "{"
    ]
    assert severities.count("ERROR") == 1
