"""The findings in a run's changes, skips and warnings. The cost does not grow with the fleet.

This applies no rule of its own about what should be written. A dry run's findings are all that it
would write, and a real run's are what it left unwritten.
"""

from collections.abc import Iterator
from copy import replace

from app.domain.issues import Issue
from app.domain.model import Change, ChangeType, GearSet, match_devices
from app.domain.reasons import SKIPPED_RECORD_REASONS, Reason
from app.reconcile.results import RunResult, TargetResult, WriteOutcome
from app.reports.distances import compute_move_metres, format_distance
from app.reports.findings import SOURCE_LABEL, TARGET_LABEL, Finding, FindingType, SetVersion

_TYPES_BY_SKIP_REASON = {
    **dict.fromkeys(SKIPPED_RECORD_REASONS, FindingType.SKIPPED),
    Reason.OUTDATED: FindingType.OUTDATED,
    Reason.MISSING_AT_SOURCE: FindingType.MISSING_AT_SOURCE,
    Reason.MISSING_ON_SITES: FindingType.ONLY_ON_HUB,
    Reason.HAUL_NOT_UPLOADED: FindingType.ONLY_ON_HUB,
    Reason.UPLOAD_DISABLED: FindingType.WARNING,
    Reason.OUTSIDE_SYNC_WINDOW: FindingType.OUTSIDE_SYNC_WINDOW,
    Reason.DUPLICATE_DEPLOYMENT: FindingType.DUPLICATE,
}
_OVERRIDE_REASONS = (Reason.HIDDEN, Reason.KEPT, Reason.OVERRIDE_HIDE, Reason.OVERRIDE_KEEP)


def find_run_findings(result: RunResult) -> list[Finding]:
    """Return the findings of each target and of the source, unmerged."""
    findings: list[Finding] = []
    for target in result.targets:
        findings += _find_unapplied_changes(target)
        findings += (
            finding
            for skip in target.skips
            if (finding := build_skip_finding(skip, target, result))
        )
        findings += (
            _build_change_finding(FindingType.OVERRIDDEN, change, target, change.note or "")
            for change in target.changes
            if change.reason in _OVERRIDE_REASONS
        )

    for conflict in result.upload.conflicts if result.upload else ():
        finding = _build_issue_finding(FindingType.SITES_DISAGREE, conflict, result)
        findings.append(replace(finding, is_upload=True))

    for issue in result.all_warnings:
        if issue.code is not Reason.SUPERSEDED:  # `audit_fleet` lists these, new or not
            finding_type = FindingType.SKIPPED if issue.is_skipped_record else FindingType.WARNING
            findings.append(_build_issue_finding(finding_type, issue, result))
    return findings


def _find_unapplied_changes(target: TargetResult) -> Iterator[Finding]:
    settled_changes = set()
    for write in target.writes:
        if write.outcome in (WriteOutcome.ACCEPTED, WriteOutcome.SKIPPED):
            settled_changes.add((write.change.gear.id, write.change.change_type))
        if write.outcome is WriteOutcome.SKIPPED:
            detail = write.rejection or ""
            yield _build_change_finding(FindingType.SKIPPED, write.change, target, detail)

    for change in target.planned_changes:
        is_settled = (change.gear.id, change.change_type) in settled_changes
        if not is_settled and change.reason is not Reason.HISTORY:
            yield _build_difference_finding(change, target)

    for change in target.blocked_changes:
        yield build_blocked_finding(change, target)


def build_blocked_finding(change: Change, target: TargetResult) -> Finding:
    finding = _build_difference_finding(change, target)
    detail = finding.detail
    if change.unverified_reason:
        detail += f"; unverified, as {change.unverified_reason.description}"
    return replace(finding, type=FindingType.BLOCKED, detail=detail)


def build_skip_finding(skip: Change, target: TargetResult, result: RunResult) -> Finding | None:
    """Return None for a skip that needs no attention, such as a set that is routed elsewhere."""
    finding_type = _TYPES_BY_SKIP_REASON.get(skip.reason)
    if finding_type is None:
        return None
    if finding_type is FindingType.OUTSIDE_SYNC_WINDOW and target.is_site:
        copies = _find_site_copies(skip.gear.id, result)
        if site_names := [name for name, gear in copies.items() if gear.is_live]:
            detail = f"live on {', '.join(site_names)}, but outside the sync window elsewhere"
            return _build_change_finding(FindingType.ON_SOME_SITES, skip, target, detail)
    return _build_change_finding(finding_type, skip, target, skip.reason_text)


def _build_difference_finding(change: Change, target: TargetResult) -> Finding:
    if distance_metres := compute_move_metres(change):
        detail = f"shown {format_distance(distance_metres)} away"
        finding = _build_change_finding(FindingType.POSITION, change, target, detail)
        return replace(finding, distance_metres=distance_metres)

    if change.change_type is ChangeType.DEPLOY:
        finding_type = FindingType.LIVE_AT_SOURCE if change.current else FindingType.MISSING
    elif change.change_type is ChangeType.HAUL and change.current and change.current.is_live:
        finding_type = FindingType.HAULED_AT_SOURCE
    else:
        finding_type = FindingType.DETAILS
    return _build_change_finding(finding_type, change, target, change.reason_text)


def _build_change_finding(
    finding_type: FindingType, change: Change, target: TargetResult, detail: str
) -> Finding:
    """The finding has the source's and the target's version of the set, where those are live."""
    desired = SetVersion(SOURCE_LABEL, change.gear, has_device_order=target.is_site)
    is_skipped_report = not change.is_write and change.gear is not change.current
    versions = []
    if change.gear.positions and (change.is_deploy_or_move or is_skipped_report):
        versions.append(desired)
    if change.current and change.current.is_live and change.current.positions:
        current = SetVersion(TARGET_LABEL, change.current)
        versions.append(_align_version(current, desired) if versions else current)

    return Finding(
        finding_type,
        change.display_name,
        detail,
        target_names=(target.name,),
        serials=tuple(change.serials),
        versions=tuple(versions or [desired]),
        reason_code=change.reason,
        is_upload=not target.is_site,
    )


def _build_issue_finding(finding_type: FindingType, issue: Issue, result: RunResult) -> Finding:
    copies = _find_site_copies(issue.name, result)
    versions = [SetVersion(site_name, gear) for site_name, gear in copies.items()]
    if finding_type is not FindingType.SITES_DISAGREE:
        versions = [replace(version, label=TARGET_LABEL) for version in versions[:1]]
    return Finding(
        finding_type,
        issue.name,
        issue.message,
        target_names=issue.target_names,
        serials=issue.serials,
        versions=tuple(_align_version(version, versions[0]) for version in versions),
        reason_code=issue.code,
    )


def _find_site_copies(set_id: str, result: RunResult) -> dict[str, GearSet]:
    return {site.name: gear for site in result.sites if (gear := site.current_sets.get(set_id))}


def _align_version(version: SetVersion, reference: SetVersion) -> SetVersion:
    """Order the devices of `version` as `reference` does, so that their ends can be compared."""
    devices = version.gear.devices
    matched = list(filter(None, match_devices(reference.gear.devices, devices)))
    unmatched = [device for device in devices if device not in matched]
    gear = replace(version.gear, devices=(*matched, *unmatched))
    return SetVersion(version.label, gear, reference.has_device_order and not unmatched)
