"""A fake EarthRanger site: the routes, permissions and responses of its gear API."""

import json
import math
from collections import deque
from collections.abc import Callable, Sequence
from datetime import UTC, tzinfo
from typing import override

from httpx import QueryParams, Request, Response

from app.sandbox import site_costs
from app.sandbox.fake_server import (
    FakeServer,
    Position,
    Record,
    TimeSource,
    build_json_response,
    format_timestamp,
    parse_timestamp,
)
from app.sandbox.site_store import SiteStore, Subject
from app.sandbox.site_validation import (
    RejectionError,
    build_rejection,
    build_validation_error,
    check_fields,
    parse_gear_payload,
)

_LIST_PARAMETERS = {
    "state",
    "updated_since",
    "page",
    "page_size",
    "include_empty_location",
    "lat",
    "lon",
    "max_nm_range",
}
_DEFAULT_PAGE_SIZE = 25
_NM_PER_DEGREE = 60


class FakeSite(FakeServer):
    """Serves `store` to one user, who has `token`, `permissions` and `groups`."""

    def __init__(self, now: TimeSource, name: str, token: str) -> None:
        super().__init__(now)
        self.name = name
        self.token = token
        self.store = SiteStore(now)
        self.permissions = {
            "view_subjectsource",
            "can_view_gear_regardless_location",
            "add_subject",
            "add_subjectsource",
            "view_source",
        }
        # A set is in the subject group that is named for its manufacturer.
        self.groups = {"RMWHub", "EdgeTech"}
        self.inherited_groups: set[str] = set()  # read-only, through a parent group
        self.time_zone: tzinfo = UTC
        self.max_page_size = 4000  # a larger page_size is silently reduced to this
        self.posts: deque[Record] = deque(maxlen=5000)
        self.write_count = 0
        self.ignores_writes = False  # respond 201 to a valid write, and change nothing
        self.read_cost_seconds = 0.0  # the time that a real server would have spent on reads

    def list_live_sets(self, manufacturer: str | None = None) -> list[Subject]:
        subjects = (self.store.sets[set_id] for _, set_id in self.store.list_sets(live=True))
        return [subject for subject in subjects if manufacturer in (None, subject.manufacturer)]

    @override
    def on_request_received(self, request: Request) -> None:
        request.extensions["store_version"] = self.store.version

    @override
    def handle(self, request: Request, path: str) -> Response:
        try:
            if request.headers.get("authorization") != f"Bearer {self.token}":
                raise build_rejection(401, "Authentication credentials were not provided")
            return self._route_request(request, path)
        except RejectionError as rejection:
            return build_json_response(rejection.status, rejection.body)

    def _route_request(self, request: Request, path: str) -> Response:
        match request.method, path.split("/"):
            case "GET", ["api", "v1.0", "gear", ""]:
                self._require_permissions("view_subjectsource")
                return self._list_gear(request)
            case "GET", ["api", "v1.0", "gear", set_id, ""]:
                self._require_permissions("view_subjectsource")
                return self._handle_get_set(set_id.lower())
            case "POST", ["api", "v1.0", "gear", ""]:
                self._require_permissions("add_subject", "add_subjectsource")
                return self._handle_post(request)
            case "GET", ["api", "v1.0", "sources", ""]:
                self._require_permissions("view_source")
                return self._list_sources(request)
        raise build_rejection(404, "Not found")

    def _require_permissions(self, *permissions: str) -> None:
        if not self.permissions.issuperset(permissions):
            raise build_rejection(403, "You do not have permission to perform this action")

    def _require_writable_group(self, group: str) -> None:
        if group in self.groups:
            return
        has_sets = any(subject.manufacturer == group for subject in self.store.sets.values())
        if has_sets or group in self.inherited_groups:
            message = f"You do not have permission to create gears in {group}"
        else:
            message = "A SubjectGroup of that name does not exist"
        raise build_validation_error("manufacturer_name", message)

    def _handle_post(self, request: Request) -> Response:
        body = json.loads(request.content)
        self.posts.append(body)
        self.write_count += 1
        check_fields(body, "manufacturer_name")
        self._require_writable_group(body["manufacturer_name"])
        posted = parse_gear_payload(body, self.now(), self.time_zone)
        set_id = self.store.resolve_set_id(posted)

        if set_id not in self.store.sets:
            cost_seconds = site_costs.estimate_create_seconds(len(posted.devices))
        elif posted.devices[0].status == "deployed":
            cost_seconds = site_costs.MOVE_SECONDS
        else:
            cost_seconds = site_costs.HAUL_SECONDS
        if not self.ignores_writes:
            read_version = request.extensions.get("store_version", self.store.version)
            self.store.apply_post(set_id, posted, read_version)
        envelope = {
            "data": {"detail": "Saved", "set_id": set_id},
            "status": {"code": 201, "message": "Created"},
        }
        return build_json_response(201, envelope, cost_seconds, location=f"{request.url}{set_id}/")

    def _handle_get_set(self, set_id: str) -> Response:
        """Unlike a list, this needs the set's group, and the body has no `data` envelope."""
        subject = self.store.sets.get(set_id)
        readable_groups = {group.lower() for group in self.groups | self.inherited_groups}
        if subject is None:
            rejection = build_rejection(404, "Not found")
        elif subject.manufacturer.lower() not in readable_groups:
            rejection = build_rejection(403, "You do not have access to this gear")
        else:
            row = self._serialize_set(subject, include_empty_location=False)
            return self._build_read_response(200, row, 1, site_costs.GET_SET_SECONDS)
        return self._build_read_response(
            rejection.status, rejection.body, 0, site_costs.GET_SET_SECONDS
        )

    def _list_gear(self, request: Request) -> Response:
        query = request.url.params
        state = query.get("state", "deployed")
        if set(query) - _LIST_PARAMETERS or state not in ("deployed", "hauled"):
            raise build_rejection(400, "Unknown parameter")
        try:
            since = parse_timestamp(query["updated_since"]) if "updated_since" in query else None
        except ValueError:
            raise build_rejection(400, "updated_since is not a valid date") from None

        entries = self.store.list_sets(state == "deployed", since)
        if "lat" in query or "lon" in query:
            is_in_box = _parse_box_filter(query)
            entries = [
                (display_id, set_id)
                for display_id, set_id in entries
                if any(map(is_in_box, self.store.sets[set_id].positions))
            ]
        else:
            self._require_permissions("can_view_gear_regardless_location")

        include_empty_location = query.get("include_empty_location") == "true"
        live_set_count = len(self.store.list_sets(live=True))
        return self._build_page_response(
            request,
            entries,
            lambda entry: self._serialize_set(self.store.sets[entry[1]], include_empty_location),
            site_costs.estimate_query_seconds(live_set_count, is_incremental=since is not None),
        )

    def _list_sources(self, request: Request) -> Response:
        query = request.url.params
        sources = self.store.sources
        if mfr_ids := query.get("manufacturer_id"):
            device_ids = set[str]()
            for mfr_id in mfr_ids.split(","):
                device_ids.update(self.store.device_ids_by_mfr_id.get(mfr_id, ()))
        else:
            device_ids = set(sources)
        if requested_ids := query.get("id"):
            device_ids.intersection_update(requested_ids.split(","))
        if provider_filter := query.get("provider") or query.get("provider_key"):
            providers = provider_filter.split(",")
            device_ids = {key for key in device_ids if sources[key].provider in providers}
        return self._build_page_response(
            request, sorted(device_ids), self._serialize_source, site_costs.GET_SET_SECONDS
        )

    def _build_page_response[Row](
        self,
        request: Request,
        rows: Sequence[Row],
        serialize_row: Callable[[Row], Record],
        cost_seconds: float,
    ) -> Response:
        query = request.url.params
        page_number = int(query.get("page", 1))
        page_size = min(int(query.get("page_size", _DEFAULT_PAGE_SIZE)), self.max_page_size)
        end_index = page_number * page_size
        results = [serialize_row(row) for row in rows[end_index - page_size : end_index]]
        if page_number > 1 and not results:
            rejection = build_rejection(404, "Invalid page")
            return self._build_read_response(404, rejection.body, 0, cost_seconds)

        page: Record = {"count": len(rows), "next": None, "previous": None, "results": results}
        if end_index < len(rows):
            page["next"] = str(request.url.copy_set_param("page", page_number + 1))
        if page_number > 1:
            page["previous"] = str(request.url.copy_set_param("page", page_number - 1))
        envelope = {"data": page, "status": {"code": 200, "message": "OK"}}
        cost_seconds += site_costs.ROW_SECONDS * len(results)
        return self._build_read_response(200, envelope, len(results), cost_seconds)

    def _build_read_response(
        self, status: int, body: Record, row_count: int, cost_seconds: float
    ) -> Response:
        self.rows_served += row_count
        self.read_cost_seconds += cost_seconds
        return build_json_response(status, body, cost_seconds)

    def _serialize_source(self, device_id: str) -> Record:
        source = self.store.sources[device_id]
        return {
            "id": device_id,
            "manufacturer_id": source.mfr_id,
            "provider": source.provider,
            "source_type": None,
        }

    def _serialize_set(self, subject: Subject, include_empty_location: bool) -> Record:
        now = self.now()
        devices: list[Record] = []
        for device_id, link in sorted(subject.visible_links.items()):
            if subject.is_live and link.start > now:
                continue
            if not include_empty_location and link.position in (None, (0, 0)):
                continue
            source = self.store.sources[device_id]
            latitude, longitude = link.position or (None, None)
            is_range_empty = link.start == link.end
            devices.append(
                {
                    "device_id": device_id,
                    "mfr_device_id": source.mfr_id,
                    "label": chr(ord("a") + len(devices) % 26),
                    "location": {"latitude": latitude, "longitude": longitude},
                    "last_updated": format_timestamp(source.last_updated, time_zone=self.time_zone),
                    "last_deployed": None if is_range_empty else format_timestamp(link.start),
                }
            )
        last_updated = subject.posted_update or subject.saved_at
        return {
            "id": subject.id,
            "display_id": subject.display_id,
            "status": "deployed" if subject.is_live else "hauled",
            "type": "trawl" if len(devices) > 1 else "single",
            "manufacturer": subject.manufacturer,
            "last_updated": format_timestamp(last_updated, time_zone=self.time_zone),
            "devices": devices,
        }


def _parse_box_filter(query: QueryParams) -> Callable[[Position], bool]:
    """Return a predicate for the box that extends max_nm_range from lat and lon."""
    try:
        center_latitude = float(query["lat"])
        center_longitude = float(query["lon"])
        range_nm = float(query.get("max_nm_range", 5))
    except KeyError, ValueError:
        raise build_rejection(400, "lat and lon must be numbers, and given together") from None
    if not 1 <= range_nm <= 1000:
        raise build_rejection(400, "max_nm_range must be between 1 and 1000")
    nm_per_longitude_degree = _NM_PER_DEGREE * math.cos(math.radians(center_latitude))

    def is_in_box(position: Position) -> bool:
        latitude, longitude = position
        north_south_nm = abs(latitude - center_latitude) * _NM_PER_DEGREE
        east_west_nm = abs(longitude - center_longitude) * nm_per_longitude_degree
        return max(north_south_nm, east_west_nm) <= range_nm

    return is_in_box
