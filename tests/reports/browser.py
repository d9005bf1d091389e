"""Debian's Chromium, for pages on disk."""

import shutil
from contextlib import contextmanager
from dataclasses import dataclass, field

from playwright.sync_api import Page, sync_playwright

_QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


def find_chromium():
    found = filter(None, map(shutil.which, ("chromium", "google-chrome")))
    # A snap has a /tmp of its own, and would not see the pages.
    return next((path for path in found if not path.startswith("/snap/")), None)


@contextmanager
def chromium():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=find_chromium(), args=_QUIET)
        yield browser
        browser.close()


@dataclass
class Visit:
    page: Page
    problems: list[str] = field(default_factory=list)  # console errors, dialogs and requests

    def draw_charts(self):
        for chart in self.page.locator(".chart:visible").all():
            chart.scroll_into_view_if_needed()
            chart.and_(self.page.locator("[data-drawn]")).wait_for()

    def settle(self):
        self.page.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")

    def sections(self):
        return self.page.eval_on_selector_all("main > [id]", "all => all.map((one) => one.id)")

    def words(self, selector):
        """What an element shows, on one line. None if it is hidden."""
        self.settle()
        found = self.page.locator(selector)
        return " ".join(found.inner_text().split()) if found.is_visible() else None

    def place_of(self, track, across, lane=0, nth=0):
        """Where a lane is on the screen, at a share of the timeline's width."""
        name = self.page.locator("#lane-names .track", has_text=track).nth(nth)
        name.scroll_into_view_if_needed()
        self.settle()
        plot = self.page.locator("canvas").bounding_box()
        return plot["x"] + across * plot["width"], name.bounding_box()["y"] + 10 + 24 * lane

    def point_at(self, *place, **options):
        """Moves the mouse onto a lane, and gives the tooltip's text."""
        self.page.mouse.move(*self.place_of(*place, **options))
        return self.words("#tooltip")

    def click_at(self, *place):
        """Clicks on a lane, and gives the text of the selection's panel."""
        self.page.mouse.click(*self.place_of(*place))
        return self.words("#selection")

    def press(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)

    def in_view(self):
        return self.words("#window")

    def picture(self):
        self.settle()
        return self.page.evaluate("document.querySelector('canvas').toDataURL()")

    def reload(self):
        self.page.wait_for_function("() => location.hash === address.text()")
        self.page.reload()
        self.page.wait_for_selector("body[data-ready]", state="attached")


def visit(browser, path, width=1280, height=900, **options):
    page = browser.new_page(viewport={"width": width, "height": height}, offline=True, **options)
    page.set_default_timeout(60_000)
    seen, address = Visit(page), path.absolute().as_uri()
    page.on("console", lambda line: line.type in ("error", "warning") and seen.problems.append(line.text))
    page.on("pageerror", lambda error: seen.problems.append(str(error)))
    page.on("dialog", lambda dialog: (seen.problems.append(dialog.message), dialog.dismiss()))
    page.on(
        "request",
        lambda request: request.url.partition("#")[0] != address and seen.problems.append(request.url),
    )
    page.goto(address)
    page.wait_for_selector("body[data-ready]", state="attached")
    return seen
