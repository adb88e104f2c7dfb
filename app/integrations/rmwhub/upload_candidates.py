"""Reading all uploading sites, so that one that is slow or hangs delays no other.

The upload goes ahead shortly after the first site responds, and runs again for a later one.
"""

import math
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial

import anyio

from app.domain.model import GearSet
from app.errors import SyncError
from app.integrations.earthranger.site import Site
from app.integrations.rmwhub.upload_reader import UploadSiteReader
from app.reconcile.context import RunContext
from app.reconcile.request import ActionRole, UploadRequest
from app.transport.concurrency import Work, capture_error

_OTHER_SITES_TIMEOUT_SECONDS = 2


class UploadCandidates:
    """The uploading sites of one run."""

    def __init__(self, run: RunContext, sites: Sequence[Site], history_urls: set[str]) -> None:
        """`history_urls` has the sites whose history a scheduled run of this process is listing."""
        self.readers = [UploadSiteReader(run, site) for site in sites]
        self.responsive: list[UploadSiteReader] = []  # in time for this pass, in `readers` order
        self._run = run
        self._history_urls = history_urls
        self._read_errors: dict[UploadSiteReader, SyncError] = {}
        self._reading: set[UploadSiteReader] = set()
        self._reading_history: set[UploadSiteReader] = set()
        self._response_seconds: dict[UploadSiteReader, float] = {}
        self._max_late_response_seconds = 0.0
        self._progress = anyio.Condition()

    @property
    def unresponsive_names(self) -> frozenset[str]:
        return frozenset(
            reader.site.name for reader in self.readers if reader not in self.responsive
        )

    @property
    def errors(self) -> list[SyncError]:
        errors = list(self._read_errors.values())
        for reader in self.responsive:
            errors += reader.site.errors
            if reader.history_error:
                errors.append(reader.history_error)
        return errors

    @property
    def has_late_sites(self) -> bool:
        """Whether a site may yet respond, or has responded too late for this pass."""
        return bool(self._list_late_readers())

    @property
    def has_unread_history(self) -> bool:
        return bool(self._reading_history) or any(map(self._is_history_due, self.responsive))

    async def fetch_changes(self, started_after: float, read_times: Mapping[str, int]) -> None:
        """Read each site that has not failed and is not still busy. Raises if none responds."""

        def fetch_site(reader: UploadSiteReader) -> Work[None]:
            return reader.fetch_changes(started_after, read_times.get(reader.site.url, 0))

        idle_readers = [
            reader
            for reader in self.readers
            if reader not in self._reading and reader not in self._read_errors
        ]
        await self._read_sites(idle_readers, fetch_site)
        if self._read_errors and not self.responsive and not self.has_late_sites:
            raise self.errors[0]

    async def fetch_sets(self, set_ids: frozenset[str]) -> None:
        await self._read_sites(self.responsive, lambda reader: reader.fetch_sets(set_ids))

    def start_history_reads(
        self, earliest_times: Mapping[str, int], is_relevant: Callable[[GearSet], bool]
    ) -> None:
        """List each site's unread history, and search it for the sets in `earliest_times`."""
        for reader in self.responsive:
            if reader in self._reading_history or reader.history_error:
                continue
            if earliest_times or self._is_history_due(reader):
                self._reading_history.add(reader)
                work = partial(self._read_history, reader, earliest_times, is_relevant)
                self._run.task_group.start_soon(self._await_history, reader, work)

    def start_relists(self, set_ids: Collection[str]) -> None:
        """List in full each site that cannot otherwise refresh one of `set_ids`."""
        for reader in self.responsive:
            if reader in self._reading_history or reader.history_error:
                continue
            if any(map(reader.can_relist, set_ids)):
                self._reading_history.add(reader)
                self._run.task_group.start_soon(self._await_history, reader, reader.relist_sets)

    async def wait_for_slow_reads(self, awaits_history: bool) -> None:
        """Wait until a late site responds or a history read ends, and briefly for the others."""
        if awaits_history and not self._reading_history:
            return  # it ended while the last pass was planned
        late_readers = self._list_late_readers()
        history_count = len(self._reading_history)

        def list_responded() -> list[UploadSiteReader]:
            return list(filter(self._has_responded, late_readers))

        await self._wait_for_reads(
            has_result=lambda: len(self._reading_history) < history_count or any(list_responded()),
            is_done=lambda: not self._reading_history and not self._reading,
            timeout_seconds=_OTHER_SITES_TIMEOUT_SECONDS if history_count else 0,
        )
        responded = list_responded()
        for reader in responded:
            seconds = self._response_seconds[reader]
            self._max_late_response_seconds = max(self._max_late_response_seconds, seconds)
        self.responsive = [
            reader for reader in self.readers if reader in (*self.responsive, *responded)
        ]

    def _list_late_readers(self) -> list[UploadSiteReader]:
        return [
            reader
            for reader in self.readers
            if reader not in self.responsive and reader not in self._read_errors
        ]

    def _has_responded(self, reader: UploadSiteReader) -> bool:
        return reader not in self._reading and reader not in self._read_errors

    def _is_history_due(self, reader: UploadSiteReader) -> bool:
        request = self._run.request
        if reader.history_start is None or reader.history_error:
            return False
        if request.role is ActionRole.AUDIT:
            return False  # it compares live gear only
        if isinstance(request, UploadRequest) or request.haul_set_ids:
            return False  # a caller is waiting, and the next scheduled run lists it
        return not (request.is_scheduled_sync and reader.site.url in self._history_urls)

    async def _read_sites(
        self, readers: list[UploadSiteReader], read_site: Callable[[UploadSiteReader], Work[None]]
    ) -> None:
        for reader in readers:
            self._reading.add(reader)
            self._run.task_group.start_soon(self._await_response, reader, read_site)
        await self._wait_for_reads(
            has_result=lambda: any(map(self._has_responded, readers)),
            is_done=lambda: self._reading.isdisjoint(readers),
            # A site that was late once would otherwise be late in every pass.
            timeout_seconds=_OTHER_SITES_TIMEOUT_SECONDS + 2 * self._max_late_response_seconds,
        )
        self.responsive = list(filter(self._has_responded, readers))

    async def _wait_for_reads(
        self, has_result: Callable[[], bool], is_done: Callable[[], bool], timeout_seconds: float
    ) -> None:
        """`timeout_seconds` counts from the first result."""
        request = self._run.request
        if request.is_preview or request.haul_set_ids:
            timeout_seconds = math.inf  # a set is orphaned only if every site lacks it
        async with self._progress:
            await self._progress.wait_for(lambda: has_result() or is_done())
        with anyio.move_on_after(timeout_seconds):
            async with self._progress:
                await self._progress.wait_for(is_done)

    async def _await_response(
        self, reader: UploadSiteReader, read_site: Callable[[UploadSiteReader], Work[None]]
    ) -> None:
        started_at = time.monotonic()
        if error := await capture_error(read_site(reader)):
            self._read_errors[reader] = error
        self._response_seconds[reader] = time.monotonic() - started_at
        async with self._progress:
            self._reading.remove(reader)
            self._progress.notify_all()

    async def _await_history(
        self, reader: UploadSiteReader, read_history: Callable[[], Work[None]]
    ) -> None:
        reader.history_error = await capture_error(read_history())
        async with self._progress:
            self._reading_history.remove(reader)
            self._progress.notify_all()

    async def _read_history(
        self,
        reader: UploadSiteReader,
        earliest_times: Mapping[str, int],
        is_relevant: Callable[[GearSet], bool],
    ) -> None:
        if self._is_history_due(reader):
            history_urls = self._history_urls if self._run.request.is_scheduled_sync else set()
            history_urls.add(reader.site.url)
            try:
                await reader.list_history(is_relevant)
            finally:
                history_urls.discard(reader.site.url)
        await reader.search_sets(earliest_times)
