"""Counts the FLOPs of one step, and names the work in it that may be heavy and cannot be counted."""

import contextlib
import functools
import importlib.machinery
import sys
import time
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import torch

from lightning_gpustats._core.guard import never_raises
from lightning_gpustats._core.peaks import arithmetic_of
from lightning_gpustats._core.stacks import is_users_module
from lightning_gpustats._core.tensors import attributes_of, is_a
from lightning_gpustats._flops.formulas import FormulaError, counted_operators, operator_flops
from lightning_gpustats._flops.recorder import (
    BATCHED,
    LINEAR,
    PLAIN,
    Layout,
    Matmul,
    MatmulRecorder,
    Origin,
    rebuilt,
    specs_in,
    unnested,
)
from lightning_gpustats._torch import autograd, patch, private
from lightning_gpustats._torch.compiler import generated_matmul_kernels
from lightning_gpustats._torch.dispatcher import TAP, Call
from lightning_gpustats._torch.operators import own_operators
from lightning_gpustats._torch.patch import GraphAction, GraphWatch
from lightning_gpustats._torch.threads import lend_stack_room

#: A busy thread can keep our kernels registered. As a run ends, we wait this many seconds before each new try.
_LAST_TRIES = (0.001, 0.01, 0.1)


@dataclass(slots=True)
class Work:
    """The FLOPs of one or more steps."""

    #: Model FLOPs: forward and backward, with nothing counted twice.
    by_dtype: dict[str, float] = field(default_factory=dict)
    recomputed: float = 0.0
    #: By how many FLOPs the model FLOPs may be off. Zero for a step that was counted.
    doubt: float = 0.0

    @property
    def model(self) -> float:
        return sum(self.by_dtype.values())

    def add(self, other: "Work", times: float = 1.0) -> None:
        by_dtype = self.by_dtype
        for dtype, flops in other.by_dtype.items():
            by_dtype[dtype] = by_dtype.get(dtype, 0.0) + flops * times
        self.recomputed += other.recomputed * times
        self.doubt += other.doubt * times

    def scaled(self, factor: float) -> "Work":
        by_dtype = {dtype: flops * factor for dtype, flops in self.by_dtype.items()}
        return Work(by_dtype, self.recomputed * factor, self.doubt * factor)


class Obstacle(Enum):
    """Why a batch was not counted. Each value completes the warning "FLOPs are not counted, because ..."."""

    COMPILATION = "code was compiled, or operators were defined, in every step that was to be counted"
    UNSEEN_REPLAY = "the step replays a CUDA graph that was captured outside a counted step"


@dataclass(slots=True)
class Count:
    work: Work = field(default_factory=Work)
    #: Operators and functions that may be heavy and were left out.
    uncounted: set[str] = field(default_factory=set)
    #: For each operator whose formula failed, what went wrong.
    faulty_formulas: dict[str, str] = field(default_factory=dict)


class FlopCounter:
    """A run has one counter. Call `start`, `stop` and `count` for each counted batch, and `close` as the run ends."""

    def __init__(self, device: torch.device, *, halves_causal: bool = False) -> None:
        self._device = device
        self._halves_causal = halves_causal
        self._watching = contextlib.ExitStack()
        #: While this returns True, matmuls are not the training step's.
        self.is_paused: Callable[[], bool] = lambda: False
        self._graph_watch = GraphWatch(device, self._graph_acts)
        self._captured: weakref.WeakKeyDictionary[torch.cuda.CUDAGraph, Counter[Matmul]] = weakref.WeakKeyDictionary()
        self._reset()

    def _reset(self) -> None:
        self._recorder = MatmulRecorder(self._device, halves_causal=self._halves_causal)
        self._before_capture: Counter[Matmul] = Counter()
        self._known_operators: set[str] = set()
        self._unseen: set[str] = set()
        self._failure: Exception | None = None
        #: Why the latest batch could not be counted.
        self.obstacle: Obstacle | None = None

    def start(self) -> None:
        self.stop()
        self._reset()
        watching = self._watching
        watching.callback(TAP.withdraw)
        watching.callback(lend_stack_room())
        watching.callback(self._recorder.origins.close)
        # The compiler's tracing and autotuning run many operators that are not the step's, which would spoil the count.
        watching.callback(patch.before_compiling(self._compiler_starts))
        watching.callback(patch.before_call("user_runs_backward", self._backward_starts))
        if "triton.runtime.jit" in sys.modules:  # Otherwise nothing uses Triton, and importing it is slow.
            watching.callback(patch.before_call("launch_triton", self._triton_launches))
        watching.callback(self._graph_watch.stop)
        self._graph_watch.start()
        watching.callback(TAP.stop_listening, self._operator_ran)
        TAP.listen(self._operator_ran)
        self._add_new_operators()
        watching.callback(self._look_for_new_operators)

    @property
    def is_off(self) -> bool:
        return self.obstacle is not None or self._failure is not None

    def give_up(self, error: Exception) -> None:
        """The hooks run inside the user's calls, so an error in one is kept for `count` to raise."""
        self._failure = error.with_traceback(None)

    @never_raises
    def _operator_ran(self, call: Call) -> None:
        if not self.is_paused():
            self._recorder.operator_ran(call)

    def _compiler_starts(self) -> None:
        if self._recorder.origins.source() is None:
            self.obstacle = Obstacle.COMPILATION

    def _add_new_operators(self) -> bool:
        """Starts observing the relevant operators defined since this count last looked. True if there are any."""
        known, self._known_operators = self._known_operators, set(private.operator_names())
        new = self._known_operators - known
        return TAP.add_operators([name for name in new if self._recorder.wants(name.partition(".")[0])])

    @never_raises
    def _look_for_new_operators(self) -> None:
        """Discards the count if the step defined operators, as by importing a library, since those ran unobserved."""
        if self._add_new_operators():
            self.obstacle = Obstacle.COMPILATION

    @never_raises
    def _backward_starts(
        self, outputs: Sequence[Any], _: object, __: object, creates_graph: bool, *___: object
    ) -> None:
        if self._recorder.origins.source() is None:
            roots = autograd.roots_of(outputs)
            self._recorder.origins.backward_starts(roots, creates_graph=creates_graph)
            self._unseen |= _direct_kernels(roots)

    @never_raises
    def _triton_launches(self, kernel: Any, *_: object) -> None:
        """Lists a Triton matmul kernel as uncounted, unless it ran inside an operator, which is accounted for."""
        origins = self._recorder.origins
        if origins.source() is None and not origins.is_updating and not TAP.is_in_call() and _multiplies(kernel.fn):
            self._unseen.add(kernel.fn.__name__)

    @never_raises
    def _graph_acts(self, action: GraphAction, graph: torch.cuda.CUDAGraph) -> None:
        """Sets aside the matmuls that a CUDA graph captures, and counts them at each replay, which is when they run."""
        if self._recorder.origins.source() is not None:
            return
        if action == "capture_begin":
            self._before_capture = self._recorder.swap_own(Counter())
        elif action == "capture_end":
            self._captured[graph] = self._recorder.swap_own(self._before_capture)
        elif graph in self._captured:
            self._recorder.add_own(self._captured[graph])
        else:
            self.obstacle = Obstacle.UNSEEN_REPLAY

    def mark_update(self, *, is_running: bool) -> None:
        """Call as an optimizer begins and ends its own work."""
        self._recorder.origins.is_updating = is_running

    def stop(self) -> None:
        """Safe to repeat."""
        self._watching.close()

    def tidy(self) -> None:
        """Call between counts. Tries again to remove our dispatcher kernels, in case a busy thread prevented it."""
        TAP.withdraw()

    def close(self) -> None:
        self.stop()
        for seconds in _LAST_TRIES:
            if not TAP.withdraw():
                time.sleep(seconds)
        TAP.withdraw()

    def count(self) -> Count | None:
        """Applies the formulas to the recorded matmuls. Returns None if an `obstacle` prevented the count."""
        if self._failure is not None:
            raise self._failure
        if self.obstacle is not None:
            return None
        count, in_graphs = Count(uncounted=self._unseen | generated_matmul_kernels()), _CompiledRecomputation()
        with_formula, matmuls = counted_operators(), self._recorder.of_the_step()
        with own_operators(), torch.no_grad():
            for matmul, times in matmuls.items():
                if matmul[0].name in with_formula:
                    self._add(matmul, times, count, in_graphs)
                else:
                    count.uncounted.add(matmul[0].name)
        in_graphs.move_out_of_model(count.work)
        # One process may use several cards, as under DataParallel, and the peak is that of one.
        cards = {spec.device for call, _, _ in matmuls for spec in specs_in(call.args)}
        count.work = count.work.scaled(1 / max(1, sum(card.type == self._device.type for card in cards)))
        self._reset()
        return count

    def _add(self, matmul: Matmul, times: int, count: Count, in_graphs: "_CompiledRecomputation") -> None:
        (call, origin, is_causal), work = matmul, count.work
        name = call.name
        for args, kwargs, result in unnested((call.args, call.kwargs, call.result)):
            returned = rebuilt(result)
            returned = tuple(returned) if isinstance(returned, list) else returned  # As the operator returned it.
            try:
                amount = operator_flops(name, call.schema, rebuilt(args), dict(rebuilt(kwargs)), returned)
            except FormulaError as error:
                count.uncounted.add(name)
                count.faulty_formulas[name] = str(error)
                return
            if amount.is_lower_bound:
                count.uncounted.add(f"the uneven lengths in {name}")
            share = 0.5 if self._halves_causal and (amount.is_causal or is_causal) else 1.0
            flops, arithmetic = amount.flops * share, arithmetic_of(amount.dtype, self._device, amount.kind)
            work.recomputed += amount.recomputed * share * times
            if origin is Origin.RECOMPUTATION:
                work.recomputed += flops * times
            elif flops:
                work.by_dtype[arithmetic] = work.by_dtype.get(arithmetic, 0.0) + flops * times
                if origin is Origin.FORWARD:
                    in_graphs.forward_ran(name, call.layout, arithmetic, flops, times)
                elif origin is Origin.GRADIENT_IN_GRAPH:
                    in_graphs.backward_ran(name, call.layout, arithmetic, flops, times)


# Recomputation inside compiled backward graphs, where nothing marks it

#: A matmul's dtype, such as "tf32", its FLOPs, and whether it is a fused kernel, whose gradients are not matmuls.
_Size = tuple[str, float, bool]


@dataclass
class _OfOneSize:
    """The matmuls of one size that ran in the forward pass and in compiled backward graphs."""

    forward: Counter[Layout] = field(default_factory=Counter)
    backward: Counter[Layout] = field(default_factory=Counter)
    #: The most gradient matmuls that the forward ones can have: one for each operand.
    gradients: int = 0

    @property
    def recomputed(self) -> int:
        """Each test gives a lower bound. The first is enough unless gradients are missing, as frozen layers' are."""
        if not self.forward:
            return 0
        by_form = sum(map(self._by_form, {layout.form for layout in self.forward} - {""}))
        return max(self.backward.total() - self.gradients, self._by_sides(), by_form)

    def _by_sides(self) -> int:
        """A matmul's gradients sum over its rows and its columns, whatever their strides are."""
        summed = Counter(layout.sides[1] for layout in self.backward.elements() if layout.sides)
        summed -= Counter(side for layout in self.forward.elements() for side in layout.sides[::2])
        return summed.total() if all(layout.sides for layout in self.forward) else 0

    def _by_form(self, form: str) -> int:
        """Where sides are equal, strides tell: a repeat has the layout of a forward matmul. So do some gradients."""
        forward, backward = (Counter(each.form for each in ran.elements()) for ran in (self.forward, self.backward))
        # Inductor's padding copies operands, which can give forward and its gradient alike the plain form.
        copied = max(0, forward[PLAIN] - backward[LINEAR])
        of_forms = {LINEAR: forward[PLAIN], PLAIN: forward[LINEAR] + copied, BATCHED: forward[BATCHED]}
        gradients = of_forms.get(form, 0) + 2 * forward[""]
        layouts = [layout for layout in self.forward if layout.form == form]
        repeats = sum(min(self.forward[layout], self.backward[layout]) for layout in layouts)
        return max(0, min(repeats, sum(self.backward[layout] for layout in layouts) - gradients))


class _CompiledRecomputation:
    """Finds recomputation in compiled backward graphs: the matmuls that cannot be gradients of the forward pass's."""

    def __init__(self) -> None:
        self._sizes: defaultdict[_Size, _OfOneSize] = defaultdict(_OfOneSize)

    def forward_ran(self, name: str, layout: Layout, dtype: str, flops: float, times: int) -> None:
        matmuls = self._sizes[dtype, flops, layout.is_fused]
        matmuls.forward[layout] += times
        matmuls.gradients += times * (3 if name == "aten::_trilinear" else 2)

    def backward_ran(self, name: str, layout: Layout, dtype: str, flops: float, times: int) -> None:
        if "backward" not in name:
            self._sizes[dtype, flops, layout.is_fused].backward[layout] += times

    def move_out_of_model(self, work: Work) -> None:
        for (dtype, flops, _), matmuls in self._sizes.items():
            work.by_dtype[dtype] -= (recomputed := flops * matmuls.recomputed)
            work.recomputed += recomputed


# Kernels that bypass the dispatcher, which can be named but not counted

#: The methods that hand a tensor's memory to code outside torch.
_HANDOVERS = frozenset({"data_ptr", "numpy", "to_dlpack", "from_dlpack"})
_KERNEL_LIBRARIES = frozenset({"triton", "cupy", "numba", "cutlass", "tilelang", "warp"})
_TRITON_MATMULS = frozenset({"dot", "dot_scaled"})


@functools.lru_cache(maxsize=1024)
def _multiplies(kernel: FunctionType) -> bool:
    return any(names & _TRITON_MATMULS for names, _ in _code_behind([kernel]))


def _direct_kernels(roots: Sequence[Any]) -> set[str]:
    """Names each `autograd.Function` in the graph that calls code outside torch, such as Triton or a C++ extension."""
    return {function.__name__ for function in autograd.functions_in(roots) if _leaves_torch(function)}


@functools.lru_cache(maxsize=1024)
def _leaves_torch(function: Any) -> bool:
    """Triton's kernels can be read, so they count only if they multiply. Most are fused losses and norms."""
    code = list(_code_behind([function.forward, function.backward]))
    names = set().union(*(names for names, _ in code))
    kinds = {_package_of(type(value)) for _, values in code for value in values if _is_foreign_kernel(value)}
    return bool(names & _HANDOVERS or kinds - {"triton"} or (kinds and names & _TRITON_MATMULS))


def _code_behind(functions: list[Any]) -> Iterator[tuple[set[str], list[Any]]]:
    """Yields the names that each function uses and the globals they refer to, then does so for the functions found."""
    seen = set()
    while functions:
        function = functions.pop()
        if _package_of(type(function)) == "triton":  # A Triton kernel, or an autotuner that wraps one.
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
    """NumPy is left out: it can reach a tensor only through one of `_HANDOVERS`, which are looked for anyway."""
    return is_users_module(module) and module.partition(".")[0] != "numpy"
