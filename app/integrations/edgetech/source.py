"""Trap Tracker as a source.

It has no request for changes, so every run reads the whole dump. The cache holds the rows by the
digests of their bytes, so that only new rows are decoded and planned.
"""

import math
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from copy import replace
from tempfile import SpooledTemporaryFile
from typing import IO, override

import anyio
import msgspec
from xxhash import xxh3_64_hexdigest

from app.cache.indexed_cache import IndexedCache
from app.domain.ids import EDGETECH, parse_uuid
from app.domain.issues import Issue, IssueCode
from app.domain.model import Device, GearSet, SetsById, get_unit_id
from app.domain.reasons import Reason
from app.integrations.edgetech.auth import TokenManager
from app.integrations.edgetech.client import TRACKER_NAME, TrackerClient
from app.integrations.edgetech.desired_state import build_desired_sets
from app.integrations.edgetech.dump import iter_row_batches
from app.integrations.edgetech.lines import build_lines_by_unit, derive_device_id
from app.integrations.edgetech.signatures import compute_set_signature, iter_row_signatures
from app.integrations.edgetech.units import Unit, UnitIndex, get_unit_index_keys, parse_row
from app.reconcile.context import RunContext
from app.reconcile.source import DesiredState, LinkedRecords, Source
from app.transport.http import MIB

_ROWS_PER_CHECKPOINT = 20_000
_MAX_IN_MEMORY_FILE_BYTES = 64 * MIB  # a larger dump goes to an unnamed private file


class DumpCache(IndexedCache[Unit]):
    """The rows of the latest dump, by digest."""

    def __init__(self) -> None:
        super().__init__(Unit, get_unit_index_keys)
        self.requested_at = -math.inf  # of that dump, on the monotonic clock
        self.lock = anyio.Lock()  # held while a dump is loaded
        self._root_keys: dict[str, None] = {}

    @override
    def put_record(self, key: str, record: Unit, digest: int = 0) -> None:
        super().put_record(key, record, digest)
        if record.is_deployed or record.is_missing_deployed_flag or record.validation_error:
            self._root_keys[key] = None

    @override
    def remove_record(self, key: str) -> None:
        super().remove_record(key)
        self._root_keys.pop(key, None)

    @override
    def list_root_keys(self) -> list[str]:
        """Most rows are hauled units, which matter only if a live set or row has their serial."""
        return list(self._root_keys)


class TrackerSource(Source):
    """One run's view of one account's dump."""

    def __init__(
        self,
        run: RunContext,
        client: TrackerClient,
        token_manager: TokenManager,
        cache: DumpCache,
        max_polls: int,
    ) -> None:
        super().__init__(run, EDGETECH, cache)
        self._client = client
        self._token_manager = token_manager
        self._rows = cache
        self._max_polls = max_polls
        self._sets_by_searched_id: dict[str, list[GearSet]] = {}  # each search scans the fleet

    @override
    async def _update_caches(self) -> None:
        """The download holds no lock, so that an audit's delays no scheduled run."""
        requested_at = time.monotonic()
        with SpooledTemporaryFile(_MAX_IN_MEMORY_FILE_BYTES) as file:
            await self._client.download_dump(self._max_polls, file)
            async with self._run.deadline.limit_wait(TRACKER_NAME), self._rows.lock:
                if requested_at > self._rows.requested_at:
                    await self._load_dump(file)
                    self._rows.requested_at = requested_at
        self._sets_by_searched_id.clear()

    @property
    @override
    def warnings(self) -> list[Issue]:
        if not self._token_manager.has_rotated:
            return []
        values = {"detail": self._token_manager.rotation_notice}
        return [Issue(IssueCode.TOKEN_ROTATED, TRACKER_NAME, values)]

    @override
    def build_desired_state(
        self,
        records: LinkedRecords,
        current_sets: SetsById,
        device_ids: Mapping[str, str] | None = None,
    ) -> DesiredState:
        """`device_ids` are the site's own IDs for devices, by mfr ID."""
        rows: list[Unit] = list(records[0].values())
        units = UnitIndex(row for row in rows if row.key)
        now = self._run.now

        issues = [_build_invalid_row_issue(row) for row in rows if not row.key]
        issues += _find_issues(units, current_sets, self._run.window_start)
        future_dated_keys = [
            unit.serial.upper()
            for unit in units.by_key.values()
            if now < unit.latest_time < math.inf
        ]
        return DesiredState(
            list(build_desired_sets(units, current_sets, device_ids or {}, now)),
            [replace(issue, record_key=issue.name.upper()) for issue in issues],
            future_dated_keys,
        )

    @override
    def describe_records(self, records: LinkedRecords) -> Iterator[GearSet]:
        units = UnitIndex(row for row in records[0].values() if row.key)
        yield from build_desired_sets(units, {}, {}, self._run.now)
        for unit in units.by_key.values():
            if not unit.is_in_water:
                yield _build_undeployed_set(unit)

    @override
    def search_sets(self, text: str) -> Iterator[GearSet]:
        """Set and device IDs are derived, so no row contains one."""
        if parse_uuid(text) is None:
            return super().search_sets(text)
        searched_id = str(parse_uuid(text))
        if searched_id not in self._sets_by_searched_id:
            self._sets_by_searched_id[searched_id] = [
                gear
                for gear in self.iter_all_sets()
                if searched_id in (gear.id, *(device.id for device in gear.devices))
            ]
        return iter(self._sets_by_searched_id[searched_id])

    @override
    def _compute_set_signature(self, gear: GearSet) -> int:
        return compute_set_signature(gear)

    @override
    def _iter_record_signatures(self) -> Iterator[tuple[str, int | None]]:
        return iter_row_signatures(self._rows, self._run.now)

    async def _load_dump(self, file: IO[bytes]) -> None:
        """Other runs plan from the cache, so new rows wait, packed, until the dump proves whole."""
        cache = self._rows
        deadline = self._run.deadline
        unseen_digests = set(cache)
        new_rows: dict[str, bytes] = {}
        for rows in iter_row_batches(file):
            digests = list(map(xxh3_64_hexdigest, rows))
            cached_digests = unseen_digests.intersection(digests)
            unseen_digests -= cached_digests
            if len(cached_digests) < len(digests):
                for digest, raw in zip(digests, rows, strict=True):
                    if digest not in cache and digest not in new_rows:
                        new_rows[digest] = msgspec.msgpack.encode(parse_row(raw))
            await deadline.checkpoint()

        while new_rows:
            digest, packed = new_rows.popitem()
            cache.put_record(digest, msgspec.msgpack.decode(packed, type=Unit))
            if new_rows and len(new_rows) % _ROWS_PER_CHECKPOINT == 0:
                await deadline.checkpoint()
        for digest in unseen_digests:
            cache.remove_record(digest)


def _build_invalid_row_issue(unit: Unit) -> Issue:
    values: dict[str, str | float] = {"detail": unit.validation_error or ""}
    if unit.is_invalid_and_undeployed:
        values["is_deployed"] = False
    return Issue(Reason.INVALID_RECORD, unit.serial, values, is_skipped_record=True)


def _find_issues(units: UnitIndex, current_sets: SetsById, window_start: int) -> Iterator[Issue]:
    deployed_by_serial: dict[str, list[Unit]] = defaultdict(list)
    for unit in units.by_key.values():
        if unit.validation_error:
            yield _build_invalid_row_issue(unit)
        elif unit.is_missing_deployed_flag and unit.latest_time >= window_start:
            yield Issue(IssueCode.MISSING_DEPLOYED_FLAG, unit.serial, is_skipped_record=True)
        elif unit.is_in_water:
            deployed_by_serial[unit.serial.upper()].append(unit)

    yield from _find_pairing_issues(units, window_start)
    shared_serials = [group for group in deployed_by_serial.values() if len(group) > 1]
    if shared_serials:
        yield from _find_account_issues(shared_serials, current_sets, window_start)


def _find_pairing_issues(units: UnitIndex, window_start: int) -> Iterator[Issue]:
    paired_units = UnitIndex(unit for unit in units.by_key.values() if unit.is_paired)
    for key, line in build_lines_by_unit(paired_units).items():
        first, *partners = line.units
        if not partners:
            if first.is_in_line and first.latest_time >= window_start:
                yield Issue(IssueCode.PARTNER_NOT_DEPLOYED, first.serial)
        elif key == first.key and units.find_partner(partners[0], partners[0].end_unit) is first:
            yield Issue(IssueCode.CIRCULAR_PAIR, first.serial, {"partner": partners[0].serial})


def _find_account_issues(
    shared_serials: list[list[Unit]], current_sets: SetsById, window_start: int
) -> Iterator[Issue]:
    """`shared_serials` groups the deployed units that have one serial."""
    live_unit_ids = {
        get_unit_id(device)
        for gear in current_sets.values()
        if gear.is_live
        for device in gear.devices
    }
    for group in shared_serials:
        user_ids = {
            unit.user
            for unit in group
            if unit.latest_time >= window_start or unit.key.lower() in live_unit_ids
        }
        if len(user_ids) > 1:
            serial = min(unit.serial for unit in group)
            yield Issue(IssueCode.MULTIPLE_ACCOUNTS, serial, {"account_count": len(user_ids)})


def _build_undeployed_set(unit: Unit) -> GearSet:
    haul_time = max((recovery.recovered_at for recovery in unit.recoveries), default=None)
    validation_error = unit.validation_error
    deployed = max((recovery.deployed or 0 for recovery in unit.recoveries), default=0) or None
    has_no_status = unit.is_deployed is None and not (unit.is_deleted or haul_time)
    if not validation_error and (has_no_status or unit.is_missing_deployed_flag):
        validation_error = "it has no isDeployed flag"
    return GearSet(
        id="",
        manufacturer=EDGETECH,
        is_live=False,
        updated=0 if unit.validation_error else int(unit.updated),
        devices=(Device(derive_device_id(unit.key), unit.key, None, deployed, serial=unit.serial),),
        hauled=haul_time,
        validation_error=validation_error,
    )
