"""The reconcile loop: read, plan and write, repeated while the plan has queries.

Each target of a connection runs this loop under its own lease, so one that hangs delays no other.
"""

import math
import time
from collections.abc import Callable
from typing import Any

import anyio

from app.errors import LeaseUnavailableError, SyncError, UnavailableError
from app.reconcile.blocked import CircuitBreaker
from app.reconcile.context import RunContext
from app.reconcile.plan import (
    Plan,
    is_backlog_fetch,
    limit_to_hauls,
    merge_plans,
    split_slow_plan,
    split_unread_plan,
)
from app.reconcile.queries import FetchAllSets, FetchChanges, Query
from app.reconcile.results import TargetResult, merge_passes
from app.reconcile.target import Target
from app.reconcile.target_lease import TargetLease
from app.reconcile.write_queue import WriteQueue
from app.reconcile.write_recorder import WriteRecorder
from app.transport.concurrency import collect_errors

MAX_PASSES = 200
_MAX_REREADS = 40  # each takes up to four passes
_REREAD_POLL_SECONDS = 0.5
_BACKLOG_FETCH_TIME_FRACTION = 0.4  # of the time left


async def reconcile_target(
    target: Target[Any],
    lease: TargetLease,
    breaker: CircuitBreaker,
    recorder: WriteRecorder,
    run: RunContext,
) -> TargetResult:
    """Bring `target` in sync. A failure is returned in the result, with the writes before it."""
    plans: list[Plan] = []
    errors: list[SyncError] = []
    async with anyio.create_task_group() as task_group:
        queue = WriteQueue(target, lease.lease, task_group, recorder)
        try:
            with collect_errors(errors):
                await _run_passes(target, lease, queue, breaker, run, plans.append)
            if any(isinstance(error, LeaseUnavailableError) for error in errors):
                breaker.mark_contended(target)
            queue.clear()
            await queue.wait_until_idle()
        finally:
            breaker.mark_planned(target)
            await lease.release()

    complete_plans = [plan for plan in plans if not plan.blocking_queries]
    # A run that wrote part of a backlog before it had read all of it still says what is left.
    reported_plans = complete_plans or (plans if queue.started_changes else [])
    unsent = queue.select_unsent(reported_plans[-1].changes) if reported_plans else []
    result = TargetResult(
        target.name,
        target.url,
        target.is_site,
        run.request.is_dry_run,
        planned_changes=[*queue.started_changes, *unsent],
        writes=queue.results,
        errors=[*queue.errors, *errors],
    )
    return target.add_result_details(merge_passes(result, complete_plans))


async def _run_passes(
    target: Target[Any],
    lease: TargetLease,
    queue: WriteQueue,
    breaker: CircuitBreaker,
    run: RunContext,
    on_plan: Callable[[Plan], None],
) -> None:
    request = run.request
    if not request.includes_history:
        await lease.acquire()
    queries: frozenset[Query] = frozenset([FetchChanges(lease.acquired_at)])
    rereads = _RereadWaiter(lease, queue)
    is_slow = False  # whether a backlog's sets took too long to fetch together

    for _ in range(MAX_PASSES):
        read_started_at = time.monotonic()
        timeout_seconds = math.inf if is_slow else _get_read_timeout(target, queries, run)
        with anyio.move_on_after(timeout_seconds) as read_scope:
            await target.run_queries(queries)
        is_slow |= read_scope.cancelled_caught
        rereads.add_read_time(time.monotonic() - read_started_at)

        plan = await _build_plan(target, run)
        plan = await breaker.filter_plan(target, plan, queue.started_changes, lease.is_acquired)
        on_plan(plan)

        # Another replica may have written since a read that was made without the lease.
        needs_lease = plan.has_unsaved_state or queue.select_unsent(plan.changes)
        if needs_lease and not lease.is_acquired and not request.is_preview:
            await lease.acquire()
            queries = frozenset([FetchChanges(lease.acquired_at)])
            continue

        if plan.blocking_queries:
            if is_slow:
                safe_changes = breaker.select_safe_changes(plan, queue.started_changes)
                ready_changes, queries = split_slow_plan(plan, safe_changes)
            else:
                ready_changes, queries = split_unread_plan(plan)
            if FetchAllSets() in queries:
                await lease.release()
            if ready_changes and not request.is_dry_run:
                await queue.replace_changes(ready_changes)
            continue

        if not request.is_dry_run:
            await queue.replace_changes(plan.changes)
        if await rereads.wait_for_request():
            breaker.mark_contended(target)
            queries = frozenset([FetchChanges(time.monotonic())])
            continue

        if lease.is_acquired:
            lease.lease.raise_if_lost()
        if not request.is_preview:
            await target.save_state(lease.lease)
        await lease.release()
        queries = plan.deferred_queries
        if not queries or queue.is_aborted:
            return

    raise UnavailableError(
        f"The plan for {target.name} still had queries after {MAX_PASSES} passes. "
        "The next run retries."
    )


def _get_read_timeout(target: Target[Any], queries: frozenset[Query], run: RunContext) -> float:
    """A fetch counts only in its own run, so it must leave that run time to write."""
    is_sync = not (run.request.is_dry_run or run.request.haul_set_ids)
    if target.is_site and is_sync and is_backlog_fetch(queries):
        return _BACKLOG_FETCH_TIME_FRACTION * run.deadline.remaining_seconds
    return math.inf


async def _build_plan(target: Target[Any], run: RunContext) -> Plan:
    """Plan batch by batch, so that lease renewals and other targets are not starved."""
    batch_plans = []
    for snapshot in target.take_snapshots():
        batch_plans.append(target.build_plan(snapshot))
        await run.deadline.checkpoint()
    plan = target.record_plan(merge_plans(batch_plans))
    if run.request.haul_set_ids:
        return limit_to_hauls(plan, run.request.haul_set_ids)
    return plan


class _RereadWaiter:
    """Waits for the queued writes, unless another run asks the lease's holder to read again."""

    def __init__(self, lease: TargetLease, queue: WriteQueue) -> None:
        self._lease = lease
        self._queue = queue
        self._read_seconds = 0.0
        self._remaining_count = _MAX_REREADS

    def add_read_time(self, seconds: float) -> None:
        self._read_seconds += seconds

    async def wait_for_request(self) -> bool:
        """Return True for a re-read request, or False once the queue is idle."""
        # Writing for as long as the last read took guarantees progress under constant requests.
        write_seconds, self._read_seconds = self._read_seconds, 0
        with anyio.move_on_after(write_seconds):
            await self._queue.wait_until_idle()

        while True:
            is_idle = self._queue.is_idle
            may_reread = self._remaining_count > 0 and not self._queue.is_aborted
            if may_reread and await self._lease.take_reread_request():
                # With nothing queued, only one request is served before the lease is released.
                self._remaining_count = 0 if is_idle else self._remaining_count - 1
                return True
            if is_idle:
                return False
            with anyio.move_on_after(_REREAD_POLL_SECONDS):
                await self._queue.wait_until_idle()
