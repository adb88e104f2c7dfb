"""Runs a history query: the writes that match, and what was charted at a position and time."""

from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from copy import replace
from dataclasses import dataclass, field
from itertools import batched
from typing import Protocol

import anyio
import msgspec

from app.domain.model import GearSet
from app.domain.positions import Position, format_position
from app.domain.resolver import SetQuery
from app.domain.times import YEAR_9999, format_iso
from app.domain.trawl import order_along_line
from app.monitoring.formatting import format_count, format_set_count
from app.reconcile.results import SiteSets
from app.reports.chart_reconstruction import ChartedSet, ChartReconstructor
from app.reports.history_query import HistoryQuery
from app.reports.search_area import SearchArea
from app.reports.time_parsing import TimeRange
from app.storage.base import Store
from app.storage.journal import JournalEntry
from app.storage.journal_coverage import Coverage, CoverageStore, Gap, GapCause
from app.storage.journal_reader import EntryMatch, EntryReference, JournalReader, SetFilter

_ENTRIES_PER_CHUNK = 100
_MAX_GAP_WARNINGS = 5


class Write(msgspec.Struct, frozen=True, kw_only=True, gc=False):
    """A journal entry. A rejected write changed nothing; an unconfirmed one may have."""

    at: str
    connection: str
    connection_id: str
    destination: str
    set_id: str
    serials: list[str]
    change_type: str = msgspec.field(name="step")
    reason: str
    reason_code: str
    event_at: str
    before: list[Position]
    after: list[Position]
    trigger: str
    note: str | None
    rejection: str | None = msgspec.field(name="refusal")
    confirmed: bool
    manufacturer: str
    device_ids: list[str]
    distance_nm: float | None


class JournalGap(msgspec.Struct, frozen=True):
    """A time range in which writes may have no entry."""

    since: str
    until: str
    cause: GapCause


class History(msgspec.Struct, frozen=True, kw_only=True):
    """`entries` are oldest first, and `charted` is nearest first."""

    headline: str
    incomplete: bool
    set_count: int
    begins: str | None
    gaps: list[JournalGap]
    warnings: list[str]
    near: Position | None
    within_nm: float | None
    charted_at: str | None
    charted_until: str | None
    charted: list[ChartedSet] | None
    more: bool
    entries: list[Write]  # last, so that it can be streamed


class SiteReader(Protocol):
    """Reads the sites for one query. A site that fails is returned with its `error`."""

    async def fetch_live_sets(self) -> Sequence[SiteSets]: ...

    async def fetch_hauled_sets(
        self, since: int, predicate: Callable[[GearSet], bool]
    ) -> Sequence[SiteSets]:
        """Omits the sites whose live sets could not be read."""


class _NewestEntries:
    """The references and set IDs of the newest `limit` entries that it is given."""

    def __init__(self, limit: int | None) -> None:
        self.is_truncated = False
        self.items: list[tuple[EntryReference, str]] = []  # oldest first, once truncated
        self._limit = limit

    def add_matches(
        self, matches: Iterable[EntryMatch], predicate: Callable[[JournalEntry], bool]
    ) -> None:
        self.items += [
            (reference, entry.set_id)
            for reference, entry in matches
            if not self.is_final(entry.at) and predicate(entry)
        ]
        if self._limit is not None and len(self.items) > self._limit:
            self.items = sorted(self.items)[-self._limit :]
            self.is_truncated = True

    def is_final(self, remaining_latest: int) -> bool:
        """Return whether no entry up to `remaining_latest` could be among the newest."""
        return self.is_truncated and remaining_latest < self.items[0][0].at


@dataclass
class _Matches:
    entries: _NewestEntries
    charted: list[ChartedSet] | None = None
    site_warnings: list[str] = field(default_factory=list)


class HistoryLimiters:
    """Shared by concurrent queries, so that together they use about the memory of one."""

    def __init__(self) -> None:
        self.reads = anyio.CapacityLimiter(1)
        self.reconstructions = anyio.CapacityLimiter(1)  # separate, as one can wait for a site


class HistoryReport:
    """Runs one query."""

    def __init__(
        self, store: Store, sites: SiteReader, query: HistoryQuery, limiters: HistoryLimiters
    ) -> None:
        self._reader = JournalReader(store)
        self._coverage_store = CoverageStore(store)
        self._sites = sites
        self._query = query
        self._limiters = limiters

    async def build_history(self) -> History:
        summary, references = await self._build_summary()
        return replace(summary, entries=await self._load_writes(references))

    async def stream_json(self) -> AsyncIterator[bytes]:
        """Run the query, and return the JSON of its `History`, which loads entries in chunks."""
        summary, references = await self._build_summary()
        return self._iter_json_chunks(msgspec.json.encode(summary).removesuffix(b"]}"), references)

    async def _iter_json_chunks(
        self, prefix: bytes, references: Sequence[EntryReference]
    ) -> AsyncIterator[bytes]:
        yield prefix
        separator = b""
        for chunk in batched(references, _ENTRIES_PER_CHUNK, strict=False):
            async with self._limiters.reads:
                array_items = msgspec.json.encode(await self._load_writes(chunk))[1:-1]
            if array_items:
                yield separator + array_items
                separator = b","
        yield b"]}"

    async def _load_writes(self, references: Sequence[EntryReference]) -> list[Write]:
        entries = await self._reader.load_entries(references)
        return [_convert_entry(entry, self._query) for entry in entries]

    async def _build_summary(self) -> tuple[History, list[EntryReference]]:
        """Return the response without its entries, and the references to those."""
        query = self._query
        area = query.area
        time_range = query.chart_time_range
        coverage = await self._coverage_store.load(query.now)
        set_filter, lookup_warnings = await self._resolve_set_filter()
        if time_range:
            matches = await self._reconstruct_charts(query, time_range, set_filter, coverage)
        else:
            matches = await self._find_entries(set_filter)

        gaps, warnings = _check_coverage(query, coverage)
        warnings += matches.site_warnings or lookup_warnings
        is_incomplete = bool(warnings)
        if not matches.charted and not matches.entries.items:
            warnings += await self._check_opposite_longitude(set_filter, coverage)

        if matches.charted is None:
            set_count = len({set_id for _, set_id in matches.entries.items})
        else:
            set_count = len({charted_set.set_id for charted_set in matches.charted})
        is_charted_truncated = query.limit is not None and len(matches.charted or ()) > query.limit
        summary = History(
            headline=_build_headline(query, matches, set_count, is_incomplete),
            incomplete=is_incomplete,
            set_count=set_count,
            begins=None if coverage.begins_at is None else format_iso(coverage.begins_at),
            gaps=[
                JournalGap(format_iso(gap.first), format_iso(gap.last), gap.cause) for gap in gaps
            ],
            warnings=warnings,
            near=area.centre if area else None,
            within_nm=area.radius_nm if area else None,
            charted_at=format_iso(time_range.first) if time_range else None,
            charted_until=format_iso(time_range.last) if time_range else None,
            charted=matches.charted and matches.charted[: query.limit],
            more=matches.entries.is_truncated or is_charted_truncated,
            entries=[],
        )
        return summary, sorted(reference for reference, _ in matches.entries.items)

    async def _resolve_set_filter(self) -> tuple[SetFilter | None, list[str]]:
        """Add the IDs of a device's sets, as an entry names only the devices that were written."""
        set_query = self._query.set_query
        if set_query is None:
            return None, []

        set_ids = set()
        async with self._limiters.reads:
            async for batch in self._reader.scan_entries(SetFilter(set_query)):
                if any(_matches_id_or_serial(set_query, entry) for _, entry in batch.matches):
                    return SetFilter(set_query), []
                set_ids |= {entry.set_id for _, entry in batch.matches}
        if set_ids:
            return SetFilter(set_query, frozenset(set_ids)), []

        # No entry has a display ID, and those of 1.1.0 have no device IDs.
        sites = await self._sites.fetch_live_sets()
        live_sets = [gear for site in sites for gear in site.sets.values()]
        set_ids = await anyio.to_thread.run_sync(
            lambda: {gear.id for gear in live_sets if set_query.matches(gear)}
        )
        consequence = "its device IDs were not searched"
        return SetFilter(set_query, frozenset(set_ids)), _list_site_warnings(sites, consequence)

    async def _find_entries(self, set_filter: SetFilter | None) -> _Matches:
        query = self._query
        entries = _NewestEntries(query.limit)
        until = YEAR_9999 if query.until is None else query.until
        async with self._limiters.reads:
            async for batch in self._reader.scan_entries(set_filter, query.since or 0, until):
                entries.add_matches(batch.matches, query.matches_connection)
                if entries.is_final(batch.remaining_latest):
                    break
        return _Matches(entries)

    async def _reconstruct_charts(
        self,
        query: HistoryQuery,
        time_range: TimeRange,
        set_filter: SetFilter | None,
        coverage: Coverage,
    ) -> _Matches:
        live_sites = await self._sites.fetch_live_sets()
        site_warnings = _list_site_warnings(
            live_sites, "its sets that have no journal entry are left out"
        )
        if not live_sites:
            site_warnings = ["No site was read, so sets that have no journal entry are left out."]

        is_now = time_range.first >= query.now
        is_covered = coverage.is_covered(*time_range)
        reconstructor = ChartReconstructor(
            time_range, query.area, set_filter, is_now=is_now, is_covered=is_covered
        )
        entries = _NewestEntries(query.limit)

        def add_matches(matches: list[EntryMatch]) -> None:
            for reference, entry in matches:
                reconstructor.add_entry(reference, entry)
            if not query.at:
                entries.add_matches(matches, query.matches_entry)

        async with self._limiters.reconstructions:
            async for batch in self._reader.scan_entries(
                set_filter, predicate=reconstructor.is_relevant_entry
            ):
                await anyio.to_thread.run_sync(add_matches, batch.matches)
            # Runs change the caches on the event loop, so the thread gets copies.
            snapshots = [replace(site, sets=dict(site.sets.items())) for site in live_sites]
            await anyio.to_thread.run_sync(reconstructor.add_live_sets, snapshots)

            # A gap at another time can also hide the haul of a set that was live in `time_range`.
            if not is_now and (coverage.gaps or not is_covered):
                hauled_sites = await self._sites.fetch_hauled_sets(
                    time_range.first, reconstructor.is_relevant_set
                )
                reconstructor.add_hauled_sets(hauled_sites)
                site_warnings += _list_site_warnings(
                    hauled_sites, "its hauled sets that have no journal entry are left out"
                )
            charted, evidence = await anyio.to_thread.run_sync(reconstructor.build_charted_sets)

        if query.at:
            entries.add_matches(evidence, query.matches_connection)
        return _Matches(entries, charted, site_warnings)

    async def _check_opposite_longitude(
        self, set_filter: SetFilter | None, coverage: Coverage
    ) -> list[str]:
        """Return a warning if the longitude probably lacks its minus sign."""
        area = self._query.area
        time_range = self._query.chart_time_range
        if not (area and time_range and self._query.is_longitude_unsigned):
            return []
        latitude, longitude = area.centre
        opposite_area = SearchArea((latitude, -longitude), area.radius_nm)
        opposite_query = replace(self._query, area=opposite_area)
        matches = await self._reconstruct_charts(opposite_query, time_range, set_filter, coverage)
        if not matches.charted and not matches.entries.items:
            return []
        return [
            "The longitude has no sign, so it was read as east. There is gear at the same "
            f"longitude west: for {format_position(opposite_area.centre)}, add a minus sign or W."
        ]


def _matches_id_or_serial(set_query: SetQuery, entry: JournalEntry) -> bool:
    return set_query.matches_names(entry.set_id, entry.serials, device_ids=())


def _list_site_warnings(sites: Sequence[SiteSets], consequence: str) -> list[str]:
    errors = {site.destination: site.error for site in sites if site.error}
    return [f"Reading {name} failed, so {consequence}. {error}" for name, error in errors.items()]


def _check_coverage(query: HistoryQuery, coverage: Coverage) -> tuple[list[Gap], list[str]]:
    """Return the gaps in the query's time range, and warnings about what is not covered."""
    time_range = query.chart_time_range
    first: int | None
    if query.at:
        first, last = query.at
    else:
        first = query.since
        last = YEAR_9999 if query.until is None else query.until
    gaps = coverage.select_gaps(first or 0, last)

    # Without a start time, the query is about all that the journal has up to `until`.
    if first is None:
        first = time_range.first if time_range else last
    warnings = []
    if coverage.begins_at is None or coverage.complete_from is None:
        warnings.append("The journal is empty, so no earlier change is known.")
    elif first < coverage.begins_at:
        begins = format_iso(coverage.begins_at)
        warnings.append(f"The journal begins at {begins}, so changes before then are not known.")
    elif first < coverage.complete_from:
        warnings.append(
            f"The journal covers every connection only from {format_iso(coverage.complete_from)}."
        )

    warnings += [
        f"The journal may lack writes from {format_iso(gap.first)} to {format_iso(gap.last)}: "
        f"{gap.cause.description}."
        for gap in gaps[-_MAX_GAP_WARNINGS:]
    ]
    if len(gaps) > _MAX_GAP_WARNINGS:
        warnings.append(f"Earlier gaps in the journal: {len(gaps) - _MAX_GAP_WARNINGS:,}.")
    return gaps, warnings


def _build_headline(
    query: HistoryQuery, matches: _Matches, set_count: int, is_incomplete: bool
) -> str:
    sets = format_set_count(set_count)
    if time_range := query.chart_time_range:
        headline = f"{sets} charted"
        if query.area:
            centre = format_position(query.area.centre)
            headline += f" within {query.area.radius_nm:.3g} NM of {centre}"
        first, last = (format_iso(time)[:19].replace("T", " ") for time in time_range)
        headline += f" at {first} UTC" if first == last else f" from {first} to {last} UTC"
    elif not matches.entries.items:
        headline = "The journal has no write that matches"
    else:
        writes = format_count(len(matches.entries.items), "write")
        headline = f"{writes} to {sets}"
        if matches.entries.is_truncated:
            headline = f"The newest {headline}"
    return f"{headline}. This answer may be incomplete." if is_incomplete else f"{headline}."


def _convert_entry(entry: JournalEntry, query: HistoryQuery) -> Write:
    return Write(
        at=format_iso(entry.at),
        connection=entry.connection,
        connection_id=entry.connection_id,
        destination=entry.destination,
        set_id=entry.set_id,
        serials=entry.serials,
        change_type=entry.change_type,
        reason=entry.reason,
        reason_code=entry.reason_code,
        event_at=format_iso(entry.event_at),
        before=order_along_line(entry.before),
        after=order_along_line(entry.after),
        trigger=entry.trigger,
        note=entry.note,
        rejection=entry.rejection,
        confirmed=entry.confirmed,
        manufacturer=entry.manufacturer,
        device_ids=entry.device_ids,
        distance_nm=query.compute_distance_nm(entry),
    )
