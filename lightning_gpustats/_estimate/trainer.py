"""The Trainer of a dry run, with its callback and its loaders."""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from lightning_gpustats._core.callback import Callback
from lightning_gpustats._core.modules import users_name
from lightning_gpustats._core.tensors import tensors_in
from lightning_gpustats._estimate.fake_tensors import key_of
from lightning_gpustats._estimate.modes import CARD, AllocateOnly
from lightning_gpustats._estimate.parallel import PARALLELISM
from lightning_gpustats._estimate.plain import users_model
from lightning_gpustats._estimate.record import AllocationHistory
from lightning_gpustats._estimate.settings import Settings, disabled_scaler, lightning_of
from lightning_gpustats._torch import private
from lightning_gpustats._torch.lightning import replace_device

#: The number of batches that the Trainer reports, for schedulers that ask how long training will be.
_CLAIMED_BATCHES = 1000
#: The first step makes the optimizer's state, the second runs beside it, and by the third the allocator has settled.
_STEPS = 3
#: With accumulation, a dry run takes two optimizer steps of two batches each. Further batches would repeat the second.
_ACCUMULATED_STEPS, _MOST_ACCUMULATED = 2, 2
#: The second batch shows whether validation keeps something of each batch.
_VALIDATION_BATCHES = 2
#: Validation and the end of an epoch may generate samples for minutes. They are cut short once they have made both
#: `_LONGEST_EPILOGUE` times the tensors that training made and `_LEAST_TENSORS` tensors.
_LONGEST_EPILOGUE, _LEAST_TENSORS = 4, 10_000


class Finished(BaseException):
    """Ends `fit` before the hooks at the end of training, which save what was trained."""


class ValidationLoader:
    def __init__(self, make_batch: Callable[[], Any]) -> None:
        self._make_batch = make_batch

    def __len__(self) -> int:
        return _VALIDATION_BATCHES

    def __iter__(self) -> Iterator[Any]:
        return _batches(self._make_batch, len(self))


def _batches(make_batch: Callable[[], Any], count: int) -> Iterator[Any]:
    for _ in range(count):
        with private.without_dispatch_modes():
            batch = make_batch()
        yield batch


class DryRunCallback(Callback):
    """The Trainer's first callback, and its training loader. It reports each phase to `_Labels` and to the strategy.

    The first epoch has a few steps and validation. The second has one step, on top of what the first left on the card.
    """

    def __init__(self, mode: AllocateOnly, settings: Settings, make_batch: Callable[[], Any]) -> None:
        self._mode, self.run, self._history = mode, mode.run, mode.history
        self.settings, self._make_batch = settings, make_batch
        self._parallelism = PARALLELISM[settings.strategy](self._history, settings)
        self.accumulation = min(settings.accumulation, _MOST_ACCUMULATED)
        #: The batches that are trained before validation.
        self.batches = _STEPS if self.accumulation == 1 else _ACCUMULATED_STEPS * self.accumulation
        self._batches_done = 0

    def __len__(self) -> int:
        return _CLAIMED_BATCHES

    def __iter__(self) -> Iterator[Any]:
        if self.run.trained_at is None:
            yield from _batches(self._make_batch, self.batches)
            return
        if len(self._history.allocations) > self.run.trained_at:
            yield from _batches(self._make_batch, self.accumulation)
        self._history.is_recording = False
        raise Finished

    def place(self, module: Any) -> None:
        """Moves the model to the card. Lightning may ask more than once."""
        if not self._history.is_setting_up:
            return
        module = users_model(module)
        if self.settings.checkpointed is not None:
            _apply_checkpointing(module, self.settings.checkpointed(module))
        self._history.is_recording, self._history.is_setting_up = True, False
        self._parallelism.place(module)
        self.labels = _Labels(self._history, module)

    def move_batch(self, move: Callable[[], Any]) -> Any:
        self.labels.batch_fetched()
        return self._parallelism.batch_arrived(move(), self._batches_done // self.accumulation)

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        self._parallelism.optimizer_ended()
        for optimizer in trainer.optimizers:
            _choose_foreach(optimizer)
            optimizer.register_step_post_hook(lambda *_: self._parallelism.optimizer_ended())

    def on_before_backward(self, trainer: Any, pl_module: Any, loss: Any) -> None:
        self.labels.backward_started()
        self._parallelism.backward_started()

    def on_after_backward(self, trainer: Any, pl_module: Any) -> None:
        self._parallelism.backward_ended()
        self.labels.label_model([])

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        self._parallelism.optimizer_started()

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self.labels.label_model(trainer.optimizers)
        self._batches_done += 1
        if self._batches_done % self.accumulation == 0 and self.run.trained_at is None:
            self.run.held_after_steps.append(self._history.held)
        if self._batches_done == self.batches:
            if self.run.refusal is not None:
                raise Finished
            made = self.run.trained_at = len(self._history.allocations)
            self._mode.most_allocations = made + max(_LONGEST_EPILOGUE * made, _LEAST_TENSORS)

    def on_validation_batch_end(self, *args: Any, **kwargs: Any) -> None:
        self._parallelism.backward_ended()  # FSDP frees gathered weights in backward, which validation lacks.
        self._parallelism.optimizer_ended()
        self.run.held_in_validation.append(self._history.held)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        raise Finished

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._history.is_recording = False
        del trainer.callbacks[1:]  # The user's callbacks must not be told of a crash, which they may report.


def _choose_foreach(optimizer: Any) -> None:
    """Turns on `foreach`, which needs a model-sized temporary. It is the default on CUDA, except for Adafactor."""
    if type(optimizer).__name__ != "Adafactor":
        for group in optimizer.param_groups:
            if group.get("foreach", False) is None and not group.get("fused") and not group.get("differentiable"):
                group["foreach"] = True


def _apply_checkpointing(root: nn.Module, blocks: list[nn.Module]) -> None:
    for module in root.modules():
        # A Hugging Face model would add to its key-value cache twice, and turns it off under checkpointing.
        if getattr(vars(module).get("config"), "use_cache", False):
            module.config.use_cache = False  # type: ignore[union-attr]
    for block in blocks:
        block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)


class _Labels:
    """Labels each allocation with its kind, and with the module that it belongs to."""

    def __init__(self, history: AllocationHistory, root: nn.Module) -> None:
        self._history = history
        self._names = {module: users_name(name) for name, module in root.named_modules()}
        #: The class of each module, by its name.
        self.classes = {name: type(module).__name__ for module, name in self._names.items()}
        self._owners = {
            id(parameter): name
            for module, name in reversed(self._names.items())
            for parameter in module.parameters(recurse=False)
        }
        self._parameters = list(root.parameters())
        self._callers: list[str] = []
        self._differentiated: set[nn.Module] = set()
        self._forward_start = 0
        for module in self._names:
            if module is not root and not isinstance(module, torch.jit.ScriptModule):
                module.register_forward_pre_hook(self._enter)
                module.register_forward_hook(self._leave, always_call=True)

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Labels":
        """Returns self: a callback that copies the model copies our hooks too, and the copies must report here."""
        return self

    def _enter(self, module: nn.Module, args: Any) -> None:
        self._callers.append(self._history.owner)
        self._history.owner = self._names.get(module, self._history.owner)

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        if self._callers:
            self._history.owner = self._callers.pop()
        if module not in self._differentiated and any(tensor.requires_grad for tensor in tensors_in(output)):
            self._differentiated.add(module)

    def is_differentiated(self, block: nn.Module) -> bool:
        """Whether gradients flow through the block, so that it keeps activations. Its own weights may be frozen."""
        return not self._differentiated.isdisjoint(block.modules())

    def batch_fetched(self) -> None:
        self._forward_start = self._history.position

    def backward_started(self) -> None:
        for key in self._history.kept_since(self._forward_start):
            if (allocation := self._history.allocations[key]).kind == "temporary" and not allocation.is_workspace:
                allocation.kind = "activations"
        self._forward_start = self._history.position

    def label_model(self, optimizers: list[Any]) -> None:
        for module, name in self._names.items():
            for buffer in module.buffers(recurse=False):
                self._label(buffer, "buffers", name)
        for parameter in self._parameters:
            owner = self._owners[id(parameter)]
            self._label(parameter.grad, "gradients", owner)
            self._label(parameter, "parameters", owner)
        for optimizer in optimizers:
            for parameter, state in optimizer.state.items():
                for tensor in tensors_in(state):
                    self._label(tensor, "optimizer", self._owners.get(id(parameter), ""))

    def _label(self, tensor: Tensor | None, kind: str, owner: str) -> None:
        if tensor is not None and (key := key_of(tensor)) is not None:
            allocation = self._history.allocations[key]
            if allocation.kind in ("temporary", "activations"):
                allocation.kind, allocation.owner = kind, owner


def make_trainer(module: Any, callback: DryRunCallback, world_size: int, validates: bool, folder: str) -> Any:
    """Builds the dry run's Trainer. It reports the given `world_size`, but runs in one process."""
    lightning, precision = lightning_of(module), callback.settings.precision

    class Strategy(lightning.strategies.SingleDeviceStrategy):  # type: ignore[misc, name-defined]
        root_device = CARD

        def tensor_init_context(self, empty_init: bool | None = None) -> Any:
            """Builds on the host. What `configure_model` makes is later moved, or sharded, with the whole model."""
            return self.precision_plugin.tensor_init_context()

        def model_to_device(self) -> None:
            # From here on the device must equal the one that tensors report.
            self.root_device = torch.device("cpu")
            replace_device(self.model, CARD, self.root_device)
            callback.place(self.model)

        def batch_to_device(self, *args: Any, **kwargs: Any) -> Any:
            move = super().batch_to_device
            return callback.move_batch(lambda: move(*args, **kwargs))

        def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
            if world_size == 1:
                return tensor
            callback.run.has_gathered, tensor = True, tensor.contiguous()
            with contextlib.nullcontext() if sync_grads else torch.no_grad():
                received = [tensor.clone() for _ in range(world_size)]
            return torch.stack(received)

        def save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
            """There are no values to save."""

        def teardown(self) -> None:
            """Does nothing, since the copy of the module is thrown away."""

    class Logger(lightning.loggers.logger.DummyLogger):  # type: ignore[misc, name-defined]
        log_dir = save_dir = folder

    plugin = None
    if precision.endswith("mixed"):  # Given "16-mixed" for a CPU, the Trainer would use bf16.
        plugin = lightning.plugins.MixedPrecision(precision, "cpu", disabled_scaler(precision))
        plugin.scaler = None  # Loss scaling can be left out: it works in place, and takes only a few bytes.
    strategy = Strategy(CARD, precision_plugin=plugin)
    strategy.world_size = world_size
    trainer = lightning.Trainer(
        accelerator="cpu",
        strategy=strategy,
        precision=None if plugin else precision,
        plugins=[importlib.import_module(f"{lightning.__name__}.plugins.environments").LightningEnvironment()],
        accumulate_grad_batches=callback.accumulation,
        default_root_dir=folder,
        logger=Logger(),
        max_epochs=2,
        min_epochs=2,  # No callback stops it early.
        max_steps=_CLAIMED_BATCHES,
        limit_val_batches=None if validates else 0,
        val_check_interval=callback.batches if validates else None,
        num_sanity_val_steps=0,  # Validation after training steps needs more memory, as the optimizer's state exists.
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.callbacks = [callback]  # Installed plugins may have added callbacks of their own.
    module.prepare_data = lambda: None
    return trainer


def asks_for_what_trainer_lacks(error: Exception) -> bool:
    """Whether the error is of the kind that asking for the datamodule or for a loader's data set would raise."""
    lacking = "NoneType", DryRunCallback.__name__, ValidationLoader.__name__
    return isinstance(error, AttributeError | TypeError) and any(f"'{name}'" in str(error) for name in lacking)
