import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from testbed.stack import TOKEN

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def visit(browser):
    """Signs in on a tablet. Afterwards: no script error, policy violation, foreign request or token in a URL."""
    page, faults, urls = browser.new_page(viewport={"width": 820, "height": 900}), [], []
    page.set_default_timeout(60_000)
    page.on("pageerror", lambda error: faults.append(error.message))
    page.on("console", lambda message: "Content Security Policy" in message.text and faults.append(message.text))
    page.on("request", lambda request: urls.append(request.url))

    def open_at(server, path="", token=TOKEN):
        page.goto(f"{server.url}/#{path}")
        expect(page.get_by_label("Token")).to_be_focused()
        page.keyboard.type(token)
        page.keyboard.press("Enter")
        return page

    yield open_at
    page.close()
    assert not faults
    assert all(re.match(r"(blob:)?http://127\.0\.0\.1:", url) and TOKEN not in url for url in urls)
