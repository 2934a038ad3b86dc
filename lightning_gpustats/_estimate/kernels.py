"""The kernels that CUDA would pick, where the CPU picks others that keep different tensors for backward."""

import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from lightning_gpustats._estimate.card_memory import CardSpec

aten = torch.ops.aten

_HALF_TYPES = (torch.float16, torch.bfloat16)
_ALIGNMENT = 8
#: Torch tries cuDNN's attention first on these cards, given a cuDNN later than 9.15.0, as its wheels have from 2.11 on.
#: The rules for it are those of ATen/native/transformers/cuda/sdp_utils.cpp.
_PREFERS_CUDNN = {(9, 0), (10, 0), (10, 3)} if torch.__version__ >= "2.11" else set()
_EFFICIENT_SHARES_HEADS = torch.__version__ >= "2.14"


class Kernels:
    """Each method stands in for an operator. One that returns NotImplemented leaves the call to torch."""

    def __init__(self, card: CardSpec) -> None:
        self._capability = card.capability
        #: Whether cuDNN would have run a recurrent layer.
        self.has_met_recurrence = False

    def by_operator(self) -> dict[str, Callable[..., Any]]:
        return {
            "scaled_dot_product_attention": self._attention,
            "dropout": _dropout,
            "softmax.int": _softmax(aten._softmax),
            "log_softmax.int": _softmax(aten._log_softmax),
            "rms_norm": _rms_norm,
            "one_hot": _one_hot,
            "lstm_cell": _lstm_cell,
            "gru_cell": _gru_cell,
            "lstm.input": self._lstm,
            "gru.input": self._gru,
            **dict.fromkeys(("rnn_tanh.input", "rnn_relu.input"), self._note_recurrence),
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
            attend = aten._scaled_dot_product_cudnn_attention
            return attend(*operands, attn_mask, trains, dropout_p, is_causal, scale=scale)[0]
        if is_fusable and attn_mask is None and self._takes_flash(*operands, dropout_p, is_causal):
            width = query.shape[-1]
            padded = [functional.pad(t, (0, -width % _ALIGNMENT)) if width % _ALIGNMENT else t for t in operands]
            output = aten._scaled_dot_product_flash_attention(*padded, dropout_p, is_causal, scale=scale)[0]
            return output[..., :width] if width % _ALIGNMENT else output
        if is_fusable and self._takes_efficient(*operands):
            if attn_mask is not None:
                length = attn_mask.shape[-1]
                if any(stride % _ALIGNMENT for stride in attn_mask.stride()[:-1]):
                    attn_mask = functional.pad(attn_mask, (0, _ALIGNMENT - length % _ALIGNMENT))[..., :length]
                attn_mask = attn_mask.expand(*query.shape[:3], key.shape[2])
            attend = aten._scaled_dot_product_efficient_attention
            return attend(*operands, attn_mask, trains, dropout_p, is_causal, scale=scale)[0]
        attend = aten._scaled_dot_product_attention_math
        return attend(*operands, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)[0]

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

    def _note_recurrence(self, *_: Any) -> Any:
        self.has_met_recurrence |= torch.backends.cudnn.enabled
        return NotImplemented

    def _lstm(self, inputs: Tensor, start: list[Tensor], *settings: Any) -> Any:
        if start[0].shape[-1] != start[1].shape[-1]:  # With projections, the CPU too goes cell by cell.
            return self._note_recurrence()
        return self._recur(aten.lstm_cell, inputs, start, *settings)

    def _gru(self, inputs: Tensor, start: Tensor, *settings: Any) -> Any:
        return self._recur(
            lambda row, state, *weights: [aten.gru_cell(row, *state, *weights)], inputs, [start], *settings
        )

    def _recur(self, cell: Callable[..., Any], inputs: Tensor, start: list[Tensor], *settings: Any) -> Any:
        """One fused cell after another, as CUDA runs a recurrent layer without cuDNN."""
        parameters, has_biases, layers, dropout, train, is_bidirectional, is_batch_first = settings
        self._note_recurrence()
        directions, each = 1 + is_bidirectional, 4 if has_biases else 2
        sequence = inputs.transpose(0, 1) if is_batch_first else inputs
        ends = []
        for layer in range(layers):
            rows, outputs = sequence.unbind(), []
            for index in range(layer * directions, (layer + 1) * directions):
                state, hidden = [part[index] for part in start], []
                order = -1 if index % directions else 1
                for row in rows[::order]:
                    state = cell(row, state, *parameters[index * each : (index + 1) * each])
                    hidden.append(state[0])
                outputs.append(torch.stack(hidden[::order]))
                ends.append(state)
            sequence = torch.cat(outputs, -1) if is_bidirectional else outputs[0]
            if layer < layers - 1:
                sequence = aten.dropout(sequence, dropout, train)
        return sequence.transpose(0, 1) if is_batch_first else sequence, *map(torch.stack, zip(*ends, strict=True))


def _dropout(features: Tensor, p: float, train: bool) -> Any:
    """The mask takes one byte an element, where the CPU's is as wide as the features."""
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
    """Only the CPU reads the labels, to check them."""
    if num_classes < 0:
        return NotImplemented
    return labels.new_zeros(*labels.shape, num_classes).scatter_(-1, labels.unsqueeze(-1), 1)


def _lstm_cell(row: Tensor, state: list[Tensor], input_weight: Tensor, hidden_weight: Tensor, *biases: Any) -> Any:
    gates = row @ input_weight.t(), state[0] @ hidden_weight.t()
    return tuple(aten._thnn_fused_lstm_cell(*gates, state[1], *biases)[:2])


def _gru_cell(row: Tensor, state: Tensor, input_weight: Tensor, hidden_weight: Tensor, *biases: Any) -> Any:
    return aten._thnn_fused_gru_cell(row @ input_weight.t(), state @ hidden_weight.t(), state, *biases)[0]
