"""A device-side assert, which surfaces at whichever CUDA call comes next and at every one after it."""

import contextlib
import itertools
import os
import subprocess
import sys

import lightning.pytorch as pl
import pytest
import torch
from torch import nn

from lightning_gpustats import GPUStatsMonitor, MemoryTracerCallback, MFUMonitor, monitor
from tests.report.support import findings, report
from tests.support import ROOT, Repeat, Task, make_trainer, read_run_file

pytestmark = pytest.mark.simulator

ASSERT = "CUDA error: device-side assert triggered"


@pytest.fixture
def simgpu():
    return pytest.importorskip("simgpu")


def assert_failed_with_the_assert(folder):
    result = report(folder)
    assert result["run"]["status"] == "failed"
    (found,) = [finding for finding in result["findings"] if finding["id"] == "failed"]
    assert ASSERT in found["explanation"]
    assert "CUDA_LAUNCH_BLOCKING=1" in found["advice"][0]


def test_a_plain_loop_fails_with_its_own_exception_at_whichever_call_the_error_surfaces(tmp_path, simgpu):
    """Each round plants the error one call later, until it has been at every call of a logging step and of the end."""
    model, batch = nn.Linear(8, 8, bias=False).cuda(), torch.ones(4, 8, device="cuda")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def train(folder, calls):
        callbacks = [GPUStatsMonitor(all_ranks=True)]
        with (
            contextlib.ExitStack() as faults,
            monitor(model, optimizer, callbacks=callbacks, log_dir=folder, log_every_n_steps=1) as run,
        ):
            for step in range(2):
                if step == 1:
                    faults.enter_context(simgpu.device_assert(calls))
                with run.step(batch):
                    model(batch).sum().backward()
                    optimizer.step()

    outcomes = set()
    for calls in itertools.count():
        folder = tmp_path / str(calls)
        try:
            train(folder, calls)
        except RuntimeError as error:
            failure, message = read_run_file(folder, "failure-rank0.json"), str(error)
            assert (failure["message"], failure["place"]["function"]) == (message, "train")
            assert "lightning_gpustats/" not in failure["traceback"][-1]
            outcomes.add("from cuBLAS" if "CUBLAS" in message else "from torch")
        else:
            if read_run_file(folder)["status"] == "finished":
                break
            outcomes.add("after the user's last call")
        assert_failed_with_the_assert(folder)
    assert outcomes == {"from cuBLAS", "from torch", "after the user's last call"}


@pytest.mark.parametrize("hook", ["on_train_start", "on_train_batch_start", "on_train_batch_end", "on_train_end"])
def test_a_trainer_fails_where_the_first_call_after_the_error_is_ours(tmp_path, simgpu, hook):
    fault, faults = pl.Callback(), contextlib.ExitStack()
    setattr(fault, hook, lambda *_: faults.enter_context(simgpu.device_assert()))
    callbacks = [fault, GPUStatsMonitor(), MFUMonitor(), MemoryTracerCallback()]
    trainer = make_trainer(tmp_path, callbacks, accelerator="cuda", log_every_n_steps=1, limit_val_batches=0)
    with faults, pytest.raises(RuntimeError, match="CUDA error"):
        trainer.fit(Task(), Repeat(torch.ones(4, 8, device="cuda"), 3))
    assert_failed_with_the_assert(tmp_path)


def test_an_error_of_cuda_that_does_not_last_is_not_blamed_on_the_device(tmp_path):
    class Failing(Task):
        def training_step(self, batch, batch_idx):
            raise RuntimeError("CUDA error: invalid configuration argument")

    with pytest.raises(RuntimeError, match="invalid configuration"):
        make_trainer(tmp_path, [GPUStatsMonitor()], accelerator="cuda").fit(Failing(), Repeat(torch.ones(4, 8), 3))
    assert "CUDA_LAUNCH_BLOCKING" not in str(findings(tmp_path)["failed"])


FAILS_WHILE_WE_COPY_AND_TRACE = """
import os, sys, simgpu, torch
from lightning_gpustats import MFUMonitor, TimeTracerCallback, monitor

model = torch.nn.Linear(4096, 4096).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
batch = {"x": torch.ones(2048, 4096, device="cuda"), "attention_mask": torch.ones(2048, 8, device="cuda")}
callbacks, fault = [MFUMonitor(), TimeTracerCallback(warmup=2, steps=4)], simgpu.device_assert()
with monitor(model, optimizer, callbacks=callbacks, log_dir=sys.argv[1], log_every_n_steps=1) as run:
    for step in range(8):
        with run.step(batch):
            if step == 4:
                fault.__enter__()
            model(batch["x"]).sum().backward()
            optimizer.step()
"""


def test_the_process_exits_with_its_traceback_though_a_mask_is_on_its_way_and_the_profiler_is_on(tmp_path):
    """On a failed device, freeing a copy's pinned memory aborts, and a profiler that stays on crashes at exit."""
    command = [sys.executable, "-c", FAILS_WHILE_WE_COPY_AND_TRACE, str(tmp_path)]
    job = subprocess.run(command, cwd=ROOT, env={**os.environ, "SIMGPU_TFLOPS": "1"}, capture_output=True, text=True)
    assert job.returncode == 1, job.stderr
    assert "failed and is off" not in job.stderr
    assert_failed_with_the_assert(tmp_path)
