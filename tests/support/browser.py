"""A real Chromium for the page tests. A script error or an external request fails the test."""

from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from tests.conftest import require_executable

XSS_PAYLOAD = '</script><img src=x onerror="document.title=1">'
DESKTOP = {"viewport": {"width": 1400, "height": 850}}
PHONE = {"viewport": {"width": 375, "height": 700}, "is_mobile": True, "has_touch": True}

_CHROMIUM_ARGUMENTS = [
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
_LOCAL_URL_PREFIXES = ("file:", "data:", "http://127.0.0.1:")

expect.set_options(timeout=20_000)


@contextmanager
def launch_browser():
    """Playwright occupies this thread's event loop until the block exits."""
    executable = require_executable("chromium", "chromium-browser", "google-chrome")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=_CHROMIUM_ARGUMENTS)


@contextmanager
def open_browser_page(browser, device=DESKTOP):
    errors = []

    def record_console_error(message):
        is_failed_request = "Failed to load resource" in message.text  # Some tests cause these.
        if message.type == "error" and not is_failed_request:
            errors.append(message.text)

    def block_request(route):
        errors.append(route.request.url)
        route.abort()

    permissions = ["clipboard-read", "clipboard-write"]
    with browser.new_context(permissions=permissions, **device) as context:
        context.route(lambda url: not url.startswith(_LOCAL_URL_PREFIXES), block_request)
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", record_console_error)
        yield page
    assert errors == []


def locate_rows(page):
    return page.locator(".panel:visible .rows > li")


def locate_selection(page):
    return page.locator(".panel:visible .selected")


def read_clipboard(page):
    return page.evaluate("navigator.clipboard.readText()")


def get_center(locator):
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
