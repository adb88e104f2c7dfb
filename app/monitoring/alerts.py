"""Sends the alerts that are due, and the heartbeat.

Each channel has its own stored state, so a failing one neither silences another nor makes it
repeat. A replica claims a delivery attempt under the channel's lock and then sends without it.
"""

import logging
from collections.abc import Mapping
from contextlib import suppress
from copy import replace

import anyio

from app.errors import StateUnavailableError
from app.monitoring.channels import (
    TIMEOUT_MESSAGE,
    AlertChannel,
    DeliveryResult,
    parse_alert_channels,
    send_heartbeat,
)
from app.monitoring.conditions import MIN_STALE_AFTER_SECONDS, Health
from app.monitoring.notifications import (
    AlertInputs,
    Delivery,
    NotificationState,
    PendingMessage,
    advance_states,
    advance_store_state,
    finish_delivery,
    start_delivery,
)
from app.monitoring.status_store import StatusStore
from app.settings import Settings
from app.storage.base import Store
from app.storage.locking import hold_lock
from app.storage.overrides import OverrideStore
from app.storage.sqlite import load_recreation_time
from app.storage.typed_store import TypedStore, compute_fingerprint
from app.transport.concurrency import map_concurrently
from app.transport.deadline import Clock
from app.transport.http import HttpClientPool

log = logging.getLogger(__name__)

_LOCK_TTL_SECONDS = 3
_MIN_SEND_SECONDS = 1  # with less time left, a message is left to the next check

type _States = dict[str, NotificationState]


class _Outbox:
    """One channel, and what this process knows of it apart from the store."""

    def __init__(self, channel: AlertChannel, store: Store) -> None:
        self.channel = channel
        self.group = f"alerts:{compute_fingerprint(channel.url)}"
        self.states = TypedStore(store, self.group)
        self.store_alert = NotificationState()
        # By subject. A thread adds to it, even after its caller has stopped waiting.
        self.delivered: dict[str | None, Delivery] = {}


class AlertSender:
    """A failed delivery is logged, and never raised. Each `deadline` is on anyio's clock."""

    def __init__(
        self,
        settings: Settings,
        store: Store,
        http_pool: HttpClientPool,
        status_store: StatusStore,
        clock: Clock,
    ) -> None:
        self._settings = settings
        self._store = store
        self._http_pool = http_pool
        self._status_store = status_store
        self._clock = clock
        self._outboxes: list[_Outbox] | None = None
        self._failing_names: set[str] = set()

    async def send_alerts(self, health: Health, deadline: float) -> None:
        if not self._settings.alert_urls:
            return
        if self._outboxes is None:
            channels = await anyio.to_thread.run_sync(
                parse_alert_channels, self._settings, abandon_on_cancel=True
            )
            self._outboxes = self._outboxes or [
                _Outbox(channel, self._store) for channel in channels
            ]
        if deadline - anyio.current_time() < _MIN_SEND_SECONDS:
            return

        outboxes = self._outboxes
        await map_concurrently(
            lambda outbox: self._send_store_alert(outbox, health, deadline), outboxes
        )
        if health.store_condition is None:
            with suppress(StateUnavailableError):  # the next check finds the store unavailable
                inputs = await self._load_inputs(health)
                await map_concurrently(
                    lambda outbox: self._send_shared_alerts(outbox, inputs, deadline), outboxes
                )

    async def send_heartbeat(self, health: Health, deadline: float) -> None:
        url = self._settings.heartbeat_url
        if url and health.is_fresh:
            result = await send_heartbeat(self._http_pool, url.get_secret_value(), deadline)
            self._log_delivery(result)

    async def _load_inputs(self, health: Health) -> AlertInputs:
        overrides = await OverrideStore(self._store).list_active(health.now)
        return AlertInputs(health, overrides, await load_recreation_time(self._store))

    async def _send_store_alert(self, outbox: _Outbox, health: Health, deadline: float) -> None:
        state = outbox.store_alert
        if delivered := outbox.delivered.pop(None, None):
            state = finish_delivery(state, delivered)
        delay_seconds = self._settings.stale_after_seconds or MIN_STALE_AFTER_SECONDS
        state = advance_store_state(state, health, delay_seconds)
        attempt = start_delivery(state, health.now)
        outbox.store_alert = attempt or state
        if attempt and attempt.pending:
            await self._deliver_message(outbox, None, attempt.pending, deadline)

    async def _send_shared_alerts(
        self, outbox: _Outbox, inputs: AlertInputs, deadline: float
    ) -> None:
        await self._save_deliveries(outbox)
        stored = await outbox.states.load_all(NotificationState)
        if _plan_deliveries(stored, inputs)[0] == stored:
            return

        async with hold_lock(self._store, outbox.group, _LOCK_TTL_SECONDS):
            # Another replica may have sent them meanwhile, from newer records.
            now = self._clock.now()
            health = self._status_store.derive_health(
                await self._status_store.load_records(now), now
            )
            stored = await outbox.states.load_all(NotificationState)
            planned, due = _plan_deliveries(stored, replace(inputs, health=health))
            await _save_states(outbox.states, stored, planned)

        await map_concurrently(
            lambda key: self._deliver_message(outbox, key, due[key], deadline), due
        )
        await self._save_deliveries(outbox)

    async def _save_deliveries(self, outbox: _Outbox) -> None:
        keys = [key for key in list(outbox.delivered) if key is not None]
        if not keys:
            return
        async with hold_lock(self._store, outbox.group, _LOCK_TTL_SECONDS):
            for key in keys:
                delivered = outbox.delivered.get(key)
                state = await outbox.states.load(key, NotificationState)
                if delivered and state:
                    await outbox.states.save(key, finish_delivery(state, delivered), expires=False)
                if outbox.delivered.get(key) is delivered:
                    outbox.delivered.pop(key, None)

    async def _deliver_message(
        self, outbox: _Outbox, key: str | None, pending: PendingMessage, deadline: float
    ) -> None:
        def send_message() -> str | None:
            error, recipients = outbox.channel.send_message(
                pending.message, pending.delivered_recipients
            )
            if recipients:
                outbox.delivered[key] = Delivery(pending, recipients, is_complete=error is None)
            return error

        error: str | None = TIMEOUT_MESSAGE
        with anyio.CancelScope(deadline=deadline):
            error = await anyio.to_thread.run_sync(send_message, abandon_on_cancel=True)
        self._log_delivery(DeliveryResult(outbox.channel.name, error))

    def _log_delivery(self, result: DeliveryResult) -> None:
        """Log the start and the end of an outage, and nothing between."""
        if result.error and result.name not in self._failing_names:
            self._failing_names.add(result.name)
            log.warning("%s failed, and will be retried. %s", result.name, result.error)
        elif not result.error and result.name in self._failing_names:
            self._failing_names.remove(result.name)
            log.info("%s has recovered.", result.name)


def _plan_deliveries(
    stored: Mapping[str, NotificationState], inputs: AlertInputs
) -> tuple[_States, dict[str, PendingMessage]]:
    """Return the states to store, and the messages to send after that."""
    states = advance_states(stored, inputs)
    due = {}
    for key, state in states.items():
        attempt = start_delivery(state, inputs.health.now)
        if attempt and attempt.pending:
            states[key] = attempt
            due[key] = attempt.pending
    return states, due


async def _save_states(store: TypedStore, stored: _States, planned: _States) -> None:
    for key in stored.keys() - planned.keys():
        await store.delete(key)
    for key, state in planned.items():
        if state != stored.get(key):
            await store.save(key, state, expires=False)
