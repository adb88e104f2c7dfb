"""The requests that a poller makes of a service."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Protocol

from app.cache.listing import FullListReason
from app.cache.live_sets import CacheUpdate
from app.cache.progress import ListProgress


@dataclass
class RescanProgress:
    """What a rescan has covered. A lister fills it in even if it fails or is cancelled."""

    covered_fraction: float = 0  # of the live sets
    expected_ids: list[str] = field(default_factory=list)  # cached sets that it must have returned
    live_set_count: int | None = None  # if the service reports it


class SetLister(Protocol):
    """One run's requests to one service. Every live set in a response goes to `update`."""

    name: str
    needs_changes_with_full_list: bool  # as its hauls are reported only there

    @property
    def full_list_reason(self) -> FullListReason | None:
        """Why the service cannot be synced incrementally, if it cannot."""

    @property
    def clock_lag_seconds(self) -> int:
        """How far the server's clock is behind the local one, by its latest response."""

    async def list_all_sets(self, update: CacheUpdate, progress: ListProgress) -> bool:
        """List the live sets that `progress` does not cover. Returns False if some were skipped."""

    async def list_changed_sets(self, since: int, update: CacheUpdate) -> None:
        """List the sets, live or hauled, that changed, and add them to `update.changed_ids`."""

    async def rescan_sets(self, size: int, update: CacheUpdate, progress: RescanProgress) -> None:
        """List about `size` live sets, from where the last rescan ended."""

    async def fetch_sets_by_id(self, set_ids: Collection[str], update: CacheUpdate) -> None:
        """Fetch cached sets. One that is not marked as seen afterwards is no longer live."""

    async def count_live_sets(self) -> int | None:
        """Return the count that the cache should have, or None if the service reports none."""
