"""Working memory that CUDA's kernels take from the allocator and give back before they return."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from lightning_gpustats._estimate.card_memory import CardSpec
from lightning_gpustats._estimate.hollow import key_of
from lightning_gpustats._estimate.tape import Tape
from lightning_gpustats._format.units import round_up
from lightning_gpustats._report.allocator import default_workspace

aten = torch.ops.aten

_FLOAT = 4
_PRODUCTS = {aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.mv, aten.addmv, aten.dot}
_CONVOLUTIONS = {aten.convolution, aten.convolution_backward}
#: These losses allocate a value for each element, and shrink that tensor to a scalar that keeps all of its storage.
_OVERSIZED_LOSSES = {aten.mse_loss, aten.smooth_l1_loss, aten.binary_cross_entropy}
#: For each reduction, the position of its dimensions among its arguments, and how many numbers a running total holds.
_REDUCTIONS = {
    **dict.fromkeys((aten.sum, aten.mean, aten.amax, aten.amin), (1, 1)),
    **dict.fromkeys((aten.var, aten.std, aten.var_mean, aten.std_mean), (1, 4)),
    aten.linalg_vector_norm: (2, 1),
}
#: How many threads a multiprocessor runs at once, by compute capability. The others run 1,536.
_THREADS = {(7, 0): 2048, (7, 5): 1024, (8, 0): 2048, (9, 0): 2048, (10, 0): 2048}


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
    """Where queries share keys and values, the gradients of both are first made for every head."""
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
    """One workspace has the sums of rows and the queries' gradient, both in fp32. See cudnn-frontend's SDPA node."""
    sums = query.numel() // query.shape[-1] * (1 + query.shape[-1]) * _FLOAT
    return [sums + sum(_for_shared_heads(key, query.shape[1]))]


def _embedding_backward(gradient: Tensor, indices: Tensor, rows: int, *_: Any) -> list[int]:
    count = indices.numel()
    if count <= 3072:  # So few are added one by one. More are sorted, and summed ten at a time.
        return _made_contiguous(gradient)
    partial_sums = (count // 10 + min(count, rows)) * gradient.shape[-1] * _FLOAT
    return [*_made_contiguous(gradient), 3 * indices.nbytes, partial_sums]


def _partial_sums(summed: Tensor, result: Tensor, dims: list[int] | None, card_threads: int) -> int:
    """A sum over many rows, such as a bias's gradient, is staged in memory. See ATen/native/cuda/Reduce.cuh."""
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
    """Its log-sigmoids are a temporary too. Two optional weights come before its `reduction`."""
    return [*_unreduced_loss(logits, target, *rest[2:]), logits.nbytes]


_SCRATCH: dict[Any, Callable[..., list[int]]] = {
    aten.mm: lambda left, right, *_: _made_fit_for_cublas(left, right),
    aten.bmm: lambda left, right, *_: _made_fit_for_cublas(left, right),
    aten.addmm: lambda _, left, right, *__: _made_fit_for_cublas(left, right),
    aten.baddbmm: lambda _, left, right, *__: _made_fit_for_cublas(left, right),
    aten._softmax: lambda scores, *_: _made_contiguous(scores),
    aten._log_softmax: lambda scores, *_: _made_contiguous(scores),
    aten._softmax_backward_data: lambda gradient, *_: [gradient.nbytes],
    aten._log_softmax_backward_data: lambda gradient, *_: _made_contiguous(gradient),
    aten.native_layer_norm: lambda features, *_: _made_contiguous(features),
    aten.native_layer_norm_backward: lambda gradient, features, *_: _made_contiguous(features, gradient),
    aten._scaled_dot_product_flash_attention_backward: _flash_backward,
    aten._scaled_dot_product_efficient_attention_backward: _efficient_backward,
    aten.embedding_dense_backward: _embedding_backward,
    aten.mse_loss: _unreduced_loss,
    aten.smooth_l1_loss: _unreduced_loss,
    aten.binary_cross_entropy_with_logits: _unreduced_loss_of_logits,
}


class Scratch:
    def __init__(self, tape: Tape, card: CardSpec) -> None:
        self._tape = tape
        self._cublas_workspace = default_workspace(card.capability)
        self._threads_with_workspace: set[bool] = set()
        self._threads = card.multiprocessors * _THREADS.get(card.capability, 1536)
        self.has_met_cudnn = self.has_met_fast_path = False

    def take(self, operator: Any, args: tuple[Any, ...], results: list[Tensor], *, is_backward: bool) -> None:
        """Call when the results have been allocated."""
        family = operator.overloadpacket
        if family in _PRODUCTS or (family in _CONVOLUTIONS and not torch.backends.cudnn.enabled):
            self._keep_workspace(is_backward)
        if family in _OVERSIZED_LOSSES and (key := key_of(results[0])) is not None:
            self._tape.allocations[key].nbytes = max(args[0].nbytes, results[0].nbytes)
        if family in _REDUCTIONS and results:
            position, numbers = _REDUCTIONS[family]
            dims = args[position] if args[position:] else None
            self._tape.borrow(numbers * _partial_sums(args[0], results[0], dims, self._threads))
        elif family is aten.convolution:
            self._convolve(args[0], args[1], results[0], groups=args[8], is_transposed=args[6], is_backward=False)
        elif family is aten.convolution_backward:
            self._convolve(args[1], args[2], args[0], groups=args[9], is_transposed=args[7], is_backward=True)
        elif family is aten._scaled_dot_product_cudnn_attention_backward:
            self.has_met_cudnn = True
            # Torch may copy the gradient to the layout of the output.
            copied = self._tape.allocate(args[0].nbytes, is_allowance=True)
            self._tape.borrow(*_cudnn_backward(*args))
            self._tape.release(copied)
        elif family in _SCRATCH:
            self._tape.borrow(*_SCRATCH[family](*args))

    def allow_for_fast_path(
        self, query: Tensor, key: Tensor, _value: Tensor, width: int, heads: int, *_: Any, **options: Any
    ) -> None:
        """Outside training, torch's attention layers may take a path of their own, which no rehearsal can follow.

        With a mask or an odd width it has no fused kernel. It then holds up to five tensors the size of the whole
        matrix, and a mask with a byte for each element of that.
        """
        is_taken = (
            torch.backends.mha.get_fastpath_enabled()
            and not (options.get("training", True) or torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"))
            and query is key
            and query.dim() == 3
        )
        has_mask = options.get("attn_mask") is not None or options.get("key_padding_mask") is not None
        if self._tape.is_recording and is_taken and (has_mask or width // heads % 8):
            self.has_met_fast_path = True
            length, batch = query.shape[:2]
            elements = batch * heads * length * length
            self._tape.borrow(3 * query.nbytes, elements, *[elements * query.element_size()] * 5, is_allowance=True)

    def _keep_workspace(self, is_backward: bool) -> None:
        """cuBLAS keeps one for each thread, and on CUDA backward has a thread of its own."""
        if is_backward not in self._threads_with_workspace:
            self._threads_with_workspace.add(is_backward)
            self._tape.allocate(self._cublas_workspace, owner="", is_sharded=False, is_workspace=True)

    def _convolve(
        self, image: Tensor, weight: Tensor, output: Tensor, *, groups: int, is_transposed: bool, is_backward: bool
    ) -> None:
        is_channels_last = image.dim() > 3 and (image.stride(1) == 1 or weight.stride(1) == 1 < weight.stride(-1))
        copies = [] if is_channels_last and torch.backends.cudnn.enabled else _made_contiguous(image, output)
        if torch.backends.cudnn.enabled:
            # cuDNN picks an algorithm on the card. Tensor cores want channels last, so it may transpose every operand.
            self.has_met_cudnn = True
            self._tape.borrow(*copies)
            self._tape.borrow(image.nbytes + weight.nbytes + output.nbytes, is_allowance=True)
        elif groups == 1:  # Torch's own kernel unfolds one sample at a time.
            positions = math.prod((image if is_transposed else output).shape[2:])
            self._tape.borrow(*copies, math.prod(weight.shape[1:]) * positions * image.element_size())
        elif groups < image.shape[1]:  # It convolves each group apart, and joins the results.
            self._tape.borrow(*copies, (image if is_backward else output).nbytes)
        else:
            self._tape.borrow(*copies)
