"""Why a set is on the chart, or is not: a view of a dry run that was limited to one search."""

from collections.abc import Callable, Iterable, Sequence
from typing import Literal, Self

from msgspec import Struct, field

from app.domain.ids import is_same_manufacturer
from app.domain.issues import Issue
from app.domain.model import Change, ChangeType, GearSet, get_link_keys, get_serials
from app.domain.overrides import Override, OverrideView
from app.domain.positions import Position
from app.domain.reasons import Reason, UnverifiedReason
from app.domain.resolver import SetQuery
from app.domain.times import format_iso
from app.geography.plausibility import find_position_error
from app.reconcile.results import RunResult, TargetResult
from app.reports.distances import compute_move_metres
from app.reports.findings import Finding, FindingType, Remedy, build_remedy
from app.reports.run_findings import build_blocked_finding, build_skip_finding

MAX_EXPLAINED_SETS = 50
_STATUS_CAUSES = (Reason.SUPERSEDED, Reason.OWN_UPLOAD, Reason.OUTDATED)
# The remedy for any other type is a sync, or this same explanation.
_ACTIONABLE_TYPES = (
    FindingType.BLOCKED,
    FindingType.OUTDATED,
    FindingType.MISSING_AT_SOURCE,
    FindingType.ONLY_ON_HUB,
    FindingType.ON_SOME_SITES,
    FindingType.OUTSIDE_SYNC_WINDOW,
)


class SetState(Struct, frozen=True, kw_only=True):
    """A set as a source or a target has it."""

    set_id: str | None  # None for a hauled unit of a source that has no sets
    status: Literal["deployed", "hauled", "unusable"]
    status_detail: str | None = field(name="why")
    manufacturer: str = field(name="maker")
    reported_manufacturer: str | None  # as the hub names it
    vessel: str | None
    account: str | None
    serials: list[str]
    deployed: str | None
    hauled: str | None
    updated: str | None
    positions: list[Position]

    @classmethod
    def from_set(cls, gear: GearSet) -> Self:
        status: Literal["deployed", "hauled", "unusable"] = "deployed" if gear.is_live else "hauled"
        status_detail = None
        has_inferred_haul_time = bool(gear.id and gear.hauled and not gear.has_reported_haul_time)
        if gear.validation_error:
            status, status_detail = "unusable", gear.validation_error
        elif gear.cause and gear.cause in _STATUS_CAUSES:
            status_detail = gear.cause.description
        elif has_inferred_haul_time:
            status_detail = "the source gives no time for the haul"
        return cls(
            set_id=gear.id or None,
            status=status,
            status_detail=status_detail,
            manufacturer=gear.manufacturer,
            reported_manufacturer=gear.reported_manufacturer,
            vessel=gear.vessel,
            account=gear.owner,
            serials=get_serials(gear),
            deployed=format_iso(gear.deployed) if gear.deployed else None,
            hauled=format_iso(gear.hauled) if gear.hauled and not has_inferred_haul_time else None,
            updated=format_iso(gear.updated) if gear.updated and status != "unusable" else None,
            positions=gear.positions,
        )


class PlannedChange(Struct, frozen=True, kw_only=True):
    """What the next run does about a set, or would do if the change were not blocked."""

    change_type: ChangeType = field(name="step")
    set_id: str
    reason: str
    reason_code: Reason
    code: Reason  # equals `reason_code`, which every other response has
    unverified_reason: UnverifiedReason | None
    distance_metres: float | None = field(name="metres")

    @classmethod
    def from_change(cls, change: Change) -> Self:
        return cls(
            change_type=change.change_type,
            set_id=change.gear.id,
            reason=change.reason_text,
            reason_code=change.reason,
            code=change.reason,
            unverified_reason=change.unverified_reason,
            distance_metres=compute_move_metres(change),
        )


class TargetExplanation(Struct, frozen=True, kw_only=True):
    name: str
    error: str | None = field(name="problem")
    current_sets: list[SetState] = field(name="holds")
    changes: list[PlannedChange] = field(name="next")
    blocked_changes: list[PlannedChange] = field(name="held")


class ConnectionExplanation(Struct, frozen=True, kw_only=True):
    """One connection's part in the sets that a search matches."""

    connection_name: str = field(name="connection")
    source_name: str
    is_upload_only: bool = field(name="only_uploads")
    has_differences: bool
    desired_sets: list[SetState] = field(name="source")
    targets: list[TargetExplanation] = field(name="destinations")
    overrides: list[OverrideView]
    warnings: list[str]
    remedies: list[Remedy]
    omitted_count: int  # matching sets over the limit


class SearchResult:
    """The sets of one dry run that `is_match` selects, and those that share their devices."""

    def __init__(
        self, result: RunResult, query: SetQuery, is_match: Callable[[GearSet], bool]
    ) -> None:
        self.result = result
        self._query = query
        desired_sets = list(result.iter_desired_sets())
        current_sets = [
            gear
            for site in result.sites
            for gear in self._list_current_sets(site)
            if is_same_manufacturer(gear.manufacturer, result.manufacturer)
        ]
        uploaded_sets = [change.gear for change in result.upload.changes] if result.upload else []
        all_sets = [*desired_sets, *current_sets, *uploaded_sets]

        self.matched_sets = list(filter(is_match, all_sets))
        ranked_sets = sorted(
            self.matched_sets, key=lambda gear: (not gear.is_live, -gear.latest_time)
        )
        # A site may have the same gear under another ID than the source's.
        link_keys: set[str] = set()
        omitted_keys: set[str] = set()
        shown_count = self._omitted_count = 0
        for gear in ranked_sets:
            keys = _list_keys(gear)
            is_new = link_keys.isdisjoint(keys) and omitted_keys.isdisjoint(keys)
            if is_new and shown_count == MAX_EXPLAINED_SETS:
                self._omitted_count += 1
                omitted_keys |= keys
            elif omitted_keys.isdisjoint(keys):
                shown_count += is_new
                link_keys |= keys

        def is_linked(gear: GearSet) -> bool:
            return not link_keys.isdisjoint(_list_keys(gear))

        self._desired_sets = list(filter(is_linked, desired_sets))
        self._current_sets = list(filter(is_linked, current_sets))
        self.set_ids = {gear.id for gear in filter(is_linked, all_sets) if gear.id}
        self._issues = list(filter(self._is_related_issue, result.all_warnings))

    @property
    def is_empty(self) -> bool:
        return not (self.matched_sets or self._issues)

    @property
    def is_upload_only(self) -> bool:
        """Whether it is another manufacturer's gear, which this connection only uploads."""
        is_reported = any(gear.cause is not Reason.OWN_UPLOAD for gear in self._desired_sets)
        return bool(self.matched_sets) and not is_reported and not self._current_sets

    @property
    def live_site_ids(self) -> set[str]:
        return {gear.id for gear in self._current_sets if gear.is_live}

    @property
    def deployed_names(self) -> set[str]:
        """The IDs and serials of the sets that the source reports as deployed."""
        return {
            name
            for gear in self._desired_sets
            if gear.is_live and gear.cause is not Reason.OWN_UPLOAD
            for name in (gear.id, *get_serials(gear))
        }

    @property
    def is_possibly_blocked(self) -> bool:
        """Whether a change could trip the circuit breaker, which only a full plan can show."""
        return any(
            change.is_write and not change.is_verified
            for target in self.result.targets
            for change in self._filter_changes(target.changes)
        )

    def build_explanation(
        self, full_result: RunResult | None, overrides: Sequence[Override], deployed_names: set[str]
    ) -> ConnectionExplanation:
        """`full_result` is a dry run of the whole connection, if `is_possibly_blocked`.

        `deployed_names` are those of every connection's search.
        """
        result = self.result
        breaker_result = full_result or result
        targets = [] if self.is_upload_only else result.sites
        if result.upload and self._filter_changes(result.upload.changes):
            targets.append(result.upload)

        target_explanations = []
        findings: list[Finding] = []
        has_writes = False
        for target in targets:
            blocked_changes = [
                change
                for other in breaker_result.targets
                if other.name == target.name
                for change in self._filter_changes(other.blocked_changes)
            ]
            target_explanations.append(self._explain_target(target, blocked_changes))
            findings += (build_blocked_finding(change, target) for change in blocked_changes)
            for change in self._filter_changes(target.changes):
                has_writes |= change.is_write
                if not change.is_write and (finding := build_skip_finding(change, target, result)):
                    findings.append(finding)

        remedies = [
            build_remedy(finding, result.request.connection_id, breaker_result.blocked_checksum)
            for finding in findings
            if finding.type in _ACTIONABLE_TYPES
            and not _is_restored_by_sync(finding, deployed_names)
        ]
        related_sets = [*self._desired_sets, *self._current_sets]
        return ConnectionExplanation(
            connection_name=result.connection_name,
            source_name=result.source_name,
            is_upload_only=self.is_upload_only,
            has_differences=has_writes or bool(findings),
            desired_sets=list(map(SetState.from_set, self._desired_sets)),
            targets=target_explanations,
            overrides=[
                OverrideView.from_override(override)
                for override in overrides
                if override.connection_id == result.request.connection_id
                and any(map(override.applies_to, related_sets))
            ],
            warnings=self._list_warnings(),
            remedies=list(dict.fromkeys(remedies)),
            omitted_count=self._omitted_count,
        )

    def _explain_target(self, target: TargetResult, blocked: list[Change]) -> TargetExplanation:
        blocked_keys = {(change.gear.id, change.change_type) for change in blocked}
        sets_by_id = {gear.id: gear for gear in self._list_current_sets(target)}
        return TargetExplanation(
            name=target.name if target.is_site else f"{target.name} (our uploads)",
            error=target.error_message or target.exclusion_reason,
            current_sets=[
                SetState.from_set(sets_by_id[set_id])
                for set_id in sorted(self.set_ids.intersection(sets_by_id))
            ],
            changes=[
                PlannedChange.from_change(change)
                for change in self._filter_changes(target.changes)
                if (change.gear.id, change.change_type) not in blocked_keys
            ],
            blocked_changes=list(map(PlannedChange.from_change, blocked)),
        )

    def _list_warnings(self) -> list[str]:
        warnings = [issue.message for issue in self._issues]
        for gear in self._desired_sets:
            if gear.is_live and (error := find_position_error(gear.positions)):
                warnings.append(f"set {gear.id} has an implausible position: {error}")
        return list(dict.fromkeys(warnings))

    def _list_current_sets(self, target: TargetResult) -> list[GearSet]:
        """Return the target's planned sets, and a hauled one that only the searched ID leads to."""
        searched_set = target.current_sets.get(self._query.search_text)
        return list(filter(None, [searched_set, *(change.current for change in target.changes)]))

    def _filter_changes(self, changes: Iterable[Change]) -> list[Change]:
        return [change for change in changes if change.gear.id in self.set_ids]

    def _is_related_issue(self, issue: Issue) -> bool:
        """An issue's name is a set ID or a serial."""
        if issue.name in self.set_ids or self._query.matches_names(issue.name, issue.serials, ()):
            return True
        serial = issue.name.lower()
        return any(serial in map(str.lower, get_serials(gear)) for gear in self._desired_sets)


def _is_restored_by_sync(finding: Finding, deployed_names: set[str]) -> bool:
    """An upload that no site has must not be hauled while its source reports it as deployed."""
    is_deployed = not deployed_names.isdisjoint((finding.name, *finding.serials))
    return is_deployed and finding.type is FindingType.ONLY_ON_HUB


def _list_keys(gear: GearSet) -> set[str]:
    return {key for key in (gear.id, *get_link_keys(gear)) if key}
