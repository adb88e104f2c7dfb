"""A multimap from links to record keys, at about 18 bytes an entry, where a dict takes 100.

Links are kept only as packed hashes. A collision only puts unrelated records in one batch.
"""

import struct
from collections import defaultdict
from typing import Self

_BUCKET_COUNT = 1024
_HASH_FORMAT = struct.Struct("q")

type _Bucket = tuple[bytearray, list[str]]
"""The packed hashes of its links, and the record key of each, in the same order."""


class LinkIndex:
    def __init__(self) -> None:
        self._buckets = defaultdict[int, _Bucket](lambda: (bytearray(), []))

    def copy(self) -> Self:
        other = type(self)()
        other._buckets |= {
            number: (hashes.copy(), keys.copy()) for number, (hashes, keys) in self._buckets.items()
        }
        return other

    def add_links(self, links: set[str], key: str) -> None:
        """`key` must not have any of `links` yet."""
        for link in links:
            link_hash = hash(link)
            hashes, keys = self._buckets[link_hash % _BUCKET_COUNT]
            hashes += _HASH_FORMAT.pack(link_hash)
            keys.append(key)

    def remove_link(self, link: str, key: str) -> None:
        """The pair must be in the index."""
        hashes, keys = self._buckets[hash(link) % _BUCKET_COUNT]
        index = keys.index(key)
        # Another link of the same record may be in this bucket.
        while _HASH_FORMAT.unpack_from(hashes, index * _HASH_FORMAT.size) != (hash(link),):
            index = keys.index(key, index + 1)
        del hashes[index * _HASH_FORMAT.size : (index + 1) * _HASH_FORMAT.size]
        del keys[index]

    def get_keys(self, link: str) -> list[str]:
        """Return the keys of the records that have `link`, sorted."""
        link_hash = hash(link)
        bucket = self._buckets.get(link_hash % _BUCKET_COUNT)
        if bucket is None:
            return []
        hashes, keys = bucket
        pattern = _HASH_FORMAT.pack(link_hash)
        found_keys = []
        offset = hashes.find(pattern)
        while offset >= 0:
            found_keys.append(keys[offset // _HASH_FORMAT.size])
            offset = hashes.find(pattern, offset + _HASH_FORMAT.size)
        found_keys.sort()
        return found_keys
