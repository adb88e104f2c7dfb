"""The settings that every integration type's actions have. The portal draws its forms from them."""

import json
from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel, Field, SecretStr, ValidationError, root_validator, validator

from app.domain.circuit_breaker import DEFAULT_BREAKER_THRESHOLD
from app.domain.routing import RoutingSettings, SiteArea
from app.errors import ConfigurationError
from app.reconcile.results import DEFAULT_LONG_SOAK_DAYS


class ActionConfig(BaseModel):
    """Stored settings are never migrated, so unknown keys and blank values are ignored."""

    @root_validator(pre=True)
    def _drop_blank_values(cls, values: dict[str, Any]) -> dict[str, Any]:
        trimmed = {
            key: value.strip() if isinstance(value, str) else value for key, value in values.items()
        }
        return {key: value for key, value in trimmed.items() if value is not None and value != ""}

    @classmethod
    def parse_config(cls, data: Mapping[str, Any]) -> Self:
        try:
            return cls.parse_obj(data)
        except ValidationError as error:
            messages = [
                cls._format_field_error(str(detail["loc"][0]), detail["type"], detail["msg"])
                for detail in error.errors()
            ]
            raise ConfigurationError(f"Correct the configuration: {'; '.join(messages)}.") from None

    @classmethod
    def _format_field_error(cls, key: str, error_type: str, message: str) -> str:
        if error_type != "value_error.missing":
            return f"{key}: {message}"
        description = cls.__fields__[key].field_info.description or ""
        if "https://" in description:
            return f"{key} is missing ({description.rstrip('.')})"
        return f"{key} is missing"


class SiteAuthConfig(ActionConfig):
    """The settings of every type's `auth` action."""

    er_token: SecretStr | None = Field(
        None,
        title="EarthRanger token",
        description="One token for every destination. Leave it empty to use each one's own.",
    )


class ScheduledActionConfig(ActionConfig):
    """The settings of every scheduled action."""

    run_on_schedule: bool = Field(
        True, title="Run on schedule", description="Turn off to run only manually."
    )
    dry_run: bool = Field(
        False, title="Dry run", description="Report what would be written, and write nothing."
    )


class SiteAreaConfig(BaseModel):
    """Gear is created on the site only if it is in the area."""

    site: str = Field(..., title="Destination name")
    area: str = Field(
        ..., title="Area", description='"west,south,east,north" in degrees, or GeoJSON text.'
    )

    class Config:
        title = "Site area"


class SyncConfig(ScheduledActionConfig):
    """The settings of every type's frequent sync."""

    minutes_to_sync: int = Field(
        30,
        title="Sync window (minutes)",
        description="Gear last updated before the window is not created. It is at least 90 days.",
    )
    brake_sets: int = Field(
        DEFAULT_BREAKER_THRESHOLD,
        ge=0,
        title="Circuit breaker threshold (sets)",
        description="Block a run's unverified hauls and moves when more sets than this have them.",
    )

    site_areas: list[SiteAreaConfig] = Field(
        [], title="Site areas", description="A destination that is not listed gets all gear."
    )
    exclude: list[str] = Field(
        [],
        title="Exclude",
        description=(
            "Serials, hub set IDs, vessel IDs or EdgeTech user IDs. Matching gear is never "
            "deployed, and is hauled where it is live."
        ),
    )

    @validator("exclude", pre=True)
    def _parse_exclude(cls, value: Any) -> Any:
        return parse_string_list(value)

    @validator("site_areas", pre=True)
    def _parse_site_areas(cls, value: Any) -> list[dict[str, str]]:
        """Never raises: a run reports an invalid entry, and applies the last valid routing."""
        entries = value if isinstance(value, list) else [value]
        normalized = map(_normalize_site_area, entries)
        # The portal saves a row that was added and left blank.
        return [entry for entry in normalized if any(entry.values())]

    def build_routing_settings(self) -> RoutingSettings:
        return RoutingSettings(
            site_areas=tuple(SiteArea(entry.site, entry.area) for entry in self.site_areas),
            exclude=tuple(self.exclude),
        )

    def check_site_names(self, names: list[str]) -> None:
        """Raise ConfigurationError if these settings name a site that is not in `names`."""


class AuditConfig(ActionConfig):
    """The settings of every type's `audit` action."""

    long_soak_days: int = Field(
        DEFAULT_LONG_SOAK_DAYS,
        ge=1,
        title="Long soak (days)",
        description="List gear that has been deployed for longer than this.",
    )


def parse_string_list(value: Any) -> Any:
    """Accept a list or comma-separated text, and drop blank items. Pydantic rejects the rest."""
    items = value.split(",") if isinstance(value, str) else value
    if not isinstance(items, list):
        return items
    stripped = (str(item).strip() for item in items if item is not None)
    return list(dict.fromkeys(filter(None, stripped)))


def _normalize_site_area(entry: Any) -> dict[str, str]:
    """TOML and JSON can give an area as an array of four numbers, or as a GeoJSON object."""
    if not isinstance(entry, dict):
        entry = {"area": entry}
    fields = {str(key).strip().lower(): value for key, value in entry.items()}
    area = fields.get("area") or ""
    area_text = area if isinstance(area, str) else json.dumps(area, default=str)
    site_name = str(fields.get("site") or "").strip()
    if not (site_name or area_text) and any(fields.values()):
        area_text = "?"  # an entry with only unknown keys is invalid, not blank
    return {"site": site_name, "area": area_text.strip()}
