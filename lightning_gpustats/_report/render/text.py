"""The report for a terminal, on one screen."""

from lightning_gpustats._format import units
from lightning_gpustats._format.blocks import worth_showing
from lightning_gpustats._format.memory import TRACED_KINDS, kind_label
from lightning_gpustats._report.diagnosis import Diagnosis
from lightning_gpustats._report.read.run import Run
from lightning_gpustats._report.read.summary import FIGURES, MOST_BLOCKS, heaviest_blocks, heaviest_modules, time_split
from lightning_gpustats._report.render.duration import where_time_went
from lightning_gpustats._report.render.profile import show_profile
from lightning_gpustats._report.render.terminal import Screen

# Later findings get their first piece of advice alone.
_FINDINGS_IN_FULL = 2
_MODULES = 3
_LONGEST_NAME = 48


def show_report(diagnosis: Diagnosis, screen: Screen) -> None:
    worst = diagnosis.worst
    screen.paragraph(diagnosis.verdict, style=worst.severity if worst else "bold")
    screen.paragraph(f"{diagnosis.run.path}: {', '.join(diagnosis.setting)}".removesuffix(": "), style="dim")
    screen.gap()
    for label, text in _overview(diagnosis).items():
        screen.paragraph(text, label=f"{label:<12}", label_style="bold")
    for number, (rule, finding) in enumerate(diagnosis.findings.items(), start=1):
        screen.gap()
        gain = f", up to {units.speedup(finding.max_speedup)} faster" if finding.max_speedup else ""
        heading = f"{finding.title} [{rule}, {finding.severity}{gain}]"
        screen.paragraph(heading, label=f"{number}. ", style=finding.severity)
        screen.paragraph(finding.explanation, label="   ")
        for advice in finding.advice[: None if number <= _FINDINGS_IN_FULL else 1]:
            screen.paragraph(advice, label="   - ")
    if diagnosis.waterfall is not None:
        show_profile(diagnosis.waterfall, screen)
    screen.gap()
    for reason, rules in diagnosis.unchecked_by_reason.items():
        screen.paragraph(f"Not checked for {', '.join(rules)}: {reason}.", style="dim")
    for note in diagnosis.notes:
        screen.paragraph(note, style="dim")


def _overview(diagnosis: Diagnosis) -> dict[str, str]:
    """A line for each topic; an empty one where the run has no figure for it."""
    run, summary = diagnosis.run, diagnosis.summary

    def say(**templates: str) -> list[str]:
        return [form.format(FIGURES[name].show(summary[name])) for name, form in templates.items() if name in summary]

    source = f"{run.description.flops.peak_source} " if run.description.flops.peak_source else ""
    recomputes = summary.get("hfu", 0) > 1.05 * summary.get("mfu", 0)
    compute = [
        *say(mfu="MFU {}" + " (too high to be right)" * (summary.get("mfu", 0) > 1)),
        *say(hfu="HFU {}") * recomputes,
        " of ".join(say(tflops="{}") + [f"a {source}peak of {peak}" for peak in say(peak_tflops="{}")]),
    ]
    split = ", ".join(f"{label} {units.percent(share)}" for label, share in time_split(summary).items())
    trace = run.trace
    where = " of ".join(filter(None, [trace.peak_phase, _short(trace.peak_module or "")])) if trace else ""
    peak = say(peak_memory_mib="{} at the peak") or say(used_memory_mib="{} in use on the card")
    kinds = sorted(
        (kind for kind in TRACED_KINDS if summary.get(f"{kind}_mib")), key=lambda kind: -summary[f"{kind}_mib"]
    )
    cards = summary.get("energy_cards", 0)
    lines = {
        "Duration": [where_time_went(run.time_budget)] if run.time_budget else [],
        "Throughput": say(
            samples_per_s="{} samples/s",
            tokens_per_s="{} tokens/s",
            batches_per_s="{} batches/s",
            wall_clock_batches_per_s="{} batches/s by the wall clock",
        ),
        "Compute": compute,
        "Batch time": [": ".join(say(batch_ms="{}") + [split] * bool(split))],
        "GPU": say(gpu_utilization_pct="{} utilisation", power_w="{}", temperature_c="{}", sm_clock_mhz="{}"),
        "Machine": say(machine_cpu_pct="{} of its CPU", machine_memory_pct="up to {} of its memory"),
        "Memory": [*peak, *say(capacity_mib="{} available") * bool(peak), where and f"traced peak in {where}"],
        "  by kind": [f"{kind_label(kind)} {units.memory(summary[f'{kind}_mib'])}" for kind in kinds],
        "  by block": _blocks(run),
        "  heaviest": [f"{_short(name)} {units.memory(size)}" for name, size in heaviest_modules(run, _MODULES)],
        "Energy": say(
            energy_j="{} in all" + (f" on {cards:.0f} cards" if cards > 1 else ""),
            energy_per_sample_j="{} a sample",
            energy_per_token_j="{} a token",
        ),
    }
    return {label: ", ".join(filter(None, parts)) for label, parts in lines.items()}


def _blocks(run: Run) -> list[str]:
    """Nothing for a model without blocks, whose modules have the next line."""
    blocks = {block.name: block for block in heaviest_blocks(run, MOST_BLOCKS)}
    shown = [blocks[name] for name in worth_showing({name: block.total for name, block in blocks.items()}, _MODULES)]
    own = dict(heaviest_modules(run, MOST_BLOCKS))
    if all(own.get(block.name) == block.total for block in shown):
        return []
    return [_short(name) + f" (x{count})" * (count > 1) + f" {units.memory(size)}" for name, count, size in shown]


def _short(name: str) -> str:
    return name if len(name) <= _LONGEST_NAME else f"...{name[3 - _LONGEST_NAME :]}"
