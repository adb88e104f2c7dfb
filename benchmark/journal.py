"""Time history queries on a full journal: python -m benchmark.journal [--redis-port PORT]

The journal holds 400 days of a fleet in one square degree, with each set deployed, moved and hauled
on three sites. A Redis server must have no journal, and about 400 MB of free memory.
"""

import argparse
import random
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from itertools import batched
from pathlib import Path

import anyio

from app.domain.model import GearSet
from app.domain.positions import Position
from app.domain.reasons import Reason
from app.domain.times import DAY
from app.reconcile.results import SiteSets
from app.reports.history import HistoryLimiters, HistoryReport
from app.reports.history_query import HistoryQuery
from app.storage.base import MAX_PAGE_RECORDS, Store
from app.storage.journal import JournalEntry, build_log_batch
from app.storage.journal_coverage import JOURNAL_LOG_NAME, MAX_ENTRIES, RETENTION_DAYS
from app.storage.redis import RedisStore
from app.storage.sqlite import SqliteStore
from app.transport.deadline import Clock

SITE_NAMES = ("Buoy Prod", "Buoy Staging", "Buoy Dev")
LIVE_SET_COUNT = 500
UNIT_COUNT = 2000
CONNECTION_ID = str(uuid.UUID(int=1))


def build_set_id(number: int) -> str:
    return str(uuid.uuid5(uuid.NAMESPACE_OID, str(number)))


def build_serial(number: int) -> str:
    return f"88CE{number % UNIT_COUNT:06X}"


def generate_end_positions(number: int, drift: float) -> list[Position]:
    generator = random.Random(number)
    latitude = 43 + generator.random() + drift
    longitude = -70 + generator.random()
    return [(round(latitude + offset, 7), round(longitude + offset, 7)) for offset in (0, 0.004)]


def generate_entries(count: int, now: int) -> Iterator[JournalEntry]:
    round_count = count // (3 * len(SITE_NAMES)) + 1
    for deployed in range(LIVE_SET_COUNT, LIVE_SET_COUNT + round_count):
        at = (
            now
            - (LIVE_SET_COUNT + round_count - deployed) * (RETENTION_DAYS - 1) * DAY // round_count
        )
        moved, hauled = deployed - LIVE_SET_COUNT // 2, deployed - LIVE_SET_COUNT
        changes: tuple[tuple[int, str, Reason, list[Position], list[Position]], ...] = (
            (deployed, "deploy", Reason.NEW, [], generate_end_positions(deployed, 0)),
            (
                moved,
                "move",
                Reason.MOVED,
                generate_end_positions(moved, 0),
                generate_end_positions(moved, 0.001),
            ),
            (hauled, "haul", Reason.RETRIEVED, generate_end_positions(hauled, 0.001), []),
        )
        for number, change_type, reason, before, after in changes:
            for site in SITE_NAMES:
                yield JournalEntry(
                    at=at,
                    connection="EdgeTech Maine",
                    connection_id=CONNECTION_ID,
                    destination=site,
                    set_id=build_set_id(number),
                    serials=[build_serial(2 * number), build_serial(2 * number + 1)],
                    change_type=change_type,
                    reason=reason.description,
                    reason_code=reason,
                    event_at=at - 90,
                    before=before,
                    after=after,
                    trigger="schedule",
                )


class EmptySiteReader:
    """Returns no sets, so that only the journal is timed."""

    async def fetch_live_sets(self) -> list[SiteSets]:
        return []

    async def fetch_hauled_sets(
        self, since: int, predicate: Callable[[GearSet], bool]
    ) -> list[SiteSets]:
        return []


async def measure_queries(store: Store, count: int) -> None:
    log = store.open_log(JOURNAL_LOG_NAME)
    now = Clock().now()
    if await log.list_pages():
        raise SystemExit(f"{store.description} already holds a journal. Give an empty one.")
    for entries in batched(generate_entries(count, now), MAX_PAGE_RECORDS, strict=False):
        await log.append(build_log_batch(entries))

    pages = await log.list_pages()
    megabytes = len((await log.read_bodies(pages[:1]))[0]) * len(pages) / 1e6
    entry_count = sum(page.record_count for page in pages)
    print(f"{store.description}: {entry_count:,} entries, about {megabytes:.0f} MB")
    queries = {
        "a set's history": HistoryQuery.parse(now, name=build_set_id(LIVE_SET_COUNT + count // 20)),
        "a serial's history": HistoryQuery.parse(now, name=build_serial(7)),
        "the last day": HistoryQuery.parse(now, since="1 day ago"),
        "a position": HistoryQuery.parse(now, near="43.5,-69.5", limit=1000),
        "a position 200 days ago": HistoryQuery.parse(
            now, near="43.5,-69.5", within="2", at="200 days ago"
        ),
    }
    for label, query in queries.items():
        started_at = time.perf_counter()
        report = HistoryReport(store, EmptySiteReader(), query, HistoryLimiters())
        history = await report.build_history()
        seconds = time.perf_counter() - started_at
        print(
            f"  {label:<24}{seconds:6.2f} s {len(history.entries):7,} entries "
            f"{len(history.charted or ()):5,} charted"
        )
    await log.delete_pages(pages)
    await store.close()


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmark.journal", description=__doc__)
    parser.add_argument("--entries", type=int, default=MAX_ENTRIES, help="default: a full journal")
    parser.add_argument(
        "--redis-port", type=int, help="a scratch Redis on 127.0.0.1 (default: SQLite)"
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        store: Store
        if options.redis_port:
            store = RedisStore("127.0.0.1", options.redis_port)
        else:
            store = SqliteStore(Path(directory))
        anyio.run(measure_queries, store, options.entries)


if __name__ == "__main__":
    main()
