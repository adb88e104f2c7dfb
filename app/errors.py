"""The exception tree, grouped by how a caller should respond.

Messages are for an operator, and never quote an upstream response body.
"""


class SyncError(Exception):
    """Anything that fails a run, or one target of it."""

    http_status = 502


class UnavailableError(SyncError):
    """A transient failure. The next run retries."""


class UnreachableError(UnavailableError):
    """A failure that may be retried within this run."""

    def __init__(self, message: str, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class InvalidResponseError(UnavailableError):
    """A response is malformed or inconsistent, so nothing is planned from it."""


class ResponseTooLargeError(InvalidResponseError):
    """A response exceeds its size limit. A smaller page may succeed."""


class NestingLimitError(InvalidResponseError):
    """A response is nested past the limit."""


class StateUnavailableError(UnreachableError):
    """The state store is unavailable. A run cannot acquire its leases, so it writes nothing."""

    http_status = 503


class UnsupportedStoreError(StateUnavailableError):
    """The store is reachable, but runs in a mode that cannot hold the journal."""


class CredentialsRejectedError(SyncError):
    """A service rejected the credentials. An operator must update them."""


class RecordRejectedError(SyncError):
    """A target rejected one set, which is skipped."""


class WriteRejectedError(UnavailableError):
    """A target responded that it did not apply a write."""


class ChecksumMismatchError(SyncError):
    """The blocked changes are not those that the operator reviewed."""

    http_status = 409


class ChangesBlockedError(SyncError):
    """The circuit breaker blocked changes, which an operator must review and may approve."""


class NotConvergingError(SyncError):
    """A target accepts the same writes in every run, and they have no lasting effect."""


class SourceDataMissingError(SyncError):
    """The source responds, but has no usable record of most of the connection's live sets."""


class ConfigurationError(SyncError):
    """A setting or an argument is invalid. An operator must correct it."""

    http_status = 422


class InvalidRoutingError(ConfigurationError):
    """A routing setting names an unknown site or has an invalid area."""


class UnreadableOverrideError(SyncError):
    """A stored override is damaged, so its connection must not write."""

    http_status = 503


class OverrideConflictError(SyncError):
    """The source's current state would end a new override at once."""

    http_status = 409


class NotFoundError(ConfigurationError):
    """No such connection, action or gear."""

    http_status = 404


class MissingAddressError(ConfigurationError):
    """Credentials cannot be checked, because the source's URL is not configured."""


class PortalIntegrationNotFoundError(NotFoundError):
    """The portal does not return an integration that it triggers, as with the wrong account."""


class LeaseUnavailableError(SyncError):
    """Another run holds the lease."""

    http_status = 409


class RunAbortedError(SyncError):
    """The run reached its deadline, lost its lease, or was cancelled."""

    http_status = 504


class ShutdownError(RunAbortedError):
    """The service is shutting down. This is not a failure: the next run resumes the work."""


class InternalError(SyncError):
    """A bug in gearsync."""

    http_status = 500
