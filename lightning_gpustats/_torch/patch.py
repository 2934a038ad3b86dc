"""Hears that the user's code is about to do something for which torch has no hook, such as starting a profiler."""

import functools
import os
import threading
from collections.abc import Callable
from typing import Any

from lightning_gpustats._log import warn_once
from lightning_gpustats._torch import private
from lightning_gpustats._torch.unseen import uncompiled

#: Ends a subscription. It is safe to call twice.
Cancel = Callable[[], None]

_lock = threading.Lock()
_listeners: dict[tuple[Any, str], list[Callable[..., None]]] = {}
_fork_listeners: list[Callable[[], None]] = []


def before_call(owner: Any, attribute: str, listener: Callable[..., None]) -> Cancel:
    """Call `listener`, which must not raise, with the positional arguments of each call of a function of torch.

    The function is wrapped only while anyone listens, and then runs just as it would have.
    """
    key = (owner, attribute)
    with _lock:
        if key not in _listeners:
            _listeners[key] = []
            setattr(owner, attribute, _announcing(getattr(owner, attribute), _listeners[key]))
        listeners = _listeners[key]
        listeners.append(listener)

    def cancel() -> None:
        with _lock:
            _discard(listeners, listener)
            if not listeners and _listeners.get(key) is listeners:
                del _listeners[key]
                # If someone has wrapped our wrapper since, theirs stays, and ours inside it does nothing.
                if getattr(wrapper := getattr(owner, attribute), "listeners", None) is listeners:
                    setattr(owner, attribute, wrapper.__wrapped__)

    return cancel


def _announcing(function: Callable[..., Any], listeners: list[Callable[..., None]]) -> Callable[..., Any]:
    @uncompiled
    def announce(args: tuple[Any, ...]) -> None:
        for listener in listeners[:]:
            listener(*args)

    @functools.wraps(function)
    def announce_and_call(*args: Any, **kwargs: Any) -> Any:
        announce(args)
        return function(*args, **kwargs)

    # The compiler must skip this frame, as it does torch's own, but not the user's code that the function calls.
    if private.skip_code is not None:
        private.skip_code(announce_and_call.__code__)  # type: ignore[attr-defined]
    announce_and_call.listeners = listeners  # type: ignore[attr-defined]
    return announce_and_call


def before_private_call(name: str, listener: Callable[..., None]) -> Cancel:
    """The same, for one of the names in `private.NAMES`."""
    try:
        return before_call(*private.locate(name), listener)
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
    # A new list, since the compiler may be going through the old one. `torch.compiler.reset` may have emptied it.
    return lambda: setattr(callbacks, "start_callbacks", [c for c in callbacks.start_callbacks if c is not announce])


def before_fork(listener: Callable[[], None]) -> Cancel:
    """A forked process, such as a loader's worker, would keep for life whatever is watching at that moment."""
    _register_at_fork()
    _fork_listeners.append(listener)
    return lambda: _discard(_fork_listeners, listener)


@functools.cache
def _register_at_fork() -> None:
    """Python cannot take such a handler back, so the process gets one, which does nothing without listeners."""

    def announce() -> None:
        for listener in _fork_listeners[:]:
            listener()

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=announce)


def _discard(listeners: list[Any], listener: object) -> None:
    listeners[:] = [other for other in listeners if other is not listener]
