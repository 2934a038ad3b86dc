"""A ledger that takes its figures from the CPU's allocator."""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from lightning_gpustats._memory.ledger import TEMPORARY, UNTAGGED, Block, BrokenHistoryError, Mark
from lightning_gpustats._torch.profiler import AllocationLog
from lightning_gpustats._torch.unseen import uncompiled

_OLDER_TENSORS = (
    "Tensors that are older than the step are unseen, unless the model, its optimizers or the batch hold them."
)


@dataclass(slots=True, eq=False)
class _Shown:
    """A storage that the ledger was shown."""

    address: int
    nbytes: int
    kind: int
    #: Set if the storage is older than the log, which then sees neither its birth nor its death.
    older_block: Block | None = None


class CpuLedger:
    """Exact for all that the step allocates on its own thread.

    The log has no room for notes of ours. So each note allocates one byte, whose address finds it in the log.
    """

    has_totals = False

    def __init__(self) -> None:
        self.limits = [_OLDER_TENSORS]
        self._log = AllocationLog()
        #: By its byte's address, each mark with the storages shown for it, and each death of a storage that was shown.
        self._notes: dict[int, list[_Shown] | _Shown] = {}
        self._bytes: list[torch.UntypedStorage] = []
        self._shown: list[_Shown] = []
        self._watched: dict[int, weakref.ref[torch.UntypedStorage]] = {}

    def start(self) -> None:
        self._log.start()

    def stop(self) -> None:
        self._log.stop()
        self._watched.clear()
        self._bytes.clear()

    def show(self, storages: Iterable[torch.UntypedStorage], kind: int = UNTAGGED) -> None:
        for storage in storages:
            self._show(storage, storage.nbytes(), kind)

    def show_part(self, storage: torch.UntypedStorage, nbytes: int) -> None:
        self._show(storage, nbytes, UNTAGGED)

    def _show(self, storage: torch.UntypedStorage, nbytes: int, kind: int) -> None:
        if not nbytes:
            return
        shown = _Shown(storage.data_ptr(), nbytes, kind)
        self._shown.append(shown)
        # Torch keeps a storage's Python object for as long as the storage lives, so both its id and this are sound.
        known = self._watched.get(id(storage))
        if known is None or known() is not storage:
            self._watched[id(storage)] = weakref.ref(storage, _DeathNote(self, shown))

    def mark(self, *, unchanged: bool = False) -> None:
        shown, self._shown = self._shown, []
        self.note(shown)

    def note(self, note: list[_Shown] | _Shown) -> None:
        if self._log.gave_way:  # The user's profiler would see the byte.
            return
        self._bytes.append(byte := torch.UntypedStorage(1, device="cpu"))
        self._notes[byte.data_ptr()] = note

    def read(self) -> list[Mark]:
        if self._log.gave_way:
            raise BrokenHistoryError
        allocations = self._log.read()
        # A note's byte stays allocated, so it is the last allocation at its address.
        last_at = {allocation.address: position for position, allocation in enumerate(allocations)}
        notes = {last_at[address]: note for address, note in self._notes.items() if address in last_at}
        heap, marks = _CpuHeap(), []
        for position, (address, nbytes) in enumerate(allocations):
            note = notes.get(position)
            if isinstance(note, list):
                marks.append(heap.mark(note))
            elif note is not None:
                heap.storage_died(note)
            elif nbytes > 0:
                heap.allocate(address, Block(nbytes, nbytes))
            else:
                heap.free(address)
        if len(marks) != sum(isinstance(note, list) for note in self._notes.values()):
            raise BrokenHistoryError  # Some were made on a thread that the log does not cover.
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            heap.set_apart_unfreed()
        return marks


class _DeathNote:
    __slots__ = ("_ledger", "_shown")

    def __init__(self, ledger: CpuLedger, shown: _Shown) -> None:
        self._ledger, self._shown = ledger, shown

    @uncompiled
    def __call__(self, reference: object) -> None:
        self._ledger.note(self._shown)


class _CpuHeap:
    def __init__(self) -> None:
        self._live: dict[int, Block] = {}
        self._changes: list[Block] = []
        self._freed_unseen: list[Block] = []

    def allocate(self, address: int, block: Block) -> None:
        if address in self._live:  # Another thread has freed the block that was here, unseen.
            self._freed_unseen.append(self._live[address])
            self.free(address)
        self._live[address] = block
        self._changes.append(block)

    def free(self, address: int) -> None:
        if (block := self._live.pop(address, None)) is not None:
            self._changes.append(block)

    def storage_died(self, shown: _Shown) -> None:
        if shown.older_block is not None and self._live.get(shown.address) is shown.older_block:
            self.free(shown.address)

    def set_apart_unfreed(self) -> None:
        """A collective's thread may be the last to let go of its buffer, which would then pass for an activation."""
        for block in (*self._freed_unseen, *self._live.values()):
            block.kind = min(block.kind, TEMPORARY)

    def mark(self, storages: list[_Shown]) -> Mark:
        for shown in storages:
            if (block := self._live.get(shown.address)) is None:
                block = shown.older_block = Block(shown.nbytes, shown.nbytes)
                self.allocate(shown.address, block)
            block.kind = min(block.kind, shown.kind)
        changes, self._changes = self._changes, []
        return Mark(changes)
