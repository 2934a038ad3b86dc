"""Hears from the CUDA allocator when it is about to raise an out-of-memory error."""

import contextlib
import re
from collections.abc import Callable
from typing import NamedTuple

import torch

from lightning_gpustats._torch import private
from lightning_gpustats._torch.unseen import uncompiled

#: How the CUDA and HIP runtimes, the driver, cuBLAS, cuDNN, cuFFT, NCCL, Triton, CuPy and their like say it.
_OUT_OF_MEMORY = re.compile(
    r"\b(cuda|hip|gpu|nccl|triton).{0,200}out.?of.?memory|out of memory allocating|cudaErrorMemoryAllocation"
    r"|(?<!_HOST)_ALLOC(ATION)?_FAILED|failed to cuda calloc",
    re.IGNORECASE,
)
#: These are said when memory is short, but for other reasons too.
_PERHAPS_OUT_OF_MEMORY = re.compile(
    r"unable to find (an engine|a valid cuDNN algorithm)|\bCU[A-Z]+_STATUS_(NOT_INITIALIZED|INTERNAL_ERROR)\b",
    re.IGNORECASE,
)
#: A library's handle and kernels take tens of MiB.
_FULL_CARD_FREE_BYTES = 64 * 2**20
_UNITS = {"bytes": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}


class Refusal(NamedTuple):
    """In bytes; None where it cannot be read."""

    requested: int | None
    free: int | None
    total: int
    #: What this process may reserve, which `set_per_process_memory_fraction` lowers.
    limit: int


_listeners: list[tuple[torch.device, Callable[[Refusal], None]]] = []
_is_attached = False


def observe(device: torch.device, listener: Callable[[Refusal], None]) -> Callable[[], None]:
    """Returns the function that ends this. The listener must not raise, and hears of errors that are caught too."""
    global _is_attached
    if not _is_attached and torch.cuda.get_allocator_backend() == "native":
        # An observer cannot be detached, so the process gets one, which does nothing without listeners.
        private.attach_oom_observer(_allocator_refused)
        _is_attached = True
    entry = (device, listener)
    _listeners.append(entry)

    def stop() -> None:
        _listeners[:] = [other for other in _listeners if other is not entry]

    return stop


@uncompiled
def _allocator_refused(index: int, requested: int, limit: int, free: int) -> None:
    for device, listener in _listeners[:]:
        if device.index == index:
            listener(Refusal(requested, free, _capacity(device), limit))


def _capacity(device: torch.device) -> int:
    return int(torch.cuda.get_device_properties(device).total_memory)


def says_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or _OUT_OF_MEMORY.search(str(error)) is not None


def may_mean_out_of_memory(error: BaseException) -> bool:
    """It does if the allocator has just refused the library, or the card is full."""
    return isinstance(error, RuntimeError) and _PERHAPS_OUT_OF_MEMORY.search(str(error)) is not None


def is_full(device: torch.device) -> bool:
    return (free := _free_bytes(device)) is not None and free < _FULL_CARD_FREE_BYTES


def _free_bytes(device: torch.device) -> int | None:
    with contextlib.suppress(RuntimeError):
        return torch.cuda.mem_get_info(device)[0]
    return None


def refusal_in(error: BaseException, device: torch.device) -> Refusal:
    """What can still be learnt of an error that no observer heard of."""
    size = re.search(r"(?:Tried to allocate|Requested\s*:)\s*([\d.]+) (bytes|[KMG]iB)", str(error))
    free, total = _free_bytes(device), _capacity(device)
    return Refusal(round(float(size[1]) * _UNITS[size[2]]) if size else None, free, total, total)
