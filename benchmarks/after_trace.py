"""How much slower ordinary steps are once TimeTracerCallback has run, and what its own steps cost.

    python -m benchmarks.after_trace [--device cpu]

The profiler may slow a process for good, so it needs one in which none has run. The steps are tiny, since it is the
launches that get slower. Untraced runs before and after are compared, and the spread of each shows the machine's drift.
"""

import argparse
import itertools
import statistics
import time
from typing import Any

import lightning.pytorch as pl

from benchmarks.harness import Spread, Workload, default_device, describe_machine, keep_quiet, train
from lightning_gpustats import TimeTracerCallback

STEPS, ROUNDS, WARMUP, TRACED = 200, 5, 50, 3


class StepEnds(pl.Callback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_train_batch_end(self, *_: Any) -> None:
        self.times.append(time.perf_counter())


def steps_ms(device: str, *callbacks: pl.Callback) -> list[float]:
    """Each step but the first."""
    ends = StepEnds()
    train(Workload(device, STEPS), [*callbacks, ends])
    return [1e3 * (end - start) for start, end in itertools.pairwise(ends.times)]


def run(device: str) -> dict[str, Any]:
    def ordinary() -> Spread:
        return Spread.of([statistics.median(steps_ms(device)) for _ in range(ROUNDS)])

    steps_ms(device)
    before = ordinary()
    traced = steps_ms(device, TimeTracerCallback(warmup=WARMUP, steps=TRACED))
    after = ordinary()
    result = {
        "step_before_ms": before,
        "step_after_ms": after,
        "after_over_before": after.median / before.median,
        "step_during_analysis_ms": statistics.median(traced[WARMUP + TRACED : WARMUP + TRACED + 20]),
        "trace_cost_ms": sum(traced[WARMUP - 1 : WARMUP + TRACED]) - (TRACED + 1) * before.median,
    }
    for name, value in result.items():
        print(f"  {name:26}{value:.3f}")
    return result


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=("cpu", "cuda"), default=default_device())
    chosen = parser.parse_args().device
    keep_quiet()
    print(describe_machine(chosen))
    run(chosen)
