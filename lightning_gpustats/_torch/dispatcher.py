"""Observes calls of chosen operators at the last dispatch key before their kernels.

`BackendSelect` lies below autograd, autocast, `vmap` and tensor subclasses, so a kernel there gets real local tensors
in their real dtypes. Our kernel passes the arguments on. No other operator is touched, and no dispatch key is changed.

Torch reads its dispatch table with no lock. Adding a kernel is safe beside other threads, but removing one frees what a
call in flight still needs. So our kernels are removed only when no thread can be in torch, and pass calls on till then.
"""

import functools
import os
import sys
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import FrameType
from typing import Any

from lightning_gpustats._torch import autograd, private
from lightning_gpustats._torch.operators import uncompiled
from lightning_gpustats._torch.threads import call_while_others_wait

_KEY = "BackendSelect"


@dataclass(slots=True)
class Call:
    """One call of an operator. Trailing arguments that have their default value are left out."""

    name: str
    #: The dispatcher's handle for the overload.
    operator: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    #: The innermost Python frame that led to the call. None on a thread that torch itself started.
    caller: FrameType | None
    #: The observed call whose kernel made this call, if any.
    outer: "Call | None"
    result: Any = None
    #: The listeners that have already accounted for this call through the calls nested in it.
    explained_to: tuple[object, ...] = ()


#: Runs on the calling thread once a call has returned. It must not raise, or keep a reference to the `Call`.
Listener = Callable[[Call], None]


class _Running(threading.local):
    call: Call | None = None


class _Tap:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._listeners: tuple[Listener, ...] = ()
        self._libraries: dict[str, Any] = {}
        self._running = _Running()
        self._open_calls: set[int] = set()
        #: Whether a thread with no Python frames, as under `torch.jit.fork`, has called an operator. It may again.
        self._has_unseen_thread = False

    def listen(self, listener: Listener) -> None:
        """The listener gets the calls of every operator that anyone has added."""
        with self._lock:
            self._listeners += (listener,)

    def add_operators(self, full_names: Iterable[str]) -> bool:
        """Add a kernel for each of these overloads. True if any is new."""
        with self._lock:
            return sum(map(self._add_kernel, full_names)) > 0

    def stop_listening(self, listener: Listener) -> None:
        with self._lock:
            self._listeners = tuple(other for other in self._listeners if other != listener)

    def is_in_call(self) -> bool:
        return self._running.call is not None

    def withdraw(self) -> bool:
        """Removes our kernels, unless anyone listens or a thread that Python cannot see has called them.

        Returns False if other threads prevent the removal for now, so that the caller can try again later.
        """
        with self._lock:
            if self._listeners or not self._libraries or self._has_unseen_thread:
                return True
            if self._open_calls or not call_while_others_wait([library.reset for library in self._libraries.values()]):
                return False
            self._libraries.clear()
            return True

    def forked(self) -> None:
        """Stops listening in a forked child, such as a loader's worker, which would otherwise record calls for good."""
        self._lock, self._listeners, self._has_unseen_thread = threading.Lock(), (), False
        if not self.is_in_call():
            self._open_calls.clear()
            self.withdraw()

    def _add_kernel(self, full_name: str) -> bool:
        if private.has_kernel(full_name, _KEY):  # We added it earlier, or torch has one, as for `ones`.
            return False
        name, _, overload = full_name.partition(".")
        try:
            operator = private.find_operator(name, overload)
        except RuntimeError:  # A library has a kernel for it, but nothing has defined it.
            return False
        namespace = name.partition("::")[0]
        if namespace not in self._libraries:
            self._libraries[namespace] = private.kernel_library("IMPL", namespace, "")
        key = getattr(private.DispatchKey, _KEY)
        kernel = functools.partial(self._kernel, name, operator, private.keys_below(key))
        self._libraries[namespace].impl(full_name, key, kernel, True)
        return True

    @uncompiled
    def _kernel(self, name: str, operator: Any, keys_below: Any, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        running, open_calls = self._running, self._open_calls
        caller = sys._getframe(1).f_back  # Skip the frame of `uncompiled`.
        # Ignore intra-op threads and autograd's threads: they work only while a Python thread waits for them.
        if caller is None and not open_calls and not autograd.in_backward():
            self._has_unseen_thread = True
        call = Call(name, operator, args, kwargs, caller, running.call)
        try:
            running.call = call
            open_calls.add(id(call))
            call.result = operator.redispatch_boxed(keys & keys_below, *args, **kwargs)
            for listener in self._listeners:
                listener(call)
        finally:
            open_calls.discard(id(call))
            running.call = call.outer
        return call.result


TAP = _Tap()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=TAP.forked)
