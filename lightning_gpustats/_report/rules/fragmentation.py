"""`fragmentation`: the allocator holds memory that it cannot use."""

from lightning_gpustats._format import keys, units
from lightning_gpustats._report.read.run import Run
from lightning_gpustats._report.read.windows import rises
from lightning_gpustats._report.rules.finding import GPU_STATS, NOT_APPLICABLE, Finding, Outcome, needs

RETRIES = 3
RETRIES_A_STEP = 0.001
UNUSABLE_SHARE = 0.2
RESERVED_SHARE = 0.85


def fragmentation(run: Run) -> Outcome:
    if run.is_on_gpu is False:
        return NOT_APPLICABLE
    windows = run.latest_attempt
    reserved, peak = (
        windows.last(run.own_card_key(keys.TORCH_RESERVED)),
        windows.highest(run.own_card_key(keys.TORCH_PEAK)),
    )
    if reserved is None:
        return needs(GPU_STATS, run, keys.TORCH_RESERVED)
    # The first window is left out: cuDNN's autotuner fills the card on purpose.
    bursts = [rise for rise in rises(windows.values(run.own_card_key(keys.TORCH_RETRIES))) if rise > 0]
    retries, steps = sum(bursts), windows.all[-1].step - windows.all[0].step
    keeps_retrying = len(bursts) > 1 and retries >= max(RETRIES, RETRIES_A_STEP * steps)
    # Without the allocator's mark, a step that nobody traced may have needed all that is reserved.
    capacity, unusable = run.capacity_mib, None if peak is None else max(0.0, reserved - peak)
    is_crowded = (
        capacity and unusable and reserved >= RESERVED_SHARE * capacity and unusable >= UNUSABLE_SHARE * capacity
    )
    if not (keeps_retrying or is_crowded):
        return None
    retrying = (
        f"It emptied its cache {units.counted(retries, 'time')} in {steps:,} steps, waiting for the GPU each time."
    )
    spare = units.memory(unusable or 0.0)
    holding = f"It holds {units.memory(reserved)}, {spare} more than tensors ever needed at once."
    advice = ["If batch shapes vary, pad them to a few fixed sizes. If the card is simply full, lower batch_size."]
    if not run.description.has_expandable_segments:
        advice.insert(0, "Start the run with PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True.")
    return Finding(
        "warning",
        "The allocator's memory is fragmented",
        " ".join([retrying] * keeps_retrying + [holding] * bool(is_crowded)),
        {"retries": int(retries), "steps": steps, "reserved_mib": reserved, "unusable_mib": unusable},
        advice,
    )
