"""What each routing entry matches, from the result of a dry run."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from msgspec import Struct

from app.domain.exclusions import ExclusionList
from app.domain.ids import is_same_manufacturer
from app.domain.model import GearSet
from app.domain.reasons import Reason
from app.reconcile.results import RunResult

_MAX_LISTED_SET_IDS = 5


class RoutingMatch(Struct, frozen=True):
    """The live sets that one entry of a routing setting matches."""

    setting: str
    entry: str  # for `download_to` and `site_areas`, the site's name
    set_count: int
    set_ids: list[str]  # the first few


def list_routing_matches(result: RunResult) -> list[RoutingMatch]:
    """Return a match for each entry. The list is empty if the connection has no routing."""
    routing = result.routing
    routes = {site.name: routing.get_route(site.url) for site in result.sites if site.is_included}
    has_download_to = not all(route.is_download_target for route in routes.values())
    source_sets: list[GearSet] = []
    if routing.exclude or any(route.is_restricted for route in routes.values()):
        source_sets = [
            gear
            for gear in result.iter_desired_sets()
            if gear.is_live and not gear.validation_error and gear.cause is not Reason.OWN_UPLOAD
        ]

    matches = []
    for site_name, route in routes.items():
        if has_download_to and route.is_download_target:
            set_ids = [gear.id for gear in source_sets]
            matches.append(_build_match("download_to", site_name, set_ids))
        for area in route.areas:
            set_ids = [gear.id for gear in source_sets if area.intersects(gear.positions)]
            matches.append(_build_match("site_areas", site_name, set_ids))

    exclude = routing.exclude
    matches += _match_entries("exclude", exclude, exclude.match_download, source_sets)
    uploadable_sets = (
        gear
        for site in result.sites
        for gear in site.current_sets.values()
        if gear.is_live and not is_same_manufacturer(gear.manufacturer, result.manufacturer)
    )
    upload_exclude = routing.upload_exclude
    matches += _match_entries(
        "upload_exclude", upload_exclude, upload_exclude.match_upload, uploadable_sets
    )
    return matches


def _match_entries(
    setting: str,
    exclusions: ExclusionList,
    match_set: Callable[[GearSet], set[str]],
    sets: Iterable[GearSet],
) -> list[RoutingMatch]:
    if not exclusions:
        return []
    set_ids_by_entry: dict[str, set[str]] = defaultdict(set)
    for gear in sets:
        for entry in match_set(gear):
            set_ids_by_entry[entry].add(gear.id)
    return [
        _build_match(setting, entry, sorted(set_ids_by_entry[entry]))
        for entry in exclusions.entries
    ]


def _build_match(setting: str, entry: str, set_ids: Sequence[str]) -> RoutingMatch:
    return RoutingMatch(setting, entry, len(set_ids), list(set_ids[:_MAX_LISTED_SET_IDS]))
