"""A fake RMW Hub. Each unknown behaviour of the real hub is an attribute that a test can set."""

import copy
import heapq
import json
import uuid
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from operator import itemgetter
from typing import Any, Literal, override

from httpx import Request, Response

from app.sandbox.fake_server import (
    FakeServer,
    Position,
    Record,
    TimeSource,
    build_json_response,
    format_timestamp,
    parse_timestamp,
)
from app.sandbox.sorted_index import SortedIndex

# No real latency has been recorded, so these are assumed.
_SECONDS_PER_ROW = 0.0002
_SECONDS_PER_UPLOADED_SET = 0.01

type Scope = Literal["own", "shared", "all"]


@dataclass(slots=True)
class _Row:
    updated: int
    record: Record
    scope: Scope


class SetTable:
    """The hub's sets by row ID, which increases in order of arrival."""

    def __init__(self, rows: dict[int, _Row]) -> None:
        self.rows = rows
        self._indexes: dict[tuple[Scope, bool], SortedIndex[int]] = {}

    def put_row(self, row_id: int, row: _Row | None) -> None:
        if row:
            self.rows[row_id] = row
        else:
            del self.rows[row_id]
        for index in self._indexes.values():
            index.mark_dirty(row_id)

    def list_by_update_time(self, scope: Scope, live_only: bool) -> list[tuple[int, int]]:
        """Return (update time, row ID) pairs, oldest first."""
        if (scope, live_only) not in self._indexes:
            self._indexes[scope, live_only] = SortedIndex(
                partial(self._get_sort_key, scope, live_only), self.rows
            )
        return self._indexes[scope, live_only].get_entries()

    def _get_sort_key(self, scope: Scope, live_only: bool, row_id: int) -> int | None:
        row = self.rows.get(row_id)
        if row is None or scope not in ("all", row.scope):
            return None
        if live_only and not _has_deployed_trap(row.record):
            return None
        return row.updated


class FakeHub(FakeServer):
    """Other manufacturers' sets, the caller's uploads, and the searches over them."""

    def __init__(self, now: TimeSource, api_key: str) -> None:
        super().__init__(now)
        self.api_key = api_key
        self.is_start_inclusive = True
        self.filters_status = True
        self.wraps_result = True
        self.timestamps_uploads = True
        self.echoes_uploads = False
        self.order: Literal["oldest first", "newest first", "arrival"] = "oldest first"
        self.max_page_size: int | None = None  # a longer page is silently truncated
        self.timeout_row_threshold: int | None = None  # a page of more sets gets a 504
        self.rejected_set_ids: set[str] = set()
        self.uploads: deque[Record] = deque(maxlen=5000)
        self.write_count = 0
        self._current = self._served = SetTable({})
        self._row_id_counter = count()
        # Keyed by the id() of a shared record, or by the set ID of an upload.
        self._row_id_by_key: dict[int | str, int] = {}

    @property
    def own_sets(self) -> dict[str, Record]:
        return {
            row.record["set_id"]: row.record
            for row in self._current.rows.values()
            if row.scope == "own"
        }

    def deploy_set(
        self,
        positions: Sequence[Position],
        at: float,
        updated_at: float | None = None,
        trap_ids: Sequence[str] = (),
        **fields: Any,
    ) -> Record:
        """Publish another manufacturer's set. `updated_at` back-dates its update time."""
        traps = [
            {
                "trap_id": trap_ids[index] if index < len(trap_ids) else str(uuid.uuid4()),
                "sequence": index + 1,
                "latitude": latitude,
                "longitude": longitude,
                "status": "deployed",
                "deploy_datetime_utc": format_timestamp(at),
                "surface_datetime_utc": format_timestamp(at),
                "retrieved_datetime_utc": None,
                "accuracy": "gps",
                "release_type": "timed",
                "is_on_end": index in (0, len(positions) - 1),
            }
            for index, (latitude, longitude) in enumerate(positions)
        ]
        record = {
            "set_id": str(uuid.uuid4()),
            "vessel_id": "sandbox-vessel",
            "deployment_type": "trawl" if len(traps) > 1 else "single",
            "traps_in_set": len(traps),
            "trawl_path": None,
            "share_with": ["Earth_Ranger"],
            "traps": traps,
        }
        return self.publish_set(record | fields, updated_at)

    def retrieve_set(
        self,
        record: Record,
        at: float,
        updated_at: float | None = None,
        trap_count: int | None = None,
    ) -> Record:
        """`trap_count` leaves all but that many traps marked as deployed."""
        for trap in record["traps"][:trap_count]:
            trap.update(status="retrieved", retrieved_datetime_utc=format_timestamp(at))
        return self.publish_set(record, updated_at)

    def publish_set(self, record: Record, updated_at: float | None = None) -> Record:
        self._put_row(id(record), _build_shared_row(record, updated_at or self.now()))
        return record

    def delete_set(self, record: Record) -> None:
        self._current.put_row(self._row_id_by_key.pop(id(record)), None)

    def store_upload(self, record: Record, at: float | None = None) -> None:
        """Store one of the caller's uploads, with the update time `at` if it is given."""
        if at:
            updated = int(at)
        elif self.timestamps_uploads:
            updated = int(self.now())
        else:
            updated = int(parse_timestamp(record["when_updated_utc"]))
        stored_record = {**record, "when_updated_utc": format_timestamp(updated)}
        self._put_row(record["set_id"], _Row(updated, stored_record, "own"))

    def delete_upload(self, set_id: str) -> None:
        self._current.put_row(self._row_id_by_key.pop(set_id), None)

    def take_snapshot(self) -> SetTable:
        return SetTable(copy.deepcopy(self._current.rows))

    def serve_snapshot(self, snapshot: SetTable) -> None:
        """Serve search_hub from an earlier copy of the data, until `serve_current`."""
        self._served = snapshot

    def report_all_hauled(self) -> None:
        """Serve every shared live set as hauled, with no haul time, until `serve_current`."""
        rows = dict(self._current.rows)
        for _, row_id in self._current.list_by_update_time("shared", live_only=True):
            record = rows[row_id].record
            traps = [
                {**trap, "status": "retrieved", "retrieved_datetime_utc": None}
                for trap in record["traps"]
            ]
            rows[row_id] = _build_shared_row({**record, "traps": traps}, self.now())
        self._served = SetTable(rows)

    def serve_nothing(self) -> None:
        """Serve no sets from search_hub, as for a key that sees none, until `serve_current`."""
        self._served = SetTable({})

    def serve_current(self) -> None:
        self._served = self._current

    @override
    def handle(self, request: Request, path: str) -> Response:
        if request.method != "POST" or path not in (
            "api/search_hub/",
            "api/search_own/",
            "api/upload_deployments/",
        ):
            return build_json_response(404, {"detail": "Not Found"})
        body = json.loads(request.content)
        if body.get("api_key") != self.api_key:
            return build_json_response(401, {"detail": f"No such api_key: {body.get('api_key')}"})
        if "upload" in path:
            return self._handle_upload(body["sets"])
        if "own" in path:
            return self._handle_search(self._current, "own", body)
        return self._handle_search(self._served, "all" if self.echoes_uploads else "shared", body)

    def _put_row(self, key: int | str, row: _Row) -> None:
        self._current.put_row(self._row_id_by_key.setdefault(key, next(self._row_id_counter)), row)

    def _handle_search(self, table: SetTable, scope: Scope, body: Record) -> Response:
        live_only = self.filters_status and body.get("status") == "deployed"
        entries = table.list_by_update_time(scope, live_only)
        bisect_start = bisect_left if self.is_start_inclusive else bisect_right
        first_index = bisect_start(
            entries, parse_timestamp(body["start_datetime_utc"]), key=itemgetter(0)
        )
        page_size = min(body["max_sets"], self.max_page_size or body["max_sets"])
        if self.order == "oldest first":
            page = entries[first_index : first_index + page_size]
        elif self.order == "newest first":
            page = entries[max(first_index, len(entries) - page_size) :][::-1]
        else:
            page = heapq.nsmallest(page_size, entries[first_index:], key=itemgetter(1))
        if self.timeout_row_threshold is not None and len(page) > self.timeout_row_threshold:
            return _build_timeout_response()
        self.rows_served += len(page)
        envelope = {
            "format_version": 0.1,
            "as_of_utc": format_timestamp(self.now()),
            "api_key": self.api_key,
        }
        return build_json_response(
            200,
            {**envelope, "sets": [table.rows[row_id].record for _, row_id in page]},
            _SECONDS_PER_ROW * len(page),
        )

    def _handle_upload(self, records: list[Record]) -> Response:
        if len(records) > 5:
            return _build_timeout_response()
        if not all(_is_valid_trap(trap) for record in records for trap in record["traps"]):
            return build_json_response(
                422, {"detail": [{"msg": "A trap is invalid", "input": {"api_key": self.api_key}}]}
            )
        self.uploads += records
        self.write_count += len(records)
        accepted = [record for record in records if record["set_id"] not in self.rejected_set_ids]
        for record in accepted:
            self.store_upload(record)
        result = {
            "acknowledged": True,
            "trap_count": sum(len(record["traps"]) for record in accepted),
            "failed_sets": [record["set_id"] for record in records if record not in accepted],
        }
        return build_json_response(
            200,
            {"result": result} if self.wraps_result else result,
            _SECONDS_PER_UPLOADED_SET * len(records),
        )


def _build_shared_row(record: Record, at: float) -> _Row:
    record["when_updated_utc"] = format_timestamp(int(at)).replace("+00:00", "Z")
    return _Row(int(at), record, "shared")


def _build_timeout_response() -> Response:
    return Response(504, html="<html>Gateway Timeout</html>")


def _has_deployed_trap(record: Record) -> bool:
    traps = record.get("traps")
    if not isinstance(traps, list):
        return False
    statuses = [trap.get("status") for trap in traps if isinstance(trap, dict)]
    return any(str(status).strip().lower() == "deployed" for status in statuses)


def _is_valid_trap(trap: Record) -> bool:
    required_fields = ("latitude", "longitude", "deploy_datetime_utc", "release_type")
    has_valid_lengths = (
        32 <= len(trap["trap_id"]) <= 38 and len(trap.get("serial_number") or "") <= 32
    )
    return has_valid_lengths and all(trap.get(name) is not None for name in required_fields)
