"""The next step for each condition and finding, shared by the status, the console and alerts."""

from collections.abc import Iterator
from enum import StrEnum, auto

from msgspec import Struct

from app.domain.ids import is_portal_id
from app.monitoring.conditions import (
    Condition,
    ConditionCode,
    ConnectionHealth,
)
from app.monitoring.formatting import format_approve_command, format_command, format_set_count
from app.monitoring.records import ORPHANED_COUNT, SKIPPED_COUNT, TargetRecord


class AdviceKind(StrEnum):
    """What a piece of advice is about."""

    CREDENTIALS_REJECTED = "credentials"
    CHANGES_BLOCKED = "brake"
    FAILING = auto()
    NOT_TRIGGERED = "silent"
    DRY_RUN = auto()
    SKIPPED_SETS = "set_aside"
    ORPHANED_SETS = "ghosts"
    NOT_CONVERGING = "rewritten"
    SOURCE_DATA_MISSING = auto()
    CONFIGURATION_INVALID = auto()
    DAILY_SYNC_OVERDUE = auto()
    STORE_UNAVAILABLE = auto()


class Advice(Struct, frozen=True):
    """One step. A command for a file's connection also needs GEARSYNC_CONFIG or --config."""

    kind: AdviceKind
    text: str
    command: str | None


STORE_ADVICE = Advice(
    AdviceKind.STORE_UNAVAILABLE,
    "Restore the state store, or free its memory or disk. No gear is synced without it.",
    "gearsync check",
)


def list_advice(connection: ConnectionHealth, target_name: str | None, now: int) -> list[Advice]:
    """Return the advice for a target, or for the connection itself, the most urgent first."""
    record = connection.record
    if record.is_paused:
        return []
    conditions = connection.get_conditions(target_name)
    advice = [get_condition_advice(connection, condition, now) for condition in conditions]
    if target_name is None and record.targets:
        return advice

    health = record if target_name is None else record.targets[target_name]
    has_known_cause = health.has_rejected_credentials or record.has_rejected_credentials
    has_known_cause |= connection.has_condition(ConditionCode.CONFIGURATION_INVALID)
    if health.is_failing and not has_known_cause:
        advice.append(_build_failing_advice(connection.id))
    if record.is_dry_run:
        advice.append(_DRY_RUN_ADVICE)
    if isinstance(health, TargetRecord):
        advice += iter_finding_advice(connection, health)
    return list(dict.fromkeys(advice))


def get_condition_advice(connection: ConnectionHealth, condition: Condition, now: int) -> Advice:
    """Return the safe action for `condition`."""
    record = connection.record
    check_command = format_command(connection.id, "check")
    match condition.code:
        case ConditionCode.STORE_UNAVAILABLE:
            return STORE_ADVICE
        case ConditionCode.CONFIGURATION_INVALID:
            text = "Correct the setting that the error names. No restart is needed."
            return Advice(AdviceKind.CONFIGURATION_INVALID, text, check_command)
        case ConditionCode.CREDENTIALS_REJECTED:
            text = "Replace the key or token that the error names, and test it."
            return Advice(AdviceKind.CREDENTIALS_REJECTED, text, check_command)
        case ConditionCode.SOURCE_DATA_MISSING:
            text = "Haul nothing. Check the source's key, URL and records."
            return Advice(AdviceKind.SOURCE_DATA_MISSING, text, check_command)
        case ConditionCode.NOT_CONVERGING:
            set_id = record.targets[condition.target_name or ""].rewritten_set_ids[0]
            text = "Look for a second writer, or a site that ignores these writes."
            command = format_command(connection.id, "explain", argument=set_id)
            return Advice(AdviceKind.NOT_CONVERGING, text, command)
        case ConditionCode.STALE:
            return _get_stale_advice(connection, condition.target_name, now)
        case ConditionCode.CHANGES_BLOCKED:
            return _get_blocked_advice(connection)
        case ConditionCode.DAILY_SYNC_OVERDUE:
            text = "Test the connection. Scheduled runs retry the daily sync every hour."
            return Advice(AdviceKind.DAILY_SYNC_OVERDUE, text, check_command)


def iter_finding_advice(connection: ConnectionHealth, target: TargetRecord) -> Iterator[Advice]:
    """Yield the advice for skipped and orphaned sets, which are not conditions."""
    if target.skipped_sets:
        count = format_set_count(target.get_count(SKIPPED_COUNT))
        first = target.skipped_sets[0]
        yield Advice(
            AdviceKind.SKIPPED_SETS,
            f"Skipped, and left unchanged: {count}. Have the records corrected at the source.",
            format_command(connection.id, "explain", argument=first.set_id or first.name),
        )
    # While source data is missing, the orphaned sets are probably still deployed.
    if target.get_count(ORPHANED_COUNT) and not connection.record.missing_source_data:
        count = format_set_count(target.get_count(ORPHANED_COUNT))
        yield Advice(
            AdviceKind.ORPHANED_SETS,
            f"Orphaned: {count}. Haul them only if the gear was retrieved.",
            format_command(connection.id, "haul", "--ghosts"),
        )


def is_trigger_overdue(connection: ConnectionHealth, now: int) -> bool:
    """Return whether runs have stopped finishing, which shows before the connection is stale."""
    return now - connection.record.last_triggered >= connection.stale_after_seconds / 2


_DRY_RUN_ADVICE = Advice(
    AdviceKind.DRY_RUN, "Runs write nothing. To sync, turn off DRY_RUN and dry_run.", None
)


def _build_failing_advice(connection_id: str) -> Advice:
    text = "Test the connection. The last run failed, and the next run retries."
    return Advice(AdviceKind.FAILING, text, format_command(connection_id, "check"))


def _get_stale_advice(connection: ConnectionHealth, target_name: str | None, now: int) -> Advice:
    record = connection.record
    sync_command = format_command(connection.id, "sync")
    if is_trigger_overdue(connection, now):
        trigger = "the Pub/Sub subscription" if is_portal_id(connection.id) else "its schedule"
        text = f"Check {trigger}, and that the service is up and is not killed during runs."
        return Advice(AdviceKind.NOT_TRIGGERED, text, sync_command)
    health = record if target_name is None else record.targets[target_name]
    if health.is_failing:
        return _build_failing_advice(connection.id)
    if record.is_dry_run:
        return _DRY_RUN_ADVICE
    text = "Run a manual sync to see why scheduled runs do not finish on this target."
    return Advice(AdviceKind.FAILING, text, sync_command)


def _get_blocked_advice(connection: ConnectionHealth) -> Advice:
    checksum = connection.record.blocked_checksum
    if checksum is None:  # recorded by 1.1.0; the next run adds the checksum
        text = "Leave the changes blocked, and list them."
        command = format_command(connection.id, "sync", "--dry-run")
    else:
        text = (
            "Leave the changes blocked. Approve them only if the source's operator confirms them."
        )
        command = format_approve_command(connection.id, checksum)
    return Advice(AdviceKind.CHANGES_BLOCKED, text, command)
