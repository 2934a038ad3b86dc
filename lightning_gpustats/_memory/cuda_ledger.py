"""Ledgers that take their figures from the CUDA allocator. They read host counters only, and reset none."""

import contextlib
from collections.abc import Iterable
from itertools import islice, pairwise
from typing import Any, NamedTuple

import torch

from lightning_gpustats._core.devices import AllocatorReading, allocator_stats
from lightning_gpustats._memory.history import CudaHeap
from lightning_gpustats._memory.ledger import TEMPORARY, UNTAGGED, Block, BrokenHistoryError, Ledger, Mark
from lightning_gpustats._memory.storage_ledger import StorageLedger
from lightning_gpustats._memory.workspaces import workspace_sizes
from lightning_gpustats._torch import private
from lightning_gpustats._torch.unseen import own_operators

_MOST_HISTORY_ENTRIES = 3_000_000
_ENTRIES_CHECKED = 1000

_WITHOUT_HISTORY = (
    "so memory is read only at module boundaries: a peak inside a module is seen only if it is the process's highest "
    "yet."
)
_USERS_HISTORY = f"Your own memory history is being recorded and is left alone, {_WITHOUT_HISTORY}"
_LOST_HISTORY = f"The allocator's history was stopped or overflowed in the step before, {_WITHOUT_HISTORY}"


#: Kinds, each with the addresses that were shown to be of it.
_Kinds = list[tuple[int, list[int]]]


class _Counters(NamedTuple):
    sizes: AllocatorReading
    #: Allocations and frees so far, which places the reading in the history.
    changes: int


def _read_counters(device: torch.device) -> _Counters:
    stats = allocator_stats(device)
    count = stats["allocation"]["all"]
    return _Counters(AllocatorReading.of(stats), count["allocated"] + count["freed"])


def _add_totals(marks: list[Mark], readings: list[_Counters]) -> None:
    before = None
    for mark, (now, _) in zip(marks, readings, strict=False):
        mark.allocated = now.allocated
        if before is not None and now.peak > before.peak and not now.may_have_autotuned_since(before):
            mark.new_peak = now.peak
        before = now


def cuda_ledger(device: torch.device, *, is_first_batch: bool, history_broke: bool) -> Ledger:
    backend = torch.cuda.get_allocator_backend()
    if backend != "native":
        return ReadingsLedger(device, f"The {backend} allocator keeps no history, {_WITHOUT_HISTORY}")
    if private.has_memory_history():
        return ReadingsLedger(device, _USERS_HISTORY)
    if history_broke:
        return ReadingsLedger(device, _LOST_HISTORY)
    return HistoryLedger(device, is_first_batch=is_first_batch)


class HistoryLedger:
    """Exact: it turns the allocator's history on for one batch, without stack traces."""

    has_totals = True

    def __init__(self, device: torch.device, *, is_first_batch: bool) -> None:
        self.limits: list[str] = []
        self._is_first_batch = is_first_batch
        self._device = device
        self._owns_history = False
        self._history: list[dict[str, Any]] = []
        self._entries_at_start = 0
        self._segments: list[dict[str, Any]] = []
        self._changes_at_start = 0
        self._readings: list[_Counters] = []
        self._kinds_at_marks: list[_Kinds] = []
        self._kinds: _Kinds = []

    def start(self) -> None:
        private.record_memory_history(context=None, stacks="python", max_entries=_MOST_HISTORY_ENTRIES)
        self._owns_history = True
        snapshot = private.memory_snapshot()
        self._segments = [segment for segment in snapshot["segments"] if segment["device"] == self._device.index]
        # The garbage collector may have freed something since the history began; the segments already show that.
        self._entries_at_start = len(snapshot["device_traces"][self._device.index])
        self._changes_at_start = _read_counters(self._device).changes

    def show(self, storages: Iterable[torch.UntypedStorage], kind: int = UNTAGGED) -> None:
        if kind != UNTAGGED:
            self._kinds.append((kind, [storage.data_ptr() for storage in storages]))

    def show_part(self, storage: torch.UntypedStorage, nbytes: int) -> None:
        """The allocator holds all of it, whoever it belongs to."""

    def mark(self, *, unchanged: bool = False) -> None:
        self._readings.append(self._readings[-1] if unchanged else _read_counters(self._device))
        self._kinds_at_marks.append(self._kinds)
        self._kinds = []

    def read(self) -> list[Mark]:
        history = self._history_so_far() if self._owns_history else self._history
        if len(history) >= _MOST_HISTORY_ENTRIES:
            raise BrokenHistoryError
        try:
            return self._replay(history[self._entries_at_start :])
        except KeyError:
            raise BrokenHistoryError from None

    def _replay(self, history: list[dict[str, Any]]) -> list[Mark]:
        heap = CudaHeap(self._segments)
        changes, position = heap.replay(history, may_autotune=torch.backends.cudnn.benchmark), self._changes_at_start
        marks: list[Mark] = []
        for reading, kinds in zip(self._readings, self._kinds_at_marks, strict=False):
            blocks = list(islice(changes, max(0, reading.changes - position)))
            position += len(blocks)
            if position != reading.changes:
                raise BrokenHistoryError
            if kinds:
                _tag(heap.live, kinds)
            marks.append(Mark(blocks if marks else list(heap.live.values())))
        _add_totals(marks, self._readings)
        self._set_workspaces_apart(heap.live.values(), marks)
        return marks

    def _set_workspaces_apart(self, live: Iterable[Block], marks: list[Mark]) -> None:
        """cuBLAS keeps tens of MiB from the first forward on each stream, which would pass for activations."""
        untagged = [block for block in live if block.kind == UNTAGGED]
        sizes = workspace_sizes(self._device)
        if self._owns_history:  # In mid-batch activations are alive too, and some may be of the same size.
            candidates = [block for block in untagged if block.nbytes == sizes[0]]
            workspaces = candidates[:1] if self._is_first_batch else []
            # Where cuBLASLt has one of its own, the same call takes it straight afterwards.
            pairs = (pair for mark in marks[1:] for pair in pairwise(mark.changes))
            following = [after for before, after in pairs if any(before is block for block in workspaces)]
            workspaces += [block for block in following if block.kind == UNTAGGED and block.nbytes == sizes[1]]
        else:  # Other libraries keep buffers from a run's first batch too.
            workspaces = [block for block in untagged if self._is_first_batch or block.nbytes in sizes]
        for block in workspaces:
            block.kind = TEMPORARY

    def stop(self) -> None:
        owned, self._owns_history = self._owns_history, False
        if not owned:
            return
        try:
            self._allocate_witness()
            self._history = self._history_so_far()
        finally:
            # Ours has no stack traces. If there are any, the user has begun a history of their own in this batch.
            if not any(entry.get("frames") for entry in self._history[-_ENTRIES_CHECKED:]):
                private.record_memory_history(enabled=None)

    def _allocate_witness(self) -> None:
        """Add an entry, which shows whose settings the history has. It is left out if it would raise a peak."""
        stats = allocator_stats(self._device)
        allocated, active, reserved = stats["allocated_bytes"]["all"], stats["active_bytes"], stats["reserved_bytes"]
        has_spare_block = active["small_pool"]["current"] < reserved["small_pool"]["current"]
        if has_spare_block and allocated["current"] < allocated["peak"]:
            with contextlib.suppress(torch.OutOfMemoryError), own_operators():
                torch.empty(1, dtype=torch.uint8, device=self._device)

    def _history_so_far(self) -> list[dict[str, Any]]:
        return list(private.memory_snapshot()["device_traces"][self._device.index])


def _tag(live: dict[int, Block], kinds: _Kinds) -> None:
    for kind, addresses in kinds:
        for block in map(live.get, addresses):
            if block is not None and kind < block.kind:
                block.kind = kind


class ReadingsLedger(StorageLedger):
    """Totals from the allocator at each mark, and kinds from the storages that it is shown."""

    has_totals = True

    def __init__(self, device: torch.device, reason: str) -> None:
        super().__init__(reason)
        self._device = device
        self._readings: list[_Counters] = []

    def mark(self, *, unchanged: bool = False) -> None:
        super().mark()
        self._readings.append(_read_counters(self._device))

    def read(self) -> list[Mark]:
        marks = super().read()
        _add_totals(marks, self._readings)
        for mark in marks:
            for block in mark.changes:
                block.footprint = 0
        return marks
