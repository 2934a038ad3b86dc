"""Finds the run that a path means, and reads its files in bounded time and memory."""

import bisect
import contextlib
import io
import itertools
import os
import re
import stat
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeVar

from lightning_gpustats._format import codec, runfiles, schema
from lightning_gpustats._report import NoRunYet, ReportError
from lightning_gpustats._report.read.description import Liveness, RunDescription, RunEnding
from lightning_gpustats._report.read.run import Run

CSV = "metrics.csv"

# Deep enough for <save_dir>/<name>/<version>/<sub_dir>, and bounded in case the path is a home folder or a data set.
_LEVELS = 3
_MOST_ENTRIES = 20_000
# Hydra's runs are five levels down, in multirun/<date>/<time>/<job>/lightning_logs/<version>.
_SWEEP_LEVELS = 8
_MOST_SWEEP_ENTRIES = 500_000

LARGEST_FILE = 16 * 2**30
LARGEST_DOCUMENT = 16 * 2**20
LONGEST_ROW = 2**20

# An excerpt reads this many consecutive rows at each place, so that it misses no kind of row where kinds alternate.
_ROWS_A_PIECE = 16
_PROBES = 8
_PROBE_BYTES = 2**15
_BLOCK_BYTES = 2**16

_RankRecord = TypeVar("_RankRecord", schema.Failure, schema.Stall, schema.OomReport)


def local_path(given: str) -> Path:
    if re.match(r"\w{2,}://", given := given.removeprefix("file://")):
        raise ReportError(f"{given} is a URL. Copy the run's folder to this machine, and give its path.")
    path = Path(os.path.expanduser(given))
    if not given or not os.path.exists(path):
        raise ReportError(f"{given or 'An empty path'} does not exist.")
    return path


def locate(given: str) -> Run:
    """The run that a path means, with nothing read yet. Its path is a run's folder, a CSV file or a trace."""
    path = local_path(given)
    if not path.is_dir():
        if is_run_file(path.name):
            return Run(path.parent, later_attempt=_later_claim(path.parent, [path.parent]))
        if _has_run_files(files := path.parent / runfiles.FOLDER):
            only = (
                f"Of {runfiles.FOLDER}/, only the run's end was read. Give the folder, and not this file, for the rest."
            )
            return Run(path, choice=only, later_attempt=_later_claim(path.parent, [files]))
        return Run(path)
    folders = _folders_in(path)
    if not any(map(_holds_run, folders)):
        if _has_run_files(path):
            return Run(path, later_attempt=_later_claim(path, [path]))
        folders += _folders_below(path, _holds_run)
    elif not _holds_run(path) and not any(map(_has_trained, folders)):
        # A Trainer with no logger that only predicts has its run here, while the training's is in lightning_logs.
        folders = list(dict.fromkeys(folders + _folders_below(path, _has_trained)))
    runs = list(filter(_holds_run, folders))
    if not runs:
        has_events = any(path.glob("events.out.tfevents*"))
        raise NoRunYet(
            f"{path} holds no run: it has no {runfiles.FOLDER}/ folder and no {CSV}, nor have the folders in it. "
            + ("TensorBoard's files are not read. " if has_events else "")
            + "Train with GPUStatsMonitor(), and give the first logger's folder, or else default_root_dir."
        )
    newest = _newest(runs)
    run = _choose(path, newest, runs)
    run.was_picked = run.path != path
    later = _later_claim(newest, [folder / runfiles.FOLDER for folder in folders])
    run.later_attempt = later or run.later_attempt or (_later_version(run.path) if run.was_picked else None)
    return run


def _choose(path: Path, newest: Path, runs: list[Path]) -> Run:
    """The newest run, or the last training if that run only evaluates. An evaluation that ended badly is not hidden."""

    def name(run: Path) -> object:
        return run.relative_to(path) if run != path else runfiles.FOLDER

    among, last = f"of {len(runs)} runs in {path}", described(newest)
    is_newest = f"{name(newest)} is the newest {among}."
    if not last.functions or last.has_trained or not (trained := list(filter(_has_trained, runs))):
        return Run(newest, choice=is_newest if len(runs) > 1 else None)
    training, calls = _newest(trained), " and ".join(last.functions)
    ending = _ending(newest)
    if ending.status not in ("finished", "running") and _ending(training).status != "running":
        return Run(newest, choice=f"{is_newest} Its {calls} did not finish. The last training is {name(training)}.")
    choice = f"{name(training)} is the last that trained {among}. The newest, {name(newest)}, only ran {calls}."
    unfinished = f"A later {calls}, {name(newest)}, has not finished: its status is {ending.in_words}."
    later = unfinished if ending.is_unfinished else None
    return Run(training, choice=choice, later_attempt=later, is_followed_by_live_job=ending.status == "running")


def folder_of_run(folder: Path, run_id: str) -> Path:
    """The folder of the run that began in `folder`, from which a later run may have moved it to `previous-N`."""
    if not run_id or described(folder).run == run_id:
        return folder
    for inner in _subfolders([run_files_folder(folder) or folder]):
        if described(inner).run == run_id:
            return inner
    raise ReportError(f"The run's files are no longer in {folder}.")


def every_run_in(folder: Path) -> Iterator[Path]:
    """The runs in a folder and at any usual depth below it, those that were set aside included."""
    waiting, seen, entries = deque([(folder, 0)]), set(), 0
    while waiting:
        inner, depth = waiting.popleft()
        if depth > _SWEEP_LEVELS or (real := os.path.realpath(inner)) in seen:
            continue
        seen.add(real)
        if is_run := _holds_run(inner) or (_has_run_files(inner) and (inner.name != runfiles.FOLDER or not depth)):
            yield inner
        if (entries := entries + len(below := _entries(inner))) > _MOST_SWEEP_ENTRIES:
            raise ReportError(f"{folder} holds over {_MOST_SWEEP_ENTRIES:,} files. Give folders nearer the runs.")
        for entry in (entry for entry in below if not entry.name.startswith(".") and os.path.isdir(entry)):
            if not entry.is_symlink():
                waiting.appendleft((Path(entry), depth + 1))
            elif not is_run:  # Links are followed last, so that a run has its own name and not `latest`.
                waiting.append((Path(entry), depth + 1))


def run_files_folder(folder: Path) -> Path | None:
    """The folder with the run files: `folder`/gpustats, or `folder` itself if it is gpustats/ or a renamed copy."""
    return next(filter(_has_run_files, (folder / runfiles.FOLDER, folder)), None)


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
    """The folder itself and the folders inside its gpustats/, except the `previous-N` ones that hold replaced runs."""
    inner = _subfolders([folder / runfiles.FOLDER])
    return [folder, *(run for run in inner if not runfiles.SET_ASIDE_FOLDER.fullmatch(run.name))]


def _folders_below(parent: Path, is_wanted: Callable[[Path], bool]) -> list[Path]:
    """All the folders on the first level below `parent` that has a wanted one. Empty if none of `_LEVELS` has."""
    level = [parent]
    for _ in range(_LEVELS):
        level = _subfolders(level)
        if any(map(is_wanted, folders := [inner for folder in level for inner in _folders_in(folder)])):
            return folders
    return []


def _newest(runs: list[Path]) -> Path:
    """The run whose job began last. An older job may have written to its files more recently."""
    # A second logger's folder has only a CSV file of the same run, so folders with run files are preferred.
    groups = {run.parent for run in runs if run_files_folder(run)}
    runs = [run for run in runs if run.parent in groups] or runs
    began = {run: described(run).call_started for run in runs}
    latest = max(runs, key=lambda run: (began[run] or _changed(run), run))
    siblings = [run for run in runs if run.parent == latest.parent]
    if all(began[run] for run in siblings):
        return latest
    # Copying a folder changes its files' times, but not Lightning's numbering.
    return max(siblings, key=_version) if all(_version(run) >= 0 for run in siblings) else latest


def _record(path: Path, kind: type[codec.RecordT]) -> codec.RecordT:
    """Read a JSON file, or return an empty record if it is missing or bad. Only the chosen run's damage is reported."""
    with contextlib.suppress(OSError, ValueError):
        return read_document(path, kind, []) or kind()
    return kind()


def described(run: Path) -> schema.RunFile:
    return _record((run_files_folder(run) or run) / runfiles.RUN, schema.RunFile)


def _has_trained(folder: Path) -> bool:
    return _holds_run(folder) and described(folder).has_trained


def _ending(run: Path) -> RunEnding:
    with contextlib.suppress(OSError, ValueError):
        return load_ending(run_files_folder(run) or run, 1, [])[1]
    return RunEnding()


def _version(folder: Path) -> int:
    """The N of a folder that Lightning named `version_N`, or -1 for any other name."""
    match = re.fullmatch(r"version_([0-9]+)", folder.name)
    return int(match[1]) if match else -1


def _later_version(run: Path) -> str | None:
    """A note if a newer `version_N` holds no run. A logger makes that folder before any callback is set up."""
    last = max(_subfolders([run.parent]), key=_version, default=run)
    if 0 <= _version(run) < _version(last) and not any(map(_holds_run, _folders_in(last))):
        return f"{last.name} is newer than {run.name} but holds no run: its job died in setup, or was not monitored."
    return None


def _later_claim(run: Path, folders: list[Path]) -> str | None:
    """A note if a later job's claim (starting-*.json) is in `folders`. A job that dies in setup leaves that file."""
    claims = [entry for folder in folders for entry in _entries(folder) if runfiles.CLAIM_FILE.fullmatch(entry.name)]
    began = (described(run).call_started or 0.0) if claims else 0.0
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


# Reading. Of a long file of rows, only the end or evenly spread pieces are read.


class RowLimit(NamedTuple):
    rows: int
    bytes: int


class Excerpt(NamedTuple):
    #: Stretches of whole lines, by their offset in the file. They include the file's first and last lines.
    pieces: dict[int, bytes]
    #: How much of the file the pieces are, from 0 to 1.
    share: float

    @property
    def content(self) -> bytes:
        return b"".join(self.pieces[start] for start in sorted(self.pieces))

    def with_lines(self, lines: dict[int, bytes]) -> "Excerpt":
        """The excerpt plus each of `lines` that no piece holds yet. `lines` is keyed by offset in the file."""
        starts = sorted(self.pieces)

        def is_held(offset: int) -> bool:
            start = starts[bisect.bisect_right(starts, offset) - 1]
            return offset < start + len(self.pieces[start])

        return Excerpt(self.pieces | {start: line for start, line in lines.items() if not is_held(start)}, self.share)


def checked_size(path: Path, limit: int = LARGEST_FILE) -> int:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise ReportError(f"{path} is not a regular file.")
    if status.st_size > limit:
        raise ReportError(f"{path} holds {status.st_size / 2**20:,.0f} MiB, over the limit of {limit >> 20:,} MiB.")
    return status.st_size


def read_document(path: Path, kind: type[codec.RecordT], notes: list[str]) -> codec.RecordT | None:
    """Decode a JSON run file, or return None if it is missing or unreadable. Damage is left out and put in `notes`."""
    try:
        checked_size(path, LARGEST_DOCUMENT)
        content = path.read_bytes()
    except FileNotFoundError:  # A running job may also remove a file at any moment.
        return None
    damaged: list[str] = []
    if (record := codec.decode(content, kind, path, damaged)) is None:
        notes.append(f"{path.name} is damaged or not ours, and was left out.")
    notes += [f"`{section}` in {path.name} is damaged, and what could not be read was left out." for section in damaged]
    return record


def by_number(folder: Path, pattern: str) -> dict[int, Path]:
    """The files whose names fit a pattern with one number, such as `{rank}`. The lowest number is first."""
    name = re.compile("([0-9]{1,9})".join(map(re.escape, re.split(r"\{\w+\}", pattern))))
    return dict(sorted((int(match[1]), path) for path in folder.iterdir() if (match := name.fullmatch(path.name))))


def read_ranks(folder: Path, pattern: str, kind: type[_RankRecord], most: int, notes: list[str]) -> list[_RankRecord]:
    records = []
    for rank, path in itertools.islice(by_number(folder, pattern).items(), most):
        if record := read_document(path, kind, notes):
            record.rank = rank
            records.append(record)
    return records


def load_ending(folder: Path, most_rank_files: int, notes: list[str]) -> tuple[RunDescription, RunEnding]:
    # A job that ends writes run.json and then removes its heartbeat. Read in this order, it never seems to have died.
    heartbeat = read_document(folder / runfiles.HEARTBEAT, schema.Heartbeat, notes)
    description = read_document(folder / runfiles.RUN, RunDescription, notes) or RunDescription(exists=False)
    failures = read_ranks(folder, runfiles.FAILURE, schema.Failure, most_rank_files, notes)
    stalls = read_ranks(folder, runfiles.STALL, schema.Stall, most_rank_files, notes)
    failures.sort(key=lambda failure: (failure.lost_a_peer, failure.time))
    ending = RunEnding(description.status or "", failures, stalls)
    if ending.status == "running" and heartbeat:
        ending.heartbeat = Liveness(heartbeat, ending.now, runfiles.inode_of(folder))
        if ending.heartbeat.has_stopped:
            ending.status = "unknown" if ending.heartbeat.is_copy else "killed"
    if failures:  # When another rank fails, rank zero is often killed before it can say so.
        ending.status = "failed"
    return description, ending


def metrics_parts(folder: Path) -> list[Path]:
    """A run's files of rows, in order. `folder` is the run's, or its gpustats/."""
    files = run_files_folder(folder) or folder
    first = [files / runfiles.METRICS] if os.path.exists(files / runfiles.METRICS) else []
    return first + list(by_number(files, runfiles.MORE_METRICS).values())


class _JoinedFiles(io.RawIOBase):
    """Several files read as one. Each is read only up to the size that it had when this object was made."""

    def __init__(self, parts: list[Path]) -> None:
        self.name = str(parts[0])
        self._parts, self._position = parts, 0
        self._starts = list(itertools.accumulate(map(checked_size, parts), initial=0))
        self.size = self._starts[-1]

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self.size:
            return 0
        part = bisect.bisect_right(self._starts, self._position) - 1
        with self._parts[part].open("rb", buffering=0) as file:
            file.seek(self._position - self._starts[part])
            count = file.readinto(memoryview(buffer)[: self._starts[part + 1] - self._position])
        self._position += count
        return count


def read_excerpt(parts: list[Path], limit: RowLimit) -> Excerpt:
    """The whole of the files if they are within the limit, and otherwise evenly spread pieces."""
    size = (joined := _JoinedFiles(parts)).size
    with io.BufferedReader(joined) as file:
        row_bytes = _mean_row_bytes(file, size)
        allowed = min(limit.bytes, int(limit.rows * row_bytes))
        file.seek(0)
        if size <= allowed:
            return Excerpt({0: file.read(size)}, 1.0)
        piece = min(int(_ROWS_A_PIECE * row_bytes), allowed // 2)
        gaps = allowed // piece - 1
        pieces = dict(_rows_starting_in(file, (size - piece) * gap // gaps, piece) for gap in range(gaps + 1))
    return Excerpt(pieces, sum(map(len, pieces.values())) / size)


def read_tail(path: Path, most_bytes: int) -> list[bytes]:
    """The whole lines among a file's last bytes."""
    size = checked_size(path)
    with path.open("rb") as file:
        if size <= most_bytes:
            return file.read(size).splitlines()
        file.seek(size - most_bytes - 1)
        return file.read(most_bytes + 1).splitlines()[1:]


def blocks_of_lines(parts: list[Path]) -> Iterator[list[bytes]]:
    """Every line of the files. Call `read_excerpt` first, which refuses a file whose lines are too long to hold."""
    with io.BufferedReader(_JoinedFiles(parts), 2**18) as file:
        while block := file.readlines(_BLOCK_BYTES):
            yield block


def _mean_row_bytes(file: BinaryIO, size: int) -> float:
    read = rows = 1
    for probe in range(_PROBES):
        file.seek(size * probe // _PROBES)
        content = file.read(_PROBE_BYTES)
        read, rows = read + len(content), rows + content.count(b"\n")
    return read / rows


def _rows_starting_in(file: BinaryIO, start: int, length: int) -> tuple[int, bytes]:
    file.seek(max(0, start - 1), os.SEEK_SET)
    if start:
        _rest_of_row(file)
    first = file.tell()
    content = file.read(max(0, start + length - first))
    return first, content + _rest_of_row(file) if content and not content.endswith(b"\n") else content


def _rest_of_row(file: BinaryIO) -> bytes:
    rest = file.readline(LONGEST_ROW)
    if len(rest) == LONGEST_ROW:
        raise ReportError(f"{file.name} has a line of over {LONGEST_ROW >> 20} MiB, so it is no file of metrics.")
    return rest
