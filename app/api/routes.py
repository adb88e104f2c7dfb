"""The health checks, which need no token, the metrics and the OpenAPI document."""

import logging

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from app import __version__
from app.actions.operations.history import HistoryRequest
from app.actions.operations.registry import OPERATIONS
from app.api import responses
from app.api.dependencies import (
    ClockDependency,
    MetricsDependency,
    StatusStoreDependency,
    StoreDependency,
    create_authenticated_router,
)
from app.api.encoding import build_json_response
from app.api.metrics import build_health_gauges
from app.api.openapi import (
    add_component_schemas,
    build_response_schema,
)
from app.errors import StateUnavailableError
from app.reports.history import History
from app.reports.run_report import RUN_RESPONSE_TYPES

log = logging.getLogger(__name__)

public_router = APIRouter()
authenticated_router = create_authenticated_router()


@public_router.get(
    "/", operation_id="health__get", responses={200: build_response_schema(responses.Health)}
)
async def get_health() -> Response:
    """Whether the process responds. It says nothing about the charts."""
    return build_json_response(responses.Health("healthy", __version__))


@public_router.get(
    "/ready",
    responses={
        200: build_response_schema(responses.Readiness),
        503: {
            "description": "The state store is unavailable",
            **build_response_schema(responses.Readiness),
        },
    },
)
async def get_readiness(store: StoreDependency) -> Response:
    """For a startup probe: whether the state store is reachable, however stale a chart is."""
    try:
        await store.ping()
    except StateUnavailableError as error:
        log.warning("Not ready: %s", error)
        return build_json_response(responses.Readiness(ready=False), 503)
    return build_json_response(responses.Readiness(ready=True))


@public_router.head("/fresh", include_in_schema=False)
@public_router.get(
    "/fresh",
    operation_id="fresh_fresh_get",
    responses={
        200: build_response_schema(responses.Freshness),
        503: {
            "description": "No run has succeeded, a chart may be wrong, or the store is down",
            **build_response_schema(responses.Freshness),
        },
    },
)
async def get_freshness(status_store: StatusStoreDependency, clock: ClockDependency) -> Response:
    """For an uptime check: whether a run has succeeded, and no chart is known to be wrong."""
    is_fresh = await status_store.is_fresh(clock.now())
    return build_json_response(responses.Freshness(is_fresh), 200 if is_fresh else 503)


@authenticated_router.get(
    "/metrics",
    operation_id="metrics_metrics_get",
    response_class=Response,
    responses={200: {"content": {"text/plain": {}}}},
)
async def get_metrics(
    metrics: MetricsDependency, status_store: StatusStoreDependency, clock: ClockDependency
) -> Response:
    """Prometheus metrics."""
    gauges = build_health_gauges(await status_store.get_health(clock.now()))
    text = generate_latest(metrics.registry) + generate_latest(gauges)
    return Response(text, media_type=CONTENT_TYPE_LATEST)


@authenticated_router.get("/openapi.json", include_in_schema=False)
async def get_openapi_document(request: Request) -> Response:
    struct_types = [*responses.RESPONSE_TYPES, *RUN_RESPONSE_TYPES, History, HistoryRequest]
    for operation in OPERATIONS:
        struct_types.append(operation.response_type)
        if operation.method == "POST":
            struct_types.append(operation.request_type)
    return build_json_response(add_component_schemas(request.app.openapi(), struct_types))
