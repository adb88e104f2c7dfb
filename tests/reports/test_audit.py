"""What the audit finds, and what it reports as not checked."""

import json
import shlex

import pytest

from app.domain.overrides import OverrideMode
from app.reconcile.request import ActionRole
from app.reports.audit import build_audit, combine_audits
from app.reports.findings import FindingType
from app.reports.geojson import encode_geojson
from app.reports.time_parsing import parse_backfill_start
from tests.conftest import parametrize_sources, use_edgetech_source
from tests.support.browser import XSS_PAYLOAD
from tests.support.harness import DAY, HOUR, Harness, build_mfr_id
from tests.support.overrides import create_named_override
from tests.support.source_gear import SourceGear

TRAWL = [(43.5, -69.3), (43.504, -69.3), (43.508, -69.3), (43.512, -69.3)]


@pytest.fixture
async def two_site_harness(tmp_path):
    harness = await Harness(tmp_path, sites=("Buoy Prod", "Buoy South")).start()
    yield harness
    await harness.close()


async def run_audit(harness, kind=None):
    return build_audit(await harness.execute_run(kind, role=ActionRole.AUDIT, scheduled=False))


async def audit_both_connections(harness):
    return combine_audits([await run_audit(harness, kind) for kind in ("edgetech", "rmwhub")])


def list_findings(*audits):
    return sorted((finding.type, finding.name) for audit in audits for finding in audit.findings)


def list_features(*audits):
    return json.loads(encode_geojson(audits))["features"]


def list_feature_kinds(*audits):
    return sorted(feature["properties"]["kind"] for feature in list_features(*audits))


def deploy_hub_set(harness, positions, age_seconds=HOUR, **trap_fields):
    deployed = harness.get_time_ago(age_seconds)
    record = harness.hub.deploy_set(positions, deployed, deployed)
    for trap in record["traps"]:
        trap.update(trap_fields)
    return record


async def create_differences(harness):
    """Create one of each difference, and return the expected findings."""
    moved, hauled, reactivated, orphaned, soaking = [
        await harness.create_synced_set(age_seconds=age) for age in (DAY, DAY, DAY, DAY, 40 * DAY)
    ]
    moved["traps"][0]["latitude"] += 0.001
    harness.hub.retrieve_set(hauled, harness.get_time_ago(HOUR))
    harness.site.store.haul_set(harness.get_site_set(reactivated), harness.get_time_ago(HOUR))
    harness.hub.delete_set(orphaned)
    duplicate = deploy_hub_set(
        harness, [(trap["latitude"], trap["longitude"]) for trap in soaking["traps"]]
    )
    old = deploy_hub_set(harness, harness.generate_positions(1), 200 * DAY)
    harness.hub.deploy_set(
        harness.generate_positions(1), harness.get_time_ago(HOUR), set_id=XSS_PAYLOAD
    )
    not_uploaded = harness.site.store.insert_set(
        "SMELTS", [harness.build_device(XSS_PAYLOAD)], harness.get_time_ago(HOUR)
    )
    return sorted(
        [
            ("position", moved["set_id"]),
            ("hauled_at_source", hauled["set_id"]),
            ("live_at_source", reactivated["set_id"]),
            ("missing_at_source", orphaned["set_id"]),
            ("long_soak", soaking["set_id"]),
            ("missing", duplicate["set_id"]),
            ("duplicate", duplicate["set_id"]),
            ("held_back", old["set_id"]),
            ("set_aside", XSS_PAYLOAD),
            ("missing", not_uploaded.id),
        ]
    )


async def test_audit_reports_each_finding_type(harness):
    expected = await create_differences(harness)

    audit = await run_audit(harness)

    assert list_findings(audit) == expected
    assert audit.difference_count == 8
    assert [finding.distance_metres for finding in audit.findings if finding.distance_metres] == [
        111.19
    ]


async def list_stored_rows(harness):
    rows = await harness.store.execute_query("SELECT * FROM entries")
    return [row for row in rows if not row[0].startswith("findings:")]


async def test_audit_writes_nothing_but_its_findings(harness):
    await create_differences(harness)
    write_count = harness.sandbox.write_count
    stored_rows = await list_stored_rows(harness)

    await run_audit(harness)

    assert harness.sandbox.write_count == write_count
    assert await list_stored_rows(harness) == stored_rows


async def test_finding_of_a_change_has_its_reason_code(harness):
    deploy_hub_set(harness, TRAWL)

    (finding,) = (await run_audit(harness)).build_report().findings

    assert finding.reason_code == "new"


@use_edgetech_source
async def test_shared_serial_and_shared_device_are_duplicates(harness):
    unit, subject = await harness.create_synced_unit()
    other_account_unit = harness.create_unit(unit["serialNumber"], "another user")
    harness.tracker.deploy_unit(other_account_unit, harness.get_time_ago(HOUR), (43.0, -69.0))
    shared_device = next(iter(subject.links)), build_mfr_id(unit, "_A"), (43.1, -69.1)
    harness.site.store.insert_set("EdgeTech", [shared_device], harness.get_time_ago(2 * DAY))

    audit = await run_audit(harness)

    details = [
        finding.detail for finding in audit.findings if finding.type is FindingType.DUPLICATE
    ]
    assert sorted(detail.split()[0] for detail in details) == ["serial", "serial", "shares"]


@pytest.mark.parametrize(("latitude", "expected_count"), [(43.5, 1), (43.5003, 1), (43.6, 0)])
async def test_serial_at_one_position_under_two_manufacturers_is_a_duplicate(
    harness, latitude, expected_count
):
    unit = harness.create_unit("88CE99")
    harness.tracker.deploy_unit(unit, harness.get_time_ago(HOUR), (43.5, -69.3))
    record = deploy_hub_set(harness, [(latitude, -69.3)], serial_number="88ce99")
    await harness.run_sync("edgetech")
    await harness.run_sync("rmwhub")

    audits = await audit_both_connections(harness)

    assert list_findings(*audits) == [("duplicate", record["set_id"])] * expected_count


async def test_duplicate_that_two_connections_see_is_reported_once(harness):
    unit = harness.create_unit("88CE99")
    harness.tracker.deploy_unit(unit, harness.get_time_ago(HOUR), (43.5, -69.3))
    device = harness.build_device("88CE99", (43.5, -69.3))
    harness.site.store.insert_set("SMELTS", [device], harness.get_time_ago(2 * HOUR))
    await harness.run_sync("edgetech")
    await harness.run_sync("rmwhub")

    audits = await audit_both_connections(harness)

    assert [finding_type for finding_type, _ in list_findings(*audits)] == ["duplicate"]


async def test_serial_under_two_hub_manufacturers_is_one_duplicate(harness):
    for manufacturer in ("Ashored", "SMELTS"):
        deploy_hub_set(harness, [(43.5, -69.3)], serial_number="A1", manufacturer=manufacturer)
    await harness.run_sync()

    (finding,) = (await run_audit(harness)).findings

    assert finding.detail.startswith("serial A1 is at the same position in ")


async def test_uploaded_set_that_the_hub_returns_is_no_duplicate(harness):
    harness.hub.echoes_uploads = True
    await harness.create_synced_unit()
    await harness.run_sync("rmwhub")

    assert list_findings(*await audit_both_connections(harness)) == []


@pytest.mark.parametrize(
    "positions", [[(38.5, -98.0)], [(43.5, 69.25)], [(43.0, -69.0), (43.5, -69.0)]]
)
async def test_implausible_position_is_reported_and_still_synced(harness, positions):
    record = deploy_hub_set(harness, positions)
    await harness.run_sync()

    audit = await run_audit(harness)

    assert list_findings(audit) == [("implausible_position", record["set_id"])]
    assert audit.difference_count == 0
    assert harness.get_site_set(record).positions == positions


@pytest.mark.parametrize("fault", ["deleted", "hauled"])
@pytest.mark.parametrize("is_adopted", [False, True])
@use_edgetech_source
async def test_trawl_missing_from_the_site_is_one_difference(harness, fault, is_adopted):
    (trawl,) = harness.create_synced_trawls(1) if is_adopted else harness.deploy_trawls()
    await harness.run_sync("edgetech")
    await harness.run_sync("rmwhub")
    subject = harness.find_trawl_set(trawl)
    if fault == "deleted":
        harness.site.store.delete_set(subject)
    else:
        harness.site.store.haul_set(subject, harness.get_time_ago(60))

    edgetech_audit, hub_audit = await audit_both_connections(harness)

    (finding,) = edgetech_audit.findings
    assert edgetech_audit.get_remedy(finding).command.startswith("gearsync sync")
    assert hub_audit.findings == []


async def test_trawl_missing_from_one_site_and_the_hub_is_one_difference(two_site_harness):
    harness = two_site_harness
    harness.tracker.deploy_unit(harness.create_unit(), harness.get_time_ago(HOUR), *TRAWL[:2])
    await harness.run_sync("edgetech")
    harness.site.store.delete_set(harness.site.list_live_sets()[0])

    edgetech_audit, hub_audit = await audit_both_connections(harness)

    assert [finding.target_names for finding in edgetech_audit.findings] == [
        ("Buoy Prod", "RMW Hub")
    ]
    assert hub_audit.findings == []


async def test_remedy_of_a_lost_upload_uploads_it_again(harness):
    _, site_set = await harness.create_synced_unit()
    await harness.run_sync()
    harness.hub.delete_upload(site_set.id)
    audit = await run_audit(harness)
    (finding,) = audit.findings

    *_, option, since_text = shlex.split(audit.get_remedy(finding).command)
    since = parse_backfill_start(since_text, harness.clock.now())
    await harness.run_sync(scheduled=False, since=since)

    assert option == "--since"
    assert list_findings(await run_audit(harness)) == []


async def test_upload_that_no_source_or_site_has_is_still_reported(harness):
    subject = harness.site.store.insert_set(
        "SMELTS", [harness.build_device()], harness.get_time_ago(HOUR)
    )
    await harness.run_sync("rmwhub")
    harness.site.store.delete_set(subject)

    assert list_findings(*await audit_both_connections(harness)) == [("only_on_hub", subject.id)]


@pytest.mark.parametrize("manufacturer", ["RMWHub", "SMELTS"])
async def test_trawl_known_only_from_a_site_is_ordered_end_to_end(harness, manufacturer):
    shuffled = [TRAWL[index] for index in (1, 3, 0, 2)]
    devices = [
        harness.build_device(str(index), position) for index, position in enumerate(shuffled)
    ]
    harness.site.store.insert_set(manufacturer, devices, harness.get_time_ago(HOUR))

    (finding,) = (await run_audit(harness)).findings

    assert finding.versions[0].positions in (TRAWL, TRAWL[::-1])


async def test_hairpin_trawl_keeps_the_order_that_the_hub_reports(harness):
    hairpin = [(43.5, -69.3), (43.51, -69.3), (43.51, -69.298), (43.5, -69.298)]
    record = deploy_hub_set(harness, hairpin)
    await harness.run_sync()
    record["traps"][0]["latitude"] = 43.499

    (finding,) = (await run_audit(harness)).findings

    assert [version.positions[1:] for version in finding.versions] == [hairpin[1:]] * 2


async def test_skipped_hub_set_has_its_serials(harness):
    deploy_hub_set(harness, TRAWL[:1], serial_number="ASH-1", trap_id="not a UUID")

    (finding,) = (await run_audit(harness)).findings

    assert finding.type == "set_aside"
    assert finding.serials == ("ASH-1",)


async def test_orphaned_hub_set_has_its_serials_after_a_restart(harness):
    record = deploy_hub_set(harness, TRAWL[:1], serial_number="ASH-1")
    await harness.run_sync()
    harness.hub.delete_set(record)
    await harness.start()

    (finding,) = (await run_audit(harness)).findings

    assert finding.type == "missing_at_source"
    assert finding.serials == ("ASH-1",)


async def test_unreadable_site_is_reported_and_its_sets_are_unchecked(two_site_harness):
    await two_site_harness.create_synced_set()
    two_site_harness.sites[1].inject_fault()

    audit = await run_audit(two_site_harness)

    assert not audit.is_complete
    assert not audit.findings
    assert "Buoy South" in audit.error_message
    assert [system.name for system in audit.unread_systems] == ["Buoy South"]
    assert "Buoy South" not in audit.compared_targets
    assert list_feature_kinds(audit) == ["unchecked"]


@parametrize_sources
async def test_unreadable_source_is_reported_instead_of_its_sites(harness):
    harness.create_synced_trawls(1)
    harness.source.inject_fault()

    audit = await run_audit(harness)

    assert [system.name for system in audit.unread_systems] == [audit.source_name]
    assert not audit.findings


@use_edgetech_source
async def test_set_with_a_finding_in_one_connection_is_not_in_sync_in_another(harness):
    harness.create_synced_trawls(1)  # under an ID that the source does not derive

    assert list_feature_kinds(await run_audit(harness)) == ["in_water"]
    assert list_feature_kinds(*await audit_both_connections(harness)) == ["missing"]


async def test_set_outside_sync_window_on_only_one_site_is_a_difference(tmp_path):
    harness = await Harness(tmp_path, sites=("Buoy Prod", "Buoy Dev")).start()
    (trawl,) = harness.create_synced_trawls(1, age_seconds=200 * DAY, sites=harness.sites[1:])

    finding = (await run_audit(harness)).build_report().findings[0]
    await harness.close()

    assert finding.type == "unevenly_charted"
    assert finding.name == trawl.record["set_id"]
    assert finding.target_names == ("Buoy Prod",)
    assert "Buoy Dev" in finding.detail
    assert finding.command == "gearsync sync --connection rmwhub --since 2025-11-13"


async def test_site_conflict_has_each_sites_version(two_site_harness):
    harness = two_site_harness
    device_id, mfr_id, _ = harness.build_device()
    set_id = harness.fleet.generate_id()
    for site, position in zip(harness.sites, [(43.0, -69.0), (43.1, -69.0)], strict=True):
        devices = [(device_id, mfr_id, position)]
        site.store.insert_set("SMELTS", devices, harness.get_time_ago(HOUR), None, set_id)

    audit = await run_audit(harness)

    (finding,) = [
        finding for finding in audit.findings if finding.type is FindingType.SITES_DISAGREE
    ]
    assert {version.label: version.positions for version in finding.versions} == {
        "Buoy Prod": [(43.0, -69.0)],
        "Buoy South": [(43.1, -69.0)],
    }


@parametrize_sources
async def test_blocked_sets_have_the_approval_of_the_latched_checksum_as_remedy(harness):
    harness.create_synced_trawls(12)
    harness.source.report_all_hauled()
    checksum = (await harness.execute_run()).blocked_checksum

    report = (await run_audit(harness)).build_report()

    assert report.is_complete
    assert report.counts == {"held": 12}
    assert "unverified" in report.findings[0].detail
    assert {finding.command for finding in report.findings} == {
        f"gearsync approve {checksum} --connection {harness.kind} --reason TEXT"
    }


async def test_outdated_report_is_listed(harness):
    (trawl,) = harness.deploy_trawls(age_seconds=9 * DAY)
    harness.insert_trawl(trawl, harness.get_time_ago(HOUR))
    hauled = harness.get_time_ago(8 * DAY)
    harness.hub.retrieve_set(trawl.record, hauled, hauled)

    assert list_findings(await run_audit(harness)) == [("outdated", trawl.record["set_id"])]


async def test_audit_of_a_sync_reports_only_the_remaining_differences(harness):
    _, rejected = harness.deploy_trawls(2)
    set_id = rejected.record["set_id"]
    harness.site.inject_fault(lambda request: set_id.encode() in request.content)

    assert list_findings(build_audit(await harness.execute_run())) == [("missing", set_id)]


@use_edgetech_source
async def test_audit_of_a_sync_uses_the_sites_set_id(harness):
    unit, _ = await harness.create_synced_unit()
    harness.tracker.deploy_unit(unit, harness.get_time_ago(HOUR), *harness.generate_positions(2))

    audit = build_audit(await harness.execute_run())

    assert [gear.id for gear in audit.live_sets] == [harness.find_unit_set(unit).id]


async def test_upstream_name_is_quoted_as_one_shell_argument(harness):
    harness.hub.deploy_set(TRAWL, harness.get_time_ago(HOUR), set_id=XSS_PAYLOAD)

    (finding,) = (await run_audit(harness)).build_report().findings

    expected_text = ["gearsync", "explain", XSS_PAYLOAD, "--connection", "rmwhub"]
    assert shlex.split(finding.command) == expected_text


@pytest.mark.parametrize(
    ("positions", "expected_lines"),
    [
        (
            [(50.0, 179.75), (51.0, -179.25)],
            [[[179.75, 50.0], [180, 50.25]], [[-180, 50.25], [-179.25, 51.0]]],
        ),
        (
            [(50.0, -179.5), (51.0, 179.5), (52.0, -179.5)],
            [
                [[-179.5, 50.0], [-180, 50.5]],
                [[180, 50.5], [179.5, 51.0], [180, 51.5]],
                [[-180, 51.5], [-179.5, 52.0]],
            ],
        ),
    ],
)
async def test_geojson_line_is_split_at_the_antimeridian(harness, positions, expected_lines):
    deploy_hub_set(harness, positions)
    await harness.run_sync()

    (feature,) = list_features(await run_audit(harness))

    assert feature["geometry"] == {"type": "MultiLineString", "coordinates": expected_lines}


@use_edgetech_source
async def test_audit_does_not_describe_hauled_units(harness):
    hauled_unit, _ = await harness.create_synced_unit()
    _, live_subject = await harness.create_synced_unit()
    harness.tracker.retrieve_unit(hauled_unit, harness.get_time_ago(HOUR))

    result = await harness.execute_run(role=ActionRole.AUDIT, scheduled=False)

    assert [gear.id for gear in result.iter_desired_sets()] == [live_subject.id]
    assert [finding.type for finding in build_audit(result).findings] == ["hauled_at_source"]


@pytest.mark.parametrize("mode", OverrideMode)
@parametrize_sources
async def test_override_is_listed_with_who_and_why_and_is_no_difference(harness, mode):
    gear = SourceGear(harness)
    await harness.run_sync()
    if mode is OverrideMode.KEEP:
        gear.haul()
    await create_named_override(harness, mode, gear.serial)
    await harness.run_sync()

    (finding,) = (await run_audit(harness)).build_report().findings

    assert finding.type == "overridden"
    assert finding.detail.startswith(f"{mode} override by ana until ")
    assert finding.detail.endswith("confirmed by phone")
    assert finding.command.startswith(f"gearsync override delete {finding.name} ")


@parametrize_sources
async def test_hidden_set_on_land_is_listed_only_as_overridden(harness):
    gear = SourceGear(harness, [(38.5, -98.0)])
    await harness.run_sync()
    await create_named_override(harness, OverrideMode.HIDE, gear.serial)
    await harness.run_sync()

    assert list_feature_kinds(await run_audit(harness)) == ["overridden"]


@pytest.mark.parametrize("kind", ["rmwhub", "edgetech"])
async def test_gear_outside_a_sites_area_is_not_missing(two_site_harness, kind):
    two_site_harness.kind = kind
    two_site_harness.get_config()["site_areas"] = [
        {"site": "Buoy South", "area": "-126,32,-117,42"}
    ]
    SourceGear(two_site_harness)
    await two_site_harness.run_sync()

    audit = await run_audit(two_site_harness)

    assert two_site_harness.get_live_positions(two_site_harness.sites[1]) == []
    assert audit.findings == []
    assert audit.is_complete


@parametrize_sources
async def test_excluded_gear_is_neither_missing_nor_on_the_map(harness):
    harness.get_config()["exclude"] = ["shop-bench"]
    SourceGear(harness, [(38.5, -98.0)], owner="shop-bench")

    assert list_features(await run_audit(harness)) == []
