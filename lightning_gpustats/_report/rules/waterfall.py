"""Adds to a waterfall what only the rest of the run can tell: what is outside its steps, and why it ends as it does."""

import re
from dataclasses import replace

from lightning_gpustats._format import keys, units
from lightning_gpustats._format.keys import Bucket
from lightning_gpustats._report.read.description import StoredBudget
from lightning_gpustats._report.read.profile import Part, Places, Waterfall
from lightning_gpustats._report.read.run import Run, rises
from lightning_gpustats._report.read.summary import ABOVE_PEAK
from lightning_gpustats._report.rules.lines import BATCH, holding_most, lines_in

# Other hooks, such as those at an epoch's end, are no part of an ordinary batch.
_IN_EACH_BATCH = re.compile(r"on_(?!validation)\w*(?:batch|backward|zero_grad|step|log)\w*$")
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
                f"The counted FLOPs in the trace's {units.duration(waterfall.rest.ms - unseen_ms)} of matmuls make a "
                f"rate {ABOVE_PEAK}, and the last row takes {units.duration(unseen_ms)} from the others."
            )
        return f"Some of the steps have an MFU {ABOVE_PEAK}." if (run.typical.highest(keys.MFU) or 0) > 1 else ""
    if mfu and (mfu > 1 or waterfall.is_from_ordinary_steps):
        rate = "is" if mfu > 1 else "makes a rate inside the steps"
        return f"The MFU of {units.percent(mfu)} {rate} {ABOVE_PEAK}, and the rows end at the matmuls."
    if run.is_bare_trace:
        reason = "a trace alone does not give it"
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
    step_ms, places = waterfall.batch_ms - wait.ms, Places()
    for bucket in BATCH:
        if bucket != "training":
            shares = (
                _hooks(run, budget) if bucket == "hooks" else _by_line(bucket, _share(bucket, run, budget), run, budget)
            )
            places |= {place: step_ms * share for place, share in shares.items()}
    # The budget also has the waits at the edges of epochs, so it may hold more than an ordinary batch's wait.
    return wait.at(places, max(wait.ms, sum(places.values())))


def _share(bucket: Bucket, run: Run, budget: StoredBudget) -> float:
    """The bucket's seconds for each second of training: after warm-up if the rows have them, or else overall."""
    own_s, training_s = (
        sum(rise for rise in rises(run.settled.values(keys.BUCKET_KEYS[name])) if rise > 0)
        for name in (bucket, "training")
    )
    return own_s / training_s if training_s else budget.seconds[bucket] / budget.seconds["training"]


def _hooks(run: Run, budget: StoredBudget) -> Places:
    """Each hook's seconds for each second of training. A plain loop's hooks may have no names."""
    training_s = budget.seconds["training"]
    named = {hook.name: hook.seconds / training_s for hook in budget.hooks if _IN_EACH_BATCH.search(hook.name)}
    return named if budget.hooks else _by_line("hooks", _share("hooks", run, budget), run, budget)


def _by_line(bucket: Bucket, share: float, run: Run, budget: StoredBudget) -> Places:
    """A bucket's share, split between the lines that hold most of it and the rest."""
    bucket_s = budget.seconds[bucket]
    # In a plain loop, all loading is inside the line that iterates over the loader.
    lines = holding_most(lines_in(run, [bucket], lambda stack: "DataLoader" not in stack.inside), bucket_s)
    places = {line.name: share * line.seconds / bucket_s for line in lines}
    return places | {f"the rest of {bucket}" if lines else bucket: share - sum(places.values())}
