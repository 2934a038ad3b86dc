"""The share that our three monitors take of a short run on the CPU, beside the report's `monitoring` bucket.

Each run is a new process, so our imports, every first call and the closing report count. A run with the monitors and
one without share a core and take turns, since runs one after another differ by more than we cost. The one that waits is
stopped whole, so that its threads cost the other nothing. They catch up when it goes on, which counts against us.
"""

import argparse
import compileall
import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import lightning.pytorch as pl
import torch
from lightning.pytorch.loggers import CSVLogger
from torch import nn

from benchmarks.architectures import Architecture, Attention, classify, from_torchvision, token_pairs, with_momentum
from benchmarks.harness import Spread, describe_machine, keep_quiet, verdict

TARGET = 1.02
TURN_S = 0.25


def mlp() -> nn.Module:
    return nn.Sequential(*(nn.Sequential(nn.Linear(128, 128), nn.ReLU()) for _ in range(4)), nn.Linear(128, 10))


def gpt() -> nn.Module:
    def block() -> nn.Module:
        return nn.Sequential(Attention(128, 4), nn.Linear(128, 512), nn.GELU(), nn.Linear(512, 128))

    return nn.Sequential(nn.Embedding(512, 128), block(), block(), nn.Linear(128, 512))


def noise(*shape: int) -> Callable[[int], Any]:
    return lambda size: (torch.randn(size, *shape), torch.randint(10, (size,)))


MODELS = {
    "mlp": Architecture(mlp, classify, noise(128), 64),
    "gpt": Architecture(gpt, classify, token_pairs(64), 6),
    "resnet": Architecture(from_torchvision("resnet18", num_classes=10), classify, noise(3, 64, 64), 16, with_momentum),
}


class Plan(NamedTuple):
    model: str
    turns: int
    steps_a_turn: int


class Result(NamedTuple):
    ratio: float
    #: The same ratio without the turn in which the monitors are imported and made.
    once_imported: float
    #: The report's `monitoring` bucket, as a share of the run with the monitors.
    monitoring: float


def fit(plan: Plan, make_callbacks: Callable[[], list[Any]], folder: str, end_turn: Callable[[], None]) -> pl.Trainer:
    """The first turn begins once the model is built, and only makes the callbacks. The plan's turns follow it."""
    architecture = MODELS[plan.model]
    torch.manual_seed(0)
    model = architecture.module()

    def batches() -> Iterator[Any]:
        for step in range(plan.turns * plan.steps_a_turn):
            if step and step % plan.steps_a_turn == 0:
                end_turn()
            yield architecture.batch(architecture.batch_size)

    end_turn()
    callbacks = make_callbacks()
    end_turn()
    quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = pl.Trainer(accelerator="cpu", callbacks=callbacks, logger=CSVLogger(folder), max_epochs=1, **quiet)
    trainer.fit(model, batches())
    end_turn()
    return trainer


def our_three() -> list[Any]:
    from lightning_gpustats import GPUStatsMonitor, MemoryTracerCallback, MFUMonitor

    return [GPUStatsMonitor(), MFUMonitor(), MemoryTracerCallback()]


def contend(plan: Plan, *, is_monitored: bool) -> None:
    """One contender's process. With the monitors, it prints the seconds in the `monitoring` bucket."""
    with tempfile.TemporaryDirectory() as folder:
        trainer = fit(plan, our_three if is_monitored else list, folder, lambda: signal.raise_signal(signal.SIGSTOP))
        if is_monitored:
            from lightning_gpustats import load_report

            print(load_report(trainer).to_dict()["time_budget"]["seconds"]["monitoring"])


def planned(model: str, seconds: float) -> Plan:
    ends: list[float] = []
    with tempfile.TemporaryDirectory() as folder:
        fit(Plan(model, 12, 1), list, folder, lambda: ends.append(time.perf_counter()))
    step_s = Spread.of([end - start for start, end in pairwise(ends[3:-1])]).median
    steps_a_turn = max(1, round(TURN_S / step_s))
    return Plan(model, max(2, round(seconds / step_s / steps_a_turn)), steps_a_turn)


def _wait_until_stopped(process: "subprocess.Popen[str]") -> None:
    if not os.WIFSTOPPED(os.waitpid(process.pid, os.WUNTRACED)[1]):
        raise RuntimeError("A contender ended before its last turn")


def compare(plan: Plan) -> Result:
    command = [sys.executable, "-m", "benchmarks.short_run", "--contend", json.dumps(plan)]
    root = Path(__file__).parents[1]
    bare = subprocess.Popen(command, cwd=root, text=True)
    ours = subprocess.Popen([*command, "--monitored"], cwd=root, text=True, stdout=subprocess.PIPE)
    seconds: dict[Any, list[float]] = {bare: [], ours: []}
    try:
        for process in seconds:
            _wait_until_stopped(process)
            os.sched_setaffinity(process.pid, {max(os.sched_getaffinity(0))})
        for _ in range(1 + plan.turns):
            for process, turns in seconds.items():
                started = time.perf_counter()
                process.send_signal(signal.SIGCONT)
                _wait_until_stopped(process)
                turns.append(time.perf_counter() - started)
        for process in seconds:
            process.send_signal(signal.SIGCONT)
        monitoring_s = float(ours.communicate()[0])
        bare.wait()
    finally:
        for process in seconds:
            process.kill()
    with_us, without = seconds[ours], seconds[bare]
    return Result(sum(with_us) / sum(without), sum(with_us[1:]) / sum(without[1:]), monitoring_s / sum(with_us))


def measure(model: str, seconds: float, rounds: int) -> Spread:
    plan = planned(model, seconds)
    ratio, once_imported, monitoring = map(Spread.of, zip(*(compare(plan) for _ in range(rounds)), strict=True))
    steps = plan.turns * plan.steps_a_turn
    print(f"  {model}, {steps} steps of about {1e3 * seconds / steps:.3g} ms")
    print(f"    over no callback       {ratio:.3f}  {verdict(ratio, TARGET)}")
    print(f"    without our imports    {once_imported:.3f}")
    print(f"    the monitoring bucket  {monitoring:.1%}")
    return ratio


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=MODELS, nargs="+", default=MODELS)
    parser.add_argument("--seconds", type=float, default=10.0)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--contend", help=argparse.SUPPRESS)
    parser.add_argument("--monitored", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    keep_quiet()
    torch.set_num_threads(1)
    if arguments.contend:
        contend(Plan(*json.loads(arguments.contend)), is_monitored=arguments.monitored)
    else:
        # pip compiles a package as it installs it. A checkout would otherwise be compiled in each run, if not cached.
        compileall.compile_dir(Path(importlib.util.find_spec("lightning_gpustats").origin).parent, quiet=1)
        print(describe_machine("cpu"))
        for name in arguments.only:
            measure(name, arguments.seconds, arguments.rounds)
