"""Exemptions from the sync window: evidence that gear with an old record is really deployed.

Sources keep rows that have said "deployed" for years, so the planner creates no gear from before
the window. It exempts gear that this connection recently hauled, and gear that is live on another
of its sites.
"""

from collections.abc import Callable, Iterable, Sequence

import anyio

from app.domain.ids import is_same_manufacturer
from app.domain.model import GearSet, get_link_keys
from app.domain.routing import has_same_deployment
from app.domain.times import DAY
from app.integrations.earthranger.site import Site, is_test_site
from app.reconcile.context import MIN_SYNC_WINDOW_SECONDS, RunContext
from app.storage.lease import Lease
from app.storage.typed_store import compute_fingerprint
from app.transport.concurrency import capture_error, map_concurrently

type HaulTimesByKey = dict[str, tuple[int, int]]
"""The deploy time and the haul time of each hauled set, by its identity keys."""

_MAX_STORED_HAULS = 10_000
_WINDOW_MARGIN_SECONDS = 7 * DAY
_OTHER_SITES_TIMEOUT_SECONDS = 2


class SyncWindowExemptions:
    """For one site in one run. `get_identity_keys` says what makes two sets the same gear."""

    def __init__(
        self,
        run: RunContext,
        site: Site,
        sites: Sequence[Site],
        get_identity_keys: Callable[[GearSet], Iterable[str]],
    ) -> None:
        self._run = run
        self._site = site
        self._sites = sites
        self._get_identity_keys = get_identity_keys
        self._other_production_sites = [
            other for other in sites if other is not site and not is_test_site(other.name)
        ]
        self._hauled_keys: set[str] = set()
        self._hauled_deploy_times: dict[str, int] = {}  # of the sets hauled on this site
        self._has_waited = False

    @property
    def has_unread_sites(self) -> bool:
        """Whether `wait_for_other_sites` could reveal an exemption, as in a new process."""
        return not self._has_waited and bool(self._select_unread_sites())

    async def wait_for_other_sites(self) -> None:
        self._has_waited = True
        with anyio.move_on_after(_OTHER_SITES_TIMEOUT_SECONDS):
            for site in self._select_unread_sites():
                await capture_error(site.poll())  # that site's own target reports a failure

    async def load_hauls(self) -> None:
        hauls_by_site = await map_concurrently(self.load_site_hauls, self._sites)
        for site, hauls in zip(self._sites, hauls_by_site, strict=True):
            self._hauled_keys.update(hauls)
            if site is self._site:
                self._hauled_deploy_times |= {key: times[0] for key, times in hauls.items()}

    async def load_site_hauls(self, site: Site) -> HaulTimesByKey:
        hauls = await self._run.load_state(_get_state_name(site), dict[str, tuple[int, int]]) or {}
        earliest_haul_time = self._run.now - MIN_SYNC_WINDOW_SECONDS
        return {key: times for key, times in hauls.items() if times[1] >= earliest_haul_time}

    async def record_hauls(self, sets: Sequence[GearSet], lease: Lease) -> None:
        """Call before they are sent, so that a crash cannot lose a unit before its redeploy."""
        if not sets:
            return
        hauls = await self.load_site_hauls(self._site)
        for gear in sets:
            keys = list(self._get_identity_keys(gear))
            hauls |= dict.fromkeys(keys, (gear.deployed or 0, self._run.now))
            self._hauled_keys.update(keys)
            self._hauled_deploy_times |= dict.fromkeys(keys, gear.deployed or 0)
        ranked = sorted(hauls.items(), key=lambda item: self._rank_haul(*item[1]), reverse=True)
        state_name = _get_state_name(self._site)
        await self._run.save_state(state_name, dict(ranked[:_MAX_STORED_HAULS]), lease)

    def is_recently_hauled(self, gear: GearSet) -> bool:
        return not self._hauled_keys.isdisjoint((gear.id, *self._get_identity_keys(gear)))

    def was_hauled_here(self, gear: GearSet) -> bool:
        """Return whether this connection hauled the same deployment on this site."""
        return has_same_deployment(gear, self._get_identity_keys(gear), self._hauled_deploy_times)

    def is_live_elsewhere(self, gear: GearSet) -> bool:
        return any(self._is_live_on_site(site, gear) for site in self._other_production_sites)

    def _select_unread_sites(self) -> list[Site]:
        return [site for site in self._other_production_sites if site.cache.polled_at is None]

    def _rank_haul(self, deploy_time: int, haul_time: int) -> tuple[bool, int]:
        """Highest are the latest hauls of gear that needs the exemption, then the oldest gear."""
        is_old = deploy_time < self._run.window_start + _WINDOW_MARGIN_SECONDS
        return is_old, haul_time if is_old else -deploy_time

    def _is_live_on_site(self, site: Site, gear: GearSet) -> bool:
        set_ids = [gear.id]
        for link_key in get_link_keys(gear):
            set_ids += site.cache.get_keys_by_link(link_key)
        identity_keys = set(self._get_identity_keys(gear))
        return any(
            is_same_manufacturer(other.manufacturer, gear.manufacturer)
            and not identity_keys.isdisjoint(self._get_identity_keys(other))
            for other in filter(None, map(site.cache.get, set_ids))
        )


def _get_state_name(site: Site) -> str:
    return f"hauls:{compute_fingerprint(site.url)}"
