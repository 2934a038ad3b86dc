"""Estimates the FLOPs of steps that were not counted, and tests the estimates against each later count.

A model's FLOPs are a short polynomial in the sizes that vary, such as `a·B·T + b·B·T²`. The fit looks for its terms,
first among few and simple ones, since those take the fewest counts to pin down.

Shapes do not show a branch, an added loss or a dropped layer, but the number of autograd nodes that a step made does.
"""

import copy
import itertools
import math
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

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
AGREEMENT = 0.003
#: A count that differs from a confirmed estimate by more than this fraction means that the step's work has changed.
_SURPRISE = 0.02
#: After this many such changes, we assume that the work varies at random, and average the counts instead of restarting.
_MOST_FRESH_STARTS = 3


class Signature(NamedTuple):
    """What is known of a step without counting it."""

    shapes: Shapes
    #: How many autograd nodes it made.
    nodes: int


class FlopPredictor:
    """Estimates the FLOPs of steps that all have the same number of backward passes.

    Each number of nodes has a series of counts to itself, which suits a few kinds of step, such as those with and
    without a regulariser. One more series pools all counts. It serves where the nodes take many values, as under
    LayerDrop, or differ to no effect, as when a batch without padding needs no attention mask.
    """

    def __init__(self, step: Signature, work: Work) -> None:
        self._pooled = _Series(step, work)
        self._by_nodes = {step.nodes: self._pooled}
        self.latest_nodes = step.nodes
        #: The largest relative error that a count has found in estimates that had been confirmed.
        self.surprise = 0.0

    @property
    def has_enough_counts(self) -> bool:
        return self._pooled.has_enough_counts

    def record(self, step: Signature, work: Work) -> bool:
        """Add a count. True if it confirms the estimates."""
        if step.nodes not in self._by_nodes and len(self._by_nodes) == 1:  # Until now, one series has served as both.
            self._pooled = copy.deepcopy(self._pooled)
        in_use = self._series_for(step)
        # A new series gets this count twice, so that it is not set aside as the run's first step would be.
        own = self._by_nodes.setdefault(step.nodes, _Series(step, work))
        agrees = {series: series.record(step, work) for series in {own, self._pooled}}
        self.latest_nodes, self.surprise = step.nodes, max(self.surprise, in_use.surprise)
        return agrees[in_use]

    def _series_for(self, step: Signature) -> "_Series":
        own = self._by_nodes.get(step.nodes, self._pooled)
        if own is self._pooled or not self._pooled.fit.covers_nodes(step.nodes):
            return own
        return min(self._pooled, own, key=lambda series: series.estimate(step).doubt)

    def estimate(self, step: Signature) -> Work:
        return self._series_for(step).estimate(step)

    def knows_shapes(self, shapes: Shapes) -> bool:
        """Whether a count of these shapes would add little, as far as can be told before the step runs."""
        return any(series.knows_shapes(shapes) for series in (self._pooled, *self._by_nodes.values()))

    def misses_nodes(self, step: Signature) -> bool:
        """Whether the step's shapes are known, and yet its nodes make it worth counting."""
        own = self._by_nodes.get(step.nodes)
        if own is self._pooled or self._pooled.is_sure_of(step) or (own is not None and own.is_sure_of(step)):
            return False
        return self.knows_shapes(step.shapes)

    def unexplained_share(self, nodes: int) -> float:
        """By what fraction this number of nodes differs from the nearest whose FLOPs the counts show."""
        if self._pooled.fit.covers_nodes(nodes):
            return 0.0
        return min(abs(nodes - counted) / max(nodes, counted, 1) for counted in self._by_nodes)


class _Series:
    """Some counts, the fit to them, and the errors that each count found in the estimates from the earlier ones."""

    def __init__(self, step: Signature, work: Work) -> None:
        self._fresh_starts = 0
        self.surprise = 0.0
        self._start_afresh(step, work)

    def _start_afresh(self, step: Signature, work: Work) -> None:
        # A first step often does more than the rest, such as drawing samples, so later counts displace it.
        self._first: tuple[Signature, Work] | None = (step, work)
        self._counts: deque[tuple[Signature, Work]] = deque(maxlen=_COUNTS_KEPT)
        # The latest estimates' relative errors: for signatures that had been counted before, and for new ones.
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
        return len(errors) >= 2 and max(errors[-1], errors[-2]) <= AGREEMENT  # One agreement could be luck.

    def record(self, step: Signature, work: Work) -> bool:
        """Add a count. True if it confirms the estimates."""
        estimated, counted = self.estimate(step).model, work.model
        # Dividing by the smaller of the two lets an estimate that is far too low be more than 100% off.
        error = abs(estimated - counted) / max(min(estimated, counted), 1.0)
        is_new = step not in self._means
        was_sure = self.is_sure_of(step) and self._last_agreed and (not is_new or self._fit_is_confirmed)
        if was_sure and error > _SURPRISE and self._fresh_starts < _MOST_FRESH_STARTS:
            self._fresh_starts += 1
            self.surprise = max(self.surprise, error)
            self._start_afresh(step, work)
            return False
        self._last_agreed = error <= AGREEMENT
        if self._first is not None and step == self._first[0]:
            self._first = None
        else:
            (self._fit_errors if is_new else self._repeat_errors).append(error)
        self._counts.append((step, work))
        self._refit(self.fit)
        return self._last_agreed

    def _refit(self, earlier: "_Fit | None") -> None:
        by_step: dict[Signature, list[Work]] = {}
        for step, work in self._counts:
            by_step.setdefault(step, []).append(work)
        self._means = {step: _mean(works) for step, works in by_step.items()}
        fitted = dict(self._means)
        if self._first is not None:
            self._means.setdefault(*self._first)
        self._shapes = {step.shapes for step in self._means}
        self.fit: _Fit = _Fit(fitted if len(fitted) > 1 else self._means, earlier)
        self._estimates: dict[Signature, Work] = {}

    def knows_shapes(self, shapes: Shapes) -> bool:
        return shapes in self._shapes or self._trusts_fit_for(shapes)

    def is_sure_of(self, step: Signature) -> bool:
        """Whether a count of such a step would add little."""
        return step in self._means or (self.fit.covers_nodes(step.nodes) and self._trusts_fit_for(step.shapes))

    def _trusts_fit_for(self, shapes: Shapes) -> bool:
        return (self._fit_is_confirmed or self.has_enough_counts) and self.fit.covers_shapes(shapes)

    def estimate(self, step: Signature) -> Work:
        """The work of such a step. Its `doubt` comes from the errors that the latest counts found."""
        work = self._estimates.get(step)
        if work is None:
            if len(self._estimates) >= _ESTIMATES_KEPT:
                self._estimates.clear()
            work, error = self._infer(step)
            work = self._estimates[step] = replace(work, doubt=error * work.model)
        return work

    def _infer(self, step: Signature) -> tuple[Work, float]:
        if (work := self._means.get(step)) is not None:
            return work, _average(self._repeat_errors)
        errors, work = list(self._fit_errors), self.fit.estimate(step)
        if work is None or len(errors) < 2:
            # New nodes often change no FLOPs, so they add no doubt here. The planner adds it if it cannot count them.
            error = _average(self._repeat_errors) if step.shapes in self._shapes else UNTESTED
            return work or self.fit.in_proportion(step.shapes), error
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
#: The index that stands for the number of nodes, which follows the sizes.
_NODES = -1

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
#: Any two points lie on a line, so it takes this many numbers of nodes to show that FLOPs are linear in them.
_POINTS_OF_A_LINE = 3
#: The nodes double the candidates, and so the fits by chance. The error of a fit that uses them counts this many times.
_NODES_HANDICAP = 3


def _sizes(shapes: Shapes, *, only_totals: bool) -> list[float]:
    """The fit's variables: four totals over the batch, which suit lists of images or texts, then each array's shape."""
    elements = [math.prod(shape) for shape in shapes]
    widest = [max(sizes) for sizes in itertools.zip_longest(*shapes, fillvalue=1)]
    totals: list[float] = [sum(elements), len(shapes), sum(count**2 for count in elements), math.prod(widest)]
    return totals if only_totals else [*totals, *itertools.chain.from_iterable(shapes)]


class _Fit:
    def __init__(self, counts: Mapping[Signature, Work], earlier: "_Fit | None" = None) -> None:
        """The terms of an `earlier` fit are tried first, since counts have tested them. New ones may fit by chance."""
        self._counts = dict(counts)
        self.ranks = {tuple(map(len, step.shapes)) for step in counts}
        self._only_totals = len(self.ranks) > 1
        self._nodes = sorted({step.nodes for step in counts})
        self._ignores_nodes = len(self._nodes) == 1
        sizes = [_sizes(step.shapes, only_totals=self._only_totals) for step in counts]
        columns = list(zip(*sizes, strict=True))
        # The totals follow from the arrays' own sizes, so we need their ranges only if those sizes cannot be used.
        watched = range(2) if self._only_totals else range(_TOTALS, len(columns))
        self._ranges = {axis: (min(columns[axis]), max(columns[axis])) for axis in watched}
        self._dtypes = sorted({dtype for work in counts.values() for dtype in work.by_dtype})
        #: Each term with its weights: one for recomputation, and one for each dtype.
        self.terms: list[tuple[_Term, list[float]]] = []
        if len(counts) > 1 and all(work.model for work in counts.values()):
            families = _families(columns)
            if len(self._nodes) > 1:  # A layer that may be dropped adds a fixed number of nodes, and its own terms.
                families += [[*family, *((*term, _NODES) for term in family)] for family in families]
            if earlier is not None and earlier.terms and earlier.ranks == self.ranks:
                families.insert(0, [term for term, _ in earlier.terms])
            self._fit(np.array([[*row, step.nodes] for row, step in zip(sizes, counts, strict=True)], float), families)

    def _fit(self, sizes: NDArray[np.float64], families: list[list[_Term]]) -> None:
        counts = list(self._counts.values())
        # Each row is divided by its step's counted FLOPs, so that errors are relative.
        totals = np.array([[work.model] for work in counts])
        best: list[_Term] = []
        least_error = math.inf
        for family in families:
            candidates = _evaluate(family, sizes, totals)[0]
            columns, error = _choose_terms(candidates)
            chosen = [family[column] for column in columns]
            if _has_nodes(chosen):
                error = math.inf if _rests_on_one_row(candidates[:, columns]) else error * _NODES_HANDICAP
            if error < _MUCH_BETTER * least_error:
                best, least_error = chosen, error
            if least_error < _EXACT:
                break
        if best:
            terms, scales = _evaluate(best, sizes, totals)
            parts = [[work.recomputed, *(work.by_dtype.get(dtype, 0.0) for dtype in self._dtypes)] for work in counts]
            weights = np.linalg.lstsq(terms, np.array(parts) / totals, rcond=None)[0] / scales[:, None]
            self.terms = list(zip(best, weights.tolist(), strict=True))
            self._ignores_nodes |= not _has_nodes(best)

    def _sizes_if_alike(self, shapes: Shapes) -> list[float] | None:
        """The `_sizes` of these shapes, or None if they differ in a rank or size that never varied in the counts."""
        if not self._only_totals and tuple(map(len, shapes)) not in self.ranks:
            return None
        sizes = _sizes(shapes, only_totals=self._only_totals)
        return None if any(low == high != sizes[axis] for axis, (low, high) in self._ranges.items()) else sizes

    def covers_shapes(self, shapes: Shapes) -> bool:
        """Whether these shapes are near enough to the counted ones."""
        sizes = self._sizes_if_alike(shapes)
        return sizes is not None and all(
            low / _REACH <= sizes[axis] <= high * _REACH for axis, (low, high) in self._ranges.items()
        )

    def covers_nodes(self, nodes: int) -> bool:
        """Whether the counts show what this number of nodes means for the FLOPs."""
        if len(self._nodes) >= _POINTS_OF_A_LINE:
            return self._nodes[0] / _REACH <= nodes <= self._nodes[-1] * _REACH
        return self._ignores_nodes and nodes in self._nodes

    def estimate(self, step: Signature) -> Work | None:
        """None if there is no fit, or the step's shapes are unlike the counted ones."""
        sizes = self._sizes_if_alike(step.shapes)
        if sizes is None:
            return None
        sizes.append(step.nodes)
        parts = [0.0] * (1 + len(self._dtypes))
        for term, weights in self.terms:
            value = math.prod([sizes[axis] for axis in term])
            parts = [part + value * weight for part, weight in zip(parts, weights, strict=True)]
        by_dtype = {dtype: flops for dtype, flops in zip(self._dtypes, parts[1:], strict=True) if flops > 0}
        return Work(by_dtype, max(parts[0], 0.0)) if by_dtype else None

    def in_proportion(self, shapes: Shapes) -> Work:
        """The fallback: takes the counted batch with the nearest number of elements, and scales its FLOPs to match."""
        elements = _elements(shapes)
        ratios = ((elements / _elements(counted.shapes), work) for counted, work in self._counts.items())
        ratio, work = min(ratios, key=lambda pair: abs(math.log(pair[0])))
        return work.scaled(ratio)


def _has_nodes(terms: list[_Term]) -> bool:
    return any(_NODES in term for term in terms)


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
    distinct = [family for place, family in enumerate(families) if len(family) > 1 and family not in families[:place]]
    return distinct or [[()]]  # If no size varies, the only term is the constant.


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


def _rests_on_one_row(terms: NDArray[np.float64]) -> bool:
    """Whether a weight is set by a single count. It then fits that count exactly, and may be far off for any other."""
    leverage = np.square(np.linalg.qr(terms)[0]).sum(axis=1)
    return bool(leverage.max() > 1 - _EXACT)


def _leave_one_out_error(terms: NDArray[np.float64]) -> float:
    basis = np.linalg.qr(terms)[0]
    residual = 1 - basis @ basis.sum(axis=0)
    leverage = np.square(basis).sum(axis=1)
    return float(np.sqrt(np.mean(np.square(residual / np.maximum(1 - leverage, 1e-6)))))
