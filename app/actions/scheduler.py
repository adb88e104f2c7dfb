"""A cron scheduler, for connections that the Gundi portal does not trigger."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime

import anyio
from anyio.abc import TaskGroup
from cronsim import CronSim

from app.actions.connection_catalog import fetch_connection
from app.actions.connections_file import FileDirectory
from app.actions.runner import Runner
from app.errors import SyncError
from app.integrations.base import Action
from app.integrations.registry import get_integration_type
from app.reconcile.connection import Connection, ConnectionDirectory
from app.reconcile.request import ActionRole, ActionTrigger
from app.transport.deadline import Clock

log = logging.getLogger(__name__)

_RELOAD_INTERVAL_SECONDS = 30
# A scheduled run that is later than this, as after a system suspend, is dropped.
_MISFIRE_GRACE_SECONDS = 60
_POLL_INTERVAL_SECONDS = 0.25


async def run_scheduler(
    runner: Runner, directory: ConnectionDirectory, integration_ids: Sequence[str], runs: TaskGroup
) -> None:
    """Start each action in `runs` at the times of its crontab, in UTC, until cancelled.

    It schedules every connection of a connections file, or else the portal's `integration_ids`.
    """
    clock = runner.clock
    connections: dict[str, Connection] = {}
    checked_at = clock.now()
    loaded_at = 0
    while True:
        if not 0 <= clock.now() - loaded_at < _RELOAD_INTERVAL_SECONDS:
            loaded_at = clock.now()
            connections = await load_scheduled_connections(
                directory, clock, integration_ids, connections
            )
        await anyio.sleep(_POLL_INTERVAL_SECONDS)
        now = clock.now()
        if now > checked_at:
            window_start = max(checked_at, now - _MISFIRE_GRACE_SECONDS)
            for trigger in _iter_due_triggers(connections.values(), window_start, now):
                runs.start_soon(runner.execute, trigger)
        checked_at = now


async def load_scheduled_connections(
    directory: ConnectionDirectory,
    clock: Clock,
    integration_ids: Sequence[str],
    previous: dict[str, Connection],
) -> dict[str, Connection]:
    """A connection that fails to load keeps its `previous` schedule; its runs report the error."""
    try:
        keys = directory.list_names() if isinstance(directory, FileDirectory) else integration_ids
    except SyncError as error:
        log.error("The schedule could not be read: %s", error)
        return previous
    connections = {key: previous[key] for key in keys if key in previous}
    for key in keys:
        try:
            connection = await fetch_connection(directory, key, clock)
            get_integration_type(connection.type)  # raises for an unsupported type
            connections[key] = connection
        except SyncError as error:
            log.error("The schedule of %s could not be read: %s", key, error)
    return connections


def iter_crontabs(connection: Connection) -> Iterator[tuple[Action, str]]:
    for action in get_integration_type(connection.type).actions:
        crontab = action.crontab
        if action.role is ActionRole.SYNC and connection.schedule:
            crontab = connection.schedule
        if crontab:
            yield action, crontab


def _iter_due_triggers(
    connections: Iterable[Connection], after: int, until: int
) -> Iterator[ActionTrigger]:
    for connection in connections:
        for action, crontab in iter_crontabs(connection):
            next_time = next(CronSim(crontab, datetime.fromtimestamp(after, UTC)))
            if next_time.timestamp() <= until:
                yield ActionTrigger(connection.id, action.id, is_scheduled=True)
