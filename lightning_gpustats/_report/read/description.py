"""What a run's JSON files say of its settings, time budget and end. A bare CSV file has an empty description."""

import copy
import math
import time
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from msgspec import structs

from lightning_gpustats._format import codec, schema
from lightning_gpustats._format.card_errors import CardError
from lightning_gpustats._format.keys import BUCKETS, Bucket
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

    @property
    def known_versions(self) -> dict[str, str]:
        return {name: version for name, version in codec.to_dict(self.versions).items() if version}

    @property
    def loader(self) -> schema.Loader:
        """The lowest value that any training loader has for each setting."""
        settings = zip(*map(structs.astuple, self.train_loaders or []), strict=True)
        lowest: list[Any] = [min(set(values) - {None}, default=None) for values in settings]
        return schema.Loader(*lowest)

    def nvml_card(self, index: int | None) -> schema.NvmlCard:
        return self.nvml.cards.get(str(index), schema.NvmlCard())


class StoredBudget(schema.TimeBudget):
    """A time budget that has every bucket, in the order of `BUCKETS`. One from a CSV file has only `seconds`."""

    def __post_init__(self) -> None:
        self.seconds = {bucket: self.seconds[bucket] for bucket in BUCKETS}
        self.total_s = sum(self.seconds.values())
        self.hooks = sorted((hook for hook in self.hooks if hook.name), key=lambda hook: -hook.seconds)
        self.recompilation_s = min(self.recompilation_s, self.seconds["compilation"])

    @classmethod
    def of(cls, budget: schema.TimeBudget | None) -> "StoredBudget | None":
        """None for a budget that is absent, empty or lacks a bucket, since that does not add up to the clock."""
        if budget is None or budget.seconds.keys() != set(BUCKETS) or not any(budget.seconds.values()):
            return None
        return cls(**structs.asdict(budget))

    def extended_to(self, time: float | None) -> "StoredBudget":
        """A run that stands still writes no budget, so the time since its last budget counts as `other`."""
        if time is None or self.until is None or time <= self.until:
            return self
        extended = copy.deepcopy(self)
        extended.seconds["other"] += time - self.until
        extended.total_s, extended.until = sum(extended.seconds.values()), time
        return extended

    @property
    def running_s(self) -> float:
        """The time without the gaps between attempts, which would make every fault look small."""
        return self.total_s - self.seconds["restarts"]

    @property
    def goodput(self) -> float:
        return self.seconds["training"] / self.total_s

    @property
    def shares(self) -> dict[Bucket, float]:
        """The buckets that are not empty: training first, and then the largest."""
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
    """What a heartbeat or a claim says of its job at the time `now`."""

    def __init__(self, sign: schema.SignOfLife, now: float, inode: str) -> None:
        """`inode` is that of the folder in which the sign was found."""
        beat = sign if isinstance(sign, schema.Heartbeat) else schema.Heartbeat()
        self.time, self.step, self.step_time = sign.time, beat.step, beat.step_time
        self.silent_s = max(0.0, now - sign.time)
        #: Whether the job writes to another folder, so that silence in this one says nothing of the job.
        self.is_copy = sign.inode not in (None, inode)
        #: None where the job is on another machine.
        self.is_alive = is_alive(sign.process) if sign.process else None
        every_s = sign.every_s or 0.0
        self.has_stopped = self.is_alive is False or (self.is_alive is None and self.silent_s > SILENT_FOR_S + every_s)
        is_silent = self.silent_s > beat.stall_after_s + 2 * every_s if beat.stall_after_s else False
        #: Whether the process exists, and yet the writer's thread has not run for as long as a stall takes.
        self.is_frozen = is_silent and bool(self.is_alive) and not self.is_copy


@dataclass
class RunEnding:
    #: A `schema.Status`, or empty where the files do not say. A copy of the files from before the end is "unknown".
    status: str = ""
    #: The likeliest cause first.
    failures: list[schema.Failure] = field(default_factory=list)
    stalls: list[schema.Stall] = field(default_factory=list)
    #: Only for a run that never wrote its end.
    heartbeat: Liveness | None = None
    now: float = field(default_factory=time.time)

    @property
    def is_unfinished(self) -> bool:
        return self.status not in ("", "finished")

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
        """For a stalled run that never wrote its end: now, or else its last sign of life. None for any other run."""
        if self.heartbeat is None or not (self.open_stalls or self.heartbeat.is_frozen):
            return None
        return self.now if self.status == "running" and not self.heartbeat.is_copy else self.heartbeat.time
