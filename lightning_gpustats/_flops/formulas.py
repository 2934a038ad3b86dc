"""The FLOP formulas of torch's own operators, and the way to add one for any other operator.

A formula of ours takes a call's arguments, by their names in the operator's schema, and its result. The tensors among
them are meta tensors.
"""

import functools
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_gpustats._core.peaks import MatmulKind
from lightning_gpustats._core.tensors import tensors_in
from lightning_gpustats._profile.formulas import attention_flops, convolution_flops, matmul_flops
from lightning_gpustats._torch import private
from lightning_gpustats._torch.operators import name_of


class OperatorFlops(NamedTuple):
    """What one operator did. A multiply-add is two FLOPs."""

    flops: float
    dtype: torch.dtype
    kind: MatmulKind = "matmul"
    #: Forward work that a backward kernel repeats inside itself.
    recomputed: float = 0.0
    is_causal: bool = False
    #: Whether the true figure is higher, by an amount that depends on values on the device.
    is_lower_bound: bool = False


Arguments = dict[str, Any]
Formula = Callable[[Arguments, Any], OperatorFlops]

#: By qualified name, since no version of torch has all of these operators.
FORMULAS: dict[str, Formula] = {}


def _formula(*names: str) -> Callable[[Formula], Formula]:
    def register(formula: Formula) -> Formula:
        FORMULAS.update({name if "::" in name else f"aten::{name}": formula for name in names})
        return formula

    return register


# Matmuls


def _density(matrix: Tensor) -> float:
    return private.sparse_values(matrix).numel() / max(matrix.numel(), 1) if matrix.is_sparse else 1.0


def _matmul(left: Tensor, right: Tensor) -> OperatorFlops:
    values_per_element = 2 if "float4" in str(left.dtype) else 1
    dense = matmul_flops(left.shape, right.shape) * values_per_element
    return OperatorFlops(dense * _density(left) * _density(right), left.dtype)


def _matmul_of(left: str, right: str) -> Formula:
    return lambda call, result: _matmul(call[left], call[right])


_formula("mm", "bmm", "_int_mm", "_scaled_mm", "_scaled_mm_v2")(_matmul_of("self", "mat2"))
_formula("addmm", "addmm_", "_addmm_activation", "_sparse_addmm", "hspmm")(_matmul_of("mat1", "mat2"))
_formula("baddbmm", "baddbmm_", "addbmm", "addbmm_")(_matmul_of("batch1", "batch2"))
_formula("_sparse_mm")(_matmul_of("sparse", "dense"))
_formula("mv")(_matmul_of("self", "vec"))
_formula("addmv", "addmv_")(_matmul_of("mat", "vec"))
_formula("dot")(_matmul_of("self", "tensor"))
_formula("vdot", "_sparse_sparse_matmul", "_sparse_mm_reduce_impl")(_matmul_of("self", "other"))
_formula("transformers::grouped_mm_fallback")(_matmul_of("input", "weight"))


@_formula("sparse_sampled_addmm")
def _sampled_matmul(call: Arguments, result: Any) -> OperatorFlops:
    """Only the elements that `self` stores are worked out."""
    dense = _matmul(call["mat1"], call["mat2"])
    return dense._replace(flops=dense.flops * _density(call["self"]))


@_formula("_sparse_mm_reduce_impl_backward")
def _reducing_matmul_backward(call: Arguments, result: Any) -> OperatorFlops:
    forward = _matmul(call["self"], call["weight"])
    return forward._replace(flops=sum(call["output_mask"]) * forward.flops)


@_formula("transformers::grouped_mm_fallback_backward")
def _grouped_fallback_backward(call: Arguments, result: Any) -> OperatorFlops:
    forward = _matmul(call["input"], call["weight"])
    return forward._replace(flops=2 * forward.flops)


@_formula("_grouped_mm", "_scaled_grouped_mm", "_scaled_grouped_mm_v2")
def _grouped_matmul(call: Arguments, result: Any) -> OperatorFlops:
    left, right = call["self"], call["mat2"]
    # With a 3-D left and a 2-D right, each left matrix multiplies only its own columns: one full matmul in all.
    return _matmul(left[0] if left.ndim > right.ndim else left, right)


@_formula("matmul")  # It has a kernel of its own only for sparse tensors, and otherwise calls `mm` or `bmm`.
def _broadcast_matmul(call: Arguments, result: Any) -> OperatorFlops:
    left, right = call["self"], call["other"]
    return OperatorFlops(2 * result.numel() * left.shape[-1] * _density(left) * _density(right), left.dtype)


@_formula("addr", "addr_")
def _outer_matmul(call: Arguments, result: Any) -> OperatorFlops:
    return OperatorFlops(2 * result.numel(), result.dtype)


@_formula("inductor::_mm_plus_mm")
def _two_matmuls(call: Arguments, result: Any) -> OperatorFlops:
    return OperatorFlops(_matmul(call["a"], call["b"]).flops + _matmul(call["c"], call["d"]).flops, call["a"].dtype)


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
    flops = convolution_flops(inputs.shape, weight.shape, result.shape, transposed=bool(call.get("transposed")))
    return OperatorFlops(flops, weight.dtype, "convolution")


@_formula("convolution_backward", "convolution_backward_overrideable")
def _convolution_backward(call: Arguments, result: Any) -> OperatorFlops:
    inputs, weight, outputs = call["input"], call["weight"], call["grad_output"]
    each = convolution_flops(inputs.shape, weight.shape, outputs.shape, transposed=call["transposed"])
    return OperatorFlops(each * sum(call["output_mask"][:2]), weight.dtype, "convolution")


# Attention

_HEADS_FIRST = [
    "_scaled_dot_product_flash_attention",
    "_scaled_dot_product_flash_attention_for_cpu",
    "_scaled_dot_product_efficient_attention",
    "_scaled_dot_product_cudnn_attention",
    "_scaled_dot_product_fused_attention_overrideable",
]
#: The names that operators have for the offsets at which packed sequences start.
_OFFSETS = ("cum_seq_q", "cu_seqlens_q", "cu_seq_q")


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
        flops, recomputed = attention_flops(query.shape, keys, value.shape, is_backward=is_backward)
        return OperatorFlops(
            flops,
            query.dtype,
            recomputed=recomputed,
            is_causal=bool(call.get("is_causal") or call.get("custom_mask_type")),
            is_lower_bound=is_uneven and not is_backward,  # One warning, for forward, is enough.
        )

    return formula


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


@_formula("_native_multi_head_attention")
def _fused_attention_layer(call: Arguments, result: Any) -> OperatorFlops:
    query, keys, width = call["query"], call["key"].shape[-2], call["embed_dim"]
    projections = 4 * (query.numel() + call["key"].numel()) * width
    attention, _ = attention_flops(query.shape, keys, call["value"].shape, is_backward=False)
    return OperatorFlops(projections + attention, query.dtype)


@_formula("_transformer_encoder_layer_fwd")
def _fused_encoder_layer(call: Arguments, result: Any) -> OperatorFlops:
    tokens = call["src"]
    weights = sum(call[name].numel() for name in ("qkv_weight", "proj_weight", "ffn_weight_1", "ffn_weight_2"))
    attention, _ = attention_flops(tokens.shape, tokens.shape[-2], tokens.shape, is_backward=False)
    return OperatorFlops(2 * math.prod(tokens.shape[:-1]) * weights + attention, tokens.dtype)


# Recurrent layers: at each time step of each sequence, every weight matrix multiplies one vector.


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
    """The kernel works out every gradient, but as for cuDNN only the wanted ones count. The state's always is."""
    inputs, on_inputs, on_state = call["input"], call["weight1"], call["weight2"]
    wanted = [on_inputs] * (inputs.requires_grad + on_inputs.requires_grad) + [on_state] * (1 + on_state.requires_grad)
    return OperatorFlops(_rnn_flops(inputs, wanted), inputs.dtype, "rnn")


# Finding an operator's formula

_users_formulas: dict[str, Callable[..., float]] = {}
# Asking an operator for its name is slow, and each count goes through torch's whole registry many times.
_remembered_name_of = functools.cache(name_of)


class FormulaError(Exception):
    """A formula from the user or another library raised an error or returned an invalid number."""


def register_flop_formula(operator: Any, formula: Callable[..., float]) -> None:
    """Tell `MFUMonitor` the model FLOPs of an operator, for the whole process. It replaces any earlier formula.

        register_flop_formula("mylib::project", lambda x, weight: 2 * x.numel() * weight.shape[1])

    A backward operator needs a formula of its own. Under spawn, call this at the top level of a module that the
    workers import.

    Args:
        operator: One of `torch.ops`, a `torch.library.custom_op`, or its name, such as `"mylib::attention"`.
        formula: Takes the operator's own arguments and returns its FLOPs, two for each multiply-add. It is called after
            the step, with meta tensors that have shapes and dtypes but no values.
    """
    name = operator if isinstance(operator, str) else name_of(operator)
    if name is None:
        raise TypeError(
            f"operator must be one of torch.ops, a torch.library.custom_op or its name, not {operator!r}. "
            "Wrap a kernel that is called directly in torch.library.custom_op first."
        )
    namespace, _, short_name = name.partition("::")
    if not (namespace.isidentifier() and short_name.isidentifier()):
        raise ValueError(f"operator must be named like 'mylib::attention', not {name!r}")
    if not callable(formula):
        raise TypeError(f"formula must be a function of the operator's arguments, not {formula!r}")
    _users_formulas[name] = formula


def counted_operators() -> set[str]:
    return {*_users_formulas, *FORMULAS, *_torchs_formulas()}


def operator_flops(name: str, schema: str, args: list[Any], kwargs: dict[str, Any], result: Any) -> OperatorFlops:
    """The FLOPs of a call of one of `counted_operators`.

    The user's formula comes first, then ours, and then any that a library has given to torch's own counter.
    """
    if users := _users_formulas.get(name):
        return _from_outside_formula(lambda: users(*args, **kwargs), (args, kwargs, result))
    if ours := FORMULAS.get(name):
        defaults = {parameter.name: parameter.default_value for parameter in private.parse_schema(schema).arguments}
        amount = ours(defaults | dict(zip(defaults, args, strict=False)) | kwargs, result)
        return amount._replace(flops=4 * amount.flops) if amount.dtype.is_complex else amount
    torchs = _torchs_formulas()[name]
    return _from_outside_formula(lambda: torchs(*args, **kwargs, out_val=result), (args, kwargs, result))


def _torchs_formulas() -> dict[str, Callable[..., float]]:
    # If nothing has imported torch's counter, nothing has registered with it.
    registered = getattr(sys.modules.get("torch.utils.flop_counter"), "flop_registry", {})
    return {name: formula for operator, formula in registered.items() if (name := _remembered_name_of(operator))}


def _from_outside_formula(formula: Callable[[], float], operands: object) -> OperatorFlops:
    """Calls a user's or library's formula. It gives no dtype, so we take the first floating-point operand's."""
    try:
        flops = float(formula())
    except Exception as error:
        raise FormulaError(f"raised {type(error).__name__}: {error}") from error
    if not 0 <= flops < math.inf:
        raise FormulaError(f"returned {flops}")
    return OperatorFlops(flops, next((t.dtype for t in tensors_in(operands) if t.is_floating_point()), torch.int8))
