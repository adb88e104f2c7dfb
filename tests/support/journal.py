"""Journal entries for tests."""

from app.storage.journal import JournalEntry
from app.storage.journal_reader import JournalReader
from tests.support.harness import START_TIME

SET_ID = "0b5e7c1a-52f4-4c0e-9d55-3f1f6f0a9c11"
WEST_TRAWL = [(43.5, -69.3), (43.5, -69.2)]
EAST_TRAWL = [(44.0, -68.3), (44.0, -68.2)]


def build_entry(change_type="deploy", age_seconds=0, before=(), after=(), **fields):
    defaults = {
        "at": START_TIME - age_seconds,
        "connection": "Maine",
        "connection_id": "maine",
        "destination": "Buoy Prod",
        "set_id": SET_ID,
        "serials": ["88CE99aa"],
        "reason": "a reason",
        "event_at": START_TIME - age_seconds - 60,
        "trigger": "schedule",
    }
    return JournalEntry(
        **defaults | fields, change_type=change_type, before=list(before), after=list(after)
    )


async def record_entries(journal, *entries):
    """Return the recorder's error message."""
    async with journal.open_recorder() as recorder:
        for entry in entries:
            recorder.add_entry(entry)
    return recorder.error_message


async def read_entries(store):
    """Return all entries, oldest first."""
    matches = [
        match async for batch in JournalReader(store).scan_entries() for match in batch.matches
    ]
    return [entry for _, entry in sorted(matches, key=lambda match: match[0])]
