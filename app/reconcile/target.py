"""A target: something that a connection writes to, which is one of its sites or the hub."""

from collections.abc import AsyncGenerator, Iterator, Sequence
from typing import Protocol

from app.domain.model import Change
from app.reconcile.plan import Plan
from app.reconcile.queries import Query
from app.reconcile.results import TargetResult, WriteResult
from app.storage.lease import Lease


class Target[Snapshot](Protocol):
    """One target in one run. `reconcile_target` calls these methods in the order given here."""

    name: str
    url: str
    is_site: bool
    max_concurrency: int  # groups of changes in flight

    @property
    def is_regional(self) -> bool:
        """Whether it has only part of the fleet, and so cannot recognize a mass change alone."""

    async def run_queries(self, queries: frozenset[Query]) -> None:
        """Do the reads. Raises on a failed read; a failure is never an empty result."""

    def take_snapshots(self) -> Iterator[Snapshot]:
        """Yield the cached records that need planning, in batches that share no set or device."""

    def build_plan(self, snapshot: Snapshot) -> Plan:
        """Plan one batch. It does no I/O and mutates nothing."""

    def record_plan(self, plan: Plan) -> Plan:
        """Store where the next plan resumes, and add to `plan` what earlier ones still say."""

    def is_partly_reported(self, set_id: str) -> bool:
        """Return whether the source gives no position for a device that the target has live."""

    async def prepare_changes(self, changes: Sequence[Change], lease: Lease) -> list[list[Change]]:
        """Store what must outlast a crash, and return the groups to apply, most urgent first."""

    def apply_changes(self, group: Sequence[Change], lease: Lease) -> AsyncGenerator[WriteResult]:
        """Send one group. A failure is yielded as a result."""

    async def save_state(self, lease: Lease) -> None:
        """Store what the next run needs. No write is in flight."""

    def add_result_details(self, result: TargetResult) -> TargetResult:
        """Add what only the target knows: its sets, how it was read, and errors of its reads."""
