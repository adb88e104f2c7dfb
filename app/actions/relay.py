"""The relay: a change on a site is uploaded at once, not at the next scheduled run.

A connection that uploads subscribes, in the store, to the sites that it uploads from. Each relay is
a run of that connection: it takes only its lease on the hub, reports to it, and cannot fail the run
that triggered it.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from anyio.abc import TaskGroup

from app.domain.times import DAY
from app.errors import StateUnavailableError
from app.reconcile.context import RunContext
from app.reconcile.request import RunRequest, UploadRequest
from app.reconcile.results import RunResult
from app.storage.typed_store import TypedStore, compute_fingerprint
from app.transport.concurrency import SingleFlight, Work
from app.transport.deadline import Deadline

_SUBSCRIPTION_TTL_SECONDS = 30 * DAY


class UploadRelay:
    """The relays that one run triggers. They run in `task_group`."""

    def __init__(
        self, task_group: TaskGroup, execute: Callable[[RunRequest, float], Work[RunResult]]
    ) -> None:
        self.results: list[RunResult] = []
        self._task_group = task_group
        self._execute = execute
        self._uploads: dict[str, SingleFlight[None]] = {}

    async def trigger_uploads(self, run: RunContext, site_url: str) -> None:
        """Call when a site has changed. Sites that finish together share one upload."""
        changed_at = time.monotonic()
        subscribers = _open_subscriber_store(run, site_url)
        with suppress(StateUnavailableError):  # the subscriber's next scheduled run uploads it
            for connection_id, subscribed_at in (await subscribers.load_all(int)).items():
                if run.now - subscribed_at >= _SUBSCRIPTION_TTL_SECONDS:
                    await subscribers.delete(connection_id)
                elif run.deadline.remaining_seconds:
                    upload = partial(self._run_upload, connection_id, run.deadline)
                    self._uploads.setdefault(connection_id, SingleFlight(self._task_group, upload))
                    self._uploads[connection_id].start(changed_at)

    async def _run_upload(self, connection_id: str, deadline: Deadline) -> None:
        result = await self._execute(UploadRequest(connection_id), deadline.remaining_seconds)
        if not result.skip_reason:
            self.results.append(result)


async def subscribe_to_sites(run: RunContext, site_urls: list[str]) -> None:
    """Record that the run's connection uploads from `site_urls`."""
    with suppress(StateUnavailableError):  # a later run subscribes
        for url in site_urls:
            subscribers = _open_subscriber_store(run, url)
            subscribed_at = await subscribers.load(run.connection.id, int) or 0
            if run.now - subscribed_at > DAY:
                await subscribers.save(run.connection.id, run.now)


def _open_subscriber_store(run: RunContext, site_url: str) -> TypedStore:
    return TypedStore(run.store, f"relay:{compute_fingerprint(site_url)}")
