"""Writing one change to a site, and handling each of the site's rejections in the same run."""

from collections.abc import Callable
from copy import replace

from app.cache.indexed_cache import IndexedCache
from app.domain.change_builders import build_inferred_haul
from app.domain.ids import is_same_manufacturer, is_valid_site_id
from app.domain.model import Change, ChangeType, Device, GearSet, get_hardware_ids, get_link_keys
from app.domain.reasons import Reason
from app.domain.times import clamp_to_past
from app.errors import RecordRejectedError, UnavailableError, WriteRejectedError
from app.integrations.earthranger import wire
from app.integrations.earthranger.client import BuoyClient, explain_rejection
from app.integrations.earthranger.payload import build_gear_payload
from app.transport.decoding import decode_record
from app.transport.http import HttpResponse

_MAX_CONFLICT_ATTEMPTS = 3


class SiteWriter:
    """Writes one manufacturer's gear to one site. `before_send` is called before each POST."""

    def __init__(
        self,
        client: BuoyClient,
        cache: IndexedCache[GearSet],
        manufacturer: str,
        before_send: Callable[[], None],
        get_time: Callable[[], int],
    ) -> None:
        self.extra_changes: list[Change] = []  # accepted writes that a rejection made necessary
        self._client = client
        self._cache = cache
        self._manufacturer = manufacturer
        self._before_send = before_send
        self._get_time = get_time

    async def write_change(self, change: Change) -> None:
        response = await self._post_change(change)
        if change.is_deploy_or_move:
            response = await self._release_conflicting_devices(change, response)
        elif response.status == 400 and b"already hauled" in response.body:
            live_devices = await self._fetch_live_devices(change)
            if not live_devices:
                return  # as when the response to an earlier attempt was lost
            response = await self._retry_change_after_redeploy(change, live_devices)
        if _is_accepted(response):
            return

        cause = explain_rejection(response, self._manufacturer) or "see the site's log"
        message = (
            f"POST /gear/ to {self._client.name} returned HTTP {response.status} for the "
            f"{change.change_type} of set {change.gear.id}: {cause}."
        )
        raise UnavailableError(message) if response.status >= 500 else WriteRejectedError(message)

    async def _post_change(self, change: Change) -> HttpResponse:
        """Retry after HTTP 409.

        A manufacturer's first writes race to create its provider, and an older site rejects a
        recorded_at that it already has for the device.
        """
        for attempt in range(1, _MAX_CONFLICT_ATTEMPTS + 1):
            if attempt == _MAX_CONFLICT_ATTEMPTS and change.is_deploy_or_move:
                change = self._increment_deploy_time(change)
            payload = build_gear_payload(change, self._manufacturer, self._get_time())
            response = await self._client.post_set(payload, self._before_send)
            if response.status != 409:
                return response
        raise RecordRejectedError(
            "the site keeps returning HTTP 409; an older record type there may hold its ID"
        )

    def _increment_deploy_time(self, change: Change) -> Change:
        """Date `change` a second after the latest deploy of its devices, in any set."""
        related_sets = [change.gear]
        if change.current:
            related_sets.append(change.current)
        for link_key in get_link_keys(change.gear):
            related_sets += [self._cache[key] for key in self._cache.get_keys_by_link(link_key)]

        hardware_ids = get_hardware_ids(change.gear)
        deploy_time = 1 + max(
            clamp_to_past(gear.deployed or 0, self._get_time())
            for gear in related_sets
            if hardware_ids & get_hardware_ids(gear)
        )
        devices = tuple(
            replace(device, deployed=deploy_time, updated=max(deploy_time, device.updated or 0))
            for device in change.gear.devices
        )
        return replace(change, gear=replace(change.gear, devices=devices))

    async def _fetch_live_devices(self, change: Change) -> list[Device]:
        """Return the devices of `change` that are still live in its set."""
        gear = await self._client.fetch_set(change.gear.id)
        if gear and gear.validation_error:
            raise WriteRejectedError(
                f"The {change.change_type} of set {gear.id} could not be confirmed, "
                f"as {gear.validation_error}."
            )
        if gear is None or not gear.is_live:
            return []
        live_ids = {device.id for device in gear.devices}
        if change.current:  # a GET by ID hides the devices that have no position
            live_ids.update(device.id for device in change.current.devices if not device.position)
        return [device for device in change.gear.devices if device.id in live_ids]

    async def _retry_change_after_redeploy(
        self, change: Change, devices: list[Device]
    ) -> HttpResponse:
        """A site cannot end a link that starts in the year 1. A deploy gives it a valid start."""
        latest_start = min(device.updated or change.gear.updated for device in devices) - 1
        started_devices = tuple(
            replace(device, deployed=min(device.deployed or latest_start, latest_start))
            for device in devices
        )
        change = replace(change, gear=replace(change.gear, devices=started_devices))
        response = await self._post_change(replace(change, change_type=ChangeType.MOVE))
        if not _is_accepted(response):
            return response
        return await self._post_change(change)

    async def _release_conflicting_devices(
        self, change: Change, response: HttpResponse
    ) -> HttpResponse:
        """A set that an administrator deactivated reads as hauled, but its links stay open."""
        for _ in change.gear.devices:
            haul = await self._build_releasing_haul(change, response)
            if haul is None or not _is_accepted(await self._post_change(haul)):
                break
            self.extra_changes.append(haul)
            response = await self._post_change(change)
        return response

    async def _build_releasing_haul(self, change: Change, response: HttpResponse) -> Change | None:
        """Return the haul of the device that `response` says a deactivated set still holds."""
        if response.status != 400:
            return None
        conflict = decode_record(response.body, wire.DeviceConflictResponse)
        if conflict is None or not is_valid_site_id(conflict.newer_gearset_id.lower()):
            return None
        holder = await self._client.fetch_set(conflict.newer_gearset_id.lower())
        if holder is None or holder.is_live:
            return None
        if not is_same_manufacturer(holder.manufacturer, self._manufacturer):
            return None

        now = self._get_time()
        device_id = conflict.device_id.lower()
        device = next((device for device in holder.devices if device.id == device_id), None)
        if device:
            haul_time = (change.gear.deployed or 0) - 1
        else:  # it has no position, so its start is hidden too, and only now is surely later
            device = Device(device_id, None, None, None)
            haul_time = now
        haul_time = max(haul_time, (holder.deployed or 0) + 1)
        return build_inferred_haul(
            replace(holder, devices=(device,)), haul_time, Reason.DEACTIVATED, now
        )


def _is_accepted(response: HttpResponse) -> bool:
    """A web page with HTTP 200 comes from a proxy, not from the site."""
    return response.status in (200, 201) and not response.is_html
