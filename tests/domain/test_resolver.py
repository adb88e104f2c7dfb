from copy import replace

import pytest

from app.domain.model import Device, GearSet, get_serials
from app.domain.resolver import (
    AmbiguousSetError,
    SetQuery,
    list_device_ids,
    list_lookup_keys,
    resolve_deployment,
)
from app.errors import ConfigurationError, NotFoundError

SET_ID = "0b5e7c1a-52f4-4c0e-9d55-3f1f6f0a9c11"
DEVICE_ID = "7d1c0d7e-6a52-4b8f-8a37-0c2b7e5d4f22"
MATCHING_TEXTS = [
    SET_ID,
    f" {{{SET_ID.upper()}}} ",
    SET_ID.replace("-", ""),
    f"urn:uuid:{SET_ID}",
    DEVICE_ID,
    "88CE99",
    "88ce99",
    "88CE99_hashOne_A",
    "88CE99_hashOne_B",
    "88CE99_hashOne",
    "edgetech_88CE99_hashOne_A",
]


def build_set(set_id=SET_ID, device_id=DEVICE_ID, mfr_id="88CE99_hashOne_A", **fields):
    device = Device(device_id, mfr_id, (43.5, -69.25), 1000)
    return replace(GearSet(set_id, "EdgeTech", True, 1000, (device,)), **fields)


@pytest.mark.parametrize("text", MATCHING_TEXTS)
def test_set_is_matched_by_any_name_that_a_site_shows(text):
    assert SetQuery(text).matches(build_set())


@pytest.mark.parametrize("text", MATCHING_TEXTS)
def test_matching_set_is_indexed_under_a_lookup_key(text):
    gear = build_set()

    indexed_keys = list_lookup_keys(gear.id, get_serials(gear), list_device_ids(gear))

    assert SetQuery(text).lookup_keys & indexed_keys


@pytest.mark.parametrize("text", ["88CE", "88CE99_hashTwo_A", "hashOne", "vessel-1"])
def test_other_text_does_not_match(text):
    assert not SetQuery(text).matches(build_set(vessel="vessel-1"))


def test_record_without_device_ids_is_matched_by_the_serial_in_a_device_id():
    assert SetQuery("88CE99_hashOne_A").matches_names(SET_ID, ["88CE99"], [])


@pytest.mark.parametrize("fields", [{"vessel": "Miss Molly"}, {"owner": "miss molly"}])
def test_owner_is_matched_without_case(fields):
    assert SetQuery("MISS MOLLY").matches_owner(build_set(**fields))


@pytest.mark.parametrize("text", ["", "  ", "-", "{}"])
def test_blank_text_is_rejected(text):
    with pytest.raises(ConfigurationError, match="blank"):
        SetQuery(text)


def test_serial_resolves_to_the_live_deployment():
    hauled_set = build_set("earlier", is_live=False, updated=2000)

    assert resolve_deployment("88CE99", [hauled_set, build_set()]) == [build_set()]


def test_serial_resolves_to_the_latest_deployment_if_none_is_live():
    sets = [build_set(str(updated), is_live=False, updated=updated) for updated in (3000, 2000)]

    assert resolve_deployment("88CE99", sets) == sets[:1]


def test_deployment_is_returned_once_for_each_id_that_the_sites_use():
    other_site_copy = build_set("other-id", "other-device", "edgetech_88CE99_hashOne_A")

    resolved = resolve_deployment("88CE99", [build_set(), build_set(), other_site_copy])

    assert resolved == [build_set(), other_site_copy]


def test_serial_that_is_live_in_two_accounts_is_ambiguous():
    other_account_set = build_set("other-id", "other-device", "88CE99_hashTwo_A")

    with pytest.raises(AmbiguousSetError, match=f"2 live sets, including {SET_ID}, other-id"):
        resolve_deployment("88CE99", [build_set(), other_account_set])


def test_set_id_wins_over_a_device_with_the_same_id():
    other_set = build_set("other-id", device_id=SET_ID, mfr_id=None)

    assert resolve_deployment(SET_ID, [other_set, build_set()]) == [build_set()]


def test_unknown_text_is_not_found():
    with pytest.raises(NotFoundError, match="'nothing'"):
        resolve_deployment("nothing", [build_set()])
