"""Many runs side by side, one row a run: what `lightning-gpustats runs` lists."""

import difflib
import functools
import os
import re
import signal
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lightning_gpustats._format import runfiles
from lightning_gpustats._format.schema import Hyperparameter
from lightning_gpustats._report import ReportError
from lightning_gpustats._report.comparison import SPEEDS, differing, settings_of
from lightning_gpustats._report.diagnosis import JSON_FORMAT_VERSION, diagnose
from lightning_gpustats._report.read.files import CSV, RowLimit, described, every_run_in, local_path, run_files_folder
from lightning_gpustats._report.read.hparams_yaml import hyperparameters_of
from lightning_gpustats._report.read.load import THOROUGH, ReadLimits, as_report_errors, read_run
from lightning_gpustats._report.read.run import Run
from lightning_gpustats._report.read.summary import FIGURES

UNREADABLE = "unreadable"

# These totals are divided among the runs. A few runs are then read as fully as by `report`, and many are sampled.
_ROWS, _FEWEST_ROWS = 40_000, 48
_TRACE_BYTES, _FEWEST_TRACE_BYTES = 64 * 2**20, 2**18
_MOST_WORKERS, _RUNS_A_WORKER = 8, 50
#: Beyond this many runs, the slowest work is left out: finding the largest batch that fits, and old runs' totals.
_FEW_RUNS = 50


@dataclass
class Listed:
    """One run's row. Its fields are those of the JSON."""

    name: str
    path: str
    status: str | None = UNREADABLE
    stage: str | None = None
    #: What could not be read.
    problem: str | None = None
    summary: dict[str, float] = field(default_factory=dict)
    #: The highest MFU or HFU of any row that was read.
    highest_mfu: float | None = None
    #: The first finding's `id`, `severity` and `title`.
    finding: dict[str, str] | None = None
    #: None if the run has no record of them. Otherwise, like `settings`, those that differ between the runs.
    hyperparameters: dict[str, Hyperparameter] | None = None
    settings: dict[str, Hyperparameter] = field(default_factory=dict)
    share_read: float | None = None


class Sweep:
    def __init__(self, folders: Sequence[str], sort: str, on_progress: Callable[[float], None] | None) -> None:
        paths = _find_runs(folders)
        self.rows: list[Listed] = []
        for row in _read_all(paths):
            self.rows.append(row)
            if on_progress is not None:
                on_progress(len(self.rows) / len(paths))
        self.sort = self._checked_sort(sort)
        self._sort_rows()

        #: The names that differ between the runs.
        self.hyperparameters = _differing_hyperparameters(self.rows)
        self.settings = differing([row.settings for row in self.rows], absence_counts=False)
        for row in self.rows:
            row.hyperparameters = row.hyperparameters and _only(self.hyperparameters, row.hyperparameters)
            row.settings = _only(self.settings, row.settings)

    @property
    def speed(self) -> str:
        """The measure of speed that most runs have."""
        return max(SPEEDS, key=lambda name: sum(name in row.summary for row in self.rows))

    @property
    def figures(self) -> list[str]:
        """The figures that get a column."""
        wanted = [self.speed, "mfu", "peak_memory_mib", self.sort]
        return [name for name in dict.fromkeys(wanted) if name in FIGURES]

    @property
    def notes(self) -> list[str]:
        sampled = sum(row.share_read is not None and row.share_read < 1 for row in self.rows)
        note = f"Of {sampled:,} long runs only a sample of rows was read, so their own reports may differ a little."
        unchecked = f"With over {_FEW_RUNS} runs, none is checked for memory-headroom."
        return [note] * bool(sampled) + [unchecked] * (len(self.rows) > _FEW_RUNS)

    def _checked_sort(self, name: str) -> str:
        known = dict.fromkeys(key for row in self.rows for key in _sortable(row))
        if (name := self.speed if name == "speed" and name not in known else name) in known:
            return name
        if name in FIGURES:
            raise ReportError(f"No run has {name} to sort by.")
        close = difflib.get_close_matches(name, known, n=1)
        figures = ", ".join(figure for figure in FIGURES if figure in known)
        raise ReportError(
            f"--sort has no figure {name!r}. {f'Did you mean {close[0]}? ' if close else ''}It takes name, status, "
            f"speed, a hyperparameter, a setting or a figure: {figures}."
        )

    def _sort_rows(self) -> None:
        """A figure's best value is first. Runs that lack the value are last, after those that only evaluated."""
        is_figure = self.sort in FIGURES
        sign = -1 if is_figure and FIGURES[self.sort].better != "lower" else 1

        def order(row: Listed) -> tuple[object, ...]:
            value = _sortable(row).get(self.sort)
            rank = (0, sign * value) if isinstance(value, int | float) else (1, _natural(str(value)))
            return value is None, is_figure and row.stage != "train", rank, _natural(row.name)

        self.rows.sort(key=order)

    def as_json(self) -> dict[str, Any]:
        return {
            "format_version": JSON_FORMAT_VERSION,
            "sort": self.sort,
            "speed": self.speed,
            "hyperparameters": self.hyperparameters,
            "settings": self.settings,
            "runs": [dict(vars(row)) for row in self.rows],
            "notes": self.notes,
        }


def _sortable(row: Listed) -> dict[str, Hyperparameter]:
    return {**row.settings, **(row.hyperparameters or {}), **row.summary, "name": row.name, "status": row.status}


def _differing_hyperparameters(rows: list[Listed]) -> list[str]:
    """Unrelated models take different arguments, so a missing one is a difference only between runs of one model."""
    by_model = defaultdict(list)
    for row in rows:
        if row.hyperparameters is not None:
            by_model[row.settings.get("model")].append(row.hyperparameters)
    every = [run for runs in by_model.values() for run in runs]
    notable = set(differing(every, absence_counts=False)).union(*map(differing, by_model.values()))
    return [name for name in differing(every) if name in notable]


def _only(names: list[str], values: dict[str, Hyperparameter]) -> dict[str, Hyperparameter]:
    return {name: values[name] for name in names if name in values}


def _natural(text: str) -> list[str]:
    """A key that puts version_2 before version_10."""
    return [part.zfill(20) if part.isdigit() else part for part in re.split("([0-9]+)", text)]


def _find_runs(folders: Sequence[str]) -> list[Path]:
    found: dict[str, Path] = {}
    for given in folders:
        with as_report_errors(given):
            for run in every_run_in(local_path(given)):
                run = run.parent if run.name == runfiles.FOLDER and run_files_folder(run.parent) == run else run
                found.setdefault(os.path.realpath(run), run)
    if not found:
        raise ReportError(f"No run is in {', '.join(folders)}: no folder there has {runfiles.FOLDER}/ or a {CSV}.")
    # A second logger's folder holds only a CSV file of a run that is listed already.
    bare = {run for run in found.values() if not run_files_folder(run)}
    second = {
        (logger.name, version)
        for run in (found.values() if bare else ())
        for logger in described(run).loggers[1:]
        for version in (logger.id, f"version_{logger.id}")
    }
    return [run for run in found.values() if not (run in bare and (run.absolute().parent.name, run.name) in second)]


def _names(paths: list[Path]) -> list[str]:
    """Each run's path from the nearest folder that holds all the runs."""
    absolute = [Path(os.path.abspath(path)) for path in paths]
    shared = os.path.commonpath([path.parent for path in absolute])
    return [path.relative_to(shared).as_posix() for path in absolute]


def _limits_for(runs: int) -> ReadLimits:
    return THOROUGH._replace(
        rows=RowLimit(min(THOROUGH.rows.rows, max(_FEWEST_ROWS, _ROWS // runs)), THOROUGH.rows.bytes),
        trace_bytes=min(THOROUGH.trace_bytes, max(_FEWEST_TRACE_BYTES, _TRACE_BYTES // runs)),
        exact_totals=runs <= _FEW_RUNS,
    )


def _read_all(paths: list[Path]) -> Iterator[Listed]:
    read, names = functools.partial(_read, limits=_limits_for(len(paths))), _names(paths)
    workers = min(_MOST_WORKERS, os.cpu_count() or 1, len(paths) // _RUNS_A_WORKER)
    if workers < 2:
        yield from map(read, paths, names)
        return
    # The workers ignore Ctrl-C, or each would print a traceback.
    with ProcessPoolExecutor(workers, initializer=signal.signal, initargs=(signal.SIGINT, signal.SIG_IGN)) as pool:
        yield from pool.map(read, paths, names, chunksize=10)


def _read(path: Path, name: str, limits: ReadLimits) -> Listed:
    row = Listed(name, str(path))
    try:
        run = read_run(Run(path), limits)
        diagnosis = diagnose(run, without=[] if limits.exact_totals else ["memory-headroom"])
        row.summary, row.settings, row.hyperparameters = diagnosis.summary, settings_of(run), hyperparameters_of(run)
    except Exception as error:  # Whatever is wrong with one run, the others are still listed.
        cause = str(error) if isinstance(error, ReportError) else f"{type(error).__name__}: {error}"
        # A page may be shared, so it does not show the folders above the runs.
        row.problem = cause.replace(f"{path}{os.sep}", "").replace(f"{path} ", "The folder ").replace(str(path), name)
        return row
    row.status, row.stage, row.share_read = run.ending.status or None, run.stage, run.log.share_read
    row.highest_mfu = run.highest_mfu
    if not run.windows and (functions := run.description.functions) and "fit" not in functions:
        row.stage = "val" if functions[0] == "validate" else functions[0]
    # A run that is still going, or was killed, often ends in half a line.
    damage = " is damaged" if run.ending.is_unfinished and run.windows else "damaged"
    row.problem = " ".join(note for note in run.notes if damage in note) or None
    if first := next(iter(diagnosis.findings.items()), None):
        row.finding = {"id": first[0], "severity": first[1].severity, "title": first[1].title}
    return row
