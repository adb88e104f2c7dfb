"""The record of what a list has read, and its retention between runs."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from app.cache.progress import Coverage, SuspendedLists
from app.errors import InvalidResponseError, RunAbortedError
from tests.support.factories import DAY, HOUR, NOW

intervals = st.tuples(st.integers(0, 20), st.integers(0, 20))


@given(st.lists(intervals), intervals)
def test_gaps_are_exactly_the_unread_positions(read_intervals, requested):
    coverage = Coverage()
    unread = set(range(*requested))
    for start, end in read_intervals:
        coverage.add_interval(start, end)
        unread -= set(range(start, end))

    gap_positions = [position for gap in coverage.get_gaps(*requested) for position in range(*gap)]

    assert gap_positions == sorted(unread)


def test_contiguous_end_stops_at_first_gap():
    coverage = Coverage()
    for interval in ((30, 40), (10, 20), (0, 10)):
        coverage.add_interval(*interval)

    assert coverage.get_contiguous_end(0) == 20


@pytest.mark.parametrize(
    ("key", "error", "elapsed_seconds", "is_resumed"),
    [
        ("daily", RunAbortedError, DAY, True),
        ("daily", RunAbortedError, 27 * HOUR, False),
        ("daily", InvalidResponseError, 0, False),
        (None, RunAbortedError, 0, False),
    ],
)
async def test_only_recent_list_that_ran_out_of_time_is_resumed(
    key, error, elapsed_seconds, is_resumed
):
    suspended = SuspendedLists()

    def read_one_page():
        with suspended.resume(key, NOW) as progress:
            progress.coverage.add_interval(0, 10)
            raise error("stopped")

    with pytest.raises(error):
        read_one_page()

    with suspended.resume(key, NOW + elapsed_seconds) as progress:
        assert progress.is_resumed == is_resumed
