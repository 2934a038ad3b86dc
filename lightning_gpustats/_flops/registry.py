"""Finds an operator's FLOP formula: the user's, then ours, then any that a library gave to torch's own counter."""

import functools
import math
import sys
from collections.abc import Callable
from typing import Any

import torch

from lightning_gpustats._core.tensors import tensors_in
from lightning_gpustats._flops.formulas import FORMULAS, Formula
from lightning_gpustats._flops.work import OperatorFlops
from lightning_gpustats._torch.operators import name_of

#: Takes an operator's formal arguments, the positional and keyword arguments of a call, and its result.
CallCounter = Callable[[list[Any], list[Any], dict[str, Any], Any], OperatorFlops]

_users_formulas: dict[str, Callable[..., float]] = {}
# Asking an operator for its name is slow, and each count goes through torch's whole registry many times.
_remembered_name_of = functools.cache(name_of)


class FormulaError(Exception):
    """A formula has no answer for a call, through no fault in the package."""


def register_flop_formula(operator: Any, formula: Callable[..., float]) -> None:
    """Tell `MFUMonitor` the model FLOPs of an operator, for the whole process. It replaces any earlier formula.

        register_flop_formula("mylib::project", lambda x, weight: 2 * x.numel() * weight.shape[1])

    A backward operator needs a formula of its own. Under spawn, call this at the top level of a module that the
    workers import.

    Args:
        operator: One of `torch.ops`, a `torch.library.custom_op`, or its name, such as `"mylib::attention"`.
        formula: Takes the operator's own arguments and returns its FLOPs, two for each multiply-add. It is called after
            the step, with meta tensors that have shapes and dtypes but no values.
    """
    name = operator if isinstance(operator, str) else name_of(operator)
    if name is None:
        raise TypeError(
            f"operator must be one of torch.ops, a torch.library.custom_op or its name, not {operator!r}. "
            "Wrap a kernel that is called directly in torch.library.custom_op first."
        )
    namespace, _, short_name = name.partition("::")
    if not (namespace.isidentifier() and short_name.isidentifier()):
        raise ValueError(f"operator must be named like 'mylib::attention', not {name!r}")
    if not callable(formula):
        raise TypeError(f"formula must be a function of the operator's arguments, not {formula!r}")
    _users_formulas[name] = formula


def counted_operators() -> set[str]:
    return {*_users_formulas, *FORMULAS, *_torchs_formulas()}


def counter_for(name: str) -> CallCounter | None:
    if users := _users_formulas.get(name):
        return functools.partial(_count_with_outside_formula, lambda *args, out_val, **kwargs: users(*args, **kwargs))
    if ours := FORMULAS.get(name):
        return functools.partial(_count_with_own_formula, ours)
    torchs = _torchs_formulas().get(name)
    return None if torchs is None else functools.partial(_count_with_outside_formula, torchs)


def _torchs_formulas() -> dict[str, Callable[..., float]]:
    # If nothing has imported torch's counter, nothing has registered with it.
    registered = getattr(sys.modules.get("torch.utils.flop_counter"), "flop_registry", {})
    return {name: formula for operator, formula in registered.items() if (name := _remembered_name_of(operator))}


def _count_with_own_formula(
    formula: Formula, parameters: list[Any], args: list[Any], kwargs: dict[str, Any], result: Any
) -> OperatorFlops:
    call = {parameter.name: parameter.default_value for parameter in parameters}
    products = formula(call | dict(zip(call, args, strict=False)) | kwargs, result)
    return products._replace(flops=4 * products.flops) if products.dtype.is_complex else products


def _count_with_outside_formula(
    formula: Callable[..., float], parameters: list[Any], args: list[Any], kwargs: dict[str, Any], result: Any
) -> OperatorFlops:
    try:
        flops = float(formula(*args, **kwargs, out_val=result))
    except Exception as error:
        raise FormulaError(f"raised {type(error).__name__}: {error}") from error
    if not 0 <= flops < math.inf:
        raise FormulaError(f"returned {flops}")
    operands = tensors_in((args, kwargs, result))
    return OperatorFlops(flops, next((t.dtype for t in operands if t.is_floating_point()), torch.int8))
