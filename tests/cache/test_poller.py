"""The poller alone, against an in-memory service. No later run recovers from a fault here."""

import math
from collections import Counter

import anyio
import pytest

from app.cache.listing import FullListReason, ListMode, ListOptions, ListPolicy, ListStatus
from app.cache.live_sets import LiveSetCache
from app.cache.poller import CachePoller
from app.errors import RunAbortedError, UnavailableError
from app.transport.deadline import Deadline
from app.transport.limiter import Priority, get_current_priority
from tests.support.factories import DAY, HOUR, MINUTE, POSITION_B, build_device, build_live_set
from tests.support.harness import FakeClock

THRESHOLD = 10
FLEET_SIZE = 400
RESCAN_SIZE = FLEET_SIZE // 20
FIRST_ID = "set-000"
LAST_ID = "set-399"


class FakeLister:
    """A service that lists its live sets in order of ID."""

    name = "Buoy Prod"
    needs_changes_with_full_list = False
    full_list_reason = None

    def __init__(self):
        self.clock = FakeClock()
        self.cache = LiveSetCache()
        self.clock_lag_seconds = 0
        self.live_sets = {}
        self.update_times = {}
        self.reports_count = True
        self.rows_until_time_limit = math.inf
        self.rescan_offset = 0
        self.row_counts = Counter()  # by request type
        self.request_counts = Counter()
        self.priorities = {}
        self.hooks = {}  # each is awaited once, between reading a response and delivering it
        for index in range(FLEET_SIZE):
            self.deploy_set(f"set-{index:03}", is_visible=False)

    def deploy_set(self, set_id, is_visible=True, **device_fields):
        self.live_sets[set_id] = build_live_set(
            set_id, build_device(f"{set_id}-trap", **device_fields)
        )
        if is_visible:
            self.update_times[set_id] = self.clock.now() - self.clock_lag_seconds

    def haul_set(self, set_id):
        del self.live_sets[set_id]
        self.update_times[set_id] = self.clock.now() - self.clock_lag_seconds

    def create_poller(self, policy=ListPolicy.SCHEDULED, timeout_seconds=540):
        cache = self.cache.select_for_policy(policy)
        deadline = Deadline(timeout_seconds, self.clock)
        return CachePoller(cache, self, deadline, ListOptions(policy, THRESHOLD))

    async def run_poll(self, policy=ListPolicy.SCHEDULED, after=3 * MINUTE, **options):
        self.clock.time += after
        self.row_counts.clear()
        poller = self.create_poller(policy, **options)
        await poller.poll()
        return poller

    async def list_all_sets(self, update, progress):
        set_ids = sorted(self.live_sets)
        start = progress.coverage.get_contiguous_end(0)
        end = min(len(set_ids), start + self.rows_until_time_limit)
        await self._deliver("list", set_ids[start:end], update)
        progress.coverage.add_interval(0, end)
        if end < len(set_ids):
            raise RunAbortedError("The run reached its time limit.")
        return True

    async def list_changed_sets(self, since, update):
        set_ids = [set_id for set_id, time in self.update_times.items() if time >= since]
        await self._deliver("changes", set_ids, update)
        update.changed_ids.update(set_ids)

    async def rescan_sets(self, size, update, progress):
        set_ids = (sorted(self.live_sets) * 2)[self.rescan_offset : self.rescan_offset + size]
        await self._deliver("rescan", set_ids, update)
        self.rescan_offset = (self.rescan_offset + size) % len(self.live_sets)
        progress.covered_fraction = size / len(self.cache)
        progress.live_set_count = await self.count_live_sets()

    async def fetch_sets_by_id(self, set_ids, update):
        await self._deliver("fetch", set_ids, update)

    async def count_live_sets(self):
        return len(self.live_sets) if self.reports_count else None

    async def _deliver(self, request_type, set_ids, update):
        rows = [self.live_sets[set_id] for set_id in set_ids if set_id in self.live_sets]
        self.row_counts[request_type] += len(rows)
        self.request_counts[request_type] += 1
        self.priorities[request_type] = get_current_priority()
        await self.hooks.pop(request_type, anyio.lowlevel.checkpoint)()
        for gear in rows:
            update.put_set(gear)


@pytest.fixture
def cold_service():
    return FakeLister()


@pytest.fixture
async def service(cold_service):
    await cold_service.run_poll()
    return cold_service


async def run_interrupted_poll(service, policy=ListPolicy.SCHEDULED):
    with pytest.raises(RunAbortedError):
        await service.run_poll(policy)


async def fail_request():
    raise UnavailableError("GET /gear/ to Buoy Prod returned HTTP 500.")


# Choosing how to read


async def test_first_poll_lists_in_full(cold_service):
    poller = await cold_service.run_poll()

    assert poller.list_status == ListStatus(ListMode.FULL, FullListReason.NOT_CACHED)
    assert dict(cold_service.cache) == cold_service.live_sets


@pytest.mark.parametrize(
    ("policy", "after", "reason"),
    [
        (ListPolicy.SCHEDULED, 59 * MINUTE, None),
        (ListPolicy.SCHEDULED, HOUR, FullListReason.CACHE_EXPIRED),
        (ListPolicy.RELAY, MINUTE, None),
        (ListPolicy.QUERY, MINUTE, None),
        (ListPolicy.MANUAL, MINUTE, FullListReason.REQUESTED),
        (ListPolicy.DAILY, MINUTE, FullListReason.REQUESTED),
        (ListPolicy.PREVIEW, MINUTE, FullListReason.REQUESTED),
    ],
)
async def test_policy_and_cache_age_select_full_list(service, policy, after, reason):
    poller = await service.run_poll(policy, after)

    assert poller.list_status.full_list_reason == reason


async def test_changes_are_applied(service):
    service.haul_set(LAST_ID)
    service.deploy_set("new")

    poller = await service.run_poll()

    assert dict(service.cache) == service.live_sets
    assert poller.missed_change_sample is None


async def test_changes_are_requested_by_server_clock(cold_service):
    cold_service.clock_lag_seconds = 20 * MINUTE
    await cold_service.run_poll()
    cold_service.deploy_set("new")

    await cold_service.run_poll(ListPolicy.RELAY)

    assert "new" in cold_service.cache


async def test_second_poll_of_run_requests_only_changes(service):
    poller = await service.run_poll()
    service.deploy_set("new")
    service.row_counts.clear()

    await poller.poll()

    assert service.row_counts == {"changes": 1}
    assert poller.is_read("new")


async def test_failed_poll_does_not_advance_changes_cursor(service):
    service.deploy_set("new")
    service.hooks["changes"] = fail_request
    with pytest.raises(UnavailableError):
        await service.run_poll(after=20 * MINUTE)

    await service.run_poll(ListPolicy.RELAY)

    assert "new" in service.cache


# Rescans


@pytest.mark.parametrize(("minutes", "twentieths"), [(1, 1), (3, 1), (30, 10)])
async def test_rescan_is_one_twentieth_per_three_minutes(service, minutes, twentieths):
    await service.run_poll(after=minutes * MINUTE)

    assert service.row_counts["rescan"] == twentieths * RESCAN_SIZE


async def test_relay_neither_rescans_nor_shrinks_next_rescan(service):
    await service.run_poll(ListPolicy.RELAY)
    assert service.row_counts["rescan"] == 0

    await service.run_poll()
    assert service.row_counts["rescan"] == 2 * RESCAN_SIZE


async def test_missed_change_enlarges_rescan_of_same_run(service):
    service.deploy_set(FIRST_ID, is_visible=False, position=POSITION_B)

    poller = await service.run_poll()

    assert service.row_counts["rescan"] == 5 * RESCAN_SIZE
    assert service.row_counts["list"] == 0
    assert poller.missed_change_sample == 5 * RESCAN_SIZE


async def test_rescan_shrinks_one_hour_after_missed_change(service):
    service.deploy_set(FIRST_ID, is_visible=False, position=POSITION_B)
    await service.run_poll()

    rescan_sizes = []
    for _ in range(20):
        await service.run_poll()
        rescan_sizes.append(service.row_counts["rescan"])

    assert rescan_sizes == [5 * RESCAN_SIZE] * 19 + [RESCAN_SIZE]


async def test_changed_device_update_time_is_no_missed_change(service):
    service.deploy_set(FIRST_ID, is_visible=False, updated=service.clock.now())

    poller = await service.run_poll()

    assert poller.missed_change_sample is None


async def test_wrong_count_is_missed_change(service):
    del service.live_sets[LAST_ID]

    poller = await service.run_poll()

    assert poller.missed_change_sample is not None


async def test_count_that_races_with_write_is_no_missed_change(service):
    async def deploy_set():
        service.deploy_set("new")

    service.hooks["rescan"] = deploy_set

    poller = await service.run_poll()

    assert poller.missed_change_sample is None


async def test_set_absent_from_full_rotation_is_removed(service):
    service.reports_count = False
    del service.live_sets[LAST_ID]

    for _ in range(20):
        await service.run_poll()

    assert LAST_ID not in service.cache


async def test_failed_rescan_is_reported_and_changes_are_applied(service):
    service.hooks["rescan"] = fail_request
    service.deploy_set("new")

    poller = await service.run_poll()

    assert ["HTTP 500" in str(error) for error in poller.errors] == [True]
    assert "new" in service.cache


async def test_hanging_rescan_stops_before_time_limit(service):
    service.hooks["rescan"] = anyio.sleep_forever

    poller = await service.run_poll(timeout_seconds=2)

    assert ["read no sets" in str(error) for error in poller.errors] == [True]


# Reads before a write


async def test_refresh_fetches_only_unread_sets(service):
    poller = await service.run_poll()
    assert not poller.is_read(LAST_ID)

    await poller.refresh_sets({FIRST_ID, LAST_ID})

    assert service.row_counts["fetch"] == 1
    assert poller.is_read(LAST_ID)


async def test_refresh_of_many_sets_lists_in_full(service):
    poller = await service.run_poll()

    await poller.refresh_sets(set(service.live_sets))

    assert poller.list_status.full_list_reason is FullListReason.MANY_WRITES


# Resumable lists


async def test_full_list_resumes_and_applies_changes_since_it_began(cold_service):
    service = cold_service
    service.rows_until_time_limit = 300
    await run_interrupted_poll(service)
    service.deploy_set(FIRST_ID, position=POSITION_B)

    await service.run_poll(after=HOUR)

    assert service.row_counts["list"] == 100
    assert dict(service.cache) == service.live_sets


async def test_resumed_list_does_not_count_earlier_rows_as_read(cold_service):
    cold_service.rows_until_time_limit = 300
    await run_interrupted_poll(cold_service)

    poller = await cold_service.run_poll()

    assert not poller.is_read(FIRST_ID)
    assert poller.is_read(LAST_ID)


async def test_refresh_after_resumed_list_does_not_start_another(cold_service):
    cold_service.rows_until_time_limit = 300
    await run_interrupted_poll(cold_service)
    poller = await cold_service.run_poll()

    await poller.refresh_sets(set(cold_service.live_sets))

    assert cold_service.row_counts["fetch"] == 300


async def test_resumed_list_that_skipped_rows_starts_again(cold_service):
    service = cold_service
    service.rows_until_time_limit = 300
    await run_interrupted_poll(service)
    service.haul_set(FIRST_ID)  # moves an unread row onto the part that was read

    await run_interrupted_poll(service)
    await service.run_poll()

    assert dict(service.cache) == service.live_sets


@pytest.mark.parametrize("policy", [ListPolicy.DAILY, ListPolicy.PREVIEW])
async def test_background_list_resumes_across_scheduled_runs(service, policy):
    service.rows_until_time_limit = 300
    await run_interrupted_poll(service, policy)
    await service.run_poll()

    await service.run_poll(policy, after=DAY)

    assert service.row_counts["list"] == 100


# Concurrent reads


@pytest.mark.parametrize("policy", [ListPolicy.DAILY, ListPolicy.PREVIEW, ListPolicy.QUERY])
async def test_first_scheduled_poll_does_not_wait_for_background_list(cold_service, policy):
    finished_pollers = []

    async def run_scheduled_poll():
        finished_pollers.append(await cold_service.run_poll(timeout_seconds=5))

    cold_service.hooks["list"] = run_scheduled_poll

    await cold_service.run_poll(policy)

    assert len(finished_pollers) == 1


async def test_slow_list_does_not_undo_later_read(service):
    async def change_and_poll():
        service.haul_set(FIRST_ID)
        service.deploy_set(LAST_ID, position=POSITION_B)
        service.deploy_set("new")
        await service.run_poll(ListPolicy.RELAY)
        service.update_times.clear()  # so that no further request can repair the cache

    service.hooks["list"] = change_and_poll

    await service.run_poll(ListPolicy.DAILY)

    assert dict(service.cache) == service.live_sets


async def test_preview_does_not_write_to_shared_cache(service):
    service.deploy_set("new")

    await service.run_poll(ListPolicy.PREVIEW)

    assert "new" not in service.cache


@pytest.mark.parametrize(
    ("policy", "priority"),
    [
        (ListPolicy.MANUAL, Priority.SYNC),
        (ListPolicy.DAILY, Priority.BACKGROUND),
        (ListPolicy.PREVIEW, Priority.BACKGROUND),
    ],
)
async def test_priority_of_full_list(service, policy, priority):
    await service.run_poll(policy)

    assert service.priorities["list"] is priority


async def test_daily_sync_requests_changes_under_lease_in_foreground(service):
    poller = await service.run_poll(ListPolicy.DAILY)

    await poller.poll()

    assert service.priorities["changes"] is Priority.SYNC


async def test_concurrent_queries_share_reads(service):
    async with anyio.create_task_group() as task_group:
        for _ in range(40):
            task_group.start_soon(service.create_poller(ListPolicy.QUERY).poll)

    assert service.request_counts["changes"] in (1, 2)


async def test_concurrent_first_polls_share_one_full_list(cold_service):
    async with anyio.create_task_group() as task_group:
        for _ in range(2):
            task_group.start_soon(cold_service.create_poller().poll)

    assert cold_service.request_counts["list"] == 1
