"""Concurrent work, and how its failures are reported.

anyio raises the failures of tasks as a group. A sync needs either the first failure as a plain
error, or each failure as a value for its result.
"""

import math
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

import anyio
from anyio.abc import TaskGroup

from app.errors import InternalError, SyncError
from app.logs import report_unexpected_error

type Work[T] = Coroutine[Any, Any, T]


@contextmanager
def collect_errors(errors: list[SyncError]) -> Iterator[None]:
    """Append the block's exception to `errors`, and suppress it."""
    try:
        yield
    except SyncError as error:
        # The original's traceback would keep whole responses in memory.
        errors.append(type(error)(str(error)))
    except Exception as error:
        errors.append(InternalError(report_unexpected_error(error)))


async def capture_error[T](work: Awaitable[T]) -> T | SyncError:
    """Return the result of `work`, or its error."""
    errors: list[SyncError] = []
    with collect_errors(errors):
        return await work
    return errors[0]


@contextmanager
def unwrap_exception_group() -> Iterator[None]:
    """Raise the first exception of an enclosed task group, in place of the group."""
    try:
        yield
    except ExceptionGroup as group:
        raise group.exceptions[0] from None


async def gather_pair[T, R](first: Work[T], second: Work[R]) -> tuple[T, R]:
    with unwrap_exception_group():
        return await anyio.gather(first, second)


async def gather_all(*works: Work[object]) -> None:
    await map_concurrently(lambda work: work, works)


async def map_concurrently[T, R](work: Callable[[T], Work[R]], items: Iterable[T]) -> list[R]:
    with unwrap_exception_group():
        return await anyio.amap(work, items)


async def run_workers[T](
    work: Callable[[T], Work[None]], items: Iterable[T], worker_count: int
) -> None:
    """Call `work` for `items` in order, `worker_count` at a time. The first error stops all."""
    pending_items = iter(items)

    async def run_worker(first_item: T) -> None:
        await work(first_item)
        for item in pending_items:
            await work(item)

    await map_concurrently(run_worker, list(islice(pending_items, worker_count)))


class SingleFlight[T]:
    """Work, such as a read, that runs once for all callers that can share its result."""

    def __init__(self, task_group: TaskGroup, work: Callable[[], Work[T]]) -> None:
        self._task_group = task_group
        self._work = work
        self._started_at = -math.inf
        self._task: anyio.TaskHandle[T | SyncError] | None = None

    @property
    def is_finished(self) -> bool:
        return self._task is not None and self._task.status is anyio.TaskHandle.Status.FINISHED

    def start(self, started_after: float = 0) -> anyio.TaskHandle[T | SyncError]:
        """Start the work, unless it has started since `started_after` on the monotonic clock."""
        if self._task is None or self._started_at < started_after:
            self._started_at = time.monotonic()
            self._task = self._task_group.create_task(capture_error(self._work()))
        return self._task

    async def get_result(self, started_after: float = 0) -> T:
        outcome = await self.start(started_after)
        if isinstance(outcome, SyncError):
            raise type(outcome)(str(outcome))
        return outcome
