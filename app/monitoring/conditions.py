"""Health, derived from the stored records by one pure function: `derive_health`.

`/fresh`, the heartbeat, the status, the metrics and the alerts only render its result. It is
evaluated on request, so a target goes stale even if no run ever reports it.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from enum import StrEnum, auto
from functools import lru_cache
from itertools import islice

from cronsim import CronSim, CronSimError

from app.domain.times import HOUR, format_iso
from app.monitoring.formatting import format_set_count
from app.monitoring.records import (
    BLOCKED_COUNT,
    MAX_LISTED_SETS,
    ConnectionRecord,
    Failure,
    HealthRecord,
    TargetRecord,
)

MIN_STALE_AFTER_SECONDS = 900
_STALE_AFTER_RUN_COUNT = 5
_DAILY_SYNC_OVERDUE_SECONDS = 26 * HOUR
_MAX_QUOTED_SET_IDS = 3


class ConditionCode(StrEnum):
    """The stable codes, in the order of display: a cause precedes its consequences."""

    STORE_UNAVAILABLE = auto()
    CONFIGURATION_INVALID = auto()
    CREDENTIALS_REJECTED = auto()
    SOURCE_DATA_MISSING = auto()
    NOT_CONVERGING = auto()
    STALE = auto()
    CHANGES_BLOCKED = auto()
    DAILY_SYNC_OVERDUE = auto()


NOT_FRESH_CODES = frozenset(
    {
        ConditionCode.STALE,
        ConditionCode.NOT_CONVERGING,
        ConditionCode.SOURCE_DATA_MISSING,
        ConditionCode.STORE_UNAVAILABLE,
    }
)


@dataclass(frozen=True)
class Condition:
    """One active condition. Without a `target_name` it is on the connection."""

    code: ConditionCode
    since: int
    message: str
    target_name: str | None = None


@dataclass(frozen=True)
class ConnectionHealth:
    """A connection's record, and the conditions on it and on its targets."""

    id: str
    record: ConnectionRecord
    conditions: list[Condition]
    stale_after_seconds: int

    def get_conditions(self, target_name: str | None) -> list[Condition]:
        return [condition for condition in self.conditions if condition.target_name == target_name]

    def has_condition(self, code: ConditionCode) -> bool:
        return any(condition.code is code for condition in self.conditions)


@dataclass(frozen=True)
class Health:
    """The health of every monitored connection, and of the store, at the time `now`."""

    now: int
    connections: dict[str, ConnectionHealth]
    store_condition: Condition | None

    @property
    def is_fresh(self) -> bool:
        if self.store_condition:
            return False
        connections = self.connections.values()
        has_success = any(connection.record.last_success for connection in connections)
        codes = {
            condition.code for connection in connections for condition in connection.conditions
        }
        return has_success and codes.isdisjoint(NOT_FRESH_CODES)


def derive_health(
    records: Mapping[str, ConnectionRecord],
    now: int,
    stale_after_seconds: int | None = None,
    store_failure: Failure | None = None,
) -> Health:
    """Return the active conditions. `stale_after_seconds` defaults to each schedule's own limit."""
    store_condition = None
    if store_failure:
        store_condition = _build_condition(ConditionCode.STORE_UNAVAILABLE, store_failure)

    connections = {}
    for connection_id, record in sorted(records.items()):
        conditions = []
        if not record.is_paused:
            # A removed connection keeps its conditions, and gains none.
            evaluated_at = min(now, record.removed_at or now)
            conditions += [store_condition] if store_condition else []
            conditions += _iter_conditions(record, evaluated_at, stale_after_seconds)
        conditions.sort(key=lambda condition: list(ConditionCode).index(condition.code))
        limit = stale_after_seconds or compute_stale_after_seconds(
            record.crontab, record.awaiting_success_since or now
        )
        connections[connection_id] = ConnectionHealth(connection_id, record, conditions, limit)
    return Health(now, connections, store_condition)


@lru_cache(maxsize=256)
def compute_stale_after_seconds(crontab: str | None, since: int) -> int:
    """Return the span of the five runs that follow `since`. A schedule may have gaps."""
    try:
        schedule = CronSim(crontab or "", datetime.fromtimestamp(since, UTC))
        first, *_, last = islice(schedule, _STALE_AFTER_RUN_COUNT + 1)
    except CronSimError, ValueError, OverflowError:
        return MIN_STALE_AFTER_SECONDS
    return max(MIN_STALE_AFTER_SECONDS, int((last - first).total_seconds()))


def describe_rewritten_sets(set_ids: list[str]) -> str:
    count = format_set_count(len(set_ids))
    if len(set_ids) == MAX_LISTED_SETS:
        count = f"at least {count}"
    examples = ", ".join(set_ids[:_MAX_QUOTED_SET_IDS])
    return (
        f"Accepted writes have no lasting effect, and repeat in every run, for {count}: {examples}."
    )


def _iter_conditions(
    record: ConnectionRecord, now: int, stale_after_seconds: int | None
) -> Iterator[Condition]:
    if failure := record.parse_failure or record.routing_failure:
        yield _build_condition(ConditionCode.CONFIGURATION_INVALID, failure)
    if record.has_rejected_credentials:
        yield _build_credentials_condition(record, None)
    if missing := record.missing_source_data:
        yield Condition(ConditionCode.SOURCE_DATA_MISSING, missing.since, missing.message)

    daily_since = record.daily_sync.awaiting_success_since
    if daily_since is not None and daily_since + _DAILY_SYNC_OVERDUE_SECONDS <= now:
        message = f"The daily sync has not succeeded since {format_iso(daily_since)}."
        yield Condition(
            ConditionCode.DAILY_SYNC_OVERDUE,
            daily_since + _DAILY_SYNC_OVERDUE_SECONDS,
            f"{message} {record.daily_sync.error or ''}".strip(),
        )

    for name, target in record.targets.items():
        yield from _iter_target_conditions(name, target, record.blocked_checksum)

    # A connection goes stale itself only while none of its targets is known.
    subjects: list[tuple[str | None, HealthRecord]] = [*record.targets.items()]
    for target_name, health in subjects or [(None, record)]:
        waiting_since = health.awaiting_success_since or record.last_triggered
        limit = stale_after_seconds or compute_stale_after_seconds(record.crontab, waiting_since)
        if waiting_since + limit <= now:
            message = _describe_staleness(health, waiting_since, record.is_dry_run)
            yield Condition(ConditionCode.STALE, waiting_since + limit, message, target_name)


def _iter_target_conditions(
    name: str, target: TargetRecord, blocked_checksum: str | None
) -> Iterator[Condition]:
    # The records of 1.1.0 have no start time for a condition.
    default_since = target.failing_since or target.last_attempt or 0
    if target.has_rejected_credentials:
        yield _build_credentials_condition(target, name)
    if target.rewritten_set_ids:
        message = describe_rewritten_sets(target.rewritten_set_ids)
        since = target.rewritten_since or default_since
        yield Condition(ConditionCode.NOT_CONVERGING, since, message, name)
    if target.get_count(BLOCKED_COUNT):
        message = _describe_blocked_changes(target, blocked_checksum)
        since = target.blocked_since or default_since
        yield Condition(ConditionCode.CHANGES_BLOCKED, since, message, name)


def _build_condition(
    code: ConditionCode, failure: Failure, target_name: str | None = None
) -> Condition:
    return Condition(code, failure.since, failure.message, target_name)


def _build_credentials_condition(health: HealthRecord, target_name: str | None) -> Condition:
    failure = health.credentials_failure or Failure(health.failing_since or 0, health.error or "")
    return _build_condition(ConditionCode.CREDENTIALS_REJECTED, failure, target_name)


def _describe_staleness(health: HealthRecord, waiting_since: int, is_dry_run: bool) -> str:
    sentences = [f"No run has succeeded since {format_iso(waiting_since)}."]
    if isinstance(health, TargetRecord) and health.is_waiting_for_site:
        sentences.append("Uploads are waiting for a site that cannot be read.")
    elif health.error and not health.has_only_data_errors:
        sentences.append(health.error)
    elif is_dry_run:
        sentences.append("Its runs are dry runs, which write nothing.")
    else:
        sentences.append("Runs are not triggered, or do not finish.")
    return " ".join(sentences)


def _describe_blocked_changes(target: TargetRecord, checksum: str | None) -> str:
    set_count = format_set_count(target.get_count(BLOCKED_COUNT))
    sentences = [f"The circuit breaker (brake_sets) blocks unverified changes to {set_count}."]
    if checksum:
        sentences.append(f"Checksum: {checksum}.")
    for change_type, count in target.blocked_counts_by_type.items():
        sentences.append(f"{change_type.capitalize()}s: {count:,}.")
    for reason, count in target.blocked_counts_by_reason.items():
        sentences.append(f"Unverified ({count:,}): {reason}.")
    return " ".join(sentences)
