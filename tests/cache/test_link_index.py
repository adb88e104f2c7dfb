"""The link index against a plain set of pairs."""

import random

from app.cache.link_index import LinkIndex


def test_index_equals_a_set_of_pairs_after_random_edits():
    rng = random.Random(1)
    links = [f"link-{number}" for number in range(3000)]  # enough to share buckets
    index = LinkIndex()
    pairs = set()
    for _ in range(20_000):
        link, key = rng.choice(links), rng.choice("abc")
        if (link, key) in pairs:
            index.remove_link(link, key)
        else:
            index.add_links({link}, key)
        pairs ^= {(link, key)}

    indexed_pairs = [(link, key) for link in links for key in index.get_keys(link)]

    assert sorted(indexed_pairs) == sorted(pairs)


def test_copy_is_independent():
    index = LinkIndex()
    index.add_links({"trap"}, "b")
    index.add_links({"trap"}, "a")

    copy = index.copy()
    index.remove_link("trap", "a")

    assert copy.get_keys("trap") == ["a", "b"]
