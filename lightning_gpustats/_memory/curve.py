"""Replays a ledger against a batch's events. Arithmetic only."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from lightning_gpustats._core.modules import NO_MODULE, ROOT
from lightning_gpustats._memory.ledger import (
    ACTIVATIONS,
    GRADIENTS,
    KEPT,
    KINDS,
    OPTIMIZER,
    PARAMETERS,
    TEMPORARY,
    UNTAGGED,
    Block,
    Mark,
)
from lightning_gpustats._memory.module_tracker import BACKWARD, BEFORE, FORWARD, ModuleEvent


@dataclass
class Curve:
    #: The batch is there before its step begins, but is not kept from an earlier one.
    batch_bytes: int
    #: These three have an entry for each event. A peak is the most allocated since the event before.
    allocated: list[int] = field(default_factory=list)
    peaks: list[int] = field(default_factory=list)
    model_data: list[int] = field(default_factory=list)
    #: By kind, in the order of KINDS.
    most: list[int] = field(default_factory=lambda: [0] * len(KINDS))
    at_peak: list[int] = field(default_factory=lambda: [0] * len(KINDS))
    at_end: list[int] = field(default_factory=lambda: [0] * len(KINDS))
    most_model_data: int = 0
    most_non_model_data: int = 0
    peak: int = -1
    #: The event that ends the interval in which the peak was first reached.
    peak_event: int = 0
    #: The most that each unit kept for backward.
    activations: dict[int, int] = field(default_factory=dict)

    def note(self, total: int, held: list[int], event: int) -> None:
        parameters, buffers, gradients, optimizer, activations, _, kept = held
        model_data = parameters + gradients + optimizer
        # The rest includes the allocator's padding, and tensors that were not seen.
        rest = max(0, total - model_data - buffers - activations)
        # As much of it as has been there ever since the batch began is kept from earlier steps.
        held[KEPT] = max(0, rest - self.batch_bytes) if self.peak < 0 else min(kept, rest)
        held[TEMPORARY] = rest - held[KEPT]
        most = self.most
        for kind, nbytes in enumerate(held):
            if nbytes > most[kind]:
                most[kind] = nbytes
        if model_data > self.most_model_data:
            self.most_model_data = model_data
        if total - model_data > self.most_non_model_data:
            self.most_non_model_data = total - model_data
        if total > self.peak:
            self.peak, self.at_peak, self.peak_event = total, held[:], event


def replay(marks: Sequence[Mark], events: Sequence[ModuleEvent], batch_bytes: int, *, cut_short: bool = False) -> Curve:
    """`cut_short` says that the batch has not ended, so that what forward holds now is taken to be for backward."""
    curve = Curve(batch_bytes)
    activations = _find_activations(marks, events, cut_short, curve.activations)
    alive: dict[Block, int] = {}
    held = [0] * len(KINDS)
    total = 0
    for index, mark in enumerate(marks):
        peak, is_rising = total, False
        for block in mark.changes:
            kind = alive.pop(block, None)
            if kind is None:
                kind = ACTIVATIONS if block in activations else TEMPORARY if block.kind == UNTAGGED else block.kind
                alive[block] = kind
                total += block.footprint
                held[kind] += block.nbytes
                is_rising = is_rising or block.footprint > 0
                continue
            if is_rising:  # Every maximum comes just before a free, or at a mark.
                peak, is_rising = max(peak, total), False
                curve.note(total, held, index)
            total -= block.footprint
            held[kind] -= block.nbytes
        has_changed = bool(mark.changes) or not index
        if mark.allocated is not None:
            has_changed = has_changed or mark.allocated != total
            total = mark.allocated
            if mark.new_peak > peak:
                peak = mark.new_peak
                curve.note(peak, held, index)
        if has_changed:
            curve.note(total, held, index)
        curve.allocated.append(total)
        curve.peaks.append(total if total > peak else peak)
        curve.model_data.append(held[PARAMETERS] + held[GRADIENTS] + held[OPTIMIZER])
    curve.note(total, held, len(marks) - 1)
    curve.at_end = held
    return curve


def _find_activations(
    marks: Sequence[Mark], events: Sequence[ModuleEvent], cut_short: bool, by_unit: dict[int, int]
) -> set[Block]:
    """Blocks that were born in forward and are alive when a backward begins. Adds each unit's most to `by_unit`."""
    activations: set[Block] = set()
    seen: set[Block] = set()
    #: The blocks of forward that are alive, with their units, and their total by unit.
    candidates: dict[Block, int] = {}
    totals: Counter[int] = Counter()
    #: Only these can change anything when the next backward begins, and a batch may have a thousand of those.
    born_since_backward: list[Block] = []

    def backward_begins() -> None:
        for block in born_since_backward:
            if (unit := candidates.get(block)) is not None:
                activations.add(block)
                by_unit[unit] = max(totals[unit], by_unit.get(unit, 0))
        born_since_backward.clear()

    running, phase = NO_MODULE, ""
    for mark, event in zip(marks, events, strict=False):
        for block in mark.changes:
            if block in seen:
                if block in candidates:
                    totals[candidates.pop(block)] -= block.nbytes
            else:
                seen.add(block)
                if phase == FORWARD and block.kind == UNTAGGED:
                    candidates[block] = running
                    totals[running] += block.nbytes
                    born_since_backward.append(block)
        if event.unit == ROOT and event.phase == BACKWARD and event.edge == BEFORE:
            backward_begins()
        running, phase = event.next_unit, event.next_phase
    if cut_short and phase == FORWARD:
        backward_begins()
    return activations
