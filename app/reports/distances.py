"""How far a change moves a set, and how a distance is shown."""

from app.domain.model import Change, ChangeType, match_devices
from app.domain.positions import METRES_PER_NAUTICAL_MILE, compute_distance_metres


def compute_move_metres(change: Change) -> float | None:
    """Return the furthest that a device moves, or None if `change` moves none."""
    if change.change_type is not ChangeType.MOVE or change.current is None:
        return None
    devices = change.gear.devices
    distances = [
        compute_distance_metres(device.position, current.position)
        for device, current in zip(
            devices, match_devices(devices, change.current.devices), strict=True
        )
        if device.position and current and current.position
    ]
    return round(max(distances, default=0), 2) or None


def format_distance(metres: float) -> str:
    if metres > METRES_PER_NAUTICAL_MILE:
        return f"{metres / METRES_PER_NAUTICAL_MILE:,.1f} NM"
    return f"{round(metres) or metres:,g} m"
