"""The distance from a position to a set, measured to the line of a trawl and not only its ends."""

import math
from collections.abc import Sequence
from itertools import pairwise
from operator import itemgetter

from app.domain.positions import METRES_PER_NAUTICAL_MILE, Position, compute_distance_metres
from app.domain.trawl import find_endpoints

_NM_PER_DEGREE = 59.9  # rounded down, so that a bounding box is never too small
_get_longitude = itemgetter(1)


class SearchArea:
    """A circle of `radius_nm` nautical miles around `centre`."""

    def __init__(self, centre: Position, radius_nm: float) -> None:
        self.centre = centre
        self.radius_nm = radius_nm
        latitude, longitude = centre
        half_height = radius_nm / _NM_PER_DEGREE
        max_latitude = min(90, abs(latitude) + half_height)
        half_width = half_height / math.cos(math.radians(max_latitude))
        self._south, self._north = latitude - half_height, latitude + half_height
        self._west, self._east = longitude - half_width, longitude + half_width
        if abs(longitude) + half_width > 170:  # the box, or a trawl, may cross the antimeridian
            self._west, self._east = -180, 180

    def has_bounding_box_overlap(self, positions: Sequence[Position]) -> bool:
        """A fast filter with false positives, but no false negatives."""
        return (
            bool(positions)
            and min(positions)[0] <= self._north
            and max(positions)[0] >= self._south
            and min(map(_get_longitude, positions)) <= self._east
            and max(map(_get_longitude, positions)) >= self._west
        )

    def compute_distance_nm(self, positions: Sequence[Position]) -> float | None:
        """Return the distance to the nearest point of the set, or None if it is outside."""
        if not self.has_bounding_box_overlap(positions):
            return None
        segments = (find_endpoints(positions), *pairwise(positions))
        nearest_points = (self._find_nearest_point(*segment) for segment in segments)
        metres = min(compute_distance_metres(self.centre, point) for point in nearest_points)
        distance_nm = metres / METRES_PER_NAUTICAL_MILE
        return round(distance_nm, 3) if distance_nm <= self.radius_nm else None

    def _find_nearest_point(self, start: Position, end: Position) -> Position:
        """An equirectangular projection is accurate enough over the length of a trawl."""
        longitude_scale = math.cos(math.radians(self.centre[0]))
        latitude_delta = end[0] - start[0]
        longitude_delta = _compute_longitude_delta(start, end)
        length_squared = latitude_delta**2 + (longitude_delta * longitude_scale) ** 2
        if not length_squared:
            return start
        dot_product = (self.centre[0] - start[0]) * latitude_delta
        dot_product += (
            _compute_longitude_delta(start, self.centre) * longitude_delta * longitude_scale**2
        )
        fraction = min(1, max(0, dot_product / length_squared))
        return start[0] + fraction * latitude_delta, start[1] + fraction * longitude_delta


def _compute_longitude_delta(start: Position, end: Position) -> float:
    """Return degrees from -180 to 180."""
    return (end[1] - start[1] + 180) % 360 - 180
