"""What a dry run records: each request for the card's memory, in order, and whatever limits the estimate."""

import enum
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lightning_gpustats._estimate.branches import UsersFunctions
from lightning_gpustats._format.units import MIB, size
from lightning_gpustats._report.fit import Request

#: No tensor that is larger than this is ever computed on the host.
MOST_BYTES_COMPUTED = 256 * MIB
#: `hand_over` looks this many events back.
_HANDED_OVER_WITHIN = 16


class NoEstimate(ValueError):
    """The dry run failed or would mislead, so no number is given."""


class UnfitModel(NoEstimate):
    """The model or its optimizer cannot be trained as asked. The fault is at no line of the user's."""


class LacksValues(NoEstimate):
    """The step needed values that were not computed. If they come from the batch, a costlier dry run may have them."""


def depends_on_data(line: str, what: str) -> NoEstimate:
    return LacksValues(
        f"Shapes depend on data at {line} ({what}), so memory cannot be known without running the step. Values that "
        f"follow from the batch alone are used, in dense tensors of up to {size(MOST_BYTES_COMPUTED)}, but not "
        "weights, activations or random numbers. To get an estimate, give that line the largest shape that it can "
        "have, for example with torch.where or padding."
    )


@dataclass(slots=True, eq=False)
class Allocation:
    nbytes: int
    #: One of MEMORY_KINDS.
    kind: str = "temporary"
    #: The name of the module that it belongs to. The step's own code has none.
    owner: str = ""
    stream: int = 0
    #: Whether each card holds only a shard. `nbytes` is the whole, so one dry run serves any number of cards.
    is_sharded: bool = False
    #: Whether it is an allowance for what may or may not be asked for, such as cuDNN's workspace.
    is_allowance: bool = False
    #: Whether it is a workspace of cuBLAS, which is never released.
    is_workspace: bool = False


class AllocationHistory:
    """The allocations and releases on the card, in order. An allocation's key is its index in `allocations`."""

    def __init__(self) -> None:
        self.allocations: list[Allocation] = []
        #: `key` for an allocation, and `~key` for its release.
        self._events: list[int] = []
        self.is_recording = False
        #: Before the model is placed, only what the user's code itself puts on the card is recorded.
        self.is_setting_up = False
        #: The next allocations take their `owner` and their `is_sharded` from these two.
        self.owner = ""
        self.is_sharding = False

    def allocate(self, nbytes: int, **details: Any) -> int:
        details = {"owner": self.owner, "is_sharded": self.is_sharding, **details}
        self.allocations.append(Allocation(max(nbytes, 1), **details))
        self._events.append(len(self.allocations) - 1)
        return len(self.allocations) - 1

    def release(self, *keys: int | None) -> None:
        if self.is_recording or self.is_setting_up:
            self._events.extend(~key for key in keys if key is not None)

    def borrow(self, *sizes: int, **details: Any) -> None:
        """Records temporary buffers: allocates all of `sizes`, and then releases them."""
        self.release(*[self.allocate(nbytes, **details) for nbytes in sizes if nbytes])

    def hand_over(self, old: int, new: int) -> bool:
        """Models an in-place operator. If `old` was freed just after `new` was made, undoes both, so `old` lives on."""
        latest = self._events[-_HANDED_OVER_WITHIN:]
        if new not in latest or ~old not in latest or ~new in latest:
            return False
        self._events[-_HANDED_OVER_WITHIN:] = [event for event in latest if event not in (new, ~old)]
        return True

    @property
    def position(self) -> int:
        return len(self._events)

    @property
    def held(self) -> int:
        """The bytes on the card now."""
        return sum(self.allocations[key].nbytes for key in self.kept_since(0))

    def kept_since(self, position: int) -> set[int]:
        """The allocations that were made after `position` and are still held."""
        events = self._events[position:]
        return {key for key in events if key >= 0} - {~key for key in events}

    def requests(self, devices: int, *, with_allowances: bool) -> list[Request]:
        requests = []
        for event in self._events:
            key = max(event, ~event)
            allocation = self.allocations[key]
            if allocation.is_allowance and not with_allowances:
                continue
            nbytes = -(-allocation.nbytes // devices) if allocation.is_sharded else allocation.nbytes
            requests.append(Request(key, nbytes if event >= 0 else 0, allocation.stream))
        return requests


class Provenance(enum.IntEnum):
    """Where a storage's values come from, most reliable first. A result is as unreliable as its worst input."""

    #: Real, and the same in every step.
    CONSTANT = 0
    #: Real, and computed from the batch that was given. Shapes may depend on these values, but on no later kind.
    BATCH = 1
    #: Real, but drawn at random.
    RANDOM = 2
    #: Made up, so that a step can go on after it reads a loss.
    GUESSED = 3
    #: Never computed.
    UNKNOWN = 4


class ValueRead(NamedTuple):
    """One place where the step turned a tensor into a Python value, as `item()` does."""

    line: str
    provenance: Provenance
    #: False for a truth value, which only picks a branch.
    is_number: bool
    #: How many allocations came before it.
    after: int


@dataclass
class DryRun:
    """The record of one dry run, which is filled in as the run goes."""

    history: AllocationHistory = field(default_factory=AllocationHistory)
    devices: int = 1
    #: The user's functions that ran. All the dry runs of an estimate share them.
    functions: UsersFunctions = field(default_factory=UsersFunctions)
    #: Sentences on the parts of training that could not run.
    left_out: list[str] = field(default_factory=list)
    #: The first reason to give no estimate. It is kept because the user's code may catch the exception and carry on.
    refusal: NoEstimate | None = None

    #: The class of each module, by its name.
    classes: dict[str, str] = field(default_factory=dict)
    #: The class of the repeated block, if there is one.
    repeated_class: str | None = None
    #: The names of the repeated blocks that keep activations, and their class. A frozen teacher's blocks keep none.
    checkpointable: list[str] = field(default_factory=list)
    checkpointable_class: str | None = None
    is_automatic: bool = True

    #: The bytes on the card after each step of the first epoch, and after each batch of validation.
    held_after_steps: list[int] = field(default_factory=list)
    held_in_validation: list[int] = field(default_factory=list)
    #: The number of allocations up to the end of the first epoch's training steps. None until then.
    trained_at: int | None = None

    reads: list[ValueRead] = field(default_factory=list)
    #: The name and the line of each operator that took the shape of its result from the batch's values.
    shaped_by_batch: list[tuple[str, str]] = field(default_factory=list)
    #: The lines that branched on a made-up value. Assertions and other harmless checks are left out.
    branches: list[str] = field(default_factory=list)
    custom_operators: set[str] = field(default_factory=set)
    has_run_backward: bool = False
    has_gathered: bool = False
    validates_on_training_batch: bool = False
    uses_compiler: bool = False
    uses_cudnn: bool = False
    uses_cudnn_rnn: bool = False
    uses_attention_fast_path: bool = False

    def refuse(self, reason: NoEstimate) -> NoEstimate:
        self.refusal = self.refusal or reason
        return reason
