"""An ordinary batch's time in parts that add up: the way from 100% of the peak down to the run's MFU.

The work comes from the trace. The batch's length, and so its idle time, comes from steps that were not traced, since
the profiler slows the host.
"""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

from lightning_gpustats._format import keys
from lightning_gpustats._format.blocks import BETWEEN_STEPS
from lightning_gpustats._report.read.run import Run
from lightning_gpustats._report.read.traces import TimeProfile

#: The parts, in the order in which they are taken off.
PARTS = ("outside_steps", "idle", "communication", "copies", "other_kernels", "recomputation", "products_below_peak")

_MOST_PLACES = 3
# Anything shorter is below what the profiler resolves.
_SHORTEST_NAMED_MS = 1e-3

Places = dict[str, float]


class Part(NamedTuple):
    name: str
    ms: float
    share: float
    #: The modules that have the most of this part, without their children, and their milliseconds.
    modules: list[tuple[str, float]]


@dataclass(frozen=True)
class Waterfall:
    profile: TimeProfile
    batch_ms: float
    parts: dict[str, Part]
    #: What the parts leave: the MFU or, without a peak, all matmuls and attention.
    rest: Part
    #: False where the only times are the trace's own, in which the profiler slowed the host.
    is_from_ordinary_steps: bool
    #: Below 1 where the traced batches held more work than an ordinary one has time for.
    scale: float

    def ms_per_batch(self, traced_ms: float) -> float:
        return self.profile.per_step(traced_ms) * self.scale

    def share(self, traced_ms: float) -> float:
        """The share of an ordinary batch that a total over the trace stands for."""
        return self.ms_per_batch(traced_ms) / self.batch_ms

    def ms_of(self, part: str) -> float:
        return self.parts[part].ms if part in self.parts else 0.0

    def label(self, part: str) -> str:
        if part == "mfu":
            return "MFU"
        on_cpu = {"idle": "Python and waits", "other_kernels": "other operators"}
        return (None if self.profile.is_on_gpu else on_cpu.get(part)) or part.replace("_", " ")

    def as_json(self) -> dict[str, Any]:
        def entry(part: Part) -> dict[str, Any]:
            return {**part._asdict(), "modules": [{"name": name, "ms": ms} for name, ms in part.modules]}

        return {
            "batch_ms": self.batch_ms,
            "from_ordinary_steps": self.is_from_ordinary_steps,
            "parts": [entry(part) for part in self.parts.values()],
            "rest": entry(self.rest),
        }


def waterfall_of(run: Run) -> Waterfall | None:
    if (profile := run.profile) is None:
        return None
    step_ms, wait_ms = _ordinary_times(run)
    work = _work_by_part(profile, with_between_steps=not step_ms)
    batch_ms = step_ms + wait_ms if step_ms else profile.per_step(profile.span_ms)
    work_ms = sum(sum(places.values()) for places in work.values())
    scale = min(1.0, (step_ms or batch_ms) / work_ms) if work_ms else 1.0
    times = {part: scale * sum(places.values()) for part, places in work.items()}
    times = {
        **({"outside_steps": wait_ms} if step_ms else {}),
        "idle": max(0.0, (step_ms or batch_ms) - scale * work_ms),
        **times,
    }
    # The trace's own idle time is inflated, so it only says which modules the idle time belongs to.
    work["idle"] = {module.name: module.own_ms.get("idle", 0.0) for module in profile.modules}
    if step_ms:
        work["idle"].pop(BETWEEN_STEPS, None)
    rest = "products"
    if step_ms and (mfu := run.typical.over_time(keys.MFU)) and mfu * batch_ms <= step_ms:
        rest = "mfu"
        if not times["recomputation"]:
            work["recomputation"] = _places_of_attention(profile) or work["products"]
        _take_out_ideal(times, work, mfu * batch_ms, mfu / max(mfu, run.typical.over_time(keys.HFU) or mfu))

    def part(name: str, places: Places) -> Part:
        total = sum(places.values())
        top = sorted((entry for entry in places.items() if entry[1] > 0), key=lambda entry: -entry[1])[:_MOST_PLACES]
        modules = [(place, times[name] * weight / total) for place, weight in top]
        named = [(place, ms) for place, ms in modules if ms >= _SHORTEST_NAMED_MS]
        return Part(name, times[name], times[name] / batch_ms, named)

    parts = {name: part(name, work.get(name, {})) for name in PARTS if name in times}
    return Waterfall(profile, batch_ms, parts, part(rest, work["products"]), bool(step_ms), scale)


def _ordinary_times(run: Run) -> tuple[float, float]:
    """A step and the wait before it, from GPUStatsMonitor or else from the time tracer. Zeros if neither has them."""
    if step_ms := run.settled.per_batch(keys.INTRA_STEP):
        return step_ms, run.settled.per_batch(keys.INTER_STEP) or 0.0
    untraced = run.description.time_tracer
    return (untraced.step_ms, untraced.wait_ms or 0.0) if untraced.step_ms else (0.0, 0.0)


def _work_by_part(profile: TimeProfile, *, with_between_steps: bool) -> dict[str, Places]:
    """Milliseconds a batch. Work between steps is part of the wait for the next."""
    names = ("communication", "copies", "other_kernels", "recomputation", "products")
    work: dict[str, Places] = {name: defaultdict(float) for name in names}
    for module in profile.modules:
        for kind, ms in module.own_ms.items():
            part = "products" if kind == "attention" else kind
            if part in work and part != "communication" and (with_between_steps or module.name != BETWEEN_STEPS):
                work[part][module.name] += profile.per_step(ms)
    for cause in profile.causes.communication:
        if with_between_steps or cause.module != BETWEEN_STEPS:
            work["communication"][cause.what] += profile.per_step(cause.avoidable_ms)
    return work


def _places_of_attention(profile: TimeProfile) -> Places:
    """Fused attention repeats part of its forward in backward, so recomputation that no trace shows is put there."""
    return {module.name: ms for module in profile.modules if (ms := module.own_ms.get("attention"))}


def _take_out_ideal(times: dict[str, float], work: dict[str, Places], ideal_ms: float, useful_share: float) -> None:
    """Split the matmuls' time into what they would take at the peak, and the rest."""
    if not times["recomputation"]:  # Only the FLOP count sees recomputation in compiled code or fused attention.
        times["recomputation"] = times["products"] * (1 - useful_share)
        times["products"] *= useful_share
    times["mfu"], times["products_below_peak"] = ideal_ms, max(0.0, times["products"] - ideal_ms)
    work["products_below_peak"] = work["products"]
    # No matmul beats the peak. If they seem to, some ran as kernels unknown to us, or the traced batches were light.
    missing_ms = max(0.0, ideal_ms - times["products"])
    for name in ("other_kernels", "idle", "recomputation", "copies", "communication"):
        taken_ms = min(missing_ms, times[name])
        times[name] -= taken_ms
        missing_ms -= taken_ms
