"""The conditions that each stored record gives."""

from copy import replace

import pytest

from app.monitoring.conditions import compute_stale_after_seconds, derive_health
from app.monitoring.records import (
    ConnectionRecord,
    DailySyncRecord,
    Failure,
    MissingSourceData,
    TargetRecord,
)
from tests.support.harness import DAY, HOUR, START_TIME

NOW = START_TIME
FAILURE = Failure(NOW - 60, "It failed.")
MISSING = MissingSourceData(NOW - 60, 20, 0, 20, ["Prod"])


def build_record(target=None, **fields):
    """Return a connection whose one target synced a minute ago, with these fields changed."""
    healthy = {"last_success": NOW - 60, "monitored_since": NOW - DAY}
    targets = {"Prod": TargetRecord(**healthy | (target or {}))}
    return ConnectionRecord(**{"name": "hub", "targets": targets} | healthy | fields)


def build_daily_sync(hours, **fields):
    defaults = {"is_enabled": True, "scheduled_since": NOW - 9 * DAY}
    return DailySyncRecord(**defaults | {"last_success": NOW - hours * HOUR} | fields)


STALE = {"last_success": NOW - 900}
EVERY_TARGET_FAULT = STALE | {
    "counts": {"held": 11},
    "rewritten_set_ids": ["a"],
    "has_rejected_credentials": True,
}
EVERY_FAULT = build_record(
    EVERY_TARGET_FAULT,
    routing_failure=FAILURE,
    missing_source_data=MISSING,
    daily_sync=build_daily_sync(26),
)

CASES = {
    "healthy": (build_record(), [], True),
    "a second before stale": (build_record({"last_success": NOW - 899}), [], True),
    "stale": (build_record(STALE), ["stale Prod"], False),
    "failing for a minute": (build_record({"error": "Down."}), [], True),
    "hourly schedule": (build_record(STALE, crontab="0 * * * *"), [], True),
    "just resumed": (build_record(STALE | {"monitored_since": NOW - 60}), [], True),
    "never succeeded": (build_record({"last_success": None}), ["stale Prod"], False),
    "just listed": (build_record(targets={}, last_success=None, monitored_since=NOW), [], False),
    "never triggered": (build_record(targets={}, last_success=None), ["stale"], False),
    "no time at all": (ConnectionRecord(), ["stale"], False),
    "blocked": (build_record({"counts": {"held": 11}}), ["changes_blocked Prod"], True),
    "rewritten": (build_record({"rewritten_set_ids": ["a"]}), ["not_converging Prod"], False),
    "source data": (build_record(missing_source_data=MISSING), ["source_data_missing"], False),
    "site token": (
        build_record({"has_rejected_credentials": True}),
        ["credentials_rejected Prod"],
        True,
    ),
    "portal secret": (build_record(has_rejected_credentials=True), ["credentials_rejected"], True),
    "unparsable": (build_record(parse_failure=FAILURE), ["configuration_invalid"], True),
    "invalid routing": (build_record(routing_failure=FAILURE), ["configuration_invalid"], True),
    "daily 25 h": (build_record(daily_sync=build_daily_sync(25)), [], True),
    "daily 26 h": (build_record(daily_sync=build_daily_sync(26)), ["daily_sync_overdue"], True),
    "daily disabled": (build_record(daily_sync=build_daily_sync(99, is_enabled=False)), [], True),
    "daily after a pause": (
        build_record(daily_sync=build_daily_sync(99, scheduled_since=NOW - HOUR)),
        [],
        True,
    ),
    "removed while fresh": (build_record(STALE, removed_at=NOW - 1), [], True),
    "removed while stale": (build_record(STALE, removed_at=NOW), ["stale Prod"], False),
    "paused": (replace(EVERY_FAULT, is_paused=True), [], True),
    "no condition hides another": (
        EVERY_FAULT,
        [
            "configuration_invalid",
            "credentials_rejected Prod",
            "source_data_missing",
            "not_converging Prod",
            "stale Prod",
            "changes_blocked Prod",
            "daily_sync_overdue",
        ],
        False,
    ),
}


@pytest.mark.parametrize(("record", "expected", "is_fresh"), CASES.values(), ids=CASES)
def test_record_gives_its_conditions(record, expected, is_fresh):
    health = derive_health({"hub": record}, NOW)

    conditions = health.connections["hub"].conditions
    assert [
        f"{condition.code} {condition.target_name or ''}".strip() for condition in conditions
    ] == expected
    assert health.is_fresh == is_fresh


def test_no_record_is_not_fresh():
    assert not derive_health({}, NOW).is_fresh


def test_store_failure_is_on_every_active_connection():
    records = {"hub": build_record(), "paused": build_record(is_paused=True)}

    health = derive_health(records, NOW, store_failure=FAILURE)

    assert [condition.code for condition in health.connections["hub"].conditions] == [
        "store_unavailable"
    ]
    assert health.connections["paused"].conditions == []
    assert not health.is_fresh


def test_stale_after_seconds_replaces_the_schedules_limit():
    health = derive_health({"hub": build_record(crontab="0 * * * *")}, NOW, stale_after_seconds=50)

    assert [condition.since for condition in health.connections["hub"].conditions] == [NOW - 10]


@pytest.mark.parametrize(
    ("crontab", "seconds"),
    [("* * * * *", 900), ("0 * * * *", 5 * HOUR), ("0 6-14 * * *", 20 * HOUR), (None, 900)],
)
def test_default_limit_is_five_runs_or_fifteen_minutes(crontab, seconds):
    assert compute_stale_after_seconds(crontab, NOW) == seconds
