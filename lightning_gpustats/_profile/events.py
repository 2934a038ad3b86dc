"""The events of a trace that bear on time, in little memory. Times are microseconds, as in the file."""

import os
import sys
from dataclasses import dataclass, field
from typing import Any, Literal

from lightning_gpustats._format.profile import MODULE_MARK, STEP_MARK
from lightning_gpustats._profile import names
from lightning_gpustats._profile.shapes import TracedProduct, product_of, shapes_of
from lightning_gpustats._profile.stream import read_events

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
    product: TracedProduct | None = None


@dataclass(slots=True)
class DriverCall:
    start: float
    end: float
    thread: object
    name: str
    #: Shared with the device's work that it launched.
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
    #: Events that lack a time or a name.
    damaged: int = 0


def load_events(path: str | os.PathLike[str]) -> Events:
    events = Events()
    threads: dict[object, object] = {}
    for event in read_events(path, events.header):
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
    elif name.startswith(_USEFUL_ANNOTATIONS) or names.is_compiled_region(name):
        events.ranges.append(HostRange(start, end, thread, name, "annotation"))


def _operator(operator: HostRange, recorded: dict[str, Any]) -> HostRange:
    operator.sequence = _number(recorded.get("Sequence number"))
    if recorded.get("Fwd thread id") or operator.name.startswith(_NODE_MARK):
        operator.role, operator.name = "node", sys.intern(operator.name.removeprefix(_NODE_MARK))
    elif "Input Dims" in recorded:
        operator.shapes = sys.intern(shapes_of(recorded))
        operator.product = product_of(operator.name, recorded)
    return operator


def _number(value: object) -> int | None:
    return value if type(value) is int and 0 <= value < 2**64 else None
