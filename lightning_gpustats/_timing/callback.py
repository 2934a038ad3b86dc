"""TimeTracerCallback, and its probe, which chooses the steps to trace and logs what the traces show.

A trace runs from the start of one optimizer step to the start of a later one, so each batch has a wait for data in it.
"""

import math
import time
from collections.abc import Sequence

import torch

from lightning_gpustats._core import arguments
from lightning_gpustats._core.budget import Mean
from lightning_gpustats._core.callback import Monitor
from lightning_gpustats._core.key_selection import EVERY_KEY, checked_patterns, templates_of
from lightning_gpustats._core.modules import find_modules
from lightning_gpustats._core.peaks import arithmetic_of, rated_peaks
from lightning_gpustats._core.probe import Metrics, Probe, Stage, Step, Window
from lightning_gpustats._core.session import Session
from lightning_gpustats._format import keys
from lightning_gpustats._format.schema import Float32As, Profile, TimeTracerState
from lightning_gpustats._log import warn_once
from lightning_gpustats._profile.worker import Settings
from lightning_gpustats._timing.tracing import Analysis, Recording, blocks_of
from lightning_gpustats._torch.profiler import profiler_is_free

_MOST_ATTEMPTS = 3
# How long the end of a run waits for its last analysis.
_AFTER_FINISH_S = 120.0
_AFTER_FAILURE_S = 2.0
_GAVE_WAY = "another profiler was in use, and torch allows only one"


class TimeProbe(Probe):
    def __init__(
        self, session: Session, *, warmup: int, steps: int, every_n_steps: int | None, keep_trace: bool
    ) -> None:
        self._loop, self._writer = session.loop, session.writer
        self._schedule, self._backlog = session.schedule, session.backlog
        self._monitoring = session.section("monitoring")
        self._steps, self._every_n_steps, self._keep_trace = steps, every_n_steps, keep_trace
        self._recording: Recording | None = None
        self._analysis: Analysis | None = None
        self._first_logger_step = self._last_logged_step = self._attempts = 0
        self._has_failed = False
        #: Why there is no profile yet. The first profile empties it, and `self._problem and ...` then keeps it empty.
        self._problem = f"the run ended within the warm-up of {warmup} steps"
        self._ordinary_steps, self._ordinary_waits = Mean(), Mean()
        self._due_group: float = math.inf
        self._plan(warmup + 1)

    def _plan(self, first_group: int) -> None:
        # Reserve one step more: the trace ends as that step starts, and another probe's hook may run before ours.
        self._due_group = first_group
        self._schedule.reserve("trace time", range(first_group, first_group + self._steps + 1))

    def _plan_next(self, step_group: int) -> None:
        """Call after a trace has been taken or given up."""
        began, self._due_group, self._attempts = int(self._due_group), math.inf, 0
        if self._every_n_steps is None:
            self._schedule.reserve("trace time", range(0))
        else:
            self._plan(max(began + self._every_n_steps, step_group + 2))

    def stage_started(self, stage: Stage) -> None:
        if self._recording is not None:  # Validation is no part of a training step.
            with self._monitoring:
                self._end_recording(self._due_group + self._steps)

    def batch_started(self, step: Step) -> None:
        if step.stage != "train" or step.group < self._due_group:
            return
        if (recording := self._recording) is not None:
            self._schedule.claim(step)
            if not recording.is_on or recording.gave_way or step.group >= self._due_group + self._steps:
                self._end_recording(step.group)
        elif step.starts_group:
            self._start_recording(step)
        if self._recording is not None:
            self._recording.batch_started(step.number)

    def batch_ended(self, step: Step) -> None:
        if (recording := self._recording) is not None:
            recording.batch_ended()
            if step.slowed_by in ("compilation", "recompilation"):
                self._try_again(step.group, "every traced step compiled something")

    def batch_abandoned(self, step: Step) -> None:
        if self._recording is not None:
            self._try_again(step.group, "the traced batches did not run to their end")

    def _start_recording(self, step: Step) -> None:
        if self._analysis is not None:  # Analyses run one at a time, so that they cannot pile up.
            self._plan(step.group + self._steps + 2)
            return
        self._schedule.claim(step)  # The search for another profiler is slow too, whatever it finds.
        if not profiler_is_free():
            self._give_up(step.group, _GAVE_WAY)
        else:
            self._problem = self._problem and "tracing failed, as a warning in the run's output says"
            self._plan(step.group)
            self._first_logger_step = self._loop.logger_step
            self._recording = Recording(self._loop.device, find_modules(self._loop.module, None))

    def _drop_recording(self) -> None:
        recording, self._recording = self._recording, None
        if recording is not None:
            recording.stop()

    def _try_again(self, group: int, problem: str) -> None:
        self._drop_recording()
        self._attempts += 1
        if self._attempts < _MOST_ATTEMPTS:
            self._problem = self._problem and problem
            self._plan(group + 2 * self._attempts)
        else:
            self._give_up(group, problem)

    def _give_up(self, group: int, problem: str) -> None:
        self._warn_of(problem)
        self._plan_next(group)

    def _warn_of(self, problem: str) -> None:
        self._problem = self._problem and problem
        warn_once(f"time-tracer:{problem}", f"TimeTracerCallback has no trace: {problem}.", this_rank=True)

    def _end_recording(self, group: float) -> None:
        if (recording := self._recording) is None:
            return
        self._drop_recording()
        if recording.gave_way:
            self._give_up(int(group), _GAVE_WAY)
        elif recording.is_partial:
            self._try_again(int(group), "every traced step forked a process")
        else:
            self._analysis = self._analyse(recording)
            self._plan_next(int(group))

    def _analyse(self, recording: Recording) -> Analysis:
        loop, folder = self._loop, self._writer.folder
        settings = Settings(
            blocks=blocks_of(find_modules(loop.module, None)),
            is_from_gpu=loop.device.type == "cuda",
            keep_trace=self._keep_trace and folder is not None,
        )
        heading = Profile(
            step=self._first_logger_step,
            time=time.time(),
            rank=loop.rank,
            rated_tflops=rated_peaks(loop.device),
            float32_as=Float32As(
                matmul=arithmetic_of(torch.float32, loop.device),
                convolution=arithmetic_of(torch.float32, loop.device, "convolution"),
            ),
        )
        return Analysis(recording.export, settings, heading, folder)

    def window_closed(self, window: Window) -> Metrics | None:
        if window.stage != "train":
            return None
        self._last_logged_step = window.step
        return self._take_result(self._analysis) if self._analysis is not None and self._analysis.is_done else None

    def window_timed(self, window: Window) -> None:
        if window.stage == "train" and (steps := window.times.steady.step).count:
            self._ordinary_steps.total += steps.total
            self._ordinary_steps.count += steps.count
            self._ordinary_waits.total += steps.count * (window.times.wait_ms or 0.0)
            self._ordinary_waits.count += steps.count

    def _take_result(self, analysis: Analysis) -> Metrics:
        self._analysis, result = None, analysis.result
        if isinstance(result, str):
            self._warn_of(result)
            return {}
        self._problem = ""
        self._describe()
        return _as_metrics(result)

    def _describe(self) -> None:
        self._writer.run.time_tracer = TimeTracerState(
            step_ms=self._ordinary_steps.value, wait_ms=self._ordinary_waits.value, problem=self._problem or None
        )

    def run_failed(self, exception: BaseException | None) -> None:
        self._has_failed, self._problem = True, self._problem and "the run ended before a trace was taken"
        self._drop_recording()

    def run_ending(self) -> None:
        self._end_recording(self._due_group)
        if self._analysis is not None:
            self._analysis.finish(_AFTER_FAILURE_S if self._has_failed else _AFTER_FINISH_S)
            if metrics := self._take_result(self._analysis):
                self._backlog.add_late(self, self._last_logged_step, metrics)
        if self._problem and not self._has_failed:
            self._warn_of(self._problem)

    def close(self) -> None:
        try:
            self._drop_recording()
        finally:
            if self._analysis is not None:
                self._analysis.finish(_AFTER_FAILURE_S)
        self._describe()


_SYNCS = keys.declare("TimeTracerCallback", "step_time/syncs")


def _as_metrics(profile: Profile) -> Metrics:
    batches = profile.steps or 1
    metrics = {keys.STEP_TIME.format(kind=kind): ms / batches for kind, ms in profile.kinds_ms.items()}
    if not profile.is_complete:  # Work that is missing from the trace would look like idle time.
        del metrics[keys.STEP_TIME.format(kind="idle")]
    if profile.is_on_gpu:
        metrics[_SYNCS] = sum(place.count for place in profile.causes.syncs) / batches
    return metrics


class TimeTracerCallback(Monitor):
    """Shows which modules and which kinds of kernel take a step's time, on CUDA, ROCm or a CPU.

    It profiles a few training steps with `torch.profiler`, and logs `step_time/<kind>_ms` and `step_time/syncs`. The
    report then shows what keeps the run below the device's peak, the time by module, and the slowest operators.

    It is not one of the default monitors, since on a GPU the profiler can leave later steps slower. It waits for the
    device before and after its own steps, and gives way to any profiler of yours.

    Args:
        warmup: Optimizer steps before the first trace. Default: 10.
        steps: Optimizer steps in a trace. Default: 3.
        every_n_steps: Optimizer steps from the start of one trace to the next, at least `steps + 2`. The default,
            None, traces once.
        all_ranks: Have every rank trace and write its own files. The loggers and the report still use rank zero's.
            Default: False.
        keep_trace: Keep the latest trace for Perfetto, as `gpustats/trace-rank{r}.json.gz`. Default: True.
        keys: Glob patterns for the keys that the loggers get, such as ["step_time/idle_ms"]. The default, None, is the
            same as "all".
    """

    __module__ = "lightning_gpustats"  # Pickles name the public path, which outlasts a change of layout.

    def __init__(
        self,
        *,
        warmup: int = 10,
        steps: int = 3,
        every_n_steps: int | None = None,
        all_ranks: bool = False,
        keep_trace: bool = True,
        keys: str | Sequence[str] | None = None,
    ) -> None:
        self.warmup = arguments.whole_number("warmup", warmup, minimum=0)
        self.steps = arguments.whole_number("steps", steps, minimum=1)
        if every_n_steps is not None:  # Some steps must stay untraced, to give an ordinary step's time.
            every_n_steps = arguments.whole_number("every_n_steps", every_n_steps, minimum=self.steps + 2)
        self.every_n_steps = every_n_steps
        self.all_ranks = arguments.flag("all_ranks", all_ranks)
        self.keep_trace = arguments.flag("keep_trace", keep_trace)
        self._select_keys(checked_patterns(keys, EVERY_KEY, templates_of("TimeTracerCallback")))

    def _make_probe(self, session: Session) -> Probe | None:
        loop = session.loop
        if loop.function != "fit" or not (loop.rank == 0 or self.all_ranks):
            return None
        if loop.device.type not in ("cuda", "cpu"):
            warn_once("time-tracer:device", f"TimeTracerCallback cannot trace the work of {loop.device.type} devices.")
            return None
        return TimeProbe(
            session, warmup=self.warmup, steps=self.steps, every_n_steps=self.every_n_steps, keep_trace=self.keep_trace
        )
