"""What counts towards which time, on a CPU. A scripted clock makes the figures exact."""

import time

import psutil
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO

from lightning_gpustats import GPUStatsMonitor
from tests.gpu_stats.test_steps import TwoOptimizers
from tests.support import Repeat, Task, make_trainer, read_csv

BATCH = torch.ones(4, 8)


class SlowBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value):
        return value.clone()

    @staticmethod
    def backward(ctx, gradient):
        time.sleep(0.08)
        return gradient


class SlowSGD(torch.optim.SGD):
    def step(self, closure):
        closure()
        time.sleep(0.12)


class Sleeps:
    def loss(self, batch):
        time.sleep(0.04)
        return SlowBackward.apply(super().loss(batch))


class Automatic(Sleeps, Task):
    def configure_optimizers(self):
        return SlowSGD(self.parameters(), lr=0.01)


class Manual(Sleeps, TwoOptimizers):
    def configure_optimizers(self):
        return [SlowSGD(self.network[index].parameters(), lr=0.01) for index in (0, 2)]


@pytest.mark.parametrize(
    ("task", "accumulate", "expected"),
    [(Automatic, 1, (40, 80, 120)), (Automatic, 3, (40, 80, 40)), (Manual, 1, (80, 160, 240))],
)
@pytest.mark.usefixtures("clock")
def test_phases_are_per_batch(tmp_path, task, accumulate, expected):
    trainer = make_trainer(tmp_path, [GPUStatsMonitor()], log_every_n_steps=2, accumulate_grad_batches=accumulate)
    trainer.fit(task(), Repeat(BATCH, 4 * accumulate))
    curves = read_csv(tmp_path)
    for phase, sleep_ms in zip(("forward", "backward", "optimizer"), expected, strict=True):
        assert curves[f"batch_time/{phase}_ms"][3] == pytest.approx(sleep_ms, abs=0.01)
    assert not any(optimizer._optimizer_step_post_hooks for optimizer in trainer.optimizers)


class SlowDisk(TorchCheckpointIO):
    def save_checkpoint(self, *arguments, **options):
        time.sleep(0.4)
        super().save_checkpoint(*arguments, **options)


class SlowValidation(Task):
    def validation_step(self, batch, batch_idx):
        time.sleep(0.2)

    def on_validation_end(self):
        time.sleep(0.3)


@pytest.mark.parametrize(
    "saving", [{}, {"every_n_train_steps": 3}, {"every_n_train_steps": 3, "save_weights_only": True}]
)
@pytest.mark.usefixtures("clock")
def test_validation_and_checkpoints_are_no_wait(tmp_path, saving):
    trainer = make_trainer(
        tmp_path,
        [GPUStatsMonitor(), ModelCheckpoint(tmp_path, **saving)],
        plugins=[SlowDisk()],
        enable_checkpointing=True,
        num_sanity_val_steps=1,
        val_check_interval=4,
        max_epochs=2,
    )
    trainer.fit(SlowValidation(), Repeat(BATCH, 5, 0.02), Repeat(BATCH, 1))
    waits = read_csv(tmp_path)["batch_time/inter_step_ms"]
    assert waits == pytest.approx({4: 20, 9: 20}, abs=0.01)


@pytest.mark.usefixtures("clock")
def test_waits_are_logged_when_validation_follows_every_batch(tmp_path):
    trainer = make_trainer(tmp_path, [GPUStatsMonitor()], val_check_interval=1)
    trainer.fit(Task(), Repeat(BATCH, 10, 0.02), Repeat(BATCH, 1, 0.1))
    assert read_csv(tmp_path)["batch_time/inter_step_ms"][9] == pytest.approx(20, abs=0.01)


def test_host_figures_agree_with_psutil(tmp_path):
    class Spins(Task):
        def loss(self, batch):
            until = time.process_time() + 0.05
            while time.process_time() < until:
                pass
            return super().loss(batch)

    marks = []
    note = LambdaCallback(on_train_batch_end=lambda *_: marks.append((time.process_time(), time.perf_counter())))
    make_trainer(tmp_path, [note, GPUStatsMonitor()]).fit(Spins(), Repeat(BATCH, 10, 0.05))
    curves = read_csv(tmp_path)
    cpu_s, wall_s = (after - before for before, after in zip(marks[4], marks[9], strict=True))
    assert curves["host/cpu_pct"][9] == pytest.approx(100 * cpu_s / wall_s, rel=0.2)
    assert curves["host/rss_mib"][9] == pytest.approx(psutil.Process().memory_info().rss / 2**20, rel=0.05)
