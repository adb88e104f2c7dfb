"""The status of every monitored connection."""

from app.actions.operations.base import Operation, OperationRequest
from app.actions.runner import Runner
from app.monitoring.status import Status


class StatusRequest(OperationRequest, frozen=True):
    """The status takes no parameters."""


async def get_status(runner: Runner, request: StatusRequest, caller: str) -> Status:
    """Each connection's conditions, counts, blocked, orphaned and skipped sets, and next steps."""
    await runner.status_store.probe_write()  # a command has made no write of its own
    return await runner.status_store.get_status(runner.clock.now())


GET_STATUS = Operation(
    method="GET",
    path="/v1/status",
    request_type=StatusRequest,
    response_type=Status,
    run=get_status,
    is_read_only=True,
    operation_id="status_v1_status_get",
)
