"""What run.json says, and what follows from it. A bare CSV file has an empty description."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from msgspec import structs

from lightning_gpustats._format import codec, schema
from lightning_gpustats._format.keys import BUCKET_KEYS, BUCKETS, Bucket
from lightning_gpustats._report.advice import Wording, wording_for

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
