"""What the page says of a run, in Chromium."""

import json
import re
import shutil
from pathlib import Path

import pytest

from lightning_gpustats import GPUStatsMonitor, MemoryTracerCallback, MFUMonitor
from lightning_gpustats._report.render.page import CodeFinder
from tests.report.page.support import (
    SCRIPT,
    WITHOUT_CHARTS,
    eventually,
    hover_label,
    module_rows,
    point_in,
    run_with_few_charts,
    write_file,
)
from tests.report.support import STORED_RUN, refusal, window, write_run
from tests.support import Task, loader, make_trainer

pytestmark = pytest.mark.slow


def test_the_page_has_every_part(open_report):
    page = open_report(STORED_RUN, **WITHOUT_CHARTS)

    assert page.locator("h1").inner_text().startswith("Matmuls miss the tensor cores")
    assert [item.get_attribute("id") for item in page.locator(".finding").all()] == [
        "slow-precision",
        "input-bound",
        "memory-headroom",
    ]
    for section in ("phases", "memory", "over-time", "ranks"):
        assert page.locator(f"#{section} .chart").count() > 0
    assert page.locator("#status, #failed-step, .readings").count() == 0
    assert str(STORED_RUN.parent) not in page.locator("main").inner_html() + page.title()


def test_the_user_s_words_stay_text(open_report, tmp_path):
    name = '</script><!--<img src=x onerror=alert(2)><a href="#">%{x}&amp;{{7*7}}</a><br>'
    run = run_with_few_charts(tmp_path / "<img src=x onerror=alert(3)>", model=name)
    path = run / "gpustats" / "memory-rank0.jsonl"
    path.write_text(path.read_text().replace('"Task"', json.dumps(name)).replace('"network.down"', json.dumps(name)))
    words = {"module": name, "phase": name, "stage": name, "explanation": name, "limits": [name]}
    modules = [{"name": name, "parameter_bytes": 8}]
    write_file(run, "oom-rank0.json", **words, advice=[f"`{name}` f({name})"], kinds={"buffers": 8}, modules=modules)

    page = open_report(run)

    assert {SCRIPT, name} <= module_rows(page).keys()
    assert name in page.locator("#out-of-memory").inner_text()
    assert page.locator("#failed-step .name").inner_text() == name
    curve = page.locator("#memory-curve")
    for event, module in ((6, SCRIPT), (8, name)):  # Of the stored trace's events 0 to 25.
        page.mouse.move(*point_in(curve, event / 25))
        eventually(lambda module=module: hover_label(curve)[: len(module)], module)
    assert page.locator("main img, main a, main script").count() == 0


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ("It ran out of memory in the forward of memory, asking for more.", ["memory"]),
        ("Checkpoint the first half of the model, or each layers.*.", ["layers.*"]),
        ("Most is in layers.*.mlp (40%), in model and in (optimizer).", ["layers.*.mlp", "model"]),
        ("The model's launches come from model (20) and memory (15).", ["model", "memory"]),
        ("It is not in layers.*.mlp2, models or supermodel.", []),
    ],
)
def test_a_word_is_code_only_where_it_names_a_module(text, code):
    finder = CodeFinder(["model", "memory", "layers.*", "layers.*.mlp", "(optimizer)"])

    for pieces in (finder.in_statement(text), finder.in_advice(text)):
        assert [piece.text for piece in pieces if piece.is_code] == code
        assert "".join(piece.text for piece in pieces) == text


def test_a_run_with_no_rows_has_no_charts(open_report, tmp_path):
    page = open_report(write_run(tmp_path, []))

    assert page.locator(".chart, .zoom, .readings").count() == 0
    assert len(page.content()) < 100_000


def test_a_run_of_one_window_gives_its_figures_in_words(open_report, tmp_path):
    across_ranks = {"ranks/forward_ms_max": 30, "ranks/forward_ms_min": 20}
    page = open_report(write_run(tmp_path, [window(0, across_ranks)]), **WITHOUT_CHARTS)

    assert page.locator(".chart, .zoom").count() == 0
    readings = dict(zip(*(page.locator(f".readings {tag}").all_inner_texts() for tag in ("dt", "dd")), strict=True))
    assert readings["GPU utilisation, step 9"] == "98.0%"
    assert readings["Allocator memory, step 9"] == "reserved 9.77 GiB; peak 8.79 GiB; allocated 1,000 MiB"
    assert readings["Forward, across ranks, step 9"] == "highest 30.0 ms; lowest 20.0 ms"
    assert "step 99% 99.0 ms" in page.locator("#phases").inner_text()


def test_one_figure_that_was_logged_once_is_no_chart_among_the_others(open_report, tmp_path):
    rows = [window(number, {"gpu0/power.draw_w": 350} if number == 2 else {}) for number in range(4)]
    page = open_report(write_run(tmp_path, rows), **WITHOUT_CHARTS)

    assert page.locator(".readings dl").inner_text().split("\n") == ["Power, step 29", "350 W"]
    assert page.get_by_role("slider", name="Power").count() == 0
    assert page.get_by_role("slider", name="Clock").count() == 1


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    callbacks = [GPUStatsMonitor(), MFUMonitor(peak_tflops=1e3), MemoryTracerCallback(top_modules=2)]
    make_trainer(folder, callbacks).fit(Task(), loader(20))
    return folder


@pytest.mark.parametrize("has_folder", [True, False])
def test_a_bare_csv_asks_only_for_what_the_user_has_not_done(open_report, trained, tmp_path, has_folder):
    shutil.copy(trained / "metrics.csv", tmp_path)
    page = open_report(trained / "metrics.csv" if has_folder else tmp_path, **WITHOUT_CHARTS)

    text = page.locator("main").inner_text()
    assert not re.search(r"[Aa]dd (GPUStatsMonitor|MFUMonitor|MemoryTracerCallback)", text)
    assert ("Give the folder, and not this file" in text) == has_folder
    assert ("copy it beside this file" in text) != has_folder
    assert "This list is partial" in page.locator("#modules").inner_text()
    assert page.locator("#module-table tbody tr").count() == 2


@pytest.mark.parametrize("was_traced", [True, False])
def test_a_bare_csv_tells_from_its_columns_whether_time_was_traced(open_report, tmp_path, was_traced):
    columns = {"batch_time/intra_step_ms": 99, "batch_time/inter_step_ms": 1, "flops/mfu": 0.2, "flops/tflops": 200}
    columns |= {"step_time/products_ms": 50} if was_traced else {}
    rows = [["step", *columns], *([10 * number + 9, *columns.values()] for number in range(8))]
    (tmp_path / "metrics.csv").write_text("".join(",".join(map(str, row)) + "\n" for row in rows))

    text = open_report(tmp_path, **WITHOUT_CHARTS).locator("main").inner_text()

    assert ("Add TimeTracerCallback()" in text) != was_traced
    assert ("its trace is in gpustats/" in text) == was_traced
    assert "Add MemoryTracerCallback()" in text


def test_the_csv_of_a_failed_run_does_not_ask_for_the_tracer_that_it_had(open_report, tmp_path):
    run = shutil.copytree(STORED_RUN, tmp_path / "run")
    write_file(run, "failure-rank0.json", exception="OutOfMemoryError", message="CUDA out of memory.", step=40)

    text = open_report(run / "metrics.csv", **WITHOUT_CHARTS).locator("#findings").inner_text()

    assert re.search("Not checked for out-of-memory.*: it needs the files in gpustats/", text)
    assert "add MemoryTracerCallback" not in text


def test_a_page_that_cannot_or_must_not_be_written(tmp_path):
    run = shutil.copytree(STORED_RUN, tmp_path / "run")
    Path("folder").mkdir()

    assert "Cannot write folder" in refusal("report", run, "--html", "folder")
    assert "would replace" in refusal("report", run, "--html", run / "metrics.csv")
    assert (run / "metrics.csv").read_bytes() == (STORED_RUN / "metrics.csv").read_bytes()
