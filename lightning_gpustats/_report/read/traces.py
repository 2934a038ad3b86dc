"""The tracers' records, with what the report derives from them: a traced step, a failed step and a profile of time."""

from collections.abc import Mapping
from typing import Any, TypeVar

from msgspec import structs

from lightning_gpustats._format import codec, schema
from lightning_gpustats._format.blocks import shortened
from lightning_gpustats._format.schema import TIME_KINDS, sample_elements
from lightning_gpustats._format.units import MIB

_LONGEST_MEMORY_NAME = 500
_LONGEST_TIME_NAME = 200

_Kind = TypeVar("_Kind", bound=str)


def mib(nbytes: int | None) -> float | None:
    return None if nbytes is None else nbytes / MIB


def _in_mib(sizes: Mapping[_Kind, int]) -> dict[str, float]:
    return {kind: nbytes / MIB for kind, nbytes in sizes.items()}


def _shorten_names(modules: list[schema.ModuleMemory]) -> None:
    for module in modules:
        module.name = shortened(module.name, _LONGEST_MEMORY_NAME) or "(root)"


class TracedStep(schema.MemoryTrace):
    def __post_init__(self) -> None:
        _shorten_names(self.modules)
        self.peak_module = self.peak_module and shortened(self.peak_module, _LONGEST_MEMORY_NAME)

    @property
    def batch_mib(self) -> float:
        return self.batch_bytes / MIB

    @property
    def start_mib(self) -> float | None:
        return self.start_bytes / MIB or None

    @property
    def kinds_mib(self) -> dict[str, float]:
        return _in_mib(self.kinds)

    @property
    def at_peak_mib(self) -> dict[str, float]:
        return _in_mib(self.at_peak)

    @property
    def sample_elements(self) -> float:
        return sample_elements(self.batch_shapes.values())


class FailedStep(schema.OomReport):
    """The step that ran out of memory. A size is None where the report does not give it."""

    def __post_init__(self) -> None:
        _shorten_names(self.modules)

    @property
    def requested_mib(self) -> float | None:
        return mib(self.requested_bytes)

    @property
    def allocated_mib(self) -> float | None:
        return mib(self.allocated_bytes) if self.total_bytes else mib(self.allocated_bytes or None)

    @property
    def reserved_mib(self) -> float | None:
        return mib(self.reserved_bytes) if self.total_bytes else mib(self.reserved_bytes or None)

    @property
    def free_mib(self) -> float | None:
        return mib(self.free_bytes)

    @property
    def total_mib(self) -> float | None:
        return mib(self.total_bytes or None)

    @property
    def kinds_mib(self) -> dict[str, float]:
        return _in_mib(self.kinds)


class RatedShapes(schema.OperatorShapes):
    """With the name of the operator, and the peak rate for the dtype."""

    operator: str | None = None
    peak_tflops: float | None = None


class TimeProfile(schema.Profile):
    #: A peak that the user gave or had measured, which takes the place of the card's rated peaks.
    own_peak_tflops: schema.Amount | None = None

    def __post_init__(self) -> None:
        self.steps = self.steps or None
        self.kinds_ms = {kind: self.kinds_ms.get(kind, 0.0) for kind in TIME_KINDS}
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
        """A trace with no marks counts as one step."""
        return total / (self.steps or 1)

    @property
    def telling_modules(self) -> list[schema.ModuleTime]:
        """The slowest first, without those that only wrap one child."""
        slowest_child: dict[str, float] = {}
        for module in self.modules:
            parent = module.name.rpartition(".")[0]
            slowest_child[parent] = max(slowest_child.get(parent, 0.0), module.ms)
        return [module for module in self.modules if slowest_child.get(module.name, 0.0) < 0.95 * module.ms]

    def shapes_of(self, operator: schema.OperatorTime) -> list[RatedShapes]:
        return [
            RatedShapes(**structs.asdict(row), operator=operator.name, peak_tflops=self._peak_for(operator, row.dtype))
            for row in operator.by_shapes
        ]

    @property
    def heaviest_shapes(self) -> list[RatedShapes]:
        return sorted((row for operator in self.operators for row in self.shapes_of(operator)), key=lambda row: -row.ms)

    @property
    def misaligned(self) -> list[RatedShapes]:
        """The matmuls that suit tensor cores badly and take at least 2% of the work."""
        work_ms = self.span_ms - self.kinds_ms["idle"]
        return [row for row in self.heaviest_shapes if row.misaligned and row.ms >= 0.02 * work_ms]

    def _peak_for(self, operator: schema.OperatorTime, dtype: str | None) -> float | None:
        if dtype and self.own_peak_tflops:
            return self.own_peak_tflops
        if dtype == "fp32":  # Torch has one switch for TF32 in convolutions, and another for the rest.
            dtype = self.float32_as.convolution if "conv" in operator.name else self.float32_as.matmul
        return self.rated_tflops.get(dtype or "")

    def as_json(self) -> dict[str, Any]:
        return {
            "device": "gpu" if self.is_on_gpu else "cpu",
            "first_step": self.step,
            "steps": self.steps,
            "span_ms": self.span_ms,
            "kinds_ms": self.kinds_ms,
            "syncs": sum(cause.count for cause in self.causes.syncs),
            "modules": [_filled(module, own_ms=None) for module in self.modules],
            "operators": [
                _filled(
                    operator,
                    by_shapes=[
                        _filled(row, operator=None, misaligned=row.misaligned or []) for row in self.shapes_of(operator)
                    ],
                )
                for operator in self.operators
            ],
        }


def _end_of(name: str) -> str:
    return name[-_LONGEST_TIME_NAME:]


def _filled(record: schema.ModuleTime | schema.OperatorTime | RatedShapes, **changes: object) -> dict[str, Any]:
    """The record's fields with these changes, less those that are None or empty text."""
    return {name: value for name, value in (codec.to_dict(record) | changes).items() if value not in (None, "")}
