"""Phrases and commands that conditions, advice, reports and the CLI share."""

import shlex

from app.domain.ids import is_portal_id


def format_count(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def format_set_count(count: int) -> str:
    return format_count(count, "set")


def format_command(
    connection_id: str, name: str, *options: str, argument: str | None = None
) -> str:
    """Return a shell command. `argument` may be a source's text, so it never becomes an option."""
    connection_option = "--integration" if is_portal_id(connection_id) else "--connection"
    name_words = name.split()
    words = [*name_words, connection_option, connection_id, *options]
    if argument and argument.startswith("-"):
        words += ["--", argument]
    elif argument:
        words.insert(len(name_words), argument)
    return shlex.join(["gearsync", *words])


def format_approve_command(connection_id: str, checksum: str) -> str:
    return format_command(connection_id, "approve", "--reason", "TEXT", argument=checksum)
