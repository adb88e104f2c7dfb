"""Routing: which sites a set may be created on.

`download_to` and `site_areas` limit only creation. They never stop a move, a haul, or the return
of a deployment that the connection hauled on that site.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from msgspec import Struct

from app.domain.exclusions import ExclusionList
from app.domain.model import GearSet, SetsById, get_hardware_ids
from app.domain.reasons import Reason
from app.domain.times import MINUTE
from app.errors import InvalidRoutingError

if TYPE_CHECKING:
    from app.domain.areas import Area


class SiteArea(NamedTuple):
    """One entry of `site_areas`."""

    site_name: str
    area_text: str


class RoutingSettings(Struct, frozen=True):
    """The routing settings as configured, with sites by name."""

    download_to: tuple[str, ...] = ()
    site_areas: tuple[SiteArea, ...] = ()
    exclude: tuple[str, ...] = ()
    upload_exclude: tuple[str, ...] = ()


class SiteRoute(Struct, frozen=True, dict=True):
    """The sets that may be created on one site. Several areas act as their union."""

    is_download_target: bool = True
    area_texts: tuple[str, ...] = ()

    @property
    def is_restricted(self) -> bool:
        return not self.is_download_target or bool(self.area_texts)

    @cached_property
    def areas(self) -> list[Area]:
        return [_parse_area(text) for text in self.area_texts]

    def accepts(self, gear: GearSet) -> bool:
        """A set with no position is in no area, but is accepted so that the planner reports it."""
        if not self.is_download_target:
            return False
        if not self.area_texts:
            return True
        positions = gear.positions
        return not positions or any(area.intersects(positions) for area in self.areas)


_CLOSED_ROUTE = SiteRoute(is_download_target=False)


class Routing(Struct, frozen=True, dict=True):
    """Validated routing, with sites by URL. It is stored as the last valid routing."""

    routes_by_url: dict[str, SiteRoute] = {}
    exclude_entries: tuple[str, ...] = ()
    upload_exclude_entries: tuple[str, ...] = ()

    @cached_property
    def exclude(self) -> ExclusionList:
        return ExclusionList(self.exclude_entries)

    @cached_property
    def upload_exclude(self) -> ExclusionList:
        return ExclusionList(self.upload_exclude_entries)

    def get_route(self, site_url: str) -> SiteRoute:
        """A site that was added after the last valid routing gets nothing."""
        return self.routes_by_url.get(site_url, _CLOSED_ROUTE)


def build_routing(settings: RoutingSettings, site_urls: Sequence[tuple[str, str]]) -> Routing:
    """Validate `settings` against the sites' (name, URL) pairs. Raises InvalidRoutingError."""
    site_names = [name for name, _ in site_urls]
    for name in settings.download_to:
        _check_site_name("download_to", name, site_names)
    for name, area_text in settings.site_areas:
        if not name:
            raise InvalidRoutingError("site_areas: each entry needs the keys site and area.")
        _check_site_name("site_areas", name, site_names)
        try:
            _parse_area(area_text)
        except ValueError as error:
            raise InvalidRoutingError(
                f"site_areas: the area of {name!r} is invalid: {error}"
            ) from None

    download_names = set(map(normalize_site_name, settings.download_to or site_names))
    routes_by_url: dict[str, SiteRoute] = {}
    for name, url in site_urls:
        area_texts = tuple(
            entry.area_text
            for entry in settings.site_areas
            if normalize_site_name(entry.site_name) == normalize_site_name(name)
        )
        route = SiteRoute(normalize_site_name(name) in download_names, area_texts)
        routes_by_url.setdefault(url, route)  # a later site with the same URL takes no part
    return Routing(routes_by_url, settings.exclude, settings.upload_exclude)


def apply_site_route(
    desired_sets: Sequence[GearSet],
    current_sets: SetsById,
    route: SiteRoute,
    was_hauled_here: Callable[[GearSet], bool],
) -> Sequence[GearSet]:
    """Return `desired_sets`, with the cause ROUTED_OUT on each that must not be created here.

    Such sets stay in the result, because they are evidence that their devices left earlier sets.
    """
    if not route.is_restricted:
        return desired_sets

    live_deploy_times = {
        hardware_id: gear.deployed or 0
        for gear in current_sets.values()
        if gear.is_live
        for hardware_id in get_hardware_ids(gear)
    }

    def is_routed_out(desired: GearSet) -> bool:
        if not desired.is_live or desired.validation_error or desired.cause is Reason.OWN_UPLOAD:
            return False
        current = current_sets.get(desired.id)
        if (current and current.is_live) or route.accepts(desired):
            return False
        # A line whose partner is hauled continues as a new set with the same deploy time.
        continues_here = has_same_deployment(desired, get_hardware_ids(desired), live_deploy_times)
        return not (continues_here or was_hauled_here(desired))

    return [
        replace(desired, cause=Reason.ROUTED_OUT) if is_routed_out(desired) else desired
        for desired in desired_sets
    ]


def has_same_deployment(
    gear: GearSet, keys: Iterable[str], deploy_times: Mapping[str, int]
) -> bool:
    """Return whether `deploy_times` has one of `keys`, and `gear` was not deployed again since."""
    known_times = [deploy_times[key] for key in keys if key in deploy_times]
    return bool(known_times) and (gear.deployed or 0) <= max(known_times) + MINUTE


def _check_site_name(setting: str, name: str, site_names: Sequence[str]) -> None:
    if normalize_site_name(name) not in map(normalize_site_name, site_names):
        raise InvalidRoutingError(
            f"{setting} names the site {name!r}, which the connection does not have. "
            f"Its sites are: {', '.join(site_names)}."
        )


def normalize_site_name(name: str) -> str:
    return " ".join(name.split()).casefold()


def _parse_area(text: str) -> Area:
    from app.domain.areas import parse_area  # imports shapely

    return parse_area(text)
