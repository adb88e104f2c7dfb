"""The geometry of a trawl. A site does not keep the order of its devices, so it is inferred."""

from collections.abc import Sequence
from functools import partial

from app.domain.positions import Position, compute_distance_metres


def find_endpoints(positions: Sequence[Position]) -> tuple[Position, Position]:
    """Return the two positions that are furthest apart, in the order that `positions` has them."""
    if len(positions) <= 2:
        return positions[0], positions[-1]
    one_end = max(positions, key=partial(compute_distance_metres, positions[0]))
    other_end = max(positions, key=partial(compute_distance_metres, one_end))
    first, last = sorted((one_end, other_end), key=positions.index)
    return first, last


def order_along_line(positions: Sequence[Position]) -> list[Position]:
    """Return `positions` in order from one end of the trawl to the other."""
    if len(positions) <= 2:
        return list(positions)
    first, _ = find_endpoints(positions)
    return sorted(positions, key=partial(compute_distance_metres, first))
