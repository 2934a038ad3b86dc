"""Finds the tensors in a batch or a module's output, the memory behind them, and the samples and tokens they hold.

Nothing here reads a value from the device or runs the user's code. A property, a `__getitem__` or a
`__torch_function__` may draw random numbers, load a file or use up an iterator. So only what an object already stores
is read, through the methods of the built-in type. The one exception is a graph batch's `num_graphs`.
"""

import contextlib
import functools
import math
import operator
import re
from collections import Counter, UserDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import GetSetDescriptorType, MemberDescriptorType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import UninitializedBuffer, UninitializedParameter
from torch.nn.utils.rnn import PackedSequence
from torch.overrides import TorchFunctionMode

from lightning_gpustats._format.schema import Loader
from lightning_gpustats._torch import private
from lightning_gpustats._torch.operators import own_operators

#: The keys, indices and field names that lead to a value.
KeyPath = tuple[str | int, ...]
Shapes = tuple[tuple[int, ...], ...]

#: The walk stops at this depth, which also ends any cycle.
_DEEPEST = 8
_SCALARS = frozenset({type(None), bool, int, float, str})
#: A longer list that starts and ends with numbers is taken to hold nothing else, since walking it would be slow.
_LONGEST_MIXED_LIST = 16
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_TOKEN_NAMES = frozenset({"input_ids", "decoder_input_ids", "token_ids", "tokens", "prompt_ids", "completion_ids"})
_NOT_AN_INPUT = re.compile("label|target|mask|position|type")
_ASKS_SHAPE = frozenset({"__get__", "__len__", "size", "numel", "dim"})
_ID_DTYPES = frozenset({torch.int64, torch.int32, torch.int16, torch.uint16, torch.uint32})


# The one walk through nested containers.


def is_a(value: object, classes: type | tuple[type, ...]) -> bool:
    """Like `isinstance`, which would go on to ask the object for its `__class__` and so make a lazy proxy load."""
    return issubclass(type(value), classes)


def bare(tensor: Tensor) -> Any:
    """A `super` proxy that bypasses a subclass's overrides. Read it under `private.without_torch_function`."""
    return super(Tensor, tensor)


def find(value: object, is_wanted: Callable[[Any], bool]) -> list[tuple[KeyPath, Any]]:
    """The wanted items of nested sequences, mappings and dataclasses, in order. A wanted item is not searched."""
    if is_wanted(value):
        return [((), value)]
    found: list[tuple[KeyPath, Any]] = []
    _search(value, (), is_wanted, found)
    return found


def _search(
    container: object, path: KeyPath, is_wanted: Callable[[Any], bool], found: list[tuple[KeyPath, Any]]
) -> None:
    for key, item in items_of(container):
        if type(item) in _SCALARS:
            continue
        if is_wanted(item):
            found.append(((*path, key), item))
        elif len(path) + 1 < _DEEPEST:
            _search(item, (*path, key), is_wanted, found)


def items_of(value: object) -> Iterable[tuple[str | int, Any]]:
    """The items that a container stores, each with its key. Any other object has none."""
    cls = type(value)
    if issubclass(cls, (list, tuple)):
        items = elements_of(value)
        if len(items) > _LONGEST_MIXED_LIST and type(items[0]) is type(items[-1]) in (int, float):
            return ()
        fields = class_attribute(cls, "_fields")
        return zip(fields, items, strict=False) if type(fields) is tuple else enumerate(items)
    if issubclass(cls, Mapping):
        return [(_plain_key(key, position), item) for position, (key, item) in enumerate(_entries_of(value))]
    is_open = class_attribute(cls, "__dataclass_fields__") is not None or _is_graph_batch(value)
    return attributes_of(value).items() if is_open else ()


def elements_of(value: Any) -> list[Any] | tuple[Any, ...]:
    """The elements of a list or a tuple, as a plain list or tuple. Any other object has none."""
    cls = type(value)
    if cls is list or cls is tuple:
        return value  # type: ignore[no-any-return]
    if issubclass(cls, list):
        return list.copy(value)
    return tuple(tuple.__iter__(value)) if issubclass(cls, tuple) else ()


def _entries_of(mapping: Any) -> Iterable[tuple[Any, Any]]:
    """The entries of the dict behind a mapping.

    A mapping of an unknown class that stores anything beside one dict may be a view of a data set, so it has none.
    """
    if is_a(mapping, dict):
        return dict.items(mapping)
    stored = attributes_of(mapping)
    names = ("data",) if is_a(mapping, UserDict) else stored if len(stored) == 1 else private.ENTRY_ATTRIBUTES
    return next((dict.items(stored[name]) for name in names if is_a(stored.get(name), dict)), ())


def _plain_key(key: Any, position: int) -> str | int:
    """The key as a plain str or int, or else its position. Printing or comparing a path must not run a key's code."""
    return str.__str__(key) if is_a(key, str) else key if type(key) is int else position


def attributes_of(value: object) -> dict[str, Any]:
    """What an object keeps in its `__dict__` and its slots."""
    attributes: dict[str, Any] = {}
    cls: type = type(value)
    for name, descriptor in _storage_of(cls):
        with contextlib.suppress(AttributeError):  # A slot may be empty.
            stored = descriptor.__get__(value)
            attributes.update(dict.items(stored) if name == "__dict__" else [(name, stored)])
    return attributes


@functools.lru_cache(maxsize=256)
def _storage_of(cls: type) -> list[tuple[str, Any]]:
    """The built-in descriptors of a class's slots and `__dict__`. None are given for a proxy, which forwards them."""
    if class_attribute(cls, "__class__") is not vars(object)["__class__"]:
        return []
    return [
        (name, descriptor)
        for ancestor in cls.__mro__
        for name, descriptor in vars(ancestor).items()
        if type(descriptor) is MemberDescriptorType or (type(descriptor) is GetSetDescriptorType and name == "__dict__")
    ]


def class_attribute(cls: type, name: str) -> Any:
    for ancestor in cls.__mro__:
        if name in (attributes := vars(ancestor)):
            return attributes[name]
    return None


def _is_tensor(value: object) -> bool:
    return is_a(value, Tensor)


def tensors_in(value: object) -> list[Tensor]:
    return [tensor for _, tensor in find(value, _is_tensor)]


def named_tensors(value: object) -> Iterator[tuple[str, Tensor]]:
    """Each tensor with its dotted path."""
    for keys, tensor in find(value, _is_tensor):
        yield ".".join(map(str, keys)), tensor


# From a tensor to the memory behind it on this rank.


def dense_parts(tensor: Tensor) -> list[Tensor]:
    """The plain tensors that hold a tensor's data, such as a DTensor's shard or a sparse one's indices and values."""
    parts: list[Tensor] = []
    waiting, wrappers = [tensor], set()
    with private.without_torch_function():
        for part in waiting:
            if not _is_wrapper(part):
                parts += [part] if bare(part).layout is torch.strided else _sparse_parts(part)
            elif id(part) not in wrappers:
                wrappers.add(id(part))
                waiting += tensors_in(attributes_of(part))
    return parts


def _is_wrapper(tensor: Tensor) -> bool:
    """Whether the tensor has no data of its own: a wrapper subclass, whose storage points nowhere, or a lazy one."""
    if type(tensor) in _PLAIN_TYPES:
        return False
    if is_a(tensor, (UninitializedParameter, UninitializedBuffer)) or hasattr(type(tensor), "__tensor_flatten__"):
        return True
    try:
        return bare(tensor).layout is torch.strided and not bare(tensor).untyped_storage().data_ptr()
    except RuntimeError:
        return True


def _sparse_parts(tensor: Tensor) -> list[Tensor]:
    sparse = bare(tensor)
    # With autograd on, these calls would add nodes to the user's graph. The user's profiler must not see them either.
    with torch.no_grad(), own_operators():
        if sparse.layout is torch.sparse_coo:
            return [private.sparse_indices(sparse), private.sparse_values(sparse)]
        if sparse.layout in (torch.sparse_csr, torch.sparse_bsr):
            return [sparse.crow_indices(), sparse.col_indices(), sparse.values()]
        if sparse.layout in (torch.sparse_csc, torch.sparse_bsc):
            return [sparse.ccol_indices(), sparse.row_indices(), sparse.values()]
    return []


def storages_on(device: torch.device, tensors: Iterable[Tensor | None]) -> list[torch.UntypedStorage]:
    storages = []
    with private.without_torch_function():
        for part in (bare(part) for tensor in tensors if tensor is not None for part in dense_parts(tensor)):
            if part.device == device:
                try:
                    storages.append(part.untyped_storage())
                except RuntimeError:  # The wrappers of `torch.func` have no storage.
                    continue
    return storages


def own_bytes(device: torch.device, tensor: Tensor) -> int:
    """Bytes of a tensor's own elements. Its storage may hold more, as with FSDP's flat parameters."""
    with private.without_torch_function():
        return sum(part.nbytes for part in map(bare, dense_parts(tensor)) if part.device == device)


# What a batch's shapes say about its samples and tokens.


def shapes_of(batch: Any) -> Shapes:
    """The shape of each array in a batch. A list of strings has its length for a shape."""
    return BatchArrays(batch).shapes


class BatchArrays:
    """A batch's tensors, NumPy arrays, packed sequences and lists of strings, found in one walk for every probe."""

    def __init__(self, batch: Any) -> None:
        self.found = find(_opened(batch), _is_array)
        with private.without_torch_function():
            described = [_shape_and_dtype(array) for _, array in self.found]
        self.shapes: Shapes = tuple([shape for shape, _ in described])
        #: Each array's path and, for a tensor, its dtype.
        self.kinds: list[tuple[KeyPath, torch.dtype | None]] = [
            (path, dtype) for (path, _), (_, dtype) in zip(self.found, described, strict=True)
        ]

    def layout(self) -> object:
        """A value that is equal for batches whose arrays agree in shape, path and dtype, and so have the same sizes."""
        return self.shapes, self.kinds


def _opened(batch: Any) -> Any:
    """Turns a batch of a custom class into its attributes. Not so for objects inside it, which may hold a data set."""
    return batch if is_a(batch, (list, tuple, Tensor, np.ndarray, Mapping)) else attributes_of(batch)


def _is_array(value: Any) -> bool:
    if is_a(value, (Tensor, np.ndarray, PackedSequence)):
        return True
    first = elements_of(value)[:4]
    return bool(first) and all(is_a(item, str) for item in first)


def _shape_and_dtype(array: Any) -> tuple[tuple[Any, ...], torch.dtype | None]:
    """Ragged sequences have their mean length, so that the sizes still multiply to the number of elements."""
    if is_a(array, Tensor):
        tensor = bare(array)
        if tensor.is_nested:
            return (tensor.size(0), tensor.numel() / max(tensor.size(0), 1)), tensor.dtype
        return tuple(tensor.shape), tensor.dtype
    if is_a(array, PackedSequence):
        data, batch_sizes = map(bare, elements_of(array)[:2])
        sequences = batch_sizes.tolist()[0]  # `batch_sizes` is always on the host.
        return (sequences, data.size(0) / sequences, *data.shape[1:]), data.dtype
    return vars(np.ndarray)["shape"].__get__(array) if is_a(array, np.ndarray) else (len(elements_of(array)),), None


class BatchSizes:
    """Counts the samples and the tokens in each batch of a run. Either is None where the batch does not show it."""

    def __init__(self, *, model_embeds_ids: bool) -> None:
        self._model_embeds_ids = model_embeds_ids
        self._has_seen_tokens = False
        #: False once a batch has stated its size or has had no array. The size may then change while the shapes do not.
        self.follow_from_shapes = True
        #: The index, into `ways` in `_samples`, of the way of counting that fits this run. The first batch decides.
        self._way: int | None = None
        self._samples_a_row = 1.0
        self._with_labels: list[int] | None = None

    def of(self, batch: Any, shapes: Shapes, loaders: Sequence[Any] = ()) -> tuple[int | None, int | None]:
        tensors = [
            (position, str(path[-1]) if path else "", dtype in _ID_DTYPES)
            for position, (path, dtype) in enumerate(BatchArrays(batch).kinds)
            if dtype is not None
        ]
        by_name = {name: shapes[position] for position, name, has_ids in tensors if has_ids}
        is_graph = by_name.get("edge_index", ())[:-1] == (2,) or {"ptr", "batch"} <= by_name.keys()
        ids = [shapes[position] for position in self._find_token_ids(tensors, shapes, is_graph)]
        tokens = None
        self.follow_from_shapes &= bool(shapes)
        if ids:
            self._has_seen_tokens = True
            tokens = sum(round(math.prod(shape)) for shape in ids)
        elif self._has_seen_tokens and shapes and not any(len(shapes[at]) > 1 for at, _, has_ids in tensors if has_ids):
            tokens = 0  # This is a batch of another task, such as audio between batches of text.
        for _, graphs in find(batch, _is_graph_batch)[:1]:
            self.follow_from_shapes = False
            try:
                with _HostOnly():
                    return operator.index(graphs["num_graphs"] if type(graphs) is dict else graphs.num_graphs), tokens
            except _WouldWaitError:
                is_graph = True
            except Exception:  # PyTorch Geometric's dense batches raise. Their first dimension is the graphs.
                pass
        if is_graph:  # The rows are nodes. PyTorch Geometric's `ptr` holds each graph's start, and the last one's end.
            return by_name["ptr"][0] - 1 if by_name.get("ptr") else self._labels(tensors, shapes, loaders), tokens
        return self._samples(batch, shapes, ids, loaders), tokens

    def _labels(self, tensors: list[tuple[int, str, bool]], shapes: Shapes, loaders: Sequence[Any]) -> int | None:
        """The rows of a tensor that has one for each graph. The first batch shows which, by the loader's size."""
        rows = {at: shapes[at][0] for at, name, _ in tensors if shapes[at] and name != "edge_index"}
        if self._with_labels is None:
            self._with_labels = [at for at in rows if rows[at] == _stated_size(loaders)]
        return _commonest_length(tuple((rows[at],) for at in self._with_labels if at in rows))

    def _find_token_ids(self, tensors: list[tuple[int, str, bool]], shapes: Shapes, is_graph: bool) -> list[int]:
        named = [position for position, name, has_ids in tensors if has_ids and _names_tokens(name)]
        if any(name == "chosen_labels" for _, name, _ in tensors):  # In ORPO, both answers hold the prompt.
            named = [position for position, name, _ in tensors if position in named and name != "prompt_input_ids"]
        if named or is_graph or not self._model_embeds_ids:
            return named
        for position, name, has_ids in tensors:
            if not _NOT_AN_INPUT.search(name):
                # A single column holds a category of each sample, and no sequence.
                is_sequence = len(shape := shapes[position]) == 2 and (shape[1] > 1 or self._has_seen_tokens)
                return [position] if has_ids and is_sequence else []
        return []

    def _samples(self, batch: Any, shapes: Shapes, ids: list[tuple[int, ...]], loaders: Sequence[Any]) -> int | None:
        """Counts the samples. Only the loader's `batch_size` can reveal a time-first layout or a list of samples."""
        fields = [field for _, field in items_of(_opened(batch))]
        lists = [elements for elements in map(elements_of, fields) if elements]
        usual = ids[0][0] if ids and len(ids[0]) > 1 else _listed_samples(fields, lists) or _commonest_length(shapes)
        after_time = _commonest_length(tuple(shape[1:] or shape for shape in ids or shapes))
        in_each_field = _commonest_length(tuple((len(elements),) for elements in lists))
        ways = [usual, after_time, in_each_field, len(elements_of(batch)) or None]
        if self._way is None:
            stated = _stated_size(loaders)
            self._way = ways.index(stated) if stated and stated in ways else 0
            # Hugging Face's collators may join all the samples into one row, or give each several, as DPO's does.
            if stated and type(loaders[0]) is Loader and usual and (usual == 1 or usual % stated == 0):
                self._way, self._samples_a_row = 0, stated / usual
        return (rows := ways[self._way]) and round(rows * self._samples_a_row)


def _stated_size(loaders: Sequence[Any]) -> int | None:
    size = attributes_of(loaders[0]).get("batch_size") if len(loaders) == 1 else None
    return size if type(size) is int else None


def _is_graph_batch(value: object) -> bool:
    cls = type(value)
    if cls is list or cls is tuple or issubclass(cls, (Tensor, type)):
        return False
    stored = value if cls is dict else attributes_of(value)
    return class_attribute(cls, "num_graphs") is not None or "num_graphs" in stored  # type: ignore[operator]


class _WouldWaitError(Exception):
    """The code needs a value from the device, such as the highest of the nodes' graph indices."""


class _HostOnly(TorchFunctionMode):
    """Lets code ask for any tensor's shape, and do more only with tensors on the host."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function.__name__ not in _ASKS_SHAPE and not all(tensor.is_cpu for tensor in tensors_in((args, kwargs))):
            raise _WouldWaitError
        return function(*args, **(kwargs or {}))


def _names_tokens(name: str) -> bool:
    return name in _TOKEN_NAMES or name.endswith("_input_ids")


def _commonest_length(shapes: Shapes) -> int | None:
    """The first dimension that more than half of the arrays share."""
    lengths = Counter(shape[0] for shape in shapes if shape)
    return next((length for length, arrays in lengths.items() if 2 * arrays > lengths.total()), None)


def _listed_samples(fields: list[Any], lists: list[Any]) -> int | None:
    """The size of a batch that lists its samples one by one, as detection models take images of different sizes.

    A list of tensors could also hold the batches of several loaders, so the number of labels must confirm the size.
    """
    inputs = next((elements for elements in lists if is_a(elements[0], Tensor)), None)
    if inputs is None:
        return None
    labels = [shape[0] for shape in shapes_of([field for field in fields if is_a(field, Tensor)]) if shape]
    labels += [len(elements) for elements in lists if is_a(elements[0], (Mapping, int, str))]
    return len(inputs) if set(labels) == {len(inputs)} else None
