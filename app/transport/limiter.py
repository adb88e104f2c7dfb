"""Limits the requests in flight to one service, and keeps a slot free for a sync's requests."""

from collections import Counter, deque
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar
from enum import Enum, auto

import anyio


class Priority(Enum):
    """In the order in which waiting requests get a slot."""

    SYNC = auto()
    UPLOAD = auto()
    BACKGROUND = auto()  # audits, queries, history, and the daily sync's full lists


_current_priority = ContextVar("request_priority", default=Priority.SYNC)


def get_current_priority() -> Priority:
    return _current_priority.get()


@contextmanager
def background_reads() -> Iterator[None]:
    """Send the requests of this block, and of the tasks that it starts, in the background."""
    token = _current_priority.set(Priority.BACKGROUND)
    try:
        yield
    finally:
        _current_priority.reset(token)


class RequestLimiter:
    """The slots of one service, which all runs of the process share.

    A request in flight cannot be preempted and may hang. So background reads and uploads leave one
    slot free even when no sync is waiting. While one is, background reads get at most half.
    """

    def __init__(self, slot_count: int) -> None:
        self._slot_count = slot_count
        self._in_flight = Counter[Priority]()
        self._waiters = {priority: deque[anyio.Event]() for priority in Priority}

    def get_capacity(self, priority: Priority) -> int:
        """Return how many requests of `priority` can be in flight when there are no others."""
        if priority is Priority.SYNC:
            return self._slot_count
        return max(1, self._slot_count - 1)

    @asynccontextmanager
    async def acquire_slot(self, priority: Priority) -> AsyncIterator[None]:
        granted = anyio.Event()
        self._waiters[priority].append(granted)
        self._grant_slots()
        try:
            if not granted.is_set():
                await granted.wait()
            yield
        finally:
            if granted.is_set():
                self._in_flight[priority] -= 1
            else:
                self._waiters[priority].remove(granted)
            self._grant_slots()

    def _grant_slots(self) -> None:
        for priority, waiters in self._waiters.items():
            while waiters and self._has_free_slot(priority):
                self._in_flight[priority] += 1
                waiters.popleft().set()

    def _has_free_slot(self, priority: Priority) -> bool:
        if self._in_flight.total() >= self._slot_count:
            return False
        if priority is Priority.SYNC:
            return True
        half = max(1, self._slot_count // 2)
        upload_count = self._in_flight[Priority.UPLOAD]
        background_count = self._in_flight[Priority.BACKGROUND]
        if priority is Priority.UPLOAD:
            # Background reads over their half are not replaced, so uploads do not wait for them.
            return upload_count + min(background_count, half) < self.get_capacity(priority)
        is_contended = self._in_flight[Priority.SYNC] or upload_count
        if is_contended and background_count >= half:
            return False
        return upload_count + background_count < self.get_capacity(priority)
