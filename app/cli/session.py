"""What the one-off commands share: the selected connections, the transport and signal handling."""

import getpass
import logging
import os
import shlex
import signal
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from logging.handlers import QueueHandler
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import anyio
import typer
from prometheus_client import Counter

from app.actions.connection_catalog import (
    select_file_connection_ids,
)
from app.actions.connections_file import FileDirectory
from app.actions.operations.base import Operation, OperationRequest
from app.actions.runner import Runner
from app.actions.services import open_services
from app.cli.output import print_command, print_text, require_confirmation
from app.cli.remote import ServiceClient
from app.errors import ConfigurationError, RunAbortedError, StateUnavailableError
from app.logs import configure_logging, notice_logger
from app.settings import Settings, load_settings
from app.transport.concurrency import unwrap_exception_group
from app.transport.deadline import Clock

_NO_CONNECTIONS_MESSAGE = (
    "No connection is selected. Give --config FILE, --integration ID for the portal, "
    "or --url URL for a running service."
)


class CliSession:
    """The options that every command has, and the transport that they select."""

    runner: Runner  # only without `url`

    def __init__(
        self,
        config: Path | None,
        integrations: list[str] | None,
        connection: str | None,
        as_json: bool,
        url: str | None = None,
        *,
        settings: Settings | None = None,
    ) -> None:
        if integrations and connection:
            raise ConfigurationError(
                "--connection selects from a file. With --integration, give only portal IDs."
            )
        self.as_json = as_json
        self.url = url
        self.settings = settings or load_settings()
        self._directory: FileDirectory | None = None
        self._is_interrupted = False
        self._caller = "gearsync"
        # Records wait here while the progress bar has the terminal.
        self._deferred_log_records = SimpleQueue[logging.LogRecord]()

        names = integrations or filter(None, [connection])
        # The IDs or names that the options give, for a request. Empty means every connection.
        self.selected_keys = list(dict.fromkeys(name.strip().lower() for name in names))
        # The selected connections whose configuration this process can read.
        self.connection_ids: list[str] = []
        if url is not None:
            return
        if integrations:
            self.connection_ids = self.selected_keys
        elif config:
            self._directory = FileDirectory(config)
            self.connection_ids = select_file_connection_ids(self._directory, self.selected_keys)

    @property
    def has_connections_file(self) -> bool:
        return self._directory is not None

    @property
    def now(self) -> int:
        return Clock().now()

    def get_single_key(self, command_name: str) -> str | None:
        """Return the selected connection, if any, for a command that applies to only one."""
        if len(self.selected_keys) > 1:
            raise ConfigurationError(f"`{command_name}` takes at most one --integration.")
        return next(iter(self.selected_keys), None)

    def run_and_exit(
        self,
        command: Callable[..., Awaitable[int]],
        *arguments: Any,
        require_connections: bool = True,
    ) -> None:
        """Run `command(session, *arguments)`, and exit with the code that it returns."""
        if require_connections and self.url is None and not self.connection_ids:
            raise ConfigurationError(_NO_CONNECTIONS_MESSAGE)
        raise typer.Exit(self.run_command(command, *arguments))

    def run_command(self, command: Callable[..., Awaitable[int]], *arguments: Any) -> int:
        async def run_with_services() -> int:
            if self.url is not None:
                return await command(self, *arguments)
            async with open_services(self.settings, self._directory) as services:
                self.runner = Runner(services)
                try:
                    exit_code = await command(self, *arguments)
                finally:
                    await self.runner.journal.close()
                with suppress(StateUnavailableError):
                    await self.runner.findings_store.save_pending_fleets()
                return exit_code

        # The output repeats what the log has, so only LOG_LEVEL=DEBUG shows the log.
        configure_logging("DEBUG" if self.settings.log_level == "DEBUG" else "CRITICAL")
        notice_logger.setLevel(logging.WARNING)
        notice_logger.handlers = [QueueHandler(self._deferred_log_records)]
        notice_logger.propagate = False
        return anyio.run(run_with_services)

    async def call[RequestT: OperationRequest, ResponseT](
        self, operation: Operation[RequestT, ResponseT], request: RequestT
    ) -> ResponseT:
        """Run `operation` in the service at --url, or else in this process."""
        if self.url is not None:
            return await ServiceClient(self.url, self.settings).call(operation, request)
        async with self._supervise_runs():
            response = await operation.run(self.runner, request, self._caller)
        if self._is_interrupted and operation.is_read_only:
            raise RunAbortedError("The command was stopped before its reads finished.")
        return response

    async def prepare_write(self, command_name: str, skip_confirmation: bool) -> None:
        """Call before an operation that writes. It names the caller, and confirms the store."""
        self._caller = _format_caller(command_name)
        if self.url is not None or skip_confirmation or self.settings.dry_run:
            return
        if await self.runner.status_store.load_records(self.now):
            return
        print_text(
            f"No run is recorded in {self.runner.store.description}, so it is probably "
            "not the service's store. The service would not see this command's leases, journal "
            "entries or overrides. To use its store, give --url, or set STATE_DIR or REDIS_URL.",
            "yellow",
            stderr=True,
        )
        require_confirmation("Write with this store anyway?")

    def suggest_command(self, command: str) -> None:
        """Print a command to paste, with this session's --url or --config."""
        words = shlex.split(command)
        options: list[str] = []
        if self.url is not None:
            options = ["--url", self.url]
        elif self._directory and "--connection" in words:
            path = self._directory.path
            if path != Path(os.environ.get("GEARSYNC_CONFIG", "")):
                options = ["--config", str(path)]
        selectors = ("--connection", "--integration", "--")
        index = next((index for index, word in enumerate(words) if word in selectors), len(words))
        print_command(shlex.join([*words[:index], *options, *words[index:]]))

    @asynccontextmanager
    async def _supervise_runs(self) -> AsyncIterator[None]:
        """Show a progress bar on a terminal, and stop the runs cleanly on a signal."""
        try:
            with unwrap_exception_group():
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(self._stop_on_signal)
                    if sys.stderr.isatty():
                        tasks.start_soon(self._show_progress, ", ".join(self.connection_ids))
                    yield
                    tasks.cancel_scope.cancel()
        finally:
            while not self._deferred_log_records.empty():
                message = self._deferred_log_records.get().getMessage()
                print_text(f"Important: {message}", "yellow", stderr=True)

    async def _stop_on_signal(self) -> None:
        """Ctrl-C lets the runs save their state and release their leases."""
        with (
            suppress(NotImplementedError),
            anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals,
        ):
            async for _ in signals:
                self._is_interrupted = True
                self.runner.stop()

    async def _show_progress(self, name: str) -> None:
        from rich.console import Console  # slow to import, and needed only on a terminal
        from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

        metrics = self.runner.metrics
        applied_before = _sum_counter(metrics.changes_applied)
        planned_before = _sum_counter(metrics.changes_planned)
        columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
        with Progress(*columns, console=Console(stderr=True), transient=True) as progress:
            task = progress.add_task(f"{name}: reading", total=None)
            while True:
                await anyio.sleep(0.1)
                applied = _sum_counter(metrics.changes_applied) - applied_before
                planned = _sum_counter(metrics.changes_planned) - planned_before
                if planned:
                    text = f"{name}: {applied:,} of {planned:,} written"
                    progress.update(task, description=text, completed=applied, total=planned)


def _format_caller(command: str) -> str:
    """Name the command and its user, for the journal."""
    try:
        return f"gearsync {command} (user {getpass.getuser()})"
    except KeyError, OSError:  # a container's user may have no name
        return f"gearsync {command}"


def _sum_counter(counter: Counter) -> int:
    samples = [sample for family in counter.collect() for sample in family.samples]
    return round(sum(sample.value for sample in samples if sample.name.endswith("_total")))
