"""Audits as GeoJSON: a feature for each finding, and for each live set that has none."""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import msgspec

from app.domain.model import GearSet, get_serials
from app.domain.positions import Position
from app.domain.times import format_iso
from app.reports.audit import Audit, AuditFinding, iter_sets_without_findings

type _Coordinates = tuple[float, float]  # longitude, latitude
type _Object = dict[str, Any]


def encode_geojson(audits: Sequence[Audit]) -> bytes:
    collection = {
        "type": "FeatureCollection",
        "connections": [audit.build_summary() for audit in audits],
        "features": list(_iter_features(audits)),
    }
    return msgspec.json.encode(collection)


def _iter_features(audits: Sequence[Audit]) -> Iterator[_Object]:
    for audit in audits:
        for finding in audit.findings:
            report = AuditFinding.from_finding(finding, audit.get_remedy(finding))
            properties = {"connection": audit.connection_name, **msgspec.to_builtins(report)}
            if len(finding.versions) > 1:
                properties["charted_at"] = _convert_positions(finding.versions[1].positions)
            positions = finding.versions[0].positions if finding.versions else []
            yield _build_feature(finding.gear, positions, properties)

    for audit, gear, unchecked_reason in iter_sets_without_findings(audits):
        properties = {"connection": audit.connection_name, "name": gear.id, "kind": "in_water"}
        if unchecked_reason:
            properties |= {"kind": "unchecked", "detail": unchecked_reason}
        yield _build_feature(gear, gear.positions, properties)


def _build_feature(gear: GearSet | None, positions: list[Position], properties: _Object) -> _Object:
    if gear:
        deployed = format_iso(gear.deployed) if gear.deployed else None
        properties = {"serials": get_serials(gear), "deployed": deployed, **properties}
    return {"type": "Feature", "geometry": _build_geometry(positions), "properties": properties}


def _build_geometry(positions: list[Position]) -> _Object | None:
    points = _convert_positions(positions)
    if not points:
        return None
    if len(points) == 1:
        return {"type": "Point", "coordinates": points[0]}
    lines = _split_at_antimeridian(points)
    if len(lines) == 1:
        return {"type": "LineString", "coordinates": lines[0]}
    return {"type": "MultiLineString", "coordinates": lines}


def _split_at_antimeridian(points: list[_Coordinates]) -> list[list[_Coordinates]]:
    """RFC 7946 draws a line from 179.9 to -179.9 around the world, unless it is cut at 180."""
    lines = [[points[0]]]
    for (start_longitude, start_latitude), (end_longitude, end_latitude) in pairwise(points):
        if abs(end_longitude - start_longitude) > 180:
            edge = math.copysign(180, start_longitude)
            longitude_span = end_longitude + 2 * edge - start_longitude
            fraction = (edge - start_longitude) / longitude_span if longitude_span else 0
            latitude = start_latitude + fraction * (end_latitude - start_latitude)
            lines[-1].append((edge, latitude))
            lines.append([(-edge, latitude)])
        lines[-1].append((end_longitude, end_latitude))
    return lines


def _convert_positions(positions: list[Position]) -> list[_Coordinates]:
    return [(longitude, latitude) for latitude, longitude in positions]
