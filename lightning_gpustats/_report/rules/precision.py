"""`slow-precision`: products miss the tensor cores."""

import re

from lightning_gpustats._format import units
from lightning_gpustats._report.read.run import Run
from lightning_gpustats._report.read.windows import weighted_mean
from lightning_gpustats._report.rules.finding import (
    NEEDS_RUN_FILES,
    NOT_APPLICABLE,
    TOO_SHORT,
    Finding,
    Loss,
    Outcome,
    Unchecked,
    speedup_without,
)

FP32_SHARE = 0.25
PRECISION_SPEEDUP = 1.1


def slow_precision(run: Run) -> Outcome:
    if run.is_on_gpu is False:
        return NOT_APPLICABLE
    description = run.description
    device = description.device(run.cards[0]) if run.cards else None
    if device is None or device.compute_capability is None:
        if description.exists:
            return Unchecked("run.json does not give the card's compute capability")
        return NEEDS_RUN_FILES
    # The GTX 16 series and the smallest Quadros have Turing's compute capability without its tensor cores.
    lacks_cores = re.search(r"\b(GTX|MX\d+|T\d{3,4})\b", device.name)
    if device.compute_capability < 7 or (device.compute_capability == 7 and lacks_cores):
        return None
    advice = [f"Use {description.wording.float16}."]
    if device.compute_capability >= 8:
        advice = [
            f"Use {description.wording.bfloat16}.",
            'To keep float32 tensors, call torch.set_float32_matmul_precision("high") before training.',
        ]
    if "16" in description.precision:
        advice[0] = (
            f"The precision is {description.precision} already: look for .float() calls and for code that turns "
            "autocast off."
        )
    if not description.share_by_dtype:
        if not description.precision.startswith("32") or description.matmul_tf32 is not False:
            return None
        if run.failed_at_once:
            return TOO_SHORT
        return Finding(
            "info",
            "Matrix products may be missing the tensor cores",
            f"The run's precision is {description.precision} and TF32 is off. MFUMonitor() would tell how much "
            "work that affects.",
            {"precision": description.precision},
            advice,
        )
    share = min(1.0, description.share_by_dtype.get("fp32", 0.0))
    saved = _share_saved_by_tensor_cores(run)
    if share < FP32_SHARE or (saved is not None and (speedup_without(saved) or 1.0) < PRECISION_SPEEDUP):
        return None
    rates = {
        dtype: rate for dtype, rate in description.rated_tflops.items() if dtype in ("fp32", "tf32", "bf16", "fp16")
    }
    rated = ", ".join(
        f"{rate:,.0f} in {dtype}" for dtype, rate in rates.items() if dtype != "fp16" or "bf16" not in rates
    )
    return Finding(
        "warning",
        "Matrix products miss the tensor cores",
        f"{units.percent(share)} of the FLOPs run in fp32 with TF32 off."
        + (f" The card's rated TFLOP/s are {rated}." if rated else ""),
        {"fp32_share": share, **{f"rated_{dtype}_tflops": rate for dtype, rate in rates.items()}},
        advice,
        None if saved is None else Loss.of_batches(run, saved),
    )


def _share_saved_by_tensor_cores(run: Run) -> float | None:
    """As if the card spent all its busy time on products, each at its dtype's rated speed."""
    shares, rates = run.description.share_by_dtype, run.description.rated_tflops
    best = max(rates.get(dtype, 0.0) for dtype in ("tf32", "fp16", "bf16"))
    if not best or not rates.get("fp32") or not shares.get("fp32"):
        return None
    time = {dtype: share / (rates.get(dtype) or best) for dtype, share in shares.items()}
    saved = (time["fp32"] - shares["fp32"] / best) / sum(time.values())
    busy = [(window.busy_share(run.cards[0]), seconds) for window, seconds in run.typical.timed()]
    return saved * (weighted_mean(busy) or 0.0) if busy else saved
