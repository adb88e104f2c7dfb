"""Summaries of a run's result."""


def count_blocked_sets(result):
    """Return the largest number of blocked sets on one target."""
    return max(target.blocked_set_count for target in result.targets)
