"""Counts the FLOPs of the steps that it is asked to watch."""

import contextlib
import time
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

import torch

from lightning_gpustats._core.peaks import arithmetic_of
from lightning_gpustats._flops import uncounted
from lightning_gpustats._flops.arguments import rebuilt, tensor_notes, unnested
from lightning_gpustats._flops.compiled_recomputation import CompiledRecomputation, telltale_layout
from lightning_gpustats._flops.origin import Origin
from lightning_gpustats._flops.products import Product, ProductNotes
from lightning_gpustats._flops.registry import FormulaError, counter_for
from lightning_gpustats._flops.work import Work
from lightning_gpustats._torch import autograd, patch, private
from lightning_gpustats._torch.compiler import generated_product_kernels
from lightning_gpustats._torch.cuda_graphs import GraphAction, GraphWatch
from lightning_gpustats._torch.dispatcher import TAP
from lightning_gpustats._torch.threads import lend_stack_room
from lightning_gpustats._torch.unseen import own_operators

#: As a run ends, threads get this long to come to rest, in seconds for each try.
_LAST_TRIES = (0.001, 0.01, 0.1)


class Obstacle(Enum):
    """Why a batch was not counted, in words that follow "because"."""

    COMPILATION = "each step that was tried compiled code or defined operators"
    UNSEEN_REPLAY = "the step replays a CUDA graph whose capture was not seen"


@dataclass(slots=True)
class Count:
    work: Work = field(default_factory=Work)
    #: Operators and functions that may be heavy and were left out.
    uncounted: set[str] = field(default_factory=set)
    #: Why formulas had no answer, by operator.
    faulty_formulas: dict[str, str] = field(default_factory=dict)


class FlopCounter:
    """One for a run. Each counted batch goes `start`, `stop` and then `count`, and the run ends with `close`."""

    def __init__(self, device: torch.device, *, halves_causal: bool = False) -> None:
        self._device = device
        self._halves_causal = halves_causal
        self._watching = contextlib.ExitStack()
        self._graph_watch = GraphWatch(device, self._guarded(self._graph_acts))
        self._captured: weakref.WeakKeyDictionary[torch.cuda.CUDAGraph, Counter[Product]] = weakref.WeakKeyDictionary()
        self._reset()

    def _reset(self) -> None:
        self._notes = ProductNotes(self._device, halves_causal=self._halves_causal)
        self._before_capture: Counter[Product] = Counter()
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
        watching.callback(self._notes.origins.close)
        # Tracing and tuning run a great many operators that are not the step's.
        watching.callback(patch.before_compiling(self._compiler_starts))
        watching.callback(patch.before_call("user_runs_backward", self._guarded(self._backward_starts)))
        watching.callback(uncounted.watch_triton(self._guarded(self._triton_launches)))
        watching.callback(self._graph_watch.stop)
        self._graph_watch.start()
        take = self._guarded(self._notes.take)
        watching.callback(TAP.stop_listening, take)
        TAP.listen(take, self._notes.wants)
        watching.callback(self._guarded(self._look_for_new_operators))

    def _guarded(self, action: Callable[..., None]) -> Callable[..., None]:
        """These run inside the user's calls, so an error of ours waits for `count`."""

        def guarded(*arguments: Any) -> None:
            try:
                if self.obstacle is None and self._failure is None:
                    action(*arguments)
            except Exception as error:
                self._failure = error.with_traceback(None)  # Its frames lead to the user's, which hold activations.

        return guarded

    def _compiler_starts(self) -> None:
        if self._notes.origins.source() is None:
            self.obstacle = Obstacle.COMPILATION

    def _look_for_new_operators(self) -> None:
        """A library that is imported in mid-step has run its operators unheard."""
        if TAP.add_operators(self._notes.wants):
            self.obstacle = Obstacle.COMPILATION

    def _backward_starts(
        self, outputs: Sequence[Any], _: object, __: object, creates_graph: bool, *___: object
    ) -> None:
        if self._notes.origins.source() is None:
            roots = autograd.roots_of(outputs)
            self._notes.origins.backward_starts(roots, creates_graph=creates_graph)
            self._unseen |= uncounted.direct_kernels(roots)

    def _triton_launches(self, name: str) -> None:
        """An operator that launches one is counted, or named, in its place."""
        origins = self._notes.origins
        if origins.source() is None and not origins.is_updating and not TAP.is_in_call():
            self._unseen.add(name)

    def _graph_acts(self, action: GraphAction, graph: torch.cuda.CUDAGraph) -> None:
        """Products that are captured in a CUDA graph run only when it is replayed."""
        if self._notes.origins.source() is not None:
            return
        if action == "capture_begin":
            self._before_capture = self._notes.swap_own(Counter())
        elif action == "capture_end":
            self._captured[graph] = self._notes.swap_own(self._before_capture)
        elif graph in self._captured:
            self._notes.add_own(self._captured[graph])
        else:
            self.obstacle = Obstacle.UNSEEN_REPLAY

    def note_update(self, *, is_running: bool) -> None:
        """Call as an optimizer begins and ends its own work."""
        self._notes.origins.is_updating = is_running

    def stop(self) -> None:
        """Safe to repeat."""
        self._watching.close()

    def tidy(self) -> None:
        """Call between counts. If a busy thread kept our kernels from going, this tries again."""
        TAP.withdraw()

    def close(self) -> None:
        self.stop()
        for seconds in _LAST_TRIES:
            if not TAP.withdraw():
                time.sleep(seconds)
        TAP.withdraw()

    def count(self) -> Count | None:
        """None if there was an obstacle."""
        if self._failure is not None:
            raise self._failure
        if self.obstacle is not None:
            return None
        count, in_graphs = Count(uncounted=self._unseen | generated_product_kernels()), CompiledRecomputation()
        with own_operators():
            for product, times in self._notes.of_the_step().items():
                self._add(product, times, count, in_graphs)
        in_graphs.move_out_of_model(count.work)
        self._reset()
        return count

    def _add(self, product: Product, times: int, count: Count, in_graphs: CompiledRecomputation) -> None:
        (call, origin, is_causal), work = product, count.work
        name = call.name
        if (counter := counter_for(name)) is None:
            count.uncounted.add(name)
            return
        parameters = private.parse_schema(call.schema).arguments
        for args, kwargs, result in unnested((call.args, call.kwargs, call.result)):
            try:
                amount = counter(parameters, rebuilt(args), dict(rebuilt(kwargs)), _as_returned(rebuilt(result)))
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
                layout = telltale_layout(name, tensor_notes(args))
                if origin is Origin.FORWARD:
                    in_graphs.forward_ran(name, layout, arithmetic, flops, times)
                elif origin is Origin.GRADIENT_IN_GRAPH:
                    in_graphs.backward_ran(name, layout, arithmetic, flops, times)


def _as_returned(result: Any) -> Any:
    return tuple(result) if isinstance(result, list) else result
