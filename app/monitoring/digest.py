"""The daily digest: findings that need a person, but not urgently."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from app.domain.overrides import Override
from app.domain.times import format_iso
from app.monitoring.conditions import ConnectionHealth, Health
from app.monitoring.formatting import format_command, format_set_count
from app.monitoring.messages import (
    AlertMessage,
    format_name,
    format_names,
    format_runbook_link,
    get_max_body_length,
    sanitize_text,
    truncate_text,
)
from app.monitoring.records import ORPHANED_COUNT, SKIPPED_COUNT, NamedSet

_TITLE = "gearsync: daily digest"
_MAX_EXAMPLES = 10
_MAX_EXAMPLE_LENGTH = 200
_MAX_REASON_LENGTH = 80


@dataclass(frozen=True)
class _Finding:
    heading: str
    count: int = 0
    examples: tuple[str, ...] = ()


def build_digest(health: Health, overrides: Sequence[Override]) -> AlertMessage | None:
    """Return None if there is nothing to report."""
    findings: list[_Finding] = []
    connection_ids = []
    for connection in health.connections.values():
        own_overrides = [
            override for override in overrides if override.connection_id == connection.id
        ]
        own_findings = list(_iter_findings(connection, own_overrides))
        findings += own_findings
        connection_ids += [connection.id] if own_findings else []
    if not findings:
        return None
    # These sets are synced as reported, so they are added to a digest and never cause one.
    findings += filter(None, map(_build_position_finding, health.connections.values()))

    header = [
        "Review these in working hours. Haul no set unless it is known to be retrieved.",
        f"Command: {format_command(connection_ids[0], 'audit')}",
        format_runbook_link("daily-digest"),
        "",
    ]
    max_length = get_max_body_length(_TITLE)
    for example_count in range(_MAX_EXAMPLES, -1, -1):
        lines = [line for finding in findings for line in _format_finding(finding, example_count)]
        body = "\n".join([*header, *lines])
        if len(body) <= max_length:
            break
    return AlertMessage("info", _TITLE, truncate_text(body, max_length))


def _iter_findings(
    connection: ConnectionHealth, overrides: Sequence[Override]
) -> Iterator[_Finding]:
    record = connection.record
    name = format_name(record.name)
    if record.removed_at is not None:
        return
    if overrides:
        examples = tuple(map(_format_override, overrides[:_MAX_EXAMPLES]))
        yield _Finding(f"{name}: active overrides: {len(overrides):,}.", len(overrides), examples)
    for site_name, live_count in record.disabled_site_live_counts.items():
        count = format_set_count(live_count)
        yield _Finding(f"{name}: {format_name(site_name)} is disabled, with {count} still live.")
    if record.is_paused:
        live_count = max((target.live_count or 0 for target in record.targets.values()), default=0)
        if live_count:
            yield _Finding(f"{name} is paused, with {format_set_count(live_count)} still live.")
        return

    # The alert for source_data_missing covers these sets, and advises against hauling them.
    if not record.missing_source_data:
        yield from _iter_target_findings(connection)


def _build_position_finding(connection: ConnectionHealth) -> _Finding | None:
    record, positions = connection.record, connection.record.implausible_positions
    if record.is_paused or not (positions and positions.set_count):
        return None
    count = format_set_count(positions.set_count)
    heading = f"{format_name(record.name)}: implausible positions: {count}."
    return _Finding(heading, positions.set_count, _format_sets(positions.sets))


def _iter_target_findings(connection: ConnectionHealth) -> Iterator[_Finding]:
    """Targets with the same finding share it."""
    target_names: dict[_Finding, list[str]] = {}
    for target_name, target in connection.record.targets.items():
        skipped_live_count = target.get_count(SKIPPED_COUNT) - target.skipped_hauled_count
        for label, count, sets in (
            ("skipped live gear", skipped_live_count, target.skipped_sets),
            ("orphaned", target.get_count(ORPHANED_COUNT), target.orphaned_sets),
        ):
            if count > 0:
                finding = _Finding(label, count, _format_sets(sets[:count]))
                target_names.setdefault(finding, []).append(target_name)

    for finding, names in target_names.items():
        location = f"{format_name(connection.record.name)}, {format_names(names)}"
        heading = f"{location}: {finding.heading}: {format_set_count(finding.count)}."
        yield _Finding(heading, finding.count, finding.examples)


def _format_finding(finding: _Finding, example_count: int) -> list[str]:
    examples = finding.examples[:example_count]
    lines = [finding.heading, *(f"- {example}" for example in examples)]
    if 0 < len(examples) < finding.count:
        lines.append(f"- and {finding.count - len(examples):,} more")
    return lines


def _format_sets(sets: Sequence[NamedSet]) -> tuple[str, ...]:
    lines = []
    for summary in sets[:_MAX_EXAMPLES]:
        serials = f" ({format_names(summary.serials)})" if summary.serials else ""
        line = f"{format_name(summary.name)}{serials}: {sanitize_text(summary.reason)}"
        lines.append(truncate_text(line, _MAX_EXAMPLE_LENGTH))
    return tuple(lines)


def _format_override(override: Override) -> str:
    author = format_name(override.created_by.replace("@", " at "))
    reason = truncate_text(sanitize_text(override.reason), _MAX_REASON_LENGTH)
    until = format_iso(override.until)
    return f"{override.mode} {format_name(override.set_id)} by {author} until {until}: {reason}"
