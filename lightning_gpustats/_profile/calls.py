"""Nests the host's ranges, and so finds the module, pass and operator behind each piece of work."""

import bisect
import heapq
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from operator import attrgetter

from lightning_gpustats._format.blocks import MODULE_MARK
from lightning_gpustats._format.schema import TimeKind
from lightning_gpustats._profile.events import (
    STACK_MODULE_MARK,
    DriverCall,
    Events,
    HostRange,
    is_compiled_region,
    operator_kind,
)

_LONGEST_NAME = 1000
_BATCHED_MATMULS = ("aten::bmm", "aten::baddbmm")
# Scaling, masks and dropout, with the views and casts inside them, take fewer calls than this.
_MOST_CALLS_IN_ATTENTION = 200


@dataclass(slots=True, eq=False)
class HostCall:
    """A range on the host, with the module, operator and pass that it inherits from the ranges that enclose it."""

    range: HostRange | None = None
    #: Empty outside any module.
    module: str = ""
    #: The innermost operator or node. Inside a matmul or fused attention, it stays the outermost such operator.
    operator: HostRange | None = None
    kind: TimeKind = "other_kernels"
    #: The backward node that the call is part of.
    node: "HostCall | None" = None
    #: For a node, the call in the forward pass that made it.
    origin: "HostCall | None" = None
    #: Forward code that runs again inside the backward pass.
    is_recomputed: bool = False
    is_compiled: bool = False
    #: When the optimizer's own work begins. Lightning runs forward and backward inside `optimizer.step`.
    update_from: float = float("inf")
    #: For a call in forward that is part of unfused attention: "fallback" inside torch's own, or else "by hand".
    attention: str = ""

    @property
    def unfused_attention(self) -> str:
        """As `attention`, but a call in backward takes it from the forward call that made its node."""
        origin = None if self.node is None or self.is_recomputed else self.node.origin
        return self.attention if origin is None else origin.attention


@dataclass
class ModuleChanges:
    """The times at which one thread's innermost module changed, and the new module's name, or "" outside any."""

    times: list[float] = field(default_factory=lambda: [float("-inf")])
    modules: list[str] = field(default_factory=lambda: [""])

    def add(self, time: float, module: str) -> None:
        if module != self.modules[-1]:
            self.times.append(max(time, self.times[-1]))
            self.modules.append(module)

    def module_at(self, time: float) -> str:
        return self.modules[bisect.bisect_right(self.times, time) - 1]


@dataclass
class Calls:
    #: The innermost call around each driver call.
    around: list[tuple[DriverCall, HostCall]] = field(default_factory=list)
    #: For a CPU trace: the start and end of each stretch of an operator's self time, which excludes nested operators.
    own_times: list[tuple[float, float, HostCall]] = field(default_factory=list)
    #: For modules that only `with_stack` names: the name that groups repeats, which is the path of their classes.
    blocks: dict[str, str] = field(default_factory=dict)
    #: By thread.
    module_changes: defaultdict[object, ModuleChanges] = field(default_factory=lambda: defaultdict(ModuleChanges))


@dataclass
class _Thread:
    stack: list[HostCall] = field(default_factory=lambda: [HostCall()])
    #: When the innermost call began, or last took over from a call within it.
    since: float = 0.0
    latest_node: HostCall | None = None
    #: The calls since the last batched matmul, kept while they may still turn out to be unfused attention.
    since_scores: list[HostCall] = field(default_factory=list)
    has_softmax: bool = False


class CallNesting:
    """Replays each thread's ranges in order of time, on a stack."""

    def __init__(self, events: Events, *, with_own_times: bool) -> None:
        self._events, self._with_own_times = events, with_own_times
        self._calls = Calls()
        self._threads: defaultdict[object, _Thread] = defaultdict(_Thread)
        self._node_ends = sorted(host.end for host in events.ranges if host.role == "node")
        # The forward call that made each node, by whether it ran inside backward and by its sequence number. Each
        # thread numbers its own nodes, and on a GPU recomputation runs on a thread of its own.
        self._origins: dict[tuple[bool, object], HostCall] = {}
        self._paths: dict[str, str] = {}

    def run(self) -> Calls:
        events = self._events
        events.ranges.sort(key=lambda host: (host.start, -host.end))
        events.driver_calls.sort(key=attrgetter("start"))
        known_threads = {host.thread for host in events.ranges}
        both: list[Iterable[HostRange | DriverCall]] = [events.ranges, events.driver_calls]
        for event in heapq.merge(*both, key=attrgetter("start")):
            if isinstance(event, HostRange):
                self._enter(event)
                continue
            if event.thread not in known_threads and event.operator_id:  # The driver may have its own id for a thread.
                event.thread = events.threads_by_operator_id.get(event.operator_id, event.thread)
            thread = self._threads[event.thread]
            self._leave_before(thread, (event.start + event.end) / 2 if event.end > event.start else event.start - 0.5)
            self._calls.around.append((event, thread.stack[-1]))
        for thread in self._threads.values():
            self._leave_before(thread, float("inf"))
        return self._calls

    def _leave_before(self, thread: _Thread, time: float) -> None:
        while (innermost := thread.stack[-1].range) is not None and innermost.end <= time:
            self._charge(thread, innermost.end)
            thread.stack.pop()
            self._calls.module_changes[innermost.thread].add(innermost.end, thread.stack[-1].module)

    def _charge(self, thread: _Thread, until: float) -> None:
        call = thread.stack[-1]
        if self._with_own_times and until > thread.since and (call.operator is not None or call.is_compiled):
            self._calls.own_times.append((thread.since, until, call))
        thread.since = until

    def _enter(self, host: HostRange) -> None:
        thread = self._threads[host.thread]
        self._leave_before(thread, host.start)
        self._charge(thread, host.start)
        outer = thread.stack[-1]
        call = HostCall(
            host,
            outer.module,
            outer.operator,
            outer.kind,
            outer.node,
            None,
            outer.is_recomputed,
            outer.is_compiled or is_compiled_region(host.name),
            outer.update_from,
            outer.attention,
        )
        if host.role == "annotation":
            self._enter_annotation(call, host)
        elif host.role == "node":
            self._enter_node(call, host, thread)
        else:
            self._enter_operator(call, host, thread)
        thread.stack.append(call)
        self._calls.module_changes[host.thread].add(host.start, call.module)

    def _enter_annotation(self, call: HostCall, host: HostRange) -> None:
        if host.name.startswith("Optimizer.step#"):
            nodes = bisect.bisect_right(self._node_ends, host.end)
            call.update_from = self._node_ends[nodes - 1] if nodes else host.start
        elif host.name.startswith("nccl:"):
            call.operator = host
        elif host.name.startswith((MODULE_MARK, STACK_MODULE_MARK)):
            call.is_recomputed = call.node is not None
            call.module = self._module_name(host.name, call.module)
            call.operator = None

    def _module_name(self, mark: str, outer: str) -> str:
        if mark.startswith(MODULE_MARK):
            return mark.removeprefix(MODULE_MARK)[:_LONGEST_NAME]
        if mark not in self._paths:
            own = mark.removeprefix(STACK_MODULE_MARK).replace(".", "_")
            # Cap the path's depth, so that a file with endless nesting cannot cost more memory than its own size.
            outer = outer if outer.count(".") < 32 else outer.rpartition(".")[0]
            path = self._paths[mark] = f"{outer}.{own}" if outer else own
            kind = own.rpartition("_")[0] or own
            self._calls.blocks[path] = f"{self._calls.blocks.get(outer, outer)}.{kind}" if outer else kind
        return self._paths[mark]

    def _enter_node(self, call: HostCall, host: HostRange, thread: _Thread) -> None:
        call.operator = host
        outer = None if call.node is None else call.node.range
        if outer is not None and outer.name == host.name and outer.sequence == host.sequence:
            return  # A node has two ranges: the engine's, and its own inside that.
        is_nested = outer is not None
        origins = self._origins
        if host.sequence is not None:
            call.origin = origins.get((is_nested, host.sequence)) or origins.get((not is_nested, host.sequence))
            call.module = "" if call.origin is None else call.origin.module
        elif thread.latest_node is not None:  # A gradient is accumulated right after the node that made it.
            call.module = thread.latest_node.module
        call.node = thread.latest_node = call
        call.is_recomputed = False

    def _enter_operator(self, call: HostCall, host: HostRange, thread: _Thread) -> None:
        kind = operator_kind(host.name)
        if call.kind == "other_kernels":
            call.operator, call.kind = host, kind
        if host.sequence is not None:  # Several operators can share a sequence number, and the last makes the node.
            self._origins[call.node is not None, host.sequence] = call
        if (call.node is None or call.is_recomputed) and not call.attention:
            _watch_for_attention(call, host, thread)


def _watch_for_attention(call: HostCall, host: HostRange, thread: _Thread) -> None:
    """Marks unfused attention: a batched matmul, a softmax and another batched matmul, with no other matmul between."""
    pending = thread.since_scores
    if host.name == "aten::_scaled_dot_product_attention_math":
        call.attention = "fallback"
    elif host.name in _BATCHED_MATMULS and pending and thread.has_softmax:
        for part in (*pending, call):
            part.attention = "by hand"
        pending.clear()
    elif host.name in _BATCHED_MATMULS:
        thread.since_scores, thread.has_softmax = [call], False
    elif pending:
        if (call.operator is host and call.kind != "other_kernels") or len(pending) > _MOST_CALLS_IN_ATTENTION:
            pending.clear()
        else:
            pending.append(call)
            thread.has_softmax |= "softmax" in host.name and "log_softmax" not in host.name
