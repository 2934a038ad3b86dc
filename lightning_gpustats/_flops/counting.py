"""Chooses the training steps to count, within a budget, counts them, and says what the counts leave out."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from operator import attrgetter

import torch

from lightning_gpustats._core.guard import never_raises
from lightning_gpustats._core.loop import Loop
from lightning_gpustats._core.probe import Schedule, Step
from lightning_gpustats._core.tensors import Shapes
from lightning_gpustats._flops.counter import Count, FlopCounter, Obstacle, Work
from lightning_gpustats._flops.prediction import AGREEMENT, UNTESTED, FlopPredictor, Signature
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
#: After this many counts have missed a kind of step, its estimates are marked as doubtful.
_MANY_MISSES = 8


@dataclass(slots=True)
class _Sightings:
    """Of one kind of step, since one was last counted."""

    latest_step: int
    number: int = 0
    #: The counts that were meant for this kind and met another.
    misses: int = 0


class Planner:
    """Decides which steps to count, and estimates the rest from their shapes, backward passes and autograd nodes.

    The last two are the step's kind, which is known only after the step. It changes if a loss starts late, a layer is
    dropped, or a second network trains every few steps. To count a step of an unfamiliar kind, we assume that it recurs
    after the same gap as last time.
    """

    def __init__(self) -> None:
        self._by_passes: dict[int, FlopPredictor] = {}
        self._is_stale = False
        self._step = -1
        self._budget_step = -_BURST * _STEPS_PER_COUNT
        self._gap = _SHORTEST_GAP
        self._recheck_step = 0
        self._sightings: dict[tuple[int, int], _Sightings] = {}
        self._latest_unfamiliar = -1
        #: The next step that should be of an unfamiliar kind, and that kind's sightings.
        self._expected_step, self._expected = -1, _Sightings(-1)
        self._last_known: Shapes | None = None

    @property
    def has_counts(self) -> bool:
        return bool(self._by_passes)

    def wants_count(self, step: int, shapes: Shapes | None, *, may_recheck: bool) -> bool:
        """Call as a step starts. A step that is counted must end in `record` or `count_failed`."""
        self._step = step
        if step < self._budget_step + _STEPS_PER_COUNT:
            return False
        if step == self._expected_step:
            self._expected.misses += 1  # `record` undoes this if the step is of that kind.
        elif not (may_recheck and step >= self._recheck_step) and not self._are_new(shapes):
            return False
        self._budget_step = max(self._budget_step, step - _BURST * _STEPS_PER_COUNT) + _STEPS_PER_COUNT
        return True

    def _are_new(self, shapes: Shapes | None) -> bool:
        if shapes is None or shapes == self._last_known or not self._by_passes:
            return False
        if not any(predictor.knows_shapes(shapes) for predictor in self._by_passes.values()):
            return True
        self._last_known = shapes
        return False

    def model_changed(self) -> None:
        """Count again as soon as the budget allows. The old counts serve until then, and stay if that count agrees."""
        self._is_stale = True
        self._recheck_step = self._step

    def record(self, shapes: Shapes, passes: int, nodes: int, work: Work) -> None:
        old = self.estimate(shapes, passes, nodes) if self._is_stale else None
        if old is not None and not math.isclose(old.model, work.model, rel_tol=AGREEMENT):
            self._by_passes.clear()
        self._is_stale = False
        earlier, seen = self._sightings.get((passes, nodes)), _Sightings(self._step)
        self._sightings[passes, nodes] = seen
        signature, predictor = Signature(shapes, nodes), self._by_passes.get(passes)
        if predictor is None:
            self._by_passes[passes] = FlopPredictor(signature, work)
            self._gap = _SHORTEST_GAP
        elif predictor.record(signature, work):
            # The run's age bounds the gap, so that a burst of agreeing counts does not put the next one far off.
            self._gap = min(self._gap, self._step) * _GAP_GROWTH + 2
        elif earlier is self._expected and self._step == self._expected_step:
            self._expect(seen, 2 * self._step - earlier.latest_step)  # A recheck would meet the usual kind of step.
        else:
            self._gap = (self._step // 16) | 1 if predictor.has_enough_counts else _SHORTEST_GAP
        self._last_known = None
        self._plan_recheck()

    def count_failed(self) -> None:
        """The step's operators could not be seen. Trying again is seldom worth it."""
        self._gap = self._gap * _GAP_GROWTH + 2
        self._plan_recheck()

    def _plan_recheck(self) -> None:
        self._gap = min(self._gap, _LONGEST_GAP)
        self._recheck_step = self._step + self._gap

    def step_went_uncounted(self, step: int, shapes: Shapes, passes: int, nodes: int) -> None:
        """If the step was of an unfamiliar kind, plans to count the next such step."""
        self._step, predictor = step, self._by_passes.get(passes)
        if not self._by_passes or (predictor is not None and not predictor.misses_nodes(Signature(shapes, nodes))):
            return
        # A new kind has no gap yet. The last unfamiliar step may have had the same cause, or else the run's start.
        seen = self._sightings.setdefault((passes, nodes), _Sightings(self._latest_unfamiliar))
        next_step = 2 * step - seen.latest_step
        seen.latest_step = self._latest_unfamiliar = step
        seen.number += 1
        # A kind that comes at random is caught only by luck, so we try ever more seldom.
        if seen.number >= seen.misses**2:
            self._expect(seen, next_step)

    def _expect(self, kind: _Sightings, step: int) -> None:
        if not self._step < self._expected_step <= step:  # Of two plans, the sooner stands.
            self._expected_step, self._expected = step, kind

    def estimate(self, shapes: Shapes, passes: int, nodes: int | None) -> Work | None:
        """`nodes` is None if it is unknown. Returns None before the first count."""
        if not self._by_passes:
            return None
        nearest = min(self._by_passes, key=lambda counted: (counted != passes, not counted, abs(counted - passes)))
        predictor = self._by_passes[nearest]
        if nearest != passes:
            guess = predictor.estimate(Signature(shapes, predictor.latest_nodes))
            # Forward alone is about a third of forward and backward.
            guess = guess.scaled((passes or 1 / 3) / (nearest or 1 / 3))
            return replace(guess, doubt=UNTESTED * guess.model)
        step = Signature(shapes, predictor.latest_nodes if nodes is None else nodes)
        work, seen = predictor.estimate(step), self._sightings.get((passes, step.nodes))
        if seen is not None and seen.misses >= _MANY_MISSES:
            return replace(work, doubt=max(work.doubt, predictor.unexplained_share(step.nodes) * work.model))
        return work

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
        """`before_change` is called when the model has changed, as by freezing, before the old counts are dropped."""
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

    def batch_ended(self, step: Step, shapes: Shapes, nodes: int) -> Work | None:
        """Returns the step's FLOPs if it was counted."""
        if self.is_counting:
            return self._finish_count(shapes, step.passes, nodes)
        if step.slowed_by == "recompilation":  # A compiled graph is one node, so nothing else shows a new branch in it.
            self._model_changed()
        elif not self._schedule.has_just_compiled:
            self.planner.step_went_uncounted(step.number, shapes, step.passes, nodes)
        return None

    def _model_changed(self) -> None:
        self._before_change()
        self.planner.model_changed()
        self._trainable = TrainableWatch(self._loop.module)

    @never_raises
    def _start_count(self, step: Step) -> None:
        self._schedule.claim(step)
        if self._trainable.has_changed():
            self._model_changed()
        else:  # A new watch also covers any parameters that were added since the last was made.
            self._trainable = TrainableWatch(self._loop.module)
        self.counter.start()
        self.is_counting = True

    @never_raises
    def _finish_count(self, shapes: Shapes, passes: int, nodes: int) -> Work | None:
        self.stop()
        if (count := self.counter.count()) is None:
            self._count_was_prevented()
            return None
        self.counted_steps += 1
        self.absent_because = None
        self.planner.record(shapes, passes, nodes, count.work)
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
        if not self.planner.has_counts:
            self.absent_because = obstacle.value
            warn_once(f"flops:{obstacle.name}", f"FLOPs are not counted, because {obstacle.value}. {self._remedy}")

    def _report_gaps(self, count: Count, passes: int) -> None:
        for name, fault in count.faulty_formulas.items():
            warn_once(f"flops:formula:{name}", f"{name} is not counted: its FLOP formula {fault}.")
        if new := sorted(count.uncounted - self.uncounted - count.faulty_formulas.keys()):
            warn_once(
                f"flops:uncounted:{new}",
                f"No FLOP formula for {', '.join(new)}. If that work multiplies matrices, FLOPs and MFU are too low. "
                f"Add a formula with lightning_gpustats.register_flop_formula, or pass {self._argument}.",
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
