"""Says so when inferred FLOPs cannot be held to 2%, and leaves out those that may be far off."""

from typing import Any

from lightning_gpustats._flops.work import Work
from lightning_gpustats._format.keys import FLOPS_TOLERANCE
from lightning_gpustats._log import warn_once

_WORTH_LOGGING = 0.25
_REMEDY = "Pass MFUMonitor(flops_per_batch=...) for exact figures."


class Accuracy:
    def __init__(self) -> None:
        self._largest_error = 0.0
        self._windows_left_out = 0

    def admits(self, work: Work, surprise: float) -> bool:
        """Whether a window's FLOPs may be logged. `surprise` is what counts have found wrong in earlier windows."""
        error = work.doubt / work.model
        is_admitted = error <= _WORTH_LOGGING
        if not is_admitted:
            self._windows_left_out += 1
            warn_once(
                "flops:left-out",
                "FLOPs and MFU are left out of some rows: the counted steps do not predict the others to within "
                f"{_WORTH_LOGGING:.0%}, as far as they have been tested. {_REMEDY}",
            )
        self._largest_error = max(self._largest_error, surprise, error if is_admitted else 0.0)
        if self._largest_error > FLOPS_TOLERANCE:
            warn_once(
                "flops:inexact",
                f"FLOPs and MFU may be off by about {self._largest_error:.0%} in some rows: that is how far steps "
                f"that were counted have lain from their prediction so far. The report has the last figure. {_REMEDY}",
            )
        return is_admitted

    def describe(self) -> dict[str, Any]:
        """Fields for run.json. The error is rounded so that it does not change with every window."""
        return {"inference_error": round(self._largest_error, 3), "windows_left_out": self._windows_left_out}
