"""A sorted index for a fake server, so that serving a page does not sort every record."""

from bisect import bisect_left, insort
from collections.abc import Callable, Iterable
from typing import Any

_MAX_INCREMENTAL_INSERTS = 1000  # above this, one sort is faster than inserting each entry


class SortedIndex[RecordId: (str, int)]:
    """Record IDs in the order of their keys. A record whose key is None is left out."""

    def __init__(
        self, get_sort_key: Callable[[RecordId], Any], record_ids: Iterable[RecordId]
    ) -> None:
        self._get_sort_key: Callable[[RecordId], Any] = get_sort_key
        self._dirty_ids: set[RecordId] = set(record_ids)
        self._entry_by_id: dict[RecordId, tuple[Any, RecordId]] = {}
        self._entries: list[tuple[Any, RecordId]] = []

    def mark_dirty(self, record_id: RecordId) -> None:
        """Mark a record as added, changed or removed. `get_entries` reads its new key."""
        self._dirty_ids.add(record_id)

    def get_entries(self) -> list[tuple[Any, RecordId]]:
        """Return sorted (key, record ID) pairs."""
        added = []
        for record_id in self._dirty_ids:
            if record_id in self._entry_by_id:
                old_entry = self._entry_by_id.pop(record_id)
                del self._entries[bisect_left(self._entries, old_entry)]
            key = self._get_sort_key(record_id)
            if key is not None:
                self._entry_by_id[record_id] = key, record_id
                added.append(self._entry_by_id[record_id])
        self._dirty_ids = set()
        if len(added) > _MAX_INCREMENTAL_INSERTS:
            self._entries = sorted(self._entries + added)
        else:
            for entry in added:
                insort(self._entries, entry)
        return self._entries
