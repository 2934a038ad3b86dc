"""What a notebook stores and shows of a report, in Chromium."""

import json

import pytest

from lightning_gpustats import load_report
from lightning_gpustats._format import schema
from tests.report.page.support import assert_modules_add_up, module_rows, run_with_every_section
from tests.report.records import budget, rows, store
from tests.report.sampled import frame, stack

pytestmark = pytest.mark.slow


@pytest.fixture
def show(browser, incidents):
    """Puts a report in a notebook's page, and gives that page and the report's frame."""
    context = browser.new_context(offline=True)

    def show_report(report):
        notebook = context.new_page()
        notebook.on("pageerror", lambda error: incidents.append(error))
        notebook.on("request", lambda request: incidents.append(request.url))
        notebook.set_content(f"<h1>My notebook</h1>{report._repr_html_()}")
        return notebook, notebook.frame_locator("iframe")

    yield show_report
    context.close()


def stored_bytes(report):
    """A cell's output as Jupyter writes it, with the text beside the page."""
    output = {"text/html": report._repr_html_().splitlines(True), "text/plain": repr(report).splitlines(True)}
    return len(json.dumps(output, indent=4))


def test_a_notebook_has_the_tables_with_working_controls_in_a_frame_that_cannot_reach_it(show, tmp_path):
    report = load_report(run_with_every_section(tmp_path / 'it\'s <a> &amp; "run"'))
    notebook, view = show(report)

    assert view.locator("h1").inner_text() == report.verdict.replace("x faster", "\N{MULTIPLICATION SIGN} faster")
    assert 'it\'s <a> &amp; "run"' in view.locator(".masthead").inner_text()
    assert 'save_html("report.html")' in view.locator("#abridged").inner_text()
    assert view.locator("#waterfall, #phases, #memory, #modules").count() == 4
    assert view.locator(".chart, .zoom, #over-time").count() == 0
    view.get_by_label("Filter modules").fill("down")
    assert list(module_rows(view)) == ["network", "network.down"]
    view.locator("#theme").click()
    assert view.locator("html").get_attribute("data-theme") == "dark"
    assert notebook.locator("h1").all_inner_texts() == ["My notebook"]
    assert notebook.evaluate("document.querySelector('iframe').contentDocument") is None
    assert stored_bytes(report) < 100_000


@pytest.mark.parametrize("word", ["mlp", "<'模块'>" * 3], ids=["short", "long"])
def test_a_long_run_of_a_deep_model_with_many_stacks_stays_under_300_kb(show, tmp_path, word):
    names = [f"blocks.{block}.{word}{part}" + f".{word}" * 6 for block in range(100) for part in range(30)]
    modules = [
        schema.ModuleMemory(name, "Linear", parameter_bytes=1024 + size) for size, name in enumerate(["", *names])
    ]
    stacks = [
        stack(1 + number / 200, *(frame(f"{word}{number}", depth) for depth in range(30)), process=process)
        for process in ("main", "worker")
        for number in range(150)
    ]
    trace = schema.MemoryTrace(peak_bytes=2**30, modules=modules)
    report = load_report(store(tmp_path, rows(count=3000), trace, stacks=stacks, time_budget=budget(training=3000)))

    assert stored_bytes(report) < 300_000
    _, view = show(report)
    view.locator("footer").wait_for()
    assert view.locator(".flame").count() == 2
    assert_modules_add_up(view)
