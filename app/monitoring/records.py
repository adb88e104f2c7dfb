"""The stored record of each connection's latest runs, from which its health is derived.

Records are stored by field name, so a new field needs a default and a stored name never changes.
The structs that a record shares with the status response have their released OpenAPI names.
"""

from typing import Literal

from msgspec import Struct, field

from app.storage.typed_store import Timestamp

MAX_LISTED_SETS = 200

type CountKey = Literal["held", "ghosts", "set_aside"]
BLOCKED_COUNT: CountKey = "held"
ORPHANED_COUNT: CountKey = "ghosts"
SKIPPED_COUNT: CountKey = "set_aside"


class NamedSet(Struct, frozen=True):
    """A blocked, orphaned or skipped set. `name` is its ID, or the label of an invalid record."""

    name: str
    reason: str
    set_id: str | None = None
    serials: list[str] = []
    change_type: str | None = field(default=None, name="step")
    reason_code: str | None = None


class Reading(Struct, frozen=True):
    """Whether the last run synced a target incrementally or listed it in full, and why."""

    is_incremental: bool = field(name="followed")
    reason: str = field(name="why")


class Clearing(Struct, frozen=True):
    """A haul by an operator."""

    set_id: str
    target_name: str = field(name="where")
    hauled_at: str = field(name="at")


class Failure(Struct, frozen=True):
    """An error that has lasted from `since` to the latest observation."""

    since: Timestamp
    message: str


class MissingSourceData(Struct, frozen=True):
    """Most of a connection's live sets are orphaned or skipped."""

    since: Timestamp
    orphaned_count: int
    skipped_count: int
    live_count: int
    site_names: list[str]

    @property
    def message(self) -> str:
        missing_count = self.orphaned_count + self.skipped_count
        return (
            f"The source has no usable record of {missing_count:,} of the connection's "
            f"{self.live_count:,} live sets ({self.orphaned_count:,} orphaned, "
            f"{self.skipped_count:,} skipped). Its key may have lost access to them, "
            "or its format may have changed."
        )


class HealthRecord(Struct, frozen=True, kw_only=True):
    """The outcome of the latest runs, for a connection or for one of its targets."""

    last_attempt: Timestamp | None = None
    last_attempt_started_at: Timestamp = field(default=0, name="began")
    last_success: Timestamp | None = None
    failing_since: Timestamp | None = None
    monitored_since: Timestamp | None = field(default=None, name="watched_since")
    error: str | None = None
    has_only_data_errors: bool = field(default=False, name="is_only_braked")
    has_rejected_credentials: bool = field(default=False, name="is_refused")
    credentials_failure: Failure | None = None  # absent from the records of 1.1.0

    @property
    def is_failing(self) -> bool:
        """Whether the last run had an error that has no condition of its own."""
        return bool(self.error) and not self.has_only_data_errors

    @property
    def awaiting_success_since(self) -> int | None:
        """The time from which staleness is counted."""
        return max(self.last_success or 0, self.monitored_since or 0) or self.failing_since


class TargetRecord(HealthRecord, frozen=True, kw_only=True):
    """One target. Its sets and counts are those of the last run that could read it."""

    counts: dict[str, int] = {}
    live_count: int | None = field(default=None, name="live")
    list_summary: Reading | None = field(default=None, name="reading")
    is_waiting_for_site: bool = False  # an upload that failed only because a site did

    blocked_sets: list[NamedSet] = field(default_factory=list, name="held")
    blocked_since: Timestamp | None = None
    blocked_counts_by_type: dict[str, int] = {}
    blocked_counts_by_reason: dict[str, int] = {}

    orphaned_sets: list[NamedSet] = field(default_factory=list, name="ghosts")
    # Those that may be live come first.
    skipped_sets: list[NamedSet] = field(default_factory=list, name="set_aside")
    skipped_hauled_count: int = field(default=0, name="set_aside_hauled")

    rewritten_set_ids: list[str] = field(default_factory=list, name="rewritten")
    rewritten_since: Timestamp | None = None

    def get_count(self, key: CountKey) -> int:
        return self.counts.get(key, 0)


class DailySyncRecord(Struct, frozen=True, kw_only=True):
    """The outcome of a connection's daily syncs."""

    is_enabled: bool = False
    scheduled_since: Timestamp | None = None  # the first real scheduled run after any pause
    last_success: Timestamp | None = None
    last_retry: Timestamp | None = None
    error: str | None = None

    @property
    def awaiting_success_since(self) -> int | None:
        """The time from which the retry and `daily_sync_overdue` are counted."""
        if not self.is_enabled or self.scheduled_since is None:
            return None
        return max(self.scheduled_since, self.last_success or 0)


class ImplausiblePositions(Struct, frozen=True):
    """The result of the daily check of a connection's positions."""

    checked_at: Timestamp
    set_count: int
    sets: list[NamedSet]


class ConnectionRecord(HealthRecord, frozen=True, kw_only=True):
    """One connection, with its targets by name."""

    name: str = ""
    type: str = ""
    crontab: str | None = None
    file_path: str = field(default="", name="origin")  # empty for a connection in the portal
    is_paused: bool = field(default=False, name="paused")
    is_dry_run: bool = field(default=False, name="dry_run")
    dry_run_since: Timestamp | None = None
    last_triggered: Timestamp = field(default=0, name="seen")
    removed_at: Timestamp | None = None  # the last time that its file or the portal had it
    has_had_site: bool = field(default=False, name="had_site")

    parse_failure: Failure | None = None
    routing_failure: Failure | None = None
    missing_source_data: MissingSourceData | None = None
    blocked_checksum: str | None = None
    daily_sync: DailySyncRecord = DailySyncRecord()

    manual_hauls: list[Clearing] = field(default_factory=list, name="cleared")
    targets: dict[str, TargetRecord] = field(default_factory=dict, name="destinations")
    disabled_site_live_counts: dict[str, int] = {}
    implausible_positions: ImplausiblePositions | None = None
