"""The HTTP API, with the real portal client against the sandbox's portal."""

import logging
import re
import traceback
from contextlib import ExitStack

import anyio
import httpx
import msgspec
import pytest
from fastapi.testclient import TestClient
from prometheus_client.parser import text_string_to_metric_families

from app.actions.connections_file import FileDirectory
from app.actions.registration import register_integration_types
from app.actions.services import open_services
from app.api import responses
from app.api.application import create_app
from app.errors import ConfigurationError, SyncError
from app.gundi.activity import ActivityLog, EventPublisher
from app.reports.audit import AuditReport
from app.reports.run_report import AuthReport, SyncReport
from app.sandbox.environment import SYNC_ACTION_IDS
from app.sandbox.service_process import ServiceProcess, build_push_envelope
from app.transport.deadline import Clock
from app.transport.http import HttpClientPool
from app.transport.metrics import Metrics
from tests.conftest import find_free_port, wait_until
from tests.support.harness import FakeClock, build_settings, generate_id

slugs = pytest.mark.parametrize("slug", SYNC_ACTION_IDS)
PUBLIC_ROUTES = {
    ("GET", path) for path in ("/", "/ready", "/fresh", "/console", "/console/coast")
} | {("HEAD", "/fresh")}
READ_TOKEN_POST_PATHS = ("/v1/history", "/v1/findings/audit")


class ApiClient:
    def __init__(self, sandbox, client):
        self.sandbox = sandbox
        self.http = client

    def execute_action(self, slug, action=None, **fields):
        return self.http.post(
            "/v1/actions/execute",
            json={
                "integration_id": self.sandbox.integration_ids[slug],
                "action_id": action or SYNC_ACTION_IDS[slug],
                **fields,
            },
        )

    def push_trigger(self, slug):
        return (
            self.http.post(
                "/",
                json=build_push_envelope(self.sandbox.integration_ids[slug], SYNC_ACTION_IDS[slug]),
            )
            .raise_for_status()
            .json()
        )

    def list_authenticated_routes(self):
        """Every route that the application has, except the public ones."""
        routes = {
            (method, route.path) for route in self.http.app.routes for method in route.methods
        }
        return sorted(routes - PUBLIC_ROUTES)

    def get_connections(self):
        return {
            connection["name"]: connection
            for connection in self.http.get("/v1/status").json()["connections"]
        }

    def get_history(self, **query):
        return self.http.get("/v1/history", params=query)

    def get_event_types(self):
        return [
            event["event_type"].removeprefix("IntegrationAction")
            for event in self.sandbox.pubsub.events
        ]

    def get_metric(self, name, **labels):
        samples = (
            sample
            for family in text_string_to_metric_families(self.http.get("/metrics").text)
            for sample in family.samples
        )
        return [
            sample.value
            for sample in samples
            if sample.name == name and labels.items() <= sample.labels.items()
        ]


@pytest.fixture
def start_service(sandbox, tmp_path):
    def started(clock=None, file=None, **variables):
        settings = build_settings(
            {**sandbox.build_environment(), "API_TOKEN": "s3cret", **variables}, tmp_path
        )
        app = create_app(lambda: open_services(settings, file and FileDirectory(file), clock))
        client = TestClient(app, headers={"Authorization": "Bearer s3cret"})
        return ApiClient(sandbox, stack.enter_context(client))

    sandbox.fleet.populate(6)
    with ExitStack() as stack:
        yield started


@pytest.fixture
def api(start_service):
    return start_service()


def test_scheduled_and_manual_runs_sync_and_are_logged(api, sandbox):
    assert api.push_trigger("edgetech")["destinations"][1]["deployed"] == 3
    assert api.execute_action("rmwhub").json()["sets_updated"] == 3
    assert not sandbox.find_mismatches()
    assert api.get_event_types() == ["Started", "Complete"] * 2
    result = sandbox.pubsub.events[-1]["payload"]["result"]
    assert result["window"]["start"] < result["window"]["end"]
    assert result["destinations"][0]["deployed"] == 3


@pytest.mark.parametrize("is_expected", [True, False])
def test_startup_failure_quotes_no_message_of_its_causes(is_expected):
    secret = generate_id()

    def open_failing_services():
        error = ConfigurationError("REDIS_URL is invalid.") if is_expected else OSError(secret)
        raise error from ValueError(secret)

    with pytest.raises(SyncError) as caught, TestClient(create_app(open_failing_services)):
        pass

    assert secret not in "".join(traceback.format_exception(caught.value))


def test_background_run_responds_before_completion(api, sandbox):
    sandbox.tracker.latency_factor = 5
    assert api.execute_action("edgetech", run_in_background=True).json() == {"started": True}
    assert sandbox.write_count == 0
    wait_until(lambda: "Complete" in api.get_event_types())
    assert sandbox.write_count == 6


@pytest.mark.parametrize("token", ["", "other"])
def test_every_route_except_health_requires_authentication(start_service, token):
    api = start_service(API_TOKEN=token)
    rejections = [
        api.http.request(method, path, content=b"not even JSON")
        for method, path in api.list_authenticated_routes()
    ]
    assert {response.status_code for response in rejections} == {401}
    assert ("GOOGLE_CALLERS" in rejections[0].text) == (not token)
    health = api.http.get("/", headers={"Origin": "https://elsewhere.example"})
    assert health.status_code == 200
    assert "access-control-allow-origin" not in health.headers


@pytest.mark.parametrize("fetch_site", ["cross-site", "same-site", ""])
def test_every_authenticated_route_rejects_cross_site_requests(start_service, fetch_site):
    api = start_service(TRUST_CLOUD_RUN_IAM="true")

    statuses = {
        api.http.request(method, path, json={}, headers={"Sec-Fetch-Site": fetch_site}).status_code
        for method, path in api.list_authenticated_routes()
    }

    assert statuses == {403}


@pytest.mark.parametrize("fetch_site", ["same-origin", "none"])
def test_request_from_the_console_or_address_bar_is_accepted(api, fetch_site):
    assert api.http.get("/v1/status", headers={"Sec-Fetch-Site": fetch_site}).status_code == 200


@pytest.mark.parametrize("trusts_cloud_run", ["false", "true"])
def test_read_token_opens_only_the_queries(start_service, trusts_cloud_run):
    api = start_service(API_READ_TOKEN="reader", TRUST_CLOUD_RUN_IAM=trusts_cloud_run)

    for method, path in api.list_authenticated_routes():
        response = api.http.request(method, path, headers={"Authorization": "Bearer reader"})

        is_query = method == "GET" or path in READ_TOKEN_POST_PATHS
        assert response.status_code != 401, path
        assert (response.status_code == 403) is not is_query, path


@pytest.mark.parametrize(
    ("path", "body", "expected_text"),
    [
        ("/v1/sync", {"dryrun": True}, "only these fields"),
        ("/v1/sync", {"dry_run": "yes"}, "dry_run"),
        ("/v1/sync", {"brake_sets": -1}, "brake_sets"),
        ("/v1/sync", {}, "Name a connection"),
        ("/v1/approvals", {"checksum": "abc"}, "reason"),
        ("/v1/approvals", {"checksum": "abc", "reason": "x" * 501}, "limit is 500"),
        ("/v1/hauls", {}, "--ghosts"),
    ],
)
def test_invalid_operation_request_writes_nothing(api, sandbox, path, body, expected_text):
    response = api.http.post(path, json=body)

    assert response.status_code == 422
    assert expected_text in response.json()["detail"]
    assert sandbox.write_count == 0


def test_haul_applies_only_the_list_that_was_confirmed(api, sandbox):
    api.push_trigger("edgetech")
    api.push_trigger("rmwhub")
    sandbox.insert_orphaned_set()
    checksum = api.http.post("/v1/hauls", json={"ghosts": True, "dry_run": True}).json()["checksum"]
    sandbox.insert_orphaned_set()
    write_count = sandbox.write_count

    response = api.http.post("/v1/hauls", json={"ghosts": True, "checksum": checksum})

    assert response.status_code == 409
    assert sandbox.write_count == write_count


def test_failed_sync_operation_has_an_error_status_and_its_report(api, sandbox):
    api.push_trigger("edgetech")
    sandbox.sites[1].inject_fault()

    response = api.http.post("/v1/sync", json={"integration_ids": ["EdgeTech"]})

    assert response.status_code == 502
    assert response.json()["connections"][0]["destinations"][0]["unchanged"] == 3


def test_draft_check_of_a_silent_source_times_out(api, sandbox, monkeypatch):
    monkeypatch.setattr("app.api.triggers.DRAFT_TIMEOUT_SECONDS", 0.2)
    sandbox.hub.hang_requests()
    configurations = [
        {"action_value": action, "data": data} for action, data in sandbox.configs["rmwhub"].items()
    ]
    draft = {"type_value": "rmwhub", "configurations": configurations}

    response = api.execute_action("rmwhub", "auth", integration_id=None, integration_state=draft)
    sandbox.hub.release_requests()

    assert response.json()["valid_credentials"] is False
    assert "RMW Hub did not respond" in response.json()["error"]


def test_authentication_can_be_delegated_to_cloud_run(start_service):
    api = start_service(API_TOKEN="", TRUST_CLOUD_RUN_IAM="true")
    assert (
        api.http.get("/v1/actions").json() == api.http.get("/v1/actions/").raise_for_status().json()
    )


@pytest.mark.parametrize(
    ("body", "status", "expected_text"),
    [
        (b"{", 400, "not JSON"),
        (b'{"action_id": "auth"}', 422, "integration_id"),
        (
            b'{"integration_id": "x", "action_id": "auth", "config_overrides": "s3cret"}',
            422,
            "config_overrides",
        ),
        (b'{"integration_id": "../types", "action_id": "auth"}', 404, "UUID"),
        (
            b'{"integration_id": "%s", "action_id": "auth"}' % generate_id().encode(),
            404,
            "no such integration",
        ),
        (b"[[null, null]]", 422, "JSON object"),
        (b'{"action_id": "auth", "integration_state": [[null, null]]}', 422, "integration_state"),
        (b"[" * 40 + b"]" * 40, 422, "nested"),
        (b"[" * 100_000, 422, "nested"),
        (b" " * (2**20 + 1), 413, "1 MiB"),
        (
            b'{"integration_id": "x", "action_id": "auth", "dryRun": true}',
            422,
            "dry_run is a setting",
        ),
        (
            b'{"integration_id": "x", "action_id": "auth", "api_key": "s3cret"}',
            422,
            "belongs in config_overrides",
        ),
        (
            b'{"integration_id": "x", "action_id": "auth", "overrides": {}}',
            422,
            "belong in config_overrides",
        ),
    ],
    ids=range(13),
)
def test_invalid_request_returns_reason_without_echoing_input(api, body, status, expected_text):
    response = api.http.post("/v1/actions/execute", content=iter([body]))
    assert response.status_code == status
    assert expected_text in response.json()["detail"]
    assert "s3cret" not in response.text


def test_unsupported_method_response_lists_allowed_methods(api):
    assert api.http.put("/").headers["allow"] == "GET, POST"
    assert api.http.get("/v1/actions/execute").headers["allow"] == "POST"


def test_malformed_push_and_a_configuration_event_are_acknowledged(api):
    for body in (
        b"",
        b"[[null, null]]",
        b'{"message": {"data": "%%%"}}',
        '{"message": {"data": "é"}}'.encode(),
        b'{"message": {"data": "WzFd"}}',
    ):
        assert "skipped" in api.http.post("/", content=body).raise_for_status().json()
    assert "skipped" in api.http.post("/", json=build_push_envelope("no-uuid", "auth")).json()
    assert api.http.post("/config-events/", content=b"?").status_code == 200
    assert not api.get_event_types()


@slugs
@pytest.mark.parametrize("idleness", ["disabled", "unconfigured", "off schedule"])
def test_idle_connection_is_skipped_without_alert(api, sandbox, slug, idleness):
    api.push_trigger(slug)
    config = sandbox.configs[slug][SYNC_ACTION_IDS[slug]]
    key = sandbox.integration_ids[slug]
    {
        "disabled": lambda: sandbox.portal.integrations[key].update(enabled=False),
        "unconfigured": config.clear,
        "off schedule": lambda: config.update(run_on_schedule=False),
    }[idleness]()
    assert "skipped" in api.push_trigger(slug)
    assert api.get_event_types() == ["Started", "Complete"]
    assert api.get_metric("gearsync_seconds_since_success") == []


@slugs
def test_invalid_configuration_is_one_error_naming_the_key(api, sandbox, slug):
    key = "rmw_url" if slug == "rmwhub" else "api_base_url"
    sandbox.configs[slug][SYNC_ACTION_IDS[slug]][key] = "ropeless.network"
    assert key in api.push_trigger(slug)["error"]
    assert api.get_event_types().count("Failed") == 1
    assert api.execute_action(slug).status_code == 422
    assert sandbox.write_count == 0


def test_portal_failure_is_one_error_and_is_acknowledged(api, sandbox):
    sandbox.portal.inject_fault("v2/")
    assert "portal" in api.push_trigger("rmwhub")["error"]
    assert api.get_event_types() == ["Started", "Failed"]
    assert api.execute_action("rmwhub").status_code == 502


@pytest.mark.parametrize(("slug", "key"), [("rmwhub", "rmw_url"), ("edgetech", "api_base_url")])
def test_override_cannot_send_a_stored_secret_elsewhere(api, sandbox, slug, key):
    for url in (f"{sandbox.url}/buoy-prod", ""):
        assert api.execute_action(slug, config_overrides={key: url}).status_code == 422
    api.execute_action(slug, "auth", config_overrides={key: f"{sandbox.url}/buoy-prod"})
    assert all(request.method == "GET" for request in sandbox.sites[0].requests)
    assert (
        api.execute_action(
            slug, config_overrides={key: sandbox.configs[slug][SYNC_ACTION_IDS[slug]][key] + "/"}
        ).status_code
        == 200
    )


@slugs
def test_auth_action_calls_source_and_each_site(api, sandbox, slug):
    assert api.execute_action(slug, "auth").json()["valid_credentials"] is True
    sandbox.sites[1].token = sandbox.hub.api_key = sandbox.tracker.access_token = (
        sandbox.tracker.refresh_token
    ) = "changed"
    response = api.execute_action(slug, "auth")
    assert response.status_code == 200
    assert response.json()["valid_credentials"] is False
    assert [check["ok"] for check in response.json()["checks"]] == [False, True, False]
    assert sandbox.write_count == 0


@slugs
def test_draft_integration_allows_only_credential_check(api, sandbox, slug):
    def send(action, configs):
        state = {
            "type_value": slug,
            "base_url": "",
            "configurations": [{"action_value": k, "data": v} for k, v in configs.items()],
        }
        return api.http.post(
            "/v1/actions/execute",
            json={"integration_id": None, "action_id": action, "integration_state": state},
        )

    assert send("auth", sandbox.configs[slug]).json()["valid_credentials"] is True
    assert "is missing" in send("auth", {"auth": {}}).raise_for_status().json()["error"]
    assert send(SYNC_ACTION_IDS[slug], sandbox.configs[slug]).status_code == 422
    assert not api.get_event_types()


def test_the_shared_token_goes_only_to_enabled_earthranger_sites(api, sandbox):
    other_type = sandbox.add_site("Elsewhere")
    twin = sandbox.add_site("Twin")
    first, disabled, foreign, repeated = (
        sandbox.portal.integrations[key] for key in sandbox.site_ids
    )
    disabled["enabled"] = False
    foreign["type"] = {"value": "smart"}
    repeated["base_url"] = first["base_url"] + "api/v1.0"
    sandbox.configs["edgetech"]["auth"]["er_token"] = sandbox.sites[0].token = "shared"
    reasons = [
        destination["passed_over"]
        for destination in api.execute_action("edgetech").raise_for_status().json()["destinations"]
    ]
    assert reasons == [
        None,
        "it is disabled",
        "it is not an EarthRanger site",
        "it has the same URL as Buoy Prod",
    ]
    assert not any(site.requests for site in (sandbox.sites[1], other_type, twin))


def test_status_and_metrics_distinguish_failing_and_healthy_sites(api, sandbox):
    sandbox.hub.deploy_set([(43.0, -69.0)], sandbox.now(), set_id="junk")
    sandbox.sites[1].inject_fault()
    api.push_trigger("rmwhub")
    (connection,) = api.http.get("/v1/status").json()["connections"]
    healthy, failing, _ = connection["destinations"]
    assert connection["last_attempt"]
    assert not connection["last_success"]
    assert "Buoy Staging" in failing["error"]
    assert healthy["last_success"]
    assert healthy["counts"]["deployed"] == 3
    assert healthy["set_aside"][0]["name"] == "junk"
    assert api.get_metric("gearsync_runs_total", outcome="failed") == [1]
    assert api.get_metric("gearsync_steps_total", step="deploy") == [3]
    assert api.get_metric(
        "gearsync_upstream_requests_total", service="earthranger", status="201"
    ) == [3]
    assert len(api.get_metric("gearsync_seconds_since_success", connection="rmwhub")) == 4


def test_audit_action_reports_differences_without_positions(api, sandbox):
    response = api.execute_action("rmwhub", "audit")
    assert response.json()["counts"] == {"missing": 3}
    assert sandbox.write_count == 0
    assert not any(
        str(trawl.positions[0][0]) in response.text for trawl in sandbox.fleet.deployed_trawls
    )


def test_both_types_register_at_startup_with_valid_portal_schemas(start_service, sandbox):
    start_service(REGISTER_ON_START="true", INTEGRATION_SERVICE_URL="https://runner.example")
    wait_until(lambda: len(sandbox.portal.types) == 2)
    actions = {
        (slug, action["value"]): action
        for slug, kind in sandbox.portal.types.items()
        for action in kind["actions"]
    }
    schedules = {
        key[1]: "{minute} {hour}".format_map(action["crontab_schedule"])
        for key, action in actions.items()
        if action["is_periodic_action"]
    }
    assert schedules == {
        SYNC_ACTION_IDS["rmwhub"]: "*/3 *",
        "pull_observations_24_hour_sync": "10 0",
        SYNC_ACTION_IDS["edgetech"]: "*/3 *",
    }
    assert len({action["name"] for action in actions.values()}) == len(actions) == 7
    for action in actions.values():
        fields = action["schema"]["properties"]
        ui = action["ui_schema"]
        assert action["schema"]["is_executable"]
        assert sorted(ui["ui:order"]) == sorted(fields) != []
        assert all(field["title"] and field["description"] for field in fields.values())
        assert ui.keys() - {"ui:order"} == fields.keys() & {"api_key", "er_token", "token_json"}


@pytest.mark.parametrize(("project", "count"), [("real-project", 1), ("", 0)])
async def test_events_go_to_google_with_a_token_only_when_a_project_is_set(
    tmp_path, caplog, project, count
):
    async def token():
        return "google-token"

    sent = []
    network = HttpClientPool(
        Metrics(), httpx.MockTransport(lambda request: sent.append(request) or httpx.Response(200))
    )
    publisher = EventPublisher(
        build_settings({"GCP_PROJECT_ID": project}, tmp_path), network, FakeClock(), token
    )
    async with anyio.create_task_group() as tasks:
        activity = ActivityLog(publisher, tasks).bind_action("id", "auth")
        activity.log_message(logging.WARNING, "A title", {})
        assert await activity.flush()
        assert "A title" in caplog.text
    url = "https://pubsub.googleapis.com/v1/projects/real-project/topics/integration-events:publish"
    assert [(request.url, request.headers["authorization"]) for request in sent] == [
        (url, "Bearer google-token")
    ] * count


def test_connection_stays_monitored_with_paused_daily_sync_or_removed_action(api, sandbox):
    api.push_trigger("rmwhub")
    sandbox.configs["rmwhub"]["pull_observations_24_hour_sync"] = {"run_on_schedule": False}
    for action in ("pull_observations_24_hour_sync", "retired"):
        assert (
            "skipped"
            in api.http.post(
                "/", json=build_push_envelope(sandbox.integration_ids["rmwhub"], action)
            ).json()
        )
    assert api.get_metric("gearsync_seconds_since_success", destination="")
    assert "Failed" not in api.get_event_types()


class OffsetClock(Clock):
    """The real time, and some seconds more."""

    ahead = 0

    def now(self):
        return super().now() + self.ahead


@pytest.mark.parametrize("loss", ["route", "last site"])
def test_connection_with_removed_sites_fails_and_becomes_stale(start_service, sandbox, loss):
    api = start_service(clock := OffsetClock())
    api.push_trigger("edgetech")
    if loss == "route":
        del sandbox.portal.destinations[sandbox.integration_ids["edgetech"]]
    for key in sandbox.site_ids if loss == "last site" else ():
        sandbox.portal.integrations[key]["enabled"] = False
    for clock.ahead in (400, 800, 1200):
        assert api.push_trigger("edgetech")["error"]
    assert api.http.get("/fresh").status_code == 503
    assert api.get_metric("gearsync_stale", destination="") == [1]


def test_pubsub_500_is_retried(api, sandbox):
    sandbox.pubsub.inject_fault(times=1)
    api.push_trigger("edgetech")
    assert api.get_event_types() == ["Started", "Complete"]


async def test_rejected_registration_reports_reason(sandbox, tmp_path):
    sandbox.portal.inject_fault(
        "types", lambda _: httpx.Response(400, json={"service_url": ["Enter a\nvalid URL."]})
    )
    async with open_services(build_settings(sandbox.build_environment(), tmp_path)) as services:
        with pytest.raises(
            ConfigurationError, match=r"\(HTTP 400\): service_url: Enter a valid URL\.$"
        ):
            await register_integration_types(services.portal, services.settings, "https://runner")


def test_service_detects_missing_scheduled_runs(start_service, sandbox):
    alerts = f"{sandbox.url.replace('http', 'json')}/inbox/alerts"
    api = start_service(clock := OffsetClock(), ALERT_URLS=alerts, STALE_AFTER_SECONDS="5")
    api.push_trigger("edgetech")
    clock.ahead = 5
    wait_until(lambda: sandbox.alert_receiver.alerts)
    assert (
        f"gearsync sync --integration {sandbox.integration_ids['edgetech']}"
        in sandbox.alert_receiver.alerts[0]["message"]
    )
    response = api.http.get("/fresh", headers={"Authorization": ""})
    assert response.status_code == 503
    assert response.json() == {"fresh": False}
    assert api.http.head("/fresh").status_code == 503


def test_store_outage_fails_freshness_check(start_service):
    api = start_service(REDIS_URL=f"redis://:s3cret@127.0.0.1:{find_free_port()}")
    responses = [api.http.get(path) for path in ("/fresh", "/v1/status", "/v1/history")]
    assert [response.status_code for response in responses] == [503] * 3
    assert "s3cret" not in responses[1].text
    assert api.get_metric("gearsync_state_up") == [0]


@pytest.mark.parametrize(("fate", "states"), [("deleted", []), ("disabled", ["paused"])])
def test_integration_unscheduled_in_portal_raises_no_alert(start_service, sandbox, fate, states):
    api = start_service(clock := OffsetClock())
    api.push_trigger("edgetech")
    sandbox.portal.integrations[sandbox.integration_ids["edgetech"]]["enabled"] = False
    if fate == "deleted":
        del sandbox.portal.integrations[sandbox.integration_ids["edgetech"]]
    clock.ahead = 1000
    api.push_trigger("rmwhub")
    assert [
        connection["state"]
        for connection in api.get_connections().values()
        if connection["type"] == "edgetech"
    ] == states
    assert api.http.get("/fresh").status_code == 200


def test_renamed_site_leaves_no_alert(start_service, sandbox):
    api = start_service(clock := OffsetClock())
    api.push_trigger("edgetech")
    sandbox.portal.integrations[sandbox.site_ids[0]]["name"] = "Buoy Maine"
    clock.ahead = 1000
    api.push_trigger("edgetech")
    assert [
        destination["name"] for destination in api.get_connections()["edgetech"]["destinations"]
    ] == [
        "Buoy Maine",
        "Buoy Staging",
    ]
    assert api.http.get("/fresh").status_code == 200


def test_access_log_contains_no_positions(sandbox, tmp_path):
    with ServiceProcess(tmp_path, sandbox.build_environment()) as service:
        service.http.get("/v1/history?near=43.123,-69.456").raise_for_status()
    assert "/v1/history" in service.log_path.read_text()
    assert "43.123" not in service.log_path.read_text()


def test_history_route_returns_writer_and_sets_by_position(api, sandbox):
    api.execute_action("edgetech")
    trawl = next(
        trawl for trawl in sandbox.fleet.deployed_trawls if trawl.manufacturer == "EdgeTech"
    )
    near = "{},{}".format(*trawl.positions[0])
    (nearby_set,) = api.get_history(near=near, within="10 m").json()["charted"]
    assert nearby_set["destinations"] == ["Buoy Prod", "Buoy Staging"]
    assert nearby_set["caveat"] is None
    entries = api.get_history(set=nearby_set["serials"][0].lower(), since="today").json()["entries"]
    assert [(entry["step"], entry["trigger"]) for entry in entries] == [
        ("deploy", "a caller with API_TOKEN")
    ] * 2
    assert api.get_history(limit=1).json()["more"]

    sandbox.sites[1].inject_fault()
    history = api.get_history(near=near, at="now").json()
    assert history["charted"]
    assert "Reading Buoy Staging failed" in history["warnings"][-1]


@pytest.mark.parametrize(
    ("query", "expected_text"),
    [
        ({"near": "north"}, "not a position"),
        ({"limit": "0"}, "limit"),
        ({"serial": "88CE"}, "only these fields"),
    ],
)
def test_invalid_history_query_is_rejected_with_reason(api, query, expected_text):
    response = api.get_history(**query)
    assert response.status_code == 422
    assert expected_text in response.json()["detail"]


def test_status_and_metrics_show_orphaned_and_live_set_counts(api, sandbox):
    api.push_trigger("rmwhub")
    orphaned_record = next(
        trawl.record for trawl in sandbox.fleet.deployed_trawls if trawl.manufacturer == "RMWHub"
    )
    sandbox.hub.delete_set(orphaned_record)
    api.push_trigger("rmwhub")
    site = api.get_connections()["rmwhub"]["destinations"][0]
    assert site["live"] == 3
    assert [orphaned_set["set_id"] for orphaned_set in site["ghosts"]] == [
        orphaned_record["set_id"].lower()
    ]
    values = [
        api.get_metric(f"gearsync_{name}", destination="Buoy Prod")
        for name in ("ghost_sets", "live_sets", "stale")
    ]
    assert values == [[1], [3], [0]]


def test_responses_match_openapi_schemas(api, sandbox):
    sandbox.hub.deploy_set([(43.0, -69.0)], sandbox.now(), set_id="junk")
    cases = [
        (api.execute_action("rmwhub", "audit"), AuditReport),
        (api.execute_action("rmwhub", "auth"), AuthReport),
        (api.execute_action("rmwhub"), SyncReport),
        (api.execute_action("edgetech"), SyncReport),
        (api.http.get("/v1/actions"), responses.Types),
    ]
    for response, response_type in cases:
        decoded = msgspec.json.decode(response.content, type=response_type)
        assert msgspec.to_builtins(decoded) == response.json()
    document = api.http.get("/openapi.json")
    referred_to = set(re.findall(r"#/components/schemas/(\w+)", document.text))
    assert {"Status", "History", "SyncReport"} <= referred_to
    assert referred_to <= document.json()["components"]["schemas"].keys()
