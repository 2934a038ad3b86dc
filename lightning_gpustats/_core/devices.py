"""Asks a device about itself, its allocator and its tensors' values, without ever waiting for it.

The allocator's figures are counters on the host. We never reset them, since the user's code may read them too.
"""

import os
import platform
import re
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeGuard

import torch
from numpy.typing import NDArray

from lightning_gpustats._format.schema import Device
from lightning_gpustats._format.units import MIB
from lightning_gpustats._torch import private
from lightning_gpustats._torch.operators import own_operators


def describe_device(device: torch.device) -> Device:
    """The device's entry in run.json. This creates no CUDA context."""
    if device.type != "cuda":
        name = f"{platform.machine()} CPU" if device.type == "cpu" else device.type
        return Device(type=device.type, index=device.index, name=name)
    properties = torch.cuda.get_device_properties(device)
    return Device(
        type="cuda",
        index=device.index,
        name=card_name(device),
        uuid=card_uuid(device),
        memory_mib=properties.total_memory / MIB,
        compute_capability=(properties.major, properties.minor),
        multiprocessors=properties.multi_processor_count,
    )


def card_name(device: torch.device) -> str:
    try:
        return str(torch.cuda.get_device_properties(device).name)
    except UnicodeDecodeError as error:
        return bytes(error.object).decode(errors="replace")


def card_uuid(device: torch.device) -> str:
    """The UUID without a `GPU-` or `MIG-` prefix."""
    return str(torch.cuda.get_device_properties(device).uuid)


def tf32_settings() -> dict[str, bool]:
    """Whether float32 matmuls and cuDNN's convolutions and RNNs may use TF32."""
    switches = _tf32_switches()
    if torch.version.hip:
        # cuDNN's switches are on by default here too, but torch does not pass them to MIOpen (pytorch#190711).
        switches.update(convolution=False, rnn=False)
    return switches


def _tf32_switches() -> dict[str, bool]:
    cudnn = torch.backends.cudnn
    if not hasattr(torch.backends, "fp32_precision"):
        matmul, others = bool(torch.backends.cuda.matmul.allow_tf32), bool(cudnn.allow_tf32)
        return {"matmul": matmul, "convolution": others, "rnn": others}
    # The older `allow_tf32` flags raise once `fp32_precision` has been set, whereas `fp32_precision` reflects both.
    owners = {"matmul": torch.backends.cuda.matmul, "convolution": cudnn.conv, "rnn": cudnn.rnn}  # type: ignore[attr-defined]
    return {kind: owner.fp32_precision == "tf32" for kind, owner in owners.items()}


def has_bfloat16(capability: tuple[int, int]) -> bool:
    """Cards before Ampere have no bfloat16 arithmetic, so mixed precision on them means float16."""
    return capability >= (8, 0)


def uses_expandable_segments() -> bool:
    """Whether this process's environment turns expandable segments on, so that they need not be advised."""
    settings = (os.environ.get(f"PYTORCH_{kind}ALLOC_CONF", "") for kind in ("", "CUDA_", "HIP_"))
    return any(re.search(r"expandable_segments\s*:\s*True", setting) for setting in settings)


def default_workspace(capability: tuple[int, int]) -> int:
    """The bytes that torch gives cuBLAS unless told otherwise. See aten/src/ATen/cuda/CublasHandlePool.cpp."""
    return (32 * 1024 if capability >= (9, 0) else 2 * 4096 + 8 * 16) * 2**10


class AllocatorReading(NamedTuple):
    """In bytes."""

    allocated: int
    reserved: int
    #: The process's high-water mark.
    peak: int
    #: What the allocator has given back to the driver so far. None for cudaMallocAsync, which does not count it.
    released: int | None

    @classmethod
    def of(cls, stats: dict[str, Any]) -> "AllocatorReading":
        allocated, reserved = stats["allocated_bytes"]["all"], stats["reserved_bytes"]["all"]
        released = reserved["freed"] if reserved["allocated"] else None
        return cls(allocated["current"], reserved["current"], allocated["peak"], released)

    def may_have_autotuned_since(self, earlier: "AllocatorReading") -> bool:
        """Whether cuDNN may have autotuned. It tunes each new shape in any step, and torch empties the CUDA cache."""
        return bool(torch.backends.cudnn.benchmark) and self.released != (earlier.released or 0)


def allocator_stats(device: torch.device) -> dict[str, Any]:
    """The allocator's nested counters. Calls like `memory_allocated()` flatten and sort them, at 5 times the cost."""
    if device.type == "cuda":  # This skips the checks that torch's public function makes.
        return private.cuda_memory_stats(device.index)  # type: ignore[no-any-return]
    return dict(getattr(torch, device.type).memory_stats_as_nested_dict(device.index))


def keeps_stats(device: torch.device) -> bool:
    """Whether the device's allocator keeps counters. A pluggable one keeps none, and raises when asked for them."""
    if device.type == "cuda":
        return torch.cuda.get_allocator_backend() != "pluggable"
    return hasattr(getattr(torch, device.type, None), "memory_stats_as_nested_dict")


def earlier_peak_mib(device: torch.device) -> float | None:
    """The allocator's high-water mark, if it stands above what is allocated now."""
    if not keeps_stats(device):
        return None
    reading = AllocatorReading.of(allocator_stats(device))
    return reading.peak / MIB if reading.peak > reading.allocated else None


def capacity_bytes(device: torch.device) -> int | None:
    """The most that the allocator could hold now: reserved plus free memory, up to the process's memory fraction."""
    if device.type != "cuda" or not keeps_stats(device) or private.is_capturing():
        return None
    free, total = torch.cuda.mem_get_info(device)
    # Torch 2.5 lets the fraction be set, but not read.
    share = getattr(torch.cuda, "get_per_process_memory_fraction", lambda _: 1.0)(device)
    return int(min(free + allocator_stats(device)["reserved_bytes"]["all"]["current"], share * total))


def may_copy(value: object) -> TypeGuard[torch.Tensor]:
    """Whether `HostCopy` can take this value now, without a wait."""
    if type(value) is not torch.Tensor or value.is_nested or value.layout != torch.strided:
        return False
    return value.is_cpu or (value.is_cuda and not torch.cuda.is_current_stream_capturing())


class HostCopy:
    """A tensor's values as they will be once the work queued so far is done. A CPU tensor is not copied."""

    def __init__(self, tensor: torch.Tensor, event: torch.cuda.Event | None = None) -> None:
        """`event` is one to record again, for a caller that copies often."""
        self._event: torch.cuda.Event | None = None
        with own_operators():
            if not tensor.is_cuda:
                self._array = tensor.detach().cpu().numpy()
                return
            while _in_flight and next(iter(_in_flight)).has_arrived():
                pass  # `has_arrived` drops a finished copy from the set, also one that nobody came back for.
            self._array = _untracked_pinned_array(tensor)
            _in_flight.add(self)
            torch.from_numpy(self._array).copy_(tensor.detach(), non_blocking=True)
        self._event = torch.cuda.current_stream(tensor.device).record_event(event)

    def has_arrived(self) -> bool:
        if self._event is not None and (torch.cuda.is_current_stream_capturing() or not self._event.query()):
            return False
        _in_flight.discard(self)
        return True

    def read(self) -> NDArray[Any]:
        """The tensor's values. This waits for the copy if it has not finished."""
        if self._event is not None and not self.has_arrived():
            self._event.synchronize()
            _in_flight.discard(self)
        return self._array


#: Keeps each copy's memory from being used again while the device may still write to it.
_in_flight: set[HostCopy] = set()


def _untracked_pinned_array(like: torch.Tensor) -> NDArray[Any]:
    """Pinned memory that torch does not recognise as its own, since it starts one element into a block.

    When torch frees a pinned block that it has used in a copy, it records a CUDA event. On a device that has failed,
    that throws inside a destructor, and the process aborts before the user sees any traceback.
    """
    block = torch.empty(like.numel() + 1, dtype=like.dtype, device="cpu", pin_memory=True)
    return block.numpy()[1:].reshape(like.shape)


class Readback:
    """Reads scalar counts from any devices, with one `HostCopy` for each device. NaN and the infinities become -1."""

    def __init__(self, scalars: Sequence[torch.Tensor]) -> None:
        self._devices = [scalar.device for scalar in scalars]
        self._copies = {
            device: HostCopy(torch.stack([_as_count(scalar) for scalar in scalars if scalar.device == device]))
            for device in set(self._devices)
        }

    def has_arrived(self) -> bool:
        return all(copy.has_arrived() for copy in self._copies.values())

    def values(self) -> list[int]:
        """The counts in the order given. Waits for any that have not arrived."""
        by_device = {device: iter(copy.read().tolist()) for device, copy in self._copies.items()}
        return [next(by_device[device]) for device in self._devices]


def _as_count(scalar: torch.Tensor) -> torch.Tensor:
    return (scalar.nan_to_num(-1, -1, -1) if scalar.is_floating_point() else scalar).long()
