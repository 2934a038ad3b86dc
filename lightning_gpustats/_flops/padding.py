"""Picks the batches whose padding is counted."""

import time
from typing import Any

from lightning_gpustats._core.tensors import KeyPath
from lightning_gpustats._flops.padding_count import PaddingCount

# After a batch has been looked at, others are passed over for this long, and for longer after large masks. That keeps
# the cost to about a thousandth of the run, however short its steps.
_SHORTEST_PAUSE_S = 0.02
_BYTES_A_SECOND = 5e6


class PaddingSampler:
    """A window's first batch is always counted."""

    def __init__(self) -> None:
        self._count = PaddingCount()
        self._due_at = 0.0

    def batch_read(self, arrays: list[tuple[KeyPath, Any]]) -> None:
        if (now := time.monotonic()) >= self._due_at:
            self._due_at = now + max(_SHORTEST_PAUSE_S, self._count.add(arrays) / _BYTES_A_SECOND)

    def close_window(self) -> PaddingCount:
        """The window's count, which may still be waiting for its last masks."""
        count, self._count, self._due_at = self._count, PaddingCount(), 0.0
        return count
