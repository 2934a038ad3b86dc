"""The page of a run that did not reach its end, in Chromium."""

import time

import pytest
import torch
from torch import nn

from lightning_gpustats import GPUStatsMonitor, MemoryTracerCallback
from lightning_gpustats._report.diagnosis import diagnose
from lightning_gpustats._report.read.load import load_run
from lightning_gpustats._report.render.page import out_of_memory
from tests.memory.support import Spike
from tests.report.page.support import WITHOUT_CHARTS, channels, run_with_few_charts, write_file
from tests.report.support import window, write_run
from tests.report.workloads import Scripted
from tests.support import Repeat, Task, loader, make_trainer

pytestmark = pytest.mark.slow

GIB = 2**30
OOM = {
    "time": 2e9,
    "stage": "train",
    "phase": "backward",
    "module": "layers.3.mlp",
    "batch_size": 64,
    "requested_bytes": 6 * GIB,
    "allocated_bytes": 70 * GIB,
    "reserved_bytes": 73 * GIB,
    "free_bytes": 5 * GIB,
    "total_bytes": 80 * GIB,
    "kinds": {"parameters": 10 * GIB, "buffers": 0, "activations": 60 * GIB},
    "modules": [{"name": "layers.2.mlp", "parameter_bytes": GIB, "activation_bytes": 20 * GIB}],
    "repeated_block": {"name": "layers.*"},
    "limits": ["The modules' figures are those of step 2."],
    "explanation": "The GPU ran out of memory in the backward of layers.3.mlp, asking for 6.00 GiB.",
    "advice": ["Use activation checkpointing on each layers.*, which saves up to 40.0 GiB."],
}
CARD = [
    ["parameters", "10.0 GiB"],
    ["activations", "60.0 GiB"],
    ["reserved but unused", "3.00 GiB"],
    ["CUDA and other processes", "2.00 GiB"],
    ["free", "5.00 GiB"],
    ["The card", "80.0 GiB"],
]


def failed(folder):
    with pytest.raises(ZeroDivisionError):
        make_trainer(folder, [GPUStatsMonitor()]).fit(Scripted(lambda _, index: 1 / (12 - index)), loader(20))


def running(folder, last_heard=24 * 3600):
    """By default its heartbeat lies in the future, so that no delay of the test can make it late."""
    write_run(folder, map(window, range(4)), status="running")
    write_file(folder, "heartbeat.json", time=time.time() + last_heard, step=42, every_s=5)


def killed(folder):
    running(folder, last_heard=-3600)


def stalled(folder):
    running(folder)
    write_file(folder, "stall-rank0.json", since=time.time() - 600, step=42, stage="train", phase="data")


def interrupted(folder):
    write_run(folder, map(window, range(4)), status="interrupted")


def is_red(locator):
    red, green, blue = channels(locator, "backgroundColor")
    return red > 3 * max(green, blue)


def rows_of(table):
    return [row.split("\t") for row in table.locator("tbody tr, tfoot tr").all_inner_texts()]


@pytest.mark.parametrize("ending", [failed, killed, stalled])
def test_a_bad_ending_fills_the_top_of_the_page_in_red(open_report, tmp_path, ending):
    ending(tmp_path)
    page = open_report(tmp_path, **WITHOUT_CHARTS)

    assert page.locator("#status").text_content() == ending.__name__.capitalize()
    for theme in ("light", "dark"):
        page.emulate_media(color_scheme=theme)
        assert is_red(page.locator(".verdict"))
    banner, finding, figures = (
        page.locator(part).bounding_box() for part in (".verdict", f"#{ending.__name__}", "#summary")
    )
    assert banner["y"] < 100 < finding["y"] < figures["y"]
    assert page.locator("#summary h2").inner_text().startswith("Until then")
    assert page.locator(".passed").count() == 0


@pytest.mark.parametrize("ending", [running, interrupted])
def test_a_run_that_only_has_not_finished_says_so_without_alarm(open_report, tmp_path, ending):
    ending(tmp_path)
    page = open_report(tmp_path, **WITHOUT_CHARTS)

    assert page.locator("#status").text_content() == ending.__name__.capitalize()
    assert page.locator(".verdict.critical, #summary h2").count() == 0


def test_an_oom_page_shows_the_step_that_failed_and_marks_the_one_that_fitted(open_report, tmp_path):
    run = run_with_few_charts(tmp_path, status="failed")
    write_file(run, "oom-rank0.json", **{**OOM, "time": 3e9}, step=141)  # This rank ran out later.
    write_file(run, "oom-rank1.json", **OOM, step=140)
    page = open_report(run, **WITHOUT_CHARTS)

    assert page.locator("#status").text_content() == "Out of memory"
    section = page.locator("#failed-step")
    assert section.locator("h2 small").inner_text() == "step 140, batch of 64, rank 1"
    assert section.locator("figcaption").first.inner_text() == "Refused 6.00 GiB in backward of layers.3.mlp"
    assert rows_of(section.locator("table").first) == CARD
    assert "those of step 2" in section.inner_text()
    assert page.locator(".tile.critical").inner_text().split("\n") == [
        "Held as it ran out",
        "70.0 GiB",
        "6.00 GiB refused",
    ]
    assert "Peak memory" not in page.locator("#summary").inner_text()
    assert page.locator("#memory h2").text_content() == (
        "Memory through a step that fitted step 2, batch of 8; not the one that ran out"
    )
    assert "in step 2, which fitted" in page.locator("#modules").inner_text()
    assert section.bounding_box()["y"] < page.locator("#memory").bounding_box()["y"]
    assert page.locator("#out-of-memory code").all_inner_texts() == ["layers.3.mlp", "layers.*"]


def test_an_oom_at_step_zero_has_its_kinds_and_modules(open_report, tmp_path):
    write_file(write_run(tmp_path, [], status="failed"), "oom-rank0.json", **OOM, step=0)
    page = open_report(tmp_path)

    assert page.locator("#failed-step h2 small").inner_text() == "step 0, batch of 64"
    kinds, modules = page.locator("#failed-step table").all()
    assert rows_of(kinds) == CARD
    assert rows_of(modules) == [["layers.2.mlp", "1.00 GiB", "20.0 GiB"]]


def test_an_oom_that_a_resume_got_past_raises_no_alarm(open_report, tmp_path):
    write_file(write_run(tmp_path, map(window, range(4))), "oom-rank0.json", **{**OOM, "time": 5e8}, step=3)
    page = open_report(tmp_path, **WITHOUT_CHARTS)

    assert page.locator("#status, .tile.critical").count() == 0
    assert page.locator("#failed-step h2").inner_text().startswith("Memory as an earlier attempt ran out")


@pytest.mark.cuda
def test_the_parts_of_a_card_that_really_ran_out_add_up_to_it(tmp_path):
    task = Task(nn.Sequential(nn.Linear(8, 4096), Spike(2**40, "forward", 0)))
    with pytest.raises(torch.OutOfMemoryError):
        make_trainer(tmp_path, [MemoryTracerCallback()], accelerator="cuda").fit(task, Repeat(torch.ones(4, 8), 2))

    step, parts, is_past = out_of_memory(diagnose(load_run(str(tmp_path))))

    assert (step.step, step.module, step.requested_bytes, is_past) == (0, "network.1", 2**40, False)
    assert sum(parts.values()) == pytest.approx(torch.cuda.get_device_properties(0).total_memory)
