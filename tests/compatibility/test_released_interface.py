"""The commands, routes, settings, metrics, fields and kinds that 1.1.0 documented still exist."""

import csv
import json
import re
from itertools import count
from types import SimpleNamespace
from uuid import uuid4

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.compatibility.deployment import (
    DAY,
    HOUR,
    SANDBOX_URL,
    START_TIME,
    Deployment,
    load_fixture,
)

OPENAPI = load_fixture("openapi-1.1.0.json")
SITE_NAMES = ["Buoy Prod", "Buoy Staging"]
SHARED_FLAGS = "--config --connection --integration --json"
COMMAND_FLAGS = {
    "sync": f"{SHARED_FLAGS} --dry-run --since --brake-sets",
    "status": f"{SHARED_FLAGS} --url",
    "check": f"{SHARED_FLAGS} --alerts",
    "audit": f"{SHARED_FLAGS} --html --geojson",
    "explain": SHARED_FLAGS,
    "history": f"{SHARED_FLAGS} --since --until --near --within --at --csv --url",
    "haul": f"{SHARED_FLAGS} --ghosts --older-than --dry-run --reason --yes -y",
    "login": "--client-id --api-base-url",
    "serve": "--config --integration --host --port",
    "register": "--service-url --slug --json",
    "sandbox": "--config --host --port --sets --fish-every --seed",
    "demo": "--html",
    "": "--version --install-completion --help",
}
OPEN_ROUTES = ["GET /", "GET /fresh", "HEAD /fresh", "GET /console", "GET /console/coast"]
AUTHENTICATED_ROUTES = [
    "POST /",
    "GET /v1/actions",
    "GET /v1/actions/",
    "POST /config-events/",
    "GET /v1/status",
    "GET /v1/history",
    "GET /v1/history?set=A&since=yesterday&until=now&limit=1",
    "GET /v1/history?near=43.5,-69.25&within=20&at=now",
    "GET /v1/findings",
    "POST /v1/findings/audit",
    "GET /metrics",
    "GET /openapi.json",
]
SYNC_DEFAULTS = {"run_on_schedule": True, "dry_run": False, "minutes_to_sync": 30, "brake_sets": 10}
SETTING_DEFAULTS = {
    "rmwhub auth": {"er_token": None, "api_key": None},
    "rmwhub pull_observations": {
        **SYNC_DEFAULTS,
        "api_key": None,
        "rmw_url": None,
        "share_with": [],
        "download": True,
        "upload": True,
        "upload_from": [],
        "send_observations": False,
    },
    "rmwhub pull_observations_24_hour_sync": {"run_on_schedule": True, "dry_run": False},
    "rmwhub audit": {"long_soak_days": 30},
    "edgetech auth": {"er_token": None, "token_json": None, "client_id": None},
    "edgetech pull_edgetech_observations": {
        **SYNC_DEFAULTS,
        "api_base_url": None,
        "num_get_retry": 60,
    },
    "edgetech audit": {"long_soak_days": 30},
}
SCHEDULES = {
    "rmwhub pull_observations": "*/3 * * * *",
    "rmwhub pull_observations_24_hour_sync": "10 0 * * *",
    "edgetech pull_edgetech_observations": "*/3 * * * *",
}
GAUGE_LABELS = "id connection destination"
METRIC_LABELS = {
    "gearsync_stale": GAUGE_LABELS,
    "gearsync_seconds_since_success": GAUGE_LABELS,
    "gearsync_live_sets": GAUGE_LABELS,
    "gearsync_held_sets": GAUGE_LABELS,
    "gearsync_ghost_sets": GAUGE_LABELS,
    "gearsync_set_aside": GAUGE_LABELS,
    "gearsync_rewritten_sets": GAUGE_LABELS,
    "gearsync_followed": GAUGE_LABELS,
    "gearsync_state_up": "",
    "gearsync_runs_total": "connection action outcome",
    "gearsync_run_seconds_bucket": "connection action le",
    "gearsync_steps_planned_total": "connection destination",
    "gearsync_steps_total": "connection destination step",
    "gearsync_upstream_requests_total": "service status",
    "gearsync_chart_lag_seconds_bucket": "connection destination le",
}
LABEL_VALUES = [
    ("gearsync_runs_total", "outcome", "complete failed skipped"),
    (
        "gearsync_upstream_requests_total",
        "service",
        "earthranger rmwhub edgetech edgetech_download pubsub",
    ),
]
CSV_HEADER = (
    "at,connection,destination,set_id,serials,step,reason,event_at,trigger,note,refusal,"
    "before,after,"
    "before_lat_1,before_lon_1,before_lat_2,before_lon_2,"
    "after_lat_1,after_lon_1,after_lat_2,after_lon_2,distance_nm"
)
FINDING_KINDS = (
    "missing live_at_source unevenly_charted held outdated sites_disagree position details "
    "set_aside hauled_at_source "
    "missing_at_source only_on_hub duplicate held_back long_soak warning"
)
# Paths into `outputs`, and the OpenAPI schema whose fields the objects there have.
OUTPUT_SCHEMAS = {
    "health": "Health",
    "freshness": "Freshness",
    "acknowledgement": "Acknowledged",
    "background_run": "Started",
    "skipped_run": "Skipped",
    "unknown_action": "Refusal",
    "actions.types": "RegisteredType",
    "sync": "SyncReport",
    "sync.window": "Window",
    "sync.destinations": "TargetReport",
    "sync.upload": "TargetReport",
    "sync.destinations.steps": "ReportedStep",
    "sync.destinations.held_steps": "ReportedStep",
    "sync.set_aside": "ReportedProblem",
    "sync.warnings": "ReportedProblem",
    "auth": "AuthReport",
    "auth.checks": "CheckReport",
    "draft_auth": "AuthReport",
    "audit": "AuditReport",
    "audit.findings": "AuditFinding",
    "incomplete_audit.unread": "Unread",
    "status": "Status",
    "status.connections": "ConnectionStatus",
    "status.connections.cleared": "Clearing",
    "status.connections.destinations": "TargetStatus",
    "status.connections.destinations.held": "NamedSet",
    "status.connections.destinations.ghosts": "NamedSet",
    "status.connections.destinations.set_aside": "NamedSet",
    "status.connections.destinations.reading": "Reading",
    "status.connections.destinations.next": "Advice",
    "history": "History",
    "history.entries": "Write",
    "history.charted": "ChartedSet",
    "check_command.connections": "AuthReport",
    "audit_command.connections": "AuditReport",
    "haul_command.connections.destinations": "TargetReport",
    "sync_command.connections.destinations": "TargetReport",
    "status_command": "Status",
    "history_command": "History",
    "geojson.features.properties": "AuditFinding",
}
# Paths into `outputs` that have no OpenAPI schema, and their fields.
OUTPUT_FIELDS = {
    "status.connections.destinations.counts": (
        "deployed moved hauled closed unchanged held_back set_aside held ghosts left"
    ),
    "check_command": "connections warnings alerts",
    "check_command.alerts": "name ok error",
    "haul_command": "connections left",
    "explain_command.connections": "connection source destinations",
    "explain_command.connections.source": (
        "set_id status why maker serials deployed hauled updated positions"
    ),
    "explain_command.connections.destinations": "name holds next held",
    "explain_command.connections.destinations.held": "step set_id reason code",
    "geojson": "type features connections",
    "geojson.features.properties": "charted_at connection",
}
CONNECTIONS_FILE = f"""
[[connection]]
name = "hub"
type = "rmwhub"
enabled = true
schedule = "*/3 * * * *"
er_token = "${{SITE_TOKEN}}"
minutes_to_sync = 30
run_on_schedule = true
dry_run = false
brake_sets = 10
long_soak_days = 30
api_key = "sandbox-hub-key"
rmw_url = "{SANDBOX_URL}/hub/api/"
share_with = []
download = true
upload = true
upload_from = ["Buoy Prod"]
send_observations = false
site = [{{ name = "Buoy Prod", url = "{SANDBOX_URL}/buoy-prod/api/v1.0", token = "overridden" }}]

[[connection]]
name = "tracker"
type = "edgetech"
token_json = '{{"access_token": "sandbox-access-0", "refresh_token": "sandbox-refresh-0", \
"expires_at": 1800000000}}'
client_id = "sandbox-client"
api_base_url = "{SANDBOX_URL}/tracker"
num_get_retry = 60
site = [{{ name = "Buoy Prod", url = "{SANDBOX_URL}/buoy-prod", token = "${{SITE_TOKEN}}" }}]
"""


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    with Deployment(tmp_path_factory.mktemp("interface"), SITE_NAMES) as deployment:
        deployment.update_sync_settings("rmwhub", brake_sets=0, upload_from=SITE_NAMES)
        yield deployment


@pytest.fixture(scope="module")
def service(deployment):
    with deployment.run_service() as client:
        yield client


@pytest.fixture(scope="module")
def openapi(service):
    return service.get("/openapi.json").json()


@pytest.fixture(scope="module")
def actions(service):
    types = service.get("/v1/actions").json()["types"]
    return {
        f"{entry['value']} {action['value']}": action
        for entry in types
        for action in entry["actions"]
    }


def create_every_finding(deployment, service):
    """Create one audit finding of every kind, and return two set IDs."""
    hub = deployment.sandbox.hub
    first_site, second_site = deployment.sandbox.sites
    latitudes = (43 + index / 100 for index in count())

    def deploy_set(age=DAY, trap_count=1, **options):
        positions = [(next(latitudes), -69.0) for _ in range(trap_count)]
        return hub.deploy_set(positions, START_TIME - age, START_TIME - age, **options)

    def insert_site_copy(site, record, age):
        trap = record["traps"][0]
        device = (trap["trap_id"], trap["trap_id"], (trap["latitude"], trap["longitude"]))
        site.store.insert_set("RMWHub", [device], START_TIME - age, None, record["set_id"])

    moved, hauled, blocked, orphaned, cleared, hauled_on_site, superseded = (
        deploy_set() for _ in range(7)
    )
    extended = deploy_set(trap_count=2)
    added_trap = extended["traps"].pop()
    deploy_set()  # stays in sync
    long_soak = deploy_set(age=40 * DAY)
    uploaded = first_site.store.insert_set(
        "SMELTS", [(str(uuid4()), "UPLOADED", (42.0, -69.0))], START_TIME - DAY
    )
    deployment.push_sync(service, "rmwhub")

    moved["traps"][0]["latitude"] += 0.001
    extended["traps"].append(added_trap)
    blocked["traps"][0]["status"] = "retrieved"
    for record in (moved, extended, blocked):
        hub.publish_set(record)
    hub.retrieve_set(hauled, START_TIME - HOUR)
    hub.delete_set(orphaned)
    hub.delete_set(cleared)
    first_site.store.haul_set(first_site.store.sets[hauled_on_site["set_id"]], START_TIME - HOUR)
    first_site.store.delete_set(uploaded)
    deploy_set(age=HOUR, trap_ids=[superseded["traps"][0]["trap_id"]])
    deploy_set(set_id="invalid")
    hub.deploy_set([(long_soak["traps"][0]["latitude"], -69.0)], START_TIME - HOUR)
    deploy_set(age=200 * DAY)
    insert_site_copy(second_site, deploy_set(age=200 * DAY), age=200 * DAY)

    outdated = deploy_set(age=9 * DAY)
    insert_site_copy(first_site, outdated, age=HOUR)
    hub.retrieve_set(outdated, START_TIME - 8 * DAY, START_TIME - 8 * DAY)

    set_id = str(uuid4())
    device_id = str(uuid4())
    for site, latitude in ((first_site, 42.1), (second_site, 42.2)):
        site.store.insert_set(
            "SMELTS", [(device_id, "DISPUTED", (latitude, -69.0))], START_TIME - HOUR, None, set_id
        )
    return SimpleNamespace(blocked=blocked["set_id"], cleared=cleared["set_id"])


@pytest.fixture(scope="module")
def outputs(deployment, service):
    """Return the output of every route and command by name, with all documented lists populated."""
    sandbox = deployment.sandbox
    hub_id = sandbox.integration_ids["rmwhub"]

    def execute_action(action_id, **fields):
        return service.post(
            "/v1/actions/execute", json={"integration_id": hub_id, "action_id": action_id, **fields}
        )

    def run_json_command(*arguments):
        return json.loads(
            deployment.run_command(*arguments, "--json", "--integration", hub_id).stdout
        )

    set_ids = create_every_finding(deployment, service)
    outputs = {
        "audit": execute_action("audit").json(),
        "audit_command": run_json_command("audit", "--geojson", "audit.geojson"),
        "geojson": json.loads((deployment.directory / "audit.geojson").read_text()),
        "sync_command": run_json_command("sync", "--dry-run"),
        "sync": [execute_action("pull_observations", config_overrides={"brake_sets": 0}).json()],
        "explain_command": run_json_command("explain", set_ids.blocked),
        "haul_command": run_json_command("haul", set_ids.cleared, "--yes"),
        "check_command": run_json_command("check", "--alerts"),
        "status_command": run_json_command("status"),
        "history_command": run_json_command("history", "--csv", "history.csv"),
        "csv": (deployment.directory / "history.csv").read_bytes().decode(),
        "health": service.get("/").json(),
        "freshness": service.get("/fresh").json(),
        "acknowledgement": service.post("/config-events/", json={}).json(),
        "actions": service.get("/v1/actions").json(),
        "unknown_action": execute_action("unknown").json(),
        "auth": execute_action("auth").json(),
        "status": service.get("/v1/status").json(),
        "history": service.get(
            "/v1/history", params={"near": "43,-69", "within": "50", "at": "now"}
        ).json(),
    }
    draft = {
        "type_value": "rmwhub",
        "configurations": [{"action_value": "auth", "data": {"api_key": "draft"}}],
    }
    outputs["draft_auth"] = execute_action(
        "auth", integration_id=None, integration_state=draft
    ).json()

    sandbox.fleet.deploy_trawl("EdgeTech", START_TIME - HOUR)
    outputs["sync"].append(deployment.push_sync(service, "edgetech"))
    deployment.update_sync_settings("edgetech", run_on_schedule=False)
    outputs["skipped_run"] = deployment.push_sync(service, "edgetech")
    outputs["metrics"] = service.get("/metrics").text

    sandbox.sites[1].inject_fault()
    outputs["incomplete_audit"] = execute_action("audit").json()
    run_json_command("audit", "--geojson", "incomplete.geojson")
    outputs["incomplete_geojson"] = json.loads(
        (deployment.directory / "incomplete.geojson").read_text()
    )
    sandbox.sites[1].clear_faults()
    outputs["background_run"] = execute_action("auth", run_in_background=True).json()
    return outputs


def find_objects(value, path):
    """Yield the JSON objects at a dotted `path`, descending into every list on the way."""
    if isinstance(value, list):
        for item in value:
            yield from find_objects(item, path)
    elif path and value is not None:
        name, _, remaining_path = path.partition(".")
        yield from find_objects(value.get(name), remaining_path)
    elif value is not None:
        yield value


def collect_field_names(outputs, path):
    return {name for json_object in find_objects(outputs, path) for name in json_object}


def find_samples(outputs, name):
    families = text_string_to_metric_families(outputs["metrics"])
    return [sample for family in families for sample in family.samples if sample.name == name]


@pytest.mark.parametrize("command", COMMAND_FLAGS)
def test_command_has_its_flags(deployment, command):
    result = deployment.run_command(*command.split(), "-h")

    option_columns = re.findall(r"^  (-[\w-]+(?:, -[\w-]+)*)", result.stdout, re.MULTILINE)
    flags = {flag for column in option_columns for flag in column.split(", ")}
    assert set(COMMAND_FLAGS[command].split()) <= flags


@pytest.mark.usefixtures("outputs")
@pytest.mark.parametrize("route", OPEN_ROUTES)
def test_open_route_needs_no_token(service, route):
    assert service.request(*route.split(), headers={"Authorization": ""}).status_code == 200


@pytest.mark.parametrize("route", AUTHENTICATED_ROUTES)
def test_authenticated_route_needs_the_token(service, route):
    assert service.request(*route.split(), headers={"Authorization": ""}).status_code == 401
    assert service.request(*route.split()).is_success


@pytest.mark.parametrize(("route", "operation_id"), OPENAPI["operation_ids"].items())
def test_route_keeps_its_operation_id(openapi, route, operation_id):
    method, path = route.split()

    assert openapi["paths"][path][method.lower()]["operationId"] == operation_id


@pytest.mark.parametrize("schema_name", OPENAPI["schema_fields"])
def test_openapi_schema_has_its_fields(openapi, schema_name):
    properties = openapi["components"]["schemas"][schema_name]["properties"]

    assert set(OPENAPI["schema_fields"][schema_name]) <= properties.keys()


@pytest.mark.parametrize("field", OPENAPI["enum_values"])
def test_openapi_enum_has_its_values(openapi, field):
    schemas = openapi["components"]["schemas"]
    schema_name, field_name = field.split(".")
    schema = schemas[schema_name]["properties"][field_name]
    if "$ref" in schema:
        schema = schemas[schema["$ref"].rpartition("/")[2]]

    assert set(OPENAPI["enum_values"][field]) <= set(schema["enum"])


@pytest.mark.parametrize("action", SETTING_DEFAULTS)
def test_action_has_its_settings_and_defaults(actions, action):
    defaults = {
        name: schema.get("default")
        for name, schema in actions[action]["schema"]["properties"].items()
    }

    assert SETTING_DEFAULTS[action].items() <= defaults.items()


@pytest.mark.parametrize("action", SCHEDULES)
def test_action_keeps_its_schedule(actions, action):
    schedule = actions[action]["crontab_schedule"]
    fields = [
        schedule[name]
        for name in ("minute", "hour", "day_of_month", "month_of_year", "day_of_week")
    ]

    assert " ".join(fields) == SCHEDULES[action]


def test_connections_file_accepts_every_key(deployment, tmp_path):
    config_path = tmp_path / "gearsync.toml"
    config_path.write_text(CONNECTIONS_FILE)
    variables = {"GEARSYNC_CONFIG": str(config_path), "STATE_DIR": str(tmp_path)}

    result = deployment.run_command(
        "check", "--json", SITE_TOKEN=deployment.sandbox.sites[0].token, **variables
    )

    connections = json.loads(result.stdout)["connections"]
    assert {report["connection"]: report["valid_credentials"] for report in connections} == {
        "hub": True,
        "tracker": True,
    }


@pytest.mark.parametrize("path", OUTPUT_SCHEMAS)
def test_output_has_the_fields_of_its_schema(outputs, path):
    assert set(OPENAPI["schema_fields"][OUTPUT_SCHEMAS[path]]) <= collect_field_names(outputs, path)


@pytest.mark.parametrize("path", OUTPUT_FIELDS)
def test_output_without_a_schema_has_its_fields(outputs, path):
    assert set(OUTPUT_FIELDS[path].split()) <= collect_field_names(outputs, path)


@pytest.mark.parametrize("kind", FINDING_KINDS.split())
def test_audit_reports_the_finding_kind(outputs, kind):
    assert kind in set(find_objects(outputs, "audit.findings.kind"))
    assert kind in outputs["audit"]["counts"]


def test_geojson_marks_sets_without_a_finding(outputs):
    assert "in_water" in set(find_objects(outputs, "geojson.features.properties.kind"))
    assert "unchecked" in set(find_objects(outputs, "incomplete_geojson.features.properties.kind"))


def test_csv_keeps_its_columns_in_order(outputs):
    expected_columns = CSV_HEADER.split(",")

    columns = next(csv.reader(outputs["csv"].removeprefix("\ufeff").splitlines()))

    assert outputs["csv"].startswith("\ufeff")
    assert [column for column in columns if column in expected_columns] == expected_columns


@pytest.mark.parametrize("name", METRIC_LABELS)
def test_metric_has_its_labels(outputs, name):
    samples = find_samples(outputs, name)

    assert samples
    assert set(METRIC_LABELS[name].split()) <= samples[0].labels.keys()


@pytest.mark.parametrize(("name", "label", "values"), LABEL_VALUES)
def test_metric_label_has_its_values(outputs, name, label, values):
    assert set(values.split()) <= {sample.labels[label] for sample in find_samples(outputs, name)}
