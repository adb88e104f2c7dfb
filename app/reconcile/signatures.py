"""A short cut for full plans: leave out the sets that the site has exactly as the source does.

Most sets are in sync, and planning them is most of the cost of a first run or an audit. A source
gives a signature to each deployment that depends on no other record. If the site has a set with
that signature, neither needs planning unless a record that does is linked to it.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import batched
from operator import itemgetter

import msgspec
from xxhash import xxh3_64_intdigest

from app.cache.indexed_cache import ChangeCursor
from app.domain.positions import Position
from app.transport.deadline import Deadline

type DeviceState = tuple[str, Position | None, int | None]
"""A device's name, position and deploy time."""

_RECORDS_PER_CHECKPOINT = 5000
_encode = msgspec.msgpack.Encoder().encode
_get_name = itemgetter(0)


def compute_signature(set_name: str, devices: list[DeviceState]) -> int:
    """The order of `devices` does not matter, since a site loses it."""
    return xxh3_64_intdigest(_encode((set_name, sorted(devices, key=_get_name))))


@dataclass(frozen=True)
class SignatureIndex:
    """The keys of a source's records that a full plan may need, as of `cursor`."""

    cursor: ChangeCursor
    keys_by_signature: dict[int, str]
    unsigned_keys: list[str]  # records that only the planner can judge


async def build_signature_index(
    cursor: ChangeCursor, signatures: Iterable[tuple[str, int | None]], deadline: Deadline
) -> SignatureIndex:
    index = SignatureIndex(cursor, {}, [])
    for batch in batched(signatures, _RECORDS_PER_CHECKPOINT, strict=False):
        for key, signature in batch:
            if signature is None:
                index.unsigned_keys.append(key)
            else:
                index.keys_by_signature[signature] = key
        await deadline.checkpoint()
    return index


async def select_unmatched_keys(
    index: SignatureIndex, site_signatures: Iterable[tuple[str, int]], deadline: Deadline
) -> list[str]:
    """Return the keys of the source's records and of the site's sets that have no match."""
    unmatched_records = index.keys_by_signature.copy()
    unmatched_ids = []
    for batch in batched(site_signatures, _RECORDS_PER_CHECKPOINT, strict=False):
        for set_id, signature in batch:
            if unmatched_records.pop(signature, None) is None:
                unmatched_ids.append(set_id)
        await deadline.checkpoint()
    return [*index.unsigned_keys, *unmatched_records.values(), *unmatched_ids]
