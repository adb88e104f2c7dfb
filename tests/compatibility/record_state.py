"""Record fixtures/state-VERSION from the installed release.

Run `python -m tests.compatibility.record_state` once for a release that changes what is stored.
Never record a released version's fixture again with later code.
"""

import json
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path
from urllib.parse import quote_from_bytes

from redis import Redis

from tests.compatibility.deployment import DAY, FIXTURES_DIRECTORY, HOUR, START_TIME, Deployment

SITE_NAMES = ["Buoy Prod"]
HUB_SETTINGS = {"brake_sets": 0, "send_observations": True}


def make_uuid(number):
    return f"{number:08d}-0000-4000-8000-000000000000"


def run_scenario(deployment):
    """Store every kind of record, and return the matching upstream data and responses."""
    sandbox = deployment.sandbox
    hub = sandbox.hub
    tracker = sandbox.tracker
    deployment.update_sync_settings("rmwhub", **HUB_SETTINGS)

    def run_command(integration_type, *arguments, expected_exit_code=0):
        deployment.now += 60
        result = deployment.run_command(
            *arguments, "--integration", sandbox.integration_ids[integration_type]
        )
        assert result.returncode == expected_exit_code, result.stdout + result.stderr

    def deploy_hub_set(number, trap_numbers, deploy_time):
        positions = [(43 + number / 100, -69 - index / 1000) for index in range(len(trap_numbers))]
        trap_ids = [make_uuid(trap_number) for trap_number in trap_numbers]
        return hub.deploy_set(
            positions, deploy_time, deploy_time, trap_ids, set_id=make_uuid(number)
        )

    # EdgeTech: the first token refresh rotates the refresh token.
    tracker.rotates_refresh_token = True
    tracker.access_token = "revoked"
    units = [tracker.add_unit(serial) for serial in ("UPLOADED01", "HAULED0001", "REJECTED01")]
    for index, unit in enumerate(units):
        tracker.deploy_unit(unit, START_TIME - DAY, (43.5 + index / 100, -69.5))
    run_command("edgetech", "sync")

    # The hub: six sets and an invalid record to download, and one upload that it rejects.
    site_writes = deployment.find_requests("POST", "/gear/")
    rejected_ids = [
        json.loads(write.body)["set_id"] for write in site_writes if "REJECTED01" in write.body
    ]
    hub.rejected_set_ids.update(rejected_ids)
    trawl = deploy_hub_set(1, [101, 102, 103], START_TIME - 3 * DAY)
    hauled = deploy_hub_set(2, [104], START_TIME - 3 * DAY)
    blocked = deploy_hub_set(3, [105], START_TIME - 3 * DAY)
    orphaned = deploy_hub_set(4, [106], START_TIME - 3 * DAY)
    cleared = deploy_hub_set(5, [107], START_TIME - 3 * DAY)
    superseded = deploy_hub_set(6, [108], START_TIME - 3 * DAY)
    invalid = hub.deploy_set(
        [(43.2, -69.2)], START_TIME - DAY, START_TIME - DAY, [make_uuid(109)], set_id="invalid"
    )
    run_command("rmwhub", "sync")

    # A later set takes the trap of a set whose haul was never reported,
    # and a trawl moves and loses a trap.
    successor = deploy_hub_set(7, [108], START_TIME - 2 * DAY)
    trawl["traps"][0]["latitude"] = 43.0105
    trawl["traps"].pop()
    hub.publish_set(trawl)
    hub.delete_set(orphaned)
    hub.delete_set(cleared)
    deployment.update_sync_settings("rmwhub", brake_sets=10)
    run_command("rmwhub", "sync")
    deployment.update_sync_settings("rmwhub", **HUB_SETTINGS)
    hub.retrieve_set(successor, START_TIME - DAY)
    run_command("rmwhub", "sync")
    # From here on, only the download state shows that `superseded` is stale.
    hub.delete_set(successor)
    run_command("rmwhub", "haul", cleared["set_id"], "--yes", "--reason", "confirmed ashore")

    tracker.retrieve_unit(units[1], START_TIME - HOUR, (43.51, -69.5))
    run_command("edgetech", "sync")

    # The last run fails: the circuit breaker blocks a haul that has no time,
    # and the sensors API is down.
    hub.retrieve_set(hauled, START_TIME - HOUR)
    blocked["traps"][0]["status"] = "retrieved"
    hub.publish_set(blocked)
    sandbox.portal.inject_fault("observations")
    run_command("rmwhub", "sync", expected_exit_code=2)

    upstream = {
        "time": deployment.now,
        "hub_settings": HUB_SETTINGS,
        "hub_sets": [trawl, hauled, blocked, superseded, invalid],
        "hub_uploads": list(hub.own_sets.values()),
        "rejected_upload_ids": rejected_ids,
        "edgetech_units": units,
        "edgetech_refresh_token": tracker.refresh_token,
        "site_writes": [
            {"time": write.time, "body": json.loads(write.body)}
            for write in deployment.find_requests("POST", "/gear/")
        ],
    }
    responses = {
        name: json.loads(deployment.run_command(name, "--json").stdout)
        for name in ("status", "history")
    }
    return upstream, responses


def dump_sqlite(deployment):
    with closing(sqlite3.connect(deployment.directory / "state" / "state.sqlite3")) as database:
        return "\n".join(database.iterdump()) + "\n"


def dump_redis(port):
    """Return every key, each a hash, with its values percent-encoded."""
    dump = {}
    with Redis("127.0.0.1", port) as client:
        for key in sorted(client.keys()):
            fields = sorted(client.hgetall(key).items())
            dump[key.decode()] = {
                "ttl_seconds": client.ttl(key),
                "fields": {
                    name.decode(): quote_from_bytes(value, safe=" ,:/[]()'")
                    for name, value in fields
                },
            }
    return dump


def format_json(value, expanded_depth, indent=""):
    """Indent the outer `expanded_depth` levels, and put each deeper value on one line."""
    if expanded_depth == 0 or not value or not isinstance(value, dict | list):
        return json.dumps(value)
    inner_indent = indent + "  "
    if isinstance(value, list):
        lines = [
            inner_indent + format_json(item, expanded_depth - 1, inner_indent) for item in value
        ]
        return "[\n" + ",\n".join(lines) + f"\n{indent}]"
    lines = [
        f"{inner_indent}{json.dumps(key)}: {format_json(item, expanded_depth - 1, inner_indent)}"
        for key, item in value.items()
    ]
    return "{\n" + ",\n".join(lines) + f"\n{indent}}}"


def record_fixture(store_type):
    with (
        tempfile.TemporaryDirectory() as directory,
        Deployment(Path(directory), SITE_NAMES) as deployment,
    ):
        version = deployment.run_command("--version").stdout.strip()
        if store_type == "redis":
            port = deployment.start_redis()
            deployment.variables["REDIS_URL"] = f"redis://127.0.0.1:{port}"
        upstream, responses = run_scenario(deployment)

        # The scenario is deterministic, so both stores share the upstream data and the responses.
        files = {
            "upstream.json": format_json(upstream, 2) + "\n",
            "status.json": format_json(responses["status"], 5) + "\n",
            "history.json": format_json(responses["history"], 2) + "\n",
        }
        if store_type == "redis":
            files["redis.json"] = format_json(dump_redis(port), 3) + "\n"
        else:
            files["sqlite.sql"] = dump_sqlite(deployment)

    output_directory = FIXTURES_DIRECTORY / f"state-{version}"
    output_directory.mkdir(exist_ok=True)
    for name, text in files.items():
        (output_directory / name).write_text(text)


if __name__ == "__main__":
    record_fixture("redis")
    record_fixture("sqlite")
