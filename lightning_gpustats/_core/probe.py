"""What a callback does during one `fit`, `validate`, `test` or `predict`, and what it is told.

The one schedule of which batches are counted or traced, and so of which are steady.

A callback's `every_n_steps`, on top of the loop's logging steps.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from lightning_gpustats._core.budget import Delay, WindowTimes
from lightning_gpustats._core.loop import Loop
from lightning_gpustats._core.tensors import BatchArrays
from lightning_gpustats._format.schema import Stage as Stage
from lightning_gpustats._log import inform_once
from lightning_gpustats._torch import private
from lightning_gpustats._torch.compiler import Recompilations, compiled_graphs

Metrics = Mapping[str, float]


@dataclass(slots=True)
class Step:
    """One batch. Keep no reference to its tensors."""

    stage: Stage
    #: None after the batch has ended, and until its end where the step fetches it itself.
    batch: Any
    #: Batches of this stage before this one, in this run.
    number: int
    #: Which of this run's optimizer steps a training batch belongs to, counting from one.
    group: int
    #: Whether this is the first batch since an optimizer step. Always true without accumulation.
    starts_group: bool
    #: Whether the optimizer steps in this batch. Known when the batch ends.
    ends_group: bool = True
    #: Whether its time is typical. The `Schedule` clears this for a batch that is counted or traced.
    steady: bool = True
    #: The time budget charges to this whatever the batch takes beyond a usual one.
    slowed_by: Delay | None = None
    #: None once the batch has ended.
    phase: Literal["forward", "backward", "after backward", "optimizer"] | None = "forward"
    #: Backward passes so far.
    passes: int = 0
    #: The number of the batch's first autograd node, and how many it had made when the latest backward began.
    first_node: int = field(default_factory=lambda: private.next_node_number())
    forward_nodes: int = 0
    _arrays: BatchArrays | None = None

    def arrays(self) -> BatchArrays:
        """As they were when first asked for. Ask only while `batch` is known."""
        if self._arrays is None:
            self._arrays = BatchArrays(self.batch)
        return self._arrays

    def end(self) -> None:
        self.batch = self.phase = self._arrays = None


@dataclass(slots=True)
class Window:
    """The batches of one stage since its last logging step. Sanity checks have none."""

    stage: Stage
    #: The step at which the loggers get it.
    step: int = 0
    #: Outside training, the step for keys that have no stage's prefix: it counts the batches of all such stages.
    shared_step: int = 0
    batches: int = 0
    steady_batches: int = 0
    #: Seconds since the epoch, as the host closed it.
    time: float = 0.0
    #: Filled by the time of `window_timed`.
    times: WindowTimes = field(default_factory=WindowTimes)
    #: Totals of this process for the row in metrics.jsonl, such as "samples".
    totals: dict[str, float] = field(default_factory=dict)
    #: The row waits until each of these is true, as for a figure on its way from the device.
    awaited: list[Callable[[], bool]] = field(default_factory=list)
    #: For a probe to carry what it needs from `window_closed` to `window_timed`, under itself as the key.
    carried: dict["Probe", Any] = field(default_factory=dict)
    metrics: dict["Probe", dict[str, float]] = field(default_factory=dict)


class Probe:
    """The session calls only the methods that a subclass overrides, all on the training thread.

    An exception in any of them closes the probe and costs one warning, so they need no handlers of their own. Code
    that runs inside the user's step (module hooks, operator observers) must catch its errors itself.
    """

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
        """Only where another forward may follow in the same batch."""

    def batch_ended(self, step: Step) -> None: ...

    def batch_abandoned(self, step: Step) -> None:
        """The batch started and will not end: a hook returned -1, or its iterator ran out."""

    def window_closed(self, window: Window) -> Metrics | None:
        """At a logging step, or at the end of a stage. The device may still be working on the window."""

    def window_timed(self, window: Window) -> Metrics | None:
        """The device has finished the window, possibly some batches later. Its row is written after this."""

    def for_loggers(self, metrics: dict[str, float]) -> Metrics:
        """This probe's metrics as the loggers get them. Run files get them unchanged."""
        return metrics

    def run_failed(self, exception: BaseException | None) -> None:
        """The run ends early, perhaps inside a batch. None if the process is exiting and the exception is gone."""

    def run_ending(self) -> None:
        """Before the last windows are timed, whether or not the run failed."""

    def close(self) -> None:
        """Release everything. Called once, possibly in the middle of a batch."""


Purpose = Literal["count FLOPs", "trace memory", "trace time"]


class Schedule:
    """Each probe knows when it would like a batch, and asks here whether it may have it.

    Counting FLOPs and tracing memory can share a batch, since neither measures time. A probe that does measure time
    reserves whole optimizer steps ahead, and the others put their work off until those have passed.
    """

    def __init__(self) -> None:
        self._reserved = range(0)
        self._reserved_for: Purpose | None = None
        self.recompilations = Recompilations()
        self._graphs = 0
        self._has_just_compiled = False

    def reserve(self, purpose: Purpose, groups: range) -> None:
        """Keep optimizer steps that have not begun, numbered as `Step.group`, for one purpose alone."""
        self._reserved, self._reserved_for = groups, purpose

    def allows(self, step: Step, purpose: Purpose) -> bool:
        return step.group not in self._reserved or purpose == self._reserved_for

    def claim(self, step: Step) -> None:
        """Call from `batch_started` of a probe that will slow this batch down, once `allows` has agreed."""
        step.steady = False
        if step.slowed_by != "startup":
            step.slowed_by = "monitoring"

    def stage_started(self) -> None:
        self._graphs = compiled_graphs()

    def batch_started(self, step: Step) -> None:
        if not step.number:  # It loads kernels and fills caches.
            step.steady, step.slowed_by = False, "startup" if step.stage == "train" else None
        elif self._has_just_compiled:  # It records any CUDA graphs.
            step.steady, step.slowed_by = False, "compilation"

    def batch_ended(self, step: Step) -> None:
        graphs_before, self._graphs = self._graphs, compiled_graphs()
        self._has_just_compiled = self._graphs != graphs_before
        if self._has_just_compiled:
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
        """Call once for each training window."""
        if self._every is None:
            return True
        before, self._multiples = self._multiples, (logger_step + 1) // self._every
        return self._multiples > before
