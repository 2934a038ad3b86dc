"""What would fit on a card: a model of torch's CUDA caching allocator, and a traced step scaled to a larger batch.

The tensors' own peak is not what must fit. The allocator takes whole segments from the driver, cuts them into blocks,
and can give a segment back only when all of it is free. The sizes are those of c10/core/AllocatorConfig.h.
"""

import itertools
import math
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from lightning_gpustats._format.schema import MemoryEvent, MemoryTrace, ModuleMemory
from lightning_gpustats._format.units import MIB, round_up

#: The assumed size of a process's CUDA context, which lies outside torch's allocator, if the driver does not give it.
CUDA_CONTEXT_MIB = 640

ALIGNMENT = 512
LARGEST_SMALL_REQUEST = MIB
_SMALL_SEGMENT = 2 * MIB
_LARGEST_MEDIUM_REQUEST = 10 * MIB
_MEDIUM_SEGMENT = 20 * MIB
_LARGE_ALIGNMENT = 2 * MIB

#: A step must fit in each of these shares of the memory, since small differences change which segments can be freed.
_SHARES_OF_ROOM = (1.0, 0.98, 0.96)

#: How many steps are replayed. The allocator's fragmentation stops changing within this many.
_STEPS = 3
#: The largest tensor's assumed share of batch-dependent memory, if tensors cannot be told apart, as in compiled code.
_LARGEST_TENSOR_SHARE = 0.2
#: A trace does not show the order of requests within a module, so this share of the largest tensor is allowed for gaps.
_SPARE_TENSORS = 0.5
#: Changes in memory are held back until they add up to this, since the allocator has another pool for small requests.
_LEAST_CHANGE_MIB = 1.0


# The allocator


class Request(NamedTuple):
    """An allocation of `nbytes`. If `nbytes` is 0, the request instead frees the allocation that has the same key."""

    key: int
    nbytes: int = 0
    #: Each CUDA stream has a cache of its own.
    stream: int = 0


class Usage(NamedTuple):
    #: As `torch.cuda.max_memory_allocated()`.
    allocated: int
    #: As `torch.cuda.max_memory_reserved()`.
    reserved: int
    #: The bytes of each allocation, by its key, at the moment when most was allocated.
    at_peak: dict[int, int]


#: The size and the address of each free block, sorted so that the best fit comes first.
_Pool = list[tuple[int, int]]
#: A part of a segment: its pool, address and size. It is a plain tuple, since a replay makes millions of them.
_Block = tuple[_Pool, int, int]


class _Allocator:
    def __init__(self, room: float) -> None:
        self._room = room
        self._pools: dict[tuple[bool, int], _Pool] = defaultdict(list)
        self._segment_sizes: dict[int, int] = {}
        #: The size of each free block by its address, and its address by its end.
        self._free_sizes: dict[int, int] = {}
        self._free_starts: dict[int, int] = {}
        self._next_address = self.reserved = 0

    def allocate(self, nbytes: int, stream: int) -> _Block | None:
        size = round_up(nbytes, ALIGNMENT)
        is_small = size <= LARGEST_SMALL_REQUEST
        pool = self._pools[is_small, stream]
        if (index := bisect_left(pool, (size,))) < len(pool):
            found, address = pool[index]
            self._take(pool, address)
        elif segment := self._new_segment(size):
            found, address = segment
        else:
            return None
        if found - size <= (0 if is_small else LARGEST_SMALL_REQUEST):
            return pool, address, found
        self.release(pool, address + size, found - size)
        return pool, address, size

    def release(self, pool: _Pool, address: int, size: int) -> None:
        if address + size in self._free_sizes:
            size += self._take(pool, address + size)
        if address in self._free_starts:
            address = self._free_starts[address]
            size += self._take(pool, address)
        self._free_sizes[address], self._free_starts[address + size] = size, address
        insort(pool, (size, address))

    def _take(self, pool: _Pool, address: int) -> int:
        """Take a free block out of its pool, and return its size."""
        size = self._free_sizes.pop(address)
        del self._free_starts[address + size], pool[bisect_left(pool, (size, address))]
        return size

    def _new_segment(self, size: int) -> tuple[int, int] | None:
        if size < _LARGEST_MEDIUM_REQUEST:
            size = _SMALL_SEGMENT if size <= LARGEST_SMALL_REQUEST else _MEDIUM_SEGMENT
        size = round_up(size, _LARGE_ALIGNMENT)
        if self.reserved + size > self._room:  # The segments that are wholly free go back to the driver.
            for pool in self._pools.values():
                unused = [address for free, address in pool if free == self._segment_sizes.get(address)]
                self.reserved -= sum(self._take(pool, address) for address in unused)
        if self.reserved + size > self._room:
            return None
        address = self._next_address
        self._segment_sizes[address] = size
        self._next_address += size + 1  # The gap keeps the blocks of two segments from being joined.
        self.reserved += size
        return size, address


def replay(requests: Sequence[Request], room: float = float("inf")) -> Usage | None:
    """What the allocator does with these requests when the driver gives it `room` bytes. None if it runs out."""
    allocator = _Allocator(room)
    live: dict[int, _Block] = {}
    sizes: dict[int, int] = {}
    allocated = most_allocated = most_reserved = peak_position = 0
    for position, (key, nbytes, stream) in enumerate(requests, 1):
        if not nbytes:
            allocated -= sizes[key]
            allocator.release(*live.pop(key))
            continue
        if (block := allocator.allocate(nbytes, stream)) is None:
            return None
        live[key], sizes[key] = block, block[2]
        allocated += sizes[key]
        most_reserved = max(most_reserved, allocator.reserved)
        if allocated > most_allocated:
            most_allocated, peak_position = allocated, position
    at_peak = {}
    for key, nbytes, _ in requests[:peak_position]:
        if nbytes:
            at_peak[key] = sizes[key]
        else:
            del at_peak[key]
    return Usage(most_allocated, most_reserved, at_peak)


def fits_safely(requests: Sequence[Request], room: float) -> bool:
    """Whether the requests can be met in `room` bytes, and also in slightly less, so that the fit is not just luck."""
    for share in _SHARES_OF_ROOM:
        if (usage := replay(requests, share * room)) is None:
            return False
        if usage.reserved < _SHARES_OF_ROOM[-1] * room / 2:
            break  # With so much to spare, the other replays would be the same as this one.
    return True


# A traced step at another batch size


class Interval(NamedTuple):
    """Memory use from one event of the trace to the next."""

    phase: str
    #: The interval's peak, split into the part that is independent of the batch size and the part that grows with it.
    fixed_mib: float
    growing_mib: float
    #: What is held as the interval ends: model data, autocast's copies of weights, and all that grows with the batch.
    model_data_mib: float
    copies_mib: float
    kept_mib: float

    def peak_at(self, scale: float) -> float:
        return self.fixed_mib + scale * self.growing_mib


class _BlockStack:
    """Turns the level of one kind of memory into requests. A trace has only levels, so we assume last in, first out."""

    def __init__(self, requests: list[Request], largest_mib: float) -> None:
        self._requests, self._largest_mib = requests, max(largest_mib, _LEAST_CHANGE_MIB)
        self._blocks: list[tuple[int, float]] = []
        self._level = 0.0

    def rise_to(self, level: float) -> int:
        """Allocate up to `level`, and return the number of new blocks."""
        if (rise := level - self._level) < _LEAST_CHANGE_MIB:
            return 0
        count = math.ceil(rise / self._largest_mib - 0.01) or 1
        for _ in range(count):
            self._blocks.append((len(self._requests), rise / count))
            self._requests.append(Request(len(self._requests), round(rise / count * MIB)))
        self._level = level
        return count

    def move_to(self, level: float, *, spared: int = 0) -> None:
        """Free or allocate to reach `level`. The `spared` newest blocks are freed only after all the others."""
        while self._blocks and self._level - level >= _LEAST_CHANGE_MIB:
            key, size = self._blocks.pop(-1 - spared if spared < len(self._blocks) else -1)
            self._requests.append(Request(key))
            self._level -= size
        self.rise_to(level)


class ScalableStep:
    """What a traced step would ask of the allocator with a batch that is `scale` times as large.

    Each moment's memory is split into what is fixed and what grows with the batch. Memory that is not known to be fixed
    is taken to grow, so a batch that fits here should also fit on the card.
    """

    def __init__(self, trace: MemoryTrace, *, autocasts: bool) -> None:
        events = trace.timeline()
        first = events[0]
        # Between steps there are workspaces and gradient buckets, which are fixed, and the batch itself, which is not.
        self._standing_mib = max(0.0, first.allocated_mib - first.model_data_mib - trace.batch_bytes / MIB)
        self.intervals = list(self._split(trace, events, autocasts))
        self.most_growing_mib = max((interval.growing_mib for interval in self.intervals), default=0.0)
        rises = (
            max(after.kept_mib - before.kept_mib, after.growing_mib - max(before.kept_mib, after.kept_mib))
            for before, after in itertools.pairwise(self.intervals)
            if after.phase == "forward"
        )
        self._largest_tensor_mib = max(rises, default=0.0) or _LARGEST_TENSOR_SHARE * self.most_growing_mib
        if any(module.compiled for module in trace.modules):
            self._largest_tensor_mib = min(self._largest_tensor_mib, _LARGEST_TENSOR_SHARE * self.most_growing_mib)
        self._largest_weight_mib = max((module.parameter_mib for module in trace.modules), default=0.0)

    def fullest(self, scale: float) -> Interval:
        """The interval with the highest peak at this scale, which need not be where the traced step peaked."""
        return max(self.intervals, key=lambda interval: interval.peak_at(scale))

    def largest_scale(self, mib: float) -> float:
        """How far the growing memory can be scaled before the tensors alone take `mib`."""
        return min((mib - one.fixed_mib) / one.growing_mib for one in self.intervals if one.growing_mib > 0)

    def requests(self, scale: float) -> list[Request]:
        """The allocations and frees of a few steps, with a batch that is `scale` times as large."""
        resting = min(interval.model_data_mib for interval in self.intervals)
        spare = _SPARE_TENSORS * scale * self._largest_tensor_mib
        requests = [Request(0, max(1, round((resting + self._standing_mib + spare) * MIB)))]
        growing = _BlockStack(requests, scale * self._largest_tensor_mib)
        gradients, copies, working = (_BlockStack(requests, self._largest_weight_mib or math.inf) for _ in range(3))
        for interval in self.intervals * _STEPS:
            model_data, kept = interval.model_data_mib - resting, scale * interval.kept_mib
            copies.rise_to(interval.copies_mib)
            if interval.phase == "optimizer":
                growing.move_to(kept)
                working.rise_to(interval.fixed_mib - interval.model_data_mib - self._standing_mib)
                working.move_to(0)
            elif interval.phase == "forward":
                growing.rise_to(kept)
            new_blocks = growing.rise_to(scale * interval.growing_mib)
            # Gradients are cut from blocks that activations freed, and keep those blocks split during the next forward.
            gradients.move_to(model_data)
            # Backward frees the saved activations, but the gradient that it has just made lives on for the next layer.
            growing.move_to(kept, spared=new_blocks if interval.phase == "backward" and new_blocks == 1 else 0)
            copies.move_to(interval.copies_mib)
        return requests

    def _split(self, trace: MemoryTrace, events: list[MemoryEvent], autocasts: bool) -> Iterator[Interval]:
        layers = {module.name: module for module in trace.modules if _is_one_matmul(module)}
        # Autocast keeps a half-size copy of a linear or convolution layer's weight from its forward until its backward.
        copies: dict[str, float] = {}
        copies_mib = 0.0
        for before, event in itertools.pairwise([events[0], *events]):
            layer = layers.get(event.module) if event.edge == "after" else None
            if layer and autocasts and event.phase == "forward" and layer.name not in copies:
                copy_mib = layer.parameter_mib / 2
                copies[layer.name] = copy_mib if layer.activation_mib >= copy_mib else 0.0
                copies_mib += copies[layer.name]
            # The backward peak of one of `layers` includes its new gradient. Other modules may peak before any exists.
            has_gradient = layer and event.phase == "backward" and event.peak_mib > before.allocated_mib
            model_data = event.model_data_mib if has_gradient else before.model_data_mib
            growing = max(0.0, event.peak_mib - model_data - self._standing_mib - copies_mib)
            if layer and event.phase == "backward":
                copies_mib -= copies.pop(layer.name, 0.0)
            kept = event.allocated_mib - event.model_data_mib - self._standing_mib - copies_mib
            if event.phase == "optimizer":
                growing = min(trace.batch_bytes / MIB, event.peak_mib)
            kept = min(max(0.0, kept), growing)
            yield Interval(event.phase, event.peak_mib - growing, growing, event.model_data_mib, copies_mib, kept)


def _is_one_matmul(module: ModuleMemory) -> bool:
    """An uncompiled Linear or convolution: autocast copies its one weight, and the gradient is made at its peak."""
    return not module.compiled and module.class_name in ("Linear", "Conv1d", "Conv2d", "Conv3d")
