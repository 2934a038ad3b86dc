"""Training runs with faults planted in them."""

import time

import torch
from torch import nn

from lightning_gpustats import GPUStatsMonitor, MemoryTracerCallback, MFUMonitor
from tests.support import Repeat, Task, make_trainer

MIB = 2**20


class Scripted(Task):
    """Calls `script(self, batch_idx)` in each training step."""

    def __init__(self, script, network=None, optimizer=torch.optim.SGD):
        super().__init__(network, optimizer)
        self.script = script
        self.kept = []

    def training_step(self, batch, batch_idx):
        self.script(self, batch_idx)
        return self.loss(batch)


class Batches:
    """Yields `make(index)`, which may take its time."""

    def __init__(self, make, count):
        self.make, self.count = make, count

    def __len__(self):
        return self.count

    def __iter__(self):
        return map(self.make, range(self.count))


def all_callbacks():
    return [GPUStatsMonitor(), MFUMonitor(), MemoryTracerCallback()]


def fit_sleeping(folder, step_s, wait_s, batches=24, callbacks=None, **options):
    """On the CPU. `wait_s` may be a function of the batch's index."""

    def load(index):
        time.sleep(wait_s(index) if callable(wait_s) else wait_s)
        return torch.ones(4, 8)

    trainer = make_trainer(folder, callbacks or [GPUStatsMonitor()], **{"log_every_n_steps": 4, **options})
    trainer.fit(Scripted(lambda *_: time.sleep(step_s)), Batches(load, batches))
    return folder


WIDTH = 8192


def rows_for(step_ms, tflops=400):
    """Rows for which one square layer's forward and weight gradient take this long on the simulator."""
    return round(step_ms / 1e3 * tflops * 1e12 / (2 * 2 * WIDTH**2))


def fit_one_layer(folder, batches, step_ms=50, script=lambda *_: None, wait_s=0.0, callbacks=None, **options):
    """On the simulator, with `step_ms` of matmuls in each batch. The host keeps within a batch of the device."""
    batch = torch.empty(rows_for(step_ms), WIDTH, device="cuda")

    def step(module, index):
        script(module, index)
        module.kept.append(torch.cuda.Event())
        module.kept[-1].record()
        if len(module.kept) > 2:
            module.kept.pop(0).synchronize()

    trainer = make_trainer(folder, callbacks or [GPUStatsMonitor()], accelerator="cuda", **options)
    trainer.fit(Scripted(step, nn.Linear(WIDTH, WIDTH, bias=False, device="cuda")), Repeat(batch, batches, wait_s))
    return folder


def hold(mib):
    return torch.empty(int(mib * MIB), dtype=torch.uint8, device="cuda")
