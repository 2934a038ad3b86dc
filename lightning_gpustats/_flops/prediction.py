"""Estimates the FLOPs of steps that were not counted, and tests the estimates against each later count.

A model's FLOPs are a short polynomial in the sizes that vary, such as `a·B·T + b·B·T²`. The fit looks for its terms,
first among few and simple ones, since those take the fewest counts to pin down.
"""

import itertools
import math
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from lightning_gpustats._core.tensors import Shapes
from lightning_gpustats._flops.counter import Work

#: The relative error assumed of an estimate that no count has tested.
UNTESTED = 1.0

_COUNTS_KEPT = 32
_ESTIMATES_KEPT = 4096
_TESTS_KEPT = 6
#: A count within this fraction of its estimate confirms the estimates.
_AGREEMENT = 0.003
#: A count that differs from a confirmed estimate by more than this fraction means that the step's work has changed.
_SURPRISE = 0.02
#: After this many such changes, we assume that the work varies at random, and average the counts instead of restarting.
_MOST_FRESH_STARTS = 3


class FlopPredictor:
    """Estimates FLOPs from the batch's shapes, for steps that all have the same number of backward passes."""

    def __init__(self, shapes: Shapes, work: Work) -> None:
        self._fresh_starts = 0
        #: The largest relative error that a count has found in estimates that had been confirmed.
        self.surprise = 0.0
        self._start_afresh(shapes, work)

    def _start_afresh(self, shapes: Shapes, work: Work) -> None:
        # A first step often does more than the rest, such as drawing samples, so later counts displace it.
        self._first: tuple[Shapes, Work] | None = (shapes, work)
        self._counts: deque[tuple[Shapes, Work]] = deque(maxlen=_COUNTS_KEPT)
        # The latest estimates' relative errors: for shapes that had been counted before, and for new shapes.
        self._repeat_errors: deque[float] = deque(maxlen=_TESTS_KEPT)
        self._fit_errors: deque[float] = deque(maxlen=_TESTS_KEPT)
        self._last_agreed = False
        self._refit(None)

    @property
    def has_enough_counts(self) -> bool:
        """Whether so many counts are kept that more would help little, even if the estimates are still inexact."""
        return len(self._counts) == _COUNTS_KEPT

    @property
    def _fit_is_confirmed(self) -> bool:
        errors = self._fit_errors
        return len(errors) >= 2 and max(errors[-1], errors[-2]) <= _AGREEMENT  # One agreement could be luck.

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

    def _refit(self, earlier: "_ShapeFit | None") -> None:
        by_shapes: dict[Shapes, list[Work]] = {}
        for shapes, work in self._counts:
            by_shapes.setdefault(shapes, []).append(work)
        self._means = {shapes: _mean(works) for shapes, works in by_shapes.items()}
        fitted = dict(self._means)
        if self._first is not None:
            self._means.setdefault(*self._first)
        self._fit: _ShapeFit = _ShapeFit(fitted if len(fitted) > 1 else self._means, earlier)
        self._estimates: dict[Shapes, Work] = {}

    def is_sure_of(self, shapes: Shapes) -> bool:
        """Whether a count of these shapes would add little."""
        if shapes in self._means:
            return True
        return (self._fit_is_confirmed or self.has_enough_counts) and self._fit.covers(shapes)

    def estimate(self, shapes: Shapes) -> Work:
        """The work of a step with these shapes. Its `doubt` comes from the errors that the latest counts found."""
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
        # Once the fit is confirmed, older errors date from before it found the right terms, so they are ignored.
        return work, _average(errors[-2:] if self._fit_is_confirmed else errors)


def _average(errors: Sequence[float]) -> float:
    return sum(errors) / max(len(errors), 1)


def _mean(works: list[Work]) -> Work:
    total = Work()
    for work in works:
        total.add(work)
    return total.scaled(1 / len(works))


# Fitting a polynomial to the counts

#: One term of the polynomial, as indices into `_sizes`. An index is repeated for a power: (4, 5, 5) might be B·T².
_Term = tuple[int, ...]

#: Attention over a batch of 3-D volumes costs B·(D·H·W)², which has this degree.
_HIGHEST_DEGREE = 7
_MOST_CANDIDATES = 500
_MOST_TERMS = 12
#: Partial fits kept for each number of terms. Terms are so alike that the best pair often lacks the best single term.
_BEAM_WIDTH = 6
_EXACT = 1e-6
#: A fit with more terms, or from a later family, must cut the error to this fraction, or it is only fitting noise.
_MUCH_BETTER = 0.8
#: The fit is trusted without another count for sizes up to this factor above or below the counted ones.
_REACH = 1.5
#: How many of the values from `_sizes` are totals over the whole batch. They come first.
_TOTALS = 4


def _sizes(shapes: Shapes, *, only_totals: bool) -> list[float]:
    """The fit's variables: four totals over the batch, which suit lists of images or texts, then each array's shape."""
    elements = [math.prod(shape) for shape in shapes]
    widest = [max(sizes) for sizes in itertools.zip_longest(*shapes, fillvalue=1)]
    totals: list[float] = [sum(elements), len(shapes), sum(count**2 for count in elements), math.prod(widest)]
    return totals if only_totals else [*totals, *itertools.chain.from_iterable(shapes)]


class _ShapeFit:
    def __init__(self, counts: Mapping[Shapes, Work], earlier: "_ShapeFit | None" = None) -> None:
        """The terms of an `earlier` fit are tried first, since counts have tested them. New ones may fit by chance."""
        self._counts = dict(counts)
        self.ranks = {tuple(map(len, shapes)) for shapes in counts}
        self._only_totals = len(self.ranks) > 1
        sizes = [_sizes(shapes, only_totals=self._only_totals) for shapes in counts]
        columns = list(zip(*sizes, strict=True))
        # The totals follow from the arrays' own sizes, so we need their ranges only if those sizes cannot be used.
        watched = range(2) if self._only_totals else range(_TOTALS, len(columns))
        self._ranges = {axis: (min(columns[axis]), max(columns[axis])) for axis in watched}
        self._dtypes = sorted({dtype for work in counts.values() for dtype in work.by_dtype})
        #: Each term with its weights: one for recomputation, and one for each dtype.
        self.terms: list[tuple[_Term, list[float]]] = []
        if len(counts) > 1 and all(work.model for work in counts.values()):
            families = _families(columns)
            if earlier is not None and earlier.terms and earlier.ranks == self.ranks:
                families.insert(0, [term for term, _ in earlier.terms])
            self._fit(np.array(sizes, dtype=np.float64), families)

    def _fit(self, sizes: NDArray[np.float64], families: list[list[_Term]]) -> None:
        counts = list(self._counts.values())
        # Each row is divided by its step's counted FLOPs, so that errors are relative.
        totals = np.array([[work.model] for work in counts])
        best: list[_Term] = []
        least_error = math.inf
        for family in families:
            chosen, error = _choose_terms(_evaluate(family, sizes, totals)[0])
            if error < _MUCH_BETTER * least_error:
                best, least_error = [family[column] for column in chosen], error
            if least_error < _EXACT:
                break
        if best:
            terms, scales = _evaluate(best, sizes, totals)
            parts = [[work.recomputed, *(work.by_dtype.get(dtype, 0.0) for dtype in self._dtypes)] for work in counts]
            weights = np.linalg.lstsq(terms, np.array(parts) / totals, rcond=None)[0] / scales[:, None]
            self.terms = list(zip(best, weights.tolist(), strict=True))

    def _sizes_if_alike(self, shapes: Shapes) -> list[float] | None:
        """The `_sizes` of these shapes, or None if they differ in a rank or size that never varied in the counts."""
        if not self._only_totals and tuple(map(len, shapes)) not in self.ranks:
            return None
        sizes = _sizes(shapes, only_totals=self._only_totals)
        return None if any(low == high != sizes[axis] for axis, (low, high) in self._ranges.items()) else sizes

    def covers(self, shapes: Shapes) -> bool:
        """Whether these shapes are near enough to the counted ones."""
        sizes = self._sizes_if_alike(shapes)
        return sizes is not None and all(
            low / _REACH <= sizes[axis] <= high * _REACH for axis, (low, high) in self._ranges.items()
        )

    def estimate(self, shapes: Shapes) -> Work | None:
        """None if there is no fit, or these shapes are unlike the counted ones."""
        sizes = self._sizes_if_alike(shapes)
        if sizes is None:
            return None
        parts = [0.0] * (1 + len(self._dtypes))
        for term, weights in self.terms:
            value = math.prod([sizes[axis] for axis in term])
            parts = [part + value * weight for part, weight in zip(parts, weights, strict=True)]
        by_dtype = {dtype: flops for dtype, flops in zip(self._dtypes, parts[1:], strict=True) if flops > 0}
        return Work(by_dtype, max(parts[0], 0.0)) if by_dtype else None

    def in_proportion(self, shapes: Shapes) -> Work:
        """The fallback: takes the counted batch with the nearest number of elements, and scales its FLOPs to match."""
        elements = _elements(shapes)
        ratios = ((elements / _elements(counted), work) for counted, work in self._counts.items())
        ratio, work = min(ratios, key=lambda pair: abs(math.log(pair[0])))
        return work.scaled(ratio)


def _elements(shapes: Shapes) -> float:
    return max(sum(map(math.prod, shapes)), 1)


def _families(columns: Sequence[tuple[float, ...]]) -> list[list[_Term]]:
    """Sets of candidate terms, the likeliest first. Each column holds one of the `_sizes`, across all the counts."""
    single, totals = _varying(columns, range(_TOTALS, len(columns))), _varying(columns, range(_TOTALS))
    up_to_squares = [term for term in _monomials(single, 5) if all(term.count(axis) <= 2 for axis in term)]
    families = [
        _monomials(totals, 1),
        _monomials(single, 1),
        # Most models treat each sample alike, and the first size to vary is often the batch size.
        [term for term in up_to_squares if term and term.count(single[0]) == 1],
        # Each input may have an encoder of its own.
        [term for term in up_to_squares if len(set(term)) <= 1],
        up_to_squares,
        _monomials(single, _HIGHEST_DEGREE),
        _monomials(totals, 2),
    ]
    return [family for place, family in enumerate(families) if len(family) > 1 and family not in families[:place]]


def _varying(columns: Sequence[tuple[float, ...]], among: range) -> list[int]:
    """Positions of the sizes that vary. If several move together, as a text and its labels do, only the first."""
    positions: dict[tuple[float, ...], int] = {}
    for position in among:
        column = columns[position]
        if len(set(column)) > 1:
            positions.setdefault(tuple(size - column[0] for size in column), position)
    return list(positions.values())


def _monomials(axes: list[int], highest_degree: int) -> list[_Term]:
    """Every product of these sizes up to `highest_degree`, or up to a lower degree if there would be too many."""
    degrees = [d for d in range(highest_degree + 1) if math.comb(len(axes) + d, d) <= _MOST_CANDIDATES]
    return [term for degree in degrees for term in itertools.combinations_with_replacement(axes, degree)]


def _evaluate(
    family: list[_Term], sizes: NDArray[np.float64], totals: NDArray[np.float64]
) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """The design matrix (a row for each count, divided by its FLOPs) with unit-norm columns, and the norms removed."""
    terms = np.stack([sizes[:, term].prod(axis=1) for term in family], axis=1) / totals
    scales = np.maximum(np.linalg.norm(terms, axis=0), np.finfo(np.float64).tiny)
    return terms / scales, scales


def _choose_terms(terms: NDArray[np.float64]) -> tuple[tuple[int, ...], float]:
    """Finds a few columns whose weighted sum is near 1 in every row. Returns them and the leave-one-out error."""
    beam: list[tuple[int, ...]] = [()]
    best: tuple[int, ...] = (0,)
    least_error = math.inf
    for length in range(1, min(_MOST_TERMS, len(terms) - 1, terms.shape[1]) + 1):
        extended: dict[tuple[int, ...], float] = {}
        for chosen in beam:
            for column, misfit in _best_additions(terms, chosen):
                extended.setdefault(tuple(sorted((*chosen, column))), misfit)
        if not extended:
            break
        beam = sorted(extended, key=extended.__getitem__)[:_BEAM_WIDTH]
        error = _leave_one_out_error(terms[:, beam[0]])
        # With so many candidates, some fit by chance. So a fit with more terms than half the rows must be exact.
        if error < _MUCH_BETTER * least_error and (error < _EXACT or 2 * length <= len(terms)):
            best, least_error = beam[0], error
        if least_error < _EXACT:
            break
    return best, least_error


def _best_additions(terms: NDArray[np.float64], chosen: tuple[int, ...]) -> list[tuple[int, float]]:
    """The columns that would most reduce the squared error if added to `chosen`, each with the error that remains."""
    basis = np.linalg.qr(terms[:, chosen])[0] if chosen else np.zeros((len(terms), 0))
    residual = 1 - basis @ basis.sum(axis=0)
    new_parts = terms - basis @ (basis.T @ terms)
    lengths = np.square(new_parts).sum(axis=0)
    columns = np.flatnonzero(lengths > 1e-14)
    misfits = np.round(residual @ residual - np.square(residual @ new_parts[:, columns]) / lengths[columns], 13)
    return [(int(columns[i]), float(misfits[i])) for i in np.argsort(misfits, kind="stable")[:_BEAM_WIDTH]]


def _leave_one_out_error(terms: NDArray[np.float64]) -> float:
    basis = np.linalg.qr(terms)[0]
    residual = 1 - basis @ basis.sum(axis=0)
    leverage = np.square(basis).sum(axis=1)
    return float(np.sqrt(np.mean(np.square(residual / np.maximum(1 - leverage, 1e-6)))))
