import pytest

from app.geography.plausibility import find_position_error

WATERS = {
    "Gulf of Maine": (43.5, -69.25),
    "Portland Harbor": (43.655, -70.248),
    "Boston Inner Harbor": (42.362, -71.045),
    "New Bedford Harbor": (41.638, -70.917),
    "Penobscot at Bangor": (44.79, -68.77),
    "Kennebec at Augusta": (44.31, -69.77),
    "Damariscotta River": (44.03, -69.535),
    "Machias River": (44.715, -67.45),
    "Piscataqua at Dover Point": (43.12, -70.83),
    "Great Bay": (43.07, -70.87),
    "Merrimack at Haverhill": (42.772, -71.08),
    "Taunton River": (41.8, -71.115),
    "Thames at Norwich": (41.52, -72.08),
    "Connecticut at Essex": (41.35, -72.38),
    "Hudson at Tappan Zee": (41.07, -73.89),
    "Delaware at Philadelphia": (39.94, -75.137),
    "Potomac at Alexandria": (38.8, -77.035),
    "St. Johns at Jacksonville": (30.32, -81.655),
    "Miramichi River": (47.03, -65.47),
    "Bras d'Or Lake": (45.9, -60.8),
    "Sacramento at Rio Vista": (38.16, -121.68),
    "Columbia at Portland": (45.62, -122.68),
    "Sydney Harbour": (-33.85, 151.23),
    "Loch Fyne": (56.22, -5.06),
    "Thames at Greenwich": (51.485, -0.01),
    "the North Pole": (89.99999999999999, 0.0),
    "the antimeridian, east": (50.0, 180.0),
    "the antimeridian, west": (50.0, -180.0),
}
LAND = {
    "Kansas": (38.5, -98.0),
    "Gorham, Maine": (43.68, -70.47),
    "Worcester, Massachusetts": (42.26, -71.85),
    "inland Nova Scotia": (44.8, -64.5),
    "the Sahara": (25.0, -5.0),
}


@pytest.mark.parametrize("position", WATERS.values(), ids=WATERS)
def test_sea_harbour_or_tidal_river_is_plausible(position):
    assert find_position_error([position]) is None


@pytest.mark.parametrize("position", LAND.values(), ids=LAND)
def test_inland_position_is_implausible(position):
    assert find_position_error([position]) == "over 2 km inland"


def test_lost_minus_sign_is_suggested():
    assert "lost a minus sign" in find_position_error([(43.5, 69.25)])


def test_span_is_measured_between_the_furthest_devices():
    positions = [(43.1, -69.0), (43.0, -69.0), (43.2, -69.0), (43.11, -69.0)]

    assert find_position_error(positions) == "its devices span 12.0 NM, over the limit of 10 NM"


@pytest.mark.parametrize(
    "positions", [[], [(43.0, -69.0), (43.16, -69.0)], [(50.0, 179.99), (50.0, -179.99)]]
)
def test_span_within_the_limit_is_plausible(positions):
    assert find_position_error(positions) is None
