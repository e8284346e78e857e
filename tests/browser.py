"""Chromium, kept off the network."""

import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright

SCREENS = {
    "laptop": {"viewport": {"width": 1366, "height": 768}},
    "phone": {"viewport": {"width": 390, "height": 760}, "is_mobile": True, "has_touch": True},
}
# Without these, Chromium looks up its maker's hosts when it starts.
_OFFLINE = [
    "--host-resolver-rules=MAP * ~NOTFOUND , EXCLUDE 127.0.0.1", "--disable-quic", "--disable-background-networking",
    "--no-pings",
]  # fmt: skip


@contextmanager
def chromium():
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs chromium on PATH")
    with sync_playwright() as playwright:
        # Without a GPU, WebGL is drawn in software.
        browser = playwright.chromium.launch(executable_path=program, args=[*_OFFLINE, "--enable-unsafe-swiftshader"])
        yield browser
        browser.close()


def open_page(browser, address, screen="laptop"):
    """Its `problems` are the console's errors, any dialog, and every request for more than the file itself."""
    page = browser.new_context(**SCREENS[screen]).new_page()
    page.problems, own = [], (address.partition("#")[0], "blob:", "data:")
    page.set_default_timeout(90_000)
    page.on("console", lambda message: message.type == "error" and page.problems.append(message.text))
    page.context.on("request", lambda request: request.url.startswith(own) or page.problems.append(request.url))
    for event in ("pageerror", "dialog"):
        page.on(event, lambda problem: page.problems.append(problem))
    page.goto(address)
    page.wait_for_selector("#loading", state="hidden")
    return page
