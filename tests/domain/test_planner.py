"""The planner, device transfers and write ordering, as tables of desired and current state."""

import random

import pytest

from app.domain import times
from app.domain.model import Change, ChangeType
from app.domain.ordering import UnappliedChanges, group_dependent_changes
from app.domain.positions import parse_position
from app.domain.reasons import SKIPPED_RECORD_REASONS, Reason
from app.integrations.rmwhub.resolution import resolve_sets
from tests.support.factories import (
    DAY,
    DEPLOYED_AT,
    HOUR,
    MINUTE,
    NOW,
    POSITION_A,
    POSITION_B,
    WINDOW_START,
    build_device,
    build_hauled_set,
    build_live_set,
    build_test_plan,
    describe_writes,
)

A = build_device("a")
B = build_device("b")
C = build_device("c")
LATER = DEPLOYED_AT + HOUR
OLD = WINDOW_START - DAY


def get_only_item(items):
    (item,) = items
    return item


def plan_single_set(desired, current, **options):
    change = get_only_item(
        build_test_plan([desired] if desired else [], [current] if current else [], **options)
    )
    return change.change_type, change.reason


def get_reason(set_id, changes):
    return get_only_item([change for change in changes if change.gear.id == set_id]).reason


@pytest.mark.parametrize(
    ("desired", "current", "change_type", "reason"),
    [
        (build_live_set("one", A), None, ChangeType.DEPLOY, Reason.NEW),
        (build_live_set("one", A), build_live_set("one", A), ChangeType.SKIP, Reason.IN_SYNC),
        (
            build_live_set("one", A),
            build_hauled_set("one", A),
            ChangeType.DEPLOY,
            Reason.REACTIVATED,
        ),
        (build_hauled_set("one", A), None, ChangeType.SKIP, Reason.NOT_DEPLOYED),
        (build_hauled_set("one", A), build_live_set("one", A), ChangeType.HAUL, Reason.RETRIEVED),
        (
            build_hauled_set("one", build_device("a", POSITION_B), B),
            build_hauled_set("one", A, at=LATER),
            ChangeType.SKIP,
            Reason.NOT_DEPLOYED,
        ),
        (None, build_live_set("one", A), ChangeType.SKIP, Reason.MISSING_AT_SOURCE),
        (
            build_live_set("one", validation_error="unreadable"),
            build_live_set("one", A),
            ChangeType.SKIP,
            Reason.INVALID_RECORD,
        ),
        (
            build_hauled_set("one", A, validation_error="unreadable"),
            build_live_set("one", A),
            ChangeType.SKIP,
            Reason.INVALID_RECORD,
        ),
        (
            build_hauled_set("one", A),
            build_live_set("one", validation_error="unreadable"),
            ChangeType.SKIP,
            Reason.INVALID_RECORD,
        ),
        (build_hauled_set("one", A), build_live_set("one"), ChangeType.SKIP, Reason.NO_DEVICES),
        (
            build_live_set("one", A, cause=Reason.OWN_UPLOAD),
            None,
            ChangeType.SKIP,
            Reason.OWN_UPLOAD,
        ),
    ],
)
def test_each_set_state_maps_to_expected_change(desired, current, change_type, reason):
    assert plan_single_set(desired, current) == (change_type, reason)


def test_possibly_stale_set_is_not_redeployed_but_new_set_is_deployed():
    desired_sets = [build_live_set("one", A), build_live_set("two", B)]
    changes = build_test_plan(
        desired_sets, [build_hauled_set("one", A)], is_possibly_stale=lambda gear: True
    )
    assert describe_writes(changes) == ["deploy two b"]
    assert get_reason("one", changes) is Reason.POSSIBLY_STALE


@pytest.mark.parametrize(
    ("desired", "expected"),
    [
        (None, ["haul one a"]),
        (build_live_set("one", build_device("a", POSITION_B, DEPLOYED_AT - HOUR)), ["haul one a"]),
        (build_live_set("one", A), []),
    ],
    ids=["missing at the source", "outdated", "deployed"],
)
def test_manual_haul_applies_only_without_valid_source_report(desired, expected):
    current_sets = [build_live_set("one", A), build_live_set("two", B)]
    assert (
        describe_writes(
            build_test_plan([desired] if desired else [], current_sets, haul_set_ids={"one"})
        )
        == expected
    )


# Ownership


@pytest.mark.parametrize(
    "desired",
    [build_live_set("one", build_device("a", POSITION_B)), build_hauled_set("one", A)],
    ids=["live", "hauled"],
)
@pytest.mark.parametrize("build_current", [build_live_set, build_hauled_set])
def test_id_owned_by_other_manufacturer_is_skipped(desired, build_current):
    assert plan_single_set(desired, build_current("one", A, manufacturer="EdgeTech")) == (
        ChangeType.SKIP,
        Reason.OTHER_MANUFACTURER,
    )


@pytest.mark.parametrize("spelling", ["RMWHub", "rmwhub", "RMWHUB"])
def test_manufacturer_comparison_is_case_insensitive(spelling):
    assert describe_writes(
        build_test_plan(
            [build_hauled_set("one", A)], [build_live_set("one", A, manufacturer=spelling)]
        )
    ) == ["haul one a"]


def test_other_manufacturer_set_is_not_orphaned_and_cannot_be_hauled():
    assert (
        build_test_plan(
            [], [build_live_set("theirs", A, manufacturer="EdgeTech")], haul_set_ids={"theirs"}
        )
        == []
    )


@pytest.mark.parametrize(
    ("build_current", "expected"),
    [(build_live_set, Reason.DEVICE_OF_OTHER_MANUFACTURER), (build_hauled_set, Reason.NEW)],
)
def test_device_is_never_transferred_from_other_manufacturer_live_set(build_current, expected):
    changes = build_test_plan(
        [build_live_set("ours", build_device("a", deployed=LATER), B)],
        [build_current("theirs", A, manufacturer="EdgeTech")],
    )
    assert get_only_item(changes).reason is expected


def test_device_names_are_scoped_by_manufacturer():
    foreign_set = build_live_set(
        "theirs", build_device("x", mfr_id="unit-1"), manufacturer="EdgeTech"
    )
    assert describe_writes(
        build_test_plan([build_live_set("ours", build_device("a", mfr_id="unit-1"))], [foreign_set])
    ) == ["deploy ours a"]


# The sync window


@pytest.mark.parametrize(
    ("deployed", "updated", "expected"),
    [
        (OLD, WINDOW_START - 1, Reason.OUTSIDE_SYNC_WINDOW),
        (OLD, WINDOW_START, Reason.NEW),
        (WINDOW_START - 1, OLD, Reason.OUTSIDE_SYNC_WINDOW),
        (WINDOW_START, OLD, Reason.NEW),
    ],
)
def test_sync_window_limits_new_sets_by_later_of_deploy_and_update_time(
    deployed, updated, expected
):
    assert (
        plan_single_set(
            build_live_set("one", build_device("a", deployed=deployed), updated=updated), None
        )[1]
        is expected
    )


OLD_TRAP = build_device("a", deployed=OLD)


@pytest.mark.parametrize(
    ("desired", "current", "options", "expected"),
    [
        (
            build_live_set("one", build_device("a", POSITION_B, OLD)),
            build_live_set("one", OLD_TRAP),
            {},
            Reason.MOVED,
        ),
        (
            build_hauled_set("one", OLD_TRAP, at=OLD + HOUR),
            build_live_set("one", OLD_TRAP),
            {},
            Reason.RETRIEVED,
        ),
        (build_live_set("one", OLD_TRAP, cause=Reason.REDEPLOYED), None, {}, Reason.NEW),
        (
            build_live_set("one", OLD_TRAP),
            build_hauled_set("one", OLD_TRAP),
            {},
            Reason.OUTSIDE_SYNC_WINDOW,
        ),
        (
            build_live_set("one", OLD_TRAP),
            build_hauled_set("one", OLD_TRAP),
            {"is_recently_hauled": lambda gear: gear.id == "one"},
            Reason.REACTIVATED,
        ),
        (
            build_live_set("one", OLD_TRAP),
            None,
            {"is_live_elsewhere": lambda gear: gear.id == "one"},
            Reason.NEW,
        ),
        (
            build_live_set("one", OLD_TRAP),
            build_hauled_set("one", OLD_TRAP),
            {"is_live_elsewhere": lambda gear: gear.id == "one"},
            Reason.OUTSIDE_SYNC_WINDOW,
        ),
        (
            build_live_set("one", OLD_TRAP),
            None,
            {
                "is_live_elsewhere": lambda gear: gear.id == "two",
                "is_recently_hauled": lambda gear: gear.id == "two",
            },
            Reason.OUTSIDE_SYNC_WINDOW,
        ),
    ],
    ids=[
        "a move",
        "a haul",
        "a unit whose set is being hauled",
        "hauled here by someone else",
        "hauled here by this connection",
        "never here, and live on another site",
        "hauled here, and live on another site",
        "only another set is exempt",
    ],
)
def test_changes_exempt_from_sync_window(desired, current, options, expected):
    assert plan_single_set(desired, current, **options)[1] is expected


# Changes and positions


@pytest.mark.parametrize(
    ("far_end", "expected"),
    [
        (B, Reason.IN_SYNC),
        (build_device("b", (43.5000001, -69.5)), Reason.MOVED),
        (build_device("b", (43.5, -69.5000001)), Reason.MOVED),
        (build_device("b", (43.50000004, -69.50000004)), Reason.IN_SYNC),
        (build_device("b", deployed=DEPLOYED_AT + 1), Reason.DEPLOYED_LATER),
        (build_device("b", deployed=NOW), Reason.DEPLOYED_LATER),
        (build_device("b", deployed=NOW + 1), Reason.IN_SYNC),
        (build_device("b", deployed=DEPLOYED_AT - 1), Reason.IN_SYNC),
        (build_device("b", deployed=None), Reason.IN_SYNC),
        (build_device("b", position=None), Reason.IN_SYNC),
        (build_device("b", updated=NOW), Reason.IN_SYNC),
    ],
)
def test_new_position_or_later_deploy_time_of_any_device_is_a_change(far_end, expected):
    assert (
        plan_single_set(
            build_live_set("one", A, far_end, updated=NOW, vessel="renamed"),
            build_live_set("one", A, B),
        )[1]
        is expected
    )


@pytest.mark.parametrize(
    ("devices", "expected"),
    [
        ((B, A), []),
        ((A, B, C), ["move one a b c"]),
        ((A, B, build_device("c", position=None)), []),
        ((A,), ["close one b"]),
        ((build_device("a", POSITION_B),), ["move one a", "close one b"]),
        ((C,), ["move one c", "close one a b"]),
        ((build_device("c", position=None),), []),
    ],
)
def test_move_sends_all_devices_then_closes_unlisted_devices(devices, expected):
    assert (
        describe_writes(
            build_test_plan([build_live_set("one", *devices)], [build_live_set("one", A, B)])
        )
        == expected
    )


@pytest.mark.parametrize(
    ("latitude", "longitude", "is_valid"),
    [
        (43.123456789012, -69.123456789012, True),
        (0, 1, True),
        (1, 0, True),
        (89.9999999, 180, True),
        (-89.9999999, -180, True),
        (0, 0, False),
        (90, 1, False),
        (-90, 1, False),
        (91, 1, False),
        (1, 180.0000001, False),
        (1, -180.0000001, False),
        (None, 1, False),
        (1, None, False),
        (float("nan"), 1, False),
        (True, True, False),
        ("north", 1, False),
    ],
)
def test_position_is_unrounded_or_none(latitude, longitude, is_valid):
    assert parse_position(latitude, longitude) == ((latitude, longitude) if is_valid else None)


@pytest.mark.parametrize(
    ("current", "expected"),
    [
        (build_live_set("one", A, B), {"a": POSITION_B, "b": POSITION_A}),
        (build_live_set("one", A), {"a": POSITION_B}),
        (None, {"a": POSITION_B}),
    ],
)
def test_device_without_position_keeps_current_position_or_is_omitted(current, expected):
    change = get_only_item(
        build_test_plan(
            [build_live_set("one", build_device("a", POSITION_B), build_device("b", None))],
            [current] if current else [],
        )
    )
    assert {device.id: device.position for device in change.gear.devices} == expected


def test_new_set_without_position_is_skipped():
    change_type, reason = plan_single_set(build_live_set("one", build_device("a", None)), None)
    assert change_type is ChangeType.SKIP
    assert reason in SKIPPED_RECORD_REASONS


@pytest.mark.parametrize(
    ("desired", "current", "expected"),
    [(POSITION_B, POSITION_A, POSITION_B), (None, POSITION_A, POSITION_A), (None, None, None)],
)
def test_haul_needs_no_position(desired, current, expected):
    change = get_only_item(
        build_test_plan(
            [build_hauled_set("one", build_device("a", desired))],
            [build_live_set("one", build_device("a", current))],
        )
    )
    assert change.change_type is ChangeType.HAUL
    assert get_only_item(change.gear.devices).position == expected


# The content of writes


@pytest.mark.parametrize("listed", [(), (A,), (A, B, C), (C,)])
def test_haul_includes_only_devices_live_on_site(listed):
    assert describe_writes(
        build_test_plan([build_hauled_set("one", *listed)], [build_live_set("one", A, B)])
    ) == ["haul one a b"]


@pytest.mark.parametrize(
    ("desired", "build_current", "change_type"),
    [
        (build_live_set("one", A, B, display_id="theirs"), build_hauled_set, ChangeType.DEPLOY),
        (build_live_set("one", A, B, C, display_id="theirs"), build_live_set, ChangeType.MOVE),
        (build_live_set("one", A, display_id="theirs"), build_live_set, ChangeType.CLOSE),
        (build_hauled_set("one", A, B, display_id="theirs"), build_live_set, ChangeType.HAUL),
    ],
)
def test_every_write_keeps_current_display_id(desired, build_current, change_type):
    change = get_only_item(
        build_test_plan([desired], [build_current("one", A, B, display_id="Trawl 7")])
    )
    assert change.change_type is change_type
    assert change.gear.display_id == "Trawl 7"


def test_device_matched_by_manufacturer_id_keeps_site_id():
    current_sets = [build_live_set("one", build_device("of-the-site", mfr_id="a"))]
    assert describe_writes(build_test_plan([build_live_set("one", A)], current_sets)) == []
    assert describe_writes(
        build_test_plan([build_live_set("one", build_device("a", POSITION_B))], current_sets)
    ) == ["move one of-the-site"]


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("2026-05-28T20:26:40Z", NOW),
        ("2026-05-28T20:26:40", NOW),
        ("2026-05-28T16:26:40-04:00", NOW),
        ("2026-05-28T20:26:40.999999Z", NOW),
        ("2000-01-01T00:00:00Z", 946684800),
        ("1999-12-31T23:59:59Z", None),
        ("0001-01-01T00:00:00Z", None),
    ],
)
def test_timestamp_is_whole_seconds_in_utc_and_none_before_2000(text, seconds):
    assert times.parse_timestamp(text) == seconds


@pytest.mark.parametrize(
    ("desired", "current", "expected"),
    [
        (DEPLOYED_AT, DEPLOYED_AT, DEPLOYED_AT),
        (LATER, DEPLOYED_AT, LATER),
        (None, DEPLOYED_AT, DEPLOYED_AT),
        (None, None, NOW - 7),
    ],
)
def test_move_uses_deploy_time_not_update_time(desired, current, expected):
    report = build_live_set("one", build_device("a", POSITION_B, desired), updated=NOW - 7)
    change = get_only_item(
        build_test_plan([report], [build_live_set("one", build_device("a", POSITION_A, current))])
    )
    assert get_only_item(change.gear.devices).deployed == expected
    assert change.gear.updated == NOW - 7


@pytest.mark.parametrize(
    ("last_deploy", "desired", "expected"),
    [
        (LATER, LATER + 2, LATER + 2),
        (LATER, LATER + 1, LATER + 1),
        (LATER, LATER, LATER + 1),
        (LATER, DEPLOYED_AT + 1, LATER + 1),
        (LATER, NOW, NOW),
        (LATER, NOW + 1, NOW - 5),
        (NOW - 2, NOW + HOUR, NOW - 1),
        (NOW, NOW - 1, NOW),
    ],
)
def test_haul_time_is_after_latest_current_deploy_and_not_in_future(last_deploy, desired, expected):
    current_sets = [build_live_set("one", A, build_device("b", deployed=last_deploy))]
    change = get_only_item(
        build_test_plan([build_hauled_set("one", A, B, at=desired, updated=NOW)], current_sets)
    )
    assert [change.gear.updated, *(device.updated for device in change.gear.devices)] == [
        expected
    ] * 3


# Outdated reports


@pytest.mark.parametrize(
    ("seconds_earlier", "is_outdated"), [(0, False), (MINUTE, False), (MINUTE + 1, True)]
)
@pytest.mark.parametrize("write", ["haul", "move", "close", "deploy"])
def test_report_over_one_minute_before_current_deploy_is_skipped(
    write, seconds_earlier, is_outdated
):
    a = build_device("a", deployed=DEPLOYED_AT - DAY)
    b = build_device("b", deployed=DEPLOYED_AT - DAY)
    desired, build_current = {
        "haul": (build_hauled_set("one", a, b, at=DEPLOYED_AT - seconds_earlier), build_live_set),
        "move": (
            build_live_set(
                "one",
                a,
                build_device("b", POSITION_B, DEPLOYED_AT - DAY),
                updated=DEPLOYED_AT - seconds_earlier,
            ),
            build_live_set,
        ),
        "close": (build_live_set("one", a, updated=DEPLOYED_AT - seconds_earlier), build_live_set),
        "deploy": (
            build_live_set("one", a, b, updated=DEPLOYED_AT - seconds_earlier),
            build_hauled_set,
        ),
    }[write]
    change_type, reason = plan_single_set(desired, build_current("one", A, B))
    assert change_type == (ChangeType.SKIP if is_outdated else write)
    assert (reason in SKIPPED_RECORD_REASONS) is is_outdated


@pytest.mark.parametrize("recent", ["deploy", "haul", "update", None])
def test_any_recent_timestamp_prevents_outdated_status(recent):
    at = dict.fromkeys(["deploy", "haul", "update"], DEPLOYED_AT - DAY) | {
        recent: DEPLOYED_AT - MINUTE
    }
    desired = build_hauled_set(
        "one", build_device("a", deployed=at["deploy"]), at=at["haul"], updated=at["update"]
    )
    assert plan_single_set(desired, build_live_set("one", A))[1] is (
        Reason.RETRIEVED if recent else Reason.OUTDATED
    )


# Device transfers

A_AGAIN = build_device("a", POSITION_B, LATER)
B_AGAIN = build_device("b", POSITION_B, LATER)


@pytest.mark.parametrize("reorder", [list, reversed])
@pytest.mark.parametrize(
    ("desired_sets", "current_sets", "expected"),
    [
        (
            [build_live_set("new", A_AGAIN), build_hauled_set("old", A, B)],
            [build_live_set("old", A, B)],
            ["haul old a b", "deploy new a"],
        ),
        (
            [build_live_set("new", A_AGAIN)],
            [build_live_set("old", A, B)],
            ["haul old a b", "deploy new a"],
        ),
        (
            [build_live_set("new", A_AGAIN), build_live_set("old", B)],
            [build_live_set("old", A, B)],
            ["close old a", "deploy new a"],
        ),
        (
            [build_live_set("new", A_AGAIN), build_live_set("old", C)],
            [build_live_set("old", A)],
            ["move old c", "close old a", "deploy new a"],
        ),
        (
            [build_live_set("new", A_AGAIN), build_live_set("old", C)],
            [build_live_set("old", A, B, C)],
            ["close old a", "deploy new a", "close old b"],
        ),
        (
            [build_live_set("new", C, A_AGAIN), build_live_set("old", B)],
            [build_live_set("new", C), build_live_set("old", A, B)],
            ["close old a", "move new c a"],
        ),
        (
            [build_live_set("new", A), build_live_set("old", B)],
            [build_live_set("old", A, B)],
            ["close old a", "deploy new a"],
        ),
        ([build_live_set("new", A_AGAIN)], [build_hauled_set("old", A)], ["deploy new a"]),
    ],
    ids=[
        "the holder is hauled",
        "only the site has the holder",
        "the holder no longer lists it",
        "the holder gets its new device first",
        "an unclaimed device is closed last",
        "the claimant is already live",
        "a correction, with no later time",
        "the holder is hauled on the site",
    ],
)
def test_device_is_released_before_transfer(desired_sets, current_sets, expected, reorder):
    assert describe_writes(build_test_plan(list(reorder(desired_sets)), current_sets)) == expected


@pytest.mark.parametrize(
    ("later_by", "acquires_device"), [(-HOUR, False), (-1, False), (0, False), (1, True)]
)
@pytest.mark.parametrize("holder_is_reported", [True, False])
def test_only_later_set_acquires_unreleased_device(holder_is_reported, later_by, acquires_device):
    holder = build_live_set("holder", A, B)
    claimant = build_live_set("claimant", build_device("a", POSITION_B, DEPLOYED_AT + later_by))
    changes = build_test_plan([claimant, holder] if holder_is_reported else [claimant], [holder])
    assert get_reason("claimant", changes) is (
        Reason.NEW if acquires_device else Reason.DEVICE_IN_NEWER_SET
    )
    assert len(describe_writes(changes)) == (2 if acquires_device else 0)


def test_superseded_set_is_hauled_one_second_before_first_successor_deploy():
    desired_sets = [
        build_live_set("second", build_device("b", POSITION_B, LATER + HOUR)),
        build_live_set("first", A_AGAIN),
    ]
    haul, *deploys = build_test_plan(desired_sets, [build_live_set("old", A, B)])
    assert haul.change_type is ChangeType.HAUL
    assert haul.reason is Reason.SUPERSEDED
    assert haul.gear.updated == LATER - 1
    assert sorted(describe_writes(deploys)) == ["deploy first a", "deploy second b"]


def test_sets_swapping_devices_both_release_first():
    current_sets = [build_live_set("one", A, C), build_live_set("two", B, build_device("d"))]
    changes = describe_writes(
        build_test_plan(
            [build_live_set("one", B_AGAIN, C), build_live_set("two", A_AGAIN, build_device("d"))],
            current_sets,
        )
    )
    assert sorted(changes[:2]) == ["close one a", "close two b"]
    assert sorted(changes[2:]) == ["move one b c", "move two a d"]


def test_skipped_set_causes_no_haul_for_its_other_devices():
    current_sets = [build_live_set("old", A), build_live_set("theirs", B, manufacturer="EdgeTech")]
    assert (
        describe_writes(build_test_plan([build_live_set("new", A_AGAIN, B_AGAIN)], current_sets))
        == []
    )


def test_receiving_set_uses_site_device_id():
    current_sets = [build_live_set("old", build_device("of-the-site", mfr_id="a"))]
    assert describe_writes(build_test_plan([build_live_set("new", A_AGAIN)], current_sets)) == [
        "haul old of-the-site",
        "deploy new of-the-site",
    ]


# Order


def parse_change(description, current=None):
    change_type, set_id, *devices = description.split()
    return Change(
        ChangeType(change_type),
        Reason.MOVED,
        build_live_set(set_id, *map(build_device, devices)),
        current,
    )


@pytest.mark.parametrize(
    "groups",
    [
        [["deploy one a"], ["deploy two b"], ["haul three c"]],
        [["move one a", "close one b"], ["deploy two c"]],
        [["haul one a b", "deploy two b"], ["haul three c"]],
        [["haul one a", "haul two b", "deploy three a b"]],
        [["haul one a b", "deploy two b c", "deploy three c d"]],
        [["haul one SN1_h_A", "deploy two edgetech_sn1_h"], ["deploy three SN2_h_A"]],
    ],
    ids=["nothing", "a set", "a device", "a later change", "a third change", "a unit"],
)
def test_changes_are_ordered_only_if_they_share_a_set_or_device(groups):
    changes = [parse_change(description) for group in groups for description in group]
    assert sorted(map(describe_writes, group_dependent_changes(changes))) == sorted(groups)


@pytest.mark.parametrize(
    ("failed", "dependent", "is_blocked"),
    [
        (parse_change("haul old a"), "deploy new a", False),
        (parse_change("close old a"), "deploy new a", True),
        (parse_change("close old a"), "move new b a", True),
        (parse_change("close old a"), "deploy new b", False),
        (parse_change("close old a"), "haul other a", False),
        (parse_change("move one b", build_live_set("one", A)), "close one a", True),
        (parse_change("move one b", build_live_set("one", A, B)), "close one a", False),
        (parse_change("move one b", build_live_set("one", A)), "close two c", False),
    ],
)
def test_failed_dependency_defers_only_changes_that_remove_live_gear(failed, dependent, is_blocked):
    unapplied = UnappliedChanges()
    unapplied.add(failed)
    assert unapplied.is_blocking(parse_change(dependent)) is is_blocked


# A trap in several of the hub's sets


def generate_records(rng):
    """Generate sets with so few traps and times that ties and clock skew are common."""
    timestamps = [NOW + 10 * offset for offset in range(-4, 3)]
    records = []
    for number in range(rng.randint(2, 6)):
        for build_current in rng.choice(
            [
                [build_live_set],
                [build_live_set],
                [build_live_set],
                [build_hauled_set],
                [build_hauled_set],
                [build_live_set, build_hauled_set],
            ]
        ):
            names = rng.sample("abcd", rng.randint(1, 2))
            traps = [build_device(name, deployed=rng.choice(timestamps)) for name in names]
            records.append(build_current(f"set-{number}", *traps, updated=rng.choice(timestamps)))
    return records


def has_clock_skew(gear_set, other):
    """Whether `one` is hauled or future-dated, yet was last updated before `other`'s deploy."""
    return (
        not gear_set.is_live or gear_set.deployed > NOW
    ) and gear_set.updated < other.deployed <= other.updated


def get_sort_key(gear):
    return gear.deployed, gear.is_live, gear.updated, gear.id


def is_successor(gear_set, other):
    if has_clock_skew(gear_set, other):
        return False
    return has_clock_skew(other, gear_set) or get_sort_key(gear_set) > get_sort_key(other)


def resolve_with_reference_model(records):
    """Return each set's live status, and its haul time if a later set supersedes it."""
    copies = sorted(records, key=lambda gear: (gear.updated, not gear.is_live))
    sets = {gear.id: gear for gear in copies}.values()
    resolved = {}
    for gear in sets:
        taken_at = []
        for own in gear.devices if gear.is_live else ():
            claimants = [
                (get_sort_key(other), other_device.deployed)
                for other in sets
                for other_device in other.devices
                if other_device.id == own.id and other is not gear and is_successor(other, gear)
            ]
            if claimants:
                taken_at.append(min(claimants)[1])
        resolved[gear.id] = (False, min(taken_at) - 1) if taken_at else (gear.is_live, None)
    return resolved


def resolve_with_planner(records):
    live_sets = {gear.id: gear for gear in records if gear.is_live}
    hauled_sets = {gear.id: gear for gear in records if not gear.is_live}
    desired_sets, _ = resolve_sets(live_sets, hauled_sets, {}, lambda set_id: False, NOW)
    return {
        gear.id: (gear.is_live, gear.hauled if gear.cause is Reason.SUPERSEDED else None)
        for gear in desired_sets
    }


@pytest.mark.parametrize("seed", range(5))
def test_trap_belongs_to_the_set_that_was_deployed_last(seed):
    rng = random.Random(seed)
    superseded_count = 0
    for _ in range(1000):
        records = generate_records(rng)
        expected = resolve_with_reference_model(records)
        rng.shuffle(records)
        assert resolve_with_planner(records) == expected, records
        superseded_count += any(at for _, at in expected.values())
    assert superseded_count > 500
