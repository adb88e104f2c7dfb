"""Many requests to one service: each fails alone, and the rest stop if the service is down."""

from collections.abc import Awaitable, Callable, Iterable

from app.errors import CredentialsRejectedError, RunAbortedError, SyncError, UnreachableError
from app.transport.concurrency import capture_error, run_workers


class ErrorTracker:
    """Collects the errors of concurrent requests, and decides when the rest would fail too."""

    def __init__(self, max_concurrency: int) -> None:
        self.errors: list[SyncError] = []
        self.is_aborted = False
        self._max_concurrency = max_concurrency
        self._consecutive_unreachable_count = 0

    def record_outcome(self, error: SyncError | None) -> None:
        if isinstance(error, UnreachableError):
            self._consecutive_unreachable_count += 1
        else:
            self._consecutive_unreachable_count = 0
        if error is None:
            return

        self.errors.append(error)
        is_down = self._consecutive_unreachable_count >= self._max_concurrency
        if is_down or isinstance(error, CredentialsRejectedError | RunAbortedError):
            self.is_aborted = True


async def run_jobs[T](
    work: Callable[[T], Awaitable[None]], jobs: Iterable[T], max_concurrency: int
) -> ErrorTracker:
    """Call `work` for each job until the tracker aborts. Jobs in flight always finish."""
    tracker = ErrorTracker(max_concurrency)

    async def run_job(job: T) -> None:
        if not tracker.is_aborted:
            tracker.record_outcome(await capture_error(work(job)))

    await run_workers(run_job, jobs, max_concurrency)
    return tracker
