"""The settings of the `rmwhub` type's actions."""

from copy import replace
from typing import Any, override
from urllib.parse import urlsplit

from pydantic import Field, SecretStr, validator

from app.domain.routing import RoutingSettings
from app.integrations.configs import ActionConfig, SiteAuthConfig, SyncConfig, parse_string_list
from app.integrations.rmwhub.upload_sources import UploadSettings, check_upload_from
from app.reconcile.connection import normalize_url

PRODUCTION_URL = "https://ropeless.network/api"
SANDBOX_URL = "https://test.ropeless.network/api"
URL_HINT = f"Production is {PRODUCTION_URL}/ and the hub's sandbox is {SANDBOX_URL}/"


def _build_api_key_field() -> Any:
    return Field(
        ..., title="RMW Hub API key", description="The key that the hub's operators gave you."
    )


class RmwHubAuth(SiteAuthConfig):
    """The credentials that the portal's test button checks."""

    api_key: SecretStr = _build_api_key_field()


class RmwHubAddress(ActionConfig):
    """The hub's URL. It has no default, so that omitting it cannot mix sandbox and production."""

    rmw_url: str = Field(..., title="RMW Hub URL", description=URL_HINT)

    @validator("rmw_url")
    def _validate_url(cls, text: str) -> str:
        url = normalize_url(text)
        has_path = url.count("/") > 2
        return url if has_path else f"{url}/api"


class RmwHubSync(RmwHubAddress, SyncConfig):
    """The settings of the frequent sync, which the daily one uses too."""

    api_key: SecretStr = _build_api_key_field()
    share_with: list[str] = Field(
        [], title="Share with", description="Organisations on the hub that see the uploads."
    )
    download: bool = Field(
        True, title="Download", description="Chart the hub's gear on the destinations."
    )
    download_to: list[str] = Field(
        [],
        title="Download to",
        description="The destinations on which the hub's gear is created. Empty means all.",
    )
    upload: bool = Field(
        True, title="Upload", description="Send the destinations' other gear to the hub."
    )
    upload_from: list[str] = Field(
        [],
        title="Upload from",
        description="Destination names. Empty means all, except those named like test sites.",
    )
    upload_exclude: list[str] = Field(
        [],
        title="Exclude from upload",
        description=(
            "Manufacturers, serials or EdgeTech user IDs. Their gear stays on the destinations, "
            "and is withdrawn from the hub."
        ),
    )
    send_observations: bool = Field(
        False,
        title="Send observations",
        description="Also send each deploy and haul to Gundi as observations.",
    )

    @validator("share_with", "upload_from", "download_to", "upload_exclude", pre=True)
    def _parse_lists(cls, value: Any) -> Any:
        return parse_string_list(value)

    @override
    def build_routing_settings(self) -> RoutingSettings:
        return replace(
            super().build_routing_settings(),
            download_to=tuple(self.download_to),
            upload_exclude=tuple(self.upload_exclude),
        )

    def build_upload_settings(self) -> UploadSettings:
        host = (urlsplit(self.rmw_url).hostname or "").removeprefix("www.").removesuffix(".")
        is_production_hub = host == urlsplit(PRODUCTION_URL).hostname
        return UploadSettings(self.upload, self.upload_from, is_production_hub)

    @override
    def check_site_names(self, names: list[str]) -> None:
        check_upload_from(self.upload_from, names)
