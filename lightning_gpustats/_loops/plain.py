"""A plain PyTorch loop and a Fabric loop, each as a `Loop`.

A plain loop declares no settings, so they are read from the model or learnt from what the loop does.
"""

import contextlib
import itertools
import numbers
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from lightning_gpustats._core import trainer
from lightning_gpustats._core.tensors import tensors_in
from lightning_gpustats._format.keys import Bucket
from lightning_gpustats._format.options import Spelling
from lightning_gpustats._format.schema import Function, LoopKind
from lightning_gpustats._loops.adapter import Settings
from lightning_gpustats._loops.placement import (
    count_nodes,
    data_parallel_size,
    devices_of_node,
    main_dtype,
    parallel_wrapper_of,
    precision_of,
    unwrapped,
)
from lightning_gpustats._torch import lightning
from lightning_gpustats._torch.autograd import SavedTensors, nodes_behind, result_dtypes

_LOG_EVERY_N_STEPS = 50


class Progress:
    """Counts a loop's optimizer steps, and learns how many batches it accumulates for each."""

    def __init__(self, steps: int) -> None:
        #: Optimizer steps finished, as a Trainer counts them: several optimizers in one batch make one step.
        self.steps = steps
        #: Training batches that have ended since the last step.
        self.batches = 0
        #: The commonest number of batches in a step. An epoch's last step is often shorter.
        self.usual_batches = 1
        self._lengths: Counter[int] = Counter()

    @property
    def has_stepped(self) -> bool:
        return bool(self._lengths)

    @property
    def expects_step(self) -> bool:
        """Whether the running batch is likely to step the optimizer."""
        return self.batches + 1 >= self.usual_batches

    def step_ended(self) -> None:
        length, self.batches = self.batches, 0
        self.steps += 1
        self._lengths[length] += 1
        if self._lengths[length] > self._lengths[self.usual_batches]:
            self.usual_batches = length


class PlainLoop:
    kind: LoopKind = "plain"
    checkpoint_path = None
    async_checkpoints = None
    version: str | None = None
    holders = ()
    run_mark: str | None = None
    spelling = Spelling()
    handle: object = None
    epoch = None
    is_last_batch = False
    train_loaders = ()
    batches_fetched = 0
    epoch_batches = None
    synced_metrics = ()

    def __init__(self, model: torch.nn.Module, optimizers: list[torch.optim.Optimizer], settings: Settings) -> None:
        """`model` is what the user calls, with any wrappers."""
        self._model, self.module, self.optimizers = model, unwrapped(model), optimizers
        #: Without an optimizer, the driver corrects this once it knows the first step's stage.
        self.function: Function = "fit" if optimizers else "validate"
        self._log_dir, self.loggers = settings.log_dir, settings.loggers
        every = settings.log_every_n_steps
        self.log_every_n_steps = _LOG_EVERY_N_STEPS if every is None else every
        self.progress = Progress(_steps_taken(optimizers))
        self.is_resuming = self.progress.steps > 0
        self.rank, self.world_size, self.device = self._placement()
        self._weights_dtype = main_dtype(self.module)
        self._autocast_dtype: torch.dtype | None = None

    def release(self) -> None:
        """Call last. A closed session lasts until a garbage collection, and must not keep the model that long."""
        del self._model, self.module, self.optimizers

    def _placement(self) -> tuple[int, int, torch.device]:
        devices = (tensor.device for tensor in itertools.chain(self._model.parameters(), self._model.buffers()))
        device = next((device for device in devices if device.type not in ("cpu", "meta")), torch.device("cpu"))
        if dist.is_available() and dist.is_initialized():
            return dist.get_rank(), dist.get_world_size(), device
        return 0, 1, device

    @property
    def hyperparameters(self) -> Mapping[Any, Any]:
        return lightning.logged_hyperparameters(self.module)

    @property
    def log_dir(self) -> str | None:
        """Only rank zero asks its logger, since a logger on another rank would pick the next version."""
        if self._log_dir is not None:
            return self._log_dir
        folder = getattr(self.loggers[0], "log_dir", None) if self.loggers and self.rank == 0 else None
        if not isinstance(folder, str | os.PathLike):
            return None
        # Start the logger before we write, as a Trainer does. CSVLogger warns if its folder already has files.
        with contextlib.suppress(Exception):  # A broken logger gets its warning at the first row.
            _ = self.loggers[0].experiment
        return os.fspath(folder)

    @property
    def root_dir(self) -> str:
        return os.getcwd()

    @property
    def optimizer_steps(self) -> int:
        """Prefers the optimizer's own count, which is lower than ours if a gradient scaler has skipped steps."""
        return _steps_taken(self.optimizers) or self.progress.steps

    @property
    def node_devices(self) -> list[torch.device]:
        return devices_of_node(self.device, self.world_size)

    @property
    def data_parallel_size(self) -> int:
        return data_parallel_size(self._model, self.world_size)

    @property
    def precision(self) -> str:
        autocast, device_type = self._autocast_dtype, self.device.type
        # An out-of-memory report may ask from inside the first forward pass.
        if torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type):
            autocast = torch.get_autocast_dtype(device_type)
        return precision_of(self._weights_dtype, autocast)

    def first_backward_started(self, outputs: Sequence[Any], saved: SavedTensors) -> None:
        """Finds autocast's dtype in the graph, since autocast is usually on only in forward, where we have no hook."""
        halves = (dtype for dtype in _dtypes_behind(outputs, saved) if dtype in (torch.float16, torch.bfloat16))
        self._autocast_dtype = next(halves, None)

    @property
    def accumulate_grad_batches(self) -> int:
        return self.progress.usual_batches

    @property
    def logger_step(self) -> int:
        return self.progress.steps

    @property
    def may_step_optimizer(self) -> bool:
        """This is only a guess. A wrong one costs a memory trace, which is taken again at the next step."""
        return self.progress.expects_step

    def fetched_batch(self) -> None:
        return None

    def bucket_between_batches(self, is_logging_step: bool) -> Bucket:
        return "data"

    @property
    def strategy(self) -> str | None:
        return parallel_wrapper_of(self._model)

    @property
    def num_nodes(self) -> int | None:
        return count_nodes(self.world_size)


class FabricLoop(PlainLoop):
    """A plain loop whose `Fabric`, from either of Lightning's import paths, knows its ranks, device and precision."""

    kind: LoopKind = "fabric"

    def __init__(self, fabric: Any, *args: Any) -> None:
        self._fabric = fabric
        super().__init__(*args)
        self.version = trainer.version_of(fabric)

    def release(self) -> None:
        super().release()
        del self._fabric

    def _placement(self) -> tuple[int, int, torch.device]:
        return int(self._fabric.global_rank), int(self._fabric.world_size), self._fabric.device

    @property
    def node_devices(self) -> list[torch.device]:
        return trainer.node_devices(self._fabric.strategy)

    @property
    def data_parallel_size(self) -> int:
        return trainer.data_parallel_size(self._fabric.strategy, self.world_size)

    @property
    def precision(self) -> str:
        """Fabric's precision, unless that is "32-true": the loop may then use autocast or half weights by itself."""
        declared = str(getattr(self._fabric.strategy.precision, "precision", "32-true"))
        return super().precision if declared == "32-true" else declared

    @property
    def strategy(self) -> str:
        return type(self._fabric.strategy).__name__

    @property
    def num_nodes(self) -> int:
        return int(getattr(self._fabric.strategy, "num_nodes", 1))


def _steps_taken(optimizers: Iterable[torch.optim.Optimizer]) -> int:
    """The step count in the optimizers' state. A count on the device is not read, since the host would have to wait."""
    counts = [state.get("step") for each in optimizers for state in each.state.values() if isinstance(state, dict)]
    on_host = (
        count
        for count in counts
        if isinstance(count, numbers.Integral) or (type(count) is torch.Tensor and count.is_cpu and count.ndim == 0)
    )
    return max(map(int, on_host), default=0)


def _dtypes_behind(outputs: Sequence[Any], saved: SavedTensors) -> Iterator[torch.dtype | None]:
    for node in nodes_behind(getattr(output, "grad_fn", None) for output in outputs):
        yield from result_dtypes(node)
        # Compiled code is a single node, and the tensors that it saved show which dtypes it used inside.
        if isinstance(node, torch.autograd.function.BackwardCFunction):
            yield from (tensor.dtype for tensor in tensors_in(saved.of(node)))
