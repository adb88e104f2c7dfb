"""Connections as the Gundi portal stores them.

A connection takes three kinds of request: the integration, its route, and each destination. The
destinations that it had last time are prefetched with the first two, so that a run usually waits
for one round trip.
"""

from collections import Counter
from typing import Any

from app.domain.ids import parse_uuid
from app.errors import ConfigurationError, NotFoundError, PortalIntegrationNotFoundError, SyncError
from app.gundi.portal import PortalClient
from app.reconcile.connection import Connection, Destination, normalize_site_url
from app.transport.concurrency import capture_error, gather_pair, map_concurrently
from app.transport.deadline import Deadline

_SITE_TYPES = ("earth_ranger", "earthranger")


class PortalDirectory:
    """Fetches a connection for every run; nothing is cached."""

    def __init__(self, portal: PortalClient) -> None:
        self._portal = portal
        self._last_site_ids: dict[str, list[str]] = {}

    async def get_connection(self, connection_id: str, deadline: Deadline) -> Connection:
        uuid = parse_uuid(connection_id)
        if uuid is None:
            raise NotFoundError("An integration's ID is a UUID. Copy it from the portal.")
        integration_id = str(uuid)

        (integration, route), sites = await gather_pair(
            gather_pair(
                self._fetch_integration(integration_id, deadline),
                self._portal.fetch_connection(integration_id, deadline),
            ),
            self._fetch_sites(self._last_site_ids.get(integration_id, []), deadline),
        )
        site_names = _build_unique_names((route and route.destinations) or [])
        self._last_site_ids[integration_id] = list(site_names)
        new_site_ids = [site_id for site_id in site_names if site_id not in sites]
        sites |= await self._fetch_sites(new_site_ids, deadline)

        return Connection(
            id=integration_id,
            name=integration.name or integration_id,
            type=integration.type.value,
            configs=_get_action_configs(integration),
            destinations=tuple(
                _build_destination(name, sites[site_id]) for site_id, name in site_names.items()
            ),
            is_enabled=integration.enabled,
        )

    async def _fetch_integration(self, integration_id: str, deadline: Deadline) -> Any:
        try:
            return await self._portal.fetch_integration(integration_id, deadline)
        except NotFoundError:
            raise PortalIntegrationNotFoundError(
                "The Gundi portal has no such integration, or hides it from this service's "
                "account (HTTP 404). Check its ID, and that the account belongs to the "
                "integration's organisation."
            ) from None

    async def _fetch_sites(self, site_ids: list[str], deadline: Deadline) -> dict[str, Any]:
        """Return each site's integration, or the error of its request, by ID."""
        sites = await map_concurrently(
            lambda site_id: capture_error(self._portal.fetch_integration(site_id, deadline)),
            site_ids,
        )
        return dict(zip(site_ids, sites, strict=True))


def _build_unique_names(summaries: list[Any]) -> dict[str, str]:
    """Return the names by ID. Reports and the status key a site by name, so each must be unique."""
    names = {str(summary.id): summary.name or str(summary.id) for summary in summaries}
    counts = Counter(names.values())
    return {
        site_id: name if counts[name] == 1 else f"{name} ({site_id[:8]})"
        for site_id, name in names.items()
    }


def _build_destination(name: str, site: Any) -> Destination:
    if isinstance(site, NotFoundError):
        return Destination(name, error=ConfigurationError(f"{name}: {site}"))
    if isinstance(site, SyncError):
        return Destination(name, error=site)
    if (site.type.value or "").strip().lower() not in _SITE_TYPES:
        return Destination(name, exclusion_reason="it is not an EarthRanger site")
    if not site.enabled:
        return Destination(name, exclusion_reason="it is disabled")
    try:
        url = normalize_site_url(site.base_url or "")
    except ValueError as error:
        message = f"The URL of {name} {error}. Correct it in the portal."
        return Destination(name, error=ConfigurationError(message))
    token = _get_action_configs(site).get("auth", {}).get("token") or ""
    return Destination(name, url, str(token).strip())


def _get_action_configs(integration: Any) -> dict[str, dict[str, Any]]:
    return {config.action.value: config.data or {} for config in integration.configurations or []}
