"""`estimate_memory`, which works in three stages.

1. In a dry run, a Trainer takes a few steps on fake tensors (`runner.py`). A plain model is first wrapped in a
   LightningModule (`plain.py`). Operators only allocate their results, apart from those that follow from constants and
   the batch, such as masks, lengths and edges, which are computed (`modes.py`). A value that the step reads and that
   is not known is made up, and a dry run with other values shows whether shapes depend on it.
2. Meanwhile autocast, attention, dropout, recurrent cells and foreach optimizers behave as they would on that card
   (`as_on_cuda.py`). Kernels' working memory is added (`operator_memory.py`), and so are DDP's buckets and FSDP's
   gathers (`parallel.py`).
3. The recorded requests are replayed through a model of torch's caching allocator (`verdict.py`).

More dry runs, with other settings, then find the largest batch and the alternatives. All the while, `files.py` and
`isolation.py` keep the user's files and caches as they are.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from lightning_gpustats._core.devices import has_bfloat16
from lightning_gpustats._core.modules import checkpoints_own_layers
from lightning_gpustats._estimate.isolation import SharedState
from lightning_gpustats._estimate.plain import checkpoints_itself, enable_own_checkpointing, names_for
from lightning_gpustats._estimate.record import DryRun, LacksValues, NoEstimate, Provenance
from lightning_gpustats._estimate.result import Alternative, BlockMemory, MemoryEstimate
from lightning_gpustats._estimate.runner import DryRunner, repeated_blocks
from lightning_gpustats._estimate.settings import Settings, checked_card, checked_settings
from lightning_gpustats._estimate.verdict import Verdict, assumptions, judge, uncovered, verdict_on
from lightning_gpustats._format.blocks import group_repeats, with_children_included
from lightning_gpustats._format.schema import MEMORY_KINDS

_CARD_COUNTS = (2, 4, 8, 16, 32, 64)
#: The search for the largest batch ends when it is known to within this share.
_TOLERANCE = 0.02
#: One try of the search multiplies the batch size by at most this.
_LARGEST_STEP = 64
_LARGEST_SIZE = 2**31
#: Fragmentation usually makes the largest batch peak at about this share of the usable memory, so the search aims here.
_LIKELY_LOAD = 0.9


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
    optimizer: Any = None,
) -> MemoryEstimate:
    """Say whether training fits on a card, without the card and without allocating the model.

    It runs the module's training, validation and callbacks on a copy whose tensors take no memory, picks kernels as
    CUDA would, and replays the requests through a model of torch's allocator. The module, the batch, your files and the
    random generators are left as they were. It takes from a second to a minute.

    Args:
        module: A LightningModule, or a plain, Hugging Face or PEFT model whose forward gives a loss, or a function that
            builds one of those. Pass a function for a model too large for the host.
        batch: One batch, as the loader gives it, with the largest shapes that you expect. The first dimension of its
            first tensor is taken as the batch size on each card. Where shapes depend on its values, such as lengths,
            masks or edges, those are used. A plain model gets a mapping as keywords, and a tuple as arguments.
        gpu: A card's name, such as "H100", "A100-40GB" or "RTX 4090". An unknown name raises an error that lists the
            choices. The default, None, is this machine's first card.
        memory_gib: The card's memory in GiB. With `gpu` it replaces that card's size. Alone it describes a card that
            picks kernels as an H100 does. The default, None, is the card's own size.
        precision: "32-true", "bf16-mixed", "16-mixed", "bf16-true", "16-true" or "64-true". Default: "32-true".
        strategy: "ddp", "fsdp", a DDPStrategy, or an FSDPStrategy whose wrapping and checkpointing policies are sets
            of classes. The default, "auto", means DDP if there are several devices.
        devices: The number of cards, over all machines. Default: 1.
        accumulate_grad_batches: The batches in one optimizer step. Default: 1.
        val_batch: One batch for `validation_step`. The default, None, validates on `batch`. A plain model is
            validated only if this is given.
        callbacks: The callbacks that you will give the Trainer. Copies of them take part, as do those of the module's
            `configure_callbacks`. Default: None.
        optimizer: For a model that is not a LightningModule: an optimizer's class, or a function that makes one from
            the list of trainable parameters. The default, None, is `torch.optim.AdamW`.

    Returns:
        An object that prints as a short report. `fits` is "yes", "borderline" or "no". `peak_bytes` is what
        `max_memory_allocated()` would give, and `needed_bytes` the range that nvidia-smi would. It also has
        `max_batch_size`, `kinds`, `modules`, `alternatives`, `limits` and `to_dict()`. Memory that it knows of and
        cannot count is named in `uncovered`, and rules out "yes".

    Raises:
        ValueError: For a bad argument or a forward that gives no loss. Also where the step's shapes depend on weights,
            activations or random numbers, or it would write a file, and then the message names the line.
    """
    settings = checked_settings(checked_card(gpu, memory_gib), precision, strategy, devices, accumulate_grad_batches)
    with SharedState(module, callbacks).protected():
        return estimate_with(DryRunner(module, batch, settings.card, val_batch, callbacks, optimizer), settings)


def estimate_with(runner: DryRunner, settings: Settings) -> MemoryEstimate:
    run = runner.run_first(settings)
    verdict = verdict_on(run, settings)
    uncounted = list(uncovered(run))
    limits = [*uncounted, *assumptions(run, settings, runner.module, validates=runner.validates)]
    largest = find_largest_batch(runner, settings, run, limits)
    changes = _alternatives(runner, settings, run, largest, limits)
    if uncounted and largest:
        limits.append(f"The largest batch is unknown. What is counted would fit up to a batch of {largest:,}.")
        largest = None
    kinds = dict.fromkeys(MEMORY_KINDS, 0)
    for key, nbytes in verdict.at_peak.items():
        kinds[run.history.allocations[key].kind] += nbytes
    return MemoryEstimate(
        gpu=settings.card.name,
        capacity_bytes=settings.card.memory_bytes,
        batch_size=runner.batch_size,
        peak_bytes=verdict.peak_bytes,
        needed_bytes=verdict.needed_bytes,
        fits=verdict.fits,
        max_batch_size=largest,
        kinds=kinds,
        modules=_blocks(run, verdict),
        alternatives=changes,
        limits=limits,
        uncovered=uncounted,
    )


def _blocks(run: DryRun, verdict: Verdict) -> list[BlockMemory]:
    own = Counter(dict.fromkeys(run.classes, 0))
    for key, nbytes in verdict.at_peak.items():
        own[run.history.allocations[key].owner] += nbytes
    del own[""]
    blocks = group_repeats(with_children_included(own.items()), run.classes)
    return [BlockMemory(block.name, block.repeats, int(block.total)) for block in blocks if block.total]


def find_largest_batch(runner: DryRunner, settings: Settings, given: DryRun, limits: list[str]) -> int | None:
    """Returns the largest batch size that gets `yes`, 0 if none does, or None with the reason added to `limits`.

    `given` is the dry run at the user's batch size. If it has `uncovered` memory, no size could get `yes`, so the
    search ignores that memory.
    """
    unknown = "The largest batch is unknown"
    if runner.batch_size is None:
        reason = "has no tensor in a list, tuple, mapping or dataclass"
        if runner.is_ragged:
            reason = "holds a graph's edges or a packed sequence, so its rows are not samples"
        limits.append(f"{unknown}, because the batch {reason}.")
        return None
    others, verdict = sorted(set(runner.first_dimensions) - {runner.batch_size}), judge(given.history, settings)
    # A larger batch is made by repeating samples, which misleads if shapes depend on how the samples differ.
    if verdict.fits == "yes" and (distinct := [line for name, line in given.shaped_by_batch if "unique" in name]):
        limits.append(f"{unknown}, because a larger one may have more distinct values at {distinct[0]}.")
        return None
    if given.shaped_by_batch or any(read.is_number and read.provenance == Provenance.BATCH for read in given.reads):
        if others:
            limits.append(f"{unknown}, because the step uses the batch's values, and its tensors differ in length.")
            return None
        limits.append("Batches of other sizes repeat or drop this one's samples evenly, with their values.")
    if others:
        limits.append(
            f"The batch size is taken to be {runner.batch_size:,}. Tensors with another first dimension, such as "
            f"{others[0]:,}, are taken not to grow with it."
        )

    is_partial, fitting = any(uncovered(given)), [runner.batch_size] if verdict.fits == "yes" else []

    def verdict_at(size: int) -> Verdict:
        try:
            run = runner.run(replace(settings, batch_size=size), f"a batch of {size:,}")
        except NoEstimate:
            if size > 1:
                raise
            return verdict_at(2)  # Batch normalisation refuses a single sample.
        tried = judge(run.history, settings) if is_partial else verdict_on(run, settings)
        if tried.fits == "yes":
            fitting.append(size)
        return tried

    try:
        largest = _search(verdict_at, runner.batch_size, verdict)
    except NoEstimate as error:
        if isinstance(error, LacksValues) and fitting:
            known = f"What is counted fits with a batch of {max(fitting):,}"
            limits.append(f"{unknown}. {known}, and a larger one has too many values to compute on the host.")
        else:
            limits.append(f"{unknown}, because the step fails with another first dimension. {error}")
        return None
    if largest is None:
        limits.append(f"{unknown}, because memory does not grow with the batch's first dimension.")
    return largest


def _search(verdict_at: Callable[[int], Verdict], size: int, verdict: Verdict) -> int | None:
    """The largest size that gets `yes`: zero if none does, and None if memory does not grow with the batch.

    Each try costs a dry run, so the search interpolates between earlier tries to keep their number low.
    """
    loads = {size: verdict.load}
    fitting, failing = (size, None) if verdict.fits == "yes" else (0, size)
    while failing is None or failing - fitting > max(1, _TOLERANCE * fitting):
        if fitting >= _LARGEST_SIZE:
            return None
        size = _next_try(loads, fitting, failing)
        verdict = verdict_at(size)
        loads[size] = verdict.load
        fitting, failing = (size, failing) if verdict.fits == "yes" else (fitting, size)
    return fitting


def _next_try(loads: dict[int, float], fitting: int, failing: int | None) -> int:
    if not fitting:
        return 1
    if failing is None:
        smaller = max((size for size in loads if size < fitting), default=0)
        aimed = _size_at(1.0, smaller, loads.get(smaller, 0.0), fitting, loads[fitting])
        return int(min(max(aimed, fitting * 1.05) + 1, fitting * _LARGEST_STEP))
    line = fitting, loads[fitting], failing, loads[failing]
    if loads[fitting] < _LIKELY_LOAD - 0.05 and loads[failing] > _LIKELY_LOAD + 0.05:
        aimed = max(_size_at(_LIKELY_LOAD, *line), fitting + (failing - fitting) / _LARGEST_STEP)
    else:
        aimed = (fitting + min(failing, _size_at(1.0, *line))) / 2
    return min(max(round(aimed), fitting + max(1, int(_TOLERANCE * fitting))), failing - 1)


def _size_at(load: float, first_size: int, first_load: float, second_size: int, second_load: float) -> float:
    slope = (second_load - first_load) / (second_size - first_size)
    return first_size + (load - first_load) / slope if slope > 0 else float("inf")


def _alternatives(
    runner: DryRunner, settings: Settings, given: DryRun, largest_batch: int | None, limits: list[str]
) -> list[Alternative]:
    """Tries other settings, with a dry run each. FSDP's card counts can share one. Failures are added to `limits`."""
    is_partial = any(uncovered(given))

    def rows_for(change: str, changed: Settings, card_counts: tuple[int, ...] = ()) -> list[Alternative]:
        verdicts, run = {}, None
        for count in card_counts or (changed.devices,):
            on_these_cards = replace(changed, devices=count)
            try:
                if run is None or run.has_gathered:  # The result of `all_gather` grows with the number of cards.
                    run = runner.run(on_these_cards, change)
            except NoEstimate as error:
                limits.append(f"There is no figure for: {change}. {error}")
                return []
            verdicts[count] = verdict_on(run, on_these_cards)
            if not is_partial:  # Otherwise `limits` already says why no row gets `yes`.
                limits.extend(f"With {change}: {line}" for line in uncovered(run) if line not in "".join(limits))
        size = changed.batch_size or runner.batch_size
        return [Alternative(change, count, size, one.peak_bytes, one.fits) for count, one in verdicts.items()]

    rows = []
    savings = dict(_savings(runner.module, settings, given))
    for change, changed in (*savings.items(), *_smaller_batches(runner, settings, given, largest_batch)):
        rows += rows_for(change, replace(settings, **changed))
    if settings.precision != "64-true":
        block = given.repeated_class
        template = names_for(runner.module).sharding
        sharding = template.format(block=block) if block and not settings.fsdp_wrapped else "FSDP"
        sharded = replace(settings, strategy="fsdp", fsdp_wrapped=settings.fsdp_wrapped or repeated_blocks)
        rows += rows_for(sharding, sharded, _CARD_COUNTS)
        if savings and not any(row.fits == "yes" for row in rows):
            for changed in savings.values():
                sharded = replace(sharded, **changed)
            changes = ["FSDP", *(change.partition(" of ")[0] for change in savings)]
            together = rows_for(" and ".join(changes), sharded, _CARD_COUNTS)
            rows += [row for row in together if row.fits == "yes"][:1] or together[-1:]
    return rows


def _savings(module: Any, settings: Settings, given: DryRun) -> Iterator[tuple[str, dict[str, Any]]]:
    if settings.precision == "32-true":
        if has_bfloat16(settings.card.capability):
            yield names_for(module).bfloat16, {"precision": "bf16-mixed"}
        else:
            yield names_for(module).float16, {"precision": "16-mixed"}
    if settings.checkpointed is not None:
        return
    if checkpoints_itself(module):
        if not checkpoints_own_layers(module):
            yield "gradient_checkpointing=True", {"checkpointed": enable_own_checkpointing}
    elif given.checkpointable:
        checkpointed = {"checkpointed": lambda root: list(map(root.get_submodule, given.checkpointable))}
        yield f"activation checkpointing of each {given.checkpointable_class}", checkpointed


def _smaller_batches(
    runner: DryRunner, settings: Settings, given: DryRun, largest_batch: int | None
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields settings that spread the same samples per optimizer step over more batches, or over more cards."""
    if largest_batch is None or (whole := runner.batch_size) is None:
        return
    parts = 2
    while parts < min(_CARD_COUNTS[-1], whole) and -(-whole // parts) > largest_batch > 0:
        parts *= 2
    size = -(-whole // parts)
    if given.is_automatic and size < whole:
        accumulation = settings.accumulation * parts
        change = names_for(runner.module).accumulation.format(size=size, steps=accumulation)
        yield change, {"batch_size": size, "accumulation": accumulation}
    if settings.strategy != "fsdp":
        yield "DDP", {"batch_size": size, "strategy": "ddp", "devices": settings.devices * parts}
