"""Two ranks, under Fabric and under torch's own wrappers."""

import contextlib
import os
import time

import pytest
import torch
import torch.distributed as dist
from lightning.fabric import Fabric
from lightning.fabric.loggers import CSVLogger
from lightning.fabric.strategies import DDPStrategy, FSDPStrategy
from torch import nn
from torch.distributed import fsdp
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

from lightning_gpustats import GPUStatsMonitor, MemoryTracerCallback, MFUMonitor, monitor
from tests.loops.kit import FLOPS, ROWS, WIDTH, batches, curves, loss_of, network, train, windows
from tests.loops.test_only_watches import Unmonitored
from tests.support import read_csv, read_run_file, run_ranks

ACCUMULATION, STEPS = 2, 10
WEIGHT_BYTES = 2 * 4 * (WIDTH * WIDTH + WIDTH)


def set_up(way, fabric, device):
    """The wrapped model, its optimizer, and the context in which a batch's gradients are not exchanged."""
    model = network()
    if fabric is not None:
        model = fabric.setup_module(model)
        optimizer = fabric.setup_optimizers(torch.optim.Adam(model.parameters()))
        return model, optimizer, lambda: fabric.no_backward_sync(model)
    if way == "ddp":
        model = nn.parallel.DistributedDataParallel(model.to(device))
    else:
        model = FullyShardedDataParallel(model, auto_wrap_policy=ModuleWrapPolicy({nn.Linear}), device_id=device)
    return model, torch.optim.Adam(model.parameters()), model.no_sync if way == "ddp" else contextlib.nullcontext


def as_rank(kind, way, accelerator):
    rank, logger = int(os.environ["LOCAL_RANK"]), CSVLogger(".", name="logs")
    device = torch.device("cuda", rank) if accelerator == "cuda" else torch.device("cpu")
    fabric = None
    if kind == "fabric":
        strategy = (DDPStrategy if way == "ddp" else FSDPStrategy)(process_group_backend="gloo")
        fabric = Fabric(accelerator=accelerator, devices=2, strategy=strategy, loggers=logger)
        fabric.launch()
    else:
        os.environ["LOCAL_WORLD_SIZE"] = "2"
        if accelerator == "cuda":
            torch.cuda.set_device(device)
        dist.init_process_group("gloo", rank=rank, world_size=2)
    callbacks = [GPUStatsMonitor(all_ranks=True), MFUMonitor(), MemoryTracerCallback(all_ranks=True)]
    weights = []
    for watch in (Unmonitored, monitor):
        model, optimizer, no_sync = set_up(way, fabric, device)
        time.sleep(0.2 * (rank == 0))  # The other rank must wait to learn the folder.
        with watch(model, optimizer, fabric=fabric, loggers=logger, callbacks=callbacks, log_every_n_steps=5) as run:
            for index, batch in enumerate(batches(STEPS * ACCUMULATION, device), start=1):
                time.sleep(0.03 * (rank == 1 and watch is monitor))
                with run.step(batch), no_sync() if index % ACCUMULATION else contextlib.nullcontext():
                    (torch.Tensor.backward if fabric is None else fabric.backward)(loss_of(model, batch + rank))
                    if index % ACCUMULATION == 0:
                        optimizer.step()
                        optimizer.zero_grad()
        weights.append(list(model.parameters()))
    dist.barrier()
    assert accelerator == "cuda" or all(map(torch.equal, *weights))  # The simulator computes nothing.


def split_between_ranks():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    dist.init_process_group("gloo", rank=int(os.environ["LOCAL_RANK"]), world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    models = {"tensor-parallel": parallelize_module(network(), mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})}
    if hasattr(fsdp, "fully_shard"):  # From torch 2.6.
        models["fully-sharded"] = fsdp.fully_shard(network(), mesh=mesh)
    for name, model in models.items():
        train(name, model, torch.optim.SGD(model.parameters()), batches(10))
    dist.barrier()


@pytest.mark.slow
def test_ranks_that_split_a_layer_share_one_batch(tmp_path):
    run_ranks(split_between_ranks)
    for name, replicas in [("tensor-parallel", 1), ("fully-sharded", 2)]:
        if name == "tensor-parallel" or hasattr(fsdp, "fully_shard"):
            logged = curves(tmp_path / name)
            batch_rate = logged["throughput/train_batches_per_s"][9]
            assert logged["throughput/samples_per_s"][9] == pytest.approx(replicas * ROWS * batch_rate)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["plain", "fabric"])
@pytest.mark.parametrize(
    ("way", "accelerator"), [("ddp", "cpu"), pytest.param("fsdp", "cuda", marks=pytest.mark.simulator)]
)
def test_two_ranks(tmp_path, kind, way, accelerator):
    run_ranks(as_rank, kind, way, accelerator)
    (folder,) = (tmp_path / "logs").iterdir()
    assert not (tmp_path / "gpustats").exists()
    described, logged = read_run_file(folder), curves(folder)
    assert (described["model"], described["world_size"], described["num_nodes"]) == ("Sequential", 2, 1)
    assert (described["accumulate_grad_batches"], described["status"]) == (ACCUMULATION, "finished")
    assert windows(folder) == [(4, 10), (9, 10)]
    assert logged["flops/per_batch"] == read_csv(folder)["flops/per_batch"] == {4: FLOPS, 9: FLOPS}
    batch_rate = logged["throughput/train_batches_per_s"][9]
    assert logged["throughput/samples_per_s"][9] == pytest.approx(2 * ROWS * batch_rate)
    assert (logged["ranks/reporting"][9], logged["ranks/slowest"][9]) == (2, 1)
    assert ("gpu1/utilization.gpu_pct" in logged) == (accelerator == "cuda")
    for rank in range(2):
        (trace,) = read_run_file(folder, f"memory-rank{rank}.jsonl")
        assert [row["name"] for row in trace["modules"]] == ["Sequential", "0", "1", "2"]
        held = sum(row["parameter_bytes"] for row in trace["modules"])
        assert held == (WEIGHT_BYTES if way == "ddp" else WEIGHT_BYTES // 2)
