"""Parsing and validation of the connections file."""

import json
from pathlib import Path

import pytest

from app.actions.connections_file import FileDirectory
from app.errors import ConfigurationError
from app.integrations.edgetech.actions import EdgeTechAuth
from app.integrations.rmwhub.actions import RmwHubSync

EXAMPLE = (Path(__file__).parents[2] / "gearsync.example.toml").read_text()


@pytest.fixture
def load_connections(tmp_path, monkeypatch):
    variables = {
        "RMW_API_KEY": "s3cret",
        "BUOY_TOKEN": " s3cret\n",
        "EDGETECH_CLIENT_ID": "id",
        "EDGETECH_TOKEN_JSON": '{"refresh_token": "s3cret"}',
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)

    def load(text, encoding="utf-8"):
        (tmp_path / "file.toml").write_bytes(text.encode(encoding))
        return FileDirectory(tmp_path / "file.toml").list_connections()

    return load


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("", ""),
        ("\n", "\r\n"),
        ("# Connections", "\ufeff# Connections"),
        ('type = "rmwhub"', 'Type = " RMWHub "'),
        ("api_key", "API-Key"),
        ("buoy.example.org", "Buoy.Example.org/"),
        ("buoy.example.org", "buoy.example.org/api/v1.0/"),
        ("ropeless.network/api/", "ropeless.network"),
        ("[[connection.site]]", "[connection.site]"),
        ('"${EDGETECH_TOKEN_JSON}"', '{ refresh_token = "${RMW_API_KEY}" }'),
    ],
)
def test_example_parses_identically_in_each_file_format(load_connections, old, new):
    hub, edgetech = load_connections(EXAMPLE.replace(old, new))
    config = RmwHubSync.parse_config(hub.configs["pull_observations"])
    (site,) = hub.destinations
    assert hub.type == "rmwhub"
    assert config.api_key.get_secret_value() == "s3cret"
    assert config.rmw_url == "https://ropeless.network/api"
    assert site.name == "Buoy Prod"
    assert site.url == "https://buoy.example.org"
    assert site.token == "s3cret"
    auth = EdgeTechAuth.parse_config(edgetech.configs["auth"])
    assert json.loads(auth.token_json.get_secret_value()) == {"refresh_token": "s3cret"}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "rmw_url",
            "rmw_uri",
            "connection 'hub': 'rmw_uri' is not a key here. Did you mean 'rmw_url'?",
        ),
        (
            "\ntoken =",
            "\ntokn =",
            "connection 'hub': site 'Buoy Prod': 'tokn' is not a key here. Did you mean 'token'?",
        ),
        ('"rmwhub"', '"rmw"', "Did you mean 'rmwhub'?"),
        ("[[connection]]", "[[connections]]", "Did you mean 'connection'?"),
        (
            "RMW_API_KEY",
            "UNSET_KEY",
            "connection 'hub': api_key needs the environment variable UNSET_KEY",
        ),
        (
            "api_key =",
            "# api_key =",
            "connection 'hub': Correct the configuration: api_key is missing",
        ),
        (
            "rmw_url =",
            "# rmw_url =",
            "rmw_url is missing (Production is https://ropeless.network/api/ and the hub's",
        ),
        ("# brake_sets = 10", "brake_sets = -1", "brake_sets: ensure this value is greater"),
        ("\ntoken =", "\n# token =", "site 'Buoy Prod': token is missing"),
        ("https://buoy", "buoy", "site 'Buoy Prod': url must be a URL"),
        ("# upload = false", 'upload = "sometimes"', "upload: value could not be parsed"),
        ('# upload_from = ["Buoy Prod"]', 'upload_from = ["Prod"]', "upload_from names Prod"),
        ('# schedule = "* * * * *"', 'schedule = "often"', "schedule is not a crontab"),
        (
            "EDGETECH_TOKEN_JSON",
            "RMW_API_KEY",
            "connection 'edgetech': Correct the configuration: token_json: must be JSON",
        ),
        ("${EDGETECH_TOKEN_JSON}", "$EDGETECH_TOKEN_JSON", "written as ${NAME}"),
        ('name = "edgetech"', 'name = "HUB"', "more than one connection"),
        ('name = "hub"', "name = \u201chub\u201d", "line 8"),
    ],
)
def test_validation_error_names_connection_and_key_without_secret(
    load_connections, old, new, message
):
    with pytest.raises(ConfigurationError) as raised:
        load_connections(EXAMPLE.replace(old, new))
    assert message in str(raised.value)
    assert "s3cret" not in str(raised.value)


def test_unsupported_encoding_is_rejected_with_remedy(load_connections):
    with pytest.raises(ConfigurationError, match="Save it as UTF-8"):
        load_connections(EXAMPLE, "utf-16")
