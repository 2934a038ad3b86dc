"""A Trainer as a `Loop`, and the helpers that a Fabric shares with it. Both of Lightning's import paths work."""

import os
import sys
import weakref
from typing import Any

import torch

from lightning_gpustats._format.keys import Bucket
from lightning_gpustats._format.schema import Function, LoopKind
from lightning_gpustats._torch import lightning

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

    def __init__(self, trainer: Any, *, is_set_up: bool = True) -> None:
        self._trainer, self._is_set_up = trainer, is_set_up
        self.function: Function = trainer.state.fn.value
        self.rank = int(trainer.global_rank)
        self.world_size = int(trainer.world_size)
        self.device: torch.device = trainer.strategy.root_device

    @property
    def module(self) -> Any:
        return self._trainer.lightning_module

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
    def lightning_version(self) -> str | None:
        return version_of(self._trainer)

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
