"""Records one step's matmuls as they run, with the reason why each ran. Convolutions and attention count as matmuls.

No tensor is kept, and equal calls share one record, so a long step needs no more memory than a short one.
"""

import functools
import math
import re
import threading
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch.utils.hooks import RemovableHandle

from lightning_gpustats._core.tensors import bare, tensors_in
from lightning_gpustats._flops.formulas import counted_operators
from lightning_gpustats._torch import autograd, private
from lightning_gpustats._torch.dispatcher import Call
from lightning_gpustats._torch.operators import own_operators, uncompiled

# A call's arguments, without their data

_PLAIN = frozenset({bool, int, float, complex, str, torch.dtype, torch.device, torch.layout, torch.memory_format})
_COMPRESSED = (torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)


class TensorSpec(NamedTuple):
    device: torch.device
    dtype: torch.dtype
    #: For a nested tensor, this holds only the number of its parts.
    shape: tuple[int, ...]
    #: None for a layout without strides, such as a sparse one.
    strides: tuple[int, ...] | None = None
    #: How many values a sparse tensor stores.
    stored: int | None = None
    #: The shapes of a nested tensor's parts.
    parts: tuple[tuple[int, ...], ...] | None = None
    requires_grad: bool = False


def _without_data(values: Iterable[Any]) -> tuple[Hashable, ...]:
    """Tensors become specs, lists tuples, and other objects None. Call under `private.without_torch_function`."""
    kept: list[Hashable] = []
    for value in values:
        if issubclass(cls := type(value), torch.Tensor):
            kept.append(_spec_of(bare(value)))
        else:
            kept.append(value if cls in _PLAIN else _without_data(value) if issubclass(cls, (list, tuple)) else None)
    return tuple(kept)


def _spec_of(tensor: Any) -> TensorSpec:
    """Reads only metadata that is kept on the host, so it never waits for the device."""
    device, dtype, layout = tensor.device, tensor.dtype, tensor.layout
    if private.has_symbolic_sizes(tensor):  # The compiler is tracing it, and its sizes cannot be compared or hashed.
        return TensorSpec(torch.device("meta"), dtype, ())
    if layout is torch.strided and not tensor.is_nested:
        return TensorSpec(device, dtype, tensor.shape, tensor.stride(), requires_grad=tensor.requires_grad)
    with own_operators():
        if tensor.is_nested:
            parts = tuple(map(tuple, private.nested_sizes(tensor).tolist()))
            return TensorSpec(device, dtype, (len(parts),), parts=parts)
        if layout is torch.sparse_coo:
            return TensorSpec(device, dtype, tensor.shape, stored=private.sparse_values(tensor).numel())
        stored = tensor.values().numel() if layout in _COMPRESSED else None
        return TensorSpec(device, dtype, tensor.shape, stored=stored)


def specs_in(value: Any) -> list[TensorSpec]:
    if type(value) is TensorSpec:
        return [value]
    return [spec for item in value for spec in specs_in(item)] if type(value) is tuple else []


def unnested(value: Any) -> Iterator[Any]:
    """Splits a call on nested tensors into one call for each part, with a batch of one. Yields other calls whole."""
    nested = next((spec.parts for spec in specs_in(value) if spec.parts), None)
    if nested is None:
        yield value
        return

    def part(item: Any, index: int) -> Any:
        if type(item) is not TensorSpec:
            return tuple(part(inner, index) for inner in item) if type(item) is tuple else item
        if item.parts:
            return TensorSpec(item.device, item.dtype, (1, *item.parts[index]))
        is_batch = len(item.shape) > 2 and item.shape[0] == len(nested)
        return TensorSpec(item.device, item.dtype, (1, *item.shape[1:])) if is_batch else item

    yield from (part(value, index) for index in range(len(nested)))


def rebuilt(value: Any) -> Any:
    """A recorded value with a meta tensor for each spec. Every sparse layout comes back as COO."""
    if type(value) is not TensorSpec:
        return [rebuilt(item) for item in value] if type(value) is tuple else value
    if value.stored is not None:
        indices = torch.empty(len(value.shape), value.stored, dtype=torch.int64, device="meta")
        values = torch.empty(value.stored, dtype=value.dtype, device="meta")
        return torch.sparse_coo_tensor(indices, values, value.shape, device="meta", check_invariants=False)
    strides = value.strides or [math.prod(value.shape[axis + 1 :]) for axis in range(len(value.shape))]
    # `empty_strided` cannot make a quantized tensor. Every quantized dtype holds integers, so uint8 stands in.
    dtype = torch.uint8 if str(value.dtype).startswith("torch.q") else value.dtype
    return torch.empty_strided(value.shape, strides, dtype=dtype, device="meta", requires_grad=value.requires_grad)


# Why a matmul ran

#: Autograd nodes that run a whole compiled graph, inside which recomputation is not marked.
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

    __hash__ = object.__hash__  # Enum's own is written in Python, and the origin of every matmul is hashed.


class Origins:
    """Tells whether a matmul is the step's, and why it ran. Make one for each counted step, on the step's thread."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()
        self._passes: set[int] = set()
        self._hooks: list[RemovableHandle] = []
        self._creates_graph = False
        self.has_seen_backward = False
        #: Whether the loop has said that an optimizer is updating. In compiled code, the stack does not show it.
        self.is_updating = False

    def source(self) -> Hashable:
        """None if the running code belongs to the step. Otherwise a key for the thread or backward pass it is in."""
        thread, backward_pass = threading.get_ident(), private.running_graph_task()
        if thread == self._thread or backward_pass in self._passes:
            return None
        return ("thread", thread) if backward_pass == -1 else ("pass", backward_pass)

    def backward_starts(self, roots: Sequence[Any], *, creates_graph: bool) -> None:
        """Hooks `roots` to learn which backward passes are the step's: on a GPU, all threads' passes share a thread."""
        self.has_seen_backward, self._creates_graph = True, creates_graph
        # Compiled autograd would compile the hook. It stays on the calling thread, so no hook is needed.
        if not autograd.backward_may_be_compiled():
            self._hooks += [root.register_prehook(self._pass_runs) for root in roots]

    @uncompiled
    def _pass_runs(self, gradients: object) -> None:
        self._passes.add(private.running_graph_task())

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def of(self, call: Call, node: Any) -> Origin:
        """The origin of the running matmul. `node` is the one that autograd is running, if any."""
        return self._outside_backward(call) if node is None else self._in_backward(call.caller, node.name())

    def _outside_backward(self, call: Call) -> Origin:
        """Tells forward from optimizer by the stack. `Optimizer.step` may run forward too, as in Lightning or LBFGS."""
        frame, is_in_closure = call.caller, False
        while frame is not None:
            code = frame.f_code
            if code is _OPTIMIZER_STEP:
                return Origin.FORWARD if is_in_closure or _makes_node(call) else Origin.OPTIMIZER
            name = code.co_name
            if name == private.RUNS_BACKWARD:  # Compiled autograd runs no nodes.
                return Origin.GRADIENT_IN_GRAPH
            is_in_closure = is_in_closure or name == private.CALLS_MODULE or name in _STEP_FUNCTIONS
            if is_in_closure and not self.has_seen_backward and not self.is_updating:
                return Origin.FORWARD  # Outer frames cannot change the answer, and there may be a hundred.
            frame = frame.f_back
        return Origin.OPTIMIZER if self.is_updating and not _makes_node(call) else Origin.FORWARD

    def _in_backward(self, frame: FrameType | None, node_name: str) -> Origin:
        while frame is not None and (name := frame.f_code.co_name) != private.RUNS_BACKWARD:
            if frame.f_code is _OPTIMIZER_STEP:  # A hook steps the optimizer as each gradient arrives.
                return Origin.OPTIMIZER
            if frame.f_globals.get("__name__") == "torch.utils.checkpoint":
                return Origin.RECOMPUTATION
            frame = None if name in _STEP_FUNCTIONS else frame.f_back
        # Other libraries' checkpointing enables grad to recompute. In backward, only `create_graph` does so too.
        if "checkpoint" in node_name.lower() or (torch.is_grad_enabled() and not self._creates_graph):
            return Origin.RECOMPUTATION
        return Origin.GRADIENT_IN_GRAPH if node_name in _GRAPH_NODES else Origin.GRADIENT


def _makes_node(call: Call) -> bool:
    return torch.is_grad_enabled() and any(bare(tensor).requires_grad for tensor in tensors_in(call.args))


class Layout(NamedTuple):
    """What a forward matmul shares with its recomputation."""

    #: A fused kernel's name, one of the forms below if the first factor is stored row by row, or else "".
    form: str
    shapes: tuple[tuple[int, ...], ...] = ()
    #: The rows, the length that is summed over and the columns, if it is a product of two matrices or of two batches.
    sides: tuple[int, ...] = ()

    @property
    def is_fused(self) -> bool:
        return bool(self.form) and not self.sides


#: The gradient of a matmul in one of these forms has the other form.
LINEAR, PLAIN = "x @ weight.T", "x @ weight"
#: Inductor chooses the strides of a batch of matrices anew in each graph, so it has only one form.
BATCHED = "batched"
_FIRST_FACTOR = {"aten::mm": 0, "aten::bmm": 0, "aten::addmm": 1, "aten::baddbmm": 1}


def _layout_of(name: str, operands: list[TensorSpec]) -> Layout:
    if len(operands) >= 2 and ("attention" in name or "convolution" in name):
        return Layout(name, (operands[0].shape, operands[1].shape))
    if name not in _FIRST_FACTOR:
        return Layout("")
    inputs, weight = operands[_FIRST_FACTOR[name] :][:2]
    if not (inputs.strides and weight.strides):
        return Layout("")
    form = ""
    if inputs.strides[-1] == 1 == min(weight.strides[-2:]) < max(weight.strides[-2:]):
        form = BATCHED if name.endswith("bmm") else LINEAR if weight.strides[0] == 1 else PLAIN
    return Layout(form, (inputs.shape, weight.shape), (*inputs.shape[-2:], weight.shape[-1]))


# Operators that have no formula

_SOUNDS_HEAVY = re.compile(
    r"(^|_)(b?mm|addmm|gemm|matmul|linear|conv(olution|\dd)?|attention|attn|rnn|cdist)(_|$)|lstm_mps"
)
_ONLY_PREPARES = re.compile(r"reorder|flatten_weight|prepack|_search$|^_use_|_choice$")
#: In these namespaces, an operator is taken to be heavy only if its name matches `_SOUNDS_HEAVY`.
_FAMILIAR = frozenset(
    {"aten", "prim", "prims", "profiler", "inductor", "torchvision", "fsdp", "_dtensor", "symm_mem", "streams"}
    | {"c10d", "c10d_functional", "_c10d_functional", "_c10d_functional_autograd"}
)


@functools.cache
def _may_be_heavy(name: str) -> bool:
    """Whether an operator might do a matmul's work, judging by its name alone. `_is_heavy` also checks operands."""
    namespace, _, short_name = name.partition("::")
    if _ONLY_PREPARES.search(short_name):
        return False
    return namespace not in _FAMILIAR or bool(_SOUNDS_HEAVY.search(short_name))


def _is_heavy(name: str, operands: list[TensorSpec]) -> bool:
    """Whether a call probably does a matmul's work: its name suggests so, or it takes at least two matrices."""
    matrices = sum(len(operand.shape) >= 2 for operand in operands)
    return _may_be_heavy(name) and (matrices >= 2 or bool(_SOUNDS_HEAVY.search(name.partition("::")[2])))


# Recording a step

#: These have a kernel of their own only on some devices and layouts, and otherwise call another matmul.
_MAY_DELEGATE = frozenset({"aten::linear", "aten::matmul"})
#: SDPA's math back end runs as two plain matmuls. For causal attention, it first makes a mask with this operator.
_CAUSAL_MASK = "aten::tril"


@dataclass(slots=True, eq=False)
class RecordedCall:
    """One record for all the calls of an operator that have equal arguments."""

    name: str
    args: Any
    #: As pairs of a name and a value.
    kwargs: Any
    result: Any
    schema: str
    operand_sizes: list[int]
    layout: Layout


#: A call, why it ran, and whether it was part of causal attention.
Matmul = tuple[RecordedCall, Origin, bool]


@dataclass(slots=True)
class _Source:
    """The matmuls of one thread or backward pass.

    A "tie" is an autograd node's number and an operand's element count, which a matmul shares with its gradients. The
    number alone would be ambiguous, since each thread numbers its own nodes.
    """

    matmuls: Counter[Matmul] = field(default_factory=Counter)
    forward_ties: set[tuple[int, int]] = field(default_factory=set)
    backward_ties: set[tuple[int, int]] = field(default_factory=set)


class MatmulRecorder:
    """Records only matmuls on devices of `device`'s type, since MFU is measured against that device's peak."""

    def __init__(self, device: torch.device, *, halves_causal: bool) -> None:
        self.origins = Origins()
        self._device_type = device.type
        self._halves_causal = halves_causal
        self._counted = counted_operators()
        self._sources: defaultdict[Hashable, _Source] = defaultdict(_Source)
        self._calls: dict[Hashable, RecordedCall | None] = {}
        self._causal_calls: list[Hashable] = []
        self._causal_nodes: set[tuple[int, int]] = set()
        #: The forward matmuls that made no node, by the latest node's number and their layout.
        self._inside_nodes: Counter[Hashable] = Counter()

    def wants(self, name: str) -> bool:
        return name in self._counted or _may_be_heavy(name) or (self._halves_causal and name == _CAUSAL_MASK)

    def _is_covered(self, call: Call | None) -> bool:
        """Whether this call, or one that encloses it, has a formula that already includes all its nested calls."""
        while call is not None and (call.name not in self._counted or call.name in _MAY_DELEGATE):
            call = call.outer
        return call is not None

    def operator_ran(self, call: Call) -> None:
        """Records a call, unless an enclosing call's formula covers it or the calls nested in it were recorded."""
        if call.name == _CAUSAL_MASK:
            self._causal_calls = 2 * [_place_of(call)]
        elif (outer := call.outer) is None or not self._is_covered(outer):
            with private.without_torch_function():
                is_explained = self in call.explained_to or self._record(call)
            if is_explained and outer is not None and self not in outer.explained_to:
                outer.explained_to += (self,)

    def _record(self, call: Call) -> bool:
        """Returns False, and records nothing, for a call that is not heavy or runs on another type of device."""
        key = call.operator, _without_data(call.args), _without_data(call.kwargs.items()) if call.kwargs else ()
        if (recorded := self._calls.get(key)) is None:
            recorded = self._calls[key] = self._first_record(call, *key[1:])
            if recorded is None:
                return False
        node = private.running_node()
        origin = self.origins.of(call, node)
        if origin is not Origin.OPTIMIZER:
            source = self._sources[self.origins.source()]
            is_gradient = node is not None and origin is not Origin.RECOMPUTATION
            # Autograd has made a forward matmul's node by now.
            number = autograd.number_of(node) if is_gradient else private.next_node_number() - 1
            ties = [(number, size) for size in recorded.operand_sizes]
            (source.backward_ties if is_gradient else source.forward_ties).update(ties)
            is_causal = call.name == "aten::bmm" and self._is_causal(call, ties, node if is_gradient else None)
            source.matmuls[recorded, self._unless_repeated(origin, recorded, node, number), is_causal] += 1
        return True

    def _unless_repeated(self, origin: Origin, call: RecordedCall, node: Any, number: int) -> Origin:
        """An `autograd.Function` may run its forward's matmuls again in backward, as fused losses do with logits."""
        if origin is Origin.FORWARD and not torch.is_grad_enabled():
            self._inside_nodes[number, call.layout] += 1
        elif origin is Origin.GRADIENT and isinstance(node, torch.autograd.function.BackwardCFunction):
            # A fused loss or attention runs the other forms in forward too, and its gradients look like them.
            is_telling = (call.layout.is_fused or call.layout.form == LINEAR) and "backward" not in call.name
            if is_telling and self._inside_nodes[number, call.layout]:
                self._inside_nodes[number, call.layout] -= 1
                return Origin.RECOMPUTATION
        return origin

    def _first_record(self, call: Call, args: Hashable, kwargs: Hashable) -> RecordedCall | None:
        operands = specs_in((args, kwargs))
        if not any(operand.device.type == self._device_type for operand in operands):
            return None
        if call.name not in self._counted and not _is_heavy(call.name, operands):
            return None
        (result,), sizes = _without_data([call.result]), [math.prod(operand.shape) for operand in operands]
        layout = _layout_of(call.name, operands)
        return RecordedCall(call.name, args, kwargs, result, str(call.operator.schema()), sizes, layout)

    def _is_causal(self, call: Call, ties: list[tuple[int, int]], node: Any) -> bool:
        """Whether a `bmm` ran in the same Python call that made a causal mask, or is a gradient of one that did."""
        if node is not None:
            return node.name() == "BmmBackward0" and not self._causal_nodes.isdisjoint(ties)
        is_causal = bool(self._causal_calls) and self._causal_calls.pop() == _place_of(call)
        if is_causal:
            self._causal_nodes.update(ties)
        return is_causal

    def swap_own(self, matmuls: Counter[Matmul]) -> Counter[Matmul]:
        """Record the step's matmuls in `matmuls` from now on. Returns those that were recorded until now."""
        own = self._sources[None]
        earlier, own.matmuls = own.matmuls, matmuls
        return earlier

    def add_own(self, matmuls: Counter[Matmul]) -> None:
        self._sources[None].matmuls.update(matmuls)

    def of_the_step(self) -> Counter[Matmul]:
        """The matmuls of the step's own thread and backward passes, and of any others that share a tie with them.

        Another thread counts if the step's backward ran through its graph. So does a backward pass over the step's
        graph whose start we missed. That leaves out a data loader's threads, another run's, and a kernel's workers.
        """
        own = self._sources[None]
        matmuls, made_elsewhere = own.matmuls.copy(), own.backward_ties - own.forward_ties
        for other in [source for source in list(self._sources.values()) if source is not own]:
            is_own_pass = not self.origins.has_seen_backward and other.backward_ties & own.forward_ties
            if is_own_pass or other.forward_ties & made_elsewhere:
                matmuls.update(other.matmuls)
        return matmuls


def _place_of(call: Call) -> Hashable:
    return None if call.caller is None else (id(call.caller), call.caller.f_lasti)
