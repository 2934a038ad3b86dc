"""A run's headline figures. Their names are the `summary` of the JSON report, and what `compare` can gate on."""

import math
from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

from lightning_gpustats._format import keys, units
from lightning_gpustats._format.blocks import BlockGroup, group_repeats, with_children_included
from lightning_gpustats._format.schema import TRACED_KINDS, MemoryKind, MemoryTrace
from lightning_gpustats._report.read.run import Run
from lightning_gpustats._report.read.spellings import MACHINE_CPU, MACHINE_MEMORY, module_of

MOST_BLOCKS = 100
#: The words beside an MFU or a rate that is more than the device can do.
ABOVE_PEAK = "above the peak, so not right"
#: The figures that are in doubt once a run has gone above the peak.
OF_THE_PEAK = ("mfu", "hfu", "tflops")
_WORTH_SAYING = 0.005
#: A smaller share of a whole is what adding floats leaves over.
_ROUNDING = 1e-9


class SummaryFigure(NamedTuple):
    label: str
    show: Callable[[float], str]
    better: Literal["higher", "lower"] | None = None
    #: The logged key that the figure summarises. `--fail-below` accepts this key as well as the figure's name.
    key: str | None = None


def _with(unit: str) -> Callable[[float], str]:
    return lambda value: f"{value:,.0f}{unit}"


FIGURES = {
    "duration_s": SummaryFigure("Duration", units.seconds, "lower"),
    "goodput": SummaryFigure("Goodput", units.percent, "higher", keys.GOODPUT),
    "steps": SummaryFigure("Steps", units.count),
    "samples_per_s": SummaryFigure("Samples/s", units.figure, "higher", keys.SAMPLE_RATE),
    "tokens_per_s": SummaryFigure("Tokens/s", units.figure, "higher", keys.TOKEN_RATE),
    "batches_per_s": SummaryFigure("Batches/s", units.figure, "higher", keys.TRAIN_BATCH_RATE),
    "wall_clock_batches_per_s": SummaryFigure("Batches/s by the clock", units.figure, "higher"),
    "tflops": SummaryFigure("Model FLOP/s", units.flop_rate, "higher", keys.TFLOPS),
    "peak_tflops": SummaryFigure("Peak FLOP/s", units.flop_rate, None, keys.PEAK_TFLOPS),
    "mfu": SummaryFigure("MFU", units.percent, "higher", keys.MFU),
    "hfu": SummaryFigure("HFU", units.percent, "higher", keys.HFU),
    "batch_ms": SummaryFigure("Batch time", units.duration, "lower"),
    "wait_ms": SummaryFigure("Between steps", units.duration, "lower", keys.INTER_STEP),
    "step_ms": SummaryFigure("Step", units.duration, "lower", keys.INTRA_STEP),
    "forward_ms": SummaryFigure("Forward", units.duration, "lower", keys.FORWARD),
    "backward_ms": SummaryFigure("Backward", units.duration, "lower", keys.BACKWARD),
    "optimizer_ms": SummaryFigure("Optimizer", units.duration, "lower", keys.OPTIMIZER),
    "gpu_utilization_pct": SummaryFigure("GPU utilisation", _with("%"), "higher", keys.GPU_UTILIZATION),
    "power_w": SummaryFigure("Power", _with(" W"), "lower", keys.POWER_DRAW),
    "temperature_c": SummaryFigure("Temperature", _with(" °C"), "lower", keys.GPU_TEMPERATURE),
    "sm_clock_mhz": SummaryFigure("Clock", _with(" MHz"), "higher", keys.SM_CLOCK),
    "machine_cpu_pct": SummaryFigure("Machine's CPU", _with("%"), None, MACHINE_CPU),
    "machine_memory_pct": SummaryFigure("Machine's memory", _with("%"), None, MACHINE_MEMORY),
    "peak_memory_mib": SummaryFigure("Peak memory", units.memory, "lower", keys.MEMORY_PEAK),
    "used_memory_mib": SummaryFigure("Card memory in use", units.memory, "lower", keys.MEMORY_USED),
    "capacity_mib": SummaryFigure("Memory available", units.memory),
    "parameters_mib": SummaryFigure("Parameters", units.memory, "lower", keys.PARAMETERS),
    "gradients_mib": SummaryFigure("Gradients", units.memory, "lower", keys.GRADIENTS),
    "optimizer_mib": SummaryFigure("Optimizer state", units.memory, "lower", keys.OPTIMIZER_STATE),
    "buffers_mib": SummaryFigure("Buffers", units.memory, "lower", keys.BUFFERS),
    "activations_mib": SummaryFigure("Activations", units.memory, "lower", keys.ACTIVATIONS),
    "kept_mib": SummaryFigure("Kept between steps", units.memory, "lower", keys.KEPT),
    "temporary_mib": SummaryFigure("Temporary", units.memory, "lower", keys.TEMPORARY),
    "energy_j": SummaryFigure("Energy", units.energy, "lower", keys.ENERGY),
    "energy_cards": SummaryFigure("Cards metered", units.count),
    "energy_per_sample_j": SummaryFigure("Energy a sample", units.energy, "lower"),
    "energy_per_token_j": SummaryFigure("Energy a token", units.energy, "lower"),
}

PHASES = {"wait_ms": "between steps", "forward_ms": "forward", "backward_ms": "backward", "optimizer_ms": "optimizer"}

_RATES = ("samples_per_s", "tokens_per_s", "tflops", "peak_tflops", "mfu", "hfu")
_GAUGES = ("gpu_utilization_pct", "power_w", "temperature_c", "sm_clock_mhz")


def summarise(run: Run) -> dict[str, float]:
    """The figures that the run has data for. Means leave out warm-up, and GPU figures are means over the cards."""
    windows = run.typical
    figures: dict[str, float | None] = {name: windows.over_time(_key(name)) for name in _RATES}
    figures |= {name: windows.per_batch(_key(name)) for name in (*PHASES, "step_ms")}
    for name in _GAUGES:
        means = [mean for card in run.cards if (mean := windows.over_time(_key(name).format(i=card))) is not None]
        figures[name] = sum(means) / len(means) if means else None
    rate = windows.over_time(keys.TRAIN_BATCH_RATE if run.stage == "train" else keys.EVAL_BATCH_RATE)
    step_ms = figures["step_ms"]
    batch_ms = figures["batch_ms"] = step_ms + (figures["wait_ms"] or 0) if step_ms else 1e3 / rate if rate else None
    figures["batches_per_s"] = rate or (1e3 / batch_ms if batch_ms and figures["wait_ms"] is not None else None)
    figures["machine_cpu_pct"] = windows.over_time(MACHINE_CPU)
    figures["machine_memory_pct"] = run.windows.highest(MACHINE_MEMORY)
    figures["steps"] = run.windows.all[-1].step + 1 if run.windows else None
    figures["goodput"] = run.windows.last(keys.GOODPUT)  # By default a CSV file has this, and not the whole budget.
    if budget := run.time_budget:
        figures["duration_s"], figures["goodput"] = budget.total_s, budget.goodput
        figures["wall_clock_batches_per_s"] = budget.batches / budget.total_s if budget.batches else None
    if run.is_bare_trace and run.profile is not None and (steps := run.profile.steps):
        batch_ms = sum(run.profile.step_and_wait_ms)
        figures |= {"steps": steps, "batch_ms": batch_ms, "batches_per_s": 1e3 / batch_ms}
    figures["peak_memory_mib"], figures["capacity_mib"] = run.peak_mib, run.capacity_mib
    figures["used_memory_mib"] = run.windows.highest(run.own_card_key(keys.MEMORY_USED))
    if run.trace:
        figures |= {f"{kind}_mib": nbytes / units.MIB for kind, nbytes in run.trace.kinds.items()}
    else:
        figures |= {f"{kind}_mib": run.windows.highest(_key(f"{kind}_mib")) for kind in TRACED_KINDS}
    figures |= _energy_figures(run)
    return {name: value for name in FIGURES if (value := figures.get(name)) is not None}


def _key(name: str) -> str:
    return FIGURES[name].key or ""


def _energy_figures(run: Run) -> dict[str, float | None]:
    description, totals = run.description, run.log.totals
    cards = [energy for card in run.cards if (energy := totals.energy.get(keys.ENERGY.format(i=card)))]
    if not cards:
        return {}
    figures: dict[str, float | None] = {"energy_j": sum(card.total_j for card in cards), "energy_cards": len(cards)}
    if ranks := description.world_size:
        # Rank zero counts its own samples, and reads the cards of its node alone.
        replicas = (description.data_parallel_size or ranks) * len(cards) / ranks
        training_j = sum(card.training_j for card in cards)
        for name, total in (("sample", totals.samples), ("token", totals.tokens)):
            figures[f"energy_per_{name}_j"] = training_j / (total * replicas) if total else None
    return figures


def above_peak(summary: Mapping[str, float], highest_mfu: float | None) -> str:
    """The words beside a run's mean MFU or FLOP/s if any row is above the peak. Otherwise empty."""
    if highest_mfu is None or highest_mfu <= 1:
        return ""
    if summary.get("mfu", 0) > 1 or summary.get("tflops", 0) > summary.get("peak_tflops", math.inf):
        return ABOVE_PEAK
    return f"MFU or HFU reached {units.percent(highest_mfu)}: {ABOVE_PEAK}"


def with_rest(
    parts: Mapping[str, float], whole: float, rest: str = "other", *, least: float = _ROUNDING
) -> dict[str, float]:
    """The parts that are not empty. What they leave of the whole, if over the share `least`, is added to `rest`."""
    filled = {name: size for name, size in parts.items() if size > 0}
    if (left := whole - sum(filled.values())) > least * whole:
        filled[rest] = filled.get(rest, 0) + left
    return filled


def with_notable_rest(parts: Mapping[str, float], whole: float, rest: str) -> dict[str, float]:
    """For a sentence, which leaves out a rest that rounding would hide."""
    return with_rest(parts, whole, rest, least=_WORTH_SAYING)


def kinds_at_peak(trace: MemoryTrace) -> dict[str, float]:
    """The bytes of each kind, which add up to the traced peak."""
    return with_rest({kind: trace.at_peak.get(kind, 0) for kind in TRACED_KINDS}, trace.peak_bytes, "unknown")


def memory_by_kind(summary: dict[str, float]) -> dict[MemoryKind, float]:
    return {kind: mib for kind in TRACED_KINDS if (mib := summary.get(f"{kind}_mib"))}


def heaviest_modules(run: Run, most: int) -> list[tuple[str, float]]:
    """Each module's name, and the MiB of its parameters and of the activations that it keeps for backward."""
    traced = [(module.name, module.total_mib) for module in run.trace.modules] if run.trace else []
    sizes = traced or [(name, run.windows.highest(key) or 0.0) for key in run.keys if (name := module_of(key))]
    return sorted(((name, mib) for name, mib in sizes if mib), key=lambda entry: (-entry[1], entry[0]))[:most]


def heaviest_blocks(run: Run, most: int) -> list[BlockGroup]:
    """Parameters and activations in MiB, with children included and repeats grouped."""
    modules = run.trace.modules[1:] if run.trace else []  # The first is the root, which stands for the step's own code.
    totals = with_children_included((module.name, module.total_mib) for module in modules)
    blocks = group_repeats(totals, {module.name: module.class_name for module in modules})
    return [block for block in blocks if block.total][:most]


def time_split(summary: dict[str, float]) -> dict[str, float]:
    """Each part's share of a batch. The phases may be means of fewer batches, so they are scaled to fill the step."""
    batch_ms, step_ms = summary.get("batch_ms"), summary.get("step_ms")
    if not batch_ms or not step_ms:
        return {}
    phases = {label: summary[name] for name, label in PHASES.items() if name in summary and name != "wait_ms"}
    phases = phases if sum(phases.values()) else {"step": step_ms}
    scale = step_ms / sum(phases.values()) / batch_ms
    waiting = {PHASES["wait_ms"]: summary["wait_ms"] / batch_ms} if "wait_ms" in summary else {}
    return waiting | {label: ms * scale for label, ms in phases.items()}
