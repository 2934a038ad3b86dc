"""The page on a touch screen 390 px wide, in Chromium."""

import pytest

from tests.report.page.support import (
    eventually,
    hover_label,
    module_rows,
    overlapping,
    point_in,
    ranges,
    run_with_every_section,
)

pytestmark = pytest.mark.slow

WIDTH = 390


@pytest.fixture(scope="module")
def page(open_report, tmp_path_factory):
    run = run_with_every_section(tmp_path_factory.mktemp("run"))
    return open_report(run, viewport={"width": WIDTH, "height": 800}, has_touch=True, is_mobile=True)


def test_nothing_lies_beyond_the_screen_or_scrolls_sideways(page):
    beyond = page.locator("main :is(td, th, li, p, h1, h2, button, select, input, .main-svg, text)").evaluate_all(
        f"all => all.filter(one => one.getBoundingClientRect().right > {WIDTH}).map(one => one.textContent)"
    )
    scrolling = page.locator("html, .card").evaluate_all(
        "all => all.filter(one => one.scrollWidth > one.clientWidth).length"
    )

    assert page.locator("#waterfall, #operators, #modules, #ranks").count() == 4
    assert (beyond, scrolling) == ([], 0)


def test_labels_do_not_run_together(page):
    assert page.locator("#memory .strip li").all_inner_texts() == ["forward", "backward", "optimizer"]
    assert overlapping(page, "#memory .strip li, #phases .key li, .xtick text, .legendtext, .annotation-text") == []


def test_the_module_table_shows_the_column_that_it_is_sorted_by(page):
    assert list(module_rows(page)["network.up"]) == ["Time"]

    page.get_by_label("Sort by").select_option(label="Activations")

    assert module_rows(page)["network.up"] == {"Activations": "512 MiB"}
    assert page.locator("#module-table th:visible").all_inner_texts() == ["Module", "Activations"]
    assert page.locator("#module-table th[aria-sort]").is_visible()


def test_a_tap_shows_values_and_the_buttons_zoom_on_it(page):
    section = page.locator("#phases")
    chart = section.locator(".chart")
    assert section.locator(".zoom small:visible").all_inner_texts() == ["Tap a chart for its values"]
    assert ranges(page) == {(9, 39)}

    page.touchscreen.tap(*point_in(chart, 25 / 30))
    eventually(lambda: chart.get_attribute("aria-valuenow"), "34")
    eventually(lambda: "34" in hover_label(chart), True)
    section.get_by_role("button", name="Zoom in").tap()
    eventually(lambda: ranges(page), {(24, 39)})
    section.get_by_role("button", name="Reset zoom").tap()
    eventually(lambda: ranges(page), {(9, 39)})


@pytest.mark.parametrize(("chart", "slant"), [("#phase-chart", 0), ("#memory-curve", 0.7), ("#over-time .chart", 0.7)])
def test_a_swipe_that_starts_on_a_chart_scrolls_and_does_not_zoom(page, chart, slant):
    before = ranges(page, ".chart")
    x, y = point_in(page.locator(chart).first, 0.2)
    scrolled = page.evaluate("scrollY")
    session = page.context.new_cdp_session(page)

    for kind, distance in [("touchStart", 0), *(("touchMove", 25 * number) for number in range(1, 7))]:
        finger = {"x": x + slant * distance, "y": y - distance}
        session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [finger]})
    eventually(lambda: page.evaluate("scrollY") > scrolled + 50, True)
    session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})

    assert ranges(page, ".chart") == before
