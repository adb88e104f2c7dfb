"""The fake hub, Trap Tracker and alert receiver, and the fault injection routes."""

import gzip
import json
from concurrent.futures import ThreadPoolExecutor

import apprise
import httpx
import pytest

from app.sandbox.fake_server import format_timestamp
from tests.conftest import wait_until
from tests.support.harness import DAY, START_TIME

POSITION = (43.0, -69.0)


@pytest.fixture
def http(sandbox):
    with httpx.Client(base_url=sandbox.url, trust_env=False) as client:
        yield client


def fetch_hub_page(http, sandbox, **query):
    body = {
        "api_key": sandbox.hub.api_key,
        "max_sets": 1000,
        "start_datetime_utc": format_timestamp(0),
        **query,
    }
    return http.post("/hub/api/search_hub/", json=body)


@pytest.mark.parametrize(
    ("order", "expected"), [("oldest first", "ba"), ("newest first", "ca"), ("arrival", "ab")]
)
def test_hub_truncates_page_silently_or_times_out(sandbox, http, order, expected):
    for name, age in (("a", 2), ("b", 3), ("c", 1)):
        sandbox.hub.deploy_set([POSITION], START_TIME - DAY, START_TIME - age, set_id=name)
    sandbox.hub.order = order
    sandbox.hub.timeout_row_threshold = 2
    assert fetch_hub_page(http, sandbox).status_code == 504
    sandbox.hub.max_page_size = 2
    records = fetch_hub_page(http, sandbox).json()["sets"]
    assert "".join(record["set_id"] for record in records) == expected


@pytest.mark.parametrize(
    ("query", "statuses"), [({}, [503, 401]), ({"site": " buoy STAGING"}, [401, 503])]
)
def test_site_outage_can_be_injected_and_cleared(http, query, statuses):
    def get_statuses():
        return [
            http.get(f"/{site}/api/v1.0/gear/").status_code
            for site in ("buoy-prod", "buoy-staging")
        ]

    http.post("/plant/outage", params=query)
    assert get_statuses() == statuses
    http.delete("/plant/outage")
    assert get_statuses() == [401, 401]


def test_hung_site_responds_after_release(sandbox, http):
    http.post("/plant/hang")
    with ThreadPoolExecutor(1) as pool:
        response = pool.submit(http.get, "/buoy-prod/api/v1.0/gear/")
        wait_until(lambda: sandbox.sites[0].stalled_count)
        assert http.get("/buoy-staging/api/v1.0/gear/").status_code == 401
        assert not response.done()
        http.delete("/plant/hang")
        assert response.result().status_code == 401


def test_false_hauls_can_be_injected_and_cleared_for_both_sources(sandbox, http):
    def get_live_state():
        dump = json.loads(
            gzip.decompress(http.get("/tracker/dump.json.gz?signature=sandbox-signature").content)
        )
        hub_sets = fetch_hub_page(http, sandbox, status="deployed").json()["sets"]
        return len(hub_sets), any(unit["currentState"]["isDeployed"] for unit in dump)

    sandbox.fleet.populate(30)
    assert http.post("/plant/flip").json() == {"source": "rmwhub", "flipped": 15}
    assert get_live_state() == (0, True)
    http.post("/plant/flip?source=EdgeTech")
    assert get_live_state() == (0, False)
    http.delete("/plant/flip")
    assert get_live_state() == (15, True)


@pytest.mark.parametrize(
    ("route", "expected_text"),
    [
        ("outage?site=nowhere", "buoy-prod or buoy-staging"),
        ("flip?source=nobody", "rmwhub or edgetech"),
        ("flip", "more --sets"),
        ("missing", "Run a sync first"),
        ("unknown", "outage, hang, ineffective, flip or empty"),
    ],
)
def test_invalid_fault_injection_is_rejected_with_reason(http, route, expected_text):
    response = http.post(f"/plant/{route}")
    assert response.is_client_error
    assert expected_text in response.json()["detail"]


def test_alert_receiver_lists_alerts_and_heartbeats(sandbox, http):
    sender = apprise.Apprise(f"{sandbox.url.replace('http', 'json')}/inbox/alerts")
    assert sender.notify("Buoy Prod is stale.", "gearsync", apprise.NotifyType.FAILURE)
    http.get("/inbox/heartbeat")
    inbox = http.get("/inbox").json()
    assert [(alert["title"], alert["message"], alert["type"]) for alert in inbox["alerts"]] == [
        ("gearsync", "Buoy Prod is stale.", "failure")
    ]
    assert inbox["heartbeats"] == 1
    assert http.post("/inbox/alerts", content="hello").status_code == 400


def test_authorization_code_is_single_use(sandbox, http):
    client = {
        "client_id": sandbox.tracker.client_id,
        "redirect_uri": "https://app.local",
        "scope": "offline_access",
    }
    query = {**client, "response_type": "code", "audience": f"{sandbox.url}/tracker/v1"}
    rejection = http.get("/tracker/authorize", params={**query, "audience": "another"})
    assert "audience" in rejection.text

    redirect_url = httpx.URL(http.get("/tracker/authorize", params=query).headers["location"])
    form = {**client, "grant_type": "authorization_code", "code": redirect_url.params["code"]}
    first_response = http.post("/tracker/oauth/token", data=form)
    second_response = http.post("/tracker/oauth/token", data=form)

    assert first_response.json()["refresh_token"] == sandbox.tracker.refresh_token
    assert second_response.json()["error"] == "invalid_grant"
