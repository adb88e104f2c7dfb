"""Finds what is wrong with a run that its targets accepted, and adds that to its result."""

from copy import replace

from app.domain.issues import Issue, IssueCode
from app.errors import NotConvergingError, SourceDataMissingError, StateUnavailableError
from app.monitoring.conditions import describe_rewritten_sets
from app.monitoring.convergence import track_rewritten_sets
from app.monitoring.messages import describe_lost_state
from app.monitoring.record_updates import RunAssessment
from app.monitoring.records import MAX_LISTED_SETS
from app.monitoring.source_data import track_missing_source_data
from app.reconcile.blocked import BlockedChangeStore
from app.reconcile.context import open_connection_store
from app.reconcile.request import SyncRequest
from app.reconcile.results import RunResult, TargetResult
from app.storage.base import Store
from app.storage.sqlite import load_recreation_time

_REPORTED_LOSS_NAME = "reported_state_loss"


async def assess_run(result: RunResult, store: Store) -> RunAssessment:
    """Raises StateUnavailableError, since each check compares the run with earlier ones."""
    if any(isinstance(error, StateUnavailableError) for error in result.all_errors):
        return RunAssessment(result)
    run = RunAssessment(await _add_lost_state_warning(result, store))
    if not any(target.has_snapshot for target in result.targets):
        return run
    if result.request.is_dry_run:
        return replace(run, blocked=result.blocked)

    # An overlapping run may have changed them since this one read them.
    blocked = await BlockedChangeStore(store, result.request.connection_id).load()
    run = replace(run, blocked=blocked)
    if isinstance(result.request, SyncRequest):
        run = await _check_convergence(run, store)
        run = await _check_source_data(run, store)
    return run


async def _check_convergence(run: RunAssessment, store: Store) -> RunAssessment:
    rewritten_ids = await track_rewritten_sets(run.result, store)
    targets = [
        _add_convergence_error(target, rewritten_ids.get(target.name, []))
        for target in run.result.targets
    ]
    result = replace(run.result, targets=targets, rewritten_set_ids=rewritten_ids)
    return replace(run, result=result)


def _add_convergence_error(target: TargetResult, set_ids: list[str]) -> TargetResult:
    if not set_ids:
        return target
    description = describe_rewritten_sets(set_ids[:MAX_LISTED_SETS])
    error = NotConvergingError(
        f"{target.name} is not converging. {description} "
        "Look for a second writer, or a site that ignores these writes."
    )
    warnings = [
        Issue(IssueCode.REPEATED_WRITE, key, target_names=(target.name,)) for key in set_ids
    ]
    return replace(target, errors=[*target.errors, error], warnings=[*target.warnings, *warnings])


async def _check_source_data(run: RunAssessment, store: Store) -> RunAssessment:
    result = run.result
    if not any(site.has_snapshot for site in result.sites):
        return run
    missing = await track_missing_source_data(result, store)
    if missing:
        error = SourceDataMissingError(f"{missing.message} Haul nothing, and run gearsync check.")
        result = replace(result, errors=[*result.errors, error])
    return replace(run, result=result, is_source_data_checked=True, missing_source_data=missing)


async def _add_lost_state_warning(result: RunResult, store: Store) -> RunResult:
    """Warn in each connection's first run after a damaged state file was recreated."""
    recreated_at = await load_recreation_time(store)
    state_store = open_connection_store(store, result.request.connection_id)
    if recreated_at is None or await state_store.load(_REPORTED_LOSS_NAME, int) == recreated_at:
        return result
    await state_store.save(_REPORTED_LOSS_NAME, recreated_at)
    detail = describe_lost_state(recreated_at)
    warning = Issue(IssueCode.STATE_LOST, "State store", {"detail": detail})
    return replace(result, warnings=[*result.warnings, warning])
