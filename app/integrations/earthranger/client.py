"""The Buoy gear API of one site, with one method for each request."""

from collections.abc import Callable, Collection
from copy import replace
from itertools import batched
from typing import Any
from urllib.parse import quote

from app.domain.ids import is_valid_site_id
from app.domain.model import GearSet
from app.domain.reasons import Reason
from app.errors import CredentialsRejectedError, SyncError, UnavailableError
from app.integrations.earthranger import wire
from app.reconcile.connection import Destination
from app.reconcile.context import RunContext
from app.transport.concurrency import map_concurrently
from app.transport.decoding import decode_record, decode_response
from app.transport.http import MIB, HttpResponse, ServiceLimits

SITE_LIMITS = ServiceLimits(
    "earthranger", max_concurrency=8, timeout_seconds=45, max_response_bytes=32 * MIB
)
_MAX_FILTER_LENGTH = 3800  # gateways commonly reject a request line over 4 KiB
_SOURCES_PAGE_SIZE = 4000

# A rejection may quote positions and user IDs, so it is never passed on. These phrases in it are
# explained instead.
_REJECTION_MESSAGES = {
    b"newer gearset": "one of its devices is live in a newer set",
    b"cannot be in the future": "a time is ahead of the site's clock; check the clocks",
    b"do not have permission": (
        "the token's user lacks the subject group {manufacturer}; add it on the site"
    ),
    b"does not exist": "the site has no subject group {manufacturer}; create it",
    b"cannot be hauled": "one of its devices is not in the set there",
    b"already hauled": (
        "the site says that it is already hauled, but still shows it; haul it there by hand"
    ),
    b"uuid": "an ID is not a UUID that the site accepts",
}


class BuoyClient:
    """The constructor raises for a destination that has no usable URL or token."""

    def __init__(self, run: RunContext, destination: Destination) -> None:
        self.name = destination.name
        if destination.error:
            raise destination.error
        if not destination.token:
            raise CredentialsRejectedError(
                f"{self.name} has no token. Set er_token, or a token on the destination itself."
            )
        # The list shows every manufacturer's gear, but a fetch by ID needs the set's group.
        self.forbidden_ids: set[str] = set()
        self._token = destination.token
        self._http = run.create_upstream_client(
            SITE_LIMITS, self.name, f"{destination.url}/api/v1.0/"
        )

    @property
    def clock_lag_seconds(self) -> int:
        return self._http.clock_lag_seconds

    async def fetch_page(
        self, query: dict[str, str], page_size: int, page_number: int = 1
    ) -> wire.SitePage | None:
        """Return None past the last page."""
        paging = {"page_size": page_size, "page": page_number, "include_empty_location": "true"}
        response = await self._send_request("GET", "gear/", params=query | paging)
        if response.status == 404 and page_number > 1:
            return None
        return self._decode_page(response)

    async def fetch_set(self, set_id: str) -> GearSet | None:
        """Return a live or hauled set, without its devices that have no position.

        For HTTP 403, it adds `set_id` to `forbidden_ids` and returns an invalid set.
        """
        response = await self._send_request("GET", f"gear/{set_id}/")
        if response.status == 404:
            return None
        if response.status == 403:
            self.forbidden_ids.add(set_id)
            cause = Reason.UNREADABLE_GROUP
            return replace(wire.build_invalid_set(set_id, cause.description), cause=cause)
        if response.status == 401:
            raise self.build_status_error(response)
        if response.status != 200:
            raise UnavailableError(f"{response.summary}. The next run retries.")

        envelope = decode_record(response.body, wire.SiteSetEnvelope)
        gear = wire.decode_set(envelope.data or response.body) if envelope else None
        if gear is None:
            raise UnavailableError(f"{response.summary} without a set. The next run retries.")
        return gear

    async def post_set(
        self, payload: dict[str, object], before_send: Callable[[], None]
    ) -> HttpResponse:
        response = await self._send_request("POST", "gear/", json=payload, before_send=before_send)
        if response.status in (401, 403):
            raise self.build_status_error(response)
        return response

    async def fetch_device_ids(self, mfr_ids: Collection[str], manufacturer: str) -> dict[str, str]:
        """Return the site's IDs for those of the manufacturer's `mfr_ids` that it knows."""
        filter_values = sorted(mfr_id for mfr_id in mfr_ids if "," not in mfr_id)
        if not filter_values:
            return {}
        max_value_length = max(len(quote(f"{value},", safe="")) for value in filter_values)
        batches = batched(filter_values, _MAX_FILTER_LENGTH // max_value_length, strict=False)
        provider_key = manufacturer.lower().replace(" ", "_")
        device_ids: dict[str, str] = {}
        for sources in await map_concurrently(self._fetch_sources, batches):
            for source in sources:
                device_id = source.id.lower()
                provider = source.provider.lower()
                if not is_valid_site_id(device_id):
                    continue
                # Gundi's observations can add a second source for a device, under a longer
                # provider key. Rows are ordered by ID, so the gear API's own may come first.
                if provider == provider_key:
                    device_ids[source.manufacturer_id] = device_id
                elif manufacturer.lower() in provider:
                    device_ids.setdefault(source.manufacturer_id, device_id)
        return device_ids

    async def can_fetch_set(self, set_id: str) -> bool:
        """Return whether the token's user has the subject group of the listed set `set_id`."""
        response = await self._send_request("GET", f"gear/{set_id}/")
        if response.status not in (200, 403, 404):
            raise self.build_status_error(response)
        return response.status != 403

    async def check_source_permission(self) -> None:
        response = await self._send_request("GET", "sources/", params={"page_size": 1})
        if response.status != 200:
            raise self.build_status_error(response)

    async def check_write_permission(self, manufacturer: str) -> None:
        """Post a set with no devices. A site checks permissions and then rejects it unstored."""
        payload = {"manufacturer_name": manufacturer, "devices": []}
        response = await self._send_request("POST", "gear/", json=payload)
        if response.status != 400:
            raise self.build_status_error(response)
        explanation = explain_rejection(response, manufacturer)
        if explanation and b"manufacturer_name" in response.body:
            raise CredentialsRejectedError(f"{self.name} would reject gear: {explanation}.")

    def build_status_error(self, response: HttpResponse) -> SyncError:
        credential_setting = "er_token or the site's own token"
        if response.status == 403:
            credential_setting += (
                ", whose user needs view_subjectsource, can_view_gear_regardless_location, "
                "add_subject, add_subjectsource and view_source"
            )
        return self._http.build_status_error(response, credential_setting, "the site's URL")

    async def _fetch_sources(self, mfr_ids: Collection[str]) -> list[wire.SiteSourceRecord]:
        query = {"manufacturer_id": ",".join(mfr_ids), "page_size": _SOURCES_PAGE_SIZE}
        response = await self._send_request("GET", "sources/", params=query)
        if response.status == 403:  # the site then matches devices by mfr_device_id itself
            return []
        if response.status not in (200, 401):
            raise UnavailableError(
                f"{response.summary}, so new devices were sent without the site's IDs for them."
            )
        rows = self._decode_page(response).results
        sources = (decode_record(raw, wire.SiteSourceRecord) for raw in rows)
        return [source for source in sources if source]

    def _decode_page(self, response: HttpResponse) -> wire.SitePage:
        if response.status != 200:
            raise self.build_status_error(response)
        return decode_response(response.body, wire.SitePageEnvelope, self.name).data

    async def _send_request(self, method: str, path: str, **options: Any) -> HttpResponse:
        return await self._http.send_request(method, path, token=self._token, **options)


def explain_rejection(response: HttpResponse, manufacturer: str) -> str | None:
    body = response.body.lower()
    for phrase, explanation in _REJECTION_MESSAGES.items():
        if phrase in body:
            return explanation.format(manufacturer=manufacturer)
    return None
