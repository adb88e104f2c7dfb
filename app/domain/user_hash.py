"""The part of an EdgeTech device ID that identifies its user. It is reversible, not anonymous."""

from functools import lru_cache

from hashids import Hashids

from app.domain.ids import get_unit_key

_CACHED_USERS = 1 << 16
_HASHIDS = Hashids(min_length=8)


@lru_cache(_CACHED_USERS)
def encode_user_hash(user_id: str) -> str:
    user_hash: str = _HASHIDS.encode_hex(user_id.encode().hex())
    return user_hash


def extract_user_id(mfr_id: str) -> str | None:
    """Return the user ID in an EdgeTech `mfr_id`, or None if it has no valid hash."""
    _, _, user_hash = get_unit_key(mfr_id).rpartition("_")
    return _decode_user_hash(user_hash)


@lru_cache(_CACHED_USERS)
def _decode_user_hash(user_hash: str) -> str | None:
    try:
        return bytes.fromhex(_HASHIDS.decode_hex(user_hash)).decode() or None
    except ValueError:
        return None
