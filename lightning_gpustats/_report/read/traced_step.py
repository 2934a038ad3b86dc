"""One traced step of MemoryTracerCallback, as the report reads it. Sizes are in MiB."""

from functools import cached_property
from typing import Any, NamedTuple

from lightning_gpustats._format.blocks import shortened
from lightning_gpustats._format.memory import sample_elements
from lightning_gpustats._format.units import MIB
from lightning_gpustats._report.read import fields

_LONGEST_NAME = 500


class ModuleMemory(NamedTuple):
    name: str
    class_name: str = ""
    parameter_mib: float | None = None
    activation_mib: float | None = None
    peak_mib: float | None = None
    compiled: bool = False

    @property
    def total_mib(self) -> float:
        return (self.parameter_mib or 0) + (self.activation_mib or 0)


class MemoryEvent(NamedTuple):
    time_ms: float
    module: str
    phase: str
    edge: str
    allocated_mib: float
    #: The most allocated since the event before.
    peak_mib: float
    model_data_mib: float


def mib(value: object) -> float | None:
    size = fields.number(value)
    return None if size is None else size / MIB


def read_modules(records: object) -> list[ModuleMemory]:
    return [
        ModuleMemory(
            shortened(fields.text(record.get("name")), _LONGEST_NAME) or "(root)",
            fields.text(record.get("class")),
            mib(record.get("parameter_bytes")),
            mib(record.get("activation_bytes")),
            mib(record.get("peak_bytes")),
            record.get("compiled") is True,
        )
        for record in map(fields.mapping, fields.sequence(records))
    ]


def read_kinds(record: object) -> dict[str, float]:
    return {kind: size / MIB for kind, size in fields.numbers(record).items()}


class TracedStep:
    """The long parts are read on first use, since the report shows one trace of many."""

    def __init__(self, record: dict[str, Any]) -> None:
        self._record = record
        self.step = fields.integer(record.get("step")) or 0
        self.rank = fields.integer(record.get("rank")) or 0
        self.batch_size = fields.integer(record.get("batch_size"))
        self.batch_mib = mib(record.get("batch_bytes")) or 0.0
        self.start_mib = mib(record.get("start_bytes"))
        self.peak_mib = mib(record.get("peak_bytes")) or 0.0
        self.capacity_mib = mib(record.get("capacity_bytes"))
        self.peak_module = shortened(fields.text(record.get("peak_module")), _LONGEST_NAME)
        self.peak_phase = fields.text(record.get("peak_phase"))
        #: Each kind's own maximum.
        self.kinds = read_kinds(record.get("kinds"))
        #: What each kind held at the step's peak.
        self.at_peak = read_kinds(record.get("at_peak"))
        self.limits = list(filter(None, map(fields.text, fields.sequence(record.get("limits")))))

    @cached_property
    def sample_elements(self) -> float:
        shapes = map(fields.sequence, fields.mapping(self._record.get("batch_shapes")).values())
        return sample_elements([[fields.number(size) or 0.0 for size in shape] for shape in shapes])

    @cached_property
    def modules(self) -> list[ModuleMemory]:
        return read_modules(self._record.get("modules"))

    @cached_property
    def events(self) -> list[MemoryEvent]:
        table = fields.mapping(self._record.get("events"))
        columns = ("time_ms", "module", "phase", "edge", "allocated_bytes", "peak_bytes", "model_data_bytes")
        names = {index: module.name for index, module in enumerate(self.modules)}
        events = []
        for time, module, phase, edge, *sizes in zip(*(fields.sequence(table.get(c)) for c in columns), strict=False):
            time_ms, allocated, peak, model_data = fields.number(time), *map(mib, sizes)
            if time_ms is not None and allocated is not None and peak is not None and model_data is not None:
                name = names.get(module, "") if isinstance(module, int) else ""
                events.append(
                    MemoryEvent(time_ms, name, fields.text(phase), fields.text(edge), allocated, peak, model_data)
                )
        return events
