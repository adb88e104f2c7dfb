"""The `rmwhub` integration type: its actions and its credential probes."""

from pydantic import SecretStr

from app.domain.ids import RMWHUB
from app.errors import MissingAddressError
from app.integrations.base import (
    EVERY_3_MINUTES,
    Action,
    CredentialProbe,
    IntegrationType,
    build_audit_action,
)
from app.integrations.configs import ScheduledActionConfig
from app.integrations.rmwhub.client import HUB_NAME, HubClient, SearchPath
from app.integrations.rmwhub.configs import (
    PRODUCTION_URL,
    SANDBOX_URL,
    URL_HINT,
    RmwHubAddress,
    RmwHubAuth,
    RmwHubSync,
)
from app.integrations.rmwhub.connector import HubConnector
from app.reconcile.context import RunContext
from app.reconcile.request import ActionRole

_ENVIRONMENT_NOTES = {
    PRODUCTION_URL: "This is the production hub.",
    SANDBOX_URL: "This is the hub's sandbox, not production.",
}


def build_probes(run: RunContext) -> list[CredentialProbe]:
    auth_key = RmwHubAuth.parse_config(run.credentials).api_key
    url = RmwHubAddress.parse_config(run.config).rmw_url if run.config.get("rmw_url") else None

    def build_search_probe(
        name: str, api_key: SecretStr, path: SearchPath, note: str | None = None
    ) -> CredentialProbe:
        async def probe_hub() -> None:
            if url is None:
                raise MissingAddressError(
                    f"api_key cannot be checked until the sync has an rmw_url. {URL_HINT}"
                )
            client = HubClient(run, url, api_key.get_secret_value())
            await client.search_sets(path, run.now, page_size=1)

        return CredentialProbe(name, probe_hub, url, note if url else None)

    environment_note = _ENVIRONMENT_NOTES.get(
        url or "", "This is neither the production hub nor the hub's sandbox."
    )
    probes = [build_search_probe(HUB_NAME, auth_key, "search_hub/", environment_note)]
    if not url or not run.config.get("api_key"):
        return probes

    config = RmwHubSync.parse_config(run.config)
    if config.api_key != auth_key:
        name = f"{HUB_NAME}, with the sync's own key"
        note = "Warning: api_key differs between auth and the sync. The sync uses its own."
        probes.append(build_search_probe(name, config.api_key, "search_hub/", note))
    if config.upload and run.request.checks_permissions:
        probes.append(build_search_probe(f"{HUB_NAME}: our uploads", config.api_key, "search_own/"))
    return probes


INTEGRATION_TYPE = IntegrationType(
    slug="rmwhub",
    name="RMW Hub",
    description="Syncs ropeless gear both ways between RMW Hub and EarthRanger Buoy sites.",
    manufacturer=RMWHUB,
    source_name=HUB_NAME,
    address_model=RmwHubAddress,
    secret_setting="api_key",
    actions=(
        Action(
            "auth",
            ActionRole.AUTH,
            RmwHubAuth,
            "Check RMW Hub credentials",
            "Calls the hub and each destination with the saved credentials.",
        ),
        Action(
            "pull_observations",
            ActionRole.SYNC,
            RmwHubSync,
            "RMW Hub sync",
            "Syncs the hub's gear to every destination, and uploads their other gear to the hub.",
            EVERY_3_MINUTES,
        ),
        Action(
            "pull_observations_24_hour_sync",
            ActionRole.DAILY,
            ScheduledActionConfig,
            "RMW Hub daily sync",
            "Runs RMW Hub sync, with its settings, over the whole sync window's history.",
            "10 0 * * *",
        ),
        build_audit_action("Audit RMW Hub gear"),
    ),
    connector_factory=HubConnector,
    probe_factory=build_probes,
    has_upload=True,
)
