"""The examples of the two specifications, with valid IDs substituted for their placeholders."""

import pytest

from app.domain.user_hash import encode_user_hash
from app.sandbox.fake_server import parse_timestamp
from tests.conftest import use_edgetech_source
from tests.support.harness import get_issue_names

SET_ID = "550e8400-e29b-41d4-a716-446655440000"
TRAP_1 = "f0000000-0000-4000-8000-000000000001"
TRAP_2 = "10000000-0000-4000-8000-000000000002"
USER_ID = "634431265e87a0a75163a20b"
UNIT = f"8899CEDAAA_{encode_user_hash(USER_ID)}"
END_UNIT = f"7788BCDEAA_{encode_user_hash(USER_ID)}"
START = (44.3141283, -68.31271)
END = (44.31517, -68.31224)
RECOVERY_POSITION = (44.3124035, -68.3037248)


def publish_hub_example(harness, updated, deployment_type, *traps):
    harness.clock.time = int(parse_timestamp(updated)) + 60
    harness.get_config()["send_observations"] = True
    return harness.hub.publish_set(
        {"set_id": SET_ID, "deployment_type": deployment_type, "traps": list(traps)},
        parse_timestamp(updated),
    )


def build_trap(trap_id, sequence, position, deployed, retrieved=None):
    times = {"deploy_datetime_utc": deployed, "retrieved_datetime_utc": retrieved}
    status = "retrieved" if retrieved else "deployed"
    return {
        "trap_id": trap_id,
        "sequence": sequence,
        "latitude": position[0],
        "longitude": position[1],
        "status": status,
        **times,
    }


def build_observation(trap_id, position, timestamp, event, raw):
    return {
        "source_name": SET_ID,
        "source": trap_id,
        "location": {"lat": position[0], "lon": position[1]},
        "recorded_at": timestamp,
        "type": "ropeless_buoy",
        "subject_type": "ropeless_buoy_gearset",
        "additional": {"event_type": event, "raw": raw},
    }


async def test_single_trap_deployment(harness):
    position = (42.123456, -70.654321)
    timestamp = "2025-10-20T08:00:00+00:00"
    record = publish_hub_example(
        harness, "2025-10-20T10:00:00+00:00", "single", build_trap(TRAP_1, 1, position, timestamp)
    )
    result = await harness.run_sync()
    assert result["observations_downloaded"] == 1
    assert harness.sandbox.portal.observations == [
        [build_observation(TRAP_1, position, timestamp, "trap_deployed", record)]
    ]
    (device,) = harness.site.posts[0]["devices"]
    assert device["recorded_at"] == timestamp
    assert device["last_updated"] == "2025-10-20T10:00:00+00:00"


async def test_trawl_retrieval(harness):
    first = (TRAP_1, 1, (42.1, -70.6), "2025-10-20T08:00:00+00:00", "2025-10-20T14:00:00+00:00")
    second = (TRAP_2, 2, (42.2, -70.7), "2025-10-20T08:05:00+00:00", "2025-10-20T14:05:00+00:00")
    record = publish_hub_example(
        harness, "2025-10-20T15:00:00+00:00", "trawl", build_trap(*first), build_trap(*second)
    )
    harness.site.store.insert_set(
        "RMWHub",
        [(trap_id, trap_id, position) for trap_id, _, position, _, _ in (first, second)],
        parse_timestamp(first[3]),
        set_id=SET_ID,
    )
    await harness.run_sync()
    observations = harness.sandbox.portal.observations[0]
    sent = sorted(observations, key=lambda observation: observation["recorded_at"])
    assert sent == [
        build_observation(trap_id, position, retrieved_at, "trap_retrieved", record)
        for trap_id, _, position, _, retrieved_at in (first, second)
    ]
    assert not harness.site.list_live_sets()


async def test_upload(harness):
    deployed = "2025-10-20T08:00:00+00:00"
    updated = "2025-10-20T10:00:00+00:00"
    harness.clock.time = int(parse_timestamp(updated)) + 60
    devices = [
        (TRAP_1, "edgetech_ET-12345_a1b2c3d4_A", (42.1, -70.6)),
        (TRAP_2, "edgetech_ET-12345_a1b2c3d4_B", (42.2, -70.7)),
    ]
    site_set = harness.site.store.insert_set(
        "edgetech", devices, parse_timestamp(deployed), set_id=SET_ID
    )
    site_set.posted_update = parse_timestamp(updated)
    result = await harness.run_sync()
    assert result["sets_updated"] == 1
    (sent,) = harness.hub.uploads
    assert {
        "set_id": SET_ID,
        "vessel_id": "",
        "deployment_type": "trawl",
        "when_updated_utc": "2025-10-20T10:01:00+00:00",  # the time of the upload
    }.items() <= sent.items()
    for sequence, (trap, (trap_id, _, position)) in enumerate(
        zip(sent["traps"], devices, strict=True), 1
    ):
        expected = build_trap(trap_id, sequence, position, deployed) | {
            "accuracy": "gps",
            "is_on_end": sequence == 2,
            "manufacturer": "edgetech",
            "serial_number": "ET-12345",
            "release_type": "",
        }
        assert expected.items() <= trap.items()
    assert b'"format_version":0,' in harness.hub.requests[-1].content


@pytest.mark.parametrize(
    ("retrieved", "site_status", "expected_statuses"),
    [
        (False, None, ["deployed"]),
        (False, "deployed", []),
        (False, "hauled", ["deployed"]),
        (True, None, []),
        (True, "deployed", ["hauled"]),
        (True, "hauled", []),
    ],
)
async def test_status_mapping(harness, retrieved, site_status, expected_statuses):
    record = harness.hub.deploy_set(
        [START], harness.get_time_ago(7200), trap_ids=[TRAP_1], set_id=SET_ID
    )
    if retrieved:
        harness.hub.retrieve_set(record, harness.get_time_ago(60))
    if site_status:
        harness.site.store.insert_set(
            "RMWHub",
            [(TRAP_1, TRAP_1, START)],
            harness.get_time_ago(7200),
            harness.get_time_ago(60) if site_status == "hauled" else None,
            SET_ID,
        )
    await harness.run_sync()
    assert [post["devices"][0]["device_status"] for post in harness.site.posts] == expected_statuses


def add_dump_row(harness, serial, **state):
    harness.clock.time = int(parse_timestamp("2026-01-11T22:00:00Z"))
    harness.tracker.rows.append(
        {"serialNumber": serial, "userId": USER_ID, "currentState": {"isDeleted": False, **state}}
    )


def add_deployed_row(harness, serial, position, **state):
    times = {"dateDeployed": "2026-01-11T21:40:16.781Z", "lastUpdated": "2026-01-11T21:40:17.039Z"}
    add_dump_row(
        harness, serial, isDeployed=True, latDeg=position[0], lonDeg=position[1], **times, **state
    )


def assert_deployment(post, mfr_ids):
    timestamp = "2026-01-11T21:40:16+00:00"
    set_fields = {
        "owner_id": USER_ID,
        "manufacturer_name": "EdgeTech",
        "deployment_type": "trawl",
        "devices_in_set": 2,
    }
    assert {**set_fields, "initial_deployment_date": timestamp}.items() <= post.items()
    for device, name, position in zip(post["devices"], mfr_ids, (START, END), strict=True):
        times = {
            "last_deployed": timestamp,
            "recorded_at": timestamp,
            "last_updated": "2026-01-11T21:40:17+00:00",
        }
        location = {"latitude": position[0], "longitude": position[1]}
        assert {
            "mfr_device_id": name,
            "device_status": "deployed",
            "location": location,
            **times,
        }.items() <= device.items()


@use_edgetech_source
async def test_single_unit_deployment(harness):
    add_deployed_row(
        harness, "8899CEDAAA", START, endLatDeg=END[0], endLonDeg=END[1], isTwoUnitLine=False
    )
    await harness.run_sync()
    assert_deployment(*harness.site.posts, [f"{UNIT}_A", f"{UNIT}_B"])


@use_edgetech_source
async def test_two_unit_deployment(harness):
    add_deployed_row(
        harness, "7788BCDEAA", END, isTwoUnitLine=True, endUnit=None, startUnit="8899CEDAAA"
    )
    add_deployed_row(
        harness, "8899CEDAAA", START, isTwoUnitLine=True, endUnit="7788BCDEAA", startUnit=None
    )
    result = await harness.run_sync()
    assert get_issue_names(result["warnings"]) == []
    assert_deployment(*harness.site.posts, [UNIT, END_UNIT])


@use_edgetech_source
async def test_buoy_retrieval(harness):
    times = {"dateRecovered": "2026-01-11T21:34:58.923Z", "lastUpdated": "2026-01-11T21:35:02.733Z"}
    recovered = {
        "recoveredLatDeg": RECOVERY_POSITION[0],
        "recoveredLonDeg": RECOVERY_POSITION[1],
        "recoveredRangeM": 88.382,
    }
    add_dump_row(
        harness, "8899CEDAAA", isDeployed=False, latDeg=None, lonDeg=None, **times, **recovered
    )
    harness.site.store.insert_set(
        "EdgeTech",
        [(TRAP_1, f"{UNIT}_A", START), (TRAP_2, f"{UNIT}_B", END)],
        harness.get_time_ago(86400),
        set_id=SET_ID,
    )
    await harness.run_sync()
    (post,) = harness.site.posts
    assert post["set_id"] == SET_ID
    assert post["manufacturer_name"] == "EdgeTech"
    assert post["deployment_type"] == "trawl"
    sent_devices = {
        (
            device["device_id"],
            device["device_status"],
            device["recorded_at"],
            *device["location"].values(),
        )
        for device in post["devices"]
    }
    assert sent_devices == {
        (device, "hauled", "2026-01-11T21:34:58+00:00", *RECOVERY_POSITION)
        for device in (TRAP_1, TRAP_2)
    }


@use_edgetech_source
@pytest.mark.parametrize("is_on_site", [False, True])
async def test_set_id_is_reused_only_if_set_is_on_site(harness, is_on_site):
    add_deployed_row(harness, "8899CEDAAA", START)
    if is_on_site:
        harness.site.store.insert_set(
            "EdgeTech",
            [(TRAP_1, f"{UNIT}_A", END)],
            parse_timestamp("2026-01-11T21:40:16Z"),
            set_id=SET_ID,
        )
    await harness.run_sync()
    (post,) = harness.site.posts
    assert (post["set_id"] == SET_ID) == is_on_site
    assert ("initial_deployment_date" in post) == (not is_on_site)


def test_user_hash_matches_legacy_ids():
    assert (
        encode_user_hash("0123456789abcdef01234567") == "6NOAJ9ng0jCJXxQ6LjjOfJKY7lJG71i23Pq6W0Z2"
    )
    assert encode_user_hash("u1") == "Rb4x6KVb"
