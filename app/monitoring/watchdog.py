"""Checks health after each run and between runs, since in the worst outage no run comes."""

import logging
from contextlib import suppress

import anyio

from app.errors import StateUnavailableError
from app.monitoring.alerts import AlertSender
from app.monitoring.channels import DELIVERY_TIMEOUT_SECONDS
from app.monitoring.conditions import Condition, ConditionCode, Health
from app.monitoring.inventory import Inventory
from app.monitoring.status_store import StatusStore
from app.transport.concurrency import capture_error, gather_pair
from app.transport.deadline import Clock

log = logging.getLogger(__name__)

_SAVE_GRACE_SECONDS = 0.3  # after the deadline, to store which messages were delivered
_LOOKUP_TIME_FRACTION = 0.4  # of the time limit

type _ConditionKey = tuple[str, ConditionCode, str | None]


class Watchdog:
    """Refreshes the records, logs the conditions, and sends what is due. No method raises."""

    def __init__(
        self,
        status_store: StatusStore,
        inventory: Inventory,
        alert_sender: AlertSender,
        clock: Clock,
    ) -> None:
        self._status_store = status_store
        self._inventory = inventory
        self._alert_sender = alert_sender
        self._clock = clock
        self._logged_keys: set[_ConditionKey] = set()

    async def check_after_run(self, deadline: float) -> None:
        """Send the alerts and the heartbeat by `deadline`, which is on anyio's clock."""
        with anyio.CancelScope(deadline=deadline + _SAVE_GRACE_SECONDS):
            await capture_error(self._check_health(deadline, with_heartbeat=True))

    async def check_between_runs(self) -> None:
        with self._status_store.limit_wait(DELIVERY_TIMEOUT_SECONDS):
            await self._status_store.probe_write()
        deadline = anyio.current_time() + DELIVERY_TIMEOUT_SECONDS
        with anyio.CancelScope(deadline=deadline + _SAVE_GRACE_SECONDS):
            await capture_error(self._check_health(deadline, with_heartbeat=False))

    async def _check_health(self, deadline: float, with_heartbeat: bool) -> None:
        health = await self._load_health(deadline)
        if health is None:
            return
        self._log_conditions(health)
        sending = self._alert_sender.send_alerts(health, deadline)
        if with_heartbeat:
            await gather_pair(sending, self._alert_sender.send_heartbeat(health, deadline))
        else:
            await sending

    async def _load_health(self, deadline: float) -> Health | None:
        """Return None if there is no time to read the store, and it is not known to have failed."""
        health = None
        with anyio.move_on_after((deadline - anyio.current_time()) * _LOOKUP_TIME_FRACTION):
            health = await self._status_store.get_health(self._clock.now())
            with suppress(StateUnavailableError):
                if not health.store_condition and await self._inventory.refresh_records(health):
                    health = await self._status_store.get_health(self._clock.now())
        if health is None and self._status_store.has_failure:
            return self._status_store.derive_health({}, self._clock.now())
        return health

    def _log_conditions(self, health: Health) -> None:
        """Log each condition when this process first sees it, and when it ends."""
        active: dict[_ConditionKey, Condition] = {
            (connection.id, condition.code, condition.target_name): condition
            for connection in health.connections.values()
            for condition in connection.conditions
            if condition is not health.store_condition
        }
        if health.store_condition:
            active["", ConditionCode.STORE_UNAVAILABLE, None] = health.store_condition
        # While the store is unavailable, the other conditions are unknown.
        ended_keys = set() if health.store_condition else self._logged_keys - active.keys()

        for key in active.keys() - self._logged_keys:
            _log_condition(logging.WARNING, key, health, f"is active. {active[key].message}")
        for key in ended_keys:
            _log_condition(logging.INFO, key, health, "has ended.")
        self._logged_keys = (self._logged_keys | active.keys()) - ended_keys


def _log_condition(level: int, key: _ConditionKey, health: Health, text: str) -> None:
    connection_id, code, target_name = key
    connection = health.connections.get(connection_id)
    connection_name = connection.record.name if connection else connection_id
    fields = {
        "integration_id": connection_id,
        "connection": connection_name,
        "destination": target_name,
        "code": code,
    }
    subject = ", ".join(filter(None, (connection_name, target_name))) or "State store"
    log.log(level, "%s: %s %s", subject, code, text, extra={"fields": fields})
