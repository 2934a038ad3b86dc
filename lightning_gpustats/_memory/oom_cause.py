"""Why memory ran out, and what to try. Arithmetic and words only."""

from collections.abc import Mapping
from typing import Any

from lightning_gpustats._format import units
from lightning_gpustats._format.keys import STAGE_NAMES
from lightning_gpustats._format.memory import CUDA_CONTEXT_MIB, kind_label, uses_expandable_segments
from lightning_gpustats._memory.baseline import Baselines
from lightning_gpustats._memory.oom_advice import Setup, advice_for_model_data, advice_for_size, model_data_bytes

#: A cause other than size must account for at least this share of the card.
_NOTABLE_SHARE = 0.1
#: A step that needs this much of the card before it has ended may well run out again once the gaps are closed.
_TIGHT_SHARE = 0.8
#: Batches that are padded to their longest sample differ by less than this in the ordinary way.
_OUTLIER_TIMES = 3


def explain(report: Mapping[str, Any], baselines: Baselines, setup: Setup) -> dict[str, Any]:
    """The `cause`, `explanation` and `advice` of a report that has all its other fields."""
    total, limit = report["total_bytes"], report["limit_bytes"]
    allocated, reserved, free = report["allocated_bytes"], report["reserved_bytes"], report["free_bytes"]
    requested = report["requested_bytes"] or 0
    outside = 0 if free is None else total - free - reserved
    others = outside - CUDA_CONTEXT_MIB * units.MIB  # Our own context cannot be told from another process's memory.
    unused = reserved - allocated
    room = min(limit, total - outside)
    notable = _NOTABLE_SHARE * min(limit, total)
    # Growth is the cause only if the step would have fitted without it.
    growth = baselines.growth_of(at_least=max(notable, allocated + requested - room))

    if others >= notable and room < limit and allocated + requested <= min(limit, room + others):
        cause = "other-process"
        why = (
            f"{units.size(outside)} of the card is held outside this process's allocator, most likely by another "
            "process."
        )
        advice = [
            f"Find the other process with nvidia-smi and stop it, or pick a free card with {setup.wording.pick_cards}.",
            "If it is a rank of this job, look for code that uses `cuda:0` or loads a checkpoint without map_location.",
        ]
    elif setup.foreseen.gradients and (model_data := model_data_bytes(report, setup)) > total - outside:
        cause = "size"
        why = (
            f"Weights, gradients and optimizer state need about {units.size(model_data)} at any batch size, and "
            f"{units.size(room)} is available."
        )
        advice = advice_for_model_data(report, setup)
    elif growth is not None:
        cause = "growth"
        why, advice = _explain_growth(*growth)
    elif unused >= notable and report["requested_bytes"] is None:
        cause = "cache"
        why = f"A library needed memory outside torch's allocator, which holds {units.size(unused)} that is unused."
        advice = [
            "Call torch.cuda.empty_cache() before the line in the traceback, or leave room for the library with "
            "torch.cuda.set_per_process_memory_fraction(0.9)."
        ]
    elif unused >= notable and allocated + requested <= room:
        cause = "fragmentation"
        why = f"{units.size(unused)} is reserved but unused, in pieces that are each too small for the request."
        advice = ["Pad batches to a few fixed shapes, or run the largest batch first."]
        if not uses_expandable_segments():
            advice.insert(0, "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True.")
        if allocated + requested > _TIGHT_SHARE * room:
            advice += advice_for_size(report, setup)[:1]
    else:
        cause = "size"
        why = f"The step needs more than the {units.size(room)} available."
        if report["requested_bytes"] is None and free is not None:
            why = f"A library needed memory outside torch's allocator, and {units.size(free)} of the card was free."
        if report["stage"] == "setup":
            why = f"The model takes {units.size(report['model_bytes'])}, and {units.size(room)} is available."
        advice = advice_for_size(report, setup)
        earlier = report["earlier_batch_bytes"]
        if report["stage"] == "train" and earlier and (times := report["batch_bytes"] / earlier) >= _OUTLIER_TIMES:
            why += f" Its batch is {times:,.0f} times as large as an earlier one that fitted."
            advice.insert(0, "Truncate or drop the largest samples, or fill batches up to a number of tokens.")
        if limit < total:
            advice.insert(0, f"Raise `set_per_process_memory_fraction`, which allows only {units.size(limit)}.")
    return {"cause": cause, "explanation": f"{_what_happened(report)} {why}", "advice": advice}


def _explain_growth(stage: str, gained: int, steps: int) -> tuple[str, list[str]]:
    keep_less = "keep `.detach().cpu()` or `.item()` instead."
    reset = "Reset metrics that collect their inputs, or give them `compute_on_cpu=True`."
    if stage == "train":
        look = f"Look for tensors kept from step to step, such as outputs or losses appended to a list: {keep_less}"
        return f"Memory held between steps grew by {units.size(gained)} over {steps} steps.", [look, reset]
    name = STAGE_NAMES[stage]
    why = f"Memory held between batches grew by {units.size(gained)} over {steps} {name} batches."
    if stage == "predict":
        return why, ["Move each batch's predictions to the CPU, or write them out, before they are collected.", reset]
    return why, [f"Look for outputs that the {name} step appends to a list: {keep_less}", reset]


def _what_happened(report: Mapping[str, Any]) -> str:
    phase, module, requested = report["phase"], report["module"], report["requested_bytes"]
    place = {"optimizer": "in the optimizer", "between batches": phase}.get(phase, f"in {phase}")
    if module is not None:
        place = f"in the {phase} of {module}" if phase in ("forward", "backward") else f"in {module}, {place}"
    stage = "" if report["stage"] == "train" else f" ({report['stage']})"
    asking = "" if requested is None else f", asking for {units.size(requested)}"
    kinds = sorted(report["kinds"].items(), key=lambda item: -item[1])
    held = ", ".join(f"{kind_label(kind)} {units.size(nbytes)}" for kind, nbytes in kinds[:3] if nbytes)
    allocated = f"{units.size(report['allocated_bytes'])} was allocated" + (f" ({held})" if held else "")
    if report["stage"] == "setup":
        place = "moving the model to it" if phase == "moving the model" else f"in {phase}"
        return f"The GPU ran out of memory before training began, {place}{asking}. {allocated}."
    return f"The GPU ran out of memory at step {report['step']}{stage} {place}{asking}. {allocated}."
