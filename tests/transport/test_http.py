"""The response headers that the HTTP client acts on, and the text of its errors."""

from email.utils import formatdate

import pytest
from httpx import Response

from app.errors import ResponseTooLargeError, UnreachableError
from app.transport.http import MIB, ServiceLimits
from tests.support.client_harness import open_client_harness

BASE_URL = "https://service.test/"


@pytest.fixture
async def client_harness(tmp_path):
    async with open_client_harness(tmp_path) as client_harness:
        yield client_harness


def build_client(client_harness, **options):
    limits = ServiceLimits("test", max_concurrency=1, timeout_seconds=5, **options)
    return client_harness.build_run_context().create_upstream_client(limits, "Service", BASE_URL)


async def test_oversized_content_length_is_rejected_before_body_is_read(client_harness):
    sent_chunks = []

    async def stream_body():
        sent_chunks.append(b" ")
        yield b" "

    headers = {"Content-Length": str(MIB + 1)}
    client_harness.router.get(BASE_URL).mock(
        side_effect=lambda _: Response(200, headers=headers, content=stream_body())
    )

    with pytest.raises(ResponseTooLargeError):
        await build_client(client_harness).send_request("GET", "")

    assert not sent_chunks


@pytest.mark.parametrize(("offset_seconds", "expected_lag"), [(-1200, 1200), (0, 0), (1200, 0)])
async def test_clock_lag_is_taken_from_date_header(client_harness, offset_seconds, expected_lag):
    date = formatdate(client_harness.clock.now() + offset_seconds, usegmt=True)
    client_harness.router.get(BASE_URL).respond(headers={"Date": date})
    client = build_client(client_harness)

    await client.send_request("GET", "")

    assert client.clock_lag_seconds == expected_lag


@pytest.mark.parametrize("date", ["", "soon", "Thu, 01 Jan 1970 00:00:00 GMT"])
async def test_invalid_date_header_is_ignored(client_harness, date):
    client_harness.router.get(BASE_URL).respond(headers={"Date": date})
    client = build_client(client_harness)

    await client.send_request("GET", "")

    assert client.clock_lag_seconds == 0


@pytest.mark.parametrize(
    ("is_file_server", "operation"), [(False, "GET /dump to Service"), (True, "GET to Service")]
)
async def test_error_names_operation_without_signature(client_harness, is_file_server, operation):
    client_harness.router.get(f"{BASE_URL}dump").respond(503)
    client = build_client(client_harness, is_file_server=is_file_server)

    with pytest.raises(UnreachableError) as raised:
        await client.send_request("GET", "dump?signature=secret")

    assert str(raised.value) == f"{operation} returned HTTP 503. The next run retries."
