"""Sending changes to the hub in batches, and recording in the ledger which it accepted."""

from collections.abc import AsyncGenerator, Sequence
from itertools import batched

from app.domain.model import Change
from app.domain.reasons import Reason
from app.errors import SyncError, UnavailableError, UnreachableError
from app.integrations.rmwhub.client import HUB_NAME, HubClient, UploadAcknowledgement
from app.integrations.rmwhub.upload_ledger import UploadLedger, UploadState
from app.integrations.rmwhub.upload_mapping import build_set_payload
from app.reconcile.context import RunContext
from app.reconcile.results import WriteOutcome, WriteResult
from app.reconcile.send_guard import SendGuard
from app.storage.lease import Lease
from app.transport.concurrency import capture_error

_BATCH_SIZE = 5  # the hub times out on more
_REJECTION_ERROR_THRESHOLD = 3
# Stored state identifies a reported issue by its text, so rewording one would report it again.
_REJECTED_MESSAGE = "the hub refused it; later runs try again"
_PARTIAL_MESSAGE = "the hub did not confirm all of it; later runs try again"


def build_batches(changes: Sequence[Change], isolated_ids: set[str]) -> list[list[Change]]:
    """Deploys and moves go first, then hauls of live sets, then history."""
    ordered = sorted(
        changes, key=lambda change: (change.reason is Reason.HISTORY, not change.is_deploy_or_move)
    )
    batchable = [change for change in ordered if change.gear.id not in isolated_ids]
    batches = list(map(list, batched(batchable, _BATCH_SIZE, strict=False)))
    return batches + [[change] for change in ordered if change.gear.id in isolated_ids]


class UploadSender:
    """The uploads of one run."""

    def __init__(self, run: RunContext, client: HubClient) -> None:
        self._run = run
        self._client = client
        self._has_accepted_set = False
        self._rejected_ids: list[str] = []

    async def send_batch(
        self, batch: Sequence[Change], ledger: UploadLedger, lease: Lease
    ) -> AsyncGenerator[WriteResult]:
        """Split `batch` until the hub's responses show which sets it accepted."""
        remaining_parts = [batch]
        while remaining_parts:
            part = remaining_parts.pop()
            guard = SendGuard(lease)
            payloads = [
                build_set_payload(change, ledger.state.share_with, self._run.now) for change in part
            ]
            response = await capture_error(self._client.upload_sets(payloads, guard.before_send))

            if isinstance(response, SyncError):
                outcome = guard.classify_error(response)
                has_responded = not isinstance(response, UnreachableError)
                is_set_suspected = has_responded and isinstance(response, UnavailableError)
                for change in part:
                    if is_set_suspected:
                        ledger.state.isolated_ids.add(change.gear.id)
                    rejection = str(response) if outcome is WriteOutcome.REJECTED else None
                    yield self._build_result(change, outcome, rejection, response)
                return

            accepted_ids = _get_accepted_ids(part, response) if response else None
            if accepted_ids is None and len(part) > 1:
                middle = len(part) // 2
                remaining_parts += [part[middle:], part[:middle]]
                continue
            is_partial = response is not None and accepted_ids is None
            for change in part:
                if accepted_ids and change.gear.id in accepted_ids:
                    ledger.put_set(change.gear)
                    self._has_accepted_set = True
                    yield self._build_result(change, WriteOutcome.ACCEPTED)
                else:
                    self._rejected_ids.append(change.gear.id)
                    rejection = _PARTIAL_MESSAGE if is_partial else _REJECTED_MESSAGE
                    yield self._build_result(change, WriteOutcome.SKIPPED, rejection)

    def update_rejections(self, state: UploadState) -> None:
        """Record this run's rejections, and forget those of sets that need no upload any more."""
        rejections = dict.fromkeys(self._rejected_ids, False) | state.rejections
        state.rejections = {
            set_id: has_accepted_since or self._has_accepted_set
            for set_id, has_accepted_since in rejections.items()
            if set_id in state.unconfirmed_ids
        }

    def build_rejection_errors(self, state: UploadState) -> list[SyncError]:
        """A few rejections are the records' fault, unless the hub accepts nothing at all."""
        set_count = sum(state.rejections.get(set_id) is False for set_id in self._rejected_ids)
        if set_count < _REJECTION_ERROR_THRESHOLD:
            return []
        message = (
            f"POST /upload_deployments/ to {HUB_NAME} rejected {set_count:,} sets, and has "
            "accepted none since. Ask the hub's operators why."
        )
        return [UnavailableError(message)]

    def _build_result(
        self,
        change: Change,
        outcome: WriteOutcome,
        rejection: str | None = None,
        error: SyncError | None = None,
    ) -> WriteResult:
        now = self._run.now
        return WriteResult(change, outcome, now, change.current, change.gear, rejection, error)


def _get_accepted_ids(batch: Sequence[Change], response: UploadAcknowledgement) -> set[str] | None:
    """Return None if `response` does not show which sets of `batch` the hub accepted."""
    trap_counts = {change.gear.id: len(change.gear.devices) for change in batch}
    accepted_ids = set(trap_counts)
    for failure in response.failures:
        failed_ids = {set_id for set_id in trap_counts if set_id in failure}
        if not failed_ids:
            return None
        accepted_ids -= failed_ids

    # Whether `trap_count` includes the traps of failed sets is unknown.
    accepted_trap_count = sum(trap_counts[set_id] for set_id in accepted_ids)
    if response.trap_count in (accepted_trap_count, sum(trap_counts.values())):
        return accepted_ids
    return None
