"""Prices the sampled stacks, and finds the lines that hold most of a loss.

A sample says where the host was, which costs nothing while the device has work. So the time that the device waited in
each bucket of the time budget is shared out among that bucket's samples.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from lightning_gpustats._format import keys, units
from lightning_gpustats._format.blocks import file_name, line_in_words
from lightning_gpustats._format.keys import Bucket
from lightning_gpustats._format.schema import SampledStack, StackFrame
from lightning_gpustats._report.read.run import Run, WindowSeries, once_a_run
from lightning_gpustats._report.rules.finding import Finding, Where
from lightning_gpustats._report.rules.idle import GpuIdle, gpu_idle

#: Up to this many lines are named for a loss, if they hold this share of it and have this many samples.
MOST_LINES = 3
LINES_SHARE = 0.5
FEWEST_SAMPLES = 10

#: The buckets that make up an ordinary batch.
BATCH: tuple[Bucket, ...] = ("training", "data", "transfer", "ranks", "hooks", "logging", "other")
# The other buckets hold whole batches that were slowed, whose lines are not what slowed them.
_PRICED: tuple[Bucket, ...] = (*BATCH, "evaluation", "checkpoints")
# A sample that an operator such as `in` has delayed lands on the next call. These are too quick to be the cost.
_TRIVIAL_CALLS = frozenset({"getattr", "hasattr", "isinstance", "len", "range", "super"})
_LEAST_LINE_SHARE = 0.1
_MOST_HOT_LINES = 20
#: A call that logs, or a file of a logger's package.
_LOGS = re.compile(r"lightning.*\.log(_dict)?$|(Logger|SummaryWriter)\.|^(tensorboardX?|wandb|mlflow)[./]")


class PricedStack(NamedTuple):
    stack: SampledStack
    #: The time that the device waited for it. On a CPU, that is all its time.
    seconds: float


@dataclass
class HotLine:
    place: StackFrame
    #: The costliest first.
    stacks: list[PricedStack]

    @property
    def seconds(self) -> float:
        return sum(seconds for _, seconds in self.stacks)

    @property
    def samples(self) -> int:
        return sum(stack.samples for stack, _ in self.stacks)

    @cached_property
    def usual(self) -> SampledStack:
        """A stack of the line's costliest call, whose time may be spread over many stacks in a library."""
        calls: defaultdict[tuple[str, str], float] = defaultdict(float)
        for stack, seconds in self.stacks:
            calls[stack.doing, stack.inside] += seconds
        return max((stack for stack, _ in self.stacks), key=lambda stack: calls[stack.doing, stack.inside])

    @property
    def is_on_other_thread(self) -> bool:
        return self.usual.doing == "thread"

    @property
    def name(self) -> str:
        return name_of(self.place)

    @property
    def name_and_call(self) -> str:
        if self.usual.inside in _TRIVIAL_CALLS:
            return f"{self.name} or just before it"
        return f"{self.name}, in {self.usual.inside}" if self.usual.inside else self.name

    @property
    def where(self) -> Where:
        return where_of(self.place)

    def as_json(self) -> dict[str, Any]:
        place, stack = self.place, self.usual
        where = {"file": place.file, "line": place.line, "function": place.function, "inside": stack.inside or None}
        whose = {"process": stack.process, "on_other_thread": self.is_on_other_thread}
        return {**where, "bucket": stack.bucket, **whose, "seconds": self.seconds}


def name_of(frame: StackFrame) -> str:
    file = re.sub("/.*/", "/.../", frame.file) if frame.is_library else file_name(frame.file)
    return line_in_words(frame.function, file, frame.line)


def where_of(frame: StackFrame) -> Where:
    return Where(frame.file, frame.line, frame.function)


def is_logging(call_or_file: object) -> bool:
    return bool(_LOGS.search(str(call_or_file)))


def is_wait_for_gpu(run: Run, stack: SampledStack) -> bool:
    """A loader's tensors are on the host, where `.item()` and its like wait for nothing."""
    waits = stack.doing == "sync" or (stack.bucket == "transfer" and run.description.copies_wait)
    return waits and bool(run.is_on_gpu) and stack.process == "main" and stack.bucket != "data"


def priced_stacks(run: Run) -> list[PricedStack]:
    """Without the waits for the loader's workers, since the workers' own stacks have that cost."""
    return [entry for entry in every_priced_stack(run) if entry.stack.doing != "workers"]


@once_a_run
def every_priced_stack(run: Run) -> list[PricedStack]:
    if run.time_budget is None or not run.stacks:
        return []
    shares = idle_shares(run)
    waited = {bucket: run.time_budget.seconds[bucket] * shares.get(bucket, 0.0) for bucket in _PRICED}
    main = [stack for stack in run.stacks if stack.process == "main" and stack.bucket in _PRICED]
    sync_weight = 1 - waiting_share(run)
    weighed = [(stack, stack.seconds * (sync_weight if is_wait_for_gpu(run, stack) else 1)) for stack in main]
    priced = _share_out(waited, weighed) + _priced_generation(run)
    # The wait for workers goes to what the workers were busy with, as far as they were busy.
    workers = [(stack, stack.seconds) for stack in run.stacks if stack.process == "worker"]
    for_workers, busy = _by_bucket(entry for entry in priced if entry.stack.doing == "workers"), _by_bucket(workers)
    return priced + _share_out({bucket: min(for_workers[bucket], busy[bucket]) for bucket in busy}, workers)


def _priced_generation(run: Run) -> list[PricedStack]:
    """A GPU's idle time in generation is not known. Each token waits for it, so it does idle in plain Python."""
    weighed = [(stack, stack.seconds) for stack in run.stacks if stack.bucket == "generation"]
    priced = _share_out(run.time_budget.seconds if run.time_budget else {}, weighed)
    return [entry for entry in priced if not run.is_on_gpu or entry.stack.doing == "python"]


def waiting_share(run: Run) -> float:
    """How much of the time in calls such as `.item()` can be a wait for the GPU, which lasts only while it works."""
    shares, budget = idle_shares(run), run.time_budget.seconds if run.time_budget else {}
    busy_s = sum(budget.get(bucket, 0.0) * (1 - shares.get(bucket, 0.0)) for bucket in _PRICED)
    syncs_s = sum(stack.seconds for stack in run.stacks if stack.bucket in _PRICED and is_wait_for_gpu(run, stack))
    return busy_s / syncs_s if syncs_s > busy_s else 1.0


@once_a_run
def idle_shares(run: Run) -> dict[Bucket, float]:
    """The share of each bucket in which the device waited. A bucket is absent where that is not known."""
    shares: dict[Bucket, float | None] = dict.fromkeys(_PRICED, 1.0)
    if run.is_on_gpu:
        idle = gpu_idle(run)
        shares["training"] = idle.in_steps_ms / idle.step_ms if isinstance(idle, GpuIdle) and idle.step_ms else None
        validation = WindowSeries(window for window in run.log.windows if window.stage == "val")
        busy_pct = validation.over_time(run.own_card_key(keys.GPU_UTILIZATION))
        shares["evaluation"] = None if busy_pct is None else max(0.0, 1 - busy_pct / 100)
    return {bucket: share for bucket, share in shares.items() if share is not None}


def _by_bucket(entries: Iterable[tuple[SampledStack, float]]) -> defaultdict[Bucket, float]:
    totals: defaultdict[Bucket, float] = defaultdict(float)
    for stack, seconds in entries:
        totals[stack.bucket] += seconds
    return totals


def _share_out(seconds: dict[Bucket, float], weighed: list[tuple[SampledStack, float]]) -> list[PricedStack]:
    totals = _by_bucket(weighed)
    return [
        PricedStack(stack, weight and seconds[stack.bucket] * weight / totals[stack.bucket])
        for stack, weight in weighed
    ]


def lines_of(stacks: Iterable[PricedStack]) -> list[HotLine]:
    """The stacks that have a place, grouped by it. The costliest line is first."""
    lines: dict[tuple[object, ...], HotLine] = {}
    for entry in sorted(stacks, key=lambda entry: -entry.seconds):
        if (place := entry.stack.place) is not None:
            lines.setdefault((place, entry.stack.bucket, entry.stack.process), HotLine(place, [])).stacks.append(entry)
    return sorted(lines.values(), key=lambda line: -line.seconds)


def is_the_lines_own(stack: SampledStack) -> bool:
    """A collection that starts by itself, or anomaly mode's work, is no fault of the line at which it happens."""
    return stack.doing not in ("collection", "anomaly") or stack.inside == "gc.collect"


def hot_lines(run: Run) -> list[HotLine]:
    own = (entry for entry in priced_stacks(run) if entry.seconds and is_the_lines_own(entry.stack))
    return lines_of(own)[:_MOST_HOT_LINES]


def ms_a_batch(run: Run, stacks: Iterable[SampledStack]) -> float:
    """The host's time in these stacks of the training thread, for each ordinary batch."""
    # A stack that lies mostly in warm-up, as a pause in the third step does, is no part of an ordinary batch.
    start = run.settled.all[0].step - run.settled.all[0].batches if run.settled else 0
    ordinary = [stack for stack in run.stacks if stack.process == "main" and stack.bucket in BATCH]
    total_s, own_s = (sum(stack.seconds for stack in some if stack.mean_step >= start) for some in (ordinary, stacks))
    return run.batch_ms * own_s / total_s if total_s else 0.0


def lines_in(
    run: Run, buckets: Collection[Bucket], counts: Callable[[SampledStack], bool] = lambda _: True
) -> list[HotLine]:
    """The lines of some buckets, from the stacks that `counts`."""
    stacks = (entry for entry in priced_stacks(run) if entry.stack.bucket in buckets)
    return lines_of(entry for entry in stacks if is_the_lines_own(entry.stack) and counts(entry.stack))


def holding_most(lines: list[HotLine], lost_s: float, share: float = LINES_SHARE) -> list[HotLine]:
    """The first few of the lines if they hold `share` of a loss, or none if the loss is spread out."""
    few = [line for line in lines[:MOST_LINES] if line.seconds >= _LEAST_LINE_SHARE * lost_s]
    holds_most = sum(line.seconds for line in few) >= share * lost_s > 0
    return few if holds_most and sum(line.samples for line in few) >= FEWEST_SAMPLES else []


def with_lines(
    finding: Finding,
    run: Run,
    buckets: Collection[Bucket],
    advise: Callable[[HotLine], list[str]],
    counts: Callable[[SampledStack], bool] = lambda _: True,
) -> Finding:
    """For a finding about all the time in some buckets: lead with the lines that hold most of it, if a few do."""
    lost_s = sum(run.time_budget.seconds[bucket] for bucket in buckets) if run.time_budget else 0.0
    lines = holding_most(lines_in(run, buckets, counts), lost_s)
    return lead_with(lines, lost_s, finding, advise(lines[0])) if lines else finding


def lead_with(lines: list[HotLine], lost_s: float, finding: Finding, advice: list[str]) -> Finding:
    """The finding with the lines' place in its title, their shares of the loss, and `advice` in place of its own."""
    first, *others = lines
    each = (f"{line.name_and_call}, {units.percent(min(1.0, line.seconds / lost_s))} of it" for line in lines)
    whose = "The loader's workers spend" if first.usual.process == "worker" else "The host spends"
    if first.is_on_other_thread:
        whose, advice = "Another Python thread takes", [thread_advice(first)]
    elif first.place.is_library:
        advice = [library_advice(first), *finding.advice]
    name = first.name.removeprefix(first.place.function).strip(" ()") if first.place.function in finding.title else ""
    more = f" and {units.counted(len(others), 'more line')}" if others else ""
    return finding._replace(
        title=f"{finding.title}, at {name or first.name}{more}",
        explanation=f"{finding.explanation} {whose} that time at {'; '.join(each)}.",
        evidence={**finding.evidence, "inside": first.usual.inside or None},
        advice=advice,
        where=first.where,
    )


def thread_advice(line: HotLine) -> str:
    if line.place.is_library:
        return f"That thread runs {line.place.file.partition('/')[0]}: give it less to do, as by logging less often."
    return f"Python runs one thread at a time: move {line.place.function} to another process, or do less in it."


def logging_advice(line: HotLine) -> str:
    return f"Log fewer values in {line.place.function}, or only every few steps."


def library_advice(line: HotLine) -> str:
    package = line.place.file.partition("/")[0]
    return f"That line is in {package}: look for a setting of it that avoids {line.place.function}."


def note_on_workers(run: Run) -> str | None:
    """A note if the run waited for workers that were not sampled."""
    samples: Counter[str] = Counter()
    for stack in run.stacks:
        samples[stack.process if stack.process == "worker" else stack.doing] += stack.samples
    if samples["worker"] or samples["workers"] < FEWEST_SAMPLES:
        return None
    return (
        "The loader's workers were not sampled, since they were spawned or were older than the run. To see their "
        'lines, run briefly with multiprocessing_context="fork" or num_workers=0.'
    )
