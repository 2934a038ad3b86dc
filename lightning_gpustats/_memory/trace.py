"""A step's trace: the record that is one line of `memory-rank{r}.jsonl`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from lightning_gpustats._core.modules import NO_MODULE, ROOT
from lightning_gpustats._core.tensors import BatchSizes, bare, named_tensors, own_bytes, shapes_of
from lightning_gpustats._memory.census import Census
from lightning_gpustats._memory.curve import Curve, replay
from lightning_gpustats._memory.ledger import KEPT, KINDS
from lightning_gpustats._memory.module_tracker import BACKWARD, FORWARD, MOST_EVENTS, RECOMPUTE, UNLISTED
from lightning_gpustats._memory.recorder import Recorder
from lightning_gpustats._torch import private
from lightning_gpustats._torch.compiler import has_compiled_code
from lightning_gpustats._torch.module_calls import DEEPEST_CALL

#: docs/memory-tracer.md lists the fields.
Trace = dict[str, Any]

_MOST_SHAPES = 32
_COMPILED = "A compiled region is traced as one unit."
_UNSEEN = (
    "Modules that run only inside compiled code are marked as compiled, and their activations count as their caller's."
)
_MET_COMPILER = "This step compiled code: its memory may not be typical, and modules are not told apart from then on."
_NO_HOOKS = "Modules are not told apart: watching them made compiled code compile again, or this torch allows no way."
_TOO_MANY_EVENTS = f"Modules are not told apart after {MOST_EVENTS:,} events."
_TOO_DEEP = f"Calls nested more than {DEEPEST_CALL} deep count as their caller's."


def describe_batch(device: torch.device, batch: object, loaders: Sequence[Any]) -> dict[str, Any]:
    tensors = [(path or "batch", tensor) for path, tensor in named_tensors(batch)]
    return {
        "batch_size": BatchSizes(model_embeds_ids=False).of(batch, shapes_of(batch), loaders)[0],
        "batch_shapes": {path: _shape(tensor) for path, tensor in tensors[:_MOST_SHAPES]},
        "batch_bytes": sum(own_bytes(device, tensor) for _, tensor in tensors),
    }


def _shape(tensor: torch.Tensor) -> list[int]:
    with private.without_torch_function():
        plain = bare(tensor)
        return [plain.size(0)] if plain.is_nested else list(plain.shape)  # The other sizes of a nested one vary.


def describe_modules(census: Census) -> tuple[list[dict[str, Any]], dict[str, str]]:
    """A row for each unit, and the first name of each parameter that has others. A tied one counts once."""
    rows = []
    first_names: dict[int, str] = {}
    aliases: dict[str, str] = {}
    for unit, parameters in zip(census.units, census.by_unit, strict=True):
        nbytes = 0
        for name, parameter in parameters.items():
            if id(parameter) in first_names:
                aliases[name] = first_names[id(parameter)]
            else:
                first_names[id(parameter)] = name
                nbytes += own_bytes(census.device, parameter)
        row = {"name": unit.name, "class": type(unit.module).__name__, "compiled": unit.compiled}
        rows.append({**row, "parameter_bytes": nbytes, "activation_bytes": 0, "peak_bytes": 0, "rise_bytes": 0})
    return rows, aliases


def trace_batch(recorder: Recorder, started: float, *, cut_short: bool = False) -> Trace:
    """The trace of one batch, with times counted from `started` on `time.perf_counter`."""
    events = recorder.events
    curve = replay(recorder.ledger.read(), events, recorder.batch_bytes, cut_short=cut_short)
    modules, aliases = describe_modules(recorder.census)
    for unit, nbytes in curve.activations.items():
        modules[unit]["activation_bytes"] = nbytes
    for event, start, peak in zip(events, curve.allocated, curve.peaks[1:], strict=False):
        if event.next_unit != NO_MODULE:
            row = modules[event.next_unit]
            row["peak_bytes"] = max(row["peak_bytes"], peak)
            row["rise_bytes"] = max(row["rise_bytes"], peak - start)
    unseen = _assign_uses(recorder, modules, aliases)
    before_peak = events[max(0, curve.peak_event - 1)]
    kinds = KINDS if recorder.ledger.has_totals else KINDS[:KEPT]
    most, at_peak, at_end = (dict(zip(kinds, held, strict=False)) for held in (curve.most, curve.at_peak, curve.at_end))
    limits = {
        _COMPILED: any(unit.compiled for unit in recorder.census.units),
        _UNSEEN: unseen,
        _MET_COMPILER: recorder.met_compiler,
        _NO_HOOKS: not recorder.tells_modules_apart,
        _TOO_MANY_EVENTS: recorder.is_full,
        _TOO_DEEP: recorder.met_deep_calls,
    }
    return {
        "device_type": recorder.census.device.type,
        "batches": 1,
        "start_bytes": curve.allocated[0],
        "peak_bytes": curve.peak,
        "peak_module": None if before_peak.next_unit == NO_MODULE else modules[before_peak.next_unit]["name"],
        "peak_phase": BACKWARD if before_peak.next_phase == RECOMPUTE else before_peak.next_phase,
        "kinds": {**most, "model_data": curve.most_model_data, "non_model_data": curve.most_non_model_data},
        "at_peak": at_peak,
        "at_end": at_end,
        "modules": modules,
        "parameter_aliases": aliases,
        "events": _event_columns(recorder, curve, started),
        "limits": [*recorder.ledger.limits, *(limit for limit, applies in limits.items() if applies)],
    }


def _event_columns(recorder: Recorder, curve: Curve, started: float) -> dict[str, list[Any]]:
    events, peaks = recorder.events, curve.peaks[:]
    listed = []
    for index, event in enumerate(events):
        if event.edge != UNLISTED:
            listed.append(index)
        elif index + 1 < len(events):
            peaks[index + 1] = max(peaks[index : index + 2])
        else:
            peaks[listed[-1]] = max(peaks[listed[-1]], peaks[index])
    return {
        "time_ms": [round((recorder.times[index] - started) * 1e3, 3) for index in listed],
        "module": [events[index].unit for index in listed],
        "phase": [events[index].phase for index in listed],
        "edge": [events[index].edge for index in listed],
        "allocated_bytes": [curve.allocated[index] for index in listed],
        "peak_bytes": [peaks[index] for index in listed],
        "model_data_bytes": [curve.model_data[index] for index in listed],
    }


def _assign_uses(recorder: Recorder, modules: list[dict[str, Any]], aliases: dict[str, str]) -> bool:
    """List under each module the parameters that it uses. Returns whether any module ran unseen in compiled code.

    The parameters of a module that was never called may still be used, by the nearest caller above it.
    """
    units = recorder.census.units
    called = {event.unit for event in recorder.events if event.phase == FORWARD} | {ROOT}
    uses: list[dict[str, None]] = [{} for _ in units]
    may_be_compiled, any_unseen = has_compiled_code() and recorder.tells_modules_apart, False
    for index, (unit, parameters) in enumerate(zip(units, recorder.census.by_unit, strict=True)):
        user = index
        while user not in called:
            user = units[user].parent
        is_borrowed = user != index and isinstance(units[unit.parent].module, nn.MultiheadAttention)
        names = [name for name, p in parameters.items() if user == index or is_borrowed or id(p) in recorder.trained]
        uses[user].update(dict.fromkeys(aliases.get(name, name) for name in names))
        if names and user != index and may_be_compiled and not is_borrowed and _has_forward(unit.module):
            modules[index]["compiled"] = any_unseen = True
    for row, names_in_order in zip(modules, uses, strict=True):
        row["uses"] = list(names_in_order)
    return any_unseen


def _has_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


def merge(earlier: Trace, later: Trace) -> Trace:
    """One trace of two batches of the same step."""
    if [row["name"] for row in earlier["modules"]] != [row["name"] for row in later["modules"]]:
        return later
    modules = [
        {
            **second,
            **{key: max(first[key], second[key]) for key in ("activation_bytes", "peak_bytes", "rise_bytes")},
            "uses": list(dict.fromkeys(first["uses"] + second["uses"])),
        }
        for first, second in zip(earlier["modules"], later["modules"], strict=True)
    ]
    return {
        **max(earlier, later, key=lambda trace: trace["peak_bytes"]),
        "batches": earlier["batches"] + later["batches"],
        "start_bytes": earlier["start_bytes"],
        "kinds": {kind: max(nbytes, later["kinds"][kind]) for kind, nbytes in earlier["kinds"].items()},
        "modules": modules,
        "events": {name: column + later["events"][name] for name, column in earlier["events"].items()},
        "limits": list(dict.fromkeys(earlier["limits"] + later["limits"])),
    }


def weight_of(row: dict[str, Any]) -> int:
    return int(row["parameter_bytes"] + row["activation_bytes"])


def heaviest(modules: Sequence[dict[str, Any]], count: int) -> list[dict[str, Any]]:
    return sorted(filter(weight_of, modules), key=weight_of, reverse=True)[:count]
