"""Typed values in one group of the store, each saved with the version of its format."""

import hashlib
from typing import Annotated

import msgspec

from app.domain.times import YEAR_9999
from app.errors import StateUnavailableError
from app.storage.base import Store

FORMAT_VERSION = 1
# A greater version is corruption, and must not stop every run as a newer release's state does.
_MAX_PLAUSIBLE_FORMAT_VERSION = 9

Timestamp = Annotated[int, msgspec.Meta(ge=0, lt=YEAR_9999)]
"""Seconds since the epoch. A stored time outside this range is corruption."""


def compute_fingerprint(*parts: object) -> str:
    """Return a short, stable key for values that are long or secret."""
    return hashlib.blake2b(msgspec.json.encode(parts), digest_size=12).hexdigest()


class TypedStore:
    """A value that is corrupt, or of another type, loads as None until it is saved again."""

    def __init__(self, store: Store, group: str) -> None:
        self._store = store
        self._group = group

    async def load[T](self, name: str, value_type: type[T]) -> T | None:
        encoded = await self._store.get(self._group, name)
        return None if encoded is None else decode_value(encoded, value_type)

    async def load_all[T](self, value_type: type[T]) -> dict[str, T]:
        values = {}
        for name, encoded in (await self._store.items(self._group)).items():
            value = decode_value(encoded, value_type)
            if value is not None:
                values[name] = value
        return values

    async def save(self, name: str, value: object, *, expires: bool = True) -> None:
        await self._store.put(self._group, name, encode_value(value), expires=expires)

    async def delete(self, name: str) -> None:
        await self._store.delete(self._group, name)


def encode_value(value: object) -> bytes:
    return msgspec.msgpack.encode((FORMAT_VERSION, value))


def decode_value[T](encoded: bytes, value_type: type[T]) -> T | None:
    """Raises StateUnavailableError if a newer release stored the value."""
    try:
        version, value = msgspec.msgpack.decode(encoded, type=tuple[int, msgspec.Raw])
        if FORMAT_VERSION < version <= _MAX_PLAUSIBLE_FORMAT_VERSION:
            raise StateUnavailableError(
                f"The stored state has format {version}, from a newer gearsync; this one reads "
                f"format {FORMAT_VERSION}. Upgrade gearsync, or give it a store of its own."
            )
        if version != FORMAT_VERSION:
            return None
        return msgspec.msgpack.decode(value, type=value_type)
    except msgspec.DecodeError, ValueError, TypeError, OverflowError, RecursionError:
        return None
