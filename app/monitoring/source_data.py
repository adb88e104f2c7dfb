"""Detects a source that responds, but has lost or invalidated most of a connection's live sets."""

from collections.abc import Collection
from dataclasses import dataclass

from msgspec import Struct

from app.domain.ids import is_same_manufacturer
from app.domain.model import ChangeType
from app.domain.reasons import STABLE_REASONS, Reason
from app.domain.times import DAY
from app.monitoring.findings import iter_skipped_records, may_be_live
from app.monitoring.records import MissingSourceData
from app.reconcile.context import open_connection_store
from app.reconcile.request import ActionRole
from app.reconcile.results import RunResult, TargetResult
from app.storage.base import Store

_STATE_NAME = "missing_sets"
_MAJORITY_THRESHOLD = 10  # more sets than this, and over half
_MIN_COUNT_IF_ALL = 5
_EXEMPT_AFTER_SECONDS = DAY


class _StoredState(Struct, frozen=True):
    # For each orphaned or skipped set, since when it has been so with the condition inactive.
    missing_since: dict[str, int] = {}
    # A source does not list these as live, so only a run that reads the history sees them again.
    unknown_status_ids: frozenset[str] = frozenset()


@dataclass(frozen=True)
class _MissingSets:
    orphaned_ids: set[str]
    skipped_ids: set[str]
    unknown_status_ids: set[str]
    ids_by_site: dict[str, set[str]]

    @property
    def all_ids(self) -> set[str]:
        return self.orphaned_ids | self.skipped_ids | self.unknown_status_ids


async def detect_missing_source_data(result: RunResult, store: Store) -> MissingSourceData | None:
    """Return the condition that the plan of `result` shows, if any. It writes nothing."""
    state_store = open_connection_store(store, result.request.connection_id)
    stored = await state_store.load(_STATE_NAME, _StoredState) or _StoredState()
    return _evaluate_condition(result, _find_missing_sets(result, stored), stored.missing_since)


async def track_missing_source_data(result: RunResult, store: Store) -> MissingSourceData | None:
    """Like `detect_missing_source_data`, and store since when each set has been missing."""
    state_store = open_connection_store(store, result.request.connection_id)
    stored = await state_store.load(_STATE_NAME, _StoredState) or _StoredState()
    missing = _find_missing_sets(result, stored)
    condition = _evaluate_condition(result, missing, stored.missing_since)

    now = result.started_at
    missing_since = {key: min(now, stored.missing_since.get(key, now)) for key in missing.all_ids}
    if not _has_read_every_site(result):  # the others may still have missing sets
        missing_since = stored.missing_since | missing_since
    if condition:
        missing_since = {key: missing_since[key] for key in _select_exempt_ids(missing_since, now)}
    state = _StoredState(missing_since, frozenset(missing.unknown_status_ids))
    if state != stored:
        await state_store.save(_STATE_NAME, state)
    return condition


def _has_read_every_site(result: RunResult) -> bool:
    return all(site.has_snapshot or site.exclusion_reason for site in result.sites)


def _find_unknown_status_ids(result: RunResult, stored: _StoredState) -> set[str]:
    """Return those that this run read, and the earlier ones that it has not seen corrected."""
    set_ids = set(stored.unknown_status_ids)
    if result.role is ActionRole.DAILY and _has_read_every_site(result):
        set_ids.clear()
    for site in result.sites:
        set_ids = {set_id for set_id in set_ids if set_id not in site.current_sets}
        set_ids.difference_update(change.gear.id for change in site.changes)
    for site in result.sites:
        set_ids.update(
            skip.gear.id for skip in site.skips if skip.gear.cause is Reason.UNKNOWN_STATUS
        )
    return set_ids


def _find_missing_sets(result: RunResult, stored: _StoredState) -> _MissingSets:
    missing = _MissingSets(set(), set(), _find_unknown_status_ids(result, stored), {})
    for site in result.sites:
        orphaned_ids = {change.gear.id for change in site.orphaned_sets}
        skipped = [record for record in iter_skipped_records(site) if record.may_be_live]
        # An invalid unit is reported by its serial, and again through the set that it belongs to.
        set_serials = {
            serial for record in skipped if record.set_id for serial in record.issue.serials
        }
        skipped_ids = {
            record.set_id or record.issue.name
            for record in skipped
            if record.set_id or record.issue.name not in set_serials
        }
        # The site withholds these, and the source's records of them may be intact.
        skipped_ids.difference_update(
            skip.gear.id for skip in site.skips if skip.gear.cause is Reason.UNREADABLE_GROUP
        )
        missing.orphaned_ids.update(orphaned_ids)
        missing.skipped_ids.update(skipped_ids)
        missing.ids_by_site[site.name] = orphaned_ids | skipped_ids
    return missing


def _select_exempt_ids(missing_since: dict[str, int], now: int) -> set[str]:
    return {key for key, since in missing_since.items() if now - since >= _EXEMPT_AFTER_SECONDS}


def _evaluate_condition(
    result: RunResult, missing: _MissingSets, missing_since: dict[str, int]
) -> MissingSourceData | None:
    missing_ids = missing.all_ids
    counted_ids = missing_ids - _select_exempt_ids(missing_since, result.started_at)
    sites = [site for site in result.sites if site.has_snapshot]

    # This bound settles every ordinary run without a pass over the sites' sets.
    largest_site_count = max((site.live_set_count for site in sites), default=0)
    if not _exceeds_threshold(len(counted_ids), max(0, largest_site_count - len(missing_ids))):
        return None
    live_ids = {key for site in sites for key in _list_live_ids(site, result.manufacturer)}
    intact_count = len(live_ids - missing_ids)
    if not _exceeds_threshold(len(counted_ids), intact_count):
        return None

    orphaned_count = len(counted_ids & missing.orphaned_ids)
    return MissingSourceData(
        since=result.started_at,
        orphaned_count=orphaned_count,
        skipped_count=len(counted_ids) - orphaned_count,
        live_count=len(counted_ids) + intact_count,
        site_names=[name for name, ids in missing.ids_by_site.items() if ids & counted_ids],
    )


def _exceeds_threshold(missing_count: int, intact_count: int) -> bool:
    if intact_count == 0:
        return missing_count >= _MIN_COUNT_IF_ALL
    return missing_count > max(_MAJORITY_THRESHOLD, intact_count)


def _list_live_ids(site: TargetResult, manufacturer: str) -> Collection[str]:
    """Return the connection's sets that are live on `site` after the run, or at the source."""
    live_ids = {
        gear.id
        for gear in site.current_sets.values()
        if gear.is_live and is_same_manufacturer(gear.manufacturer, manufacturer)
    }
    for change in site.changes:
        if may_be_live(change) and change.reason not in STABLE_REASONS:
            live_ids.add(change.gear.id)
    for change in site.effective_changes:
        if change.change_type is ChangeType.HAUL:
            live_ids.discard(change.gear.id)
    return live_ids
