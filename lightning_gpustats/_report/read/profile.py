"""A time profile and its waterfall, which splits an untraced batch into the losses between peak FLOP/s and the MFU.

The waterfall takes the work from the trace. It takes the batch's length, and so the idle time, from steps that were not
traced, since the profiler slows the host.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from msgspec import Struct, structs

from lightning_gpustats._format import codec, schema
from lightning_gpustats._format.blocks import BETWEEN_STEPS, EARLIER

#: The waterfall's parts, in order of subtraction. The JSON has these names, in which "products" are matmuls.
PARTS = (
    "outside_steps",
    "idle",
    "communication",
    "copies",
    "other_kernels",
    "earlier",
    "recomputation",
    "products_below_peak",
)

_LABELS = {
    "mfu": "MFU",
    "products": "matmuls",
    "products_below_peak": "matmuls below peak",
    "earlier": EARLIER.strip("()"),
}
_LABELS_ON_CPU = _LABELS | {"idle": "Python and waits", "other_kernels": "other operators"}
_PART_OF_KIND = {
    **{kind: kind for kind in ("communication", "copies", "other_kernels", "recomputation", "products")},
    "attention": "products",
    "loading": "other_kernels",
}
_LONGEST_NAME = 200
_MOST_PLACES = 3
# Anything shorter is below what the profiler resolves.
_SHORTEST_NAMED_MS = 1e-3

Places = dict[str, float]


class TimeProfile(schema.Profile):
    #: A peak that the user gave, or asked MFUMonitor to measure. It replaces the card's rated peaks.
    own_peak_tflops: schema.Amount | None = None

    def __post_init__(self) -> None:
        self.steps = self.steps or None
        self.kinds_ms = {kind: self.kinds_ms.get(kind, 0.0) for kind in schema.TIME_KINDS}
        self.device = self.device and _end_of(self.device)
        for module in self.modules:
            module.name = _end_of(module.name)
        for operator in self.operators:
            operator.name = _end_of(operator.name)
            for row in operator.by_shapes:
                row.shapes, row.module, row.dtype = _end_of(row.shapes), _end_of(row.module), _end_of(row.dtype or "")
        for causes in structs.astuple(self.causes):
            for cause in causes:
                cause.module, cause.what = _end_of(cause.module), _end_of(cause.what)

    def per_step(self, total: float) -> float:
        """Divide a total over the trace by its number of steps. A trace with no step marks counts as one step."""
        return total / (self.steps or 1)

    @property
    def work_ms(self) -> float:
        return self.span_ms - self.kinds_ms["idle"]

    def per_fetch(self, total: float) -> float:
        """Like `per_step`, for the loader. A profile begins with the first piece of work, so it may lack one fetch."""
        fetches = sum(cause.count for cause in self.causes.loading)
        return total / fetches if fetches and fetches + 1 == self.steps else self.per_step(total)

    @property
    def step_and_wait_ms(self) -> tuple[float, float]:
        """A step's length and the wait for the loader before it, with the profiler's overhead."""
        waited_ms = min(self.span_ms, sum(cause.avoidable_ms for cause in self.causes.loading))
        return self.per_step(self.span_ms - waited_ms), self.per_fetch(waited_ms)

    @property
    def telling_modules(self) -> list[schema.ModuleTime]:
        """The modules, slowest first, without those that spend nearly all their time in one child."""
        slowest_child: dict[str, float] = {}
        for module in self.modules:
            parent = module.name.rpartition(".")[0]
            slowest_child[parent] = max(slowest_child.get(parent, 0.0), module.ms)
        return [module for module in self.modules if slowest_child.get(module.name, 0.0) < 0.95 * module.ms]

    @property
    def heaviest_shapes(self) -> list[tuple[schema.OperatorTime, schema.OperatorShapes]]:
        rows = [(operator, row) for operator in self.operators for row in operator.by_shapes]
        return sorted(rows, key=lambda entry: -entry[1].ms)

    @property
    def misaligned(self) -> list[schema.OperatorShapes]:
        """The matmuls that suit tensor cores badly and take at least 2% of the work."""
        return [row for _, row in self.heaviest_shapes if row.misaligned and row.ms >= 0.02 * self.work_ms]

    def peak_tflops(self, operator: schema.OperatorTime, dtype: str | None) -> float | None:
        if dtype and self.own_peak_tflops:
            return self.own_peak_tflops
        if dtype == "fp32":  # Torch has one switch for TF32 in convolutions, and another for the rest.
            dtype = self.float32_as.convolution if "conv" in operator.name else self.float32_as.matmul
        return self.rated_tflops.get(dtype or "")

    def is_above_peak(self, operator: schema.OperatorTime, row: schema.OperatorShapes) -> bool:
        peak = self.peak_tflops(operator, row.dtype)
        return bool(peak and row.tflops and row.tflops > peak)

    def as_json(self) -> dict[str, Any]:
        def entry(operator: schema.OperatorTime) -> dict[str, Any]:
            shapes = [
                _filled(
                    row,
                    misaligned=row.misaligned or [],
                    peak_tflops=self.peak_tflops(operator, row.dtype),
                    above_peak=self.is_above_peak(operator, row),
                )
                for row in operator.by_shapes
            ]
            return _filled(
                operator,
                by_shapes=shapes,
                other_shapes_ms=_left_of(operator.ms, operator.by_shapes),
                above_peak=any(row["above_peak"] for row in shapes),
            )

        return {
            "device": "gpu" if self.is_on_gpu else "cpu",
            "first_step": self.step,
            "steps": self.steps,
            "span_ms": self.span_ms,
            "kinds_ms": self.kinds_ms,
            "syncs": sum(cause.count for cause in self.causes.syncs),
            "modules": [_filled(module, own_ms=None) for module in self.modules],
            "operators": [entry(operator) for operator in self.operators],
            "other_operators_ms": _left_of(self.work_ms, self.operators),
        }


def _end_of(name: str) -> str:
    return name[-_LONGEST_NAME:]


def _left_of(total_ms: float, rows: Iterable[schema.OperatorTime | schema.OperatorShapes]) -> float:
    """The time that a list leaves out. Each row was rounded as it was stored."""
    left_ms = total_ms - sum(row.ms for row in rows)
    return left_ms if left_ms >= _SHORTEST_NAMED_MS else 0.0


def _filled(record: Struct, **changes: object) -> dict[str, Any]:
    """The record as a dict with `changes` applied, and without the fields that are None or an empty string."""
    return {name: value for name, value in (codec.to_dict(record) | changes).items() if value not in (None, "")}


class Part(NamedTuple):
    name: str
    ms: float
    share: float
    #: The places with the most time in this part, each with its milliseconds. A module's are without its children's.
    modules: list[tuple[str, float]]

    def at(self, places: Places, total: float) -> "Part":
        """The part with the largest of `places` named. They are weights, and `total` stands for the whole part."""
        top = sorted((entry for entry in places.items() if entry[1] > 0), key=lambda entry: -entry[1])[:_MOST_PLACES]
        timed = ((place, self.ms * weight / total) for place, weight in top)
        return self._replace(modules=[(place, ms) for place, ms in timed if ms >= _SHORTEST_NAMED_MS])


@dataclass(frozen=True)
class Waterfall:
    profile: TimeProfile
    batch_ms: float
    parts: dict[str, Part]
    #: What is left once the parts are subtracted: the MFU or, if no peak is known, all matmuls and attention.
    rest: Part
    #: False where the only times are the trace's own, in which the profiler slowed the host.
    is_from_ordinary_steps: bool
    #: The factor for traced times. It is below 1 if the traced batches held more work than fits in an untraced one.
    scale: float
    #: The same for the work between steps, which has to fit in the wait.
    scale_between_steps: float
    #: What the MFU needs beyond the time of the trace's matmuls. It was taken from the other parts.
    unseen_matmuls_ms: float
    #: Why the rows do not simply lead to the MFU, if they do not.
    note: str = ""

    def ms_per_batch(self, traced_ms: float, place: str = "") -> float:
        return self.profile.per_step(traced_ms) * (self.scale_between_steps if place == BETWEEN_STEPS else self.scale)

    def share(self, traced_ms: float, place: str = "") -> float:
        """Convert a time summed over the trace into a share of one untraced batch."""
        return self.ms_per_batch(traced_ms, place) / self.batch_ms

    def share_of_operator(self, operator: schema.OperatorTime) -> float:
        between_ms = operator.between_steps_ms
        return self.share(max(0.0, operator.ms - between_ms)) + self.share(between_ms, BETWEEN_STEPS)

    @property
    def work_share(self) -> float:
        """The share of a batch in which anything runs. The modules add up to it, and so do the operators."""
        return sum(self.share(module.ms, module.name) for module in self.profile.modules if "." not in module.name)

    def label(self, part: str) -> str:
        return (_LABELS if self.profile.is_on_gpu else _LABELS_ON_CPU).get(part) or part.replace("_", " ")

    def as_json(self) -> dict[str, Any]:
        def entry(part: Part) -> dict[str, Any]:
            return {**part._asdict(), "modules": [{"name": name, "ms": ms} for name, ms in part.modules]}

        return {
            "batch_ms": self.batch_ms,
            "from_ordinary_steps": self.is_from_ordinary_steps,
            "parts": [entry(part) for part in self.parts.values()],
            "rest": entry(self.rest),
            "note": self.note or None,
        }


def waterfall_of(profile: TimeProfile, step_ms: float, wait_ms: float, mfu: float, hfu: float) -> Waterfall:
    """Build the waterfall. The four figures come from batches that were not traced, and each is zero if unknown."""
    is_measured = bool(step_ms)
    if not is_measured:
        step_ms, wait_ms = profile.step_and_wait_ms
    batch_ms = step_ms + wait_ms
    work = _work_by_part(profile, is_measured=is_measured)
    between_steps = work.pop("outside_steps", {})
    work_ms = sum(sum(places.values()) for places in work.values())
    scale = scale_to_fit(work_ms, step_ms)
    times = {part: scale * sum(places.values()) for part, places in work.items()}
    times["idle"], work["idle"] = max(0.0, step_ms - scale * work_ms), _idle_places(profile, is_measured=is_measured)
    if is_measured or profile.causes.loading:
        times["outside_steps"] = wait_ms
    work.pop("earlier", None)  # Its only place would repeat its name.
    rest, unseen_ms = "products", 0.0
    if is_measured and 0 < mfu * batch_ms <= step_ms:
        rest = "mfu"
        if not times["recomputation"]:
            # Fused attention repeats part of its forward in backward, which no trace shows as recomputation.
            attention = {module.name: ms for module in profile.modules if (ms := module.own_ms.get("attention"))}
            work["recomputation"] = attention or work["products"]
        work["mfu"] = work["products_below_peak"] = work["products"]
        unseen_ms = _take_out_ideal(times, mfu * batch_ms, mfu / max(mfu, hfu))

    def part(name: str) -> Part:
        places = work.get(name, {})
        return Part(name, times[name], times[name] / batch_ms, []).at(places, sum(places.values()))

    parts = {name: part(name) for name in PARTS if name in times}
    scale_between_steps = scale_to_fit(sum(between_steps.values()), wait_ms) if is_measured else scale
    return Waterfall(profile, batch_ms, parts, part(rest), is_measured, scale, scale_between_steps, unseen_ms)


def scale_to_fit(work_ms: float, room_ms: float) -> float:
    return room_ms / work_ms if work_ms > room_ms else 1.0


def _work_by_part(profile: TimeProfile, *, is_measured: bool) -> dict[str, Places]:
    """Milliseconds a batch, by part and place.

    A measured wait covers all the work between steps. The wait that a trace alone shows covers only the loader's.
    """
    work: dict[str, Places] = {part: {} for part in _PART_OF_KIND.values()}

    def add(part: str, place: str, ms: float) -> None:
        places = work.setdefault(part, {})
        places[place] = places.get(place, 0.0) + profile.per_step(ms)

    for module in profile.modules:
        for kind, ms in module.own_ms.items():
            if kind not in _PART_OF_KIND:
                continue
            if module.name == BETWEEN_STEPS if is_measured else kind == "loading":
                add("outside_steps", module.name, ms)
            elif kind != "communication":  # Its causes know which collective it was.
                add("earlier" if module.name == EARLIER else _PART_OF_KIND[kind], module.name, ms)
    for cause in profile.causes.communication:
        if not (is_measured and cause.module == BETWEEN_STEPS):
            add("communication", cause.what or cause.module, cause.avoidable_ms)
    return work


def _idle_places(profile: TimeProfile, *, is_measured: bool) -> Places:
    """The trace's idle time, without what the wait covers. It is inflated, so it only says where the idling is."""
    places = {module.name: module.own_ms.get("idle", 0.0) for module in profile.modules}
    if is_measured:
        return places | {BETWEEN_STEPS: 0.0}
    for module in profile.modules:
        waited_ms = sum(cause.avoidable_ms for cause in profile.causes.loading if cause.module == module.name)
        places[module.name] = max(0.0, places[module.name] - max(0.0, waited_ms - module.own_ms.get("loading", 0.0)))
    return places


def _take_out_ideal(times: dict[str, float], ideal_ms: float, useful_share: float) -> float:
    """Split the matmuls' time, in place, into `ideal_ms`, which they would take at peak FLOP/s, and the rest.

    Returns what the matmuls lack to fill `ideal_ms`.
    """
    if not times["recomputation"]:  # Only the FLOP count sees recomputation in compiled code or fused attention.
        times["recomputation"] = times["products"] * (1 - useful_share)
        times["products"] *= useful_share
    times["mfu"], times["products_below_peak"] = ideal_ms, max(0.0, times["products"] - ideal_ms)
    # No matmul beats the peak. If they seem to, some ran as kernels unknown to us, or the traced batches were light.
    unseen_ms = missing_ms = max(0.0, ideal_ms - times["products"])
    for name in filter(
        times.__contains__, ("other_kernels", "idle", "recomputation", "copies", "communication", "earlier")
    ):
        taken_ms = min(missing_ms, times[name])
        times[name] -= taken_ms
        missing_ms -= taken_ms
    return unseen_ms
