"""A plain PyTorch loop as a `Loop`. It declares nothing, so its settings come from the model or are learnt."""

import contextlib
import itertools
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from lightning_gpustats._format.keys import Bucket
from lightning_gpustats._format.schema import Function, LoopKind
from lightning_gpustats._loops.precision import Precision
from lightning_gpustats._loops.progress import Progress, steps_taken


class LoopSettings(NamedTuple):
    """The arguments of `monitor()`, checked."""

    module: torch.nn.Module
    #: The model as the user calls it.
    wrapped_module: torch.nn.Module
    optimizers: list[torch.optim.Optimizer]
    log_dir: str | None
    loggers: list[Any]
    log_every_n_steps: int


def _tensor_parallel_size(model: torch.nn.Module) -> int:
    """How many ranks split a matrix between them, and so work on one batch.

    FSDP's shards are DTensors too, but each of those ranks has its own batch. Its dimension of the mesh comes first.
    """
    is_fully_sharded = any(hasattr(type(module), "unshard") for module in model.modules())
    for parameter in model.parameters():
        if hasattr(type(parameter), "placements") and parameter.ndim == 2:  # Stacked experts have more dimensions.
            mesh, placements = parameter.device_mesh, parameter.placements  # type: ignore[attr-defined]
            split = [dim for dim, placement in enumerate(placements) if not placement.is_replicate()]
            if split[is_fully_sharded:] and "dp" not in (mesh.mesh_dim_names or [""] * mesh.ndim)[split[-1]]:
                return int(mesh.size(split[-1]))
    return 1


class PlainLoop:
    kind: LoopKind = "plain"
    checkpoint_path = None
    async_checkpoints = None
    lightning_version: str | None = None
    run_mark: str | None = None
    is_last_batch = False
    train_loaders = ()
    batches_fetched = 0

    def __init__(self, settings: LoopSettings) -> None:
        self._settings = settings
        #: A run with no optimizer gets its true function from its first step.
        self.function: Function = "fit" if settings.optimizers else "validate"
        self.module = settings.module
        self.optimizers = settings.optimizers
        self.loggers = settings.loggers
        self.log_every_n_steps = settings.log_every_n_steps
        self.progress = Progress(steps_taken(settings.optimizers))
        self.is_resuming = self.progress.steps > 0
        self.rank, self.world_size, self.device = self._placement()
        self._precision = Precision(self.module, self.device)

    def _placement(self) -> tuple[int, int, torch.device]:
        model = self._settings.wrapped_module
        devices = (tensor.device for tensor in itertools.chain(model.parameters(), model.buffers()))
        device = next((device for device in devices if device.type not in ("cpu", "meta")), torch.device("cpu"))
        if dist.is_available() and dist.is_initialized():
            return dist.get_rank(), dist.get_world_size(), device
        return 0, 1, device

    @property
    def log_dir(self) -> str | None:
        """Only rank zero asks its logger: one on another rank would pick the next version."""
        if self._settings.log_dir is not None:
            return self._settings.log_dir
        folder = getattr(self.loggers[0], "log_dir", None) if self.loggers and self.rank == 0 else None
        if not isinstance(folder, str | os.PathLike):
            return None
        # The logger opens its folder first, as under a Trainer. CSVLogger would warn that it is to delete our files.
        with contextlib.suppress(Exception):  # A logger that fails is warned of at the first row.
            _ = self.loggers[0].experiment
        return os.fspath(folder)

    @property
    def root_dir(self) -> str:
        return os.getcwd()

    @property
    def optimizer_steps(self) -> int:
        """The optimizer's own count is the lower one where a gradient scaler has skipped steps."""
        return steps_taken(self.optimizers) or self.progress.steps

    @property
    def _ranks_on_node(self) -> int | None:
        """As torchrun tells it."""
        ranks = os.environ.get("LOCAL_WORLD_SIZE", "") if self.world_size > 1 else "1"
        return int(ranks) if ranks.isdecimal() and 0 < int(ranks) <= self.world_size else None

    @property
    def node_devices(self) -> list[torch.device]:
        ranks = self._ranks_on_node or 1
        has_card_of_its_rank = self.device.type == "cuda" and str(self.device.index) == os.environ.get("LOCAL_RANK")
        if has_card_of_its_rank and 1 < ranks <= torch.cuda.device_count():
            return [torch.device("cuda", index) for index in range(ranks)]
        return [self.device]

    @property
    def data_parallel_size(self) -> int:
        model = self._settings.wrapped_module
        if isinstance(model, torch.nn.parallel.DistributedDataParallel):
            return dist.get_world_size(model.process_group)
        return max(1, self.world_size // _tensor_parallel_size(model))

    @property
    def precision(self) -> str:
        return self._precision.name

    def first_backward_started(self, outputs: Sequence[Any]) -> None:
        self._precision.look_at_graph(outputs)

    @property
    def accumulate_grad_batches(self) -> int:
        return self.progress.usual_batches

    @property
    def logger_step(self) -> int:
        return self.progress.steps

    @property
    def may_step_optimizer(self) -> bool:
        """Nothing is sure in such a loop. A wrong guess costs one trace, which is taken again at the next step."""
        return self.progress.expects_step

    def fetched_batch(self) -> None:
        return None

    def bucket_between_batches(self, is_logging_step: bool) -> Bucket:
        return "data"

    @property
    def strategy(self) -> str | None:
        wrappers = (type(module).__name__ for module in self._settings.wrapped_module.modules())
        return next((name for name in wrappers if name.endswith("DataParallel")), None)

    @property
    def num_nodes(self) -> int | None:
        return self._ranks_on_node and self.world_size // self._ranks_on_node
