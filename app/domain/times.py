"""Timestamps are whole seconds since the Unix epoch."""

from datetime import UTC, datetime
from functools import lru_cache

MINUTE = 60
HOUR = 60 * MINUTE
DAY = 24 * HOUR
YEAR_9999 = 253370764800
CLOCK_MARGIN_SECONDS = 5  # EarthRanger rejects a time that is ahead of its own clock
_YEAR_2000 = 946684800


def parse_fractional_timestamp(value: object, earliest: int = _YEAR_2000) -> float | None:
    """Parse an ISO 8601 time, in UTC if it has no zone. Raises ValueError for an invalid one.

    Returns None for a blank value, and for a time before `earliest`: sources use the years 1 and
    1970 for "never".
    """
    if value is None:
        return None
    if not isinstance(value, str):
        raise ValueError("a timestamp must be a string")
    text = value.strip().upper()
    if not text:
        return None
    parsed = datetime.fromisoformat(text)
    if parsed.tzinfo is None:
        parsed = parsed.replace(tzinfo=UTC)
    timestamp = parsed.timestamp()
    if timestamp >= YEAR_9999:
        raise ValueError("a timestamp must be before the year 9999")
    return timestamp if timestamp >= earliest else None


def parse_timestamp(value: object) -> int | None:
    timestamp = parse_fractional_timestamp(value)
    return None if timestamp is None else int(timestamp)


def parse_timestamp_or_none(value: object, earliest: int = _YEAR_2000) -> int | None:
    return _parse_text_or_none(value, earliest) if isinstance(value, str) else None


@lru_cache(64)  # a set and its devices mostly repeat one time
def _parse_text_or_none(text: str, earliest: int) -> int | None:
    try:
        timestamp = parse_fractional_timestamp(text, earliest)
    except ValueError:
        return None
    return None if timestamp is None else int(timestamp)


def format_iso(timestamp: float) -> str:
    return datetime.fromtimestamp(int(timestamp), UTC).isoformat()


def clamp_to_past(timestamp: int, now: int) -> int:
    return timestamp if timestamp <= now else now - CLOCK_MARGIN_SECONDS
