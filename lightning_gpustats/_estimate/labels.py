"""Labels the tape's allocations with their kind, and with the module that they belong to."""

from typing import Any

import torch
from torch import Tensor, nn

from lightning_gpustats._core.modules import users_name
from lightning_gpustats._core.tensors import tensors_in
from lightning_gpustats._estimate.hollow import key_of
from lightning_gpustats._estimate.tape import Tape


class Labels:
    def __init__(self, tape: Tape, root: nn.Module) -> None:
        self._tape = tape
        self._names = {module: users_name(name) for name, module in root.named_modules()}
        #: The class of each module, by its name.
        self.classes = {name: type(module).__name__ for module, name in self._names.items()}
        self._owners = {
            id(parameter): name
            for module, name in reversed(self._names.items())
            for parameter in module.parameters(recurse=False)
        }
        self._parameters = list(root.parameters())
        self._callers: list[str] = []
        self._differentiated: set[nn.Module] = set()
        self._forward_start = 0
        for module in self._names:
            if module is not root and not isinstance(module, torch.jit.ScriptModule):
                module.register_forward_pre_hook(self._enter)
                module.register_forward_hook(self._leave, always_call=True)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Labels":
        """A callback that copies the model copies its hooks."""
        return self

    def _enter(self, module: nn.Module, args: Any) -> None:
        self._callers.append(self._tape.owner)
        self._tape.owner = self._names.get(module, self._tape.owner)

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        if self._callers:
            self._tape.owner = self._callers.pop()
        if module not in self._differentiated and any(tensor.requires_grad for tensor in tensors_in(output)):
            self._differentiated.add(module)

    def is_differentiated(self, block: nn.Module) -> bool:
        """Whether gradients flow through it, so that it keeps activations. Its own weights may be frozen."""
        return not self._differentiated.isdisjoint(block.modules())

    def batch_fetched(self) -> None:
        self._forward_start = self._tape.position

    def backward_started(self) -> None:
        for key in self._tape.kept_since(self._forward_start):
            if (allocation := self._tape.allocations[key]).kind == "temporary" and not allocation.is_workspace:
                allocation.kind = "activations"
        self._forward_start = self._tape.position

    def label_model(self, optimizers: list[Any]) -> None:
        for module, name in self._names.items():
            for buffer in module.buffers(recurse=False):
                self._label(buffer, "buffers", name)
        for parameter in self._parameters:
            owner = self._owners[id(parameter)]
            self._label(parameter.grad, "gradients", owner)
            self._label(parameter, "parameters", owner)
        for optimizer in optimizers:
            for parameter, state in optimizer.state.items():
                for tensor in tensors_in(state):
                    self._label(tensor, "optimizer", self._owners.get(id(parameter), ""))

    def _label(self, tensor: Tensor | None, kind: str, owner: str) -> None:
        if tensor is not None and (key := key_of(tensor)) is not None:
            allocation = self._tape.allocations[key]
            if allocation.kind in ("temporary", "activations"):
                allocation.kind, allocation.owner = kind, owner
