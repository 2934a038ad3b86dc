"""Turns a recorded batch into a `MemoryTrace`, which is one line of `memory-rank{r}.jsonl`."""

from collections import Counter
from collections.abc import Sequence
from copy import copy
from typing import Any

import torch
from msgspec.structs import astuple
from torch import nn

from lightning_gpustats._core.modules import NO_MODULE, ROOT
from lightning_gpustats._core.tensors import BatchSizes, bare, named_tensors, own_bytes, shapes_of
from lightning_gpustats._format.schema import MemoryEvents, MemoryGroup, MemoryTrace, ModuleMemory, OomReport
from lightning_gpustats._memory.allocations import (
    ACTIVATIONS,
    GRADIENTS,
    KEPT,
    KINDS,
    OPTIMIZER,
    PARAMETERS,
    TEMPORARY,
    UNTAGGED,
    Block,
    Reading,
)
from lightning_gpustats._memory.module_tracker import (
    BACKWARD,
    BEFORE,
    FORWARD,
    MOST_EVENTS,
    RECOMPUTE,
    UNLISTED,
    ModuleEvent,
)
from lightning_gpustats._memory.recorder import ModelTensors, Recorder
from lightning_gpustats._torch import private
from lightning_gpustats._torch.compiler import has_compiled_code
from lightning_gpustats._torch.module_calls import DEEPEST_CALL

_MOST_SHAPES = 32
_COMPILED = "A compiled region is traced as one module."
_INSIDE_COMPILED = (
    "Modules that run only inside compiled code are marked as compiled, and their activations count as their caller's."
)
_MET_COMPILER = "This step compiled code: its memory may not be typical, and modules are not told apart from then on."
_NO_HOOKS = "Modules are not told apart: hooking them made compiled code compile again, or this torch cannot hook them."
_TOO_MANY_EVENTS = f"Modules are not told apart after {MOST_EVENTS:,} events."
_TOO_DEEP = f"Calls nested more than {DEEPEST_CALL} deep count as their caller's."


def trace_batch(recorder: Recorder, started: float, *, cut_short: bool = False) -> MemoryTrace:
    """The trace of one batch, with times counted from `started` on `time.perf_counter`.

    `cut_short` means that the batch has not ended. Whatever its forward holds now is then counted as activations.
    """
    events, readings = recorder.events, recorder.log.readings()
    modules, aliases = describe_modules(recorder.model)
    curve = _Curve(readings, _find_activations(readings, events, modules, cut_short), recorder.batch_bytes)
    for event, start, peak in zip(events, curve.allocated, curve.peaks[1:], strict=False):
        if event.next_module != NO_MODULE:
            row = modules[event.next_module]
            row.peak_bytes, row.rise_bytes = max(row.peak_bytes, peak), max(row.rise_bytes, peak - start)
    ran_inside_compiled = _assign_uses(recorder, modules, aliases)
    limits = {
        _COMPILED: any(traced.compiled for traced in recorder.modules),
        _INSIDE_COMPILED: ran_inside_compiled,
        _MET_COMPILER: recorder.met_compiler,
        _NO_HOOKS: not recorder.tells_modules_apart,
        _TOO_MANY_EVENTS: recorder.is_full,
        _TOO_DEEP: recorder.met_deep_calls,
    }
    before_peak = events[max(0, curve.peak_event - 1)]
    kinds = KINDS if recorder.log.has_totals else KINDS[:KEPT]
    most: dict[MemoryGroup, int] = dict(zip(kinds, curve.most, strict=False))
    return MemoryTrace(
        device_type=recorder.model.device.type,
        start_bytes=curve.allocated[0],
        peak_bytes=curve.peak,
        peak_module=None if before_peak.next_module == NO_MODULE else modules[before_peak.next_module].name,
        peak_phase=BACKWARD if before_peak.next_phase == RECOMPUTE else before_peak.next_phase,
        kinds={**most, "model_data": curve.most_model_data, "non_model_data": curve.most_non_model_data},
        at_peak=dict(zip(kinds, curve.at_peak, strict=False)),
        at_end=dict(zip(kinds, curve.held, strict=False)),
        modules=modules,
        parameter_aliases=aliases,
        events=_event_columns(recorder, curve, started),
        limits=[*recorder.log.limits, *(limit for limit, applies in limits.items() if applies)],
    )


def describe_modules(model: ModelTensors) -> tuple[list[ModuleMemory], dict[str, str]]:
    """A row for each module, and a map from a tied parameter's other names to its first, under which it is counted."""
    rows = []
    first_names: dict[int, str] = {}
    aliases: dict[str, str] = {}
    for traced, parameters in zip(model.modules, model.by_module, strict=True):
        rows.append(row := ModuleMemory(traced.name, type(traced.module).__name__, traced.compiled))
        for name, parameter in parameters.items():
            if id(parameter) in first_names:
                aliases[name] = first_names[id(parameter)]
            else:
                first_names[id(parameter)] = name
                row.parameter_bytes += own_bytes(model.device, parameter)
    return rows, aliases


def _find_activations(
    readings: Sequence[Reading], events: Sequence[ModuleEvent], modules: list[ModuleMemory], cut_short: bool
) -> set[Block]:
    """The blocks that were allocated in forward and are alive as a backward begins. Sets `activation_bytes` too."""
    activations: set[Block] = set()
    seen: set[Block] = set()
    #: The live blocks that forward allocated, each with its module, and their total bytes by module.
    candidates: dict[Block, int] = {}
    totals: Counter[int] = Counter()
    #: A batch may have a thousand backward passes, so each looks only at the blocks that are new since the last.
    new_blocks: list[Block] = []

    def backward_begins() -> None:
        for block in new_blocks:
            if (index := candidates.get(block)) is not None:
                activations.add(block)
                modules[index].activation_bytes = max(modules[index].activation_bytes, totals[index])
        new_blocks.clear()

    running, phase = NO_MODULE, ""
    for reading, event in zip(readings, events, strict=False):
        for block in reading.changes:
            if block not in seen:
                seen.add(block)
                if phase == FORWARD and block.kind == UNTAGGED:
                    candidates[block] = running
                    totals[running] += block.nbytes
                    new_blocks.append(block)
            elif block in candidates:
                totals[candidates.pop(block)] -= block.nbytes
        if event.module == ROOT and event.phase == BACKWARD and event.edge == BEFORE:
            backward_begins()
        running, phase = event.next_module, event.next_phase
    if cut_short and phase == FORWARD:
        backward_begins()
    return activations


class _Curve:
    """Allocated memory over one batch, from replaying its allocations and frees."""

    def __init__(self, readings: Sequence[Reading], activations: set[Block], batch_bytes: int) -> None:
        #: The input batch is allocated before its step begins, but must not count as kept from an earlier step.
        self._batch_bytes = batch_bytes
        #: These three have an entry for each event. A peak is the most allocated since the previous event.
        self.allocated: list[int] = []
        self.peaks: list[int] = []
        self.model_data: list[int] = []
        #: Bytes in the order of KINDS: the latest, each kind's own maximum, and those at the peak.
        self.held, self.most, self.at_peak = ([0] * len(KINDS) for _ in range(3))
        self.most_model_data = self.most_non_model_data = 0
        self.peak = -1
        #: The event that ends the interval in which the peak was first reached.
        self.peak_event = 0
        self._replay(readings, activations)

    def _replay(self, readings: Sequence[Reading], activations: set[Block]) -> None:
        alive: dict[Block, int] = {}
        held, total = self.held, 0
        for index, reading in enumerate(readings):
            peak, is_rising = total, False
            for block in reading.changes:
                kind = alive.pop(block, None)
                if kind is None:
                    kind = ACTIVATIONS if block in activations else TEMPORARY if block.kind == UNTAGGED else block.kind
                    alive[block] = kind
                    total += block.footprint
                    held[kind] += block.nbytes
                    is_rising = is_rising or block.footprint > 0
                    continue
                if is_rising:  # Memory can peak only just before a free, or at a reading of the allocator.
                    peak, is_rising = max(peak, total), False
                    self._update_maxima(total, index)
                total -= block.footprint
                held[kind] -= block.nbytes
            has_changed = bool(reading.changes) or not index
            if reading.allocated is not None:
                has_changed = has_changed or reading.allocated != total
                total = reading.allocated
                if reading.new_peak > peak:
                    peak = reading.new_peak
                    self._update_maxima(peak, index)
            if has_changed:
                self._update_maxima(total, index)
            self.allocated.append(total)
            self.peaks.append(max(total, peak))
            self.model_data.append(held[PARAMETERS] + held[GRADIENTS] + held[OPTIMIZER])
        self._update_maxima(total, len(readings) - 1)

    def _update_maxima(self, total: int, event: int) -> None:
        held = self.held
        parameters, buffers, gradients, optimizer, activations, _, kept = held
        model_data = parameters + gradients + optimizer
        # The rest includes the allocator's padding, and tensors that were not tracked.
        rest = max(0, total - model_data - buffers - activations)
        # Whatever part of `rest` has stayed allocated since the batch began counts as kept from earlier steps.
        held[KEPT] = max(0, rest - self._batch_bytes) if self.peak < 0 else min(kept, rest)
        held[TEMPORARY] = rest - held[KEPT]
        for kind, nbytes in enumerate(held):
            if nbytes > self.most[kind]:
                self.most[kind] = nbytes
        self.most_model_data = max(self.most_model_data, model_data)
        self.most_non_model_data = max(self.most_non_model_data, total - model_data)
        if total > self.peak:
            self.peak, self.at_peak, self.peak_event = total, held[:], event


def _event_columns(recorder: Recorder, curve: _Curve, started: float) -> MemoryEvents:
    """The events as columns. An unlisted event has no row, so its peak goes to the next row, or else to the last."""
    events, peaks = recorder.events, curve.peaks[:]
    listed = []
    for index, event in enumerate(events):
        if event.edge != UNLISTED:
            listed.append(index)
        else:
            heir = index + 1 if index + 1 < len(events) else listed[-1]
            peaks[heir] = max(peaks[heir], peaks[index])
    return MemoryEvents(
        time_ms=[round((recorder.times[index] - started) * 1e3, 3) for index in listed],
        module=[events[index].module for index in listed],
        phase=[events[index].phase for index in listed],
        edge=[events[index].edge for index in listed],
        allocated_bytes=[curve.allocated[index] for index in listed],
        peak_bytes=[peaks[index] for index in listed],
        model_data_bytes=[curve.model_data[index] for index in listed],
    )


def _assign_uses(recorder: Recorder, rows: list[ModuleMemory], aliases: dict[str, str]) -> bool:
    """List under each module the parameters that it uses. Returns whether any module ran only inside compiled code.

    The parameters of a module that was never called may still be used, by its nearest ancestor that was.
    """
    modules = recorder.modules
    called = {event.module for event in recorder.events if event.phase == FORWARD} | {ROOT}
    uses: list[dict[str, None]] = [{} for _ in modules]
    may_be_compiled, any_compiled = has_compiled_code() and recorder.tells_modules_apart, False
    for index, (traced, parameters) in enumerate(zip(modules, recorder.model.by_module, strict=True)):
        user = index
        while user not in called:
            user = modules[user].parent
        # MultiheadAttention uses the weights of its `out_proj` without calling it.
        is_borrowed = user != index and isinstance(modules[traced.parent].module, nn.MultiheadAttention)
        names = [name for name, p in parameters.items() if user == index or is_borrowed or id(p) in recorder.trained]
        uses[user].update(dict.fromkeys(aliases.get(name, name) for name in names))
        if names and user != index and may_be_compiled and not is_borrowed and _has_forward(traced.module):
            rows[index].compiled = any_compiled = True
    for row, names_in_order in zip(rows, uses, strict=True):
        row.uses = list(names_in_order)
    return any_compiled


def _has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def describe_batch(
    record: MemoryTrace | OomReport, device: torch.device, batch: object, loaders: Sequence[Any]
) -> None:
    """Fill in the record's `batch_size`, `batch_shapes` and `batch_bytes`."""
    tensors = [(path or "batch", tensor) for path, tensor in named_tensors(batch)]
    record.batch_size = BatchSizes(model_embeds_ids=False).of(batch, shapes_of(batch), loaders)[0]
    record.batch_shapes = {path: _shape(tensor) for path, tensor in tensors[:_MOST_SHAPES]}
    record.batch_bytes = sum(own_bytes(device, tensor) for _, tensor in tensors)


def _shape(tensor: torch.Tensor) -> list[int]:
    with private.without_torch_function():
        plain = bare(tensor)
        return [plain.size(0)] if plain.is_nested else list(plain.shape)  # A nested tensor's other sizes vary.


def merge(earlier: MemoryTrace, later: MemoryTrace) -> MemoryTrace:
    """Merges the traces of two batches of one step. Fields that describe one batch come from the higher-peaking one."""
    if [row.name for row in earlier.modules] != [row.name for row in later.modules]:
        return later
    merged = copy(max(earlier, later, key=lambda trace: trace.peak_bytes))
    merged.modules = list(map(copy, later.modules))
    for row, first in zip(merged.modules, earlier.modules, strict=True):
        row.activation_bytes = max(first.activation_bytes, row.activation_bytes)
        row.peak_bytes = max(first.peak_bytes, row.peak_bytes)
        row.rise_bytes = max(first.rise_bytes, row.rise_bytes)
        row.uses = list(dict.fromkeys((first.uses or []) + (row.uses or [])))
    merged.step, merged.batches, merged.start_bytes = later.step, earlier.batches + later.batches, earlier.start_bytes
    merged.kinds = {kind: max(nbytes, later.kinds[kind]) for kind, nbytes in earlier.kinds.items()}
    columns = zip(astuple(earlier.events), astuple(later.events), strict=True)
    merged.events = MemoryEvents(*(first + second for first, second in columns))
    merged.limits = list(dict.fromkeys(earlier.limits + later.limits))
    return merged


def heaviest(modules: Sequence[ModuleMemory], count: int) -> list[ModuleMemory]:
    return sorted((row for row in modules if row.total_mib), key=lambda row: -row.total_mib)[:count]
