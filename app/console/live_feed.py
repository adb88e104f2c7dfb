"""The live console's feed, built from the stored findings without reading any site or source."""

import gzip
import hashlib
from collections.abc import Iterator, Sequence
from copy import replace
from typing import NamedTuple

import anyio
import msgspec

from app.actions.findings_records import SOURCE_KEY, ConnectionFindings, FleetSnapshot
from app.actions.findings_store import FindingsStore
from app.console.feed import Comparison, FeedArea, build_feed, summarize_audit
from app.domain.times import format_iso
from app.reports.audit import Audit, UnreadSystem, combine_audits, locate_findings
from app.reports.findings import merge_findings

_PAUSE_REASON = "the connection is paused or disabled"


class ListedConnection(NamedTuple):
    id: str
    name: str
    is_paused: bool


class CompressedFeed(NamedTuple):
    """A feed as gzipped JSON."""

    content: bytes
    etag: str


class LiveFeed:
    """Rebuilds the feed only when the stored findings change, since a large one takes seconds."""

    def __init__(self) -> None:
        self._build_lock = anyio.Lock()
        self._cached_feed: CompressedFeed | None = None

    async def load_feed(
        self, findings_store: FindingsStore, connections: Sequence[ListedConnection]
    ) -> CompressedFeed:
        await findings_store.record_console_view()
        async with self._build_lock:
            await findings_store.save_pending_fleets()
            records = [
                await findings_store.load_findings(connection.id) for connection in connections
            ]
            # The ETag depends only on stored data, so that it is the same on every replica.
            digest = hashlib.sha256(msgspec.msgpack.encode((connections, records))).hexdigest()
            etag = f'"{digest}"'
            if self._cached_feed is None or self._cached_feed.etag != etag:
                fleets = [
                    await findings_store.load_fleet(connection.id) for connection in connections
                ]
                content = await anyio.to_thread.run_sync(_encode_feed, connections, records, fleets)
                self._cached_feed = CompressedFeed(content, etag)
            return self._cached_feed


def _encode_feed(
    connections: Sequence[ListedConnection],
    records: Sequence[ConnectionFindings],
    fleets: Sequence[FleetSnapshot | None],
) -> bytes:
    audits = []
    summaries = []
    areas = []
    for connection, record, fleet in zip(connections, records, fleets, strict=True):
        if connection.is_paused:
            audit = Audit(
                connection.id, connection.name, record.started_at, pause_reason=_PAUSE_REASON
            )
            audits.append(audit)
            summaries.append(summarize_audit(audit))
            continue

        recent_fleet = fleet if record.has_recent_fleet else None
        audit = _restore_audit(connection, record, recent_fleet)
        comparisons = [
            Comparison(name, format_iso(target.read_at))
            for name, target in record.targets.items()
            if target.read_at is not None
        ]
        listed_at = None
        if recent_fleet and record.fleet_read_at:
            listed_at = format_iso(record.fleet_read_at)
            areas += [FeedArea(connection.name, *area) for area in recent_fleet.site_areas]
        audits.append(audit)
        summaries.append(
            replace(summarize_audit(audit), comparisons=comparisons, listed_at=listed_at)
        )

    feed = build_feed(combine_audits(audits), summaries, areas)
    return gzip.compress(msgspec.json.encode(feed), compresslevel=1)


def _restore_audit(
    connection: ListedConnection, record: ConnectionFindings, fleet: FleetSnapshot | None
) -> Audit:
    reasons = list(_iter_incomplete_reasons(connection.name, record, has_fleet=fleet is not None))
    findings = list(fleet.findings) if fleet else []
    unread_systems: list[UnreadSystem] = []
    finding_lists = {SOURCE_KEY: record.source_findings}
    for name, target in record.targets.items():
        finding_lists[name] = target.finding_list
        findings += target.audit_differences.iter_unlisted_findings(target.finding_list.findings)
        unread_systems += target.unread_systems
        if target.read_at is None:
            unread_systems.append(UnreadSystem(name, "it has not been compared yet"))

    is_fleet_current = record.fleet_revision == record.revision
    omitted_findings = fleet.omitted_findings if fleet and is_fleet_current else {}
    for name, finding_list in finding_lists.items():
        findings += finding_list.findings
        if name in omitted_findings:
            findings += omitted_findings[name]
        elif finding_list.omitted_count:
            # As an unread system, it keeps the omitted sets from being listed as in sync.
            system_name = name or "The source"
            reason = f"{finding_list.omitted_count:,} more findings are not listed"
            unread_systems.append(UnreadSystem(system_name, reason))
            reasons.append(f"{system_name} ({connection.name}): {reason} until the next run.")

    live_sets = fleet.live_sets if fleet else ()
    return Audit(
        connection_id=connection.id,
        connection_name=connection.name,
        started_at=record.started_at,
        findings=merge_findings(locate_findings(findings, live_sets)),
        live_sets=live_sets,
        unchecked_sets=record.unchecked_sets,
        unread_systems=unread_systems,
        incomplete_reasons=list(dict.fromkeys(reasons)),
        blocked_checksum=record.blocked_checksum,
    )


def _iter_incomplete_reasons(
    connection_name: str, record: ConnectionFindings, *, has_fleet: bool
) -> Iterator[str]:
    yield from record.incomplete_reasons
    if not record.targets and not record.incomplete_reasons:
        yield f"{connection_name} has not been compared yet. Wait for a run, or run a full audit."

    for name, target in record.targets.items():
        yield from target.incomplete_reasons
        if target.read_at is None and not target.incomplete_reasons:
            yield f"{name} has not been compared yet ({connection_name})."

    if not has_fleet and any(target.read_at for target in record.targets.values()):
        yield (
            f"The live sets of {connection_name} are not listed yet, or checked for duplicates and "
            "implausible positions. Wait for its next run, or run a full audit."
        )
