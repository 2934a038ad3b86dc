"""`estimate_memory`, which works in three stages.

1. A Trainer rehearses a few steps on hollow tensors (`rehearsal.py`). Operators only allocate their results, apart from
   small ones with known inputs, such as masks and positions, which are computed. A value that the step reads and that
   is not known is made up, and a second rehearsal with other values shows whether any shape depends on it.
2. Meanwhile autocast, attention, dropout, recurrent cells and foreach optimizers behave as they would on that card
   (`as_on_cuda.py`). Kernels' working memory is added (`scratch.py`), and so are DDP's buckets and FSDP's gathers
   (`parallel.py`).
3. The recorded requests are replayed through a model of torch's caching allocator (`verdict.py`).

`largest_batch.py` and `alternatives.py` then rehearse again, with other settings. All the while, `isolation.py` keeps
the user's files and caches as they are.
"""

from collections import Counter
from dataclasses import replace
from typing import Any

from lightning_gpustats._estimate.alternatives import alternatives
from lightning_gpustats._estimate.errors import NoEstimate
from lightning_gpustats._estimate.isolation import contained
from lightning_gpustats._estimate.largest_batch import largest_batch
from lightning_gpustats._estimate.limits import assumptions, uncovered, verdict_on
from lightning_gpustats._estimate.rehearsal import Rehearsal, Rehearser
from lightning_gpustats._estimate.result import BlockMemory, MemoryEstimate
from lightning_gpustats._estimate.settings import Settings, checked_card, checked_settings
from lightning_gpustats._estimate.shared_state import SharedState
from lightning_gpustats._estimate.verdict import Verdict, judge
from lightning_gpustats._format.blocks import group_repeats, with_children_included
from lightning_gpustats._format.memory import MEMORY_KINDS


def estimate_memory(
    module: Any,
    batch: Any,
    *,
    gpu: str | None = None,
    memory_gib: float | None = None,
    precision: str | int = "32-true",
    strategy: Any = "auto",
    devices: int = 1,
    accumulate_grad_batches: int = 1,
    val_batch: Any = None,
    callbacks: Any = None,
) -> MemoryEstimate:
    """Say whether training fits on a card, without the card and without allocating the model.

    It runs the module's training, validation and callbacks on a copy whose tensors take no memory, picks kernels as
    CUDA would, and replays the requests through a model of torch's allocator. The module, the batch, your files and the
    random generators are left as they were. It takes from a second to a minute.

    Args:
        module: A LightningModule, or a function that builds one. Pass a function for a model too large for the host.
        batch: One batch, as the loader gives it, with the largest shapes that you expect. The first dimension of its
            first tensor is taken as the batch size on each card.
        gpu: A card's name, such as "H100", "A100-40GB" or "RTX 4090". An unknown name raises an error that lists the
            choices. The default, None, is this machine's first card.
        memory_gib: The card's memory in GiB. With `gpu` it replaces that card's size. Alone it describes a card that
            picks kernels as an H100 does. The default, None, is the card's own size.
        precision: "32-true", "bf16-mixed", "16-mixed", "bf16-true", "16-true" or "64-true". Default: "32-true".
        strategy: "ddp", "fsdp", a DDPStrategy, or an FSDPStrategy whose wrapping and checkpointing policies are sets
            of classes. The default, "auto", means DDP if there are several devices.
        devices: The number of cards, over all machines. Default: 1.
        accumulate_grad_batches: The batches in one optimizer step. Default: 1.
        val_batch: One batch for `validation_step`. The default, None, validates on `batch`.
        callbacks: The callbacks that you will give the Trainer. Copies of them take part, as do those of the module's
            `configure_callbacks`. Default: None.

    Returns:
        An object that prints as a short report. `fits` is "yes", "borderline" or "no". `peak_bytes` is what
        `max_memory_allocated()` would give, and `needed_bytes` the range that nvidia-smi would. It also has
        `max_batch_size`, `kinds`, `modules`, `alternatives`, `limits` and `to_dict()`. Memory that it knows of and
        cannot count is named in `uncovered`, and rules out "yes".

    Raises:
        ValueError: For a bad argument, or where the step's shapes depend on data or it would write a file. The message
            names the line.
    """
    settings = checked_settings(checked_card(gpu, memory_gib), precision, strategy, devices, accumulate_grad_batches)
    with contained(SharedState(module, callbacks)):
        return estimate_with(Rehearser(module, batch, settings.card, val_batch, callbacks), settings)


def estimate_with(rehearser: Rehearser, settings: Settings) -> MemoryEstimate:
    rehearsal = rehearser.first_rehearsal(settings)
    verdict = verdict_on(rehearsal, settings)
    gaps = list(uncovered(rehearsal))
    limits = [*gaps, *assumptions(rehearsal, settings)]
    largest = find_largest_batch(rehearser, settings, rehearsal, limits)
    changes = alternatives(rehearser, settings, rehearsal, largest, limits)
    if gaps and largest:
        limits.append(f"The largest batch is unknown. What is counted would fit up to a batch of {largest:,}.")
        largest = None
    kinds = dict.fromkeys(MEMORY_KINDS, 0)
    for key, nbytes in verdict.at_peak.items():
        kinds[rehearsal.tape.allocations[key].kind] += nbytes
    return MemoryEstimate(
        gpu=settings.card.name,
        capacity_bytes=settings.card.memory_bytes,
        batch_size=rehearser.batch_size,
        peak_bytes=verdict.peak_bytes,
        needed_bytes=verdict.needed_bytes,
        fits=verdict.fits,
        max_batch_size=largest,
        kinds=kinds,
        modules=_blocks(rehearsal, verdict),
        alternatives=changes,
        limits=limits,
        uncovered=gaps,
    )


def find_largest_batch(rehearser: Rehearser, settings: Settings, given: Rehearsal, limits: list[str]) -> int | None:
    """Where even the given batch leaves memory uncovered, it goes by what is counted."""
    unknown = "The largest batch is unknown"
    if rehearser.batch_size is None:
        limits.append(f"{unknown}, because the batch has no tensor in a list, tuple, mapping or dataclass.")
        return None
    if others := sorted(set(rehearser.first_dimensions) - {rehearser.batch_size}):
        limits.append(
            f"The batch size is taken to be {rehearser.batch_size:,}. Tensors with another first dimension, such as "
            f"{others[0]:,}, are taken not to grow with it."
        )

    is_partial = any(uncovered(given))

    def verdict_at(size: int) -> Verdict:
        try:
            rehearsal = rehearser.rehearse(replace(settings, batch_size=size))
            return judge(rehearsal.tape, settings) if is_partial else verdict_on(rehearsal, settings)
        except NoEstimate:
            if size > 1:
                raise
            return verdict_at(2)  # Batch normalisation refuses a single sample.

    try:
        largest = largest_batch(verdict_at, rehearser.batch_size, judge(given.tape, settings))
    except NoEstimate as error:
        limits.append(f"{unknown}, because the step fails with another first dimension. {error}")
        return None
    if largest is None:
        limits.append(f"{unknown}, because memory does not grow with the batch's first dimension.")
    return largest


def _blocks(rehearsal: Rehearsal, verdict: Verdict) -> list[BlockMemory]:
    own = Counter(dict.fromkeys(rehearsal.classes, 0))
    for key, nbytes in verdict.at_peak.items():
        own[rehearsal.tape.allocations[key].owner] += nbytes
    del own[""]
    blocks = group_repeats(with_children_included(own.items()), rehearsal.classes)
    return [BlockMemory(block.name, block.repeats, int(block.total)) for block in blocks if block.total]
