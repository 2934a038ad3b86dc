"""Times a few steps of each window on this rank, without its wait for the other ranks' gradients, for `all_ranks`."""

import contextlib
import math
import statistics
from typing import Any, NamedTuple

import torch

from lightning_gpustats._core.garbage import Collections
from lightning_gpustats._core.loop import Loop
from lightning_gpustats._core.probe import Probe, Step, Window
from lightning_gpustats._core.timeline import Event, clock_for
from lightning_gpustats._torch import private
from lightning_gpustats._torch.autograd import after_this_backward, backward_may_be_compiled
from lightning_gpustats._torch.operators import own_operators

#: At most this many optimizer steps of a window are timed. They are evenly spaced, and each has a slot in the report.
MOST_STEPS = 16
# A step that accumulates more batches than this is judged by its first ones.
_MOST_BATCHES = 256


class OwnStep(NamedTuple):
    """One rank's time from one exchange of gradients to the next, divided by the batches in that step."""

    #: Up to the wait for the step's last batch: the optimizer, and any batches that only accumulate.
    earlier_ms: float = 0.0
    wait_ms: float = 0.0
    forward_ms: float = 0.0
    #: NaN where backward cannot be told from the wait for other ranks. If DDP accumulates, it holds all four times.
    own_backward_ms: float = 0.0
    #: The parts of the four times above that went into garbage collection, and into loading and copying batches.
    collections_ms: float = 0.0
    loading_ms: float = 0.0
    #: The elements in a batch's tensors.
    size: float = 0.0


class _Batch(NamedTuple):
    step: Step
    #: The training batch before it, whose optimizer step delays this batch's gradients.
    before: Step | None
    #: A start and an end for each backward pass.
    passes: list[list[Event]]
    collections_ms: float
    size: float


def _can_time_own_backward(loop: Loop) -> bool:
    """Only DDP leaves its wait to the end of backward. A collective in the middle delays every rank alike."""
    is_ddp = "DDP" in str(loop.strategy) or loop.strategy == "DistributedDataParallel"
    return is_ddp and not any(isinstance(module, torch.nn.SyncBatchNorm) for module in loop.module.modules())


class OwnSteps(Probe):
    """Backward is timed up to the moment when this rank has its own gradients.

    Autograd runs its final callbacks in order, and DDP adds the one that waits when the last gradient is ready. So a
    callback that is added from any parameter's hook runs after all the work and before that wait.
    """

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._clock = clock_for(loop.device)
        self._times_backward = _can_time_own_backward(loop)
        self._hook: Any = None
        self._before: Step | None = None
        self._passes: list[list[Event]] = []
        self._collections_ms = 0.0
        #: The batches of the running optimizer step, and by slot those of the window's finished steps.
        self._group: list[_Batch] = []
        self._slots: dict[int, list[_Batch]] = {}
        self._collections = Collections()

    def _slot(self) -> int | None:
        """The running step's slot, which is the same on every rank. None if the step is not timed.

        Where steps are skipped, so is a window's first. It holds the logging, which would count for several steps.
        """
        window = max(0, self._loop.log_every_n_steps) or MOST_STEPS
        spacing = math.ceil(window / MOST_STEPS)
        slot, offset = divmod(self._loop.logger_step % window, spacing)
        return slot if offset == spacing - 1 else None

    def backward_started(self, step: Step) -> None:
        if step.stage != "train":
            return
        self._remove_hook()
        if step.passes == 1:  # The batch before may have been abandoned.
            self._passes = []
        if not (self._times_backward and step.steady) or self._slot() is None or backward_may_be_compiled():
            return
        # The first parameter's gradient is among the last, which matters where checkpointing nests backward passes.
        parameter = next((parameter for parameter in self._loop.module.parameters() if parameter.requires_grad), None)
        if parameter is not None:
            with own_operators(), torch.enable_grad():
                node = torch.autograd.graph.get_gradient_edge(parameter).node
            self._hook = node.register_prehook(self._gradient_is_ready)
            self._passes.append([self._clock.record(), None])

    def _gradient_is_ready(self, _: object) -> None:
        with contextlib.suppress(private.MissingTorchName):  # The pass then has no end, and is left out.
            after_this_backward(self._pass_is_done)

    def _pass_is_done(self) -> None:
        with contextlib.suppress(RuntimeError):  # This runs inside the user's backward, which reports a broken device.
            self._passes[-1][1] = self._clock.record()

    def _remove_hook(self) -> None:
        if self._hook is not None:
            self._hook.remove()
            self._hook = None

    def backward_ended(self, step: Step) -> None:
        if step.stage == "train":
            self._collections_ms += 1e3 * sum(end - start for start, end in self._collections.take())

    def batch_ended(self, step: Step) -> None:
        if step.stage != "train":
            return
        self._remove_hook()
        if step.starts_group:
            self._group = []
        if (slot := self._slot()) is not None and len(self._group) < _MOST_BATCHES:
            size = sum(map(math.prod, step.arrays().shapes))
            self._group.append(_Batch(step, self._before, self._passes, self._collections_ms, size))
            self._slots[slot] = self._group
        self._before, self._passes, self._collections_ms = step, [], 0.0

    def window_closed(self, window: Window) -> None:
        if window.stage == "train":
            slots, self._slots, self._group = self._slots, {}, []
            window.carried[self] = {} if self._clock.follow_current_stream() else slots

    def take(self, window: Window) -> tuple[float | None, dict[int, OwnStep]]:
        """A batch's mean time in its own backward, and the window's undisturbed steps by slot."""
        slots: dict[int, list[_Batch]] = window.carried.get(self, {})
        if window.times.unread or self._clock.is_off_limits():
            return None, {}
        backward_ms = {slot: list(map(self._own_backward_ms, batches)) for slot, batches in slots.items()}
        known = [ms for times in backward_ms.values() for ms in times if not math.isnan(ms)]
        steps = {slot: step for slot, batches in slots.items() if (step := _own_step(batches, backward_ms[slot]))}
        return statistics.fmean(known) if known else None, steps

    def _own_backward_ms(self, batch: _Batch) -> float:
        clock, step = self._clock, batch.step
        finished = [events for events in batch.passes if None not in events and clock.has_passed(events[1])]
        if not (step.steady and 0 < step.passes == len(finished)):
            return math.nan
        return sum(clock.elapsed_ms(start, end) for start, end in finished)

    def close(self) -> None:
        self._remove_hook()
        self._collections.close()


def _own_step(batches: list[_Batch], backward_ms: list[float]) -> OwnStep | None:
    """Adds up the batches of one optimizer step. None if any was disturbed, as by tracing or a validation before it."""
    earlier = wait = forward = backward = loading = 0.0
    for batch, own_ms in zip(batches, backward_ms, strict=True):
        step, before = batch.step, batch.before
        if before is None or not (step.steady and step.follows_steady):
            return None
        earlier += wait + forward + (0.0 if math.isnan(backward) else backward)
        earlier += sum(ms for _, ms in before.pieces[_end_of_backward(before) :])
        pieces = step.pieces[: _end_of_backward(step)]
        wait = sum(ms for activity, ms in pieces if activity.phase is None and activity.bucket != "ranks")
        forward, backward = sum(ms for activity, ms in pieces if activity.phase in ("forward", "optimizer")), own_ms
        loading += sum(ms for activity, ms in pieces if activity.bucket in ("data", "transfer"))
    if len(batches) > 1 and not math.isnan(backward):
        # DDP does not wait while it accumulates, so a rank that is late with one batch can catch up with the next.
        earlier, wait, forward, backward = 0.0, 0.0, 0.0, earlier + wait + forward + backward
    collections, size = sum(batch.collections_ms for batch in batches), sum(batch.size for batch in batches)
    return OwnStep(*(total / len(batches) for total in (earlier, wait, forward, backward, collections, loading, size)))


def _end_of_backward(step: Step) -> int:
    """How many of a batch's pieces come before the end of its last backward pass. All of them if it had none."""
    ends = (end for end, (activity, _) in enumerate(step.pieces, start=1) if activity.phase == "backward")
    return max(ends, default=len(step.pieces))
