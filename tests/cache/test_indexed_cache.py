"""The indexed cache: records, digests, the link index, the change log and linked batches."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from app.cache.indexed_cache import IndexedCache, iter_linked_batches
from app.domain.model import GearSet, get_link_keys
from tests.support.factories import POSITION_B, build_device, build_live_set


def build_set(set_id, device_ids):
    return build_live_set(set_id, *map(build_device, device_ids))


def build_cache(**device_ids_by_set):
    cache = IndexedCache(GearSet, get_link_keys)
    for set_id, device_ids in device_ids_by_set.items():
        cache.put_record(set_id, build_set(set_id, device_ids))
    return cache


def test_record_is_returned_as_stored():
    assert dict(build_cache(one="ab").items()) == {"one": build_set("one", "ab")}


def test_missing_key_raises_key_error():
    with pytest.raises(KeyError):
        build_cache()["one"]


def test_digest_matches_only_latest_upstream_bytes():
    cache = build_cache()
    cache.put_record("one", build_set("one", "a"), digest=1)
    cache.put_record("one", build_set("one", "a"), digest=2)

    assert cache.has_digest("one", 2)
    assert not cache.has_digest("one", 1)


def test_changed_record_without_digest_loses_previous_digest():
    cache = build_cache()
    cache.put_record("one", build_set("one", "a"), digest=1)
    cache.put_record("one", build_live_set("one", build_device("a", POSITION_B)))

    assert not cache.has_digest("one", 1)


def test_unchanged_record_is_not_logged():
    cache = build_cache(one="a")
    cursor = cache.cursor
    cache.put_record("one", build_set("one", "a"), digest=5)

    assert cache.get_changed_keys(cursor) == []


def test_change_log_has_key_and_former_links():
    cache = build_cache(one="a", two="c")
    cursor = cache.cursor
    cache.put_record("one", build_set("one", "b"))

    assert set(cache.get_changed_keys(cursor)) == {"one", "a"}


def test_cursor_before_trimmed_log_is_unknown():
    cache = build_cache()
    cursor = cache.cursor
    for index in range(1100):
        cache.put_record("one", build_set("one", [str(index)]))

    assert cache.get_changed_keys(cursor) is None


def test_cursor_of_copy_is_unknown_to_original():
    cache = build_cache(one="a")

    assert cache.get_changed_keys(cache.copy().cursor) is None


def test_copy_is_independent():
    cache = build_cache(one="a", two="a")
    cache.copy().remove_record("one")

    assert "one" in cache
    assert list(cache.get_keys_by_link("a")) == ["one", "two"]


def test_search_ignores_case():
    assert build_cache(one=["SN-1"], two=["SN-2"]).search_keys("sn-2") == ["two"]


@given(st.lists(st.tuples(st.sampled_from("123"), st.none() | st.sets(st.sampled_from("abc")))))
def test_link_index_matches_records_after_any_writes(writes):
    cache = build_cache()
    for set_id, device_ids in writes:
        if device_ids is None:
            cache.remove_record(set_id)
        else:
            cache.put_record(set_id, build_set(set_id, sorted(device_ids)))

    for link in "abc":
        expected = sorted(gear.id for gear in cache.values() if link in get_link_keys(gear))
        assert list(cache.get_keys_by_link(link)) == expected


def test_batch_follows_links_across_caches():
    source = build_cache(one="ab", three="c", unrelated="z")
    site = build_cache(two="bc")

    ((source_records, site_records),) = iter_linked_batches(["one"], [source, site])

    assert source_records.keys() == {"one", "three"}
    assert site_records.keys() == {"two"}


def test_linked_records_are_never_split_between_batches():
    count = 4000
    source = build_cache(**{f"new-{index}": [f"trap-{index}"] for index in range(count)})
    site = build_cache(**{f"old-{index}": [f"trap-{index}"] for index in range(count)})

    batches = list(iter_linked_batches([*source, *site], [source, site]))

    assert len(batches) > 1
    assert sum(len(source_records) for source_records, _ in batches) == count
    for source_records, site_records in batches:
        assert {key.replace("new", "old") for key in source_records} == site_records.keys()
