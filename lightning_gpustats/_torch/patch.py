"""The one way to patch a function, and callbacks for what torch has no hook for, such as a CUDA graph's replay."""

import contextlib
import functools
import inspect
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, Literal, get_args

import torch

from lightning_gpustats._log import warn_once
from lightning_gpustats._torch import private
from lightning_gpustats._torch.operators import uncompiled

#: Removes a patch or a callback. It is safe to call twice.
Cancel = Callable[[], None]
#: Called with the function that it replaces, followed by the call's own arguments.
Wrapper = Callable[..., Any]

_lock = threading.RLock()
_fork_listeners: dict[object, Callable[[], None]] = {}


class _Patch:
    """Replaces one function for as long as it has wrappers, which may be removed in any order."""

    def __init__(self, owner: Any, attribute: str) -> None:
        self._owner, self._attribute = owner, attribute
        self._own_value = vars(owner).get(attribute)
        self._original = getattr(owner, attribute)
        self._wrappers: dict[object, Wrapper] = {}
        # If `patched` referred to this object, the cycle would keep the owner alive, and that may be a whole Trainer.
        self._call = call = [self._original]

        def patched(*args: Any, **kwargs: Any) -> Any:
            return call[0](*args, **kwargs)

        _skip_frame(patched)
        self._patched: Any = patched
        if isinstance(self._original, type):
            self._patched = _PatchedClass(self._original, patched)
        else:
            functools.update_wrapper(patched, self._original)
            if isinstance(inspect.getattr_static(owner, attribute, None), staticmethod):
                self._patched = staticmethod(patched)
        setattr(owner, attribute, self._patched)

    def add(self, wrapper: Wrapper) -> Cancel:
        key = object()
        self._set_wrappers({**self._wrappers, key: wrapper})
        return functools.partial(self._remove, key)

    def _set_wrappers(self, wrappers: dict[object, Wrapper]) -> None:
        self._wrappers = wrappers
        self._call[0] = functools.reduce(
            lambda inner, outer: functools.partial(outer, inner), wrappers.values(), self._original
        )

    def _remove(self, key: object) -> None:
        with _lock:
            if key not in self._wrappers:
                return
            self._set_wrappers({other: wrapper for other, wrapper in self._wrappers.items() if other is not key})
            if self._wrappers:
                return
            del _patches[id(self._owner), self._attribute]
            # If other code has patched over us, leave its patch. Our function stays underneath, and passes calls on.
            if vars(self._owner).get(self._attribute) is self._patched:
                if self._own_value is None:
                    delattr(self._owner, self._attribute)
                else:
                    setattr(self._owner, self._attribute, self._own_value)


class _PatchedClass:
    """Stands in for a class whose compiled constructor cannot be patched. `isinstance` and attributes still work."""

    def __init__(self, original: type, construct: Callable[..., Any]) -> None:
        self.__wrapped__, self._construct = original, construct

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._construct(*args, **kwargs)

    def __instancecheck__(self, instance: Any) -> bool:
        return isinstance(instance, self.__wrapped__)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)


#: The active patches, by the owner's id and the attribute's name. The owner itself may not be hashable.
_patches: dict[tuple[int, str], _Patch] = {}


def wrap(name: str, wrapper: Wrapper) -> Cancel:
    """Send each call of a function in `private.PATCHED` through `wrapper`. A missing one raises `MissingTorchName`."""
    return wrap_attribute(*private.locate(name), wrapper)


@contextlib.contextmanager
def wrapped(name: str, wrapper: Wrapper) -> Iterator[None]:
    """`wrap` for the length of a `with` block."""
    cancel = wrap(name, wrapper)
    try:
        yield
    finally:
        cancel()


def wrap_attribute(owner: Any, attribute: str, wrapper: Wrapper) -> Cancel:
    """Like `wrap`, for any attribute of a module, class or instance. `writers.py` needs it for its own table."""
    _skip_frame(wrapper)
    with _lock:
        if (key := (id(owner), attribute)) not in _patches:
            _patches[key] = _Patch(owner, attribute)
        return _patches[key].add(wrapper)


def _skip_frame(function: Callable[..., Any]) -> None:
    """Makes the compiler skip this function's own frame, but still compile the user's code that it calls."""
    if private.skip_code is not None and hasattr(function, "__code__"):
        private.skip_code(function.__code__)


def before_call(name: str, listener: Callable[..., None]) -> Cancel:
    """Give `listener`, which must not raise, the positional arguments of each call of a function in `PATCHED`."""
    announce = uncompiled(lambda args: listener(*args))

    def announce_and_call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        announce(args)
        return function(*args, **kwargs)

    try:
        return wrap(name, announce_and_call)
    except private.MissingTorchName as error:
        warn_once(f"torch:{name}", f"{error} Everything else goes on.")
        return lambda: None


def before_compiling(listener: Callable[[], None]) -> Cancel:
    """Call `listener` whenever the compiler is about to read a function."""
    callbacks = private.compiler_callbacks
    if callbacks is None:
        return lambda: None

    def announce(cause: object = None) -> None:
        # A newer torch also calls back as it records a CUDA graph, which runs the step's own operators.
        if "CUDAGRAPH" not in str(getattr(cause, "callback_trigger", "")):
            listener()

    callbacks.register_start_callback(announce)
    # The compiler may be iterating over the old list, and `torch.compiler.reset` may have emptied it.
    return lambda: setattr(callbacks, "start_callbacks", [c for c in callbacks.start_callbacks if c is not announce])


def on_audit_event(listener: Callable[[str, tuple[Any, ...]], None]) -> Cancel:
    """Send every audit event to `listener`. If there are several, only the latest is called."""
    return wrap_attribute(_audit_hook(), "__call__", lambda _, event, args: listener(event, args))


@functools.cache
def _audit_hook() -> type:
    """Python cannot remove an audit hook, so it stays.

    With no listener it is built in: Python may switch threads in any bytecode, even while the sampler holds a frame.
    """
    hook = type("AuditHook", (), {"__call__": staticmethod({}.get)})
    sys.addaudithook(hook())
    return hook


def before_fork(listener: Callable[[], None]) -> Cancel:
    """Call `listener` before each fork. A forked loader worker would otherwise inherit a running profiler for good."""
    _fork_listeners[key := object()] = listener

    def cancel() -> None:
        _fork_listeners.pop(key, None)

    return cancel


def _announce_fork() -> None:
    for listener in list(_fork_listeners.values()):
        listener()


if hasattr(os, "register_at_fork"):  # One handler serves all listeners, since Python cannot unregister a handler.
    # A child could never patch again if another thread held the lock as it was forked.
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
    os.register_at_fork(before=_announce_fork)


GraphAction = Literal["capture_begin", "capture_end", "replay"]


class GraphWatch:
    """Notices CUDA graphs being captured and replayed. A replay runs no operator and allocates nothing."""

    def __init__(
        self, device: torch.device, listener: Callable[[GraphAction, torch.cuda.CUDAGraph], None] | None = None
    ) -> None:
        self._device = device
        self._listener = listener
        self._captured: set[int] = set()
        self._cancels: list[Cancel] = []
        #: Whether a graph was replayed that had been captured before the watch began.
        self.replayed_older = False

    @property
    def has_captured(self) -> bool:
        return bool(self._captured)

    def start(self) -> None:
        for action in get_args(GraphAction) if self._device.type == "cuda" else ():
            self._cancels.append(before_call(action, functools.partial(self._heard, action)))

    def stop(self) -> None:
        while self._cancels:
            self._cancels.pop()()

    def _heard(self, action: GraphAction, graph: torch.cuda.CUDAGraph, *_: object) -> None:
        if action == "capture_begin":
            self._captured.add(id(graph))
        elif action == "replay" and id(graph) not in self._captured:
            self.replayed_older = True
        if self._listener is not None:
            self._listener(action, graph)
