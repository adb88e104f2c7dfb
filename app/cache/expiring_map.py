"""Values that a process keeps between runs, such as caches. Losing one costs only time."""

from collections.abc import Callable, Hashable

from app.domain.times import HOUR

_IDLE_TTL_SECONDS = 2 * HOUR


class ExpiringMap[V]:
    """Creates each value on first use, and then evicts those whose keys have fallen out of use."""

    def __init__(self, factory: Callable[[], V]) -> None:
        self._factory = factory
        self._values: dict[Hashable, V] = {}
        self._used_at: dict[Hashable, int] = {}

    def get_or_create(self, key: Hashable, now: int) -> V:
        if key not in self._values:
            self._evict_idle_values(now)
            self._values[key] = self._factory()
        self._used_at[key] = now
        return self._values[key]

    def _evict_idle_values(self, now: int) -> None:
        for key, used_at in list(self._used_at.items()):
            if now - used_at > _IDLE_TTL_SECONDS:
                del self._values[key], self._used_at[key]
