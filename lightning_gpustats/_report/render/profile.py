"""A time profile as text: the waterfall, the modules and the operators. The page uses the same words."""

import textwrap
from collections.abc import Iterable
from typing import NamedTuple

from lightning_gpustats._format import units
from lightning_gpustats._format.blocks import BETWEEN_STEPS, COMMUNICATION, EARLIER, OPTIMIZER, with_ancestors
from lightning_gpustats._format.schema import ModuleTime, OperatorShapes, OperatorTime
from lightning_gpustats._report.read.profile import Part, TimeProfile, Waterfall
from lightning_gpustats._report.read.summary import ABOVE_PEAK
from lightning_gpustats._report.render.terminal import LONGEST_CELL, TABLE_ROWS, Screen, shortened

_LEAST_PART_SHARE = 0.0005
_ROWS_ON_PAGE = 40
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


class ShapesRow(NamedTuple):
    operator: str
    shapes: OperatorShapes
    share: float
    rate: str
    #: Empty unless the rate is more than the device can do.
    flag: str


def shapes_table(waterfall: Waterfall) -> tuple[list[ShapesRow], float]:
    """The page's operators, with a row for each set of shapes, and the share of the work that they leave out."""
    profile = waterfall.profile
    rows = [
        ShapesRow(
            operator.name,
            row,
            waterfall.share(row.ms, row.module),
            _rate(row.tflops, profile.peak_tflops(operator, row.dtype)),
            ABOVE_PEAK * profile.is_above_peak(operator, row),
        )
        for operator, row in profile.heaviest_shapes
    ]
    rows = sorted(rows, key=lambda row: -row.share)[:_ROWS_ON_PAGE]
    return rows, _left_out(waterfall, (row.share for row in rows))


def _left_out(waterfall: Waterfall, shown: Iterable[float]) -> float:
    """The share of the work that a table's rows lack, or zero if it is too small to show."""
    share = waterfall.work_share - sum(shown)
    return share if share >= _LEAST_PART_SHARE else 0.0


def _rate(tflops: float | None, peak_tflops: float | None) -> str:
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
    screen.paragraph(waterfall.note, label="  ", style="dim")


def _places(part: Part) -> str:
    """As many of the part's largest places as fit on the line, and at least one."""
    places = [f"{shortened(name, LONGEST_CELL)} {units.duration(ms)}" for name, ms in part.modules]
    while len(places) > 1 and len(", ".join(places)) > _LONGEST_PLACES:
        places.pop()
    return ", ".join(places)


def _show_modules(waterfall: Waterfall, screen: Screen) -> None:
    """A module is indented under any row that includes it, so the rows that are not indented add up."""
    shares = {module.name: waterfall.share(module.ms, module.name) for module in waterfall.profile.modules}
    slowest = sorted(waterfall.profile.telling_modules, key=lambda module: -shares[module.name])[:TABLE_ROWS]
    ranks = {module.name: rank for rank, module in enumerate(slowest)}
    paths = {name: [ranks[holder] for holder in with_ancestors(name) if holder in ranks] for name in ranks}
    rows = []
    for module in sorted(slowest, key=lambda module: paths[module.name]):
        name = shortened(module.name, LONGEST_CELL) + f" x{module.count}" * (module.count > 1)
        passes = [units.duration(ms) for ms in passes_ms(waterfall, module).values()] or ["", ""]
        rows.append(["  " * len(paths[module.name]) + name, units.percent(shares[module.name]), *passes])
    if rest := _left_out(waterfall, (shares[name] for name, path in paths.items() if len(path) == 1)):
        rows.append(["  the rest", units.percent(rest), "", ""])
    heading = f"Modules ({units.percent(waterfall.work_share)} in all)"
    screen.table([heading, "share", "forward", "backward"], rows, right=range(1, 4))


def rate_heading(waterfall: Waterfall) -> str:
    """Times are scaled to an ordinary batch, and rates are not."""
    return "TFLOP/s" + " as traced" * (waterfall.scale <= _NOTABLE_SCALE)


def _show_operators(waterfall: Waterfall, screen: Screen) -> None:
    profile = waterfall.profile
    operators = (operator for operator in profile.operators if operator.by_shapes)
    slowest = sorted(operators, key=waterfall.share_of_operator, reverse=True)[:TABLE_ROWS]
    rows = [
        [
            f"  {shortened(operator.name, LONGEST_CELL)}",
            units.percent(waterfall.share_of_operator(operator)),
            _mean_rate(profile, operator),
            textwrap.shorten(f"{heaviest.dtype} {heaviest.shapes}", LONGEST_CELL, placeholder=" ..."),
        ]
        for operator in slowest
        for heaviest in operator.by_shapes[:1]
    ]
    if rows and (rest := _left_out(waterfall, map(waterfall.share_of_operator, slowest))):
        rows.append(["  the rest", units.percent(rest), "", ""])
    heading = f"Operators ({units.percent(waterfall.work_share)} in all)"
    screen.table([heading, "share", rate_heading(waterfall), "heaviest shapes"], rows, right=range(1, 3))
    for operator in slowest:
        # One set of shapes can be too fast even if the operator's mean is not.
        if too_fast := [row for row in operator.by_shapes if profile.is_above_peak(operator, row)]:
            row = max(too_fast, key=lambda row: row.tflops or 0.0)
            rate = _rate(row.tflops, profile.peak_tflops(operator, row.dtype))
            sentence = f"{operator.name} reaches {rate} TFLOP/s on {row.dtype} {row.shapes}, which is {ABOVE_PEAK}."
            screen.paragraph(sentence, label="  ", style="warning")
    misfits = dict.fromkeys(
        f"{row.module}: rows of {' and '.join(map(str, row.misaligned or ()))} {row.dtype} values"
        for row in profile.misaligned
    )
    for misfit in list(misfits)[:TABLE_ROWS]:
        screen.paragraph(f"{misfit} suit tensor cores badly. Pad to a multiple of 64.", label="  ", style="warning")


def _mean_rate(profile: TimeProfile, operator: OperatorTime) -> str:
    """An operator that ran in several dtypes has no one peak."""
    peaks = {profile.peak_tflops(operator, row.dtype) for row in operator.by_shapes}
    return _rate(operator.tflops, peaks.pop() if len(peaks) == 1 else None)
