"""A comparison for a terminal."""

import math

from lightning_gpustats._format import units
from lightning_gpustats._report.comparison import Change, Comparison
from lightning_gpustats._report.read.summary import FIGURES
from lightning_gpustats._report.render.profile import show_profile_changes
from lightning_gpustats._report.render.terminal import Screen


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
