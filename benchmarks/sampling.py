"""The stack sampler: whether planted shares of time come back, and what it costs a host-bound run.

python -m benchmarks.sampling [--device cpu] [--only shares|threads|cost]
"""

import argparse
import hashlib
import json
import multiprocessing
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import astuple
from typing import Any
from unittest import mock

import lightning.pytorch as pl
import torch
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader, Dataset

from benchmarks.contenders import CONTENDERS, OURS
from benchmarks.harness import MLP, Spread, Workload, default_device, describe_machine, keep_quiet, train, verdict
from lightning_gpustats import GPUStatsMonitor, load_report
from lightning_gpustats._core import stack_sampler

TARGET_POINTS, TARGET_COST = 5, 1.01
# Each sampled turn begins with one extra sample, so a turn must have many.
STEPS_A_TURN = 250


def in_python() -> None:
    total = 0
    for number in range(40_000):
        total += number * number


def in_torch() -> None:
    matrix = torch.ones(48, 48)
    for _ in range(300):
        torch.mm(matrix, matrix)


def in_sleep() -> None:
    time.sleep(0.001)


PARTS = (in_python, in_torch, in_sleep)


class Planted(Dataset):
    """Each part is shorter than Python's switch interval, and is timed by the clock in whichever process runs it."""

    def __init__(self, count: int) -> None:
        self.count, self.seconds = count, multiprocessing.Array("d", len(PARTS))

    def __len__(self) -> int:
        return self.count

    def work(self) -> None:
        for index, part in enumerate(PARTS):
            started = time.perf_counter()
            part()
            with self.seconds.get_lock():
                self.seconds[index] += time.perf_counter() - started

    def __getitem__(self, index: int) -> torch.Tensor:
        self.work()
        return torch.ones(8)


class Working(MLP):
    def __init__(self, work: Callable[[], None]) -> None:
        super().__init__(8)
        self.work = work

    def training_step(self, batch: torch.Tensor, batch_idx: int) -> torch.Tensor:
        self.work()
        return super().training_step(batch, batch_idx)


def reported(work: Callable[[], None], loader: Any) -> dict[str, Any]:
    """The report of a run that does `work` in each step."""
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = pl.Trainer(
            accelerator="cpu", logger=CSVLogger(folder), callbacks=[GPUStatsMonitor()], max_epochs=1, **quiet
        )
        trainer.fit(Working(work), loader)
        return load_report(trainer).to_dict()


def planted_shares(place: str, count: int) -> dict[str, tuple[float, float]]:
    """Each part's true and reported share of the three. `place` is "step", "loader" or "workers"."""
    data = Planted(count)
    workers = {"num_workers": 2, "multiprocessing_context": "fork"} if place == "workers" else {}
    loader = Workload("cpu", count, width=8) if place == "step" else DataLoader(data, batch_size=16, **workers)
    lines = reported(data.work if place == "step" else lambda: None, loader)["hot_lines"]
    found = [sum(line["seconds"] for line in lines if line["function"] == part.__name__) for part in PARTS]
    return {
        part.__name__: (true_s / sum(data.seconds), found_s / sum(found))
        for part, true_s, found_s in zip(PARTS, data.seconds, found, strict=True)
    }


def check_shares(count: int) -> float:
    """Returns the largest error, in points."""
    worst = 0.0
    for place in ("step", "loader", "workers"):
        for name, (true, found) in planted_shares(place, count * (2 if place == "workers" else 1)).items():
            worst = max(worst, 100 * abs(found - true))
            print(f"  {place:10}{name:12}true {true:6.1%}   found {found:6.1%}")
    print(f"  The largest error is {worst:.1f} points  {verdict(Spread.of([worst]), TARGET_POINTS)}")
    return worst


def check_threads(count: int) -> float:
    """Returns the largest error, in points, in the share of a batch that another thread is said to take."""
    text, data, matrix = json.dumps([{"id": number} for number in range(50_000)]), bytes(10**7), torch.ones(400, 400)
    rivals = {
        "python": lambda: [in_python() for _ in range(10)],
        "json": lambda: json.loads(text),
        "no GIL": lambda: hashlib.sha256(data),
    }

    def run() -> dict[str, Any]:
        return reported(lambda: [torch.mm(matrix, matrix) for _ in range(6)], Workload("cpu", count, width=8))

    def repeat(work: Callable[[], object], done: threading.Event) -> None:
        while not done.wait(0.01):
            work()

    worst = 0.0
    for name, work in rivals.items():
        alone_ms, done = run()["summary"]["batch_ms"], threading.Event()
        (thread := threading.Thread(target=repeat, args=(work, done))).start()
        report = run()
        done.set()
        thread.join()
        true = 1 - alone_ms / report["summary"]["batch_ms"]
        found = sum(finding["evidence"]["share"] for finding in report["findings"] if finding["id"] == "busy-thread")
        worst = max(worst, 100 * abs(found - true))
        print(f"  {'thread':10}{name:12}true {true:6.1%}   found {found:6.1%}")
    print(f"  The largest error is {worst:.1f} points  {verdict(Spread.of([worst]), TARGET_POINTS)}")
    return worst


class Turns(pl.Callback):
    """Lets the sampler run in every other turn of one `fit`, since two whole runs differ by more than it costs."""

    def __init__(self) -> None:
        self.may_sample, self.times = threading.Event(), []

    def on_train_batch_end(self, trainer: pl.Trainer, *_: Any) -> None:
        if trainer.global_step % STEPS_A_TURN == 0:
            self.times.append(time.perf_counter())
            (self.may_sample.set if len(self.times) % 2 else self.may_sample.clear)()

    def on_train_end(self, *_: Any) -> None:
        self.may_sample.set()

    def ratio(self) -> float:
        """A sampled turn's time over that of its neighbours. A median would miss the turns that read the samples."""
        turns = [end - start for start, end in zip(self.times, self.times[1:], strict=False)]
        triples = zip(turns[1::2], turns[2::2], turns[3::2], strict=False)
        ratios = sorted(2 * sampled / (before + after) for before, sampled, after in triples)
        return statistics.fmean(ratios[len(ratios) // 20 : len(ratios) - len(ratios) // 20])


def cost(device: str, turns: int) -> float:
    """The time of tiny steps under the sampler at its highest rate, over their time without it."""
    pacing, samples = Turns(), stack_sampler._samples

    def in_turns(thread: threading.Thread, period_s: Any, wait: Callable[[float], bool], *rest: Any) -> Any:
        return samples(thread, period_s, lambda seconds: wait(seconds) and pacing.may_sample.wait(), *rest)

    with (
        mock.patch.object(stack_sampler, "_SHARE_OF_RUN", 0),
        mock.patch.object(stack_sampler, "_samples", in_turns),
    ):
        train(Workload(device, turns * STEPS_A_TURN), [*CONTENDERS[OURS](), pacing])
    return pacing.ratio()


def share_of_highest_rate(seconds: int) -> float:
    """The mean rate of sampling in a run of this length."""
    return statistics.fmean(stack_sampler.period_after(0) / stack_sampler.period_after(at) for at in range(seconds))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=("cpu", "cuda"), default=default_device(), help="for the cost")
    parser.add_argument("--only", choices=("shares", "threads", "cost"))
    parser.add_argument("--turns", type=int, default=100, help="in each of three rounds")
    arguments = parser.parse_args()
    keep_quiet()
    torch.set_num_threads(1)
    print(describe_machine(arguments.device))
    error = check_shares(5000) if arguments.only in (None, "shares") else 0.0
    error = max(error, check_threads(1000) if arguments.only in (None, "threads") else 0.0)
    if arguments.only in (None, "cost"):
        ratio = Spread.of([cost(arguments.device, arguments.turns) for _ in range(3)])
        print("  A host-bound run, sampled over not sampled. The first is measured, and the others scale it by rate.")
        for seconds in (10, 60, 600):
            scaled = Spread(*(1 + (value - 1) * share_of_highest_rate(seconds) for value in astuple(ratio)))
            print(f"  {seconds:5} s  {scaled:.4f}  {verdict(scaled, TARGET_COST)}")
    sys.exit(error > TARGET_POINTS)
