"""Gundi's sensors API, which takes observations."""

from msgspec import Raw

from app.errors import ConfigurationError
from app.gundi.portal import PortalClient
from app.settings import Settings
from app.transport.deadline import Deadline
from app.transport.http import HttpClientPool, ServiceLimits, UpstreamClient

_SENSORS_SERVICE = ServiceLimits("gundi_sensors", max_concurrency=4, timeout_seconds=120)


class SensorsClient:
    """One run's client, which authenticates with its integration's API key."""

    def __init__(
        self,
        portal: PortalClient,
        http_pool: HttpClientPool,
        settings: Settings,
        integration_id: str,
        deadline: Deadline,
    ) -> None:
        self._portal = portal
        self._http_pool = http_pool
        self._url = settings.sensors_api_base_url
        self._integration_id = integration_id
        self._deadline = deadline
        self._api_key: str | None = None

    async def send_observations(self, observations: list[Raw]) -> None:
        if not self._url:
            raise ConfigurationError(
                "send_observations is on, but SENSORS_API_BASE_URL is not set. Set it."
            )
        self._api_key = self._api_key or await self._portal.fetch_api_key(
            self._integration_id, self._deadline
        )
        api = UpstreamClient(
            self._http_pool, self._deadline, _SENSORS_SERVICE, "Gundi's sensors API", self._url
        )
        response = await api.send_request(
            "POST", "/v2/observations/", json=observations, headers={"apikey": self._api_key}
        )
        if not 200 <= response.status < 300:
            raise api.build_status_error(
                response, "the integration's API key in the portal", "SENSORS_API_BASE_URL"
            )
