"""A seeded sweep of models, precisions and card sizes: is the estimate's advice safe, and is it not timid?

In each case a batch that gets `yes` must run, the largest batch must run, and one a quarter larger must not.
"""

import argparse
import copy
import functools
import gc
import random
import sys
from typing import Any

import torch

from benchmarks.architectures import ARCHITECTURES
from benchmarks.harness import keep_quiet
from benchmarks.on_the_card import empty_the_card, measured_peak
from lightning_gpustats._estimate.estimate import find_largest_batch
from lightning_gpustats._estimate.runner import DryRunner
from lightning_gpustats._estimate.settings import checked_card, checked_settings
from lightning_gpustats._estimate.verdict import judge
from lightning_gpustats._format.units import MIB

PRECISIONS = ("32-true", "bf16-mixed", "16-mixed", "bf16-true")
CARD_GIB = (6, 8, 12, 16, 24, 40)
#: Without cuDNN, torch convolves one sample at a time, so the simulator is slow with many.
CONVOLUTIONAL = ("unet", "resnet", "mobilenet", "convnext", "vit")
QUICK = ("mlp", "encoder", "attention", "lstm", "llama", "gpt2")
CONVOLUTIONAL_GIB = (6, 8)


@functools.cache
def built(name: str) -> Any:
    return ARCHITECTURES[name].module()


def shrink_card_to(gib: float) -> None:
    """Leave the allocator what a card of this size would, once the context is taken out."""
    empty_the_card()
    free, total = torch.cuda.mem_get_info()
    context = total - free - torch.cuda.memory_reserved()
    torch.cuda.set_per_process_memory_fraction(min(1.0, (gib * 1024 * MIB - context) / total))


def faults_in(
    name: str, gib: float, precision: str, accumulation: int, share_of_largest: float
) -> tuple[int, list[str]]:
    """The largest batch, and what was wrong with the advice."""
    architecture = ARCHITECTURES[name]
    card = checked_card(None, None)._replace(memory_bytes=round(gib * 1024 * MIB))
    settings = checked_settings(card, precision, "auto", 1, accumulation)

    def dry_run(size: int) -> Any:
        runner = DryRunner(built(name), architecture.batch(size), card)
        return runner, runner.run(settings)

    def runs(size: int) -> bool:
        module, batch = copy.deepcopy(built(name)), architecture.batch(size)
        return measured_peak(module, batch, 4, precision=precision, accumulate_grad_batches=accumulation) is not None

    runner, run = dry_run(architecture.batch_size)
    largest = find_largest_batch(runner, settings, run, [])
    assert largest
    near = max(1, round(share_of_largest * largest))
    near_fits, beyond = judge(dry_run(near)[1].history, settings).fits, -(-5 * largest // 4)
    shrink_card_to(gib)
    try:
        faults = {
            f"the largest batch, {largest}, ran out of memory": not runs(largest),
            f"{beyond}, a quarter more, ran": runs(beyond),
            f"{near} got {near_fits}, wrongly": near_fits != "borderline" and runs(near) != (near_fits == "yes"),
        }
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    return largest, [fault for fault, happened in faults.items() if happened]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=QUICK, help=f"any of: {', '.join(ARCHITECTURES)}")
    parser.add_argument("--cases", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    keep_quiet()
    chance, names, failed = random.Random(options.seed), options.names, 0
    for name in names:
        built(name)
    gc.freeze()  # Each run starts with a collection, which would otherwise walk all that has been imported.
    for number in range(options.cases):
        name = names[number % len(names)]
        gib = chance.choice(CONVOLUTIONAL_GIB if name in CONVOLUTIONAL else CARD_GIB)
        precision, accumulation = chance.choice(PRECISIONS), chance.choice((1, 1, 1, 2))
        largest, faults = faults_in(name, gib, precision, accumulation, chance.uniform(0.9, 1.2))
        failed += bool(faults)
        what = f"{name:12}{precision:12}{gib:3} GiB, accumulating {accumulation}"
        print(f"{what}  largest {largest:9,}  {'; '.join(faults) or 'right'}", flush=True)
    print(f"{failed} of {options.cases} cases went wrong.")
    return failed > 0


if __name__ == "__main__":
    sys.exit(main())
