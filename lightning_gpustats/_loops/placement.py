"""Reads how a model is wrapped, spread over ranks and stored, for loops that have no Lightning strategy to ask."""

import os

import torch
import torch.distributed as dist

from lightning_gpustats._torch import lightning, private

_BITS = {torch.float16: "16", torch.bfloat16: "bf16", torch.float32: "32", torch.float64: "64"}
#: The attribute that holds the model, by the wrapper's class name. A name matches under both of Lightning's imports.
_WRAPPERS = {
    lightning.FABRIC_MODULE: "module",
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "FullyShardedDataParallel": "module",
    "OptimizedModule": private.COMPILED_ORIGINAL,
}


def derives_from(value: object, class_name: str) -> bool:
    return any(ancestor.__name__ == class_name for ancestor in type(value).__mro__)


def unwrapped(model: torch.nn.Module) -> torch.nn.Module:
    for name, attribute in _WRAPPERS.items():
        if derives_from(model, name):
            return unwrapped(getattr(model, attribute))
    return model


def parallel_wrapper_of(model: torch.nn.Module) -> str | None:
    wrappers = (type(module).__name__ for module in model.modules())
    return next((name for name in wrappers if name.endswith("DataParallel")), None)


def _ranks_on_node(world_size: int) -> int | None:
    """None if the job has several ranks and was not started by torchrun."""
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "") if world_size > 1 else "1"
    return int(ranks) if ranks.isdecimal() and 0 < int(ranks) <= world_size else None


def count_nodes(world_size: int) -> int | None:
    return (ranks := _ranks_on_node(world_size)) and world_size // ranks


def devices_of_node(own: torch.device, world_size: int) -> list[torch.device]:
    ranks = _ranks_on_node(world_size) or 1
    has_card_of_its_rank = own.type == "cuda" and str(own.index) == os.environ.get("LOCAL_RANK")
    if has_card_of_its_rank and 1 < ranks <= torch.cuda.device_count():
        return [torch.device("cuda", index) for index in range(ranks)]
    return [own]


def data_parallel_size(model: torch.nn.Module, world_size: int) -> int:
    if isinstance(model, torch.nn.parallel.DistributedDataParallel):
        return dist.get_world_size(model.process_group)
    return max(1, world_size // _tensor_parallel_size(model))


def _tensor_parallel_size(model: torch.nn.Module) -> int:
    """How many ranks split a matrix between them, and so work on one batch.

    FSDP's shards are DTensors too, but each of those ranks has its own batch. FSDP's mesh dimension comes first.
    """
    is_fully_sharded = any(hasattr(type(module), "unshard") for module in model.modules())
    for parameter in model.parameters():
        if hasattr(type(parameter), "placements") and parameter.ndim == 2:  # Stacked experts have more dimensions.
            mesh, placements = parameter.device_mesh, parameter.placements  # type: ignore[attr-defined]
            split = [dim for dim, placement in enumerate(placements) if not placement.is_replicate()]
            if split[is_fully_sharded:] and "dp" not in (mesh.mesh_dim_names or [""] * mesh.ndim)[split[-1]]:
                return int(mesh.size(split[-1]))
    return 1


def main_dtype(model: torch.nn.Module) -> torch.dtype:
    """The floating-point dtype that most weights have, or float32 if there are none."""
    sizes = dict.fromkeys((torch.float32, *_BITS), 0)
    for weight in model.parameters():
        if weight.dtype in sizes and not torch.nn.parameter.is_lazy(weight):
            sizes[weight.dtype] += weight.numel()
    return max(sizes, key=sizes.__getitem__)


def precision_of(weights: torch.dtype, autocast: torch.dtype | None) -> str:
    return f"{_BITS[autocast]}-mixed" if autocast in _BITS and weights == torch.float32 else f"{_BITS[weights]}-true"
