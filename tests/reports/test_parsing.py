"""Typed times, positions and distances are read as meant, or rejected with the accepted forms."""

from contextlib import suppress
from datetime import UTC, datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from app.domain.positions import format_position
from app.domain.times import HOUR, format_iso
from app.errors import ConfigurationError
from app.reports.position_parsing import is_longitude_unsigned, parse_distance_nm, parse_position
from app.reports.time_parsing import parse_backfill_start, parse_future_time, parse_time_range

NOW = int(datetime(2026, 6, 1, 12, tzinfo=UTC).timestamp())  # a Monday


def format_time(timestamp):
    return format_iso(timestamp)[:19]


@pytest.mark.parametrize(
    "text",
    [
        "2026-05-26T14:00:00Z",
        "2026-05-26T14:00:00.250+00:00",
        "2026-05-26t16:00:00 02:00",
        "20260526T140000Z",
        "2026-05-26 16:00 UTC+2",
        "2026-05-26 14:00:00 UTC",
        "2026-05-26 14:00 gmt",
        "2026\u201105\u201126\u00a014:00",
        "26 May 2026 10:00 edt",
        "Tue, 26 May 2026 10:00:00 -0400",
        "May 26th, 2026 at 2:00 p.m.",
        "26-May-2026 1400Z",
        "May 26 2pm",
        "May 26 1400",
        "26 May 1400",
        "26/05/2026 14:00",
        "5/26/2026 2:00 PM",
        "Tuesday 14:00",
        "2pm tuesday",
        "last tue at 2 PM",
        "142 hours ago",
        "142h",
    ],
)
def test_documented_time_form_is_parsed(text):
    assert format_time(parse_time_range("at", text, NOW).first) == "2026-05-26T14:00:00"


@pytest.mark.parametrize(
    ("text", "first", "last"),
    [
        ("2025", "2025-01-01T00:00:00", "2025-12-31T23:59:59"),
        ("May 2026", "2026-05-01T00:00:00", "2026-05-31T23:59:59"),
        ("2024-02", "2024-02-01T00:00:00", "2024-02-29T23:59:59"),
        ("november", "2025-11-01T00:00:00", "2025-11-30T23:59:59"),
        ("14 Nov 2025", "2025-11-14T00:00:00", "2025-11-14T23:59:59"),
        ("25 Dec", "2025-12-25T00:00:00", "2025-12-25T23:59:59"),
        ("yesterday EDT", "2026-05-31T04:00:00", "2026-06-01T03:59:59"),
        ("today", "2026-06-01T00:00:00", "2026-06-01T12:00:00"),
        ("7 Jan 1530", "2026-01-07T15:30:00", "2026-01-07T15:30:59"),
        ("7 Jan 2030", "2026-01-07T20:30:00", "2026-01-07T20:30:59"),
        ("Jan 5 0800", "2026-01-05T08:00:00", "2026-01-05T08:00:59"),
        ("9:30", "2026-06-01T09:30:00", "2026-06-01T09:30:59"),
        ("13:30:05", "2026-05-31T13:30:05", "2026-05-31T13:30:05"),
        ("12am", "2026-06-01T00:00:00", "2026-06-01T00:00:59"),
        ("monday 14:00", "2026-05-25T14:00:00", "2026-05-25T14:00:59"),
        ("1 month ago", "2026-05-01T12:00:00", "2026-05-01T12:00:00"),
        ("a year ago", "2025-06-01T12:00:00", "2025-06-01T12:00:00"),
    ],
)
def test_time_covers_the_span_that_was_typed(text, first, last):
    assert tuple(map(format_time, parse_time_range("at", text, NOW))) == (first, last)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("yesterday 14:00 EDT", "2026-05-30T18:00:00"),
        ("today 14:00 EDT", "2026-05-31T18:00:00"),
        ("sunday 14:00 EDT", "2026-05-31T18:00:00"),
        ("monday 14:00 EDT", "2026-05-25T18:00:00"),
    ],
)
def test_day_name_is_resolved_in_the_typed_zone(text, expected):
    sunday_evening_edt = NOW - 11 * HOUR

    assert format_time(parse_time_range("at", text, sunday_evening_edt).first) == expected


def test_month_ago_is_clamped_to_the_end_of_a_shorter_month():
    march_31 = int(datetime(2026, 3, 31, tzinfo=UTC).timestamp())

    assert format_time(parse_backfill_start("1 month ago", march_31)) == "2026-02-28T00:00:00"


@pytest.mark.parametrize(
    "text",
    [
        "2026-03-02",
        " 2026/3/2 ",
        "20260302",
        "2 March 2026",
        "mar 2, 2026",
        "March 2",
        "2026-03-01T19:00-05:00",
    ],
)
def test_backfill_starts_at_the_first_second_of_the_date(text):
    assert format_time(parse_backfill_start(text, NOW)) == "2026-03-02T00:00:00"


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("", "not a date"),
        ("soon", "not a date"),
        ("5", "not a date"),
        ("26 May 26", "not a date"),
        ("26/05/26", "not a date"),
        ("2026-05-26 14:00 XYZ", "not a date"),
        ("2026-05-26 14:00 EDT+2", "not a date"),
        ("2026-05-26-05", "not a date"),
        ("2026-02-30", "not a date"),
        ("2026-05-26 25:00", "not a date"),
        ("May 26 14pm", "not a date"),
        ("02/03/2026", "more than one day"),
        ("Monday 26 May 2026", "weekday"),
        ("1.5 months ago", "whole number"),
        ("1999-12-01", "before the year 2000"),
        ("0800-01-05", "before the year 2000"),
        ("30 years ago", "before the year 2000"),
        ("999999999 weeks ago", "before the year 2000"),
        ("2099-01-01", "future"),
        ("today 13:00", "future"),
        ("9" * 10_000, "over 100 characters"),
    ],
    ids=lambda value: value[:30],
)
def test_invalid_time_is_rejected_with_the_reason_and_the_accepted_forms(text, reason):
    with pytest.raises(ConfigurationError, match=f"^at .*{reason}.*Accepted forms"):
        parse_time_range("at", text, NOW)


def test_allowed_future_time_ends_now():
    assert parse_time_range("until", "2099-01-01", NOW, allow_future=True).last == NOW


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("friday", "2026-06-05T23:59:59"),
        ("next monday", "2026-06-08T23:59:59"),
        ("monday 9:00", "2026-06-08T09:00:00"),
        ("tomorrow 9:00 EDT", "2026-06-02T13:00:00"),
        ("3 days", "2026-06-04T12:00:00"),
        ("in 2 weeks", "2026-06-15T12:00:00"),
        ("10 June", "2026-06-10T23:59:59"),
        ("2026-06-10T08:00:30Z", "2026-06-10T08:00:30"),
    ],
)
def test_future_time_is_the_next_occurrence(text, expected):
    assert format_time(parse_future_time("until", text, NOW)) == expected


@pytest.mark.parametrize("text", ["yesterday", "now", "3 days ago", "2026-05-01"])
def test_past_expiry_time_is_rejected(text):
    with pytest.raises(ConfigurationError, match="not in the future"):
        parse_future_time("until", text, NOW)


@pytest.mark.parametrize(
    "text",
    [
        "43.5,-69.25",
        " 43.5  -69.25 ",
        "(43.5; \u221269.25)",
        "43.5N 69.25W",
        "n43 30 w069 15",
        "43 30.0 N, 69 15.0 W",
        "43°30'00\"N 69°15\u2032W",
        "43-30.0N 069-15.0W",
        "43 30 -69 15",
        "69 15 west 43 30 north",
        "43,5,-69,25",
        "43,5 -69,25",
        "43,5; -69,25",
        "43,50000, -69,25000",
        "N 43° 30,000', W 69° 15,000'",
        "43°30,000'N 069°15,000'W",
        "43°30,0'N 069°15'W",
        format_position((43.49999999, -69.25)),
    ],
)
def test_documented_position_form_is_parsed(text):
    assert parse_position("near", text) == (43.5, -69.25)


@pytest.mark.parametrize(
    "text",
    [
        "43.5",
        "91,0",
        "0,181",
        "43 61 N 69 W",
        "43N 69N",
        "-43N 69W",
        "nan,nan",
        "43.5 30,69",
        "1e1,2",
        "43,5 20",
        "43,5,69,25",
    ],
)
def test_invalid_or_ambiguous_position_is_rejected(text):
    with pytest.raises(ConfigurationError, match=r"^near .* is not a position"):
        parse_position("near", text)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("43.5, 69.25", True),
        ("43 30 N, 69 15", True),
        ("-43.5, 69.25", True),
        ("43.5, +69.25", False),
        ("43.5, -69.25", False),
        ("69.25E 43.5N", False),
    ],
)
def test_unsigned_longitude_is_detected(text, expected):
    assert is_longitude_unsigned(text) is expected


@pytest.mark.parametrize("text", ["0.5", ".5 NM", "0,5", "926 m", "0,926 km"])
def test_distance_is_converted_to_nautical_miles(text):
    assert parse_distance_nm("within", text) == pytest.approx(0.5)


@pytest.mark.parametrize("text", ["-1", "0", "501", "2 furlongs", "1,852 m"])
def test_invalid_or_ambiguous_distance_is_rejected(text):
    with pytest.raises(ConfigurationError, match="not a distance"):
        parse_distance_nm("within", text)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(st.sampled_from([*"0129 -:/,t", "2026", "may", "mon", "pm", "edt", "y ago"])))
def test_accepted_time_is_an_ordered_range_between_2000_and_now(parts):
    with suppress(ConfigurationError):
        first, last = parse_time_range("at", "".join(parts), NOW)

        assert datetime(1999, 12, 31, tzinfo=UTC).timestamp() <= first <= last <= NOW
