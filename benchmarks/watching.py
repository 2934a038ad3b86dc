"""What counting FLOPs costs a step, and that it costs nothing between counts: `python -m benchmarks.watching`."""

import contextlib
import itertools
import queue
import resource
import statistics
import sys
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from benchmarks.harness import Spread, describe_machine, interleave, keep_quiet, verdict
from lightning_gpustats import monitor
from lightning_gpustats._flops.counter import FlopCounter

ROUNDS = 7
MOST_SLOWDOWN = 2
MOST_MIB = 50
#: Matmuls in forward and backward together. Each size is ten times the one before.
SIZES = (300, 3_000, 30_000)
#: Two timings of the same code differ by this much.
SAME_COST = 1.05

Step = Callable[[], None]


def seconds_of(step: Step) -> float:
    return timeit.timeit(step, setup="gc.enable()", number=1)


@contextlib.contextmanager
def counting(model: torch.nn.Module, step: Step) -> Iterator[Step]:
    """The step under a new monitor, which counts its first."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    with tempfile.TemporaryDirectory() as folder, monitor(model, optimizer, log_dir=folder) as run:

        def watched() -> None:
            with run.step(torch.ones(1)):
                step()
                optimizer.step()

        yield watched


def ordinary_and_counted_seconds(model: torch.nn.Module, step: Step) -> tuple[list[float], list[float]]:
    def counted() -> float:
        with counting(model, step) as watched:
            return seconds_of(watched)

    seconds = interleave({"ordinary": partial(seconds_of, step), "counted": counted}, ROUNDS)
    return seconds["ordinary"], seconds["counted"]


def peak_mib() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def generating() -> tuple[Spread, float]:
    """A step as in PPO or GRPO: its time when counted over its usual time, and the MiB added to the process's peak."""
    config = LlamaConfig(
        vocab_size=64, hidden_size=16, intermediate_size=32, num_hidden_layers=32, num_attention_heads=2
    )
    model, prompt = LlamaForCausalLM(config), torch.ones(2, 4, dtype=torch.long)

    def step() -> None:
        ids = model.generate(prompt, min_new_tokens=80, max_new_tokens=80, do_sample=False, pad_token_id=0)
        model(ids, labels=ids).loss.backward()

    step()
    usual_mib = peak_mib()
    ordinary, counted = ordinary_and_counted_seconds(model, step)
    return Spread.of_ratios(counted, ordinary), peak_mib() - usual_mib


def seconds_added(matmuls: int) -> list[float]:
    """By counting a chain of tiny matmuls, each of which has two more in backward."""
    layer = torch.nn.Linear(8, 8, bias=False)
    torch.nn.init.eye_(layer.weight)

    def step() -> None:
        x = torch.ones(4, 8, requires_grad=True)
        for _ in range(matmuls // 3):
            x = torch.mm(x, layer.weight)
        x.sum().backward()

    ordinary, counted = ordinary_and_counted_seconds(layer, step)
    return [more - less for more, less in zip(counted, ordinary, strict=True)]


def matmul_over_sum() -> list[float]:
    """Counting never touches a sum, so this ratio holds while the machine's speed changes."""
    x = torch.ones(4, 4)
    timers = {
        operator: timeit.Timer(partial(operator, x, x), timer=time.thread_time) for operator in (torch.mm, torch.add)
    }
    seconds = interleave({operator.__name__: partial(timer.timeit, 20_000) for operator, timer in timers.items()}, 25)
    return [matmul / total for matmul, total in zip(seconds["mm"], seconds["add"], strict=True)]


def between_counts() -> Spread:
    """A matmul's time after a counted step, over its time before anything has been counted in this process."""
    before, layer = statistics.median(matmul_over_sum()), torch.nn.Linear(1, 1)
    with counting(layer, lambda: layer(torch.ones(1, 1)).backward()) as watched:
        watched()
        return Spread.of([after / before for after in matmul_over_sum()])


def while_kernels_stay() -> Spread:
    """The microseconds added to a matmul while a busy thread keeps the kernels from going."""

    def microseconds() -> float:
        return min(timeit.repeat(partial(torch.mm, x, x), number=10_000)) * 100

    x, counter = torch.ones(4, 4), FlopCounter(torch.device("cpu"))
    without = microseconds()
    with ThreadPoolExecutor(1) as pool:
        # Its line does not show that this is only a wait.
        pool.submit((done := queue.SimpleQueue()).get)
        time.sleep(0.1)
        counter.start()
        counter.stop()
        added = [microseconds() - without for _ in range(ROUNDS)]
        done.put(None)
    counter.close()
    return Spread.of(added)


def main() -> int:
    keep_quiet()
    torch.set_num_threads(1)
    print(f"{describe_machine('cpu')}\n\n| | Measured | |\n|---|---|---|")
    verdicts = []

    def judge(what: str, spread: Spread, limit: float) -> None:
        verdicts.append(spread.median <= limit)
        print(f"| {what} | {spread:.2f} | {verdict(spread, limit)} |", flush=True)

    judge("A matmul between counts, over one without us", between_counts(), SAME_COST)
    slowdown, added_mib = generating()
    judge("A generating step when counted, over an ordinary one", slowdown, MOST_SLOWDOWN)
    judge("MiB that it adds", Spread.of([added_mib]), MOST_MIB)
    added = {size: seconds_added(size) for size in SIZES}
    for small, large in itertools.pairwise(SIZES):
        judge(f"Counting {large:,} matmuls, over {small:,}", Spread.of_ratios(added[large], added[small]), 10)
    for size, seconds in added.items():
        print(f"| Milliseconds added to {size:,} matmuls | {Spread.of([1e3 * s for s in seconds]):.0f} | |")
    print(f"| Microseconds added to a matmul while the kernels stay | {while_kernels_stay():.1f} | |")
    return not all(verdicts)


if __name__ == "__main__":
    sys.exit(main())
