"""`monitor()` and the object that it returns. Misuse raises here, before anything reaches the session."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from types import TracebackType
from typing import Any, Literal, get_args, overload

import torch
from torch.optim import Optimizer

from lightning_gpustats import _log as log
from lightning_gpustats._core import arguments
from lightning_gpustats._core.callback import Monitor
from lightning_gpustats._format.keys import BUCKETS, Bucket
from lightning_gpustats._loops.adapter import Settings
from lightning_gpustats._loops.driver import Driver
from lightning_gpustats._loops.hugging_face import MonitoredTrainer
from lightning_gpustats._loops.placement import derives_from, unwrapped
from lightning_gpustats._loops.plain import FabricLoop, PlainLoop
from lightning_gpustats._torch.operators import uncompiled

StepStage = Literal["train", "val", "test", "predict"]
_STAGES = get_args(StepStage)


@overload
def monitor(
    model: torch.nn.Module,
    optimizer: Optimizer | Sequence[Optimizer] | None,
    *,
    log_dir: str | os.PathLike[str] | None = None,
    loggers: Any = (),
    fabric: Any = None,
    callbacks: Any = None,
    log_every_n_steps: int | None = None,
) -> "MonitoredRun": ...


@overload
def monitor(
    model: Any,
    *,
    log_dir: str | os.PathLike[str] | None = None,
    loggers: Any = (),
    callbacks: Any = None,
    log_every_n_steps: int | None = None,
) -> MonitoredTrainer: ...


def monitor(
    model: Any,
    optimizer: Any = None,
    *,
    log_dir: str | os.PathLike[str] | None = None,
    loggers: Any = (),
    fabric: Any = None,
    callbacks: Any = None,
    log_every_n_steps: int | None = None,
) -> "MonitoredRun | MonitoredTrainer":
    """Give Hugging Face's Trainer, or a loop of your own, the metrics, run files and report that the callbacks give.

        with monitor(trainer):
            trainer.train()

        with monitor(model, optimizer, log_dir="logs") as run:
            for batch in loader:
                with run.step(batch):
                    ...  # Forward, backward and, on some batches, optimizer.step().
            with run.section("checkpoints"):
                ...

    It finds backward and the optimizer's step by itself, and never waits for the device during training. However the
    block ends, the loggers are finalized and everything of ours is removed. In a distributed job, enter the block on
    every rank: the others wait up to 30 s for rank zero to enter it, in order to learn its folder.

    Args:
        model: A `transformers.Trainer`, or else the model, already on its device. It may be wrapped by Fabric,
            Accelerate, DDP, FSDP or `torch.compile`. Pass several as an `nn.ModuleDict`.
        optimizer: Its optimizer or a list of them, of which one must hold a parameter of `model`. The default, None, is
            for a Trainer, and for a loop that only evaluates.
        log_dir: The folder in which `gpustats/` is written. The default, None, is the first logger's folder, or else
            a new one for this run under `./gpustats/`. For a Trainer it is `_gpustats` in its `output_dir`.
        loggers: Lightning's or Fabric's loggers, or any objects with `log_metrics(metrics, step)`. By default there are
            none but those of `fabric`, or of a Trainer's `report_to`.
        fabric: The `Fabric` that runs the loop. Its loggers, rank, device and precision are used. Default: None.
        callbacks: This package's callbacks, with your settings. Lightning hooks that a subclass adds are not called.
            The default, None, means GPUStatsMonitor, MFUMonitor and MemoryTracerCallback, with any options of
            `run --set` or `GPUSTATS=`.
        log_every_n_steps: Optimizer steps from one row of metrics to the next. With 0, a stage logs only as it ends.
            The default, None, is 50, and for a Trainer the smaller of 10 and its `logging_steps`.

    Returns:
        A context manager. For a loop it serves one run, and has the methods `step` and `section`.
    """
    if log_every_n_steps is not None:
        log_every_n_steps = arguments.whole_number("log_every_n_steps", log_every_n_steps, minimum=0)
    monitors = None if callbacks is None else _checked_monitors(callbacks)
    settings = Settings(_checked_folder(log_dir), _checked_loggers(loggers), log_every_n_steps, monitors)
    if any(kind.__module__ == "transformers.trainer" and kind.__name__ == "Trainer" for kind in type(model).__mro__):
        if optimizer is not None or fabric is not None:
            raise TypeError("optimizer and fabric must be left out for a Trainer, which has its own")
        _check_is_not_uploaded(settings.log_dir, model.args)
        return MonitoredTrainer(model, settings)
    if not isinstance(model, torch.nn.Module):
        raise TypeError(
            f"model must be a torch.nn.Module (an nn.ModuleDict for several) or Hugging Face's Trainer, not "
            f"{_kind_of(model)}" + f" of {type(model).__module__}" * (type(model).__name__ == "Trainer")
        )
    if fabric is not None:
        if not derives_from(fabric, "Fabric"):
            raise TypeError(f"fabric must be a Fabric or None, not {_kind_of(fabric)}")
        settings = settings._replace(loggers=_checked_loggers([*settings.loggers, *fabric.loggers]))
    return MonitoredRun(model, _unwrapped_optimizers(optimizer, model), fabric, settings)


class MonitoredRun:
    """What `monitor()` returns: a context manager for one run, whose `step` and `section` mark the parts of a loop."""

    def __init__(self, model: torch.nn.Module, optimizers: list[Optimizer], fabric: Any, settings: Settings) -> None:
        kind = PlainLoop if fabric is None else partial(FabricLoop, fabric)
        self._make_loop = partial(kind, model, optimizers, settings)
        self._monitors, self._trains = settings.monitors, bool(optimizers)
        self._state: Literal["new", "between steps", "in a step", "ended"] = "new"
        #: None outside the `with` block, and if monitoring could not start.
        self._driver: Driver | None = None

    def __enter__(self) -> "MonitoredRun":
        if self._state != "new":
            raise RuntimeError("This run's `with` block has been entered before. Call monitor() again for another run.")
        self._state = "between steps"
        log.run_started()
        try:
            loop = self._make_loop()
            loop.handle = self
            self._driver = Driver(loop, self._monitors)
        except Exception as error:
            log.warn_of_failure("Monitoring", error)
        del self._make_loop  # This object often outlives the run, and must not keep the model alive.
        return self

    def __exit__(self, kind: object, exception: BaseException | None, traceback: TracebackType | None) -> None:
        driver, self._driver, self._state = self._driver, None, "ended"
        if driver is not None:
            driver.run_ended(exception)

    def step(self, batch: Any, stage: StepStage = "train") -> AbstractContextManager[None]:
        """Use as `with run.step(batch):` around the work on one batch. Steps cannot nest.

        Args:
            batch: The batch, in any structure. Its tensors' shapes give the samples and tokens.
            stage: "train", "val", "test" or "predict". Stages may come in any order. Default: "train".
        """
        if not isinstance(stage, str) or stage not in _STAGES:
            raise ValueError(f"stage must be one of {', '.join(map(repr, _STAGES))}, not {stage!r}")
        if stage == "train" and not self._trains:
            raise ValueError(
                "A training step needs an optimizer, and monitor() was given none. Give it one, or pass "
                "stage='val', 'test' or 'predict'."
            )
        self._check_is_running("run.step()")
        return _StepContext(partial(self._step_entered, batch, stage), self._step_left)

    def section(self, bucket: Bucket) -> AbstractContextManager[None]:
        """Use as `with run.section("checkpoints"):` to say where time goes. Unmarked time between steps is "data".

        Sections may nest, lie inside a step, or hold steps, which keep their own time. A section on another thread
        takes no time from the budget.

        Args:
            bucket: A bucket of the time budget, such as "checkpoints", "evaluation", "logging", "transfer" or "hooks".
                The report names a "hooks" section by its file and line.
        """
        if not isinstance(bucket, str) or bucket not in BUCKETS:
            raise ValueError(f"bucket must be one of {', '.join(map(repr, BUCKETS))}, not {bucket!r}")
        self._check_is_running("run.section()")
        return self._section(bucket, _callers_line() if bucket == "hooks" else None)

    @contextlib.contextmanager
    def _section(self, bucket: Bucket, name: str | None) -> Iterator[None]:
        self._check_is_running("run.section()")
        with contextlib.nullcontext() if self._driver is None else self._driver.section(bucket, name):
            yield

    def _check_is_running(self, call: str) -> None:
        if self._state == "new":
            raise RuntimeError(f"{call} was used before the run began. Write `with monitor(...) as run:`.")
        if self._state == "ended":
            raise RuntimeError(f"{call} was used after the `with monitor(...)` block had ended.")

    def _step_entered(self, batch: Any, stage: StepStage) -> None:
        self._check_is_running("run.step()")
        if self._state == "in a step":
            raise RuntimeError("run.step() was entered inside another step. Steps cannot nest: end the first one.")
        self._state = "in a step"
        if self._driver is not None:
            self._driver.step_entered(batch, stage)

    def _step_left(self, exception: BaseException | None) -> None:
        if self._state == "in a step":  # A generator may leave its step after the run has ended.
            self._state = "between steps"
            if self._driver is not None:
                self._driver.step_left(exception)


class _StepContext:
    def __init__(self, entered: Callable[[], None], left: Callable[[BaseException | None], None]) -> None:
        self._entered, self._left = entered, left

    # The `with` statement may be inside a compiled function, and the compiler must not trace the session.
    @uncompiled
    def __enter__(self) -> None:
        self._entered()

    @uncompiled
    def __exit__(self, kind: object, exception: BaseException | None, traceback: TracebackType | None) -> None:
        self._left(exception)


def _callers_line() -> str:
    """The file and line that called `run.section`, which the report shows in place of a hook's name."""
    frame = sys._getframe(2)
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"


# The checks of `monitor()`'s arguments. Each error names the argument.


def _unwrapped_optimizers(optimizer: Any, model: torch.nn.Module) -> list[Optimizer]:
    optimizers = list(dict.fromkeys(map(_unwrapped_optimizer, arguments.listed(optimizer))))
    owned = {id(parameter) for parameter in model.parameters()}
    trained = (parameter for each in optimizers for group in each.param_groups for parameter in group["params"])
    if optimizers and owned.isdisjoint(map(id, trained)):
        raise ValueError(
            f"optimizer holds none of the parameters of model ({type(unwrapped(model)).__name__}). Pass the "
            "model that it trains, and make the optimizer after any wrapper, such as FSDP, has replaced them."
        )
    return optimizers


def _unwrapped_optimizer(optimizer: Any) -> Optimizer:
    """The innermost optimizer. Wrappers such as Fabric's pass `step` on to it, and only it runs the step hooks."""
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer must be a torch.optim.Optimizer, a list of them or None, not {_kind_of(optimizer)}")
    inner = getattr(optimizer, "optimizer", None)
    return _unwrapped_optimizer(inner) if isinstance(inner, Optimizer) and inner is not optimizer else optimizer


def _checked_folder(log_dir: Any) -> str | None:
    if log_dir is not None and not isinstance(log_dir, str | os.PathLike):
        raise TypeError(f"log_dir must be a path or None, not {_kind_of(log_dir)}")
    return None if log_dir is None else os.fsdecode(log_dir)


def _check_is_not_uploaded(log_dir: str | None, training: Any) -> None:
    if log_dir is not None and training.push_to_hub:
        inner = os.path.relpath(os.path.realpath(log_dir), os.path.realpath(training.output_dir))
        if not inner.startswith("_") and inner.split(os.sep)[0] != os.pardir:
            raise ValueError(
                f"log_dir {log_dir!r} is in output_dir, which push_to_hub uploads. Give a folder outside it, or one "
                "whose name starts with an underscore."
            )


def _checked_loggers(loggers: Any) -> list[Any]:
    """A logger that is given twice, as it may be through Fabric, is kept once."""
    for logger in arguments.listed(loggers):
        if isinstance(logger, type) or not callable(getattr(logger, "log_metrics", None)):
            raise TypeError(f"loggers must have a method log_metrics(metrics, step), which {_kind_of(logger)} lacks")
    return list({id(logger): logger for logger in arguments.listed(loggers)}.values())


def _checked_monitors(callbacks: Any) -> list[Monitor]:
    for callback in arguments.listed(callbacks):
        if not isinstance(callback, Monitor):
            raise TypeError(
                f"callbacks must be this package's, such as GPUStatsMonitor(), not {_kind_of(callback)}: "
                "monitor() calls none of Lightning's hooks"
            )
    return list(dict.fromkeys(arguments.listed(callbacks)))


def _kind_of(value: object) -> str:
    return f"the class {value.__name__}" if isinstance(value, type) else type(value).__name__
