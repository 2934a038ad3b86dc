"""Two ranks: FLOPs are this rank's work, and whole-job rates scale by the data-parallel size alone."""

import contextlib
import logging

import pytest
import torch
from lightning.pytorch.strategies import DDPStrategy, FSDPStrategy
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from lightning_gpustats import EmbeddingStatsMonitor, MFUMonitor
from tests.embedding.simulated_counts import any_bits_as_a_count
from tests.flops.models import ids, mlp, mlp_flops
from tests.flops.running import read_run
from tests.support import Messages, Repeat, Task, make_trainer, run_ranks

pytestmark = pytest.mark.slow

MIB = 2**20
WHOLE = mlp_flops(4 * 6, 16, 64, 16) + 2 * 4 * 6 * 16 * 64  # The embedding needs the first layer's input gradient.


class TensorParallel(DDPStrategy):
    """What ModelParallelStrategy does with one data-parallel group, for a Lightning too old to have it."""

    @property
    def distributed_sampler_kwargs(self):
        return {"num_replicas": 1, "rank": 0}

    def configure_ddp(self):
        pass


class Split(Task):
    def configure_model(self):
        plan = {"0": RowwiseParallel(input_layouts=Replicate()), "1": ColwiseParallel(), "3": RowwiseParallel()}
        parallelize_module(self.network, init_device_mesh("cpu", (2,)), plan)


def tensor_parallel_strategy():
    try:
        from lightning.pytorch.strategies import ModelParallelStrategy
    except ImportError:
        return TensorParallel()
    return ModelParallelStrategy(data_parallel_size=1, tensor_parallel_size=2)


def as_rank(layout, folder):
    logging.getLogger("lightning_gpustats").addHandler(messages := Messages())
    network = nn.Sequential(nn.Embedding(96, 16), *mlp(16, 64, 16))
    task = (Split if layout == "tensor-parallel" else Task)(network, torch.optim.Adam)
    if layout == "fsdp":
        strategy = FSDPStrategy(process_group_backend="gloo", auto_wrap_policy={nn.Embedding, nn.Linear})
    else:
        strategy = tensor_parallel_strategy()
    accelerator = "cuda" if layout == "fsdp" else "cpu"
    trainer = make_trainer(
        folder, [MFUMonitor(), EmbeddingStatsMonitor()], strategy=strategy, devices=2, accelerator=accelerator
    )
    with any_bits_as_a_count() if accelerator == "cuda" else contextlib.nullcontext():
        trainer.fit(task, Repeat(ids(4, 6), 10))
    assert not messages.containing("failed and is off")


def launch(layout, folder):
    run_ranks(as_rank, layout, folder)
    run = read_run(folder)
    assert run.description["uncounted_operators"] == []
    return run


def samples_per_batch(run):
    return run.values("throughput/samples_per_s")[-1] / run.values("throughput/train_batches_per_s")[-1]


def test_tensor_parallel_work_is_not_counted_twice(tmp_path):
    run = launch("tensor-parallel", tmp_path)
    assert run.flops == [WHOLE / 2, WHOLE / 2]
    assert samples_per_batch(run) == pytest.approx(4)
    assert run.values("embedding/network.0/active_rows") == [24, 24]
    assert run.values("embedding/network.0/all_slots_mib") == 2 * [3 * 96 * 16 * 4 / 2 / MIB]


@pytest.mark.simulator
def test_fsdp(tmp_path):
    run = launch("fsdp", tmp_path)
    assert run.flops == [WHOLE, WHOLE]
    assert samples_per_batch(run) == pytest.approx(8)
    assert run.values("embedding/network.0/rows") == [96, 96]
    assert len(run.values("embedding/network.0/active_rows")) == 2
    assert run.values("embedding/network.0/all_slots_mib") == 2 * [3 * 96 * 16 * 4 / 2 / MIB]
