"""Detects positions where gear cannot be: far inland, or too far apart for one set.

scripts/build-inland-mask computes the mask from the coastline with shapely. Looking up a position
in it imports no geometry library, which would add 24 MB to the service.
"""

import math
import zlib
from collections.abc import Sequence
from functools import cache, lru_cache
from importlib.resources import files

import msgspec

from app.domain.positions import METRES_PER_NAUTICAL_MILE, Position, compute_distance_metres
from app.domain.trawl import find_endpoints

_MAX_SPAN_NM = 10
_MAX_LATITUDE = 89.5  # adding 90 to a higher one can round up to a row past the last


class _InlandMask(msgspec.Struct, frozen=True):
    """The world in tiles of one degree. Tiles and their cells run west to east, from the south."""

    tile_indexes: list[int]  # into `tiles`, which holds each distinct tile once
    tiles: list[bytes]  # zlib-compressed square grids, with a byte of 1 for each inland cell


def find_position_error(positions: Sequence[Position]) -> str | None:
    """Return why a set cannot be at `positions`, or None. The text contains no coordinates."""
    for latitude, longitude in positions:
        if not is_inland((latitude, longitude)):
            continue
        if longitude > 0 and not is_inland((latitude, -longitude)):
            return "over 2 km inland; its longitude may have lost a minus sign"
        return "over 2 km inland"

    if len(positions) < 2:
        return None
    span_nm = compute_distance_metres(*find_endpoints(positions)) / METRES_PER_NAUTICAL_MILE
    if span_nm > _MAX_SPAN_NM:
        return f"its devices span {span_nm:,.1f} NM, over the limit of {_MAX_SPAN_NM} NM"
    return None


def is_inland(position: Position) -> bool:
    """Return whether `position` is over 2 km from the sea, a harbour and any tidal river."""
    latitude, longitude = position
    tile_row, row_fraction = divmod(min(latitude, _MAX_LATITUDE) + 90, 1)
    tile_column, column_fraction = divmod((longitude + 180) % 360, 1)
    cells = _load_tile(int(tile_row) * 360 + int(tile_column))
    size = math.isqrt(len(cells))
    return cells[int(row_fraction * size) * size + int(column_fraction * size)] == 1


@lru_cache(maxsize=128)
def _load_tile(tile_number: int) -> bytes:
    mask = _load_mask()
    return zlib.decompress(mask.tiles[mask.tile_indexes[tile_number]])


@cache
def _load_mask() -> _InlandMask:
    content = (files("app.geography") / "inland-mask.msgpack").read_bytes()
    return msgspec.msgpack.decode(content, type=_InlandMask)
