"""Chooses the folder of a run, keeps other jobs out of it, and finds the run that a resume continues."""

import contextlib
import posixpath
import time
import uuid
from collections.abc import Iterator
from typing import Any, NamedTuple

from lightning_gpustats._core.loggers import describe_loggers
from lightning_gpustats._core.loop import Loop
from lightning_gpustats._core.modules import model_checksum
from lightning_gpustats._format import codec, runfiles, schema
from lightning_gpustats._format.keys import name_for_key
from lightning_gpustats._format.processes import identify_this_process
from lightning_gpustats._format.runfiles import RunFolder
from lightning_gpustats._report.errors import ReportError
from lightning_gpustats._report.read import fields
from lightning_gpustats._report.read.ending import Liveness
from lightning_gpustats._report.read.load import QUICK, load_run

# No thread renews a claim, and setup may take hours. To respect a dead job's claim only costs a folder.
_CLAIM_LASTS_S = 24 * 3600
_LONGEST_NAME = 50


class _Stored(NamedTuple):
    """A run as its folder holds it."""

    folder: RunFolder
    description: dict[str, Any]

    @classmethod
    def read(cls, folder: RunFolder) -> "_Stored":
        description = folder.read_json(runfiles.RUN) or {}
        return cls(folder, description if description.pop("format_version", None) == runfiles.FORMAT_VERSION else {})

    @property
    def heartbeat(self) -> Liveness | None:
        beat = self.folder.read_json(runfiles.HEARTBEAT) if self.description.get("status") == "running" else None
        return Liveness(codec.convert(beat, schema.Heartbeat), time.time(), self.folder.inode) if beat else None

    @property
    def may_be_running(self) -> bool:
        return (beat := self.heartbeat) is not None and not beat.has_stopped

    @property
    def has_trained(self) -> bool:
        return "fit" in fields.sequence(self.description.get("functions"))

    def finished_elsewhere(self, step: int) -> bool:
        """Whether its `fit` ran to an end other than `step`."""
        is_finished = fields.mapping(self.description.get("calls")).get("fit") == "finished"
        return is_finished and self.description.get("stopped_at", step) != step

    def went_on_from(self, step: int) -> bool:
        """Whether a live job has the run, or a later job has finished it, so that to resume at `step` is to fork."""
        if (beat := self.heartbeat) is not None and beat.is_alive:
            return True
        return self.finished_elsewhere(step) and step <= (fields.integer(self.description.get("began_at")) or 0)


def _folder_name(name: str | None, run_id: str | None) -> str:
    """Safe on any file system and in a shell. Different ids give different names."""
    words = [name and name_for_key(name)[:_LONGEST_NAME], run_id and name_for_key(run_id)]
    joined = "-".join(filter(None, words))
    return f"run-{joined}" if joined.startswith("-") or runfiles.SET_ASIDE_FOLDER.fullmatch(joined) else joined


def base_folder(loop: Loop) -> RunFolder | None:
    """The folder that was named for the run, or else the one that will hold its own. None if it wants no files."""
    if loop.root_dir is None:
        return None
    return RunFolder(loop.root_dir if loop.log_dir is None else loop.log_dir)


def note_failed_launch(loop: Loop) -> None:
    """The parent of spawned workers has no run. It leaves a spent claim, unless the newest run shows the failure."""
    if (folder := base_folder(loop)) is None:
        return
    # A logger tells the parent the version after the one that the workers took.
    runs = folder.path if posixpath.isdir(folder.path) else posixpath.dirname(folder.path)
    if folder.is_local and _newest_has_finished(runs):
        folder.write_json(runfiles.CLAIM.format(token="failed"), {"time": time.time(), "has_failed": True})


def _newest_has_finished(runs: str) -> bool:
    try:
        return not load_run(runs, QUICK).ending.is_unfinished
    except ReportError:
        return False


class RunHome:
    """Rank zero's hold on a folder, from its setup until `release`.

    The run takes the folder that its logger or the user has named. With no such folder, or if another job is using it,
    the run gets one of its own inside `gpustats/`.
    """

    def __init__(self, loop: Loop, base: RunFolder, step: int) -> None:
        """`step` is the optimizer's count that the loop goes on from."""
        self._loop, self._base = loop, base
        self._token = uuid.uuid4().hex[:8]
        self._claim_file = runfiles.CLAIM.format(token=self._token)
        self.claimed_at = time.time()
        self.loggers = [codec.to_dict(logger) for logger in describe_loggers(loop)]
        self._marked_run, _, self._marked_path = (loop.run_mark or "").partition(":")

        logger = self.loggers[0] if self.loggers else {}
        name = _folder_name(logger.get("name"), logger.get("id"))
        wanted = base if loop.log_dir is not None else base.inner(name) if logger.get("id") else None

        self._resumed = self._find_marked(wanted) if self._marked_run else self._find_unmarked(wanted, step)
        if (resumed := self._resumed) is not None:
            if resumed.went_on_from(step):
                self._resumed = None  # That run has gone its own way, and its time is not this fork's.
            elif self._is_own_folder(resumed):
                wanted = resumed.folder

        if wanted is None or not self._claim(wanted):
            stamp = time.strftime("%Y%m%d-%H%M%S", time.gmtime(self.claimed_at))
            wanted = base.inner("-".join(filter(None, [name, stamp, self._token])))
            self._claim(wanted)
        self.folder = wanted
        #: Listed before any rank can have written a file of this run.
        self.earlier_files = wanted.names()

    def _find_marked(self, wanted: RunFolder | None) -> _Stored | None:
        """The folder may have been moved or copied since, or the run set aside in it. The nearest copy counts."""
        for place in self._places(wanted):
            for folder in [place, *map(place.inner, place.names(runfiles.SET_ASIDE_FOLDER))]:
                if (stored := _Stored.read(folder)).description.get("run") == self._marked_run:
                    return stored
        return None

    def _places(self, wanted: RunFolder | None) -> Iterator[RunFolder]:
        """A checkpoint may be a stranger's, so its path never chooses the file system, and is only read."""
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
        """We have no part in the checkpoints of a user's own loop, so its run is the only one that fits, if any."""
        if self._loop.kind == "trainer" or not step:
            return None
        named = None if wanted is None else _Stored.read(wanted)
        if named is not None and not self._fits(named, step):
            named = None
        if named is not None and not named.finished_elsewhere(step):
            return named
        fitting = [
            stored
            for stored in map(_Stored.read, self._base.inner_folders())
            if self._fits(stored, step) and not (stored.finished_elsewhere(step) or stored.may_be_running)
        ]
        return fitting[0] if len(fitting) == 1 else named

    def _fits(self, stored: _Stored, step: int) -> bool:
        """Whether this is a run of the loop's model that could have saved a checkpoint at `step`."""
        checksum, stopped_at = model_checksum(self._loop.module), fields.integer(stored.description.get("stopped_at"))
        return (
            stored.has_trained
            and self._is_same_class(stored)
            and stored.description.get("model_checksum", checksum) == checksum
            and (stopped_at is None or stopped_at >= step)
        )

    def _is_same_class(self, stored: _Stored) -> bool:
        return stored.description.get("model") == type(self._loop.module).__name__

    def _is_own_folder(self, stored: _Stored) -> bool:
        """Whether we made the folder here for the same run of the logger, so that the files can go on in it."""
        name = posixpath.basename(stored.folder.path)
        stored_ids = [fields.mapping(entry).get("id") for entry in fields.sequence(stored.description.get("loggers"))]
        return (
            stored.folder.path == self._base.inner(name).path
            and not runfiles.SET_ASIDE_FOLDER.fullmatch(name)
            and stored_ids[:1] == [logger["id"] for logger in self.loggers[:1]]
        )

    def _claim(self, folder: RunFolder) -> bool:
        """Each job leaves its claim and only then looks for others, so of two at least one sees the other and yields.

        That needs no lock, which stores and some cluster file systems lack.
        """
        folder.write_json(self._claim_file, self._sign_of_life(folder, _CLAIM_LASTS_S))
        others = [name for name in folder.names(runfiles.CLAIM_FILE) if name != self._claim_file]
        records = (folder.read_json(name) or {} for name in others)
        claims = (
            Liveness(codec.convert(record, schema.Claim), time.time(), folder.inode)
            for record in records
            if not record.get("has_failed")
        )
        if not all(claim.has_stopped for claim in claims) or _Stored.read(folder).may_be_running:
            folder.remove(self._claim_file)
            return False
        for name in others:
            folder.remove(name)
        return True

    @staticmethod
    def _sign_of_life(folder: RunFolder, every_s: float) -> dict[str, Any]:
        return {"time": time.time(), "every_s": every_s, "process": identify_this_process(), "inode": folder.inode}

    def take_over(self, *, has_failed: bool) -> dict[str, Any]:
        """The description of the run whose files this call continues. Files of any other run are set aside."""
        if not self.earlier_files:
            return {}
        stored = _Stored.read(self.folder)
        if stored.description and self._continues(stored, has_failed):
            if (beat := stored.heartbeat) is not None and beat.is_copy:  # The job may have ended well, for all we know.
                calls = fields.mapping(stored.description.get("calls"))
                stored.description["calls"] = {
                    name: "unknown" if was == "running" else was for name, was in calls.items()
                }
            return stored.description
        self.folder.set_aside(self.earlier_files)
        return {}

    def _continues(self, stored: _Stored, has_failed: bool) -> bool:
        """A call that `has_failed` before it could restore a checkpoint might have been a resume."""
        loop = self._loop
        trains_again = loop.function == "fit" and stored.has_trained
        if trains_again and not (loop.is_resuming or has_failed):
            return False
        if self._marked_run:
            return self._marked_run in (stored.description.get("run"), stored.description.get("resumed_from"))
        if not trains_again:
            return True
        if has_failed:
            return self._is_same_class(stored)
        return self._fits(stored, loop.optimizer_steps) and self.resumed.get("run") in (
            None,
            stored.description.get("run"),
        )

    @property
    def resumed(self) -> dict[str, Any]:
        """The description of the run that a resume goes on from, whichever folder it is in. Empty for a fork."""
        return {} if self._resumed is None else self._resumed.description

    def mark(self, run: str) -> str:
        """What a checkpoint must hold to lead back here."""
        return f"{run}:{self.folder.path}"

    def start_heartbeat(self) -> None:
        """Call before run.json says that the run is going, and `release` after: the heartbeat then holds the folder."""
        self.folder.write_json(runfiles.HEARTBEAT, self._sign_of_life(self.folder, 0.0))

    def release(self) -> None:
        """Give up the claim. A run that never began, such as the Tuner's, leaves nothing."""
        self.folder.remove(self._claim_file)
        self.folder.remove_if_empty(self._base)
