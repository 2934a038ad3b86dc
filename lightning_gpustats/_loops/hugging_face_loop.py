"""Hugging Face's Trainer as a `Loop`: its settings, and how our metrics reach its logs."""

import contextlib
import os
import sys
from collections.abc import Iterator, Mapping, Sized
from typing import Any, NamedTuple

import torch

from lightning_gpustats._core.tensors import named_tensors
from lightning_gpustats._core.writer import describe_loader
from lightning_gpustats._format.keys import Bucket
from lightning_gpustats._format.options import Spelling
from lightning_gpustats._format.schema import Function, Loader, LoopKind
from lightning_gpustats._loops import placement
from lightning_gpustats._loops.adapter import Settings

#: The Trainer uploads all of `output_dir` to the Hub, except checkpoints and whatever starts with an underscore.
FOLDER = "_gpustats"
#: The run files get a row at least this often. By default the Trainer logs every 500 steps, and many runs are shorter.
ROW_EVERY_N_STEPS = 10

_AUTOCAST = {"fp16": torch.float16, "bf16": torch.bfloat16}
_SHARDING = {"FSDP": "FSDP", "DEEPSPEED": "DeepSpeed"}
#: These differ in every run of a sweep, and say nothing of its speed.
_IGNORED_ARGUMENTS = ("output_dir", "logging_dir", "run_name")


class TrainerLog:
    """A logger that holds the newest value of each key until the Trainer logs, so that our curves share its steps."""

    def __init__(self) -> None:
        self._unlogged: dict[str, float] = {}

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        self._unlogged.update((key, float(value)) for key, value in metrics.items() if key != "epoch")

    def take(self) -> dict[str, float]:
        taken, self._unlogged = self._unlogged, {}
        return taken

    @contextlib.contextmanager
    def apart(self) -> Iterator[None]:
        """Keeps an evaluation's values apart from those of training."""
        held = self.take()
        try:
            yield
        finally:
            self._unlogged = held


def is_integration(callback: type) -> bool:
    """Whether `report_to` can name this class, or one of its bases."""
    return any(kind.__module__.startswith("transformers.integrations.") for kind in callback.__mro__)


# `publish_report` recognises Lightning's loggers by class name. These two present the Trainer's integrations as those.


class WandbLogger(NamedTuple):
    experiment: Any


class MLFlowLogger(NamedTuple):
    experiment: Any
    run_id: str

    def log_metrics(self, metrics: Mapping[str, float], step: int) -> None:
        for key, value in metrics.items():
            self.experiment.log_metric(self.run_id, key, value, step=step)


def dashboards_of(trainer: Any) -> list[Any]:
    """Call once the integrations have started. TensorBoard gets no report, since its files go to the Hub."""
    found: list[Any] = []
    for callback in trainer.callback_handler.callbacks:
        if placement.derives_from(callback, "WandbCallback") and (run := sys.modules["wandb"].run):
            found.append(WandbLogger(run))
        elif placement.derives_from(callback, "MLflowCallback") and (run := sys.modules["mlflow"].active_run()):
            found.append(MLFlowLogger(sys.modules["mlflow"].MlflowClient(), run.info.run_id))
    return found


class TransformersLoop:
    """The model and the Trainer's state are read on demand, since `train` may replace both."""

    kind: LoopKind = "transformers"
    checkpoint_path = None
    async_checkpoints = None
    run_mark: str | None = None
    spelling = Spelling()
    batches_fetched = 0
    synced_metrics = ()

    def __init__(self, trainer: Any, function: Function, settings: Settings) -> None:
        self._trainer, self._arguments, self._settings = trainer, trainer.args, settings
        self.function = function
        self.rank, self.world_size = int(trainer.args.process_index), int(trainer.args.world_size)
        self.device: torch.device = trainer.args.device
        if self.device.type == "cpu":  # Under DDP it is "cpu:0", which equals no tensor's device.
            self.device = torch.device("cpu")
        elif self.device.type == "cuda" and self.device.index is None:
            self.device = torch.device("cuda", torch.cuda.current_device())
        #: With several cards and no launcher, the Trainer splits each batch among them, through `DataParallel`.
        self._cards = max(1, int(trainer.args.n_gpu))
        self.version: str = sys.modules["transformers"].__version__
        self.log = TrainerLog()
        self.loggers = [self.log, *settings.loggers]
        self.root_dir = os.fspath(trainer.args.output_dir)
        self.log_dir = os.path.join(self.root_dir, FOLDER) if settings.log_dir is None else settings.log_dir
        self.logger_step = self.optimizer_steps = 0
        self.epoch: int | None = None
        if function != "fit":
            self.follow_trainer()

    def follow_trainer(self) -> None:
        """Call between batches. The Trainer counts a step before the event that ends its last batch."""
        state = self._trainer.state
        self.logger_step = self.optimizer_steps = int(state.global_step)
        self.epoch = int(state.epoch or 0)

    def release(self) -> None:
        """Call last. A closed session lasts until a garbage collection, and must not keep the Trainer that long."""
        del self._trainer

    def own_part(self, batch: Any) -> Any:
        """What the first card gets of a batch. It stands for the others, as rank zero does for the other ranks."""
        if self._cards == 1:
            return batch
        return {name: tensor.chunk(self._cards)[0] for name, tensor in named_tensors(batch) if tensor.ndim}

    @property
    def handle(self) -> object:
        return self._trainer.state

    @property
    def is_resuming(self) -> bool:
        return self.optimizer_steps > 0

    @property
    def module(self) -> torch.nn.Module:
        return placement.unwrapped(self._trainer.model)

    @property
    def holders(self) -> list[object]:
        return [*self._trainer.callback_handler.callbacks, self._trainer]

    @property
    def hyperparameters(self) -> Mapping[Any, Any]:
        of_model = {name: getattr(self.module, name, None) for name in ("name_or_path", "peft_config")}
        arguments = {name: value for name, value in self._arguments.to_dict().items() if name not in _IGNORED_ARGUMENTS}
        return {name: value for name, value in of_model.items() if value} | arguments

    @property
    def optimizers(self) -> list[torch.optim.Optimizer]:
        optimizer = self._trainer.optimizer
        while getattr(optimizer, "optimizer", optimizer) is not optimizer:  # Accelerate and DeepSpeed each wrap it.
            optimizer = optimizer.optimizer
        return [optimizer] if isinstance(optimizer, torch.optim.Optimizer) else []

    @property
    def _loader(self) -> Any:
        return self._trainer.callback_handler.train_dataloader

    @property
    def train_loaders(self) -> list[Loader]:
        """Accelerate's loader has no `batch_size`, and GRPO's holds the prompts of several batches."""
        if self._loader is None or self.function != "fit":
            return []
        loader = describe_loader(self._loader)
        loader.batch_size = int(self._trainer.state.train_batch_size) // self._cards
        loader.samples = (batches := self.epoch_batches) and batches * loader.batch_size
        return [loader]

    @property
    def epoch_batches(self) -> int | None:
        with contextlib.suppress(TypeError):  # The loader asks the data set, which may not know.
            return len(self._loader) if isinstance(self._loader, Sized) else None
        return None

    @property
    def node_devices(self) -> list[torch.device]:
        if self._cards > 1:
            return [torch.device(self.device.type, index) for index in range(self._cards)]
        return placement.devices_of_node(self.device, self.world_size)

    @property
    def data_parallel_size(self) -> int:
        if (split := getattr(self._trainer.accelerator, "parallelism_config", None)) is not None:
            return max(1, self.world_size // int(split.non_data_parallel_size))
        return self._cards * placement.data_parallel_size(self._trainer.model_wrapped, self.world_size)

    @property
    def precision(self) -> str:
        autocast = _AUTOCAST.get(self._trainer.accelerator.mixed_precision)
        return placement.precision_of(placement.main_dtype(self.module), autocast)

    @property
    def accumulate_grad_batches(self) -> int:
        return int(self._arguments.gradient_accumulation_steps)

    @property
    def log_every_n_steps(self) -> int:
        if self._settings.log_every_n_steps is not None:
            return self._settings.log_every_n_steps
        logs_by_steps = self._arguments.logging_strategy == "steps" and self._trainer.state.logging_steps >= 1
        return min(ROW_EVERY_N_STEPS, int(self._trainer.state.logging_steps)) if logs_by_steps else ROW_EVERY_N_STEPS

    @property
    def may_step_optimizer(self) -> bool:
        return bool(self._trainer.accelerator.sync_gradients)

    @property
    def is_last_batch(self) -> bool:
        return self.may_step_optimizer and self.logger_step + 1 >= self._trainer.state.max_steps

    def fetched_batch(self) -> None:
        return None

    def bucket_between_batches(self, is_logging_step: bool) -> Bucket:
        return "other"

    @property
    def strategy(self) -> str | None:
        sharding = _SHARDING.get(self._trainer.accelerator.distributed_type.name)
        return sharding or placement.parallel_wrapper_of(self._trainer.model_wrapped)

    @property
    def num_nodes(self) -> int | None:
        return placement.count_nodes(self.world_size)
