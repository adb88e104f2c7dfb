"""An operation: one function that the CLI calls in its own process or through the API."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Literal, Self

from msgspec import UNSET, Struct, UnsetType
from msgspec.structs import replace

from app.actions.runner import Runner
from app.errors import ConfigurationError, SyncError

_MAX_REASON_LENGTH = 500


class OperationRequest(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The base of every request. An unknown field is an error, since it may be a mistyped filter.

    It is the JSON body of a POST, or else the query and the path's parameters. Validate it in
    `__post_init__` or in the operation, by raising `ConfigurationError`.
    """


class FallibleResponse(Struct, frozen=True, kw_only=True):
    """The base of a response that reports what was done even if part of the operation failed."""

    status: int | UnsetType = UNSET  # the HTTP status, on a failure
    detail: str | UnsetType = UNSET  # the errors

    def with_errors(self, errors: Sequence[SyncError]) -> Self:
        if not errors:
            return self
        detail = " ".join(dict.fromkeys(map(str, errors)))
        return replace(self, status=errors[0].http_status, detail=detail)


@dataclass(frozen=True, kw_only=True)
class Operation[RequestT: OperationRequest, ResponseT]:
    """`run(runner, request, caller)` returns the response or raises a `SyncError`.

    Its docstring is the route's description in the OpenAPI document.
    """

    method: Literal["GET", "POST", "DELETE"]
    path: str  # may have a `{field}` of the request
    request_type: type[RequestT]
    response_type: type[ResponseT]  # a Struct, or NoneType with `success_status=204`
    run: Callable[[Runner, RequestT, str], Awaitable[ResponseT]]
    is_read_only: bool
    success_status: int = 200
    operation_id: str | None = None  # in the OpenAPI document; by default, from the name of `run`


def normalize_reason(text: str | None) -> str | None:
    """Return an operator's reason for the journal, or None if it is blank."""
    reason = (text or "").strip()
    if len(reason) > _MAX_REASON_LENGTH:
        raise ConfigurationError(
            f"The reason has {len(reason):,} characters, and the limit is {_MAX_REASON_LENGTH}."
        )
    return reason or None
