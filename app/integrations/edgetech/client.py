"""Trap Tracker's dump protocol: start a task, poll it, and download the file."""

from typing import IO

import httpx

from app.errors import InvalidResponseError, UnavailableError
from app.integrations.edgetech.auth import TokenManager
from app.reconcile.context import RunContext
from app.transport.http import MIB, HttpResponse, ServiceLimits

TRACKER_NAME = "Trap Tracker"
_API_SERVICE = ServiceLimits("edgetech", max_concurrency=4, timeout_seconds=120)
_DOWNLOAD_SERVICE = ServiceLimits(
    "edgetech_download",
    max_concurrency=4,
    timeout_seconds=120,
    max_response_bytes=512 * MIB,
    is_file_server=True,
)
_POLL_INTERVAL_SECONDS = 1


class TrackerClient:
    """One run's requests to Trap Tracker. The bearer token goes only to the API's own host."""

    def __init__(self, run: RunContext, url: str, token_manager: TokenManager) -> None:
        self._run = run
        self._token_manager = token_manager
        self._api = run.create_upstream_client(_API_SERVICE, TRACKER_NAME, url)
        self._token: str | None = None

    async def start_dump(self) -> str:
        """Start a dump task, and return the path to poll."""
        response = await self._send_request("POST", "/v1/database-dump/tasks")
        task_path = self._get_redirect_location(response).removeprefix(self._api.base_url)
        if not task_path.startswith("/") or task_path.startswith("//"):
            raise InvalidResponseError(
                f"{response.summary}, a redirect to another host, which is not sent the token. "
                "Check api_base_url."
            )
        return task_path

    async def download_dump(self, max_polls: int, output_file: IO[bytes]) -> None:
        """Start a dump task, poll it, and write its gzip file to `output_file`."""
        task_path = await self.start_dump()
        for poll_index in range(max_polls):
            if poll_index:
                await self._run.deadline.sleep(_POLL_INTERVAL_SECONDS, f"{TRACKER_NAME}'s dump")
            response = await self._send_request("GET", task_path)
            if response.status not in (200, 202):
                await self._download_file(self._get_redirect_location(response), output_file)
                return
        raise UnavailableError(
            f"{TRACKER_NAME}'s dump was not ready after {max_polls} polls. "
            "If this persists, increase num_get_retry."
        )

    async def _download_file(self, location: str, output_file: IO[bytes]) -> None:
        """`location` is a signed URL: it is a secret, and needs no token."""
        url = httpx.URL(self._api.base_url).join(location)
        host = self._run.create_upstream_client(
            _DOWNLOAD_SERVICE,
            f"{TRACKER_NAME}'s download host",
            f"{url.scheme}://{url.netloc.decode()}",
        )
        response = await host.send_request(
            "GET",
            url.raw_path.decode(),
            output_file=output_file,
            headers={"Accept": "*/*", "Accept-Encoding": "identity"},
        )
        if response.status != 200:
            raise UnavailableError(
                f"{response.summary}, so the dump was not downloaded. The next run retries."
            )

    async def _send_request(self, method: str, path: str) -> HttpResponse:
        self._token = self._token or await self._token_manager.get_access_token()
        response = await self._api.send_request(method, path, token=self._token)
        if response.status == 401:
            self._token = await self._token_manager.refresh_access_token(self._token)
            response = await self._api.send_request(method, path, token=self._token)
        return response

    def _get_redirect_location(self, response: HttpResponse) -> str:
        if response.status == 303 and "location" in response.headers:
            return response.headers["location"]
        if response.status in (200, 303):
            raise InvalidResponseError(
                f"{response.summary}, not a redirect with a Location header. Check api_base_url."
            )
        raise self._api.build_status_error(
            response, "token_json in this connection's configuration", "api_base_url"
        )
