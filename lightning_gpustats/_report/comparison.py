"""`compare --fail-below`: reads its gates, and refuses those that two runs cannot decide.

Which kinds of work and which modules take another time in run B than in run A.

What changed between two runs.
"""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from lightning_gpustats._format import units
from lightning_gpustats._report.diagnosis import JSON_FORMAT_VERSION, Diagnosis
from lightning_gpustats._report.errors import ReportError
from lightning_gpustats._report.read.locate import CSV
from lightning_gpustats._report.read.run import Run
from lightning_gpustats._report.read.spellings import recognise
from lightning_gpustats._report.read.summary import FIGURES, PHASES
from lightning_gpustats._report.read.waterfall import Waterfall
from lightning_gpustats._report.rules.catalogue import TRACE_RULES

_UNFINISHED = {
    "failed": "ended with an exception",
    "killed": "was killed",
    "interrupted": "was interrupted",
    "running": "has not finished",
}


class Gate(NamedTuple):
    metric: str
    lowest_ratio: float


def parse_gate(argument: str) -> Gate:
    name, _, ratio = argument.rpartition("=")
    try:
        lowest = float(ratio)
    except ValueError:
        lowest = math.nan
    if not name or not 0 < lowest < math.inf:
        raise ReportError(f"--fail-below takes METRIC=RATIO, such as samples_per_s=0.95, not {argument!r}.")
    logged = recognise(name)
    by_key = {figure.key.format(i=logged and logged.card): metric for metric, figure in FIGURES.items() if figure.key}
    metric = by_key.get(logged.name, name) if logged and not logged.stage else name.strip()
    gated = [metric for metric, figure in FIGURES.items() if figure.better]
    if metric not in gated:
        raise ReportError(f"--fail-below has no metric {name!r}. Choose from {', '.join(gated)}.")
    return Gate(metric, lowest)


def check_gates(gates: list[Gate], a: Diagnosis, b: Diagnosis) -> None:
    """Raises for a gate that cannot be checked, since it must not pass."""
    # An unfinished baseline has valid rates, but not a valid duration.
    gates_duration = any(gate.metric == "duration_s" for gate in gates)
    for run in [b.run] * bool(gates) + [a.run] * gates_duration:
        if run.ending.is_unfinished:
            raise ReportError(f"{run.path} {how_it_ended(run)}, so no gate can pass.")
    if gates:
        _check_is_the_job_meant(a.run, b.run)
    is_shorter = (b.summary.get("steps") or 0) < (a.summary.get("steps") or 0)
    if gates and is_shorter and not b.run.ending.status:
        raise ReportError(
            f"{b.run.path} records no end and stops before {a.run.path} does, so its job may have failed and no gate "
            "can pass."
        )
    if gates_duration and is_shorter:
        raise ReportError(
            f"{b.run.path} has fewer steps than {a.run.path}, so its duration_s proves nothing. Gate on "
            "goodput or wall_clock_batches_per_s."
        )
    for gate in gates:
        for side in (a, b):
            if gate.metric not in side.summary:
                has = ", ".join(name for name in side.summary if FIGURES[name].better) or "none"
                raise ReportError(f"{side.run.path} has no {gate.metric} to gate on. It has: {has}.")


def _check_is_the_job_meant(a: Run, b: Run) -> None:
    """A job that dies early enough leaves nothing, and its path then leads to an earlier run."""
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
    """A logger's CSV file stands for its folder."""
    return run.path.parent if run.path.name == CSV else run.path


def how_it_ended(unfinished: Run) -> str:
    """The words that follow the run's name."""
    return _UNFINISHED.get(unfinished.ending.status, "is not known to have finished")


#: Smaller changes than this share of the longer batch are noise.
NOTABLE_SHARE = 0.02


class TimeChange(NamedTuple):
    """Milliseconds a batch. None for a module that one run lacks."""

    name: str
    a: float | None
    b: float | None

    @property
    def ms(self) -> float:
        return (self.b or 0.0) - (self.a or 0.0)


class ProfileChanges(NamedTuple):
    """Only what changed notably, the largest change first."""

    kinds: list[TimeChange]
    modules: list[TimeChange]

    def as_json(self) -> dict[str, Any]:
        return {
            group: [{"name": change.name, "a_ms": change.a, "b_ms": change.b} for change in changes]
            for group, changes in self._asdict().items()
        }


def profile_changes(a: Waterfall | None, b: Waterfall | None) -> ProfileChanges | None:
    if a is None or b is None or (a.profile.steps is None) != (b.profile.steps is None):
        return None
    least_ms = NOTABLE_SHARE * max(a.batch_ms, b.batch_ms)
    modules = _changes(_modules(a), _modules(b), least_ms)
    # A module whose change is one child's says nothing new.
    by_parent: dict[str, list[float]] = {}
    for change in modules:
        by_parent.setdefault(change.name.rpartition(".")[0], []).append(change.ms)
    telling = [c for c in modules if not any(abs(c.ms - ms) < least_ms for ms in by_parent.get(c.name, ()))]
    return ProfileChanges(_changes(_kinds(a), _kinds(b), least_ms), telling)


def _kinds(waterfall: Waterfall) -> dict[str, float]:
    kinds: dict[str, float] = {
        kind: waterfall.ms_per_batch(ms) for kind, ms in waterfall.profile.kinds_ms.items() if kind != "idle"
    }
    return {**kinds, "idle": max(0.0, waterfall.batch_ms - sum(kinds.values()))}


def _modules(waterfall: Waterfall) -> dict[str, float]:
    return {module.name: waterfall.ms_per_batch(module.ms) for module in waterfall.profile.modules}


def _changes(a: dict[str, float], b: dict[str, float], least_ms: float) -> list[TimeChange]:
    changes = (TimeChange(name, a.get(name), b.get(name)) for name in {**a, **b})
    return sorted((change for change in changes if abs(change.ms) >= least_ms), key=lambda change: -abs(change.ms))


# Smaller changes are shown without being called better or worse.
NOTABLE_CHANGE = 0.02
NOTABLE_PHASE_MS = 0.1
NOTABLE_BUCKET_S = 0.1

_SPEEDS = ("tokens_per_s", "samples_per_s", "batches_per_s")
_RISE_WITH_LOAD = ("power_w", "temperature_c")
_GROW_WITH_LENGTH = ("duration_s", "energy_j")
_BUCKETS_NAMED = 3


class Change(NamedTuple):
    metric: str
    a: float | None
    b: float | None

    @property
    def ratio(self) -> float | None:
        """Below 1 if B is worse: B over A, or A over B where less is better. None if it has no finite value."""
        if self.a is None or self.b is None:
            return None
        top, bottom = (self.a, self.b) if FIGURES[self.metric].better == "lower" else (self.b, self.a)
        return 1.0 if top == bottom else top / bottom if bottom else None

    @property
    def judgement(self) -> str:
        better = FIGURES[self.metric].better
        if self.a is None or self.b is None or not better or abs(self.b - self.a) <= NOTABLE_CHANGE * self.a:
            return ""
        if self.metric in PHASES and abs(self.b - self.a) < NOTABLE_PHASE_MS:
            return ""
        return "better" if (self.b > self.a) == (better == "higher") else "worse"


class BucketChange(NamedTuple):
    bucket: str
    a_s: float
    b_s: float

    @property
    def shown(self) -> str:
        return f"{'+' if self.b_s > self.a_s else '-'}{units.seconds(abs(self.b_s - self.a_s))}"


@dataclass
class Comparison:
    a: Diagnosis
    b: Diagnosis
    gates: list[Gate]

    def __post_init__(self) -> None:
        if self.a.run.stage != self.b.run.stage:
            raise ReportError(f"A is a {self.a.run.stage} run and B a {self.b.run.stage} run: they cannot be compared.")
        check_gates(self.gates, self.a, self.b)

    def change(self, metric: str) -> Change:
        return Change(metric, self.a.summary.get(metric), self.b.summary.get(metric))

    @property
    def changes(self) -> list[Change]:
        return [self.change(metric) for metric in FIGURES if metric in self.a.summary or metric in self.b.summary]

    def judgement(self, change: Change) -> str:
        """Whether B is "better" or "worse". Empty where the change is small or only follows from another."""
        if change.metric in _GROW_WITH_LENGTH and not self._did_the_same_steps:
            return ""
        # An idle card is cool and draws little. That is no gain, and the reverse is no loss.
        loads = {self.change(metric).judgement for metric in (*_SPEEDS, "gpu_utilization_pct", "goodput")}
        if change.metric in _RISE_WITH_LOAD and loads - {"", change.judgement}:
            return ""
        return change.judgement

    @property
    def _did_the_same_steps(self) -> bool:
        steps = self.change("steps")
        return steps.a == steps.b and not (self.a.run.ending.is_unfinished or self.b.run.ending.is_unfinished)

    @property
    def changed_buckets(self) -> list[BucketChange]:
        """The buckets of the time budget that changed notably, the largest change first."""
        a, b = self.a.run.time_budget, self.b.run.time_budget
        if a is None or b is None:
            return []
        least_s = max(NOTABLE_BUCKET_S, NOTABLE_CHANGE * min(a.total_s, b.total_s))
        changes = [BucketChange(bucket, a.seconds[bucket], b.seconds[bucket]) for bucket in a.seconds]
        return sorted((c for c in changes if abs(c.b_s - c.a_s) > least_s), key=lambda c: -abs(c.b_s - c.a_s))

    def passes(self, gate: Gate) -> bool:
        ratio = self.change(gate.metric).ratio
        return ratio is None or ratio >= gate.lowest_ratio  # None here means infinitely better.

    @property
    def passed(self) -> bool:
        return all(map(self.passes, self.gates))

    @property
    def findings(self) -> dict[str, list[str]]:
        a, b = self.a, self.b
        # Some rules are silent where nothing was traced.
        unchecked = {*b.unchecked, *TRACE_RULES} - {*b.findings, *b.passed}
        return {
            "new": [rule for rule in b.findings if rule not in a.findings],
            "fixed": [rule for rule in a.findings if rule not in b.findings and rule not in unchecked],
            "remaining": [rule for rule in b.findings if rule in a.findings],
            "unchecked": [rule for rule in a.findings if rule in unchecked],
        }

    @property
    def profile(self) -> ProfileChanges | None:
        """None unless both runs were traced."""
        return profile_changes(self.a.waterfall, self.b.waterfall)

    @property
    def settings(self) -> dict[str, tuple[Any, Any]]:
        """The settings that both runs record, and in which they differ."""
        a, b = _settings(self.a), _settings(self.b)
        return {name: (a[name], b[name]) for name in a if name in b and a[name] != b[name]}

    @property
    def _batch_sizes_if_changed(self) -> tuple[int, int] | None:
        """Samples in one training batch of every replica. Where they differ, batches/s is no measure of speed."""
        a, b = (
            _settings(side).get("batch_size", 0) * (side.run.description.data_parallel_size or 1)
            for side in (self.a, self.b)
        )
        return (a, b) if a and b and a != b and self.a.run.stage == "train" else None

    @property
    def verdict(self) -> str:
        endings = [
            f"{name} {how_it_ended(side.run)}."
            for name, side in (("A", self.a), ("B", self.b))
            if side.run.ending.is_unfinished
        ]
        on_the_clock = self._verdict_on_the_clock
        steady = f"In steady steps, {self._steady_verdict}" if on_the_clock and self._steady_verdict else None
        no_measure = "The two runs have no measure of speed in common."
        return " ".join(filter(None, [*endings, on_the_clock or self._steady_verdict or no_measure, steady]))

    @property
    def _verdict_on_the_clock(self) -> str | None:
        _, a_s, b_s = duration = self.change("duration_s")
        if not (a_s and b_s):
            return None
        steps = self.change("steps")
        if steps.a != steps.b:
            a_steps, b_steps = (units.counted(count or 0, "step") for count in (steps.a, steps.b))
            took = f"B took {units.seconds(b_s)} for {b_steps}, and A {units.seconds(a_s)} for {a_steps}"
        elif duration.judgement:
            how = f"{units.speedup(b_s / a_s)} as long as" if b_s > a_s else f"{1 - b_s / a_s:.0%} less time than"
            took = f"B took {how} A, {units.seconds(b_s)} against {units.seconds(a_s)}"
        else:
            took = f"B took as long as A, within {NOTABLE_CHANGE:.0%}"
        buckets = ", ".join(f"{change.bucket} {change.shown}" for change in self.changed_buckets[:_BUCKETS_NAMED])
        return f"{took}: {buckets}." if buckets else f"{took}."

    @property
    def _steady_verdict(self) -> str | None:
        for metric in _SPEEDS:
            change, basis = self.change(metric), FIGURES[metric].label.lower()
            if metric == "batches_per_s" and change.a and change.b and (sizes := self._batch_sizes_if_changed):
                change = Change(metric, change.a * sizes[0], change.b * sizes[1])
                basis += f" times the job's batch size, which went from {sizes[0]:,} to {sizes[1]:,}"
            if ratio := change.ratio:
                if not change.judgement:
                    return f"B is as fast as A, within {NOTABLE_CHANGE:.0%}, in {basis}."
                if ratio > 1:
                    return f"B is {ratio:.2f}x as fast as A, in {basis}."
                return f"B is {1 - ratio:.0%} slower than A, in {basis}."
        return None

    def as_json(self) -> dict[str, Any]:
        return {
            "format_version": JSON_FORMAT_VERSION,
            "verdict": self.verdict,
            "passed": self.passed,
            "gates": [
                {
                    "metric": gate.metric,
                    "fail_below": gate.lowest_ratio,
                    "ratio": self.change(gate.metric).ratio,
                    "passed": self.passes(gate),
                }
                for gate in self.gates
            ],
            "metrics": {
                change.metric: {"a": change.a, "b": change.b, "ratio": change.ratio} for change in self.changes
            },
            "buckets": {bucket: {"a": a_s, "b": b_s} for bucket, a_s, b_s in self.changed_buckets},
            "settings": {name: {"a": a, "b": b} for name, (a, b) in self.settings.items()},
            "findings": self.findings,
            "profile": self.profile and self.profile.as_json(),
            "a": self.a.as_json(),
            "b": self.b.as_json(),
        }


def _settings(diagnosis: Diagnosis) -> dict[str, Any]:
    description, trace = diagnosis.run.description, diagnosis.run.trace
    settings = {
        "model": description.model,
        "devices": ", ".join(sorted({device.name for device in description.devices})),
        "world_size": description.world_size,
        "strategy": description.strategy,
        "precision": description.precision,
        "tf32": description.tf32.matmul,
        "batch_size": description.loader.batch_size or (trace.batch_size if trace else None),
        "accumulate_grad_batches": description.accumulate_grad_batches if description.exists else None,
        "num_workers": description.loader.num_workers,
        "pin_memory": description.loader.pin_memory,
        **description.known_versions,
    }
    return {name: value for name, value in settings.items() if value not in (None, "")}
