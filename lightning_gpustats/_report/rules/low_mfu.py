"""`low-mfu`: no fault was found, and yet most of the peak goes unused. It stands in for the all-clear."""

from lightning_gpustats._format import keys, units
from lightning_gpustats._report.read.run import Run
from lightning_gpustats._report.read.waterfall import Waterfall, waterfall_of
from lightning_gpustats._report.rules.finding import (
    FEWEST_BATCHES,
    NOT_APPLICABLE,
    TIME_TRACER,
    Finding,
    Outcome,
    why_no_trace,
)

#: The best published runs of large models reach about this.
GOOD_MFU = 0.5


def low_mfu(run: Run) -> Outcome:
    mfu = run.settled.over_time(keys.MFU)
    if mfu is None or run.settled.batches < FEWEST_BATCHES:
        return NOT_APPLICABLE  # The report's notes say what is missing.
    if mfu >= GOOD_MFU:
        return None
    title = f"MFU is only {units.percent(mfu)}"
    waterfall = waterfall_of(run)
    if waterfall is not None and waterfall.rest.name == "mfu":
        return _explained(run, title, mfu, waterfall)
    advice = f"Add {TIME_TRACER}(), or use `lightning-gpustats run --trace-time`, to see which modules take the time."
    if TIME_TRACER in run.callbacks:
        advice = f"{TIME_TRACER} could show why, but {why_no_trace(run)}."
    explanation = f"No fault was found, yet {units.percent(1 - mfu)} of the peak goes unused."
    return Finding("info", title, explanation, {"mfu": mfu}, [advice])


def _explained(run: Run, title: str, mfu: float, waterfall: Waterfall) -> Finding:
    largest = max(waterfall.parts.values(), key=lambda part: part.ms)
    places = ", ".join(f"{name} ({units.percent(ms / waterfall.batch_ms)})" for name, ms in largest.modules)
    advice = [
        f"In {row.module}, pad {', '.join(map(str, row.misaligned))} to a multiple of 64, for the tensor cores' sake."
        for row in waterfall.profile.misaligned
    ]
    return Finding(
        "info",
        title,
        f"The largest loss is {waterfall.label(largest.name)}, at {units.percent(largest.share)} of the time"
        + (f": {places}." if places else "."),
        {
            "mfu": mfu,
            "part": largest.name,
            "share": largest.share,
            "module": largest.modules[0][0] if largest.modules else None,
        },
        [*list(dict.fromkeys(advice))[:2], *_advice_for(largest.name, run)],
    )


def _advice_for(part: str, run: Run) -> list[str]:
    """What is already on, or would not fit, is left out."""
    larger = "" if run.is_card_full else "Give each operator more work with a larger batch_size."
    compiling = "" if run.is_compiled else "Fuse small operators with torch.compile(model)."
    fusing = "" if run.description.has_fused_optimizer else "Use an optimizer with fused=True."
    advice = {
        "outside_steps": [
            "Shorten the time between steps: the time budget shows whether it is data, hooks or logging."
        ],
        "idle": [larger, compiling],
        "communication": [f"Exchange gradients less often: {run.description.wording.accumulate_more}."],
        "copies": ["Look for .to(), .contiguous() and .clone() in the modules named."],
        "other_kernels": [compiling, fusing],
        "recomputation": ["" if run.is_card_full else "Checkpoint fewer blocks, as far as memory allows."],
        "products_below_peak": [larger],
    }[part]
    return list(filter(None, advice)) or ["Start from the heaviest operators of the modules named."]
