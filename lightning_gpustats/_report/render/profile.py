"""A time profile as text: the waterfall, the modules and the operators. The page uses the same words."""

import textwrap

from lightning_gpustats._format import units
from lightning_gpustats._format.blocks import BETWEEN_STEPS, COMMUNICATION, EARLIER, OPTIMIZER
from lightning_gpustats._format.schema import ModuleTime
from lightning_gpustats._report.read.profile import Part, Waterfall
from lightning_gpustats._report.render.terminal import LONGEST_CELL, TABLE_ROWS, Screen, shortened

_LEAST_PART_SHARE = 0.0005
#: In characters.
_LONGEST_PLACES = 60
#: The heading says that a trace's times were scaled down if the factor is this or less.
_NOTABLE_SCALE = 0.95


def show_profile(waterfall: Waterfall, screen: Screen) -> None:
    _show_waterfall(waterfall, screen)
    _show_modules(waterfall, screen)
    _show_operators(waterfall, screen)


def waterfall_heading(waterfall: Waterfall) -> str:
    profile, length = waterfall.profile, units.duration(waterfall.batch_ms)
    if not profile.steps:
        return f"Where the trace's {length} go"
    start = "From the peak down to MFU," if waterfall.rest.name == "mfu" else "Where the time goes"
    overhead = "" if waterfall.is_from_ordinary_steps else ", with the profiler's overhead"
    scaled = f", scaled to {waterfall.scale:.0%}" if waterfall.scale <= _NOTABLE_SCALE else ""
    return f"{start} in a batch of {length} ({profile.steps:,} traced{overhead}{scaled})"


def passes_ms(waterfall: Waterfall, module: ModuleTime) -> dict[str, float]:
    """A module's forward and backward time in one batch. Empty for work that belongs to neither pass."""
    if module.name in (OPTIMIZER, BETWEEN_STEPS, COMMUNICATION, EARLIER):
        return {}
    return {
        "forward": waterfall.ms_per_batch(module.forward_ms),
        "backward": waterfall.ms_per_batch(module.backward_ms),
    }


def rate_of_peak(tflops: float | None, peak_tflops: float | None) -> str:
    if tflops is None:
        return ""
    return units.figure(tflops) + (f" of {units.figure(peak_tflops)}" if peak_tflops else "")


def _show_waterfall(waterfall: Waterfall, screen: Screen) -> None:
    screen.gap()
    screen.paragraph(waterfall_heading(waterfall), style="bold")
    rows = []
    for part in [*(part for part in waterfall.parts.values() if part.share >= _LEAST_PART_SHARE), waterfall.rest]:
        equals, minus = ("= ", "") if part is waterfall.rest else ("", "-")
        label = f"  {equals}{waterfall.label(part.name)}"
        rows.append([label, minus + units.percent(part.share), units.duration(part.ms), _places(part)])
    screen.table([], rows, right=range(1, 3))


def _places(part: Part) -> str:
    """As many of the part's slowest modules as fit on the line, and at least one."""
    places = [f"{shortened(name, LONGEST_CELL)} {units.duration(ms)}" for name, ms in part.modules]
    while len(places) > 1 and len(", ".join(places)) > _LONGEST_PLACES:
        places.pop()
    return ", ".join(places)


def _show_modules(waterfall: Waterfall, screen: Screen) -> None:
    rows = []
    for module in waterfall.profile.telling_modules[:TABLE_ROWS]:
        name = shortened(module.name, LONGEST_CELL) + f" x{module.count}" * (module.count > 1)
        passes = [units.duration(ms) for ms in passes_ms(waterfall, module).values()] or ["", ""]
        rows.append([f"  {name}", units.percent(waterfall.share(module.ms)), *passes])
    screen.table(["Modules", "share", "forward", "backward"], rows, right=range(1, 4))


def _show_operators(waterfall: Waterfall, screen: Screen) -> None:
    profile = waterfall.profile
    rows = [
        [
            f"  {shortened(operator.name, LONGEST_CELL)}",
            units.percent(waterfall.share(operator.ms)),
            rate_of_peak(operator.tflops, profile.peak_tflops(operator, heaviest.dtype)),
            textwrap.shorten(f"{heaviest.dtype} {heaviest.shapes}", LONGEST_CELL, placeholder=" ..."),
        ]
        for operator in profile.operators[:TABLE_ROWS]
        for heaviest in operator.by_shapes[:1]
    ]
    screen.table(["Operators", "share", "TFLOP/s", "heaviest shapes"], rows, right=range(1, 3))
    misfits = dict.fromkeys(
        f"{row.module}: rows of {' and '.join(map(str, row.misaligned or ()))} {row.dtype} values"
        for row in profile.misaligned
    )
    for misfit in list(misfits)[:TABLE_ROWS]:
        screen.paragraph(f"{misfit} suit tensor cores badly. Pad to a multiple of 64.", label="  ", style="warning")
