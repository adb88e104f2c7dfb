"""An in-memory copy of the records of a source or a site. It is never stored.

A record's digest identifies the upstream bytes that it came from, so an unchanged record is not
converted again. A change log lets a plan cover only what changed, and a link index finds the
records that share a device or a unit, which are planned together.

Records are kept as MessagePack, at about a quarter of their size as objects. A cache is modified
only on the event loop. A thread may read it through `get` and `values`, or read a `copy`.
"""

import copy
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self, override

import msgspec

from app.cache.link_index import LinkIndex

type ChangeCursor = tuple[object, int]
"""A position in one cache's change log."""

_MIN_CHANGE_LOG_LENGTH = 1000
_MAX_CHANGE_LOG_LENGTH = 40_000  # a reader that is further behind plans everything
_DIGEST_BYTES = 8
_KEYS_PER_BATCH = 5000
_encode = msgspec.msgpack.Encoder().encode


class IndexedCache[V](Mapping[str, V]):
    """Records by key. `get_link_keys` returns the other keys that link a record to others."""

    def __init__(self, record_type: type[V], get_link_keys: Callable[[V], set[str]]) -> None:
        self.get_link_keys = get_link_keys
        self._decode = msgspec.msgpack.Decoder(record_type).decode
        self._entries: dict[str, bytes] = {}  # the encoded record, followed by its digest
        self._link_index = LinkIndex()
        self._change_log: list[tuple[str, ...]] = []
        self._change_log_offset = 0
        self._change_log_id = object()

    @override
    def __getitem__(self, key: str) -> V:
        return self._decode(self._entries[key][:-_DIGEST_BYTES])

    @override
    def __contains__(self, key: object) -> bool:
        return key in self._entries

    @override
    def __iter__(self) -> Iterator[str]:
        return iter(list(self._entries))

    @override
    def __len__(self) -> int:
        return len(self._entries)

    @override
    def get(self, key: str, default: V | None = None) -> V | None:  # type: ignore[override]
        entry = self._entries.get(key)
        return default if entry is None else self._decode(entry[:-_DIGEST_BYTES])

    @override
    def values(self) -> Iterator[V]:  # type: ignore[override]
        return (self._decode(entry[:-_DIGEST_BYTES]) for entry in list(self._entries.values()))

    @override
    def items(self) -> Iterator[tuple[str, V]]:  # type: ignore[override]
        entries = self._entries.copy()
        return ((key, self._decode(entry[:-_DIGEST_BYTES])) for key, entry in entries.items())

    def copy(self) -> Self:
        """Return an independent cache with the same records and an empty change log."""
        other = copy.copy(self)
        other._entries = self._entries.copy()
        other._link_index = self._link_index.copy()
        other._change_log = []
        other._change_log_id = object()
        return other

    def list_root_keys(self) -> list[str]:
        """Return the keys that a full plan starts from. Other records matter only through links."""
        return list(self._entries)

    def has_digest(self, key: str, digest: int) -> bool:
        """Return whether the record at `key` came from the upstream bytes that have `digest`."""
        entry = self._entries.get(key)
        return entry is not None and entry.endswith(digest.to_bytes(_DIGEST_BYTES))

    def put_record(self, key: str, record: V, digest: int = 0) -> None:
        encoded = _encode(record)
        key = sys.intern(key)  # the source and every site have the same keys
        previous_entry = self._entries.get(key)
        if previous_entry is None:
            self._index_record(key, record)
        elif previous_entry[:-_DIGEST_BYTES] != encoded:
            self._unindex_record(key, self[key])
            self._index_record(key, record)
        elif not digest:
            return
        self._entries[key] = encoded + digest.to_bytes(_DIGEST_BYTES)

    def remove_record(self, key: str) -> None:
        if key in self._entries:
            self._unindex_record(key, self[key])
            del self._entries[key]

    def get_keys_by_link(self, link: str) -> Sequence[str]:
        """Return the keys of the records whose link keys include `link`."""
        return self._link_index.get_keys(link)

    def search_keys(self, text: str) -> list[str]:
        """Return the keys of the records that contain `text`, ignoring ASCII case."""
        pattern = text.encode().lower()
        return [key for key, entry in self._entries.items() if pattern in entry.lower()]

    @property
    def cursor(self) -> ChangeCursor:
        return self._change_log_id, self._change_log_offset + len(self._change_log)

    def get_changed_keys(self, cursor: ChangeCursor | None) -> list[str] | None:
        """Return the keys and former link keys of the records that changed after `cursor`.

        Returns None if the change log does not reach back to `cursor`.
        """
        if cursor is None:
            return None
        change_log_id, position = cursor
        if change_log_id is not self._change_log_id or position < self._change_log_offset:
            return None
        changes = self._change_log[position - self._change_log_offset :]
        return [key for keys in changes for key in keys]

    def get_affected_keys(self, cursor: ChangeCursor | None) -> set[str] | None:
        """Like `get_changed_keys`, with the current link keys of those records too."""
        changed_keys = self.get_changed_keys(cursor)
        if changed_keys is None:
            return None
        keys = set(changed_keys)
        for record in filter(None, map(self.get, changed_keys)):
            keys.update(self.get_link_keys(record))
        return keys

    def _index_record(self, key: str, record: V) -> None:
        self._log_change((key,))
        self._link_index.add_links(self.get_link_keys(record), key)

    def _unindex_record(self, key: str, record: V) -> None:
        link_keys = tuple(self.get_link_keys(record))
        self._log_change((key, *link_keys))
        for link in link_keys:
            self._link_index.remove_link(link, key)

    def _log_change(self, keys: tuple[str, ...]) -> None:
        length = len(self._change_log)
        is_long = length > _MAX_CHANGE_LOG_LENGTH or length > len(self._entries) // 4
        if is_long and length > _MIN_CHANGE_LOG_LENGTH:
            del self._change_log[: length // 2]
            self._change_log_offset += length // 2
        self._change_log.append(keys)


def iter_linked_batches(
    keys: Iterable[str], caches: Sequence[IndexedCache[Any]]
) -> Iterator[list[dict[str, Any]]]:
    """Yield the records that `keys` lead to, with one dict per cache in each batch.

    Records that are linked, directly or not, are in the same batch.
    """
    non_empty_caches = [(index, cache) for index, cache in enumerate(caches) if cache]
    batched_keys: set[str] = set()
    batch: list[dict[str, Any]] = [{} for _ in caches]
    batch_size = 0
    for first_key in keys:
        if first_key in batched_keys:
            continue
        group = [first_key]
        for index, key, record in _collect_linked_records(group, non_empty_caches, batched_keys):
            batch[index][key] = record
            batched_keys.add(key)
        batch_size += len(group)
        if batch_size >= _KEYS_PER_BATCH:
            yield batch
            batch = [{} for _ in caches]
            batch_size = 0
    yield batch


def _collect_linked_records(
    group: list[str], caches: list[tuple[int, IndexedCache[Any]]], batched_keys: set[str]
) -> list[tuple[int, str, Any]]:
    """Extend `group` with all linked keys, and return (cache index, key, record) for its records.

    Returns nothing if the group was batched before. A record that has joined it since is in the
    change log, for the next plan.
    """
    records: list[tuple[int, str, Any]] = []
    visited_keys = set(group)
    for key in group:
        if key in batched_keys:
            return []
        for index, cache in caches:
            linked_keys = cache.get_keys_by_link(key)
            record = cache.get(key)
            if record is not None:
                records.append((index, key, record))
                linked_keys = [*linked_keys, *cache.get_link_keys(record)]
            for linked_key in linked_keys:
                if linked_key not in visited_keys:
                    visited_keys.add(linked_key)
                    group.append(linked_key)
    return records
