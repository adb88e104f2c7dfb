"""The reconcile loop's interface to a source. Each manufacturer's package subclasses `Source`."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, override

from app.cache.indexed_cache import ChangeCursor, IndexedCache, iter_linked_batches
from app.cache.listing import ListStatus
from app.domain.ids import is_same_manufacturer
from app.domain.issues import Issue, IssueCode
from app.domain.model import GearSet, SetsById, get_serials
from app.errors import SyncError
from app.reconcile.context import RunContext
from app.reconcile.signatures import (
    SignatureIndex,
    build_signature_index,
    compute_signature,
    select_unmatched_keys,
)
from app.transport.concurrency import SingleFlight

type LinkedRecords = Sequence[Mapping[str, Any]]
"""Records that share sets or devices, by key, with one mapping for each of a source's caches."""


@dataclass(frozen=True)
class DesiredState:
    """What some of a source's records say."""

    sets: Sequence[GearSet]
    issues: Sequence[Issue] = ()
    future_dated_keys: Sequence[str] = ()  # records whose meaning may change when their time comes


class Source(ABC):
    """One run's view of a source, which all of the run's sites share.

    The defaults suit a source whose records are sets, and which is listed in full.
    """

    def __init__(
        self,
        run: RunContext,
        manufacturer: str,
        cache: IndexedCache[Any],
        *run_caches: IndexedCache[Any],
    ) -> None:
        """`cache` outlives the run, so only its changes are planned. `run_caches` do not."""
        self.manufacturer = manufacturer  # the subject group of its gear on a site
        self.cache = cache
        self.caches = (cache, *run_caches)
        self.has_been_read = False
        self._run = run
        self._signature_flight = SingleFlight(run.task_group, self._index_signatures)
        self._poll_flight = SingleFlight(run.task_group, self._update_caches)

    @abstractmethod
    async def _update_caches(self) -> None:
        """Raises on a failed or incomplete read; a failure is never returned as an empty result."""

    async def poll(self, started_after: float = 0) -> None:
        """Wait for a read that began after `started_after`, on the monotonic clock."""
        await self._poll_flight.get_result(started_after)
        self.has_been_read = True

    @property
    def has_failed(self) -> bool:
        return self._poll_flight.is_finished and not self.has_been_read

    @property
    def list_status(self) -> ListStatus | None:
        """None for a source that can only be listed in full."""
        return None

    @property
    def missed_change_sample(self) -> int | None:
        """How many sets this run read, if it found a change that the source had hidden."""
        return None

    @property
    def warnings(self) -> list[Issue]:
        return []

    @property
    def errors(self) -> list[SyncError]:
        """Errors that leave the records that were read fit to apply."""
        return []

    def is_read(self, set_id: str) -> bool:
        """Return whether this run has read the record of `set_id`, or the source has none."""
        return True

    async def refresh_sets(self, set_ids: Collection[str]) -> None:  # noqa: B027
        """Read those of `set_ids` for which `is_read` is false."""

    def get_always_planned_keys(self) -> Iterable[str]:
        """Return the keys to plan although `cache` shows no change to them."""
        return [key for cache in self.caches[1:] for key in cache]

    async def find_unmatched_keys(
        self, site_sets: Iterable[GearSet]
    ) -> tuple[ChangeCursor, list[str]]:
        """Return the keys that a full plan of `site_sets` needs, as of a cursor of `cache`."""
        index = await self._signature_flight.get_result()
        site_signatures = (
            (gear.id, self._compute_set_signature(gear))
            for gear in site_sets
            if is_same_manufacturer(gear.manufacturer, self.manufacturer)
        )
        return index.cursor, await select_unmatched_keys(index, site_signatures, self._run.deadline)

    def build_desired_state(self, records: LinkedRecords, current_sets: SetsById) -> DesiredState:
        """`current_sets` are the site's sets that `records` are linked to."""
        return build_state_from_sets(list(records[0].values()))

    def describe_records(self, records: LinkedRecords) -> Iterable[GearSet]:
        """Return `records` as sets, for a report. A record that is no set has an empty ID."""
        return self.build_desired_state(records, {}).sets

    def iter_all_sets(self) -> Iterator[GearSet]:
        """Yield every live or invalid set. Hauled ones may be omitted."""
        caches = [cache.copy() for cache in self.caches]  # a report reads them in a thread
        keys = [key for cache in caches for key in cache.list_root_keys()]
        return self._iter_described_sets(keys, caches)

    def search_sets(self, text: str) -> Iterator[GearSet]:
        """Yield the sets of the records that contain `text`, and of the records linked to them."""
        if is_same_manufacturer(text, self.manufacturer):
            return self.iter_all_sets()
        keys = [key for cache in self.caches for key in cache.search_keys(text)]
        return self._iter_described_sets(keys, self.caches)

    def find_linked_sets(self, keys: Iterable[str]) -> list[GearSet]:
        """Return the sets of the records that have, or are linked to, one of `keys`."""
        return list(self._iter_described_sets(list(keys), self.caches))

    async def _index_signatures(self) -> SignatureIndex:
        signatures = self._iter_record_signatures()
        return await build_signature_index(self.cache.cursor, signatures, self._run.deadline)

    def _compute_set_signature(self, gear: GearSet) -> int:
        devices = [(device.id, device.position, device.deployed) for device in gear.devices]
        return compute_signature(gear.id, devices)

    def _iter_record_signatures(self) -> Iterator[tuple[str, int | None]]:
        """Yield each key of `cache`, with a signature if its record is a plain deployment."""
        now = self._run.now
        get_keys_by_link = self.cache.get_keys_by_link
        for gear in self.cache.values():
            is_plain = (
                gear.is_live
                and not (gear.validation_error or gear.warning)
                and gear.latest_time <= now
                and all(len(get_keys_by_link(device.id)) == 1 for device in gear.devices)
            )
            yield gear.id, self._compute_set_signature(gear) if is_plain else None

    def _iter_described_sets(
        self, keys: list[str], caches: Sequence[IndexedCache[Any]]
    ) -> Iterator[GearSet]:
        for records in iter_linked_batches(keys, caches):
            yield from self.describe_records(records)


class FullListSource(Source):
    """A source whose every read returns all of its sets, live and hauled."""

    def __init__(
        self,
        run: RunContext,
        manufacturer: str,
        cache: IndexedCache[GearSet],
        fetch_sets: Callable[[RunContext], Awaitable[Iterable[GearSet]]],
    ) -> None:
        super().__init__(run, manufacturer, cache)
        self._fetch_sets = fetch_sets

    @override
    async def _update_caches(self) -> None:
        sets_by_id = {gear.id: gear for gear in await self._fetch_sets(self._run)}
        for set_id in self.cache.keys() - sets_by_id.keys():
            self.cache.remove_record(set_id)
        for gear in sets_by_id.values():
            self.cache.put_record(gear.id, gear)


def build_state_from_sets(sets: Sequence[GearSet]) -> DesiredState:
    """Return `sets` with an issue for each one that has a warning."""
    issues = [
        Issue(
            IssueCode.RECORD_WARNING,
            gear.id,
            {"detail": gear.warning},
            serials=tuple(get_serials(gear)),
            record_key=gear.id,
        )
        for gear in sets
        if gear.warning
    ]
    return DesiredState(sets, issues)
