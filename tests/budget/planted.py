"""A run with known seconds planted in each bucket of the time budget."""

import time
from collections import Counter

import lightning.pytorch as pl
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins.io import TorchCheckpointIO

from tests.every_callback.kit import monitors
from tests.support import Task, make_trainer

THREE = ["GPUStatsMonitor", "MFUMonitor", "MemoryTracerCallback"]
EPOCHS, BATCHES_AN_EPOCH, VALIDATION_BATCHES, LOG_EVERY = 2, 20, 2, 5
BATCHES = EPOCHS * BATCHES_AN_EPOCH
#: How often a run passes each place where time can be planted. Our rows and Lightning's both go to the logger.
CALLS = {
    "startup": 1,
    "training": BATCHES,
    "data": BATCHES,
    "transfer": BATCHES,
    "hooks": BATCHES,
    "evaluation": EPOCHS * VALIDATION_BATCHES,
    "checkpoints": EPOCHS,
    "logging": 2 * BATCHES // LOG_EVERY + EPOCHS,
}


class Plan:
    """Spends about so many seconds in each bucket, and measures how long that really took."""

    def __init__(self, **seconds):
        self.seconds = seconds
        self.spent = Counter()

    def spend(self, bucket):
        if bucket in self.seconds:
            started = time.perf_counter()
            time.sleep(self.seconds[bucket] / CALLS[bucket])
            self.spent[bucket] += time.perf_counter() - started


class PlantedTask(Task):
    def __init__(self, plan):
        super().__init__(torch.nn.Linear(8, 1))
        self.plan = plan

    def configure_optimizers(self):
        self.plan.spend("startup")
        return super().configure_optimizers()

    def transfer_batch_to_device(self, batch, device, dataloader_idx):
        if self.trainer.training:
            self.plan.spend("transfer")
        return batch.to(device)

    def training_step(self, batch, batch_idx):
        self.plan.spend("training")
        self.log("index", float(batch_idx))
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        self.plan.spend("evaluation")


class PlantedLoader:
    def __init__(self, plan):
        self.plan = plan

    def __len__(self):
        return BATCHES_AN_EPOCH

    def __iter__(self):
        for _ in range(BATCHES_AN_EPOCH):
            self.plan.spend("data")
            yield torch.ones(4, 8)


class Slow(pl.Callback):
    def __init__(self, action, hook="on_train_batch_end"):
        setattr(self, hook, lambda *_, **__: action())


def planted_trainer(folder, plan, *, hook="on_train_batch_end", position=0, others=(), **options):
    """`position` is that of the slow callback among our three."""

    class Disk(TorchCheckpointIO):
        def save_checkpoint(self, *arguments, **settings):
            plan.spend("checkpoints")
            super().save_checkpoint(*arguments, **settings)

    class Logger(CSVLogger):
        def log_metrics(self, metrics, step=None):
            plan.spend("logging")
            super().log_metrics(metrics, step)

    callbacks = monitors(THREE, keys="all")
    callbacks.insert(position, Slow(lambda: plan.spend("hooks"), hook))
    defaults = {
        "logger": Logger(folder, name="", version=""),
        "plugins": [Disk()],
        "enable_checkpointing": True,
        "max_epochs": EPOCHS,
        "log_every_n_steps": LOG_EVERY,
    }
    saver = ModelCheckpoint(save_top_k=-1, filename="{epoch}")
    return make_trainer(folder, [*callbacks, *others, saver], **{**defaults, **options})


def fit_planted(folder, plan, ckpt_path=None, **options):
    trainer = planted_trainer(folder, plan, **options)
    validation = torch.utils.data.DataLoader([torch.ones(4, 8)] * VALIDATION_BATCHES, batch_size=None)
    trainer.fit(PlantedTask(plan), PlantedLoader(plan), validation, ckpt_path=ckpt_path)
    return trainer
