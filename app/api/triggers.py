"""The routes that the Gundi portal calls: triggers, the list of types and configuration events."""

import logging

import msgspec
from anyio import to_thread
from fastapi import HTTPException, Request, Response

from app.actions.checks import DRAFT_TIMEOUT_SECONDS
from app.actions.registration import describe_integration_type
from app.api.dependencies import (
    BackgroundRunsDependency,
    CallerDependency,
    RunnerDependency,
    create_authenticated_router,
)
from app.api.encoding import build_json_response
from app.api.openapi import build_error_responses, build_request_schema, build_response_schema
from app.api.requests import Command, Push, parse_body, read_body
from app.api.responses import Acknowledged, Started, Types
from app.integrations.registry import INTEGRATION_TYPES
from app.reconcile.connection import Connection
from app.reconcile.request import ActionTrigger
from app.reports.run_report import RUN_RESPONSE_TYPES, Skipped, build_run_response

log = logging.getLogger(__name__)

_LIST_LIMIT = 1000
_DRAFT_ID = "draft"

trigger_router = create_authenticated_router()


@trigger_router.post(
    "/",
    operation_id="scheduled_trigger__post",
    openapi_extra=build_request_schema(Push, allow_any=True),
    responses={200: build_response_schema(*RUN_RESPONSE_TYPES), **build_error_responses(413)},
)
async def handle_push(request: Request, runner: RunnerDependency) -> Response:
    """A Pub/Sub push. It is always acknowledged, since the next trigger replaces a redelivery."""
    body = await read_body(request)
    try:
        command = parse_body(body, Push).decode_command()
    except HTTPException as error:
        log.warning("Ignored a malformed push: %s", error.detail)
        return build_json_response(Skipped(error.detail))

    trigger = ActionTrigger(
        command.integration_id or "",
        command.action_id,
        is_scheduled=True,
        config_overrides=command.config_overrides or {},
    )
    result = await runner.execute(trigger)
    return build_json_response(await to_thread.run_sync(build_run_response, result, _LIST_LIMIT))


@trigger_router.post(
    "/v1/actions/execute",
    operation_id="manual_trigger_v1_actions_execute_post",
    openapi_extra=build_request_schema(Command),
    responses={
        200: build_response_schema(*RUN_RESPONSE_TYPES, Started),
        **build_error_responses(400, 404, 409, 413, 422, 500, 503, 504),
    },
)
async def execute_action(
    request: Request,
    runner: RunnerDependency,
    caller: CallerDependency,
    background_runs: BackgroundRunsDependency,
) -> Response:
    """Run an action now, and respond with its report."""
    command = parse_body(await read_body(request), Command)
    draft = None if command.integration_id else _build_draft_connection(command)
    trigger = ActionTrigger(
        command.integration_id or _DRAFT_ID,
        command.action_id,
        config_overrides=command.config_overrides or {},
        caller=caller.name,
        draft=draft,
    )
    if command.run_in_background and not draft:
        background_runs.start_soon(runner.execute, trigger)
        return build_json_response(Started(started=True))

    result = await runner.execute(trigger, DRAFT_TIMEOUT_SECONDS if draft else None)
    report = await to_thread.run_sync(build_run_response, result, _LIST_LIMIT)
    if error := result.combined_error:
        body = msgspec.to_builtins(report) | {"detail": str(error)}
        return build_json_response(body, error.http_status)
    return build_json_response(report)


def _build_draft_connection(command: Command) -> Connection:
    draft = command.integration_state
    if draft is None or command.action_id.strip().lower() != "auth":
        raise HTTPException(422, "Only auth can run on a draft. Save the integration first.")
    configs = {config.action_value: config.data or {} for config in draft.configurations or []}
    return Connection(_DRAFT_ID, _DRAFT_ID, draft.type_value, configs)


@trigger_router.get("/v1/actions/", include_in_schema=False)
@trigger_router.get(
    "/v1/actions",
    operation_id="actions_v1_actions_get",
    responses={200: build_response_schema(Types)},
)
async def list_integration_types() -> Response:
    """The integration types, as they are registered."""
    return build_json_response(Types(list(map(describe_integration_type, INTEGRATION_TYPES))))


@trigger_router.post(
    "/config-events/",
    operation_id="configuration_event_config_events__post",
    responses={200: build_response_schema(Acknowledged)},
)
async def acknowledge_configuration_event() -> Response:
    """The body is ignored, since every run fetches its configuration."""
    return build_json_response(Acknowledged(acknowledged=True))
