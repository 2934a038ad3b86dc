"""Fake tensors, and copies of the user's module and batch that are made of fake tensors. The originals never change.

A fake tensor here is an ordinary CPU tensor over address space that is never written, and so takes no memory. Reading
one gives zeros. It is not torch's `FakeTensor`, because libraries take other paths for that class than they do in
training, and because code that reads a value fails with it. Each storage carries a `Contents`.
"""

import copy
import mmap
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence
from torch.overrides import TorchFunctionMode

from lightning_gpustats._core.tensors import find
from lightning_gpustats._estimate.record import (
    MOST_BYTES_COMPUTED,
    AllocationHistory,
    LacksValues,
    NoEstimate,
    Provenance,
)
from lightning_gpustats._torch import private
from lightning_gpustats._torch.estimating import decorator_behind
from lightning_gpustats._torch.lightning import attached_trainer

_SMALLEST_MAPPING = 2**16
# Without MAP_NORESERVE, Linux refuses a mapping that is larger than its memory. Python names it only from 3.13.
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)
_MAPPING = {} if sys.platform == "win32" else {"flags": mmap.MAP_PRIVATE | mmap.MAP_ANON | _NO_RESERVE}

#: Larger tensors are rarely computed. Integers get more room, as code mostly reads masks, positions and lengths.
_MOST_KNOWN_INTEGERS = 2**21
_MOST_KNOWN_FLOATS = 2**14


class Contents:
    """Says whether a storage's values are real, and records its release when the storage is freed."""

    __slots__ = ("history", "key", "provenance")

    def __init__(
        self, provenance: Provenance, history: AllocationHistory | None = None, key: int | None = None
    ) -> None:
        """`key` is the storage's allocation in `history`. A storage on the host has none."""
        self.provenance, self.history, self.key = provenance, history, key

    def __del__(self) -> None:
        if self.history is not None:
            self.history.release(self.key)


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> "Layout":
        if tensor.layout != torch.strided:
            raise NotImplementedError("The size of a sparse tensor is data-dependent")
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype)

    @classmethod
    def of_copy(cls, tensor: Tensor) -> "Layout":
        return cls.of(torch.empty_like(tensor, device="meta"))

    @property
    def nbytes(self) -> int:
        if 0 in self.shape:
            return 0
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return (last + 1) * self.dtype.itemsize

    def is_worth_computing(self, provenance: Provenance, *, computes_large: bool = False) -> bool:
        """`computes_large` is for a step whose shapes have been found to need more than small tensors."""
        if provenance == Provenance.UNKNOWN:
            return False
        is_float = self.dtype.is_floating_point or self.dtype.is_complex
        # A constant matrix of floats is usually optimizer state or a buffer for activations, which would fill the host.
        is_bulk = provenance == Provenance.CONSTANT and is_float and len(self.shape) > 1
        if computes_large and provenance <= Provenance.BATCH and not is_bulk:
            return self.nbytes <= MOST_BYTES_COMPUTED
        return self.nbytes <= (_MOST_KNOWN_FLOATS if is_float else _MOST_KNOWN_INTEGERS) * self.dtype.itemsize


def fake_tensor(layout: Layout, contents: Contents) -> Tensor:
    """Call this where no dispatch mode is active."""
    if (nbytes := layout.nbytes) < _SMALLEST_MAPPING:
        storage = torch.zeros(nbytes, dtype=torch.uint8, device="cpu").untyped_storage()
    else:
        storage = torch.frombuffer(mmap.mmap(-1, nbytes, **_MAPPING), dtype=torch.uint8).untyped_storage()
    storage.contents = contents  # type: ignore[attr-defined]
    return torch.empty(0, dtype=layout.dtype, device="cpu").set_(storage, 0, layout.shape, layout.strides)


def contents_of(tensor: Tensor) -> Contents | None:
    """Returns None for a lazy tensor, and for one of the user's real tensors, which must never be written."""
    return None if torch.nn.parameter.is_lazy(tensor) else getattr(tensor.untyped_storage(), "contents", None)


def key_of(tensor: Tensor) -> int | None:
    contents = contents_of(tensor)
    return None if contents is None else contents.key


def _fake_copy(
    tensor: Tensor, provenance: Provenance, layout: Layout | None = None, *, computes_large: bool = False
) -> Tensor:
    """Returns a fake copy, with the values if they are known and few. `layout` may repeat or drop rows."""
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise NoEstimate("Sparse, nested and quantized tensors cannot be modelled.")
    layout, contents = layout or Layout.of_copy(tensor), contents_of(tensor)
    provenance = max(provenance, contents.provenance) if contents else provenance
    if tensor.is_meta or not layout.is_worth_computing(provenance, computes_large=computes_large):
        provenance = Provenance.UNKNOWN
    result = fake_tensor(layout, Contents(provenance))
    if provenance < Provenance.UNKNOWN:
        source = tensor.detach()
        if layout.shape != source.shape:
            source = source[_evenly_picked(len(source), layout.shape[0])]
        result.copy_(source)
    return result


def _evenly_picked(old_size: int, new_size: int) -> Tensor:
    """The samples of a batch that make one of another size. They stay in order, as packing may need sorted lengths."""
    return torch.arange(new_size, device="cpu") * old_size // new_size


def fake_copies(module: nn.Module, callbacks: list[Any]) -> tuple[Any, list[Any]]:
    """Copies the module and the callbacks onto fake tensors, both at once since they may refer to each other."""
    memo: dict[int, Any] = {id(attached_trainer(module)): None}
    members = list(module.modules())
    for member in members:
        for parameter in private.own_parameters(member).values():
            if parameter is not None and id(parameter) not in memo and not nn.parameter.is_lazy(parameter):
                copied = nn.Parameter(_fake_copy(parameter, Provenance.UNKNOWN), parameter.requires_grad)
                vars(copied).update(vars(parameter))
                memo[id(parameter)] = copied
        for value in (*private.own_buffers(member).values(), *vars(member).values()):
            if isinstance(value, Tensor) and id(value) not in memo and not nn.parameter.is_lazy(value):
                memo[id(value)] = _fake_copy(value, Provenance.CONSTANT)
    for member in (*members, *callbacks):
        memo[id(member)] = object.__new__(type(member))
    # Attribute by attribute, so that one which cannot be copied, such as a lock or an open file, is shared instead.
    with _CopyingTensorsWith(lambda one: _fake_copy(one, Provenance.CONSTANT).requires_grad_(one.requires_grad)):
        for member in (*members, *callbacks):
            vars(memo[id(member)]).update({name: _copy_or_share(value, memo) for name, value in vars(member).items()})
    for copied in (memo[id(member)] for member in members):
        _cut_ties_to_the_original(copied, memo)
    return memo[id(module)], [memo[id(callback)] for callback in callbacks]


def _copy_or_share(value: Any, memo: dict[int, Any]) -> Any:
    known = len(memo)
    try:
        return copy.deepcopy(value, memo)
    except Exception:
        for half_copied in list(memo)[known:]:
            del memo[half_copied]
        return copy.copy(value) if type(value) in (list, dict, set) else value


def _cut_ties_to_the_original(copied: nn.Module, memo: dict[int, Any]) -> None:
    """Rebuilds the wrappers of `torch.compile` and torchmetrics, whose closures would call the original module."""
    for name, value in list(vars(copied).items()):
        inner = value
        while callable(inner) and not isinstance(inner, nn.Module) and "__wrapped__" in getattr(inner, "__dict__", ()):
            inner = vars(inner)["__wrapped__"]
            if hasattr(inner, "__self__"):
                break
        if inner is value or id(getattr(inner, "__self__", inner)) not in memo:
            continue
        if (decorate := decorator_behind(value, copied, name)) is not None:
            vars(copied)[name] = decorate(copy.deepcopy(inner, memo))


def map_tensors(function: Callable[[Tensor], Any], batch: Any) -> Any:
    return apply_to_collection(batch, Tensor, function, allow_frozen=True)


def first_dimensions(batch: Any) -> list[int]:
    found: list[int] = []

    def collect(tensor: Tensor) -> Tensor:
        found.extend(tensor.shape[:1] if not tensor.is_nested else ())
        return tensor

    map_tensors(collect, batch)
    return found


def graphs_in(batch: Any) -> int | None:
    """The number of graphs, if it is a batch of PyTorch Geometric's that can be taken apart and collated again."""
    return batch.num_graphs if hasattr(type(batch), "from_data_list") else None


def with_graphs(batch: Any, count: int) -> Any:
    """Returns a real batch of `count` of the batch's graphs. Collating gives each copy nodes and edges of its own."""
    if sum(tensor.nbytes for tensor in _all_tensors(batch)) * count / batch.num_graphs > MOST_BYTES_COMPUTED:
        raise LacksValues("That batch is too large to collate on the host.")
    try:
        graphs = batch.to_data_list()
        return type(batch).from_data_list([graphs[index] for index in _evenly_picked(len(graphs), count).tolist()])
    except Exception as error:
        raise NoEstimate(f"Collating its graphs raised {type(error).__name__}: {error}") from error


def is_ragged(batch: Any) -> bool:
    """Whether it holds a packed sequence or a graph's edges. Its rows are then tokens or nodes, and not samples."""
    tensors = [tensor for tensor in _all_tensors(batch) if tensor.dim() and not tensor.is_nested]
    has_edges = any(tensor.shape[:-1] == (2,) and tensor.dtype in (torch.int64, torch.int32) for tensor in tensors)
    # The token ids of two samples look like edges, but then the first tensor and most others have two rows.
    is_pair = [len(tensor) == 2 for tensor in tensors]
    if has_edges and not (is_pair[0] and 2 * sum(is_pair) > len(is_pair)):
        return True
    return bool(find(batch, lambda part: isinstance(part, PackedSequence)))


def _all_tensors(batch: Any) -> list[Tensor]:
    """Finds the tensors in objects of any class, which only copying can do. The tensors themselves are not copied."""
    found: list[Tensor] = []

    def collect(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    with _CopyingTensorsWith(collect):
        _copy_or_share(batch, {})
    return found


def fake_batch(batch: Any, old_size: int | None, new_size: int | None, *, computes_large: bool) -> Any:
    """Returns a fake copy of the batch, in which each tensor with `old_size` rows has `new_size` rows instead."""

    def resized(tensor: Tensor) -> Tensor:
        layout = None
        if new_size is not None and new_size != old_size and tensor.shape[:1] == (old_size,):
            row = Layout.of_copy(tensor[:1])
            layout = Layout((new_size, *row.shape[1:]), (row.nbytes // row.dtype.itemsize, *row.strides[1:]), row.dtype)
        copied = _fake_copy(tensor, Provenance.BATCH, layout, computes_large=computes_large)
        return copied.requires_grad_(tensor.requires_grad)

    with private.without_torch_function():
        in_collections = map_tensors(resized, batch)
    # Objects other than collections are copied too, since their `to` may work in place, as a PyG graph's does.
    with _CopyingTensorsWith(resized):
        return _copy_or_share(in_collections, {})


class _CopyingTensorsWith(TorchFunctionMode):
    """Makes `copy.deepcopy` call `make_copy` for each tensor. A parameter copies itself through `clone`."""

    def __init__(self, make_copy: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._make_copy = make_copy

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function not in (Tensor.__deepcopy__, Tensor.clone) or args[0].layout != torch.strided:
            return function(*args, **(kwargs or {}))
        with private.without_torch_function():
            return self._make_copy(args[0])
