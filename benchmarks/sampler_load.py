"""The CPU time of the NVML sampler thread, for every visible card, while a host-bound model trains."""

import time
from typing import Any

import torch

from benchmarks.harness import Spread, Workload, train, verdict
from lightning_gpustats._core.devices import card_uuid
from lightning_gpustats._gpu.nvml import sensor_keys
from lightning_gpustats._gpu.sampler import Sampler

TARGET_PCT = 1.0


def measure(steps: int, rounds: int) -> dict[str, Any]:
    cards = {index: card_uuid(torch.device("cuda", index)) for index in range(torch.cuda.device_count())}
    sampler = Sampler(cards, sensor_keys(), interval_s=0.1)
    thread_clock = time.pthread_getcpuclockid(sampler._thread.ident)
    shares = []
    for _ in range(rounds):
        cpu_s, wall_s = time.clock_gettime(thread_clock), time.perf_counter()
        train(Workload("cuda", steps), [])
        shares.append(100 * (time.clock_gettime(thread_clock) - cpu_s) / (time.perf_counter() - wall_s))
    sampler.stop()
    share = Spread.of(shares)
    print(f"\nSampler thread, {len(cards)} card(s): {share:.2f} % of a core  {verdict(share, TARGET_PCT)}")
    return {"cards": len(cards), "core_pct": share}
