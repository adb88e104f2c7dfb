"""An integration type: one source's settings, its actions, and how to build its targets.

A manufacturer's package declares one `IntegrationType`. The portal's forms, the file's keys, the
schedule, the relay, the audit and the commands all work from that.
"""

from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from app.cache.expiring_map import ExpiringMap
from app.cache.indexed_cache import IndexedCache
from app.domain.model import GearSet, get_link_keys
from app.errors import NotFoundError
from app.integrations.configs import ActionConfig, AuditConfig
from app.integrations.earthranger.site import Site
from app.integrations.earthranger.target import SiteTarget
from app.reconcile.context import RunContext
from app.reconcile.request import ActionRole
from app.reconcile.results import TargetResult
from app.reconcile.source import FullListSource, Source
from app.reconcile.target import Target

EVERY_3_MINUTES = "*/3 * * * *"


@dataclass(frozen=True)
class Action:
    """Something that the portal can run."""

    id: str
    role: ActionRole
    config_model: type[ActionConfig]
    name: str
    description: str
    crontab: str | None = None


def build_audit_action(name: str) -> Action:
    description = "Lists the differences between the source and the destinations. It is read-only."
    return Action("audit", ActionRole.AUDIT, AuditConfig, name, description)


@dataclass(frozen=True)
class CredentialProbe:
    """One request of a credential check. `call` raises if it fails, and may return a note."""

    name: str
    call: Callable[[], Awaitable[str | None]]
    url: str | None = None
    note: str | None = None  # reported even if the call fails


class SyncHandler:
    """The targets of one run, and the source that they share."""

    def __init__(self, targets: Sequence[Target[Any]], source: Source | None) -> None:
        self.targets = targets
        self.source = source

    @property
    def upload_site_urls(self) -> list[str]:
        """The URLs of the sites whose changes are to be relayed to this connection."""
        return []

    async def finalize_target(self, result: TargetResult) -> TargetResult:
        """Called when a target is done and its lease is released."""
        return result

    def compute_totals(self, results: Sequence[TargetResult]) -> dict[str, int]:
        """Return the counts that this type adds to the run's report."""
        return {}


class Connector(Protocol):
    """Builds the handlers of one type, and owns what they keep between runs. One per process."""

    def build_handler(self, run: RunContext, sites: Sequence[Site]) -> SyncHandler: ...


class FullListConnector:
    """The connector of a source whose `fetch_sets` returns all its sets, live and hauled."""

    def __init__(
        self, manufacturer: str, fetch_sets: Callable[[RunContext], Awaitable[Iterable[GearSet]]]
    ) -> None:
        self._manufacturer = manufacturer
        self._fetch_sets = fetch_sets
        self._caches = ExpiringMap(lambda: IndexedCache(GearSet, get_link_keys))

    def build_handler(self, run: RunContext, sites: Sequence[Site]) -> SyncHandler:
        cache = self._caches.get_or_create(run.connection.id, run.now)
        source = FullListSource(run, self._manufacturer, cache, self._fetch_sets)
        return SyncHandler([SiteTarget(run, site, sites, source) for site in sites], source)


@dataclass(frozen=True)
class IntegrationType:
    """One kind of connection."""

    slug: str
    name: str
    description: str
    manufacturer: str  # the subject group of its gear on a site
    source_name: str
    address_model: type[ActionConfig]  # the settings that say where the source is
    secret_setting: str  # the setting that is sent there
    actions: tuple[Action, ...]  # one for each role; the daily one is optional
    connector_factory: Callable[[], Connector]
    probe_factory: Callable[[RunContext], list[CredentialProbe]]  # for the source, not the sites
    has_upload: bool = False  # if so, it receives relays and sends none

    @property
    def setting_names(self) -> list[str]:
        names = (name for action in self.actions for name in action.config_model.__fields__)
        return list(dict.fromkeys(names))

    def get_action(self, id_or_role: str | ActionRole) -> Action:
        key = id_or_role.strip().lower() if isinstance(id_or_role, str) else id_or_role
        for action in self.actions:
            if key in (action.id, action.role):
                return action
        action_ids = ", ".join(action.id for action in self.actions)
        raise NotFoundError(f"The {self.slug} type has no such action. It has {action_ids}.")
