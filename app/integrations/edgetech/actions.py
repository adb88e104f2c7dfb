"""The `edgetech` integration type: its settings, its actions and their handlers."""

import json
import math
from collections.abc import Sequence
from typing import Any

from pydantic import Field, SecretStr, validator

from app.cache.expiring_map import ExpiringMap
from app.domain.ids import EDGETECH
from app.errors import MissingAddressError
from app.integrations.base import (
    EVERY_3_MINUTES,
    Action,
    CredentialProbe,
    IntegrationType,
    SyncHandler,
    build_audit_action,
)
from app.integrations.configs import ActionConfig, SiteAuthConfig, SyncConfig
from app.integrations.earthranger.site import Site
from app.integrations.edgetech.auth import EdgeTechCredentials, OAuthTokens, TokenManager
from app.integrations.edgetech.client import TRACKER_NAME, TrackerClient
from app.integrations.edgetech.processor import EdgeTechProcessor
from app.integrations.edgetech.source import DumpCache, TrackerSource
from app.reconcile.connection import normalize_url
from app.reconcile.context import RunContext
from app.reconcile.request import ActionRole


class EdgeTechAuth(SiteAuthConfig):
    """The credentials of one Trap Tracker login."""

    token_json: SecretStr = Field(
        ...,
        title="Trap Tracker token",
        description=(
            "The JSON that `gearsync login` prints, "
            "with access_token, refresh_token and expires_at."
        ),
    )
    client_id: str = Field(
        ..., title="Client ID", description="The application's client id, from EdgeTech."
    )

    @validator("token_json", pre=True)
    def _validate_token_json(cls, value: Any) -> str:
        text = value if isinstance(value, str) else json.dumps(value, default=str)
        _parse_tokens(text)
        return text


class EdgeTechAddress(ActionConfig):
    """The URL of the Trap Tracker API."""

    api_base_url: str = Field(
        ..., title="Trap Tracker URL", description="Production is https://api.trap-tracker.com."
    )

    @validator("api_base_url")
    def _validate_url(cls, text: str) -> str:
        return normalize_url(text, "/v1")


class EdgeTechSync(EdgeTechAddress, SyncConfig):
    """The settings of the sync."""

    num_get_retry: int = Field(
        60, title="Dump polls", description="How often to ask for the dump, a second apart."
    )


class EdgeTechConnector:
    def __init__(self) -> None:
        self._dump_caches = ExpiringMap(DumpCache)

    def build_handler(self, run: RunContext, sites: Sequence[Site]) -> SyncHandler:
        config = EdgeTechSync.parse_config(run.config)
        token_manager = _build_token_manager(run)
        client = TrackerClient(run, config.api_base_url, token_manager)
        cache_key = config.api_base_url, token_manager.store_key
        cache = self._dump_caches.get_or_create(cache_key, run.now)
        source = TrackerSource(run, client, token_manager, cache, max(1, config.num_get_retry))
        return SyncHandler([EdgeTechProcessor(run, site, sites, source) for site in sites], source)


def build_probes(run: RunContext) -> list[CredentialProbe]:
    """The probe refreshes only an expired or rejected token, since a refresh may rotate it."""
    token_manager = _build_token_manager(run)
    url = None
    if run.config.get("api_base_url"):
        url = EdgeTechAddress.parse_config(run.config).api_base_url

    async def probe_tracker() -> str | None:
        if url is None:
            # Refreshing an expired token needs no API URL, and detects rejected credentials.
            await token_manager.get_access_token()
            raise MissingAddressError(
                f"token_json cannot be checked on {TRACKER_NAME} "
                "until the sync has an api_base_url."
            )
        await TrackerClient(run, url, token_manager).start_dump()
        return token_manager.rotation_notice if token_manager.has_rotated else None

    return [CredentialProbe(TRACKER_NAME, probe_tracker, url)]


def _build_token_manager(run: RunContext) -> TokenManager:
    auth = EdgeTechAuth.parse_config(run.credentials)
    tokens = _parse_tokens(auth.token_json.get_secret_value())
    credentials = EdgeTechCredentials(run.settings.edgetech_token_url, auth.client_id, tokens)
    return TokenManager(run, credentials)


def _parse_tokens(text: str) -> OAuthTokens:
    try:
        fields = json.loads(text)
        access_token = fields.get("access_token") or ""
        # Without expires_at, the access token is used until it is rejected.
        expires_at = float(fields.get("expires_at") or math.inf)
        return OAuthTokens(access_token.strip(), fields["refresh_token"].strip(), expires_at)
    except ValueError, KeyError, TypeError, AttributeError, RecursionError, OverflowError:
        message = "must be JSON with access_token, refresh_token and a numeric expires_at"
        if text.startswith("$"):
            message += "; only a connections file expands a variable, written as ${NAME}"
        raise ValueError(message) from None


INTEGRATION_TYPE = IntegrationType(
    slug="edgetech",
    name="EdgeTech",
    description="Syncs ropeless gear from EdgeTech Trap Tracker to EarthRanger Buoy sites.",
    manufacturer=EDGETECH,
    source_name=TRACKER_NAME,
    address_model=EdgeTechAddress,
    secret_setting="token_json",
    actions=(
        Action(
            "auth",
            ActionRole.AUTH,
            EdgeTechAuth,
            "Check EdgeTech credentials",
            "Calls Trap Tracker and each destination with the saved credentials.",
        ),
        Action(
            "pull_edgetech_observations",
            ActionRole.SYNC,
            EdgeTechSync,
            "EdgeTech sync",
            "Syncs Trap Tracker's gear to every destination.",
            EVERY_3_MINUTES,
        ),
        build_audit_action("Audit EdgeTech gear"),
    ),
    connector_factory=EdgeTechConnector,
    probe_factory=build_probes,
)
