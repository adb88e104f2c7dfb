"""The audit of one connection: its findings, and what could not be compared.

An `Audit` is plain data, so it can be stored or sent. It is complete only if every system was read.
"""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from copy import replace
from typing import Self

from msgspec import UNSET, Struct, UnsetType, field
from msgspec.structs import asdict

from app.domain.model import GearSet, get_serials
from app.domain.reasons import Reason
from app.domain.times import format_iso
from app.errors import ChangesBlockedError
from app.monitoring.formatting import format_set_count
from app.reconcile.results import RunResult, summarize_errors
from app.reports.findings import (
    SOURCE_LABEL,
    Finding,
    FindingType,
    Remedy,
    SetVersion,
    add_targets,
    build_remedy,
    merge_findings,
)
from app.reports.fleet_findings import audit_fleet
from app.reports.run_findings import find_run_findings

_UNCHECKED_REASONS = (Reason.SOURCE_INCOMPLETE, Reason.POSSIBLY_STALE, Reason.SITE_UNAVAILABLE)
_MISSING_TYPES = (FindingType.MISSING, FindingType.LIVE_AT_SOURCE, FindingType.ON_SOME_SITES)


class Unread(Struct, frozen=True):
    """A source or a target that could not be compared."""

    name: str
    reason: str


class UnreadSystem(Unread, frozen=True):
    is_upload: bool = False  # whether it is the hub, which also takes other connections' gear


class UncheckedSet(Struct, frozen=True, gc=False):
    """A set that the run could not decide on."""

    gear: GearSet
    reason: str


class AuditFinding(Struct, frozen=True, kw_only=True):
    """A finding and its remedy, without positions."""

    type: FindingType = field(name="kind")
    name: str
    serials: Sequence[str]
    target_names: Sequence[str] = field(name="where")
    detail: str
    reason_code: str | None
    distance_metres: float | UnsetType = field(default=UNSET, name="metres")
    advice: str
    command: str

    @classmethod
    def from_finding(cls, finding: Finding, remedy: Remedy) -> Self:
        return cls(
            type=finding.type,
            name=finding.name,
            serials=finding.serials,
            target_names=finding.target_names,
            detail=finding.detail,
            reason_code=finding.reason_code,
            distance_metres=finding.distance_metres or UNSET,
            advice=remedy.advice,
            command=remedy.command,
        )


class AuditSummary(Struct, frozen=True, kw_only=True):
    """An audit's counts, and what it could not compare."""

    connection_name: str = field(name="connection")
    started_at: str = field(name="at")
    is_complete: bool = field(name="complete")
    pause_reason: str | None = field(name="paused")
    unread_systems: Sequence[Unread] = field(name="unread")
    incomplete_reasons: Sequence[str] = field(name="gaps")
    compared_targets: Sequence[str] = field(name="compared")
    live_set_count: int = field(name="in_water")
    difference_count: int = field(name="differences")
    counts: dict[FindingType, int]
    blocked_checksum: str | None
    error: str | None


class AuditReport(AuditSummary, frozen=True, kw_only=True):
    """An audit without positions. `counts` includes the findings that are not listed."""

    findings: list[AuditFinding]


class Audit(Struct, frozen=True):
    """What one connection's systems disagree on."""

    connection_id: str
    connection_name: str
    started_at: int
    source_name: str = ""
    findings: Sequence[Finding] = ()
    live_sets: Sequence[GearSet] = ()  # as the source reports them
    unchecked_sets: Sequence[UncheckedSet] = ()
    compared_targets: Sequence[str] = ()
    unread_systems: Sequence[UnreadSystem] = ()
    incomplete_reasons: Sequence[str] = ()  # sentences
    blocked_checksum: str | None = None
    error_message: str | None = None
    pause_reason: str | None = None  # why the schedule skips the connection
    omitted_set_count: int = 0  # live sets that were left out of `live_sets`, to shorten a response

    @property
    def live_set_count(self) -> int:
        return len(self.live_sets) + self.omitted_set_count

    @property
    def difference_count(self) -> int:
        return sum(finding.type.is_difference for finding in self.findings)

    @property
    def is_complete(self) -> bool:
        return bool(self.compared_targets) and not self.incomplete_reasons

    def get_remedy(self, finding: Finding) -> Remedy:
        return build_remedy(finding, self.connection_id, self.blocked_checksum)

    def build_summary(self) -> AuditSummary:
        return AuditSummary(
            connection_name=self.connection_name,
            started_at=format_iso(self.started_at),
            is_complete=self.is_complete,
            pause_reason=self.pause_reason,
            unread_systems=[Unread(system.name, system.reason) for system in self.unread_systems],
            incomplete_reasons=self.incomplete_reasons,
            compared_targets=self.compared_targets,
            live_set_count=self.live_set_count,
            difference_count=self.difference_count,
            counts=dict(Counter(finding.type for finding in self.findings)),
            blocked_checksum=self.blocked_checksum,
            error=self.error_message,
        )

    def build_report(self, max_findings: int | None = None) -> AuditReport:
        findings = [
            AuditFinding.from_finding(finding, self.get_remedy(finding))
            for finding in self.findings[:max_findings]
        ]
        return AuditReport(**asdict(self.build_summary()), findings=findings)


def build_audit(result: RunResult) -> Audit:
    audit = build_run_audit(result)
    live_sets, fleet_findings = audit_fleet(result)
    findings = locate_findings(audit.findings, live_sets) + fleet_findings
    return replace(audit, findings=merge_findings(findings), live_sets=live_sets)


def build_run_audit(result: RunResult) -> Audit:
    """Return the audit without `live_sets` and their findings, which cost a pass over the fleet."""
    unread_systems = _list_unread_systems(result)
    unchecked_sets = [
        UncheckedSet(skip.gear, skip.reason_text)
        for target in result.targets
        for skip in target.skips
        if skip.reason in _UNCHECKED_REASONS
    ]
    error = result.combined_error
    return Audit(
        connection_id=result.request.connection_id,
        connection_name=result.connection_name,
        started_at=result.started_at,
        source_name=result.source_name,
        findings=merge_findings(find_run_findings(result)),
        unchecked_sets=unchecked_sets,
        compared_targets=[target.name for target in result.targets if target.has_snapshot],
        unread_systems=unread_systems,
        incomplete_reasons=_list_incomplete_reasons(result, unread_systems, unchecked_sets),
        blocked_checksum=result.blocked_checksum,
        error_message=str(error) if error else None,
        pause_reason=result.pause_reason,
    )


def locate_findings(findings: Sequence[Finding], live_sets: Sequence[GearSet]) -> list[Finding]:
    """Give each finding that names a live set, by ID or serial, but has no position, that set."""
    names = {finding.name for finding in findings if not finding.versions}
    if not names:
        return list(findings)
    versions_by_name = {
        name: (SetVersion(SOURCE_LABEL, gear, has_device_order=True),)
        for gear in live_sets
        for name in names.intersection([gear.id, *get_serials(gear)])
    }
    return [
        replace(finding, versions=finding.versions or versions_by_name.get(finding.name, ()))
        for finding in findings
    ]


def _list_unread_systems(result: RunResult) -> list[UnreadSystem]:
    if not result.targets:
        reason = str(result.combined_error or result.skip_reason or "no run was made")
        return [UnreadSystem(result.source_name or "The source", reason)]

    systems: dict[str, UnreadSystem] = {}
    for target in result.targets:
        if target.has_snapshot:
            continue
        name = result.source_name if target.has_source_failed else target.name
        reason = target.skip_reason or target.error_message or "the run was interrupted"
        is_upload = not target.is_site and target.is_included
        systems.setdefault(name, UnreadSystem(name, reason, is_upload))
    return list(systems.values())


def _list_incomplete_reasons(
    result: RunResult, unread_systems: list[UnreadSystem], unchecked_sets: list[UncheckedSet]
) -> list[str]:
    name = result.connection_name
    reasons = [f"{system.name} was not read ({name}): {system.reason}" for system in unread_systems]
    if unchecked_sets:
        set_count = format_set_count(len({unchecked.gear.id for unchecked in unchecked_sets}))
        reasons.append(f"{set_count} could not be checked ({name}): {unchecked_sets[0].reason}")

    # Blocked changes fail a run, but leave nothing unknown.
    errors = [
        *(result.errors if result.targets else ()),
        *(error for target in result.targets if target.has_snapshot for error in target.errors),
    ]
    errors = [error for error in errors if not isinstance(error, ChangesBlockedError)]
    if errors:
        reasons.append(f"The run failed ({name}): {summarize_errors(errors)}")
    return reasons


def combine_audits(audits: Sequence[Audit]) -> list[Audit]:
    """Report each fault once, in the audit of the connection that can correct it.

    The hub follows the sites. So a set that is missing from a site also differs on the hub, where
    the remedy for a set that no site has would be to haul it.
    """
    missing_keys = {
        key
        for audit in audits
        for finding in audit.findings
        if finding.type in _MISSING_TYPES and not finding.is_upload
        for key in _list_deployment_keys(finding)
    }
    hub_names_by_key: dict[Hashable, tuple[str, ...]] = {}
    duplicates: set[tuple[str, str]] = set()
    kept_findings: list[list[Finding]] = []
    for audit in audits:
        kept_findings.append([])
        for finding in audit.findings:
            if finding.is_upload and (keys := missing_keys & _list_deployment_keys(finding)):
                if finding.type in _MISSING_TYPES:
                    hub_names_by_key |= dict.fromkeys(keys, finding.target_names)
                continue
            if finding.type is FindingType.DUPLICATE:
                if (finding.name, finding.detail) in duplicates:
                    continue
                duplicates.add((finding.name, finding.detail))
            kept_findings[-1].append(finding)

    def add_hub_name(finding: Finding) -> Finding:
        if finding.type in _MISSING_TYPES:
            for key in _list_deployment_keys(finding) & hub_names_by_key.keys():
                finding = add_targets(finding, hub_names_by_key[key])
        return finding

    return [
        replace(audit, findings=list(map(add_hub_name, findings)))
        for audit, findings in zip(audits, kept_findings, strict=True)
    ]


def _list_deployment_keys(finding: Finding) -> set[Hashable]:
    """A set that another client created has one ID on the sites and the hub, and another here."""
    keys: set[Hashable] = {finding.name}
    if finding.gear and finding.gear.positions and finding.serials:
        serials = frozenset(serial.upper() for serial in finding.serials)
        keys.add((serials, finding.gear.deployed))
        keys.add((serials, frozenset(finding.gear.positions)))
    return keys


def iter_sets_without_findings(
    audits: Sequence[Audit],
) -> Iterator[tuple[Audit, GearSet, str | None]]:
    """Yield each set that has no finding, once, with the reason if it was not fully checked."""
    listed_ids = {
        finding.gear.id if finding.gear else finding.name
        for audit in audits
        for finding in audit.findings
    }
    for audit in audits:
        for unchecked in audit.unchecked_sets:
            if unchecked.gear.id not in listed_ids:
                listed_ids.add(unchecked.gear.id)
                yield audit, unchecked.gear, unchecked.reason

    # One connection's gear reaches the hub by another connection's upload.
    unread_hubs = [
        system for audit in audits for system in audit.unread_systems if system.is_upload
    ]
    for audit in audits:
        unread_names = dict.fromkeys(
            system.name for system in (*audit.unread_systems, *unread_hubs)
        )
        reason = f"not compared with {', '.join(unread_names)}" if unread_names else None
        for gear in audit.live_sets:
            if gear.id not in listed_ids:
                listed_ids.add(gear.id)
                yield audit, gear, reason
