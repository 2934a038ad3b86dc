"""The events of a trace that bear on time, and what their names say. Times are microseconds, as in the file."""

import functools
import os
import re
import sys
from dataclasses import dataclass, field
from typing import Any, Literal

from lightning_gpustats._format.blocks import MODULE_MARK, STEP_MARK
from lightning_gpustats._format.schema import TimeKind
from lightning_gpustats._profile.formulas import TracedMatmul, matmul_of, shapes_of
from lightning_gpustats._profile.stream import OnProgress, read_events

# Names of operators, kernels and driver calls

_MATMUL_OPERATOR = re.compile(
    r"aten::_?(?:(?:add|badd|scaled_|int_|grouped_|scaled_grouped_|sparse_|sparse_add)?b?mm(?:_v2|_activation)?_?"
    r"|(?:add)?mv_?|v?dot|trilinear|\w*convolution\w*|(?:slow|thnn)_conv\w+|conv_depthwise\w+"
    r"|(?:cudnn|miopen|mkldnn)_rnn(?:_layer)?(?:_backward)?|mkldnn_linear\w*|weight_int\dpack_mm\w*)"
    r"|mkldnn::_(?:linear|convolution)\w+|mkl::_mkl_linear"
)
# `scaled_dot_product_attention` itself is absent, since it may fall back on separate matmuls and a softmax.
_ATTENTION_OPERATOR = re.compile(
    r"aten::_(?:scaled_dot_product_)?(?:flash|efficient|cudnn|fused)_attention\w*"
    r"|(?:flash_attn\w*|xformers\w*|torch_attn)::\w+"
)
_COMMUNICATION_KERNEL = re.compile(r"[nr]ccl", re.IGNORECASE)
# Inductor names its small kernels after every operator near them, matmuls and attention included.
_COMPILED_SMALL_KERNEL = re.compile(r"triton_(?:poi|red|per|for|spl|unk)_")
_ATTENTION_KERNEL = re.compile(r"flash_(?:fwd|bwd)|fmha|attention|attn|sdpa", re.IGNORECASE)
_MATMUL_KERNEL = re.compile(
    r"gemm|gemv|matmul|^Cijk_|^nvjet|^bmm_|^triton_(?:tem_|b?mm)|xmma|tensorop|[wd]grad|fprop|conv(?:olve|[123]d)",
    re.IGNORECASE,
)
_FUSABLE_KERNEL = re.compile(
    r"elementwise|reduce_kernel|norm|softmax|dropout|CatArray|multi_tensor_apply|::bn_|moments|GammaBeta", re.IGNORECASE
)
_WAIT = re.compile(r"(?:cuda|hip|cu)(?:(?:Stream|Device|Event|Ctx)Synchronize|Memcpy|MemcpyWithStream)(?:_\w+)?")


@functools.lru_cache(maxsize=4096)
def operator_kind(name: str) -> TimeKind:
    if _MATMUL_OPERATOR.fullmatch(name):
        return "products"
    return "attention" if _ATTENTION_OPERATOR.fullmatch(name) else "other_kernels"


@functools.lru_cache(maxsize=4096)
def kernel_kind(name: str) -> TimeKind:
    """Kernel names can mislead, so except for communication, the kind of the launching operator comes first."""
    if _COMMUNICATION_KERNEL.search(name):
        return "communication"
    if _COMPILED_SMALL_KERNEL.match(name) or "elementwise" in name:
        return "other_kernels"
    if _ATTENTION_KERNEL.search(name):
        return "attention"
    return "products" if _MATMUL_KERNEL.search(name) else "other_kernels"


@functools.lru_cache(maxsize=4096)
def is_fusable(kernel: str) -> bool:
    """Whether a compiler can merge such a kernel with its neighbours."""
    return not kernel.startswith("triton_") and "Fused" not in kernel and bool(_FUSABLE_KERNEL.search(kernel))


@functools.lru_cache(maxsize=256)
def is_wait(driver_call: str) -> bool:
    return bool(_WAIT.fullmatch(driver_call))


def is_compiled_region(name: str) -> bool:
    return name.startswith(("Torch-Compiled Region", "CompiledFunction", "## Call CompiledFxGraph"))


@functools.lru_cache(maxsize=4096)
def short_kernel_name(name: str) -> str:
    """A kernel's name without its template's and function's arguments."""
    if name.startswith("Mem"):
        return name
    bare = name.removeprefix("void ").replace("(anonymous namespace)::", "")
    return re.split(r"[(]" if bare.startswith("cutlass") else r"[<(]", bare)[0][:120] or name[:120]


# Loading the events

#: How `with_stack=True` names a module: by its class and a number, such as "Conv2d_3".
STACK_MODULE_MARK = "nn.Module: "
_NODE_MARK = "autograd::engine::evaluate_function: "
_USEFUL_ANNOTATIONS = (MODULE_MARK, STACK_MODULE_MARK, "Optimizer.step#", "nccl:")
_LATEST = 1e19

# The capitalised categories are those of 2021.
_CATEGORIES = {
    **dict.fromkeys(("cpu_op", "Operator"), "operator"),
    **dict.fromkeys(("user_annotation", "python_function"), "annotation"),
    **dict.fromkeys(("cuda_runtime", "cuda_driver", "Runtime"), "driver"),
    **dict.fromkeys(("kernel", "Kernel"), "kernel"),
    **dict.fromkeys(("gpu_memcpy", "gpu_memset", "Memcpy", "Memset"), "copy"),
}


@dataclass(slots=True)
class HostRange:
    """An operator, a node of the backward pass, or a named range of code."""

    start: float
    end: float
    thread: object
    name: str
    role: Literal["operator", "node", "annotation"]
    #: The number of the autograd node that an operator makes, or that a node is.
    sequence: object = None
    shapes: str = ""
    matmul: TracedMatmul | None = None


@dataclass(slots=True)
class DriverCall:
    start: float
    end: float
    thread: object
    name: str
    #: The id that the call shares with the kernels or copies that it launched.
    correlation: object
    #: The operator that was running, by the profiler's own id.
    operator_id: object


@dataclass(slots=True)
class DeviceEvent:
    start: float
    end: float
    name: str
    is_copy: bool
    correlation: object
    bytes: int


@dataclass
class Events:
    ranges: list[HostRange] = field(default_factory=list)
    driver_calls: list[DriverCall] = field(default_factory=list)
    device: list[DeviceEvent] = field(default_factory=list)
    steps: list[HostRange] = field(default_factory=list)
    #: Gloo's collectives, which run on the host beside everything else.
    host_collectives: list[HostRange] = field(default_factory=list)
    threads_by_operator_id: dict[object, object] = field(default_factory=dict)
    device_indices: set[object] = field(default_factory=set)
    header: dict[str, Any] = field(default_factory=dict)
    #: How many events lack a usable time or name.
    damaged: int = 0


def load_events(path: str | os.PathLike[str], on_progress: OnProgress | None) -> Events:
    events = Events()
    threads: dict[object, object] = {}  # A thread's events share one tuple, which saves memory.
    for event in read_events(path, events.header, on_progress):
        try:
            if (category := _CATEGORIES.get(event.get("cat"))) and event["ph"] == "X":
                thread = event.get("pid"), event.get("tid")
                _add(events, category, event, threads.setdefault(thread, thread))
        except (LookupError, TypeError, ValueError, AttributeError, OverflowError):
            events.damaged += 1
    return events


def _add(events: Events, category: str, event: dict[str, Any], thread: object) -> None:
    name = event["name"]
    if event["cat"] == "python_function" and not name.startswith(STACK_MODULE_MARK):
        return
    name, start, recorded = sys.intern(name), float(event["ts"]), event.get("args", {})
    end = start + float(event["dur"])
    if not -_LATEST < start <= end < _LATEST:
        raise ValueError("no such time")
    if category == "driver":
        operator_id = _number(recorded.get("External id") or recorded.get("external id"))
        events.driver_calls.append(
            DriverCall(start, end, thread, name, _number(recorded.get("correlation")), operator_id)
        )
    elif category in ("kernel", "copy"):
        correlation, size = _number(recorded.get("correlation")), _number(recorded.get("bytes")) or 0
        events.device_indices.add(_number(recorded.get("device")))
        events.device.append(DeviceEvent(start, end, name, category == "copy", correlation, size))
    elif name.startswith(STEP_MARK):
        events.steps.append(HostRange(start, end, thread, name, "annotation"))
    elif name.startswith("gloo:"):
        events.host_collectives.append(HostRange(start, end, thread, name, "annotation"))
    elif category == "operator" and "#" not in name:  # Older files list ranges such as `Optimizer.step#SGD` here.
        events.threads_by_operator_id[_number(recorded.get("External id"))] = thread
        events.ranges.append(_operator(HostRange(start, end, thread, name, "operator"), recorded))
    elif name.startswith(_USEFUL_ANNOTATIONS) or is_compiled_region(name):
        events.ranges.append(HostRange(start, end, thread, name, "annotation"))


def _operator(operator: HostRange, recorded: dict[str, Any]) -> HostRange:
    operator.sequence = _number(recorded.get("Sequence number"))
    if recorded.get("Fwd thread id") or operator.name.startswith(_NODE_MARK):
        operator.role, operator.name = "node", sys.intern(operator.name.removeprefix(_NODE_MARK))
    elif "Input Dims" in recorded:
        operator.shapes = sys.intern(shapes_of(recorded))
        operator.matmul = matmul_of(operator.name, recorded)
    return operator


def _number(value: object) -> int | None:
    return value if type(value) is int and 0 <= value < 2**64 else None
