"""The differences on one target that an audit found, and that no sync has checked since.

An incremental sync reads only part of the fleet, and only a run that reads the history compares
the hub's own records. So a sync that reports nothing about a set does not show that it is in sync.
"""

from collections.abc import Collection, Iterator, Sequence
from copy import replace

from msgspec import Struct

from app.cache.listing import ListMode
from app.domain.times import format_iso
from app.reconcile.results import RunResult, TargetResult
from app.reports.findings import Finding, FindingType


class AuditDifferences(Struct, frozen=True):
    audited_at: int = 0
    findings: Sequence[Finding] = ()

    @property
    def names(self) -> set[str]:
        return {finding.name for finding in self.findings}

    def remove_names(self, names: Collection[str]) -> AuditDifferences:
        return replace(
            self, findings=[finding for finding in self.findings if finding.name not in names]
        )

    def apply_sync(
        self, result: RunResult, target: TargetResult, sync_findings: Sequence[Finding]
    ) -> AuditDifferences:
        """Remove the sets that the sync wrote, reported itself, or read as the audit did."""
        if not self.findings:
            return self
        names = {change.gear.id for change in target.applied_changes}
        names.update(finding.name for finding in sync_findings if finding.type.is_difference)
        if target.has_snapshot and result.started_at >= self.audited_at:
            names.update(
                finding.name for finding in self.findings if _is_rechecked(finding, result, target)
            )
        return self.remove_names(names)

    def iter_unlisted_findings(self, listed: Sequence[Finding]) -> Iterator[Finding]:
        """Yield the findings that `listed` lacks, each with the time of the audit."""
        listed_keys = {(finding.type, finding.name) for finding in listed}
        suffix = f"; found by the audit at {format_iso(self.audited_at)}, and not checked since"
        for finding in self.findings:
            if (finding.type, finding.name) not in listed_keys:
                yield replace(finding, detail=finding.detail + suffix)


def _is_rechecked(finding: Finding, result: RunResult, target: TargetResult) -> bool:
    if result.request.includes_history:
        return True
    # The hub may list a set as live, while its history has the haul.
    if not target.is_site or finding.type is FindingType.HAULED_AT_SOURCE:
        return False
    statuses = filter(None, (target.list_status, target.source_list_status))
    return all(status.mode is ListMode.FULL for status in statuses)
