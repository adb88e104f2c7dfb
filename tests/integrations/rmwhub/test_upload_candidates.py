"""Which site's copy of a set goes to the hub, and what it says."""

import pytest

from app.sandbox.fake_server import format_timestamp
from tests.support.harness import (
    DAY,
    HOUR,
    MINUTE,
    generate_id,
    get_issue_names,
    get_trap_positions,
)

FIRST_POSITION = (43.0, -69.0)
SECOND_POSITION = (43.5, -69.5)


@pytest.fixture
def second_site(harness):
    return harness.sandbox.add_site("Pilot")


def insert_site_copies(harness, *copies):
    """One set on each site. A copy is a position, and the ages of its deploy, haul and update."""
    set_id = generate_id()
    device = generate_id()
    subjects = []
    for site, (position, deployed, hauled, updated) in zip(harness.sites, copies, strict=True):
        times = harness.get_time_ago(deployed), hauled and harness.get_time_ago(hauled)
        subjects.append(
            site.store.insert_set("SMELTS", [(device, "unit", position)], *times, set_id)
        )
        subjects[-1].posted_update = harness.get_time_ago(updated)
    return subjects


def get_hub_record(harness, subject):
    (trap,) = harness.hub.own_sets[subject.id]["traps"]
    return trap["status"], (trap["latitude"], trap["longitude"])


def get_trap_values(harness, subject, field):
    return [trap[field] for trap in harness.hub.own_sets[subject.id]["traps"]]


@pytest.mark.parametrize(
    ("first", "other", "expected"),
    [
        (
            (FIRST_POSITION, DAY, None, MINUTE),
            (SECOND_POSITION, DAY, HOUR, HOUR),
            ("retrieved", SECOND_POSITION),
        ),
        (
            (FIRST_POSITION, 3 * DAY, 2 * DAY, 2 * DAY),
            (SECOND_POSITION, DAY, None, DAY),
            ("deployed", SECOND_POSITION),
        ),
        (
            (FIRST_POSITION, 2 * DAY, None, MINUTE),
            (SECOND_POSITION, DAY, None, DAY),
            ("deployed", SECOND_POSITION),
        ),
        (
            (FIRST_POSITION, 2 * DAY, DAY, DAY),
            (SECOND_POSITION, DAY, None, DAY),
            ("deployed", SECOND_POSITION),
        ),
        (
            (FIRST_POSITION, DAY, None, 2 * HOUR),
            (SECOND_POSITION, DAY, None, HOUR),
            ("deployed", SECOND_POSITION),
        ),
        (
            (FIRST_POSITION, DAY, None, HOUR),
            (SECOND_POSITION, DAY, None, HOUR),
            ("deployed", FIRST_POSITION),
        ),
    ],
    ids=[
        "a later haul",
        "redeployed",
        "a later deploy",
        "the live one",
        "updated last",
        "the first site",
    ],
)
async def test_the_copy_with_the_latest_event_wins(harness, second_site, first, other, expected):
    subject, _ = insert_site_copies(harness, first, other)
    await harness.run_sync()
    assert get_hub_record(harness, subject) == expected
    assert harness.hub.write_count == 1
    for _ in range(2):
        harness.advance_clock(HOUR)
        assert await harness.is_converged()
    await harness.run_daily_sync()
    assert harness.hub.write_count == 1


async def test_unlisted_set_is_fetched_from_site_before_upload(harness, second_site):
    await harness.run_sync()
    lagging, _ = insert_site_copies(
        harness,
        (FIRST_POSITION, 3 * DAY, None, 3 * DAY),
        (FIRST_POSITION, 3 * DAY, 2 * DAY, 2 * DAY),
    )
    await harness.run_sync()
    assert not [
        record for record in harness.hub.uploads if record["traps"][0]["status"] == "deployed"
    ]
    assert any(lagging.id in request.url.path for request in second_site.requests)


async def test_unavailable_site_set_changes_only_for_newer_copy(harness, second_site):
    subject, other = insert_site_copies(
        harness, (FIRST_POSITION, DAY, None, HOUR), (SECOND_POSITION, DAY, None, 2 * HOUR)
    )
    await harness.run_sync()
    harness.site.inject_fault()
    await harness.run_failing_sync()
    assert get_hub_record(harness, subject) == ("deployed", FIRST_POSITION)
    second_site.store.haul_set(other, harness.get_time_ago(MINUTE))
    other.posted_update = harness.get_time_ago(MINUTE)
    await harness.run_failing_sync()
    assert get_hub_record(harness, subject) == ("retrieved", SECOND_POSITION)


@pytest.mark.parametrize(
    ("name", "uploads"),
    [
        ("Maine DEV", False),
        ("staging-2", False),
        ("Gulf_Sandbox", False),
        ("Pilot (dev)", False),
        ("Devon", True),
        ("Stagingford", True),
    ],
)
async def test_non_production_site_does_not_upload_when_production_site_exists(
    harness, name, uploads
):
    harness.site.name = "Cape Cod"
    harness.sandbox.fake_servers["cape-cod"] = harness.site
    subject = harness.sandbox.add_site(name).store.insert_set(
        "SMELTS", [harness.build_device()], harness.get_time_ago(HOUR)
    )
    response = await harness.run_sync()
    assert (subject.id in harness.hub.own_sets) == uploads
    assert (name in f"{response['upload']} {response['warnings']}") != uploads


async def test_non_production_sites_upload_without_production_site(harness):
    harness.site.name = "Buoy Dev"
    harness.sandbox.fake_servers["buoy-dev"] = harness.site
    harness.sandbox.add_site("Buoy Staging")
    set_ids = {
        site.store.insert_set("SMELTS", [harness.build_device()], harness.get_time_ago(HOUR)).id
        for site in harness.sites
    }
    await harness.run_sync()
    assert set(harness.hub.own_sets) == set_ids


async def test_trawl_traps_are_uploaded_in_deploy_order(harness):
    subject = harness.site.store.insert_set(
        "SMELTS",
        [harness.build_device(name) for name in ("9", "3", "7", "1")],
        harness.get_time_ago(HOUR),
    )
    for link, minutes in zip(subject.links.values(), (0, 5, 5, 10), strict=True):
        link.start += minutes * MINUTE
    await harness.run_sync()
    assert get_trap_values(harness, subject, "serial_number") == ["9", "3", "7", "1"]
    assert get_trap_values(harness, subject, "sequence") == [1, 2, 3, 4]


async def test_device_without_a_deploy_time_uses_its_update_time(harness):
    subject = harness.site.store.insert_set("SMELTS", [device := harness.build_device()], None)
    harness.site.store.sources[device[0]].last_updated = harness.get_time_ago(HOUR)
    await harness.run_sync()
    assert get_trap_values(harness, subject, "deploy_datetime_utc") == [
        format_timestamp(harness.get_time_ago(HOUR))
    ]


async def test_device_without_position_keeps_last_uploaded_position(harness):
    subject = harness.site.store.insert_set(
        "SMELTS",
        [harness.build_device("A", FIRST_POSITION), harness.build_device("B", SECOND_POSITION)],
        harness.get_time_ago(HOUR),
    )
    await harness.run_sync()
    first, last = subject.links.values()
    first.position = (43.1, -69.1)
    last.position = None
    await harness.run_sync()
    assert get_trap_positions(harness.hub.own_sets[subject.id]) == [(43.1, -69.1), SECOND_POSITION]
    assert await harness.is_converged()


async def test_haul_does_not_restore_removed_end(harness):
    subject = harness.site.store.insert_set(
        "SMELTS",
        [harness.build_device("A", FIRST_POSITION), dropped := harness.build_device("B")],
        harness.get_time_ago(DAY),
    )
    await harness.run_sync()
    subject.links[dropped[0]].end = harness.get_time_ago(2 * HOUR)
    await harness.run_sync()
    harness.site.store.haul_set(subject, harness.get_time_ago(MINUTE))
    await harness.run_sync()
    assert get_hub_record(harness, subject) == ("retrieved", FIRST_POSITION)
    await harness.run_daily_sync()
    assert harness.hub.write_count == 3


@pytest.mark.parametrize(
    ("of_devices", "of_set", "expected"),
    [
        ((3 * HOUR, 2 * HOUR), HOUR, (3 * HOUR, 2 * HOUR)),
        ((MINUTE, 3 * HOUR), 2 * HOUR, (2 * HOUR, 3 * HOUR)),
        ((2 * HOUR, 2 * HOUR), DAY - MINUTE, (2 * HOUR, 2 * HOUR)),
        ((DAY - MINUTE, 2 * HOUR), DAY, (2 * HOUR, 2 * HOUR)),
    ],
    ids=[
        "each its own",
        "one was used again",
        "the set's time stuck at the deploy",
        "one was not named in the haul",
    ],
)
async def test_retrieved_time_selection(harness, of_devices, of_set, expected):
    devices = [harness.build_device("A"), harness.build_device("B")]
    subject = harness.site.store.insert_set(
        "SMELTS", devices, harness.get_time_ago(DAY), harness.get_time_ago(2 * HOUR)
    )
    subject.posted_update = harness.get_time_ago(of_set)
    for (device, *_), age in zip(devices, of_devices, strict=True):
        harness.site.store.sources[device].last_updated = harness.get_time_ago(age)
    await harness.run_sync()
    assert get_trap_values(harness, subject, "retrieved_datetime_utc") == [
        format_timestamp(harness.get_time_ago(age)) for age in expected
    ]


async def test_upload_uses_upload_time_unless_hauled_before_first_upload(harness):
    live, _ = (
        harness.site.store.insert_set(
            "SMELTS", [harness.build_device()], harness.get_time_ago(3 * DAY), hauled
        )
        for hauled in (None, harness.get_time_ago(DAY))
    )
    await harness.run_sync()
    harness.site.store.haul_set(live, harness.get_time_ago(HOUR))
    await harness.run_sync()
    sent = sorted(
        (record["set_id"] == live.id, record["when_updated_utc"]) for record in harness.hub.uploads
    )
    assert sent == [
        (False, format_timestamp(harness.get_time_ago(DAY))),
        (True, format_timestamp(harness.get_time_ago(0))),
        (True, format_timestamp(harness.get_time_ago(0))),
    ]


@pytest.mark.parametrize("fault", ["failed_sets", "422"])
async def test_three_rejections_without_acceptance_fail_upload(harness, fault):
    def insert_rejected_set():
        subject = harness.site.store.insert_set(
            "SMELTS", [harness.build_device()], harness.get_time_ago(HOUR)
        )
        if fault == "422":
            harness.hub.inject_fault(lambda request: subject.id.encode() in request.content, 422)
        harness.hub.rejected_set_ids.add(subject.id)
        return subject.id

    rejected_ids = [insert_rejected_set(), insert_rejected_set()]
    assert sorted(get_issue_names((await harness.run_sync())["set_aside"])) == sorted(rejected_ids)
    rejected_ids.append(insert_rejected_set())
    for _ in range(2):
        harness.advance_clock(3 * MINUTE)
        assert "RMW Hub" in await harness.run_failing_sync()
    harness.site.store.insert_set("SMELTS", [harness.build_device()], harness.get_time_ago(HOUR))
    for _ in range(2):  # it has accepted one since, so the fault is the three records'
        harness.advance_clock(3 * MINUTE)
        assert sorted(get_issue_names((await harness.run_sync())["set_aside"])) == sorted(
            rejected_ids
        )


async def test_set_deployed_and_hauled_during_site_outage_is_uploaded(harness, second_site):
    await harness.run_sync()
    subject = second_site.store.insert_set(
        "SMELTS",
        [harness.build_device("unit", FIRST_POSITION)],
        harness.get_time_ago(HOUR),
        harness.get_time_ago(0),
    )
    second_site.inject_fault()
    for _ in range(2):
        harness.advance_clock(HOUR)
        await harness.run_failing_sync()
    second_site.clear_faults()
    await harness.run_sync()
    assert get_hub_record(harness, subject) == ("retrieved", FIRST_POSITION)


@pytest.mark.parametrize("later", [HOUR, 100 * DAY])
async def test_daily_sync_reuploads_set_missing_from_hub_regardless_of_age(harness, later):
    subject, _ = (
        harness.site.store.insert_set(
            "SMELTS", [harness.build_device("unit", position)], harness.get_time_ago(DAY)
        )
        for position in (FIRST_POSITION, SECOND_POSITION)
    )
    await harness.run_sync()
    harness.hub.delete_upload(subject.id)
    harness.advance_clock(later)
    await harness.run_daily_sync()
    assert get_hub_record(harness, subject) == ("deployed", FIRST_POSITION)
    assert harness.hub.write_count == 3


async def test_live_set_is_not_a_duplicate_of_hauled_set(harness, second_site):
    """The earlier runner's two copies are wrongly hauled, and the gear returns with a new ID."""
    trawl = harness.fleet.deploy_trawl("EdgeTech", harness.get_time_ago(DAY), trap_count=2)
    for site in (second_site, harness.site):
        harness.insert_trawl(trawl, trawl.deployed, [site])
        await harness.run_sync()
    for change in (harness.tracker.report_all_hauled, harness.tracker.serve_current):
        harness.advance_clock(3 * MINUTE)
        change()
        await harness.run_sync("edgetech")
        await harness.run_sync("rmwhub")
    assert len(harness.hub.own_sets) == 2
    assert not harness.sandbox.find_mismatches()
