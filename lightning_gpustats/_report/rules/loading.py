"""The rule on a device that waits for its batches, and the advice that fits the loader."""

import re
from functools import partial

from lightning_gpustats._format import keys, units
from lightning_gpustats._format.schema import TRAINERS
from lightning_gpustats._report.read.profile import scale_to_fit
from lightning_gpustats._report.read.run import Run
from lightning_gpustats._report.rules.finding import (
    FEWEST_BATCHES,
    GPU_STATS,
    INPUT_WAIT_MS,
    INPUT_WAIT_SHARE,
    TOO_SHORT,
    Evidence,
    Finding,
    Loss,
    Outcome,
    Where,
    needs,
)
from lightning_gpustats._report.rules.lines import (
    HotLine,
    with_lines,
)
from lightning_gpustats._report.rules.memory import host_memory
from lightning_gpustats._report.rules.settings import free_cores
from lightning_gpustats._report.rules.traced import input_bound_in_trace

EPOCH_START_SHARE = 0.5

_WAITS_FOR_STORAGE = re.compile(r"sleep$|^(boto|fsspec|http|requests|socket|ssl|urllib)|\.recv\w*$")
_TRAINING, _DATA, _TRANSFER = (keys.BUCKET_KEYS[bucket] for bucket in ("training", "data", "transfer"))


def input_bound(run: Run) -> Outcome:
    if run.is_bare_trace:
        return input_bound_in_trace(run)
    windows = run.settled
    if not {keys.INTER_STEP, keys.INTRA_STEP} <= run.keys:
        return needs(GPU_STATS, run, keys.INTER_STEP, keys.INTRA_STEP)
    outside_ms, step_ms = windows.per_batch(keys.INTER_STEP), windows.per_batch(keys.INTRA_STEP)
    if outside_ms is None or not step_ms or windows.batches < FEWEST_BATCHES:
        return TOO_SHORT
    gains = budget_gains(run)
    if training_s := sum(gain[_TRAINING] for gain in gains):
        loading_ms, copying_ms = (step_ms * sum(gain[key] for gain in gains) / training_s for key in (_DATA, _TRANSFER))
        waits = [gain[_DATA] + gain[_TRANSFER] for gain in gains]
    else:  # Without a time budget, the hooks and loggers that run between steps count as loading too.
        loading_ms, copying_ms = outside_ms, 0.0
        waits = [window.batches * window.metrics.get(keys.INTER_STEP, 0) for window in windows.all]
    # The budget also has the few waits that follow a slow batch, which are no part of an ordinary batch's time.
    scale = scale_to_fit(loading_ms + copying_ms, outside_ms)
    loading_ms, copying_ms, batch_ms = scale * loading_ms, scale * copying_ms, step_ms + outside_ms
    wait_ms = loading_ms + copying_ms
    share = wait_ms / batch_ms
    # If one window holds nearly all the waiting, the job was probably suspended once, and the loader is not at fault.
    is_one_stall = len(waits) > 2 and max(waits) > 0.8 * sum(waits)
    if share < INPUT_WAIT_SHARE or wait_ms < INPUT_WAIT_MS or is_one_stall:
        return None
    device, wording = "GPU" if run.is_on_gpu else "model", run.description.wording
    is_the_copy = copying_ms > loading_ms
    parts = f": {units.duration(loading_ms)} for loading and {units.duration(copying_ms)} for copying"
    bucket = "transfer" if is_the_copy else "data"
    split: Evidence = {"loading_ms": loading_ms, "copying_ms": copying_ms, "bucket": bucket} if training_s else {}
    explanation = (
        f"It waits for {units.part_of(wait_ms, batch_ms, 'each {} batch')}{parts if copying_ms > wait_ms / 10 else ''}."
    )
    finding = Finding(
        "warning",
        f"The {device} waits for batches to be copied to it" if is_the_copy else f"The {device} waits for data",
        " ".join([explanation, *wording.mark_sections]),
        {"wait_ms": wait_ms, "step_ms": step_ms, "wait_share": share, **split},
        _copy_advice(run) if is_the_copy else _loader_advice(run),
        Loss.of_batches(run, share),
        Where(setting=None if is_the_copy or free_cores(run) == 0 else wording.loader("num_workers")),
    )
    budget, loader = run.time_budget, run.description.loader
    restarts = loader.num_workers and loader.persistent_workers is False
    if budget and restarts and budget.epoch_starts_s >= EPOCH_START_SHARE * budget.seconds["data"] > 0:
        return finding._replace(
            title=f"The {device} waits while the loader's workers start again in each epoch",
            explanation=f"{explanation} Of {units.seconds(budget.seconds['data'])} of loading, "
            f"{units.seconds(budget.epoch_starts_s)} came before an epoch's first batch.",
            advice=[f"Keep the workers from epoch to epoch, with {wording.loader_with(persistent_workers=True)}."],
            where=Where(setting=wording.loader("persistent_workers")),
        )
    # In a plain loop, all loading is inside the line that iterates over the loader.
    advise = partial(_loading_line_advice, run)
    return with_lines(finding, run, ["data", "transfer"], advise, lambda stack: "DataLoader" not in stack.inside)


def _loading_line_advice(run: Run, line: HotLine) -> list[str]:
    function = line.place.function
    if line.usual.bucket == "transfer":
        return [f"Move that work out of {function} to the loader, or do it on whole batches on the device."]
    if _WAITS_FOR_STORAGE.search(line.usual.inside):  # A worker that waits for storage needs no core.
        return [_workers_advice(run, None), f"Have {function} read from a local disk, or from a few large files."]
    advice = [f"Make that line of {function} cheaper, or do its work once before training and store the result."]
    return [*advice, _workers_advice(run, free)] if (free := free_cores(run)) else advice


def budget_gains(run: Run) -> list[dict[str, float]]:
    """Each bucket's seconds, by its key, in each window after warm-up, from the logged running totals."""
    settled = set(map(id, run.settled.all))
    before = dict.fromkeys(keys.BUCKET_KEYS.values(), 0.0)
    gains = []
    # The last row of a run that was cut short may hold a wait that never ended, unlike any ordinary batch.
    for window in run.windows.all[: -1 if run.ending.status in ("failed", "interrupted") else None]:
        if {_TRAINING, _DATA, _TRANSFER} <= window.metrics.keys():
            totals = {key: window.metrics.get(key, 0.0) for key in before}
            # A CSV file can hold a second run, whose totals start again.
            if id(window) in settled and totals[_DATA] >= before[_DATA] and totals[_TRAINING] > before[_TRAINING]:
                gains.append({key: max(0.0, totals[key] - before[key]) for key in before})
            before = totals
    return gains


def _pinning_advice(run: Run) -> list[str]:
    description = run.description
    if not run.is_on_gpu:
        return []
    if description.loop not in TRAINERS:
        return ["Check that the loader has pin_memory=True and that batches are copied with non_blocking=True."]
    settings = [] if description.loader.pin_memory else [f"{description.wording.loader('pin_memory')}=True"]
    settings += [description.wording.copy_without_waiting] * description.copies_wait
    return [f"Set {' and '.join(settings)}, so that copying a batch does not wait for the GPU."] if settings else []


def _copy_advice(run: Run) -> list[str]:
    return [
        *_pinning_advice(run),
        "Copy fewer bytes: keep images as uint8 and ids as int32 until they are on the device.",
        f"Collate each batch into {run.description.wording.collate}.",
    ]


def _is_short_of_host_memory(run: Run) -> bool:
    if run.ending.status == "killed" or any(failure.lost_a_loader_worker for failure in run.ending.failures):
        return True
    finding = host_memory(run)
    return isinstance(finding, Finding) and finding.severity != "info"


def _loader_advice(run: Run) -> list[str]:
    return [
        _workers_advice(run, free_cores(run)),
        *_pinning_advice(run),
        f"Decode and tokenise once, {run.description.wording.prepare_data}.",
    ]


def _workers_advice(run: Run, free: int | None) -> str:
    """`free` is how many more workers have a core. It is None if that is not known, or if they need none."""
    workers, shards, wording = (
        run.description.loader.num_workers,
        run.description.loader.shards,
        run.description.wording,
    )
    name, persistent = wording.loader("num_workers"), wording.loader("persistent_workers")
    if _is_short_of_host_memory(run):
        first = "Do not add loader workers yet: each takes host memory, which this run may be short of."
    elif free == 0:
        cores = units.counted(run.description.cores or 0, "core")
        first = f"The job has {cores}, with none free for another loader worker: ask for more cores."
    elif shards and (workers or 0) >= shards:
        first = f"The stream has {units.counted(shards, 'shard')}, and each worker needs one: split it into more files."
    elif workers:
        keep = "" if run.description.loader.persistent_workers else f", with {persistent}=True"
        first = f"Raise {wording.the_loaders('num_workers')} from {workers} while cores are free{keep}."
    elif run.description.loop not in TRAINERS:  # We do not see such a loop's loader, which may have workers already.
        first = "Give the DataLoader more num_workers while cores are free, with persistent_workers=True."
    elif workers is None and run.description.train_loaders:
        first = "The loader is no DataLoader: have it use other processes, or wrap its data in one with num_workers."
    else:
        now = f" It has {name}=0 now." if workers == 0 else ""
        settings = wording.loader_with(num_workers=min(4, free or 4, shards or 4), persistent_workers=True)
        first = f"Load in the background: {settings}.{now}"
    if shards == 0 and name in first:
        splitting = "split its samples by get_worker_info(), or each worker repeats them all"
        return f"The IterableDataset must {splitting}. {first}"
    return first
