"""One writer at a time across all replicas.

A lease is a lock that expires unless its holder renews it, so a crash frees it within seconds. Each
target of a connection has its own. Every write checks the lease just before it is sent.
"""

import math
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import anyio

from app.errors import LeaseUnavailableError, RunAbortedError, StateUnavailableError
from app.storage.base import Lock, Store
from app.transport.concurrency import unwrap_exception_group
from app.transport.deadline import Deadline

LEASE_TTL_SECONDS = 12
_RENEW_INTERVAL_SECONDS = 1
_POLL_INTERVAL_SECONDS = 0.1


class Lease:
    """The right to write to one target. Without a `store`, for a dry run, it is always held."""

    def __init__(self, store: Store | None, name: str) -> None:
        self._lock = store.create_lock(name, LEASE_TTL_SECONDS) if store else None
        self._expires_at = 0 if store else math.inf

    @property
    def is_held(self) -> bool:
        # A process that was suspended can resume its writes before its renewal task runs.
        return time.monotonic() < self._expires_at

    def raise_if_lost(self) -> None:
        if not self.is_held:
            raise RunAbortedError(
                "The run lost its lease, and stopped writing. Check the state store."
            )

    async def try_acquire(self) -> bool:
        requested_at = time.monotonic()
        if self._lock and not self.is_held and await self._lock.acquire():
            self._expires_at = requested_at + LEASE_TTL_SECONDS
        return self.is_held

    @asynccontextmanager
    async def hold(self, deadline: Deadline, timeout_seconds: float) -> AsyncIterator[None]:
        """Wait up to `timeout_seconds` for the lease, renew it in the block, and release it."""
        timeout_at = time.monotonic() + timeout_seconds
        while not await self.try_acquire():
            is_timed_out = time.monotonic() + _POLL_INTERVAL_SECONDS >= timeout_at
            if is_timed_out or deadline.remaining_seconds <= 2 * _POLL_INTERVAL_SECONDS:
                raise LeaseUnavailableError(
                    "Another run of this connection holds the lease. Retry when it has finished."
                )
            await anyio.sleep(_POLL_INTERVAL_SECONDS)
        with unwrap_exception_group():
            async with anyio.create_task_group() as tasks:
                done = anyio.Event()
                if self._lock:
                    tasks.start_soon(self._renew_until_done, self._lock, done)
                try:
                    yield
                finally:
                    done.set()

    async def _renew_until_done(self, lock: Lock, done: anyio.Event) -> None:
        try:
            while self.is_held:
                with anyio.move_on_after(_RENEW_INTERVAL_SECONDS):
                    await done.wait()
                    return
                requested_at = time.monotonic()
                with suppress(StateUnavailableError):  # it stays held until it expires
                    is_renewed = await lock.renew()
                    self._expires_at = requested_at + LEASE_TTL_SECONDS if is_renewed else 0
        finally:
            self._expires_at = 0
            # A lock that cannot be released expires.
            with anyio.CancelScope(shield=True), suppress(StateUnavailableError):
                await lock.release()
