"""A connection: one source's settings and its destinations, from the Gundi portal or a file."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol
from urllib.parse import urlsplit

from app.errors import SyncError
from app.transport.deadline import Deadline


@dataclass(frozen=True)
class Destination:
    """A site as it is configured in a connection."""

    name: str
    url: str = ""
    token: str | None = field(default=None, repr=False)
    exclusion_reason: str | None = None  # why it gets no token and no gear
    error: SyncError | None = None  # why its URL could not be loaded


@dataclass(frozen=True)
class Connection:
    """A connection's configuration at the start of one run."""

    id: str
    name: str
    type: str
    configs: Mapping[str, Mapping[str, Any]] = field(repr=False)  # by action ID
    destinations: tuple[Destination, ...] = ()
    is_enabled: bool = True
    schedule: str | None = None  # replaces the sync's own crontab
    # The files that `site_areas` names, by their text there. Only a connections file has any.
    area_paths: Mapping[str, Path] = field(default_factory=dict)

    @property
    def sites(self) -> list[Destination]:
        """The destinations that take part in its runs."""
        return [site for site in self.destinations if not site.exclusion_reason]


class ConnectionDirectory(Protocol):
    """A source of connections."""

    async def get_connection(self, connection_id: str, deadline: Deadline) -> Connection:
        """Load the connection, uncached. Raises NotFoundError for an unknown ID."""


def normalize_url(text: str, *api_suffixes: str) -> str:
    """Return the canonical form of a URL, without a trailing slash or any of `api_suffixes`."""
    try:
        url = urlsplit(text.strip())
        is_valid = url.scheme in ("http", "https") and url.hostname and url.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or url.username or url.query or url.fragment or " " in url.netloc:
        raise ValueError("must be a URL that starts with https:// and has no password or query")
    path = url.path.rstrip("/")
    for suffix in api_suffixes:
        if path.lower().endswith(suffix):
            path = path[: -len(suffix)]
    return f"{url.scheme}://{url.netloc.lower()}{path}"


def normalize_site_url(text: str) -> str:
    return normalize_url(text, "/gear", "/v1.0", "/api")
