"""The CSV export of journal entries."""

import csv
import io
import re
from collections.abc import Iterable, Sequence

import msgspec

from app.domain.positions import Position, format_position
from app.domain.trawl import find_endpoints
from app.reports.history import Write

_TEXT_COLUMNS = (
    *("at", "connection", "destination", "set_id", "serials", "step", "reason", "event_at"),
    *("trigger", "note", "refusal"),
)
_ENDPOINT_COLUMNS = tuple(
    f"{state}_{axis}_{end}"
    for state in ("before", "after")
    for end in (1, 2)
    for axis in ("lat", "lon")
)
_HEADER = (
    *_TEXT_COLUMNS,
    *("before", "after", *_ENDPOINT_COLUMNS, "distance_nm"),
    *("reason_code", "confirmed", "manufacturer"),
)

# A spreadsheet that splits on semicolons ignores this file's quotes, so a cell can also start
# after a semicolon, a tab or a line break inside a value.
_FORMULA_START_PATTERN = re.compile(
    r"""(?:^|(?<=[;\t\r\n]))(?=[\s"]*[=+\-@\uff1d\uff0b\uff0d\uff20])"""
)
# A spreadsheet would convert a serial such as 0012 or 88E12 to a number.
_CONVERTIBLE_TEXT_PATTERN = re.compile(r"[\d.,/-]+(?:e\d+)?|[\t\r\n].*", re.IGNORECASE | re.DOTALL)


def encode_csv(writes: Iterable[Write]) -> bytes:
    """Return a row for each write. Excel needs the byte order mark to recognize UTF-8."""
    output = io.StringIO()
    writer = csv.writer(output)
    writer.writerow(_HEADER)
    for write in writes:
        fields = msgspec.to_builtins(write) | {"serials": " ".join(write.serials)}
        writer.writerow(
            [
                *(_escape_text(fields[column] or "") for column in _TEXT_COLUMNS),
                "; ".join(map(format_position, write.before)),
                "; ".join(map(format_position, write.after)),
                *_list_endpoint_coordinates(write.before),
                *_list_endpoint_coordinates(write.after),
                write.distance_nm,
                _escape_text(write.reason_code),
                "true" if write.confirmed else "false",
                _escape_text(write.manufacturer),
            ]
        )
    return output.getvalue().encode("utf-8-sig")


def _escape_text(text: str) -> str:
    escaped = _FORMULA_START_PATTERN.sub("'", text)
    return f"'{escaped}" if _CONVERTIBLE_TEXT_PATTERN.fullmatch(escaped) else escaped


def _list_endpoint_coordinates(positions: Sequence[Position]) -> list[float | None]:
    if not positions:
        return [None] * 4
    first, last = find_endpoints(positions)
    return [*first, *last]
