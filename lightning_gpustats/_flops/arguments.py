"""Notes a call's arguments without keeping its tensors, and rebuilds them later on the meta device."""

import math
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import torch

from lightning_gpustats._core.tensors import bare
from lightning_gpustats._torch import private
from lightning_gpustats._torch.unseen import own_operators

_PLAIN = frozenset({bool, int, float, complex, str, torch.dtype, torch.device, torch.layout, torch.memory_format})
_COMPRESSED = (torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)


class TensorNote(NamedTuple):
    device: torch.device
    dtype: torch.dtype
    #: Of a nested tensor, only the number of its parts.
    shape: tuple[int, ...]
    #: None for a layout that has none.
    strides: tuple[int, ...] | None = None
    #: How many values a sparse tensor stores.
    stored: int | None = None
    #: The shapes of a nested tensor's parts.
    parts: tuple[tuple[int, ...], ...] | None = None


def noted(values: Iterable[Any]) -> tuple[Hashable, ...]:
    """Lists become tuples, and what has no plain value becomes None. Call under `private.without_torch_function`."""
    notes: list[Hashable] = []
    for value in values:
        if issubclass(cls := type(value), torch.Tensor):
            notes.append(_note_of(bare(value)))
        else:
            notes.append(value if cls in _PLAIN else noted(value) if issubclass(cls, (list, tuple)) else None)
    return tuple(notes)


def _note_of(tensor: Any) -> TensorNote:
    """None of these sizes is kept on the device, so reading them waits for nothing."""
    device, dtype, layout = tensor.device, tensor.dtype, tensor.layout
    if private.has_symbolic_sizes(tensor):  # It belongs to a trace, and its sizes cannot be compared or hashed.
        return TensorNote(torch.device("meta"), dtype, ())
    if layout is torch.strided and not tensor.is_nested:
        return TensorNote(device, dtype, tensor.shape, tensor.stride())
    with own_operators():
        if tensor.is_nested:
            parts = tuple(map(tuple, private.nested_sizes(tensor).tolist()))
            return TensorNote(device, dtype, (len(parts),), parts=parts)
        values = (
            private.sparse_values(tensor)
            if layout is torch.sparse_coo
            else tensor.values()
            if layout in _COMPRESSED
            else None
        )
        return TensorNote(device, dtype, tensor.shape, stored=None if values is None else values.numel())


def tensor_notes(value: Any) -> list[TensorNote]:
    if type(value) is TensorNote:
        return [value]
    return [note for item in value for note in tensor_notes(item)] if type(value) is tuple else []


def unnested(value: Any) -> Iterator[Any]:
    """A call on nested tensors as one call for each part, with a batch of one. Any other call as it is."""
    nested = next((note.parts for note in tensor_notes(value) if note.parts), None)
    if nested is None:
        yield value
        return

    def part(item: Any, index: int) -> Any:
        if type(item) is not TensorNote:
            return tuple(part(inner, index) for inner in item) if type(item) is tuple else item
        if item.parts:
            return TensorNote(item.device, item.dtype, (1, *item.parts[index]))
        is_batch = len(item.shape) > 2 and item.shape[0] == len(nested)
        return TensorNote(item.device, item.dtype, (1, *item.shape[1:])) if is_batch else item

    yield from (part(value, index) for index in range(len(nested)))


def rebuilt(value: Any) -> Any:
    """A noted value with meta tensors for its notes. Every sparse layout comes back as COO."""
    if type(value) is not TensorNote:
        return [rebuilt(item) for item in value] if type(value) is tuple else value
    if value.stored is not None:
        indices = torch.empty(len(value.shape), value.stored, dtype=torch.int64, device="meta")
        values = torch.empty(value.stored, dtype=value.dtype, device="meta")
        return torch.sparse_coo_tensor(indices, values, value.shape, device="meta", check_invariants=False)
    strides = value.strides or [math.prod(value.shape[axis + 1 :]) for axis in range(len(value.shape))]
    # Torch cannot make a quantized tensor this way, and these are all integers.
    dtype = torch.uint8 if str(value.dtype).startswith("torch.q") else value.dtype
    return torch.empty_strided(value.shape, strides, dtype=dtype, device="meta")
