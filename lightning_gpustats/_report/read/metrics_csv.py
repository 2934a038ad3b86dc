"""Reads a CSVLogger's metrics.csv, also after a spreadsheet has saved it. An ambiguous number is refused."""

import csv
import io
import itertools
import json
import operator
import re
import statistics
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from lightning_gpustats._format import keys, schema, units
from lightning_gpustats._report import NoRunYet, ReportError
from lightning_gpustats._report.read.files import (
    LARGEST_FILE,
    Excerpt,
    RowLimit,
    blocks_of_lines,
    checked_size,
    read_excerpt,
)
from lightning_gpustats._report.read.run import LoggedWindow, MetricsLog, measurement
from lightning_gpustats._report.read.spellings import (
    BATCHES_SO_FAR,
    ParsedKey,
    has_only_counts,
    recognise,
    recognise_lightning_columns,
)

_DELIMITERS = ",;\t|"
_MOST_TITLE_ROWS = 50
_START_BYTES = 2**16
_FRACTIONS = (keys.MFU, keys.HFU)
# These are logged without a stage's prefix in every stage.
_UNPREFIXED = (keys.BATCH_RATE, keys.EVAL_BATCH_RATE)
_OTHER_FORMATS = {
    b"PK\x03\x04": "a workbook or a zip archive",
    b"\xd0\xcf\x11\xe0": "a workbook",
    b"\x1f\x8b": "compressed",
    b"\x80": "a pickle, which is never opened",
}

_NO_VALUE = {"", "-", "na", "n/a", "[n/a]", "#n/a", "null", "none", "#num!", "#div/0!", "#name?", "#value!", "∞", "-∞"}
_NO_VALUE |= {sign + word for sign in ("", "-", "+") for word in ("nan", "inf", "infinity")}

# Spaces and apostrophes may separate thousands. Outside Unicode files, the non-ASCII ones decode to U+FFFD.
_SPACES = re.compile(r"[\s'\u2019]|(?<=[0-9])\ufffd")
_PLAIN = r"[-+]?(?:[0-9]+|[1-9][0-9]{{0,2}}(?:{group}[0-9]{{3}})+|(?={mark}[0-9]))(?:{mark}[0-9]*)?(?:e[-+]?[0-9]+)?"
_FORMS = {
    ".": re.compile(_PLAIN.format(mark=r"\.", group=","), re.IGNORECASE),
    ",": re.compile(_PLAIN.format(mark=",", group=r"\."), re.IGNORECASE),
}

# Logged energy restarts at zero with each Trainer call, such as `fit`. Once a call has lasted this many blocks of
# lines, its energy is more than a new call could reach in one block. A restart then shows in the block's last row.
_BLOCKS_TO_SETTLE = 16
# Rows are kept at each drop in energy, so this limit bounds memory for a file whose energy keeps going up and down.
_MOST_KEPT_BYTES = 8 * 2**20

#: Gives a line's stage and one card's energy, if the line has any. None for a line that is not a row of ours.
_Skim = Callable[[bytes], tuple[str, float | None] | None]


class _Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]
    step: int
    #: The columns that we know, by their position.
    columns: dict[int, ParsedKey]
    #: Whether the columns are those of Lightning's own monitors.
    is_from_lightning: bool


class _CsvRow(NamedTuple):
    line: int
    cells: list[str]


def read_csv(path: Path, limit: RowLimit, loop: schema.LoopKind, *, exact_totals: bool) -> MetricsLog:
    """Read the file, or an excerpt if it is long. `exact_totals` also scans it all for the final steps and energies."""
    excerpt = _read_excerpt(path, limit)
    lines = _lines_of(excerpt)
    header = _find_header(lines, path)
    if excerpt.share < 1 and exact_totals:
        lines = _lines_of(excerpt.with_lines(_rows_with_totals(blocks_of_lines([path]), _skimmer(header))))
    table = _Table(path, header, lines, is_whole=excerpt.share == 1)
    windows = _merged(table.windows(), is_whole=excerpt.share == 1)
    windows = _counted_from_zero(windows) if header.is_from_lightning else windows
    log = MetricsLog(share_read=excerpt.share, notes=table.notes, is_from_lightning=header.is_from_lightning)
    for window in windows:
        log.add(window)
        log.totals.add_readings(window.stage, window.metrics, loop)
    _count_steps(log.windows)
    return log


def read_every_row(path: Path) -> list[dict[str, Any]]:
    """Each row's cells that are not empty, by their headings. The stage is None in a row with no key of ours."""
    lines = _lines_of(_read_excerpt(path, RowLimit(LARGEST_FILE, LARGEST_FILE)))
    return list(_Table(path, _find_header(lines, path), lines, is_whole=True).flat_rows())


def _as_text(content: bytes) -> str:
    """Decode as UTF-8, 16 or 32. Other encodings lose only non-ASCII characters, which the matching of keys ignores."""
    return content.decode(json.detect_encoding(content), errors="replace")


def _lines_of(excerpt: Excerpt) -> list[str]:
    # A machine that lost power can leave zeros where the last rows should be, and DOS ends a file with Ctrl-Z.
    text = _as_text(excerpt.content).lstrip("\ufeff").replace("\0", "").rstrip("\x1a")
    return io.StringIO(text, newline=None).readlines()


def _read_excerpt(path: Path, limit: RowLimit) -> Excerpt:
    size = checked_size(path)
    with path.open("rb") as file:
        start = file.read(_START_BYTES)
    for signature, kind in _OTHER_FORMATS.items():
        if start.startswith(signature):
            raise ReportError(f"{path} is {kind}. Give a run's folder, or its metrics as a plain CSV file.")
    if "\0" in _as_text(start[:256]):
        raise ReportError(f"{path} is a binary file. Give a run's folder, or its metrics.csv.")
    # An excerpt is cut at one-byte line feeds, so a file in UTF-16 or with CR line ends must be read whole.
    if b"\0" not in start[:4096] and (b"\n" in start or b"\r" not in start):
        return read_excerpt([path], limit)
    if size > limit.bytes:
        raise ReportError(f"{path} is too long to read as it is saved. Save it as UTF-8, with LF or CRLF line ends.")
    return Excerpt({0: path.read_bytes()}, 1.0)


def _split(line: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    except csv.Error:
        return []


def _find_header(lines: list[str], path: Path) -> _Header:
    if not any(line.strip() for line in lines):
        raise NoRunYet(f"{path} is empty. If the run has just started, try again after its first logged step.")
    fault = "is not a Lightning metrics.csv: no row near its top names a `step` column and our metrics."
    for (number, line), delimiter in itertools.product(enumerate(lines[:_MOST_TITLE_ROWS]), _DELIMITERS):
        names = [name.replace("\ufffd", " ").strip() for name in _split(line, delimiter)]
        ours = {column: key for column, name in enumerate(names) if (key := recognise(name))}
        known = ours or recognise_lightning_columns(names)
        steps = [column for column, name in enumerate(names) if name.lower() == "step"]
        if known and steps:
            used = [*known.values(), *["step"] * len(steps)]
            if len(set(used)) < len(used):
                twice = next(names[column] for column in [*known, *steps] if used.count(known.get(column, "step")) > 1)
                raise ReportError(f"{path} has the column {twice!r} more than once. Keep one of them.")
            return _Header(number, delimiter, names, steps[0], known, is_from_lightning=not ours)
        if steps and has_only_counts(names):
            fault = (
                "has ThroughputMonitor's counts but no rates, which it logs only after window_size batches (100 by "
                "default). Train for longer, or with GPUStatsMonitor()."
            )
        elif steps:
            fault = "has none of this package's metrics. Train with Trainer(callbacks=[GPUStatsMonitor()])."
        elif len(known) > 1:
            fault = "has our metrics but no `step` column."
    raise ReportError(f"{path} {fault}")


class _Table:
    """The rows below the header."""

    def __init__(self, path: Path, header: _Header, lines: list[str], *, is_whole: bool) -> None:
        self._path, self._header, self._is_whole = path, header, is_whole
        self.notes: list[str] = []
        self._rows = [row for row in self._split_rows(lines[header.line + 1 :]) if any(row.cells)]
        self._ends_mid_line = not lines[-1].endswith("\n")
        columns = [*header.columns, header.step]
        mark = _decimal_mark(row.cells[column] for row in self._rows for column in columns if column < len(row.cells))
        # With commas between cells and none inside them, the file is as Lightning wrote it.
        as_written = header.delimiter == "," and not any("," in cell for row in self._rows for cell in row.cells)
        self._mark = mark or ("." if as_written else None)

    def _split_rows(self, lines: list[str]) -> Iterator[_CsvRow]:
        delimiter, first = self._header.delimiter, self._header.line + 1
        if not self._is_whole:  # A quoted cell may span lines that were not read.
            yield from (_CsvRow(0, _split(line, delimiter)) for line in lines if line.count('"') % 2 == 0)
            return
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        start = first + 1
        try:
            for cells in reader:
                if reader.line_num == len(lines) and first + len(lines) > start and lines[-1].count('"') % 2 == 0:
                    raise csv.Error("a quotation mark is never closed")
                yield _CsvRow(start, cells)
                start = first + reader.line_num + 1
        except csv.Error as error:
            raise ReportError(f"{self._path}, line {start}: {error}.") from None

    def windows(self) -> Iterator[LoggedWindow]:
        width, last_steps = len(self._header.names), dict[str, int]()
        stepless = 0
        for row in self._rows:
            if any(cell.strip() for cell in row.cells[width:]):
                raise self._error(row, f"{len(row.cells)} cells under {width} headings; are decimal commas unquoted?")
            may_be_cut = self._ends_mid_line and row is self._rows[-1]
            step = self._step(row)
            if may_be_cut and (step is None or len(row.cells) < width):
                self.notes.append(f"Left out the unfinished last line of {self._path.name}.")
            elif step is None:
                stepless += any(map(str.strip, row.cells)) and [c.strip() for c in row.cells] != self._header.names
            else:
                for stage, metrics in self._by_stage(row, may_be_cut).items():
                    is_step_cut = may_be_cut and self._header.step == width - 1 and step < last_steps.get(stage, 0)
                    if not is_step_cut:
                        last_steps[stage] = step
                        yield LoggedWindow(stage, step, metrics)
        if stepless:
            self.notes.append(f"Left out {units.counted(stepless, 'row')} of {self._path.name} with no step.")

    def flat_rows(self) -> Iterator[dict[str, Any]]:
        names = self._header.names
        for row in self._rows:
            is_cut = self._ends_mid_line and row is self._rows[-1] and len(row.cells) < len(names)
            if is_cut or (step := self._step(row)) is None:
                continue
            flat: dict[str, Any] = {"step": step, "stage": next(iter(self._by_stage(row, False)), None), "time": None}
            for column, (name, cell) in enumerate(zip(names, row.cells, strict=False)):
                if cell and column != self._header.step:
                    flat[name] = self._any_value(name, cell)
            yield flat

    def _any_value(self, name: str, cell: str) -> float | str | None:
        try:
            number = _read_number(cell, self._mark)
        except ValueError:  # The user's own columns may hold text.
            return cell
        return int(number) if name == "epoch" and number is not None and number.is_integer() else number

    def _step(self, row: _CsvRow) -> int | None:
        cell = row.cells[self._header.step] if self._header.step < len(row.cells) else ""
        try:
            step = measurement(_read_number(cell, self._mark))
        except ValueError as error:
            if any(map(str.isalpha, cell)) or not any(map(str.isdigit, cell)):  # Such as a row labelled "Total".
                return None
            raise self._error(row, f"{cell[:40]!r} under 'step' {error}.") from None
        return None if step is None else int(step)

    def _by_stage(self, row: _CsvRow, may_be_cut: bool) -> dict[str, dict[str, float]]:
        stages: dict[str, dict[str, float]] = {}
        for column, key in self._header.columns.items():
            if column >= len(row.cells) or not (cell := row.cells[column]):
                continue
            if may_be_cut and column == len(row.cells) - 1 and not _has_decimals(cell):
                continue  # The last cell may be truncated, which is harmless only after the decimal mark.
            if (value := self._value(row, column, key)) is not None:
                stages.setdefault(key.stage or "train", {})[key.name] = value
        # The evaluation rates carry no prefix, though their rows' steps count evaluation batches.
        if stages.get("train", {}).keys() - {keys.BATCH_RATE} == {keys.EVAL_BATCH_RATE}:
            rates = stages.pop("train")
            stages.setdefault(next(iter(stages), "val"), {}).update(rates)
        return stages

    def _value(self, row: _CsvRow, column: int, key: ParsedKey) -> float | None:
        cell, scale = row.cells[column].strip(), 1
        if cell.endswith("%") and (key.name in _FRACTIONS or "_pct" in key.name):
            cell, scale = cell[:-1], 100 if key.name in _FRACTIONS else 1
        try:
            value = measurement(_read_number(cell, self._mark))
        except ValueError as error:
            raise self._error(
                row, f"{row.cells[column][:40]!r} under {self._header.names[column]!r} {error}."
            ) from None
        return None if value is None else value / scale / key.divisor

    def _error(self, row: _CsvRow, problem: str) -> ReportError:
        where = f", line {row.line}" if row.line else ""
        return ReportError(f"{self._path}{where}: {problem} Correct it, or give the file that Lightning wrote.")


def _decimal_mark(cells: Iterable[str]) -> str | None:
    """The decimal mark ("." or ",") of the first cell that is valid with only one of them. None if no cell is."""
    for cell in cells:
        if _has_decimals(cell):
            marks = [mark for mark, form in _FORMS.items() if form.fullmatch(_bare(cell).removesuffix("%"))]
            if len(marks) == 1:
                return marks[0]
    return None


def _read_number(cell: str, mark: str | None) -> float | None:
    """Parse a cell, or return None for one such as "n/a". Raises ValueError if it is unreadable or ambiguous."""
    if mark == "." and "_" not in cell:
        try:
            return float(cell)
        except ValueError:
            pass
    cell = _bare(cell)
    if cell.lower() in _NO_VALUE:
        return None
    marks = [candidate for candidate, form in _FORMS.items() if form.fullmatch(cell)]
    if not marks:
        raise ValueError("is not a number")
    if "e" in cell.lower():  # A spreadsheet may leave "1.5e-3" unconverted, and its mark cannot separate thousands.
        mark = marks[0] if len(marks) == 1 else mark
    if mark is None and ("." in cell or "," in cell):
        raise ValueError("could have a decimal mark or a thousands separator, and no other cell settles which")
    if mark is not None and mark not in marks:
        raise ValueError(f"does not have the decimal mark '{mark}' of the other cells")
    return float(cell.replace(".", "").replace(",", ".") if mark == "," else cell.replace(",", ""))


def _bare(cell: str) -> str:
    """The cell without spaces or apostrophes between thousands, and without a spreadsheet's ="..." around it."""
    return _SPACES.sub("", cell).removeprefix("=").strip('"').replace("\u2212", "-")


def _has_decimals(cell: str) -> bool:
    return ("." in cell or "," in cell) and "e" not in cell.lower()


def _merged(windows: Iterator[LoggedWindow], *, is_whole: bool) -> list[LoggedWindow]:
    """One window for each step, in the run's order. Lightning 1.6 wrote two rows a step."""
    merged: list[LoggedWindow] = []
    latest: dict[tuple[str, int], LoggedWindow] = {}
    for window in windows:
        earlier = latest.get((window.stage, window.step))
        if earlier and (earlier is merged[-1] or earlier.metrics.keys().isdisjoint(window.metrics)):
            earlier.metrics.update(window.metrics)
        else:
            merged.append(window)
            latest[window.stage, window.step] = window
    steps = [window.step for window in merged if window.stage == "train"]
    # Steps decrease after a resume or if a spreadsheet sorted the rows by another column, but only a resume repeats
    # steps. An excerpt may miss the repeats, so it counts as re-sorted only if its steps decrease often.
    falls = sum(after < before for before, after in itertools.pairwise(steps))
    was_sorted = len(set(steps)) == len(steps) and falls > (0 if is_whole else len(steps) / 10)
    return _in_step_order(merged) if was_sorted else merged


def _in_step_order(windows: list[LoggedWindow]) -> list[LoggedWindow]:
    stages = list(keys.STAGE_PREFIXES)
    windows = sorted(windows, key=lambda window: (stages.index(window.stage), window.step))
    # Validation now follows all of training, so drop its lower energy readings, which would look like a new `fit`.
    trained: dict[str, float] = {}
    for window in windows:
        energy = {key: joules for key, joules in window.metrics.items() if key.endswith("/energy_j")}
        if window.stage == "train":
            trained.update(energy)
        elif window.stage == "val":
            for key in (key for key, joules in energy.items() if joules < trained.get(key, 0)):
                del window.metrics[key]
    return windows


def _counted_from_zero(windows: list[LoggedWindow]) -> list[LoggedWindow]:
    """A Fabric loop gives ThroughputMonitor its steps, often from 1. The monitor's own count of batches shows that."""
    counts = [(w.step, batches) for w in windows if (batches := w.metrics.pop(BATCHES_SO_FAR, None))]
    if any(step and batches % step == 0 and batches % (step + 1) for step, batches in counts[-1:]):
        for window in windows:
            window.step -= window.stage == "train" and window.step > 0
    return [window for window in windows if window.metrics]


def _count_steps(windows: list[LoggedWindow]) -> None:
    """Set each window's `batches` from the steps between its stage's rows, since a CSV file does not count batches."""
    for stage in {window.stage for window in windows}:
        own = [window for window in windows if window.stage == stage]
        gaps = [own[0].step + 1, *(after.step - before.step for before, after in itertools.pairwise(own))]
        usual = statistics.median_high([gap for gap in gaps if gap > 0])
        for window, gap in zip(own, gaps, strict=True):
            window.batches = gap if 0 < gap < usual else usual


def _skimmer(header: _Header) -> _Skim:
    stages = {
        column: key.stage or "train"
        for column, key in header.columns.items()
        if key.stage or key.name not in _UNPREFIXED
    }
    cells_of = {  # Each column is listed twice, since `itemgetter` returns a tuple only for two or more items.
        stage: operator.itemgetter(*[column for column in stages if stages[column] == stage] * 2)
        for stage in sorted(set(stages.values()))
    }
    energy = {stages[column]: column for column, key in header.columns.items() if key.name.endswith("/energy_j")}

    def skim(line: bytes) -> tuple[str, float | None] | None:
        text = line.decode("latin-1").rstrip("\r\n")
        cells = _split(text, header.delimiter) if '"' in text else text.split(header.delimiter)
        if len(cells) != len(header.names) or not cells[header.step][:1].isdigit():
            return None
        for stage, own_cells in cells_of.items():
            if any(own_cells(cells)):
                try:
                    return stage, float(cells[energy[stage]].replace(",", "."))
                except (KeyError, ValueError):
                    return stage, None
        return None

    return skim


def _rows_with_totals(blocks: Iterable[list[bytes]], skim: _Skim) -> dict[int, bytes]:
    """The lines that hold a long run's totals, by their offsets. An evenly spread excerpt would miss them.

    A stage's last row has its number of steps. Energy and the allocator's peak are cumulative, so their totals are in
    the last row of each `fit`, `validate`, `test` or `predict`.
    """
    kept: dict[int, bytes] = {}
    last_of_stage: dict[str, tuple[int, bytes]] = {}
    # The latest row that has an energy, the Trainer's function that it belongs to, and that energy.
    metered: tuple[int, bytes] | None = None
    function, last_joules = "fit", 0.0
    start = calm_blocks = kept_bytes = 0
    for block in blocks:
        offsets = list(itertools.accumulate(map(len, block), initial=start))
        start = offsets.pop()
        backwards = zip(reversed(offsets), reversed(block), strict=True)
        if not (last := next(((row, *skimmed) for row in backwards if (skimmed := skim(row[1]))), None)):
            continue
        _, stage, joules = last
        goes_on = metered is None if joules is None else joules >= last_joules
        found = [last]  # Nearly every block only goes on with training, and needs no closer look.
        if not (calm_blocks >= _BLOCKS_TO_SETTLE and stage == "train" and function == "fit" and goes_on):
            found = [(row, *skimmed) for row in zip(offsets, block, strict=True) if (skimmed := skim(row[1]))]
        calm_blocks += 1
        for row, stage, joules in found:
            last_of_stage[stage] = row
            if joules is None:
                continue
            if joules < last_joules or schema.function_of(stage) != function:  # A new call has begun.
                calm_blocks = 0
                if metered and kept_bytes < _MOST_KEPT_BYTES:
                    kept.update([metered, row])
                    kept_bytes += len(metered[1]) + len(row[1])
            metered, function, last_joules = row, schema.function_of(stage), joules
    return kept | dict(filter(None, [metered, *last_of_stage.values()]))
