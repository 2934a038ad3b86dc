"""How long the GPU has nothing to do in a batch, from NVML's utilisation or from a trace."""

import statistics
from typing import NamedTuple

from lightning_gpustats._format import keys
from lightning_gpustats._report.read.profile import Waterfall
from lightning_gpustats._report.read.run import Run, WindowSeries, once_a_run, weighted_mean
from lightning_gpustats._report.rules.finding import (
    FEWEST_BATCHES,
    GPU_STATS,
    TOO_SHORT,
    Loss,
    Unchecked,
    needs,
)
from lightning_gpustats._report.rules.ranks import own_wait_ms

# NVML's utilisation trails the card by up to a second, so it says little about a shorter run than this.
SHORTEST_S = 2.0


def traced_seconds(run: Run, waterfall: Waterfall) -> float:
    """The time that all the run's batches took. Unlike `Run.batch_seconds`, it needs no rows of GPUStatsMonitor."""
    batches = run.batches or waterfall.profile.steps or 1
    return batches * waterfall.batch_ms / 1e3


class GpuIdle(NamedTuple):
    """How long the GPU has nothing to do in an ordinary batch."""

    in_steps_ms: float
    between_steps_ms: float
    step_ms: float
    batch_ms: float
    utilization_pct: float
    #: The time that all the run's batches took.
    seconds: float
    #: The wait for other ranks, which is left out of the idle time.
    ranks_ms: float = 0.0

    def loss(self, ms: float) -> Loss:
        return Loss.of_share(ms / self.batch_ms, self.seconds)


@once_a_run
def gpu_idle(run: Run) -> GpuIdle | Unchecked:
    """Measure the GPU's idle time from NVML's utilisation, or else from a trace."""
    by_nvml = _by_nvml(run)
    if isinstance(by_nvml, GpuIdle) or (waterfall := run.waterfall) is None:
        return by_nvml
    if not waterfall.profile.is_complete:
        return Unchecked("the trace lacks some of the kernels")
    idle_ms, batch_ms = waterfall.parts["idle"].ms, waterfall.batch_ms
    wait_ms = waterfall.parts["outside_steps"].ms if "outside_steps" in waterfall.parts else 0.0
    busy_pct = 100 * (1 - (idle_ms + wait_ms) / batch_ms)
    return GpuIdle(idle_ms, wait_ms, batch_ms - wait_ms, batch_ms, busy_pct, traced_seconds(run, waterfall))


def _by_nvml(run: Run) -> GpuIdle | Unchecked:
    utilization = run.own_card_key(keys.GPU_UTILIZATION)
    if not {utilization, keys.INTRA_STEP} <= run.keys:
        return needs(GPU_STATS, run, keys.GPU_UTILIZATION, keys.INTRA_STEP)
    # The first window's utilisation includes warm-up, even where the window's batch times do not.
    windows = WindowSeries(
        window
        for window in run.settled.all
        if window is not run.windows.all[0] and utilization in window.metrics and window.metrics.get(keys.INTRA_STEP)
    )
    if windows.batches < FEWEST_BATCHES:
        return TOO_SHORT
    if windows.seconds < SHORTEST_S:
        return Unchecked(f"NVML's utilisation needs {SHORTEST_S:g} s of steps after the first logged one")
    step_ms = windows.per_batch(keys.INTRA_STEP) or 0.0
    batch_ms = step_ms + (windows.per_batch(keys.INTER_STEP) or 0.0)
    # Utilisation is a share of the whole window, with its checkpoints and slow first batches. Taking that share of
    # the wall clock can overstate the busy time, but never the idle time.
    busy = [
        (window.metrics[utilization] / 100 * max(window.wall_s or 0, seconds) * 1e3 / window.batches, window.batches)
        for window, seconds in windows.timed()
    ]
    # NVML can miss short bursts of work, but the matmuls took at least their time at the peak rate.
    matmuls_ms = mfu * batch_ms if (mfu := windows.over_time(keys.MFU) or 0.0) <= 1 else 0.0
    busy_ms = max(weighted_mean(busy) or 0.0, statistics.median(ms for ms, _ in busy), matmuls_ms)
    busy_ms += (ranks_ms := _wait_for_other_ranks_ms(run))
    in_steps_ms = max(0.0, step_ms - busy_ms)
    between_ms = max(0.0, batch_ms - busy_ms - in_steps_ms)
    return GpuIdle(
        in_steps_ms, between_ms, step_ms, batch_ms, windows.over_time(utilization) or 0.0, run.batch_seconds, ranks_ms
    )


def _wait_for_other_ranks_ms(run: Run) -> float:
    """Rank zero's wait for other ranks in a batch. It is not idle time, though in a gloo collective it looks so."""
    rows = run.settled_ranks.all
    lags = [own_wait_ms(row) for row in rows]
    traced_ms = 0.0
    if (profile := run.profile) is not None:
        on_host = [cause for cause in profile.causes.communication if cause.what.startswith("gloo:")]
        traced_ms = profile.per_step(sum(cause.avoidable_ms for cause in on_host))
    return max(statistics.fmean(lags) if lags else 0.0, traced_ms)
