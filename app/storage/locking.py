"""A short-lived lock around a read-modify-write of the store."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import anyio

from app.errors import StateUnavailableError
from app.storage.base import Store

_POLL_INTERVAL_SECONDS = 0.02
_RELEASE_TIMEOUT_SECONDS = 0.4


@asynccontextmanager
async def hold_lock(store: Store, name: str, ttl_seconds: float) -> AsyncIterator[None]:
    """The lock is not renewed, so the block must take less than `ttl_seconds`."""
    lock = store.create_lock(name, ttl_seconds)
    timeout_seconds = ttl_seconds + 1  # long enough for a crashed holder's lock to expire
    deadline = anyio.current_time() + timeout_seconds
    while not await lock.acquire():
        if anyio.current_time() > deadline:
            raise StateUnavailableError(
                f"Acquiring lock {name} in the state store ({store.description}) "
                f"timed out after {timeout_seconds:g} s."
            )
        await anyio.sleep(_POLL_INTERVAL_SECONDS)
    try:
        yield
    finally:
        with (
            anyio.move_on_after(_RELEASE_TIMEOUT_SECONDS, shield=True),
            suppress(StateUnavailableError),
        ):  # an unreleased lock expires
            await lock.release()
