"""No JSON value in any field of one record may stop another record from syncing."""

import asyncio
import gzip
import json
import tempfile
from pathlib import Path

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from app.reconcile.request import ActionRole
from app.sandbox.fake_server import build_json_response
from app.transport.decoding import MAX_RESPONSE_DEPTH
from tests.support.harness import DAY, HOUR, Harness

EDGE_CASE_VALUES = [
    "",
    " ",
    "\0",
    "\ud83d",
    "\\\ud83d",
    "0001-01-01T00:00:00+14:00",
    "9999-12-31T23:59:59-14:00",
    "nan",
    "x" * 500,
    10**400,
]
scalars = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text()
    | st.sampled_from(EDGE_CASE_VALUES)
)
values = st.recursive(
    scalars,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=4,
)
# The enclosing response adds levels, and is rejected if it exceeds MAX_RESPONSE_DEPTH.
VALUE_DEPTH = MAX_RESPONSE_DEPTH - 10
NESTED_ARRAY = "[" * VALUE_DEPTH + "]" * VALUE_DEPTH
json_texts = values.map(json.dumps) | st.sampled_from(["1e999", "-1e999", NESTED_ARRAY])


def list_json_slots(value):
    """Return a (container, key) pair for every value nested in `value`."""
    if isinstance(value, dict):
        members = value.items()
    elif isinstance(value, list):
        members = enumerate(value)
    else:
        return []
    slots = []
    for key, member in members:
        slots.append((value, key))
        slots += list_json_slots(member)
    return slots


def corrupt_record(record, data):
    """Return the JSON of `record` with one value, or the record itself, replaced."""
    root = [json.loads(json.dumps(record))]
    parent, key = data.draw(st.sampled_from(list_json_slots(root)))
    parent[key] = "@placeholder@"
    return msgspec.Raw(
        json.dumps(root[0]).replace('"@placeholder@"', data.draw(json_texts)).encode()
    )


async def corrupt_hub_record(harness, data):
    valid_trawl, corrupted_trawl = harness.deploy_trawls(2)
    if data.draw(st.booleans()):
        await harness.run_sync()
        harness.sandbox.fleet.haul_trawl(corrupted_trawl, harness.get_time_ago(HOUR))
        harness.sandbox.fleet.move_trawl(valid_trawl)
    body = {"sets": [corrupt_record(corrupted_trawl.record, data), valid_trawl.record]}
    harness.hub.inject_fault("search_hub", lambda _: build_json_response(200, body))
    return valid_trawl


async def corrupt_dump_record(harness, data):
    harness.kind = "edgetech"
    first, last, _ = await harness.create_synced_line()
    harness.tracker.retrieve_unit(first, harness.get_time_ago(DAY), (43.0, -69.0))
    harness.tracker.deploy_line(
        first,
        last,
        harness.get_time_ago(HOUR),
        *harness.generate_positions(2),
        endLatDeg=43.1,
        endLonDeg=-69.1,
    )
    (valid_trawl,) = harness.deploy_trawls()
    harness.tracker.dump_override = gzip.compress(
        msgspec.json.encode([corrupt_record(first, data), *harness.tracker.rows[1:]])
    )
    return valid_trawl


async def corrupt_site_record(harness, data):
    harness.site.store.insert_set(
        "SMELTS", [harness.build_device(), harness.build_device()], harness.get_time_ago(HOUR)
    )

    def list_with_corrupt_record(request):
        page = harness.site.handle(request, "api/v1.0/gear/").json()
        page["data"]["results"][0] = corrupt_record(page["data"]["results"][0], data)
        return build_json_response(200, page)

    harness.site.inject_fault("state=deployed", list_with_corrupt_record, times=1)
    return harness.deploy_trawls()[0]


@pytest.mark.parametrize("corrupt", [corrupt_hub_record, corrupt_dump_record, corrupt_site_record])
@settings(max_examples=200)
@given(data=st.data())
def test_malformed_record_does_not_block_other_records(corrupt, data):
    async def run_scenario(directory):
        harness = await Harness(Path(directory)).start()
        try:
            valid_trawl = await corrupt(harness, data)
            await harness.run_sync()
            assert sorted(valid_trawl.positions) in harness.get_live_positions()
            audit_result = await harness.execute_run(role=ActionRole.AUDIT, scheduled=False)
            assert audit_result.combined_error is None
        finally:
            await harness.close()

    with tempfile.TemporaryDirectory() as directory:
        asyncio.run(run_scenario(directory))
