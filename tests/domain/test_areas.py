"""Parsing bounding boxes and GeoJSON, and testing positions against them."""

import json

import pytest

from app.domain.areas import MAX_AREA_CHARACTERS, InvalidAreaError, parse_area

MAINE = (43.5, -69.5)
CALIFORNIA = (37.5, -123.0)


def build_ring(west, south, east, north):
    return [[west, south], [east, south], [east, north], [west, north], [west, south]]


def build_polygon(*rings):
    return {"type": "Polygon", "coordinates": list(rings)}


def build_collection(*geometries, **members):
    features = [{"type": "Feature", "properties": {}, "geometry": item} for item in geometries]
    return {"type": "FeatureCollection", "features": features, **members}


def build_crs(name):
    return {"type": "name", "properties": {"name": name}}


def parse_geojson(document):
    return parse_area(json.dumps(document))


MAINE_RING = build_ring(-71, 41, -66, 45)
MAINE_POLYGON = build_polygon(MAINE_RING)


@pytest.mark.parametrize(
    "text",
    [
        "-71,41,-66,45",
        " -71.0, 41.0, -66.0, 45.0\n",
        "[-71, 41, -66, 45]",
        "-71 41 -66 45",
        "-71;41;-66;45",
        "\N{MINUS SIGN}71°, 41°, \N{MINUS SIGN}66°, 45°",
        json.dumps(MAINE_POLYGON),
        "\N{BYTE ORDER MARK}" + json.dumps(MAINE_POLYGON, indent=2).replace("\n", "\r\n"),
        json.dumps(build_polygon(MAINE_RING[:-1])),
        json.dumps(build_polygon(MAINE_RING[::-1])),
        json.dumps(build_polygon([[*point, 0.0] for point in MAINE_RING])),
        json.dumps({"type": "Feature", "properties": None, "geometry": MAINE_POLYGON}),
        json.dumps({"type": "GeometryCollection", "geometries": [MAINE_POLYGON]}),
        json.dumps(build_collection(None, {"type": "Point", "coordinates": [0, 0]}, MAINE_POLYGON)),
        json.dumps(
            build_collection(
                {"type": "MultiPolygon", "coordinates": [[MAINE_RING]]},
                name="Gulf of Maine",
                crs=build_crs("urn:ogc:def:crs:OGC:1.3:CRS84"),
            )
        ),
        json.dumps(build_collection(MAINE_POLYGON, crs=build_crs("urn:ogc:def:crs:EPSG::4269"))),
    ],
)
def test_each_accepted_form_gives_the_same_area(text):
    area = parse_area(text)

    assert area.intersects([MAINE])
    assert not area.intersects([CALIFORNIA])


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("", "neither four numbers nor GeoJSON"),
        ("-71,41,-66", "neither four numbers nor GeoJSON"),
        ("-71,5;41,5;-66,5;45,5", "neither four numbers nor GeoJSON"),
        ("-71,45,-66,41", "south"),
        ("32,-126,42,-117", "south"),
        ("nan,41,-66,45", "west and east"),
        ("71,41,66,45", "western longitudes are negative"),
        ('{"type": "Polygon"', "not valid GeoJSON"),
        ('{"type": "Polygon", "coordinates": [[1, 2]]}', "not valid GeoJSON"),
        ('{"type": "Point", "coordinates": [-69, 43]}', "no Polygon"),
        (json.dumps(build_polygon([[0, 0], [1, 1], [0, 0]])), "fewer than three"),
        (json.dumps(build_polygon([[0, 0], [1, 1], [1, 0], [0, 1]])), "Self-intersection"),
        (json.dumps(build_polygon(build_ring(-7.9e6, 5e6, -7.3e6, 5.6e6))), "EPSG:4326"),
        (json.dumps(build_collection(MAINE_POLYGON, crs=build_crs("EPSG:3857"))), "EPSG:3857"),
        ('{"type": "Feature", "geometry": ' * 12 + "null" + "}" * 12, "nested"),
    ],
)
def test_invalid_area_names_the_cause(text, expected_message):
    with pytest.raises(InvalidAreaError, match=expected_message):
        parse_area(text)


def test_oversized_area_is_rejected():
    with pytest.raises(InvalidAreaError, match="Simplify"):
        parse_area(" " * (MAX_AREA_CHARACTERS + 1))


@pytest.mark.parametrize(
    ("positions", "expected"),
    [
        ([(41, -71)], True),
        ([CALIFORNIA, MAINE], True),
        ([(44.99, -71.02), (45.005, -70.9)], True),
        ([(45.1, -72), (45.1, -65)], False),
        ([(44.99, -71.2), (45.2, -70.99)], False),
    ],
    ids=["boundary", "one device", "line crosses a corner", "line to the north", "line misses"],
)
def test_set_is_in_area_by_a_device_or_a_line(positions, expected):
    assert parse_area("-71,41,-66,45").intersects(positions) is expected


def test_hole_is_outside_the_area():
    area = parse_geojson(build_polygon(MAINE_RING, build_ring(-70, 43, -69, 44)))

    assert not area.intersects([MAINE, (43.6, -69.5)])
    assert area.intersects([(42, -69.5)])


def test_overlapping_features_are_united():
    area = parse_geojson(
        build_collection(MAINE_POLYGON, build_polygon(build_ring(-68, 42, -60, 44)))
    )

    assert area.intersects([MAINE])
    assert area.intersects([(43, -61)])


@pytest.mark.parametrize(
    "text",
    [
        "170,50,-170,60",
        "170,50,190,60",
        json.dumps(build_polygon(build_ring(170, 50, -170, 60))),
        json.dumps(build_polygon(build_ring(170, 50, 190, 60))),
        json.dumps(build_polygon(build_ring(-190, 50, -170, 60))),
        json.dumps(
            build_collection(
                build_polygon(build_ring(170, 50, 180, 60)),
                build_polygon(build_ring(-180, 50, -170, 60)),
            )
        ),
    ],
)
def test_area_crosses_the_antimeridian(text):
    area = parse_area(text)

    assert area.intersects([(55, 175)])
    assert area.intersects([(55, -175)])
    assert not area.intersects([(55, 0)])


def test_hole_beyond_the_antimeridian_is_outside_the_area():
    area = parse_geojson(
        build_polygon(build_ring(170, 50, -170, 60), build_ring(-176, 54, -174, 56))
    )

    assert not area.intersects([(55, -175)])


def test_line_across_the_antimeridian_takes_the_short_way():
    line = [(55, 179.99), (55, -179.99)]

    assert parse_area("179.995,50,-179.995,60").intersects(line)
    assert not parse_area("-10,50,10,60").intersects(line)


def test_world_polygon_contains_every_position():
    area = parse_geojson(build_polygon(build_ring(-180, -90, 180, 90)))

    assert area.intersects([MAINE])
