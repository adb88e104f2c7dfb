"""The seconds that a site's server spends on a request.

They were measured by running EarthRanger's own code on two ARM cores with a local database.
"""

import math

ROW_SECONDS = 0.0006
GET_SET_SECONDS = 0.010
MOVE_SECONDS = 0.050
HAUL_SECONDS = 0.054

# A list query before its rows, at 500, 5,000 and 50,000 live sets.
_FULL_QUERY_SECONDS = (0.011, 0.022, 0.043)
_INCREMENTAL_QUERY_SECONDS = (0.028, 0.093, 0.135)


def estimate_create_seconds(device_count: int) -> float:
    return 0.045 + 0.015 * device_count


def estimate_query_seconds(live_set_count: int, is_incremental: bool) -> float:
    """Interpolate, or extrapolate, linearly in the logarithm of `live_set_count`."""
    small, medium, large = _INCREMENTAL_QUERY_SECONDS if is_incremental else _FULL_QUERY_SECONDS
    decades = math.log10(max(live_set_count, 500) / 5000)
    seconds_per_decade = large - medium if decades > 0 else medium - small
    return medium + decades * seconds_per_decade
