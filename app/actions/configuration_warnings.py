"""Common configuration mistakes that no request to a service would reveal."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from pydantic import SecretStr

from app.errors import ConfigurationError
from app.integrations.registry import get_integration_type
from app.reconcile.connection import Connection
from app.reconcile.request import ActionRole
from app.settings import Settings

# A secret is a token, or JSON with tokens in it.
_BEARER_PREFIX = re.compile(r'(^|")\s*bearer\s+[^\s"]', re.IGNORECASE)
_VARIABLE_NAME = re.compile(r'(^|")\s*\$(\{\w+\}|[A-Za-z_]\w*)\s*("|$)')


def list_configuration_warnings(connections: Sequence[Connection], settings: Settings) -> list[str]:
    warnings = [
        *_find_malformed_secrets(connections, settings),
        *_find_conflicting_writers(connections),
        *_find_observation_conflicts(connections),
    ]
    return list(dict.fromkeys(warnings))


def _find_malformed_secrets(connections: Sequence[Connection], settings: Settings) -> Iterator[str]:
    secrets = [secret for connection in connections for secret in _iter_secrets(connection)]
    tokens = {"API_TOKEN": settings.api_token, "API_READ_TOKEN": settings.api_read_token}
    secrets += [(name, token.get_secret_value()) for name, token in tokens.items() if token]
    for name, value in secrets:
        if _BEARER_PREFIX.search(value):
            yield f'{name} starts with "Bearer ". Give only the token after it.'
        if _VARIABLE_NAME.search(value):
            yield (
                f"{name} looks like the name of a variable, not its value. "
                "Only a connections file expands one, written as ${NAME}."
            )


def _iter_secrets(connection: Connection) -> Iterator[tuple[str, str]]:
    """Yield the label and the value of each secret."""
    for action in get_integration_type(connection.type).actions:
        config = connection.configs.get(action.id, {})
        for key, field in action.config_model.__fields__.items():
            if field.type_ is SecretStr and isinstance(config.get(key), str):
                yield f"{connection.name}: {key}", config[key]
    for site in connection.destinations:
        yield f"{connection.name}: the token for {site.name}", site.token or ""


def _find_conflicting_writers(connections: Sequence[Connection]) -> Iterator[str]:
    writer_names: dict[tuple[str, str], list[str]] = defaultdict(list)
    for connection in filter(_is_site_writer, connections):
        manufacturer = get_integration_type(connection.type).manufacturer
        for url in dict.fromkeys(site.url for site in connection.sites if site.url):
            writer_names[manufacturer, url].append(connection.name)
    for (manufacturer, url), names in writer_names.items():
        if len(names) > 1:
            yield (
                f"{' and '.join(names)} each write {manufacturer} gear to {url}. Each reports the "
                "other's sets as orphaned, and they may undo each other's writes. Keep one, or "
                "give them different sites."
            )


def _find_observation_conflicts(connections: Sequence[Connection]) -> Iterator[str]:
    for connection in filter(_is_site_writer, connections):
        if connection.sites and _parse_sync_settings(connection).get("send_observations"):
            site_names = ", ".join(site.name for site in connection.sites)
            yield (
                f"{connection.name} has send_observations on. Observations conflict with the gear "
                "API, which already records each deploy and haul, on a site that receives both. "
                f"Turn it off unless Gundi routes none to {site_names}."
            )


def _is_site_writer(connection: Connection) -> bool:
    settings = _parse_sync_settings(connection)
    if not connection.is_enabled or not settings:
        return False
    return not settings["dry_run"] and settings.get("download", True)


def _parse_sync_settings(connection: Connection) -> dict[str, Any]:
    """Return no settings if they are invalid, which the connection's checks report."""
    action = get_integration_type(connection.type).get_action(ActionRole.SYNC)
    try:
        return action.config_model.parse_config(connection.configs.get(action.id, {})).dict()
    except ConfigurationError:
        return {}
