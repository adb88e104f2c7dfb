"""Text output for people and JSON output for scripts.

Lines fit 80 columns, but no word is split, so that an ID or a URL can be copied. Upstream text is
never interpreted as markup or terminal codes. A closed pipe ends the output, not the command.
"""

import os
import shlex
import shutil
import sys
import textwrap
import unicodedata
from collections.abc import Iterable, Sequence
from typing import TextIO

import msgspec
import typer

from app.errors import RunAbortedError

EXIT_OK = 0
EXIT_DIFFERENCES = 1
EXIT_FAILURE = 2
LINE_WIDTH = 80
_MAX_PRINTED_SERIALS = 3


def print_text(
    text: str = "", style: str | None = None, stderr: bool = False, indent: int = 0
) -> None:
    """`style` is "bold" or a colour."""
    stream = sys.stderr if stderr else sys.stdout
    margin = " " * indent
    width = LINE_WIDTH
    if stream.isatty():
        width = min(width, shutil.get_terminal_size().columns)
    wrapper = textwrap.TextWrapper(
        width, margin, margin, break_long_words=False, break_on_hyphens=False
    )
    lines = [wrapper.fill(sanitize_text(line)) for line in text.split("\n")]
    _write_stream(stream, "\n".join(lines), style)


def print_command(command: str, indent: int = 4, stderr: bool = False) -> None:
    """Print `command` with shell line continuations, so that it can be pasted."""
    first, *words = map(shlex.quote, shlex.split(sanitize_text(command)))
    lines = [" " * indent + first]
    for word in words:
        if len(f"{lines[-1]} {word} \\") > LINE_WIDTH:
            lines.append(" " * (indent + 1))
        lines[-1] += f" {word}"
    _write_stream(sys.stderr if stderr else sys.stdout, " \\\n".join(lines), "cyan")


def print_omitted_count(count: int, printed_count: int, indent: int = 2) -> None:
    if count > printed_count:
        print_text(f"... and {count - printed_count:,} more; --json lists more.", indent=indent)


def prompt_user(question: str) -> str:
    """Print `question` on stderr, and return the answer, which is empty at the end of stdin."""
    _write_stream(sys.stderr, f"{question} ", end="")
    answer = sys.stdin.readline()
    if not (sys.stdin.isatty() and answer.endswith("\n")):
        print_text(stderr=True)
    return answer.strip()


def require_confirmation(question: str) -> None:
    if prompt_user(f"{question} [y/N]").lower() not in ("y", "yes"):
        raise RunAbortedError("Not confirmed, so nothing was changed. Answer y, or pass --yes.")


def print_json(value: object) -> None:
    """JSON is UTF-8 in any locale."""
    text = msgspec.json.format(msgspec.json.encode(value)).decode()
    _write_stream(sys.stdout, text, encoding="utf-8")


def print_unwrapped(text: str) -> None:
    _write_stream(sys.stdout, text)


def print_failure(text: str, as_json: bool) -> None:
    if as_json:
        print_json({"error": text})
    print_text(f"Failed: {text}", "red", stderr=True)


def print_table(columns: Sequence[str], rows: Sequence[tuple[str, Iterable[int]]]) -> None:
    """Print a table whose rows each have a name and its counts."""
    from rich import box  # slow to import, and most commands have no table
    from rich.console import Console
    from rich.table import Table

    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for index, name in enumerate(columns):
        table.add_column(name, justify="right" if index else "left", overflow="fold")
    for name, counts in rows:
        table.add_row(sanitize_text(name), *(f"{count:,}" for count in counts))
    console = Console(markup=False, highlight=False, emoji=False, width=LINE_WIDTH)
    with console.capture() as captured:
        console.print(table)
    _write_stream(sys.stdout, captured.get(), end="")


def format_set_label(name: str, serials: Sequence[str]) -> str:
    """Format a set's ID with its first few serials."""
    other_serials = [serial for serial in serials if serial != name]
    listed = other_serials[:_MAX_PRINTED_SERIALS]
    if len(other_serials) > _MAX_PRINTED_SERIALS:
        listed.append("...")
    return f"{name}  {', '.join(listed)}".strip()


def format_display_time(time: str) -> str:
    """Format an ISO 8601 time in UTC for display."""
    return f"{time[:19].replace('T', ' ')} UTC"


def sanitize_text(text: str) -> str:
    return text if text.isprintable() else "".join(map(_sanitize_character, text))


def _sanitize_character(character: str) -> str:
    if unicodedata.category(character) == "Zs":  # such as a no-break space, pasted from a web page
        return " "
    return character if character.isprintable() else "?"


def _write_stream(
    stream: TextIO,
    text: str,
    style: str | None = None,
    end: str = "\n",
    encoding: str | None = None,
) -> None:
    if style and stream.isatty() and not os.environ.get("NO_COLOR"):
        text = typer.style(text, bold=True) if style == "bold" else typer.style(text, fg=style)
    encoding = encoding or stream.encoding
    if not "°".encode(encoding, "ignore"):
        text = text.replace("°", "-")  # as notices to mariners write it: 43-30.000'N
    try:
        stream.buffer.write((text + end).encode(encoding, "replace"))
        stream.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
