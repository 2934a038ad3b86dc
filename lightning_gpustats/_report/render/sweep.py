"""The table of many runs, as text and as a page."""

from typing import NamedTuple

from lightning_gpustats import __version__
from lightning_gpustats._format import units
from lightning_gpustats._format.schema import Hyperparameter
from lightning_gpustats._report import ReportError
from lightning_gpustats._report.read.summary import ABOVE_PEAK, FIGURES, OF_THE_PEAK, above_peak
from lightning_gpustats._report.render.page import asset, template
from lightning_gpustats._report.render.terminal import Screen, width_of
from lightning_gpustats._report.render.text import show_setting
from lightning_gpustats._report.sweep import UNREADABLE, Listed, Sweep

_ABSENT = "-"
#: It follows the figures that are in doubt in a run that went above its peak.
_MARK = "(!)"
_GAP = 2
#: A terminal shows only the two ends of a longer value.
_LONGEST_VALUE = 24


class Column(NamedTuple):
    #: What `--sort` calls it.
    name: str
    heading: str
    cells: list[str]
    #: The number that each cell sorts by. A cell that has none sorts by its text.
    numbers: list[float | None]
    #: Whether the highest value comes first.
    descends: bool = False

    @property
    def is_numeric(self) -> bool:
        return all(n is not None or cell == _ABSENT for n, cell in zip(self.numbers, self.cells, strict=True))

    @property
    def width(self) -> int:
        return max(map(width_of, {self.heading, *self.cells})) + _GAP


def _words(name: str, heading: str, cells: list[str]) -> Column:
    return Column(name, heading, cells, [None] * len(cells))


def _is_marked(row: Listed, figure: str) -> bool:
    return figure in OF_THE_PEAK and figure in row.summary and bool(above_peak(row.summary, row.highest_mfu))


def _notes(sweep: Sweep) -> list[str]:
    is_marked = any(_is_marked(row, figure) for figure in sweep.figures for row in sweep.rows)
    return [f"{_MARK} At some or all of this run's logged steps, MFU or HFU is {ABOVE_PEAK}."] * is_marked + sweep.notes


def _main_columns(sweep: Sweep) -> list[Column]:
    statuses = [(row.status or _ABSENT) + f" {row.stage}" * (row.stage not in ("train", None)) for row in sweep.rows]
    columns = [_words("name", "Run", [row.name for row in sweep.rows]), _words("status", "Status", statuses)]
    for name in sweep.figures:
        figure, values = FIGURES[name], [row.summary.get(name) for row in sweep.rows]
        marks = [f" {_MARK}" * _is_marked(row, name) for row in sweep.rows]
        cells = [
            _ABSENT if value is None else figure.show(value) + mark for value, mark in zip(values, marks, strict=True)
        ]
        columns.append(Column(name, figure.label, cells, values, descends=figure.better != "lower"))
    return columns


def _differing_columns(sweep: Sweep) -> list[Column]:
    """The column that the rows are sorted by is first. A setting that a hyperparameter repeats is left out."""

    def column(name: str, rows: list[dict[str, Hyperparameter]]) -> Column:
        cells = [show_setting(row[name]) if name in row else _ABSENT for row in rows]
        values = (row.get(name) for row in rows)
        numbers = [
            value if isinstance(value, int | float) and not isinstance(value, bool) else None for value in values
        ]
        return Column(name, name, cells, numbers)

    own = {name: column(name, [row.hyperparameters or {} for row in sweep.rows]) for name in sweep.hyperparameters}
    settings = (column(name, [row.settings for row in sweep.rows]) for name in sweep.settings)
    others = [
        each._replace(heading=each.name + " (loop)" * (each.name in own))
        for each in settings
        if each not in own.values()
    ]
    return sorted([*own.values(), *others], key=lambda each: each.name != sweep.sort)


def _finding(row: Listed, part: str) -> str:
    return " ".join(filter(None, [(row.finding or {}).get(part), row.problem and f"({row.problem})"])) or _ABSENT


def _tone(row: Listed) -> str:
    return "critical" if row.status == UNREADABLE else row.finding["severity"] if row.finding else ""


def show_sweep(sweep: Sweep, screen: Screen) -> None:
    """Columns that do not fit go on in further tables, by the runs' names or, if those are long, by number."""
    names, *main = _main_columns(sweep)
    names = names._replace(cells=_telling_starts(names.cells))
    # The findings are last, so that the reason why a run is unreadable can run over.
    findings = _words("finding", "First finding", [_finding(row, "id") for row in sweep.rows])
    ids = [row.finding["id"] for row in sweep.rows if row.finding]
    is_numbered = names.width > screen.width // 3 and bool(sweep.hyperparameters or sweep.settings)
    key = _words("", "#", [str(number) for number in range(1, len(sweep.rows) + 1)]) if is_numbered else names
    tables = [[key] * is_numbered + [names, *main]]
    room = screen.width - sum(column.width for column in tables[0]) - max(map(len, [findings.heading, *ids]))
    for whole in _differing_columns(sweep):
        column = whole._replace(cells=list(map(_shortened, whole.cells)))
        if column.width > room:
            tables.append([key])
            room = screen.width + _GAP - key.width
        tables[-1].append(column)
        room -= column.width
    tables[0].append(findings)
    styles = ["critical" if _tone(row) == "critical" else "" for row in sweep.rows]
    for columns in tables:
        rows = list(zip(*(column.cells for column in columns), strict=True))
        # Unrelated models have different hyperparameters, so a further table lists only the runs that have one of its.
        shown = [index for index, row in enumerate(rows) if columns is tables[0] or set(row[1:]) != {_ABSENT}]
        right = [index for index, column in enumerate(columns) if column.is_numeric and column is not findings]
        headings = [column.heading for column in columns]
        screen.table(headings, [rows[at] for at in shown], right=right, styles=[styles[at] for at in shown])
    screen.gap()
    for note in _notes(sweep):
        screen.paragraph(note, style="dim")


def _telling_starts(names: list[str]) -> list[str]:
    """As few folders of each path as tell the runs apart. A trial's folder is enough, without its lightning_logs."""
    for depth in range(1, max(name.count("/") for name in names) + 1):
        if len(set(starts := ["/".join(name.split("/")[:depth]) for name in names])) == len(names):
            return starts
    return names


def _shortened(text: str) -> str:
    half = (_LONGEST_VALUE - 3) // 2
    return text if len(text) <= _LONGEST_VALUE else f"{text[:half]}...{text[-half - 1 :]}"


def render_sweep(sweep: Sweep) -> str:
    try:
        page = template("runs.html.j2")
    except ImportError as error:
        raise ReportError(f"The page needs one more package: pip install jinja2 ({error})") from None
    findings = _words("finding", "First finding", [_finding(row, "title") for row in sweep.rows])
    return page.render(
        title=units.counted(len(sweep.rows), "run"),
        columns=[*_main_columns(sweep), findings, *_differing_columns(sweep)],
        tones=list(map(_tone, sweep.rows)),
        sort=sweep.sort,
        notes=_notes(sweep),
        version=__version__,
        style=asset("report.css"),
        script=asset("runs.js"),
    )
