"""Where a run's wall clock went."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from lightning_gpustats._format.keys import BUCKET_KEYS, BUCKETS
from lightning_gpustats._report.read import fields


class HookTime(NamedTuple):
    #: Such as "MyCallback.on_train_batch_end".
    name: str
    seconds: float


@dataclass(frozen=True)
class StoredBudget:
    #: Every bucket, in the order of `BUCKETS`.
    seconds: dict[str, float]
    #: The slowest first. A CSV file has none of what follows.
    hooks: list[HookTime] = field(default_factory=list)
    #: Training batches of one process, without those done twice.
    batches: int | None = None
    #: The part of `compilation` that went into compiling functions again.
    recompilation_s: float = 0.0
    #: The time, in seconds since the epoch, up to which it accounts for the run.
    until: float | None = None

    @classmethod
    def from_description(cls, record: Mapping[str, Any]) -> "StoredBudget | None":
        """From the `time_budget` of run.json. None if it is absent or damaged."""
        seconds = _whole(fields.numbers(record.get("seconds")))
        if seconds is None:
            return None
        entries = map(fields.mapping, fields.sequence(record.get("hooks")))
        hooks = [HookTime(fields.text(hook.get("name")), fields.number(hook.get("seconds")) or 0.0) for hook in entries]
        return cls(
            seconds,
            sorted((hook for hook in hooks if hook.name), key=lambda hook: -hook.seconds),
            fields.integer(record.get("batches")),
            min(fields.number(record.get("recompilation_s")) or 0.0, seconds["compilation"]),
            fields.number(record.get("until")),
        )

    @classmethod
    def from_metrics(cls, metrics: Mapping[str, float]) -> "StoredBudget | None":
        """From the `time/` keys of one logged row."""
        seconds = _whole({bucket: metrics[key] for bucket, key in BUCKET_KEYS.items() if key in metrics})
        return None if seconds is None else cls(seconds)

    def extended_to(self, time: float | None) -> "StoredBudget":
        """A run that stands still writes no budget, so the time since its last one counts as `other`."""
        if time is None or self.until is None or time <= self.until:
            return self
        return replace(self, seconds={**self.seconds, "other": self.seconds["other"] + time - self.until}, until=time)

    @property
    def total_s(self) -> float:
        return sum(self.seconds.values())

    @property
    def running_s(self) -> float:
        """The time without restarts. A night between two attempts must not hide what slows both."""
        return self.total_s - self.seconds["restarts"]

    @property
    def goodput(self) -> float:
        return self.seconds["training"] / self.total_s

    @property
    def shares(self) -> dict[str, float]:
        """The buckets that are not empty: training first, and then the largest."""
        order = sorted(self.seconds, key=lambda bucket: (bucket != "training", -self.seconds[bucket]))
        return {bucket: self.seconds[bucket] / self.total_s for bucket in order if self.seconds[bucket]}

    def as_json(self) -> dict[str, Any]:
        return {"total_s": self.total_s, "seconds": self.seconds, "hooks": [hook._asdict() for hook in self.hooks]}


def _whole(seconds: Mapping[str, float]) -> dict[str, float] | None:
    """Only a budget with every bucket adds up to the clock."""
    if not (all(bucket in seconds for bucket in BUCKETS) and any(seconds[bucket] for bucket in BUCKETS)):
        return None
    return {bucket: seconds[bucket] for bucket in BUCKETS}
