"""Counts the training steps that the planner picks, and says what the counts leave out."""

import contextlib
from collections.abc import Callable, Iterator

from lightning_gpustats._core.loop import Loop
from lightning_gpustats._core.probe import Schedule, Step
from lightning_gpustats._core.tensors import Shapes
from lightning_gpustats._flops.counter import Count, FlopCounter, Obstacle
from lightning_gpustats._flops.planner import Planner
from lightning_gpustats._flops.trainable import TrainableWatch
from lightning_gpustats._flops.work import Work
from lightning_gpustats._log import warn_of_failure, warn_once

_REMEDY = "Pass MFUMonitor(flops_per_batch=...) to log FLOPs and MFU."
#: Compilation is mentioned once it has stopped this many counts, if none has succeeded.
_PATIENCE = 3


class StepCounting:
    def __init__(
        self, loop: Loop, schedule: Schedule, *, halves_causal: bool, before_change: Callable[[], None]
    ) -> None:
        """`before_change` is called when what is trained has changed, while the old counts still hold."""
        self._loop = loop
        self._schedule = schedule
        self._before_change = before_change
        self._counter = FlopCounter(loop.device, halves_causal=halves_causal)
        self._trainable = TrainableWatch(loop.module)
        self._is_off = False
        self.planner = Planner()
        self.is_counting = False
        self.counted_steps = 0
        self.uncounted: set[str] = set()
        self._obstacles = 0
        #: Why there are no FLOPs, once that has been said.
        self.absent_because: str | None = None

    def batch_started(self, step: Step, shapes: Shapes | None) -> None:
        if self._trainable.sample_has_changed():
            self._model_changed()
        is_allowed = not self._is_off and self._schedule.allows(step, "count FLOPs")
        # The batch that starts a group is the one least missed from the rates: it holds no optimizer step.
        if is_allowed and self.planner.wants_count(step.number, shapes, may_recheck=step.starts_group):
            self._start_count(step)
        else:
            self._counter.tidy()

    def _model_changed(self) -> None:
        self._before_change()
        self.planner.model_changed()
        self._trainable = TrainableWatch(self._loop.module)

    def _start_count(self, step: Step) -> None:
        if self._trainable.has_changed():
            self._model_changed()
        else:  # Takes in any parameters added since.
            self._trainable = TrainableWatch(self._loop.module)
        with self._failure_as_warning():
            self._counter.start()
            self.is_counting = True
            self._schedule.claim(step)

    def finish_count(self, shapes: Shapes, passes: int) -> Work | None:
        """The counted step's own work. None if it could not be seen."""
        self.stop()
        with self._failure_as_warning():
            if (count := self._counter.count()) is not None:
                self.counted_steps += 1
                self.absent_because = None
                self.planner.record(shapes, passes, count.work)
                self._report_gaps(count, passes)
                return count.work
            self._count_was_prevented()
        return None

    def _count_was_prevented(self) -> None:
        """The planner asks again at the next step, within its budget."""
        obstacle = self._counter.obstacle
        assert obstacle is not None
        self._obstacles += 1
        if obstacle is Obstacle.UNSEEN_REPLAY:
            self.planner.count_failed()
        elif self._obstacles < _PATIENCE:
            return
        if not self.planner.counted_passes:
            self.absent_because = obstacle.value
            warn_once(f"flops:{obstacle.name}", f"FLOPs are not counted, because {obstacle.value}. {_REMEDY}")

    def _report_gaps(self, count: Count, passes: int) -> None:
        for name, fault in count.faulty_formulas.items():
            warn_once(f"flops:formula:{name}", f"{name} is not counted: its FLOP formula {fault}.")
        if new := sorted(count.uncounted - self.uncounted - count.faulty_formulas.keys()):
            warn_once(
                f"flops:uncounted:{new}",
                f"No FLOP formula for {', '.join(new)}. If these multiply matrices, FLOPs and MFU are too low: see "
                "lightning_gpustats.register_flop_formula, or pass MFUMonitor(flops_per_batch=...).",
            )
        self.uncounted |= count.uncounted
        if passes and not count.work.model:
            warn_once("flops:none", f"A training step ran no matrix product, convolution or attention. {_REMEDY}")

    @contextlib.contextmanager
    def _failure_as_warning(self) -> Iterator[None]:
        """Throughput does not depend on the counts, so it goes on."""
        try:
            yield
        except Exception as error:
            warn_of_failure("FLOP counting", error)
            self._turn_off()

    def _turn_off(self) -> None:
        self._is_off = True
        self.planner = Planner()
        self.close()

    def note_update(self, *, is_running: bool) -> None:
        if self.is_counting:
            self._counter.note_update(is_running=is_running)

    def pause(self) -> None:
        """Stop watching, but keep the notes for `finish_count`."""
        self._counter.stop()

    def stop(self) -> None:
        self.is_counting = False
        self._counter.stop()

    def close(self) -> None:
        self.is_counting = False
        self._counter.close()
