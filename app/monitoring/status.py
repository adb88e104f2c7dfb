"""The status response: health, rendered for the API, the command and the console."""

from collections.abc import Iterable, Sequence
from typing import Literal

from msgspec import Struct, field

from app.domain.overrides import Override, OverrideView
from app.domain.times import format_iso
from app.monitoring.advice import Advice, list_advice
from app.monitoring.conditions import Condition, ConditionCode, ConnectionHealth, Health
from app.monitoring.records import (
    BLOCKED_COUNT,
    ORPHANED_COUNT,
    SKIPPED_COUNT,
    Clearing,
    NamedSet,
    Reading,
)

FreshnessState = Literal["fresh", "stale", "paused"]


class ConditionStatus(Struct, frozen=True):
    """An active condition."""

    code: ConditionCode
    since: str
    message: str


class TargetStatus(Struct, frozen=True, kw_only=True):
    """A site, or the hub. Each list has at most 200 sets, and its count is the full number."""

    name: str
    state: FreshnessState
    conditions: list[ConditionStatus] = []
    last_attempt: str | None
    last_success: str | None
    error: str | None
    failing_since: str | None
    stale_since: str | None
    seconds_since_success: int | None
    live_count: int | None = field(name="live")
    counts: dict[str, int]
    blocked_count: int = field(name="held_count")
    orphaned_count: int = field(name="ghost_count")
    skipped_count: int = field(name="set_aside_count")
    blocked_sets: list[NamedSet] = field(name="held")
    orphaned_sets: list[NamedSet] = field(name="ghosts")
    skipped_sets: list[NamedSet] = field(name="set_aside")
    rewritten_set_ids: list[str] = field(name="rewritten")
    list_summary: Reading | None = field(name="reading")
    advice: list[Advice] = field(name="next")


class ConnectionStatus(Struct, frozen=True, kw_only=True):
    """One connection. Its `conditions` and `next` do not repeat those of its destinations."""

    id: str
    name: str
    type: str
    paused: bool
    dry_run: bool
    last_attempt: str | None
    last_success: str | None
    error: str | None
    state: FreshnessState
    conditions: list[ConditionStatus] = []
    blocked_checksum: str | None = None
    stale_after_seconds: int
    advice: list[Advice] = field(name="next")
    overrides: list[OverrideView] = []
    manual_hauls: list[Clearing] = field(name="cleared")
    destinations: list[TargetStatus]

    @property
    def condition_codes(self) -> set[ConditionCode]:
        """The codes on the connection and on its destinations."""
        subjects: list[ConnectionStatus | TargetStatus] = [self, *self.destinations]
        return {condition.code for subject in subjects for condition in subject.conditions}


class Status(Struct, frozen=True, kw_only=True):
    """Every monitored connection. `fresh` is as in `/fresh`; `conditions` are the store's."""

    at: str
    fresh: bool
    conditions: list[ConditionStatus] = []
    connections: list[ConnectionStatus]


def build_status(health: Health, overrides: Sequence[Override]) -> Status:
    return Status(
        at=format_iso(health.now),
        fresh=health.is_fresh,
        conditions=_format_conditions(filter(None, [health.store_condition])),
        connections=[
            _build_connection_status(connection, overrides, health.now)
            for connection in health.connections.values()
        ],
    )


def _build_connection_status(
    connection: ConnectionHealth, overrides: Sequence[Override], now: int
) -> ConnectionStatus:
    record = connection.record
    return ConnectionStatus(
        id=connection.id,
        name=record.name,
        type=record.type,
        paused=record.is_paused,
        dry_run=record.is_dry_run,
        last_attempt=_format_time(record.last_attempt),
        last_success=_format_time(record.last_success),
        error=record.error,
        state=_get_state(record.is_paused, connection.has_condition(ConditionCode.STALE)),
        conditions=_format_conditions(connection.get_conditions(None)),
        blocked_checksum=record.blocked_checksum,
        stale_after_seconds=connection.stale_after_seconds,
        advice=list_advice(connection, None, now),
        overrides=[
            OverrideView.from_override(override)
            for override in overrides
            if override.connection_id == connection.id
        ],
        manual_hauls=record.manual_hauls,
        destinations=[_build_target_status(connection, name, now) for name in record.targets],
    )


def _build_target_status(connection: ConnectionHealth, name: str, now: int) -> TargetStatus:
    target = connection.record.targets[name]
    conditions = connection.get_conditions(name)
    since_by_code = {condition.code: condition.since for condition in conditions}
    return TargetStatus(
        name=name,
        state=_get_state(connection.record.is_paused, ConditionCode.STALE in since_by_code),
        conditions=_format_conditions(conditions),
        last_attempt=_format_time(target.last_attempt),
        last_success=_format_time(target.last_success),
        error=target.error,
        failing_since=_format_time(target.failing_since),
        stale_since=_format_time(since_by_code.get(ConditionCode.STALE)),
        seconds_since_success=target.last_success and max(0, now - target.last_success),
        live_count=target.live_count,
        counts=target.counts,
        blocked_count=target.get_count(BLOCKED_COUNT),
        orphaned_count=target.get_count(ORPHANED_COUNT),
        skipped_count=target.get_count(SKIPPED_COUNT),
        blocked_sets=target.blocked_sets,
        orphaned_sets=target.orphaned_sets,
        skipped_sets=target.skipped_sets,
        rewritten_set_ids=target.rewritten_set_ids,
        list_summary=target.list_summary,
        advice=list_advice(connection, name, now),
    )


def _format_conditions(conditions: Iterable[Condition]) -> list[ConditionStatus]:
    return [
        ConditionStatus(condition.code, format_iso(condition.since), condition.message)
        for condition in conditions
    ]


def _get_state(is_paused: bool, is_stale: bool) -> FreshnessState:
    if is_paused:
        return "paused"
    return "stale" if is_stale else "fresh"


def _format_time(timestamp: int | None) -> str | None:
    return None if timestamp is None else format_iso(timestamp)
