"""Lists of a site that outlast a run, and fetches by ID that the token may not make."""

import anyio
import pytest
from httpx import Response

from app.cache.listing import ListOptions, ListPolicy
from app.cache.poller import CachePoller
from app.errors import RunAbortedError
from app.integrations.earthranger.client import BuoyClient
from app.integrations.earthranger.lister import SiteSetCache, SiteSetLister
from app.reconcile.connection import Destination
from tests.support.client_harness import open_client_harness
from tests.support.factories import DAY, HOUR

SITE_URL = "https://buoy.test"
ROW_COUNT = 600  # in six pages of 105


class SiteReader:
    """One process's reads of a fake site, which can end a run at a given page."""

    def __init__(self, harness, client_harness):
        self.harness = harness
        self.cache = SiteSetCache()
        self.aborted_page = None
        self.forbids_fetch = False
        self._client_harness = client_harness
        client_harness.clock = harness.clock
        client_harness.router.route().mock(side_effect=self._serve_request)

    def start_run(self):
        self.harness.site.rows_served = 0
        run = self._client_harness.build_run_context()
        self.client = BuoyClient(run, Destination("Buoy Prod", SITE_URL, self.harness.site.token))
        self.lister = SiteSetLister(self.client, self.cache, {}, self.harness.clock)
        return CachePoller(self.cache, self.lister, run.deadline, ListOptions(ListPolicy.RELAY, 10))

    def insert_sets(self, count):
        harness = self.harness
        deploy_time = harness.get_time_ago(DAY)
        subjects = [
            harness.site.store.insert_set("SMELTS", [harness.build_device()], deploy_time)
            for _ in range(count)
        ]
        return sorted(subjects, key=lambda subject: subject.id)

    async def list_history(self):
        self.start_run()
        return await self.lister.list_hauled_sets(None, lambda _: True, resume_key="upload")

    async def _serve_request(self, request):
        page = request.url.params.get("page")
        if page is None and self.forbids_fetch:
            return Response(403)
        if self.aborted_page and page and int(page) >= self.aborted_page:
            await anyio.wait_all_tasks_blocked()  # until the earlier pages have been read
            raise RunAbortedError("The run reached its time limit.")
        return await self.harness.site.serve_request(request, request.url.path.lstrip("/"))


@pytest.fixture
async def reader(harness, tmp_path):
    async with open_client_harness(tmp_path / "client") as client_harness:
        yield SiteReader(harness, client_harness)


async def abort_at_last_page(reader, read):
    reader.aborted_page = 6
    with pytest.raises(RunAbortedError):
        await read()
    reader.aborted_page = None


@pytest.mark.parametrize("haul_count", [0, 20])
async def test_full_list_resumes_one_page_earlier(harness, reader, haul_count):
    subjects = reader.insert_sets(ROW_COUNT)
    await abort_at_last_page(reader, reader.start_run().poll)
    for subject in subjects[:haul_count]:
        harness.site.store.haul_set(subject, harness.get_time_ago(0))

    await reader.start_run().poll()

    assert set(reader.cache) == {subject.id for subject in subjects[haul_count:]}
    assert harness.site.rows_served < ROW_COUNT / 2


async def test_resumed_list_is_repeated_if_rows_moved_more_than_one_page(harness, reader):
    subjects = reader.insert_sets(ROW_COUNT)
    await abort_at_last_page(reader, reader.start_run().poll)
    for subject in subjects[:200]:
        harness.site.store.haul_set(subject, harness.get_time_ago(0))

    await reader.start_run().poll()

    assert set(reader.cache) == {subject.id for subject in subjects[200:]}


async def test_history_list_resumes_and_includes_later_hauls(harness, reader):
    subjects = reader.insert_sets(ROW_COUNT + 1)
    for subject in subjects[1:]:
        harness.site.store.haul_set(subject, harness.get_time_ago(2 * HOUR))
    harness.advance_clock(HOUR)
    await abort_at_last_page(reader, reader.list_history)
    harness.site.store.haul_set(subjects[0], harness.get_time_ago(0))

    hauled_sets = await reader.list_history()

    assert hauled_sets.keys() == {subject.id for subject in subjects}
    assert harness.site.rows_served < ROW_COUNT / 2


async def test_forbidden_fetch_keeps_cached_row(reader):
    set_id = reader.insert_sets(50)[0].id
    await reader.start_run().poll()
    reader.forbids_fetch = True
    poller = reader.start_run()
    await poller.poll()

    await poller.refresh_sets({set_id})

    assert reader.client.forbidden_ids == {set_id}
    assert set_id in reader.cache
    assert not reader.lister.non_live_sets
