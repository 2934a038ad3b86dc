"""CUDA's autocast, for tensors that say "cpu". The lists are those of ATen/autocast_mode.h."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from lightning_gpustats._core.tensors import tensors_in
from lightning_gpustats._estimate.shapes import map_leaves
from lightning_gpustats._torch import private

LOWER_PRECISION = """
    _convolution conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d.input conv_transpose3d.input
    convolution prelu addmm addmv addr matmul einsum mm mv linalg_vecdot linear addbmm baddbmm bmm chain_matmul
    linalg_multi_dot _thnn_fused_lstm_cell _thnn_fused_gru_cell lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell
    _convolution.deprecated _scaled_dot_product_flash_attention scaled_dot_product_attention
"""
FULL_PRECISION = """
    acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan pow.Tensor_Scalar pow.Tensor_Tensor
    pow.Scalar softplus layer_norm native_layer_norm rms_norm group_norm frobenius_norm.dim nuclear_norm
    nuclear_norm.dim cosine_similarity poisson_nll_loss cosine_embedding_loss nll_loss nll_loss2d hinge_embedding_loss
    kl_div l1_loss smooth_l1_loss huber_loss mse_loss margin_ranking_loss multilabel_margin_loss soft_margin_loss
    triplet_margin_loss multi_margin_loss binary_cross_entropy_with_logits dist pdist cdist renorm logsumexp
    upsample_nearest1d _upsample_nearest_exact1d upsample_nearest2d _upsample_nearest_exact2d upsample_nearest3d
    _upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d _upsample_bilinear2d_aa upsample_trilinear3d
    upsample_bicubic2d _upsample_bicubic2d_aa
"""
FULL_PRECISION_RESULT = """
    prod prod.dim_int softmax.int log_softmax.int cumprod cumsum linalg_vector_norm linalg_matrix_norm
    linalg_matrix_norm.str_ord sum sum.dim_IntList
    prod.dim_Dimname softmax.Dimname log_softmax.Dimname cumprod.dimname cumsum.dimname sum.dim_DimnameList
"""
WIDEST = "addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put tensordot scatter_add"

_ArgsAndKwargs = tuple[tuple[Any, ...], dict[str, Any]]
Policy = Callable[[Any, tuple[Any, ...], dict[str, Any]], _ArgsAndKwargs]


def _is_eligible(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.dtype != torch.float64


class Autocast:
    def __init__(self) -> None:
        #: The low-precision copy of each weight, by the weight's id, until the outermost autocast region ends.
        self.cache: dict[int, tuple[Tensor, Tensor]] = {}

    def policies(self) -> Iterator[tuple[str, Policy]]:
        by_list = {
            LOWER_PRECISION: lambda _, args, kwargs: self._cast_all(torch.get_autocast_dtype("cpu"), args, kwargs),
            FULL_PRECISION: lambda _, args, kwargs: self._cast_all(torch.float32, args, kwargs),
            FULL_PRECISION_RESULT: _ask_for_full_precision,
            WIDEST: self._cast_to_widest,
        }
        in_this_torch = set(private.operators_with_kernel("AutocastCUDA"))
        for names, policy in by_list.items():
            yield from ((name, policy) for name in names.split() if f"aten::{name}" in in_this_torch)

    def _cast_to_widest(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _ArgsAndKwargs:
        has_float = any(tensor.dtype == torch.float32 for tensor in tensors_in(args))
        return self._cast_all(torch.float32 if has_float else torch.get_autocast_dtype("cpu"), args, kwargs)

    def _cast_all(self, dtype: torch.dtype, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _ArgsAndKwargs:
        # C++ evaluates arguments from the last to the first, and the order of requests shapes the allocator's gaps.
        return map_leaves(lambda value: self._cast(dtype, value), args[::-1])[::-1], kwargs

    def _cast(self, dtype: torch.dtype, value: Any) -> Any:
        if not _is_eligible(value) or value.dtype == dtype:
            return value
        is_weight = value.dtype == torch.float32 and value.requires_grad and value.is_leaf and value._base is None
        if not (is_weight and torch.is_autocast_cache_enabled() and torch.is_grad_enabled()):
            return value.to(dtype)
        if id(value) not in self.cache:
            self.cache[id(value)] = value, value.to(dtype)
        return self.cache[id(value)][1]


def _ask_for_full_precision(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _ArgsAndKwargs:
    position = [argument.name for argument in operator._schema.arguments].index("dtype")
    if _is_eligible(args[0]) and kwargs.get("dtype", args[position] if position < len(args) else None) is None:
        return args[:position], {**kwargs, "dtype": torch.float32}
    return args, kwargs
