"""Logs of the blocks of memory that are allocated and freed between the events of one batch.

`StorageLog` works on any device, but knows only the tensors that it is given. `ProfilerLog` follows the CPU's
allocator, and the logs in `cuda_allocations` follow CUDA's.
"""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import get_args

import torch

from lightning_gpustats._format.schema import MemoryKind
from lightning_gpustats._torch import private
from lightning_gpustats._torch.operators import uncompiled
from lightning_gpustats._torch.profiler import AllocationLog

#: A block's `kind` is an index into this tuple. A block that is of several kinds gets the lowest index.
KINDS: tuple[MemoryKind, ...] = get_args(MemoryKind)
PARAMETERS, BUFFERS, GRADIENTS, OPTIMIZER, ACTIVATIONS, TEMPORARY, KEPT = range(len(KINDS))
UNTAGGED = len(KINDS)

_OLDER_MEMORY = "Memory from before the step is counted only if the model, its optimizers or the batch hold it."


class BrokenLogError(Exception):
    """The log does not cover the batch: it was stopped or restarted, or it overflowed."""


@dataclass(slots=True, eq=False)
class Block:
    """One allocation."""

    #: The size that was requested.
    nbytes: int
    #: What the block adds to the device's total, with padding. Zero where the total comes from counters alone.
    footprint: int
    kind: int = UNTAGGED


@dataclass(slots=True)
class Reading:
    """The state of memory at one event."""

    #: The blocks that changed since the previous reading, in order. A block appears once as it is allocated and again
    #: as it is freed. The first reading lists the blocks that were there already.
    changes: list[Block]
    #: The allocator's own total, on a device that has one.
    allocated: int | None = None
    #: The allocator's high-water mark, if the step has raised it since the previous reading.
    new_peak: int = 0


class MemoryLog:
    #: Whether the log knows the allocator's total, which is needed to tell how much memory is kept between steps.
    has_totals = False

    def __init__(self, *limits: str) -> None:
        #: What the log cannot see, as sentences for the user.
        self.limits = list(limits)

    def start(self) -> None:
        """Call once, as the batch begins."""

    def stop(self) -> None:
        """Safe to repeat."""

    def track(self, storages: Iterable[torch.UntypedStorage], kind: int = UNTAGGED) -> None:
        """Note that these storages are alive at the next reading. `kind` applies to their whole lifetime."""

    def track_part(self, storage: torch.UntypedStorage, nbytes: int) -> None:
        """Track a storage that may predate the batch, such as a whole data set, but count only `nbytes` of it."""

    def take_reading(self, *, unchanged: bool = False) -> None:
        """Mark this moment. Pass `unchanged` if none of the user's code has run since the previous reading."""

    def readings(self) -> list[Reading]:
        """Every reading so far. Only the log of a CUDA device can be read before `stop`."""
        raise NotImplementedError


class _BlockRef(weakref.ref):  # type: ignore[type-arg]
    """A weak reference to a storage or a tensor. Its callback is `list.append`, so a free runs no Python code."""

    __slots__ = ("block", "storage_bytes")
    block: Block
    storage_bytes: int


class StorageLog(MemoryLog):
    """Follows the storages that it is given through weak references, for when the allocator cannot be followed."""

    def __init__(self, limit: str) -> None:
        super().__init__(limit)
        #: Allocations as blocks and frees as dead references, in order, and the length of that list at each reading.
        self._changes: list[Block | _BlockRef] = []
        self._reading_ends: list[int] = []
        #: By a storage's id. Torch keeps a storage's Python object for as long as the storage lives, so the id holds.
        self._tracked: dict[int, _BlockRef] = {}
        #: FSDP frees the parameters that it gathered by resizing their storage, so each reading checks their sizes.
        self._gathered: dict[int, _BlockRef] = {}
        self._perhaps_older: list[_BlockRef] = []
        #: The gradients that flow between autograd's nodes, by address.
        self._flowing: dict[int, _BlockRef] = {}

    def stop(self) -> None:
        for ref in self._perhaps_older:
            if ref() is not None:  # An activation would have been freed by its backward.
                ref.block.kind = min(ref.block.kind, TEMPORARY)
        for references in (self._tracked, self._gathered, self._perhaps_older, self._flowing):
            references.clear()

    def track(self, storages: Iterable[torch.UntypedStorage], kind: int = UNTAGGED) -> None:
        for storage in storages:
            ref = self._known(storage) or self._add(storage, storage.nbytes())
            ref.block.kind = min(ref.block.kind, kind)
            if ref.block.kind == TEMPORARY:
                self._gathered[id(storage)] = ref

    def track_part(self, storage: torch.UntypedStorage, nbytes: int) -> None:
        if self._known(storage) is None:
            self._perhaps_older.append(self._add(storage, nbytes))

    def track_flowing(self, device: torch.device, gradients: Iterable[torch.Tensor | None]) -> None:
        """Tracks gradients by tensor, not storage: autograd stops accumulating in place once Python has the storage."""
        for gradient in gradients:
            owner = gradient if gradient is None or private.base_of(gradient) is None else private.base_of(gradient)
            if type(owner) is not torch.Tensor or owner.device != device or owner.is_nested:
                continue
            try:
                address, nbytes = owner.data_ptr(), owner.nbytes
            except RuntimeError:  # The tensor is sparse, or a wrapper of `torch.func`.
                continue
            if address and ((known := self._flowing.get(address)) is None or known() is None):
                ref = self._flowing[address] = _BlockRef(owner, self._changes.append)
                ref.block = Block(nbytes, nbytes, TEMPORARY)
                self._changes.append(ref.block)

    def postpone_readings(self, count: int) -> None:
        """Move the last `count` readings to now, so that they include what has been tracked since."""
        self._reading_ends[-count:] = [len(self._changes)] * count

    def take_reading(self, *, unchanged: bool = False) -> None:
        for key, ref in list(self._gathered.items()):
            storage = ref()
            if storage is None or not storage.nbytes():
                del self._gathered[key]
            if storage is not None:
                self._known(storage)
        self._reading_ends.append(len(self._changes))

    def readings(self) -> list[Reading]:
        changes = [item if isinstance(item, Block) else item.block for item in self._changes[:]]
        ends = self._reading_ends
        return [Reading(changes[start:end]) for start, end in zip([0, *ends], ends, strict=False)]

    def _known(self, storage: torch.UntypedStorage) -> _BlockRef | None:
        """The reference to a tracked storage. If the storage has been resized, its block is replaced first."""
        ref = self._tracked.get(id(storage))
        if ref is None or ref() is not storage:
            return None
        if (nbytes := storage.nbytes()) != ref.storage_bytes:
            old = ref.block
            ref.block, ref.storage_bytes = Block(nbytes, nbytes, old.kind), nbytes
            self._changes += (old, ref.block)
            if old.kind == TEMPORARY and nbytes:
                self._gathered[id(storage)] = ref
        return ref

    def _add(self, storage: torch.UntypedStorage, nbytes: int) -> _BlockRef:
        ref = self._tracked[id(storage)] = _BlockRef(storage, self._changes.append)
        ref.block, ref.storage_bytes = Block(nbytes, nbytes), storage.nbytes()
        self._changes.append(ref.block)
        return ref


@dataclass(slots=True, eq=False)
class _TrackedStorage:
    address: int
    nbytes: int
    kind: int
    #: Set if the storage is older than the profile, which then records neither its allocation nor its free.
    older_block: Block | None = None


#: What a marker stands for: a reading (the list of storages tracked since the last), or the free of one storage.
_Marker = list[_TrackedStorage] | _TrackedStorage


class ProfilerLog(MemoryLog):
    """Follows the CPU's allocator through torch's profiler. It is exact for all that the step's own thread allocates.

    We cannot add entries to the profile, so we mark a moment by allocating one byte, and find it later by its address.
    """

    def __init__(self) -> None:
        super().__init__(_OLDER_MEMORY)
        self._profile = AllocationLog()
        self._markers: dict[int, _Marker] = {}
        self._marker_bytes: list[torch.UntypedStorage] = []
        self._since_reading: list[_TrackedStorage] = []
        #: By a storage's id, which is stable because torch keeps the Python object for as long as the storage lives.
        self._references: dict[int, weakref.ref[torch.UntypedStorage]] = {}

    def start(self) -> None:
        self._profile.start()

    def stop(self) -> None:
        self._profile.stop()
        self._references.clear()
        self._marker_bytes.clear()

    def track(self, storages: Iterable[torch.UntypedStorage], kind: int = UNTAGGED) -> None:
        for storage in storages:
            self.track_part(storage, storage.nbytes(), kind)

    def track_part(self, storage: torch.UntypedStorage, nbytes: int, kind: int = UNTAGGED) -> None:
        if not nbytes:
            return
        tracked = _TrackedStorage(storage.data_ptr(), nbytes, kind)
        self._since_reading.append(tracked)
        known = self._references.get(id(storage))
        if known is None or known() is not storage:
            self._references[id(storage)] = weakref.ref(storage, partial(self._storage_freed, tracked))

    def take_reading(self, *, unchanged: bool = False) -> None:
        tracked, self._since_reading = self._since_reading, []
        self._add_marker(tracked)

    @uncompiled
    def _storage_freed(self, tracked: _TrackedStorage, reference: object) -> None:
        self._add_marker(tracked)

    def _add_marker(self, marker: _Marker) -> None:
        if not self._profile.gave_way:  # Otherwise the user's profiler would see the byte.
            self._marker_bytes.append(byte := torch.UntypedStorage(1, device="cpu"))
            self._markers[byte.data_ptr()] = marker

    def readings(self) -> list[Reading]:
        if self._profile.gave_way:
            raise BrokenLogError
        allocations = self._profile.read()
        # A marker's byte stays allocated, so it is the last allocation at its address.
        last_at = {allocation.address: position for position, allocation in enumerate(allocations)}
        markers = {last_at[address]: marker for address, marker in self._markers.items() if address in last_at}
        heap, readings = _CpuHeap(), []
        for position, (address, nbytes) in enumerate(allocations):
            marker = markers.get(position)
            if isinstance(marker, list):
                readings.append(heap.reading(marker))
            elif marker is not None:
                heap.free_if_older(marker)
            elif nbytes > 0:
                heap.allocate(address, Block(nbytes, nbytes))
            else:
                heap.free(address)
        if len(readings) != sum(isinstance(marker, list) for marker in self._markers.values()):
            raise BrokenLogError  # Some readings were taken on a thread that the profile does not cover.
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            # A collective's thread may be the last to release its buffer, which would then pass for an activation.
            for block in (*heap.freed_unseen, *heap.live.values()):
                block.kind = min(block.kind, TEMPORARY)
        return readings


class _CpuHeap:
    """The live blocks by address, while a profile is replayed."""

    def __init__(self) -> None:
        self.live: dict[int, Block] = {}
        #: Blocks that another thread freed, which shows only when their address is used again.
        self.freed_unseen: list[Block] = []
        self._changes: list[Block] = []

    def allocate(self, address: int, block: Block) -> None:
        if address in self.live:
            self.freed_unseen.append(self.live[address])
            self.free(address)
        self.live[address] = block
        self._changes.append(block)

    def free(self, address: int) -> None:
        if (block := self.live.pop(address, None)) is not None:
            self._changes.append(block)

    def free_if_older(self, storage: _TrackedStorage) -> None:
        if storage.older_block is not None and self.live.get(storage.address) is storage.older_block:
            self.free(storage.address)

    def reading(self, storages: list[_TrackedStorage]) -> Reading:
        for storage in storages:
            if (block := self.live.get(storage.address)) is None:
                block = storage.older_block = Block(storage.nbytes, storage.nbytes)
                self.allocate(storage.address, block)
            block.kind = min(block.kind, storage.kind)
        changes, self._changes = self._changes, []
        return Reading(changes)
