from itertools import permutations

import pytest

from app.domain.trawl import find_endpoints, order_along_line

TRAWLS = {
    "straight": [(43.5, -69.3), (43.504, -69.3), (43.508, -69.3), (43.512, -69.3)],
    "bent": [(43.5, -69.3), (43.504, -69.3), (43.508, -69.3), (43.508, -69.294)],
    "across the antimeridian": [(52.0, 179.99), (52.0, 179.998), (52.0, -179.995)],
}


@pytest.mark.parametrize("trawl", TRAWLS.values(), ids=TRAWLS)
def test_endpoints_do_not_depend_on_the_device_order(trawl):
    results = {frozenset(find_endpoints(shuffled)) for shuffled in permutations(trawl)}

    assert results == {frozenset({trawl[0], trawl[-1]})}


@pytest.mark.parametrize("trawl", TRAWLS.values(), ids=TRAWLS)
def test_shuffled_trawl_is_ordered_from_end_to_end(trawl):
    results = {tuple(order_along_line(shuffled)) for shuffled in permutations(trawl)}

    assert results == {tuple(trawl), tuple(reversed(trawl))}


@pytest.mark.parametrize("trawl", TRAWLS.values(), ids=TRAWLS)
def test_ordered_trawl_keeps_its_direction(trawl):
    assert order_along_line(trawl) == trawl
