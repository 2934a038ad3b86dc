"""Sends rows to the loop's loggers, and asks what they call the run."""

import contextlib
import numbers
from typing import Any

from lightning_gpustats._core.loop import Loop
from lightning_gpustats._core.probe import Metrics, Window
from lightning_gpustats._format.keys import STAGE_PREFIXES
from lightning_gpustats._format.schema import LoggerIdentity
from lightning_gpustats._log import warn_once

_LONGEST_TEXT = 1000


def describe_loggers(loop: Loop) -> list[LoggerIdentity]:
    """Each logger's class, with the name and the id that it has for this run. Call on rank zero only."""
    return [_identity_of(logger) for logger in loop.loggers]


def _identity_of(logger: Any) -> LoggerIdentity:
    """In W&B and MLflow, `logger.name` is not the run's name. Classes are matched by name, for both import paths."""
    classes = {ancestor.__name__ for ancestor in type(logger).__mro__}
    name = run_id = None
    with contextlib.suppress(Exception):  # A broken logger gets its warning at the first row.
        getattr(logger, "experiment", None)  # Reading this starts the logger's run, which has no id until then.
        run_id = getattr(logger, "version", None)
        if "WandbLogger" in classes:
            name = logger.experiment.name
        elif "MLFlowLogger" in classes:
            name = logger.experiment.get_run(run_id).info.run_name
        else:
            name = logger.name
    return LoggerIdentity(type(logger).__name__, _text(name), _text(run_id))


def _text(value: object) -> str | None:
    return (str(value)[:_LONGEST_TEXT] or None) if isinstance(value, str | numbers.Integral) else None


def log_window(loop: Loop, window: Window) -> None:
    logged: dict[str, float] = {}
    for probe, metrics in window.metrics.items():
        logged.update(probe.for_loggers(metrics))
    if window.stage != "train" and window.shared_step != window.step:
        shared = [key for key in logged if not key.startswith(STAGE_PREFIXES[window.stage])]
        log_metrics(loop, {key: logged.pop(key) for key in shared}, window.shared_step)
    log_metrics(loop, logged, window.step)


def log_metrics(loop: Loop, metrics: Metrics, step: int) -> None:
    if not metrics or loop.rank != 0:
        return
    for destination in loop.loggers:
        try:
            destination.log_metrics(dict(metrics), step=step)  # A copy: some loggers change it.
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
