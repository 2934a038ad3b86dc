"""Recognises metric keys: ours, modern or legacy, and those of Lightning's ThroughputMonitor and DeviceStatsMonitor.

A key is also recognised after a spreadsheet or a logger's prefix has changed its spelling.
"""

import re
from functools import lru_cache
from typing import NamedTuple

from lightning_gpustats._format import keys
from lightning_gpustats._format.schema import TIME_KINDS
from lightning_gpustats._format.units import MIB

_STAGE = re.compile(r"(val|test|predict)/(.*)", re.IGNORECASE)
_LONGEST_PREFIX = 100
_CARD = re.compile(r"(?:gpu|device_id:?\s*|gpu_id:?\s*)([0-9]{1,4})(/.*)", re.IGNORECASE)
_MODULE = re.compile(r"memory_by_module/(.+)_mib", re.IGNORECASE)

#: Only DeviceStatsMonitor logs these figures. They cover the whole machine, while our `host/` keys cover the process.
MACHINE_CPU, MACHINE_MEMORY = "machine/cpu_pct", "machine/memory_pct"
#: ThroughputMonitor's count of training batches so far.
BATCHES_SO_FAR = "throughput/batches"

_LIGHTNING_STAGES = {"train": None, "validate": "val", "validation": "val", "test": "test", "predict": "predict"}
# A logger's `prefix` is joined on with a hyphen. Fabric's columns have no stage.
_THROUGHPUT = re.compile(r"(?:[^/|]{0,100}-)?(?:(train|validate|test|predict)[/|])?(device[/|])?(\w+)")
# DeviceStatsMonitor's keys begin with its class name, which a subclass changes, so any name is accepted.
_DEVICE_STATS = re.compile(r"[^/]{1,200}\.on_(train|validation|test)_batch_end/([\w.]+)")

# With several devices, ThroughputMonitor logs these rates per device and for the job. Our keys mean the job's.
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


class ParsedKey(NamedTuple):
    #: From the key's prefix; None where it has none.
    stage: str | None
    #: The modern key without that prefix.
    name: str
    #: For a card's key, its CUDA index.
    card: int | None = None
    #: What a value is divided by to have the key's unit.
    divisor: float = 1


def _letters(key: str) -> str:
    """A key's lower-case letters, digits and slashes, so that case, spacing and a garbled degree sign do not matter."""
    return re.sub(r"[^a-z0-9/]", "", key.lower())


def _spellings() -> dict[str, str]:
    ours = list(keys.SHARED)
    across_ranks = [
        key.format(metric=keys.short_name(metric)) for key in ours if "{metric}" in key for metric in keys.ACROSS_RANKS
    ]
    ours = [key for key in ours if key != keys.BUCKET_SECONDS] + list(keys.BUCKET_KEYS.values())
    ours += [keys.STEP_TIME.format(kind=kind) for kind in TIME_KINDS]
    modern = {key: key for key in ours + across_ranks if "{metric}" not in key and "{name}" not in key}
    legacy = {old.replace("device_id: {i}", "gpu{i}"): new for new, old in keys.LEGACY_KEYS.items()}
    return {_letters(spelling): key for spelling, key in (modern | legacy).items()}


_SPELLINGS = _spellings()
_CALLBACK_BY_GROUP = {key.partition("/")[0]: callback for key, callback in keys.SHARED.items()}


@lru_cache(maxsize=4096)
def recognise(spelling: str) -> ParsedKey | None:
    """Parse a logged key into its stage, modern name and card. None if it is not one of this package's keys."""
    spelling = spelling.strip()
    # A logger's `prefix` is joined on with a hyphen.
    hyphens = re.finditer("-", spelling.partition("/")[0][:_LONGEST_PREFIX])
    return next(filter(None, (_recognise(spelling[start:]) for start in (0, *(h.end() for h in hyphens)))), None)


def _recognise(spelling: str) -> ParsedKey | None:
    stage = None
    if staged := _STAGE.fullmatch(spelling):
        stage, spelling = staged[1].lower(), staged[2]
    if card := _CARD.fullmatch(spelling):
        key = _SPELLINGS.get(_letters("gpu{i}" + card[2]))
        return ParsedKey(stage, key.format(i=int(card[1])), int(card[1])) if key else None
    if module := _MODULE.fullmatch(spelling):
        return ParsedKey(stage, keys.MODULE_MEMORY.format(name=module[1]))
    if re.match(r"embedding/.+/(rows|active_rows|weight_mib|all_slots_mib)$", spelling):
        return ParsedKey(stage, spelling)
    key = _SPELLINGS.get(_letters(spelling))
    return ParsedKey(stage, key) if key and "{i}" not in key else None


def module_of(key: str) -> str | None:
    """The module that a `memory_by_module/` key is about."""
    module = _MODULE.fullmatch(key)
    return module[1] if module else None


def callback_of(key: str) -> str | None:
    """The callback that logs a modern key. The part before the slash, less any card number, identifies it."""
    return _CALLBACK_BY_GROUP.get(re.sub(r"[0-9]+$", "{i}", key.partition("/")[0]))


def recognise_lightning_columns(names: list[str]) -> dict[int, ParsedKey]:
    """The columns of Lightning's monitors that match one of our keys, by their position."""
    columns: dict[ParsedKey, int] = {}
    for_the_job: dict[ParsedKey, int] = {}
    counts: dict[int, ParsedKey] = {}
    for column, name in enumerate(names):
        if (stats := _DEVICE_STATS.fullmatch(name)) and stats[2] in _STATS:
            key, divisor = _STATS[stats[2]]
            # The file does not say which card it was.
            columns[ParsedKey(_LIGHTNING_STAGES[stats[1]], key.format(i=0), 0 if "{i}" in key else None, divisor)] = (
                column
            )
        elif rate := _THROUGHPUT.fullmatch(name):
            stage, is_for_device, figure = _LIGHTNING_STAGES[rate[1] or "train"], rate[2], rate[3]
            if is_for_device and figure in _DEVICE_RATES:
                key, divisor = _DEVICE_RATES[figure]
                key = keys.EVAL_BATCH_RATE if stage and key == keys.TRAIN_BATCH_RATE else key
                columns[ParsedKey(stage, key, None, divisor)] = column
            elif figure in _JOB_RATES:
                for_the_job[ParsedKey(stage, _JOB_RATES[figure])] = column
            elif figure == "batches" and stage is None:
                counts = {column: ParsedKey(None, BATCHES_SO_FAR)}
    # A column such as `samples_per_sec` is ThroughputMonitor's only if `device/samples_per_sec` is there too.
    known = {for_the_job.get(key, column): key for key, column in columns.items()}
    return known and known | counts


def has_only_counts(names: list[str]) -> bool:
    """Whether the columns are those that ThroughputMonitor logs before it has any rates."""
    return {"time", "batches", "samples"} <= {match[3] for match in map(_THROUGHPUT.fullmatch, names) if match}
