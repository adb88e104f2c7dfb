"""Restores the serials of orphaned sets from the journal.

A site shows a hub set's trap IDs but not its serials, and the hub no longer has an orphaned set.
"""

from contextlib import suppress
from copy import replace

import anyio

from app.domain.model import Change
from app.domain.reasons import ORPHANED_SET_REASONS
from app.domain.times import DAY
from app.errors import StateUnavailableError
from app.reconcile.results import RunResult
from app.storage.journal_reader import JournalReader

_TIMEOUT_SECONDS = 3


class OrphanSerialCache:
    """Reads the journal once for each orphaned set, and not in every run."""

    def __init__(self, journal: JournalReader) -> None:
        self._journal = journal
        self._serials_by_connection: dict[str, dict[str, tuple[str, ...]]] = {}

    async def add_serials(self, result: RunResult) -> RunResult:
        deploy_times = {
            skip.gear.id: skip.gear.deployed or 0
            for site in result.sites
            for skip in site.orphaned_sets
            if not skip.serials
        }
        if not deploy_times:
            return result

        connection_id = result.request.connection_id
        cached = self._serials_by_connection.get(connection_id, {})
        serials_by_id = {set_id: cached.get(set_id, ()) for set_id in deploy_times}
        if new_ids := deploy_times.keys() - cached.keys():
            # A set is written after its deploy time, unless the source's clock is fast.
            since = max(0, min(deploy_times[set_id] for set_id in new_ids) - DAY)
            serials_by_id |= await self._read_serials(new_ids, since)
        if not result.request.search:
            self._serials_by_connection[connection_id] = serials_by_id

        def add_to_skip(skip: Change) -> Change:
            serials = serials_by_id.get(skip.gear.id)
            if not serials or skip.reason not in ORPHANED_SET_REASONS:
                return skip
            gear = replace(skip.gear, serials=serials)
            return replace(skip, gear=gear, current=gear)

        targets = [
            replace(target, skips=list(map(add_to_skip, target.skips)))
            if target.is_site
            else target
            for target in result.targets
        ]
        return replace(result, targets=targets)

    async def _read_serials(self, set_ids: set[str], since: int) -> dict[str, tuple[str, ...]]:
        serials_by_id: dict[str, tuple[str, ...]] = {}
        batches = self._journal.scan_entries(
            since=since, predicate=lambda entry: entry.set_id in set_ids and bool(entry.serials)
        )
        with suppress(StateUnavailableError), anyio.move_on_after(_TIMEOUT_SECONDS):
            async for batch in batches:
                for _, entry in reversed(batch.matches):
                    serials_by_id.setdefault(entry.set_id, tuple(entry.serials))
                if len(serials_by_id) == len(set_ids):
                    break
        return serials_by_id
