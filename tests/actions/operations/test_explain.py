"""What explain finds, by which names, and how little it reads."""

import pytest

from app.actions.operations.explain import ExplainRequest, explain_set
from app.domain.overrides import OverrideMode
from app.errors import ConfigurationError, NotFoundError
from app.reports.explain import MAX_EXPLAINED_SETS
from app.sandbox.fake_server import format_timestamp
from tests.conftest import parametrize_sources, use_edgetech_source
from tests.support.harness import DAY, HOUR, build_mfr_id
from tests.support.overrides import create_named_override
from tests.support.source_gear import SourceGear


async def explain(harness, text):
    integration_ids = tuple(
        harness.sandbox.integration_ids[kind] for kind in ("edgetech", "rmwhub")
    )
    request = ExplainRequest(text=text, integration_ids=integration_ids)
    response = await explain_set(harness.runner, request, "ana")
    assert response.error is None
    return response.connections


def list_source_ids(explanations):
    return sorted(
        state.set_id for explanation in explanations for state in explanation.desired_sets
    )


def has_history_request(harness):
    hour_ago = format_timestamp(harness.get_time_ago(HOUR))
    return any(
        "status" not in search and search["start_datetime_utc"] < hour_ago
        for search in harness.get_hub_searches()
    )


def list_list_requests(site):
    return [request for request in site.requests if request.url.path.endswith("/gear/")]


def deploy_hub_set(harness, vessel_id="sandbox-vessel", **trap_fields):
    deployed = harness.get_time_ago(DAY)
    record = harness.hub.deploy_set(harness.generate_positions(1), deployed, vessel_id=vessel_id)
    record["traps"][0].update(trap_fields)
    return record


def deploy_unit(harness, serial, *user):
    unit = harness.create_unit(serial, *user)
    harness.tracker.deploy_unit(unit, harness.get_time_ago(DAY), *harness.generate_positions(1))
    return unit


async def test_edgetech_set_is_found_by_every_name_that_a_site_shows(harness):
    unit, subject = await harness.create_synced_unit()
    names = [subject.id, *subject.links, build_mfr_id(unit, "_B"), unit["serialNumber"].lower()]

    found_ids = [list_source_ids(await explain(harness, name)) for name in names]

    assert found_ids == [[subject.id]] * len(names)


async def test_hub_set_is_found_by_its_trap_id(harness):
    record = await harness.create_synced_set()

    explanations = await explain(harness, record["traps"][1]["trap_id"].upper())

    assert list_source_ids(explanations) == [record["set_id"]]


@pytest.mark.parametrize("text", ["étoile du nord", "ÉTOILE DU NORD", "ashored"])
async def test_hub_sets_are_found_by_vessel_or_manufacturer(harness, text):
    records = [deploy_hub_set(harness, "Étoile du Nord", manufacturer="Ashored") for _ in range(2)]
    deploy_hub_set(harness, "Étoile du Nord II", manufacturer="SMELTS")

    (explanation,) = await explain(harness, text)

    assert list_source_ids([explanation]) == sorted(record["set_id"] for record in records)
    assert {state.vessel for state in explanation.desired_sets} == {"Étoile du Nord"}
    assert {state.reported_manufacturer for state in explanation.desired_sets} == {"Ashored"}


async def test_edgetech_sets_are_found_by_account(harness):
    for serial, user in [("A1", "user-1"), ("A2", "user-1"), ("B1", "user-12")]:
        deploy_unit(harness, serial, user)

    (explanation,) = await explain(harness, "user-1")

    states = sorted((state.serials, state.account) for state in explanation.desired_sets)
    assert states == [(["A1"], "user-1"), (["A2"], "user-1")]


async def test_account_is_in_no_log_event_or_site_request(harness, caplog):
    caplog.set_level("DEBUG")
    deploy_unit(harness, "A1", "private-user")

    await explain(harness, "private-user")

    assert "private-user" not in caplog.text
    assert "private-user" not in str(harness.sandbox.pubsub.events)
    assert "private-user" not in str([request.url for request in harness.site.requests])


async def test_search_that_matches_many_sets_counts_the_rest_and_lists_the_site_once(harness):
    for index in range(MAX_EXPLAINED_SETS + 70):
        deploy_unit(harness, f"UNIT{index}")
    await harness.run_sync("edgetech")
    harness.site.requests.clear()

    explanation, *_ = await explain(harness, "edgetech")

    assert len(explanation.desired_sets) == MAX_EXPLAINED_SETS
    assert explanation.omitted_count == 70
    assert len(harness.site.requests) < 10


async def test_partial_serial_matches_unless_a_full_serial_does(harness):
    for serial in ("88XK99", "88XK990"):
        deploy_unit(harness, serial)

    (partial,) = await explain(harness, " k990")
    (exact_match,) = await explain(harness, "88xk99")

    assert [state.serials for state in partial.desired_sets] == [["88XK990"]]
    assert [state.serials for state in exact_match.desired_sets] == [["88XK99"]]


async def test_part_of_many_serials_is_rejected_with_examples(harness):
    for index in range(6):
        deploy_unit(harness, f"77ZQ{index}")

    with pytest.raises(ConfigurationError, match="part of 6 serials, such as 77ZQ0, 77ZQ1"):
        await explain(harness, "7zq")


async def test_unknown_name_is_not_found(harness):
    await harness.create_synced_set()

    with pytest.raises(NotFoundError, match="'nothing'"):
        await explain(harness, "nothing")


async def test_live_gear_is_explained_without_a_site_list_or_a_history_lookup(harness):
    unit, _ = await harness.create_synced_unit()
    record = await harness.create_synced_set()
    harness.hub.requests.clear()
    harness.site.requests.clear()

    explanations = [
        *await explain(harness, record["set_id"].upper()),
        *await explain(harness, unit["serialNumber"]),
    ]

    assert not any(explanation.has_differences for explanation in explanations)
    assert not has_history_request(harness)
    assert not list_list_requests(harness.site)


async def test_old_hauled_set_is_found_in_history(harness):
    deployed = harness.get_time_ago(30 * DAY)
    hauled = harness.get_time_ago(20 * DAY)
    record = harness.hub.deploy_set([(43.0, -69.0)], deployed, deployed)
    harness.hub.retrieve_set(record, hauled, hauled)

    (explanation,) = await explain(harness, record["set_id"])

    assert [state.status for state in explanation.desired_sets] == ["hauled"]


async def test_skipped_hub_set_is_found_by_its_serial(harness):
    record = deploy_hub_set(harness, serial_number="ASH-1", trap_id="not a UUID")

    (explanation,) = await explain(harness, "ash-1")

    (state,) = explanation.desired_sets
    assert state.set_id == record["set_id"]
    assert state.status == "unusable"
    assert explanation.has_differences


async def test_orphaned_hub_set_is_found_by_its_serial(harness):
    record = deploy_hub_set(harness, serial_number="ASH-1")
    await harness.run_sync()
    harness.hub.delete_set(record)

    (explanation,) = await explain(harness, "ash-1")

    assert [state.serials for state in explanation.targets[0].current_sets] == [["ASH-1"]]
    assert [remedy.command for remedy in explanation.remedies] == [
        f"gearsync haul {record['set_id']} --connection rmwhub"
    ]


async def test_serial_finds_a_pending_upload(harness):
    unit, _ = await harness.create_synced_unit()

    _, upload = await explain(harness, unit["serialNumber"])

    (target,) = upload.targets
    assert target.name == "RMW Hub (our uploads)"
    assert [change.change_type for change in target.changes] == ["deploy"]


async def test_trawl_missing_from_the_site_is_not_offered_a_haul(harness):
    unit, subject = await harness.create_synced_unit()
    await harness.run_sync("rmwhub")
    harness.site.store.delete_set(subject)

    explanations = await explain(harness, unit["serialNumber"])

    assert [remedy for explanation in explanations for remedy in explanation.remedies] == []


async def test_implausible_position_is_a_warning(harness):
    record = deploy_hub_set(harness, longitude=69.25)

    (explanation,) = await explain(harness, record["set_id"])

    assert "lost a minus sign" in explanation.warnings[0]


@use_edgetech_source
async def test_adopted_set_is_found_by_the_ids_that_another_client_gave_it(harness):
    (trawl,) = harness.create_synced_trawls(1)
    subject = harness.find_trawl_set(trawl)

    for name in (subject.id, *subject.links):
        explanation, *_ = await explain(harness, name)

        assert [state.set_id for state in explanation.targets[0].current_sets] == [subject.id]
        assert [change.reason_code for change in explanation.targets[0].changes] == ["in_sync"]


@parametrize_sources
async def test_hidden_set_is_explained_by_its_override(harness):
    gear = SourceGear(harness)
    await harness.run_sync()
    await create_named_override(harness, OverrideMode.HIDE, gear.serial)
    await harness.run_sync()

    (explanation,) = await explain(harness, gear.serial)

    assert [(override.mode, override.created_by) for override in explanation.overrides] == [
        ("hide", "ana")
    ]
    assert [state.status for state in explanation.desired_sets] == ["deployed"]
    assert [change.reason_code for change in explanation.targets[0].changes] == ["hidden"]
    assert not explanation.has_differences


@parametrize_sources
async def test_excluded_set_is_explained_by_the_setting(harness):
    harness.get_config()["exclude"] = ["shop-bench"]
    gear = SourceGear(harness, owner="shop-bench")

    (explanation,) = await explain(harness, gear.serial)

    (change,) = explanation.targets[0].changes
    assert change.reason_code == "excluded_not_deployed"
    assert not explanation.has_differences


def has_full_list_request(site):
    return any("updated_since" not in request.url.params for request in list_list_requests(site))


@use_edgetech_source
async def test_running_service_reads_an_adopted_set_afresh_without_a_full_list(harness):
    trawl, _ = harness.create_synced_trawls(2)
    await harness.run_sync()
    subject = harness.find_trawl_set(trawl)
    latitude, longitude = trawl.positions[0]
    harness.site.store.edit_link(subject, (latitude + 0.001, longitude))  # in no list of changes
    harness.site.requests.clear()

    explanation, *_ = await explain(harness, trawl.units[0]["serialNumber"])

    assert [(change.set_id, change.reason_code) for change in explanation.targets[0].changes] == [
        (subject.id, "moved")
    ]
    assert not has_full_list_request(harness.site)


@use_edgetech_source
async def test_running_service_finds_a_set_that_another_client_created_since_its_list(harness):
    await harness.run_sync()
    (trawl,) = harness.create_synced_trawls(1, age_seconds=60)
    harness.site.requests.clear()

    explanation, *_ = await explain(harness, trawl.units[0]["serialNumber"])

    assert [change.reason_code for change in explanation.targets[0].changes] == ["in_sync"]
    assert not has_full_list_request(harness.site)
