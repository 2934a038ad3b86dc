"""The gradients and optimizer state that a model will hold, foreseen before its first step has made them."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch

#: For torch's optimizers, how many tensors of a parameter's size they always keep for it.
_STATE_COPIES = {"SGD": 0, "Adagrad": 1, "ASGD": 1, "RMSprop": 1} | dict.fromkeys(
    ("Adadelta", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "Rprop"), 2
)
#: Each of these settings adds one more.
_SETTINGS_WITH_STATE = ("amsgrad", "centered", "momentum")


class Foreseen(NamedTuple):
    """In bytes. What cannot be foreseen, such as the state of another library's optimizer, is left out."""

    gradients: int = 0
    state: int = 0


def foresee(device: torch.device, optimizers: Iterable[torch.optim.Optimizer]) -> Foreseen:
    gradients: dict[int, int] = {}
    state = 0
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            trained = {id(p): p.nbytes for p in group["params"] if _is_trained_on(device, p)}
            gradients |= trained
            state += _state_copies(type(optimizer), group) * sum(trained.values())
    return Foreseen(sum(gradients.values()), state)


def _is_trained_on(device: torch.device, parameter: torch.Tensor) -> bool:
    return parameter.requires_grad and parameter.device == device and not torch.nn.parameter.is_lazy(parameter)


def _state_copies(kind: type, group: Mapping[str, Any]) -> int:
    if kind.__name__ not in _STATE_COPIES or not kind.__module__.startswith("torch.optim"):
        return 0
    return _STATE_COPIES[kind.__name__] + sum(bool(group.get(setting)) for setting in _SETTINGS_WITH_STATE)
