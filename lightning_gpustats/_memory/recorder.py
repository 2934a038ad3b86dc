"""Marks a ledger at each event of one batch, and tells it what the storages are."""

import time
from collections.abc import Sequence

import torch

from lightning_gpustats._core.modules import ROOT
from lightning_gpustats._core.tensors import own_bytes, storages_on, tensors_in
from lightning_gpustats._memory.census import Census
from lightning_gpustats._memory.ledger import GRADIENTS, TEMPORARY, Ledger
from lightning_gpustats._memory.module_tracker import (
    AFTER,
    BACKWARD,
    FORWARD,
    UNLISTED,
    ModuleEvent,
    ModuleTracker,
    OperatorHooks,
)
from lightning_gpustats._torch.cuda_graphs import GraphWatch

#: After this many backward passes in one batch, each looks only at the gradients of the modules that it ran through.
_THOROUGH_PASSES = 16


class Recorder(ModuleTracker):
    def __init__(self, census: Census, ledger: Ledger, operator_hooks: Sequence[OperatorHooks] = ()) -> None:
        super().__init__(census.units, operator_hooks)
        self.census = census
        self.ledger = ledger
        self.graphs = GraphWatch(census.device)
        #: When each event happened, on `time.perf_counter`.
        self.times: list[float] = []
        #: The ids of the parameters that had a gradient after a backward.
        self.trained: set[int] = set()
        self.batch_bytes = 0
        self._passes = 0
        self._units_in_pass: set[int] = set()
        self._may_be_sharded = torch.distributed.is_available() and torch.distributed.is_initialized()

    def record(self, batch: object, *, tells_modules_apart: bool) -> None:
        self.ledger.start()
        self.graphs.start()
        self._take_census()
        self._show_batch(batch)
        self.start(tells_modules_apart=tells_modules_apart)

    def finish(self) -> None:
        self.end_calls()
        self._take_census()
        self.trained |= self.census.with_gradients()
        if self.stack.phase is None:
            self.add_event(ModuleEvent(ROOT, FORWARD, UNLISTED, ROOT, FORWARD))
        super().finish()

    def pause_for_a_look(self) -> None:
        """Bring the ledger up to this moment, in mid-step."""
        self._take_census()
        self.add_event(self.events[-1]._replace(edge=UNLISTED))

    def stop(self) -> None:
        super().stop()
        self.graphs.stop()
        self.ledger.stop()

    def event_happened(self, event: ModuleEvent, *, is_same_moment: bool) -> None:
        if event.phase == BACKWARD and event.edge == AFTER:
            self._units_in_pass.add(event.unit)
        self.ledger.mark(unchanged=is_same_moment)
        self.times.append(time.perf_counter())

    def module_returned(self, unit: int, outputs: list[torch.Tensor]) -> None:
        if self._may_be_sharded:  # FSDP's gathered copies are not activations, though some stay until backward.
            gathered = (parameter for _, parameter in self.units[unit].named_parameters())
            self.ledger.show(storages_on(self.census.device, gathered), TEMPORARY)

    def backward_ending(self) -> None:
        self._passes += 1
        units = None if self._passes <= _THOROUGH_PASSES else self._units_in_pass
        self.ledger.show(self.census.gradients(units), GRADIENTS)
        self.trained |= self.census.with_gradients(units)
        self._units_in_pass = set()

    def _take_census(self) -> None:
        for kind, storages in self.census.everything().items():
            self.ledger.show(storages, kind)

    def _show_batch(self, batch: object) -> None:
        device = self.census.device
        in_use: dict[torch.UntypedStorage, int] = {}
        for tensor in tensors_in(batch):
            for storage in storages_on(device, (tensor,)):
                in_use[storage] = in_use.get(storage, 0) + own_bytes(device, tensor)
        for storage, nbytes in in_use.items():  # A batch may be a slice of the whole data set.
            own_part = min(nbytes, storage.nbytes())
            self.ledger.show_part(storage, own_part)
            self.batch_bytes += own_part
