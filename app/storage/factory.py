"""Opens the store that the settings select."""

from contextlib import suppress

from app.errors import ConfigurationError, StateUnavailableError, UnsupportedStoreError
from app.settings import Settings
from app.storage.base import Store
from app.storage.sqlite import SqliteStore


def open_store(settings: Settings) -> Store:
    """No connection is opened and no file is created until the store is first used."""
    if not settings.is_redis_configured:
        return SqliteStore(settings.state_dir)
    from app.storage.redis import RedisStore  # slow to import, and often not needed

    if settings.redis_url:
        return RedisStore.from_url(settings.redis_url.get_secret_value())
    return RedisStore(settings.redis_host or "", settings.redis_port, settings.redis_state_db)


async def require_supported_store(settings: Settings) -> None:
    """Raise ConfigurationError for a Redis cluster. An unreachable Redis may recover, so passes."""
    if not settings.is_redis_configured:
        return
    store = open_store(settings)
    with suppress(StateUnavailableError):
        try:
            await store.ping()
        except UnsupportedStoreError as error:
            raise ConfigurationError(str(error)) from None
        finally:
            await store.close()
