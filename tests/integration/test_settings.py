"""Environment variables, as a subprocess loads them."""

import json
import subprocess
import sys

import pytest

from app.sandbox.service_process import build_isolated_environment

PRINT_SETTINGS_PROGRAM = """
import json, logging
import app.main
from app.errors import ConfigurationError
from app.gundi.client_loader import import_gundi_client
from app.settings import load_settings
try:
    load_settings()
    library = import_gundi_client().settings
    library_values = [library.GUNDI_API_SSL_VERIFY, library.OAUTH_TOKEN_URL]
    output = load_settings().dict() | {"library": library_values}
except ConfigurationError as error:
    output = {"error": str(error)}
print(json.dumps(output, default=str))
"""


@pytest.fixture
def load_settings(tmp_path):
    """Return a function that loads settings in a directory whose parent has a .env file."""
    (tmp_path / ".env").write_text(
        "TRUST_CLOUD_RUN_IAM=true\nREDIS_PORT=1\nREDIS_STATE_DB=1\nLOG_LEVEL=\n"
    )
    (tmp_path / "child").mkdir()

    def load_in_subprocess(**variables):
        environment = build_isolated_environment(tmp_path, {})
        del environment["GUNDI_CLIENT_ENVFILE"]
        command = [sys.executable, "-c", PRINT_SETTINGS_PROGRAM]
        return json.loads(
            subprocess.check_output(command, env=environment | variables, cwd=tmp_path / "child")
        )

    return load_in_subprocess


def test_env_file_is_read_only_if_configured(load_settings):
    assert load_settings()["trust_cloud_run_iam"] is False
    settings = load_settings(GUNDI_CLIENT_ENVFILE="../.env", REDIS_PORT="2", REDIS_STATE_DB=" ")
    assert settings["trust_cloud_run_iam"] is True
    assert settings["redis_port"] == 2
    assert settings["redis_state_db"] == 1
    assert "names .env, which cannot be read" in load_settings(GUNDI_CLIENT_ENVFILE=".env")["error"]


def test_blank_variable_is_unset_for_aliases_and_gundi_library(load_settings):
    blank_names = [
        "GUNDI_CLIENT_ENVFILE",
        "LOG_LEVEL",
        "GUNDI_API_SSL_VERIFY",
        "GUNDI_OAUTH_ISSUER",
        "GUNDI_OAUTH_TOKEN_URL",
        "REDIS_URL",
    ]
    settings = load_settings(
        **dict.fromkeys(blank_names, " "), KEYCLOAK_ISSUER="issuer", OAUTH_TOKEN_URL="url"
    )
    assert settings["oauth_issuer"] == "issuer"
    assert settings["log_level"] == "INFO"
    assert settings["redis_url"] is None
    assert settings["library"] == [True, "url"]
    assert settings["trust_cloud_run_iam"] is False


def test_invalid_variables_are_reported_by_name_without_values(load_settings):
    invalid_variables = {
        "REDIS_URL": ":s3cret@redis",
        "HEARTBEAT_URL": "hc.example/s3cret",
        "STALE_AFTER_SECONDS": "0",
    }
    error = load_settings(**invalid_variables)["error"]
    assert all(name in error for name in invalid_variables)
    assert "s3cret" not in error
    assert "GUNDI_API_SSL_VERIFY" in load_settings(GUNDI_API_SSL_VERIFY="perhaps")["error"]
