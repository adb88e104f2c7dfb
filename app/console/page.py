"""Renders the page in its two forms: a file that embeds an audit, and the live console.

Each is one self-contained document. Its scripts are modules in an import map, and its content
security policy allows only scripts and styles that have the document's nonce.
"""

import base64
import gzip
import math
import secrets
from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from itertools import product
from string import Template
from typing import Literal, NamedTuple

import msgspec
from msgspec import Struct

from app.console.feed import ConsoleFeed, build_feed, summarize_audit
from app.reports.audit import Audit

_ASSETS = files("app.console") / "assets"
_NAUTICAL_CHARTS_URL = "https://gis.charttools.noaa.gov"
_COASTLINE_MARGIN_CELLS = 2


class ConsolePage(NamedTuple):
    html: str
    content_security_policy: str


class _CoastlineCell(Struct, frozen=True):
    """A square of the coastline files, which scripts/build-coast generates."""

    south: int
    west: int
    size: int
    unit: float
    land: msgspec.Raw
    towns: msgspec.Raw


def render_audit_page(audits: Sequence[Audit]) -> str:
    """Return a document that needs no network, and whose policy forbids every request."""
    feed = build_feed(audits, [summarize_audit(audit) for audit in audits])
    nonce = secrets.token_urlsafe()
    return _render_document(
        title="Gear audit",
        entry_module="offline",
        nonce=nonce,
        policy=_build_policy(nonce, "img-src data:"),
        feed=feed,
        coastline=[*_load_coastline("world"), *_select_nearby_coastline(feed)],
    )


def render_console_page() -> ConsolePage:
    """Return the live console, which contains no gear data."""
    nonce = secrets.token_urlsafe()
    policy = _build_policy(nonce, f"img-src data: {_NAUTICAL_CHARTS_URL}", "connect-src 'self'")
    html = _render_document(
        title="gearsync console",
        entry_module="live",
        nonce=nonce,
        policy=policy,
        feed=None,
        coastline=_load_coastline("world"),
    )
    # frame-ancestors is valid only in the response header, not in the document's meta element.
    return ConsolePage(html, f"{policy}; frame-ancestors 'none'")


def read_detailed_coastline() -> bytes:
    """Return all detailed cells as gzipped JSON, so that no request reveals the viewport."""
    return (_ASSETS / "vendor/coast-fine.json.gz").read_bytes()


def _build_policy(nonce: str, *extra_directives: str) -> str:
    directives = [
        "default-src 'none'",
        f"script-src 'nonce-{nonce}'",
        f"style-src 'nonce-{nonce}'",
        "base-uri 'none'",
        "form-action 'none'",
        *extra_directives,
    ]
    return "; ".join(directives)


def _render_document(
    *,
    title: str,
    entry_module: str,
    nonce: str,
    policy: str,
    feed: ConsoleFeed | None,
    coastline: Sequence[_CoastlineCell],
) -> str:
    return Template(_read_asset("page.html")).substitute(
        title=title,
        entry=entry_module,
        policy=policy,
        nonce=nonce,
        style=_read_asset("vendor/leaflet.css") + _read_asset("page.css"),
        libraries=_read_asset("vendor/leaflet.js") + "\n" + _read_asset("vendor/supercluster.js"),
        modules=_encode_embedded_json({"imports": _build_import_map()}),
        coast=_encode_embedded_json(coastline),
        feed=_encode_embedded_json(feed),
    )


def _build_import_map() -> dict[str, str]:
    data_urls = {}
    for script in (_ASSETS / "scripts").iterdir():
        source = base64.b64encode(script.read_bytes()).decode()
        data_urls[script.name.removesuffix(".js")] = f"data:text/javascript;base64,{source}"
    return data_urls


@cache
def _load_coastline(resolution: Literal["world", "fine"]) -> list[_CoastlineCell]:
    compressed = (_ASSETS / f"vendor/coast-{resolution}.json.gz").read_bytes()
    return msgspec.json.decode(gzip.decompress(compressed), type=list[_CoastlineCell])


def _select_nearby_coastline(feed: ConsoleFeed) -> list[_CoastlineCell]:
    """Return the detailed cells, each 1° square, that are near any set in `feed`."""
    occupied_corners = set()
    for row in feed.rows:
        for _, positions in row.versions:
            latitude, longitude = positions[0]
            occupied_corners.add((math.floor(latitude), math.floor(longitude)))

    offsets = range(-_COASTLINE_MARGIN_CELLS, _COASTLINE_MARGIN_CELLS + 1)
    nearby_corners = {
        (south + north_offset, west + east_offset)
        for (south, west), north_offset, east_offset in product(occupied_corners, offsets, offsets)
    }
    return [cell for cell in _load_coastline("fine") if (cell.south, cell.west) in nearby_corners]


def _encode_embedded_json(value: object) -> str:
    """Escape `<`, so that no string can close the enclosing script element."""
    return msgspec.json.encode(value).decode().replace("<", "\\u003c")


def _read_asset(name: str) -> str:
    return (_ASSETS / name).read_text("utf-8")
