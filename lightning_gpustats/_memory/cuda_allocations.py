"""Memory logs that take their figures from the CUDA allocator. They read only host counters, and reset none."""

import contextlib
import os
import re
from bisect import bisect_left, bisect_right, insort
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice, pairwise
from typing import Any, NamedTuple

import torch

from lightning_gpustats._core.devices import AllocatorReading, allocator_stats, default_workspace
from lightning_gpustats._format.units import round_up
from lightning_gpustats._memory.allocations import (
    TEMPORARY,
    UNTAGGED,
    Block,
    BrokenLogError,
    MemoryLog,
    Reading,
    StorageLog,
)
from lightning_gpustats._report.fit import ALIGNMENT, LARGEST_SMALL_REQUEST
from lightning_gpustats._torch import private
from lightning_gpustats._torch.operators import own_operators

_MOST_HISTORY_ENTRIES = 3_000_000
_ENTRIES_CHECKED = 1000
_KIB = 2**10

#: The segments, or the history's entries, of torch's memory snapshot.
_Entries = Sequence[Mapping[str, Any]]


class _Counters(NamedTuple):
    sizes: AllocatorReading
    #: The number of allocations and frees so far, which gives this moment's position in the history.
    changes: int


def _read_counters(device: torch.device) -> _Counters:
    stats = allocator_stats(device)
    count = stats["allocation"]["all"]
    return _Counters(AllocatorReading.of(stats), count["allocated"] + count["freed"])


def _add_totals(readings: list[Reading], counters: list[_Counters]) -> None:
    before = None
    for reading, (now, _) in zip(readings, counters, strict=False):
        reading.allocated = now.allocated
        if before is not None and now.peak > before.peak and not now.may_have_autotuned_since(before):
            reading.new_peak = now.peak
        before = now


class CounterLog(StorageLog):
    """The fallback if the allocator's history is unusable. Totals come from its counters, and kinds from storages."""

    has_totals = True

    def __init__(self, device: torch.device, limit: str) -> None:
        super().__init__(limit)
        self._device = device
        self._counters: list[_Counters] = []

    def take_reading(self, *, unchanged: bool = False) -> None:
        super().take_reading()
        self._counters.append(_read_counters(self._device))

    def readings(self) -> list[Reading]:
        readings = super().readings()
        _add_totals(readings, self._counters)
        for reading in readings:
            for block in reading.changes:
                block.footprint = 0
        return readings


class HistoryLog(MemoryLog):
    """Turns the allocator's history on for one batch, without stack traces. It is exact."""

    has_totals = True

    def __init__(self, device: torch.device, *, is_first_batch: bool) -> None:
        super().__init__()
        self._device, self._is_first_batch = device, is_first_batch
        self._owns_history = False
        self._history: _Entries = []
        #: The allocator's state at the start.
        self._segments: _Entries = []
        self._entries_at_start = self._changes_at_start = 0
        self._counters: list[_Counters] = []
        #: By a reading's index: kinds, each with the addresses of the storages that were tracked as that kind.
        self._tags: dict[int, list[tuple[int, list[int]]]] = {}

    def start(self) -> None:
        private.record_memory_history(context=None, stacks="python", max_entries=_MOST_HISTORY_ENTRIES)
        self._owns_history = True
        snapshot = private.memory_snapshot()
        self._segments = [segment for segment in snapshot["segments"] if segment["device"] == self._device.index]
        # The garbage collector may have freed something since the history began; the segments already show that.
        self._entries_at_start = len(snapshot["device_traces"][self._device.index])
        self._changes_at_start = _read_counters(self._device).changes

    def stop(self) -> None:
        owned, self._owns_history = self._owns_history, False
        if not owned:
            return
        try:
            self._add_test_entry()
            self._history = self._history_so_far()
        finally:
            # Our history has no stack traces. If there are any, the user has begun their own during this batch.
            if not any(entry.get("frames") for entry in self._history[-_ENTRIES_CHECKED:]):
                private.record_memory_history(enabled=None)

    def _add_test_entry(self) -> None:
        """Allocates a byte, unless that would raise a peak, so that `stop` can see if entries now have stack traces."""
        stats = allocator_stats(self._device)
        allocated, active, reserved = stats["allocated_bytes"]["all"], stats["active_bytes"], stats["reserved_bytes"]
        has_spare_block = active["small_pool"]["current"] < reserved["small_pool"]["current"]
        if has_spare_block and allocated["current"] < allocated["peak"]:
            with contextlib.suppress(torch.OutOfMemoryError), own_operators():
                torch.empty(1, dtype=torch.uint8, device=self._device)

    def _history_so_far(self) -> _Entries:
        return list(private.memory_snapshot()["device_traces"][self._device.index])

    def track(self, storages: Iterable[torch.UntypedStorage], kind: int = UNTAGGED) -> None:
        """Notes only the storages' kind, since the history has every block already."""
        if kind != UNTAGGED:
            addresses = [storage.data_ptr() for storage in storages]
            self._tags.setdefault(len(self._counters), []).append((kind, addresses))

    def take_reading(self, *, unchanged: bool = False) -> None:
        self._counters.append(self._counters[-1] if unchanged else _read_counters(self._device))

    def readings(self) -> list[Reading]:
        history = self._history_so_far() if self._owns_history else self._history
        if len(history) >= _MOST_HISTORY_ENTRIES:
            raise BrokenLogError
        try:
            return self._replay(history[self._entries_at_start :])
        except KeyError:
            raise BrokenLogError from None

    def _replay(self, history: _Entries) -> list[Reading]:
        heap = _CudaHeap(self._segments)
        changes, position = heap.replay(history, may_autotune=torch.backends.cudnn.benchmark), self._changes_at_start
        readings: list[Reading] = []
        for index, counters in enumerate(self._counters):
            blocks = list(islice(changes, max(0, counters.changes - position)))
            position += len(blocks)
            if position != counters.changes:
                raise BrokenLogError
            for kind, addresses in self._tags.get(index, ()):
                for block in filter(None, map(heap.live.get, addresses)):
                    block.kind = min(block.kind, kind)
            readings.append(Reading(blocks if index else list(heap.live.values())))
        _add_totals(readings, self._counters)
        for block in self._find_workspaces(heap.live.values(), readings):
            block.kind = TEMPORARY
        return readings

    def _find_workspaces(self, live: Iterable[Block], readings: list[Reading]) -> list[Block]:
        """Finds cuBLAS's workspaces: tens of MiB allocated in a stream's first forward, which look like activations."""
        untagged = [block for block in live if block.kind == UNTAGGED]
        cublas, cublas_lt = _workspace_sizes(self._device)
        if not self._owns_history:  # The batch has ended. Other libraries keep buffers from a run's first batch too.
            return [block for block in untagged if self._is_first_batch or block.nbytes in (cublas, cublas_lt)]
        # In mid-batch activations are alive too, and some may have a workspace's size.
        found = [block for block in untagged if self._is_first_batch and block.nbytes == cublas][:1]
        # If cuBLASLt has a separate workspace, it is allocated straight after that of cuBLAS.
        pairs = (pair for reading in readings[1:] for pair in pairwise(reading.changes))
        following = [after for before, after in pairs if before in found]
        return found + [block for block in following if block.kind == UNTAGGED and block.nbytes == cublas_lt]


def _workspace_sizes(device: torch.device) -> tuple[int, int]:
    """The bytes that cuBLAS and cuBLASLt keep for each thread and stream. In some versions of torch they share one."""
    backend = torch.backends.cuda
    if hasattr(backend, "cublas_workspace_size"):
        return backend.cublas_workspace_size(), backend.cublaslt_workspace_size()
    pairs = re.findall(r":(\d+):(\d+)", os.environ.get("CUBLAS_WORKSPACE_CONFIG", ""))
    default = default_workspace(torch.cuda.get_device_capability(device))
    lt_kib = os.environ.get("CUBLASLT_WORKSPACE_SIZE", "")
    return (
        sum(int(kib) * int(count) for kib, count in pairs) * _KIB if pairs else default,
        (int(lt_kib) if lt_kib.isdigit() else 1024) * _KIB,
    )


class _CudaHeap:
    """The live blocks of one device by address, while the allocator's history is replayed.

    The history gives only the size that was requested, while the allocator counts the whole block that it handed out,
    which is up to 1 MiB more. How much more depends on the gap in which the block was put, so gaps are followed too.
    """

    def __init__(self, segments: _Entries) -> None:
        self.live: dict[int, Block] = {}
        self._is_expandable = any(segment.get("is_expandable") for segment in segments)
        #: Where a gap can end: at a large block in use, or at the end of a segment. An address may be here twice.
        self._gap_ends: list[int] = []
        self._large_blocks: set[int] = set()
        for segment in segments:
            address = segment["address"]
            for block in segment["blocks"]:
                if block["state"] == "active_allocated":
                    self.live[address] = Block(block["requested_size"], block["size"])
                if block["state"] != "inactive" and segment["segment_type"] == "large":
                    self._large_blocks.add(address)
                address += block["size"]
            self._gap_ends.append(address)
        self._gap_ends = sorted([*self._gap_ends, *self._large_blocks])

    def replay(self, history: _Entries, *, may_autotune: bool) -> Iterator[Block]:
        """Yields each block as it is allocated and as it is freed, updating `live`. An unknown free raises KeyError."""
        for position, entry in enumerate(history):
            action = entry["action"]
            if action == "alloc":
                block = self._allocate(entry["addr"], entry["size"])
                if may_autotune and _is_autotuners_workspace(history[position : position + 4]):
                    block.nbytes = block.footprint = 0
                yield block
            elif action == "free_requested":
                yield self.live.pop(entry["addr"])
            elif action == "free_completed" and entry["addr"] in self._large_blocks:
                self._large_blocks.remove(entry["addr"])
                self._remove_gap_end(entry["addr"])
            elif action == "segment_alloc":
                insort(self._gap_ends, entry["addr"] + entry["size"])
            elif action == "segment_free":
                self._remove_gap_end(entry["addr"] + entry["size"])
            elif action == "segment_map":
                self._is_expandable = True

    def _allocate(self, address: int, nbytes: int) -> Block:
        footprint = round_up(nbytes, ALIGNMENT)
        # A large block absorbs a remainder that is too small to be a large block itself, except in expandable segments.
        if footprint > LARGEST_SMALL_REQUEST and not self._is_expandable:
            index = bisect_right(self._gap_ends, address)
            gap = self._gap_ends[index] - address if index < len(self._gap_ends) else footprint
            if 0 < gap - footprint <= LARGEST_SMALL_REQUEST:
                footprint = gap
            self._gap_ends.insert(index, address)
            self._large_blocks.add(address)
        block = self.live[address] = Block(nbytes, footprint)
        return block

    def _remove_gap_end(self, address: int) -> None:
        index = bisect_left(self._gap_ends, address)
        if self._gap_ends[index : index + 1] == [address]:
            del self._gap_ends[index]


def _is_autotuners_workspace(entries: _Entries) -> bool:
    """Spots cuDNN's autotuner, which allocates whatever happens to fit, frees it at once, and empties the cache."""
    if len(entries) < 4:
        return False
    allocation, release, _, following = entries
    is_freed_at_once = release["action"] == "free_requested" and release["addr"] == allocation["addr"]
    return is_freed_at_once and following["action"] in ("segment_free", "segment_unmap")
