"""One sync: take the leases, reconcile the targets concurrently, and collect their results."""

from collections.abc import Awaitable, Callable
from copy import replace
from functools import partial
from typing import Any

from app.domain.issues import Issue, IssueCode
from app.errors import ChangesBlockedError, LeaseUnavailableError, ShutdownError
from app.integrations.base import SyncHandler
from app.reconcile.blocked import (
    ApprovedChanges,
    BlockedChangeStore,
    CircuitBreaker,
    describe_blocked_changes,
)
from app.reconcile.connection import Connection
from app.reconcile.context import RunContext
from app.reconcile.loop import reconcile_target
from app.reconcile.request import HaulRequest, UploadRequest
from app.reconcile.results import RunResult, TargetResult
from app.reconcile.target import Target
from app.reconcile.target_lease import TargetLease
from app.reconcile.write_recorder import WriteRecorder
from app.storage.journal import Journal
from app.transport.concurrency import capture_error, map_concurrently


class Sync:
    """The targets of one run, with their leases and their circuit breaker."""

    def __init__(
        self,
        run: RunContext,
        handler: SyncHandler,
        journal: Journal,
        breaker_threshold: int,
        approved: ApprovedChanges,
    ) -> None:
        self._run = run
        self._handler = handler
        self._journal = journal
        self._breaker_threshold = breaker_threshold
        self._leases = [TargetLease(run, target.url or target.name) for target in handler.targets]
        self._breaker = CircuitBreaker(
            BlockedChangeStore(run.store, run.connection.id),
            run.request,
            handler.targets,
            breaker_threshold,
            approved,
        )

    async def try_acquire_leases(self) -> bool:
        """Take the free leases before any read, so that one read of the source serves them all.

        Returns False if this is a scheduled run and other runs hold every lease.
        """
        request = self._run.request
        if request.includes_history:
            return True
        acquired = await map_concurrently(TargetLease.try_acquire, self._leases)
        return any(acquired) or not request.is_scheduled_sync

    async def reconcile_targets(
        self, result: RunResult, on_target_done: Callable[[TargetResult], Awaitable[None]]
    ) -> RunResult:
        """`on_target_done` is called as soon as each target has released its lease."""
        request = self._run.request

        async def run_target(pair: tuple[Target[Any], TargetLease]) -> TargetResult:
            target_result = await self._reconcile_target(*pair)
            await on_target_done(target_result)
            return await self._handler.finalize_target(target_result)

        pairs = zip(self._handler.targets, self._leases, strict=True)
        targets = await map_concurrently(run_target, pairs)
        if targets and all(target.is_lease_unavailable for target in targets):
            return replace(result, skip_reason="another run of this connection is in progress")

        totals = self._handler.compute_totals(targets)
        error = await capture_error(self._update_latch(targets))
        if not isinstance(request, UploadRequest):
            targets += build_excluded_site_results(self._run.connection)
        ranks = {site.name: rank for rank, site in enumerate(self._run.connection.destinations)}
        targets.sort(key=lambda target: ranks[target.name] if target.is_site else len(ranks))

        result = replace(
            result,
            targets=self._add_blocked_errors(targets),
            blocked=self._breaker.blocked,
            totals=totals,
            upload_site_urls=self._handler.upload_site_urls,
            errors=[error] if error else [],
        )
        source = self._handler.source
        if source is None or not source.has_been_read:
            return result
        if request.search:
            return replace(result, iter_desired_sets=partial(source.search_sets, request.search))
        return replace(result, iter_desired_sets=source.iter_all_sets)

    async def _reconcile_target(self, target: Target[Any], lease: TargetLease) -> TargetResult:
        run = self._run
        async with self._journal.open_recorder() as journal:
            recorder = WriteRecorder(
                journal, run.http_pool.metrics, run.request, run.connection, target.name
            )
            result = await reconcile_target(target, lease, self._breaker, recorder, run)

        warnings = list(result.warnings)
        if journal.error_message:
            values = {"detail": journal.error_message}
            warnings.append(Issue(IssueCode.JOURNAL_INCOMPLETE, "The journal", values))

        errors = []
        for error in result.errors:
            if isinstance(error, ShutdownError):
                result = replace(result, is_interrupted=True)
            elif isinstance(error, LeaseUnavailableError) and run.request.is_scheduled_sync:
                result = replace(result, is_lease_unavailable=not result.has_snapshot)
            else:
                errors.append(error)
        if result.is_interrupted:
            name = run.connection.name
            warnings.append(Issue(IssueCode.INTERRUPTED, name, target_names=(target.name,)))
        return replace(result, errors=errors, warnings=warnings, finished_at=run.now)

    async def _update_latch(self, targets: list[TargetResult]) -> None:
        """Apply to the blocked changes what no single target's plan shows."""
        request = self._run.request
        if not any(target.has_snapshot for target in targets) or request.search:
            return
        if isinstance(request, HaulRequest):
            for target in targets:
                await self._breaker.release_hauled_sets(target.url, target.applied_changes)
        # A relay or config_overrides may leave out a target, and a failed one has no URL.
        has_all_targets = not (isinstance(request, UploadRequest) or request.config_overrides)
        if has_all_targets and all(target.url for target in targets):
            await self._breaker.deactivate_other_targets({target.url for target in targets})

    def _add_blocked_errors(self, targets: list[TargetResult]) -> list[TargetResult]:
        """The targets share one error, so that the run's error gives the remedy once."""
        summaries = [
            f"{describe_blocked_changes(target.blocked_changes)} on {target.name}, which has "
            f"{target.initial_live_count:,} live sets"
            for target in targets
            if target.blocked_changes
        ]
        if not summaries or self._run.request.is_dry_run:
            return targets
        error = ChangesBlockedError(
            f"Blocked {'; and '.join(summaries)} (brake_sets={self._breaker_threshold}). The chart "
            "is unchanged for these sets. Review them with `gearsync sync --dry-run`; if the "
            f"source is right, run: gearsync approve {self._breaker.blocked.checksum} --reason TEXT"
        )
        return [
            replace(target, errors=[*target.errors, error]) if target.blocked_changes else target
            for target in targets
        ]


def build_excluded_site_results(connection: Connection) -> list[TargetResult]:
    return [
        TargetResult(site.name, exclusion_reason=site.exclusion_reason)
        for site in connection.destinations
        if site.exclusion_reason
    ]
