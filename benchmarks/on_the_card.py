"""The truth that estimates are held to: a real Trainer on the card, or on the simulator."""

import gc
from typing import Any

import lightning.pytorch as pl
import torch

from lightning_gpustats._estimate.runner import DryRunner
from lightning_gpustats._estimate.settings import checked_card, checked_settings
from lightning_gpustats._estimate.verdict import Verdict, verdict_on

STEPS = 6


class _Repeat:
    def __init__(self, batch: Any, count: int) -> None:
        self.batch, self.count = batch, count

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Any:
        return iter([self.batch] * self.count)


class _PeakOfTraining(pl.Callback):
    peak = 0

    def on_train_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        self.peak = torch.cuda.max_memory_allocated()


def empty_the_card() -> None:
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()


def precision_without_overflow(precision: str, device: str = "cuda") -> dict[str, Any]:
    """The Trainer's arguments for a precision, such that every step reaches the optimizer.

    A loss scale starts at 65,536. The gradients of a constant batch all point one way and overflow at that, so the
    scaler would skip the first steps, and the optimizer would have no state at the peak. The scale takes no memory.
    """
    if precision != "16-mixed":
        return {"precision": precision}
    return {"plugins": [pl.plugins.MixedPrecision("16-mixed", device, torch.amp.GradScaler(device, init_scale=1.0))]}


def measured_peak(
    module: pl.LightningModule, batch: Any, steps: int = STEPS, val_batch: Any = None, **settings: Any
) -> int | None:
    """`max_memory_allocated()` over a few steps, or None if they run out of memory."""
    empty_the_card()
    left_over = torch.cuda.memory_allocated()  # FSDP never lets go of some earlier models.
    callbacks = [_PeakOfTraining(), *settings.pop("callbacks", ())]
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    settings.update(precision_without_overflow(settings.pop("precision", "32-true")))
    trainer = pl.Trainer(accelerator="cuda", max_epochs=1, callbacks=callbacks, **{"devices": 1, **quiet, **settings})
    try:
        validation = None if val_batch is None else _Repeat(val_batch, 2)
        trainer.fit(module, _Repeat(batch, steps * trainer.accumulate_grad_batches), validation)
    except torch.OutOfMemoryError:
        return None
    return callbacks[0].peak - left_over


def quick_estimate(
    module: Any,
    batch: Any,
    *,
    gpu: str | None = None,
    memory_gib: float | None = None,
    precision: str = "32-true",
    strategy: Any = "auto",
    devices: int = 1,
    accumulate_grad_batches: int = 1,
    val_batch: Any = None,
    callbacks: Any = None,
) -> Verdict:
    """`estimate_memory` without the largest batch and the alternatives, which take most of its time."""
    settings = checked_settings(checked_card(gpu, memory_gib), precision, strategy, devices, accumulate_grad_batches)
    return verdict_on(DryRunner(module, batch, settings.card, val_batch, callbacks).run_first(settings), settings)
