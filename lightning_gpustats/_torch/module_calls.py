"""Observes calls of modules without putting a hook on any of them.

Hooks change how a model behaves. Quantization copies them, TorchScript compiles them, compiled code guards on global
hooks, and TransformerEncoderLayer leaves its fused kernel if it finds any. So we use the attribute that
`Module.compile` sets, here called the slot: `Module.__call__` goes through it, and none of those features looks at it.
"""

import sys
import threading
from collections.abc import Callable, Iterable
from typing import Any, Protocol

from torch import nn

from lightning_gpustats._torch import private
from lightning_gpustats._torch.operators import uncompiled
from lightning_gpustats._torch.threads import lend_stack_room

_SLOT = "_compiled_call_impl"
#: An observed call takes more stack than a plain one. Calls that are nested deeper than this are not observed, which
#: bounds the cost for a recursive model.
DEEPEST_CALL = 64


class CallListener(Protocol):
    """Both methods run inside the user's step. The compiler skips them, and they raise only the user's own errors."""

    def module_entered(self, module: nn.Module, args: tuple[Any, ...]) -> None: ...

    def module_left(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: object) -> None:
        """Also called after an exception, with an output of None."""


def can_watch_calls() -> bool:
    return None not in (private.call_module, private.choose_module_call, private.skip_code)


def watch_calls(modules: Iterable[nn.Module], listener: CallListener) -> Callable[[], None]:
    """Reports the modules' calls to `listener`, and returns a function that stops the reports.

    Calls from compiled code, and calls nested deeper than `DEEPEST_CALL`, are missed.
    """
    if not can_watch_calls():
        return lambda: None
    # The compiler must run this frame as it is, yet still compile what the frame calls.
    private.skip_code(_WatchedCall.__call__.__code__)
    return _Watch(modules, listener).stop


def has_compiled_call(module: nn.Module) -> bool:
    """Whether the user has called `module.compile()`."""
    slot = vars(module).get(_SLOT)
    return (slot.compiled_call if isinstance(slot, _WatchedCall) else slot) is not None


def has_own_call(module: nn.Module) -> bool:
    """Whether the class overrides `__call__`. The compiler traces an override, so it would then guard on our slot."""
    return type(module).__call__ is not nn.Module.__call__ and not isinstance(module, private.CompiledModule)


class _Nesting(threading.local):
    depth = 0


class _Watch:
    """Reports modules' calls to one listener through their `_SLOT`. It detaches during a call at `DEEPEST_CALL`."""

    def __init__(self, modules: Iterable[nn.Module], listener: CallListener) -> None:
        self._modules = list(modules)
        self._listener = listener
        self._slots: list[tuple[nn.Module, _WatchedCall]] = []
        self._nesting = _Nesting()
        self._lock = threading.RLock()
        self._give_room_back = lend_stack_room()
        self._take_slots()

    def stop(self) -> None:
        self._modules = []
        self._leave_slots()
        self._give_room_back()

    @uncompiled
    def entered(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        self._nesting.depth += 1
        if self._nesting.depth >= DEEPEST_CALL:
            self._leave_slots()
        self._listener.module_entered(module, args)

    @uncompiled
    def left(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: object) -> None:
        if self._nesting.depth >= DEEPEST_CALL:
            self._take_slots()
        self._nesting.depth -= 1
        self._listener.module_left(module, args, kwargs, output)

    def _take_slots(self) -> None:
        with self._lock:
            for module in () if self._slots else self._modules:
                slot = vars(module).get(_SLOT)
                if not isinstance(slot, _WatchedCall):
                    slot = vars(module)[_SLOT] = _WatchedCall(module, slot)
                slot.watches += (self,)
                self._slots.append((module, slot))

    def _leave_slots(self) -> None:
        with self._lock:
            while self._slots:
                module, slot = self._slots.pop()
                slot.watches = tuple(other for other in slot.watches if other is not self)
                if not slot.watches and vars(module).get(_SLOT) is slot:
                    del vars(module)[_SLOT]
                    if slot.compiled_call is not None:
                        vars(module)[_SLOT] = slot.compiled_call


class _WatchedCall:
    __slots__ = ("_chooser", "_module", "compiled_call", "watches")

    def __init__(self, module: nn.Module, compiled_call: Callable[..., Any] | None) -> None:
        self._module = module
        self._chooser = private.choose_module_call.__code__
        self.compiled_call = compiled_call
        self.watches: tuple[_Watch, ...] = ()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # A DataParallel replica shares this slot through a copied `__dict__`, so take the module from the caller.
        caller = sys._getframe(1)
        module = caller.f_locals["self"] if caller.f_code is self._chooser else self._module
        entered, output = [], None
        try:
            for watch in self.watches:
                entered.append(watch)
                watch.entered(module, args)
            output = (self.compiled_call or module._call_impl)(*args, **kwargs)
            return output
        finally:
            for watch in entered:
                watch.left(module, args, kwargs, output)

    def __reduce__(self) -> tuple[Any, ...]:
        """Copies and unpickles as None. Torch drops the slot itself, but a class's own `__getstate__` may keep it."""
        return dict.get, ({}, None)
