"""Which kinds of work and which modules take another time in run B than in run A."""

from typing import Any, NamedTuple

from lightning_gpustats._report.read.waterfall import Waterfall

#: Smaller changes than this share of the longer batch are noise.
NOTABLE_SHARE = 0.02


class TimeChange(NamedTuple):
    """Milliseconds a batch. None for a module that one run lacks."""

    name: str
    a: float | None
    b: float | None

    @property
    def ms(self) -> float:
        return (self.b or 0.0) - (self.a or 0.0)


class ProfileChanges(NamedTuple):
    """Only what changed notably, the largest change first."""

    kinds: list[TimeChange]
    modules: list[TimeChange]

    def as_json(self) -> dict[str, Any]:
        return {
            group: [{"name": change.name, "a_ms": change.a, "b_ms": change.b} for change in changes]
            for group, changes in self._asdict().items()
        }


def profile_changes(a: Waterfall | None, b: Waterfall | None) -> ProfileChanges | None:
    if a is None or b is None or (a.profile.steps is None) != (b.profile.steps is None):
        return None
    least_ms = NOTABLE_SHARE * max(a.batch_ms, b.batch_ms)
    modules = _changes(_modules(a), _modules(b), least_ms)
    # A module whose change is one child's says nothing new.
    by_parent: dict[str, list[float]] = {}
    for change in modules:
        by_parent.setdefault(change.name.rpartition(".")[0], []).append(change.ms)
    telling = [c for c in modules if not any(abs(c.ms - ms) < least_ms for ms in by_parent.get(c.name, ()))]
    return ProfileChanges(_changes(_kinds(a), _kinds(b), least_ms), telling)


def _kinds(waterfall: Waterfall) -> dict[str, float]:
    kinds: dict[str, float] = {
        kind: waterfall.ms_per_batch(ms) for kind, ms in waterfall.profile.kinds_ms.items() if kind != "idle"
    }
    return {**kinds, "idle": max(0.0, waterfall.batch_ms - sum(kinds.values()))}


def _modules(waterfall: Waterfall) -> dict[str, float]:
    return {module.name: waterfall.ms_per_batch(module.ms) for module in waterfall.profile.modules}


def _changes(a: dict[str, float], b: dict[str, float], least_ms: float) -> list[TimeChange]:
    changes = (TimeChange(name, a.get(name), b.get(name)) for name in {**a, **b})
    return sorted((change for change in changes if abs(change.ms) >= least_ms), key=lambda change: -abs(change.ms))
