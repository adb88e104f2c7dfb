"""Reads the journal in bounded memory.

A scan returns a small reference with each entry, so that a caller can select and sort many entries
without holding them, and then load them in chunks.
"""

from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import batched
from typing import NamedTuple

import anyio
import msgspec

from app.domain.resolver import SetQuery, normalize_name
from app.domain.times import YEAR_9999
from app.storage.base import LogPage, Store
from app.storage.journal import JournalEntry, compute_key_checksum
from app.storage.journal_coverage import JOURNAL_LOG_NAME, sort_newest_first

_BYTES_PER_READ = 2 << 20
_MAX_PAGES_PER_READ = 32
_SUMMARIES_PER_READ = 512

# Entries that 1.1.0 stored have only the text of their reason.
_REASON_CODES_BY_LEGACY_TEXT = {
    "in the water, and not charted": "new",
    "in the water, and charted as hauled": "reactivated",
    "a position has changed": "moved",
    "its list of devices has changed": "devices_changed",
    "its deploy time is later than the charted one": "deployed_later",
    "its set no longer lists the device": "device_removed",
    "a later set has taken the device": "device_transferred",
    "reported as hauled": "retrieved",
    "its unit was deleted": "deleted",
    "its unit was deployed again": "redeployed",
    "its units are now paired differently": "pairing_changed",
    "a later set holds one of its traps": "superseded",
    "cleared by an operator": "manual_haul",
    "it was switched off on the site, but still held a device that another set needs": (
        "deactivated"
    ),
    "the hub holds another version": "hub_differs",
    "the hub has not confirmed an earlier upload": "unconfirmed",
    "hauled, and not on the hub": "history",
}

_decoder = msgspec.json.Decoder(JournalEntry)


class EntryReference(NamedTuple):
    """Where an entry is stored. References sort by time, and then in the order written."""

    at: int
    page: LogPage
    line_index: int


type EntryMatch = tuple[EntryReference, JournalEntry]


class ScanBatch(NamedTuple):
    """The matches in some pages. No later batch has an entry after `remaining_latest`."""

    matches: list[EntryMatch]
    remaining_latest: int


@dataclass(frozen=True)
class SetFilter:
    """Matches the sets that `query` names, and the sets in `set_ids`."""

    query: SetQuery
    set_ids: frozenset[str] = frozenset()

    def matches(self, entry: JournalEntry) -> bool:
        if entry.set_id in self.set_ids:
            return True
        return self.query.matches_names(entry.set_id, entry.serials, entry.device_ids)


class JournalReader:
    """Reads the entries of all connections."""

    def __init__(self, store: Store) -> None:
        self._log = store.open_log(JOURNAL_LOG_NAME)

    async def scan_entries(
        self,
        set_filter: SetFilter | None = None,
        since: int = 0,
        until: int = YEAR_9999,
        predicate: Callable[[JournalEntry], bool] | None = None,
    ) -> AsyncIterator[ScanBatch]:
        """Yield the entries that match all the arguments, newest pages first."""
        pages = [
            page
            for page in sort_newest_first(await self._log.list_pages())
            if page.latest >= since and page.earliest <= until
        ]
        if set_filter:
            pages = await self._select_pages(pages, set_filter)

        def select_matches(bodies: dict[LogPage, bytes]) -> ScanBatch:
            matches = [
                (EntryReference(entry.at, page, line_index), _add_reason_code(entry))
                for page, body in bodies.items()
                for line_index, entry in decode_page(body)
                if since <= entry.at <= until
                and (predicate is None or predicate(entry))
                and (set_filter is None or set_filter.matches(entry))
            ]
            return ScanBatch(matches, min(page.latest for page in bodies))

        async for bodies in self.read_page_bodies(pages):
            yield await anyio.to_thread.run_sync(select_matches, bodies)

    async def list_set_entries(self, name: str) -> list[JournalEntry]:
        """Return the entries of the sets with this ID, serial or device ID, oldest first."""
        entries: dict[EntryReference, JournalEntry] = {}
        async for batch in self.scan_entries(SetFilter(SetQuery(name))):
            entries.update(batch.matches)
        return [entries[reference] for reference in sorted(entries)]

    async def load_entries(self, references: Sequence[EntryReference]) -> list[JournalEntry]:
        """Return the entries in the order given, without any that were trimmed since the scan."""
        references_by_page = defaultdict(list)
        for reference in references:
            references_by_page[reference.page].append(reference)

        entries = {}
        async for bodies in self.read_page_bodies(list(references_by_page)):
            for page, body in bodies.items():
                lines = body.split(b"\n")
                for reference in references_by_page[page]:
                    with suppress(IndexError, msgspec.DecodeError, ValueError):
                        entries[reference] = _decoder.decode(lines[reference.line_index])
        return [
            _add_reason_code(entries[reference]) for reference in references if reference in entries
        ]

    async def read_page_bodies(
        self, pages: Sequence[LogPage]
    ) -> AsyncIterator[dict[LogPage, bytes]]:
        """Yield a few megabytes at a time, estimating each read's size from the one before."""
        start = 0
        page_count = 1
        while page_batch := pages[start : start + page_count]:
            bodies = await self._log.read_bodies(page_batch)
            yield dict(zip(page_batch, bodies, strict=True))
            start += len(page_batch)
            max_page_count = 1 + _BYTES_PER_READ // (1 + max(map(len, bodies)))
            page_count = min(max_page_count, 2 * page_count, _MAX_PAGES_PER_READ)

    async def _select_pages(self, pages: list[LogPage], set_filter: SetFilter) -> list[LogPage]:
        lookup_keys = set_filter.query.lookup_keys.union(map(normalize_name, set_filter.set_ids))
        checksums = [compute_key_checksum(lookup_key) for lookup_key in lookup_keys]
        selected_pages = []
        for page_batch in batched(pages, _SUMMARIES_PER_READ, strict=False):
            summaries = await self._log.read_summaries(page_batch)
            for page, summary in zip(page_batch, summaries, strict=True):
                if not summary or any(checksum in summary for checksum in checksums):
                    selected_pages.append(page)
        return selected_pages


def decode_page(body: bytes) -> Iterable[tuple[int, JournalEntry]]:
    """Return each line's index and entry, without corrupt lines."""
    with suppress(msgspec.DecodeError, ValueError):
        entries = _decoder.decode_lines(body)
        if body.startswith(b"\n") and len(entries) == body.count(b"\n"):
            return enumerate(entries, start=1)

    valid_lines = []
    for line_index, line in enumerate(body.split(b"\n")):
        with suppress(msgspec.DecodeError, ValueError):
            valid_lines.append((line_index, _decoder.decode(line)))
    return valid_lines


def _add_reason_code(entry: JournalEntry) -> JournalEntry:
    if entry.reason_code:
        return entry
    reason_code = _REASON_CODES_BY_LEGACY_TEXT.get(entry.reason, "unknown")
    return msgspec.structs.replace(entry, reason_code=reason_code)
