"""A rehearsal: a real Trainer takes a hollow copy of the module through a few steps of the dry run."""

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from lightning_utilities.core.overrides import is_overridden
from torch.utils.data import DataLoader, Dataset

from lightning_gpustats._core.callback import Callback
from lightning_gpustats._core.stacks import line_that_raised, running_line
from lightning_gpustats._estimate.as_on_cuda import CudaChoices
from lightning_gpustats._estimate.branches import UsersFunctions
from lightning_gpustats._estimate.callbacks import as_list, taking_part, what_comes_later
from lightning_gpustats._estimate.card_memory import CardSpec
from lightning_gpustats._estimate.copies import first_dimensions, hollow_batch, hollow_copies
from lightning_gpustats._estimate.dry_run import DryRun, Observations
from lightning_gpustats._estimate.errors import NoEstimate, depends_on_data
from lightning_gpustats._estimate.hollow import Provenance
from lightning_gpustats._estimate.isolation import contained, read_only, repeatable
from lightning_gpustats._estimate.labels import Labels
from lightning_gpustats._estimate.packages import lightning_of
from lightning_gpustats._estimate.parallel import PARALLELISM
from lightning_gpustats._estimate.placement import Placement
from lightning_gpustats._estimate.repeated import apply_checkpointing, repeated_blocks
from lightning_gpustats._estimate.saving import saving_checked
from lightning_gpustats._estimate.settings import Settings
from lightning_gpustats._estimate.shapes import ShapeCache
from lightning_gpustats._estimate.shared_state import SharedState
from lightning_gpustats._estimate.stand_in import CLAIMED_BATCHES, Director, stand_in_trainer, what_it_lacks
from lightning_gpustats._estimate.tape import Tape
from lightning_gpustats._torch import private

#: The first step makes the optimizer's state, the second runs beside it, and by the third the allocator has settled.
_STEPS = 3
#: Accumulation takes more batches, and every batch after the second of a step is like the second.
_ACCUMULATED_STEPS, _MOST_ACCUMULATED = 2, 2
#: The second shows whether validation keeps something of each batch.
_VALIDATION_BATCHES = 2
#: Validation and the end of an epoch may generate samples for minutes. They are cut short once they have made this many
#: times the tensors that training made, and at least the number after it.
_LONGEST_EPILOGUE, _LEAST_TENSORS = 4, 10_000
_PARTIAL_EPILOGUE = "Validation and the end of an epoch are not fully counted."


@dataclass
class Rehearsal:
    tape: Tape
    seen: Observations
    #: The class of each module, by its name.
    classes: dict[str, str]
    #: The class of the repeated block, if there is one.
    repeated_class: str | None
    #: The names of the repeated blocks that keep activations, and their class. A frozen teacher's keep none.
    checkpointable: list[str]
    checkpointable_class: str | None
    #: How many more bytes are held after the last step than after the one before it.
    growth: int
    #: The same for the batches of validation.
    validation_growth: int
    #: How many allocations the training steps made. The rest are those of validation and of the next epoch.
    trained_at: int
    #: What is validated: "nothing", the "given" batch, or the "training" batch for want of one.
    validated: str
    #: Sentences on what could not be rehearsed.
    left_out: list[str]
    functions: UsersFunctions
    devices: int
    has_gathered: bool
    is_automatic: bool
    has_met_cudnn: bool
    has_met_fast_path: bool
    has_met_recurrence: bool
    has_met_compiler: bool


def build_hollow(function: Callable[[], Any], card: CardSpec) -> Any:
    """Call a function so that the modules which it makes are hollow, as is whatever it computes from their weights."""
    dry_run = DryRun(Tape(), card, ShapeCache(), is_building=True)
    with (
        read_only(SharedState(function)),
        repeatable(),
        _explained("Building the module", dry_run),
        saving_checked(dry_run),
        Placement(dry_run),
        dry_run,
    ):
        return function()


class Rehearser:
    """Rehearses one module and one batch, under any settings."""

    def __init__(self, module: Any, batch: Any, card: CardSpec, val_batch: Any = None, callbacks: Any = None) -> None:
        """`module` is a LightningModule or a function that builds one."""
        for name, given in (("batch", batch), ("val_batch", val_batch)):
            if isinstance(given, DataLoader | Dataset):
                raise TypeError(f"{name} must be one batch, such as next(iter(loader)), not a {type(given).__name__}")
            if first_dimensions(given)[:1] == [0]:
                raise ValueError(f"{name} has no samples")
        if callable(module) and not isinstance(module, torch.nn.Module):
            module = build_hollow(module, card)
        self._original = getattr(module, "_orig_mod", module)
        self._is_compiled = self._original is not module
        if (lightning := lightning_of(self._original)) is None:
            found = type(self._original).__name__
            raise TypeError(f"module must be a LightningModule or a function that builds one, not a {found}")
        self._callbacks = as_list(callbacks)
        if strangers := [type(one).__name__ for one in self._callbacks if not isinstance(one, lightning.Callback)]:
            raise TypeError(f"callbacks must be instances of {lightning.__name__}.Callback, not a {strangers[0]}")
        validates, has_loader, has_own_callbacks = (
            is_overridden(hook, self._original, lightning.LightningModule)
            for hook in ("validation_step", "val_dataloader", "configure_callbacks")
        )
        if val_batch is not None and not validates:
            raise ValueError("val_batch was given, but the module has no validation_step")
        self._validated = "given" if val_batch is not None else "training" if validates else "nothing"
        self._shapes, self._batch, self._val_batch = ShapeCache(), batch, val_batch
        self._state = SharedState(self._original, self._callbacks)
        self.first_dimensions = first_dimensions(batch)
        self.batch_size = self.first_dimensions[0] if self.first_dimensions else None
        #: Set once the step has called torch.distributed, which needs other processes. It then sees a single card.
        self._calls_distributed = False
        self._has_callbacks, self._skips_callbacks = has_own_callbacks or bool(self._callbacks), False
        #: What every rehearsal leaves out.
        self._left_out: list[str] = []
        self._functions = UsersFunctions()
        self._functions.add_hooks_of(self._original)
        if self._validated == "training" and has_loader:
            self._left_out.append("The batches of the module's val_dataloader were not seen. Pass one as val_batch.")

    def first_rehearsal(self, settings: Settings) -> Rehearsal:
        """It also finds out what all later ones must leave out."""
        with self._functions:
            try:
                rehearsal = self.rehearse(settings)
            except NoEstimate as error:
                if not self._has_callbacks:
                    raise
                self._skips_callbacks = True
                self._left_out.append(f"The callbacks are not counted, because the estimate fails with them. {error}")
                rehearsal = self.rehearse(settings)
        self._check_shapes_are_fixed(rehearsal, settings)
        return rehearsal

    def rehearse(self, settings: Settings, *, variant: bool = False) -> Rehearsal:
        if not self._calls_distributed:
            try:
                return self._rehearse(settings, settings.devices, variant)
            except NoEstimate as error:
                if settings.devices == 1 or "init_process_group" not in str(error):
                    raise
                self._calls_distributed = True
        return self._rehearse(settings, 1, variant)

    def _rehearse(self, settings: Settings, world_size: int, variant: bool) -> Rehearsal:
        tape, choices, left_out = Tape(), CudaChoices(settings.card), list(self._left_out)
        dry_run = DryRun(tape, settings.card, self._shapes, variant=variant)

        def choose(callbacks: Any) -> list[Any]:
            left_out.extend(what_comes_later(as_list(callbacks)))
            for callback in (chosen := taking_part(as_list(callbacks))):
                self._functions.add_hooks_of(callback)
            return chosen

        def make_batch() -> Any:
            return hollow_batch(self._batch, self.batch_size, settings.batch_size)

        def make_val_batch() -> Any:
            return make_batch() if self._val_batch is None else hollow_batch(self._val_batch, None, None)

        with contained(self._state) as guard, repeatable(), tempfile.TemporaryDirectory() as folder:
            stopped_before = len(guard.stopped)
            module, callbacks = hollow_copies(self._original, [] if self._skips_callbacks else choose(self._callbacks))
            callback = _RehearsalCallback(dry_run, settings, make_batch, self._validated != "nothing")
            trainer = stand_in_trainer(module, callback, settings.precision, world_size, folder)
            trainer.callbacks += callbacks
            own_callbacks = module.configure_callbacks
            module.configure_callbacks = lambda: [] if self._skips_callbacks else choose(own_callbacks())
            tape.is_setting_up = True
            try:
                with (
                    _explained("The step", dry_run, callback),
                    saving_checked(dry_run),
                    choices.in_force(),
                    Placement(dry_run),
                    dry_run,
                    contextlib.suppress(_Finished),
                ):
                    trainer.fit(module, callback, _ValidationLoader(make_val_batch) if callback.validates else None)
            except NoEstimate as error:
                if callback.trained_at is None:
                    raise
                left_out.append(f"{_PARTIAL_EPILOGUE} {error}")
            else:
                if stopped := guard.stopped[stopped_before:]:
                    left_out.append(f"A write at {stopped[0]} was stopped, and what would follow it did not run.")
            finally:
                tape.is_recording = tape.is_setting_up = False
        if callback.labels is None or not dry_run.seen.has_run_backward:
            raise NoEstimate("training_step never led to a backward pass, so there is no training to estimate.")
        if world_size != settings.devices:
            left_out.append(
                "On several cards the step calls torch.distributed, so it was rehearsed with a world_size of 1. "
                "Whatever it gathers is not counted, and may need much more."
            )
        checkpointable = repeated_blocks(module, callback.labels.is_differentiated)
        return Rehearsal(
            tape,
            dry_run.seen,
            callback.labels.classes,
            next((type(block).__name__ for block in repeated_blocks(module)), None),
            [name for name, member in module.named_modules() if member in checkpointable],
            next((type(block).__name__ for block in checkpointable), None),
            _last_rise(callback.held_after_steps),
            _last_rise(callback.held_in_validation),
            callback.trained_at or len(tape.allocations),
            self._validated,
            left_out,
            self._functions,
            settings.devices,
            callback.has_gathered,
            module.automatic_optimization,
            dry_run.scratch.has_met_cudnn,
            dry_run.scratch.has_met_fast_path,
            choices.kernels.has_met_recurrence,
            choices.has_met_compiler or self._is_compiled,
        )

    def _check_shapes_are_fixed(self, rehearsal: Rehearsal, settings: Settings) -> None:
        """If the step reads numbers, give it others, and see whether it asks for the same memory."""
        reads = rehearsal.seen.reads
        if not any(read.is_number for read in reads):
            return
        try:
            other = self.rehearse(settings, variant=True).tape.allocations
        except NoEstimate:
            return  # The other numbers failed one of the step's own checks.
        for index, (first, second) in enumerate(zip(rehearsal.tape.allocations, other, strict=False)):
            if first.nbytes != second.nbytes:
                cause = next((read for read in reversed(reads) if read.after <= index and read.is_number), reads[0])
                error = depends_on_data(cause.line, "a value is read from a tensor")
                if index < rehearsal.trained_at:
                    raise error
                for left_out in (self._left_out, rehearsal.left_out):
                    left_out.append(f"{_PARTIAL_EPILOGUE} {error}")
                return


def _last_rise(held: list[int]) -> int:
    return held[-1] - held[-2] if len(held) > 1 else 0


class _Finished(BaseException):
    """Ends `fit` before the hooks at the end of training, which save what was trained."""


class _ValidationLoader:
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


class _RehearsalCallback(Callback):
    """The Trainer's first callback, which also serves as its loader. It passes each event on to the tape's labels.

    The first epoch is a few steps and validation. A second has one step, beside whatever those have left on the card.
    """

    def __init__(self, dry_run: DryRun, settings: Settings, make_batch: Callable[[], Any], validates: bool) -> None:
        self._dry_run, self._tape, self._settings, self._make_batch = dry_run, dry_run.tape, settings, make_batch
        self._parallelism = PARALLELISM[settings.strategy](self._tape, settings)
        self.accumulation = min(settings.accumulation, _MOST_ACCUMULATED)
        self.batches = _STEPS if self.accumulation == 1 else _ACCUMULATED_STEPS * self.accumulation
        self.validates = validates
        self.labels: Labels | None = None
        self.has_gathered = False
        #: The bytes on the card at the end of each of the first epoch's steps, and of each batch of validation.
        self.held_after_steps: list[int] = []
        self.held_in_validation: list[int] = []
        #: How many allocations there were when the first epoch's steps were done.
        self.trained_at: int | None = None
        self._batches_done = 0

    def __len__(self) -> int:
        return CLAIMED_BATCHES

    def __iter__(self) -> Iterator[Any]:
        if self.trained_at is None:
            yield from _batches(self._make_batch, self.batches)
            return
        if len(self._tape.allocations) > self.trained_at:
            yield from _batches(self._make_batch, self.accumulation)
        self._tape.is_recording = False
        raise _Finished

    def place(self, module: Any) -> None:
        if self.labels is not None:
            return
        if self._settings.checkpointed is not None:
            apply_checkpointing(module, self._settings.checkpointed(module))
        self._tape.is_recording, self._tape.is_setting_up = True, False
        self._parallelism.place(module)
        self.labels = Labels(self._tape, module)

    def move_batch(self, move: Callable[[], Any]) -> Any:
        assert self.labels is not None
        self.labels.batch_fetched()
        return self._parallelism.batch_arrived(move(), self._batches_done // self.accumulation)

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        self._parallelism.optimizer_ended()
        for optimizer in trainer.optimizers:
            _choose_foreach(optimizer)
            optimizer.register_step_post_hook(lambda *_: self._parallelism.optimizer_ended())

    def on_before_backward(self, trainer: Any, pl_module: Any, loss: Any) -> None:
        assert self.labels is not None
        self.labels.backward_started()
        self._parallelism.backward_started()

    def on_after_backward(self, trainer: Any, pl_module: Any) -> None:
        assert self.labels is not None
        self._parallelism.backward_ended()
        self.labels.label_model([])

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        self._parallelism.optimizer_started()

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        assert self.labels is not None
        self.labels.label_model(trainer.optimizers)
        self._batches_done += 1
        if self._batches_done % self.accumulation == 0 and self.trained_at is None:
            self.held_after_steps.append(self._tape.held)
        if self._batches_done == self.batches:
            if self._dry_run.seen.refusal is not None:
                raise _Finished
            self.trained_at = len(self._tape.allocations)
            self._dry_run.most_allocations = self.trained_at + max(_LONGEST_EPILOGUE * self.trained_at, _LEAST_TENSORS)

    def on_validation_batch_end(self, *args: Any, **kwargs: Any) -> None:
        self._parallelism.backward_ended()  # There is no backward, in which FSDP would let go of the weights.
        self._parallelism.optimizer_ended()
        self.held_in_validation.append(self._tape.held)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        raise _Finished

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._tape.is_recording = False
        del trainer.callbacks[1:]  # The user's callbacks must not hear of a crash, which they may report.


def _choose_foreach(optimizer: Any) -> None:
    """On CUDA, torch's optimizers other than Adafactor update all parameters at once, through a model-sized copy."""
    if type(optimizer).__name__ != "Adafactor":
        for group in optimizer.param_groups:
            if group.get("foreach", False) is None and not group.get("fused") and not group.get("differentiable"):
                group["foreach"] = True


@contextlib.contextmanager
def _explained(what: str, dry_run: DryRun, director: Director | None = None) -> Iterator[None]:
    seen, callers_line = dry_run.seen, running_line()  # What Lightning reads is booked to the caller's line.
    try:
        yield
    except Exception as error:
        if seen.refusal is None:
            line = line_that_raised(error)
            guesses = [r for r in seen.reads if r.provenance >= Provenance.GUESSED and r.line != callers_line]
            message = f"{what} cannot be rehearsed: at {line} it raised {type(error).__name__}: {error}"
            if director is not None and (lack := what_it_lacks(error, director)):
                message += f"\n{lack}"
            if guesses:
                message += f"\nThat may be because it depends on data: the value read at {guesses[-1].line} is made up."
            raise NoEstimate(message) from error
    if seen.refusal is not None:
        raise seen.refusal
