"""The routes of the operations."""

from collections.abc import Iterable
from typing import Any

from fastapi import APIRouter, Request, Response

from app.actions.operations.base import FallibleResponse, Operation
from app.api.dependencies import CallerDependency, RunnerDependency, create_authenticated_router
from app.api.encoding import build_json_response
from app.api.openapi import (
    build_body_schema,
    build_error_responses,
    build_parameter_schemas,
    build_response_schema,
)
from app.api.requests import parse_parameters, parse_struct_body, read_body


def create_operations_router(operations: Iterable[Operation[Any, Any]]) -> APIRouter:
    router = create_authenticated_router()
    for operation in operations:
        _add_route(router, operation)
    return router


def _add_route(router: APIRouter, operation: Operation[Any, Any]) -> None:
    has_body = operation.method == "POST"
    is_response_empty = operation.success_status == 204

    async def call_operation(
        request: Request, runner: RunnerDependency, caller: CallerDependency
    ) -> Response:
        if has_body:
            arguments = parse_struct_body(await read_body(request), operation.request_type)
        else:
            parameters = {**request.query_params, **request.path_params}
            arguments = parse_parameters(parameters, operation.request_type)
        response = await operation.run(runner, arguments, caller.name)
        if is_response_empty:
            return Response(status_code=204)
        if isinstance(response, FallibleResponse) and response.status:
            return build_json_response(response, response.status)
        return build_json_response(response, operation.success_status)

    responses = build_error_responses(404, 409, 422, 500, 503, 504)
    if not is_response_empty:
        responses[operation.success_status] = build_response_schema(operation.response_type)
    if has_body:
        responses |= build_error_responses(400, 413)
        request_schema = build_body_schema(operation.request_type)
    else:
        request_schema = build_parameter_schemas(operation.request_type, operation.path)

    router.add_api_route(
        operation.path,
        call_operation,
        methods=[operation.method],
        name=operation.run.__name__,
        description=operation.run.__doc__,
        operation_id=operation.operation_id,
        status_code=operation.success_status,
        responses=responses,
        openapi_extra=request_schema,
    )
