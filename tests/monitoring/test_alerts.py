"""Alerts, the digest and the heartbeat, delivered over HTTP to the sandbox's receiver."""

import json
import threading
from contextlib import AsyncExitStack
from copy import replace
from http.server import BaseHTTPRequestHandler, HTTPServer

import anyio
import pytest
from httpx import Response
from hypothesis import given
from hypothesis import strategies as st

from app.actions.operations.override import CREATE_OVERRIDE, CreateOverrideRequest
from app.domain.overrides import OverrideMode
from app.errors import ConfigurationError
from app.monitoring.advice import STORE_ADVICE
from app.monitoring.channels import send_test_alerts
from app.monitoring.conditions import Condition, ConditionCode
from app.monitoring.messages import MAX_MESSAGE_LENGTH, build_failure_message
from tests.conftest import find_free_port, parametrize_sources
from tests.monitoring.helpers import (
    get_alert_url,
    get_connection,
    get_portal_integration,
    run_watchdog,
)
from tests.support.harness import DAY, HOUR, MINUTE, Harness, build_settings


@pytest.fixture
async def alerts(harness, sandbox):
    """The alerts that have arrived. The heartbeats go to the harness's own receiver."""
    heartbeat_url = f"{harness.sandbox.url}/inbox/heartbeat"
    await harness.start(alert_urls=get_alert_url(sandbox), heartbeat_url=heartbeat_url)
    return sandbox.alert_receiver.alerts


@pytest.fixture
def ntfy_server():
    """A loopback ntfy server that records each accepted topic, and rejects `rejected_topics`."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            topic = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["topic"]
            is_rejected = topic in server.rejected_topics
            if not is_rejected:
                server.accepted_topics.append(topic)
            self.send_response(400 if is_rejected else 200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.accepted_topics = []
        server.rejected_topics = set()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def get_types(alerts):
    return [alert["type"] for alert in alerts]


async def run_later(harness, seconds=3 * MINUTE):
    harness.advance_clock(seconds)
    return await harness.execute_run()


async def block_hauls(harness):
    harness.deploy_trawls(12)
    await harness.run_sync()
    harness.advance_clock(MINUTE)
    harness.source.report_all_hauled()
    await harness.run_failing_sync()


async def test_retry_goes_only_to_the_recipient_that_failed(harness, ntfy_server):
    url = f"ntfy://127.0.0.1:{ntfy_server.server_port}/first/second/third?mode=private"
    ntfy_server.rejected_topics.add("second")
    await harness.start(alert_urls=url)
    await block_hauls(harness)
    await harness.start(alert_urls=url)
    await run_later(harness)
    assert sorted(ntfy_server.accepted_topics) == ["first", "third"]

    ntfy_server.rejected_topics.clear()
    await run_later(harness)
    await run_later(harness, 10 * MINUTE)

    assert sorted(ntfy_server.accepted_topics) == ["first", "second", "third"]


@parametrize_sources
async def test_outage_is_alerted_once_then_daily_then_resolved(harness, alerts):
    (trawl,) = harness.deploy_trawls()
    await harness.run_sync()
    harness.site.inject_fault()
    await harness.run_failing_sync()
    assert not alerts

    for _ in range(3):
        await run_later(harness, 15 * MINUTE)
    assert len(alerts) == 1
    await run_later(harness, DAY - 20 * MINUTE)
    harness.site.clear_faults()
    await run_later(harness)

    assert get_types(alerts) == ["failure", "failure", "success"]
    assert "(reminder)" in alerts[1]["title"]
    assert harness.site.token not in json.dumps(list(alerts))
    assert str(trawl.positions[0][0]) not in json.dumps(list(alerts))


async def test_site_outage_alert_has_every_part_and_does_not_name_the_hub(harness, alerts):
    await harness.run_sync()
    harness.site.inject_fault()
    await run_later(harness, 15 * MINUTE)

    (alert,) = alerts
    action, cause, command, runbook = alert["message"].splitlines()
    assert "Waiting is not safe" in action
    assert cause.startswith("stale on Buoy Prod since 2026-06-01T12:15:00")
    assert "500" in cause
    assert "RMW Hub" not in cause
    assert command == "Command: gearsync check --connection rmwhub"
    assert runbook == "Runbook: docs/runbook.md#stale"


async def test_heartbeat_stops_while_a_target_is_stale(harness, alerts):
    await harness.run_sync()
    harness.site.inject_fault()
    await run_later(harness)
    await run_later(harness, HOUR)

    assert harness.sandbox.alert_receiver.heartbeat_count == 2


async def test_replicas_send_one_alert(harness, alerts, sandbox):
    await harness.run_sync()
    async with AsyncExitStack() as stack, anyio.create_task_group() as tasks:
        for _ in range(3):
            replica = await Harness(harness.directory).start(alert_urls=get_alert_url(sandbox))
            stack.push_async_callback(replica.close)
            replica.advance_clock(HOUR)
            tasks.start_soon(run_watchdog, replica)

    assert get_types(alerts) == ["failure"]


async def test_second_stale_site_is_a_new_alert(harness, alerts):
    second_site = harness.sandbox.add_site("Buoy Canada")
    await harness.run_sync()
    for site in (second_site, harness.site):
        site.inject_fault()
        await run_later(harness, HOUR)

    assert ["Buoy Prod" in alert["message"] for alert in alerts] == [False, True]


async def test_sites_that_go_stale_a_minute_apart_share_one_alert(harness, alerts):
    second_site = harness.sandbox.add_site("Buoy Canada")
    await harness.run_sync()
    second_site.inject_fault()
    await run_later(harness, MINUTE)
    harness.site.inject_fault()
    await run_later(harness, 14 * MINUTE)
    await run_later(harness)

    (alert,) = alerts
    assert "stale on Buoy Canada, Buoy Prod" in alert["message"]


async def test_rejected_key_is_one_alert_until_it_is_seen_to_work(harness, alerts):
    await harness.run_sync()
    api_key = harness.hub.api_key
    harness.hub.api_key = "changed"
    await harness.run_failing_sync()
    assert "credentials_rejected" in alerts[0]["title"]

    harness.hub.api_key = api_key
    harness.hub.inject_fault()
    await run_later(harness, HOUR)
    harness.hub.clear_faults()
    await run_later(harness)

    assert get_types(alerts) == ["failure", "success"]


async def test_flapping_condition_is_resolved_only_after_it_stays_inactive(harness, alerts):
    for _ in range(5):
        harness.site.inject_fault(response=401)
        await run_later(harness)
        harness.site.clear_faults()
        await run_later(harness)
    await run_later(harness, 14 * MINUTE)
    assert get_types(alerts) == ["failure", "success", "failure"]

    await run_later(harness, MINUTE)
    assert get_types(alerts)[3:] == ["success"]


@parametrize_sources
async def test_blocked_changes_alert_says_what_to_approve(harness, alerts):
    await block_hauls(harness)

    checksum = (await get_connection(harness)).blocked_checksum
    (alert,) = alerts
    assert alert["message"].startswith("Leave the changes blocked.")
    assert "Hauls: 12." in alert["message"]
    assert "no haul time" in alert["message"]
    assert f"gearsync approve {checksum} --connection {harness.kind}" in alert["message"]


async def test_blocked_changes_do_not_hide_an_outage(harness, alerts):
    await block_hauls(harness)
    await run_later(harness, HOUR)
    assert len(alerts) == 1

    harness.hub.inject_fault()
    await run_later(harness, HOUR)

    assert alerts[1]["title"] == "gearsync: rmwhub: stale"
    assert "Also active: changes_blocked" in alerts[1]["message"]


async def test_pause_closes_an_alert_without_calling_it_resolved(harness, alerts):
    await block_hauls(harness)
    get_portal_integration(harness)["enabled"] = False
    await run_later(harness)

    assert {alert["title"] for alert in list(alerts)[1:]} == {
        "gearsync: rmwhub is paused",
        "gearsync: daily digest",
    }


async def test_failed_delivery_backs_off_and_affects_no_other_channel(harness, sandbox, caplog):
    receiver = sandbox.alert_receiver
    url = get_alert_url(sandbox)
    await harness.start(alert_urls=f"{url}?+X-Key=s3cret,b, {url}")
    receiver.inject_fault(lambda request: request.headers.get("x-key") == "s3cret,b")
    await harness.run_sync()
    harness.advance_clock(HOUR)

    attempt_minutes = []
    for minute in range(9):
        request_count = len(receiver.requests)
        await run_watchdog(harness)
        attempt_minutes += [minute] if len(receiver.requests) > request_count else []
        harness.advance_clock(MINUTE)
    assert attempt_minutes == [0, 1, 3, 7]
    assert len(receiver.alerts) == 1

    receiver.clear_faults()
    for _ in range(2):
        harness.advance_clock(HOUR)
        await run_watchdog(harness)
    assert len(receiver.alerts) == 2
    assert caplog.text.count("Alert URL 1 (json) failed") == 1
    assert "s3cret" not in caplog.text


async def test_failed_delivery_does_not_block_a_later_alert(harness, alerts, sandbox):
    sandbox.alert_receiver.inject_fault(times=1)
    await block_hauls(harness)
    harness.hub.api_key = "changed"
    await harness.run_failing_sync()

    (alert,) = alerts
    assert alert["title"] == "gearsync: rmwhub: credentials_rejected, changes_blocked"


async def test_store_outage_is_alerted_from_memory_after_the_limit(harness, sandbox, redis_server):
    redis_url = f"redis://127.0.0.1:{redis_server.port}"
    await harness.start(alert_urls=get_alert_url(sandbox), redis_url=redis_url)
    await harness.run_sync()
    redis_server.kill()
    await run_watchdog(harness)
    assert not sandbox.alert_receiver.alerts

    for _ in range(2):
        harness.advance_clock(15 * MINUTE)
        await run_watchdog(harness)
    (alert,) = sandbox.alert_receiver.alerts
    assert "store_unavailable" in alert["title"]


async def test_damaged_state_file_gives_one_warning_and_one_alert(harness, sandbox):
    await harness.run_sync()
    await harness.close()
    (harness.directory / "state" / "state.sqlite3").write_bytes(b"damaged" * 1000)
    await harness.start(alert_urls=get_alert_url(sandbox))

    first_result = await run_later(harness)
    second_result = await run_later(harness)

    lost = "The journal, overrides and blocked changes were lost."
    assert [lost in issue.message for issue in first_result.warnings] == [True]
    assert not second_result.warnings
    assert [lost in alert["message"] for alert in sandbox.alert_receiver.alerts] == [True]


async def test_digest_is_sent_once_a_day(harness, alerts):
    harness.hub.deploy_set(harness.generate_positions(1), harness.get_time_ago(HOUR), set_id="junk")
    for _ in range(3):
        await run_later(harness, 12 * HOUR)

    assert get_types(alerts) == ["info", "info"]
    assert "- junk" in alerts[0]["message"]


async def test_digest_names_overrides_and_disabled_sites(harness, alerts, monkeypatch):
    # The harness names its connections by their type, where the portal has UUIDs.
    monkeypatch.setattr("app.actions.connection_catalog.is_portal_id", lambda key: True)
    harness.sandbox.add_site("Buoy Canada")
    record = await harness.create_synced_set()
    request = CreateOverrideRequest(
        connection_id="rmwhub", set_name=record["set_id"], mode=OverrideMode.HIDE, reason="ashore"
    )
    fetch_connection = harness.get_connection

    async def disable_second_site(connection_id, deadline):
        connection = await fetch_connection(connection_id, deadline)
        first, second = connection.destinations
        second = replace(second, exclusion_reason="it is disabled")
        return replace(connection, destinations=(first, second))

    harness.get_connection = disable_second_site
    await CREATE_OVERRIDE.run(harness.runner, request, "ann@example.org")
    await run_later(harness, DAY)

    assert "by ann at example" in alerts[-1]["message"]
    assert ": ashore" in alerts[-1]["message"]
    assert "Buoy Canada is disabled, with 1 set still live" in alerts[-1]["message"]


async def test_digest_fits_the_limit_and_carries_no_markup(harness, alerts):
    harness.create_synced_trawls(30)
    for number in range(10):
        set_id = f"@everyone <!here> [a](https://example.org/{number})"
        harness.hub.deploy_set(harness.generate_positions(1), harness.clock.now(), set_id=set_id)
        harness.sandbox.insert_orphaned_set()
    await harness.run_sync()

    (digest,) = alerts
    assert len(digest["title"] + digest["message"]) <= MAX_MESSAGE_LENGTH
    assert "orphaned: 10 sets" in digest["message"]
    assert "skipped live gear: 10 sets" in digest["message"]
    for markup in ("@", "<", "](", "://", "example.org"):
        assert markup not in digest["message"]


async def test_digest_names_an_implausible_position_without_coordinates(harness, alerts):
    record = harness.hub.deploy_set([(42.3456, -72.0123)], harness.get_time_ago(HOUR))
    for _ in range(2):  # the check may outlast the first run
        await run_later(harness)
    assert not alerts

    harness.sandbox.insert_orphaned_set()
    await run_later(harness)
    (digest,) = alerts
    assert record["set_id"] in digest["message"]
    assert "inland" in digest["message"]
    assert "42.34" not in digest["message"]


@given(
    st.lists(
        st.builds(
            Condition,
            st.sampled_from(ConditionCode),
            st.just(0),
            st.text(max_size=9).map(lambda text: f"{text} @here " * 99),
            st.text(max_size=200),
        ),
        min_size=1,
        max_size=30,
    )
)
def test_any_alert_fits_the_limit_and_keeps_its_first_section(conditions):
    message = build_failure_message("x" * 500, conditions, lambda _: STORE_ADVICE)

    assert len(message.title + message.body) <= MAX_MESSAGE_LENGTH
    assert message.body.startswith(STORE_ADVICE.text)
    assert f"runbook.md#{conditions[0].code}" in message.body
    assert "@" not in message.body


async def test_hanging_heartbeat_fails_no_sync(harness, alerts, caplog):
    harness.sandbox.alert_receiver.hang_requests()
    await harness.create_synced_set()

    assert "The heartbeat failed" in caplog.text


async def test_unknown_healthchecks_id_is_a_failed_heartbeat(sandbox, tmp_path):
    sandbox.alert_receiver.inject_fault(response=lambda _: Response(200, text="OK (not found)"))
    settings = build_settings({"HEARTBEAT_URL": f"{sandbox.url}/inbox/heartbeat"}, tmp_path)

    (result,) = await send_test_alerts(settings)

    assert "no check with that ID" in result.error


async def test_test_alert_reports_each_url_without_its_secret(sandbox, tmp_path):
    unreachable_url = f"json://127.0.0.1:{find_free_port()}/s3cret"
    urls = f"s3cret {get_alert_url(sandbox)} {unreachable_url},nosuch://s3cret"
    variables = {"ALERT_URLS": urls, "HEARTBEAT_URL": f"{sandbox.url}/inbox/heartbeat"}

    results = await send_test_alerts(build_settings(variables, tmp_path))

    assert [result.error is None for result in results] == [False, True, False, False, True]
    assert len(sandbox.alert_receiver.alerts) == 1
    assert "s3cret" not in str(results)


async def test_test_alert_needs_a_url(tmp_path):
    with pytest.raises(ConfigurationError, match="ALERT_URLS"):
        await send_test_alerts(build_settings({}, tmp_path))
