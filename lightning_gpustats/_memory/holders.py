"""Finds how much memory each of the user's attributes and variables keeps alive, with any autograd graph behind it.

As in `_core/tensors.py`, only what an object already stores is read, so none of the user's code runs. The result holds
names and sizes. A container's keys may be data, so everything inside a container counts under the container's name.
"""

import functools
import gc
import inspect
import sys
import traceback
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from types import FrameType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch

from lightning_gpustats._core.loop import Loop
from lightning_gpustats._core.stacks import is_users_module, library_file, module_of
from lightning_gpustats._core.tensors import attributes_of, class_attribute, is_a, storages_on
from lightning_gpustats._format.schema import HolderKind
from lightning_gpustats._format.units import round_up
from lightning_gpustats._report.fit import ALIGNMENT
from lightning_gpustats._torch import autograd, private

#: The limits on the objects in one search, and on those under one name, so that a data set cannot use up the search.
MOST_OBJECTS, MOST_OF_ONE_HOLDER = 100_000, 20_000
#: A name stops growing at this many parts, or else each link of a chain would have a name of its own.
_MOST_PARTS = 8
_SCALARS = frozenset({type(None), bool, int, float, str, bytes})
_SEQUENCES = (list, tuple, deque, set, frozenset)
_FunctionCache = type(functools.cache(abs))
#: An optimizer's state grows when layers are unfrozen, which is no leak. The others lead all over the process.
_NOT_SEARCHED = (torch.optim.Optimizer, ModuleType, FrameType)


class Holder(NamedTuple):
    #: Such as "Model.encoder.outputs", or a variable's name.
    name: str
    kind: HolderKind = "attribute"
    #: Where a variable is. A global has no function.
    file: str = ""
    function: str = ""
    #: Whether what lies below gets no name of its own.
    is_final: bool = False

    def attribute(self, name: object) -> "Holder":
        if self.is_final or type(name) is not str or self.name.count(".") + 1 >= _MOST_PARTS:
            return self
        return self if name in private.WRAPPER_ATTRIBUTES else Holder(f"{self.name}.{name}", *self[1:])


_Found = Iterator[tuple[Holder, Any]]


class Holdings(NamedTuple):
    """What each holder keeps. Memory that several keep counts once."""

    nbytes: Counter[Holder]
    #: The part of `nbytes` that only an autograd graph keeps, and that graph's nodes.
    graph_bytes: Counter[Holder]
    nodes: Counter[Holder]
    #: The holders that have more than was counted.
    cut_short: set[Holder]


def find_holdings(loop: Loop, device: torch.device) -> Holdings:
    """Call this between batches, on the training thread."""
    search = _Search(device)
    with private.without_torch_function():
        search.run(_roots(loop))
    return search.holdings


class _Search:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.holdings = Holdings(Counter(), Counter(), Counter(), set())
        #: Objects by their ids. They are kept until the search ends, so that no id is used twice.
        self._seen: dict[int, object] = {}
        self._counted: set[torch.UntypedStorage] = set()
        self._visits: Counter[Holder] = Counter()
        self._graphs: list[tuple[Holder, Any]] = []
        self._saved = autograd.SavedTensors(of_earlier_steps=True)

    def run(self, roots: _Found) -> None:
        waiting = deque(root for root in roots if self._visit(*root))
        while waiting:  # Going breadth first gives each object its shortest name.
            holder, value = waiting.popleft()
            if is_a(value, torch.Tensor):
                self._count(holder, value)
                self._graphs += [(holder, node) for node in autograd.nodes_of(value)]
            elif type(value) is np.ndarray and value.base is None:
                self.holdings.nbytes[holder] += value.nbytes if self._device.type == "cpu" else 0
            else:
                waiting += [part for part in _parts_of(holder, value) if self._visit(*part)]
        # A loss leads to the same graph as the hidden state that it came from. The older tensor is the one to detach.
        for holder, node in sorted(self._graphs, key=lambda graph: autograd.number_of(graph[1])):
            self._follow_graph(holder, node)

    def _visit(self, holder: Holder, value: object) -> bool:
        """Whether the value is new, and within the limits."""
        if type(value) in _SCALARS or id(value) in self._seen:
            return False
        if self._visits[holder] >= MOST_OF_ONE_HOLDER or len(self._seen) >= MOST_OBJECTS:
            self.holdings.cut_short.add(holder)
            return False
        self._seen[id(value)] = value
        self._visits[holder] += 1
        return True

    def _count(self, holder: Holder, tensor: torch.Tensor) -> int:
        unit = ALIGNMENT if self._device.type == "cuda" else 1
        storages = set(storages_on(self._device, (tensor,))) - self._counted
        self._counted |= storages
        nbytes = sum(round_up(storage.nbytes(), unit) for storage in storages)
        self.holdings.nbytes[holder] += nbytes
        return nbytes

    def _follow_graph(self, holder: Holder, root: Any) -> None:
        waiting = [root]
        while waiting:
            if self._visit(holder, node := waiting.pop()):
                self.holdings.nodes[holder] += 1
                # A custom function may keep tensors as attributes of its context, which is the node.
                for saved in (*self._saved.of(node), *attributes_of(node).values()):
                    if is_a(saved, torch.Tensor):
                        self.holdings.graph_bytes[holder] += self._count(holder, saved)
                waiting += [earlier for earlier, _ in node.next_functions]


def _roots(loop: Loop) -> _Found:
    """The model, a Trainer with its callbacks, the locals of any other loop, and the globals of the user's files."""
    model = private.own_children(loop.module).get(private.COMPILED_ORIGINAL, loop.module)
    yield _named_by_class(model)
    yield from map(_named_by_class, loop.holders)
    if loop.kind != "trainer":
        for frame, _ in traceback.walk_stack(sys._getframe()):
            if is_users_module(module_of(frame)) and library_file((code := frame.f_code).co_filename) is None:
                yield from _variables(_locals_of(frame), "variable", code.co_filename, code.co_name)
    for name, module in list(sys.modules.items()):
        if is_users_module(name) and type(module) is ModuleType:
            file = vars(module).get("__file__")
            if name in ("__main__", _module_name(type(model))) or (type(file) is str and not library_file(file)):
                yield from _variables(vars(module), "variable", file or "")


def _locals_of(frame: FrameType) -> dict[str, Any]:
    """A function's variables.

    Before Python 3.13, reading them fills a dict that the frame keeps, and that would keep deleted tensors alive. So we
    empty it again. `locals()` returns the same dict, so a function that may be using it is left alone.
    """
    code = frame.f_code
    if not code.co_flags & inspect.CO_OPTIMIZED or {"locals", "vars", "exec"} & set(code.co_names):
        return {}
    variables = dict(stored := frame.f_locals)
    if type(stored) is dict:
        stored.clear()
    return variables


def _variables(variables: dict[str, Any], kind: HolderKind, file: str, function: str = "") -> _Found:
    for name, value in list(variables.items()):
        if type(name) is str and not name.startswith("__"):
            yield Holder(name, kind, file, function), value


def _named_by_class(value: object) -> tuple[Holder, Any]:
    return Holder(_class_name(type(value))), value


def _class_name(cls: type) -> str:
    return str(vars(type)["__name__"].__get__(cls))


def _module_name(cls: type) -> str:
    name = class_attribute(cls, "__module__")
    return name if type(name) is str else "builtins"


def _parts_of(holder: Holder, value: Any) -> _Found:
    """What an object refers to, each with the holder under which it counts."""
    cls = type(value)
    if (items := _items_of(value)) is not None:
        inside = Holder(*holder[:-1], is_final=True)
        yield from ((inside, item) for item in items)
    elif cls is np.ndarray:
        yield holder, value.base
    elif cls is MethodType:
        yield _named_by_class(value.__self__)
    elif cls is FunctionType:
        code = value.__code__
        if library_file(code.co_filename) is None:
            for name, cell in zip(code.co_freevars, value.__closure__ or (), strict=True):
                variable = Holder(name, "closure", code.co_filename, code.co_name)
                yield from ((variable, content) for content in gc.get_referents(cell))
            yield Holder("a default argument", "closure", code.co_filename, code.co_name), value.__defaults__
    elif issubclass(cls, type):
        if is_users_module(_module_name(value)):
            attributes = list(vars(type)["__dict__"].__get__(value).items())
            yield from ((Holder(_class_name(value)).attribute(name), item) for name, item in attributes)
    elif not (issubclass(cls, _NOT_SEARCHED) or _module_name(cls).startswith("lightning_gpustats")):
        yield from _attributes(holder, value)


def _items_of(value: Any) -> Iterable[Any] | None:
    """The start of a built-in container, or None. It is copied in one go, since another thread may change it."""
    cls = type(value)
    if issubclass(cls, dict):
        return list(islice(dict.values(value), MOST_OF_ONE_HOLDER + 1))
    if issubclass(cls, _SEQUENCES):
        base: Any = next(base for base in _SEQUENCES if issubclass(cls, base))
        return list(islice(base.__iter__(value), MOST_OF_ONE_HOLDER + 1))
    return gc.get_referents(value) if cls is _FunctionCache else None


def _attributes(holder: Holder, value: object) -> _Found:
    cls, attributes = type(value), attributes_of(value)
    if issubclass(cls, torch.nn.Module):
        for table in private.MODULE_TABLES:
            attributes.update(dict.items(entries) if is_a(entries := attributes.pop(table, None), dict) else ())
        if any(_module_name(base) == "torchmetrics.metric" for base in cls.__mro__):
            holder = holder._replace(kind="metric", is_final=True)
    elif Mapping in cls.__mro__:  # Its attributes may be its keys.
        holder = holder._replace(is_final=True)
    for name, item in attributes.items():
        # Most of a module's attributes are flags and empty tables of hooks.
        if type(item) not in _SCALARS and not (is_a(item, dict) and not dict.__len__(item)):
            yield holder.attribute(name), item
    yield from ((holder, base) for base in cls.__mro__[:-1])
