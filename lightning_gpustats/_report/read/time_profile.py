"""A trace's profile, as the time tracer stored it or as `report TRACE` has just made it. Times are totals over it."""

import re
from pathlib import Path
from typing import Any, NamedTuple

from lightning_gpustats._format.profile import TIME_KINDS
from lightning_gpustats._format.runfiles import parse_record
from lightning_gpustats._report.errors import ReportError
from lightning_gpustats._report.read import fields
from lightning_gpustats._report.read.excerpt import read_tail

_TRACE_START = re.compile(rb'\x1f\x8b|\s*(\{\s*"|\[\s*\{)')
_LONGEST_NAME = 200
_LARGEST_RECORD = 4 * 2**20


class ModuleTime(NamedTuple):
    name: str
    #: How many repeated blocks it stands for.
    blocks: int
    forward_ms: float
    backward_ms: float
    #: These two leave out its children. The parts are the kinds, with recomputation taken out of them.
    own_ms: dict[str, float]
    own_launches: int

    @property
    def ms(self) -> float:
        return self.forward_ms + self.backward_ms


class OperatorShapes(NamedTuple):
    """The calls of one operator that had the same shapes."""

    operator: str
    shapes: str
    dtype: str
    #: Where most of their time was.
    module: str
    calls: int
    ms: float
    tflops: float | None
    peak_tflops: float | None
    misaligned: list[int]


class OperatorTime(NamedTuple):
    name: str
    kind: str
    calls: int
    ms: float
    tflops: float | None
    by_shapes: list[OperatorShapes]


class Cause(NamedTuple):
    """One place where a known cause of slowness occurs."""

    module: str
    what: str
    times: int
    ms: float
    avoidable_ms: float
    bytes: float


class TimeProfile:
    def __init__(self, record: dict[str, Any], own_peak_tflops: float | None = None) -> None:
        """A peak that the user gave or had measured takes the place of the card's rated ones."""
        #: The logger's step at which tracing began. None for a trace that is not ours.
        self.first_step = fields.integer(record.get("step"))
        self.is_on_gpu = record.get("is_on_gpu") is True
        self.is_complete = record.get("is_complete") is not False
        self.device = _name(record.get("device"))
        #: None where the trace has no marks for them.
        self.steps = fields.integer(record.get("steps")) or None
        self.span_ms = fields.number(record.get("span_ms")) or 0.0
        kinds = fields.numbers(record.get("kinds_ms"))
        self.kinds_ms: dict[str, float] = {kind: kinds.get(kind, 0.0) for kind in TIME_KINDS}
        self.limits = [fields.text(limit) for limit in fields.sequence(record.get("limits"))]
        self._own_peak_tflops = own_peak_tflops
        self._rated_tflops = fields.numbers(record.get("rated_tflops"))
        self._float32_as = fields.mapping(record.get("float32_as"))
        self.modules = [_module(row) for row in _rows(record.get("modules"))]
        self.operators = [self._operator(row) for row in _rows(record.get("operators"))]
        self._causes = fields.mapping(record.get("causes"))

    def per_step(self, total: float) -> float:
        """A trace with no marks counts as one step."""
        return total / (self.steps or 1)

    def causes(self, name: str) -> list[Cause]:
        """The worst first."""
        return [
            Cause(
                _name(row.get("module")),
                _name(row.get("what")),
                fields.integer(row.get("count")) or 0,
                *(fields.number(row.get(figure)) or 0.0 for figure in ("ms", "avoidable_ms", "bytes")),
            )
            for row in _rows(self._causes.get(name))
        ]

    @property
    def telling_modules(self) -> list[ModuleTime]:
        """The slowest first, without those that only wrap one child."""
        slowest_child: dict[str, float] = {}
        for module in self.modules:
            parent = module.name.rpartition(".")[0]
            slowest_child[parent] = max(slowest_child.get(parent, 0.0), module.ms)
        return [module for module in self.modules if slowest_child.get(module.name, 0.0) < 0.95 * module.ms]

    @property
    def heaviest_shapes(self) -> list[OperatorShapes]:
        return sorted((row for operator in self.operators for row in operator.by_shapes), key=lambda row: -row.ms)

    @property
    def misaligned(self) -> list[OperatorShapes]:
        """The products that suit tensor cores badly and take at least 2% of the work."""
        work_ms = self.span_ms - self.kinds_ms["idle"]
        return [row for row in self.heaviest_shapes if row.misaligned and row.ms >= 0.02 * work_ms]

    def _operator(self, row: dict[str, Any]) -> OperatorTime:
        name = _name(row.get("name"))
        by_shapes = [
            OperatorShapes(
                name,
                _name(variant.get("shapes")),
                dtype := _name(variant.get("dtype")),
                _name(variant.get("module")),
                *_calls_and_time(variant),
                self._peak_for(name, dtype),
                [int(size) for size in fields.sequence(variant.get("misaligned")) if fields.number(size)],
            )
            for variant in _rows(row.get("by_shapes"))
        ]
        return OperatorTime(name, _name(row.get("kind")), *_calls_and_time(row), by_shapes)

    def _peak_for(self, operator: str, dtype: str) -> float | None:
        if dtype and self._own_peak_tflops:
            return self._own_peak_tflops
        if dtype == "fp32":  # Torch has one switch for TF32 in convolutions, and another for the rest.
            dtype = fields.text(self._float32_as.get("convolution" if "conv" in operator else "matmul"))
        return self._rated_tflops.get(dtype)

    def as_json(self) -> dict[str, Any]:
        return {
            "device": "gpu" if self.is_on_gpu else "cpu",
            "first_step": self.first_step,
            "steps": self.steps,
            "span_ms": self.span_ms,
            "kinds_ms": self.kinds_ms,
            "syncs": sum(cause.times for cause in self.causes("syncs")),
            "modules": [
                {
                    "name": module.name,
                    "count": module.blocks,
                    "forward_ms": module.forward_ms,
                    "backward_ms": module.backward_ms,
                    "own_launches": module.own_launches,
                }
                for module in self.modules
            ],
            "operators": [
                _known(
                    {
                        **operator._asdict(),
                        "by_shapes": [_known({**row._asdict(), "operator": None}) for row in operator.by_shapes],
                    }
                )
                for operator in self.operators
            ],
        }


def _known(record: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in record.items() if value not in (None, "")}


def _rows(value: object) -> list[dict[str, Any]]:
    return [row for row in fields.sequence(value) if isinstance(row, dict)]


def _name(value: object) -> str:
    return fields.text(value)[-_LONGEST_NAME:]


def _calls_and_time(row: dict[str, Any]) -> tuple[int, float, float | None]:
    return fields.integer(row.get("calls")) or 0, fields.number(row.get("ms")) or 0.0, fields.number(row.get("tflops"))


def _module(row: dict[str, Any]) -> ModuleTime:
    return ModuleTime(
        _name(row.get("name")),
        fields.integer(row.get("count")) or 1,
        fields.number(row.get("forward_ms")) or 0.0,
        fields.number(row.get("backward_ms")) or 0.0,
        fields.numbers(row.get("own_ms")),
        fields.integer(row.get("own_launches")) or 0,
    )


def read_latest_profile(path: Path, own_peak_tflops: float | None) -> TimeProfile | None:
    """From a `time-rank{r}.jsonl`. The half line that a killed run leaves is passed over."""
    records = (parse_record(line, path) for line in reversed(read_tail(path, _LARGEST_RECORD)))
    profiles = (TimeProfile(record, own_peak_tflops) for record in records if record)
    return next((profile for profile in profiles if profile.span_ms), None)


def looks_like_trace(path: Path) -> bool:
    """By its name, or else by its first bytes, which in a CSV file are the names of columns."""
    if not path.is_file() or path.suffix.lower() == ".csv" or path.name.lower().endswith(".csv.gz"):
        return False
    with open(path, "rb") as file:
        return path.suffix.lower() == ".json" or bool(_TRACE_START.match(file.read(64)))


def read_trace(path: Path) -> TimeProfile:
    # Imported here, since most reports are of runs and should start fast.
    from lightning_gpustats._format import codec
    from lightning_gpustats._profile.explain import explain_trace
    from lightning_gpustats._profile.stream import TraceError

    try:
        return TimeProfile(codec.to_dict(explain_trace(path)))
    except TraceError as error:
        raise ReportError(f"{path} {error}.") from None
