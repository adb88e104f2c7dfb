"""The ID of the store's latest restore, which shows that a value was saved before it."""

import uuid

from app.storage.base import METADATA_GROUP, Store, StoredValue
from app.storage.typed_store import TypedStore, encode_value

_RESTORE_ID_KEY = "restore-id"


async def load_restore_id(store: Store) -> str | None:
    """Return None if the store has never been restored."""
    return await TypedStore(store, METADATA_GROUP).load(_RESTORE_ID_KEY, str)


def renew_restore_id(values: list[StoredValue]) -> list[StoredValue]:
    """Return a backup's `values` with a new restore ID, so that both are written atomically."""
    key = METADATA_GROUP, _RESTORE_ID_KEY
    other_values = [value for value in values if (value.group, value.name) != key]
    return [*other_values, StoredValue(*key, encode_value(uuid.uuid4().hex), expires=False)]
