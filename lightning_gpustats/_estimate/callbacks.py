"""Which of the user's callbacks take part in a rehearsal."""

from collections.abc import Iterator, Sequence
from typing import Any

from lightning_gpustats._core.callback import Monitor

_OWN_PACKAGES = ("lightning.pytorch.", "pytorch_lightning.")
#: These keep nothing on the card. They write files, print, or act on losses that a rehearsal does not compute.
_IDLE = {
    *("Checkpoint", "EarlyStopping", "Timer", "ModelSummary", "LearningRateFinder"),
    *("BatchSizeFinder", "DeviceStatsMonitor", "LearningRateMonitor", "ThroughputMonitor"),
}
#: What these do to memory comes later than a rehearsal goes.
_LATE = {
    "BaseFinetuning": "unfreezes weights in later epochs. Estimate the module with those unfrozen instead",
    "StochasticWeightAveraging": "puts a second model on the card in a later epoch",
    "GradientAccumulationScheduler": "changes accumulation in later epochs. Pass accumulate_grad_batches instead",
    "ModelPruning": "adds masks in later epochs",
    "BatchSizeFinder": "changes the batch size",
}


def as_list(callbacks: Any) -> list[Any]:
    return [] if callbacks is None else list(callbacks) if isinstance(callbacks, Sequence) else [callbacks]


def _lightnings_classes(callback: Any) -> set[str]:
    return {cls.__name__ for cls in type(callback).__mro__ if cls.__module__.startswith(_OWN_PACKAGES)}


def taking_part(callbacks: list[Any]) -> list[Any]:
    """The user's own subclass of an idle callback may do more, and takes part. Monitors and progress bars never do."""

    def is_idle(callback: Any) -> bool:
        is_lightnings = type(callback).__module__.startswith(_OWN_PACKAGES)
        is_a_monitor = isinstance(callback, Monitor)
        classes = _lightnings_classes(callback)
        return is_a_monitor or "ProgressBar" in classes or (is_lightnings and not _IDLE.isdisjoint(classes))

    return [callback for callback in callbacks if not is_idle(callback)]


def what_comes_later(callbacks: list[Any]) -> Iterator[str]:
    for callback in callbacks:
        for name in _LATE.keys() & _lightnings_classes(callback):
            yield f"{type(callback).__name__} {_LATE[name]}."
