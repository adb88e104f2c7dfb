"""The one-time conversion of state that an earlier release stored."""

from app.storage.base import CONNECTION_GROUP_PREFIX, METADATA_GROUP, Store
from app.storage.journal_coverage import CoverageStore
from app.storage.locking import hold_lock
from app.storage.typed_store import TypedStore

_MIGRATED_KEY = "migrated"
_LOCK_TTL_SECONDS = 10
_LEGACY_REDEPLOYS_PREFIX = "owed-deploys:"
_HAULS_PREFIX = "hauls:"


async def migrate_store(store: Store, now: int) -> None:
    """Call before a process's first run. It is idempotent, and safe to interrupt."""
    metadata = TypedStore(store, METADATA_GROUP)
    if await metadata.load(_MIGRATED_KEY, bool):
        return
    async with hold_lock(store, "migration", _LOCK_TTL_SECONDS):
        if await metadata.load(_MIGRATED_KEY, bool):
            return
        coverage_store = CoverageStore(store)
        journal_start = (await coverage_store.load(now)).begins_at
        for group in await store.list_groups():
            if not group.startswith(CONNECTION_GROUP_PREFIX):
                continue
            await _merge_redeploys_into_hauls(TypedStore(store, group), now)
            # 1.1.0 did not record when it began to journal each connection.
            if journal_start is not None:
                connection_id = group.removeprefix(CONNECTION_GROUP_PREFIX)
                await coverage_store.record_start(connection_id, journal_start)
        await metadata.save(_MIGRATED_KEY, True, expires=False)


async def _merge_redeploys_into_hauls(connection_store: TypedStore, now: int) -> None:
    """1.0.0 stored, for each site, the IDs of sets whose deploy was to follow a haul.

    They have no times, so they count as deployed at time 0 and hauled `now`.
    """
    for key, set_ids in (await connection_store.load_all(set[str])).items():
        if not key.startswith(_LEGACY_REDEPLOYS_PREFIX):
            continue
        hauls_key = _HAULS_PREFIX + key.removeprefix(_LEGACY_REDEPLOYS_PREFIX)
        hauls = await connection_store.load(hauls_key, dict[str, tuple[int, int]]) or {}
        await connection_store.save(hauls_key, hauls | dict.fromkeys(set_ids, (0, now)))
        await connection_store.delete(key)
