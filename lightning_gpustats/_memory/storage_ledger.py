"""A ledger of the storages that it is shown, for when the allocator cannot be followed."""

import weakref
from collections.abc import Iterable

import torch

from lightning_gpustats._memory.ledger import TEMPORARY, UNTAGGED, Block, Mark
from lightning_gpustats._torch import private


class _Entry(weakref.ref):  # type: ignore[type-arg]
    """A weak reference to a storage or a tensor. Its callback is `list.append`, so a free runs no Python code."""

    __slots__ = ("block", "storage_bytes")
    block: Block
    storage_bytes: int


class StorageLedger:
    has_totals = False

    def __init__(self, limit: str) -> None:
        self.limits = [limit]
        self._entries: dict[int, _Entry] = {}
        self._log: list[Block | _Entry] = []
        self._mark_positions: list[int] = []
        #: FSDP frees the parameters that it gathered by resizing their storage, which stays alive.
        self._gathered: dict[int, _Entry] = {}
        self._perhaps_older: list[_Entry] = []
        #: By address.
        self._in_flight: dict[int, _Entry] = {}

    def start(self) -> None:
        pass

    def stop(self) -> None:
        for entry in self._perhaps_older:
            if entry() is not None:  # An activation would have gone with its backward.
                entry.block.kind = min(entry.block.kind, TEMPORARY)
        for references in (self._entries, self._gathered, self._perhaps_older, self._in_flight):
            references.clear()

    def show(self, storages: Iterable[torch.UntypedStorage], kind: int = UNTAGGED) -> None:
        for storage in storages:
            entry = self._known(storage) or self._add(storage, storage.nbytes())
            if kind < entry.block.kind:
                entry.block.kind = kind
            if entry.block.kind == TEMPORARY:
                self._gathered[id(storage)] = entry

    def show_part(self, storage: torch.UntypedStorage, nbytes: int) -> None:
        if self._known(storage) is None:
            self._perhaps_older.append(self._add(storage, nbytes))

    def show_in_flight(self, device: torch.device, gradients: Iterable[torch.Tensor | None]) -> None:
        """Follow these by their tensors. Once Python has seen its storage, autograd adds to no gradient in place."""
        for gradient in gradients:
            owner = gradient if gradient is None or private.base_of(gradient) is None else private.base_of(gradient)
            if type(owner) is not torch.Tensor or owner.device != device or owner.is_nested:
                continue
            try:
                address, nbytes = owner.data_ptr(), owner.nbytes
            except RuntimeError:  # It is sparse, or a wrapper of `torch.func`.
                continue
            if address and ((known := self._in_flight.get(address)) is None or known() is None):
                entry = self._in_flight[address] = _Entry(owner, self._log.append)
                entry.block = Block(nbytes, nbytes, TEMPORARY)
                self._log.append(entry.block)

    def postpone_marks(self, count: int) -> None:
        """Count what has been shown since the last `count` marks as there before them."""
        self._mark_positions[-count:] = [len(self._log)] * count

    def mark(self, *, unchanged: bool = False) -> None:
        for key, entry in list(self._gathered.items()):
            storage = entry()
            if storage is None or not storage.nbytes():
                del self._gathered[key]
            if storage is not None:
                self._known(storage)
        self._mark_positions.append(len(self._log))

    def read(self) -> list[Mark]:
        changes = [item if isinstance(item, Block) else item.block for item in self._log[:]]
        ends = self._mark_positions
        return [Mark(changes[start:end]) for start, end in zip([0, *ends], ends, strict=False)]

    def _known(self, storage: torch.UntypedStorage) -> _Entry | None:
        """The storage's entry, brought up to date if it has been resized."""
        entry = self._entries.get(id(storage))
        if entry is None or entry() is not storage:
            return None
        if (nbytes := storage.nbytes()) != entry.storage_bytes:
            old = entry.block
            entry.block, entry.storage_bytes = Block(nbytes, nbytes, old.kind), nbytes
            self._log += (old, entry.block)
            if old.kind == TEMPORARY and nbytes:
                self._gathered[id(storage)] = entry
        return entry

    def _add(self, storage: torch.UntypedStorage, nbytes: int) -> _Entry:
        # Torch keeps a storage's Python object for as long as the storage lives, so both its id and this are sound.
        entry = self._entries[id(storage)] = _Entry(storage, self._log.append)
        entry.block, entry.storage_bytes = Block(nbytes, nbytes), storage.nbytes()
        self._log.append(entry.block)
        return entry
