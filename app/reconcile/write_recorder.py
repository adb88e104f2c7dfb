"""Each write's journal entry and metrics."""

from app.domain.model import ChangeType, GearSet
from app.domain.positions import Position
from app.domain.resolver import list_device_ids
from app.reconcile.connection import Connection
from app.reconcile.request import HaulRequest, RunRequest
from app.reconcile.results import WriteOutcome, WriteResult
from app.storage.journal import JournalEntry, JournalRecorder
from app.transport.metrics import Metrics


class WriteRecorder:
    """Records the writes of one run to one target."""

    def __init__(
        self,
        journal: JournalRecorder,
        metrics: Metrics,
        request: RunRequest,
        connection: Connection,
        target_name: str,
    ) -> None:
        self._journal = journal
        self._metrics = metrics
        self._request = request
        self._connection = connection
        self._target_name = target_name
        self._labels = connection.id, connection.name, target_name
        self._planned_count = 0

    def record_planned_count(self, count: int) -> None:
        """`count` is the run's total so far, of which earlier plans have recorded a part."""
        counter = self._metrics.changes_planned.labels(*self._labels)
        counter.inc(max(0, count - self._planned_count))
        self._planned_count = max(count, self._planned_count)

    def begin_writes(self) -> None:
        self._journal.begin_writes()

    def record_write(self, write: WriteResult) -> None:
        if write.outcome is not WriteOutcome.NOT_SENT:
            self._journal.add_entry(self._build_entry(write))
        if write.outcome is WriteOutcome.ACCEPTED:
            self._metrics.changes_applied.labels(*self._labels, write.change.change_type).inc()

    def _build_entry(self, write: WriteResult) -> JournalEntry:
        change = write.change
        gear = change.gear
        event_time = gear.updated
        if change.change_type is ChangeType.DEPLOY and gear.deployed:
            event_time = gear.deployed
        haul_reason = self._request.reason if isinstance(self._request, HaulRequest) else None
        return JournalEntry(
            at=write.written_at,
            connection=self._connection.name,
            connection_id=self._connection.id,
            destination=self._target_name,
            set_id=gear.id,
            serials=change.serials,
            change_type=change.change_type.value,
            reason=change.reason_text,
            event_at=event_time,
            before=_get_live_positions(write.before),
            after=_get_live_positions(write.after),
            trigger=self._request.trigger,
            note=change.note or haul_reason,
            rejection=write.rejection,
            reason_code=change.reason.value,
            confirmed=write.outcome is not WriteOutcome.UNCONFIRMED,
            manufacturer=gear.manufacturer,
            device_ids=list_device_ids(gear),
            deployed_at=write.before.first_deployed if write.before else None,
        )


def _get_live_positions(gear: GearSet | None) -> list[Position]:
    return gear.positions if gear and gear.is_live else []
