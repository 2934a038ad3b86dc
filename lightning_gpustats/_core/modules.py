"""Module and parameter names as the user wrote them.

The modules that a trace tells apart.
"""

import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from lightning_gpustats._torch import private
from lightning_gpustats._torch.compiler import has_compiled_code, is_compiled, is_compiled_method
from lightning_gpustats._torch.module_calls import has_own_call


def users_name(qualified_name: str) -> str:
    return ".".join(part for part in qualified_name.split(".") if part not in private.WRAPPER_ATTRIBUTES)


ModuleFilter = Callable[[str, nn.Module], bool]

ROOT = 0
NO_MODULE = -1


@dataclass(slots=True, eq=False)
class TracedModule:
    """A module, with whichever of its descendants are compiled with it, wrapped by it or filtered out."""

    name: str
    #: The outermost wrapper, which is what the user's code calls.
    called: nn.Module
    #: The user's own module inside any wrappers.
    module: nn.Module
    parent: int
    compiled: bool
    members: list[tuple[str, nn.Module]] = field(default_factory=list)

    def named_parameters(self) -> Iterator[tuple[str, torch.Tensor]]:
        for prefix, member in self.members:
            for name, parameter in private.own_parameters(member).items():
                if parameter is not None:
                    yield (f"{prefix}.{name}" if prefix else name), parameter


def find_modules(root: nn.Module, keep: ModuleFilter | None) -> list[TracedModule]:
    """Parents come before their children. The root, named after its class, stands for the step's own code."""
    compiled = is_compiled(root) or is_compiled_method(root, "training_step")
    units = [TracedModule(type(root).__name__, root, root, NO_MODULE, compiled)]
    # With only `forward` compiled, `training_step` may still call the children one by one.
    sealed = is_compiled_method(root, "training_step")
    seen: set[int] = set()
    waiting: list[tuple[str, nn.Module, int, bool, bool]] = [("", root, ROOT, sealed, True)]
    while waiting:
        name, module, index, sealed, is_wrapped = waiting.pop()
        if id(module) in seen:  # A shared module keeps its first name.
            continue
        seen.add(id(module))
        compiled = module is not root and is_compiled(module)
        if is_wrapped:
            if units[index].name == name:
                units[index].module = module
                units[index].compiled |= compiled
        elif not sealed and (keep is None or keep(name, _unwrapped(module))):
            units.append(TracedModule(name, module, module, index, compiled))
            index = len(units) - 1
        units[index].members.append((name, module))
        for attribute, child in reversed(private.own_children(module).items()):
            if child is not None:
                wraps = not users_name(attribute)
                child_name = name if wraps else f"{name}.{attribute}" if name else attribute
                waiting.append((child_name, child, index, sealed or compiled, wraps))
    return units


def safe_to_watch(units: Sequence[TracedModule]) -> list[nn.Module]:
    """The modules whose calls can be heard without making compiled code compile again. The root is left out."""
    may_be_guarded = has_compiled_code()
    return [unit.called for unit in units[1:] if unit.compiled or not (may_be_guarded and has_own_call(unit.called))]


def _unwrapped(module: nn.Module) -> nn.Module:
    for attribute, child in private.own_children(module).items():
        if child is not None and not users_name(attribute):
            return _unwrapped(child)
    return module


def model_checksum(model: nn.Module) -> str:
    """Tells models of one class apart by their parameters' names and shapes. It reads no value."""
    shapes = [(name, () if is_lazy(tensor) else tuple(tensor.shape)) for name, tensor in model.named_parameters()]
    return f"{zlib.crc32(ascii(shapes).encode()):08x}"
