"""Finds a batch's tensors in autograd's graph, for a ledger that knows only what it is shown."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from lightning_gpustats._core.modules import ROOT
from lightning_gpustats._core.tensors import dense_parts, own_bytes, storages_on, tensors_in
from lightning_gpustats._memory.census import Census
from lightning_gpustats._memory.ledger import GRADIENTS
from lightning_gpustats._memory.module_tracker import AFTER, BACKWARD, BEFORE, FORWARD, ModuleEvent, OperatorHooks
from lightning_gpustats._memory.recorder import Recorder
from lightning_gpustats._memory.storage_ledger import StorageLedger
from lightning_gpustats._torch import autograd, patch, private
from lightning_gpustats._torch.autograd import SavedTensors
from lightning_gpustats._torch.unseen import uncompiled

_SAVED_UNSEEN = (
    "This torch hides what autograd saves once checkpointing or offloading is in use, so from there on only modules' "
    "inputs and outputs count as activations."
)
#: Stands for the thread in the keys of our node hooks, to keep them apart from the tracker's own.
_AFTER_NODE = -1


class GraphRecorder(Recorder):
    """At each module's edge, and as a backward starts, it shows what the new nodes have saved."""

    ledger: StorageLedger

    def __init__(self, census: Census, ledger: StorageLedger, operator_hooks: Sequence[OperatorHooks] = ()) -> None:
        super().__init__(census, ledger, operator_hooks)
        #: Each node's number and thread. The nodes themselves would keep what they have saved alive.
        self._visited: set[tuple[int, int]] = set()
        self._stop_hearing_backward: patch.Cancel = lambda: None
        self._saved = SavedTensors()

    def start(self, *, tells_modules_apart: bool = True) -> None:
        super().start(tells_modules_apart=tells_modules_apart)
        if self.tells_modules_apart:
            private.skip_code(_after_node.__code__)
        self._saved.start()
        self._stop_hearing_backward = patch.before_call("user_runs_backward", self._engine_called)

    def finish(self) -> None:
        super().finish()
        if self._saved.is_blind:
            self.ledger.limits.append(_SAVED_UNSEEN)

    def stop(self) -> None:
        self._stop_hearing_backward()
        self._saved.stop()
        super().stop()

    def event_happened(self, event: ModuleEvent, *, is_same_moment: bool) -> None:
        if event.phase == BACKWARD and event.edge == AFTER:
            self.ledger.show(self.census.gradients([event.unit]), GRADIENTS)
        super().event_happened(event, is_same_moment=is_same_moment)

    def module_entered(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if threading.get_ident() == self.thread and not self.is_full:
            self._safely(lambda: self._follow(tensors_in(args)))
        super().module_entered(module, args)

    def module_returned(self, unit: int, outputs: list[torch.Tensor]) -> None:
        super().module_returned(unit, outputs)
        self._follow(outputs)

    def _engine_called(self, losses: object = (), *_: object) -> None:
        if threading.get_ident() == self.thread:
            self._in_backward(self._follow_losses, losses)

    def _follow_losses(self, losses: object) -> None:
        self._follow(tensors_in(losses))
        # Lightning has announced this backward already, but what the loss has saved belongs to forward.
        if [event[:3] for event in self.events[-2:]] == [(ROOT, FORWARD, AFTER), (ROOT, BACKWARD, BEFORE)]:
            self.ledger.postpone_marks(2)

    def _follow(self, tensors: list[torch.Tensor]) -> None:
        thread, next_number = threading.get_ident(), private.next_node_number()
        self._show(tensors)
        nodes = [node for tensor in tensors for node in autograd.nodes_of(tensor)]
        while nodes:
            node = nodes.pop()
            key = (number := autograd.number_of(node), thread)
            if key in self._visited or number >= next_number or self.stack.maker_of(*key) is None:
                continue
            self._visited.add(key)
            self._show(tensors_in(self._saved.of(node)))
            nodes += [earlier for earlier, _ in node.next_functions if earlier is not None]
            if self._may_hook_nodes and not self.ledger.has_totals:
                hook = functools.partial(_after_node, self._node_ended)
                self._node_hooks[number, _AFTER_NODE] = node.register_hook(hook)

    def _show(self, tensors: list[torch.Tensor]) -> None:
        device = self.census.device
        for tensor in tensors:
            is_of_this_batch = bool(autograd.nodes_of(tensor))
            for part in dense_parts(tensor):
                for storage in storages_on(device, (part,)):
                    if is_of_this_batch:
                        self.ledger.show((storage,))
                    else:  # It may be a slice of a whole data set.
                        self.ledger.show_part(storage, min(own_bytes(device, part), storage.nbytes()))

    @uncompiled
    def _node_ended(self, gradients: Sequence[torch.Tensor | None]) -> None:
        self._in_backward(self.ledger.show_in_flight, self.census.device, gradients)


def _after_node(action: Callable[[Any], None], given: tuple[Any, ...], received: tuple[Any, ...]) -> None:
    """If compiled autograd starts after a node was hooked, it reads this function, and must find nothing in it."""
    if not torch.compiler.is_compiling():
        action(received + given)
