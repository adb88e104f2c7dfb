"""Selection of the sets that an operator's haul applies to. It writes nothing.

The haul is planned on every selected connection, and any set that a source may still have deployed
is left out.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from app.actions.operations.sync import get_run_error
from app.actions.runner import Runner
from app.domain.ids import parse_uuid
from app.domain.issues import Issue, IssueCode
from app.domain.model import Change, ChangeType, GearSet, get_serials
from app.domain.reasons import SKIPPED_RECORD_REASONS, Reason
from app.domain.resolver import (
    SetQuery,
    list_device_ids,
    list_lookup_keys,
    normalize_name,
    resolve_deployment,
)
from app.domain.times import DAY
from app.errors import ConfigurationError, NotFoundError
from app.monitoring.source_data import detect_missing_source_data
from app.reconcile.request import DryRunRequest
from app.reconcile.results import RunResult, TargetResult
from app.transport.concurrency import map_concurrently

# With any other reason, the source may have the set deployed.
_NOT_DEPLOYED_REASONS = (
    Reason.MANUAL_HAUL,
    Reason.RETRIEVED,
    Reason.DELETED,
    Reason.SUPERSEDED,
    Reason.NOT_DEPLOYED,
    Reason.OTHER_MANUFACTURER,
    Reason.OWN_UPLOAD,
    Reason.OVERRIDE_HIDE,
    Reason.HIDDEN,
    Reason.EXCLUDED,
    Reason.EXCLUDED_NOT_DEPLOYED,
)
_MAX_QUOTED_SETS = 20


@dataclass(frozen=True)
class HaulSelection:
    previews: list[RunResult]  # the dry runs of the haul
    excluded: list[Issue]  # the sets that stay live, and why


class HaulSelector:
    """Selects sets on `connection_ids` that were deployed at least `min_age_days` ago."""

    def __init__(
        self, runner: Runner, connection_ids: Sequence[str], min_age_days: float | None
    ) -> None:
        self._runner = runner
        self._connection_ids = connection_ids
        self._min_age_days = min_age_days

    async def select_named_sets(self, names: Sequence[str]) -> HaulSelection:
        """One set that cannot be hauled fails the whole list, since it shows that it is wrong."""
        # A pasted list may have commas, and the hub's IDs need not be UUIDs.
        names = [SetQuery(name.strip().removesuffix(",")).text for name in names]
        names_by_id = {str(parse_uuid(name) or name.lower()): name for name in names}
        previews = await self._plan_hauls(self._connection_ids, names_by_id)

        set_ids = names_by_id.keys() & _get_known_set_ids(previews)
        other_names = [name for set_id, name in names_by_id.items() if set_id not in set_ids]
        if other_names:
            set_ids |= _resolve_live_sets(other_names, previews)
            previews = await self._plan_hauls(self._connection_ids, set_ids)

        protected = await self._find_protected_sets(previews)
        if protected:
            messages = [f"Set {issue.name} stays: {issue.message}." for issue in protected]
            raise ConfigurationError(_join_messages(messages))
        hauls = [change for _, change in iter_hauls(previews)]
        unknown_ids = sorted(set_ids - {change.gear.id for change in hauls})
        if unknown_ids:
            raise NotFoundError(_join_messages(list(map(_describe_unknown_set, unknown_ids))))
        return await self._exclude_sets(previews, set_ids, self._find_recent_sets(hauls))

    async def select_orphaned_sets(self, force: bool) -> HaulSelection:
        requests = [
            DryRunRequest(connection_id, forces_history=True, is_quiet=True)
            for connection_id in self._connection_ids
        ]
        results = await self._execute_dry_runs(requests)
        if not force:
            await self._require_source_data(results)

        targets = [target for result in results for target in result.targets]
        orphaned = [change for target in targets for change in target.orphaned_sets]
        recent = self._find_recent_sets(orphaned)
        set_ids = {change.gear.id for change in orphaned} - {issue.name for issue in recent}
        previews = await self._plan_hauls(self._connection_ids, set_ids)
        protected = await self._find_protected_sets(previews)
        selection = await self._exclude_sets(previews, set_ids, protected)
        return HaulSelection(selection.previews, recent + protected)

    async def _require_source_data(self, results: Sequence[RunResult]) -> None:
        for result in results:
            missing = await detect_missing_source_data(result, self._runner.store)
            if missing:
                raise ConfigurationError(
                    f"{result.connection_name}: {missing.message} These sets may still be "
                    "deployed, so nothing was changed. If you know that they are not, add --force."
                )

    async def _exclude_sets(
        self, previews: list[RunResult], set_ids: set[str], excluded: list[Issue]
    ) -> HaulSelection:
        if excluded:
            remaining_ids = set_ids - {issue.name for issue in excluded}
            previews = await self._plan_hauls(self._connection_ids, remaining_ids)
        return HaulSelection(previews, excluded)

    async def _plan_hauls(
        self, connection_ids: Sequence[str], set_ids: Iterable[str]
    ) -> list[RunResult]:
        haul_set_ids = frozenset(set_ids)
        if not haul_set_ids:
            return []
        requests = [
            DryRunRequest(connection_id, haul_set_ids=haul_set_ids, is_quiet=True)
            for connection_id in connection_ids
        ]
        return await self._execute_dry_runs(requests)

    async def _execute_dry_runs(self, requests: Sequence[DryRunRequest]) -> list[RunResult]:
        """Raises on any failure, as a source that was not read might report a set as deployed."""
        results = await map_concurrently(self._runner.execute, requests)
        for result in results:
            if error := get_run_error(result):
                raise type(error)(f"{result.connection_name}: {error} Nothing was changed.")
        return results

    async def _find_protected_sets(self, previews: Sequence[RunResult]) -> list[Issue]:
        """Return the sets that a source may have deployed."""
        # An upload that no site has may be the gear of a connection that is not selected.
        upload_ids = {
            change.gear.id for target, change in iter_hauls(previews) if not target.is_site
        }
        active_ids = await self._runner.connections.list_active_ids() if upload_ids else []
        other_ids = [key for key in active_ids if key not in self._connection_ids]
        other_previews = await self._plan_hauls(other_ids, upload_ids)

        issues: dict[str, Issue] = {}
        for preview in (*previews, *other_previews):
            for change in _iter_site_changes(preview):
                if change.reason not in _NOT_DEPLOYED_REASONS:
                    issues[change.gear.id] = _explain_protection(change, preview.source_name)
            # Connections with one API key see each other's uploads, but not each other's sites.
            for skip in preview.upload.skips if preview.upload else ():
                if skip.gear.id in upload_ids and _is_live_on_site(skip):
                    site_name = skip.gear.site or preview.connection_name
                    issues.setdefault(skip.gear.id, _explain_protection(skip, site_name))
        return list(issues.values())

    def _find_recent_sets(self, changes: Iterable[Change]) -> list[Issue]:
        if self._min_age_days is None:
            return []
        latest_time = self._runner.clock.now() - self._min_age_days * DAY
        recent = {
            change.gear.id: change for change in changes if get_deploy_time(change) > latest_time
        }
        values = {"days": self._min_age_days}
        return [
            Issue(IssueCode.TOO_RECENT, set_id, values, serials=tuple(change.serials))
            for set_id, change in recent.items()
        ]


def iter_hauls(previews: Iterable[RunResult]) -> Iterator[tuple[TargetResult, Change]]:
    for preview in previews:
        for target in preview.targets:
            for change in target.planned_changes:
                if change.change_type is ChangeType.HAUL:
                    yield target, change


def get_deploy_time(change: Change) -> int:
    gear = change.current or change.gear
    return gear.deployed or gear.updated


def _iter_site_changes(preview: RunResult) -> Iterator[Change]:
    """Yield the changes and skips of the sets to haul, on each site."""
    for site in preview.sites:
        for change in (*site.skips, *site.planned_changes):
            if change.gear.id in preview.request.haul_set_ids:
                yield change


def _is_live_on_site(upload_skip: Change) -> bool:
    """A set that no site has is represented by the hub's own copy."""
    return upload_skip.gear.is_live and upload_skip.gear is not upload_skip.current


def _explain_protection(change: Change, source_name: str) -> Issue:
    if change.reason in (Reason.KEPT, Reason.OVERRIDE_KEEP):
        code = IssueCode.KEPT_BY_OVERRIDE
    elif change.reason in SKIPPED_RECORD_REASONS:
        code = IssueCode.POSSIBLY_DEPLOYED
    else:
        code = IssueCode.STILL_DEPLOYED
    values = {"detail": change.reason_text, "source": source_name}
    return Issue(code, change.gear.id, values, serials=tuple(change.serials))


def _get_known_set_ids(previews: Sequence[RunResult]) -> set[str]:
    """Return the IDs to haul that a target has live, or that a source has deployed."""
    set_ids = {change.gear.id for _, change in iter_hauls(previews)}
    for preview in previews:
        for change in _iter_site_changes(preview):
            if change.reason not in _NOT_DEPLOYED_REASONS:
                set_ids.add(change.gear.id)
    return set_ids


def _resolve_live_sets(names: Sequence[str], previews: Sequence[RunResult]) -> set[str]:
    """Return the IDs of the live sets that `names` identify by serial or by device ID."""
    queries = [SetQuery(name) for name in names]
    keys = {key for query in queries for key in query.lookup_keys}
    sets_by_key: dict[str, list[GearSet]] = defaultdict(list)
    for gear in _iter_own_live_sets(previews):
        gear_keys = list_lookup_keys(gear.id, get_serials(gear), list_device_ids(gear))
        gear_keys.add(normalize_name(gear.display_id or gear.id))
        for key in gear_keys & keys:
            sets_by_key[key].append(gear)

    set_ids: set[str] = set()
    unknown_names = []
    for query in queries:
        candidates = [gear for key in query.lookup_keys for gear in sets_by_key[key]]
        try:
            set_ids.update(gear.id for gear in resolve_deployment(query.text, candidates))
        except NotFoundError:
            unknown_names.append(query.text)
    if unknown_names:
        raise NotFoundError(_join_messages(list(map(_describe_unknown_set, unknown_names))))
    return set_ids


def _iter_own_live_sets(previews: Sequence[RunResult]) -> Iterator[GearSet]:
    """Yield each connection's gear on its sites, and its uploads on the hub."""
    for preview in previews:
        manufacturer = preview.manufacturer.lower()
        for target in preview.targets:
            for gear in target.current_sets.values():
                is_own = not target.is_site or gear.manufacturer.lower() == manufacturer
                if is_own and gear.is_live:
                    yield gear


def _describe_unknown_set(name: str) -> str:
    return f"No live set of these connections has the ID, serial or device ID {name!r}."


def _join_messages(messages: list[str]) -> str:
    quoted = messages[:_MAX_QUOTED_SETS]
    if len(messages) > len(quoted):
        quoted.append(f"The same applies to {len(messages) - len(quoted):,} more.")
    return " ".join([*quoted, "Nothing was changed."])
