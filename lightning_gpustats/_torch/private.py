"""Every private name of torch that the package uses, and every function that it patches.

The monitors' names were tested on torch 2.5, 2.8, 2.10 and 2.14, and those of CUDA on 2.11 and 2.14
(`make test-versions`). The names that only estimates use were tested on 2.5 and 2.14.

Any release may drop a name. A monitor then loses the feature that the row names and gives one warning, and an estimate
raises an error. A name is looked up on first use, as in `private.next_node_number`. The other files of `_torch/` use
the private attributes of the objects that they deal with, such as autograd's nodes.
"""

import contextlib
import importlib
import multiprocessing.process
from collections import Counter, defaultdict
from collections.abc import Callable
from operator import attrgetter, methodcaller
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from lightning_gpustats._log import warn_once


class MissingTorchName(Exception):
    """Torch lacks a name that has no substitute. The code that catches this turns the feature off, and warns."""


class _Name(NamedTuple):
    #: As `module:attribute.attribute`.
    path: str
    #: The feature that is lost if the name is missing, as the warning words it.
    feature: str
    #: Returns a stand-in for a missing name. If this is None, looking up a missing name raises `MissingTorchName`.
    substitute: Callable[[], Any] | None = None


def _returning(value: object) -> Callable[[], Callable[..., object]]:
    return lambda: lambda *args, **kwargs: value


def _nothing() -> None:
    return None


_COUNTING = "counting FLOPs"
_TIMING = "timing modules"
_MODULES = "telling modules apart"
_BACKWARD = "naming the module that runs in backward"
_COMPILED = "recognising compiled code"
_CPU_MEMORY = "following the CPU's allocator"
_CUDA_MEMORY = "following the CUDA allocator's history"
_CUDA_GRAPHS = "noticing CUDA graphs"
_ESTIMATE = "estimating memory"
_SPEED = "a few microseconds of each step"

NAMES = {
    # Autograd.
    "next_node_number": _Name("torch._C._autograd:_get_sequence_nr", _BACKWARD, _returning(0)),
    "running_node": _Name("torch._C:_current_autograd_node", _BACKWARD, _returning(None)),
    "running_graph_task": _Name("torch._C:_current_graph_task_id", _BACKWARD, _returning(-1)),
    "run_backward": _Name("torch.autograd.graph:_engine_run_backward", _BACKWARD, _returning(None)),
    "autograd_engine": _Name("torch.autograd:Variable._execution_engine", _BACKWARD),
    # Modules.
    "call_module": _Name("torch.nn:Module._call_impl", _MODULES, _nothing),
    "choose_module_call": _Name("torch.nn:Module._wrapped_call_impl", _MODULES, _nothing),
    "without_torch_function": _Name(
        "torch._C:DisableTorchFunction", "reading tensors past their subclass", lambda: contextlib.nullcontext
    ),
    # The compiler.
    "compiler_counters": _Name("torch._dynamo.utils:counters", _COMPILED, lambda: defaultdict(Counter)),
    "compiled_code": _Name("torch._dynamo.convert_frame:output_codes", _COMPILED, lambda: SimpleNamespace(seen=())),
    "CompiledModule": _Name("torch._dynamo.eval_frame:OptimizedModule", _COMPILED, lambda: type("Missing", (), {})),
    "compiler_callbacks": _Name("torch._dynamo:callback_handler", "noticing that a step compiles", _nothing),
    "guard_failures": _Name("torch._dynamo.utils:guard_failures", "saying why code was compiled again", dict),
    "skip_code": _Name("torch._dynamo.eval_frame:skip_code", _MODULES, _nothing),
    "compiled_autograd": _Name("torch._dynamo.compiled_autograd:", "making way for compiled autograd", _nothing),
    "generated_code": _Name("torch._inductor.codecache:PyCodeCache", "naming Inductor's own kernels", _nothing),
    # Operators.
    "operator_names": _Name("torch._C:_dispatch_get_all_op_names", _COUNTING),
    "find_operator": _Name("torch._C:_dispatch_find_schema_or_throw", _COUNTING),
    "has_kernel": _Name("torch._C:_dispatch_has_kernel_for_dispatch_key", _COUNTING),
    "kernel_library": _Name("torch._C:_dispatch_library", _COUNTING),
    "DispatchKey": _Name("torch._C:DispatchKey", f"{_COUNTING} and {_ESTIMATE}"),
    "keys_below": _Name("torch._C:_dispatch_keyset_full_after", _COUNTING),
    "enter_range": _Name("torch._C._autograd:_record_function_with_args_enter", _TIMING),
    "exit_range": _Name("torch._C._autograd:_record_function_with_args_exit", _TIMING),
    "custom_operators": _Name("torch._library.custom_ops:OPDEFS", "timing custom operators", dict),
    "parse_schema": _Name("torch._C:parse_schema", _COUNTING),
    "show_operators": _Name(
        "torch._C._autograd:_enable_record_function", "hiding our own operators from a profiler", _returning(None)
    ),
    "without_dispatch_modes": _Name(
        "torch._C:_DisableTorchDispatch",
        "hiding our own operators from a dispatch mode",
        lambda: contextlib.nullcontext,
    ),
    "is_transformed": _Name(
        "torch._C._functorch:is_functorch_wrapped_tensor", "counting lookups under torch.func", _returning(False)
    ),
    # The profiler.
    "is_profiling": _Name("torch._C._autograd:_profiler_enabled", "noticing your profiler", _returning(False)),
    "profiler_types": _Name("torch._C._profiler:", _CPU_MEMORY),
    "prepare_profiler": _Name("torch._C._autograd:_prepare_profiler", _CPU_MEMORY),
    "enable_profiler": _Name("torch._C._autograd:_enable_profiler", _CPU_MEMORY),
    "disable_profiler": _Name("torch._C._autograd:_disable_profiler", _CPU_MEMORY),
    # CUDA.
    "CudaEvent": _Name("torch._C:_CudaEventBase", _SPEED, lambda: torch.cuda.Event),
    "is_capturing": _Name(
        "torch._C:_cuda_isCurrentStreamCapturing", _SPEED, lambda: torch.cuda.is_current_stream_capturing
    ),
    "cuda_memory_stats": _Name("torch._C:_cuda_memoryStats", _SPEED, lambda: torch.cuda.memory_stats_as_nested_dict),
    "has_memory_history": _Name("torch._C:_cuda_isHistoryEnabled", _CUDA_MEMORY),
    "record_memory_history": _Name("torch.cuda.memory:_record_memory_history", _CUDA_MEMORY),
    "memory_snapshot": _Name("torch.cuda.memory:_snapshot", _CUDA_MEMORY),
    "attach_oom_observer": _Name(
        "torch._C:_cuda_attach_out_of_memory_observer", "seeing memory at the moment it runs out", _returning(None)
    ),
    "scaled_mm": _Name("torch:_scaled_mm", "measuring the fp8 peak", _nothing),
    # Estimates.
    "DispatchMode": _Name("torch.utils._python_dispatch:TorchDispatchMode", _ESTIMATE),
    "scoped_library": _Name("torch.library:_scoped_library", _ESTIMATE),
    "DispatchKeySet": _Name("torch._C:DispatchKeySet", _ESTIMATE),
    "with_key_included": _Name("torch._C:_IncludeDispatchKeyGuard", _ESTIMATE),
    "with_keys_excluded": _Name("torch._C:_ExcludeDispatchKeyGuard", _ESTIMATE),
    "with_key_exclusion": _Name("torch._C:_SetExcludeDispatchKeyGuard", _ESTIMATE),
    "operators_with_kernel": _Name("torch._C:_dispatch_get_registrations_for_dispatch_key", _ESTIMATE),
    # An estimate calls these operators itself, where CUDA would pick them.
    "cudnn_attention": _Name("torch:ops.aten._scaled_dot_product_cudnn_attention", _ESTIMATE),
    "flash_attention": _Name("torch:ops.aten._scaled_dot_product_flash_attention", _ESTIMATE),
    "efficient_attention": _Name("torch:ops.aten._scaled_dot_product_efficient_attention", _ESTIMATE),
    "math_attention": _Name("torch:ops.aten._scaled_dot_product_attention_math", _ESTIMATE),
    "fused_softmax": _Name("torch:ops.aten._softmax", _ESTIMATE),
    "fused_log_softmax": _Name("torch:ops.aten._log_softmax", _ESTIMATE),
    "fused_lstm_cell": _Name("torch:ops.aten._thnn_fused_lstm_cell", _ESTIMATE),
    "fused_gru_cell": _Name("torch:ops.aten._thnn_fused_gru_cell", _ESTIMATE),
    # Ranks.
    "collectives_started": _Name(
        "torch.distributed:ProcessGroup._get_sequence_number_for_group",
        "telling which rank has stalled",
        _returning(None),
    ),
    "default_store": _Name(
        "torch.distributed.distributed_c10d:_get_default_store", "the exchange between ranks", _returning(None)
    ),
}

#: The functions that `patch.wrap` replaces for a while. An estimate also patches the file writers in `writers.py`.
PATCHED = {
    # The monitors are told of these calls, and pass them on unchanged.
    "user_runs_backward": _Name("torch.autograd:_engine_run_backward", "noticing that backward starts"),
    "user_prepares_profiler": _Name("torch.autograd.profiler:_prepare_profiler", _CPU_MEMORY),
    "user_enables_profiler": _Name("torch.autograd.profiler:_enable_profiler", "making way for your profiler"),
    "user_hooks_saved_tensors": _Name("torch.autograd.graph:saved_tensors_hooks.__enter__", "reading saved tensors"),
    "capture_begin": _Name("torch.cuda:CUDAGraph.capture_begin", _CUDA_GRAPHS),
    "capture_end": _Name("torch.cuda:CUDAGraph.capture_end", _CUDA_GRAPHS),
    "replay": _Name("torch.cuda:CUDAGraph.replay", _CUDA_GRAPHS),
    "launch_triton": _Name("triton.runtime.jit:JITFunction.run", "noticing Triton kernels"),
    # An estimate changes these, for its own threads only.
    "start_thread": _Name("threading:Thread.start", _ESTIMATE),
    "submit_task": _Name("concurrent.futures:ThreadPoolExecutor.submit", _ESTIMATE),
    "start_process": _Name("multiprocessing.process:BaseProcess.start", _ESTIMATE),
    "lightning_warns": _Name("lightning_utilities.core.rank_zero:_warn", _ESTIMATE),
    "lightning_warns_once": _Name("lightning_utilities.core.rank_zero:WarningCache.warn", _ESTIMATE),
    "construct_autocast": _Name("torch:autocast.__init__", _ESTIMATE),
    "clear_autocast_cache": _Name("torch:clear_autocast_cache", _ESTIMATE),
    "check_file_to_save": _Name("torch.serialization:_check_save_filelike", _ESTIMATE),
    # Every call of compiled code passes its frame handler through this.
    "pass_frame_handler": _Name(
        "torch._dynamo.eval_frame:"
        + ("_callback_from_stance" if hasattr(torch.compiler, "set_stance") else "_maybe_set_eval_frame"),
        _ESTIMATE,
    ),
}

# These attributes give what the public methods do, but run no code of a subclass.
own_parameters: Callable[[torch.nn.Module], dict[str, torch.nn.Parameter | None]] = attrgetter("_parameters")
own_buffers: Callable[[torch.nn.Module], dict[str, torch.Tensor | None]] = attrgetter("_buffers")
own_children: Callable[[torch.nn.Module], dict[str, torch.nn.Module | None]] = attrgetter("_modules")
# These have no public form. `_indices` and `_values` also work on a sparse tensor that has not been coalesced.
base_of: Callable[[torch.Tensor], torch.Tensor | None] = attrgetter("_base")
version_of: Callable[[torch.Tensor], int] = attrgetter("_version")
schema_of: Callable[[Any], Any] = attrgetter("_schema")
has_symbolic_sizes: Callable[[torch.Tensor], bool] = attrgetter("_has_symbolic_sizes_strides")
nested_sizes: Callable[[torch.Tensor], torch.Tensor] = methodcaller("_nested_tensor_size")
sparse_indices: Callable[[torch.Tensor], torch.Tensor] = methodcaller("_indices")
sparse_values: Callable[[torch.Tensor], torch.Tensor] = methodcaller("_values")
#: The processes that `multiprocessing` has started. The public `active_children` also reaps finished processes, which
#: would race with a loader's own `join`.
child_processes: Callable[[], list[Any]] = lambda: list(vars(multiprocessing.process)["_children"])  # noqa: E731
#: The attribute in which the wrapper that `torch.compile` returns keeps the user's module.
COMPILED_ORIGINAL = "_orig_mod"
#: The attributes that torch.compile, DDP, FSDP and checkpoint wrappers put between a module and its children.
WRAPPER_ATTRIBUTES = frozenset({"_orig_mod", "_forward_module", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"})
#: Where a module keeps the attributes that are its children, parameters and buffers.
MODULE_TABLES = ("_modules", "_parameters", "_buffers")
#: Where a TensorDict and the storage of a PyTorch Geometric graph keep their entries.
ENTRY_ATTRIBUTES = ("_tensordict", "_mapping")
#: Functions of torch that are recognised on a stack.
RUNS_BACKWARD, CALLS_MODULE = "_engine_run_backward", "_call_impl"
WAITS_FOR_WORKERS = "_get_data"
#: What lies outside these on a stack only started a Trainer or a loader's worker.
STARTS_LOOPS = ("/trainer/trainer.py:_run", "/worker.py:_worker_loop")
#: Functions of Lightning that are recognised on a stack, to say what a run was doing before training.
MOVES_MODEL = ("model_to_device", "_setup_model", "configure_ddp")
LOADS_CHECKPOINT = ("restore_model", "restore_training_state")


def locate(name: str) -> tuple[Any, str]:
    """Returns the module or class that holds a name, and the attribute, which is "" if the name is a module."""
    path, feature, _ = NAMES.get(name) or PATCHED[name]
    module, _, attributes = path.partition(":")
    *owners, attribute = attributes.split(".")
    try:
        owner = importlib.import_module(module)
        for part in owners:
            owner = getattr(owner, part)
        if attribute:
            getattr(owner, attribute)
    except (ImportError, AttributeError):
        dotted = path.replace(":", ".").rstrip(".")
        lacking = f"torch {torch.__version__}" if module.partition(".")[0] == "torch" else "This installation"
        raise MissingTorchName(f"{lacking} has no {dotted}, which is needed for {feature}.") from None
    return owner, attribute


def __getattr__(name: str) -> Any:
    if name not in NAMES:
        raise AttributeError(name)
    try:
        owner, attribute = locate(name)
        value = getattr(owner, attribute) if attribute else owner
    except MissingTorchName as error:
        if (substitute := NAMES[name].substitute) is None:
            raise
        warn_once(f"torch:{name}", f"{error} Everything else goes on.")
        value = substitute()
    globals()[name] = value  # From now on Python finds it without calling this function.
    return value
