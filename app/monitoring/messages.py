"""The text of alerts. No message holds a position, a user ID or a secret."""

import re
import textwrap
from collections.abc import Callable, Iterable, Sequence
from typing import Literal

from msgspec import Struct

from app.domain.times import format_iso
from app.monitoring.advice import Advice
from app.monitoring.conditions import Condition, ConditionCode

MAX_MESSAGE_LENGTH = 1500  # of the title and the body; Twilio rejects over 1,600 characters
RUNBOOK_PATH = "docs/runbook.md"

_MAX_NAME_LENGTH = 60
_MAX_NAME_LIST_LENGTH = 150
_MIN_DETAIL_LENGTH = 60
_SEPARATORS_LENGTH = 4  # what a service may put between the title and the body

# Mentions, HTML, and Markdown in the dialects of Slack, Discord, Teams and Telegram.
_MARKUP = re.compile(r"[@<>\[\]*~`|\\&#]|(?<![^\W_])_|_(?![^\W_])")
_LINK_SCHEME = re.compile(r":(?=//)")
_DOMAIN_DOT = re.compile(r"(?<=\w)\.(?=[^\W\d]{2})")

_URGENCY = {
    ConditionCode.STORE_UNAVAILABLE: "Waiting is not safe: new gear is missing from every chart.",
    ConditionCode.CONFIGURATION_INVALID: "Waiting is not safe: new gear may not be synced.",
    ConditionCode.CREDENTIALS_REJECTED: "Waiting is not safe: new gear is not synced.",
    ConditionCode.SOURCE_DATA_MISSING: "Waiting is not safe: new gear may be missing.",
    ConditionCode.NOT_CONVERGING: "Waiting is not safe: the chart is wrong for these sets.",
    ConditionCode.STALE: "Waiting is not safe: the chart may lack new gear.",
    ConditionCode.CHANGES_BLOCKED: "Waiting is safe for hauls and moves: no gear is removed.",
    ConditionCode.DAILY_SYNC_OVERDUE: "Waiting until working hours is safe.",
}


class AlertMessage(Struct, frozen=True):
    """One message. `severity` is an Apprise notification type."""

    severity: Literal["failure", "success", "info"]
    title: str
    body: str


def sanitize_text(text: str) -> str:
    """Return one line of `text` that a chat service renders as no markup, mention or link."""
    printable = "".join(character if character.isprintable() else " " for character in text)
    without_markup = _MARKUP.sub(" ", printable)
    # U+2024 looks like a full stop, and is not recognized in a domain name.
    without_links = _DOMAIN_DOT.sub("\u2024", _LINK_SCHEME.sub(": ", without_markup))
    return " ".join(without_links.split())


def truncate_text(text: str, max_length: int) -> str:
    return text if len(text) <= max_length else f"{text[: max_length - 3]}..."


def format_name(name: str) -> str:
    return truncate_text(sanitize_text(name), _MAX_NAME_LENGTH)


def format_names(names: Iterable[str]) -> str:
    return textwrap.shorten(", ".join(map(format_name, names)), _MAX_NAME_LIST_LENGTH)


def format_runbook_link(anchor: str) -> str:
    return f"Runbook: {RUNBOOK_PATH}#{anchor}"


def get_max_body_length(title: str) -> int:
    return MAX_MESSAGE_LENGTH - len(title) - _SEPARATORS_LENGTH


def build_failure_message(
    subject: str,
    conditions: Sequence[Condition],
    get_advice: Callable[[Condition], Advice],
    footer: Sequence[str] = (),
    is_reminder: bool = False,
) -> AlertMessage:
    """Return one section for each code of `conditions`, and then the lines of `footer`."""
    groups = _group_by_code(conditions)
    title = f"gearsync: {format_name(subject)}: {', '.join(groups)}"
    if is_reminder:
        title += " (reminder)"
    max_length = get_max_body_length(title)

    def render_body(detailed_count: int, detail_length: int) -> str:
        detailed_groups = list(groups.values())[:detailed_count]
        sections = [
            _format_section(group, get_advice(group[0]), detail_length) for group in detailed_groups
        ]
        others = [
            condition for group in list(groups.values())[detailed_count:] for condition in group
        ]
        last_lines = [*format_active_lines(others), *footer]
        return "\n\n".join([*sections, "\n".join(last_lines)]).strip()

    # The details share the space that is left. If it is too little, the last codes get one line.
    for detailed_count in range(len(groups), 0, -1):
        fixed_length = len(render_body(detailed_count, _MIN_DETAIL_LENGTH))
        if fixed_length <= max_length:
            break
    spare_length = max(0, max_length - fixed_length)
    body = render_body(detailed_count, _MIN_DETAIL_LENGTH + spare_length // detailed_count)
    return AlertMessage("failure", title, truncate_text(body, max_length))


def build_resolved_message(subject: str, lines: Sequence[str]) -> AlertMessage:
    title = f"gearsync: {format_name(subject)}: RESOLVED"
    body = truncate_text("\n".join(lines), get_max_body_length(title))
    return AlertMessage("success", title, body)


def format_active_lines(conditions: Sequence[Condition]) -> list[str]:
    return [
        f"Also active: {_format_heading(group)}." for group in _group_by_code(conditions).values()
    ]


def format_resolved_lines(conditions: Sequence[Condition], now: int) -> list[str]:
    return [
        f"RESOLVED at {format_iso(now)}: {_format_heading(group)}."
        for group in _group_by_code(conditions).values()
    ]


def build_paused_message(connection_name: str) -> AlertMessage:
    body = (
        "If that was not intended, enable it again. Its charts are neither synced nor monitored.\n"
        + format_runbook_link("paused-or-removed")
    )
    return AlertMessage("info", f"gearsync: {format_name(connection_name)} is paused", body)


def build_removed_message(connection_name: str) -> AlertMessage:
    title = f"gearsync: {format_name(connection_name)} is no longer monitored"
    body = (
        "If that was not intended, restore it. It was removed or renamed while it had an alert.\n"
        + format_runbook_link("paused-or-removed")
    )
    return AlertMessage("info", title, body)


def describe_lost_state(recreated_at: int) -> str:
    return (
        f"The state file was damaged, and was recreated at {format_iso(recreated_at)}. "
        "The journal, overrides and blocked changes were lost."
    )


def build_lost_state_message(recreated_at: int) -> AlertMessage:
    lines = [
        "Restore the latest backup, or create the overrides again.",
        "Waiting is not safe if an override was active: the source's state applies again.",
        describe_lost_state(recreated_at),
        "Command: gearsync restore FILE",
        format_runbook_link("state-was-lost"),
    ]
    return AlertMessage("failure", "gearsync: state was lost", "\n".join(lines))


def _group_by_code(conditions: Iterable[Condition]) -> dict[ConditionCode, list[Condition]]:
    groups: dict[ConditionCode, list[Condition]] = {}
    for condition in conditions:
        groups.setdefault(condition.code, []).append(condition)
    return groups


def _format_heading(group: Sequence[Condition]) -> str:
    target_names = format_names(
        condition.target_name for condition in group if condition.target_name
    )
    location = f" on {target_names}" if target_names else ""
    since = min(condition.since for condition in group)
    return f"{group[0].code}{location} since {format_iso(since)}"


def _format_section(group: Sequence[Condition], advice: Advice, detail_length: int) -> str:
    code = group[0].code
    details = " ".join(dict.fromkeys(condition.message for condition in group))
    lines = [
        f"{advice.text} {_URGENCY[code]}",
        f"{_format_heading(group)}. {truncate_text(sanitize_text(details), detail_length)}",
    ]
    if advice.command:
        lines.append(f"Command: {advice.command}")
    lines.append(format_runbook_link(code))
    return "\n".join(lines)
