"""What the upload's ledger retains when it is compacted."""

from tests.conftest import use_edgetech_source
from tests.support.harness import DAY, MINUTE
from tests.support.source_gear import SourceGear
from tests.support.uploads import get_live_upload_ids, insert_set


@use_edgetech_source
async def test_set_outside_the_sync_window_returns_to_the_hub_after_an_exclusion(harness):
    gear = SourceGear(harness)
    await harness.run_sync()
    await harness.run_sync("rmwhub")
    (set_id,) = get_live_upload_ids(harness.hub)
    harness.advance_clock(100 * DAY)
    await harness.run_sync("rmwhub")
    harness.get_config()["exclude"] = [gear.serial]
    await harness.run_sync()
    for _ in range(3):  # further uploads compact the ledger
        harness.advance_clock(20 * MINUTE)
        insert_set(harness, manufacturer="SMELTS")
        await harness.run_sync("rmwhub")
    assert set_id not in get_live_upload_ids(harness.hub)
    harness.get_config()["exclude"] = []

    await harness.run_sync()

    assert set_id in get_live_upload_ids(harness.hub)
