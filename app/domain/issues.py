"""Issues: what a run reports without failing. Each is a stable code and its values."""

from collections.abc import Mapping
from enum import StrEnum

from msgspec import Struct, field

from app.domain.model import Change
from app.domain.reasons import SKIPPED_RECORD_REASONS, Reason


class IssueCode(StrEnum):
    """Issues that are not the `Reason` of a change."""

    RECORD_WARNING = "record_warning"
    WRITE_REJECTED = "write_rejected"
    ROWS_WITHOUT_ID = "rows_without_id"
    INTERRUPTED = "interrupted"
    JOURNAL_INCOMPLETE = "journal_incomplete"
    STATE_LOST = "state_lost"
    REPEATED_WRITE = "repeated_write"
    SITE_CONFLICT = "site_conflict"

    INCOMPLETE_PAGE = "incomplete_page"
    HISTORY_LOOKUP_FAILED = "history_lookup_failed"
    UPLOAD_LIST_FAILED = "upload_list_failed"

    TOKEN_ROTATED = "token_rotated"
    MISSING_DEPLOYED_FLAG = "missing_deployed_flag"
    DELETED_WHILE_DEPLOYED = "deleted_while_deployed"
    PARTNER_NOT_DEPLOYED = "partner_not_deployed"
    CIRCULAR_PAIR = "circular_pair"
    MULTIPLE_ACCOUNTS = "multiple_accounts"

    POSSIBLY_DEPLOYED = "possibly_deployed"
    STILL_DEPLOYED = "still_deployed"
    KEPT_BY_OVERRIDE = "kept_by_override"
    TOO_RECENT = "too_recent"


MISSING_FLAG_MESSAGE = "it has a deploy time and a position, but no isDeployed and no recovery"

_TEMPLATES = {
    IssueCode.RECORD_WARNING: "{detail}",
    IssueCode.WRITE_REJECTED: "{detail}",
    IssueCode.ROWS_WITHOUT_ID: "the site lists gear that has no ID",
    IssueCode.INTERRUPTED: "a shutdown interrupted the run; the next run resumes it",
    IssueCode.JOURNAL_INCOMPLETE: "{detail}",
    IssueCode.STATE_LOST: "{detail}",
    IssueCode.REPEATED_WRITE: "it needs the same write in every run; something may be reverting it",
    IssueCode.SITE_CONFLICT: "{detail}",
    IssueCode.INCOMPLETE_PAGE: "{detail}",
    IssueCode.HISTORY_LOOKUP_FAILED: "the history lookup failed; the next run retries",
    IssueCode.UPLOAD_LIST_FAILED: "search_own failed, so this connection's uploads are not known",
    IssueCode.TOKEN_ROTATED: "{detail}",
    IssueCode.MISSING_DEPLOYED_FLAG: MISSING_FLAG_MESSAGE,
    IssueCode.DELETED_WHILE_DEPLOYED: "it was deleted while deployed, so its set is hauled",
    IssueCode.PARTNER_NOT_DEPLOYED: "it is half of a line, and its partner is not deployed with it",
    IssueCode.CIRCULAR_PAIR: (
        "it and {partner} each name the other as the end unit; synced as one line"
    ),
    IssueCode.MULTIPLE_ACCOUNTS: (
        "it is deployed in {account_count} accounts, and synced for each; one may be stale"
    ),
    IssueCode.POSSIBLY_DEPLOYED: "it may be deployed, and its record is skipped: {detail}",
    IssueCode.STILL_DEPLOYED: "{source} still reports it as deployed, so a sync would restore it",
    IssueCode.KEPT_BY_OVERRIDE: "an override keeps it; first run `gearsync override delete`",
    IssueCode.TOO_RECENT: "not older than {days:g} days",
}


class Issue(Struct, frozen=True, gc=False):
    """A warning or a skipped record. It holds no position and no user ID."""

    code: IssueCode | Reason
    name: str  # a set ID, a serial or a service
    values: Mapping[str, str | float] = field(default_factory=dict)
    is_skipped_record: bool = False
    target_names: tuple[str, ...] = ()  # empty for an issue of the source
    serials: tuple[str, ...] = ()
    record_key: str = ""  # a cache key or link key of the source record that causes it

    @property
    def message(self) -> str:
        if isinstance(self.code, Reason):
            return str(self.values.get("detail") or self.code.description)
        return _TEMPLATES[self.code].format_map(self.values)


def build_change_issue(change: Change, target_name: str) -> Issue:
    """Return the issue that reports `change.reason` on the target `target_name`."""
    validation_error = change.gear.validation_error
    return Issue(
        change.reason,
        change.display_name,
        {"detail": validation_error} if validation_error else {},
        is_skipped_record=change.reason in SKIPPED_RECORD_REASONS,
        target_names=(target_name,),
        serials=tuple(change.serials),
    )
