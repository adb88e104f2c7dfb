"""gearsync check, run as a process against the sandbox."""

import json

import httpx
import pytest

from tests.conftest import find_free_port
from tests.support.cli_output import get_output_text
from tests.support.harness import DAY, generate_id


def write_connections(sandbox, tmp_path, **hub_settings):
    sandbox.configs["rmwhub"]["pull_observations"].update(hub_settings)
    (tmp_path / "sandbox.toml").write_text(sandbox.render_connections_file())


def test_check_lists_each_url_and_consumes_no_refresh_token(run_cli, sandbox):
    process = run_cli("check")
    assert process.returncode == 0
    assert sandbox.tracker.refresh_count == 0
    assert "Warning" not in get_output_text(process)
    assert all(
        f"{sandbox.url}/{path}" in get_output_text(process)
        for path in ("hub/api", "tracker", "buoy-prod", "buoy-staging")
    )
    assert "neither the production hub nor" in get_output_text(process)


def test_check_tests_every_permission_and_reports_remedy(run_cli, sandbox):
    sandbox.sites[0].groups.remove("EdgeTech")
    sandbox.sites[1].inject_fault("POST", 403)
    sandbox.tracker.access_token = sandbox.tracker.refresh_token = "revoked"
    process = run_cli("check", "--json", "--connection", "edgetech", STATE_DIR="/dev/null/state")
    checks = json.loads(process.stdout)["connections"][0]["checks"]
    errors = {check["name"].split(" (")[0]: check["error"] for check in checks}
    assert process.returncode == 2
    assert "STATE_DIR" in errors["State"]
    assert "subject group EdgeTech" in errors["Buoy Prod"]
    assert "add_subject" in errors["Buoy Staging"]
    assert "token_json" in get_output_text(run_cli("check"))
    assert not any(site.store.sets for site in sandbox.sites)


def test_check_fails_a_connection_that_would_never_sync(run_cli, sandbox):
    sandbox.configs["edgetech"]["pull_edgetech_observations"].clear()
    process = run_cli("check", f"--integration={sandbox.integration_ids['edgetech']}")
    assert process.returncode == 2
    assert "api_base_url is missing" in get_output_text(process)


def test_check_detects_malformed_secret_without_printing_it(run_cli, sandbox, tmp_path):
    text = (
        sandbox.render_connections_file()
        .replace("sandbox-hub-key", "$s3cret")
        .replace("sandbox-buoy-prod", "bearer s3cret")
    )
    (tmp_path / "sandbox.toml").write_text(text)
    process = run_cli("check")
    assert process.returncode == 2
    assert "s3cret" not in get_output_text(process)
    assert "rmwhub: api_key looks like the name of a variable" in get_output_text(process)
    assert 'edgetech: the token for Buoy Prod starts with "Bearer "' in get_output_text(process)


def test_check_warns_when_the_two_hub_keys_differ(run_cli, sandbox):
    sandbox.configs["rmwhub"]["pull_observations"]["api_key"] = "another"
    assert "api_key differs" in get_output_text(
        run_cli("check", f"--integration={sandbox.integration_ids['rmwhub']}")
    )


@pytest.mark.parametrize(
    ("setting", "warnings"), [("", 2), ("download = false", 0), ("dry_run = true", 0)]
)
def test_check_warns_when_two_connections_write_same_manufacturer_to_site(
    run_cli, sandbox, tmp_path, setting, warnings
):
    text = sandbox.render_connections_file()
    second = text.split("[[connection]]")[1].replace(
        'name = "rmwhub"', f'name = "second"\n{setting}'
    )
    (tmp_path / "sandbox.toml").write_text(f"{text}\n[[connection]]{second}")
    process = run_cli("check")
    assert process.returncode == 0
    assert get_output_text(process).count("rmwhub and second each write RMWHub gear") == warnings


def test_check_sends_a_test_alert_and_a_heartbeat_only_when_asked(run_cli, sandbox):
    address = sandbox.url.replace("http", "json")
    variables = {
        "ALERT_URLS": f"{address}/inbox/alerts",
        "HEARTBEAT_URL": f"{sandbox.url}/inbox/heartbeat",
    }
    assert run_cli("check", **variables).returncode == 0
    assert not sandbox.alert_receiver.requests
    assert run_cli("check", "--alerts", GEARSYNC_CONFIG="", **variables).returncode == 0
    assert len(sandbox.alert_receiver.alerts) == 1
    assert len(sandbox.alert_receiver.requests) == 2
    process = run_cli("check", "--alerts", ALERT_URLS=f"{address}/s3cret")
    assert process.returncode == 2
    assert "FAILED Alert URL 1" in get_output_text(process)
    assert "s3cret" not in get_output_text(process)


def test_check_counts_live_sets_at_source_and_on_each_site(run_cli, sandbox):
    sandbox.fleet.populate(6)
    run_cli("sync")
    sandbox.fleet.deploy_trawl("RMWHub", sandbox.now() - DAY)

    process = run_cli("check", "--connection=rmwhub", "--json")

    (report,) = json.loads(process.stdout)["connections"]
    assert {group["name"]: group["count"] for group in report["live_sets"]} == {
        "RMW Hub": 4,
        "Buoy Prod": 3,
        "Buoy Staging": 3,
        "RMW Hub (uploads)": 3,
    }


@pytest.mark.parametrize(
    ("settings", "expected_text"),
    [
        ({}, "Sites that upload: Buoy Prod."),
        ({"upload_from": ["Buoy Staging"]}, "Sites that upload: Buoy Staging."),
        ({"upload": False}, "Sites that upload: none."),
        ({"exclude": ["mistyped"]}, "exclude 'mistyped' matches 0 sets"),
    ],
)
def test_check_describes_uploads_and_routing(run_cli, sandbox, tmp_path, settings, expected_text):
    write_connections(sandbox, tmp_path, **settings)

    process = run_cli("check", "--connection=rmwhub")

    assert process.returncode == 0
    assert expected_text in get_output_text(process)


def test_check_names_a_missing_subject_group(run_cli, sandbox):
    site = sandbox.sites[0]
    site.store.insert_set("Ashored", [(generate_id(), "A1", (43.0, -69.0))], sandbox.now() - DAY)

    process = run_cli("check", "--connection=rmwhub")

    assert process.returncode == 0
    assert "lacks the subject group Ashored" in get_output_text(process)


def test_check_warns_that_observations_conflict_with_the_gear_api(run_cli, sandbox):
    sandbox.configs["rmwhub"]["pull_observations"]["send_observations"] = True

    process = run_cli("check", f"--integration={sandbox.integration_ids['rmwhub']}")

    assert "Observations conflict with the gear API" in get_output_text(process)


def test_check_fails_if_portal_rejects_the_client_secret(run_cli, sandbox):
    sandbox.portal.inject_fault("token", lambda _: httpx.Response(401, json={}))

    process = run_cli("check", "--json", f"--integration={sandbox.integration_ids['rmwhub']}")

    (report,) = json.loads(process.stdout)["connections"]
    assert process.returncode == 2
    assert report["valid_credentials"] is False
    assert "KEYCLOAK_CLIENT_SECRET" in report["error"]


@pytest.mark.parametrize("variable", ["KEYCLOAK_ISSUER", "GUNDI_API_BASE_URL"])
def test_check_reports_unreachable_portal_as_an_outage(run_cli, sandbox, variable):
    process = run_cli(
        "check",
        f"--integration={sandbox.integration_ids['rmwhub']}",
        MAX_ACTION_EXECUTION_TIME="3",
        **{variable: f"http://127.0.0.1:{find_free_port()}"},
    )

    assert process.returncode == 2
    assert f"got no response (ConnectError). Check {variable}." in get_output_text(process)
