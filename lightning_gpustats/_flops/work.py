"""Amounts of floating-point work."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from lightning_gpustats._core.peaks import ProductKind


class OperatorFlops(NamedTuple):
    """What one operator did. A multiply-add is two FLOPs."""

    flops: float
    dtype: torch.dtype
    kind: ProductKind = "matmul"
    #: Forward work that a backward kernel repeats inside itself.
    recomputed: float = 0.0
    is_causal: bool = False
    #: Whether the true figure depends on values that are on the device, and is higher.
    is_lower_bound: bool = False


@dataclass(slots=True)
class Work:
    """The FLOPs of one or more steps."""

    #: Model FLOPs: forward and backward, with nothing counted twice.
    by_dtype: dict[str, float] = field(default_factory=dict)
    recomputed: float = 0.0
    #: By how many FLOPs the model FLOPs may be off. Zero for a step that was counted.
    doubt: float = 0.0

    @property
    def model(self) -> float:
        return sum(self.by_dtype.values())

    def add(self, other: "Work", times: float = 1.0) -> None:
        by_dtype = self.by_dtype
        for dtype, flops in other.by_dtype.items():
            by_dtype[dtype] = by_dtype.get(dtype, 0.0) + flops * times
        self.recomputed += other.recomputed * times
        self.doubt += other.doubt * times

    def scaled(self, factor: float) -> "Work":
        by_dtype = {dtype: flops * factor for dtype, flops in self.by_dtype.items()}
        return Work(by_dtype, self.recomputed * factor, self.doubt * factor)
