"""Settings from environment variables.

A blank variable counts as unset. An env file is read only if GUNDI_CLIENT_ENVFILE names it.
"""

import logging
import os
import re
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from uuid import UUID

from dotenv import dotenv_values
from pydantic import BaseSettings, Field, SecretStr, ValidationError, validator

from app.errors import ConfigurationError

ENV_FILE_VARIABLE = "GUNDI_CLIENT_ENVFILE"


def get_nonblank_variables() -> dict[str, str]:
    """The environment without its blank variables."""
    return {name: value for name, value in os.environ.items() if value.strip()}


def _read_environment(settings: BaseSettings) -> dict[str, str]:
    """Read each field from its first non-blank variable. pydantic's source stops at a blank one."""
    variables = {name.lower(): value for name, value in get_nonblank_variables().items()}
    values: dict[str, str] = {}
    for field in settings.__fields__.values():
        for name in field.field_info.extra["env_names"]:
            if name in variables:
                values.setdefault(field.name, variables[name])
    return values


def _build_oauth_field(name: str) -> Any:
    return Field(None, env=[f"{prefix}_{name}" for prefix in ("GUNDI_OAUTH", "OAUTH", "KEYCLOAK")])


class Settings(BaseSettings):
    """Each field is set by the variable of its name, in upper case."""

    api_token: SecretStr | None = None
    api_read_token: SecretStr | None = None
    google_callers: str = ""
    trust_cloud_run_iam: bool = False
    k_service: str | None = None

    dry_run: bool = False
    max_action_execution_time: float = Field(270, gt=0)
    edgetech_token_url: str = "https://trap-tracker.auth0.com/oauth/token"
    log_level: str = Field("INFO", env=["LOGGING_LEVEL", "LOG_LEVEL"])

    state_dir: Path = Path("~/.local/state/gearsync")
    redis_url: SecretStr | None = None
    redis_host: str | None = None
    redis_port: int = Field(6379, ge=1, le=65535)
    redis_state_db: int = Field(0, ge=0)

    alert_urls: SecretStr | None = None
    heartbeat_url: SecretStr | None = None
    stale_after_seconds: int | None = Field(None, gt=0)
    monitored_integrations: str = ""

    gundi_api_base_url: str | None = None
    sensors_api_base_url: str | None = None
    oauth_issuer: str | None = _build_oauth_field("ISSUER")
    oauth_client_id: str | None = _build_oauth_field("CLIENT_ID")
    oauth_client_secret: SecretStr | None = _build_oauth_field("CLIENT_SECRET")
    oauth_audience: str | None = _build_oauth_field("AUDIENCE")

    gcp_project_id: str | None = None
    integration_events_topic: str = "integration-events"
    pubsub_emulator_host: str | None = None

    register_on_start: bool = False
    integration_service_url: str | None = None
    integration_type_slug: str | None = None
    integration_type_name: str | None = None
    integration_type_description: str | None = None

    class Config:
        @classmethod
        def customise_sources(cls, init_settings: Any, **_: Any) -> tuple[Any, ...]:
            return init_settings, _read_environment

    @property
    def is_redis_configured(self) -> bool:
        return bool(self.redis_url or self.redis_host)

    @property
    def monitored_integration_ids(self) -> list[str]:
        return self.monitored_integrations.split()

    @validator("*", pre=True)
    def _replace_blank_with_default(cls, value: Any, field: Any) -> Any:
        if not isinstance(value, str):
            return value
        return value.strip() or field.default

    @validator("gundi_api_base_url", "sensors_api_base_url")
    def _strip_trailing_slash(cls, url: str | None) -> str | None:
        return url and url.rstrip("/")

    @validator("redis_url")
    def _validate_redis_url(cls, url: SecretStr | None) -> SecretStr | None:
        return _validate_url_scheme(url, "redis", "rediss")

    @validator("heartbeat_url")
    def _validate_heartbeat_url(cls, url: SecretStr | None) -> SecretStr | None:
        return _validate_url_scheme(url, "https", "http")

    @validator("monitored_integrations")
    def _normalize_integration_ids(cls, text: str) -> str:
        integration_ids = []
        for number, word in enumerate(re.findall(r"[^\s,;\"'\[\]]+", text), 1):
            try:
                integration_ids.append(str(UUID(word)))
            except ValueError:
                raise ValueError(
                    f"entry {number} is not a UUID; list the portal's integration IDs, "
                    "separated by commas or spaces"
                ) from None
        return " ".join(integration_ids)

    @validator("log_level")
    def _validate_log_level(cls, level: str) -> str:
        if level.upper() not in logging.getLevelNamesMapping():
            raise ValueError("use DEBUG, INFO, WARNING or ERROR")
        return level.upper()


def _validate_url_scheme(url: SecretStr | None, *schemes: str) -> SecretStr | None:
    if url is None:
        return None
    text = url.get_secret_value()
    try:
        parts = urlsplit(text)
        is_valid = parts.scheme in schemes and bool(parts.netloc)
    except ValueError:  # its text may quote the secret
        is_valid = False
    if not is_valid:
        prefixes = " or ".join(f"{scheme}://" for scheme in schemes)
        raise ValueError(f"must be a URL that starts with {prefixes}")
    return SecretStr(parts.scheme + text[len(parts.scheme) :])


def _load_env_file() -> None:
    """Add the env file's variables to os.environ, for connections files and the Gundi library."""
    variables = get_nonblank_variables()
    if ENV_FILE_VARIABLE not in variables:
        return
    path = Path(variables[ENV_FILE_VARIABLE].strip()).expanduser()
    try:
        with path.open(encoding="utf-8-sig") as stream:
            file_variables = dotenv_values(stream=stream)
    except (OSError, UnicodeDecodeError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8 text"
        raise ConfigurationError(
            f"{ENV_FILE_VARIABLE} names {path}, which cannot be read: {cause}."
        ) from None
    os.environ.update(
        {name: value for name, value in file_variables.items() if value and name not in variables}
    )


def load_settings() -> Settings:
    _load_env_file()
    try:
        return Settings()
    except ValidationError as error:
        details = [f"{str(item['loc'][0]).upper()}: {item['msg']}" for item in error.errors()]
        raise ConfigurationError(f"Fix the environment. {'; '.join(details)}.") from None
