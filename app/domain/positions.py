"""Positions are (latitude, longitude) in degrees, never rounded."""

import math
from typing import Any

Position = tuple[float, float]

METRES_PER_NAUTICAL_MILE = 1852
_TOLERANCE_DEGREES = 0.99e-7  # 1e-7 degrees, less a margin for floating-point error
_EARTH_RADIUS_METRES = 6_371_000


def parse_position(latitude: Any, longitude: Any) -> Position | None:
    """Return None for an invalid position. Sources use the poles and (0, 0) as placeholders."""
    if type(latitude) is bool or type(longitude) is bool:
        return None
    try:
        latitude, longitude = float(latitude), float(longitude)
    except TypeError, ValueError, OverflowError:
        return None
    if -90.0 < latitude < 90.0 and -180.0 <= longitude <= 180.0 and (latitude or longitude):
        return latitude, longitude
    return None


def is_same_position(first: Position | None, second: Position | None) -> bool:
    if first == second:
        return True
    if first is None or second is None:
        return False
    latitude_difference = abs(first[0] - second[0])
    longitude_difference = abs(first[1] - second[1])
    return max(latitude_difference, longitude_difference) < _TOLERANCE_DEGREES


def compute_distance_metres(start: Position, end: Position) -> float:
    """Return the great-circle distance, by the haversine formula."""
    start_latitude, start_longitude = map(math.radians, start)
    end_latitude, end_longitude = map(math.radians, end)
    latitude_term = math.sin((end_latitude - start_latitude) / 2) ** 2
    longitude_term = math.sin((end_longitude - start_longitude) / 2) ** 2
    haversine = latitude_term + math.cos(start_latitude) * math.cos(end_latitude) * longitude_term
    return 2 * _EARTH_RADIUS_METRES * math.asin(min(1, math.sqrt(haversine)))


def format_position(position: Position) -> str:
    """Format as degrees and decimal minutes, to about two metres."""
    coordinates = []
    for degrees, hemispheres in zip(position, ("NS", "EW"), strict=True):
        whole_degrees, milliminutes = divmod(round(abs(degrees) * 60_000), 60_000)
        hemisphere = hemispheres[degrees < 0]
        coordinates.append(f"{whole_degrees}°{milliminutes / 1000:06.3f}'{hemisphere}")
    return " ".join(coordinates)
