"""History queries over the journal and the sites."""

import csv
import io

import msgspec
import pytest

from app.domain.model import Device, GearSet
from app.domain.times import DAY, HOUR, format_iso
from app.errors import ConfigurationError
from app.reconcile.results import SiteSets
from app.reports.history import History, HistoryLimiters, HistoryReport
from app.reports.history_csv import encode_csv
from app.reports.history_query import HistoryQuery
from app.reports.search_area import SearchArea
from app.storage.journal import Journal
from app.storage.journal_coverage import CoverageStore, Gap, GapCause
from app.storage.sqlite import SqliteStore
from tests.support.harness import START_TIME, FakeClock
from tests.support.journal import EAST_TRAWL, SET_ID, WEST_TRAWL, build_entry, record_entries

MIDPOINT = "43 30.3 N 69 15 W"  # 0.3 NM from WEST_TRAWL's line, and over 2 NM from its ends
SEASON = (
    build_entry("deploy", 6 * DAY, [], WEST_TRAWL),
    build_entry("move", 4 * DAY, WEST_TRAWL, EAST_TRAWL),
    build_entry("haul", 2 * DAY, EAST_TRAWL, []),
)


class HistoryFixture:
    """A journal, and one site with the sets in `site_sets`."""

    def __init__(self, store):
        self.store = store
        self.site_sets = []
        self.site_error = None

    async def record(self, *entries):
        await record_entries(Journal(self.store, FakeClock()), *entries)

    def add_site_set(self, deployed_days_ago, hauled_days_ago=None, set_id=SET_ID):
        deployed = START_TIME - deployed_days_ago * DAY
        is_live = hauled_days_ago is None
        updated = deployed if is_live else START_TIME - hauled_days_ago * DAY
        devices = tuple(
            Device(f"trap-{index}", None, position, deployed, updated)
            for index, position in enumerate(WEST_TRAWL)
        )
        self.site_sets.append(GearSet(set_id, "EdgeTech", is_live, updated, devices))

    def create_report(self, **filters):
        query = HistoryQuery.parse(START_TIME, **filters)
        return HistoryReport(self.store, self, query, HistoryLimiters())

    async def query(self, **filters):
        return await self.create_report(**filters).build_history()

    async def fetch_live_sets(self):
        return self._select_sets(lambda gear: gear.is_live)

    async def fetch_hauled_sets(self, since, predicate):
        if self.site_error:
            return []
        return self._select_sets(
            lambda gear: not gear.is_live and gear.updated >= since and predicate(gear)
        )

    def _select_sets(self, predicate):
        sets = {gear.id: gear for gear in self.site_sets if predicate(gear) and not self.site_error}
        return [SiteSets("maine", "Buoy Prod", "EdgeTech", sets, self.site_error)]


@pytest.fixture
async def history(tmp_path):
    store = SqliteStore(tmp_path)
    yield HistoryFixture(store)
    await store.close()


def get_change_types(response):
    return [write.change_type for write in response.entries]


def get_nearby_set_ids(response):
    return [nearby_set.set_id for nearby_set in response.charted]


async def test_time_range_selects_entries(history):
    await history.record(*SEASON)

    response = await history.query(name=SET_ID, since="5 days ago", until="2026-05-28")

    assert get_change_types(response) == ["move"]
    assert response.headline == "1 write to 1 set."


@pytest.mark.parametrize(
    ("limit", "expected"), [(2, ["move", "haul"]), (3, ["deploy", "move", "haul"])]
)
async def test_limit_keeps_the_newest_entries_in_any_storage_order(history, limit, expected):
    for entry in reversed(SEASON):
        await history.record(entry)

    response = await history.query(limit=limit)

    assert get_change_types(response) == expected
    assert response.more == (limit < len(SEASON))


@pytest.mark.parametrize("entry_count", [0, 1, 700])
async def test_streamed_json_equals_the_response(history, entry_count):
    await history.record(*(build_entry(note=str(index)) for index in range(entry_count)))

    chunks = [chunk async for chunk in await history.create_report().stream_json()]

    response = msgspec.json.decode(b"".join(chunks), type=History)
    assert response == await history.query()
    assert [write.note for write in response.entries] == list(map(str, range(entry_count)))


async def test_connection_filter_is_applied_before_the_limit(history):
    await history.record(SEASON[0], build_entry("haul", connection="Canada", connection_id="ca"))

    response = await history.query(connection_keys=[" MAINE"], limit=1)

    assert get_change_types(response) == ["deploy"]


async def test_device_id_finds_writes_that_did_not_name_the_device(history):
    await history.record(
        build_entry("deploy", device_ids=["trap-0", "trap-1"]),
        build_entry("close", device_ids=["trap-1"]),
    )

    assert get_change_types(await history.query(name="TRAP-0")) == ["deploy", "close"]


async def test_device_id_on_the_site_finds_entries_without_device_ids(history):
    await history.record(build_entry(after=WEST_TRAWL))
    history.add_site_set(deployed_days_ago=1)

    assert get_change_types(await history.query(name="trap-1")) == ["deploy"]


@pytest.mark.parametrize(("at", "count"), [("7d", 0), ("6d", 1), ("5d", 1), ("4d", 0), ("now", 0)])
async def test_trawl_is_found_while_its_line_crossed_the_area(history, at, count):
    await history.record(*SEASON)

    response = await history.query(near=MIDPOINT, within="0.5", at=at)

    states = [
        (nearby_set.positions, nearby_set.distance_nm, nearby_set.caveat)
        for nearby_set in response.charted
    ]
    assert states == [(WEST_TRAWL, 0.3, None)] * count
    assert get_change_types(response) == ["deploy", "move"] * count


@pytest.mark.parametrize(
    ("at", "count"), [("yesterday", 1), ("yesterday 06:00", 1), ("yesterday 13:00", 0)]
)
async def test_day_or_minute_includes_a_set_deployed_within_it(history, at, count):
    await history.record(
        build_entry("deploy", DAY + 6 * HOUR - 30, [], WEST_TRAWL),
        build_entry("haul", DAY, WEST_TRAWL, []),
    )

    assert (await history.query(near=MIDPOINT, at=at)).set_count == count


async def test_set_that_moved_twice_counts_once(history):
    positions = [[(43.5 + index / 1000, -69.25)] for index in range(3)]
    await history.record(
        build_entry("deploy", 3 * HOUR, [], positions[0]),
        build_entry("move", 2 * HOUR, positions[0], positions[1]),
        build_entry("move", HOUR, positions[1], positions[2]),
        build_entry("haul", 60, positions[2], []),
    )

    response = await history.query(near=MIDPOINT, at="today")

    assert len(response.charted) == 3
    assert response.headline.startswith("1 set charted within 1 NM")


@pytest.mark.parametrize("source", ["entry", "site"])
@pytest.mark.parametrize(("at", "expected_ids"), [("3d", [SET_ID]), ("11d", [])])
async def test_set_is_not_shown_before_its_deploy_time(history, source, at, expected_ids):
    deployed_at = START_TIME - 10 * DAY if source == "entry" else None
    await history.record(build_entry("haul", DAY, WEST_TRAWL, [], deployed_at=deployed_at))
    if source == "site":
        history.add_site_set(deployed_days_ago=10, hauled_days_ago=1)

    assert get_nearby_set_ids(await history.query(near=MIDPOINT, at=at)) == expected_ids


@pytest.mark.parametrize(
    ("at", "expected_ids"), [("40d", []), ("30d", ["hauled"]), ("20d", ["live"])]
)
async def test_time_before_the_journal_is_answered_from_the_sites(history, at, expected_ids):
    await history.record(build_entry(after=EAST_TRAWL))
    history.add_site_set(deployed_days_ago=35, hauled_days_ago=25, set_id="hauled")
    history.add_site_set(deployed_days_ago=22, set_id="live")

    response = await history.query(near=MIDPOINT, at=at)

    assert get_nearby_set_ids(response) == expected_ids
    assert "may be incomplete" in response.headline


@pytest.mark.parametrize(
    ("at", "expected_ids", "is_incomplete"),
    [("8d", [SET_ID], False), ("6d", [SET_ID], True), ("4d", [], True), ("2d", [], False)],
)
async def test_haul_lost_in_a_gap_is_taken_from_the_site(history, at, expected_ids, is_incomplete):
    await history.record(build_entry("deploy", 9 * DAY, [], WEST_TRAWL))
    gap = Gap(START_TIME - 7 * DAY, START_TIME - 3 * DAY, GapCause.RESTORE)
    await CoverageStore(history.store).save_gap("restore", gap)
    history.add_site_set(deployed_days_ago=9, hauled_days_ago=5)

    response = await history.query(near=MIDPOINT, at=at)

    assert get_nearby_set_ids(response) == expected_ids
    assert response.incomplete == is_incomplete


@pytest.mark.parametrize("outcome", [{"rejection": "no"}, {"confirmed": False}])
async def test_rejected_or_unconfirmed_write_is_no_evidence(history, outcome):
    await history.record(
        build_entry("deploy", 2 * DAY, [], WEST_TRAWL, **outcome),
        build_entry("deploy", HOUR, [], WEST_TRAWL),
    )
    history.add_site_set(deployed_days_ago=30)

    assert (await history.query(near=MIDPOINT, at="1 day ago")).charted == []


async def test_set_removed_by_another_client_has_a_caveat_and_is_not_live_now(history):
    await history.record(build_entry("deploy", 2 * DAY, [], WEST_TRAWL))

    past = await history.query(near=MIDPOINT, at="1 day ago")
    present = await history.query(near=MIDPOINT)

    assert "at an unknown time" in past.charted[0].caveat
    assert present.charted == []
    assert [write.distance_nm for write in present.entries] == [0.3]


async def test_set_on_several_targets_is_shown_once(history):
    await history.record(
        build_entry("deploy", DAY, [], WEST_TRAWL),
        build_entry("deploy", DAY, [], WEST_TRAWL[::-1], destination="RMW Hub"),
    )
    history.add_site_set(deployed_days_ago=1)

    (nearby_set,) = (await history.query(near=MIDPOINT)).charted

    assert nearby_set.destinations == ["Buoy Prod", "RMW Hub"]
    assert nearby_set.caveat is None


@pytest.mark.parametrize(
    ("near", "warning_count"), [("43.5, 69.25", 1), ("43.5N 69.25E", 0), ("40, 69.25", 0)]
)
async def test_unsigned_longitude_warns_of_gear_at_the_opposite_one(history, near, warning_count):
    await history.record(build_entry("deploy", DAY, [], EAST_TRAWL, set_id="other"))
    history.add_site_set(deployed_days_ago=1)

    response = await history.query(near=near)

    assert len(response.warnings) == warning_count


async def test_site_failure_gives_warning_and_journal_result(history):
    await history.record(build_entry("deploy", DAY, [], WEST_TRAWL))
    history.site_error = "GET /gear/ returned HTTP 503."

    response = await history.query(near=MIDPOINT, at="yesterday")

    assert get_nearby_set_ids(response) == [SET_ID]
    assert sum("HTTP 503" in warning for warning in response.warnings) == 1
    assert response.incomplete


async def test_positions_are_in_order_along_the_trawl(history):
    west = (43.5, -69.3)
    middle = (43.5, -69.25)
    east = (43.5, -69.2)
    await history.record(build_entry("deploy", DAY, [], [west, east, middle]))

    response = await history.query(near=MIDPOINT, at="yesterday")

    assert response.charted[0].positions == [west, middle, east]
    assert response.entries[0].after == [west, middle, east]


def test_distance_is_measured_to_the_line_in_any_device_order():
    positions = [(43.5, -69.28), (43.5, -69.2), (43.5, -69.3)]

    assert SearchArea((43.51, -69.25), 1).compute_distance_nm(positions) == 0.6
    assert SearchArea((43.5, -69.1), 5).compute_distance_nm(positions) == 4.355


def test_trawl_across_the_antimeridian_takes_the_short_way():
    positions = [(52, 179.9), (52, -179.9)]

    assert SearchArea((52.01, 180), 1).compute_distance_nm(positions) == 0.6
    assert SearchArea((52, 0), 1).compute_distance_nm(positions) is None


async def export_csv(history, **fields):
    await history.record(build_entry(after=WEST_TRAWL, **fields))
    return encode_csv((await history.query()).entries).decode()


async def test_csv_has_positions_and_ends_with_the_manufacturer(history):
    text = await export_csv(history, manufacturer="EdgeTech", confirmed=False)

    (row,) = csv.DictReader(io.StringIO(text.removeprefix("\ufeff")))

    assert text.startswith("\ufeff")
    assert row["at"] == format_iso(START_TIME)
    assert row["after"] == "43°30.000'N 69°18.000'W; 43°30.000'N 69°12.000'W"
    assert row["after_lon_2"] == "-69.2"
    assert row["confirmed"] == "false"
    assert row.popitem() == ("manufacturer", "EdgeTech")


@pytest.mark.parametrize(
    ("note", "expected"),
    [
        ('Bœuf, "Maine"; 2', 'Bœuf, "Maine"; 2'),
        ("0012", "'0012"),
        ("88E12", "'88E12"),
        (" =SUM(1)\nline", "' =SUM(1)\nline"),
        ("@me", "'@me"),
        ("a;=1+1; -2", "a;'=1+1;' -2"),
        ('a;"=1"\n+2', "a;'\"=1\"\n'+2"),
    ],
)
async def test_csv_text_stays_text_with_either_separator(history, note, expected):
    text = await export_csv(history, note=note)

    (row,) = csv.DictReader(io.StringIO(text, newline=""))

    assert row["note"] == expected


@pytest.mark.parametrize(
    ("filters", "expected_message"),
    [
        ({"at": "soon"}, "not a date"),
        ({"at": "2099-01-01"}, "future"),
        ({"since": "1d", "until": "2d"}, "is after"),
        ({"at": "1d", "since": "2d"}, "either"),
        ({"within": "2"}, "needs 'near'"),
        ({"near": MIDPOINT, "within": "-1"}, "not a distance"),
    ],
)
def test_invalid_query_is_rejected_with_its_reason(filters, expected_message):
    with pytest.raises(ConfigurationError, match=expected_message):
        HistoryQuery.parse(START_TIME, **filters)
