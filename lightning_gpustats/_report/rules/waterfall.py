"""Adds to a waterfall what only the rest of the run can tell: what is outside its steps, and why it ends as it does."""

import re
from dataclasses import replace

from lightning_gpustats._format import keys, units
from lightning_gpustats._format.keys import Bucket
from lightning_gpustats._report.read.description import StoredBudget
from lightning_gpustats._report.read.profile import Part, Places, Waterfall, scale_to_fit
from lightning_gpustats._report.read.run import Run
from lightning_gpustats._report.read.summary import ABOVE_PEAK
from lightning_gpustats._report.rules.lines import BATCH, holding_most, lines_in
from lightning_gpustats._report.rules.loading import budget_gains

# Other hooks, such as those at an epoch's end, are no part of an ordinary batch.
_IN_EACH_BATCH = re.compile(r"on_(?!validation)\w*(?:batch|backward|zero_grad|step|log)\w*$")
_LOADER: tuple[Bucket, ...] = ("data", "transfer")
_OTHERS = tuple(bucket for bucket in BATCH if bucket not in ("training", *_LOADER))
_NOTABLE_UNSEEN_SHARE = 0.005


def explained_waterfall(run: Run) -> Waterfall | None:
    if (waterfall := run.waterfall) is None:
        return None
    parts = dict(waterfall.parts)
    if "outside_steps" in parts:
        parts["outside_steps"] = _with_places(parts["outside_steps"], run, waterfall)
    return replace(waterfall, parts=parts, note=_note(run, waterfall))


def _note(run: Run, waterfall: Waterfall) -> str:
    mfu = run.typical.over_time(keys.MFU)
    if waterfall.rest.name == "mfu":
        if (unseen_ms := waterfall.unseen_matmuls_ms) >= _NOTABLE_UNSEEN_SHARE * waterfall.batch_ms:
            return (
                f"The last row takes {units.duration(unseen_ms)} from the others, since the counted FLOPs in the "
                f"trace's {units.duration(waterfall.rest.ms - unseen_ms)} of matmuls make a rate {ABOVE_PEAK}."
            )
        return f"Some of the steps have an MFU {ABOVE_PEAK}." if (run.typical.highest(keys.MFU) or 0) > 1 else ""
    if run.is_bare_trace:
        reason = "a trace alone does not give it"
    elif mfu and mfu > 1:
        reason = f"an MFU of {units.percent(mfu)} is {ABOVE_PEAK}"
    elif mfu and waterfall.is_from_ordinary_steps:
        reason = f"an MFU of {units.percent(mfu)} needs a rate inside the steps that is {ABOVE_PEAK}"
    elif mfu:
        reason = "no batch was timed without the profiler"
    elif run.typical.over_time(keys.TFLOPS):
        reason = "the device has no known peak"
    else:
        reason = "the run logged no FLOPs"
    return f"The rows end at the matmuls and not at the MFU, since {reason}."


def _with_places(wait: Part, run: Run, waterfall: Waterfall) -> Part:
    if not waterfall.is_from_ordinary_steps:
        return wait.at({"DataLoader": 1}, 1)
    if (budget := run.time_budget) is None or not budget.seconds["training"]:
        return wait
    step_ms, seconds = waterfall.batch_ms - wait.ms, _seconds_after_warm_up(run, budget)
    places = Places()
    # The budget also has the waits at the edges of epochs, so it may hold more than an ordinary batch's wait. The
    # loader's part is fitted first, which gives the figure that `input-bound` gives.
    for buckets in (_LOADER, _OTHERS):
        found = Places()
        for bucket in buckets:
            if bucket == "hooks" and budget.hooks:
                found |= _by_hook(step_ms, budget)
            else:
                found |= _by_line(bucket, step_ms * seconds[bucket] / seconds["training"], run, budget)
        scale = scale_to_fit(sum(found.values()), max(0.0, wait.ms - sum(places.values())))
        places |= {place: scale * ms for place, ms in found.items()}
    return wait.at(places, wait.ms or 1.0)


def _seconds_after_warm_up(run: Run, budget: StoredBudget) -> dict[Bucket, float]:
    """Each bucket's seconds. They are those of the whole run if the rows have no running totals."""
    if not (gains := budget_gains(run)):
        return budget.seconds
    return {bucket: sum(gain[key] for gain in gains) for bucket, key in keys.BUCKET_KEYS.items()}


def _by_hook(step_ms: float, budget: StoredBudget) -> Places:
    hooks = (hook for hook in budget.hooks if _IN_EACH_BATCH.search(hook.name))
    return {hook.name: step_ms * hook.seconds / budget.seconds["training"] for hook in hooks}


def _by_line(bucket: Bucket, ms: float, run: Run, budget: StoredBudget) -> Places:
    """A bucket's time, split between the lines that hold most of it and the rest."""
    bucket_s = budget.seconds[bucket]
    # In a plain loop, all loading is inside the line that iterates over the loader.
    lines = holding_most(lines_in(run, [bucket], lambda stack: "DataLoader" not in stack.inside), bucket_s)
    places = {line.name: ms * line.seconds / bucket_s for line in lines}
    return places | {f"the rest of {bucket}" if lines else bucket: ms - sum(places.values())}
