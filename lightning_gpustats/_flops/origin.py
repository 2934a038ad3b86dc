"""Tells whether a product is the step's, and why it ran: for forward, for a gradient, again, or for the optimizer."""

import threading
from collections.abc import Hashable, Sequence
from enum import Enum
from types import FrameType
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from lightning_gpustats._core.tensors import bare, tensors_in
from lightning_gpustats._torch import autograd, private
from lightning_gpustats._torch.dispatcher import Call
from lightning_gpustats._torch.unseen import uncompiled

#: Nodes that run a whole graph, in which nothing marks what is recomputed.
_GRAPH_NODES = ("CompiledFunctionBackward", "FlexAttentionAutogradOpBackward")
#: Torch puts this around every optimizer's `step`.
_OPTIMIZER_STEP = torch.optim.Optimizer.profile_hook_step(lambda: None).__code__
_STEP_FUNCTIONS = frozenset({"closure", "training_step"})


class Origin(Enum):
    FORWARD = "forward"
    GRADIENT = "gradient"
    GRADIENT_IN_GRAPH = "gradient, or recomputation, in a compiled graph"
    RECOMPUTATION = "recomputation"
    OPTIMIZER = "optimizer"

    __hash__ = object.__hash__  # Enum's own is written in Python, and each product is noted under its origin.


class Origins:
    """One for a counted step, made on its thread."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()
        self._passes: set[int] = set()
        self._hooks: list[RemovableHandle] = []
        self._creates_graph = False
        self.has_heard_backward = False
        #: Whether an optimizer is known to be doing its own work. In compiled code nothing else shows that.
        self.is_updating = False

    def source(self) -> Hashable:
        """None where the running code is the step's. Otherwise the other thread, or the other backward pass."""
        thread, backward_pass = threading.get_ident(), private.running_graph_task()
        if thread == self._thread or backward_pass in self._passes:
            return None
        return ("thread", thread) if backward_pass == -1 else ("pass", backward_pass)

    def backward_starts(self, roots: Sequence[Any], *, creates_graph: bool) -> None:
        """Autograd's thread for a GPU serves every thread's backward, so we learn the numbers of the step's passes."""
        self.has_heard_backward, self._creates_graph = True, creates_graph
        if not autograd.backward_may_be_compiled():  # It would compile the hook, and it stays on the calling thread.
            self._hooks += [root.register_prehook(self._pass_runs) for root in roots]

    @uncompiled
    def _pass_runs(self, gradients: object) -> None:
        self._passes.add(private.running_graph_task())

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def of(self, call: Call, node: Any) -> Origin:
        """Of the running product. `node` is the one that autograd is running, if any."""
        return self._outside_backward(call) if node is None else self._in_backward(call.caller, node.name())

    def _outside_backward(self, call: Call) -> Origin:
        """An optimizer's step may run forward itself, as in Lightning, and LBFGS does so many times."""
        frame, is_in_closure = call.caller, False
        while frame is not None:
            code = frame.f_code
            if code is _OPTIMIZER_STEP:
                return Origin.FORWARD if is_in_closure or _makes_node(call) else Origin.OPTIMIZER
            name = code.co_name
            if name == private.RUNS_BACKWARD:  # Compiled autograd runs no nodes.
                return Origin.GRADIENT_IN_GRAPH
            is_in_closure = is_in_closure or name == private.CALLS_MODULE or name in _STEP_FUNCTIONS
            if is_in_closure and not self.has_heard_backward and not self.is_updating:
                return Origin.FORWARD  # No frame further up could change that, and there may be a hundred.
            frame = frame.f_back
        return Origin.OPTIMIZER if self.is_updating and not _makes_node(call) else Origin.FORWARD

    def _in_backward(self, frame: FrameType | None, node_name: str) -> Origin:
        while frame is not None and (name := frame.f_code.co_name) != private.RUNS_BACKWARD:
            if frame.f_code is _OPTIMIZER_STEP:  # A hook steps it as each gradient arrives.
                return Origin.OPTIMIZER
            if frame.f_globals.get("__name__") == "torch.utils.checkpoint":
                return Origin.RECOMPUTATION
            frame = None if name in _STEP_FUNCTIONS else frame.f_back
        # Other libraries' checkpoints turn autograd on, which gradients do only where they are to be differentiated.
        if "checkpoint" in node_name.lower() or (torch.is_grad_enabled() and not self._creates_graph):
            return Origin.RECOMPUTATION
        return Origin.GRADIENT_IN_GRAPH if node_name in _GRAPH_NODES else Origin.GRADIENT


def _makes_node(call: Call) -> bool:
    return torch.is_grad_enabled() and any(bare(tensor).requires_grad for tensor in tensors_in(call.args))
