"""The routing of one run: the configured one, or the last valid one while that is invalid."""

from contextlib import suppress
from copy import replace
from typing import NamedTuple

from app.domain.routing import Routing, RoutingSettings, SiteArea, build_routing
from app.errors import InvalidRoutingError, StateUnavailableError
from app.reconcile.connection import Connection
from app.reconcile.context import RunContext

_STATE_NAME = "routing"


class ResolvedRouting(NamedTuple):
    routing: Routing
    error: InvalidRoutingError | None = None  # why `routing` is not the configured one


def parse_routing(settings: RoutingSettings, connection: Connection) -> Routing:
    """Read the area files and validate `settings`. Raises InvalidRoutingError."""
    site_areas = tuple(
        SiteArea(site_name, _read_area_text(site_name, area, connection))
        for site_name, area in settings.site_areas
    )
    site_urls = [(site.name, site.url) for site in connection.destinations]
    return build_routing(replace(settings, site_areas=site_areas), site_urls)


async def resolve_routing(settings: RoutingSettings, run: RunContext) -> ResolvedRouting:
    """Return the routing to apply, and store it if it is the saved configuration's."""
    last_valid = None
    with suppress(StateUnavailableError):  # each target reports this when it takes its lease
        last_valid = await run.load_state(_STATE_NAME, Routing)

    try:
        routing = parse_routing(settings, run.connection)
    except InvalidRoutingError as error:
        if last_valid:
            message = f"{error} The last valid routing applies until this is corrected."
            return ResolvedRouting(last_valid, InvalidRoutingError(message))
        message = f"{error} No gear is created on any site until this is corrected."
        closed_routing = Routing(upload_exclude_entries=settings.upload_exclude)
        return ResolvedRouting(closed_routing, InvalidRoutingError(message))

    is_overridden = any(name in run.request.config_overrides for name in settings.__struct_fields__)
    has_all_urls = all(site.url for site in run.connection.sites)
    if routing != last_valid and has_all_urls and not is_overridden:
        with suppress(StateUnavailableError):
            await run.save_state(_STATE_NAME, routing)
    return ResolvedRouting(routing)


def _read_area_text(site_name: str, area: str, connection: Connection) -> str:
    path = connection.area_paths.get(area)
    if path is None:
        return area
    try:
        return path.read_text("utf-8-sig")
    except OSError as error:
        cause = f"cannot be read: {error.strerror}"
    except ValueError:
        cause = "is not UTF-8 text. Export it as GeoJSON"
    raise InvalidRoutingError(f"site_areas: the area file of {site_name!r}, {path}, {cause}.")
