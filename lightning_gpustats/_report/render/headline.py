"""The top of the page: how the run ended, and its main figures."""

from typing import NamedTuple

from lightning_gpustats._format import units
from lightning_gpustats._report.diagnosis import Diagnosis
from lightning_gpustats._report.read.summary import FIGURES
from lightning_gpustats._report.render.memory import OutOfMemory

_FATAL_FINDINGS = {"failed": "Failed", "killed": "Killed", "stalled": "Stalled", "out-of-memory": "Out of memory"}


class Banner(NamedTuple):
    label: str
    #: The class that gives its colour.
    tone: str


class Tile(NamedTuple):
    label: str
    value: str
    detail: str
    #: From 0 to 1, for a figure that has a ceiling.
    fill: float | None = None
    #: The class that colours a figure which is the fault itself.
    tone: str = ""


def banner_of(diagnosis: Diagnosis) -> Banner | None:
    """None for a run that finished, and for one whose files do not say."""
    fatal = [
        _FATAL_FINDINGS[rule]
        for rule, finding in diagnosis.findings.items()
        if rule in _FATAL_FINDINGS and finding.severity == "critical"
    ]
    if fatal:
        return Banner(", ".join(fatal).capitalize(), "critical")
    ending = diagnosis.run.ending
    if ending.status == "running":
        return Banner("Running", "info") if ending.heartbeat else Banner("Running or killed", "warning")
    if ending.is_unfinished:
        return Banner("Interrupted" if ending.status == "interrupted" else "End not recorded", "warning")
    return None


def tiles_of(diagnosis: Diagnosis, oom: OutOfMemory | None) -> list[Tile]:
    summary = diagnosis.summary
    shown = {name: FIGURES[name].show(value) for name, value in summary.items()}

    def detail(**templates: str) -> str:
        return next((form.format(shown[name]) for name, form in templates.items() if name in shown), "")

    tiles = []
    if "duration_s" in summary:
        tiles.append(Tile("Duration", shown["duration_s"], f"{shown['goodput']} training", summary["goodput"]))
    rates = [name for name in ("tokens_per_s", "samples_per_s", "batches_per_s") if name in summary]
    if rates:
        second = "".join(f"{shown[name]} {FIGURES[name].label.lower()}" for name in rates[1:2])
        tiles.append(Tile(FIGURES[rates[0]].label, shown[rates[0]], second))
    if "mfu" in summary:
        of_peak = f"{shown['tflops'].split()[0]} of " if "tflops" in shown and "peak_tflops" in shown else ""
        if of_peak and shown["tflops"].split()[1] != shown["peak_tflops"].split()[1]:
            of_peak = f"{shown['tflops']} of "
        label = "MFU, measured peak" if diagnosis.run.description.flops.peak_source == "measured" else "MFU"
        label += " (too high to be right)" * (summary["mfu"] > 1)
        tiles.append(Tile(label, shown["mfu"], of_peak + detail(peak_tflops="{}"), summary["mfu"]))
    elif "tflops" in summary:
        tiles.append(Tile("Model compute", shown["tflops"], "no known peak"))
    if "batch_ms" in summary:
        tiles.append(Tile("Batch time", shown["batch_ms"], detail(wait_ms="{} waiting")))
    if "gpu_utilization_pct" in summary:
        state = ", ".join(shown[name] for name in ("power_w", "temperature_c") if name in shown)
        tiles.append(Tile("GPU utilisation", shown["gpu_utilization_pct"], state, summary["gpu_utilization_pct"] / 100))
    if oom and not oom.is_past and (held_mib := oom.step.allocated_mib):
        # The logged peak is that of the steps that fitted, and would look healthy.
        step = oom.step
        asked = f"{units.memory(step.requested_mib)} refused" if step.requested_mib else ""
        fill = held_mib / step.total_mib if step.total_mib else None
        tiles.append(Tile("Held as it ran out", units.memory(held_mib), asked, fill, tone="critical"))
    elif peak := next((name for name in ("peak_memory_mib", "used_memory_mib") if name in summary), None):
        fill = summary[peak] / summary["capacity_mib"] if summary.get("capacity_mib") else None
        tiles.append(Tile(FIGURES[peak].label, shown[peak], detail(capacity_mib="of {}"), fill))
    if "energy_j" in summary:
        each = detail(energy_per_token_j="{} a token", energy_per_sample_j="{} a sample")
        tiles.append(Tile("Energy", shown["energy_j"], each))
    return tiles
