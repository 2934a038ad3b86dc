"""The package's one logger."""

import contextlib
import logging
import os
import sys
from dataclasses import dataclass

logger = logging.getLogger("lightning_gpustats")

_rank = 0
#: The conditions that have had a warning in this run.
_warned_of: set[str] = set()
#: The messages that have been logged in this process.
_already_said: set[str] = set()


class _ConsoleHandler(logging.Handler):
    """Writes to stderr unless the application has set up logging, which would show each message twice."""

    def emit(self, record: logging.LogRecord) -> None:
        if logger.propagate and logging.getLogger().handlers:
            return
        try:
            with _progress_bars_lifted():
                sys.stderr.write(f"gpustats: {self.format(record)}\n")
        except Exception:
            self.handleError(record)


def _progress_bars_lifted() -> contextlib.AbstractContextManager[object]:
    """Clears tqdm's bars while a message is written. Otherwise it would begin at the end of Lightning's bar."""
    bar = getattr(sys.modules.get("tqdm.std"), "tqdm", None)
    # With no bar open, tqdm is left alone: making its lock would fix the start method of `multiprocessing`.
    if bar is None or not getattr(bar, "_instances", None):
        return contextlib.nullcontext()
    lifted: contextlib.AbstractContextManager[object] = bar.external_write_mode(file=sys.stderr)
    return lifted


class _RankFileHandler(logging.Handler):
    """Opens its file for each message: the rank is unknown until the Trainer starts, and messages are rare."""

    def __init__(self, directory: str) -> None:
        super().__init__()
        self.directory = directory
        self.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))

    def emit(self, record: logging.LogRecord) -> None:
        path = os.path.join(self.directory, f"gpustats-rank{_rank}.log")
        try:
            os.makedirs(self.directory, exist_ok=True)
            with open(path, "a", encoding="utf-8", errors="backslashreplace") as file:
                file.write(self.format(record) + "\n")
        except OSError as error:
            warn_once("log-file", f"Cannot write {path}: {error}", this_rank=True)


logger.addHandler(_ConsoleHandler())
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)


def set_log_level(level: int | str) -> None:
    """Set how much the logger `lightning_gpustats` says, here and in workers that Lightning spawns.

    Args:
        level: A `logging` level, or its name in any letter case. It starts as INFO. DEBUG adds the tracebacks of
            errors in this package.
    """
    number = logging.getLevelName(level.upper()) if isinstance(level, str) else level
    if isinstance(number, bool) or not isinstance(number, int) or number < 0:
        raise ValueError(f"level must be DEBUG, INFO, WARNING, ERROR, CRITICAL or a logging level, not {level!r}")
    logger.setLevel(number)


def get_log_level() -> int:
    """Return the `logging` level in force for the package's messages, such as 20 for INFO."""
    return logger.getEffectiveLevel()


def log_to_file(directory: str | os.PathLike[str] | None) -> None:
    """Also append each rank's messages to `gpustats-rank{r}.log`, here and in workers that Lightning spawns.

    Args:
        directory: A local folder, which is made if it is missing. It replaces any earlier one. None stops the writing.
    """
    if directory is not None:
        if not isinstance(directory, str | os.PathLike):
            raise TypeError(f"directory must be a path or None, not {directory!r}")
        os.makedirs(directory, exist_ok=True)
    for handler in _file_handlers():
        logger.removeHandler(handler)
    if directory is not None:
        logger.addHandler(_RankFileHandler(os.path.abspath(directory)))


def _file_handlers() -> list[_RankFileHandler]:
    return [handler for handler in logger.handlers if isinstance(handler, _RankFileHandler)]


@dataclass(frozen=True)
class LogSettings:
    """The user's log level and folder, carried into spawned workers, which start with a fresh `logging`."""

    process: int
    level: int
    directory: str | None

    @classmethod
    def current(cls) -> "LogSettings":
        return cls(os.getpid(), logger.level, next((handler.directory for handler in _file_handlers()), None))

    def apply_in_worker(self) -> None:
        if self.process == os.getppid():
            logger.setLevel(self.level)
            if self.directory is not None and not _file_handlers():
                logger.addHandler(_RankFileHandler(self.directory))


def set_rank(rank: int) -> None:
    global _rank
    _rank = rank


def run_started() -> None:
    """Lets each condition warn again, provided that its message differs from those of earlier runs."""
    _warned_of.clear()


def forget_messages() -> None:
    """Lets every message be logged again, as in a new process. Tests call this."""
    run_started()
    _already_said.clear()


def say(level: int, message: str, *, this_rank: bool = False) -> None:
    """Log from rank zero, or from any rank if the message concerns `this_rank` alone."""
    if _rank == 0:
        logger.log(level, "%s", message)
    elif this_rank:
        logger.log(level, "[rank %d] %s", _rank, message)


def _say_once(level: int, identity: str, message: str, this_rank: bool = False) -> None:
    if identity not in _already_said:
        _already_said.add(identity)
        say(level, message, this_rank=this_rank)


def warn_once(condition: str, message: str, *, this_rank: bool = False) -> None:
    """Warns of a condition once in a run. The same words are never repeated, so a sweep warns only in one trial."""
    if condition not in _warned_of:
        _warned_of.add(condition)
        _say_once(logging.WARNING, message, message, this_rank)


def inform_once(condition: str, message: str) -> None:
    """A notice, once in a process. It must give the user something to do."""
    _say_once(logging.INFO, condition, message)


def explain_once(message: str) -> None:
    """Why a figure is absent or limited, where the user can do nothing about it. Only DEBUG shows this."""
    _say_once(logging.DEBUG, message, message)


def warn_of_failure(part: str, error: BaseException) -> None:
    """Report an error in our own code, after which `part` stays off."""
    warn_once(
        f"failure:{part}",
        f"{part} failed and is off for the rest of this run; training goes on. {type(error).__name__}: {error} "
        "(set_log_level('DEBUG') shows the traceback)",
        this_rank=True,
    )
    logger.debug("Traceback of the failure in %s", part, exc_info=error)
