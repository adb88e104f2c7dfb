"""The check before each write request, and what a failure then says about the write."""

from app.errors import CredentialsRejectedError, SyncError, WriteRejectedError
from app.reconcile.results import WriteOutcome
from app.storage.lease import Lease


class SendGuard:
    """Guards the requests of one change or batch."""

    def __init__(self, lease: Lease) -> None:
        self._lease = lease
        self._was_sent = False

    def before_send(self) -> None:
        self._lease.raise_if_lost()
        self._was_sent = True

    def classify_error(self, error: SyncError) -> WriteOutcome:
        if not self._was_sent:
            return WriteOutcome.NOT_SENT
        if isinstance(error, WriteRejectedError | CredentialsRejectedError):
            return WriteOutcome.REJECTED
        return WriteOutcome.UNCONFIRMED
