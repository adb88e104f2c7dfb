"""How a run may list a service, and how it did."""

from dataclasses import dataclass
from enum import Enum, StrEnum, auto

from msgspec import Struct

from app.domain.times import MINUTE

POLL_OVERLAP_SECONDS = 15 * MINUTE  # reports arrive late, and clocks differ
DEFAULT_FULL_LIST_THRESHOLD = 1000


class ListPolicy(Enum):
    """What a run's first poll of a service may do. Later polls request only the changes."""

    SCHEDULED = auto()  # the changes and a rescan, unless the fleet is small or not yet cached
    RELAY = auto()  # the same, without the rescan
    QUERY = auto()  # like a relay, but in the background, and one recent read serves all queries
    MANUAL = auto()  # a full list
    DAILY = auto()  # a full list in the background, which delays no scheduled run
    PREVIEW = auto()  # the same into a cache of its own, for an audit or a dry run
    SEARCH = auto()  # as little as finds one set, into a cache of its own


@dataclass(frozen=True)
class ListOptions:
    policy: ListPolicy
    full_list_threshold: int = DEFAULT_FULL_LIST_THRESHOLD  # also the smallest rescan


class ListMode(StrEnum):
    FULL = "full"
    INCREMENTAL = "incremental"


class FullListReason(StrEnum):
    NOT_CACHED = "not_cached"
    SMALL_FLEET = "small_fleet"
    REQUESTED = "requested"
    CACHE_EXPIRED = "cache_expired"
    UNORDERED = "unordered"
    MANY_WRITES = "many_writes"
    FORBIDDEN_SET = "forbidden_set"


_FULL_LIST_DESCRIPTIONS = {
    FullListReason.NOT_CACHED: "this process had not read it before",
    FullListReason.SMALL_FLEET: "the fleet is small",
    FullListReason.REQUESTED: "daily syncs and manual runs list everything",
    FullListReason.CACHE_EXPIRED: "it had not been read for an hour",
    FullListReason.UNORDERED: "it does not respond oldest first",
    FullListReason.MANY_WRITES: "many of its sets are to be written",
    FullListReason.FORBIDDEN_SET: "the token cannot fetch by ID a set that may have changed",
}


class ListStatus(Struct, frozen=True):
    """How one run read one service."""

    mode: ListMode
    full_list_reason: FullListReason | None = None

    @property
    def description(self) -> str:
        if self.full_list_reason is None:
            return "the fleet is large, so a run reads its changes and rescans part of the rest"
        return _FULL_LIST_DESCRIPTIONS[self.full_list_reason]
