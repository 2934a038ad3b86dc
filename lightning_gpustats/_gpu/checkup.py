"""The hardware side of `doctor`. It runs in a process of its own, which a bad driver may hang or crash."""

import os
import sys
import time
from collections.abc import Iterator

import msgspec
import torch

from lightning_gpustats._core.devices import describe_device
from lightning_gpustats._core.peaks import rated_peaks
from lightning_gpustats._format.keys import short_name
from lightning_gpustats._format.schema import CardCheckup, Checkup
from lightning_gpustats._gpu import nvml
from lightning_gpustats._gpu.sampler import Sampler

_SAMPLE_INTERVAL_S = 0.05
# This gives the sampler time to detect and skip several hanging NVML calls, one after another.
_LONGEST_WAIT_S = 6.0


def main() -> None:
    """Write a line of JSON after each stage, so that what is known survives a hang in the next."""
    os.environ["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # As the Trainer sets it, so that the indices are the same.
    for found in _stages():
        sys.stdout.write(f"\n{msgspec.json.encode(found).decode()}\n")
        sys.stdout.flush()


def _stages() -> Iterator[Checkup]:
    yield Checkup("CUDA", torch.version.cuda)
    cards = [_describe_card(torch.device("cuda", index)) for index in range(torch.cuda.device_count())]
    yield Checkup("NVML", torch.version.cuda, cards=cards)
    driver = _read_nvml(cards) if cards and not torch.version.hip else None
    yield Checkup(None, torch.version.cuda, driver, cards)


def _describe_card(device: torch.device) -> CardCheckup:
    described = msgspec.structs.asdict(describe_device(device))
    return msgspec.convert({**described, "peak_tflops": rated_peaks(device)}, CardCheckup)


def _read_nvml(cards: list[CardCheckup]) -> str | None:
    """Fill in the cards, and return the driver's version.

    This uses GPUStatsMonitor's own sampler, so that what works here works in training.
    """
    if nvml.IMPORT_ERROR is not None:
        raise nvml.IMPORT_ERROR
    wanted = nvml.sensor_keys()
    expected = {key.format(i=card.index) for card in cards for key in wanted}
    sampler = Sampler({card.index: card.uuid for card in cards}, wanted, _SAMPLE_INTERVAL_S)
    deadline = time.monotonic() + _LONGEST_WAIT_S
    while time.monotonic() < deadline:
        sampler.check_for_hang()
        explained = {key for card in sampler.description().cards.values() for key in card.missing}
        if expected <= explained | set(sampler.gauges.copy()):
            break
        time.sleep(_SAMPLE_INTERVAL_S)
    sampler.stop()
    description, gauges = sampler.description(), sampler.gauges.copy()
    for card in cards:
        known = description.cards[str(card.index)]
        keys = [key.format(i=card.index) for key in wanted]
        missing = {key: known.missing.get(key) or "NVML gave no answer" for key in keys if key not in gauges}
        card.nvml_index, card.mig = known.nvml_index, known.mig
        card.max_sm_clock_mhz, card.max_power_limit_w = known.max_sm_clock_mhz, known.max_power_limit_w
        card.readings = {short_name(key): gauges[key].latest for key in keys if key in gauges}
        card.missing = {short_name(key): reason for key, reason in missing.items()}
    return description.driver
