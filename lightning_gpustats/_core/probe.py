"""`Probe`, the base of the objects that each do one callback's work in one `fit`, `validate`, `test` or `predict`.

A probe's methods receive a `Step` for each batch and a `Window` for each logged row. `ProbeSet` calls those methods on
all probes. `Schedule` lets probes agree on which batches they count FLOPs in or trace.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any, Literal, TypeVar

from lightning_gpustats._core.budget import Activity, Delay, WindowTimes
from lightning_gpustats._core.guard import never_raises
from lightning_gpustats._core.key_selection import KeySelection
from lightning_gpustats._core.loop import Loop
from lightning_gpustats._core.tensors import BatchArrays
from lightning_gpustats._format.schema import Stage as Stage
from lightning_gpustats._log import inform_once, warn_of_failure
from lightning_gpustats._torch.compiler import Recompilations, compiled_graphs

Metrics = Mapping[str, float]
_Argument = TypeVar("_Argument")


@dataclass(slots=True)
class Step:
    """One batch. Keep no reference to its tensors."""

    stage: Stage
    #: None after `batch_ended` has returned. If the step takes `dataloader_iter`, it is also None before that call.
    batch: Any
    #: How many batches of this stage came before this one in this run.
    number: int
    #: Which of this run's optimizer steps a training batch belongs to, counting from one.
    group: int
    #: Whether this is the first batch since an optimizer step. Always true without accumulation.
    starts_group: bool
    #: The sequence number of the batch's first autograd node.
    first_node: int = 0
    #: Whether the optimizer steps in this batch. Known when the batch ends.
    ends_group: bool = True
    #: Whether its time is typical. The `Schedule` clears this for a batch that is counted or traced.
    steady: bool = True
    #: Why the batch is slow. The time budget charges its time beyond that of a usual batch to this cause.
    slowed_by: Delay | None = None
    #: None once the batch has ended.
    phase: Literal["forward", "backward", "after backward", "optimizer"] | None = "forward"
    #: Backward passes so far.
    passes: int = 0
    #: How many autograd nodes the batch had made when its latest backward pass began.
    forward_nodes: int = 0
    #: What the backward pass starts from, which a gradient scaler may have scaled. Set only in `backward_started`.
    loss: object = None
    #: The milliseconds of the batch and of the wait before it, in order. Set once the device has finished the batch.
    pieces: Sequence[tuple[Activity, float]] = ()
    #: Whether a steady batch came right before it, with no validation or checkpoint between. Set with `pieces`.
    follows_steady: bool = False
    _arrays: BatchArrays | None = None

    def arrays(self) -> BatchArrays:
        """The batch's tensors and arrays, as they were at the first call. Call only while `batch` is not None."""
        if self._arrays is None:
            self._arrays = BatchArrays(self.batch)
        return self._arrays

    def end(self) -> None:
        self.batch = self.loss = self.phase = self._arrays = None


@dataclass(slots=True)
class Window:
    """The batches of one stage since its last logging step, which become one row. Sanity checks make no row."""

    stage: Stage
    #: The step at which the row is logged.
    step: int = 0
    #: Set where an evaluation's steps count its batches. It counts all stages', for keys that have no stage prefix.
    shared_step: int | None = None
    epoch: int | None = None
    batches: int = 0
    steady_batches: int = 0
    #: The Unix time at which the host closed the window.
    time: float = 0.0
    #: Complete only once `Probe.window_timed` is called.
    times: WindowTimes = field(default_factory=WindowTimes)
    #: This process's totals, for the row in metrics.jsonl.
    samples: float | None = None
    tokens: float | None = None
    #: The row is held back until each of these returns True, such as when a copy from the device has arrived.
    awaited: list[Callable[[], bool]] = field(default_factory=list)
    #: A probe keeps here, with itself as the key, what it needs to carry from `window_closed` to `window_timed`.
    carried: dict["Probe", Any] = field(default_factory=dict)
    metrics: dict["Probe", dict[str, float]] = field(default_factory=dict)


class Probe:
    """The session calls only the methods that a subclass overrides, all on the training thread.

    An exception in any of them closes the probe and costs one warning, so they need no handlers of their own. Code
    that runs inside the user's step (module hooks, operator observers) must catch its errors itself.
    """

    #: Which of its metrics the loggers get. The callback sets this once it has made the probe, unless it logs none.
    selection = KeySelection("", (), {})

    def stage_started(self, stage: Stage) -> None:
        """Validation within `fit` starts and ends inside the "train" stage."""

    def stage_ended(self, stage: Stage) -> None:
        """The stage's last window has been closed."""

    def batch_started(self, step: Step) -> None: ...

    def backward_started(self, step: Step) -> None: ...

    def backward_ended(self, step: Step) -> None: ...

    def optimizer_started(self, step: Step) -> None:
        """After the closure, before clipping and the update."""

    def optimizer_ended(self, step: Step) -> None:
        """Called only where another forward pass may follow in the same batch."""

    def batch_ended(self, step: Step) -> None: ...

    def batch_abandoned(self, step: Step) -> None:
        """The batch started and will not end: a hook returned -1, or its iterator ran out."""

    def window_closed(self, window: Window) -> Metrics | None:
        """At a logging step, or at the end of a stage. The device may still be working on the window."""

    def window_timed(self, window: Window) -> Metrics | None:
        """The device has finished the window, possibly some batches later. Its row is written after this."""

    def for_loggers(self, metrics: dict[str, float]) -> Metrics:
        """The selected metrics under the names that the loggers get. Run files get them unchanged."""
        return metrics

    def run_failed(self, exception: BaseException | None) -> None:
        """The run ends early, perhaps inside a batch. `exception` is None if it was lost as the process exited."""

    def run_ending(self) -> None:
        """Before the last windows are timed, whether or not the run failed."""

    def close(self) -> None:
        """Release everything. Called once, possibly in the middle of a batch."""


class _GuardedProbe:
    """An error in a probe turns off that probe alone."""

    def __init__(self, name: str, device_error: Callable[[], Exception | None]) -> None:
        self._name, self._device_error = name, device_error
        self.probe: Probe | None = None
        self.is_off = False

    @never_raises
    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(*arguments)

    def give_up(self, error: Exception) -> None:
        # On a failed device every CUDA call raises. The probe is not to blame, and stays to record how the run ends.
        if self._device_error() is None:
            warn_of_failure(self._name, error)
            self.close()

    def close(self) -> None:
        probe, self.probe = self.probe, None
        if probe is not None:
            self.call(probe.close)
        self.is_off = True


class ProbeSet:
    """A run's probes. No method raises."""

    def __init__(self, device_error: Callable[[], Exception | None]) -> None:
        self._device_error = device_error
        self._probes: list[_GuardedProbe] = []
        #: For each method of `Probe`, the probes that override it, each with its override.
        self._overrides: defaultdict[object, list[tuple[_GuardedProbe, Callable[..., Any]]]] = defaultdict(list)

    def add(self, name: str, make_probe: Callable[[], Probe | None]) -> None:
        guarded = _GuardedProbe(name, self._device_error)
        guarded.probe = probe = guarded.call(make_probe)
        if probe is not None:
            self._probes.append(guarded)
            for attribute, method in vars(Probe).items():
                if isinstance(method, FunctionType) and getattr(type(probe), attribute) is not method:
                    self._overrides[method].append((guarded, getattr(probe, attribute)))

    def __iter__(self) -> Iterator[Probe]:
        return (guarded.probe for guarded in self._probes if guarded.probe is not None)

    def call(self, method: Callable[[Probe, _Argument], None], argument: _Argument) -> None:
        """Call a method of `Probe`, such as `Probe.batch_started`, on each probe."""
        for guarded, override in self._overrides[method]:
            guarded.call(override, argument)

    def run_ending(self) -> None:
        for guarded, override in self._overrides[Probe.run_ending]:
            guarded.call(override)

    def collect(self, method: Callable[[Probe, Window], Metrics | None], window: Window) -> None:
        """Like `call`, and adds to the window the metrics that each probe returns."""
        for guarded, override in self._overrides[method]:
            guarded.call(_add_metrics, guarded.probe, override, window)

    def close(self) -> None:
        self._overrides.clear()
        while self._probes:
            self._probes.pop().close()


def _add_metrics(probe: Probe, method: Callable[[Window], Metrics | None], window: Window) -> None:
    """Add the metrics that `method` returns to the window, except for values that are not finite."""
    if metrics := method(window):
        if not math.isfinite(sum(metrics.values())):
            metrics = {key: value for key, value in metrics.items() if math.isfinite(value)}
        window.metrics.setdefault(probe, {}).update(metrics)


Purpose = Literal["count FLOPs", "trace memory", "trace time"]


class Schedule:
    """Decides which batches may be counted or traced. A probe picks the batch that it wants, and asks `allows`.

    Counting FLOPs and tracing memory can share a batch, since neither measures time. A probe that does measure time
    reserves whole optimizer steps ahead, and the other probes put their work off until those steps have passed.
    """

    def __init__(self) -> None:
        self._reserved = range(0)
        self._reserved_for: Purpose | None = None
        self.recompilations = Recompilations()
        self._graphs = 0
        self.has_just_compiled = False

    def reserve(self, purpose: Purpose, groups: range) -> None:
        """Reserve future optimizer steps, numbered as `Step.group`, for one purpose alone."""
        self._reserved, self._reserved_for = groups, purpose

    def allows(self, step: Step, purpose: Purpose) -> bool:
        return step.group not in self._reserved or purpose == self._reserved_for

    def claim(self, step: Step) -> None:
        """Mark the batch as slowed by monitoring. Call from a probe's `batch_started`, once `allows` has agreed.

        A batch that would be slow without us keeps its cause. So does the first optimizer step, which makes its state.
        """
        step.steady = False
        step.slowed_by = step.slowed_by or ("startup" if step.group == 1 else "monitoring")

    def stage_started(self) -> None:
        self._graphs = compiled_graphs()

    def batch_started(self, step: Step) -> None:
        if not step.number:  # A stage's first batch loads kernels and fills caches.
            step.steady, step.slowed_by = False, "startup" if step.stage == "train" else None
        elif self.has_just_compiled:  # The batch after a compilation records any CUDA graphs.
            step.steady, step.slowed_by = False, "compilation"

    def batch_ended(self, step: Step) -> None:
        graphs_before, self._graphs = self._graphs, compiled_graphs()
        self.has_just_compiled = self._graphs != graphs_before
        if self.has_just_compiled:
            step.steady, step.slowed_by = False, "recompilation" if self.recompilations.look() else "compilation"


class LoggingInterval:
    """Due at the first logging step on or after each multiple of `every_n_steps`, and at every one if that is None."""

    def __init__(self, callback: str, every_n_steps: int | None, loop: Loop) -> None:
        self._every = every_n_steps
        self._multiples = loop.logger_step // every_n_steps if every_n_steps else 0
        loops = loop.log_every_n_steps
        if every_n_steps and loops and every_n_steps % loops:
            inform_once(
                f"interval:{callback}",
                f"{callback} logs only on the loop's logging steps, and every_n_steps={every_n_steps} is not a "
                f"multiple of log_every_n_steps={loops}: each point waits for the next logging step.",
            )

    def is_due(self, logger_step: int) -> bool:
        """Whether the callback should log at this step. Call once for each training window."""
        if self._every is None:
            return True
        before, self._multiples = self._multiples, (logger_step + 1) // self._every
        return self._multiples > before
