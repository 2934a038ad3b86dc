"""Checks and unwraps the arguments of `monitor()`. Each error names the argument."""

import os
from collections.abc import Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from lightning_gpustats._core.callback import Monitor
from lightning_gpustats._flops.callback import MFUMonitor
from lightning_gpustats._gpu.callback import GPUStatsMonitor
from lightning_gpustats._memory.callback import MemoryTracerCallback

#: The attribute that holds the model, by the wrapper's class. Names serve both of Lightning's import paths.
_WRAPPERS = {
    "_FabricModule": "module",
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "FullyShardedDataParallel": "module",
    "OptimizedModule": "_orig_mod",
}


def unwrapped_model(model: Any) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module (an nn.ModuleDict for several), not {_kind_of(model)}")
    for name, attribute in _WRAPPERS.items():
        if _is_a(model, name):
            return unwrapped_model(getattr(model, attribute))
    return model


def unwrapped_optimizers(optimizer: Any, model: nn.Module) -> list[Optimizer]:
    optimizers = list(dict.fromkeys(map(_unwrapped_optimizer, _listed(optimizer))))
    owned = {id(parameter) for parameter in model.parameters()}
    trained = (parameter for each in optimizers for group in each.param_groups for parameter in group["params"])
    if optimizers and owned.isdisjoint(map(id, trained)):
        raise ValueError(
            f"optimizer holds none of the parameters of model ({type(unwrapped_model(model)).__name__}). Pass the "
            "model that it trains, and make the optimizer after any wrapper, such as FSDP, has replaced them."
        )
    return optimizers


def _unwrapped_optimizer(optimizer: Any) -> Optimizer:
    """Fabric's wrapper, and others like it, pass `step` on to their `optimizer`, which alone runs the hooks."""
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"optimizer must be a torch.optim.Optimizer, a list of them or None, not {_kind_of(optimizer)}")
    inner = getattr(optimizer, "optimizer", None)
    return _unwrapped_optimizer(inner) if isinstance(inner, Optimizer) and inner is not optimizer else optimizer


def folder(log_dir: Any) -> str | None:
    if log_dir is not None and not isinstance(log_dir, str | os.PathLike):
        raise TypeError(f"log_dir must be a path or None, not {_kind_of(log_dir)}")
    return None if log_dir is None else os.fsdecode(log_dir)


def checked_fabric(fabric: Any) -> Any:
    if fabric is not None and not _is_a(fabric, "Fabric"):
        raise TypeError(f"fabric must be a Fabric or None, not {_kind_of(fabric)}")
    return fabric


def loggers(own: Any, fabric: Any) -> list[Any]:
    """The given loggers, then Fabric's, each once."""
    for logger in _listed(own):
        if isinstance(logger, type) or not callable(getattr(logger, "log_metrics", None)):
            raise TypeError(f"loggers must have a method log_metrics(metrics, step), which {_kind_of(logger)} lacks")
    both = (*_listed(own), *(() if fabric is None else fabric.loggers))
    return list({id(logger): logger for logger in both}.values())


def monitors(callbacks: Any) -> list[Monitor]:
    if callbacks is None:
        return [GPUStatsMonitor(), MFUMonitor(), MemoryTracerCallback()]
    for callback in _listed(callbacks):
        if not isinstance(callback, Monitor):
            raise TypeError(
                f"callbacks must be this package's, such as GPUStatsMonitor(), not {_kind_of(callback)}: "
                "monitor() calls none of Lightning's hooks"
            )
    return list(dict.fromkeys(_listed(callbacks)))


def _listed(value: Any) -> Sequence[Any]:
    return () if value is None else value if isinstance(value, list | tuple) else (value,)


def _is_a(value: object, class_name: str) -> bool:
    return any(ancestor.__name__ == class_name for ancestor in type(value).__mro__)


def _kind_of(value: object) -> str:
    return f"the class {value.__name__}" if isinstance(value, type) else type(value).__name__
