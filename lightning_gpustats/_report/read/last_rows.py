"""Finds the rows that hold a long run's totals, which an evenly spread excerpt would miss.

A stage's last row has its number of steps. Energy and the allocator's peak are running figures, so the last row of each
`fit`, `validate`, `test` or `predict` has theirs.
"""

import itertools
from collections.abc import Callable, Iterable

#: Gives a line's stage and the first card's energy, if it has any. None for a line that is not a row of ours.
Skim = Callable[[bytes], tuple[str, float | None] | None]

# Once a call has run for this many blocks, a new one cannot catch up with its energy within a single block.
_BLOCKS_TO_SETTLE = 16
# Bounds the memory that a file whose energy goes up and down can take.
_MOST_BYTES = 8 * 2**20


def last_rows(blocks: Iterable[list[bytes]], skim: Skim) -> dict[int, bytes]:
    """The last line of the stage that the report is about, and those around each new call, by their offsets."""
    search, start, calm_blocks = _Search(), 0, 0
    for block in blocks:
        offsets = list(itertools.accumulate(map(len, block), initial=start))
        start = offsets.pop()
        rows = zip(reversed(offsets), reversed(block), strict=True)
        last = next(((row, skimmed) for row in rows if (skimmed := skim(row[1]))), None)
        if last and calm_blocks >= _BLOCKS_TO_SETTLE and search.is_more_training(*last[1]):
            search.add(last[0], *last[1])  # Nearly every block is like this, and its other lines need no look.
        elif last:
            calm_blocks += 1
            for row in zip(offsets, block, strict=True):
                if (skimmed := skim(row[1])) and search.add(row, *skimmed):
                    calm_blocks = 0
    return search.rows


def function_of(stage: str) -> str:
    return "fit" if stage in ("train", "val") else stage


class _Search:
    def __init__(self) -> None:
        self._around_new_calls: dict[int, bytes] = {}
        self._kept_bytes = 0
        self._last_of_stage: dict[str, tuple[int, bytes]] = {}
        #: The latest row with an energy, its Trainer function, and that energy.
        self._metered: tuple[int, bytes] | None = None
        self._function, self._joules = "fit", 0.0

    def is_more_training(self, stage: str, joules: float | None) -> bool:
        goes_on = self._metered is None if joules is None else joules >= self._joules
        return stage == "train" and self._function == "fit" and goes_on

    def add(self, row: tuple[int, bytes], stage: str, joules: float | None) -> bool:
        """True if the row begins a new call."""
        self._last_of_stage[stage] = row
        if joules is None:
            return False
        is_new_call = joules < self._joules or function_of(stage) != self._function
        if is_new_call and self._metered and self._kept_bytes < _MOST_BYTES:
            self._around_new_calls.update([self._metered, row])
            self._kept_bytes += len(self._metered[1]) + len(row[1])
        self._metered, self._function, self._joules = row, function_of(stage), joules
        return is_new_call

    @property
    def rows(self) -> dict[int, bytes]:
        return self._around_new_calls | dict(filter(None, [self._metered, *self._last_of_stage.values()]))
