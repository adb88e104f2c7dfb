"""Helpers for tests of uploads from the sites to the hub."""

from datetime import datetime

from tests.support.harness import HOUR


def insert_set(
    harness, site=None, manufacturer="EdgeTech", devices=None, age_seconds=HOUR, **fields
):
    store = (site or harness.site).store
    devices = devices or [harness.build_device()]
    return store.insert_set(manufacturer, devices, harness.get_time_ago(age_seconds), **fields)


def get_live_upload_ids(hub):
    return {
        set_id
        for set_id, record in hub.own_sets.items()
        if record["traps"][0]["status"] == "deployed"
    }


def is_hauled_history_request(harness, request):
    """Whether `request` lists a site's hauls from over an hour ago."""
    if request.url.params.get("state") != "hauled":
        return False
    since = request.url.params.get("updated_since")
    return not since or datetime.fromisoformat(since).timestamp() < harness.get_time_ago(HOUR)


def rename_site(harness, site, name):
    site.name = name
    harness.sandbox.fake_servers[name.lower().replace(" ", "-")] = site
