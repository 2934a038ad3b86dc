"""Chooses the training steps to count, within a budget, counts them, and says what the counts leave out."""

import itertools
from collections.abc import Callable
from operator import attrgetter

import torch

from lightning_gpustats._core.guard import never_raises
from lightning_gpustats._core.loop import Loop
from lightning_gpustats._core.probe import Schedule, Step
from lightning_gpustats._core.tensors import Shapes
from lightning_gpustats._flops.counter import Count, FlopCounter, Obstacle, Work
from lightning_gpustats._flops.prediction import UNTESTED, FlopPredictor
from lightning_gpustats._log import warn_of_failure, warn_once

_CHECKED_EACH_STEP = 8
_requires_grad = attrgetter("requires_grad")


class TrainableWatch:
    """Notices when parameters are frozen or unfrozen, at a cost that does not grow with the model.

    Each step checks a few parameters, spread across the model, so that a large change shows at once.
    """

    def __init__(self, module: torch.nn.Module) -> None:
        parameters = list(module.parameters())
        turns = -(-len(parameters) // _CHECKED_EACH_STEP) or 1
        samples = (parameters[turn::turns] for turn in range(turns))
        self._samples = [(sample, list(map(_requires_grad, sample))) for sample in samples]
        self._turns = itertools.cycle(self._samples)
        self._has_changed = False

    def sample_has_changed(self) -> bool:
        """Checks the next few parameters' `requires_grad`. True if this check or an earlier one found a change."""
        sample, flags = next(self._turns)
        if list(map(_requires_grad, sample)) != flags:
            self._has_changed = True
        return self._has_changed

    def has_changed(self) -> bool:
        return any(self.sample_has_changed() for _ in self._samples)


# The budget allows `_BURST` counts at once, and earns one more every `_STEPS_PER_COUNT` steps. The gaps between counts
# are primes or made from primes, so that counts do not keep landing on work that is done every 2, 5 or 10 steps.
_BURST = 14
_STEPS_PER_COUNT = 67
_SHORTEST_GAP = 3
_GAP_GROWTH = 13
_LONGEST_GAP = 20_011
#: How many times we try to predict, and so count, the next step with an unfamiliar number of backward passes.
_MOST_ATTEMPTS = 8


class Planner:
    """Decides which steps to count, and estimates the rest from their batch's shapes and number of backward passes.

    That number is known only after the step. It varies if a step is skipped, or a second network trains every few
    steps. To count a step with an unfamiliar number, we assume that it recurs after the same gap as last time.
    """

    def __init__(self) -> None:
        self._by_passes: dict[int, FlopPredictor] = {}
        self.counted_passes = self._by_passes.keys()
        self._latest: FlopPredictor | None = None
        self._is_stale = False
        self._step = -1
        self._budget_step = -_BURST * _STEPS_PER_COUNT
        self._gap = _SHORTEST_GAP
        self._recheck_step = 0
        self._last_seen: dict[int, int] = {}
        self._expected_step = -1
        self._attempts = 0
        self._last_sure: Shapes | None = None

    def wants_count(self, step: int, shapes: Shapes | None, *, may_recheck: bool) -> bool:
        """Call as a step starts. A step that is counted must end in `record` or `count_failed`."""
        self._step = step
        is_wanted = (may_recheck and step >= self._recheck_step) or step == self._expected_step
        if not is_wanted and (shapes is None or self._latest is None or shapes == self._last_sure):
            return False
        if step < self._budget_step + _STEPS_PER_COUNT:
            return False
        if not is_wanted and shapes is not None and self._latest is not None and self._latest.is_sure_of(shapes):
            self._last_sure = shapes
            return False
        self._budget_step = max(self._budget_step, step - _BURST * _STEPS_PER_COUNT) + _STEPS_PER_COUNT
        return True

    def model_changed(self) -> None:
        """Count again as soon as the budget allows. The old counts serve until then."""
        self._is_stale = True
        self._recheck_step = self._step

    def record(self, shapes: Shapes, passes: int, work: Work) -> None:
        if self._is_stale:
            self._is_stale = False
            self._by_passes.clear()
            self._attempts = 0
        predictor = self._by_passes.get(passes)
        if predictor is None:
            predictor = self._by_passes[passes] = FlopPredictor(shapes, work)
            self._gap = _SHORTEST_GAP
        elif predictor.record(shapes, work):
            # The run's age bounds the gap, so that a burst of agreeing counts does not put the next one far off.
            self._gap = min(self._gap, self._step) * _GAP_GROWTH + 2
        else:
            self._gap = (self._step // 16) | 1 if predictor.has_enough_counts else _SHORTEST_GAP
        self._latest, self._last_sure = predictor, None
        self._plan_recheck()

    def count_failed(self) -> None:
        """The step's operators could not be seen. Trying again is seldom worth it."""
        self._gap = self._gap * _GAP_GROWTH + 2
        self._plan_recheck()

    def _plan_recheck(self) -> None:
        self._gap = min(self._gap, _LONGEST_GAP)
        self._recheck_step = self._step + self._gap

    def step_was_unfamiliar(self, step: int, passes: int) -> None:
        """Call after a step that was not counted, if its number of passes is not in `counted_passes`."""
        if self._attempts >= _MOST_ATTEMPTS:
            return
        if passes in self._last_seen and self._expected_step <= step:
            self._attempts += 1
            self._expected_step = 2 * step - self._last_seen[passes]
        self._last_seen[passes] = step

    def estimate(self, shapes: Shapes, passes: int) -> Work | None:
        if predictor := self._by_passes.get(passes):
            return predictor.estimate(shapes)
        if not self._by_passes:
            return None
        nearest = min(self._by_passes, key=lambda counted: (not counted, abs(counted - passes)))
        # Forward alone is about a third of forward and backward.
        guess = self._by_passes[nearest].estimate(shapes).scaled((passes or 1 / 3) / (nearest or 1 / 3))
        guess.doubt = UNTESTED * guess.model
        return guess

    @property
    def surprise(self) -> float:
        """The largest relative error by which a count has contradicted estimates that earlier counts had confirmed."""
        return max((predictor.surprise for predictor in self._by_passes.values()), default=0.0)


#: We warn of compilation only after it has prevented this many counts, and only if no count has succeeded.
_PATIENCE = 3


class StepCounting:
    def __init__(
        self, loop: Loop, schedule: Schedule, *, halves_causal: bool, before_change: Callable[[], None]
    ) -> None:
        """`before_change` is called when parameters have been frozen or unfrozen, before the old counts are dropped."""
        self._loop = loop
        self._argument = loop.spelling.argument("MFUMonitor", "flops_per_batch")
        self._remedy = f"Pass {self._argument} to log FLOPs and MFU."
        self._schedule = schedule
        self._before_change = before_change
        self.counter = FlopCounter(loop.device, halves_causal=halves_causal)
        self._trainable = TrainableWatch(loop.module)
        self.is_off = False
        self.planner = Planner()
        self.is_counting = False
        self.counted_steps = 0
        self.uncounted: set[str] = set()
        self._obstacles = 0
        #: Why there are no FLOPs. It is set with the warning that says so.
        self.absent_because: str | None = None

    def batch_started(self, step: Step, shapes: Shapes | None) -> None:
        if self._trainable.sample_has_changed():
            self._model_changed()
        is_allowed = not self.is_off and self._schedule.allows(step, "count FLOPs")
        # Under accumulation, recheck on a group's first batch: it has no optimizer step, so the rates miss it least.
        if is_allowed and self.planner.wants_count(step.number, shapes, may_recheck=step.starts_group):
            self._start_count(step)
        else:
            self.counter.tidy()

    def _model_changed(self) -> None:
        self._before_change()
        self.planner.model_changed()
        self._trainable = TrainableWatch(self._loop.module)

    def _start_count(self, step: Step) -> None:
        if self._trainable.has_changed():
            self._model_changed()
        else:  # A new watch also covers any parameters that were added since the last was made.
            self._trainable = TrainableWatch(self._loop.module)
        self._start_counter(step)

    @never_raises
    def _start_counter(self, step: Step) -> None:
        self.counter.start()
        self.is_counting = True
        self._schedule.claim(step)

    @never_raises
    def finish_count(self, shapes: Shapes, passes: int) -> Work | None:
        """Ends the count and returns the step's FLOPs, or None if the step could not be counted."""
        self.stop()
        if (count := self.counter.count()) is None:
            self._count_was_prevented()
            return None
        self.counted_steps += 1
        self.absent_because = None
        self.planner.record(shapes, passes, count.work)
        self._report_gaps(count, passes)
        return count.work

    def _count_was_prevented(self) -> None:
        """After compilation the planner retries at the next step, within its budget. After a replay it backs off."""
        obstacle = self.counter.obstacle
        assert obstacle is not None
        self._obstacles += 1
        if obstacle is Obstacle.UNSEEN_REPLAY:
            self.planner.count_failed()
        elif self._obstacles < _PATIENCE:
            return
        if not self.planner.counted_passes:
            self.absent_because = obstacle.value
            warn_once(f"flops:{obstacle.name}", f"FLOPs are not counted, because {obstacle.value}. {self._remedy}")

    def _report_gaps(self, count: Count, passes: int) -> None:
        for name, fault in count.faulty_formulas.items():
            warn_once(f"flops:formula:{name}", f"{name} is not counted: its FLOP formula {fault}.")
        if new := sorted(count.uncounted - self.uncounted - count.faulty_formulas.keys()):
            warn_once(
                f"flops:uncounted:{new}",
                f"No FLOP formula for {', '.join(new)}. If these multiply matrices, FLOPs and MFU are too low: see "
                f"lightning_gpustats.register_flop_formula, or pass {self._argument}.",
            )
        self.uncounted |= count.uncounted
        if passes and not count.work.model:
            warn_once("flops:none", f"A training step ran no matmul, convolution or attention. {self._remedy}")

    def give_up(self, error: Exception) -> None:
        """Turns counting off. Throughput does not depend on the counts, so it is still logged."""
        warn_of_failure("FLOP counting", error)
        self.is_off, self.is_counting, self.planner = True, False, Planner()
        self.counter.close()

    def close(self) -> None:
        self.counter.close()
        self._trainable = TrainableWatch(torch.nn.Module())  # The model's parameters must not outlive it here.

    def stop(self) -> None:
        self.is_counting = False
        self.counter.stop()
