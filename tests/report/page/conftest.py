"""One headless Chromium for all the page's tests. Opening a page is what costs, so tests of one topic share theirs."""

import pytest

from tests.report.page.support import program
from tests.report.support import command

CHROMIUM_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-first-run",
    "--disable-quic",
    "--disable-gpu",
]


@pytest.fixture(scope="package")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    chromium = program("chromium", "chromium-browser", "google-chrome")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium, args=CHROMIUM_FLAGS)
        yield browser
        browser.close()


@pytest.fixture(scope="module")
def incidents():
    return []


@pytest.fixture(autouse=True)
def _no_incident(incidents):
    """A test fails on any error, dialog or request of a page."""
    yield
    found, incidents[:] = list(incidents), []
    assert found == []


@pytest.fixture(scope="module")
def open_report(browser, incidents, tmp_path_factory):
    """Opens a run's page, with Playwright's options for a context. It stays open until the file's tests are done."""
    contexts = {}

    def open_page(run, **options):
        path = tmp_path_factory.mktemp("page") / "report.html"
        runs_scripts = options.get("java_script_enabled", True)
        with pytest.MonkeyPatch.context() as patch:
            if not runs_scripts:  # The browser would only have to read Plotly's 5 MB, and not run them.
                patch.setattr("plotly.offline.get_plotlyjs", str)
            assert command("report", run, "--html", path).status == 0
        if (key := repr(options)) not in contexts:
            contexts[key] = browser.new_context(**{"viewport": {"width": 1280, "height": 900}, **options}, offline=True)
        page = contexts[key].new_page()
        page.set_default_timeout(120_000)
        page.on("console", lambda message: message.type == "error" and incidents.append(message.text))
        page.on("pageerror", lambda error: incidents.append(error))
        page.on("dialog", lambda dialog: (incidents.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda request: request.url != path.as_uri() and incidents.append(request.url))
        page.goto(path.as_uri())
        if runs_scripts:
            assert page.locator(".chart").count() == page.locator(".chart:has(.trace)").count()
        return page

    yield open_page
    for context in contexts.values():
        context.close()
