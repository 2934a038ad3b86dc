"""A loaded run, with its logged windows: everything that the summary, the rules and the page read."""

import itertools
import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, wraps
from pathlib import Path
from typing import Any, TypeVar, cast

from lightning_gpustats._format import keys, schema
from lightning_gpustats._format.options import Spelling
from lightning_gpustats._format.units import MIB
from lightning_gpustats._report.fit import CUDA_CONTEXT_MIB
from lightning_gpustats._report.read.description import RecordedError, RunDescription, RunEnding, StoredBudget
from lightning_gpustats._report.read.profile import TimeProfile, Waterfall, waterfall_of
from lightning_gpustats._report.read.spellings import callback_of, recognise

# Leading windows this much slower than the median are warm-up: compilation, autotuning, cold caches.
WARM_UP_SLOWDOWN = 1.5
WARM_UP_LONGEST_SHARE = 1 / 3

_FULL_SHARE = 0.8

_Result = TypeVar("_Result")


def measurement(value: float | None) -> float | None:
    """The value, or None if it is NaN, negative or absurdly large. A value too small to divide by becomes zero."""
    if value is None or not 0 <= value < schema.LARGEST:
        return None
    return value if value > 1 / schema.LARGEST else 0.0


@dataclass(slots=True)
class LoggedWindow:
    """One logged row. Its keys have their present spelling, not the legacy one, and no stage's prefix."""

    stage: str
    step: int
    metrics: dict[str, float]
    #: The batches in the window. A CSV file does not count them, so there it is the steps since the previous row.
    batches: float = 1
    #: False where all the batches were slowed by warm-up, counting or tracing.
    is_steady: bool = True
    #: Seconds on the wall clock since the stage's previous row, with any validation and checkpoints.
    wall_s: float | None = None

    @property
    def batch_ms(self) -> float | None:
        """The mean time of a batch, including the wait before it."""
        if step_ms := self.metrics.get(keys.INTRA_STEP):
            return step_ms + self.metrics.get(keys.INTER_STEP, 0.0)
        rate = self.metrics.get(keys.TRAIN_BATCH_RATE if self.stage == "train" else keys.EVAL_BATCH_RATE)
        return 1e3 / rate if rate else None

    @property
    def time_budget(self) -> schema.TimeBudget:
        seconds = {bucket: self.metrics[key] for bucket, key in keys.BUCKET_KEYS.items() if key in self.metrics}
        return schema.TimeBudget(seconds=seconds)

    def busy_share(self, card: int) -> float:
        """The share of the window in which the card was busy: NVML's utilisation, or else the share inside steps."""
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


def _after_warm_up(windows: Sequence[LoggedWindow]) -> list[LoggedWindow]:
    """The steady windows, without the slow ones at the start. Of three or more windows, the first is always dropped."""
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


@dataclass
class MetricsLog:
    """What a file of metrics holds."""

    #: The windows of every stage, in the order of writing.
    windows: list[LoggedWindow] = field(default_factory=list)
    #: The `ranks/` figures, which are written after their step's window.
    ranks: list[LoggedWindow] = field(default_factory=list)
    totals: schema.Totals = field(default_factory=schema.Totals)
    #: When the last window closed, in seconds since the epoch.
    written_at: float | None = None
    #: How much of the file the windows are, from 0 to 1.
    share_read: float = 1.0
    #: Whether Lightning's own monitors logged the figures, and none of ours.
    is_from_lightning: bool = False
    notes: list[str] = field(default_factory=list)

    def add(self, window: LoggedWindow, *, is_late: bool = False) -> None:
        """Add a row, with its `ranks/` figures kept apart. A late row is merged into the earlier window of its step."""
        across = {key: window.metrics.pop(key) for key in list(window.metrics) if key.startswith("ranks/")}
        if across:
            self.ranks.append(LoggedWindow(window.stage, window.step, across))
        if not is_late and (window.metrics or not across):
            self.windows.append(window)
        elif window.metrics:
            earlier = next(
                (earlier for earlier in reversed(self.windows[-100:]) if earlier.stage == window.stage), None
            )
            if earlier is not None and earlier.step == window.step:
                earlier.metrics.update(window.metrics)
            else:
                self.windows.append(window)


@dataclass
class Run:
    path: Path
    log: MetricsLog = field(default_factory=MetricsLog)
    description: RunDescription = field(default_factory=lambda: RunDescription(exists=False))
    traces: list[schema.MemoryTrace] = field(default_factory=list)
    stacks: list[schema.SampledStack] = field(default_factory=list)
    oom_reports: list[schema.OomReport] = field(default_factory=list)
    #: How many ranks wrote an out-of-memory report, which may be more than were read.
    ranks_out_of_memory: int = 0
    ending: RunEnding = field(default_factory=RunEnding)
    card_errors: list[RecordedError] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    #: The note that says how the path was chosen, if it was not the one given.
    choice: str | None = None
    #: A note that a later job started in the same place but left no run, if one did.
    later_attempt: str | None = None
    #: Whether a later evaluation, which this run was preferred to, is still running.
    is_followed_by_live_job: bool = False
    #: Whether the run was picked from a folder of runs, and not named by the user.
    was_picked: bool = False
    #: The latest time profile, from TimeTracerCallback or from a profiler's trace.
    profile: TimeProfile | None = None
    #: Whether the path is a profiler's trace, so that the profile is all there is.
    is_bare_trace: bool = False
    #: Whether the path is a CSV file, or a folder that has one and no gpustats/.
    is_bare_csv: bool = False
    #: The CSV file that the rows are from, if they are from one.
    csv_file: Path | None = None
    #: What run.json says, where the path is a CSV file and that file's gpustats/ was left unread.
    unread_description: RunDescription | None = None
    #: The results of the functions that are marked `once_a_run`.
    results: dict[object, Any] = field(default_factory=dict, repr=False, compare=False)

    @cached_property
    def callbacks(self) -> set[str]:
        """Names of this package's callbacks that the run used. Without run.json, the logged keys show which."""
        described = self.unread_description or self.description
        if described.exists or self.log.is_from_lightning:
            return set(described.callbacks)
        logged = set().union(*(window.metrics for window in self.log.windows))
        return set(filter(None, map(callback_of, logged)))

    @property
    def spelling(self) -> Spelling:
        described = self.unread_description or self.description
        return Spelling(described.launcher, described.own_callbacks)

    @cached_property
    def stage(self) -> str:
        """What the report is about: training, or else the stage with the most rows."""
        stages = Counter(window.stage for window in self.log.windows)
        return "train" if "train" in stages or not stages else stages.most_common(1)[0][0]

    @cached_property
    def windows(self) -> WindowSeries:
        return WindowSeries(window for window in self.log.windows if window.stage == self.stage)

    @cached_property
    def settled(self) -> WindowSeries:
        """The windows after warm-up, without any that holds a stall. Their times are those of ordinary batches."""
        stalled = {
            id(next((window for window in self.latest_attempt.all if window.step >= (stall.step or 0)), None))
            for stall in self.ending.stalls
            if stall.resumed and stall.stage == self.stage
        }
        return WindowSeries(window for window in _after_warm_up(self.windows.all) if id(window) not in stalled)

    @cached_property
    def typical(self) -> WindowSeries:
        """The windows for averages: the settled ones, or all if none has settled."""
        return self.settled or self.windows

    @cached_property
    def time_budget(self) -> StoredBudget | None:
        """The budget of `fit`, from run.json or else from the latest row that logged one."""
        logged = (window.time_budget for window in reversed(self.windows.all))
        budget = next(filter(None, map(StoredBudget.of, itertools.chain([self.description.time_budget], logged))), None)
        return budget and budget.extended_to(self.ending.stood_still_until)

    @property
    def is_cut_at_last_row(self) -> bool:
        """Whether the time budget is that of the last logged row, and so lacks whatever the run did after it."""
        return self.time_budget is not None and StoredBudget.of(self.description.time_budget) is None

    @property
    def outlived_budget(self) -> bool:
        """Whether the run went on for an unknown time, as a killed process does after its last heartbeat."""
        return self.ending.status == "killed"

    @cached_property
    def highest_mfu(self) -> float | None:
        """The highest share of the peak in any row. Above 1 it cannot be right, whatever the mean is."""
        rows = (window.metrics for window in self.windows.all)
        rates = (row.get(keys.TFLOPS, 0.0) / peak for row in rows if (peak := row.get(keys.PEAK_TFLOPS)))
        return max([*(self.windows.values(keys.MFU) or rates), *self.windows.values(keys.HFU)], default=None)

    @cached_property
    def waterfall(self) -> Waterfall | None:
        if self.profile is None:
            return None
        step_ms, wait_ms = self.settled.per_batch(keys.INTRA_STEP), self.settled.per_batch(keys.INTER_STEP)
        if not step_ms:  # Without GPUStatsMonitor, the time tracer has timed the batches that it did not trace.
            step_ms, wait_ms = self.description.time_tracer.step_ms, self.description.time_tracer.wait_ms
        mfu, hfu = self.typical.over_time(keys.MFU), self.typical.over_time(keys.HFU)
        return waterfall_of(self.profile, step_ms or 0.0, wait_ms or 0.0, mfu or 0.0, hfu or 0.0)

    @cached_property
    def batches(self) -> float:
        return self.windows.batches / self.log.share_read

    @cached_property
    def batch_ms(self) -> float:
        """An ordinary batch's time, with the wait before it. Zero if the run has none."""
        return 1e3 * self.typical.seconds / self.typical.batches if self.typical.batches else 0.0

    @property
    def batch_seconds(self) -> float:
        """The total time of the stage's batches and the waits before them, had all run at the pace after warm-up."""
        return self.batch_ms * self.batches / 1e3

    @property
    def last_step(self) -> int | None:
        """The last step that the latest attempt is known to have reached."""
        heartbeat = self.ending.heartbeat
        if heartbeat and heartbeat.time > (self.log.written_at or 0):
            return heartbeat.step
        return self.windows.all[-1].step if self.windows else None

    @property
    def failed_at_once(self) -> bool:
        """Whether the run failed before its first row, so that there is nothing to say about its speed."""
        return self.ending.status == "failed" and not self.windows

    @property
    def last_step_age_s(self) -> float | None:
        """For a run that never wrote its end, the seconds since it last began or logged a step."""
        heartbeat = self.ending.heartbeat
        if self.description.status != "running" or (heartbeat is not None and heartbeat.is_copy):
            return None
        latest = max(filter(None, [self.log.written_at, heartbeat.step_time if heartbeat else None]), default=None)
        return None if latest is None else max(0.0, self.ending.now - latest)

    @cached_property
    def latest_attempt(self) -> WindowSeries:
        """The windows since the last resume or new `fit`, which shows as a drop in the step or in the logged energy."""
        windows, energy = self.windows.all, self.own_card_key(keys.ENERGY)
        for index in range(len(windows) - 1, 0, -1):
            before, after = windows[index - 1], windows[index]
            if after.step < before.step or after.metrics.get(energy, float("inf")) < before.metrics.get(energy, 0):
                return WindowSeries(windows[index:])
        return self.windows

    @cached_property
    def settled_ranks(self) -> WindowSeries:
        start = self.settled.all[0].step if self.settled else 0
        disturbed = {window.step for window in self.windows.all if not window.is_steady}
        return WindowSeries(row for row in self.log.ranks if row.step >= start and row.step not in disturbed)

    @cached_property
    def keys(self) -> set[str]:
        return set().union(*(window.metrics for window in self.windows.all))

    @cached_property
    def cards(self) -> list[int]:
        """CUDA indices with any reading, rank zero's first."""
        found = {key.card for key in map(recognise, self.keys) if key and key.card is not None}
        # Only a process's own card has the allocator's figures.
        own = {
            card for card in found if {keys.TORCH_ALLOCATED.format(i=card), keys.TORCH_PEAK.format(i=card)} & self.keys
        }
        listed = [device.index for device in self.description.devices if device.index is not None]
        if self.description.accelerator == "cuda":
            found.update(listed)
        return sorted(found, key=lambda card: (card not in own, [card] != listed[:1], card))

    @property
    def own_device(self) -> schema.Device:
        """Rank zero's card, or an empty record if run.json does not describe it."""
        devices = (device for device in self.description.devices if device.index in self.cards[:1])
        return next(devices, schema.Device())

    def own_card_key(self, key: str) -> str:
        """A `gpu{i}/` key for rank zero's card."""
        return key.format(i=self.cards[0] if self.cards else 0)

    @property
    def is_on_gpu(self) -> bool | None:
        """None where the files do not say."""
        if self.description.accelerator:
            return self.description.accelerator == "cuda"
        if self.profile is not None:
            return self.profile.is_on_gpu
        return True if self.cards else None

    @cached_property
    def trace(self) -> schema.MemoryTrace | None:
        """The memory trace with the highest peak. Of several with the same peak, the latest is chosen."""
        return max(reversed(self.traces), key=lambda trace: trace.peak_mib, default=None)

    @property
    def is_compiled(self) -> bool:
        return bool(self.time_budget and self.time_budget.seconds["compilation"])

    @property
    def peak_mib(self) -> float | None:
        """The most that rank zero's tensors are known to have taken."""
        windows = self.windows
        peaks = [
            windows.highest(self.own_card_key(keys.TORCH_PEAK)),
            windows.highest(keys.MEMORY_PEAK),
            windows.highest(self.own_card_key(keys.TORCH_ALLOCATED)) if self.log.is_from_lightning else None,
            self.trace.peak_mib if self.trace else None,
        ]
        return max(filter(None, peaks), default=None)

    @property
    def is_card_full(self) -> bool:
        """Whether a much larger batch is known not to fit."""
        peak_mib, capacity_mib = self.peak_mib, self.capacity_mib
        return bool(self.oom_reports or (peak_mib and capacity_mib and peak_mib > _FULL_SHARE * capacity_mib))

    @cached_property
    def capacity_mib(self) -> float | None:
        """The memory that torch can use on rank zero's card: its size less what the driver and other processes hold."""
        free, reserved = self.own_card_key(keys.MEMORY_FREE), self.own_card_key(keys.TORCH_RESERVED)
        size = self.own_device.memory_mib
        # Free memory is a window's mean and reserved memory its last value, so their sum is high while memory grows.
        sampled = [
            w.metrics[free] + w.metrics[reserved] for w in self.typical.all if {free, reserved} <= w.metrics.keys()
        ]
        # A trace reads free and reserved memory at the same moment, but another process may come to the card later.
        traced = [trace.capacity_bytes / MIB for trace in self.traces if trace.capacity_bytes]
        if readings := [statistics.median_low(values) for values in (sampled, traced) if values]:
            # The card has had room for the peak, whatever the readings of a window in which memory swung may say.
            return max(min(*readings, size or float("inf")), self.peak_mib or 0.0)
        return max(0.0, size - CUDA_CONTEXT_MIB) if size else None


def once_a_run(measure: Callable[[Run], _Result]) -> Callable[[Run], _Result]:
    """For a measurement that many rules need. They share the result, so none may change it."""

    @wraps(measure)
    def remembered(run: Run) -> _Result:
        if measure not in run.results:
            run.results[measure] = measure(run)
        return cast(_Result, run.results[measure])

    return remembered
