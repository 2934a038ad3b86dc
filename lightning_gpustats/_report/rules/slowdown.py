"""`slowdown`: batches take longer as the run goes on, for the same work."""

import statistics

from lightning_gpustats._format import keys, units
from lightning_gpustats._report.read.run import Run
from lightning_gpustats._report.read.windows import LoggedWindow, WindowSeries
from lightning_gpustats._report.rules.finding import (
    FEWEST_BATCHES,
    GPU_STATS,
    TOO_SHORT,
    Finding,
    Loss,
    Outcome,
    needs,
    speedup_without,
)

SLOWDOWN_RATIO = 1.25
SLOWDOWN_MS = 2.0
SLOWDOWN_LOST_S = 1.0
# The start and the end are each a quarter of the run, and at least two windows, since one may be a hiccup.
_FEWEST_WINDOWS = 2

_PARTS = {
    keys.INTER_STEP: "the time between steps",
    keys.FORWARD: "forward",
    keys.BACKWARD: "backward",
    keys.OPTIMIZER: "the optimizer",
}
_KEPT_HISTORY = (
    "Look for something that grows with each step and is used in the next: a list, a cache, a metric that is never "
    "reset, or a loss or hidden state kept without .detach()."
)


def slowdown(run: Run) -> Outcome:
    if not any(window.batch_ms for window in run.windows.all):
        return needs(GPU_STATS, run, keys.INTRA_STEP)
    latest = set(map(id, run.latest_attempt.all))  # A resume may be on other hardware, or with other settings.
    windows = [window for window in run.settled.all if id(window) in latest and window.batch_ms]
    size = max(_FEWEST_WINDOWS, len(windows) // 4)
    start, end = WindowSeries(windows[:size]), WindowSeries(windows[-size:])
    if len(windows) < 2 * size or start.batches + end.batches < 2 * FEWEST_BATCHES:
        return TOO_SHORT
    # Longer sequences or an unfrozen backbone make batches slower because they hold more work.
    growth = max(1.0, _work(end.all) / usual_work) if (usual_work := _work(start.all)) else 1.0
    start_ms, end_ms = (sorted(window.batch_ms or 0.0 for window in part.all) for part in (start, end))
    before_ms, after_ms = statistics.median_high(start_ms), statistics.median_low(end_ms)
    expected_ms = before_ms * growth
    # The middle halves of the two must not overlap, or the difference could be noise.
    is_clear = end_ms[size // 4] > growth * start_ms[-1 - size // 4]
    if not is_clear or after_ms < max(SLOWDOWN_RATIO * expected_ms, expected_ms + SLOWDOWN_MS):
        return None
    lost_s = sum(window.batches * _excess_ms(window, before_ms, usual_work) for window in windows) / 1e3
    if lost_s / run.log.share_read < SLOWDOWN_LOST_S:
        return None
    rises = {key: (end.per_batch(key) or 0.0) - (start.per_batch(key) or 0.0) for key in _PARTS if key in run.keys}
    part = next((key for key, rise in rises.items() if rise > (after_ms - before_ms) / 2), None)
    return Finding(
        "warning",
        "Batches get slower as the run goes on",
        f"A batch took {units.duration(before_ms)} up to step {start.all[-1].step:,}, and {units.duration(after_ms)} "
        f"by step {end.all[-1].step:,}."
        + (f" Its work grew by only {units.percent(growth - 1)}." if growth > 1.02 else "")
        + (f" Most of the rise is in {_PARTS[part]}." if part else ""),
        {"first_ms": before_ms, "last_ms": after_ms, "part": _PARTS[part] if part else None},
        _advice(run, start, end, part),
        Loss(lost_s / run.log.share_read, speedup_without(lost_s / WindowSeries(windows).seconds)),
    )


def _work(windows: list[LoggedWindow]) -> float:
    """The median FLOPs of a batch. Zero without MFUMonitor."""
    known = [window.metrics[keys.FLOPS_PER_BATCH] for window in windows if keys.FLOPS_PER_BATCH in window.metrics]
    return statistics.median(known) if known else 0.0


def _excess_ms(window: LoggedWindow, usual_ms: float, usual_work: float) -> float:
    return (window.batch_ms or 0.0) - usual_ms * (max(1.0, _work([window]) / usual_work) if usual_work else 1.0)


def _advice(run: Run, start: WindowSeries, end: WindowSeries, part: str | None) -> list[str]:
    clock = run.own_card_key(keys.SM_CLOCK)
    first_mhz, last_mhz = start.over_time(clock), end.over_time(clock)
    if part == keys.INTER_STEP:
        advice = [
            "Check whether the data has outgrown the disk's cache, and whether a hook or a logger works through all "
            "that it has gathered so far."
        ]
    elif first_mhz and last_mhz and first_mhz > 1.1 * last_mhz:
        return [f"The card's clock fell from {first_mhz:,.0f} to {last_mhz:,.0f} MHz: check its cooling and power cap."]
    else:
        advice = [_KEPT_HISTORY]
    advice.append("Check whether another job has begun to use the machine.")
    if keys.FLOPS_PER_BATCH not in run.keys:
        advice.append("If later batches hold more work, this is no fault. With MFUMonitor() the report can tell.")
    return advice
