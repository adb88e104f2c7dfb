import pytest

from tests.support.browser import launch_browser


@pytest.fixture(scope="module")
def browser():
    with launch_browser() as browser:
        yield browser
