"""Why memory ran out, and what to try: the `cause`, `explanation` and `advice` of an out-of-memory report."""

import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise
from typing import NamedTuple

import torch

from lightning_gpustats._core.devices import has_bfloat16, uses_expandable_segments
from lightning_gpustats._core.loop import Loop
from lightning_gpustats._core.modules import checkpoints_own_layers
from lightning_gpustats._format import units
from lightning_gpustats._format.keys import STAGE_NAMES
from lightning_gpustats._format.schema import Leak, OomReport, kind_label
from lightning_gpustats._report.advice import Wording, wording_for
from lightning_gpustats._report.fit import CUDA_CONTEXT_MIB
from lightning_gpustats._report.leaks import advise, describe

#: A cause other than size must account for at least this share of the card.
_NOTABLE_SHARE = 0.1
#: If a step already needs this share of the available memory, curing fragmentation may not be enough to make it fit.
_TIGHT_SHARE = 0.8
#: Batches that are padded to their longest sample usually differ by less than this factor.
_OUTLIER_TIMES = 3
#: A change that frees less than this share of what the step needed is not worth proposing.
_WORTHWHILE_SHARE = 0.1
#: A `Baseline` keeps at most `_MOST_SAMPLES` samples, and takes one at least every `_LONGEST_GAP` steps.
_MOST_SAMPLES, _LONGEST_GAP = 64, 128
#: For each of torch's optimizers, how many parameter-sized tensors of state it always keeps for each parameter.
_STATE_COPIES = {"SGD": 0, "Adagrad": 1, "ASGD": 1, "RMSprop": 1} | dict.fromkeys(
    ("Adadelta", "Adam", "AdamW", "Adamax", "NAdam", "RAdam", "Rprop"), 2
)
#: Each of these settings of an optimizer adds one more such tensor.
_SETTINGS_WITH_STATE = ("amsgrad", "centered", "momentum")


def explain(report: OomReport, baselines: "Baselines", leaks: Mapping[str, Leak], loop: Loop) -> None:
    """Fill in the `cause`, `explanation` and `advice` of a report that has its other fields. `leaks` is by stage."""
    total, limit, free = report.total_bytes, report.limit_bytes, report.free_bytes
    needed = report.allocated_bytes + (report.requested_bytes or 0)
    outside = 0 if free is None else total - free - report.reserved_bytes
    others = outside - CUDA_CONTEXT_MIB * units.MIB  # Our own context cannot be told from another process's memory.
    unused = report.reserved_bytes - report.allocated_bytes
    room = min(limit, total - outside)
    notable = _NOTABLE_SHARE * min(limit, total)
    # Growth is the cause only if the step would have fitted without it.
    growth = baselines.growth_of(at_least=max(notable, needed - room))
    savings = _Savings(report, loop)

    report.cause = "size"
    if others >= notable and room < limit and needed <= min(limit, room + others):
        report.cause = "other-process"
        why = (
            f"{units.size(outside)} of the card is held outside this process's allocator, most likely by another "
            "process."
        )
        pick_cards = savings.wording.pick_cards
        advice = [
            f"Find the other process with nvidia-smi and stop it, or pick a free card with {pick_cards}.",
            "If it is a rank of this job, look for code that uses `cuda:0` or loads a checkpoint without map_location.",
        ]
    elif savings.foreseen_gradients and savings.model_data > total - outside:
        why = (
            f"Weights, gradients and optimizer state need about {units.size(savings.model_data)} at any batch size, "
            f"and {units.size(room)} is available."
        )
        advice = _worthwhile(savings.of_model_data(), savings.model_data)
    elif growth is not None:
        report.cause = "growth"
        why, advice = _explain_growth(*growth, savings.wording)
        if (leak := leaks.get(growth[0])) is not None:
            report.leak, why, advice = leak, f"{why} {describe(leak)}", advise(leak, is_on_card=True)
    elif unused >= notable and report.requested_bytes is None:
        report.cause = "cache"
        why = f"A library needed memory outside torch's allocator, which holds {units.size(unused)} that is unused."
        advice = [
            "Call torch.cuda.empty_cache() before the line in the traceback, or leave room for the library with "
            "torch.cuda.set_per_process_memory_fraction(0.9)."
        ]
    elif unused >= notable and needed <= room:
        report.cause = "fragmentation"
        why = f"{units.size(unused)} is reserved but unused, in pieces that are each too small for the request."
        advice = ["Pad batches to a few fixed shapes, or run the largest batch first."]
        if not uses_expandable_segments():
            advice.insert(0, "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True.")
        if needed > _TIGHT_SHARE * room:
            advice += savings.advice()[:1]
    else:
        why = f"The step needs more than the {units.size(room)} available."
        if report.requested_bytes is None and free is not None:
            why = f"A library needed memory outside torch's allocator, and {units.size(free)} of the card was free."
        if report.model_bytes is not None:
            why = f"The model takes {units.size(report.model_bytes)}, and {units.size(room)} is available."
        advice = savings.advice()
        earlier = report.earlier_batch_bytes
        if report.stage == "train" and earlier and (times := report.batch_bytes / earlier) >= _OUTLIER_TIMES:
            why += f" Its batch is {times:,.0f} times as large as an earlier one that fitted."
            advice.insert(0, "Truncate or drop the largest samples, or fill batches up to a number of tokens.")
        if limit < total:
            advice.insert(0, f"Raise `set_per_process_memory_fraction`, which allows only {units.size(limit)}.")
    if report.records_graph and report.cause in ("size", "growth"):
        why += " Gradients are enabled, so each batch keeps its activations for a backward pass."
        advice.insert(0, "Run this stage under torch.no_grad(), unless it needs gradients.")
    report.explanation, report.advice = f"{_what_happened(report)} {why}", advice


def _what_happened(report: OomReport) -> str:
    phase, module, requested = report.phase, report.module, report.requested_bytes
    places = {"optimizer": "in the optimizer", "between batches": phase, "moving the model": "moving the model to it"}
    place = places.get(phase, f"in {phase}")
    if module is not None:
        place = f"in the {phase} of {module}" if phase in ("forward", "backward") else f"in {module}, {place}"
    stage = "" if report.stage == "train" else f" ({report.stage})"
    when = "before training began," if report.stage == "setup" else f"at step {report.step}{stage}"
    asking = "" if requested is None else f", asking for {units.size(requested)}"
    kinds = sorted(report.kinds.items(), key=lambda item: -item[1])
    held = ", ".join(f"{kind_label(kind)} {units.size(nbytes)}" for kind, nbytes in kinds[:3] if nbytes)
    allocated = f"{units.size(report.allocated_bytes)} was allocated" + (f" ({held})" if held else "")
    return f"The GPU ran out of memory {when} {place}{asking}. {allocated}."


# Growth: whether what stays allocated between steps had been rising.


def _explain_growth(stage: str, gained: int, steps: int, wording: Wording) -> tuple[str, list[str]]:
    keep_less = "keep `.detach().cpu()` or `.item()` instead."
    reset = "Reset metrics that collect their inputs, or give them `compute_on_cpu=True`."
    if stage == "train":
        look = f"Look for tensors kept from step to step, such as outputs or losses appended to a list: {keep_less}"
        growth = f"{units.size(gained)} over {steps} steps, or {units.size(gained / max(1, steps))} a step"
        return f"Memory held between steps grew by {growth}.", [look, reset]
    name = STAGE_NAMES[stage]
    why = f"Memory held between batches grew by {units.size(gained)} over {steps} {name} batches."
    if wording.gather_less:
        return why, list(wording.gather_less)
    if stage == "predict":
        return why, ["Move each batch's predictions to the CPU, or write them out, before they are collected.", reset]
    return why, [f"Look for outputs that the {name} step appends to a list: {keep_less}", reset]


class Baseline:
    """Samples of allocated memory as one stage's steps start. They thin out over time, but include the latest."""

    def __init__(self) -> None:
        self._due_step = self._entered_at = 0
        self._samples: list[tuple[int, int]] = []
        #: Whether the last sample was taken before one was due, and so will be replaced by the next.
        self._replaces_last = False

    def enter(self, step: int) -> None:
        """The stage starts or resumes with this step."""
        self._due_step = self._entered_at = step
        self._replaces_last = False

    def add(self, step: int, allocated: int) -> None:
        if self._replaces_last:
            self._samples.pop()
        elif len(self._samples) >= _MOST_SAMPLES:
            del self._samples[1::2]
        self._samples.append((step, allocated))
        self._replaces_last = step < self._due_step
        if not self._replaces_last:
            self._due_step = step + min(_LONGEST_GAP, 1 + (step - self._entered_at) // 8)

    def growth(self) -> tuple[int, int]:
        """The bytes gained, and over how many steps. Zeros for a single jump, such as unfreezing a backbone."""
        sizes = [allocated for _, allocated in self._samples]
        if len(sizes) < 3:
            return 0, 0
        gained = sizes[-1] - sizes[0]
        changes = [later - earlier for earlier, later in pairwise(sizes)]
        # With batches of varying size, memory goes down about as much as up.
        is_steady = gained > 0 and max(changes) < 0.9 * gained and sum(map(abs, changes)) < 2 * gained
        return (gained, self._samples[-1][0] - self._samples[0][0]) if is_steady else (0, 0)

    def still_holds_its_growth(self, allocated: int) -> bool:
        gained, _ = self.growth()
        return gained > 0 and allocated > self._samples[-1][1] - gained / 2


class Baselines:
    """A `Baseline` for each stage, so that memory leaked by validation is still blamed if a later stage runs out."""

    def __init__(self) -> None:
        self._by_stage = {"train": Baseline()}
        self._stage: str | None = None

    def step_started(self, stage: str, step: int, allocated: int) -> None:
        """Adds a sample to the stage's baseline. Each stage counts its steps from one."""
        if stage == "train" and step == 1:
            return  # The first step creates the optimizer's state, which is not growth.
        if stage != self._stage:
            self._stage = stage
            self._by_stage = {
                name: baseline
                for name, baseline in self._by_stage.items()
                if name == "train" or baseline.still_holds_its_growth(allocated)
            }
            self._by_stage.setdefault(stage, Baseline()).enter(step)
        self._by_stage[stage].add(step, allocated)

    def growth_of(self, *, at_least: float) -> tuple[str, int, int] | None:
        """The first (stage, bytes, steps) whose bytes reach `at_least`. Training's growth includes validation's."""
        growths = ((stage, *baseline.growth()) for stage, baseline in self._by_stage.items())
        return next((growth for growth in growths if growth[1] >= at_least), None)


# Size: what to change when a step is too large for the card, and what each change would save.


def foresee(device: torch.device, optimizers: Iterable[torch.optim.Optimizer]) -> tuple[int, int]:
    """Predicts the bytes of gradients and of optimizer state. State is known only for torch's own optimizers."""
    gradients: dict[int, int] = {}
    state = 0
    for optimizer in optimizers:
        kind = type(optimizer)
        for group in optimizer.param_groups:
            on_device = (p for p in group["params"] if p.device == device and not torch.nn.parameter.is_lazy(p))
            trained = {id(p): p.nbytes for p in on_device if p.requires_grad}
            gradients |= trained
            if kind.__name__ in _STATE_COPIES and kind.__module__.startswith("torch.optim"):
                copies = _STATE_COPIES[kind.__name__] + sum(bool(group.get(name)) for name in _SETTINGS_WITH_STATE)
                state += copies * sum(trained.values())
    return sum(gradients.values()), state


class _Remedy(NamedTuple):
    #: A sentence, with `{}` for the saving.
    text: str
    saving: float


def _worthwhile(remedies: Iterable[_Remedy], needed: int) -> list[str]:
    chosen = [remedy for remedy in remedies if remedy.saving >= _WORTHWHILE_SHARE * needed]
    # The batch size is the easiest to change, so it keeps its place at the top.
    chosen.sort(key=lambda remedy: (not remedy.text.startswith("Lower the batch"), -remedy.saving))
    return [remedy.text.replace("{}", units.size(remedy.saving)) for remedy in chosen]


class _Savings:
    """Estimates each remedy's saving, from the activations held or requested so far. A whole step would save more."""

    def __init__(self, report: OomReport, loop: Loop) -> None:
        self._report, self._loop, self.wording = report, loop, wording_for(loop.kind)
        kinds = report.kinds
        self._requested = report.requested_bytes or 0
        self._is_sharded = bool(re.search("FSDP|Sharded|DeepSpeed|ModelParallel", loop.strategy or ""))
        self._is_making_state = (
            report.phase == "optimizer" and report.step == 0 and kinds["optimizer"] < 2 * kinds["gradients"]
        )
        # Only the first step needs a prediction. A sharded model gets none: its parameters may be gathered just now.
        is_foreseeable = report.stage == "train" and report.step == 0 and not self._is_sharded
        self.foreseen_gradients, foreseen_state = foresee(loop.device, loop.optimizers if is_foreseeable else ())
        self._state = foreseen_state or kinds["optimizer"] + (self._requested if self._is_making_state else 0)
        #: Weights, gradients and optimizer state, which no batch size changes.
        self.model_data = kinds["parameters"] + max(kinds["gradients"], self.foreseen_gradients) + self._state

    def advice(self) -> list[str]:
        report = self._report
        if report.phase == "between batches":
            return [
                "See the traceback: if it is in a hook, such as one that joins an epoch's outputs or computes a "
                "metric, do that work on the CPU or in pieces.",
                "If it is in moving a batch to the GPU, lower the batch size.",
                *_worthwhile(self._of_kept_memory(), report.allocated_bytes),
            ]
        if report.stage == "setup" and report.phase != "moving the model":
            return [
                "See the traceback, and keep what that line makes on the CPU until a step needs it.",
                "`lightning-gpustats estimate` says what would fit, without the card.",
            ]
        remedies = self._of_step() if report.model_bytes is None else self._of_weights(report.model_bytes)
        advice = _worthwhile(remedies, report.allocated_bytes + self._requested)
        if report.stage not in ("train", "setup"):
            advice += self.wording.gather_less or ["Do not keep the steps' outputs on the GPU."]
        return advice or [
            "No usual change would free much here. See the traceback and the snapshot for what holds memory."
        ]

    def of_model_data(self) -> Iterator[_Remedy]:
        yield self._of_sharding(self.model_data)
        yield _Remedy(f"Use {self.wording.less_state}. 8-bit Adam saves about {{}}.", 0.75 * self._state)

    def _of_weights(self, weights: int) -> Iterator[_Remedy]:
        """Remedies for a model that could not even be moved to the card."""
        if not self._is_sharded:
            yield self._of_sharding(weights, self.wording.shard_while_building)
        if not self._loop.precision.endswith("16-true"):
            text = f"Keep the weights in half precision, with {self.wording.half_weights}, which saves {{}}."
            yield _Remedy(text, weights / 2)

    def _of_step(self) -> Iterator[_Remedy]:
        report, wording = self._report, self.wording
        kinds, size, is_updating = report.kinds, report.batch_size, report.phase == "optimizer"
        growing = 0 if is_updating else kinds["activations"] + report.batch_bytes + self._requested

        yield from self._of_kept_memory()
        if size != 1:
            setting = wording.batch_size if report.stage == "train" else wording.evaluation_batch_size
            name = "" if setting == "batch_size" else f" ({setting})"
            smaller = f"Lower the batch size{name}" + (f" from {size} to {size // 2}" if size else " by half")
            if report.stage == "train":
                text = f"{smaller}, which saves about {{}}, and {wording.accumulate_more} to match."
            else:
                text = f"{smaller} in this stage's loader, which saves about {{}}."
            yield _Remedy(text, growing / 2)
        if report.stage != "train":
            return
        if not is_updating and not checkpoints_own_layers(self._loop.module):
            yield self._of_checkpointing()
        if self._loop.precision.startswith("32"):
            capability = torch.cuda.get_device_capability(self._loop.device)
            half = wording.bfloat16 if has_bfloat16(capability) else wording.float16
            # Autocast halves most activations, and adds a half-size copy of the weights.
            yield _Remedy(f"Use {half}, which saves up to {{}}.", (growing - kinds["parameters"]) / 2)
        if is_updating and not self._is_making_state:
            text = f"Use {wording.no_optimizer_copy}, which saves the copy that the update makes, up to {{}}."
            yield _Remedy(text, max(self._requested, kinds["gradients"]))
        yield from self.of_model_data()

    def _of_kept_memory(self) -> Iterator[_Remedy]:
        if (kept := self._report.kinds["kept"]) < _WORTHWHILE_SHARE * self._report.limit_bytes:
            return  # Every run keeps a little, such as cuBLAS's workspaces.
        text = (
            "Move what stays on the GPU between steps to the CPU, such as stored outputs, data or a copy of the model"
        )
        if self._loop.world_size > 1 and not self._is_sharded:
            text += ", and give DDP `gradient_as_bucket_view=True`"
        yield _Remedy(f"{text}, which saves up to {{}}.", kept)

    def _of_sharding(self, nbytes: int, how: str = "") -> _Remedy:
        cards = self._loop.world_size
        if self._is_sharded:
            return _Remedy(f"Shard the model over {2 * cards} GPUs, which saves about {{}} on each.", nbytes / 2)
        cards = max(2, cards)
        text = f"Shard the model with {self.wording.shard}{how}. Over {cards} GPUs that saves up to {{}} on each."
        return _Remedy(text, nbytes * (1 - 1 / cards))

    def _of_checkpointing(self) -> _Remedy:
        """Backward recomputes one checkpointed part at a time, so the saving leaves out one part's activations."""
        activations, how = self._report.kinds["activations"], self.wording.checkpointing
        if block := self._report.repeated_block:
            saving = activations * block.activation_share * (1 - 1 / block.count)
            return _Remedy(f"Use {how.format(f'each {block.name}')}, which saves up to {{}}.", saving)
        most = max((row.activation_bytes for row in self._report.modules), default=0)
        text = f"Use {how.format('the first half of the model')}, which saves up to {{}}."
        return _Remedy(text, min(activations / 2, activations - most))
