"""The stored overrides of all connections."""

from copy import replace

from app.domain.overrides import EndReason, Override
from app.domain.times import DAY
from app.errors import UnreadableOverrideError
from app.storage.base import Store
from app.storage.typed_store import TypedStore, decode_value

type DecodedOverrides = dict[bytes, Override]

_GROUP = "overrides"
# An ended override exempts its set from the sync window, however late the next run is.
_RETENTION_SECONDS = 30 * DAY


class OverrideStore:
    """Each override has its own key, so ending one cannot overwrite its replacement."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._typed_store = TypedStore(store, _GROUP)

    async def list_active(self, now: int) -> list[Override]:
        """Return the readable, active overrides of every connection, oldest first."""
        overrides = await self._typed_store.load_all(Override)
        active = [override for override in overrides.values() if override.is_active(now)]
        return sorted(active, key=lambda override: (override.created_at, override.id))

    async def load_for_connection(
        self, connection_id: str, decoded: DecodedOverrides
    ) -> list[Override]:
        """Return a connection's overrides, ended ones included. Raises if one is unreadable.

        `decoded` saves decoding unchanged values again, and is updated in place.
        """
        loaded: DecodedOverrides = {}
        for key, encoded in (await self._store.items(_GROUP)).items():
            key_connection_id, set_id = _parse_key(key)
            if key_connection_id != connection_id:
                continue
            override = decoded.get(encoded) or decode_value(encoded, Override)
            if override is None:
                raise UnreadableOverrideError(
                    f"The stored override of set {set_id} is damaged, so nothing was written. "
                    f"Run `gearsync override delete {set_id}`, then create it again."
                )
            loaded[encoded] = override
        decoded.clear()
        decoded.update(loaded)
        return list(loaded.values())

    async def save(self, override: Override) -> None:
        await self._typed_store.save(_build_key(override), override, expires=False)

    async def end(self, override: Override, end_reason: EndReason) -> None:
        await self.save(replace(override, end_reason=end_reason))

    async def delete_unreadable_overrides(self, set_id: str) -> bool:
        """Delete the damaged overrides of `set_id`. Return whether there were any."""
        readable = await self._typed_store.load_all(Override)
        keys = [
            key
            for key in await self._store.items(_GROUP)
            if key not in readable and _parse_key(key)[1] == set_id
        ]
        for key in keys:
            await self._typed_store.delete(key)
        return bool(keys)

    async def delete_obsolete_overrides(self, overrides: list[Override], now: int) -> None:
        for override in overrides:
            if now > override.until + _RETENTION_SECONDS:
                await self._typed_store.delete(_build_key(override))


def _build_key(override: Override) -> str:
    return f"{override.id} {override.set_id} {override.connection_id}"


def _parse_key(key: str) -> tuple[str, str]:
    """Return the connection ID, which may contain spaces, and the set ID."""
    _, _, remainder = key.partition(" ")
    set_id, _, connection_id = remainder.partition(" ")
    return connection_id, set_id
