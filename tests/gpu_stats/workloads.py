"""Runs whose time on the simulator is known by construction."""

import lightning.pytorch as pl
import torch
from torch import nn

from lightning_gpustats import GPUStatsMonitor
from tests.support import Repeat, Task, make_trainer, read_csv

WIDTH = 1024
#: At this sampling interval, `ENOUGH` idle batches get every reading, even GPM's, which needs two samples 0.12 s apart.
QUICK_S, ENOUGH = 0.01, 15


def tflops_for(matmul_ms):
    """The SIMGPU_TFLOPS at which a matmul of two square matrices of WIDTH takes this long."""
    return str(2 * WIDTH**3 / (matmul_ms / 1e3) / 1e12)


def square_task(layers=1):
    """Forward takes one matmul a layer. Backward takes two, less one for the input, which needs no gradient."""
    return Task(nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(layers))))


def square_batches(count, loading_s=0.0):
    return Repeat(torch.ones(WIDTH, WIDTH, device="cuda"), count, loading_s)


class At(pl.Callback):
    """Calls functions as the training batches with these indices start."""

    def __init__(self, actions):
        self.actions = actions

    def on_train_batch_start(self, trainer, pl_module, batch, batch_idx):
        self.actions.get(batch_idx, lambda: None)()


def idle_run(folder, batches=40, actions=None, monitor=None, **options):
    """Batches of 20 ms or a little more, with next to no work. Returns the curves."""
    callbacks = [monitor or GPUStatsMonitor(sample_interval_s=QUICK_S, keys="all"), At(actions or {})]
    trainer = make_trainer(folder, callbacks, **{"accelerator": "cuda", "log_every_n_steps": 10, **options})
    trainer.fit(Task(), Repeat(torch.ones(4, 8), batches, 0.02))
    return read_csv(folder)


def last(curve):
    return curve[max(curve)]
