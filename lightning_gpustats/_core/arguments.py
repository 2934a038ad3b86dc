"""Checks for constructor arguments. Each error names the argument."""

import math
import numbers
from collections.abc import Sequence
from typing import Any, TypeVar

_T = TypeVar("_T")


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, numbers.Integral) or value not in (0, 1):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def whole_number(name: str, value: Any, *, minimum: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if int(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {value!r}")
    return int(value)


def positive_number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be positive and finite, not {value!r}")
    return float(value)


def optional_time_limit(name: str, value: Any) -> float | None:
    """Returns None or a positive number. Infinity is allowed, and means no limit."""
    if value is None:
        return None
    return math.inf if isinstance(value, numbers.Real) and value == math.inf else positive_number(name, value)


def listed(value: Any) -> list[Any]:
    """For an argument that takes one object, a sequence of them, or None."""
    if isinstance(value, Sequence) and not isinstance(value, str):
        return list(value)
    return [] if value is None else [value]


def optional_function(name: str, value: _T) -> _T:
    if value is not None and not callable(value):
        raise TypeError(f"{name} must be a function or None, not {value!r}")
    return value
