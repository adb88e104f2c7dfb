"""The interface of both stores: named values in groups, expiring locks, and append-only logs.

The stores hold opaque bytes. `TypedStore` encodes values, and the journal encodes its entries.
"""

import uuid
from collections.abc import Collection, Sequence
from typing import NamedTuple, Protocol

from app.domain.times import DAY
from app.errors import StateUnavailableError

RETENTION_SECONDS = 400 * DAY
"""An expiring value is kept at least this long after its last write: over a closed season."""

MAX_PAGE_RECORDS = 256
MAX_PAGE_SPAN_SECONDS = DAY
"""A log starts a new page when its last one has this many records, or would span longer."""

METADATA_GROUP = "store"
"""Values that describe the store itself."""

STATUS_GROUP = "status"
CONNECTION_GROUP_PREFIX = "connection:"
LOGIN_GROUP_PREFIX = "edgetech-login:"


class Lock(Protocol):
    """Expires unless it is renewed, regardless of changes to the wall clock."""

    async def acquire(self) -> bool: ...

    async def renew(self) -> bool:
        """Return False if it has expired or has another holder."""

    async def release(self) -> None: ...


class StoredValue(NamedTuple):
    """A value with its key, as a backup holds it."""

    group: str
    name: str
    value: bytes
    expires: bool


class LogBatch(NamedTuple):
    """Records that are appended together. `summary` can be searched without reading `body`."""

    records: int
    earliest: int
    latest: int
    summary: bytes
    body: bytes


class LogPage(NamedTuple):
    """The header of consecutive batches, whose summaries and bodies are concatenated."""

    number: int
    record_count: int
    earliest: int
    latest: int


class AppendLog(Protocol):
    """Stored in pages, so that a million records take a few thousand reads."""

    async def append(self, batch: LogBatch) -> bool:
        """Return whether it started a page. A batch that the last page has is not added again."""

    async def list_pages(self) -> list[LogPage]:
        """Return the pages in the order written."""

    async def read_summaries(self, pages: Sequence[LogPage]) -> list[bytes]:
        """Return one summary for each page, empty for a deleted page."""

    async def read_bodies(self, pages: Sequence[LogPage]) -> list[bytes]:
        """Return one body for each page, empty for a deleted page."""

    async def delete_pages(self, pages: Sequence[LogPage]) -> None: ...


class Store(Protocol):
    """Every method, also of its locks and logs, can raise StateUnavailableError."""

    description: str  # contains no secret

    async def get(self, group: str, name: str) -> bytes | None: ...

    async def put(self, group: str, name: str, value: bytes, *, expires: bool = True) -> None:
        """Redis expires a group as a whole, so values that must not expire need their own."""

    async def delete(self, group: str, name: str) -> None: ...

    async def items(self, group: str) -> dict[str, bytes]: ...

    async def list_groups(self) -> list[str]: ...

    async def export_values(self) -> list[StoredValue]:
        """Return a consistent snapshot of all values."""

    async def replace_groups(self, groups: Collection[str], values: Sequence[StoredValue]) -> None:
        """Atomically delete `groups` and write `values`."""

    def create_lock(self, name: str, ttl_seconds: float) -> Lock:
        """All users of one `name` must pass the same `ttl_seconds`."""

    def open_log(self, name: str) -> AppendLog: ...

    async def close(self) -> None: ...

    async def ping(self) -> None:
        """Read one value, to verify that the store is reachable."""
        await self.get("check", "ping")

    async def check_health(self) -> None:
        """Write, read back and delete a value, a lock and a log."""
        name = uuid.uuid4().hex
        sample = name.encode()

        await self.put("check", name, sample)
        is_value_stored = await self.get("check", name) == sample
        await self.delete("check", name)

        lock = self.create_lock(f"check:{name}", 10)
        is_lock_stored = await lock.acquire() and await lock.renew()
        await lock.release()

        log = self.open_log(f"check:{name}")
        await log.append(LogBatch(1, 0, 0, sample, sample))
        pages = await log.list_pages()
        is_log_stored = await log.read_bodies(pages) == [sample]
        await log.delete_pages(pages)

        if not (is_value_stored and is_lock_stored and is_log_stored):
            raise StateUnavailableError(
                f"The state store ({self.description}) did not return the data written to it."
            )
