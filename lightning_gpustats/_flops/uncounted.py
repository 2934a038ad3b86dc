"""Notices work that may be heavy and has no formula."""

import functools
import importlib.machinery
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

from lightning_gpustats._core.stacks import is_users_module
from lightning_gpustats._core.tensors import attributes_of, is_a
from lightning_gpustats._flops.arguments import TensorNote
from lightning_gpustats._torch import autograd, patch

_SOUNDS_HEAVY = re.compile(
    r"(^|_)(b?mm|addmm|gemm|matmul|linear|conv(olution|\dd)?|attention|attn|rnn|cdist)(_|$)|lstm_mps"
)
_ONLY_PREPARES = re.compile(r"reorder|flatten_weight|prepack|_search$|^_use_|_choice$")
#: Namespaces in which only an operator that sounds heavy can be.
_FAMILIAR = frozenset(
    {"aten", "prim", "prims", "profiler", "inductor", "torchvision", "fsdp", "_dtensor", "symm_mem", "streams"}
    | {"c10d", "c10d_functional", "_c10d_functional", "_c10d_functional_autograd"}
)
#: The methods that hand a tensor's memory to code outside torch.
_HANDOVERS = frozenset({"data_ptr", "numpy", "to_dlpack", "from_dlpack"})
_KERNEL_LIBRARIES = frozenset({"triton", "cupy", "numba", "cutlass", "tilelang", "warp"})


@functools.cache
def may_be_heavy(name: str) -> bool:
    """Whether `is_heavy` need ever be asked about this operator."""
    namespace, _, short_name = name.partition("::")
    if _ONLY_PREPARES.search(short_name):
        return False
    return namespace not in _FAMILIAR or bool(_SOUNDS_HEAVY.search(short_name))


def is_heavy(name: str, operands: list[TensorNote]) -> bool:
    """By its name, or because it takes two matrices, as any product does."""
    matrices = sum(len(operand.shape) >= 2 for operand in operands)
    return may_be_heavy(name) and (matrices >= 2 or bool(_SOUNDS_HEAVY.search(name.partition("::")[2])))


def watch_triton(listener: Callable[[str], None]) -> patch.Cancel:
    """Call `listener` with the name of each Triton kernel that is launched directly and multiplies matrices."""
    kernel_class = getattr(sys.modules.get("triton.runtime.jit"), "JITFunction", None)
    if kernel_class is None:
        return lambda: None

    def launching(kernel: Any, *_: object) -> None:
        if _multiplies(kernel.fn):
            listener(kernel.fn.__name__)

    return patch.before_call("launch_triton", launching)


@functools.lru_cache(maxsize=1024)
def _multiplies(kernel: FunctionType) -> bool:
    return any(names & {"dot", "dot_scaled"} for names, _ in _code_behind([kernel]))


def direct_kernels(roots: Sequence[Any]) -> set[str]:
    """Each `autograd.Function` in a graph whose code leads out of torch, as to Triton or a C++ extension."""
    return {function.__name__ for function in autograd.functions_in(roots) if _leaves_torch(function)}


@functools.lru_cache(maxsize=1024)
def _leaves_torch(function: Any) -> bool:
    code = _code_behind([function.forward, function.backward])
    return any(names & _HANDOVERS or any(map(_is_foreign_kernel, values)) for names, values in code)


def _code_behind(functions: list[Any]) -> Iterator[tuple[set[str], list[Any]]]:
    """The names that each function uses, with the globals that they stand for. It follows the functions among those."""
    seen = set()
    while functions:
        function = functions.pop()
        if _package_of(type(function)) == "triton":  # A kernel, or a tuner around one.
            functions.append(attributes_of(function).get("fn"))
        if type(function) is not FunctionType or function in seen:
            continue
        seen.add(function)
        functions.append(vars(function).get("__wrapped__"))  # Torch's decorators for autocast wrap the user's code.
        if is_users_module(package := _package_of(function)) and package not in _KERNEL_LIBRARIES:
            names = _names_in(function.__code__)
            values = [function.__globals__.get(name, sys.modules.get(name)) for name in names]
            for module in [value for value in values if is_a(value, ModuleType)]:
                values += [vars(module).get(name) for name in names]
            functions += values
            yield names, values


def _names_in(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names_in(inner) for inner in code.co_consts if type(inner) is CodeType))


def _package_of(thing: Any) -> str:
    return str(thing.__module__).partition(".")[0]


def _is_foreign_kernel(value: Any) -> bool:
    if is_a(value, ModuleType):
        module = vars(value)
        is_native = str(module.get("__file__")).endswith(tuple(importlib.machinery.EXTENSION_SUFFIXES))
        return is_native and _may_hold_kernels(str(module.get("__name__")))
    if type(value) is BuiltinFunctionType:
        return value.__module__ is not None and _may_hold_kernels(value.__module__)
    return _package_of(type(value)) in _KERNEL_LIBRARIES


def _may_hold_kernels(module: str) -> bool:
    """NumPy reaches a tensor only through a handover."""
    return is_users_module(module) and module.partition(".")[0] != "numpy"
