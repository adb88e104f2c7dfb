"""How far a long list has got, so that the next run resumes one that reaches the time limit."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import anyio

from app.domain.model import GearSet
from app.domain.times import HOUR
from app.errors import RunAbortedError

_MAX_AGE_SECONDS = 26 * HOUR  # long enough for the next daily sync

type Interval = tuple[int, int]
"""Includes its start and excludes its end."""


class Coverage:
    """The parts of a list that have been read: row offsets on a site, update times on the hub."""

    def __init__(self) -> None:
        self.intervals: list[Interval] = []  # sorted and disjoint

    def add_interval(self, start: int, end: int) -> None:
        if start >= end:
            return
        disjoint = []
        for other_start, other_end in self.intervals:
            if other_end < start or end < other_start:
                disjoint.append((other_start, other_end))
            else:
                start = min(start, other_start)
                end = max(end, other_end)
        self.intervals = sorted([*disjoint, (start, end)])

    def get_gaps(self, start: int, end: int) -> list[Interval]:
        """Return the parts of the interval from `start` to `end` that have not been read."""
        gaps = []
        for covered_start, covered_end in [*self.intervals, (end, end)]:
            gap_end = min(covered_start, end)
            if start < gap_end:
                gaps.append((start, gap_end))
            start = max(start, covered_end)
        return gaps

    def get_contiguous_end(self, start: int) -> int:
        """Return the first position from `start` on that has not been read."""
        for covered_start, covered_end in self.intervals:
            if covered_start <= start < covered_end:
                return covered_end
        return start


@dataclass
class ListProgress:
    started_at: int
    is_resumed: bool = False
    since: int | None = None  # a site's history filter, on which its row offsets depend
    coverage: Coverage = field(default_factory=Coverage)
    listed_ids: set[str] = field(default_factory=set)  # of a list of live sets
    hauled_sets: dict[str, GearSet] = field(default_factory=dict)  # of a history list


class SuspendedLists:
    """The progress of the lists that ran out of time, by key."""

    def __init__(self) -> None:
        self._progress_by_key: dict[Hashable, ListProgress] = {}

    def __bool__(self) -> bool:
        return bool(self._progress_by_key)

    def __contains__(self, key: Hashable) -> bool:
        return key in self._progress_by_key

    @contextmanager
    def resume(self, key: Hashable, now: int) -> Iterator[ListProgress]:
        """Yield the progress of the list `key`, and keep it if the block runs out of time.

        With `key` None, the list starts afresh and nothing is kept.
        """
        self._progress_by_key = {
            other_key: other
            for other_key, other in self._progress_by_key.items()
            if 0 <= now - other.started_at < _MAX_AGE_SECONDS
        }
        progress = self._progress_by_key.pop(key, None) or ListProgress(started_at=now)
        try:
            yield progress
        except RunAbortedError, anyio.get_cancelled_exc_class():
            if key is not None and progress.coverage.intervals:
                progress.is_resumed = True
                self._progress_by_key[key] = progress
            raise
