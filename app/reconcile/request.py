"""What a run is asked to do. Each kind of run is one request type."""

import math
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from enum import Enum, auto
from typing import Any, override

from app.cache.listing import ListPolicy
from app.reconcile.connection import Connection

LEASE_RETRY_TIMEOUT_SECONDS = 30


class ActionRole(Enum):
    """What an action is for, whatever its integration type calls it."""

    AUTH = auto()
    SYNC = auto()
    DAILY = auto()
    AUDIT = auto()


@dataclass(frozen=True)
class RunRequest:
    """What all requests have. The properties describe a plain sync; each type overrides its own."""

    connection_id: str
    _: KW_ONLY
    is_scheduled: bool = False
    caller: str | None = None  # for the journal
    config_overrides: Mapping[str, Any] = field(default_factory=dict, repr=False)
    is_quiet: bool = False  # whether to publish no activity events

    @property
    def role(self) -> ActionRole:
        return ActionRole.SYNC

    @property
    def is_dry_run(self) -> bool:
        return False

    @property
    def is_preview(self) -> bool:
        """Whether it takes no lease and stores nothing."""
        return False

    @property
    def since(self) -> int | None:
        """The time to extend the sync window back to."""
        return None

    @property
    def search(self) -> str | None:
        """The ID or serial, or part of one, that limits the plan. Its stable skips are kept."""
        return None

    @property
    def haul_set_ids(self) -> frozenset[str]:
        """The sets to haul unless their source has them deployed. Nothing else is then written."""
        return frozenset()

    @property
    def draft(self) -> Connection | None:
        """A connection that the portal has not saved yet, to use instead of `connection_id`."""
        return None

    @property
    def checks_permissions(self) -> bool:
        """Whether a credential check also tries permissions, the store and the sync's settings."""
        return False

    @property
    def includes_history(self) -> bool:
        """Whether it reads the history of the whole sync window, before it takes any lease."""
        return self.role is not ActionRole.SYNC or self.since is not None or bool(self.haul_set_ids)

    @property
    def is_scheduled_sync(self) -> bool:
        """Whether the same run is due again within minutes, so that work may be left to it."""
        return self.is_scheduled and not self.includes_history

    @property
    def lease_timeout_seconds(self) -> float:
        return 0 if self.is_scheduled_sync else math.inf

    @property
    def list_policy(self) -> ListPolicy:
        if self.search:
            return ListPolicy.SEARCH
        if self.is_preview:
            return ListPolicy.PREVIEW
        if self.includes_history:
            return ListPolicy.DAILY
        return ListPolicy.SCHEDULED if self.is_scheduled else ListPolicy.MANUAL

    @property
    def trigger(self) -> str:
        """Who or what started the run, for the journal."""
        if not self.is_scheduled:
            return self.caller or "manual run"
        return "daily schedule" if self.role is ActionRole.DAILY else "schedule"


@dataclass(frozen=True)
class Approval:
    """An operator's decision to apply the blocked changes that have this checksum."""

    checksum: str
    reason: str


@dataclass(frozen=True, kw_only=True)
class SyncRequest(RunRequest):
    """Reconcile every target of a connection."""

    role: ActionRole = ActionRole.SYNC
    since: int | None = None
    approval: Approval | None = None


@dataclass(frozen=True, kw_only=True)
class UploadRequest(RunRequest):
    """Reconcile only the hub, because another connection has just changed a site."""

    is_scheduled: bool = True

    @property
    @override
    def lease_timeout_seconds(self) -> float:
        return LEASE_RETRY_TIMEOUT_SECONDS

    @property
    @override
    def list_policy(self) -> ListPolicy:
        return ListPolicy.RELAY

    @property
    @override
    def trigger(self) -> str:
        return "relay"


@dataclass(frozen=True, kw_only=True)
class HaulRequest(RunRequest):
    """Haul sets on an operator's decision."""

    haul_set_ids: frozenset[str] = frozenset()
    reason: str | None = None


@dataclass(frozen=True, kw_only=True)
class DryRunRequest(RunRequest):
    """Plan, and write nothing. A scheduled sync of this type is a shadow run."""

    role: ActionRole = ActionRole.SYNC
    since: int | None = None
    search: str | None = None
    haul_set_ids: frozenset[str] = frozenset()
    forces_history: bool = False

    @property
    @override
    def is_dry_run(self) -> bool:
        return True

    @property
    @override
    def is_preview(self) -> bool:
        return not self.is_scheduled or self.role is ActionRole.AUDIT

    @property
    @override
    def includes_history(self) -> bool:
        return self.forces_history or super().includes_history


@dataclass(frozen=True)
class SiteQueryRequest(RunRequest):
    """Read a connection's sites, for a history query."""

    @property
    @override
    def list_policy(self) -> ListPolicy:
        return ListPolicy.QUERY


@dataclass(frozen=True, kw_only=True)
class CredentialCheckRequest(RunRequest):
    """Call the source and each site with the connection's credentials."""

    role: ActionRole = ActionRole.AUTH
    checks_permissions: bool = False
    draft: Connection | None = None


@dataclass(frozen=True)
class ActionTrigger(RunRequest):
    """An action ID from Pub/Sub, HTTP or cron. Only the connection's type can resolve it."""

    action_id: str
    draft: Connection | None = field(default=None, kw_only=True)
