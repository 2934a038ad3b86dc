"""Charts on a desktop: zoom, the keyboard, resizing and themes, in Chromium."""

import re

import pytest

from tests.report.page.support import (
    channels,
    eventually,
    hover_label,
    overlapping,
    point_in,
    ranges,
    run_with_few_charts,
)

pytestmark = pytest.mark.slow

#: Steps this late need all their digits, and the room for them.
BASE = 1_200_000


def span(first, last):
    return {(BASE + first, BASE + last)}


WHOLE = span(101, 139)  # The run's first window is warm-up.


@pytest.fixture(scope="module")
def opened(open_report, tmp_path_factory):
    return open_report(run_with_few_charts(tmp_path_factory.mktemp("run"), first_step=BASE + 100), color_scheme="dark")


@pytest.fixture
def page(opened):
    yield opened
    opened.mouse.move(0, 0)
    for button in opened.get_by_role("button", name="Reset zoom", disabled=False).element_handles():
        button.dispatch_event("click")


def drag(chart, start, end):
    mouse = chart.page.mouse
    mouse.move(*point_in(chart, start))
    mouse.down()
    mouse.move(*point_in(chart, end), steps=3)
    mouse.up()


def ticks(chart):
    return chart.locator(".xtick text").all_text_contents()


def test_a_drag_zooms_every_chart_by_step_and_the_button_undoes_it(page):
    section = page.locator("#over-time")
    reset = section.get_by_role("button", name="Reset zoom")
    assert section.get_by_text("Drag across a chart to zoom").is_visible()
    assert (ranges(page), reset.is_disabled()) == (WHOLE, True)

    drag(page.get_by_role("slider", name="Power"), 9.5 / 38, 18.5 / 38)
    eventually(lambda: ranges(page), span(110, 120))
    assert ranges(page, "#memory-curve") == {(0, 25)}

    reset.click()
    assert (ranges(page), reset.is_disabled()) == (WHOLE, True)


def test_the_memory_curve_zooms_alone(page):
    drag(page.locator("#memory-curve"), 5.5 / 25, 14.5 / 25)

    eventually(lambda: ranges(page, "#memory-curve"), {(5, 15)})
    assert ranges(page) == WHOLE


def test_the_closest_zoom_has_whole_steps(page):
    phases = page.locator("#phase-chart")
    drag(phases, 2.2 / 38, 2.8 / 38)

    eventually(lambda: ranges(page), span(103, 104))
    for chart in page.locator(".chart:not(#memory-curve)").all():
        assert ticks(chart) == ["step 1,200,103", "1,200,104"]
    assert overlapping(page, ".xtick text") == []


def test_the_keyboard_reaches_every_value_and_zooms(page):
    page.locator("#over-time").get_by_role("button", name="Reset zoom").focus()
    page.keyboard.press("Tab")
    page.keyboard.press("Tab")
    power = page.locator(":focus")
    assert power.get_attribute("aria-label") == "Power by step"

    for key, step in [("Home", 101), ("ArrowLeft", 101), ("ArrowRight", 102), ("PageUp", 106), ("End", 139)]:
        page.keyboard.press(key)
        assert power.get_attribute("aria-valuetext") == f"step 1,200,{step}: gpu0 {300 + step} W"
        eventually(lambda step=step: re.findall(r"\d{3}", hover_label(power))[-2:], [str(step), str(300 + step)])

    page.keyboard.press("+")
    assert ranges(page) == span(120, 139)
    page.keyboard.press("Home")
    assert ranges(page) == span(101, 120)
    page.keyboard.press("Escape")
    assert ranges(page) == WHOLE


def test_the_keyboard_reads_the_memory_curve_and_the_phases(page):
    curve, phases = page.locator("#memory-curve"), page.locator("#phase-chart")
    for key in ("Home", "ArrowRight", "ArrowRight", "ArrowRight"):
        curve.press(key)

    # The stored trace's fourth event has 872,677,376 bytes.
    assert re.match(r"network\.embedding, after forward.* allocated 0\.8127 GiB", curve.get_attribute("aria-valuetext"))
    eventually(lambda: hover_label(curve).startswith("network.embedding"), True)
    phases.press("End")
    assert phases.get_attribute("aria-valuetext") == "step 1,200,139: step 90 ms, between steps 10 ms"


def test_charts_follow_the_window_s_width(page):
    def spare_widths():
        return set(page.locator(".chart").evaluate_all("all => all.map(c => c.clientWidth - c.layout.width)"))

    for width in (390, 1280):
        page.set_viewport_size({"width": width, "height": 900})
        eventually(spare_widths, {0})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert overlapping(page, ".xtick text") == []


def test_charts_follow_the_system_s_theme_and_the_button(page):
    def brightness(selector, style):
        return sum(channels(page.locator(selector).first, style)) / 3

    assert brightness("body", "backgroundColor") < 50 < 128 < brightness(".ytick text", "fill")

    page.locator("#theme").click()
    assert brightness("body", "backgroundColor") > 200 > 128 > brightness(".ytick text", "fill")
