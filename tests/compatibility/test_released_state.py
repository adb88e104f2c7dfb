"""State stored by 1.1.0 loads completely, on SQLite and Redis. record_state.py describes it."""

import json
import sqlite3
from contextlib import closing
from datetime import datetime
from operator import itemgetter
from types import SimpleNamespace
from urllib.parse import parse_qs, unquote_to_bytes

import pytest
from redis import Redis

from tests.compatibility.deployment import FIXTURES_DIRECTORY, HOUR, Deployment, load_fixture

UPSTREAM = load_fixture("state-1.1.0/upstream.json")
RECORDED_STATUS = load_fixture("state-1.1.0/status.json")
RECORDED_HISTORY = load_fixture("state-1.1.0/history.json")
MESSAGE_FIELDS = {"error", "reason", "refusal", "text", "why", "command"}
SUPERSEDED_SET_ID = "00000006-0000-4000-8000-000000000000"


def restore_sqlite(deployment):
    state_directory = deployment.directory / "state"
    state_directory.mkdir()
    with closing(sqlite3.connect(state_directory / "state.sqlite3")) as database:
        database.executescript((FIXTURES_DIRECTORY / "state-1.1.0/sqlite.sql").read_text())


def restore_redis(deployment):
    port = deployment.start_redis()
    deployment.variables["REDIS_URL"] = f"redis://127.0.0.1:{port}"
    with Redis("127.0.0.1", port) as client:
        for key, dump in load_fixture("state-1.1.0/redis.json").items():
            client.hset(
                key,
                mapping={name: unquote_to_bytes(value) for name, value in dump["fields"].items()},
            )
            if dump["ttl_seconds"] > 0:
                client.expire(key, dump["ttl_seconds"])


def restore_upstream(deployment):
    """Put the fake servers in the state that they had when the store was dumped."""
    upstream = load_fixture("state-1.1.0/upstream.json")
    sandbox = deployment.sandbox
    headers = {"Authorization": f"Bearer {sandbox.sites[0].token}"}
    for write in upstream["site_writes"]:
        deployment.now = write["time"]
        response = deployment.sandbox_client.post(
            "/buoy-prod/api/v1.0/gear/", json=write["body"], headers=headers
        )
        response.raise_for_status()
    deployment.now = upstream["time"]
    deployment.update_sync_settings("rmwhub", **upstream["hub_settings"])

    for record in upstream["hub_sets"]:
        sandbox.hub.publish_set(record, parse_timestamp(record["when_updated_utc"]))
    for record in upstream["hub_uploads"]:
        sandbox.hub.store_upload(record, parse_timestamp(record["when_updated_utc"]))
    sandbox.hub.rejected_set_ids.update(upstream["rejected_upload_ids"])
    sandbox.hub.echoes_uploads = True

    sandbox.tracker.rows += upstream["edgetech_units"]
    sandbox.tracker.refresh_token = upstream["edgetech_refresh_token"]
    sandbox.tracker.access_token = "revoked"


def parse_timestamp(text):
    return datetime.fromisoformat(text).timestamp()


@pytest.fixture(scope="module", params=[restore_sqlite, restore_redis], ids=["sqlite", "redis"])
def upgrade(request, tmp_path_factory):
    """Start a service on the restored store, sync each connection once, and return its output."""
    with Deployment(tmp_path_factory.mktemp("upgrade"), ["Buoy Prod"]) as deployment:
        request.param(deployment)
        restore_upstream(deployment)
        sandbox = deployment.sandbox
        with deployment.run_service() as service:
            status = service.get("/v1/status").json()
            history = service.get("/v1/history").json()
            serial_history = service.get("/v1/history", params={"set": "HAULED0001"}).json()

            # EdgeTech goes first, so that only the stored relay record
            # can trigger the upload of this move.
            sandbox.tracker.update_unit(sandbox.tracker.rows[0], latDeg=43.5005)
            edgetech_report = deployment.push_sync(service, "edgetech")
            hub_report = deployment.push_sync(service, "rmwhub")
            final_history = service.get("/v1/history").json()
    return SimpleNamespace(
        deployment=deployment,
        status=status,
        history=history,
        serial_history=serial_history,
        edgetech_report=edgetech_report,
        hub_report=hub_report,
        final_history=final_history,
    )


def select_recorded_fields(actual, recorded):
    """Return `actual` without the fields that `recorded` lacks, with messages as booleans."""
    if isinstance(actual, dict) and isinstance(recorded, dict):
        selected = {
            name: select_recorded_fields(actual[name], recorded[name])
            for name in actual.keys() & recorded
        }
        return selected | {name: bool(selected[name]) for name in selected.keys() & MESSAGE_FIELDS}
    if isinstance(actual, list) and isinstance(recorded, list) and len(actual) == len(recorded):
        return list(map(select_recorded_fields, actual, recorded, strict=True))
    return actual


def assert_matches_recorded(actual, recorded):
    assert select_recorded_fields(actual, recorded) == select_recorded_fields(recorded, recorded)


def sort_entries(entries):
    """Concurrent writes within one second have no defined order."""
    return sorted(entries, key=itemgetter("at", "destination", "set_id", "step"))


def find_set_id(serial):
    return next(
        entry["set_id"] for entry in RECORDED_HISTORY["entries"] if serial in entry["serials"]
    )


def get_site_write_ids(upgrade):
    return [
        json.loads(write.body)["set_id"]
        for write in upgrade.deployment.find_requests("POST", "/gear/")
    ]


def test_history_has_every_entry(upgrade):
    assert_matches_recorded(
        sort_entries(upgrade.history["entries"]), sort_entries(RECORDED_HISTORY["entries"])
    )


def test_history_begins_at_the_first_entry(upgrade):
    assert upgrade.history["begins"] == RECORDED_HISTORY["begins"]


def test_history_finds_entries_by_serial(upgrade):
    expected = [entry for entry in RECORDED_HISTORY["entries"] if "HAULED0001" in entry["serials"]]

    assert_matches_recorded(sort_entries(upgrade.serial_history["entries"]), sort_entries(expected))


def test_new_entry_is_appended_and_recorded_rejection_is_not_repeated(upgrade):
    new_entries = [
        entry
        for entry in upgrade.final_history["entries"]
        if entry not in upgrade.history["entries"]
    ]

    assert len(upgrade.final_history["entries"]) == len(RECORDED_HISTORY["entries"]) + 2
    assert {entry["set_id"] for entry in new_entries} == {find_set_id("UPLOADED01")}


def test_status_is_as_recorded(upgrade):
    assert_matches_recorded(remove_advice(upgrade.status), remove_advice(RECORDED_STATUS))


def remove_advice(status):
    """Advice is derived at request time, and a later release may give more of it."""
    return json.loads(json.dumps(status), object_hook=lambda fields: fields | {"next": None})


def test_alert_and_digest_are_not_repeated(upgrade):
    assert upgrade.hub_report["destinations"][0]["held"] == 1
    assert upgrade.deployment.find_requests("POST", "/inbox/alerts") == []


def test_activity_warnings_are_not_repeated(upgrade):
    event_types = {event["event_type"] for event in upgrade.deployment.sandbox.pubsub.events}

    assert "IntegrationActionStarted" in event_types
    assert "IntegrationActionCustomLog" not in event_types


def test_only_the_moved_set_and_the_rejected_set_are_uploaded(upgrade):
    uploaded_ids = [record["set_id"] for record in upgrade.deployment.sandbox.hub.uploads]

    assert set(uploaded_ids) == {find_set_id("UPLOADED01"), find_set_id("REJECTED01")}
    assert uploaded_ids.count(find_set_id("UPLOADED01")) == 1


def test_upload_records_are_not_imported_from_the_hub_again(upgrade):
    assert upgrade.deployment.find_requests("POST", "/search_own/") == []


def test_uploads_are_not_downloaded_back(upgrade):
    assert get_site_write_ids(upgrade) == [find_set_id("UPLOADED01")]  # EdgeTech's own move
    assert upgrade.hub_report["destinations"][0]["set_aside"] == 1  # the invalid record


def test_superseded_set_stays_hauled(upgrade):
    assert SUPERSEDED_SET_ID not in get_site_write_ids(upgrade)


def test_download_resumes_from_the_recorded_read_time(upgrade):
    searches = [
        json.loads(search.body)
        for search in upgrade.deployment.find_requests("POST", "/search_hub/")
    ]
    start_times = [
        parse_timestamp(search["start_datetime_utc"])
        for search in searches
        if not search.get("status")
    ]

    assert min(start_times) > UPSTREAM["time"] - HOUR


def test_relay_is_triggered(upgrade):
    assert [report["sets_updated"] for report in upgrade.edgetech_report["relayed"]] == [1]


def test_only_the_unsent_observation_is_sent(upgrade):
    observations = [
        observation
        for batch in upgrade.deployment.sandbox.portal.observations
        for observation in batch
    ]

    assert [observation["source_name"] for observation in observations] == [
        "00000002-0000-4000-8000-000000000000"
    ]


def test_rotated_refresh_token_is_used(upgrade):
    forms = [
        parse_qs(request.body)
        for request in upgrade.deployment.find_requests("POST", "/oauth/token")
    ]

    assert [form["refresh_token"] for form in forms] == [["sandbox-refresh-1"]]
    assert upgrade.edgetech_report["error"] is None
