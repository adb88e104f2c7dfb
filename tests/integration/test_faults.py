"""Outages, limits, malformed responses, and the errors and events that report them."""

import asyncio
import gzip
import json
import logging

import httpx
import pytest

from app.reconcile.request import ActionRole
from app.sandbox.fake_server import build_json_response
from app.sandbox.tracker import SIGNATURE, USER_ID
from tests.conftest import parametrize_sources, use_edgetech_source
from tests.support.harness import DAY, HOUR, get_issue_names, wait_until

MIB = 1 << 20


class UnboundedStream(httpx.AsyncByteStream):
    def __init__(self, chunk, delay_seconds=0):
        self.chunk = chunk
        self.delay_seconds = delay_seconds

    async def __aiter__(self):
        while True:
            yield self.chunk
            await asyncio.sleep(self.delay_seconds)


@parametrize_sources
async def test_retry_delays_are_about_one_three_and_nine_seconds(harness):
    harness.deploy_trawls()
    for response in (503, None, 429):
        harness.site.inject_fault("POST", response, times=1)
    await harness.run_sync()
    assert harness.get_live_positions() == harness.get_deployed_positions()
    assert harness.clock.sleep_durations == pytest.approx([1, 3, 9], rel=0.11)


@pytest.mark.parametrize(("retry_after", "expected_delays"), [("20", [20]), ("9000", [])])
async def test_retry_after_is_honoured_within_run_deadline(harness, retry_after, expected_delays):
    harness.site.inject_fault(
        "state=deployed",
        lambda _: build_json_response(429, **{"retry-after": retry_after}),
        times=1,
    )
    result = await harness.execute_run()
    assert harness.clock.sleep_durations == expected_delays
    assert bool(result.combined_error) == (not expected_delays)


@parametrize_sources
@pytest.mark.parametrize("server_name", ["source", "site"])
@pytest.mark.parametrize(
    ("response", "expected_text"),
    [
        (401, "Update"),
        (500, "500"),
        (lambda _: httpx.Response(200, html="<html>Sign in</html>"), "Check|check"),
        (lambda _: build_json_response(200, b'{"data": {"count": 1, "resu'), "Check|check"),
        (lambda _: build_json_response(200, b'{"x":' + b"[" * 100_000), "nested|Location header"),
        (lambda _: build_json_response(302, location="http://elsewhere.test/"), "redirect"),
        (lambda _: httpx.Response(200, stream=UnboundedStream(b" " * MIB)), "limit"),
        (
            lambda _: httpx.Response(
                200, headers={"content-encoding": "gzip, gzip"}, stream=UnboundedStream(b"x")
            ),
            "compressed",
        ),
    ],
)
async def test_failed_read_is_one_error_and_changes_nothing(
    harness, server_name, response, expected_text
):
    hauled_trawl, _ = harness.deploy_trawls(2)
    await harness.run_sync()
    harness.sandbox.fleet.haul_trawl(hauled_trawl, harness.get_time_ago(HOUR))
    harness.deploy_trawls()
    server = getattr(harness, server_name)
    previous_write_count = harness.sandbox.write_count
    server.inject_fault(lambda request: "oauth" not in request.url.path, response)
    error = await harness.run_failing_sync()
    assert any(text in error for text in expected_text.split("|"))
    assert harness.sandbox.write_count == previous_write_count
    assert not harness.clock.sleep_durations
    assert {request.url.host for request in server.requests} == {"sandbox.test"}
    server.clear_faults()
    await harness.run_sync()
    assert harness.get_live_positions() == harness.get_deployed_positions()


async def test_response_with_too_many_values_is_rejected(harness):
    harness.hub.inject_fault(
        "search_hub", lambda _: build_json_response(200, b'{"sets":[' + b"0," * 4_000_000 + b"0]}")
    )
    assert "over the limit" in await harness.run_failing_sync()


@pytest.mark.parametrize("server_name", ["hub", "site"])
async def test_response_with_too_many_records_is_rejected(harness, server_name):
    rows = [{}] * 200_001
    getattr(harness, server_name).inject_fault(
        "",
        lambda _: build_json_response(200, {"sets": rows, "data": {"count": 1, "results": rows}}),
    )
    assert "200,000 records" in await harness.run_failing_sync()


async def test_next_link_is_never_requested(harness):
    page = {"data": {"count": 2, "next": "http://elsewhere.test/gear/?page=2", "results": []}}
    harness.site.inject_fault("GET", lambda _: build_json_response(200, page))
    assert "listed 0 of its 2 sets" in await harness.run_failing_sync()


@use_edgetech_source
@pytest.mark.parametrize(
    "location",
    [
        "http://elsewhere.test/task",
        "//elsewhere.test/task",
        "@elsewhere.test/task",
        ".elsewhere.test",
    ],
)
async def test_dump_task_on_another_host_gets_no_token(harness, location):
    harness.tracker.inject_fault("POST", lambda _: build_json_response(303, location=location))
    assert "another host" in await harness.run_failing_sync()
    assert len(harness.tracker.requests) == 1


@use_edgetech_source
@pytest.mark.parametrize(
    ("corrupt", "expected_text"),
    [
        (lambda dump: dump[:-30], "truncated"),
        (lambda dump: b"<html>Expired</html>", "not a gzip"),
        (lambda dump: b"", "truncated"),
        (lambda dump: gzip.compress(gzip.decompress(dump)[:-30]), "truncated"),
        (lambda dump: gzip.compress(b'{"units": []}'), "shape"),
        (lambda dump: gzip.compress(b" " * MIB) * 300, "16 MiB"),
        (
            lambda dump: (
                gzip.compress(b"[")
                + gzip.compress(b'{"userId":"%s"},' % (b"x" * 4000) * 256) * 2100
            ),
            "2 GiB",
        ),
        (lambda dump: gzip.compress(b"[" + b"{}," * 1_000_000 + b"{}]"), "1,000,000 records"),
    ],
)
async def test_malformed_or_oversized_dump_is_one_error_and_changes_nothing(
    harness, corrupt, expected_text
):
    harness.deploy_trawls(3)
    harness.tracker.dump_override = corrupt(harness.tracker.build_dump())
    assert expected_text in await harness.run_failing_sync()
    assert not harness.site.posts


@use_edgetech_source
@pytest.mark.parametrize("indent", [None, 2])
async def test_multi_chunk_dump_loses_no_rows_for_any_content(harness, indent):
    harness.deploy_trawls(1500)
    for row in harness.tracker.rows:
        row["currentState"]["note"] = '}, {"serialNumber": "decoy"}]'
        row["changeRecords"] += [{"type": "MODIFY"}, {"userId": "a key that rows have too"}]
    harness.tracker.dump_override = gzip.compress(
        json.dumps(harness.tracker.rows, indent=indent).encode(), 1
    )
    result = await harness.run_sync(dry_run=True)
    assert result["destinations"][0]["deployed"] == 1500
    assert not result["problems"]


@parametrize_sources
async def test_slow_unbounded_response_stops_at_deadline(harness):
    await harness.start(max_action_execution_time=1)
    harness.source.inject_fault(
        "", lambda _: httpx.Response(200, stream=UnboundedStream(b" ", delay_seconds=0.01))
    )
    error = await harness.run_failing_sync()
    assert "time limit" in error
    assert "RMW Hub" in error or "Trap Tracker" in error


@parametrize_sources
async def test_site_outage_is_isolated_and_retries_are_bounded(harness):
    healthy_site = harness.sandbox.add_site("Pilot")
    harness.deploy_trawls(200)
    harness.site.inject_fault("POST", 503)
    assert "Buoy Prod" in await harness.run_failing_sync()
    assert harness.get_live_positions(healthy_site) == harness.get_deployed_positions()
    assert sum(request.method == "POST" for request in harness.site.requests) < 4 * 100


@parametrize_sources
async def test_rejected_write_is_an_error_and_blocks_no_other_write(harness):
    harness.deploy_trawls(5)
    harness.site.inject_fault("POST", 500, times=1)
    assert "left for the next run: 1" in await harness.run_failing_sync()
    assert len(harness.site.list_live_sets()) == 4


@parametrize_sources
async def test_lost_haul_response_causes_no_second_write(harness):
    (trawl,) = harness.deploy_trawls()
    await harness.run_sync()
    harness.sandbox.fleet.haul_trawl(trawl, harness.get_time_ago(HOUR))
    harness.site.drop_next_response()
    await harness.run_sync()
    assert not harness.site.list_live_sets()
    assert await harness.is_converged()


async def test_persistent_list_count_mismatch_is_an_error(harness):
    harness.deploy_trawls()
    harness.site.inject_fault(
        "state=deployed", lambda _: build_json_response(200, {"data": {"count": 7, "results": []}})
    )
    assert "0 of its 7" in await harness.run_failing_sync()
    assert not harness.site.posts


@use_edgetech_source
async def test_row_missed_by_page_shift_is_read_again(harness):
    harness.site.max_page_size = 2
    harness.deploy_trawls(5)
    await harness.run_sync()
    foreign_set = harness.site.store.insert_set(
        "SMELTS", [harness.build_device()], harness.get_time_ago(HOUR)
    )
    foreign_set.display_id = "!"

    def shift_pages(request):
        harness.site.store.haul_set(foreign_set, harness.get_time_ago(1))
        return harness.site.handle(request, "api/v1.0/gear/")

    harness.site.requests.clear()
    harness.site.inject_fault("page=2", shift_pages, times=1)
    result = await harness.run_sync()
    assert result["destinations"][0]["unchanged"] == 5
    assert all("page=" in str(request.url) for request in harness.site.requests)


async def test_concurrency_limits_apply_across_connections(harness):
    harness.sandbox.fleet.populate(120)
    for _ in range(60):
        harness.site.store.insert_set(
            "SMELTS", [harness.build_device()], harness.get_time_ago(HOUR)
        )
    harness.sandbox.set_latency_factor(0.3)
    await asyncio.gather(harness.run_sync("rmwhub"), harness.run_sync("edgetech"))
    assert harness.site.max_in_flight == 8
    assert harness.hub.max_in_flight == 4


@parametrize_sources
async def test_timed_out_run_reports_remaining_changes_and_next_run_resumes(harness):
    await harness.start(max_action_execution_time=1.5)
    harness.deploy_trawls(400)
    harness.site.latency_factor = 1
    error = await harness.run_failing_sync()
    assert "time limit" in error
    assert "left for the next run" in error
    assert 0 < len(harness.site.list_live_sets()) < 400
    await harness.start()
    harness.site.latency_factor = 0
    await harness.run_sync()
    assert harness.get_live_positions() == harness.get_deployed_positions()
    assert harness.site.write_count == 400


async def test_scheduled_run_skips_unavailable_lease_and_daily_sync_waits(harness):
    await harness.run_sync()  # a process's first run lists without the hub's lease
    harness.sandbox.pubsub.events.clear()
    harness.deploy_trawls()
    harness.site.hang_requests()  # both targets read the site, so both leases stay held
    async with harness.run_in_background():
        await wait_until(lambda: harness.site.stalled_count and harness.get_events("Started"))
        result = await harness.execute_run()
        assert result.skip_reason
        assert len(harness.sandbox.pubsub.events) == 1
        daily_task = asyncio.create_task(harness.run_daily_sync())
        await wait_until(lambda: len(harness.get_events("Started")) == 2)
    await daily_task
    assert harness.get_live_positions() == harness.get_deployed_positions()
    assert harness.site.write_count == 1


async def test_lease_loss_stops_writes_and_saves_no_state(harness):
    harness.get_config()["upload"] = False
    harness.deploy_trawls(600)
    harness.site.latency_factor = 1
    run_task = asyncio.create_task(harness.run_failing_sync())
    await wait_until(lambda: harness.site.posts)
    await harness.store.execute_query("UPDATE locks SET holder = 'another replica'")
    assert "lease" in await run_task
    assert len(harness.site.list_live_sets()) < 600
    assert await harness.store.get("connection:rmwhub", "download") is None
    harness.site.latency_factor = 0
    await harness.store.execute_query("DELETE FROM locks")
    await harness.run_sync()
    assert await harness.store.get("connection:rmwhub", "download")
    assert harness.get_live_positions() == harness.get_deployed_positions()


@parametrize_sources
async def test_unavailable_store_aborts_run_with_reason_before_any_request(harness):
    harness.deploy_trawls()
    (harness.directory / "state").write_text("a file where the directory should be")
    assert "STATE_DIR" in await harness.run_failing_sync()
    assert not harness.source.requests
    assert not harness.site.requests


async def test_activity_feed_outage_fails_no_run_and_loses_no_warning(harness):
    harness.hub.deploy_set(harness.generate_positions(1), harness.get_time_ago(HOUR), set_id="junk")
    harness.sandbox.pubsub.inject_fault(response=503)
    await harness.create_synced_set()
    harness.sandbox.pubsub.clear_faults()
    await harness.run_sync()
    log_events = harness.get_events("CustomLog")
    assert [get_issue_names(event["data"]["set_aside"]) for event in log_events] == [["junk"]]


async def test_unchanged_issue_is_in_every_result_and_published_once_daily(harness):
    harness.hub.deploy_set(harness.generate_positions(1), harness.get_time_ago(HOUR), set_id="junk")
    for elapsed_seconds in (0, HOUR, DAY):
        harness.advance_clock(elapsed_seconds)
        result = await harness.run_sync()
        assert get_issue_names(result["set_aside"]) == ["junk"]
    assert json.dumps(list(harness.sandbox.pubsub.events)).count('"name": "junk"') == 2
    assert [event["level"] for event in harness.get_events("CustomLog")] == [logging.WARNING] * 2


async def test_repeated_identical_write_is_flagged_and_drifting_set_is_not(harness):
    drifting = await harness.create_synced_set(1)
    record = await harness.create_synced_set(1)
    for expected in ([], [], [record["set_id"]]):
        next(iter(harness.get_site_set(record).links.values())).position = (40.0, -60.0)
        drifting["traps"][0]["latitude"] += 0.001
        result = await harness.get_run_response()
        assert get_issue_names(result["warnings"]) == expected
    result = await harness.run_sync()
    assert not result["warnings"]


@parametrize_sources
async def test_dry_run_plan_matches_real_run_and_writes_nothing(harness):
    harness.deploy_trawls(3)
    harness.site.store.insert_set("SMELTS", [harness.build_device()], harness.get_time_ago(HOUR))
    dry_run_result = await harness.run_sync(overrides={"dry_run": True})
    assert harness.sandbox.write_count == 0
    result = await harness.run_sync()
    planned_changes = sorted(map(str, dry_run_result["destinations"][0]["steps"]))
    applied_changes = sorted(map(str, result["destinations"][0]["steps"]))
    assert planned_changes
    assert applied_changes == planned_changes


@parametrize_sources
async def test_shadow_mode_never_writes_or_publishes(harness):
    await harness.start(dry_run=True)
    harness.deploy_trawls()
    result = await harness.run_sync(overrides={"dry_run": False})
    assert result["dry_run"]
    assert harness.sandbox.write_count == 0
    assert not harness.sandbox.pubsub.events


@parametrize_sources
async def test_secrets_positions_and_user_ids_are_never_disclosed(harness, caplog):
    caplog.set_level(logging.DEBUG, "app")
    trawl, _ = harness.deploy_trawls(2)
    secrets = [
        harness.hub.api_key,
        harness.site.token,
        "sandbox-access",
        "sandbox-refresh",
        SIGNATURE,
        USER_ID,
        "6NOAJ9ng0j",
        str(trawl.positions[0][0]),
    ]
    responses = []
    for server, matcher in (
        (harness.site, "POST"),
        (harness.site, "GET"),
        (harness.source, ""),
        (harness.tracker, "dump.json"),
        (harness.hub, "never"),
    ):
        server.inject_fault(
            matcher,
            lambda request: build_json_response(
                400, f"{request.url} {request.headers.raw} {request.content}"
            ),
        )
        responses += [
            await harness.get_run_response(role=role, scheduled=False)
            for role in (ActionRole.SYNC, ActionRole.AUTH, ActionRole.AUDIT)
        ]
        server.clear_faults()
    log_records = [vars(record) for record in caplog.records if record.name.startswith("app")]
    output = f"{responses} {harness.sandbox.pubsub.events} {log_records}"
    assert "400" in output
    assert not [text for text in secrets if text in output]


async def test_shadow_run_does_not_suppress_first_real_warning(harness):
    harness.hub.deploy_set(harness.generate_positions(1), harness.get_time_ago(HOUR), set_id="junk")
    for is_shadow in (True, False):
        await harness.start(dry_run=is_shadow)
        await harness.run_sync()
    assert len(harness.get_events("CustomLog")) == 1


@pytest.mark.parametrize("response", [500, 504])
async def test_failed_set_lookup_blocks_no_other_set(harness, response):
    failing_trawl, *_ = harness.deploy_trawls(4)
    harness.site.inject_fault(failing_trawl.record["set_id"], response)
    await harness.run_failing_sync()
    assert len(harness.site.list_live_sets()) == 3


@use_edgetech_source
async def test_failed_sources_list_is_an_error_and_blocks_no_gear(harness):
    harness.deploy_trawls()
    harness.site.inject_fault("sources")
    assert "sources" in await harness.run_failing_sync()
    assert harness.get_live_positions() == harness.get_deployed_positions()


@pytest.mark.parametrize("request_marker", [b"search_own", b"2026-05-29"])
async def test_hub_hang_on_history_or_uploads_does_not_block_download(harness, request_marker):
    record = await harness.create_synced_set(age_seconds=3 * DAY)
    harness.site.store.haul_set(harness.get_site_set(record), harness.get_time_ago(DAY))
    await harness.delete_state()
    harness.hub.hang_requests(
        lambda request: request_marker in request.url.raw_path + request.content
    )
    async with harness.run_in_background(timeout_seconds=8):
        await wait_until(lambda: harness.get_site_set(record).is_live)
        assert not harness.get_events("Failed")


@use_edgetech_source
async def test_dump_with_gzip_content_encoding_is_read_identically(harness):
    harness.deploy_trawls()
    dump = httpx.ByteStream(harness.tracker.build_dump())
    harness.tracker.inject_fault(
        "dump.json",
        lambda _: httpx.Response(200, headers={"content-encoding": "gzip"}, stream=dump),
    )
    await harness.run_sync()
    assert harness.get_live_positions() == harness.get_deployed_positions()


@use_edgetech_source
async def test_count_without_matching_rows_fails_after_bounded_requests(harness):
    harness.site.inject_fault(
        lambda request: request.url.params.get("page") == "1",
        lambda _: build_json_response(
            200, {"data": {"count": 500_000, "results": [], "next": None}}
        ),
    )
    assert "Buoy Prod" in await harness.run_failing_sync()
    assert len(harness.site.requests) < 100
