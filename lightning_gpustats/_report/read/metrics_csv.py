"""Reads a CSVLogger's metrics.csv, also after a spreadsheet has saved it."""

import codecs
import csv
import io
import itertools
import operator
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, cast

from lightning_gpustats._format import keys as _metrics
from lightning_gpustats._format import schema
from lightning_gpustats._report.errors import NoRunYet, ReportError
from lightning_gpustats._report.read import lightning_columns
from lightning_gpustats._report.read.cells import decimal_mark, read_number
from lightning_gpustats._report.read.files import Excerpt, RowLimit, blocks_of_lines, checked_size, read_excerpt
from lightning_gpustats._report.read.last_rows import Skim, last_rows
from lightning_gpustats._report.read.run import LoggedWindow, MetricsLog, measurement
from lightning_gpustats._report.read.spellings import ParsedKey, recognise

_DELIMITERS = ",;\t|"
_MOST_TITLE_ROWS = 50
_START_BYTES = 2**16
_FRACTIONS = (_metrics.MFU, _metrics.HFU)
# These are logged without a stage's prefix in every stage.
_UNPREFIXED = (_metrics.BATCH_RATE, _metrics.EVAL_BATCH_RATE)
_OTHER_FORMATS = {
    b"PK\x03\x04": "a workbook or a zip archive",
    b"\xd0\xcf\x11\xe0": "a workbook",
    b"\x1f\x8b": "compressed",
    b"\x80": "a pickle, which is never opened",
}


class _Header(NamedTuple):
    line: int
    delimiter: str
    names: list[str]
    step: int
    keys: dict[int, ParsedKey]
    #: Whether the columns are those of Lightning's own monitors.
    is_from_lightning: bool


class _CsvRow(NamedTuple):
    line: int
    cells: list[str]


def read_csv(path: Path, limit: RowLimit, loop: schema.LoopKind, *, exact_totals: bool) -> MetricsLog:
    """`exact_totals` passes over the whole of a long file for the rows that hold its steps and energy."""
    excerpt, encoding = _read_excerpt(path, limit)
    lines = _decoded_lines(excerpt, encoding)
    header = _find_header(lines, path)
    if excerpt.share < 1 and exact_totals:
        lines = _decoded_lines(excerpt.with_lines(last_rows(blocks_of_lines([path]), _skimmer(header))), encoding)
    table = _Table(path, header, lines, is_whole=excerpt.share == 1)
    windows = _merged(table.windows(), is_whole=excerpt.share == 1)
    rows = MetricsLog(share_read=excerpt.share, notes=table.notes, is_from_lightning=header.is_from_lightning)
    for window in windows:
        rows.add(window)
        rows.totals.add(
            schema.Row(stage=cast("schema.Stage", window.stage), step=window.step, metrics=window.metrics), loop
        )
    _count_steps(rows.windows)
    return rows


def _read_excerpt(path: Path, limit: RowLimit) -> tuple[Excerpt, str | None]:
    """With the encoding, if it is a form of UTF-16."""
    checked_size(path)
    with path.open("rb") as file:
        start = file.read(_START_BYTES)
    for signature, kind in _OTHER_FORMATS.items():
        if start.startswith(signature):
            raise ReportError(f"{path} is {kind}. Give a run's folder, or its metrics as a plain CSV file.")
    wide = _wide_encoding(start)
    if not wide and b"\0" in start[:256]:
        raise ReportError(f"{path} is a binary file. Give a run's folder, or its metrics.csv.")
    if wide or (b"\r" in start and b"\n" not in start):  # Neither can be cut into rows at line feeds.
        if checked_size(path) > limit.bytes:
            raise ReportError(
                f"{path} is too long to read as it is saved. Save it as UTF-8, with LF or CRLF line ends."
            )
        return Excerpt({0: path.read_bytes()}, 1.0), wide
    return read_excerpt([path], limit), None


def _decoded_lines(excerpt: Excerpt, wide: str | None) -> list[str]:
    # Our keys are matched by their ASCII letters, so an older encoding loses nothing but spaces between thousands.
    try:
        text = excerpt.content.decode(wide or "utf-8", errors="replace" if wide else "strict")
    except UnicodeDecodeError:
        text = excerpt.content.removeprefix(codecs.BOM_UTF8).decode("cp1252", errors="replace")
    # A machine that lost power can leave zeros where the last rows should be.
    return io.StringIO(text.lstrip("\ufeff").replace("\0", "").rstrip("\x1a"), newline=None).readlines()


def _skimmer(header: _Header) -> Skim:
    stages = {
        column: key.stage or "train" for column, key in header.keys.items() if key.stage or key.name not in _UNPREFIXED
    }
    cells_of = {
        stage: operator.itemgetter(*[column for column in stages if stages[column] == stage] * 2)  # Always a tuple.
        for stage in sorted(set(stages.values()))
    }
    energy = {stages[column]: column for column, key in header.keys.items() if key.name.endswith("/energy_j")}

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


def _wide_encoding(start: bytes) -> str | None:
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    zeros = [byte == 0 for byte in start[:8]]
    return "utf-16-le" if zeros == [False, True] * 4 else "utf-16-be" if zeros == [True, False] * 4 else None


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
        names = [name.strip() for name in _split(line, delimiter)]
        ours = {column: key for column, name in enumerate(names) if (key := recognise(name))}
        keys = ours or lightning_columns.recognise_columns(names)
        steps = [column for column, name in enumerate(names) if name.lower() == "step"]
        if keys and steps:
            used = [*keys.values(), *["step"] * len(steps)]
            if len(set(used)) < len(used):
                twice = next(names[column] for column in [*keys, *steps] if used.count(keys.get(column, "step")) > 1)
                raise ReportError(f"{path} has the column {twice!r} more than once. Keep one of them.")
            return _Header(number, delimiter, names, steps[0], keys, is_from_lightning=not ours)
        if steps and lightning_columns.has_only_counts(names):
            fault = (
                "has ThroughputMonitor's counts but no rates, which it logs only after window_size batches (100 by "
                "default). Train for longer, or with GPUStatsMonitor()."
            )
        elif steps:
            fault = "has none of this package's metrics. Train with Trainer(callbacks=[GPUStatsMonitor()])."
        elif len(keys) > 1:
            fault = "has our metrics but no `step` column."
    raise ReportError(f"{path} {fault}")


class _Table:
    """The rows below the header."""

    def __init__(self, path: Path, header: _Header, lines: list[str], *, is_whole: bool) -> None:
        self._path, self._header, self._is_whole = path, header, is_whole
        self.notes: list[str] = []
        self._rows = [row for row in self._split_rows(lines[header.line + 1 :]) if any(row.cells)]
        self._ends_mid_line = not lines[-1].endswith("\n")
        columns = [*header.keys, header.step]
        mark = decimal_mark(row.cells[column] for row in self._rows for column in columns if column < len(row.cells))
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
            self.notes.append(f"Left out {stepless:,} row{'s' * (stepless > 1)} of {self._path.name} with no step.")

    def _step(self, row: _CsvRow) -> int | None:
        cell = row.cells[self._header.step] if self._header.step < len(row.cells) else ""
        try:
            step = measurement(read_number(cell, self._mark))
        except ValueError as error:
            if any(map(str.isalpha, cell)) or not any(map(str.isdigit, cell)):  # A total or a remark.
                return None
            raise self._error(row, f"{cell[:40]!r} under 'step' {error}.") from None
        return None if step is None else int(step)

    def _by_stage(self, row: _CsvRow, may_be_cut: bool) -> dict[str, dict[str, float]]:
        stages: dict[str, dict[str, float]] = {}
        for column, key in self._header.keys.items():
            if column >= len(row.cells) or not (cell := row.cells[column]):
                continue
            if may_be_cut and column == len(row.cells) - 1 and not _has_all_its_digits(cell):
                continue
            if (value := self._value(row, column, key)) is not None:
                stages.setdefault(key.stage or "train", {})[key.name] = value
        # The evaluation rates carry no prefix, though their rows' steps count evaluation batches.
        if stages.get("train", {}).keys() - {_metrics.BATCH_RATE} == {_metrics.EVAL_BATCH_RATE}:
            rates = stages.pop("train")
            stages.setdefault(next(iter(stages), "val"), {}).update(rates)
        return stages

    def _value(self, row: _CsvRow, column: int, key: ParsedKey) -> float | None:
        cell, scale = row.cells[column].strip(), 1
        if cell.endswith("%") and (key.name in _FRACTIONS or "_pct" in key.name):
            cell, scale = cell[:-1], 100 if key.name in _FRACTIONS else 1
        try:
            value = measurement(read_number(cell, self._mark))
        except ValueError as error:
            raise self._error(
                row, f"{row.cells[column][:40]!r} under {self._header.names[column]!r} {error}."
            ) from None
        return None if value is None else value / scale / key.divisor

    def _error(self, row: _CsvRow, problem: str) -> ReportError:
        where = f", line {row.line}" if row.line else ""
        return ReportError(f"{self._path}{where}: {problem} Correct it, or give the file that Lightning wrote.")


def _has_all_its_digits(cell: str) -> bool:
    """Whether the last cell of a line that was never finished can have lost only decimals."""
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
    # A resume repeats steps, and distinct steps out of order were sorted by another column. An excerpt may miss the
    # repeats, so there only frequent falls count.
    falls = sum(after < before for before, after in itertools.pairwise(steps))
    was_sorted = len(set(steps)) == len(steps) and falls > (0 if is_whole else len(steps) / 10)
    return _in_step_order(merged) if was_sorted else merged


def _in_step_order(windows: list[LoggedWindow]) -> list[LoggedWindow]:
    stages = list(_metrics.STAGE_PREFIXES)
    windows = sorted(windows, key=lambda window: (stages.index(window.stage), window.step))
    # Validation now follows all of training, so its share of the running total counts only where it came last.
    trained: dict[str, float] = {}
    for window in windows:
        energy = {key: joules for key, joules in window.metrics.items() if key.endswith("/energy_j")}
        if window.stage == "train":
            trained.update(energy)
        elif window.stage == "val":
            for key in (key for key, joules in energy.items() if joules < trained.get(key, 0)):
                del window.metrics[key]
    return windows


def _count_steps(windows: list[LoggedWindow]) -> None:
    for stage in {window.stage for window in windows}:
        own = [window for window in windows if window.stage == stage]
        gaps = [own[0].step + 1, *(after.step - before.step for before, after in itertools.pairwise(own))]
        usual = statistics.median_high([gap for gap in gaps if gap > 0])
        for window, gap in zip(own, gaps, strict=True):
            window.batches = gap if 0 < gap < usual else usual
