"""The first run against sites, a hub and portal configurations that the legacy runners left."""

import json

import pytest

from app.sandbox.fake_server import format_timestamp
from tests.support.harness import (
    DAY,
    HOUR,
    Harness,
    build_mfr_id,
    generate_id,
    get_issue_names,
    get_trap_positions,
)


def apply_legacy_configurations(harness):
    hub = harness.sandbox.configs["rmwhub"]
    tracker = harness.sandbox.configs["edgetech"]
    for site in harness.sites:
        site.token = hub["auth"]["er_token"] = tracker["auth"]["er_token"] = "one token for all"
    hub["pull_observations"].update(share_with="", minutes_to_sync=30)
    hub["pull_observations_24_hour_sync"] = {
        "api_key": harness.hub.api_key,
        "minutes_to_sync": 1440,
    }
    tokens = json.loads(tracker["auth"]["token_json"]) | {
        "expires_at": harness.get_time_ago(200 * DAY) + 0.5,
        "id_token": "x",
    }
    tracker["auth"].update(
        token_json=json.dumps(tokens),
        token_url="https://old.example/token",
        redirect_uri="https://app.local",
    )
    harness.get_config("edgetech").update(
        api_base_url=f"{harness.sandbox.url}/tracker/", num_get_retry=60, minutes_to_sync=30
    )


def insert_edgetech_set(harness, mfr_ids, positions, deployed, hauled=None):
    """Insert a set with different random IDs on each site, and upload the first site's copy.

    The legacy runner uploaded the current time as the haul time.
    """
    site_sets = [
        site.store.insert_set(
            "EdgeTech",
            [
                harness.build_device(name, position)
                for name, position in zip(mfr_ids, positions, strict=True)
            ],
            deployed,
            hauled,
        )
        for site in harness.sites
    ]
    status = {"status": "deployed"}
    if hauled:
        upload_time = format_timestamp(harness.get_time_ago(HOUR))
        status = {"status": "retrieved", "retrieved_datetime_utc": upload_time}
    traps = [
        {
            "trap_id": device,
            "latitude": link.position[0],
            "longitude": link.position[1],
            "deploy_datetime_utc": format_timestamp(harness.get_time_ago(9 * DAY)),
            **status,
        }
        for device, link in sorted(site_sets[0].links.items())
    ]
    harness.hub.store_upload(
        {"set_id": site_sets[0].id, "share_with": None, "traps": traps}, harness.get_time_ago(HOUR)
    )
    return site_sets


def insert_hub_set(harness, deployed, hauled=None):
    record = harness.hub.deploy_set(
        harness.generate_positions(2),
        harness.get_time_ago(5 * DAY),
        harness.get_time_ago(4 * DAY),
        set_id=generate_id().upper(),
    )
    for site in harness.sites:
        devices = [
            (generate_id(), trap["trap_id"], (trap["latitude"], trap["longitude"]))
            for trap in record["traps"]
        ]
        site.store.insert_set("rmwhub", devices, deployed, hauled, record["set_id"].lower())
    return record


@pytest.fixture
async def harness(tmp_path):
    harness = await Harness(tmp_path, ("Buoy Prod", "Buoy Staging", "Gulf of Maine pilot")).start()
    apply_legacy_configurations(harness)
    deployed_at = harness.get_time_ago(5 * DAY)
    moved_at = harness.get_time_ago(4 * DAY)  # The legacy runner changed last_deployed on a move.
    for prefix, suffixes in (
        ("", [""]),
        ("", ["_A"]),
        ("edgetech_", ["_A"]),
        ("", ["_A", "_B"]),
        ("edgetech_", ["_A", "_B"]),
    ):
        for site_deployed_at in (deployed_at, moved_at):
            positions = harness.generate_positions(len(suffixes))
            unit = harness.tracker.deploy_unit(
                harness.create_unit(), deployed_at + 0.781, *positions
            )
            insert_edgetech_set(
                harness,
                [prefix + build_mfr_id(unit, suffix) for suffix in suffixes],
                positions,
                site_deployed_at,
            )
    insert_edgetech_set(
        harness,
        [build_mfr_id(unit, "_A")],
        harness.generate_positions(1),
        harness.get_time_ago(9 * DAY),
        hauled=harness.get_time_ago(6 * DAY),
    )
    first = harness.create_unit()
    last = harness.create_unit()
    positions = harness.generate_positions(2)
    harness.tracker.deploy_line(first, last, deployed_at, *positions)
    insert_edgetech_set(harness, [build_mfr_id(first), build_mfr_id(last)], positions, deployed_at)
    insert_hub_set(harness, deployed_at)
    insert_hub_set(harness, moved_at)
    harness.hub.retrieve_set(
        insert_hub_set(harness, deployed_at, hauled=harness.get_time_ago(2 * DAY)),
        harness.get_time_ago(2 * DAY),
        harness.get_time_ago(2 * DAY),
        trap_count=1,
    )
    yield harness
    await harness.close()


async def run_initial_syncs(harness):
    results = [
        await harness.run_sync("edgetech"),
        await harness.run_sync("rmwhub"),
        await harness.run_daily_sync(),
    ]
    assert [result["problems"] for result in results] == [0, 0, 0]


async def test_in_sync_gear_is_adopted_without_writes(harness):
    await run_initial_syncs(harness)
    assert harness.sandbox.write_count == 0


async def test_first_run_writes_only_differences_and_creates_no_duplicates(harness):
    unsynced_haul = harness.hub.retrieve_set(
        insert_hub_set(harness, harness.get_time_ago(DAY)),
        harness.get_time_ago(3 * DAY),
        harness.get_time_ago(HOUR),
        trap_count=1,
    )
    unsynced_deploy = harness.hub.deploy_set(
        harness.generate_positions(2),
        harness.get_time_ago(20 * DAY),
        harness.get_time_ago(20 * DAY),
    )
    moved = harness.tracker.deploy_unit(
        harness.create_unit(), harness.get_time_ago(DAY), (43.0, -69.0)
    )
    adopted = insert_edgetech_set(
        harness, [build_mfr_id(moved)], [(43.5, -69.5)], harness.get_time_ago(DAY)
    )
    partly_hauled = insert_edgetech_set(
        harness,
        ["AA_gone_A", "AA_gone_B"],
        harness.generate_positions(2),
        harness.get_time_ago(9 * DAY),
        hauled=harness.get_time_ago(8 * DAY),
    )
    harness.hub.own_sets[partly_hauled[0].id]["traps"][0]["status"] = "deployed"
    previous_hub_ids = set(harness.hub.own_sets)
    await run_initial_syncs(harness)
    for site, site_set in zip(harness.sites, adopted, strict=True):
        assert sorted(post["set_id"] for post in site.posts) == sorted(
            [unsynced_haul["set_id"].lower(), unsynced_deploy["set_id"], site_set.id]
        )
        assert not harness.get_site_set(unsynced_haul, site).is_live
        assert site_set.positions == [(43.0, -69.0)]
    uploaded_ids = [record["set_id"] for record in harness.hub.uploads]
    assert sorted(uploaded_ids) == sorted([adopted[0].id, partly_hauled[0].id])
    assert set(harness.hub.own_sets) == previous_hub_ids
    assert get_trap_positions(harness.hub.own_sets[adopted[0].id]) == [(43.0, -69.0)]


async def test_haul_predating_late_synced_deploy_requires_operator(harness):
    record = harness.hub.retrieve_set(
        insert_hub_set(harness, harness.get_time_ago(DAY)),
        harness.get_time_ago(3 * DAY),
        harness.get_time_ago(3 * DAY),
    )
    set_id = record["set_id"].lower()
    result = await harness.run_sync()
    assert get_issue_names(result["set_aside"]) == [set_id]
    assert harness.sandbox.write_count == 0
    await harness.haul_manually(set_id)
    assert not any(harness.get_site_set(record, site).is_live for site in harness.sites)
    await run_initial_syncs(harness)
