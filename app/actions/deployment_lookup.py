"""Finding the deployment that an operator names, at the source, on the sites and in the journal."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from app.actions.runner import Runner
from app.domain.ids import is_same_manufacturer, parse_uuid
from app.domain.model import ChangeType, GearSet, get_hardware_ids, get_link_keys
from app.domain.override_binding import Binding, bind_deployment, restore_positions
from app.domain.overrides import is_same_deployment
from app.domain.reasons import Reason
from app.domain.resolver import SetQuery, resolve_deployment
from app.domain.times import MINUTE
from app.errors import NotFoundError, SyncError
from app.integrations.earthranger.site import Site
from app.integrations.earthranger.target import SiteTarget
from app.reconcile.blocked import BlockedChangeStore
from app.reconcile.queries import FetchChanges
from app.reconcile.request import DryRunRequest
from app.reconcile.source import Source
from app.storage.journal import Journal, JournalEntry
from app.storage.journal_reader import JournalReader
from app.transport.concurrency import capture_error, map_concurrently

_MAX_JOURNAL_SETS = 20  # the latest sets of a serial that are fetched from the sites


@dataclass(frozen=True)
class FoundDeployment:
    """One deployment of a connection's own gear."""

    connection_id: str
    binding: Binding
    reports: Sequence[GearSet]  # the source's, of the deployment's devices
    is_live_on_site: bool
    has_blocked_move: bool
    has_later_deployment: bool  # of one of its devices, in the journal


async def find_deployment(runner: Runner, connection_id: str, text: str) -> FoundDeployment:
    """Read afresh. Raises NotFoundError, AmbiguousSetError, or the error of a failed read."""
    query = SetQuery(text)
    request = DryRunRequest(connection_id, search=query.search_text, forces_history=True)
    async with runner.open_handler(request) as (run, handler):
        source = handler.source
        if source is None:
            raise NotFoundError(f"{run.connection.name} downloads no gear, so it has no overrides.")
        targets = [target for target in handler.targets if isinstance(target, SiteTarget)]
        sites, read_error = await _read_sites(targets)
        journal = _SiteJournal(runner.journal, runner.journal_reader, run.connection.id, sites)
        source_sets = list(source.search_sets(query.search_text))
        set_ids = {gear.id for gear in source_sets} | await journal.find_set_ids([text])
        if typed_id := parse_uuid(text):
            set_ids.add(str(typed_id))
        search_keys = [key for site in sites for key in site.cache.search_keys(query.search_text)]
        site_sets = await _fetch_site_sets(sites, source, {*set_ids, *search_keys}, ())
        try:
            gear = _select_deployment(text, site_sets, source_sets)
        except NotFoundError as error:
            raise read_error or error from None  # an unread site may have the set

        # Other sites may have the deployment under other IDs.
        mfr_ids = [device.mfr_id or device.id for device in gear.devices]
        set_ids = {gear.id} | await journal.find_set_ids(mfr_ids)
        site_sets = await _fetch_site_sets(sites, source, set_ids, get_link_keys(gear))
        reports = source.find_linked_sets({gear.id, *get_link_keys(gear)})
        copies = bind_deployment(gear, site_sets, reports, run.now).site_copies
        # The hub reuses a set ID, so a site's copy may be an earlier deployment.
        same_deployment = [copy for copy in copies.values() if is_same_deployment(copy, gear)]
        gear = await journal.restore_last_live_set(same_deployment) or gear

        blocked = await BlockedChangeStore(run.store, run.connection.id).load()
        hardware_ids = get_hardware_ids(gear)
        return FoundDeployment(
            connection_id=run.connection.id,
            binding=bind_deployment(gear, site_sets, reports, run.now),
            reports=reports,
            is_live_on_site=any(copy.is_live for copy in copies.values()),
            has_blocked_move=any(
                change.change_type is ChangeType.MOVE
                and hardware_ids.intersection(change.hardware_ids)
                for change in blocked.entries
            ),
            has_later_deployment=await journal.has_later_deployment(gear),
        )


async def _read_sites(targets: Sequence[SiteTarget]) -> tuple[list[Site], SyncError | None]:
    """Read the source and the sites. Return the sites that responded, and the first error.

    An override finds its deployment on the other sites later, by its devices and deploy time.
    """
    queries = frozenset([FetchChanges()])
    errors = await map_concurrently(
        lambda target: capture_error(target.run_queries(queries)), targets
    )
    sites = [target.site for target, error in zip(targets, errors, strict=True) if not error]
    first_error = next(filter(None, errors), None)
    if first_error and not sites:
        raise first_error
    return sites, first_error


async def _fetch_site_sets(
    sites: Sequence[Site], source: Source, set_ids: set[str], link_keys: Collection[str]
) -> dict[str, list[GearSet]]:
    """Return each site's sets of the source's manufacturer that have these IDs or links."""
    valid_ids = set(filter(parse_uuid, set_ids))
    await map_concurrently(lambda site: site.fetch_sets(valid_ids), sites)
    sets_by_site_url = {}
    for site in sites:
        linked_ids = {key for link in link_keys for key in site.cache.get_keys_by_link(link)}
        sets_by_site_url[site.url] = [
            gear
            for gear in map(site.get_set, sorted(valid_ids | linked_ids))
            if gear
            and gear.devices
            and is_same_manufacturer(gear.manufacturer, source.manufacturer)
        ]
    return sets_by_site_url


def _select_deployment(
    text: str, sets_by_site_url: dict[str, list[GearSet]], source_sets: Sequence[GearSet]
) -> GearSet:
    """Prefer a site's copy, which is what the operator has seen."""
    site_sets = [gear for sets in sets_by_site_url.values() for gear in sets]
    own_sets = [
        gear
        for gear in source_sets
        if gear.devices and not gear.validation_error and gear.cause is not Reason.OWN_UPLOAD
    ]
    matches = resolve_deployment(text, [*site_sets, *own_sets])
    # A site does not show the hub's serials, so the match may be the source's copy.
    matching_ids = {gear.id for gear in matches}
    copies = [gear for gear in site_sets if gear.id in matching_ids]
    is_live = matches[0].is_live
    preferred = [gear for gear in copies if gear.is_live or not is_live]
    return max(preferred or matches, key=lambda gear: (gear.is_live, gear.deployed or 0))


class _SiteJournal:
    """The writes that one connection's sites have accepted."""

    def __init__(
        self, journal: Journal, reader: JournalReader, connection_id: str, sites: Sequence[Site]
    ) -> None:
        self._journal = journal
        self._reader = reader
        self._connection_id = connection_id
        self._site_names = {site.name for site in sites}
        self._entries_by_name: dict[str, list[JournalEntry]] = {}

    async def find_set_ids(self, names: Sequence[str]) -> set[str]:
        entries = await self._list_entries(names)
        latest_first = list(dict.fromkeys(entry.set_id for entry in reversed(entries)))
        return set(latest_first[:_MAX_JOURNAL_SETS])

    async def restore_last_live_set(self, copies: Sequence[GearSet]) -> GearSet | None:
        """Return one of `copies` at its last live positions. A haul can overwrite a site's."""
        for entry in reversed(await self._list_entries([gear.id for gear in copies])):
            for gear in copies:
                is_this_deployment = gear.id == entry.set_id and entry.at >= (gear.deployed or 0)
                if is_this_deployment:
                    positions = entry.after or entry.before
                    return restore_positions(gear, positions, entry.device_ids)
        return None

    async def has_later_deployment(self, gear: GearSet) -> bool:
        """The hub's history cannot be searched by trap, so it may not reveal a hauled successor."""
        entries = await self._list_entries([device.id for device in gear.devices])
        return any(
            entry.change_type == ChangeType.DEPLOY
            and entry.set_id != gear.id
            and entry.event_at > (gear.deployed or entry.event_at) + MINUTE
            for entry in entries
        )

    async def _list_entries(self, names: Sequence[str]) -> list[JournalEntry]:
        """Return the entries of the sets that `names` match, oldest first."""
        await self._journal.flush()
        for name in names:
            if name not in self._entries_by_name:
                self._entries_by_name[name] = await self._reader.list_set_entries(name)
        entries = [
            entry
            for name in dict.fromkeys(names)
            for entry in self._entries_by_name[name]
            if entry.is_accepted
            and entry.connection_id == self._connection_id
            and entry.destination in self._site_names
        ]
        return sorted(entries, key=lambda entry: entry.at)
