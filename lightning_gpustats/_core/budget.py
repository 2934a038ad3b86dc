"""The totals that the `Stopwatch` adds to: the times of one window's batches, and the time budget of the whole run.

The budget puts each second of a run in one bucket, and carries on across resumes.
"""

import math
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from lightning_gpustats._format import schema
from lightning_gpustats._format.keys import BUCKETS, RARE_BUCKETS, Bucket

Phase = Literal["forward", "backward", "optimizer"]
#: What can make a step take longer than usual. Each is a bucket, except that "recompilation" is part of "compilation".
Delay = Literal["startup", "monitoring", "checkpoints", "compilation", "recompilation"]

_MOST_STORED_HOOKS = 20


@dataclass(slots=True)
class Mean:
    total: float = 0.0
    count: int = 0

    def add(self, value: float) -> None:
        self.total += value
        self.count += 1

    @property
    def value(self) -> float | None:
        return self.total / self.count if self.count else None


@dataclass(slots=True)
class StepTimes:
    """Milliseconds of a set of batches. The phases add up to the step."""

    step: Mean = field(default_factory=Mean)
    phase_totals: defaultdict[Phase, float] = field(default_factory=lambda: defaultdict(float))
    #: Time spent in hooks and fetching inside these steps. It belongs to no phase.
    interruptions: float = 0.0

    def phase_mean(self, phase: Phase) -> float | None:
        return self.phase_totals[phase] / self.step.count if phase in self.phase_totals else None


@dataclass(slots=True)
class WindowTimes:
    """A window's times. Batches slowed by warm-up, compilation, counting or tracing are kept apart from steady ones."""

    steady: StepTimes = field(default_factory=StepTimes)
    disturbed: StepTimes = field(default_factory=StepTimes)
    #: The wait before each batch. It is clean right after a steady batch or as an epoch starts, and else doubtful:
    #: validation, a checkpoint or a slow batch empties the device's queue, which exposes loading that it usually hides.
    clean_wait: Mean = field(default_factory=Mean)
    doubtful_wait: Mean = field(default_factory=Mean)
    #: The part of the clean waits, and of their batches' interruptions, that was for other ranks.
    wait_for_ranks: Mean = field(default_factory=Mean)
    #: How many batches the host has finished whose events have not yet been read from the device.
    unread: int = 0

    @property
    def most_telling(self) -> StepTimes:
        """The times of the steady batches, or of the disturbed ones if the window has no steady batch."""
        return self.steady if self.steady.step.count else self.disturbed

    @property
    def wait_ms(self) -> float | None:
        """A batch's mean wait plus its mean interruptions. Doubtful waits are used only if there is no clean one."""
        steps, before = self.most_telling, self.clean_wait if self.clean_wait.count else self.doubtful_wait
        return before.total / before.count + steps.interruptions / steps.step.count if before.count else None


@dataclass(frozen=True, eq=False, slots=True)
class Activity:
    """What a loop is busy with during one piece of the timeline."""

    bucket: Bucket
    #: The hook, such as "MyCallback.on_train_batch_end".
    name: str | None = None
    #: Set inside a step.
    phase: Phase | None = None


class StepKind(NamedTuple):
    """A slowed step is compared with the ordinary steps of its kind."""

    bucket: Bucket
    #: Under accumulation, most batches do not, and are shorter for that.
    steps_optimizer: bool


class TimeBudget:
    def __init__(self) -> None:
        self._started = time.time()
        self._started_on_clock = time.perf_counter()
        self._ms: dict[Bucket, float] = dict.fromkeys(BUCKETS, 0.0)
        self._hook_ms: defaultdict[str, float] = defaultdict(float)
        #: Step times by kind and by cause of delay. A slowed step's time beyond the usual is charged to its cause.
        self._steps: defaultdict[tuple[StepKind, Delay | None], Mean] = defaultdict(Mean)
        self._shortest_step_ms: dict[StepKind, float] = {}
        self._earlier_s = 0.0
        #: The wait for the first batch of each epoch but the first.
        self.epoch_starts_ms = 0.0
        self._batches = 0
        #: How many optimizer steps the run has finished. After a resume, any step below this number is a repeat.
        self.steps_done = 0

    def continue_from(self, earlier: schema.TimeBudget | None) -> None:
        """Take over the budget of the run that this one resumes. A damaged one is ignored."""
        if earlier is None or (seconds := earlier.every_bucket) is None:
            return
        if earlier.until is None or earlier.batches is None or earlier.steps is None:
            return
        seconds["restarts"] += max(0.0, self._started - earlier.until)
        self._earlier_s, self._batches, self.steps_done = sum(seconds.values()), earlier.batches, earlier.steps
        for bucket in BUCKETS:
            self._ms[bucket] += 1e3 * seconds[bucket]
        self.epoch_starts_ms += 1e3 * earlier.epoch_starts_s
        self._hook_ms.update({hook.name: 1e3 * hook.seconds for hook in earlier.hooks})

    def add(self, pieces: Iterable[tuple[Activity, float]], moved: Mapping[Bucket, Bucket]) -> None:
        """Add pieces of the timeline, in milliseconds. `moved` redirects the time of some buckets to other buckets."""
        totals = self._ms
        for activity, ms in pieces:
            if activity.bucket in moved:
                totals[moved[activity.bucket]] += ms
            else:
                totals[activity.bucket] += ms
                if activity.name is not None:
                    self._hook_ms[activity.name] += ms

    def add_step(self, kind: StepKind, ms: float, slowed_by: Delay | None) -> None:
        """Count a step whose pieces have been added to its bucket."""
        if ms < self._shortest_step_ms.get(kind, math.inf):
            self._shortest_step_ms[kind] = ms
        self._steps[kind, slowed_by].add(ms)
        self._batches += kind.bucket == "training"

    def close(self) -> None:
        """Any time that the timeline did not measure, as after the device has failed, goes to `other`."""
        wall_s = self._earlier_s + time.perf_counter() - self._started_on_clock
        self._ms["other"] += max(0.0, 1e3 * wall_s - sum(self._ms.values()))

    def seconds(self) -> dict[Bucket, float]:
        """Each bucket's total, up to the last event that has been read."""
        totals = self._ms.copy()
        for bucket, delay, ms in self._delays():
            totals[bucket] -= ms
            totals["compilation" if delay == "recompilation" else delay] += ms
        return {bucket: ms / 1e3 for bucket, ms in totals.items() if ms or bucket not in RARE_BUCKETS}

    def _delays(self) -> Iterator[tuple[Bucket, Delay, float]]:
        """The extra time of slowed steps. It is computed on demand, since the usual step time is not known at first."""
        for (kind, delay), steps in self._steps.copy().items():
            if delay is not None:
                usual = self._steps.get((kind, None))
                usual_ms = (usual and usual.value) or self._shortest_step_ms[kind]
                yield kind.bucket, delay, max(0.0, steps.total - steps.count * usual_ms)

    def describe(self) -> schema.TimeBudget:
        """The `time_budget` section of run.json. Another thread calls this too, which is why it reads copies."""
        seconds = self.seconds()
        total_s = sum(seconds.values())
        slowest = sorted(self._hook_ms.copy().items(), key=lambda hook: -hook[1])[:_MOST_STORED_HOOKS]
        return schema.TimeBudget(
            total_s=total_s,
            seconds=seconds,
            hooks=[schema.HookTime(name, ms / 1e3) for name, ms in slowest],
            recompilation_s=sum(ms for _, delay, ms in self._delays() if delay == "recompilation") / 1e3,
            epoch_starts_s=self.epoch_starts_ms / 1e3,
            batches=self._batches,
            steps=self.steps_done,
            until=self._started + total_s - self._earlier_s,
        )
