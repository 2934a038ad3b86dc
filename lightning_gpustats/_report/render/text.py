"""The report as text: of one run, of a comparison, and the few lines that are logged as `fit` ends."""

import math
import os
import shlex
import statistics
from collections.abc import Callable

from lightning_gpustats._format import units
from lightning_gpustats._format.blocks import worth_showing
from lightning_gpustats._format.schema import Hyperparameter, kind_label
from lightning_gpustats._report import ReportError
from lightning_gpustats._report.comparison import NOTABLE_CHANGE, Change, Comparison, LineChange
from lightning_gpustats._report.diagnosis import Diagnosis, diagnose
from lightning_gpustats._report.read.load import QUICK, load_run
from lightning_gpustats._report.read.run import Run
from lightning_gpustats._report.read.summary import (
    ABOVE_PEAK,
    FIGURES,
    MOST_BLOCKS,
    above_peak,
    heaviest_blocks,
    heaviest_modules,
    kinds_at_peak,
    memory_by_kind,
    time_split,
    with_notable_rest,
)
from lightning_gpustats._report.render.profile import show_profile
from lightning_gpustats._report.render.terminal import LONGEST_CELL, TABLE_ROWS, Screen, printable, shortened
from lightning_gpustats._report.rules.lines import FEWEST_SAMPLES, HotLine

# These limits keep a report on about one screen. Later findings get only their first piece of advice.
_FINDINGS_IN_FULL = 2
_MODULES_IN_A_LINE = 3
_LEAST_BUCKET_SHARE = 0.01
_LEAST_LINE_SHARE = 0.02
# In characters.
_LONGEST_LINE = 80

#: A GPU that works for this share of the time gains little from a larger batch, so the closing lines propose none.
_BUSY_SHARE = 0.9


def show_report(diagnosis: Diagnosis, screen: Screen) -> None:
    worst = diagnosis.worst
    screen.paragraph(diagnosis.verdict, style=worst.severity if worst else "bold")
    screen.paragraph(f"{diagnosis.run.path}: {', '.join(diagnosis.setting)}".removesuffix(": "), style="dim")
    screen.gap()
    for label, parts in _overview(diagnosis).items():
        screen.paragraph(", ".join(filter(None, parts)), label=f"{label:<12}", label_style="bold")
    for number, (rule, finding) in enumerate(diagnosis.findings.items(), start=1):
        screen.gap()
        heading = f"{finding.title} [{rule}, {finding.severity}{finding.gain(', up to {} faster')}]"
        screen.paragraph(heading, label=f"{number}. ", style=finding.severity)
        screen.paragraph(finding.explanation, label="   ")
        for advice in finding.advice[: None if number <= _FINDINGS_IN_FULL else 1]:
            screen.paragraph(advice, label="   - ")
    _show_lines(diagnosis, screen)
    if waterfall := diagnosis.waterfall:
        show_profile(waterfall, screen)
    screen.gap()
    for note in [diagnosis.not_checked, *(diagnosis.run.trace.limits if diagnosis.run.trace else ()), *diagnosis.notes]:
        screen.paragraph(note, style="dim")


def _overview(diagnosis: Diagnosis) -> dict[str, list[str]]:
    """The phrases of each overview line, by its label. If the run lacks a line's figures, they are absent or empty."""
    run, summary = diagnosis.run, diagnosis.summary

    def say(**templates: str) -> list[str]:
        """Fill in the templates of the figures that the run has."""
        return [form.format(FIGURES[name].show(summary[name])) for name, form in templates.items() if name in summary]

    source = f"{run.description.flops.peak_source} " if run.description.flops.peak_source else ""
    recomputes = summary.get("hfu", 0) > 1.05 * summary.get("mfu", 0)
    split = ", ".join(f"{label} {units.percent(share)}" for label, share in time_split(summary).items())
    trace = run.trace
    where = " of ".join(filter(None, [trace.peak_phase, shortened(trace.peak_module or "")])) if trace else ""
    # The step that ran out logged nothing, so the peak alone would look healthy.
    fitted = " in the steps that fitted" if diagnosis.ran_out_of_memory else ""
    peak = say(peak_memory_mib="{} at the peak" + fitted) or say(used_memory_mib="{} in use on the card" + fitted)
    heaviest = heaviest_modules(run, _MODULES_IN_A_LINE)
    cards = summary.get("energy_cards", 0)
    overall = "({} over the whole run)" if "batches_per_s" in summary else "{} batches/s over the whole run"
    return {
        "Duration": [_where_time_went(run)],
        "Throughput": [
            *say(samples_per_s="{} samples/s", tokens_per_s="{} tokens/s"),
            " ".join(say(batches_per_s="{} batches/s", wall_clock_batches_per_s=overall)),
        ],
        "Compute": [
            *say(mfu="MFU {}"),
            *say(hfu="HFU {}") * recomputes,
            " of ".join(say(tflops="{}") + [f"a {source}peak of {rate}" for rate in say(peak_tflops="{}")]),
            above_peak(summary, run.highest_mfu),
        ],
        "Batch time": [": ".join(say(batch_ms="{}") + [split] * bool(split))],
        "GPU": say(gpu_utilization_pct="{} utilisation", power_w="{}", temperature_c="{}", sm_clock_mhz="{}"),
        "Machine": say(machine_cpu_pct="{} of its CPU", machine_memory_pct="up to {} of its memory"),
        "Memory": [*peak, *say(capacity_mib="{} available") * bool(peak), where and f"traced peak in {where}"],
        "  by kind": [_kinds(run, summary)],
        "  by block": _blocks(run),
        "  heaviest": [f"{shortened(name)} {units.memory(mib)}" for name, mib in heaviest],
        "Energy": say(
            energy_j="{} in all" + (f" on {cards:.0f} cards" if cards > 1 else ""),
            energy_per_sample_j="{} a sample",
            energy_per_token_j="{} a token",
        ),
    }


def _where_time_went(run: Run) -> str:
    """Empty if the run has no time budget."""
    if (budget := run.time_budget) is None:
        return ""
    large = {str(bucket): share for bucket, share in budget.shares.items() if share >= _LEAST_BUCKET_SHARE}
    shares = with_notable_rest(large, 1, "the rest")
    parts = ", ".join(f"{bucket} {units.percent(share)}" for bucket, share in shares.items())
    end = " up to the last logged row" if run.is_cut_at_last_row else " or more" * run.outlived_budget
    return f"{units.seconds(budget.total_s)}{end}: {parts}"


def _kinds(run: Run, summary: dict[str, float]) -> str:
    """The parts of the traced peak. A CSV file has only each kind's own maximum, and those do not add up."""
    if (trace := run.trace) and trace.at_peak:
        kinds = {kind: nbytes / units.MIB for kind, nbytes in kinds_at_peak(trace).items()}
        traced = units.memory(trace.peak_mib)
        whole = "" if traced == units.memory(run.peak_mib or 0) else f"of {traced} in the traced step: "
    else:
        kinds, whole = {str(kind): mib for kind, mib in memory_by_kind(summary).items()}, "each at its own highest: "
    parts = [f"{kind_label(kind)} {units.memory(kinds[kind])}" for kind in sorted(kinds, key=lambda k: -kinds[k])]
    return whole + ", ".join(parts) if parts else ""


def _blocks(run: Run) -> list[str]:
    """The heaviest blocks, or nothing if each is a single module, since the "heaviest" line lists modules."""
    blocks = {block.name: block for block in heaviest_blocks(run, MOST_BLOCKS)}
    totals = {name: block.total for name, block in blocks.items()}
    shown = [blocks[name] for name in worth_showing(totals, _MODULES_IN_A_LINE)]
    own = dict(heaviest_modules(run, MOST_BLOCKS))
    if all(own.get(block.name) == block.total for block in shown):
        return []
    return [shortened(name) + f" (x{count})" * (count > 1) + f" {units.memory(mib)}" for name, count, mib in shown]


# The costliest lines. The HTML page also uses the next three functions.


def top_lines(diagnosis: Diagnosis) -> list[tuple[HotLine, float]]:
    """The lines that cost enough to be shown, each with its share of the run."""
    running_s = diagnosis.run.time_budget.running_s if diagnosis.run.time_budget else 0.0
    return [
        (line, line.seconds / running_s)
        for line in diagnosis.hot_lines
        if line.seconds >= _LEAST_LINE_SHARE * running_s > 0 and line.samples >= FEWEST_SAMPLES
    ]


def lines_heading(run: Run) -> str:
    return "Lines that the GPU waited for" if run.is_on_gpu else "Costliest lines"


def bucket_of(line: HotLine) -> str:
    whose = ", in workers" if line.usual.process == "worker" else ", other thread" * line.is_on_other_thread
    return line.usual.bucket + whose


def _show_lines(diagnosis: Diagnosis, screen: Screen) -> None:
    rows = [
        [
            f"  {shortened(line.name, _LONGEST_LINE)}",
            units.percent(share),
            bucket_of(line),
            shortened(line.usual.inside, LONGEST_CELL),
        ]
        for line, share in top_lines(diagnosis)[:TABLE_ROWS]
    ]
    screen.table([lines_heading(diagnosis.run), "of the run", "bucket", "in"], rows, right=range(1, 2))


# A comparison


def show_comparison(comparison: Comparison, screen: Screen) -> None:
    screen.paragraph(comparison.verdict, style="bold")
    for label, side in (("A  ", comparison.a), ("B  ", comparison.b)):
        screen.paragraph(" ".join([f"{side.run.path}: {', '.join(side.setting)}.", *side.run.notes]), label=label)
    _show_changes(comparison, screen)
    if profile := comparison.profile:
        if not any(profile.values()):
            screen.gap()
            least = f"{NOTABLE_CHANGE:.0%} of a batch"
            screen.paragraph(f"In the traces, no kind of work and no module changed by {least}.")
        kinds = [
            kind._replace(name="idle, in or between steps") if kind.name == "idle" else kind
            for kind in profile["kinds"]
        ]
        _show_times("Kinds, a batch", kinds, units.duration, screen)
        _show_times("Modules, a batch", profile["modules"][: 2 * TABLE_ROWS], units.duration, screen)
    _show_times("Time spent on", comparison.buckets, units.seconds, screen)
    _show_changed_lines(comparison.lines or [], screen)
    screen.gap()
    labels = {"new": "New in B", "fixed": "Gone in B", "remaining": "In both", "unchecked": "Not checked in B"}
    for kind, rules in comparison.findings.items():
        screen.paragraph(", ".join(rules), label=f"{labels[kind]}: ")
    for gate in comparison.gates:
        ratio = math.inf if gate.ratio is None else gate.ratio
        outcome = f"{gate.metric} has a ratio of {ratio:.4f}; the limit is {gate.fail_below:g}."
        label, style = ("PASS ", "good") if gate.passed else ("FAIL ", "critical")
        screen.paragraph(outcome, label=label, label_style=style)


def show_setting(value: Hyperparameter) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(show_setting, value))}]"
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def _show_changes(comparison: Comparison, screen: Screen) -> None:
    own = [entry for entry in comparison.hyperparameters.items() if entry not in comparison.settings.items()]
    rows = [
        [name, *(shortened(show_setting(value), LONGEST_CELL) for value in pair), "", ""]
        for name, pair in [*comparison.settings.items(), *own[: 2 * TABLE_ROWS]]
    ]
    if more := len(own[2 * TABLE_ROWS :]):
        rows.append([f"and {more} more in --json", "", "", "", ""])
    for change in comparison.changes:
        metric, a, b = change
        relative = f"{b / a - 1:+,.1%}" if a and b is not None and a != b else ""
        rows.append(
            [
                metric,
                *_both(change, FIGURES[metric].show),
                relative,
                ABOVE_PEAK if comparison.is_above_peak(metric) else comparison.judgement(change),
            ]
        )
    styles = [{"better": "good", "worse": "critical"}.get(row[-1], "") for row in rows]
    screen.table(["", "A", "B", "change", ""], rows, right=range(1, 4), styles=styles)


def _show_times(title: str, changes: list[Change], show: Callable[[float], str], screen: Screen) -> None:
    rows = [[shortened(change.name, LONGEST_CELL), *_both(change, show), change.signed(show)] for change in changes]
    screen.table([title, "A", "B", "change"], rows, right=range(1, 4))


def _show_changed_lines(lines: list[LineChange], screen: Screen) -> None:
    rows = [
        [
            shortened(change.line.name, _LONGEST_LINE),
            *_both(change.ms, units.duration),
            change.ms.signed(units.duration),
            change.kind,
            shortened(change.line.usual.inside, LONGEST_CELL),
        ]
        for change in lines[: 2 * TABLE_ROWS]
    ]
    screen.table(["Lines, a batch", "A", "B", "change", "", "in"], rows, right=range(1, 4))


def _both(change: Change, show: Callable[[float], str]) -> list[str]:
    return ["-" if value is None else show(value) for value in (change.a, change.b)]


# The end of `fit`


def closing_lines(log_dir: str) -> str | None:
    """The run's duration, its top finding and the command for its report. None if the run cannot be read."""
    try:
        run = load_run(log_dir, QUICK)
    except ReportError:
        return None
    lines = [f"Took {_where_time_went(run)}."] if run.time_budget else []
    if findings := diagnose(run, without=["memory-headroom"] if _gpu_is_busy(run) else []).findings:
        rule, finding = next(iter(findings.items()))
        heading = f"{finding.title} ({rule}{finding.gain(', up to {} faster if fixed')})."
        if finding.severity == "info":  # A run with no fault ends in three lines.
            lines.append(f"Suggestion: {heading} {finding.advice[0]}")
        else:
            lines += [f"{heading} {finding.explanation}", finding.advice[0]]
    path = os.path.join(os.curdir, log_dir) if log_dir.startswith("-") else log_dir  # "-x" would parse as an option.
    quoted = f'"{path}"' if os.name == "nt" else shlex.quote(path)
    return "\n".join(map(printable, [*lines, f"Full report: lightning-gpustats report {quoted}"]))


def _gpu_is_busy(run: Run) -> bool:
    shares = [window.busy_share(run.cards[0]) for window in run.typical.all] if run.cards else []
    return bool(shares) and statistics.median(shares) >= _BUSY_SHARE
