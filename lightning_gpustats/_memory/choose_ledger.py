"""Picks the most exact ledger that leaves the run undisturbed."""

import torch

from lightning_gpustats._memory.cpu_ledger import CpuLedger
from lightning_gpustats._memory.cuda_ledger import cuda_ledger
from lightning_gpustats._memory.ledger import Ledger
from lightning_gpustats._memory.storage_ledger import StorageLedger
from lightning_gpustats._torch.profiler import profiler_is_free

_LOWER_BOUND = "the peak leaves out the working memory of operators and of the optimizer."
_DEFAULT = f"On a CPU, {_LOWER_BOUND} MemoryTracerCallback(profile_cpu=True) includes it."
_OTHER_DEVICE = f"This device's allocator cannot be followed, so {_LOWER_BOUND}"
_USERS_PROFILER = f"profile_cpu needs torch's profiler, which is in use and is left alone, so {_LOWER_BOUND}"
_LOST_LOG = f"A profiler or a new process interrupted the step before, so {_LOWER_BOUND}"


def choose_ledger(device: torch.device, *, profile_cpu: bool, is_first_batch: bool, history_broke: bool) -> Ledger:
    if device.type == "cuda":
        return cuda_ledger(device, is_first_batch=is_first_batch, history_broke=history_broke)
    if device.type != "cpu":
        return StorageLedger(_OTHER_DEVICE)
    if not profile_cpu:  # The profiler writes to stderr, and attaches CUPTI even when it is asked for the CPU alone.
        return StorageLedger(_DEFAULT)
    if not profiler_is_free():
        return StorageLedger(_USERS_PROFILER)
    return StorageLedger(_LOST_LOG) if history_broke else CpuLedger()
