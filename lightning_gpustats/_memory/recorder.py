"""Records one batch: takes a reading of a memory log at each module event, and tells the log what the storages are."""

import threading
import time
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from lightning_gpustats._core.modules import ROOT, TracedModule
from lightning_gpustats._core.tensors import dense_parts, own_bytes, storages_on, tensors_in
from lightning_gpustats._format.options import Spelling
from lightning_gpustats._memory.allocations import (
    BUFFERS,
    GRADIENTS,
    OPTIMIZER,
    PARAMETERS,
    TEMPORARY,
    MemoryLog,
    ProfilerLog,
    StorageLog,
)
from lightning_gpustats._memory.cuda_allocations import CounterLog, HistoryLog
from lightning_gpustats._memory.module_tracker import (
    AFTER,
    BACKWARD,
    BEFORE,
    FORWARD,
    UNLISTED,
    ModuleEvent,
    ModuleTracker,
    OperatorHooks,
    node_hook,
)
from lightning_gpustats._torch import autograd, patch, private
from lightning_gpustats._torch.patch import GraphWatch
from lightning_gpustats._torch.profiler import profiler_is_free

#: After this many backward passes in one batch, each looks only at the gradients of the modules that it ran through.
_THOROUGH_PASSES = 16
#: `_node_hooks` is keyed by (node number, thread). Post-hooks use this as the thread, to differ from pre-hooks.
_AFTER_NODE = -1

_LOWER_BOUND = "the peak leaves out the working memory of operators and of the optimizer."
_AT_BOUNDARIES = (
    "memory is read only at module boundaries: a peak inside a module is seen only if it is the process's highest yet."
)
_SAVED_UNSEEN = (
    "This torch hides what autograd saves once checkpointing or offloading is in use, so from there on only modules' "
    "inputs and outputs count as activations."
)


def choose_log(
    device: torch.device, spelling: Spelling, *, profile_cpu: bool, is_first_batch: bool, last_log_broke: bool
) -> MemoryLog:
    """The most exact log that leaves the run undisturbed."""
    if device.type == "cuda":
        if (backend := torch.cuda.get_allocator_backend()) != "native":
            reason = f"The {backend} allocator keeps no history"
        elif private.has_memory_history():
            reason = "Your own memory history is being recorded and is left alone"
        elif last_log_broke:
            reason = "The allocator's history was stopped or overflowed in the step before"
        else:
            return HistoryLog(device, is_first_batch=is_first_batch)
        return CounterLog(device, f"{reason}, so {_AT_BOUNDARIES}")
    if device.type != "cpu":
        return StorageLog(f"This device's allocator cannot be followed, so {_LOWER_BOUND}")
    if not profile_cpu:  # The profiler writes to stderr, and attaches CUPTI even when it is asked for the CPU alone.
        remedy = spelling.argument("MemoryTracerCallback", "profile_cpu", True)
        return StorageLog(f"On a CPU, {_LOWER_BOUND} {remedy} includes it.")
    if not profiler_is_free():
        return StorageLog(f"profile_cpu needs torch's profiler, which is in use and is left alone, so {_LOWER_BOUND}")
    if last_log_broke:
        return StorageLog(f"A profiler or a new process interrupted the step before, so {_LOWER_BOUND}")
    return ProfilerLog()


class ModelTensors:
    """The tensors that a model and its optimizers hold on a device.

    Make it between steps: within one, FSDP puts gathered copies in place of this rank's parameters.
    """

    def __init__(self, device: torch.device, modules: Sequence[TracedModule], optimizers: Sequence[Any]) -> None:
        self.device, self.modules = device, modules
        self._optimizers = []
        for outer in optimizers:  # ZeroRedundancyOptimizer, Lookahead and their like keep the state in an inner one.
            inner = (value for value in vars(outer).values() if isinstance(value, torch.optim.Optimizer))
            self._optimizers += [outer, *(optimizer for optimizer in inner if optimizer is not outer)]
        #: Each module's parameters by name. A tied parameter appears in every module that has it.
        self.by_module = [dict(traced.named_parameters()) for traced in modules]
        found = [parameter for named in self.by_module for parameter in named.values()]
        found += [p for optimizer in self._optimizers for group in optimizer.param_groups for p in group["params"]]
        self._parameters = list({id(parameter): parameter for parameter in found}.values())

    def storages_by_kind(self) -> dict[int, list[torch.UntypedStorage]]:
        """In the order of KINDS. A storage that is shared appears more than once."""
        members = (member for traced in self.modules for _, member in traced.members)
        buffers = (buffer for member in members for buffer in private.own_buffers(member).values())
        states = [state for optimizer in self._optimizers for state in optimizer.state.values()]
        return {
            PARAMETERS: storages_on(self.device, self._parameters),
            BUFFERS: storages_on(self.device, buffers),
            GRADIENTS: self.gradients(),
            OPTIMIZER: storages_on(self.device, tensors_in(states)),
        }

    def gradients(self, modules: Iterable[int] | None = None) -> list[torch.UntypedStorage]:
        return storages_on(self.device, map(_gradient_of, self._parameters_of(modules)))

    def with_gradients(self, modules: Iterable[int] | None = None) -> set[int]:
        """The ids of the parameters that have a gradient now."""
        return {id(parameter) for parameter in self._parameters_of(modules) if _gradient_of(parameter) is not None}

    def _parameters_of(self, modules: Iterable[int] | None) -> list[torch.Tensor]:
        return self._parameters if modules is None else [p for index in modules for p in self.by_module[index].values()]


def _gradient_of(parameter: torch.Tensor) -> torch.Tensor | None:
    is_lazy = type(parameter) is not nn.Parameter and nn.parameter.is_lazy(parameter)
    return None if is_lazy or not parameter.is_leaf else parameter.grad


class Recorder(ModuleTracker):
    """Records with a log that follows the allocator. Such a log needs only the kinds of the model's tensors from us."""

    def __init__(self, model: ModelTensors, log: MemoryLog, operator_hooks: Sequence[OperatorHooks]) -> None:
        super().__init__(model.modules, operator_hooks)
        self.model, self.log = model, log
        self.graphs = GraphWatch(model.device)
        #: When each event happened, on `time.perf_counter`.
        self.times: list[float] = []
        #: The ids of the parameters that had a gradient after a backward.
        self.trained: set[int] = set()
        self.batch_bytes = 0
        self._passes = 0
        self._modules_in_pass: set[int] = set()
        self._may_be_sharded = torch.distributed.is_available() and torch.distributed.is_initialized()

    def record(self, batch: object, *, tells_modules_apart: bool) -> None:
        self.log.start()
        self.graphs.start()
        self._track_model()
        self._track_batch(batch)
        self.start(tells_modules_apart=tells_modules_apart)

    def take_reading_now(self) -> None:
        """Bring the log up to this moment, in mid-step."""
        self._track_model()
        self.add_event(self.events[-1]._replace(edge=UNLISTED))

    def finish(self) -> None:
        """Add the events that end the batch. If one of our hooks failed during the batch, raise its error instead."""
        if self.failure is not None:
            raise self.failure
        self.end_backward()
        self.stack.leave_all()
        self._track_model()
        self.trained |= self.model.with_gradients()
        if self.stack.phase is None:  # `begin_phase` below will add no event, so take the last reading here.
            self.add_event(ModuleEvent(ROOT, FORWARD, UNLISTED, ROOT, FORWARD))
        self.stack.begin_phase(None)
        self.is_off = True

    def stop(self) -> None:
        super().stop()
        self.graphs.stop()
        self.log.stop()

    def event_happened(self, event: ModuleEvent, *, is_same_moment: bool) -> None:
        if event.phase == BACKWARD and event.edge == AFTER:
            self._modules_in_pass.add(event.module)
        self.log.take_reading(unchanged=is_same_moment)
        self.times.append(time.perf_counter())

    def module_returned(self, module: int, outputs: list[torch.Tensor]) -> None:
        if self._may_be_sharded:  # FSDP's gathered copies are not activations, though some stay until backward.
            gathered = (parameter for _, parameter in self.modules[module].named_parameters())
            self.log.track(storages_on(self.model.device, gathered), TEMPORARY)

    def backward_ending(self) -> None:
        self._passes += 1
        modules = None if self._passes <= _THOROUGH_PASSES else self._modules_in_pass
        self.log.track(self.model.gradients(modules), GRADIENTS)
        self.trained |= self.model.with_gradients(modules)
        self._modules_in_pass = set()

    def _track_model(self) -> None:
        for kind, storages in self.model.storages_by_kind().items():
            self.log.track(storages, kind)

    def _track_batch(self, batch: object) -> None:
        device = self.model.device
        in_use: dict[torch.UntypedStorage, int] = {}
        for tensor in tensors_in(batch):
            for storage in storages_on(device, (tensor,)):
                in_use[storage] = in_use.get(storage, 0) + own_bytes(device, tensor)
        for storage, nbytes in in_use.items():  # A batch may be a slice of the whole data set.
            own_part = min(nbytes, storage.nbytes())
            self.log.track_part(storage, own_part)
            self.batch_bytes += own_part


class GraphRecorder(Recorder):
    """Finds the batch's other tensors for a `StorageLog`, by walking autograd's graph.

    At each module's edge, and as a backward starts, it tracks what the new nodes have saved.
    """

    log: StorageLog

    def __init__(self, model: ModelTensors, log: StorageLog, operator_hooks: Sequence[OperatorHooks]) -> None:
        super().__init__(model, log, operator_hooks)
        #: Nodes are kept as (number, thread), since a reference to a node would keep its saved tensors alive.
        self._visited: set[tuple[int, int]] = set()
        self._unpatch_backward: patch.Cancel = lambda: None
        self._saved = autograd.SavedTensors()

    def start(self, *, tells_modules_apart: bool) -> None:
        super().start(tells_modules_apart=tells_modules_apart)
        self._saved.start()
        self._unpatch_backward = patch.before_call("user_runs_backward", self._engine_called)

    def finish(self) -> None:
        super().finish()
        if self._saved.is_blind:
            self.log.limits.append(_SAVED_UNSEEN)

    def stop(self) -> None:
        self._unpatch_backward()
        self._saved.stop()
        super().stop()

    def event_happened(self, event: ModuleEvent, *, is_same_moment: bool) -> None:
        if event.phase == BACKWARD and event.edge == AFTER:
            self.log.track(self.model.gradients([event.module]), GRADIENTS)
        super().event_happened(event, is_same_moment=is_same_moment)

    def module_entered(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if threading.get_ident() == self.thread and not self.is_full:
            self._run(lambda: self._walk_graph(tensors_in(args)))
        super().module_entered(module, args)

    def module_returned(self, module: int, outputs: list[torch.Tensor]) -> None:
        super().module_returned(module, outputs)
        self._walk_graph(outputs)

    def _engine_called(self, losses: object = (), *_: object) -> None:
        if threading.get_ident() == self.thread:
            self._in_autograd_hook(self._walk_from_losses, losses)

    def _walk_from_losses(self, losses: object) -> None:
        self._walk_graph(tensors_in(losses))
        # The loop has already reported the start of backward, but the tensors that the loss saved belong to forward.
        if [event[:3] for event in self.events[-2:]] == [(ROOT, FORWARD, AFTER), (ROOT, BACKWARD, BEFORE)]:
            self.log.postpone_readings(2)

    def _walk_graph(self, tensors: list[torch.Tensor]) -> None:
        thread, next_number = threading.get_ident(), private.next_node_number()
        self._track(tensors)
        nodes = [node for tensor in tensors for node in autograd.nodes_of(tensor)]
        while nodes:
            node = nodes.pop()
            key = (number := autograd.number_of(node), thread)
            if key in self._visited or number >= next_number or self.stack.maker_of(*key) is None:
                continue
            self._visited.add(key)
            self._track(tensors_in(self._saved.of(node)))
            nodes += [earlier for earlier, _ in node.next_functions if earlier is not None]
            if self._may_hook_nodes and not self.log.has_totals:
                action = partial(self._in_autograd_hook, self._node_ended)
                self._node_hooks[number, _AFTER_NODE] = node.register_hook(partial(node_hook, action))

    def _track(self, tensors: list[torch.Tensor]) -> None:
        device = self.model.device
        for tensor in tensors:
            is_of_this_batch = bool(autograd.nodes_of(tensor))
            for part in dense_parts(tensor):
                for storage in storages_on(device, (part,)):
                    if is_of_this_batch:
                        self.log.track((storage,))
                    else:  # The tensor may be a slice of a whole data set.
                        self.log.track_part(storage, min(own_bytes(device, part), storage.nbytes()))

    def _node_ended(self, produced: tuple[torch.Tensor | None, ...], received: tuple[torch.Tensor | None, ...]) -> None:
        self.log.track_flowing(self.model.device, received + produced)
