"""Figures that the user gives MFUMonitor in place of its own."""

import math
from collections.abc import Callable
from typing import Any

from lightning_gpustats._log import warn_once


class GivenFigure:
    """A user's function of the batch. A fault in it costs its own metrics and one warning."""

    def __init__(self, name: str, function: Callable[[Any], Any]) -> None:
        self._name = name
        self._function = function

    def of(self, batch: Any) -> float | None:
        try:
            answer = self._function(batch)
        except Exception as error:
            self._warn(f"raised {type(error).__name__}: {error}")
            return None
        try:
            if not isinstance(answer, str | bytes | bool) and 0 <= (figure := float(answer)) < math.inf:
                return figure
        except (TypeError, ValueError, RuntimeError, OverflowError):
            pass
        self._warn(f"gave {answer!r:.100}, which is not a count")
        return None

    def _warn(self, fault: str) -> None:
        warn_once(
            f"given:{self._name}", f"MFUMonitor leaves out what depends on {self._name} wherever it fails. It {fault}."
        )
