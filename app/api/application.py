"""The web application and its lifespan."""

import logging
import signal
import threading
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from typing import Any

import anyio
from fastapi import FastAPI, Request, Response
from fastapi.routing import APIRoute

from app import __version__
from app.actions.operations.registry import OPERATIONS
from app.actions.registration import register_integration_types
from app.actions.runner import Runner
from app.actions.scheduler import run_scheduler
from app.actions.services import Services
from app.api.auth import (
    AUTH_SETTINGS_HINT,
    Authenticator,
    has_auth_method,
    validate_startup_settings,
)
from app.api.console import create_console_router
from app.api.dependencies import ApplicationState
from app.api.encoding import build_json_response
from app.api.history import create_history_router
from app.api.operations import create_operations_router
from app.api.responses import Refusal
from app.api.routes import authenticated_router, public_router
from app.api.triggers import trigger_router
from app.errors import SyncError
from app.gundi.portal import PortalClient
from app.logs import describe_unexpected_error, report_unexpected_error
from app.settings import Settings

log = logging.getLogger(__name__)


def create_app(
    services_factory: Callable[[], AbstractAsyncContextManager[Services]],
    integrations: Sequence[str] = (),
) -> FastAPI:
    """The application schedules a file's connections, and the portal's in `integrations`."""

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[dict[str, Any]]:
        async with _redact_errors(), services_factory() as services:
            validate_startup_settings(services.settings)
            if not has_auth_method(services.settings):
                log.warning(
                    "Every authenticated route returns HTTP 401 until you set %s.",
                    AUTH_SETTINGS_HINT,
                )
            runner = Runner(services)
            authenticator = Authenticator(services.settings, services.http_pool, services.clock)
            # At shutdown the background tasks are cancelled; runs are stopped and awaited.
            async with anyio.create_task_group() as runs, anyio.create_task_group() as tasks:
                if services.settings.register_on_start:
                    tasks.start_soon(
                        _register_integration_types, services.portal, services.settings
                    )
                tasks.start_soon(run_scheduler, runner, services.directory, integrations, runs)
                tasks.start_soon(runner.monitor.run_forever, integrations)
                tasks.start_soon(_stop_runs_on_signal, runner)
                yield {"application": ApplicationState(runner, authenticator, runs)}
                runner.stop()
                tasks.cancel_scope.cancel()
            await runner.journal.close()

    # No redirects: Starlette builds them from the Host header, which has known advisories.
    app = FastAPI(
        title="gearsync",
        version=__version__,
        lifespan=lifespan,
        openapi_url=None,
        redirect_slashes=False,
    )
    app.include_router(public_router)
    app.include_router(authenticated_router)
    app.include_router(trigger_router)
    app.include_router(create_operations_router(OPERATIONS))
    app.include_router(create_history_router())
    app.include_router(create_console_router())

    @app.exception_handler(SyncError)
    async def handle_sync_error(_: Request, error: SyncError) -> Response:
        return build_json_response(Refusal(str(error)), error.http_status)

    @app.exception_handler(Exception)
    async def handle_unexpected_error(_: Request, error: Exception) -> Response:
        """Starlette re-raises `error` after this response, and uvicorn logs its traceback."""
        return build_json_response(Refusal(describe_unexpected_error(error, "the log")), 500)

    @app.exception_handler(405)
    async def handle_unsupported_method(request: Request, _: Exception) -> Response:
        """Starlette would name only the methods of the path's first route."""
        routes = [
            route
            for route in app.routes
            if isinstance(route, APIRoute) and route.path_regex.match(request.scope["path"])
        ]
        allowed = ", ".join(sorted(method for route in routes for method in route.methods))
        response = build_json_response(Refusal(f"Use {allowed}."), 405)
        response.headers["Allow"] = allowed
        return response

    return app


@asynccontextmanager
async def _redact_errors() -> AsyncIterator[None]:
    """Starlette logs a lifespan's error as text, with the messages of all its causes."""
    try:
        yield
    except SyncError as error:
        raise error from None
    except Exception as error:
        raise SyncError(report_unexpected_error(error)) from None


async def _register_integration_types(portal: PortalClient, settings: Settings) -> None:
    try:
        slugs = await register_integration_types(portal, settings)
    except SyncError as error:  # existing connections can still be synced
        log.error("Registration failed: %s", error)
    else:
        log.info("Registered %s", " and ".join(slugs))


async def _stop_runs_on_signal(runner: Runner) -> None:
    """uvicorn ends the lifespan only after all requests, but Cloud Run allows only 10 s."""
    if threading.current_thread() is not threading.main_thread():
        return
    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)}
    uvicorn_handlers = {
        number: handler for number, handler in handlers.items() if callable(handler)
    }
    try:
        with (
            suppress(NotImplementedError),  # on Windows
            anyio.open_signal_receiver(*uvicorn_handlers) as signals,
        ):
            async for number in signals:
                runner.stop()
                uvicorn_handlers[number](number, None)
    finally:
        for number, handler in uvicorn_handlers.items():
            signal.signal(number, handler)
