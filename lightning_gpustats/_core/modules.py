"""The modules of a model that a trace tells apart, under the names that the user gave them."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from lightning_gpustats._torch import private
from lightning_gpustats._torch.compiler import has_compiled_code, is_compiled, is_compiled_method
from lightning_gpustats._torch.module_calls import has_own_call

ModuleFilter = Callable[[str, nn.Module], bool]

#: A module is known by its index in the list from `find_modules`.
ROOT = 0
NO_MODULE = -1


def users_name(qualified_name: str) -> str:
    """The name without the attributes that wrappers such as torch.compile and FSDP put into it."""
    return ".".join(part for part in qualified_name.split(".") if part not in private.WRAPPER_ATTRIBUTES)


@dataclass(slots=True, eq=False)
class TracedModule:
    """One entry of a trace: a module, plus any descendants that are compiled with it, wrapped by it or filtered out."""

    name: str
    #: The outermost wrapper, which is what the user's code calls.
    called: nn.Module
    #: The user's own module inside any wrappers.
    module: nn.Module
    parent: int
    compiled: bool
    #: All the modules that count as this one, each with its name.
    members: list[tuple[str, nn.Module]] = field(default_factory=list)

    def named_parameters(self) -> Iterator[tuple[str, torch.Tensor]]:
        for prefix, member in self.members:
            for name, parameter in private.own_parameters(member).items():
                if parameter is not None:
                    yield (f"{prefix}.{name}" if prefix else name), parameter


def find_modules(root: nn.Module, keep: ModuleFilter | None) -> list[TracedModule]:
    """The modules to trace, parents first. The root is named after its class, and stands for the step's own code."""
    compiled = is_compiled(root) or is_compiled_method(root, "training_step")
    found = [TracedModule(type(root).__name__, root, root, NO_MODULE, compiled)]
    # The children of a sealed module run inside its compiled code, so they are not told apart. The root is not sealed
    # if only its `forward` is compiled, since `training_step` may still call the children one by one.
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
            if found[index].name == name:
                found[index].module = module
                found[index].compiled |= compiled
        elif not sealed and (keep is None or keep(name, _unwrapped(module))):
            found.append(TracedModule(name, module, module, index, compiled))
            index = len(found) - 1
        found[index].members.append((name, module))
        for attribute, child in reversed(private.own_children(module).items()):
            if child is not None:
                wraps = not users_name(attribute)
                child_name = name if wraps else f"{name}.{attribute}" if name else attribute
                waiting.append((child_name, child, index, sealed or compiled, wraps))
    return found


def safe_to_watch(modules: Sequence[TracedModule]) -> list[nn.Module]:
    """The modules that can be hooked without making compiled code compile again. The root is left out."""
    may_be_guarded = has_compiled_code()
    return [one.called for one in modules[1:] if one.compiled or not (may_be_guarded and has_own_call(one.called))]


def _unwrapped(module: nn.Module) -> nn.Module:
    for attribute, child in private.own_children(module).items():
        if child is not None and not users_name(attribute):
            return _unwrapped(child)
    return module


def model_checksum(model: nn.Module) -> str:
    """A checksum of the parameters' names and shapes, which tells models of one class apart. It reads no value."""
    shapes = [(name, () if is_lazy(tensor) else tuple(tensor.shape)) for name, tensor in model.named_parameters()]
    return f"{zlib.crc32(ascii(shapes).encode()):08x}"


def checkpoints_own_layers(model: nn.Module) -> bool:
    """Whether a Hugging Face model has its checkpointing on. The property that says so is deprecated, and warns."""
    return any(vars(module).get("gradient_checkpointing") for module in model.modules())
