"""The times that the journal covers: where it begins, its gaps, and the trimming that ends it."""

from enum import StrEnum
from itertools import batched

from msgspec import Struct

from app.domain.times import DAY, MINUTE
from app.storage.base import LogPage, Store
from app.storage.typed_store import Timestamp, TypedStore

JOURNAL_LOG_NAME = "journal"
COVERAGE_GROUP = "journal"
RETENTION_DAYS = 400
MAX_ENTRIES = 1_000_000

_START_KEY_PREFIX = "start:"
_GAP_KEY_PREFIX = "gap:"
_TRIMMED_KEY = "trimmed-before"
_EXPIRY_CHECK_KEY = "expiry-check"

_HEARTBEAT_TIMEOUT_SECONDS = 10
# After its last heartbeat, a run can write until its lease expires and its requests time out.
_MAX_WRITE_DELAY_SECONDS = 3 * MINUTE
_PAGES_PER_DELETE = 32


class GapCause(StrEnum):
    """Why entries may be missing."""

    UNFINISHED_RUN = "unfinished_run"
    LOST_BUFFER = "lost_buffer"
    RESTORE = "restore"

    @property
    def description(self) -> str:
        return {
            GapCause.UNFINISHED_RUN: "a run ended before it saved its entries",
            GapCause.LOST_BUFFER: "buffered entries were dropped before they could be saved",
            GapCause.RESTORE: "the store was restored from a backup",
        }[self]


class Gap(Struct, frozen=True, order=True):
    """A time range in which writes may have no entry."""

    first: Timestamp
    last: Timestamp
    cause: GapCause


class Coverage(Struct, frozen=True):
    """Both times are None for a journal that has not begun."""

    begins_at: int | None
    complete_from: int | None  # when it began to cover the connection that was added last
    gaps: list[Gap]

    def select_gaps(self, first: int, last: int) -> list[Gap]:
        return [gap for gap in self.gaps if gap.first <= last and first <= gap.last]

    def is_covered(self, first: int, last: int) -> bool:
        if self.complete_from is None or first < self.complete_from:
            return False
        return not self.select_gaps(first, last)


class CoverageStore:
    """The stored start times and gaps of the journal."""

    def __init__(self, store: Store) -> None:
        self._log = store.open_log(JOURNAL_LOG_NAME)
        self._values = TypedStore(store, COVERAGE_GROUP)

    async def load(self, now: int) -> Coverage:
        times = await self._values.load_all(int)
        start_times = [time for key, time in times.items() if key.startswith(_START_KEY_PREFIX)]
        entry_times = [page.earliest for page in await self._log.list_pages()]
        if not start_times and not entry_times:
            return Coverage(None, None, [])
        begins_at = max(min(start_times + entry_times), times.get(_TRIMMED_KEY, 0))

        gaps = []
        for gap in (await self._values.load_all(Gap)).values():
            if gap.cause is not GapCause.UNFINISHED_RUN:
                gaps.append(gap)
            elif abs(now - gap.last) > _HEARTBEAT_TIMEOUT_SECONDS:
                last = min(gap.last + _MAX_WRITE_DELAY_SECONDS, max(now, gap.last))
                gaps.append(Gap(gap.first, last, gap.cause))
        return Coverage(begins_at, max([begins_at, *start_times]), sorted(gaps))

    async def record_start(self, connection_id: str, started_at: int) -> None:
        """Record that the connection's writes are journaled from `started_at`, if none is."""
        key = _START_KEY_PREFIX + connection_id
        if await self._values.load(key, int) is None:
            await self._values.save(key, started_at, expires=False)

    async def save_gap(self, gap_id: str, gap: Gap) -> None:
        """An UNFINISHED_RUN gap is a heartbeat: it counts only once it is no longer saved."""
        await self._values.save(_GAP_KEY_PREFIX + gap_id, gap, expires=False)

    async def delete_gap(self, gap_id: str) -> None:
        await self._values.delete(_GAP_KEY_PREFIX + gap_id)

    async def trim_journal(self, now: int, max_entries: int) -> None:
        """Delete whole pages, so up to a page more than the limits is kept."""
        pages = sort_newest_first(await self._log.list_pages())
        cutoff_time = await self._confirm_cutoff_time(pages, now)

        kept_pages: list[LogPage] = []
        entry_count = 0
        for page in pages:
            if page.latest < cutoff_time or entry_count >= max_entries:
                break
            kept_pages.append(page)
            entry_count += page.record_count
        trimmed_pages = pages[len(kept_pages) :]
        if not trimmed_pages:
            return

        trimmed_before = min((page.earliest for page in kept_pages), default=cutoff_time)
        await self._values.save(_TRIMMED_KEY, trimmed_before, expires=False)
        for page_batch in batched(trimmed_pages, _PAGES_PER_DELETE, strict=False):
            await self._log.delete_pages(page_batch)
        for key, gap in (await self._values.load_all(Gap)).items():
            if gap.last < trimmed_before:
                await self._values.delete(key)

    async def _confirm_cutoff_time(self, pages: list[LogPage], now: int) -> int:
        """Return the time before which pages have been expired for a day, or 0.

        Two checks a day apart must agree, so that a jump of the clock trims nothing.
        """
        retention_seconds = RETENTION_DAYS * DAY
        checked_at = await self._values.load(_EXPIRY_CHECK_KEY, int)
        if all(page.latest >= now - retention_seconds for page in pages):
            if checked_at is not None:
                await self._values.delete(_EXPIRY_CHECK_KEY)
            return 0
        if checked_at is not None and checked_at <= now < checked_at + DAY:
            return 0

        await self._values.save(_EXPIRY_CHECK_KEY, now, expires=False)
        if checked_at is None or checked_at > now:
            return 0
        return checked_at - retention_seconds


def sort_newest_first(pages: list[LogPage]) -> list[LogPage]:
    """Page numbers are not in time order after a restore, or after a buffer was flushed late."""
    return sorted(pages, key=lambda page: (page.latest, page.number), reverse=True)
