"""Queries: the reads that a plan asks the loop to run before it plans again."""

from dataclasses import dataclass


@dataclass(frozen=True)
class FetchChanges:
    """Bring the target's and the source's caches up to date."""

    started_after: float = 0  # on the monotonic clock; a read that began earlier does not count


@dataclass(frozen=True)
class FetchAllSets:
    """Make a process's first lists. They are slow, so the loop releases the lease for them."""


@dataclass(frozen=True)
class FetchSets:
    """Read sets that this run has not read, since another replica may have changed them."""

    set_ids: frozenset[str]


@dataclass(frozen=True)
class FetchDeviceIds:
    """Look up the IDs that a site already has for devices that are to join a set."""

    mfr_ids: frozenset[str]


@dataclass(frozen=True)
class FetchHistory:
    """Search the history for what the live sets cannot show about these sets."""

    set_ids: frozenset[str] = frozenset()


@dataclass(frozen=True)
class RelistSets:
    """List in full each site that has these sets live, and returned HTTP 403 for their IDs."""

    set_ids: frozenset[str]


@dataclass(frozen=True)
class ConfirmWrites:
    """List what the target holds, to learn whether it applied writes that got no response."""


@dataclass(frozen=True)
class WaitForSites:
    """Wait for the connection's other sites, whose sets may change the plan."""


type Query = (
    FetchChanges
    | FetchAllSets
    | FetchSets
    | FetchDeviceIds
    | FetchHistory
    | RelistSets
    | ConfirmWrites
    | WaitForSites
)


def is_deferred(query: Query) -> bool:
    """Return whether `query` is slow, and so runs after the plan's writes and without the lease."""
    return isinstance(query, FetchHistory | RelistSets | ConfirmWrites | WaitForSites)


def collect_unread_ids(queries: frozenset[Query]) -> frozenset[str]:
    """Return the set IDs of all `FetchSets` in `queries`."""
    id_sets = [query.set_ids for query in queries if isinstance(query, FetchSets)]
    return frozenset[str]().union(*id_sets)


def collect_history_ids(queries: frozenset[Query]) -> frozenset[str]:
    """Return the set IDs of all `FetchHistory` in `queries`."""
    id_sets = [query.set_ids for query in queries if isinstance(query, FetchHistory)]
    return frozenset[str]().union(*id_sets)
