"""Builders of sets, for the tests that call the domain functions directly."""

from app.domain.model import Device, GearSet
from app.domain.planner import PlanOptions, plan_changes

MINUTE, HOUR, DAY = 60, 3600, 86400
NOW = 1_780_000_000
DEPLOYED_AT = NOW - DAY  # the default deploy time
WINDOW_START = NOW - 90 * DAY
POSITION_A, POSITION_B = (43.5, -69.5), (43.501, -69.5)


def build_device(name, position=POSITION_A, deployed=DEPLOYED_AT, updated=None, mfr_id=None):
    return Device(name, mfr_id or name, position, deployed, updated)


def build_live_set(set_id, *devices, updated=None, manufacturer="RMWHub", **fields):
    """`updated` defaults to the latest deploy time of `devices`."""
    updated = updated or max(
        (device.deployed or DEPLOYED_AT for device in devices), default=DEPLOYED_AT
    )
    return GearSet(set_id, manufacturer, True, updated, devices, **fields)


def build_hauled_set(
    set_id,
    *devices,
    at=NOW - HOUR,
    has_haul_time=True,
    updated=None,
    manufacturer="RMWHub",
    **fields,
):
    """`has_haul_time` says whether the source itself gave the haul time."""
    return GearSet(
        set_id,
        manufacturer,
        False,
        updated or at,
        devices,
        hauled=at,
        has_reported_haul_time=has_haul_time,
        **fields,
    )


def build_test_plan(desired_sets, current_sets=(), **options):
    return plan_changes(
        desired_sets,
        {gear.id: gear for gear in current_sets},
        PlanOptions("RMWHub", NOW, WINDOW_START, **options),
    )


def describe_writes(changes):
    """Format each write as its type, set ID and device IDs, such as "close one b"."""
    return [
        " ".join(
            [change.change_type, change.gear.id, *(device.id for device in change.gear.devices)]
        )
        for change in changes
        if change.is_write
    ]
