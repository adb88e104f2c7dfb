"""Loads connections from a TOML file, and validates them with the portal's configuration models."""

import os
import re
import tomllib
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from cronsim import CronSim, CronSimError

from app.errors import ConfigurationError, NotFoundError
from app.integrations.base import IntegrationType
from app.integrations.configs import SyncConfig
from app.integrations.registry import INTEGRATION_TYPES
from app.reconcile.connection import Connection, Destination, normalize_site_url
from app.reconcile.request import ActionRole
from app.transport.deadline import Deadline
from app.transport.decoding import MAX_NESTING_DEPTH, is_nested_too_deeply

_CONNECTION_KEYS = ("name", "type", "site", "schedule", "enabled")
_LETTER_PATTERN = re.compile(r"[^\W\d]")
_VARIABLE_PATTERN = re.compile(r"\$\{(\w+)\}")


class FileDirectory:
    """Reads the file for each run, so an edit needs no restart. Only changed text is parsed."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._cached_text: str | None = None
        self._cached_tables: dict[str, tuple[dict[str, Any], int]] = {}

    async def get_connection(self, connection_id: str, deadline: Deadline) -> Connection:
        return self.load_connection(connection_id)

    def load_connection(self, name: str) -> Connection:
        """An error in another connection does not affect this one."""
        with self._wrap_file_errors():
            tables = self._load_tables()
            if (key := name.strip().lower()) in tables:
                return _parse_connection(*tables[key], self.path.parent)
        raise NotFoundError(
            f"{self.path} has no connection {name!r}.{_format_suggestion(name, tables)}"
        )

    def list_names(self) -> list[str]:
        with self._wrap_file_errors():
            return list(self._load_tables())

    def list_connections(self) -> list[Connection]:
        with self._wrap_file_errors():
            return [
                _parse_connection(table, number, self.path.parent)
                for table, number in self._load_tables().values()
            ]

    def _load_tables(self) -> dict[str, tuple[dict[str, Any], int]]:
        """Return each connection's table and 1-based number, by its name in lower case."""
        text = self.path.read_text("utf-8-sig")
        if text != self._cached_text:
            document = _normalize_keys(_parse_toml(text), ("connection",))
            tables = _get_tables(document, "connection")
            names = [_get_table_name(table) or f"number {number}" for number, table in tables]
            _reject_duplicate_names("connection", names)
            self._cached_tables = {
                name.lower(): (table, number)
                for name, (number, table) in zip(names, tables, strict=True)
            }
            self._cached_text = text
        return self._cached_tables

    @contextmanager
    def _wrap_file_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise ConfigurationError(f"{self.path} cannot be read: {error.strerror}.") from None
        except UnicodeError:
            raise ConfigurationError(f"{self.path} is not UTF-8 text. Save it as UTF-8.") from None
        except tomllib.TOMLDecodeError as error:
            raise ConfigurationError(
                f"{self.path} is not valid TOML: {error}. "
                "Look for curly quotes or non-breaking spaces there."
            ) from None
        except ConfigurationError as error:
            raise ConfigurationError(f"{self.path}: {error}") from None


def _parse_toml(text: str) -> dict[str, Any]:
    nesting_error = ConfigurationError(
        f"a value is nested past the limit of {MAX_NESTING_DEPTH} levels."
    )
    try:
        document = tomllib.loads(text)
    except RecursionError:  # tomllib has no depth parameter, and overflows only far past the limit
        raise nesting_error from None
    if is_nested_too_deeply(document):
        raise nesting_error
    return document


def _parse_connection(table: dict[str, Any], number: int, directory: Path) -> Connection:
    try:
        integration = _find_integration_type(table)
        table = _normalize_keys(table, [*_CONNECTION_KEYS, *integration.setting_names])
        site_tables = _get_tables(table, "site", "connection.")
        sites = tuple(_parse_site(site, site_number) for site_number, site in site_tables)
        _reject_duplicate_names("site", [site.name for site in sites])
        settings = {
            key: _expand_variables(key, value)
            for key, value in table.items()
            if key not in _CONNECTION_KEYS
        }
        is_enabled = table.get("enabled", True)
        if not isinstance(is_enabled, bool):
            raise ConfigurationError("enabled must be true or false, without quotes.")
        name = _get_string(table, "name")
        configs = _build_action_configs(integration, settings, sites)
        schedule = None
        if "schedule" in table:
            schedule = _validate_crontab(_get_string(table, "schedule"))
    except ConfigurationError as error:
        label = _format_table_label(table, number)
        raise ConfigurationError(f"connection {label}: {error}") from None
    area_paths = _find_area_paths(SyncConfig.parse_config(settings), directory)
    return Connection(
        name.lower(), name, integration.slug, configs, sites, is_enabled, schedule, area_paths
    )


def _find_integration_type(table: dict[str, Any]) -> IntegrationType:
    integrations = {integration.slug: integration for integration in INTEGRATION_TYPES}
    valid_keys = list(_CONNECTION_KEYS)
    for integration in INTEGRATION_TYPES:
        valid_keys += integration.setting_names
    slug = _get_string(_normalize_keys(table, valid_keys), "type").lower()
    if slug not in integrations:
        suggestion = _format_suggestion(slug, integrations)
        raise ConfigurationError(f"type {slug!r} is unknown.{suggestion}")
    return integrations[slug]


def _find_area_paths(config: SyncConfig, directory: Path) -> dict[str, Path]:
    """An area that has a letter and is not GeoJSON is a path, relative to `directory`."""
    return {
        entry.area: directory / os.path.expanduser(entry.area)  # noqa: PTH111 (never raises)
        for entry in config.site_areas
        if _LETTER_PATTERN.search(entry.area) and "{" not in entry.area[:2]
    }


def _build_action_configs(
    integration: IntegrationType, settings: dict[str, Any], sites: tuple[Destination, ...]
) -> dict[str, Any]:
    """Validate `settings`, and return each action's part of them by action ID."""
    configs = {}
    values: dict[str, Any] = {}
    for action in map(integration.get_action, (ActionRole.AUTH, ActionRole.SYNC, ActionRole.AUDIT)):
        configs[action.id] = {
            key: value for key, value in settings.items() if key in action.config_model.__fields__
        }
        config = action.config_model.parse_config(configs[action.id])
        if isinstance(config, SyncConfig):
            config.check_site_names([site.name for site in sites])
        values |= config.dict()
    if values.get("send_observations"):
        raise ConfigurationError(
            "send_observations needs a connection in the Gundi portal. Remove it."
        )
    tokenless_sites = [site.name for site in sites if not site.token]
    if tokenless_sites and not values["er_token"]:
        raise ConfigurationError(
            f"site {tokenless_sites[0]!r}: token is missing. "
            "Give it one, or give the connection an er_token."
        )
    return configs


def _parse_site(table: dict[str, Any], number: int) -> Destination:
    try:
        table = _normalize_keys(table, ("name", "url", "token"))
        return Destination(
            _get_string(table, "name"),
            normalize_site_url(_get_string(table, "url")),
            _get_string(table, "token", is_required=False) or None,
        )
    except ValueError as error:
        label = _format_table_label(table, number)
        raise ConfigurationError(f"site {label}: url {error}.") from None
    except ConfigurationError as error:
        raise ConfigurationError(f"site {_format_table_label(table, number)}: {error}") from None


def _normalize_keys(table: dict[str, Any], valid_keys: Collection[str]) -> dict[str, Any]:
    normalized_table: dict[str, Any] = {}
    for raw_key, value in table.items():
        key = raw_key.strip().lower().replace("-", "_")
        if key not in valid_keys:
            raise ConfigurationError(
                f"{raw_key!r} is not a key here.{_format_suggestion(key, valid_keys)}"
            )
        if key in normalized_table:
            raise ConfigurationError(f"{key} is given twice, in different spellings.")
        normalized_table[key] = value
    return normalized_table


def _get_tables(
    table: dict[str, Any], key: str, prefix: str = ""
) -> list[tuple[int, dict[str, Any]]]:
    """Return the tables under `key`, numbered from 1. A single [table] counts as an array."""
    tables = table.get(key)
    if isinstance(tables, dict):
        tables = [tables]
    if (
        not tables
        or not isinstance(tables, list)
        or not all(isinstance(item, dict) for item in tables)
    ):
        raise ConfigurationError(f"it has no {key}. Add a [[{prefix}{key}]] section.")
    return list(enumerate(tables, 1))


def _get_string(table: dict[str, Any], key: str, is_required: bool = True) -> str:
    value = _expand_variables(key, table.get(key, ""))
    if not isinstance(value, str):
        raise ConfigurationError(f"{key} must be text in quotes.")
    if is_required and not value.strip():
        raise ConfigurationError(f"{key} is missing.")
    return value.strip()


def _expand_variables(key: str, value: Any) -> Any:
    def get_variable(match: re.Match[str]) -> str:
        name = match[1]
        if not os.environ.get(name):
            raise ConfigurationError(
                f"{key} needs the environment variable {name}, which is not set."
            )
        return os.environ[name]

    if isinstance(value, dict):
        return {name: _expand_variables(key, item) for name, item in value.items()}
    if isinstance(value, list):
        return [_expand_variables(key, item) for item in value]
    if isinstance(value, str):
        return _VARIABLE_PATTERN.sub(get_variable, value)
    return value


def _validate_crontab(text: str) -> str:
    try:
        next(CronSim(text, datetime.now(UTC)))
    except (CronSimError, StopIteration) as error:
        raise ConfigurationError(
            f'schedule is not a crontab such as "* * * * *": {error}.'
        ) from None
    return text


def _reject_duplicate_names(table_name: str, names: list[str]) -> None:
    counts = Counter(name.lower() for name in names)
    duplicates = [name for name in names if counts[name.lower()] > 1]
    if duplicates:
        raise ConfigurationError(
            f"more than one {table_name} is named {duplicates[0]!r}. Rename one."
        )


def _get_table_name(table: dict[str, Any]) -> str:
    name = next((value for key, value in table.items() if key.strip().lower() == "name"), "")
    return _expand_variables("name", name).strip() if isinstance(name, str) else ""


def _format_table_label(table: dict[str, Any], number: int) -> str:
    return repr(name) if (name := _get_table_name(table)) else f"number {number}"


def _format_suggestion(word: str, choices: Collection[str]) -> str:
    matches = get_close_matches(word.lower(), list(choices), n=1)
    if matches:
        return f" Did you mean {matches[0]!r}?"
    return f" Choose from: {', '.join(dict.fromkeys(choices))}."
