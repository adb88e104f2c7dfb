"""The Trap Tracker client against mocked responses: the dump protocol, tokens and limits."""

import gzip
import io
import json
from urllib.parse import parse_qsl

import anyio
import pytest
from httpx import Response
from isal import igzip

from app.errors import (
    CredentialsRejectedError,
    InvalidResponseError,
    ResponseTooLargeError,
    UnavailableError,
    UnreachableError,
)
from app.integrations.edgetech.auth import EdgeTechCredentials, OAuthTokens, TokenManager
from app.integrations.edgetech.client import TrackerClient
from app.integrations.edgetech.dump import iter_row_batches
from app.transport.http import MIB
from tests.support.client_harness import (
    TRANSIENT_FAULTS,
    build_unbounded_response,
    open_client_harness,
)
from tests.support.harness import DAY, HOUR, START_TIME

API = "https://tracker.test"
SIGN_IN = "https://sign-in.test/oauth/token"
TASKS = "/v1/database-dump/tasks"
TASK = "/v1/database-dump/tasks/7"
DOWNLOAD = "https://files.test/dump.json.gz?signature=secret%2Fsigned"
EMPTY_DUMP = gzip.compress(b"[]")
FRESH = OAuthTokens("secret-access", "secret-refresh", START_TIME + DAY)
EXPIRED = OAuthTokens("secret-access", "secret-refresh", START_TIME - 1)


def build_redirect(location):
    return Response(303, headers={"Location": location})


def build_token_response(access_token="secret-new", **fields):
    return Response(200, json={"access_token": access_token, "expires_in": DAY, **fields})


@pytest.fixture
async def client_harness(tmp_path):
    """Return a harness whose routes all succeed."""
    async with open_client_harness(tmp_path) as harness:
        harness.router.post(API + TASKS, name="start").mock(build_redirect(TASK))
        harness.router.get(API + TASK, name="poll").mock(build_redirect(DOWNLOAD))
        harness.router.get(DOWNLOAD, name="download").respond(200, content=EMPTY_DUMP)
        harness.router.post(SIGN_IN, name="sign-in").mock(build_token_response())
        yield harness


async def download_dump(client_harness, tokens=FRESH, max_polls=60):
    """Download in a new run, which shares only the store with earlier runs."""
    run = client_harness.build_run_context()
    file = io.BytesIO()
    token_manager = TokenManager(run, EdgeTechCredentials(SIGN_IN, "client-1", tokens))
    await TrackerClient(run, API, token_manager).download_dump(max_polls, file)
    return file.getvalue()


def get_bearer_tokens(route):
    return [
        call.request.headers.get("authorization", "").removeprefix("Bearer ")
        for call in route.calls
    ]


def get_refresh_requests(client_harness):
    return [
        dict(parse_qsl(call.request.content.decode()))
        for call in client_harness.router["sign-in"].calls
    ]


def get_used_refresh_tokens(client_harness):
    return [form["refresh_token"] for form in get_refresh_requests(client_harness)]


# The protocol


@pytest.mark.parametrize("location", [TASK, API + TASK])
async def test_token_is_sent_to_api_and_signed_url_is_fetched_unmodified(client_harness, location):
    client_harness.router["start"].mock(build_redirect(location))
    assert await download_dump(client_harness) == EMPTY_DUMP
    assert get_bearer_tokens(client_harness.router) == ["secret-access", "secret-access", ""]
    assert str(client_harness.router.calls.last.request.url) == DOWNLOAD


async def test_download_on_api_host_is_sent_without_token(client_harness):
    client_harness.router["poll"].mock(build_redirect("/files/dump.json.gz"))
    route = client_harness.router.get(f"{API}/files/dump.json.gz").respond(200, content=EMPTY_DUMP)
    assert await download_dump(client_harness) == EMPTY_DUMP
    assert get_bearer_tokens(route) == [""]


@pytest.mark.parametrize(
    "location",
    [
        "https://other.test/task",
        "//other.test/task",
        f"{API}.other.test/task",
        f"{API}@other.test/task",
        f"{API}:8443/task",
        "http://tracker.test/task",
        ".other.test/task",
    ],
)
async def test_task_url_on_other_host_is_not_requested(client_harness, location):
    client_harness.router["start"].mock(build_redirect(location))
    with pytest.raises(InvalidResponseError, match="another host"):
        await download_dump(client_harness)
    assert client_harness.router.calls.call_count == 1


@pytest.mark.parametrize("status", [200, 202])
async def test_dump_is_polled_every_second_up_to_poll_limit(client_harness, status):
    client_harness.router["poll"].mock(
        side_effect=[Response(status), Response(status), build_redirect(DOWNLOAD)] * 2
    )
    assert await download_dump(client_harness, max_polls=3) == EMPTY_DUMP
    assert client_harness.clock.sleep_durations == [1, 1]
    with pytest.raises(UnavailableError, match="num_get_retry"):
        await download_dump(client_harness, max_polls=2)
    assert client_harness.router["poll"].call_count == 5


@pytest.mark.parametrize("route_name", ["start", "poll", "download", "sign-in"])
@pytest.mark.parametrize("fault", TRANSIENT_FAULTS, ids=str)
async def test_each_request_gets_three_retries_and_outage_is_not_a_rejection(
    client_harness, route_name, fault
):
    route = client_harness.router[route_name].mock(side_effect=[fault] * 5)
    with pytest.raises(UnreachableError) as raised:
        await download_dump(client_harness, EXPIRED)
    assert route.call_count == 4
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize("route_name", ["start", "poll", "download", "sign-in"])
async def test_retry_after_is_honoured(client_harness, route_name):
    route = client_harness.router[route_name]
    route.mock(side_effect=[Response(429, headers={"Retry-After": "20"}), route.return_value])
    assert await download_dump(client_harness, EXPIRED) == EMPTY_DUMP
    assert client_harness.clock.sleep_durations == [20]


@pytest.mark.parametrize(
    ("route_name", "response", "error_type", "expected_text"),
    [
        ("start", Response(200), InvalidResponseError, "api_base_url"),
        ("start", Response(303), InvalidResponseError, "Location header"),
        ("start", Response(301, headers={"Location": API}), InvalidResponseError, "redirect"),
        ("start", Response(403, text="secret-access"), CredentialsRejectedError, "token_json"),
        ("start", Response(404), UnavailableError, "api_base_url"),
        ("start", Response(500, text="secret-access"), UnavailableError, "500"),
        ("poll", Response(303), InvalidResponseError, "Location header"),
        ("poll", Response(307, headers={"Location": DOWNLOAD}), InvalidResponseError, "redirect"),
        ("poll", Response(500), UnavailableError, "500"),
        ("download", Response(302, headers={"Location": DOWNLOAD}), UnavailableError, "302"),
        ("download", Response(401), UnavailableError, "401"),
        ("download", Response(403, text=DOWNLOAD), UnavailableError, "403"),
        ("download", Response(206, content=EMPTY_DUMP[:5]), UnavailableError, "206"),
    ],
)
async def test_any_other_response_is_not_retried_followed_or_quoted(
    client_harness, route_name, response, error_type, expected_text
):
    route = client_harness.router[route_name].mock(response)
    with pytest.raises(error_type, match=expected_text) as raised:
        await download_dump(client_harness)
    assert route.call_count == 1
    assert get_used_refresh_tokens(client_harness) == []
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize("route_name", ["start", "poll", "sign-in"])
async def test_unbounded_response_is_rejected(client_harness, route_name):
    client_harness.router[route_name].mock(side_effect=lambda request: build_unbounded_response())
    with pytest.raises(ResponseTooLargeError):
        await download_dump(client_harness, EXPIRED)


# Tokens


@pytest.mark.parametrize(
    ("tokens", "expected_token"),
    [
        (OAuthTokens("secret-access", "secret-refresh", START_TIME + HOUR), "secret-access"),
        (OAuthTokens("secret-access", "secret-refresh", float("inf")), "secret-access"),
        (OAuthTokens("secret-access", "secret-refresh", START_TIME + 30), "secret-new"),
        (EXPIRED, "secret-new"),
        (OAuthTokens("", "secret-refresh", START_TIME + DAY), "secret-new"),
    ],
    ids=["an hour left", "no expiry", "about to expire", "expired", "no access token"],
)
async def test_token_is_refreshed_only_shortly_before_expiry(
    client_harness, tokens, expected_token
):
    await download_dump(client_harness, tokens)
    assert get_bearer_tokens(client_harness.router["start"]) == [expected_token]
    assert len(get_used_refresh_tokens(client_harness)) == (expected_token == "secret-new")


async def test_refresh_request_is_form_encoded_without_bearer_token(client_harness):
    await download_dump(client_harness, EXPIRED)
    form = {
        "grant_type": "refresh_token",
        "client_id": "client-1",
        "refresh_token": "secret-refresh",
    }
    scope = "offline_access database:dump openid profile email"
    assert get_refresh_requests(client_harness) == [
        form | {"redirect_uri": "https://app.local", "scope": scope}
    ]
    assert get_bearer_tokens(client_harness.router["sign-in"]) == [""]


@pytest.mark.parametrize("route_name", ["start", "poll"])
async def test_401_causes_one_refresh(client_harness, route_name):
    route = client_harness.router[route_name]
    route.mock(side_effect=[Response(401), route.return_value])
    assert await download_dump(client_harness) == EMPTY_DUMP
    assert get_bearer_tokens(route) == ["secret-access", "secret-new"]
    assert get_used_refresh_tokens(client_harness) == ["secret-refresh"]


@pytest.mark.parametrize("route_name", ["start", "poll"])
async def test_second_401_is_a_rejection(client_harness, route_name):
    route = client_harness.router[route_name].respond(401)
    with pytest.raises(CredentialsRejectedError, match="token_json"):
        await download_dump(client_harness)
    assert route.call_count == 2
    assert len(get_used_refresh_tokens(client_harness)) == 1


@pytest.mark.parametrize(
    ("fields", "expected_refresh_token"),
    [({}, "secret-refresh"), ({"refresh_token": "secret-rotated"}, "secret-rotated")],
)
async def test_later_runs_use_the_new_token_and_any_rotated_refresh_token(
    client_harness, fields, expected_refresh_token
):
    client_harness.router["sign-in"].mock(
        side_effect=[
            build_token_response("first", **fields),
            build_token_response("second"),
            build_token_response("third"),
        ]
    )
    for elapsed_seconds in (0, HOUR, DAY, DAY):
        client_harness.clock.time += elapsed_seconds
        await download_dump(client_harness, EXPIRED)
    assert get_bearer_tokens(client_harness.router["start"]) == [
        "first",
        "first",
        "second",
        "third",
    ]
    assert get_used_refresh_tokens(client_harness) == [
        "secret-refresh",
        expected_refresh_token,
        expected_refresh_token,
    ]


async def test_newly_configured_token_replaces_stored_token(client_harness):
    client_harness.router["sign-in"].mock(build_token_response(refresh_token="secret-rotated"))
    await download_dump(client_harness, EXPIRED)
    await download_dump(
        client_harness, OAuthTokens("pasted-access", "pasted-refresh", START_TIME + HOUR)
    )
    assert get_bearer_tokens(client_harness.router["start"]) == ["secret-new", "pasted-access"]


async def test_concurrent_runs_share_one_token_refresh(client_harness):
    async with anyio.create_task_group() as tasks:
        for _ in range(3):
            tasks.start_soon(download_dump, client_harness, EXPIRED)
    assert get_bearer_tokens(client_harness.router["start"]) == ["secret-new"] * 3
    assert get_used_refresh_tokens(client_harness) == ["secret-refresh"]


async def test_rotated_token_is_saved_when_run_is_cancelled(client_harness):
    async def cancel_and_grant(request):
        scope.cancel()
        await anyio.lowlevel.checkpoint()
        return build_token_response(refresh_token="secret-rotated")

    client_harness.router["sign-in"].mock(side_effect=cancel_and_grant)
    with anyio.CancelScope() as scope:
        await download_dump(client_harness, EXPIRED)
    client_harness.clock.time += DAY
    await download_dump(client_harness, EXPIRED)
    assert get_used_refresh_tokens(client_harness) == ["secret-refresh", "secret-rotated"]


@pytest.mark.parametrize(
    ("response", "error_type"),
    [
        (
            Response(403, json={"error": "invalid_grant", "error_description": "secret-refresh"}),
            CredentialsRejectedError,
        ),
        (Response(400, json={"error": "invalid_grant"}), CredentialsRejectedError),
        (Response(401, json={"error": "access_denied"}), CredentialsRejectedError),
        (Response(500, json={"error": "access_denied"}), UnavailableError),
        (Response(403, html="<html>Blocked</html>"), UnavailableError),
        (Response(404), UnavailableError),
        (Response(307, headers={"Location": "https://other.test/"}), InvalidResponseError),
        (Response(200, json={"id_token": "secret"}), InvalidResponseError),
        (Response(200, html="<html>Maintenance</html>"), InvalidResponseError),
    ],
    ids=str,
)
async def test_only_auth_server_rejection_reports_invalid_token_and_token_is_kept(
    client_harness, response, error_type
):
    client_harness.router["sign-in"].mock(side_effect=[response, build_token_response()])
    with pytest.raises(error_type, match="sign-in service") as raised:
        await download_dump(client_harness, EXPIRED)
    assert "secret" not in str(raised.value)
    assert await download_dump(client_harness, EXPIRED) == EMPTY_DUMP
    assert get_used_refresh_tokens(client_harness) == ["secret-refresh"] * 2


# The dump file


def build_unit(number, padding=0):
    return {
        "serialNumber": f"SN{number}",
        "userId": "u1",
        "currentState": {"note": "x" * padding},
        "changeRecords": [],
    }


def compress_rows(rows, **json_options):
    return igzip.compress(json.dumps(rows, **json_options).encode(), 1)


def read_dump_rows(file):
    return [json.loads(bytes(raw)) for batch in iter_row_batches(io.BytesIO(file)) for raw in batch]


@pytest.mark.parametrize(
    "rows",
    [
        [],
        [build_unit(1), None, 7, "text", [], build_unit(2)],
        [build_unit(number, 1000) for number in range(3000)],
        [{"etag": number, **build_unit(number, 1000)} for number in range(3000)],
        [
            build_unit(number) | {"changeRecords": [{"userId": "u" * 100}] * 20}
            for number in range(1500)
        ],
        [build_unit(number) | {"note": '},{"serialNumber":' * 50} for number in range(3000)],
    ],
    ids=[
        "empty",
        "rows that are no units",
        "many",
        "another key first",
        "a row's key nested",
        "a row's key in text",
    ],
)
def test_dump_rows_round_trip(rows):
    assert read_dump_rows(compress_rows(rows, separators=(",", ":"))) == rows


def test_dump_rows_are_streamed_during_decompression():
    file = compress_rows([build_unit(number, 1000) for number in range(10_000)])
    assert 0 < len(next(iter_row_batches(io.BytesIO(file[:-100])))) < 2000


@pytest.mark.parametrize(
    "file",
    [
        b"",
        b"[]",
        b"<html>Expired</html>",
        compress_rows([build_unit(1)])[:-9],
        compress_rows([build_unit(1)])[:-8] + bytes(8),
        gzip.compress(b""),
        gzip.compress(json.dumps([build_unit(1), build_unit(2)]).encode()[:-1]),
        gzip.compress(b"[][]"),
        compress_rows({"units": []}),
        compress_rows(None),
    ],
    ids=[
        "empty",
        "not gzip",
        "HTML",
        "truncated",
        "wrong checksum",
        "blank",
        "unterminated",
        "two lists",
        "an object",
        "null",
    ],
)
def test_malformed_dump_raises_instead_of_returning_empty_result(file):
    with pytest.raises(InvalidResponseError, match="Trap Tracker"):
        read_dump_rows(file)


def test_unit_just_under_16_mib_is_parsed():
    rows = [build_unit(1), build_unit(2, 16 * MIB - 1000), build_unit(3)]
    assert len(read_dump_rows(compress_rows(rows))) == 3


def test_large_unit_is_parsed_regardless_of_following_data():
    rows = [
        build_unit(0, MIB // 2),
        build_unit(1, 16 * MIB - 1000),
        *(build_unit(number, 1000) for number in range(2, 2000)),
    ]
    assert len(read_dump_rows(compress_rows(rows))) == 2000


def test_dump_with_unterminated_unit_is_rejected():
    with pytest.raises(InvalidResponseError, match="16 MiB"):
        read_dump_rows(compress_rows([build_unit(1), build_unit(2, 17 * MIB), build_unit(3)]))


def test_dump_with_too_many_rows_is_rejected():
    dump = igzip.compress(b"[" + b'{"userId":1},' * 1_000_000 + b"{}]", 1)
    with pytest.raises(InvalidResponseError, match="1,000,000 records"):
        list(iter_row_batches(io.BytesIO(dump)))


def test_dump_over_2_gib_uncompressed_is_rejected_before_parsing():
    file = io.BytesIO()
    row = json.dumps(build_unit(1, MIB)).encode()
    with igzip.IGzipFile(fileobj=file, mode="wb", compresslevel=1) as stream:
        stream.writelines([b"[", *[row + b","] * 2048, b"{}]"])
    rows = []
    with pytest.raises(InvalidResponseError, match="2 GiB"):
        rows.extend(len(raw) for batch in iter_row_batches(file) for raw in batch)
    assert rows == []


def test_multi_member_gzip_dump_is_size_checked_and_loses_no_rows():
    rows = [
        {"serialNumber": f"{number:08}", "userId": f"{hash(number * 0.37):x}" * 20}
        for number in range(20_000)
    ]
    text = json.dumps(rows).encode()
    file = igzip.compress(text[:-1_500_000]) + igzip.compress(text[-1_500_000:])
    assert read_dump_rows(file) == rows
