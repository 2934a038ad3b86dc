"""Where a step was, and what it held, when memory ran out."""

import traceback
from bisect import bisect_right
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any, NamedTuple

import torch

from lightning_gpustats._core.modules import ROOT
from lightning_gpustats._format.blocks import group_repeats, with_children_included
from lightning_gpustats._memory.census import Census
from lightning_gpustats._memory.ledger import KINDS
from lightning_gpustats._memory.module_tracker import BACKWARD, FORWARD, OPTIMIZER
from lightning_gpustats._memory.recorder import Recorder
from lightning_gpustats._memory.trace import Trace, describe_modules, heaviest, trace_batch
from lightning_gpustats._torch import private
from lightning_gpustats._torch.autograd import in_backward, number_of

_LISTED_MODULES = 10
_MOST_NODES_SEARCHED = 1000
#: What a run was doing, by the functions of Lightning's and the user's that may be on the stack.
_SETUP_PHASES = {
    **{hook: hook for hook in ("configure_model", "configure_optimizers", "on_fit_start")},
    **dict.fromkeys(("model_to_device", "_setup_model", "configure_ddp"), "moving the model"),
    **dict.fromkeys(("restore_model", "restore_training_state"), "loading the checkpoint"),
}


class Moment(NamedTuple):
    stage: str
    #: As far as Lightning's hooks tell.
    phase: str
    first_node: int
    forward_nodes: int
    #: Whether the exception has already risen, freeing some of the step's memory.
    is_late: bool
    #: What was allocated as the latest batch began, without that batch itself.
    held_at_start: int
    #: Whether the batch adds to the gradients of earlier ones.
    accumulates: bool


@dataclass
class RecordedBatch:
    """What the latest recorded batch says of later ones."""

    step: int
    batch_bytes: int
    modules: list[dict[str, Any]]
    gradient_bytes: int
    #: Lightning clears gradients only after the next forward. Most other loops clear them after the update.
    keeps_gradients: bool
    forward_nodes: int
    node_numbers: list[int]
    node_makers: list[int]

    @classmethod
    def of(cls, recorder: Recorder, trace: Trace, step: int, forward_nodes: int) -> "RecordedBatch":
        gradients = trace["kinds"]["gradients"], trace["at_end"]["gradients"] > 0
        makers = recorder.stack.makers_on(recorder.thread)
        return cls(step, trace["batch_bytes"], trace["modules"], *gradients, forward_nodes, *makers)

    def maker_of(self, node_number: int) -> str:
        return str(self.modules[self.node_makers[bisect_right(self.node_numbers, node_number) - 1]]["name"])


def frames_above(frame: FrameType) -> Iterator[FrameType]:
    """Innermost first."""
    return (outer for outer, _ in traceback.walk_stack(frame))


def frames_of(error: BaseException) -> Iterator[FrameType]:
    """Innermost first."""
    return reversed([frame for frame, _ in traceback.walk_tb(error.__traceback__)])


def from_recorder(recorder: Recorder, frames: Iterable[FrameType], phase: str) -> dict[str, Any]:
    """The batch is being recorded, so everything is known."""
    recorder.pause_for_a_look()
    trace = trace_batch(recorder, 0.0, cut_short=True)
    unit, calls_backward = _read_stack(recorder.census, frames)
    node = private.running_node()
    if unit is None and node is not None:
        call = recorder.stack.current
        if call.phase == FORWARD:  # Otherwise the node was made by a recomputation, with another thread's numbers.
            call = recorder.stack.maker_of(number_of(node), recorder.thread) or call
        unit = call.unit
    phase = _phase(phase, unit is not None, calls_backward)
    return {
        "module": _name(recorder.census, unit, phase),
        "phase": phase,
        "kinds": trace["at_end"],
        **_describe(trace["modules"]),
        "limits": trace["limits"],
    }


def reconstruct(
    census: Census,
    frames: Iterable[FrameType],
    moment: Moment,
    allocated: int,
    batch_bytes: int,
    recorded: RecordedBatch | None,
) -> dict[str, Any]:
    """Nothing was attached to this batch: use the stack, the model as it is now, and the latest recorded batch."""
    limits = ["This batch was not recorded, so `activations` includes its working memory."]
    unit, calls_backward = _read_stack(census, frames)
    node = private.running_node()
    phase = _phase(moment.phase, unit is not None, calls_backward)
    name = _name(census, unit, phase)
    if unit is None and phase == BACKWARD:
        name = _backward_module(census, node, moment, recorded, limits)
    if moment.is_late:
        limits.append("The allocator gave no notice, so these figures were read after some memory had been freed.")

    kinds = _model_kinds(census)
    rest = max(0, allocated - sum(kinds.values()))
    model_at_start = sum(kinds.values()) - kinds["gradients"] + _gradients_at_start(kinds, moment, recorded)
    batch_part = min(rest, batch_bytes)
    kinds["kept"] = min(rest - batch_part, max(0, moment.held_at_start - model_at_start))
    if phase in (FORWARD, BACKWARD):
        kinds["activations"] = rest - batch_part - kinds["kept"]
    kinds["temporary"] = rest - kinds["kept"] - kinds["activations"]

    if recorded is not None and moment.stage == "train":
        modules = recorded.modules
        limits.append(f"The modules' figures are those of step {recorded.step}.")
    else:
        modules = describe_modules(census)[0]
        limits.append("The modules are ranked by their parameters alone.")
    return {"module": name, "phase": phase, "kinds": kinds, **_describe(modules), "limits": limits}


def _gradients_at_start(kinds: dict[str, int], moment: Moment, recorded: RecordedBatch | None) -> int:
    """A training batch may have cleared them since, and made some again."""
    if moment.stage != "train" or recorded is None:
        return kinds["gradients"]
    return max(kinds["gradients"], recorded.gradient_bytes) if recorded.keeps_gradients or moment.accumulates else 0


def _read_stack(census: Census, frames: Iterable[FrameType]) -> tuple[int | None, bool]:
    """The innermost unit whose forward is running, and whether a backward was called from inside it."""
    unit_of = {id(member): index for index, unit in enumerate(census.units) for _, member in unit.members}
    module_call = getattr(private.call_module, "__code__", None)
    for frame in frames:
        if frame.f_code is private.run_backward.__code__:
            return None, True
        # Only torch's own frames are opened: reading a frame's locals keeps them alive for as long as it lasts.
        if frame.f_code is module_call and (unit := unit_of.get(id(frame.f_locals.get("self")))):
            return unit, False
    return None, False


def _phase(announced: str, in_module: bool, calls_backward: bool) -> str:
    if calls_backward or in_backward():
        return BACKWARD
    if announced in (BACKWARD, "after backward"):  # Most batches do not announce the end of backward.
        return FORWARD if in_module else OPTIMIZER
    return FORWARD if in_module and announced == OPTIMIZER else announced


def _name(census: Census, unit: int | None, phase: str) -> str | None:
    if unit is None:
        return census.units[ROOT].name if phase in (FORWARD, BACKWARD) else None
    return census.units[unit].name


def _backward_module(
    census: Census, node: Any, moment: Moment, recorded: RecordedBatch | None, limits: list[str]
) -> str | None:
    if node is None:
        return None
    number = number_of(node) - moment.first_node
    # With as many nodes as the recorded batch, the graph is taken to be the same one.
    if recorded is not None and recorded.forward_nodes == moment.forward_nodes and 0 <= number < moment.forward_nodes:
        return recorded.maker_of(number)
    limits.append("The graph differs from the recorded one, so the module is the nearest that has parameters.")
    owners = {
        id(p): unit.name for unit, named in zip(census.units, census.by_unit, strict=True) for p in named.values()
    }
    waiting = deque([node])
    for _ in range(_MOST_NODES_SEARCHED):
        if not waiting:
            break
        node = waiting.popleft()
        if (name := owners.get(id(getattr(node, "variable", None)))) is not None:
            return name
        waiting.extend(following for following, _ in node.next_functions if following is not None)
    return None


def _model_kinds(census: Census) -> dict[str, int]:
    kinds = dict.fromkeys(KINDS, 0)
    counted: set[torch.UntypedStorage] = set()
    for kind, storages in census.everything().items():
        kinds[KINDS[kind]] = sum(storage.nbytes() for storage in set(storages) - counted)
        counted.update(storages)
    return kinds


def _describe(modules: list[dict[str, Any]]) -> dict[str, Any]:
    listed = [{key: value for key, value in row.items() if key != "uses"} for row in heaviest(modules, _LISTED_MODULES)]
    return {"modules": listed, "repeated_block": _repeated_block(modules)}


def _repeated_block(modules: list[dict[str, Any]]) -> dict[str, Any] | None:
    """The repeats that keep the most for backward. The root stands for the step's own code, and is no block."""
    kept = with_children_included((row["name"], row["activation_bytes"]) for row in modules[1:])
    for name, count, nbytes in group_repeats(kept, {row["name"]: row["class"] for row in modules}):
        if name.endswith("*") and nbytes:
            share = nbytes / sum(row["activation_bytes"] for row in modules)
            return {"name": name, "count": count, "activation_share": share}
    return None


def before_training(
    census: Census, frames: Iterable[FrameType], module: torch.nn.Module, allocated: int
) -> dict[str, Any]:
    """The run failed before any stage began, so the model may be on the card only in part."""
    functions = [frame.f_code.co_name for frame in frames]
    phase = next((_SETUP_PHASES[name] for name in functions if name in _SETUP_PHASES), "setup")
    kinds = _model_kinds(census)
    kinds["temporary"] = max(0, allocated - sum(kinds.values()))
    tensors = (tensor for tensor in (*module.parameters(), *module.buffers()) if not torch.nn.parameter.is_lazy(tensor))
    return {
        "module": None,
        "phase": phase,
        "kinds": kinds,
        "model_bytes": sum(tensor.numel() * tensor.element_size() for tensor in tensors),
        **_describe(describe_modules(census)[0]),
        "limits": ["These figures were read after the error had risen, which may have freed some memory."],
    }
