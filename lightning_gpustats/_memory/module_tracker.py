"""Which module is running at each moment of one batch, and in which phase.

Follows one batch through its modules, in forward and in backward.
"""

import threading
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from lightning_gpustats._core.modules import NO_MODULE, ROOT, TracedModule, safe_to_watch
from lightning_gpustats._core.tensors import tensors_in
from lightning_gpustats._torch import autograd, patch, private
from lightning_gpustats._torch.module_calls import DEEPEST_CALL, can_watch_calls, watch_calls
from lightning_gpustats._torch.threads import lend_stack_room
from lightning_gpustats._torch.unseen import uncompiled

FORWARD, RECOMPUTE, BACKWARD, OPTIMIZER = "forward", "recompute", "backward", "optimizer"
BEFORE, AFTER = "before", "after"
#: The edge of an event that only takes a reading. Traces leave it out.
UNLISTED = "unlisted"


class ModuleEvent(NamedTuple):
    unit: int
    phase: str
    edge: str
    #: Who runs from this event until the next.
    next_unit: int
    next_phase: str


class ModuleCall:
    """One call of a unit's forward, and later its backward."""

    __slots__ = ("depth", "parent", "phase", "unit")

    def __init__(self, unit: int, parent: "ModuleCall | None", phase: str) -> None:
        self.unit, self.phase = unit, phase
        self.parent: ModuleCall = parent or self
        self.depth: int = parent.depth + 1 if parent else 0


class CallStack:
    """Turns what the tracker notices into well-nested events.

    Autograd numbers its nodes as it makes them, so a node's number says which call made it. In backward, any node that
    is about to run therefore says which calls have ended and which begin, whatever became of their inputs and outputs.
    """

    def __init__(self, on_event: Callable[[ModuleEvent], None]) -> None:
        self._on_event = on_event
        self._root = self.current = ModuleCall(ROOT, None, FORWARD)
        #: None from the end of a backward until something shows what follows it.
        self.phase: str | None = None
        #: The forward call in which the running backward was started, as for a gradient penalty.
        self._suspended = self._root
        #: For each thread, the node numbers from which each call made the nodes.
        self._makers: dict[int, tuple[list[int], list[ModuleCall]]] = defaultdict(lambda: ([], []))
        self._note_maker()

    def begin_phase(self, phase: str | None) -> None:
        ending = self.phase
        if phase == ending:
            return
        if ending == BACKWARD:
            self.move_backward_to(self._root)
            self.current, self._suspended = self._suspended, self._root
        self.phase = phase
        if ending is not None:
            self._on_event(
                ModuleEvent(NO_MODULE if ending == OPTIMIZER else ROOT, ending, AFTER, self.current.unit, FORWARD)
            )
        if phase == BACKWARD:
            self._suspended, self.current = self.current, self._root
        if phase is not None:
            unit = NO_MODULE if phase == OPTIMIZER else ROOT
            self._on_event(ModuleEvent(unit, phase, BEFORE, self.current.unit if phase == FORWARD else unit, phase))

    def enter(self, unit: int) -> None:
        phase = RECOMPUTE if self.phase == BACKWARD else FORWARD
        self.current = ModuleCall(unit, self.current, phase)
        self._note_maker()
        self._on_event(ModuleEvent(unit, phase, BEFORE, unit, phase))

    def leave(self) -> None:
        call = self.current
        parent = self.current = call.parent
        self._note_maker()
        resumes_backward = call.phase == RECOMPUTE and parent.phase != RECOMPUTE
        self._on_event(
            ModuleEvent(call.unit, call.phase, AFTER, parent.unit, BACKWARD if resumes_backward else call.phase)
        )

    def leave_all(self) -> None:
        """For when modules' calls are no longer heard."""
        self._suspended = self._root
        while self.current is not self._root and self.phase != BACKWARD:
            self.leave()

    def maker_of(self, node_number: int, thread: int) -> ModuleCall | None:
        """The call that made a node on a thread. None if the node is older than the batch."""
        numbers, calls = self._makers[thread]
        index = bisect_right(numbers, node_number) - 1
        return calls[index] if index >= 0 else None

    def makers_on(self, thread: int) -> tuple[list[int], list[int]]:
        """Node numbers counted from the batch's first, and the unit that made the nodes from each."""
        numbers, calls = self._makers[thread]
        return [number - numbers[0] for number in numbers], [call.unit for call in calls]

    def move_backward_to(self, target: ModuleCall) -> None:
        beginning = []
        while target is not self.current:
            if target.depth > self.current.depth:
                beginning.append(target)
                target = target.parent
            else:
                ended, self.current = self.current, self.current.parent
                self._on_event(ModuleEvent(ended.unit, BACKWARD, AFTER, self.current.unit, BACKWARD))
        for call in reversed(beginning):
            self.current = call
            self._on_event(ModuleEvent(call.unit, BACKWARD, BEFORE, call.unit, BACKWARD))

    def end_backward_calls(self) -> None:
        if self.phase == BACKWARD:
            self.move_backward_to(self._root)

    def _note_maker(self) -> None:
        numbers, calls = self._makers[threading.get_ident()]
        numbers.append(private.next_node_number())
        calls.append(self.current)


OperatorHook = Callable[[str, nn.Module], object]
#: The user's functions under "before_forward", "after_forward", "before_backward" and "after_backward".
OperatorHooks = Mapping[str, OperatorHook]

MOST_EVENTS = 200_000


class ModuleTracker:
    """A subclass takes its own notes in `event_happened`, `module_returned` and `backward_ending`.

    Those run inside the user's step, some on autograd's thread. An error in one is kept for `raise_failure`, and
    nothing more is noted after it.
    """

    def __init__(self, units: Sequence[TracedModule], operator_hooks: Sequence[OperatorHooks] = ()) -> None:
        self.units = units
        self.events: list[ModuleEvent] = []
        self.thread = threading.get_ident()
        self.stack = CallStack(self.add_event)
        self.is_on = False
        #: Whether the compiler started during the batch, after which modules' forwards went unseen.
        self.met_compiler = False
        #: Whether calls were nested so deeply that the innermost went unseen.
        self.met_deep_calls = False
        self.tells_modules_apart = False
        self._operator_hooks = operator_hooks
        self._unit_of = {id(unit.called): index for index, unit in enumerate(units) if index != ROOT}
        self._cancels: list[patch.Cancel] = []
        self._give_room_back: patch.Cancel = lambda: None
        self._node_hooks: dict[tuple[int, int], RemovableHandle] = {}
        self._may_hook_nodes = False
        self._failure: Exception | None = None
        self._backward_was_announced = False
        self._awaits_end_of_backward = False
        #: How many events there were when the running hook began. None outside hooks.
        self._events_before_hook: int | None = None

    def event_happened(self, event: ModuleEvent, *, is_same_moment: bool) -> None:
        """`is_same_moment` says that none of the user's code has run since the event before."""

    def module_returned(self, unit: int, outputs: list[torch.Tensor]) -> None:
        """Just before the event that ends a unit's forward."""

    def backward_ending(self) -> None:
        """Just before the event that ends a backward pass."""

    @property
    def is_full(self) -> bool:
        return len(self.events) >= MOST_EVENTS

    def start(self, *, tells_modules_apart: bool = True) -> None:
        self.is_on = True
        # The compiler ends the watch in mid-call, and the frames that are on the stack by then still need their room.
        self._give_room_back = lend_stack_room()
        self.tells_modules_apart = tells_modules_apart and can_watch_calls()
        self.stack.begin_phase(FORWARD)
        self._cancels.append(patch.before_compiling(self._compiler_starts))
        if self.tells_modules_apart:
            self._cancels.append(watch_calls(safe_to_watch(self.units), self))
            private.skip_code(_node_hook.__code__)
            self._may_hook_nodes = not autograd.backward_may_be_compiled()

    def backward_started(self) -> None:
        self._end_backward()
        self._backward_was_announced = True
        self.stack.begin_phase(BACKWARD)
        if autograd.backward_may_be_compiled():
            self._unhook_nodes()

    def backward_ended(self) -> None:
        self._end_backward()

    def optimizer_started(self) -> None:
        self._end_backward()
        self.stack.begin_phase(OPTIMIZER)

    def end_calls(self) -> None:
        """Close whatever is still running as the batch ends, but for the phase itself."""
        self._end_backward()
        self.stack.leave_all()

    def finish(self) -> None:
        """The last event. Nothing is noted after it."""
        self.end_calls()
        self.stack.begin_phase(None)
        self.is_on = False

    def stop(self) -> None:
        """Take everything off the model. Safe to repeat."""
        self.is_on = False
        self._stop_hearing_calls()
        self._unhook_nodes()
        self._give_room_back()

    def raise_failure(self) -> None:
        if self._failure is not None:
            raise self._failure

    def add_event(self, event: ModuleEvent) -> None:
        before = self._events_before_hook
        self.event_happened(event, is_same_moment=before is not None and before < len(self.events))
        self.events.append(event)

    def _stop_hearing_calls(self) -> None:
        while self._cancels:
            self._cancels.pop()()

    def _unhook_nodes(self) -> None:
        self._may_hook_nodes = False
        while self._node_hooks:
            self._node_hooks.popitem()[1].remove()

    def module_entered(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        self._safely(self._enter, module, args)

    def module_left(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: object) -> None:
        self._safely(self._leave, module, output)

    @uncompiled
    def _in_backward(self, action: Callable[..., None], *arguments: Any) -> None:
        self._safely(action, *arguments)

    def _compiler_starts(self) -> None:
        self.met_compiler = True
        self._stop_hearing_calls()
        self._safely(self.stack.leave_all)

    def _safely(self, action: Callable[..., None], *arguments: Any) -> None:
        if not self.is_on:
            return
        already_noted = self._events_before_hook = len(self.events)
        try:
            with private.without_torch_function():
                action(*arguments)
        except Exception as error:
            self.is_on = False
            self._failure = error.with_traceback(None)  # Its frames lead to the user's, which hold activations.
            return
        finally:
            self._events_before_hook = None
        if self._operator_hooks:  # Outside the handler: an error in the user's hook is theirs to see.
            self._call_operator_hooks(self.events[already_noted:])

    def _call_operator_hooks(self, events: Sequence[ModuleEvent]) -> None:
        for event in events:
            if event.unit > ROOT:
                unit = self.units[event.unit]
                moment = f"{event.edge}_{BACKWARD if event.phase == BACKWARD else FORWARD}"
                for hooks in self._operator_hooks:
                    if moment in hooks:
                        hooks[moment](unit.name, unit.module)

    def _enter(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        unit = self._unit_of.get(id(module))
        if unit is None or self.is_full:
            return
        if autograd.in_backward():
            self._backward_is_running()
        elif threading.get_ident() != self.thread:
            return
        elif self.stack.phase != FORWARD:
            self._end_backward()
            self.stack.begin_phase(FORWARD)
        # The inputs of a recomputation were made, and hooked, in the first forward and perhaps on another thread.
        if self.stack.phase == FORWARD:
            self._hook_nodes(tensors_in(args))
        self.stack.enter(unit)
        self.met_deep_calls |= self.stack.current.depth >= DEEPEST_CALL

    def _leave(self, module: nn.Module, output: object) -> None:
        unit = self._unit_of.get(id(module))
        if unit != self.stack.current.unit or not (threading.get_ident() == self.thread or autograd.in_backward()):
            return
        outputs = tensors_in(output)
        self._hook_nodes(outputs)
        self.module_returned(self.stack.current.unit, outputs)
        self.stack.leave()

    def _hook_nodes(self, tensors: list[torch.Tensor]) -> None:
        """Hook the autograd nodes at a module's edge. Modules' own backward hooks break in-place operations."""
        for tensor in tensors if self._may_hook_nodes else ():
            for node in autograd.nodes_of(tensor):
                # Each thread numbers its own nodes, and a recomputation may pass on one that another thread made.
                if (number := autograd.number_of(node)) < private.next_node_number():
                    key = (number, threading.get_ident())
                    if key not in self._node_hooks and (call := self.stack.maker_of(*key)) is not None:
                        action = partial(self._in_backward, self._node_starts, call)
                        self._node_hooks[key] = node.register_prehook(partial(_node_hook, action))

    def _node_starts(self, call: ModuleCall) -> None:
        self._backward_is_running()
        self.stack.move_backward_to(call)

    def _backward_is_running(self) -> None:
        if not self._awaits_end_of_backward:
            self._awaits_end_of_backward = True
            self.stack.begin_phase(BACKWARD)
            autograd.after_this_backward(partial(self._in_backward, self._graph_ended))

    def _graph_ended(self) -> None:
        self._awaits_end_of_backward = False
        self.stack.end_backward_calls()
        if not self._backward_was_announced:  # The user called autograd directly, so the loop will say nothing.
            self._end_backward()

    def _end_backward(self) -> None:
        if self.stack.phase != BACKWARD:
            return
        self._awaits_end_of_backward = self._backward_was_announced = False
        self.stack.end_backward_calls()
        self.backward_ending()
        self.stack.begin_phase(None)


def _node_hook(action: Callable[[], None], gradients: object) -> None:
    """If compiled autograd starts after a node was hooked, it reads this function, and must find nothing in it."""
    if not torch.compiler.is_compiling():
        action()
