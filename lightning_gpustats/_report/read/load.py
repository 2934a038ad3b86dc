"""From a path to a Run."""

import itertools
import os
from pathlib import Path
from typing import Any, NamedTuple

from lightning_gpustats._format import keys, runfiles, units
from lightning_gpustats._report.errors import NoRunYet, ReportError
from lightning_gpustats._report.read import run_files
from lightning_gpustats._report.read.card_errors import read_card_errors
from lightning_gpustats._report.read.description import RunDescription
from lightning_gpustats._report.read.ending import RunEnding, work_out_ending
from lightning_gpustats._report.read.excerpt import RowLimit
from lightning_gpustats._report.read.locate import CSV, locate, run_files_folder
from lightning_gpustats._report.read.metrics_csv import read_csv
from lightning_gpustats._report.read.run import MetricsLog, Run
from lightning_gpustats._report.read.time_profile import looks_like_trace, read_latest_profile, read_trace


class ReadLimits(NamedTuple):
    """How much of a long run is read."""

    rows: RowLimit
    trace_bytes: int
    oom_reports: int
    #: Of failures, and of stalls.
    rank_files: int
    exact_totals: bool


THOROUGH = ReadLimits(
    RowLimit(rows=20_000, bytes=24 * 2**20),
    trace_bytes=16 * 2**20,
    oom_reports=64,
    rank_files=16_384,
    exact_totals=True,
)
QUICK = ReadLimits(RowLimit(rows=500, bytes=2**19), trace_bytes=2**20, oom_reports=2, rank_files=2, exact_totals=False)


def load_run(given: str, limits: ReadLimits = THOROUGH) -> Run:
    try:
        path, choice, later_attempt, was_picked = locate(given)
        if looks_like_trace(path):
            profile = read_trace(path)
            return Run(path, MetricsLog(), notes=profile.limits, profile=profile, is_bare_trace=True)
        run = (
            _load_folder(path, limits)
            if path.is_dir()
            else Run(path, read_csv(path, limits.rows, exact_totals=limits.exact_totals), is_bare_csv=True)
        )
        if not path.is_dir() and (folder := path.parent / runfiles.FOLDER).is_dir():
            record, run.ending = _load_ending(folder, limits, run.notes)  # Or its CSV file would pass a failed run.
            run.unread_description = RunDescription(record)
    except OSError as error:
        raise ReportError(f"Cannot read {error.filename or given}: {error.strerror or error}.") from None
    except runfiles.NewerFormatError as error:
        raise ReportError(str(error)) from None
    run.choice, run.later_attempt, run.was_picked = choice, later_attempt, was_picked
    run.notes = [*filter(None, [choice]), *run.notes, *run.log.notes]
    if not (
        run.log.windows
        or run.log.ranks
        or run.traces
        or run.oom_reports
        or run.description.exists
        or run.ending.failures
    ):
        raise NoRunYet(" ".join([f"{path} holds no rows of this package's metrics.", *run.notes]))
    if later_attempt:
        run.notes.append(later_attempt)
    if run.log.share_read < 1:
        run.notes.append(
            f"This run is long: means and charts are from {run.log.share_read:.1%} of its rows, evenly spread."
        )
    return run


def _load_folder(path: Path, limits: ReadLimits) -> Run:
    run = Run(path, MetricsLog())
    if folder := run_files_folder(path):
        _load_run_files(run, folder, limits)
    run.is_bare_csv = folder is None
    if not run.log.windows and os.path.exists(path / CSV):
        try:
            run.log = read_csv(path / CSV, limits.rows, exact_totals=limits.exact_totals)
        except ReportError:
            if not (run.description.exists or run.oom_reports):  # With those, the run ended before our first row.
                raise
    return run


def _load_run_files(run: Run, folder: Path, limits: ReadLimits) -> None:
    record, run.ending = _load_ending(folder, limits, run.notes)
    run.description = RunDescription(record)
    if parts := run_files.metrics_files(folder):
        run.log = run_files.read_rows(parts, run.description.run_id, limits.rows, count_all=limits.exact_totals)
        _drop_earlier_peak(run)
    if run.description.flops_absent_because:
        run.notes.append(f"FLOPs and MFU are absent, because {run.description.flops_absent_because}.")
    if lowest_rank := next(iter(run_files.by_rank(folder, runfiles.MEMORY).values()), None):
        run.traces = run_files.read_traces(lowest_rank, limits.trace_bytes)
    if lowest_rank := next(iter(run_files.by_rank(folder, runfiles.TIME).values()), None):
        own_peak = run.description.peak_tflops if run.description.peak_source in ("given", "measured") else None
        run.profile = read_latest_profile(lowest_rank, own_peak)
        run.notes += run.profile.limits if run.profile else []
    run.card_errors = read_card_errors(run_files.by_rank(folder, runfiles.ERRORS))
    reports = run_files.by_rank(folder, runfiles.OOM)
    for rank, path in itertools.islice(reports.items(), limits.oom_reports):
        if report := run_files.read_document(path, run.notes):
            run.oom_reports.append({**report, "rank": rank, "ranks_affected": len(reports)})


def _drop_earlier_peak(run: Run) -> None:
    """The allocator's high-water mark is the process's. It is this run's only once it has moved."""
    earlier = run.description.earlier_peak_mib
    if earlier is None:
        return
    name, was_dropped, was_passed = keys.short_name(keys.TORCH_PEAK), False, False
    for window in run.log.windows:
        for key in [key for key in window.metrics if keys.short_name(key) == name]:
            if window.metrics[key] == earlier:
                del window.metrics[key]
                was_dropped = True
            else:
                was_passed = True
    if was_dropped and not was_passed:
        run.notes.append(
            f"The allocator's peak of {units.memory(earlier)} dates from before this run, and is left out. Any peak "
            "given here is that of the steps that MemoryTracerCallback traced."
        )


def _load_ending(folder: Path, limits: ReadLimits, notes: list[str]) -> tuple[dict[str, Any], RunEnding]:
    """With the content of run.json."""

    def read(path: Path) -> dict[str, Any]:
        try:
            return run_files.read_document(path, notes)
        except FileNotFoundError:  # A running job may also remove it at this moment.
            return {}

    def read_ranks(pattern: str) -> dict[int, dict[str, Any]]:
        paths = itertools.islice(run_files.by_rank(folder, pattern).items(), limits.rank_files)
        return {rank: record for rank, path in paths if (record := read(path))}

    heartbeat, description = read(folder / runfiles.HEARTBEAT), read(folder / runfiles.RUN)
    return description, work_out_ending(
        description, heartbeat, read_ranks(runfiles.FAILURE), read_ranks(runfiles.STALL), runfiles.inode_of(folder)
    )
