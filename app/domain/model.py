"""One model for gear as a source reports it, as a site has it, and as it is written.

Each client converts its wire data to a frozen `GearSet` once. A `Change` is what the planner
decides for one set.
"""

from collections.abc import Mapping
from enum import StrEnum

from msgspec import Struct

from app.domain.ids import EDGETECH, extract_serial, get_unit_key, is_same_manufacturer
from app.domain.positions import Position
from app.domain.reasons import Reason, UnverifiedReason


# gc=False: these form no cycles, and collecting over a million of them would stall the service.
class Device(Struct, frozen=True, gc=False, array_like=True, omit_defaults=True):
    """A marked point of a set: a trap, or one end of a trawl."""

    id: str
    mfr_id: str | None  # the manufacturer's ID for it
    position: Position | None
    deployed: int | None
    updated: int | None = None  # in a hauled set, the haul time
    serial: str | None = None
    release: str | None = None
    notes: bytes | None = None  # a JSON object that is passed on as additional data


class GearSet(Struct, frozen=True, gc=False, array_like=True, omit_defaults=True):
    """Gear that is deployed and hauled together: a single trap or a trawl."""

    id: str
    manufacturer: str
    is_live: bool
    updated: int
    devices: tuple[Device, ...] = ()
    display_id: str | None = None
    validation_error: str | None = None  # why the record must be skipped
    style: str | None = None  # single or trawl
    vessel: str | None = None
    owner: str | None = None
    notes: bytes | None = None
    hauled: int | None = None  # the haul time of any device that has none of its own
    has_reported_haul_time: bool = False  # whether the source itself gave that time
    cause: Reason | None = None  # why it is in this state, if a comparison cannot show that
    lost_device: str | None = None  # the ID of a device that a later set holds
    warning: str | None = None  # an anomaly that does not skip the set
    site: str | None = None  # for an upload, the site that it is taken from
    raw: bytes | None = None  # the source's record, kept only to be sent on as an observation
    reported_manufacturer: str | None = None  # who made a hub set's devices
    serials: tuple[str, ...] = ()  # those that `devices` lack; read all with `get_serials`

    @property
    def deployed(self) -> int | None:
        """The latest deploy time of its devices."""
        return max([device.deployed or 0 for device in self.devices], default=0) or None

    @property
    def first_deployed(self) -> int | None:
        """The earliest deploy time of its devices."""
        return min((device.deployed for device in self.devices if device.deployed), default=None)

    @property
    def latest_time(self) -> int:
        """The latest of its deploy, haul and update times."""
        return max(self.updated, self.deployed or 0, self.hauled or 0)

    @property
    def positions(self) -> list[Position]:
        return [device.position for device in self.devices if device.position]


SetsById = Mapping[str, GearSet]
"""Sets on a site, by ID."""


class ChangeType(StrEnum):
    """What a change does."""

    HAUL = "haul"
    DEPLOY = "deploy"
    MOVE = "move"
    CLOSE = "close"  # some devices, leaving the rest of their set deployed
    SKIP = "skip"


class Change(Struct, frozen=True, gc=False):
    """One write to a target, or the decision to make none."""

    change_type: ChangeType
    reason: Reason
    gear: GearSet  # what is sent, or what the skip is about
    current: GearSet | None = None  # the target's copy
    desired: GearSet | None = None  # the desired state
    unverified_reason: UnverifiedReason | None = None
    uncorroborated_haul_time: int | None = None  # the source's, if it is a haul's only evidence
    note: str | None = None  # an operator's decision, for the journal
    override_id: str | None = None  # of the override that decides this set

    @property
    def is_verified(self) -> bool:
        """Whether the circuit breaker passes it whatever the rest of the plan is."""
        return self.unverified_reason is None and self.uncorroborated_haul_time is None

    @property
    def is_override(self) -> bool:
        return self.reason in (Reason.OVERRIDE_HIDE, Reason.OVERRIDE_KEEP)

    @property
    def reason_text(self) -> str:
        return self.gear.validation_error or self.reason.description

    @property
    def display_name(self) -> str:
        """The set's ID. For an invalid record, the ID as the source spells it."""
        if self.gear.validation_error and self.gear.display_id:
            return self.gear.display_id
        return self.gear.id

    @property
    def is_write(self) -> bool:
        return self.change_type is not ChangeType.SKIP

    @property
    def is_deploy_or_move(self) -> bool:
        return self.change_type in (ChangeType.DEPLOY, ChangeType.MOVE)

    @property
    def serials(self) -> list[str]:
        """The source knows serials that a site does not show."""
        return (get_serials(self.desired) if self.desired else []) or get_serials(self.gear)


def build_skip(reason: Reason, gear: GearSet, current: GearSet | None = None) -> Change:
    return Change(ChangeType.SKIP, reason, gear, current)


def match_devices(devices: tuple[Device, ...], others: tuple[Device, ...]) -> list[Device | None]:
    """Return each device's counterpart in `others`, matched by ID and then by mfr ID."""
    unmatched = {other.id: other for other in others}
    matches = [unmatched.pop(device.id, None) for device in devices]
    if not unmatched:
        return matches
    by_mfr_id = {get_mfr_key(other): other for other in unmatched.values()}
    return [
        match or by_mfr_id.pop(get_mfr_key(device), None)
        for device, match in zip(devices, matches, strict=True)
    ]


def get_serials(gear: GearSet) -> list[str]:
    serials = list(gear.serials)
    for device in gear.devices:
        if serial := get_device_serial(device, gear.manufacturer):
            serials.append(serial)
    return list(dict.fromkeys(serials))


def get_device_serial(device: Device, manufacturer: str) -> str | None:
    """A site shows no serial, but an mfr ID that is not the device's own ID contains one."""
    if device.serial:
        return device.serial
    if device.mfr_id and device.mfr_id != device.id:
        return extract_serial(manufacturer, device.mfr_id)
    return None


def get_mfr_key(device: Device) -> str:
    """Return the mfr ID for comparison. Case is significant only in an EdgeTech user hash."""
    mfr_id = device.mfr_id or device.id
    return mfr_id if "_" in mfr_id else mfr_id.lower()


def get_unit_id(device: Device) -> str:
    """Return the ID of a device's hardware, which is the same for both ends and all spellings."""
    return get_unit_key(device.mfr_id or device.id).lower()


def get_hardware_ids(gear: GearSet) -> set[str]:
    """Return the set's device and unit IDs. Only one live set may have each of them."""
    return {key for device in gear.devices for key in (device.id, get_unit_id(device))}


def get_link_keys(gear: GearSet) -> set[str]:
    """Return the keys that link a set to the sets and records that are planned with it."""
    keys = set()
    for device in gear.devices:
        keys.add(device.id)
        if not device.mfr_id or device.mfr_id == device.id:
            continue
        if is_same_manufacturer(gear.manufacturer, EDGETECH):
            keys.add(extract_serial(EDGETECH, device.mfr_id).upper())
        else:
            keys.add(get_mfr_key(device))
    return keys
