"""100,000 steps with every callback: memory, threads, file handles and CUDA events must stay flat."""

import argparse
import gc
import sys
import time
from typing import Any

import lightning.pytorch as pl
import psutil

from benchmarks.contenders import CONTENDERS, OURS
from benchmarks.harness import SIMULATED, Workload, default_device, describe_machine, keep_quiet, train
from lightning_gpustats import EmbeddingStatsMonitor, GPUStatsMonitor, MemoryTracerCallback, MFUMonitor

#: How much each may grow from the first tenth to the end. The pool of events may still meet a new high-water mark.
ALLOWED_GROWTH = {"rss_mib": 5.0, "python_objects": 1000, "threads": 0, "file_handles": 0, "cuda_events": 16}


def _lasting_handles(process: psutil.Process) -> int:
    """Background threads open a file for a moment, so the fewest of several looks is taken."""
    counts = []
    for _ in range(5):
        counts.append(process.num_fds())
        time.sleep(0.02)
    return min(counts)


class ResourceCounts(pl.Callback):
    def __init__(self, every: int) -> None:
        self.every = every
        self.counts: list[dict[str, float]] = []

    def on_train_batch_end(self, trainer: pl.Trainer, *_: Any) -> None:
        if trainer.global_step % self.every:
            return
        gc.collect()
        process = psutil.Process()
        count = {
            "rss_mib": round(process.memory_info().rss / 2**20, 1),
            "python_objects": len(gc.get_objects()),
            "threads": process.num_threads(),
            "file_handles": _lasting_handles(process),
        }
        if SIMULATED:
            import simgpu

            count["cuda_events"] = simgpu.counter("live_events")
        self.counts.append(count)
        print(f"{trainer.global_step:7}", *(f"{name} {value}" for name, value in count.items()), sep="  ", flush=True)


def stays_flat(monitors: list[Any], steps: int) -> bool:
    resources = ResourceCounts(steps // 10)
    train(Workload(default_device(), steps), [*monitors, resources], log_every_n_steps=10)
    first, last = resources.counts[0], resources.counts[-1]
    grown = [name for name in first if last[name] - first[name] > ALLOWED_GROWTH[name]]
    print(f"Grew: {', '.join(grown)}" if grown else "Flat")
    return not grown


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100_000)
    steps = parser.parse_args().steps
    keep_quiet()
    print(describe_machine(default_device()))
    print("All four callbacks, with all_ranks")
    every = [GPUStatsMonitor(all_ranks=True), MFUMonitor(), MemoryTracerCallback(), EmbeddingStatsMonitor()]
    is_flat = stays_flat(every, steps)
    print("Our three with their defaults")
    return not (stays_flat(CONTENDERS[OURS](), steps) and is_flat)


if __name__ == "__main__":
    sys.exit(main())
