"""A loop that Fabric runs, as a `Loop`."""

from typing import Any

import torch

from lightning_gpustats._core import trainer as _strategy
from lightning_gpustats._format.schema import LoopKind
from lightning_gpustats._loops.plain import LoopSettings, PlainLoop


class FabricLoop(PlainLoop):
    """Works with both `lightning.fabric` and `lightning_fabric`, so it checks no class."""

    kind: LoopKind = "fabric"

    def __init__(self, settings: LoopSettings, fabric: Any) -> None:
        self._fabric = fabric
        super().__init__(settings)
        self.lightning_version = _strategy.version_of(fabric)

    def _placement(self) -> tuple[int, int, torch.device]:
        return int(self._fabric.global_rank), int(self._fabric.world_size), self._fabric.device

    @property
    def node_devices(self) -> list[torch.device]:
        return _strategy.node_devices(self._fabric.strategy)

    @property
    def data_parallel_size(self) -> int:
        return _strategy.data_parallel_size(self._fabric.strategy, self.world_size)

    @property
    def precision(self) -> str:
        """Under Fabric's default, the loop may still use autocast or half-precision weights of its own accord."""
        declared = str(getattr(self._fabric.strategy.precision, "precision", "32-true"))
        return super().precision if declared == "32-true" else declared

    @property
    def strategy(self) -> str:
        return type(self._fabric.strategy).__name__

    @property
    def num_nodes(self) -> int:
        return int(getattr(self._fabric.strategy, "num_nodes", 1))
