"""The write queue of one target in one run.

A new plan replaces the queued changes. Writes in flight continue, and changes that share a set or
a device with one of them wait for it. No change is sent twice.
"""

from collections import deque
from collections.abc import Hashable, Sequence
from contextlib import aclosing
from typing import Any

import anyio
from anyio.abc import TaskGroup

from app.domain.model import Change, get_hardware_ids
from app.errors import SyncError
from app.reconcile.results import WriteResult
from app.reconcile.target import Target
from app.reconcile.write_recorder import WriteRecorder
from app.storage.lease import Lease
from app.transport.concurrency import capture_error
from app.transport.executor import ErrorTracker


class WriteQueue:
    def __init__(
        self,
        target: Target[Any],
        lease: Lease,
        task_group: TaskGroup,
        recorder: WriteRecorder,
    ) -> None:
        self.results: list[WriteResult] = []
        self._target = target
        self._lease = lease
        self._task_group = task_group
        self._recorder = recorder
        self._error_tracker = ErrorTracker(target.max_concurrency)
        self._queued_groups: deque[list[Change]] = deque()
        self._started_changes: dict[Hashable, Change] = {}
        self._in_flight_keys: set[str] = set()
        self._in_flight_count = 0
        self._idle = anyio.Event()
        self._idle.set()

    @property
    def errors(self) -> list[SyncError]:
        return self._error_tracker.errors

    @property
    def is_aborted(self) -> bool:
        return self._error_tracker.is_aborted

    @property
    def is_idle(self) -> bool:
        return self._idle.is_set()

    @property
    def started_changes(self) -> list[Change]:
        return list(self._started_changes.values())

    def select_unsent(self, changes: Sequence[Change]) -> list[Change]:
        return [
            change for change in changes if _get_change_key(change) not in self._started_changes
        ]

    async def replace_changes(self, changes: Sequence[Change]) -> None:
        self.clear()
        unsent = self.select_unsent(changes)
        if unsent and not self.is_aborted:
            self._queued_groups.extend(await self._target.prepare_changes(unsent, self._lease))
            self._recorder.record_planned_count(len(self._started_changes) + len(unsent))
            self._start_groups()

    def clear(self) -> None:
        self._queued_groups.clear()

    async def wait_until_idle(self) -> None:
        await self._idle.wait()

    def _start_groups(self) -> None:
        if self.is_aborted:
            self.clear()
        waiting_groups = []
        while self._queued_groups and self._in_flight_count < self._target.max_concurrency:
            group = self._queued_groups.popleft()
            keys = {change.gear.id for change in group}
            keys.update(*(get_hardware_ids(change.gear) for change in group))
            if keys.isdisjoint(self._in_flight_keys):
                self._start_group(group, keys)
            else:
                waiting_groups.append(group)
        self._queued_groups.extendleft(reversed(waiting_groups))

    def _start_group(self, group: list[Change], keys: set[str]) -> None:
        self._recorder.begin_writes()
        if self.is_idle:
            self._idle = anyio.Event()
        self._in_flight_count += 1
        self._in_flight_keys |= keys
        self._started_changes |= {_get_change_key(change): change for change in group}
        self._task_group.start_soon(self._run_group, group, keys)

    async def _run_group(self, group: list[Change], keys: set[str]) -> None:
        if error := await capture_error(self._apply_group(group)):
            self._error_tracker.record_outcome(error)
        self._in_flight_count -= 1
        self._in_flight_keys -= keys
        self._start_groups()
        if self._in_flight_count == 0:
            self._idle.set()

    async def _apply_group(self, group: list[Change]) -> None:
        last_error = None
        async with aclosing(self._target.apply_changes(group, self._lease)) as results:
            async for result in results:
                self.results.append(result)
                self._recorder.record_write(result)
                # The changes of a failed batch share one error, which counts once.
                if result.error is None or result.error is not last_error:
                    self._error_tracker.record_outcome(result.error)
                last_error = result.error


def _get_change_key(change: Change) -> Hashable:
    """Omits the haul and update times, which a plan may take from the clock."""
    devices = tuple((device.id, device.position, device.deployed) for device in change.gear.devices)
    return change.gear.id, change.change_type, devices
