"""Registration of the integration types, and of their settings' forms, with the portal."""

from copy import replace
from typing import Any

from msgspec import Struct, field, to_builtins

from app.errors import ConfigurationError
from app.gundi.portal import PortalClient
from app.integrations.base import Action, IntegrationType
from app.integrations.configs import SiteAuthConfig, SyncConfig
from app.integrations.registry import INTEGRATION_TYPES, get_integration_type
from app.reconcile.connection import normalize_url
from app.reconcile.request import ActionRole
from app.settings import Settings
from app.transport.deadline import Clock, Deadline

_TIMEOUT_SECONDS = 60
_ACTION_TYPES = {
    ActionRole.AUTH: "auth",
    ActionRole.SYNC: "pull",
    ActionRole.DAILY: "pull",
    ActionRole.AUDIT: "generic",
}
_CRON_FIELDS = ("minute", "hour", "day_of_month", "month_of_year", "day_of_week")
_COMMON_FIELDS = (*SiteAuthConfig.__fields__, *SyncConfig.__fields__)


class RegisteredType(Struct, frozen=True):
    """An integration type, with its actions in the portal's format."""

    name: str
    slug: str = field(name="value")
    description: str
    actions: list[dict[str, Any]]


async def register_integration_types(
    portal: PortalClient, settings: Settings, service_url: str | None = None
) -> list[str]:
    """Register every type, or the one of INTEGRATION_TYPE_SLUG. Return their slugs."""
    if settings.dry_run:
        raise ConfigurationError(
            "DRY_RUN is on, and registering would point the portal at this service. Turn it off."
        )
    url = (service_url or settings.integration_service_url or "").strip()
    try:
        has_path = normalize_url(url).count("/") > 2
    except ValueError as error:
        raise ConfigurationError(
            f"The service's URL {error}. Give --service-url or INTEGRATION_SERVICE_URL."
        ) from None
    if has_path and not url.endswith("/"):
        raise ConfigurationError(
            "The portal drops a service URL's path unless it ends in a slash. Add one."
        )

    deadline = Deadline(_TIMEOUT_SECONDS, Clock())
    registered_types = _select_types(settings)
    for registered_type in registered_types:
        payload = to_builtins(registered_type) | {"service_url": url}
        await portal.register_integration_type(payload, deadline)
    return [registered_type.slug for registered_type in registered_types]


def describe_integration_type(integration: IntegrationType) -> RegisteredType:
    actions = [_build_action_payload(action) for action in integration.actions]
    return RegisteredType(integration.name, integration.slug, integration.description, actions)


def _select_types(settings: Settings) -> list[RegisteredType]:
    if not settings.integration_type_slug:
        return list(map(describe_integration_type, INTEGRATION_TYPES))
    default = describe_integration_type(get_integration_type(settings.integration_type_slug))
    name = settings.integration_type_name or default.name
    description = settings.integration_type_description or default.description
    return [replace(default, name=name, description=description)]


def _build_action_payload(action: Action) -> dict[str, Any]:
    schema = {
        **action.config_model.schema(),
        "title": action.name,
        "description": action.description,
        "is_executable": True,
    }
    properties = schema["properties"]
    required_names = schema.get("required", ())
    ui_schema: dict[str, Any] = {
        name: {"ui:widget": "password"}
        for name, property_schema in properties.items()
        if property_schema.get("format") == "password"
    }
    # Required settings come first, and those that every type has come last.
    ui_schema["ui:order"] = sorted(
        properties, key=lambda name: (name not in required_names, name in _COMMON_FIELDS)
    )

    payload = {
        "type": _ACTION_TYPES[action.role],
        "value": action.id,
        "name": action.name,
        "description": action.description,
        "schema": schema,
        "ui_schema": ui_schema,
        "is_periodic_action": action.crontab is not None,
    }
    if action.crontab:
        cron_fields = dict(zip(_CRON_FIELDS, action.crontab.split(), strict=True))
        payload["crontab_schedule"] = {**cron_fields, "tz_offset": 0}
    return payload
