"""Follows one batch through its modules, in forward and in backward, as a list of well-nested events.

A module is known by its index in the list from `find_modules`.
"""

import functools
import threading
import weakref
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from lightning_gpustats._core.guard import never_raises
from lightning_gpustats._core.modules import NO_MODULE, ROOT, TracedModule, safe_to_watch
from lightning_gpustats._core.tensors import tensors_in
from lightning_gpustats._torch import autograd, patch, private
from lightning_gpustats._torch.module_calls import DEEPEST_CALL, can_watch_calls, watch_calls
from lightning_gpustats._torch.operators import uncompiled
from lightning_gpustats._torch.threads import lend_stack_room

FORWARD, RECOMPUTE, BACKWARD, OPTIMIZER = "forward", "recompute", "backward", "optimizer"
BEFORE, AFTER = "before", "after"
#: The `edge` of an event that exists only to take a reading of memory. Traces leave such events out.
UNLISTED = "unlisted"
MOST_EVENTS = 200_000

OperatorHook = Callable[[str, nn.Module], object]
#: The user's functions, by the keywords of `register_operator_hook`.
OperatorHooks = Mapping[str, OperatorHook]


class ModuleEvent(NamedTuple):
    module: int
    phase: str
    edge: str
    #: The module and the phase that run from this event until the next.
    next_module: int
    next_phase: str


class ModuleCall:
    """One call of a module's forward, and later its backward."""

    __slots__ = ("depth", "module", "parent", "phase")

    def __init__(self, module: int, parent: "ModuleCall | None", phase: str) -> None:
        self.module, self.phase = module, phase
        self.parent: ModuleCall = parent or self
        self.depth: int = parent.depth + 1 if parent else 0


class CallStack:
    """Turns module calls and the autograd nodes that run into well-nested events.

    Autograd numbers its nodes as it makes them, so a node's number says which call made it. In backward, any node that
    is about to run therefore says which calls have ended and which begin, whatever became of their inputs and outputs.
    """

    def __init__(self, on_event: Callable[[ModuleEvent], None]) -> None:
        self._on_event = on_event
        self._root = self.current = ModuleCall(ROOT, None, FORWARD)
        #: None from the end of a backward until the next phase is known.
        self.phase: str | None = None
        #: The forward call in which the running backward was started, as for a gradient penalty.
        self._suspended = self._root
        #: For each thread, two parallel lists: the next node number at each change of call, and the call that then ran.
        self._makers: dict[int, tuple[list[int], list[ModuleCall]]] = defaultdict(lambda: ([], []))
        self._switch_to(self._root)

    def begin_phase(self, phase: str | None) -> None:
        ending = self.phase
        if phase == ending:
            return
        if ending == BACKWARD:
            self.move_backward_to(self._root)
            self.current, self._suspended = self._suspended, self._root
        self.phase = phase
        if ending is not None:
            module = NO_MODULE if ending == OPTIMIZER else ROOT
            self._on_event(ModuleEvent(module, ending, AFTER, self.current.module, FORWARD))
        if phase == BACKWARD:
            self._suspended, self.current = self.current, self._root
        if phase is not None:
            module = NO_MODULE if phase == OPTIMIZER else ROOT
            running = self.current.module if phase == FORWARD else module
            self._on_event(ModuleEvent(module, phase, BEFORE, running, phase))

    def enter(self, module: int) -> None:
        phase = RECOMPUTE if self.phase == BACKWARD else FORWARD
        self._switch_to(ModuleCall(module, self.current, phase))
        self._on_event(ModuleEvent(module, phase, BEFORE, module, phase))

    def leave(self) -> None:
        call, parent = self.current, self.current.parent
        self._switch_to(parent)
        next_phase = BACKWARD if call.phase == RECOMPUTE and parent.phase != RECOMPUTE else call.phase
        self._on_event(ModuleEvent(call.module, call.phase, AFTER, parent.module, next_phase))

    def leave_all(self) -> None:
        """End the forward calls that are running, for when their returns will not be reported."""
        self._suspended = self._root
        while self.current is not self._root and self.phase != BACKWARD:
            self.leave()

    def maker_of(self, node_number: int, thread: int) -> ModuleCall | None:
        """The call that made a node on a thread. None if the node is older than the batch."""
        numbers, calls = self._makers[thread]
        index = bisect_right(numbers, node_number) - 1
        return calls[index] if index >= 0 else None

    def makers_on(self, thread: int) -> tuple[list[int], list[int]]:
        """Two parallel lists: node numbers, counted from the batch's first, and the module that ran from each on."""
        numbers, calls = self._makers[thread]
        return [number - numbers[0] for number in numbers], [call.module for call in calls]

    def move_backward_to(self, target: ModuleCall) -> None:
        """End the backward of each call that does not contain `target`, and begin that of each call that does."""
        beginning = []
        while target is not self.current:
            if target.depth > self.current.depth:
                beginning.append(target)
                target = target.parent
            else:
                ended, self.current = self.current, self.current.parent
                self._on_event(ModuleEvent(ended.module, BACKWARD, AFTER, self.current.module, BACKWARD))
        for call in reversed(beginning):
            self.current = call
            self._on_event(ModuleEvent(call.module, BACKWARD, BEFORE, call.module, BACKWARD))

    def end_backward_calls(self) -> None:
        if self.phase == BACKWARD:
            self.move_backward_to(self._root)

    def _switch_to(self, call: ModuleCall) -> None:
        self.current = call
        numbers, calls = self._makers[threading.get_ident()]
        numbers.append(private.next_node_number())
        calls.append(call)


class ModuleTracker:
    """Hooks a model for one batch. A subclass measures in `event_happened`, `module_returned` and `backward_ending`.

    Those methods run inside the user's step, some on autograd's thread. An error in one turns the tracker off, and is
    kept in `failure` to be raised after the step.
    """

    def __init__(self, modules: Sequence[TracedModule], operator_hooks: Sequence[OperatorHooks]) -> None:
        self.modules = modules
        self.events: list[ModuleEvent] = []
        self.thread = threading.get_ident()
        # A cycle would keep the model alive until a garbage collection, and the next trial of a sweep needs its memory.
        self.stack = CallStack(functools.partial(ModuleTracker.add_event, weakref.proxy(self)))
        self.is_off = True
        self.failure: Exception | None = None
        self.tells_modules_apart = False
        #: Whether the compiler started during the batch, after which modules' forwards were not followed.
        self.met_compiler = False
        #: Whether calls were nested so deeply that the innermost were not followed.
        self.met_deep_calls = False
        self._operator_hooks = operator_hooks
        self._index_of = {id(traced.called): index for index, traced in enumerate(modules) if index != ROOT}
        self._cancels: list[patch.Cancel] = []
        self._give_room_back: patch.Cancel = lambda: None
        #: By a node's number and thread.
        self._node_hooks: dict[tuple[int, int], RemovableHandle] = {}
        self._may_hook_nodes = False
        self._loop_started_backward = False
        self._awaits_end_of_backward = False
        #: How many events there were when the hook of ours that is now running began. None outside our hooks.
        self._events_before_hook: int | None = None

    def event_happened(self, event: ModuleEvent, *, is_same_moment: bool) -> None:
        """Called for each event. `is_same_moment` means that none of the user's code has run since the last one."""

    def module_returned(self, module: int, outputs: list[torch.Tensor]) -> None:
        """Called just before the event that ends a module's forward."""

    def backward_ending(self) -> None:
        """Called just before the event that ends a backward pass."""

    @property
    def is_full(self) -> bool:
        return len(self.events) >= MOST_EVENTS

    def add_event(self, event: ModuleEvent) -> None:
        before = self._events_before_hook
        self.event_happened(event, is_same_moment=before is not None and before < len(self.events))
        self.events.append(event)

    # The probe calls these, between the parts of the user's step.

    def start(self, *, tells_modules_apart: bool) -> None:
        self.is_off = False
        # Raise the recursion limit until `stop`: the compiler may end `watch_calls` while our frames are on the stack.
        self._give_room_back = lend_stack_room()
        self.tells_modules_apart = tells_modules_apart and can_watch_calls()
        self.stack.begin_phase(FORWARD)
        self._cancels.append(patch.before_compiling(self._compiler_starts))
        if self.tells_modules_apart:
            self._cancels.append(watch_calls(safe_to_watch(self.modules), self))
            private.skip_code(node_hook.__code__)
            self._may_hook_nodes = not autograd.backward_may_be_compiled()

    def backward_started(self) -> None:
        self.end_backward()
        self._loop_started_backward = True
        self.stack.begin_phase(BACKWARD)
        if autograd.backward_may_be_compiled():
            self._unhook_nodes()

    def end_backward(self) -> None:
        if self.stack.phase != BACKWARD:
            return
        self._awaits_end_of_backward = self._loop_started_backward = False
        self.stack.end_backward_calls()
        self.backward_ending()
        self.stack.begin_phase(None)

    def optimizer_started(self) -> None:
        self.end_backward()
        self.stack.begin_phase(OPTIMIZER)

    def stop(self) -> None:
        """Take everything off the model. Safe to repeat."""
        self.is_off = True
        self._unhook_modules()
        self._unhook_nodes()
        self._give_room_back()

    def _unhook_modules(self) -> None:
        while self._cancels:
            self._cancels.pop()()

    def _unhook_nodes(self) -> None:
        self._may_hook_nodes = False
        while self._node_hooks:
            self._node_hooks.popitem()[1].remove()

    # The rest runs inside the user's step.

    def module_entered(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        self._in_hook(self._enter, module, args)

    def module_left(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: object) -> None:
        self._in_hook(self._leave, module, output)

    @uncompiled
    def _in_autograd_hook(self, action: Callable[..., None], *arguments: Any) -> None:
        self._in_hook(action, *arguments)

    def _compiler_starts(self) -> None:
        self.met_compiler = True
        self._unhook_modules()
        self._in_hook(self.stack.leave_all)

    def _in_hook(self, action: Callable[..., None], *arguments: Any) -> None:
        """Runs `action`, then the user's operator hooks for the events that it added. The user's errors propagate."""
        first_new = self._events_before_hook = len(self.events)
        try:
            self._run(action, *arguments)
        finally:
            self._events_before_hook = None
        for event in self.events[first_new:] if self._operator_hooks and not self.is_off else ():
            if event.module > ROOT:
                traced = self.modules[event.module]
                keyword = f"{event.edge}_{BACKWARD if event.phase == BACKWARD else FORWARD}"
                for hooks in self._operator_hooks:
                    if keyword in hooks:
                        hooks[keyword](traced.name, traced.module)

    @never_raises
    def _run(self, action: Callable[..., None], *arguments: Any) -> None:
        with private.without_torch_function():
            action(*arguments)

    def give_up(self, error: Exception) -> None:
        self.is_off, self.failure = True, error.with_traceback(None)

    def _enter(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        index = self._index_of.get(id(module))
        if index is None or self.is_full:
            return
        if autograd.in_backward():
            self._backward_is_running()
        elif threading.get_ident() != self.thread:
            return
        elif self.stack.phase != FORWARD:
            self.end_backward()
            self.stack.begin_phase(FORWARD)
        # The inputs of a recomputation were made, and hooked, in the first forward and perhaps on another thread.
        if self.stack.phase == FORWARD:
            self._hook_nodes(tensors_in(args))
        self.stack.enter(index)
        self.met_deep_calls |= self.stack.current.depth >= DEEPEST_CALL

    def _leave(self, module: nn.Module, output: object) -> None:
        index = self._index_of.get(id(module))
        if index != self.stack.current.module or not (threading.get_ident() == self.thread or autograd.in_backward()):
            return
        outputs = tensors_in(output)
        self._hook_nodes(outputs)
        self.module_returned(self.stack.current.module, outputs)
        self.stack.leave()

    def _hook_nodes(self, tensors: list[torch.Tensor]) -> None:
        """Hooks the autograd nodes that made these tensors. A module backward hook would break in-place operations."""
        for tensor in tensors if self._may_hook_nodes else ():
            for node in autograd.nodes_of(tensor):
                # Each thread numbers its own nodes, so a higher number is another thread's, met in a recomputation.
                if (number := autograd.number_of(node)) < private.next_node_number():
                    key = (number, threading.get_ident())
                    if key not in self._node_hooks and (call := self.stack.maker_of(*key)) is not None:
                        action = partial(self._in_autograd_hook, self._node_starts, call)
                        self._node_hooks[key] = node.register_prehook(partial(node_hook, action))

    def _node_starts(self, call: ModuleCall, gradients: object) -> None:
        self._backward_is_running()
        self.stack.move_backward_to(call)

    def _backward_is_running(self) -> None:
        if not self._awaits_end_of_backward:
            self._awaits_end_of_backward = True
            self.stack.begin_phase(BACKWARD)
            autograd.after_this_backward(partial(self._in_autograd_hook, self._graph_ended))

    def _graph_ended(self) -> None:
        self._awaits_end_of_backward = False
        self.stack.end_backward_calls()
        if not self._loop_started_backward:  # The user called autograd directly, so the loop will not report the end.
            self.end_backward()


def node_hook(action: Callable[..., None], *gradients: object) -> None:
    """Calls `action`, except when compiled autograd, started after the node was hooked, traces this function."""
    if not torch.compiler.is_compiling():
        action(*gradients)
