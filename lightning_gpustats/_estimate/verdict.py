"""From a tape to an answer: the peak, the range that nvidia-smi would show, and whether it fits."""

from typing import Literal, NamedTuple

from lightning_gpustats._estimate.settings import Settings
from lightning_gpustats._estimate.tape import Tape
from lightning_gpustats._format.memory import CUDA_CONTEXT_MIB
from lightning_gpustats._format.units import MIB
from lightning_gpustats._report.allocator import fits_safely, replay

Fits = Literal["yes", "borderline", "no"]

#: The CUDA context is this small only with lazy loading on a small card.
_LEAST_CONTEXT = 256 * MIB
#: The driver keeps this share of the total that nvidia-smi shows: 469 of an L4's 23,034 MiB, 513 of an A10G's 23,028.
_DRIVERS_SHARE = 0.023
#: An allowance for NCCL's buffers, which lie outside the allocator.
_NCCL_BUFFERS = 512 * MIB


class Verdict(NamedTuple):
    peak_bytes: int
    needed_bytes: tuple[int, int]
    fits: Fits
    #: The bytes of each of the tape's allocations at the peak.
    at_peak: dict[int, int]
    #: The peak as a share of what the allocator can count on.
    load: float


def judge(tape: Tape, settings: Settings) -> Verdict:
    """`no` needs the tensors alone to overflow the card. `yes` needs room for all that may come on top of them."""
    capacity = settings.card.memory_bytes
    outside = CUDA_CONTEXT_MIB * MIB + (_NCCL_BUFFERS if settings.devices > 1 else 0)
    room = max(1.0, capacity * (1 - _DRIVERS_SHARE) - outside)
    usage = replay(tape.requests(settings.devices, with_allowances=False))
    assert usage is not None
    low = usage.allocated + _LEAST_CONTEXT
    requests = tape.requests(settings.devices, with_allowances=True)
    is_safe = low <= capacity and fits_safely(requests, room)
    # On a full card the allocator gives its cache back, so it reserves less there than it would on a larger one.
    most = replay(requests, room if is_safe else float("inf"))
    assert most is not None
    high = most.reserved + outside
    fits: Fits = "yes" if is_safe else "no" if low > capacity else "borderline"
    if fits == "borderline":
        high = max(high, capacity + 1)
    return Verdict(usage.allocated, (low, max(low, high)), fits, usage.at_peak, most.allocated / room)
