"""The report for a terminal, on one screen.

A run's duration and where it went, in a line.

The waterfall, the modules and the operators of a trace, for a terminal and for the page.

A comparison for a terminal.

What is said as `fit` ends.
"""

import math
import os
import shlex
import statistics
import textwrap
from typing import Any

from msgspec.structs import replace

from lightning_gpustats._format import units
from lightning_gpustats._format.blocks import worth_showing
from lightning_gpustats._format.memory import TRACED_KINDS, kind_label
from lightning_gpustats._format.profile import BETWEEN_STEPS, COMMUNICATION, EARLIER, OPTIMIZER
from lightning_gpustats._format.schema import ModuleTime
from lightning_gpustats._report.comparison import Change, Comparison, ProfileChanges
from lightning_gpustats._report.diagnosis import Diagnosis, diagnose
from lightning_gpustats._report.errors import ReportError
from lightning_gpustats._report.read.description import StoredBudget
from lightning_gpustats._report.read.load import QUICK, load_run
from lightning_gpustats._report.read.run import Run
from lightning_gpustats._report.read.summary import FIGURES, MOST_BLOCKS, heaviest_blocks, heaviest_modules, time_split
from lightning_gpustats._report.read.traces import RatedShapes
from lightning_gpustats._report.read.waterfall import Part, Waterfall
from lightning_gpustats._report.render.terminal import Screen, printable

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


_SMALLEST_SHARE = 0.01


def where_time_went(budget: StoredBudget) -> str:
    shares = budget.shares.items()
    parts = [f"{bucket} {units.percent(share)}" for bucket, share in shares if share >= _SMALLEST_SHARE]
    return f"{units.seconds(budget.total_s)}: {', '.join(parts)}"


_TEXT_ROWS = 5
_LEAST_SHARE = 0.0005
_PAGE_OPERATORS = 40
_LONGEST_CELL = 44
_LONGEST_PLACES = 60
_NOTABLE_SCALE = 0.95


def heading(waterfall: Waterfall) -> str:
    profile, length = waterfall.profile, units.duration(waterfall.batch_ms)
    if not profile.steps:
        return f"Where the trace's {length} go"
    start = "From the peak down to MFU," if waterfall.rest.name == "mfu" else "Where the time goes"
    ordinary = "" if waterfall.is_from_ordinary_steps else ", with the profiler's overhead"
    scaled = f", scaled to {waterfall.scale:.0%}" if waterfall.scale <= _NOTABLE_SCALE else ""
    return f"{start} in a batch of {length} ({profile.steps:,} traced{ordinary}{scaled})"


def show_profile(waterfall: Waterfall, screen: Screen) -> None:
    profile = waterfall.profile
    screen.gap()
    screen.paragraph(heading(waterfall), style="bold")
    rows = [
        [f"  {waterfall.label(part.name)}", f"-{units.percent(part.share)}", units.duration(part.ms), _places(part)]
        for part in waterfall.parts.values()
        if part.share >= _LEAST_SHARE
    ]
    rest = waterfall.rest
    rows.append(
        [f"  = {waterfall.label(rest.name)}", units.percent(rest.share), units.duration(rest.ms), _places(rest)]
    )
    screen.table(rows, right=range(1, 3))

    rows = [
        [
            f"  {_short_cell(module.name)}{f' x{module.count}' * (module.count > 1)}",
            units.percent(waterfall.share(module.ms)),
            *_passes(waterfall, module),
        ]
        for module in profile.telling_modules[:_TEXT_ROWS]
    ]
    _show_table(screen, ["Modules", "share", "forward", "backward"], rows, range(1, 4))

    rows = [
        [
            f"  {_short_cell(operator.name)}",
            units.percent(waterfall.share(operator.ms)),
            rate(replace(heaviest, tflops=operator.tflops)),
            textwrap.shorten(f"{heaviest.dtype} {heaviest.shapes}", _LONGEST_CELL, placeholder=" ..."),
        ]
        for operator in profile.operators[:_TEXT_ROWS]
        for heaviest in profile.shapes_of(operator)[:1]
    ]
    _show_table(screen, ["Operators", "share", "TFLOP/s", "heaviest shapes"], rows, range(1, 3))
    for warning in list(dict.fromkeys(map(misfit, profile.misaligned)))[:_TEXT_ROWS]:
        screen.paragraph(warning, label="  ", style="warning")


def has_passes(module: ModuleTime) -> bool:
    """False for work that is part of neither forward nor backward."""
    return module.name not in (OPTIMIZER, BETWEEN_STEPS, COMMUNICATION, EARLIER)


def _passes(waterfall: Waterfall, module: ModuleTime) -> list[str]:
    if not has_passes(module):
        return ["", ""]
    return [units.duration(waterfall.ms_per_batch(ms)) for ms in (module.forward_ms, module.backward_ms)]


def _show_table(screen: Screen, titles: list[str], rows: list[list[str]], right: range) -> None:
    if rows:
        screen.gap()
        screen.table([titles, *rows], right=right, styles=["bold", *[""] * len(rows)])


def rate(row: RatedShapes) -> str:
    if row.tflops is None:
        return ""
    return units.figure(row.tflops) + (f" of {units.figure(row.peak_tflops)}" if row.peak_tflops else "")


def misfit(row: RatedShapes) -> str:
    sizes = " and ".join(map(str, row.misaligned or ()))
    return f"{row.module}: rows of {sizes} {row.dtype} values suit tensor cores badly. Pad to a multiple of 64."


def _places(part: Part) -> str:
    """As many of its top modules as fit on the line."""
    text = ""
    for name, ms in part.modules:
        longer = ", ".join(filter(None, [text, f"{_short_cell(name)} {units.duration(ms)}"]))
        if text and len(longer) > _LONGEST_PLACES:
            break
        text = longer
    return text


def _short_cell(name: str) -> str:
    return name if len(name) <= _LONGEST_CELL else f"...{name[3 - _LONGEST_CELL :]}"


def show_profile_changes(changes: ProfileChanges, screen: Screen) -> None:
    if not (changes.kinds or changes.modules):
        screen.gap()
        screen.paragraph("In the traces, no kind of work and no module changed by 2% of a batch.")
    for title, group in (("Kinds, a batch", changes.kinds), ("Modules, a batch", changes.modules[: 2 * _TEXT_ROWS])):
        rows = [
            [
                _short_cell(change.name),
                *("-" if ms is None else units.duration(ms) for ms in (change.a, change.b)),
                f"{'+' if change.ms > 0 else '-'}{units.duration(abs(change.ms))}",
            ]
            for change in group
        ]
        _show_table(screen, [title, "A", "B", "change"], rows, range(1, 4))


def page_content(waterfall: Waterfall) -> dict[str, Any]:
    left, bars = 1.0, []
    for part in waterfall.parts.values():
        left -= part.share
        bars.append((part, max(0.0, left)))
    return {
        "waterfall": waterfall,
        "heading": heading(waterfall),
        "bars": [*bars, (waterfall.rest, 0.0)],
        "operators": [(row, rate(row)) for row in waterfall.profile.heaviest_shapes[:_PAGE_OPERATORS]],
    }


def show_comparison(comparison: Comparison, screen: Screen) -> None:
    screen.paragraph(comparison.verdict, style="bold")
    for label, side in (("A  ", comparison.a), ("B  ", comparison.b)):
        screen.paragraph(" ".join([f"{side.run.path}: {', '.join(side.setting)}.", *side.run.notes]), label=label)
    screen.gap()
    changes = comparison.changes
    rows = [
        ["", "A", "B", "change", ""],
        *([name, str(a), str(b), "", ""] for name, (a, b) in comparison.settings.items()),
    ]
    styles = [
        "bold",
        *[""] * (len(rows) - 1),
        *({"better": "good", "worse": "critical"}.get(comparison.judgement(c), "") for c in changes),
    ]
    screen.table(rows + [_row(c, comparison.judgement(c)) for c in changes], right=range(1, 4), styles=styles)
    if (profile := comparison.profile) is not None:
        show_profile_changes(profile, screen)
    screen.gap()
    if buckets := comparison.changed_buckets:
        rows = [[c.bucket, units.seconds(c.a_s), units.seconds(c.b_s), c.shown] for c in buckets]
        screen.table(
            [["Time spent on", "A", "B", "change"], *rows], right=range(1, 4), styles=["bold", *[""] * len(rows)]
        )
        screen.gap()
    labels = {"new": "New in B", "fixed": "Gone in B", "remaining": "In both", "unchecked": "Not checked in B"}
    for kind, rules in comparison.findings.items():
        screen.paragraph(", ".join(rules), label=f"{labels[kind]}: ")
    for gate in comparison.gates:
        ratio, passes = comparison.change(gate.metric).ratio, comparison.passes(gate)
        shown = math.inf if ratio is None else ratio
        outcome = f"{gate.metric} has a ratio of {shown:.4f}; the limit is {gate.lowest_ratio:g}."
        screen.paragraph(outcome, label="PASS " if passes else "FAIL ", label_style="good" if passes else "critical")


def _row(change: Change, judgement: str) -> list[str]:
    metric, a, b = change
    shown = ["-" if value is None else FIGURES[metric].show(value) for value in (a, b)]
    return [metric, *shown, f"{b / a - 1:+,.1%}" if a and b is not None and a != b else "", judgement]


#: A GPU that works for this share of the time gains little from a larger batch, so the message does not propose one.
BUSY_SHARE = 0.9


def closing_lines(log_dir: str) -> str | None:
    """The duration, the top finding and the report's command. None if the command could not read the run."""
    try:
        run = load_run(log_dir, QUICK)
    except ReportError:
        return None
    lines = [f"Took {where_time_went(run.time_budget)}."] if run.time_budget else []
    if findings := diagnose(run, without=["memory-headroom"] if _gpu_is_busy(run) else []).findings:
        rule, finding = next(iter(findings.items()))
        gain = f", up to {units.speedup(finding.max_speedup)} faster if fixed" if finding.max_speedup else ""
        lines += [f"{finding.title} ({rule}{gain}). {finding.explanation}", finding.advice[0]]
    path = os.path.join(os.curdir, log_dir) if log_dir.startswith("-") else log_dir
    quoted = f'"{path}"' if os.name == "nt" else shlex.quote(path)
    return "\n".join(map(printable, [*lines, f"Full report: lightning-gpustats report {quoted}"]))


def _gpu_is_busy(run: Run) -> bool:
    shares = [window.busy_share(run.cards[0]) for window in run.typical.all] if run.cards else []
    return bool(shares) and statistics.median(shares) >= BUSY_SHARE
