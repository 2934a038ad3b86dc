"""Counts a batch's padding from its masks. The masks are copied to the host and read there once they have arrived."""

import re
from collections import deque
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch

from lightning_gpustats._core.devices import HostCopy, may_copy
from lightning_gpustats._core.tensors import KeyPath
from lightning_gpustats._torch import private

# Hugging Face's and BERT's masks mark the real tokens, and torch's mark the padding. Plainer names are used both ways.
_MARKS_TOKENS = re.compile(r"(\w+_)?attention_mask|input_mask")
_MARKS_PADDING = re.compile(r"(\w+_)?key_padding_mask")
_READABLE = frozenset({torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.float32})


class PaddingCount:
    """The positions in the masks of some batches, and how many of them held real tokens."""

    def __init__(self) -> None:
        self.positions = self.real = 0
        self._on_their_way: deque[tuple[HostCopy, bool]] = deque()

    def add(self, arrays: Iterable[tuple[KeyPath, Any]]) -> int:
        """Takes in the masks among a batch's arrays. Returns their size in bytes."""
        nbytes = 0
        for path, array in arrays:
            name = path[-1] if path else None
            if not (isinstance(name, str) and name.endswith("mask")):
                continue
            marks_padding = _MARKS_PADDING.fullmatch(name) is not None
            with private.without_torch_function():
                if (marks_padding or _MARKS_TOKENS.fullmatch(name)) and _is_readable(array):
                    self._on_their_way.append((HostCopy(array), marks_padding))
                    nbytes += array.nbytes
        self.is_complete()
        return nbytes

    def merge(self, other: "PaddingCount") -> None:
        self.positions, self.real = self.positions + other.positions, self.real + other.real

    @property
    def share(self) -> float | None:
        """Of the positions counted so far, the share that is padding."""
        return 1 - self.real / self.positions if self.positions else None

    def is_complete(self) -> bool:
        """Counts the masks that have arrived. True if that is all of them."""
        waiting = self._on_their_way
        while waiting and waiting[0][0].has_arrived():
            copy, marks_padding = waiting.popleft()
            mask = copy.read()
            # An additive mask, of zeros and minus infinity, shows no real token here and is left out.
            if real := int(np.count_nonzero(mask == 0 if marks_padding else mask > 0)):
                self.positions, self.real = self.positions + mask.size, self.real + real
        return not waiting


def _is_readable(array: Any) -> bool:
    """A mask with more dimensions says who may attend to whom, which is not padding alone."""
    return may_copy(array) and array.ndim == 2 and array.dtype in _READABLE
