"""The haul operation: an operator hauls sets that no source will report as hauled."""

import math
from collections import defaultdict
from collections.abc import Sequence
from copy import replace

from msgspec import Struct, field

from app.actions.operations.base import (
    FallibleResponse,
    Operation,
    OperationRequest,
    normalize_reason,
)
from app.actions.operations.haul_selection import HaulSelector, get_deploy_time, iter_hauls
from app.actions.operations.sync import get_run_error
from app.actions.runner import Runner
from app.domain.model import Change
from app.domain.times import format_iso
from app.errors import ChecksumMismatchError, ConfigurationError, RecordRejectedError, SyncError
from app.reconcile.request import HaulRequest
from app.reconcile.results import RunResult
from app.reports.run_report import (
    ReportedProblem,
    SyncReport,
    build_issue_report,
    build_sync_report,
)
from app.storage.typed_store import compute_fingerprint


class HaulArguments(OperationRequest, frozen=True):
    """Either `sets` (IDs, serials or device IDs) or `ghosts` (every orphaned set).

    With the `checksum` of a dry run, it applies only that list, or responds 409.
    """

    integration_ids: tuple[str, ...] = ()
    names: tuple[str, ...] = field(name="sets", default=())
    selects_orphans: bool = field(name="ghosts", default=False)
    min_age_days: float | None = field(name="older_than", default=None)
    reason: str | None = None
    force: bool = False
    dry_run: bool = False
    checksum: str | None = None

    def __post_init__(self) -> None:
        if bool(self.names) == self.selects_orphans:
            raise ConfigurationError(
                "Name the sets to haul, or give --ghosts for every orphaned set, but not both."
            )
        if self.min_age_days is not None and not 0 <= self.min_age_days < math.inf:
            raise ConfigurationError("--older-than must be a number of days.")
        normalize_reason(self.reason)


class PlannedHaul(Struct, frozen=True):
    """A set that is selected, and the targets that have it live."""

    set_id: str
    serials: list[str]
    deployed: str | None
    reason: str
    reason_code: str
    target_names: list[str] = field(name="where")


class HaulResponse(FallibleResponse, frozen=True):
    """`sets` are the selected sets, and `left` those that stay live."""

    connections: list[SyncReport]
    excluded: list[ReportedProblem] = field(name="left")
    sets: list[PlannedHaul]
    checksum: str


async def haul_sets(runner: Runner, arguments: HaulArguments, caller: str) -> HaulResponse:
    """Haul sets on the sites and the hub, except any that a source reports as deployed."""
    connection_ids = await runner.connections.select_ids(arguments.integration_ids)
    selector = HaulSelector(runner, connection_ids, arguments.min_age_days)
    if arguments.selects_orphans:
        selection = await selector.select_orphaned_sets(arguments.force)
    else:
        selection = await selector.select_named_sets(arguments.names)

    previews = [preview for preview in selection.previews if any(iter_hauls([preview]))]
    planned_hauls = _list_planned_hauls(previews)
    response = HaulResponse(
        connections=[build_sync_report(preview) for preview in previews],
        excluded=list(map(build_issue_report, selection.excluded)),
        sets=planned_hauls,
        checksum=compute_fingerprint(sorted(haul.set_id for haul in planned_hauls)),
    )
    if arguments.checksum not in (None, response.checksum):
        raise ChecksumMismatchError(
            "The selected sets have changed since they were listed, so nothing was changed. "
            "Run the command again."
        )
    if arguments.dry_run or not previews:
        return response
    if runner.settings.dry_run:
        raise ConfigurationError(
            "DRY_RUN is on, so nothing was changed. Turn it off to haul a set."
        )

    reports = []
    errors = []
    for preview in previews:
        # The run plans each set again, so one that the source has deployed meanwhile stays.
        request = HaulRequest(
            preview.request.connection_id,
            haul_set_ids=preview.request.haul_set_ids,
            reason=normalize_reason(arguments.reason),
            caller=caller,
        )
        result = await runner.execute(request)
        reports.append(build_sync_report(result))
        if error := _get_haul_error(preview, result):
            errors.append(error)

    response = replace(response, connections=reports)
    return response.with_errors(errors)


def _list_planned_hauls(previews: Sequence[RunResult]) -> list[PlannedHaul]:
    changes: dict[str, Change] = {}
    target_names: dict[str, list[str]] = defaultdict(list)
    for target, change in iter_hauls(previews):
        changes.setdefault(change.gear.id, change)
        target_names[change.gear.id].append(target.name)

    hauls = []
    for set_id, change in changes.items():
        deploy_time = get_deploy_time(change)
        haul = PlannedHaul(
            set_id=set_id,
            serials=list(change.serials),
            deployed=format_iso(deploy_time) if deploy_time else None,
            reason=change.reason_text,
            reason_code=change.reason.value,
            target_names=target_names[set_id],
        )
        hauls.append(haul)
    return hauls


def _get_haul_error(preview: RunResult, result: RunResult) -> SyncError | None:
    """Return why `result` lacks any of the hauls that `preview` planned."""
    if error := get_run_error(result):
        return error
    if result.request.is_dry_run:
        return ConfigurationError(
            f"{result.connection_name} has dry_run on, so nothing was written."
        )
    planned = {(target.name, change.gear.id) for target, change in iter_hauls([preview])}
    for target in result.targets:
        planned -= {(target.name, change.gear.id) for change in target.applied_changes}
    if not planned:
        return None
    set_ids = ", ".join(sorted({set_id for _, set_id in planned}))
    return RecordRejectedError(f"Rejected, or changed since the plan, and not hauled: {set_ids}.")


HAUL = Operation(
    method="POST",
    path="/v1/hauls",
    request_type=HaulArguments,
    response_type=HaulResponse,
    run=haul_sets,
    is_read_only=False,
)
