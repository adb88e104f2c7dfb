"""Parses typed times and durations."""

import calendar
import re
from datetime import UTC, date, datetime, time, timedelta, timezone
from typing import NamedTuple

from app.domain.times import DAY, HOUR, MINUTE
from app.errors import ConfigurationError
from app.reports.parsing import MAX_INPUT_LENGTH, InvalidInputError, quote_input

_MIN_YEAR = 2000

_TIME_FORMAT_HINT = (
    "Accepted forms: 2026-05-26, 2026-05-26 14:00, 26 May 2026 2pm EDT, May 2026, 14:00, "
    "yesterday 14:00, tuesday, 3 days ago, now. A time without a zone is UTC."
)

_SECONDS_PER_UNIT = {
    **dict.fromkeys(("s", "sec", "second"), 1),
    **dict.fromkeys(("m", "min", "minute"), MINUTE),
    **dict.fromkeys(("h", "hr", "hour"), HOUR),
    **dict.fromkeys(("d", "day"), DAY),
    **dict.fromkeys(("w", "wk", "week"), 7 * DAY),
}
_MONTHS_PER_UNIT = {"mo": 1, "month": 1, "y": 12, "yr": 12, "year": 12}
_UTC_OFFSET_HOURS = {
    "z": 0, "utc": 0, "gmt": 0, "nst": -3.5, "ndt": -2.5, "ast": -4, "adt": -3,
    "est": -5, "edt": -4, "pst": -8, "pdt": -7,
}  # fmt: skip
_DAY_OFFSETS = {"yesterday": -1, "today": 0, "tomorrow": 1}
# The members of these enums are named in English in every locale.
_MONTH_NUMBERS = {
    month.name.lower()[:length]: month.value for month in calendar.Month for length in (3, 4, None)
}
_WEEKDAY_NUMBERS = {
    day.name.lower()[:length]: day.value for day in calendar.Day for length in (3, 4, 5, None)
}

_UNIT = "|".join(_SECONDS_PER_UNIT | _MONTHS_PER_UNIT)
_DURATION_PATTERN = re.compile(
    rf"(?P<future>in )?(?P<count>\d{{1,9}}(?:\.\d+)?|(?:an?|one)\b) ?(?P<unit>{_UNIT})s?"
    r"(?P<past> ago)?"
)
_YEAR = r"(?P<year>\d{4})"
_MONTH_NAME = rf"(?P<month>{'|'.join(_MONTH_NUMBERS)})\.?"
_DAY = r"(?P<day>\d{1,2})(?:st|nd|rd|th)?"
_WEEKDAY = rf"(?P<weekday>{'|'.join(_WEEKDAY_NUMBERS)})\.?"
_CLOCK = (
    r"(?:(?P<hour>\d{1,2})(?::(?P<minute>\d\d)(?::(?P<second>\d\d)(?:\.\d+)?)?)?"
    r"(?: ?(?P<meridiem>[ap])\.?m\.?)?|(?P<compact>\d{4}(?:\d\d)?)|(?P<noon>noon))"
)
_ZONE = (
    rf"(?: ?(?P<zone>{'|'.join(_UTC_OFFSET_HOURS)}))?"
    r"(?: ?(?P<sign>[+-])(?P<zone_hours>\d\d?)(?::?(?P<zone_minutes>[0-5]\d))?)?"
)
_DAY_FORMS = (
    rf"{_YEAR}[-/.](?P<month>\d\d?)[-/.]{_DAY}",
    rf"{_YEAR}(?P<month>\d\d)(?P<day>\d\d)",
    rf"(?P<first>\d\d?)[-/.](?P<last>\d\d?)[-/.]{_YEAR}",
    r"(?P<first>\d\d?)/(?P<last>\d\d?)",
    rf"{_DAY}(?: of |[ -])?{_MONTH_NAME}[ -]?{_YEAR}",
    rf"{_MONTH_NAME} ?{_DAY} {_YEAR}",
    rf"{_YEAR}[ -]{_MONTH_NAME}[ -]{_DAY}",
    rf"{_DAY}(?: of |[ -])?{_MONTH_NAME}",
    rf"{_MONTH_NAME} ?{_DAY}",
)
_NAMED_DAY = rf"(?P<day_name>{'|'.join(_DAY_OFFSETS)})|(?:(?P<qualifier>last|next) )?{_WEEKDAY}"
_PERIOD_FORMS = (
    rf"{_YEAR}[-/](?P<month>\d\d?)",
    rf"(?P<month>\d\d?)/{_YEAR}",
    rf"{_MONTH_NAME}(?:[ -]{_YEAR})?",
    _YEAR,
)
_OPTIONAL_CLOCK = rf"(?:(?:t| at | ){_CLOCK})?"
# In order of precedence. They are compiled on first use, which keeps the import cheap.
_TIME_FORMS = (
    *(rf"(?:{_WEEKDAY} )?{form}{_OPTIONAL_CLOCK}{_ZONE}" for form in _DAY_FORMS),
    rf"(?:{_NAMED_DAY}){_OPTIONAL_CLOCK}{_ZONE}",
    *(form + _ZONE for form in _PERIOD_FORMS),
    rf"{_CLOCK}{_ZONE}(?: (?:{_NAMED_DAY}))?",
)

type _Fields = dict[str, str]


class TimeRange(NamedTuple):
    """The first and last second of a typed year, month, day, minute or instant."""

    first: int
    last: int


def parse_time_range(label: str, text: str, now: int, *, allow_future: bool = False) -> TimeRange:
    """Parse a past time. One that omits its year or its date is the latest that has begun."""
    candidates = _list_time_candidates(label, text, now, direction=-1)
    past_candidates = [candidate for candidate in candidates if candidate.first <= now]
    if not past_candidates and not allow_future:
        raise _build_time_error(label, text, "is in the future")
    time_range = max(past_candidates) if past_candidates else min(candidates)
    return TimeRange(time_range.first, min(time_range.last, now))


def parse_backfill_start(text: str, now: int) -> int:
    return parse_time_range("--since", text, now).first


def parse_future_time(label: str, text: str, now: int) -> int:
    """Parse an expiry time. A day or a month means its end, and a weekday the next such day."""
    expiry_times = []
    for candidate in _list_time_candidates(label, text, now, direction=1):
        is_time_of_day = candidate.last - candidate.first < MINUTE
        expiry_times.append(candidate.first if is_time_of_day else candidate.last)
    future_times = [expiry_time for expiry_time in expiry_times if expiry_time > now]
    if not future_times:
        raise ConfigurationError(
            f"{label} {quote_input(text)} is not in the future. Give a later time, as in "
            "monday, tomorrow 09:00 EDT or 3 days. A time without a zone is UTC."
        )
    return min(future_times)


def _list_time_candidates(label: str, text: str, now: int, direction: int) -> list[TimeRange]:
    """Return the occurrences of `text` around `now`. `direction` is the sign of a bare duration."""
    if len(text) > MAX_INPUT_LENGTH:
        raise _build_time_error(label, text, f"is over {MAX_INPUT_LENGTH} characters long")
    words = " ".join(text.lower().replace(",", " ").split())
    words = re.sub("[\u2010-\u2013\u2212]", "-", words)
    # A URL's query string decodes an unescaped plus sign as a space.
    words = re.sub(r"(\dt[\d:.]+) (\d\d:?\d\d)$", r"\1+\2", words)
    try:
        if words == "now":
            candidates = [TimeRange(now, now)]
        elif duration := _DURATION_PATTERN.fullmatch(words):
            instant = _apply_duration(duration, now, direction)
            candidates = [TimeRange(instant, instant)]
        else:
            candidates = _list_calendar_candidates(words, now)
    except InvalidInputError as error:
        raise _build_time_error(label, text, str(error)) from None
    except ValueError, OverflowError:
        raise _build_time_error(label, text, "is not a date or time") from None

    if max(candidates).first < datetime(_MIN_YEAR, 1, 1, tzinfo=UTC).timestamp() - DAY:
        raise _build_time_error(label, text, f"is before the year {_MIN_YEAR}")
    return candidates


def _build_time_error(label: str, text: str, reason: str) -> ConfigurationError:
    return ConfigurationError(f"{label} {quote_input(text)} {reason}. {_TIME_FORMAT_HINT}")


def _apply_duration(duration: re.Match[str], now: int, direction: int) -> int:
    if duration["future"] and duration["past"]:
        raise ValueError("the duration has two directions")
    if duration["future"]:
        direction = 1
    elif duration["past"]:
        direction = -1

    count = 1 if duration["count"].isalpha() else float(duration["count"])
    if duration["unit"] in _SECONDS_PER_UNIT:
        return now + direction * round(count * _SECONDS_PER_UNIT[duration["unit"]])

    month_count = count * _MONTHS_PER_UNIT[duration["unit"]]
    if not month_count.is_integer():
        raise InvalidInputError("is not a whole number of months")
    start = datetime.fromtimestamp(now, UTC)
    year, month_index = divmod(start.year * 12 + start.month - 1 + direction * int(month_count), 12)
    _, day_count = calendar.monthrange(year, month_index + 1)
    end = start.replace(year=year, month=month_index + 1, day=min(start.day, day_count))
    return int(end.timestamp())


def _list_calendar_candidates(words: str, now: int) -> list[TimeRange]:
    fields = _match_time_form(words, max_year=datetime.fromtimestamp(now, UTC).year + 1)
    zone = _get_zone(fields)
    today = datetime.fromtimestamp(now, zone).date()
    clock = _get_clock(fields)

    candidates = []
    for first_day, day_count in _list_day_spans(fields, today):
        midnight = int(datetime.combine(first_day, time(), zone).timestamp())
        if clock:
            candidates.append(TimeRange(midnight + clock.first, midnight + clock.last))
        else:
            candidates.append(TimeRange(midnight, midnight + day_count * DAY - 1))
    return candidates


def _match_time_form(words: str, max_year: int) -> _Fields:
    """Return the named groups of the first form that matches `words`.

    Four digits are a year if they are from 2000 to `max_year`, and otherwise a time of day if a
    later form reads them as one.
    """
    candidates = []
    for form in _TIME_FORMS:
        if match := re.fullmatch(form, words):
            fields = {name: value for name, value in match.groupdict().items() if value}
            if _MIN_YEAR <= int(fields.get("year", _MIN_YEAR)) <= max_year:
                return fields
            candidates.append(fields)
    if not candidates:
        raise ValueError("no form matches")
    return candidates[0]


def _get_zone(fields: _Fields) -> timezone:
    offset = timedelta(hours=_UTC_OFFSET_HOURS[fields.get("zone", "utc")])
    if "sign" not in fields:
        return timezone(offset)
    # Without a time of day or a zone name, "-05" could be a mistyped part of the date.
    if offset or fields.keys().isdisjoint({"minute", "meridiem", "compact", "zone"}):
        raise ValueError("the offset follows neither a time nor UTC")
    offset = timedelta(hours=int(fields["zone_hours"]), minutes=int(fields.get("zone_minutes", 0)))
    if offset > timedelta(hours=14):
        raise ValueError("no zone has this offset")
    return timezone(-offset if fields["sign"] == "-" else offset)


def _get_clock(fields: _Fields) -> TimeRange | None:
    """Return the typed time of day in seconds after midnight: one second, or a whole minute."""
    if "noon" in fields:
        hour, minute, second = 12, 0, None
    elif digits := fields.get("compact"):
        hour, minute, second = int(digits[:2]), int(digits[2:4]), digits[4:]
    elif "hour" in fields:
        if fields.keys().isdisjoint({"minute", "meridiem"}):
            raise ValueError("a bare number could be an hour, a day or a year")
        hour, minute = int(fields["hour"]), int(fields.get("minute", 0))
        second = fields.get("second")
    else:
        return None

    if "meridiem" in fields:
        if not 1 <= hour <= 12:
            raise ValueError("the hour is not on the 12-hour clock")
        hour = hour % 12 + (12 if fields["meridiem"] == "p" else 0)
    clock = time(hour, minute, int(second or 0))
    first = clock.hour * HOUR + clock.minute * MINUTE + clock.second
    return TimeRange(first, first if second else first + MINUTE - 1)


def _list_day_spans(fields: _Fields, today: date) -> list[tuple[date, int]]:
    """Return the first day and the day count of each occurrence of the date around `today`."""
    if not fields.keys().isdisjoint({"year", "month", "first"}):
        return _list_dated_spans(fields, today)

    if "day_name" in fields:
        offsets = [_DAY_OFFSETS[fields["day_name"]]]
    elif "weekday" in fields:
        days_ahead = (_WEEKDAY_NUMBERS[fields["weekday"]] - today.weekday()) % 7
        offsets = [days_ahead - 7, days_ahead, days_ahead + 7]
        if fields.get("qualifier") == "last":
            offsets = [days_ahead - 7]
        elif fields.get("qualifier") == "next":
            offsets = [days_ahead or 7]
    else:
        offsets = [-1, 0, 1]  # a time of day alone
    return [(today + timedelta(days=offset), 1) for offset in offsets]


def _list_dated_spans(fields: _Fields, today: date) -> list[tuple[date, int]]:
    years = [int(fields["year"])] if "year" in fields else range(today.year - 1, today.year + 2)
    if "first" in fields:
        month, day = sorted((int(fields["first"]), int(fields["last"])))
        if month != day and day <= 12:
            raise InvalidInputError("can mean more than one day")
    elif "month" in fields:
        month = _MONTH_NUMBERS.get(fields["month"]) or int(fields["month"])
        if "day" not in fields:
            return [(date(year, month, 1), calendar.monthrange(year, month)[1]) for year in years]
        day = int(fields["day"])
    else:
        return [(date(year, 1, 1), 366 if calendar.isleap(year) else 365) for year in years]

    days = [date(year, month, day) for year in years if day <= calendar.monthrange(year, month)[1]]
    if not days:
        raise ValueError("the month has no such day")
    if "weekday" in fields:
        days = [
            candidate
            for candidate in days
            if candidate.weekday() == _WEEKDAY_NUMBERS[fields["weekday"]]
        ]
    if not days:
        raise InvalidInputError("names a weekday that the date does not fall on")
    return [(candidate, 1) for candidate in days]
