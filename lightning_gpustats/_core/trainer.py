"""What a session learns from a Trainer: its settings, as a `Loop`, and the spans that it reports to its profiler.

Both of Lightning's import paths work. A Fabric shares the helpers that read a strategy.
"""

import contextlib
import math
import os
import re
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from lightning_gpustats._core.guard import never_raises
from lightning_gpustats._core.session import Session
from lightning_gpustats._format import options
from lightning_gpustats._format.keys import Bucket
from lightning_gpustats._format.schema import Function, LoopKind
from lightning_gpustats._torch import lightning
from lightning_gpustats._torch.lightning import MODULES_OF_EMPTY_HOOKS

_PACKAGES = ("lightning", "pytorch_lightning", "lightning_fabric")


def node_devices(strategy: Any) -> list[torch.device]:
    return list(dict.fromkeys(getattr(strategy, "parallel_devices", None) or [strategy.root_device]))


def data_parallel_size(strategy: Any, world_size: int) -> int:
    sampler_settings = getattr(strategy, "distributed_sampler_kwargs", None) or {}
    return int(sampler_settings.get("num_replicas", world_size))


def version_of(runner: Any) -> str | None:
    """The version of the package that a Trainer or a Fabric comes from."""
    packages = (ancestor.__module__.partition(".")[0] for ancestor in type(runner).__mro__)
    return next((sys.modules[name].__version__ for name in packages if name in _PACKAGES), None)


#: Each Trainer's `Loop.run_mark`. It outlasts a session, for later calls and for a checkpoint saved after `fit`.
run_marks: "weakref.WeakKeyDictionary[Any, str | None]" = weakref.WeakKeyDictionary()


class TrainerLoop:
    """A Trainer keeps its settings as it got them, so any of them may be a numpy integer and needs converting."""

    kind: LoopKind = "trainer"

    def __init__(self, trainer: Any, *, is_set_up: bool) -> None:
        self._trainer, self._is_set_up = trainer, is_set_up
        self.function: Function = trainer.state.fn.value
        self.rank = int(trainer.global_rank)
        self.world_size = int(trainer.world_size)
        self.device: torch.device = trainer.strategy.root_device
        self.spelling = options.Spelling()
        self.handle: object = trainer.state

    @property
    def module(self) -> Any:
        return self._trainer.lightning_module

    @property
    def hyperparameters(self) -> Mapping[Any, Any]:
        return lightning.logged_hyperparameters(self.module, self._trainer.datamodule)

    @property
    def optimizers(self) -> list[torch.optim.Optimizer]:
        return list(self._trainer.optimizers)

    @property
    def loggers(self) -> Any:
        """Empty until Lightning has started the loggers, since asking one for its run's id would create a run."""
        return self._trainer.loggers if self._is_set_up else []

    @property
    def log_dir(self) -> str | None:
        """The first logger's folder. Only rank zero knows it: a logger on another rank picks the next version.

        `trainer.log_dir` is avoided: it is a collective, and for MLflow it names the tracking store, where a
        folder of ours would be taken for a broken experiment.
        """
        folder = getattr(next(iter(self._trainer.loggers), None), "log_dir", None)
        return os.fspath(folder) if isinstance(folder, str | os.PathLike) else None

    @property
    def root_dir(self) -> str | None:
        return None if self._trainer.fast_dev_run else os.fspath(self._trainer.default_root_dir)

    @property
    def run_mark(self) -> str | None:
        return run_marks.get(self._trainer)

    @run_mark.setter
    def run_mark(self, mark: str | None) -> None:
        run_marks[self._trainer] = mark

    @property
    def checkpoint_path(self) -> str | None:
        path = self._trainer.ckpt_path
        return None if path is None else str(path)

    @property
    def node_devices(self) -> list[torch.device]:
        return node_devices(self._trainer.strategy)

    @property
    def data_parallel_size(self) -> int:
        return data_parallel_size(self._trainer.strategy, self.world_size)

    @property
    def precision(self) -> str:
        return str(self._trainer.precision)

    @property
    def accumulate_grad_batches(self) -> int:
        return int(self._trainer.accumulate_grad_batches)

    @property
    def log_every_n_steps(self) -> int:
        return int(self._trainer.log_every_n_steps)

    @property
    def logger_step(self) -> int:
        return lightning.logger_step(self._trainer)

    @property
    def epoch(self) -> int:
        return int(self._trainer.current_epoch)

    @property
    def is_resuming(self) -> bool:
        return bool(self._trainer.global_step)

    @property
    def optimizer_steps(self) -> int:
        return int(self._trainer.global_step)

    @property
    def may_step_optimizer(self) -> bool:
        # Manual optimization allows no accumulation, and asking Lightning is slow.
        return bool(self._trainer.accumulate_grad_batches == 1 or not lightning.is_accumulating(self._trainer))

    @property
    def is_last_batch(self) -> bool:
        trainer, progress = self._trainer, self._trainer.fit_loop.epoch_loop.batch_progress
        if progress.is_last_batch or progress.current.ready >= trainer.num_training_batches:
            epochs = trainer.max_epochs
            if epochs is not None and 0 <= epochs <= trainer.current_epoch + 1:
                return True
        is_last_step = 0 <= trainer.max_steps <= trainer.global_step + max(1, len(trainer.optimizers))
        return bool((is_last_step or trainer.should_stop) and self.may_step_optimizer)

    @property
    def epoch_batches(self) -> int | None:
        batches = self._trainer.num_training_batches
        return int(batches) if math.isfinite(batches) else None

    @property
    def synced_metrics(self) -> list[tuple[str, str]]:
        return lightning.synced_metrics(self._trainer)

    def fetched_batch(self) -> Any:
        return lightning.fetched_batch(self._trainer)

    def bucket_between_batches(self, is_logging_step: bool) -> Bucket:
        # Lightning has a span for fetching, for the copy and for each hook, but none for its loggers.
        return "logging" if is_logging_step else "other"

    @property
    def strategy(self) -> str:
        return type(self._trainer.strategy).__name__

    @property
    def num_nodes(self) -> int:
        return int(self._trainer.num_nodes)

    @property
    def version(self) -> str | None:
        return version_of(self._trainer)

    @property
    def holders(self) -> list[object]:
        return [*self._trainer.callbacks, self._trainer]

    @property
    def async_checkpoints(self) -> bool:
        saver = type(self._trainer.strategy.checkpoint_io)
        return any(ancestor.__name__ == "AsyncCheckpointIO" for ancestor in saver.__mro__)

    @property
    def train_loaders(self) -> list[Any]:
        return lightning.train_loaders(self._trainer)

    @property
    def batches_fetched(self) -> int:
        return lightning.batches_fetched(self._trainer)


#: Such as "[Callback]EarlyStopping.on_validation_end".
_SPAN = re.compile(r"\[(?P<kind>\w+)\](?P<owner>.*)\.(?P<hook>\w+)", re.DOTALL)
_PASSED_ON = ("profile", "start", "stop")

Span = AbstractContextManager[Any]


class SpanListener:
    """Stands in for the Trainer's profiler during a run, and passes every call on to it.

    Most spans are of empty hooks, and cost less here than in Lightning's own default profiler. Attributes are read and
    set on the user's profiler, so this class mangles its own attributes' names to avoid hiding any of the profiler's.
    """

    def __init__(self, trainer: Any, session: Session, on_exception: Callable[[BaseException], None]) -> None:
        self.__trainer, self.__session, self.__on_exception = trainer, session, on_exception
        self.__profiler = trainer.profiler
        self.__profiler_is_idle = type(trainer.profiler).__name__ == "PassThroughProfiler"
        self.__spans: dict[str, Span] = {
            # In a spawned worker Lightning calls no hook for an exception, but the exception still exits this span.
            "run_training_epoch": _Cue(on_exit=self._epoch_ended, on_error=session.exception_rising),
            "run_training_batch": contextlib.nullcontext(),
            "save_checkpoint": session.section("checkpoints"),
            "optimizer_step": _Cue(on_exit=session.optimizer_ended),  # Only under manual optimization.
        }
        self.__on_described: Callable[[], None] = lambda: None
        trainer.profiler = self

    def after_teardown(self, action: Callable[[], None]) -> None:
        """Call `action` after the profiler's `describe`, which is the last thing that Lightning does in a run."""
        self.__on_described = action

    @property
    def describe(self) -> Callable[[], None]:
        """A property, so that code which patches `describe` and calls the old method does not recurse for ever."""
        describe = self.__profiler.describe

        def describe_and_finish() -> None:
            describe()
            self.__on_described()

        return describe_and_finish

    def remove(self) -> None:
        self.__on_described = lambda: None
        if self.__trainer.profiler is self:
            self.__trainer.profiler = self.__profiler

    def profile(self, action_name: str) -> Any:
        if is_dynamo_compiling():  # The compiler must see what it would see without us.
            return self.__profiler.profile(action_name)
        span = self.__spans.get(action_name) or self._new_span(action_name)
        if span is None:
            return self.__profiler.profile(action_name)
        return span if self.__profiler_is_idle else self._with_profiler(action_name, span)

    @contextlib.contextmanager
    def _with_profiler(self, name: str, span: Span) -> Iterator[Any]:
        with self.__profiler.profile(name) as value, span:
            yield value

    def start(self, action_name: str) -> None:
        self.__profiler.start(action_name)
        if not is_dynamo_compiling() and (span := self.__spans.get(action_name) or self._new_span(action_name)):
            span.__enter__()

    def stop(self, action_name: str) -> None:
        if not is_dynamo_compiling() and (span := self.__spans.get(action_name)):
            span.__exit__(None, None, None)
        self.__profiler.stop(action_name)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__profiler, name)

    def __setattr__(self, name: str, value: Any) -> None:
        # A patch of a `_PASSED_ON` method stays here. On the profiler it would recurse when it called the old method.
        if name.startswith("_SpanListener__") or name in _PASSED_ON:
            object.__setattr__(self, name, value)
        else:
            setattr(self.__profiler, name, value)

    def __delattr__(self, name: str) -> None:
        if name in vars(self):
            object.__delattr__(self, name)
        else:
            delattr(self.__profiler, name)

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # type: ignore[override]
        """So that `isinstance(trainer.profiler, ...)` answers as it would without us."""
        return type(self.__profiler)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copy of the Trainer gets a copy of the user's profiler."""
        return next, (iter([self.__profiler]),)

    def _new_span(self, name: str) -> Span | None:
        """Make and cache the span for a hook. None for the user's own names, uncached since each step may make one."""
        match = _SPAN.fullmatch(name) if isinstance(name, str) else None
        if match is None:
            return None
        span = _span_for_hook(self.__session, self.__trainer, self.__on_exception, *match.groups())
        self.__spans[name] = span or contextlib.nullcontext(name)
        return self.__spans[name]

    def _epoch_ended(self) -> None:
        self.__session.epoch_ended()
        self.__session.switch_to("logging")  # Apart from hooks, Lightning now logs the epoch's metrics.


@never_raises
def _span_for_hook(
    session: Session, trainer: Any, on_exception: Callable[[BaseException], None], kind: str, owner_name: str, hook: str
) -> Span | None:
    """The span that times or reacts to a hook. None if the hook's time belongs to whatever surrounds it."""

    def report_exception() -> None:
        if (exception := sys.exc_info()[1]) is not None:
            on_exception(exception)

    if hook == "on_exception":  # If an earlier callback raises in this hook, Lightning never calls ours.
        return _Cue(on_enter=report_exception)
    if hook == "on_validation_model_zero_grad":  # No other hook precedes the start of the loader's workers.
        return _Cue(on_enter=lambda: session.switch_to("evaluation"))
    if hook == "train_dataloader_next":
        return session.section("data")
    if hook == "batch_to_device":
        return session.section("transfer")
    if not (hook.startswith("on_") or hook in ("train_dataloader", "teardown")) or hook == "on_save_checkpoint":
        return None
    owner = next((owner for owner in _owners(trainer, kind, owner_name) if _has_work_in(owner, hook)), None)
    if owner is None:
        return None
    if hook in ("on_train_start", "teardown"):
        section = session.section("startup")
    elif any(owner is callback for callback in trainer.checkpoint_callbacks):
        section = session.section("checkpoints")
    else:
        section = session.section("hooks", f"{type(owner).__name__}.{hook}")

    def leave_with(exception: BaseException) -> None:
        """In a spawned worker, nothing else reports an exception that is raised after the last epoch."""
        session.exception_rising(exception)
        section.__exit__()

    return _Cue(section.__enter__, section.__exit__, leave_with)


def _owners(trainer: Any, kind: str, name: str) -> list[Any]:
    """The objects whose hook a span may belong to."""
    if kind == "Callback":
        return [callback for callback in trainer.callbacks if callback.state_key == name]
    return {"LightningModule": [trainer.lightning_module], "LightningDataModule": [trainer.datamodule]}.get(kind, [])


def _has_work_in(owner: object, hook: str) -> bool:
    """False for a hook that is missing, is one of Lightning's empty ones, or is ours."""
    function = getattr(owner, hook, None)
    module = str(getattr(function, "__module__", ""))
    return not (function is None or module.endswith(MODULES_OF_EMPTY_HOOKS) or module.startswith("lightning_gpustats."))


class _Cue:
    """A span that only calls a function as it starts, ends or raises, and books no time itself."""

    def __init__(
        self,
        on_enter: Callable[[], None] = lambda: None,
        on_exit: Callable[[], None] = lambda: None,
        on_error: Callable[[BaseException], None] = lambda _: None,
    ) -> None:
        self._on_enter, self._on_exit, self._on_error = on_enter, on_exit, on_error

    def __enter__(self) -> None:
        self._on_enter()

    def __exit__(self, _: object, exception: BaseException | None, __: object) -> None:
        if exception is None:
            self._on_exit()
        else:
            self._on_error(exception)
