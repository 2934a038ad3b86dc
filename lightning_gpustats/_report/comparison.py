"""What changed between a baseline, run A, and run B, and whether B passes the gates of `compare --fail-below`."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from lightning_gpustats._format import units
from lightning_gpustats._format.blocks import file_name
from lightning_gpustats._format.keys import Bucket
from lightning_gpustats._format.schema import Hyperparameter, StackFrame, TimeBudget
from lightning_gpustats._report import ReportError
from lightning_gpustats._report.diagnosis import JSON_FORMAT_VERSION, Diagnosis
from lightning_gpustats._report.read.files import CSV
from lightning_gpustats._report.read.hparams_yaml import hyperparameters_of
from lightning_gpustats._report.read.profile import Waterfall
from lightning_gpustats._report.read.run import Run
from lightning_gpustats._report.read.spellings import recognise
from lightning_gpustats._report.read.summary import ABOVE_PEAK, FIGURES, OF_THE_PEAK, PHASES, above_peak
from lightning_gpustats._report.rules import RULES
from lightning_gpustats._report.rules.lines import HotLine, idle_shares, lines_in, note_on_workers

# Smaller changes are noise, and are called neither better nor worse.
NOTABLE_CHANGE = 0.02
_NOTABLE_PHASE_MS = 0.1
_NOTABLE_BUCKET_S = 0.1
#: A line must change by this share of its higher cost, and by this many standard deviations of the sampling.
_NOTABLE_LINE_CHANGE = 0.2
_LINE_DEVIATIONS = 3
#: Each line of A is tried against each of B, so only this many of the costliest are.
_MOST_LINES = 200

#: The verdict uses the first of these figures that both runs have.
SPEEDS = ("tokens_per_s", "samples_per_s", "batches_per_s")
_RISE_WITH_LOAD = ("power_w", "temperature_c")
_GROW_WITH_LENGTH = ("duration_s", "energy_j")
_BUCKETS_IN_VERDICT = 3
_UNFINISHED = {
    "failed": "ended with an exception",
    "killed": "was killed",
    "interrupted": "was interrupted",
    "pruned": "was pruned",
    "running": "has not finished",
}


class Change(NamedTuple):
    """A summary figure, or the time of a bucket, module or kind of work, in both runs. None where a run lacks it."""

    name: str
    a: float | None
    b: float | None

    @property
    def difference(self) -> float:
        return (self.b or 0.0) - (self.a or 0.0)

    def signed(self, show: Callable[[float], str]) -> str:
        return ("+" if self.difference > 0 else "-") + show(abs(self.difference))

    @property
    def ratio(self) -> float | None:
        """For a figure of the summary: B over A, or A over B where less is better. None if that is not finite."""
        if self.a is None or self.b is None:
            return None
        top, bottom = (self.a, self.b) if FIGURES[self.name].better == "lower" else (self.b, self.a)
        return 1.0 if top == bottom else top / bottom if bottom else None

    @property
    def judgement(self) -> str:
        """Whether B is "better" or "worse" by this figure alone. Empty for a small change."""
        better = FIGURES[self.name].better
        if self.a is None or self.b is None or not better or abs(self.difference) <= NOTABLE_CHANGE * self.a:
            return ""
        if self.name in PHASES and abs(self.difference) < _NOTABLE_PHASE_MS:
            return ""
        return "better" if (self.b > self.a) == (better == "higher") else "worse"


class LineChange(NamedTuple):
    #: The line in each run, or None where no sample fell on it.
    a: HotLine | None
    b: HotLine | None
    #: The line in B, or in A if it is gone.
    line: HotLine
    #: Its cost for a batch.
    ms: Change

    @property
    def kind(self) -> str:
        return "new" if not self.a else "gone" if not self.b else "dearer" if self.ms.difference > 0 else "cheaper"

    def as_json(self) -> dict[str, Any]:
        a, b = (line and line.as_json() for line in (self.a, self.b))
        return {"change": self.kind, "a_ms": self.ms.a, "b_ms": self.ms.b, "a": a, "b": b}


class Gate(NamedTuple):
    metric: str
    fail_below: float
    #: As in `Change.ratio`. None if its divisor is zero, which means that B is infinitely better.
    ratio: float | None

    @property
    def passed(self) -> bool:
        return self.ratio is None or self.ratio >= self.fail_below


class Comparison:
    def __init__(self, a: Diagnosis, b: Diagnosis, limits: list[tuple[str, float]]) -> None:
        """`limits` come from `parse_gate`. Raises ReportError if the runs cannot be compared or decide a gate."""
        if a.run.stage != b.run.stage:
            why = "".join(f" {side.run.choice}" for side in (a, b) if side.run.choice)
            raise ReportError(f"A is a {a.run.stage} run and B a {b.run.stage} run: they cannot be compared.{why}")
        if limits:
            _check_gates([metric for metric, _ in limits], a, b)
        self.a, self.b = a, b
        self.gates = [Gate(metric, fail_below, self._change(metric).ratio) for metric, fail_below in limits]
        self.passed = all(gate.passed for gate in self.gates)
        self.changes = [self._change(metric) for metric in FIGURES if metric in a.summary or metric in b.summary]
        self.buckets = _bucket_changes(a.run.time_budget, b.run.time_budget)
        self.profile = _profile_changes(a.run.waterfall, b.run.waterfall)
        self.lines = _line_changes(a.run, b.run)

    def _change(self, metric: str) -> Change:
        return Change(metric, self.a.summary.get(metric), self.b.summary.get(metric))

    def is_above_peak(self, metric: str) -> bool:
        return any(_is_above_peak(side, metric) for side in (self.a, self.b))

    def judgement(self, change: Change) -> str:
        """Whether B is "better" or "worse". Empty if the change is small, or due to run length or GPU load."""
        if self.is_above_peak(change.name):
            return ""
        _, a_steps, b_steps = self._change("steps")
        is_unfinished = self.a.run.ending.is_unfinished or self.b.run.ending.is_unfinished
        if change.name in _GROW_WITH_LENGTH and (a_steps != b_steps or is_unfinished):
            return ""
        # A card that does less work is cooler and draws less power, which is no gain. Nor is the reverse a loss.
        loads = {self._change(metric).judgement for metric in (*SPEEDS, "gpu_utilization_pct", "goodput")}
        if change.name in _RISE_WITH_LOAD and loads - {"", change.judgement}:
            return ""
        return change.judgement

    @property
    def findings(self) -> dict[str, list[str]]:
        a, b = self.a, self.b
        # A run without a trace does not list the trace rules as unchecked, yet their findings must not count as fixed.
        need_trace = [name for name, rule in RULES.items() if rule.reads_trace]
        unchecked = {*b.unchecked, *need_trace} - {*b.found, *b.passed}
        return {
            "new": [rule for rule in b.findings if rule not in a.found],
            "fixed": [rule for rule in a.findings if rule not in b.found and rule not in unchecked],
            "remaining": [rule for rule in b.found if rule in a.found],
            "unchecked": [rule for rule in a.findings if rule in unchecked],
        }

    @property
    def settings(self) -> dict[str, tuple[Hyperparameter, Hyperparameter]]:
        """The settings that both runs record, and in which they differ."""
        a, b = settings_of(self.a.run), settings_of(self.b.run)
        return {name: (a[name], b[name]) for name in differing([a, b], absence_counts=False)}

    @cached_property
    def hyperparameters(self) -> dict[str, tuple[Hyperparameter, Hyperparameter]]:
        """The hyperparameters in which the runs differ, if both record theirs. A value is None if its run lacks it."""
        a, b = hyperparameters_of(self.a.run), hyperparameters_of(self.b.run)
        return {} if a is None or b is None else {name: (a.get(name), b.get(name)) for name in differing([a, b])}

    @property
    def model_difference(self) -> str | None:
        """How the two models differ, as the end of a sentence. None if nothing shows that they do."""
        a, b = (side.run.unread_description or side.run.description for side in (self.a, self.b))
        if a.model and b.model and a.model != b.model:
            return f"A is {a.model}, and B is {b.model}"
        if a.parameters is not None and b.parameters is not None:  # Unlike the checksum, this survives compiling.
            return (
                f"A has {a.parameters:,} parameters, and B {b.parameters:,}" if a.parameters != b.parameters else None
            )
        if (a.is_sharded or b.is_sharded) and (a.strategy, a.world_size) != (b.strategy, b.world_size):
            return None
        _, a_mib, b_mib = size = self._change("parameters_mib")
        if a_mib and b_mib and size.judgement and a.precision == b.precision:
            return f"the parameters of A take {units.memory(a_mib)}, and those of B {units.memory(b_mib)}"
        if a.model_checksum and b.model_checksum and a.model_checksum != b.model_checksum:
            return "their parameters have other names or shapes"
        return None

    @property
    def verdict(self) -> str:
        runs = {"A": self.a.run, "B": self.b.run}
        endings = [f"{name} {_how_it_ended(run)}." for name, run in runs.items() if run.ending.is_unfinished]
        duration, speed = self._verdict_on_duration(), self._verdict_on_speed()
        both = f"{duration} In steady steps, {speed}" if duration and speed else duration or speed
        models = [f"The models differ: {self.model_difference}."] if self.model_difference else []
        return " ".join([*models, *endings, both or "The two runs have no measure of speed in common."])

    def _verdict_on_duration(self) -> str | None:
        _, a_s, b_s = duration = self._change("duration_s")
        if not (a_s and b_s):
            return None
        steps = self._change("steps")
        if steps.a != steps.b:
            a_steps, b_steps = (units.counted(count or 0, "step") for count in (steps.a, steps.b))
            # The buckets then differ by the runs' lengths too, so they name no cause.
            return f"B took {units.seconds(b_s)} for {b_steps}, and A {units.seconds(a_s)} for {a_steps}."
        if duration.judgement:
            how = f"{units.speedup(b_s / a_s)} as long as" if b_s > a_s else f"{1 - b_s / a_s:.0%} less time than"
            took = f"B took {how} A, {units.seconds(b_s)} against {units.seconds(a_s)}"
        else:
            took = f"B took as long as A, within {NOTABLE_CHANGE:.0%}"
        buckets = ", ".join(f"{c.name} {c.signed(units.seconds)}" for c in self.buckets[:_BUCKETS_IN_VERDICT])
        return f"{took}: {buckets}." if buckets else f"{took}."

    def _verdict_on_speed(self) -> str | None:
        a_size, b_size = _job_batch_size(self.a.run), _job_batch_size(self.b.run)
        for metric in SPEEDS:
            change, basis = self._change(metric), FIGURES[metric].label.lower()
            # Batches of different sizes are not the same amount of work.
            if metric == "batches_per_s" and change.a and change.b and a_size and b_size and a_size != b_size:
                change = Change(metric, change.a * a_size, change.b * b_size)
                basis += f" times the job's batch size, which went from {a_size:,} to {b_size:,}"
            if ratio := change.ratio:
                if not change.judgement:
                    return f"B is as fast as A, within {NOTABLE_CHANGE:.0%}, in {basis}."
                if ratio > 1:
                    return f"B is {ratio:.2f}x as fast as A, in {basis}."
                return f"B is {1 - ratio:.0%} slower than A, in {basis}."
        return None

    def as_json(self) -> dict[str, Any]:
        profile = {
            group: [{"name": name, "a_ms": a, "b_ms": b} for name, a, b in changes]
            for group, changes in self.profile.items()
        }
        return {
            "format_version": JSON_FORMAT_VERSION,
            "verdict": self.verdict,
            "models_differ": self.model_difference is not None,
            "passed": self.passed,
            "gates": [{**gate._asdict(), "passed": gate.passed} for gate in self.gates],
            "metrics": {c.name: {"a": c.a, "b": c.b, "ratio": c.ratio} for c in self.changes},
            "buckets": {name: {"a": a, "b": b} for name, a, b in self.buckets},
            "settings": {name: {"a": a, "b": b} for name, (a, b) in self.settings.items()},
            "hyperparameters": {name: {"a": a, "b": b} for name, (a, b) in self.hyperparameters.items()},
            "findings": self.findings,
            "profile": profile or None,
            "lines": self.lines and [change.as_json() for change in self.lines],
            "a": self.a.as_json(),
            "b": self.b.as_json(),
        }


def differing(runs: Sequence[Mapping[str, Hyperparameter]], *, absence_counts: bool = True) -> list[str]:
    """The names whose value is not the same in all of the runs. `absence_counts` makes a missing one differ too."""
    values = defaultdict(list)
    for run in runs:
        for name, value in run.items():
            values[name].append(value)
    return [
        name for name, found in values.items() if found.count(found[0]) < (len(runs) if absence_counts else len(found))
    ]


def settings_of(run: Run) -> dict[str, Hyperparameter]:
    description = run.description
    settings: dict[str, Hyperparameter] = {
        "model": description.model,
        "parameters": description.parameters,
        "devices": ", ".join(sorted({device.name for device in description.devices})),
        "world_size": description.world_size,
        "strategy": description.strategy,
        "precision": description.precision,
        "tf32": description.tf32.matmul,
        "batch_size": _batch_size(run),
        "accumulate_grad_batches": description.accumulate_grad_batches if description.exists else None,
        "num_workers": description.loader.num_workers,
        "pin_memory": description.loader.pin_memory,
        **description.known_versions,
    }
    return {name: value for name, value in settings.items() if value not in (None, "")}


def _is_above_peak(side: Diagnosis, metric: str) -> bool:
    return metric in OF_THE_PEAK and bool(above_peak(side.summary, side.run.highest_mfu))


def _batch_size(run: Run) -> int | None:
    return run.description.loader.batch_size or (run.trace.batch_size if run.trace else None)


def _job_batch_size(run: Run) -> int:
    """The samples in one training batch of all replicas together, or 0 if that is not known."""
    return (_batch_size(run) or 0) * (run.description.data_parallel_size or 1) if run.stage == "train" else 0


def _how_it_ended(unfinished: Run) -> str:
    """A phrase such as "was killed", to follow the run's name in a sentence."""
    return _UNFINISHED.get(unfinished.ending.status, "is not known to have finished")


# Where the time changed


def _notable(a: Mapping[Any, float], b: Mapping[Any, float], least: float) -> list[Change]:
    """The changes of more than `least`, the largest first."""
    changes = (Change(name, a.get(name), b.get(name)) for name in {**a, **b})
    return sorted((c for c in changes if abs(c.difference) > least), key=lambda c: -abs(c.difference))


def _bucket_changes(a: TimeBudget | None, b: TimeBudget | None) -> list[Change]:
    if a is None or b is None:
        return []
    return _notable(a.seconds, b.seconds, max(_NOTABLE_BUCKET_S, NOTABLE_CHANGE * min(a.total_s, b.total_s)))


def _profile_changes(a: Waterfall | None, b: Waterfall | None) -> dict[str, list[Change]]:
    """Changes in ms a batch, by kind and module. Empty unless both runs have traces, and both or neither mark steps."""
    if a is None or b is None or (a.profile.steps is None) != (b.profile.steps is None):
        return {}
    least_ms = NOTABLE_CHANGE * max(a.batch_ms, b.batch_ms)
    a_ms, b_ms = (
        {module.name: run.ms_per_batch(module.ms, module.name) for module in run.profile.modules} for run in (a, b)
    )
    modules = _notable(a_ms, b_ms, least_ms)
    # A parent is left out if one of its children accounts for its change.
    children_ms = defaultdict(list)
    for change in modules:
        children_ms[change.name.rpartition(".")[0]].append(change.difference)
    modules = [c for c in modules if not any(abs(c.difference - ms) < least_ms for ms in children_ms[c.name])]
    return {"kinds": _notable(_ms_by_kind(a), _ms_by_kind(b), least_ms), "modules": modules}


def _ms_by_kind(waterfall: Waterfall) -> dict[str, float]:
    """Milliseconds a batch by kind. Idle time is the rest of an untraced batch, since the profiler slows the host."""
    traced = waterfall.profile.kinds_ms
    kinds: dict[str, float] = {kind: waterfall.ms_per_batch(ms) for kind, ms in traced.items() if kind != "idle"}
    return {**kinds, "idle": max(0.0, waterfall.batch_ms - sum(kinds.values()))}


# Which lines changed


def _line_changes(a: Run, b: Run) -> list[LineChange] | None:
    """The largest change is first. None unless both runs have stacks, and batches to share their cost among."""
    a_sample_ms, b_sample_ms = _ms_a_sample(a), _ms_a_sample(b)
    if not (a_sample_ms and b_sample_ms):
        return None
    # A line must not seem gone or new just because one run has no cost for its bucket, or no samples of its workers.
    buckets = idle_shares(a).keys() & idle_shares(b).keys()
    if note_on_workers(a) or note_on_workers(b):
        buckets -= {"data", "evaluation"}

    def differs(ms: Change, scale: float) -> bool:
        """Whether B's cost is not `scale` times A's. A count of samples varies by at most its square root."""
        low, high = sorted([scale * (ms.a or 0.0), ms.b or 0.0])
        noise_ms = _LINE_DEVIATIONS * math.sqrt(high * (scale * a_sample_ms + b_sample_ms))
        least_ms = NOTABLE_CHANGE * max(scale * a.batch_ms, b.batch_ms)
        return high - low > max(noise_ms, least_ms, _NOTABLE_LINE_CHANGE * high)

    changes = []
    for change in _matched_lines(a, b, buckets):
        # On a busier machine every line takes longer, so a line's share of the batch must have changed too. That
        # cannot be asked of a line that is most of the batch, since the batch follows it.
        is_most = (change.ms.a or 0.0) > a.batch_ms / 2 and (change.ms.b or 0.0) > b.batch_ms / 2
        if differs(change.ms, 1.0) and (is_most or differs(change.ms, b.batch_ms / a.batch_ms)):
            changes.append(change)
    return sorted(changes, key=lambda change: -abs(change.ms.difference))


def _ms_a_sample(run: Run) -> float:
    """What one sample adds to a line's cost for a batch. Zero if the run cannot give such a cost."""
    main = [stack for stack in run.stacks if stack.process == "main"]
    samples = sum(stack.samples for stack in main)
    if not (samples and run.time_budget and run.batch_ms):
        return 0.0
    return 1e3 * sum(stack.seconds for stack in main) / samples / run.batches


def _matched_lines(a: Run, b: Run, buckets: Collection[Bucket]) -> list[LineChange]:
    """Every line of either run, with its match in the other.

    An edit shifts line numbers, and a copy of the script has another folder or name. So lines match if they are in
    functions of one name and have a call or their number in common. The most alike are matched first.
    """
    a_lines, b_lines = _lines_by_place(a, buckets), _lines_by_place(b, buckets)
    candidates = []
    for (old, old_line), (new, new_line) in itertools.product(a_lines.items(), b_lines.items()):
        if old.function == new.function:
            likeness = _likeness(_seconds_by_call(a, old_line), _seconds_by_call(b, new_line))
            if likeness or old.line == new.line:
                candidates.append(((file_name(old.file) == file_name(new.file), likeness), old, new))

    def change(old: HotLine | None, new: HotLine | None, line: HotLine) -> LineChange:
        a_ms, b_ms = (1e3 * side.seconds / run.batches if side else None for side, run in [(old, a), (new, b)])
        return LineChange(old, new, line, Change(line.name, a_ms, b_ms))

    changes = []
    for _, old, new in sorted(candidates, key=lambda candidate: candidate[0], reverse=True):
        if old in a_lines and new in b_lines:
            line = b_lines.pop(new)
            changes.append(change(a_lines.pop(old), line, line))
    changes += [change(line, None, line) for line in a_lines.values()]
    return changes + [change(None, line, line) for line in b_lines.values()]


def _lines_by_place(run: Run, buckets: Collection[Bucket]) -> dict[StackFrame, HotLine]:
    """Buckets and processes are merged, since a line is still the same when it moves into the loader's workers."""
    lines: dict[StackFrame, HotLine] = {}
    for line in lines_in(run, buckets)[:_MOST_LINES]:
        lines.setdefault(line.place, HotLine(line.place, [])).stacks.extend(line.stacks)
    return lines


def _seconds_by_call(run: Run, line: HotLine) -> dict[str, float]:
    """The host's time for a batch in each library call of the line, whether or not the device waited."""
    seconds: defaultdict[str, float] = defaultdict(float)
    for stack, _ in line.stacks:
        seconds[stack.inside] += stack.seconds / run.batches
    return seconds


def _likeness(a: Mapping[str, float], b: Mapping[str, float]) -> float:
    """From 0 for lines with no call in common to 1 for those with the same time in each."""
    common = sum(min(seconds, b.get(call, 0.0)) for call, seconds in a.items())
    return common and common / (sum(a.values()) + sum(b.values()) - common)


# Gates


def parse_gate(argument: str) -> tuple[str, float]:
    """Turn `METRIC=RATIO` into a figure's name and its lowest ratio. METRIC may also be the figure's logged key."""
    name, _, ratio = argument.rpartition("=")
    try:
        fail_below = float(ratio)
    except ValueError:
        fail_below = math.nan
    if not name or not 0 < fail_below < math.inf:
        raise ReportError(f"--fail-below takes METRIC=RATIO, such as samples_per_s=0.95, not {argument!r}.")
    logged = recognise(name)
    by_key = {figure.key.format(i=logged and logged.card): metric for metric, figure in FIGURES.items() if figure.key}
    metric = by_key.get(logged.name, name) if logged and not logged.stage else name.strip()
    choices = [metric for metric, figure in FIGURES.items() if figure.better]
    if metric not in choices:
        raise ReportError(f"--fail-below has no metric {name!r}. Choose from {', '.join(choices)}.")
    return metric, fail_below


def _check_gates(metrics: list[str], a: Diagnosis, b: Diagnosis) -> None:
    """Raise if the two runs cannot decide a gate, because such a gate must not pass."""
    # An unfinished baseline has valid rates, but not a valid duration.
    for run in [b.run, a.run] if "duration_s" in metrics else [b.run]:
        if run.ending.is_unfinished:
            raise ReportError(f"{run.path} {_how_it_ended(run)}, so no gate can pass.")
    _check_is_the_job_meant(a.run, b.run)
    is_shorter = b.summary.get("steps", 0) < a.summary.get("steps", 0)
    if is_shorter and not b.run.ending.status:
        raise ReportError(
            f"{b.run.path} records no end and stops before {a.run.path} does, so its job may have failed and no gate "
            "can pass."
        )
    if is_shorter and "duration_s" in metrics:
        raise ReportError(
            f"{b.run.path} has fewer steps than {a.run.path}, so its duration_s proves nothing. Gate on "
            "goodput or wall_clock_batches_per_s."
        )
    for metric in metrics:
        for side in (a, b):
            if metric not in side.summary:
                has = ", ".join(name for name in side.summary if FIGURES[name].better) or "none"
                raise ReportError(f"{side.run.path} has no {metric} to gate on. It has: {has}.")
            if metric != "tflops" and _is_above_peak(side, metric):  # A wrong peak does not touch the rate itself.
                raise ReportError(f"{side.run.path} has an MFU or HFU {ABOVE_PEAK}. Gate on tflops or a rate.")


def _check_is_the_job_meant(a: Run, b: Run) -> None:
    """Raise if B may be an earlier run than the one meant, as when the newest job died before it wrote any files."""
    baseline, judged = (run.unread_description or run.description for run in (a, b))
    to_insist = f" To gate on the older run, give {b.path}." if b.was_picked else ""
    if b.later_attempt:
        raise ReportError(f"No gate can pass on {b.path}. {b.later_attempt}{to_insist}")
    is_copy = baseline.started is not None and (baseline.run, baseline.started) == (judged.run, judged.started)
    if is_copy or _source(a).samefile(_source(b)):
        raise ReportError(f"{b.path} holds the same run as {a.path}, so no gate can pass. Did the second job start?")
    if b.was_picked and (judged.call_started or judged.ended or math.inf) < (baseline.started or 0):
        raise ReportError(f"{b.path} is older than {a.path}, so it may not be the job that was meant.{to_insist}")


def _source(run: Run) -> Path:
    """The path that identifies a run. For a metrics.csv that is its folder, since both paths mean the same run."""
    return run.path.parent if run.path.name == CSV else run.path
