"""What the user's code reaches beside the copy of the module: its globals, with the caches and open files in them."""

import contextlib
import functools
import gc
import io
import sys
import types
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import numpy
import torch

from lightning_gpustats._core.stacks import is_users_module, library_file

#: A search goes breadth first, and ends after this many objects. A longer container is a data set, and is not opened.
_MOST_OBJECTS, _MOST_ITEMS = 50_000, 10_000
_FunctionCache = type(functools.cache(abs))
_LEAVES = (str, bytes, int, float, type(None), torch.Tensor, numpy.ndarray, types.FrameType, types.CodeType)
_ABSENT = object()


class SharedState:
    """A record of the globals, by which to take out again the hollow tensors that a rehearsal leaves there.

    Real training in the same process would find zeros in such a cache, and the next rehearsal would not count it.
    Other changes stay, since other threads may have made them.
    """

    def __init__(self, *given: Any) -> None:
        """`given` is what the caller passed. The installed modules that define its layers are searched too."""
        layers = [layer for item in given if isinstance(item, torch.nn.Module) for layer in item.modules()]
        self._libraries = set(filter(is_users_module, {type(layer).__module__ for layer in layers}))
        self._known = {id(item): item for item in self._reachable(list(sys.modules.values()), {})}
        kinds = (
            io.TextIOWrapper,
            io.BufferedWriter,
            io.BufferedRandom,
            io.FileIO,
            getattr(sys.modules.get("sqlite3"), "Connection", ()),
        )
        everything = *self._known.values(), *self._reachable(given, self._known)
        #: The files and databases in the globals, or in what was given.
        self.open_files = [item for item in everything if issubclass(type(item), kinds)]
        self._before = [(item, _copy(item)) for item in (sys.modules, *self._known.values()) if _is_container(item)]

    def take_out_hollow(self, *, arrays_too: bool) -> None:
        def is_hollow(value: Any) -> bool:
            return any(
                _is_hollow_tensor(item) or (arrays_too and issubclass(type(item), numpy.ndarray))
                for item in self._reachable([value], self._known)
            )

        for container, before in self._before:
            if type(container) is _FunctionCache:
                if container.cache_info().misses != before and any(map(is_hollow, _cached_by(container))):
                    container.cache_clear()
            elif isinstance(before, list):
                for index, value in reversed(list(enumerate(_copy(container)))):
                    if (old := before[index] if index < len(before) else _ABSENT) is not value and is_hollow(value):
                        _put_back(container, index, old)
            else:
                for key, value in _copy(container).items():
                    if (old := before.get(key, _ABSENT)) is not value and is_hollow(value):
                        _put_back(container, key, old)

    def _reachable(self, roots: Iterable[Any], known: dict[int, Any]) -> Iterator[Any]:
        """None of the user's code runs here."""
        seen, waiting = {id(sys.modules): sys.modules}, deque(roots)
        while waiting and len(seen) < _MOST_OBJECTS:
            if id(item := waiting.popleft()) not in seen and id(item) not in known and not self._is_foreign(item):
                seen[id(item)] = item
                yield item
                waiting.extend(part for part in _parts_of(item) if type(part) not in (str, int, float))

    def _is_foreign(self, item: Any) -> bool:
        """Whether it is a module or a class of some library's."""
        if issubclass(type(item), type):
            item = sys.modules.get(str(type.__getattribute__(item, "__dict__").get("__module__")), sys)
        if not issubclass(type(item), types.ModuleType):
            return False
        names = object.__getattribute__(item, "__dict__")
        name, file = names.get("__name__"), names.get("__file__")
        is_own = isinstance(file, str) and library_file(file) is None
        return not (is_own or name == "__main__" or name in self._libraries)


def _parts_of(item: Any) -> list[Any]:
    kind = type(item)
    if issubclass(kind, _LEAVES):
        return []
    if kind is types.FunctionType:  # Its globals may be a library's.
        return [item.__closure__, item.__defaults__, item.__kwdefaults__, item.__dict__]
    if issubclass(kind, type):
        return list(_copy(item).values())
    parts = gc.get_referents(item)
    if kind.__dictoffset__:  # Python makes this dictionary only when it is asked for.
        with contextlib.suppress(AttributeError, TypeError):
            parts.append(object.__getattribute__(item, "__dict__"))
    return parts if len(parts) <= _MOST_ITEMS else []


def _is_container(item: Any) -> bool:
    return issubclass(type(item), dict | type) or type(item) in (list, deque, types.CellType, _FunctionCache)


def _copy(container: Any) -> Any:
    kind = type(container)
    if kind is _FunctionCache:
        return container.cache_info().misses
    if kind is types.CellType:
        return dict(zip(["cell_contents"], gc.get_referents(container), strict=False))
    if kind in (list, deque):
        return list(container)
    return dict(type.__getattribute__(container, "__dict__") if issubclass(kind, type) else dict.items(container))


def _put_back(container: Any, key: Any, old: Any) -> None:
    if not issubclass(type(container), dict | list | deque):
        delattr(container, key) if old is _ABSENT else setattr(container, key, old)
    elif old is _ABSENT:
        del container[key]
    else:
        container[key] = old


def _cached_by(cache: Any) -> list[Any]:
    """Its table was found before, and would not be searched again."""
    return [list(part.values()) if type(part) is dict else part for part in gc.get_referents(cache)]


def _is_hollow_tensor(item: Any) -> bool:
    if not issubclass(type(item), torch.Tensor) or item.layout != torch.strided:
        return False
    with contextlib.suppress(RuntimeError, ValueError):  # A lazy or a wrapped tensor has no storage.
        return hasattr(item.untyped_storage(), "contents")
    return False
