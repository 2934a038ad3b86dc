"""The private attributes of torch, torchmetrics and Python that only estimates use. Tested on torch 2.5 and 2.14."""

import functools
import io
import multiprocessing
import sys
import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from lightning_gpustats._torch import private


class UncompiledDispatchMode(private.DispatchMode):  # type: ignore[misc, name-defined]
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing is compiled in a dry run, and torch's guard against that costs time at each operator."""
        return False


def decorator_behind(method: Any, module: nn.Module, name: str) -> Callable[[Any], Any] | None:
    """A decorator like the one that made the module's attribute `name`, if `torch.compile` or torchmetrics did."""
    if hasattr(method, "_torchdynamo_orig_callable"):
        return functools.partial(torch.compile, backend="eager")
    return getattr(module, f"_wrap_{name}", None)


def selection_of(policy: Any) -> Callable[[nn.Module], list[nn.Module]] | None:
    """A function that gives the submodules which an FSDP policy picks. None for a policy that is a plain function."""
    return (lambda root: list(policy._run_policy(root, set(), {}))) if hasattr(policy, "_run_policy") else None


def start_method_of(process: Any) -> str:
    """How a `multiprocessing.Process` would start. Asking does not fix the default method for the whole process."""
    chosen: str | None = process._start_method or multiprocessing.get_start_method(allow_none=True)
    return chosen or multiprocessing.get_all_start_methods()[0]


def storages_being_saved() -> list[torch.UntypedStorage]:
    """The storages in the object that `torch.save` was given. Call this from a wrapper of `check_file_to_save`."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    arguments = next(frame for frame in frames if frame.f_globals is vars(torch.serialization)).f_locals
    found: list[torch.UntypedStorage] = []

    class Finder(arguments["pickle_module"].Pickler):  # type: ignore[misc]
        def persistent_id(self, part: Any) -> int | None:
            if not isinstance(part, torch.UntypedStorage | torch.TypedStorage):
                return None
            # A typed storage's `untyped()` gives a deprecation warning.
            found.append(part if isinstance(part, torch.UntypedStorage) else part._untyped_storage)
            return len(found)

    Finder(io.BytesIO(), protocol=arguments["pickle_protocol"]).dump(arguments["obj"])
    return found
