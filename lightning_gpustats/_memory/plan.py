"""Decides which training batches the memory tracer records."""

from lightning_gpustats._core.loop import Loop
from lightning_gpustats._core.probe import Step

# The first micro-batch has no gradients yet, the second is like all that follow, and the last has the update.
_LEADING_BATCHES = 2
# Most runs that do not fit fail in the first step, or in the second, which is the first with optimizer state.
_WATCHED_STEPS = 2
_MOST_RETRIES = 3


class RecordingPlan:
    """A step is *traced* for the loggers and files, or only *watched*, for the out-of-memory report."""

    def __init__(self, loop: Loop, *, warmup: int | None, every_n_steps: int | None, watches: bool) -> None:
        """A `warmup` of None traces nothing."""
        self._loop = loop
        self._warmup = warmup
        self._every_n_steps = every_n_steps
        self._watched_steps = _WATCHED_STEPS if watches else 0
        self._batches_in_step = 0
        self._due_step: float = 0 if warmup is not None else float("inf")
        self._owes_a_trace = warmup is not None
        self._retries = 0
        self.is_tracing = False

    def records(self, step: Step) -> bool:
        """Call as a training batch starts."""
        if step.starts_group:
            self._batches_in_step = 0
            self.is_tracing = step.group >= self._due_step and step.number >= (self._warmup or 0)
        self._batches_in_step += 1
        if self._owes_a_trace and self._loop.is_last_batch:
            self.is_tracing = True
        if not self.is_tracing and step.group > self._watched_steps:
            return False
        return self._batches_in_step <= _LEADING_BATCHES or self._loop.may_step_optimizer

    def tries_again(self) -> bool:
        """Whether to drop a trace that compilation disturbed, and take the next step's."""
        self._retries += 1
        return self._retries <= _MOST_RETRIES and not self._loop.is_last_batch

    def traced(self, step: Step) -> None:
        self._owes_a_trace = False
        self._retries = 0
        self._due_step = step.group + (self._every_n_steps or float("inf"))
