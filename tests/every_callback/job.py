"""A job of several processes. Call `main`, or run `python -m tests.every_callback.job FOLDER SETTINGS_AS_JSON`."""

import json
import os
import sys
import time
from pathlib import Path

import lightning.pytorch as pl
import torch
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.strategies import DDPStrategy, FSDPStrategy

import lightning_gpustats as gpustats
from tests.every_callback.kit import EVERY_NAME, Model, assert_nothing_attached, data, monitors
from tests.support import make_trainer

LAG_S = 0.06


class Planted(Model):
    def __init__(self, folder, settings):
        super().__init__()
        self.folder, self.settings = folder, settings

    def lag(self, place):
        if self.settings.get("slow") == [self.global_rank, place]:
            time.sleep(LAG_S)

    def on_before_batch_transfer(self, batch, dataloader_idx):
        self.lag("loading")
        return batch

    def loss(self, batch):
        self.lag("forward")
        return super().loss(batch)

    def on_train_start(self):
        self.collectives = collectives()

    def on_train_end(self):
        if self.settings["strategy"] != "fsdp":  # It has hooks of its own.
            assert_nothing_attached(self, has_ended=False)
        facts = {"collectives": collectives() - self.collectives}
        if os.environ.get("SIMGPU"):
            import simgpu

            facts["contexts"] = [index for index in range(2) if simgpu.has_context(index)]
        (self.folder / f"rank{self.global_rank}.json").write_text(json.dumps(facts))
        if self.device.type == "cpu":
            torch.save(self.state_dict(), self.folder / f"weights{self.global_rank}.pt")


class LeavesEarly(pl.Callback):
    """Ends our monitoring on rank 1, as if that rank had stopped or run out of batches, while DDP goes on."""

    def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
        if (trainer.global_rank, batch_idx) == (1, 11):
            trainer.callbacks[0].on_train_end(trainer, pl_module)
            trainer.callbacks[0].teardown(trainer, pl_module, "fit")


def collectives():
    return torch.distributed.group.WORLD._get_sequence_number_for_group()


def main(folder, settings):
    os.environ.pop("PL_GLOBAL_SEED", None)  # An earlier test may have set it, and only some jobs would inherit it.
    gpustats.log_to_file(folder)
    gpustats.set_log_level("DEBUG")
    strategies = {
        "ddp": lambda: DDPStrategy(process_group_backend="gloo"),
        "spawn": lambda: DDPStrategy(process_group_backend="gloo", start_method="spawn"),
        "fsdp": lambda: FSDPStrategy(process_group_backend="gloo", auto_wrap_policy={torch.nn.Linear}),
    }
    callbacks = []
    if settings.get("monitored", True):
        callbacks = monitors(EVERY_NAME[:1], all_ranks=settings.get("all_ranks", False), keys="all")
        callbacks += monitors(EVERY_NAME[1:], keys="all")
    if settings.get("leaves_early"):
        callbacks.append(LeavesEarly())
    trainer = make_trainer(
        folder,
        callbacks,
        logger=CSVLogger(folder, name="logs"),
        strategy=strategies[settings["strategy"]](),
        log_every_n_steps=10,
        **{"devices": 2, **settings.get("trainer", {})},
    )
    trainer.fit(Planted(folder, settings), data(60))


if __name__ == "__main__":
    main(Path(sys.argv[1]), json.loads(sys.argv[2]))
