"""A model of torch's CUDA caching allocator, for estimates and for the report's headroom.

The tensors' own peak is not what must fit. The allocator takes whole segments from the driver, cuts them into blocks,
and can give a segment back only when all of it is free. The sizes are those of c10/core/AllocatorConfig.h.
"""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from lightning_gpustats._format.units import MIB, round_up

ALIGNMENT = 512
LARGEST_SMALL_REQUEST = MIB
_SMALL_SEGMENT = 2 * MIB
_LARGEST_MEDIUM_REQUEST = 10 * MIB
_MEDIUM_SEGMENT = 20 * MIB
_LARGE_ALIGNMENT = 2 * MIB

#: Small differences change which blocks keep a segment from being freed, so a step must also fit in a little less room.
_SHARES_OF_ROOM = (1.0, 0.98, 0.96)


def default_workspace(capability: tuple[int, int]) -> int:
    """The bytes that torch gives cuBLAS unless told otherwise. See aten/src/ATen/cuda/CublasHandlePool.cpp."""
    return (32 * 1024 if capability >= (9, 0) else 2 * 4096 + 8 * 16) * 2**10


class Request(NamedTuple):
    """An allocation, or with no bytes, the release of the allocation that has the same key."""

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


class _CachedBlock:
    """A part of a segment, in use or free."""

    __slots__ = ("address", "after", "before", "is_free", "pool", "size")

    def __init__(self, pool: "_Pool", address: int, size: int) -> None:
        self.pool, self.address, self.size = pool, address, size
        self.before: _CachedBlock | None = None
        self.after: _CachedBlock | None = None
        self.is_free = False


#: Free blocks in the order of best fit: by size, and then by address.
_Pool = list[tuple[int, int, _CachedBlock]]


class _Allocator:
    def __init__(self, room: float) -> None:
        self._room = room
        self._pools: dict[tuple[bool, int], _Pool] = defaultdict(list)
        self._next_address = 0
        self.reserved = 0

    def allocate(self, nbytes: int, stream: int) -> _CachedBlock | None:
        size = round_up(nbytes, ALIGNMENT)
        is_small = size <= LARGEST_SMALL_REQUEST
        pool = self._pools[is_small, stream]
        index = bisect_left(pool, (size,))
        block = pool.pop(index)[2] if index < len(pool) else self._new_segment(pool, size)
        if block is None:
            return None
        block.is_free = False
        if block.size - size > (0 if is_small else LARGEST_SMALL_REQUEST):
            rest = _CachedBlock(pool, block.address + size, block.size - size)
            rest.before, rest.after = block, block.after
            if block.after is not None:
                block.after.before = rest
            block.size, block.after = size, rest
            _put_back(rest)
        return block

    def release(self, block: _CachedBlock) -> None:
        if block.after is not None and block.after.is_free:
            _join(block, _take_out(block.after))
        if block.before is not None and block.before.is_free:
            block = _join(_take_out(block.before), block)
        _put_back(block)

    def _new_segment(self, pool: _Pool, size: int) -> _CachedBlock | None:
        if size < _LARGEST_MEDIUM_REQUEST:
            size = _SMALL_SEGMENT if size <= LARGEST_SMALL_REQUEST else _MEDIUM_SEGMENT
        size = round_up(size, _LARGE_ALIGNMENT)
        if self.reserved + size > self._room:
            self._empty_cache()
        if self.reserved + size > self._room:
            return None
        self.reserved += size
        self._next_address += size
        return _CachedBlock(pool, self._next_address - size, size)

    def _empty_cache(self) -> None:
        for pool in self._pools.values():
            self.reserved -= sum(size for size, _, block in pool if block.before is None and block.after is None)
            pool[:] = [entry for entry in pool if entry[2].before is not None or entry[2].after is not None]


def _put_back(block: _CachedBlock) -> None:
    block.is_free = True
    insort(block.pool, (block.size, block.address, block))


def _take_out(block: _CachedBlock) -> _CachedBlock:
    del block.pool[bisect_left(block.pool, (block.size, block.address))]
    return block


def _join(first: _CachedBlock, second: _CachedBlock) -> _CachedBlock:
    first.size += second.size
    first.after = second.after
    if second.after is not None:
        second.after.before = first
    return first


def replay(requests: Sequence[Request], room: float = float("inf")) -> Usage | None:
    """What the allocator does with these requests when the driver gives it `room` bytes. None if it runs out."""
    allocator = _Allocator(room)
    live: dict[int, _CachedBlock] = {}
    sizes: dict[int, int] = {}
    allocated = most_allocated = most_reserved = peak_position = 0
    for position, (key, nbytes, stream) in enumerate(requests, 1):
        if not nbytes:
            allocated -= sizes[key]
            allocator.release(live.pop(key))
            continue
        if (block := allocator.allocate(nbytes, stream)) is None:
            return None
        live[key], sizes[key] = block, block.size
        allocated += block.size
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
    """Whether the requests can be met in `room` bytes without relying on luck."""
    for share in _SHARES_OF_ROOM:
        if (usage := replay(requests, share * room)) is None:
            return False
        if usage.reserved < _SHARES_OF_ROOM[-1] * room / 2:
            break  # With so much to spare, the other replays would be the same as this one.
    return True
