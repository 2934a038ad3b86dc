"""What each operator allocates on CUDA: its results, whose shapes meta kernels give, and its working memory."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_gpustats._core.devices import default_workspace
from lightning_gpustats._estimate.fake_tensors import Layout, key_of
from lightning_gpustats._estimate.record import DryRun
from lightning_gpustats._estimate.settings import CardSpec
from lightning_gpustats._format.units import round_up
from lightning_gpustats._torch import private

_FLOAT = 4
_MATMULS = {"mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "dot"}
_CONVOLUTIONS = {"convolution", "convolution_backward"}
#: These losses allocate a value for each element, and shrink that tensor to a scalar that keeps all of its storage.
_OVERSIZED_LOSSES = {"mse_loss", "smooth_l1_loss", "binary_cross_entropy"}
#: For each reduction, the position of its dimensions among its arguments, and how many numbers a running total holds.
_REDUCTIONS = {
    **dict.fromkeys(("sum", "mean", "amax", "amin"), (1, 1)),
    **dict.fromkeys(("var", "std", "var_mean", "std_mean"), (1, 4)),
    "linalg_vector_norm": (2, 1),
}
#: How many threads a multiprocessor runs at once, by compute capability. The others run 1,536.
_THREADS = {(7, 0): 2048, (7, 5): 1024, (8, 0): 2048, (9, 0): 2048, (10, 0): 2048}


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Applies `function` to each leaf of nested lists and tuples, the only containers that operators use."""
    if isinstance(value, Layout) or not isinstance(value, list | tuple):
        return function(value)
    mapped = [map_leaves(function, item) for item in value]
    return mapped if isinstance(value, list) else tuple(mapped)


def _signature(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, list | tuple):
        return tuple([_signature(item) for item in value])
    return type(value), value  # 1 and 1.0 are equal, but give results of different dtypes.


def _on_meta(value: Any) -> Any:
    if isinstance(value, Tensor):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
    if isinstance(value, torch.Generator):
        return None
    return torch.device("meta") if isinstance(value, torch.device) else value


class ShapeCache:
    """Caches the shapes of operators' results, since meta kernels are mostly slow Python and layers repeat."""

    def __init__(self) -> None:
        self._known: dict[Any, Any] = {}

    def of(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The operator's results, with a `Layout` for each tensor."""
        key = operator, _signature(args), tuple(kwargs), _signature(tuple(kwargs.values())), torch.get_default_dtype()
        if key not in self._known:
            meta_kwargs = {name: map_leaves(_on_meta, value) for name, value in kwargs.items()}
            if "pin_memory" in meta_kwargs:
                meta_kwargs["pin_memory"] = None
            if any(one.name == "device" and one.kwarg_only for one in private.schema_of(operator).arguments):
                meta_kwargs["device"] = torch.device("meta")
            replacement = _AS_ON_CUDA.get(operator.name())
            meta_kernel = operator if replacement is None else partial(replacement, operator)
            results = meta_kernel(*map_leaves(_on_meta, args), **meta_kwargs)
            self._known[key] = map_leaves(lambda r: Layout.of(r) if isinstance(r, Tensor) else r, results)
        return self._known[key]


def _memory_format(*tensors: Tensor) -> torch.memory_format:
    for tensor in tensors:
        channels_last = {4: torch.channels_last, 5: torch.channels_last_3d}.get(tensor.dim())
        if channels_last and tensor.is_contiguous(memory_format=channels_last) and not tensor.is_contiguous():
            return channels_last
    return torch.contiguous_format


def _convolution(operator: Any, image: Tensor, weight: Tensor, *rest: Any) -> Tensor:
    return torch.empty_like(operator(image, weight, *rest), memory_format=_memory_format(image, weight))


def _convolution_backward(_: Any, gradient: Tensor, image: Tensor, weight: Tensor, *rest: Any) -> Any:
    wanted = rest[-1]
    like = [torch.empty_like(tensor, memory_format=_memory_format(image, weight)) for tensor in (image, weight)]
    results = [*like, gradient.new_empty(gradient.shape[1])]
    return tuple(result if is_wanted else None for result, is_wanted in zip(results, wanted, strict=True))


def _softmax(_: Any, scores: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return scores.new_empty(scores.shape, dtype=torch.float32 if half_to_float else scores.dtype)


def _softmax_backward(_: Any, gradient: Tensor, output: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
    return gradient.new_empty(gradient.shape, dtype=dtype)


def _fused_cell(gates_kept: int, states: int) -> Callable[..., Any]:
    def forward(_: Any, input_gates: Tensor, hidden_gates: Tensor, state: Tensor, *biases: Any) -> Any:
        rows, width = state.shape
        return *(state.new_empty(rows, width) for _ in range(states)), state.new_empty(rows, gates_kept * width)

    return forward


def _gru_cell_backward(_: Any, gradient: Tensor, workspace: Tensor, has_bias: bool) -> Any:
    rows, width = gradient.shape
    gates = [gradient.new_empty(rows, 3 * width) for _ in range(2)]
    return *gates, gradient.new_empty(rows, width), *(gradient.new_empty(3 * width) if has_bias else None for _ in "ih")


def _bincount(_: Any, values: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    """Assumes that the result has length `minlength`. Without that argument, the length depends on data."""
    if not minlength:
        raise NotImplementedError
    return values.new_empty(minlength, dtype=torch.long) if weights is None else weights.new_empty(minlength)


def _grouped_matmul(operator: Any, left: Tensor, right: Tensor, *rest: Any, **options: Any) -> Tensor:
    """The meta kernel takes only bf16, and CUDA's takes any float."""
    halves = (matrix.new_empty_strided(matrix.shape, matrix.stride(), dtype=torch.bfloat16) for matrix in (left, right))
    return left.new_empty(operator(*halves, *rest[:1]).shape)


#: These replace meta kernels that are missing or that answer as the CPU would. Each is given the operator first.
_AS_ON_CUDA: dict[Any, Callable[..., Any]] = {
    "aten::convolution": _convolution,
    "aten::convolution_backward": _convolution_backward,
    "aten::_softmax": _softmax,
    "aten::_log_softmax": _softmax,
    "aten::_softmax_backward_data": _softmax_backward,
    "aten::_log_softmax_backward_data": _softmax_backward,
    "aten::_thnn_fused_lstm_cell": _fused_cell(gates_kept=4, states=2),
    "aten::_thnn_fused_gru_cell": _fused_cell(gates_kept=5, states=1),
    "aten::_thnn_fused_gru_cell_backward": _gru_cell_backward,
    "aten::bincount": _bincount,
    "aten::_grouped_mm": _grouped_matmul,
}


def _made_contiguous(*tensors: Any) -> list[int]:
    return [tensor.nbytes for tensor in tensors if isinstance(tensor, Tensor) and not tensor.is_contiguous()]


def _made_fit_for_cublas(*operands: Any) -> list[int]:
    """cuBLAS takes a matrix by rows or by columns. Any other, such as a broadcast gradient, is copied."""

    def is_fit(matrix: Tensor) -> bool:
        (rows, columns), (row_step, column_step) = matrix.shape[-2:], matrix.stride()[-2:]
        by_rows = column_step == 1 and (row_step >= columns or rows == 1)
        return by_rows or (row_step == 1 and (column_step >= rows or columns == 1))

    return [matrix.nbytes for matrix in operands if not is_fit(matrix)]


def _by_position(*tensors: Tensor) -> list[Tensor]:
    return [tensor.transpose(1, 2) for tensor in tensors]


def _for_shared_heads(key: Tensor, heads: int) -> list[int]:
    """The temporaries of grouped-query attention, which first makes key and value gradients for every query head."""
    return [key.nbytes * heads // key.shape[1]] * 2 if key.shape[1] != heads else []


def _flash_backward(gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, *_: Any) -> list[int]:
    batch, heads, length, width = query.shape
    row_sums = batch * heads * round_up(length, 128) * _FLOAT
    copies = _made_contiguous(*_by_position(gradient, output))
    return [*copies, row_sums, row_sums * round_up(width, 32), *_for_shared_heads(key, heads)]


def _efficient_backward(gradient: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: Any) -> list[int]:
    batch, heads, length, width = query.shape
    rows = batch * heads * round_up(length, 64) * _FLOAT
    # Half-precision gradients of wide heads do not fit in registers, and are summed in fp32.
    is_wide = query.element_size() < _FLOAT and width > 128
    sums = batch * heads * round_up(key.shape[2], 64) * 2 * round_up(width, 64) * _FLOAT if is_wide else 0
    return [
        *_made_contiguous(*_by_position(gradient)),
        *_for_shared_heads(key, heads),
        rows,
        rows * round_up(width, 64) + sums,
    ]


def _cudnn_backward(gradient: Tensor, query: Tensor, key: Tensor, *_: Any) -> list[int]:
    """One workspace holds the row sums and the query's gradient, both in fp32. See cudnn-frontend's SDPA node."""
    sums = query.numel() // query.shape[-1] * (1 + query.shape[-1]) * _FLOAT
    return [sums + sum(_for_shared_heads(key, query.shape[1]))]


def _embedding_backward(gradient: Tensor, indices: Tensor, rows: int, *_: Any) -> list[int]:
    count = indices.numel()
    if count <= 3072:  # Few indices are added one by one. More are sorted, and summed ten at a time.
        return _made_contiguous(gradient)
    partial_sums = (count // 10 + min(count, rows)) * gradient.shape[-1] * _FLOAT
    return [*_made_contiguous(gradient), 3 * indices.nbytes, partial_sums]


def _partial_sums(summed: Tensor, result: Tensor, dims: list[int] | None, card_threads: int) -> int:
    """The bytes that stage a sum over many rows, such as a bias's gradient. See ATen/native/cuda/Reduce.cuh."""
    columns = result.numel()
    if not dims or columns < 2 or any(summed.stride(dim) == 1 < summed.size(dim) for dim in dims):
        return 0
    vector = math.gcd(columns, 4)
    threads = 512 // vector
    width = min(1 << (columns // vector).bit_length() - 1, 32)
    rows_each = math.ceil(summed.numel() / columns / (threads // width))
    grid, full_grid = math.ceil(columns / vector / width), card_threads // threads
    if rows_each < 256 or grid > full_grid:
        return 0
    parts = max(min(math.ceil(full_grid / grid), math.ceil(rows_each / 16)), math.ceil(rows_each / 256))
    return max(_FLOAT, result.element_size()) * columns * parts * width * vector if parts > 1 else 0


def _unreduced_loss(prediction: Tensor, target: Tensor, reduction: int = 1, *_: Any) -> list[int]:
    return [prediction.nbytes] if reduction else []


def _unreduced_loss_of_logits(logits: Tensor, target: Tensor, *rest: Any) -> list[int]:
    """The log-sigmoids are a temporary too. Two optional weights come before the `reduction` argument."""
    return [*_unreduced_loss(logits, target, *rest[2:]), logits.nbytes]


#: Each function takes an operator's arguments, and returns the sizes of the operator's temporary buffers.
_SCRATCH: dict[str, Callable[..., list[int]]] = {
    "mm": lambda left, right, *_: _made_fit_for_cublas(left, right),
    "bmm": lambda left, right, *_: _made_fit_for_cublas(left, right),
    "addmm": lambda _, left, right, *__: _made_fit_for_cublas(left, right),
    "baddbmm": lambda _, left, right, *__: _made_fit_for_cublas(left, right),
    "_softmax": lambda scores, *_: _made_contiguous(scores),
    "_log_softmax": lambda scores, *_: _made_contiguous(scores),
    "_softmax_backward_data": lambda gradient, *_: [gradient.nbytes],
    "_log_softmax_backward_data": lambda gradient, *_: _made_contiguous(gradient),
    "native_layer_norm": lambda features, *_: _made_contiguous(features),
    "native_layer_norm_backward": lambda gradient, features, *_: _made_contiguous(features, gradient),
    "_scaled_dot_product_flash_attention_backward": _flash_backward,
    "_scaled_dot_product_efficient_attention_backward": _efficient_backward,
    "embedding_dense_backward": _embedding_backward,
    "mse_loss": _unreduced_loss,
    "smooth_l1_loss": _unreduced_loss,
    "binary_cross_entropy_with_logits": _unreduced_loss_of_logits,
}


class Scratch:
    """Records the working memory that CUDA's kernels take from the allocator and give back before they return."""

    def __init__(self, run: DryRun, card: CardSpec) -> None:
        self._run, self._history = run, run.history
        self._cublas_workspace = default_workspace(card.capability)
        self._threads_with_workspace: set[bool] = set()
        self._threads = card.multiprocessors * _THREADS.get(card.capability, 1536)

    def take(self, family: str, args: tuple[Any, ...], results: list[Tensor], *, is_backward: bool) -> None:
        """Call this once the results are allocated. `family` is the operator's name without its overload."""
        if family in _MATMULS or (family in _CONVOLUTIONS and not torch.backends.cudnn.enabled):
            self._keep_workspace(is_backward)
        if family in _OVERSIZED_LOSSES and (key := key_of(results[0])) is not None:
            self._history.allocations[key].nbytes = max(args[0].nbytes, results[0].nbytes)
        if family in _REDUCTIONS and results:
            position, numbers = _REDUCTIONS[family]
            dims = args[position] if args[position:] else None
            self._history.borrow(numbers * _partial_sums(args[0], results[0], dims, self._threads))
        elif family == "convolution":
            self._convolve(args[0], args[1], results[0], groups=args[8], is_transposed=args[6], is_backward=False)
        elif family == "convolution_backward":
            self._convolve(args[1], args[2], args[0], groups=args[9], is_transposed=args[7], is_backward=True)
        elif family == "_scaled_dot_product_cudnn_attention_backward":
            self._run.uses_cudnn = True
            # Torch may copy the gradient to the layout of the output.
            copied = self._history.allocate(args[0].nbytes, is_allowance=True)
            self._history.borrow(*_cudnn_backward(*args))
            self._history.release(copied)
        elif family in _SCRATCH:
            self._history.borrow(*_SCRATCH[family](*args))

    def allow_for_fast_path(
        self, query: Tensor, key: Tensor, _value: Tensor, width: int, heads: int, *_: Any, **options: Any
    ) -> None:
        """Adds an allowance for the inference fast path of torch's attention layers, which no dry run can follow.

        With a mask, or a head size that is no multiple of 8, that path has no fused kernel. It then holds up to five
        tensors the size of the attention matrix, and a mask with a byte for each element of that matrix.
        """
        is_taken = (
            torch.backends.mha.get_fastpath_enabled()
            and not (options.get("training", True) or torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"))
            and query is key
            and query.dim() == 3
        )
        has_mask = options.get("attn_mask") is not None or options.get("key_padding_mask") is not None
        if self._history.is_recording and is_taken and (has_mask or width // heads % 8):
            self._run.uses_attention_fast_path = True
            length, batch = query.shape[:2]
            elements = batch * heads * length * length
            self._history.borrow(3 * query.nbytes, elements, *[elements * query.element_size()] * 5, is_allowance=True)

    def _keep_workspace(self, is_backward: bool) -> None:
        """cuBLAS keeps a workspace for each thread, and on CUDA backward has a thread of its own."""
        if is_backward not in self._threads_with_workspace:
            self._threads_with_workspace.add(is_backward)
            self._history.allocate(self._cublas_workspace, owner="", is_sharded=False, is_workspace=True)

    def _convolve(
        self, image: Tensor, weight: Tensor, output: Tensor, *, groups: int, is_transposed: bool, is_backward: bool
    ) -> None:
        is_channels_last = image.dim() > 3 and (image.stride(1) == 1 or weight.stride(1) == 1 < weight.stride(-1))
        copies = [] if is_channels_last and torch.backends.cudnn.enabled else _made_contiguous(image, output)
        if torch.backends.cudnn.enabled:
            # cuDNN picks an algorithm on the card. Tensor cores want channels last, so it may transpose every operand.
            self._run.uses_cudnn = True
            self._history.borrow(*copies)
            self._history.borrow(image.nbytes + weight.nbytes + output.nbytes, is_allowance=True)
        elif groups == 1:  # Torch's own kernel unfolds one sample at a time.
            positions = math.prod((image if is_transposed else output).shape[2:])
            self._history.borrow(*copies, math.prod(weight.shape[1:]) * positions * image.element_size())
        elif groups < image.shape[1]:  # Torch convolves each group separately, and concatenates the results.
            self._history.borrow(*copies, (image if is_backward else output).nbytes)
        else:
            self._history.borrow(*copies)
