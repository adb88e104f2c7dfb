"""The Prometheus gauges, which render the shared health and so agree on every replica."""

from prometheus_client import CollectorRegistry, Gauge

from app.monitoring.conditions import ConditionCode, ConnectionHealth, Health
from app.monitoring.records import (
    BLOCKED_COUNT,
    ORPHANED_COUNT,
    SKIPPED_COUNT,
    HealthRecord,
)
from app.transport.metrics import TARGET_LABELS

_GAUGE_DESCRIPTIONS = {
    "seconds_since_success": "Time since the last successful run; empty destination for all",
    "stale": "Whether the stale condition is active; empty destination for any",
    "live_sets": "The connection's live sets on the destination",
    "held_sets": "Sets whose changes the circuit breaker blocks",
    "ghost_sets": "Orphaned sets: live on the destination, and absent from the source",
    "set_aside": "Records that the last run skipped",
    "rewritten_sets": "Sets that need the same write in every run",
    "followed": "1 if the last run was incremental, and 0 if it listed the destination in full",
}


def build_health_gauges(health: Health) -> CollectorRegistry:
    """Paused connections are left out."""
    registry = CollectorRegistry()
    gauges = {
        name: Gauge(f"gearsync_{name}", description, TARGET_LABELS, registry=registry)
        for name, description in _GAUGE_DESCRIPTIONS.items()
    }
    state_up = Gauge("gearsync_state_up", "Whether the state store works", registry=registry)
    condition_gauge = Gauge(
        "gearsync_condition",
        "1 while the condition is active; empty destination for the connection's own",
        [*TARGET_LABELS, "code"],
        registry=registry,
    )
    is_store_unavailable = health.store_condition is not None
    state_up.set(not is_store_unavailable)
    condition_gauge.labels("", "", "", ConditionCode.STORE_UNAVAILABLE).set(is_store_unavailable)

    for connection in health.connections.values():
        record = connection.record
        if record.is_paused:
            continue
        for target_name in (None, *record.targets):
            labels = connection.id, record.name, target_name or ""
            for name, value in _get_gauge_values(connection, target_name, health.now).items():
                if value is not None:
                    gauges[name].labels(*labels).set(value)
            active_codes = {condition.code for condition in connection.get_conditions(target_name)}
            for code in ConditionCode:
                if code is not ConditionCode.STORE_UNAVAILABLE:
                    condition_gauge.labels(*labels, code).set(code in active_codes)
    return registry


def _get_gauge_values(
    connection: ConnectionHealth, target_name: str | None, now: int
) -> dict[str, int | None]:
    if target_name is None:
        return {
            "seconds_since_success": _get_seconds_since_success(connection.record, now),
            "stale": connection.has_condition(ConditionCode.STALE),
        }
    target = connection.record.targets[target_name]
    active_codes = {condition.code for condition in connection.get_conditions(target_name)}
    return {
        "seconds_since_success": _get_seconds_since_success(target, now),
        "stale": ConditionCode.STALE in active_codes,
        "live_sets": target.live_count,
        "held_sets": target.get_count(BLOCKED_COUNT),
        "ghost_sets": target.get_count(ORPHANED_COUNT),
        "set_aside": target.get_count(SKIPPED_COUNT),
        "rewritten_sets": len(target.rewritten_set_ids),
        "followed": target.list_summary.is_incremental if target.list_summary else None,
    }


def _get_seconds_since_success(record: HealthRecord, now: int) -> int:
    return max(0, now - (record.last_success or record.awaiting_success_since or now))
