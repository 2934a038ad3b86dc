"""What `torch.compile` has been given, what it has generated, and what it has had to compile again."""

import functools
import os
import re
import sys
from collections import Counter
from pathlib import Path
from types import CodeType
from typing import Any

import torch

from lightning_gpustats._format.schema import Recompilation
from lightning_gpustats._torch import private
from lightning_gpustats._torch.module_calls import has_compiled_call

#: The first of these strings that a generated file contains gives its kind. A Triton template contains `tl.dot(` too.
_KERNEL_MARKS = {
    "triton_tem_": "Inductor's Triton templates",
    "micro_gemm": "Inductor's C++ templates",
    "tl.dot(": "Triton kernels in compiled code",
}


def compiled_graphs() -> int:
    """Graphs compiled so far. A change across a step means that the step compiled."""
    return int(private.compiler_counters["stats"].get("unique_graphs", 0))


def has_compiled_code() -> bool:
    """Whether any code that `torch.compile` produced is alive in this process."""
    return any(code() is not None for code in private.compiled_code.seen)


def generated_matmul_kernels() -> set[str]:
    """The kinds of matmul kernel that compiled code launches itself, as for `max-autotune` or FlexAttention."""
    # Importing Inductor is slow, and even looking for it among the loaded modules takes a millisecond.
    has_inductor = has_compiled_code() and any(name.endswith("inductor.codecache") for name in list(sys.modules))
    modules = getattr(private.generated_code, "modules", ()) if has_inductor else ()
    # Kernels that autotuning rejected are loaded too. Only the module of a whole graph has a `call` function.
    return {kind for module in modules if hasattr(module, "call") and (kind := _kernels_in(module.__file__))}


@functools.cache
def _kernels_in(path: str) -> str | None:
    try:
        source = Path(path).read_text(errors="replace")
    except OSError:
        return None
    return next((kind for mark, kind in _KERNEL_MARKS.items() if mark in source), None)


_MOST_DESCRIBED = 5
_LONGEST_GUARD = 300
_COMPILE_ID = re.compile(r"^[\d/!_-]+: ")


def _guard_failures() -> dict[CodeType, list[Any]]:
    """Each function's failed guards. A recompilation adds one for each compiled version, most recently used first."""
    return dict(private.guard_failures)


class Recompilations:
    def __init__(self) -> None:
        self._failures_seen = {code: len(failures) for code, failures in _guard_failures().items()}
        self._counts: Counter[CodeType] = Counter()
        self._latest_guards: dict[CodeType, str] = {}

    def look(self) -> bool:
        """Call after a batch that compiled. Returns True if a guard has newly failed, which means a recompilation."""
        seen_before, self._failures_seen = self._failures_seen, {}
        found = False
        for code, failures in _guard_failures().items():
            self._failures_seen[code] = len(failures)
            if new := failures[seen_before.get(code, 0) :]:
                found = True
                self._counts[code] += 1
                self._latest_guards[code] = _COMPILE_ID.sub("", str(new[0])).partition("\n")[0][:_LONGEST_GUARD]
        return found

    def describe(self) -> list[Recompilation]:
        """The `recompilations` section of run.json: the functions that were compiled again in the most batches."""
        return [
            Recompilation(function=_name_of(code), count=count, guard=self._latest_guards[code])
            for code, count in self._counts.most_common(_MOST_DESCRIBED)
        ]


def _name_of(code: CodeType) -> str:
    folder, file = os.path.split(code.co_filename)
    if os.path.basename(folder) == "_dynamo":  # The compiler enters torch's own modules through a wrapper.
        return "the forward of a compiled torch.nn module"
    return f"{code.co_name} ({file}:{code.co_firstlineno})"


def is_compiled(module: torch.nn.Module) -> bool:
    """Whether calling the module runs compiled code from the start."""
    if isinstance(module, private.CompiledModule):
        return type(getattr(module, "dynamo_ctx", None)).__name__ != "DisableContext"
    return has_compiled_call(module) or is_compiled_method(module, "forward")


def is_compiled_method(module: torch.nn.Module, name: str) -> bool:
    method = vars(module).get(name) or getattr(type(module), name, None)
    # `torch.compiler.disable` also sets `_torchdynamo_orig_callable`, so that attribute alone proves nothing.
    return hasattr(method, "_torchdynamo_orig_callable") and hasattr(method, "get_compiler_config")
