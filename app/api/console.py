"""The console's routes. The page and the coastline are public; the findings require a token."""

import gzip
from typing import Annotated

import anyio
from fastapi import APIRouter, Header, HTTPException, Request, Response
from fastapi.responses import HTMLResponse, StreamingResponse

from app.actions.runner import Runner
from app.api.dependencies import RunnerDependency, create_authenticated_router
from app.console.live_feed import ListedConnection, LiveFeed
from app.console.page import read_detailed_coastline, render_console_page
from app.errors import ConfigurationError
from app.reconcile.request import ActionRole, DryRunRequest
from app.transport.concurrency import map_concurrently

_SECURITY_HEADERS = {
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}


def create_console_router() -> APIRouter:
    """Each application gets its own router, which holds its cached feed."""
    public_router = APIRouter()
    authenticated_router = create_authenticated_router()
    live_feed = LiveFeed()
    audit_lock = anyio.Lock()

    @public_router.get("/console", response_class=HTMLResponse, operation_id="console_console_get")
    async def get_console_page() -> Response:
        """The operator's page. It asks for a token, and calls the authenticated routes."""
        page = await anyio.to_thread.run_sync(render_console_page)
        headers = {**_SECURITY_HEADERS, "Content-Security-Policy": page.content_security_policy}
        return HTMLResponse(page.html, headers=headers)

    @public_router.get("/console/coast", operation_id="coast_console_coast_get")
    async def get_coastline(request: Request) -> Response:
        """The page's detailed coastline and town names."""
        headers = {"Cache-Control": "max-age=86400"}
        return await _build_gzip_response(request, read_detailed_coastline(), headers)

    @authenticated_router.get(
        "/v1/findings",
        operation_id="findings_v1_findings_get",
        responses={304: {"description": "The findings still have the given ETag"}},
    )
    async def get_findings(
        request: Request,
        runner: RunnerDependency,
        if_none_match: Annotated[str, Header(include_in_schema=False)] = "",
    ) -> Response:
        """The stored findings, with positions, in the console's own format. It reads no site."""
        feed = await live_feed.load_feed(runner.findings_store, await _list_connections(runner))
        if if_none_match.removeprefix("W/") == feed.etag:
            return Response(status_code=304, headers={**_SECURITY_HEADERS, "ETag": feed.etag})
        return await _build_gzip_response(request, feed.content, {"ETag": feed.etag})

    @authenticated_router.post(
        "/v1/findings/audit",
        operation_id="full_audit_v1_findings_audit_post",
        responses={
            409: {"description": "An audit is in progress"},
            422: {"description": "No active connection is known"},
        },
    )
    async def run_full_audit(request: Request, runner: RunnerDependency) -> Response:
        """Audit every connection that is not paused, and respond as GET /v1/findings does."""
        audit_requests = [
            DryRunRequest(connection.id, role=ActionRole.AUDIT, is_quiet=True)
            for connection in await _list_connections(runner)
            if not connection.is_paused
        ]
        if not audit_requests:
            raise ConfigurationError(
                "No active connection is known. A connection is known after its first run, "
                "or once MONITORED_INTEGRATIONS lists it."
            )
        if audit_lock.locked():
            raise HTTPException(409, "An audit is in progress. Its findings appear when it ends.")
        async with audit_lock:
            await map_concurrently(runner.execute, audit_requests)
        return await get_findings(request, runner)

    public_router.include_router(authenticated_router)
    return public_router


async def _list_connections(runner: Runner) -> list[ListedConnection]:
    """Return the monitored connections, in the order of the status."""
    status = await runner.status_store.get_status(runner.clock.now())
    return [
        ListedConnection(connection.id, connection.name, connection.paused)
        for connection in status.connections
    ]


async def _build_gzip_response(
    request: Request, compressed_json: bytes, extra_headers: dict[str, str]
) -> Response:
    headers = {**_SECURITY_HEADERS, "Vary": "Accept-Encoding", **extra_headers}
    if "gzip" in request.headers.get("accept-encoding", ""):
        headers["Content-Encoding"] = "gzip"
        content = compressed_json
    else:
        content = await anyio.to_thread.run_sync(gzip.decompress, compressed_json)
    # Cloud Run limits a response to 32 MiB unless it is chunked.
    return StreamingResponse([content], headers=headers, media_type="application/json")
