"""What a run's JSON files say of its settings, time budget and end. A bare CSV file has an empty description."""

import math
import os
import re
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from msgspec import structs

from lightning_gpustats._format import codec, schema
from lightning_gpustats._format.card_errors import CardError
from lightning_gpustats._format.keys import BUCKET_KEYS, BUCKETS, Bucket
from lightning_gpustats._format.processes import is_alive
from lightning_gpustats._report.advice import Wording, wording_for

#: A run on another machine counts as killed after this long without a heartbeat. It allows for clocks that differ a
#: little, and for network file systems that show a file's old content for a minute.
SILENT_FOR_S = 120.0

_LOST_PEER = re.compile(r"Connection (closed|reset)|remote process exited|communicator was aborted|Broken pipe")
_Setting = TypeVar("_Setting", int, bool)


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
        loaders = self.train_loaders or []
        return schema.Loader(
            batch_size=_lowest(loader.batch_size for loader in loaders),
            num_workers=_lowest(loader.num_workers for loader in loaders),
            pin_memory=_lowest(loader.pin_memory for loader in loaders),
            persistent_workers=_lowest(loader.persistent_workers for loader in loaders),
            samples=_lowest(loader.samples for loader in loaders),
        )

    def device(self, index: int | None) -> schema.Device | None:
        return next((device for device in self.devices if device.index == index), None)

    def nvml_card(self, index: int | None) -> schema.NvmlCard:
        return self.nvml.cards.get(str(index), schema.NvmlCard())

    def argument_that_switched_off(self, key: str) -> str | None:
        """The argument of GPUStatsMonitor that kept `key` from being logged."""
        return next((argument for argument, group in (self.switched_off or {}).items() if key in group), None)


def _lowest(values: Iterable[_Setting | None]) -> _Setting | None:
    return min((value for value in values if value is not None), default=None)


class StoredBudget(schema.TimeBudget):
    """A time budget that has every bucket, in the order of `BUCKETS`. One from a CSV file has only its seconds."""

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

    @classmethod
    def from_metrics(cls, metrics: Mapping[str, float]) -> "StoredBudget | None":
        """From the `time/` keys of one logged row."""
        seconds = {bucket: metrics[key] for bucket, key in BUCKET_KEYS.items() if key in metrics}
        return cls.of(schema.TimeBudget(seconds=seconds))

    def extended_to(self, time: float | None) -> "StoredBudget":
        """A run that stands still writes no budget, so the time since its last budget counts as `other`."""
        if time is None or self.until is None or time <= self.until:
            return self
        seconds = self.seconds.copy()
        seconds["other"] += time - self.until
        return structs.replace(self, seconds=seconds, total_s=sum(seconds.values()), until=time)

    @property
    def running_s(self) -> float:
        """The time without restarts. A night between two attempts must not hide what slows both."""
        return self.total_s - self.seconds["restarts"]

    @property
    def goodput(self) -> float:
        return self.seconds["training"] / self.total_s

    @property
    def shares(self) -> dict[Bucket, float]:
        """The buckets that are not empty: training first, and then the largest."""
        order = sorted(self.seconds, key=lambda bucket: (bucket != "training", -self.seconds[bucket]))
        return {bucket: self.seconds[bucket] / self.total_s for bucket in order if self.seconds[bucket]}

    def as_json(self) -> dict[str, Any]:
        return {"total_s": self.total_s, "seconds": self.seconds, "hooks": list(map(codec.to_dict, self.hooks))}


# How the run ended, or how it is doing if it has not


def place_in_words(event: schema.RankEvent) -> str:
    """Such as "training_step (train.py:12)". A library's line is followed by the user's line that led to it."""
    lines = (event.place, event.place.caller) if event.place else ()
    # The page gets shared, so the file's folders are left out.
    return ", called from ".join(
        f"{line.function} ({file}:{line.line})" for line in lines if line and (file := os.path.basename(line.file))
    )


class RankFailure(schema.Failure):
    @property
    def lost_a_peer(self) -> bool:
        """Whether the exception looks like a result of another rank's end."""
        is_distributed = self.exception in ("RuntimeError", "DistBackendError", "DistNetworkError")
        return is_distributed and bool(_LOST_PEER.search(self.message))

    @property
    def lost_a_loader_worker(self) -> bool:
        return self.message.startswith("DataLoader worker")


class RankStall(schema.Stall):
    @property
    def passed_after_s(self) -> float:
        """How long the stall lasted, or zero if it has not passed."""
        return max(0.0, (self.resumed or 0.0) - self.since)


class RecordedError(NamedTuple):
    """The first time that a card reported one kind of error."""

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
        #: Whether the process exists, and yet the watchdog's thread has not run for as long as a stall takes.
        self.is_frozen = is_silent and bool(self.is_alive) and not self.is_copy


@dataclass
class RunEnding:
    #: A `schema.Status`, or empty where the files do not say. A copy of the files from before the end is "unknown".
    status: str = ""
    #: The likeliest cause first.
    failures: list[RankFailure] = field(default_factory=list)
    stalls: list[RankStall] = field(default_factory=list)
    #: Only for a run that never wrote its end.
    heartbeat: Liveness | None = None
    now: float = field(default_factory=time.time)

    @property
    def is_unfinished(self) -> bool:
        return self.status not in ("", "finished")

    @property
    def open_stalls(self) -> list[RankStall]:
        return [stall for stall in self.stalls if stall.resumed is None] if self.is_unfinished else []

    @property
    def stood_still_until(self) -> float | None:
        """For a stalled run that never wrote its end: now, or else its last sign of life. None for any other run."""
        if self.heartbeat is None or not (self.open_stalls or self.heartbeat.is_frozen):
            return None
        return self.now if self.status == "running" and not self.heartbeat.is_copy else self.heartbeat.time


def work_out_ending(
    status: schema.Status | None,
    heartbeat: schema.Heartbeat | None,
    failures: list[RankFailure],
    stalls: list[RankStall],
    inode: str,
) -> RunEnding:
    """From the status in run.json and the other files of the folder that has this inode."""
    ending = RunEnding(status or "", sorted(failures, key=lambda failure: (failure.lost_a_peer, failure.time)), stalls)
    if status == "running" and heartbeat:
        ending.heartbeat = Liveness(heartbeat, ending.now, inode)
        if ending.heartbeat.has_stopped:
            ending.status = "unknown" if ending.heartbeat.is_copy else "killed"
    if failures:  # When another rank fails, rank zero is often killed before it can say so.
        ending.status = "failed"
    return ending
