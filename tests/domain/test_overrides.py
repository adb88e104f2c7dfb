"""The thresholds at which the source's reports end an override."""

from copy import replace

import pytest

from app.domain.override_binding import bind_deployment, restore_positions
from app.domain.override_expiry import find_end_reason
from app.domain.overrides import EndReason, Override, OverrideMode
from tests.support.factories import (
    DAY,
    DEPLOYED_AT,
    HOUR,
    MINUTE,
    NOW,
    POSITION_A,
    POSITION_B,
    build_device,
    build_hauled_set,
    build_live_set,
)

A = build_device("a", POSITION_A)
B = build_device("b", POSITION_B)
REPORTED_AT = NOW - HOUR
LIVE_REPORT = build_live_set("one", A, B, updated=REPORTED_AT)
HAULED_REPORT = build_hauled_set("one", A, B, at=REPORTED_AT)
DEGREES_PER_NAUTICAL_MILE = 1 / 60


def build_override(mode, *reports):
    site_set = build_live_set("one", A, B)
    binding = bind_deployment(site_set, {"https://site.test": [site_set]}, reports, NOW)
    return Override(
        id="1",
        connection_id="hub",
        mode=mode,
        reason="test",
        created_by="ana",
        created_at=NOW,
        until=NOW + DAY,
        **binding._asdict(),
    )


def move_north(device, degrees):
    latitude, longitude = device.position
    return replace(device, position=(latitude + degrees, longitude))


def build_new_report(*devices, set_id="one"):
    return build_live_set(set_id, *devices, updated=NOW)


@pytest.mark.parametrize(
    ("report", "expected"),
    [
        (build_new_report(A, B), None),
        (build_new_report(replace(A, deployed=DEPLOYED_AT + MINUTE), B), None),
        (build_new_report(replace(A, deployed=DEPLOYED_AT + 61), B), EndReason.DEPLOYED_AGAIN),
        (build_new_report(replace(A, deployed=NOW), set_id="two"), EndReason.DEPLOYED_AGAIN),
        (build_hauled_set("two", replace(A, deployed=NOW), at=NOW), EndReason.DEPLOYED_AGAIN),
        (build_new_report(A, B, build_device("c")), EndReason.DEVICE_ADDED),
        (build_new_report(build_device("c")), EndReason.DEVICE_ADDED),
        (build_new_report(A, B, build_device("c", position=None)), None),
        (build_new_report(A, move_north(B, 1e-6)), EndReason.MOVED),
        (build_new_report(A), EndReason.MOVED),
        (build_new_report(A, replace(B, position=None)), None),
        (build_hauled_set("one", A, B, at=NOW), EndReason.HAULED),
        (build_hauled_set("one", at=NOW), EndReason.HAULED),
        (build_hauled_set("earlier", replace(A, deployed=DEPLOYED_AT - DAY), at=NOW), None),
        (build_hauled_set("one", A, B, at=NOW, validation_error="unreadable"), None),
        (build_hauled_set("one", A, B, at=REPORTED_AT - 1), None),
        (build_live_set("one", A, move_north(B, 1), updated=REPORTED_AT - 1), None),
        (build_live_set("one", A, move_north(B, 1), updated=REPORTED_AT), EndReason.MOVED),
    ],
)
def test_report_ends_a_hide(report, expected):
    override = build_override(OverrideMode.HIDE, LIVE_REPORT)

    assert find_end_reason(override, [report], NOW) is expected


@pytest.mark.parametrize(
    ("report", "expected"),
    [
        (HAULED_REPORT, None),
        (build_new_report(A, B), EndReason.SOURCE_AGREES),
        (
            build_new_report(A, move_north(B, 0.99 * DEGREES_PER_NAUTICAL_MILE)),
            EndReason.SOURCE_AGREES,
        ),
        (build_new_report(A, move_north(B, 1.01 * DEGREES_PER_NAUTICAL_MILE)), None),
        (build_new_report(A), None),
        (build_new_report(move_north(A, 1), build_device("c")), EndReason.DEVICE_ADDED),
        (build_live_set("one", A, B, updated=REPORTED_AT - 1), None),
    ],
)
def test_report_ends_a_keep(report, expected):
    override = build_override(OverrideMode.KEEP, HAULED_REPORT)

    assert find_end_reason(override, [report], NOW) is expected


def test_hide_of_a_set_with_a_blocked_move_does_not_end_at_once():
    moved_report = build_new_report(move_north(A, 1), move_north(B, 1))

    override = build_override(OverrideMode.HIDE, moved_report)

    assert find_end_reason(override, [moved_report], NOW) is None


def test_future_update_time_does_not_make_later_reports_older():
    override = build_override(OverrideMode.HIDE, replace(LIVE_REPORT, updated=NOW + DAY))

    end_reason = find_end_reason(override, [build_hauled_set("one", A, B, at=NOW + 1)], NOW + 1)

    assert end_reason is EndReason.HAULED


def test_override_stores_no_owner():
    override = build_override(OverrideMode.HIDE, replace(LIVE_REPORT, owner="user-1"))

    assert "user-1" not in repr(override)


def test_journal_positions_are_paired_by_device_order():
    hauled = build_hauled_set("one", replace(B, position=None), replace(A, position=None))

    restored = restore_positions(hauled, [POSITION_A, POSITION_B], ["a", "b"])

    assert restored.devices == (A, B)
