"""The approve operation: an operator releases the blocked changes that have a checksum."""

from app.actions.operations.base import Operation, OperationRequest, normalize_reason
from app.actions.operations.sync import SyncResponse, build_sync_response
from app.actions.runner import Runner
from app.errors import ChecksumMismatchError, ConfigurationError
from app.reconcile.blocked import BlockedChangeStore
from app.reconcile.request import Approval, SyncRequest
from app.storage.base import Store


class ApprovalArguments(OperationRequest, frozen=True):
    """Without `integration_id`, the connection whose last run blocked changes with `checksum`."""

    checksum: str
    reason: str
    integration_id: str | None = None


async def approve_changes(
    runner: Runner, arguments: ApprovalArguments, caller: str
) -> SyncResponse:
    """Read the source again, and apply the blocked changes if they still have the checksum.

    If they do not, the response is 409 and nothing is written.
    """
    checksum = arguments.checksum.strip().lower()
    if not checksum:
        raise ConfigurationError("The checksum is blank. `gearsync sync --dry-run` prints it.")
    reason = normalize_reason(arguments.reason)
    if reason is None:
        raise ConfigurationError("The reason is blank. State why the source is right.")

    names = [] if arguments.integration_id is None else [arguments.integration_id]
    connection_ids = await runner.connections.select_ids(names)
    connection_id = connection_ids[0]
    if len(connection_ids) > 1:
        connection_id = await _find_connection_by_checksum(runner.store, connection_ids, checksum)

    approval = Approval(checksum, reason)
    result = await runner.execute(SyncRequest(connection_id, approval=approval, caller=caller))
    if isinstance(result.combined_error, ChecksumMismatchError):
        raise result.combined_error
    return build_sync_response([result])


async def _find_connection_by_checksum(
    store: Store, connection_ids: list[str], checksum: str
) -> str:
    """Return the one connection whose stored blocked changes have `checksum`."""
    matching_ids = []
    for connection_id in connection_ids:
        blocked = await BlockedChangeStore(store, connection_id).load()
        if blocked.checksum == checksum:
            matching_ids.append(connection_id)
    if len(matching_ids) != 1:
        raise ChecksumMismatchError(
            f"Nothing was approved: {len(matching_ids)} connections have recorded blocked changes "
            "with that checksum. Review them with `gearsync sync --dry-run`, and name the "
            "connection with --connection or --integration."
        )
    return matching_ids[0]


APPROVE = Operation(
    method="POST",
    path="/v1/approvals",
    request_type=ApprovalArguments,
    response_type=SyncResponse,
    run=approve_changes,
    is_read_only=False,
)
