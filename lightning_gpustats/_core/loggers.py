"""Sends rows to the loop's loggers, and asks what they call the run."""

import contextlib
import numbers
import weakref
from typing import Any

from lightning_gpustats._core.loop import Loop
from lightning_gpustats._core.probe import Window
from lightning_gpustats._format.keys import STAGE_PREFIXES
from lightning_gpustats._format.schema import LoggerIdentity
from lightning_gpustats._log import warn_once

TENSORBOARD, WANDB, MLFLOW = "TensorBoardLogger", "WandbLogger", "MLFlowLogger"

_LONGEST_TEXT = 1000
#: The training step and the epoch of each logger's latest row.
_training_reached: "weakref.WeakKeyDictionary[Any, tuple[int | None, int | None]]" = weakref.WeakKeyDictionary()


def kind_of(logger: Any) -> str:
    """Which of the three kinds above a logger is, or else "". Classes are matched by name, for every import path."""
    names = (ancestor.__name__ for ancestor in type(logger).__mro__)
    return next((name for name in names if name in (TENSORBOARD, WANDB, MLFLOW)), "")


def describe_loggers(loop: Loop) -> list[LoggerIdentity]:
    """Each logger's class, with the name and the id that it has for this run. Call on rank zero only."""
    return [_identity_of(logger) for logger in loop.loggers]


def _identity_of(logger: Any) -> LoggerIdentity:
    """In W&B and MLflow, `logger.name` is not the run's name."""
    kind = kind_of(logger)
    name = run_id = None
    with contextlib.suppress(Exception):  # A broken logger gets its warning at the first row.
        getattr(logger, "experiment", None)  # Reading this starts the logger's run, which has no id until then.
        run_id = getattr(logger, "version", None)
        if kind == WANDB:
            name = logger.experiment.name
        elif kind == MLFLOW:
            name = logger.experiment.get_run(run_id).info.run_name
        else:
            name = logger.name
    return LoggerIdentity(type(logger).__name__, _text(name), _text(run_id))


def _text(value: object) -> str | None:
    return (str(value)[:_LONGEST_TEXT] or None) if isinstance(value, str | numbers.Integral) else None


def log_window(loop: Loop, window: Window) -> None:
    """Update each callback's `latest`, and give the loggers the keys that the callbacks have selected."""
    prefix = STAGE_PREFIXES[window.stage]
    # During `fit` the group `val/` is the user's, so a key joins it only where a pattern fits that prefix too.
    optional_prefix = "" if window.stage == "val" and loop.function == "fit" else prefix
    logged: dict[str, float] = {}
    for probe, metrics in window.metrics.items():
        probe.selection.latest.update(metrics)
        logged.update(probe.for_loggers(probe.selection.chosen(metrics, optional_prefix)))
    if window.shared_step not in (None, window.step):
        shared = [key for key in logged if not key.startswith(prefix)]
        _log_row(loop, window, {key: logged.pop(key) for key in shared}, window.shared_step)
    _log_row(loop, window, logged, window.step)


def _log_row(loop: Loop, window: Window, metrics: dict[str, float], own_step: int | None) -> None:
    if not metrics or loop.rank != 0:
        return
    for destination in loop.loggers:
        step, epoch = own_step, window.epoch
        with contextlib.suppress(TypeError):  # Not every object can be a weak key.
            if window.shared_step is None:
                _training_reached[destination] = step, epoch
            else:  # A new Trainer counts batches from zero, which would send the logger of a trained run back.
                step, epoch = _training_reached.get(destination, (step, epoch))
        try:
            destination.log_metrics({**metrics} if epoch is None else {**metrics, "epoch": epoch}, step=step)
        except Exception as error:
            warn_once(
                f"logger:{type(destination).__name__}",
                f"{type(destination).__name__} did not take our metrics at step {step}; training goes on. "
                f"{type(error).__name__}: {error}",
            )


def finalize_loggers(loop: Loop, status: str) -> None:
    """Have the loggers write out their buffered rows. A Trainer does this itself, but other loops do not."""
    for destination in loop.loggers if loop.rank == 0 else ():
        try:
            if hasattr(destination, "finalize"):
                destination.finalize(status)
        except Exception as error:
            name = type(destination).__name__
            warn_once(f"logger:{name}", f"{name} could not write its last rows. {type(error).__name__}: {error}")
