"""`input-bound`: the device waits for batches to be loaded, or to be copied to it."""

from lightning_gpustats._format import keys, units
from lightning_gpustats._report.read.run import Run
from lightning_gpustats._report.rules.finding import FEWEST_BATCHES, GPU_STATS, TOO_SHORT, Finding, Loss, Outcome, needs
from lightning_gpustats._report.rules.host_memory import host_memory

INPUT_WAIT_SHARE = 0.15
# Lightning's own work of fetching a batch is shorter than this.
INPUT_WAIT_MS = 2.0

_TRAINING, _DATA, _TRANSFER = (keys.BUCKET_KEYS[bucket] for bucket in ("training", "data", "transfer"))


def input_bound(run: Run) -> Outcome:
    windows = run.settled
    if not {keys.INTER_STEP, keys.INTRA_STEP} <= run.keys:
        return needs(GPU_STATS, run, keys.INTER_STEP, keys.INTRA_STEP)
    outside_ms, step_ms = windows.per_batch(keys.INTER_STEP), windows.per_batch(keys.INTRA_STEP)
    if outside_ms is None or not step_ms or windows.batches < FEWEST_BATCHES:
        return TOO_SHORT
    gains = _budget_gains(run)
    if training_s := sum(gain[_TRAINING] for gain in gains):
        loading_ms, copying_ms = (step_ms * sum(gain[key] for gain in gains) / training_s for key in (_DATA, _TRANSFER))
        waits = [gain[_DATA] + gain[_TRANSFER] for gain in gains]
    else:  # With no time budget, nothing tells the loader from the hooks and loggers that run between steps too.
        loading_ms, copying_ms = outside_ms, 0.0
        waits = [window.batches * window.metrics.get(keys.INTER_STEP, 0) for window in windows.all]
    wait_ms = loading_ms + copying_ms
    share = wait_ms / (step_ms + max(wait_ms, outside_ms))
    # One window holds nearly all the waiting where a job was suspended once.
    is_one_stall = len(waits) > 2 and max(waits) > 0.8 * sum(waits)
    if share < INPUT_WAIT_SHARE or wait_ms < INPUT_WAIT_MS or is_one_stall:
        return None
    device = "GPU" if run.is_on_gpu else "model"
    is_the_copy = copying_ms > loading_ms
    parts = f" ({units.duration(loading_ms)} loading, {units.duration(copying_ms)} copying)"
    split = {"loading_ms": loading_ms, "copying_ms": copying_ms} if training_s else {}
    explanation = (
        f"It waits {units.duration(wait_ms)} before each batch{parts if copying_ms > wait_ms / 10 else ''} and then "
        f"works for {units.duration(step_ms)}, so {units.percent(share)} of the time is waiting."
    )
    return Finding(
        "warning",
        f"The {device} waits for batches to be copied to it" if is_the_copy else f"The {device} waits for data",
        " ".join([explanation, *run.description.wording.mark_sections]),
        {"wait_ms": wait_ms, "step_ms": step_ms, "wait_share": share, **split},
        _copy_advice(run) if is_the_copy else _loader_advice(run),
        Loss.of_batches(run, share),
    )


def _budget_gains(run: Run) -> list[dict[str, float]]:
    """The seconds that each settled window added to three buckets. The logged figures are running totals."""
    settled = set(map(id, run.settled.all))
    before = dict.fromkeys((_TRAINING, _DATA, _TRANSFER), 0.0)
    gains = []
    # The last row of a run that was cut short may hold a wait that never ended, which says nothing of the others.
    for window in run.windows.all[: -1 if run.ending.status in ("failed", "interrupted") else None]:
        if before.keys() <= window.metrics.keys():
            totals = {key: window.metrics[key] for key in before}
            # A CSV file can hold a second run, whose totals start again.
            if id(window) in settled and totals[_DATA] >= before[_DATA] and totals[_TRAINING] > before[_TRAINING]:
                gains.append({key: max(0.0, totals[key] - before[key]) for key in before})
            before = totals
    return gains


def _pinning_advice(run: Run) -> list[str]:
    if run.is_on_gpu and not run.description.loader_setting("pin_memory"):
        if run.description.loop != "trainer":
            return ["Check that the loader has pin_memory=True and that batches are copied with non_blocking=True."]
        return ["Set pin_memory=True, so that copying a batch does not wait for the GPU."]
    return []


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
    workers = run.description.loader_setting("num_workers")
    cores, ranks_on_node = run.description.cpu_cores, max(1, len(run.description.devices))
    if _is_short_of_host_memory(run):
        first = "Do not add loader workers yet: each takes host memory, which this run may be short of."
    elif workers and cores and workers * ranks_on_node >= cores:
        first = (
            f"The DataLoader's workers already fill the {units.counted(cores, 'core')} that the process may use, so "
            "more would not help: ask for more cores."
        )
    elif workers:
        keep = "" if run.description.loader_setting("persistent_workers") else ", with persistent_workers=True"
        first = f"Raise the DataLoader's num_workers from {workers} while cores are free{keep}."
    elif run.description.loop != "trainer":  # Its loader is not seen, and may have workers already.
        first = "Give the DataLoader more num_workers while cores are free, with persistent_workers=True."
    else:
        now = " It has num_workers=0 now." if workers == 0 else ""
        first = f"Load in the background: DataLoader(num_workers=4, persistent_workers=True).{now}"
    return [
        first,
        *_pinning_advice(run),
        f"Decode and tokenise once, {run.description.wording.prepare_data}.",
    ]
