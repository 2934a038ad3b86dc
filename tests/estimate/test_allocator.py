"""The model of the caching allocator, against its documented rules and against the allocator itself."""

import random

import pytest
import torch

from lightning_gpustats._format.units import MIB
from lightning_gpustats._report.fit import Request, fits_safely, replay
from tests.support import in_new_process


@pytest.mark.parametrize(
    ("nbytes", "allocated", "reserved"),
    [(1, 512, 2 * MIB), (MIB, MIB, 2 * MIB), (MIB + 1, MIB + 512, 20 * MIB), (11 * MIB, 12 * MIB, 12 * MIB)],
)
def test_a_request_is_rounded_and_cut_from_a_segment(nbytes, allocated, reserved):
    assert replay([Request(0, nbytes)]) == (allocated, reserved, {0: allocated})


def test_a_small_block_pins_its_segment():
    pinned = [Request(0, 100 * MIB), Request(0), Request(1, 2 * MIB), Request(2, 100 * MIB)]
    assert replay(pinned, room=199 * MIB) is None
    assert replay(pinned, room=200 * MIB).allocated == 102 * MIB


def test_free_segments_are_given_back_only_when_the_card_is_full():
    growing = [Request(0, 100 * MIB), Request(0), Request(1, 120 * MIB)]
    assert [replay(growing, room).reserved for room in (1000 * MIB, 130 * MIB)] == [220 * MIB, 120 * MIB]


def test_a_fit_with_nothing_to_spare_is_not_safe():
    assert [fits_safely([Request(0, 100 * MIB)], room * MIB) for room in (100, 105)] == [False, True]


def random_requests(seed):
    chance, live, requests = random.Random(seed), [], []
    for key in range(400):
        requests.append(Request(key, int(2 ** chance.uniform(4, 26))))
        live.append(key)
        while live and chance.random() < 0.45:
            requests.append(Request(live.pop(chance.randrange(len(live)))))
    return requests


def peaks_on_the_card(seeds):
    peaks = []
    for seed in seeds:
        torch.cuda.init()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        live = {}
        for key, nbytes, _ in random_requests(seed):
            live[key] = torch.empty(nbytes, dtype=torch.uint8, device="cuda") if nbytes else None
        peaks.append((torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()))
        live.clear()
    return peaks


@pytest.mark.cuda
def test_it_agrees_with_torchs_allocator():
    measured, _ = in_new_process(peaks_on_the_card, range(5))
    for seed, (allocated, reserved) in enumerate(measured):
        usage = replay(random_requests(seed))
        # Blocks of one size are taken in the order of their addresses, which the driver chooses.
        assert (usage.allocated, usage.reserved) == (
            pytest.approx(allocated, rel=0.01),
            pytest.approx(reserved, rel=0.05),
        )
