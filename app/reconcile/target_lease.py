"""A run's lease on one target, and the re-read requests that other runs leave for its holder."""

import time
from contextlib import AsyncExitStack, suppress

from app.errors import LeaseUnavailableError, StateUnavailableError
from app.reconcile.context import RunContext
from app.reconcile.request import LEASE_RETRY_TIMEOUT_SECONDS
from app.storage.typed_store import TypedStore


class TargetLease:
    """Acquired and released by the same task, any number of times."""

    def __init__(self, run: RunContext, target_key: str) -> None:
        self.lease = run.create_lease(target_key)
        self.is_acquired = False
        self.acquired_at = 0.0  # on the monotonic clock; writes need a read that began later
        self._run = run
        self._timeout_seconds = run.request.lease_timeout_seconds
        self._reread_key = run.get_lease_name(target_key)
        self._reread_requests = TypedStore(run.store, "reread")
        self._exit_stack = AsyncExitStack()

    async def try_acquire(self) -> bool:
        """Take the lease if it is free. `acquire` must follow, as that starts its renewal."""
        with suppress(StateUnavailableError):  # `acquire` raises it again
            if await self.lease.try_acquire():
                await self._start_holding()
        return self.lease.is_held

    async def acquire(self) -> None:
        """Raises LeaseUnavailableError after the request's timeout."""
        was_held = self.lease.is_held
        try:
            await self._hold_lease(self._timeout_seconds)
        except LeaseUnavailableError:
            if not self._run.request.is_scheduled_sync:
                raise
            await self._reread_requests.save(self._reread_key, True)
            await self._hold_lease(0)  # the holder may have released it without seeing the request
        if not was_held:
            await self._start_holding()
        self.is_acquired = True
        self._timeout_seconds = max(self._timeout_seconds, LEASE_RETRY_TIMEOUT_SECONDS)

    async def release(self) -> None:
        self.is_acquired = False
        await self._exit_stack.aclose()

    async def take_reread_request(self) -> bool:
        """Delete the target's re-read request, and return whether there was one."""
        request = self._run.request
        if request.is_preview or request.haul_set_ids or not self.lease.is_held:
            return False  # such a run does not write what the requester would
        with suppress(StateUnavailableError):  # the next scheduled run reads the changes
            if await self._reread_requests.load(self._reread_key, bool):
                await self._reread_requests.delete(self._reread_key)
                return True
        return False

    async def _hold_lease(self, timeout_seconds: float) -> None:
        holding = self.lease.hold(self._run.deadline, timeout_seconds)
        await self._exit_stack.enter_async_context(holding)

    async def _start_holding(self) -> None:
        await self.take_reread_request()  # the read that follows serves it
        self.acquired_at = time.monotonic()
