"""Adds the monitors to every Trainer where `GPUSTATS=1` is set. `GPUSTATS=trace-time` adds the time tracer too.

Lightning imports this module for each Trainer in any environment that has us installed, so it imports nothing heavy.
"""

import importlib
import os
import sys

from lightning_gpustats import _log as log

VARIABLE = "GPUSTATS"
TRACE_TIME = "trace-time"

_ON = ("1", "true", "yes", "on", TRACE_TIME)
_OFF = ("", "0", "false", "no", "off")


def monitors_from_environment() -> list[object]:
    """Lightning calls this unguarded and with no arguments: it must not raise, and cannot see the Trainer."""
    setting = os.environ.get(VARIABLE, "").strip().lower()
    if setting not in _ON:
        if setting not in _OFF:
            log.warn_once(
                "variable", f"{VARIABLE} must be 1, 0 or {TRACE_TIME}, not {setting!r}, so no monitors were added."
            )
        return []
    try:
        from lightning_gpustats._core.callback import as_fallback
        from lightning_gpustats._flops.callback import MFUMonitor
        from lightning_gpustats._gpu.callback import GPUStatsMonitor
        from lightning_gpustats._memory.callback import MemoryTracerCallback
        from lightning_gpustats._timing.callback import TimeTracerCallback

        tracers = [TimeTracerCallback()] if setting == TRACE_TIME else []
        monitors = [GPUStatsMonitor(), MFUMonitor(), MemoryTracerCallback(), *tracers]
        # Only the caller's module shows which of Lightning's two import paths the script uses.
        is_standalone = sys._getframe(1).f_globals.get("__name__", "").startswith("lightning_fabric.")
        lightning = importlib.import_module("pytorch_lightning" if is_standalone else "lightning.pytorch")
        return [as_fallback(monitor, lightning.Callback) for monitor in monitors]
    except Exception as error:
        log.warn_of_failure("Monitoring", error)
        return []
