"""The audit file in a real browser with no network: by mouse, by keyboard and on a phone."""

import asyncio
import re
import shlex
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect

from app.console.page import render_audit_page
from tests.reports.test_audit import create_differences, run_audit
from tests.support.browser import (
    DESKTOP,
    PHONE,
    XSS_PAYLOAD,
    get_center,
    locate_rows,
    locate_selection,
    open_browser_page,
    read_clipboard,
)
from tests.support.harness import DAY, HOUR, Harness

ROCKLAND_HARBOUR = (44.1, -69.09)
READ_PIXEL_SCRIPT = """([x, y]) => {
    const tile = [...document.querySelectorAll("canvas.leaflet-tile")].findLast((candidate) => {
        const box = candidate.getBoundingClientRect();
        return x >= box.left && x < box.right && y >= box.top && y < box.bottom;
    });
    const box = tile.getBoundingClientRect();
    const scale = tile.width / box.width;
    const context = tile.getContext("2d");
    return [...context.getImageData((x - box.left) * scale, (y - box.top) * scale, 1, 1).data];
}"""


@pytest.fixture
def open_audit(browser, tmp_path):
    """Return a function that runs `prepare(harness)`, audits, and opens the resulting page."""
    path = tmp_path / "audit.html"

    async def write_page(prepare):
        harness = await Harness(tmp_path, sites=("Buoy Prod", "Buoy South")).start()
        await prepare(harness)
        path.write_text(render_audit_page([await run_audit(harness)]), "utf-8")
        await harness.close()

    with ExitStack() as stack:

        def open_page(prepare, device=DESKTOP):
            with ThreadPoolExecutor() as executor:
                executor.submit(asyncio.run, write_page(prepare)).result()
            page = stack.enter_context(open_browser_page(browser, device))
            page.goto(path.as_uri())
            return page

        yield open_page


def deploy_set(harness, *positions, age_seconds=HOUR):
    deployed_at = harness.get_time_ago(age_seconds)
    return harness.hub.deploy_set(list(positions), deployed_at, deployed_at)


async def create_each_finding_type(harness):
    harness.create_synced_trawls(150)
    await create_differences(harness)


async def create_moved_harbour_set(harness):
    record = deploy_set(harness, ROCKLAND_HARBOUR, (44.1025, -69.09))
    await harness.run_sync()
    record["traps"][0]["latitude"] = 44.099


async def create_two_distant_sets(harness):
    deploy_set(harness, (43.5, -69.5))
    deploy_set(harness, (43.0, -69.0))


def test_summary_counts_match_the_list(open_audit):
    page = open_audit(create_each_finding_type)
    total, *group_counts = map(int, re.findall(r"\d+", page.locator("#totals").inner_text()))
    all_count, *kind_counts = map(int, page.locator("#kinds b").all_inner_texts())

    assert sum(group_counts) == total
    assert sum(kind_counts) == total
    assert all_count == total
    assert group_counts[-1] == 150
    expect(page.locator("#headline")).to_have_text(f"{group_counts[0]} differences")
    expect(page.locator("#finding-list .count")).to_have_text(f"Rows 1 to 100 of {total}")
    page.get_by_role("button", name="Next").click()
    expect(locate_rows(page)).to_have_count(total - 100)


def test_unread_site_is_reported_and_no_set_is_shown_as_checked(open_audit):
    async def fail_one_site(harness):
        harness.create_synced_trawls(5)
        harness.sites[1].inject_fault()

    page = open_audit(fail_one_site)

    expect(page.locator("#headline")).to_have_text("Incomplete")
    expect(page.locator("#incomplete-reasons")).to_contain_text("Buoy South was not read")
    expect(page.locator("#comparisons")).not_to_contain_text("Buoy South")
    expect(page.locator("#kinds button")).to_have_text(["All 5", "Not fully checked 5"])


def test_search_result_is_highlighted_with_remedy_until_filtered_out(open_audit):
    page = open_audit(create_each_finding_type)
    orphan_row = locate_rows(page).filter(has_text="Orphaned set")
    set_id = orphan_row.locator("code").inner_text().split()[0]

    page.get_by_label("Filter").fill(f"  {set_id[:13].upper()} ")
    expect(page.locator(".highlight")).to_be_in_viewport()
    locate_selection(page).get_by_label("Copy the command").click()
    assert read_clipboard(page) == f"gearsync haul {set_id} --connection rmwhub"

    page.get_by_label("Filter").fill("no such gear")
    expect(page.locator("#finding-list .count")).to_contain_text("No match")
    expect(page.locator(".highlight, .marker, .selected, #kinds :enabled")).to_have_count(0)
    page.get_by_role("button", name="Clear filters").click()
    expect(locate_rows(page)).to_have_count(100)


def test_search_without_match_suggests_explain_with_quoted_text(open_audit):
    page = open_audit(create_two_distant_sets)
    query = "-F/V O'Brien $(id)"

    page.get_by_label("Filter").fill(query)
    page.locator("#explain-hint").get_by_label("Copy the command").click()

    arguments = shlex.split(read_clipboard(page))
    assert arguments == ["gearsync", "explain", "--connection", "rmwhub", "--", query]


def test_search_clears_kind_filter_that_would_hide_its_match(open_audit):
    page = open_audit(create_each_finding_type)
    set_id = locate_rows(page).last.locator("code").inner_text().split()[0]
    page.get_by_role("button", name="Position differs 1").click()

    page.get_by_label("Filter").fill(set_id)

    expect(locate_selection(page)).to_contain_text(set_id)
    expect(page.locator("#kinds [aria-pressed=true]")).to_have_text("All 1")


def test_search_highlights_set_that_has_two_findings(open_audit):
    records = []

    async def create_moved_long_soak(harness):
        await create_two_distant_sets(harness)
        records.append(deploy_set(harness, (43.2, -69.2)))
        await harness.run_sync()
        harness.advance_clock(35 * DAY)
        records[0]["traps"][0]["latitude"] = 43.201

    page = open_audit(create_moved_long_soak)
    page.get_by_label("Filter").fill(records[0]["set_id"])

    expect(locate_rows(page)).to_have_count(2)
    expect(page.locator(".highlight")).to_be_in_viewport()
    expect(page.locator(".marker")).to_have_count(1)


def test_search_finds_set_by_each_form_of_its_ids(open_audit):
    site_sets = []

    async def create_edgetech_sets(harness):
        harness.kind = "edgetech"
        await harness.create_synced_unit()
        _, site_set = await harness.create_synced_unit()
        site_sets.append((site_set.id, harness.get_mfr_ids(site_set)[0]))

    page = open_audit(create_edgetech_sets)
    set_id, device_id = site_sets[0]

    for query in (device_id, f"edgetech_{device_id}", f"{{{set_id}}}", set_id.replace("-", "")):
        page.get_by_label("Filter").fill("no such gear")
        expect(locate_rows(page)).to_have_count(0)
        page.get_by_label("Filter").fill(query)
        expect(locate_selection(page)).to_contain_text(set_id)


def test_search_finds_skipped_and_orphaned_hub_sets_by_serial(open_audit):
    async def create_skipped_and_orphaned_sets(harness):
        skipped = deploy_set(harness, (43.5, -69.5))
        skipped["traps"][0] |= {"serial_number": "ASH-1", "trap_id": "not a UUID"}
        orphaned = deploy_set(harness, (43.0, -69.0))
        orphaned["traps"][0]["serial_number"] = "ASH-2"
        await harness.run_sync()
        harness.hub.delete_set(orphaned)

    page = open_audit(create_skipped_and_orphaned_sets)

    page.get_by_label("Filter").fill("ash-1")
    expect(locate_selection(page)).to_contain_text("Skipped record")
    page.get_by_label("Filter").fill("ash-2")
    expect(locate_selection(page)).to_contain_text("Orphaned set")


def test_inland_set_is_marked_as_implausible(open_audit):
    async def create_set_in_kansas(harness):
        deploy_set(harness, (38.5, -98.0))
        await harness.run_sync()

    page = open_audit(create_set_in_kansas)

    expect(page.locator(".marker")).to_have_attribute("title", re.compile("Implausible position"))
    expect(locate_selection(page)).to_contain_text("38°30.000'N 98°00.000'W")


def test_disabled_connection_is_named_and_prevents_all_clear(open_audit):
    async def disable_connection(harness):
        await harness.create_synced_set()
        integration_id = harness.sandbox.integration_ids["rmwhub"]
        harness.sandbox.portal.integrations[integration_id]["enabled"] = False

    page = open_audit(disable_connection)

    expect(page.locator("#headline")).to_have_text("Incomplete")
    expect(page.locator("#incomplete-reasons")).to_contain_text("rmwhub is not synced")


def test_desired_and_current_end_positions_are_shown_in_degrees_and_minutes(open_audit):
    page = open_audit(create_moved_harbour_set)
    desired, current = locate_selection(page).locator(".positions > div").all()
    last_end = "44°06.150'N 69°05.400'W"

    expect(desired.locator("code")).to_have_text(["44°05.940'N 69°05.400'W", last_end])
    expect(current.locator("code")).to_have_text(["44°06.000'N 69°05.400'W", last_end])
    desired.get_by_label("Copy last end").click()
    assert read_clipboard(page) == last_end


def test_ends_of_trawl_known_only_from_a_site_are_its_outermost_devices(open_audit):
    async def create_orphaned_trawl(harness):
        latitudes = (43.502, 43.5, 43.506, 43.504)
        devices = [harness.build_device(position=(latitude, -69.5)) for latitude in latitudes]
        harness.site.store.insert_set("RMWHub", devices, harness.get_time_ago(3 * DAY))

    page = open_audit(create_orphaned_trawl)
    ends = set()
    for label in ("Copy first end", "Copy last end"):
        locate_selection(page).get_by_label(label).click()
        ends.add(read_clipboard(page))

    assert ends == {"43°30.000'N 69°30.000'W", "43°30.360'N 69°30.000'W"}


def test_trawls_that_share_an_end_keep_their_lines_and_last_ends(open_audit):
    records = []

    async def create_trawls_from_one_end(harness):
        records.append(deploy_set(harness, (43.5, -69.5), (43.5, -69.45)))
        records.append(deploy_set(harness, (43.50002, -69.5), (43.54, -69.5)))
        await harness.run_sync()

    page = open_audit(create_trawls_from_one_end)
    expect(page.locator(".cluster")).to_have_count(1)

    for record in records:
        last_end = page.get_by_label(re.compile(f"Last end of .*{record['set_id']}"))
        start_x, start_y = get_center(page.locator(".cluster"))
        end_x, end_y = get_center(last_end)
        page.mouse.click((start_x + end_x) / 2, (start_y + end_y) / 2)
        expect(locate_selection(page)).to_contain_text(record["set_id"])


def test_tap_near_last_end_selects_its_trawl(open_audit):
    records = []

    async def create_trawls(harness):
        records.append(deploy_set(harness, (43.5, -69.5), (43.5, -69.45)))
        deploy_set(harness, (43.54, -69.5))

    page = open_audit(create_trawls, PHONE)
    x, y = get_center(page.locator(".trawl-end"))

    page.touchscreen.tap(x + 20, y)

    expect(locate_selection(page)).to_contain_text(records[0]["set_id"])


def test_harbour_zoom_renders_grid_and_town_on_coastline(open_audit):
    page = open_audit(create_moved_harbour_set)
    scale = page.locator(".leaflet-control-scale-line").first
    while page.get_by_text("Rockland").count() == 0:
        previous_scale = scale.inner_text()
        page.get_by_role("button", name="Zoom out").click()
        expect(scale).not_to_have_text(previous_scale)
    town_x, town_y = get_center(page.locator(".town", has_text="Rockland"))
    gear_x, _ = get_center(page.locator(".highlight"))

    def is_water(x):
        red, _, blue, _ = page.evaluate(READ_PIXEL_SCRIPT, [x, town_y])
        return blue > red

    expect(page.locator(".parallel", has_text="44°06")).not_to_have_count(0)
    assert not is_water(town_x)
    assert is_water(town_x + 0.6 * (gear_x - town_x))


def test_all_sets_at_one_position_are_reachable_from_the_marker(open_audit):
    async def create_colocated_sets(harness):
        for position in [(43.5, -69.5)] * 3 + [(43.0, -69.0)]:
            deploy_set(harness, position)
        await harness.run_sync()

    page = open_audit(create_colocated_sets)

    page.get_by_role("button", name="3 sets").click()
    expect(locate_rows(page)).to_have_count(3)
    expect(locate_selection(page)).to_have_count(1)
    page.get_by_role("button", name="List all").click()
    expect(locate_rows(page)).to_have_count(4)


def test_large_fleet_clusters_expand_to_a_set_and_its_row(open_audit):
    async def create_large_fleet(harness):
        harness.create_synced_trawls(900)

    page = open_audit(create_large_fleet)
    single_markers = page.locator(".marker:not(.cluster)")
    cluster_labels = [cluster.get_attribute("title") for cluster in page.locator(".cluster").all()]
    clustered_count = sum(int(label.split()[0]) for label in cluster_labels)
    assert page.locator(".marker").count() < 60
    assert clustered_count + single_markers.count() == 900

    while not single_markers.count():
        page.locator(".cluster").first.dispatch_event("click")
    set_id = single_markers.first.get_attribute("aria-label").split()[-1]
    single_markers.first.dispatch_event("click")
    expect(locate_selection(page)).to_contain_text(set_id)
    expect(locate_selection(page)).to_be_in_viewport()


def test_keyboard_opens_marker_copies_id_and_returns_to_marker(open_audit):
    page = open_audit(create_two_distant_sets)
    page.locator("#map").focus()
    page.keyboard.press("Tab")
    page.keyboard.press("ArrowRight")
    label = page.locator(".marker:focus").get_attribute("aria-label")

    page.keyboard.press("Enter")
    expect(locate_selection(page)).to_contain_text("43°00.000'N 69°00.000'W")
    page.keyboard.press("Control+c")
    assert read_clipboard(page) == label.split()[-1]
    page.keyboard.press("Escape")
    expect(locate_selection(page)).to_have_count(0)
    expect(page.get_by_label(label)).to_be_focused()


def test_all_markers_are_one_tab_stop(open_audit):
    page = open_audit(create_two_distant_sets)
    page.locator("#map").focus()

    for _ in range(6):  # The markers, two zoom buttons, two kind filters and the search field.
        page.keyboard.press("Tab")

    expect(page.get_by_label("Filter")).to_be_focused()


def test_mobile_marker_opens_row_below_map_without_overflow(open_audit):
    page = open_audit(create_each_finding_type, PHONE)
    page.get_by_role("button", name="Position differs 1").tap()
    locate_selection(page).locator(".heading").tap()

    page.locator(".marker").tap()

    expect(page.locator(".highlight")).to_be_in_viewport(ratio=1)
    expect(locate_selection(page).locator(".remedy")).to_be_in_viewport(ratio=1)
    map_box = page.locator("#map-pane").bounding_box()
    assert locate_selection(page).bounding_box()["y"] >= map_box["y"] + map_box["height"] - 1
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["viewport"]["width"]


def test_upstream_text_is_escaped(open_audit):
    page = open_audit(create_each_finding_type)

    page.get_by_label("Filter").fill("onerror skipped")

    expect(locate_selection(page).locator("dd code")).to_have_text(XSS_PAYLOAD)
    assert page.locator("img").count() == 0
    assert page.title() == "Gear audit"
