"""Rules on memory: a leak on the card or on the host, fragmentation, and room for a larger batch."""

import itertools
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from lightning_gpustats._format import keys, units
from lightning_gpustats._format.schema import Leak, MemoryTrace, sample_elements
from lightning_gpustats._report import leaks
from lightning_gpustats._report.fit import ScalableStep, fits_safely
from lightning_gpustats._report.read.run import LoggedWindow, Run, WindowSeries, rises
from lightning_gpustats._report.rules.finding import (
    GPU_STATS,
    MEMORY_TRACER,
    NOT_APPLICABLE,
    TOO_SHORT,
    Finding,
    Outcome,
    Unchecked,
    Where,
    needs,
)

# The run is cut into this many equal parts, and growth is steady only if memory rises from each part to the next.
PARTS = 5
GROWTH_SHARE = 0.02
# Growth counts as over only if memory has not risen in this final share of the run.
STOPPED_SHARE = 0.1
# In a series of even jumps, the largest jump is at most this many times the smallest, and so are the gaps between them.
JUMPS_ALIKE = 1.25

LEAK_MIB = 16.0
# Growth is critical if memory will run out in less than this many times the run's length so far.
CRITICAL_LENGTHS = 10
# Memory is at its limit if what is left would last for no more logged rows than this.
AT_LIMIT_ROWS = 2

# The C library's heap and Python's caches grow by less than this as a run settles.
HOST_GROWTH_MIB = 128.0
# Host growth is only "info" if memory will last for this many times the run's length so far, and this long.
HOST_HARMLESS_LENGTHS = 100
HOST_HARMLESS_S = 3600
HOST_FULL_SHARE = 0.95
# Batches pass through /dev/shm in bursts that the samples may miss, so it counts as full sooner.
SHM_FULL_SHARE = 0.8

RETRIES = 3
RETRIES_A_STEP = 0.001
UNUSABLE_SHARE = 0.2
RESERVED_SHARE = 0.85

# A trace shows less than the allocator sees, so the larger batch must fit in this share of the available memory.
HEADROOM_TARGET_SHARE = 0.97
# The advised batch size lies between these two multiples of the present one.
HEADROOM_GROWTH, HEADROOM_MOST_GROWTH = 1.5, 16
# A larger batch may be padded to a longer sample than any so far, so if shapes vary, we allow for one that needs
# this many times the memory of the largest so far.
UNSEEN_SHAPES = 2
# A batch size that does not fit is multiplied by this for the next try.
_NEXT_TRY = 0.97
# The allocator rounds sizes up, so its peak may exceed that of a trace of the same step by this factor.
_SAME_PEAK = 1.01

_ENLARGE_SHM = "Enlarge /dev/shm, as with docker run --shm-size, or with an emptyDir of medium Memory in Kubernetes."


# Telling memory that keeps growing from memory that varies, jumps once or fills up


class MemoryLevel(NamedTuple):
    step: int
    #: What stays in use between steps.
    held_mib: float
    #: What a step needs on top of `held_mib`, or zero if that is not known.
    working_mib: float = 0.0


class Growth(NamedTuple):
    #: The level at which the growth began.
    start: MemoryLevel
    mib_per_step: float
    #: If memory grows in jumps, the level after each jump.
    jumps: Sequence[MemoryLevel] = ()

    @property
    def steps_per_jump(self) -> float:
        return statistics.fmean(rises([level.step for level in self.jumps]))


def _find_growth(levels: Sequence[MemoryLevel], least_mib: float) -> Growth | None:
    # A leak that began late shows only when the run's second half is judged by itself.
    return (
        _even_jumps(levels, least_mib)
        or _steady_growth(levels, 1, least_mib)
        or _steady_growth(levels, len(levels) // 2, least_mib)
    )


def _even_jumps(levels: Sequence[MemoryLevel], least_mib: float) -> Growth | None:
    """Find equal jumps at equal intervals over the whole run, as from a leak once an epoch. Two jumps are enough."""
    if len(levels) < 3:
        return None
    floors = _lowest_from_each(levels)
    least_jump = max(least_mib, GROWTH_SHARE * floors[0]) / 2
    places = [place for place, rise in enumerate(rises(floors), start=1) if rise >= least_jump]
    if len(places) < 2:
        return None
    sizes = [floors[place] - floors[place - 1] for place in places]
    gaps = rises([levels[place].step for place in places])
    # A jump is seen only in the row after it, so each may seem up to one row late.
    row = statistics.median(rises([level.step for level in levels]))
    margins = [levels[places[0]].step - levels[0].step, levels[-1].step - levels[places[-1]].step]
    if min(gaps) <= 0 or max(*gaps, *margins) > JUMPS_ALIKE * min(gaps) + row or max(sizes) > JUMPS_ALIKE * min(sizes):
        return None
    if any(levels[place].step - levels[place - 1].step > 2 * row for place in places):
        return None  # Where rows are missing, as in the excerpt of a long run, a rise need not be a jump.
    stairs = [levels[low:high] for low, high in itertools.pairwise([0, *places, len(levels)])]
    if JUMPS_ALIKE * sum(sizes) < floors[-1] - floors[0] or _batches_grow(stairs, sum(sizes)):
        return None
    rate = (floors[places[-1]] - floors[places[0]]) / sum(gaps)
    return Growth(levels[0], rate, [levels[place] for place in places] if min(gaps) > row else ())


def _steady_growth(levels: Sequence[MemoryLevel], start: int, least_mib: float) -> Growth | None:
    """Find growth from `start` on: each of `PARTS` parts must have a lowest level well above that of the part before.

    A part's lowest level is not moved by a few large batches. Asking for a rise in every part rules out a single
    jump, such as that of unfreezing.
    """
    span = levels[start:]
    if len(span) < PARTS:
        return None
    bounds = [len(span) * part // PARTS for part in range(PARTS + 1)]
    parts = [span[low:high] for low, high in itertools.pairwise(bounds)]
    floors = [min(part, key=lambda level: level.held_mib) for part in parts]
    first, last = floors[0], floors[-1]
    growth = last.held_mib - first.held_mib
    if last.step <= first.step or growth < max(least_mib, GROWTH_SHARE * first.held_mib):
        return None
    steps_up = rises([level.held_mib for level in floors])
    if min(steps_up) < statistics.fmean(steps_up) / 4 or _has_stopped(span):
        return None
    # Outputs that are gathered and freed each epoch only climb back to an earlier level.
    earlier = levels[1:start]
    if earlier and levels[-1].held_mib < max(level.held_mib for level in earlier) + growth / 2:
        return None
    return None if _batches_grow(parts, growth) else Growth(first, growth / (last.step - first.step))


def _batches_grow(parts: Sequence[Sequence[MemoryLevel]], growth: float) -> bool:
    """Whether larger batches explain the growth. They also raise a step's working memory, which a leak does not."""
    working = [min(level.working_mib for level in part) for part in parts]
    return working[-1] - working[0] > growth / 2 and statistics.median(rises(working)) > 0


def _lowest_from_each(levels: Sequence[MemoryLevel]) -> list[float]:
    """For each level, the least that is held from then to the end."""
    return list(itertools.accumulate((level.held_mib for level in reversed(levels)), min))[::-1]


def _has_stopped(span: Sequence[MemoryLevel]) -> bool:
    """Whether the growth is over, as when a queue has filled. A leak that comes once an epoch only pauses."""
    rose_at = [level.step for level, rise in zip(span[1:], rises(_lowest_from_each(span)), strict=True) if rise > 0]
    if len(rose_at) < 2:
        return False
    level_for = span[-1].step - rose_at[-1]
    return level_for > max(2 * max(rises(rose_at)), STOPPED_SHARE * (span[-1].step - span[0].step))


# The rules


def memory_leak(run: Run) -> Outcome:
    levels = _levels(run)
    growth = _find_growth(levels, LEAK_MIB)
    samples = run.description.sample_elements
    if growth is None and "cuda" in run.description.leaks and 0 < samples.fewest == samples.most:
        # A tensor that grows by `torch.cat` is copied in each step, which raises working memory as larger batches do.
        growth = _find_growth([level._replace(working_mib=0.0) for level in levels], LEAK_MIB)
    if growth is None or _is_unfreezing(run, growth):
        if len(levels) > PARTS:
            return None
        if run.is_on_gpu is False:
            return NOT_APPLICABLE
        return TOO_SHORT if levels else needs(GPU_STATS, run, keys.TORCH_ALLOCATED)
    first, rate, now = growth.start, growth.mib_per_step, levels[-1]
    capacity = run.capacity_mib
    steps_left = None if capacity is None else int(max(0.0, capacity - now.held_mib - now.working_mib) / rate)
    is_urgent = steps_left is not None and steps_left < CRITICAL_LENGTHS * now.step
    is_at_limit = steps_left is not None and _is_at_limit(run, steps_left)
    outlook = "" if steps_left is None else f" The card will be full in about {units.counted(steps_left, 'step')}."
    pace = f"{units.memory(rate)} a step"
    advice = [
        "Look for tensors kept across steps, as in self.outputs.append(loss): keep loss.detach(), and clear the "
        f"list {run.description.wording.after_epoch}.",
        f"Call reset() on any torchmetrics metric {run.description.wording.reset_metrics}.",
    ]
    if growth.jumps:
        every = growth.steps_per_jump
        pace = f"{units.memory(rate * every)} at a time, every {units.counted(every, 'step')}"
        advice[0] = "Look for what an epoch or a validation run keeps, such as a list of outputs that is never cleared."
    finding = Finding(
        "critical" if is_urgent else "warning",
        "Memory keeps growing",
        f"Allocated memory rose from {units.memory(first.held_mib)} to {units.memory(now.held_mib)} between steps "
        f"{first.step:,} and {now.step:,}, by {pace}."
        + (" That leaves next to no room on the card." if is_at_limit else outlook),
        {
            "growth_mib_per_step": rate,
            "steps_per_jump": growth.steps_per_jump if growth.jumps else None,
            "allocated_mib": now.held_mib,
            "capacity_mib": capacity,
            "steps_left": steps_left,
            "is_at_limit": is_at_limit,
        },
        advice,
    )
    return _led_by_holder(finding, "Memory", run, run.description.accelerator)


def _is_at_limit(run: Run, steps_left: float) -> bool:
    """Whether memory may have run out since the last row. A forecast would then come too late."""
    gaps = rises([window.step for window in run.latest_attempt.all])
    return steps_left <= AT_LIMIT_ROWS * (statistics.median(gaps) if gaps else 1)


def _led_by_holder(finding: Finding, memory: str, run: Run, device_type: str) -> Finding:
    """Puts the leak's holder or line first, if the run found one, and advice about it in place of the stock advice."""
    if (leak := run.description.leaks.get(device_type)) is None:
        return finding
    return finding._replace(
        title=f"{memory} keeps growing {leaks.culprit(leak)}",
        explanation=f"{leaks.describe(leak)} {finding.explanation}",
        advice=leaks.advise(leak, is_on_card=device_type == "cuda"),
        where=place_of(leak),
    )


def place_of(leak: Leak) -> Where:
    return Where(leak.file or None, leak.line, leak.function or None, setting=leak.holder or None)


def _levels(run: Run) -> list[MemoryLevel]:
    """The card's memory over time, from the allocator's figures or else from the memory traces."""
    held, peak = run.own_card_key(keys.TORCH_ALLOCATED), run.own_card_key(keys.TORCH_PEAK)
    traced = [MemoryLevel(t.step, low, t.peak_mib - low) for t in run.traces if (low := t.start_bytes / units.MIB)]
    working = traced[-1].working_mib if traced else 0.0
    levels = [
        MemoryLevel(window.step, mib, window.metrics.get(peak, mib + working) - mib)
        for window in run.latest_attempt.all
        if (mib := window.metrics.get(held)) is not None
    ]
    return levels or traced


def _is_unfreezing(run: Run, growth: Growth) -> bool:
    """Whether FLOPs rise with each jump in memory.

    Unfreezing a layer each epoch adds its gradients and optimizer state, but also its FLOPs. A leak adds no FLOPs.
    """
    bounds = [-math.inf, *(level.step for level in growth.jumps), math.inf]
    counts = [(w.step, flops) for w in run.latest_attempt.all if (flops := w.metrics.get(keys.FLOPS_PER_BATCH))]
    stairs = [[flops for step, flops in counts if low <= step < high] for low, high in itertools.pairwise(bounds)]
    if len(stairs) < 2 or not all(stairs):
        return False
    return all(min(later) > 1.001 * max(earlier) for earlier, later in itertools.pairwise(stairs))


class _Holder(NamedTuple):
    """Something that holds host memory."""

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
            "Look for a cache in the data set, which each worker fills for itself. Fewer workers buy time.",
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
    """A forecast for the holder that grows fastest, or for /dev/shm if that fills up first. None if nothing grows."""
    growing = {holder.key: (holder, growth) for holder in _HOLDERS if (growth := _host_growth(windows, holder.key))}
    if not growing:
        return None
    # Only rank zero is measured, so the machine's other ranks are taken to grow alike. /dev/shm already covers them.
    ranks = max(1, min(len(run.description.devices), run.description.world_size or 1))
    rates = {key: growth.mib_per_step * (1 if key == keys.HOST_SHM else ranks) for key, (_, growth) in growing.items()}
    now = windows.all[-1].metrics
    steps_left = now[keys.HOST_AVAILABLE] / sum(rates.values())
    if keys.HOST_SHM in growing and (shm_limit := run.description.host.shm_limit_mib):
        shm_steps_left = max(0.0, shm_limit - (windows.last(keys.HOST_SHM) or 0.0)) / rates[keys.HOST_SHM]
        if shm_steps_left < steps_left:
            finding = _forecast(run, windows, *growing[keys.HOST_SHM], shm_limit, shm_steps_left)
            return finding._replace(advice=[*finding.advice, _ENLARGE_SHM])
    finding = _forecast(run, windows, *growing[max(rates, key=rates.__getitem__)], now[keys.HOST_LIMIT], steps_left)
    if ranks > 1:
        caveat = f"That assumes that the machine's {ranks} ranks grow alike."
        return finding._replace(explanation=f"{finding.explanation} {caveat}")
    return finding


def _host_growth(windows: WindowSeries, key: str) -> Growth | None:
    levels = [MemoryLevel(window.step, window.metrics[key]) for window in windows.all if key in window.metrics]
    return _find_growth(levels, HOST_GROWTH_MIB) if len(levels) > PARTS else None


def _forecast(
    run: Run, windows: WindowSeries, holder: _Holder, growth: Growth, limit: float, steps_left: float
) -> Finding:
    step, seconds_left = windows.all[-1].step, _seconds_for(run, windows, steps_left)
    lengths, is_at_limit = steps_left / max(1, step - windows.all[0].step), _is_at_limit(run, steps_left)
    when = units.counted(steps_left, "step") + ("" if seconds_left is None else f", or {units.seconds(seconds_left)}")
    outlook = "has all but been reached" if is_at_limit else f"will be reached in about {when}"
    is_soon = lengths < HOST_HARMLESS_LENGTHS or (seconds_left is not None and seconds_left < HOST_HARMLESS_S)
    finding = Finding(
        "critical" if lengths < CRITICAL_LENGTHS else "warning" if is_soon else "info",
        f"Host memory keeps growing in {holder.name}",
        f"Memory in use rose from {units.memory(growth.start.held_mib)} to "
        f"{units.memory(windows.last(holder.key) or 0.0)} between steps {growth.start.step:,} and {step:,}, by "
        f"{units.memory(growth.mib_per_step)} a step. The limit of {units.memory(limit)} {outlook}.",
        {
            "process": holder.name,
            "growth_mib_per_step": growth.mib_per_step,
            "total_mib": windows.last(keys.HOST_TOTAL),
            "limit_mib": limit,
            "steps_left": int(steps_left),
            "seconds_left": seconds_left,
            "is_at_limit": is_at_limit,
        },
        holder.advice,
    )
    # The workers' objects are not searched.
    return finding if holder.key == keys.HOST_WORKERS else _led_by_holder(finding, "Host memory", run, "cpu")


def _seconds_for(run: Run, windows: WindowSeries, steps: float) -> float | None:
    if not any(window.batch_ms for window in windows.all):
        return None
    batches_per_step = run.description.accumulate_grad_batches if run.stage == "train" else 1
    return steps * batches_per_step * run.typical.seconds / run.typical.batches


def _nearly_full(run: Run, windows: WindowSeries) -> Finding | None:
    tightest = min(windows.all, key=lambda window: window.metrics[keys.HOST_AVAILABLE])
    limit, available = tightest.metrics[keys.HOST_LIMIT], tightest.metrics[keys.HOST_AVAILABLE]
    if available < (1 - HOST_FULL_SHARE) * limit:
        return _host_is_full(run, tightest)
    shm_limit, shm = run.description.host.shm_limit_mib, windows.highest(keys.HOST_SHM)
    if not (shm_limit and shm and shm > SHM_FULL_SHARE * shm_limit and run.description.loader.num_workers):
        return None
    return Finding(
        "warning",
        "/dev/shm is nearly full",
        f"It held up to {units.memory(shm)} of its {units.memory(shm_limit)}. The loader's workers pass their batches "
        "through it, and die of a bus error when it is full.",
        {"process": "/dev/shm", "total_mib": shm, "limit_mib": shm_limit, "is_at_limit": True},
        [_ENLARGE_SHM, f"Lower {run.description.wording.the_loaders('prefetch_factor', 'num_workers')}."],
    )


def _host_is_full(run: Run, window: LoggedWindow) -> Finding:
    total, limit, available = (window.metrics[key] for key in (keys.HOST_TOTAL, keys.HOST_LIMIT, keys.HOST_AVAILABLE))
    workers = window.metrics.get(keys.HOST_WORKERS, 0.0)
    if total < (limit - available) / 2:
        process, advice = "other processes", "Most of it is held by other ranks or programs: see top, sorted by memory."
    elif workers > total / 2:
        settings = run.description.wording.the_loaders("num_workers", "prefetch_factor")
        process, advice = "the loader's workers", f"Lower {settings}."
    else:
        process, advice = "the training process", "Map the data set from disk, as numpy.memmap does, not into memory."
    return Finding(
        "warning",
        "Host memory is nearly full",
        f"At step {window.step:,}, {units.memory(available)} of {units.memory(limit)} was left. The training process "
        f"held {units.memory(total)}, of which its workers held {units.memory(workers)}.",
        {"process": process, "total_mib": total, "limit_mib": limit, "available_mib": available, "is_at_limit": True},
        [advice, "Give the job more memory: the kernel kills a process, with no exception, when none is left."],
    )


def fragmentation(run: Run) -> Outcome:
    windows = run.latest_attempt
    reserved = windows.last(run.own_card_key(keys.TORCH_RESERVED))
    peak = windows.highest(run.own_card_key(keys.TORCH_PEAK))
    if reserved is None:
        return needs(GPU_STATS, run, keys.TORCH_RESERVED)
    # Retries in the first window do not count, since cuDNN's autotuner fills the card on purpose.
    bursts = [rise for rise in rises(windows.values(run.own_card_key(keys.TORCH_RETRIES))) if rise > 0]
    retries, steps = sum(bursts), windows.all[-1].step - windows.all[0].step
    keeps_retrying = len(bursts) > 1 and retries >= max(RETRIES, RETRIES_A_STEP * steps)
    # A trace's peak cannot stand in for the allocator's, since an untraced step may have needed all that is reserved.
    capacity, unusable = run.capacity_mib, None if peak is None else max(0.0, reserved - peak)
    is_crowded = (
        capacity and unusable and reserved >= RESERVED_SHARE * capacity and unusable >= UNUSABLE_SHARE * capacity
    )
    if not (keeps_retrying or is_crowded):
        return None
    sentences = []
    if keeps_retrying:
        times = units.counted(retries, "time")
        sentences.append(f"It emptied its cache {times} in {steps:,} steps, waiting for the GPU each time.")
    if is_crowded:
        spare = units.memory(unusable or 0.0)
        sentences.append(f"It holds {units.memory(reserved)}, {spare} more than tensors ever needed at once.")
    batch_size = run.description.wording.batch_size
    advice = [f"If batch shapes vary, pad them to a few fixed sizes. If the card is simply full, lower {batch_size}."]
    if not run.description.expandable_segments:
        advice.insert(0, "Start the run with PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True.")
    return Finding(
        "warning",
        "The allocator's memory is fragmented",
        " ".join(sentences),
        {"retries": int(retries), "steps": steps, "reserved_mib": reserved, "unusable_mib": unusable},
        advice,
        where=Where(setting=batch_size if run.description.expandable_segments else "PYTORCH_CUDA_ALLOC_CONF"),
    )


class _LargestSample(NamedTuple):
    #: The memory to allow for each sample, as a multiple of what a traced sample took.
    scale: float
    shapes_vary: bool


def memory_headroom(run: Run) -> Outcome:
    if run.stage != "train" or run.oom_reports or _is_growing(run):
        return NOT_APPLICABLE
    trace, capacity = run.trace, run.capacity_mib
    if trace is not None and capacity is None:
        return Unchecked("the card's size is not in the run's files")
    if trace is None or capacity is None:
        return needs(MEMORY_TRACER, run)
    loader_size = run.description.loader.batch_size
    # The tracer takes a batch's first dimension for its size, which is wrong for graphs and time-major sequences.
    if not trace.batch_size or trace.batch_size > (loader_size or math.inf):
        return Unchecked("the traced batch's first dimension is not its size")
    step = ScalableStep(trace, autocasts=run.description.precision.endswith("mixed")) if trace.timeline() else None
    if step is None or not step.most_growing_mib:
        return Unchecked("the trace shows no memory that depends on the batch")

    present = loader_size or trace.batch_size
    sample = _largest_sample(run, trace, step)
    per_sample = sample.scale / trace.batch_size
    size_cap, why_capped = min(
        (
            HEADROOM_MOST_GROWTH * present,
            f"More may fit: this advice stops at {HEADROOM_MOST_GROWTH} times the batch size.",
        ),
        (run.description.loader.samples or math.inf, "That is all the samples that this rank has."),
    )
    room = HEADROOM_TARGET_SHARE * capacity
    size = int(min(size_cap, _round_batch_size(step.largest_scale(room) / per_sample)))
    while size >= HEADROOM_GROWTH * present and not fits_safely(step.requests(size * per_sample), room * units.MIB):
        size = _round_batch_size(size * _NEXT_TRY)
    if size < HEADROOM_GROWTH * present:
        return NOT_APPLICABLE  # None would list the rule among the faults that are absent, and headroom is no fault.

    fullest = step.fullest(size * per_sample)
    peak, per_sample_mib = fullest.peak_at(size * per_sample), fullest.growing_mib * per_sample
    return Finding(
        "info",
        "A larger batch would fit",
        f"Of {units.memory(capacity)}, a batch of {trace.batch_size:,} takes {units.memory(trace.peak_mib)}. One of "
        f"{size:,} would take {units.memory(peak)}: {units.memory(fullest.fixed_mib)}, plus "
        f"{units.memory(per_sample_mib)} a sample." + (_varying_shapes(per_sample_mib) if sample.shapes_vary else ""),
        {
            "batch_size": trace.batch_size,
            "estimated_batch_size": size,
            "fixed_mib": fullest.fixed_mib,
            "per_sample_mib": per_sample_mib,
            "peak_mib": trace.peak_mib,
            "estimated_peak_mib": peak,
            "capacity_mib": capacity,
        },
        _headroom_advice(run, size, sample, why_capped if size == size_cap else None),
        where=Where(setting=run.description.wording.batch_size),
    )


def _headroom_advice(run: Run, size: int, sample: _LargestSample, why_capped: str | None) -> list[str]:
    description = run.description
    condition = "on your longest samples" if sample.shapes_vary else "if samples keep their shapes"
    adjustment = "retune the learning rate"
    if description.accumulate_grad_batches > 1:
        adjustment = f"lower {description.wording.accumulation} from {description.accumulate_grad_batches} to match"
    advice = [f"Try a {description.wording.batch_size} of up to {size} {condition}, and {adjustment}."]
    if why_capped:
        advice.append(why_capped)
    elif not description.expandable_segments:
        advice.append(
            "Near the limit, PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True keeps the allocator's gaps small."
        )
    return [*advice, "Check the gain with `lightning-gpustats compare`: a GPU that is already busy gets little faster."]


def _largest_sample(run: Run, trace: MemoryTrace, step: ScalableStep) -> _LargestSample:
    """Allow for samples larger than the traced ones, which show in the recorded shapes and the allocator's peak."""
    highest = run.latest_attempt.highest(run.own_card_key(keys.TORCH_PEAK)) or 0.0
    measured = step.largest_scale(highest) if highest > _SAME_PEAK * trace.peak_mib else 1.0
    smallest, largest = run.description.sample_elements.fewest, run.description.sample_elements.most
    if smallest == largest or not (traced := sample_elements(trace.batch_shapes.values())):
        return _LargestSample(measured, shapes_vary=False)
    return _LargestSample(UNSEEN_SHAPES * max(measured, largest / traced), shapes_vary=True)


def _varying_shapes(allowed_mib: float) -> str:
    return (
        f" Shapes vary, and the largest sample so far needs about {units.memory(allowed_mib / UNSEEN_SHAPES)}. This "
        f"assumes that none needs over {UNSEEN_SHAPES} times that."
    )


def _is_growing(run: Run) -> bool:
    """Whether memory between steps rises. It takes less evidence than a leak, as wrong advice would end in an OOM."""
    held = [level.held_mib for level in _levels(run)]
    part = max(1, len(held) // 4)
    latest, middle = held[-part:], held[(len(held) - 1) // 2 :][:part]
    return bool(held) and min(latest) - min(middle) > LEAK_MIB


def _round_batch_size(size: float) -> int:
    """Rounds down to a multiple of a power of two, by at most 1/32 of the size."""
    if size < 64:
        return max(0, int(size))
    unit = 2 ** (int(math.log2(size)) - 5)
    return int(size // unit * unit)
