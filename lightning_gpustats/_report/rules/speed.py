"""Rules on the speed of steps: a slowdown over time, padding, precision and low MFU."""

import re
import statistics

from lightning_gpustats._format import keys, units
from lightning_gpustats._report.read.profile import Waterfall
from lightning_gpustats._report.read.run import LoggedWindow, Run, WindowSeries, weighted_mean
from lightning_gpustats._report.rules.finding import (
    FEWEST_BATCHES,
    GPU_STATS,
    NEEDS_RUN_FILES,
    NOT_APPLICABLE,
    TIME_TRACER,
    TOO_SHORT,
    Finding,
    Loss,
    Outcome,
    Unchecked,
    Where,
    needs,
    speedup_without,
    why_no_trace,
)
from lightning_gpustats._report.rules.lines import (
    HotLine,
    PricedStack,
    holding_most,
    lead_with,
    lines_of,
    priced_stacks,
)

SLOWDOWN_RATIO = 1.25
SLOWDOWN_MS = 2.0
SLOWDOWN_LOST_S = 1.0
PADDING_SHARE = 0.25
FP32_SHARE = 0.25
PRECISION_SPEEDUP = 1.1
# The best published runs of large models reach about this.
GOOD_MFU = 0.5
# A low MFU is a fault if one module spends this share of a batch on copies or on kernels that are no matmuls.
MODULE_SHARE = 0.5

_PARTS_OF_A_BATCH = {
    keys.INTER_STEP: "the time between steps",
    keys.FORWARD: "forward",
    keys.BACKWARD: "backward",
    keys.OPTIMIZER: "the optimizer",
}


def slowdown(run: Run) -> Outcome:
    if not any(window.batch_ms for window in run.windows.all):
        return needs(GPU_STATS, run, keys.INTRA_STEP)
    latest = set(map(id, run.latest_attempt.all))  # A resume may be on other hardware, or with other settings.
    windows = [window for window in run.settled.all if id(window) in latest and window.batch_ms]
    # The start and the end are each a quarter of the run, and at least two windows, since one may be a hiccup.
    size = max(2, len(windows) // 4)
    start, end = WindowSeries(windows[:size]), WindowSeries(windows[-size:])
    if len(windows) < 2 * size or start.batches + end.batches < 2 * FEWEST_BATCHES:
        return TOO_SHORT
    # Longer sequences or an unfrozen backbone make batches slower because they hold more work.
    growth = max(1.0, _work(end.all) / usual_work) if (usual_work := _work(start.all)) else 1.0
    start_ms, end_ms = (sorted(window.batch_ms or 0.0 for window in part.all) for part in (start, end))
    before_ms, after_ms = statistics.median_high(start_ms), statistics.median_low(end_ms)
    expected_ms = before_ms * growth
    # The middle halves of the start's times and the end's must not overlap, or the difference could be noise.
    is_clear = end_ms[size // 4] > growth * start_ms[-1 - size // 4]
    if not is_clear or after_ms < max(SLOWDOWN_RATIO * expected_ms, expected_ms + SLOWDOWN_MS):
        return None
    lost_s = sum(window.batches * _excess_ms(window, before_ms, usual_work) for window in windows) / 1e3
    if lost_s / run.log.share_read < SLOWDOWN_LOST_S:
        return None
    rises = {
        key: (end.per_batch(key) or 0.0) - (start.per_batch(key) or 0.0) for key in _PARTS_OF_A_BATCH if key in run.keys
    }
    part = next((key for key, rise in rises.items() if rise > (after_ms - before_ms) / 2), None)
    first_mhz, last_mhz = (quarter.over_time(run.own_card_key(keys.SM_CLOCK)) for quarter in (start, end))
    clocks = (first_mhz, last_mhz) if first_mhz and last_mhz and first_mhz > 1.1 * last_mhz else None
    clocks = None if part == keys.INTER_STEP else clocks  # The card's clock has no part in the time between steps.
    finding = Finding(
        "warning",
        "Batches get slower as the run goes on",
        f"A batch took {units.duration(before_ms)} up to step {start.all[-1].step:,}, and {units.duration(after_ms)} "
        f"by step {end.all[-1].step:,}."
        + (f" Its work grew by only {units.percent(growth - 1)}." if growth > 1.02 else "")
        + (f" Most of the rise is in {_PARTS_OF_A_BATCH[part]}." if part else ""),
        {
            "first_ms": before_ms,
            "last_ms": after_ms,
            "part": _PARTS_OF_A_BATCH[part] if part else None,
            "clock_mhz": clocks and clocks[1],
        },
        _slowdown_advice(run, clocks, part),
        Loss(lost_s / run.log.share_read, speedup_without(lost_s / WindowSeries(windows).seconds)),
    )
    lost_s /= run.log.share_read
    if not (lines := holding_most(_growing_lines(run), lost_s)):
        return finding
    advice = f"That line of {lines[0].place.function} works through more at each step: bound or clear what it reads."
    return lead_with(lines, lost_s, finding, [advice])


def _growing_lines(run: Run) -> list[HotLine]:
    """Each line, priced at the part of its cost that grew.

    A constant cost has its mean step half way through the run, and one that grows from nothing at two thirds.
    """
    first, last = run.windows.all[0].step, run.windows.all[-1].step
    return lines_of(
        PricedStack(stack, seconds * min(1.0, 6 * ((stack.mean_step - first) / max(1, last - first) - 0.5)))
        for stack, seconds in priced_stacks(run)
    )


def _work(windows: list[LoggedWindow]) -> float:
    """The median FLOPs of a batch. Zero without MFUMonitor."""
    known = [window.metrics[keys.FLOPS_PER_BATCH] for window in windows if keys.FLOPS_PER_BATCH in window.metrics]
    return statistics.median(known) if known else 0.0


def _excess_ms(window: LoggedWindow, usual_ms: float, usual_work: float) -> float:
    return (window.batch_ms or 0.0) - usual_ms * (max(1.0, _work([window]) / usual_work) if usual_work else 1.0)


def _slowdown_advice(run: Run, clocks: tuple[float, float] | None, part: str | None) -> list[str]:
    if clocks:
        return [
            f"The card's clock fell from {clocks[0]:,.0f} to {clocks[1]:,.0f} MHz: check its cooling and power cap."
        ]
    if part == keys.INTER_STEP:
        advice = [
            "Check whether the data has outgrown the disk's cache, and whether a hook or a logger works through all "
            "that it has gathered so far."
        ]
    else:
        advice = [
            "Look for something that grows with each step and is used in the next: a list, a cache, a metric that is "
            "never reset, or a loss or hidden state kept without .detach()."
        ]
    advice.append("Check whether another job has begun to use the machine.")
    if keys.FLOPS_PER_BATCH not in run.keys:
        advice.append("If later batches hold more work, this is no fault. With MFUMonitor() the report can tell.")
    return advice


def padding(run: Run) -> Outcome:
    share = run.windows.per_batch(keys.PADDING)
    if share is None:
        return NOT_APPLICABLE
    if run.windows.batches < FEWEST_BATCHES:
        return TOO_SHORT
    if share < PADDING_SHARE:
        return None
    wording = run.description.wording
    advice = [
        f"Batch samples of like length together, with {wording.group_lengths}.",
        f"Or pack several samples into each row, with {wording.pack}.",
    ]
    if (length := _fixed_length(run.typical)) is not None:
        first = (
            f'Every sample is padded to {length:,.0f} tokens: pad to the batch\'s longest, as padding="longest" does.'
        )
        if multiple := run.description.setting("pad_to_multiple_of"):
            first = f"Every sample is padded to {length:,.0f} tokens: lower pad_to_multiple_of from {multiple}."
        advice.insert(0, first)
    else:  # The length may still be fixed, which one row cannot show. If it is, grouping alone would not help.
        advice[0] = f"Pad each batch only to its longest sample, and use {wording.group_lengths}."
    return Finding(
        "warning",
        f"{units.percent(share)} of the tokens are padding",
        "The model works on them as on real tokens, unless it removes them first, and they count in tokens a second "
        "and in MFU.",
        {"padding": share, "padded_length": length},
        advice,
        Loss.of_batches(run, min(share, 1.0) * _model_share(run.typical)),
    )


def _fixed_length(windows: WindowSeries) -> float | None:
    """The number of tokens in a sample, if it is the same in every row and there are at least two rows."""
    rates = [(window.metrics.get(keys.TOKEN_RATE), window.metrics.get(keys.SAMPLE_RATE)) for window in windows.all]
    lengths = [tokens / samples for tokens, samples in rates if tokens and samples]
    return lengths[0] if len(lengths) > 1 and max(lengths) < 1.0001 * min(lengths) else None


def _model_share(windows: WindowSeries) -> float:
    """The share of a batch's time that shrinks with its tokens, which is that of forward and backward."""
    forward, backward = windows.per_batch(keys.FORWARD), windows.per_batch(keys.BACKWARD)
    if forward is None or backward is None or not windows.seconds:
        return 1.0
    return min(1.0, (forward + backward) / 1e3 * windows.batches / windows.seconds)


def slow_precision(run: Run) -> Outcome:
    description = run.description
    device = run.own_device
    if device.compute_capability is None:
        if description.exists:
            return Unchecked("run.json does not give the card's compute capability")
        return NEEDS_RUN_FILES
    major = device.compute_capability[0]
    # The GTX 16 series and the smallest Quadros have Turing's compute capability without its tensor cores.
    if major < 7 or (major == 7 and re.search(r"\b(GTX|MX\d+|T\d{3,4})\b", device.name)):
        return None
    advice, wording = _precision_advice(run, has_tf32=major >= 8), description.wording
    where = Where(
        setting=None if "16" in description.precision else wording.bfloat16 if major >= 8 else wording.float16
    )
    if not description.flops.share_by_dtype:
        if not description.precision.startswith("32") or description.tf32.matmul is not False:
            return None
        if run.failed_at_once:
            return TOO_SHORT
        return Finding(
            "info",
            "Matmuls may be missing the tensor cores",
            f"The run's precision is {description.precision} and TF32 is off. MFUMonitor() would tell how much "
            "work that affects.",
            {"precision": description.precision},
            advice,
            where=where,
        )
    share = min(1.0, description.flops.share_by_dtype.get("fp32", 0.0))
    saved = _share_saved_by_tensor_cores(run)
    if share < FP32_SHARE or (saved is not None and (speedup_without(saved) or 1.0) < PRECISION_SPEEDUP):
        return None
    rates = {
        dtype: rate
        for dtype, rate in description.flops.rated_tflops.items()
        if dtype in ("fp32", "tf32", "bf16", "fp16")
    }
    rated = ", ".join(
        f"{rate:,.0f} in {dtype}" for dtype, rate in rates.items() if dtype != "fp16" or "bf16" not in rates
    )
    return Finding(
        "warning",
        "Matmuls miss the tensor cores",
        f"{units.percent(share)} of the FLOPs run in fp32 with TF32 off."
        + (f" The card's rated TFLOP/s are {rated}." if rated else ""),
        {"fp32_share": share, **{f"rated_{dtype}_tflops": rate for dtype, rate in rates.items()}},
        advice,
        Loss() if saved is None else Loss.of_batches(run, saved),
        where,
    )


def _precision_advice(run: Run, *, has_tf32: bool) -> list[str]:
    """How to get onto the tensor cores. `has_tf32` also decides on bfloat16, since the same cards have both."""
    precision, wording = run.description.precision, run.description.wording
    if "16" in precision:
        advice = [
            f"The precision is {precision} already: look for .float() calls and for code that turns autocast off."
        ]
    else:
        advice = [f"Use {wording.bfloat16 if has_tf32 else wording.float16}."]
    if has_tf32:
        advice.append(f"To keep float32 tensors, {wording.tf32}.")
    return advice


def _share_saved_by_tensor_cores(run: Run) -> float | None:
    """The most that tensor cores could save, as a share of the time, if all busy time were matmuls at rated speed."""
    shares, rates = run.description.flops.share_by_dtype, run.description.flops.rated_tflops
    best = max(rates.get(dtype, 0.0) for dtype in ("tf32", "fp16", "bf16"))
    if not best or not rates.get("fp32") or not shares.get("fp32"):
        return None
    time = {dtype: share / (rates.get(dtype) or best) for dtype, share in shares.items()}
    saved = (time["fp32"] - shares["fp32"] / best) / sum(time.values())
    busy = [(window.busy_share(run.cards[0]), seconds) for window, seconds in run.typical.timed()]
    return saved * (weighted_mean(busy) or 0.0) if busy else saved


def low_mfu(run: Run) -> Outcome:
    """Reports that most of the peak FLOP/s goes unused. It is dropped if another rule finds a fault."""
    mfu = run.settled.over_time(keys.MFU)
    if mfu is None or run.settled.batches < FEWEST_BATCHES:
        return NOT_APPLICABLE  # The report's notes say what is missing.
    if mfu >= GOOD_MFU:
        return None
    title = f"MFU is {units.percent(mfu)}"
    waterfall = run.waterfall
    if waterfall is not None and waterfall.rest.name == "mfu":
        return _low_mfu_from_trace(run, title, mfu, waterfall)
    advice = f"Add {run.spelling.time_tracer()} to see which modules take the time."
    if TIME_TRACER in run.callbacks:
        advice = f"{TIME_TRACER} could show why, but {why_no_trace(run)}."
    explanation = f"The best published runs of large models reach {GOOD_MFU:.0%}, and small models far less."
    return Finding("info", title, explanation, {"mfu": mfu}, [advice])


def _low_mfu_from_trace(run: Run, title: str, mfu: float, waterfall: Waterfall) -> Finding:
    largest = max(waterfall.parts.values(), key=lambda part: part.ms)
    places = ", ".join(f"{name} ({units.percent(ms / waterfall.batch_ms)})" for name, ms in largest.modules)
    advice = [
        f"In {row.module}, pad {', '.join(map(str, row.misaligned or ()))} to a multiple of 64 for the tensor cores."
        for row in waterfall.profile.misaligned
    ]
    name, ms = largest.modules[0] if largest.modules and largest.name != "outside_steps" else ("(none)", 0.0)
    where, share = Where.in_module(name), ms / waterfall.batch_ms
    is_fault = run.is_on_gpu and where.module and largest.name in ("copies", "other_kernels") and share >= MODULE_SHARE
    return Finding(
        "warning" if is_fault else "info",
        f"{title}, since {name} takes most of the step" if is_fault else title,
        f"The largest loss is {waterfall.label(largest.name)}, at {units.percent(largest.share)} of the time"
        + (f": {places}." if places else "."),
        {
            "mfu": mfu,
            "part": largest.name,
            "share": largest.share,
            "module": largest.modules[0][0] if largest.modules else None,
        },
        [*list(dict.fromkeys(advice))[:2], *_low_mfu_advice(largest.name, run)],
        Loss.of_batches(run, share) if is_fault else Loss(),
        where,
    )


def _low_mfu_advice(part: str, run: Run) -> list[str]:
    """Advice for one part of the waterfall, without any that the run already follows or lacks the memory for."""
    wording = run.description.wording
    larger = "" if run.is_card_full else f"Give each operator more work with a larger {wording.batch_size}."
    compiling = "" if run.is_compiled else f"Fuse small operators with {wording.compiling}."
    fusing = "" if run.description.fused_optimizer else f"Use {wording.fusing}."
    advice = {
        "outside_steps": [
            "Shorten the time between steps: the time budget shows whether it is data, hooks or logging."
        ],
        "idle": [larger, compiling],
        "communication": [f"Exchange gradients less often: {wording.accumulate_more}."],
        "copies": ["Look for .to(), .contiguous() and .clone() in the modules named."],
        "other_kernels": [compiling, fusing],
        "recomputation": ["" if run.is_card_full else "Checkpoint fewer blocks, as far as memory allows."],
        "products_below_peak": [larger],
    }.get(part, [])
    return list(filter(None, advice)) or ["Start from the heaviest operators of the modules named."]
