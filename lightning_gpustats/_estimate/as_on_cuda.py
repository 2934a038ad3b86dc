"""Makes one thread follow CUDA's autocast rules and pick CUDA's kernels, and undoes that afterwards."""

import contextlib
import functools
import itertools
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from lightning_gpustats._core.tensors import tensors_in
from lightning_gpustats._estimate.operator_memory import map_leaves
from lightning_gpustats._estimate.record import DryRun
from lightning_gpustats._estimate.settings import CardSpec
from lightning_gpustats._torch import patch, private

aten = torch.ops.aten

# Our kernels must intercept calls before the CPU's autocast does, even inside composite operators, and on this thread
# only. So they are registered under a dispatch key that outranks the CPU's autocast and that nothing else switches on.
_SPARE_KEY = "AutocastIPU"

# CUDA's autocast lists, from ATen/autocast_mode.h.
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

_HALF_TYPES = (torch.float16, torch.bfloat16)
_ALIGNMENT = 8
#: On these cards torch tries cuDNN's attention first. That needs a cuDNN later than 9.15.0, which torch's wheels have
#: from 2.11 on. The rules for choosing an attention kernel come from ATen/native/transformers/cuda/sdp_utils.cpp.
_PREFERS_CUDNN = {(9, 0), (10, 0), (10, 3)} if torch.__version__ >= "2.11" else set()
_EFFICIENT_SHARES_HEADS = torch.__version__ >= "2.14"

_ArgsAndKwargs = tuple[tuple[Any, ...], dict[str, Any]]
#: Takes an operator and its arguments, and returns the arguments as autocast would cast them.
_Policy = Callable[[Any, tuple[Any, ...], dict[str, Any]], _ArgsAndKwargs]


@contextlib.contextmanager
def as_on_cuda(run: DryRun, card: CardSpec) -> Iterator[None]:
    autocast, thread = _Autocast(), threading.get_ident()

    def construct_for_cpu(
        construct: Any, region: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        """Turns the step's `torch.autocast("cuda", ...)` into CPU autocast, since fake tensors report the CPU."""
        if device_type == "cuda" and threading.get_ident() == thread:
            inherited = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else torch.float16
            device_type, dtype = "cpu", dtype or inherited
        construct(region, device_type, dtype, *args, **kwargs)

    def clear_both_caches(clear_cache: Any) -> None:
        clear_cache()
        if threading.get_ident() == thread:
            autocast.cache.clear()

    def run_eagerly(pass_on: Any, handler: Any) -> Any:
        """Keeps the compiler off. If it met our dispatch mode, it would skip that code for the rest of the process."""
        if handler and threading.get_ident() == thread:
            run.uses_compiler, handler = True, None
        return pass_on(handler)

    key = getattr(private.DispatchKey, _SPARE_KEY)
    with (
        private.scoped_library("_", "IMPL") as every_namespace,
        private.scoped_library("aten", "IMPL") as library,
        contextlib.ExitStack() as stack,
    ):
        every_namespace.fallback(torch.library.fallthrough_kernel, _SPARE_KEY)
        _register(library, dict(autocast.policies()), _Kernels(run, card).by_operator())
        stack.enter_context(private.with_key_included(key))
        stack.enter_context(private.with_key_exclusion(key, False))
        stack.callback(patch.wrap("construct_autocast", construct_for_cpu))
        stack.callback(patch.wrap("clear_autocast_cache", clear_both_caches))
        stack.callback(patch.wrap("pass_frame_handler", run_eagerly))
        if hasattr(torch.compiler, "set_stance"):  # In the default stance, `fullgraph=True` raises if nothing compiles.
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.callback(autocast.cache.clear)
        yield


def _register(library: Any, policies: dict[str, _Policy], replacements: dict[str, Callable[..., Any]]) -> None:
    # An operator that only the CPU's autocast would cast gets a kernel too, which prevents that cast.
    cast_on_cpu = [name for name in private.operators_with_kernel("AutocastCPU") if name.startswith("aten::")]
    for name in {*policies, *replacements, *(name.removeprefix("aten::") for name in cast_on_cpu)}:
        family, _, overload = name.partition(".")
        operator = getattr(getattr(aten, family), overload or "default")
        library.impl(name, _kernel(operator, policies.get(name), replacements.get(name)), _SPARE_KEY, with_keyset=True)


def _kernel(operator: Any, policy: _Policy | None, replacement: Callable[..., Any] | None) -> Callable[..., Any]:
    cpu_autocast = private.DispatchKeySet(private.DispatchKey.AutocastCPU)
    spare = private.DispatchKeySet(getattr(private.DispatchKey, _SPARE_KEY))

    def run(keys: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = NotImplemented if replacement is None else replacement(*args, **kwargs)
        return operator.redispatch(keys - spare - cpu_autocast, *args, **kwargs) if result is NotImplemented else result

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        if policy is None or not torch.is_autocast_enabled("cpu"):
            return run(keys, args, kwargs)
        with private.with_keys_excluded(cpu_autocast):
            return run(keys, *policy(operator, args, kwargs))

    return kernel


class _Autocast:
    """CUDA's autocast, for tensors that report the CPU as their device."""

    def __init__(self) -> None:
        #: The low-precision copy of each weight, by the weight's id, until the outermost autocast region ends.
        self.cache: dict[int, tuple[Tensor, Tensor]] = {}

    def policies(self) -> Iterator[tuple[str, _Policy]]:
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
        # Cast the last argument first, as C++ does, because the order of allocations decides the allocator's gaps.
        return map_leaves(lambda value: self._cast(dtype, value), args[::-1])[::-1], kwargs

    def _cast(self, dtype: torch.dtype, value: Any) -> Any:
        if not _is_eligible(value) or value.dtype == dtype:
            return value
        is_trained_leaf = value.requires_grad and value.is_leaf
        is_weight = is_trained_leaf and value.dtype == torch.float32 and private.base_of(value) is None
        if not (is_weight and torch.is_autocast_cache_enabled() and torch.is_grad_enabled()):
            return value.to(dtype)
        if id(value) not in self.cache:
            self.cache[id(value)] = value, value.to(dtype)
        return self.cache[id(value)][1]


def _ask_for_full_precision(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _ArgsAndKwargs:
    position = [argument.name for argument in private.schema_of(operator).arguments].index("dtype")
    if _is_eligible(args[0]) and kwargs.get("dtype", args[position] if position < len(args) else None) is None:
        return args[:position], {**kwargs, "dtype": torch.float32}
    return args, kwargs


def _is_eligible(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.dtype != torch.float64


class _Kernels:
    """Imitates CUDA's kernels for the operators whose CPU kernels save different tensors for backward.

    A replacement that returns NotImplemented leaves the call to torch's own kernel.
    """

    def __init__(self, run: DryRun, card: CardSpec) -> None:
        self._run, self._capability = run, card.capability

    def by_operator(self) -> dict[str, Callable[..., Any]]:
        return {
            "scaled_dot_product_attention": self._attention,
            "dropout": _dropout,
            "softmax.int": _softmax(private.fused_softmax),
            "log_softmax.int": _softmax(private.fused_log_softmax),
            "rms_norm": _rms_norm,
            "one_hot": _one_hot,
            "lstm_cell": _lstm_cell,
            "gru_cell": _gru_cell,
            "lstm.input": self._lstm,
            "gru.input": self._gru,
            "lstm.data": _packed(self._lstm),
            "gru.data": _packed(self._gru),
            **dict.fromkeys(("rnn_tanh.input", "rnn_relu.input", "rnn_tanh.data", "rnn_relu.data"), self._record_rnn),
        }

    def _attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        *,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Any:
        operands = query, key, value
        is_fusable = all(t.dim() == 4 and t.stride(-1) == 1 and t.shape[0] == query.shape[0] for t in operands)
        if attn_mask is not None and attn_mask.dtype == torch.bool:
            attn_mask = torch.where(attn_mask, 0.0, query.new_full((), -torch.inf))
        trains = torch.is_grad_enabled() and any(t.requires_grad for t in operands)
        if is_fusable and self._takes_cudnn(*operands, attn_mask, dropout_p):
            return private.cudnn_attention(*operands, attn_mask, trains, dropout_p, is_causal, scale=scale)[0]
        if is_fusable and attn_mask is None and self._takes_flash(*operands, dropout_p, is_causal):
            width = query.shape[-1]
            padded = [functional.pad(t, (0, -width % _ALIGNMENT)) if width % _ALIGNMENT else t for t in operands]
            output = private.flash_attention(*padded, dropout_p, is_causal, scale=scale)[0]
            return output[..., :width] if width % _ALIGNMENT else output
        if is_fusable and self._takes_efficient(*operands):
            if attn_mask is not None:
                length = attn_mask.shape[-1]
                if any(stride % _ALIGNMENT for stride in attn_mask.stride()[:-1]):
                    attn_mask = functional.pad(attn_mask, (0, _ALIGNMENT - length % _ALIGNMENT))[..., :length]
                attn_mask = attn_mask.expand(*query.shape[:3], key.shape[2])
            return private.efficient_attention(*operands, attn_mask, trains, dropout_p, is_causal, scale=scale)[0]
        return private.math_attention(*operands, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)[0]

    def _takes_cudnn(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout: float) -> bool:
        widths = query.shape[-1], value.shape[-1]
        widest = 256 if self._capability == (9, 0) else 192 if widths == (192, 128) else 128
        must_repeat = (
            torch.are_deterministic_algorithms_enabled() and not torch.is_deterministic_algorithms_warn_only_enabled()
        )
        return (
            self._capability in _PREFERS_CUDNN
            and torch.backends.cuda.cudnn_sdp_enabled()
            and os.environ.get("TORCH_CUDNN_SDPA_DEPRIORITIZED") != "1"
            and not must_repeat
            and query.dtype in _HALF_TYPES
            and all(width <= widest and width % _ALIGNMENT == 0 for width in widths)
            and key.shape[2] > 1
            and not (dropout and query.shape[2] == 1)
            and not (mask is not None and mask.requires_grad)
        )

    def _takes_flash(self, query: Tensor, key: Tensor, value: Tensor, dropout: float, is_causal: bool) -> bool:
        width = query.shape[-1]
        has_little_shared_memory = (8, 6) <= self._capability <= (8, 9) or self._capability >= (12, 0)
        is_too_wide = (
            has_little_shared_memory and query.requires_grad and (192 < width <= 224 or (width > 224 and dropout))
        )
        return (
            torch.backends.cuda.flash_sdp_enabled()
            and self._capability >= (8, 0)
            and query.dtype in _HALF_TYPES
            and width == key.shape[-1] == value.shape[-1] <= 256
            and not is_too_wide
            and not (is_causal and query.shape[2] != key.shape[2])
        )

    def _takes_efficient(self, query: Tensor, key: Tensor, value: Tensor) -> bool:
        is_ampere_or_later = self._capability >= (8, 0)
        dtypes = (torch.float32, *_HALF_TYPES) if is_ampere_or_later else (torch.float32, torch.float16)
        alignment = _ALIGNMENT if query.dtype in _HALF_TYPES else 4 if is_ampere_or_later else 1
        return (
            torch.backends.cuda.mem_efficient_sdp_enabled()
            and query.dtype in dtypes
            and (query.shape[1] == key.shape[1] == value.shape[1] or _EFFICIENT_SHARES_HEADS)
            and query.shape[-1] % alignment == value.shape[-1] % alignment == 0
        )

    def _record_rnn(self, *_: Any) -> Any:
        self._run.uses_cudnn_rnn |= torch.backends.cudnn.enabled
        return NotImplemented

    def _lstm(self, inputs: Tensor, start: list[Tensor], *settings: Any) -> Any:
        if start[0].shape[-1] != start[1].shape[-1]:  # With projections, the CPU's kernel already runs cell by cell.
            return self._record_rnn()
        return self._recur(aten.lstm_cell, inputs, start, *settings)

    def _gru(self, inputs: Tensor, start: Tensor, *settings: Any) -> Any:
        return self._recur(
            lambda row, state, *weights: [aten.gru_cell(row, *state, *weights)], inputs, [start], *settings
        )

    def _recur(self, cell: Callable[..., Any], inputs: Tensor, start: list[Tensor], *settings: Any) -> Any:
        """One fused cell after another, as CUDA runs a recurrent layer without cuDNN."""
        parameters, has_biases, layers, dropout, train, is_bidirectional, is_batch_first, *packed = settings
        self._record_rnn()
        directions, each = 1 + is_bidirectional, 4 if has_biases else 2
        sequence = inputs.transpose(0, 1) if is_batch_first else inputs
        walk, ends = functools.partial(_walk_packed, packed[0]) if packed else _walk, []
        for layer in range(layers):
            rows, outputs = sequence if packed else sequence.unbind(), []
            for index in range(layer * directions, (layer + 1) * directions):
                weights, order = parameters[index * each : (index + 1) * each], -1 if index % directions else 1
                output, state = walk(cell, rows, [part[index] for part in start], weights, order)
                outputs.append(output)
                ends.append(state)
            sequence = torch.cat(outputs, -1) if is_bidirectional else outputs[0]
            if layer < layers - 1:
                sequence = aten.dropout(sequence, dropout, train)
        return sequence.transpose(0, 1) if is_batch_first else sequence, *map(torch.stack, zip(*ends, strict=True))


def _packed(layer: Callable[..., Any]) -> Callable[..., Any]:
    """Gives the overload for packed sequences the arguments of that for padded ones, with the batch sizes last."""
    return lambda data, batch_sizes, *rest: layer(data, *rest, False, batch_sizes.tolist())


def _walk(cell: Callable[..., Any], rows: Any, state: Any, weights: list[Tensor], order: int) -> tuple[Tensor, Any]:
    hidden = []
    for row in rows[::order]:
        state = cell(row, state, *weights)
        hidden.append(state[0])
    return torch.stack(hidden[::order]), state


def _walk_packed(
    sizes: list[int], cell: Callable[..., Any], data: Any, start: Any, weights: list[Tensor], order: int
) -> tuple[Tensor, Any]:
    """Forwards, the state loses the rows of sequences that end. Backwards, it gains those of sequences that begin."""
    steps = list(zip(itertools.accumulate(sizes), sizes, strict=True))[::order]
    state, hidden, ended = [part[: steps[0][1]] for part in start], [], []
    for end, size in steps:
        if size < (held := len(state[0])):
            ended.append([part[size:] for part in state])
            state = [part[:size] for part in state]
        elif size > held:
            state = [torch.cat([part, first[held:size]]) for part, first in zip(state, start, strict=True)]
        state = cell(data[end - size : end], state, *weights)
        hidden.append(state[0])
    return torch.cat(hidden[::order]), [torch.cat(parts) for parts in zip(state, *ended[::-1], strict=True)]


def _dropout(features: Tensor, p: float, train: bool) -> Any:
    """CUDA's mask takes one byte an element, where the CPU's has the dtype of the features."""
    return aten.native_dropout(features, p, train)[0] if train and 0 < p < 1 and features.numel() else NotImplemented


def _softmax(fused: Any) -> Callable[..., Any]:
    def without_a_copy(scores: Tensor, dim: int, dtype: torch.dtype | None = None) -> Any:
        return fused(scores, dim, True) if (scores.dtype, dtype) == (torch.float16, torch.float32) else NotImplemented

    return without_a_copy


def _rms_norm(features: Tensor, shape: list[int], weight: Tensor | None = None, eps: float | None = None) -> Any:
    if not hasattr(aten, "_fused_rms_norm_backward") or (weight is not None and weight.dtype != features.dtype):
        return NotImplemented
    # The fused kernel keeps its input and one statistic for each row, as layer norm does.
    return aten.native_layer_norm(features, shape, weight, None, eps or 0.0)[0]


def _one_hot(labels: Tensor, num_classes: int = -1) -> Any:
    """The CPU's kernel reads the labels to check them, and CUDA's does not."""
    if num_classes < 0:
        return NotImplemented
    return labels.new_zeros(*labels.shape, num_classes).scatter_(-1, labels.unsqueeze(-1), 1)


def _lstm_cell(row: Tensor, state: list[Tensor], input_weight: Tensor, hidden_weight: Tensor, *biases: Any) -> Any:
    gates = row @ input_weight.t(), state[0] @ hidden_weight.t()
    return tuple(private.fused_lstm_cell(*gates, state[1], *biases)[:2])


def _gru_cell(row: Tensor, state: Tensor, input_weight: Tensor, hidden_weight: Tensor, *biases: Any) -> Any:
    return private.fused_gru_cell(row @ input_weight.t(), state @ hidden_weight.t(), state, *biases)[0]
