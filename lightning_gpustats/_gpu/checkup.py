"""The hardware side of `doctor`. It runs in a process of its own, which a bad driver may hang or crash."""

import json
import os
import sys
import time
from collections.abc import Iterator
from typing import Any

import torch

from lightning_gpustats._core.devices import describe_device
from lightning_gpustats._core.peaks import rated_peaks
from lightning_gpustats._format.codec import to_dict
from lightning_gpustats._format.keys import short_name
from lightning_gpustats._gpu.sampler import Sampler
from lightning_gpustats._gpu.vendor import SENSORS

_SAMPLE_INTERVAL_S = 0.05
# Long enough for the sampler to get past the calls that hang, one at a time.
_LONGEST_WAIT_S = 6.0


def main() -> None:
    """Write a line of JSON after each stage, so that what is known survives a hang in the next."""
    os.environ["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # As the Trainer sets it, so that the indices are the same.
    for found in _stages():
        sys.stdout.write(f"\n{json.dumps({'checkup': found})}\n")
        sys.stdout.flush()


def _stages() -> Iterator[dict[str, Any]]:
    yield {"cuda": torch.version.cuda, "next": "CUDA"}
    devices = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    cards = [{**to_dict(describe_device(device)), "peak_tflops": dict(rated_peaks(device))} for device in devices]
    yield {"cards": cards, "next": "NVML"}
    yield {**(_read_nvml(cards) if cards and not torch.version.hip else {}), "next": None}


def _read_nvml(cards: list[dict[str, Any]]) -> dict[str, Any]:
    """Through GPUStatsMonitor's own sampler, so that what works here works in training."""
    from lightning_gpustats._gpu.nvml import Nvml

    wanted = [key for sensor in SENSORS for key in sensor.keys]
    expected = {key.format(i=card["index"]) for card in cards for key in wanted}
    sampler = Sampler(Nvml(), {card["index"]: card["uuid"] for card in cards}, wanted, _SAMPLE_INTERVAL_S)
    deadline = time.monotonic() + _LONGEST_WAIT_S
    while time.monotonic() < deadline:
        sampler.check_for_hang()
        if expected <= set(sampler.gauges.copy()).union(*(c.missing for c in sampler.description().cards.values())):
            break
        time.sleep(_SAMPLE_INTERVAL_S)
    sampler.stop()
    description, gauges = sampler.description(), sampler.gauges.copy()
    for card in cards:
        known = description.cards[str(card["index"])]
        keys = [key.format(i=card["index"]) for key in wanted]
        missing = {key: known.missing.get(key) or "NVML gave no answer" for key in keys if key not in gauges}
        card.update(
            to_dict(known),
            readings={short_name(key): gauges[key].latest for key in keys if key in gauges},
            missing={short_name(key): reason for key, reason in missing.items()},
        )
    return {"driver": description.driver, "cards": cards}
