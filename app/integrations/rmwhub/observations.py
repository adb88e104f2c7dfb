"""Applied deploys and hauls as Gundi observations: once per trap, for any number of sites.

A write is never repeated, so nothing would produce its observations again. They are kept in the
process until they are stored, and in the store until they are sent.
"""

import math
from collections.abc import Iterable, Sequence

import msgspec
from msgspec import Raw, Struct, field

from app.domain.model import Change, ChangeType, Device
from app.domain.times import clamp_to_past, format_iso
from app.reconcile.context import MIN_SYNC_WINDOW_SECONDS, RunContext
from app.storage.lease import Lease
from app.storage.typed_store import compute_fingerprint

_BATCH_SIZE = 100
_MAX_PENDING_OBSERVATIONS = 10_000
_PENDING_STATE_NAME = "unsent-observations"
_OBSERVED_STATE_NAME = "observed"
_EVENT_TYPES = {ChangeType.DEPLOY: "trap_deployed", ChangeType.HAUL: "trap_retrieved"}


class _ObservedEvents(Struct):
    """When each event was observed, so that a site that catches up later repeats none."""

    events: dict[str, int] = field(default_factory=dict)


def select_trap_events(changes: Iterable[Change]) -> list[Change]:
    """Return each deploy and haul once."""
    events = {
        (change.gear.id, change.change_type): change
        for change in changes
        if change.change_type in _EVENT_TYPES
    }
    return list(events.values())


class ObservationSender:
    def __init__(self, run: RunContext, unsaved_events: list[Change]) -> None:
        """`unsaved_events` outlives the run."""
        self._run = run
        self._unsaved_events = unsaved_events

    async def send_changes(self, changes: Sequence[Change]) -> None:
        """Send the observations of `changes`, and any that earlier runs could not."""
        run = self._run
        self._unsaved_events += select_trap_events(changes)
        lease = run.create_lease("observations")
        async with lease.hold(run.deadline, math.inf if self._unsaved_events else 0):
            pending = await run.load_state(_PENDING_STATE_NAME, list[bytes]) or []
            if self._unsaved_events:
                pending = await self._save_new_observations(pending, lease)
            if not pending:
                return
            try:
                while pending:
                    await run.send_observations(list(map(Raw, pending[:_BATCH_SIZE])))
                    del pending[:_BATCH_SIZE]
            finally:
                await self._save_pending(pending, lease)

    async def _save_new_observations(self, pending: list[bytes], lease: Lease) -> list[bytes]:
        now = self._run.now
        events = list(self._unsaved_events)
        stored = await self._run.load_state(_OBSERVED_STATE_NAME, _ObservedEvents)
        observed = {
            key: observed_at
            for key, observed_at in (stored or _ObservedEvents()).events.items()
            if now - observed_at < MIN_SYNC_WINDOW_SECONDS
        }
        observations = dict.fromkeys(pending)
        for change in events:
            desired = change.desired or change.gear
            key = compute_fingerprint(
                change.gear.id, change.change_type, desired.deployed, desired.hauled
            )
            if key not in observed:
                observed[key] = now
                observations |= dict.fromkeys(_encode_observations(change, now))

        pending = list(observations)
        await self._save_pending(pending, lease)
        await self._run.save_state(_OBSERVED_STATE_NAME, _ObservedEvents(observed), lease)
        del self._unsaved_events[: len(events)]
        return pending

    async def _save_pending(self, pending: list[bytes], lease: Lease) -> None:
        await self._run.save_state(_PENDING_STATE_NAME, pending[-_MAX_PENDING_OBSERVATIONS:], lease)


def _encode_observations(change: Change, now: int) -> list[bytes]:
    raw_record = (change.desired or change.gear).raw or b"{}"

    def encode_device(device: Device, latitude: float, longitude: float) -> bytes:
        event_time = device.deployed if change.change_type is ChangeType.DEPLOY else device.updated
        observation = {
            "source_name": change.gear.id,
            "source": device.mfr_id or device.id,
            "location": {"lat": latitude, "lon": longitude},
            "recorded_at": format_iso(clamp_to_past(event_time or change.gear.updated, now)),
            "type": "ropeless_buoy",
            "subject_type": "ropeless_buoy_gearset",
            "additional": {"event_type": _EVENT_TYPES[change.change_type], "raw": Raw(raw_record)},
        }
        return msgspec.json.encode(observation)

    return [
        encode_device(device, *device.position) for device in change.gear.devices if device.position
    ]
