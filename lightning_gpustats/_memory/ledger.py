"""What every ledger gives: the blocks of memory that came and went between marks."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

import torch

from lightning_gpustats._format.memory import TRACED_KINDS as KINDS

PARAMETERS, BUFFERS, GRADIENTS, OPTIMIZER, ACTIVATIONS, TEMPORARY, KEPT = range(len(KINDS))
UNTAGGED = len(KINDS)


class BrokenHistoryError(Exception):
    """The allocator's history does not cover the batch: it was stopped or restarted, or it overflowed."""


@dataclass(slots=True, eq=False)
class Block:
    """One allocation, from its birth to its death."""

    #: What was asked for.
    nbytes: int
    #: What it adds to the device's total, padding included. Zero if the total is known only from readings.
    footprint: int
    kind: int = UNTAGGED


@dataclass(slots=True)
class Mark:
    """A moment in the step. The first mark's changes are the blocks that were there already."""

    #: Since the mark before, in order. A block's first appearance is its birth and its second is its death.
    changes: list[Block]
    #: The allocator's own total, on a device that has one.
    allocated: int | None = None
    #: Its high-water mark, if the step has raised that since the mark before.
    new_peak: int = 0


class Ledger(Protocol):
    #: Whether it knows all that the device's allocator holds, and so what is kept between steps.
    has_totals: bool
    #: What it could not see, as sentences for the user.
    limits: list[str]

    def start(self) -> None: ...

    def show(self, storages: Iterable[torch.UntypedStorage], kind: int = UNTAGGED) -> None:
        """These storages are alive at the next mark. They are of `kind` for their whole lives."""

    def show_part(self, storage: torch.UntypedStorage, nbytes: int) -> None:
        """Only this much of a storage that is older than the batch belongs to it."""

    def mark(self, *, unchanged: bool = False) -> None:
        """`unchanged` promises that none of the user's code has run since the last mark."""

    def read(self) -> list[Mark]:
        """Every mark so far. Before `stop`, only a CUDA device's ledger can be read."""

    def stop(self) -> None:
        """Safe to repeat."""
