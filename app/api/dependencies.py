"""Typed dependencies of the routes, and the access check of the authenticated ones."""

from dataclasses import dataclass
from typing import Annotated

from anyio.abc import TaskGroup
from fastapi import APIRouter, Depends, HTTPException, Request
from fastapi.security import HTTPBearer

from app.actions.runner import Runner
from app.api.auth import Authenticator, Caller
from app.api.openapi import build_error_responses
from app.monitoring.status_store import StatusStore
from app.storage.base import Store
from app.transport.deadline import Clock
from app.transport.metrics import Metrics

# API_READ_TOKEN opens every GET route, and these queries.
_READ_TOKEN_POST_PATHS = ("/v1/history", "/v1/findings/audit")


@dataclass(frozen=True)
class ApplicationState:
    """The objects that live as long as the application."""

    runner: Runner
    authenticator: Authenticator
    background_runs: TaskGroup


async def _get_state(request: Request) -> ApplicationState:
    state: ApplicationState = request.state.application
    return state


_StateDependency = Annotated[ApplicationState, Depends(_get_state)]


async def _get_runner(state: _StateDependency) -> Runner:
    return state.runner


async def _get_background_runs(state: _StateDependency) -> TaskGroup:
    return state.background_runs


async def _get_store(state: _StateDependency) -> Store:
    return state.runner.store


async def _get_status_store(state: _StateDependency) -> StatusStore:
    return state.runner.status_store


async def _get_clock(state: _StateDependency) -> Clock:
    return state.runner.clock


async def _get_metrics(state: _StateDependency) -> Metrics:
    return state.runner.metrics


async def _authorize_request(request: Request, state: _StateDependency) -> Caller:
    # A proxy that adds the token, as `gcloud run services proxy` does, adds it for any web page.
    if request.headers.get("sec-fetch-site", "none") not in ("same-origin", "none"):
        raise HTTPException(
            403, "Cross-site requests are rejected: Sec-Fetch-Site must be same-origin or none."
        )

    caller = await state.authenticator.authenticate_caller(request.headers)
    if caller is None:
        detail = f"The request is not authenticated. {state.authenticator.hint}"
        raise HTTPException(401, detail, {"WWW-Authenticate": "Bearer"})

    path = request.scope["route"].path
    is_query = request.method == "GET" or path in _READ_TOKEN_POST_PATHS
    if caller.is_read_only and not is_query:
        raise HTTPException(
            403, f"API_READ_TOKEN does not permit {request.method} {path}. Use API_TOKEN."
        )
    return caller


RunnerDependency = Annotated[Runner, Depends(_get_runner)]
BackgroundRunsDependency = Annotated[TaskGroup, Depends(_get_background_runs)]
StoreDependency = Annotated[Store, Depends(_get_store)]
StatusStoreDependency = Annotated[StatusStore, Depends(_get_status_store)]
ClockDependency = Annotated[Clock, Depends(_get_clock)]
MetricsDependency = Annotated[Metrics, Depends(_get_metrics)]
CallerDependency = Annotated[Caller, Depends(_authorize_request)]


def create_authenticated_router() -> APIRouter:
    # HTTPBearer only declares the scheme in the OpenAPI document.
    return APIRouter(
        dependencies=[Depends(HTTPBearer(auto_error=False)), Depends(_authorize_request)],
        responses=build_error_responses(401, 403, 502),
    )
