"""Remembers counted steps, estimates the others from them, and tests the estimates against each later count."""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace

from lightning_gpustats._core.tensors import Shapes
from lightning_gpustats._flops.shape_fit import ShapeFit
from lightning_gpustats._flops.work import Work

#: The relative error assumed of an estimate that no count has tested.
UNTESTED = 1.0

_COUNTS_KEPT = 32
_ESTIMATES_KEPT = 4096
_TESTS_KEPT = 6
#: A count within this fraction of its estimate confirms the estimates.
_AGREEMENT = 0.003
#: A count further than this from confirmed estimates means that the step has changed.
_SURPRISE = 0.02
#: After this many surprises, the work is taken to vary by itself, and counts are averaged instead.
_MOST_FRESH_STARTS = 3


class FlopPredictor:
    """For steps of one kind, whose work depends on the batch's shapes and perhaps on chance."""

    def __init__(self, shapes: Shapes, work: Work) -> None:
        self._fresh_starts = 0
        #: The largest relative error that a count has found in estimates that had been confirmed.
        self.surprise = 0.0
        self._start_afresh(shapes, work)

    def _start_afresh(self, shapes: Shapes, work: Work) -> None:
        # A first step often does more than the rest, such as drawing samples, so later counts displace it.
        self._first: tuple[Shapes, Work] | None = (shapes, work)
        self._counts: deque[tuple[Shapes, Work]] = deque(maxlen=_COUNTS_KEPT)
        # How far the latest counts were from their estimates, for shapes that had been counted before and for new ones.
        self._repeat_errors: deque[float] = deque(maxlen=_TESTS_KEPT)
        self._fit_errors: deque[float] = deque(maxlen=_TESTS_KEPT)
        self._last_agreed = False
        self._refit(None)

    @property
    def has_enough_counts(self) -> bool:
        """Whether more counts would do little even if the estimates are not exact."""
        return len(self._counts) == _COUNTS_KEPT

    @property
    def _fit_is_confirmed(self) -> bool:
        errors = self._fit_errors
        return len(errors) >= 2 and max(errors[-1], errors[-2]) <= _AGREEMENT  # Once could be luck.

    def record(self, shapes: Shapes, work: Work) -> bool:
        """Add a count. True if it confirms the estimates."""
        estimated, counted = self.estimate(shapes).model, work.model
        # Dividing by the smaller of the two lets an estimate that is far too low be more than 100% off.
        error = abs(estimated - counted) / max(min(estimated, counted), 1.0)
        is_new = shapes not in self._means
        was_sure = self.is_sure_of(shapes) and self._last_agreed and (not is_new or self._fit_is_confirmed)
        if was_sure and error > _SURPRISE and self._fresh_starts < _MOST_FRESH_STARTS:
            self._fresh_starts += 1
            self.surprise = max(self.surprise, error)
            self._start_afresh(shapes, work)
            return False
        self._last_agreed = error <= _AGREEMENT
        if self._first is not None and shapes == self._first[0]:
            self._first = None
        else:
            (self._fit_errors if is_new else self._repeat_errors).append(error)
        self._counts.append((shapes, work))
        self._refit(self._fit)
        return self._last_agreed

    def _refit(self, earlier: ShapeFit | None) -> None:
        by_shapes: dict[Shapes, list[Work]] = {}
        for shapes, work in self._counts:
            by_shapes.setdefault(shapes, []).append(work)
        self._means = {shapes: _mean(works) for shapes, works in by_shapes.items()}
        fitted = dict(self._means)
        if self._first is not None:
            self._means.setdefault(*self._first)
        self._fit: ShapeFit = ShapeFit(fitted if len(fitted) > 1 else self._means, earlier)
        self._estimates: dict[Shapes, Work] = {}

    def is_sure_of(self, shapes: Shapes) -> bool:
        """Whether a count of these shapes would add little."""
        if shapes in self._means:
            return True
        return (self._fit_is_confirmed or self.has_enough_counts) and self._fit.covers(shapes)

    def estimate(self, shapes: Shapes) -> Work:
        """Its `doubt` follows from how far such estimates were from the latest counts."""
        work = self._estimates.get(shapes)
        if work is None:
            if len(self._estimates) >= _ESTIMATES_KEPT:
                self._estimates.clear()
            work, error = self._infer(shapes)
            work = self._estimates[shapes] = replace(work, doubt=error * work.model)
        return work

    def _infer(self, shapes: Shapes) -> tuple[Work, float]:
        if (work := self._means.get(shapes)) is not None:
            return work, _average(self._repeat_errors)
        errors = list(self._fit_errors)
        if (work := self._fit.estimate(shapes)) is None or len(errors) < 2:
            return work or self._fit.in_proportion(shapes), UNTESTED
        # The errors from before the fit found its terms say nothing of it now.
        return work, _average(errors[-2:] if self._fit_is_confirmed else errors)


def _average(errors: Sequence[float]) -> float:
    return sum(errors) / max(len(errors), 1)


def _mean(works: list[Work]) -> Work:
    total = Work()
    for work in works:
        total.add(work)
    return total.scaled(1 / len(works))
