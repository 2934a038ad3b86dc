"""Estimates made with no card, against `max_memory_allocated()` on the card or the simulator.

`python -m benchmarks.estimate_accuracy` takes every architecture on one card, in each precision. With
`--strategy ddp` or `--strategy fsdp` it takes some on `--devices` cards, which the simulator needs SIMGPU_COUNT for.
"""

import argparse
import copy
import gc
import itertools
import math
import multiprocessing
import os
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import torch
from lightning.pytorch.strategies import DDPStrategy, FSDPStrategy

from benchmarks.architectures import ARCHITECTURES, PLAIN
from benchmarks.harness import SIMULATED, keep_quiet
from benchmarks.on_the_card import measured_peak, quick_estimate
from lightning_gpustats._estimate.fake_tensors import map_tensors
from lightning_gpustats._estimate.runner import repeated_blocks
from lightning_gpustats._format.units import MIB
from lightning_gpustats._report.fit import CUDA_CONTEXT_MIB

PRECISIONS = ("32-true", "bf16-mixed", "16-mixed", "bf16-true")
TOLERANCE = {"auto": 0.03, "ddp": 0.05, "fsdp": 0.05}
#: With many cards, small batches let the model's own memory, which is what the strategy changes, decide the peak.
PARALLEL_BATCHES = {"mlp": 4096, "encoder": 4, "llama": 1, "llama-lora": 1, "gpt2": 4, "bert": 2, "vit": 4}


class Case(NamedTuple):
    architecture: str
    precision: str
    batch_size: int
    strategy: str = "auto"
    devices: int = 1
    #: For FSDP: "model", "blocks" or "checkpointed blocks".
    wrapping: str = ""

    def settings(self, module: torch.nn.Module) -> dict[str, Any]:
        backend = {"process_group_backend": "gloo" if SIMULATED else "nccl"}
        strategy: Any = DDPStrategy(**backend) if self.strategy == "ddp" else self.strategy
        if self.strategy == "fsdp":
            blocks = {type(block) for block in repeated_blocks(module)}
            strategy = FSDPStrategy(
                auto_wrap_policy=None if self.wrapping == "model" else blocks,
                activation_checkpointing_policy=blocks if self.wrapping == "checkpointed blocks" else None,
                **backend,
            )
        return {"precision": self.precision, "strategy": strategy, "devices": self.devices}


def with_modules(cases: Sequence[Case]) -> Iterator[tuple[Case, Any, Any]]:
    name = module = None
    for case in cases:
        architecture = ARCHITECTURES[case.architecture]
        if case.architecture != name:
            name, module = case.architecture, architecture.module()
            gc.freeze()  # Each run starts with a collection, which would otherwise walk all that has been imported.
        twin = copy.deepcopy(module)
        if case.wrapping == "checkpointed blocks" and hasattr(twin.network, "config"):
            twin.network.config.use_cache = False
        yield case, twin, architecture.batch(case.batch_size)


def estimate_all(cases: Sequence[Case], gpu: str) -> list[int]:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    assert not torch.cuda.is_available()
    return [
        quick_estimate(module, batch, gpu=gpu, **case.settings(module)).peak_bytes
        for case, module, batch in with_modules(cases)
    ]


def measure_all(cases: Sequence[Case], rank: int, port: int) -> list[int | None]:
    world = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": cases[0].devices, "LOCAL_WORLD_SIZE": cases[0].devices}
    if cases[0].devices > 1:  # Lightning then takes the process for one of torchrun's, and starts no others.
        launch = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GROUP_RANK": 0, "TORCHELASTIC_RUN_ID": "benchmark"}
        os.environ.update({name: str(value) for name, value in {**world, **launch}.items()}, GLOO_SOCKET_IFNAME="lo")
        torch.cuda.set_device(rank)
    return [
        measured_peak(module, batch, steps=3, **case.settings(module)) for case, module, batch in with_modules(cases)
    ]


def compare(cases: Sequence[Case], gpu: str) -> list[tuple[int, int]]:
    """The estimate and the highest rank's truth for each case. Call it before this process has touched CUDA."""
    from lightning.fabric.plugins.environments.lightning import find_free_network_port

    def pool(size: int) -> ProcessPoolExecutor:
        return ProcessPoolExecutor(size, mp_context=multiprocessing.get_context("fork"))

    with pool(1) as without_a_card:
        estimates = without_a_card.submit(estimate_all, cases, gpu).result()
    port, devices = find_free_network_port(), cases[0].devices
    with pool(devices) as ranks:
        by_rank = [task.result() for task in [ranks.submit(measure_all, cases, rank, port) for rank in range(devices)]]
    return list(zip(estimates, map(max, zip(*by_rank, strict=True)), strict=True))


def with_values(batch: Any) -> Any:
    """The architectures' batches are uninitialised and may hold a NaN, at which a loss scaler skips the step."""
    return map_tensors(lambda tensor: torch.randn_like(tensor) if tensor.is_floating_point() else tensor, batch)


def check_this_card() -> list[dict[str, Any]]:
    """For `make gpu-check`. These models need nothing but torch, and include convolutions and recurrent layers."""
    cases = [Case(name, precision, PLAIN[name].batch_size) for name in PLAIN for precision in ("32-true", "16-mixed")]
    records = []
    for case, module, batch in with_modules(cases):
        batch = with_values(batch)
        estimate = quick_estimate(module, batch, precision=case.precision)
        measured = measured_peak(module, batch, steps=3, precision=case.precision) or math.inf
        reserved, (_, high) = torch.cuda.max_memory_reserved(), estimate.needed_bytes
        agrees: bool | None = abs(estimate.peak_bytes / measured - 1) <= TOLERANCE["auto"]
        if torch.backends.cudnn.enabled and case.architecture == "unet":
            # The estimate leaves cuDNN's workspaces out of its peak, and allows for them in its range.
            agrees = estimate.peak_bytes * (1 - TOLERANCE["auto"]) <= measured <= high - CUDA_CONTEXT_MIB * MIB
        elif torch.backends.cudnn.enabled and case.architecture in ("lstm", "gru"):
            agrees = None
        sizes = {"estimated": estimate.peak_bytes, "measured": measured, "high": high, "reserved": reserved}
        figures = {f"{name}_mib": nbytes / MIB for name, nbytes in sizes.items()}
        records.append({"name": f"{case.architecture}, {case.precision}", **figures, "agrees": agrees})
    return records


def cases_for(strategy: str, devices: int, names: Sequence[str]) -> list[Case]:
    if strategy == "auto":
        return [Case(name, p, ARCHITECTURES[name].batch_size) for name in names or ARCHITECTURES for p in PRECISIONS]
    variants = [("32-true", ""), ("bf16-mixed", "")]
    if strategy == "fsdp":
        variants = [
            ("32-true", "model"),
            ("32-true", "blocks"),
            ("bf16-mixed", "blocks"),
            ("bf16-true", "checkpointed blocks"),
        ]
    return [
        Case(name, precision, PARALLEL_BATCHES[name], strategy, devices, wrapping)
        for name in names or PARALLEL_BATCHES
        for precision, wrapping in variants
        if name != "mlp" or wrapping in ("", "model")  # Its block is a Sequential, as the whole network is.
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="the architectures to take (default: all)")
    parser.add_argument("--strategy", choices=TOLERANCE, default="auto")
    parser.add_argument("--devices", type=int, default=2)
    parser.add_argument("--gpu", default="H100", help="the card that is present")
    options = parser.parse_args()
    keep_quiet()
    cases = cases_for(options.strategy, options.devices, options.names)
    worst = 0.0
    # FSDP lets go of some of an earlier model at any time, so each architecture is measured in new processes.
    groups = [list(group) for _, group in itertools.groupby(cases, lambda case: case.architecture)]
    for case, (estimate, truth) in (pair for g in groups for pair in zip(g, compare(g, options.gpu), strict=True)):
        error = estimate / truth - 1
        worst = max(worst, abs(error))
        what = f"{case.architecture:12}{case.precision:12}{case.wrapping:20}"
        print(f"{what}{estimate / MIB:9,.1f} MiB, measured {truth / MIB:9,.1f}  {error:+.2%}")
    print(f"{len(cases)} cases. The worst error is {worst:.2%}, and the target {TOLERANCE[options.strategy]:.0%}.")
    return worst > TOLERANCE[options.strategy]


if __name__ == "__main__":
    sys.exit(main())
