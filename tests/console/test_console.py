"""The live console in a real browser, against the real service and the sandbox."""

import base64
import re
import signal
from contextlib import ExitStack

import httpx
import pytest
from playwright.sync_api import expect

from app.sandbox.environment import SYNC_ACTION_IDS
from app.sandbox.service_process import ServiceProcess
from tests.conftest import wait_until
from tests.support.browser import (
    DESKTOP,
    PHONE,
    XSS_PAYLOAD,
    get_center,
    locate_rows,
    locate_selection,
    open_browser_page,
)

READ_TOKEN = "read-only-token-0123456789abcdef"
POLL_INTERVAL_MS = 5000
ONE_PIXEL_GIF = base64.b64decode("R0lGODlhAQABAIAAAAAAAP///yH5BAEAAAAALAAAAAABAAEAAAIBRAA7")


@pytest.fixture
def start_service(sandbox, tmp_path):
    sandbox.fleet.populate(30)
    with ExitStack() as stack:

        def start(*arguments, port=None, **variables):
            variables = {**sandbox.build_environment(), "API_READ_TOKEN": READ_TOKEN, **variables}
            return stack.enter_context(ServiceProcess(tmp_path, variables, arguments, port=port))

        yield start


@pytest.fixture
def service(start_service):
    return start_service()


@pytest.fixture
def page(request, browser):
    with open_browser_page(browser, getattr(request, "param", DESKTOP)) as page:
        page.clock.install()
        yield page


def run_sync(service, sandbox, slugs=("edgetech", "rmwhub")):
    for slug in slugs:
        service.push_trigger(sandbox.integration_ids[slug], SYNC_ACTION_IDS[slug])


def stop_service(service):
    service.process.terminate()
    service.process.wait()


def open_console(page, service):
    page.goto(str(service.http.base_url.join("/console")))


def sign_in(page, service):
    open_console(page, service)
    page.get_by_label("token").fill(READ_TOKEN)
    page.keyboard.press("Enter")
    expect(page.locator("#updated-at")).to_contain_text("Updated")


def trigger_poll(page):
    page.clock.fast_forward(POLL_INTERVAL_MS)


def expect_all_clear(page):
    expect(page.locator("#headline.all-clear")).to_have_text("No differences")


def query_position(page, position, time=""):
    page.get_by_role("button", name="Journal").click()
    page.get_by_label("Position", exact=True).fill(position)
    page.get_by_label("At (UTC)").fill(time)
    page.get_by_role("button", name="Show the chart").click()


def count_requests(sandbox):
    return sum(len(server.requests) for server in (*sandbox.sites, sandbox.hub, sandbox.tracker))


def test_public_page_has_no_data_and_strict_content_security_policy(service, sandbox):
    run_sync(service, sandbox)
    with httpx.Client(base_url=service.http.base_url, trust_env=False) as anonymous_client:
        response = anonymous_client.get("/console")
        assert anonymous_client.get("/v1/findings").status_code == 401
        assert anonymous_client.post("/v1/findings/audit").status_code == 401

    assert "Buoy Prod" not in response.text
    assert not any(gear.id in response.text for gear in sandbox.sites[0].list_live_sets())
    policy = response.headers["content-security-policy"]
    assert "default-src 'none'" in policy
    assert "frame-ancestors 'none'" in policy
    assert "unsafe" not in policy


def test_token_is_prompted_and_excluded_from_urls_and_storage(page, service, sandbox):
    run_sync(service, sandbox)
    urls = []
    page.on("request", lambda request: urls.append(request.url))
    open_console(page, service)

    page.get_by_label("token").fill("wrong")
    page.keyboard.press("Enter")
    expect(page.locator("#sign-in-error")).to_contain_text("token")
    page.get_by_label("token").fill(f" Bearer {READ_TOKEN} ")
    page.keyboard.press("Enter")

    expect_all_clear(page)
    assert not any(READ_TOKEN in text for text in (*urls, page.url, page.content()))
    assert page.context.storage_state() == {"cookies": [], "origins": []}
    assert page.evaluate("sessionStorage.length") == 0


def test_proxy_mode_needs_no_token_and_rejects_cross_site_audit(page, start_service, sandbox):
    service = start_service(TRUST_CLOUD_RUN_IAM="true")
    run_sync(service, sandbox)

    open_console(page, service)
    response = service.http.post("/v1/findings/audit", headers={"Sec-Fetch-Site": "cross-site"})

    expect_all_clear(page)
    expect(page.locator("#sign-in")).to_be_hidden()
    assert response.status_code == 403


def test_page_load_sends_no_site_requests_and_audit_is_on_demand(page, service, sandbox):
    run_sync(service, sandbox)
    missing_id = sandbox.delete_live_set()
    request_count = count_requests(sandbox)
    write_count = sandbox.write_count

    sign_in(page, service)
    expect(page.locator(".target .state")).to_have_text(["Fresh"] * 5)
    expect(locate_rows(page)).to_have_count(30)
    assert count_requests(sandbox) == request_count

    page.get_by_role("button", name="Run a full audit").click()
    expect(locate_rows(page).first).to_contain_text(missing_id)
    expect(page.locator("#headline")).to_have_text("1 difference")
    assert sandbox.write_count == write_count


def test_console_reports_no_health_before_first_run(page, service):
    sign_in(page, service)

    expect(page.locator("#headline")).to_have_text("Nothing was compared")
    expect(page.locator("#targets")).to_have_text("No run is recorded yet.")


def test_unchanged_feed_is_not_sent_again(service, sandbox):
    run_sync(service, sandbox)
    first = service.http.get("/v1/findings", headers={"Accept-Encoding": "identity"})

    second = service.http.get("/v1/findings", headers={"If-None-Match": first.headers["etag"]})

    assert len(first.json()["rows"]) == 30
    assert second.status_code == 304


def test_two_replicas_on_redis_show_the_same_findings(
    page, browser, start_service, sandbox, redis_server
):
    redis_url = f"redis://127.0.0.1:{redis_server.port}"
    active_replica = start_service(REDIS_URL=redis_url)
    idle_replica = start_service(REDIS_URL=redis_url)
    orphan_id = sandbox.insert_orphaned_set()
    run_sync(active_replica, sandbox)

    sign_in(page, idle_replica)
    expect(locate_rows(page).first).to_contain_text(orphan_id)

    run_sync(active_replica, sandbox)
    trigger_poll(page)
    expect(page.locator("#headline")).to_have_text("1 difference")
    with open_browser_page(browser) as other_page:
        sign_in(other_page, active_replica)
        for selector in ("#headline", "#totals", "#comparisons", "#finding-list"):
            expect(page.locator(selector)).to_have_text(other_page.locator(selector).text_content())


def test_restart_under_open_page_keeps_findings_and_clears_banners(page, start_service, sandbox):
    service = start_service()
    sandbox.insert_orphaned_set()
    run_sync(service, sandbox)
    sign_in(page, service)

    stop_service(service)
    page.get_by_role("button", name="Run a full audit").click()
    trigger_poll(page)
    expect(page.locator("#audit-error")).to_contain_text("unreachable")
    expect(page.locator("#refresh-error")).to_contain_text("not been updated since")
    expect(page.locator("#headline")).to_have_text("Out of date")

    start_service(port=service.http.base_url.port)
    trigger_poll(page)
    expect(page.locator("#headline")).to_have_text("1 difference")
    expect(locate_rows(page)).to_have_count(31)
    expect(page.locator(".banner:visible")).to_have_count(0)


def test_restart_with_empty_store_withdraws_all_clear(page, start_service, sandbox, tmp_path):
    service = start_service()
    run_sync(service, sandbox)
    sign_in(page, service)
    expect_all_clear(page)

    stop_service(service)
    start_service(port=service.http.base_url.port, STATE_DIR=str(tmp_path / "empty"))
    trigger_poll(page)

    expect(page.locator("#headline")).to_have_text("Nothing was compared")
    expect(locate_rows(page)).to_have_count(0)


def test_frozen_service_is_reported_within_15_seconds(page, service, sandbox):
    run_sync(service, sandbox)
    sign_in(page, service)
    expect_all_clear(page)

    service.process.send_signal(signal.SIGSTOP)
    try:
        page.clock.run_for(14_000)
        banner_text = page.locator("#refresh-error").text_content()
        headline = page.locator("#headline").text_content()
    finally:
        service.process.send_signal(signal.SIGCONT)

    assert "no response" in banner_text
    assert headline == "Out of date"
    expect_all_clear(page)


def test_findings_of_a_command_appear_and_clear_in_the_console(
    page, start_service, sandbox, run_cli
):
    service = start_service()
    run_sync(service, sandbox)
    sign_in(page, service)
    sync_arguments = ("sync", "--integration", sandbox.integration_ids["rmwhub"])

    sandbox.hub.report_all_hauled()
    run_cli(*sync_arguments, GEARSYNC_CONFIG="")
    trigger_poll(page)
    expect(page.locator("#headline")).to_have_text("15 differences · 1 active condition")

    sandbox.hub.serve_current()
    run_cli(*sync_arguments, GEARSYNC_CONFIG="")
    trigger_poll(page)
    expect_all_clear(page)


def test_failed_site_keeps_its_findings_and_the_time_of_its_last_read(page, service, sandbox):
    orphan_id = sandbox.insert_orphaned_set()
    run_sync(service, sandbox)
    sign_in(page, service)
    locate_rows(page).first.click()

    sandbox.sites[0].inject_fault()
    run_sync(service, sandbox)
    trigger_poll(page)

    expect(page.locator("#headline")).to_have_text("Incomplete: 1 difference listed")
    expect(page.locator("#incomplete-reasons")).to_contain_text("Buoy Prod was not read")
    expect(page.locator("#advice")).to_contain_text("gearsync check --integration")
    expect(locate_selection(page)).to_contain_text(f"gearsync haul {orphan_id} --integration")


def test_comparison_that_is_not_recent_is_not_all_clear(page, start_service, sandbox):
    service = start_service(STALE_AFTER_SECONDS="1")
    run_sync(service, sandbox)
    sign_in(page, service)

    expect(page.locator("#incomplete-reasons")).to_contain_text("not been compared recently")
    expect(page.locator("#headline")).to_contain_text("Incomplete")


def test_paused_connection_is_named_and_prevents_all_clear(page, service, sandbox):
    run_sync(service, sandbox)
    sandbox.portal.integrations[sandbox.integration_ids["edgetech"]]["enabled"] = False
    run_sync(service, sandbox)
    sign_in(page, service)

    page.get_by_role("button", name="Run a full audit").click()
    expect(page.get_by_role("button", name="Run a full audit")).to_be_enabled()

    expect(page.locator("#headline")).to_have_text("Incomplete")
    expect(page.locator("#incomplete-reasons")).to_contain_text("edgetech is not synced")


def test_blocked_changes_are_shown_with_condition_checksum_and_remedy(page, service, sandbox):
    run_sync(service, sandbox)
    sandbox.hub.report_all_hauled()
    run_sync(service, sandbox)
    connections = service.http.get("/v1/status").json()["connections"]
    (checksum,) = filter(None, (connection["blocked_checksum"] for connection in connections))

    sign_in(page, service)
    page.get_by_role("button", name=re.compile("Blocked.* 15")).click()
    locate_rows(page).first.click()

    expect(page.locator("#advice .condition")).to_contain_text("Changes blocked since")
    expect(page.locator("#advice .condition")).to_contain_text(checksum)
    expect(locate_selection(page)).to_contain_text(f"gearsync approve {checksum}")


def test_active_override_is_listed(page, service, sandbox):
    record = sandbox.hub.deploy_set([(41.5, -69.25)], sandbox.now() - 3600, sandbox.now() - 3600)
    run_sync(service, sandbox)
    override = {
        "integration_id": sandbox.integration_ids["rmwhub"],
        "set": record["set_id"],
        "mode": "hide",
        "reason": XSS_PAYLOAD,
    }
    service.http.post("/v1/overrides", json=override).raise_for_status()

    sign_in(page, service)
    page.get_by_text("1 active override").click()

    expect(page.locator("#override-list")).to_contain_text(f"Hidden {record['set_id']} until")
    expect(page.locator("#override-list")).to_contain_text(XSS_PAYLOAD)


def test_site_area_is_drawn_on_the_map(page, service, sandbox):
    config = sandbox.configs["rmwhub"][SYNC_ACTION_IDS["rmwhub"]]
    config["site_areas"] = [{"site": "Buoy Staging", "area": "-70,43,-69,43.5"}]
    run_sync(service, sandbox)

    sign_in(page, service)

    expect(page.get_by_text("Area of Buoy Staging (rmwhub)")).to_be_in_viewport()


@pytest.mark.parametrize("page", [DESKTOP, PHONE], ids=["desktop", "phone"], indirect=True)
def test_journal_shows_history_by_set_and_by_position(page, service, sandbox):
    record = sandbox.hub.deploy_set([(41.5, -69.25)], sandbox.now() - 3600, sandbox.now() - 3600)
    run_sync(service, sandbox)
    urls = []
    page.on("request", lambda request: urls.append(request.url))
    sign_in(page, service)

    page.get_by_label("Filter").fill(record["set_id"])
    page.get_by_role("button", name="Show its history").click()
    expect(locate_rows(page).locator(".title")).to_have_text(["Deployed"] * 2)

    query_position(page, "41 30.2 N 69 15 W")
    expect(page.locator("#query-status")).to_contain_text("1 set")
    expect(locate_rows(page).first).to_contain_text("0.2 NM away")
    assert not any("?" in url for url in urls if url.startswith("http"))

    query_position(page, XSS_PAYLOAD)
    expect(page.locator("#query-status.error")).to_contain_text("position")
    assert page.locator("img").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") == page.viewport_size["width"]


def test_position_query_outlasts_the_servers_wait_for_a_hanging_site(page, service, sandbox):
    record = sandbox.hub.deploy_set([(41.5, -69.25)], sandbox.now() - 3600, sandbox.now() - 3600)
    run_sync(service, sandbox)
    sign_in(page, service)
    hanging_site = sandbox.sites[1]
    hanging_site.hang_requests()

    query_position(page, "41.5, -69.25")
    wait_until(lambda: hanging_site.stalled_count)
    page.clock.fast_forward(45_000)
    hanging_site.inject_fault(response=403)
    hanging_site.release_requests()

    expect(page.locator("#query-status .warning").first).to_contain_text("Buoy Staging")
    expect(locate_rows(page).first).to_contain_text(record["set_id"])


def test_truncated_history_result_has_a_warning(page, service, sandbox):
    run_sync(service, sandbox)
    sign_in(page, service)
    page.route("**/v1/history", lambda route: route.continue_(post_data={"limit": 2}))

    page.get_by_role("button", name="Journal").click()

    expect(locate_rows(page)).to_have_count(2)
    expect(page.locator("#query-status")).to_contain_text("Not every result is listed")


def test_time_copied_from_a_journal_row_finds_its_set(page, service, sandbox):
    record = sandbox.hub.deploy_set([(41.5, -69.25)], sandbox.now() - 5, sandbox.now() - 5)
    run_sync(service, sandbox)
    sign_in(page, service)
    page.get_by_label("Filter").fill(record["set_id"])
    page.get_by_role("button", name="Show its history").click()
    shown_time = locate_rows(page).first.locator("small.wide").inner_text().split(" · ")[0]

    query_position(page, "41.5, -69.25", shown_time)

    expect(locate_rows(page).first).to_contain_text(re.compile(f"On the chart.*{record['set_id']}"))


def test_trawl_across_search_area_is_drawn_with_both_ends_out_of_view(page, service, sandbox):
    deployed_at = sandbox.now() - 3600
    record = sandbox.hub.deploy_set([(41.43, -69.25), (41.57, -69.25)], deployed_at, deployed_at)
    sandbox.hub.deploy_set([(41.5, -69.24)], deployed_at, deployed_at)
    run_sync(service, sandbox)
    sign_in(page, service)
    query_position(page, "41.5, -69.25")
    expect(page.locator("#query-status")).to_contain_text("2 sets")

    page.mouse.click(*get_center(page.locator("#map")))

    expect(locate_selection(page)).to_contain_text(record["set_id"])


def test_trawl_in_a_history_result_has_its_outermost_devices_as_ends(page, service, sandbox):
    devices = [
        (device_id := sandbox.fleet.generate_id(), device_id, (latitude, -69.25))
        for latitude in (41.502, 41.5, 41.506, 41.504)
    ]
    sandbox.sites[0].store.insert_set("RMWHub", devices, sandbox.now() - 3600)
    run_sync(service, sandbox)
    sign_in(page, service)

    query_position(page, "41.5, -69.25")

    positions = locate_selection(page).locator(".positions code")
    expect(positions).to_have_count(4)
    texts = positions.all_inner_texts()
    assert {texts[0], texts[-1]} == {"41°30.000'N 69°15.000'W", "41°30.360'N 69°15.000'W"}


def test_nautical_chart_is_fetched_only_after_opt_in(page, service):
    request_headers = []

    def serve_tile(route):
        request_headers.append(route.request.headers)
        route.fulfill(body=ONE_PIXEL_GIF, content_type="image/gif")

    page.route("https://gis.charttools.noaa.gov/**", serve_tile)
    sign_in(page, service)
    page.get_by_text("Nautical chart").click()
    expect(page.locator(".nautical")).to_contain_text("sees your IP address")
    assert not request_headers

    page.get_by_label("Show NOAA's chart").check()
    expect(page.locator("img.leaflet-tile-loaded").first).to_be_visible()
    assert request_headers
    assert not any("authorization" in headers for headers in request_headers)
    assert not any(headers.get("referer") for headers in request_headers)
