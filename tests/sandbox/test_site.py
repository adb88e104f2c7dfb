"""The fake site behaves as EarthRanger's server does."""

import asyncio
from datetime import timedelta, timezone

import httpx
import pytest

from app.sandbox.environment import Sandbox
from app.sandbox.fake_server import format_timestamp
from tests.support.harness import DAY, HOUR, START_TIME, generate_id

POSITION = (43.0, -69.0)
OTHER_POSITION = (43.5, -69.5)


@pytest.fixture
def local_sandbox():
    return Sandbox("http://sandbox.test", now=lambda: START_TIME)


@pytest.fixture
def site(local_sandbox):
    return local_sandbox.sites[0]


@pytest.fixture
def store(site):
    return site.store


@pytest.fixture
async def client(local_sandbox, site):
    async with httpx.AsyncClient(
        transport=httpx.MockTransport(local_sandbox.serve_request),
        base_url=f"{local_sandbox.get_site_url(site)}/api/v1.0/",
        headers={"authorization": f"Bearer {site.token}"},
    ) as client:
        yield client


def build_device(device_id, status, at, position=POSITION):
    return {
        "device_id": device_id,
        "device_status": status,
        "location": {"latitude": position[0], "longitude": position[1]},
        "last_deployed": format_timestamp(min(at, START_TIME)),
        "last_updated": format_timestamp(min(at, START_TIME)),
        "recorded_at": format_timestamp(at),
    }


async def post_devices(client, devices, **fields):
    payload = {
        "manufacturer_name": "RMWHub",
        "deployment_type": "single",
        "initial_deployment_date": format_timestamp(START_TIME - DAY),
        "devices": devices,
    }
    return await client.post("gear/", json=payload | fields)


async def post_deploy(client, set_id, device_id, at=START_TIME, position=POSITION, **fields):
    device = build_device(device_id, "deployed", at, position)
    return await post_devices(client, [device], set_id=set_id, **fields)


async def post_haul(client, set_id, device_id, at=START_TIME):
    return await post_devices(client, [build_device(device_id, "hauled", at)], set_id=set_id)


async def post_concurrently(posts):
    return sorted(response.status_code for response in await asyncio.gather(*posts))


def insert_set(store, deployed=START_TIME - DAY, manufacturer="RMWHub", position=POSITION):
    device_id = generate_id()
    subject = store.insert_set(manufacturer, [(device_id, device_id, position)], deployed)
    return subject.id, device_id


async def list_ids(client, path="gear/", **query):
    response = await client.get(path, params=query)
    return [row["id"] for row in response.json()["data"]["results"]]


async def fetch_set(client, set_id):
    response = await client.get(f"gear/{set_id}/")
    return response.json()


async def test_set_outside_user_groups_is_listed_but_forbidden_by_id(client, store):
    set_id, _ = insert_set(store, manufacturer="Ashored")

    response = await client.get(f"gear/{set_id}/")

    assert response.status_code == 403
    assert await list_ids(client) == [set_id]


async def test_parent_group_allows_reading_but_not_posting(client, site, store):
    set_id, device_id = insert_set(store, manufacturer="Ashored")
    site.inherited_groups.add("Ashored")

    read_response = await client.get(f"gear/{set_id}/")
    post_response = await post_deploy(client, set_id, device_id, manufacturer_name="Ashored")

    assert read_response.status_code == 200
    assert post_response.status_code == 400
    assert "do not have permission to create gears" in post_response.text


async def test_manufacturer_name_must_match_a_group_exactly(client):
    response = await post_deploy(client, generate_id(), generate_id(), manufacturer_name="rmwhub")

    assert response.status_code == 400
    assert "does not exist" in response.text


@pytest.mark.parametrize(
    ("permission", "method", "path"),
    [
        ("view_subjectsource", "GET", "gear/"),
        ("view_subjectsource", "GET", "gear/any-id/"),
        ("can_view_gear_regardless_location", "GET", "gear/"),
        ("add_subject", "POST", "gear/"),
        ("add_subjectsource", "POST", "gear/"),
        ("view_source", "GET", "sources/"),
    ],
)
async def test_missing_permission_is_forbidden(client, site, permission, method, path):
    site.permissions.remove(permission)

    response = await client.request(method, path)

    assert response.status_code == 403


async def test_box_filter_needs_no_location_permission(client, site, store):
    near_id, _ = insert_set(store)
    far_id, _ = insert_set(store, position=OTHER_POSITION)
    site.permissions.remove("can_view_gear_regardless_location")

    assert await list_ids(client, lat=43, lon=-69) == [near_id]
    assert await list_ids(client, lat=43, lon=-69, max_nm_range=31) == sorted([near_id, far_id])


@pytest.mark.parametrize(
    "query",
    [
        {"lat": 43},
        {"lat": 43, "lon": -69, "max_nm_range": 1001},
        {"updated_since": "recently"},
        {"updated_after": "2026-01-01"},
    ],
)
async def test_invalid_list_query_is_rejected(client, query):
    response = await client.get("gear/", params=query)

    assert response.status_code == 400


async def test_deactivated_set_reads_as_hauled_and_retains_device_until_hauled(client, store):
    set_id, device_id = insert_set(store, START_TIME - HOUR)
    store.deactivate_set(store.sets[set_id])
    assert (await fetch_set(client, set_id.upper()))["status"] == "hauled"

    rejection = await post_deploy(client, generate_id(), device_id, START_TIME - DAY)
    assert rejection.status_code == 400
    assert "newer gearset" in rejection.json()["status"]["detail"]
    assert rejection.json()["device_id"] == device_id
    assert rejection.json()["newer_gearset_id"] == set_id

    await post_haul(client, set_id, device_id)
    response = await post_deploy(client, generate_id(), device_id, START_TIME - DAY)
    assert response.status_code == 201


async def test_link_without_start_time_cannot_be_hauled_until_redeployed(client, store):
    set_id, device_id = insert_set(store, deployed=None)
    row = await fetch_set(client, set_id)
    assert row["devices"][0]["last_deployed"].startswith("0001-01-01")

    rejection = await post_haul(client, set_id, device_id)
    assert rejection.json()["devices"] == {"0": [f"Device {device_id} is already hauled"]}
    assert await list_ids(client) == [set_id]

    await post_deploy(client, set_id, device_id, START_TIME - HOUR)
    await post_haul(client, set_id, device_id)
    assert await list_ids(client, state="hauled") == [set_id]


async def test_haul_two_seconds_before_deploy_is_a_server_error(client, store):
    set_id, device_id = insert_set(store, START_TIME - HOUR)

    response = await post_haul(client, set_id, device_id, START_TIME - HOUR - 2)

    assert response.status_code == 500


async def test_haul_one_second_before_deploy_leaves_an_empty_range(client, store):
    set_id, device_id = insert_set(store, START_TIME - HOUR)

    await post_haul(client, set_id, device_id, START_TIME - HOUR - 1)

    assert (await fetch_set(client, set_id))["devices"][0]["last_deployed"] is None


async def test_future_link_is_hidden_and_blocks_hauls_until_redeployed(client, store):
    set_id, device_id = insert_set(store)
    future_id = generate_id()
    await post_deploy(client, set_id, future_id, START_TIME + HOUR)

    row = await fetch_set(client, set_id)
    assert [device["device_id"] for device in row["devices"]] == [device_id]
    assert "is already hauled" in (await post_haul(client, set_id, future_id)).text
    assert (await post_haul(client, set_id, device_id)).status_code == 500

    await post_deploy(client, set_id, future_id, START_TIME - HOUR)
    assert (await post_haul(client, set_id, device_id)).status_code == 201


async def test_haul_of_unknown_set_creates_it_as_hauled(client):
    set_id = generate_id()

    response = await post_haul(client, set_id, generate_id())

    assert response.status_code == 201
    assert await list_ids(client, state="hauled") == [set_id]


async def test_haul_of_unlinked_device_hauls_the_set(client, store):
    set_id, _ = insert_set(store)

    await post_haul(client, set_id, generate_id())

    row = await fetch_set(client, set_id)
    assert row["status"] == "hauled"
    assert len(row["devices"]) == 2


async def test_older_server_rejects_haul_of_unlinked_device(client, store):
    store.rejects_unlinked_hauls = True
    set_id, _ = insert_set(store)

    response = await post_haul(client, set_id, generate_id())

    assert "is not deployed, cannot be hauled" in response.json()["devices"]["0"][0]


@pytest.mark.parametrize(("is_older", "expected_status"), [(False, "deployed"), (True, "hauled")])
async def test_deploy_reactivates_hauled_set_except_on_older_server(
    client, store, is_older, expected_status
):
    store.keeps_sets_hauled = is_older
    set_id = generate_id()
    device_id = generate_id()
    await post_deploy(client, set_id, device_id, START_TIME - DAY)
    assert await list_ids(client) == [set_id]
    await post_haul(client, set_id, device_id, START_TIME - HOUR)

    response = await post_deploy(client, set_id, device_id)

    assert response.status_code == 201
    assert (await fetch_set(client, set_id))["status"] == expected_status


@pytest.mark.parametrize(
    ("is_older", "expected_status", "expected_position"),
    [(False, 201, OTHER_POSITION), (True, 409, POSITION)],
)
async def test_only_older_server_rejects_move_at_deploy_time(
    client, store, is_older, expected_status, expected_position
):
    store.rejects_duplicate_events = is_older
    set_id, device_id = insert_set(store, START_TIME - HOUR)

    response = await post_deploy(client, set_id, device_id, START_TIME - HOUR, OTHER_POSITION)

    assert response.status_code == expected_status
    assert store.sets[set_id].positions == [expected_position]


async def test_post_without_set_id_matches_by_mfr_set_id(client):
    set_ids = []
    for mfr_set_id in ("first", "first", "second"):
        device = build_device(generate_id(), "deployed", START_TIME)
        response = await post_devices(client, [device], mfr_set_id=mfr_set_id)
        set_ids.append(response.json()["data"]["set_id"])

    assert set_ids[1] == set_ids[0]
    assert set_ids[2] != set_ids[0]


async def test_post_without_set_id_matches_by_devices(client, store):
    set_id, device_id = insert_set(store)

    response = await post_devices(client, [build_device(device_id, "hauled", START_TIME)])

    assert response.json()["data"]["set_id"] == set_id


async def test_post_that_identifies_no_set_is_rejected(client):
    response = await post_devices(client, [build_device(generate_id(), "deployed", START_TIME)])

    assert "Cannot determine set_id" in response.text


@pytest.mark.parametrize("field", ["release_type", "positioning_type"])
async def test_field_errors_are_listed_by_device(client, field):
    devices = [build_device(generate_id(), "deployed", START_TIME) for _ in range(2)]
    devices[1][field] = "Acoustic"

    response = await post_devices(client, devices, set_id=generate_id())

    assert response.json()["devices"] == [{}, {field: ["Not a valid choice"]}]


async def test_times_are_parsed_and_returned_in_server_time_zone(client, site):
    site.time_zone = timezone(timedelta(hours=-5))
    set_id = generate_id()
    await post_deploy(client, set_id, generate_id(), last_updated="2099-01-01T12:00:00")

    assert (await fetch_set(client, set_id))["last_updated"] == "2099-01-01T12:00:00-05:00"


async def test_concurrent_first_writes_conflict_and_succeed_on_retry(client, store):
    store.providers.clear()
    id_pairs = [(generate_id(), generate_id()) for _ in range(8)]

    first_statuses = await post_concurrently(post_deploy(client, *ids) for ids in id_pairs)
    retry_statuses = await post_concurrently(post_deploy(client, *ids) for ids in id_pairs)

    assert first_statuses == [201] + [409] * 7
    assert retry_statuses == [201] * 8


async def test_concurrent_writes_are_isolated(client, store):
    device_id = generate_id()
    set_ids = [generate_id(), generate_id()]

    deploys = [post_deploy(client, set_id, device_id) for set_id in set_ids]
    assert await post_concurrently(deploys) == [201, 201]
    hauls = [post_haul(client, set_ids[0], device_id) for _ in range(2)]
    assert await post_concurrently(hauls) == [201, 201]

    assert await list_ids(client) == [set_ids[1]]
    assert not store.displaced_set_ids


async def test_legacy_subject_rejects_writes_and_can_be_displaced(client, store):
    legacy_id, device_id = insert_set(store)
    store.sets[legacy_id].is_legacy_subtype = True
    assert (await post_haul(client, legacy_id, device_id)).status_code == 409

    new_id = generate_id()
    await post_deploy(client, new_id, device_id)

    assert await list_ids(client) == [new_id]
    assert store.displaced_set_ids == [legacy_id]


async def test_updated_since_misses_backdated_move_link_edit_and_deletion(client, store):
    moved_id, device_id = insert_set(store)
    edited_id, _ = insert_set(store)
    deleted_id, _ = insert_set(store)

    await post_deploy(client, moved_id, device_id, START_TIME - DAY, OTHER_POSITION)
    store.edit_link(store.sets[edited_id], OTHER_POSITION)
    store.delete_set(store.sets[deleted_id])

    assert store.sets[moved_id].positions == [OTHER_POSITION]
    assert store.sets[edited_id].positions == [OTHER_POSITION]
    assert await list_ids(client, updated_since=format_timestamp(START_TIME)) == []


async def test_updated_since_finds_move_with_set_level_last_updated(client, store):
    set_id, device_id = insert_set(store)
    deployed = START_TIME - DAY

    await post_deploy(
        client, set_id, device_id, deployed, OTHER_POSITION, last_updated=format_timestamp(deployed)
    )

    assert await list_ids(client, updated_since=format_timestamp(START_TIME)) == [set_id]


async def test_updated_since_finds_both_sets_of_a_displacement(client, store):
    displaced_id, device_id = insert_set(store)
    new_id = generate_id()
    since = format_timestamp(START_TIME)

    await post_deploy(client, new_id, device_id, START_TIME - HOUR)

    assert await list_ids(client, updated_since=since) == [new_id]
    assert await list_ids(client, updated_since=since, state="hauled") == [displaced_id]


async def test_pages_are_capped_and_their_cost_is_counted(client, site, store):
    set_ids = sorted(insert_set(store)[0] for _ in range(500))
    site.max_page_size = 300

    assert await list_ids(client, page_size=500, page=1) == set_ids[:300]
    assert await list_ids(client, page_size=500, page=2) == set_ids[300:]
    assert site.rows_served == 500
    assert site.read_cost_seconds == pytest.approx(2 * 0.011 + 500 * 0.0006)
    assert (await client.get("gear/", params={"page_size": 500, "page": 3})).status_code == 404


async def test_page_links_to_both_neighbours(client, store):
    for _ in range(3):
        insert_set(store)

    response = await client.get("gear/", params={"page_size": 1, "page": 2})

    page = response.json()["data"]
    assert httpx.URL(page["previous"]).params["page"] == "1"
    assert httpx.URL(page["next"]).params["page"] == "3"


async def test_sources_are_filtered_and_ordered_by_id(client, store):
    store.add_source("c", "SN1", "edgetech")
    store.add_source("a", "SN1", "default")
    store.add_source("b", "SN2", "edgetech")

    assert await list_ids(client, "sources/") == ["a", "b", "c"]
    assert await list_ids(client, "sources/", manufacturer_id="SN1") == ["a", "c"]
    assert await list_ids(client, "sources/", id="c,b") == ["b", "c"]
    assert await list_ids(client, "sources/", provider="default") == ["a"]
    assert await list_ids(client, "sources/", provider_key="edgetech", id="a,b") == ["b"]
