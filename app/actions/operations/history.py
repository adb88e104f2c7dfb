"""The history operation, and its reads of the sites."""

import time
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from typing import Annotated

import msgspec

from app.actions.operations.base import Operation, OperationRequest
from app.actions.runner import Runner
from app.domain.model import GearSet, SetsById
from app.errors import ConfigurationError, StateUnavailableError, SyncError
from app.integrations.earthranger.site import Site
from app.reconcile.results import SiteSets
from app.reports.history import History, HistoryLimiters, HistoryReport
from app.reports.history_query import HistoryQuery
from app.transport.concurrency import capture_error, map_concurrently

MAX_HTTP_ENTRIES = 100_000
_DEFAULT_HTTP_ENTRIES = 1000
# The total for a query's reads of the sites. A command has no cache, so it needs longer.
_HTTP_SITE_TIMEOUT_SECONDS = 20
_CLI_SITE_TIMEOUT_SECONDS = 60
_MIN_READ_TIMEOUT_SECONDS = 5  # for the hauled sets, after one site has used up the total

_Time = Annotated[
    str, msgspec.Meta(description="A time, as in 2026-06-01 14:00 or 3 days ago. No zone is UTC.")
]
_Position = Annotated[
    str, msgspec.Meta(description="A position, as in 43.5,-69.25 or 43 30 N 69 15 W.")
]
_Distance = Annotated[str, msgspec.Meta(description="Nautical miles from `near`; 1 by default.")]
_SetName = Annotated[str, msgspec.Meta(description="A set ID, a serial or a device ID.")]


class HistoryParameters(OperationRequest, frozen=True, kw_only=True):
    """The filters of a history query, as typed."""

    name: _SetName = msgspec.field(default="", name="set")
    since: _Time = ""
    until: _Time = ""
    near: _Position = ""
    within: _Distance | float = ""
    at: _Time = ""
    limit: str | int = ""


class HistoryRequest(HistoryParameters, frozen=True, kw_only=True):
    """A history query. `integration_ids` selects connections by ID or name; empty means all."""

    integration_ids: tuple[str, ...] = ()


async def create_history_report(
    runner: Runner, request: HistoryRequest, limiters: HistoryLimiters, *, is_http: bool
) -> HistoryReport:
    """Only an HTTP request has a default `limit`."""
    limit = _parse_limit(request.limit)
    query = HistoryQuery.parse(
        runner.clock.now(),
        name=request.name,
        since=request.since,
        until=request.until,
        near=request.near,
        within=str(request.within),
        at=request.at,
        connection_keys=request.integration_ids,
        limit=_DEFAULT_HTTP_ENTRIES if is_http and limit is None else limit,
    )
    with suppress(StateUnavailableError):  # a store that is full can still be read
        await runner.journal.flush()
    timeout_seconds = _HTTP_SITE_TIMEOUT_SECONDS if is_http else _CLI_SITE_TIMEOUT_SECONDS
    sites = _SiteReader(runner, query.connection_keys, timeout_seconds)
    return HistoryReport(runner.store, sites, query, limiters)


async def query_history(runner: Runner, request: HistoryRequest, caller: str) -> History:
    """The journal's writes, oldest first, and what was charted at a position and time.

    `limit` selects the newest writes: 1000 by default, and at most 100000.
    """
    report = await create_history_report(runner, request, HistoryLimiters(), is_http=False)
    return await report.build_history()


# It is not in the registry: app/api/history.py mounts it, in order to stream the response.
HISTORY = Operation(
    method="POST",
    path="/v1/history",
    request_type=HistoryRequest,
    response_type=History,
    run=query_history,
    is_read_only=True,
)


def _parse_limit(value: str | int) -> int | None:
    text = str(value).strip()
    if not text:
        return None
    if not (text.isdecimal() and len(text) < 10 and 1 <= int(text) <= MAX_HTTP_ENTRIES):
        raise ConfigurationError(f"limit must be a whole number from 1 to {MAX_HTTP_ENTRIES}.")
    return int(text)


class _SiteReader:
    """Reads the sites of the selected connections, paused ones included, for one query."""

    def __init__(
        self, runner: Runner, connection_keys: Collection[str], timeout_seconds: float
    ) -> None:
        self._runner = runner
        self._connection_keys = connection_keys
        self._remaining_seconds = timeout_seconds
        self._live_sites: list[SiteSets] | None = None

    async def fetch_live_sets(self) -> list[SiteSets]:
        async def read_live_sets(site: Site) -> SetsById:
            await site.poll()
            return site.cache

        if self._live_sites is None:
            self._live_sites = await self._read_sites(read_live_sets)
        return self._live_sites

    async def fetch_hauled_sets(
        self, since: int, predicate: Callable[[GearSet], bool]
    ) -> list[SiteSets]:
        failed_names = {site.destination for site in await self.fetch_live_sets() if site.error}

        async def read_hauled_sets(site: Site) -> SetsById:
            if site.name in failed_names:
                return {}
            return await site.lister.list_hauled_sets(since, predicate)

        sites = await self._read_sites(read_hauled_sets)
        return [site for site in sites if site.destination not in failed_names]

    async def _read_sites(self, read_sets: Callable[[Site], Awaitable[SetsById]]) -> list[SiteSets]:
        names_by_id = await self._runner.connections.select_names(self._connection_keys)
        timeout_seconds = max(round(self._remaining_seconds), _MIN_READ_TIMEOUT_SECONDS)

        async def read_connection(connection_id: str) -> list[SiteSets]:
            sites = await capture_error(
                self._runner.fetch_site_sets(connection_id, read_sets, timeout_seconds)
            )
            if not isinstance(sites, SyncError):
                return sites
            return [SiteSets(connection_id, names_by_id[connection_id], "", {}, str(sites))]

        started_at = time.monotonic()
        results = await map_concurrently(read_connection, names_by_id)
        self._remaining_seconds -= time.monotonic() - started_at
        return [site for sites in results for site in sites]
