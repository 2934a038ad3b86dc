"""Records how a run ends: each rank's exception if it fails, and a closing message if it finishes."""

import contextlib
import logging
import multiprocessing.util
import posixpath
import sys
import time
from collections.abc import Callable

from lightning_gpustats import _log as log
from lightning_gpustats._core import stacks
from lightning_gpustats._core.loop import Loop
from lightning_gpustats._core.run_home import base_folder
from lightning_gpustats._core.watchdog import Position
from lightning_gpustats._format import runfiles
from lightning_gpustats._format.runfiles import RunFolder
from lightning_gpustats._format.schema import Claim, Failure, Status
from lightning_gpustats._report import ReportError
from lightning_gpustats._report.read.load import QUICK, load_run
from lightning_gpustats._report.render.text import closing_lines

# Above the priorities of multiprocessing's own finalizers, so that its queues and pools work while the session closes.
_EXIT_PRIORITY = 50


class Ending:
    """Holds the exception that ends a session, even where the loop never reports it."""

    def __init__(self, loop: Loop, on_exit: Callable[[BaseException | None], None]) -> None:
        """`on_exit` is called, with the exception if it is known, when the process exits before `cancel`."""
        self._loop = loop
        #: "unknown" until an exception is recorded, since the session may also close because of an error of ours.
        self.status: Status = "unknown"
        self._failure: Failure | None = None
        # Lightning calls no hook when a spawned worker raises, and such a worker may skip `atexit`.
        self._at_exit = multiprocessing.util.Finalize(
            None, lambda: on_exit(_exception_at_exit()), exitpriority=_EXIT_PRIORITY
        )

    def record(self, exception: BaseException, position: Position, device_error: RuntimeError | None) -> None:
        if (is_pruned := _is_pruning(exception)) or not isinstance(exception, Exception):
            self.status, self._failure = "pruned" if is_pruned else "interrupted", None
            return
        failure = position.added_to(stacks.describe_exception(exception))
        failure.rank, failure.function, failure.time = self._loop.rank, self._loop.function, time.time()
        if device_error is not None:  # The exception may not name the device's error. Those from cuBLAS do not.
            failure.device_error = str(device_error).partition("\n")[0]
        self.status, self._failure = "failed", failure

    def forget(self) -> None:
        """The exception was caught, and the run goes on."""
        self.status, self._failure = "unknown", None

    def write(self, folder: RunFolder | None) -> None:
        name = runfiles.FAILURE.format(rank=self._loop.rank)
        # An existing file is kept. It records an earlier failure that still stands, such as a `fit` before this `test`.
        if self._failure is not None and folder is not None and not folder.size(name):
            folder.write_json(name, self._failure)

    def cancel(self) -> None:
        self._at_exit.cancel()


def _is_pruning(exception: BaseException) -> bool:
    """Optuna ends most trials of a sweep by raising this. It is matched by name, so that we need not import Optuna."""
    kinds = type(exception).__mro__
    return any(kind.__name__ == "TrialPruned" and kind.__module__.startswith("optuna") for kind in kinds)


def _exception_at_exit() -> BaseException | None:
    """The exception that is ending the process. None in the workers of newer Pythons, which have cleared it by now."""
    exception = sys.exc_info()[1]
    if type(exception) is SystemExit and exception.__context__ is not None:
        return exception.__context__  # torch's launcher catches a worker's exception, and then exits.
    return exception


def point_to_report(loop: Loop, folder: RunFolder | None) -> None:
    """Call when a run has finished. After a `fit`, rank zero logs the top finding and the report's command."""
    if loop.rank != 0 or loop.function != "fit" or not log.logger.isEnabledFor(logging.INFO):
        return
    # The report reads local folders only.
    if folder is not None and folder.is_local and (lines := closing_lines(path_for_report(folder))):
        log.say(logging.INFO, lines)


def path_for_report(folder: RunFolder) -> str:
    """Given a folder that also holds other jobs' runs, the report opens the newest, so this is then the exact path."""
    is_alone = len(folder.inner_folders()) == len(folder.names(runfiles.SET_ASIDE_FOLDER))
    return folder.log_dir if is_alone else folder.location()


def note_failed_launch(loop: Loop) -> None:
    """Call in the parent of spawned workers that failed, to write a failed `Claim`.

    Nothing is written if the newest run is unfinished, since that already shows the failure.
    """
    if (folder := base_folder(loop)) is None or not folder.is_local:
        return
    # The parent's logger names the version after the one that the workers took, and that folder may not exist.
    runs = folder.path if posixpath.isdir(folder.path) else posixpath.dirname(folder.path)
    with contextlib.suppress(ReportError):
        if not load_run(runs, QUICK).ending.is_unfinished:
            folder.write_json(runfiles.CLAIM.format(token="failed"), Claim(time=time.time(), has_failed=True))
