"""Torch's operators: their names, and how to keep our own work out of the user's profiler and compiled code."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from lightning_gpustats._torch import private

_Function = TypeVar("_Function", bound=Callable[..., Any])


@contextlib.contextmanager
def own_operators() -> Iterator[None]:
    """Operators run here reach no profiler, observer or dispatch mode."""
    with private.without_dispatch_modes():
        private.show_operators(False)
        try:
            yield
        finally:
            private.show_operators(True)


def uncompiled(function: _Function) -> _Function:
    """`torch.compiler.disable`, with its type."""
    return torch.compiler.disable(function)  # type: ignore[no-any-return]


def name_of(operator: Any) -> str | None:
    """`namespace::name`, without the overload. None for anything that is not an operator."""
    operator = getattr(operator, "_opoverload", operator)
    if getattr(operator, "namespace", None) == "higher_order":
        return f"higher_order::{operator.name()}"
    name = getattr(getattr(operator, "overloadpacket", operator), "_qualified_op_name", None)
    return name if isinstance(name, str) else None


@contextlib.contextmanager
def custom_operators_dispatched() -> Iterator[None]:
    """Send each `torch.library.custom_op` through the dispatcher, as torch did before 2.14.

    From 2.14, torch has a shortcut from Python straight to the same kernel, which no profiler or observer sees.
    """
    with contextlib.ExitStack() as restore:
        for definition in list(private.custom_operators.values()):
            operator = getattr(definition, "_opoverload", None)
            if operator is not None and getattr(operator, "_pyobj_dispatcher", None) is not None:
                operator._enable_pyobj_dispatch(False)
                restore.callback(operator._enable_pyobj_dispatch, True)
        yield
