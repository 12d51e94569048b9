import os
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

OFFLINE_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--no-first-run"]


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not chromium and not os.environ.get("CI"):
        pytest.skip("needs Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=[*OFFLINE_FLAGS, "--disable-quic"])


@pytest.fixture
def page(browser):
    """A browser page. At teardown, asserts that it logged nothing and requested no URL but its own."""
    page = browser.new_page()
    console_messages, requests = [], set()
    page.on("console", lambda message: console_messages.append(message.text))
    page.on("pageerror", lambda error: console_messages.append(error))
    page.on("request", lambda request: requests.add(request.url.partition("#")[0]))
    yield page
    page.close()
    assert (console_messages, requests) == ([], {Path("report.html").absolute().as_uri()})
