"""A site's client and writer against scripted responses, including the retry policy."""

import gzip
import json
import uuid
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime

import anyio
import httpx
import pytest
from httpx import Response

from app.cache.indexed_cache import IndexedCache
from app.domain.model import GearSet, get_link_keys
from app.errors import (
    ConfigurationError,
    CredentialsRejectedError,
    InvalidResponseError,
    RecordRejectedError,
    ResponseTooLargeError,
    RunAbortedError,
    UnavailableError,
    UnreachableError,
)
from app.integrations.earthranger.client import BuoyClient
from app.integrations.earthranger.writer import SiteWriter
from app.reconcile.connection import Destination
from app.sandbox.fake_server import format_timestamp
from app.storage.lease import Lease
from app.transport.http import MIB
from tests.support.client_harness import (
    MALFORMED_RESPONSES,
    TRANSIENT_FAULTS,
    build_unbounded_response,
    get_request_bodies,
    open_client_harness,
)
from tests.support.factories import (
    DEPLOYED_AT,
    HOUR,
    NOW,
    POSITION_A,
    POSITION_B,
    build_device,
    build_hauled_set,
    build_live_set,
    build_test_plan,
)

SITE = "https://buoy.test"
TOKEN = "site-secret"
GEAR = f"{SITE}/api/v1.0/gear/"
SOURCES = f"{SITE}/api/v1.0/sources/"
SET_ID, OTHER_SET_ID, A, B = (str(uuid.UUID(int=number, version=4)) for number in range(0xA1, 0xA5))
CREATED = Response(201, json={"data": {"set_id": SET_ID}})
CONFLICT = Response(409, json={"data": {}})
ALREADY_HAULED = Response(400, json={"devices": {"0": ["Device SN1 is already hauled"]}})
IN_NEWER_SET = Response(
    400,
    json={
        "device_id": A,
        "newer_gearset_id": OTHER_SET_ID,
        "status": {"detail": "already deployed on a newer gearset"},
    },
)

TRAWL = build_live_set(SET_ID, build_device(A), build_device(B))
(DEPLOY,) = build_test_plan([TRAWL])
(MOVE,) = build_test_plan(
    [build_live_set(SET_ID, build_device(A, POSITION_B), build_device(B), updated=NOW - 9)], [TRAWL]
)
(HAUL,) = build_test_plan([build_hauled_set(SET_ID, at=NOW - HOUR)], [TRAWL])
(CLOSE,) = build_test_plan([build_live_set(SET_ID, build_device(A), updated=NOW - HOUR)], [TRAWL])


@pytest.fixture
async def client_harness(tmp_path):
    async with open_client_harness(tmp_path) as harness:
        yield harness


def build_client(client_harness, timeout_seconds=540, token=TOKEN):
    return BuoyClient(
        client_harness.build_run_context(timeout_seconds), Destination("Buoy Prod", SITE, token)
    )


async def fetch_first_page(client_harness, timeout_seconds=540):
    return await build_client(client_harness, timeout_seconds).fetch_page(
        {"state": "deployed"}, 500
    )


async def write_change(client_harness, change, current_sets=()):
    """Returns the additional writes that a rejection required."""
    cache = IndexedCache(GearSet, get_link_keys)
    for gear in current_sets:
        cache.put_record(gear.id, gear)
    writer = SiteWriter(
        build_client(client_harness),
        cache,
        "RMWHub",
        lambda: None,
        lambda: NOW,
    )
    await writer.write_change(change)
    return writer.extra_changes


def build_list_response(rows=(), next_url=None):
    return Response(
        200, json={"data": {"count": len(rows), "next": next_url, "results": list(rows)}}
    )


def build_row(
    set_id=SET_ID, status="deployed", devices=(A, B), manufacturer="RMWHub", deployed=DEPLOYED_AT
):
    location = {"latitude": POSITION_A[0], "longitude": POSITION_A[1]}
    device_rows = [
        {"device_id": device_id, "location": location, "last_deployed": format_timestamp(deployed)}
        for device_id in devices
    ]
    return {"id": set_id, "status": status, "manufacturer": manufacturer, "devices": device_rows}


def get_posted_sets(route):
    """Each post as its set, and its devices with their statuses."""
    return [
        (
            body["set_id"],
            {device["device_id"]: device["device_status"] for device in body["devices"]},
        )
        for body in get_request_bodies(route)
    ]


def get_recorded_times(body):
    return {device["recorded_at"] for device in body["devices"]}


# Requests, statuses and retries


async def test_list_request_sends_token_and_includes_devices_without_position(client_harness):
    route = client_harness.router.get(GEAR).mock(build_list_response([build_row()]))
    assert (await fetch_first_page(client_harness)).count == 1
    request = route.calls.last.request
    assert request.headers["authorization"] == f"Bearer {TOKEN}"
    expected = {
        "state": "deployed",
        "page": "1",
        "page_size": "500",
        "include_empty_location": "true",
    }
    assert dict(request.url.params) == expected


@pytest.mark.parametrize("fault", TRANSIENT_FAULTS, ids=str)
async def test_transient_fault_is_retried_after_about_one_three_and_nine_seconds(
    client_harness, fault
):
    client_harness.router.get(GEAR).mock(
        side_effect=[fault, fault, fault, build_list_response([build_row()])]
    )
    assert (await fetch_first_page(client_harness)).count == 1
    assert client_harness.clock.sleep_durations == pytest.approx([1, 3, 9], rel=0.25)


@pytest.mark.parametrize("fault", TRANSIENT_FAULTS, ids=str)
async def test_retries_are_limited_to_three(client_harness, fault):
    route = client_harness.router.get(GEAR).mock(side_effect=[fault] * 4 + [build_list_response()])
    with pytest.raises(UnreachableError, match="Buoy Prod"):
        await fetch_first_page(client_harness)
    assert route.call_count == 4


@pytest.mark.parametrize(
    ("status", "error", "expected_text"),
    [
        (204, UnavailableError, "204"),
        *((status, InvalidResponseError, "redirect") for status in (301, 302, 303, 307, 308)),
        (400, UnavailableError, "400"),
        (401, CredentialsRejectedError, "er_token"),
        (403, CredentialsRejectedError, "view_subjectsource"),
        (404, UnavailableError, "the site's URL"),
        (408, UnavailableError, "408"),
        (500, UnavailableError, "500"),
    ],
)
async def test_any_other_status_is_not_retried_followed_or_quoted(
    client_harness, status, error, expected_text
):
    client_harness.router.get(GEAR).respond(
        status, text=f"No such token: {TOKEN}", headers={"Location": f"{SITE}/login"}
    )
    with pytest.raises(error, match=expected_text) as raised:
        await fetch_first_page(client_harness)
    assert client_harness.router.calls.call_count == 1
    assert TOKEN not in str(raised.value)


@pytest.mark.parametrize(
    ("header", "wait"),
    [
        ("0", 0),
        ("45", 45),
        (" 45 ", 45),
        ("Thu, 01 Jan 2015 00:00:00 GMT", 0),
        ("soon", 1),
        ("-5", 1),
        ("", 1),
    ],
)
async def test_valid_retry_after_overrides_default_backoff(client_harness, header, wait):
    client_harness.router.get(GEAR).mock(
        side_effect=[Response(429, headers={"Retry-After": header}), build_list_response()]
    )
    await fetch_first_page(client_harness)
    assert client_harness.clock.sleep_durations == pytest.approx([wait], abs=0.25)


async def test_retry_after_may_be_a_date(client_harness):
    date = format_datetime(datetime.now(UTC) + timedelta(hours=10), usegmt=True)
    client_harness.router.get(GEAR).mock(
        side_effect=[Response(503, headers={"Retry-After": date}), build_list_response()]
    )
    await fetch_first_page(client_harness, timeout_seconds=11 * HOUR)
    assert [round(wait / HOUR) for wait in client_harness.clock.sleep_durations] == [10]


@pytest.mark.parametrize("header", ["541", "9" * 30, "9" * 400], ids=len)
async def test_retry_after_beyond_deadline_stops_retries(client_harness, header):
    route = client_harness.router.get(GEAR).respond(429, headers={"Retry-After": header})
    with pytest.raises(UnreachableError, match="429"):
        await fetch_first_page(client_harness, timeout_seconds=540)
    assert route.call_count == 1
    assert client_harness.clock.sleep_durations == []


async def test_expired_deadline_sends_no_request(client_harness):
    with pytest.raises(RunAbortedError, match="time limit"):
        await fetch_first_page(client_harness, timeout_seconds=0)
    assert not client_harness.router.calls


async def test_lost_lease_sends_no_request(client_harness):
    with pytest.raises(RunAbortedError, match="lease"):
        await build_client(client_harness).post_set(
            {}, Lease(client_harness.store, "never taken").raise_if_lost
        )
    assert not client_harness.router.calls


async def test_max_concurrency_is_eight_across_runs(client_harness):
    in_flight = []
    in_flight_counts = []

    async def respond_slowly(request):
        in_flight.append(request)
        await anyio.wait_all_tasks_blocked()
        in_flight_counts.append(len(in_flight))
        in_flight.remove(request)
        return build_list_response()

    client_harness.router.get(GEAR).mock(side_effect=respond_slowly)
    async with anyio.create_task_group() as tasks:
        for _ in range(10):
            tasks.start_soon(fetch_first_page, client_harness)
    assert len(in_flight_counts) == 10
    assert max(in_flight_counts) == 8


async def test_cookies_are_not_persisted_in_shared_pool(client_harness):
    route = client_harness.router.get(GEAR).respond(
        200, content=build_list_response().content, headers={"Set-Cookie": "session=1"}
    )
    await fetch_first_page(client_harness)
    await fetch_first_page(client_harness)
    assert "cookie" not in route.calls.last.request.headers


@pytest.mark.parametrize(
    ("token", "error"),
    [(None, CredentialsRejectedError), ("curly\u201dsecret", ConfigurationError)],
)
async def test_invalid_token_is_reported_without_its_value(client_harness, token, error):
    with pytest.raises(error, match="token") as raised:
        await build_client(client_harness, token=token).fetch_page({}, 1)
    assert "secret" not in str(raised.value)


# Responses


@pytest.mark.parametrize(("body", "expected_text"), MALFORMED_RESPONSES)
async def test_malformed_list_raises_instead_of_returning_empty_result(
    client_harness, body, expected_text
):
    route = client_harness.router.get(GEAR).respond(200, content=body)
    with pytest.raises(InvalidResponseError, match=expected_text):
        await fetch_first_page(client_harness)
    assert route.call_count == 1


async def test_truncated_response_is_retried(client_harness):
    async def generate_truncated_body():
        yield b'{"data": '
        raise httpx.ReadError("reset")

    responses = iter(
        [Response(200, content=generate_truncated_body()), build_list_response([build_row()])]
    )
    client_harness.router.get(GEAR).mock(side_effect=lambda request: next(responses))
    assert (await fetch_first_page(client_harness)).count == 1


def build_compressed_response(body, encoding="gzip"):
    async def chunks():
        yield body

    return lambda request: Response(200, content=chunks(), headers={"Content-Encoding": encoding})


@pytest.mark.parametrize(
    ("response", "error", "expected_text"),
    [
        (lambda request: build_unbounded_response(), ResponseTooLargeError, "32 MiB"),
        (
            build_compressed_response(gzip.compress(bytes(33 * MIB), 1)),
            ResponseTooLargeError,
            "32 MiB",
        ),
        (build_compressed_response(b"not gzip"), InvalidResponseError, "compression is invalid"),
        (
            build_compressed_response(gzip.compress(gzip.compress(b"{}")), "gzip, gzip"),
            InvalidResponseError,
            "more than once",
        ),
    ],
    ids=["endless", "small until unpacked", "badly packed", "packed twice"],
)
async def test_oversized_response_is_rejected(client_harness, response, error, expected_text):
    client_harness.router.get(GEAR).mock(side_effect=response)
    with pytest.raises(error, match=expected_text):
        await fetch_first_page(client_harness)


async def test_lone_surrogate_does_not_fail_page(client_harness):
    body = json.dumps(
        {"data": {"count": 1, "results": [build_row() | {"display_id": "Trawl \ud83e"}]}}
    )
    client_harness.router.get(GEAR).respond(200, content=body.encode())
    assert len((await fetch_first_page(client_harness)).results) == 1


async def test_page_past_the_last_is_no_error(client_harness):
    client_harness.router.get(GEAR).respond(404)
    assert await build_client(client_harness).fetch_page({}, 500, page_number=2) is None


@pytest.mark.parametrize(
    "link",
    [
        f"{GEAR}?page=2",
        "http://buoy.test/api/v1.0/gear/?page=2",
        "/api/v1.0/gear/?page=2",
        "https://other.test/gear/",
    ],
)
async def test_next_link_rewritten_by_proxy_is_accepted(client_harness, link):
    client_harness.router.get(GEAR).mock(build_list_response([build_row()], link))
    assert (await fetch_first_page(client_harness)).next == link


@pytest.mark.parametrize(
    "body",
    [build_row(), {"data": build_row()}, build_row(SET_ID.upper(), " Deployed ", (A.upper(), B))],
)
async def test_one_set_is_read_with_or_without_an_envelope_and_in_any_case(client_harness, body):
    client_harness.router.get(f"{GEAR}{SET_ID}/").respond(200, json=body)
    gear = await build_client(client_harness).fetch_set(SET_ID)
    assert gear.id == SET_ID
    assert gear.is_live is True
    assert [device.id for device in gear.devices] == [A, B]
    assert gear.deployed == DEPLOYED_AT


async def test_missing_set_returns_none(client_harness):
    client_harness.router.get(f"{GEAR}{SET_ID}/").respond(404)
    assert await build_client(client_harness).fetch_set(SET_ID) is None


@pytest.mark.parametrize(
    "response",
    [
        Response(403),
        Response(200, json=build_row(status="adrift")),
        Response(200, json=build_row() | {"devices": 2}),
    ],
)
async def test_forbidden_or_unreadable_set_is_invalid_not_absent(client_harness, response):
    client_harness.router.get(f"{GEAR}{SET_ID}/").mock(response)
    assert (await build_client(client_harness).fetch_set(SET_ID)).validation_error


@pytest.mark.parametrize(
    ("response", "error"),
    [
        (Response(401), CredentialsRejectedError),
        (Response(500), UnavailableError),
        (Response(302, headers={"Location": SITE}), UnavailableError),
        (Response(200, html="<html></html>"), UnavailableError),
        (Response(200, json={}), UnavailableError),
    ],
)
async def test_failed_set_fetch_is_an_error(client_harness, response, error):
    client_harness.router.get(f"{GEAR}{SET_ID}/").mock(response)
    with pytest.raises(error):
        await build_client(client_harness).fetch_set(SET_ID)


# The site's ids for devices


async def test_only_valid_device_ids_of_same_manufacturer_are_used(client_harness):
    sources = [
        {"id": A.upper(), "manufacturer_id": "SN1", "provider": "edgetech"},
        {"id": B, "manufacturer_id": "SN2", "provider": "another_maker"},
        {"id": "not-a-uuid", "manufacturer_id": "SN3", "provider": "edgetech"},
        {"id": OTHER_SET_ID, "manufacturer_id": None, "provider": "edgetech"},
    ]
    client_harness.router.get(SOURCES).mock(build_list_response(sources))
    assert await build_client(client_harness).fetch_device_ids(
        {"SN1", "SN2", "SN3"}, "EdgeTech"
    ) == {"SN1": A}


@pytest.mark.parametrize("order", [1, -1])
async def test_gear_api_source_is_preferred_to_observation_source(client_harness, order):
    sources = [
        {"id": A, "manufacturer_id": "SN1", "provider": "edgetech"},
        {"id": B, "manufacturer_id": "SN1", "provider": "gundi_edgetech_1234"},
    ]
    client_harness.router.get(SOURCES).mock(build_list_response(sources[::order]))

    device_ids = await build_client(client_harness).fetch_device_ids({"SN1"}, "EdgeTech")

    assert device_ids == {"SN1": A}


@pytest.mark.parametrize("count", [0, 1, 500])
async def test_device_lookup_requests_only_needed_ids_within_url_limit(client_harness, count):
    names = [f"{number:010}_{'h' * 40}_A" for number in range(count)]
    route = client_harness.router.get(SOURCES).mock(build_list_response())
    await build_client(client_harness).fetch_device_ids(names, "EdgeTech")
    urls = [call.request.url for call in route.calls]
    assert (
        sorted(name for url in urls for name in url.params["manufacturer_id"].split(",")) == names
    )
    assert all(len(str(url)) < 4096 for url in urls)


async def test_forbidden_device_list_does_not_fail_run(client_harness):
    client_harness.router.get(SOURCES).respond(403)
    assert await build_client(client_harness).fetch_device_ids({"SN1"}, "EdgeTech") == {}


# Writes and their rejections


@pytest.mark.parametrize(
    ("change", "statuses", "recorded_at", "updated"),
    [
        (DEPLOY, {A: "deployed", B: "deployed"}, DEPLOYED_AT, DEPLOYED_AT),
        (MOVE, {A: "deployed", B: "deployed"}, DEPLOYED_AT, NOW - 9),
        (HAUL, {A: "hauled", B: "hauled"}, NOW - HOUR, NOW - HOUR),
        (CLOSE, {B: "lost"}, NOW - HOUR, NOW - HOUR),
        (
            *build_test_plan([build_live_set(SET_ID, build_device(A, deployed=NOW))]),
            {A: "deployed"},
            NOW,
            NOW,
        ),
        (
            *build_test_plan([build_live_set(SET_ID, build_device(A, deployed=NOW + 1))]),
            {A: "deployed"},
            NOW - 5,
            NOW - 5,
        ),
    ],
    ids=["deploy", "move", "haul", "close", "now", "the future"],
)
async def test_write_payload_for_each_change_type(
    client_harness, change, statuses, recorded_at, updated
):
    route = client_harness.router.post(GEAR).mock(CREATED)
    await write_change(client_harness, change)
    (body,) = get_request_bodies(route)
    assert get_posted_sets(route) == [(SET_ID, statuses)]
    assert get_recorded_times(body) == {format_timestamp(recorded_at)}
    assert {body["last_updated"], *(device["last_updated"] for device in body["devices"])} == {
        format_timestamp(updated)
    }
    assert b"null" not in route.calls.last.request.content


@pytest.mark.parametrize(
    ("response", "error", "expected_text"),
    [
        (
            Response(400, json=[f"{POSITION_A} cannot be in the future"]),
            UnavailableError,
            "check the clocks",
        ),
        (
            Response(400, json=["You do not have permission to create gears"]),
            UnavailableError,
            "subject group RMWHub",
        ),
        (Response(400, json=[f"{POSITION_A} is odd"]), UnavailableError, "400"),
        (Response(500, text=str(POSITION_A)), UnavailableError, "500"),
        (Response(200, html="<html>Sign in</html>"), UnavailableError, "200"),
        (Response(302, headers={"Location": SITE}), UnavailableError, "302"),
        (Response(401), CredentialsRejectedError, "401"),
        (Response(403), CredentialsRejectedError, "add_subject"),
    ],
)
async def test_rejected_write_is_reported_without_positions_and_not_retried(
    client_harness, response, error, expected_text
):
    client_harness.router.post(GEAR).mock(response)
    with pytest.raises(error, match=expected_text) as raised:
        await write_change(client_harness, DEPLOY)
    assert client_harness.router.calls.call_count == 1
    assert str(POSITION_A[0]) not in str(raised.value)


@pytest.mark.parametrize(
    ("change", "lookup_response"),
    [
        (HAUL, Response(200, json=build_row(status="hauled"))),
        (HAUL, Response(404)),
        (CLOSE, Response(200, json=build_row(devices=[A]))),
    ],
)
async def test_already_hauled_is_a_success_if_no_device_named_is_still_live(
    client_harness, change, lookup_response
):
    posts = client_harness.router.post(GEAR).mock(ALREADY_HAULED)
    client_harness.router.get(f"{GEAR}{SET_ID}/").mock(lookup_response)
    await write_change(client_harness, change)
    assert posts.call_count == 1


@pytest.mark.parametrize(("change", "status"), [(HAUL, "hauled"), (CLOSE, "lost")])
async def test_live_device_is_assigned_start_time_and_hauled_again(client_harness, change, status):
    posts = client_harness.router.post(GEAR).mock(side_effect=[ALREADY_HAULED, CREATED, CREATED])
    client_harness.router.get(f"{GEAR}{SET_ID}/").respond(200, json=build_row(devices=[B]))
    await write_change(client_harness, change)
    assert get_posted_sets(posts)[1:] == [(SET_ID, {B: "deployed"}), (SET_ID, {B: status})]
    _, start, end = get_request_bodies(posts)
    assert max(get_recorded_times(start)) < min(get_recorded_times(end))


@pytest.mark.parametrize(
    "lookup_response",
    [Response(500), Response(403), Response(200, json=build_row(status="adrift"))],
    ids=str,
)
async def test_already_hauled_response_is_failure_if_set_is_unreadable(
    client_harness, lookup_response
):
    client_harness.router.post(GEAR).mock(ALREADY_HAULED)
    client_harness.router.get(f"{GEAR}{SET_ID}/").mock(lookup_response)
    with pytest.raises(UnavailableError):
        await write_change(client_harness, HAUL)


async def test_deactivated_conflicting_set_is_hauled_by_device_and_deploy_is_retried(
    client_harness,
):
    posts = client_harness.router.post(GEAR).mock(side_effect=[IN_NEWER_SET, CREATED, CREATED])
    client_harness.router.get(f"{GEAR}{OTHER_SET_ID}/").respond(
        200,
        json=build_row(OTHER_SET_ID, "hauled", manufacturer="rmwhub", deployed=DEPLOYED_AT + HOUR),
    )
    (extra,) = await write_change(client_harness, DEPLOY)
    first, haul, again = get_request_bodies(posts)
    assert get_posted_sets(posts)[1] == (OTHER_SET_ID, {A: "hauled"})
    assert extra.gear.id == OTHER_SET_ID
    assert min(get_recorded_times(haul)) > format_timestamp(DEPLOYED_AT + HOUR)
    assert again == first


@pytest.mark.parametrize(
    "holder",
    [
        Response(200, json=build_row(OTHER_SET_ID)),
        Response(200, json=build_row(OTHER_SET_ID, "hauled", manufacturer="EdgeTech")),
        Response(403),
        Response(404),
    ],
    ids=["live", "another manufacturer's", "hidden", "gone"],
)
async def test_other_conflicting_sets_are_not_modified(client_harness, holder):
    posts = client_harness.router.post(GEAR).mock(IN_NEWER_SET)
    client_harness.router.get(f"{GEAR}{OTHER_SET_ID}/").mock(holder)
    with pytest.raises(UnavailableError, match="newer set"):
        await write_change(client_harness, DEPLOY)
    assert posts.call_count == 1


async def test_repeated_device_conflict_retries_are_bounded(client_harness):
    client_harness.router.post(GEAR, json__set_id=OTHER_SET_ID).mock(CREATED)
    deploys = client_harness.router.post(GEAR, json__set_id=SET_ID).mock(IN_NEWER_SET)
    client_harness.router.get(f"{GEAR}{OTHER_SET_ID}/").respond(
        200, json=build_row(OTHER_SET_ID, "hauled")
    )
    with pytest.raises(UnavailableError, match="newer set"):
        await write_change(client_harness, DEPLOY)
    assert deploys.call_count <= 1 + len(DEPLOY.gear.devices)


@pytest.mark.parametrize(
    ("change", "current_sets", "times"),
    [
        (DEPLOY, [], [DEPLOYED_AT, DEPLOYED_AT]),
        (MOVE, [TRAWL], [DEPLOYED_AT, DEPLOYED_AT, DEPLOYED_AT + 1]),
        (
            DEPLOY,
            [build_live_set(OTHER_SET_ID, build_device(B, deployed=DEPLOYED_AT + 50))],
            [DEPLOYED_AT, DEPLOYED_AT, DEPLOYED_AT + 51],
        ),
        (
            MOVE,
            [
                TRAWL,
                build_live_set(OTHER_SET_ID, build_device("unrelated", deployed=DEPLOYED_AT + 50)),
            ],
            [DEPLOYED_AT, DEPLOYED_AT, DEPLOYED_AT + 1],
        ),
        (HAUL, [TRAWL], [NOW - HOUR] * 3),
    ],
)
async def test_http_409_is_retried_then_sent_one_second_after_latest_deploy(
    client_harness, change, current_sets, times
):
    posts = client_harness.router.post(GEAR).mock(
        side_effect=[CONFLICT] * (len(times) - 1) + [CREATED]
    )
    await write_change(client_harness, change, current_sets)
    assert [get_recorded_times(body) for body in get_request_bodies(posts)] == [
        {format_timestamp(at)} for at in times
    ]


@pytest.mark.parametrize(
    "change", [DEPLOY, MOVE, HAUL, CLOSE], ids=lambda change: change.change_type
)
async def test_third_http_409_skips_set(client_harness, change):
    posts = client_harness.router.post(GEAR).mock(CONFLICT)
    with pytest.raises(RecordRejectedError, match="older record type"):
        await write_change(client_harness, change)
    assert posts.call_count == 3
