"""Overrides: an operator's decision that overrules the source for one deployment.

An override is bound to devices and a deploy time, not to a set ID, because sites can have one
deployment under different IDs.
"""

from collections.abc import Iterable
from enum import StrEnum
from functools import cached_property
from typing import Self

from msgspec import Struct, field

from app.domain.ids import is_far_end, is_same_manufacturer
from app.domain.model import (
    Device,
    GearSet,
    get_link_keys,
    get_serials,
    get_unit_id,
)
from app.domain.times import DAY, MINUTE, format_iso

DEFAULT_DURATION_SECONDS = 7 * DAY
MAX_DURATION_SECONDS = 30 * DAY


class OverrideMode(StrEnum):
    """What an override treats its set as."""

    HIDE = "hide"  # hauled
    KEEP = "keep"  # deployed at its last live positions


class EndReason(StrEnum):
    """Why an override ended before its `until` time."""

    DEPLOYED_AGAIN = "deployed_again"
    DEVICE_ADDED = "device_added"
    HAULED = "hauled"
    MOVED = "moved"
    SOURCE_AGREES = "source_agrees"
    DELETED = "deleted"

    @property
    def text(self) -> str:
        return _END_REASON_TEXTS[self]


_END_REASON_TEXTS = {
    EndReason.DEPLOYED_AGAIN: "the source reports a later deployment of one of its devices",
    EndReason.DEVICE_ADDED: "the source reports it live with a device that it lacks",
    EndReason.HAULED: "the source reports it as hauled",
    EndReason.MOVED: "the source has changed its positions",
    EndReason.SOURCE_AGREES: "the source reports it live within 1 NM of the kept positions",
    EndReason.DELETED: "an operator deleted or replaced it",
}


class Override(Struct, frozen=True, kw_only=True, dict=True):
    """An override, as it is stored."""

    id: str
    connection_id: str
    mode: OverrideMode
    reason: str
    created_by: str
    created_at: int
    until: int
    gear: GearSet  # the deployment, at its last live positions
    site_copies: dict[str, GearSet] = {}  # by site URL, for each site's own set and device IDs
    overruled_reports: tuple[GearSet, ...] = ()  # the source's, at `created_at`
    has_blocked_move: bool = False  # whether the circuit breaker blocked one at `created_at`
    end_reason: EndReason | None = None

    @property
    def set_id(self) -> str:
        return self.gear.id

    @property
    def copies(self) -> list[GearSet]:
        """The deployment as the sites and the source had it."""
        sets = (self.gear, *self.site_copies.values(), *self.overruled_reports)
        return [gear for gear in sets if gear.id]

    @cached_property
    def set_ids(self) -> set[str]:
        return {gear.id for gear in self.copies}

    @cached_property
    def link_keys(self) -> set[str]:
        """The cache keys and links of all records that the override can affect."""
        return self.set_ids.union(*map(get_link_keys, (self.gear, *self.site_copies.values())))

    @property
    def serials(self) -> list[str]:
        return get_serials(self.gear)

    @cached_property
    def description(self) -> str:
        until = format_iso(self.until)
        return f"{self.mode} override by {self.created_by} until {until}: {self.reason}"

    def is_active(self, now: int) -> bool:
        return self.end_reason is None and now < self.until

    def applies_to(self, gear: GearSet) -> bool:
        """Return whether `gear`, from the source or a site, is this override's deployment."""
        if not is_same_manufacturer(gear.manufacturer, self.gear.manufacturer):
            return False
        return gear.id in self.set_ids or is_same_deployment(gear, self.gear)


class OverrideView(Struct, frozen=True):
    """An override in a response. It has no positions and no user IDs."""

    connection_id: str = field(name="integration_id")
    set_id: str
    serials: list[str]
    mode: OverrideMode
    reason: str
    created_by: str
    created_at: str
    until: str

    @classmethod
    def from_override(cls, override: Override) -> Self:
        return cls(
            connection_id=override.connection_id,
            set_id=override.set_id,
            serials=override.serials,
            mode=override.mode,
            reason=override.reason,
            created_by=override.created_by,
            created_at=format_iso(override.created_at),
            until=format_iso(override.until),
        )


def is_same_deployment(gear: GearSet, other: GearSet) -> bool:
    """Return whether the sets share a device, with deploy times within a minute."""
    for device in gear.devices:
        counterpart = find_counterpart(device, other.devices)
        if counterpart and abs((device.deployed or 0) - (counterpart.deployed or 0)) <= MINUTE:
            return True
    return False


def has_all_devices(gear: GearSet, other: GearSet) -> bool:
    """Return whether `gear` has a counterpart of each device of `other`."""
    return all(find_counterpart(device, gear.devices) for device in other.devices)


def find_counterpart(device: Device, others: Iterable[Device]) -> Device | None:
    """Return the device among `others` that marks the same end of the same unit."""
    for other in others:
        if other.id == device.id:
            return other
        if is_same_unit(device, other) and is_far_end(device.mfr_id) == is_far_end(other.mfr_id):
            return other
    return None


def is_same_unit(device: Device, other: Device) -> bool:
    return device.id == other.id or get_unit_id(device) == get_unit_id(other)


def is_deployed_later(device: Device, bound: Device) -> bool:
    return bool(device.deployed and bound.deployed and device.deployed > bound.deployed + MINUTE)
