"""The real runner and the sandbox in one process, on a fake clock.

The harness replaces the portal client. The API and CLI tests use the real one.
"""

import asyncio
import copy
import json
import re
import shutil
import uuid
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace

import anyio
import httpx
from msgspec import to_builtins

from app.actions.runner import Runner
from app.actions.services import open_services
from app.cache.listing import DEFAULT_FULL_LIST_THRESHOLD
from app.domain.user_hash import encode_user_hash
from app.errors import NotFoundError
from app.gundi.activity import EventPublisher
from app.reconcile.connection import Connection, Destination
from app.reconcile.request import (
    ActionRole,
    CredentialCheckRequest,
    DryRunRequest,
    HaulRequest,
    SyncRequest,
)
from app.reports.run_report import build_run_response
from app.sandbox.environment import SYNC_ACTION_IDS, Sandbox
from app.sandbox.fake_server import parse_timestamp
from app.sandbox.tracker import USER_ID
from app.settings import Settings
from app.transport.deadline import Clock

MINUTE = 60
HOUR = 3600
DAY = 86400
START_TIME = int(parse_timestamp("2026-06-01T12:00:00Z"))


class FakeClock(Clock):
    def __init__(self):
        self.time = START_TIME
        self.sleep_durations = []

    def now(self):
        return self.time

    async def sleep(self, seconds):
        self.sleep_durations.append(seconds)
        await asyncio.sleep(0)


def build_settings(environment, state_directory, **overrides):
    """Build settings from `environment` and `overrides`, ignoring `os.environ`."""
    fields = {
        name: field.name
        for field in Settings.__fields__.values()
        for name in field.field_info.extra["env_names"]
    }
    defaults = {name: field.default for name, field in Settings.__fields__.items()}
    values = {fields[name.lower()]: value for name, value in environment.items()}
    return Settings(**defaults | values | {"state_dir": state_directory} | overrides)


def generate_id():
    return str(uuid.uuid4())


def build_mfr_id(unit, suffix=""):
    return f"{unit['serialNumber']}_{encode_user_hash(unit['userId'])}{suffix}"


def get_trap_positions(record):
    return sorted((trap["latitude"], trap["longitude"]) for trap in record["traps"])


def get_issue_names(issues):
    return [issue["name"] for issue in issues]


def get_link_start_times(site_set):
    return {link.start for link in site_set.open_links.values()}


def get_device_statuses(post):
    return [device["device_status"] for device in post["devices"]]


def is_get_set_request(request):
    return request.method == "GET" and bool(re.search(r"gear/[0-9a-f-]{36}/", request.url.path))


async def wait_until(condition):
    """Poll `condition` until it is true, for at most 20 seconds."""
    with anyio.fail_after(20):
        while not condition():  # noqa: ASYNC110
            await anyio.sleep(0.005)


class Harness:
    def __init__(self, directory, sites=("Buoy Prod",), kind="rmwhub", full_list_threshold=None):
        """A fleet of more than `full_list_threshold` live sets is synced incrementally."""
        self.full_list_threshold = full_list_threshold or DEFAULT_FULL_LIST_THRESHOLD
        self.directory = directory
        self.kind = kind
        self.clock = FakeClock()
        self.sandbox = Sandbox("http://sandbox.test", sites, now=self.clock.now)
        self.hub = self.sandbox.hub
        self.tracker = self.sandbox.tracker
        self.sites = self.sandbox.sites
        self.site = self.sites[0]
        self.fleet = self.sandbox.fleet
        self.generate_positions = self.sandbox.fleet.generate_positions
        self._stack = AsyncExitStack()
        self._background_tasks = []

    async def start(self, **settings):
        """Start or restart the runner."""
        await self.close()
        settings = build_settings(
            self.sandbox.build_environment(), self.directory / "state", **settings
        )
        transport = httpx.MockTransport(self.sandbox.serve_request)
        services = await self._stack.enter_async_context(
            open_services(settings, self, self.clock, transport)
        )
        publisher = EventPublisher(settings, services.http_pool, self.clock)
        self.services = replace(
            services,
            portal=self,
            publisher=publisher,
            full_list_threshold=self.full_list_threshold,
        )
        self.runner = Runner(self.services)
        self.store = services.store
        return self

    async def close(self):
        await self._stack.aclose()

    async def delete_state(self):
        await self.close()
        shutil.rmtree(self.directory / "state", ignore_errors=True)
        await self.start()

    async def get_connection(self, connection_id, deadline):
        """A connection's ID is its type. Its portal ID, which operations require, also finds it."""
        types_by_portal_id = {key: kind for kind, key in self.sandbox.integration_ids.items()}
        connection_id = types_by_portal_id.get(connection_id, connection_id)
        if connection_id not in SYNC_ACTION_IDS:
            raise NotFoundError("No such connection.")
        portal = self.sandbox.portal.integrations
        destinations = tuple(
            Destination(
                site.name, self.sandbox.get_site_url(site), portal[key]["configs"]["auth"]["token"]
            )
            for site, key in zip(self.sites, self.sandbox.site_ids, strict=True)
        )
        enabled = portal[self.sandbox.integration_ids[connection_id]]["enabled"]
        configs = self.sandbox.configs[connection_id]
        return Connection(
            connection_id, connection_id, connection_id, configs, destinations, enabled
        )

    async def fetch_api_key(self, integration_id, deadline):
        return f"sandbox-key-{integration_id}"

    def get_config(self, kind=None):
        return self.sandbox.configs[kind or self.kind][SYNC_ACTION_IDS[kind or self.kind]]

    async def execute_run(
        self,
        kind=None,
        role=ActionRole.SYNC,
        scheduled=True,
        overrides=None,
        timeout_seconds=None,
        **options,
    ):
        """`options` are `dry_run`, and fields of the request."""
        options |= {"is_scheduled": scheduled, "config_overrides": overrides or {}}
        if options.pop("dry_run", False) or role is ActionRole.AUDIT:
            request = DryRunRequest(kind or self.kind, role=role, **options)
        elif role is ActionRole.AUTH:
            request = CredentialCheckRequest(kind or self.kind, **options)
        elif "haul_set_ids" in options:
            request = HaulRequest(kind or self.kind, **options)
        else:
            request = SyncRequest(kind or self.kind, role=role, **options)
        return await self.runner.execute(request, timeout_seconds)

    async def get_run_response(self, kind=None, role=ActionRole.SYNC, **options):
        """Execute a run and return its response, even if it failed."""
        result = await self.execute_run(kind, role, **options)
        return to_builtins(build_run_response(result, None))

    async def haul_manually(self, *set_ids):
        """Execute the request that `gearsync haul` sends."""
        return await self.get_run_response(scheduled=False, haul_set_ids=frozenset(set_ids))

    @asynccontextmanager
    async def run_in_background(self, kind=None, **options):
        """Start a run that may hang. On exit, release hung requests and await all such runs."""
        try:
            yield self.start_background_run(kind, **options)
        finally:
            for server in self.sandbox.fake_servers.values():
                server.release_requests()
            await asyncio.gather(*self._background_tasks)

    def start_background_run(self, kind=None, **options):
        """Start another run inside `run_in_background`."""
        self._background_tasks.append(asyncio.create_task(self.get_run_response(kind, **options)))
        return self._background_tasks[-1]

    @asynccontextmanager
    async def start_replica(self):
        """Start a second runner with the same store and fake servers."""
        replica = copy.copy(self)
        replica._stack = AsyncExitStack()
        try:
            yield await replica.start()
        finally:
            await replica.close()

    async def run_sync(self, kind=None, role=ActionRole.SYNC, **options):
        """Execute a scheduled run and assert that it succeeds."""
        result = await self.get_run_response(kind, role, **options)
        assert result["error"] is None
        return result

    async def run_daily_sync(self):
        return await self.run_sync("rmwhub", ActionRole.DAILY)

    async def run_failing_sync(self, kind=None):
        """Execute a scheduled run, assert that it publishes one error, and return the message."""
        previous_count = len(self.get_events("Failed"))
        error = (await self.execute_run(kind)).combined_error
        assert error
        assert len(self.get_events("Failed")) == previous_count + 1
        return str(error)

    async def is_converged(self, kind=None):
        previous_write_count = self.sandbox.write_count
        await self.run_sync(kind)
        await self.run_sync(kind)
        return self.sandbox.write_count == previous_write_count

    def get_events(self, event_type):
        return [
            event["payload"]
            for event in self.sandbox.pubsub.events
            if event["event_type"] == f"IntegrationAction{event_type}"
        ]

    def get_time_ago(self, seconds):
        return self.clock.time - seconds

    def advance_clock(self, seconds):
        self.clock.time += seconds

    def get_site_set(self, record, site=None):
        return (site or self.site).store.sets[record["set_id"].lower()]

    def get_live_positions(self, site=None):
        return sorted(site_set.positions for site_set in (site or self.site).list_live_sets())

    def build_device(self, name=None, position=None):
        return generate_id(), name or generate_id()[:8], position or self.generate_positions(1)[0]

    def create_unit(self, serial=None, user=USER_ID):
        return self.tracker.add_unit(serial or generate_id()[:8].upper(), user)

    async def create_synced_set(self, trap_count=2, age_seconds=5 * HOUR):
        record = self.hub.deploy_set(
            self.generate_positions(trap_count),
            self.get_time_ago(age_seconds),
            self.get_time_ago(age_seconds),
        )
        await self.run_sync("rmwhub")
        assert self.get_site_set(record).positions == get_trap_positions(record)
        return record

    async def create_synced_unit(self, age_seconds=2 * DAY):
        unit = self.tracker.deploy_unit(
            self.create_unit(),
            self.get_time_ago(age_seconds),
            *self.generate_positions(2),
            reported=self.get_time_ago(age_seconds),
        )
        await self.run_sync("edgetech")
        return unit, self.find_unit_set(unit)

    async def create_synced_line(self):
        first = self.create_unit()
        last = self.create_unit()
        self.tracker.deploy_line(
            first, last, self.get_time_ago(2 * DAY), *self.generate_positions(2)
        )
        await self.run_sync("edgetech")
        return first, last, self.find_unit_set(first)

    def find_unit_set(self, unit):
        mfr_id_prefix = build_mfr_id(unit)
        (unit_set,) = [
            site_set
            for site_set in self.site.list_live_sets()
            if any(mfr_id.startswith(mfr_id_prefix) for mfr_id in self.get_mfr_ids(site_set))
        ]
        return unit_set

    def get_mfr_ids(self, site_set):
        return sorted(
            self.site.store.sources[device].mfr_id
            for device in site_set.open_links or site_set.links
        )

    @property
    def source(self):
        return self.hub if self.kind == "rmwhub" else self.tracker

    @property
    def manufacturer(self):
        return "RMWHub" if self.kind == "rmwhub" else "EdgeTech"

    def deploy_trawls(self, count=1, age_seconds=3 * HOUR):
        return [
            self.fleet.deploy_trawl(self.manufacturer, self.get_time_ago(age_seconds), trap_count=2)
            for _ in range(count)
        ]

    def create_synced_trawls(self, count, age_seconds=DAY, sites=None):
        """Deploy trawls three seconds apart and insert them on `sites` (default: all)."""
        trawls = [
            self.fleet.deploy_trawl(
                self.manufacturer, self.get_time_ago(age_seconds + 3 * number), trap_count=2
            )
            for number in range(count)
        ]
        for trawl in trawls:
            self.insert_trawl(trawl, trawl.deployed, sites)
        return trawls

    def create_unsyncable_trawl(self, manufacturer, is_invalid=False):
        """Create a stale deployed record that is outside the sync window, or invalid."""
        trawl = self.fleet.deploy_trawl(
            manufacturer, self.get_time_ago(DAY if is_invalid else 200 * DAY), trap_count=2
        )
        self.fleet.deployed_trawls.remove(trawl)
        if is_invalid and trawl.record:
            trawl.record["traps"][0]["trap_id"] = f"e_{generate_id()[:8]}"
        if is_invalid:
            for unit in trawl.units:
                unit["currentState"]["lastUpdated"] = "unknown"
        return trawl

    def insert_trawl(self, trawl, deployed, sites=None):
        """Insert `trawl` on the sites as another client would. Return the first site's set."""
        if trawl.record:
            set_id = trawl.record["set_id"]
            mfr_ids = [trap["trap_id"] for trap in trawl.record["traps"]]
            device_ids = mfr_ids
        else:
            set_id = generate_id()
            device_ids = [generate_id(), generate_id()]
            if len(trawl.units) == 2:
                mfr_ids = [build_mfr_id(unit) for unit in trawl.units]
            else:
                mfr_ids = [build_mfr_id(trawl.units[0], suffix) for suffix in ("_A", "_B")]
        devices = list(zip(device_ids, mfr_ids, trawl.positions, strict=True))
        site_sets = [
            site.store.insert_set(trawl.manufacturer, devices, deployed, None, set_id)
            for site in sites or self.sites
        ]
        return site_sets[0]

    def find_trawl_set(self, trawl):
        """Return the first site's live set for `trawl`."""
        if trawl.record:
            return self.get_site_set(trawl.record)
        return self.find_unit_set(trawl.units[0])

    def get_hub_searches(self):
        return [
            json.loads(request.content)
            for request in self.hub.requests
            if "search_hub" in request.url.path
        ]

    def get_deployed_positions(self):
        return sorted(sorted(trawl.positions) for trawl in self.sandbox.fleet.deployed_trawls)
