"""The waterfall, the modules and the operators of a trace, for a terminal and for the page."""

import textwrap
from typing import Any

from msgspec.structs import replace

from lightning_gpustats._format import units
from lightning_gpustats._format.profile import BETWEEN_STEPS, COMMUNICATION, EARLIER, OPTIMIZER
from lightning_gpustats._format.schema import ModuleTime
from lightning_gpustats._report.profile_changes import ProfileChanges
from lightning_gpustats._report.read.traces import RatedShapes
from lightning_gpustats._report.read.waterfall import Part, Waterfall
from lightning_gpustats._report.render.terminal import Screen

_TEXT_ROWS = 5
_LEAST_SHARE = 0.0005
_PAGE_OPERATORS = 40
_LONGEST_NAME = 44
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
            f"  {_short(module.name)}{f' x{module.count}' * (module.count > 1)}",
            units.percent(waterfall.share(module.ms)),
            *_passes(waterfall, module),
        ]
        for module in profile.telling_modules[:_TEXT_ROWS]
    ]
    _show_table(screen, ["Modules", "share", "forward", "backward"], rows, range(1, 4))

    rows = [
        [
            f"  {_short(operator.name)}",
            units.percent(waterfall.share(operator.ms)),
            rate(replace(heaviest, tflops=operator.tflops)),
            textwrap.shorten(f"{heaviest.dtype} {heaviest.shapes}", _LONGEST_NAME, placeholder=" ..."),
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
        longer = ", ".join(filter(None, [text, f"{_short(name)} {units.duration(ms)}"]))
        if text and len(longer) > _LONGEST_PLACES:
            break
        text = longer
    return text


def _short(name: str) -> str:
    return name if len(name) <= _LONGEST_NAME else f"...{name[3 - _LONGEST_NAME :]}"


def show_profile_changes(changes: ProfileChanges, screen: Screen) -> None:
    if not (changes.kinds or changes.modules):
        screen.gap()
        screen.paragraph("In the traces, no kind of work and no module changed by 2% of a batch.")
    for title, group in (("Kinds, a batch", changes.kinds), ("Modules, a batch", changes.modules[: 2 * _TEXT_ROWS])):
        rows = [
            [
                _short(change.name),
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
