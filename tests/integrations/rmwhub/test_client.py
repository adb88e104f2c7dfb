"""The hub's client against scripted responses, and pagination under each unknown behaviour."""

import json
import random

import anyio
import pytest
from httpx import Response

from app.errors import (
    CredentialsRejectedError,
    InvalidResponseError,
    ResponseTooLargeError,
    RunAbortedError,
    UnavailableError,
    UnreachableError,
)
from app.integrations.rmwhub.client import HubClient
from app.integrations.rmwhub.pagination import HubPaginator
from app.sandbox.fake_server import format_timestamp, parse_timestamp
from app.storage.lease import Lease
from tests.support.client_harness import (
    MALFORMED_RESPONSES,
    TRANSIENT_FAULTS,
    build_unbounded_response,
    get_request_bodies,
    open_client_harness,
)
from tests.support.harness import DAY, START_TIME

HUB = "https://hub.test/api"
KEY = "hub-secret"
SEARCH = f"{HUB}/search_hub/"
UPLOAD = f"{HUB}/upload_deployments/"
EARLY = START_TIME - 10 * DAY


@pytest.fixture
async def client_harness(tmp_path):
    async with open_client_harness(tmp_path) as client_harness:
        yield client_harness


async def search_hub(client_harness):
    return await HubClient(client_harness.build_run_context(), HUB, KEY).search_sets(
        "search_hub/", EARLY, 1000
    )


async def upload_sets(client_harness, lease=None):
    return await HubClient(client_harness.build_run_context(), HUB, KEY).upload_sets(
        [{"set_id": "one"}], (lease or Lease(None, "hub")).raise_if_lost
    )


both_requests = pytest.mark.parametrize("ask", [search_hub, upload_sets])


@pytest.mark.parametrize(("live_only", "status"), [(False, {}), (True, {"status": "deployed"})])
async def test_search_body_has_api_key_and_timestamp_with_offset(client_harness, live_only, status):
    route = client_harness.router.post(SEARCH).respond(200, json={"sets": [{}, 7]})
    assert (
        len(
            await HubClient(client_harness.build_run_context(), HUB, KEY).search_sets(
                "search_hub/", START_TIME, 50, live_only
            )
        )
        == 2
    )
    requests = {
        "format_version": 0.1,
        "max_sets": 50,
        "start_datetime_utc": "2026-06-01T12:00:00+00:00",
    }
    assert get_request_bodies(route) == [{"api_key": KEY, **requests, **status}]


@both_requests
@pytest.mark.parametrize("fault", TRANSIENT_FAULTS, ids=str)
async def test_transient_fault_gets_three_retries(client_harness, ask, fault):
    route = client_harness.router.post().mock(side_effect=[fault] * 5)
    with pytest.raises(UnreachableError, match="RMW Hub"):
        await ask(client_harness)
    assert route.call_count == 4


@both_requests
async def test_retry_after_is_honoured(client_harness, ask):
    response = Response(200, json={"sets": [{}], "trap_count": 2})
    client_harness.router.post().mock(
        side_effect=[Response(429, headers={"Retry-After": "20"}), response]
    )
    assert await ask(client_harness)
    assert client_harness.clock.sleep_durations == [20]


@both_requests
@pytest.mark.parametrize(
    ("status", "error", "expected_text"),
    [
        (301, InvalidResponseError, "redirect.*rmw_url"),
        (307, InvalidResponseError, "redirect.*rmw_url"),
        (401, CredentialsRejectedError, "api_key"),
        (403, CredentialsRejectedError, "api_key"),
        (404, UnavailableError, "rmw_url"),
        (405, UnavailableError, "rmw_url"),
        (500, UnavailableError, "500"),
    ],
)
async def test_any_other_status_is_not_retried_followed_or_quoted(
    client_harness, ask, status, error, expected_text
):
    route = client_harness.router.post().respond(
        status, json={"detail": KEY}, headers={"Location": f"{HUB}/elsewhere/"}
    )
    with pytest.raises(error, match=expected_text) as raised:
        await ask(client_harness)
    assert route.call_count == 1
    assert KEY not in str(raised.value)


@pytest.mark.parametrize(
    ("body", "expected_text"),
    [
        *MALFORMED_RESPONSES,
        (b'{"api_key": "hub-secret", "sets": "hub-secret"}', "not in the expected shape"),
        pytest.param(
            b'{"sets": [' + b"[" * 5000 + b"]" * 5000 + b"]}", "nested too deeply", id="deep"
        ),
        pytest.param(b'{"sets": [' + b"0," * 200_000 + b"0]}", "200,000 records", id="countless"),
    ],
)
async def test_malformed_response_raises_instead_of_returning_empty_result(
    client_harness, body, expected_text
):
    client_harness.router.post(SEARCH).respond(200, content=body)
    with pytest.raises(InvalidResponseError, match=expected_text) as raised:
        await search_hub(client_harness)
    assert KEY not in str(raised.value)


@both_requests
async def test_unbounded_response_is_rejected(client_harness, ask):
    client_harness.router.post().mock(side_effect=lambda request: build_unbounded_response())
    with pytest.raises(ResponseTooLargeError, match="64 MiB"):
        await ask(client_harness)


@pytest.mark.parametrize("status", [200, 201])
@pytest.mark.parametrize("is_wrapped", [False, True])
async def test_upload_response_is_parsed_for_any_failed_sets_format(
    client_harness, status, is_wrapped
):
    receipt = {"trap_count": 3, "failed_sets": ["ONE", {"set_id": "Two", "error": "no"}]}
    client_harness.router.post(UPLOAD).respond(
        status, json={"result": receipt} if is_wrapped else receipt
    )
    upload_result = await upload_sets(client_harness)
    first, second = upload_result.failures
    assert upload_result.trap_count == 3
    assert "one" in first
    assert "two" in second


@pytest.mark.parametrize(
    "response",
    [
        Response(400),
        Response(413),
        Response(422),
        Response(200, json={"acknowledged": False, "trap_count": 0}),
    ],
    ids=str,
)
async def test_rejected_batch_is_returned_to_caller_for_splitting(client_harness, response):
    route = client_harness.router.post(UPLOAD).mock(response)
    assert await upload_sets(client_harness) is None
    assert route.call_count == 1


@pytest.mark.parametrize(
    "body", [*(body for body, _ in MALFORMED_RESPONSES), b'{"result": {"acknowledged": true}}']
)
async def test_upload_without_valid_trap_count_is_not_accepted(client_harness, body):
    client_harness.router.post(UPLOAD).respond(200, content=body)
    with pytest.raises(InvalidResponseError):
        await upload_sets(client_harness)


async def test_upload_is_not_retried_after_lease_loss(client_harness):
    lease = Lease(client_harness.store, "hub")
    has_failed = anyio.Event()
    is_given_up = anyio.Event()

    async def fail(request):
        has_failed.set()
        await is_given_up.wait()
        return Response(503)

    async def send():
        with pytest.raises(RunAbortedError, match="lease"):
            await upload_sets(client_harness, lease)

    route = client_harness.router.post(UPLOAD).mock(side_effect=fail)
    async with anyio.create_task_group() as tasks:
        async with lease.hold(client_harness.build_run_context().deadline, timeout_seconds=0):
            tasks.start_soon(send)
            await has_failed.wait()
        is_given_up.set()
    assert route.call_count == 1


async def test_hung_uploads_use_three_of_four_request_slots(client_harness):
    hanging = []

    async def hang(request):
        hanging.append(request.url.path)
        await anyio.sleep_forever()

    client_harness.router.post().mock(side_effect=hang)
    async with anyio.create_task_group() as tasks:
        for ask in [upload_sets] * 5 + [search_hub] * 5:
            tasks.start_soon(ask, client_harness)
        await anyio.wait_all_tasks_blocked()
        hung_paths = sorted(hanging)
        tasks.cancel_scope.cancel()
    assert len(hung_paths) == 4
    assert hung_paths.count("/api/upload_deployments/") <= 3


# Paging


class FakePagedHub:
    """Serves sets that are only a number and an update time, in the order given."""

    def __init__(self, client_harness, is_inclusive):
        self.client_harness = client_harness
        self.is_inclusive = is_inclusive
        self.cap = None
        self.ignores_time = False
        self.get_fault = lambda size: None  # replaces a page of `size`
        client_harness.router.post(SEARCH).mock(side_effect=self._handle_request)

    async def find_missed_sets(self, times, **options):
        """The numbers of the sets that were not seen."""
        run = self.client_harness.build_run_context()
        seen_numbers = set()
        self.times = list(times)
        self.requests = []
        self.paginator = HubPaginator(run, HubClient(run, HUB, KEY), "search_hub/")

        def handle_record(raw):
            number, at = json.loads(bytes(raw))
            seen_numbers.add(number)
            return str(number), at

        await self.paginator.read_pages(handle_record, **options)
        return set(range(len(self.times))) - seen_numbers

    @property
    def starts(self):
        return [start for start, _ in self.requests]

    @property
    def sizes(self):
        return [size for _, size in self.requests]

    def _handle_request(self, request):
        body = json.loads(request.content)
        start = int(parse_timestamp(body["start_datetime_utc"]))
        size = body["max_sets"]
        self.requests.append((start, size))
        assert len(self.requests) < 1000, f"it keeps asking, now from {format_timestamp(start)}"
        first = 0 if self.ignores_time else start if self.is_inclusive else start + 1
        sets = [(number, at) for number, at in enumerate(self.times) if at >= first]
        return self.get_fault(size) or Response(
            200, json={"sets": sets[: min(size, self.cap or size)]}
        )


@pytest.fixture(params=[True, False], ids=["inclusive", "exclusive"])
def hub(request, client_harness):
    return FakePagedHub(client_harness, request.param)


def generate_spaced_times(count, first=EARLY, interval_seconds=10):
    return [first + interval_seconds * number for number in range(count)]


def generate_recent_times(count):
    """A second apart, and ending now."""
    return generate_spaced_times(count, START_TIME - count, interval_seconds=1)


@pytest.mark.parametrize("count", [0, 1, 99])
async def test_page_under_100_sets_is_last_page(hub, count):
    assert not await hub.find_missed_sets(generate_spaced_times(count))
    assert hub.sizes == [1000]
    assert hub.paginator.warnings == set()


async def test_set_updated_exactly_at_start_time_is_returned(hub):
    assert await hub.find_missed_sets([EARLY - 2, EARLY, EARLY + 1], since=EARLY) == {0}


@pytest.mark.parametrize("count", [100, 999])
async def test_partial_page_over_100_sets_continues_from_last_timestamp(hub, count):
    times = generate_spaced_times(count)
    assert not await hub.find_missed_sets(times)
    assert len(hub.starts) == 2
    assert times[-1] - hub.starts[1] in (0, 1)
    assert not hub.paginator.warnings


@pytest.mark.parametrize("cap", [100, 250, 999])
async def test_truncated_pages_are_read_completely_including_boundary_ties(hub, cap):
    hub.cap = cap
    assert not await hub.find_missed_sets(sorted(generate_spaced_times(400) * 7))
    assert not hub.paginator.warnings


async def test_truncated_page_with_one_timestamp_is_skipped_with_warning(hub):
    hub.cap = 100
    assert await hub.find_missed_sets([EARLY] * 150 + generate_spaced_times(30, EARLY + 2)) == set(
        range(100, 150)
    )
    assert hub.starts[1] == EARLY + 1
    assert "100 sets" in hub.paginator.warnings.pop()


@pytest.mark.parametrize(
    ("count", "warns"), [(99, False), (100, True), (101, False), (150, False), (900, True)]
)
async def test_unordered_page_with_round_count_logs_warning(hub, count, warns):
    assert not await hub.find_missed_sets(generate_spaced_times(count)[::-1])
    assert bool(hub.paginator.warnings) == warns
    assert hub.paginator.is_oldest_first is False


async def test_full_ascending_page_continues_one_second_before_last_timestamp(hub):
    times = generate_recent_times(2500)
    assert not await hub.find_missed_sets(times)
    assert hub.starts[1] == times[999] - 1
    assert set(hub.sizes) == {1000}
    assert hub.paginator.is_oldest_first
    assert not hub.paginator.warnings


@pytest.mark.parametrize(
    "times",
    [generate_recent_times(3000), generate_spaced_times(3000)],
    ids=["the last hour", "a long span, read in halves"],
)
async def test_page_count_is_unlimited(hub, times):
    assert not await hub.find_missed_sets(times, page_size=50)
    assert len(hub.requests) > 60


async def test_search_stops_after_end_time(hub):
    times = generate_recent_times(5000)
    missed = await hub.find_missed_sets(times, until=times[1500])
    assert min(missed) > 1500
    assert len(hub.requests) == 2


async def test_full_page_of_live_sets_is_enlarged_and_finds_backdated_set(hub):
    times = [*generate_recent_times(2500), EARLY]
    assert await hub.find_missed_sets(times) == {2500}
    assert not await hub.find_missed_sets(times, live_only=True, grow_page_size=True)
    assert len(set(hub.starts[:3])) == 1
    assert hub.sizes[:3] == [1000, 2000, 4000]


async def test_no_page_is_larger_than_16000(hub):
    assert not await hub.find_missed_sets(
        generate_recent_times(17_000), live_only=True, grow_page_size=True
    )
    assert max(hub.sizes) == 16_000


@pytest.mark.parametrize("status", [500, 504])
async def test_failed_page_size_is_not_retried_for_one_day(hub, client_harness, status):
    hub.get_fault = lambda size: size > 2000 and Response(status)
    for wait, failures in [(0, 1), (DAY - 1, 0), (1, 1)]:
        client_harness.clock.time += wait
        assert not await hub.find_missed_sets(
            generate_recent_times(5000), live_only=True, grow_page_size=True
        )
        assert sum(size > 2000 for size in hub.sizes) == failures
        assert hub.sizes[-1] == 2000
    assert client_harness.clock.sleep_durations == []


async def test_outage_does_not_lower_page_size_limit(hub):
    hub.get_fault = lambda size: Response(500)
    with pytest.raises(UnavailableError):
        await hub.find_missed_sets([], page_size=8000)
    assert hub.sizes == [8000, 1000]

    hub.get_fault = lambda size: None
    await hub.find_missed_sets([], page_size=8000)
    assert hub.sizes == [8000]


async def test_long_range_is_split_between_connections(hub):
    times = generate_spaced_times(9000, START_TIME - 90 * DAY, interval_seconds=800)
    assert not await hub.find_missed_sets(times, since=times[0], until=times[-1])
    start_indexes = [round((start - times[0]) / 800, -2) for start in sorted(hub.starts[1:6])]
    assert start_indexes == [1000, 2600, 4200, 5800, 7400]  # one range more than connections


async def test_rejected_api_key_is_not_treated_as_oversized_page(hub):
    hub.get_fault = lambda size: size > 1000 and Response(401)
    with pytest.raises(CredentialsRejectedError):
        await hub.find_missed_sets(generate_recent_times(1500), live_only=True, grow_page_size=True)


async def test_later_page_failure_fails_entire_read(hub):
    hub.get_fault = lambda size: len(hub.requests) > 1 and Response(500)
    with pytest.raises(UnavailableError, match="500"):
        await hub.find_missed_sets(generate_recent_times(1500))


@pytest.mark.parametrize(
    "times",
    [
        generate_spaced_times(2500)[::-1],
        random.Random(1).sample(generate_spaced_times(2500), 2500),
        [EARLY] * 2500 + [EARLY + 1],
        [EARLY] * 900 + [EARLY + 1] * 1600 + [EARLY + 2],
    ],
    ids=["newest first", "no order", "one time", "no advance"],
)
async def test_full_page_without_usable_cursor_is_enlarged(hub, times):
    assert not await hub.find_missed_sets(times)
    assert max(hub.sizes) > 1000
    assert not hub.paginator.has_skipped_sets


@pytest.mark.parametrize("live_only", [False, True])
async def test_oversized_timestamp_tie_is_skipped_and_reported(hub, live_only):
    missed = await hub.find_missed_sets(
        [EARLY - 50, *[EARLY] * 16_010, EARLY + 2], live_only=live_only
    )
    assert missed == set(range(16_001, 16_011))
    assert hub.paginator.has_skipped_sets is True
    assert hub.paginator.has_skipped_live_sets == live_only
    assert "16,000" in hub.paginator.warnings.pop()


async def test_too_many_unordered_sets_is_an_error(hub):
    with pytest.raises(InvalidResponseError, match="cannot be paginated"):
        await hub.find_missed_sets(generate_spaced_times(16_001)[::-1])


async def test_hub_ignoring_start_time_is_read_if_one_page_suffices(hub):
    hub.ignores_time = True
    assert not await hub.find_missed_sets(generate_recent_times(2500))
    with pytest.raises(InvalidResponseError, match="cannot be paginated"):
        await hub.find_missed_sets(generate_recent_times(16_001))


async def test_oversized_page_is_split(hub):
    hub.get_fault = lambda size: size > 300 and build_unbounded_response()
    assert not await hub.find_missed_sets(generate_recent_times(1500))


async def test_oversized_single_set_is_an_error(hub):
    hub.get_fault = lambda size: build_unbounded_response()
    with pytest.raises(ResponseTooLargeError):
        await hub.find_missed_sets(generate_recent_times(5), page_size=4)


@pytest.mark.parametrize("seed", range(20))
async def test_every_set_in_range_is_returned_for_any_ties_and_page_size(hub, seed):
    rng = random.Random(seed)
    timestamps = [START_TIME - rng.randrange(rng.choice([30, 2000, 30 * DAY])) for _ in range(200)]
    times = sorted(at for at in timestamps for _ in range(rng.choice([1, 1, 1, 3, 40])))
    since, until = sorted(rng.sample(times, 2))
    size = rng.choice([5, 20, 150])
    missed = await hub.find_missed_sets(times, since=since, until=until, page_size=size)
    assert not [number for number in missed if since <= times[number] <= until]
    assert not await hub.find_missed_sets(times, page_size=size)


async def test_short_range_is_read_in_one_round_of_larger_pages(hub):
    times = generate_spaced_times(7000, START_TIME - 90 * DAY, interval_seconds=800)
    assert not await hub.find_missed_sets(times, since=times[0], until=times[-1])
    assert hub.sizes[1:5] == [1977] * 4
