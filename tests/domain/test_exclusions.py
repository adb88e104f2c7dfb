"""Matching sets against the `exclude` and `upload_exclude` settings."""

from copy import replace

import pytest

from app.domain.exclusions import ExclusionList, apply_exclusions
from app.domain.reasons import Reason, UnverifiedReason
from app.domain.user_hash import encode_user_hash
from tests.support.factories import (
    DAY,
    DEPLOYED_AT,
    NOW,
    build_device,
    build_hauled_set,
    build_live_set,
    build_test_plan,
)

SET_ID = "3f2b8c1e-5a4d-4e6f-9b7a-0c1d2e3f4a5b"
USER_ID = "5f455A89e7ef8c0068db9ae1"

HUB_SET = build_live_set(
    SET_ID,
    replace(build_device("a"), serial="SN-1"),
    replace(build_device("b"), serial="SN-2"),
    vessel="Shop Bench",
)
EDGETECH_SITE_SET = build_live_set(
    "line",
    build_device("a", mfr_id=f"edgetech_88AA_{encode_user_hash(USER_ID)}_A"),
    build_device("b", mfr_id=f"77BB_{encode_user_hash(USER_ID)}"),
    manufacturer="EdgeTech",
)


@pytest.mark.parametrize(
    ("gear", "entries", "expected"),
    [
        (HUB_SET, [" shop bench "], True),
        (HUB_SET, [SET_ID.upper()], True),
        (HUB_SET, [SET_ID.replace("-", "")], True),
        (HUB_SET, ["sn-1", "sn-2"], True),
        (HUB_SET, ["sn-1"], False),
        (HUB_SET, ["shop"], False),
        (HUB_SET, ["RMWHub"], False),
        (build_live_set("no-serials", build_device("a")), ["other"], False),
        (EDGETECH_SITE_SET, [USER_ID.upper()], True),
        (EDGETECH_SITE_SET, ["88aa", "77bb"], True),
        (EDGETECH_SITE_SET, ["88aa"], False),
    ],
)
def test_exclude_matches_whole_values_without_case(gear, entries, expected):
    assert bool(ExclusionList(entries).match_download(gear)) is expected


@pytest.mark.parametrize(
    ("gear", "entries", "expected"),
    [
        (EDGETECH_SITE_SET, ["edgetech"], True),
        (EDGETECH_SITE_SET, ["edge"], False),
        (EDGETECH_SITE_SET, [USER_ID.lower()], True),
        (EDGETECH_SITE_SET, ["88aa", "77bb"], True),
        (EDGETECH_SITE_SET, ["77bb"], False),
        (build_live_set("one", build_device(SET_ID), manufacturer="Ashored"), [SET_ID], True),
        (build_live_set("one", build_device("a", mfr_id="x" * 40)), ["x" * 32], True),
    ],
)
def test_upload_exclude_matches_manufacturer_serials_or_user(gear, entries, expected):
    assert ExclusionList(entries).matches_upload(gear) is expected


def plan_with_exclusion(desired):
    current_sets = {SET_ID: build_live_set(SET_ID, build_device("a"), build_device("b"))}
    exclusions = ExclusionList([SET_ID])
    desired_sets = apply_exclusions([desired], current_sets, exclusions, "RMWHub", NOW)
    (change,) = build_test_plan(desired_sets, current_sets.values())
    return change


@pytest.mark.parametrize(
    "desired",
    [
        HUB_SET,
        build_live_set(SET_ID, validation_error="unreadable"),
        build_hauled_set(SET_ID, at=DEPLOYED_AT - DAY),
    ],
    ids=["live", "invalid", "outdated haul"],
)
def test_exclusion_haul_is_unverified(desired):
    assert plan_with_exclusion(desired).unverified_reason is UnverifiedReason.EXCLUDED


def test_excluded_set_keeps_the_haul_that_its_source_reports():
    change = plan_with_exclusion(build_hauled_set(SET_ID, *HUB_SET.devices))

    assert change.reason is Reason.RETRIEVED
    assert change.unverified_reason is None
