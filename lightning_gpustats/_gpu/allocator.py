"""GPUStatsMonitor's `torch.*` metrics: one run's figures, from allocator counters that cover the whole process."""

from collections.abc import Callable

import torch

from lightning_gpustats._core.devices import AllocatorReading, allocator_stats, keeps_stats
from lightning_gpustats._format import keys
from lightning_gpustats._format.units import MIB
from lightning_gpustats._log import inform_once

_EARLIER = "dates from before this run, or from an attempt that it gave up"
_AUTOTUNED = "is from a step in which cuDNN's autotuner tried the largest workspace that fitted"


def allocator_reader(device: torch.device) -> Callable[[], dict[str, float]] | None:
    """A function that gives the `torch.*` metrics of a run that starts now, or None where torch keeps no figures."""
    if device.type == "mps":
        return lambda: {
            keys.TORCH_ALLOCATED.format(i=0): torch.mps.current_allocated_memory() / MIB,
            keys.TORCH_RESERVED.format(i=0): torch.mps.driver_allocated_memory() / MIB,
        }
    return _RunFigures(device).read if keeps_stats(device) else None


class _RunFigures:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._allocated_key, self._reserved_key, self._peak_key, self._retries_key = (
            key.format(i=device.index or 0)
            for key in (keys.TORCH_ALLOCATED, keys.TORCH_RESERVED, keys.TORCH_PEAK, keys.TORCH_RETRIES)
        )
        stats = allocator_stats(device)
        self._latest = AllocatorReading.of(stats)
        #: Why the allocator's high-water mark does not show this run's own need. None while it does.
        self._foreign_peak = _EARLIER if self._latest.peak > self._latest.allocated else None
        counts_retries = device.type == "cuda" and torch.cuda.get_allocator_backend() == "native"
        self._earlier_retries: int | None = stats["num_alloc_retries"] if counts_retries else None

    def read(self) -> dict[str, float]:
        stats = allocator_stats(self._device)
        before, now = self._latest, AllocatorReading.of(stats)
        self._latest = now
        if now.peak != before.peak:
            is_autotuned = self._device.type == "cuda" and now.may_have_autotuned_since(before)
            self._foreign_peak = _AUTOTUNED if is_autotuned else None
        metrics = {self._allocated_key: now.allocated / MIB, self._reserved_key: now.reserved / MIB}
        if self._foreign_peak is None:
            metrics[self._peak_key] = now.peak / MIB
        else:
            inform_once(
                "allocator-peak",
                f"{self._peak_key} is left out until the run passes the allocator's high-water mark, which "
                f"{self._foreign_peak}. Call torch.cuda.reset_peak_memory_stats() after that, or read "
                f"MemoryTracerCallback's {keys.MEMORY_PEAK}.",
            )
        if self._earlier_retries is not None:
            if (retries := stats["num_alloc_retries"]) < self._earlier_retries:  # The user has reset the count.
                self._earlier_retries = 0
            metrics[self._retries_key] = float(retries - self._earlier_retries)
        return metrics
