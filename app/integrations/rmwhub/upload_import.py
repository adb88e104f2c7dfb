"""Importing from `search_own` what the hub holds, to build a ledger or to correct one."""

from dataclasses import dataclass, field
from itertools import batched

from msgspec import Raw

from app.cache.listing import POLL_OVERLAP_SECONDS
from app.cache.progress import Coverage
from app.domain.model import GearSet
from app.domain.positions import Position
from app.integrations.rmwhub.pagination import HubPaginator
from app.integrations.rmwhub.upload_ledger import PackedSets, UploadedSets, UploadLedger
from app.integrations.rmwhub.upload_mapping import parse_uploaded_set
from app.reconcile.context import RunContext
from app.transport.concurrency import gather_all
from app.transport.deadline import SETS_PER_CHECKPOINT


@dataclass
class HubImport:
    """One list of the hub's copies. It is read without the lease, and over several runs if slow."""

    started_at: int
    baseline: UploadedSets  # the ledger when it started
    restore_id: str | None = None  # the store's when it started
    is_resumed: bool = False
    sets: PackedSets = field(default_factory=PackedSets)
    invalid_ids: set[str] = field(default_factory=set)  # half retrieved or unreadable
    live_coverage: Coverage = field(default_factory=Coverage)
    history_coverage: Coverage = field(default_factory=Coverage)

    async def list_all_sets(self, run: RunContext, paginator: HubPaginator) -> None:
        """Read the live sets of any age, and the hauled ones of the sync window."""
        await gather_all(
            paginator.read_pages(
                self._store_record,
                live_only=True,
                grow_page_size=not run.request.search,
                coverage=self.live_coverage,
            ),
            paginator.read_pages(
                self._store_record, run.window_start, coverage=self.history_coverage
            ),
        )
        if self.is_resumed:
            await self.list_changed_sets(paginator, self.started_at - POLL_OVERLAP_SECONDS)

    async def list_changed_sets(self, paginator: HubPaginator, since: int) -> None:
        await paginator.read_pages(self._store_record, since)

    async def retain_matching_entries(self, run: RunContext) -> None:
        """Prefer the ledger's entry where it agrees, as it has the set's site and its times."""
        for set_ids in batched(self.baseline, SETS_PER_CHECKPOINT, strict=False):
            for set_id in set_ids:
                imported = self.sets.get_set(set_id)
                if imported and _summarize_set(imported) == _summarize_set(self.baseline[set_id]):
                    self.sets.put_entry(set_id, self.baseline.get_entry(set_id))
            await run.deadline.checkpoint()

    def apply_to_ledger(self, ledger: UploadLedger) -> None:
        """Replace the ledger's sets, except those uploaded since the import began."""
        current = ledger.take_snapshot()
        newer_ids = {key for key in current.get_changed_ids(self.baseline) if key in current}
        base = self.sets.copy()
        for set_id in newer_ids:
            base.put_entry(set_id, current.get_entry(set_id))

        lost_ids = {set_id for set_id in current.get_live_ids() if set_id not in base}
        ledger.state.unconfirmed_ids |= lost_ids | (self.invalid_ids - newer_ids)
        ledger.state.restore_id = self.restore_id
        ledger.replace_base(base)

    def _store_record(self, raw: Raw) -> tuple[str, int | None]:
        gear, index_time = parse_uploaded_set(raw)
        earlier = self.sets.get_set(gear.id)
        # Of several copies the newest wins, and between equals the hauled one.
        if earlier is None or (gear.updated, earlier.is_live) >= (earlier.updated, gear.is_live):
            self.sets.put_set(gear)
            if gear.validation_error:
                self.invalid_ids.add(gear.id)
            else:
                self.invalid_ids.discard(gear.id)
        return gear.id, index_time


def _summarize_set(gear: GearSet) -> tuple[bool, dict[str, Position | None]]:
    return gear.is_live, {device.id: device.position for device in gear.devices}
