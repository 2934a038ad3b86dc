"""Chooses the folder of a run, keeps other jobs out of it, and finds the run that a resume continues."""

import contextlib
import posixpath
import re
import time
import uuid
from collections.abc import Iterator
from typing import NamedTuple

from lightning_gpustats._core.loggers import describe_loggers
from lightning_gpustats._core.loop import Loop
from lightning_gpustats._core.modules import model_checksum
from lightning_gpustats._format import codec, runfiles
from lightning_gpustats._format.keys import name_for_key
from lightning_gpustats._format.processes import identify_this_process
from lightning_gpustats._format.runfiles import RunFolder
from lightning_gpustats._format.schema import (
    Claim,
    Heartbeat,
    LoggerIdentity,
    RankEvent,
    Row,
    RunFile,
    SignOfLife,
    Status,
    Totals,
)
from lightning_gpustats._report.read.description import Liveness

# A claim is never renewed, and setup may take hours. If a dead job's claim is respected, we only use another folder.
_CLAIM_LASTS_S = 24 * 3600
_LONGEST_NAME = 50
_ENDING_FILE = re.compile(r"heartbeat\.json|(failure|stall)-rank\d+\.json")


def base_folder(loop: Loop) -> RunFolder | None:
    """The folder that was named for the run, or else the one that will hold its own. None if it wants no files."""
    if loop.root_dir is None:
        return None
    return RunFolder(loop.root_dir if loop.log_dir is None else loop.log_dir)


class _Stored(NamedTuple):
    """A folder, and the run.json that was read from it."""

    folder: RunFolder
    #: `RunFile()` if the folder has no run.json that can be read.
    run: RunFile

    @classmethod
    def read(cls, folder: RunFolder) -> "_Stored":
        damaged: list[str] = []
        run = folder.read_json(runfiles.RUN, RunFile, damaged) or RunFile()
        codec.migrate(run)
        # A budget that has lost a field no longer adds up, so a resume must not build on it.
        run.time_budget = None if "time_budget" in damaged else run.time_budget
        return cls(folder, run)

    @property
    def job(self) -> Liveness | None:
        """What the heartbeat says of the run's job. None if the run has recorded its end, or has no heartbeat."""
        beat = self.folder.read_json(runfiles.HEARTBEAT, Heartbeat) if self.run.status == "running" else None
        return None if beat is None else Liveness(beat, time.time(), self.folder.inode)

    @property
    def may_be_running(self) -> bool:
        return (job := self.job) is not None and not job.has_stopped

    def finished_elsewhere(self, step: int) -> bool:
        """Whether the run's `fit` finished at another step than `step`."""
        return self.run.calls.get("fit") == "finished" and self.run.stopped_at not in (None, step)

    def went_on_from(self, step: int) -> bool:
        """Whether resuming at `step` forks the run: a live job has it, or a later job has already finished it."""
        if (job := self.job) is not None and job.is_alive:
            return True
        return self.finished_elsewhere(step) and step <= (self.run.began_at or 0)


class RunHome:
    """Rank zero's hold on a folder, from its setup until `release`.

    The run takes the folder that its logger or the user has named. With no such folder, or if another job is using it,
    the run gets one of its own inside `gpustats/`. A Trainer's checkpoint holds a mark, `<run id>:<folder>`, which
    leads a resume back to its run.
    """

    def __init__(self, loop: Loop, base: RunFolder, step: int) -> None:
        """`step` is the optimizer step that the loop goes on from."""
        self._loop, self._base = loop, base
        token = uuid.uuid4().hex[:8]
        self._claim_file = runfiles.CLAIM.format(token=token)
        self._claimed_at = time.time()
        self._loggers = describe_loggers(loop)
        self._marked_run, _, self._marked_path = (loop.run_mark or "").partition(":")

        logger = self._loggers[0] if self._loggers else LoggerIdentity()
        name = _folder_name(logger)
        wanted = base if loop.log_dir is not None else base.inner(name) if logger.id else None

        found = self._find_marked(wanted) if self._marked_run else self._find_unmarked(wanted, step)
        #: The run that a resume goes on from, whichever folder it is in. A fork does not take over that run's time.
        self._resumed: RunFile | None = None
        if found is not None and not found.went_on_from(step):
            self._resumed = found.run
            if self._is_own_folder(found):
                wanted = found.folder

        if wanted is None or not self._claim(wanted):
            date = time.strftime("%Y%m%d-%H%M%S", time.gmtime(self._claimed_at))
            wanted = base.inner("-".join(filter(None, [name, date, token])))
            self._claim(wanted)
        self.folder = wanted
        #: Listed before any rank can have written a file of this run.
        self._earlier_files = wanted.names()

    def _find_marked(self, wanted: RunFolder | None) -> _Stored | None:
        """Find the run that the checkpoint's mark names, which may have been moved, copied or set aside since."""
        for place in self._places(wanted):
            for folder in [place, *map(place.inner, place.names(runfiles.SET_ASIDE_FOLDER))]:
                if (stored := _Stored.read(folder)).run.run == self._marked_run:
                    return stored
        return None

    def _places(self, wanted: RunFolder | None) -> Iterator[RunFolder]:
        """The folders in which the marked run may be, nearest first.

        A checkpoint may be a stranger's, so the path in its mark never chooses the file system, and is only read.
        """
        base, name = self._base, posixpath.basename(self._marked_path)
        if name not in ("", ".", ".."):
            yield base.inner(name)
            yield base.at(posixpath.join(posixpath.dirname(base.path), name))
        if wanted is not None:
            yield wanted
        yield base.at(self._marked_path)
        if (checkpoint := self._loop.checkpoint_path) is not None:
            with contextlib.suppress(Exception):  # Not every source of checkpoints is a file system.
                yield RunFolder(posixpath.dirname(posixpath.dirname(checkpoint)) or ".")

    def _find_unmarked(self, wanted: RunFolder | None, step: int) -> _Stored | None:
        """The checkpoints of a user's own loop hold no mark, so a resume continues the only run that fits, if any."""
        if self._loop.kind == "trainer" or not step:
            return None
        named = None if wanted is None else _Stored.read(wanted)
        if named is not None and not self._fits(named.run, step):
            named = None
        if named is not None and not named.finished_elsewhere(step):
            return named
        fitting = [
            stored
            for stored in map(_Stored.read, self._base.inner_folders())
            if self._fits(stored.run, step) and not (stored.finished_elsewhere(step) or stored.may_be_running)
        ]
        return fitting[0] if len(fitting) == 1 else named

    def _fits(self, run: RunFile, step: int) -> bool:
        """Whether this is a run of the loop's model that could have saved a checkpoint at `step`."""
        return (
            run.has_trained
            and run.model == type(self._loop.module).__name__
            and run.model_checksum in (None, model_checksum(self._loop.module))
            and (run.stopped_at is None or run.stopped_at >= step)
        )

    def _is_own_folder(self, stored: _Stored) -> bool:
        """Whether the run can go on in its folder: one that we made under the base, for the same logger id."""
        name = posixpath.basename(stored.folder.path)
        return (
            stored.folder.path == self._base.inner(name).path
            and not runfiles.SET_ASIDE_FOLDER.fullmatch(name)
            and [logger.id for logger in stored.run.loggers[:1]] == [logger.id for logger in self._loggers[:1]]
        )

    def _claim(self, folder: RunFolder) -> bool:
        """Try to take the folder. This needs no lock, which object stores and some cluster file systems lack.

        Each job writes its claim before it looks for others, so of two jobs at least one sees the other and yields.
        """
        _write_sign_of_life(folder, self._claim_file, Claim(every_s=_CLAIM_LASTS_S))
        others = [name for name in folder.names(runfiles.CLAIM_FILE) if name != self._claim_file]
        claims = (claim for name in others if (claim := folder.read_json(name, Claim)) and not claim.has_failed)
        jobs = (Liveness(claim, time.time(), folder.inode) for claim in claims)
        if not all(job.has_stopped for job in jobs) or _Stored.read(folder).may_be_running:
            folder.remove(self._claim_file)
            return False
        for name in others:
            folder.remove(name)
        return True

    def take_over(self, *, has_failed: bool) -> RunFile:
        """The run.json that this call starts from: that of the run in the folder, or else a new one.

        The files of any other run are set aside, and the loop gets the run's mark. `has_failed` means that the call
        failed before it could restore a checkpoint, so it might have been a resume.
        """
        loop = self._loop
        stored = _Stored.read(self.folder) if self._earlier_files else None
        if stored is not None and self._continues(stored.run, has_failed):
            run = self._reopen(stored)
        else:
            if self._earlier_files:
                self.folder.set_aside(self._earlier_files)
            run = RunFile(totals=Totals())
        if loop.function == "fit" and not (loop.is_resuming or has_failed):
            run.time_budget = None
        elif loop.function == "fit" and self._resumed is not None:
            run.time_budget = run.time_budget or self._resumed.time_budget
            if not run.run:
                run.resumed_from = self._resumed.run
        run.run = run.run or uuid.uuid4().hex[:8]
        run.started = run.started or time.time()
        run.call_started = self._claimed_at
        run.loggers = self._loggers or run.loggers
        loop.run_mark = f"{run.run}:{self.folder.path}"
        return run

    def _continues(self, run: RunFile, has_failed: bool) -> bool:
        loop = self._loop
        trains_again = loop.function == "fit" and run.has_trained
        if run == RunFile() or (trains_again and not (loop.is_resuming or has_failed)):
            return False
        if self._marked_run:
            return self._marked_run in (run.run, run.resumed_from)
        if not trains_again:
            return True
        if has_failed:
            return run.model == type(loop.module).__name__
        return self._fits(run, loop.optimizer_steps) and (self._resumed is None or self._resumed.run == run.run)

    def _reopen(self, stored: _Stored) -> RunFile:
        """Continue a stored run, dropping the status, failures and stalls of the earlier calls that this one replaces.

        A `fit` replaces all calls. Any other call replaces only its own kind, so a `test` cannot hide a failed `fit`.
        """
        folder, run = stored
        # If the files are a copy from before the job's end, the job may have ended well.
        unended: Status = "unknown" if (job := stored.job) is not None and job.is_copy else "killed"
        run.calls = {
            function: unended if status == "running" else status
            for function, status in run.calls.items()
            if self._loop.function not in ("fit", function)
        }
        for name in filter(_ENDING_FILE.fullmatch, self._earlier_files):
            if (folder.read_json(name, RankEvent) or RankEvent()).function not in run.calls:
                folder.remove(name)
        if run.status == "running" and (totals := run.totals) is not None:
            # The job may have been killed after it appended rows, and before it stored the totals that include them.
            with contextlib.suppress(codec.NewerFormatError):
                totals.catch_up(codec.decode_lines(reversed(folder.last_rows()), Row), run.loop)
        return run

    def write_heartbeat(self, beat: Heartbeat) -> None:
        _write_sign_of_life(self.folder, runfiles.HEARTBEAT, beat)

    def release(self) -> None:
        """Give up the claim. A run that never began, such as the Tuner's, leaves nothing."""
        self.folder.remove(self._claim_file)
        self.folder.remove_if_empty(self._base)


def _write_sign_of_life(folder: RunFolder, name: str, sign: SignOfLife) -> None:
    sign.time, sign.process, sign.inode = time.time(), identify_this_process(), folder.inode
    folder.write_json(name, sign)


def _folder_name(logger: LoggerIdentity) -> str:
    """A folder name for the logger's run, safe on any file system and in a shell. Each id gives a different name."""
    words = [logger.name and name_for_key(logger.name)[:_LONGEST_NAME], logger.id and name_for_key(logger.id)]
    joined = "-".join(filter(None, words))
    return f"run-{joined}" if joined.startswith("-") or runfiles.SET_ASIDE_FOLDER.fullmatch(joined) else joined
