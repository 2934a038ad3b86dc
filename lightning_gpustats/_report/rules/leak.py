"""`memory-leak`: allocated memory keeps growing."""

import itertools
import math

from lightning_gpustats._format import keys, units
from lightning_gpustats._report.read.run import Run
from lightning_gpustats._report.rules.finding import GPU_STATS, NOT_APPLICABLE, TOO_SHORT, Finding, Outcome, needs
from lightning_gpustats._report.rules.growth import CRITICAL_LENGTHS, PARTS, Growth, MemoryLevel, find_growth

LEAK_MIB = 16.0


def memory_leak(run: Run) -> Outcome:
    levels = _levels(run)
    growth = find_growth(levels, LEAK_MIB)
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
    return Finding(
        "critical" if is_urgent else "warning",
        "Memory keeps growing",
        f"Allocated memory rose from {units.memory(first.held_mib)} to {units.memory(now.held_mib)} between steps "
        f"{first.step:,} and {now.step:,}, by {pace}."
        + ("" if steps_left is None else f" The card will be full in about {units.counted(steps_left, 'step')}."),
        {
            "growth_mib_per_step": rate,
            "steps_per_jump": growth.steps_per_jump if growth.jumps else None,
            "allocated_mib": now.held_mib,
            "capacity_mib": capacity,
            "steps_left": steps_left,
        },
        advice,
    )


def _levels(run: Run) -> list[MemoryLevel]:
    """From the allocator's figures, or else from the traces."""
    held, peak = run.own_card_key(keys.TORCH_ALLOCATED), run.own_card_key(keys.TORCH_PEAK)
    traced = [MemoryLevel(t.step, t.start_mib, t.peak_mib - t.start_mib) for t in run.traces if t.start_mib is not None]
    working = traced[-1].working_mib if traced else 0.0
    levels = [
        MemoryLevel(window.step, mib, window.metrics.get(peak, mib + working) - mib)
        for window in run.latest_attempt.all
        if (mib := window.metrics.get(held)) is not None
    ]
    return levels or traced


def _is_unfreezing(run: Run, growth: Growth) -> bool:
    """Unfreezing a layer each epoch adds its gradients and optimizer state, but also its FLOPs. A leak adds none."""
    bounds = [-math.inf, *(level.step for level in growth.jumps), math.inf]
    counts = [(w.step, flops) for w in run.latest_attempt.all if (flops := w.metrics.get(keys.FLOPS_PER_BATCH))]
    stairs = [[flops for step, flops in counts if low <= step < high] for low, high in itertools.pairwise(bounds)]
    if len(stairs) < 2 or not all(stairs):
        return False
    return all(min(later) > 1.001 * max(earlier) for earlier, later in itertools.pairwise(stairs))
