"""The hub's API, with one method for each request. `pagination.py` makes searches complete."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import msgspec

from app.domain.times import format_iso
from app.errors import InvalidResponseError, SyncError
from app.integrations.rmwhub import wire
from app.reconcile.context import RunContext
from app.storage.typed_store import compute_fingerprint
from app.transport.decoding import decode_response
from app.transport.http import MIB, HttpResponse, ServiceLimits
from app.transport.limiter import Priority, get_current_priority

HUB_NAME = "RMW Hub"
HUB_LIMITS = ServiceLimits(
    "rmwhub", max_concurrency=4, timeout_seconds=120, max_response_bytes=64 * MIB
)
MAX_CONCURRENT_UPLOADS = HUB_LIMITS.max_concurrency - 1  # the limiter keeps a slot for the download

type SearchPath = Literal["search_hub/", "search_own/"]


@dataclass(frozen=True)
class UploadAcknowledgement:
    """The response to a batch that the hub did not reject as a whole."""

    failures: list[str]  # the entries of `failed_sets`, whose shape is unknown, as lower-case JSON
    trap_count: int


class HubClient:
    """One account on one hub."""

    def __init__(self, run: RunContext, url: str, api_key: str) -> None:
        self.url = url
        self.account_fingerprint = compute_fingerprint(url, api_key)
        self._http = run.create_upstream_client(HUB_LIMITS, HUB_NAME, f"{url}/")
        self._api_key = api_key

    @property
    def clock_lag_seconds(self) -> int:
        return self._http.clock_lag_seconds

    def get_search_capacity(self, path: SearchPath) -> int:
        """Return how many searches of `path` the current task can have in flight."""
        return self._http.limiter.get_capacity(_get_search_priority(path))

    async def search_sets(
        self,
        path: SearchPath,
        start: int,
        page_size: int,
        live_only: bool = False,
        retry: bool = True,
    ) -> list[msgspec.Raw]:
        """Return one page of the sets that were updated from `start` on."""
        body = {
            "api_key": self._api_key,
            "format_version": 0.1,
            "max_sets": page_size,
            "start_datetime_utc": format_iso(start),
        }
        if live_only:
            body["status"] = "deployed"
        response = await self._http.send_request(
            "POST", path, json=body, retry=retry, priority=_get_search_priority(path)
        )
        if response.status != 200:
            raise self._build_status_error(response)
        return decode_response(response.body, wire.HubSearchResponse, HUB_NAME).sets

    async def upload_sets(
        self, sets: list[dict[str, object]], before_send: Callable[[], None]
    ) -> UploadAcknowledgement | None:
        """Return None if the hub rejects the batch as a whole."""
        response = await self._http.send_request(
            "POST",
            "upload_deployments/",
            json={"api_key": self._api_key, "format_version": 0, "sets": sets},
            before_send=before_send,
            priority=Priority.UPLOAD,
        )
        if response.status in (400, 413, 422):
            return None
        if response.status not in (200, 201):
            raise self._build_status_error(response)

        envelope = decode_response(response.body, wire.HubUploadResponse, HUB_NAME)
        result = envelope.result or envelope
        if result.trap_count is None:
            raise InvalidResponseError(
                f"{response.summary} without a trap count. The next run sends the batch again."
            )
        if result.acknowledged is False:
            return None
        failed_sets = result.failed_sets or ()
        failures = [msgspec.json.encode(entry).decode().lower() for entry in failed_sets]
        return UploadAcknowledgement(failures, result.trap_count)

    def _build_status_error(self, response: HttpResponse) -> SyncError:
        return self._http.build_status_error(
            response, "api_key in this connection's configuration", "rmw_url"
        )


def _get_search_priority(path: SearchPath) -> Priority:
    """`search_own` serves the upload, so it must not take the download's slot."""
    priority = get_current_priority()
    if path == "search_own/" and priority is Priority.SYNC:
        return Priority.UPLOAD
    return priority
