"""The explain operation. It plans only the matching sets, and reads more only if it must."""

from collections.abc import Callable, Sequence
from copy import replace

from msgspec import Struct, field

from app.actions.operations.base import Operation, OperationRequest
from app.actions.runner import Runner
from app.domain.model import GearSet, get_serials
from app.domain.resolver import SetQuery
from app.errors import ConfigurationError, NotFoundError
from app.reconcile.request import DryRunRequest
from app.reconcile.results import RunResult
from app.reports.explain import ConnectionExplanation, SearchResult
from app.storage.journal_reader import JournalReader
from app.transport.concurrency import map_concurrently

_MAX_PARTIAL_MATCHES = 5
_MAX_SUGGESTIONS = 20
_MAX_FOLLOW_UP_SETS = 5  # each costs another read of the source


class ExplainRequest(OperationRequest, frozen=True, kw_only=True):
    """`set` is an ID, a serial or part of one, a vessel ID, an account or a manufacturer."""

    text: str = field(name="set")
    integration_ids: tuple[str, ...] = ()  # empty means all


class ExplainResponse(Struct, frozen=True):
    connections: list[ConnectionExplanation]
    error: str | None  # if set, the explanations may be incomplete


async def explain_set(runner: Runner, request: ExplainRequest, caller: str) -> ExplainResponse:
    """Explain why a set is on the chart, or is not. The response has positions and accounts."""
    query = SetQuery(request.text)
    connection_ids = await runner.connections.select_ids(request.integration_ids)
    search_requests = [
        DryRunRequest(connection_id, search=query.search_text, is_quiet=True)
        for connection_id in connection_ids
    ]
    results = await map_concurrently(runner.execute, search_requests)
    searches = _search_results(results, query)

    orphan_requests = await _build_orphan_requests(runner.journal_reader, query, results, searches)
    has_failed = any(result.combined_error for result in results)
    if not orphan_requests and not has_failed and all(search.is_upload_only for search in searches):
        # No source has it now, so read their history and list the sites.
        history_requests = [
            replace(search_request, forces_history=True) for search_request in search_requests
        ]
        results = await map_concurrently(runner.execute, history_requests)
        searches = _search_results(results, query)

    follow_up_requests = orphan_requests + _build_upload_requests(results, searches)
    follow_up_results = await map_concurrently(runner.execute, follow_up_requests)
    for result in follow_up_results:
        searches += _search_results([result], SetQuery(result.request.search or ""))

    blockable_ids = {
        search.result.request.connection_id for search in searches if search.is_possibly_blocked
    }
    full_results = await map_concurrently(
        runner.execute,
        [DryRunRequest(connection_id, is_quiet=True) for connection_id in sorted(blockable_ids)],
    )
    full_results_by_id = {result.request.connection_id: result for result in full_results}

    errors = [result.combined_error for result in (*results, *follow_up_results, *full_results)]
    error_message = " ".join(dict.fromkeys(str(error) for error in errors if error)) or None
    if not searches and not error_message:
        raise NotFoundError(
            f"No source, site or upload has a set, device, serial, vessel, account or manufacturer "
            f"named {query.text!r}."
        )

    overrides = await runner.override_store.list_active(runner.clock.now())
    deployed_names = {name for search in searches for name in search.deployed_names}
    explanations = [
        search.build_explanation(
            full_results_by_id.get(search.result.request.connection_id), overrides, deployed_names
        )
        for search in searches
    ]
    return ExplainResponse(explanations, error_message)


def _search_results(results: Sequence[RunResult], query: SetQuery) -> list[SearchResult]:
    """Match a whole name, else an owner or a manufacturer, else part of a serial."""

    def select_matches(is_match: Callable[[GearSet], bool]) -> list[SearchResult]:
        searches = [SearchResult(result, query, is_match) for result in results]
        return [search for search in searches if not search.is_empty]

    def list_partial_serials(gear: GearSet) -> list[str]:
        return [serial for serial in get_serials(gear) if query.text.lower() in serial.lower()]

    if searches := select_matches(query.matches) or select_matches(query.matches_owner):
        return searches

    searches = select_matches(lambda gear: bool(list_partial_serials(gear)))
    matched_sets = [gear for search in searches for gear in search.matched_sets]
    serials = sorted({serial for gear in matched_sets for serial in list_partial_serials(gear)})
    if len(serials) > _MAX_PARTIAL_MATCHES:
        raise ConfigurationError(
            f"{query.text!r} is part of {len(serials):,} serials, such as "
            f"{', '.join(serials[:_MAX_SUGGESTIONS])}. Give more of the serial."
        )
    return searches


async def _build_orphan_requests(
    journal: JournalReader,
    query: SetQuery,
    results: Sequence[RunResult],
    searches: Sequence[SearchResult],
) -> list[DryRunRequest]:
    """Search by ID for sets that the journal last saw live, and that the search did not find.

    Only the journal links a serial to a hub set that the hub has dropped.
    """
    connection_ids = {result.request.connection_id for result in results}
    found_ids = {set_id for search in searches for set_id in search.set_ids}
    is_live_by_key: dict[tuple[str, str], bool] = {}
    for entry in await journal.list_set_entries(query.text):
        if entry.rejection is None and entry.connection_id in connection_ids:
            is_live_by_key[entry.connection_id, entry.set_id] = bool(entry.after)

    requests = [
        DryRunRequest(connection_id, search=set_id, forces_history=True, is_quiet=True)
        for (connection_id, set_id), is_live in reversed(is_live_by_key.items())
        if is_live and set_id not in found_ids
    ]
    return requests[:_MAX_FOLLOW_UP_SETS]


def _build_upload_requests(
    results: Sequence[RunResult], searches: Sequence[SearchResult]
) -> list[DryRunRequest]:
    """Search by ID for pending uploads, whose serials the uploading connection lacks."""
    explained_ids = {search.result.request.connection_id for search in searches}
    set_ids = sorted({set_id for search in searches for set_id in search.live_site_ids})
    if len(set_ids) > _MAX_FOLLOW_UP_SETS:
        return []
    return [
        DryRunRequest(result.request.connection_id, search=set_id, is_quiet=True)
        for result in results
        if result.upload and result.request.connection_id not in explained_ids
        for set_id in set_ids
        if set_id != result.request.search
    ]


EXPLAIN = Operation(
    method="POST",  # so that an account ID is in no URL
    path="/v1/explain",
    request_type=ExplainRequest,
    response_type=ExplainResponse,
    run=explain_set,
    is_read_only=True,
)
