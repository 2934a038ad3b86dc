"""The allocator's high-water mark belongs to the process. A run gives it only while it is what that run needs."""

import contextlib
import gc

import pytest
import torch
from torch import nn

from lightning_gpustats import GPUStatsMonitor, MemoryTracerCallback, load_report
from tests.memory.support import MIB, At, fit
from tests.support import Repeat, Task, make_trainer, read_csv

pytestmark = pytest.mark.simulator

PEAK = "gpu0/torch.peak_allocated_mib"
WORKSPACE_MIB = 30 * 1024


def take(mib):
    torch.empty(mib * MIB, dtype=torch.uint8, device="cuda")


@pytest.fixture(autouse=True)
def _benchmark_as_it_was():
    """Lightning sets it for the process."""
    benchmark = torch.backends.cudnn.benchmark
    yield
    torch.backends.cudnn.benchmark = benchmark


def train(folder, callbacks, *, workspace_mib=WORKSPACE_MIB, rows=(1024,) * 10):
    """Returns the report, and the allocator's own mark in MiB."""
    import simgpu

    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    task = Task(nn.Sequential(nn.Linear(8, 2**16), nn.ReLU(), nn.Linear(2**16, 8)))
    batches = torch.utils.data.DataLoader([torch.ones(count, 8) for count in rows], None)
    with simgpu.autotuner(workspace_mib) if workspace_mib else contextlib.nullcontext():
        make_trainer(folder, callbacks, accelerator="cuda", benchmark=True).fit(task, batches)
    return load_report(folder), torch.cuda.max_memory_allocated() / MIB


def advised_batch(report):
    findings = {finding["id"]: finding for finding in report.to_dict()["findings"]}
    return findings["memory-headroom"]["evidence"]["estimated_batch_size"]


@pytest.mark.parametrize("warmup", [2, 0], ids=["a later step is traced", "the tuning step is traced"])
def test_the_autotuners_workspace_changes_neither_the_peak_nor_the_advised_batch(tmp_path, messages, warmup):
    def monitors():
        return [GPUStatsMonitor(), MemoryTracerCallback(warmup=warmup)]

    train(tmp_path / "first", monitors(), workspace_mib=0, rows=[8])  # cuBLAS takes its workspaces.
    plain, truth = train(tmp_path / "plain", monitors(), workspace_mib=0)
    assert read_csv(tmp_path / "plain")[PEAK] == {4: truth, 9: truth}
    assert not messages.containing("cuDNN's autotuner")

    tuned, mark = train(tmp_path / "tuned", monitors())
    assert mark > WORKSPACE_MIB
    assert PEAK not in read_csv(tmp_path / "tuned")
    assert tuned.summary["peak_memory_mib"] == pytest.approx(truth, rel=0.01)
    assert advised_batch(tuned) == advised_batch(plain)
    assert len(messages.containing("cuDNN's autotuner")) == 1
    assert ["autotuner" in " ".join(report.to_dict()["notes"]) for report in (plain, tuned)] == [False, True]


def test_a_new_shape_late_in_the_run_is_tuned_too(tmp_path):
    forget_first_step = At(start=lambda index: index == 5 and torch.cuda.reset_peak_memory_stats())
    report, mark = train(tmp_path, [GPUStatsMonitor(), forget_first_step], rows=[1024] * 14 + [100])
    assert list(read_csv(tmp_path)[PEAK]) == [9]
    assert report.summary["peak_memory_mib"] < 2000 < WORKSPACE_MIB < mark


@pytest.mark.parametrize("step", [1, 5])
def test_a_step_that_passes_the_autotuners_mark_is_the_peak(tmp_path, step):
    large_step = At(start=lambda index: index == step and take(8192))
    _, mark = train(tmp_path, [GPUStatsMonitor(), large_step], workspace_mib=4096)
    assert mark > 8192
    assert read_csv(tmp_path)[PEAK] == {logged: mark for logged in (4, 9) if logged > step}


def test_emptying_the_cache_hides_no_peak_where_nothing_is_tuned(tmp_path):
    class Thrifty(Task):
        def loss(self, batch):
            take(1024)
            torch.cuda.empty_cache()
            return super().loss(batch)

    trace = fit(tmp_path, Thrifty(), torch.ones(4, 8).cuda(), 5, after=[GPUStatsMonitor()], benchmark=False)
    assert read_csv(tmp_path)[PEAK][4] == torch.cuda.max_memory_allocated() / MIB > 1024
    assert trace["peak_bytes"] == pytest.approx(torch.cuda.max_memory_allocated(), rel=0.001)


def test_a_later_trial_logs_no_figure_of_an_earlier_one(tmp_path):
    def trial(folder, start):
        trainer = make_trainer(
            folder, [GPUStatsMonitor(keys="all"), At(start=start)], accelerator="cuda", benchmark=False
        )
        trainer.fit(Task(), Repeat(torch.ones(4, 8), 10))
        return read_csv(folder)

    def large_with_a_retry(index):
        take(4096)
        with contextlib.suppress(torch.OutOfMemoryError):
            take(2**20 * (index == 0))

    first = trial(tmp_path / "first", large_with_a_retry)
    assert list(first[PEAK]) == [4, 9]
    assert first["gpu0/torch.alloc_retries"][9] == 1

    smaller = trial(tmp_path / "smaller", None)
    assert PEAK not in smaller
    assert smaller["gpu0/torch.alloc_retries"][9] == 0
    assert "peak_memory_mib" not in load_report(tmp_path / "smaller").summary

    larger = trial(tmp_path / "larger", lambda index: index == 7 and take(8192))
    assert larger[PEAK] == {9: torch.cuda.max_memory_allocated() / MIB}
