"""Creating, listing and deleting overrides. The next run of the connection applies them."""

import uuid
from collections.abc import Sequence
from types import NoneType

from msgspec import Struct, field

from app.actions.deployment_lookup import FoundDeployment, find_deployment
from app.actions.operations.base import Operation, OperationRequest, normalize_reason
from app.actions.runner import Runner
from app.domain.model import get_hardware_ids
from app.domain.override_expiry import find_end_reason
from app.domain.overrides import (
    DEFAULT_DURATION_SECONDS,
    MAX_DURATION_SECONDS,
    EndReason,
    Override,
    OverrideMode,
    OverrideView,
)
from app.domain.resolver import AmbiguousSetError, SetQuery
from app.domain.times import DAY, MINUTE, format_iso
from app.errors import ConfigurationError, NotFoundError, OverrideConflictError
from app.reports.time_parsing import parse_future_time


class CreateOverrideRequest(OperationRequest, frozen=True, kw_only=True):
    """`set` is a set ID, a serial or a device ID. `until` defaults to 7 days from now."""

    connection_id: str | None = field(default=None, name="integration_id")
    set_name: str = field(name="set")
    mode: OverrideMode
    reason: str
    until: str | None = None


class ListOverridesRequest(OperationRequest, frozen=True, kw_only=True):
    connection_id: str | None = field(default=None, name="integration_id")


class DeleteOverrideRequest(OperationRequest, frozen=True, kw_only=True):
    """`set_id` may also be a serial or a device ID."""

    set_id: str
    connection_id: str | None = field(default=None, name="integration_id")


class OverrideList(Struct, frozen=True):
    overrides: list[OverrideView]


async def create_override(
    runner: Runner, request: CreateOverrideRequest, caller: str
) -> OverrideView:
    """Overrule the source for one deployment, on all of the connection's sites.

    Returns HTTP 404 for an unknown set, 422 for an ambiguous one, and 409 if the source's current
    state would end the override at once.
    """
    reason = _parse_reason(request.reason)
    until = _parse_until(request.until, runner.clock.now())
    deployment = await _find_in_one_connection(runner, request)
    now = runner.clock.now()
    override = Override(
        id=uuid.uuid4().hex,
        connection_id=deployment.connection_id,
        mode=request.mode,
        reason=reason,
        created_by=caller,
        created_at=now,
        until=until,
        has_blocked_move=deployment.has_blocked_move,
        **deployment.binding._asdict(),
    )
    _require_effect(override, deployment, now)

    store = runner.override_store
    replaced = [
        other for other in await store.list_active(now) if _shares_hardware(other, override)
    ]
    await store.save(override)
    for other in replaced:
        await store.end(other, EndReason.DELETED)
    return OverrideView.from_override(override)


async def list_overrides(
    runner: Runner, request: ListOverridesRequest, caller: str
) -> OverrideList:
    """List the active overrides, oldest first."""
    overrides = await _list_active_overrides(runner, request.connection_id)
    return OverrideList(list(map(OverrideView.from_override, overrides)))


async def delete_override(runner: Runner, request: DeleteOverrideRequest, caller: str) -> None:
    """Delete a set's override. The next run applies the source's state."""
    query = SetQuery(request.set_id)
    store = runner.override_store
    matches = [
        override
        for override in await _list_active_overrides(runner, request.connection_id)
        if any(map(query.matches, override.copies))
    ]
    if len(matches) > 1:
        raise AmbiguousSetError(
            f"{query.text!r} matches the overrides of {_format_candidates(matches)}. "
            "Give one set ID, and if necessary the connection."
        )
    if matches:
        await store.end(matches[0], EndReason.DELETED)
    elif not await store.delete_unreadable_overrides(query.text.lower()):
        raise NotFoundError(
            f"No active override matches {query.text!r}. `gearsync override list` shows them."
        )


async def _list_active_overrides(runner: Runner, connection_name: str | None) -> list[Override]:
    overrides = await runner.override_store.list_active(runner.clock.now())
    if not connection_name:
        return overrides
    connection_ids = await runner.connections.select_ids([connection_name])
    return [override for override in overrides if override.connection_id in connection_ids]


def _parse_reason(text: str) -> str:
    reason = normalize_reason(" ".join(text.split()))
    if reason is None:
        raise ConfigurationError("An override needs a reason, which the journal records.")
    return "".join(character if character.isprintable() else "?" for character in reason)


def _parse_until(text: str | None, now: int) -> int:
    if text is None or not text.strip():
        return now + DEFAULT_DURATION_SECONDS
    until = parse_future_time("until", text, now)
    latest_until = now + MAX_DURATION_SECONDS
    if until > latest_until + MINUTE:  # the margin is for a caller's clock
        raise ConfigurationError(
            f"until is {format_iso(until)}, but an override lasts at most "
            f"{MAX_DURATION_SECONDS // DAY} days. Give a time up to {format_iso(latest_until)}."
        )
    return min(until, latest_until)


async def _find_in_one_connection(
    runner: Runner, request: CreateOverrideRequest
) -> FoundDeployment:
    names = [request.connection_id] if request.connection_id else []
    deployments = []
    not_found_errors = []
    for connection_id in await runner.connections.select_ids(names):
        try:
            deployments.append(await find_deployment(runner, connection_id, request.set_name))
        except NotFoundError as error:
            not_found_errors.append(error)
    if not deployments:
        raise NotFoundError(f"{not_found_errors[0]} A connection overrides only its own gear.")
    if len(deployments) > 1:
        connection_ids = ", ".join(deployment.connection_id for deployment in deployments)
        raise AmbiguousSetError(f"The set is in several connections. Name one: {connection_ids}.")
    return deployments[0]


def _require_effect(override: Override, deployment: FoundDeployment, now: int) -> None:
    """Raise OverrideConflictError if `override` would end at once, or has nothing to act on."""
    cause = None
    has_live_report = any(report.is_live for report in override.overruled_reports)
    if end_reason := find_end_reason(override, deployment.reports, now):
        cause = end_reason.text
    elif override.mode is OverrideMode.HIDE:
        if not (deployment.is_live_on_site or has_live_report):
            cause = "it is already hauled"
    elif not (override.site_copies and override.gear.positions):
        cause = "no site has a position for it"
    elif deployment.has_later_deployment and not deployment.is_live_on_site:
        cause = EndReason.DEPLOYED_AGAIN.text
    if cause:
        raise OverrideConflictError(
            f"A {override.mode} override of set {override.set_id} would end at once, because "
            f"{cause}. Nothing was changed. `gearsync explain {override.set_id}` shows its state."
        )


def _shares_hardware(first: Override, second: Override) -> bool:
    shares_hardware = not get_hardware_ids(first.gear).isdisjoint(get_hardware_ids(second.gear))
    return shares_hardware and first.connection_id == second.connection_id


def _format_candidates(overrides: Sequence[Override]) -> str:
    return ", ".join(f"{override.set_id} ({override.connection_id})" for override in overrides)


CREATE_OVERRIDE = Operation(
    method="POST",
    path="/v1/overrides",
    request_type=CreateOverrideRequest,
    response_type=OverrideView,
    run=create_override,
    is_read_only=False,
    success_status=201,
)
LIST_OVERRIDES = Operation(
    method="GET",
    path="/v1/overrides",
    request_type=ListOverridesRequest,
    response_type=OverrideList,
    run=list_overrides,
    is_read_only=True,
)
DELETE_OVERRIDE = Operation(
    method="DELETE",
    path="/v1/overrides/{set_id}",
    request_type=DeleteOverrideRequest,
    response_type=NoneType,
    run=delete_override,
    is_read_only=False,
    success_status=204,
)
