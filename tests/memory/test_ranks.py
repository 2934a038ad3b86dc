"""Two ranks: each counts what it holds, under the user's names."""

import json
import os
import threading
from pathlib import Path

import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy, FSDPStrategy
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from lightning_gpustats import MemoryTracerCallback
from tests.memory.support import (
    DIVISOR_BYTES,
    MIB,
    CudaPeaks,
    Spike,
    course,
    each_in_its_folder,
    mlp,
    parameter_bytes,
    rows,
    traces,
)
from tests.support import Repeat, Task, in_new_process, make_trainer, read_run_file, run_ranks

pytestmark = pytest.mark.slow

WEIGHTS = 3 * 4 * (512 * 512 + 512)
NAMES = ["network", *(f"network.{index}" for index in range(5))]


def network():
    return mlp(512, 512, 512, 512)


def run_cases(tmp_path_factory, function, cases):
    """Run each case on the same two ranks. Returns the folder that has the cases' folders."""
    folder = tmp_path_factory.mktemp("ranks")
    run_ranks(each_in_its_folder, folder, function, cases)
    return folder


def train(task, accelerator, strategy, callbacks=()):
    os.environ["WORLD_SIZE"] = "2"  # Lightning removes this after each run.
    callbacks = [*callbacks, MemoryTracerCallback(warmup=4, all_ranks=True)]
    trainer = make_trainer(".", callbacks, accelerator=accelerator, devices=2, strategy=strategy)
    trainer.fit(task, Repeat(torch.ones(16, 512), 5))


def with_ddp(accelerator, bucket_views):
    strategy = DDPStrategy(process_group_backend="gloo", gradient_as_bucket_view=bucket_views)
    train(Task(network(), torch.optim.Adam), accelerator, strategy)


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.simulator)])
def ddp_runs(request, tmp_path_factory):
    cases = {"own gradients": (request.param, False), "bucket views": (request.param, True)}
    return request.param, run_cases(tmp_path_factory, with_ddp, cases)


@pytest.mark.parametrize("case", ["own gradients", "bucket views"])
def test_ddp_counts_gradients_once(ddp_runs, case):
    accelerator, folder = ddp_runs
    for rank in range(2):
        (trace,) = traces(folder / case, rank)
        assert (trace["rank"], list(rows(trace))[1:]) == (rank, NAMES)
        assert trace["kinds"]["parameters"] == trace["kinds"]["gradients"] == WEIGHTS
        assert trace["kinds"]["activations"] == pytest.approx(3 * 16 * 512 * 4 + DIVISOR_BYTES[accelerator], abs=16)
        assert course(trace).count("before forward Task") == 1


def with_fsdp(options):
    """Gloo's thread frees a gathered layer in its own time, so only the traced step itself can be the reference."""
    truth = CudaPeaks(outdo_batch=None)
    strategy = FSDPStrategy(process_group_backend="gloo", **options)
    train(Task(network(), torch.optim.Adam), "cuda", strategy, [truth])
    Path(f"peak{os.environ['LOCAL_RANK']}").write_text(json.dumps(truth.peaks[4]))


FSDP_OPTIONS = {
    "wrapped as a whole": {},
    "wrapped and checkpointed": {"auto_wrap_policy": {nn.Linear}, "activation_checkpointing_policy": {nn.Linear}},
    "flat parameters": {"auto_wrap_policy": {nn.Linear}, "use_orig_params": False},
}


@pytest.fixture(scope="module")
def fsdp_runs(tmp_path_factory):
    return run_cases(tmp_path_factory, with_fsdp, {case: (options,) for case, options in FSDP_OPTIONS.items()})


@pytest.mark.simulator
@pytest.mark.parametrize("case", FSDP_OPTIONS)
def test_fsdp_counts_this_ranks_shard(fsdp_runs, case):
    folder = fsdp_runs / case
    for rank in range(2):
        (trace,) = traces(folder, rank)
        assert list(rows(trace))[1:] == NAMES
        assert rows(trace)["network.2"]["class"] == "Linear"
        assert trace["kinds"]["parameters"] == trace["kinds"]["gradients"] == WEIGHTS // 2
        assert sum(row["parameter_bytes"] for row in trace["modules"]) == WEIGHTS // 2
        assert trace["kinds"]["optimizer"] == WEIGHTS
        assert trace["kinds"]["activations"] < MIB / 4  # One gathered weight is 1 MiB.
        assert trace["peak_bytes"] == pytest.approx(json.loads((folder / f"peak{rank}").read_text()), rel=0.01)


class KeepsGathered(TorchDispatchMode):
    """Holds on to the buffers of all-gathers, as gloo's thread does now and then when it is short of CPU time."""

    def __init__(self):
        super().__init__()
        self.buffers = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator is torch.ops.c10d._allgather_base_.default:
            self.buffers.append(args[0])
        return operator(*args, **(kwargs or {}))


def with_dtensor(way):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    class Parallel(Task):
        def configure_model(self):
            mesh = init_device_mesh("cpu", (2,))
            if way == "tensor":
                parallelize_module(self.network, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
                return
            from torch.distributed._composable.fsdp import fully_shard

            for layer in self.network[::2]:
                fully_shard(layer, mesh=mesh)

        def training_step(self, batch, batch_idx):
            if way != "fully_shard, late thread":
                return super().training_step(batch, batch_idx)
            with KeepsGathered() as self.gathered:
                return super().training_step(batch, batch_idx)

        def on_after_backward(self):
            if way == "fully_shard, late thread":
                assert len(self.gathered.buffers) == 2
                (late := threading.Thread(target=self.gathered.buffers.clear)).start()
                late.join()

    class Unwrapped(DDPStrategy):
        def configure_ddp(self):
            pass

    layers = [nn.Linear(512, 512, bias=False), nn.ReLU(), nn.Linear(512, 512, bias=False)]
    train(Parallel(nn.Sequential(*layers), torch.optim.Adam), "cpu", Unwrapped(process_group_backend="gloo"))


DTENSOR_WAYS = ["tensor", "fully_shard", "fully_shard, late thread"]


@pytest.fixture(scope="module")
def dtensor_runs(tmp_path_factory):
    ways = DTENSOR_WAYS[:1] if torch.__version__ < "2.6" else DTENSOR_WAYS
    return run_cases(tmp_path_factory, with_dtensor, {way: (way,) for way in ways})


@pytest.mark.parametrize("way", DTENSOR_WAYS)
def test_a_dtensor_counts_as_its_local_shard(dtensor_runs, way):
    if way != "tensor" and torch.__version__ < "2.6":
        pytest.skip("this torch shards only on a GPU")
    (trace,) = traces(dtensor_runs / way, 1)
    assert trace["kinds"]["parameters"] == trace["kinds"]["gradients"] == MIB
    assert trace["kinds"]["optimizer"] == 2 * MIB + 2 * 4
    assert rows(trace)["network.0"]["parameter_bytes"] == MIB // 2
    assert trace["kinds"]["activations"] < MIB / 4
    assert trace["events"]["model_data_bytes"][-1] == trace["events"]["model_data_bytes"][0]
    if way == "tensor":  # Under `fully_shard`, gloo's thread may free a gathered layer where the log cannot see it.
        assert trace["events"]["allocated_bytes"][-1] == pytest.approx(trace["start_bytes"], rel=0.02)
        assert rows(trace)["network.1"]["activation_bytes"] == 16 * 256 * 4


class FailsOnRankOne(Task):
    def __init__(self, fault):
        super().__init__(nn.Sequential(nn.Linear(8, 8), Spike(2**40, "backward", 10**9), nn.Linear(8, 8)))
        self.fault = fault

    def loss(self, batch):
        if (self.global_rank, self.global_step) == (1, 5):
            if self.fault == "another error":
                with pytest.raises(torch.OutOfMemoryError):
                    Spike(2**40)(batch)
                raise KeyError("mine")
            self.network[1].first_call = 0
        return super().loss(batch)


def with_spawn(fault, start_method):
    strategy = DDPStrategy(process_group_backend="gloo", start_method=start_method)
    trainer = make_trainer(".", [MemoryTracerCallback()], accelerator="cuda", devices=2, strategy=strategy)
    with pytest.raises(torch.multiprocessing.ProcessRaisedException):
        trainer.fit(FailsOnRankOne(fault), Repeat(torch.ones(4, 8), 8))


@pytest.mark.simulator
def test_a_spawned_worker_reports_its_own_oom(tmp_path):
    in_new_process(with_spawn, "oom", "spawn", SIMGPU_COUNT=2)
    report = read_run_file(tmp_path, "oom-rank1.json")
    assert (report["rank"], report["step"], report["module"], report["phase"]) == (1, 5, "network.1", "backward")
    assert report["kinds"]["parameters"] == parameter_bytes(FailsOnRankOne(None))
    names = {path.name for path in (tmp_path / "gpustats").iterdir()}
    assert {name for name in names if name.startswith(("memory", "oom"))} == {
        "memory-rank0.jsonl",
        "oom-rank1.json",
        "oom-rank1.pickle",
    }


@pytest.mark.simulator
def test_a_worker_that_handles_an_oom_and_dies_of_something_else_reports_none(tmp_path):
    in_new_process(with_spawn, "another error", "fork", SIMGPU_COUNT=2)
    assert (tmp_path / "gpustats" / "memory-rank0.jsonl").exists()
    assert not list(tmp_path.rglob("oom-*"))
