"""Each environment variable that 1.1.0 documented is still read.

deployment.py relies on the rest in every test: PORT, API_TOKEN, STATE_DIR, ALERT_URLS,
EDGETECH_TOKEN_URL, REDIS_URL, GUNDI_API_BASE_URL, SENSORS_API_BASE_URL and PUBSUB_EMULATOR_HOST.
test_released_interface.py uses GEARSYNC_CONFIG.
"""

import json
from urllib.parse import parse_qs

import pytest
from redis import Redis

from tests.compatibility.deployment import DAY, SANDBOX_URL, START_TIME, Deployment, wait_until

SERVICE_URL = "https://gearsync.example.org"


@pytest.fixture
def deployment(tmp_path):
    with Deployment(tmp_path, ["Buoy Prod"]) as deployment:
        yield deployment


@pytest.mark.parametrize(
    "name", ["MAX_ACTION_EXECUTION_TIME", "LOGGING_LEVEL", "LOG_LEVEL", "GUNDI_CLIENT_ENVFILE"]
)
def test_invalid_value_fails_the_command(deployment, name):
    result = deployment.run_command("history", **{name: "invalid"})

    assert result.returncode == 2
    assert name.replace("LOGGING", "LOG") in result.stderr.replace("LOGGING", "LOG")


@pytest.mark.parametrize("prefix", ["GUNDI_OAUTH", "OAUTH", "KEYCLOAK"])
def test_portal_credentials_are_read_under_each_prefix(deployment, prefix):
    for suffix in ("ISSUER", "CLIENT_ID", "CLIENT_SECRET"):
        deployment.variables[f"{prefix}_{suffix}"] = deployment.variables.pop(f"KEYCLOAK_{suffix}")

    result = deployment.run_command(
        "register", "--service-url", SERVICE_URL, **{f"{prefix}_AUDIENCE": "portal"}
    )

    form = parse_qs(deployment.find_requests("POST", "/realm/token")[0].body)
    assert result.returncode == 0
    assert form["client_id"] == ["gearsync"]
    assert form["audience"] == ["portal"]


def test_registration_variables(deployment):
    variables = {
        "REGISTER_ON_START": "true",
        "INTEGRATION_SERVICE_URL": SERVICE_URL,
        "INTEGRATION_TYPE_SLUG": "edgetech",
        "INTEGRATION_TYPE_NAME": "Trap Tracker",
    }
    registered_types = deployment.sandbox.portal.types

    with deployment.run_service(**variables):
        wait_until(lambda: registered_types, "no type was registered")

    assert list(registered_types) == ["edgetech"]
    assert registered_types["edgetech"]["name"] == "Trap Tracker"
    assert registered_types["edgetech"]["service_url"] == SERVICE_URL


def test_monitoring_variables(deployment):
    variables = {
        "HEARTBEAT_URL": f"{SANDBOX_URL}/inbox/heartbeat",
        "STALE_AFTER_SECONDS": "1234",
        "GCP_PROJECT_ID": "project",
        "INTEGRATION_EVENTS_TOPIC": "topic",
    }

    with deployment.run_service(**variables) as service:
        deployment.push_sync(service, "edgetech")
        status = service.get("/v1/status").json()
        wait_until(
            lambda: deployment.find_requests("GET", "/inbox/heartbeat"), "no heartbeat was sent"
        )

    assert status["connections"][0]["stale_after_seconds"] == 1234
    assert deployment.find_requests("POST", "/projects/project/topics/topic:publish")


def test_dry_run_variable_prevents_writes(deployment):
    deployment.sandbox.hub.deploy_set([(43.0, -69.0)], START_TIME - DAY)

    result = deployment.run_command(
        "sync",
        "--json",
        "--integration",
        deployment.sandbox.integration_ids["rmwhub"],
        DRY_RUN="true",
    )

    assert json.loads(result.stdout)["connections"][0]["destinations"][0]["deployed"] == 1
    assert deployment.find_requests("POST", "/gear/") == []


def test_cloud_run_variables_with_redis_host(deployment):
    port = deployment.start_redis()
    variables = {"REDIS_HOST": "127.0.0.1", "REDIS_PORT": str(port), "REDIS_STATE_DB": "3"}

    with deployment.run_service(
        K_SERVICE="gearsync", API_TOKEN="", TRUST_CLOUD_RUN_IAM="true", **variables
    ) as service:
        report = deployment.push_sync(service, "edgetech")

    assert report["error"] is None
    with Redis("127.0.0.1", port, db=3) as client:
        assert client.keys("gearsync:*")


def test_k_service_requires_redis(deployment):
    result = deployment.run_command("serve", "--port", "0", K_SERVICE="gearsync")

    assert result.returncode == 2
    assert "REDIS_" in result.stderr


def test_google_callers_satisfies_the_cloud_run_authentication_check(deployment):
    variables = {
        "K_SERVICE": "gearsync",
        "API_TOKEN": "",
        "REDIS_URL": f"redis://127.0.0.1:{deployment.start_redis()}",
        "INTEGRATION_SERVICE_URL": SERVICE_URL,
    }

    with deployment.run_service(GOOGLE_CALLERS="push@example.org", **variables) as service:
        assert service.get("/").status_code == 200
