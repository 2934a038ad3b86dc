"""What a run's JSON files say of its settings, time budget and end. A bare CSV file has an empty description."""

import copy
import math
import time
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from msgspec import structs

from lightning_gpustats._format import codec, schema
from lightning_gpustats._format.card_errors import CardError
from lightning_gpustats._format.keys import Bucket
from lightning_gpustats._format.processes import is_alive
from lightning_gpustats._report.advice import Wording, wording_for

#: A run on another machine counts as killed after this long without a heartbeat. It allows for clocks that differ a
#: little, and for network file systems that show a file's old content for a minute.
SILENT_FOR_S = 120.0


class RunDescription(schema.RunFile):
    #: False where the run has no readable run.json.
    exists: bool = True

    @property
    def wording(self) -> Wording:
        return wording_for(self.loop)

    def setting(self, name: str) -> schema.Hyperparameter:
        """One of the `TrainingArguments` of Hugging Face's Trainer. None in any other loop."""
        return (self.hyperparameters or {}).get(name) if self.loop == "transformers" else None

    @property
    def copies_wait(self) -> bool:
        """Whether Hugging Face's Trainer copies batches to the GPU in a way that waits for it."""
        return self.setting("accelerator_config.non_blocking") is False

    @property
    def known_versions(self) -> dict[str, str]:
        return {name: version for name, version in codec.to_dict(self.versions).items() if version}

    @property
    def loader(self) -> schema.Loader:
        """The training loaders merged into one, which has the lowest value of each setting."""
        settings = zip(*map(structs.astuple, self.train_loaders or []), strict=True)
        lowest: list[Any] = [min(set(values) - {None}, default=None) for values in settings]
        return schema.Loader(*lowest)

    @property
    def loader_workers(self) -> int:
        """One rank's workers. A loop whose loaders are not seen has its child processes counted."""
        if self.train_loaders and self.loader.num_workers is not None:
            return sum(loader.num_workers or 0 for loader in self.train_loaders)
        return self.core_use.workers if self.core_use else 0

    @property
    def cores(self) -> float | None:
        """What the ranks of a node share: the cores that they may run on, or their quota if that is less."""
        return min(filter(None, [self.cpu_cores, self.host.cpu_quota]), default=None)

    @property
    def ranks_on_node(self) -> int:
        return max(1, len(self.devices), (self.world_size or 1) // self.num_nodes if self.num_nodes else 1)

    def nvml_card(self, index: int | None) -> schema.NvmlCard:
        return self.nvml.cards.get(str(index), schema.NvmlCard())


class StoredBudget(schema.TimeBudget):
    """A time budget that has every bucket, in the order of `BUCKETS`. One from a CSV file has only `seconds`."""

    def __post_init__(self) -> None:
        self.seconds = self.every_bucket or {}
        self.total_s = sum(self.seconds.values())
        self.hooks = sorted((hook for hook in self.hooks if hook.name), key=lambda hook: -hook.seconds)
        self.recompilation_s = min(self.recompilation_s, self.seconds["compilation"])

    @classmethod
    def of(cls, budget: schema.TimeBudget | None) -> "StoredBudget | None":
        """Convert a budget. None if it is absent, empty or lacks a bucket, as it would not add up to the wall clock."""
        if budget is None or budget.every_bucket is None or not any(budget.seconds.values()):
            return None
        return cls(**structs.asdict(budget))

    def extended_to(self, time: float | None) -> "StoredBudget":
        """The budget with the seconds up to `time` added to `stalled`, since such a run stops updating its budget."""
        if time is None or self.until is None or time <= self.until:
            return self
        extended = copy.deepcopy(self)
        extended.seconds["stalled"] += time - self.until
        extended.total_s, extended.until = sum(extended.seconds.values()), time
        return extended

    @property
    def running_s(self) -> float:
        """The total without the downtime before restarts, which would make every fault's share look small."""
        return self.total_s - self.seconds["restarts"]

    @property
    def goodput(self) -> float:
        return self.seconds["training"] / self.total_s

    @property
    def shares(self) -> dict[Bucket, float]:
        """The share of the total in each bucket that is not empty: training first, and the rest by falling size."""
        order = sorted(self.seconds, key=lambda bucket: (bucket != "training", -self.seconds[bucket]))
        return {bucket: self.seconds[bucket] / self.total_s for bucket in order if self.seconds[bucket]}


# How the run ended, or how it is doing if it has not


class RecordedError(NamedTuple):
    """An error of a card, with the first moment at which it was reported."""

    error: CardError
    step: int
    #: The lowest rank that saw it. Rank zero sees all the cards of its node.
    rank: int = 0
    uuid: str = ""
    time: float = math.inf


class Liveness:
    """Whether a job is alive at the time `now`, judged by its heartbeat or by its claim on a folder."""

    def __init__(self, sign: schema.SignOfLife, now: float, inode: str) -> None:
        """`inode` identifies the folder from which `sign` was read."""
        beat = sign if isinstance(sign, schema.Heartbeat) else schema.Heartbeat()
        self.time, self.step, self.step_time = sign.time, beat.step, beat.step_time
        self.silent_s = max(0.0, now - sign.time)
        #: Whether this folder is a copy. The job then writes elsewhere, so an old heartbeat here proves nothing.
        self.is_copy = sign.inode not in (None, inode)
        #: None where the job is on another machine.
        self.is_alive = is_alive(sign.process) if sign.process else None
        every_s = sign.every_s or 0.0
        self.has_stopped = self.is_alive is False or (self.is_alive is None and self.silent_s > SILENT_FOR_S + every_s)
        is_silent = self.silent_s > beat.stall_after_s + 2 * every_s if beat.stall_after_s else False
        #: Whether the process exists, and yet its writer thread has written no heartbeat for over `stall_after_s`.
        self.is_frozen = is_silent and bool(self.is_alive) and not self.is_copy


@dataclass
class RunEnding:
    #: A `schema.Status`, or empty where the files do not say. Files that were copied mid-run become "unknown".
    status: str = ""
    #: The likeliest cause first.
    failures: list[schema.Failure] = field(default_factory=list)
    stalls: list[schema.Stall] = field(default_factory=list)
    #: Set only if run.json still says "running".
    heartbeat: Liveness | None = None
    now: float = field(default_factory=time.time)

    @property
    def is_unfinished(self) -> bool:
        return self.status not in ("", "finished")

    @property
    def is_normal(self) -> bool:
        """A trial that a sweep has pruned is unfinished, yet nothing went wrong."""
        return self.status in ("finished", "pruned")

    @property
    def in_words(self) -> str:
        if self.status == "running" and self.heartbeat is None:
            return "running or killed"
        return "end not recorded" if self.status == "unknown" else self.status

    @property
    def open_stalls(self) -> list[schema.Stall]:
        return [stall for stall in self.stalls if stall.resumed is None] if self.is_unfinished else []

    @property
    def stood_still_until(self) -> float | None:
        """For a stalled run with no recorded end: now if it still runs, else its last heartbeat. Otherwise None."""
        if self.heartbeat is None or not (self.open_stalls or self.heartbeat.is_frozen):
            return None
        return self.now if self.status == "running" and not self.heartbeat.is_copy else self.heartbeat.time
