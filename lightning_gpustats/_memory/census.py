"""Lists the tensors that the model and its optimizers hold."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from lightning_gpustats._core.modules import TracedModule
from lightning_gpustats._core.tensors import storages_on, tensors_in
from lightning_gpustats._memory.ledger import BUFFERS, GRADIENTS, OPTIMIZER, PARAMETERS
from lightning_gpustats._torch import private


class Census:
    """Make it between steps: within one, FSDP puts gathered copies in place of this rank's parameters."""

    def __init__(self, device: torch.device, units: Sequence[TracedModule], optimizers: Sequence[Any]) -> None:
        self.device = device
        self.units = units
        self._optimizers = [inner for optimizer in optimizers for inner in _with_wrapped(optimizer)]
        #: Each unit's parameters by name. A tied one appears in every unit that has it.
        self.by_unit = [dict(unit.named_parameters()) for unit in units]
        found = [parameter for named in self.by_unit for parameter in named.values()]
        found += [p for optimizer in self._optimizers for group in optimizer.param_groups for p in group["params"]]
        self._parameters = list({id(parameter): parameter for parameter in found}.values())

    def everything(self) -> dict[int, list[torch.UntypedStorage]]:
        """Storages by kind, in the order of KINDS. One that is shared comes more than once."""
        buffers = (
            buffer
            for unit in self.units
            for _, member in unit.members
            for buffer in private.own_buffers(member).values()
        )
        states = [state for optimizer in self._optimizers for state in optimizer.state.values()]
        return {
            PARAMETERS: storages_on(self.device, self._parameters),
            BUFFERS: storages_on(self.device, buffers),
            GRADIENTS: self.gradients(),
            OPTIMIZER: storages_on(self.device, tensors_in(states)),
        }

    def gradients(self, units: Iterable[int] | None = None) -> list[torch.UntypedStorage]:
        return storages_on(self.device, map(_gradient_of, self._parameters_of(units)))

    def with_gradients(self, units: Iterable[int] | None = None) -> set[int]:
        """The ids of the parameters that have one now."""
        return {id(parameter) for parameter in self._parameters_of(units) if _gradient_of(parameter) is not None}

    def _parameters_of(self, units: Iterable[int] | None) -> list[torch.Tensor]:
        return self._parameters if units is None else [p for unit in units for p in self.by_unit[unit].values()]


def _gradient_of(parameter: torch.Tensor) -> torch.Tensor | None:
    is_lazy = type(parameter) is not torch.nn.Parameter and torch.nn.parameter.is_lazy(parameter)
    return None if is_lazy or not parameter.is_leaf else parameter.grad


def _with_wrapped(optimizer: Any) -> Iterator[Any]:
    """ZeroRedundancyOptimizer, Lookahead and their like keep the state in an optimizer of their own."""
    yield optimizer
    for inner in vars(optimizer).values():
        if isinstance(inner, torch.optim.Optimizer) and inner is not optimizer:
            yield inner
