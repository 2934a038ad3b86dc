"""FLOP formulas on plain shapes, and their use on the arguments that a trace records. A multiply-add is two FLOPs.

`_flops/formulas.py` applies the same three formulas to live operators, so a trace and MFUMonitor agree.
"""

import json
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

Shape = Sequence[int]


def matmul_flops(left: Shape, right: Shape) -> int:
    """Each element of `left` is multiplied by one row of `right`, or by one element if `right` is a vector."""
    return 2 * math.prod(left) * (right[-1] if len(right) > 1 else 1)


def convolution_flops(inputs: Shape, weight: Shape, outputs: Shape, *, transposed: bool) -> int:
    """The FLOPs of the forward pass, or of one of its two gradients. This holds for any number of groups.

    Each output element costs one filter, `weight[i]`. In a transposed convolution, each input element does.
    """
    return 2 * math.prod(inputs if transposed else outputs) * math.prod(weight[1:])


def attention_flops(query: Shape, keys: float, value: Shape, *, is_backward: bool) -> tuple[float, float]:
    """The model FLOPs of fused attention in which each query meets `keys` keys, and the FLOPs that it recomputes."""
    # Counting by the query's heads is right for grouped-query attention too.
    pairs = math.prod(query[:-1]) * keys
    scores, mixing = 2 * pairs * query[-1], 2 * pairs * value[-1]
    # Backward has two gradients for each matmul. A fused kernel keeps no scores, so it works them out again.
    return (2 * (scores + mixing), scores) if is_backward else (scores + mixing, 0)


# The operators in a trace

_DTYPES = {"float": "fp32", "double": "fp64", "c10::Half": "fp16", "c10::BFloat16": "bf16", "signed char": "int8"}
#: Tensor cores read rows in pieces of 16 bytes, which hold this many values.
_ALIGNMENT = {"fp32": 4, "fp16": 8, "bf16": 8, "fp8": 16, "int8": 16}


class TracedMatmul(NamedTuple):
    flops: float
    dtype: str
    #: The sizes that keep the matmul off the fast tensor-core kernels.
    misaligned: tuple[int, ...]


class _RecordedArguments(NamedTuple):
    shapes: Sequence[Shape]
    #: Older traces record neither strides nor scalars, so these two are empty there.
    strides: Sequence[Shape]
    scalars: Sequence[str]

    def scalar(self, position: int) -> Any:
        return json.loads(self.scalars[position].lower())


#: The FLOPs, the position of the argument that gives the dtype, and the sizes that tensor cores need aligned.
_Counted = tuple[float, int, list[int]]


def _matrices(left: int) -> Callable[[_RecordedArguments], _Counted]:
    def formula(call: _RecordedArguments) -> _Counted:
        first, second = call.shapes[left : left + 2]
        rows = [max(strides[-2:]) for strides in call.strides[left : left + 2]] or [first[-1]]
        return matmul_flops(first, second), left, [*rows, second[-1]]

    return formula


def _channels(weight: Shape, groups: int) -> list[int]:
    # Up to 4 channels are an image's, and cannot be changed. Grouped convolutions use other kernels, so are exempt.
    return [size for size in weight[:2] if size > 4] if groups == 1 else []


def _convolution(call: _RecordedArguments) -> _Counted:
    inputs, weight = call.shapes[:2]
    stride, padding, dilation, is_transposed = map(call.scalar, range(3, 7))
    outputs = [inputs[0], weight[0]]  # A trace has no shapes of results. A transposed convolution needs none.
    for axis, (size, kernel) in enumerate(zip(inputs[2:], weight[2:], strict=True)):
        pad, spread, step = (setting[axis % len(setting)] for setting in (padding, dilation, stride))
        outputs.append((size + 2 * pad - spread * (kernel - 1) - 1) // step + 1)
    return convolution_flops(inputs, weight, outputs, transposed=is_transposed), 1, _channels(weight, call.scalar(8))


def _convolution_backward(call: _RecordedArguments) -> _Counted:
    outputs, inputs, weight = call.shapes[:3]
    each = convolution_flops(inputs, weight, outputs, transposed=call.scalar(7))
    return each * sum(call.scalar(10)[:2]), 2, _channels(weight, call.scalar(9))


def _attention(*, is_backward: bool) -> Callable[[_RecordedArguments], _Counted]:
    def formula(call: _RecordedArguments) -> _Counted:
        query, key, value = call.shapes[is_backward : is_backward + 3]
        return attention_flops(query, key[-2], value, is_backward=is_backward)[0], 0, [query[-1]]

    return formula


_FORMULAS: dict[str, Callable[[_RecordedArguments], _Counted]] = {
    **dict.fromkeys(("aten::mm", "aten::bmm", "aten::_int_mm", "aten::_scaled_mm"), _matrices(0)),
    **dict.fromkeys(
        ("aten::addmm", "aten::addmm_", "aten::_addmm_activation", "aten::baddbmm", "aten::baddbmm_", "aten::addbmm"),
        _matrices(1),
    ),
    "aten::convolution": _convolution,
    "aten::convolution_backward": _convolution_backward,
    **{
        f"aten::_scaled_dot_product_{backend}{'_backward' * is_backward}": _attention(is_backward=is_backward)
        for backend in ("flash_attention", "flash_attention_for_cpu", "efficient_attention", "cudnn_attention")
        for is_backward in (False, True)
    },
}


def matmul_of(operator: str, recorded: dict[str, Any]) -> TracedMatmul | None:
    """The FLOPs, dtype and misaligned sizes of a call. None if it has no formula, or `recorded` lacks an input."""
    if (formula := _FORMULAS.get(operator)) is None:
        return None
    try:
        call = _RecordedArguments(
            recorded["Input Dims"], recorded.get("Input Strides", ()), recorded.get("Concrete Inputs", ())
        )
        if not all(type(size) is int for shape in call.shapes for size in shape):
            return None
        flops, position, rows = formula(call)
        recorded_type = recorded["Input type"][position]
        dtype = "fp8" if "Float8" in recorded_type else _DTYPES.get(recorded_type)
        if dtype is None or not 0 < flops < 1e30:
            return None
        misaligned = {int(size) for size in rows if size > 1 and size % _ALIGNMENT.get(dtype, 1)}
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError):
        return None
    return TracedMatmul(float(flops), dtype, tuple(sorted(misaligned)))


def shapes_of(recorded: dict[str, Any]) -> str:
    """The shapes of an operator's tensors, such as "[64, 512], [512, 10]"."""
    shapes = recorded.get("Input Dims")
    return str([shape for shape in shapes if shape])[1:-1][:200] if isinstance(shapes, list) else ""
