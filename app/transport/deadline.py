"""A run's clock, its time limit, and the retry policy.

Every wait for another service goes through the run's `Deadline`. At the time limit or a shutdown
that wait raises an ordinary error, so the run can still save its state and report.
"""

import logging
import math
import random
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

import anyio
import anyio.lowlevel
from tenacity import AsyncRetrying, RetryCallState, retry_if_exception_type

from app.errors import RunAbortedError, ShutdownError, UnreachableError

log = logging.getLogger(__name__)

RETRY_DELAYS_SECONDS = (1, 3, 9)
SETS_PER_CHECKPOINT = 2000  # to process between two calls of `Deadline.checkpoint`
_SHUTDOWN_GRACE_SECONDS = 2  # for requests in flight
_TIMER_TOLERANCE_SECONDS = 0.01


class Clock:
    """Wall time and sleeps. Tests replace it."""

    def now(self) -> int:
        return int(time.time())

    async def sleep(self, seconds: float) -> None:
        await anyio.sleep(seconds)


class Deadline:
    """The time limit of one run."""

    def __init__(self, timeout_seconds: float, clock: Clock) -> None:
        self.clock = clock
        self.timeout_seconds = timeout_seconds
        self._expires_at = time.monotonic() + timeout_seconds
        self._cancel_scopes: set[anyio.CancelScope] = set()
        self._is_shutting_down = False

    @property
    def remaining_seconds(self) -> float:
        if self._is_shutting_down:
            return 0
        return max(0, self._expires_at - time.monotonic())

    def shut_down(self) -> None:
        self._is_shutting_down = True
        for scope in self._cancel_scopes:
            scope.deadline = min(scope.deadline, anyio.current_time() + _SHUTDOWN_GRACE_SECONDS)

    def raise_if_expired(self) -> None:
        if not self.remaining_seconds:
            raise self._build_abort_error()

    async def checkpoint(self) -> None:
        """Call between pieces of CPU-bound work, so that lease renewals and other runs proceed."""
        await anyio.lowlevel.checkpoint()
        self.raise_if_expired()

    @asynccontextmanager
    async def limit_wait(
        self, service_name: str, timeout_seconds: float = math.inf
    ) -> AsyncIterator[None]:
        """Limit the total time of the block, so that a response that trickles in also ends."""
        self.raise_if_expired()
        with anyio.move_on_after(min(timeout_seconds, self.remaining_seconds)) as scope:
            self._cancel_scopes.add(scope)
            try:
                yield
            finally:
                self._cancel_scopes.discard(scope)
        if not scope.cancelled_caught:
            return
        if self.remaining_seconds < _TIMER_TOLERANCE_SECONDS:
            raise self._build_abort_error(f" It was waiting for {service_name}.")
        raise UnreachableError(
            f"A request to {service_name} timed out after {timeout_seconds:g} s. "
            "The next run retries."
        )

    async def sleep(self, seconds: float, service_name: str) -> None:
        async with self.limit_wait(service_name):
            await self.clock.sleep(seconds)

    async def call_with_retries[T](
        self, service_name: str, attempt: Callable[[], Awaitable[T]]
    ) -> T:
        """Call `attempt` again after each UnreachableError, while retries and time remain."""

        def should_stop(state: RetryCallState) -> bool:
            is_last_attempt = state.attempt_number > len(RETRY_DELAYS_SECONDS)
            return is_last_attempt or state.upcoming_sleep >= self.remaining_seconds

        def log_retry(state: RetryCallState) -> None:
            log.debug("Retrying a request to %s in %.1f s", service_name, state.upcoming_sleep)

        # tenacity awaits the result only of a function that is declared async, not of a lambda.
        async def run_attempt() -> T:
            return await attempt()

        policy = AsyncRetrying(
            retry=retry_if_exception_type(UnreachableError),
            wait=_get_retry_delay,
            stop=should_stop,
            sleep=lambda seconds: self.sleep(seconds, service_name),
            before_sleep=log_retry,
            reraise=True,
        )
        return await policy(run_attempt)

    def _build_abort_error(self, detail: str = "") -> RunAbortedError:
        if self._is_shutting_down:
            return ShutdownError("The service is shutting down. The next run resumes from here.")
        return RunAbortedError(
            f"The run reached its time limit of {self.timeout_seconds:g} s "
            f"(MAX_ACTION_EXECUTION_TIME).{detail}"
        )


def _get_retry_delay(state: RetryCallState) -> float:
    error = state.outcome and state.outcome.exception()
    if isinstance(error, UnreachableError) and error.retry_after is not None:
        return error.retry_after
    delay_index = min(state.attempt_number, len(RETRY_DELAYS_SECONDS)) - 1
    return RETRY_DELAYS_SECONDS[delay_index] * random.uniform(0.9, 1.1)
