"""Which changes are unverified, how many trip the circuit breaker, and which it blocks."""

import math

import pytest

from app.domain.circuit_breaker import (
    DEFAULT_BREAKER_THRESHOLD,
    count_unverified_sets,
    exceeds_threshold,
    mark_shared_haul_times,
    select_blocked_changes,
)
from app.domain.reasons import Reason
from app.integrations.rmwhub.resolution import resolve_sets
from tests.support.factories import (
    DEPLOYED_AT,
    HOUR,
    NOW,
    POSITION_A,
    POSITION_B,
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
FAR = (10.0, 100.0)


def block_changes(changes, live_set_count, breaker_threshold, applied=()):
    """Return those of `changes` that a run with no latched changes blocks."""
    marked = mark_shared_haul_times([*applied, *changes])
    is_tripped = exceeds_threshold(count_unverified_sets(marked), live_set_count, breaker_threshold)
    allowed, _ = select_blocked_changes(
        marked[len(applied) :], lambda change: is_tripped and change.unverified_reason
    )
    return [
        change
        for change, marked_change in zip(changes, marked[len(applied) :], strict=True)
        if marked_change not in allowed
    ]


def plan_writes(desired_sets, current_sets, **options):
    return [
        change
        for change in build_test_plan(desired_sets, current_sets, **options)
        if change.is_write
    ]


def select_unverified(changes):
    """Return the changes that a threshold of 0 blocks, which are all the unverified ones."""
    assert changes
    return describe_writes(block_changes(changes, live_set_count=1, breaker_threshold=0))


def build_fleet(count, name="set"):
    return [
        build_live_set(f"{name}-{number}", build_device(f"{name}-trap-{number}"))
        for number in range(count)
    ]


def build_hauls(current_sets, **haul_fields):
    return [build_hauled_set(gear.id, *gear.devices, **haul_fields) for gear in current_sets]


def offset_north(miles):
    return POSITION_A[0] + math.degrees(miles * 1852 / 6_371_000), POSITION_A[1]


@pytest.mark.parametrize(
    ("at", "has_haul_time", "is_unverified"),
    [
        (DEPLOYED_AT + 1, True, False),
        (DEPLOYED_AT, True, True),
        (DEPLOYED_AT - 1, True, True),
        (LATER, False, True),
    ],
)
def test_haul_without_timestamp_after_current_deploy_is_unverified(
    at, has_haul_time, is_unverified
):
    changes = plan_writes(
        [build_hauled_set("one", A, at=at, has_haul_time=has_haul_time, updated=NOW)],
        [build_live_set("one", A)],
    )
    assert select_unverified(changes) == ["haul one a"] * is_unverified


def test_haul_time_is_compared_with_latest_device_deploy():
    current_sets = [build_live_set("one", A, build_device("b", deployed=LATER))]
    changes = plan_writes([build_hauled_set("one", A, B, at=LATER - 1, updated=NOW)], current_sets)
    assert select_unverified(changes) == ["haul one a b"]


@pytest.mark.parametrize(("simultaneous_count", "unverified_count"), [(10, 0), (11, 11)])
def test_timestamp_shared_by_over_ten_hauls_is_not_evidence(simultaneous_count, unverified_count):
    simultaneous_sets = build_fleet(simultaneous_count)
    other_sets = build_fleet(10, "apart")
    desired_sets = build_hauls(simultaneous_sets, at=LATER) + build_hauls(other_sets, at=LATER + 1)
    changes = plan_writes(desired_sets, simultaneous_sets + other_sets)
    expected_changes = plan_writes(
        desired_sets[:unverified_count], simultaneous_sets[:unverified_count]
    )
    assert select_unverified(changes) == describe_writes(expected_changes)


@pytest.mark.parametrize(
    ("others", "is_unverified"),
    [
        ([build_live_set("two", build_device("a", deployed=DEPLOYED_AT + 1))], False),
        ([build_hauled_set("two", build_device("a", deployed=DEPLOYED_AT + 1))], False),
        ([build_live_set("two", A)], True),
        ([build_live_set("two", A, B)], False),
        ([build_live_set("two", A), build_live_set("three", B)], False),
        ([build_hauled_set("two", A, B)], True),
        ([build_live_set("two", build_device("c", deployed=LATER))], True),
    ],
    ids=[
        "a later set holds one device",
        "a later set did, and is hauled",
        "a set that is no later takes one",
        "a set that is no later takes all",
        "two sets take all between them",
        "a hauled set that is no later lists all",
        "a later set holds a device that was never on the site",
    ],
)
def test_later_sets_verify_haul_without_timestamp(others, is_unverified):
    changes = plan_writes(
        [build_hauled_set("one", A, B, C, has_haul_time=False), *others],
        [build_live_set("one", A, B)],
    )
    assert ("haul one a b" in select_unverified(changes)) is is_unverified


def test_later_sets_verify_hauls_that_share_a_timestamp():
    current_sets = build_fleet(11)
    later = [
        build_live_set(f"next-{gear.id}", build_device(gear.devices[0].id, deployed=LATER + 60))
        for gear in current_sets[1:]
    ]
    changes = plan_writes(build_hauls(current_sets, at=LATER) + later, current_sets)
    assert select_unverified(changes) == ["haul set-0 set-trap-0"]


@pytest.mark.parametrize(("shared", "is_unverified"), [("a", False), ("c", True)])
def test_inferred_haul_is_verified_only_by_device_in_current_state(shared, is_unverified):
    records = [
        build_live_set("one", A, B, C),
        build_live_set("two", build_device(shared, deployed=LATER)),
    ]
    desired_sets, _ = resolve_sets(
        {gear.id: gear for gear in records}, {}, {}, lambda set_id: False, NOW
    )
    changes = plan_writes(desired_sets, [build_live_set("one", A, B)])
    assert changes[0].reason is Reason.SUPERSEDED
    assert select_unverified(changes) == ["haul one a b"] * is_unverified


@pytest.mark.parametrize(
    ("desired_sets", "is_unverified"),
    [
        ([build_live_set("one", A, updated=NOW)], True),
        ([build_live_set("one", build_device("a", deployed=DEPLOYED_AT + 1))], False),
        (
            [build_live_set("one", A), build_live_set("two", build_device("b", deployed=LATER))],
            False,
        ),
        ([build_live_set("one", A), build_live_set("two", B)], False),
        (
            [build_live_set("one", A), build_hauled_set("two", build_device("b", deployed=LATER))],
            False,
        ),
    ],
    ids=[
        "an update time",
        "a later deploy",
        "a later set",
        "another set takes it",
        "a later set that is hauled",
    ],
)
def test_device_closure_requires_evidence(desired_sets, is_unverified):
    changes = plan_writes(desired_sets, [build_live_set("one", A, B)])
    assert "close one b" in describe_writes(changes)
    assert select_unverified(changes) == ["close one b"] * is_unverified


@pytest.mark.parametrize(
    ("miles", "deployed", "is_unverified"),
    [
        (0.999, DEPLOYED_AT, False),
        (1.001, DEPLOYED_AT, True),
        (1.001, None, True),
        (1.001, DEPLOYED_AT - 1, True),
        (500, DEPLOYED_AT + 1, False),
    ],
)
def test_move_over_one_nautical_mile_without_later_deploy_is_unverified(
    miles, deployed, is_unverified
):
    desired = build_live_set(
        "one", A, build_device("b", offset_north(miles), deployed), updated=NOW
    )
    changes = plan_writes([desired], [build_live_set("one", A, B)])
    assert select_unverified(changes) == ["move one a b"] * is_unverified


def test_move_across_date_line_uses_shortest_distance():
    current_sets = [build_live_set("one", build_device("a", (51.0, 179.999)))]
    changes = plan_writes(
        [build_live_set("one", build_device("a", (51.0, -179.999)))], current_sets
    )
    assert select_unverified(changes) == []


@pytest.mark.parametrize(
    ("desired_sets", "current_sets", "options"),
    [
        ([build_live_set("one", build_device("a", FAR))], [], {}),
        ([build_live_set("one", build_device("a", FAR))], [build_hauled_set("one", A)], {}),
        ([build_live_set("one", A, build_device("b", FAR))], [build_live_set("one", A)], {}),
        (
            [build_live_set("one", build_device("a", FAR))],
            [build_live_set("one", build_device("a", None))],
            {},
        ),
        ([build_live_set("two", build_device("a", FAR, LATER))], [build_live_set("one", A, B)], {}),
        ([], [build_live_set("one", A)], {"haul_set_ids": {"one"}}),
    ],
    ids=[
        "a new set",
        "redeployed",
        "a new device",
        "a first position",
        "superseded",
        "cleared",
    ],
)
def test_exempt_changes_are_never_unverified(desired_sets, current_sets, options):
    assert select_unverified(plan_writes(desired_sets, current_sets, **options)) == []


@pytest.mark.parametrize(
    ("unverified_count", "live_count", "threshold", "is_blocked"),
    [
        (10, 10, DEFAULT_BREAKER_THRESHOLD, False),
        (11, 11, DEFAULT_BREAKER_THRESHOLD, True),
        (11, 549, DEFAULT_BREAKER_THRESHOLD, True),
        (11, 550, DEFAULT_BREAKER_THRESHOLD, False),
        (20, 999, DEFAULT_BREAKER_THRESHOLD, True),
        (20, 1000, DEFAULT_BREAKER_THRESHOLD, False),
        (50, 50, 49, True),
        (50, 50, 50, False),
        (1, 49, 0, True),
        (1, 50, 0, False),
    ],
)
def test_blocks_when_count_exceeds_threshold_and_two_percent(
    unverified_count, live_count, threshold, is_blocked
):
    current_sets = build_fleet(unverified_count)
    changes = plan_writes(build_hauls(current_sets, has_haul_time=False), current_sets)
    assert block_changes(changes, live_count, threshold) == (changes if is_blocked else [])


@pytest.mark.parametrize(("count", "is_blocked"), [(10, False), (11, True)])
def test_threshold_counts_sets_not_changes(count, is_blocked):
    current_sets = [
        build_live_set(f"set-{number}", build_device(f"a{number}"), build_device(f"b{number}"))
        for number in range(count)
    ]
    changes = plan_writes(
        [build_live_set(gear.id, build_device(gear.devices[0].id, FAR)) for gear in current_sets],
        current_sets,
    )
    assert len(changes) == 2 * count
    assert block_changes(changes, count, 10) == (changes if is_blocked else [])


def test_hauls_closures_and_moves_share_threshold_and_other_changes_apply():
    current_sets = [
        build_live_set("hauled", A),
        build_live_set("closed", B, C),
        build_live_set("moved", build_device("d")),
        *build_fleet(2),
    ]
    desired_sets = [
        build_hauled_set("hauled", A, has_haul_time=False),
        build_live_set("closed", B),
        build_live_set("moved", build_device("d", FAR)),
        build_hauled_set("set-0"),
        build_live_set("set-1", build_device("set-trap-1", POSITION_B)),
        build_live_set("new", build_device("e")),
    ]
    changes = plan_writes(desired_sets, current_sets)
    assert len(changes) == 6
    assert block_changes(changes, 5, 3) == []
    assert sorted(describe_writes(block_changes(changes, 5, 2))) == [
        "close closed c",
        "haul hauled a",
        "move moved d",
    ]


@pytest.mark.parametrize(
    "haul_fields", [{"has_haul_time": False}, {"at": LATER}], ids=["no time", "one second"]
)
@pytest.mark.parametrize(("applied_count", "is_blocked"), [(9, False), (10, True)])
def test_earlier_writes_in_run_count_towards_threshold(haul_fields, applied_count, is_blocked):
    current_sets = build_fleet(applied_count + 1)
    *applied, last = plan_writes(build_hauls(current_sets, **haul_fields), current_sets)
    assert block_changes([last], len(current_sets), 10, applied) == [last] * is_blocked


def test_deploy_that_displaces_blocked_set_is_blocked():
    changes = plan_writes(
        [
            build_hauled_set("one", A, B, has_haul_time=False),
            build_live_set("two", A),
            build_live_set("three", C),
        ],
        [build_live_set("one", A, B)],
    )
    assert select_unverified(changes) == ["haul one a b", "deploy two a"]
