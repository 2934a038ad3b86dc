"""The page of `lightning-gpustats runs`, in Chromium."""

import pytest

from tests.report.records import rows, store
from tests.report.support import command
from tests.report.test_runs import stored

pytestmark = pytest.mark.slow

MARKUP = '"><img src=x onerror=alert(1)></td><script>alert(1)</script>'


@pytest.fixture
def page(browser, incidents, tmp_path):
    file = tmp_path / "runs.html"
    many = {f"setting_{number}": number for number in range(30)}
    stored("logs/version_2", 1200, 900, hyperparameters={"lr": 0.01, MARKUP: MARKUP, **many})
    stored("logs/version_10", 90, 2048, hyperparameters={"lr": 2e-5})
    stored("logs/version_9", 300, 70_000, hyperparameters={"lr": "auto"})
    (stored(tmp_path / "logs" / "<b>broken") / "gpustats" / "run.json").write_text('{"format_version": 9}')
    assert command("runs", "logs", "--sort", "speed", "--html", file).status == 0
    assert file.stat().st_size < 50_000

    context = browser.new_context(viewport={"width": 1280, "height": 900}, offline=True)
    page = context.new_page()
    page.on("console", lambda message: message.type == "error" and incidents.append(message.text))
    page.on("pageerror", lambda error: incidents.append(error))
    page.on("dialog", lambda dialog: (incidents.append(dialog.message), dialog.dismiss()))
    page.on("request", lambda request: request.url != file.as_uri() and incidents.append(request.url))
    page.goto(file.as_uri())
    yield page
    context.close()


def order(page):
    return [name.removeprefix("version_") for name in page.locator("tbody th").all_text_contents()]


def test_a_click_sorts_by_value_with_the_best_first_and_absent_values_last(page):
    assert order(page) == ["2", "9", "10", "<b>broken"]
    for heading, expected, direction in [
        ("Samples/s", ["10", "9", "2", "<b>broken"], "ascending"),
        ("Peak memory", ["2", "10", "9", "<b>broken"], "ascending"),
        ("MFU", ["2", "9", "10", "<b>broken"], "descending"),
        ("lr", ["10", "2", "9", "<b>broken"], "ascending"),
        ("Run", ["<b>broken", "2", "9", "10"], "ascending"),
    ]:
        page.get_by_text(heading, exact=True).click()
        assert order(page) == expected
        assert page.locator("th[aria-sort]").all_text_contents() == [heading]
        assert page.locator("th[aria-sort]").get_attribute("aria-sort") == direction


def test_the_keyboard_sorts_too(page):
    for key in ("Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    assert order(page) == ["<b>broken", "2", "9", "10"]

    page.keyboard.press("Space")
    assert order(page) == ["10", "9", "2", "<b>broken"]


def test_a_users_text_stays_text_and_a_damaged_row_says_why(page):
    assert page.locator("table img, table script, table b").count() == 0
    assert page.get_by_text(MARKUP, exact=True).count() == 2
    assert "format version 9" in page.locator("tbody tr").last.text_content()


def test_on_a_phone_the_table_scrolls_and_the_names_stay(page):
    page.set_viewport_size({"width": 375, "height": 700})
    page.locator("thead th").last.scroll_into_view_if_needed()

    assert page.evaluate("document.documentElement.scrollWidth") == 375
    assert 0 <= page.locator("tbody th").first.bounding_box()["x"] < 30


def test_an_mfu_above_the_peak_is_marked_on_the_page_and_in_the_text(page):
    marked = page.locator("tbody tr", has_text="(!)")
    assert (marked.locator("th").all_text_contents(), "120% (!)" in marked.inner_text()) == (["version_2"], True)
    assert "above the peak, so not right" in page.locator("footer").inner_text()

    store("spiky", rows(lambda number: {"flops/mfu": 1.3 if number == 5 else 0.4}))
    assert "50% (!)" in command("runs", "spiky").out  # Of nine rows after warm-up.
    assert "above the peak, so not right" in command("runs", "spiky").out
    assert "(!)" not in command("runs", "logs/version_9").out
