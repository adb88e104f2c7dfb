"""The stored findings of a connection, and the pure functions that update them after a run.

A `ConnectionFindings` is written after every run, so it is bounded and its cost does not depend on
the size of the fleet. A `FleetSnapshot` has every live set, and is written only on demand.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from copy import replace
from typing import Any

from msgspec import Struct, field

from app.actions.audit_differences import AuditDifferences
from app.domain.model import GearSet
from app.reconcile.results import RunResult, TargetResult
from app.reports.audit import Audit, UncheckedSet, UnreadSystem, build_run_audit
from app.reports.findings import Finding, FindingType, strip_finding, strip_set
from app.reports.fleet_findings import audit_fleet
from app.storage.typed_store import compute_fingerprint

MAX_FINDINGS_PER_TYPE = 1000  # on one target
SOURCE_KEY = ""  # in place of a target name
_MAX_OUTDATED_FLEET_AGE_SECONDS = 900
_FLEET_REFRESH_SECONDS = 3600  # A soak becomes long without any write.


class FindingList(Struct, frozen=True):
    """The first `MAX_FINDINGS_PER_TYPE` findings of each type, and the count of the rest."""

    findings: list[Finding] = field(default_factory=list)
    omitted_count: int = 0


class TargetFindings(Struct, frozen=True, kw_only=True):
    """The findings of the last run that read a target, and the errors of the last that tried."""

    read_at: int | None = None  # when that run started
    attempted_at: int = 0  # orders the results of concurrent runs
    finding_list: FindingList = field(default_factory=FindingList)
    audit_differences: AuditDifferences = AuditDifferences()
    unread_systems: Sequence[UnreadSystem] = ()
    incomplete_reasons: Sequence[str] = ()


class ConnectionFindings(Struct, frozen=True, kw_only=True):
    started_at: int = 0  # of the latest run
    targets: dict[str, TargetFindings] = field(default_factory=dict)
    source_findings: FindingList = field(default_factory=FindingList)
    unchecked_sets: list[UncheckedSet] = field(default_factory=list)
    incomplete_reasons: Sequence[str] = ()  # of a run that failed before it had targets
    blocked_checksum: str | None = None
    routing_fingerprint: str = ""
    revision: int = 0  # incremented by each run that may have changed the fleet
    fleet_revision: int | None = None  # the revision of the stored FleetSnapshot
    fleet_read_at: int | None = None

    @property
    def has_recent_fleet(self) -> bool:
        """Whether the stored FleetSnapshot has missed no change, or only recent ones."""
        if self.fleet_read_at is None:
            return False
        if self.fleet_revision == self.revision:
            return True
        return abs(self.started_at - self.fleet_read_at) < _MAX_OUTDATED_FLEET_AGE_SECONDS

    @property
    def is_fleet_refresh_due(self) -> bool:
        if self.fleet_read_at is None or self.fleet_revision != self.revision:
            return True
        return abs(self.started_at - self.fleet_read_at) >= _FLEET_REFRESH_SECONDS


class FleetSnapshot(Struct, frozen=True):
    """The source's live sets, and the findings that require a pass over all of them."""

    live_sets: Sequence[GearSet] = ()
    findings: Sequence[Finding] = ()
    # What each FindingList omits, by target name.
    omitted_findings: dict[str, list[Finding]] = field(default_factory=dict)
    site_areas: Sequence[tuple[str, dict[str, Any]]] = ()  # site names and GeoJSON geometries


def apply_run(
    record: ConnectionFindings,
    result: RunResult,
    written_ids: Mapping[str, Collection[str]],
    now: int,
) -> ConnectionFindings:
    """Return `record` updated by a sync or an audit.

    Concurrent runs each reconcile the targets whose lease they hold, and finish in any order.
    For an audit, `written_ids` has the sets that other runs wrote since it began, by target name.
    """
    audit = build_run_audit(result)
    findings_by_target = _group_by_target(audit.findings)
    is_latest = not result.started_at < record.started_at <= now

    targets = dict(record.targets)
    if is_latest and result.targets and not result.request.config_overrides:
        targets = {
            target.name: targets.get(target.name, TargetFindings()) for target in result.targets
        }
    for target in result.targets:
        previous = targets.setdefault(target.name, TargetFindings())
        findings = findings_by_target[target.name]
        differences = previous.audit_differences
        if not result.request.is_preview:
            differences = differences.apply_sync(result, target, findings)
        elif target.has_snapshot and not result.started_at < differences.audited_at <= now:
            differences = _select_audit_differences(previous, findings, result.started_at)
            differences = differences.remove_names(written_ids.get(target.name, ()))
        previous = targets[target.name] = replace(previous, audit_differences=differences)

        attempted_at = target.finished_at or now
        if result.request.is_preview:  # Without a lease, a sync may have written since its read.
            attempted_at = result.started_at
        if target.is_lease_unavailable or attempted_at < previous.attempted_at <= now:
            continue
        updated = _record_errors(previous, target, result, audit)
        if target.has_snapshot:
            finding_list = _truncate_findings(findings)
            updated = replace(updated, read_at=result.started_at, finding_list=finding_list)
        targets[target.name] = replace(updated, attempted_at=attempted_at)

    updated_record = replace(record, targets=targets)
    if is_latest:
        reasons = () if result.targets else audit.incomplete_reasons
        updated_record = replace(
            updated_record, started_at=result.started_at, incomplete_reasons=reasons
        )
    if is_latest and audit.compared_targets:
        unchecked_sets = audit.unchecked_sets[:MAX_FINDINGS_PER_TYPE]
        updated_record = replace(
            updated_record,
            source_findings=_truncate_findings(findings_by_target[SOURCE_KEY]),
            unchecked_sets=[
                replace(unchecked, gear=strip_set(unchecked.gear)) for unchecked in unchecked_sets
            ],
            blocked_checksum=audit.blocked_checksum,
            routing_fingerprint=compute_fingerprint(result.routing),
        )
    if _may_have_changed_fleet(result, record, updated_record):
        return replace(updated_record, revision=record.revision + 1)
    return updated_record


def apply_manual_haul(record: ConnectionFindings, result: RunResult) -> ConnectionFindings:
    """Remove the findings of the hauled sets. The run compared no other set."""
    targets = dict(record.targets)
    for target in result.targets:
        if target.name not in targets:
            continue
        hauled_ids = {change.gear.id for change in target.applied_changes}
        finding_list = targets[target.name].finding_list
        remaining = [finding for finding in finding_list.findings if finding.name not in hauled_ids]
        finding_list = replace(finding_list, findings=remaining)
        targets[target.name] = replace(targets[target.name], finding_list=finding_list)
    return apply_writes(replace(record, targets=targets, revision=record.revision + 1), result)


def apply_writes(record: ConnectionFindings, result: RunResult) -> ConnectionFindings:
    """Remove the audit differences of the sets that a relay or a manual haul wrote."""
    targets = dict(record.targets)
    for target in result.targets:
        if (previous := targets.get(target.name)) and previous.audit_differences.findings:
            written_ids = {change.gear.id for change in target.applied_changes}
            differences = previous.audit_differences.remove_names(written_ids)
            targets[target.name] = replace(previous, audit_differences=differences)
    return replace(record, targets=targets)


def build_fleet_snapshot(result: RunResult) -> FleetSnapshot:
    """Takes seconds for a large fleet, so call it in a worker thread."""
    live_sets, findings = audit_fleet(result)
    omitted_findings = {}
    for name, target_findings in _group_by_target(build_run_audit(result).findings).items():
        _, omitted = _partition_by_limit(target_findings)
        omitted_findings[name] = [strip_finding(finding) for finding in omitted]
    return FleetSnapshot(
        live_sets=[strip_set(gear) for gear in live_sets],
        findings=[strip_finding(finding) for finding in findings],
        omitted_findings=omitted_findings,
        site_areas=[
            (site.name, area.to_geojson())
            for site in result.sites
            for area in result.routing.get_route(site.url).areas
        ],
    )


def _group_by_target(findings: Iterable[Finding]) -> defaultdict[str, list[Finding]]:
    """Split each finding by target, and group the parts by target name."""
    groups: defaultdict[str, list[Finding]] = defaultdict(list)
    for finding in findings:
        if not finding.target_names:
            groups[SOURCE_KEY].append(finding)
        for name in finding.target_names:
            groups[name].append(replace(finding, target_names=(name,)))
    return groups


def _select_audit_differences(
    previous: TargetFindings, findings: Iterable[Finding], audited_at: int
) -> AuditDifferences:
    """Leave out the differences that the syncs report, since those also report their end."""
    sync_names = {
        finding.name for finding in previous.finding_list.findings if finding.type.is_difference
    }
    sync_names -= previous.audit_differences.names
    differences = [
        finding
        for finding in findings
        if finding.type.is_difference and finding.name not in sync_names
    ]
    return AuditDifferences(audited_at, _truncate_findings(differences).findings)


def _record_errors(
    record: TargetFindings, target: TargetResult, result: RunResult, run_audit: Audit
) -> TargetFindings:
    if run_audit.is_complete:
        return replace(record, unread_systems=(), incomplete_reasons=())
    target_audit = build_run_audit(replace(result, targets=[target]))
    return replace(
        record,
        unread_systems=target_audit.unread_systems,
        incomplete_reasons=target_audit.incomplete_reasons,
    )


def _partition_by_limit(findings: Iterable[Finding]) -> tuple[list[Finding], list[Finding]]:
    """Return the findings that are within `MAX_FINDINGS_PER_TYPE`, and those beyond it."""
    type_counts: Counter[FindingType] = Counter()
    kept = []
    omitted = []
    for finding in findings:
        type_counts[finding.type] += 1
        if type_counts[finding.type] <= MAX_FINDINGS_PER_TYPE:
            kept.append(finding)
        else:
            omitted.append(finding)
    return kept, omitted


def _truncate_findings(findings: Iterable[Finding]) -> FindingList:
    kept, omitted = _partition_by_limit(findings)
    return FindingList([strip_finding(finding) for finding in kept], len(omitted))


def _may_have_changed_fleet(
    result: RunResult, before: ConnectionFindings, after: ConnectionFindings
) -> bool:
    if not result.request.is_scheduled_sync or any(target.writes for target in result.targets):
        return True
    if before.routing_fingerprint != after.routing_fingerprint:
        return True
    findings_before = [target.finding_list for target in before.targets.values()]
    findings_after = [target.finding_list for target in after.targets.values()]
    return findings_before != findings_after
