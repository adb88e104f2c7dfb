"""A parsed history query."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Self

from app.domain.resolver import SetQuery
from app.domain.times import format_iso
from app.errors import ConfigurationError
from app.reports.position_parsing import is_longitude_unsigned, parse_distance_nm, parse_position
from app.reports.search_area import SearchArea
from app.reports.time_parsing import TimeRange, parse_time_range
from app.storage.journal import JournalEntry

_DEFAULT_RADIUS_NM = 1.0


@dataclass(frozen=True, kw_only=True)
class HistoryQuery:
    """All of its filters must match."""

    now: int
    set_query: SetQuery | None = None
    since: int | None = None
    until: int | None = None
    area: SearchArea | None = None
    is_longitude_unsigned: bool = False
    at: TimeRange | None = None
    connection_keys: Collection[str] = ()  # lowercase IDs or names; they filter only the entries
    limit: int | None = None

    @classmethod
    def parse(
        cls,
        now: int,
        *,
        name: str = "",
        since: str = "",
        until: str = "",
        near: str = "",
        within: str = "",
        at: str = "",
        connection_keys: Collection[str] = (),
        limit: int | None = None,
    ) -> Self:
        """Parse text as it was typed. A blank value is the same as none."""
        name, since, until, near, within, at = map(
            str.strip, (name, since, until, near, within, at)
        )
        if within and not near:
            raise ConfigurationError("'within' needs 'near', the position to measure from.")
        if at and (since or until):
            raise ConfigurationError(
                "Give either 'at', for the chart at one time, or 'since' and 'until', for a range."
            )
        first = parse_time_range("since", since, now).first if since else None
        last = parse_time_range("until", until, now, allow_future=True).last if until else None
        if first is not None and last is not None and first > last:
            raise ConfigurationError(
                f"'since' ({format_iso(first)}) is after 'until' ({format_iso(last)})."
            )
        radius_nm = parse_distance_nm("within", within) if within else _DEFAULT_RADIUS_NM
        return cls(
            now=now,
            set_query=SetQuery(name) if name else None,
            since=first,
            until=last,
            area=SearchArea(parse_position("near", near), radius_nm) if near else None,
            is_longitude_unsigned=bool(near) and is_longitude_unsigned(near),
            at=parse_time_range("at", at, now) if at else None,
            connection_keys={key.strip().lower() for key in connection_keys},
            limit=limit,
        )

    @property
    def chart_time_range(self) -> TimeRange | None:
        """The time for which to reconstruct the charts, if the query asks for them."""
        if self.at or not self.area:
            return self.at
        instant = self.now if self.until is None else self.until
        return TimeRange(instant, instant)

    def compute_distance_nm(self, entry: JournalEntry) -> float | None:
        """Return the distance of the nearer of `before` and `after`, if it is in the area."""
        if not self.area:
            return None
        distances = map(self.area.compute_distance_nm, (entry.before, entry.after))
        return min((distance for distance in distances if distance is not None), default=None)

    def matches_connection(self, entry: JournalEntry) -> bool:
        keys = self.connection_keys
        return not keys or entry.connection_id in keys or entry.connection.lower() in keys

    def matches_entry(self, entry: JournalEntry) -> bool:
        """Apply every filter but `set_query`, which the journal's scan applies."""
        if self.since is not None and entry.at < self.since:
            return False
        if self.until is not None and entry.at > self.until:
            return False
        if self.area and self.compute_distance_nm(entry) is None:
            return False
        return self.matches_connection(entry)
