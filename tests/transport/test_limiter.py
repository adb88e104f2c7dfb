"""How a service's four slots are shared between syncs, uploads and background reads."""

import asyncio
from collections import Counter

import anyio
import pytest

from app.transport.limiter import Priority, RequestLimiter

SYNC, UPLOAD, BACKGROUND = Priority


class PendingRequests:
    def __init__(self):
        self._limiter = RequestLimiter(4)
        self._tasks = []
        self.in_flight = []

    @property
    def counts(self):
        return Counter(priority for priority, _ in self.in_flight)

    async def start(self, priority, count):
        for _ in range(count):
            self._tasks.append(asyncio.create_task(self._hold_slot(priority)))
        await anyio.wait_all_tasks_blocked()

    async def finish_one(self, priority):
        next(task for other, task in self.in_flight if other is priority).cancel()
        await anyio.wait_all_tasks_blocked()

    async def cancel_all(self):
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _hold_slot(self, priority):
        request = priority, asyncio.current_task()
        async with self._limiter.acquire_slot(priority):
            self.in_flight.append(request)
            try:
                await anyio.sleep_forever()
            finally:
                self.in_flight.remove(request)


@pytest.fixture
async def requests():
    pending_requests = PendingRequests()
    yield pending_requests
    await pending_requests.cancel_all()


@pytest.mark.parametrize(
    ("priorities", "expected"),
    [
        ([SYNC], {SYNC: 4}),
        ([UPLOAD], {UPLOAD: 3}),
        ([BACKGROUND], {BACKGROUND: 3}),
        ([BACKGROUND, SYNC], {BACKGROUND: 3, SYNC: 1}),
        ([UPLOAD, BACKGROUND, SYNC], {UPLOAD: 3, SYNC: 1}),
        ([BACKGROUND, UPLOAD], {BACKGROUND: 3, UPLOAD: 1}),
    ],
)
async def test_slots_taken_when_no_request_finishes(requests, priorities, expected):
    for priority in priorities:
        await requests.start(priority, 10)

    assert requests.counts == expected


async def test_background_reads_take_half_while_sync_is_reading(requests):
    await requests.start(SYNC, 1)
    await requests.start(BACKGROUND, 10)

    assert requests.counts == {SYNC: 1, BACKGROUND: 2}


async def test_background_reads_and_uploads_leave_one_slot_free(requests):
    await requests.start(BACKGROUND, 10)
    await requests.start(UPLOAD, 10)

    await requests.finish_one(BACKGROUND)

    assert requests.counts == {BACKGROUND: 2, UPLOAD: 1}


async def test_waiting_sync_overtakes_earlier_background_reads(requests):
    await requests.start(BACKGROUND, 10)
    await requests.start(SYNC, 2)

    await requests.finish_one(BACKGROUND)

    assert requests.counts == {BACKGROUND: 2, SYNC: 2}


async def test_cancelled_requests_leak_no_slot(requests):
    await requests.start(SYNC, 10)
    await requests.cancel_all()

    await requests.start(SYNC, 10)

    assert requests.counts == {SYNC: 4}
