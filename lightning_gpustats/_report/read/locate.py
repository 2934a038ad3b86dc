"""Finds the run that a path means."""

import contextlib
import itertools
import os
import re
from pathlib import Path
from typing import NamedTuple

from lightning_gpustats._format import codec, runfiles, schema
from lightning_gpustats._report import NoRunYet, ReportError
from lightning_gpustats._report.read.description import RunDescription
from lightning_gpustats._report.read.files import read_document

CSV = "metrics.csv"

# Deep enough for <save_dir>/<name>/<version>/<sub_dir>, and bounded in case the path is a home folder or a data set.
_LEVELS = 3
_MOST_ENTRIES = 20_000


class Location(NamedTuple):
    #: A run's folder, or a CSV file.
    path: Path
    #: What the user should know of how the path was chosen.
    note: str | None = None
    #: A sentence on a later job that left no run.
    later_attempt: str | None = None
    #: Whether the path is one of the runs below the one that was given.
    was_picked: bool = False


def locate(given: str) -> Location:
    if re.match(r"\w{2,}://", given := given.removeprefix("file://")):
        raise ReportError(f"{given} is a URL. Copy the run's folder to this machine, and give its path.")
    path = Path(os.path.expanduser(given))
    if not given or not os.path.exists(path):
        raise ReportError(f"{given or 'An empty path'} does not exist.")
    if not path.is_dir():
        return _locate_file(path)
    folders = _folders_in(path)
    if not any(map(_holds_run, folders)):
        if _has_run_files(path):
            return Location(path, None, _later_claim(path, [path]))
        folders += _folders_below(path)
    runs = list(filter(_holds_run, folders))
    if not runs:
        has_events = any(path.glob("events.out.tfevents*"))
        raise NoRunYet(
            f"{path} holds no run: it has no {runfiles.FOLDER}/ folder and no {CSV}, nor have the folders in it. "
            + ("TensorBoard's files are not read. " if has_events else "")
            + "Train with GPUStatsMonitor(), and give the first logger's folder, or else default_root_dir."
        )
    newest = _newest(runs)
    chosen = _trained_before(newest, runs) or newest
    name = chosen.relative_to(path) if chosen != path else runfiles.FOLDER
    kind = "newest" if chosen == newest else "last that trained"
    note = f"{name} is the {kind} of {len(runs)} runs in {path}." if len(runs) > 1 else None
    later = _later_claim(newest, [folder / runfiles.FOLDER for folder in folders])
    return Location(chosen, note, later or (_later_version(chosen) if chosen != path else None), chosen != path)


def run_files_folder(folder: Path) -> Path | None:
    """Where a run's own files are. Users also give the gpustats/ folder itself, or a renamed copy of it."""
    return next(filter(_has_run_files, (folder / runfiles.FOLDER, folder)), None)


def _locate_file(path: Path) -> Location:
    if is_run_file(path.name):
        return Location(path.parent, None, _later_claim(path.parent, [path.parent]))
    if _has_run_files(files := path.parent / runfiles.FOLDER):
        note = f"Only this file was read. Give its folder to use {runfiles.FOLDER}/ as well."
        return Location(path, note, _later_claim(path.parent, [files]))
    return Location(path)


def is_run_file(name: str) -> bool:
    return bool(runfiles.RUN_FILE.fullmatch(name)) and not name.endswith((".pickle", ".gz"))


def _has_run_files(folder: Path) -> bool:
    names = (runfiles.RUN, runfiles.METRICS)
    return any(os.path.exists(folder / name) for name in names) or (
        folder.name == runfiles.FOLDER and any(is_run_file(entry.name) for entry in _entries(folder))
    )


def _holds_run(folder: Path) -> bool:
    return _has_run_files(folder / runfiles.FOLDER) or os.path.exists(folder / CSV)


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        return list(itertools.islice(entries, _MOST_ENTRIES))
    return []


def _subfolders(parents: list[Path]) -> list[Path]:
    entries = itertools.islice(itertools.chain.from_iterable(map(_entries, parents)), _MOST_ENTRIES)
    return [Path(entry.path) for entry in entries if not entry.name.startswith(".") and os.path.isdir(entry)]


def _folders_in(folder: Path) -> list[Path]:
    """The folder itself, and the runs' folders inside its gpustats/. Runs that were set aside do not count."""
    inner = _subfolders([folder / runfiles.FOLDER])
    return [folder, *(run for run in inner if not runfiles.SET_ASIDE_FOLDER.fullmatch(run.name))]


def _folders_below(parent: Path) -> list[Path]:
    """The folders on the nearest level that has any run."""
    level = [parent]
    for _ in range(_LEVELS):
        level = _subfolders(level)
        if any(map(_holds_run, folders := [inner for folder in level for inner in _folders_in(folder)])):
            return folders
    return []


def _newest(runs: list[Path]) -> Path:
    """The run of the job that began last, which need not be the one that wrote last."""
    # A second logger's folder has only a CSV file of the same run, so folders with run files are preferred.
    groups = {run.parent for run in runs if run_files_folder(run)}
    runs = [run for run in runs if run.parent in groups] or runs
    began = {run: _described(run).call_started for run in runs}
    latest = max(runs, key=lambda run: (began[run] or _changed(run), run))
    siblings = [run for run in runs if run.parent == latest.parent]
    if all(began[run] for run in siblings):
        return latest
    # Copying a folder changes its files' times, but not Lightning's numbering.
    return max(siblings, key=_version) if all(_version(run) >= 0 for run in siblings) else latest


def _trained_before(newest: Path, runs: list[Path]) -> Path | None:
    """The run that trained the model, where `newest` only evaluated it. Without a logger, each Trainer has a run."""
    last = _described(newest)
    if newest.parent.name != runfiles.FOLDER or last.has_trained:
        return None
    siblings = {run: _described(run) for run in runs if run.parent == newest.parent}
    for run, described in sorted(siblings.items(), key=lambda entry: -(entry[1].call_started or 0)):
        if described.model != last.model:
            break
        if described.has_trained:
            return run
        if described.status != "finished":
            break
    return None


def _record(path: Path, kind: type[codec.RecordT]) -> codec.RecordT:
    """Empty if the file is missing or bad. That is an error only in the run that is then chosen."""
    with contextlib.suppress(OSError, ValueError):
        return read_document(path, kind, []) or kind()
    return kind()


def _described(run: Path) -> RunDescription:
    return _record((run_files_folder(run) or run) / runfiles.RUN, RunDescription)


def _version(folder: Path) -> int:
    """Lightning's number for a folder, or -1."""
    match = re.fullmatch(r"version_([0-9]+)", folder.name)
    return int(match[1]) if match else -1


def _later_version(run: Path) -> str | None:
    """A sentence on a newer `version_N` with no run. A logger makes that folder before any callback is set up."""
    last = max(_subfolders([run.parent]), key=_version, default=run)
    if 0 <= _version(run) < _version(last) and not any(map(_holds_run, _folders_in(last))):
        return f"{last.name} is newer than {run.name} but holds no run: its job died in setup, or was not monitored."
    return None


def _later_claim(run: Path, folders: list[Path]) -> str | None:
    """A sentence on a later job's claim in one of `folders`. It stays there if the job dies before its first stage."""
    claims = [entry for folder in folders for entry in _entries(folder) if runfiles.CLAIM_FILE.fullmatch(entry.name)]
    began = (_described(run).call_started or 0.0) if claims else 0.0
    for claim in map(Path, claims):
        if (record := _record(claim, schema.Claim)).time > began:
            if record.has_failed:
                return f"A job's workers have failed since this run began, and left only {claim.name}."
            return f"A later job has left {claim.name} but no run: it died in setup, or is still there."
    return None


def _changed(run: Path) -> float:
    """When the run's files were last written."""
    files = (run / CSV, run / runfiles.FOLDER / runfiles.METRICS, run / runfiles.FOLDER / runfiles.RUN)
    return max((file.stat().st_mtime for file in files if os.path.exists(file)), default=0.0)
