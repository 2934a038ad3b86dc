"""FLOP formulas for torch's own operators. They are given meta tensors.

A formula takes the call's arguments by their names in the operator's schema, and its result.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from lightning_gpustats._flops.work import OperatorFlops
from lightning_gpustats._torch import private

Arguments = dict[str, Any]
Formula = Callable[[Arguments, Any], OperatorFlops]

#: By qualified name, since no version of torch has all of these operators.
FORMULAS: dict[str, Formula] = {}


def _formula(*names: str) -> Callable[[Formula], Formula]:
    def register(formula: Formula) -> Formula:
        FORMULAS.update({name if "::" in name else f"aten::{name}": formula for name in names})
        return formula

    return register


# Matrix products


def _density(matrix: Tensor) -> float:
    return private.sparse_values(matrix).numel() / max(matrix.numel(), 1) if matrix.is_sparse else 1.0


def _product(left: Tensor, right: Tensor) -> OperatorFlops:
    """Every element of `left` meets one row of `right`."""
    columns = right.shape[-1] if right.ndim > 1 else 1
    values_per_element = 2 if "float4" in str(left.dtype) else 1
    return OperatorFlops(2 * left.numel() * values_per_element * columns * _density(left) * _density(right), left.dtype)


def _product_of(left: str, right: str) -> Formula:
    return lambda call, result: _product(call[left], call[right])


_formula("mm", "bmm", "_int_mm", "_scaled_mm", "_scaled_mm_v2")(_product_of("self", "mat2"))
_formula("addmm", "addmm_", "_addmm_activation", "_sparse_addmm", "hspmm")(_product_of("mat1", "mat2"))
_formula("baddbmm", "baddbmm_", "addbmm", "addbmm_")(_product_of("batch1", "batch2"))
_formula("_sparse_mm")(_product_of("sparse", "dense"))
_formula("mv")(_product_of("self", "vec"))
_formula("addmv", "addmv_")(_product_of("mat", "vec"))
_formula("dot")(_product_of("self", "tensor"))
_formula("vdot", "_sparse_sparse_matmul", "_sparse_mm_reduce_impl")(_product_of("self", "other"))
_formula("transformers::grouped_mm_fallback")(_product_of("input", "weight"))


@_formula("sparse_sampled_addmm")
def _sampled_product(call: Arguments, result: Any) -> OperatorFlops:
    """Only the elements that `self` stores are worked out."""
    dense = _product(call["mat1"], call["mat2"])
    return dense._replace(flops=dense.flops * _density(call["self"]))


@_formula("_sparse_mm_reduce_impl_backward")
def _reducing_product_backward(call: Arguments, result: Any) -> OperatorFlops:
    forward = _product(call["self"], call["weight"])
    return forward._replace(flops=sum(call["output_mask"]) * forward.flops)


@_formula("transformers::grouped_mm_fallback_backward")
def _grouped_fallback_backward(call: Arguments, result: Any) -> OperatorFlops:
    forward = _product(call["input"], call["weight"])
    return forward._replace(flops=2 * forward.flops)


@_formula("_grouped_mm", "_scaled_grouped_mm", "_scaled_grouped_mm_v2")
def _grouped_product(call: Arguments, result: Any) -> OperatorFlops:
    left, right = call["self"], call["mat2"]
    # Against a plain matrix, each of a stack's matrices meets only its own group of columns.
    return _product(left[0] if left.ndim > right.ndim else left, right)


@_formula("matmul")  # It has a kernel of its own only for sparse tensors, and otherwise calls `mm` or `bmm`.
def _broadcast_product(call: Arguments, result: Any) -> OperatorFlops:
    left, right = call["self"], call["other"]
    return OperatorFlops(2 * result.numel() * left.shape[-1] * _density(left) * _density(right), left.dtype)


@_formula("addr", "addr_")
def _outer_product(call: Arguments, result: Any) -> OperatorFlops:
    return OperatorFlops(2 * result.numel(), result.dtype)


@_formula("inductor::_mm_plus_mm")
def _two_products(call: Arguments, result: Any) -> OperatorFlops:
    return OperatorFlops(_product(call["a"], call["b"]).flops + _product(call["c"], call["d"]).flops, call["a"].dtype)


@_formula(
    "mkldnn_linear",
    "_weight_int8pack_mm",
    "_weight_int4pack_mm",
    "_weight_int4pack_mm_for_cpu",
    "_mixed_dtypes_linear",
    "mkl::_mkl_linear",
    "mkldnn::_linear_pointwise",
)
def _linear_with_packed_weight(call: Arguments, result: Any) -> OperatorFlops:
    inputs = next(iter(call.values()))
    return OperatorFlops(2 * inputs.numel() * result.shape[-1], inputs.dtype)


@_formula("linear")  # It has a kernel of its own only on MPS.
def _linear(call: Arguments, result: Any) -> OperatorFlops:
    return OperatorFlops(2 * call["input"].numel() * call["weight"].shape[0], call["input"].dtype)


@_formula("linear_backward", "mkldnn_linear_backward")
def _linear_backward(call: Arguments, result: Any) -> OperatorFlops:
    gradients = sum(call["output_mask"][:2])
    return OperatorFlops(gradients * 2 * call["self"].numel() * call["weight"].shape[0], call["self"].dtype)


@_formula("_trilinear")
def _bilinear(call: Arguments, result: Any) -> OperatorFlops:
    """`nn.Bilinear` and each of its gradients: one multiply-add for every combination of indices."""
    sizes = [1] * (call["i1"].ndim + len(call["expand1"]))
    for operand in "123":
        own_axes = [axis for axis in range(len(sizes)) if axis not in call[f"expand{operand}"]]
        for axis, size in zip(own_axes, call[f"i{operand}"].shape, strict=True):
            sizes[axis] = size
    return OperatorFlops(2 * math.prod(sizes), result.dtype)


@_formula("_euclidean_dist")
def _distances(call: Arguments, result: Any) -> OperatorFlops:
    return OperatorFlops(2 * result.numel() * call["x1"].shape[-1], result.dtype)


# Convolutions


def _convolution_flops(inputs: Tensor, weight: Tensor, outputs: Tensor, *, transposed: bool) -> int:
    """Each element on the side that `weight`'s first axis describes meets one slice of it, whatever the groups."""
    return 2 * (inputs if transposed else outputs).numel() * math.prod(weight.shape[1:])


@_formula(
    "convolution",
    "_convolution",
    "convolution_overrideable",
    "cudnn_convolution",
    "cudnn_convolution_relu",
    "cudnn_convolution_add_relu",
    "miopen_convolution",
    "mkldnn_convolution",
    "_slow_conv2d_forward",
)
def _convolution(call: Arguments, result: Any) -> OperatorFlops:
    inputs, weight = next(iter(call.values())), call["weight"]
    flops = _convolution_flops(inputs, weight, result, transposed=bool(call.get("transposed")))
    return OperatorFlops(flops, weight.dtype, "convolution")


@_formula("convolution_backward", "convolution_backward_overrideable")
def _convolution_backward(call: Arguments, result: Any) -> OperatorFlops:
    each = _convolution_flops(call["input"], call["weight"], call["grad_output"], transposed=call["transposed"])
    return OperatorFlops(each * sum(call["output_mask"][:2]), call["weight"].dtype, "convolution")


# Attention

_HEADS_FIRST = [
    "_scaled_dot_product_flash_attention",
    "_scaled_dot_product_flash_attention_for_cpu",
    "_scaled_dot_product_efficient_attention",
    "_scaled_dot_product_cudnn_attention",
    "_scaled_dot_product_fused_attention_overrideable",
]


def _attention(*, key_axis: int, is_backward: bool) -> Formula:
    def formula(call: Arguments, result: Any) -> OperatorFlops:
        query, key, value = call["query"], call["key"], call["value"]
        offsets = next((call[name] for name in _OFFSETS if call.get(name) is not None), None)
        if offsets is not None and offsets.numel() > 1:
            # Packed sequences. Their lengths are on the device, so each is taken to be of the mean length.
            keys = key.shape[-3] / (offsets.numel() - 1)
            is_uneven = (call.get("max_k") or call.get("max_seqlen_k") or 0) > keys
        else:
            keys, is_uneven = key.shape[key_axis], False
        # Counted by the query's heads, which is right for grouped-query attention too.
        pairs = math.prod(query.shape[:-1]) * keys
        scores, mixing = 2 * pairs * query.shape[-1], 2 * pairs * value.shape[-1]
        is_causal = bool(call.get("is_causal") or call.get("custom_mask_type"))
        if is_backward:  # Two gradients for each product. Fused kernels keep no scores, and work them out again.
            return OperatorFlops(2 * (scores + mixing), query.dtype, recomputed=scores, is_causal=is_causal)
        return OperatorFlops(scores + mixing, query.dtype, is_causal=is_causal, is_lower_bound=is_uneven)

    return formula


_OFFSETS = ("cum_seq_q", "cu_seqlens_q", "cu_seq_q")
_formula(*_HEADS_FIRST, "_cudnn_attention_forward", "_scaled_dot_product_attention_math_for_mps")(
    _attention(key_axis=-2, is_backward=False)
)
_formula(*(f"{name}_backward" for name in _HEADS_FIRST), "_cudnn_attention_backward")(
    _attention(key_axis=-2, is_backward=True)
)
_formula("_flash_attention_forward", "_efficient_attention_forward", "torch_attn::_varlen_attn")(
    _attention(key_axis=-3, is_backward=False)
)
_formula("_flash_attention_backward", "_efficient_attention_backward", "torch_attn::_varlen_attn_backward")(
    _attention(key_axis=-3, is_backward=True)
)


def _lengths(sequences: Tensor) -> list[int]:
    return [sequences.shape[-2]] * math.prod(sequences.shape[:-2])


@_formula("_native_multi_head_attention")
def _fused_attention_layer(call: Arguments, result: Any) -> OperatorFlops:
    width, pairs = call["embed_dim"], zip(_lengths(call["query"]), _lengths(call["key"]), strict=True)
    flops = sum(4 * (queries + keys) * width**2 + 4 * queries * keys * width for queries, keys in pairs)
    return OperatorFlops(flops, call["query"].dtype)


@_formula("_transformer_encoder_layer_fwd")
def _fused_encoder_layer(call: Arguments, result: Any) -> OperatorFlops:
    weights = sum(call[name].numel() for name in ("qkv_weight", "proj_weight", "ffn_weight_1", "ffn_weight_2"))
    flops = sum(2 * length * weights + 4 * length**2 * call["embed_dim"] for length in _lengths(call["src"]))
    return OperatorFlops(flops, call["src"].dtype)


# Recurrent layers: at each step of each sequence, every weight matrix meets one vector.


def _rnn_flops(inputs: Tensor, weights: Sequence[Tensor]) -> int:
    return 2 * math.prod(inputs.shape[:-1]) * sum(weight.numel() for weight in weights if weight.ndim == 2)


@_formula("_cudnn_rnn", "miopen_rnn")
def _rnn(call: Arguments, result: Any) -> OperatorFlops:
    return OperatorFlops(_rnn_flops(call["input"], call["weight"]), call["input"].dtype, "rnn")


@_formula("_cudnn_rnn_backward", "miopen_rnn_backward")
def _rnn_backward(call: Arguments, result: Any) -> OperatorFlops:
    inputs, weights = call["input"], call["weight"]
    wants_inputs, *_, wants_weights = call["output_mask"]
    flops = _rnn_flops(inputs, weights) * (1 + wants_weights)
    if not wants_inputs:
        per_direction = call["weight_stride0"]
        flops -= _rnn_flops(inputs, weights[: per_direction * (1 + call["bidirectional"]) : per_direction])
    return OperatorFlops(flops, inputs.dtype, "rnn")


@_formula("mkldnn_rnn_layer")
def _cpu_lstm_layer(call: Arguments, result: Any) -> OperatorFlops:
    return OperatorFlops(_rnn_flops(call["input"], [call["weight0"], call["weight1"]]), call["input"].dtype, "rnn")


@_formula("mkldnn_rnn_layer_backward")
def _cpu_lstm_layer_backward(call: Arguments, result: Any) -> OperatorFlops:
    # The kernel has no mask of wanted gradients: it works out those of the input, the state and both weights.
    return OperatorFlops(2 * _rnn_flops(call["input"], [call["weight1"], call["weight2"]]), call["input"].dtype, "rnn")
