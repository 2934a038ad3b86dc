"""What a Trainer and a Fabric tell in the same way, under either of their import paths.

A Trainer as a `Loop`. All that a session learns of a Trainer comes through here.
"""

import os
import sys
import weakref
from typing import Any

import torch

from lightning_gpustats._format.keys import Bucket
from lightning_gpustats._format.schema import Function, LoopKind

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


#: The mark of each Trainer's run. It outlasts a session, for later calls and for a checkpoint saved after `fit`.
run_marks: "weakref.WeakKeyDictionary[Any, str | None]" = weakref.WeakKeyDictionary()


class TrainerLoop:
    """Works with the Trainers of both `lightning.pytorch` and `pytorch_lightning`, so it checks no class.

    A Trainer keeps its settings as it got them, so any of them may be a numpy integer.
    """

    kind: LoopKind = "trainer"

    def __init__(self, trainer: Any, *, is_set_up: bool = True) -> None:
        self._trainer, self._is_set_up = trainer, is_set_up
        self._fit_loop = trainer.fit_loop
        self._epoch_loop = trainer.fit_loop.epoch_loop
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
        """No logger counts until Lightning has started them, since to ask one for its run would make a run."""
        return self._trainer.loggers if self._is_set_up else []

    @property
    def log_dir(self) -> str | None:
        """The first logger's folder. Only rank zero knows it: a logger on another rank picks the next version.

        `trainer.log_dir` is avoided: it is a collective, and for MLflow it names the store, which takes any folder in
        it for a broken experiment.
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
        """The step at which `self.log` writes during training. It is not `global_step`, which counts optimizers."""
        return int(self._epoch_loop._batches_that_stepped)

    @property
    def is_resuming(self) -> bool:
        return bool(self._trainer.global_step)

    @property
    def is_tearing_down(self) -> bool:
        """False where the user's own code calls a monitor's `teardown`, to stop it in mid-run."""
        return getattr(self._trainer.lightning_module, "_current_fx_name", None) == "teardown"

    @property
    def optimizer_steps(self) -> int:
        return int(self._trainer.global_step)

    @property
    def may_step_optimizer(self) -> bool:
        # Manual optimization allows no accumulation, and `_should_accumulate` is slow.
        return bool(self._trainer.accumulate_grad_batches == 1 or not self._fit_loop._should_accumulate())

    @property
    def is_last_batch(self) -> bool:
        trainer, progress = self._trainer, self._epoch_loop.batch_progress
        if progress.is_last_batch or progress.current.ready >= trainer.num_training_batches:
            epochs = trainer.max_epochs
            if epochs is not None and 0 <= epochs <= trainer.current_epoch + 1:
                return True
        is_last_step = 0 <= trainer.max_steps <= trainer.global_step + max(1, len(trainer.optimizers))
        return bool((is_last_step or trainer.should_stop) and self.may_step_optimizer)

    def fetched_batch(self) -> Any:
        return getattr(self._data_fetcher(), "_batch", None)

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
        combined = self._fit_loop._combined_loader
        return [] if combined is None else list(combined.flattened)

    def step_fetches_its_batch(self) -> bool:
        """Whether the current stage's step takes `dataloader_iter`, so that its batch is known only when it ends."""
        return type(self._data_fetcher()).__name__ == "_DataLoaderIterDataFetcher"

    @property
    def batches_fetched(self) -> int:
        return int(getattr(self._data_fetcher(), "fetched", 0))

    def _data_fetcher(self) -> Any:
        return getattr(self._trainer._active_loop, "_data_fetcher", None)
