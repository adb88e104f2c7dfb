"""Parsers of CLI output."""

import shlex


def get_output_text(process):
    """Return stdout and stderr as one line.

    Asserts that every line with more than one word fits 80 columns.
    """
    text = process.stdout + process.stderr
    assert not [line for line in text.splitlines() if len(line) > 80 and len(line.split()) > 1]
    return " ".join(text.replace("\\\n", "").split())


def parse_suggested_command(process, prefix):
    """Return the arguments of the printed `gearsync` command that starts with `prefix`."""
    lines = [line.strip() for line in process.stdout.replace("\\\n", "").splitlines()]
    command = next(line for line in lines if line.startswith(f"gearsync {prefix}"))
    return shlex.split(command)[1:]
