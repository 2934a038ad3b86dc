"""Runs to draw, and ways to read a page."""

import json
import re
import shutil
import time

import pytest

from lightning_gpustats._format.codec import to_dict
from lightning_gpustats._profile.explain import explain_trace
from tests.report.support import STORED_RUN, budget, write_run
from tests.time.traces import TraceWriter

#: The name of a module in the stored run.
SCRIPT = "network.<script>alert(1)</script>"
#: For a page whose words and colours are tested, and not its charts. It opens in a fraction of the time.
WITHOUT_CHARTS = {"java_script_enabled": False}


def program(*names):
    """The first of them on PATH. The test is skipped without one."""
    return next(filter(None, map(shutil.which, names)), None) or pytest.skip(f"no {names[0]} on PATH")


def write_file(run, name, **record):
    (run / "gpustats" / name).write_text(json.dumps({"format_version": 1, **record}) + "\n")


def run_with_few_charts(folder, first_step=100, **description):
    """Four charts: the phases, the stored run's memory curve, and throughput and power that both follow the step."""
    rows = [
        {
            "stage": "train",
            "step": step,
            "batches": 1,
            "metrics": {
                "batch_time/intra_step_ms": 90,
                "batch_time/inter_step_ms": 10,
                "throughput/samples_per_s": 2 * (step % 1000),
                "gpu0/power.draw_w": 300 + step % 1000,
            },
        }
        for step in range(first_step, first_step + 40)
    ]
    write_run(folder, rows, **{"time_budget": budget(training=90, data=10), **description})
    shutil.copy(STORED_RUN / "gpustats" / "memory-rank0.jsonl", folder / "gpustats")
    return folder


def write_trace(path):
    """One step of 100 ms: 60 in `network.up`, 30 in `network.down` and 10 in `network` itself."""
    trace = TraceWriter()
    with trace.step(0), trace.module("network"):
        for name, ms in (("network.up", 60), ("network.down", 30)):
            with trace.module(name):
                trace.matmul(ms)
        trace.small(10)
    trace.write(path)
    return path


def run_with_every_section(folder):
    """The stored run, which has ranks and a memory trace, with a trace of time."""
    shutil.copytree(STORED_RUN, folder, dirs_exist_ok=True)
    write_file(folder, "time-rank0.jsonl", **to_dict(explain_trace(write_trace(folder / "trace.json"))))
    return folder


def eventually(read, expected):
    """For what a browser does in a later frame. The deadline only ends a test that has failed."""
    deadline = time.monotonic() + 60
    while (found := read()) != expected and time.monotonic() < deadline:
        time.sleep(0.05)
    assert found == expected


def module_rows(page):
    """The rows that show, in order, each as its shown figures by their column's title."""
    pairs = page.locator("#module-table").evaluate(
        """table => [...table.querySelectorAll("tr[data-name]")].filter(row => row.checkVisibility()).map(row => [
            row.dataset.name,
            [...row.cells].slice(1).filter(cell => cell.checkVisibility())
                .map(cell => [table.tHead.rows[0].cells[cell.cellIndex].textContent, cell.textContent]),
        ])"""
    )
    return {name: dict(cells) for name, cells in pairs}


def ranges(page, charts=".chart:not(#memory-curve)"):
    """The different spans that these charts have drawn on their x axes."""
    return set(map(tuple, page.locator(charts).evaluate_all("all => all.map(chart => chart.layout.xaxis.range)")))


def point_in(chart, share):
    """The place in the window that lies this far across a chart's plot."""
    chart.evaluate("chart => chart.scrollIntoView({block: 'center'})")
    area = chart.locator(".nsewdrag").bounding_box()
    return area["x"] + area["width"] * share, area["y"] + area["height"] / 2


def hover_label(chart):
    return " ".join(chart.locator(".hoverlayer text").all_text_contents())


def channels(locator, style):
    colour = locator.evaluate(f"element => getComputedStyle(element).{style}")
    return [float(part) for part in colour.partition("(")[2].rstrip(")").split(",")[:3]]


def overlapping(page, selector):
    """The pairs of these elements that cover each other."""
    return page.locator(selector).evaluate_all(
        """all => all.flatMap((one, index) => all.slice(0, index).filter(other => {
            const [a, b] = [one.getBoundingClientRect(), other.getBoundingClientRect()];
            return a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;
        }).map(other => [other.textContent, one.textContent]))"""
    )


UNITS = {
    "%": 0.01,
    "µs": 1e-6,
    "ms": 1e-3,
    "s": 1,
    "min": 60,
    "h": 3600,
    "B": 1,
    "KiB": 2**10,
    "MiB": 2**20,
    "GiB": 2**30,
}


def interval(text):
    """The least and the most that a displayed figure can stand for, in seconds, in bytes or as a fraction."""
    if text in ("", "–"):  # noqa: RUF001
        return 0, 0
    below, digits, unit = re.fullmatch(r"(<?)([\d,.]+) ?(\D+)", text).groups()
    value, half = float(digits.replace(",", "")), 0.501 * 10 ** -len(digits.partition(".")[2])
    return (0 if below else value - half) * UNITS[unit], (value + half) * UNITS[unit]


def assert_adds_up(parts, whole):
    """Of displayed figures, within their rounding."""
    least, most = map(sum, zip(*map(interval, parts), strict=True))
    assert least <= interval(whole)[1], (parts, whole)
    assert most >= interval(whole)[0], (parts, whole)


def assert_modules_add_up(page):
    """Every parent in the tree that shows, whether open or not, and the total of the roots."""
    titles = page.locator("#module-table th").all_text_contents()[1:]
    rows = page.locator("#module-table tbody:not([hidden]) tr:not(.left-out)").evaluate_all(
        "all => all.map(row => [Number(row.dataset.depth ?? 0), [...row.cells].slice(1).map(cell => cell.textContent)])"
    )
    path = [(rows.pop()[1], [])]
    families = list(path)
    for depth, cells in rows:
        path[depth][1].append(cells)
        path[depth + 1 :] = [(cells, [])]
        families.append(path[-1])
    for whole, children in families:
        for title, figure, *parts in zip(titles, whole, *children, strict=True) if children else ():
            if title != "Peak":
                assert_adds_up(parts, figure)
            elif whole is not families[0][0]:  # The total has no peak.
                assert_adds_up([max(parts, key=interval)], figure)
