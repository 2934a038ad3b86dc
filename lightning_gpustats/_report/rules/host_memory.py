"""`host-memory`: the host's memory, or /dev/shm, keeps growing or is nearly full."""

from dataclasses import replace
from typing import NamedTuple

from lightning_gpustats._format import keys, units
from lightning_gpustats._report.read.run import Run
from lightning_gpustats._report.read.windows import LoggedWindow, WindowSeries
from lightning_gpustats._report.rules.finding import GPU_STATS, TOO_SHORT, Finding, Outcome, needs
from lightning_gpustats._report.rules.growth import CRITICAL_LENGTHS, PARTS, Growth, MemoryLevel, find_growth

# The C library's heap and Python's caches grow by less than this as a run settles.
HOST_GROWTH_MIB = 128.0
# Growth that leaves room for this many times the run so far is only a suggestion.
HOST_HARMLESS_LENGTHS = 100
HOST_FULL_SHARE = 0.95
# Batches pass through /dev/shm in bursts that the samples may miss, so it counts as full sooner.
SHM_FULL_SHARE = 0.8

_ENLARGE_SHM = "Enlarge /dev/shm, as with docker run --shm-size, or with an emptyDir of medium Memory in Kubernetes."


class _Holder(NamedTuple):
    name: str
    key: str
    advice: list[str]


_HOLDERS = (
    _Holder(
        "the training process",
        keys.HOST_PRIVATE,
        ["Look for lists, caches and metrics that gain something in each step, such as outputs moved to the CPU."],
    ),
    _Holder(
        "the loader's workers",
        keys.HOST_WORKERS,
        [
            "Keep the data set's index in NumPy or Arrow arrays: each worker ends up with its own copy of a Python "
            "list or dict that it reads.",
            "Look for a cache in the data set, which each worker fills for itself. Lowering num_workers buys time.",
        ],
    ),
    _Holder(
        "/dev/shm",
        keys.HOST_SHM,
        ["A batch from a worker stays in /dev/shm while any tensor of it is kept: keep .clone() or .tolist() instead."],
    ),
)


def host_memory(run: Run) -> Outcome:
    wanted = {keys.HOST_TOTAL, keys.HOST_LIMIT, keys.HOST_AVAILABLE}
    windows = WindowSeries(window for window in run.latest_attempt.all if wanted <= window.metrics.keys())
    if not windows:
        return needs(GPU_STATS, run, keys.HOST_TOTAL)
    forecast = _first_limit(run, windows)
    if forecast is not None and forecast.severity != "info":
        return forecast
    return _nearly_full(run, windows) or forecast or (None if len(windows) > PARTS else TOO_SHORT)


def _first_limit(run: Run, windows: WindowSeries) -> Finding | None:
    """Names whoever grows fastest, unless /dev/shm reaches its own limit before the host does."""
    growing = {holder.key: (holder, growth) for holder in _HOLDERS if (growth := _growth(windows, holder.key))}
    if not growing:
        return None
    # Only rank zero is watched. The other ranks on its machine run the same code, and /dev/shm covers them all.
    ranks = max(1, min(len(run.description.devices), run.description.world_size or 1))
    rates = {key: growth.mib_per_step * (1 if key == keys.HOST_SHM else ranks) for key, (_, growth) in growing.items()}
    now = windows.all[-1].metrics
    steps_left = now[keys.HOST_AVAILABLE] / sum(rates.values())
    if keys.HOST_SHM in growing and (shm_limit := run.description.shm_limit_mib):
        shm_steps_left = max(0.0, shm_limit - (windows.last(keys.HOST_SHM) or 0.0)) / rates[keys.HOST_SHM]
        if shm_steps_left < steps_left:
            finding = _forecast(run, windows, *growing[keys.HOST_SHM], shm_limit, shm_steps_left)
            return replace(finding, advice=[*finding.advice, _ENLARGE_SHM])
    finding = _forecast(run, windows, *growing[max(rates, key=rates.__getitem__)], now[keys.HOST_LIMIT], steps_left)
    if ranks > 1:
        return replace(finding, explanation=f"{finding.explanation} That is with the machine's {ranks} ranks alike.")
    return finding


def _growth(windows: WindowSeries, key: str) -> Growth | None:
    levels = [MemoryLevel(window.step, window.metrics[key]) for window in windows.all if key in window.metrics]
    return find_growth(levels, HOST_GROWTH_MIB) if len(levels) > PARTS else None


def _forecast(
    run: Run, windows: WindowSeries, holder: _Holder, growth: Growth, limit: float, steps_left: float
) -> Finding:
    step, seconds_left = windows.all[-1].step, _seconds(run, windows, steps_left)
    lengths = steps_left / max(1, step - windows.all[0].step)
    return Finding(
        "critical" if lengths < CRITICAL_LENGTHS else "warning" if lengths < HOST_HARMLESS_LENGTHS else "info",
        f"Host memory keeps growing in {holder.name}",
        f"It rose from {units.memory(growth.start.held_mib)} to {units.memory(windows.last(holder.key) or 0.0)} "
        f"between steps {growth.start.step:,} and {step:,}, by {units.memory(growth.mib_per_step)} a step. The limit "
        f"of {units.memory(limit)} will be reached in about {units.counted(steps_left, 'step')}"
        + ("." if seconds_left is None else f", or {units.seconds(seconds_left)}."),
        {
            "process": holder.name,
            "growth_mib_per_step": growth.mib_per_step,
            "total_mib": windows.last(keys.HOST_TOTAL),
            "limit_mib": limit,
            "steps_left": int(steps_left),
            "seconds_left": seconds_left,
        },
        holder.advice,
    )


def _seconds(run: Run, windows: WindowSeries, steps: float) -> float | None:
    if not any(window.batch_ms for window in windows.all):
        return None
    batches_per_step = run.description.accumulation if run.stage == "train" else 1
    return steps * batches_per_step * run.typical.seconds / run.typical.batches


def _nearly_full(run: Run, windows: WindowSeries) -> Finding | None:
    tightest = min(windows.all, key=lambda window: window.metrics[keys.HOST_AVAILABLE])
    limit, available = tightest.metrics[keys.HOST_LIMIT], tightest.metrics[keys.HOST_AVAILABLE]
    if available < (1 - HOST_FULL_SHARE) * limit:
        return _host_is_full(tightest)
    shm_limit, shm = run.description.shm_limit_mib, windows.highest(keys.HOST_SHM)
    if not (shm_limit and shm and shm > SHM_FULL_SHARE * shm_limit and run.description.loader_setting("num_workers")):
        return None
    return Finding(
        "warning",
        "/dev/shm is nearly full",
        f"It held up to {units.memory(shm)} of its {units.memory(shm_limit)}. The loader's workers pass their batches "
        "through it, and die of a bus error when it is full.",
        {"process": "/dev/shm", "total_mib": shm, "limit_mib": shm_limit},
        [_ENLARGE_SHM, "Lower the DataLoader's prefetch_factor or num_workers."],
    )


def _host_is_full(window: LoggedWindow) -> Finding:
    total, limit, available = (window.metrics[key] for key in (keys.HOST_TOTAL, keys.HOST_LIMIT, keys.HOST_AVAILABLE))
    workers = window.metrics.get(keys.HOST_WORKERS, 0.0)
    if total < (limit - available) / 2:
        process, advice = "other processes", "Most of it is held by other ranks or programs: see top, sorted by memory."
    elif workers > total / 2:
        process, advice = "the loader's workers", "Lower the DataLoader's num_workers or prefetch_factor."
    else:
        process, advice = "the training process", "Map the data set from disk, as numpy.memmap does, not into memory."
    return Finding(
        "warning",
        "Host memory is nearly full",
        f"At step {window.step:,}, {units.memory(available)} of {units.memory(limit)} was left. The training process "
        f"held {units.memory(total)}, of which its workers held {units.memory(workers)}.",
        {"process": process, "total_mib": total, "limit_mib": limit, "available_mib": available},
        [advice, "Give the job more memory: the kernel kills a process, with no exception, when none is left."],
    )
