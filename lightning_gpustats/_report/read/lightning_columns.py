"""Maps the columns of Lightning's ThroughputMonitor (Fabric's too) and DeviceStatsMonitor to our keys."""

import re

from lightning_gpustats._format import keys
from lightning_gpustats._format.units import MIB
from lightning_gpustats._report.read.spellings import ParsedKey

#: Only DeviceStatsMonitor gives these. They are about the whole machine, where our `host/` keys are about the process.
MACHINE_CPU, MACHINE_MEMORY = "machine/cpu_pct", "machine/memory_pct"

_STAGES = {"train": None, "validate": "val", "validation": "val", "test": "test", "predict": "predict"}
# A logger's `prefix` is joined on with a hyphen. Fabric's columns have no stage.
_THROUGHPUT = re.compile(r"(?:[^/|]{0,100}-)?(?:(train|validate|test|predict)[/|])?(device[/|])?(\w+)")
# A subclass logs under its own name.
_DEVICE_STATS = re.compile(r"[^/]{1,200}\.on_(train|validation|test)_batch_end/([\w.]+)")

# With several devices these come for one device and for the whole job, and our keys are for the job.
_JOB_RATES = {"samples_per_sec": keys.SAMPLE_RATE, "items_per_sec": keys.TOKEN_RATE}
_DEVICE_RATES: dict[str, tuple[str, float]] = {
    "batches_per_sec": (keys.TRAIN_BATCH_RATE, 1),
    "flops_per_sec": (keys.TFLOPS, 1e12),
    "mfu": (keys.MFU, 1),
    **{name: (key, 1) for name, key in _JOB_RATES.items()},
}
_STATS: dict[str, tuple[str, float]] = {
    "allocated_bytes.all.current": (keys.TORCH_ALLOCATED, MIB),
    "allocated_bytes.all.peak": (keys.TORCH_PEAK, MIB),
    "reserved_bytes.all.current": (keys.TORCH_RESERVED, MIB),
    "num_alloc_retries": (keys.TORCH_RETRIES, 1),
    "cpu_percent": (MACHINE_CPU, 1),
    "cpu_vm_percent": (MACHINE_MEMORY, 1),
}


def recognise_columns(names: list[str]) -> dict[int, ParsedKey]:
    """The columns that have a counterpart among our keys, by their position."""
    columns: dict[ParsedKey, int] = {}
    for_the_job: dict[ParsedKey, int] = {}
    for column, name in enumerate(names):
        if (stats := _DEVICE_STATS.fullmatch(name)) and stats[2] in _STATS:
            key, divisor = _STATS[stats[2]]
            # The file does not say which card it was.
            columns[ParsedKey(_STAGES[stats[1]], key.format(i=0), 0 if "{i}" in key else None, divisor)] = column
        elif rate := _THROUGHPUT.fullmatch(name):
            stage, is_for_device, figure = _STAGES[rate[1] or "train"], rate[2], rate[3]
            if is_for_device and figure in _DEVICE_RATES:
                key, divisor = _DEVICE_RATES[figure]
                key = keys.EVAL_BATCH_RATE if stage and key == keys.TRAIN_BATCH_RATE else key
                columns[ParsedKey(stage, key, None, divisor)] = column
            elif figure in _JOB_RATES:
                for_the_job[ParsedKey(stage, _JOB_RATES[figure])] = column
    # Without a twin for one device, a column such as `samples_per_sec` is the user's own.
    return {for_the_job.get(key, column): key for key, column in columns.items()}


def has_only_counts(names: list[str]) -> bool:
    """Whether the columns are those that ThroughputMonitor logs before it has any rates."""
    return {"time", "batches", "samples"} <= {match[3] for match in map(_THROUGHPUT.fullmatch, names) if match}
