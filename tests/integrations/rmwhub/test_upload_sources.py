"""Test sites, and connections that share an API key."""

from copy import replace

import pytest

from app.reconcile.request import ActionRole
from tests.support.harness import MINUTE, get_issue_names
from tests.support.uploads import get_live_upload_ids, insert_set, rename_site


def use_production_hub(harness):
    """The harness's transport serves every host, by the first part of the path."""
    harness.get_config()["rmw_url"] = "https://ropeless.network/hub/api/"


async def test_test_sites_never_upload_to_production_by_default(harness):
    rename_site(harness, harness.site, "Buoy QA")
    use_production_hub(harness)
    subject = insert_set(harness)

    result = await harness.execute_run()

    assert result.combined_error is None
    assert not harness.hub.uploads
    assert "production hub" in result.upload.notes[0]

    harness.get_config()["upload_from"] = ["Buoy QA"]
    await harness.run_sync()

    assert get_live_upload_ids(harness.hub) == {subject.id}


@pytest.mark.parametrize("upload_from", [["Pilot"], ["Pilot", "Buoy Test"]])
async def test_omitting_a_site_with_live_uploads_needs_upload_from(harness, upload_from):
    rename_site(harness, harness.site, "Buoy Test")
    earlier = insert_set(harness)
    await harness.run_sync()
    real = insert_set(harness, harness.sandbox.add_site("Pilot"))

    for _ in range(2):
        assert "Set upload_from" in await harness.run_failing_sync()
    assert get_live_upload_ids(harness.hub) == {earlier.id, real.id}

    harness.get_config()["upload_from"] = upload_from
    assert (await harness.get_run_response())["error"] is None


async def test_renaming_a_site_with_live_uploads_to_a_test_name_fails_the_run(harness, monkeypatch):
    harness.sandbox.add_site("Pilot")
    insert_set(harness)
    await harness.run_sync()
    connection = await harness.get_connection("rmwhub", None)
    renamed = replace(connection.destinations[0], name="Buoy Demo")

    async def get_connection(connection_id, deadline):
        return replace(connection, destinations=(renamed, connection.destinations[1]))

    monkeypatch.setattr(harness, "get_connection", get_connection)

    assert "Buoy Demo does not upload by default" in await harness.run_failing_sync()


@pytest.fixture
def peer_site(harness, monkeypatch):
    """The site of a second hub connection, "peer", which has the first one's API key."""
    site = harness.sandbox.add_site("Pilot")
    get_shared_connection = harness.get_connection

    async def get_connection(connection_id, deadline):
        connection = await get_shared_connection("rmwhub", deadline)
        destination = connection.destinations[1 if connection_id == "peer" else 0]
        return replace(
            connection, id=connection_id, name=connection_id, destinations=(destination,)
        )

    monkeypatch.setattr(harness, "get_connection", get_connection)
    return site


async def test_uploads_of_a_connection_with_the_same_key_are_not_orphaned(harness, peer_site):
    own_set = insert_set(harness)
    peer_set = insert_set(harness, peer_site)

    for role in (ActionRole.SYNC, ActionRole.DAILY, ActionRole.SYNC):
        for connection_id in ("rmwhub", "peer"):
            assert (await harness.run_sync(connection_id, role))["warnings"] == []
    await harness.haul_manually(peer_set.id)

    assert get_live_upload_ids(harness.hub) == {own_set.id, peer_set.id}


async def test_upload_that_no_connections_site_has_is_orphaned(harness, peer_site):
    subject = insert_set(harness, peer_site)
    await harness.run_sync("peer")
    await harness.run_sync("rmwhub")
    peer_site.store.delete_set(subject)
    harness.advance_clock(3 * MINUTE)

    result = await harness.run_sync("peer")

    assert get_issue_names(result["warnings"]) == [subject.id]


async def test_uploads_of_a_connection_with_the_same_key_are_not_downloaded(harness, peer_site):
    harness.hub.echoes_uploads = True
    await harness.run_sync("rmwhub")
    insert_set(harness, peer_site)
    await harness.run_sync("peer")

    await harness.run_sync("rmwhub")

    assert not harness.site.posts
