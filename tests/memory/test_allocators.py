"""Other settings of the CUDA allocator. Each needs a process of its own, which its tests share."""

import os
import warnings

import pytest
import torch

from lightning_gpustats import GPUStatsMonitor, MemoryTracerCallback
from tests.memory.support import CudaPeaks, Transformer, cnn, each_in_its_folder, fit, parameter_bytes
from tests.memory.test_oom import spiky
from tests.memory.test_own_peak import WORKSPACE_MIB, train
from tests.support import Repeat, Task, in_new_process, make_trainer, read_run_file

pytestmark = pytest.mark.cuda


def run(case):
    if case == "crash":
        trainer = make_trainer(".", [MemoryTracerCallback()], accelerator="cuda")
        with pytest.raises(torch.OutOfMemoryError):
            trainer.fit(Task(spiky("forward", 5)), Repeat(torch.ones(4, 8), 8))
        return read_run_file(".", "oom-rank0.json"), torch.cuda.get_allocator_backend()
    if case == "autotuner":
        report, mark = train(".", [GPUStatsMonitor(), MemoryTracerCallback(warmup=0)])
        return report.summary["peak_memory_mib"], mark
    network = cnn() if case == "cnn" else Transformer(width=256)
    batch = torch.randn(32, 3, 128, 128) if case == "cnn" else torch.randint(300, (16, 256))
    truth = CudaPeaks(outdo_batch=5)
    trace = fit(".", Task(network, torch.optim.AdamW), batch.cuda(), 6, MemoryTracerCallback(warmup=5), [truth])
    return truth.peaks[4], parameter_bytes(network), trace


def run_with_settings(folder, settings, cases):
    """The native allocator takes settings after torch's import too, so a forked process will do."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # Older versions of torch have no other name for this.
        torch.cuda.memory._set_allocator_settings(settings)
    block = torch.empty(5 * 2**19 + 512, dtype=torch.uint8, device="cuda")
    assert torch.cuda.memory_snapshot()[0]["is_expandable"] == ("expandable_segments:True" in settings)
    assert (torch.cuda.memory_allocated() == 3 * 2**20) == ("roundup" in settings)
    del block
    torch.cuda.empty_cache()
    return each_in_its_folder(folder, run, {case: (case,) for case in cases})


@pytest.fixture(scope="module")
def expandable(tmp_path_factory):
    folder = tmp_path_factory.mktemp("expandable")
    return in_new_process(run_with_settings, folder, "expandable_segments:True", ["transformer", "crash"])[0]


@pytest.fixture(scope="module")
def malloc_async(tmp_path_factory):
    cases = ["transformer", "crash"] + ["autotuner"] * (os.environ.get("SIMGPU") == "1")
    arguments = (tmp_path_factory.mktemp("async"), run, {case: (case,) for case in cases})
    return in_new_process(each_in_its_folder, *arguments, PYTORCH_CUDA_ALLOC_CONF="backend:cudaMallocAsync")[0]


def test_settings_that_change_block_sizes(tmp_path):
    settings = "max_split_size_mb:32,roundup_power2_divisions:4"
    peak, _, trace = in_new_process(run_with_settings, tmp_path, settings, ["transformer"])[0]["transformer"]
    assert trace["peak_bytes"] == pytest.approx(peak, rel=0.01)


def test_expandable_segments(expandable):
    peak, _, trace = expandable["transformer"]
    assert trace["peak_bytes"] == pytest.approx(peak, rel=0.01)
    assert trace["limits"] == []


@pytest.mark.physical  # The simulator has no cuDNN.
@pytest.mark.parametrize("settings", ["expandable_segments:False", "expandable_segments:True"])
def test_cudnns_scratch_memory(tmp_path, settings):
    peak, _, trace = in_new_process(run_with_settings, tmp_path, settings, ["cnn"])[0]["cnn"]
    assert trace["peak_bytes"] == pytest.approx(peak, rel=0.01)
    assert trace["limits"] == []


def test_cuda_malloc_async_falls_back_and_says_so(malloc_async):
    peak, weights, trace = malloc_async["transformer"]
    assert "cudaMallocAsync" in trace["limits"][0]
    assert trace["kinds"]["model_data"] == 4 * weights
    assert 0.7 * peak < trace["peak_bytes"] <= 1.01 * peak


@pytest.mark.simulator
def test_the_autotuner_is_left_out_under_cuda_malloc_async(malloc_async):
    peak, mark = malloc_async["autotuner"]
    assert peak < 2000 < WORKSPACE_MIB < mark


@pytest.mark.parametrize(("allocator", "backend"), [("expandable", "native"), ("malloc_async", "cudaMallocAsync")])
def test_running_out_of_memory(request, allocator, backend):
    report, backend_in_use = request.getfixturevalue(allocator)["crash"]
    assert backend_in_use == backend
    assert (report["module"], report["phase"], report["cause"]) == ("network.2", "forward", "size")
