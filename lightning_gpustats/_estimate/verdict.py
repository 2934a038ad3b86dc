"""From a dry run to an answer: the peak, whether it fits, and what the figures leave out or assume."""

import os
import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

import torch

from lightning_gpustats._core.devices import has_bfloat16
from lightning_gpustats._estimate.branches import GATHERS, LOOKS_FOR_A_CARD, TESTS_THE_DEVICE, WAITS_FOR_LATER
from lightning_gpustats._estimate.plain import Wrapper, describe_loop, names_for
from lightning_gpustats._estimate.record import AllocationHistory, DryRun, Provenance
from lightning_gpustats._estimate.settings import Settings
from lightning_gpustats._format.units import MIB, size
from lightning_gpustats._report.fit import CUDA_CONTEXT_MIB, fits_safely, replay

Fits = Literal["yes", "borderline", "no"]

#: The CUDA context is this small only with lazy loading on a small card.
_LEAST_CONTEXT = 256 * MIB
#: The driver keeps this share of the total that nvidia-smi shows: 469 of an L4's 23,034 MiB, 513 of an A10G's 23,028.
_DRIVERS_SHARE = 0.023
#: An allowance for NCCL's buffers, which lie outside the allocator.
_NCCL_BUFFERS = 512 * MIB
_MOST_NAMED = 3
#: Growth of fewer bytes a batch is ignored. A list of losses grows too, but never enough to matter.
_LEAST_GROWTH = 2**16
_ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")
#: This allocator setting only reduces fragmentation, so it does not rule out a `yes`.
_HARMLESS_SETTING = re.compile(r"\s*expandable_segments\s*:\s*\w+\s*")


class Verdict(NamedTuple):
    peak_bytes: int
    needed_bytes: tuple[int, int]
    fits: Fits
    #: The bytes of each allocation at the peak, by its key.
    at_peak: dict[int, int]
    #: The peak, allowances included, as a share of the memory that the driver, the CUDA context and NCCL leave free.
    load: float


def judge(history: AllocationHistory, settings: Settings) -> Verdict:
    """Answers `no` if tensors and a minimal CUDA context overflow the card, and `yes` if every overhead fits too."""
    capacity = settings.card.memory_bytes
    outside = CUDA_CONTEXT_MIB * MIB + (_NCCL_BUFFERS if settings.devices > 1 else 0)
    room = max(1.0, capacity * (1 - _DRIVERS_SHARE) - outside)
    usage = replay(history.requests(settings.devices, with_allowances=False))
    assert usage is not None
    low = usage.allocated + _LEAST_CONTEXT
    requests = history.requests(settings.devices, with_allowances=True)
    is_safe = low <= capacity and fits_safely(requests, room)
    # On a full card the allocator gives its cache back, so it reserves less there than it would on a larger one.
    most = replay(requests, room if is_safe else float("inf"))
    assert most is not None
    high = most.reserved + outside
    fits: Fits = "yes" if is_safe else "no" if low > capacity else "borderline"
    if fits == "borderline":
        high = max(high, capacity + 1)
    return Verdict(usage.allocated, (low, max(low, high)), fits, usage.at_peak, most.allocated / room)


def verdict_on(run: DryRun, settings: Settings) -> Verdict:
    """As `judge`, but never `yes` where some memory is not counted."""
    verdict = judge(run.history, settings)
    return verdict._replace(fits="borderline") if verdict.fits == "yes" and any(uncovered(run)) else verdict


def uncovered(run: DryRun) -> Iterator[str]:
    """Yields a sentence for each use of memory that the dry run noticed but could not count. Any rules out a `yes`."""
    if (growth := _last_rise(run.held_after_steps)) >= _LEAST_GROWTH:
        yield (
            f"Memory grows by {size(growth)} a step, because the step keeps tensors. Later steps will need "
            "more than these figures."
        )
    if (growth := _last_rise(run.held_in_validation)) >= _LEAST_GROWTH:
        yield f"Validation keeps {size(growth)} of each batch, and only two batches are counted."
    if run.uses_compiler:
        yield "torch.compile is not modelled. These are the figures of eager code, and compiled code often needs less."
    if custom := sorted(run.custom_operators):
        yield f"Only the results of custom kernels are counted, and not their working memory: {_some_of(custom)}."
    if run.branches:
        yield f"The step branches on computed values, and only one branch was followed: {_some_of(run.branches)}."
    lines_with = run.functions.lines_with
    if lines := lines_with(TESTS_THE_DEVICE) + ([] if torch.cuda.is_available() else lines_with(LOOKS_FOR_A_CARD)):
        yield f"The step asks whether it is on a card, and only its branch for the CPU was followed: {_some_of(lines)}."
    if lines := lines_with(WAITS_FOR_LATER):
        yield f"The step waits for a later step or epoch, and what it does then was not followed: {_some_of(lines)}."
    if run.devices > 1 and (lines := lines_with(GATHERS)):
        yield f"What the step gathers through torch.distributed is not counted: {_some_of(lines)}."
    if run.uses_cudnn_rnn:
        yield "Recurrent layers are modelled as torch runs them without cuDNN, which lays its memory out differently."
    for variable in _ALLOCATOR_VARIABLES:
        if (setting := os.environ.get(variable)) and not _HARMLESS_SETTING.fullmatch(setting):
            yield f"{variable} is set, and the allocator is modelled with its default settings."
    yield from dict.fromkeys(run.left_out)


def assumptions(run: DryRun, settings: Settings, module: torch.nn.Module, *, validates: bool) -> Iterator[str]:
    is_plain = isinstance(module, Wrapper)
    if shaped := [line for _, line in run.shaped_by_batch]:
        yield f"Shapes follow the values in this batch, and another batch may need more: {_some_of(shaped)}."
    real = (Provenance.BATCH, Provenance.RANDOM)
    if sampled := [read.line for read in run.reads if read.provenance in real and read.line not in shaped]:
        yield f"The step reads values from the batch or random ones, and others may need more: {_some_of(sampled)}."
    if run.uses_cudnn:
        yield "cuDNN picks its workspaces on the card. The range allows for them, and the tensors' peak does not."
    if run.uses_attention_fast_path:
        yield (
            "Outside training, torch's attention layers may make their whole matrix. The range allows for it, and the "
            "tensors' peak does not. torch.backends.mha.set_fastpath_enabled(False) avoids it."
        )
    if run.validates_on_training_batch:
        yield "Validation is taken to have batches like those of training. If it has others, pass one as val_batch."
    if settings.precision.startswith("bf16") and not has_bfloat16(settings.card.capability):
        instead = names_for(module).float16 if is_plain else "16-mixed"
        yield f"The {settings.card.name} has no bf16 arithmetic of its own. Use {instead} on it."
    if settings.strategy == "fsdp" and settings.fsdp_wrapped is None:
        advice = "The alternatives wrap its blocks, if any repeat" if is_plain else "Pass an FSDPStrategy that has one"
        yield f"With no auto_wrap_policy, FSDP gathers the whole model at once. {advice}."
    if settings.devices > 1:
        yield "NCCL's buffers depend on the machine. The range allows 512 MiB for them."
    if settings.devices > 1 and not is_plain:
        yield "Of what the step itself exchanges between cards, only self.all_gather is counted."
    steps = "three steps" if settings.accumulation == 1 else "two optimizer steps"
    if isinstance(module, Wrapper):
        yield describe_loop(module)
        rest = " and validation" if validates else ""
    else:
        rest = ", validation" if validates else ""
        rest += " and the end of an epoch, with the module's own callbacks and those that were passed"
    yield f"It covers the first {steps} on batches shaped like this one{rest}, on a card that no other process uses."


def _last_rise(held: list[int]) -> int:
    return held[-1] - held[-2] if len(held) > 1 else 0


def _some_of(names: list[str]) -> str:
    unique = list(dict.fromkeys(names))
    return ", ".join(unique[:_MOST_NAMED]) + (f" and {len(unique) - _MOST_NAMED} more" if unique[_MOST_NAMED:] else "")
