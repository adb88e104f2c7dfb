"""The alert state machine: which messages are due on one channel. It is pure.

Each subject (a connection, the digest, the store) has a `NotificationState`. A transition puts a
message in `pending`, where it stays until it is delivered or a newer one replaces it. Every
message names all of its connection's active conditions, so a replaced one loses none.
"""

from collections.abc import Callable, Mapping, Sequence
from copy import replace
from dataclasses import dataclass

from msgspec import Struct, field

from app.domain.overrides import Override
from app.domain.times import DAY, HOUR, MINUTE
from app.monitoring import messages
from app.monitoring.advice import STORE_ADVICE, Advice, get_condition_advice
from app.monitoring.conditions import (
    Condition,
    ConditionCode,
    ConnectionHealth,
    Health,
    derive_health,
)
from app.monitoring.digest import build_digest
from app.monitoring.messages import AlertMessage
from app.monitoring.records import ConnectionRecord

# These share a namespace with connection IDs, which are never empty and never upper case.
_DIGEST_KEY = ""
_LOST_STATE_KEY = "LOST_STATE"

_FLAPPING_WINDOW_SECONDS = HOUR
_MAX_GROUPING_SECONDS = 5 * MINUTE
_FIRST_RETRY_SECONDS = MINUTE
_MAX_RETRY_SECONDS = 4 * HOUR
_STALE_CAUSES = (ConditionCode.CREDENTIALS_REJECTED, ConditionCode.CONFIGURATION_INVALID)

_LEGACY_CONNECTION_LABEL = "The connection"
_LEGACY_CODES = {
    "credentials": ConditionCode.CREDENTIALS_REJECTED,
    "brake": ConditionCode.CHANGES_BLOCKED,
    "stale": ConditionCode.STALE,
}

type _ConditionKey = tuple[ConditionCode, str | None]


class TrackedCondition(Struct, frozen=True):
    """A condition that is alerted, or that was resolved in the last hour."""

    code: ConditionCode
    target_name: str | None
    since: int
    last_success: int | None = None  # of its target, when it was alerted
    is_flapping: bool = False
    inactive_since: int | None = None
    resolved_at: int | None = None


class PendingMessage(Struct, frozen=True):
    """A message that is not known to have been delivered."""

    message: AlertMessage
    created_at: int
    attempt_count: int = 0
    last_attempt: int = 0
    delivered_recipients: frozenset[int] = frozenset()  # of a URL that has several


class Delivery(Struct, frozen=True):
    """An attempt that reached at least one recipient."""

    pending: PendingMessage
    recipients: frozenset[int]
    is_complete: bool


class NotificationState(Struct, frozen=True):
    """What one channel has been sent about one subject."""

    last_alerted: int = field(default=0, name="at")
    name: str = ""
    conditions: list[TrackedCondition] = []
    pending: PendingMessage | None = None
    legacy_causes: dict[str, str] = field(default_factory=dict, name="causes")  # of 1.1.0


@dataclass(frozen=True)
class AlertInputs:
    """Everything that the shared alerts are derived from."""

    health: Health
    overrides: Sequence[Override] = ()
    store_recreated_at: int | None = None


def advance_states(
    states: Mapping[str, NotificationState], inputs: AlertInputs
) -> dict[str, NotificationState]:
    """Return the state of each subject after `inputs`. A finished subject is left out."""
    health, now = inputs.health, inputs.health.now
    advanced = dict(states)
    for connection_id, connection in health.connections.items():
        state = _upgrade_state(states.get(connection_id, NotificationState()))
        advanced[connection_id] = _advance_connection(state, connection, now)

    for key in states.keys() - health.connections.keys() - {_DIGEST_KEY, _LOST_STATE_KEY}:
        state = _upgrade_state(states[key])
        advanced[key] = _close_state(state, messages.build_removed_message(state.name), now)

    if _is_daily_message_due(states.get(_DIGEST_KEY, NotificationState()), now):
        digest = build_digest(health, inputs.overrides)
        if digest:
            advanced[_DIGEST_KEY] = NotificationState(now, pending=PendingMessage(digest, now))

    if inputs.store_recreated_at is not None and _LOST_STATE_KEY not in states:
        message = messages.build_lost_state_message(inputs.store_recreated_at)
        advanced[_LOST_STATE_KEY] = NotificationState(now, pending=PendingMessage(message, now))

    return {
        key: state
        for key, state in advanced.items()
        if state.conditions or state.pending or key in (_DIGEST_KEY, _LOST_STATE_KEY)
    }


def advance_store_state(
    state: NotificationState, health: Health, stale_after_seconds: int
) -> NotificationState:
    """Return the state of the `store_unavailable` alert, which each process keeps in memory."""
    condition, now = health.store_condition, health.now
    is_alerted = any(tracked.resolved_at is None for tracked in state.conditions)
    active = []
    if condition and (is_alerted or now - condition.since >= stale_after_seconds):
        active.append(condition)
    subject = ConnectionHealth(
        "", ConnectionRecord(name="state store"), active, stale_after_seconds
    )
    return _apply_conditions(state, subject, active, lambda _: STORE_ADVICE, now)


def start_delivery(state: NotificationState, now: int) -> NotificationState | None:
    """Return `state` with one more attempt counted, or None if no attempt is due."""
    pending = state.pending
    if pending is None:
        return None
    if pending.attempt_count:
        delay = min(_MAX_RETRY_SECONDS, _FIRST_RETRY_SECONDS * 2 ** (pending.attempt_count - 1))
        if abs(now - pending.last_attempt) < delay:  # the clock may have been set back
            return None
    attempt = replace(pending, attempt_count=pending.attempt_count + 1, last_attempt=now)
    return replace(state, pending=attempt)


def finish_delivery(state: NotificationState, delivery: Delivery) -> NotificationState:
    """Return `state` after `delivery`, unless a newer message has replaced the one it sent."""
    pending, sent = state.pending, delivery.pending
    if pending is None or (pending.message, pending.created_at) != (sent.message, sent.created_at):
        return state
    if delivery.is_complete:
        return replace(state, pending=None)
    return replace(state, pending=replace(pending, delivered_recipients=delivery.recipients))


def _upgrade_state(state: NotificationState) -> NotificationState:
    """Convert the causes that 1.1.0 stored, so that an upgrade repeats no alert."""
    conditions = list(state.conditions)
    for label, cause in state.legacy_causes.items():
        target_name = None if label == _LEGACY_CONNECTION_LABEL else label
        if cause in _LEGACY_CODES:
            conditions.append(
                TrackedCondition(_LEGACY_CODES[cause], target_name, state.last_alerted)
            )
    return replace(state, conditions=conditions, legacy_causes={})


def _is_daily_message_due(state: NotificationState, now: int) -> bool:
    return abs(now - state.last_alerted) >= DAY


def _close_state(state: NotificationState, message: AlertMessage, now: int) -> NotificationState:
    """Stop tracking a paused or removed connection. `message` is sent if it had an alert."""
    if any(tracked.resolved_at is None for tracked in state.conditions):
        state = replace(state, pending=PendingMessage(message, now))
    return replace(state, conditions=[])


def _advance_connection(
    state: NotificationState, connection: ConnectionHealth, now: int
) -> NotificationState:
    if connection.record.is_paused:
        return _close_state(state, messages.build_paused_message(connection.record.name), now)

    alerted_keys = {
        _get_key(tracked) for tracked in state.conditions if tracked.resolved_at is None
    }
    active = _select_alertable_conditions(connection.conditions, connection.record)
    if any(
        condition.code is ConditionCode.STALE and _get_key(condition) not in alerted_keys
        for condition in active
    ):
        active = _select_alertable_conditions(
            _add_imminent_staleness(connection, now), connection.record
        )
    return _apply_conditions(
        state,
        connection,
        active,
        lambda condition: get_condition_advice(connection, condition, now),
        now,
    )


def _select_alertable_conditions(
    conditions: list[Condition], record: ConnectionRecord
) -> list[Condition]:
    """Leave out `store_unavailable`, and the staleness of an upload that waits for a site."""
    is_site_failing = any(
        target.is_failing and not target.is_waiting_for_site for target in record.targets.values()
    )
    waiting_keys = {
        (ConditionCode.STALE, name)
        for name, target in record.targets.items()
        if target.is_waiting_for_site and is_site_failing
    }
    return [
        condition
        for condition in conditions
        if condition.code is not ConditionCode.STORE_UNAVAILABLE
        and _get_key(condition) not in waiting_keys
    ]


def _add_imminent_staleness(connection: ConnectionHealth, now: int) -> list[Condition]:
    """Return the conditions, with the targets that the same outage is about to make stale.

    Targets finish a run seconds apart, so they also go stale seconds apart.
    """
    record, limit = connection.record, connection.stale_after_seconds
    later = now + min(_MAX_GROUPING_SECONDS, limit // 3)
    later_health = derive_health({connection.id: record}, later, limit)
    active_keys = set(map(_get_key, connection.conditions))

    def is_failing(condition: Condition) -> bool:
        return record.targets.get(condition.target_name or "", record).is_failing

    outage_kinds = {
        is_failing(condition)
        for condition in connection.conditions
        if condition.code is ConditionCode.STALE
    }
    imminent = [
        condition
        for condition in later_health.connections[connection.id].conditions
        if condition.code is ConditionCode.STALE
        and _get_key(condition) not in active_keys
        and is_failing(condition) in outage_kinds
    ]
    return [*connection.conditions, *imminent]


def _apply_conditions(
    state: NotificationState,
    subject: ConnectionHealth,
    active: list[Condition],
    get_advice: Callable[[Condition], Advice],
    now: int,
) -> NotificationState:
    """Track the `active` conditions, and queue one message for all that started or ended."""
    active_keys = set(map(_get_key, active))
    tracked_by_key: dict[_ConditionKey, TrackedCondition] = {}
    resolved = []
    for previous in state.conditions:
        tracked = _advance_condition(previous, _get_key(previous) in active_keys, subject, now)
        if tracked is None:
            continue
        tracked_by_key[_get_key(tracked)] = tracked
        if tracked.resolved_at is not None and previous.resolved_at is None:
            resolved.append(Condition(tracked.code, tracked.since, "", tracked.target_name))

    started = []
    for condition in active:
        earlier = tracked_by_key.get(_get_key(condition))
        if earlier and earlier.resolved_at is None:
            continue
        tracked_by_key[_get_key(condition)] = TrackedCondition(
            condition.code,
            condition.target_name,
            condition.since,
            last_success=_get_last_success(subject.record, condition.target_name),
            is_flapping=earlier is not None,
        )
        if not _is_consequence(condition, active):
            started.append(condition)

    name = subject.record.name
    state = replace(state, name=name, conditions=list(tracked_by_key.values()))
    is_reminder = not started and _is_daily_message_due(state, now)
    is_alert_undelivered = bool(state.pending and state.pending.message.severity == "failure")
    if is_reminder or (is_alert_undelivered and (started or resolved)):
        others = [condition for condition in active if condition not in started]
        started += [condition for condition in others if not _is_consequence(condition, active)]

    ongoing = [condition for condition in active if condition not in started]
    footer = messages.format_resolved_lines(resolved, now) + messages.format_active_lines(ongoing)
    if started:
        message = messages.build_failure_message(name, started, get_advice, footer, is_reminder)
        return replace(state, last_alerted=now, pending=PendingMessage(message, now))
    if resolved:
        message = messages.build_resolved_message(name, footer)
        return replace(state, pending=PendingMessage(message, now))
    return state


def _advance_condition(
    tracked: TrackedCondition, is_active: bool, subject: ConnectionHealth, now: int
) -> TrackedCondition | None:
    """Return None once `tracked` has been resolved for too long to count as flapping."""
    if tracked.resolved_at is not None:
        return tracked if abs(now - tracked.resolved_at) <= _FLAPPING_WINDOW_SECONDS else None
    if is_active or _is_awaiting_success(tracked, subject.record):
        return replace(tracked, inactive_since=None)
    inactive_since = min(now, tracked.inactive_since or now)
    if tracked.is_flapping and now - inactive_since < subject.stale_after_seconds:
        return replace(tracked, inactive_since=inactive_since)
    return replace(tracked, resolved_at=now)


def _is_awaiting_success(tracked: TrackedCondition, record: ConnectionRecord) -> bool:
    """Only a successful run resolves `stale`. Restarting the count, as after dry runs, does not."""
    if tracked.code is not ConditionCode.STALE:
        return False
    if tracked.target_name is not None and tracked.target_name not in record.targets:
        return False
    return _get_last_success(record, tracked.target_name) == tracked.last_success


def _get_last_success(record: ConnectionRecord, target_name: str | None) -> int | None:
    if target_name is not None:
        return record.targets[target_name].last_success
    return max(health.last_success or 0 for health in (record, *record.targets.values())) or None


def _is_consequence(condition: Condition, active: Sequence[Condition]) -> bool:
    """Return whether `condition` is staleness that another active condition explains."""
    return condition.code is ConditionCode.STALE and any(
        cause.code in _STALE_CAUSES and cause.target_name in (None, condition.target_name)
        for cause in active
    )


def _get_key(condition: Condition | TrackedCondition) -> _ConditionKey:
    return condition.code, condition.target_name
