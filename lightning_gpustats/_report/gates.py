"""`compare --fail-below`: reads its gates, and refuses those that two runs cannot decide."""

import math
from pathlib import Path
from typing import NamedTuple

from lightning_gpustats._report.diagnosis import Diagnosis
from lightning_gpustats._report.errors import ReportError
from lightning_gpustats._report.read.locate import CSV
from lightning_gpustats._report.read.run import Run
from lightning_gpustats._report.read.spellings import recognise
from lightning_gpustats._report.read.summary import FIGURES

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
