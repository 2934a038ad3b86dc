"""Time in callback hooks per step, Lightning's cost of calling them included."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any
from unittest import mock

from lightning.pytorch.trainer import call

from benchmarks.contenders import CONTENDERS, OURS, PAIR
from benchmarks.harness import Spread, Workload, interleave, train, verdict

#: By `log_every_n_steps`: the most that our hook time may be, over that of Lightning's pair.
TARGETS = {50: 1.0, 1: 0.33}


@dataclass
class StepTimes:
    """Seconds of each step: in hooks, and between its first hook and its last but outside them."""

    in_hooks: list[float] = field(default_factory=list)
    in_model: list[float] = field(default_factory=list)
    #: The steps that we counted or traced. Much of that cost lies inside the model's forward and backward.
    observed: list[int] = field(default_factory=list)

    @property
    def mean_us(self) -> float:
        usual = statistics.median(self.in_model)
        slowdown = sum(max(0.0, self.in_model[step] - usual) for step in self.observed)
        return 1e6 * (sum(self.in_hooks) + slowdown) / len(self.in_hooks)


def time_steps(workload: Workload, callbacks: Sequence[Any], log_every_n_steps: int = 50) -> StepTimes:
    times, call_hooks = StepTimes(), call._call_callback_hooks
    last_hook_ended: float | None = None

    def timed(trainer: Any, hook: str, *arguments: Any, **options: Any) -> None:
        nonlocal last_hook_ended
        started = time.perf_counter()
        call_hooks(trainer, hook, *arguments, **options)
        ended = time.perf_counter()
        if hook == "on_train_batch_start":
            attachment = getattr(callbacks[0], "_Monitor__attachment", None) if callbacks else None
            if attachment is not None and not attachment.session.step.steady:
                times.observed.append(len(times.in_hooks))
            times.in_hooks.append(ended - started)
            times.in_model.append(0.0)
        elif last_hook_ended is None:
            return
        else:
            times.in_hooks[-1] += ended - started
            times.in_model[-1] += started - last_hook_ended
        last_hook_ended = None if hook == "on_train_batch_end" else ended

    with mock.patch.object(call, "_call_callback_hooks", timed):
        train(workload, callbacks, log_every_n_steps)
    return times


def compare(device: str, names: Sequence[str], steps: int, rounds: int) -> dict[str, Any]:
    def mean_us(name: str, every: int) -> float:
        # Only ours has costs that come now and then, which take a long run to average.
        return time_steps(Workload(device, steps if name == OURS else steps // 5), CONTENDERS[name](), every).mean_us

    figures = {}
    for every, target in TARGETS.items():
        results = interleave({name: partial(mean_us, name, every) for name in names}, rounds)
        print(f"\nHook time per step at log_every_n_steps={every}: {rounds} rounds, ours of {steps} steps")
        print(f"  Ratios are over: {PAIR}")
        for name, values in results.items():
            ratio = Spread.of_ratios(values, results[PAIR])
            note = f"  {verdict(ratio, target)}" if name == OURS else ""
            print(f"  {name:40}{statistics.median(values):8.0f} µs   {ratio:.2f}{note}")
            figures[f"{name}, every {every}"] = {"us": values, "over": PAIR, "ratio": ratio}
    return figures


def scaling(device: str, steps: int, rounds: int) -> dict[str, Any]:
    """An ordinary step is the median one."""

    def ordinary(name: str, workload: Workload) -> list[float]:
        return time_steps(workload, CONTENDERS[name]()).in_hooks

    short = Workload(device, steps)
    sizes = {"small": short, "large": replace(short, idle_layers=5000)}
    results = interleave({size: partial(ordinary, OURS, workload) for size, workload in sizes.items()}, rounds)
    by_size = Spread.of_ratios(*([statistics.median(run) for run in results[size]] for size in ("large", "small")))
    long_runs = [ordinary(OURS, replace(short, steps=10 * steps)) for _ in range(rounds)]
    by_length = Spread.of([statistics.median(run[-steps:]) / statistics.median(run[:steps]) for run in long_runs])
    print("\nHook time of an ordinary step")
    print(f"  {'5,000 more layers over 4 layers':40}{by_size:.2f}")
    print(f"  {f'last over first tenth of {10 * steps:,} steps':40}{by_length:.2f}")
    return {"large_over_small": by_size, "late_over_early": by_length}
