"""Converts audits to the data that the page renders, in the audit file and in the live console.

The page lists each finding, and each set that has none. To keep a large fleet's feed small, a row
is encoded as an array and refers to its connection and its remedy by index.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from msgspec import Struct

from app.domain.model import GearSet, get_serials
from app.domain.positions import Position
from app.domain.resolver import list_device_ids
from app.domain.times import format_iso
from app.monitoring.formatting import format_command
from app.reports.audit import Audit, iter_sets_without_findings
from app.reports.findings import FindingType, Remedy

_UNCHECKED_KIND = "unchecked"
_IN_SYNC_KIND = "in_water"
_UNCHECKED_ADVICE = (
    "The set was not compared with every system, so it may be missing or wrong on one. "
    "To test the connection:"
)


class Comparison(Struct, frozen=True):
    """The last time that a target was read and compared with its source."""

    target_name: str
    read_at: str


class FeedConnection(Struct, frozen=True):
    """What is known of one connection, and as of when."""

    id: str
    name: str
    comparisons: Sequence[Comparison]
    incomplete_reasons: Sequence[str]
    live_count: int
    listed_at: str | None  # when the source's live sets were read
    explain_command: str  # without its argument


class FeedArea(Struct, frozen=True):
    """An area to which a connection limits the creation of sets on a site."""

    connection: str
    site: str
    geometry: dict[str, Any]  # GeoJSON


class RowKind(Struct, frozen=True):
    code: str
    title: str
    group: Literal["difference", "note", "unchecked", "in_sync"]
    count: int


class RowAnnotation(Struct, frozen=True, gc=False):
    """Why a row needs attention."""

    detail: str
    target_names: Sequence[str]
    remedy_index: int


class FeedRow(Struct, frozen=True, gc=False, array_like=True):
    """One row of the list. `decodeRows` in findings.js depends on the order of the fields."""

    kind: str
    name: str
    connection_index: int
    serials: Sequence[str]
    device_ids: Sequence[str]
    deployed_at: int | None
    versions: Sequence[tuple[str, Sequence[Position]]]  # each system's label and positions
    annotation: RowAnnotation | None


class ConsoleFeed(Struct, frozen=True):
    connections: Sequence[FeedConnection]
    areas: Sequence[FeedArea]
    kinds: Sequence[RowKind]
    remedies: Sequence[Remedy]
    rows: Sequence[FeedRow]  # in the order of `kinds`


def summarize_audit(audit: Audit) -> FeedConnection:
    """Summarize an audit that read all its systems at `audit.started_at`."""
    read_at = format_iso(audit.started_at)
    incomplete_reasons = list(audit.incomplete_reasons)
    if audit.pause_reason:
        incomplete_reasons.append(f"{audit.connection_name} is not synced: {audit.pause_reason}.")
    return FeedConnection(
        id=audit.connection_id,
        name=audit.connection_name,
        comparisons=[Comparison(name, read_at) for name in audit.compared_targets],
        incomplete_reasons=incomplete_reasons,
        live_count=audit.live_set_count,
        listed_at=read_at,
        explain_command=format_command(audit.connection_id, "explain"),
    )


def build_feed(
    audits: Sequence[Audit], connections: Sequence[FeedConnection], areas: Sequence[FeedArea] = ()
) -> ConsoleFeed:
    """`connections` has one summary for each of `audits`, in the same order."""
    remedy_indexes: dict[Remedy, int] = {}
    rows = [
        *_iter_finding_rows(audits, remedy_indexes),
        *_iter_rows_without_findings(audits, remedy_indexes),
    ]
    kinds = _list_kinds(Counter(row.kind for row in rows))
    ranks = {kind.code: rank for rank, kind in enumerate(kinds)}
    rows.sort(key=lambda row: ranks[row.kind])
    return ConsoleFeed(connections, areas, kinds, list(remedy_indexes), rows)


def _list_kinds(row_counts: Counter[str]) -> list[RowKind]:
    """Return every kind, from the most severe to the least."""
    kinds = [
        RowKind(
            code=finding_type.value,
            title=finding_type.title_text,
            group="difference" if finding_type.is_difference else "note",
            count=row_counts[finding_type.value],
        )
        for finding_type in FindingType
    ]
    return [
        *kinds,
        RowKind(_UNCHECKED_KIND, "Not fully checked", "unchecked", row_counts[_UNCHECKED_KIND]),
        RowKind(_IN_SYNC_KIND, "No finding", "in_sync", row_counts[_IN_SYNC_KIND]),
    ]


def _iter_finding_rows(
    audits: Sequence[Audit], remedy_indexes: dict[Remedy, int]
) -> Iterator[FeedRow]:
    for connection_index, audit in enumerate(audits):
        for finding in audit.findings:
            remedy = audit.get_remedy(finding)
            remedy_index = remedy_indexes.setdefault(remedy, len(remedy_indexes))
            versions = [(version.label, version.positions) for version in finding.versions]
            yield FeedRow(
                kind=finding.type.value,
                name=finding.name,
                connection_index=connection_index,
                serials=finding.serials,
                device_ids=_list_searchable_ids(
                    [version.gear for version in finding.versions], finding.serials
                ),
                deployed_at=finding.gear.deployed if finding.gear else None,
                versions=[(label, positions) for label, positions in versions if positions],
                annotation=RowAnnotation(finding.detail, finding.target_names, remedy_index),
            )


def _iter_rows_without_findings(
    audits: Sequence[Audit], remedy_indexes: dict[Remedy, int]
) -> Iterator[FeedRow]:
    connection_indexes = {audit.connection_id: index for index, audit in enumerate(audits)}
    remedies = [
        Remedy(_UNCHECKED_ADVICE, format_command(audit.connection_id, "check")) for audit in audits
    ]
    for audit, gear, unchecked_reason in iter_sets_without_findings(audits):
        connection_index = connection_indexes[audit.connection_id]
        annotation = None
        if unchecked_reason:
            remedy = remedies[connection_index]
            remedy_index = remedy_indexes.setdefault(remedy, len(remedy_indexes))
            annotation = RowAnnotation(unchecked_reason, (), remedy_index)
        serials = get_serials(gear)
        positions = gear.positions
        yield FeedRow(
            kind=_UNCHECKED_KIND if unchecked_reason else _IN_SYNC_KIND,
            name=gear.id,
            connection_index=connection_index,
            serials=serials,
            device_ids=_list_searchable_ids([gear], serials),
            deployed_at=gear.deployed,
            versions=[("Reported", positions)] if positions else [],
            annotation=annotation,
        )


def _list_searchable_ids(versions: Sequence[GearSet], serials: Sequence[str]) -> list[str]:
    """Return the distinct device IDs of `versions` that are not among `serials`."""
    device_ids = dict.fromkeys(name for gear in versions for name in list_device_ids(gear))
    return [device_id for device_id in device_ids if device_id not in serials]
