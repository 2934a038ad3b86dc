"""Makes dry runs. In each, a real Trainer takes a copy of the module through a few steps on fake tensors."""

import contextlib
import functools
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

from lightning_utilities.core.overrides import is_overridden
from torch import nn
from torch.nn.parameter import is_lazy
from torch.utils.data import DataLoader, Dataset

from lightning_gpustats._core.arguments import listed
from lightning_gpustats._core.callback import Monitor
from lightning_gpustats._core.stacks import line_that_raised, running_line
from lightning_gpustats._estimate.as_on_cuda import as_on_cuda
from lightning_gpustats._estimate.branches import UsersFunctions
from lightning_gpustats._estimate.fake_tensors import (
    fake_batch,
    fake_copies,
    first_dimensions,
    graphs_in,
    is_ragged,
    with_graphs,
)
from lightning_gpustats._estimate.files import read_only
from lightning_gpustats._estimate.isolation import SharedState, repeatable
from lightning_gpustats._estimate.modes import AllocateOnly, on_fake_tensors
from lightning_gpustats._estimate.operator_memory import ShapeCache
from lightning_gpustats._estimate.plain import Wrapper, describe_call, users_model, wrapped
from lightning_gpustats._estimate.record import DryRun, LacksValues, NoEstimate, Provenance, UnfitModel, depends_on_data
from lightning_gpustats._estimate.settings import CardSpec, Settings, lightning_of
from lightning_gpustats._estimate.trainer import (
    DryRunCallback,
    Finished,
    ValidationLoader,
    asks_for_what_trainer_lacks,
    make_trainer,
)
from lightning_gpustats._format.blocks import heaviest_repeats, is_numbered
from lightning_gpustats._torch import private

_PARTIAL_EPILOGUE = "Validation and the end of an epoch are not fully counted."
_LIGHTNING_PACKAGES = ("lightning.pytorch.", "pytorch_lightning.")
#: Dry runs skip these callbacks. They keep nothing on the card, and only write files, print, or act on real losses.
_SKIPPED = {
    *("Checkpoint", "EarlyStopping", "Timer", "ModelSummary", "LearningRateFinder"),
    *("BatchSizeFinder", "DeviceStatsMonitor", "LearningRateMonitor", "ThroughputMonitor"),
}
#: These callbacks change the use of memory at a later point in training than a dry run reaches.
_LATE = {
    "BaseFinetuning": "unfreezes weights in later epochs. Estimate the module with those unfrozen instead",
    "StochasticWeightAveraging": "puts a second model on the card in a later epoch",
    "GradientAccumulationScheduler": "changes accumulation in later epochs. Pass accumulate_grad_batches instead",
    "ModelPruning": "adds masks in later epochs",
    "BatchSizeFinder": "changes the batch size",
}


def build_with_fake_tensors(function: Callable[[], Any], card: CardSpec) -> Any:
    """Calls `function` so that the modules it builds get fake weights. Whatever it computes from those is fake too."""
    mode = AllocateOnly(DryRun(), card, ShapeCache(), is_building=True)
    open_files = SharedState(function).open_files
    with read_only(open_files), repeatable(), _explained(mode.run, is_building=True), on_fake_tensors(mode):
        return function()


class DryRunner:
    """Makes dry runs of one module and one batch, under any settings."""

    def __init__(
        self,
        module: Any,
        batch: Any,
        card: CardSpec,
        val_batch: Any = None,
        callbacks: Any = None,
        optimizer: Any = None,
    ) -> None:
        """`module` is a LightningModule, a model whose forward gives a loss, or a function that builds either."""
        for name, given in (("batch", batch), ("val_batch", val_batch)):
            if isinstance(given, DataLoader | Dataset):
                raise TypeError(f"{name} must be one batch, such as next(iter(loader)), not a {type(given).__name__}")
            if first_dimensions(given)[:1] == [0]:
                raise ValueError(f"{name} has no samples")
        if callable(module) and not isinstance(module, nn.Module):
            module = build_with_fake_tensors(module, card)
        self.module = getattr(module, private.COMPILED_ORIGINAL, module)
        self._is_compiled = self.module is not module
        if not isinstance(self.module, nn.Module):
            found = type(self.module).__name__
            raise TypeError(
                f"module must be a LightningModule, an nn.Module or a function that builds one, not a {found}"
            )
        lightning, self._callbacks = lightning_of(self.module), listed(callbacks)
        if not isinstance(self.module, lightning.LightningModule):
            if self._callbacks:
                raise ValueError("callbacks are only for a LightningModule")
            self.module = wrapped(self.module, optimizer, validates=val_batch is not None)
        elif optimizer is not None:
            raise ValueError("optimizer is not for a LightningModule, whose configure_optimizers is used")
        if wrong := [type(one).__name__ for one in self._callbacks if not isinstance(one, lightning.Callback)]:
            raise TypeError(f"callbacks must be instances of {lightning.__name__}.Callback, not a {wrong[0]}")
        validates, has_loader, has_own_callbacks = (
            is_overridden(hook, self.module, lightning.LightningModule)
            for hook in ("validation_step", "val_dataloader", "configure_callbacks")
        )
        if val_batch is not None and not validates:
            raise ValueError("val_batch was given, but the module has no validation_step")
        self.validates = validates
        self._shapes, self._batch, self._val_batch = ShapeCache(), batch, val_batch
        self._state = SharedState(self.module, self._callbacks)
        self.first_dimensions = first_dimensions(batch)
        self.is_ragged, self._graphs = is_ragged(batch), graphs_in(batch)
        self._rows = self.first_dimensions[0] if self.first_dimensions and not self.is_ragged else None
        self.batch_size = self._graphs or self._rows
        #: Set once the step's shapes have needed large tensors of the batch, which take time to compute.
        self._computes_large = False
        #: The lines that read only real values in the first dry run. In a larger batch they must still be real.
        self._real_reads: set[str] = set()
        #: Set once the step has called torch.distributed, which needs other processes. The world size is then 1.
        self._calls_distributed = False
        self._has_callbacks, self._skips_callbacks = has_own_callbacks or bool(self._callbacks), False
        #: Sentences on the parts of training that every dry run leaves out. Each run's `left_out` starts with them.
        self._left_out: list[str] = []
        #: Called with the purpose of each dry run just before it starts, for a progress display.
        self.on_start: Callable[[str], None] = lambda purpose: None
        self._functions = UsersFunctions()
        self._functions.add_hooks_of(self.module)
        if validates and val_batch is None and has_loader:
            self._left_out.append("The batches of the module's val_dataloader were not seen. Pass one as val_batch.")

    def run_first(self, settings: Settings) -> DryRun:
        """Makes the first dry run, and learns from it what later runs must leave out, such as failing callbacks."""
        with self._functions:
            try:
                run = self.run(settings, "the given settings")
            except NoEstimate as error:
                if not self._has_callbacks:
                    raise
                self._skips_callbacks = True
                self._left_out.append(f"The callbacks are not counted, because the estimate fails with them. {error}")
                run = self.run(settings, "without the callbacks")
        try:
            self._check_shapes_are_fixed(run, settings)
        except LacksValues:
            if self._computes_large:
                raise
            self._computes_large = True
            return self.run_first(settings)
        self._real_reads = {read.line for read in run.reads} - _lines_with_guesses(run)
        return run

    def run(self, settings: Settings, purpose: str = "", *, variant: bool = False) -> DryRun:
        """Makes one dry run. If it lacks values, it is repeated with the batch's large tensors computed too."""
        self.on_start(purpose)
        try:
            return self._run_on_cards(settings, variant)
        except LacksValues:
            if variant or self._computes_large:
                raise
        self._computes_large = True
        try:
            return self._run_on_cards(settings, variant)
        except NoEstimate:
            self._computes_large = False
            raise

    def _run_on_cards(self, settings: Settings, variant: bool) -> DryRun:
        if not self._calls_distributed:
            try:
                return self._run(settings, settings.devices, variant)
            except NoEstimate as error:
                if settings.devices == 1 or "init_process_group" not in str(error):
                    raise
                self._calls_distributed = True
        return self._run(settings, 1, variant)

    def _run(self, settings: Settings, world_size: int, variant: bool) -> DryRun:
        run = DryRun(devices=settings.devices, functions=self._functions, left_out=list(self._left_out))
        run.uses_compiler = self._is_compiled
        run.validates_on_training_batch = self.validates and self._val_batch is None
        mode = AllocateOnly(run, settings.card, self._shapes, variant=variant, computes_large=self._computes_large)
        batch, copy_of = self._batch, functools.partial(fake_batch, computes_large=self._computes_large)
        if self._graphs and settings.batch_size:
            batch = with_graphs(batch, settings.batch_size)
        call = describe_call(self.module.model, batch) if isinstance(self.module, Wrapper) else None

        def make_batch() -> Any:
            return copy_of(batch, self._rows, settings.batch_size)

        def make_val_batch() -> Any:
            return make_batch() if self._val_batch is None else copy_of(self._val_batch, None, None)

        with self._state.protected() as guard, repeatable(), tempfile.TemporaryDirectory() as folder:
            stopped_before = len(guard.stopped)
            given = [] if self._skips_callbacks else _callbacks_to_run(self._callbacks, run)
            module, callbacks = fake_copies(self.module, given)
            callback = DryRunCallback(mode, settings, make_batch)
            trainer = make_trainer(module, callback, world_size, self.validates, folder)
            trainer.callbacks += callbacks
            own_callbacks = module.configure_callbacks
            module.configure_callbacks = lambda: (
                [] if self._skips_callbacks else _callbacks_to_run(own_callbacks(), run)
            )
            run.history.is_setting_up = True
            try:
                with (
                    _explained(run, call=call),
                    as_on_cuda(run, settings.card),
                    on_fake_tensors(mode),
                    contextlib.suppress(Finished),
                ):
                    trainer.fit(module, callback, ValidationLoader(make_val_batch) if self.validates else None)
            except NoEstimate as error:
                if run.trained_at is None:
                    raise
                run.left_out.append(f"{_PARTIAL_EPILOGUE} {error}")
            else:
                if stopped := guard.stopped[stopped_before:]:
                    run.left_out.append(f"A write at {stopped[0]} was stopped, and what would follow it did not run.")
            finally:
                run.history.is_recording = run.history.is_setting_up = False
        if not run.has_run_backward:
            raise NoEstimate("training_step never led to a backward pass, so there is no training to estimate.")
        if lost := sorted(self._real_reads & _lines_with_guesses(run)):
            raise LacksValues(f"The values that {lost[0]} reads are too many to compute on the host.")
        if world_size != settings.devices:
            run.left_out.append(
                "On several cards the step calls torch.distributed, so the dry run had a world_size of 1. "
                "Whatever it gathers is not counted, and may need much more."
            )
        run.classes, run.is_automatic = callback.labels.classes, module.automatic_optimization
        module = users_model(module)
        run.repeated_class = next((type(block).__name__ for block in repeated_blocks(module)), None)
        checkpointable = repeated_blocks(module, callback.labels.is_differentiated)
        run.checkpointable = [name for name, member in module.named_modules() if member in checkpointable]
        run.checkpointable_class = next((type(block).__name__ for block in checkpointable), None)
        return run

    def _check_shapes_are_fixed(self, run: DryRun, settings: Settings) -> None:
        """If the step reads made-up or random numbers, reruns it with others to see whether allocations change."""
        reads = [read for read in run.reads if read.provenance > Provenance.BATCH]
        if not any(read.is_number for read in reads):
            return
        try:
            other = self.run(settings, "checking that no shape depends on data", variant=True)
        except NoEstimate:
            return  # The other numbers failed one of the step's own checks.
        for index, (first, second) in enumerate(zip(run.history.allocations, other.history.allocations, strict=False)):
            if first.nbytes != second.nbytes:
                cause = next((read for read in reversed(reads) if read.after <= index and read.is_number), reads[0])
                error = depends_on_data(cause.line, "a value is read from a tensor")
                if run.trained_at is None or index < run.trained_at:
                    raise error
                for left_out in (self._left_out, run.left_out):
                    left_out.append(f"{_PARTIAL_EPILOGUE} {error}")
                return


def repeated_blocks(root: nn.Module, is_eligible: Callable[[nn.Module], bool] = lambda _: True) -> list[nn.Module]:
    """Returns the blocks to shard or checkpoint: of the repeated classes with most parameters, the most numerous."""
    blocks = {
        name: module
        for name, module in root.named_modules()
        if is_numbered(name) and list(module.children()) and not isinstance(module, nn.ModuleList)
        if is_eligible(module)
    }
    sizes = {name: sum(one.numel() for one in block.parameters() if not is_lazy(one)) for name, block in blocks.items()}
    repeats = heaviest_repeats({name: type(block) for name, block in blocks.items()}, sizes)
    with_own_class = [names for names in repeats if type(blocks[names[0]]) is not nn.Sequential]
    return [blocks[name] for name in max(with_own_class or repeats, key=len, default=[])]


def _lines_with_guesses(run: DryRun) -> set[str]:
    return {read.line for read in run.reads if read.provenance >= Provenance.GUESSED}


def _callbacks_to_run(callbacks: Any, run: DryRun) -> list[Any]:
    """Drops monitors, progress bars and `_SKIPPED` callbacks. A user's subclass of the last may do more, and stays."""
    chosen = []
    for callback in listed(callbacks):
        kind = type(callback)
        bases = {cls.__name__ for cls in kind.__mro__ if cls.__module__.startswith(_LIGHTNING_PACKAGES)}
        run.left_out.extend(f"{kind.__name__} {_LATE[name]}." for name in _LATE.keys() & bases)
        is_skipped = kind.__module__.startswith(_LIGHTNING_PACKAGES) and not _SKIPPED.isdisjoint(bases)
        if not (is_skipped or isinstance(callback, Monitor) or "ProgressBar" in bases):
            run.functions.add_hooks_of(callback)
            chosen.append(callback)
    return chosen


@contextlib.contextmanager
def _explained(run: DryRun, *, is_building: bool = False, call: str | None = None) -> Iterator[None]:
    """Turns an error into a `NoEstimate` that names the user's line. Raises `run.refusal` even if it was caught.

    `call` says how a plain model is called.
    """
    # If Lightning itself reads a tensor, the innermost user line is the one that started the estimate. Those reads are
    # not the step's, so the hint below skips them.
    callers_line = running_line()
    try:
        yield
    except UnfitModel as error:
        run.refuse(error)
    except Exception as error:
        if run.refusal is None:
            what, line = "Building the module" if is_building else "The step", line_that_raised(error)
            message = f"{what} failed in a dry run: at {line} it raised {type(error).__name__}: {error}"
            if call is not None:
                message += f"\n{call}"
            elif not is_building and asks_for_what_trainer_lacks(error):
                message += (
                    "\nThat may be because a dry run has a Trainer of its own: it has no datamodule, data set or "
                    "checkpoint callback, and its loaders have only a length."
                )
            if guesses := [r for r in run.reads if r.provenance >= Provenance.GUESSED and r.line != callers_line]:
                message += f"\nThat may be because it depends on data: the value read at {guesses[-1].line} is made up."
            raise (LacksValues if guesses else NoEstimate)(message) from error
    if run.refusal is not None:
        raise run.refusal
