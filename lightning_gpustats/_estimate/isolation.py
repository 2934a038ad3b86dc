"""Keeps a dry run from leaving anything in the user's process: in globals, caches, generators or the environment."""

import contextlib
import functools
import gc
import io
import logging
import os
import random
import sys
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy
import torch

from lightning_gpustats._core.stacks import is_users_module, library_file
from lightning_gpustats._estimate.files import Guard, read_only, running_guard
from lightning_gpustats._torch import patch

_LIGHTNING_LOGGERS = ("lightning.pytorch", "lightning.fabric", "pytorch_lightning", "lightning_fabric")
#: The limits on the objects in one breadth-first search, and on a container's length. A longer one is taken for data.
_MOST_OBJECTS, _MOST_ITEMS = 50_000, 10_000
_FunctionCache = type(functools.cache(abs))
_LEAVES = (str, bytes, int, float, type(None), torch.Tensor, numpy.ndarray, types.FrameType, types.CodeType)
_FILES = io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom, io.FileIO
_ABSENT = object()


@contextlib.contextmanager
def repeatable() -> Iterator[None]:
    """Seeds the random generators and quiets Lightning for a dry run. Global settings are restored afterwards."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.callback(random.setstate, random.getstate())
        stack.callback(numpy.random.set_state, numpy.random.get_state())
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        stack.callback(_restore_environment, dict(os.environ))
        # A new Trainer resets this flag.
        stack.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
        for logger in map(logging.getLogger, _LIGHTNING_LOGGERS):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        # Lightning's advice, such as that the card is unused, is about the dry run's Trainer and not about the user's.
        stack.callback(patch.wrap("lightning_warns", _unless_estimating))
        stack.callback(patch.wrap("lightning_warns_once", _unless_estimating))
        random.seed(0)
        numpy.random.seed(0)
        torch.default_generator.manual_seed(0)
        yield


def _unless_estimating(warn: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    if running_guard() is None:
        warn(*args, **kwargs)


def _restore_environment(before: dict[str, str]) -> None:
    for name in os.environ.keys() - before.keys():
        del os.environ[name]
    os.environ.update({name: value for name, value in before.items() if os.environ.get(name) != value})


class SharedState:
    """The state that a dry run shares with the user's process: globals, with their caches and open files.

    A fake tensor that a dry run leaves in a cache must be removed. Real training in the same process would find zeros
    there, and the next dry run would not count it. Other changes stay, since other threads may have made them.
    """

    def __init__(self, *given: Any) -> None:
        """`given` is the user's module or builder, and callbacks. Libraries that define its layers are searched too."""
        layers = [layer for item in given if isinstance(item, torch.nn.Module) for layer in item.modules()]
        self._libraries = set(filter(is_users_module, {type(layer).__module__ for layer in layers}))
        self._known = {id(item): item for item in self._reachable(list(sys.modules.values()), {})}
        kinds = *_FILES, getattr(sys.modules.get("sqlite3"), "Connection", ())
        everything = *self._known.values(), *self._reachable(given, self._known)
        #: The files and databases in the globals, or in what was given.
        self.open_files = [item for item in everything if issubclass(type(item), kinds)]
        self._before = [(item, _copy(item)) for item in (sys.modules, *self._known.values()) if _is_container(item)]

    @contextlib.contextmanager
    def protected(self) -> Iterator[Guard]:
        """Blocks writes to the user's files, and on exit removes the fake tensors that were left in globals."""
        with read_only(self.open_files) as guard:
            try:
                yield guard
            finally:
                self._remove_fake_tensors(arrays_too=guard.has_exported)

    def _remove_fake_tensors(self, *, arrays_too: bool) -> None:
        def is_fake(value: Any) -> bool:
            return any(
                _is_fake_tensor(item) or (arrays_too and issubclass(type(item), numpy.ndarray))
                for item in self._reachable([value], self._known)
            )

        for container, before in self._before:
            if type(container) is _FunctionCache:
                if container.cache_info().misses != before and any(map(is_fake, _cached_by(container))):
                    container.cache_clear()
            elif isinstance(before, list):
                for index, value in reversed(list(enumerate(_copy(container)))):
                    if (old := before[index] if index < len(before) else _ABSENT) is not value and is_fake(value):
                        _put_back(container, index, old)
            else:
                for key, value in _copy(container).items():
                    if (old := before.get(key, _ABSENT)) is not value and is_fake(value):
                        _put_back(container, key, old)

    def _reachable(self, roots: Iterable[Any], known: dict[int, Any]) -> Iterator[Any]:
        """Yields what `roots` refer to, skipping `known`. It runs no user code, such as a property or `__getattr__`."""
        seen, waiting, found = {id(sys.modules): sys.modules}, deque(roots), 0
        while waiting and found < _MOST_OBJECTS:
            if (key := id(item := waiting.popleft())) not in seen and key not in known:
                seen[key] = item
                if not self._is_foreign(item):
                    found += 1
                    yield item
                    waiting.extend([part for part in _parts_of(item) if type(part) not in (str, int, float)])

    def _is_foreign(self, item: Any) -> bool:
        """Whether it is a module or a class that belongs to a library, and is therefore not searched."""
        if issubclass(type(item), type):
            item = sys.modules.get(str(type.__getattribute__(item, "__dict__").get("__module__")), sys)
        if not issubclass(type(item), types.ModuleType):
            return False
        names = object.__getattribute__(item, "__dict__")
        name, file = names.get("__name__"), names.get("__file__")
        return not ((isinstance(file, str) and _is_users_file(file)) or name == "__main__" or name in self._libraries)


@functools.cache
def _is_users_file(path: str) -> bool:
    """Has its own cache, because each search checks every loaded module, which overflows that of `library_file`."""
    return library_file(path) is None


def _parts_of(item: Any) -> list[Any]:
    kind = type(item)
    if issubclass(kind, _LEAVES):
        return []
    if kind is types.FunctionType:  # Skip `__globals__`, which may lead into a library.
        return [item.__closure__, item.__defaults__, item.__kwdefaults__, item.__dict__]
    if issubclass(kind, type):
        return list(_copy(item).values())
    parts = gc.get_referents(item)
    if kind.__dictoffset__:  # Python makes an instance's `__dict__` lazily, so `get_referents` may miss it.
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
    """The values in a `functools` cache. Its dictionary is unpacked, since a search would skip it as already known."""
    return [list(part.values()) if type(part) is dict else part for part in gc.get_referents(cache)]


def _is_fake_tensor(item: Any) -> bool:
    if not issubclass(type(item), torch.Tensor) or item.layout != torch.strided:
        return False
    with contextlib.suppress(RuntimeError, ValueError):  # A lazy or a wrapped tensor has no storage.
        return hasattr(item.untyped_storage(), "contents")
    return False
