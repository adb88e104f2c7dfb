"""Logs: readable on a terminal, and JSON for Cloud Logging anywhere else."""

import json
import logging
import sys
import tempfile
import traceback
from datetime import UTC, datetime
from functools import cache
from typing import Any, override

log = logging.getLogger(__name__)

# For messages that must reach the operator even if the run then fails. A CLI command prints these
# and no other log records.
notice_logger = logging.getLogger("app.notices")

# Below ERROR these print signed and alert URLs, query strings with user hashes, and pieces of keys.
_SENSITIVE_LOGGERS = (
    "httpx",
    "httpcore",
    "gundi_client_v2",
    "gundi_client_v2.client",
    "google",
    "urllib3",
)


def report_unexpected_error(error: BaseException) -> str:
    """Record the traceback of `error`, and return a message that says where it is.

    The traceback goes to the log if that is enabled, and otherwise to a temporary file.
    """
    if log.hasHandlers() and log.isEnabledFor(logging.ERROR):
        log.error("Unexpected %s", type(error).__name__, exc_info=error)
        return describe_unexpected_error(error, "the log")
    return describe_unexpected_error(error, _save_traceback(_format_traceback(error)))


def describe_unexpected_error(error: BaseException, traceback_location: str) -> str:
    error_type = type(error).__name__
    return (
        f"gearsync raised an unexpected {error_type}. "
        f"Report it, and attach {traceback_location} for the traceback."
    )


@cache  # one bug can fail thousands of writes with the same traceback
def _save_traceback(text: str) -> str:
    """Return the location that `text` was written to."""
    try:
        with tempfile.NamedTemporaryFile(prefix="gearsync-", suffix=".log", delete=False) as file:
            file.write(f"{text}\n".encode())
    except OSError:  # a container may have no writable directory
        print(text, file=sys.stderr)
        return "the standard error output"
    return file.name


def _format_traceback(error: BaseException, ancestors: tuple[BaseException, ...] = ()) -> str:
    """Format the frames and types of `error` and its causes. Messages may quote secrets."""
    causes = [error.__cause__ or error.__context__]
    if isinstance(error, BaseExceptionGroup):
        causes += error.exceptions
    ancestors += (error,)
    sections = ["".join(traceback.format_tb(error.__traceback__)) + type(error).__name__]
    for cause in causes:
        if cause is not None and cause not in ancestors:
            sections.append(_format_traceback(cause, ancestors))
    return "\nCaused by:\n".join(sections)


class _PlainFormatter(logging.Formatter):
    @override
    def formatException(self, exc_info: Any) -> str:
        _, error, _ = exc_info
        return _format_traceback(error)


class _JsonFormatter(_PlainFormatter):
    @override
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "severity": record.levelname,
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "logger": record.name,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        return json.dumps(entry, default=str)


def _strip_query_string(record: logging.LogRecord) -> bool:
    """Remove query strings from uvicorn's access log, since a history query has a position."""
    if isinstance(record.args, tuple):
        record.args = tuple(
            arg.partition("?")[0] if isinstance(arg, str) else arg for arg in record.args
        )
    return True


def configure_logging(level: str) -> None:
    handler = logging.StreamHandler()
    if sys.stderr.isatty():
        handler.setFormatter(_PlainFormatter("%(asctime)s %(levelname)-7s %(message)s"))
    else:
        handler.setFormatter(_JsonFormatter())
    logging.basicConfig(level=level, handlers=[handler], force=True)
    for name in ("uvicorn", "uvicorn.error", "uvicorn.access"):
        logging.getLogger(name).handlers.clear()
        logging.getLogger(name).propagate = True
    logging.getLogger("uvicorn.access").addFilter(_strip_query_string)
    for name in _SENSITIVE_LOGGERS:
        logging.getLogger(name).setLevel(logging.ERROR)
