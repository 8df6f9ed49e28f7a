"""A page as Chromium shows it."""

import shutil
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from playwright.sync_api import Page, sync_playwright

DESKTOP, PHONE = {"width": 1280, "height": 800}, {"width": 390, "height": 844}
A4 = {"width": 718, "height": 1047}  # within margins of 1 cm
MARKS = ":is(path, line)[role=graphics-symbol]"


@dataclass
class Visit:
    page: Page
    console: list = field(default_factory=list)
    requests: list = field(default_factory=list)

    def marks(self):
        """The number of data marks in each chart, once all are drawn."""
        self.page.wait_for_selector("body[data-drawn]")
        return [chart.locator(MARKS).count() for chart in self.page.locator(".chart").all()]

    def too_wide(self, selector):
        """The elements whose content does not fit their width."""
        return self.page.eval_on_selector_all(
            selector, "all => all.filter(e => e.scrollWidth > e.clientWidth + 1).map(e => e.innerText)"
        )


@contextmanager
def visit(file, viewport=DESKTOP, media="screen"):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    assert chromium, "install Chromium to run this test"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=chromium, args=["--host-resolver-rules=MAP * ~NOTFOUND"]
        )
        seen, address = Visit(browser.new_page(viewport=viewport)), Path(file).as_uri()
        seen.page.on("console", lambda message: seen.console.append(message.text))
        seen.page.on("pageerror", lambda error: seen.console.append(error.message))
        seen.page.on("request", lambda request: request.url == address or seen.requests.append(request.url))
        seen.page.emulate_media(media=media)
        seen.page.goto(address)
        yield seen
