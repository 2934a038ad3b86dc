"""Finds recomputation inside compiled backward graphs, where nothing marks it."""

from collections import Counter
from collections.abc import Hashable

from lightning_gpustats._flops.arguments import TensorNote
from lightning_gpustats._flops.work import Work

_Size = tuple[str, float]


class CompiledRecomputation:
    """Compares the products of compiled backward graphs with those of the forward pass.

    A product has one gradient of its own size for each factor, so any more of that size are recomputation. So is a
    forward attention or convolution kernel. Once either shows that the graph recomputes, a product laid out exactly as
    a forward linear layer is too: that finds the layers with fewer gradients, such as frozen ones.
    """

    def __init__(self) -> None:
        self._gradients: Counter[_Size] = Counter()
        self._backward: Counter[_Size] = Counter()
        self._forward_layouts: Counter[Hashable] = Counter()
        self._repeated: Counter[_Size] = Counter()
        self._repeats_a_fused_kernel = False

    def forward_ran(self, name: str, layout: Hashable, dtype: str, flops: float, times: int) -> None:
        self._gradients[dtype, flops] += times * (3 if name == "aten::_trilinear" else 2)
        if layout:
            self._forward_layouts[layout] += times

    def backward_ran(self, name: str, layout: Hashable, dtype: str, flops: float, times: int) -> None:
        if "backward" in name:
            return
        self._backward[dtype, flops] += times
        if repeats := min(times, self._forward_layouts[layout]):
            self._forward_layouts[layout] -= repeats
            self._repeated[dtype, flops] += repeats
            self._repeats_a_fused_kernel |= _is_fused(name)

    def move_out_of_model(self, work: Work) -> None:
        surplus = Counter(
            {size: n - self._gradients[size] for size, n in self._backward.items() if self._gradients[size]}
        )
        if self._repeats_a_fused_kernel or +surplus:
            for (dtype, flops), times in (surplus | self._repeated).items():
                work.by_dtype[dtype] -= flops * times
                work.recomputed += flops * times


def _is_fused(name: str) -> bool:
    return "attention" in name or "convolution" in name


def telltale_layout(name: str, operands: list[TensorNote]) -> Hashable:
    """A description of a forward product that its gradients cannot have. None if it has none."""
    if len(operands) < 2:
        return None
    if _is_fused(name):
        return name, operands[0].shape, operands[1].shape
    if name in ("aten::mm", "aten::addmm"):
        inputs, weight = operands[:2] if name == "aten::mm" else operands[1:3]
        if inputs.strides and weight.strides and inputs.strides[1] == 1 == weight.strides[0] < weight.strides[1]:
            return inputs.shape, weight.shape
    return None
