"""`memory-headroom`: a larger batch would fit."""

import math
from typing import NamedTuple

from lightning_gpustats._format import keys, units
from lightning_gpustats._report.allocator import fits_safely
from lightning_gpustats._report.fit import ScalableStep
from lightning_gpustats._report.read.run import Run
from lightning_gpustats._report.read.traced_step import TracedStep
from lightning_gpustats._report.rules.finding import MEMORY_TRACER, NOT_APPLICABLE, Finding, Outcome, Unchecked, needs

#: A trace shows less than the allocator sees, so the step must fit in this share of the available memory.
HEADROOM_TARGET_SHARE = 0.97
#: The advice is at least this many times the present batch size, and at most that many.
HEADROOM_GROWTH, HEADROOM_MOST_GROWTH = 1.5, 16
#: A larger batch is padded to a longer sample than any so far. Samples whose shapes vary get this much more room.
UNSEEN_SHAPES = 2
#: What is held between steps is growing if its floor has risen by this much.
GROWTH_MIB = 16
_NEXT_TRY = 0.97
#: The allocator rounds sizes, so its peak may be this much above that of a trace of the same step.
_SAME_PEAK = 1.01


class _LargestSample(NamedTuple):
    #: How many times the traced sample's memory is allowed for each one.
    scale: float
    shapes_vary: bool


_STOPS_HERE = f"More may fit: this advice stops at {HEADROOM_MOST_GROWTH} times the batch size."
_EXPANDABLE = "Near the limit, PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True keeps the allocator's gaps small."


def memory_headroom(run: Run) -> Outcome:
    if run.is_on_gpu is False or run.stage != "train" or run.oom_reports or _is_growing(run):
        return NOT_APPLICABLE
    trace, capacity = run.trace, run.capacity_mib
    if trace is not None and capacity is None:
        return Unchecked("the card's size is not in the run's files")
    if trace is None or capacity is None:
        return needs(MEMORY_TRACER, run)
    loader_size = run.description.loader_setting("batch_size")
    # The tracer takes a batch's first dimension, which is something else for graphs and for time-major sequences.
    if not trace.batch_size or trace.batch_size > (loader_size or math.inf):
        return Unchecked("the traced batch's first dimension is not its size")
    step = ScalableStep(trace, autocasts=run.description.precision.endswith("mixed")) if trace.events else None
    if step is None or not step.most_growing_mib:
        return Unchecked("the trace shows no memory that depends on the batch")

    present = loader_size or trace.batch_size
    sample = _largest_sample(run, trace, step)
    per_sample = sample.scale / trace.batch_size
    size_cap, why_capped = min(
        (HEADROOM_MOST_GROWTH * present, _STOPS_HERE),
        (run.description.loader_setting("samples") or math.inf, "That is all the samples that this rank has."),
    )
    room = HEADROOM_TARGET_SHARE * capacity
    size = int(min(size_cap, _round_batch_size(step.largest_scale(room) / per_sample)))
    while size >= HEADROOM_GROWTH * present and not fits_safely(step.requests(size * per_sample), room * units.MIB):
        size = _round_batch_size(size * _NEXT_TRY)
    if size < HEADROOM_GROWTH * present:
        return NOT_APPLICABLE  # A full card is not a check that passed.

    fullest = step.fullest(size * per_sample)
    peak, per_sample_mib = fullest.peak_at(size * per_sample), fullest.growing_mib * per_sample
    return Finding(
        "info",
        "A larger batch would fit",
        f"Of {units.memory(capacity)}, a batch of {trace.batch_size:,} takes {units.memory(trace.peak_mib)}. One of "
        f"{size:,} would take {units.memory(peak)}: {units.memory(fullest.fixed_mib)}, plus "
        f"{units.memory(per_sample_mib)} a sample." + (_varying_shapes(per_sample_mib) if sample.shapes_vary else ""),
        {
            "batch_size": trace.batch_size,
            "estimated_batch_size": size,
            "fixed_mib": fullest.fixed_mib,
            "per_sample_mib": per_sample_mib,
            "peak_mib": trace.peak_mib,
            "estimated_peak_mib": peak,
            "capacity_mib": capacity,
        },
        _advice(run, size, sample, why_capped if size == size_cap else None),
    )


def _advice(run: Run, size: int, sample: _LargestSample, why_capped: str | None) -> list[str]:
    description = run.description
    condition = "on your longest samples" if sample.shapes_vary else "if samples keep their shapes"
    adjustment = "retune the learning rate"
    if description.accumulation > 1:
        adjustment = f"lower {description.wording.accumulation} from {description.accumulation} to match"
    advice = [f"Try a batch_size of up to {size} {condition}, and {adjustment}."]
    if why_capped:
        advice.append(why_capped)
    elif not description.has_expandable_segments:
        advice.append(_EXPANDABLE)
    return [*advice, "Check the gain with `lightning-gpustats compare`: a GPU that is already busy gets little faster."]


def _largest_sample(run: Run, trace: TracedStep, step: ScalableStep) -> _LargestSample:
    """The traced batch need not be the largest. Later ones show in their shapes, and in the allocator's own peak."""
    highest = run.latest_attempt.highest(run.own_card_key(keys.TORCH_PEAK)) or 0.0
    measured = step.largest_scale(highest) if highest > _SAME_PEAK * trace.peak_mib else 1.0
    smallest, largest = run.description.sample_elements
    if not largest:  # Older runs have only their traces' shapes.
        sizes = [other.sample_elements for other in run.traces]
        smallest, largest = min(sizes), max(sizes)
    if smallest == largest or not trace.sample_elements:
        return _LargestSample(measured, shapes_vary=False)
    return _LargestSample(UNSEEN_SHAPES * max(measured, largest / trace.sample_elements), shapes_vary=True)


def _varying_shapes(allowed_mib: float) -> str:
    return (
        f" Shapes vary, and the largest sample so far needs about {units.memory(allowed_mib / UNSEEN_SHAPES)}. This "
        f"assumes that none needs over {UNSEEN_SHAPES} times that."
    )


def _is_growing(run: Run) -> bool:
    """This needs less evidence than the leak rule, since wrong advice would end a run."""
    held = run.latest_attempt.values(run.own_card_key(keys.TORCH_ALLOCATED))
    held = held or [trace.start_mib for trace in run.traces if trace.start_mib is not None]
    part = max(1, len(held) // 4)
    latest, middle = held[-part:], held[(len(held) - 1) // 2 :][:part]
    return bool(held) and min(latest) - min(middle) > GROWTH_MIB


def _round_batch_size(size: float) -> int:
    """Down to a multiple of a power of two, giving up at most a thirty-second."""
    if size < 64:
        return max(0, int(size))
    unit = 2 ** (int(math.log2(size)) - 5)
    return int(size // unit * unit)
