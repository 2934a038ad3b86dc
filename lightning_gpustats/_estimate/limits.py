"""Says what an estimate leaves out, which rules out a `yes`, and what it assumes."""

import os
import re
from collections.abc import Iterator

import torch

from lightning_gpustats._estimate.branches import GATHERS, LOOKS_FOR_A_CARD, TESTS_THE_DEVICE, WAITS_FOR_LATER
from lightning_gpustats._estimate.hollow import Provenance
from lightning_gpustats._estimate.rehearsal import Rehearsal
from lightning_gpustats._estimate.settings import Settings
from lightning_gpustats._estimate.verdict import Verdict, judge
from lightning_gpustats._format.units import size
from lightning_gpustats._report.fit import has_bfloat16

_MOST_NAMED = 3
#: A list of losses grows too, but never enough to matter.
_LEAST_GROWTH = 2**16
_ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")
#: This setting only closes the allocator's gaps.
_HARMLESS_SETTING = re.compile(r"\s*expandable_segments\s*:\s*\w+\s*")


def _some_of(names: list[str]) -> str:
    unique = list(dict.fromkeys(names))
    return ", ".join(unique[:_MOST_NAMED]) + (f" and {len(unique) - _MOST_NAMED} more" if unique[_MOST_NAMED:] else "")


def verdict_on(rehearsal: Rehearsal, settings: Settings) -> Verdict:
    verdict = judge(rehearsal.tape, settings)
    return verdict._replace(fits="borderline") if verdict.fits == "yes" and any(uncovered(rehearsal)) else verdict


def uncovered(rehearsal: Rehearsal) -> Iterator[str]:
    """The memory that is known of and not counted."""
    seen = rehearsal.seen
    if rehearsal.growth >= _LEAST_GROWTH:
        yield (
            f"Memory grows by {size(rehearsal.growth)} a step, because the step keeps tensors. Later steps will need "
            "more than these figures."
        )
    if rehearsal.validation_growth >= _LEAST_GROWTH:
        yield f"Validation keeps {size(rehearsal.validation_growth)} of each batch, and only two batches are counted."
    if rehearsal.has_met_compiler:
        yield "torch.compile is not modelled. These are the figures of eager code, and compiled code often needs less."
    if custom := sorted(seen.custom_operators):
        yield f"Only the results of custom kernels are counted, and not their working memory: {_some_of(custom)}."
    if seen.branches:
        yield f"The step branches on computed values, and only one branch was followed: {_some_of(seen.branches)}."
    lines_with = rehearsal.functions.lines_with
    if lines := lines_with(TESTS_THE_DEVICE) + ([] if torch.cuda.is_available() else lines_with(LOOKS_FOR_A_CARD)):
        yield f"The step asks whether it is on a card, and only its branch for the CPU was followed: {_some_of(lines)}."
    if lines := lines_with(WAITS_FOR_LATER):
        yield f"The step waits for a later step or epoch, and what it does then was not followed: {_some_of(lines)}."
    if rehearsal.devices > 1 and (lines := lines_with(GATHERS)):
        yield f"What the step gathers through torch.distributed is not counted: {_some_of(lines)}."
    if rehearsal.has_met_recurrence:
        yield "Recurrent layers are modelled as torch runs them without cuDNN, which lays its memory out differently."
    for variable in _ALLOCATOR_VARIABLES:
        if (setting := os.environ.get(variable)) and not _HARMLESS_SETTING.fullmatch(setting):
            yield f"{variable} is set, and the allocator is modelled with its default settings."
    yield from dict.fromkeys(rehearsal.left_out)


def assumptions(rehearsal: Rehearsal, settings: Settings) -> Iterator[str]:
    reads = rehearsal.seen.reads
    if sampled := [read.line for read in reads if read.provenance == Provenance.SAMPLED]:
        yield f"The step reads values from the batch or random ones, and others may need more: {_some_of(sampled)}."
    if rehearsal.has_met_cudnn:
        yield "cuDNN picks its workspaces on the card. The range allows for them, and the tensors' peak does not."
    if rehearsal.has_met_fast_path:
        yield (
            "Outside training, torch's attention layers may make their whole matrix. The range allows for it, and the "
            "tensors' peak does not. torch.backends.mha.set_fastpath_enabled(False) avoids it."
        )
    if rehearsal.validated == "training":
        yield "Validation is taken to have batches like those of training. If it has others, pass one as val_batch."
    if settings.precision.startswith("bf16") and not has_bfloat16(settings.card.capability):
        yield f"The {settings.card.name} has no bf16 arithmetic of its own. Use 16-mixed on it."
    if settings.strategy == "fsdp" and settings.sharded_apart is None:
        yield "With no auto_wrap_policy, FSDP gathers the whole model at once. Pass an FSDPStrategy that has one."
    if settings.devices > 1:
        yield "NCCL's buffers depend on the machine. The range allows 512 MiB for them."
        yield "Of what the step itself exchanges between cards, only self.all_gather is counted."
    steps = "three steps" if settings.accumulation == 1 else "two optimizer steps"
    validation = "" if rehearsal.validated == "nothing" else ", validation"
    yield (
        f"It covers the first {steps} on batches shaped like this one{validation} and the end of an epoch, with the "
        "module's own callbacks and those that were passed, on a card that no other process uses."
    )
