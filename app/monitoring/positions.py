"""The daily check for implausible positions, whose result the digest reports."""

from copy import replace

import anyio

from app.domain.model import get_serials
from app.domain.times import DAY
from app.geography.plausibility import find_position_error
from app.monitoring.records import (
    MAX_LISTED_SETS,
    ConnectionRecord,
    ImplausiblePositions,
    NamedSet,
)
from app.monitoring.status_store import StatusStore
from app.reconcile.request import SyncRequest
from app.reconcile.results import RunResult

_CHECK_TIMEOUT_SECONDS = 0.25


class PositionChecker:
    """Checks in a thread. The result for a large fleet is stored by a later run."""

    def __init__(self, status_store: StatusStore) -> None:
        self._status_store = status_store
        self._started_at: dict[str, int] = {}
        self._finished: dict[str, ImplausiblePositions] = {}

    async def check_positions_if_due(self, record: ConnectionRecord, result: RunResult) -> None:
        connection_id = result.request.connection_id

        def check_positions() -> None:
            self._finished[connection_id] = _find_implausible_positions(result)

        if self._is_due(record, result):
            self._started_at[connection_id] = result.started_at
            with anyio.move_on_after(_CHECK_TIMEOUT_SECONDS):
                await anyio.to_thread.run_sync(check_positions, abandon_on_cancel=True)
        if found := self._finished.pop(connection_id, None):
            await self._status_store.update_record(
                connection_id,
                lambda stored: stored and replace(stored, implausible_positions=found),
            )

    def _is_due(self, record: ConnectionRecord, result: RunResult) -> bool:
        request = result.request
        if not (isinstance(request, SyncRequest) and request.is_scheduled):
            return False
        stored = record.implausible_positions
        checked_at = self._started_at.get(request.connection_id, 0)
        checked_at = max(checked_at, stored.checked_at if stored else 0)
        is_source_read = any(site.has_snapshot for site in result.sites)
        return is_source_read and abs(result.started_at - checked_at) >= DAY


def _find_implausible_positions(result: RunResult) -> ImplausiblePositions:
    sets = []
    for gear in result.iter_desired_sets():
        is_synced = gear.is_live and gear.id and not gear.validation_error
        if is_synced and (error := find_position_error(gear.positions)):
            sets.append(NamedSet(gear.id, error, gear.id, get_serials(gear)))
    return ImplausiblePositions(result.started_at, len(sets), sets[:MAX_LISTED_SETS])
