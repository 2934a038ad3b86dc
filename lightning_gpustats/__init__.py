"""GPU, memory and MFU monitors for PyTorch Lightning.

    trainer = Trainer(callbacks=[GPUStatsMonitor(), MFUMonitor(), MemoryTracerCallback()])

`monitor` does the same for Fabric and plain loops. `load_report` diagnoses a run from its log folder, and
`estimate_memory` says whether training would fit on a card.
"""

import importlib as _importlib
import typing as _typing

from lightning_gpustats._log import get_log_level, log_to_file, set_log_level

if _typing.TYPE_CHECKING:
    from lightning_gpustats._embeddings.callback import EmbeddingStatsMonitor
    from lightning_gpustats._estimate.estimate import estimate_memory
    from lightning_gpustats._flops.callback import MFUMonitor
    from lightning_gpustats._flops.formulas import register_flop_formula
    from lightning_gpustats._gpu.callback import GPUStatsMonitor
    from lightning_gpustats._loops.monitor import monitor
    from lightning_gpustats._memory.callback import MemoryTracerCallback
    from lightning_gpustats._memory.stats import MemStats
    from lightning_gpustats._report.report import load_report
    from lightning_gpustats._timing.callback import TimeTracerCallback

__version__ = "0.3.0"

__all__ = [
    "EmbeddingStatsMonitor",
    "GPUStatsMonitor",
    "MFUMonitor",
    "MemStats",
    "MemoryTracerCallback",
    "TimeTracerCallback",
    "estimate_memory",
    "get_log_level",
    "load_report",
    "log_to_file",
    "monitor",
    "register_flop_formula",
    "set_log_level",
]

# Imported on first use, so that the report starts without torch.
_HOMES = {
    "estimate_memory": "_estimate.estimate",
    "load_report": "_report.report",
    "monitor": "_loops.monitor",
    "EmbeddingStatsMonitor": "_embeddings.callback",
    "GPUStatsMonitor": "_gpu.callback",
    "MFUMonitor": "_flops.callback",
    "register_flop_formula": "_flops.formulas",
    "MemStats": "_memory.stats",
    "MemoryTracerCallback": "_memory.callback",
    "TimeTracerCallback": "_timing.callback",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(_importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
