"""Tells memory that keeps growing from memory that varies, jumps once or fills up, on the card and on the host."""

import itertools
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from lightning_gpustats._report.read.run import rises

# Steady growth must show from each of this many equal parts of the run to the next.
PARTS = 5
GROWTH_SHARE = 0.02
# Growth is over if it has paused for this last share of the run.
STOPPED_SHARE = 0.1
# In a series of even jumps, the largest jump is at most this many times the smallest, and so are the gaps between them.
JUMPS_ALIKE = 1.25


class MemoryLevel(NamedTuple):
    step: int
    #: What stays in use between steps.
    held_mib: float
    #: What a step needs on top of `held_mib`, or zero if that is not known.
    working_mib: float = 0.0


class Growth(NamedTuple):
    #: The level at which the growth began.
    start: MemoryLevel
    mib_per_step: float
    #: If memory grows in jumps, the level after each jump.
    jumps: Sequence[MemoryLevel] = ()

    @property
    def steps_per_jump(self) -> float:
        return statistics.fmean(rises([level.step for level in self.jumps]))


def find_growth(levels: Sequence[MemoryLevel], least_mib: float) -> Growth | None:
    # A leak that began late shows only when the run's second half is judged by itself.
    return (
        _even_jumps(levels, least_mib)
        or _steady_growth(levels, 1, least_mib)
        or _steady_growth(levels, len(levels) // 2, least_mib)
    )


def _even_jumps(levels: Sequence[MemoryLevel], least_mib: float) -> Growth | None:
    """Equal jumps at equal intervals from start to end, as from a leak once an epoch. Two jumps are enough."""
    if len(levels) < 3:
        return None
    floors = _lowest_from_each(levels)
    least_jump = max(least_mib, GROWTH_SHARE * floors[0]) / 2
    places = [place for place, rise in enumerate(rises(floors), start=1) if rise >= least_jump]
    if len(places) < 2:
        return None
    sizes = [floors[place] - floors[place - 1] for place in places]
    gaps = rises([levels[place].step for place in places])
    # A jump is seen only in the row after it, so each may seem up to one row late.
    row = statistics.median(rises([level.step for level in levels]))
    margins = [levels[places[0]].step - levels[0].step, levels[-1].step - levels[places[-1]].step]
    if min(gaps) <= 0 or max(*gaps, *margins) > JUMPS_ALIKE * min(gaps) + row or max(sizes) > JUMPS_ALIKE * min(sizes):
        return None
    if any(levels[place].step - levels[place - 1].step > 2 * row for place in places):
        return None  # Where rows are missing, as in the excerpt of a long run, a rise need not be a jump.
    stairs = [levels[low:high] for low, high in itertools.pairwise([0, *places, len(levels)])]
    if JUMPS_ALIKE * sum(sizes) < floors[-1] - floors[0] or _batches_grow(stairs, sum(sizes)):
        return None
    rate = (floors[places[-1]] - floors[places[0]]) / sum(gaps)
    return Growth(levels[0], rate, [levels[place] for place in places] if min(gaps) > row else ())


def _steady_growth(levels: Sequence[MemoryLevel], start: int, least_mib: float) -> Growth | None:
    """From `start` on, the lowest level of each part is well above that of the part before.

    A part's lowest level is not moved by a few large batches. Asking for a rise in every part rules out a single
    jump, such as that of unfreezing.
    """
    span = levels[start:]
    if len(span) < PARTS:
        return None
    bounds = [len(span) * part // PARTS for part in range(PARTS + 1)]
    parts = [span[low:high] for low, high in itertools.pairwise(bounds)]
    floors = [min(part, key=lambda level: level.held_mib) for part in parts]
    first, last = floors[0], floors[-1]
    growth = last.held_mib - first.held_mib
    if last.step <= first.step or growth < max(least_mib, GROWTH_SHARE * first.held_mib):
        return None
    if not _rises_throughout([level.held_mib for level in floors]) or _has_stopped(span):
        return None
    # Outputs that are gathered and freed each epoch only climb back to an earlier level.
    earlier = levels[1:start]
    if earlier and levels[-1].held_mib < max(level.held_mib for level in earlier) + growth / 2:
        return None
    return None if _batches_grow(parts, growth) else Growth(first, growth / (last.step - first.step))


def _batches_grow(parts: Sequence[Sequence[MemoryLevel]], growth: float) -> bool:
    """Growing batches also raise a step's working memory, which a leak leaves unchanged."""
    working = [min(level.working_mib for level in part) for part in parts]
    return working[-1] - working[0] > growth / 2 and statistics.median(rises(working)) > 0


def _lowest_from_each(levels: Sequence[MemoryLevel]) -> list[float]:
    """For each level, the least that is held from then to the end."""
    return list(itertools.accumulate((level.held_mib for level in reversed(levels)), min))[::-1]


def _has_stopped(span: Sequence[MemoryLevel]) -> bool:
    """Whether the growth is over, as when a queue has filled. A leak that comes once an epoch only pauses."""
    rose_at = [level.step for level, rise in zip(span[1:], rises(_lowest_from_each(span)), strict=True) if rise > 0]
    if len(rose_at) < 2:
        return False
    level_for = span[-1].step - rose_at[-1]
    return level_for > max(2 * max(rises(rose_at)), STOPPED_SHARE * (span[-1].step - span[0].step))


def _rises_throughout(values: Sequence[float]) -> bool:
    return min(rises(values)) >= statistics.fmean(rises(values)) / 4
