"""The history routes. They stream, which bounds memory and avoids Cloud Run's 32 MiB limit."""

import msgspec
from fastapi import APIRouter, Request, Response
from fastapi.responses import StreamingResponse

from app.actions.operations.history import (
    HISTORY,
    HistoryParameters,
    HistoryRequest,
    create_history_report,
)
from app.actions.runner import Runner
from app.api.dependencies import RunnerDependency, create_authenticated_router
from app.api.openapi import (
    build_body_schema,
    build_error_responses,
    build_parameter_schemas,
    build_response_schema,
)
from app.api.requests import parse_parameters, parse_struct_body, read_body
from app.reports.history import HistoryLimiters


def create_history_router() -> APIRouter:
    router = create_authenticated_router()
    limiters = HistoryLimiters()
    responses = {
        200: build_response_schema(HISTORY.response_type),
        **build_error_responses(422, 503),
    }

    async def stream_history(runner: Runner, request: HistoryRequest) -> Response:
        report = await create_history_report(runner, request, limiters, is_http=True)
        return StreamingResponse(
            await report.stream_json(),
            headers={"Cache-Control": "no-store"},
            media_type="application/json",
        )

    @router.get(
        HISTORY.path,
        description=HISTORY.run.__doc__,
        operation_id="journal_history_v1_history_get",
        responses=responses,
        openapi_extra=build_parameter_schemas(HistoryParameters, HISTORY.path),
    )
    async def get_history(request: Request, runner: RunnerDependency) -> Response:
        parameters = parse_parameters(dict(request.query_params), HistoryParameters)
        return await stream_history(runner, HistoryRequest(**msgspec.structs.asdict(parameters)))

    @router.post(
        HISTORY.path,
        responses=responses | build_error_responses(400, 413),
        openapi_extra=build_body_schema(HistoryRequest),
    )
    async def post_history(request: Request, runner: RunnerDependency) -> Response:
        """The same query as the GET, in a JSON body, so that no proxy logs a position."""
        body = await read_body(request)
        return await stream_history(runner, parse_struct_body(body, HistoryRequest))

    return router
