"""Decides which steps to count, within a budget, and gives the FLOPs of the others."""

from lightning_gpustats._core.tensors import Shapes
from lightning_gpustats._flops.predictor import UNTESTED, FlopPredictor
from lightning_gpustats._flops.work import Work

# The budget: a burst of counts, then one more for each so many steps. The gaps are primes or made from them, so that
# counts do not lock on to work that is done every 2, 5 or 10 steps.
_BURST = 14
_STEPS_PER_COUNT = 67
_SHORTEST_GAP = 3
_GAP_GROWTH = 13
_LONGEST_GAP = 20_011
# A chase is a count of the step in which a kind of step that has not been counted is expected to return.
_MOST_CHASES = 8


class Planner:
    """Steps are told apart by their batch's shapes and by their backward passes.

    The passes are known only afterwards. They differ where a step is skipped, or where a second network is trained on
    every few steps. A kind of step that has not been counted is expected to return after the same gap as last time.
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
        self._chase_step = -1
        self._chases = 0
        self._last_sure: Shapes | None = None

    def wants_count(self, step: int, shapes: Shapes | None, *, may_recheck: bool) -> bool:
        """Call as a step starts. A step that is counted must end in `record` or `count_failed`."""
        self._step = step
        is_wanted = (may_recheck and step >= self._recheck_step) or step == self._chase_step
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
            self._chases = 0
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
        """A step that was not counted had a number of passes that is not in `counted_passes`."""
        if self._chases >= _MOST_CHASES:
            return
        if passes in self._last_seen and self._chase_step <= step:
            self._chases += 1
            self._chase_step = 2 * step - self._last_seen[passes]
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
        """The largest relative error that a count has found in estimates that had been relied on."""
        return max((predictor.surprise for predictor in self._by_passes.values()), default=0.0)
