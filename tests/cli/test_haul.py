"""gearsync haul, run as a process against the sandbox."""

import getpass
import json

import httpx
import pytest

from tests.support.cli_output import get_output_text, parse_suggested_command
from tests.support.harness import DAY, generate_id


def insert_orphaned_set(sandbox, days):
    devices = [
        (key := generate_id(), key, position) for position in sandbox.fleet.generate_positions(2)
    ]
    return sandbox.sites[0].store.insert_set(
        "RMWHub", devices, sandbox.now() - days * DAY, set_id=generate_id()
    )


def get_live_uploads(sandbox):
    return {
        key
        for key, record in sandbox.hub.own_sets.items()
        if record["traps"][0]["status"] == "deployed"
    }


def test_orphaned_sets_are_hauled_only_after_confirmation_with_journaled_reason(run_cli, sandbox):
    sandbox.fleet.populate(4)
    run_cli("sync")
    old = insert_orphaned_set(sandbox, 40)
    older = insert_orphaned_set(sandbox, 400)
    recent = insert_orphaned_set(sandbox, 3)
    previous_write_count = sandbox.write_count
    arguments = ["haul", "--ghosts", "--older-than", "30", "--reason", "=Diver found [none]"]

    dry_run = run_cli(*arguments, "--dry-run")
    assert dry_run.returncode == 1
    assert "2 sets would be hauled" in get_output_text(dry_run)
    assert "400 days ago" in get_output_text(dry_run)
    assert f"{recent.id} not older than 30 days" in get_output_text(dry_run)
    assert run_cli(*arguments, stdin_text="n\n").returncode == 2
    assert run_cli(*arguments).returncode == 2
    assert sandbox.write_count == previous_write_count

    process = run_cli(*arguments, stdin_text=" Yes\n")
    assert process.returncode == 0
    assert "Hauled 2 sets on Buoy Prod." in get_output_text(process)
    assert not old.is_live
    assert not older.is_live
    assert recent.is_live
    assert sandbox.write_count == previous_write_count + 2
    (entry,) = json.loads(run_cli("history", old.id, "--json").stdout)["entries"]
    assert entry["note"] == "=Diver found [none]"
    assert entry["trigger"] == f"gearsync haul (user {getpass.getuser()})"
    second_process = run_cli(*arguments)
    assert second_process.returncode == 0
    assert "no set to haul" in get_output_text(second_process)


def test_multiple_sets_are_hauled_in_any_id_format_unless_one_is_deployed(run_cli, sandbox):
    trawl = sandbox.fleet.deploy_trawl("RMWHub", sandbox.now() - DAY)
    run_cli("sync")
    first = insert_orphaned_set(sandbox, 2)
    second = insert_orphaned_set(sandbox, 2)
    set_arguments = [f" {first.id.upper()},", second.id.replace("-", ""), first.id]

    rejected = run_cli("haul", *set_arguments, trawl.record["set_id"], "--yes")
    assert rejected.returncode == 2
    assert "RMW Hub still reports it as deployed" in get_output_text(rejected)
    assert "No live set" in get_output_text(run_cli("haul", *set_arguments, generate_id(), "--yes"))
    assert first.is_live
    assert second.is_live

    process = run_cli("haul", *set_arguments, "--yes", "--json")
    assert process.returncode == 0
    assert json.loads(process.stdout)["connections"][0]["destinations"][0]["hauled"] == 2
    assert not sandbox.find_mismatches()


def test_legacy_runner_uploads_are_hauled_on_hub(run_cli, sandbox):
    sandbox.fleet.deploy_trawl("EdgeTech", sandbox.now() - DAY)
    run_cli("sync")
    (current,) = sandbox.hub.own_sets.values()
    old_ids = [f"e_{generate_id().upper()}" for _ in range(3)]
    for number, set_id in enumerate(old_ids):
        traps = [
            {**trap, "trap_id": f"e_{number}{index}".ljust(32, "#")}
            for index, trap in enumerate(current["traps"])
        ]
        sandbox.hub.store_upload({**current, "set_id": set_id, "traps": traps})

    assert run_cli("haul", old_ids[0], "--yes").returncode == 0
    assert get_live_uploads(sandbox) == {current["set_id"], *old_ids[1:]}
    assert "Hauled 2 sets on RMW Hub." in get_output_text(run_cli("haul", "--ghosts", "--yes"))
    assert get_live_uploads(sandbox) == {current["set_id"]}


def test_removed_site_uploads_are_hauled_on_hub(run_cli, sandbox, tmp_path):
    retired = sandbox.add_site("Buoy North")
    (tmp_path / "with.toml").write_text(sandbox.render_connections_file())
    retired_set = retired.store.insert_set(
        "Ashored", [(generate_id(), "A1", (43.0, -69.0))], sandbox.now() - DAY, set_id=generate_id()
    )
    run_cli("sync", "--config", "with.toml")
    assert "no set to haul" in get_output_text(
        run_cli("haul", "--ghosts", "--yes", "--config", "with.toml")
    )
    assert get_live_uploads(sandbox) == {retired_set.id}
    assert run_cli("haul", "--ghosts", "--yes").returncode == 0
    assert not get_live_uploads(sandbox)


def test_upload_missing_from_sites_stays_while_source_reports_it(run_cli, sandbox):
    sandbox.fleet.deploy_trawl("EdgeTech", sandbox.now() - DAY)
    run_cli("sync")
    lost = sandbox.delete_live_set()
    process = run_cli("haul", "--ghosts", "--yes")
    assert process.returncode == 0
    assert "Trap Tracker still reports it as deployed" in get_output_text(process)
    assert get_live_uploads(sandbox) == {lost}


def test_outdated_set_is_listed_and_can_be_hauled(run_cli, sandbox):
    trawl = sandbox.fleet.deploy_trawl("EdgeTech", sandbox.now() - 5 * DAY, trap_count=1)
    (unit,) = trawl.units
    old_dump = sandbox.tracker.take_snapshot()
    sandbox.tracker.deploy_unit(unit, sandbox.now() - DAY, (43.5, -69.5))
    run_cli("sync")
    (site_set,) = sandbox.sites[0].list_live_sets()
    sandbox.tracker.serve_snapshot(old_dump)

    assert "older than the site's state" in get_output_text(run_cli("sync", "--dry-run"))
    explained = run_cli("explain", unit["serialNumber"])
    assert explained.returncode == 1
    assert "older than the site's state" in get_output_text(explained)
    assert run_cli(*parse_suggested_command(explained, "haul"), "--yes").returncode == 0
    assert not site_set.is_live


def test_single_blocked_set_can_be_hauled(run_cli, sandbox):
    trawls = [sandbox.fleet.deploy_trawl("RMWHub", sandbox.now() - DAY) for _ in range(12)]
    run_cli("sync")
    sandbox.hub.report_all_hauled()
    assert run_cli("haul", trawls[0].record["set_id"], "--yes").returncode == 0
    assert [len(site.list_live_sets()) for site in sandbox.sites] == [11, 11]


def test_nothing_is_hauled_when_source_is_unreadable_or_in_dry_run(run_cli, sandbox):
    orphaned_set = insert_orphaned_set(sandbox, 40)
    assert "DRY_RUN" in get_output_text(run_cli("haul", orphaned_set.id, "--yes", DRY_RUN="true"))
    sandbox.hub.api_key = "changed"
    process = run_cli("haul", "--ghosts", "--yes")
    assert process.returncode == 2
    assert "Nothing was changed" in get_output_text(process)
    assert orphaned_set.is_live


def test_rejected_haul_fails_command(run_cli, sandbox):
    orphaned_set = insert_orphaned_set(sandbox, 40)
    sandbox.sites[0].inject_fault("POST", 403)
    process = run_cli("haul", orphaned_set.id, "--yes")
    assert process.returncode == 2
    assert "Hauled" not in get_output_text(process)
    assert orphaned_set.is_live


@pytest.mark.parametrize("arguments", [[], ["--ghosts", generate_id()], ["--older-than", "3"]])
def test_set_arguments_and_orphan_flag_are_mutually_exclusive(run_cli, arguments):
    process = run_cli("haul", *arguments)
    assert process.returncode == 2
    assert "--ghosts" in get_output_text(process)


def test_manual_edgetech_haul_publishes_activity_event_and_reaches_hub(run_cli, sandbox):
    sandbox.fleet.deploy_trawl("EdgeTech", sandbox.now() - DAY)
    source = [f"--integration={key}" for key in reversed(sandbox.integration_ids.values())]
    run_cli("sync", "--yes", *source)
    (site_set,) = sandbox.sites[0].list_live_sets()
    sandbox.tracker.rows.clear()
    sandbox.fleet.deployed_trawls.clear()
    assert run_cli("haul", site_set.id, "--yes", source[0]).returncode == 0
    assert not sandbox.find_mismatches()
    titles = [event["payload"].get("title") for event in sandbox.pubsub.events]
    assert f"An operator hauled set {site_set.id} on Buoy Prod" in titles


def test_units_with_changed_pairing_are_not_hauled(run_cli, sandbox):
    units = [sandbox.tracker.add_unit(serial) for serial in "AB"]
    positions = sandbox.fleet.generate_positions(2)
    sandbox.tracker.deploy_line(*units, sandbox.now() - DAY, *positions)
    run_cli("sync")
    for unit in units:
        sandbox.tracker.update_unit(unit, isTwoUnitLine=None, startUnit=None, endUnit=None)
    (site_set,) = sandbox.sites[0].list_live_sets()
    assert "still reports" in get_output_text(run_cli("haul", site_set.id, "--yes"))
    assert site_set.is_live


def test_upload_stays_if_live_on_another_connections_site(run_cli, sandbox, tmp_path):
    pilot_site = sandbox.add_site("Pilot")
    device = generate_id(), "SN-1", sandbox.fleet.generate_positions(1)[0]
    gear = pilot_site.store.insert_set("SMELTS", [device], sandbox.now() - DAY)
    tables = sandbox.render_connections_file().split("[[connection]]")
    hub_table = "[[connection]]" + next(table for table in tables if 'type = "rmwhub"' in table)
    config_path = tmp_path / "sandbox.toml"
    config_path.write_text(hub_table)
    run_cli("sync")
    settings, *other_sites, pilot_table = hub_table.split("[[connection.site]]")
    pilot_settings = settings.replace('name = "rmwhub"', 'name = "pilot"')
    config_path.write_text(
        "[[connection.site]]".join([settings, *other_sites])
        + "[[connection.site]]".join([pilot_settings, pilot_table])
    )

    process = run_cli("haul", gear.id, "--connection", "rmwhub", "--yes")

    assert process.returncode == 2
    assert "Pilot still reports it as deployed" in get_output_text(process)
    assert get_live_uploads(sandbox) == {gear.id}


def test_upload_stays_if_unselected_connection_reports_it_deployed(run_cli, sandbox):
    sandbox.fleet.deploy_trawl("EdgeTech", sandbox.now() - DAY)
    run_cli("sync")
    (set_id,) = get_live_uploads(sandbox)
    for site in sandbox.sites:
        site.store.delete_set(site.store.sets[set_id])

    in_bulk = run_cli("haul", "--connection", "rmwhub", "--ghosts", "--yes")
    by_id = run_cli("haul", "--connection", "rmwhub", set_id, "--yes")
    assert in_bulk.returncode == 0
    assert by_id.returncode == 2
    assert get_live_uploads(sandbox) == {set_id}
    assert "Trap Tracker still reports it as deployed" in get_output_text(in_bulk)


@pytest.mark.parametrize("name_kind", ["serial", "device ID", "manufacturer's device ID"])
def test_set_is_hauled_by_serial_or_device_id(run_cli, sandbox, name_kind):
    trawl = sandbox.fleet.deploy_trawl("EdgeTech", sandbox.now() - DAY)
    sandbox.fleet.deploy_trawl("EdgeTech", sandbox.now() - DAY)
    run_cli("sync")
    serial = trawl.units[0]["serialNumber"]
    listed = httpx.get(
        f"{sandbox.get_site_url(sandbox.sites[0])}/api/v1.0/gear/",
        headers={"Authorization": f"Bearer {sandbox.sites[0].token}"},
        trust_env=False,
    ).json()["data"]["results"]
    device = next(
        device for row in listed for device in row["devices"] if serial in device["mfr_device_id"]
    )
    name = {
        "serial": serial.lower(),
        "device ID": device["device_id"],
        "manufacturer's device ID": device["mfr_device_id"],
    }[name_kind]

    rejected = run_cli("haul", name, "--yes")
    sandbox.tracker.rows.clear()
    accepted = run_cli("haul", name, "--yes")

    assert "still reports it as deployed" in get_output_text(rejected)
    assert accepted.returncode == 0
    assert [len(site.list_live_sets()) for site in sandbox.sites] == [1, 1]


def test_serial_in_two_deployments_is_rejected_as_ambiguous(run_cli, sandbox):
    site_sets = [
        sandbox.sites[0].store.insert_set(
            "EdgeTech", [(generate_id(), f"88CE01_{account}_A", (43.0, -69.0))], sandbox.now() - DAY
        )
        for account in ("aaaaaaaa", "bbbbbbbb")
    ]

    process = run_cli("haul", "88CE01", "--yes")

    assert "matches 2 live sets" in get_output_text(process)
    assert all(site_set.is_live for site_set in site_sets)


def test_kept_set_is_not_hauled(run_cli, sandbox):
    record = sandbox.fleet.deploy_trawl("RMWHub", sandbox.now() - DAY).record
    run_cli("sync")
    sandbox.hub.retrieve_set(record, sandbox.now() - 60)
    run_cli("override", "keep", record["set_id"], "--reason", "still fishing")

    process = run_cli("haul", record["set_id"], "--yes")

    assert "gearsync override delete" in get_output_text(process)
    assert len(sandbox.sites[0].list_live_sets()) == 1


def test_missing_source_data_fails_check_and_needs_force_to_haul(run_cli, sandbox):
    trawls = [sandbox.fleet.deploy_trawl("RMWHub", sandbox.now() - DAY) for _ in range(6)]
    run_cli("sync")
    for trawl in trawls:
        sandbox.hub.delete_set(trawl.record)

    check = run_cli("check")
    unforced = run_cli("haul", "--ghosts", "--yes")
    live_count = len(sandbox.sites[0].list_live_sets())
    forced = run_cli("haul", "--ghosts", "--yes", "--force")

    assert check.returncode == 2
    assert "FAILED Source data" in get_output_text(check)
    assert unforced.returncode == 2
    assert "--force" in get_output_text(unforced)
    assert live_count == 6
    assert forced.returncode == 0
    assert not sandbox.sites[0].list_live_sets()
