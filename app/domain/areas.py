"""Geographic areas, parsed from a bounding box or from GeoJSON.

Coordinates in this module are (longitude, latitude), as in GeoJSON. Importing it imports shapely,
so callers import it only when a site has an area.
"""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Annotated, Any

import msgspec
import shapely
from msgspec import Meta, Struct
from shapely.affinity import translate
from shapely.geometry.base import BaseGeometry

from app.domain.positions import Position

type _Point = tuple[float, float]

MAX_AREA_CHARACTERS = 10_000_000
_MAX_NESTING_DEPTH = 10
_ACCEPTED_FORMS = 'Give "west,south,east,north" in degrees, such as "-71,41,-66,45", or GeoJSON.'
_EXPORT_ADVICE = "Export it in EPSG:4326 (WGS 84)."
# NAD83 (4269) and NAD83(CSRS) (4617) are within 2 m of WGS 84.
_GEOGRAPHIC_CRS_PATTERN = re.compile(r"(CRS:?8[34]|\b(4326|4269|4617|4979))$", re.IGNORECASE)
_BOX_SEPARATOR_PATTERN = re.compile(r"[\s,;°]+")
_MINUS_SIGNS = str.maketrans("\N{MINUS SIGN}\N{EN DASH}", "--")
_WORLD = shapely.box(-180, -90, 180, 90)
_LONGITUDE_OFFSETS = (0, -360, 360)

_Ring = list[Annotated[list[float], Meta(min_length=2)]]


class InvalidAreaError(ValueError):
    """An area's text is neither a valid bounding box nor valid GeoJSON polygons."""


class _CrsProperties(Struct):
    name: str = ""


class _Crs(Struct):
    properties: _CrsProperties | None = None


class _GeoJsonObject(Struct):
    """Any GeoJSON object: a geometry, a feature, or a collection of either."""

    type: str
    coordinates: Any = None
    geometry: _GeoJsonObject | None = None
    geometries: list[_GeoJsonObject] | None = None
    features: list[_GeoJsonObject] | None = None
    crs: _Crs | None = None


class Area:
    """A region of the globe, boundary included."""

    def __init__(self, geometry: BaseGeometry) -> None:
        self._geometry = geometry
        self._west, self._south, self._east, self._north = geometry.bounds
        shapely.prepare(geometry)

    def intersects(self, positions: Sequence[Position]) -> bool:
        """Return whether a position, or the line between two consecutive ones, is in the area."""
        points = [(longitude, latitude) for latitude, longitude in positions]
        if any(map(self._contains_point, points)):
            return True
        return any(self._intersects_segment(start, end) for start, end in pairwise(points))

    def to_geojson(self) -> dict[str, Any]:
        """Return a GeoJSON geometry, split at the antimeridian."""
        return dict(self._geometry.__geo_interface__)

    def _contains_point(self, point: _Point) -> bool:
        longitude, latitude = point
        if not (self._south <= latitude <= self._north and self._west <= longitude <= self._east):
            return False
        return bool(shapely.intersects_xy(self._geometry, longitude, latitude))

    def _intersects_segment(self, start: _Point, end: _Point) -> bool:
        if max(start[1], end[1]) < self._south or min(start[1], end[1]) > self._north:
            return False
        if abs(end[0] - start[0]) > 180:
            segment = shapely.LineString(_unwrap_longitudes([start, end]))
            return self._geometry.intersects(_wrap_longitudes(segment))
        if max(start[0], end[0]) < self._west or min(start[0], end[0]) > self._east:
            return False
        return self._geometry.intersects(shapely.LineString([start, end]))


@lru_cache(256)
def parse_area(text: str) -> Area:
    """Parse "west,south,east,north" or GeoJSON text. Raises InvalidAreaError."""
    if len(text) > MAX_AREA_CHARACTERS:
        raise InvalidAreaError(
            f"it has more than {MAX_AREA_CHARACTERS:,} characters. Simplify its polygons."
        )
    text = text.removeprefix("\N{BYTE ORDER MARK}").strip()
    polygons = _parse_geojson(text) if text.startswith("{") else [_parse_box(text)]
    return Area(_wrap_longitudes(shapely.union_all(polygons)))


def _parse_box(text: str) -> shapely.Polygon:
    fields = _BOX_SEPARATOR_PATTERN.split(text.translate(_MINUS_SIGNS).strip("[]()\"'°, "))
    try:
        west, south, east, north = map(float, fields)
    except ValueError:
        raise InvalidAreaError(
            f"it is neither four numbers nor GeoJSON. {_ACCEPTED_FORMS}"
        ) from None
    if not -90 <= south < north <= 90:
        raise InvalidAreaError(
            f"south ({south:g}) must be less than north ({north:g}), and both from -90 to 90. "
            f"{_ACCEPTED_FORMS}"
        )
    if not (abs(west) <= 360 and abs(east) <= 360):
        raise InvalidAreaError(f"west and east must be from -180 to 180. {_ACCEPTED_FORMS}")
    if east < 0 < west:  # the box crosses the antimeridian
        east += 360
    if west >= east:
        raise InvalidAreaError(
            f"west ({west:g}) must be less than east ({east:g}); western longitudes are negative. "
            'A box that crosses 180° is written as "170,50,-170,60".'
        )
    return shapely.box(west, south, east, north)


def _parse_geojson(text: str) -> list[shapely.Polygon]:
    try:
        document = msgspec.json.decode(text, type=_GeoJsonObject)
        polygons = [_build_polygon(rings) for rings in _iterate_polygons(document) if rings]
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InvalidAreaError(f"it is not valid GeoJSON: {error}.") from None
    if not polygons:
        raise InvalidAreaError("its GeoJSON has no Polygon or MultiPolygon.")
    return polygons


def _iterate_polygons(node: _GeoJsonObject, depth: int = 0) -> Iterator[list[_Ring]]:
    """Yield the rings of each polygon. Points and lines enclose nothing, and are ignored."""
    if depth > _MAX_NESTING_DEPTH:
        raise InvalidAreaError(f"its GeoJSON is nested more than {_MAX_NESTING_DEPTH} levels deep.")
    crs_name = node.crs.properties.name if node.crs and node.crs.properties else ""
    if crs_name and not _GEOGRAPHIC_CRS_PATTERN.search(crs_name):
        raise InvalidAreaError(f"its coordinate system is {crs_name[:60]!r}. {_EXPORT_ADVICE}")

    match node.type.lower():
        case "polygon":
            yield msgspec.convert(node.coordinates, list[_Ring])
        case "multipolygon":
            yield from msgspec.convert(node.coordinates, list[list[_Ring]])
    for child in (node.geometry, *(node.geometries or ()), *(node.features or ())):
        if child:
            yield from _iterate_polygons(child, depth + 1)


def _build_polygon(rings: list[_Ring]) -> shapely.Polygon:
    shell, *holes = map(_build_ring, rings)
    polygon = shapely.Polygon(shell, [_align_hole(hole, shell) for hole in holes])
    if not polygon.is_valid:
        raise InvalidAreaError(
            f"a polygon is invalid ({shapely.is_valid_reason(polygon)}). "
            'Redraw it, or run "Fix geometries" in QGIS.'
        )
    return polygon


def _build_ring(ring: _Ring) -> shapely.LinearRing:
    points = [(longitude, latitude) for longitude, latitude, *_ in ring]
    if len(set(points)) < 3:
        raise InvalidAreaError("a polygon has fewer than three distinct vertices.")
    for longitude, latitude in points:
        # A web map that is panned across the antimeridian gives longitudes beyond 180.
        if abs(latitude) > 90 or abs(longitude) > 360:
            raise InvalidAreaError(
                f"the vertex [{longitude:g}, {latitude:g}] is not [longitude, latitude] in "
                f"degrees. {_EXPORT_ADVICE}"
            )
    unwrapped = _unwrap_longitudes([*points, points[0]])
    if unwrapped[0] != unwrapped[-1]:  # one edge really spans over 180°
        return shapely.LinearRing(points)
    return shapely.LinearRing(unwrapped)


def _align_hole(hole: shapely.LinearRing, shell: shapely.LinearRing) -> shapely.LinearRing:
    """Shift `hole` by whole turns into the longitude range of `shell`."""
    turns = round((shell.envelope.centroid.x - hole.envelope.centroid.x) / 360)
    return translate(hole, xoff=360 * turns)


def _unwrap_longitudes(points: list[_Point]) -> list[_Point]:
    """Shift longitudes by whole turns, so that each edge takes the shorter way round the globe."""
    unwrapped = [points[0]]
    offset = 0
    for (previous_longitude, _), (longitude, latitude) in pairwise(points):
        difference = longitude - previous_longitude
        if 180 < abs(difference) < 360:  # an edge from -180 to 180 spans the globe
            offset += -360 if difference > 0 else 360
        unwrapped.append((longitude + offset, latitude))
    return unwrapped


def _wrap_longitudes(geometry: BaseGeometry) -> BaseGeometry:
    """Split `geometry` at the antimeridian, so that its longitudes are from -180 to 180."""
    west, _, east, _ = geometry.bounds
    if west >= -180 and east <= 180:
        return geometry
    parts = [translate(geometry, xoff=offset).intersection(_WORLD) for offset in _LONGITUDE_OFFSETS]
    return shapely.union_all(parts)
