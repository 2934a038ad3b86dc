"""`host-sync`: the waits in a trace and in stored runs, and no trace of ours in the user's warnings."""

import time
import warnings

import pytest
import torch
from torch import nn

from lightning_gpustats import GPUStatsMonitor, MemoryTracerCallback, MFUMonitor, TimeTracerCallback
from tests.report.support import assert_quiet, findings, report, unchecked, window, write_run
from tests.support import Repeat, Task, make_trainer
from tests.time.traces import TraceWriter


class Doing(Task):
    def __init__(self, action, network=None):
        super().__init__(network)
        self.action = action

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.action(loss)
        return loss


def fit(folder, task, callbacks, batches=10, shape=(4, 8)):
    trainer = make_trainer(folder, callbacks, accelerator="cuda", limit_val_batches=0)
    trainer.fit(task, Repeat(torch.zeros(shape, device="cuda"), batches))


@pytest.mark.cuda
@pytest.mark.parametrize("action", ["always", "error"])
def test_a_wait_raises_no_warning_and_pythons_warnings_stay_the_users(tmp_path, action):
    seen = []

    def waits(loss):
        seen.append((torch.cuda.get_sync_debug_mode(), warnings.showwarning, type(warnings.filters)))
        with warnings.catch_warnings(record=True) as caught:
            warnings.resetwarnings()
            warnings.simplefilter(action)
            loss.item()
        assert not caught

    untouched = (0, warnings.showwarning, list)
    fit(tmp_path, Doing(waits), [GPUStatsMonitor(), MFUMonitor(), MemoryTracerCallback()])
    assert seen == [untouched] * 10


@pytest.mark.parametrize(
    ("copy", "sync", "count", "wait_ms"),
    [
        ("DtoH (Device -> Pageable)", "in the same operator", 1, 31),
        ("DtoH (Device -> Pageable)", "in the next operator", 2, 31),
        ("DtoH (Device -> Pageable)", None, 1, 30),
        ("HtoD (Pageable -> Device)", "in the same operator", 1, 31),
        ("HtoD (Pageable -> Device)", None, 0, 0),
        ("DtoH (Device -> Pinned)", "in the same operator", 1, 1),
        ("DtoH (Device -> Pinned)", None, 0, 0),
        ("DtoD (Device -> Device)", None, 0, 0),
    ],
)
def test_a_copy_that_blocks_is_one_wait_with_its_sync(tmp_path, copy, sync, count, wait_ms):
    """The copy's call takes 30 ms and the sync 1 ms."""
    trace = TraceWriter()
    with trace.step(0):
        trace.matmul(30)
        with trace.operator("aten::copy_"):
            with trace.range("cudaMemcpyAsync", "cuda_runtime", correlation=900):
                trace.work(30)
            trace.kernel(f"Memcpy {copy}", 0.01, category="gpu_memcpy", correlation=900)
            if sync == "in the same operator":
                trace.wait(1)
        with trace.operator("aten::nonzero"):
            if sync == "in the next operator":
                trace.wait(1)
    path = trace.write(tmp_path / "trace.json")

    assert report(path)["profile"]["syncs"] == count
    if count:
        assert findings(path)["host-sync"]["evidence"]["wait_ms"] == pytest.approx(wait_ms, abs=0.01)
    else:
        assert_quiet(path, "host-sync")


def test_a_small_copy_in_backward_is_not_charged_with_the_rest_of_backward(tmp_path):
    trace = TraceWriter()
    with trace.step(0):
        trace.matmul(1, sequence=1)
        with trace.node("ClampBackward"), trace.operator("aten::_local_scalar_dense"):
            trace.copy("DtoH (Device -> Pinned)", 0.01)
            trace.wait(1)
        with trace.node("MmBackward0", sequence=1):
            trace.matmul(100)
            trace.work(100)

    evidence = findings(trace.write(tmp_path / "trace.json"))["host-sync"]["evidence"]
    assert (evidence["syncs_per_step"], evidence["wait_ms"]) == (1, pytest.approx(1, abs=0.01))


@pytest.mark.simulator
def test_the_wait_of_a_copy_to_the_host_and_the_gain_from_taking_it_away(tmp_path, monkeypatch):
    """The forward matmul takes 60 ms and so does the backward one. The host then sleeps for 60 ms of each step."""
    monkeypatch.setenv("SIMGPU_TFLOPS", "1")
    rows = int(0.060 * 1e12 / 2 / 4096**2)

    def run(name, wait):
        def action(loss):
            wait(loss)
            time.sleep(0.060)

        callbacks = [GPUStatsMonitor(), TimeTracerCallback(warmup=2, steps=3)]
        fit(tmp_path / name, Doing(action, nn.Linear(4096, 4096, bias=False)), callbacks, 25, (rows, 4096))
        return report(tmp_path / name)["summary"]["batch_ms"]

    fixed_ms = run("fixed", lambda loss: None)
    assert_quiet(tmp_path / "fixed", "host-sync")
    gain = run("planted", lambda loss: loss.cpu()) / fixed_ms
    found = findings(tmp_path / "planted")["host-sync"]
    assert (found["severity"], found["evidence"]["syncs_per_step"]) == ("warning", 1)
    # The trace starts with an empty queue, so its first step waits for no backward matmul.
    assert found["evidence"]["wait_ms"] == pytest.approx((60 + 120 + 120) / 3, rel=0.2)
    assert found["max_speedup"] - 1 == pytest.approx(gain - 1, rel=0.2)


@pytest.mark.parametrize(
    ("place", "inside", "advice"),
    [
        ("train.py:12", "", "Keep values on the GPU"),
        ("train.py:12", "torchmetrics/aggregation.py:80 (update)", "validate_args=False"),
        ("", "lightning/pytorch/callbacks/progress/progress_bar.py:200 (get_metrics)", "prog_bar"),
    ],
)
def test_the_lines_that_a_stored_run_lists_are_still_reported(tmp_path, place, inside, advice):
    places = [{"place": place, "inside": inside, "per_step": 3, "wait_ms": 2.5}]
    found = findings(write_run(tmp_path, map(window, range(6)), host_syncs={"steps": 3, "places": places}))["host-sync"]
    assert (found["evidence"]["place"], found["evidence"]["syncs_per_step"]) == (place or inside, 3)
    assert advice in found["advice"][0]


def test_the_reason_that_a_stored_run_gives_for_listing_no_lines_is_still_reported(tmp_path):
    write_run(tmp_path, map(window, range(6)), host_syncs={"problem": "torch's sync debug mode was in use"})
    assert "debug mode" in unchecked(tmp_path)["host-sync"]
