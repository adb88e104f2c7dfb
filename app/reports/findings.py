"""The findings of an audit, and the remedy for each type."""

import sys
from collections.abc import Iterable
from copy import replace
from enum import StrEnum

from msgspec import Struct

from app.domain.model import Device, GearSet
from app.domain.positions import Position
from app.domain.times import format_iso
from app.domain.trawl import order_along_line
from app.monitoring.formatting import format_approve_command, format_command

SOURCE_LABEL = "Reported"
TARGET_LABEL = "Charted"


class FindingType(StrEnum):
    """In order of severity. Each value is the `kind` in JSON."""

    MISSING = "missing"
    LIVE_AT_SOURCE = "live_at_source"
    ON_SOME_SITES = "unevenly_charted"
    BLOCKED = "held"
    OUTDATED = "outdated"
    SITES_DISAGREE = "sites_disagree"
    POSITION = "position"
    DETAILS = "details"
    SKIPPED = "set_aside"
    HAULED_AT_SOURCE = "hauled_at_source"
    MISSING_AT_SOURCE = "missing_at_source"
    ONLY_ON_HUB = "only_on_hub"
    DUPLICATE = "duplicate"
    IMPLAUSIBLE_POSITION = "implausible_position"
    OVERRIDDEN = "overridden"
    OUTSIDE_SYNC_WINDOW = "held_back"
    LONG_SOAK = "long_soak"
    WARNING = "warning"

    @property
    def title_text(self) -> str:
        return _TITLES[self]

    @property
    def is_difference(self) -> bool:
        """Whether the systems disagree. The other types need attention, but are in sync."""
        return self not in _NOTE_TYPES


_TITLES = {
    FindingType.MISSING: "Missing from the chart",
    FindingType.LIVE_AT_SOURCE: "Deployed, but shown as hauled",
    FindingType.ON_SOME_SITES: "Old gear on some sites only",
    FindingType.BLOCKED: "Blocked by the circuit breaker",
    FindingType.OUTDATED: "Outdated report",
    FindingType.SITES_DISAGREE: "Sites disagree",
    FindingType.POSITION: "Position differs",
    FindingType.DETAILS: "Devices or times differ",
    FindingType.SKIPPED: "Skipped record",
    FindingType.HAULED_AT_SOURCE: "Hauled, but still on the chart",
    FindingType.MISSING_AT_SOURCE: "Orphaned set",
    FindingType.ONLY_ON_HUB: "On the hub only",
    FindingType.DUPLICATE: "Possible duplicate",
    FindingType.IMPLAUSIBLE_POSITION: "Implausible position",
    FindingType.OVERRIDDEN: "Overridden",
    FindingType.OUTSIDE_SYNC_WINDOW: "Outside the sync window",
    FindingType.LONG_SOAK: "Long soak",
    FindingType.WARNING: "Warning",
}
_NOTE_TYPES = {
    FindingType.IMPLAUSIBLE_POSITION,
    FindingType.OVERRIDDEN,
    FindingType.OUTSIDE_SYNC_WINDOW,
    FindingType.LONG_SOAK,
    FindingType.WARNING,
}
_SEVERITY_RANKS = {finding_type: rank for rank, finding_type in enumerate(FindingType)}


class SetVersion(Struct, frozen=True, gc=False):
    """A set as one system has it."""

    label: str
    gear: GearSet
    has_device_order: bool = False  # a source keeps the order of a trawl's devices; a site does not

    @property
    def positions(self) -> list[Position]:
        """The devices' positions, from one end of the set to the other."""
        positions = self.gear.positions
        return positions if self.has_device_order else order_along_line(positions)


class Finding(Struct, frozen=True, gc=False):
    """One difference or note about one set, or about a service."""

    type: FindingType
    name: str  # a set ID, a serial or a service
    detail: str
    target_names: tuple[str, ...] = ()  # empty for a finding at the source
    serials: tuple[str, ...] = ()
    versions: tuple[SetVersion, ...] = ()  # the first one is drawn on the map
    distance_metres: float | None = None
    reason_code: str | None = None  # of the change or issue that it reports
    is_upload: bool = False  # whether its target is the hub

    @property
    def gear(self) -> GearSet | None:
        return self.versions[0].gear if self.versions else None


def strip_set(gear: GearSet) -> GearSet:
    """Keep only what a report shows or searches. The rest includes user IDs and raw records."""
    devices = []
    for device in gear.devices:
        # A hub trap has one ID for both, and sharing the string saves memory.
        mfr_id = device.id if device.mfr_id == device.id else device.mfr_id
        devices.append(
            Device(device.id, mfr_id, device.position, device.deployed, serial=device.serial)
        )
    return GearSet(
        gear.id,
        sys.intern(gear.manufacturer),
        gear.is_live,
        gear.updated,
        tuple(devices),
        display_id=gear.display_id,
        reported_manufacturer=gear.reported_manufacturer,
        serials=gear.serials,
    )


def strip_finding(finding: Finding) -> Finding:
    versions = [replace(version, gear=strip_set(version.gear)) for version in finding.versions]
    return replace(finding, versions=tuple(versions))


def merge_findings(findings: Iterable[Finding]) -> list[Finding]:
    """Merge the findings that differ only in their targets, and sort them by severity."""
    merged: dict[tuple[int, str, str], Finding] = {}
    for finding in findings:
        key = _SEVERITY_RANKS[finding.type], finding.name, finding.detail
        first = merged.setdefault(key, finding)
        if first is not finding:
            merged[key] = add_targets(first, finding.target_names)
    return [merged[key] for key in sorted(merged)]


def add_targets(finding: Finding, target_names: tuple[str, ...]) -> Finding:
    return replace(finding, target_names=tuple(dict.fromkeys(finding.target_names + target_names)))


class Remedy(Struct, frozen=True, gc=False):
    """What to do about a finding, and the command that does it."""

    advice: str
    command: str


_SYNC_ADVICE = {
    FindingType.MISSING: "Other vessels cannot see this gear. The next sync adds it.",
    FindingType.LIVE_AT_SOURCE: "Other vessels cannot see this gear. The next sync adds it.",
    FindingType.POSITION: "The next sync corrects it.",
    FindingType.DETAILS: "The next sync corrects it.",
    FindingType.HAULED_AT_SOURCE: "The next sync, or the daily one, removes it from the chart.",
}
_BACKFILL_ADVICE = {
    FindingType.ON_SOME_SITES: "Ask the fisher whether it is deployed.",
    FindingType.OUTSIDE_SYNC_WINDOW: "Sources keep old records that still say deployed.",
}
_HAUL_ADVICE = {
    FindingType.OUTDATED: "The source may be serving an old copy of its data, so the set stays.",
    FindingType.MISSING_AT_SOURCE: "The set stays on the chart, as the gear may be there.",
    FindingType.ONLY_ON_HUB: "The next sync restores it to the sites if a source reports it.",
}
_EXPLAIN_ADVICE = {
    FindingType.SITES_DISAGREE: (
        "The hub gets the copy with the latest deploy or haul. Correct the site that is wrong."
    ),
    FindingType.SKIPPED: "No sync changes it until the record is corrected.",
    FindingType.DUPLICATE: (
        "Ask the fisher which record is right, and have the other corrected at the source."
    ),
    FindingType.IMPLAUSIBLE_POSITION: (
        "It is synced as reported, so its real position may be unmarked. "
        "Ask the fisher to correct it at the source."
    ),
    FindingType.LONG_SOAK: "Ask the fisher whether it is still deployed.",
    FindingType.WARNING: "This stops no sync.",
}


def build_remedy(finding: Finding, connection_id: str, blocked_checksum: str | None) -> Remedy:
    # Only a run that reads the history loads the hub's own copies. This date widens no window.
    if finding.is_upload and finding.type in _SYNC_ADVICE:
        return Remedy(
            "The hub differs from the sites. The next sync corrects it, or the daily one if the "
            "hub has lost or changed an upload. To correct it now:",
            format_command(connection_id, "sync", "--since", "today"),
        )

    if advice := _SYNC_ADVICE.get(finding.type):
        return Remedy(f"{advice} To sync now:", format_command(connection_id, "sync"))

    if advice := _HAUL_ADVICE.get(finding.type):
        return Remedy(
            f"{advice} If you know that it was retrieved, haul it:",
            format_command(connection_id, "haul", argument=finding.name),
        )

    if finding.gear and (advice := _BACKFILL_ADVICE.get(finding.type)):
        since = format_iso(finding.gear.latest_time)[:10]
        return Remedy(
            f"{advice} If the gear is deployed, widen the window, which also adds all other "
            "gear since that date:",
            format_command(connection_id, "sync", "--since", since),
        )

    if finding.type is FindingType.BLOCKED:
        advice = "These changes are unverified, so the chart is unchanged. Check the source."
        if blocked_checksum is None:
            command = format_command(connection_id, "sync", "--dry-run")
            return Remedy(f"{advice} To list the blocked changes and their checksum:", command)
        command = format_approve_command(connection_id, blocked_checksum)
        return Remedy(f"{advice} If every blocked change is real, approve them:", command)

    if finding.type is FindingType.OVERRIDDEN:
        command = format_command(connection_id, "override delete", argument=finding.name)
        return Remedy("An operator has overruled the source. To end the override now:", command)

    if not (finding.gear or finding.serials) and finding.type is FindingType.WARNING:
        command = format_command(connection_id, "check")
        return Remedy("This stops no sync. If it recurs, check the connection:", command)

    return Remedy(
        f"{_EXPLAIN_ADVICE[finding.type]} To see the records:",
        format_command(connection_id, "explain", argument=finding.name),
    )
