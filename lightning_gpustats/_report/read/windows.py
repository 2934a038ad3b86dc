"""Logged windows, which of them show the run's settled state, and averages over them."""

import itertools
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from lightning_gpustats._format import keys

# Leading windows this much slower than the median are warm-up: compilation, autotuning, cold caches.
WARM_UP_SLOWDOWN = 1.5
WARM_UP_LONGEST_SHARE = 1 / 3


@dataclass(slots=True)
class LoggedWindow:
    """One logged row. Its keys are the modern ones, without a stage's prefix."""

    stage: str
    step: int
    metrics: dict[str, float]
    #: In a CSV file, which has no counts, the steps since the row before.
    batches: float = 1
    #: False where all its batches were slowed by warm-up, counting or tracing.
    is_steady: bool = True
    #: Seconds on the wall clock since the stage's previous row, with any validation and checkpoints.
    wall_s: float | None = None

    @property
    def batch_ms(self) -> float | None:
        """A batch with the wait before it."""
        if step_ms := self.metrics.get(keys.INTRA_STEP):
            return step_ms + self.metrics.get(keys.INTER_STEP, 0.0)
        rate = self.metrics.get(keys.TRAIN_BATCH_RATE if self.stage == "train" else keys.EVAL_BATCH_RATE)
        return 1e3 / rate if rate else None

    def busy_share(self, card: int) -> float:
        """How much of the window the card worked: by NVML, or else all that was not waiting for data."""
        if (utilization := self.metrics.get(keys.GPU_UTILIZATION.format(i=card))) is not None:
            return min(1.0, utilization / 100)
        step_ms, batch_ms = self.metrics.get(keys.INTRA_STEP), self.batch_ms
        return step_ms / batch_ms if step_ms and batch_ms else 1.0


class WindowSeries:
    """Some windows of one stage, in order."""

    def __init__(self, windows: Iterable[LoggedWindow]) -> None:
        self.all = list(windows)
        known = [ms for window in self.all if (ms := window.batch_ms)]
        usual_ms = statistics.median(known) if known else 1e3
        self._seconds = [window.batches * (window.batch_ms or usual_ms) / 1e3 for window in self.all]

    def __len__(self) -> int:
        return len(self.all)

    @property
    def batches(self) -> float:
        return sum(window.batches for window in self.all)

    @property
    def seconds(self) -> float:
        return sum(self._seconds)

    def timed(self) -> Iterable[tuple[LoggedWindow, float]]:
        return zip(self.all, self._seconds, strict=True)

    def values(self, key: str) -> list[float]:
        return [window.metrics[key] for window in self.all if key in window.metrics]

    def last(self, key: str) -> float | None:
        return next((window.metrics[key] for window in reversed(self.all) if key in window.metrics), None)

    def highest(self, key: str) -> float | None:
        return max(self.values(key), default=None)

    def per_batch(self, key: str) -> float | None:
        """The mean of a figure that is given for each batch, such as a phase's time."""
        return weighted_mean([(window.metrics[key], window.batches) for window in self.all if key in window.metrics])

    def over_time(self, key: str) -> float | None:
        """The mean of a rate or a gauge. A slow window lasts longer, and so counts for more."""
        return weighted_mean([(window.metrics[key], time) for window, time in self.timed() if key in window.metrics])


def weighted_mean(pairs: Sequence[tuple[float, float]]) -> float | None:
    weight = sum(weight for _, weight in pairs)
    return sum(value * weight for value, weight in pairs) / weight if weight else None


def rises(values: Sequence[float]) -> list[float]:
    return [after - before for before, after in itertools.pairwise(values)]


def settled(windows: Sequence[LoggedWindow]) -> list[LoggedWindow]:
    """The windows after warm-up whose times are those of ordinary batches."""
    if len(windows) > 2:
        windows = windows[1:]
    steady = [window for window in windows if window.is_steady]
    times = [ms for window in steady if (ms := window.batch_ms)]
    if not times:
        return steady
    slow_ms = WARM_UP_SLOWDOWN * statistics.median(times)
    start = 0
    while start + 1 <= len(steady) * WARM_UP_LONGEST_SHARE and (steady[start].batch_ms or 0) > slow_ms:
        start += 1
    return steady[start:]
